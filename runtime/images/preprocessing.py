"""Conversion of any supported image input, or a box of it, to the encoder's input pixels."""

import hashlib
import io
import math
import os
import platform
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from ..common.formatting import escape_control_characters
from ..common.names import MAX_NAME_LENGTH
from ..errors import PictureError
from .arrays import (
    CudaArray,
    DlpackTensor,
    import_image_tensor,
    import_tensor,
    is_tensor,
    refuse_normalized_array,
    validate_array,
)
from .crops import Corners, Crop, Frame, fits_crop_graph
from .decoding import (
    UNNAMED_IMAGE,
    composite_on_white,
    crop_image,
    decode_image,
    is_high_bit_depth,
    read_image_size,
)
from .device_array import DeviceArray
from .sensor_range import SensorRange, get_full_scale, scale_raw_values

ImageInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | DlpackTensor | CudaArray | DeviceArray
Box = Sequence[float] | np.ndarray

MAX_FILE_BYTES = 2**30
STORED_CROP_SIZE = 224

# A fast reduction, by the JPEG decoder or a box filter, stops at this multiple of the target size. Bicubic resampling
# does the rest.
REDUCING_GAP = 1.5
# The box filter areas that NumPy handles. Pillow is as fast for smaller ones, and larger ones would overflow uint16.
_ARRAY_REDUCTION_AREAS = range(4, 256)
_REDUCTION_STRIP_BYTES = 2**20  # Small enough that the sums stay in the CPU cache.
# The CPU resizes a whole image itself if it has fewer pixels than this many encoder inputs.
_MIN_DEFERRED_INPUT_AREAS = 3
_CLIPPED_FRACTION_KEY = "\0clipped"  # A key of `Image.info` that no file's metadata can contain.
_BOX_FORMAT = "A box is (x1, y1, x2, y2) in pixels of the upright image, with x1 < x2 and y1 < y2."


class InputSpec(Protocol):
    """The part of an embedding spec that determines the encoder's input."""

    @property
    def image_size(self) -> int:
        """The side of the square input, in pixels."""
        ...

    @property
    def resampler(self) -> str:
        """The implementation of the bicubic filter: "pillow" or "pic-scale"."""
        ...


class EmptyBoxError(PictureError):
    """A well-formed box contains no pixel of its image."""


class NamedBytes(bytes):
    """The content of an uploaded file, with a `name` that is used only for display."""

    name: str

    def __new__(cls, content: bytes, name: str = "") -> "NamedBytes":
        """Copy `content`, and attach `name` with its length limited and its control characters escaped."""
        instance = super().__new__(cls, content)
        instance.name = escape_control_characters(name[-MAX_NAME_LENGTH:])
        return instance


