"""The review queue, which the API calls the inbox: unknown or low-confidence camera frames that await a label."""

import math
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..camera import RegionPrediction
from ..classifier import Classifier
from ..errors import NotFoundError
from ..images.preprocessing import ImageSource, encode_stored_crop
from ..results import Framing, Prediction
from ..scoring.clustering import cluster_embeddings
from ..scoring.selection import select_informative
from ..video.smoothing import make_thumbnail, measure_change
from .events import EventBus
from .model_manager import ModelManager

REVIEW_CONFIDENCE_THRESHOLD = 0.8  # A known prediction with at least this confidence needs no review.
MIN_FRAME_INTERVAL_SECONDS = 2.0  # Between two queued frames of one region.
_MIN_THUMBNAIL_CHANGE = 0.15  # A frame that differs less from an earlier one shows the same scene.
_MAX_THUMBNAIL_COUNT = 256
_MAX_EVICTION_CANDIDATES = 64  # Eviction compares this many oldest frames with the newest, to bound its cost.


@dataclass(frozen=True)
class ReviewItem:
    """A frame in the review queue.

    Attributes:
        id: The id of the frame.
        camera: The name of its camera.
        region: The name of its region.
        time: The time at which it was captured, in seconds since the epoch.
        prediction: Its current prediction.
        framing: Whether it is the crop of an object or a whole region.
        group: Frames that look alike have the same number. It is valid only within one list.
    """

    id: str
    camera: str
    region: str
    time: float
    prediction: Prediction
    framing: Framing
    group: int = 0


@dataclass(frozen=True)
class _Entry:
    item: ReviewItem
    jpeg: bytes
    embedding: np.ndarray
    spec_digest: str  # Identifies the embedding spec of `embedding`.


