"""The background model: running averages of the empty scene and its noise, with lighting and camera shake removed."""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import PictureError
from .geometry import Box, Size, clip_box, translate_box
from .opencv import cv2

_MAX_MODEL_PIXELS = 320 * 180
_TIME_CONSTANT_SECONDS = 4.0
_MIN_UPDATE_INTERVAL_SECONDS = 0.09
_NOISE_DEVIATIONS = 4  # Noise stays within this many mean absolute deviations.
# The affine map from the expected Y, Cr and Cb to their minimum tolerance. The tolerance of Y grows with Y.
_MIN_TOLERANCE_TRANSFORM = np.array([[0.03, 0, 0, 5], [0, 0, 0, 5], [0, 0, 0, 5]])
_MIN_MOTION_VALUE_COUNT = 100  # With fewer values outside the tolerance, no conveyor belt has started.
_DARK_GAIN = 0.15
MAX_SHAKE_FRACTION = 0.05  # Of the longer side of the frame.
_MIN_CORNER_COUNT = 6

_LIGHTING_GRID_SIZE = 20
_SATURATED_VALUE = 252
# The last term penalizes the offset. A free offset would fit a moving texture as a loss of contrast.
_LIGHTING_RIDGE = np.diag([1e-6, 0.02, 0.02, 0.02, 0.02, 0.02, 2])


def downscale_frame(pixels: np.ndarray, max_pixels: int = _MAX_MODEL_PIXELS) -> np.ndarray:
    """Return a copy of the image `pixels` with the same aspect ratio and at most about `max_pixels` pixels."""
    height, width = pixels.shape[:2]
    scale = min((max_pixels / (width * height)) ** 0.5, 1)
    width = max(round(width * scale), 1)
    height = max(round(height * scale), 1)
    if scale < 1:  # OpenCV's area filter is fast only for a factor of two.
        pixels = cv2.resize(pixels, (2 * width, 2 * height))
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def decode_empty_frame(content: bytes, size: Size) -> np.ndarray:
    """Decode the frame that a user marked as empty.

    Args:
        content: The JPEG that is stored in the state.
        size: The current (width, height) of the camera.

    Returns:
        A BGR uint8 array of that size.

    Raises:
        PictureError: `content` is not an image.
    """
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise PictureError(
            "The saved empty scene is not an image. Mark the scene as empty again.", code="empty_scene_corrupt"
        )
    return cv2.resize(pixels, size)


def make_square_kernel(size: int) -> np.ndarray:
    """Return a `size` x `size` structuring element for morphological operations."""
    return np.ones((size, size), np.uint8)


