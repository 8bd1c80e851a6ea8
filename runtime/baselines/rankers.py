"""The classifiers of the baseline methods.

A ranker only reorders the candidates. The best score, and therefore the rejection of unknown images, comes from the
whitened-cosine head for every method.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..results import Candidate, Prediction
from ..scoring.rejection import SCORE_DECIMALS, limit_reranked_confidence
from ..scoring.scorer import CANDIDATE_COUNT
from ..scoring.statistics import Statistics, group_indices
from ..scoring.whitening import compute_norms, multiply_rows, normalize_rows
from ..store.catalog import Fit
from .linear import fit_linear_classifier


class Ranker(ABC):
    """The interface through which a baseline method takes part in a classification."""

    @abstractmethod
    def select_domain(self, embedding: np.ndarray, requested_domain: str | None) -> str:
        """Return the domain in which to classify `embedding`, given the caller's `requested_domain`, if any."""

    def get_input_prompts(self, domain: str) -> np.ndarray | None:
        """Return the prompts of a second encoder pass in `domain`, [length, token_width], or None for no such pass."""
        return None

    @abstractmethod
    def rerank_candidates(self, prediction: Prediction, features: np.ndarray) -> Prediction:
        """Replace the candidates of a prediction with this method's ranking.

        Args:
            prediction: The head's prediction, in the domain from `select_domain`.
            features: The output of the second encoder pass if there is one, and otherwise the embedding, [width].

        Returns:
            A prediction with the same best score. A rejected image stays rejected.
        """


class LinearRanker(Ranker):
    """Ranks by `features @ weights + bias`. Every class-incremental baseline reduces to this form.

    Args:
        domain: The method's only domain.
        labels: The class of each column of `weights`, or None for a removed class.
        weights: The weights, with the bias in the last row, [width + 1, classes].

    Attributes:
        labels: The classes that are ranked.
    """

    def __init__(self, domain: str, labels: Sequence[str | None], weights: np.ndarray) -> None:
        columns = [index for index, label in enumerate(labels) if label is not None]
        self.labels = [label for label in labels if label is not None]
        self._domain = domain
        self._weights = np.ascontiguousarray(weights[:-1, columns].T, np.float32)
        self._bias = weights[-1, columns]

    def select_domain(self, embedding: np.ndarray, requested_domain: str | None) -> str:
        """Return the method's only domain, for any `embedding` and `requested_domain`."""
        return self._domain

    def rerank_candidates(self, prediction: Prediction, features: np.ndarray) -> Prediction:
        """Return `prediction` ranked by the logits of `features`. Each score falls in proportion to its odds."""
        logits = multiply_rows(self._weights, features) + self._bias
        order = np.argsort(-logits, kind="stable")[:CANDIDATE_COUNT].tolist()
        scores = (prediction.score + 1) * np.exp(logits[order].astype(float) - logits.max()) - 1
        candidates = tuple(
            Candidate(self.labels[index], round(score, SCORE_DECIMALS))
            for index, score in zip(order, scores.tolist(), strict=True)
        )
        confidence = prediction.confidence
        if candidates[0].label != prediction.candidates[0].label:
            confidence = float(limit_reranked_confidence(confidence))
        label = None if prediction.label is None else candidates[0].label
        return replace(prediction, label=label, candidates=candidates, confidence=confidence)


def build_nearest_mean_ranker(statistics: Statistics, fits: Mapping[str, Fit]) -> LinearRanker:
    """Build a nearest-class-mean classifier on the exemplars, or on all examples if the method keeps no exemplars.

    Args:
        statistics: The statistics of all examples.
        fits: The method's fit, by its only domain.

    Returns:
        The equivalent linear classifier on embeddings.
    """
    domain, fit = next(iter(fits.items()))
    table = statistics.exemplars if len(statistics.exemplars) else statistics.groups
    indices_by_label = dict(sorted(group_indices(table.labels).items()))
    means = np.array([np.average(table.embeddings[rows], 0, table.weights[rows]) for rows in indices_by_label.values()])
    feature_means = means @ fit.arrays["features"]
    # The nearest mean maximizes feature . mean - |mean|^2 / 2.
    weights = np.vstack([feature_means.T, -(compute_norms(feature_means) ** 2) / 2])
    return LinearRanker(domain, list(indices_by_label), _fold_feature_map(fit.arrays["features"], weights))


