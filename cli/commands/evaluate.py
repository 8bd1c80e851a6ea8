"""The commands that use held-out labeled images: `eval` and `calibrate`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ...runtime.common.formatting import format_count, format_percent
from ...runtime.errors import Message, annotate_os_errors
from ..errors import UsageError
from ..options import (
    DATA_HELP,
    BackendName,
    BundlePath,
    Csv,
    DomainOverride,
    Force,
    Json,
    StatePath,
    TargetPath,
    Threads,
    WeightsPath,
    is_run_directory,
    open_classifier,
    open_store,
)
from ..output import exit_if_unreadable, print_error, print_json, print_line, print_table, print_warnings

if TYPE_CHECKING:
    from ...runtime.diagnostics.comparison import Comparison, Difference
    from ...runtime.diagnostics.report import Table
    from ...runtime.results import Calibration, TradeOff

_MAX_LISTED_DIFFERENCES = 20
_METRICS_LEGEND = """\
Accuracy is that of the best candidate, and ignores rejection. Accepted and false accepts are the images of known
and of unknown classes that get a label. Precision is the fraction of all those labels that are correct."""


def evaluate_bundle(
    bundle: BundlePath,
    data: Annotated[list[Path], Argument(metavar="DATA...", help=f"{DATA_HELP} Give one for each domain.")],
    as_json: Json = False,
    as_csv: Csv = False,
    report_path: Annotated[
        Path | None,
        Option("--report", metavar="FILE", dir_okay=False, help="Also write an HTML report that shows the errors."),
    ] = None,
    other_bundle: Annotated[
        Path | None,
        Option(
            "--against",
            metavar="OTHER_BUNDLE",
            help="Compare with this bundle, such as the one before an update. The exit status is 1 for a regression.",
        ),
    ] = None,
    other_state: Annotated[
        Path | None,
        Option("--against-state", metavar="FILE", help="The other bundle's state.  [default: OTHER_BUNDLE.state.db]"),
    ] = None,
    domain: DomainOverride = None,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Measure accuracy and precision on labeled images.

    Images that were used for training, or added as examples, are skipped.
    """
    from ...runtime.diagnostics.comparison import compare
    from ...runtime.diagnostics.evaluation import evaluate
    from ...runtime.diagnostics.report import render_report

    if report_path and not report_path.parent.is_dir():
        raise UsageError(
            f"{report_path.parent} is not a directory.",
            code="output_directory_missing",
            param_hint="--report",
            path=str(report_path.parent),
        )
    if other_state and not other_bundle:
        raise UsageError("--against-state needs --against, which may be the same bundle.", code="missing_argument")

    datasets = _name_datasets(data)
    baseline = None
    if other_bundle:
        # The state is read-only, so that a state that both bundles share is not rewritten for the older one.
        with open_classifier(other_bundle, other_state, backend, threads, force=force, read_only=True) as classifier:
            baseline = evaluate(classifier, datasets, domain=domain, progress=True)
    with open_classifier(bundle, state, backend, threads, force=force) as classifier:
        evaluation = evaluate(classifier, datasets, domain=domain, progress=True)
        show_datasets = len(classifier.thresholds) > 1 or len(datasets) > 1
    comparison = compare(evaluation, baseline) if baseline else None

    if as_json:
        print_json(evaluation.figures() | ({"against": comparison} if comparison else {}))
    elif comparison:
        _print_comparison(comparison)
    else:
        _print_metrics(evaluation.figures(), show_datasets)
    if report_path:
        html = render_report(evaluation, f"{bundle.absolute().name} on {', '.join(datasets)}", comparison)
        with annotate_os_errors(report_path):
            report_path.write_text(html, encoding="utf-8", errors="replace")
    print_warnings(evaluation.warnings)
    exit_if_unreadable(evaluation.errors)
    if comparison and comparison.regression:
        if as_json:  # The text output ends with this summary.
            print_error(Message("regression_detected", comparison.verdict()))
        raise Exit(1)


