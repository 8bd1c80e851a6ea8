"""A simulated conveyor belt: parts are cut out of the `lego` images and moved across an image of the empty belt."""

from dataclasses import dataclass

import cv2
import numpy as np

FRAME_RATE = 30
VISIBLE_FRAME_COUNT = 10  # The number of frames in which one part is in view.
LANE_CENTERS = (150, 365)  # y, in pixels
MAX_LANE_DISTANCE = 90  # in pixels, between a part and a track that is matched to it


@dataclass(frozen=True)
class Part:
    """One part that crosses the frame.

    Attributes:
        label: Its class.
        first_frame: The index of the frame in which it appears.
        center_y: The vertical position of its center, in pixels.
        gain: Its brightness divided by the belt's, [height, width, 3]. It fades to 1 at the edges.
    """

    label: str
    first_frame: int
    center_y: int
    gain: np.ndarray


def find_contours(mask):
    """Return the outer contours of the binary `mask`."""
    return cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def fill_convex_hull(contour, shape):
    """Return a binary mask of `shape` that covers the convex hull of `contour`."""
    return cv2.fillConvexPoly(np.zeros(shape, np.uint8), cv2.convexHull(contour), 1)


def segment_belt(image, background):
    """Return a mask of the pixels that show the belt, and not its rails, in both `image` and `background`."""
    bright_mask = (cv2.blur(image.min(2), (5, 5)) > 0.7 * np.median(image)).astype(np.uint8)
    largest_contour = max(find_contours(cv2.erode(bright_mask, np.ones((5, 5)))), key=cv2.contourArea)
    belt_mask = cv2.erode(fill_convex_hull(largest_contour, bright_mask.shape), np.ones((25, 25)))
    return belt_mask & cv2.erode((background.min(2) > 150).astype(np.uint8), np.ones((25, 25)))


def compute_gain(image, background):
    """Return `image` divided by `background`, with the smooth differences in lighting removed."""
    gain = (image + np.float32(8)) / (background + 8)
    thumbnail = cv2.resize((gain * 128).clip(0, 255).astype(np.uint8), None, fx=1 / 8, fy=1 / 8)
    lighting = cv2.resize(cv2.medianBlur(thumbnail, 41), image.shape[1::-1]).clip(1) / np.float32(128)
    return gain / lighting


def extract_part(path, background):
    """Return the `Part.gain` of the part in the image at `path`, or None if it is not found or touches a rail."""
    image = cv2.imread(str(path))
    belt_mask = segment_belt(image, background)
    gain = compute_gain(image, background)
    edges = np.abs(cv2.Laplacian(cv2.blur(gain.mean(2), (3, 3)), cv2.CV_32F)) > 0.02
    foreground = ((gain.min(2) < 0.88) | edges) * belt_mask
    foreground = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((15, 15)))
    foreground = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, np.ones((21, 21)))
    hulls = [fill_convex_hull(contour, belt_mask.shape) for contour in find_contours(foreground)]
    mask = max(hulls, key=lambda hull: (hull * edges).sum(), default=np.zeros_like(belt_mask))

    belt_border = belt_mask - cv2.erode(belt_mask, np.ones((9, 9)), borderValue=0)
    is_too_faint = (mask * edges).sum() < 300
    touches_rail = (mask * belt_border * edges).sum() > 25
    is_too_large = max(cv2.boundingRect(mask)[2:]) > 260
    if is_too_faint or touches_rail or is_too_large:
        return None

    mask = cv2.dilate(mask, np.ones((13, 13)))
    alpha = cv2.GaussianBlur((mask & belt_mask).astype(np.float32), (0, 0), 5)
    x, y, width, height = cv2.boundingRect((alpha > 0.01).astype(np.uint8))
    return (1 + (gain - 1) * alpha[..., None])[y : y + height, x : x + width]


def schedule_parts(lego_directory, split, part_count, label="*", seed=0):
    """Return the empty belt, float32 BGR, and up to `part_count` parts of `split` that match the glob `label`.

    Every fifth part passes at the same time as the previous one, in the other lane.
    """
    rng = np.random.default_rng(seed)
    training_images = [cv2.imread(str(path)) for path in sorted(lego_directory.glob("train/*/*.jpg"))]
    background = np.float32(np.median(training_images, axis=0))
    parts = []
    frame_index = FRAME_RATE // 2
    for path in rng.permutation(sorted((lego_directory / split).glob(f"{label}/*.jpg"))):
        index = len(parts)
        if index == part_count:
            break
        gain = extract_part(path, background)
        if gain is None:
            continue
        is_paired = index % 5 > 2
        center_y = LANE_CENTERS[index % 2] if is_paired else int(rng.integers(*LANE_CENTERS))
        if index % 5 == 4:
            frame_index += int(rng.integers(0, 4))
        else:
            frame_index += int(rng.integers(VISIBLE_FRAME_COUNT + 1, VISIBLE_FRAME_COUNT + 10))
        parts.append(Part(path.parent.name, frame_index, center_y, gain))
    empty_belt = cv2.imread(str(min((lego_directory / "empty").iterdir())))
    return empty_belt.astype(np.float32), parts


def draw_part(frame, part, progress):
    """Draw `part` on `frame` in place, with its center at the fraction `progress` of the frame's width."""
    height, width = part.gain.shape[:2]
    left = round(progress * frame.shape[1] - width / 2)
    top = part.center_y - height // 2
    window = frame[max(top, 0) : top + height, max(left, 0) : left + width]
    window *= part.gain[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]


def render_frames(empty_belt, parts):
    """Yield uint8 BGR frames of `parts` on `empty_belt`, with noise, and brightness between 0.65 and 1.05."""
    height = len(empty_belt)
    rng = np.random.default_rng(1)
    noise = rng.normal(0, 2, (2 * height, *empty_belt.shape[1:])).astype(np.float32)
    for frame_index in range(parts[-1].first_frame + FRAME_RATE):
        frame = empty_belt * np.float32(0.85 + 0.2 * np.cos(frame_index / FRAME_RATE / 3))
        for part in parts:
            age = frame_index - part.first_frame
            if 0 <= age < VISIBLE_FRAME_COUNT:
                draw_part(frame, part, (age + 0.5) / VISIBLE_FRAME_COUNT)
        noise_offset = rng.integers(height)
        yield cv2.convertScaleAbs(cv2.max(frame + noise[noise_offset : noise_offset + height], 0))


def write_video(path, empty_belt, parts):
    """Write the frames of `render_frames` to `path` as Motion JPEG, and return `path`."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), FRAME_RATE, empty_belt.shape[1::-1])
    for frame in render_frames(empty_belt, parts):
        writer.write(frame)
    writer.release()
    return path


def match_tracks(tracks, parts):
    """Match `tracks` to `parts` by time, then by lane. Return each part's tracks, and the unmatched tracks."""
    tracks_by_part = [[] for _ in parts]
    unmatched_tracks = []
    for track in tracks:
        middle_frame = (track.start + track.end) / 2 * FRAME_RATE
        center_y = (track.box[1] + track.box[3]) / 2
        distances = {
            index: abs(center_y - part.center_y)
            for index, part in enumerate(parts)
            if 0 <= middle_frame - part.first_frame < VISIBLE_FRAME_COUNT
        }
        if distances and min(distances.values()) < MAX_LANE_DISTANCE:
            tracks_by_part[min(distances, key=distances.get)].append(track)
        else:
            unmatched_tracks.append(track)
    return tracks_by_part, unmatched_tracks
