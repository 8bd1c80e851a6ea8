"""The camera loop, which classifies the regions of a video source or the objects that pass through them."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .classifier import Classifier
from .errors import DataError, Message, PictureError, StateError, log_warning
from .video.background import decode_empty_frame
from .video.burst import ExclusionReason, FrameHistory, review_burst
from .video.capture import Capture, CaptureHealth, Frame
from .video.crops import ClassifierProtocol
from .video.geometry import Box, Size, get_slices
from .video.layout import Layout, validate_camera_name
from .video.opencv import encode_jpeg
from .video.pipeline import RegionPipeline
from .video.results import FrameResult, RegionPrediction, TrackedObject, TrackPrediction
from .video.session import Detector, TrackingSession
from .video.sources import CaptureMode

__all__ = ["Camera", "ClassifierProtocol", "FrameResult", "RegionPrediction", "TrackPrediction", "TrackedObject"]

_DEFAULT_REGION_RATE = 15.0  # Frames per second, without `find`.
_MIN_EVENT_SECONDS = 1 / 3  # If a change of this duration could go unseen, the skipped frames count as missed.
_BEHIND_BACKLOG_SECONDS = 0.3  # With a longer backlog, a track prediction uses a single crop.


class Camera:
    """A video source and its processing options. Use it as a context manager. A lost source is reopened.

    Args:
        source: A device index, a URL, a video file or a GStreamer pipeline.
        name: The name in results and messages.
        regions: Boxes (x1, y1, x2, y2) in pixels, by name. The default is the full frame. They scale with the frame
            if its resolution changes.
        find: Whether to detect objects against the empty scene, and give each one prediction. Otherwise each region
            is classified as a whole.
        detector: A function from a BGR frame to rows that start with x1, y1, x2, y2. It replaces the built-in
            detector, and implies `find`.
        rate: The maximum number of frames to process per second. The default is all with `find`, and 15 without.
        gate: Without `find`, a region is skipped while no part of it has changed by this fraction of full brightness.
        smoothing: Without `find`, the number of consecutive frames that must disagree before a label changes.
        repeat: Whether a file restarts at its end.
        realtime: If false, every frame of a file is read, as fast as the frames are processed.
        capture_size: The (width, height) to request from a device.
        capture_rate: The frames per second to request from a device.
        capture_format: The pixel format to request from a device, as a FourCC code such as "MJPG".

    Attributes:
        layout: The regions and the `find` option. It may be replaced at any time.
        region_errors: The error of each region that extends outside the frame, by name.

    Raises:
        DataError: `source` or an option is invalid.
    """

    def __init__(
        self,
        source: int | str | os.PathLike[str],
        *,
        name: str = "camera",
        regions: Mapping[str, Sequence[int]] | None = None,
        find: bool = False,
        detector: Detector | None = None,
        rate: float | None = None,
        gate: float = 0.04,
        smoothing: int = 3,
        repeat: bool = False,
        realtime: bool = True,
        capture_size: Size | None = None,
        capture_rate: float | None = None,
        capture_format: str | None = None,
    ) -> None:
        self.name = validate_camera_name(name)
        self.layout = Layout.from_options(regions, find or detector is not None)
        _validate_options(rate, gate, smoothing)
        self.rate = rate
        self.gate = gate
        self.smoothing = int(smoothing)
        self.region_errors: Mapping[str, Message] = {}
        self._detector = detector
        self._capture = Capture(source, name, repeat, realtime, CaptureMode(capture_size, capture_rate, capture_format))
        self._empty_scene_setting = f"camera/{name}/empty"
        self._empty_scene: bytes | None = None
        self._track_ids = itertools.count(1)
        self._refresh_requested = threading.Event()
        self._last_labels: list[str] | None = None
        self._is_open = False
        self._session: TrackingSession | None = None
        self._history = FrameHistory()
        self._processed_size: Size | None = None
        self._move_count = 0
        self._moved_at: float | None = None
        self._move_warning: Message | None = None

    def __enter__(self) -> "Camera":
        self._capture.start(every_frame=self.layout.find)
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the source, and end `watch` and `steps`. Any thread may call this."""
        self._capture.close()

    @property
    def regions(self) -> Mapping[str, Box | None]:
        """The box of each region by name, in pixels of the last frame. None stands for the full frame."""
        layout = self.layout
        size = self.frame_size
        return {name: layout.scale_region(name, size) for name in layout.regions} if size else layout.regions

    @property
    def frame_size(self) -> Size | None:
        """The (width, height) of the last frame, or None before the first."""
        return self._capture.frame_size

    @property
    def warnings(self) -> list[Message]:
        """The current warnings: about the capture mode, a move of the camera, the empty scene and the classes."""
        session = self._session
        warnings = [warning for warning in (self._capture.mode_warning, self._move_warning) if warning]
        return warnings + (session.get_warnings() if session else [])

    @property
    def notes(self) -> list[str]:
        """The text of each of `warnings`."""
        return [warning.text for warning in self.warnings]

    @property
    def frame(self) -> np.ndarray | None:
        """The latest frame, BGR uint8 [height, width, 3], or None while the source is lost or stalled."""
        return self._capture.latest_pixels

    def next_frame(self) -> np.ndarray:
        """Wait for a new frame, so that the last frame of a stalled source is never added as an example.

        Returns:
            A BGR uint8 array of shape [height, width, 3].

        Raises:
            ConnectionError: The source is offline or stalled. The error is also a `CilError`.
        """
        return self._capture.wait_for_new_frame()

    def health(self) -> CaptureHealth:
        """Return the status of the source: whether it is online, its frame counts, its moves and its current error."""
        return replace(self._capture.get_health(), moves=self._move_count, moved_at=self._moved_at)

    def refresh(self) -> None:
        """Classify the current scene again even if it has not changed, for example after examples were added."""
        self._refresh_requested.set()

    def mark_empty(self, classifier: Classifier, frame: np.ndarray | None) -> None:
        """Store the empty scene of this camera in the state, as a change that can be undone.

        Args:
            classifier: The classifier whose state stores it.
            frame: A BGR frame with no object in view, or None to delete the stored one.

        Raises:
            StateError: The state cannot be written.
        """
        classifier.set_setting(self._empty_scene_setting, None if frame is None else encode_jpeg(frame))
        self.refresh()

    def crop_region(self, frame: np.ndarray, region: str) -> np.ndarray:
        """Return a view of one region of a frame.

        Args:
            frame: A frame of this camera.
            region: The name of the region.

        Raises:
            NotFoundError: There is no such region.
            PictureError: The region extends outside `frame`.
        """
        return frame[get_slices(self.layout.resolve_box(region, (frame.shape[1], frame.shape[0]), self.name))]

    def dismiss_move_warning(self) -> None:
        """Remove the `camera_moved` warning from `warnings`. A new layout or empty scene also removes it."""
        self._move_warning = None

    def review_burst(self, region: str, crops: Sequence[np.ndarray]) -> list[ExclusionReason | None]:
        """Decide which frames of a burst to add as examples, for a camera that classifies whole regions.

        The subject is the most prominent object of the first frame that has one. Objects are detected against the
        stored empty scene, or else against the frames that `steps` or `watch` has processed in the last 20 s.

        Args:
            region: The name of the region.
            crops: The results of `crop_region` for the frames, in order.

        Returns:
            For each crop, "empty" or "other_object" if it should be left out, and otherwise None. If no crop shows an
            object, the subject is the state of the scene, and all are kept.

        Raises:
            NotFoundError: There is no such region.
        """
        size = self.frame_size
        if not crops or size is None:
            return [None] * len(crops)
        box = self.layout.resolve_box(region, size, self.name)
        empty_frame = decode_empty_frame(self._empty_scene, size)[get_slices(box)] if self._empty_scene else None
        return review_burst(crops, self._history.crop_frames(box, size), empty_frame)

    def watch(self, classifier: ClassifierProtocol) -> Iterator[Any]:
        """Classify the source until the file ends or the camera is closed.

        Args:
            classifier: The classifier.

        Yields:
            With `find`, a `TrackPrediction` for each object that leaves. Otherwise, a `RegionPrediction` each time that
            a region is classified.

        Raises:
            DataError: The camera is not open, the file has no frames, or the detector's output is malformed.
            PictureError: Every region extends outside the frame.
        """
        for result in self.steps(classifier, classify_active_tracks=False):
            yield from result.sightings
            yield from result.verdicts

    def steps(self, classifier: ClassifierProtocol, classify_active_tracks: bool = True) -> Iterator[FrameResult]:
        """Classify the source frame by frame, until the file ends or the camera is closed.

        Args:
            classifier: The classifier.
            classify_active_tracks: Whether an object that stays in view gets a provisional prediction.

        Yields:
            The results of each processed frame.

        Raises:
            DataError: The camera is not open, the file has no frames, or the detector's output is malformed.
            PictureError: Every region extends outside the frame.
        """
        if not self._is_open:
            raise DataError(
                "The camera is not open. Use it as: with Camera(...) as camera:",
                code="camera_not_open",
                camera=self.name,
            )
        while not self._capture.is_exhausted():
            layout = self.layout
            self._session = None
            if layout.find:
                results = self._track_objects(classifier, layout, classify_active_tracks)
            else:
                results = self._classify_regions(classifier, layout)
            for result in results:
                for event in result.events:
                    if event.code == "camera_moved":
                        self._move_count += 1
                        self._moved_at = event.fields["time"]
                        self._move_warning = event
                yield replace(result, layout=layout)
            if self.layout is not layout:
                self.dismiss_move_warning()

    def _iterate_frames(self, layout: Layout, max_rate: float) -> Iterator[tuple[Frame | None, list[Message]]]:
        """Yield each frame with its events, or None during an outage, until the source ends or the layout changes."""
        next_time = -math.inf
        while self.layout is layout and not self._capture.is_exhausted():
            frame = self._capture.take_frame(every_frame=layout.find)
            if frame is None:
                if self.frame_size and not self.health().online:
                    yield None, []
                continue
            events = self._list_source_events(frame)
            if events or frame.time + 1e-3 >= next_time:
                next_time = max(next_time + 1 / max_rate, frame.time + 0.5 / max_rate)
                yield frame, events

    def _list_source_events(self, frame: Frame) -> list[Message]:
        """Return the events of a gap and of a change of resolution before `frame`."""
        events = []
        fields = {"camera": self.name, "time": time.time(), "seconds": round(frame.time, 3)}
        if frame.gap:
            text = f"Camera {self.name!r} gave no frames for {frame.gap:.1f} s. What passed meanwhile was not seen."
            events.append(Message("stream_gap", text, fields | {"duration": round(frame.gap, 2)}))
        previous_size = self._processed_size or frame.size
        self._processed_size = frame.size
        if frame.size != previous_size:
            text = (
                f"Camera {self.name!r} changed from {previous_size[0]} x {previous_size[1]} to {frame.size[0]} x "
                f"{frame.size[1]} pixels. Its regions were scaled."
            )
            sizes = {"size": list(frame.size), "previous_size": list(previous_size)}
            events.append(Message("resolution_changed", text, fields | sizes))
        return events

    def _resolve_regions(self, layout: Layout, frame_size: Size) -> dict[str, Box]:
        """Return the boxes of the regions that fit in `frame_size`, and record the errors of the others."""
        boxes = {}
        errors = {}
        for region in layout.regions:
            try:
                boxes[region] = layout.resolve_box(region, frame_size, self.name)
            except PictureError as error:
                errors[region] = error
        previous_errors = self.region_errors
        self.region_errors = {region: error.to_message() for region, error in errors.items()}
        if not boxes:
            raise next(iter(errors.values()))
        if self.region_errors != previous_errors:
            for error in errors.values():
                log_warning(Message(error.code, f"{error} The other regions are still processed.", error.fields))
        return boxes

    def _poll_model_change(self, classifier: ClassifierProtocol) -> bool:
        """Return whether the labels have changed, or `refresh` was called, since the last poll."""
        labels = classifier.labels
        has_changed = self._refresh_requested.is_set() or labels != self._last_labels
        self._last_labels = labels
        if has_changed:
            self._refresh_requested.clear()
        return has_changed

    def _read_empty_scene(self, classifier: ClassifierProtocol) -> bytes | None:
        """Return the stored empty scene. While the state is lost, return the last one read, so tracking continues."""
        with suppress(StateError):
            self._empty_scene = classifier.setting(self._empty_scene_setting)
        return self._empty_scene

    def _classify_regions(self, classifier: ClassifierProtocol, layout: Layout) -> Iterator[FrameResult]:
        rate = self.rate or _DEFAULT_REGION_RATE
        max_duration = max(1 / rate, _MIN_EVENT_SECONDS / self.smoothing)
        pipeline = None
        for frame, events in self._iterate_frames(layout, rate):
            if frame is None:
                yield FrameResult(None)
                continue
            started_at = time.monotonic()
            initial_frame_count = self.health().frames
            if pipeline is None or events:  # No label from before an interruption is kept.
                pipeline = RegionPipeline(self.name, classifier, self.gate, self.smoothing)
            if self._poll_model_change(classifier):
                pipeline.invalidate_predictions()
                self._read_empty_scene(classifier)
            self._history.add_frame(frame)
            boxes = self._resolve_regions(layout, frame.size)
            crops = {region: frame.pixels[get_slices(box)] for region, box in boxes.items()}
            yield FrameResult(frame, sightings=pipeline.classify_regions(crops, frame.time), events=events)
            if self._capture.realtime and time.monotonic() - started_at > max_duration:
                self._capture.record_missed_frames(self.health().frames - initial_frame_count - 1)

    def _track_objects(
        self, classifier: ClassifierProtocol, layout: Layout, classify_active_tracks: bool
    ) -> Iterator[FrameResult]:
        """Process frames in one session, until the source ends, or the layout or the stored empty scene changes."""
        empty_scene = self._read_empty_scene(classifier)
        session = self._session = TrackingSession(
            self.name,
            classifier,
            partial(self._resolve_regions, layout),
            self._detector,
            empty_scene,
            self._track_ids,
            lambda: self._capture.backlog_seconds > _BEHIND_BACKLOG_SECONDS,
            classify_active_tracks,
        )
        for frame, events in self._iterate_frames(layout, self.rate or math.inf):
            if frame is None:
                yield from session.handle_outage(self.health().gap)
                continue
            if events:
                yield FrameResult(None, events=events)
            if self._poll_model_change(classifier):
                new_empty_scene = self._read_empty_scene(classifier)
                if new_empty_scene != empty_scene:
                    # With a new empty scene, the user has declared that nothing in view is an object.
                    yield from session.finish_tracks(discard_objects=new_empty_scene is not None)
                    self.dismiss_move_warning()
                    return
                session.invalidate_predictions()
            yield from session.process_frame(frame)
        yield from session.finish_tracks()


def _validate_options(rate: float | None, gate: float, smoothing: int) -> None:
    # The values are reported as text, because NaN is not valid JSON.
    if rate is not None and not rate >= 0.001:
        raise DataError(
            f"The rate must be at least 0.001 frames per second, such as 5, not {rate}.",
            code="frame_rate_invalid",
            value=str(rate),
        )
    if not 0 <= gate <= 1:
        raise DataError(
            f"The gate must be from 0 (off) to 1, such as 0.04, not {gate}.", code="gate_invalid", value=str(gate)
        )
    if not 1 <= smoothing <= 1000 or smoothing % 1:
        raise DataError(
            f"Smoothing must be a whole number of frames from 1 (off) to 1000, not {smoothing}.",
            code="smoothing_invalid",
            value=str(smoothing),
        )
