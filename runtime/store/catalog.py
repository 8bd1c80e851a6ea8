"""The catalog: the classes, domains and examples that result from replaying a log over a base layer."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from ..common.formatting import format_count, format_names, quote_name
from ..common.names import MAX_NAME_LENGTH, NEGATIVE_LABEL, normalize_name
from ..errors import Message, NotFoundError
from ..results import Framing
from .bundle import BaseLayer
from .identity import Identities
from .operations import (
    KINDS,
    Add,
    Admit,
    Calibrate,
    Change,
    Fitted,
    HeldOutExample,
    Kind,
    MinConfidence,
    Prompt,
    Remove,
    Setting,
    StoredCalibration,
    Target,
    VectorKey,
    collect_example_hashes,
    collect_tombstones,
    iterate_operations,
    resolve_undos,
    sort_changes,
)

if TYPE_CHECKING:
    import numpy as np

MIN_SHARED_CLASSES = 5  # The number of known classes from which a new domain's offset is estimated reliably.
_MIN_HASH_PREFIX_LENGTH = 6
Group = tuple[str, str]  # A label and a domain name.
_GroupIds = tuple[str, str]  # A class id and a domain id.


class Example(Struct, frozen=True, gc=False):
    """An active example in the log.

    Attributes:
        hash: The hash of its image.
        label: Its current label.
        domain: The current name of its domain.
        add: The latest active add of the image.
        change: The change that contains `add`.
    """

    hash: str
    label: str
    domain: str
    add: Add
    change: Change

    @property
    def name(self) -> str:
        """The name of the image's file, or an empty string."""
        return self.add.name

    @property
    def correction(self) -> bool:
        """Whether the image was misclassified when it was added."""
        return self.add.correction

    @property
    def origin(self) -> tuple[str, int]:
        """The device that added the example, and the time in nanoseconds since 1970."""
        return self.add.origin or (self.change.device, self.change.time)


@dataclass(frozen=True)
class Fit:
    """The trained parameters of one domain.

    Attributes:
        arrays: The parameters, by name.
        labels: The classes that they were trained on: the columns of `arrays["weights"]`, if that exists.
            None marks a removed class.
        settings: The training settings.
    """

    arrays: "dict[str, np.ndarray]"
    labels: Sequence[str | None]
    settings: dict[str, Any]

    @property
    def has_class_weights(self) -> bool:
        """Whether each class has its own trained parameters, so that two classes cannot become one."""
        return "weights" in self.arrays


