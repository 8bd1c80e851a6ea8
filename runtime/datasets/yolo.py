"""The YOLO format: one text file for each image. A line has a class index and a normalized box or polygon."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError, PictureError
from ..images.decoding import read_image_size
from .account import Account
from .annotations import (
    Annotation,
    Corners,
    Subset,
    parse_label,
    parse_number,
    read_ascii,
    read_lines,
    read_text,
)
from .directories import (
    IMAGE_SUFFIXES,
    find_split_directories,
    find_subdirectories,
    is_structural_name,
    list_directory,
    list_files_recursively,
    parse_split_name,
)
from .locator import ImageLocator

_FORMAT_NAME = "a YOLO data set"
_CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
LABEL_LINE = re.compile(rb"^\W*\d+(\.0*)?([ \t]+[-+.,\deE]+){4,}\s*$", re.MULTILINE)
_NAMES_KEY = re.compile(rb"(^|\r)\W*names\W*:", re.MULTILINE)
# How far a normalized box may extend beyond the image. Larger values indicate pixels or percentages.
_MAX_OVERSHOOT = 0.5
# Rows are ambiguous if at least this fraction of them also fits a box that is followed by other values.
_MIN_AMBIGUOUS_FRACTION = 0.8
_KEYPOINT_EXTENT = 0.6  # How far a keypoint may be from the center of its box, as a fraction of the box's size.


class _Metadata(NamedTuple):
    file: Path
    labels: dict[str, str]  # By class index as text.
    has_polygons: bool | None = None  # Whether a long row is a polygon, or None if the data set does not say.


class _Row(NamedTuple):
    location: str
    tokens: list[str]
    values: list[float]  # The values after the class index.


def scan_directory(directory: Path) -> list[Subset]:
    """Return the subsets of the YOLO data set in `directory`, or an empty list if it is not one."""
    config_files = _find_config_files(directory)
    if config_files:
        return [subset for file in config_files for subset in scan_file(file)]
    image_root = next(iter(find_subdirectories(directory, "images")), directory)
    return [
        Subset(_FORMAT_NAME, parse_split_name(child.name), child, partial(_read_image_directory, child))
        for child in find_split_directories(image_root) or [image_root]
        if _has_label_files(child)
    ]


def scan_file(file: Path) -> list[Subset]:
    """Read the splits that an Ultralytics data.yaml lists.

    Args:
        file: The YAML file.

    Returns:
        One subset for each split, or one for the file's directory if it lists no split.

    Raises:
        DataError: `file` is invalid, or has no class names.
    """
    config = _load_config(file)
    metadata = _parse_metadata(config, file)

    def read_entries(entries: Any, split: str | None, account: Account) -> Iterator[Annotation]:
        images = []
        for entry in entries if isinstance(entries, list) else [entries]:
            path = _resolve_entry(file, config, str(entry))
            if path is None:
                error = DataError(
                    f"{file} lists {entry!r}, which does not exist in {file.parent}. Correct or remove that entry.",
                    code="yolo_entry_not_found",
                    path=str(file),
                    entry=str(entry),
                )
                if split != "test":  # Roboflow lists a test split even if it exports none.
                    raise error
                account.notes.append(error.to_message())
            elif path.is_dir():
                images += list_files_recursively(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                images.append(path)
            else:
                account.used_files.add(path)
                # The list may be in a subdirectory, with names relative to either directory.
                locator = ImageLocator(file.parent if path.is_relative_to(file.parent) else path.parent, split)
                for line in filter(None, read_lines(path)):
                    is_relative_to_list = os.path.isfile(path.parent / line)
                    images.append(path.parent / line if is_relative_to_list else locator.find_image(line))
        return _read_annotations(images, metadata, account)

    splits = [(parse_split_name(key), entries) for key, entries in config.items() if entries and parse_split_name(key)]
    return [
        Subset(_FORMAT_NAME, split, file, partial(read_entries, entries, split))
        for split, entries in splits or [(None, ".")]
    ]


def _find_config_files(directory: Path) -> list[Path]:
    files = list_directory(directory, {".yaml", ".yml"}).files
    return [file for file in files if _NAMES_KEY.search(read_ascii(file))]


def _load_config(file: Path) -> dict[str, Any]:
    import yaml  # Imported lazily, because it is slow to import and only this format uses it.

    try:
        config = yaml.load(read_text(file), yaml.BaseLoader)  # BaseLoader keeps names such as "no" and "007" as text.
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DataError(
            f"{file} is not valid YAML: {cause}.", code="yaml_invalid", path=str(file), cause=cause
        ) from error
    if not isinstance(config, dict):
        raise DataError(
            f"{file} is not a YOLO data file: it has no `names`.", code="yolo_config_invalid", path=str(file)
        )
    return {key: value for key, value in config.items() if value not in ("", "null", "~")}


def _parse_metadata(config: dict[str, Any], file: Path) -> _Metadata:
    names = config.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise DataError(
            f"{file} does not list its classes. Add a line such as: names: [apple, pear]",
            code="yolo_class_names_missing",
            path=str(file),
        )
    task = "pose" if "kpt_shape" in config else config.get("task")
    labels = {str(index): parse_label(name, file) for index, name in names.items()}
    return _Metadata(file, labels, task in ("segment", "obb") if task else None)


def _find_metadata(image_directory: Path) -> _Metadata:
    """Return the content of the nearest data.yaml or class list."""
    image_directory = Path(os.path.abspath(image_directory))
    label_directory = _get_label_directory(image_directory)
    candidates = (label_directory, image_directory, label_directory.parent, *image_directory.parents[:2])
    for directory in filter(Path.is_dir, candidates):
        config_files = _find_config_files(directory)
        if config_files:
            return _parse_metadata(_load_config(config_files[0]), config_files[0])
        for file in (directory / name for name in _CLASS_LIST_NAMES):
            if file.is_file():
                names = enumerate(read_lines(file))
                return _Metadata(file, {str(index): parse_label(name, file) for index, name in names if name})
    raise DataError(
        f"{image_directory} has YOLO boxes, but no class names. Add classes.txt, with one name per line.",
        code="yolo_class_names_missing",
        path=str(image_directory),
    )


def _resolve_entry(file: Path, config: dict[str, Any], entry: str) -> Path | None:
    """Return the first existing interpretation of `entry`. The `path` key often refers to another machine."""
    entry = entry.replace("\\", "/")
    base_path = str(config.get("path", "")).replace("\\", "/")
    parts = Path(entry).parts
    is_only_entry = all(value == entry for key, value in config.items() if parse_split_name(key))
    candidates = [file.parent / base_path / entry, file.parent / entry]
    for start in range(1, len(parts)):
        candidate = file.parent.joinpath(*parts[start:])
        # Without "val", the entry "val/images" would name the images of another split.
        is_generic = all(is_structural_name(part) and not parse_split_name(part) for part in parts[start:])
        if parts[:start] == ("..",):  # Roboflow starts each entry with a spurious "../".
            candidates.insert(0, candidate)
        elif not is_generic or is_only_entry or parts[start - 1] == file.absolute().parent.name:
            candidates.append(candidate)
    return next(filter(os.path.exists, candidates), None)


def _get_label_file(image: Path) -> Path:
    """Return the path in the `labels` tree that mirrors the nearest `images` ancestor, or else beside `image`."""
    parts = Path(os.path.abspath(image)).with_suffix(".txt").parts
    for index in reversed(range(len(parts) - 1)):
        if parts[index].lower() == "images":
            for name in ("labels", "Labels"):
                label_file = Path(*parts[:index], name, *parts[index + 1 :])
                if label_file.parent.is_dir():
                    return label_file
            break
    return image.with_suffix(".txt")


def _get_label_directory(image_directory: Path) -> Path:
    return _get_label_file(image_directory / "placeholder").parent


def _has_label_files(image_directory: Path) -> bool:
    label_files = {file.stem: file for file in list_directory(_get_label_directory(image_directory), {".txt"}).files}
    if not label_files:
        return False
    stems = (image.stem for image in list_directory(image_directory).files)
    return any(LABEL_LINE.search(read_ascii(label_files[stem])) for stem in stems if stem in label_files)


def _read_image_directory(directory: Path, account: Account) -> Iterator[Annotation]:
    return _read_annotations(list_files_recursively(directory), _find_metadata(directory), account)


def _read_rows(label_file: Path, account: Account) -> Iterator[_Row]:
    if not label_file.is_file():
        return
    account.used_files.add(label_file)
    for line_number, line in enumerate(read_lines(label_file), 1):
        if line and not line.startswith("#"):
            location = f"Line {line_number} of {label_file}"
            tokens = line.split()
            yield _Row(location, tokens, [parse_number(token, location) for token in tokens[1:]])


def _fits_extended_box(values: list[float]) -> bool:
    """Return whether `values` may be a box that is followed by a confidence and a track id, or by keypoints."""
    x, y, width, height, *extras = values
    if len(extras) == 2 and extras[1] >= 1 and extras[1].is_integer():
        return True
    return any(
        all(
            (abs(point_x - x) <= _KEYPOINT_EXTENT * width and abs(point_y - y) <= _KEYPOINT_EXTENT * height)
            or point_x == point_y == 0  # An invisible keypoint.
            for point_x, point_y in zip(extras[::stride], extras[1::stride], strict=True)
        )
        for stride in (2, 3)
        if len(extras) % stride == 0
    )


def _validate_polygons(rows: list[_Row]) -> None:
    """Raise if the `rows` that are too long for a box may be keypoints or tracks instead of polygons."""
    long_rows = [row for row in rows if len(row.values) >= 6]
    if len({len(row.values) for row in long_rows}) != 1:  # Only polygons vary in length.
        return
    ambiguous_rows = [row for row in long_rows if _fits_extended_box(row.values)]
    if len(ambiguous_rows) >= _MIN_AMBIGUOUS_FRACTION * len(long_rows):
        location = ambiguous_rows[0].location
        raise DataError(
            f"{location} may be a polygon, or a box that is followed by keypoints or a track id. "
            "In data.yaml, add `task: segment` for polygons, or `task: detect` for boxes.",
            code="yolo_rows_ambiguous",
            location=location,
        )


def _read_annotations(images: Sequence[Path], metadata: _Metadata, account: Account) -> Iterator[Annotation]:
    account.used_files.add(metadata.file)
    rows_by_image = {image: list(_read_rows(_get_label_file(image), account)) for image in images}
    if metadata.has_polygons is None:
        _validate_polygons([row for rows in rows_by_image.values() for row in rows])
    for image, rows in rows_by_image.items():
        boxes = [_parse_row(row, metadata) for row in rows]
        if not boxes:
            if os.path.exists(image):
                account.skip_item("unannotated_images_skipped", image)
            else:  # Its label is never used, because the missing image is reported instead.
                yield Annotation(image, next(iter(metadata.labels.values()), ""))
            continue
        try:
            width, height = read_image_size(image)
        except PictureError:  # The error is reported when the image is decoded.
            yield Annotation(image, boxes[0][0])
            continue
        for label, (x1, y1, x2, y2) in boxes:
            yield Annotation(image, label, (x1 * width, y1 * height, x2 * width, y2 * height))


def _parse_row(row: _Row, metadata: _Metadata) -> tuple[str, Corners]:
    """Return the label and the normalized corners of one line."""
    location, tokens, values = row
    labels = metadata.labels
    label = labels.get(f"{parse_number(tokens[0], location):.12g}")
    if label is None:
        raise DataError(
            f"{location} has the class {tokens[0]}, but the data set names {len(labels)} classes, numbered from 0.",
            code="yolo_class_unknown",
            location=location,
            class_index=tokens[0],
            class_count=len(labels),
        )
    # A fifth value is a detector's confidence.
    if len(values) in (4, 5) or (len(values) > 5 and metadata.has_polygons is False):
        x, y, width, height = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise DataError(
            f"{location} has {len(tokens)} values. Give a class, then x y width height or the points of a polygon.",
            code="yolo_line_invalid",
            location=location,
            value_count=len(tokens),
        )
    if min(corners) < -_MAX_OVERSHOOT or max(corners) > 1 + _MAX_OVERSHOOT:
        raise DataError(
            f"{location} is not in fractions of the image: {' '.join(tokens[:9])}. Divide by the image size.",
            code="yolo_box_not_normalized",
            location=location,
            values=tokens[:9],
        )
    return label, corners
