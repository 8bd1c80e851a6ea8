"""Decoding of image files to upright RGB images, or to raw values where the bit depth is above 8."""

import io
import mmap
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..errors import MissingExtraError, PictureError, require_extra

MAX_PIXELS = 250_000_000
UNNAMED_IMAGE = "The image"  # The name in error messages of an image that has no file name.

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_COMPOSITE_STRIP_PIXELS = 2**22
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_VIDEO_CONTAINER = re.compile(
    rb"....ftyp(?!hei|hev|mif|msf|avi|crx)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|\0\0\x01\xba", re.DOTALL
)
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # Stuffed bytes and restart markers are part of a scan.
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_MARKERS_BETWEEN_SCANS = (0xC4, 0xDA, 0xDB, 0xDD, 0xFE)
_MAX_FRAME_GAP = 4096  # Padding or a multipart header may separate two frames.

_HEIC_SIGNATURE = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
_BASE64_SIGNATURE = re.compile(rb'\s*"?data:|\s*"?[A-Za-z0-9+/\r\n]{64}')
_TIFF_SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
_UNSUPPORTED_TIFF = (
    "a TIFF with an unsupported sample type or layout. Save it as grayscale, or as interleaved 8- or 16-bit RGB"
)

# Pillow keeps only the high byte of 16-bit RGB. With the opposite byte order, it keeps the low byte.
_LOW_BYTE_RAW_MODES = {
    "RGB;16B": "RGB;16L",
    "RGB;16L": "RGB;16B",
    "RGB;16N": "RGB;16B" if np.little_endian else "RGB;16L",
}
# libtiff returns samples in native byte order, but Pillow before version 13 unpacks these modes as big-endian.
_DOUBLE_SWAPPED_RAW_MODES = ("I;16BS", "I;32BS", "F;32BF")


class _JpegLayout(NamedTuple):
    """The structure of one JPEG image.

    Attributes:
        end: The offset of the first marker after its last scan, or the length of the content if there is none.
        size_field: The encoded height and width.
        is_multi_picture: Whether it declares appended images, such as a phone's gain map or a stereo pair.
    """

    end: int
    size_field: bytes
    is_multi_picture: bool


