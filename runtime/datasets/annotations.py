"""The types and helpers that the format readers share: annotations and text parsing."""

import math
import os
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.names import validate_name
from ..errors import DataError
from .account import Account
from .directories import find_split_word, parse_split_name

Corners = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class Annotation:
    """A labeled image file, or a labeled box of one.

    Attributes:
        path: The image file. It may not exist.
        label: The class name.
        box: (x1, y1, x2, y2) in pixels, or None for the whole image.
        image_size: The (width, height) of the image that the box was drawn on, if the annotation file gives it.
    """

    path: Path
    label: str
    box: Corners | None = None
    image_size: tuple[float, float] | None = None


@dataclass(frozen=True)
class Subset:
    """One split of a data set, or a whole data set that has no splits. It is parsed only if it is selected.

    Attributes:
        format_name: The format as a noun phrase for messages, such as "a COCO data set".
        split: "train", "trainval", "val", "test" or None.
        path: The path that selects this subset when it is passed as DATA.
        read_annotations: Returns the annotations, and records what it uses and skips in its argument.
    """

    format_name: str
    split: str | None
    path: Path
    read_annotations: Callable[[Account], Iterable[Annotation]]


def read_bytes(file: Path) -> bytes:
    """Return the content of the annotation `file`, or raise `DataError` if it cannot be read."""
    try:
        return file.read_bytes()
    except OSError as error:
        raise DataError(
            f"{file} cannot be read: {error.strerror}.",
            code="annotation_file_unreadable",
            path=str(file),
            cause=error.strerror,
        ) from error


def read_ascii(file: Path) -> bytes:
    """Return the content of `file` without zero bytes, so that a search for ASCII text also works on UTF-16."""
    return read_bytes(file).replace(b"\0", b"")


def read_text(file: Path) -> str:
    """Return the text of `file`, or raise `DataError` unless it is UTF-8, or UTF-16 with a byte order mark."""
    content = read_bytes(file)
    with suppress(UnicodeError):
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
        if "\0" not in text:  # ASCII text in UTF-16 is also valid UTF-8.
            return text
    raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8.", code="annotation_file_not_utf8", path=str(file))


def read_lines(file: Path) -> list[str]:
    """Return the stripped lines of `file`, including blank ones, or raise `DataError` as `read_text` does."""
    return [line.strip() for line in read_text(file).splitlines()]


def parse_number(text: str | None, location: str) -> float:
    """Return `text` as a finite float, or raise a `DataError` that starts with `location`."""
    text = text or ""
    with suppress(ValueError):
        number = float(text)
        if math.isfinite(number):
            return number
    raise DataError(
        f"{location} has {text!r} where a number is expected. Write it as 1234.5.",
        code="annotation_number_invalid",
        location=location,
        value=text,
    )


def parse_label(value: object, location: object) -> str:
    """Return `value` as a valid class name, or raise a `DataError` that starts with `location`."""
    try:
        return validate_name("" if value is None else str(value).strip())
    except DataError as error:
        raise DataError(
            f"{location}: {error}", code="annotation_label_invalid", location=str(location), cause=error.code
        ) from error


def infer_file_split(file: Path) -> str | None:
    """Return the split that the name of the annotation `file` denotes, or else that of its directory, or None."""
    return find_split_word(file.stem) or parse_split_name(file.parent.name)


def find_parent_of_ancestor(file: Path, *names: str) -> Path | None:
    """Find the directory that contains a named ancestor of a file.

    Args:
        file: The file. Only its parent and its grandparent are checked.
        *names: The lowercase names to match.

    Returns:
        The parent of the nearest match, relative if `file` is, or None.
    """
    for depth, ancestor in enumerate(Path(os.path.abspath(file)).parents[:2], 1):
        if ancestor.name.lower() in names:
            return Path(os.path.normpath(file.parent.joinpath(*[".."] * depth)))
    return None


def find_dataset_root(file: Path) -> Path:
    """Return the root directory of the data set that the annotation `file` belongs to."""
    return find_parent_of_ancestor(file, "annotations", "labels") or Path(os.path.normpath(file.parent))
