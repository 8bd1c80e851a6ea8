"""Approximate nearest-neighbor search over the prototypes with hnswlib, for heads with very many classes."""

import atexit
import threading
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from .head import Head

MIN_INDEXED_CLASSES = 4000  # benchmarks/scale.py measures the size at which hnswlib is faster than exact search.
SEARCHES_BEFORE_INDEXING = 32  # A short-lived process builds no index.

_HNSW_M = 24
_HNSW_EF_CONSTRUCTION = 80
_HNSW_EF_SEARCH = 96
_SHORTLIST_LENGTH = 24
_INSERT_BATCH_SIZE = 128
_MAX_CHANGED_FRACTION = 0.02  # The fraction of the prototypes that may be searched exactly in addition to the index.
_MAX_COVARIANCE_DRIFT = 0.25  # The relative change in the degrees of freedom at which an index is obsolete.


class PrototypeIndex:
    """An immutable HNSW graph over the prototypes of one head, in that head's whitening.

    Args:
        head: The head whose prototypes are indexed.
        domain: The domain of the prototypes.
        stop_event: An event that aborts the construction. The index is then unusable.

    Attributes:
        labels: The label of each indexed prototype.
        checksums: The class checksum of each indexed prototype.
        degrees_of_freedom: The degrees of freedom of the head.
    """

    def __init__(self, head: Head, domain: str, stop_event: threading.Event) -> None:
        import hnswlib  # pyright: ignore[reportMissingImports]

        self.labels = head.labels
        self.checksums = head.compute_class_checksums(domain)
        self.degrees_of_freedom = head.degrees_of_freedom
        self._whitener = head.whitener
        prototypes = head.prototypes[domain]
        self._graph: Any = hnswlib.Index("ip", prototypes.shape[1])
        self._graph.init_index(len(prototypes), _HNSW_M, _HNSW_EF_CONSTRUCTION)
        for start in range(0, len(prototypes), _INSERT_BATCH_SIZE):
            if stop_event.is_set():
                return
            self._graph.add_items(prototypes[start : start + _INSERT_BATCH_SIZE], num_threads=1)
        self._graph.set_ef(_HNSW_EF_SEARCH)

    def find_neighbors(self, embedding: np.ndarray) -> np.ndarray:
        """Return the indices in `labels` of the prototypes nearest to `embedding`, which has no domain offset."""
        query = self._whitener.project_queries(embedding[None])
        neighbors, _ = self._graph.knn_query(query, min(_SHORTLIST_LENGTH, len(self.labels)), num_threads=1)
        return neighbors[0].astype(int)


class IndexBuilder:
    """Builds one index at a time on a background thread. It outlives a head, so an index survives small changes.

    Attributes:
        index: The most recently completed index, or None.
    """

    def __init__(self) -> None:
        self.index: PrototypeIndex | None = None
        self._stop_event = threading.Event()
        self._build_lock = threading.Lock()

    def start_build(self, head: Head, domain: str) -> None:
        """Start to index the prototypes of `head` in `domain`, unless a build is already running."""
        if self._build_lock.acquire(blocking=False):
            atexit.register(self.close)  # The interpreter must not exit while hnswlib's native code runs.
            threading.Thread(target=self._build_index, args=(head, domain), daemon=True).start()

    def wait_until_idle(self) -> None:
        """Block until no build is running."""
        with self._build_lock:
            pass

    def close(self) -> None:
        """Abort a running build, and wait for its thread."""
        self._stop_event.set()
        self.wait_until_idle()

    def _build_index(self, head: Head, domain: str) -> None:
        try:
            index = PrototypeIndex(head, domain, self._stop_event)
            self.index = None if self._stop_event.is_set() else index
        finally:
            atexit.unregister(self.close)
            self._build_lock.release()


@dataclass(frozen=True)
class _IndexMapping:
    """The relation between an index and a head that may be newer."""

    index: PrototypeIndex
    class_indices: np.ndarray  # The head's class index for each indexed prototype, or -1 for a removed class.
    unindexed_classes: np.ndarray  # The head's classes that are new or changed, and must be scored exactly.


def should_use_index(head: Head) -> bool:
    """Return whether `head` has enough classes to benefit from an index, and hnswlib is installed."""
    return len(head.labels) >= MIN_INDEXED_CLASSES and find_spec("hnswlib") is not None


class ApproximateSearch:
    """Shortlists the classes of one head and domain, and requests an index when it has none that is usable.

    Args:
        head: The current head.
        domain: The domain whose prototypes are searched.
        index_builder: The source of the index.
    """

    def __init__(self, head: Head, domain: str, index_builder: IndexBuilder) -> None:
        self._head = head
        self._domain = domain
        self._index_builder = index_builder
        self._exact_search_count = 0
        # One attribute holds both values, so that concurrent searches see a consistent pair.
        self._cached_mapping: tuple[PrototypeIndex | None, _IndexMapping | None] = (None, None)
        self._get_mapping()

    def find_shortlist(self, embedding: np.ndarray, count: int) -> np.ndarray | None:
        """Find the classes that probably include the highest-scoring ones.

        Args:
            embedding: An embedding minus the offset of its domain, [width].
            count: The number of classes that the caller needs.

        Returns:
            The sorted class indices, or None if the caller must score all classes.
        """
        mapping = self._get_mapping()
        if mapping is None:
            self._exact_search_count += 1
            if self._exact_search_count == SEARCHES_BEFORE_INDEXING:
                self._index_builder.start_build(self._head, self._domain)
            return None
        neighbors = mapping.class_indices[mapping.index.find_neighbors(embedding)]
        shortlist = np.union1d(neighbors[neighbors >= 0], mapping.unindexed_classes)
        return shortlist if len(shortlist) >= min(count, _SHORTLIST_LENGTH // 2) else None

    def _get_mapping(self) -> _IndexMapping | None:
        """Return the mapping of the latest index, or None if there is no index or it is obsolete."""
        latest_index = self._index_builder.index
        cached_index, mapping = self._cached_mapping
        if latest_index is not None and latest_index is not cached_index:
            mapping = self._map_index(latest_index)
            self._cached_mapping = (latest_index, mapping)
            self._exact_search_count = 0
        return mapping

    def _map_index(self, index: PrototypeIndex) -> _IndexMapping | None:
        """Relate `index` to the head, or return None if too much has changed since it was built."""
        head = self._head
        class_indices = np.array([head.class_indices.get(label, -1) for label in index.labels])
        checksums = head.compute_class_checksums(self._domain)[class_indices]
        is_unchanged = (class_indices >= 0) & (checksums == index.checksums)
        unindexed_classes = np.setdiff1d(np.arange(len(head.labels)), class_indices[is_unchanged], assume_unique=True)
        changed_count = max(len(unindexed_classes), (~is_unchanged).sum())
        drift = abs(head.degrees_of_freedom - index.degrees_of_freedom) / (index.degrees_of_freedom + len(head.center))
        if changed_count > _MAX_CHANGED_FRACTION * len(head.labels) or drift >= _MAX_COVARIANCE_DRIFT:
            return None
        return _IndexMapping(index, class_indices, unindexed_classes)
