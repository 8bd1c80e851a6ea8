"""Object detection and tracking with a fixed camera. Each part prints one line of JSON."""

import itertools
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import belt
import cv2
import numpy as np
import weather
from common import create_parser, select_parts, suppress_new_state_warning

from cil.runtime import Classifier, Prediction
from cil.runtime.camera import Camera
from cil.runtime.video.capture import Frame, read_video
from cil.runtime.video.opencv import encode_jpeg
from cil.runtime.video.session import TrackingSession

IDLE_FRAME_SIZE = (320, 240)
IDLE_FRAME_RATE = 5


class FakeClassifier:
    """A classifier that predicts "unknown" at no cost, and counts its inputs in `image_count`."""

    labels = ()

    def __init__(self):
        self.image_count = 0

    def setting(self, name):
        """Return None for every setting `name`."""
        return None

    def gate_prediction(self, prediction):
        """Return `prediction` unchanged."""
        return prediction

    def classify_many(self, images, bgr):
        """Return an "unknown" prediction for each of `images`."""
        self.image_count += len(images)
        return [Prediction(None, 0.0, "default", ())] * len(images)


def track_objects(video_path, classifier, **camera_options):
    """Return the track predictions of `classifier` for the whole video at `video_path`."""
    with Camera(video_path, find=True, realtime=False, **camera_options) as camera:
        return list(camera.watch(classifier))


def create_mog2_detector():
    """Return a detector that uses OpenCV's default MOG2 background model, with shadows and specks removed."""
    model = cv2.createBackgroundSubtractorMOG2()

    def detect_objects(frame):
        mask = (model.apply(frame) == 255).astype(np.uint8)
        mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3)))
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((15, 15)))
        components = cv2.connectedComponentsWithStats(mask)[2][1:]
        return [(x, y, x + width, y + height) for x, y, width, height, area in components if area > mask.size / 500]

    return detect_objects


def create_session(classifier):
    """Return a tracking session over the whole frame, as a `Camera` with `find` has."""
    return TrackingSession(
        "camera",
        classifier,
        lambda size: {"frame": (0, 0, *size)},
        None,
        None,
        itertools.count(1),
        lambda: False,
        classify_active_tracks=False,
    )


def track_frames(frames, rate, effect=None, classifier=None):
    """Return the track predictions and the events for the BGR `frames`. A frame is compressed after an `effect`."""
    session = create_session(classifier or FakeClassifier())
    tracks = []
    events = []

    def generate_results():
        for index, pixels in enumerate(frames):
            if effect:
                pixels = cv2.imdecode(np.frombuffer(encode_jpeg(effect(pixels, index / rate), 80), np.uint8), 1)
            yield from session.process_frame(Frame(index / rate, pixels, rate))
        yield from session.finish_tracks()

    for result in generate_results():
        tracks += result.verdicts
        events += result.events
    return tracks, events


def load_clips(arguments):
    """Return a function that yields the frames, and the frame rate, of the car video and of a short simulated belt."""
    video_path = arguments.data / "car-detection.mp4"
    schedule = belt.schedule_parts(arguments.data / "lego", arguments.split, min(10, arguments.parts))
    return {
        "cars": (lambda: (frame.pixels for frame in read_video(video_path)), next(read_video(video_path)).rate),
        "belt": (lambda: belt.render_frames(*schedule), belt.FRAME_RATE),
    }


def measure_weather(arguments, scratch_directory):
    """The number of tracks in each kind of weather, with random parameters for each seed, and without weather."""
    metrics = {}
    for name, (generate_frames, rate) in load_clips(arguments).items():
        metrics[name] = {"dry": len(track_frames(generate_frames(), rate)[0])}
        for kind in weather.WEATHER_KINDS:
            effects = (weather.draw_random_weather(kind, seed)[0] for seed in arguments.seeds)
            metrics[name][kind] = [len(track_frames(generate_frames(), rate, effect)[0]) for effect in effects]
    return metrics


