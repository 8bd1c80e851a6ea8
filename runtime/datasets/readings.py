"""The first step of discovery: list the readings that a directory supports, and require exactly one."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..common.names import normalize_name
from ..errors import DataError
from . import coco, tabular, voc, yolo
from .account import Account
from .annotations import Annotation, Subset, read_ascii
from .directories import (
    find_split_directories,
    has_class_directories,
    is_structural_name,
    list_directory,
    list_files_recursively,
    parse_split_name,
    read_class_directories,
)

CLASS_DIRECTORIES = "a data set of class directories"

Reading = list[Subset]  # One interpretation of a directory, with a subset for each split.

_LABELS_FILE_NAME = re.compile(r"labels?|annotations?|ground.?truth", re.IGNORECASE)
_SPREADSHEET_SUFFIXES = {".xlsx", ".xls", ".ods", ".numbers"}
_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml"}


def select_reading(directory: Path) -> Reading:
    """Return the only reading of a directory.

    Annotation files with boxes outrank directory names. A table may only repeat what class directories say.

    Args:
        directory: The root of the data set.

    Returns:
        The subsets, or an empty list if there are neither annotation files nor class directories.

    Raises:
        DataError: The files support several readings, or a labels file cannot be parsed.
    """
    readings = list(filter(None, (reader.scan_directory(directory) for reader in (yolo, coco, voc))))
    splits = _scan_split_directories(directory)
    has_annotated_splits = any(subset.format_name != CLASS_DIRECTORIES for subset in splits)
    if has_annotated_splits and all(reading[0].format_name != splits[0].format_name for reading in readings):
        readings.append(splits)

    tables = tabular.scan_directory(directory)
    if not readings and (splits or has_class_directories(directory)):
        _validate_tables(directory, tables, [subset.path for subset in splits] or [directory])
        if splits:
            _validate_split_siblings(directory, splits)
        return splits or [build_class_subset(directory)]
    if tables:
        readings.append(tables)

    if len(readings) > 1:
        choices = [reading[0] for reading in readings]
        description = " and ".join(f"{subset.format_name} ({subset.path})" for subset in choices)
        raise DataError(
            f"{directory} contains both {description}. Pass the file or the directory of one as DATA.",
            code="dataset_format_ambiguous",
            path=str(directory),
            choices=[str(subset.path) for subset in choices],
        )
    return readings[0] if readings else []


def build_class_subset(directory: Path) -> Subset:
    """Return the subset that reads `directory` as CLASS/image."""
    return Subset(CLASS_DIRECTORIES, None, directory, partial(_read_class_annotations, directory))


def has_annotations(file: Path) -> bool:
    """Return whether `file` appears to label images, in a supported format or not."""
    suffix = file.suffix.lower()
    has_labels_name = bool(_LABELS_FILE_NAME.search(file.stem))
    if suffix not in _TEXT_SUFFIXES or not file.is_file():
        return has_labels_name and suffix in _SPREADSHEET_SUFFIXES
    content = read_ascii(file)
    if has_labels_name and tabular.IMAGE_NAME.search(content):
        return True
    if suffix == ".txt":
        return bool(yolo.LABEL_LINE.match(content))
    is_labelme = b'"shapes"' in content and b'"imagePath"' in content
    return b"<bndbox" in content or coco.is_coco(content) or is_labelme


def _scan_split_directories(directory: Path) -> Reading:
    subsets = []
    for child in find_split_directories(directory):
        subsets += [replace(subset, split=parse_split_name(child.name)) for subset in select_reading(child)]
    return subsets


def _validate_split_siblings(directory: Path, splits: Reading) -> None:
    """Raise if the directories beside `splits` may be classes, which makes a name such as "valid" a class too."""
    siblings = [
        child
        for child in list_directory(directory).directories
        if not is_structural_name(child.name) and list_files_recursively(child)
    ]
    listings = [list_directory(subset.path) for subset in splits]
    class_names = [child.name for listing in listings for child in listing.directories]
    are_splits_certain = (
        len(set(class_names)) < len(class_names)
        and not any(listing.files for listing in listings)
        and not any(sibling.name in class_names for sibling in siblings)
    )
    # Images beside a single subdirectory, as in valid/1.jpg and valid/old/2.jpg, are typical of a class.
    class_like_paths = [
        subset.path
        for subset, listing in zip(splits, listings, strict=True)
        if listing.files and len(listing.directories) == 1
    ]
    if class_like_paths or (siblings and not are_splits_certain):
        split_path = class_like_paths[0] if class_like_paths else splits[0].path
        raise DataError(
            f"{directory} has two readings: {split_path.name!r} may be a split or a class. "
            f"To read the split, pass {split_path} as DATA. To read the classes, move the split elsewhere, or, if it "
            "is a class, move its images out of its subdirectories.",
            code="dataset_layout_ambiguous",
            path=str(directory),
            splits=[str(subset.path) for subset in splits],
            classes=[sibling.name for sibling in siblings],
        )


def _validate_tables(directory: Path, tables: Reading, class_roots: list[Path]) -> None:
    """Raise if a row of `tables` disagrees with the class directories in `class_roots`."""
    if not tables:
        return
    labels = {
        os.path.abspath(path): normalize_name(child.name, "class")
        for root in class_roots
        for child in list_directory(root).directories
        for path in list_files_recursively(child)
    }
    class_names = set(labels.values())
    for table in tables:
        for annotation in table.read_annotations(Account()):
            label = labels.get(os.path.abspath(annotation.path))
            is_deleted = label is None and annotation.label in class_names and not os.path.exists(annotation.path)
            if annotation.box or (label != annotation.label and not is_deleted):
                raise DataError(
                    f"{directory} contains class directories, but {table.path.name} labels {annotation.path} "
                    "differently. Pass that file as DATA, or move it elsewhere.",
                    code="labels_conflict",
                    path=str(directory),
                    table=str(table.path),
                    image=str(annotation.path),
                )


def _read_class_annotations(directory: Path, account: Account) -> list[Annotation]:
    for child in list_directory(directory).directories:
        subsets = yolo.scan_directory(child) or coco.scan_directory(child) or voc.scan_directory(child)
        if subsets:
            raise DataError(
                f"{child} is {subsets[0].format_name}, not a class. Pass it as DATA, or move its annotations out.",
                code="class_directory_has_annotations",
                path=str(child),
            )
    # `select_reading` has compared these tables with the directories.
    account.used_files.update(table.path for table in tabular.scan_directory(directory))
    for file in list_files_recursively(directory, _TEXT_SUFFIXES | _SPREADSHEET_SUFFIXES):
        if file not in account.used_files and has_annotations(file):
            raise DataError(
                f"{file} appears to label images, so the directories in {directory} may not be classes. "
                "Pass a CSV, COCO, VOC or YOLO data set as DATA, or move that file elsewhere.",
                code="labels_file_unused",
                path=str(file),
            )
    pairs, warnings = read_class_directories(directory)
    account.notes += warnings
    return [Annotation(path, label) for path, label in pairs]
