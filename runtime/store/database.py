"""The SQLite file of a state or a run: a log of changes, and the vectors, crops and arrays that the log refers to."""

import os
import secrets
import sqlite3
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import CorruptStateError, DataError, StateError
from .bundle import BaseLayer
from .files import publish_file, sync_to_disk
from .operations import Change, VectorKey
from .writer import Writer, compute_metadata_crc, create_tables, has_table, write_metadata

if TYPE_CHECKING:
    import numpy as np

DATABASE_FORMAT = 4
_APPLICATION_IDS = {"state": 0x43494C53, "run": 0x43494C52}  # "CILS" and "CILR"
_LOCK_TIMEOUT_SECONDS = 600
# Substrings of SQLite's messages. Python 3.10 exposes no error code, and a corrupt schema gives a generic one.
_CORRUPTION_MESSAGES = ("malformed", "not a database", "no such", "has no column", "columns but", "decode", "format")
_CHANGE_DECODER = msgspec.json.Decoder(Change)


class Database:
    """A state's or a run's file. Every call opens its own connection, so threads and processes can share the file.

    The file uses a rollback journal rather than WAL, so that it is complete by itself after each commit. A file of an
    earlier format is read as it is, and the first write migrates it. Every method that touches the file raises
    `StateError` if the file cannot be used, or `CorruptStateError` if it fails a check.

    Args:
        path: The file. It need not exist.
        kind: "state" or "run".
        metadata: The entries of the `meta` table that each change sets.
        read_only: Whether to refuse writes.
        base: The layer that the log is replayed over, if known. It validates vectors, and migrates format 1.
    """

    def __init__(
        self,
        path: Path,
        kind: str,
        metadata: dict[str, str] | None = None,
        read_only: bool = False,
        base: BaseLayer | None = None,
    ) -> None:
        self.path = path.absolute()
        self.kind = kind
        self.read_only = read_only
        self.base = base
        self._metadata = metadata or {}
        self._change_cache: dict[tuple[str, int], Change] = {}  # By id and checksum.
        self._private_copy: sqlite3.Connection | None = None

    def exists(self) -> bool:
        """Return whether the file exists.

        Raises:
            StateError: The path is occupied by something that cannot be a database: an empty file, a dangling link
                or a directory. Treating it as absent would hide a loss of data.
        """
        with self._wrap_errors():
            try:
                status = self.path.stat()
            except (FileNotFoundError, NotADirectoryError):
                self._check_links()
                return False
        if not stat.S_ISREG(status.st_mode):
            raise self._make_access_error("it is not a regular file", "Choose another path.")
        if not status.st_size:
            raise self._make_empty_file_error()
        return True

    def read_metadata(self) -> dict[str, str]:
        """Return the `meta` table, or an empty dict if there is no file. Each change sets a new "revision"."""
        with self.connect_for_reading() as connection:
            return self._select_metadata(connection) if connection else {}

    def read_log(self) -> tuple[dict[str, str], list[Change]]:
        """Return the `meta` table and the unsorted changes, as of one moment. Both are empty if there is no file."""
        with self.connect_for_reading() as connection:
            if not connection:
                return {}, []
            return self._select_metadata(connection), self._select_changes(connection)

    def read_vectors(self, keys: Iterable[VectorKey], validate_layout: bool = True) -> "dict[VectorKey, np.ndarray]":
        """Read stored vectors.

        Args:
            keys: The vectors to read.
            validate_layout: Whether to check them against the spec of `base`. Vectors of another spec fail that check.

        Returns:
            A one-dimensional float16 array for each of `keys` that is stored.
        """
        import numpy as np

        from .validation import validate_vectors

        records = {}
        is_index_checked = False
        with self.connect_for_reading() as connection:
            if not connection:
                return {}
            for key in keys:
                if row := self._select_row(connection, "vectors", "example = ? AND space = ?", key):
                    records[key] = self._verify_record(*row[2:])
                elif not is_index_checked:  # Either the vector was never stored, or the index is corrupt.
                    self._check_integrity(connection, "vectors")
                    is_index_checked = True
        with self.wrap_validation_errors():
            vectors = {key: np.frombuffer(data, "<f2") for key, data in records.items()}
            validate_vectors(list(vectors.values()), self.base.spec if self.base and validate_layout else None)
        return vectors

    def list_vector_keys(self) -> set[VectorKey]:
        """Return the key of every stored vector."""
        with self.connect_for_reading() as connection:
            return set(connection.execute("SELECT example, space FROM vectors")) if connection else set()

    def list_crop_hashes(self) -> set[str]:
        """Return the hash of every example that has a stored crop."""
        with self.connect_for_reading() as connection:
            if not connection:
                return set()
            indexed_hashes = {row[0] for row in connection.execute("SELECT example FROM crops")}
            stored_hashes = {row[0] for row in connection.execute("SELECT example FROM crops NOT INDEXED")}
        if indexed_hashes != stored_hashes:
            raise self.make_corruption_error("the index of the table `crops` is wrong")
        return stored_hashes

    def read_crop(self, example_hash: str) -> bytes | None:
        """Return the JPEG crop of `example_hash`, or None if it has none."""
        with self.connect_for_reading() as connection:
            row = connection and self._select_row(connection, "crops", "example = ?", (example_hash,))
        return self._verify_record(*row[1:]) if row else None

    def read_array(self, name: str) -> bytes:
        """Return the row `name` of the `arrays` table. A missing row raises `CorruptStateError`."""
        with self.connect_for_reading() as connection:
            row = connection and self._select_row(connection, "arrays", "name = ?", (name,))
        if not row:
            raise self.make_corruption_error(f"the array {name} is missing")
        return self._verify_record(*row[1:])

    def read_checkpoint(self, name: str) -> bytes | None:
        """Return the checkpoint `name`, or None if it is absent or corrupt, because the caller can recompute it."""
        with self.connect_for_reading() as connection:
            if not connection or _read_format_version(connection) == 1:
                return None
            row = connection.execute("SELECT data, crc FROM checkpoints WHERE name = ?", (name,)).fetchone()
        return row[0] if row and isinstance(row[0], bytes) and zlib.crc32(row[0]) == row[1] else None

    def read_request(self, key: str) -> bytes | None:
        """Return the encoded idempotency record `key`, or None if there is none."""
        with self.connect_for_reading() as connection:
            if not connection or not has_table(connection, "requests"):
                return None
            row = self._select_row(connection, "requests", "key = ?", (key,))
        return self._verify_record(*row[1:]) if row else None

    def list_snapshots(self) -> list[Path]:
        """Return the automatic backups, oldest first, including incomplete and corrupt ones."""
        prefix = f"{self.path.name}.snapshot-"
        return sorted(path for path in self.path.parent.glob("*.snapshot-*") if path.name.startswith(prefix))

    def verify(self) -> None:
        """Check the whole file's structure and checksums, as is done before it is copied, merged or purged."""
        with self.connect_for_reading() as connection:
            if not connection:
                return
            self._check_integrity(connection)
            self._select_metadata(connection)
            self._select_changes(connection)
            key_lengths = {"vectors": 2, "crops": 1, "arrays": 1}
            if has_table(connection, "requests"):
                key_lengths["requests"] = 1
            for table, key_length in key_lengths.items():
                for row in connection.execute(f"SELECT * FROM {table}"):
                    self._verify_record(*row[key_length:])

    def check_writable(self) -> None:
        """Raise `StateError` if the database was opened read-only."""
        if self.read_only:
            raise StateError(f"{self.path} was opened read-only.", code="state_read_only", path=str(self.path))

    def create_file(self, source: sqlite3.Connection | None = None) -> bool:
        """Create the file, readable by its owner only. It appears complete or not at all, so it is never empty.

        Args:
            source: A database to copy. By default, the new file has an empty log.

        Returns:
            False if the file already exists. It is then unchanged.
        """
        self.check_writable()
        # A journal without its file is left by a killed writer. SQLite would replay it into the new file.
        journal_path = Path(f"{self.path}-journal")
        has_journal = os.path.lexists(journal_path)
        if self.exists():
            return False
        # With this name, a purge deletes the temporary file if this process is killed.
        temporary_path = Path(f"{self.path}.snapshot-{secrets.token_hex(4)}.partial")
        populate: Callable[[sqlite3.Connection], None] = source.backup if source else self._initialize_schema
        with self._wrap_errors():
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if has_journal:
                    journal_path.unlink(missing_ok=True)
                write_database_file(temporary_path, populate)
                return publish_file(temporary_path, self.path)
            except (OSError, sqlite3.OperationalError) as error:
                if os.path.lexists(self.path):  # Another process created it, and may have deleted the temporary file.
                    return False
                reason = getattr(error, "strerror", None) or error
                raise self._make_access_error(reason, "Check that its directory is writable and has room.") from error
            finally:
                if os.path.lexists(temporary_path):
                    temporary_path.unlink(missing_ok=True)

    @contextmanager
    def open_writer(self) -> Iterator[Writer]:
        """Yield a `Writer`, after creating or migrating the file if necessary."""
        self.create_file()
        with self.connect_for_writing() as connection:
            connection.execute("BEGIN")
            with connection:
                version = self._check_header(connection)
            if version != DATABASE_FORMAT:
                self.migrate_file(connection)
            yield Writer(connection, self._metadata)

    def migrate_file(self, connection: sqlite3.Connection) -> None:
        """Convert the file to the current format, in one transaction on `connection`."""
        from .migration import migrate_tables

        connection.execute("BEGIN IMMEDIATE")
        with connection:
            version = self._check_header(connection)
            if version == DATABASE_FORMAT:  # Another process migrated it first.
                return
            metadata = self._select_metadata(connection)
            changes = self._select_changes(connection)
            if version == 1:  # Later formats have the current tables, and only lack some fields and operations.
                create_tables(connection)
                migrate_tables(connection, changes)
                write_metadata(connection, metadata)
            connection.execute(f"PRAGMA user_version = {DATABASE_FORMAT}")

    @contextmanager
    def connect_for_writing(self) -> Iterator[sqlite3.Connection]:
        """Yield an autocommit connection to the existing file. Its commits are durable, and its deletions overwrite."""
        self.check_writable()
        with self._wrap_errors(), closing(self._open_connection()) as connection:
            connection.execute("PRAGMA synchronous = EXTRA")
            connection.execute("PRAGMA fullfsync = ON")
            connection.execute("PRAGMA secure_delete = ON")
            yield connection

    @contextmanager
    def connect_for_reading(self) -> Iterator[sqlite3.Connection | None]:
        """Yield a connection inside a read transaction, or None if there is no file."""
        with self._wrap_errors():
            if self._private_copy:
                yield self._private_copy
            elif not self.exists():
                yield None
            else:
                with closing(self._open_connection()) as connection:
                    connection.execute("BEGIN")
                    self._check_header(connection)
                    yield connection

    @contextmanager
    def open_private_copy(self) -> Iterator[sqlite3.Connection]:
        """Serve this object's reads in the block from a verified copy, which no other process can change.

        Yields:
            The connection to the copy. It belongs to the calling thread, and leaves no file behind.

        Raises:
            StateError: There is no file.
        """
        with closing(sqlite3.connect("", isolation_level=None)) as copy:
            with self.connect_for_reading() as connection:
                if not connection:
                    raise self.make_not_found_error()
                connection.backup(copy)
            self._private_copy = copy
            try:
                self.verify()
                yield copy
            finally:
                self._private_copy = None

    @contextmanager
    def wrap_validation_errors(self) -> Iterator[None]:
        """Convert a `ValueError` or a decoding error in the block into a `CorruptStateError`."""
        try:
            yield
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise self.make_corruption_error(error) from error

    def make_corruption_error(self, reason: object) -> CorruptStateError:
        """Return the error that reports this file as corrupt, with `reason` and the newest snapshot."""
        snapshots = list(filter(is_complete_snapshot, self.list_snapshots()))
        source = f"a backup, or its snapshot {snapshots[-1].name}," if snapshots else "a backup"
        return CorruptStateError(
            f"{self.path} is corrupt ({reason}), and was not modified. Replace it with {source} using cil restore. "
            "Without one, the .recover command of sqlite3 saves what can still be read.",
            code="state_corrupt",
            path=str(self.path),
            reason=str(reason),
        )

    def make_not_found_error(self) -> StateError:
        """Return the error that reports that this file does not exist."""
        return StateError(
            f"There is no {self.kind} at {self.path}. Check the path. A state is created by its first change.",
            code="database_not_found",
            path=str(self.path),
        )

    def _make_access_error(self, reason: object, hint: str) -> StateError:
        return StateError(
            f"{self.path} cannot be used: {reason}. {hint}",
            code="state_unusable",
            path=str(self.path),
            reason=str(reason),
        )

    def _make_empty_file_error(self) -> CorruptStateError:
        return CorruptStateError(
            f"{self.path} is empty, so whatever it stored is lost: a copy to it may have failed. "
            f"Replace it with a backup using cil restore, or delete it to start a new {self.kind}.",
            code="state_empty",
            path=str(self.path),
        )

    def _check_links(self) -> None:
        """Raise `StateError` if the file, or a directory above it, is a symbolic link to nothing."""
        for path in (self.path, *self.path.parents):
            if os.path.islink(path) and not os.path.exists(path):
                target = os.readlink(path)
                raise StateError(
                    f"{self.path} cannot be read: {path} is a link to {target}, which does not exist. "
                    f"Mount or restore the target, or delete the link to start a new {self.kind}.",
                    code="state_dangling_link",
                    path=str(self.path),
                    link=str(path),
                    target=target,
                )

    def _open_connection(self) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, uri=True, isolation_level=None)

    def _initialize_schema(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN")
        with connection:
            connection.execute(f"PRAGMA application_id = {_APPLICATION_IDS[self.kind]}")
            connection.execute(f"PRAGMA user_version = {DATABASE_FORMAT}")
            create_tables(connection)
            write_metadata(connection, {"id": secrets.token_hex(8)} | self._metadata)

    def _check_header(self, connection: sqlite3.Connection) -> int:
        """Check that the file is a database of this kind that this release can read, and return its format."""
        (application_id,) = connection.execute("PRAGMA application_id").fetchone()
        (table_count,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
        version = _read_format_version(connection)
        if not table_count:
            raise self._make_empty_file_error()
        if application_id != _APPLICATION_IDS[self.kind]:
            raise StateError(
                f"{self.path} is not a cil {self.kind}, and was not modified. Choose another file.",
                code="not_a_database",
                path=str(self.path),
                kind=self.kind,
            )
        if version > DATABASE_FORMAT:
            raise StateError(
                f"{self.path} has format {version}, but this cil reads formats up to {DATABASE_FORMAT}. Upgrade cil.",
                code="format_too_new",
                path=str(self.path),
                version=version,
                max_version=DATABASE_FORMAT,
            )
        return version

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        """Convert SQLite's errors in the block, and the system's errors about this file, into `CilError`s."""
        try:
            yield
        except UnicodeEncodeError as error:
            raise DataError(
                f"{error.object!r} contains bytes that are not UTF-8, and cannot be stored. Rename it.",
                code="text_not_utf8",
                value=ascii(error.object),
            ) from error
        except UnicodeDecodeError as error:  # SQLite's message may quote corrupt bytes.
            if not any(message.encode() in error.object for message in _CORRUPTION_MESSAGES):
                raise
            raise self.make_corruption_error("its tables cannot be read") from error
        except sqlite3.DatabaseError as error:
            if any(message in str(error) for message in _CORRUPTION_MESSAGES):
                raise self.make_corruption_error(str(error)[:80]) from error
            hint = (
                "Its previous content is unchanged. "
                "Check that its directory and the temporary directory are writable and have room."
            )
            raise self._make_access_error(error, hint) from error
        except OSError as error:
            if error.filename not in (str(self.path), *map(str, self.path.parents)):
                raise
            raise self._make_access_error(error.strerror, "Choose another path.") from error

    def _select_metadata(self, connection: sqlite3.Connection) -> dict[str, str]:
        with self.wrap_validation_errors():
            metadata = msgspec.convert(dict(connection.execute("SELECT key, value FROM meta")), dict[str, str])
            if _read_format_version(connection) == 1:
                from .migration import convert_metadata

                metadata = convert_metadata(metadata)
            if "id" not in metadata or metadata.get("crc") != compute_metadata_crc(metadata):
                raise ValueError("its metadata fails its checksum")
        return metadata

    def _select_changes(self, connection: sqlite3.Connection) -> list[Change]:
        if _read_format_version(connection) == 1:
            from .migration import convert_log

            self._check_integrity(connection, "operations")
            with self.wrap_validation_errors():
                return convert_log(connection, self.base, self._select_metadata(connection)["id"], self.kind == "run")
        cache = self._change_cache
        if not cache:
            self._check_integrity(connection, "changes")
        changes = {}
        with self.wrap_validation_errors():
            for change_id, data, crc in connection.execute("SELECT id, data, crc FROM changes"):
                change = cache.get((change_id, crc)) or _CHANGE_DECODER.decode(self._verify_record(data, crc))
                if change.id != change_id:
                    raise ValueError("a change is stored under the id of another")
                changes[change_id, crc] = change
        self._change_cache = changes
        return list(changes.values())

    def _select_row(self, connection: sqlite3.Connection, table: str, condition: str, key: tuple[str, ...]) -> Any:
        """Return the row with `key`, or None. No checksum covers the index, so the row's own key is compared too."""
        query = f"SELECT * FROM {table} WHERE rowid = (SELECT rowid FROM {table} WHERE {condition})"
        row = connection.execute(query, key).fetchone()
        if not row:
            return None
        has_crc = table != "crops" or _read_format_version(connection) > 1
        if row[: len(key)] != key or len(row) != len(key) + (2 if has_crc else 1):
            raise self.make_corruption_error(f"the index of the table `{table}` is wrong")
        return row

    def _check_integrity(self, connection: sqlite3.Connection, table: str | None = None) -> None:
        """Run SQLite's check on `table`, or on all tables. It detects lost rows, which checksums cannot."""
        query = f"PRAGMA integrity_check({table})" if table else "PRAGMA integrity_check"
        if connection.execute(query).fetchone() != ("ok",):
            raise self.make_corruption_error("it fails SQLite's integrity check")

    def _verify_record(self, data: object = None, *crc: object) -> bytes:
        """Return `data` if it matches `crc`. A crop of format 1 has no `crc`."""
        if not isinstance(data, bytes) or crc not in ((), (zlib.crc32(data),)):
            raise self.make_corruption_error("a record fails its checksum")
        return data


def write_database_file(path: Path, populate: Callable[[sqlite3.Connection], None]) -> None:
    """Write a temporary SQLite file, readable by its owner only, and flush it to the disk.

    Args:
        path: The file. An existing one is replaced.
        populate: Writes the content through the connection that it is given.
    """
    path.unlink(missing_ok=True)
    path.touch(0o600)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("PRAGMA synchronous = OFF")
        populate(connection)
    sync_to_disk(path)


def is_complete_snapshot(path: Path) -> bool:
    """Return whether the snapshot `path` is usable. The name of an incomplete or corrupt one has a suffix."""
    return path.name[-1].isdigit()


def _read_format_version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]
