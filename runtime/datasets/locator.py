"""Resolution of the image names in annotation files, which are rarely paths relative to that file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from ..errors import DataError
from .directories import is_structural_name, list_files_recursively, parse_split_name

# Label Studio stores an upload as upload/PROJECT/PREFIX-NAME, and a download as PREFIX__NAME.
LABEL_STUDIO_UPLOAD = re.compile(r"(^|/)upload/\d+/[^/]+$")
_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_LABEL_STUDIO_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(.*)")
_URL = re.compile(r"[a-z][a-z0-9]+://([^?#]*)")

_Key = tuple[str, ...]


class _Entry(NamedTuple):
    path: Path
    split: str | None


class _Index(NamedTuple):
    by_suffix: dict[_Key, list[_Entry]]  # By every suffix of the path, with and without the extension.
    by_tail: dict[_Key, list[_Entry]]  # By the whole path, with and without leading directories such as images/train.
    splits: set[str]


class ImageLocator:
    """Resolves image names for every format.

    A name may lack leading directories, or have extra ones from the machine where the data was labeled. It never
    matches a file whose directory contradicts it: `cats/1.jpg` is not `dogs/1.jpg`.

    Args:
        root: The root directory of the data set.
        split: The split of the annotations, which decides between images of the same name.
    """

    def __init__(self, root: Path, split: str | None) -> None:
        self._root = root
        self._split = split
        self._paths_by_name: dict[str, Path] = {}
        self._first_names: dict[Path, tuple[PurePosixPath, bool]] = {}

    def find_image(self, name: str) -> Path:
        """Resolve one name.

        Args:
            name: A relative or absolute path, a URL, a file name, or a file name without its extension.

        Returns:
            The image's path. If there is no such image, `name` below the root.

        Raises:
            DataError: Several images match `name`, or its match also matches the name of another image.
        """
        if name not in self._paths_by_name:
            self._paths_by_name[name] = self._resolve_name(name)
        return self._paths_by_name[name]

    def find_matches(self, path_suffix: PurePosixPath) -> list[Path]:
        """Return the images whose paths end in `path_suffix`, with or without an extension. The own split wins."""
        matches = self._select_split(self._index.by_suffix.get(_build_key(path_suffix.parts), []), self._split)
        return [path for path in matches if path_suffix.name in (path.name, path.stem)] or matches

    def find_mirrored(self, relative_path: PurePosixPath) -> list[Path]:
        """Return the images at exactly `relative_path` below the root, or below a directory such as images/train."""
        return self._select_split(self._index.by_tail.get(_build_key(relative_path.parts), []), self._split)

    def _resolve_name(self, name: str) -> Path:
        listed_path = _parse_name(name)
        direct_path = self._root / listed_path
        matches = [direct_path] if os.path.isfile(direct_path) else self.find_matches(listed_path)
        is_shortened = not matches
        if is_shortened:
            matches = self._find_shortened_matches(listed_path)
        if not matches:
            return direct_path
        if len(matches) > 1:
            raise DataError(
                f"{name!r} may be {matches[0]} or {matches[1]}. Give its path relative to {self._root}.",
                code="image_name_ambiguous",
                name=name,
                matches=list(map(str, matches[:2])),
            )
        first_name, was_shortened = self._first_names.setdefault(matches[0], (listed_path, is_shortened))
        if (is_shortened or was_shortened) and not _is_same_name(first_name, listed_path):
            raise DataError(
                f"Both {str(first_name)!r} and {name!r} may be {matches[0]}. Give paths relative to {self._root}.",
                code="image_name_collision",
                names=[str(first_name), name],
                path=str(matches[0]),
            )
        return matches[0]

    def _find_shortened_matches(self, listed_path: PurePosixPath) -> list[Path]:
        """Return the images that match `listed_path` without its leading directories, or without a tool's prefix."""
        if LABEL_STUDIO_UPLOAD.search(str(listed_path)):
            original_name = _LABEL_STUDIO_PREFIX.sub("", listed_path.name)
            return self.find_matches(PurePosixPath(listed_path.name)) or self.find_matches(PurePosixPath(original_name))
        key = _build_key(listed_path.parts)
        split = self._split or next(filter(None, map(parse_split_name, reversed(key[:-1]))), None)
        for start in range(len(key)):
            matches = self._select_split(self._index.by_tail.get(key[start:], []), split)
            if matches:
                return matches
        return []

    def _select_split(self, entries: list[_Entry], split: str | None) -> list[Path]:
        in_own_split = [entry.path for entry in entries if entry.split == split]
        # A file of the same name in another split is another image, unless the own split has no directory.
        return in_own_split or [entry.path for entry in entries if not entry.split or split not in self._index.splits]

    @cached_property
    def _index(self) -> _Index:
        index = _Index(defaultdict(list), defaultdict(list), set())
        for path in list_files_recursively(self._root):
            *directories, file_name = _build_key(path.parts[len(self._root.parts) :])
            entry = _Entry(path, next(filter(None, map(parse_split_name, directories)), None))
            if entry.split:
                index.splits.add(entry.split)
            for start in range(len(directories) + 1):
                is_tail = all(map(is_structural_name, directories[:start]))
                for name in {file_name, os.path.splitext(file_name)[0], _LABEL_STUDIO_PREFIX.sub("", file_name)}:
                    index.by_suffix[(*directories[start:], name)].append(entry)
                    if is_tail:
                        index.by_tail[(*directories[start:], name)].append(entry)
        return index


def _parse_name(name: str) -> PurePosixPath:
    url = _LABEL_STUDIO_LOCAL_FILE.search(name) or _URL.match(name)
    if url:
        name = unquote(url[1])
    elif name.startswith("/data/upload/"):
        name = unquote(name)
    return PurePosixPath(name.replace("\\", "/"))


def _build_key(parts: Iterable[str]) -> _Key:
    """Return `parts` as Windows and macOS compare them: regardless of case and of Unicode normalization."""
    return tuple(unicodedata.normalize("NFC", part).lower() for part in parts)


def _is_same_name(first: PurePosixPath, second: PurePosixPath) -> bool:
    """Return whether one path is a suffix of the other."""
    return all(a == b for a, b in zip(_build_key(first.parts)[::-1], _build_key(second.parts)[::-1], strict=False))
