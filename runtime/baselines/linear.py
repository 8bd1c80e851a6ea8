"""Softmax regression in NumPy, which fits the baselines' linear classifiers on the host and on the device."""

import math
from collections.abc import Iterator

import numpy as np

BATCH_SIZE = 256

_MIN_BATCHES_PER_EPOCH = 8  # A small data set gets smaller batches, so that it still gets hundreds of steps.
_LEARNING_RATE = 0.05  # As in Lee, Kim and Chae.
_MIN_LOGIT = -30  # Lower logits would give subnormal probabilities, which are slow.


class AdamW:
    """The AdamW optimizer for one parameter array, with betas of 0.9 and 0.999.

    Args:
        learning_rate: The step size.
        weight_decay: The decoupled weight decay.
    """

    def __init__(self, learning_rate: float, weight_decay: float = 0.0) -> None:
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._first_moment: np.ndarray | float = 0.0
        self._second_moment: np.ndarray | float = 0.0
        self._step_count = 0

    def update_parameters(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return a copy of `parameters` after one step with `gradient`, which has the same shape."""
        self._step_count += 1
        self._first_moment = 0.9 * self._first_moment + 0.1 * gradient
        self._second_moment = 0.999 * self._second_moment + 0.001 * gradient**2
        first_moment = self._first_moment / (1 - 0.9**self._step_count)
        second_moment = self._second_moment / (1 - 0.999**self._step_count)
        direction = first_moment / (second_moment**0.5 + 1e-8)
        return parameters * (1 - self._learning_rate * self._weight_decay) - self._learning_rate * direction


def iterate_minibatches(example_count: int, epochs: int, seed: int) -> Iterator[np.ndarray]:
    """Yield shuffled batches of indices below `example_count` for `epochs` epochs, determined by `seed`."""
    generator = np.random.RandomState(seed)  # Its stream is the same in every NumPy version.
    batch_count = max(math.ceil(example_count / BATCH_SIZE), min(example_count, _MIN_BATCHES_PER_EPOCH))
    for _ in range(epochs):
        yield from np.array_split(generator.permutation(example_count), batch_count)


def compute_logit_gradient(logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Compute the gradient of the mean cross-entropy with respect to the logits.

    Args:
        logits: The logits, [examples, classes].
        classes: The true class index of each example, [examples].

    Returns:
        The gradient, [examples, classes].
    """
    gradient = np.exp((logits - logits.max(1, keepdims=True)).clip(_MIN_LOGIT))
    gradient /= gradient.sum(1, keepdims=True)
    gradient[np.arange(len(classes)), classes] -= 1
    return gradient / len(classes)


def append_bias_column(features: np.ndarray) -> np.ndarray:
    """Return `features` with a last column of ones, as float32 of shape [examples, width + 1]."""
    return np.hstack([features, np.ones((len(features), 1))]).astype(np.float32)


def fit_linear_classifier(
    features: np.ndarray, classes: np.ndarray, initial_weights: np.ndarray, epochs: int, seed: int
) -> np.ndarray:
    """Train a softmax regression with AdamW.

    Args:
        features: The inputs, [examples, width].
        classes: The true class index of each example, [examples].
        initial_weights: The weights to start from, with the bias in the last row, [width + 1, classes].
        epochs: The number of passes over the examples.
        seed: The seed of the batch order.

    Returns:
        The trained float32 weights, in the layout of `initial_weights`.
    """
    inputs = append_bias_column(features)
    weights = initial_weights.astype(np.float32)
    optimizer = AdamW(_LEARNING_RATE)
    for batch in iterate_minibatches(len(inputs), epochs, seed):
        gradient = inputs[batch].T @ compute_logit_gradient(inputs[batch] @ weights, classes[batch])
        weights = optimizer.update_parameters(weights, gradient)
    return weights