class Catalog:
    """An immutable view of a store at one moment. It is keyed by unique names; `identities` maps those to ids.

    Args:
        base: The layer that the log is replayed over.
        changes: The log, in any order.

    Attributes:
        spec: The embedding spec.
        changes: The whole log, in replay order.
        active_changes: The changes that are not undone.
        excluded_change_ids: The changes that are inactive in this log only. See `resolve_undos`.
        clock: The highest Lamport clock.
        operations: The operations of the active changes.
        identities: The ids and names of each kind.
        withdrawn_ids: The ids of the adds, prompts and fits that were removed, undone or purged.
        adds: The active adds, including those that a later add of the same image supersedes.
        examples: The active examples of the log, by hash.
        own_examples: The examples that the base layer does not already count.
        base_groups: The current names of each of `base.groups`, or None for a masked group.
        counts: The number of examples in each group, including the base layer's.
        calibration: The active target with its held-out examples, if any. The log's replaces the base layer's.
        fixed_calibration: The active calibration of format 1 or 2, if any. It excludes `calibration`.
        min_confidence: The stored confidence below which a prediction is unknown, or 0 if there is none.
        settings: The latest active operation on each setting.
        sensor_ranges: The ranges that the log's examples were decoded with, oldest first.
        sensor_range: The range in use: the base layer's, or else the log's first.
        fingerprints: The fingerprint of each domain that has prompts.
        fits: The record of the trained parameters of each domain that has any.
        domain_labels: The labels that have examples in each domain.
        required_shared_classes: How many classes each domain must share with others before it is used.
        domains: The domains in use, oldest first.
        labels: The labels in those domains.
        pending_domains: For each other domain, how many more shared classes it needs.
    """

    def __init__(self, base: BaseLayer, changes: Iterable[Change]) -> None:
        self.base = base
        self.spec = base.spec
        self.changes = sort_changes(changes)
        self.active_changes, self.excluded_change_ids = resolve_undos(self.changes)
        self.clock = max(base.clock, self.changes[-1].clock if self.changes else 0)
        self.operations = list(iterate_operations(self.active_changes))
        self.identities: dict[Kind, Identities] = {
            kind: Identities(kind, base, self.changes, self.operations) for kind in KINDS
        }
        self.withdrawn_ids = collect_tombstones(self.changes)
        self._hidden_hashes: set[str] = set()
        for operation in self.operations:
            if isinstance(operation, Remove):
                self.withdrawn_ids.update(operation.operation_ids)
                self._hidden_hashes.update(operation.hidden_hashes)
        self._replay_adds()
        self._count_examples()
        self._collect_sensor_ranges()
        self._replay_operations()
        self._replay_calibration()
        self._admit_domains()

    @cached_property
    def logged_hashes(self) -> set[str]:
        """The hash of every example in the log, whether it is active or not."""
        return collect_example_hashes(self.changes)

    @cached_property
    def imported_change_ids(self) -> set[str]:
        """The ids of the changes that entered this log through a merge."""
        return {change_id for change in self.changes for change_id in change.merges or ()}

    @cached_property
    def framing_counts(self) -> dict[str, Counter[Framing | None]]:
        """For each label, the number of examples with each framing, including the base layer's. None is unknown."""
        counts: dict[str, Counter[Framing | None]] = {label: Counter() for label in self.list_names("class")}
        for example in self.own_examples:
            if example.label in counts:
                counts[example.label][example.add.framing] += 1
        for index, (group, (_, _, count)) in enumerate(zip(self.base_groups, self.base.groups, strict=True)):
            if group and group[0] in counts:
                crop_count, frame_count = self.base.framing_counts.get(index, (0, 0))
                unknown_count = count - crop_count - frame_count
                counts[group[0]] += Counter[Framing | None](
                    {"crop": crop_count, "frame": frame_count, None: unknown_count}
                )
        return counts

    @property
    def may_have_unranged_examples(self) -> bool:
        """Whether sensor images may have been added with no recorded range, as under the specs of format 1."""
        return bool(self.counts) and self.spec.shrinkage == "sample-size"

    def get_group(self, example_hash: str) -> Group | None:
        """Return the current label and domain of `example_hash`, or None if neither the log nor the base has it."""
        example = self.examples.get(example_hash)
        return (example.label, example.domain) if example else self.get_base_group(example_hash)

    def get_base_group(self, example_hash: str) -> Group | None:
        """Return the label and domain under which the base layer counts `example_hash`, or None if it does not."""
        return self._find_base_group(example_hash, self.base_groups)

    def is_retracted(self, example_hash: str) -> bool:
        """Return whether the base layer contains `example_hash` through an add that this log has withdrawn."""
        if example_hash not in self.base.examples:
            return False
        _, source = self.base.examples[example_hash]
        return example_hash in self._hidden_hashes or source in self.withdrawn_ids

    def get_masked_labels(self) -> set[str]:
        """Return the bundle's names for its classes that this log has removed."""
        masked_ids = self.identities["class"].masked_ids
        return {name for class_id, name in self.base.names["class"].items() if class_id in masked_ids}

    def get_fingerprint(self, domain: str) -> str:
        """Return the fingerprint of the vectors of `domain`."""
        return self.fingerprints.get(domain, self.spec.digest)

    def get_vector_key(self, example: Example) -> VectorKey:
        """Return the key of the vector that `example` needs in its current domain."""
        return example.hash, self.get_fingerprint(example.domain)

    def list_held_out_examples(self) -> list[HeldOutExample]:
        """Return the calibration's examples with their current labels, except those that have become examples."""
        classes = self.identities["class"]
        current_names = {
            name: classes.display_names[root]
            for identifier, name in classes.original_names.items()
            if (root := classes.find_root(identifier)) in classes.display_names
        }
        current_names.update({name: name for name in classes.roots_by_name})
        examples = []
        for example in self.calibration.examples if self.calibration else ():
            if self.get_group(example.example) is not None:
                continue
            # A class that was added after the calibration, or that has another id in this bundle, is found by name.
            label = example.label
            root = classes.find_root(example.class_id) if example.class_id else None
            if root in classes.display_names:
                label = classes.display_names[root]
            else:
                label = (root and classes.get_own_name(root)) or label
                label = current_names.get(label, label)
            examples.append(structs.replace(example, label=label, class_id=classes.roots_by_name.get(label)))
        return examples

    def list_active_groups(self) -> list[Group]:
        """Return the sorted groups of the domains in use."""
        return sorted((label, domain) for label, domain in self.counts if domain not in self.pending_domains)

    def list_names(self, kind: Kind) -> list[str]:
        """Return the sorted labels if `kind` is "class", or else the domains, oldest first. Pending ones count."""
        if kind == "class":
            return sorted({label for label, _ in self.counts} - {NEGATIVE_LABEL})
        return list(self.required_shared_classes)

    def resolve_name(self, kind: Kind, name: str) -> str:
        """Look up a class or a domain.

        Args:
            kind: Which of the two `name` refers to.
            name: The name as the user typed it.

        Returns:
            The normalized name.

        Raises:
            NotFoundError: There is no such class or domain.
            DataError: `name` is blank.
        """
        name = normalize_name(name, kind)
        known_names = self.list_names(kind)
        if name in known_names:
            return name
        from difflib import get_close_matches  # Imported lazily, because only this error needs it.

        name = name[:MAX_NAME_LENGTH]
        suggestions = get_close_matches(name, known_names)
        if suggestions:
            hint = f"Did you mean {format_names(suggestions)}?"
        else:
            hint = f"There are: {format_names(known_names) or 'none'}."
        text = f"There is no {kind} {quote_name(name)}. {hint}"
        if kind == "class":
            raise NotFoundError(text, code="class_not_found", name=name, suggestions=suggestions)
        raise NotFoundError(text, code="domain_not_found", name=name, suggestions=suggestions)

    def resolve_hash(self, prefix: str) -> str:
        """Look up an example of the log.

        Args:
            prefix: Its hash, or at least the first six characters of its hash.

        Returns:
            The whole hash.

        Raises:
            NotFoundError: `prefix` matches no example, or several.
        """
        if prefix in self.examples:
            return prefix
        matches = []
        if len(prefix) >= _MIN_HASH_PREFIX_LENGTH:
            matches = [example_hash for example_hash in self.examples if example_hash.startswith(prefix)]
        if len(matches) == 1:
            return matches[0]
        hint = f"Give {_MIN_HASH_PREFIX_LENGTH} or more characters of a hash from the list of examples."
        if matches:
            raise NotFoundError(
                f"{prefix!r} matches several examples. {hint}", code="example_ambiguous", example=prefix
            )
        raise NotFoundError(f"{prefix!r} matches no example. {hint}", code="example_not_found", example=prefix)

    def describe_pending_domain(self, domain: str) -> Message:
        """Return a warning that says which classes the pending `domain` needs before it is used."""
        missing_count = self.pending_domains[domain]
        candidates = sorted(self.labels - self.domain_labels[domain])
        return Message(
            "domain_pending",
            f"Domain {domain!r} is not used until it has images of {format_count(missing_count, 'more class')} "
            f"known from other domains, such as {format_names(candidates, 5)}.",
            {"domain": domain, "missing_count": missing_count, "suggestions": candidates[:5]},
        )

    def compute_calibration_basis(self) -> str:
        """Return a hash of the classes and domains in use. A rename or a new example does not change it."""
        class_ids = sorted(self.identities["class"].roots_by_name[label] for label in self.labels)
        fingerprints = sorted(map(self.get_fingerprint, self.domains))
        return hashlib.sha256(json.dumps([class_ids, fingerprints]).encode()).hexdigest()[:16]

    def load_fits(self, load_arrays: "Callable[[str], dict[str, np.ndarray]]") -> dict[str, Fit]:
        """Load the trained parameters of the domains in use.

        Args:
            load_arrays: Returns the arrays that are stored under a name.

        Returns:
            The parameters of each domain that has any, oldest domain first.
        """
        fits = {}
        for domain in self.domains:
            if record := self.fits.get(domain):
                fits[domain] = Fit(load_arrays(record.arrays_name), self._get_fit_labels(record), record.settings)
        return fits

    def to_base_layer(self, run_id: str) -> BaseLayer:
        """Convert a run's catalog into the base layer that its bundle will have.

        Args:
            run_id: The id of the run.

        Returns:
            A base layer whose groups are in the order of `list_active_groups`.
        """
        groups = self.list_active_groups()
        class_ids = self.identities["class"].roots_by_name
        domain_ids = self.identities["domain"].roots_by_name
        roots: dict[Kind, list[str]] = {
            "class": [class_ids[label] for label in sorted({label for label, _ in groups})],
            "domain": [domain_ids[domain] for domain in self.domains],
        }
        names: dict[Kind, dict[str, str]] = {}
        aliases: dict[Kind, dict[str, str]] = {}
        for kind, identities in self.identities.items():
            names[kind] = {root: identities.get_name(root) for root in roots[kind]}
            aliases[kind] = {
                member: root for root in roots[kind] for member in identities.members[root] if member != root
            }
        fits = {}
        for domain, record in self.fits.items():
            if domain in self.domains:
                current_ids = tuple(label and class_ids[label] for label in self._get_fit_labels(record))
                fits[domain_ids[domain]] = structs.replace(record, class_ids=current_ids)

        def read_examples() -> dict[str, tuple[int, str]]:
            group_indices = {group: index for index, group in enumerate(groups)}
            return {
                example.hash: (group_indices[example.label, example.domain], example.add.id)
                for example in self.own_examples
                if example.domain not in self.pending_domains
            }

        framings = Counter(((example.label, example.domain), example.add.framing) for example in self.own_examples)
        calibration = None
        if self.calibration:
            calibration = StoredCalibration(self.calibration.target, tuple(self.list_held_out_examples()))
        return BaseLayer(
            spec=self.spec,
            method=self.base.method,
            run_id=run_id,
            revision=self.clock,
            names=names,
            aliases=aliases,
            groups=[(class_ids[label], domain_ids[domain], self.counts[label, domain]) for label, domain in groups],
            framing_counts={
                index: (framings[group, "crop"], framings[group, "frame"]) for index, group in enumerate(groups)
            },
            fingerprints={
                domain_ids[domain]: fingerprint
                for domain, fingerprint in self.fingerprints.items()
                if domain in self.domains
            },
            fits=fits,
            imported_changes=frozenset(
                change_id for change in self.active_changes for change_id in change.merges or ()
            ),
            sensor_range=self.sensor_range,
            calibration=calibration,
            min_confidence=self.min_confidence,
            read_examples=read_examples,
        )

    def _replay_adds(self) -> None:
        """Set `adds`, and then the examples."""
        # A run of format 1 may have an add that an imported change repeats. The first occurrence sets its position.
        adds = {add.id: add for change in self.changes for add in change.adds}
        changes_by_add_id = {add.id: change for change in self.changes for add in change.adds}
        inactive_ids = {change.id for change in self.changes} - {change.id for change in self.active_changes}
        if undone_ids := inactive_ids - self.excluded_change_ids:
            self.withdrawn_ids.update(add_id for add_id, change in changes_by_add_id.items() if change.id in undone_ids)
        self.adds = [
            add
            for add_id, add in adds.items()
            if add_id not in self.withdrawn_ids and changes_by_add_id[add_id].id not in inactive_ids
        ]
        self._group_examples(changes_by_add_id)

    def _group_examples(self, changes_by_add_id: dict[str, Change]) -> None:
        """Assign the display names, and set `examples`, `own_examples` and `base_groups`."""
        classes = self.identities["class"]
        domains = self.identities["domain"]
        base_group_ids: list[_GroupIds | None] = [
            None
            if class_id in classes.masked_ids or domain_id in domains.masked_ids
            else (classes.find_root(class_id), domains.find_root(domain_id))
            for class_id, domain_id, _ in self.base.groups
        ]
        roots = {
            (class_id, domain_id): (classes.find_root(class_id), domains.find_root(domain_id))
            for class_id, domain_id in {(add.class_id, add.domain_id) for add in self.adds}
        }
        latest_adds = {add.example: add for add in self.adds}
        group_ids = {example_hash: roots[add.class_id, add.domain_id] for example_hash, add in latest_adds.items()}
        hashes_in_base = set()
        if base_group_ids:
            for example_hash, add in latest_adds.items():
                base_ids = self._find_base_group(example_hash, base_group_ids)
                if not base_ids:
                    continue
                is_same_class = base_ids[0] == group_ids[example_hash][0]
                if is_same_class or self._is_superseded_by_base(add, changes_by_add_id[add.id]):
                    group_ids[example_hash] = base_ids
                    hashes_in_base.add(example_hash)

        used_ids = {*group_ids.values(), *filter(None, base_group_ids)}
        classes.assign_display_names(sorted({class_id for class_id, _ in used_ids}))
        domains.assign_display_names(sorted({domain_id for _, domain_id in used_ids}))
        groups = {ids: (classes.display_names[ids[0]], domains.display_names[ids[1]]) for ids in used_ids}
        self.examples = {
            example_hash: Example(example_hash, *groups[group_ids[example_hash]], add, changes_by_add_id[add.id])
            for example_hash, add in latest_adds.items()
        }
        self.own_examples = [example for example in self.examples.values() if example.hash not in hashes_in_base]
        self.base_groups = [groups[ids] if ids else None for ids in base_group_ids]

    def _find_base_group(self, example_hash: str, groups: Sequence[tuple[str, str] | None]) -> tuple[str, str] | None:
        """Return the item of `groups`, which parallels `base.groups`, for the base layer's copy of an example."""
        entry = self.base.examples.get(example_hash)
        group = groups[entry[0]] if entry else None
        # Only a negative example can be subtracted from a bundle, because the others are summed into class means.
        if group and group[0] == NEGATIVE_LABEL and example_hash in self._hidden_hashes:
            return None
        return group

    def _is_superseded_by_base(self, add: Add, change: Change) -> bool:
        """Return whether the base layer's label for an image overrides `add`, because the host saw it and relabeled."""
        _, source = self.base.examples[add.example]
        return source == add.id or (self.base.has_imported(change, source) and not self.is_retracted(add.example))

    def _count_examples(self) -> None:
        self.counts = Counter((example.label, example.domain) for example in self.own_examples)
        for group, (_, _, count) in zip(self.base_groups, self.base.groups, strict=True):
            if group:
                self.counts[group] += count
        if self._hidden_hashes:
            hidden_groups = (
                self.base_groups[self.base.examples[example_hash][0]]
                for example_hash in self._hidden_hashes & self.base.examples.keys()
            )
            self.counts -= Counter(group for group in hidden_groups if group and group[0] == NEGATIVE_LABEL)

    def _collect_sensor_ranges(self) -> None:
        # The log has several ranges only if it was used with bundles that have different ones.
        sensor_ranges = (
            change.sensor_range
            for change in self.active_changes
            if change.sensor_range and any(add.id not in self.withdrawn_ids for add in change.adds)
        )
        self.sensor_ranges = list(dict.fromkeys(sensor_ranges))
        self.sensor_range = self.base.sensor_range or next(iter(self.sensor_ranges), None)

    def _replay_operations(self) -> None:
        """Set `settings`, `fingerprints` and `fits`."""
        domains = self.identities["domain"]
        fingerprints = {key: value for key, value in self.base.fingerprints.items() if key not in domains.masked_ids}
        fits = {key: value for key, value in self.base.fits.items() if key not in domains.masked_ids}
        self.settings: dict[str, Setting] = {}
        for operation in self.operations:
            if isinstance(operation, Prompt) and operation.id not in self.withdrawn_ids:
                fingerprints[operation.domain_id] = operation.fingerprint
            elif isinstance(operation, Fitted) and operation.id not in self.withdrawn_ids:
                fits[operation.domain_id] = operation
            elif isinstance(operation, Setting):
                self.settings[operation.name] = operation
        names = domains.display_names
        self.fingerprints = {names[key]: value for key, value in fingerprints.items() if key in names}
        self.fits = {names[key]: value for key, value in fits.items() if key in names}

    def _replay_calibration(self) -> None:
        """Set `calibration`, `fixed_calibration` and `min_confidence`."""
        self.calibration = self.base.calibration
        self.fixed_calibration: Calibrate | None = None
        self.min_confidence = self.base.min_confidence
        for change in self.active_changes:
            for operation in change.operations:
                if isinstance(operation, Target):
                    self.calibration = StoredCalibration(operation, change.held_out)
                    self.fixed_calibration = None
                    self.min_confidence = 0.0
                elif isinstance(operation, MinConfidence):
                    self.min_confidence = operation.value
                elif isinstance(operation, Calibrate):
                    self.min_confidence = operation.parameters.get("min_confidence", 0.0)
                    self.fixed_calibration = None if operation.threshold is None else operation
                    if self.fixed_calibration or not self.min_confidence:  # Otherwise it only sets the minimum.
                        self.calibration = None

    def _admit_domains(self) -> None:
        """Divide the domains into those in use and the pending ones."""
        self.domain_labels: dict[str, set[str]] = defaultdict(set)
        for label, domain in self.counts:
            self.domain_labels[domain].update({label} - {NEGATIVE_LABEL})
        self.required_shared_classes = self._compute_required_shared_classes()
        self.domains: list[str] = []
        self.labels: set[str] = set()
        self.pending_domains = dict(self.required_shared_classes)
        while True:
            for domain in self.pending_domains:
                required_count = min(self.required_shared_classes[domain], len(self.labels))
                self.pending_domains[domain] = required_count - len(self.domain_labels[domain] & self.labels)
            ready_domain = next((domain for domain, count in self.pending_domains.items() if count <= 0), None)
            if ready_domain is None:
                return
            del self.pending_domains[ready_domain]
            self.domains.append(ready_domain)
            self.labels |= self.domain_labels[ready_domain]

    def _compute_required_shared_classes(self) -> dict[str, int]:
        """Return each domain's requirement as of its first add, so that later classes elsewhere never raise it."""
        domains = self.identities["domain"]
        admitted_roots = {
            domains.find_root(operation.domain_id) for operation in self.operations if isinstance(operation, Admit)
        }
        initial_counts = {domain_id: 0 for domain_id in domains.base_names if domain_id not in domains.masked_ids}
        for add in self.adds:
            initial_counts.setdefault(add.domain_id, add.required_shared_classes)
        counts: dict[str, int] = {}
        for domain_id, count in initial_counts.items():
            root = domains.find_root(domain_id)
            domain = domains.display_names.get(root)
            if domain is not None and domain in self.domain_labels:
                counts[domain] = 0 if root in admitted_roots else min(count, counts.get(domain, count))
        return counts

    def _get_fit_labels(self, record: Fitted) -> list[str | None]:
        """Return the current label of each class in `record`, or None for a class that is not in use."""
        classes = self.identities["class"]
        labels = (class_id and classes.display_names.get(classes.find_root(class_id)) for class_id in record.class_ids)
        return [label if label in self.labels else None for label in labels]
