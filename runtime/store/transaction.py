"""Planning of one command's change against a catalog: adding and removing examples, undo, and purge."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ..common.formatting import format_count, quote_name
from ..common.names import NEGATIVE_LABEL, derive_host_id, find_similar_names, generate_device_id, is_device_id
from ..errors import DataError, Message
from ..results import Framing, Lesson, Relabelled
from .bundle import BaseLayer
from .catalog import MIN_SHARED_CLASSES, Catalog
from .operations import (
    KINDS,
    Add,
    Admit,
    Change,
    Fitted,
    HeldOutExample,
    Join,
    Kind,
    Link,
    Operation,
    Prompt,
    Purge,
    Remove,
    Rename,
    SensorRange,
    Setting,
    Target,
    generate_operation_id,
    iterate_operations,
)


@dataclass(frozen=True)
class NewExample:
    """An image to add, with its label and domain names. `Add` describes the other attributes."""

    hash: str
    label: str
    domain: str
    name: str
    correction: bool = False
    sources: tuple[str, ...] = ()
    framing: Framing | None = None


@dataclass(frozen=True)
class Author:
    """The store that makes a change: its id, its display name, and whether it is a run."""

    id: str
    device: str = ""
    is_run: bool = False


class Transaction:
    """The change that one command is building. `Store.open_transaction` writes it.

    Args:
        catalog: The catalog before the change.
        author: The store that makes the change.
        has_vector: Returns whether a vector with the given example hash and fingerprint is stored or staged.
            By default, every vector is assumed to exist.

    Attributes:
        id: The id that the change will have.
        log: The log that the change follows. A merge or a purge replaces it.
        follow_up_joins: The operations of a second, automatic change, which can be undone by itself.
        follow_up_id: The id of that change.
        is_purge: Whether the commit erases all data that the log does not refer to.

    The attributes `adds`, `held_out`, `operations`, `names`, `local`, `automatic`, `parent`, `undoes`, `merges` and
    `sensor_range` become those of the `Change`.
    """

    def __init__(self, catalog: Catalog, author: Author, has_vector: Callable[[str, str], bool] | None = None) -> None:
        self.catalog = catalog
        self.author = author
        self.id = secrets.token_hex(6)
        self.log = catalog.changes
        self.follow_up_joins: list[Join] = []
        self.follow_up_id = secrets.token_hex(6)
        self.is_purge = False
        self.adds: list[Add] = []
        self.held_out: list[HeldOutExample] = []
        self.operations: list[Operation] = []
        self.names: dict[Kind, dict[str, str]] = {}
        self.local = False
        self.automatic = False
        self.parent: str | None = None
        self.undoes: str | None = None
        self.merges: tuple[str, ...] | None = None
        self.sensor_range: SensorRange | None = None
        self._has_vector = has_vector or (lambda example_hash, fingerprint: True)
        self._resolved_ids: dict[tuple[Kind, str], str] = {}

    @property
    def has_change(self) -> bool:
        """Whether the commit will append a change to the log."""
        return bool(self.adds or self.operations) or self.undoes is not None or self.merges is not None

    def is_own_change(self, change: Change) -> bool:
        """Return whether `change` was made in this store, rather than imported from another.

        The author id alone cannot decide that. A copied file or a cloned disk has the same id, host name, machine id
        and inode as its original. But a change from the other copy can only arrive through a merge.
        """
        return self.author.id.startswith(change.author) and change.id not in self.catalog.imported_change_ids

    def record_name(self, kind: Kind, identifier: str, name: str | None = None) -> str:
        """Store an id's name in the change, so that the change can be read without any other change or bundle.

        Args:
            kind: Whether it is a class or a domain.
            identifier: The id.
            name: The name. By default, it is the id's name before any rename.

        Returns:
            `identifier`.
        """
        if identifier != NEGATIVE_LABEL:
            name = name or self.catalog.identities[kind].original_names.get(identifier, "")
            self.names.setdefault(kind, {})[identifier] = name
        return identifier

    def resolve_id(self, kind: Kind, name: str) -> str:
        """Return the id of the class or domain `name`, according to `kind`. A name that is not in use gets a new id."""
        if name == NEGATIVE_LABEL:
            return NEGATIVE_LABEL
        if (kind, name) not in self._resolved_ids:
            self._resolved_ids[kind, name] = self._choose_id(kind, name)
        return self._resolved_ids[kind, name]

    def adopt_names(self, catalog: Catalog) -> None:
        """Make `resolve_id` use the names in `catalog`, which is a preview of this transaction's result."""
        self._resolved_ids = {
            (kind, name): root
            for kind, identities in catalog.identities.items()
            for name, root in identities.roots_by_name.items()
        }

    def add_examples(
        self,
        examples: Sequence[NewExample],
        errors: Iterable[Message] = (),
        warnings: Iterable[Message] = (),
        require_shared_classes: bool = True,
    ) -> Lesson:
        """Add each example that is new or has another label, domain or author.

        Args:
            examples: The examples, whose vectors are stored or staged. If an image repeats, its last label applies.
            errors: The errors of unreadable inputs, for the result.
            warnings: Earlier warnings, for the result.
            require_shared_classes: Whether a new domain is pending until it shares classes with the known ones.

        Returns:
            The counts and the warnings. Its `classes` is empty.
        """
        catalog = self.catalog
        unique_examples, conflict_warnings = _deduplicate_examples(examples)
        fingerprints = self._get_fingerprints()
        required_count = min(MIN_SHARED_CLASSES, len(catalog.labels)) if require_shared_classes else 0
        added_count = moved_count = skipped_count = correction_count = 0
        relabeled = []
        for example in unique_examples:
            group = catalog.get_group(example.hash)
            existing = catalog.examples.get(example.hash)
            was_correction = existing is not None and existing.correction
            is_moved = group is not None and group[1] != example.domain and not catalog.get_base_group(example.hash)
            is_different = group is None or group[0] != example.label or is_moved
            # Another author can undo its add, so an equal add of this author is recorded beside it.
            is_permanent = self.is_own_change(existing.change) if existing else not catalog.is_retracted(example.hash)
            if not is_different and is_permanent and (was_correction or not example.correction):
                continue
            if not self._has_vector(example.hash, fingerprints.get(example.domain, catalog.spec.digest)):
                skipped_count += is_different
                continue
            if group is None:
                added_count += 1
            elif group[0] != example.label:
                relabeled.append(Relabelled(example.name or example.hash[:12], group[0] or None, example.label or None))
            elif is_moved:
                moved_count += 1
            correction_count += example.correction
            add = Add(
                id=generate_operation_id(),
                example=example.hash,
                class_id=self.resolve_id("class", example.label),
                domain_id=self.resolve_id("domain", example.domain),
                name=example.name,
                correction=example.correction or (was_correction and not is_different),
                required_shared_classes=catalog.required_shared_classes.get(example.domain, required_count),
                sources=example.sources,
                framing=(existing.add.framing if existing else None) or example.framing,
            )
            self.adds.append(add)
        labels = {example.label for example in examples} - {NEGATIVE_LABEL}
        domains = tuple(dict.fromkeys(example.domain for example in examples))
        return Lesson(
            added=added_count,
            duplicates=len(examples) - added_count - moved_count - skipped_count - len(relabeled),
            corrections=correction_count,
            relabelled=tuple(relabeled),
            classes=(),
            change=self.id if self.adds or self.operations else None,
            domains=domains,
            errors=tuple(errors),
            warnings=(
                *warnings,
                *conflict_warnings,
                *_describe_add_counts(moved_count, skipped_count),
                *find_similar_names(catalog.list_names("class"), labels),
                *find_similar_names(catalog.list_names("domain"), domains),
            ),
        )

    def remove_name(self, kind: Kind, name: str) -> int:
        """Remove the existing class or domain `name`, according to `kind`, and return its number of examples."""
        catalog = self.catalog
        identities = catalog.identities[kind]
        root = identities.roots_by_name[name]
        members = {root, *identities.members.get(root, ())}
        axis = KINDS.index(kind)
        hashes = {
            example.hash for example in catalog.examples.values() if (example.label, example.domain)[axis] == name
        }
        # Superseded adds are removed too. Otherwise its images would revert to earlier labels, and an image that
        # was relabeled could later revert to this one.
        operation_ids = [
            add.id for add in catalog.adds if add.example in hashes or (add.class_id, add.domain_id)[axis] in members
        ]
        if kind == "domain":
            operation_ids += [
                operation.id
                for operation in catalog.operations
                if isinstance(operation, Prompt | Fitted) and operation.domain_id in members
            ]
        example_count = sum(count for group, count in catalog.counts.items() if group[axis] == name)
        masked_ids = tuple(self.record_name(kind, member) for member in (root, *sorted(members - {root})))
        self.operations.append(Remove(tuple(operation_ids), kind, masked_ids, example_count=example_count))
        return example_count

    def delete_examples(self, hashes: Collection[str]) -> None:
        """Remove the individual examples in `hashes`."""
        if not hashes:
            return
        catalog = self.catalog
        add_ids = tuple(add.id for add in catalog.adds if add.example in hashes)
        # Removing an add retracts the bundle's copy too. The copy is hidden by hash only if the bundle may have it
        # from an add that this log lacks (a negative example), or records no add id (format 1).
        hidden_hashes = []
        for example_hash in sorted(hashes):
            group = catalog.get_base_group(example_hash)
            if group and (group[0] == NEGATIVE_LABEL or isinstance(catalog.base.examples[example_hash][1], int)):
                hidden_hashes.append(example_hash)
        self.operations.append(Remove(add_ids, hidden_hashes=tuple(hidden_hashes), example_count=len(hashes)))

    def set_target(self, target: Target, labels_by_hash: Mapping[str, str]) -> None:
        """Replace the calibration with `target`, whose held-out images have the labels in `labels_by_hash`."""
        known_labels = self.catalog.identities["class"].roots_by_name
        self.operations.append(target)
        for example_hash, label in labels_by_hash.items():
            class_id = self.resolve_id("class", label) if label in known_labels else None
            self.held_out.append(HeldOutExample(generate_operation_id(), example_hash, label, class_id))

    def undo_change(self, target: Change) -> None:
        """Revert a change. The undo of another store's change is local, so merges do not pass it on.

        Args:
            target: An active change.

        Raises:
            DataError: The undo would restore a class or a domain whose name is in use.
        """
        self.undoes = target.id
        self.local = target.local or not self.is_own_change(target)
        # Undoing the last change only returns to an earlier catalog, and undoing a join is meant to separate names.
        later_changes = self.catalog.changes[self.catalog.changes.index(target) + 1 :]
        is_last = all(change.automatic for change in later_changes)
        is_join = any(isinstance(operation, Join | Link) for operation in target.operations)
        if not is_last and not is_join:
            _check_name_collisions(self.catalog, self.preview_catalog())

    def purge_removed(self) -> None:
        """Drop every inactive add, inactive held-out example and superseded setting from the log.

        The adds get tombstones, which erase them in other logs too. An excluded change gets none, because it is still
        active where it was made.
        """
        catalog = self.catalog
        self.is_purge = True
        kept_changes = []
        for change in catalog.changes:
            if change.id in catalog.excluded_change_ids and not change.local and not change.is_purge:
                continue
            is_superseded = any(
                isinstance(operation, Setting) and catalog.settings.get(operation.name) is not operation
                for operation in change.operations
            )
            kept_changes.append(replace(change, operations=()) if is_superseded else change)
        active_ids = {add.id for add in catalog.adds}
        purged_ids = {
            add.id
            for change in kept_changes
            for add in change.adds
            if not active_ids.issuperset((add.id, *add.sources))
        }
        purged_ids |= _find_inactive_held_out_ids(catalog, kept_changes, purged_ids)
        self.log = drop_adds(kept_changes, purged_ids, catalog.base, self.author.is_run)
        if purged_ids or self.log != catalog.changes:
            self.operations.append(Purge(tuple(sorted(purged_ids))))

    def preview_catalog(self) -> Catalog:
        """Return the catalog that would result from committing the transaction now."""
        return Catalog(self.catalog.base, [*self.log, *self._build_changes()])

    def finalize_log(self) -> list[Change]:
        """Complete the change, and return the whole log that the commit must store."""
        if self.has_change and not self.local:
            catalogs = [self.catalog]
            if self.catalog.pending_domains or any(add.required_shared_classes for add in self.adds):
                catalogs.append(self.preview_catalog())
            # A domain that is in use is admitted, so that no later removal makes it pending again.
            roots = {
                catalog.identities["domain"].roots_by_name[domain]
                for catalog in catalogs
                for domain in catalog.domains
                if catalog.required_shared_classes[domain]
            }
            self.operations += map(Admit, sorted(roots))
        return [*self.log, *self._build_changes()]

    def _choose_id(self, kind: Kind, name: str) -> str:
        identities = self.catalog.identities[kind]
        root = identities.roots_by_name.get(name)
        if not root and kind == "domain":  # A domain that has lost its last example was never removed.
            unmasked_roots = (root for root in identities.members if root not in identities.masked_ids)
            root = next((root for root in unmasked_roots if identities.get_name(root) == name), None)
        if root:
            return self.record_name(kind, next(iter(identities.list_predecessors(root)), root))
        if not self.author.is_run:
            return self.record_name(kind, generate_device_id(), name)

        def is_available(identifier: str) -> bool:
            """Return whether `identifier` is new, or belongs to a removed class or domain of the same name."""
            if identifier not in identities.original_names:
                return True
            is_unused_root = (
                identities.find_root(identifier) == identifier and identifier not in identities.display_names
            )
            return is_unused_root and identities.get_name(identifier) == name

        return self.record_name(kind, derive_host_id(name, is_available), name)

    def _get_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each domain with prompts, including those that this transaction sets."""
        fingerprints = dict(self.catalog.fingerprints)
        for operation in self.operations:
            if isinstance(operation, Prompt):
                for (kind, name), identifier in self._resolved_ids.items():
                    if kind == "domain" and identifier == operation.domain_id:
                        fingerprints[name] = operation.fingerprint
        return fingerprints

    def _build_changes(self) -> list[Change]:
        """Return the change, if there is one, followed by the follow-up change, if there is one."""
        if not self.has_change:
            return []
        clock = max([self.catalog.clock, *(change.clock for change in self.log)]) + 1
        create_change = partial(
            Change, author=self.author.id, device=self.author.device, time=max(time.time_ns(), 0), names=self.names
        )
        change = create_change(
            id=self.id,
            clock=clock,
            local=self.local,
            automatic=self.automatic,
            parent=self.parent,
            undoes=self.undoes,
            merges=self.merges,
            adds=tuple(self.adds),
            held_out=tuple(self.held_out),
            sensor_range=self.sensor_range,
            operations=tuple(self.operations),
        )
        if not self.follow_up_joins:
            return [change]
        follow_up = create_change(
            id=self.follow_up_id,
            clock=clock + 1,
            automatic=True,
            parent=self.id,
            operations=tuple(self.follow_up_joins),
        )
        return [change, follow_up]


def drop_adds(changes: Iterable[Change], add_ids: Set[str], base: BaseLayer | None, is_run: bool) -> list[Change]:
    """Erase adds from a log, and the names of the classes and domains that are left without any.

    Args:
        changes: The log.
        add_ids: The adds and the held-out examples to erase.
        base: The layer that the log is replayed over, if there is one. Its names are kept.
        is_run: Whether the log is a run's. A state keeps the names of host ids, which a later bundle may have again.

    Returns:
        The new log. A change that is not affected is the same object.
    """
    log = []
    for change in changes:
        if add_ids and any(add.id in add_ids for add in change.adds):
            change = replace(change, adds=tuple(add for add in change.adds if add.id not in add_ids))
        if add_ids and any(example.id in add_ids for example in change.held_out):
            held_out = tuple(example for example in change.held_out if example.id not in add_ids)
            change = replace(change, held_out=held_out)
        log.append(change)
    used_ids = _collect_used_ids(log, base)

    def is_erased(kind: Kind, identifier: str) -> bool:
        return identifier not in used_ids[kind] and (is_run or is_device_id(identifier))

    def erase_names(change: Change) -> Change:
        names = {
            kind: {identifier: "" if is_erased(kind, identifier) else name for identifier, name in by_id.items()}
            for kind, by_id in change.names.items()
        }
        operations = tuple(
            operation
            for operation in change.operations
            if not (isinstance(operation, Rename) and is_erased(operation.kind, operation.id))
        )
        if names == change.names and operations == change.operations:
            return change
        return replace(change, names=names, operations=operations)

    return list(map(erase_names, log))


def _find_inactive_held_out_ids(catalog: Catalog, log: Sequence[Change], purged_add_ids: Set[str]) -> set[str]:
    """Return the held-out examples of earlier calibrations, of removed classes, and of images that are being purged."""
    classes = catalog.identities["class"]
    purged_hashes = {add.example for change in log for add in change.adds if add.id in purged_add_ids}
    purged_hashes -= catalog.examples.keys()
    removed_labels = set(map(classes.get_own_name, classes.masked_ids))
    removed_labels.update(map(classes.original_names.get, classes.masked_ids))
    removed_labels -= classes.roots_by_name.keys()
    labels = {example.id: example.label for example in catalog.list_held_out_examples()}
    active_ids = {
        example.id
        for example in (catalog.calibration.examples if catalog.calibration else ())
        if example.example not in purged_hashes and labels.get(example.id, example.label) not in removed_labels
    }
    return {example.id for change in log for example in change.held_out} - active_ids


def _collect_used_ids(log: Sequence[Change], base: BaseLayer | None) -> dict[Kind, set[str]]:
    """Return the ids that `base` or an add in `log` uses, and the ids that those are joined or linked into."""
    used_ids: dict[Kind, set[str]] = {
        kind: {*base.names[kind], *base.aliases[kind]} if base else set() for kind in KINDS
    }
    for change in log:
        used_ids["class"].update(add.class_id for add in change.adds)
        used_ids["domain"].update(add.domain_id for add in change.adds)
    joins = [operation for operation in iterate_operations(log) if isinstance(operation, Join | Link)]
    while True:
        new_joins = [join for join in joins if join.id in used_ids[join.kind] and join.into not in used_ids[join.kind]]
        if not new_joins:
            return used_ids
        for join in new_joins:
            used_ids[join.kind].add(join.into)


def _deduplicate_examples(examples: Sequence[NewExample]) -> tuple[list[NewExample], list[Message]]:
    """Return the last of `examples` for each image, and a warning for each image that has two labels."""
    by_hash: dict[str, NewExample] = {}
    warnings = []
    for example in examples:
        earlier = by_hash.get(example.hash)
        if earlier and earlier.label != example.label:
            text = (
                f"{example.name or 'An image'} is given as both {quote_name(earlier.label)} and "
                f"{quote_name(example.label)}. The label {quote_name(example.label)} is used."
            )
            fields = {"name": example.name, "labels": [earlier.label, example.label]}
            warnings.append(Message("conflicting_labels", text, fields))
        by_hash[example.hash] = example
    return list(by_hash.values()), warnings


def _describe_add_counts(moved_count: int, skipped_count: int) -> list[Message]:
    warnings = []
    if moved_count:
        text = f"Moved {format_count(moved_count, 'image')} from another domain to this one."
        warnings.append(Message("examples_moved", text, {"count": moved_count}))
    if skipped_count:
        text = f"Skipped {format_count(skipped_count, 'image')} that another process changed meanwhile. Add them again."
        warnings.append(Message("examples_skipped", text, {"count": skipped_count}))
    return warnings


def _check_name_collisions(before: Catalog, after: Catalog) -> None:
    """Raise `DataError` if `after` has a second class or domain with a name that was unique in `before`."""
    for kind in KINDS:
        old_identities = before.identities[kind]
        new_identities = after.identities[kind]
        for roots in new_identities.name_collisions:
            name = new_identities.get_name(roots[0])
            old_roots = {old_identities.find_root(root) for root in roots}
            is_known = any(old_roots <= set(collision) for collision in old_identities.name_collisions)
            if len(old_roots) > 1 and old_identities.roots_by_name.get(name) in old_roots and not is_known:
                raise DataError(
                    f"Undoing this would restore a second {kind} {quote_name(name)}. Rename the current one first.",
                    code="undo_name_collision",
                    kind=kind,
                    name=name,
                )