class _PixelLimitOverride:
    """A context manager that raises Pillow's pixel limit to `MAX_PIXELS` while any thread is inside it.

    The default limit rejects a 200-megapixel phone photo. Pillow has no per-call limit, and its plugins read the
    global one as they parse a header. The last thread to leave restores the application's value.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._saved_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            limit = Image.MAX_IMAGE_PIXELS
            if limit is not None and limit < MAX_PIXELS:
                self._saved_limit = limit
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0 and self._saved_limit is not None:
                if Image.MAX_IMAGE_PIXELS == MAX_PIXELS:  # Otherwise the application has set a new limit.
                    Image.MAX_IMAGE_PIXELS = self._saved_limit
                self._saved_limit = None


_pixel_limit_override = _PixelLimitOverride()


def decode_image(content: bytes | Image.Image, name: str, min_size: int | None) -> Image.Image | np.ndarray:
    """Decode an image, apply its EXIF orientation, and composite it on white.

    Args:
        content: An encoded file, or a PIL image that may not be loaded yet.
        name: The name of the image in error messages.
        min_size: If set, a large JPEG is decoded at a reduced scale that keeps both sides at least this long.

    Returns:
        An RGB image. If the bit depth is above 8, the raw values instead, as [height, width] or [height, width, 3].

    Raises:
        PictureError: The image is corrupt, too large, or in an unsupported format.
    """
    with _wrap_decoder_errors(name, content), _pixel_limit_override:
        if isinstance(content, Image.Image):
            validate_image_size(name, *content.size)
            content.load()
            return _convert_to_rgb_or_raw(_apply_orientation(content))

        if is_video_content(content):
            raise PictureError(
                f"{name} is a video, not an image. Pass its frames, or pass its path to cil classify or cil add.",
                code="image_is_video",
                name=name,
            )
        content = _strip_jpeg_trailer(content)
        image = _open_for_decoding(content, name, min_size)
        raw_mode = _get_raw_mode(image)
        if raw_mode in _LOW_BYTE_RAW_MODES:
            return _decode_16_bit_rgb(image, _open_for_decoding(content, name, min_size))
        try:
            image.load()
        except OSError:
            if image.format not in ("JPEG", "MPO"):
                raise
            image = _decode_unterminated_jpeg(content, name, min_size, bool(image.info.get("progressive")))
            if image is None:
                raise
        decoded = _convert_to_rgb_or_raw(_apply_orientation(image))
        if image.format == "TIFF" and isinstance(decoded, np.ndarray):
            return _correct_tiff_values(image, decoded, raw_mode)
        if image.format == "PPM" and image.mode == "I":  # Pillow widens 16-bit PGM values to 32 bits.
            return np.asarray(decoded, np.uint16)
        return decoded


def read_image_size(file: os.PathLike[str] | bytes) -> tuple[int, int]:
    """Read the size of an image from its header.

    Args:
        file: The path or the content of an image file.

    Returns:
        The width and height after the EXIF orientation is applied.

    Raises:
        PictureError: The header cannot be read, or the image is too large.
    """
    name = UNNAMED_IMAGE if isinstance(file, bytes) else os.fspath(file)
    with _open_header(file, name) as image:
        # Pillow has already applied the orientation to the size of a TIFF.
        is_transposed = image.format != "TIFF" and _read_orientation(image) >= 5
        return (image.height, image.width) if is_transposed else image.size


def is_high_bit_depth(image: object) -> bool:
    """Return whether `image` has more than 8 bits per channel. Only a file's header is read; a bad one gives False."""
    if isinstance(image, np.ndarray):
        return image.dtype != np.uint8
    if isinstance(image, Image.Image):
        return image.mode[0] in "IF"
    if isinstance(image, bytes | bytearray | memoryview):
        file = bytes(image)
    elif isinstance(image, str | os.PathLike) and os.path.isfile(image):  # A pipe can be read only once.
        file = image
    else:
        return False
    try:
        with _open_header(file, UNNAMED_IMAGE) as header:
            return is_high_bit_depth(header) or _get_raw_mode(header) in _LOW_BYTE_RAW_MODES
    except PictureError:  # The error is reported when the image is decoded.
        return False


def is_video_content(content: bytes | mmap.mmap) -> bool:
    """Return whether `content` is a video container, or Motion JPEG: frames of one size, back to back."""
    if content[:3] != _JPEG_START:
        return bool(_VIDEO_CONTAINER.match(content))
    if content.find(_JPEG_START, 3) < 0:  # This is much faster than parsing.
        return False
    first = _parse_jpeg_layout(content)
    next_start = content.find(_JPEG_START, first.end, first.end + _MAX_FRAME_GAP)
    if first.is_multi_picture or next_start < 0:
        return False
    return _parse_jpeg_layout(content, next_start).size_field == first.size_field


def validate_image_size(name: str, width: int, height: int) -> None:
    """Check that an image has between 1 and `MAX_PIXELS` pixels.

    Args:
        name: The name of the image in error messages.
        width: The width in pixels.
        height: The height in pixels.

    Raises:
        PictureError: The image is empty or too large.
    """
    if width * height > MAX_PIXELS:
        raise _build_too_large_error(name, f" ({width} x {height})")
    if width * height == 0:
        raise PictureError(f"{name} is empty ({width} x {height}).", code="image_empty", name=name)


