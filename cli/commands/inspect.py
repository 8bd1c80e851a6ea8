"""The command that shows how a data set is read: `inspect`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ...runtime.errors import Message, annotate_os_errors
from ..errors import UsageError
from ..options import DATA_HELP, Json
from ..output import exit_if_unreadable, print_json, print_line, print_table, print_warnings

_MAX_LISTED_ITEMS = 5


def inspect_dataset(
    data: Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)],
    split: Annotated[Literal["train", "val", "test"], Option(help="The split to read, if DATA has several.")] = "train",
    sheet_path: Annotated[
        Path | None,
        Option("--sheet", metavar="FILE", dir_okay=False, help="Write a PNG or JPEG with some crops of each class."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how a data set is read, and what is skipped.

    No encoder is loaded, and images are decoded only for --sheet. With --json, every skipped item is listed.
    """
    from ...runtime.datasets.account import describe_skipped
    from ...runtime.datasets.discovery import read_dataset
    from ...runtime.datasets.inspection import build_report, render_contact_sheet
    from ...runtime.images.loader import hash_samples

    if sheet_path and sheet_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UsageError(
            f"{sheet_path} must end in .png or .jpg.",
            code="sheet_format_invalid",
            param_hint="--sheet",
            path=str(sheet_path),
        )
    dataset = read_dataset(data, split)
    report = build_report(dataset)
    errors: list[Message] = []
    hash_samples([sample for sample in dataset.samples if sample.missing_from], errors)
    if sheet_path:
        sheet, crop_errors = render_contact_sheet(dataset.samples)
        errors += crop_errors
        with annotate_os_errors(sheet_path):
            sheet.save(sheet_path)

    if as_json:
        print_json(report | {"warnings": dataset.account.notes, "errors": errors})
    else:
        print_line(dataset.summary.text)
        print_table(("class", "examples"), report["classes"].items())
        for reason, items in dataset.account.skipped.items():
            print_line(f"Skipped {describe_skipped(reason, len(items))}:")
            for item in items[:_MAX_LISTED_ITEMS]:
                print_line(f"  {item}")
            if len(items) > _MAX_LISTED_ITEMS:
                print_line(f"  and {len(items) - _MAX_LISTED_ITEMS:,} more")
    print_warnings(dataset.account.notes)
    exit_if_unreadable(errors)
