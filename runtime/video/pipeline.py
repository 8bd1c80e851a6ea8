"""The two per-frame pipelines: classification of whole regions, and detection, tracking and classification."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..errors import Message
from ..results import Prediction
from .appearance import Appearance, AppearanceMonitor, Continuity
from .background import downscale_frame
from .crops import ClassifierProtocol, Crop, CropClassifier, CropSampler
from .detection import ForegroundDetector
from .geometry import (
    Box,
    Detection,
    compute_coverage,
    expand_to_square,
    get_center,
    get_mean_side,
    get_slices,
    intersect_boxes,
    make_translation_matrix,
    transform_box,
    translate_box,
)
from .results import RegionPrediction, TrackedObject, TrackPrediction
from .smoothing import LabelSmoother, make_thumbnail, measure_change
from .tracking import Track, Tracker, is_truncated

RECLASSIFY_INTERVAL_SECONDS = 10.0  # For a region that has not changed.

_CROP_SCALE = 1.2  # A detected object's crop is a square of this many times its longer side.
_MAX_CROP_PIXELS = 448 * 448
_CROPS_PER_PREDICTION = 5

# An active track is first classified at this age, and again each time that its age doubles.
_FIRST_PREDICTION_SECONDS = 0.5
_SINGLE_CROP_MAX_AGE_SECONDS = 2.0
_BEHIND_DELAY_FACTOR = 4

# After an interruption, an object is looked for until both of these have passed.
_REIDENTIFICATION_SECONDS = 1.0
_REIDENTIFICATION_FRAMES = 6
_MAX_PAUSED_SECONDS = 0.3  # A stream that was only paused resumes within this much of the object's motion.


@dataclass
class _RegionState:
    smoother: LabelSmoother
    thumbnail: np.ndarray | None = None  # Of the last classified frame, so that a slow drift accumulates.
    classified_at: float = -math.inf


class RegionPipeline:
    """Classifies whole regions, skips those that have not changed, and smooths their labels.

    Args:
        camera: The name of the camera.
        classifier: The classifier.
        motion_threshold: The change, from 0 to 1, below which a region is skipped. 0 disables skipping.
        smoothing: The number of consecutive frames that must disagree before a label changes.
    """

    def __init__(self, camera: str, classifier: ClassifierProtocol, motion_threshold: float, smoothing: int) -> None:
        self._camera = camera
        self._classifier = classifier
        self._motion_threshold = motion_threshold
        self._states: dict[str, _RegionState] = defaultdict(lambda: _RegionState(LabelSmoother(smoothing)))

    def invalidate_predictions(self) -> None:
        """Classify every region again, even if it has not changed. Call this when the model has changed."""
        for state in self._states.values():
            state.smoother.clear_window()

    def classify_regions(self, crops: Mapping[str, np.ndarray], seconds: float) -> list[RegionPrediction]:
        """Process one frame.

        Args:
            crops: The BGR pixels of each region, by name.
            seconds: The time of the frame since the start of the source.

        Returns:
            One prediction for each region that was not skipped.
        """
        regions = [name for name, pixels in crops.items() if self._admit_region(self._states[name], pixels, seconds)]
        if not regions:
            return []
        now = time.time()
        raw_predictions = self._classifier.classify_many([crops[name] for name in regions], bgr=True)
        results = []
        for name, raw in zip(regions, raw_predictions, strict=True):
            smoother = self._states[name].smoother
            previous = smoother.current
            smoothed = smoother.add_prediction(raw)
            changed = previous is None or previous.label != smoothed.label
            results.append(RegionPrediction(self._camera, name, now, smoothed, changed, raw, crops[name], seconds))
        return results

    def _admit_region(self, state: _RegionState, pixels: np.ndarray, seconds: float) -> bool:
        """Return whether the region must be classified, and if so make `pixels` its new reference."""
        if not self._motion_threshold:
            return True
        thumbnail = make_thumbnail(pixels)
        is_static = state.thumbnail is not None and measure_change(thumbnail, state.thumbnail) < self._motion_threshold
        if is_static and state.smoother.is_settled and seconds - state.classified_at < RECLASSIFY_INTERVAL_SECONDS:
            return False
        state.thumbnail = thumbnail
        state.classified_at = seconds
        return True


@dataclass(eq=False)
class _ObjectState:
    """What is known of one object. It outlasts its `track` if the object is found again after an interruption."""

    track: Track
    start: float
    observed_since: float  # The start of `crops`.
    id: int = 0  # Assigned once the track counts as an object.
    crops: CropSampler = field(default_factory=CropSampler)
    earlier_crops: CropSampler | None = None  # From before a gap or a change, in case no later crop is complete.
    appearance: AppearanceMonitor = field(default_factory=AppearanceMonitor)
    prediction: Prediction | None = None
    next_prediction_age: float = _FIRST_PREDICTION_SECONDS
    is_reported: bool = False  # Whether it has had its track prediction, during a long gap.


class TrackingPipeline:
    """Detects and tracks the objects in one region, and gives each one prediction when it leaves.

    Args:
        camera: The name of the camera.
        region: The name of the region.
        box: The region, in pixels of the frame.
        classifier: The classifier.
        detector: The detector for the region, or None if the caller passes detections to `process_frame`.
        track_ids: The source of track ids, which the regions of a camera share.
    """

    def __init__(
        self,
        camera: str,
        region: str,
        box: Box,
        classifier: ClassifierProtocol,
        detector: ForegroundDetector | None,
        track_ids: Iterator[int],
    ) -> None:
        self._camera = camera
        self._region = region
        self._track_ids = track_ids
        self._set_view(box, detector)
        self._crop_classifier = CropClassifier(classifier, self._get_scene if detector else None)
        self._exposure = 1.0  # Of the detector's initial frames, relative to those of the first detector.
        self._states: dict[Track, _ObjectState] = {}
        self._suspended: list[_ObjectState] = []
        self._resumed_frame_times: list[float] = []

    @property
    def is_scene_lost(self) -> bool:
        """Whether the background has been out of view for seconds, as after the camera is turned."""
        return self._detector is not None and self._detector.is_scene_lost

    def process_frame(
        self, frame: np.ndarray, seconds: float, detections: Sequence[Box], is_behind: bool
    ) -> list[TrackPrediction]:
        """Update the tracks with one frame.

        Args:
            frame: The whole frame, BGR uint8 [height, width, 3].
            seconds: Its time since the start of the source.
            detections: Boxes in pixels of `frame`. They are used only if the pipeline has no detector.
            is_behind: Whether frames are queuing up. Each prediction then uses a single crop.

        Returns:
            The predictions for the objects that have left.
        """
        pixels = frame[get_slices(self._region_box)]
        if self._detector:
            region_detections = self._detector.detect_objects(pixels, seconds, self._tracker.particle_thickness)
        else:
            region_detections = self._map_to_region(detections)
        if region_detections is None:
            return []
        self._pixels = pixels
        self._seconds = seconds

        ended = [self._identify_object(track) for track in self._tracker.update_tracks(region_detections, seconds)]
        self._states = {
            track: self._states.get(track) or _ObjectState(track, track.start, track.start)
            for track in self._tracker.tracks
        }
        predictions = self._predict_objects(ended, is_behind)
        for track in self._states:
            predictions += self._observe_track(track, is_behind)
        return predictions + self._predict_objects(self._expire_suspended_objects(), is_behind)

    def suspend_tracks(self, max_start: float = math.inf) -> None:
        """End all tracks at an interruption. An object that is found again afterward keeps its id.

        Args:
            max_start: Objects that appeared at or after this time, in seconds, are discarded.
        """
        states = map(self._identify_object, self._tracker.finish_tracks())
        self._suspended += [state for state in states if state.start < max_start]
        self._states = {}
        self._resumed_frame_times = []

    def change_view(self, box: Box, detector: ForegroundDetector | None, matrix: np.ndarray | None) -> None:
        """Continue after `suspend_tracks` with another background.

        Args:
            box: The region, in pixels of the new frames.
            detector: The new detector.
            matrix: The 3 x 3 affine map from the old frames to the new ones, or None if it is unknown.
        """
        if matrix is not None:
            matrix = make_translation_matrix(-box[0], -box[1]) @ matrix @ make_translation_matrix(*self._region_box[:2])
            for state in self._suspended:
                state.track.box = transform_box(state.track.box, matrix)
                state.track.velocity = tuple(matrix[:2, :2] @ state.track.velocity)
                state.appearance.transform_samples(matrix)
            if detector and self._detector:
                detector.inherit_scene(self._detector, matrix, [state.track.box for state in self._suspended])
        self._exposure = self._get_exposure()
        self._set_view(box, detector)

    def report_suspended_objects(self) -> list[TrackPrediction]:
        """Return the predictions for the suspended objects. One that is found again later gets no second one."""
        return self._predict_objects(self._suspended, is_behind=False)

    def finish_tracks(self) -> list[TrackPrediction]:
        """End all tracks, and return the predictions for the objects that were in view."""
        self.suspend_tracks()
        predictions = self.report_suspended_objects()
        self._suspended = []
        return predictions

    def get_tracked_objects(self, classify: bool, is_behind: bool = False) -> list[TrackedObject]:
        """List the objects in view.

        Args:
            classify: Whether to update the provisional predictions that are due.
            is_behind: Whether frames are queuing up. Provisional predictions are then delayed.

        Returns:
            The objects in the last processed frame, with boxes in its pixels.
        """
        objects = []
        delay_factor = _BEHIND_DELAY_FACTOR if is_behind else 1
        for track, state in self._states.items():
            if not state.id or not self._tracker.is_object(track):
                continue
            age = track.end - state.observed_since
            if classify and age >= state.next_prediction_age * delay_factor:
                crops = state.crops.select_crops(1 if age < _SINGLE_CROP_MAX_AGE_SECONDS else 3)
                state.prediction = self._crop_classifier.classify_crops(crops, is_behind)
                state.next_prediction_age = max(2 * age, _FIRST_PREDICTION_SECONDS)
            objects.append(
                TrackedObject(
                    id=state.id,
                    region=self._region,
                    start=state.start,
                    box=self._map_to_frame(track.box),
                    missing=track.end < self._seconds,
                    prediction=None if state.appearance.is_in_doubt else state.prediction,
                    pixels=self._get_current_pixels(state),
                    framing=self._crop_classifier.framing,
                )
            )
        return objects

    def get_warnings(self) -> list[Message]:
        """Return the current warnings about the framing of the classes."""
        return self._crop_classifier.get_warnings()

    def invalidate_predictions(self) -> None:
        """Classify the objects in view again. Call this when the model has changed."""
        self._crop_classifier.invalidate_framing()
        for state in (*self._states.values(), *self._suspended):
            state.crops.invalidate_predictions()
            if state.earlier_crops:
                state.earlier_crops.invalidate_predictions()
            state.next_prediction_age = _FIRST_PREDICTION_SECONDS

    def _set_view(self, box: Box, detector: ForegroundDetector | None) -> None:
        self._region_box = box
        self._region_size = box[2] - box[0], box[3] - box[1]
        self._detector = detector
        self._tracker = Tracker(self._region_size, expects_blobs=detector is not None)

    def _get_scene(self) -> np.ndarray:
        assert self._detector is not None
        return self._detector.scene

    def _get_exposure(self) -> float:
        return self._exposure * (self._detector.gain if self._detector else 1)

    def _observe_track(self, track: Track, is_behind: bool) -> list[TrackPrediction]:
        """Sample the appearance and the crop of `track`. Return the prediction for an object that it has replaced."""
        state = self._states[track]
        predictions = []
        # Rain gives many short tracks, so a particle costs no crop before it is consistent.
        if track.is_detected and (track.evidence.is_consistent or not track.evidence.is_particle):
            truncated = is_truncated(track.box, self._region_size)
            continuity = Continuity.SAME
            last_seen = state.appearance.reference_time
            if state.appearance.is_sample_due(self._seconds):
                sample = Appearance.from_frame(self._pixels, track.box, truncated, self._get_exposure())
                continuity = state.appearance.add_sample(sample, self._seconds)
            if continuity is Continuity.REPLACED and state.id:
                predictions = self._predict_objects([state], is_behind)
                predictions = [replace(prediction, end=last_seen) for prediction in predictions]
                state = _ObjectState(track, last_seen, self._seconds, appearance=state.appearance)
                state.next_prediction_age = 0
                self._states[track] = state
            elif continuity is not Continuity.SAME:
                if state.crops.has_complete_crops:
                    state.earlier_crops = state.crops
                state.crops = CropSampler()
                state.observed_since = self._seconds
                state.prediction = None
                state.next_prediction_age = 0
            if not state.appearance.is_in_doubt:
                state.crops.add_detection(track.box, truncated, partial(self._make_crop, track))
        if not state.id and self._tracker.is_object(track):
            self._identify_object(track)
        return predictions

    def _identify_object(self, track: Track) -> _ObjectState:
        """Return the state of the object `track`, with the id of a suspended object that it matches, or a new one."""
        state = self._states[track]
        if state.id:
            return state
        matches = [earlier for earlier in self._suspended if self._is_same_object(earlier, state)]
        if not matches:
            state.id = next(self._track_ids)
            return state
        earlier = min(matches, key=lambda earlier: min(_measure_position_errors(earlier.track, track)))
        self._suspended.remove(earlier)
        state.id = earlier.id
        state.start = earlier.start
        state.is_reported = earlier.is_reported
        state.earlier_crops = earlier.crops if earlier.crops.has_complete_crops else earlier.earlier_crops
        return state

    def _is_same_object(self, earlier: _ObjectState, later: _ObjectState) -> bool:
        """Return whether the suspended object `earlier` could have become `later` during the interruption."""
        track = earlier.track
        if later.track.start <= track.end:  # Both were in view at once.
            return False
        side = get_mean_side(track.box)
        paused_error, _ = _measure_position_errors(track, later.track)
        was_paused = paused_error < 0.5 * side + _MAX_PAUSED_SECONDS * math.hypot(*track.velocity)
        expected_box = _extrapolate_box(track, later.track.start)
        is_expected_in_view = compute_coverage(expected_box, (0, 0, *self._region_size)) > 0
        has_stopped = math.hypot(*later.track.velocity) < 0.5 * side
        # Something that enters the frame after the interruption is a new object.
        has_entered = is_truncated(later.track.first_box, self._region_size) and not is_truncated(
            expected_box, self._region_size
        )
        is_reachable = was_paused or ((is_expected_in_view or has_stopped) and not has_entered)
        return is_reachable and any(
            sample.may_be_same_object(later_sample, earlier.appearance.is_rigid)
            for sample in earlier.appearance.recent
            for later_sample in later.appearance.recent
        )

    def _expire_suspended_objects(self) -> list[_ObjectState]:
        """Count the current frame, and return the suspended objects if they have not been found again in time."""
        if not self._suspended:
            return []
        times = self._resumed_frame_times
        times.append(self._seconds)
        if len(times) < _REIDENTIFICATION_FRAMES or times[-1] - times[0] < _REIDENTIFICATION_SECONDS:
            return []
        expired = self._suspended
        self._suspended = []
        return expired

    def _map_to_region(self, detections: Sequence[Box]) -> list[Detection]:
        """Return the detections that lie mostly inside the region, clipped to it and in its coordinates."""
        region_box = self._region_box
        clipped = (intersect_boxes(box, region_box) for box in detections if compute_coverage(box, region_box) > 0.5)
        return [Detection(translate_box(box, -region_box[0], -region_box[1])) for box in clipped if box]

    def _map_to_frame(self, box: Box) -> Box:
        return translate_box(box, *self._region_box[:2])

    def _crop_pixels(self, box: Box) -> np.ndarray:
        # An external detector's box is used unchanged, as `classify_boxes` and `add` would use it.
        if self._detector:
            box = expand_to_square(box, _CROP_SCALE, self._region_size)
        return self._pixels[get_slices(box)]

    def _make_crop(self, track: Track) -> Crop:
        isolated_frame = None
        if self._detector and self._crop_classifier.needs_full_frames:
            other_boxes = [other.box for other in self._states if other is not track and other.end == track.end]
            isolated_frame = self._detector.isolate_object(self._pixels, track.box, other_boxes)
        pixels = downscale_frame(self._crop_pixels(track.box), _MAX_CROP_PIXELS)
        return Crop(self._map_to_frame(track.box), pixels, isolated_frame)

    def _get_current_pixels(self, state: _ObjectState) -> np.ndarray:
        track = state.track
        framing = self._crop_classifier.framing
        if not track.is_detected or is_truncated(track.box, self._region_size) or state.appearance.is_in_doubt:
            return state.crops.select_crops(1)[0].get_pixels(framing)
        return self._make_crop(track).get_pixels(framing) if framing == "frame" else self._crop_pixels(track.box)

    def _predict_objects(self, states: Sequence[_ObjectState], is_behind: bool) -> list[TrackPrediction]:
        """Return the final prediction for each of `states` that has not had one."""
        predictions = []
        for state in states:
            if state.is_reported:
                continue
            state.is_reported = True
            sampler = state.crops if state.crops.has_complete_crops else state.earlier_crops or state.crops
            crops = sampler.select_crops(_CROPS_PER_PREDICTION)
            framing = self._crop_classifier.framing
            predictions.append(
                TrackPrediction(
                    camera=self._camera,
                    region=self._region,
                    id=state.id,
                    time=time.time(),
                    start=state.start,
                    end=state.track.end,
                    box=crops[len(crops) // 2].box,
                    prediction=self._crop_classifier.classify_crops(crops, is_behind),
                    views=tuple(crop.get_pixels(framing) for crop in crops),
                    framing=framing,
                )
            )
        return predictions


def _extrapolate_box(track: Track, seconds: float) -> Box:
    """Return the box of the ended `track` at the time `seconds`, if it has kept its velocity."""
    elapsed = seconds - track.end
    return translate_box(track.box, track.velocity[0] * elapsed, track.velocity[1] * elapsed)


def _measure_position_errors(earlier: Track, later: Track) -> tuple[float, float]:
    """Return the distances of the start of `later` from the last box of `earlier`, and from its extrapolated box."""
    start = get_center(later.first_box)
    return math.dist(start, get_center(earlier.box)), math.dist(
        start, get_center(_extrapolate_box(earlier, later.start))
    )
