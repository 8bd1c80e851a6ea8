"""The crops of a track: which are kept, and whether they are classified as close crops or in the whole frame."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, Protocol

import numpy as np

from ..common.formatting import format_names
from ..errors import Message, NotFoundError, StateError
from ..images.empty_scene import compute_local_range
from ..results import Contents, ExampleInfo, Framing, Prediction
from .geometry import Box, get_area, get_mean_side
from .opencv import cv2
from .smoothing import combine_predictions

_MAX_COMPLETE_CROPS = 10
_MAX_TRUNCATED_CROPS = 3

_MAX_INSPECTED_IMAGES = 48  # In all, but at least one for each class.
_MAX_INSPECTED_IMAGES_PER_CLASS = 3
_MAX_ASPECT_RATIO_ERROR = 0.03
_SCENE_THUMBNAIL_SIZE = (32, 32)
_SCENE_TOLERANCE = 0.1  # Relative to the median brightness.
_MIN_SCENE_FRACTION = 0.5  # Of the pixels of an image that shows the scene.


class ClassifierProtocol(Protocol):
    """The part of `Classifier` that a camera uses."""

    @property
    def labels(self) -> list[str]:
        """The classes that a prediction may name."""
        ...

    def classify_many(self, pictures: Iterable[Any], /, *, bgr: bool = False) -> list[Prediction]:
        """Return one prediction for each image in `pictures`."""
        ...

    def gate_prediction(self, prediction: Prediction, /) -> Prediction:
        """Return an aggregate `prediction` as unknown if it fails the minimum confidence."""
        ...

    def contents(self) -> Contents:
        """Return the classes, with their numbers of crops and of whole images."""
        ...

    def examples(self) -> list[ExampleInfo]:
        """Return the examples in the state."""
        ...

    def picture(self, example: str, /) -> bytes:
        """Return the stored JPEG crop of the example whose hash is `example`."""
        ...

    def setting(self, name: str, /) -> bytes | None:
        """Return the value of the setting `name`, or None if it is not set."""
        ...


@dataclass(eq=False)
class Crop:
    """An object in one frame.

    Attributes:
        box: The object, in pixels of the frame.
        pixels: A close crop of it.
        isolated_frame: The whole region with no other object in it, if a class needs that.
        predictions: The cached prediction for each framing.
    """

    box: Box
    pixels: np.ndarray
    isolated_frame: np.ndarray | None
    predictions: dict[Framing, Prediction] = field(default_factory=dict)

    def get_pixels(self, framing: Framing) -> np.ndarray:
        """Return the BGR image of the object in `framing`, or its close crop if there is no isolated frame."""
        return self.isolated_frame if framing == "frame" and self.isolated_frame is not None else self.pixels


class CropSampler:
    """A bounded, evenly spaced sample of a track's crops. Truncated crops are used only if there is no complete one."""

    def __init__(self) -> None:
        self._complete: list[Crop] = []
        self._truncated: list[Crop] = []  # The largest, in order of increasing area.
        self._complete_frame_count = 0
        self._stride = 1

    @property
    def has_complete_crops(self) -> bool:
        """Whether any crop shows the whole object."""
        return bool(self._complete)

    def add_detection(self, box: Box, truncated: bool, make_crop: Callable[[], Crop]) -> None:
        """Record the object's `box` in a new frame. `make_crop` is called only if that frame is sampled."""
        if not truncated:
            if self._complete_frame_count % self._stride == 0:
                self._complete.append(make_crop())
                self._truncated = []
            if len(self._complete) > _MAX_COMPLETE_CROPS:
                self._complete = self._complete[::2]
                self._stride *= 2
            self._complete_frame_count += 1
        elif not self._complete and (
            len(self._truncated) < _MAX_TRUNCATED_CROPS or get_area(box) > get_area(self._truncated[0].box)
        ):
            crops = sorted([*self._truncated, make_crop()], key=lambda crop: get_area(crop.box))
            self._truncated = crops[-_MAX_TRUNCATED_CROPS:]

    def select_crops(self, max_count: int) -> list[Crop]:
        """Return evenly spaced crops. Size outliers are excluded: they show a fragment, or a hand beside the object."""
        crops = self._complete or self._truncated
        median_side = median(get_mean_side(crop.box) for crop in crops)
        crops = [crop for crop in crops if 0.7 < get_mean_side(crop.box) / median_side < 1.4] or crops
        count = min(max_count, len(crops))
        return [crops[int((index + 0.5) * len(crops) / count)] for index in range(count)]

    def invalidate_predictions(self) -> None:
        """Discard the cached predictions."""
        for crop in self._complete + self._truncated:
            crop.predictions.clear()


