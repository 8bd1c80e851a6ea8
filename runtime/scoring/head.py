"""The whitened-cosine head: a nearest-class-mean classifier under the shrunk within-class covariance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..common.concurrency import iterate_batches
from ..errors import EncoderError
from .domains import align_domains
from .leave_one_out import Contributions, DomainTerms, LeaveOneOutScores, LeaveOneOutSolver
from .statistics import ExampleTable, ScoringSpec, Statistics, group_indices, make_empty_augmentations
from .whitening import Whitener, compute_norms, compute_shrinkage, compute_whitening, normalize_rows

MAX_AUGMENTED_EXAMPLES = 256  # The augmentations of more examples cost time and do not improve accuracy.
AUGMENTATION_WEIGHT = 0.125  # The weight of one augmentation, relative to the weight of its example.

# An augmentation is dropped if it lowers the leave-one-out margins by more than this fraction of their size.
_MAX_CLASS_MARGIN_DROP = 0.3
_MAX_OVERALL_MARGIN_DROP = 0.1
_LEAVE_ONE_OUT_BATCH_SIZE = 256  # Bounds the memory, because each example is scored against every class.
_MIN_DISTINCT_WEIGHT = 1.5  # A group with a lower total weight consists of near-duplicates of one image.


@dataclass(frozen=True)
class ShrinkageRule:
    """The head's hyperparameters for one value of an embedding spec's `shrinkage`.

    Attributes:
        max_shrinkage: The upper bound of the shrinkage.
        dtype: The precision in which the whitening is computed.
        removes_unit_weight: Whether leave-one-out removes a weight of 1 even if the example weighs less.
        min_remaining_variance: A lower bound on the fraction of the variance along an example's residual that
            remains when the example is left out.
        min_cross_domain_weight: A lower bound on the weight of a group's residual from its reference group.
        lighting_score_fraction: The fraction of an outlier class's leave-one-out score that any image in the same
            lighting reaches.
    """

    max_shrinkage: float
    dtype: type[np.floating]
    removes_unit_weight: bool
    min_remaining_variance: float
    min_cross_domain_weight: float
    lighting_score_fraction: float


SHRINKAGE_RULES = {
    "sample-size": ShrinkageRule(
        max_shrinkage=1.0,
        dtype=np.float64,
        removes_unit_weight=True,
        min_remaining_variance=0.1,
        min_cross_domain_weight=1.0,
        lighting_score_fraction=0.75,
    ),
    "capped": ShrinkageRule(
        max_shrinkage=0.2,
        dtype=np.float32,
        removes_unit_weight=False,
        min_remaining_variance=0.0,
        min_cross_domain_weight=1 / 16,
        lighting_score_fraction=0.65,
    ),
}


class Head:
    """Scores a class as the cosine between a whitened embedding and the class's whitened mean, its prototype.

    Args:
        statistics: The statistics of all examples. They must contain at least one group.
        domains: The domain names, oldest first.
        spec: The embedding spec of the examples.

    Attributes:
        labels: The sorted class names.
        class_indices: The index of each label in `labels`.
        shrinkage_rule: The hyperparameters that `spec.shrinkage` names.
        offsets: For each domain, the vector that is subtracted from its embeddings, [width].
        prototype_groups: For each domain, the row of `statistics.groups` that defines each prototype, [classes].
        degrees_of_freedom: The degrees of freedom of the covariance, without augmentations.
        center: The point that is subtracted from an aligned embedding before whitening, [width].
        matrix: The lower-triangular whitening matrix, [width, width].
        whitener: The transform that `center` and `matrix` define.
        prototypes: For each domain, the whitened prototypes as unit vectors, [classes, width].
        augmentations: The names of the augmentations that the covariance includes.

    Raises:
        EncoderError: `spec.shrinkage` is not a known rule.
    """

    def __init__(self, statistics: Statistics, domains: Sequence[str], spec: ScoringSpec) -> None:
        if spec.shrinkage not in SHRINKAGE_RULES:
            raise EncoderError(
                f"This version of cil does not support the shrinkage rule {spec.shrinkage!r}. Upgrade cil.",
                code="shrinkage_rule_unknown",
                shrinkage=spec.shrinkage,
            )
        self.shrinkage_rule = SHRINKAGE_RULES[spec.shrinkage]
        self._output_widths = [output.width for output in spec.outputs]
        self._groups = statistics.groups
        self._group_rows = {group: row for row, group in enumerate(self._groups.list_groups())}

        alignment = align_domains(self._groups, domains)
        self.labels = alignment.labels
        self.class_indices = {label: index for index, label in enumerate(self.labels)}
        self.offsets = alignment.offsets
        self.prototype_groups = alignment.prototype_groups
        self._reference_groups = alignment.reference_groups

        means = self._align_embeddings(self._groups)
        domain_residuals = self._compute_domain_residuals(means, alignment.reference_groups)
        self.degrees_of_freedom = statistics.degrees_of_freedom + len(domain_residuals)
        # The "+ 1" makes one or two classes work, and keeps the scale of the scores stable as classes are added.
        class_sum = means[alignment.reference_groups].sum(0, np.float64)
        self.center = (class_sum / (len(self.labels) + 1)).astype(np.float32)
        self._centered_means = means - self.center

        # With one example per class, no validation could detect a harmful augmentation, so none is used.
        sample = statistics.sample if statistics.degrees_of_freedom else statistics.sample[:0]
        augmented = _select_augmented_examples(sample, domains)
        self._augmented_indices = {example_hash: index for index, example_hash in enumerate(augmented.hashes)}
        residuals = augmented.augmentations.astype(np.float32) - augmented.embeddings.astype(np.float32)[:, None]
        residuals *= np.sqrt(AUGMENTATION_WEIGHT * augmented.weights, dtype=np.float32)[:, None, None]

        scatter = statistics.scatters["embeddings"]
        self._fit_whitening(scatter, domain_residuals, residuals)
        is_useful = ~self._find_harmful_augmentations(augmented)
        if not is_useful.all():
            self._fit_whitening(scatter, domain_residuals, residuals[:, is_useful])
        self.augmentations = [spec.augmentations[index] for index in np.flatnonzero(is_useful).tolist()]

    def whiten_examples(self, examples: ExampleTable) -> np.ndarray:
        """Return the aligned, centered and whitened embeddings of `examples`, [rows, width], not normalized."""
        return self.whitener.whiten_rows(self._align_embeddings(examples) - self.center)

    def compute_scores(self, embeddings: np.ndarray, domain: str) -> np.ndarray:
        """Score embeddings against the class prototypes alone, without corrections or negative examples.

        Args:
            embeddings: The embeddings, [images, width].
            domain: The domain of the embeddings.

        Returns:
            The cosine scores, [images, classes].
        """
        points = self.whitener.whiten_rows(embeddings - self.offsets[domain] - self.center)
        return normalize_rows(points) @ self.prototypes[domain].T

    def count_distinct_examples(self, domain: str) -> np.ndarray:
        """Return the effective number of examples in each prototype of `domain`, discounting near-duplicates."""
        return np.minimum(self._groups.counts, self._groups.weights**2)[self.prototype_groups[domain]]

    def get_domain_class_mask(self, domain: str) -> np.ndarray:
        """Return a mask of the classes that have examples in `domain`, [classes]."""
        mask = np.zeros(len(self.labels), bool)
        mask[[self.class_indices[label] for label in self._groups.labels[self._groups.domains == domain]]] = True
        return mask

    def compute_class_checksums(self, domain: str) -> np.ndarray:
        """Return a number for each prototype of `domain` that changes when its examples change, [classes]."""
        return self._groups.embeddings[:, :8].sum(1, np.float64)[self.prototype_groups[domain]]

    def score_leave_one_out(self, examples: ExampleTable) -> LeaveOneOutScores:
        """Score each example with it and its augmentations removed from the prototype, center and covariance.

        Args:
            examples: Examples that the head was fitted to, with their weights.

        Returns:
            The scores, in the order of `examples`.
        """
        own_scores = np.full(len(examples), np.nan)
        runner_up_scores = np.full((len(examples), 2), -1.0)
        runner_up_classes = np.zeros(len(examples), int)
        for indices, is_singleton, solver in self._iterate_solvers(examples, merge_duplicates=True):
            scores = solver.compute_scores()
            own_scores[indices] = np.where(is_singleton, np.nan, scores[:, 0])
            order = np.argsort(-scores[:, 1:])[:, :2]
            if order.size:
                runner_up_scores[indices, : order.shape[1]] = np.take_along_axis(scores[:, 1:], order, 1)
                runner_up_classes[indices] = np.take_along_axis(solver.competitors, order, 1)[:, 0]
        return LeaveOneOutScores(own_scores, runner_up_scores[:, 0], runner_up_classes, runner_up_scores[:, 1])

    def _align_embeddings(self, table: ExampleTable) -> np.ndarray:
        """Return the float32 embeddings of `table` minus the offsets of their domains."""
        aligned = table.embeddings.astype(np.float32)
        for domain, indices in group_indices(table.domains).items():
            if self.offsets[domain].any():
                aligned[indices] -= self.offsets[domain]
        return aligned

    def _compute_domain_residuals(self, means: np.ndarray, reference_groups: np.ndarray) -> np.ndarray:
        """Return the weighted residual of each group outside its class's reference domain, [rows, width].

        Such a group does not move the prototype. It adds to the covariance, so the head ignores that variation.
        """
        groups = self._groups
        references = reference_groups[[self.class_indices[label] for label in groups.labels]]
        indices = np.flatnonzero(references != np.arange(len(groups)))
        # With little shrinkage, a full weight would draw the classes that a domain lacks toward those that it has.
        coverage = {domain: len(rows) / len(self.labels) for domain, rows in group_indices(groups.domains).items()}
        domain_weights = np.maximum(
            [coverage[domain] ** 4 for domain in groups.domains[indices]], self.shrinkage_rule.min_cross_domain_weight
        )
        scales = np.sqrt(domain_weights * groups.weights[indices])
        self._domain_pairs = np.array([indices, references[indices]])
        self._domain_pair_weights = scales**2
        # The offset between two domains is the mean of their residuals, so each residual has a share in it.
        self._offset_fractions = np.zeros(len(indices))
        for rows in group_indices(map(frozenset, groups.domains[self._domain_pairs].T)).values():
            self._offset_fractions[rows] = scales[rows] ** 2 / np.square(scales[rows]).sum()
        return (means[indices] - means[references[indices]]) * scales[:, None]

    def _fit_whitening(
        self, scatter: np.ndarray, domain_residuals: np.ndarray, augmentation_residuals: np.ndarray
    ) -> None:
        """Compute the whitening and the prototypes from `scatter` plus the outer products of the residuals."""
        rule = self.shrinkage_rule
        flat_residuals = augmentation_residuals.reshape(-1, len(scatter))
        residuals = np.concatenate([domain_residuals, flat_residuals], dtype=rule.dtype)
        scatter = np.add(residuals.T @ residuals, scatter, dtype=rule.dtype)
        self._channel_scales = _compute_channel_scales(scatter.diagonal(), self._output_widths)
        scatter *= self._channel_scales
        scatter *= self._channel_scales[:, None]
        self.matrix, self._scatter_factor = compute_whitening(scatter, self.degrees_of_freedom, rule.max_shrinkage)
        self.matrix *= self._channel_scales
        self.whitener = Whitener(self.matrix, self.center)
        self._augmentation_residuals = augmentation_residuals
        self._whitened_augmentation_residuals: np.ndarray | None = None

        self.prototypes: dict[str, np.ndarray] = {}
        self._prototype_norms: dict[str, np.ndarray] = {}
        first_domains: dict[bytes, str] = {}  # Domains that use the same groups share one array, to save memory.
        for domain, indices in self.prototype_groups.items():
            first_domain = first_domains.setdefault(indices.tobytes(), domain)
            if first_domain == domain:
                prototypes = self.whitener.whiten_rows(self._centered_means[indices])
                norms = compute_norms(prototypes)
                prototypes /= norms[:, None]
            else:
                prototypes = self.prototypes[first_domain]
                norms = self._prototype_norms[first_domain]
            self.prototypes[domain] = prototypes
            self._prototype_norms[domain] = norms

    def _whiten_augmentation_residuals(self) -> np.ndarray:
        """Return the whitened augmentation residuals, [examples, augmentations, width]. The result is cached."""
        if self._whitened_augmentation_residuals is None:
            shape = self._augmentation_residuals.shape
            whitened = self.whitener.whiten_rows(self._augmentation_residuals.reshape(-1, shape[2]))
            self._whitened_augmentation_residuals = whitened.reshape(shape)
        return self._whitened_augmentation_residuals

    def _find_harmful_augmentations(self, augmented: ExampleTable) -> np.ndarray:
        """Return a mask of the augmentations that change a feature that distinguishes some class."""
        is_harmful = np.zeros(augmented.augmentations.shape[1], bool)
        if len(self.labels) < 2:
            return is_harmful
        rows_by_group = group_indices(augmented.list_groups()).values()
        examples = augmented[[row for rows in rows_by_group if len(rows) > 1 for row in rows]]
        for indices, _, solver in self._iterate_solvers(examples, merge_duplicates=False):
            _, classes, class_sizes = np.unique(examples.labels[indices], return_inverse=True, return_counts=True)
            # Among many classes, the margins of some pair of examples would drop by chance. So the classes that have
            # only two examples here are pooled.
            pools = np.where(class_sizes[classes] > 2, classes + 1, 0)
            margins = _compute_margins(solver.compute_scores())
            for augmentation_index in range(len(is_harmful)):
                residuals = self._whiten_augmentation_residuals()[:, augmentation_index] * self._scatter_factor**0.5
                ablated_margins = _compute_margins(solver.compute_ablated_scores(augmentation_index, residuals))
                class_drop = _compute_max_drop(ablated_margins, margins, pools)
                overall_drop = _compute_max_drop(ablated_margins, margins, np.zeros_like(pools))
                if class_drop > _MAX_CLASS_MARGIN_DROP or overall_drop > _MAX_OVERALL_MARGIN_DROP:
                    is_harmful[augmentation_index] = True
        return is_harmful

    def _iterate_solvers(
        self, examples: ExampleTable, merge_duplicates: bool
    ) -> Iterator[tuple[list[int], np.ndarray, LeaveOneOutSolver]]:
        """Split examples into batches of one domain, and build a leave-one-out solver for each batch.

        Args:
            examples: Examples that the head was fitted to, with their weights.
            merge_duplicates: Whether a class of near-duplicates counts as a single example.

        Yields:
            The row indices of a batch, a mask of the rows that are the only example of their class, and the solver.
        """
        for domain, domain_indices in group_indices(examples.domains).items():
            for indices in iterate_batches(domain_indices, _LEAVE_ONE_OUT_BATCH_SIZE):
                contributions, is_singleton = self._compute_contributions(examples[indices], domain, merge_duplicates)
                solver = LeaveOneOutSolver(contributions, self.prototypes[domain], self._prototype_norms[domain])
                yield indices, is_singleton, solver

    def _compute_contributions(
        self, examples: ExampleTable, domain: str, merge_duplicates: bool
    ) -> tuple[Contributions, np.ndarray]:
        """Return the contributions of `examples` to the head, and a mask of those that are alone in their class."""
        rule = self.shrinkage_rule
        classes = np.array([self.class_indices[label] for label in examples.labels])
        prototype_groups = self.prototype_groups[domain][classes]
        groups = prototype_groups
        is_in_prototype = self._groups.domains[groups] == domain
        is_in_group = is_in_prototype
        # The selection of augmentations must not change, because the scores of stored runs depend on it.
        has_domain_terms = merge_duplicates and not rule.removes_unit_weight and len(self._domain_pair_weights) > 0
        if has_domain_terms:
            own_groups = np.array([self._group_rows[label, domain] for label in examples.labels])
            is_in_group = is_in_prototype | (self._reference_groups[classes] == prototype_groups)
            groups = np.where(is_in_group, own_groups, prototype_groups)
        group_weights = self._groups.weights[groups]
        if merge_duplicates:
            is_alone = is_in_group & (group_weights < _MIN_DISTINCT_WEIGHT)
        else:
            is_alone = is_in_group & (self._groups.counts[groups] < 2)
        is_singleton = is_alone & is_in_prototype

        example_weights = np.ones(len(examples)) if rule.removes_unit_weight else examples.weights
        shifts = example_weights / np.maximum(group_weights - example_weights, 1e-9)
        shifts = np.where(is_in_group & ~is_alone, shifts, 0)
        weights = np.where(is_alone, 0, self._scatter_factor * example_weights * (1 + shifts))[:, None]
        residuals = self._align_embeddings(examples) - self.center - self._centered_means[groups]
        added_variances = weights[:, 0] * compute_norms(residuals * self._channel_scales) ** 2
        residuals = self.whitener.whiten_rows(residuals)[:, None]

        augmented_indices = np.array([self._augmented_indices.get(key, -1) for key in examples.hashes])
        is_augmented = augmented_indices >= 0
        if is_augmented.any():
            raw_residuals = self._augmentation_residuals[augmented_indices]
            augmentation_weights = np.outer(is_augmented, np.full(raw_residuals.shape[1], self._scatter_factor))
            added_variances += (augmentation_weights * compute_norms(raw_residuals * self._channel_scales) ** 2).sum(1)
            residuals = np.hstack([residuals, self._whiten_augmentation_residuals()[augmented_indices]])
            weights = np.hstack([weights, augmentation_weights])

        domain_terms = None
        if has_domain_terms:
            domain_residuals, scales, lengths = self._combine_domain_residuals(groups)
            domain_weights = np.where(is_in_group & ~is_singleton, self._scatter_factor, 0)
            domain_terms = DomainTerms(
                shifts=shifts * scales,
                remaining_weights=np.where(is_alone, 0, domain_weights),
                offsets=np.where(groups == prototype_groups, 0, -lengths),
            )
            added_variances += domain_weights * compute_norms(domain_residuals * self._channel_scales) ** 2
            residuals = np.hstack([residuals, self.whitener.whiten_rows(domain_residuals)[:, None]])
            weights = np.column_stack([weights, domain_weights])

        # The shrinkage always remains in the covariance. That bounds the error for a row whose weight is unknown.
        shrinkage = compute_shrinkage(len(self.center), self.degrees_of_freedom, rule.max_shrinkage)
        min_remaining_variances = np.maximum(shrinkage / (shrinkage + added_variances), rule.min_remaining_variance)
        shifts = np.where(is_in_prototype, shifts, 0)
        return Contributions(classes, residuals, weights, shifts, min_remaining_variances, domain_terms), is_singleton

    def _combine_domain_residuals(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Reduce the domain residuals that depend on the mean of each of `groups` to one with the same dependence.

        Returns:
            The residuals, [groups, width]; the factor by which each moves against its group's mean, [groups]; and
            the multiple of each that leads from that mean to the mean of the class's other groups, [groups].
        """
        residuals = np.zeros((len(groups), len(self.center)), np.float32)
        scales = np.zeros(len(groups))
        lengths = np.zeros(len(groups))
        for group, rows in group_indices(groups.tolist()).items():
            sides, pairs = np.nonzero(self._domain_pairs == group)
            weights = self._domain_pair_weights[pairs]
            scale = np.sqrt(weights @ (1 - self._offset_fractions[pairs]))
            if scale > 1e-6:
                differences = self._centered_means[self._domain_pairs[1 - sides, pairs]] - self._centered_means[group]
                residuals[rows] = weights @ differences / scale
                scales[rows] = scale
                lengths[rows] = scale / weights.sum()
        return residuals, scales, lengths


