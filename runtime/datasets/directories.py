"""Listing of image files, recognition of split directories, and the DATA/CLASS/image layout."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..common.formatting import format_names
from ..common.names import validate_name
from ..errors import DataError, Message
from .account import Account

# fmt: off
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pnm", ".webp", ".tif", ".tiff",
    ".avif", ".heic", ".heif", ".hif",
}
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".3gp", ".h264",
    ".h265", ".hevc", ".m2ts", ".mjpeg", ".mjpg", ".ogv",
}
# Media formats that cannot be read as images. They are counted in a warning, so that none is dropped silently.
UNSUPPORTED_SUFFIXES = VIDEO_SUFFIXES | {
    ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw", ".jp2", ".j2k", ".jpx", ".jxl", ".exr",
    ".hdr", ".psd", ".svg", ".tga", ".dcm", ".fits", ".npy", ".pdf",
}
# Entries that operating systems, archivers and NAS devices create.
_IGNORED_NAMES = {
    "__macosx", "__pycache__", "lost+found", "$recycle.bin", "recycler", "system volume information", "@eadir",
    "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "~snapshot", "@tmp", "network trash folder",
    "temporary items",
}
# Hidden entries that tools create, and that may contain copies of images.
_TOOL_NAME = re.compile(r"\.(_|trash|thumb|ipynb_checkpoints|cache|appledouble|@|git|venv|picasa)", re.IGNORECASE)
# fmt: on
_SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_CONTAINER_NAMES = {"images", "imgs", "jpegimages", "annotations"}
_UNLABELED_DIRECTORY = "no_label"  # CVAT's ImageNet export puts the images without a tag there.


class DirectoryListing(NamedTuple):
    """The files and the subdirectories directly in a directory, each sorted by name."""

    files: list[Path]
    directories: list[Path]


def list_directory(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> DirectoryListing:
    """List a directory, without hidden and system entries.

    Args:
        directory: The directory to list.
        suffixes: The lowercase suffixes of the files to include.

    Returns:
        The matching files, and all subdirectories.

    Raises:
        DataError: `directory` cannot be read.
    """
    listing = DirectoryListing([], [])
    for name, is_directory in _scan_entries(directory):
        if _is_hidden(name, is_directory):
            continue
        if is_directory:
            listing.directories.append(directory / name)
        elif os.path.splitext(name)[1].lower() in suffixes:
            listing.files.append(directory / name)
    return listing


def walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, bool]]:
    """Yield (path, is_hidden) for every file below `directory`, and for hidden directories, which are not entered."""
    resolved = directory.resolve()
    if resolved in ancestors:  # A cycle of symbolic links.
        return
    children = []
    for name, is_directory in _scan_entries(directory):
        is_hidden = _is_hidden(name, is_directory)
        if is_directory and not is_hidden:
            children.append(directory / name)
        else:
            yield directory / name, is_hidden
    for child in children:
        yield from walk_directory(child, ancestors | {resolved})


def list_files_recursively(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files with one of `suffixes` at any depth below `directory`. Symbolic links are followed."""
    return [path for path, is_hidden in walk_directory(directory) if not is_hidden and path.suffix.lower() in suffixes]


def get_skip_reason(path: Path, is_hidden: bool) -> str:
    """Return the `Account` reason for an entry of `walk_directory` that no reader used."""
    suffix = path.suffix.lower()
    if is_hidden:
        is_system = path.name.lower() in _IGNORED_NAMES or _TOOL_NAME.match(path.name)
        has_images = not is_system and (list_directory(path).files if path.is_dir() else suffix in IMAGE_SUFFIXES)
        return "hidden_images_skipped" if has_images else "system_entries"
    if suffix in IMAGE_SUFFIXES:
        return "unlabeled_images_skipped"
    return "unsupported_files_skipped" if suffix in UNSUPPORTED_SUFFIXES else "other_files"


def build_skipped_file_warnings(paths: Iterable[str | os.PathLike[str]]) -> list[Message]:
    """Return warnings that name the media files which `find_images` leaves out of the directories among `paths`."""
    account = Account()
    for directory in filter(Path.is_dir, map(Path, paths)):
        for path, is_hidden in walk_directory(directory):
            if is_hidden or path.suffix.lower() not in IMAGE_SUFFIXES:
                account.skip_item(get_skip_reason(path, is_hidden), path)
    return account.build_warnings()


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Expand the directories among command-line paths.

    Args:
        paths: Files and directories.

    Returns:
        Each path that is not a directory, and the images at any depth below each path that is.

    Raises:
        DataError: A directory cannot be read, or contains no image.
    """
    images: list[Path] = []
    for path in map(Path, paths):
        files = list_files_recursively(path) if path.is_dir() else [path]
        if not files:
            raise DataError(
                f"{path} contains no images. The recognized extensions are {', '.join(sorted(IMAGE_SUFFIXES))}.",
                code="directory_has_no_images",
                path=str(path),
            )
        images += files
    return images


def find_subdirectories(directory: Path, *names: str) -> list[Path]:
    """Return the subdirectories of `directory` whose lowercase name is one of `names`."""
    return [child for child in list_directory(directory).directories if child.name.lower() in names]


def find_split_directories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` that are named for a split."""
    return [child for child in list_directory(directory).directories if parse_split_name(child.name)]


def find_domain_directories(directory: Path) -> list[Path]:
    """Return the DOMAIN directories if `directory` has the layout DOMAIN/CLASS/image, or else an empty list."""
    children = list_directory(directory).directories if directory.is_dir() else []
    if any(list_directory(child).files or _is_structural(child) for child in children):
        return []
    return children


