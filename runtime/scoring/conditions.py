"""Imaging conditions within a domain, such as day and dusk, that only some of its classes have examples in.

The prototypes of the classes that were added in one condition all encode that condition, so they would win for every
image taken in it. Each image is therefore scored again without the directions between the conditions. Those aligned
scores replace the head's only if a class that is absent from the image's condition contests the result. Unrelated
classes in different scenes thus keep their scores.
"""

from dataclasses import dataclass

import numpy as np

from .corrections import NEGATIVE_CLASS, ExtraPrototypes
from .head import Head
from .rejection import UNLIMITED_DISTANCE, compute_distances
from .statistics import ExampleTable, group_indices
from .whitening import compute_norms, multiply_batch, normalize_rows

_AXIS_COUNT = 4  # The number of principal axes of the keys along which a split is tried.
_POWER_ITERATIONS = 16
_MIN_SEPARATION = 6.0  # In pooled standard deviations. The two halves of a uniform distribution are 3.5 apart.
_MAX_SPLIT_DEPTH = 3
_MIN_CONDITION_EXAMPLES = 3
_MIN_CONDITION_CLASSES = 4  # The mean of fewer classes describes those classes more than their condition.
_ABSENT_SCORE_FACTOR = 1.4  # About the ratio of a class's scores inside and outside its conditions.
_MIN_ABSENT_SCORE = 0.15  # The aligned scores of unrelated classes are lower.
_ABSENT_ACCEPTED_FRACTION = 0.1
_MAX_SCORED_EXAMPLES = 256
_MAX_WEIGHTED_COSINE = 0.75  # The most that an absent class's factor, times its cosine with a present class, may be.


@dataclass(frozen=True)
class Conditions:
    """Two or more conditions of one domain.

    Attributes:
        labels: The classes that have sampled examples in each condition. The condition with the most comes first.
        examples: The sampled examples of each condition.
        directions: The differences between the embeddings of the conditions, [conditions - 1, width].
        weights: With `bias`, the linear function of a lookup key that the nearest condition maximizes,
            [conditions, key_width].
        bias: The term that is subtracted from the product, [conditions].
    """

    labels: list[set[str]]
    examples: list[ExampleTable]
    directions: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of the condition of each of `keys`, [images, key_width]."""
        return (multiply_batch(keys, self.weights) - self.bias).argmax(1)


class ConditionAligner:
    """Computes the aligned scores in one domain.

    Args:
        conditions: The conditions of the domain.
        head: The fitted head.
        domain: The name of the domain.
        extra_prototypes: The head's extra prototypes.

    Attributes:
        conditions: The conditions of the domain.
        basis: An orthonormal basis of the whitened directions between the conditions, [directions, width].
        vectors: The prototypes, then those of corrections, as unit vectors without those directions, [rows, width].
        classes: The class index of each of `vectors`, [rows].
        factors: The allowance for a class's lower scores in a condition that it is absent from, [conditions, classes].
            It is 0 unless the class occurs only in other conditions.
        limits: The distance limit of each condition, [conditions]. It applies only if the condition has four classes
            or more, at least as many are absent from it, and the two sets are related.
    """

    def __init__(self, conditions: Conditions, head: Head, domain: str, extra_prototypes: ExtraPrototypes) -> None:
        self.conditions = conditions
        self.basis = np.linalg.qr(head.whitener.whiten_rows(conditions.directions).T)[0].T
        is_correction = extra_prototypes.classes != NEGATIVE_CLASS
        self.vectors = self.align_rows(
            np.concatenate([head.prototypes[domain], extra_prototypes.vectors[is_correction]])
        )
        self.classes = np.r_[: len(head.labels), extra_prototypes.classes[is_correction]]

        # Two classes may differ mainly in their condition, as one product in two colors does. The factor is then
        # lower, so that each class keeps its own images.
        prototypes = self.vectors[: len(head.labels)]
        is_present = np.array([[label in labels for label in head.labels] for labels in conditions.labels])
        self.factors = np.zeros(is_present.shape, np.float32)
        self.limits = np.full(len(is_present), UNLIMITED_DISTANCE)
        for index, mask in enumerate(is_present):
            is_absent = is_present.any(0) & ~mask
            cosines = prototypes[is_absent] @ prototypes[mask].T
            max_factors = _MAX_WEIGHTED_COSINE / cosines.max(1, initial=1e-6)
            self.factors[index, is_absent] = np.minimum(max_factors, _ABSENT_SCORE_FACTOR)
            if is_absent.sum() >= mask.sum() >= _MIN_CONDITION_CLASSES and _are_related(
                prototypes[mask], prototypes[is_absent]
            ):
                self.limits[index] = _fit_condition_limit(head, conditions.examples[index])

    def align_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return whitened `rows`, [rows, width], as unit vectors without the directions between the conditions."""
        return normalize_rows(rows - rows @ self.basis.T @ self.basis)

    def score_queries(self, queries: np.ndarray) -> np.ndarray:
        """Return the aligned scores, [images, classes], for the result of `Whitener.project_queries`."""
        class_count = self.factors.shape[1]
        cosines = multiply_batch(self.align_rows(queries), self.vectors)
        scores = cosines[:, :class_count]
        np.maximum.at(scores.T, self.classes[class_count:], cosines[:, class_count:].T)
        return scores


def _are_related(present: np.ndarray, absent: np.ndarray) -> bool:
    """Return whether most `present` prototypes resemble an `absent` one, apart from what each set has in common."""
    cosines = normalize_rows(present - present.mean(0)) @ normalize_rows(absent - absent.mean(0)).T
    return bool(np.median(cosines.max(1)) > _MIN_ABSENT_SCORE)


