"""The schema of the change log of a run or a state, and the rules that decide which changes are active.

An operation's class name, in lower case, is its stored `verb`. A `field(name=...)` gives a stored key.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ..results import Framing

Kind = Literal["class", "domain"]
KINDS: tuple[Kind, Kind] = ("class", "domain")
Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f]*\Z")]
Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
OperationId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 2**40)]
SensorRange = tuple[float, float]  # The raw values that map to black and to white.
VectorKey = tuple[str, str]  # An example's hash, and the fingerprint of the spec and the prompts that embedded it.


def generate_operation_id() -> str:
    """Return a random id for an `Add`, a `Prompt` or a `Fitted`."""
    return secrets.token_hex(8)


def validate_sensor_range(sensor_range: SensorRange | None) -> None:
    """Raise `ValueError` if `sensor_range` is given and its low value is not below its high value."""
    if sensor_range and not sensor_range[0] < sensor_range[1]:
        raise ValueError("`sensor_range` is empty")


class Add(Struct, frozen=True, omit_defaults=True, gc=False):
    """Makes an image an example. If one image has several active adds, the last one applies.

    Attributes:
        id: The id by which removals and purges refer to this add.
        example: The hash of the image.
        class_id: The id of its class.
        domain_id: The id of its domain.
        name: The name of its file.
        correction: Whether the image was misclassified when it was added.
        required_shared_classes: How many classes the domain must share with other domains before it is used.
        sources: The ids of the adds that the image was inferred from. It is purged with any of them.
        origin: The device and the time, if they differ from those of the change.
        framing: Whether the image is a crop or a whole frame. Formats 1 to 3 do not record it.
    """

    id: OperationId
    example: Hash
    class_id: str
    domain_id: str
    name: str = ""
    correction: bool = False
    required_shared_classes: Count = field(default=0, name="needs")
    sources: tuple[str, ...] = ()
    origin: tuple[str, Count] | None = None
    framing: Framing | None = None


class HeldOutExample(Struct, frozen=True, omit_defaults=True, gc=False):
    """An image that the rejection rule is fitted to. It is never part of the head.

    Attributes:
        id: The id by which purges refer to this example.
        example: The hash of the image.
        label: Its label at the time of the calibration.
        class_id: The id of its class, or None if there was no such class at that time.
    """

    id: OperationId
    example: Hash
    label: Name
    class_id: str | None = None


class _Operation(Struct, frozen=True, omit_defaults=True, tag=str.lower, tag_field="verb"):
    pass


class Remove(_Operation, frozen=True):
    """Removes exactly the operations that its author had seen, as in an observed-remove set.

    Attributes:
        operation_ids: The ids of the adds, prompts and fits that it removes.
        kind: Whether it removes a class or a domain. None means individual examples.
        ids: The class or domain ids that it masks in any bundle.
        hidden_hashes: The individual examples of the bundle that it hides.
        example_count: The number of examples, for display.
    """

    operation_ids: tuple[str, ...] = field(name="operations")
    kind: Kind | None = None
    ids: tuple[str, ...] = ()
    hidden_hashes: tuple[str, ...] = field(default=(), name="hides")
    example_count: Count = field(default=0, name="examples")


class Rename(_Operation, frozen=True):
    """Changes the name of the class or domain `id` from `old_name` to `name`."""

    kind: Kind
    id: str
    old_name: Name = field(name="was")
    name: Name


class Join(_Operation, frozen=True):
    """Makes the class or domain `id` a member of the one with the id `into`."""

    kind: Kind
    id: str
    into: str


class Link(_Operation, frozen=True):
    """Joins `id` into the bundle's class or domain of the same name, while the bundle has `into` and lacks `id`.

    Attributes:
        kind: Whether the ids are those of classes or of domains.
        id: The id in the state.
        into: The id in the bundle.
        run_id: The run to whose bundles the link applies.
        inherits: Whether a rename or a mask of `id` also applies to `into`.
        revision: The revision of the bundle that caused the link. In an earlier one, `into` may have another name.
    """

    kind: Kind
    id: str
    into: str
    run_id: str = field(name="run")
    inherits: bool = False
    revision: Count = 0


class Follow(_Operation, frozen=True):
    """Records that the state was opened with a bundle of another run, `run_id`."""

    run_id: str = field(name="run")


class Admit(_Operation, frozen=True):
    """Records that the domain `domain_id` became active. It stays active after later removals."""

    domain_id: str


class Calibrate(_Operation, frozen=True):
    """Replaces the calibration with fixed values, as formats 1 and 2 did. With only default values, it resets it.

    Attributes:
        threshold: The rejection threshold, or None for the default.
        spec_digest: The digest of the embedding spec that it was measured with.
        basis: The result of `Catalog.compute_calibration_basis` at that time.
        parameters: The parameters of the confidence model, and `min_confidence`.
    """

    threshold: Annotated[float, Meta(gt=-2, lt=2)] | None = None
    spec_digest: str = field(default="", name="space")
    basis: str = ""
    parameters: dict[str, float] = {}


class Target(_Operation, frozen=True):
    """Replaces the calibration with a target, which is fitted to the `held_out` examples of the same change.

    Attributes:
        parameter: The name of the rate that is bounded.
        value: The bound.
    """

    parameter: Literal["accept", "false_accepts", "min_precision"]
    value: Annotated[float, Meta(ge=0, le=1)]


class MinConfidence(_Operation, frozen=True):
    """Sets the minimum confidence to `value`, and keeps the rest of the calibration. With 0, there is no minimum."""

    value: Annotated[float, Meta(ge=0, lt=1)]


class Setting(_Operation, frozen=True):
    """Sets the setting `name` to the row of the `arrays` table that `content` names, or clears it with None."""

    name: Name
    content: str | None


class Prompt(_Operation, frozen=True):
    """Gives the domain `domain_id` the prompts that are stored under the name `fingerprint`."""

    id: str
    domain_id: str
    fingerprint: str = field(name="space")


class Fitted(_Operation, frozen=True):
    """Gives a domain trained parameters, which the store does not interpret.

    Attributes:
        id: The id by which removals refer to this operation.
        domain_id: The id of the domain.
        arrays_name: The name under which the parameters are stored.
        class_ids: The classes that they were trained on, in order. None marks a removed class.
        settings: The training settings.
    """

    id: str
    domain_id: str
    arrays_name: str = field(name="arrays")
    class_ids: tuple[str | None, ...] = field(name="classes")
    settings: dict[str, Any]


class Purge(_Operation, frozen=True):
    """Lists tombstones: every log that receives this operation erases the examples in `operation_ids`."""

    operation_ids: tuple[str, ...] = field(name="operations")


_CalibrationOperation = Calibrate | Target | MinConfidence
Operation = Remove | Rename | Join | Link | Follow | Admit | _CalibrationOperation | Setting | Prompt | Fitted | Purge


class StoredCalibration(Struct, frozen=True):
    """A `target` together with its held-out `examples`."""

    target: Target
    examples: tuple[HeldOutExample, ...]


class Change(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The record of one command, and the unit of undo.

    Attributes:
        id: A unique id.
        author: A prefix of the id of the state or the run that created it. Copies of one file share that id.
        clock: A Lamport clock, above that of every change that the author had seen.
        time: Nanoseconds since 1970. It is only displayed.
        device: The author's display name.
        local: Whether merges skip this change.
        automatic: Whether no command requested it. Only an undo by id reverts it.
        parent: The id of the change that caused it. Undoing the parent undoes this change too.
        undoes: The id of the change that it reverts.
        merges: The ids of the changes that it imported. Undoing this change excludes them.
        names: The name of each class and domain id that it uses.
        adds: The examples that it adds.
        held_out: The examples of its `Target`.
        sensor_range: The range with which its images of more than 8 bits were decoded.
        operations: Its other operations.
    """

    id: Name
    author: str
    clock: Count
    time: Count = 0
    device: str = ""
    local: bool = False
    automatic: bool = False
    parent: str | None = None
    undoes: str | None = None
    merges: tuple[str, ...] | None = None
    names: dict[Kind, dict[str, Name]] = {}
    adds: tuple[Add, ...] = ()
    held_out: tuple[HeldOutExample, ...] = ()
    sensor_range: SensorRange | None = None
    operations: tuple[Operation, ...] = ()

    def __post_init__(self) -> None:
        validate_sensor_range(self.sensor_range)

    @property
    def is_purge(self) -> bool:
        """Whether the change contains a `Purge`."""
        return any(isinstance(operation, Purge) for operation in self.operations)