def measure_moves(arguments, scratch_directory):
    """The reported shifts and the number of tracks when the camera moves by 3, 10 and 30% of its width."""
    metrics = {}
    for name, (generate_frames, rate) in load_clips(arguments).items():
        for shift in (0.03, 0.1, 0.3):
            tracks, events = track_frames(generate_frames(), rate, weather.make_bump(2.5, shift))
            metrics[f"{name}_{shift}"] = {"shifts": [event.fields["shift"] for event in events], "tracks": len(tracks)}
    return metrics


def measure_counting(arguments, scratch_directory):
    """Parts on a simulated belt by their number of tracks, with no encoder."""
    empty_belt, parts = belt.schedule_parts(arguments.data / "lego", arguments.split, arguments.parts)
    tracks = track_objects(belt.write_video(scratch_directory / "belt.avi", empty_belt, parts), FakeClassifier())
    tracks_by_part, unmatched_tracks = belt.match_tracks(tracks, parts)
    return {"parts_by_track_count": Counter(map(len, tracks_by_part)), "false_tracks": len(unmatched_tracks)}


def measure_cars(arguments, scratch_directory):
    """The tracks in car-detection.mp4, and the number that MOG2 finds."""
    video_path = arguments.data / "car-detection.mp4"
    tracks = track_objects(video_path, FakeClassifier())
    return {
        "track_times": [(round(track.start, 1), round(track.end, 1)) for track in tracks],
        "mog2_track_count": len(track_objects(video_path, FakeClassifier(), detector=create_mog2_detector())),
    }


def measure_conveyor(arguments, scratch_directory):
    """Parts on a simulated belt, with classes added from 30 whole frames or from 10 passing parts each."""
    lego_directory = arguments.data / "lego"
    empty_belt, parts = belt.schedule_parts(lego_directory, arguments.split, arguments.parts)
    video_path = belt.write_video(scratch_directory / "belt.avi", empty_belt, parts)

    def add_whole_frames(classifier):
        classifier.add_folder(lego_directory / "train")

    def add_passing_parts(classifier):
        for label in sorted({part.label for part in parts}):
            schedule = belt.schedule_parts(lego_directory, "val", min(10, arguments.parts), label, seed=1)
            tracks = track_objects(belt.write_video(scratch_directory / "examples.avi", *schedule), classifier)
            classifier.add(label, [crop for track in tracks for crop in track.views], bgr=True, framing="crop")

    metrics = {}
    for name, add_examples in (("whole_frames", add_whole_frames), ("passing_parts", add_passing_parts)):
        with Classifier.load(
            arguments.bundle, scratch_directory / f"{name}.db", threads=arguments.threads
        ) as classifier:
            add_examples(classifier)
            tracks_by_part, unmatched_tracks = belt.match_tracks(track_objects(video_path, classifier), parts)
        label_pairs = [
            (part.label, track.label) for part, tracks in zip(parts, tracks_by_part, strict=True) for track in tracks
        ]
        metrics[name] = {
            "parts_by_track_count": Counter(map(len, tracks_by_part)),
            "false_tracks": len(unmatched_tracks),
            "correct": sum(predicted == expected for expected, predicted in label_pairs),
            "unknown": sum(predicted is None for _, predicted in label_pairs),
        }
    return metrics


def measure_stills(arguments, scratch_directory):
    """The labels of empty-belt images, and the fraction of part images that is accepted."""
    lego_directory = arguments.data / "lego"
    with Classifier.load(arguments.bundle, scratch_directory / "stills.db", threads=arguments.threads) as classifier:
        classifier.add_folder(lego_directory / "train")
        empty_predictions = classifier.classify_many(sorted(lego_directory.glob("empty/*.jpg")))
        part_predictions = classifier.classify_many(sorted(lego_directory.glob(f"{arguments.split}/*/*.jpg")))
    return {
        "empty_labels": [prediction.label for prediction in empty_predictions],
        "accepted": np.mean([prediction.label is not None for prediction in part_predictions]),
    }


