"""The tables of a run or a state, and all statements that modify them."""

import secrets
import sqlite3
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from ..errors import StateError
from .operations import Change, Setting, VectorKey, collect_example_hashes, iterate_operations

if TYPE_CHECKING:
    import numpy as np

_RECORD_COLUMNS = "data BLOB, crc INTEGER"
_STAGED_TABLES = {
    "vectors": f"(example TEXT, space TEXT, {_RECORD_COLUMNS}, PRIMARY KEY (example, space))",
    "crops": f"(example TEXT PRIMARY KEY, {_RECORD_COLUMNS})",
    "arrays": f"(name TEXT PRIMARY KEY, {_RECORD_COLUMNS})",
}
_TABLES = _STAGED_TABLES | {
    "meta": "(key TEXT PRIMARY KEY, value TEXT)",
    "changes": f"(id TEXT PRIMARY KEY, {_RECORD_COLUMNS})",
    "checkpoints": f"(name TEXT PRIMARY KEY, {_RECORD_COLUMNS})",
}
# This table is optional. The first idempotency record creates it, and a reader that does not know it loses nothing.
_CREATE_REQUESTS_TABLE = f"CREATE TABLE IF NOT EXISTS requests (key TEXT PRIMARY KEY, {_RECORD_COLUMNS})"


def create_tables(connection: sqlite3.Connection) -> None:
    """Create each required table that `connection` lacks."""
    for table, columns in _TABLES.items():
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} {columns}")


def has_table(connection: sqlite3.Connection, table: str) -> bool:
    """Return whether the database of `connection` has `table`."""
    query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?"
    return connection.execute(query, (table,)).fetchone() is not None


def compute_metadata_crc(metadata: Mapping[str, str]) -> str:
    """Return the CRC-32 of `metadata`, less its "crc" and "revision" keys, in decimal."""
    keys = sorted(metadata.keys() - {"crc", "revision"})
    return str(zlib.crc32(msgspec.json.encode({key: metadata[key] for key in keys})))


def write_metadata(connection: sqlite3.Connection, entries: Mapping[str, str]) -> None:
    """Set `entries` in the `meta` table of `connection`, and update the table's checksum."""
    metadata = dict(connection.execute("SELECT key, value FROM meta")) | dict(entries)
    metadata["crc"] = compute_metadata_crc(metadata)
    connection.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", metadata.items())


def write_changes(connection: sqlite3.Connection, changes: Iterable[Change]) -> None:
    """Insert or replace rows of the log.

    Args:
        connection: A connection inside a transaction.
        changes: The changes to write.

    Raises:
        StateError: A change does not match the schema. Writing it would make the whole file unreadable.
    """
    for change in changes:
        data = msgspec.json.encode(change)
        try:
            msgspec.json.decode(data, type=Change)
        except msgspec.ValidationError as error:
            raise StateError(
                f"The change cannot be stored, and nothing was modified: {error}. Check the system clock.",
                code="change_invalid",
                reason=str(error),
            ) from error
        connection.execute("INSERT OR REPLACE INTO changes VALUES (?, ?, ?)", (change.id, data, zlib.crc32(data)))