class CropClassifier:
    """Classifies an object in the framing that is stored with the examples of each class.

    A class of whole images needs the whole frame only if those images show this camera's scene. A photo that its
    subject fills is a close crop in effect.

    Args:
        classifier: The classifier.
        get_scene: Returns the empty scene as a BGR image. Without it, every object is classified as a crop.
    """

    def __init__(self, classifier: ClassifierProtocol, get_scene: Callable[[], np.ndarray] | None) -> None:
        self._classifier = classifier
        self._get_scene = get_scene
        self._frame_labels: set[str] = set()
        self._has_crop_classes = False
        self._shows_scene_by_hash: dict[str, bool] = {}
        self._is_inspection_due = get_scene is not None

    @property
    def needs_full_frames(self) -> bool:
        """Whether each crop must come with its isolated frame."""
        if self._is_inspection_due:
            self._inspect_classes()
        return bool(self._frame_labels)

    @property
    def framing(self) -> Framing:
        """The framing in which objects become examples."""
        return "frame" if self.needs_full_frames and not self._has_crop_classes else "crop"

    def get_warnings(self) -> list[Message]:
        """Return the warning that there are classes of whole frames, if an object has shown that to matter."""
        if not self._frame_labels or self._is_inspection_due:
            return []
        fields = {"labels": sorted(self._frame_labels)}
        if self._has_crop_classes:
            text = (
                f"{format_names(fields['labels'])} came from full frames, and the other classes from close crops. "
                "Their scores are not comparable, so predictions may be wrong: remove the classes of full frames, and "
                "add them from passing objects."
            )
            return [Message("mixed_example_framing", text, fields)]
        text = (
            "The classes were added as full frames, so each object is classified, and added, alone in its frame. To "
            "use close crops, remove those classes and add them from passing objects."
        )
        return [Message("full_frame_examples", text, fields)]

    def invalidate_framing(self) -> None:
        """Read the framing of the classes again before the next use."""
        self._is_inspection_due = self._get_scene is not None

    def classify_crops(self, crops: Sequence[Crop], is_behind: bool) -> Prediction:
        """Return the aggregate prediction for `crops`, or if `is_behind` that of the middle crop alone."""
        selected = [crops[len(crops) // 2]] if is_behind else crops
        prediction = self._classify_cached(selected, self.framing)
        if self._frame_labels and self._has_crop_classes:
            # Each framing may name only its own classes.
            as_frame = self._classify_cached(selected, "frame")
            valid = [as_frame] if as_frame.label in self._frame_labels else []
            if prediction.label in self._frame_labels:
                prediction = replace(prediction, label=None, reason="low_margin")
            elif prediction.label is not None:
                valid.insert(0, prediction)
            prediction = max(valid, key=lambda candidate: candidate.confidence, default=prediction)
        return self._classifier.gate_prediction(prediction)

    def _classify_cached(self, crops: Sequence[Crop], framing: Framing) -> Prediction:
        misses = [crop for crop in crops if framing not in crop.predictions]
        if misses:
            predictions = self._classifier.classify_many([crop.get_pixels(framing) for crop in misses], bgr=True)
            for crop, prediction in zip(misses, predictions, strict=True):
                crop.predictions[framing] = prediction
        return combine_predictions([crop.predictions[framing] for crop in crops])

    def _inspect_classes(self) -> None:
        self._is_inspection_due = False
        labels = set(self._classifier.labels)
        try:
            self._frame_labels = self._find_frame_labels(labels) if labels else set()
        except StateError:  # The classifier keeps its classes while the state is lost, so the last result holds.
            return
        self._has_crop_classes = self._frame_labels != labels

    def _find_frame_labels(self, labels: set[str]) -> set[str]:
        """Return the `labels` whose examples are mostly whole images of this scene."""
        classes = self._classifier.contents().classes
        candidates = labels - {info.label for info in classes if 2 * info.crop_examples >= info.examples}
        if not candidates or self._get_scene is None:
            return set()
        scene = self._get_scene()
        examples_by_label = defaultdict(list)
        for example in self._classifier.examples():
            if example.framing != "crop" and example.label in candidates:
                examples_by_label[example.label].append(example)

        frame_labels = set()
        undecided_labels = set(candidates)
        count = min(math.ceil(_MAX_INSPECTED_IMAGES / len(candidates)), _MAX_INSPECTED_IMAGES_PER_CLASS)
        for label, examples in examples_by_label.items():
            # A lost state lists no images. Reading one raises `StateError`, unlike an image that was never stored.
            examples = [example for example in examples if example.has_picture] or examples[:1]
            sampled = examples[:: math.ceil(len(examples) / count)]
            votes = [vote for example in sampled if (vote := self._inspect_image(example.hash, scene)) is not None]
            if votes:
                undecided_labels.remove(label)
            if 2 * sum(votes) > len(votes):
                frame_labels.add(label)
        # A bundle has no images. Its examples show the scene if the classifier recognizes the empty scene.
        if undecided_labels:
            (prediction,) = self._classifier.classify_many([scene], bgr=True)
            if prediction.reason == "negative_example" or prediction.label in undecided_labels:
                frame_labels |= undecided_labels
        return frame_labels

    def _inspect_image(self, example_hash: str, scene: np.ndarray) -> bool | None:
        """Return whether the stored image of an example shows `scene`, or None if there is no image."""
        if example_hash not in self._shows_scene_by_hash:
            try:
                content = self._classifier.picture(example_hash)
            except NotFoundError:
                return None
            image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
            self._shows_scene_by_hash[example_hash] = image is not None and shows_scene(image, scene)
        return self._shows_scene_by_hash[example_hash]


def shows_scene(image: np.ndarray, scene: np.ndarray) -> bool:
    """Return whether the BGR `image` has the shape of `scene`, and mostly its content, under any lighting."""
    aspect_ratio, scene_aspect_ratio = (pixels.shape[1] / pixels.shape[0] for pixels in (image, scene))
    if abs(math.log(aspect_ratio / scene_aspect_ratio)) > _MAX_ASPECT_RATIO_ERROR:
        return False
    observed, expected = map(_make_normalized_thumbnail, (image, scene))
    low, high = compute_local_range(expected, 3)
    is_scene = np.maximum(observed - high, low - observed).max(2) < _SCENE_TOLERANCE
    return bool(is_scene.mean() >= _MIN_SCENE_FRACTION)


def _make_normalized_thumbnail(image: np.ndarray) -> np.ndarray:
    thumbnail = cv2.resize(image, _SCENE_THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) + np.float32(32)
    return thumbnail / np.median(thumbnail, axis=(0, 1))