def crop_image(image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
    """Return the region `box` of `image`. Unlike with `Image.crop`, the region may have up to `MAX_PIXELS` pixels."""
    with _pixel_limit_override:
        return image.crop(box)


def composite_on_white(image: Image.Image) -> Image.Image:
    """Return `image` in RGB mode, with any transparency composited on a white background."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Working in strips avoids two full-size copies of a large image.
    result = Image.new("RGB", image.size)
    strip_height = max(_COMPOSITE_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        strip = crop_image(image, (0, top, image.width, bottom)).convert("RGBA")
        white = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(white, strip).convert("RGB"), (0, top))
    return result


def _open_image(stream: IO[bytes], name: str) -> Any:
    """Parse the header in `stream`, and validate the size that it gives."""
    try:
        image = Image.open(stream, formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        # Pillow goes first, because AVIF files share the brands mif1 and msf1 with HEIC files.
        stream.seek(0)
        if not _HEIC_SIGNATURE.match(stream.read(12)):
            raise
        stream.seek(0)
        image = _open_heic(stream, name)
    validate_image_size(name, *image.size)
    return image


def _open_heic(stream: IO[bytes], name: str) -> Image.Image:
    """Parse a HEIC header. The plugin is not registered, so `Image.open` is unchanged for the application."""
    try:
        with require_extra("heic"):
            from pillow_heif import HeifImageFile
    except MissingExtraError as error:
        raise PictureError(
            f"{name} is a HEIC image, which needs the heic extra. {error}",
            code="heic_unsupported",
            name=name,
            extra="heic",
        ) from error
    return HeifImageFile(stream)


@contextmanager
def _open_header(file: str | os.PathLike[str] | bytes, name: str) -> Iterator[Any]:
    """Yield the unloaded image in `file`, which is a path or the content of a file."""
    with (
        _wrap_decoder_errors(name, file),
        _pixel_limit_override,
        io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream,
    ):
        yield _open_image(stream, name)


def _open_for_decoding(content: bytes, name: str, min_size: int | None) -> Any:
    image = _open_image(io.BytesIO(content), name)
    if image.format == "TIFF":
        _validate_tiff_layout(image, name)
    # For HEIC, `draft` selects an embedded thumbnail, whose pixels differ from those of the image.
    if min_size and image.format != "HEIF":
        image.draft("RGB", (min_size, min_size))
    return image


def _validate_tiff_layout(image: Any, name: str) -> None:
    """Reject the TIFF layouts for which Pillow returns wrong pixels."""
    tags = image.tag_v2
    bit_depth = max(tags.get(ExifTags.Base.BitsPerSample, (1,)))
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    is_signed = 2 in tags.get(ExifTags.Base.SampleFormat, ())
    is_inverted_float = image.mode == "F" and tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if (is_planar and bit_depth > 8) or (is_signed and bit_depth == 8) or is_inverted_float:
        raise PictureError(f"{name} is {_UNSUPPORTED_TIFF}.", code="tiff_unsupported", name=name)


def _correct_tiff_values(image: Any, values: np.ndarray, raw_mode: str | None) -> np.ndarray:
    """Correct the byte order, sign and polarity of the `values` that Pillow decoded from a high-bit-depth TIFF."""
    tags = image.tag_v2
    is_unsigned = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
    bit_depth = tags[ExifTags.Base.BitsPerSample][0]
    if raw_mode in _DOUBLE_SWAPPED_RAW_MODES and np.little_endian and image.use_load_libtiff:
        if bit_depth == 16:
            values = values.astype(np.int16)
        values = values.byteswap()
    if is_unsigned and bit_depth == 32:
        values = values.view(np.uint32)
    if is_unsigned and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        values = (2**bit_depth - 1) - values
    return values


def _get_raw_mode(image: Any) -> Any:
    arguments = image.tile[0].args if image.tile else None
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _decode_16_bit_rgb(high_image: Any, low_image: Any) -> np.ndarray:
    """Combine two unloaded copies of one file, the first for the high bytes and the second for the low bytes."""
    raw_mode = _LOW_BYTE_RAW_MODES[_get_raw_mode(low_image)]
    low_image.tile = [
        tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))
        for tile in low_image.tile
    ]
    high_image.load()
    low_image.load()
    high_bytes = np.asarray(_apply_orientation(high_image)).astype(np.uint16)
    return high_bytes << 8 | np.asarray(_apply_orientation(low_image))


def _parse_jpeg_layout(content: bytes | mmap.mmap, start: int = 0) -> _JpegLayout:
    """Return the layout of the JPEG image that begins at the offset `start` of `content`."""
    offset = start + 2
    size_field = b""
    is_multi_picture = False
    has_scan = False
    while match := _JPEG_MARKER.search(content, offset):
        marker = match[0][1]
        offset = match.end()
        if has_scan and marker not in _MARKERS_BETWEEN_SCANS:
            return _JpegLayout(match.start(), size_field, is_multi_picture)
        if marker in _FRAME_MARKERS:
            size_field = content[offset + 3 : offset + 7]
        is_multi_picture |= content[offset + 2 : offset + 6] == b"MPF\0"
        has_scan |= marker == _START_OF_SCAN
        offset += int.from_bytes(content[offset : offset + 2], "big")
    return _JpegLayout(len(content), size_field, is_multi_picture)


def _strip_jpeg_trailer(content: bytes) -> bytes:
    """Remove the invalid markers and the fill bytes that a vendor may write instead of a JPEG's end marker."""
    if not content.startswith(_JPEG_START) or content.endswith(_JPEG_END):
        return content
    end = _parse_jpeg_layout(content).end
    return content if content.startswith(_JPEG_END, end) else content[:end].rstrip(b"\xff")


def _decode_unterminated_jpeg(content: bytes, name: str, min_size: int | None, is_progressive: bool) -> Any:
    """Decode a JPEG that lacks only its end marker, or return None if it also lacks pixel data.

    No data is missing if two different paddings after the last byte give the same pixels.
    """
    # A baseline JPEG gets no marker, so that the decoder fails where the data ends.
    end_marker = _JPEG_END if is_progressive else b""
    first = _open_for_decoding(content + b"\x00" * 16 + end_marker, name, min_size)
    second = _open_for_decoding(content + b"\xa5" * 16 + end_marker, name, min_size)
    with suppress(OSError):
        if first.tobytes() == second.tobytes():
            return first
    return None


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is missing or invalid."""
    try:
        # The base method is called because the PNG override decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many types for corrupt metadata, and the pixels may still be valid.
        return 1
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Transpose a loaded image. `ImageOps.exif_transpose` also rewrites the metadata, and fails on a mistyped tag."""
    method = _TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
    if method is None:
        return image
    transposed = image.transpose(method)
    # Drop the metadata. Otherwise a crop that is passed back in as an image would be transposed again.
    transposed.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return transposed


def _convert_to_rgb_or_raw(image: Image.Image) -> Image.Image | np.ndarray:
    if not is_high_bit_depth(image):
        return composite_on_white(image)
    values = np.asarray(image)
    transparent_value = image.info.get("transparency")
    if transparent_value is None:
        return values
    return np.where(values == transparent_value, np.uint16(65535), values)


@contextmanager
def _wrap_decoder_errors(name: str, content: object) -> Iterator[None]:
    """Convert any exception in the block into a `PictureError` for the image `name`."""
    try:
        yield
    except PictureError:
        raise
    except Image.DecompressionBombError as error:
        raise _build_too_large_error(name) from error
    except Image.UnidentifiedImageError as error:
        raise _build_unrecognized_error(name, content) from error
    except Exception as error:  # Pillow's decoders raise many types for a corrupt file.
        size = _format_byte_count(content)
        if "truncated" in str(error).lower():
            raise PictureError(
                f"{name} is truncated{size}. Copy it again.", code="image_truncated", name=name
            ) from error
        raise PictureError(
            f"{name} is corrupt{size}: {error}. Copy it again.", code="image_corrupt", name=name, cause=str(error)
        ) from error


def _build_unrecognized_error(name: str, content: object) -> PictureError:
    """Return an error that says what kind of data `content` holds instead of an image."""
    if isinstance(content, bytes):
        prefix = content[:128]
        if not prefix:
            return PictureError(f"{name} is empty (0 bytes).", code="image_empty", name=name)
        if _BASE64_SIGNATURE.match(prefix):
            return PictureError(
                f"{name} is base64 text, not an image. Decode it, and pass the bytes of the file.",
                code="image_is_base64",
                name=name,
            )
        if _TIFF_SIGNATURE.match(prefix):
            return PictureError(
                f"{name} is corrupt, a camera raw file, or {_UNSUPPORTED_TIFF}.", code="tiff_unsupported", name=name
            )
    return PictureError(
        f"{name} is corrupt or not an image{_format_byte_count(content)}. Use {', '.join(_PILLOW_FORMATS)} or HEIC.",
        code="image_unrecognized",
        name=name,
    )


def _build_too_large_error(name: str, size_text: str = "") -> PictureError:
    return PictureError(
        f"{name}{size_text} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.",
        code="image_too_large",
        name=name,
        max_pixels=MAX_PIXELS,
    )


def _format_byte_count(content: object) -> str:
    return f" ({len(content):,} bytes)" if isinstance(content, bytes) else ""
