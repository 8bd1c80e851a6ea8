"""The object counts of a camera. They are kept by region id and class id, and saved in the state in batches."""

import threading
import time
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from ..camera import TrackPrediction
from ..errors import Message, StateError, log_warning
from ..store.counts import (
    UNKNOWN_CLASS_ID,
    CameraCounts,
    CountRecord,
    add_counts,
    read_counts,
    replace_counts,
    sum_counts,
)
from ..store.database import Database
from ..store.identity import Identities
from ..video.layout import Layout
from .events import EventBus
from .model_manager import ModelManager
from .tracks import serialize_track

SAVE_INTERVAL_SECONDS = 300  # At most 288 small transactions a day, which limits the wear of flash storage.
_REMOVED_CLASS_LABEL = "(removed class)"  # For a class whose name is in neither the bundle nor the state.


@dataclass(frozen=True)
class Counts:
    """The finished tracks of a region.

    Attributes:
        since: The Unix time at which counting started, or at which the counts were reset.
        total: The number of tracks.
        unknown: The number of tracks that were classified as unknown.
        labels: The number of tracks of each class by its current name, most frequent first.
        last: The `verdict` event of the latest track since the server started, or None.
    """

    since: float
    total: int
    unknown: int
    labels: dict[str, int]
    last: dict[str, Any] | None


