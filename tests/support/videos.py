"""Synthetic videos of a fixed camera: a background, moving objects, and disturbances."""

from dataclasses import dataclass

import cv2
import numpy as np

from cil.runtime import Prediction
from support.images import make_image

WIDTH = 240
HEIGHT = 136
FRAME_RATE = 30


def make_texture(seed, feature_size, contrast, color=(120, 125, 130), size=(WIDTH, HEIGHT)):
    """Return a float BGR image of smooth noise, with features of about `feature_size` pixels."""
    coarse_shape = size[1] // feature_size + 2, size[0] // feature_size + 2
    coarse = np.random.default_rng(seed).normal(0, contrast, coarse_shape)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)[..., None].astype(np.float32) + np.float32(color)


def make_cluttered_background(seed):
    """Return a float BGR texture with 30 colored rectangles on it."""
    random = np.random.default_rng(seed)
    background = make_texture(seed, 6, 6)
    for _ in range(30):
        x, y, width, height = random.integers((0, 0, 6, 6), (WIDTH, HEIGHT, 50, 40))
        background[y : y + height, x : x + width] += random.normal(0, 25, 3).astype(np.float32)
    return background


GROUNDS = {
    "plain": lambda: make_texture(0, 60, 3, (200, 200, 200)),
    "dark": lambda: make_texture(1, 3, 3, (45, 60, 40)),
    "rough": lambda: make_texture(2, 4, 14),
    "cluttered": lambda: make_cluttered_background(3),
}


@dataclass
class MovingObject:
    """A BGR `sprite` whose center moves linearly between the (seconds, x, y) keyframes of `path`."""

    sprite: np.ndarray
    path: list

    def draw_sprite(self, frame, time):
        """Draw the sprite on `frame` if `time` lies between the first and the last keyframe."""
        times, xs, ys = zip(*self.path, strict=True)
        if times[0] <= time <= times[-1]:
            height, width = self.sprite.shape[:2]
            x = round(np.interp(time, times, xs) - width / 2)
            y = round(np.interp(time, times, ys) - height / 2)
            target = frame[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
            target[:] = self.sprite[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]


def make_sprite(label, size=24, index=0):
    """Return the synthetic image `index` of `label`, in BGR order."""
    return make_image(label, index, size=size)[..., ::-1]


def make_crossing_object(label, start, seconds, y=HEIGHT / 2, size=24, reverse=False, index=0):
    """Return an object that crosses the frame in `seconds`, from the left or, with `reverse`, from the right."""
    left = -size / 2
    right = WIDTH + size / 2
    start_x, end_x = (right, left) if reverse else (left, right)
    return MovingObject(make_sprite(label, size, index), [(start, start_x, y), (start + seconds, end_x, y)])


def render_frames(ground, objects, seconds, *effects, rate=FRAME_RATE, noise=2.0):
    """Yield (time, BGR frame) pairs. `ground` may be a function of time. An effect maps (frame, time) to a frame."""
    random = np.random.default_rng(0)
    noise_field = random.normal(0, noise, (2 * HEIGHT, WIDTH, 3)).astype(np.float32)
    for index in range(round(seconds * rate)):
        time = index / rate
        frame = (ground(time) if callable(ground) else ground).copy()
        for moving_object in objects:
            moving_object.draw_sprite(frame, time)
        for effect in effects:
            frame = effect(frame, time)
        yield time, (frame + noise_field[random.integers(HEIGHT) :][:HEIGHT]).clip(0, 255).astype(np.uint8)


def make_conveyor(speed, start=0.0, contrast=10):
    """Return a background function: a textured belt between static rails, at `speed` pixels per second from `start`."""
    belt = make_texture(4, 5, contrast, (70, 90, 70), (4 * WIDTH, HEIGHT - 40))
    background = make_cluttered_background(5)

    def render_background(time):
        background[20:-20] = np.roll(belt, round(speed * max(time - start, 0)), 1)[:, :WIDTH]
        return background

    return render_background


def vary_exposure(frame, time):
    """Apply steps and oscillations of gain, with changes of white balance and gamma."""
    gain = (1 + 0.3 * np.sin(2 * time)) * (0.6 if 2 < time % 4 < 3 else 1)
    tint = np.float32([1 + 0.1 * np.sin(time), 1, 1 - 0.1 * np.sin(time)])
    return 255 * (frame.clip(0) / 255) ** float(1 + 0.15 * np.sin(1.3 * time)) * float(gain) * tint


def apply_side_light(frame, time):
    """Apply a horizontal brightness gradient that oscillates."""
    return frame * (1 + 0.35 * np.sin(1.5 * time) * np.linspace(-1, 1, WIDTH))[:, None].astype(np.float32)


def make_shadow_effect(blur_sigma):
    """Return an effect that moves a round shadow back and forth. `blur_sigma` softens its edge."""

    def apply_shadow(frame, time):
        attenuation = np.ones((HEIGHT, WIDTH), np.float32)
        cv2.circle(attenuation, (round(WIDTH * (0.5 - 0.7 * np.cos(time))), HEIGHT // 2), 35, 0.6, cv2.FILLED)
        return frame * cv2.GaussianBlur(attenuation, (0, 0), blur_sigma)[..., None]

    return apply_shadow


def shake_camera(frame, time):
    """Translate the frame by up to 2.5 pixels."""
    matrix = np.array([[1, 0, 2.5 * np.sin(37 * time)], [0, 1, 2 * np.sin(53 * time)]])
    return cv2.warpAffine(frame, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)


def make_bump(start, shift, degrees=0.0, end=np.inf):
    """Return an effect that shifts the view by a fraction of its width, and rotates it, from `start` to `end`."""
    matrix = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, 1)
    matrix[0, 2] += shift * WIDTH

    new_views = []

    def apply_bump(frame, time):
        if not new_views:  # What comes into view is the mirrored edge of the first frame.
            new_views.append(cv2.warpAffine(frame, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT))
        if not start <= time < end:
            return frame
        return cv2.warpAffine(frame, matrix, (WIDTH, HEIGHT), new_views[0].copy(), borderMode=cv2.BORDER_TRANSPARENT)

    return apply_bump


def make_particles(get_segments, thickness):
    """Return an effect that draws white lines. `get_segments` maps a time to rows of x1, y1, x2, y2."""

    def draw_particles(frame, time):
        for x1, y1, x2, y2 in np.round(get_segments(time)).astype(int).tolist():
            cv2.line(frame, (x1, y1), (x2, y2), (240, 240, 240), thickness)
        return frame

    return draw_particles


def write_video(path, frames, rate=FRAME_RATE, codec="FFV1"):
    """Write the (time, BGR frame) pairs from `render_frames` to `path`, and return `path`."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, (WIDTH, HEIGHT))
    for _, frame in frames:
        writer.write(frame)
    writer.release()
    return path


def get_lanes(track_predictions):
    """Return the vertical center of each prediction's box, rounded to 10 pixels."""
    return [round((prediction.box[1] + prediction.box[3]) / 20) * 10 for prediction in track_predictions]


class EmptyClassifier:
    """A fake classifier with no classes. `image_count` is the number of images that it has classified."""

    labels = ()
    image_count = 0

    def classify_many(self, images, bgr):
        self.image_count += len(images)
        return [Prediction(None, 0.0, "default", ())] * len(images)

    def gate_prediction(self, prediction):
        return prediction

    def setting(self, name):
        return None
