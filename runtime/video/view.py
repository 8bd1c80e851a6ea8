"""Detection of a lasting change of view, as when a fixed camera is bumped or turned."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .geometry import (
    Box,
    Size,
    expand_box,
    get_slices,
    intersect_boxes,
    make_scale_matrix,
    make_translation_matrix,
    scale_box,
)
from .opencv import cv2

MIN_DISPLACEMENT = 0.02  # Of the longer side of the frame. The background model compensates for a smaller one.
SETTLING_SECONDS = 0.8  # A displaced view must be still for this long.

_GRID_LENGTH = 16  # Cells along the longer side.
_CELL_SIZE = 10  # In pixels of the detail image.
_MAX_DETAIL = 0.05  # In log brightness. Clipping keeps a few strong edges from dominating.
_MIN_TEXTURE_ENERGY = 0.006**2  # The mean squared detail of a textured cell.
_MIN_CELL_CORRELATION = 0.5
_MIN_VOTE_MARGIN = 0.25  # Between the correlations of a cell in place and after the displacement.
_MIN_VOTE_COUNT = 4
_MIN_VOTE_RATIO = 4  # Of the cells that have moved to those that have stayed.
_MIN_ALIGNED_FRACTION = 0.4  # Of the textured cells that both views show.
_MIN_SPAN = 0.5  # Of the frame, for the cells that show a change of view.
_MAX_SHIFT = 0.6  # Of each side.
_MIN_CORNER_COUNT = 8

_MIN_UNCHANGED_SIMILARITY = 0.75
_MIN_VISIBLE_SIMILARITY = 0.3
_MAX_SIMILARITY_DROP = 0.15  # A larger drop between two frames is examined at once.
_EXAMINATION_INTERVAL_SECONDS = 0.2
_MIN_SETTLING_FRAMES = 3
_MAX_SETTLED_DRIFT = 0.006  # Of the longer side, between the two halves of the settling time.
_MAX_UNRELATED_MATCH_FRACTION = 0.2
_MIN_UNRELATED_CELL_COUNT = 12
_UNRELATED_SETTLING_SECONDS = 3.0
_TIME_CONSTANT_SECONDS = 4.0
_UPDATE_INTERVAL_SECONDS = 0.2
_REFERENCE_FRAME_COUNT = 5


@dataclass(frozen=True, eq=False)
class ViewChange:
    """A change of view that has settled.

    Attributes:
        start: When it began, in seconds since the start of the source.
        matrix: The 3 x 3 affine map from the old frames to the new ones, or None if the views are unrelated.
    """

    start: float
    matrix: np.ndarray | None


class ViewMonitor:
    """Compares the frames of a camera with a running average of their fine detail, which lighting does not change.

    Args:
        initial_frames: The first frames of the view, BGR uint8. Later frames may have another resolution.

    Attributes:
        change_start: The time since which the view has been displaced or unrelated, or None.
    """

    def __init__(self, initial_frames: Sequence[np.ndarray]) -> None:
        height, width = initial_frames[0].shape[:2]
        columns, rows = (max(round(_GRID_LENGTH * side / max(width, height)), 1) for side in (width, height))
        self._grid_size = columns, rows
        self._size = _CELL_SIZE * columns, _CELL_SIZE * rows
        indices = np.unique(np.linspace(0, len(initial_frames) - 1, _REFERENCE_FRAME_COUNT).round().astype(int))
        details = [self._extract_detail(initial_frames[index]) for index in indices]
        self._reference = np.median(details, axis=0).astype(np.float32)

        self.change_start: float | None = None
        self._displacements: deque[tuple[float, np.ndarray]] = deque()  # The time and the matrix of recent frames.
        self._unrelated_view: tuple[float, np.ndarray] | None = None  # The time and the detail of its first frame.
        self._similarity = 1.0
        self._examination_time = -math.inf
        self._update_time = -math.inf

    @property
    def is_displaced(self) -> bool:
        """Whether the last frame shows the reference view at another position."""
        return bool(self._displacements)

    @property
    def displacement(self) -> float:
        """The displacement of the last frame as a fraction of its longer side, or 0 unless `is_displaced`."""
        return measure_displacement(self._displacements[-1][1], self._size) if self._displacements else 0.0

    @property
    def is_unrelated_view_still(self) -> bool:
        """Whether the camera shows another scene, which has not moved since it was last examined."""
        return self._unrelated_view is not None and self._unrelated_view[0] < self._examination_time

    @property
    def is_reference_visible(self) -> bool:
        """Whether the reference view has texture, and the last frame shows much of it in place."""
        has_texture = self._find_textured_cells(self._reference).sum() >= _MIN_VOTE_COUNT
        return bool(has_texture and self._similarity >= _MIN_VISIBLE_SIMILARITY)

    def is_displacement_of(self, frame: np.ndarray) -> bool:
        """Return whether the reference view is the BGR `frame` at another position."""
        return self._estimate_displacement(self._extract_detail(frame), self._reference) is not None

    def observe_frame(self, frame: np.ndarray, time: float, object_boxes: Iterable[Box]) -> ViewChange | None:
        """Compare a frame with the reference view.

        Args:
            frame: BGR uint8 [height, width, 3].
            time: Its time in seconds.
            object_boxes: The objects in view, which are kept out of the reference.

        Returns:
            The change of view, once it has settled. The monitor must then be replaced.
        """
        frame_size = frame.shape[1], frame.shape[0]
        detail = self._extract_detail(frame)
        previous_similarity = self._similarity
        # The projection onto the reference. An object lowers it only by the detail that it hides.
        noise_energy = 0.05 * _MIN_TEXTURE_ENERGY * detail.size
        reference_energy = np.vdot(self._reference, self._reference)
        self._similarity = (np.vdot(detail, self._reference) + noise_energy) / (reference_energy + noise_energy)

        is_examination_due = (
            self.is_displaced
            or previous_similarity - self._similarity > _MAX_SIMILARITY_DROP
            or time - self._examination_time >= _EXAMINATION_INTERVAL_SECONDS
        )
        if self._similarity >= _MIN_UNCHANGED_SIMILARITY:
            self._displacements.clear()
            self._unrelated_view = None
            self.change_start = None
        elif is_examination_due:
            change = self._examine_frame(detail, time, frame_size)
            if change:
                return change
        if self.change_start is None or time - self.change_start > 2 * _UNRELATED_SETTLING_SECONDS:
            self._update_reference(detail, time, object_boxes, frame_size)
        return None

    def _examine_frame(self, detail: np.ndarray, time: float, frame_size: Size) -> ViewChange | None:
        self._examination_time = time
        matrix = self._estimate_displacement(self._reference, detail)
        if matrix is None:
            self._displacements.clear()
        if matrix is not None or not self._is_unrelated(detail):
            self._unrelated_view = None
        elif self._unrelated_view is None or self._measure_match_fraction(self._unrelated_view[1], detail) < 0.5:
            self._unrelated_view = time, detail
        if matrix is None and self._unrelated_view is None:
            self.change_start = None
            return None

        if self.change_start is None:
            self.change_start = time
        if matrix is not None and self._has_settled(matrix, time):
            matrix = np.median([matrix for _, matrix in self._displacements], axis=0)
            to_frame = make_scale_matrix(self._size, frame_size)
            return ViewChange(self.change_start, to_frame @ matrix @ np.linalg.inv(to_frame))
        if self._unrelated_view and time - self._unrelated_view[0] >= _UNRELATED_SETTLING_SECONDS:
            return ViewChange(self.change_start, None)
        return None

    def _has_settled(self, matrix: np.ndarray, time: float) -> bool:
        """Record the displacement `matrix`, and return whether the recent ones are equal apart from vibration."""
        recent = self._displacements
        recent.append((time, matrix))
        while len(recent) > _MIN_SETTLING_FRAMES and time - recent[1][0] >= SETTLING_SECONDS:
            recent.popleft()
        if len(recent) < _MIN_SETTLING_FRAMES or time - recent[0][0] < SETTLING_SECONDS:
            return False
        matrices = np.array([matrix for _, matrix in recent])
        first, second = (np.median(half, axis=0) for half in np.array_split(matrices, 2))
        return measure_displacement(second @ np.linalg.inv(first), self._size) < _MAX_SETTLED_DRIFT

    def _estimate_displacement(self, reference: np.ndarray, detail: np.ndarray) -> np.ndarray | None:
        """Return the matrix that maps `reference` to `detail`, if the scene as a whole has moved."""
        shift = _find_shift(reference, detail)
        in_place = self._correlate_cells(reference, detail)
        for matrix in (_fit_similarity_transform(reference, detail, shift), make_translation_matrix(*shift)):
            if matrix is None or measure_displacement(matrix, self._size) < MIN_DISPLACEMENT:
                continue
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            aligned = self._correlate_cells(reference, cv2.warpAffine(detail, matrix[:2], self._size, flags=flags))
            coverage = cv2.warpAffine(np.ones_like(detail), matrix[:2], self._size, flags=flags)
            is_shared = self._average_cells(coverage) > 0.7

            # A cell with a line along the displacement matches both ways, and abstains.
            has_moved = (aligned > _MIN_CELL_CORRELATION) & (aligned - in_place > _MIN_VOTE_MARGIN) & is_shared
            has_stayed = (in_place > _MIN_CELL_CORRELATION) & (in_place - aligned > _MIN_VOTE_MARGIN) & is_shared
            textured_count = np.count_nonzero(self._find_textured_cells(reference) & is_shared)
            is_aligned = np.count_nonzero(aligned > _MIN_CELL_CORRELATION) >= _MIN_ALIGNED_FRACTION * textured_count
            has_majority = has_moved.sum() >= max(_MIN_VOTE_COUNT, _MIN_VOTE_RATIO * has_stayed.sum())
            if is_aligned and has_majority and (_measure_span(has_moved) / _measure_span(is_shared)).max() > _MIN_SPAN:
                return matrix
        return None

    def _is_unrelated(self, detail: np.ndarray) -> bool:
        """Return whether the reference and `detail` both have texture across the frame, and hardly any in common."""
        for cells in map(self._find_textured_cells, (self._reference, detail)):
            if cells.sum() < _MIN_UNRELATED_CELL_COUNT or _measure_span(cells).min() <= _MIN_SPAN:
                return False
        return self._measure_match_fraction(self._reference, detail) < _MAX_UNRELATED_MATCH_FRACTION

    def _measure_match_fraction(self, reference: np.ndarray, detail: np.ndarray) -> float:
        """Return the fraction of the textured cells of `reference` that `detail` has in the same position."""
        correlations = self._correlate_cells(reference, detail)[self._find_textured_cells(reference)]
        return float(np.mean(correlations > _MIN_CELL_CORRELATION))

    def _update_reference(self, detail: np.ndarray, time: float, object_boxes: Iterable[Box], frame_size: Size) -> None:
        elapsed = min(time - self._update_time, 0.5)
        if elapsed < _UPDATE_INTERVAL_SECONDS:
            return
        self._update_time = time
        mask = np.full(detail.shape, 255, np.uint8)
        for box in object_boxes:
            scaled = scale_box(box, self._size[0] / frame_size[0], self._size[1] / frame_size[1])
            window = intersect_boxes(expand_box(scaled, _CELL_SIZE // 2, self._size), (0, 0, *self._size))
            if window:
                mask[get_slices(window)] = 0
        cv2.accumulateWeighted(detail, self._reference, 1 - math.exp(-elapsed / _TIME_CONSTANT_SECONDS), mask)

    def _extract_detail(self, frame: np.ndarray) -> np.ndarray:
        """Return the band-passed log brightness of `frame`, as a small float32 image."""
        gray = cv2.cvtColor(cv2.resize(frame, (2 * self._size[0], 2 * self._size[1])), cv2.COLOR_BGR2GRAY)
        brightness = cv2.log(cv2.resize(gray, self._size, interpolation=cv2.INTER_AREA) + np.float32(24))
        smooth = cv2.GaussianBlur(brightness, (5, 5), 0)
        return (smooth - cv2.blur(smooth, (7, 7))).clip(-_MAX_DETAIL, _MAX_DETAIL)

    def _average_cells(self, values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, self._grid_size, interpolation=cv2.INTER_AREA)

    def _find_textured_cells(self, detail: np.ndarray) -> np.ndarray:
        return self._average_cells(detail * detail) > _MIN_TEXTURE_ENERGY

    def _correlate_cells(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the correlation of each cell of two detail images. It tends to 0 without texture."""
        energies = self._average_cells(first * first) * self._average_cells(second * second)
        return self._average_cells(first * second) / (np.sqrt(energies) + 0.3 * _MIN_TEXTURE_ENERGY)


