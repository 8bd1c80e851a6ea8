"""Output of the commands. Results go to stdout; status lines, warnings and errors go to stderr.

These functions escape control characters, so that a file name or a label cannot control the terminal.
"""

import json
import logging
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Any, TextIO

import typer

from ..runtime.common.formatting import escape_control_characters, format_count
from ..runtime.errors import Message

if TYPE_CHECKING:
    from ..runtime.results import Lesson

NEGATIVE_DISPLAY_NAME = "(negative)"
HASH_DISPLAY_LENGTH = 12

_MAX_LISTED_RELABELINGS = 3
_csv_streams: list[TextIO] = []  # Holds the real stdout from the parsing of --csv until the first table is printed.


class LogFormatter(logging.Formatter):
    """Formats a record from `log_warning` as `print_warnings` does, and any other record as its message."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Return the text of `record`, after its code if it has one."""
        code = getattr(record, "code", None)
        if code is None:
            return record.message
        return _format_message("Warning", Message(code, record.message))


def print_line(text: str) -> None:
    """Print `text` on stdout, as one line."""
    print(escape_control_characters(text))


def print_status(text: str) -> None:
    """Print `text` on stderr, as one line. It is information that is neither a result nor a warning."""
    print(escape_control_characters(text), file=sys.stderr)


def print_warnings(warnings: Iterable[Message]) -> None:
    """Print each of `warnings` on stderr, as `Warning: [code] text`."""
    for warning in warnings:
        print(_format_message("Warning", warning), file=sys.stderr)


def print_error(error: Message) -> None:
    """Print `error` on stderr, as `Error: [code] text`. A line break is kept only before an indented line."""
    first_line, *indented_lines = re.split(r"\n(?=  )", error.text)
    print(_format_message("Error", Message(error.code, first_line)), file=sys.stderr)
    for line in indented_lines:
        print_status(line)


def exit_if_unreadable(errors: Sequence[Message]) -> None:
    """Print the errors of the images that a command skipped, if there are any.

    Args:
        errors: One error for each unreadable image.

    Raises:
        typer.Exit: `errors` is not empty. The exit code is 1.
    """
    if not errors:
        return
    for error in errors:
        print(_format_message("Error", error), file=sys.stderr)
    print_status(f"{format_count(len(errors), 'image')} could not be read. All others were processed.")
    raise typer.Exit(1)


def print_json(value: Any) -> None:
    """Print `value`, which may contain dataclasses, as one line of JSON."""
    print(json.dumps(value, default=asdict))


@contextmanager
def redirect_first_table_to_csv() -> Iterator[None]:
    """Print the block's first table on stdout as CSV, and all its other output on stderr."""
    _csv_streams.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _csv_streams.clear()


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with aligned columns, or as CSV if it is the first table after --csv.

    Args:
        columns: The column headers.
        rows: The cells of each row.
    """
    if _csv_streams:
        from ..runtime.datasets.tabular import write_csv

        write_csv(_csv_streams.pop(), chain([columns], rows))
        return
    table = [[escape_control_characters(cell) for cell in row] for row in (columns, *rows)]
    widths = [max(map(_get_display_width, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = [cell + " " * (width - _get_display_width(cell)) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


def format_yes_no(value: object) -> str:
    """Return "yes" if `value` is true, and "no" otherwise."""
    return "yes" if value else "no"


def print_add_result(result: "Lesson") -> None:
    """Print the counts, the relabeled examples and the class validation of `result`, without its warnings."""
    details = []
    if result.duplicates:
        details.append(f"{result.duplicates:,} already stored")
    if result.corrections:
        details.append(f"{result.corrections:,} previously misclassified")
    suffix = f" ({', '.join(details)})" if details else ""
    print(f"Added {format_count(result.added, 'new example')}{suffix}.")

    names_by_change = defaultdict(list)
    for example in result.relabelled:
        change = f"{example.old or NEGATIVE_DISPLAY_NAME} -> {example.new or NEGATIVE_DISPLAY_NAME}"
        names_by_change[change].append(example.name)
    for change, names in names_by_change.items():
        subjects = names if len(names) <= _MAX_LISTED_RELABELINGS else [format_count(len(names), "example")]
        for subject in subjects:
            print_line(f"Relabeled {subject}: {change}")

    if result.classes:
        rows = [
            (
                report.label,
                report.examples,
                "not measurable" if report.held_out is None else f"{report.held_out:.0%}",
                report.resembles or "-",
                format_yes_no(report.needs_more),
            )
            for report in result.classes
        ]
        print_table(("class", "examples", "estimated recall", "similar to", "needs more examples"), rows)
    print_coverage(result.coverage_before, result.coverage_after)


def print_coverage(before: float | None, after: float | None) -> None:
    """Print the calibration's coverage `before` and `after` a change, if both were measured."""
    if before is not None and after is not None:
        print(f"Coverage of the held-out images: {before:.1%} before, {after:.1%} after.")


def _format_message(severity: str, message: Message) -> str:
    # The code precedes the text, because many texts end with a command to copy.
    return escape_control_characters(f"{severity}: [{message.code}] {message.text}")


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns of `text`. A combining character takes none, and a wide one takes two."""
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )
