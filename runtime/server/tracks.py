"""The track registry of a camera that finds objects: the active tracks, and the latest finished ones."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..camera import FrameResult, TrackedObject, TrackPrediction
from ..errors import NotFoundError
from .bursts import BURST_INTERVAL_SECONDS, CapturedImage
from .errors import HttpError
from .events import EventBus

_MAX_FINISHED_TRACK_COUNT = 20
_MOVEMENT_EVENT_INTERVAL_SECONDS = 0.1  # Between two `objects` events in which only boxes have moved.
_POLL_INTERVAL_SECONDS = 0.02
_MIN_BURST_FRAME_COUNT = 3  # A burst lasts at least this long, to see whether the object leaves.
_SKIPPED_BURST_FRAME_COUNT = 2  # In its first frames, an object may still be entering the region.
_SETTLING_SECONDS = 2.0  # After a start or a gap, an object that is in view may take this long to become a track.


class TrackRegistry:
    """Records one camera's tracks, and publishes them as events. It is thread-safe.

    Args:
        camera_name: The name of the camera.
        events: Receives the `verdict` and `objects` events.

    Attributes:
        active_tracks: The objects that are in view.
    """

    def __init__(self, camera_name: str, events: EventBus) -> None:
        self.active_tracks: Sequence[TrackedObject] = ()
        self._camera_name = camera_name
        self._events = events
        self._finished_tracks: deque[TrackPrediction] = deque(maxlen=_MAX_FINISHED_TRACK_COUNT)
        self._first_frame_time: float | None = None  # Of the frames since the latest interruption.
        self._published_summary: object = (False, [])
        self._published_time = -math.inf
        self._lock = threading.RLock()

    def record_frame(self, result: FrameResult) -> None:
        """Record and publish the active and the finished tracks in `result`."""
        with self._lock:
            self.active_tracks = result.objects
            for track in result.verdicts:
                self._finished_tracks.append(track)
                self._events.publish_transient("verdict", serialize_track(track))
        self._publish_active_tracks(result.objects, self._update_settling(result))

    def get_finished_tracks(self) -> list[TrackPrediction]:
        """Return the latest finished tracks, newest first."""
        with self._lock:
            return list(reversed(self._finished_tracks))

    def get_track(self, track_id: int) -> TrackedObject | TrackPrediction:
        """Return the active or recently finished track `track_id`.

        Raises:
            NotFoundError: There is no such track.
        """
        for track in self._list_tracks():
            if track.id == track_id:
                return track
        raise NotFoundError(
            f"Camera {self._camera_name!r} has no object {track_id} in view, or among its last "
            f"{_MAX_FINISHED_TRACK_COUNT}.",
            code="object_not_found",
            camera=self._camera_name,
            object=track_id,
        )

    def get_excluded_track_ids(self, region: str, require_single_object: bool) -> set[int]:
        """Return the ids of the known tracks that are not visible in a region, and so must not become examples.

        Args:
            region: The name of the region.
            require_single_object: Whether it is an error if several objects are visible.

        Raises:
            HttpError: `require_single_object` is true, and it is ambiguous which object is meant.
        """
        with self._lock:
            visible_ids = {track.id for track in self.active_tracks if track.region == region and not track.missing}
            if require_single_object and len(visible_ids) > 1:
                raise HttpError(
                    f"{len(visible_ids)} objects are in view. Select one, or try again when only one is in view.",
                    code="multiple_objects_in_view",
                    status=409,
                    object_count=len(visible_ids),
                )
            return {track.id for track in self._list_tracks()} - visible_ids

    async def capture_next_objects(
        self, region: str, excluded_ids: set[int], object_count: int, frame_count: int, timeout: float
    ) -> list[CapturedImage]:
        """Collect crops of the next objects in a region.

        Args:
            region: The name of the region.
            excluded_ids: The ids of tracks to ignore.
            object_count: The maximum number of objects.
            frame_count: The number of crops of an object that stays in view.
            timeout: How long to wait for objects to appear, in seconds.

        Returns:
            The crops of all of the objects.

        Raises:
            HttpError: No object appeared within `timeout`.
        """
        deadline = time.monotonic() + timeout
        captures: dict[int, asyncio.Future[list[CapturedImage]]] = {}
        while len(captures) < object_count and time.monotonic() < deadline:
            track_ids = {track.id for track in self._list_tracks() if track.region == region}
            new_ids = sorted(track_ids - excluded_ids - captures.keys())
            for track_id in new_ids[: object_count - len(captures)]:
                captures[track_id] = asyncio.ensure_future(self.capture_object(track_id, frame_count))
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if not captures:
            raise HttpError(
                f"No object came into view within {timeout:g} s. Try again while an object passes the camera.",
                code="no_object_appeared",
                status=409,
                timeout=timeout,
            )
        return [crop for crops in await asyncio.gather(*captures.values()) for crop in crops]

    async def capture_object(self, track_id: int, frame_count: int) -> list[CapturedImage]:
        """Collect crops of one object.

        Args:
            track_id: The id of its track.
            frame_count: The number of crops to take if the object stays in view.

        Returns:
            The crops. For an object that leaves, they are the crops of its track.

        Raises:
            NotFoundError: There is no such track.
        """
        crops: list[CapturedImage] = []
        for _ in range(_SKIPPED_BURST_FRAME_COUNT + max(frame_count, _MIN_BURST_FRAME_COUNT)):
            track = self.get_track(track_id)
            if isinstance(track, TrackPrediction):
                return [CapturedImage(pixels, track.framing) for pixels in track.views]
            crops.append(CapturedImage(track.pixels.copy(), track.framing))
            await asyncio.sleep(BURST_INTERVAL_SECONDS)
        return crops[-frame_count:]

    def _list_tracks(self) -> list[TrackedObject | TrackPrediction]:
        with self._lock:
            return [*self._finished_tracks, *self.active_tracks]

    def _update_settling(self, result: FrameResult) -> bool:
        """Return whether frames have been processed for long enough that every object in view has a track."""
        if result.frame is None:
            self._first_frame_time = None
            return False
        if self._first_frame_time is None or result.events:
            self._first_frame_time = result.frame.time
        return result.frame.time - self._first_frame_time >= _SETTLING_SECONDS

    def _publish_active_tracks(self, tracks: Sequence[TrackedObject], is_settled: bool) -> None:
        summary = is_settled, [(track.id, track.missing, track.prediction) for track in tracks]
        now = time.monotonic()
        has_changed = summary != self._published_summary
        if has_changed or (tracks and now - self._published_time >= _MOVEMENT_EVENT_INTERVAL_SECONDS):
            self._published_summary = summary
            self._published_time = now
            objects = list(map(serialize_active_track, tracks))
            data = {"camera": self._camera_name, "changed": has_changed, "settled": is_settled, "objects": objects}
            self._events.publish_retained("objects", data, self._camera_name)


def serialize_active_track(track: TrackedObject) -> dict[str, Any]:
    """Return the entry of the `objects` event for `track`."""
    return track.to_json() | {"reason": track.prediction.reason if track.prediction else None}


def serialize_track(track: TrackPrediction) -> dict[str, Any]:
    """Return the payload of the `verdict` event for the finished `track`."""
    return {"camera": track.camera, "time": track.time} | track.to_json()
