"""The COCO format: one JSON file, with boxes as [left, top, width, height] in pixels."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import DataError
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
from .directories import find_subdirectories, list_directory
from .locator import LABEL_STUDIO_UPLOAD, ImageLocator


class _CocoImage(Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _CocoCategory(Struct):
    id: int | str
    name: str | int


class _CocoAnnotation(Struct):
    image_id: int | str
    category_id: int | str
    bbox: list[float] | None = None
    iscrowd: bool | int | None = 0
    attributes: Any = None


class _CocoFile(Struct):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoAnnotation]
    info: Any = None


def scan_directory(directory: Path) -> list[Subset]:
    """Return one subset for each COCO file in `directory` or in its `annotations` subdirectory."""
    parents = [directory, *find_subdirectories(directory, "annotations")]
    files = [file for parent in parents for file in list_directory(parent, {".json"}).files]
    # The original COCO data set keeps captions and keypoints beside the boxes.
    files = [file for file in files if file.name.startswith("instances")] or files
    return [subset for file in files if is_coco(read_ascii(file)) for subset in scan_file(file)]


def scan_file(file: Path) -> list[Subset]:
    """Return the single subset of the COCO `file`, without parsing it."""
    split = infer_file_split(file)
    return [Subset("a COCO data set", split, file, partial(_read_annotations, file, split))]


def is_coco(content: bytes) -> bool:
    """Return whether `content` has the keys of a COCO file with annotations."""
    return b'"annotations"' in content and b'"image_id"' in content and b'"category_id"' in content


def _read_annotations(file: Path, split: str | None, account: Account) -> Iterator[Annotation]:
    try:
        coco = msgspec.json.decode(read_text(file), type=_CocoFile, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(
            f"{file} is not a COCO file of boxes: {error}. Export it again.",
            code="coco_invalid",
            path=str(file),
            cause=str(error),
        ) from error

    account.used_files.add(file)
    is_label_studio = isinstance(coco.info, dict) and coco.info.get("contributor") == "Label Studio"
    locator = ImageLocator(find_dataset_root(file), split)
    labels = {str(category.id): parse_label(category.name, file) for category in coco.categories}
    images = {}
    for image in coco.images:
        size = (image.width, image.height) if image.width and image.height else None
        if is_label_studio or LABEL_STUDIO_UPLOAD.search(image.file_name.replace("\\", "/")):
            size = None  # Label Studio states the size before EXIF rotation, but its boxes are on the upright image.
        images[str(image.id)] = locator.find_image(image.file_name), size
    if len(images) < len(coco.images) or len(labels) < len(coco.categories):
        raise DataError(
            f"{file} gives one id to several images or categories. Export it again.",
            code="coco_duplicate_id",
            path=str(file),
        )

    for index, annotation in enumerate(coco.annotations):
        for key, value, known_ids in (
            ("image_id", annotation.image_id, images),
            ("category_id", annotation.category_id, labels),
        ):
            if str(value) not in known_ids:
                raise DataError(
                    f"{file} has a box with the {key} {value!r}, which it does not list. Export it again.",
                    code="coco_unknown_id",
                    path=str(file),
                    key=key,
                    value=value,
                )
        path, size = images[str(annotation.image_id)]
        attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
        location = f"annotations[{index}] of {file}, on {path.name}"
        if not annotation.bbox:
            account.skip_item("empty_boxes_skipped", location)
        # CVAT sets `iscrowd` on every mask, and `occluded` on every annotation.
        elif annotation.iscrowd and "occluded" not in attributes:
            account.skip_item("crowd_boxes_skipped", location)
        else:
            box = _parse_box(annotation.bbox, attributes.get("rotation"), location)
            yield Annotation(path, labels[str(annotation.category_id)], box, size)


def _parse_box(bbox: list[float], rotation: object, location: str) -> Corners:
    """Return the corners that enclose `bbox` after it is rotated about its center by `rotation` degrees."""
    if len(bbox) != 4 or not all(map(math.isfinite, bbox)):
        raise DataError(
            f"{location} has the bbox {bbox[:8]}. Give [left, top, width, height].",
            code="coco_box_invalid",
            location=location,
        )
    x, y, width, height = bbox
    if not rotation:
        return x, y, x + width, y + height
    angle = math.radians(parse_number(str(rotation), f"The rotation of {location}"))
    cosine = abs(math.cos(angle))
    sine = abs(math.sin(angle))
    x_margin = (width * cosine + height * sine - width) / 2
    y_margin = (width * sine + height * cosine - height) / 2
    return x - x_margin, y - y_margin, x + width + x_margin, y + height + y_margin
