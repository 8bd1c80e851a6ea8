"""Random augmentation of training images, in batches on the training device.

A crop depends only on the image's hash and on a crop index, so a teacher's output for it can be cached. No parameter
comes from torch's global generator, so the result does not depend on the number of ranks, or on where training was
resumed. Images are never mirrored, because that would change text or the handedness of a part.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MIN_CROP_AREA = 0.25
_MAX_ASPECT_CHANGE = 4 / 3
_ROTATION_PROBABILITY = 0.5
_MAX_ROTATION_DEGREES = 15
_MAX_LIGHTING_CHANGE = 0.25
_LOW_LIGHT_PROBABILITY = 0.2
_MAX_BLUR_FRACTION = 0.007  # The largest standard deviation of the blur, as a fraction of the side.
_MAX_NOISE = 10
_BLUR_RADIUS = 4
_WHOLE_IMAGE = ((1, 0, 0), (0, 1, 0))


def draw_crop(image_hash: str, crop_index: int) -> np.ndarray:
    """Draw a random, slightly rotated crop. Crop 0 is the whole image.

    Args:
        image_hash: The image's hash, in hexadecimal.
        crop_index: Selects one of the image's crops.

    Returns:
        The affine map from the crop's coordinates to the image's, both from -1 to 1, as float32 [2, 3].
    """
    if crop_index == 0:
        return np.array(_WHOLE_IMAGE, np.float32)
    rng = np.random.default_rng([int(image_hash, 16), crop_index])
    stretch = _MAX_ASPECT_CHANGE ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    side_fractions = np.minimum(rng.uniform(_MIN_CROP_AREA, 1) ** 0.5 * stretch, 1)
    center = rng.uniform(-1, 1, 2) * (1 - side_fractions)
    angle = np.radians(rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES))
    if rng.random() >= _ROTATION_PROBABILITY:
        angle = 0.0
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return np.column_stack([side_fractions[:, None] * rotation, center]).astype(np.float32)


def crop_images(pixels: Tensor, crops: Tensor, size: int) -> Tensor:
    """Resample a crop of each image. A rotated corner outside the image is filled by reflection.

    Args:
        pixels: RGB images, uint8 [batch, side, side, 3].
        crops: Results of `draw_crop`, [batch, 2, 3].
        size: The side of the result, in pixels.

    Returns:
        Values from 0 to 255, float32 [batch, size, size, 3].
    """
    grid = functional.affine_grid(crops, [len(pixels), 3, size, size], align_corners=False)
    planes = pixels.permute(0, 3, 1, 2).contiguous().float()
    return functional.grid_sample(planes, grid, padding_mode="reflection", align_corners=False).permute(0, 2, 3, 1)


def vary_lighting(pixels: Tensor, seed: Sequence[int], image_indices: Sequence[int]) -> Tensor:
    """Change each image's brightness and contrast, or else blur, darken and tint it, and add sensor noise.

    Args:
        pixels: The result of `crop_images`.
        seed: The seed of this batch.
        image_indices: For each image, a number that selects its parameters.

    Returns:
        Values from 0 to 255, with the shape and type of `pixels`.
    """
    draws = np.array([np.random.default_rng([*seed, index]).random(9) for index in image_indices], np.float32)
    is_low_light = draws[:, 0] < _LOW_LIGHT_PROBABILITY
    brightness, contrast = 1 + _MAX_LIGHTING_CHANGE * (2 * draws[:, 1:3].T - 1)
    low_light_gains = (0.25 + 0.55 * draws[:, 3:4]) * (0.6 + 0.65 * draws[:, 4:7])
    gains = np.where(is_low_light[:, None], low_light_gains, (brightness * contrast)[:, None])
    mean_gains = np.where(is_low_light, 0, brightness * (1 - contrast))

    def to_broadcastable(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=pixels.dtype, device=pixels.device).view(len(values), 1, 1, -1)

    offsets = pixels.mean((1, 2, 3), keepdim=True) * to_broadcastable(mean_gains)
    result = torch.addcmul(offsets, pixels, to_broadcastable(gains))
    rows = np.flatnonzero(is_low_light)
    if len(rows):
        noise = np.random.default_rng(seed).standard_normal(pixels.shape[1:], np.float32)
        blurred = _blur_images(result[rows], draws[rows, 7] * _MAX_BLUR_FRACTION * pixels.shape[1])
        noise_levels = to_broadcastable(draws[rows, 8] * _MAX_NOISE)
        result[rows] = blurred + noise_levels * torch.tensor(noise, device=pixels.device)
    return result.clamp_(0, 255)


def _blur_images(pixels: Tensor, standard_deviations: np.ndarray) -> Tensor:
    """Apply a separable Gaussian filter with its own standard deviation to each of `pixels`, [batch, side, side, 3]."""
    distances = np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1) / np.maximum(standard_deviations, 1e-3)[:, None]
    weights = np.exp(-0.5 * distances**2).repeat(3, axis=0)
    kernels = torch.tensor(weights / weights.sum(1, keepdims=True), dtype=pixels.dtype, device=pixels.device)
    planes = functional.pad(pixels.permute(0, 3, 1, 2), [_BLUR_RADIUS] * 4, "replicate").flatten(0, 1)
    planes = functional.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = functional.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return planes.unflatten(0, (-1, 3)).permute(0, 2, 3, 1)
