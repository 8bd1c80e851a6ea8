"""The appearance of a tracked object, to tell whether it is still the same one after a gap or an abrupt change."""

import math
from collections import deque
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from .geometry import (
    Box,
    compute_iou,
    get_mean_side,
    get_slices,
    intersect_boxes,
    scale_box,
    transform_box,
    translate_box,
)
from .opencv import cv2

_THUMBNAIL_SIZE = 16
_SAMPLES_PER_CELL = 4  # Along each axis.
_MARGIN_CELLS = 2  # The outer cells of a thumbnail are ignored, because they often show the background.
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_NOISE_VARIANCE = 50.0  # Of a thumbnail's values. A pattern with less variance counts as flat.

_MAX_CHROMA_DISTANCE = 0.07  # Relative to the brightness.
_MAX_BRIGHTNESS_RATIO = 1.4
_MAX_SHADED_BRIGHTNESS_RATIO = 2.5  # If the pattern is unchanged, as when a shadow falls on the object.
# The pattern distance is 0 for equal patterns, and 1 for uncorrelated ones.
_MAX_SIMILAR_PATTERN_DISTANCE = 0.3
_MIN_OTHER_PATTERN_DISTANCE = 0.6
_MAX_SIMILAR_SIDE_RATIO = 1.2
_MAX_SAME_OBJECT_SIDE_RATIO = 1.5
_MAX_OVERLAP_DIFFERENCE = 20.0  # The mean difference of the pixels that two boxes of one object share.
_MIN_STATIONARY_IOU = 0.8

_SAMPLE_INTERVAL_SECONDS = 0.09
_RECENT_SAMPLE_COUNT = 3
_MIN_STEADY_SECONDS = 0.35
_MIN_OBSCURED_SECONDS = 1.0
_MAX_ABRUPT_SAMPLE_COUNT = 2  # A change is abrupt if at most this many samples lie between two steady appearances.


