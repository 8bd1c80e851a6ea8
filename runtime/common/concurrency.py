"""Batching, bounded parallel mapping and progress bars, for inputs that do not fit in memory."""

import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# A line of /proc/self/cgroup: cgroup v2 has no controller list, and v1 must list the cpu controller.
_CGROUP_LINE = re.compile(r"\d+:(?P<controllers>|(?:.*,)?cpu(?:,.*)?):/(?P<group>.*)")
_CPU_LIMIT: ContextVar[float] = ContextVar("cpu_limit", default=math.inf)


def get_cpu_count() -> int:
    """Return the number of cores that this process may use, given its affinity mask and its cgroup quota."""
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, round(min(affinity_count, read_cpu_quota(Path("/")), _CPU_LIMIT.get())))


@contextmanager
def limit_cpu_count(max_count: int) -> Iterator[None]:
    """Make `get_cpu_count` return at most `max_count` within the block, in the calling thread."""
    token = _CPU_LIMIT.set(max_count)
    try:
        yield
    finally:
        _CPU_LIMIT.reset(token)


@cache
def read_cpu_quota(root: Path) -> float:
    """Read the CPU quota of this process.

    Args:
        root: The directory that contains `proc` and `sys`.

    Returns:
        The lowest quota of the process's cgroup and its ancestors, in cores, or infinity if there is none.
    """
    quota = math.inf
    for line in _read_tokens(root / "proc/self/cgroup"):
        match = _CGROUP_LINE.fullmatch(line)
        if not match:
            continue
        file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if match["controllers"] else ("cpu.max",)
        own_group = Path(match["group"])
        for group in (own_group, *own_group.parents):
            directory = root / "sys/fs/cgroup" / match["controllers"] / group
            tokens = _read_tokens(*(directory / name for name in file_names))
            if len(tokens) == 2 and tokens[0].isdigit():
                quota = min(quota, int(tokens[0]) / int(tokens[1]))
    return quota


def _read_tokens(*paths: Path) -> list[str]:
    """Return the whitespace-separated tokens of the files, or an empty list if one cannot be read."""
    try:
        return [token for path in paths for token in path.read_text().split()]
    except OSError:
        return []


def iterate_batches(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Yield consecutive lists of `batch_size` items. The last list may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, batch_size)):
        yield batch


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int, prefetch_count: int = 0
) -> Iterator[Result]:
    """Apply a function on a thread pool, a bounded number of items ahead of the consumer.

    Args:
        function: The function to apply.
        items: The inputs. A single input is processed on the calling thread.
        worker_count: The number of threads.
        prefetch_count: The number of pending results, if that is more than twice `worker_count`.

    Yields:
        The results, in the order of `items`.
    """
    iterator = iter(items)
    first_items = list(islice(iterator, 2)) if worker_count > 1 else []
    if len(first_items) < 2:
        yield from map(function, chain(first_items, iterator))
        return
    pool = ThreadPoolExecutor(worker_count)
    try:
        pending: deque[Future[Result]] = deque()
        for item in chain(first_items, iterator):
            pending.append(pool.submit(function, item))
            if len(pending) > max(2 * worker_count, prefetch_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def track_progress(items: Iterable[Item], title: str, total: int | None, enabled: bool = True) -> Iterable[Item]:
    """Show a progress bar on stderr, if stderr is a terminal and the iteration takes over half a second.

    Args:
        items: The items to iterate over.
        title: The text before the bar.
        total: The number of items, if it is known.
        enabled: If false, no bar is shown.

    Returns:
        An iterable over `items`.
    """
    if not enabled:
        return items
    from tqdm import tqdm  # Imported lazily, because most calls show no bar.

    return tqdm(items, title, total, disable=None, leave=False, delay=0.5, unit="")
