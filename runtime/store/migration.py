"""Conversion of a format 1 log, which relied on names and wall clocks, into changes of format 2."""

import json
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ..common.names import NEGATIVE_LABEL, is_device_id
from .bundle import BaseLayer
from .catalog import Catalog
from .embedding_spec import migrate_format_1_spec
from .merge import create_automatic_change, find_successor_links
from .operations import (
    Add,
    Calibrate,
    Change,
    Count,
    Fitted,
    Hash,
    Join,
    Kind,
    Link,
    Name,
    Operation,
    Prompt,
    Purge,
    Remove,
    Rename,
    resolve_undos,
    sort_changes,
)
from .transaction import Author
from .writer import compute_metadata_crc, write_changes


class _RowData(msgspec.Struct):
    """The fields of every verb that the conversion reads. A class or a domain is an `(id, name)` pair."""

    class_reference: tuple[str, Name | None] | None = msgspec.field(default=None, name="class")
    domain_reference: tuple[str, Name | None] | None = msgspec.field(default=None, name="domain")
    example: Hash | None = None
    origin: tuple[str, Count, str] | None = None  # The device, the time and the operation id.
    host: bool = False
    change: str | None = None
    changes: tuple[str, ...] | None = None


class _Row(msgspec.Struct):
    """A row of the `operations` table. `raw_data` and `data` are the same JSON object, unvalidated and validated."""

    id: str
    time: Count
    change: str
    device: str
    verb: str
    raw_data: dict[str, Any]
    data: _RowData

    @property
    def references(self) -> dict[Kind, tuple[str, str | None]]:
        """The id and the name of the class and of the domain that the row refers to."""
        references: dict[Kind, tuple[str, str | None]] = {}
        if self.data.class_reference:
            references["class"] = self.data.class_reference
        if self.data.domain_reference:
            references["domain"] = self.data.domain_reference
        return references

    @property
    def author(self) -> str:
        """The prefix of the store's id with which the device name ends."""
        return self.device[-6:]


def compute_row_crc(fields: Iterable[object]) -> int:
    """Return the CRC-32 that format 1 stores for `fields`."""
    return zlib.crc32("\n".join(map(str, fields)).encode())


