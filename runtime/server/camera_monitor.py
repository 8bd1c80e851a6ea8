"""Runs one camera's pipeline in the server, and routes its results to the events, metrics and review queue."""

import hashlib
import json
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..camera import Camera, FrameResult, RegionPrediction
from ..classifier import Classifier
from ..errors import CilError, Message, log_warning
from ..results import Prediction
from ..video.layout import Layout, normalize_region_name
from .errors import HttpError, describe_exception, flatten_error
from .events import EventBus
from .metrics import Metrics
from .model_manager import ModelManager
from .object_counter import Counts, ObjectCounter
from .review_queue import ReviewQueue
from .tracks import TrackRegistry

_REVIEW_DELAY_SECONDS = 2.0  # An object that stays in view this long is offered for review before it leaves.
_RESTART_DELAY_SECONDS = 1.0
_CAMERA_EVENT_FIELDS = ("online", "size", "error", "code", "fields", "find", "behind", "moved_at", "notes", "warnings")


@dataclass(frozen=True)
class RegionStatus:
    """The current result for one region of a camera.

    Attributes:
        name: The name of the region.
        box: (x1, y1, x2, y2) in pixels of the newest frame, or None for the full frame.
        prediction: The smoothed prediction. It is None if the camera is offline or finds objects.
        counts: The counts of finished tracks, if the camera finds objects.
        error: The reason that the region cannot be processed, or None.
        code: The code of `error`.
        fields: The values that `error` mentions.
    """

    name: str
    box: tuple[int, ...] | None
    prediction: Prediction | None
    counts: Counts | None
    error: str | None
    code: str | None
    fields: dict[str, Any]


@dataclass(frozen=True)
class CameraStatus:
    """The health and the current results of a camera.

    Attributes:
        name: The name of the camera.
        online: Whether frames arrive and are processed.
        gap: The seconds since the last frame, or since the start.
        frames: The number of frames read.
        drops: The number of disconnections.
        gaps: The number of interruptions of the stream, including stalls.
        moves: The number of lasting changes of the view.
        moved_at: The Unix time of the latest of them, or None.
        missed: The number of frames skipped because processing was too slow.
        behind: Whether frames were skipped recently.
        size: The width and height of the newest frame, or None.
        find: Whether the camera finds objects.
        regions: The result for each region.
        regions_revision: A hash that changes whenever someone edits the regions.
        notes: The texts of `warnings`.
        warnings: Conditions that may affect the results.
        error: The failure of the camera or of its first failing region, or None.
        code: The code of `error`.
        fields: The values that `error` mentions.
    """

    name: str
    online: bool
    gap: float
    frames: int
    drops: int
    gaps: int
    moves: int
    moved_at: float | None
    missed: int
    behind: bool
    size: tuple[int, ...] | None
    find: bool
    regions: tuple[RegionStatus, ...]
    regions_revision: str
    notes: tuple[str, ...]
    warnings: tuple[Message, ...]
    error: str | None
    code: str | None
    fields: dict[str, Any]


