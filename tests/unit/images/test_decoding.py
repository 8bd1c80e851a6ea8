"""Decoding of image files: formats, modes, orientation, size limits and corrupt input."""

import base64
import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image

from cil.runtime import PictureError
from cil.runtime.images.decoding import read_image_size
from cil.runtime.images.preprocessing import ImageSource
from support.photos import GRAY_PHOTO, PHOTO, encode_image, load_pixels, measure_difference

GRAY_16_BIT = Image.fromarray(np.asarray(GRAY_PHOTO).astype(np.uint16) * 257)
DEFAULT_PIXEL_LIMIT = 89_478_485


def encode_heic(image, **options):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=90, **options)
    return buffer.getvalue()


def encode_tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def get_decoding_error(image):
    with pytest.raises(PictureError) as error_info:
        load_pixels(image)
    return error_info.value


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF", "PPM", "HEIC"])
def test_every_format_is_detected_from_its_content(tmp_path, image_format):
    path = tmp_path / "a.JPG"
    path.write_bytes(encode_heic(PHOTO) if image_format == "HEIC" else encode_image(PHOTO, image_format))
    assert measure_difference(path, PHOTO) < 2
    assert read_image_size(path) == PHOTO.size


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(encode_image(GRAY_PHOTO, "PNG"), GRAY_PHOTO.convert("RGB"), id="gray"),
        pytest.param(encode_image(PHOTO.quantize(), "PNG"), PHOTO, id="palette"),
        pytest.param(encode_image(PHOTO.convert("CMYK"), "JPEG"), PHOTO, id="cmyk"),
        pytest.param(encode_image(PHOTO.convert("RGBA"), "PNG"), PHOTO, id="alpha"),
        pytest.param(encode_image(GRAY_16_BIT, "PNG"), GRAY_PHOTO, id="png16"),
        pytest.param(encode_image(GRAY_16_BIT, "TIFF"), GRAY_PHOTO, id="tiff16"),
        pytest.param(encode_image(GRAY_16_BIT, "PPM"), GRAY_PHOTO, id="pgm16"),
        pytest.param(
            encode_image(Image.fromarray(np.asarray(GRAY_PHOTO, np.float32) / 255), "TIFF"), GRAY_PHOTO, id="float"
        ),
    ],
)
def test_every_mode_is_converted_to_rgb(content, expected):
    assert measure_difference(content, expected) < 2


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encode_image(Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "PNG"), id="rgba"),
        pytest.param(encode_image(Image.new("LA", (9, 9), (9, 0)), "PNG"), id="la"),
        pytest.param(encode_image(Image.new("P", (9, 9), 0), "PNG", transparency=0), id="palette"),
        pytest.param(encode_image(Image.new("RGB", (9, 9), (1, 2, 3)), "PNG", transparency=(1, 2, 3)), id="color-key"),
    ],
)
def test_transparency_is_composited_on_white(content):
    assert (load_pixels(content) == 255).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "transpose"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (5, "TRANSPOSE")]
)
def test_exif_orientation_is_applied_to_the_image_and_its_boxes(image_format, orientation, transpose):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(PHOTO.transpose(Image.Transpose[transpose]), image_format, exif=exif)
    box = (70, 10, 150, 60)
    assert measure_difference(content, PHOTO) < 2
    assert measure_difference(Image.open(io.BytesIO(content)), PHOTO) < 2
    assert measure_difference(ImageSource(content).load_image(32, box), PHOTO.crop(box)) < 4


def test_mistyped_exif_tag_does_not_prevent_the_rotation():
    orientation_tag = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_tag_as_text = struct.pack(">HHI4s", 0x011A, 2, 3, b"72\0\0")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + orientation_tag + resolution_tag_as_text + bytes(4)
    assert measure_difference(encode_image(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif), PHOTO) < 2