class Writer:
    """A write connection. It stages data in temporary tables, which takes no lock, and moves it in on commit.

    Args:
        connection: A connection in autocommit mode to a database of the current format.
        metadata: The entries of the `meta` table that each change sets.
    """

    def __init__(self, connection: sqlite3.Connection, metadata: dict[str, str]) -> None:
        self._connection = connection
        self._metadata = metadata
        self._last_flushed_row = 0
        for table, columns in _STAGED_TABLES.items():
            connection.execute(f"CREATE TEMP TABLE staged_{table} {columns}")

    def stage_vector(self, key: VectorKey, vector: "np.ndarray") -> None:
        """Stage an example's vector.

        Args:
            key: The example's hash and its domain's fingerprint.
            vector: A one-dimensional array. It is stored as float16.

        Raises:
            StateError: A value is not finite in float16.
        """
        from .validation import validate_vectors

        vector = vector.astype("<f2")
        try:
            validate_vectors([vector], None)
        except ValueError as error:
            raise StateError(
                f"An image was not added: {error}. Use another back end or precision.",
                code="embedding_not_finite",
                example=key[0],
            ) from error
        self._insert_record("staged_vectors", key, vector.tobytes())

    def stage_crop(self, example_hash: str, data: bytes) -> None:
        """Stage `data`, a JPEG file, as the crop of `example_hash`."""
        self._insert_record("staged_crops", (example_hash,), data)

    def stage_array(self, name: str, data: bytes) -> None:
        """Stage `data`, a safetensors file or the content of a setting, under `name`."""
        self._insert_record("staged_arrays", (name,), data)

    def pin_vectors(self, keys: Iterable[VectorKey]) -> set[VectorKey]:
        """Stage the stored vectors of `keys`, so that a concurrent purge cannot lose them. Return all staged keys."""
        query = "INSERT OR IGNORE INTO staged_vectors SELECT * FROM vectors WHERE example = ? AND space = ?"
        self._connection.executemany(query, keys)
        self._mark_flushed()
        return set(self._connection.execute("SELECT example, space FROM staged_vectors"))

    def read_staged_vectors(self, keys: Iterable[VectorKey]) -> "dict[VectorKey, np.ndarray]":
        """Return the one-dimensional float16 vector of each of `keys` that is staged."""
        import numpy as np

        vectors = {}
        for key in keys:
            cursor = self._connection.execute("SELECT data FROM staged_vectors WHERE example = ? AND space = ?", key)
            if row := cursor.fetchone():
                vectors[key] = np.frombuffer(row[0], "<f2")
        return vectors

    def has_vector(self, example_hash: str, fingerprint: str) -> bool:
        """Return whether a vector of `example_hash` with this `fingerprint` is staged or stored."""
        for table in ("staged_vectors", "vectors"):
            query = f"SELECT 1 FROM {table} WHERE example = ? AND space = ?"
            if self._connection.execute(query, (example_hash, fingerprint)).fetchone():
                return True
        return False

    def flush(self) -> None:
        """Store the vectors staged so far, before any change refers to them, so that they survive an interruption."""
        with self.lock_database():
            query = "INSERT OR IGNORE INTO vectors SELECT * FROM staged_vectors WHERE rowid > ?"
            self._connection.execute(query, (self._last_flushed_row,))
        self._mark_flushed()

    @contextmanager
    def lock_database(self) -> Iterator[None]:
        """Run the block as one SQLite transaction under the write lock. It commits unless the block raises."""
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def write_log(self, stored_changes: Mapping[str, Change], log: Sequence[Change]) -> None:
        """Make the stored log equal to `log`, and store the staged data that it refers to. Needs `lock_database`.

        Args:
            stored_changes: The changes that the file has now, by id.
            log: The complete new log.
        """
        connection = self._connection
        query = "SELECT example FROM staged_vectors UNION SELECT example FROM staged_crops"
        staged_hashes = {example_hash for (example_hash,) in connection.execute(query)}
        if staged_hashes:
            self._delete_examples(staged_hashes - collect_example_hashes(log))
        initial_row_count = connection.total_changes
        write_changes(connection, [change for change in log if not _is_stored(change, stored_changes)])
        dropped_ids = stored_changes.keys() - {change.id for change in log}
        connection.executemany("DELETE FROM changes WHERE id = ?", zip(dropped_ids))
        for table in _STAGED_TABLES:
            connection.execute(f"INSERT OR IGNORE INTO {table} SELECT * FROM staged_{table}")
        if connection.total_changes > initial_row_count:
            write_metadata(connection, self._metadata | {"revision": secrets.token_hex(8)})
        for table in _STAGED_TABLES:
            connection.execute(f"DELETE FROM staged_{table}")
        self._last_flushed_row = 0

    def erase_unreferenced(self, old_log: Iterable[Change], log: Sequence[Change]) -> None:
        """Overwrite the vectors, crops and settings that `log` does not refer to, and the checkpoint.

        Args:
            old_log: The log that is being replaced. It tells which rows of the `arrays` table are settings.
            log: The complete new log.
        """
        rows = self._connection.execute("SELECT example FROM vectors UNION SELECT example FROM crops")
        self._delete_examples({example_hash for (example_hash,) in rows} - collect_example_hashes(log))
        array_names = _collect_setting_contents(old_log) - _collect_setting_contents(log)
        self._connection.executemany("DELETE FROM arrays WHERE name = ?", zip(array_names))
        self.set_checkpoint()

    def set_checkpoint(self, name: str = "", data: bytes | None = None) -> None:
        """Replace the only checkpoint with `data`, under `name`, or delete it. The revision does not change."""
        self._connection.execute("DELETE FROM checkpoints")
        if data:
            self._insert_record("checkpoints", (name,), data)

    def list_request_keys(self) -> list[str]:
        """Return the key of each idempotency record."""
        if not has_table(self._connection, "requests"):
            return []
        return [key for (key,) in self._connection.execute("SELECT key FROM requests")]

    def write_request(self, key: str, data: bytes, max_count: int) -> None:
        """Set the idempotency record `key` to `data`, and delete all but the `max_count` newest records."""
        self._connection.execute(_CREATE_REQUESTS_TABLE)
        self._connection.execute(
            "INSERT INTO requests VALUES (?, ?, ?) "
            "ON CONFLICT (key) DO UPDATE SET data = excluded.data, crc = excluded.crc",
            (key, data, zlib.crc32(data)),
        )
        self._connection.execute(
            "DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?", (max_count,)
        )

    def read_request(self, key: str) -> bytes | None:
        """Return the idempotency record `key` as this connection sees it, or None. Its checksum is not verified."""
        if not has_table(self._connection, "requests"):
            return None
        row = self._connection.execute("SELECT data FROM requests WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def compact_file(self) -> None:
        """Rewrite the file without its free pages."""
        self._connection.execute("VACUUM")

    def _mark_flushed(self) -> None:
        query = "SELECT coalesce(max(rowid), 0) FROM staged_vectors"
        (self._last_flushed_row,) = self._connection.execute(query).fetchone()

    def _delete_examples(self, hashes: Collection[str]) -> None:
        """Delete the vectors and crops of `hashes`. The `secure_delete` pragma overwrites them with zeros."""
        for table in ("vectors", "crops", "staged_vectors", "staged_crops"):
            self._connection.executemany(f"DELETE FROM {table} WHERE example = ?", zip(hashes))

    def _insert_record(self, table: str, key: tuple[str, ...], data: bytes) -> None:
        values = (*key, data, zlib.crc32(data))
        placeholders = ", ".join("?" * len(values))
        self._connection.execute(f"INSERT OR IGNORE INTO {table} VALUES ({placeholders})", values)


def _is_stored(change: Change, stored_changes: Mapping[str, Change]) -> bool:
    stored_change = stored_changes.get(change.id)
    return change is stored_change or change == stored_change  # The identity test avoids comparing every add.


def _collect_setting_contents(changes: Iterable[Change]) -> set[str]:
    """Return the names of the rows of the `arrays` table that the settings in `changes` refer to."""
    settings = (operation for operation in iterate_operations(changes) if isinstance(operation, Setting))
    return {setting.content for setting in settings if setting.content}
