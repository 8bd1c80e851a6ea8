"""The effect of each augmentation on a marker in a uniform image."""

import numpy as np
import pytest

from cil.runtime.images.augmentation import AUGMENTATIONS, augment_image

MARKER_VALUES = range(152, 160)


def make_marked_image(marker_value):
    """Return a gray image with a marker 50 pixels right of the center. `marker_value` changes only its hash."""
    pixels = np.full((200, 200, 3), 100, np.uint8)
    pixels[96:104, 146:154] = 160
    pixels[96, 146] = marker_value
    return pixels


def locate_marker(pixels):
    """Return the marker's position relative to the center, as x + iy."""
    y, x = np.argwhere(pixels[..., 0] > (int(pixels.min()) + int(pixels.max())) / 2).mean(0) - 99.5
    return complex(x, y)


@pytest.mark.parametrize("marker_value", MARKER_VALUES)
def test_each_augmentation_changes_one_property(marker_value):
    zoomed, shifted, rotated, relit = augment_image(make_marked_image(marker_value), list(AUGMENTATIONS))
    assert 55 < locate_marker(zoomed).real < 72
    assert abs(locate_marker(zoomed).imag) < 1
    assert 6.5 < abs(locate_marker(shifted).real - 50) < 14.5
    assert 6.5 < abs(locate_marker(shifted).imag) < 14.5
    assert 9.5 < abs(np.angle(locate_marker(rotated), deg=True)) < 20.5
    assert abs(locate_marker(rotated)) == pytest.approx(50, abs=1)
    assert locate_marker(relit) == 50
    assert 12 <= abs(int(relit.min()) - 100) <= 25
    assert zoomed.min() == shifted.min() == rotated.min() == 100


@pytest.mark.parametrize("marker_value", MARKER_VALUES)
def test_augmentations_do_not_depend_on_the_memory_layout(marker_value):
    pixels = make_marked_image(marker_value)
    expected = augment_image(pixels, list(AUGMENTATIONS))
    assert np.array_equal(augment_image(np.asfortranarray(pixels), list(AUGMENTATIONS)), expected)


def test_augmentation_parameters_depend_on_the_image_content():
    rotated_images = [augment_image(make_marked_image(value), list(AUGMENTATIONS))[2] for value in MARKER_VALUES]
    assert len(set(map(locate_marker, rotated_images))) > 4
