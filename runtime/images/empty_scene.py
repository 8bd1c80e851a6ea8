"""Inference of the empty scene from example images that share a static background."""

import io
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from PIL import Image, ImageFilter

Item = TypeVar("Item")

MAX_IMAGES_PER_CLASS = 12

_MAX_SCENE_COUNT = 4
_MAX_MEDIAN_IMAGES = 36
_MIN_MEDIAN_IMAGES = 6
_MAX_BLENDED_IMAGES = 8
_THUMBNAIL_SIZE = 48
_CHANGE_THRESHOLD = 0.1  # Relative to the median brightness of the image.
_MIN_BACKGROUND_FRACTION = 0.6  # Of the pixels of an image.
_MAJORITY_FRACTION = 0.75  # Of the images.


def infer_empty_scenes(crops_by_class: Sequence[Sequence[bytes]]) -> list[np.ndarray]:
    """Reconstruct the background that the classes share.

    Args:
        crops_by_class: The stored JPEG crops of each class. Items are accessed on demand, and a few dozen decide most
            cases.

    Returns:
        A few RGB uint8 images of the empty scene, under the lighting of different examples. The list is empty unless
        the images share a background from which every class differs. It is therefore empty if one class is the bare
        scene, such as "door shut" or "good tile".
    """
    if not crops_by_class or not all(len(crops) for crops in crops_by_class):
        return []
    count_per_class = max(min(_MAX_MEDIAN_IMAGES // len(crops_by_class), MAX_IMAGES_PER_CLASS), 3)
    sampled_classes = [
        _sample_evenly(crops, count_per_class)
        for crops in _sample_evenly(crops_by_class, _MAX_MEDIAN_IMAGES // count_per_class)
    ]
    files = [file for crops in sampled_classes for file in crops]
    if len(files) < _MIN_MEDIAN_IMAGES or not _has_common_aspect_ratio(files):
        return []

    thumbnails = _load_normalized_thumbnails(files)
    scene = np.median(thumbnails, axis=0)
    changed_fractions = (_compute_distances(thumbnails, scene) > _CHANGE_THRESHOLD).mean((1, 2))
    shows_scene = changed_fractions < 1 - _MIN_BACKGROUND_FRACTION
    if shows_scene.mean() < _MAJORITY_FRACTION:
        return []

    occluded = _find_occluded_pixels(thumbnails[shows_scene], scene)
    if occluded.any():
        if occluded.mean() > 1 - _MIN_BACKGROUND_FRACTION or any(map(_is_static_class, sampled_classes)):
            return []
        scene = _inpaint_scene(scene, occluded)

    for crops in crops_by_class:
        if not _has_foreground(_load_normalized_thumbnails(_sample_evenly(crops, count_per_class)), scene):
            return []
    scene_files = [file for file, is_shown in zip(files, shows_scene, strict=True) if is_shown]
    return _render_scenes(scene_files, thumbnails[shows_scene], scene)


def compute_local_range(scene: np.ndarray, window_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the values that each pixel of a background can take if the camera shifts slightly.

    A pixel is foreground only outside this range, both in example images and in video frames.

    Args:
        scene: An array of shape [height, width, channels].
        window_size: The side of the square neighborhood, an odd number of pixels.

    Returns:
        The minimum and the maximum of each neighborhood, both with the shape and dtype of `scene`.
    """
    radius = window_size // 2
    rows = np.concatenate([scene[:1].repeat(radius, 0), scene, scene[-1:].repeat(radius, 0)])
    low = high = np.concatenate([rows[:, :1].repeat(radius, 1), rows, rows[:, -1:].repeat(radius, 1)], axis=1)
    # The filter is separable, and each pass doubles the side that it covers. It runs several times for each frame.
    covered = 1
    while covered < window_size:
        step = min(covered, window_size - covered)
        low = np.minimum(low[:-step], low[step:])
        low = np.minimum(low[:, :-step], low[:, step:])
        high = np.maximum(high[:-step], high[step:])
        high = np.maximum(high[:, :-step], high[:, step:])
        covered += step
    return low, high


def _sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _has_common_aspect_ratio(files: Sequence[bytes]) -> bool:
    log_ratios = np.log([np.divide(*Image.open(io.BytesIO(file)).size) for file in files])
    return bool(np.mean(np.abs(log_ratios - np.median(log_ratios)) < 0.02) >= _MAJORITY_FRACTION)


def _decode_at_size(file: bytes, size: tuple[int, int]) -> np.ndarray:
    image = Image.open(io.BytesIO(file))
    image.draft("RGB", size)
    return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BOX))


def _compute_median_colors(images: np.ndarray) -> np.ndarray:
    """Return the median color of each image, [..., 1, 1, 3]. The lower bound limits the noise of a dark image."""
    return np.maximum(np.median(images, axis=(-3, -2), keepdims=True), 60).astype(np.float32)


def _load_normalized_thumbnails(files: Iterable[bytes]) -> np.ndarray:
    """Return [images, size, size, 3] thumbnails, normalized for exposure and white balance."""
    thumbnails = np.stack([_decode_at_size(file, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)) for file in files])
    return thumbnails / _compute_median_colors(thumbnails)


def _compute_distances(thumbnails: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """Return how far each pixel lies outside the local range of `scene`, as [images, size, size]."""
    low, high = compute_local_range(scene, 3)
    return np.maximum(thumbnails - high, low - thumbnails).max(3).clip(0)


def _find_occluded_pixels(thumbnails: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels that differ from the median in about half of the images: objects cover them."""
    occluded = np.mean(np.abs(thumbnails - scene).max(3) > _CHANGE_THRESHOLD, axis=0) > 0.45
    mask = Image.fromarray(occluded.astype(np.uint8))
    return np.asarray(mask.filter(ImageFilter.MinFilter(3)).filter(ImageFilter.MaxFilter(7))) > 0


def _has_foreground(thumbnails: np.ndarray, scene: np.ndarray) -> bool:
    """Return whether most `thumbnails` have a 2 x 2 block that differs from `scene` by more than their own texture."""
    texture = np.median(np.abs(thumbnails - scene).max(3), axis=(1, 2), keepdims=True)
    changed = _compute_distances(thumbnails, scene) > _CHANGE_THRESHOLD + 2 * np.minimum(texture, _CHANGE_THRESHOLD)
    blocks = changed[:, 1:, 1:] & changed[:, 1:, :-1] & changed[:, :-1, 1:] & changed[:, :-1, :-1]
    return bool(blocks.any((1, 2)).mean() >= _MAJORITY_FRACTION)


def _is_static_class(files: Sequence[bytes]) -> bool:
    """Return whether a class's images are nearly identical, as for a state of the scene and unlike a placed object."""
    thumbnails = _load_normalized_thumbnails(files)
    changed = np.abs(thumbnails - np.median(thumbnails, axis=0)).max(3) > _CHANGE_THRESHOLD
    return bool(np.median(changed.mean((1, 2))) < 0.01)


def _inpaint_scene(scene: np.ndarray, occluded: np.ndarray) -> np.ndarray:
    """Fill the `occluded` pixels by diffusion from their boundary."""
    scene = np.where(occluded[..., None], np.median(scene[~occluded], axis=0), scene)
    for _ in range(2 * _THUMBNAIL_SIZE):
        padded = np.pad(scene, ((1, 1), (1, 1), (0, 0)), "edge")
        neighbor_sums = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
        scene[occluded] = neighbor_sums[occluded] / 4
    return scene


def _render_scenes(files: Sequence[bytes], thumbnails: np.ndarray, scene: np.ndarray) -> list[np.ndarray]:
    """Return typical images at full size, each with its foreground replaced by the mean background of the others."""
    ranking = np.argsort(np.abs(thumbnails - scene).mean((1, 2, 3)), kind="stable").tolist()
    typical_count = max(round(_MAJORITY_FRACTION * len(ranking)), _MIN_MEDIAN_IMAGES)
    indices = _sample_evenly(ranking[:typical_count], _MAX_BLENDED_IMAGES)
    size = Image.open(io.BytesIO(files[indices[0]])).size
    images = np.stack([_decode_at_size(files[index], size) for index in indices])
    median_colors = _compute_median_colors(images[:, ::8, ::8])

    weights = []  # For each image, 1 on the background and 0 on the foreground.
    for changed in _compute_distances(thumbnails[indices], scene) > _CHANGE_THRESHOLD / 2:
        foreground = Image.fromarray(changed * np.uint8(255)).filter(ImageFilter.MaxFilter(7))
        weights.append(_upsample_channel(1 - np.asarray(foreground.filter(ImageFilter.BoxBlur(1))) / 255, size))

    # The thumbnail of the scene has a small weight, so it fills only the pixels that no image shows.
    prior = 0.01 * np.dstack([_upsample_channel(channel, size) for channel in scene.transpose(2, 0, 1)])
    background = (sum(map(np.multiply, images / median_colors, weights)) + prior) / (sum(weights) + 0.01)
    scenes = []
    for index in _sample_evenly(range(len(indices)), _MAX_SCENE_COUNT):
        blended = weights[index] * images[index] + (1 - weights[index]) * background * median_colors[index]
        scenes.append(blended.round().clip(0, 255).astype(np.uint8))
    return scenes


def _upsample_channel(channel: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    image = Image.fromarray(channel.astype(np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))[..., None]