def build_projection_ranker(statistics: Statistics, fits: Mapping[str, Fit]) -> LinearRanker:
    """Train a linear classifier on the projected exemplars, including those that were added on the device.

    Args:
        statistics: The statistics of all examples.
        fits: The method's fit, by its only domain.

    Returns:
        The equivalent linear classifier on embeddings.
    """
    domain, fit = next(iter(fits.items()))
    exemplars = statistics.exemplars[np.argsort(statistics.exemplars.hashes)]
    labels, classes = np.unique(exemplars.labels, return_inverse=True)
    projection = fit.arrays["features"] @ fit.arrays["bases"]
    initial_weights = np.zeros((projection.shape[1] + 1, len(labels)))
    weights = fit_linear_classifier(
        exemplars.embeddings @ projection, classes, initial_weights, fit.settings["epochs"], fit.settings["seed"]
    )
    return LinearRanker(domain, labels.tolist(), _fold_feature_map(projection, weights))


def build_linear_probe_ranker(statistics: Statistics, fits: Mapping[str, Fit]) -> LinearRanker:
    """Return the linear classifier that the trainer stored in `fits`. It does not depend on `statistics`."""
    domain, fit = next(iter(fits.items()))
    return LinearRanker(domain, fit.labels, _fold_feature_map(fit.arrays["features"], fit.arrays["weights"]))


def _fold_feature_map(feature_map: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Convert `weights` on features to weights on embeddings, where `features = embeddings @ feature_map`."""
    return np.vstack([feature_map @ weights[:-1], weights[-1:]])


class SPromptsRanker(Ranker):
    """S-Prompts: k-NN on the unprompted output selects a domain, whose prompts and head classify a second pass.

    Args:
        statistics: Unused. The method reads only its fits.
        fits: The fit of each domain, oldest first.
    """

    def __init__(self, statistics: Statistics, fits: Mapping[str, Fit]) -> None:
        self._fits = {domain: fit for domain, fit in fits.items() if any(fit.labels)}
        self._classifiers = {
            domain: LinearRanker(domain, fit.labels, fit.arrays["weights"]) for domain, fit in self._fits.items()
        }
        latest_fit = list(self._fits.values())[-1]
        self._feature_map = np.ascontiguousarray(latest_fit.arrays["features"].T)
        self._neighbor_count = latest_fit.settings["neighbours"]
        self._centroids = np.concatenate([fit.arrays["centroids"] for fit in self._fits.values()])
        self._centroid_domains = [domain for domain, fit in self._fits.items() for _ in fit.arrays["centroids"]]

    def select_domain(self, embedding: np.ndarray, requested_domain: str | None) -> str:
        """Return `requested_domain` if it has a fit, and otherwise the vote of the centroids nearest to `embedding`."""
        if requested_domain is not None and requested_domain in self._fits:
            return requested_domain
        l1_distances = np.abs(self._centroids - self._project_features(embedding)).sum(1)
        votes = Counter(self._centroid_domains[index] for index in l1_distances.argsort()[: self._neighbor_count])
        return votes.most_common(1)[0][0]  # The nearest centroid breaks a tie.

    def get_input_prompts(self, domain: str) -> np.ndarray:
        """Return the trained input prompts of `domain`, [length, token_width]."""
        return self._fits[domain].arrays["prompts"]

    def rerank_candidates(self, prediction: Prediction, features: np.ndarray) -> Prediction:
        """Return `prediction` ranked by its domain's classifier on `features`, the output of the second pass."""
        # The text head compares directions in CLIP's joint space. The linear head takes the output unchanged.
        if "context" in self._fits[prediction.domain].arrays:
            features = self._project_features(features)
        return self._classifiers[prediction.domain].rerank_candidates(prediction, features)

    def _project_features(self, output: np.ndarray) -> np.ndarray:
        return normalize_rows(multiply_rows(self._feature_map, output))
