"""Loading of the unlabeled images and video frames that a teacher labels."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from PIL import Image

from ..runtime.datasets.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files_recursively
from ..runtime.errors import DataError, Message
from ..runtime.footage import frames, is_video
from ..runtime.images.loader import Sample, apply_sensor_range, decode_samples
from ..runtime.images.sensor_range import SensorRange
from .training_images import TrainingImage

MAX_UNLABELED_IMAGES = 50_000  # They stay in memory, at about 35 kB each for an encoder of 160 pixels.
FRAMES_PER_SECOND = 2


def find_unlabeled_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return each of `paths` that is a file, and the images and videos at any depth below each directory.

    Raises:
        DataError: A path does not exist or contains no image or video, or there are too many files.
    """
    files: list[Path] = []
    for path in map(Path, paths):
        found = list_files_recursively(path, {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}) if path.is_dir() else [path]
        if not found or not path.exists():
            raise DataError(
                f"There is no image or video at {path}. Check the path after --unlabeled.",
                code="unlabeled_not_found",
                path=str(path),
            )
        files += found
    _validate_image_count(len(files))
    return files


def load_unlabeled_images(
    files: Sequence[Path],
    side: int,
    sensor_range: SensorRange | None,
    labeled_hashes: Container[str],
    errors: list[Message],
) -> list[TrainingImage]:
    """Load images, and `FRAMES_PER_SECOND` frames of each second of video.

    Args:
        files: The result of `find_unlabeled_files`.
        side: The side of each result, in pixels.
        sensor_range: The run's sensor range.
        labeled_hashes: The run's examples. They are left out, so that its held-out images stay out of training.
        errors: A list that receives one message for each unreadable image, which is then skipped.

    Returns:
        The distinct images, sorted by hash.

    Raises:
        DataError: A video is unreadable, or there are over `MAX_UNLABELED_IMAGES` images.
    """
    input_spec: Any = SimpleNamespace(image_size=side, resampler="pillow")
    videos = set(filter(is_video, files))
    image_samples = [Sample(path, "") for path in files if path not in videos]

    def iterate_frame_samples() -> Iterator[Sample]:
        for path in sorted(videos):
            for _, pixels in frames(path, FRAMES_PER_SECOND):
                yield Sample(pixels, "")

    def should_decode(image_hash: str, _label: str) -> bool:
        return image_hash not in labeled_hashes

    images: dict[str, TrainingImage] = {}
    for item in chain.from_iterable(
        decode_samples(apply_sensor_range(samples, sensor_range), input_spec, should_decode, errors)
        for samples in (image_samples, iterate_frame_samples())
    ):
        if item.pixels is not None:
            images[item.hash] = TrainingImage.from_image(item.hash, Image.fromarray(item.pixels), side)
            _validate_image_count(len(images))
    return [images[image_hash] for image_hash in sorted(images)]


def _validate_image_count(image_count: int) -> None:
    if image_count > MAX_UNLABELED_IMAGES:
        raise DataError(
            f"--unlabeled has over {MAX_UNLABELED_IMAGES:,} images, counting {FRAMES_PER_SECOND} for each second of "
            "video. Pass fewer files.",
            code="too_many_unlabeled_images",
            max_count=MAX_UNLABELED_IMAGES,
        )
