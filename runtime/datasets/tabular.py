"""The CSV and TSV formats: each row has a path and a label, and optionally a box and a split."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TextIO

from ..common.formatting import escape_control_characters, format_names, quote_name
from ..errors import DataError, Message
from .account import Account
from .annotations import (
    Annotation,
    Corners,
    Subset,
    find_dataset_root,
    infer_file_split,
    parse_label,
    parse_number,
    read_ascii,
    read_text,
)
from .directories import IMAGE_SUFFIXES, find_split_word, list_directory, parse_split_name
from .locator import ImageLocator

IMAGE_NAME = re.compile(rf"({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})\b".encode(), re.IGNORECASE)

# Column names, in lowercase and without punctuation, in order of precedence.
# fmt: off
_PATH_COLUMNS = (
    "path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "imagefile", "image", "img", "picture",
    "photo", "imgname", "imgfile", "fname", "imageurl", "url", "imageid", "id",
)
_LABEL_COLUMNS = (
    "label", "labelname", "classname", "class", "categoryname", "category", "labels", "classes", "choice",
)
# fmt: on
_SPLIT_COLUMNS = ("split", "subset", "set", "dataset")
_CORNER_COLUMNS = (
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
    ("x0", "y0", "x1", "y1"),
)
_AMBIGUOUS_SIZE_COLUMNS = (("x", "y", "w", "h"), ("x", "y", "width", "height"))  # x and y could also be the center.
_SIZE_COLUMNS = (
    ("left", "top", "width", "height"),
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"),
    *_AMBIGUOUS_SIZE_COLUMNS,
)
_BOX_LIKE_COLUMN = re.compile(r"(b?box|roi).*|[xy](\d|min|max|cent(er|re)|c)?|(c|cent(er|re)|min|max)[xy]|left|top")
# Text that a spreadsheet evaluates as a formula, or converts to a date or a number.
_CONVERTED_BY_SPREADSHEETS = re.compile(r"(?!-\d+\.\d+$)\s*[-+=@].+|0\d+|\d+[eE]\d+|\d+[-/]\d+|\d{12,}", re.DOTALL)
_HEADER_HINT = "Start it with the line path,label or path,label,x1,y1,x2,y2."
_DELIMITERS = ",;\t|"
_SAMPLED_ROW_COUNT = 50
_MAX_HEADER_ROW = 20  # Title rows may precede the header.


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class _Schema:
    """The delimiter of a table, and the indices of its columns."""

    delimiter: str
    column_count: int
    path_index: int
    label_index: int
    split_index: int | None = None
    box_indices: tuple[int, ...] = ()
    box_has_size: bool = False  # Whether the last two box columns are the width and the height.
    warnings: tuple[Message, ...] = ()


def scan_directory(directory: Path) -> list[Subset]:
    """Find the label tables in a directory. Tables about something else are skipped.

    Args:
        directory: The directory to search, without its subdirectories.

    Returns:
        The subsets of all tables.

    Raises:
        DataError: A table that appears to label images is invalid. Skipping it would select other labels instead.
    """
    subsets = []
    for file in list_directory(directory, {".csv", ".tsv"}).files:
        try:
            subsets += scan_file(file)
        except DataError as error:
            has_header = error.code not in ("csv_header_missing", "annotation_file_not_utf8")
            has_labels_name = find_split_word(file.stem) or file.stem.lower() in ("labels", "annotations")
            if has_header or has_labels_name or IMAGE_NAME.search(read_ascii(file)):
                raise
    return subsets


def scan_file(file: Path) -> list[Subset]:
    """Parse a table, and group its rows by split.

    Args:
        file: The CSV or TSV file.

    Returns:
        One subset for each value of the split column, or a single subset if there is no such column.

    Raises:
        DataError: `file` has no recognized header, or a row is malformed.
    """
    schema, rows = _read_table(file)
    file_split = infer_file_split(file)
    rows_by_split: dict[str | None, list[_Row]] = defaultdict(list)
    for line_number, cells in rows:
        location = f"Line {line_number} of {file}"
        if any(cells[schema.column_count :]):
            raise DataError(
                f"{location} has more cells than the header. Quote any cell that contains {schema.delimiter!r}.",
                code="csv_too_many_cells",
                location=location,
            )
        cells += [""] * (schema.column_count - len(cells))
        split = file_split
        if schema.split_index is not None:
            split = parse_split_name(cells[schema.split_index])
            if split is None:
                raise DataError(
                    f"{location} has the split {cells[schema.split_index]!r}. Use train, val or test.",
                    code="csv_split_invalid",
                    location=location,
                    value=cells[schema.split_index],
                )
        rows_by_split[split].append(_Row(line_number, cells))
    return [
        Subset("a CSV", split, file, partial(_read_annotations, file, schema, split, split_rows))
        for split, split_rows in (rows_by_split or {file_split: []}).items()
    ]


def escape_cell(cell: str) -> str:
    """Return `cell` with a leading apostrophe if a spreadsheet would treat it as a formula, a date or a number."""
    return f"'{cell}" if _CONVERTED_BY_SPREADSHEETS.fullmatch(cell) else cell


def write_csv(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to `stream`. Text cells are escaped, so that a spreadsheet reads neither formulas nor numbers."""
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(
            [cell if isinstance(cell, int | float) else escape_cell(escape_control_characters(cell)) for cell in row]
        )


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell == escape_cell(cell[1:]) else cell