class ImageSource:
    """One input image, validated and read but decoded only on demand. Threads may share it, each with its own box.

    Args:
        image: A path, encoded bytes, a PIL image, or an array or tensor with a shape that `validate_array` accepts.
        bgr: Whether an array's channel order is BGR.
        sensor_range: The raw values of black and white if the bit depth is above 8. The default is the full scale.

    Attributes:
        name: The name of the image in error messages.
        file_name: The base name of its file, or an empty string.
        sensor_range: The `sensor_range` argument.

    Raises:
        PictureError: The file cannot be read, or `image` has an unsupported type, shape or dtype.
    """

    def __init__(self, image: ImageInput, bgr: bool = False, sensor_range: SensorRange | None = None) -> None:
        self.name = UNNAMED_IMAGE
        self.file_name = ""
        self.sensor_range = sensor_range
        self._effective_range = sensor_range
        self._bgr = bgr
        self._digest: Any = None
        self._decoded: Image.Image | np.ndarray | PictureError | None = None
        self._lock = threading.RLock()
        self._content: bytes | Image.Image | np.ndarray | DeviceArray
        if isinstance(image, str | os.PathLike):
            self.name = os.fspath(image)
            self.file_name = os.path.basename(self.name).encode(errors="replace").decode()
            self._content = _read_file(Path(image))
        elif isinstance(image, NamedBytes):
            self.name = image.name or UNNAMED_IMAGE
            self.file_name = image.name
            self._content = image
        elif isinstance(image, bytes | bytearray | memoryview):
            self._content = bytes(image)
        elif isinstance(image, Image.Image):
            self._content = image
        elif isinstance(image, np.ndarray | DeviceArray) or is_tensor(image):
            self._content = validate_array(import_image_tensor(image))
        else:
            raise PictureError(
                "An image must be a path, encoded bytes, a PIL image, an array or a tensor, "
                f"not {type(image).__name__}.",
                code="image_type_invalid",
                type=type(image).__name__,
            )

    def compute_hash(self, box: Box | None = None) -> str:
        """Compute the identity of an example, from the file's bytes or, without a file, from the RGB pixels.

        The hash of a high-bit-depth file includes the sensor range, so that no vector of another range is reused.

        Args:
            box: The example's region of the image, if any.

        Returns:
            32 hexadecimal digits.

        Raises:
            PictureError: `box` is malformed, or a PIL image cannot be decoded.
        """
        with self._lock:
            if self._digest is None:
                self._digest = self._hash_content()
            digest = self._digest.copy()
        if box is not None:
            corners = tuple(map(round, _parse_box(box, self.name)))
            digest.update(repr(corners).encode())
        return digest.hexdigest()[:32]

    def preprocess(self, input_spec: InputSpec, box: Box | None = None) -> tuple[np.ndarray, float]:
        """Decode, crop and resize the image for an encoder.

        Args:
            input_spec: The encoder's input size and resampler.
            box: The region to use. The default is the whole image.

        Returns:
            RGB uint8 pixels of shape [size, size, 3], and the fraction of raw values outside the sensor range.

        Raises:
            EmptyBoxError: `box` contains no pixel.
            PictureError: The image cannot be decoded, or `box` is malformed.
        """
        content = self._load_host_content()
        if isinstance(content, np.ndarray) and self.sensor_range is None:
            refuse_normalized_array(content)
        if isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.shape[2:] == (3,):
            array = np.asarray(self.load_raw_values(box))
            return _resize_array_to_input(array, input_spec, "BGR" if self._bgr else "RGB"), 0.0
        image = self.load_image(input_spec.image_size, box)
        return resize_to_input(image, input_spec), get_clipped_fraction(image)

    def load_image(self, min_size: int, box: Box | None = None) -> Image.Image:
        """Return the upright RGB image.

        Args:
            min_size: The side that the caller will resize to. Without a box, a large JPEG is decoded at a reduced
                scale that is sufficient for this size and for a stored crop.
            box: The region to return, at full resolution.

        Raises:
            EmptyBoxError: `box` contains no pixel.
            PictureError: The image cannot be decoded, or `box` is malformed.
        """
        content = self._load_host_content()
        if box is not None or isinstance(content, np.ndarray):
            return self._convert_to_rgb(self.load_raw_values(box))
        draft_size = math.ceil(max(min_size, STORED_CROP_SIZE) * REDUCING_GAP)
        decoded = decode_image(content, self.name, draft_size)
        self._resolve_range(decoded)
        return self._convert_to_rgb(decoded)

    def load_raw_values(self, box: Box | None = None) -> Image.Image | np.ndarray:
        """Return the upright content at full resolution, before the sensor range is applied.

        The image is decoded once for all its boxes.

        Args:
            box: The region to return. The default is the whole image.

        Raises:
            EmptyBoxError: `box` contains no pixel.
            PictureError: The image cannot be decoded, or `box` is malformed.
        """
        decoded = self._decode_once()
        if box is None:
            return decoded
        if isinstance(decoded, Image.Image):
            return crop_image(decoded, _clip_box(box, *decoded.size, self.name))
        x1, y1, x2, y2 = _clip_box(box, decoded.shape[1], decoded.shape[0], self.name)
        return decoded[y1:y2, x1:x2]

    def defer_crops(self, input_spec: InputSpec, boxes: Sequence[Box] | None = None) -> list[Crop | None] | None:
        """Describe regions of the image for a GPU back end to crop and resize.

        Args:
            input_spec: The encoder's input size.
            boxes: The regions. The default is one region with the whole image.

        Returns:
            For each region its crop, or None if it contains no pixel. The result itself is None if the crop graph
            cannot take the image, or if `preprocess` is cheaper than a copy to the GPU.

        Raises:
            PictureError: The image cannot be decoded, or a box is malformed.
        """
        content = self._content
        is_array = isinstance(content, np.ndarray | DeviceArray)
        if boxes is None and not is_array:  # A whole file is decoded at a reduced scale.
            return None
        image = content if isinstance(content, np.ndarray | DeviceArray) else self._decode_once()
        height, width = image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]
        all_corners = (
            [(0, 0, width, height)]
            if boxes is None
            else [_clip_optional_box(box, width, height, self.name) for box in boxes]
        )
        corners = np.array([box for box in all_corners if box]).reshape(-1, 4)
        if not len(corners):
            return [None for _ in all_corners]
        left, top = corners[:, :2].min(0).tolist()
        right, bottom = corners[:, 2:].max(0).tolist()
        is_small = width * height < _MIN_DEFERRED_INPUT_AREAS * input_spec.image_size**2
        if boxes is None and is_small and not isinstance(image, DeviceArray):
            return None
        if isinstance(image, Image.Image):
            pixels = np.asarray(crop_image(image, (left, top, right, bottom)))
        else:
            pixels = image[top:bottom, left:right]
        if not fits_crop_graph(pixels):
            return None
        frame = Frame(pixels, self._bgr and is_array)
        return [box and Crop(frame, (box[0] - left, box[1] - top, box[2] - left, box[3] - top)) for box in all_corners]

    def _load_host_content(self) -> bytes | Image.Image | np.ndarray:
        """Return the content, and download it once if it is on a GPU."""
        with self._lock:
            if isinstance(self._content, DeviceArray):
                self._content = self._content.copy_to_host()
            return self._content

    def _hash_content(self) -> Any:
        if not isinstance(self._content, bytes):
            image = self.load_image(STORED_CROP_SIZE)
            return hashlib.sha256(repr(image.size).encode() + image.tobytes())
        digest = hashlib.sha256(self._content)
        if self.sensor_range and is_high_bit_depth(self._content):
            digest.update(repr(tuple(map(float, self.sensor_range))).encode())
        return digest

    def _decode_once(self) -> Image.Image | np.ndarray:
        """Decode at full resolution, and cache the result or the error."""
        with self._lock:
            if self._decoded is None:
                content = self._load_host_content()
                try:
                    decoded = content if isinstance(content, np.ndarray) else decode_image(content, self.name, None)
                    self._resolve_range(decoded)
                    self._decoded = decoded
                except PictureError as error:
                    self._decoded = error
        if isinstance(self._decoded, PictureError):
            raise self._decoded
        return self._decoded

    def _resolve_range(self, decoded: Image.Image | np.ndarray) -> None:
        """Derive the default range from the whole image, so that all its boxes use the same one."""
        if self._effective_range is None and isinstance(decoded, np.ndarray) and decoded.dtype != np.uint8:
            self._effective_range = get_full_scale(decoded)

    def _convert_to_rgb(self, region: Image.Image | np.ndarray) -> Image.Image:
        if isinstance(region, Image.Image):
            return region
        is_bgr = self._bgr and isinstance(self._content, np.ndarray) and region.ndim == 3
        if region.dtype != np.uint8:
            assert self._effective_range
            image, clipped_fraction = scale_raw_values(region[..., ::-1] if is_bgr else region, self._effective_range)
            image.info[_CLIPPED_FRACTION_KEY] = clipped_fraction
            return image
        mode = "L" if region.ndim == 2 else "RGBA"[: region.shape[2]]
        raw_mode = mode.replace("RGB", "BGR") if is_bgr else mode
        return composite_on_white(_convert_array_to_image(region, raw_mode, mode))


