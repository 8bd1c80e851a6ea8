"""The rules by which the baseline methods select the exemplars of a class."""

import hashlib

import numpy as np

from ..scoring.statistics import ExampleTable
from ..scoring.whitening import compute_norms, multiply_rows
from ..store.catalog import Fit

EXEMPLARS_PER_CLASS = 20


def select_at_random(fit: Fit, examples: ExampleTable) -> list[int]:
    """Select exemplars by a salted hash, so that the result depends on the seed and not on the order of addition.

    Args:
        fit: The method's fit, whose settings contain the seed.
        examples: The examples of one class.

    Returns:
        The row indices of at most `EXEMPLARS_PER_CLASS` examples.
    """
    seed = fit.settings["seed"]
    digests = [hashlib.sha256(f"{seed}:{example_hash}".encode()).digest() for example_hash in examples.hashes]
    return sorted(range(len(examples)), key=digests.__getitem__)[:EXEMPLARS_PER_CLASS]


def select_by_herding(fit: Fit, examples: ExampleTable) -> list[int]:
    """Greedily select the exemplars whose mean is closest to the class mean (iCaRL, Rebuffi et al., 2017).

    Args:
        fit: The method's fit, whose "features" array maps embeddings to the paper's features.
        examples: The examples of one class.

    Returns:
        The row indices of at most `EXEMPLARS_PER_CLASS` examples, in order of selection.
    """
    features = examples.embeddings @ fit.arrays["features"]
    residuals = features - features.mean(0)
    squared_norms = compute_norms(residuals) ** 2
    residual_sum = np.zeros(features.shape[1], np.float32)
    selected = []
    for _ in range(min(EXEMPLARS_PER_CLASS, len(examples))):
        index = int((squared_norms + 2 * multiply_rows(residuals, residual_sum)).argmin())
        selected.append(index)
        residual_sum = residual_sum + residuals[index]
        squared_norms[index] = np.inf
    return selected


def select_no_exemplars(fit: Fit, examples: ExampleTable) -> list[int]:
    """Return an empty list for any `fit` and `examples`, for a method that keeps no exemplars."""
    return []
