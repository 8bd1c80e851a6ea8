"""Backups, automatic snapshots and restores. A copy is either complete on the disk or absent."""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from ..errors import CorruptStateError, DataError, StateError
from .counts import read_counts, replace_counts
from .database import Database, is_complete_snapshot, write_database_file
from .files import sync_to_disk
from .idempotency import redact_records
from .operations import Change, collect_tombstones
from .transaction import drop_adds

_MAX_SNAPSHOT_COUNT = 3


def copy_database(database: Database, path: Path) -> None:
    """Write a verified, consistent copy of a database, readable by its owner only.

    Args:
        database: The database. Other processes may use it meanwhile.
        path: A new file. Until it is complete, its name is `PATH.partial`.

    Raises:
        DataError: `path` exists.
        StateError: The database is missing or corrupt, or `path` cannot be written.
    """
    if path.exists():
        raise DataError(f"{path} already exists. Choose a new file name.", code="backup_exists", path=str(path))
    database.verify()
    temporary_path = Path(f"{path}.partial")
    with database.connect_for_reading() as connection:
        if not connection:
            raise database.make_not_found_error()
        try:
            try:
                write_database_file(temporary_path, connection.backup)
                temporary_path.rename(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            sync_to_disk(path.parent)
        except (OSError, sqlite3.OperationalError) as error:
            reason = str(getattr(error, "strerror", error))
            raise StateError(
                f"{path} cannot be written: {reason}. Free some space there, or choose another path.",
                code="backup_unwritable",
                path=str(path),
                reason=reason,
            ) from error


def create_snapshot(database: Database) -> Path:
    """Write an automatic backup beside `database`, delete all but the three newest, and return the new one's path."""
    path = _generate_snapshot_path(database)
    with database.connect_for_writing() as connection:
        connection.execute("BEGIN IMMEDIATE")  # With the write lock, a purge runs entirely before or after the copy.
        older_paths = database.list_snapshots()
        copy_database(database, path)
        complete_paths = list(filter(is_complete_snapshot, older_paths))
        delete_snapshots(complete_paths[: 1 - _MAX_SNAPSHOT_COUNT])
        delete_snapshots(older_path for older_path in older_paths if older_path.suffix == ".partial")
    return path


def delete_snapshots(paths: Iterable[Path]) -> None:
    """Delete the snapshot files in `paths`.

    Raises:
        StateError: A file cannot be deleted.
    """
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise StateError(
                f"The snapshot {path} cannot be deleted: {error.strerror}. It may contain purged data, so delete it.",
                code="snapshot_not_deleted",
                path=str(path),
                reason=error.strerror,
            ) from error


def restore_database(database: Database, source: Database) -> Path | None:
    """Replace the content of a database with a backup, in one transaction, even while other processes use it.

    The backup's purges are applied to the database's snapshots too. A readable database keeps its object counts.

    Args:
        database: The database to replace. It may be missing, empty or corrupt.
        source: The backup, inside its `open_private_copy` block.

    Returns:
        The snapshot of the previous content, or None if there was none.

    Raises:
        DataError: Both arguments are the same file.
        StateError: `database` cannot be written.
    """
    if os.path.exists(database.path) and database.path.samefile(source.path):
        raise DataError(
            f"{source.path} is the {database.kind} itself. Pass a backup of it.",
            code="restore_same_file",
            path=str(source.path),
        )
    database.check_writable()
    _, restored_log = source.read_log()
    purge_ids = {change.id for change in restored_log if change.is_purge}
    snapshot_path = None
    has_new_purge = bool(purge_ids)
    counts = {}
    try:
        if database.exists():
            snapshot_path = create_snapshot(database)
            _, replaced_log = database.read_log()
            has_new_purge = bool(purge_ids - {change.id for change in replaced_log})
            counts = read_counts(database)
    except CorruptStateError:
        has_new_purge = False  # The corrupt file may be the only copy of recent changes, so it is never deleted here.
        if database.path.stat().st_size:
            snapshot_path = database.path.rename(f"{_generate_snapshot_path(database)}-damaged")
        else:
            database.path.chmod(0o600)

    with source.connect_for_reading() as source_connection:
        assert source_connection
        if os.path.lexists(database.path) or not database.create_file(source_connection):
            with database.connect_for_writing() as connection:
                source_connection.backup(connection)
    if counts:
        replace_counts(database, counts)
    if purge_ids:
        _purge_snapshots(database, source, restored_log, delete_unreadable=has_new_purge)
    return snapshot_path


def _purge_snapshots(database: Database, source: Database, log: Sequence[Change], delete_unreadable: bool) -> None:
    """Apply the purges in `log` to every snapshot of `database` except `source`, which is only read."""
    for path in database.list_snapshots():
        if os.path.realpath(path) == os.path.realpath(source.path):
            continue
        if not is_complete_snapshot(path):
            if delete_unreadable:
                delete_snapshots([path])
            continue
        try:
            _apply_purges(Database(path, database.kind, base=database.base), log)
        except CorruptStateError:
            if delete_unreadable:
                delete_snapshots([path])


def _apply_purges(snapshot: Database, purged_log: Sequence[Change]) -> None:
    """Erase from `snapshot` what purges erased from `purged_log`, and keep the rest for undoing the restore."""
    _, changes = snapshot.read_log()
    purged_changes = {change.id: change for change in purged_log}
    # A purge drops the changes of an undone merge without leaving tombstones.
    shared_merges = (change.merges or () for change in changes if change.id in purged_changes)
    dropped_ids = {change_id for merge in shared_merges for change_id in merge} - purged_changes.keys()
    log = [purged_changes.get(change.id, change) for change in changes if change.id not in dropped_ids]
    log = drop_adds(log, collect_tombstones(purged_log), snapshot.base, snapshot.kind == "run")
    if log == changes:
        return
    with snapshot.open_writer() as writer:
        with writer.lock_database():
            writer.erase_unreferenced(changes, log)
            redact_records(snapshot, writer)
            writer.write_log({change.id: change for change in changes}, log)
        writer.compact_file()


def _generate_snapshot_path(database: Database) -> Path:
    return Path(f"{database.path}.snapshot-{datetime.now():%Y%m%d-%H%M%S-%f}")