def get_clipped_fraction(image: Image.Image) -> float:
    """Return the fraction of raw values outside the sensor range, for an `image` from `ImageSource.load_image`."""
    return image.info.get(_CLIPPED_FRACTION_KEY, 0.0)


def convert_boxes_to_list(boxes: Any) -> list[Any]:
    """Return the rows of `boxes`: a sequence, an array, a tensor, or a detector's result with an `xyxy` attribute."""
    boxes = getattr(boxes, "xyxy", boxes)
    if not hasattr(boxes, "tolist"):
        boxes = import_tensor(boxes)
    if isinstance(boxes, DeviceArray):
        boxes = boxes.copy_to_host()
    return list(boxes.tolist() if hasattr(boxes, "tolist") else boxes)


def estimate_pixel_count(image: ImageInput, boxes: Sequence[Box] = ()) -> int:
    """Estimate the cost of preprocessing, without decoding the image.

    Args:
        image: The image.
        boxes: The regions that will be cropped from it.

    Returns:
        The number of pixels in the image plus those in its boxes. An invalid image or box counts as 0.
    """
    if isinstance(image, Image.Image):
        width, height = image.size
    elif isinstance(image, np.ndarray):
        height, width = image.shape[:2]
    elif not isinstance(image, str | os.PathLike | bytes):
        return 0
    else:
        try:
            width, height = read_image_size(Path(image) if isinstance(image, str) else image)
        except PictureError:
            return 0
    pixel_count = width * height
    for box in boxes:
        with suppress(PictureError):
            x1, y1, x2, y2 = _clip_box(box, width, height, "")
            pixel_count += (x2 - x1) * (y2 - y1)
    return pixel_count


