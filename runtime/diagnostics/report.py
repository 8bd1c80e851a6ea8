"""The evaluation report: a self-contained HTML page, and the tables that it shares with the command line."""

import base64
import io
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import numpy as np

from ..common.formatting import format_percent
from ..errors import PictureError
from ..images.preprocessing import limit_image_size
from .comparison import Comparison
from .evaluation import Evaluation, Outcome

_MAX_THUMBNAILS = 48
_THUMBNAIL_SIZE = 200
_MAX_MATRIX_CLASSES = 100
_MAX_PLOT_POINTS = 400
_GRID_LINE_COUNT = 6
# The edges of the plot area, in an SVG view box of 576 x 320.
_PLOT_LEFT = 64
_PLOT_RIGHT = 556
_PLOT_TOP = 12
_PLOT_BOTTOM = 272
_CORRECT_RGB = "26,127,55"
_WRONG_RGB = "207,34,46"
_EMPTY_SECTION = "<p>None.</p>"
_HEADLINE_METRICS = ("accuracy", "balanced_accuracy", "accepted", "false_accepts", "answered", "precision")
_ROW_COLUMNS = ("images", "accuracy", "accepted", "false accepts")


class Table(NamedTuple):
    """A table for display.

    Attributes:
        columns: The column headers, in lowercase.
        rows: The cells of each row, not escaped.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def build_class_table(class_metrics: Sequence[Mapping[str, Any]]) -> Table:
    """Return a table with one row for each of `class_metrics`, the `classes` of `Evaluation.figures`."""
    return Table(("class", *_ROW_COLUMNS), [(row["label"], *_format_row_metrics(row)) for row in class_metrics])


def build_dataset_table(metrics: Mapping[str, Any]) -> Table:
    """Return a table of the results and the selected domains for each data set in `metrics`."""
    rows = [(row["name"], *_format_row_metrics(row), _format_domains(row["routed"])) for row in metrics["domains"]]
    return Table(("data set", *_ROW_COLUMNS, "classified in domain"), rows)


def build_confusion_table(metrics: Mapping[str, Any]) -> Table:
    """Return a table of the most frequently confused pairs of classes in `metrics`."""
    rows = [(row["label"], row["taken_for"], row["pictures"]) for row in metrics["confused"]]
    return Table(("class", "confused with", "images"), rows)


def build_curve_table(metrics: Mapping[str, Any]) -> Table:
    """Return a table of every second point of the curve in `metrics`, ending at full coverage."""
    points = reversed(metrics["curve"][::-2])
    rows = [
        (format_percent(point["answered"]), format_percent(point["precision"]), f"{point['min_confidence']:.3f}")
        for point in points
    ]
    return Table(("answered", "precision", "minimum confidence"), rows)


def build_comparison_table(comparison: Comparison) -> Table:
    """Return a table of the fixed and the regressed images of each class that changed in `comparison`."""
    rows = [
        (row.label, row.pictures, row.mended, row.broken, "regression" if row.regression else "")
        for row in comparison.classes
    ]
    return Table(("class", "images", "fixed", "regressed", ""), rows)


def render_report(evaluation: Evaluation, title: str, comparison: Comparison | None = None) -> str:
    """Render an evaluation as an HTML page that loads no other resource.

    Args:
        evaluation: The evaluation.
        title: The title of the page, as plain text.
        comparison: The comparison of `evaluation` with an earlier one, if there is one.

    Returns:
        The HTML document.
    """
    metrics = evaluation.figures()
    weakest_classes = sorted(metrics["classes"], key=lambda row: (not row["known"], row["accuracy"] or 0))
    template = Template(files(__package__ or "").joinpath("report.html").read_text("utf-8"))
    return template.substitute(
        title=escape(title),
        headline=_render_headline(metrics),
        warnings="".join(f'<p class="note">{escape(warning.text)}</p>' for warning in evaluation.warnings),
        comparison=_render_comparison(comparison, evaluation) if comparison else "",
        curve=_render_plot(evaluation, metrics) + _render_table(build_curve_table(metrics)),
        datasets=_render_table(build_dataset_table(metrics)),
        confused_pairs=_render_table(build_confusion_table(metrics)),
        misclassifications=_render_misclassifications(evaluation),
        matrix=_render_confusion_matrix(evaluation.count_confusions()),
        classes=_render_table(build_class_table(weakest_classes)),
    )


def _format_row_metrics(row: Mapping[str, Any]) -> list[object]:
    return [row["pictures"], *(format_percent(row[name]) for name in ("accuracy", "accepted", "false_accepts"))]


def _format_domains(image_counts: Mapping[str, int]) -> str:
    """Return each domain with its percentage of the images, such as `night 75.0%, default 25.0%`."""
    total = sum(image_counts.values())
    return ", ".join(f"{name} {format_percent(count / total)}" for name, count in Counter(image_counts).most_common())


def _render_headline(metrics: Mapping[str, Any]) -> str:
    values = {"images": f"{metrics['pictures']:,}"}
    for name in _HEADLINE_METRICS:
        values[name.replace("_", " ")] = format_percent(metrics[name])
    return "".join(f"<div><b>{value}</b>{name}</div>" for name, value in values.items())


def _render_table(table: Table) -> str:
    if not table.rows:
        return _EMPTY_SECTION
    header = "".join(f"<th>{name.capitalize()}</th>" for name in table.columns)
    body = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>" for row in table.rows)
    return f"<table><tr>{header}</tr>{body}</table>"


def _render_comparison(comparison: Comparison, evaluation: Evaluation) -> str:
    outcomes = {(outcome.hash, outcome.label): outcome for outcome in evaluation.outcomes}
    thumbnails = "".join(
        _render_thumbnail(
            outcomes[difference.hash, difference.label],
            f"was {difference.before or 'unknown'}; now {difference.after or 'unknown'}",
        )
        for difference in comparison.broken[:_MAX_THUMBNAILS]
    )
    section = f"<h2>Comparison with the other bundle</h2><p>{escape(comparison.verdict())}</p>"
    if comparison.classes:
        section += f'<div class="wide">{_render_table(build_comparison_table(comparison))}</div>'
    if thumbnails:
        section += f'<h2>Regressed images</h2><div class="thumbnails">{thumbnails}</div>'
    return section


def _render_misclassifications(evaluation: Evaluation) -> str:
    """Return thumbnails of the most confident errors: those of known classes first, and then the false accepts."""
    outcomes = [
        outcome
        for outcome in evaluation.outcomes
        if (outcome.best != outcome.label if outcome.known else outcome.is_accepted)
    ]
    outcomes.sort(key=lambda outcome: (not outcome.known, -outcome.prediction.confidence))
    thumbnails = [
        _render_thumbnail(outcome, f"predicted as {outcome.best or ''}") for outcome in outcomes[:_MAX_THUMBNAILS]
    ]
    return "".join(thumbnails) or _EMPTY_SECTION


def _render_thumbnail(outcome: Outcome, caption: str) -> str:
    """Return a figure with the image of `outcome`, or an empty string if its file can no longer be read."""
    sample = outcome.sample
    assert sample is not None, "Only a correctly labeled image has no sample."
    try:
        image = sample.open_source().load_image(_THUMBNAIL_SIZE, sample.box)
    except PictureError:
        return ""
    image = limit_image_size(image, _THUMBNAIL_SIZE)
    image.info = {}  # The report must not contain the file's metadata.
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    data_url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    file_name = escape(os.path.basename(outcome.name))
    qualifier = "" if outcome.known else " (unknown class)"
    return (
        f'<figure><img alt="{file_name}" title="{file_name}" src="{data_url}">'
        f"<figcaption><b>{escape(outcome.label)}</b>{qualifier}<br>"
        f"{escape(caption)} ({outcome.prediction.confidence:.0%})</figcaption></figure>"
    )


def _render_plot(evaluation: Evaluation, metrics: Mapping[str, Any]) -> str:
    """Return an SVG plot of precision against coverage, with a marker at the current operating point."""
    if not evaluation.outcomes:
        return ""
    curve = evaluation.curve
    indices = np.unique(np.linspace(0, len(curve.answer_counts) - 1, _MAX_PLOT_POINTS).round().astype(int))
    points = list(zip(curve.answer_counts[indices] / len(evaluation.outcomes), curve.precision[indices], strict=True))
    markers = [(metrics["answered"], metrics["precision"])] if metrics["answered"] else []
    # The vertical axis starts at a multiple of 10%, and at 90% at most.
    min_precision = min(precision for _, precision in [*points, *markers])
    axis_start = min(math.floor(10 * min_precision), 9) / 10

    def format_x(coverage: float) -> str:
        return f"{_PLOT_LEFT + coverage * (_PLOT_RIGHT - _PLOT_LEFT):.1f}"

    def format_y(precision: float) -> str:
        return f"{_PLOT_TOP + (1 - precision) / (1 - axis_start) * (_PLOT_BOTTOM - _PLOT_TOP):.1f}"

    elements = []
    for coverage in np.linspace(0, 1, _GRID_LINE_COUNT).tolist():
        x = format_x(coverage)
        elements.append(f'<line x1="{x}" x2="{x}" y1="{_PLOT_TOP}" y2="{_PLOT_BOTTOM}"/>')
        elements.append(f'<text x="{x}" y="{_PLOT_BOTTOM + 18}" text-anchor="middle">{coverage:.0%}</text>')
    for precision in np.linspace(axis_start, 1, _GRID_LINE_COUNT).tolist():
        y = format_y(precision)
        elements.append(f'<line x1="{_PLOT_LEFT}" x2="{_PLOT_RIGHT}" y1="{y}" y2="{y}"/>')
        elements.append(f'<text x="{_PLOT_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{precision:.0%}</text>')
    coordinates = " ".join(f"{format_x(coverage)},{format_y(precision)}" for coverage, precision in points)
    elements.append(f'<polyline points="{coordinates}"/>')
    elements += [
        f'<circle cx="{format_x(coverage)}" cy="{format_y(precision)}" r="5"/>' for coverage, precision in markers
    ]
    elements.append(f'<text x="{format_x(0.5)}" y="312" text-anchor="middle">images answered</text>')
    label_y = format_y((1 + axis_start) / 2)
    elements.append(f'<text transform="translate(14 {label_y}) rotate(-90)" text-anchor="middle">precision</text>')
    return f'<svg viewBox="0 0 576 320" role="img" aria-label="Precision against coverage">{"".join(elements)}</svg>'


def _render_confusion_matrix(confusions: Counter[tuple[str, str]]) -> str:
    """Return a table of `confusions`, limited to the classes that are involved in the most errors."""
    image_counts: Counter[str] = Counter()
    error_counts: Counter[str] = Counter()
    for (label, best_label), count in confusions.items():
        image_counts[label] += count
        error_count = 0 if label == best_label else count
        error_counts[label] += error_count
        error_counts[best_label] += error_count
    labels = sorted(label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASSES))

    def render_cell(label: str, best_label: str) -> str:
        count = confusions[label, best_label]
        if not count:
            return "<td></td>"
        rgb = _CORRECT_RGB if label == best_label else _WRONG_RGB
        opacity = 0.12 + 0.55 * count / image_counts[label]
        tooltip = f"{escape(label)} predicted as {escape(best_label)}"
        return f'<td style="background:rgba({rgb},{opacity:.2f})" title="{tooltip}">{count}</td>'

    def render_row(label: str) -> str:
        cells = "".join(render_cell(label, best_label) for best_label in labels)
        return f"<tr><th>{escape(label)}</th>{cells}</tr>"

    header = "".join(f"<th><span>{escape(label)}</span></th>" for label in labels)
    body = "".join(render_row(label) for label in labels if image_counts[label])
    caption = ""
    if len(error_counts) > len(labels):
        caption = f"<p>The {len(labels)} most frequently confused of {len(error_counts)} classes.</p>"
    return f'{caption}<table class="matrix"><tr><th></th>{header}</tr>{body}</table>'
