"""The contents of a catalog as result records, and the warnings about it."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from ..common.formatting import format_count, format_names, quote_name
from ..common.names import NEGATIVE_LABEL
from ..errors import Message
from ..results import ClassInfo, Contents, DomainInfo, ExampleInfo
from .catalog import Catalog
from .database import Database
from .history import format_timestamp
from .operations import Change, Follow, Link

_MAX_LISTED_NAMES = 50


def describe_contents(catalog: Catalog, path: Path, warnings: Iterable[Message]) -> Contents:
    """Summarize a catalog.

    Args:
        catalog: The catalog.
        path: The path of its database.
        warnings: Warnings about the store, to follow those about the catalog.

    Returns:
        The classes and the domains, with their numbers of examples.
    """
    class_counts: Counter[str] = Counter()
    domain_counts: Counter[str] = Counter()
    for (label, domain), count in catalog.counts.items():
        class_counts[label] += count
        domain_counts[domain] += count
    own_counts = Counter(example.label for example in catalog.own_examples)
    calibration_status, calibration_warnings = get_fixed_calibration_status(catalog)
    domains = (
        DomainInfo(
            name=domain,
            classes=len(catalog.domain_labels[domain]),
            examples=domain_counts[domain],
            prompts=domain in catalog.fingerprints,
            missing=catalog.pending_domains.get(domain, 0),
        )
        for domain in catalog.list_names("domain")
    )
    classes = (
        ClassInfo(label, class_counts[label], own_counts[label], framing_counts["crop"], framing_counts["frame"])
        for label, framing_counts in catalog.framing_counts.items()
    )
    return Contents(
        encoder=catalog.spec.encoder,
        classes=tuple(classes),
        domains=tuple(domains),
        masked=tuple(sorted(catalog.get_masked_labels())),
        none_examples=class_counts[NEGATIVE_LABEL],
        state=str(path),
        state_examples=len(catalog.examples),
        calibration="pending" if catalog.calibration else calibration_status,
        min_confidence=catalog.min_confidence,
        warnings=(
            *calibration_warnings,
            *map(catalog.describe_pending_domain, catalog.pending_domains),
            *get_name_collision_warnings(catalog),
            *_get_retraction_warnings(catalog),
            *warnings,
        ),
    )


def describe_examples(catalog: Catalog, label: str | None, crop_hashes: Set[str]) -> list[ExampleInfo]:
    """List the examples of a log.

    Args:
        catalog: The catalog.
        label: The class to list, or None for all.
        crop_hashes: The examples that have a stored crop.

    Returns:
        The examples, oldest first.
    """
    add_indices = {add.id: index for index, add in enumerate(catalog.adds)}
    examples = [example for example in catalog.examples.values() if label in (None, example.label)]
    examples.sort(key=lambda example: add_indices[example.add.id])
    return [
        ExampleInfo(
            hash=example.hash,
            label=example.label or None,
            domain=example.domain,
            name=example.name,
            time=format_timestamp(example.origin[1]),
            device=example.origin[0],
            correction=example.correction,
            has_picture=example.hash in crop_hashes,
            framing=example.add.framing,
        )
        for example in examples
    ]


def count_inactive_examples(catalog: Catalog, *databases: Database) -> int:
    """Return how many examples of `catalog` have neither a usable vector nor a crop in any of `databases`."""
    if not catalog.own_examples:
        return 0
    keys = {key for database in databases for key in database.list_vector_keys()}
    hashes = {example.hash for example in catalog.own_examples if catalog.get_vector_key(example) not in keys}
    for database in databases:
        if hashes:
            hashes -= database.list_crop_hashes()
    return len(hashes)


def get_inactive_example_warnings(catalog: Catalog, database: Database) -> list[Message]:
    """Return a warning if `database` has examples of `catalog` that this bundle cannot use."""
    count = count_inactive_examples(catalog, database)
    if not count:
        return []
    text = (
        f"Ignoring {format_count(count, 'example')} with no stored image and an embedding from another encoder or "
        "other prompts. Add the images again, or use the earlier bundle."
    )
    return [Message("examples_inactive", text, {"count": count})]


def get_name_collision_warnings(catalog: Catalog) -> list[Message]:
    """Return a warning for each name that several classes, or several domains, of `catalog` share."""
    warnings = []
    for kind, identities in catalog.identities.items():
        hint = "Rename one, or combine them with cil join." if kind == "class" else "Rename one."
        for roots in identities.name_collisions:
            names = [identities.display_names[root] for root in roots]
            text = f"{format_names(names)} were given the same name, but are separate. {hint}"
            warnings.append(Message("name_collision", text, {"kind": kind, "names": names}))
    return warnings


def get_fixed_calibration_status(catalog: Catalog) -> tuple[str | None, list[Message]]:
    """Return "current", "stale", "unusable" or None for `catalog.fixed_calibration`, and a warning if it is flawed."""
    calibration = catalog.fixed_calibration
    if not calibration:
        return None, []
    if calibration.spec_digest != catalog.spec.digest:
        cause = Message("calibration_other_encoder", "It was made for another encoder, and has no stored images.")
        return "unusable", [describe_unusable_calibration(cause, catalog.domains)]
    if calibration.basis != catalog.compute_calibration_basis():
        text = (
            "The calibration is stale: classes or domains changed after it was made. Its threshold still applies, "
            "but its targets are no longer verified. Run cil calibrate again."
        )
        return "stale", [Message("calibration_stale", text)]
    return "current", []


def describe_unusable_calibration(cause: Message, domains: Sequence[str], is_partial: bool = False) -> Message:
    """Return the warning for a calibration that cannot be applied.

    Args:
        cause: The reason.
        domains: The domains in which every prediction is therefore unknown.
        is_partial: Whether the calibration still applies in other domains.

    Returns:
        A warning with the code `calibration_unusable`.
    """
    scope = f" in domain {format_names(domains)}" if is_partial else ""
    text = (
        f"The calibration cannot be applied, so every prediction{scope} is unknown. {cause.text} To get labels again, "
        "run cil calibrate with held-out images, or discard the calibration with cil calibrate --reset."
    )
    return Message("calibration_unusable", text, {"cause": cause.code, "domains": list(domains)})


def get_reconciliation_warnings(catalog: Catalog, change: Change) -> list[Message]:
    """Return warnings that explain `change`, if it is the automatic change that adapted `catalog` to a new bundle."""
    warnings = []
    if any(isinstance(operation, Follow) for operation in change.operations):
        warnings.append(_describe_run_change(catalog))
    labels = [
        catalog.identities["class"].get_own_name(operation.id) or operation.id
        for operation in change.operations
        if isinstance(operation, Link) and operation.kind == "class" and not operation.inherits
    ]
    if labels:
        text = (
            f"The new bundle also has {format_names(labels, _MAX_LISTED_NAMES)}, so the examples added on this device "
            f"were combined with the bundle's. If they are different things, run: cil undo BUNDLE {change.id}"
        )
        warnings.append(Message("classes_linked", text, {"labels": labels, "change": change.id}))
    return warnings


def _describe_run_change(catalog: Catalog) -> Message:
    classes = catalog.identities["class"]
    masked_labels = sorted(catalog.get_masked_labels())
    new_names = {
        name: classes.new_names[class_id]
        for class_id, name in classes.base_names.items()
        if class_id in classes.new_names
    }
    has_calibration = catalog.calibration not in (None, catalog.base.calibration)
    if catalog.fixed_calibration:
        has_calibration = catalog.fixed_calibration.spec_digest == catalog.spec.digest
    items = []
    if catalog.examples:
        items.append(f"{format_count(len(catalog.examples), 'example')} added on this device")
    if masked_labels:
        items.append(f"the removal of {format_names(masked_labels, _MAX_LISTED_NAMES)}")
    if new_names:
        renames = (f"{quote_name(old_name)} to {quote_name(new_name)}" for old_name, new_name in new_names.items())
        items.append(f"the renaming of {', '.join(renames)}")
    if has_calibration:
        items.append("the calibration")
    text = (
        f"This bundle is from another run than the one that its state was last used with. These carry over: "
        f"{'; '.join(items) or 'nothing'}. To revert any of them, use cil history and cil undo."
    )
    fields = {
        "example_count": len(catalog.examples),
        "masked": masked_labels,
        "renamed": new_names,
        "calibration": has_calibration,
    }
    return Message("run_changed", text, fields)


def _get_retraction_warnings(catalog: Catalog) -> list[Message]:
    """Return a warning if the bundle still counts examples that the log of `catalog` has withdrawn."""
    if not catalog.withdrawn_ids:
        return []
    count = sum(
        example_hash not in catalog.examples and catalog.get_base_group(example_hash) is not None
        for example_hash in filter(catalog.is_retracted, catalog.base.examples)
    )
    if not count:
        return []
    text = (
        f"The bundle still counts {format_count(count, 'example')} deleted or undone on this device. "
        "Pass the state to cil train, and export again."
    )
    return [Message("examples_retracted", text, {"count": count})]
