"""The evidence that a track is one object, and not rain, snow, an insect or noise.

Three tests apply to small or thin things. Their motion must be more predictable than a chance chain of look-alike
detections. If they are fast for their size, they must cross the frame on a smooth path and keep their size. And they
must not be part of the precipitation.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .geometry import Detection, Size, get_center, get_mean_side

# Lengths are fractions of the longer side of the frame, unless they are named otherwise.
_RESOLUTION = 1 / 320  # One pixel of the downscaled frame.
_MAX_SMALL_THICKNESS = 0.08
_MAX_SMALL_SIDE = 0.15
_MIN_WIDE_THICKNESS = 0.3  # Relative to the side of the box. A thinner detection counts as small at any side.
_MAX_FLAKE_THICKNESS = 0.05
_MAX_SAMPLE_COUNT = 256
_VELOCITY_WINDOW_SECONDS = 0.25

_CLUTTER_WINDOW_FRAMES = 10
_MAX_LOOK_ALIKE_RATIO = 1.8  # Of the widths, and of the heights.
_HIT_COST = 2.0  # In nats. A chance hit gains 1 on average, so a chance chain loses evidence.
_MIN_EVIDENCE = 11.0  # In nats, for one look-alike detection per frame.

_MAX_SLOW_SPEED = 3.0  # In object sizes per second.
_MIN_SLOW_FRACTION = 0.7  # Of the detections.
_MIN_SETTLED_SECONDS = 1.0  # Of slow motion.
_MIN_SETTLED_COUNT = 4  # Of large detections.
_MAX_AREA_FLICKER = 0.35  # The median change of the log area between frames.
_MAX_STEP_VARIATION = 0.35  # The median change of the step between frames, relative to the step.
_MAX_PATH_DEVIATION = 0.15  # From a parabola, in object sizes.
_MIN_CURVE_SAMPLE_COUNT = 8  # With fewer samples, the path must be a straight line.
# The sagitta of the path relative to its length, and the length relative to the frame's, by `is_particle`.
_MAX_SAGITTA = {False: 0.25, True: 0.06}
_MIN_TRAVEL = {False: 0.3, True: 0.5}

_MIN_FALL_SLOPE = 0.5  # The downward speed divided by the horizontal speed.
_MIN_STREAK_ELONGATION = 2.5
_VOTE_LIFETIME_SECONDS = 5.0
_MAX_VOTE_COUNT = 200
_MIN_PRECIPITATION_VOTES = 4
_VELOCITY_TOLERANCE = 0.12  # Between two parts on one belt, relative to their speed.
_PERSPECTIVE_TOLERANCE = 0.7  # The further tolerance between the top and the bottom of the frame.
_MIN_DISAGREEMENT_FRACTION = 0.4


class _Sample(NamedTuple):
    time: float
    x: float
    y: float
    width: float
    height: float
    thickness: float
    residual: float  # The distance from the predicted position.
    is_truncated: bool


class TrackEvidence:
    """The detections of one track, and the tests on them.

    Args:
        frame_size: The (width, height) of the frames.

    Attributes:
        clutter_rate: The highest number of unpredictable look-alike detections per frame that was seen beside it.
        velocity: The mean (x, y) velocity of the last quarter of a second, in pixels per second.
        is_consistent: Whether its motion and its size are those of one object.
        is_settled: Whether it is large, or has been slow for a while. No later motion counts against it then.
        comparison_count: The number of frames in which its velocity was compared with that of another particle.
        disagreement_count: The number of those in which no belt could have moved both.
    """

    def __init__(self, frame_size: Size) -> None:
        self.clutter_rate = 0.0
        self.velocity = 0.0, 0.0
        self.is_consistent = False
        self.is_settled = False
        self.comparison_count = 0
        self.disagreement_count = 0
        self._frame_size = frame_size
        self._frame_length = max(frame_size)
        self._resolution = max(_RESOLUTION * self._frame_length, 1)
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLE_COUNT)
        self._window: deque[_Sample] = deque()
        self._count = 0
        self._particle_count = 0
        self._large_count = 0
        self._slow_count = 0
        self._falling_count = 0
        self._streak_count = 0
        self._thickness_sum = 0.0
        self._slow_start = math.inf

    @property
    def is_particle(self) -> bool:
        """Whether most of its detections look like a particle."""
        return self._particle_count > self._count / 2

    @property
    def thickness(self) -> float:
        """The mean thickness of its detections, in pixels."""
        return self._thickness_sum / self._count

    @property
    def is_falling(self) -> bool:
        """Whether it is a particle that has mostly moved downward."""
        return self.is_particle and self._falling_count > 0.6 * (self._count - 1)

    @property
    def is_flake(self) -> bool:
        """Whether it is falling, and as thin as a snowflake."""
        return self.is_falling and self.thickness <= _MAX_FLAKE_THICKNESS * self._frame_length

    @property
    def is_streak(self) -> bool:
        """Whether it is a falling particle that its speed has blurred into a line, as a raindrop is."""
        return self.is_falling and self._streak_count > (self._count - 1) / 2

    @property
    def last_y(self) -> float:
        """The vertical position of the last detection."""
        return self._samples[-1].y

    def add_detection(self, detection: Detection, time: float, residual: float, is_truncated: bool) -> None:
        """Record a `detection` at `time`, which was `residual` pixels from its predicted position."""
        x1, y1, x2, y2 = detection.box
        side = get_mean_side(detection.box)
        sample = _Sample(
            time, *get_center(detection.box), x2 - x1, y2 - y1, detection.thickness, residual, is_truncated
        )
        self._samples.append(sample)
        self._window.append(sample)
        while len(self._window) > 2 and time - self._window[1].time >= _VELOCITY_WINDOW_SECONDS:
            self._window.popleft()

        self._count += 1
        self._particle_count += detection.is_particle
        self._thickness_sum += detection.thickness
        is_wide = side > _MAX_SMALL_SIDE * self._frame_length and detection.thickness > _MIN_WIDE_THICKNESS * side
        is_large = detection.thickness > _MAX_SMALL_THICKNESS * self._frame_length or is_wide
        self._large_count += is_large and not detection.is_particle
        if self._count > 1:
            self._measure_motion(sample, side)

    def update_tests(self) -> None:
        """Update `is_consistent` and `is_settled` after a new detection."""
        if self.is_settled:
            return
        is_large = self._large_count > self._count / 2
        self.is_consistent = is_large or (self._is_significant() and (self._is_slow() or self._is_path_smooth()))
        slow_seconds = self._samples[-1].time - self._slow_start
        is_large_for_certain = is_large and self._large_count >= _MIN_SETTLED_COUNT
        has_rested = slow_seconds >= _MIN_SETTLED_SECONDS and not self.is_falling and self._is_significant()
        if is_large_for_certain or has_rested:
            self.is_settled = self.is_consistent = True

    def is_travel_sufficient(self, x: float, y: float) -> bool:
        """Return whether a displacement of (`x`, `y`) pixels is enough. A small, fast object must cross the frame."""
        if self.is_settled or self._large_count > self._count / 2 or self._is_slow():
            return True
        if not self.is_particle and self._samples[-1].time - self._samples[0].time >= _MIN_SETTLED_SECONDS:
            return True
        return max(abs(x) / self._frame_size[0], abs(y) / self._frame_size[1]) >= _MIN_TRAVEL[self.is_particle]

    def _measure_motion(self, sample: _Sample, side: float) -> None:
        first = self._window[0]
        elapsed = max(sample.time - first.time, 1e-3)
        x_speed = (sample.x - first.x) / elapsed
        y_speed = (sample.y - first.y) / elapsed
        self.velocity = x_speed, y_speed

        # The extent of the path, unlike its net displacement, is large for a zigzag.
        xs = [earlier.x for earlier in self._window]
        ys = [earlier.y for earlier in self._window]
        extent = math.hypot(max(xs) - min(xs), max(ys) - min(ys))
        if extent - self._resolution <= _MAX_SLOW_SPEED * side * elapsed:
            self._slow_count += 1
            self._slow_start = min(self._slow_start, sample.time)
        else:
            self._slow_start = math.inf

        if y_speed > max(_MIN_FALL_SLOPE * abs(x_speed), 0.5 * side):
            self._falling_count += 1
            # The length of the box along the motion.
            length = (sample.width * abs(x_speed) + sample.height * y_speed) / math.hypot(x_speed, y_speed)
            self._streak_count += y_speed > self._frame_size[1] and length > _MIN_STREAK_ELONGATION * sample.thickness

    def _is_slow(self) -> bool:
        return self._slow_count > _MIN_SLOW_FRACTION * (self._count - 1) and not self.is_flake

    def _is_significant(self) -> bool:
        """Return whether a run of detections is too close to the predictions to be a chance chain through clutter."""
        if not self.clutter_rate:
            return True
        density = self.clutter_rate / math.prod(self._frame_size)
        min_evidence = _MIN_EVIDENCE + math.log(self.clutter_rate)
        evidence = 0.0
        for sample in self._samples:
            # The probability that clutter lies at least as close to the prediction.
            chance = min(density * math.pi * (sample.residual**2 + self._resolution**2), 1)
            evidence = max(evidence - math.log(chance) - _HIT_COST, 0)
            if evidence >= min_evidence:
                return True
        return False

    def _is_path_smooth(self) -> bool:
        """Return whether the size is steady, and the path is a line or a gentle curve that is followed steadily."""
        samples = [sample for sample in self._samples if not sample.is_truncated]
        if len(samples) < 3:
            samples = self._samples
        if len(samples) < 3:
            return False
        times, xs, ys, widths, heights = np.array(samples).T[:5]
        areas = widths * heights
        if _get_median(np.abs(np.diff(np.log(areas)))) > _MAX_AREA_FLICKER and samples is not self._samples:
            return False

        # Timestamps jitter, so the shape of the path is tested without them.
        points = xs + 1j * ys
        chord = points[-1] - points[0]
        length = max(abs(chord), self._resolution)
        points = (points - points[0]) * np.conj(chord) / length
        side = math.sqrt(_get_median(areas))
        tolerance = _MAX_PATH_DEVIATION * side + 0.5 * self._resolution
        degree = 2 if len(points) >= _MIN_CURVE_SAMPLE_COUNT else 1
        design = np.vander(points.real / length, degree + 1)
        coefficients = np.linalg.lstsq(design, points.imag, rcond=None)[0]
        deviations = np.sort(np.abs(design @ coefficients - points.imag))
        is_curved = degree == 2 and abs(coefficients[0]) / 4 > _MAX_SAGITTA[self.is_particle] * length
        if is_curved or deviations[int(0.8 * len(deviations))] > tolerance:
            return False

        steps = np.diff(points.real)
        if (np.maximum.accumulate(points.real) - points.real).max() > 0.5 * side + self._resolution:
            return False
        max_variation = _MAX_STEP_VARIATION * _get_median(np.abs(steps)) + tolerance
        # A missed frame lengthens a step, but leaves its speed unchanged.
        intervals = np.diff(times).clip(1e-3)
        timed_steps = steps / intervals * _get_median(intervals)
        return min(_get_median(np.abs(np.diff(values))) for values in (steps, timed_steps)) <= max_variation


class ClutterModel:
    """The recent detections that no track predicted, and whether rain or snow is falling.

    Args:
        frame_size: The (width, height) of the frames.

    Attributes:
        particle_thickness: The thickness of the thicker drops or flakes in pixels, or 0 if there is no precipitation.
    """

    def __init__(self, frame_size: Size) -> None:
        self.particle_thickness = 0.0
        self._frame_size = frame_size
        self._unpredicted: deque[list[tuple[TrackEvidence, float, float]]] = deque(maxlen=_CLUTTER_WINDOW_FRAMES)
        # The time of each recent track's vote, and whether it votes for precipitation.
        self._votes: dict[TrackEvidence, tuple[float, bool]] = {}

    def add_frame(self, matches: Sequence[tuple[TrackEvidence, Detection, float]]) -> None:
        """Record a frame's detections, each with its track and its residual, and update the tracks' tests."""
        unpredicted = []
        for evidence, detection, residual in matches:
            if residual > 0.5 * get_mean_side(detection.box):
                unpredicted.append((evidence, *_get_log_size(detection)))
        self._unpredicted.append(unpredicted)

        clutter = [entry for frame in self._unpredicted for entry in frame if not entry[0].is_consistent]
        clutter_sizes = np.array([entry[1:] for entry in clutter]).reshape(-1, 2)
        clutter_ids = np.array([id(entry[0]) for entry in clutter])
        for evidence, detection, residual in matches:
            if evidence.is_settled or residual == math.inf:
                continue
            is_look_alike = np.abs(clutter_sizes - _get_log_size(detection)).max(1) < math.log(_MAX_LOOK_ALIKE_RATIO)
            count = np.count_nonzero(is_look_alike & (clutter_ids != id(evidence)))
            evidence.clutter_rate = max(evidence.clutter_rate, count / _CLUTTER_WINDOW_FRAMES)
            if not self.is_precipitation(evidence):
                evidence.update_tests()
        self._compare_velocities([evidence for evidence, _, residual in matches if residual < math.inf])

    def add_vote(self, evidence: TrackEvidence, is_object: bool, has_ended: bool, time: float) -> None:
        """Count a track for precipitation if it is a particle that no belt carries, or against if it is an object."""
        disagrees = evidence.disagreement_count > _MIN_DISAGREEMENT_FRACTION * max(evidence.comparison_count, 5)
        if evidence.is_streak or (evidence.is_flake and disagrees):
            self._votes[evidence] = time, True
        elif is_object:
            self._votes[evidence] = time, False
        elif has_ended and evidence.is_particle:
            # A flake that was rejected only because it snows must not keep that state alive.
            agrees = evidence.is_flake and evidence.comparison_count >= 5
            self._votes[evidence] = time, not agrees

    def update_precipitation(self, time: float) -> None:
        """Update `particle_thickness` from the majority of the votes of the last seconds before `time`."""
        self._votes = {key: vote for key, vote in self._votes.items() if time - vote[0] < _VOTE_LIFETIME_SECONDS}
        while len(self._votes) > _MAX_VOTE_COUNT:
            del self._votes[next(iter(self._votes))]
        thicknesses = sorted(evidence.thickness for evidence, (_, is_for) in self._votes.items() if is_for)
        is_precipitating = len(thicknesses) >= max(_MIN_PRECIPITATION_VOTES, len(self._votes) / 2)
        self.particle_thickness = thicknesses[int(0.9 * len(thicknesses))] if is_precipitating else 0.0

    def is_precipitation(self, evidence: TrackEvidence) -> bool:
        """Return whether a track is a raindrop, or falls among particles that are about as thick."""
        return evidence.is_streak or (evidence.is_falling and evidence.thickness < 1.5 * self.particle_thickness)

    def _compare_velocities(self, tracks: Sequence[TrackEvidence]) -> None:
        """Compare each flake with the one that is nearest in height. On a belt, the two have the same velocity."""
        flakes = sorted((evidence for evidence in tracks if evidence.is_flake), key=lambda evidence: evidence.last_y)
        for index, flake in enumerate(flakes):
            neighbors = flakes[max(index - 1, 0) : index] + flakes[index + 1 : index + 2]
            neighbor = min(neighbors, key=lambda other, y=flake.last_y: abs(other.last_y - y), default=None)
            if neighbor is None:
                continue
            height_difference = abs(neighbor.last_y - flake.last_y) / self._frame_size[1]
            tolerance = _VELOCITY_TOLERANCE + _PERSPECTIVE_TOLERANCE * height_difference
            speed = max(math.hypot(*flake.velocity), math.hypot(*neighbor.velocity))
            flake.comparison_count += 1
            flake.disagreement_count += math.dist(flake.velocity, neighbor.velocity) > tolerance * speed


def _get_log_size(detection: Detection) -> tuple[float, float]:
    x1, y1, x2, y2 = detection.box
    return math.log(x2 - x1), math.log(y2 - y1)


def _get_median(values: np.ndarray) -> float:
    """Return the upper median. `np.median` is several times slower at this size."""
    return float(np.sort(values)[len(values) // 2])
