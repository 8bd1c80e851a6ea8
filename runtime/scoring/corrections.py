"""Extra prototypes for negative examples, and for examples that their class mean alone misclassifies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..common.concurrency import iterate_batches
from ..common.names import NEGATIVE_LABEL
from .head import Head
from .statistics import ExampleTable, group_indices
from .whitening import normalize_rows

NEGATIVE_CLASS = -1  # The class index of negative examples.

_MIN_MARGIN = 0.1  # An example with a lower leave-one-out margin needs an extra prototype.
_MIN_CLUSTER_COSINE = 0.4  # Examples with a higher whitened cosine share an extra prototype.
# Examples are clustered in blocks of this size, and checked against this many extra prototypes, for linear time.
_BLOCK_SIZE = 1024
_MAX_DISTANCE_RATIO = 1.3  # Two cosine distances within this ratio count as equal.


@dataclass(frozen=True)
class ExtraPrototypes:
    """Prototypes that are scored in addition to the class means.

    Attributes:
        vectors: Unit vectors in the head's whitened space, [prototypes, width].
        classes: The class index of each vector, or `NEGATIVE_CLASS`, [prototypes].
    """

    vectors: np.ndarray
    classes: np.ndarray


def find_overruled_negatives(
    head: Head, corrections: ExampleTable, sample: ExampleTable, thresholds: Mapping[str, float]
) -> dict[str, str]:
    """Find the negative examples that show the same object as a class, and would veto that class's images.

    The result depends only on the set of examples, so removing the class makes those negative examples active again.

    Args:
        head: The fitted head.
        corrections: A table that contains all negative examples. Its other rows are ignored.
        sample: The sample of the head's examples.
        thresholds: The score threshold of each domain.

    Returns:
        The label of the overruling class, by the hash of the negative example.
    """
    negatives = corrections[corrections.labels == NEGATIVE_LABEL]
    overruled = {}
    for domain, domain_indices in group_indices(negatives.domains).items():
        domain_negatives = negatives[domain_indices]
        points = normalize_rows(head.whiten_examples(domain_negatives))
        scores = points @ head.prototypes[domain].T
        predicted_classes = np.where(scores.max(1) >= thresholds[domain], scores.argmax(1), NEGATIVE_CLASS)
        for class_index, indices in group_indices(predicted_classes.tolist()).items():
            if class_index == NEGATIVE_CLASS:
                continue
            label = head.labels[class_index]
            if _is_same_object(head, points[indices], scores[indices, class_index], sample[sample.labels == label]):
                overruled |= dict.fromkeys(domain_negatives.hashes[indices], label)
    return overruled


def _is_same_object(head: Head, points: np.ndarray, scores: np.ndarray, class_examples: ExampleTable) -> bool:
    """Return whether negative examples are indistinguishable from the class that they are predicted as.

    Args:
        head: The fitted head.
        points: The negative examples as whitened unit vectors, [negatives, width].
        scores: Their scores for the class, [negatives].
        class_examples: A sample of the class's examples.
    """
    if len(points) < 2:
        return False
    class_distance = np.median(1 - scores)
    peer_distance = np.median(1 - (points * normalize_rows(points.sum(0) - points)).sum(1))
    # An empty conveyor belt scores high for a small part, and so does a similar product, but each is much nearer
    # to the other negative examples.
    if class_distance > _MAX_DISTANCE_RATIO * peer_distance:
        return False
    # Unrelated false accepts are far from each other too, but they are farther from the class than its examples are.
    own_scores = head.score_leave_one_out(class_examples).own
    own_scores = own_scores[~np.isnan(own_scores)]
    if not len(own_scores):
        return bool(peer_distance <= _MAX_DISTANCE_RATIO * class_distance)
    return bool(class_distance <= _MAX_DISTANCE_RATIO * np.median(1 - own_scores))


def fit_extra_prototypes(head: Head, corrections: ExampleTable, thresholds: Mapping[str, float]) -> ExtraPrototypes:
    """Build the extra prototypes that give each correction its label, and each negative example no label.

    Args:
        head: The fitted head.
        corrections: Negative examples, and examples of the head's classes that were misclassified when added.
        thresholds: The score threshold of each domain.

    Returns:
        The cluster means of the examples that need a prototype, then each example that is still misclassified.
    """
    classes = np.array([head.class_indices.get(label, NEGATIVE_CLASS) for label in corrections.labels], int)
    row_thresholds = np.array([thresholds[domain] for domain in corrections.domains])
    points = np.empty(corrections.embeddings.shape, np.float32)
    cluster_scores = np.full(len(corrections), -1.0)  # The best score of each row among its own block's clusters.
    vector_blocks = [points[:0].copy()]
    class_blocks = [classes[:0]]

    order = np.argsort(corrections.hashes)
    for class_index, ranks in group_indices(classes[order]).items():
        for indices in iterate_batches(order[ranks], _BLOCK_SIZE):
            examples = corrections[indices]
            needs_prototype = np.ones(len(indices), bool)
            if class_index != NEGATIVE_CLASS:
                scores = head.score_leave_one_out(examples)
                needs_prototype = scores.own < np.maximum(scores.runner_up, row_thresholds[indices]) + _MIN_MARGIN
            points[indices] = normalize_rows(head.whiten_examples(examples))
            cluster_means = _cluster_points(points[indices], needs_prototype)
            if len(cluster_means):
                vector_blocks.append(cluster_means)
                class_blocks.append(np.full(len(cluster_means), class_index))
                cluster_scores[indices] = (points[indices] @ cluster_means.T).max(1)

    # An example that is misclassified even with the cluster means becomes a prototype itself.
    block_count = int(np.searchsorted(np.cumsum([len(block) for block in vector_blocks]), _BLOCK_SIZE)) + 1
    checked_vectors = np.concatenate(vector_blocks[:block_count])
    column_classes = np.concatenate([np.arange(len(head.labels)), *class_blocks[:block_count]])
    for domain, domain_indices in group_indices(corrections.domains).items():
        prototypes = np.concatenate([head.prototypes[domain], checked_vectors])
        for indices in map(np.array, iterate_batches(domain_indices, _BLOCK_SIZE)):
            all_scores = points[indices] @ prototypes.T
            best_scores = all_scores.max(1)
            is_correct = column_classes[all_scores.argmax(1)] == classes[indices]
            is_correct |= cluster_scores[indices] > best_scores
            is_rejected = np.maximum(best_scores, cluster_scores[indices]) < row_thresholds[indices]
            misclassified = indices[~is_correct | is_rejected]
            vector_blocks.append(points[misclassified])
            class_blocks.append(classes[misclassified])
    del points  # Lowers the peak memory of the concatenation.
    return ExtraPrototypes(np.concatenate(vector_blocks), np.concatenate(class_blocks))


def _cluster_points(points: np.ndarray, needs_prototype: np.ndarray) -> np.ndarray:
    """Cover the points in `needs_prototype` by leader clustering, and return the normalized cluster means.

    A mean of similar images generalizes to new images much better than the individual images do.
    """
    is_similar = points @ points.T > _MIN_CLUSTER_COSINE
    np.fill_diagonal(is_similar, True)
    is_uncovered = needs_prototype.copy()
    cluster_sums = []
    while is_uncovered.any():
        is_member = is_similar[is_uncovered.argmax()]
        cluster_sums.append(points[is_member].sum(0))
        is_uncovered &= ~is_member
    return normalize_rows(np.array(cluster_sums, np.float32).reshape(-1, points.shape[1]))
