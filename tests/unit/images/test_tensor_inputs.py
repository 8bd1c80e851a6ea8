"""Tensors of other libraries, and arrays with the channels first."""

import numpy as np
import pytest
import torch

from cil.runtime import PictureError
from cil.runtime.images.preprocessing import ImageSource
from support.images import make_image, make_images
from support.photos import make_input_spec

IMAGE = make_image("fig", 20)[:48]
TENSOR = torch.from_numpy(IMAGE)
NORMALIZED = (IMAGE / 255 - 0.45) / 0.22
INPUT_SPEC = make_input_spec(32, "pillow")


@pytest.mark.parametrize("image", [TENSOR, TENSOR.permute(2, 0, 1).contiguous(), IMAGE.transpose(2, 0, 1).copy()])
def test_tensor_has_the_pixels_and_the_hash_of_its_array(image):
    np.testing.assert_array_equal(
        ImageSource(image).preprocess(INPUT_SPEC)[0], ImageSource(IMAGE).preprocess(INPUT_SPEC)[0]
    )
    assert ImageSource(image).compute_hash() == ImageSource(IMAGE).compute_hash()


@pytest.mark.parametrize(
    "image",
    [TENSOR / 255, TENSOR.bfloat16(), TENSOR.float().requires_grad_(), NORMALIZED, IMAGE.transpose(2, 0, 1) / 255],
)
def test_normalized_floats_are_refused(image):
    with pytest.raises(PictureError, match=r"float.*normalized") as raised:
        ImageSource(image).preprocess(INPUT_SPEC)
    assert raised.value.code == "image_normalized"


def test_negative_floats_are_read_with_a_sensor_range():
    _, clipped_fraction = ImageSource(NORMALIZED, sensor_range=(-3, 3)).preprocess(INPUT_SPEC)
    assert clipped_fraction == 0


@pytest.mark.parametrize(
    ("tensor", "code"),
    [
        (TENSOR[:3], "tensor_layout_ambiguous"),
        (TENSOR.to("meta"), "tensor_unreadable"),
        (TENSOR.long(), "array_invalid"),
        (TENSOR[:0], "array_invalid"),
    ],
)
def test_unusable_tensor_is_named(tensor, code):
    with pytest.raises(PictureError) as raised:
        ImageSource(tensor)
    assert raised.value.code == code


def test_every_call_takes_tensors(classifier):
    images = make_images("mug", range(3))
    batch = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)
    assert classifier.classify(batch[0]) == classifier.classify(images[0])
    assert classifier.classify_many(batch) == classifier.classify_many(images)
    assert classifier.classify_boxes(batch[0], torch.tensor([[0, 0, 64, 64]])) == [classifier.classify(images[0])]
    np.testing.assert_array_equal(classifier.embed(batch[0]), classifier.embed(images[0]))
    assert classifier.add("mug", batch).added == 3
    assert classifier.add_folder([(image, None, "mug") for image in batch]).duplicates == 3


def test_refused_tensor_fails_only_its_own_result(classifier):
    error, prediction = classifier.classify_each([TENSOR / 255, TENSOR])
    assert error.code == "image_normalized"
    assert prediction == classifier.classify(IMAGE)
