"""Draw docs/tradeoff.png from the table under "Accuracy against speed" in docs/benchmarks.md."""

from pathlib import Path

from common import create_parser
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
HEADING = "## Accuracy against speed"
# For each accuracy column: the legend's text, the marker and the color.
SERIES = {
    "Frozen": ("cil, frozen", "o", "#8db3d9"),
    "Adapted": ("cil --adapt", "o", "#1f5c99"),
    "Fine-tuned": ("fine-tuned CNN with a linear head", "s", "#c4562b"),
}


def read_rows(path):
    """Return the rows of the first table after `HEADING` in `path`, each as a mapping from column to text."""
    table = next(block for block in path.read_text().split(HEADING)[1].split("\n\n") if block.startswith("|"))
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw_figure(rows):
    """Return a scatter plot of each accuracy in `rows` against the row's speed."""
    figure = Figure((9, 5.2), layout="constrained")
    axes = figure.subplots()
    for column, (label, marker, color) in SERIES.items():
        points = [(float(row["Speed"]), float(row[column])) for row in rows if row[column]]
        axes.scatter(*zip(*points, strict=True), label=label, marker=marker, color=color, zorder=3)
    for row in rows:
        accuracies = [float(row[column]) for column in SERIES if row[column]]
        speed = float(row["Speed"])
        axes.vlines(speed, min(accuracies), max(accuracies), color="#cccccc")
        is_peer = bool(row["Fine-tuned"])
        offset, alignment = ((6, -3), "left") if is_peer else ((0, 7), "center")
        axes.annotate(row["Model"], (speed, max(accuracies)), offset, textcoords="offset points", ha=alignment, size=9)
    ticks = [0.05, 0.1, 0.2, 0.5, 1, 2, 5]
    axes.set(xscale="log", xlabel="Speed from JPEG file to label, relative to ResNet-18", ylabel="Accuracy, %")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.margins(0.15, 0.09)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    return figure


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    draw_figure(read_rows(DOCS_DIRECTORY / "benchmarks.md")).savefig(DOCS_DIRECTORY / "tradeoff.png", dpi=110)