class LightingModel:
    """Models each channel of a frame as `scene * gain(x, y) + offset`, where the gain is quadratic.

    It covers exposure, white balance and uneven lighting, and has too few parameters to absorb an object.

    Args:
        size: The (width, height) of the frames.
    """

    def __init__(self, size: Size) -> None:
        self._size = size
        steps = (np.arange(_LIGHTING_GRID_SIZE) + 0.5) / _LIGHTING_GRID_SIZE
        x, y = (axis.ravel() for axis in np.meshgrid(steps, steps))
        self._grid_points = (y * size[1]).astype(int), (x * size[0]).astype(int)
        x = 2 * x - 1
        y = 2 * y - 1
        self._basis = np.stack([np.ones_like(x), x, y, x * y, x * x - 1 / 3, y * y - 1 / 3], axis=1)
        self._gains = np.ones((3, len(x)))  # [channels, grid points]
        self._offsets = np.zeros((3, 1))

    @property
    def mean_gain(self) -> float:
        """The gain, averaged over the channels and the frame."""
        return float(self._gains.mean())

    def fit(self, scene: np.ndarray, frame: np.ndarray, object_mask: np.ndarray) -> None:
        """Fit the model by iteratively reweighted least squares.

        Args:
            scene: The empty scene, BGR float32 [height, width, 3].
            frame: The aligned frame, BGR uint8 [height, width, 3].
            object_mask: [height, width], nonzero where objects were last detected.
        """
        reference = scene[self._grid_points].T / 255  # [channels, grid points]
        observed = frame[self._grid_points].T / 255
        is_background = object_mask[self._grid_points] == 0
        if is_background.mean() < 0.1:
            is_background[:] = True

        # Start from the last fit times the median ratio, which an object on under half of the points cannot bias.
        fitted = reference * self._gains + self._offsets
        ratio = _compute_median((observed[:, is_background] + 0.01) / (fitted[:, is_background].clip(0, 1) + 0.01))
        fitted *= ratio
        design = np.concatenate([reference[..., None] * self._basis, np.ones((*reference.shape, 1))], axis=2)
        prior = np.zeros((3, design.shape[2], 1))
        prior[:, :1, 0] = self._gains.mean(1, keepdims=True) * ratio

        coefficients = prior
        for _ in range(2):
            residuals = np.abs(observed - fitted.clip(0, 1)).max(0)
            cutoff = 0.02 + 4 * _compute_median(residuals[is_background])
            weights = (1 - (residuals / cutoff) ** 2).clip(0) ** 2 * is_background  # Tukey's biweight.
            # A saturated sample is only a lower bound on the brightness.
            targets = np.where(observed * 255 < _SATURATED_VALUE, observed, np.maximum(observed, fitted))
            weighted_design = design.transpose(0, 2, 1) * weights
            coefficients = np.linalg.solve(
                weighted_design @ design + _LIGHTING_RIDGE,
                weighted_design @ targets[..., None] + _LIGHTING_RIDGE @ prior,
            )
            fitted = (design @ coefficients)[..., 0]
        self._gains = coefficients[:, :-1, 0] @ self._basis.T
        self._offsets = coefficients[:, -1]

    def relight_scene(self, scene: np.ndarray) -> np.ndarray:
        """Return the float32 `scene` under the fitted lighting, as uint8."""
        grid = self._gains.T.reshape(_LIGHTING_GRID_SIZE, _LIGHTING_GRID_SIZE, 3).astype(np.float32)
        amplified = cv2.multiply(scene, cv2.resize(grid, self._size))
        relit = cv2.transform(amplified, np.hstack([np.eye(3), 255 * self._offsets]))
        return cv2.convertScaleAbs(cv2.threshold(relit, 0, 0, cv2.THRESH_TOZERO)[1])