def convert_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Convert the `meta` table of format 1.

    Args:
        metadata: Its entries.

    Returns:
        The entries of format 2.

    Raises:
        ValueError: The entries fail their checksum, or the embedding spec is invalid.
    """
    expected_crc = str(compute_row_crc([metadata.get("space"), metadata.get("method")]))
    if metadata.get("crc", expected_crc) != expected_crc:
        raise ValueError("its metadata fails its checksum")
    metadata = dict(metadata)
    if "space" in metadata:
        spec = migrate_format_1_spec(msgspec.json.decode(metadata["space"], type=dict))
        metadata["space"] = msgspec.json.encode(spec).decode()
    return metadata | {"crc": compute_metadata_crc(metadata)}


def migrate_tables(connection: sqlite3.Connection, changes: list[Change]) -> None:
    """Replace the `operations` table with `changes`, and add checksums to the crops.

    Args:
        connection: A connection inside a transaction that has created the tables of format 2.
        changes: The result of `convert_log`.
    """
    write_changes(connection, changes)
    connection.execute("DROP TABLE operations")
    connection.create_function("crc32", 1, lambda data: zlib.crc32(data) if isinstance(data, bytes) else None)
    connection.execute("ALTER TABLE crops ADD COLUMN crc INTEGER")
    connection.execute("UPDATE crops SET crc = crc32(data)")


def convert_log(connection: sqlite3.Connection, base: BaseLayer | None, store_id: str, is_run: bool) -> list[Change]:
    """Read a log of format 1. The result is deterministic, so two files that share a change convert it alike.

    Args:
        connection: A connection to the database.
        base: The layer that the log is replayed over. Without it, ids that share a name are not joined.
        store_id: The id of the state or the run.
        is_run: Whether the database is a run's.

    Returns:
        The changes. Each one's time becomes its clock.

    Raises:
        ValueError: A row fails its checksum or is invalid.
    """
    rows = sorted(_read_rows(connection), key=lambda row: (row.time, row.id))
    changes = _create_empty_changes(rows)
    active_changes, _ = resolve_undos(sort_changes(changes.values()))
    active_ids = {change.id for change in active_changes}
    # In a run, the last copy of an imported example takes the id that its add has on the device.
    last_copies = {row.data.origin[2]: row.id for row in rows if row.data.origin and row.change in active_ids}
    device_add_ids = {row_id: add_id for add_id, row_id in last_copies.items()}

    adds: dict[str, list[Add]] = defaultdict(list)
    operations: dict[str, list[Operation]] = defaultdict(list)
    names: dict[str, dict[Kind, dict[str, str]]] = defaultdict(dict)
    earlier_adds: list[tuple[Add, bool]] = []
    earlier_training: list[Prompt | Fitted] = []
    for row in rows:
        for kind, (identifier, name) in row.references.items():
            if identifier != NEGATIVE_LABEL:
                names[row.change].setdefault(kind, {})[identifier] = name or ""
        if row.verb == "add":
            add = _convert_add(row, device_add_ids.get(row.id, row.id))
            adds[row.change].append(add)
            earlier_adds.append((add, row.change in active_ids))
        elif operation := _convert_operation(row, earlier_adds, earlier_training, is_run):
            operations[row.change].append(operation)
            if isinstance(operation, Prompt | Fitted):
                earlier_training.append(operation)

    log = [
        replace(change, adds=tuple(adds[change_id]), operations=tuple(operations[change_id]), names=names[change_id])
        for change_id, change in changes.items()
    ]
    log = msgspec.json.decode(msgspec.json.encode(log), type=list[Change])  # Validates every field.
    return _join_equal_names(log, rows, base, Author(store_id)) if base else log


def _read_rows(connection: sqlite3.Connection) -> Iterator[_Row]:
    for *fields, crc in connection.execute("SELECT id, time, change, device, verb, data, crc FROM operations"):
        if compute_row_crc(fields) != crc:
            raise ValueError("a record fails its checksum")
        data = json.loads(str(fields[5]))
        yield msgspec.convert(dict(zip(_Row.__struct_fields__, (*fields[:5], data, data), strict=True)), _Row)


def _create_empty_changes(rows: Sequence[_Row]) -> dict[str, Change]:
    """Return a change for each change id in `rows`, with no adds, operations or names."""
    rows_by_change: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        rows_by_change[row.change].append(row)
    changes: dict[str, Change] = {}
    for change_id, change_rows in rows_by_change.items():
        first_row = change_rows[0]
        last_row = change_rows[-1]
        is_undo = last_row.verb == "undo"
        undoes = last_row.data.change if is_undo else None
        target = changes.get(undoes or "")
        is_local_undo = target is not None and (target.local or target.author != first_row.author)
        changes[change_id] = Change(
            id=change_id,
            author=first_row.author,
            clock=first_row.time,
            time=first_row.time,
            device=first_row.device,
            local=last_row.verb == "merge" or is_local_undo,
            undoes=undoes,
            merges=None if is_undo else last_row.data.changes,
        )
    return changes


def _convert_add(row: _Row, add_id: str) -> Add:
    ids = {f"{kind}_id": identifier for kind, (identifier, _) in row.references.items()}
    origin = row.data.origin[:2] if row.data.origin else None
    return msgspec.convert(row.raw_data | ids | {"id": add_id, "origin": origin}, Add)


def _convert_operation(
    row: _Row, earlier_adds: Sequence[tuple[Add, bool]], earlier_training: Sequence[Prompt | Fitted], is_run: bool
) -> Operation | None:
    """Convert a row other than an add.

    Args:
        row: The row.
        earlier_adds: Each add before `row`, and whether it is active.
        earlier_training: The prompts and fits before `row`.
        is_run: Whether the database is a run's.

    Returns:
        The operation, or None for an undo or a merge, which are attributes of a change.

    Raises:
        ValueError: The verb is unknown, or lacks a field.
    """
    kind, (identifier, _) = next(iter(row.references.items()), (None, ("", None)))
    example_hash = row.data.example
    match row.verb, kind:
        case "undo" | "merge", _ if row.data.change or row.data.changes is not None:
            return None
        case "delete", _ if example_hash:
            add_ids = tuple(add.id for add, _ in earlier_adds if add.example == example_hash)
            return Remove(add_ids, hidden_hashes=() if is_run else (example_hash,), example_count=1)
        case "remove", "class" | "domain":
            # A removal covered everything before it, including the earlier labels of the removed images.
            attribute = f"{kind}_id"
            latest_ids = {add.example: getattr(add, attribute) for add, is_active in earlier_adds if is_active}
            operation_ids = [
                add.id
                for add, _ in earlier_adds
                if identifier in (getattr(add, attribute), latest_ids.get(add.example))
            ]
            if kind == "domain":
                operation_ids += [operation.id for operation in earlier_training if operation.domain_id == identifier]
            return Remove(tuple(operation_ids), kind, (identifier,))
        case "rename", "class" | "domain":
            return msgspec.convert(row.raw_data | {"kind": kind, "id": identifier}, Rename)
        case "calibrate", _:
            return msgspec.convert(row.raw_data, Calibrate)
        case "purge", _:
            return msgspec.convert(row.raw_data, Purge)
        case "prompt" | "fit", "domain" if is_run:
            fields = row.raw_data | {"id": row.id, "domain_id": identifier}
            return msgspec.convert(fields, Prompt if row.verb == "prompt" else Fitted)
    raise ValueError(f"it has an unknown operation, {row.verb[:20]!r}")


def _join_equal_names(log: list[Change], rows: Sequence[_Row], base: BaseLayer, author: Author) -> list[Change]:
    """Append the links and joins that reproduce format 1's rule that ids with one name are one class."""
    catalog = Catalog(base, log)
    links = [*find_successor_links(catalog), *_find_removal_links(catalog, rows)]
    if links:
        catalog = Catalog(base, [*log, create_automatic_change(catalog, author, links)])
    joins = []
    for kind, identities in catalog.identities.items():
        for roots in identities.name_collisions:
            ranked_roots = sorted((root not in identities.base_names, root) for root in roots)
            target, *other_roots = (root for _, root in ranked_roots)
            joins += [Join(kind, root, target) for root in other_roots]
    if not joins:
        return catalog.changes
    return [*catalog.changes, create_automatic_change(catalog, author, joins, local=False)]


def _find_removal_links(catalog: Catalog, rows: Sequence[_Row]) -> Iterator[Link]:
    """Yield the links that keep a class masked if a device removed it after the host imported it under another id."""
    base = catalog.base
    for row in rows:
        if row.verb != "remove":
            continue
        for kind, (identifier, _) in row.references.items():
            identities = catalog.identities[kind]
            if not is_device_id(identifier) or identities.is_in_base(identifier):
                continue
            for base_id, name in identities.base_names.items():
                import_time = base.first_import_times.get(f"{kind}:{base_id}", row.time)
                if name == identities.get_name(identifier) and import_time < row.time:
                    yield Link(kind, identifier, base_id, base.run_id, inherits=True)
