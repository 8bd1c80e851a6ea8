"""A real photo, and helpers that encode and compare images, for the tests of decoding and preprocessing."""

import io
from types import SimpleNamespace

import numpy as np
import skimage.data
from PIL import Image

from cil.runtime.images.preprocessing import ImageSource, resize_to_input

PHOTO = Image.fromarray(skimage.data.chelsea()).resize((150, 100))
GRAY_PHOTO = PHOTO.convert("L")


def make_input_spec(size, resampler="pic-scale"):
    return SimpleNamespace(image_size=size, resampler=resampler)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def load_pixels(image, **options):
    """Return `image` as a 32 x 32 encoder input, with a signed dtype. `options` are passed to `ImageSource`."""
    return resize_to_input(ImageSource(image, **options).load_image(32), make_input_spec(32)).astype(int)


def measure_difference(first, second):
    """Return the mean absolute difference between the encoder inputs of two images."""
    return np.abs(load_pixels(first) - load_pixels(second)).mean()