class ObjectCounter:
    """Counts one camera's objects, and publishes the `counts` events. It is thread-safe.

    With a read-only state, the counts start from zero and stay in memory.

    Args:
        camera_name: The name of the camera.
        models: Provides the state and the class ids.
        events: Receives the `counts` events.

    Attributes:
        save_error: The reason that the latest save failed, or None.

    Raises:
        StateError: The state cannot be read.
    """

    def __init__(self, camera_name: str, models: ModelManager, events: EventBus) -> None:
        self.save_error: Message | None = None
        self._camera_name = camera_name
        self._models = models
        self._events = events
        database = models.current.store.database
        self._saved: CameraCounts = {} if database.read_only else read_counts(database).get(camera_name, {})
        self._saving: CameraCounts = {}  # The increments of the transaction that is in progress.
        self._unsaved: CameraCounts = {}
        self._layout = Layout.from_options(None, find=False)
        self._class_ids: dict[str, str] = {}  # Includes former names, because a rename may follow a prediction.
        self._last_tracks: dict[str, tuple[str, dict[str, Any]]] = {}  # The class id and the event, by region id.
        self._lock = threading.RLock()
        self._save_lock = threading.Lock()  # A slow disk blocks only this lock, which the camera never acquires.

    def set_layout(self, layout: Layout) -> None:
        """Start counting in each new region of `layout`, and publish all counts under the current names."""
        with self._lock:
            if layout != self._layout:
                self._events.clear_retained("counts", self._camera_name)
            self._layout = layout
            self._class_ids |= self._get_class_identities().roots_by_name
            if not layout.find:
                return
            records = self._get_records()
            for region, region_id in self.resolve_region_ids(layout).items():
                if region_id not in records or records[region_id].box != layout.regions[region]:
                    self._add_increment(region_id, CountRecord(time.time(), layout.regions[region]))
            self._publish_counts()

    def resolve_region_ids(self, layout: Layout) -> dict[str, str]:
        """Return the id under which each region of `layout` is counted, by name.

        A region with no counts inherits those of a former region with the same box. The command line has no other
        way to express a rename.
        """
        records = self._get_records()
        used_ids = set(layout.region_ids.values())
        former_ids = {record.box: region_id for region_id, record in records.items() if region_id not in used_ids}
        return {
            region: region_id if region_id in records else former_ids.pop(layout.regions[region], region_id)
            for region, region_id in layout.region_ids.items()
        }

    def count_track(self, track: TrackPrediction, layout: Layout) -> None:
        """Count the finished `track`, whose region is one of `layout`."""
        with self._lock:
            self._class_ids |= self._get_class_identities().roots_by_name
            class_id = self._class_ids.get(track.label or "", UNKNOWN_CLASS_ID)
            region_id = self.resolve_region_ids(layout)[track.region]
            record = self._get_records().get(region_id)
            box = record.box if record else layout.regions[track.region]
            self._add_increment(region_id, CountRecord(track.time, box, {class_id: 1}))
            self._last_tracks[region_id] = class_id, serialize_track(track)
            self._publish_counts()

    def get_counts(self) -> dict[str, Counts]:
        """Return the counts of the current regions by name. A region that has never found objects has none."""
        with self._lock:
            records = self._get_records()
            return {
                region: self._describe_record(region_id, records[region_id])
                for region, region_id in self.resolve_region_ids(self._layout).items()
                if region_id in records
            }

    def reset_counts(self) -> None:
        """Set the counts of every region to zero, durably.

        Raises:
            StateError: The state cannot be written. The counts are then unchanged.
        """
        with self._save_lock:
            layout = self._layout
            start_time = time.time()
            region_ids = layout.region_ids if layout.find else {}
            records = {
                region_id: CountRecord(start_time, layout.regions[name]) for name, region_id in region_ids.items()
            }
            database = self._get_database()
            if database.exists():
                replace_counts(database, {self._camera_name: records})
            with self._lock:
                self._saved = {}
                self._unsaved = {}
                self._last_tracks.clear()
                if database.exists():
                    self._saved = records
                self.set_layout(self._layout)

    def save_counts(self) -> None:
        """Add the unsaved counts to the state. After a failure, they are kept for the next call."""
        with self._save_lock:
            with self._lock:
                if not self._unsaved or self._models.current.store.database.read_only:
                    return
                self._saving = self._unsaved
                self._unsaved = {}
            saved = None
            try:
                saved = self._write_increments(self._saving)
                self.save_error = None
            except StateError as error:
                self._report_save_error(error)
            with self._lock:
                if saved is None:
                    self._unsaved = sum_counts(self._saving, self._unsaved)
                else:
                    self._saved = saved
                self._saving = {}
                self._publish_counts()

    def _write_increments(self, increments: CameraCounts) -> CameraCounts | None:
        """Return the stored counts after adding `increments`, or None if they do not warrant creating the state."""
        database = self._get_database()
        if not database.exists():
            if not any(record.class_counts for record in increments.values()):
                return None
            self._models.current.store.create_file()
        return add_counts(database, {self._camera_name: increments})[self._camera_name]

    def _get_database(self) -> Database:
        """Return the state's database. Raise `StateError` if it is corrupt or was deleted, so it is not recreated."""
        store = self._models.current.store
        store.read_catalog()
        if store.read_error:
            raise store.read_error
        return store.database

    def _report_save_error(self, error: StateError) -> None:
        text = f"The counts of camera {self._camera_name!r} are not saved, so a restart would lose the latest. {error}"
        message = Message("counts_not_saved", text, {"camera": self._camera_name, "cause": error.code})
        if message != self.save_error:
            log_warning(message)
        self.save_error = message

    def _get_records(self) -> CameraCounts:
        with self._lock:
            return sum_counts(sum_counts(self._saved, self._saving), self._unsaved)

    def _add_increment(self, region_id: str, increment: CountRecord) -> None:
        self._unsaved = sum_counts(self._unsaved, {region_id: increment})

    def _get_class_identities(self) -> Identities:
        return self._models.current.model_cache.model.catalog.identities["class"]

    def _get_label(self, class_id: str) -> str | None:
        """Return the current name of `class_id`, after any renames and joins, or None for unknown."""
        if class_id == UNKNOWN_CLASS_ID:
            return None
        classes = self._get_class_identities()
        root = classes.find_root(class_id)
        return classes.display_names.get(root) or classes.get_own_name(root) or _REMOVED_CLASS_LABEL

    def _describe_record(self, region_id: str, record: CountRecord) -> Counts:
        counts: Counter[str | None] = Counter()
        for class_id, count in record.class_counts.items():
            counts[self._get_label(class_id)] += count
        known_counts = [(label, count) for label, count in counts.items() if label is not None]
        labels = dict(sorted(known_counts, key=lambda item: (-item[1], item[0])))
        last_event = None
        if region_id in self._last_tracks:
            class_id, event = self._last_tracks[region_id]
            last_event = event | {"label": self._get_label(class_id)}
        return Counts(record.start_time, counts.total(), counts[None], labels, last_event)

    def _publish_counts(self) -> None:
        if not self._layout.find:
            return
        for region, counts in self.get_counts().items():
            data = {"camera": self._camera_name, "region": region} | asdict(counts)
            self._events.publish_retained("counts", data, self._camera_name, region)
