"""The tracking of one camera's objects across its regions, and across gaps and changes of view or resolution."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError, Message
from .background import MAX_SHAKE_FRACTION, decode_empty_frame
from .capture import Frame
from .crops import ClassifierProtocol
from .detection import LOST_SCENE_TIMEOUT_SECONDS, ForegroundDetector
from .geometry import Box, Size, get_slices, make_scale_matrix
from .pipeline import TrackingPipeline
from .results import FrameResult, TrackPrediction
from .view import MIN_DISPLACEMENT, SETTLING_SECONDS, ViewChange, ViewMonitor, measure_displacement

Detector = Callable[[np.ndarray], Any]

_WARMUP_SECONDS = 1.0  # Of the frames that initialize the background model.
_MAX_HELD_BYTES = 192 * 2**20
_MAX_HOLD_SECONDS = 2 * SETTLING_SECONDS  # Frames wait this long for a displaced view to settle.
_MAX_WITHHOLD_SECONDS = 6.0  # Track predictions wait this long for it.
_CHANGE_LATENCY_SECONDS = 0.25
_MOVE_REPORT_DELAY_SECONDS = 1.2  # After the view has settled, so that an adjustment in steps is reported once.
_MAX_GAP_SECONDS = 60.0  # After a longer gap, the suspended objects are reported and the background is learned again.


@dataclass(frozen=True, eq=False)
class _PendingMove:
    """A change of view that is not yet reported."""

    start: float
    report_time: float
    matrix: np.ndarray | None  # From the last reported view, for frames of `size`.
    size: Size


class TrackingSession:
    """Runs one tracking pipeline for each region, for as long as the layout and the stored empty scene stay the same.

    Frames are held back while a background is learned, or while a displaced view settles. They are then processed
    against the right background, so that no object is lost and no scenery becomes an object.

    Args:
        camera: The name of the camera.
        classifier: The classifier.
        resolve_regions: Returns the box of each usable region in a frame of a size.
        detector: The user's detector, or None for background subtraction.
        empty_scene: The stored JPEG of the empty scene, or None.
        track_ids: The source of track ids.
        is_behind: Returns whether frames are queuing up.
        classify_active_tracks: Whether an object that stays in view gets a provisional prediction.
    """

    def __init__(
        self,
        camera: str,
        classifier: ClassifierProtocol,
        resolve_regions: Callable[[Size], Mapping[str, Box]],
        detector: Detector | None,
        empty_scene: bytes | None,
        track_ids: Iterator[int],
        is_behind: Callable[[], bool],
        classify_active_tracks: bool,
    ) -> None:
        self._camera = camera
        self._classifier = classifier
        self._resolve_regions = resolve_regions
        self._detector = detector
        self._empty_scene = empty_scene
        self._track_ids = track_ids
        self._is_behind = is_behind
        self._classify_active_tracks = classify_active_tracks

        self._pipelines: dict[str, TrackingPipeline] = {}
        self._monitor: ViewMonitor | None = None
        self._size: Size | None = None
        self._is_full_frame = False
        self._is_empty_scene_rejected = False
        self._object_boxes: list[Box] = []

        self._held_frames: deque[Frame] = deque()
        self._jolted_frames: set[Frame] = set()  # The held frames that are displaced beyond camera shake.
        self._is_warming_up = True
        self._warmup_matrix: np.ndarray | None = None  # From the pipelines' frames to the held ones.
        self._withheld_predictions: list[TrackPrediction] = []
        self._pending_move: _PendingMove | None = None

    def get_warnings(self) -> list[Message]:
        """Return the current warnings about the framing of the classes and about the stored empty scene."""
        warnings = [warning for pipeline in list(self._pipelines.values()) for warning in pipeline.get_warnings()]
        if self._is_empty_scene_rejected:
            text = "The saved empty scene differs from this scene, so it is not used. Mark the scene as empty again."
            warnings.append(Message("empty_scene_mismatch", text))
        return list(dict.fromkeys(warnings))

    def invalidate_predictions(self) -> None:
        """Classify the objects in view again. Call this when the model has changed."""
        for pipeline in self._pipelines.values():
            pipeline.invalidate_predictions()

    def process_frame(self, frame: Frame) -> Iterator[FrameResult]:
        """Take the next frame, and yield the results of the frames that are no longer held back."""
        if self._size and (frame.gap or frame.size != self._size):
            yield from self._release_frames(is_interrupted=True)
            self._suspend_tracks()
            if frame.size != self._size or frame.gap > _MAX_GAP_SECONDS:
                self._start_warmup(make_scale_matrix(self._size, frame.size))
            yield FrameResult(None)
        self._size = frame.size
        self._held_frames.append(frame)
        is_full = len(self._held_frames) * frame.pixels.nbytes >= _MAX_HELD_BYTES

        change = self._monitor.observe_frame(frame.pixels, frame.time, self._object_boxes) if self._monitor else None
        if change:
            self._record_move(change, frame)
            self._accept_view_change(change, frame)
            yield FrameResult(None)
        if self._is_warming_up:
            held_seconds = frame.time - self._held_frames[0].time
            if not (self._detector or is_full or held_seconds >= (SETTLING_SECONDS if change else _WARMUP_SECONDS)):
                return
        elif self._monitor and self._monitor.is_displaced and self._is_change_recent(frame, _MAX_HOLD_SECONDS):
            if self._monitor.displacement >= MAX_SHAKE_FRACTION:
                self._jolted_frames.add(frame)
            if is_full:
                self._jolted_frames.discard(self._held_frames.popleft())
            return
        yield from self._release_frames()

        # An object may fill a region, but something that fills the whole frame for seconds is a new scene.
        if self._is_full_frame and all(pipeline.is_scene_lost for pipeline in self._pipelines.values()):
            change = ViewChange(frame.time - LOST_SCENE_TIMEOUT_SECONDS - _WARMUP_SECONDS, None)
            if not (self._monitor and self._monitor.is_reference_visible):  # Otherwise only the lighting has changed.
                self._record_move(change, frame)
            self._accept_view_change(change, frame)
            yield FrameResult(None)

    def handle_outage(self, seconds: float) -> Iterator[FrameResult]:
        """Yield the results that are due when the source has given no frame for `seconds`. The last has no objects."""
        yield from self._release_frames(is_interrupted=True)
        predictions = []
        if seconds > _MAX_GAP_SECONDS:
            self._suspend_tracks()
            predictions = self._take_withheld_predictions()
            for pipeline in self._pipelines.values():
                predictions += pipeline.report_suspended_objects()
        yield FrameResult(None, verdicts=predictions)

    def finish_tracks(self, discard_objects: bool = False) -> Iterator[FrameResult]:
        """Yield the remaining results. Those of the objects in view are left out with `discard_objects`."""
        yield from self._release_frames(is_interrupted=True)
        monitor = self._monitor
        if monitor and monitor.change_start is not None and monitor.is_unrelated_view_still:  # It has only scenery.
            self._suspend_tracks(max_start=monitor.change_start - _CHANGE_LATENCY_SECONDS)
            self._withheld_predictions = []
        predictions = self._take_withheld_predictions()
        if not discard_objects:
            for pipeline in self._pipelines.values():
                predictions += pipeline.finish_tracks()
        yield FrameResult(None, verdicts=predictions, events=self._report_move(math.inf))

    def _is_change_recent(self, frame: Frame, max_seconds: float) -> bool:
        start = self._monitor.change_start if self._monitor else None
        return start is not None and frame.time - start < max_seconds

    def _suspend_tracks(self, max_start: float = math.inf) -> None:
        for pipeline in self._pipelines.values():
            pipeline.suspend_tracks(max_start)

    def _start_warmup(self, matrix: np.ndarray | None) -> None:
        """Learn the background again from the held frames, which `matrix` relates to the previous ones."""
        self._warmup_matrix = _compose_matrices(self._warmup_matrix, matrix) if self._is_warming_up else matrix
        self._is_warming_up = True

    def _accept_view_change(self, change: ViewChange, frame: Frame) -> None:
        # The tracks that began with the change are scenery. A change is noticed up to a few frames late.
        self._suspend_tracks(max_start=change.start - _CHANGE_LATENCY_SECONDS)
        self._withheld_predictions = []
        # If frames of the new view were processed, the boxes of the older tracks are no longer reliable.
        was_held = self._is_change_recent(frame, _MAX_HOLD_SECONDS)
        self._start_warmup(change.matrix if was_held else None)
        self._monitor = None

    def _record_move(self, change: ViewChange, frame: Frame) -> None:
        matrix = change.matrix
        start = change.start
        if self._pending_move:
            is_same_size = self._pending_move.size == frame.size
            matrix = _compose_matrices(self._pending_move.matrix, matrix) if is_same_size else None
            start = self._pending_move.start
        self._pending_move = _PendingMove(start, frame.time + _MOVE_REPORT_DELAY_SECONDS, matrix, frame.size)

    def _report_move(self, seconds: float) -> list[Message]:
        """Return the `camera_moved` event if it is due at the time `seconds`, unless the camera has moved back."""
        move = self._pending_move
        if move is None or seconds < move.report_time:
            return []
        self._pending_move = None
        shift = None
        extent = "to another view"
        if move.matrix is not None:
            displacement = measure_displacement(move.matrix, move.size)
            if displacement < 0.5 * MIN_DISPLACEMENT:
                return []
            shift = round(displacement * max(move.size) / move.size[0], 3)
            extent = f"by {shift:.0%} of the frame's width"
        text = (
            f"Camera {self._camera!r} has moved {extent}, and its background was learned again. Check that its "
            "regions still cover the right parts, or move it back."
        )
        fields = {"camera": self._camera, "time": time.time(), "seconds": round(move.start, 3), "shift": shift}
        return [Message("camera_moved", text, fields)]

    def _release_frames(self, is_interrupted: bool = False) -> Iterator[FrameResult]:
        if self._is_warming_up and self._held_frames:
            self._build_pipelines()
        elif self._jolted_frames and (is_interrupted or (self._monitor and self._monitor.is_reference_visible)):
            # The view has come back or cannot settle, so no background matches these frames.
            self._held_frames = deque(frame for frame in self._held_frames if frame not in self._jolted_frames)
        self._jolted_frames = set()
        while self._held_frames:
            yield self._track_frame(self._held_frames.popleft())

    def _build_pipelines(self) -> None:
        """Give each region a background from the held frames. A pipeline that exists keeps its suspended objects."""
        frames = [frame.pixels for frame in self._held_frames]
        size = self._held_frames[0].size
        empty_frame = None
        if not self._detector:
            monitor = ViewMonitor(frames)
            self._monitor = self._monitor or monitor  # The old one still notices a move during a gap.
            if self._empty_scene:
                empty_frame = decode_empty_frame(self._empty_scene, size)
                self._is_empty_scene_rejected = monitor.is_displacement_of(empty_frame)
                if self._is_empty_scene_rejected:
                    empty_frame = None

        boxes = self._resolve_regions(size)
        for region, box in boxes.items():
            detector = None
            if not self._detector:
                window = get_slices(box)
                detector = ForegroundDetector(
                    [frame[window] for frame in frames], None if empty_frame is None else empty_frame[window]
                )
                self._is_empty_scene_rejected |= detector.is_empty_frame_rejected
            if region in self._pipelines:
                self._pipelines[region].change_view(box, detector, self._warmup_matrix)
            else:
                self._pipelines[region] = TrackingPipeline(
                    self._camera, region, box, self._classifier, detector, self._track_ids
                )
        self._is_full_frame = list(boxes.values()) == [(0, 0, *size)]
        self._is_warming_up = False

    def _track_frame(self, frame: Frame) -> FrameResult:
        detections = _parse_detections(self._detector(frame.pixels)) if self._detector else ()
        is_behind = self._is_behind()
        predictions = []
        objects = []
        for pipeline in self._pipelines.values():
            predictions += pipeline.process_frame(frame.pixels, frame.time, detections, is_behind)
            objects += pipeline.get_tracked_objects(self._classify_active_tracks, is_behind)
        self._object_boxes = [tracked.box for tracked in objects]

        change_start = self._monitor.change_start if self._monitor else None
        if change_start is not None and self._is_change_recent(frame, _MAX_WITHHOLD_SECONDS):
            # What has appeared since the view began to change may be scenery.
            max_start = change_start - _CHANGE_LATENCY_SECONDS
            self._withheld_predictions += [prediction for prediction in predictions if prediction.start >= max_start]
            predictions = [prediction for prediction in predictions if prediction.start < max_start]
            return FrameResult(frame, objects=objects, verdicts=predictions)
        predictions = self._take_withheld_predictions() + predictions
        return FrameResult(frame, objects=objects, verdicts=predictions, events=self._report_move(frame.time))

    def _take_withheld_predictions(self) -> list[TrackPrediction]:
        predictions = self._withheld_predictions
        self._withheld_predictions = []
        return predictions


def _compose_matrices(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Return the map that applies `first` and then `second`, or None if either is unknown."""
    return None if first is None or second is None else second @ first


def _parse_detections(rows: Any) -> list[Box]:
    """Return the non-empty boxes in the output of an external detector."""
    try:
        corners = [[round(float(value)) for value in row[:4]] for row in rows]
        return [(x1, y1, x2, y2) for x1, y1, x2, y2 in corners if x1 < x2 and y1 < y2]
    except (TypeError, ValueError, OverflowError, IndexError, KeyError) as error:
        raise DataError(
            f"The detector's output cannot be read: {error}. Return rows that start with x1, y1, x2, y2 in pixels.",
            code="detector_output_invalid",
            cause=str(error),
        ) from error
