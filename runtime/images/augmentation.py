"""Deterministic data augmentation, seeded by the pixels of the image.

Each kind changes one property, so that the head can exclude a kind that makes the classes less separable.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from ..errors import EncoderError

# A new run with more images than this is not augmented on the host, because that would add time and no accuracy.
MAX_AUGMENTED_DATASET_SIZE = 2000

_MAX_ZOOM = 0.3
_MAX_SHIFT_FRACTION = 0.07
_MAX_ROTATION_DEGREES = 20
_MAX_LIGHTING_CHANGE = 0.25


def warp_image(
    pixels: np.ndarray, window: float = 1, degrees: float = 0, shift: Sequence[float] = (0, 0)
) -> np.ndarray:
    """Apply an affine transform, with reflection padding.

    Args:
        pixels: A uint8 array of shape [size, size, 3].
        window: The side of the sampled window as a fraction of `size`. Values below 1 zoom in.
        degrees: The rotation of the window.
        shift: The (x, y) offset of the window as fractions of `size`.

    Returns:
        An array with the shape and dtype of `pixels`.
    """
    size = len(pixels)
    margin = size // 4
    half_size = size / 2
    padded = Image.fromarray(np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), "reflect"))
    cos = window * math.cos(math.radians(degrees))
    sin = window * math.sin(math.radians(degrees))
    center_x, center_y = (margin + half_size + size * fraction for fraction in shift)
    matrix = cos, -sin, center_x - half_size * (cos - sin), sin, cos, center_y - half_size * (sin + cos)
    return np.asarray(padded.transform((size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))


def adjust_lighting(pixels: np.ndarray, brightness: float, contrast: float) -> np.ndarray:
    """Return uint8 `pixels` scaled by `contrast` about their mean, then multiplied by `brightness`."""
    mean = pixels.mean()
    lookup_table = ((np.arange(256) - mean) * contrast + mean) * brightness
    return lookup_table.round().clip(0, 255).astype(np.uint8)[pixels]


# Each function takes the pixels and two random parameters. Stored embedding specs refer to these keys, so a kind must
# never change: add a new one instead.
AUGMENTATIONS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "zoom": lambda pixels, amount, _: warp_image(pixels, window=1 - _MAX_ZOOM * (4 * abs(amount) - 1) / 3),
    "shift": lambda pixels, x, y: warp_image(pixels, shift=(_MAX_SHIFT_FRACTION * x, _MAX_SHIFT_FRACTION * y)),
    "turn": lambda pixels, angle, _: warp_image(pixels, degrees=_MAX_ROTATION_DEGREES * angle),
    "light": lambda pixels, brightness, contrast: adjust_lighting(
        pixels, 1 + _MAX_LIGHTING_CHANGE * brightness, 1 + _MAX_LIGHTING_CHANGE * contrast
    ),
}


def augment_image(pixels: np.ndarray, kinds: Sequence[str]) -> list[np.ndarray]:
    """Create one augmentation of each kind.

    Args:
        pixels: A uint8 array of shape [size, size, 3].
        kinds: Keys of `AUGMENTATIONS`.

    Returns:
        One array like `pixels` for each of `kinds`.

    Raises:
        EncoderError: A kind is unknown, because a newer release wrote the embedding spec.
    """
    unknown_kinds = set(kinds) - AUGMENTATIONS.keys()
    if unknown_kinds:
        raise EncoderError(
            f"This version of cil does not support the augmentation {min(unknown_kinds)!r}. Upgrade cil.",
            code="augmentation_unsupported",
            kind=min(unknown_kinds),
        )
    # The seed is not the example's hash, so a box of a file, a file of that crop and an array give the same result.
    seed = hashlib.sha256(pixels.tobytes()).hexdigest()
    return [AUGMENTATIONS[kind](pixels, *_draw_parameters(seed, index)) for index, kind in enumerate(kinds)]


def _draw_parameters(seed: str, index: int) -> list[float]:
    """Return two numbers with a random sign and a magnitude from 0.5 to 1. A smaller change adds no information."""
    uniform = np.frombuffer(hashlib.sha256(f"{seed}:{index}".encode()).digest(), "<u4")[:2] / 2**32
    return np.where(uniform < 0.5, uniform - 1, uniform).tolist()
