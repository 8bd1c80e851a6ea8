"""The object counts of a state's cameras, in an optional table.

Counts are no part of the log. A write changes neither the revision nor the format, so no process reloads its model,
and no history lists it. A record has class ids and no class names, so a purge has nothing to erase in it.
"""

import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec

from ..errors import Message, log_warning
from .database import Database
from .writer import has_table

UNKNOWN_CLASS_ID = ""

_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS counts (camera TEXT PRIMARY KEY, data BLOB, crc INTEGER)"


class CountRecord(msgspec.Struct, frozen=True):
    """The objects that were counted in one region.

    Attributes:
        start_time: The Unix time at which counting started.
        box: The latest box of the region, or None for the full frame.
        class_counts: The number of objects by class id. Unknown objects have `UNKNOWN_CLASS_ID`.
    """

    start_time: float
    box: tuple[int, int, int, int] | None
    class_counts: dict[str, int] = {}


CameraCounts = dict[str, CountRecord]  # By region id.


def sum_counts(first: Mapping[str, CountRecord], second: Mapping[str, CountRecord]) -> CameraCounts:
    """Return the sum by region id, with the start times of `first` and the boxes of `second`."""
    total = dict(first)
    for region_id, record in second.items():
        if earlier := total.get(region_id):
            class_counts = Counter(earlier.class_counts) + Counter(record.class_counts)
            record = CountRecord(earlier.start_time, record.box, dict(class_counts))
        total[region_id] = record
    return total


def read_counts(database: Database) -> dict[str, CameraCounts]:
    """Return the counts in `database` by camera name. A corrupt record is skipped with a warning.

    Raises:
        StateError: The database cannot be read.
    """
    with database.connect_for_reading() as connection:
        return _select_counts(connection) if connection else {}


def add_counts(database: Database, increments: Mapping[str, CameraCounts]) -> dict[str, CameraCounts]:
    """Add to the stored counts in one transaction. Several processes may add to the counts of one camera.

    Args:
        database: An existing database.
        increments: The counts to add, by camera name.

    Returns:
        The stored counts of every camera, after the addition.

    Raises:
        StateError: The database cannot be written.
    """
    with _lock_table(database) as connection:
        counts = _select_counts(connection)
        for camera, camera_increments in increments.items():
            counts[camera] = sum_counts(counts.get(camera, {}), camera_increments)
            _insert_counts(connection, camera, counts[camera])
    return counts


def replace_counts(database: Database, counts: Mapping[str, CameraCounts]) -> None:
    """Overwrite the stored counts of each camera in `counts`, in one transaction on the existing `database`.

    Raises:
        StateError: The database cannot be written.
    """
    with _lock_table(database) as connection:
        for camera, camera_counts in counts.items():
            _insert_counts(connection, camera, camera_counts)


@contextmanager
def _lock_table(database: Database) -> Iterator[sqlite3.Connection]:
    database.read_metadata()  # Raises if the file is not a state that this release can read.
    with database.connect_for_writing() as connection:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            connection.execute(_CREATE_TABLE)
            yield connection


def _select_counts(connection: sqlite3.Connection) -> dict[str, CameraCounts]:
    if not has_table(connection, "counts"):
        return {}
    counts = {}
    for camera, data, crc in connection.execute("SELECT camera, data, crc FROM counts"):
        if isinstance(data, bytes) and zlib.crc32(data) == crc:
            with suppress(msgspec.DecodeError):
                counts[camera] = msgspec.json.decode(data, type=CameraCounts)
        if camera not in counts:
            text = f"The stored counts of camera {camera!r} are corrupt, so it counts from zero. Check the disk."
            log_warning(Message("counts_corrupt", text, {"camera": str(camera)}))
    return counts


def _insert_counts(connection: sqlite3.Connection, camera: str, counts: CameraCounts) -> None:
    data = msgspec.json.encode(counts)
    connection.execute("INSERT OR REPLACE INTO counts VALUES (?, ?, ?)", (camera, data, zlib.crc32(data)))
