"""Selection of the frames of a burst that show the object which is being added."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Literal

import numpy as np

from .appearance import Appearance
from .background import downscale_frame
from .capture import Frame
from .crops import shows_scene
from .detection import ForegroundDetector
from .geometry import Box, Size, get_area, get_center, get_mean_side, get_slices, make_scale_matrix, transform_box
from .opencv import cv2
from .tracking import is_truncated

ExclusionReason = Literal["empty", "other_object"]

HISTORY_LENGTH = 32
_HISTORY_INTERVAL_SECONDS = 0.7
_MAX_HISTORY_PIXELS = 640 * 360
_MAX_OBJECT_COUNT = 3
_MIN_VISIBLE_FRACTION = 0.5  # Of the object's largest area. With less of it in view, a frame counts as empty.
_MIN_OBJECT_FRACTION = 0.25  # Of the largest area in the burst. A smaller change is not the subject.


class FrameHistory:
    """A sparse sample of a camera's recent frames, whose median is the empty scene. One thread adds, and any reads."""

    def __init__(self) -> None:
        self._frames: deque[np.ndarray] = deque(maxlen=HISTORY_LENGTH)
        self._last_time = -math.inf

    def add_frame(self, frame: Frame) -> None:
        """Keep a reduced copy of `frame` if the last one is old enough."""
        if frame.time - self._last_time >= _HISTORY_INTERVAL_SECONDS:
            self._last_time = frame.time
            self._frames.append(downscale_frame(frame.pixels, _MAX_HISTORY_PIXELS))

    def crop_frames(self, box: Box, frame_size: Size) -> list[np.ndarray]:
        """Return the part of each BGR frame that is `box` in a frame of `frame_size`, oldest first."""
        crops = []
        for frame in self._frames.copy():
            matrix = make_scale_matrix(frame_size, (frame.shape[1], frame.shape[0]))
            crops.append(frame[get_slices(transform_box(box, matrix))])
        return [crop for crop in crops if crop.size]


def review_burst(
    crops: Sequence[np.ndarray], history: Sequence[np.ndarray], empty_frame: np.ndarray | None
) -> list[ExclusionReason | None]:
    """Decide which frames of a burst show its subject, which is the most prominent object of the first frames.

    Args:
        crops: The BGR frames of one region, in order.
        history: Earlier frames of that region, at any resolution.
        empty_frame: The region with no object in it, if a user has marked that.

    Returns:
        For each crop, the reason to leave it out, or None to keep it. If no crop shows an object, the subject is the
        state of the scene, and all are kept.
    """
    frames = [downscale_frame(crop) for crop in crops]
    size = frames[0].shape[1], frames[0].shape[0]
    frames = [cv2.resize(frame, size) for frame in frames]
    samples = [cv2.resize(downscale_frame(frame), size) for frame in history]
    detector = ForegroundDetector(
        samples + frames[:: max(len(samples) // 4, 1)], empty_frame, len(samples) + len(frames)
    )

    objects_by_frame = []
    has_ghosts = []
    for frame in frames:
        boxes, has_ghost = detector.inspect_frame(frame)
        has_ghosts.append(has_ghost)
        objects_by_frame.append(
            [Appearance.from_frame(frame, box, is_truncated(box, size), detector.gain) for box in boxes]
        )
    # If the camera moves, or the subject fills the view, no object stands out and whole frames are compared.
    is_cluttered = median(map(len, objects_by_frame)) > _MAX_OBJECT_COUNT
    if is_cluttered or not any(shows_scene(frame, detector.scene) for frame in frames):
        full_box = 0, 0, *size
        return _follow_subject([[Appearance.from_frame(frame, full_box, is_truncated=True)] for frame in frames], size)

    max_area = max((get_area(item.box) for objects in objects_by_frame for item in objects), default=0)
    if not max_area:
        # An object that was held still for long is part of the scene. It leaves a ghost when it is taken away.
        return [None if has_ghost <= has_ghosts[0] else "empty" for has_ghost in has_ghosts]
    objects_by_frame = [
        [item for item in objects if get_area(item.box) >= _MIN_OBJECT_FRACTION * max_area or not item.is_truncated]
        for objects in objects_by_frame
    ]
    return _follow_subject(objects_by_frame, size)


def _follow_subject(objects_by_frame: Sequence[Sequence[Appearance]], size: Size) -> list[ExclusionReason | None]:
    """Follow the first prominent object, and keep the frames in which it is the most prominent one."""
    subject: list[Appearance] = []
    reasons: list[ExclusionReason | None] = []
    subject_area = 0
    has_left = False
    for objects in objects_by_frame:
        prominent = max(objects, key=lambda item: _measure_prominence(item.box, size), default=None)
        if prominent is None or (
            prominent.is_truncated and get_area(prominent.box) < _MIN_VISIBLE_FRACTION * subject_area
        ):
            reasons.append("empty")
            has_left = bool(subject)
        elif has_left or (subject and not any(map(prominent.has_same_colors, subject))):
            reasons.append("other_object")
        else:
            reasons.append(None)
            subject.append(prominent)
            subject_area = max(subject_area, get_area(prominent.box))
    return reasons


def _measure_prominence(box: Box, size: Size) -> float:
    """Return the side of `box`, reduced by up to half with its distance from the center of the frame."""
    offset = math.dist(get_center(box), get_center((0, 0, *size))) / math.hypot(*size)
    return get_mean_side(box) * (1 - offset)
