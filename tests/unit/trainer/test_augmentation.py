"""The random augmentation of an adapter's training images."""

import numpy as np
import pytest
import torch
from PIL import Image

from cil.trainer.augmentation import crop_images, draw_crop, vary_lighting
from cil.trainer.training_images import TrainingImage
from support.images import make_image


def augment_image(image, crop_indices):
    """Return one augmentation of the PIL `image` for each of `crop_indices`, as an array."""
    pixels = torch.tensor(TrainingImage.from_image("ab", image, 48).decode_pixels())
    crops = torch.tensor(np.array([draw_crop("ab", index) for index in crop_indices]))
    return vary_lighting(crop_images(pixels.expand(len(crops), -1, -1, -1), crops, 32), [0], crop_indices).numpy()


def test_an_augmentation_does_not_depend_on_its_batch():
    image = Image.fromarray(make_image("apple", 0))
    alone = np.concatenate([augment_image(image, [index]) for index in range(30)])
    np.testing.assert_allclose(augment_image(image, range(30)), alone, atol=0.01)


def test_the_global_generator_is_not_used():
    global_state = torch.get_rng_state()
    augment_image(Image.fromarray(make_image("apple", 0)), range(30))
    assert torch.equal(torch.get_rng_state(), global_state)


def test_each_image_and_index_has_its_own_crop():
    crops = {draw_crop(image_hash, index).tobytes() for image_hash in ("ab", "cd") for index in range(1, 11)}
    assert len(crops) == 20


def test_the_first_crop_is_the_whole_image():
    pixels = torch.tensor(make_image("apple", 0))[None]
    cropped = crop_images(pixels, torch.tensor(draw_crop("ab", 0))[None], 64)
    np.testing.assert_allclose(cropped, pixels, atol=0.01)


@pytest.mark.parametrize("image_size", [(1, 1), (300, 2), (64, 48)])
def test_no_pixel_comes_from_outside_the_image(image_size):
    pixels = augment_image(Image.new("RGB", image_size, "white"), range(30))
    # Only sensor noise, with a standard deviation of at most 10, may vary across a uniform image.
    assert pixels.std((1, 2)).max() < 11


def test_images_are_never_mirrored():
    gradient = Image.fromarray(np.tile(np.arange(0, 256, 4, np.uint8), (64, 1))).convert("RGB")
    pixels = augment_image(gradient, range(30))
    assert (pixels[:, :, :16].mean((1, 2, 3)) < pixels[:, :, 16:].mean((1, 2, 3))).all()
