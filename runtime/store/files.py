"""File-system operations that the store, the trainer and the exporter share."""

import os
from pathlib import Path


def sync_to_disk(path: Path) -> None:
    """Flush the content of the file `path`, or the entries of the directory `path`, to the disk."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish_file(temporary_path: Path, path: Path) -> bool:
    """Give a complete file its final name, atomically and without replacing another file.

    Args:
        temporary_path: The complete file, in the same directory as `path`. The caller deletes this name afterwards.
        path: The final name.

    Returns:
        False if `path` already exists. It is then unchanged.
    """
    try:
        os.link(temporary_path, path)
    except OSError:
        if os.path.lexists(path):
            return False
        temporary_path.rename(path)  # FAT and exFAT have no hard links.
    sync_to_disk(path.parent)
    return True