@pytest.mark.parametrize(
    ("content", "code"),
    [
        pytest.param(b"", "image_empty", id="empty"),
        pytest.param(b"hello", "image_unrecognized", id="text"),
        pytest.param(encode_image(PHOTO, "JPEG")[:2000], "image_truncated", id="truncated"),
        pytest.param(b"\0\0\0\x18ftypheic" + bytes(40), "image_corrupt", id="heic"),
        pytest.param(None, "image_unreadable", id="missing"),
        pytest.param(b"\0\0\0 ftypisom\0\0\2\0isomiso2avc1mp41", "image_is_video", id="video"),
        pytest.param(base64.b64encode(encode_image(PHOTO, "JPEG")), "image_is_base64", id="base64"),
        pytest.param(
            b"data:image/png;base64," + base64.b64encode(encode_image(PHOTO, "PNG")), "image_is_base64", id="data-url"
        ),
    ],
)
def test_invalid_file_is_reported_with_its_name_and_cause(tmp_path, content, code):
    path = tmp_path / "a.jpg"
    if content is not None:
        path.write_bytes(content)
    error = get_decoding_error(path)
    assert error.code == code
    assert str(error).startswith(str(path))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_jpeg_may_lack_its_end_marker_but_no_pixel_data(options):
    content = encode_image(PHOTO, "JPEG", **options)
    assert measure_difference(content[:-2], content) == 0
    for missing_byte_count in (6, 12, 40, 900):
        assert get_decoding_error(content[:-missing_byte_count]).code == "image_truncated"


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("layout", ["gray", "inverted", "contig", "separate"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_tiff_of_any_sample_type_is_decoded_correctly_or_rejected(dtype, layout, byte_order, compression):
    required_variants = {("u1", "contig"), ("u2", "contig"), ("u2", "gray"), ("i2", "gray"), ("f4", "gray")}
    options_by_layout = {"gray": {}, "inverted": {"photometric": "miniswhite"}}
    options = options_by_layout.get(layout, {"photometric": "rgb", "planarconfig": layout})
    expected = np.asarray(GRAY_PHOTO if layout in ("gray", "inverted") else PHOTO)
    low, high = (0, 1) if dtype[0] == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    fractions = 1 - expected / 255 if layout == "inverted" else expected / 255
    values = (low + fractions * (high - low)).astype(dtype)
    if layout == "separate":
        values = np.moveaxis(values, -1, 0)
    content = encode_tiff(values, byteorder=byte_order, compression=compression, **options)
    try:
        pixels = load_pixels(content, sensor_range=(low, high))
    except PictureError as error:
        assert error.code == "tiff_unsupported"
        assert (dtype, layout) not in required_variants
    else:
        assert np.abs(pixels - load_pixels(expected)).max() <= 2


def test_float_image_with_one_value_above_one_keeps_the_unit_scale():
    values = np.asarray(GRAY_PHOTO, np.float32) / 255
    values[0, 0] = 1.01
    assert measure_difference(encode_tiff(values), GRAY_PHOTO) < 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_image_over_the_pixel_limit_is_rejected_from_its_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = encode_image(PHOTO, "PNG")
    error = get_decoding_error(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    assert error.code == "image_too_large"
    assert "250 megapixels" in str(error)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_decoded_at_a_reduced_scale():
    content = encode_image(GRAY_PHOTO.resize((16320, 12240), Image.Resampling.NEAREST), "JPEG")
    assert ImageSource(content).load_image(224).size == (2040, 1530)
    assert measure_difference(content, GRAY_PHOTO) < 2
    assert read_image_size(content) == (16320, 12240)
    assert Image.MAX_IMAGE_PIXELS == DEFAULT_PIXEL_LIMIT


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF"])
def test_pillow_pixel_limit_does_not_apply_and_is_restored(monkeypatch, image_format):
    content = encode_image(PHOTO, image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as pool:
        sizes = set(pool.map(lambda _: ImageSource(content).load_image(32, (0, 0, 140, 90)).size, range(16)))
    get_decoding_error(content[:40])
    assert sizes == {(140, 90)}
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.slow
def test_heic_thumbnail_is_not_used_in_place_of_the_image():
    image = PHOTO.resize((1200, 800))
    assert ImageSource(encode_heic(image, thumbnails=[600])).load_image(32).size == image.size


def test_heic_without_the_extra_fails_with_the_install_command(monkeypatch):
    content = encode_heic(PHOTO)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    error = get_decoding_error(content)
    assert error.code == "heic_unsupported"
    assert 'pip install ".[heic]"' in str(error)


def test_heic_library_is_imported_only_for_a_heic_file_and_is_not_registered(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(PHOTO, "PNG"))
    (tmp_path / "a.heic").write_bytes(encode_heic(PHOTO))
    script = """
import sys
from PIL import Image
from cil.runtime.images.preprocessing import ImageSource

ImageSource("a.png").load_image(32)
assert not any("heif" in name for name in sys.modules)
ImageSource("a.heic").load_image(32)
assert "HEIF" not in Image.OPEN
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