def _select_augmented_examples(sample: ExampleTable, domains: Sequence[str]) -> ExampleTable:
    """Return the first rows of each domain that have augmentations. The order of `sample` balances the classes."""
    candidates = np.flatnonzero(sample.augmentations[:, :1].any((1, 2)))
    candidates_by_domain = [
        candidates[indices]
        for domain, indices in group_indices(sample.domains[candidates]).items()
        if domain in domains
    ]
    selected_rows = []
    for rows in candidates_by_domain:
        selected_rows.extend(rows[: math.ceil(MAX_AUGMENTED_EXAMPLES / len(candidates_by_domain))])
    examples = sample[selected_rows]
    if not len(examples):
        return replace(examples, augmentations=make_empty_augmentations(examples.embeddings))
    return examples


def _compute_channel_scales(variances: np.ndarray, output_widths: Sequence[int]) -> np.ndarray:
    """Return a scale for each channel that gives all encoder outputs the same total within-class variance."""
    variances_by_output = np.split(variances, np.cumsum(output_widths)[:-1])
    totals = np.array([output_variances.sum(dtype=float) for output_variances in variances_by_output])
    ratios = totals.mean() / totals if totals.min() > 1e-12 else np.ones(len(output_widths))
    return np.repeat(np.sqrt(ratios), output_widths).astype(np.float32)


def _compute_margins(scores: np.ndarray) -> np.ndarray:
    """Return the first column of `scores` minus the maximum of the other columns."""
    return scores[:, 0] - scores[:, 1:].max(1)


def _compute_max_drop(before: np.ndarray, after: np.ndarray, pools: np.ndarray) -> float:
    """Return the largest drop in the mean of any pool, as a fraction of that pool's root mean square in `before`."""
    scales = np.sqrt(np.bincount(pools, before**2) * np.bincount(pools))
    return float((np.bincount(pools, before - after) / (scales + 1e-6)).max())