class ReviewQueue:
    """A bounded, thread-safe queue in memory. When it is full, it evicts the frame that `cil suggest` would rank last.

    Args:
        capacity: The maximum number of frames. With 0, no frame is queued.
        events: Receives the `inbox` event.
        models: Classifies the frames.
    """

    def __init__(self, capacity: int, events: EventBus, models: ModelManager) -> None:
        self._capacity = capacity
        self._events = events
        self._models = models
        self._entries: dict[str, _Entry] = {}  # Oldest first.
        self._archived_entries: dict[str, _Entry] = {}  # The latest labeled or dismissed frames, which can be restored.
        self._change_ids: dict[str, str | None] = {}  # For each labeled frame, the change that added it as an example.
        self._stale_ids: set[str] = set()
        self._thumbnails: deque[np.ndarray] = deque(maxlen=_MAX_THUMBNAIL_COUNT)
        self._last_times: dict[tuple[str, str], float] = {}
        self._lock = threading.Lock()
        self._reclassification_lock = threading.Lock()
        self._publish_frame_ids()

    def offer_region_frame(self, result: RegionPrediction) -> None:
        """Queue the frame of `result` if it needs review and shows a new scene.

        A region is classified continuously, so each scene is queued only once, even after it is labeled or dismissed.
        """
        source = (result.camera, result.region)
        with self._lock:
            interval = abs(result.time - self._last_times.get(source, math.inf))
            if not self._needs_review(result.raw) or interval < MIN_FRAME_INTERVAL_SECONDS:
                return
            thumbnail = make_thumbnail(result.pixels)
            if any(measure_change(thumbnail, other) < _MIN_THUMBNAIL_CHANGE for other in self._thumbnails):
                return
            self._thumbnails.append(thumbnail)
            self._last_times[source] = result.time
        self.offer_frame(result.camera, result.region, result.time, result.raw, result.pixels, "frame")

    def offer_frame(
        self, camera: str, region: str, time: float, prediction: Prediction, pixels: np.ndarray, framing: Framing
    ) -> None:
        """Queue a frame if its prediction is unknown or has low confidence.

        Args:
            camera: The name of the camera.
            region: The name of the region.
            time: The time of the frame, in seconds since the epoch.
            prediction: The prediction for the frame.
            pixels: The frame or crop, uint8 [height, width, 3] in BGR order.
            framing: Which of the two `pixels` is.
        """
        if not self._needs_review(prediction):
            return
        item = ReviewItem(secrets.token_hex(8), camera, region, time, prediction, framing)
        with self._models.lease_classifier() as classifier:
            input_size = classifier.bundle.spec.image_size
            jpeg = encode_stored_crop(ImageSource(pixels, bgr=True).load_image(input_size), input_size)
            entry = _classify_entry(classifier, item, jpeg)
        with self._lock:
            self._entries[item.id] = replace(entry, item=item)
            if len(self._entries) > self._capacity:
                evicted_id = _select_eviction(list(self._entries.values())).item.id
                del self._entries[evicted_id]
                self._change_ids.pop(evicted_id, None)
            self._publish_frame_ids()

    def handle_state_change(self) -> None:
        """Mark every prediction as stale. Restore frames whose change was undone, and archive them after a redo."""
        with self._lock:
            if self._change_ids:
                active_ids = {change.id for change in self._models.current.store.read_catalog().active_changes}
                change_ids = {frame_id: change_id for frame_id, change_id in self._change_ids.items() if change_id}
                labeled_ids = [frame_id for frame_id, change_id in change_ids.items() if change_id in active_ids]
                self._restore_entries(change_ids.keys() - labeled_ids)
                self._archive_entries(labeled_ids)
            self._stale_ids = set(self._entries)

    def list_items(self) -> list[ReviewItem]:
        """Return the queued frames, newest first, with their groups. Stale predictions are computed again first."""
        with self._reclassification_lock, self._models.lease_classifier() as classifier:
            with self._lock:
                stale_entries = [self._entries[frame_id] for frame_id in self._stale_ids & self._entries.keys()]
                self._stale_ids = set()
            updated_entries = [_classify_entry(classifier, entry.item, entry.jpeg) for entry in stale_entries]
            with self._lock:
                self._entries |= {entry.item.id: entry for entry in updated_entries if entry.item.id in self._entries}
                entries = list(reversed(self._entries.values()))
        # After a bundle swap, a frame that was queued meanwhile may have an embedding of the other encoder.
        groups: dict[str, int] = {}
        for spec_digest in dict.fromkeys(entry.spec_digest for entry in entries):
            embeddings = {entry.item.id: entry.embedding for entry in entries if entry.spec_digest == spec_digest}
            clusters = cluster_embeddings(np.array(list(embeddings.values())))
            groups |= {frame_id: len(groups) + cluster for frame_id, cluster in zip(embeddings, clusters, strict=True)}
        return [replace(entry.item, group=groups[entry.item.id]) for entry in entries]

    def get_frame(self, frame_id: str) -> tuple[bytes, Framing]:
        """Return the JPEG file and the framing of the frame `frame_id`.

        Raises:
            NotFoundError: The frame is not in the queue.
        """
        entry = self._entries.get(frame_id)
        if entry is not None:
            return entry.jpeg, entry.item.framing
        if frame_id in self._change_ids:
            raise NotFoundError("This frame has already been labeled.", code="frame_already_labeled", frame=frame_id)
        raise NotFoundError(
            "The inbox has no such frame. It was dismissed, or replaced by a newer one.",
            code="frame_not_found",
            frame=frame_id,
        )

    def mark_labeled(self, frame_ids: Sequence[str], change_id: str | None) -> None:
        """Remove the frames `frame_ids` from the queue for as long as the change `change_id` is not undone."""
        with self._lock:
            known_ids = (self._entries.keys() | self._archived_entries.keys()).intersection(frame_ids)
            self._change_ids |= dict.fromkeys(known_ids, change_id)
            self._archive_entries(frame_ids)

    def dismiss_frames(self, frame_ids: Sequence[str] | None) -> None:
        """Remove the frames `frame_ids` from the queue, or every frame if it is None."""
        with self._lock:
            queued_ids = [frame_id for frame_id in frame_ids or self._entries if frame_id in self._entries]
            for frame_id in queued_ids:
                self._change_ids.pop(frame_id, None)
            self._archive_entries(queued_ids)

    def restore_frames(self, frame_ids: Sequence[str] | None) -> None:
        """Return the dismissed frames `frame_ids` to the queue, or every dismissed frame if it is None.

        Raises:
            NotFoundError: None of `frame_ids` is still in memory.
        """
        with self._lock:
            dismissed_ids = self._archived_entries.keys() - self._change_ids.keys()
            if frame_ids and dismissed_ids.union(self._entries).isdisjoint(frame_ids):
                raise NotFoundError(
                    "The frame cannot be restored: it was purged, or replaced by newer frames.",
                    code="frame_not_restorable",
                    frames=list(frame_ids),
                )
            self._restore_entries(dismissed_ids.intersection(frame_ids or dismissed_ids))

    def purge_archive(self) -> None:
        """Discard the frames that were labeled or dismissed."""
        with self._lock:
            self._archived_entries.clear()
            self._change_ids.clear()

    def _needs_review(self, prediction: Prediction) -> bool:
        return self._capacity > 0 and (prediction.label is None or prediction.confidence < REVIEW_CONFIDENCE_THRESHOLD)

    def _archive_entries(self, frame_ids: Iterable[str]) -> None:
        for frame_id in frame_ids:
            if frame_id in self._entries:
                self._archived_entries[frame_id] = self._entries.pop(frame_id)
        for frame_id in list(self._archived_entries)[: -self._capacity]:
            del self._archived_entries[frame_id]
            self._change_ids.pop(frame_id, None)
        self._publish_frame_ids()

    def _restore_entries(self, frame_ids: Iterable[str]) -> None:
        """Move frames from the archive to the queue. If it overflows, archive the oldest of the other frames."""
        restored_ids = self._archived_entries.keys() & frame_ids
        entries = [*self._entries.values(), *(self._archived_entries.pop(frame_id) for frame_id in restored_ids)]
        entries.sort(key=lambda entry: entry.item.time)
        self._entries = {entry.item.id: entry for entry in entries}
        self._stale_ids |= restored_ids
        excess_count = max(len(entries) - self._capacity, 0)
        other_ids = [frame_id for frame_id in self._entries if frame_id not in restored_ids]
        self._archive_entries(other_ids[:excess_count])

    def _publish_frame_ids(self) -> None:
        self._events.publish_retained("inbox", {"frames": list(reversed(self._entries))})


def _classify_entry(classifier: Classifier, item: ReviewItem, jpeg: bytes) -> _Entry:
    model = classifier.model
    batch = model.embed_pixels(classifier.backend, classifier.pixels(jpeg)[None])
    (prediction,) = model.decide_labels(batch, model.score_embeddings(batch))
    return _Entry(replace(item, prediction=prediction), jpeg, batch.embeddings[0], model.spec.digest)


def _select_eviction(entries: list[_Entry]) -> _Entry:
    """Return the least informative of `entries`, which are ordered oldest first."""
    *older_entries, newest_entry = entries
    candidates = [newest_entry, *reversed(older_entries[:_MAX_EVICTION_CANDIDATES])]  # The newer frame wins a tie.
    # The embeddings of a previous encoder cannot be compared with the others, so those frames are evicted first.
    incomparable = [entry for entry in candidates if entry.spec_digest != newest_entry.spec_digest]
    if incomparable:
        return incomparable[-1]
    predictions = [entry.item.prediction for entry in candidates]
    embeddings = np.array([entry.embedding for entry in candidates])
    return candidates[select_informative(predictions, embeddings, len(candidates))[-1]]
