"""The class-incremental methods of Lee, Kim and Chae, which train on frozen features."""

import numpy as np

from ...runtime.baselines.linear import AdamW, compute_logit_gradient, fit_linear_classifier, iterate_minibatches
from ...runtime.store.catalog import Fit
from .step import Step

_BASES_PER_NEW_CLASS = 5
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.01


def fit_nearest_mean(step: Step) -> Fit:
    """Return the feature map of `step` (Algorithm 1). Nothing is trained, and the runtime selects the exemplars."""
    return Fit({"features": step.get_feature_map()}, [], step.settings)


def fit_linear_probe(step: Step) -> Fit:
    """Continue to train one linear classifier, on the examples of `step` alone (the baseline of Figure 1a)."""
    feature_map = step.get_feature_map()
    labels = _merge_labels(step)
    initial_weights = np.zeros((feature_map.shape[1] + 1, len(labels)))
    if step.previous_fit:
        initial_weights[:, : len(step.previous_fit.labels)] = step.previous_fit.arrays["weights"]
    weights = fit_linear_classifier(
        step.examples.embeddings @ feature_map,
        step.encode_targets(labels),
        initial_weights,
        step.settings["epochs"],
        step.settings["seed"],
    )
    return Fit({"features": feature_map, "weights": weights}, labels, step.settings)


def fit_projection(step: Step) -> Fit:
    """Learn orthonormal bases on the first `step`, and keep them unchanged afterwards (Algorithm 2)."""
    return _fit_bases(step, bases_per_new_class=0)


def fit_growing_projection(step: Step) -> Fit:
    """Learn orthonormal bases on the first `step`, and add five for each new class afterwards (Algorithm 3)."""
    return _fit_bases(step, _BASES_PER_NEW_CLASS)


def _merge_labels(step: Step) -> list[str | None]:
    """Return the labels of the previous fit, followed by those that are new in `step`."""
    previous_labels = list(step.previous_fit.labels) if step.previous_fit else []
    return previous_labels + [label for label in step.labels if label not in previous_labels]


def _fit_bases(step: Step, bases_per_new_class: int) -> Fit:
    feature_map = step.get_feature_map()
    labels = _merge_labels(step)
    if step.previous_fit:
        bases = step.previous_fit.arrays["bases"]
        new_count = bases_per_new_class * (len(labels) - len(step.previous_fit.labels))
    else:
        bases = np.empty((feature_map.shape[1], 0), feature_map.dtype)
        new_count = step.settings["bases"]
    bases = _extend_bases(step, feature_map, bases, new_count)
    return Fit({"features": feature_map, "bases": bases}, labels, step.settings)


def _extend_bases(step: Step, feature_map: np.ndarray, old_bases: np.ndarray, max_new_count: int) -> np.ndarray:
    """Append bases that preserve the logits of a linear classifier of the task, by projected gradient descent.

    Args:
        step: The task.
        feature_map: [embedding_width, features].
        old_bases: Orthonormal columns, [features, bases], which are not changed.
        max_new_count: The number of bases to add, if the feature space has room for them.

    Returns:
        Orthonormal columns, [features, bases + new bases].
    """
    feature_count, old_count = old_bases.shape
    new_count = min(max_new_count, feature_count - old_count)
    if new_count <= 0:
        return old_bases
    epochs = step.settings["epochs"]
    seed = step.settings["seed"]
    features = step.examples.embeddings @ feature_map
    targets = step.encode_targets(step.labels)
    classifier = fit_linear_classifier(features, targets, np.zeros((feature_count + 1, len(step.labels))), epochs, seed)
    weights = classifier[:-1]
    bias = classifier[-1]
    old_logits = features @ (old_bases @ (old_bases.T @ weights)) + bias

    def orthonormalize_bases(vectors: np.ndarray) -> np.ndarray:
        orthonormal, triangular = np.linalg.qr(vectors - old_bases @ (old_bases.T @ vectors))
        # QR may flip a column, which would invalidate Adam's momentum.
        return (orthonormal * np.where(np.diag(triangular) < 0, -1, 1)).astype(np.float32)

    bases = orthonormalize_bases(np.random.RandomState(seed + old_count).normal(size=(feature_count, new_count)))
    optimizer = AdamW(_LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    for batch in iterate_minibatches(len(features), epochs, seed):
        projected_weights = bases.T @ weights
        logits = old_logits[batch] + features[batch] @ (bases @ projected_weights)
        weight_gradient = features[batch].T @ compute_logit_gradient(logits, targets[batch])
        bases_gradient = weight_gradient @ projected_weights.T + weights @ (weight_gradient.T @ bases)
        bases = orthonormalize_bases(optimizer.update_parameters(bases, bases_gradient))
    return np.hstack([old_bases, bases])
