"""Temporal filters: change detection between frames, label hysteresis, and aggregation of a track's predictions."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from ..results import Candidate, Prediction
from .opencv import cv2


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Reduce the image `pixels` to [32, 32, 3]. Each cell averages 64 sampled pixels, which suppresses sensor noise."""
    sampled = cv2.resize(pixels, (256, 256), interpolation=cv2.INTER_NEAREST)
    return cv2.resize(sampled, (32, 32), interpolation=cv2.INTER_AREA)


def measure_change(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between two thumbnails, from 0 to 1. A mean would miss a small object."""
    return int(cv2.absdiff(first, second).max()) / 255


class LabelSmoother:
    """Keeps a label until it is absent from the recent predictions, then switches to the most common of those.

    Args:
        window_size: The number of recent predictions.

    Attributes:
        current: The latest prediction that has the smoothed label, or None before the first.
    """

    def __init__(self, window_size: int) -> None:
        self._window: deque[Prediction] = deque(maxlen=window_size)
        self.current: Prediction | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the latest prediction has the smoothed label."""
        return bool(self._window) and self._window[-1] is self.current

    def clear_window(self) -> None:
        """Discard the recent predictions, so that the next one takes effect immediately."""
        self._window.clear()

    def add_prediction(self, prediction: Prediction) -> Prediction:
        """Append `prediction` to the window, and return the new value of `current`."""
        self._window.append(prediction)
        votes = Counter(recent.label for recent in reversed(self._window))
        label = self.current.label if self.current and self.current.label in votes else votes.most_common(1)[0][0]
        self.current = next(recent for recent in reversed(self._window) if recent.label == label)
        return self.current


def combine_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Aggregate the predictions for several crops of one object.

    Crops of one object have correlated errors, so the confidence is their mean, with 0 for each crop that ranks
    another class first.

    Args:
        predictions: At least one prediction.

    Returns:
        A prediction whose candidates are ranked by mean score. It is unknown if most of `predictions` are, or if none
        of them has the best candidate as its label.
    """
    score_tables = [
        {candidate.label: candidate.score for candidate in prediction.candidates}
        for prediction in predictions
        if prediction.candidates
    ]
    if not score_tables:
        return predictions[0]
    labels = dict.fromkeys(label for table in score_tables for label in table)
    mean_scores = {
        label: round(fmean(table.get(label, min(table.values())) for table in score_tables), 6) for label in labels
    }
    ranked_labels = sorted(mean_scores, key=lambda label: -mean_scores[label])[: max(map(len, score_tables))]
    best_label = ranked_labels[0]

    votes = Counter(prediction.label for prediction in predictions)
    is_accepted = votes[best_label] > 0 and votes[None] <= len(predictions) / 2
    confidences = [
        prediction.confidence if prediction.candidates and prediction.candidates[0].label == best_label else 0.0
        for prediction in predictions
    ]
    reasons = Counter(prediction.reason for prediction in predictions if prediction.reason)
    return replace(
        predictions[0],
        reason=None if is_accepted else max(reasons, key=reasons.__getitem__, default="low_margin"),
        label=best_label if is_accepted else None,
        score=mean_scores[best_label],
        confidence=round(fmean(confidences), 6),
        domain=Counter(prediction.domain for prediction in predictions).most_common(1)[0][0],
        candidates=tuple(Candidate(label, mean_scores[label]) for label in ranked_labels),
    )