@dataclass(frozen=True, eq=False)
class Appearance:
    """An object in one frame.

    Attributes:
        box: Its box.
        is_truncated: Whether the box touches an edge of the frame.
        thumbnail: The content of the box, YCrCb float32 [size, size, 3].
        pattern: The inner cells of `thumbnail` minus their mean, as a vector.
        colors: The quantiles of the log brightness and of the two relative chromas, [quantiles, 3].
    """

    box: Box
    is_truncated: bool
    thumbnail: np.ndarray
    pattern: np.ndarray
    colors: np.ndarray

    @classmethod
    def from_frame(cls, frame: np.ndarray, box: Box, is_truncated: bool, gain: float = 1.0) -> "Appearance":
        """Describe `box` in the BGR uint8 `frame`, whose exposure is `gain` times the reference exposure."""
        sampled = cv2.resize(frame[get_slices(box)], (_THUMBNAIL_SIZE * _SAMPLES_PER_CELL,) * 2)
        cells = cv2.resize(sampled, (_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        cells = cv2.GaussianBlur(cells, (3, 3), 0)
        thumbnail = (cv2.cvtColor(cells, cv2.COLOR_BGR2YCrCb) - np.array([0, 128, 128], np.float32)) / np.float32(gain)

        inner = thumbnail[_MARGIN_CELLS:-_MARGIN_CELLS, _MARGIN_CELLS:-_MARGIN_CELLS].reshape(-1, 3)
        brightness = inner[:, :1] + 32  # The offset limits the noise of dark pixels.
        colors = np.sort(np.hstack([np.log(brightness), inner[:, 1:] / brightness]), axis=0)
        quantiles = colors[(_QUANTILES * len(colors)).astype(int)]
        return cls(box, is_truncated, thumbnail, (inner - inner.mean(0)).ravel(), quantiles)

    def has_same_colors(self, other: "Appearance") -> bool:
        """Return whether the colors of `other` have about the same distribution."""
        brightness_distance, *chroma_distances = np.abs(self.colors - other.colors).mean(0).tolist()
        has_same_pattern = self._measure_pattern_distance(other) < _MAX_SIMILAR_PATTERN_DISTANCE
        is_flat = min(self.pattern @ self.pattern, other.pattern @ other.pattern) < self._get_noise_energy()
        max_ratio = _MAX_SHADED_BRIGHTNESS_RATIO if has_same_pattern and not is_flat else _MAX_BRIGHTNESS_RATIO
        return math.hypot(*chroma_distances) < _MAX_CHROMA_DISTANCE and brightness_distance < math.log(max_ratio)

    def is_similar_to(self, other: "Appearance") -> bool:
        """Return whether `other` has about the same size, pattern and colors, as one object has in adjacent frames."""
        has_same_pattern = self._measure_pattern_distance(other) < _MAX_SIMILAR_PATTERN_DISTANCE
        return has_same_pattern and self._has_same_outline(other) and self.has_same_colors(other)

    def may_be_same_object(self, later: "Appearance", is_rigid: bool) -> bool:
        """Return whether `later` may show this object after it has moved, or unless `is_rigid`, changed its pose."""
        side_ratio = get_mean_side(self.box) / get_mean_side(later.box)
        is_size_known = not self.is_truncated and not later.is_truncated
        if is_size_known and max(side_ratio, 1 / side_ratio) > _MAX_SAME_OBJECT_SIDE_RATIO:
            return False
        is_in_place = is_rigid and compute_iou(self.box, later.box) > _MIN_STATIONARY_IOU
        if is_in_place and self._measure_pattern_distance(later) > _MIN_OTHER_PATTERN_DISTANCE:
            return False
        return self.has_same_colors(later)

    def is_replaced_by(self, later: "Appearance", is_stationary: bool) -> bool:
        """Return whether `later`, an instant after this appearance, shows another object."""
        if self._has_same_outline(later):
            has_other_pattern = self._measure_pattern_distance(later) > _MIN_OTHER_PATTERN_DISTANCE
            return has_other_pattern or not self.has_same_colors(later)
        # Another outline may be the same object, which something has joined or left. Their overlap is then unchanged.
        overlap = intersect_boxes(self.box, later.box)
        if overlap is None or not is_stationary or self.is_truncated or later.is_truncated:
            return False
        difference = np.abs(self._crop_thumbnail(overlap) - later._crop_thumbnail(overlap)).max(2).mean()
        return bool(difference > _MAX_OVERLAP_DIFFERENCE)

    def _has_same_outline(self, other: "Appearance") -> bool:
        ratios = [(self.box[axis + 2] - self.box[axis]) / (other.box[axis + 2] - other.box[axis]) for axis in (0, 1)]
        return max(*ratios, 1 / min(ratios)) < _MAX_SIMILAR_SIDE_RATIO

    def _measure_pattern_distance(self, other: "Appearance") -> float:
        difference = self.pattern - other.pattern
        energy = self.pattern @ self.pattern + other.pattern @ other.pattern
        return float(difference @ difference / (energy + 2 * self._get_noise_energy()))

    def _get_noise_energy(self) -> float:
        return _NOISE_VARIANCE * len(self.pattern) / 3

    def _crop_thumbnail(self, box: Box) -> np.ndarray:
        """Return the part of the thumbnail that shows `box`, as 4 x 4 cells."""
        x1, y1, x2, y2 = self.box
        cells = scale_box(translate_box(box, -x1, -y1), _THUMBNAIL_SIZE / (x2 - x1), _THUMBNAIL_SIZE / (y2 - y1))
        left = min(cells[0], _THUMBNAIL_SIZE - 1)
        top = min(cells[1], _THUMBNAIL_SIZE - 1)
        window = get_slices((left, top, max(cells[2], left + 1), max(cells[3], top + 1)))
        return cv2.resize(self.thumbnail[window], (4, 4), interpolation=cv2.INTER_AREA)


class Continuity(Enum):
    """How a new sample relates to the earlier appearance of a track."""

    SAME = auto()
    CHANGED = auto()  # It may be the same object, but the earlier crops no longer describe it.
    REPLACED = auto()  # It is another object.


class AppearanceMonitor:
    """Detects lasting changes in the appearance of one track.

    A gradual change, such as a turn, never makes another object. Only an abrupt change between two steady appearances
    does.

    Attributes:
        recent: The latest samples.
        is_in_doubt: Whether the latest sample shows another object, but has not lasted long enough to be certain.
        reference_time: The time of the last sample that showed the steady appearance.
    """

    def __init__(self) -> None:
        self.recent: deque[Appearance] = deque(maxlen=_RECENT_SAMPLE_COUNT)
        self.is_in_doubt = False
        self.reference_time = -math.inf
        self._reference: Appearance | None = None  # The last steady appearance.
        self._was_stationary = False
        self._is_obscured = False  # Whether something else, which reaches the frame's edge, has taken its position.
        self._transition_count = 0  # Of the samples since the reference that differ from their predecessor.
        self._steady_start = -math.inf
        self._sample_time = -math.inf

    @property
    def is_rigid(self) -> bool:
        """Whether the appearance has been steady up to the latest samples."""
        return self._reference is not None and self._transition_count <= _MAX_ABRUPT_SAMPLE_COUNT

    def transform_samples(self, matrix: np.ndarray) -> None:
        """Move the boxes of `recent` by the 3 x 3 affine `matrix`, after a change of view or of resolution."""
        samples = [replace(sample, box=transform_box(sample.box, matrix)) for sample in self.recent]
        self.recent = deque(samples, _RECENT_SAMPLE_COUNT)

    def is_sample_due(self, time: float) -> bool:
        """Return whether a frame at `time`, in seconds, should be sampled."""
        return time - self._sample_time >= _SAMPLE_INTERVAL_SECONDS

    def add_sample(self, sample: Appearance, time: float) -> Continuity:
        """Record the appearance `sample` at `time`, in seconds, and return how it relates to the earlier ones."""
        self._sample_time = time
        reference = self._reference
        previous = self.recent[-1] if self.recent else None
        self.recent.append(sample)
        is_steady = previous is not None and sample.is_similar_to(previous)
        if not is_steady:
            self._steady_start = time
        if reference and sample.is_truncated and not reference.is_truncated:
            # The object may be leaving, or a hand may be reaching for it, so the reference is kept.
            self.is_in_doubt = False
            is_lasting = time - self._steady_start >= _MIN_OBSCURED_SECONDS
            if self._is_obscured or not is_lasting or sample.has_same_colors(reference):
                return Continuity.SAME
            self._is_obscured = True
            return Continuity.CHANGED

        self._transition_count += not is_steady
        is_stationary = previous is not None and compute_iou(sample.box, previous.box) > _MIN_STATIONARY_IOU

        continuity = Continuity.CHANGED if self._is_obscured else Continuity.SAME
        is_continued = reference is not None and sample.is_similar_to(reference)
        if reference and not is_continued:
            is_abrupt = self._transition_count <= _MAX_ABRUPT_SAMPLE_COUNT + 1
            if is_abrupt and reference.is_replaced_by(sample, is_stationary and self._was_stationary):
                continuity = Continuity.REPLACED
            elif not sample.has_same_colors(reference):
                continuity = Continuity.CHANGED
        if not is_continued and time - self._steady_start < _MIN_STEADY_SECONDS:
            self.is_in_doubt = continuity is Continuity.REPLACED
            return Continuity.SAME

        self._reference = sample
        self._was_stationary = is_stationary
        self._is_obscured = False
        self._transition_count = 0
        self.reference_time = time
        self.is_in_doubt = False
        return continuity
