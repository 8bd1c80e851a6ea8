"""The commands that list or modify a state or a run. None of them loads the encoder."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ...runtime.common.formatting import format_count, format_names, format_percent, quote_name
from ...runtime.errors import Message, annotate_os_errors
from ..errors import UsageError
from ..options import BundlePath, Csv, Force, Json, StatePath, TargetPath, is_run_directory, open_store
from ..output import (
    HASH_DISPLAY_LENGTH,
    NEGATIVE_DISPLAY_NAME,
    format_yes_no,
    print_coverage,
    print_json,
    print_line,
    print_table,
    print_warnings,
)

if TYPE_CHECKING:
    from ...runtime.results import CalibrationStatus, Contents, MergeReport
    from ...runtime.store.store import Store

_MAX_LISTED_NAMES = 50
_UNDO_HINT = "To revert this, use cil undo."

IsDomain = Annotated[bool, Option("--domain", help="The name is that of a domain, not of a class.")]


def list_contents(target: TargetPath, as_json: Json = False, as_csv: Csv = False, state: StatePath = None) -> None:
    """List the classes, the domains and the state file."""
    store = open_store(target, state, show_warnings=False)
    contents = _read_contents(store)
    if as_json:
        print_json(contents)
    else:
        _print_contents(contents, is_state=store.database.kind == "state")
    print_warnings(contents.warnings)


def create_state(bundle: BundlePath, state: StatePath = None) -> None:
    """Start a new, empty state for a bundle.

    The first change creates the state too, so this is needed only if another state beside the bundle could be meant.
    An existing state is not modified.
    """
    from ...runtime.store.bundle import Bundle
    from ...runtime.store.state import State

    store = State(Bundle(bundle), state, check_ambiguity=False)
    if store.create_file():
        print_line(f"Created the empty state {store.path}.")
    else:
        print_line(f"The state {store.path} already exists, and was not changed.")


def remove_name(
    target: TargetPath,
    label: Annotated[str | None, Argument(metavar="LABEL", help="The name of the class or the domain.")] = None,
    is_domain: IsDomain = False,
    is_negative: Annotated[bool, Option("--none", help="Remove all negative examples, with no LABEL.")] = False,
    state: StatePath = None,
) -> None:
    """Remove a class or a domain, with its examples."""
    if is_negative and (label is not None or is_domain):
        raise UsageError("--none takes neither LABEL nor --domain.", code="conflicting_options")
    if not is_negative and label is None:
        raise UsageError("Give a LABEL, or --none.", code="missing_argument")
    store = open_store(target, state)
    old_details = _read_calibration(store)
    if label is None:
        print(f"Removed {format_count(store.remove_negatives(), 'negative example')}. {_UNDO_HINT}")
    else:
        example_count = store.remove_name(label, "domain" if is_domain else "class")
        print(f"Removed {quote_name(label)} with its {format_count(example_count, 'example')}. {_UNDO_HINT}")
    _print_calibration_change(old_details, _read_calibration(store))


def join_classes(
    target: TargetPath,
    label: Annotated[str, Argument(metavar="LABEL", help="The class whose name is dropped.")],
    into: Annotated[str, Argument(metavar="INTO", help="The class that receives its examples.")],
    state: StatePath = None,
) -> None:
    """Combine two classes into one."""
    store = open_store(target, state)
    old_details = _read_calibration(store)
    example_count = store.join_classes(label, into)
    print(
        f"Joined {quote_name(label)}, with its {format_count(example_count, 'example')}, into {quote_name(into)}. "
        f"{_UNDO_HINT}"
    )
    _print_calibration_change(old_details, _read_calibration(store))


def change_name(
    target: TargetPath,
    old_name: Annotated[str, Argument(metavar="OLD", help="The current name.")],
    new_name: Annotated[str, Argument(metavar="NEW", help="The new name, which must not be in use.")],
    is_domain: IsDomain = False,
    state: StatePath = None,
) -> None:
    """Rename a class or a domain."""
    warnings = open_store(target, state).change_name(old_name, new_name, "domain" if is_domain else "class")
    print(f"Renamed {quote_name(old_name)} to {quote_name(new_name)}.")
    print_warnings(warnings)


def list_examples(
    target: TargetPath,
    label: Annotated[str | None, Argument(metavar="LABEL", help="List only the examples of this class.")] = None,
    is_negative: Annotated[bool, Option("--none", help="List only the negative examples.")] = False,
    output_directory: Annotated[
        Path | None, Option("--save", metavar="DIRECTORY", help="Write each example's stored image, as HASH.jpg.")
    ] = None,
    as_json: Json = False,
    as_csv: Csv = False,
    state: StatePath = None,
) -> None:
    """List the individual examples in a state or a run."""
    store = open_store(target, state)
    examples = store.list_examples(label, negative=is_negative)
    if as_json:
        print_json({"examples": examples})
    else:
        rows = [
            (
                example.hash[:HASH_DISPLAY_LENGTH],
                example.label or NEGATIVE_DISPLAY_NAME,
                example.domain,
                example.name or "-",
                example.time,
                example.device,
            )
            for example in examples
        ]
        print_table(("example", "class", "domain", "file", "added", "device"), rows)
    if not examples and store.read_catalog().base.groups:
        text = "Only examples that were added on this device are listed. For those in the bundle, list its run."
        print_warnings([Message("bundle_examples_not_listed", text)])
    if output_directory:
        output_directory.mkdir(0o700, parents=True, exist_ok=True)
        with annotate_os_errors(output_directory):
            for example in examples:
                if example.has_picture:
                    (output_directory / f"{example.hash}.jpg").write_bytes(store.read_crop(example.hash))


def delete_examples(
    target: TargetPath,
    hashes: Annotated[list[str], Argument(metavar="EXAMPLE...", help="Hashes, as cil examples prints them.")],
    state: StatePath = None,
) -> None:
    """Delete individual examples."""
    store = open_store(target, state, show_warnings=False)
    old_details = _read_calibration(store)
    print(f"Deleted {format_count(store.delete_examples(hashes), 'example')}. {_UNDO_HINT}")
    contents = _read_contents(store)
    if old_details and contents.calibration_details:
        print_coverage(old_details.coverage, contents.calibration_details.coverage)
    print_warnings(contents.warnings)


def list_history(target: TargetPath, as_json: Json = False, as_csv: Csv = False, state: StatePath = None) -> None:
    """List the changes to a state or a run, oldest first."""
    changes = open_store(target, state).get_history()
    if as_json:
        print_json({"changes": changes})
        return
    rows = [
        (change.id, change.time, change.device, f"{change.summary} (undone)" if change.undone else change.summary)
        for change in changes
    ]
    print_table(("change", "time", "device", "summary"), rows)


def undo_change(
    target: TargetPath,
    change_id: Annotated[
        str | None, Argument(metavar="CHANGE", help="An id from cil history. The default is the latest change.")
    ] = None,
    state: StatePath = None,
) -> None:
    """Undo a change."""
    store = open_store(target, state, show_warnings=False)
    print_line(f"Undone: {store.undo_change(change_id).summary}.")
    print_warnings(_read_contents(store).warnings)


def redo_change(
    target: TargetPath,
    change_id: Annotated[
        str | None,
        Argument(metavar="CHANGE", help="An id from cil history. The default is the change that was undone last."),
    ] = None,
    state: StatePath = None,
) -> None:
    """Apply an undone change again."""
    store = open_store(target, state, show_warnings=False)
    print_line(f"Redone: {store.redo_change(change_id).summary}.")
    print_warnings(_read_contents(store).warnings)


def purge_removed(target: TargetPath, state: StatePath = None) -> None:
    """Permanently erase all removed, deleted and undone examples."""
    store = open_store(target, state)
    old_details = _read_calibration(store)
    example_count = store.purge_removed()
    print(
        f"Erased {format_count(example_count, 'example')}, and the automatic snapshots. "
        "Your own backups were not changed."
    )
    _print_calibration_change(old_details, _read_calibration(store))


def merge_state(
    bundle: BundlePath,
    other_state: Annotated[Path, Argument(metavar="STATE", help="Another device's state file. It is not modified.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, without changing it.")] = False,
    as_json: Json = False,
    state: StatePath = None,
    force: Force = False,
) -> None:
    """Import the examples and the other changes from another device."""
    from ...runtime.store.state import State

    # The command names its source, so a missing state is created whatever other states lie beside the bundle.
    store = open_store(bundle, state, check_ambiguity=False)
    if not isinstance(store, State):
        raise UsageError(
            f"{bundle} is a run, not a bundle. To import a state into it, run: cil train {other_state} --out {bundle}",
            code="bundle_is_run",
            path=str(bundle),
        )
    old_details = None if dry_run else _read_calibration(store)
    report = store.merge_state(other_state, dry_run, force)
    if details := None if dry_run else _read_calibration(store):
        old_coverage = old_details.coverage if old_details else None
        report = replace(report, coverage_before=old_coverage, coverage_after=details.coverage)
    if as_json:
        print_json(report)
    else:
        _print_merge_report(report, dry_run)
    if details:
        print_warnings(details.warnings)


def write_backup(
    target: TargetPath,
    backup_path: Annotated[Path, Argument(metavar="FILE", help="The file to write. It must not exist.")],
    state: StatePath = None,
) -> None:
    """Back up a state or a run, even while it is in use."""
    open_store(target, state).write_backup(backup_path)
    print_line(f"Wrote {backup_path}.")


def restore_backup(
    target: TargetPath,
    backup_path: Annotated[Path, Argument(metavar="FILE", help="A backup or a snapshot. It is not modified.")],
    state: StatePath = None,
    force: Force = False,
) -> None:
    """Restore a state or a run, even while it is in use."""
    from ...runtime.store.run import restore_run

    if is_run_directory(target) and not state:
        snapshot_path = restore_run(target, backup_path)  # This works even if the run is too corrupt to open.
    else:
        store = open_store(target, state, show_warnings=False, check_ambiguity=False)
        snapshot_path = store.restore_backup(backup_path, force)
    summary = f"Restored {backup_path}."
    if snapshot_path:
        summary += f" The previous content is kept as {snapshot_path} until the next purge."
    print_line(summary)


def _read_contents(store: "Store") -> "Contents":
    """Return the contents of `store`. The model is built only if a calibration's status depends on it."""
    if not store.read_catalog().calibration:
        return store.get_contents()
    from ...runtime.learning.calibration import describe_contents
    from ...runtime.learning.model_cache import ModelCache

    return describe_contents(store, ModelCache(store).model)