class BackgroundModel:
    """The empty scene of a fixed camera. All frames are BGR uint8 results of `downscale_frame`.

    Args:
        initial_frames: The first frames of the scene. Their median is the default empty scene.
        empty_frame: A frame that is known to contain no object, to use instead of the median.

    Attributes:
        observed: The last compared frame, aligned to the scene, in YCrCb.
        expected: The empty scene under that frame's lighting, in YCrCb.
        noise: The noise level of each value.
        tolerance: The difference of each value that does not count as a change.
        shift: The (x, y) displacement of that frame by camera shake.
        valid_box: The part of `observed` that the displacement has left in view.
    """

    def __init__(self, initial_frames: Sequence[np.ndarray], empty_frame: np.ndarray | None = None) -> None:
        height, width = initial_frames[0].shape[:2]
        self._size = width, height
        self._lighting = LightingModel(self._size)
        self._object_mask = np.zeros((height, width), np.uint8)
        self._ghost_mask = np.zeros((height, width), np.uint8)
        self._mean_deviation = np.zeros((height, width, 3), np.float32)
        self._last_update_time = -math.inf
        self._last_corner_time = -math.inf

        self._set_scene(_denoise_frame(initial_frames[0]).astype(np.float32))
        normalized_frames = []
        differences = []
        for frame in initial_frames:
            self.compare_frame(frame)
            normalized_frames.append(self._remove_lighting())
            differences.append(cv2.subtract(self.observed, self.expected, dtype=cv2.CV_16S))

        # Medians are used because objects may be passing.
        deviation = np.median(np.abs(differences - np.median(differences, axis=0).astype(np.int16)), axis=0)
        deviation = 1.3 * deviation.astype(np.float32)
        self._mean_deviation = cv2.max(cv2.blur(deviation, (5, 5)), cv2.blur(deviation, (21, 21)))
        if empty_frame is None:
            self._set_scene(np.median(normalized_frames, axis=0))
        else:
            self._set_scene(_denoise_frame(empty_frame).astype(np.float32))

    @property
    def scene(self) -> np.ndarray:
        """The empty scene under its initial lighting, BGR uint8."""
        return cv2.convertScaleAbs(self._scene)

    @property
    def gain(self) -> float:
        """The brightness of the latest lighting relative to the initial lighting."""
        return max(self._lighting.mean_gain, _DARK_GAIN)

    @property
    def is_dark(self) -> bool:
        """Whether the last compared frame is too dark for detection."""
        return self._lighting.mean_gain < _DARK_GAIN and cv2.mean(self.observed)[0] < 16

    def compare_frame(self, frame: np.ndarray) -> None:
        """Align `frame` to the scene, fit its lighting, and update all public attributes."""
        frame = _denoise_frame(frame)
        width, height = self._size
        self.shift = self._estimate_shake(frame)
        self.valid_box: Box = (0, 0, width, height)
        if any(self.shift):
            x, y = self.shift
            matrix = np.array([[1, 0, -x], [0, 1, -y]])
            # The border that has moved out of view is filled with the empty scene.
            frame = cv2.warpAffine(frame, matrix, self._size, self._lit_scene.copy(), borderMode=cv2.BORDER_TRANSPARENT)
            self.valid_box = clip_box(translate_box((2, 2, width - 2, height - 2), -x, -y), self._size)

        self._lighting.fit(self._scene, frame, self._object_mask)
        self._aligned_frame = frame
        self._lit_scene = self._lighting.relight_scene(self._scene)
        self.observed = cv2.cvtColor(frame, cv2.COLOR_BGR2YCrCb)
        self.expected = cv2.cvtColor(self._lit_scene, cv2.COLOR_BGR2YCrCb)

        self.noise = cv2.convertScaleAbs(self._mean_deviation, alpha=_NOISE_DEVIATIONS)
        self.tolerance = cv2.max(self.noise, cv2.transform(self.expected, _MIN_TOLERANCE_TRANSFORM))
        excess = cv2.subtract(cv2.absdiff(self.observed, self.expected), self.tolerance)
        if np.count_nonzero(excess) > _MIN_MOTION_VALUE_COUNT:
            self.noise = cv2.max(self.noise, self._estimate_texture_motion())
            self.tolerance = cv2.max(self.tolerance, self.noise)

    def update_scene(self, object_mask: np.ndarray, ghost_mask: np.ndarray, time: float) -> None:
        """Blend the last compared frame into the running averages.

        Args:
            object_mask: 255 on the objects. These pixels are not updated, so a stationary object stays detected.
            ghost_mask: 255 where the scene contains an object that has left. Pixels that are marked in two consecutive
                updates are replaced.
            time: The time of the frame, in seconds.
        """
        self._object_mask = object_mask
        elapsed = min(time - self._last_update_time, 0.5)
        if elapsed < _MIN_UPDATE_INTERVAL_SECONDS:
            return
        self._last_update_time = time
        background_mask = cv2.bitwise_not(object_mask)
        frame = self._remove_lighting()
        rate = 1 - math.exp(-elapsed / _TIME_CONSTANT_SECONDS)
        cv2.accumulateWeighted(frame, self._scene, rate, background_mask)
        cv2.copyTo(frame, np.min([ghost_mask, self._ghost_mask, background_mask], axis=0), self._scene)
        self._ghost_mask = ghost_mask

        deviation = cv2.blur(cv2.min(cv2.absdiff(self.observed, self.expected), self.tolerance), (5, 5))
        cv2.accumulateWeighted(deviation, self._mean_deviation, rate, cv2.subtract(background_mask, ghost_mask))
        if time - self._last_corner_time > _TIME_CONSTANT_SECONDS:
            self._last_corner_time = time
            self._detect_corners()

    def paste_scene(self, other_scene: np.ndarray, matrix: np.ndarray, mask: np.ndarray) -> None:
        """Replace a part of the scene with another image of it, after matching that image's exposure.

        Args:
            other_scene: BGR uint8, of any size.
            matrix: The 3 x 3 affine map from `other_scene` to this scene.
            mask: 255 on the pixels to replace. Those that `other_scene` does not show are kept.
        """
        warped = cv2.warpAffine(other_scene, matrix[:2], self._size, borderMode=cv2.BORDER_REPLICATE).astype(np.float32)
        is_shown = cv2.warpAffine(np.full(other_scene.shape[:2], 255, np.uint8), matrix[:2], self._size) == 255
        is_shared = is_shown & (mask == 0)
        if is_shared.any():
            warped *= np.median((self._scene[is_shared] + 1) / (warped[is_shared] + 1), axis=0).astype(np.float32)
        self._object_mask = mask
        self._set_scene(np.where((is_shown & (mask > 0))[..., None], warped, self._scene))

    def _set_scene(self, scene: np.ndarray) -> None:
        self._scene = scene
        self._lit_scene = cv2.convertScaleAbs(scene)
        self.expected = cv2.cvtColor(self._lit_scene, cv2.COLOR_BGR2YCrCb)
        self._detect_corners()

    def _estimate_texture_motion(self) -> np.ndarray:
        """Return the noise level of wide textured areas that have just begun to move, such as a conveyor belt."""
        width, height = self._size
        grid_size = max(width // 8, 1), max(height // 8, 1)

        def average_cells(values: np.ndarray) -> np.ndarray:
            return cv2.resize(cv2.blur(values, (8, 8)), grid_size, interpolation=cv2.INTER_NEAREST_EXACT)

        def extract_detail(image: np.ndarray) -> np.ndarray:
            luma = cv2.extractChannel(image, 0)
            return cv2.subtract(luma, cv2.blur(luma, (11, 11)), dtype=cv2.CV_16S)

        def measure_amplitude(detail: np.ndarray) -> np.ndarray:
            return average_cells(cv2.convertScaleAbs(detail, alpha=_NOISE_DEVIATIONS))

        observed_detail = extract_detail(self.observed)
        expected_detail = extract_detail(self.expected)
        change = measure_amplitude(observed_detail - expected_detail)
        texture = cv2.min(measure_amplitude(observed_detail), measure_amplitude(expected_detail))
        is_outside_large_objects = cv2.erode(average_cells(self._object_mask), make_square_kernel(3)) < 255
        motion = cv2.medianBlur(cv2.min(change, cv2.add(texture, texture)) * is_outside_large_objects, 7)
        motion = cv2.resize(cv2.dilate(motion, make_square_kernel(3)), self._size)
        return cv2.merge([motion, motion // 4, motion // 4])

    def _remove_lighting(self) -> np.ndarray:
        """Return the last compared frame under the scene's initial lighting, as float32."""
        difference = cv2.subtract(self._aligned_frame, self._lit_scene, dtype=cv2.CV_32F)
        return cv2.scaleAdd(difference, 1 / self.gain, self._scene)

    def _detect_corners(self) -> None:
        self._reference = _normalize_contrast(self._lit_scene)
        min_distance = max(self._size) / 12
        self._corners = cv2.goodFeaturesToTrack(self._reference, 32, 0.02, min_distance, mask=~self._object_mask)

    def _estimate_shake(self, frame: np.ndarray) -> tuple[float, float]:
        """Return the displacement that most of the scene's corners share, if those corners span the frame."""
        no_shift = 0.0, 0.0
        if self._corners is None or len(self._corners) < _MIN_CORNER_COUNT:
            return no_shift
        tracked, status, _ = cv2.calcOpticalFlowPyrLK(
            self._reference,
            _normalize_contrast(frame),
            self._corners,
            self._corners.copy(),
            winSize=(11, 11),
            maxLevel=2,
            criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.05),
        )
        corners = self._corners.reshape(-1, 2)
        displacements = tracked.reshape(-1, 2) - corners
        is_tracked = status.ravel() > 0
        agreement = (np.abs(displacements[:, None] - displacements).max(2) < 0.7) & is_tracked
        is_inlier = agreement[agreement.sum(1).argmax()]
        is_static = (np.abs(displacements).max(1) < 0.25) & is_tracked  # Such as the rails beside a moving belt.
        if is_inlier.sum() < max(_MIN_CORNER_COUNT, 0.4 * len(corners), 6 * is_static.sum()):
            return no_shift

        x, y = np.median(displacements[is_inlier], axis=0).tolist()
        span = np.ptp(corners[is_inlier], axis=0) / self._size
        if span.max() > 0.5 and 0.3 < math.hypot(x, y) < MAX_SHAKE_FRACTION * max(self._size):
            return x, y
        return no_shift


def _normalize_contrast(frame: np.ndarray) -> np.ndarray:
    """Return the brightness divided by its local mean, which is invariant to lighting and shadows."""
    gray = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    return cv2.divide(gray, cv2.blur(gray, (15, 15)), scale=128)


def _denoise_frame(frame: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(frame, (3, 3), 0)


def _compute_median(values: np.ndarray) -> np.ndarray:
    """Return the upper median along the last axis, which is kept. `np.median` is several times slower at this size."""
    return np.sort(values)[..., values.shape[-1] // 2, None]
