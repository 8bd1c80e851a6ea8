"""The report of `cil inspect`, and its contact sheet. Neither needs an encoder."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from ..errors import Message, PictureError
from ..images.loader import Sample, attach_sources
from .discovery import Dataset

_TILE_SIZE = 128
_TILE_GAP = 4
_CAPTION_HEIGHT = 20
_COLUMN_COUNT = 8
_MAX_SHEET_HEIGHT = 65_500  # The limit of the JPEG format.
_ROW_HEIGHT = _CAPTION_HEIGHT + _TILE_SIZE + _TILE_GAP


def build_report(dataset: Dataset) -> dict[str, Any]:
    """Return the format, the splits, the class counts, and every skipped and missing item of `dataset`, for JSON."""
    present = [sample for sample in dataset.samples if not sample.missing_from]
    return {
        "format": dataset.format_name,
        **dataset.summary.fields,
        "classes": dict(sorted(Counter(sample.label for sample in present).items())),
        "annotation_files": sorted(map(str, dataset.account.used_files)),
        "skipped": dataset.account.skipped,
        "missing": list(dict.fromkeys(str(sample.image) for sample in dataset.samples if sample.missing_from)),
    }


def render_contact_sheet(samples: Sequence[Sample]) -> tuple[Image.Image, list[Message]]:
    """Draw one row for each class, with crops that are evenly spaced among its samples.

    Args:
        samples: The samples. Those whose image is missing are left out.

    Returns:
        The sheet, and an error for each crop that cannot be read. Its tile stays empty. If not all classes fit, the
        last caption says so.
    """
    samples_by_label = defaultdict(list)
    for sample in samples:
        if not sample.missing_from:
            samples_by_label[sample.label].append(sample)
    labels = sorted(samples_by_label)[: _MAX_SHEET_HEIGHT // _ROW_HEIGHT]
    column_width = _TILE_SIZE + _TILE_GAP
    sheet = Image.new("RGB", (_COLUMN_COUNT * column_width + _TILE_GAP, len(labels) * _ROW_HEIGHT), "#303030")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(14)
    errors = []
    for row_index, label in enumerate(labels):
        group = samples_by_label[label]
        top = row_index * _ROW_HEIGHT
        # The built-in font has only ASCII, so the number identifies any other class in the sorted table.
        caption = f"{row_index + 1}. {label} ({len(group):,})"
        if label == labels[-1] and len(labels) < len(samples_by_label):
            caption += f". Classes not shown: {len(samples_by_label) - len(labels):,}"
        draw.text((_TILE_GAP, top + 2), caption, "white", font)
        tile_count = min(len(group), _COLUMN_COUNT)
        selected = [group[index * len(group) // tile_count] for index in range(tile_count)]
        for column_index, (sample, get_source) in enumerate(attach_sources(selected)):
            try:
                crop = get_source().load_image(_TILE_SIZE, sample.box)
            except PictureError as error:
                errors.append(error.to_message())
                continue
            # The longer side is reduced to the tile, and the shorter one keeps at least a pixel.
            scale = _TILE_SIZE / max(crop.size)
            tile = crop.resize((max(round(crop.width * scale), 1), max(round(crop.height * scale), 1)))
            sheet.paste(tile, (_TILE_GAP + column_index * column_width, top + _CAPTION_HEIGHT))
    return sheet, errors
