"""The history of a store: a code, fields and a summary for each change, and the targets of undo and redo."""

from collections.abc import Iterable
from datetime import datetime, timezone
from functools import cached_property

from ..common.formatting import format_count, format_names, quote_name
from ..common.names import DEFAULT_DOMAIN, NEGATIVE_LABEL
from ..errors import DataError, Message, NotFoundError
from ..results import ChangeInfo
from .catalog import Catalog
from .operations import (
    Calibrate,
    Change,
    Fitted,
    Follow,
    Join,
    Kind,
    Link,
    MinConfidence,
    Operation,
    Prompt,
    Purge,
    Remove,
    Rename,
    Setting,
    Target,
)

_PURGED_NAME = "(purged)"
_NEGATIVE_NAME = "none of these"
_MAX_SUMMARY_ITEMS = 3


def format_timestamp(nanoseconds: int) -> str:
    """Return `nanoseconds` since 1970 as ISO 8601 text in UTC, to the second."""
    return datetime.fromtimestamp(nanoseconds // 10**9, timezone.utc).isoformat()


def list_changes(catalog: Catalog) -> list[ChangeInfo]:
    """Return the changes of `catalog`, oldest first, except those with no visible effect, such as a purged add."""
    history = History(catalog)
    return [history.describe_change(change) for change in catalog.changes if history.summarize_change(change)]


def describe_next_undo(catalog: Catalog) -> ChangeInfo | None:
    """Return the change of `catalog` that an undo without an id would revert, or None if that undo would fail."""
    history = History(catalog)
    change = history.find_last_command()
    return history.describe_change(change) if change and not change.is_purge else None


def describe_next_redo(catalog: Catalog) -> ChangeInfo | None:
    """Return the change of `catalog` that a redo without an id would restore, or None if there is none."""
    history = History(catalog)
    change = history.find_last_undone()
    return history.describe_change(change) if change else None


class History:
    """An index of the changes of one catalog.

    Args:
        catalog: The catalog.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._changes = {change.id: change for change in catalog.changes}
        self._active_ids = {change.id for change in catalog.active_changes}
        self._active_undos = {change.undoes: change for change in catalog.active_changes if change.undoes}
        self._summaries: dict[str, Message | None] = {}

    def find_last_command(self) -> Change | None:
        """Return the active change that a command made or redid most recently, if there is one."""
        for change in reversed(self._catalog.active_changes):
            is_automatic = change.automatic
            if undo := self._changes.get(change.undoes or ""):  # A redo is the undo of an undo.
                change = self._changes.get(undo.undoes or "", change)
            is_command = not change.undoes and not is_automatic
            if is_command and change.id in self._active_ids and self.summarize_change(change):
                return change
        return None

    def find_last_undone(self) -> Change | None:
        """Return the change that was undone last, or None if a command has made another change since."""
        for change in reversed(self._catalog.active_changes):
            target = self._changes.get(change.undoes or "")
            is_redo = target is not None and target.undoes is not None
            if not change.automatic and not is_redo:
                return target if target and self.summarize_change(target) else None
        return None

    def resolve_undo_target(self, change_id: str | None) -> Change:
        """Find the change that an undo reverts.

        Args:
            change_id: Its id, or None for the latest command's change.

        Returns:
            An active change.

        Raises:
            NotFoundError: There is no such active change.
            DataError: The change is a purge.
        """
        if change_id is None:
            target = self.find_last_command()
            if not target:
                raise NotFoundError("Nothing to undo.", code="nothing_to_undo")
        elif change_id in self._active_ids:
            target = self._changes[change_id]
        else:
            raise NotFoundError(
                f"There is no active change {change_id}. The history lists the ids.",
                code="change_not_active",
                change=change_id,
            )
        if target.is_purge:
            raise DataError(
                "A purge cannot be undone. To undo an earlier change, pass its id from the history.",
                code="purge_not_undoable",
                change=target.id,
            )
        return target

    def resolve_redo_target(self, change_id: str | None) -> tuple[Change, Change]:
        """Find the change that a redo restores.

        Args:
            change_id: Its id, or None for the change that was undone last.

        Returns:
            The change, and the active undo that reverted it.

        Raises:
            NotFoundError: There is no such undone change.
        """
        target = self.find_last_undone() if change_id is None else self._changes.get(change_id)
        if target and target.id in self._active_undos:
            return target, self._active_undos[target.id]
        if change_id:
            raise NotFoundError(f"There is no undone change {change_id}.", code="change_not_undone", change=change_id)
        raise NotFoundError("Nothing to redo.", code="nothing_to_redo")

    def describe_change(self, change: Change) -> ChangeInfo:
        """Return the history entry of `change`."""
        summary = self.summarize_change(change) or Message("no_effect", "", {})
        is_active = change.id in self._active_ids
        is_purged = self._is_purged(change)
        return ChangeInfo(
            id=change.id,
            time=format_timestamp(change.time),
            device=change.device,
            summary=summary.text,
            undone=not is_active,
            undoes=change.undoes,
            automatic=change.automatic,
            code=summary.code,
            fields=summary.fields,
            can_undo=is_active and not is_purged and not change.is_purge,
            can_redo=change.id in self._active_undos and not is_purged,
            purged=is_purged,
        )

    def summarize_change(self, change: Change) -> Message | None:
        """Return the code, the text and the fields of `change`, or None if it has no visible effect."""
        if change.id not in self._summaries:
            self._summaries[change.id] = self._build_summary(change)
        return self._summaries[change.id]

    @cached_property
    def _class_ids_by_add_id(self) -> dict[str, str]:
        """The class of every add that no purge has erased."""
        return {add.id: add.class_id for change in self._catalog.changes for add in change.adds}

    def _is_purged(self, change: Change) -> bool:
        """Return whether a purge erased everything that `change` affects, so that undoing it has no effect."""
        if change.undoes or change.adds:
            return False
        if change.merges:
            imported_changes = filter(None, map(self._changes.get, change.merges))
            return all(imported.is_purge or self._is_purged(imported) for imported in imported_changes)
        operations = [operation for operation in change.operations if self._summarize_operation(operation)]
        return all(map(self._is_operation_purged, operations))

    def _is_operation_purged(self, operation: Operation) -> bool:
        if isinstance(operation, Join | Link):
            return self._get_name(operation.kind, operation.id) is None
        if not isinstance(operation, Remove) or operation.hidden_hashes or not operation.operation_ids:
            return False
        if operation.kind and any(map(self._catalog.identities[operation.kind].is_in_base, operation.ids)):
            return False  # A purge cannot erase a bundle's class, so an undo still unmasks it.
        return self._class_ids_by_add_id.keys().isdisjoint(operation.operation_ids)

    def _build_summary(self, change: Change) -> Message | None:
        if change.undoes:
            return Message("undo", f"undo {change.undoes}", {"change": change.undoes})
        if change.merges is not None:
            count = len(change.merges)
            return Message("merge", f"merge {format_count(count, 'change')}", {"count": count})
        if change.adds:
            return self._summarize_adds(change)
        summaries = {summary.text: summary for summary in map(self._summarize_operation, change.operations) if summary}
        if len(summaries) <= 1:
            return next(iter(summaries.values()), None)
        text = ", ".join(list(summaries)[:_MAX_SUMMARY_ITEMS])
        if len(summaries) > _MAX_SUMMARY_ITEMS:
            text += f" and {len(summaries) - _MAX_SUMMARY_ITEMS} more"
        operations = [{"code": summary.code, "fields": summary.fields} for summary in summaries.values()]
        return Message("multiple", text, {"operations": operations})

    def _summarize_adds(self, change: Change) -> Message:
        count = len(change.adds)
        if change.adds[0].sources:
            return Message("add_empty_scene", f"add the empty scene to {quote_name(_NEGATIVE_NAME)}", {"count": count})
        class_ids = dict.fromkeys(add.class_id for add in change.adds)
        labels = self._get_names("class", class_ids)
        domains = self._get_names("domain", (add.domain_id for add in change.adds if add.class_id != NEGATIVE_LABEL))
        if domains == [DEFAULT_DOMAIN]:
            domains = []
        has_negatives = NEGATIVE_LABEL in class_ids
        targets = [*labels, _NEGATIVE_NAME] if has_negatives else labels
        text = f"add {format_count(count, 'image')} to {format_names(targets, _MAX_SUMMARY_ITEMS)}"
        if domains:
            text += f" in domain {format_names(domains, _MAX_SUMMARY_ITEMS)}"
        fields = {"count": count, "labels": labels, "negative": has_negatives, "domains": domains}
        return Message("add_examples", text, fields)

    def _summarize_operation(self, operation: Operation) -> Message | None:
        match operation:
            case Remove():
                return self._summarize_removal(operation)
            case Rename():
                text = f"rename {operation.kind} {quote_name(operation.old_name)} to {quote_name(operation.name)}"
                fields = {"old_name": operation.old_name, "new_name": operation.name}
                if operation.kind == "class":
                    return Message("rename_class", text, fields)
                return Message("rename_domain", text, fields)
            case Join():
                name = self._get_name(operation.kind, operation.id)
                into = self._get_name(operation.kind, operation.into)
                text = f"join {operation.kind} {_quote_optional_name(name)} into {_quote_optional_name(into)}"
                if operation.kind == "class":
                    return Message("join_classes", text, {"name": name, "into": into})
                return Message("join_domains", text, {"name": name, "into": into})
            case Link():
                name = self._get_name(operation.kind, operation.id)
                text = f"link {operation.kind} {_quote_optional_name(name)} to the bundle's"
                if operation.kind == "class":
                    return Message("link_class", text, {"name": name})
                return Message("link_domain", text, {"name": name})
            case Follow():
                return Message("follow_run", "switch to a bundle of another run", {})
            case Calibrate():
                return _summarize_calibration(operation)
            case Target():
                fields = {"threshold": None, "min_confidence": None, "target": {operation.parameter: operation.value}}
                return Message("set_calibration", f"calibrate to {operation.parameter}={operation.value:g}", fields)
            case MinConfidence():
                fields = {"threshold": None, "min_confidence": operation.value}
                return Message("set_calibration", f"set the minimum confidence to {operation.value:.0%}", fields)
            case Setting():
                fields = {"name": operation.name, "path": operation.name.split("/")}
                if operation.content:
                    return Message("set_setting", f"set {operation.name}", fields)
                return Message("clear_setting", f"clear {operation.name}", fields)
            case Prompt() | Fitted():
                domain = self._get_name("domain", operation.domain_id)
                return Message("train_domain", f"train domain {_quote_optional_name(domain)}", {"domain": domain})
            case Purge():
                return Message("purge", "purge", {})
        return None

    def _summarize_removal(self, removal: Remove) -> Message:
        count = removal.example_count
        if removal.kind and removal.ids:
            name = self._get_name(removal.kind, removal.ids[0])
            text = f"remove {removal.kind} {_quote_optional_name(name)}"
            if removal.kind == "class":
                return Message("remove_class", text, {"label": name, "count": count})
            return Message("remove_domain", text, {"domain": name, "count": count})
        known_adds = self._class_ids_by_add_id
        class_ids = [known_adds[add_id] for add_id in removal.operation_ids if add_id in known_adds]
        base = self._catalog.base
        for example_hash in removal.hidden_hashes:
            if entry := base.examples.get(example_hash):
                class_ids.append(base.groups[entry[0]][0])
        fields = {
            "count": count,
            "labels": self._get_names("class", class_ids),
            "negative": NEGATIVE_LABEL in class_ids,
        }
        return Message("delete_examples", f"delete {format_count(count, 'example')}", fields)

    def _get_name(self, kind: Kind, identifier: str) -> str | None:
        """Return the current name of `identifier`, or None if a purge erased it."""
        return self._catalog.identities[kind].get_own_name(identifier)

    def _get_names(self, kind: Kind, identifiers: Iterable[str]) -> list[str]:
        """Return the distinct names of `identifiers`, in order, except the negative label."""
        distinct_ids = (identifier for identifier in dict.fromkeys(identifiers) if identifier != NEGATIVE_LABEL)
        return list(dict.fromkeys(self._get_name(kind, identifier) or _PURGED_NAME for identifier in distinct_ids))


def _quote_optional_name(name: str | None) -> str:
    return quote_name(name or _PURGED_NAME)


def _summarize_calibration(calibration: Calibrate) -> Message:
    min_confidence = calibration.parameters.get("min_confidence") or None
    parts = []
    if calibration.threshold is not None:
        parts.append(f"the threshold to {calibration.threshold:.3f}")
    if min_confidence:
        parts.append(f"the minimum confidence to {min_confidence:.0%}")
    if not parts:
        return Message("reset_calibration", "return to the default threshold", {})
    fields = {"threshold": calibration.threshold, "min_confidence": min_confidence}
    return Message("set_calibration", f"set {' and '.join(parts)}", fields)
