"""Loading of labeled samples. Each sample is hashed first, and decoded only if the caller needs its pixels."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np
from PIL import Image

from ..common.concurrency import get_cpu_count, map_in_threads, track_progress
from ..errors import DataError, Message, PictureError
from ..results import Framing
from .arrays import is_tensor, try_import_image_tensor
from .device_array import DeviceArray
from .preprocessing import (
    Box,
    ImageInput,
    ImageSource,
    InputSpec,
    convert_boxes_to_list,
    encode_stored_crop,
    get_clipped_fraction,
    resize_to_input,
)
from .sensor_range import SensorRange

MAX_DECODER_THREADS = 8  # Decoding one image can take a gigabyte of memory.

SourceGetter = Callable[[], ImageSource]


@dataclass(frozen=True)
class Sample:
    """A labeled image, or a labeled box of one, that has not been read yet.

    Attributes:
        image: A path, encoded bytes, a PIL image, an array or a tensor.
        label: The class name, or `NEGATIVE_LABEL`.
        box: (x1, y1, x2, y2) in pixels, or None for the whole image.
        bgr: Whether an array's channel order is BGR.
        sensor_range: The raw values of black and white, if the bit depth is above 8.
        missing_from: The data set that lists `image`, if that file does not exist.
        framing: "crop" if the image is cut out around an object, or "frame". By default, only a box is a crop.

    Raises:
        DataError: `framing` has another value.
    """

    image: ImageInput
    label: str
    box: Box | None = None
    bgr: bool = False
    sensor_range: SensorRange | None = field(default=None, kw_only=True)
    missing_from: str | None = field(default=None, kw_only=True)
    framing: Framing | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # Worker threads read the sample, but only this thread knows the current CUDA stream of a tensor's library.
        object.__setattr__(self, "image", try_import_image_tensor(self.image))
        if self.framing not in (None, *get_args(Framing)):
            raise DataError(
                f'framing must be "crop", "frame" or None, not {self.framing!r}.',
                code="framing_invalid",
                value=str(self.framing),
            )

    def open_source(self) -> ImageSource:
        """Return a new `ImageSource` for the image, or raise `PictureError` if it cannot be read."""
        if self.missing_from:
            raise PictureError(
                f"{self.image} is listed in {self.missing_from}, but does not exist. Restore it, or remove its entry.",
                code="listed_image_missing",
                name=str(self.image),
                path=self.missing_from,
            )
        return ImageSource(self.image, self.bgr, self.sensor_range)

    def has_same_image(self, other: "Sample", compare_identity: bool = True) -> bool:
        """Return whether `other` has the same path or, if `compare_identity` is set, the same in-memory image."""
        if isinstance(self.image, str | os.PathLike):
            return isinstance(other.image, str | os.PathLike) and self.image == other.image
        return compare_identity and self.image is other.image and self.bgr == other.bgr


@dataclass(frozen=True)
class DecodedSample:
    """A sample after hashing and preprocessing.

    Attributes:
        hash: The identity of the example.
        label: The sample's label.
        name: The base name of its file, or an empty string.
        pixels: The encoder's input, uint8 [size, size, 3], or None if decoding was skipped.
        crop: The JPEG to store with the example, if crops were requested.
        sample: The input sample.
        clipped_fraction: The fraction of raw values outside the sensor range.
    """

    hash: str
    label: str
    name: str
    pixels: np.ndarray | None
    crop: bytes | None = None
    sample: Sample | None = None
    clipped_fraction: float = 0.0

    @property
    def framing(self) -> Framing | None:
        """The framing to store with the example, or None if there is no input sample."""
        if self.sample is None:
            return None
        return self.sample.framing or ("frame" if self.sample.box is None else "crop")


class _LazySource:
    """The source that all boxes of one image share. The first thread that needs it reads the image."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._lock = threading.Lock()
        self._source: ImageSource | None = None

    def get_source(self) -> ImageSource:
        with self._lock:
            if self._source is None:
                self._source = self.sample.open_source()
            return self._source


def attach_sources(samples: Iterable[Sample]) -> Iterator[tuple[Sample, SourceGetter]]:
    """Pair each sample with a function that returns its `ImageSource`.

    Args:
        samples: The samples. Consecutive samples of one image share a source, so it is read, hashed and decoded once.

    Yields:
        (sample, get_source) pairs. `get_source` raises `PictureError` if the image cannot be read.
    """
    lazy_source = None
    is_collection = isinstance(samples, Sized)  # An iterator may yield one buffer with new content each time.
    for sample in samples:
        if lazy_source is None or not sample.has_same_image(lazy_source.sample, is_collection):
            lazy_source = _LazySource(sample)
        yield sample, lazy_source.get_source


