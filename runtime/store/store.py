"""The operations that a state and a run share. None of them needs the encoder."""

import hashlib
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from ..common.formatting import quote_name
from ..common.names import NEGATIVE_LABEL, find_similar_names, validate_name
from ..errors import CorruptStateError, DataError, Message, NotFoundError, StateError, log_warning
from ..results import ChangeInfo, Contents, ExampleInfo, Lesson
from . import idempotency, listing
from .backup import copy_database, delete_snapshots, restore_database
from .bundle import BaseLayer
from .catalog import Catalog
from .database import Database
from .history import History, list_changes
from .idempotency import RequestRecord
from .merge import reconcile_with_base
from .operations import Calibrate, Change, Join, Kind, MinConfidence, Rename, Setting, collect_example_hashes
from .transaction import Author, NewExample, Transaction
from .writer import Writer

if TYPE_CHECKING:
    import numpy as np


class _Revision(NamedTuple):
    """The content of a database at one moment. `catalog` may have one automatic change that is not stored yet."""

    metadata: dict[str, str]
    stored_changes: dict[str, Change]
    catalog: Catalog


class Store(ABC):
    """A log of changes in a database, replayed over a base layer. Threads and processes may share one.

    Every method that makes a change raises `StateError` if the database cannot be read or written.

    Args:
        database: The database.
        base: The layer that its log is replayed over.

    Attributes:
        database: The database.
        read_error: The error of the latest read of the log, or None if that read succeeded.
    """

    def __init__(self, database: Database, base: BaseLayer) -> None:
        self.database = database
        self.database.base = base
        self.read_error: StateError | None = None
        self._revision = _Revision({}, {}, Catalog(base, []))

    @abstractmethod
    def load_arrays(self, name: str) -> "dict[str, np.ndarray]":
        """Return the prompts or the trained parameters that are stored under `name`, by key."""

    def read_catalog(self) -> Catalog:
        """Read the current catalog, including the changes of other processes.

        Returns:
            The same object until the database changes. If the database becomes unreadable after it was read once,
            the result is the last catalog that was read, and `read_error` is set.

        Raises:
            StateError: The database exists, but has never been readable.
        """
        try:
            return self._read_revision().catalog
        except StateError:
            if not self._revision.metadata:
                raise
            return self._revision.catalog

    def list_unsaved_changes(self) -> list[Change]:
        """Return the automatic changes that the last read derived from the bundle, and that are not stored yet."""
        _, stored_changes, catalog = self._revision
        return [change for change in catalog.changes if change.id not in stored_changes]

    @contextmanager
    def open_writer(self) -> Iterator[Writer]:
        """Yield a `Writer`, for staging data before `open_transaction`. A deleted database is not created again."""
        self._read_revision()
        with self.database.open_writer() as writer:
            yield writer

    def create_dry_run(self) -> Transaction:
        """Return a transaction on the current catalog that takes no lock and is never written."""
        metadata, _, catalog = self._read_revision()
        return Transaction(catalog, self._get_author(metadata))

    @contextmanager
    def open_transaction(self, writer: Writer | None = None) -> Iterator[Transaction]:
        """Plan a change under the write lock. It is durable when the block ends, or is discarded if the block raises.

        Args:
            writer: A writer with staged data. By default, a new one is opened.

        Yields:
            A transaction on the current catalog.

        Raises:
            DuplicateRequestError: The key from `idempotency.bind_request` already has a record.
        """
        obsolete_snapshots = []
        with nullcontext(writer) if writer else self.open_writer() as writer, writer.lock_database():
            metadata, stored_changes, catalog = self._read_revision()
            request = idempotency.claim_bound_request(writer)
            transaction = Transaction(catalog, self._get_author(metadata), writer.has_vector)
            yield transaction
            self._validate_transaction(transaction, writer)
            log = transaction.finalize_log()
            is_log_rewritten = transaction.log is not catalog.changes
            if transaction.is_purge or (is_log_rewritten and catalog.logged_hashes - collect_example_hashes(log)):
                obsolete_snapshots = self.database.list_snapshots()
                writer.erase_unreferenced(catalog.changes, log)
                idempotency.redact_records(self.database, writer)
            writer.write_log(stored_changes, log)
            if not transaction.has_change or transaction.automatic:
                request = None
            if request:
                idempotency.write_record(writer, request.key, RequestRecord(request.fingerprint, transaction.id))
        if request:
            request.is_recorded = True
        delete_snapshots(obsolete_snapshots)  # Only after the commit: if that fails, they may be needed.

    def get_contents(self) -> Contents:
        """Return the classes and the domains, with their numbers of examples, and all warnings about the store."""
        catalog = self.read_catalog()
        if error := self.read_error:
            warnings = [error.to_message()]
        else:
            warnings = listing.get_inactive_example_warnings(catalog, self.database)
        if catalog.changes:
            warnings += listing.get_reconciliation_warnings(catalog, catalog.changes[-1])
        warnings += self.get_warnings()
        return listing.describe_contents(catalog, self.database.path, dict.fromkeys(warnings))

    def get_warnings(self) -> list[Message]:
        """Return the warnings to show when the store is opened."""
        return []

    def list_examples(self, label: str | None = None, *, negative: bool = False) -> list[ExampleInfo]:
        """List the examples of the log. A bundle's own examples are not included.

        Args:
            label: The class to list. By default, all examples are listed.
            negative: Whether to list only the negative examples.

        Returns:
            The examples, oldest first.

        Raises:
            NotFoundError: There is no class `label`.
        """
        catalog = self.read_catalog()
        if negative:
            label = NEGATIVE_LABEL
        elif label is not None:
            label = catalog.resolve_name("class", label)
        crop_hashes = set() if self.read_error else self.database.list_crop_hashes()
        return listing.describe_examples(catalog, label, crop_hashes)

    def read_crop(self, example: str) -> bytes:
        """Read the stored image of an example.

        Args:
            example: The example's hash, or its first six or more characters.

        Returns:
            A JPEG file.

        Raises:
            NotFoundError: There is no such example, or it has no stored image.
        """
        crop = self.database.read_crop(self._read_revision().catalog.resolve_hash(example))
        if crop is None:
            raise NotFoundError(f"Example {example} has no stored image.", code="crop_not_found", example=example)
        return crop

    def get_history(self) -> list[ChangeInfo]:
        """Return every change, oldest first."""
        return list_changes(self.read_catalog())

    def remove_name(self, name: str, kind: Kind = "class") -> int:
        """Remove a class or a domain. One of the bundle's is masked.

        Args:
            name: Its name.
            kind: Whether it is a class or a domain.

        Returns:
            The number of examples that it had.

        Raises:
            NotFoundError: There is no such class or domain.
        """
        self._read_revision().catalog.resolve_name(kind, name)  # So that a misspelled name creates no file.
        with self.open_transaction() as transaction:
            return transaction.remove_name(kind, transaction.catalog.resolve_name(kind, name))

    def remove_negatives(self) -> int:
        """Remove every negative example, including the bundle's.

        Returns:
            The number of examples.

        Raises:
            NotFoundError: There are none.
        """
        with self.open_transaction() as transaction:
            catalog = transaction.catalog
            hashes = set()
            for example_hash in (*catalog.examples, *catalog.base.examples):
                group = catalog.get_group(example_hash)
                if group and group[0] == NEGATIVE_LABEL:
                    hashes.add(example_hash)
            if not hashes:
                raise NotFoundError('There are no negative ("none of these") examples.', code="no_negative_examples")
            transaction.delete_examples(hashes)
        return len(hashes)

    def change_name(self, name: str, new_name: str, kind: Kind = "class") -> list[Message]:
        """Rename a class or a domain, even one of the bundle's.

        Args:
            name: Its current name.
            new_name: A name that is not in use.
            kind: Whether it is a class or a domain.

        Returns:
            A warning if `new_name` differs from another name only in case or surrounding spaces.

        Raises:
            NotFoundError: There is no such class or domain.
            DataError: `new_name` is invalid or in use.
        """
        new_name = validate_name(new_name, kind)
        with self.open_transaction() as transaction:
            name = transaction.catalog.resolve_name(kind, name)
            identities = transaction.catalog.identities[kind]
            if new_name in identities.roots_by_name:
                hint = ", or combine the two with cil join" if kind == "class" and name != new_name else ""
                raise DataError(
                    f"There is already a {kind} {quote_name(new_name)}. Choose another name{hint}.",
                    code="name_taken",
                    kind=kind,
                    name=new_name,
                )
            root = identities.roots_by_name[name]
            for identifier in (root, *identities.list_predecessors(root)):
                transaction.operations.append(Rename(kind, transaction.record_name(kind, identifier), name, new_name))
        return find_similar_names(self.read_catalog().list_names(kind), [new_name])

    def join_classes(self, label: str, into: str) -> int:
        """Combine two classes.

        Args:
            label: The class that loses its name.
            into: The class that receives its examples.

        Returns:
            The number of examples that `label` had.

        Raises:
            NotFoundError: Either class does not exist.
            DataError: They are the same class, or each has its own trained parameters.
        """
        with self.open_transaction() as transaction:
            catalog = transaction.catalog
            label = catalog.resolve_name("class", label)
            into = catalog.resolve_name("class", into)
            if label == into:
                raise DataError(
                    f"{quote_name(label)} cannot be joined into itself. Name two different classes.",
                    code="join_same_class",
                    label=label,
                )
            if any(fit.has_class_weights for fit in catalog.load_fits(self.load_arrays).values()):
                raise DataError(
                    f"The {catalog.base.method} method trains weights for each class, so it cannot join two classes.",
                    code="join_unsupported",
                    method=catalog.base.method,
                )
            class_id = transaction.resolve_id("class", label)
            transaction.operations.append(Join("class", class_id, transaction.resolve_id("class", into)))
        return sum(count for (group_label, _), count in catalog.counts.items() if group_label == label)

    def delete_examples(self, examples: str | Iterable[str]) -> int:
        """Delete individual examples.

        Args:
            examples: One hash or several. The first six or more characters of each are enough.

        Returns:
            The number of examples.

        Raises:
            NotFoundError: A hash matches no example, or several. Nothing is deleted.
        """
        prefixes = [examples] if isinstance(examples, str) else examples
        with self.open_transaction() as transaction:
            hashes = set(map(transaction.catalog.resolve_hash, prefixes))
            transaction.delete_examples(hashes)
        return len(hashes)

    def relabel_examples(self, examples: Iterable[str], label: str | None) -> Lesson:
        """Move individual examples to another class. They keep their domains.

        Args:
            examples: Their hashes, or the first six or more characters of each.
            label: The new label, or None to make them negative examples.

        Returns:
            The counts and the warnings.

        Raises:
            NotFoundError: A hash matches no example, or several.
            DataError: `label` is invalid.
        """
        label = NEGATIVE_LABEL if label is None else validate_name(label)
        with self.open_transaction() as transaction:
            catalog = transaction.catalog
            matches = (catalog.examples[catalog.resolve_hash(prefix)] for prefix in examples)
            return transaction.add_examples(
                [NewExample(match.hash, label, match.domain, match.name) for match in matches]
            )

    def undo_change(self, change_id: str | None = None) -> ChangeInfo:
        """Revert a change.

        Args:
            change_id: Its id. By default, it is the latest active change that a command made.

        Returns:
            The change's history entry, as it was before the undo.

        Raises:
            NotFoundError: There is no such active change.
            DataError: The change is a purge, or undoing it would give two classes or domains one name.
        """
        with self.open_transaction() as transaction:
            history = History(transaction.catalog)
            target = history.resolve_undo_target(change_id)
            transaction.undo_change(target)
        return history.describe_change(target)

    def redo_change(self, change_id: str | None = None) -> ChangeInfo:
        """Restore an undone change, by undoing its undo.

        Args:
            change_id: Its id. By default, it is the change that was undone last.

        Returns:
            The change's history entry, as it is after the redo.

        Raises:
            NotFoundError: There is no such undone change.
            DataError: Restoring it would give two classes or domains one name.
        """
        with self.open_transaction() as transaction:
            history = History(transaction.catalog)
            target, undo = history.resolve_redo_target(change_id)
            transaction.undo_change(undo)
        entry = history.describe_change(target)
        return replace(entry, undone=False, can_undo=not entry.purged, can_redo=False)

    def purge_removed(self) -> int:
        """Erase every removed, deleted or undone example and all snapshots. Return the number of erased examples."""
        self.database.verify()
        with self.open_writer() as writer:
            with self.open_transaction(writer) as transaction:
                stored_hashes = self.database.list_crop_hashes()
                stored_hashes.update(example_hash for example_hash, _ in self.database.list_vector_keys())
                transaction.purge_removed()
            writer.compact_file()
        if transaction.catalog.spec.encoder_config.adapter:
            text = (
                "The encoder was adapted, and a purge does not change its weights. They may retain traces of the "
                "run's first images. To remove those, adapt a new run without the images."
            )
            log_warning(Message("adapter_not_purged", text))
        return len(stored_hashes - collect_example_hashes(transaction.log))

    def write_backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy of the database. Other processes may use the store meanwhile.

        Args:
            path: A new file.

        Raises:
            DataError: `path` exists.
            StateError: The database is missing or corrupt, or `path` cannot be written.
        """
        copy_database(self.database, Path(path))

    def restore_backup(self, path: str | os.PathLike[str], force: bool = False) -> Path | None:
        """Replace the database with a backup. Other processes may use the store meanwhile.

        Args:
            path: The backup or snapshot. It is only read.
            force: Whether to accept a state that a merge would refuse.

        Returns:
            The snapshot of the previous content, or None if there was none.

        Raises:
            StateError: The backup is missing or corrupt, or has examples that this bundle cannot use.
            DataError: `path` is the database itself, or the backup has another sensor range than the bundle.
        """
        source = Database(Path(path), self.database.kind, read_only=True, base=self.database.base)
        with source.open_private_copy():
            if not force:
                self._validate_backup(source)
            return restore_database(self.database, source)

    def set_min_confidence(self, min_confidence: float) -> None:
        """Set the confidence below which a prediction is unknown. A calibration is kept, and may require more.

        Args:
            min_confidence: At least 0 and below 1. With 0, there is no minimum.

        Raises:
            DataError: `min_confidence` is out of range.
        """
        if not 0 <= min_confidence < 1:
            raise DataError(
                f"min_confidence must be at least 0 and below 1, such as 0.8, not {min_confidence}.",
                code="min_confidence_out_of_range",
                value=str(min_confidence),
            )
        with self.open_transaction() as transaction:
            if min_confidence != transaction.catalog.min_confidence:
                transaction.operations.append(MinConfidence(float(min_confidence)))

    def reset_calibration(self) -> None:
        """Return to the default rejection rule, with no minimum confidence. This overrides a bundle's calibration."""
        catalog = self._read_revision().catalog
        if catalog.calibration or catalog.fixed_calibration or catalog.min_confidence:
            with self.open_transaction() as transaction:
                transaction.operations.append(Calibrate())

    def get_setting(self, name: str) -> bytes | None:
        """Return the content of the setting `name`, or None if it is not set. An unreadable database raises."""
        setting = self._read_revision().catalog.settings.get(name)
        return self.database.read_array(setting.content) if setting and setting.content else None

    def list_settings(self, prefix: str = "") -> list[str]:
        """Return the sorted names of the settings that are set and start with `prefix`."""
        settings = self.read_catalog().settings
        return sorted(name for name, setting in settings.items() if setting.content and name.startswith(prefix))

    def set_setting(self, name: str, content: bytes | None) -> None:
        """Store a setting, such as a camera's regions. It can be undone and purged, and merges skip it.

        Args:
            name: The setting's name.
            content: Its new content, or None to clear it.
        """
        digest = None if content is None else hashlib.sha256(content).hexdigest()[:32]
        with self.open_writer() as writer, self.open_transaction(writer) as transaction:
            setting = transaction.catalog.settings.get(name)
            if digest == (setting.content if setting else None):
                return
            transaction.local = True
            transaction.operations.append(Setting(name, digest))
            if digest and content is not None:
                writer.stage_array(digest, content)

    def get_request(self, key: str) -> RequestRecord | None:
        """Return the idempotency record of `key`, or None if there is none. An unreadable database raises."""
        self._read_revision()
        return idempotency.read_record(self.database, key)

    def save_response(self, key: str, fingerprint: str, response: bytes) -> None:
        """Add a response to the idempotency record of a successful request. The catalog does not change.

        Nothing is saved if there is no database, if a purge has redacted the record, or if it is another request's.

        Args:
            key: The client's idempotency key. If the request made no change, this call creates its record.
            fingerprint: The hash of the request.
            response: The encoded response. One above `idempotency.MAX_RESPONSE_BYTES` is left out of the record.
        """
        if not self._read_revision().metadata:
            return
        with self.open_writer() as writer, writer.lock_database():
            record = idempotency.read_record(self.database, key) or RequestRecord(fingerprint)
            if record.fingerprint != fingerprint:
                return
            if len(response) <= idempotency.MAX_RESPONSE_BYTES:
                record = structs.replace(record, response=response)
            idempotency.write_record(writer, key, record)

    def _read_revision(self) -> _Revision:
        """Return the database's current content, and set `read_error`. The log is replayed only if it changed."""
        revision = self._revision
        try:
            if self.database.read_metadata() != revision.metadata:
                metadata, changes = self.database.read_log()
                if not metadata:
                    raise CorruptStateError(
                        f"{self.database.path} no longer exists. Move it back, or restore a backup with cil restore.",
                        code="state_missing",
                        path=str(self.database.path),
                    )
                catalog = Catalog(revision.catalog.base, changes)
                catalog = reconcile_with_base(catalog, self._get_author(metadata), metadata.get("run"))
                revision = _Revision(metadata, {change.id: change for change in changes}, catalog)
                self._revision = revision
        except StateError as error:
            self.read_error = error
            raise
        self.read_error = None
        return revision

    def _get_author(self, metadata: dict[str, str]) -> Author:
        store_id = metadata.get("id", "new")
        return Author(store_id, f"{platform.node()}-{store_id[:6]}", self.database.kind == "run")

    def _validate_transaction(self, transaction: Transaction, writer: Writer) -> None:  # noqa: B027
        """Raise if committing `transaction` would leave the store unusable. A subclass may override this."""

    def _validate_backup(self, source: Database) -> None:  # noqa: B027
        """Raise if restoring `source` would leave the store unusable. A subclass may override this."""
