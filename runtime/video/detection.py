"""Object detection by background subtraction, with rejection of lighting changes, shadows, ghosts and belt slats.

A ghost is an object that the background model contains and that has since left the scene.
"""

from collections.abc import Sequence

import numpy as np

from ..images.empty_scene import compute_local_range
from .background import BackgroundModel, downscale_frame, make_square_kernel
from .geometry import (
    Box,
    Detection,
    clip_box,
    compute_coverage,
    expand_box,
    get_area,
    get_mean_side,
    get_slices,
    intersect_boxes,
    make_scale_matrix,
    scale_box,
    translate_box,
)
from .opencv import cv2
from .particles import describe_blob, separate_particles

_ISOLATED_FRAME_SCALE = 1.5  # Relative to the downscaled frame.
# The scene counts as lost if objects cover this fraction of the frame for this long.
_LOST_SCENE_COVERAGE = 0.85
LOST_SCENE_TIMEOUT_SECONDS = 3.0

# Lengths and areas are in pixels of the downscaled frame.
_MIN_BLOB_AREA = 20
_MIN_SPLIT_GAP = 14  # Between two objects whose shadows touch.
_MAX_BLOB_COUNT = 64
_MIN_SLAT_LENGTH_FRACTION = 0.65
_MAX_SLAT_WIDTH_FRACTION = 0.12
# Some pixels of an object must change by these multiples of the tolerance and of the noise.
_STRONG_TOLERANCE_FACTOR = 1.6
_STRONG_NOISE_FACTOR = 2.2
_MIN_NOVEL_FRACTION = 0.08  # Of a new object's pixels, which must have a color that the nearby scene lacks.
_WEAK_SHADOW_RATIOS = (0.9, 1.1)  # A smooth brightness change in this range does not connect two objects.
_LIGHTING_RATIOS = (0.4, 2.0)  # A smooth brightness change in this range is not an object.
_SAME_TEXTURE_CORRELATION = 0.8
_MAX_GHOST_EDGE_FRACTION = 0.35  # Of the change along a ghost's contour that the frame's own edges explain.


