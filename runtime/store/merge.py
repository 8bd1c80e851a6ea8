"""Reconciliation of a log with a new bundle, and the import of another log into a state or a run."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..common.names import NEGATIVE_LABEL, is_device_id
from ..errors import DataError
from .bundle import BaseLayer
from .catalog import Catalog
from .database import Database
from .operations import (
    KINDS,
    Admit,
    Change,
    Follow,
    Join,
    Kind,
    Link,
    Operation,
    Purge,
    Remove,
    SensorRange,
    collect_tombstones,
    iterate_operations,
)
from .transaction import Author, Transaction, drop_adds


def reconcile_with_base(catalog: Catalog, author: Author, last_run_id: str | None) -> Catalog:
    """Link a log's classes and domains to those of the same name in its bundle.

    The result depends only on the arguments, so a read-only process computes the same change in memory.

    Args:
        catalog: The log, replayed over the bundle.
        author: The store that owns the log.
        last_run_id: The run of the bundle with which the log was last written, if that is known.

    Returns:
        `catalog` itself, or a catalog with one more, automatic change.
    """
    base = catalog.base
    operations: list[Operation] = []
    linked_catalog = catalog
    if catalog.changes and last_run_id not in (None, base.run_id):
        successor_links = find_successor_links(catalog)
        operations = [Follow(base.run_id), *successor_links]
        if successor_links:
            linked_catalog = Catalog(base, [*catalog.changes, create_automatic_change(catalog, author, operations)])
    operations += _find_collision_links(linked_catalog)
    # The host's renames are recorded, so that a class keeps its latest name if a later bundle lacks it.
    names: dict[Kind, dict[str, str]] = {}
    for kind, identities in catalog.identities.items():
        for identifier, name in identities.base_names.items():
            if not is_device_id(identifier) and identities.logged_names.get(identifier, name) != name:
                names.setdefault(kind, {})[identifier] = name
    if not operations and not names:
        return catalog
    return Catalog(base, [*catalog.changes, create_automatic_change(catalog, author, operations, names)])


def create_automatic_change(
    catalog: Catalog,
    author: Author,
    operations: Sequence[Operation],
    names: dict[Kind, dict[str, str]] | None = None,
    local: bool = True,
) -> Change:
    """Create a change whose id and time derive from its content, so that every process creates the same one.

    Args:
        catalog: The catalog that the change follows.
        author: The store that owns the log.
        operations: The change's operations.
        names: The names that it records.
        local: Whether merges skip it.

    Returns:
        The change.
    """
    automatic_count = sum(change.automatic for change in catalog.changes)
    content = msgspec.json.encode([author.id, automatic_count, operations, names])
    return Change(
        id=hashlib.sha256(content).hexdigest()[:12],
        author=author.id,
        device=author.device,
        clock=catalog.clock + 1,
        time=max((change.time for change in catalog.changes), default=0),
        operations=tuple(operations),
        names=names or {},
        local=local,
        automatic=True,
    )


def find_successor_links(catalog: Catalog) -> list[Link]:
    """Return a link from each host id that the bundle of `catalog` lacks to the bundle's new id for the same name."""
    base = catalog.base
    past_links = _collect_past_links(catalog)
    links = []
    for kind, identities in catalog.identities.items():
        new_ids = {
            name: identifier
            for identifier, name in reversed(identities.base_names.items())
            if identifier not in identities.logged_names
        }
        for identifier, name in identities.logged_names.items():
            is_missing = not is_device_id(identifier) and not identities.is_in_base(identifier)
            if is_missing and name and name in new_ids and (kind, identifier, new_ids[name]) not in past_links:
                links.append(Link(kind, identifier, new_ids[name], base.run_id, inherits=True, revision=base.revision))
    return links


@contextmanager
def open_source_state(path: Path, base: BaseLayer) -> Iterator[tuple[Database, Catalog]]:
    """Open a verified private copy of another state.

    Args:
        path: The other state's file. It is only read.
        base: The layer to replay its log over.

    Yields:
        Its database and its catalog.

    Raises:
        StateError: The file is missing, is corrupt, or is not a state.
    """
    source = Database(path, "state", read_only=True, base=base)
    with source.open_private_copy():
        metadata, changes = source.read_log()
        yield source, reconcile_with_base(Catalog(base, changes), Author(metadata["id"]), metadata.get("run"))