def calibrate_bundle(
    target: TargetPath,
    data: Annotated[
        Path | None,
        Argument(
            metavar="DATA",
            help="Labeled images that were not used for training. Include classes that the bundle does not know, "
            "to measure false accepts.",
        ),
    ] = None,
    accept: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Label this fraction of the images of known classes.  [default: 0.95]"),
    ] = None,
    false_accepts: Annotated[
        float | None, Option(metavar="FRACTION", help="Label at most this fraction of the images of unknown classes.")
    ] = None,
    min_precision: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Reject images until at least this fraction of the labels is correct."),
    ] = None,
    min_confidence: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Reject predictions below this confidence, with no DATA. 0 removes the limit."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the result without storing it.")] = False,
    reset: Annotated[bool, Option("--reset", help="Discard the calibration, with no DATA.")] = False,
    as_json: Json = False,
    as_csv: Csv = False,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
    force: Force = False,
    weights: WeightsPath = None,
) -> None:
    """Set when an image is rejected as unknown.

    The target is stored with the images of DATA, and is fitted to them again after every change. A run passes both
    on to its bundles. Give at most one of --accept, --false-accepts and --min-precision.
    """
    rates: dict[str, Any] = {"accept": accept, "false_accepts": false_accepts, "min_precision": min_precision}
    if reset and (data is not None or dry_run):
        raise UsageError("--reset takes neither DATA nor --dry-run.", code="conflicting_options")
    if min_confidence is not None:
        if reset or dry_run or any(value is not None for value in (data, *rates.values())):
            raise UsageError(
                "--min-confidence takes no DATA, target, --reset or --dry-run.", code="conflicting_options"
            )
        open_store(target, state).set_min_confidence(min_confidence)
        if as_json:
            print_json({"min_confidence": min_confidence})
        else:
            print(f"Set the minimum confidence to {min_confidence:g}.")
        return
    if reset:
        open_store(target, state).reset_calibration()
        print("Discarded the calibration. The default threshold applies.")
        return
    if data is None:
        raise UsageError("Give DATA, --min-confidence or --reset.", code="missing_argument")

    if is_run_directory(target):
        from ...trainer.calibration import calibrate

        open_store(target, state)  # It refuses --state for a run.
        calibration = calibrate(target, data, **rates, weights=weights, dry_run=dry_run, progress=True)
    elif weights:
        raise UsageError("--weights applies only to a run. A bundle contains its weights.", code="conflicting_options")
    else:
        with open_classifier(target, state, backend, threads, force=force) as classifier:
            calibration = classifier.calibrate(data, **rates, dry_run=dry_run, progress=True)
    if as_json:
        print_json(calibration)
    else:
        _print_calibration(calibration, uses_confidence=min_precision is not None, dry_run=dry_run)
    print_warnings(calibration.warnings)
    exit_if_unreadable(calibration.errors)


def _name_datasets(paths: Sequence[Path]) -> dict[str, Path]:
    """Return `paths` by their names relative to the common parent directory."""
    common_parent = os.path.commonpath([os.path.abspath(path.absolute().parent) for path in paths])
    return {os.path.relpath(path, common_parent): path for path in paths}


def _print_metrics(metrics: Mapping[str, Any], show_datasets: bool) -> None:
    from ...runtime.diagnostics import report

    tables = [report.build_class_table(metrics["classes"]), report.build_confusion_table(metrics)]
    if show_datasets:
        tables.append(report.build_dataset_table(metrics))
    tables.append(report.build_curve_table(metrics))
    _print_nonempty_tables(tables)
    print(_METRICS_LEGEND)
    print(f"{format_count(metrics['pictures'], 'image')}: {_format_summary(metrics)}")


def _print_comparison(comparison: "Comparison") -> None:
    from ...runtime.diagnostics.report import build_comparison_table

    _print_nonempty_tables(
        [
            build_comparison_table(comparison),
            _build_difference_table("fixed image", comparison.mended),
            _build_difference_table("regressed image", comparison.broken),
        ]
    )
    print(f"Before: {_format_summary(comparison.before)}")
    print(f"After:  {_format_summary(comparison.after)}")
    print_line(comparison.verdict())


def _build_difference_table(title: str, differences: Sequence["Difference"]) -> "Table":
    from ...runtime.diagnostics.report import Table

    rows = [
        (difference.path, difference.before or "unknown", difference.after or "unknown")
        for difference in differences[:_MAX_LISTED_DIFFERENCES]
    ]
    omitted_count = len(differences) - len(rows)
    if omitted_count:
        rows.append((f"and {omitted_count:,} more, which --json lists", "", ""))
    return Table((title, "before", "after"), rows)


def _print_nonempty_tables(tables: Iterable["Table"]) -> None:
    for table in tables:
        if table.rows:
            print_table(table.columns, table.rows)
            print()


def _format_summary(metrics: Mapping[str, Any]) -> str:
    names = ("accuracy", "balanced_accuracy", "accepted", "false_accepts", "precision")
    return ", ".join(f"{name.replace('_', ' ')} {format_percent(metrics[name])}" for name in names)


def _print_calibration(calibration: "Calibration", uses_confidence: bool, dry_run: bool) -> None:
    """Print the operating points. Each is a minimum confidence if `uses_confidence`, and otherwise a threshold."""

    def format_cutoff(point: "TradeOff") -> str:
        return f"{point.min_confidence if uses_confidence else point.threshold:.3f}"

    cutoff_name = "minimum confidence" if uses_confidence else "threshold"
    point_rows = [
        (
            format_cutoff(point),
            *map(format_percent, (point.accepted, point.false_accepts, point.answered, point.precision)),
            "<- selected" if point == calibration.chosen else "",
        )
        for point in calibration.curve
    ]
    print_table((cutoff_name, "accepted", "false accepts", "answered", "precision", ""), point_rows)
    if calibration.seldom_answered:
        print()
        class_rows = [(row.label, row.pictures, format_percent(row.answered)) for row in calibration.seldom_answered]
        print_table(("mostly rejected class", "images", "answered"), class_rows)
    print(
        f"\n{'Would set' if dry_run else 'Set'} the {cutoff_name} to {format_cutoff(calibration.chosen)}, from "
        f"{format_count(calibration.known, 'image')} of known classes and {calibration.foreign:,} of unknown classes."
    )
    if len(calibration.thresholds) > 1:
        print("That is the value of the domain with the most images. Each domain has its own.")