class ForegroundDetector:
    """Detects objects in the frames of a fixed camera, against a background model that it keeps up to date.

    All frames are BGR uint8 arrays of one shape, [height, width, 3].

    Args:
        initial_frames: The first frames of the scene.
        empty_frame: A frame that is known to contain no object.
        sample_count: How many of `initial_frames` are used.

    Attributes:
        is_empty_frame_rejected: Whether `empty_frame` shows another scene, and is therefore unused.
        is_scene_lost: Whether the background has been out of view for seconds, as after the camera is turned.
    """

    def __init__(
        self, initial_frames: Sequence[np.ndarray], empty_frame: np.ndarray | None = None, sample_count: int = 9
    ) -> None:
        indices = np.unique(np.linspace(0, len(initial_frames) - 1, sample_count).round().astype(int))
        frames = [downscale_frame(initial_frames[index]) for index in indices]
        self._frame_size = initial_frames[0].shape[1], initial_frames[0].shape[0]
        self._model_size = frames[0].shape[1], frames[0].shape[0]
        self._object_mask = np.zeros(frames[0].shape[:2], np.uint8)
        self._scene_visible_time: float | None = None
        self.is_scene_lost = False

        if empty_frame is not None:
            empty_frame = cv2.resize(downscale_frame(empty_frame), self._model_size)
        self._background = BackgroundModel(frames, empty_frame)
        self.is_empty_frame_rejected = empty_frame is not None and self._is_different_scene(frames[-1])
        if self.is_empty_frame_rejected:
            self._background = BackgroundModel(frames)

    @property
    def scene(self) -> np.ndarray:
        """The empty scene under its initial lighting, at a reduced resolution."""
        return self._background.scene

    @property
    def gain(self) -> float:
        """The brightness of the latest lighting relative to the initial lighting."""
        return self._background.gain

    def inherit_scene(self, previous: "ForegroundDetector", matrix: np.ndarray, boxes: Sequence[Box]) -> None:
        """Take the empty scene under some objects from an earlier detector, because the initial frames show them.

        Args:
            previous: The detector from before a change of view or of resolution.
            matrix: The 3 x 3 affine map from its frames to those of this detector.
            boxes: The objects, in pixels of this detector's frames.
        """
        to_model = make_scale_matrix(self._frame_size, self._model_size)
        mask = np.zeros_like(self._object_mask)
        for box in boxes:
            model_box = scale_box(box, to_model[0, 0], to_model[1, 1])
            margin = 3 + round(0.15 * get_mean_side(model_box))
            window = intersect_boxes(expand_box(model_box, margin, self._model_size), (0, 0, *self._model_size))
            if window:
                mask[get_slices(window)] = 255
        model_matrix = to_model @ matrix @ make_scale_matrix(previous._model_size, previous._frame_size)
        self._background.paste_scene(previous.scene, model_matrix, mask)
        self._object_mask = mask

    def detect_objects(self, frame: np.ndarray, time: float, particle_thickness: float = 0) -> list[Detection] | None:
        """Detect the objects in a frame, and update the background model.

        Args:
            frame: The next frame.
            time: Its time in seconds.
            particle_thickness: The thickness of the rain or the snow in pixels of `frame`, or 0 if none falls.

        Returns:
            Detections in pixels of `frame`, or None if it is too dark for detection.
        """
        self._background.compare_frame(downscale_frame(frame))
        if self._background.is_dark:
            return None
        scale = self._frame_size[0] / self._model_size[0]
        changed = _find_changes(self._background)
        particle_mask = np.zeros_like(changed)
        particles = []
        if particle_thickness:
            changed, particle_mask, particles = separate_particles(
                self._background, changed, particle_thickness / scale
            )
        blobs, ghost_mask = _find_blobs(self._background, changed, self._object_mask)
        self._object_mask = np.zeros_like(self._object_mask)
        for blob in blobs:
            self._object_mask[get_slices(expand_box(blob.box, 3, self._model_size))] = 255

        is_scene_visible = np.count_nonzero(self._object_mask) < _LOST_SCENE_COVERAGE * self._object_mask.size
        if is_scene_visible or self._scene_visible_time is None:
            self._scene_visible_time = time
        self.is_scene_lost = time - self._scene_visible_time > LOST_SCENE_TIMEOUT_SECONDS

        self._background.update_scene(self._object_mask | particle_mask, ghost_mask, time)
        detections = []
        for blob in blobs + particles:
            box = self._map_to_frame(blob.box)
            if box[0] < box[2] and box[1] < box[3]:
                detections.append(blob._replace(box=box, thickness=blob.thickness * scale))
        return detections

    def inspect_frame(self, frame: np.ndarray) -> tuple[list[Box], bool]:
        """Return the objects in a single `frame` and whether it has a ghost, and leave the background unchanged."""
        blobs, ghost_mask = self._compare_single_frame(downscale_frame(frame))
        boxes = [self._map_to_frame(blob.box) for blob in blobs]
        return [box for box in boxes if box[0] < box[2] and box[1] < box[3]], bool(ghost_mask.any())

    def isolate_object(self, frame: np.ndarray, box: Box, other_boxes: Sequence[Box]) -> np.ndarray:
        """Composite one object and its shadow onto the empty scene, without other objects, noise or lighting drift.

        Args:
            frame: The frame that was last passed to `detect_objects`.
            box: The object.
            other_boxes: The objects to exclude.

        Returns:
            A BGR uint8 image of the whole scene, at a reduced resolution.
        """
        width, height = self._frame_size
        scale = min(_ISOLATED_FRAME_SCALE * self._model_size[0] / width, 1)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        canvas = cv2.resize(self._background.scene, size, interpolation=cv2.INTER_CUBIC)
        margin = round(0.4 * get_mean_side(box))
        source_box = expand_box(box, margin, self._frame_size)
        target_box = intersect_boxes(scale_box(source_box, scale, scale), (0, 0, *size))
        if target_box is None:
            return canvas

        alpha = np.zeros(canvas.shape[:2], np.float32)
        alpha[get_slices(scale_box(expand_box(box, 3 * margin // 4, self._frame_size), scale, scale))] = 1
        for other_box in other_boxes:
            alpha[get_slices(scale_box(other_box, scale, scale))] = 0
        alpha[get_slices(scale_box(box, scale, scale))] = 1

        target = get_slices(target_box)
        feather_size = max(round(margin * scale / 2), 1)
        alpha = cv2.blur(alpha[target], (feather_size, feather_size))
        patch = cv2.resize(downscale_frame(frame[get_slices(source_box)], alpha.size), alpha.shape[::-1])
        patch = cv2.convertScaleAbs(patch, alpha=1 / self._background.gain)
        canvas[target] = cv2.blendLinear(patch, canvas[target], alpha, 1 - alpha)
        return canvas

    def _map_to_frame(self, box: Box) -> Box:
        """Undo the alignment and the downscaling. A side on the edge of the valid area moves to the frame's edge."""
        shifted = translate_box(box, *self._background.shift)
        edges = (0, 0, *self._model_size)
        valid_box = self._background.valid_box
        x1, y1, x2, y2 = (edges[side] if box[side] == valid_box[side] else shifted[side] for side in range(4))
        x_scale = self._frame_size[0] / self._model_size[0]
        y_scale = self._frame_size[1] / self._model_size[1]
        return clip_box(scale_box((x1, y1, x2, y2), x_scale, y_scale), self._frame_size)

    def _compare_single_frame(self, frame: np.ndarray) -> tuple[list[Detection], np.ndarray]:
        for _ in range(2):  # The first pass fits the lighting, and the second the camera shake.
            self._background.compare_frame(frame)
        return _find_blobs(self._background, _find_changes(self._background), self._object_mask)

    def _is_different_scene(self, frame: np.ndarray) -> bool:
        blobs, changed_mask = self._compare_single_frame(frame)
        for blob in blobs:
            changed_mask[get_slices(blob.box)] = 255
        return bool(np.count_nonzero(changed_mask) > 0.5 * changed_mask.size)


def _find_changes(model: BackgroundModel) -> np.ndarray:
    """Return the mask of the changed pixels of the frame that `model` last compared."""
    return cv2.medianBlur(_find_changed_pixels(model.observed, model.expected, model.tolerance, 3), 3)


def _find_blobs(
    model: BackgroundModel, changed: np.ndarray, previous_object_mask: np.ndarray
) -> tuple[list[Detection], np.ndarray]:
    """Return the objects and the ghost mask among the `changed` pixels of the frame that `model` last compared."""
    ghost_mask = np.zeros_like(previous_object_mask)
    if np.count_nonzero(changed) < _MIN_BLOB_AREA / 2:
        return [], ghost_mask
    changed = cv2.medianBlur(cv2.subtract(changed, _find_slats(model)), 3)

    size = changed.shape[1], changed.shape[0]
    blobs = []
    for contour in _find_largest_contours(cv2.dilate(changed, make_square_kernel(5))):
        x, y, width, height = cv2.boundingRect(contour)
        patch_box = intersect_boxes(expand_box((x, y, x + width, y + height), 3, size), model.valid_box)
        if patch_box is None:
            continue
        window = get_slices(patch_box)
        origin = patch_box[:2]
        patch = _ChangedPatch(model, window, changed[window] & _fill_contour(contour - origin, changed[window]))
        patch_blobs = patch.find_objects(previous_object_mask[window], ghost_mask[window])
        blobs += [blob._replace(box=translate_box(blob.box, *origin)) for blob in patch_blobs]
    return _suppress_nested_blobs(blobs), ghost_mask


class _ChangedPatch:
    """The `window` of a compared frame around one connected change. `changed` is the mask of that change."""

    def __init__(self, model: BackgroundModel, window: tuple[slice, slice], changed: np.ndarray) -> None:
        self._observed = model.observed[window]
        self._expected = model.expected[window]
        tolerance = model.tolerance[window]
        noise = model.noise[window]
        self._novelty_threshold = cv2.max(tolerance, cv2.convertScaleAbs(noise, alpha=_STRONG_NOISE_FACTOR))
        strong_tolerance = cv2.convertScaleAbs(tolerance, alpha=_STRONG_TOLERANCE_FACTOR)
        self._strong_threshold = cv2.max(self._novelty_threshold, strong_tolerance)

        self._luma, *chromas = cv2.split(self._observed.astype(np.float32))
        self._expected_luma, *expected_chromas = cv2.split(self._expected.astype(np.float32))
        # Lighting and soft shadows scale all channels by one ratio, which varies smoothly.
        ratio = (self._luma + 4) / (self._expected_luma + 4)
        self._is_recolored = np.zeros(ratio.shape, bool)
        for chroma, expected_chroma in zip(chromas, expected_chromas, strict=True):
            saturation = cv2.dilate(np.abs(expected_chroma - 128), make_square_kernel(3))
            self._is_recolored |= np.abs(chroma - 128 - ratio * (expected_chroma - 128)) > 9 + 0.25 * saturation

        scene_edges = cv2.dilate(np.abs(_apply_high_pass(self._expected_luma)), make_square_kernel(3))
        new_edges = np.abs(_apply_high_pass(ratio)) * self._expected_luma - 0.3 * scene_edges
        local_change = cv2.dilate(np.abs(self._luma - self._expected_luma), make_square_kernel(7))
        is_edge = new_edges > 1.5 + 0.15 * noise[..., 0] + 0.06 * local_change
        is_near_edge = cv2.dilate(is_edge.view(np.uint8), make_square_kernel(3)).view(bool)

        is_beyond_lighting = (ratio < _LIGHTING_RATIOS[0]) | (ratio > _LIGHTING_RATIOS[1])
        is_beyond_weak_shadow = (ratio < _WEAK_SHADOW_RATIOS[0]) | (ratio > _WEAK_SHADOW_RATIOS[1])
        self._is_unexplained = is_near_edge | self._is_recolored | is_beyond_lighting
        self._core_mask = changed * self._is_unexplained  # The changed pixels that lighting cannot explain.
        self._blob_mask: np.ndarray = self._core_mask | changed * is_beyond_weak_shadow

    def find_objects(self, previous_object_mask: np.ndarray, ghost_mask: np.ndarray) -> list[Detection]:
        """Return the objects, and add ghosts to `ghost_mask`. A previous object needs no novel color."""
        observed = self._observed
        expected = self._expected
        strong_mask = _find_changed_pixels(observed, expected, self._strong_threshold, 3) & self._core_mask
        novel_mask = _find_changed_pixels(observed, expected, self._novelty_threshold, 11) & strong_mask
        closed_mask = cv2.morphologyEx(self._blob_mask, cv2.MORPH_CLOSE, make_square_kernel(5))
        objects = []
        for contour in _find_largest_contours(closed_mask):
            blob = _fill_contour(contour, self._blob_mask)
            area = np.count_nonzero(blob)
            if area < _MIN_BLOB_AREA or np.count_nonzero(blob & strong_mask) < _MIN_BLOB_AREA / 2:
                continue
            core = blob & self._core_mask
            was_detected = np.count_nonzero(blob & previous_object_mask) > area / 2
            is_novel = np.count_nonzero(blob & novel_mask) >= max(_MIN_NOVEL_FRACTION * np.count_nonzero(core), 4)
            if self._is_ghost(blob):
                ghost_mask |= cv2.dilate(blob, make_square_kernel(7))
            elif (was_detected or is_novel) and not self._is_lighting_change(blob):
                thickness, is_particle = describe_blob(blob, observed, expected)
                objects += [Detection(box, thickness, is_particle) for box in _split_blob(np.argwhere(core)[:, ::-1])]
        return objects

    def _is_ghost(self, blob: np.ndarray) -> bool:
        """Return whether the contour of `blob` is an edge in the background and not in the frame."""
        y, x = np.nonzero(cv2.morphologyEx(blob, cv2.MORPH_GRADIENT, make_square_kernel(3))[1:-1, 1:-1])

        def compute_gradients(image: np.ndarray) -> np.ndarray:
            right_and_below = [image[y + 1, x + 2], image[y + 2, x + 1]]
            left_and_above = [image[y + 1, x], image[y, x + 1]]
            return np.subtract(right_and_below, left_and_above, dtype=np.float32)

        gradients = compute_gradients(self._observed)
        change = gradients - compute_gradients(self._expected)
        return bool(np.vdot(gradients, change) < _MAX_GHOST_EDGE_FRACTION * np.vdot(change, change))

    def _is_lighting_change(self, blob: np.ndarray) -> bool:
        """Return whether the scene's texture shows inside `blob`, as in a hard shadow or an overexposed mark."""
        if self._is_recolored[blob > 0].mean() > 0.25:
            return False
        with_border = cv2.dilate(blob, make_square_kernel(3)) > 0
        texture = _apply_high_pass(self._luma)[with_border]
        expected_texture = _apply_high_pass(self._expected_luma)[with_border]
        if _correlate_textures(texture, expected_texture) > _SAME_TEXTURE_CORRELATION:
            return True
        interior = cv2.erode(blob, make_square_kernel(9)) > 0
        if interior.sum() < _MIN_BLOB_AREA or self._is_unexplained[interior].mean() > 0.15:
            return False
        luma = self._luma[interior]
        expected_luma = self._expected_luma[interior]
        residuals = luma - expected_luma * luma.mean() / (expected_luma.mean() + 1e-3)
        return bool(np.std(residuals) < min(0.8 * luma.std(), 1 + 0.03 * luma.mean()))


def _find_slats(model: BackgroundModel) -> np.ndarray:
    """Return a mask of conveyor slats: narrow, low-contrast rows or columns that cross most of the frame."""
    expected_luma = cv2.extractChannel(model.expected, 0)
    luma_change = cv2.absdiff(cv2.extractChannel(model.observed, 0), expected_luma)
    slat_mask = np.zeros_like(luma_change)
    width_kernel = np.ones((1, round(_MAX_SLAT_WIDTH_FRACTION * max(luma_change.shape)) | 1), np.uint8)
    for axes in ((0, 1), (1, 0)):  # Vertical slats, then horizontal ones in the transposed frame.
        change = luma_change.transpose(axes)
        sorted_rows = np.sort(change[:: max(len(change) // 24, 1)], axis=0)
        # The change that most of each column reaches, as [1, columns].
        column_change = sorted_rows[int((1 - _MIN_SLAT_LENGTH_FRACTION) * len(sorted_rows))][None]
        wide_change = cv2.morphologyEx(column_change, cv2.MORPH_OPEN, width_kernel, borderValue=(0,))
        is_slat = (column_change - wide_change > 4) & (column_change < 0.6 * expected_luma.transpose(axes).mean(0))
        if is_slat.any():
            max_change = cv2.dilate(column_change * is_slat, np.ones((1, 3), np.uint8)) * 1.3
            has_same_color = cv2.absdiff(model.observed, model.expected)[..., 1:].max(2).transpose(axes) < 10
            slat_mask.transpose(axes)[(change < max_change + 4) & (max_change > 0) & has_same_color] = 255
    return slat_mask


def _find_changed_pixels(
    observed: np.ndarray, expected: np.ndarray, tolerance: np.ndarray, window_size: int
) -> np.ndarray:
    """Return a mask of the pixels with a channel more than `tolerance` outside the local range of `expected`."""
    low, high = compute_local_range(expected, window_size)
    return cv2.bitwise_not(cv2.inRange(observed, cv2.subtract(low, tolerance), cv2.add(high, tolerance)))


def _find_largest_contours(mask: np.ndarray) -> list[np.ndarray]:
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return sorted(contours, key=cv2.contourArea, reverse=True)[:_MAX_BLOB_COUNT]


def _fill_contour(contour: np.ndarray, template: np.ndarray) -> np.ndarray:
    return cv2.drawContours(np.zeros_like(template), [contour], 0, (255,), cv2.FILLED)


def _split_blob(points: np.ndarray) -> list[Box]:
    """Return the box of the [x, y] `points`, or several boxes if a gap of shadow separates compact clusters."""
    for axis in (0, 1):
        occupied = np.flatnonzero(np.bincount(points[:, axis]))
        gaps = np.diff(occupied)
        if gaps.max(initial=0) <= _MIN_SPLIT_GAP:
            continue
        is_before_gap = points[:, axis] <= occupied[gaps.argmax()]
        clusters = points[is_before_gap], points[~is_before_gap]
        # The standard deviations along the principal axes, as [clusters, (minor, major)].
        spreads = np.sqrt([np.linalg.eigvalsh(np.cov(cluster.T, bias=True)).clip(0) for cluster in clusters])
        is_compact = spreads.min() > max(0.2 * spreads.max(), 3) and (spreads[:, 0] > 0.35 * spreads[:, 1]).all()
        if is_compact and gaps.max() > 1.5 * spreads[:, 1].min():
            return [box for cluster in clusters for box in _split_blob(cluster)]
    x1, y1 = points.min(0).tolist()
    x2, y2 = (points.max(0) + 1).tolist()
    return [(x1, y1, x2, y2)]


def _suppress_nested_blobs(blobs: list[Detection]) -> list[Detection]:
    outer_blobs: list[Detection] = []
    for blob in sorted(blobs, key=lambda blob: get_area(blob.box), reverse=True):
        if not any(compute_coverage(blob.box, larger.box) > 0.8 for larger in outer_blobs):
            outer_blobs.append(blob)
    return outer_blobs


def _apply_high_pass(values: np.ndarray) -> np.ndarray:
    return values - cv2.GaussianBlur(values, (7, 7), 1.5)


def _correlate_textures(first: np.ndarray, second: np.ndarray) -> float:
    """Return a correlation that tends to 0 without texture. Clipping keeps one strong edge from dominating it."""
    first = first.clip(-4, 4)
    second = second.clip(-4, 4)
    return float(first @ second) / (float((first @ first) * (second @ second)) ** 0.5 + 0.1 * len(first))
