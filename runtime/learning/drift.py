"""Measuring how many of the recently classified images lie far from every known domain."""

from collections import deque

import numpy as np

from ..scoring.statistics import ExampleTable, group_indices

RECENT_IMAGE_COUNT = 200

_MIN_EXAMPLES = 20  # With fewer, the spread of a domain cannot be estimated.
_MAX_EXAMPLES_PER_DOMAIN = 256
_DISTANCE_QUANTILE = 0.95
_DISTANCE_TOLERANCE = 1.2  # Later images vary more than those of one capture session.


class DomainExtent:
    """The region of lookup keys that the examples of one domain cover.

    Half of the examples define a Mahalanobis distance with a shrunk covariance. The other half set its limit, because
    the distances of the first half are too small.

    Args:
        keys: The lookup keys of two or more examples, [examples, key_width].
    """

    def __init__(self, keys: np.ndarray) -> None:
        keys = keys.astype(np.float32)
        self._mean = keys[::2].mean(0)
        _, singular_values, self._axes = np.linalg.svd(keys[::2] - self._mean, full_matrices=False)
        variances = singular_values**2
        self._discounts = variances / (variances + variances.mean() + np.finfo(np.float32).tiny)
        self._limit = _DISTANCE_TOLERANCE * np.quantile(self._compute_distances(keys[1::2]), _DISTANCE_QUANTILE)

    def contains_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the `keys`, [images, key_width], that lie within the limit."""
        return self._compute_distances(keys) <= self._limit

    def _compute_distances(self, keys: np.ndarray) -> np.ndarray:
        residuals = keys - self._mean
        squared_distances = (residuals**2).sum(1) - (residuals @ self._axes.T) ** 2 @ self._discounts
        return np.sqrt(squared_distances.clip(0))


class DriftMonitor:
    """Compares recently classified images with the examples. Threads may share an instance.

    Attributes:
        recent_keys: The lookup keys of the last `RECENT_IMAGE_COUNT` classified images. The model appends to it.
    """

    def __init__(self) -> None:
        self.recent_keys: deque[np.ndarray] = deque(maxlen=RECENT_IMAGE_COUNT)
        self._cached_extents: tuple[ExampleTable | None, list[DomainExtent]] = (None, [])

    def compute_out_of_domain_fraction(self, sample: ExampleTable) -> float | None:
        """Compare the recent images with the current examples.

        Args:
            sample: A sample of the examples of all domains.

        Returns:
            The fraction of the recent images that lie outside every domain, or None if no image has been classified
            or there are too few examples.
        """
        keys = np.array(self.recent_keys.copy())  # Unlike an iteration, the copy is atomic.
        if not len(keys) or len(sample) < _MIN_EXAMPLES:
            return None
        cached_sample, extents = self._cached_extents
        if cached_sample is not sample:
            extents = [
                DomainExtent(sample.keys[indices[:_MAX_EXAMPLES_PER_DOMAIN]])
                for indices in group_indices(sample.domains).values()
                if len(indices) >= 2
            ]
            self._cached_extents = (sample, extents)
        is_inside = np.zeros(len(keys), bool)
        for extent in extents:
            is_inside |= extent.contains_keys(keys)
        return float((~is_inside).mean())