def encode_stored_crop(image: Image.Image, input_size: int) -> bytes:
    """Encode the crop that is stored with an example, so that another encoder can embed it later.

    Args:
        image: The example's RGB image.
        input_size: The input size of the current encoder.

    Returns:
        A JPEG without metadata. Its shorter side is the larger of `input_size` and `STORED_CROP_SIZE`, and its longer
        side is at most four times that.
    """
    short_side = max(input_size, STORED_CROP_SIZE)
    width, height = (min(round(side * short_side / min(image.size)), 4 * short_side) for side in image.size)
    crop = resize_image(image, (width, height))
    crop.info = {}
    buffer = io.BytesIO()
    crop.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def limit_image_size(image: Image.Image, max_side: int) -> Image.Image:
    """Return a copy of `image` with no side over `max_side`. Unlike in `Image.thumbnail`, no side is rounded to 0."""
    scale = min(max_side / max(image.size), 1)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return resize_image(image, (width, height))


def resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return `image` resized to `size`, (width, height), with Pillow's box and bicubic filters."""
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=REDUCING_GAP)


def resize_to_input(image: Image.Image, input_spec: InputSpec) -> np.ndarray:
    """Resize the whole RGB `image`, with no center crop, to a uint8 array of shape [size, size, 3] for `input_spec`."""
    x_factor, y_factor = _get_reduction_factors(*image.size, input_spec)
    reduced = image.reduce((x_factor, y_factor)) if x_factor * y_factor > 1 else image
    return _resample_bicubic(reduced, image.width / x_factor, image.height / y_factor, input_spec)


def _resize_array_to_input(array: np.ndarray, input_spec: InputSpec, channel_order: str) -> np.ndarray:
    """Resize a uint8 [height, width, 3] array to exactly the pixels that `resize_to_input` returns.

    The box filter runs in NumPy, because copying a large frame into Pillow would be the slowest step.
    """
    height, width = array.shape[:2]
    x_factor, y_factor = _get_reduction_factors(width, height, input_spec)
    if x_factor * y_factor not in _ARRAY_REDUCTION_AREAS or array.strides[1:] != (3, 1):
        return resize_to_input(_convert_array_to_image(array, channel_order), input_spec)
    reduced = _reduce_array(array, x_factor, y_factor, channel_order)
    return _resample_bicubic(reduced, width / x_factor, height / y_factor, input_spec)


def _get_reduction_factors(width: int, height: int, input_spec: InputSpec) -> tuple[int, int]:
    size = input_spec.image_size
    return int(width / size / REDUCING_GAP) or 1, int(height / size / REDUCING_GAP) or 1


@cache
def _import_pic_scale() -> Any:
    """Return the pic_scale module, or None if it is not installed or this is not an x86-64 CPU.

    Its ARM kernels round differently from its x86 kernels. Pillow's filter gives the same pixels on every CPU.
    """
    if platform.machine() not in ("x86_64", "AMD64"):
        return None
    try:
        import pic_scale
    except ModuleNotFoundError:
        return None
    return pic_scale


def _resample_bicubic(image: Image.Image, width: float, height: float, input_spec: InputSpec) -> np.ndarray:
    """Resample the region (0, 0, `width`, `height`) of a reduced image.

    The region is fractional if the last row or column covers a partial block. Only Pillow accepts such a region.
    """
    size = input_spec.image_size, input_spec.image_size
    pic_scale = None if input_spec.resampler == "pillow" else _import_pic_scale()
    if pic_scale is None or (width, height) != image.size:
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC, (0, 0, width, height)))
    return np.asarray(pic_scale.resize(image, size, pic_scale.Resampling.CATMULL_ROM))


def _convert_array_to_image(array: np.ndarray, raw_mode: str, mode: str = "RGB") -> Image.Image:
    return Image.frombytes(mode, array.shape[1::-1], np.ascontiguousarray(array).data, "raw", raw_mode)