def _read_calibration(store: "Store") -> "CalibrationStatus | None":
    """Return the status of the target of `store`, or None if it has none."""
    return _read_contents(store).calibration_details if store.read_catalog().calibration else None


def _print_calibration_change(before: "CalibrationStatus | None", after: "CalibrationStatus | None") -> None:
    """Print the calibration's coverage `before` and `after` a change, and what it no longer verifies."""
    if after:
        print_coverage(before.coverage if before else None, after.coverage)
        print_warnings(after.warnings)


def _print_contents(contents: "Contents", is_state: bool) -> None:
    if is_state and any(row.taught for row in contents.classes):
        class_rows = [(row.label, row.examples, row.taught) for row in contents.classes]
        print_table(("class", "examples", "added on this device"), class_rows)
    else:
        print_table(("class", "examples"), [(row.label, row.examples) for row in contents.classes])
    print()
    domain_rows = [
        (row.name, row.classes, row.examples, format_yes_no(row.prompts), format_yes_no(not row.missing))
        for row in contents.domains
    ]
    print_table(("domain", "classes", "examples", "prompts", "active"), domain_rows)
    print()
    print_line(f"Encoder: {contents.encoder}")
    print_line(
        f"{'State' if is_state else 'Run'}: {contents.state}, {format_count(contents.state_examples, 'example')}"
    )
    if contents.masked:
        print(f"Bundle classes removed on this device: {format_names(contents.masked, _MAX_LISTED_NAMES)}")
    if contents.none_examples:
        print(f"Negative examples: {contents.none_examples:,}")
    details = contents.calibration_details
    if details and details.images:
        target = ", ".join(f"{name}={value:g}" for name, value in details.target.items())
        print(
            f"Calibration: {contents.calibration}, {target}, coverage {format_percent(details.coverage)} of "
            f"{format_count(details.images, 'held-out image')}"
        )
    elif contents.calibration:
        print(f"Calibration: {contents.calibration}")
    if contents.min_confidence:
        print(f"Minimum confidence: {contents.min_confidence:g}")


def _print_merge_report(report: "MergeReport", dry_run: bool) -> None:
    print(
        f"{'Would merge' if dry_run else 'Merged'} {format_count(report.changes, 'change')}: "
        f"{format_count(report.added, 'example')} added, {report.removed:,} removed."
    )
    print_coverage(report.coverage_before, report.coverage_after)
    if report.new_classes:
        print(f"New classes: {format_names(report.new_classes, _MAX_LISTED_NAMES)}.")
    if report.namesakes:
        labels = format_names(report.namesakes, _MAX_LISTED_NAMES)
        print(
            f"Joined classes that both devices created under one name: {labels}. "
            "If they are different things, undo the join. cil history shows its id."
        )
    if report.stayed_removed:
        print(f"Skipped {format_count(report.stayed_removed, 'example')} that this device has removed.")
    if report.dormant:
        print(
            f"Ignoring {format_count(report.dormant, 'example')} from another encoder or other prompts, "
            "with no stored image to re-embed."
        )
