"""The entry point for DATA arguments: selects a split, reads it, and accounts for every file."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..common.formatting import format_count, format_names
from ..common.names import validate_name
from ..errors import DataError, Message, PictureError
from ..images.decoding import read_image_size
from ..images.loader import Sample
from ..images.preprocessing import Box, ImageInput
from . import coco, tabular, voc, yolo
from .account import Account
from .annotations import Annotation, Corners, Subset
from .directories import get_skip_reason, parse_split_name, walk_directory
from .readings import CLASS_DIRECTORIES, build_class_subset, has_annotations, select_reading

Split = Literal["train", "val", "test"]
LabeledData = str | os.PathLike[str] | Iterable[tuple[ImageInput, Box | None, str] | Sample]

_SPLIT_PREFERENCES = {"train": ("train", "trainval"), "val": ("val", "test"), "test": ("test", "val")}
_SCANNER_BY_SUFFIX: dict[str, Callable[[Path], list[Subset]]] = {
    ".csv": tabular.scan_file,
    ".tsv": tabular.scan_file,
    ".json": coco.scan_file,
    ".yaml": yolo.scan_file,
    ".yml": yolo.scan_file,
    ".xml": voc.scan_file,
    ".txt": voc.scan_split_list,
}
_FORMATS_HINT = (
    "DATA is a directory of CLASS/image files, train and val directories of those, a YOLO, COCO or VOC data set, "
    "or a CSV."
)
_TRIPLES_HINT = "Pass the path of a data set, or (image, box, label) triples, where the box may be None."


@dataclass(frozen=True)
class Dataset:
    """One split of a data set, after it has been read.

    Attributes:
        format_name: The format as a noun phrase, such as "a COCO data set".
        split: The split that was read, or None if the data set has none.
        splits: The names of all its splits.
        samples: The samples, with those of one image adjacent. They include listed images that are missing.
        account: What was used and skipped.
        summary: A message with the format, the split and the counts.
    """

    format_name: str
    split: str | None
    splits: list[str]
    samples: list[Sample]
    account: Account
    summary: Message


def load_samples(data: LabeledData, bgr: bool = False, split: Split = "test") -> tuple[Iterable[Sample], list[Message]]:
    """Convert labeled data to samples, without reading the images.

    Args:
        data: The path of a data set, or an iterable of samples or of (image, box, label) triples.
        bgr: Whether the channel order of the arrays in triples is BGR.
        split: The preferred split, if `data` is a data set that has several.

    Returns:
        The samples, as a list or, if `data` is an iterator, as an iterator; and the warnings. Unless `data` has plain
        class directories, the first warning names the format and the split that were read.

    Raises:
        DataError: The data set, a triple or a label is invalid.
    """
    if isinstance(data, str | os.PathLike):
        dataset = read_dataset(Path(data), split)
        warnings = dataset.account.build_warnings()
        has_choice = dataset.splits or dataset.format_name != CLASS_DIRECTORIES
        return dataset.samples, [dataset.summary, *warnings] if has_choice else warnings
    if not isinstance(data, Iterable):
        raise DataError(
            f"{type(data).__name__} is not labeled data. {_TRIPLES_HINT}",
            code="data_type_invalid",
            type=type(data).__name__,
        )

    def convert_item(item: object) -> Sample:
        match item:
            case Sample():
                return item
            case (image, box, label):
                return Sample(image, validate_name(label), box, bgr)
        value = repr(item)[:80]
        raise DataError(f"{value} is not a labeled image. {_TRIPLES_HINT}", code="sample_invalid", value=value)

    samples = map(convert_item, data)
    return (list(samples) if isinstance(data, Collection) else samples), []


def read_dataset(path: Path, split: Split) -> Dataset:
    """Read the annotations of a data set in any supported format.

    Args:
        path: A directory or an annotation file.
        split: The preferred split. "val" and "test" substitute for each other, and "trainval" for "train".

    Returns:
        The split, and the account of its annotations and, if `path` is a directory, of every file below it.

    Raises:
        DataError: `path` is missing, invalid or ambiguous, or has no usable annotation.
    """
    if not path.exists():
        raise DataError(
            f"{path} is not a directory or a file. {_FORMATS_HINT}", code="dataset_not_found", path=str(path)
        )
    if path.is_dir():
        subsets = select_reading(path) or [build_class_subset(path)]
    else:
        subsets = _SCANNER_BY_SUFFIX[path.suffix.lower()](path) if is_annotation_file(path) else []
        if not subsets:
            raise DataError(
                f"{path} is not a directory, and lists no labeled images. {_FORMATS_HINT}",
                code="dataset_format_unknown",
                path=str(path),
            )

    warnings: list[Message] = []
    for subset in _rank_subsets(path, subsets, split):
        account = Account(notes=warnings)  # They explain why a preferred split was not usable.
        annotations = _filter_annotations(subset.read_annotations(account), account)
        if annotations:
            samples = _build_samples(annotations, subset)
            if path.is_dir():
                _account_for_files(path, subsets, subset, annotations, account)
            splits = list(dict.fromkeys(other.split for other in subsets if other.split))
            summary = _summarize_subset(path, splits, subset, samples)
            return Dataset(subset.format_name, subset.split, splits, samples, account, summary)
        warnings = account.build_warnings()
    sentences = [f"{path} is {subsets[0].format_name} with no usable labeled image.", *map(str, warnings)]
    raise DataError(" ".join(sentences), code="dataset_empty", path=str(path))


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` has the extension of a supported annotation format and is not a directory."""
    return path.suffix.lower() in _SCANNER_BY_SUFFIX and not path.is_dir()


