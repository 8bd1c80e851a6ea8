"""Detection and tracking of objects in synthetic videos."""

import itertools

import numpy as np
import pytest

from cil.runtime import Candidate, Prediction
from cil.runtime.video.detection import ForegroundDetector
from cil.runtime.video.pipeline import TrackingPipeline
from support.videos import (
    GROUNDS,
    HEIGHT,
    WIDTH,
    EmptyClassifier,
    MovingObject,
    apply_side_light,
    get_lanes,
    make_cluttered_background,
    make_conveyor,
    make_crossing_object,
    make_shadow_effect,
    make_sprite,
    render_frames,
    shake_camera,
    vary_exposure,
)

FAST_CROSSING_SECONDS = 1 / 3
# One object alone, two at once, and a slow one.
TRAFFIC = [
    make_crossing_object("a", 1.2, FAST_CROSSING_SECONDS, y=40),
    make_crossing_object("b", 1.9, FAST_CROSSING_SECONDS, y=50),
    make_crossing_object("c", 1.97, FAST_CROSSING_SECONDS, y=90),
    make_crossing_object("d", 2.6, 1, y=70, size=40),
]
TRAFFIC_LANES = [40, 50, 90, 70]
TRAFFIC_SECONDS = 3.8


def track_objects(frames, classifier=None, empty_frame=None):
    """Run the pipeline as `Camera` does, without a video file, and return its predictions by start time."""
    frames = iter(frames)
    warmup_frames = list(itertools.takewhile(lambda item: item[0] < 1, frames))
    detector = ForegroundDetector([frame for _, frame in warmup_frames], empty_frame)
    pipeline = TrackingPipeline(
        "camera", "frame", (0, 0, WIDTH, HEIGHT), classifier or EmptyClassifier(), detector, itertools.count(1)
    )
    predictions = []
    for time, frame in itertools.chain(warmup_frames, frames):
        predictions += pipeline.process_frame(frame, time, (), is_behind=False)
    return sorted(predictions + pipeline.finish_tracks(), key=lambda prediction: prediction.start)


@pytest.mark.parametrize(
    ("background", "effects"),
    [
        ("plain", [vary_exposure, apply_side_light, make_shadow_effect(4)]),
        ("dark", [shake_camera, vary_exposure]),
        ("rough", [shake_camera, make_shadow_effect(4)]),
        ("cluttered", [vary_exposure, apply_side_light, shake_camera]),
    ],
)
def test_each_object_gets_one_prediction_despite_lighting_and_shake(background, effects):
    frames = render_frames(GROUNDS[background](), TRAFFIC, TRAFFIC_SECONDS, *effects)
    assert get_lanes(track_objects(frames)) == TRAFFIC_LANES


@pytest.mark.parametrize(("speed", "start"), [(700, 0), (10, 0), (700, 1.1)])
def test_textured_belt_that_moves_or_starts_is_not_an_object(speed, start):
    frames = render_frames(make_conveyor(speed, start), TRAFFIC, TRAFFIC_SECONDS)
    assert get_lanes(track_objects(frames)) == TRAFFIC_LANES


def test_belt_slats_are_not_objects():
    def render_slats(time):
        is_slat = (np.arange(WIDTH, dtype=np.float32) - 200 * time) % 80 < 12
        return GROUNDS["plain"]() - 60 * is_slat[:, None]

    assert get_lanes(track_objects(render_frames(render_slats, TRAFFIC, TRAFFIC_SECONDS))) == TRAFFIC_LANES


def test_hard_shadow_and_heavy_noise_never_run_the_encoder():
    classifier = EmptyClassifier()
    assert track_objects(render_frames(GROUNDS["rough"](), [], 3, make_shadow_effect(0.5), noise=8), classifier) == []
    assert classifier.image_count == 0


def test_objects_that_pass_from_the_first_frame_on_are_counted():
    objects = [make_crossing_object(str(index), index * 0.1, FAST_CROSSING_SECONDS) for index in range(10)]
    assert len(track_objects(render_frames(GROUNDS["dark"](), objects, 1.6, rate=31))) == 10


def test_objects_that_cross_keep_separate_tracks():
    objects = [make_crossing_object("a", 1, 1.2, y=60), make_crossing_object("b", 1.05, 1.2, y=80, reverse=True)]
    assert get_lanes(track_objects(render_frames(GROUNDS["plain"](), objects, 2.5))) == [60, 80]


def test_stationary_object_keeps_its_track_through_fading_light_a_blackout_and_an_occlusion():
    def dim_light(frame, time):
        return frame * (0 if 200 < time < 230 else 1 - time / 1200)

    objects = [
        MovingObject(make_sprite("a"), [(4, 120, 70), (600, 120, 70)]),
        make_crossing_object("b", 300, 40, y=60, size=50),
    ]
    stationary, passing = track_objects(render_frames(GROUNDS["cluttered"](), objects, 600, dim_light, rate=0.5))
    assert (stationary.start, stationary.end) == (4, 598)
    assert get_lanes([stationary, passing]) == [70, 60]


def test_object_that_was_present_at_the_start_leaves_no_ghost():
    objects = [
        MovingObject(make_sprite("a", 36), [(0, 120, 70), (1.2, 120, 70), (2, 270, 70)]),
        make_crossing_object("b", 2.5, 0.5, y=70),
    ]
    initial, passing = track_objects(render_frames(GROUNDS["cluttered"](), objects, 3.6))
    assert initial.end < 2.1
    assert passing.end < 3.1


def test_empty_frame_reveals_an_object_that_was_present_at_the_start():
    background = GROUNDS["cluttered"]()
    objects = [MovingObject(make_sprite("a", 36), [(0, 120, 70), (2, 120, 70)])]
    frames = render_frames(background * 0.7, objects, 1.4)
    assert get_lanes(track_objects(frames, empty_frame=background.astype(np.uint8))) == [70]


def test_empty_frame_of_another_scene_is_ignored():
    objects = [MovingObject(make_sprite("a", 36), [(0, 120, 70), (2, 120, 70)])]
    frames = render_frames(GROUNDS["cluttered"](), objects, 1.4)
    assert track_objects(frames, empty_frame=make_cluttered_background(9).astype(np.uint8)) == []


@pytest.mark.parametrize(("min_confidence", "is_labeled"), [(0, True), (0.8, False)])
def test_track_whose_crops_disagree_is_gated_by_the_minimum_confidence(classifier, min_confidence, is_labeled):
    labels = itertools.cycle(["apple", "bean"])

    def classify_alternately(images, bgr):
        image_labels = itertools.islice(labels, len(images))
        return [Prediction(label, 0.7, "default", (Candidate(label, 0.7),), 0.9) for label in image_labels]

    classifier.set_min_confidence(min_confidence)
    classifier.classify_many = classify_alternately
    frames = render_frames(GROUNDS["plain"](), [make_crossing_object("a", 1.2, 1, y=70)], 2.8)
    (track,) = track_objects(frames, classifier)
    assert track.confidence < 0.8
    assert (track.label is not None) == is_labeled