def import_log(transaction: Transaction, source_catalog: Catalog, skipped_add_ids: Collection[str] = ()) -> int:
    """Plan the union of two logs. Each change keeps its author, and local changes are not imported.

    Args:
        transaction: A transaction of the receiving store. A second call replaces the plan of the first.
        source_catalog: The other log, replayed over the receiver's bundle, or over the receiving run as a base layer.
        skipped_add_ids: Adds to leave out.

    Returns:
        The number of changes that the import adds, reactivates or modifies.

    Raises:
        DataError: The two logs have different sensor ranges.
    """
    catalog = transaction.catalog
    is_run = transaction.author.is_run
    original_log = {change.id: change for change in catalog.changes}
    log = dict(original_log)
    erased_ids = collect_tombstones([*catalog.changes, *source_catalog.changes]).union(skipped_add_ids)
    imported_ids = []
    clock = catalog.clock
    for change in _select_importable_changes(transaction, source_catalog):
        if is_run:
            change = _convert_for_run(change, catalog)
        if change.id in log:
            log[change.id] = _combine_copies(log[change.id], change, erased_ids)
            if change.id in catalog.excluded_change_ids and not change.is_purge:
                imported_ids.append(change.id)
            continue
        if is_run:  # A run orders changes by arrival, so a device's label applies until the host overrides it.
            clock += 1
            change = replace(change, clock=clock)
        log[change.id] = change
        imported_ids.append(change.id)

    transaction.log = drop_adds(log.values(), erased_ids, catalog.base, is_run)
    transaction.names = {}
    transaction.follow_up_joins = []
    transaction.merges = tuple(imported_ids) or None
    transaction.local = bool(imported_ids)
    if imported_ids:
        merged = transaction.preview_catalog()
        validate_sensor_ranges(merged, catalog.sensor_range, catalog.sensor_ranges)
        find_joins = _find_run_joins if is_run else _find_state_joins
        for kind in KINDS:
            transaction.follow_up_joins += find_joins(transaction, kind, merged, source_catalog)
    modified_ids = [change.id for change in transaction.log if original_log.get(change.id, change) != change]
    return len({*imported_ids, *modified_ids})


def validate_sensor_ranges(
    catalog: Catalog, sensor_range: SensorRange | None, accepted_ranges: Collection[SensorRange] = ()
) -> None:
    """Check that incoming examples were decoded with the receiver's sensor range.

    Args:
        catalog: A catalog that contains the incoming examples.
        sensor_range: The receiver's range. If it is None, any range is accepted.
        accepted_ranges: Other ranges that the receiver already contains.

    Raises:
        DataError: `catalog` has another range.
    """
    other_ranges = set(catalog.sensor_ranges) - {sensor_range, *accepted_ranges}
    if sensor_range and other_ranges:
        raise DataError(
            f"The other state uses the sensor range {min(other_ranges)}, but this one uses {sensor_range}. "
            "Add its images here instead, and give every device the same --range. Nothing was changed.",
            code="sensor_range_conflict",
            sensor_range=list(sensor_range),
            other_range=list(min(other_ranges)),
        )


def _collect_past_links(catalog: Catalog) -> set[tuple[str, str, str]]:
    """Return every link to the current run, even an undone one. A pair is linked only once, so that an undo lasts."""
    return {
        (operation.kind, operation.id, operation.into)
        for operation in iterate_operations(catalog.changes)
        if isinstance(operation, Link) and operation.run_id == catalog.base.run_id
    }


def _find_collision_links(catalog: Catalog) -> list[Link]:
    """Return a link from each local class or domain to the bundle's of the same name, unless a rename made it so."""
    base = catalog.base
    links = []
    for kind, identities in catalog.identities.items():
        for roots in identities.name_collisions:
            base_roots = [root for root in roots if identities.base_names.get(root) == identities.get_name(root)]
            local_roots = [root for root in roots if not identities.has_base_member(root)]
            if not base_roots or len(local_roots) != 1:
                continue
            if (kind, local_roots[0], base_roots[0]) not in _collect_past_links(catalog):
                links.append(Link(kind, local_roots[0], base_roots[0], base.run_id, revision=base.revision))
    return links