def _reduce_array(array: np.ndarray, x_factor: int, y_factor: int, channel_order: str) -> Image.Image:
    """Compute the result of `Image.reduce`. Pillow handles only the partial blocks in the last row and column."""
    height, width = array.shape[:2]
    reduced = Image.new("RGB", (math.ceil(width / x_factor), math.ceil(height / y_factor)))
    bottom = height - height % y_factor
    right = width - width % x_factor
    strip_height = y_factor * max(_REDUCTION_STRIP_BYTES // (3 * width * y_factor), 1)
    for top in range(0, bottom, strip_height):
        means = _compute_block_means(array[top : min(top + strip_height, bottom), :right], x_factor, y_factor)
        reduced.paste(_convert_array_to_image(means, f"{channel_order}X"), (0, top // y_factor))
    for top, left in ((bottom, 0), (0, right)):
        if top < height and left < width:
            remainder = _convert_array_to_image(array[top:, left:], channel_order)
            reduced.paste(remainder.reduce((x_factor, y_factor)), (left // x_factor, top // y_factor))
    return reduced


def _compute_block_means(strip: np.ndarray, x_factor: int, y_factor: int) -> np.ndarray:
    """Return the mean of each block as uint8 [rows, columns, 4]. The fourth channel is padding."""
    row_count = len(strip) // y_factor
    column_count = strip.shape[1] // x_factor
    vertical_sums = np.empty(row_count * column_count * x_factor * 3 + 1, np.uint16)
    vertical_sums[-1] = 0
    strip.reshape(row_count, y_factor, -1).sum(1, np.uint16, vertical_sums[:-1].reshape(row_count, -1))
    # The three sums of a pixel and the value after them are added as one uint64. No lane carries into the next.
    packed = np.ndarray((x_factor, row_count * column_count), np.uint64, vertical_sums, strides=(6, 6 * x_factor))
    block_sums = packed[0].copy()
    for column in packed[1:]:
        block_sums += column
    means = block_sums.view(np.uint16).reshape(row_count, column_count, 4)
    means += _measure_rounding_offset(x_factor, y_factor)
    means //= x_factor * y_factor
    return means.astype(np.uint8)


@cache
def _measure_rounding_offset(x_factor: int, y_factor: int) -> int:
    """Return the offset that Pillow adds to a block's sum before dividing. It varies with the version and the block."""
    area = x_factor * y_factor
    half_area = area // 2
    tie = Image.frombytes("L", (x_factor, y_factor), bytes(half_area).ljust(area, b"\1")).convert("RGB")
    return half_area - 1 + tie.reduce((x_factor, y_factor)).tobytes()[0]


def _read_file(path: Path) -> bytes:
    try:
        if path.is_char_device() or path.is_block_device():
            raise PictureError(
                f"{path} is a device, not an image file. For a camera, use cil serve --camera.",
                code="image_is_device",
                name=str(path),
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PictureError(
                f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB for an image file.",
                code="image_file_too_large",
                name=str(path),
                max_bytes=MAX_FILE_BYTES,
            )
        return path.read_bytes()
    except OSError as error:
        raise PictureError(
            f"{path} cannot be read: {error.strerror}.", code="image_unreadable", name=str(path), cause=error.strerror
        ) from error


def _parse_box(box: Box, name: str) -> list[float]:
    """Return the four coordinates of `box`. A detector may append a track id, a confidence and a class."""
    with suppress(TypeError, ValueError, OverflowError):
        values = list(box)
        corners = list(map(float, values[:4]))
        if 4 <= len(values) <= 7 and all(map(math.isfinite, corners)):
            return corners
    raise PictureError(
        f"{name} has the box {box!r}, which is not four finite numbers. {_BOX_FORMAT}",
        code="box_invalid",
        name=name,
        box=repr(box),
    )


def _clip_optional_box(box: Box, width: int, height: int, name: str) -> Corners | None:
    """Return the result of `_clip_box`, or None if `box` contains no pixel."""
    try:
        return _clip_box(box, width, height, name)
    except EmptyBoxError:
        return None


def _clip_box(box: Box, width: int, height: int, name: str) -> Corners:
    """Validate `box`, round it, and clip it to an image of `width` x `height` pixels."""
    corners = _parse_box(box, name)
    left, top, right, bottom = corners
    x1, y1, x2, y2 = map(round, corners)

    def format_error(cause: str) -> str:
        return f"{name} has the box ({', '.join(f'{value:g}' for value in corners)}), which {cause}. {_BOX_FORMAT}"

    if left > right or top > bottom:
        raise PictureError(format_error("is reversed"), code="box_reversed", name=name, box=corners)
    if left < right and top < bottom and min(corners) > -0.5 and max(x2, y2) <= 1 < min(width, height):
        text = format_error("appears to be in fractions of the image")
        raise PictureError(text, code="box_normalized", name=name, box=corners)
    if x1 == x2 or y1 == y2:
        raise EmptyBoxError(format_error("is empty"), code="box_empty", name=name, box=corners)
    if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
        text = format_error(f"lies outside its {width} x {height} pixels")
        raise EmptyBoxError(text, code="box_outside_image", name=name, box=corners, width=width, height=height)
    return max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
