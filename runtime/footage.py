"""Frame sampling from video files: at a fixed rate, or a diverse selection. It needs OpenCV."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from .datasets.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from .errors import DataError, PictureError
from .images.decoding import is_video_content, read_image_size
from .scoring.selection import select_farthest_first

_CANDIDATE_RATE = 5  # Frames per second that `varied_frames` considers.
_THUMBNAIL_SIZE = (24, 24)
_DUPLICATE_THRESHOLD = 8  # Two thumbnails are duplicates if every value differs by less than this.


def is_video(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a video file. Its extension decides only if its content is not recognized."""
    has_video_suffix = Path(path).suffix.lower() in VIDEO_SUFFIXES
    if not os.path.isfile(path):  # A pipe can be read only once.
        return has_video_suffix
    # An empty file cannot be mapped. Any read error is reported when the file is decoded.
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if is_video_content(content):
            return True
    if has_video_suffix:
        with suppress(PictureError):
            read_image_size(Path(path))
            return False
    return has_video_suffix


def frames(video: str | os.PathLike[str], rate: float = 2) -> Iterator[tuple[float, np.ndarray]]:
    """Sample a video at a fixed rate.

    Args:
        video: The path of the file.
        rate: The number of frames per second. The first frame of each interval is used.

    Yields:
        (time in seconds, RGB uint8 array of shape [height, width, 3]) pairs.

    Raises:
        DataError: `rate` is out of range, or the file has no readable frame.
        MissingExtraError: OpenCV is not installed.
    """
    from .video.capture import read_video  # Imported lazily, so that `is_video` works without OpenCV.

    if not 0 < rate <= 1000:
        raise DataError(
            f"The rate must be above 0 and at most 1000 frames per second, such as 2, not {rate}.",
            code="frame_rate_invalid",
            value=str(rate),
        )
    if Path(video).suffix.lower() in IMAGE_SUFFIXES and is_video(video):  # FFmpeg would read only the first frame.
        raise DataError(
            f"{video} is a video with the extension of an image. Rename it to .mjpeg or .mp4.",
            code="video_extension_invalid",
            path=os.fspath(video),
        )
    last_interval = -1
    for frame in read_video(video):
        interval = math.floor(frame.time * rate + 1e-6)
        if interval > last_interval:
            last_interval = interval
            yield round(frame.time, 3), frame.pixels[..., ::-1]


def varied_frames(video: str | os.PathLike[str], count: int = 20) -> Iterator[np.ndarray]:
    """Select diverse frames by farthest-first traversal of their thumbnails, starting from the most typical frame.

    The file is read twice, so that no frame has to be kept in memory.

    Args:
        video: The path of the file.
        count: The maximum number of frames. Duplicates are never selected, so a static scene gives one.

    Returns:
        RGB uint8 arrays of shape [height, width, 3], in the order of the video.

    Raises:
        DataError: `count` is below 1, or the file has no readable frame.
        MissingExtraError: OpenCV is not installed.
    """
    if count < 1:
        raise DataError(
            f"The number of frames must be at least 1, not {count}.", code="frame_count_invalid", value=count
        )
    thumbnails = np.array([_flatten_thumbnail(pixels) for _, pixels in frames(video, _CANDIDATE_RATE)], np.int16)

    def compute_distances(index: int) -> np.ndarray:
        differences = np.abs(thumbnails - thumbnails[index])
        return np.where(differences.max(1) < _DUPLICATE_THRESHOLD, 0, differences.sum(1))

    most_typical = int(np.abs(thumbnails - np.median(thumbnails, 0)).sum(1).argmin())
    initial_distances = np.full(len(thumbnails), np.inf)
    selected = set(
        select_farthest_first(compute_distances, initial_distances, count, first_index=most_typical, stop_at_zero=True)
    )
    return (pixels for index, (_, pixels) in enumerate(frames(video, _CANDIDATE_RATE)) if index in selected)


def _flatten_thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)).ravel()
