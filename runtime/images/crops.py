"""Boxes of a frame that a GPU back end crops and resizes itself, and the inputs of the graph that does so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .device_array import DeviceArray

MAX_FRAME_SIDE = 4096
MAX_FRAME_BYTES = 3 * MAX_FRAME_SIDE**2
_AXIS_ALIGNMENT = 64  # Matrix products are fastest on aligned lengths, and fewer distinct shapes occur.

Corners = tuple[int, int, int, int]  # x1, y1, x2, y2


@dataclass(frozen=True, eq=False)
class Frame:
    """The region of an image that contains all its boxes. Its identity tells a back end whether it has uploaded it.

    Attributes:
        pixels: A uint8 view of shape [height, width] or [height, width, 3].
        bgr: Whether the channel order is BGR.
    """

    pixels: np.ndarray | DeviceArray
    bgr: bool = False


@dataclass(frozen=True, eq=False)
class Crop:
    """A `box` inside a `frame`, in place of the encoder's input. The frame must not change until it is classified."""

    frame: Frame
    box: Corners


EncoderInput = np.ndarray | Crop


def fits_crop_graph(pixels: np.ndarray | DeviceArray) -> bool:
    """Return whether the crop graph can take the validated image `pixels` as a frame."""
    if isinstance(pixels, DeviceArray) and (pixels.device_index or len(pixels.compute_byte_range()) > MAX_FRAME_BYTES):
        return False
    return pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)) and max(pixels.shape) <= MAX_FRAME_SIDE


def stack_inputs(inputs: Sequence[EncoderInput]) -> np.ndarray:
    """Return `inputs` as uint8 [images, size, size, 3] or, if any is a `Crop`, as a vector of objects."""
    if not any(isinstance(item, Crop) for item in inputs):
        return np.array(inputs)
    batch = np.empty(len(inputs), object)
    for index, item in enumerate(inputs):
        batch[index] = item
    return batch


def pack_frame(pixels: np.ndarray, buffer: np.ndarray) -> tuple[int, tuple[int, ...]]:
    """Copy a frame without its gaps. The order of its bytes is kept, so that whole rows are copied at once.

    Args:
        pixels: A uint8 array with any strides.
        buffer: A uint8 vector, whose first `pixels.size` bytes are overwritten.

    Returns:
        The offset of the first element in `buffer`, and the strides there.
    """
    order = np.argsort([-abs(stride) for stride in pixels.strides], kind="stable")
    packed = buffer[: pixels.size].reshape([pixels.shape[axis] for axis in order]).transpose(np.argsort(order))
    packed = packed[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in pixels.strides)]
    packed[...] = pixels
    return packed.ctypes.data - buffer.ctypes.data, packed.strides


def compute_offset_tables(frame: Frame, start: int, strides: Sequence[int]) -> dict[str, np.ndarray]:
    """Compute the crop graph's inputs that locate each pixel of a frame in a buffer.

    Args:
        frame: The frame.
        start: The offset of its first element in the buffer.
        strides: The strides of its axes in the buffer.

    Returns:
        The int32 "rows", [height], and "columns", [3, width] in RGB order. Both are padded with their last entry.
    """
    row_indices, column_indices = (
        np.minimum(np.arange(length + -length % _AXIS_ALIGNMENT, dtype=np.int32), length - 1)
        for length in frame.pixels.shape[:2]
    )
    channel_stride = strides[2] if len(strides) > 2 else 0
    channel_offsets = np.array([[2], [1], [0]] if frame.bgr else [[0], [1], [2]], np.int32) * channel_stride
    return {"rows": start + row_indices * strides[0], "columns": channel_offsets + column_indices * strides[1]}
