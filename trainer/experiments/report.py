"""The metrics, the table and the plots of an experiment."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from ...runtime.common.formatting import format_count
from ...runtime.learning.model import Model
from ...runtime.scoring.statistics import ExampleTable, group_indices
from ...runtime.scoring.whitening import normalize_rows
from ...runtime.store.catalog import Fit

_COLUMN_TITLES = {
    "average_accuracy": "average",
    "final_accuracy": "final",
    "forgetting": "forgetting",
    "lookup": "lookup",
    "true_domain": "true domain",
    "random_domain": "random domain",
}
_TSNE_MAX_CLASSES = 20
_TSNE_MAX_IMAGES_PER_CLASS = 40
_TSNE_MIN_IMAGES = 4
_DOTS_PER_INCH = 110


def compute_metrics(results: dict[str, Any]) -> dict[str, Any]:
    """Summarize a trial.

    Args:
        results: `accuracy` after each step, and `by_task`, the accuracy on each learned task after each step.

    Returns:
        `steps`, `average_accuracy`, `final_accuracy` and `forgetting`. Forgetting is a task's best earlier accuracy
        minus its final accuracy, averaged over all tasks but the last.
    """
    *earlier_steps, final_step = results["by_task"]
    accuracy_drops = [
        max(step[task_index] for step in earlier_steps[task_index:]) - final_accuracy
        for task_index, final_accuracy in enumerate(final_step[:-1])
        if final_accuracy is not None
    ]
    return {
        "steps": len(earlier_steps),
        "average_accuracy": mean(accuracy for accuracy in results["accuracy"] if accuracy is not None),
        "final_accuracy": results["accuracy"][-1],
        "forgetting": mean(accuracy_drops) if accuracy_drops else None,
    }


def format_table(trials: Sequence[dict[str, Any]]) -> str:
    """Return a Markdown table of `trials`, in percent, with one row for each method, encoder and number of steps."""
    metrics = [metric for metric in _COLUMN_TITLES if any(trial.get(metric) is not None for trial in trials)]
    header = ["method", "encoder", "steps", *(_COLUMN_TITLES[metric] for metric in metrics)]
    rows = [header, ["---"] * len(header)]
    row_keys = ((trial["method"], trial["encoder"], trial["steps"]) for trial in trials)
    for row_key, indices in group_indices(row_keys).items():
        cells = [_format_cell([trials[index].get(metric) for index in indices]) for metric in metrics]
        rows.append([*map(str, row_key), *cells])
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def plot_accuracy(trials: Sequence[dict[str, Any]], path: Path) -> None:
    """Plot the accuracy of `trials` after each step, averaged over seeds, to `path`. Each step count has a panel."""
    indices_by_step_count = group_indices(trial["steps"] for trial in trials)
    method_names = list(dict.fromkeys(trial["method"] for trial in trials))
    figure = Figure((2.2 + 3.8 * len(indices_by_step_count), 4), layout="constrained")
    panels = figure.subplots(1, len(indices_by_step_count), sharey=True, squeeze=False)[0]
    for axes, (step_count, indices) in zip(panels, indices_by_step_count.items(), strict=True):
        panel_trials = [trials[index] for index in indices]
        tasks = panel_trials[0]["tasks"]
        is_domain_incremental = isinstance(tasks[0], str)
        x_values = np.arange(len(tasks)) if is_domain_incremental else np.cumsum([len(task) for task in tasks])
        for name in method_names:
            curves = np.array([trial["accuracy"] for trial in panel_trials if trial["method"] == name], float)
            axes.plot(x_values, 100 * curves.mean(0), marker="." if step_count <= 10 else None, label=name)
        if is_domain_incremental:
            axes.set_xticks(x_values, tasks, parse_math=False)
        axes.set_title(f"{format_count(step_count, 'step')} after the first")
        axes.set_xlabel("domain learned" if is_domain_incremental else "classes learned")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("accuracy, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=_DOTS_PER_INCH)


def plot_projection(model: Model, test: ExampleTable, fits: dict[str, Fit], seed: int, path: Path) -> None:
    """Plot t-SNE of test examples before and after the method's projection.

    Args:
        model: The final model of a class-incremental trial.
        test: The test examples. A random subset of their classes is shown.
        fits: The model's fits by domain.
        seed: The seed of the subset and of t-SNE.
        path: The image file. It is not written if the method has no projection, or if there are too few examples.
    """
    head = model.scorer.head
    assert head is not None
    indices_by_label = group_indices(test.labels)
    shared_labels = sorted(indices_by_label.keys() & set(head.labels))
    labels = sorted(np.random.RandomState(seed).permutation(shared_labels)[:_TSNE_MAX_CLASSES].tolist())
    examples = test[[index for label in labels for index in indices_by_label[label][:_TSNE_MAX_IMAGES_PER_CLASS]]]
    if len(examples) < _TSNE_MIN_IMAGES:
        return
    fit = next(iter(fits.values()), None)
    if fit is None:
        before = examples.embeddings.astype(np.float32)
        after = normalize_rows(head.whiten_examples(examples))
    elif "bases" in fit.arrays:
        before = examples.embeddings @ fit.arrays["features"]
        after = before @ fit.arrays["bases"]
    else:
        return

    figure = Figure((12.5, 5), layout="constrained")
    for axes, title, points in zip(figure.subplots(1, 2), ("before", "after"), (before, after), strict=True):
        coordinates = TSNE(perplexity=min(30, (len(points) - 1) / 3), random_state=seed).fit_transform(points)
        for index, label in enumerate(labels):
            axes.scatter(*coordinates[examples.labels == label].T, s=9, color=colormaps["tab20"](index))
        axes.set(title=f"{title} projection: {points.shape[1]} dimensions", xticks=[], yticks=[])
    legend = figure.legend(figure.axes[0].collections, labels, loc="outside right upper", frameon=False, markerscale=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(f"t-SNE of test images, {model.method.name}")
    figure.savefig(path, dpi=_DOTS_PER_INCH)


def _format_cell(fractions: list[float | None]) -> str:
    """Return the mean of `fractions` in percent, with the standard deviation if there are several."""
    percentages = [100 * fraction for fraction in fractions if fraction is not None]
    if not percentages:
        return "-"
    if len(percentages) == 1:
        return f"{percentages[0]:.2f}"
    return f"{mean(percentages):.2f} ± {stdev(percentages):.2f}"
