"""Closed-form leave-one-out scores, by the Woodbury identity. All vectors in this module are centered and whitened."""

from dataclasses import dataclass

import numpy as np

_COMPETITOR_COUNT = 3  # The number of other classes that are scored exactly, after an approximate ranking.
_MIN_REMAINING_VARIANCE = 1e-5  # Below this fraction of the variance along a direction, rounding errors dominate.


@dataclass(frozen=True)
class LeaveOneOutScores:
    """The scores of examples, each under the head that is fitted without that example and its augmentations.

    Attributes:
        own: The score of the example's class, [examples]. It is NaN if the class has no other distinct example.
        runner_up: The highest score of another class, or -1 if there is none, [examples].
        runner_up_class: The index of that class, [examples].
        second_runner_up: The second-highest score of another class, or -1 if there is none, [examples].
    """

    own: np.ndarray
    runner_up: np.ndarray
    runner_up_class: np.ndarray
    second_runner_up: np.ndarray

    @property
    def is_valid(self) -> np.ndarray:
        """A mask of the examples whose `own` score is defined, [examples]."""
        return ~np.isnan(self.own)

    def rank_scores(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rank the scores of the valid examples, as a prediction would.

        Returns:
            The best score, the second-best score, and whether the best class is correct, each [valid examples].
        """
        own = self.own[self.is_valid]
        runner_up = self.runner_up[self.is_valid]
        second_best = np.maximum(np.minimum(own, runner_up), self.second_runner_up[self.is_valid])
        return np.maximum(own, runner_up), second_best, own > runner_up


@dataclass(frozen=True)
class DomainTerms:
    """How each example affects the residual between its group and its class's other groups. Each is [examples].

    Attributes:
        shifts: The multiple of the example's own residual by which that residual moves when the example is removed.
        remaining_weights: Its weight in the covariance afterwards. It is 0 if the group has no other example.
        offsets: The multiple of it that leads from the prototype to the mean of the example's group.
    """

    shifts: np.ndarray
    remaining_weights: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class Contributions:
    """The terms that each example of a batch contributes to the head.

    Attributes:
        classes: The class index of each example, [examples].
        residuals: The vector from the prototype to the example, then from the example to each augmentation,
            [examples, 1 + augmentations, width].
        weights: The weight of each residual's outer product in the covariance, [examples, 1 + augmentations].
        prototype_shifts: The fraction of its residual by which the prototype moves away when the example is
            removed, [examples].
        min_remaining_variances: A lower bound on the fraction of the variance along the residuals that remains when
            the example is removed, [examples].
        domain_terms: Set if `residuals` ends with one more, which lies between domains. The first residual then
            starts at the mean of the example's group.
    """

    classes: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray
    prototype_shifts: np.ndarray
    min_remaining_variances: np.ndarray
    domain_terms: DomainTerms | None = None


class LeaveOneOutSolver:
    """Computes the leave-one-out scores of a batch of examples as low-rank updates of a fitted head.

    Args:
        contributions: The terms to remove for each example.
        prototypes: The head's prototypes as unit vectors, [classes, width].
        prototype_norms: The norms of the prototypes before normalization, [classes].

    Attributes:
        competitors: For each example, the indices of the other classes that are scored, [examples, competitors].
    """

    def __init__(self, contributions: Contributions, prototypes: np.ndarray, prototype_norms: np.ndarray) -> None:
        self._contributions = contributions
        self._center_weight = 1 / (len(prototypes) + 1)  # The weight of one prototype in the head's center.
        residuals = contributions.residuals
        classes = contributions.classes

        # Rank the other classes approximately, with the update of the covariance alone.
        points = prototypes[classes] * prototype_norms[classes, None] + residuals[:, 0]
        if terms := contributions.domain_terms:
            points += (terms.offsets[:, None] * residuals[:, -1]).astype(np.float32)
        woodbury_matrices = self._compute_woodbury_matrices(
            residuals @ residuals.transpose(0, 2, 1), contributions.weights
        )
        coefficients = woodbury_matrices @ (residuals @ points[:, :, None])
        corrections = (coefficients.astype(np.float32).transpose(0, 2, 1) @ residuals)[:, 0]
        estimates = (points + corrections) @ prototypes.T
        estimates[np.arange(len(classes)), classes] = -np.inf
        competitor_count = min(_COMPETITOR_COUNT, len(prototypes) - 1)
        self.competitors = np.argpartition(-estimates, competitor_count)[:, :competitor_count]

        # Every score is a function of the inner products of the residuals and the scored prototypes.
        scored_classes = np.column_stack([classes, self.competitors])
        scored_prototypes = prototypes[scored_classes] * prototype_norms[scored_classes, None]
        self._basis = np.concatenate([residuals, scored_prototypes], axis=1)
        self._gram = (self._basis @ self._basis.transpose(0, 2, 1)).astype(float)

    def compute_scores(self) -> np.ndarray:
        """Return each example's score for its own class and for its `competitors`, [examples, 1 + competitors]."""
        return self._compute_cosines(self._gram, self._contributions.weights)

    def compute_ablated_scores(self, augmentation_index: int, augmentation_residuals: np.ndarray) -> np.ndarray:
        """Compute the scores under a head that is fitted without one kind of augmentation.

        Args:
            augmentation_index: The index of the augmentation to remove.
            augmentation_residuals: The vectors whose outer products that augmentation adds to the covariance, for
                all examples in the head, [rows, width].

        Returns:
            The scores in the layout of `compute_scores`.
        """
        width = augmentation_residuals.shape[1]
        leverages, directions = np.linalg.eigh((augmentation_residuals @ augmentation_residuals.T).astype(float))
        remaining_variances = np.maximum(1 - leverages, _MIN_REMAINING_VARIANCE)
        scaled_directions = (directions / np.sqrt(remaining_variances)).astype(np.float32)
        projections = self._basis.reshape(-1, width) @ augmentation_residuals.T @ scaled_directions
        projections = projections.reshape(*self._gram.shape[:2], -1)
        weights = self._contributions.weights.copy()
        weights[:, 1 + augmentation_index] = 0
        return self._compute_cosines(self._gram + projections @ projections.transpose(0, 2, 1), weights)

    def _compute_woodbury_matrices(self, residual_gram: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return M for each example, such that the inverse covariance without its residuals R is I + R.T @ M @ R."""
        scales = np.sqrt(weights)
        leverages, directions = np.linalg.eigh(scales[:, :, None] * residual_gram * scales[:, None])
        lower_bounds = np.maximum(self._contributions.min_remaining_variances, _MIN_REMAINING_VARIANCE)
        remaining_variances = np.maximum(1 - leverages, lower_bounds[:, None])
        directions = scales[:, :, None] * directions
        return directions / remaining_variances[:, None] @ directions.transpose(0, 2, 1)

    def _compute_cosines(self, gram: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the cosines between each example and its scored prototypes, from the Gram matrix of the basis."""
        residual_count = weights.shape[1]
        basis_size = gram.shape[1]
        shifts = self._contributions.prototype_shifts
        terms = self._contributions.domain_terms
        if terms:  # Add the moved residual to the covariance, by the Sherman-Morrison formula.
            moved = np.zeros((len(gram), basis_size, 1))
            moved[:, 0, 0] = terms.shifts
            moved[:, residual_count - 1, 0] = 1
            moved *= np.sqrt(terms.remaining_weights)[:, None, None]
            products = gram @ moved
            gram = gram - products @ products.transpose(0, 2, 1) / (1 + moved.transpose(0, 2, 1) @ products)
        woodbury_matrices = self._compute_woodbury_matrices(gram[:, :residual_count, :residual_count], weights)
        gram = gram + gram[:, :, :residual_count] @ woodbury_matrices @ gram[:, :residual_count]

        # Express the example, its prototype and its competitors in the basis, relative to the updated center.
        basis_indices = [residual_count, *range(residual_count, basis_size)]
        coefficients = np.tile(np.eye(basis_size)[basis_indices], (len(gram), 1, 1))
        coefficients[:, 0, 0] = 1
        if terms:
            coefficients[:, 0, residual_count - 1] = terms.offsets
        coefficients[:, 1, 0] = -shifts
        coefficients[:, :, 0] += (shifts * self._center_weight)[:, None]
        gram = coefficients @ gram @ coefficients.transpose(0, 2, 1)
        squared_norms = gram.diagonal(axis1=1, axis2=2)
        return gram[:, 0, 1:] / np.sqrt(np.maximum(squared_norms[:, :1] * squared_norms[:, 1:], 1e-24))
