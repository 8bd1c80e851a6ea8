"""Choosing the one sensor range of a run or a state, which the first add operation with sensor images records."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from ..errors import DataError, Message, PictureError
from ..images.decoding import is_high_bit_depth
from ..images.loader import Sample, apply_sensor_range, attach_sources, materialize_samples
from ..images.sensor_range import (
    MAX_CLIPPED_FRACTION,
    SensorRange,
    build_clipping_warning,
    estimate_sensor_range,
    format_sensor_range,
    validate_sensor_range,
)
from ..store.catalog import Catalog
from ..store.transaction import Transaction

_MAX_MEASURED_SAMPLES = 100  # They are spread evenly over the samples.


@dataclass(frozen=True)
class ResolvedRange:
    """The sensor range of one add operation.

    Attributes:
        samples: The samples, with the range applied.
        sensor_range: The range to record, or None if there is no sensor image or the full scale must be used.
        warnings: The warnings about the choice.
    """

    samples: Iterable[Sample]
    sensor_range: SensorRange | None = None
    warnings: tuple[Message, ...] = ()

    def record_range(self, transaction: Transaction) -> None:
        """Record the range, if there is one.

        Args:
            transaction: The transaction that adds the samples.

        Raises:
            DataError: Another process has recorded a different range since this one was resolved.
        """
        if self.sensor_range is None:
            return
        if transaction.catalog.sensor_range not in (None, self.sensor_range):
            raise DataError(
                "Another process recorded a different sensor range during this operation. Add these images again.",
                code="sensor_range_changed",
            )
        transaction.sensor_range = self.sensor_range


def resolve_sensor_range(
    catalog: Catalog, samples: Iterable[Sample], requested_range: Sequence[float] | None
) -> ResolvedRange:
    """Choose the sensor range for new samples: the recorded one, the requested one, or an estimate.

    Args:
        catalog: The catalog that the samples are added to.
        samples: The samples. An iterator is read into memory if a range is requested or its first image has more
            than 8 bits, and otherwise stays a stream.
        requested_range: The raw values that map to black and to white, or None.

    Returns:
        The choice. Its samples are a sequence if `samples` is one.

    Raises:
        DataError: `requested_range` is invalid, or differs from the recorded range.
    """
    recorded = catalog.sensor_range
    requested = None if requested_range is None else validate_sensor_range(requested_range)
    if recorded and requested not in (None, recorded):
        raise DataError(
            f"The stored examples use the sensor range {format_sensor_range(recorded)}. To use another range, remove "
            "the sensor images first, or start a new run or state.",
            code="sensor_range_mismatch",
            sensor_range=list(recorded),
        )
    if not isinstance(samples, Sized) and (recorded or not requested):
        iterator = iter(samples)
        first_samples = list(islice(iterator, 1))
        samples = chain(first_samples, iterator)
        if not any(is_high_bit_depth(sample.image) for sample in first_samples):
            return ResolvedRange(apply_sensor_range(samples, recorded))

    samples = materialize_samples(samples)
    sensor_samples = _select_sensor_samples(samples)
    if not sensor_samples:
        warning = Message("sensor_range_unused", "No image has more than 8 bits, so the sensor range was not recorded.")
        return ResolvedRange(apply_sensor_range(samples, recorded), warnings=(warning,) if requested else ())
    if recorded:
        return ResolvedRange(apply_sensor_range(samples, recorded), recorded)
    if not requested and catalog.may_have_unranged_examples:
        text = "Sensor images are read at full scale, as any earlier ones were. For more contrast, give --range."
        return ResolvedRange(samples, warnings=(Message("sensor_full_scale", text),))

    sensor_range = requested or sensor_samples[0].sensor_range or _estimate_range(sensor_samples)
    if not sensor_range:
        return ResolvedRange(samples)
    text = (
        f"Recorded the sensor range {format_sensor_range(sensor_range)}. It maps to black and white in every image "
        "that has more than 8 bits."
    )
    warning = Message("sensor_range_recorded", text, {"sensor_range": list(sensor_range)})
    return ResolvedRange(apply_sensor_range(samples, sensor_range), sensor_range, (warning,))


def estimate_sample_range(samples: Sequence[Sample]) -> SensorRange | None:
    """Return the range that a first add operation would record for `samples`, or None if it would record none."""
    return _estimate_range(_select_sensor_samples(samples))


def get_clipping_warnings(clipped_fractions: Iterable[float], sensor_range: SensorRange | None) -> list[Message]:
    """Return one warning if any of `clipped_fractions`, one per image, shows that `sensor_range` is too narrow."""
    image_count = sum(fraction > MAX_CLIPPED_FRACTION for fraction in clipped_fractions)
    return [build_clipping_warning(image_count, sensor_range)] if image_count else []


def get_range_conflict_warnings(catalog: Catalog) -> list[Message]:
    """Return a warning for each inactive range that examples in `catalog` use, as can happen after a bundle update."""
    active_range = catalog.sensor_range
    if not active_range:
        return []
    return [
        Message(
            "sensor_range_conflict",
            f"Some examples were added with the sensor range {format_sensor_range(other_range)}, but the active range "
            f"is {format_sensor_range(active_range)}. Remove their classes, and add them again.",
            {"sensor_range": list(active_range), "other_range": list(other_range)},
        )
        for other_range in catalog.sensor_ranges
        if other_range != active_range
    ]


def _select_sensor_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples whose image has more than 8 bits. Consecutive samples of one image are checked once."""
    sensor_samples = []
    checked_sample = None
    is_sensor_image = False
    for sample in samples:
        if checked_sample is None or not sample.has_same_image(checked_sample):
            checked_sample = sample
            is_sensor_image = is_high_bit_depth(sample.image)
        if is_sensor_image:
            sensor_samples.append(sample)
    return sensor_samples


def _estimate_range(sensor_samples: Sequence[Sample]) -> SensorRange | None:
    stride = len(sensor_samples) // _MAX_MEASURED_SAMPLES + 1
    return estimate_sensor_range(_iterate_raw_values(sensor_samples[::stride]))


def _iterate_raw_values(samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    for sample, get_source in attach_sources(samples):
        with suppress(PictureError):  # An unreadable image is reported when it is embedded.
            yield np.asarray(get_source().load_raw_values(sample.box))
