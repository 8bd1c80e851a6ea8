"""Farthest-first selection of a diverse subset, and its use for active learning."""

from collections.abc import Callable, Sequence

import numpy as np

from ..results import Prediction
from .whitening import multiply_rows

_MIN_UNCERTAINTY = 1e-4  # If all predictions are certain, the selection is still diverse.
_MAX_COSINE_DISTANCE = 2.0


def select_farthest_first(
    compute_distances: Callable[[int], np.ndarray],
    initial_distances: np.ndarray,
    count: int,
    weights: np.ndarray | None = None,
    first_index: int | None = None,
    stop_at_zero: bool = False,
) -> list[int]:
    """Repeatedly select the item with the largest weighted distance to the nearest selected item.

    Args:
        compute_distances: Returns the nonnegative distances from the item at an index to all items, [items].
        initial_distances: The distance of each item while nothing is selected, [items].
        count: The maximum number of items to select.
        weights: A positive factor for each item's distance, [items]. The default is 1.
        first_index: The item to select first. The default is the one with the largest weighted initial distance.
        stop_at_zero: Whether to stop when every remaining item is at distance 0 from a selected item.

    Returns:
        The indices of the selected items, in order of selection. The lowest index wins a tie.
    """
    distances = np.array(initial_distances, float)
    selected: list[int] = []
    while len(selected) < min(count, len(distances)):
        if first_index is not None and not selected:
            index = first_index
        else:
            index = int((distances if weights is None else weights * distances).argmax())
        if stop_at_zero and distances[index] <= 0:
            break
        selected.append(index)
        distances = np.minimum(distances, compute_distances(index))
        distances[index] = -1  # A selected item ranks below its duplicates.
    return selected


def select_informative(predictions: Sequence[Prediction], embeddings: np.ndarray, count: int) -> list[int]:
    """Select images to label that are both uncertain and different from each other.

    Args:
        predictions: The prediction of each image. Its weight in the selection is `1 - confidence`.
        embeddings: The unit-length embedding of each image, [images, width].
        count: The maximum number of images to select.

    Returns:
        The indices of the selected images, most informative first.
    """

    def compute_cosine_distances(index: int) -> np.ndarray:
        return np.maximum(1 - multiply_rows(embeddings, embeddings[index]), 0)

    uncertainties = np.maximum([1 - prediction.confidence for prediction in predictions], _MIN_UNCERTAINTY)
    initial_distances = np.full(len(predictions), _MAX_COSINE_DISTANCE)
    return select_farthest_first(compute_cosine_distances, initial_distances, count, uncertainties)
