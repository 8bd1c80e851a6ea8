"""Conversion of arrays, images and boxes to the encoder's input."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from cil.runtime import PictureError
from cil.runtime.images.preprocessing import ImageSource, encode_stored_crop, resize_image, resize_to_input
from support.photos import GRAY_PHOTO, PHOTO, encode_image, load_pixels, make_input_spec, measure_difference


def test_edges_of_a_wide_frame_are_not_cropped():
    frame = np.zeros((100, 1000, 3), np.uint8)
    frame[:, 950:] = 255
    assert load_pixels(frame)[:, -1].min() > 200


def test_bgr_frame_gives_the_pixels_and_hash_of_its_rgb_frame():
    frame = np.asarray(PHOTO)
    np.testing.assert_array_equal(load_pixels(frame[..., ::-1], bgr=True), load_pixels(frame))
    assert ImageSource(frame[..., ::-1], bgr=True).compute_hash() == ImageSource(frame).compute_hash()


def test_hash_depends_on_the_pixels_and_the_box_but_not_on_the_container():
    source = ImageSource(np.asarray(PHOTO))
    assert source.compute_hash() == ImageSource(PHOTO).compute_hash()
    assert source.compute_hash((0, 0, 9, 9)) != source.compute_hash()


def test_grayscale_arrays_of_any_depth_match_the_grayscale_image():
    gray = np.asarray(GRAY_PHOTO)
    for array in (gray, gray[..., None], gray.astype(np.uint16) * 257, gray / 255):
        np.testing.assert_array_equal(load_pixels(array), load_pixels(GRAY_PHOTO))


def test_bgra_bgrx_and_16_bit_arrays_match_the_rgb_image():
    bgr = np.asarray(PHOTO)[..., ::-1]
    zeros = np.zeros(bgr.shape[:2], np.uint8)
    for array in (np.dstack([bgr, zeros + 255]), np.dstack([bgr, zeros]), bgr.astype(np.uint16) * 257):
        np.testing.assert_array_equal(load_pixels(array, bgr=True), load_pixels(PHOTO))


@pytest.mark.parametrize(
    "array", [np.zeros((9, 9, 3), int), np.zeros((2, 9, 9), np.uint8), np.zeros((0, 9, 3), np.uint8)]
)
def test_invalid_array_is_reported_with_the_expected_shape_and_dtype(array):
    with pytest.raises(PictureError, match=r"uint8 array of shape \(height, width, 3\)") as error_info:
        ImageSource(array)
    assert error_info.value.fields == {"dtype": str(array.dtype), "shape": list(array.shape)}


@pytest.mark.parametrize("frame", [PHOTO, np.asarray(PHOTO)], ids=["image", "array"])
def test_box_partly_outside_the_image_is_clipped(frame):
    crop = ImageSource(frame).load_image(32, (-20, 50.2, 80, 400))
    assert measure_difference(crop, PHOTO.crop((0, 50, 80, 100))) == 0


@pytest.mark.parametrize(
    ("box", "code"),
    [
        ((5, 5, 5, 9), "box_empty"),
        ((50, 50, 10, 10), "box_reversed"),
        ((200, 0, 300, 50), "box_outside_image"),
        ((0.1, 0.1, 0.9, 0.9), "box_normalized"),
        ((1, 2, 3), "box_invalid"),
        ((0, 0, np.nan, 5), "box_invalid"),
        (7, "box_invalid"),
    ],
)
def test_invalid_box_is_reported_with_the_expected_format(box, code):
    with pytest.raises(PictureError, match=r"\(x1, y1, x2, y2\)") as error_info:
        ImageSource(PHOTO).load_image(32, box)
    assert error_info.value.code == code


def test_stored_crop_is_large_enough_and_has_no_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "secret manufacturer"
    image = ImageSource(encode_image(PHOTO, "JPEG", exif=exif, comment="secret location")).load_image(32)
    crop = encode_stored_crop(image, 32)
    assert Image.open(io.BytesIO(crop)).size == (336, 224)
    assert b"secret" not in crop


@pytest.mark.parametrize("size", [160, 224])
def test_small_jpeg_gives_the_same_pixels_as_its_array(size):
    content = encode_image(PHOTO.resize((348, 464)), "JPEG")
    array = np.asarray(Image.open(io.BytesIO(content)))
    input_spec = make_input_spec(size)
    np.testing.assert_array_equal(
        ImageSource(content).preprocess(input_spec)[0], ImageSource(array).preprocess(input_spec)[0]
    )


@pytest.mark.slow
@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 400), st.integers(1, 400))
    | st.sampled_from([(1080, 1920), (1501, 1403), (9000, 40)]),
    size=st.sampled_from([8, 16, 224]),
    min_value=st.sampled_from([0, 250]),
    bgr=st.booleans(),
)
def test_array_path_matches_image_path_and_pillow_resampler_matches_pillow(shape, size, min_value, bgr):
    frame = np.random.default_rng(0).integers(min_value, 256, (shape[0] + 3, shape[1] + 5, 3), np.uint8)
    source = ImageSource(frame, bgr)
    default_spec = make_input_spec(size)
    pillow_spec = make_input_spec(size, "pillow")
    for box in (None, (5, 3, shape[1] + 5, shape[0] + 3)):
        image = source.load_image(size, box)
        pillow_pixels = resize_image(image, (size, size))
        np.testing.assert_array_equal(source.preprocess(default_spec, box)[0], resize_to_input(image, default_spec))
        np.testing.assert_array_equal(source.preprocess(pillow_spec, box)[0], pillow_pixels)
        np.testing.assert_array_equal(resize_to_input(image, pillow_spec), pillow_pixels)


@pytest.mark.parametrize("size", [(32, 32), (100, 300), (348, 348), (1920, 1080), (1501, 1403), (9000, 40)])
def test_resamplers_differ_by_about_one_gray_level_and_without_bias(size):
    image = PHOTO.resize(size)
    pillow_pixels = resize_to_input(image, make_input_spec(224, "pillow"))
    differences = resize_to_input(image, make_input_spec(224)).astype(int) - pillow_pixels
    assert np.abs(differences).mean() < 1.5
    assert abs(differences.mean()) < 0.2
