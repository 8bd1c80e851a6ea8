"""The domain lookup, the head and the rejection rule as a graph.

Every array comes from the runtime's model, and the rejection rule is traced from the runtime's own code. The
runtime ranks a shortlist of classes, whereas a graph scores all of them, so `HeadGraph` restates the steps of
`Scorer.score_embeddings` for dense tensors. `verification` checks that the two agree.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from ...runtime.learning.model import Model
from ...runtime.scoring.conditions import find_contested_images
from ...runtime.scoring.corrections import NEGATIVE_CLASS
from ...runtime.scoring.rejection import UNLIMITED_DISTANCE, RuleInputs
from ...runtime.scoring.scorer import MAX_EXAMPLE_DISTANCE, MIN_DUPLICATE_SCORE
from ...runtime.scoring.whitening import normalize_rows
from .tracing import GraphBuilder, Traced

UNKNOWN_INDEX = -1

_LOWEST_SCORE = -1.0


class HeadGraph:
    """Adds the nodes that follow the encoder.

    Args:
        builder: The graph under construction.
        model: A model that has classes, and no baseline ranker.
        keys: The lookup keys, [batch, key_width].

    Attributes:
        domains: The domains that the lookup chooses from.
        domain_indices: The index in `domains` of each image's domain, [batch], or None if there is only one.
    """

    def __init__(self, builder: GraphBuilder, model: Model, keys: Traced) -> None:
        assert model.scorer.head is not None
        self._builder = builder
        self._model = model
        self._keys = keys
        self._scorer = model.scorer
        self._head = model.scorer.head
        router = model.scorer.router
        self.domains = router.domains
        self.domain_indices: Traced = None
        if len(self.domains) > 1:
            centroid_scores = (keys - router.origin) @ router.weights.T - router.bias
            centroid_domains = builder.add_constant([self.domains.index(name) for name in router.centroid_domains])
            self.domain_indices = centroid_domains.take(centroid_scores.argmax(1), 0)

    def classify_embeddings(self, embeddings: Traced) -> tuple[Traced, Traced, Traced]:
        """Score unit `embeddings`, [batch, width], and apply the rule of each image's domain.

        Returns:
            The scores, [batch, classes]; the class indices, int32 [batch]; and the confidences, [batch].
        """
        head = self._head
        centers = self._look_up(lambda domain: head.offsets[domain] + head.center)
        queries: Traced = normalize_rows((embeddings - centers) @ head.matrix.T)
        scores = self._apply_corrections(self._discount_lighting(self._score_prototypes(queries)), queries)
        negative_scores = self._score_negatives(queries, scores.max(1))
        is_example = self._match_examples(embeddings, scores.argmax(1))
        scores, absent_scores, condition_limits = self._align_conditions(scores, queries, is_example)

        best_classes = scores.argmax(1)
        best_scores = scores.max(1)
        is_best = best_classes[:, None] == np.arange(len(head.labels))
        limits = self._look_up(lambda domain: self._scorer.rules[domain].get_limits(head.labels))
        inputs = RuleInputs(
            best_scores=best_scores,
            runner_up_scores=np.maximum(np.where(is_best, _LOWEST_SCORE, scores).max(1), negative_scores),
            negative_scores=negative_scores,
            absent_scores=absent_scores,
            condition_limits=condition_limits,
            is_example=is_example,
            limits=np.where(is_best, limits, 0).sum(1),
        )

        status = self._model.calibration_status
        candidates = best_classes.astype(np.int32)
        class_indices = []
        confidences = []
        for domain in self.domains:
            domain_confidences, conditions = self._scorer.rules[domain].evaluate_conditions(inputs)
            is_rejected = conditions[0][1]
            for _, mask in conditions[1:]:
                is_rejected = is_rejected | mask
            if status and domain in status.unusable_domains:
                is_rejected = candidates >= 0
            class_indices.append(np.where(is_rejected, UNKNOWN_INDEX, candidates))
            confidences.append(domain_confidences)
        return scores, self._select_by_domain(class_indices), self._select_by_domain(confidences)

    def _look_up(self, get_row: Callable[[str], ArrayLike]) -> Traced:
        """Return `get_row` of each image's domain. With a single domain, the result has no batch axis."""
        if self.domain_indices is None:
            return self._builder.add_constant(get_row(self.domains[0]), np.float32)
        table = self._builder.add_constant(np.array(list(map(get_row, self.domains))), np.float32)
        return table.take(self.domain_indices, 0)

    def _look_up_rows(self, table: np.ndarray, indices: Traced) -> Traced:
        """Return the row of the constant `table` for each of `indices`, [batch]."""
        return self._builder.add_constant(table).take(indices, 0)

    def _select_by_domain(self, values: Sequence[Traced], is_matrix: bool = False) -> Traced:
        """Return each image's row from the item of `values` that belongs to its domain."""
        selected = values[0]
        for index, value in enumerate(values):
            if value is not values[0]:
                is_domain = self.domain_indices == index
                selected = np.where(is_domain[:, None] if is_matrix else is_domain, value, selected)
        return selected

    def _score_prototypes(self, queries: Traced) -> Traced:
        """Return the cosine of each query with each class's prototype in its domain, [batch, classes]."""
        prototypes = {id(rows): rows for rows in self._head.prototypes.values()}  # Most domains share one array.
        multiply = cache(lambda array_id: queries @ prototypes[array_id].T)
        return self._select_by_domain([multiply(id(self._head.prototypes[name])) for name in self.domains], True)

    def _discount_lighting(self, scores: Traced) -> Traced:
        """Remove the lighting score from the outlier classes, if a regular class is plausible and would then win."""
        by_domain = self._scorer.lighting_scores
        if not any(by_domain[domain] for domain in self.domains):
            return scores
        class_indices = range(len(self._head.labels))
        is_outlier = self._look_up(lambda domain: [index in by_domain[domain] for index in class_indices]) > 0
        lighting_scores = self._look_up(lambda domain: [by_domain[domain].get(index, 0) for index in class_indices])
        discounted_scores = np.maximum((scores - lighting_scores) / (1 - lighting_scores), _LOWEST_SCORE)
        best_regular_scores = np.where(is_outlier, _LOWEST_SCORE, scores).max(1)
        best_outlier_scores = np.where(is_outlier, discounted_scores, _LOWEST_SCORE).max(1)
        min_scores = self._look_up(lambda domain: self._scorer.rules[domain].threshold / 3)
        should_discount = best_regular_scores > np.maximum(best_outlier_scores, min_scores)
        return np.where(should_discount[:, None], discounted_scores, scores)

    def _apply_corrections(self, scores: Traced, queries: Traced) -> Traced:
        """Raise each class's score to the best score of its extra prototypes."""
        extras = self._scorer.extra_prototypes
        is_correction = extras.classes != NEGATIVE_CLASS
        if not is_correction.any():
            return scores
        all_scores: Traced = np.concatenate([scores, queries @ extras.vectors[is_correction].T], axis=1)
        return compute_class_maxima(all_scores, np.r_[: len(self._head.labels), extras.classes[is_correction]])

    def _align_conditions(self, scores: Traced, queries: Traced, is_example: Traced) -> tuple[Traced, Traced, Traced]:
        """Return `scores` aligned for each contested image, the absent scores, and the conditions' limits."""
        limits = self._builder.add_constant([UNLIMITED_DISTANCE])
        absent_scores = self._builder.add_constant([_LOWEST_SCORE])
        for index, domain in enumerate(self.domains):
            aligner = self._scorer.aligners.get(domain)
            if aligner is None:
                continue
            aligned_scores = compute_class_maxima(aligner.align_rows(queries) @ aligner.vectors.T, aligner.classes)
            condition_indices = (self._keys @ aligner.conditions.weights.T - aligner.conditions.bias).argmax(1)
            factors = self._look_up_rows(aligner.factors, condition_indices)
            is_contested, domain_absent_scores = find_contested_images(aligned_scores, factors)
            is_contested = is_contested & ~is_example
            is_limited = ~is_contested
            if self.domain_indices is not None:
                is_contested = is_contested & (self.domain_indices == index)
                is_limited = is_limited & (self.domain_indices == index)
            limits = np.where(is_limited, self._look_up_rows(aligner.limits, condition_indices), limits)
            scores = np.where(is_contested[:, None], aligned_scores, scores)
            absent_scores = np.where(is_contested, domain_absent_scores, absent_scores)
        return scores, absent_scores, limits

    def _score_negatives(self, queries: Traced, best_scores: Traced) -> Traced:
        """Return the highest score against the negative examples, [batch]."""
        extras = self._scorer.extra_prototypes
        vectors = extras.vectors[extras.classes == NEGATIVE_CLASS]
        negative_scores = self._builder.add_constant([_LOWEST_SCORE])
        if len(vectors):
            negative_scores = (queries @ vectors.T).max(1)
        if len(self._scorer.overruled_vectors):
            duplicate_scores = (queries @ self._scorer.overruled_vectors.T).max(1)
            is_duplicate = duplicate_scores >= np.maximum(best_scores, MIN_DUPLICATE_SCORE)
            negative_scores = np.where(is_duplicate, np.maximum(negative_scores, duplicate_scores), negative_scores)
        return negative_scores

    def _match_examples(self, embeddings: Traced, best_classes: Traced) -> Traced:
        """Return whether each image is a stored example of its best class, [batch]. Only some rules need that."""
        statistics = self._scorer.statistics
        tables = (statistics.sample, statistics.corrections)
        labels = [label for table in tables for label in table.labels]
        classes = np.array([self._head.class_indices.get(label, NEGATIVE_CLASS) for label in labels], int)
        is_class = classes != NEGATIVE_CLASS
        has_limits = any(self._scorer.rules[domain].distance_limits for domain in self.domains)
        if not is_class.any() or not (has_limits or self._scorer.aligners):
            return best_classes < 0
        examples = np.concatenate([table.embeddings for table in tables], dtype=np.float32)[is_class]
        # The squared distances, given that `embeddings` are unit vectors.
        distances = (1 + np.square(examples).sum(1)) - embeddings @ (2 * examples.T)
        return np.where(best_classes[:, None] == classes[is_class], distances, 1).min(1) <= MAX_EXAMPLE_DISTANCE


def compute_class_maxima(scores: Traced, column_classes: np.ndarray) -> Traced:
    """Reduce the columns of each class to their maximum.

    OpenCV and TensorRT lack a portable scatter with a maximum, so this doubles the span of a running maximum.

    Args:
        scores: A tensor or an array, [batch, columns].
        column_classes: The class index of each column. Every index from 0 to the highest occurs.

    Returns:
        The maxima, [batch, classes].
    """
    order = np.argsort(column_classes, kind="stable")
    column_counts = np.bincount(column_classes)
    ends = np.cumsum(column_counts)
    last_columns = np.repeat(ends - 1, column_counts)
    scores = scores.take(order, 1)
    span = 1
    while span < column_counts.max():
        scores = np.maximum(scores, scores.take(np.minimum(np.arange(len(order)) + span, last_columns), 1))
        span *= 2
    return scores.take(ends - column_counts, 1)