def parse_split_name(name: str) -> str | None:
    """Return the split that the whole of `name` denotes, as in "valid", "train2017" or "obj_train_data", or None."""
    return _SPLIT_BY_NAME.get(re.sub(r"^obj_(?=.+_data$)|[-_ ]?(\d{4}|set|data|images)$", "", name.lower()))


def is_structural_name(name: str) -> bool:
    """Return whether `name` is that of a split or of a container, such as "images"."""
    return name.lower() in _CONTAINER_NAMES or parse_split_name(name) is not None


def find_split_word(name: str) -> str | None:
    """Return the one split that occurs as a word in `name`, as in "instances_val2017", or None."""
    splits = {_SPLIT_BY_NAME[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_BY_NAME}
    return splits.pop() if len(splits) == 1 else None


def has_class_directories(directory: Path) -> bool:
    """Return whether `directory` has subdirectories that contain images and are not a data set's own structure."""
    children = [child for child in list_directory(directory).directories if list_directory(child).files]
    return bool(children) and not _is_dataset_structure(children)


def is_dataset_directory(path: Path) -> bool:
    """Return whether `path` appears to have the layout CLASS/image, as opposed to the images of one class."""
    if not path.is_dir():
        return False
    images, children = list_directory(path)
    return not images and len(children) > 1


def read_class_directories(directory: str | os.PathLike[str]) -> tuple[list[tuple[Path, str]], list[Message]]:
    """Read a data set with the layout CLASS/image.

    Args:
        directory: The directory that contains one subdirectory for each class.

    Returns:
        The (path, label) pairs, and warnings about empty and nested class directories.

    Raises:
        DataError: `directory` has another layout, or a class name is invalid.
    """
    root = Path(directory)
    layout_hint = f"The expected layout is DATA/CLASS/image, such as {root}/apple/1.jpg."
    if not root.is_dir():
        raise DataError(f"{root} is not a directory. {layout_hint}", code="not_a_directory", path=str(root))

    unlabeled_images, children = list_directory(root)
    children = [child for child in children if child.name != _UNLABELED_DIRECTORY]
    images_by_class = {child: images for child in children if (images := list_files_recursively(child))}
    if not images_by_class:
        sentences = [f"{root} contains no class directories with images.", layout_hint]
        if unlabeled_images:
            sentences.append(f"It contains images directly: did you mean {root.absolute().parent}?")
        sentences += map(str, build_skipped_file_warnings([root]))
        raise DataError(" ".join(sentences), code="class_directories_not_found", path=str(root))

    nested = [child for child, images in images_by_class.items() if all(path.parent != child for path in images)]
    _validate_class_directories(root, list(images_by_class), nested, layout_hint)

    warnings = []
    for child in children:
        if child not in images_by_class:
            text = f"{child} contains no images, so it is not a class."
            warnings.append(Message("class_directory_empty", text, {"path": str(child)}))
    for child in nested:
        text = f"{child} contains only subdirectories. All their images are labeled {child.name!r}."
        warnings.append(Message("class_directory_nested", text, {"path": str(child), "label": child.name}))

    pairs = []
    for child, images in images_by_class.items():
        label = validate_name(child.name)
        pairs += [(path, label) for path in images]
    return pairs, warnings


def _scan_entries(directory: Path) -> list[tuple[str, bool]]:
    """Return the sorted (name, is_directory) pairs of `directory`."""
    try:
        with os.scandir(directory) as scan:
            return sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise DataError(
            f"{directory} cannot be read: {error.strerror}.",
            code="directory_unreadable",
            path=str(directory),
            cause=error.strerror,
        ) from error


def _is_hidden(name: str, is_directory: bool) -> bool:
    # A directory such as ".22 LR" is a class: no tool starts a name with a period and a digit.
    is_decimal = is_directory and name[1:2].isdigit()
    return (name.startswith(".") and not is_decimal) or name.lower() in _IGNORED_NAMES


def _validate_class_directories(root: Path, classes: list[Path], nested: list[Path], layout_hint: str) -> None:
    """Raise if `classes` are really splits or domains. `nested` are those that have images only in subdirectories."""
    structural = list(filter(_is_structural, nested))
    if structural or len(nested) == len(classes):
        suggestion = min(structural or nested, key=lambda child: not child.name.lower().startswith("train"))
        raise DataError(
            f"{root} contains directories of directories, not of images. {layout_hint} Did you mean {suggestion}?",
            code="dataset_nested",
            path=str(root),
            suggestion=str(suggestion),
        )
    if _is_dataset_structure(classes):
        names = [child.name for child in classes if _is_structural(child)]
        raise DataError(
            f"{root} contains {format_names(names)}, as a data set does, but no readable labels. "
            f"Pass its CSV, COCO or YOLO file as DATA. {layout_hint}",
            code="labels_not_found",
            path=str(root),
            directories=names,
        )


def _is_structural(directory: Path) -> bool:
    return is_structural_name(directory.name)


def _is_dataset_structure(siblings: Collection[Path]) -> bool:
    """Return whether `siblings` are splits or containers. Beside other classes, "train" or "valid" is a class name."""
    splits = {parse_split_name(sibling.name) for sibling in siblings}
    has_container = any(sibling.name.lower() in _CONTAINER_NAMES for sibling in siblings)
    return None not in splits or len(splits) > 2 or has_container