def decode_samples(
    samples: Iterable[Sample],
    input_spec: InputSpec | None,
    should_decode: Callable[[str, str], bool],
    errors: list[Message] | None,
    with_crops: bool = False,
    progress: bool = False,
) -> Iterator[DecodedSample]:
    """Hash and preprocess samples, in parallel if `samples` has a length.

    Args:
        samples: The samples.
        input_spec: The encoder's input size and resampler, or None to compute only hashes.
        should_decode: Takes a sample's hash and label, and returns whether its pixels are needed.
        errors: A list that receives one message for each unreadable image, which is then skipped.
        with_crops: Whether to encode the crop that is stored with each example.
        progress: Whether to show a progress bar.

    Yields:
        The readable samples, in order.

    Raises:
        PictureError: An image is unreadable, and `errors` is None.
    """

    def decode_sample(item: tuple[Sample, SourceGetter]) -> tuple[SourceGetter, DecodedSample | PictureError]:
        sample, get_source = item
        try:
            source = get_source()
            sample_hash = source.compute_hash(sample.box)
            pixels = crop = None
            clipped_fraction = 0.0
            if input_spec and should_decode(sample_hash, sample.label):
                image = source.load_image(input_spec.image_size, sample.box)
                pixels = resize_to_input(image, input_spec)
                crop = encode_stored_crop(image, input_spec.image_size) if with_crops else None
                clipped_fraction = get_clipped_fraction(image)
        except PictureError as error:
            return get_source, error
        decoded = DecodedSample(sample_hash, sample.label, source.file_name, pixels, crop, sample, clipped_fraction)
        return get_source, decoded

    if isinstance(samples, Sized):
        sample_count = len(samples)
        worker_count = min(get_cpu_count(), MAX_DECODER_THREADS)
    else:
        # An iterator may reuse one buffer, as a camera does, so each image is read before the next is requested.
        sample_count = None
        worker_count = 1

    last_failure = None
    results = map_in_threads(decode_sample, attach_sources(samples), worker_count)
    for get_source, result in track_progress(results, "Learning", sample_count, progress):
        if isinstance(result, DecodedSample):
            yield result
        elif errors is None:
            raise result
        elif (get_source, str(result)) != last_failure:  # Report an image once, not once for each of its boxes.
            last_failure = get_source, str(result)
            errors.append(result.to_message())


def hash_samples(samples: Iterable[Sample], errors: list[Message]) -> list[DecodedSample]:
    """Return `samples` with hashes and without pixels. Unreadable images are skipped and appended to `errors`."""
    return list(decode_samples(samples, None, lambda *_: False, errors))


def apply_sensor_range(samples: Iterable[Sample], sensor_range: SensorRange | None) -> Iterable[Sample]:
    """Return `samples` with `sensor_range` set, unless it is None. The result has a length if `samples` has one."""
    if sensor_range is None:
        return samples
    updated = (replace(sample, sensor_range=sensor_range) for sample in samples)
    return list(updated) if isinstance(samples, Sized) else updated


def materialize_samples(samples: Iterable[Sample]) -> Sequence[Sample]:
    """Return `samples` as a sequence. An iterator's in-memory images are copied, because it may reuse one buffer."""
    if isinstance(samples, Sequence):
        return samples
    return list(map(_copy_image, samples))


def _copy_image(sample: Sample) -> Sample:
    if isinstance(sample.image, DeviceArray):
        return replace(sample, image=sample.image.copy_to_host())
    return replace(sample, image=sample.image.copy()) if isinstance(sample.image, np.ndarray | Image.Image) else sample


def ensure_iterable(images: Any) -> Iterable[ImageInput]:
    """Return `images` with its tensors imported, and in a list if it is one image. An array of four axes is a batch."""
    images = try_import_image_tensor(images)
    if isinstance(images, np.ndarray | DeviceArray):
        return list(images) if images.ndim == 4 else [images]
    if is_tensor(images) or isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image):
        return [images]  # pyright: ignore[reportReturnType]
    if isinstance(images, Collection):
        return _ImportedCollection(images)
    return map(try_import_image_tensor, images) if isinstance(images, Iterable) else [images]


class _ImportedCollection(Collection[ImageInput]):
    """A collection whose tensors are imported by the iterating thread. Its images may be loaded lazily."""

    def __init__(self, images: Collection[Any]) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[ImageInput]:
        return map(try_import_image_tensor, self._images)

    def __contains__(self, image: object) -> bool:
        return image in self._images


def build_samples(
    images: Any, label: str, boxes: Sequence[Box] | np.ndarray | None, bgr: bool, framing: Framing | None = None
) -> Iterable[Sample]:
    """Build the samples of one class.

    Args:
        images: One image, or an iterable of images.
        label: The label of every sample.
        boxes: One box for each image, any number of boxes for a single image, or None.
        bgr: Whether the channel order of arrays is BGR.
        framing: As in `Sample`.

    Returns:
        A list, or an iterator if `images` is one.

    Raises:
        PictureError: The number of boxes does not match the number of images.
    """
    images = ensure_iterable(images)
    box_list = None if boxes is None else convert_boxes_to_list(boxes)
    if box_list is not None and isinstance(images, Collection) and len(images) == 1:
        image = next(iter(images))
        return [Sample(image, label, box, bgr, framing=framing) for box in box_list]
    samples = (Sample(image, label, box, bgr, framing=framing) for image, box in _pair_with_boxes(images, box_list))
    return list(samples) if isinstance(images, Collection) else samples


def _pair_with_boxes(images: Iterable[ImageInput], boxes: list[Box] | None) -> Iterator[tuple[ImageInput, Box | None]]:
    image_count = 0
    for image in images:
        image_count += 1
        if boxes is not None and image_count > len(boxes):
            break
        yield image, None if boxes is None else boxes[image_count - 1]
    if boxes is not None and image_count != len(boxes):
        raise PictureError(
            f"The number of boxes, {len(boxes)}, differs from the number of images. "
            "Pass one box for each image, or a single image.",
            code="box_count_mismatch",
            box_count=len(boxes),
        )
