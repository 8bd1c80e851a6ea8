"""The account of a data set: which files were used, and which files and annotations were skipped, and why."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ..common.formatting import format_count, format_names
from ..errors import Message

# For each reason: the noun for one item, and the rest of the description. The reason is also the warning's code.
_WARNING_REASONS = {
    "unsupported_files_skipped": ("file", "in an unsupported format"),
    "unlabeled_images_skipped": ("image", "with no label"),
    "unannotated_images_skipped": ("image", "with no boxes"),
    "annotation_files_skipped": ("annotation file", "outside the layout that was read"),
    "hidden_images_skipped": ("hidden item", "with image data"),
    "unlabeled_rows_skipped": ("row", "with no label"),
    "crowd_boxes_skipped": ("box", "marked as a crowd"),
    "empty_boxes_skipped": ("annotation", "with no box"),
    "subpixel_boxes_skipped": ("box", "less than a pixel wide"),
    "image_size_mismatch": ("image", "whose boxes were drawn at another size or rotation"),
}
# These lose no labeled data, so only `cil inspect` shows them.
_SILENT_REASONS = {
    "other_split": ("file", "of another split"),
    "system_entries": ("hidden or system item", "with no data"),
    "other_files": ("file", "with no image or annotation"),
}
_MAX_NAMED_ITEMS = 3


@dataclass
class Account:
    """What one reading of a data set did with its files and annotations.

    Attributes:
        used_files: The annotation files that were parsed.
        skipped: For each reason, the paths of the skipped files or the locations of the skipped annotations.
        notes: Warnings about anything else, such as an assumed column.
    """

    used_files: set[Path] = field(default_factory=set)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    notes: list[Message] = field(default_factory=list)

    def skip_item(self, reason: str, item: Path | str) -> None:
        """Record that `item`, a file or the location of an annotation, is not used because of `reason`."""
        self.skipped.setdefault(reason, []).append(str(item))

    def get_recorded_paths(self) -> set[str]:
        """Return the absolute paths of the used files and the skipped items."""
        skipped_items = (item for items in self.skipped.values() for item in items)
        return {os.path.abspath(item) for item in (*map(str, self.used_files), *skipped_items)}

    def build_warnings(self) -> list[Message]:
        """Return the notes, and one warning for each reason that may lose labeled data."""
        warnings = list(self.notes)
        for reason, items in self.skipped.items():
            if reason in _WARNING_REASONS:
                text = f"Skipped {describe_skipped(reason, len(items))}: {format_names(items, _MAX_NAMED_ITEMS)}."
                warnings.append(Message(reason, text, {"count": len(items), "items": items[:_MAX_NAMED_ITEMS]}))
        return warnings


def describe_skipped(reason: str, count: int) -> str:
    """Return a phrase for `count` items that were skipped because of `reason`, such as "3 images with no label"."""
    noun, qualifier = (_WARNING_REASONS | _SILENT_REASONS)[reason]
    return f"{format_count(count, noun)} {qualifier}"
