"""Multi-object tracking of boxes, with one constant-velocity Kalman filter for each track."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .evidence import ClutterModel, TrackEvidence
from .geometry import (
    Box,
    Detection,
    Size,
    clip_box,
    compute_coverage,
    compute_gap,
    get_area,
    get_center,
    get_mean_side,
    merge_boxes,
    translate_box,
)

_CONFIRMATION_FRAMES = 3  # For a moving object.
_CONFIRMATION_SECONDS = 0.19  # For any object.
# A track ends when it has been undetected for a quarter of its age, within these bounds.
_MIN_TIMEOUT_SECONDS = 0.15
_MAX_TIMEOUT_SECONDS = 1.5
_INITIAL_SPEED_STD = 2.5  # In frame lengths per second.
_MAX_SQUARED_MAHALANOBIS_DISTANCE = 12.0
_MAX_SIZE_CHANGE = 3.0  # In standard deviations.
_MIN_PENETRATION = 0.08  # As a fraction of the shorter side of the frame.
# A box may be a fragment of a larger one up to this ratio of areas, and up to this gap relative to the larger side.
_MAX_FRAGMENT_AREA_RATIO = 0.5
_MAX_FRAGMENT_GAP = 0.4
_MAX_PARTICLE_AREA_RATIO = 0.15
_MAX_PARTICLE_GROWTH = 2.0  # Of its thickness.


class Track:
    """The trajectory of one object.

    The two axes share one covariance matrix, so the Kalman filter works on scalars.

    Args:
        detection: The first detection.
        time: Its time in seconds.
        velocity: The initial estimate, (x, y) in pixels per second.
        frame_size: The (width, height) of the frames.

    Attributes:
        first_box: The box of the first detection.
        box: The last known box.
        predicted_box: The box that the filter predicts for the current frame.
        position_variance: The variance of the position on each axis.
        velocity: The estimated (x, y) velocity in pixels per second.
        start: The time of the first detection.
        end: The last time that the object was in view.
        hit_count: The number of detections.
        isolated_count: The number of frames in which it was too far from any larger box to be a fragment of it.
        max_penetration: The farthest it has entered the frame, as a fraction of the frame's shorter side.
        is_detected: Whether it has a detection of its own in the current frame.
        evidence: The evidence that it is one object.
    """

    def __init__(self, detection: Detection, time: float, velocity: tuple[float, float], frame_size: Size) -> None:
        self.first_box = self.box = self.predicted_box = detection.box
        self.position_variance = float(_compute_measurement_variance(get_mean_side(detection.box)))
        self.velocity = velocity
        self.start = time
        self.end = time
        self.hit_count = 1
        self.isolated_count = 0
        self.max_penetration = 0.0
        self.is_detected = True
        self.evidence = TrackEvidence(frame_size)
        self.evidence.add_detection(detection, time, math.inf, is_truncated(detection.box, frame_size))
        self._frame_size = frame_size
        self._offset = 0.0, 0.0  # The filter's position relative to `box`.
        self._covariance = 0.0  # Between the position and the velocity.
        self._velocity_variance = (_INITIAL_SPEED_STD * max(frame_size)) ** 2

    @property
    def is_confirmed(self) -> bool:
        """Whether the track has persisted or has moved. A flicker does neither."""
        has_moved = self.hit_count >= _CONFIRMATION_FRAMES and compute_coverage(self.first_box, self.box) < 0.5
        has_persisted = self.hit_count > 1 and self.end - self.start >= _CONFIRMATION_SECONDS
        return has_moved or has_persisted

    @property
    def is_distinct(self) -> bool:
        """Whether the track has been isolated long enough, and is consistent enough, to be a separate object."""
        return self.isolated_count >= _CONFIRMATION_FRAMES and self.evidence.is_consistent

    def predict_state(self, elapsed: float) -> None:
        """Advance the filter by `elapsed` seconds, and update `predicted_box`."""
        # In one second, the velocity may change by about its own magnitude plus a few times the object's size.
        noise = (math.hypot(*self.velocity) + 3 * get_mean_side(self.box)) ** 2 * elapsed
        self.position_variance += elapsed * (2 * self._covariance + elapsed * (self._velocity_variance + noise / 4))
        self._covariance += elapsed * (self._velocity_variance + noise / 2)
        self._velocity_variance += noise
        self._offset = self._offset[0] + elapsed * self.velocity[0], self._offset[1] + elapsed * self.velocity[1]
        self.predicted_box = translate_box(self.box, *self._offset)
        self.is_detected = False

    def correct_state(self, detection: Detection, x: float, y: float, time: float) -> None:
        """Update the filter with a `detection` at `time` that lies (`x`, `y`) pixels from the predicted box."""
        side = max(get_mean_side(detection.box), get_mean_side(self.box))
        variance = self.position_variance + _compute_measurement_variance(side)
        position_gain = self.position_variance / variance
        velocity_gain = self._covariance / variance
        self._offset = (position_gain - 1) * x, (position_gain - 1) * y
        self.velocity = self.velocity[0] + velocity_gain * x, self.velocity[1] + velocity_gain * y
        self._velocity_variance -= velocity_gain * self._covariance
        self._covariance *= 1 - position_gain
        self.position_variance *= 1 - position_gain

        self.box = detection.box
        self.end = time
        self.hit_count += 1
        self.is_detected = True
        self.evidence.add_detection(detection, time, math.hypot(x, y), is_truncated(self.box, self._frame_size))

    def constrain_to_blob(self, blob: Box, time: float) -> None:
        """Move the predicted box into `blob`, the single detection at `time` of several objects that touch."""
        box = self.predicted_box
        x, y = (max(blob[axis] - box[axis], 0) + min(blob[axis + 2] - box[axis + 2], 0) for axis in (0, 1))
        self.box = translate_box(box, x, y)
        self.end = time
        self._offset = 0.0, 0.0


class Tracker:
    """Associates the detections of consecutive frames.

    Args:
        frame_size: The (width, height) of the frames.
        expects_blobs: Whether detections come from background subtraction. One object may then give several boxes,
            and objects that touch give one box.

    Attributes:
        tracks: The active tracks, including unconfirmed ones.
    """

    def __init__(self, frame_size: Size, expects_blobs: bool) -> None:
        self.tracks: list[Track] = []
        self._frame_size = frame_size
        self._expects_blobs = expects_blobs
        self._clutter = ClutterModel(frame_size)
        self._last_velocity = 0.0, 0.0  # On a conveyor belt, the next object has the velocity of the last one.
        self._last_time = 0.0

    @property
    def particle_thickness(self) -> float:
        """The thickness of the rain or the snow in pixels, or 0 if none falls."""
        return self._clutter.particle_thickness

    def update_tracks(self, detections: Sequence[Detection], time: float) -> list[Track]:
        """Process the detections of one frame.

        Args:
            detections: The detections in the frame.
            time: The time of the frame, in seconds.

        Returns:
            The tracks of the objects that have left.
        """
        elapsed = min(time - self._last_time, _MAX_TIMEOUT_SECONDS)
        self._last_time = time
        for track in self.tracks:
            track.predict_state(elapsed)

        blobs = [detection for detection in detections if not detection.is_separated]
        candidates = list(self.tracks)
        if self._expects_blobs:
            blobs = self._merge_fragments(blobs)
            self._resolve_shared_blobs(blobs, candidates, time)
        self._match_detections(candidates, blobs + [item for item in detections if item.is_separated], time)
        self._update_statistics([blob.box for blob in blobs])

        if self._expects_blobs:
            self.tracks = [track for track in self.tracks if not self._is_absorbed_fragment(track, blobs, time)]
        remaining = []
        ended = []
        for track in self.tracks:
            has_left = self._has_left(track, time, elapsed)
            is_object = self.is_object(track)
            if track.isolated_count > track.hit_count / 2:  # A glint on an object is no sign of rain.
                self._clutter.add_vote(track.evidence, is_object, has_left, time)
            if not has_left:
                remaining.append(track)
            elif is_object:
                ended.append(track)
        self.tracks = remaining
        self._clutter.update_precipitation(time)
        return ended

    def finish_tracks(self) -> list[Track]:
        """End all tracks, and return those that are objects."""
        ended = self.tracks
        self.tracks = []
        return list(filter(self.is_object, ended))

    def is_object(self, track: Track) -> bool:
        """Return whether `track` is an object, and not a flicker, a fragment, a particle or a blob on the edge."""
        if not self._expects_blobs:
            return track.is_confirmed
        evidence = track.evidence
        if not evidence.is_consistent or self._clutter.is_precipitation(evidence):
            return False
        is_isolated = track.isolated_count > min(track.hit_count / 2, 2 * _CONFIRMATION_FRAMES)
        (start_x, start_y), (x, y) = get_center(track.first_box), get_center(track.box)
        has_entered = track.max_penetration > _MIN_PENETRATION and evidence.is_travel_sufficient(
            x - start_x, y - start_y
        )
        return track.is_confirmed and is_isolated and has_entered

    def _match_detections(self, tracks: list[Track], detections: list[Detection], time: float) -> None:
        """Assign `detections` to `tracks` in order of cost, and start a track for each one that remains."""
        unmatched = dict(enumerate(detections))
        matches = []
        if tracks and detections:
            costs, innovations = _compute_costs(tracks, detections, self._frame_size)
            thicknesses = [detection.thickness for detection in detections]
            costs[np.array([self._get_max_thickness(track) for track in tracks])[:, None] < thicknesses] = math.inf
            for pair in np.argsort(costs, axis=None, kind="stable")[: np.isfinite(costs).sum()].tolist():
                row, column = divmod(pair, len(detections))
                if column in unmatched and not tracks[row].is_detected:
                    x, y = innovations[row, column].tolist()
                    tracks[row].correct_state(detections[column], x, y, time)
                    matches.append((tracks[row].evidence, unmatched.pop(column), math.hypot(x, y)))
        for detection in unmatched.values():
            self.tracks.append(Track(detection, time, self._last_velocity, self._frame_size))
            matches.append((self.tracks[-1].evidence, detection, math.inf))
        if self._expects_blobs:
            self._clutter.add_frame(matches)

    def _get_max_thickness(self, track: Track) -> float:
        """Return the thickest blob that `track` may take. A snowflake must not become the object that it touches."""
        is_airborne = track.evidence.is_particle and not self.is_object(track)
        return _MAX_PARTICLE_GROWTH * track.evidence.thickness if is_airborne else math.inf

    def _update_statistics(self, blobs: Sequence[Box]) -> None:
        for track in self.tracks:
            if not track.is_detected:
                continue
            if not any(_is_possible_fragment(track.box, blob) for blob in blobs):
                track.isolated_count += 1
            track.max_penetration = max(track.max_penetration, _measure_penetration(track.box, self._frame_size))
            if self.is_object(track) and not is_truncated(track.box, self._frame_size):
                self._last_velocity = track.velocity

    def _is_absorbed_fragment(self, track: Track, blobs: Sequence[Detection], time: float) -> bool:
        """Return whether `track` is new, and has disappeared where another object is."""
        if track.end >= time or track.hit_count >= 2 * _CONFIRMATION_FRAMES:
            return False
        return any(compute_coverage(track.predicted_box, blob.box) > 0.5 for blob in blobs)

    def _has_left(self, track: Track, time: float, elapsed: float) -> bool:
        if track.end == time:
            return False
        timeout = min(max((track.end - track.start) / 4, _MIN_TIMEOUT_SECONDS), _MAX_TIMEOUT_SECONDS)
        is_outside_frame = compute_coverage(track.predicted_box, (0, 0, *self._frame_size)) == 0
        return is_outside_frame or time - track.end > max(timeout, 1.5 * elapsed)

    def _merge_fragments(self, blobs: list[Detection]) -> list[Detection]:
        """Merge the blobs that are fragments of one object, unless two objects are predicted there."""
        groups: list[tuple[Detection, Track | None]] = []
        for blob in sorted(blobs, key=lambda blob: get_area(blob.box), reverse=True):
            owner = self._find_owner(blob.box)
            for index, (group, group_owner) in enumerate(groups):
                if owner and owner is group_owner:
                    is_fragment = compute_gap(blob.box, group.box) < _MAX_FRAGMENT_GAP * get_mean_side(group.box)
                else:
                    is_separate_object = owner and owner.is_distinct and group_owner
                    is_fragment = _is_possible_fragment(blob.box, group.box) and not is_separate_object
                if is_fragment:
                    box = merge_boxes([group.box, blob.box])
                    merged = Detection(
                        box, max(group.thickness, blob.thickness), group.is_particle and blob.is_particle
                    )
                    groups[index] = merged, group_owner or owner
                    break
            else:
                groups.append((blob, owner))
        return [group for group, _ in groups]

    def _find_owner(self, box: Box) -> Track | None:
        """Return the best of the tracks whose predicted box contains most of `box`, or None."""
        owners = [
            track for track in self.tracks if track.hit_count > 1 and compute_coverage(box, track.predicted_box) > 0.6
        ]
        return max(owners, key=lambda track: (track.is_distinct, _compute_overlap(box, track)), default=None)

    def _resolve_shared_blobs(self, blobs: list[Detection], candidates: list[Track], time: float) -> None:
        """Handle each blob that contains several tracks: distinct tracks stay separate, and the others were fragments.

        Resolved entries are removed from `blobs` and `candidates`.
        """
        tracks_by_blob: dict[Detection, list[Track]] = {}
        for track in candidates:
            if track.hit_count == 1:
                continue
            blob = max(blobs, key=lambda blob, track=track: _compute_overlap(blob.box, track), default=None)
            if blob and compute_coverage(clip_box(track.predicted_box, self._frame_size), blob.box) > 0.6:
                tracks_by_blob.setdefault(blob, []).append(track)
        for blob, tracks in tracks_by_blob.items():
            large_tracks = [track for track in tracks if not self._is_particle_over(track, blob)]
            objects = [track for track in large_tracks if track.is_distinct] or large_tracks[:1]
            for track in tracks:
                if track not in objects:
                    self.tracks.remove(track)
                    candidates.remove(track)
            if len(objects) > 1:
                blobs.remove(blob)
                for track in objects:
                    track.constrain_to_blob(blob.box, time)
                    candidates.remove(track)

    def _is_particle_over(self, track: Track, blob: Detection) -> bool:
        """Return whether `track` is a particle in front of a larger object, which it must not take or travel with."""
        if track.evidence.is_settled or not track.evidence.is_particle:
            return False
        is_much_thinner = self._get_max_thickness(track) < blob.thickness
        return is_much_thinner or get_area(track.box) <= _MAX_PARTICLE_AREA_RATIO * get_area(blob.box)


def is_truncated(box: Box, frame_size: Size) -> bool:
    """Return whether `box` touches an edge of a frame of `frame_size`."""
    return min(box[0], box[1], frame_size[0] - box[2], frame_size[1] - box[3]) <= _get_edge_margin(frame_size)


def _compute_costs(
    tracks: Sequence[Track], detections: Sequence[Detection], frame_size: Size
) -> tuple[np.ndarray, np.ndarray]:
    """Compare each track with each detection.

    Returns:
        Twice the negative log-likelihood that the detection is that object, or infinity if it cannot be, as
        [tracks, detections]; and the offset of the detection from the predicted box, as [tracks, detections, 2].
    """
    boxes = np.array([detection.box for detection in detections], float)[None]
    last_boxes = np.array([track.box for track in tracks], float)[:, None]
    predicted_boxes = np.array([track.predicted_box for track in tracks], float)[:, None]
    areas, last_areas = ((values[..., 2:] - values[..., :2]).prod(2) for values in (boxes, last_boxes))

    # The offset is measured on the sides that the frame does not truncate.
    margin = _get_edge_margin(frame_size)
    is_start_visible = np.minimum(boxes, last_boxes)[..., :2] > margin
    is_end_visible = np.maximum(boxes, last_boxes)[..., 2:] < np.subtract(frame_size, margin)
    end_weights = 0.5 + 0.5 * is_end_visible - 0.5 * is_start_visible
    offsets = boxes - predicted_boxes
    innovations = (1 - end_weights) * offsets[..., :2] + end_weights * offsets[..., 2:]

    variances = np.array([track.position_variance for track in tracks])[:, None]
    variances = variances + _compute_measurement_variance(np.sqrt(np.maximum(areas, last_areas)))
    squared_lengths = (innovations**2).sum(2)
    squared_distances = squared_lengths / variances
    is_size_certain = (is_start_visible & is_end_visible).all(2)
    size_changes = np.log(areas / last_areas) / np.where(is_size_certain, 0.5, 1.5)
    costs = squared_distances + 2 * np.log(variances) + size_changes**2

    overlap_sides = np.minimum(boxes, predicted_boxes)[..., 2:] - np.maximum(boxes, predicted_boxes)[..., :2]
    overlaps = overlap_sides.clip(0).prod(2)
    is_far = (squared_distances > _MAX_SQUARED_MAHALANOBIS_DISTANCE) | (squared_lengths > (0.4 * max(frame_size)) ** 2)
    costs[is_far & (overlaps < 0.5 * last_areas)] = math.inf
    # Only an overlap links a particle with anything else, and an object with a detection of a very different size.
    is_particle = np.array([detection.is_particle for detection in detections])
    was_particle = np.array([track.evidence.is_particle for track in tracks])[:, None]
    is_different = (is_particle != was_particle) | (np.abs(size_changes) > _MAX_SIZE_CHANGE)
    costs[is_different & (overlaps == 0)] = math.inf

    # The track of an object that has left must not live on in the rain.
    is_separated = np.array([detection.is_separated for detection in detections])
    thicknesses = np.array([detection.thickness for detection in detections])
    is_too_thin = _MAX_PARTICLE_GROWTH * thicknesses < np.array([track.evidence.thickness for track in tracks])[:, None]
    is_settled = np.array([track.evidence.is_settled for track in tracks])[:, None]
    costs[is_separated & (is_too_thin | (is_settled & (overlaps < 0.5 * last_areas)))] = math.inf
    return costs, innovations


def _compute_measurement_variance(side: Any) -> Any:
    """Return the variance of the measured position of a box with the mean `side`, a number or an array."""
    return (0.1 * side + 1) ** 2


def _measure_penetration(box: Box, frame_size: Size) -> float:
    if not is_truncated(box, frame_size):
        return 1.0
    return min(box[2], box[3], frame_size[0] - box[0], frame_size[1] - box[1]) / min(frame_size)


def _get_edge_margin(frame_size: Size) -> float:
    return max(frame_size) / 100


def _compute_overlap(box: Box, track: Track) -> float:
    return compute_coverage(box, track.predicted_box) * compute_coverage(track.predicted_box, box)


def _is_possible_fragment(box: Box, larger_box: Box) -> bool:
    """Return whether `box` may be part of `larger_box`. The more similar their areas, the smaller the allowed gap."""
    area_ratio = get_area(box) / get_area(larger_box)
    max_gap = _MAX_FRAGMENT_GAP * max(1 - area_ratio / _MAX_FRAGMENT_AREA_RATIO, 0) * get_mean_side(larger_box)
    return area_ratio < 1 and compute_gap(box, larger_box) < max_gap