def _build_samples(annotations: list[Annotation], subset: Subset) -> list[Sample]:
    """Convert `annotations` to samples, and mark those whose image is missing. Raise if every image is."""
    paths = {annotation.path for annotation in annotations}
    missing_paths = {path for path in paths if not os.path.exists(path)}
    if missing_paths == paths:
        raise DataError(
            f"{subset.path} lists {format_count(len(paths), 'image')}, such as {annotations[0].path}, and none exists. "
            "Export the data set with its images, or copy them beside the annotations.",
            code="listed_image_missing",
            path=str(subset.path),
            name=str(annotations[0].path),
        )
    return [
        Sample(item.path, item.label, item.box, missing_from=str(subset.path) if item.path in missing_paths else None)
        for item in annotations
    ]


def _account_for_files(
    root: Path, subsets: list[Subset], selected: Subset, annotations: list[Annotation], account: Account
) -> None:
    """Record a reason in `account` for each file below `root` that the `selected` subset did not use or skip."""
    recorded_paths = _get_recorded_paths(annotations, account)
    others = [subset for subset in subsets if subset is not selected]
    other_splits = {subset.split for subset in others} - {selected.split, None}
    remaining_files = []
    for path, is_hidden in walk_directory(root):
        if os.path.abspath(path) in recorded_paths:
            continue
        directory_names = path.parts[len(root.parts) : -1]
        if next(filter(None, map(parse_split_name, directory_names)), None) in other_splits:
            account.skip_item("other_split", path)
            continue
        reason = get_skip_reason(path, is_hidden)
        if reason == "other_files" and has_annotations(path):
            reason = "annotation_files_skipped"
        remaining_files.append((path, reason))

    other_paths = {os.path.abspath(subset.path) for subset in others}
    if any(reason in ("unlabeled_images_skipped", "annotation_files_skipped") for _, reason in remaining_files):
        for subset in others:
            other_account = Account()
            with suppress(DataError):  # The error is reported when that split is selected.
                other_paths |= _get_recorded_paths(list(subset.read_annotations(other_account)), other_account)
    for path, reason in remaining_files:
        account.skip_item("other_split" if os.path.abspath(path) in other_paths else reason, path)


def _get_recorded_paths(annotations: list[Annotation], account: Account) -> set[str]:
    return account.get_recorded_paths() | set(map(os.path.abspath, {annotation.path for annotation in annotations}))


def _rank_subsets(path: Path, subsets: list[Subset], split: Split) -> list[Subset]:
    """Return the candidates for `split`, best first. There is a fallback because test splits often have no labels."""
    if len(subsets) == 1:
        return subsets
    groups = [[subset for subset in subsets if subset.split == name] for name in _SPLIT_PREFERENCES[split]]
    best_group = next(filter(None, groups), [])
    if len(best_group) == 1:
        return [group[0] for group in groups if len(group) == 1]
    choices = list(dict.fromkeys(str(subset.path) for subset in best_group or subsets))
    cause = f"several {best_group[0].split} splits" if best_group else f"several parts, and no {split} split"
    raise DataError(
        f"{path} has {cause}. Pass one of these as DATA, or a separate file for one split: {format_names(choices)}.",
        code="split_ambiguous",
        path=str(path),
        split=split,
        choices=choices,
    )


def _filter_annotations(annotations: Iterable[Annotation], account: Account) -> list[Annotation]:
    """Group `annotations` by image, without subpixel boxes and images whose size differs from the annotated one."""
    annotations_by_image = defaultdict(list)
    for annotation in annotations:
        annotations_by_image[annotation.path].append(annotation)

    usable = []
    for path, group in annotations_by_image.items():
        if group[0].image_size and not _has_size(path, group[0].image_size):
            account.skip_item("image_size_mismatch", path)
            continue
        for annotation in group:
            if annotation.box and _is_subpixel(annotation.box):
                account.skip_item("subpixel_boxes_skipped", f"{annotation.box} on {path}")
            else:
                usable.append(annotation)
    return usable


def _is_subpixel(box: Corners) -> bool:
    """Return whether `box` rounds to no pixel. A normalized box does not count, so that it gets its own error."""
    x1, y1, x2, y2 = box
    return max(box) > 1 and (round(x1) == round(x2) or round(y1) == round(y2))


def _has_size(path: Path, size: tuple[float, float]) -> bool:
    try:
        return read_image_size(path) == size
    except PictureError:  # The error is reported when the image is decoded.
        return True


def _summarize_subset(path: Path, splits: list[str], selected: Subset, samples: list[Sample]) -> Message:
    samples = [sample for sample in samples if not sample.missing_from]
    box_count = sum(sample.box is not None for sample in samples)
    image_count = len({str(sample.image) for sample in samples})
    class_count = len({sample.label for sample in samples})

    selection = f"its {selected.split} split" if selected.split else "all of it"
    if len(splits) > 1:
        selection += f" (of {', '.join(splits)})"
    content = format_count(image_count, "image")
    if box_count:
        content = f"{format_count(box_count, 'box')} in {content}"
    return Message(
        "dataset_summary",
        f"{path} is {selected.format_name}. Read {selection}: {content}, of {format_count(class_count, 'class')}.",
        {
            "path": str(path),
            "split": selected.split,
            "splits": splits,
            "box_count": box_count,
            "image_count": image_count,
            "class_count": class_count,
        },
    )
