"""Simulated rain, snow, insects and sensor noise. Each function returns an effect, which draws on a BGR frame.

An effect takes a frame and its time in seconds, and is called for every frame in order. Lengths are fractions of the
frame's width, so an effect looks the same at any resolution.
"""

import cv2
import numpy as np

SUBPIXEL_BITS = 4


def draw_line(frame, start, end, thickness, brightness):
    """Draw an antialiased gray line with round ends on `frame`, in place."""
    width = frame.shape[1]
    start, end = (tuple(round(value * width * 2**SUBPIXEL_BITS) for value in point) for point in (start, end))
    cv2.line(frame, start, end, (float(brightness),) * 3, max(round(thickness * width), 1), cv2.LINE_AA, SUBPIXEL_BITS)


def make_rain(seed, count=6, length=0.08, thickness=0.01, slant=0.2, brightness=235, opacity=1.0):
    """Return an effect that draws about `count` new streaks on each frame. With no `length`, they are flakes."""
    rng = np.random.default_rng(seed)

    def apply_rain(frame, time):
        layer = frame.copy()
        for start in rng.random((rng.poisson(count), 2)) * (1, frame.shape[0] / frame.shape[1]):
            offset = length * rng.uniform(0.7, 1.3) * np.array([slant, 1])
            draw_line(layer, start - offset / 2, start + offset / 2, thickness, brightness)
        return cv2.addWeighted(layer, opacity, frame, 1 - opacity, 0)

    return apply_rain


def make_snow(seed, count=30, diameter=0.02, speed=0.2, sway=0.01, wind=0.2, exposure=0.0, brightness=240):
    """Return an effect of `count` flakes that fall at about `speed` a second. With an `exposure`, they are streaks."""
    rng = np.random.default_rng(seed)
    distances = rng.uniform(0.6, 1.4, count)  # A nearer flake is larger and faster.
    phases = rng.random((count, 3))
    columns = rng.random((count, 997))

    def apply_snow(frame, time):
        frame = frame.copy()
        height = frame.shape[0] / frame.shape[1] + 0.2
        for scale, (start, frequency, phase), xs in zip(distances, phases, columns, strict=True):
            cycle, y = divmod(start * height + speed * scale * time, height)
            x = (
                xs[int(cycle) % len(xs)]
                + wind * (y - height / 2)
                + sway * np.sin((1 + 3 * frequency) * time + 7 * phase)
            )
            blur = exposure * speed * scale
            draw_line(frame, (x, y - 0.1), (x + wind * blur, y - 0.1 + blur), diameter * scale, brightness)
        return frame

    return apply_snow


def make_insects(seed, count=2, diameter=0.02, speed=0.6, agility=3.0, flicker=0.2, brightness=240):
    """Return an effect of `count` insects, whose headings drift by `agility` radians in a second."""
    rng = np.random.default_rng(seed)
    positions = rng.random((count, 2)) * (1, 0.5)
    headings = rng.uniform(0, 2 * np.pi, count)
    previous_time = None

    def apply_insects(frame, time):
        nonlocal previous_time
        elapsed = 0 if previous_time is None else time - previous_time
        previous_time = time
        headings[:] += rng.normal(0, agility * elapsed**0.5, count)
        steps = speed * elapsed * rng.uniform(0.7, 1.3, (count, 1)) * np.stack([np.cos(headings), np.sin(headings)], 1)
        positions[:] = (positions + steps + 0.1) % (1.2, frame.shape[0] / frame.shape[1] + 0.2) - 0.1
        frame = frame.copy()
        for position, step in zip(positions, steps, strict=True):
            draw_line(frame, position, position + 0.3 * step, diameter * (1 + flicker * rng.uniform(-1, 1)), brightness)
        return frame

    return apply_insects


def make_sensor_noise(seed, deviation=12, grain=0.01):
    """Return an effect that adds colored noise with a standard `deviation`, in blotches of the size `grain`."""
    rng = np.random.default_rng(seed)

    def apply_noise(frame, time):
        height, width = frame.shape[:2]
        noise = rng.normal(0, deviation, (round(height / width / grain), round(1 / grain), 3)).astype(np.float32)
        return cv2.add(frame, cv2.resize(noise, (width, height)), dtype=cv2.CV_8U)

    return apply_noise


def make_bump(start, shift, direction=0.0, rotation=0.0):
    """Return an effect that moves the view at the time `start`, by `shift` along `direction` and a `rotation`.

    Both angles are in degrees. What comes into view is the mirrored edge of the first frame, at the current exposure.
    """
    first_frames = []

    def apply_bump(frame, time):
        if not first_frames:
            first_frames.append(frame)
        if time < start:
            return frame
        size = frame.shape[1::-1]
        matrix = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), rotation, 1)
        matrix[:, 2] += shift * size[0] * np.array([np.cos(np.radians(direction)), np.sin(np.radians(direction))])
        gain = float(np.median((frame[::16, ::16] + 1.0) / (first_frames[0][::16, ::16] + 1.0)))
        border = cv2.convertScaleAbs(first_frames[0], alpha=gain)
        border = cv2.warpAffine(border, matrix, size, borderMode=cv2.BORDER_REFLECT)
        return cv2.warpAffine(frame, matrix, size, border, borderMode=cv2.BORDER_TRANSPARENT)

    return apply_bump


def draw_random_weather(kind, seed):
    """Return an effect of a `kind` in `WEATHER_KINDS`, with parameters that are drawn from `seed`, and those."""
    rng = np.random.default_rng([seed, WEATHER_KINDS.index(kind)])

    def draw(low, high):
        return round(float(np.exp(rng.uniform(np.log(low), np.log(high)))), 3)

    slant = round(rng.uniform(-0.4, 0.4), 2)
    if kind == "rain":
        make_effect = make_rain
        options = {"count": draw(1, 40), "length": draw(0.03, 0.2), "thickness": draw(0.003, 0.015), "slant": slant}
        options |= {"brightness": draw(200, 255), "opacity": min(draw(0.5, 2), 1)}
    elif kind == "drops":  # Rain that stays in view for several frames.
        make_effect = make_snow
        options = {"count": round(draw(3, 30)), "diameter": draw(0.004, 0.01), "speed": draw(1, 3), "wind": slant}
        options |= {"sway": 0, "exposure": 0.03}
    elif kind == "flurry":  # Snow that is new in each frame.
        make_effect = make_rain
        options = {"count": draw(2, 40), "length": 0, "thickness": draw(0.012, 0.04)}
    elif kind == "snow":
        make_effect = make_snow
        options = {"count": round(draw(8, 80)), "diameter": draw(0.01, 0.03), "speed": draw(0.08, 0.6), "wind": slant}
        options |= {"sway": draw(0.002, 0.03)}
    elif kind == "insects":
        make_effect = make_insects
        options = {"count": round(draw(1, 6)), "diameter": draw(0.012, 0.04), "speed": draw(0.3, 1.5)}
        options |= {"agility": draw(2, 6), "brightness": int(rng.choice([240, 240, 20]))}
    else:
        make_effect = make_sensor_noise
        options = {"deviation": draw(5, 20), "grain": draw(0.004, 0.02)}
    return make_effect(seed, **options), options


WEATHER_KINDS = ("rain", "drops", "flurry", "snow", "insects", "noise")
