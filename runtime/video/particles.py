"""Airborne particles in a frame: rain, snow and insects, which are thin, colorless and brighter than the scene."""

import numpy as np

from .background import BackgroundModel, make_square_kernel
from .geometry import Detection
from .opencv import cv2

# Lengths and areas are in pixels of the downscaled frame.
_MAX_SEPARATED_THICKNESS = 16
_MAX_PARTICLE_THICKNESS = 24
_MIN_PARTICLE_AREA = 20
_MAX_PARTICLE_COUNT = 48
_HALO_KERNEL = make_square_kernel(5)  # Blur and compression spread a particle by two pixels.
_MIN_BRIGHT_FRACTION = 0.85  # Of a particle's change in brightness, which must be an increase.
_MAX_SATURATION_INCREASE = 10


def describe_blob(mask: np.ndarray, observed: np.ndarray, expected: np.ndarray) -> tuple[float, bool]:
    """Measure a connected change.

    Args:
        mask: [height, width], nonzero on the blob.
        observed: The frame, YCrCb uint8 [height, width, 3].
        expected: The empty scene, likewise.

    Returns:
        The side of the largest square that fits in the blob, and whether the blob looks like a particle.
    """
    thickness = 2 * float(_compute_depths(mask).max())
    if thickness > _MAX_PARTICLE_THICKNESS:
        return thickness, False
    increase = cv2.mean(cv2.subtract(observed, expected), mask)[0]
    change = cv2.mean(cv2.absdiff(observed, expected), mask)[0]
    saturation, expected_saturation = (cv2.mean(_compute_saturation(image), mask)[0] for image in (observed, expected))
    is_colorless = saturation < expected_saturation + _MAX_SATURATION_INCREASE
    return thickness, is_colorless and increase > _MIN_BRIGHT_FRACTION * change


def separate_particles(
    model: BackgroundModel, changed: np.ndarray, max_thickness: float
) -> tuple[np.ndarray, np.ndarray, list[Detection]]:
    """Separate the particles from the other changes of a frame, so that they neither enlarge nor connect objects.

    Args:
        model: The background model that has compared the frame.
        changed: [height, width], 255 on the changed pixels.
        max_thickness: The thickness of the thickest particles.

    Returns:
        `changed` without the particles, the mask of the particles, and the largest of those that touch no other change.
    """
    kernel = make_square_kernel(min(round(max_thickness), _MAX_SEPARATED_THICKNESS) + 1 | 1)
    is_brighter = cv2.compare(cv2.extractChannel(model.observed, 0), cv2.extractChannel(model.expected, 0), cv2.CMP_GT)
    saturation_increase = cv2.subtract(_compute_saturation(model.observed), _compute_saturation(model.expected))
    bright = changed & is_brighter & cv2.inRange(saturation_increase, 0, _MAX_SATURATION_INCREASE)
    thick = cv2.morphologyEx(bright, cv2.MORPH_OPEN, kernel, borderValue=(0,))
    thin = cv2.subtract(bright, cv2.dilate(thick, _HALO_KERNEL))

    # The closing restores the pixels of an object that a particle has covered.
    remainder = cv2.medianBlur(cv2.max(cv2.subtract(changed, cv2.dilate(thin, _HALO_KERNEL)), thick), 3)
    remainder = changed & cv2.morphologyEx(remainder, cv2.MORPH_CLOSE, make_square_kernel(len(kernel) + 4))
    particle_mask = cv2.subtract(thin, remainder)

    count, labels, statistics, _ = cv2.connectedComponentsWithStats(particle_mask)
    pixels = np.flatnonzero(particle_mask)
    pixel_labels = labels.ravel()[pixels].astype(int)
    depths = np.zeros(count, np.float32)
    np.maximum.at(depths, pixel_labels, _compute_depths(particle_mask).ravel()[pixels])
    areas = statistics[:, cv2.CC_STAT_AREA].copy()
    areas[0] = 0
    areas[pixel_labels[cv2.dilate(remainder, _HALO_KERNEL).ravel()[pixels] > 0]] = 0

    particles = []
    for label in np.argsort(-areas, kind="stable")[:_MAX_PARTICLE_COUNT]:
        if areas[label] >= _MIN_PARTICLE_AREA:
            x, y, width, height = statistics[label, :4].tolist()
            box = x, y, x + width, y + height
            particles.append(Detection(box, 2 * float(depths[label]), is_particle=True, is_separated=True))
    return remainder, cv2.dilate(particle_mask, _HALO_KERNEL), particles


def _compute_depths(mask: np.ndarray) -> np.ndarray:
    """Return the chessboard distance of each pixel to the nearest zero of `mask`, or to the outside."""
    padded = cv2.copyMakeBorder(mask, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    return cv2.distanceTransform(padded, cv2.DIST_C, 3)[1:-1, 1:-1]


def _compute_saturation(image: np.ndarray) -> np.ndarray:
    """Return |Cr| + |Cb| of the YCrCb uint8 `image`."""
    red, blue = (cv2.convertScaleAbs(cv2.extractChannel(image, channel), beta=-128) for channel in (1, 2))
    return cv2.add(red, blue)