class CameraMonitor:
    """Supervises one camera.

    Args:
        camera: The camera. Its current layout applies whenever the state stores none.
        models: Classifies the frames.
        events: Receives the camera's events.
        metrics: Counts the predictions.
        review_queue: Receives unknown and low-confidence frames.

    Attributes:
        camera: The camera.
        tracks: Its tracks.
        counter: Its object counts.
    """

    def __init__(
        self, camera: Camera, models: ModelManager, events: EventBus, metrics: Metrics, review_queue: ReviewQueue
    ) -> None:
        self.camera = camera
        self.tracks = TrackRegistry(camera.name, events)
        self.counter = ObjectCounter(camera.name, models, events)
        self._layout_setting = f"camera/{camera.name}/layout"
        self._models = models
        self._events = events
        self._metrics = metrics
        self._review_queue = review_queue
        self._default_layout = camera.layout
        self._layout_lock = threading.Lock()
        self._predictions_by_region: dict[str, Prediction] = {}
        self._offered_track_ids: set[int] = set()
        self._pipeline_error: Message | None = None

    def process_frames(self, stop_event: threading.Event) -> None:
        """Run the camera's pipeline until `stop_event` is set and the camera is closed. Restart it after an error."""
        while not stop_event.is_set():
            try:
                for result in self.camera.steps(self._models):
                    self._pipeline_error = None
                    self._record_frame(result)
            except Exception as error:
                self._report_pipeline_error(error)
                self.tracks.record_frame(FrameResult(None))
            stop_event.wait(_RESTART_DELAY_SECONDS)

    def get_status(self) -> CameraStatus:
        """Return the camera's health and current results."""
        camera = self.camera
        health = camera.health()
        frame = camera.frame
        layout = camera.layout
        region_errors = camera.region_errors
        error = self._pipeline_error
        if health.error:
            error = Message(health.error_code or "camera_offline", health.error, dict(health.error_fields))
        is_online = health.online and error is None
        regions = []
        counts_by_region = self.counter.get_counts() if layout.find else {}
        for name, box in camera.regions.items():
            has_prediction = is_online and not layout.find and name not in region_errors
            prediction = self._predictions_by_region.get(name) if has_prediction else None
            counts = counts_by_region.get(name)
            regions.append(RegionStatus(name, box, prediction, counts, **flatten_error(region_errors.get(name))))
        warnings = list(camera.warnings)
        if health.behind:
            text = (
                "Frames are being skipped, so a brief event may be missed. This machine is too slow for the camera: "
                "use a faster encoder, fewer regions, or --find."
            )
            warnings.append(Message("camera_too_slow", text, {"camera": camera.name}))
        if self.counter.save_error:
            warnings.append(self.counter.save_error)
        return CameraStatus(
            name=camera.name,
            online=is_online,
            gap=health.gap,
            frames=health.frames,
            drops=health.drops,
            gaps=health.gaps,
            moves=health.moves,
            moved_at=health.moved_at,
            missed=health.missed,
            behind=health.behind,
            size=None if frame is None else (frame.shape[1], frame.shape[0]),
            find=layout.find,
            regions=tuple(regions),
            regions_revision=_compute_regions_revision(layout),
            notes=tuple(warning.text for warning in warnings),
            warnings=tuple(warnings),
            **flatten_error(error or next(iter(region_errors.values()), None)),
        )

    def publish_status(self) -> None:
        """Publish the `camera` event, if the status has changed."""
        status = self.get_status()
        if not status.online:  # Otherwise the last predictions would appear to be current after a reconnection.
            self._clear_predictions()
        values = asdict(status)
        data = {"camera": status.name, "regions": {region.name: region.box for region in status.regions}}
        data |= {name: values[name] for name in _CAMERA_EVENT_FIELDS}
        self._events.publish_retained("camera", data, status.name)

    def store_layout(
        self,
        classifier: Classifier,
        regions: Mapping[str, Sequence[int]] | None,
        find: bool | None,
        previous_names: Mapping[str, str],
        expected_revision: str | None,
    ) -> None:
        """Store a new layout in the state. A region that keeps its name, or is renamed, keeps its id and counts.

        Args:
            classifier: The classifier whose state stores the layout.
            regions: The boxes by name, in pixels of the newest frame, or None to keep the regions.
            find: Whether to find objects, or None to keep that setting.
            previous_names: The current name of each region that is renamed, by its new name.
            expected_revision: The `regions_revision` that the edit is based on, or None to overwrite any.

        Raises:
            HttpError: The regions were edited after `expected_revision`.
            DataError: A name or a box is invalid.
        """
        layout = self._read_layout()  # Another process may have changed it since the last poll.
        revision = _compute_regions_revision(layout)
        if expected_revision not in (None, revision):
            raise HttpError(
                f"The regions of camera {self.camera.name!r} were changed after revision {expected_revision!r}. "
                "Read them again, or omit the revision to overwrite them.",
                code="regions_conflict",
                status=409,
                camera=self.camera.name,
                revision=revision,
            )
        if regions is None and layout is self.camera.layout and layout.size is None:
            # The command line's boxes are stored with the frame size that they currently refer to.
            regions = {name: box for name, box in self.camera.regions.items() if box}
        if regions is not None:
            region_ids = self._assign_region_ids(layout, regions, previous_names)
            layout = Layout.from_options(regions, layout.find, self.camera.frame_size, region_ids)
        if find is not None:
            layout = replace(layout, find=find)
        classifier.set_setting(self._layout_setting, layout.to_bytes())

    def delete_layout(self, classifier: Classifier) -> None:
        """Delete the stored layout from the state of `classifier`, so that the command line's applies."""
        classifier.set_setting(self._layout_setting, None)

    def handle_state_change(self) -> None:
        """Apply the layout that the state stores, and have the camera classify its current view again."""
        with self._layout_lock:
            try:
                layout = self._read_layout()
            except CilError as error:
                log_warning(error.to_message())
                layout = self.camera.layout
            self.counter.set_layout(layout)
            self._apply_layout(layout)
        self.camera.refresh()

    def _assign_region_ids(
        self, layout: Layout, names: Iterable[str], previous_names: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the id of each of `names`: that of the region of `layout` that it continues, or else a new one."""
        current_ids = self.counter.resolve_region_ids(layout)
        renamed_ids = {}
        for name, previous_name in previous_names.items():
            if region_id := current_ids.pop(normalize_region_name(previous_name), None):
                renamed_ids[normalize_region_name(name)] = region_id
        known_ids = current_ids | renamed_ids
        return {name: known_ids.get(normalize_region_name(name)) or secrets.token_hex(8) for name in names}

    def _read_layout(self) -> Layout:
        content = self._models.setting(self._layout_setting)
        return self._default_layout if content is None else Layout.from_bytes(content)

    def _apply_layout(self, layout: Layout) -> None:
        name = self.camera.name
        if layout != self.camera.layout:
            self.camera.layout = layout
            self._clear_predictions()
            self.publish_status()  # Do not wait for the periodic update, which could miss a change that is undone.
            if layout is not self._default_layout:
                text = f"Camera {name!r} uses the regions and the --find setting that are stored in the state."
                log_warning(Message("camera_layout_restored", text, {"camera": name}))

    def _clear_predictions(self) -> None:
        self._predictions_by_region.clear()
        self._events.clear_retained("prediction", self.camera.name)
        self.camera.refresh()

    def _report_pipeline_error(self, error: Exception) -> None:
        message = describe_exception(error)
        if message != self._pipeline_error:
            log_warning(message, include_traceback=not isinstance(error, CilError))
        self._pipeline_error = message

    def _record_frame(self, result: FrameResult) -> None:
        layout = result.layout or self.camera.layout
        if layout == self.camera.layout:  # Otherwise the regions have just been replaced.
            for region_prediction in result.sightings:
                self._record_region_prediction(region_prediction)
        for event in result.events:
            self._events.publish_transient(event.code, event.fields | {"text": event.text})
        if layout.find:
            self.tracks.record_frame(result)
        for track in result.verdicts:
            self.counter.count_track(track, layout)
            self._metrics.record_object(track.label, self.camera.name)
        self._offer_tracks_for_review(result)

    def _record_region_prediction(self, result: RegionPrediction) -> None:
        self._predictions_by_region[result.region] = result.prediction
        self._metrics.record_prediction(result.raw.label, result.camera)
        data = {"camera": result.camera, "region": result.region, "time": result.time, "changed": result.changed}
        self._events.publish_retained("prediction", data | asdict(result.prediction), result.camera, result.region)
        self._review_queue.offer_region_frame(result)

    def _offer_tracks_for_review(self, result: FrameResult) -> None:
        """Offer each track to the review queue once: when it ends, or when it has stayed in view for a while."""
        frame_time = result.frame.time if result.frame else 0
        long_tracks = [track for track in result.objects if frame_time - track.start >= _REVIEW_DELAY_SECONDS]
        for track in (*result.verdicts, *long_tracks):
            if track.prediction and track.id not in self._offered_track_ids:
                self._offered_track_ids.add(track.id)
                self._review_queue.offer_frame(
                    self.camera.name, track.region, time.time(), track.prediction, track.pixels, track.framing
                )
        if result.frame:  # During a gap, the tracks are suspended rather than finished.
            self._offered_track_ids &= {track.id for track in result.objects}


def _compute_regions_revision(layout: Layout) -> str:
    return hashlib.sha256(json.dumps(dict(layout.regions), sort_keys=True).encode()).hexdigest()[:16]
