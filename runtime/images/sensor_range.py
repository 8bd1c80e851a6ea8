"""The sensor range: the raw values that map to black and white in depth, thermal, 12-bit and float images."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ..common.formatting import format_count
from ..errors import DataError, Message

SensorRange = tuple[float, float]

MAX_CLIPPED_FRACTION = 0.01  # An image with more of its values outside the range causes a warning.

_STANDARD_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_BOUND_PERCENTILES = (0.1, 99.9)  # These exclude dead and hot pixels.
_MARGIN_FRACTION = 0.25  # Added to each end of an estimated range, for examples that are added later.
_MAX_SAMPLED_VALUES = 2**18


def validate_sensor_range(values: Any) -> SensorRange:
    """Check a range that a user supplied.

    Args:
        values: The raw values of black and white.

    Returns:
        The two values as floats.

    Raises:
        DataError: `values` is not two finite numbers in increasing order.
    """
    try:
        low, high = map(float, values)
        if low < high and math.isfinite(high - low):
            return low, high
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"{values!r} is not a range. Give the raw values of black and white, lowest first, such as 700 900.",
        code="sensor_range_invalid",
        value=repr(values),
    )


def format_sensor_range(sensor_range: SensorRange) -> str:
    """Return `sensor_range` as text such as `700 to 900`."""
    return f"{sensor_range[0]:.10g} to {sensor_range[1]:.10g}"


def get_full_scale(raw_values: np.ndarray) -> SensorRange:
    """Return the default range of `raw_values`: 16 bits for uint16, and 0 to 1, 255 or 65535 for floats.

    Signed and 32-bit integers have no conventional scale, so their range is estimated from the values.
    """
    if raw_values.dtype.kind == "i" or (raw_values.dtype.kind == "u" and raw_values.dtype.itemsize > 2):
        return estimate_sensor_range([raw_values]) or (0, 65535)
    if raw_values.dtype.kind == "f":
        _, high = _compute_bounds(raw_values) or (0, 0)
        for white in (1, 255):
            if high <= 2 * white:
                return 0, white
    return 0, 65535


def estimate_sensor_range(images: Iterable[np.ndarray]) -> SensorRange | None:
    """Estimate a range that covers a set of images.

    Args:
        images: The raw values of each image.

    Returns:
        A standard scale, such as 12 bits, if the values fill half of it. Otherwise their span plus a margin, or None
        if no image has a valid value.
    """
    bounds = list(filter(None, map(_compute_bounds, images)))
    if not bounds:
        return None
    low = min(low for low, _ in bounds)
    high = max(high for _, high in bounds)
    for white in _STANDARD_FULL_SCALES:
        if -0.02 * white <= low and high <= 1.02 * white and high - low >= white / 2:
            return 0.0, float(white)
    margin = _MARGIN_FRACTION * (high - low or abs(high))
    digit_count = 1 - math.floor(math.log10(margin))  # Rounding lets a user type the range exactly as it is shown.
    return round(low - margin, digit_count), round(high + margin, digit_count)


def scale_raw_values(raw_values: np.ndarray, sensor_range: SensorRange) -> tuple[Image.Image, float]:
    """Map raw values linearly to 8 bits.

    Args:
        raw_values: An array of shape [height, width] or [height, width, 3].
        sensor_range: The values that map to 0 and 255.

    Returns:
        The RGB image, and the fraction of the valid values that lie outside `sensor_range`.
    """
    low, high = sensor_range
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num((raw_values.astype(np.float32) - low) * (255 / (high - low)), copy=False)
    image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8)).convert("RGB")
    values = _sample_valid_values(raw_values)
    clipped_fraction = float(np.mean((values < low) | (values > high))) if values.size else 0.0
    return image, clipped_fraction


def build_clipping_warning(image_count: int, sensor_range: SensorRange | None) -> Message:
    """Return the warning that `image_count` images have too many values outside `sensor_range`, or the full scale."""
    scale = f"the sensor range, {format_sensor_range(sensor_range)}" if sensor_range else "the full scale"
    return Message(
        "sensor_values_clipped",
        f"In {format_count(image_count, 'image')}, over {MAX_CLIPPED_FRACTION:.0%} of the values lie outside {scale}, "
        "and are clipped to black or white. To set a wider range, pass --range LOW HIGH with the first examples.",
        {"image_count": image_count, "sensor_range": list(sensor_range) if sensor_range else None},
    )


def _sample_valid_values(raw_values: np.ndarray) -> np.ndarray:
    """Subsample `raw_values`, without the markers for a missing value: 0, NaN, and the maximum of the dtype."""
    stride = math.ceil(math.sqrt(raw_values.size / _MAX_SAMPLED_VALUES))
    values = raw_values[::stride, ::stride].ravel()
    is_valid = np.isfinite(values) if values.dtype.kind == "f" else values != np.iinfo(values.dtype).max
    return values[(values != 0) & is_valid]


def _compute_bounds(raw_values: np.ndarray) -> SensorRange | None:
    values = _sample_valid_values(raw_values)
    if not values.size:
        return None
    low, high = np.percentile(values.astype(np.float64), _BOUND_PERCENTILES)
    return float(low), float(high)
