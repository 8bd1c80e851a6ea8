"""Domain alignment, domain lookup, and the detection of groups that lie outside their domain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .statistics import ExampleTable, Statistics, group_indices
from .whitening import compute_norms, compute_whitening, multiply_batch

MAX_CENTROIDS_PER_DOMAIN = 5
# Outlier ratios above which a group causes a warning, and above which its scores are discounted.
WARNING_OUTLIER_RATIO = 2.0
DISCOUNT_OUTLIER_RATIO = 3.0

_KEYS_PER_CENTROID = 20
_FULL_COVERAGE_COUNT = 5  # The number of examples at which a group counts fully toward its domain's coverage.
_MAX_OFFSET_WEIGHT = 20  # The largest weight of one class in a domain's offset.
_MIN_GROUPS_FOR_OUTLIERS = 6
_MAX_MEDIAN_KEYS = 256


@dataclass(frozen=True)
class Alignment:
    """The mapping of all domains into one shared embedding frame.

    Attributes:
        labels: The sorted class names.
        offsets: For each domain, the vector that is subtracted from its embeddings, [width].
        prototype_groups: For each domain, the index of the group whose mean is each class's prototype, [classes].
        reference_groups: The index of each class's group in its reference domain, given all domains, [classes].
    """

    labels: list[str]
    offsets: dict[str, np.ndarray]
    prototype_groups: dict[str, np.ndarray]
    reference_groups: np.ndarray


def align_domains(groups: ExampleTable, domains: Sequence[str]) -> Alignment:
    """Estimate each domain's offset from the classes that it shares with older domains, and assign the prototypes.

    The reference domain of a class is the domain with the highest coverage, or the oldest in a tie. A domain uses a
    prototype from a newer domain only if no other exists, so adding a domain does not move its prototypes.

    Args:
        groups: The mean of each group.
        domains: The domain names, oldest first.

    Returns:
        The alignment.
    """
    labels = sorted(set(groups.labels))
    class_indices = {label: index for index, label in enumerate(labels)}
    group_classes = np.array([class_indices[label] for label in groups.labels], int)
    indices_by_domain = group_indices(groups.domains)
    reference_groups = np.full(len(labels), -1)
    reference_coverage = np.zeros(len(labels))
    oldest_groups = np.full(len(labels), -1)
    offsets: dict[str, np.ndarray] = {}
    references_by_domain = {}
    for domain in domains:
        indices = np.array(indices_by_domain.get(domain, ()), int)
        shared_indices = indices[reference_groups[group_classes[indices]] >= 0]
        offsets[domain] = np.zeros(groups.embeddings.shape[1], np.float32)
        if len(shared_indices):
            references = reference_groups[group_classes[shared_indices]]
            reference_offsets = np.array([offsets[name] for name in groups.domains[references]])
            prototypes = groups.embeddings[references] - reference_offsets
            weights = np.minimum(groups.weights[shared_indices], _MAX_OFFSET_WEIGHT)
            offsets[domain] += np.average(groups.embeddings[shared_indices] - prototypes, axis=0, weights=weights)

        coverage = np.minimum(groups.counts[indices], _FULL_COVERAGE_COUNT).sum()
        new_references = indices[reference_coverage[group_classes[indices]] < coverage]
        reference_groups[group_classes[new_references]] = new_references
        reference_coverage[group_classes[new_references]] = coverage
        oldest_groups = np.where(oldest_groups < 0, reference_groups, oldest_groups)
        references_by_domain[domain] = reference_groups.copy()

    prototype_groups = {
        domain: np.where(references < 0, oldest_groups, references)
        for domain, references in references_by_domain.items()
    }
    return Alignment(labels, offsets, prototype_groups, reference_groups)


class DomainRouter:
    """The domain lookup: a nearest-centroid classifier on whitened keys, with a few k-means centroids per domain.

    Args:
        statistics: The statistics of all examples.
        domains: The domain names, oldest first.

    Attributes:
        domains: The domains that have examples, or the first domain if none has. The remaining attributes are set
            only if there are several.
        origin: The point that is subtracted from a key, [key_width].
        weights: With `bias`, the linear function of that difference that the nearest centroid maximizes,
            [centroids, key_width].
        bias: The term that is subtracted from the product, [centroids].
        centroid_domains: The domain of each centroid.
    """

    def __init__(self, statistics: Statistics, domains: Sequence[str]) -> None:
        groups = statistics.groups
        sample = statistics.sample
        indices_by_domain = group_indices(groups.domains)
        self.domains = [domain for domain in domains if domain in indices_by_domain] or list(domains[:1])
        if len(self.domains) < 2:
            return

        # The within-domain scatter is the within-group scatter plus the scatter of the group means.
        scatter = statistics.scatters["keys"].copy()
        domain_means = {}
        for domain, indices in indices_by_domain.items():
            domain_means[domain] = np.average(groups.keys[indices], axis=0, weights=groups.weights[indices])
            residuals = (groups.keys[indices] - domain_means[domain]) * np.sqrt(groups.weights[indices])[:, None]
            scatter += residuals.T @ residuals
        matrix, _ = compute_whitening(scatter, statistics.degrees_of_freedom + len(groups) - len(indices_by_domain))

        self.origin = domain_means[self.domains[0]].astype(np.float32)
        self.centroid_domains: list[str] = []
        domain_centroids = []
        for domain in self.domains:
            keys = sample.keys[sample.domains == domain]
            if not len(keys):
                keys = groups.keys[indices_by_domain[domain]]
            cluster_count = int(np.clip(len(keys) // _KEYS_PER_CENTROID, 1, MAX_CENTROIDS_PER_DOMAIN))
            centroids = fit_k_means((keys - self.origin) @ matrix.T, cluster_count)
            domain_centroids.append(centroids)
            self.centroid_domains.extend(domain for _ in centroids)

        # The nearest centroid maximizes key . centroid - |centroid|^2 / 2. The whitening is folded into that product.
        centroids = np.concatenate(domain_centroids)
        self.weights = centroids @ matrix
        self.bias = compute_norms(centroids) ** 2 / 2

    def find_domains(self, keys: np.ndarray) -> list[str]:
        """Return the domain whose centroid is nearest to each of `keys`, [images, key_width]."""
        if len(self.domains) == 1:
            return self.domains * len(keys)
        scores = multiply_batch(keys - self.origin, self.weights) - self.bias
        return [self.centroid_domains[index] for index in scores.argmax(1).tolist()]

    def find_domain(self, key: np.ndarray) -> str:
        """Return the result of `find_domains` for one `key`, [key_width]."""
        return self.find_domains(key[None])[0]


def fit_k_means(points: np.ndarray, cluster_count: int, max_iterations: int = 20) -> np.ndarray:
    """Run Lloyd's algorithm from a fixed partition, so that the same points always give the same centroids.

    Args:
        points: The points, [point_count, width].
        cluster_count: The maximum number of clusters. Empty clusters are dropped.
        max_iterations: The maximum number of iterations.

    Returns:
        The centroids, [at most cluster_count, width].
    """
    assignments = np.arange(len(points)) % cluster_count
    centroids = points[:cluster_count]
    for _ in range(max_iterations):
        membership = (assignments == np.unique(assignments)[:, None]).astype(points.dtype)
        centroids = membership @ points / membership.sum(1, keepdims=True)
        previous_assignments = assignments
        assignments = (points @ centroids.T - compute_norms(centroids) ** 2 / 2).argmax(1)
        if (assignments == previous_assignments).all():
            break
    return centroids


def compute_outlier_ratios(statistics: Statistics) -> np.ndarray:
    """Measure how far each group's lookup key lies from the typical key of its domain.

    The prototype of a class that was captured in unique lighting mostly encodes that lighting, so it would win for
    every image taken there. Its ratio falls once other classes have examples in that lighting, because the scatter
    then includes it.

    Args:
        statistics: The statistics of all examples.

    Returns:
        For each group, its whitened distance from the domain's median key, divided by the median of those distances,
        [group_count]. The ratio is 1 in a domain that has too few groups.
    """
    groups = statistics.groups
    ratios = np.ones(len(groups))
    large_domains = [
        indices for indices in group_indices(groups.domains).values() if len(indices) >= _MIN_GROUPS_FOR_OUTLIERS
    ]
    if not large_domains:
        return ratios
    matrix, _ = compute_whitening(statistics.scatters["keys"], statistics.degrees_of_freedom)
    for indices in large_domains:
        stride = len(indices) // _MAX_MEDIAN_KEYS + 1
        median_key = np.median(groups.keys[indices[::stride]], axis=0)
        distances = compute_norms((groups.keys[indices] - median_key) @ matrix.T)
        ratios[indices] = distances / np.median(distances)
    return ratios
