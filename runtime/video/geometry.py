"""Geometry of integer boxes (x1, y1, x2, y2), and of frame sizes (width, height)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

Box = tuple[int, int, int, int]
Size = tuple[int, int]


class Detection(NamedTuple):
    """Something in one frame that may be an object.

    Attributes:
        box: Its box.
        thickness: The side of the largest square that fits in it. It is infinite if only the box is known.
        is_particle: Whether it is thin, colorless and brighter than the scene, as rain, snow and lit insects are.
        is_separated: Whether it was separated from the other changes as precipitation. It is then not a fragment.
    """

    box: Box
    thickness: float = math.inf
    is_particle: bool = False
    is_separated: bool = False


def get_center(box: Box) -> tuple[float, float]:
    """Return the (x, y) center of `box`."""
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def get_area(box: Box) -> int:
    """Return the number of pixels in `box`."""
    return (box[2] - box[0]) * (box[3] - box[1])


def get_mean_side(box: Box) -> float:
    """Return the geometric mean of the width and the height of `box`."""
    return get_area(box) ** 0.5


def intersect_boxes(first: Box, second: Box) -> Box | None:
    """Return the intersection of `first` and `second`, or None if it is empty."""
    box = max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])
    return box if box[0] < box[2] and box[1] < box[3] else None


def compute_coverage(box: Box, container: Box) -> float:
    """Return the fraction of `box` that lies inside `container`."""
    intersection = intersect_boxes(box, container)
    return get_area(intersection) / get_area(box) if intersection else 0.0


def compute_iou(first: Box, second: Box) -> float:
    """Return the area of the intersection of two boxes, divided by that of their union."""
    intersection = intersect_boxes(first, second)
    shared_area = get_area(intersection) if intersection else 0
    return shared_area / (get_area(first) + get_area(second) - shared_area)


def compute_gap(first: Box, second: Box) -> int:
    """Return the larger of the horizontal and vertical gaps between two boxes, which is negative if they overlap."""
    return max(max(first[axis], second[axis]) - min(first[axis + 2], second[axis + 2]) for axis in (0, 1))


def merge_boxes(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that contains all `boxes`."""
    x1, y1, x2, y2 = zip(*boxes, strict=True)
    return min(x1), min(y1), max(x2), max(y2)


def translate_box(box: Box, x: float, y: float) -> Box:
    """Return `box` moved by (`x`, `y`), rounded to whole pixels."""
    x = round(x)
    y = round(y)
    return box[0] + x, box[1] + y, box[2] + x, box[3] + y


def scale_box(box: Box, x_scale: float, y_scale: float) -> Box:
    """Return `box` with its coordinates multiplied by `x_scale` and `y_scale`, rounded to whole pixels."""
    return round(box[0] * x_scale), round(box[1] * y_scale), round(box[2] * x_scale), round(box[3] * y_scale)


def transform_box(box: Box, matrix: np.ndarray) -> Box:
    """Return the smallest box, of at least one pixel, that contains `box` after the 3 x 3 affine `matrix`."""
    corners = np.array([[x, y, 1] for x in box[::2] for y in box[1::2]]) @ matrix[:2].T
    x1, y1, x2, y2 = np.concatenate([corners.min(0), corners.max(0)]).round().astype(int).tolist()
    return x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)


def make_scale_matrix(old_size: Size, new_size: Size) -> np.ndarray:
    """Return the 3 x 3 affine matrix that stretches a frame of `old_size` to `new_size`."""
    return np.diag([new_size[0] / old_size[0], new_size[1] / old_size[1], 1])


def make_translation_matrix(x: float, y: float) -> np.ndarray:
    """Return the 3 x 3 affine matrix that moves a point by (`x`, `y`)."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def clip_box(box: Box, size: Size) -> Box:
    """Return `box` limited to a frame of `size`. The result is reversed or empty if `box` lies outside the frame."""
    return max(box[0], 0), max(box[1], 0), min(box[2], size[0]), min(box[3], size[1])


def expand_box(box: Box, margin: int, size: Size) -> Box:
    """Return `box` with `margin` pixels added on each side, clipped to a frame of `size`."""
    return clip_box((box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin), size)


def expand_to_square(box: Box, scale: float, size: Size) -> Box:
    """Return a square around `box`, `scale` times its longer side. It is moved into a frame of `size`, then clipped."""
    side = round(scale * max(box[2] - box[0], box[3] - box[1]))
    width = min(side, size[0])
    height = min(side, size[1])
    x = min(max((box[0] + box[2] - width) // 2, 0), size[0] - width)
    y = min(max((box[1] + box[3] - height) // 2, 0), size[1] - height)
    return x, y, x + width, y + height


def get_slices(box: Box) -> tuple[slice, slice]:
    """Return the row and column slices that select `box` from an image array."""
    return slice(box[1], box[3]), slice(box[0], box[2])