def _select_importable_changes(transaction: Transaction, source_catalog: Catalog) -> Iterator[Change]:
    """Yield the changes of `source_catalog` that apply to the store of `transaction`, in order."""
    catalog = transaction.catalog
    known_ids = {change.id for change in catalog.changes}
    locally_undone_ids = {change.undoes for change in catalog.active_changes if change.local}
    # Only the store that made a change undoes it for everyone. An unknown undo of one of this store's own changes
    # comes from a copy of this store, such as a cloned disk. It is skipped, and so is any redo of it.
    protected_ids = {change.id for change in catalog.changes if transaction.is_own_change(change)}
    for change in source_catalog.changes:
        if change.undoes in protected_ids and change.id not in known_ids:
            protected_ids.add(change.id)
            continue
        is_excluded = change.id in source_catalog.excluded_change_ids or change.id in locally_undone_ids
        if not change.local and (change.is_purge or not is_excluded):
            yield change


def _convert_for_run(change: Change, run_catalog: Catalog) -> Change:
    """Strip what stays on a device. A run takes a class's name and joins only when the class first arrives."""

    def is_new_to_run(kind: Kind, identifier: str) -> bool:
        return not run_catalog.identities[kind].original_names.get(identifier)

    operations: list[Operation] = []
    for operation in change.operations:
        if isinstance(operation, Remove) and operation.operation_ids:
            operations.append(replace(operation, ids=(), hidden_hashes=(), example_count=len(operation.operation_ids)))
        elif isinstance(operation, Admit | Purge) or (
            isinstance(operation, Join) and is_new_to_run(operation.kind, operation.id)
        ):
            operations.append(operation)
    names = {
        kind: {identifier: name for identifier, name in by_id.items() if is_new_to_run(kind, identifier)}
        for kind, by_id in change.names.items()
    }
    return replace(change, held_out=(), operations=tuple(operations), names=names)


def _combine_copies(change: Change, other: Change, erased_ids: set[str]) -> Change:
    """Return the union of two copies of a change. They differ if one log purged a name or skipped an add."""
    if change == other:
        return change
    known_ids = erased_ids | {add.id for add in change.adds}
    adds = change.adds + tuple(add for add in other.adds if add.id not in known_ids)
    operations = change.operations + tuple(
        operation for operation in other.operations if operation not in change.operations
    )
    names = dict(change.names)
    for kind, by_id in other.names.items():
        known_names = names.get(kind, {})
        missing_names = {
            identifier: name for identifier, name in by_id.items() if name and not known_names.get(identifier)
        }
        if missing_names:
            names[kind] = known_names | missing_names
    return replace(change, adds=adds, operations=operations, names=names)


def _find_state_joins(transaction: Transaction, kind: Kind, merged: Catalog, source_catalog: Catalog) -> Iterator[Join]:
    """Yield a join for each pair that two devices created under one name, unless either device keeps both separate."""
    identities = merged.identities[kind]

    def is_kept_separate(first_root: str, second_root: str) -> bool:
        for side in (transaction.catalog.identities[kind], source_catalog.identities[kind]):
            first_roots = set(map(side.find_root, identities.members[first_root])) & side.display_names.keys()
            second_roots = set(map(side.find_root, identities.members[second_root])) & side.display_names.keys()
            if first_roots and second_roots and len(first_roots | second_roots) > 1:
                return True
        return False

    for roots in identities.name_collisions:
        local_roots = [root for root in roots if not identities.has_base_member(root)]
        joined_roots = local_roots[:1]
        for root in local_roots[1:]:
            if any(is_kept_separate(root, other_root) for other_root in joined_roots):
                continue
            joined_roots.append(root)
            for identifier in (root, local_roots[0]):
                transaction.record_name(kind, identifier, identities.original_names[identifier])
            yield Join(kind, root, local_roots[0])


def _find_run_joins(transaction: Transaction, kind: Kind, merged: Catalog, source_catalog: Catalog) -> Iterator[Join]:
    """Give each id that is new to a run its name on the device, and yield the join that the device applies to it."""
    run = transaction.catalog.identities[kind]
    device = source_catalog.identities[kind]
    new_roots = merged.identities[kind].display_names.keys() - run.display_names.keys() - {NEGATIVE_LABEL}
    for root in sorted(new_roots):
        run_name = None if is_device_id(root) else run.original_names.get(root)
        name = run_name or device.get_name(root)
        transaction.record_name(kind, root, name)
        target = device.find_root(root)
        if target == root:
            # A class that the device masked and then added again under the same name is still the run's class.
            masked_ids = (
                identifier
                for identifier, base_name in device.base_names.items()
                if base_name == name == device.get_name(identifier) and identifier not in device.display_names
            )
            target = next(masked_ids, root)
        if target != root:
            yield Join(kind, root, target)