def _read_table(file: Path) -> tuple[_Schema, list[_Row]]:
    """Return the schema and the data rows, using the first delimiter under which an early row is a header."""
    text = read_text(file)
    for delimiter in _DELIMITERS:
        for row_index, (_, header) in enumerate(islice(_iterate_rows(file, text, delimiter), _MAX_HEADER_ROW)):
            schema = _parse_header(header, delimiter, file)
            if schema:
                rows = islice(_iterate_rows(file, text, delimiter, strict=True), row_index + 1, None)
                data_rows = [row for row in rows if row.cells != header]  # Concatenated files repeat the header.
                schema = _select_path_column(file, header, schema, data_rows)
                return _drop_unrelated_split_column(schema, data_rows), data_rows
            is_headerless = row_index == 0 and len(header) == 2 and Path(header[0]).suffix.lower() in IMAGE_SUFFIXES
            if is_headerless:
                schema = _Schema(delimiter, column_count=2, path_index=0, label_index=1)
                return schema, list(_iterate_rows(file, text, delimiter, strict=True))
    raise DataError(
        f"{file} has no header with a path column and a label column. {_HEADER_HINT}",
        code="csv_header_missing",
        path=str(file),
    )


def _iterate_rows(file: Path, text: str, delimiter: str, strict: bool = False) -> Iterator[_Row]:
    """Yield the rows of `text` that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        location = f"Line {reader.line_num} of {file}"
        raise DataError(
            f"{location} is not valid CSV: {error}.", code="csv_invalid", location=location, cause=str(error)
        ) from error


def _select_path_column(file: Path, header: list[str], schema: _Schema, rows: list[_Row]) -> _Schema:
    """Return `schema` with the column whose values name images. A column such as `id` may be only a row number."""

    def get_values(index: int) -> list[str]:
        return [cells[index] for _, cells in rows[:_SAMPLED_ROW_COUNT] if index < len(cells) and cells[index]]

    used_indices = (schema.label_index, schema.split_index, *schema.box_indices)
    columns = {index: get_values(index) for index in range(len(header)) if index not in used_indices}
    candidates = [index for index, values in columns.items() if any(IMAGE_NAME.search(v.encode()) for v in values)]
    if schema.path_index in candidates:
        return schema
    if not candidates and header[schema.path_index].lower().endswith("id") and len(columns) > 1:
        locator = ImageLocator(find_dataset_root(file), None)
        candidates = [
            index
            for index, values in columns.items()
            if values and all(locator.find_matches(PurePosixPath(value)) for value in values)
        ]
    if len(candidates) > 1:
        names = [header[index] for index in candidates]
        raise DataError(
            f"{file} may name its images in any of the columns {format_names(names)}. Rename the correct one to path.",
            code="csv_path_column_ambiguous",
            path=str(file),
            columns=names,
        )
    return replace(schema, path_index=candidates[0]) if candidates else schema


def _drop_unrelated_split_column(schema: _Schema, rows: list[_Row]) -> _Schema:
    """Return `schema` without its split column if no value in that column names a split."""
    index = schema.split_index
    if index is None or any(parse_split_name(row.cells[index]) for row in rows if index < len(row.cells)):
        return schema
    return replace(schema, split_index=None)


def _parse_header(header: list[str], delimiter: str, file: Path) -> _Schema | None:
    """Return the schema that `header` describes, or None if it lacks a path column or a label column."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]

    def find_column(names: tuple[str, ...]) -> int | None:
        return next((keys.index(name) for name in names if name in keys), None)

    path_index = find_column(_PATH_COLUMNS)
    label_index = find_column(_LABEL_COLUMNS)
    split_index = find_column(_SPLIT_COLUMNS)
    box_names = next((names for names in _CORNER_COLUMNS + _SIZE_COLUMNS if set(names) <= set(keys)), ())
    box_indices = tuple(map(keys.index, box_names))
    used_indices = (path_index, label_index, split_index, *box_indices)
    other_indices = [index for index, key in enumerate(keys) if key and index not in used_indices]

    warnings = []
    if box_names in _AMBIGUOUS_SIZE_COLUMNS:
        text = f"Boxes are read as left, top, width and height from {', '.join(box_names)}."
        warnings.append(Message("csv_box_columns_assumed", text, {"columns": list(box_names)}))
    if label_index is None and box_indices and len(other_indices) == 1:
        label_index = other_indices.pop()
        text = f"Labels are read from the column {quote_name(header[label_index])}."
        warnings.append(Message("csv_label_column_assumed", text, {"column": header[label_index]}))
    if path_index is None or label_index is None:
        return None

    for index in (path_index, label_index, *box_indices):
        if keys.count(keys[index]) > 1:
            raise DataError(
                f"{file} has two columns named {quote_name(header[index])}. Remove one.",
                code="csv_duplicate_column",
                path=str(file),
                column=header[index],
            )
    box_like_columns = [header[index] for index in other_indices if _BOX_LIKE_COLUMN.fullmatch(keys[index])]
    if box_like_columns and not box_indices:
        raise DataError(
            f"{file} appears to give boxes, in {format_names(box_like_columns)}, but not in a known form. "
            f"{_HEADER_HINT}",
            code="csv_box_columns_unknown",
            path=str(file),
            columns=box_like_columns,
        )
    box_has_size = box_names in _SIZE_COLUMNS
    return _Schema(
        delimiter, len(header), path_index, label_index, split_index, box_indices, box_has_size, tuple(warnings)
    )


