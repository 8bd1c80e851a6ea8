"""The Pascal VOC format: one XML file for each image, with boxes as corners in pixels."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from ..errors import DataError
from .account import Account
from .annotations import (
    Annotation,
    Subset,
    find_dataset_root,
    find_parent_of_ancestor,
    parse_label,
    parse_number,
    read_ascii,
    read_bytes,
    read_lines,
)
from .directories import (
    find_split_directories,
    find_subdirectories,
    list_directory,
    list_files_recursively,
    parse_split_name,
)
from .locator import ImageLocator

_FORMAT_NAME = "a Pascal VOC data set"


def scan_directory(directory: Path) -> list[Subset]:
    """Return the subsets of the VOC data set in `directory`, or an empty list if it is not one."""
    for candidate in (*find_subdirectories(directory, "annotations", "labels"), directory):
        files = list_directory(candidate, {".xml"}).files
        if candidate != directory and not _has_boxes(files):
            files_by_split = {child: _find_xml_files(child) for child in find_split_directories(candidate)}
            subsets = [
                _build_subset(child, child, files) for child, files in files_by_split.items() if _has_boxes(files)
            ]
            if subsets:
                return subsets
            files = _find_xml_files(candidate)
        if _has_boxes(files):
            subsets = [subset for file in _find_split_lists(directory) for subset in scan_split_list(file)]
            split_directories = set(find_split_directories(candidate))
            for child in list_directory(candidate).directories:
                if child not in split_directories and files[0].parent == candidate:
                    files += [file for file in _find_xml_files(child) if _has_boxes([file])]
            return subsets or [_build_subset(candidate, candidate, files)]
    return []


def scan_file(file: Path) -> list[Subset]:
    """Return the single subset that consists of the XML `file`."""
    return [_build_subset(file, file.parent, [file])]


def scan_split_list(file: Path) -> list[Subset]:
    """Return the subset that `file` lists, one image per line, or an empty list if it is not in ImageSets."""
    root = find_parent_of_ancestor(file, "imagesets")
    if root is None:
        return []
    xml_directory = next(iter(find_subdirectories(root, "annotations", "labels")), root)
    split = parse_split_name(file.stem)

    def read_listed_annotations(account: Account) -> Iterator[Annotation]:
        xml_files = [xml_directory / f"{line}.xml" for line in read_lines(file) if line]
        account.used_files.add(file)
        return _read_annotations(xml_directory, xml_files, ImageLocator(root, split), account)

    return [Subset(_FORMAT_NAME, split, file, read_listed_annotations)]


def _find_xml_files(directory: Path) -> list[Path]:
    return list_files_recursively(directory, {".xml"})


def _find_split_lists(root: Path) -> list[Path]:
    files = []
    for image_sets in find_subdirectories(root, "imagesets"):
        parent = next(iter(find_subdirectories(image_sets, "main")), image_sets)
        files += [file for file in list_directory(parent, {".txt"}).files if parse_split_name(file.stem)]
    return files


def _has_boxes(files: Sequence[Path]) -> bool:
    return any(b"<bndbox" in read_ascii(file) for file in files)


def _build_subset(path: Path, directory: Path, files: Sequence[Path]) -> Subset:
    split = parse_split_name(directory.name)
    locator = ImageLocator(find_dataset_root(directory / files[0].name), split)
    return Subset(_FORMAT_NAME, split, path, partial(_read_annotations, directory, files, locator))


def _read_annotations(
    directory: Path, files: Sequence[Path], locator: ImageLocator, account: Account
) -> Iterator[Annotation]:
    for file in files:
        account.used_files.add(file)
        try:
            document = ElementTree.fromstring(read_bytes(file))
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise DataError(
                f"{file} is not valid XML: {error}. Export it again.",
                code="xml_invalid",
                path=str(file),
                cause=str(error),
            ) from error
        path = _locate_image(file, directory, (document.findtext("{*}filename") or "").strip(), locator)
        width, height = (
            parse_number((document.findtext(f"{{*}}size/{{*}}{tag}") or "").strip() or "0", f"{file}'s {tag}")
            for tag in ("width", "height")
        )
        size = (width, height) if width and height else None
        for element in document.iterfind("{*}object"):
            x1, y1, x2, y2 = (
                parse_number(element.findtext(f"{{*}}bndbox/{{*}}{tag}"), f"{file}'s {tag}")
                for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            yield Annotation(path, parse_label(element.findtext("{*}name"), file), (x1, y1, x2, y2), size)


def _locate_image(xml_file: Path, directory: Path, recorded_name: str, locator: ImageLocator) -> Path:
    """Prefer the image with the stem of `xml_file`: when both are renamed, `recorded_name` is left outdated."""
    subdirectory = PurePosixPath(*xml_file.parent.parts[len(directory.parts) :])
    stem_path = subdirectory / xml_file.stem
    matches = locator.find_mirrored(stem_path) or locator.find_matches(stem_path)
    siblings = [path for path in matches if path.parent == xml_file.parent]
    matches = siblings or matches
    if len(matches) > 1:  # An image and its segmentation mask share a stem.
        matches = [path for path in matches if path.name == recorded_name or path.parent.name == "JPEGImages"]
    return matches[0] if len(matches) == 1 else locator.find_image(str(subdirectory / (recorded_name or xml_file.stem)))
