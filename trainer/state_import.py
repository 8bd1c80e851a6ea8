"""Import of a device's state into a run: the store's merge, with each example embedded by the run's encoder."""

from collections.abc import Callable
from dataclasses import dataclass

from ..runtime.common.formatting import format_count, format_names
from ..runtime.errors import Message
from ..runtime.learning.embedding import Embedder
from ..runtime.results import Lesson, Relabelled
from ..runtime.store.catalog import Catalog, Example
from ..runtime.store.database import Database
from ..runtime.store.listing import get_name_collision_warnings
from ..runtime.store.merge import import_log
from ..runtime.store.transaction import Transaction
from ..runtime.store.writer import Writer

_MAX_LISTED_CLASSES = 50


@dataclass(frozen=True)
class StateImport:
    """One import. Call `stage_vectors`, and then `apply_log` inside the run's transaction.

    Attributes:
        source: The state's database.
        source_catalog: The state's catalog, with the run as its base layer.
        writer: A writer of the run.
    """

    source: Database
    source_catalog: Catalog
    writer: Writer

    def stage_vectors(
        self, dry_run: Transaction, create_embedder: Callable[[Catalog], Embedder], progress: bool
    ) -> Catalog:
        """Stage a vector for each example that the run would gain.

        Args:
            dry_run: A transaction of the run that will not be committed.
            create_embedder: Takes the merged catalog, and returns an embedder with its domains' prompts.
            progress: Whether to show a progress bar.

        Returns:
            The run's catalog as it would be after `apply_log`.
        """
        import_log(dry_run, self.source_catalog)
        merged = dry_run.preview_catalog()
        self.writer.pin_vectors(map(merged.get_vector_key, list_changed_examples(dry_run.catalog, merged)))
        missing = self._list_examples_without_vectors(merged)
        crop_hashes = self.source.list_crop_hashes()

        embedder = create_embedder(merged)
        with_crops = [example for example in missing if example.hash in crop_hashes]
        embedder.stage_vectors(self.writer, embedder.embed_crops(self.source, with_crops, progress), resumable=True)
        # An example without a stored image keeps the device's vector, if that has the same fingerprint.
        keys = [merged.get_vector_key(example) for example in missing if example.hash not in crop_hashes]
        for key, vector in self.source.read_vectors(keys).items():
            self.writer.stage_vector(key, vector)
        catalog, _ = self.apply_log(Transaction(dry_run.catalog, dry_run.author))
        return catalog

    def apply_log(self, transaction: Transaction) -> tuple[Catalog, Lesson]:
        """Import the state's log into `transaction`, except the examples that have no vector.

        Returns:
            The run's catalog after the transaction, and a summary of the changes.
        """
        skipped_hashes: dict[str, str] = {}  # By the id of the add operation.
        while True:
            import_log(transaction, self.source_catalog, skipped_hashes)
            merged = transaction.preview_catalog()
            missing = self._list_examples_without_vectors(merged)
            if not missing:
                return merged, self._summarize_changes(transaction, merged, len(set(skipped_hashes.values())))
            skipped_hashes |= {example.add.id: example.hash for example in missing}

    def _list_examples_without_vectors(self, catalog: Catalog) -> list[Example]:
        """Return the device's examples in `catalog` that have no vector. The run's own are never skipped."""
        return [
            example
            for example in catalog.own_examples
            if example.hash in self.source_catalog.logged_hashes
            and not self.writer.has_vector(*catalog.get_vector_key(example))
        ]

    def _summarize_changes(self, transaction: Transaction, merged: Catalog, skipped_count: int) -> Lesson:
        previous_examples = transaction.catalog.examples
        added = []
        relabeled = []
        for example in list_changed_examples(transaction.catalog, merged):
            previous = previous_examples.get(example.hash)
            if previous is None:
                added.append(example)
            elif previous.label != example.label:
                name = example.name or example.hash[:12]
                relabeled.append(Relabelled(name, previous.label or None, example.label or None))
        imported_count = len(self.source_catalog.examples.keys() & merged.examples.keys())
        return Lesson(
            added=len(added),
            duplicates=max(imported_count - len(added) - len(relabeled), 0),
            corrections=sum(example.correction for example in added),
            relabelled=tuple(relabeled),
            classes=(),
            change=transaction.id if transaction.merges is not None else None,
            warnings=tuple(_build_warnings(transaction, merged, skipped_count)),
        )


def list_changed_examples(before: Catalog, after: Catalog) -> list[Example]:
    """Return the examples of `after` that `before` lacks, or has with another label or domain."""
    return [
        example for example in after.own_examples if before.get_group(example.hash) != (example.label, example.domain)
    ]


def _build_warnings(transaction: Transaction, merged: Catalog, skipped_count: int) -> list[Message]:
    warnings = []
    for domain in merged.pending_domains:
        pending = merged.describe_pending_domain(domain)
        text = f"{pending.text} Its images are kept, and will be used from then on."
        warnings.append(Message(pending.code, text, pending.fields))
    if skipped_count:
        text = (
            f"Skipped {format_count(skipped_count, 'example')} that the device embedded with another encoder or other "
            "prompts, and stored without an image."
        )
        warnings.append(Message("import_examples_skipped", text, {"count": skipped_count}))
    removed_count = len(transaction.catalog.examples.keys() - merged.examples.keys())
    if removed_count:
        text = f"Removed {format_count(removed_count, 'example')} that the device has removed."
        warnings.append(Message("import_examples_removed", text, {"count": removed_count}))
    classes = merged.identities["class"]
    joined_ids = {join.id for join in transaction.follow_up_joins if join.kind == "class"}
    joined_labels = sorted({classes.get_name(classes.find_root(class_id)) for class_id in joined_ids})
    if joined_labels:
        text = (
            f"The device's {format_names(joined_labels, _MAX_LISTED_CLASSES)} joined the run's classes of the same "
            f"name. If they are different things, run: cil undo RUN {transaction.follow_up_id}"
        )
        fields = {"labels": joined_labels, "change": transaction.follow_up_id}
        warnings.append(Message("import_classes_joined", text, fields))
    return warnings + get_name_collision_warnings(merged)