def sort_changes(changes: Iterable[Change]) -> list[Change]:
    """Return `changes` in replay order: by clock, then by id."""
    return sorted(changes, key=lambda change: (change.clock, change.id))


def resolve_undos(changes: Sequence[Change]) -> tuple[list[Change], set[str]]:
    """Apply the undo changes of a log.

    Args:
        changes: The log, in replay order.

    Returns:
        The active changes, oldest first, and the ids of the excluded changes. An excluded change is inactive in
        this log only, because a merge or another author's change was undone here.
    """
    is_undo_local: dict[str | None, bool] = {}  # By the id of each undone change.
    is_merge_active: dict[str, bool] = {}  # By the id of each imported change.
    active_changes = []
    excluded_ids = set()
    for change in reversed(changes):
        undos = [is_undo_local[change_id] for change_id in (change.id, change.parent) if change_id in is_undo_local]
        is_unmerged = not is_merge_active.get(change.id, True)
        is_active = not undos and not is_unmerged
        for change_id in change.merges or ():
            is_merge_active[change_id] = is_active or is_merge_active.get(change_id, False)
        if is_unmerged or any(undos):
            excluded_ids.add(change.id)
        if is_active:
            active_changes.append(change)
            if change.undoes:
                is_undo_local[change.undoes] = change.local and is_undo_local.get(change.undoes, True)
    return active_changes[::-1], excluded_ids


def iterate_operations(changes: Iterable[Change]) -> Iterable[Operation]:
    """Return an iterator over the operations of `changes`, in order."""
    return (operation for change in changes for operation in change.operations)


def collect_tombstones(changes: Iterable[Change]) -> set[str]:
    """Return the ids of the adds that `changes` purge. An inactive purge counts too, because it cannot be undone."""
    purges = (operation for operation in iterate_operations(changes) if isinstance(operation, Purge))
    return {add_id for purge in purges for add_id in purge.operation_ids}


def collect_example_hashes(changes: Iterable[Change]) -> set[str]:
    """Return the hash of every example that `changes` add or hold out, whether it is active or not."""
    return {record.example for change in changes for record in (*change.adds, *change.held_out)}
