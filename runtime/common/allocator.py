"""Tuning of glibc's allocator. Every function affects the whole process, and does nothing with another libc."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def use_single_arena() -> None:
    """Make all threads allocate from the main arena, because `malloc_trim` cannot shrink a thread's arena."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Return free pages to the operating system, such as those of a replaced encoder."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def retain_free_memory() -> Iterator[None]:
    """Reuse freed memory within the block, so that each large tensor does not cause a page fault for every page."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if _GLIBC:
            # mallopt disables the dynamic thresholds for good, so set them to their dynamic maximums.
            _GLIBC.mallopt(_M_MMAP_MAX, 2**16)
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**26)
        release_free_memory()