def _fit_condition_limit(head: Head, examples: ExampleTable) -> float:
    """Return a distance limit that rejects most images of absent classes in the condition of `examples`.

    An encoder may not recognize an absent class in the condition at all. Its images then score as the examples do
    without their own class. The limit is never below the median distance of the examples with their class.
    """
    scores = head.score_leave_one_out(examples[:_MAX_SCORED_EXAMPLES])
    limit = np.quantile(compute_distances(scores.runner_up, scores.second_runner_up), _ABSENT_ACCEPTED_FRACTION)
    best_scores, runner_up_scores, _ = scores.rank_scores()
    if len(best_scores):
        limit = max(limit, np.median(compute_distances(best_scores, runner_up_scores)))
    return float(limit)


def find_contested_images(scores: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the images that a class absent from their condition may show. The ONNX export traces this function.

    Args:
        scores: The aligned scores, [images, classes].
        factors: The row of `ConditionAligner.factors` for the condition of each image, [images, classes].

    Returns:
        A mask of those images, and the `absent_score` of `ClassScores` for each image. Both are [images].
    """
    is_absent = factors > 0
    absent_scores = np.where(is_absent & (scores > _MIN_ABSENT_SCORE), scores * factors, -1.0).max(1)
    present_scores = np.where(is_absent, -1.0, scores).max(1)
    is_contested = absent_scores > present_scores
    return is_contested, np.where(is_contested & (present_scores >= scores.max(1)), absent_scores, -1.0)


@dataclass(frozen=True)
class _Split:
    """A division of examples in two: the mask of one side, the axis of the keys, and the embeddings' direction."""

    mask: np.ndarray
    axis: np.ndarray
    direction: np.ndarray


def find_conditions(examples: ExampleTable) -> Conditions | None:
    """Split the examples of one domain recursively, wherever their lookup keys form two separate clusters.

    Args:
        examples: The sample of the domain.

    Returns:
        The conditions, or None if there is only one.
    """
    clusters = []
    splits = []
    pending = [(examples, 0)]
    while pending:
        cluster, depth = pending.pop()
        split = _find_split(cluster) if depth < _MAX_SPLIT_DEPTH else None
        if split is None:
            clusters.append(cluster)
        else:
            splits.append(split)
            pending += [(cluster[split.mask], depth + 1), (cluster[~split.mask], depth + 1)]
    if not splits:
        return None

    clusters.sort(key=lambda cluster: (-len(set(cluster.labels)), -len(cluster), min(cluster.hashes)))
    basis, _ = np.linalg.qr(np.array([split.axis for split in splits]).T)
    centroids = np.array([cluster.keys.mean(0, np.float32) for cluster in clusters]) @ basis
    return Conditions(
        labels=[set(cluster.labels) for cluster in clusters],
        examples=clusters,
        directions=np.array([split.direction for split in splits]),
        weights=centroids @ basis.T,
        bias=compute_norms(centroids) ** 2 / 2,
    )


def _find_split(examples: ExampleTable) -> _Split | None:
    """Return the first split of `examples` along a principal axis that is wide, and is not one between few classes."""
    if len(examples) < 2 * _MIN_CONDITION_EXAMPLES:
        return None
    keys = examples.keys.astype(np.float32)
    keys -= keys.mean(0)
    for axis in _compute_principal_axes(keys):
        mask = _split_positions(keys @ axis)
        if mask is not None and (direction := _estimate_direction(examples[mask], examples[~mask])) is not None:
            return _Split(mask, axis, direction)
    return None


def _compute_principal_axes(points: np.ndarray) -> np.ndarray:
    """Return the leading principal axes of centered `points` by subspace iteration, [axes, width]."""
    axes = np.random.default_rng(0).normal(size=(points.shape[1], _AXIS_COUNT)).astype(np.float32)
    for _ in range(_POWER_ITERATIONS):
        axes, _ = np.linalg.qr(points.T @ (points @ axes))
    return axes.T


def _split_positions(positions: np.ndarray) -> np.ndarray | None:
    """Return a mask of the lower cluster of centered `positions` by Otsu's method, or None if the two are not apart."""
    count = len(positions)
    ordered = np.sort(positions.astype(float))
    lower_counts = np.arange(1, count)
    distances = -np.cumsum(ordered)[:-1] * count / (lower_counts * (count - lower_counts))
    between_variances = distances**2 * lower_counts * (count - lower_counts) / count**2
    index = int(between_variances.argmax())
    within_variance = ordered.var() - between_variances[index]
    is_separated = distances[index] ** 2 > _MIN_SEPARATION**2 * within_variance
    mask = positions <= ordered[index]
    return mask if is_separated and min(mask.sum(), (~mask).sum()) >= _MIN_CONDITION_EXAMPLES else None


def _estimate_direction(first: ExampleTable, second: ExampleTable) -> np.ndarray | None:
    """Return the difference that the condition causes between two sets of embeddings, or None if it is unknown."""
    sides = [
        {label: table.embeddings[rows].mean(0, np.float32) for label, rows in group_indices(table.labels).items()}
        for table in (first, second)
    ]
    class_count = min(map(len, sides))
    shared_labels = sorted(sides[0].keys() & sides[1].keys())
    if 2 * len(shared_labels) > class_count and max(map(len, sides)) > len(shared_labels):
        return np.mean([sides[0][label] - sides[1][label] for label in shared_labels], axis=0)
    if class_count >= _MIN_CONDITION_CLASSES and sides[0].keys() != sides[1].keys():
        return np.mean(list(sides[0].values()), axis=0) - np.mean(list(sides[1].values()), axis=0)
    return None
