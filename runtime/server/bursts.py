"""A burst: the images that one request captures from a camera, and the report of which ones became examples."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from ..classifier import Classifier
from ..common.formatting import format_count, format_names
from ..errors import Message, NotFoundError
from ..results import Framing, Lesson
from ..video.opencv import cv2, encode_jpeg

BURST_INTERVAL_SECONDS = 0.3  # Between frames that become examples, so that they differ.
MAX_BURST_FRAMES = 30
_PREVIEW_SIZE = 160  # The longer side, in pixels.
_PREVIEW_JPEG_QUALITY = 80
_MAX_PREVIEW_COUNT = 512


@dataclass(frozen=True)
class CapturedImage:
    """One image of a burst.

    Attributes:
        pixels: BGR uint8 [height, width, 3].
        framing: Whether it is the crop of an object or a whole region.
        skipped: None if it becomes an example, or else the reason: "empty" or "other_object".
    """

    pixels: np.ndarray
    framing: Framing
    skipped: str | None = None


@dataclass(frozen=True)
class BurstFrame:
    """The report on one image of a burst.

    Attributes:
        preview: The id of its thumbnail, for `/v1/previews/ID`.
        skipped: None if it was added, or else the reason: "empty" or "other_object".
    """

    preview: str
    skipped: str | None


@dataclass(frozen=True)
class BurstResult(Lesson):
    """The result of the add operation, with all captured `frames` in order."""

    frames: tuple[BurstFrame, ...] = ()


class PreviewCache:
    """The thumbnails of the latest bursts. A skipped frame may show a bystander, so they are kept only in memory."""

    def __init__(self) -> None:
        self._previews: dict[str, bytes] = {}  # Oldest first.
        self._lock = threading.Lock()

    def add_preview(self, pixels: np.ndarray) -> str:
        """Store a thumbnail of the BGR image `pixels`, and return its id."""
        height, width = pixels.shape[:2]
        scale = min(_PREVIEW_SIZE / max(height, width), 1)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        jpeg = encode_jpeg(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), _PREVIEW_JPEG_QUALITY)
        preview_id = secrets.token_hex(8)
        with self._lock:
            self._previews[preview_id] = jpeg
            if len(self._previews) > _MAX_PREVIEW_COUNT:
                del self._previews[next(iter(self._previews))]
        return preview_id

    def get_preview(self, preview_id: str) -> bytes:
        """Return the JPEG file `preview_id`, or raise `NotFoundError` if it is no longer in memory."""
        jpeg = self._previews.get(preview_id)
        if jpeg is None:
            raise NotFoundError(
                f"There is no preview {preview_id!r}. Only the last {_MAX_PREVIEW_COUNT} are kept, until a purge or a "
                "restart. /v1/examples lists the images that were added.",
                code="preview_not_found",
                preview=preview_id,
            )
        return jpeg

    def clear_previews(self) -> None:
        """Discard every thumbnail."""
        with self._lock:
            self._previews.clear()


def describe_burst(
    classifier: Classifier, lesson: Lesson, images: Sequence[CapturedImage], previews: PreviewCache
) -> BurstResult:
    """Report on a burst whose examples have been added.

    Args:
        classifier: The classifier, after the change. It classifies the frames that were skipped as empty.
        lesson: The result of the add operation.
        images: All captured images.
        previews: Receives their thumbnails.

    Returns:
        `lesson` with the frames, and with a warning if an empty frame gets a label.
    """
    values = {field.name: getattr(lesson, field.name) for field in fields(lesson) if field.init}
    empty_frames = [image.pixels for image in images if image.skipped == "empty"]
    predictions = classifier.classify_many(empty_frames, bgr=True)
    labels = [prediction.label for prediction in predictions if prediction.label is not None]
    if labels:
        names = sorted(set(labels))
        text = (
            f"The classifier labels {len(labels)} of the {format_count(len(empty_frames), 'empty frame')} as "
            f"{format_names(names)}. Add the empty scene as negative examples, with none=true."
        )
        values["warnings"] += (Message("empty_frames_labeled", text, {"count": len(labels), "labels": names}),)
    frames = tuple(BurstFrame(previews.add_preview(image.pixels), image.skipped) for image in images)
    return BurstResult(**values, frames=frames)
