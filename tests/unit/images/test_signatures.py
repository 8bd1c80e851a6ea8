"""Files whose kind or scale does not follow from their extension."""

import io

import numpy as np
import pytest
from PIL import Image

from cil.runtime import DataError, PictureError
from cil.runtime.footage import frames, is_video
from cil.runtime.images.decoding import decode_image
from cil.runtime.images.preprocessing import ImageSource

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8))


def encode_image(image=IMAGE, image_format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("name", ["clip.mjpeg", "clip"])
def test_concatenated_jpeg_frames_are_a_video(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(encode_image() * 3)
    assert is_video(path)
    assert len(list(frames(path, 1000))) == 3
    with pytest.raises(PictureError) as error_info:
        decode_image(path.read_bytes(), name, None)
    assert error_info.value.code == "image_is_video"


@pytest.mark.parametrize(
    "content",
    [
        encode_image(),
        encode_image() + encode_image(IMAGE.resize((8, 6))),
        encode_image(image_format="MPO", save_all=True, append_images=[IMAGE]),
        encode_image(comment=encode_image()),
    ],
    ids=["plain", "appended thumbnail", "stereo", "embedded"],
)
def test_still_image_with_a_video_extension_is_not_a_video(tmp_path, content):
    (tmp_path / "photo.mp4").write_bytes(content)
    assert not is_video(tmp_path / "photo.mp4")


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("trailer", [b"VENDOR" * 9, b"\xff\x13vendor\xff\xc0", b"\0\0\xff\xe1\xff\xff", b"\xff" * 40])
def test_jpeg_with_a_trailer_instead_of_its_end_marker_is_read(progressive, trailer):
    content = encode_image(progressive=progressive)
    assert decode_image(content[:-2] + trailer, "a", None).tobytes() == decode_image(content, "a", None).tobytes()


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_refused_despite_a_trailing_marker(progressive):
    with pytest.raises(PictureError):
        decode_image(encode_image(progressive=progressive)[:-300] + b"\0\0\xff\xe1\xff\xff", "a", None)


def test_video_with_an_image_extension_is_not_read_as_one_frame(tmp_path):
    (tmp_path / "clip.jpg").write_bytes(encode_image() * 3)
    with pytest.raises(DataError) as error_info:
        list(frames(tmp_path / "clip.jpg"))
    assert error_info.value.code == "video_extension_invalid"


@pytest.mark.parametrize(("low", "high"), [(-1000, 1000), (0, 900), (100_000, 2_000_000)])
def test_signed_tiff_has_contrast_without_a_sensor_range(low, high):
    values = np.linspace(low, high, 48 * 64).reshape(48, 64).astype(np.int32)
    image = ImageSource(encode_image(Image.fromarray(values), "TIFF")).load_image(64)
    assert np.ptp(np.asarray(image)) > 127
