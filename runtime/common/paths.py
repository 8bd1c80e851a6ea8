"""The cache directory, and validation of paths that native libraries open."""

import os
import re
from pathlib import Path

from ..errors import DataError


def validate_utf8_path(path: Path) -> Path:
    """Check that the inference libraries, which accept only UTF-8 paths, can open `path`.

    Returns:
        `path`, unchanged.

    Raises:
        DataError: `path` contains bytes that are not UTF-8.
    """
    if re.search(r"[\ud800-\udfff]", str(path)):
        raise DataError(
            f"The path {str(path)!r} contains bytes that are not UTF-8, so no graph can be loaded from it. Rename it.",
            code="path_not_utf8",
        )
    return path


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `CIL_CACHE`, or of the user's cache directory, and create it if necessary.

    Raises:
        DataError: The path contains bytes that are not UTF-8.
    """
    from platformdirs import user_cache_path  # Imported lazily, because most commands do not use the cache.

    directory = validate_utf8_path(Path(os.environ.get("CIL_CACHE") or user_cache_path("cil")) / name)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory
