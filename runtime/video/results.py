"""The results that a camera yields."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..errors import Message
from ..results import Framing, Prediction
from .capture import Frame
from .geometry import Box
from .layout import Layout


@dataclass(frozen=True)
class RegionPrediction:
    """The prediction for a whole region of one frame.

    Attributes:
        camera: The name of the camera.
        region: The name of the region.
        time: The Unix time of the prediction.
        prediction: The smoothed prediction.
        changed: Whether the smoothed label differs from the previous one.
        raw: The prediction for this frame alone.
        pixels: The region, BGR uint8 [height, width, 3].
        seconds: Seconds since the start of the source.
    """

    camera: str
    region: str
    time: float
    prediction: Prediction
    changed: bool
    raw: Prediction
    pixels: np.ndarray
    seconds: float = 0.0


@dataclass(frozen=True)
class TrackedObject:
    """An object that is in view.

    Attributes:
        id: The track id, which is unique for the camera.
        region: The name of the region.
        start: When the object appeared, in seconds since the start of the source.
        box: (x1, y1, x2, y2) in pixels of the frame.
        missing: Whether it was not seen in this frame, and may have left.
        prediction: The provisional prediction, or None before the first.
        pixels: Its BGR crop from this frame, or from an earlier one if it is truncated or occluded.
        framing: Whether `pixels` is a close crop, or the whole region with this object alone in it.
    """

    id: int
    region: str
    start: float
    box: Box
    missing: bool
    prediction: Prediction | None
    pixels: np.ndarray
    framing: Framing = "crop"

    def to_json(self) -> dict[str, Any]:
        """Return the JSON-serializable fields, without the pixels."""
        prediction = self.prediction
        return {
            "id": self.id,
            "region": self.region,
            "start": round(self.start, 3),
            "box": list(self.box),
            "missing": self.missing,
            "label": prediction.label if prediction else None,
            "confidence": prediction.confidence if prediction else None,
            "candidates": list(map(asdict, prediction.candidates)) if prediction else [],
        }


@dataclass(frozen=True)
class TrackPrediction:
    """The final prediction for an object that has left.

    Attributes:
        camera: The name of the camera.
        region: The name of the region.
        id: The track id, which is unique for the camera.
        time: The Unix time of the prediction.
        start: When the object appeared, in seconds since the start of the source.
        end: When it was last in view, on the same clock.
        box: (x1, y1, x2, y2) in pixels of the frame, near the middle of the track.
        prediction: The aggregate of the predictions for its crops.
        views: BGR images that can be added as examples: crops, or full frames if the classes were added as such.
        framing: Which of the two `views` are. Pass it to `Classifier.add`.
    """

    camera: str
    region: str
    id: int
    time: float
    start: float
    end: float
    box: Box
    prediction: Prediction
    views: tuple[np.ndarray, ...]
    framing: Framing = "crop"

    @property
    def label(self) -> str | None:
        """The predicted class, or None for unknown."""
        return self.prediction.label

    @property
    def confidence(self) -> float:
        """The probability that the best candidate is correct."""
        return self.prediction.confidence

    @property
    def pixels(self) -> np.ndarray:
        """The element of `views` that `box` belongs to."""
        return self.views[len(self.views) // 2]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `cil watch --find --json` prints."""
        return {
            "start": round(self.start, 3),
            "end": round(self.end, 3),
            "box": list(self.box),
            "label": self.label,
            "confidence": self.confidence,
            "reason": self.prediction.reason,
            "candidates": list(map(asdict, self.prediction.candidates)),
            "id": self.id,
            "region": self.region,
        }


@dataclass(frozen=True)
class FrameResult:
    """The results of one frame.

    Attributes:
        frame: The frame, or None if the source has ended or is interrupted. No object is in view then.
        sightings: The regions that were classified, without `find`.
        objects: The objects in view, with `find`.
        verdicts: The objects that have left, with `find`.
        events: What has happened to the source: `camera_moved`, `stream_gap` or `resolution_changed`.
        layout: The layout that gave these results. The camera's may have been replaced since.
    """

    frame: Frame | None
    sightings: Sequence[RegionPrediction] = ()
    objects: Sequence[TrackedObject] = ()
    verdicts: Sequence[TrackPrediction] = ()
    events: Sequence[Message] = ()
    layout: Layout | None = None
