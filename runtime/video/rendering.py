"""Rendering of boxes, labels and counts onto a video file."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..errors import DataError
from ..results import Prediction
from .capture import Frame
from .geometry import Box
from .opencv import configure_video_io, cv2
from .results import RegionPrediction, TrackedObject

_CODEC_BY_SUFFIX = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
# Colors are in BGR order, as the frames are.
_KNOWN_COLOR = (191, 212, 45)
_UNKNOWN_COLOR = (36, 191, 251)
_NEUTRAL_COLOR = (255, 255, 255)
_MAX_FRAME_REPEATS = 100
_MAX_COUNTED_LABELS = 8


class AnnotatedVideoWriter:
    """Writes frames with their predictions. A frame is repeated to fill a gap, so the source's timing is kept.

    Args:
        path: The output file. Its extension selects the codec.

    Raises:
        DataError: The extension is not supported.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        if self._path.suffix.lower() not in _CODEC_BY_SUFFIX:
            raise DataError(
                f"{path} cannot name the annotated video. Use one of the extensions {', '.join(_CODEC_BY_SUFFIX)}.",
                code="video_format_unsupported",
                path=str(path),
                suffixes=list(_CODEC_BY_SUFFIX),
            )
        self._writer: Any = None
        self._written_count = 0
        self._prediction_by_region: dict[str, Prediction] = {}

    def write_frame(
        self,
        frame: Frame,
        regions: Mapping[str, Box | None],
        region_predictions: Iterable[RegionPrediction],
        objects: Iterable[TrackedObject],
        counts: Counter[str],
    ) -> None:
        """Annotate and append one frame. The first frame sets the size and the rate of the video.

        Args:
            frame: The frame.
            regions: The camera's regions.
            region_predictions: The new predictions. A region keeps its label until its next prediction.
            objects: The objects in view.
            counts: The number of finished tracks by label.

        Raises:
            DataError: The file cannot be created.
        """
        if self._writer is None:
            self._writer = self._open_writer(frame)
        self._prediction_by_region |= {result.region: result.prediction for result in region_predictions}

        image = Image.fromarray(frame.pixels)
        draw = ImageDraw.Draw(image)
        for name, box in regions.items():
            prediction = self._prediction_by_region.get(name)
            if box:
                self._draw_box(draw, box, name, prediction)
            elif prediction:
                self._draw_box(draw, (0, 0, *image.size), "", prediction)
        for tracked in objects:
            if not tracked.missing:
                self._draw_box(draw, tracked.box, f"#{tracked.id}", tracked.prediction)
        for row, (label, count) in enumerate(reversed(counts.most_common(_MAX_COUNTED_LABELS)), 1):
            self._draw_text(draw, (4, image.height - 1.3 * self._font.size * row), f"{count} x {label}", _NEUTRAL_COLOR)

        pixels = cv2.resize(np.asarray(image), self._size)
        target_count = round((frame.time - self._start_time) * self._rate) + 1
        for _ in range(min(target_count - self._written_count, _MAX_FRAME_REPEATS)):
            self._writer.write(pixels)
        self._written_count = max(target_count, self._written_count)

    def close(self) -> None:
        """Finalize the file."""
        if self._writer is not None:
            self._writer.release()

    def _open_writer(self, frame: Frame) -> Any:
        configure_video_io()
        self._size = frame.pixels.shape[1::-1]
        self._start_time = frame.time
        self._rate = frame.rate
        self._font: Any = ImageFont.load_default(max(self._size[1] // 28, 11))
        codec = cv2.VideoWriter.fourcc(*_CODEC_BY_SUFFIX[self._path.suffix.lower()])
        writer = cv2.VideoWriter(str(self._path.absolute()), cv2.CAP_FFMPEG, codec, frame.rate, self._size)
        if not writer.isOpened():
            raise DataError(
                f"{self._path} cannot be written. Check that its directory exists and is writable.",
                code="video_unwritable",
                path=str(self._path),
            )
        return writer

    def _draw_box(self, draw: ImageDraw.ImageDraw, box: Box, name: str, prediction: Prediction | None) -> None:
        color = _NEUTRAL_COLOR
        if prediction is not None:
            color = _UNKNOWN_COLOR if prediction.label is None else _KNOWN_COLOR
        draw.rectangle(box, outline=color, width=max(round(self._font.size / 8), 1))
        position = box[0], max(box[1] - 1.2 * self._font.size, 0)
        self._draw_text(draw, position, f"{name} {format_prediction(prediction)}".strip(), color)

    def _draw_text(
        self, draw: ImageDraw.ImageDraw, position: tuple[float, float], text: str, color: tuple[int, ...]
    ) -> None:
        left, top, right, bottom = draw.textbbox(position, text, self._font)
        draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), "black")
        draw.text(position, text, color, self._font)


def format_prediction(prediction: Prediction | None) -> str:
    """Return `prediction` as `LABEL (CONFIDENCE%)` or `unknown`, or an empty string if it is None."""
    if prediction is None:
        return ""
    return "unknown" if prediction.label is None else f"{prediction.label} ({prediction.confidence:.0%})"