def measure_idle(arguments, scratch_directory):
    """A static belt, empty or with one part left on it, while the light fades by half."""
    empty_belt, (part,) = belt.schedule_parts(arguments.data / "lego", "val", 1)
    occupied_belt = empty_belt.copy()
    belt.draw_part(occupied_belt, part, 0.5)
    width, height = IDLE_FRAME_SIZE
    noise = np.random.default_rng(0).normal(0, 2, (2 * height, width, 3)).astype(np.float32)
    first_scene = cv2.resize(empty_belt, IDLE_FRAME_SIZE, interpolation=cv2.INTER_AREA)
    frame_count = arguments.idle_seconds * IDLE_FRAME_RATE

    def generate_frames(later_scene):
        for index in range(frame_count):
            scene = first_scene if index < 10 else later_scene
            noise_offset = index * 37 % height
            frame = scene * np.float32(1 - index / frame_count / 2) + noise[noise_offset : noise_offset + height]
            yield cv2.convertScaleAbs(frame)

    metrics = {}
    for name, image in (("empty", empty_belt), ("stationary_part", occupied_belt)):
        classifier = FakeClassifier()
        frames = generate_frames(cv2.resize(image, IDLE_FRAME_SIZE, interpolation=cv2.INTER_AREA))
        tracks, _ = track_frames(frames, IDLE_FRAME_RATE, classifier=classifier)
        metrics[name] = {"tracks": len(tracks), "classified_images": classifier.image_count}
    return metrics


def measure_speed(arguments, scratch_directory):
    """The CPU time to process a 1080p frame, relative to classifying one JPEG file, interleaved on one thread."""
    empty_belt, parts = belt.schedule_parts(arguments.data / "lego", "val", min(10, arguments.parts))
    image_paths = itertools.cycle(sorted(arguments.data.glob("lego/val/*/*.jpg")))
    frames = (cv2.resize(frame, (1920, 1080)) for frame in belt.render_frames(empty_belt, parts))
    session = create_session(FakeClassifier())
    frame_seconds = {"empty": [], "with_parts": []}
    classification_seconds = []
    with Classifier.load(arguments.bundle, scratch_directory / "speed.db", threads=1) as classifier:
        classifier.add_folder(arguments.data / "lego/train")
        for index, frame in enumerate(frames):
            start_time = time.process_time()
            results = list(session.process_frame(Frame(index / belt.FRAME_RATE, frame, belt.FRAME_RATE)))
            tracking_end_time = time.process_time()
            classifier.classify(next(image_paths))
            classification_seconds.append(time.process_time() - tracking_end_time)
            if len(results) == 1:  # The frames of the first second are processed together.
                frame_seconds["with_parts" if results[0].objects else "empty"].append(tracking_end_time - start_time)
    frame_seconds["all_frames"] = frame_seconds["empty"] + frame_seconds["with_parts"]
    reference_seconds = statistics.median(classification_seconds)
    ratios = {kind: np.mean(seconds) / reference_seconds for kind, seconds in frame_seconds.items()}
    return ratios | {"classification_ms": 1000 * reference_seconds}


def main():
    """Run the selected parts."""
    parts = [
        measure_cars,
        measure_counting,
        measure_weather,
        measure_moves,
        measure_conveyor,
        measure_stills,
        measure_idle,
        measure_speed,
    ]
    parser = create_parser(__doc__, parts)
    parser.add_argument("bundle", type=Path, help="an empty bundle; it is not changed")
    parser.add_argument("data", type=Path, help="a directory with lego/ and car-detection.mp4")
    parser.add_argument("--split", default="test", help="the split of lego to evaluate on")
    parser.add_argument("--threads", type=int, help="inference threads")
    parser.add_argument("--parts", type=int, default=100, help="the number of parts on the belt")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101], help="the seeds of the weather")
    parser.add_argument("--idle-seconds", type=int, default=600, help="the duration of the idle videos")
    arguments = parser.parse_args()
    suppress_new_state_warning()
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as directory:
        for name, measure_part in select_parts(parts, arguments.only).items():
            print(name, json.dumps(measure_part(arguments, Path(directory))), flush=True)


if __name__ == "__main__":
    main()