def _read_annotations(
    file: Path, schema: _Schema, split: str | None, rows: list[_Row], account: Account
) -> Iterator[Annotation]:
    find_image = ImageLocator(find_dataset_root(file), split).find_image
    account.used_files.add(file)
    account.notes += schema.warnings
    for line_number, cells in rows:
        location = f"Line {line_number} of {file}"
        image_name = _unescape_cell(cells[schema.path_index])
        label = _unescape_cell(cells[schema.label_index])
        if not image_name:
            raise DataError(
                f"{location} names no image. Give every row a path.", code="csv_path_missing", location=location
            )
        if label.startswith(('[{"', '{"', '["')):  # Label Studio writes boxes and multiple choices as JSON.
            raise DataError(
                f"{location} has JSON where one class name is expected. For boxes, export as COCO or YOLO.",
                code="csv_label_is_json",
                location=location,
            )
        if label:
            box = _parse_box([cells[index] for index in schema.box_indices], schema, location)
            yield Annotation(find_image(image_name), parse_label(label, location), box)
        else:
            account.skip_item("unlabeled_rows_skipped", location)


def _parse_box(cells: list[str], schema: _Schema, location: str) -> Corners | None:
    if not any(cells):
        return None
    # Locales that delimit with a semicolon also use a period as the thousands separator.
    separators = ",." if schema.delimiter == ";" else ","
    for cell in cells:
        if re.fullmatch(rf"[1-9]\d?[{separators}]\d{{3}}", cell):
            raise DataError(
                f"{location} has {cell!r}, which may be thousands or a decimal. Write it as 1234 or 1.2340.",
                code="csv_number_ambiguous",
                location=location,
                value=cell,
            )
    left, top, third, fourth = (parse_number(cell.replace(",", "."), location) for cell in cells)
    return (left, top, left + third, top + fourth) if schema.box_has_size else (left, top, third, fourth)