def measure_displacement(matrix: np.ndarray, size: Size) -> float:
    """Return how far the affine `matrix` moves the corners of a frame of `size` on average, relative to its length."""
    corners = np.array([[x, y, 1] for x in (0, size[0]) for y in (0, size[1])], float)
    return float(np.linalg.norm(corners @ matrix.T - corners, axis=1).mean()) / max(size)


def _find_shift(reference: np.ndarray, detail: np.ndarray) -> tuple[int, int]:
    """Return the (x, y) shift of `reference` at which its cross-correlation with `detail` is highest."""
    height, width = reference.shape
    rows, columns = (cv2.getOptimalDFTSize(round((1 + _MAX_SHIFT) * side)) for side in reference.shape)
    spectra = [
        cv2.dft(cv2.copyMakeBorder(image, 0, rows - height, 0, columns - width, cv2.BORDER_CONSTANT))
        for image in (detail, reference)
    ]
    correlation = cv2.idft(cv2.mulSpectrums(spectra[0], spectra[1], 0, conjB=True), flags=cv2.DFT_REAL_OUTPUT)
    row, column = divmod(int(correlation.argmax()), columns)
    return (column + columns // 2) % columns - columns // 2, (row + rows // 2) % rows - rows // 2


def _fit_similarity_transform(reference: np.ndarray, detail: np.ndarray, shift: tuple[int, int]) -> np.ndarray | None:
    """Return the shift, rotation and zoom that most corners of `reference` share, starting from `shift`."""
    first, second = (cv2.convertScaleAbs(image, alpha=127 / _MAX_DETAIL, beta=128) for image in (reference, detail))
    corners = cv2.goodFeaturesToTrack(first, 48, 0.02, _CELL_SIZE)
    if corners is None or len(corners) < _MIN_CORNER_COUNT:
        return None
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        first,
        second,
        corners,
        corners + np.array(shift, np.float32),
        winSize=(11, 11),
        maxLevel=1,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.05),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_tracked = status.ravel() > 0
    if is_tracked.sum() < _MIN_CORNER_COUNT:
        return None
    matrix, inliers = cv2.estimateAffinePartial2D(
        corners[is_tracked], tracked[is_tracked], ransacReprojThreshold=0.7, maxIters=100
    )
    if matrix is None or inliers.sum() < _MIN_CORNER_COUNT:
        return None
    return np.vstack([matrix, [0, 0, 1]])


def _measure_span(cells: np.ndarray) -> np.ndarray:
    """Return the height and the width of the box around the true `cells`, as fractions of the grid."""
    return (np.ptp(np.argwhere(cells), axis=0) + 1) / cells.shape
