"""Synthetic images that even a tiny random encoder can classify."""

import zlib

import numpy as np
from PIL import Image

LABELS = ("apple", "bean", "corn", "date", "egg", "fig")


def make_image(label, index, brightness=1.0, size=64):
    """Return an RGB uint8 array. `label` fixes the color pattern, `index` the noise, and `brightness` the domain."""
    pattern = np.random.default_rng(zlib.crc32(label.encode())).uniform(0, 255, (4, 4, 3))
    noise = np.random.default_rng([zlib.crc32(label.encode()), index]).normal(0, 35, (4, 4, 3))
    tint = np.array([brightness**0.5, brightness, brightness**2])
    thumbnail = Image.fromarray(((pattern + noise).clip(0, 255) * tint).astype(np.uint8))
    return np.array(thumbnail.resize((size, size), Image.Resampling.NEAREST))


def make_images(label, indices=range(8), brightness=1.0):
    """Return one image of `label` for each of `indices`."""
    return [make_image(label, index, brightness) for index in indices]


def write_dataset(directory, labels=LABELS, indices=range(8), brightness=1.0):
    """Write `directory/LABEL/INDEX.png` files, and return `directory`."""
    for label in labels:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index in indices:
            Image.fromarray(make_image(label, index, brightness)).save(directory / label / f"{index}.png")
    return directory
