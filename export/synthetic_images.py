"""Synthetic images for the reference outputs and for quantization, so that a bundle contains no user's image."""

import numpy as np
from numpy.random import RandomState  # Its stream is the same in every numpy version.
from PIL import Image, ImageDraw, ImageFilter

_CANVAS_SIZE = 448
_BICUBIC = Image.Resampling.BICUBIC


def generate_images(count: int, size: int, seed: int) -> np.ndarray:
    """Generate images in several styles, each of which activates different channels of an encoder.

    Args:
        count: The number of images.
        size: Their width and height.
        seed: The random seed.

    Returns:
        A uint8 `[count, size, size, 3]` array.
    """
    random = RandomState(seed)
    styles = (_mask_on_white, _draw_text, None, _reduce_resolution, _extract_edges, _draw_text, _darken_image, _zoom_in)
    images = []
    for index in range(count):
        image = _draw_shapes(random)
        if apply_style := styles[index % len(styles)]:
            image = apply_style(image, random)
        images.append(np.asarray(image.resize((size, size), _BICUBIC)))
    return np.stack(images)


def _draw_shapes(random: RandomState) -> Image.Image:
    """Draw overlapping shapes of all sizes, which have the edges and the spectrum of a photograph."""
    palette = random.uniform(40, 215, (4, 1)) + random.normal(0, 40, (4, 3))
    image = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), "gray")
    draw = ImageDraw.Draw(image)
    for radius in np.sort(5 / random.uniform(0.0008, 1, 900) ** 0.55)[::-1]:
        center = random.uniform(0, _CANVAS_SIZE, 2)
        half_extent = radius * random.uniform(0.5, 1.5, 2)
        color = (palette[random.randint(4)] + random.normal(0, 25)).clip(0, 255).astype(int)
        draw_shape = draw.ellipse if random.rand() < 0.7 else draw.rectangle
        draw_shape([*(center - half_extent), *(center + half_extent)], fill=tuple(color.tolist()))
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.5, 2)))


def _mask_on_white(image: Image.Image, random: RandomState) -> Image.Image:
    """Put an ellipse of `image` on white. White gives the largest int8 products, which reveals saturation."""
    top_left = random.uniform(0.1, 0.3, 2) * _CANVAS_SIZE
    bottom_right = random.uniform(0.6, 0.9, 2) * _CANVAS_SIZE
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).ellipse([*top_left, *bottom_right], 255)
    return Image.composite(image, Image.new("RGB", image.size, "white"), mask)


def _draw_text(image: Image.Image, random: RandomState) -> Image.Image:
    draw = ImageDraw.Draw(image)
    for _ in range(8):
        word = "".join(random.choice(list("abcdefghilmnoprstuAEMS1234 "), 8))
        position = tuple(random.uniform(-0.1, 0.8, 2) * _CANVAS_SIZE)
        color = tuple(random.randint(0, 256, 3).tolist())
        draw.text(position, word, color, font_size=int(random.uniform(0.05, 0.25) * _CANVAS_SIZE))
    return image


def _reduce_resolution(image: Image.Image, _: RandomState) -> Image.Image:
    return image.resize((32, 32), _BICUBIC)


def _extract_edges(image: Image.Image, _: RandomState) -> Image.Image:
    edges = image.reduce(2).convert("L").filter(ImageFilter.FIND_EDGES)
    return edges.point([255] * 30 + [0] * 226).convert("RGB")


def _darken_image(image: Image.Image, random: RandomState) -> Image.Image:
    values = np.asarray(image.reduce(2)) * random.uniform(0.1, 0.5, 3)
    return Image.fromarray((values + random.normal(0, 8, values.shape)).clip(0, 255).astype(np.uint8))


def _zoom_in(image: Image.Image, _: RandomState) -> Image.Image:
    return image.crop((0, 0, _CANVAS_SIZE // 6, _CANVAS_SIZE // 6))
