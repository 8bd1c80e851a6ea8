"""Tracking through weather, gaps, changes of appearance, and changes of view or resolution."""

import itertools
from dataclasses import replace

import cv2
import numpy as np
import pytest

from cil.runtime import Prediction
from cil.runtime.video.capture import Frame
from cil.runtime.video.opencv import encode_jpeg
from cil.runtime.video.session import TrackingSession
from support.videos import (
    GROUNDS,
    HEIGHT,
    WIDTH,
    EmptyClassifier,
    MovingObject,
    get_lanes,
    make_bump,
    make_conveyor,
    make_crossing_object,
    make_particles,
    make_sprite,
    render_frames,
)

RATE = 10
SCENE = GROUNDS["cluttered"]() * 0.7


def create_session(empty_scene=None, classifier=None):
    """Return a session with one region, the full frame, that gives provisional predictions."""
    return TrackingSession(
        "camera",
        classifier or EmptyClassifier(),
        lambda size: {"frame": (0, 0, *size)},
        None,
        empty_scene,
        itertools.count(1),
        lambda: False,
        classify_active_tracks=True,
    )


def make_frames(objects, seconds, *effects, ground=SCENE, rate=RATE):
    """Return the frames of `render_frames` as a list of `Frame`."""
    return [Frame(time, pixels, rate) for time, pixels in render_frames(ground, objects, seconds, *effects, rate=rate)]


def insert_gap(frames, start, seconds):
    """Return `frames` with a gap of `seconds` before the frame at the time `start`."""
    before = [frame for frame in frames if frame.time < start]
    first, *rest = [replace(frame, time=frame.time + seconds) for frame in frames[len(before) :]]
    return [*before, replace(first, gap=seconds), *rest]


def run_session(frames, session=None):
    """Return the results of `session` for all `frames`."""
    session = session or create_session()
    return [result for frame in frames for result in session.process_frame(frame)] + list(session.finish_tracks())


def get_predictions(results):
    """Return the track predictions of `results` by start time."""
    return sorted((track for result in results for track in result.verdicts), key=lambda track: track.start)


def get_shifts(results):
    """Return the shift of each `camera_moved` event of `results`."""
    return [event.fields["shift"] for result in results for event in result.events]


def make_stationary_object(label, start, end, size=40):
    """Return an object that lies in the center of the frame from `start` until just before `end`."""
    return MovingObject(make_sprite(label, size), [(start, 120, 70), (end - 0.01, 120, 70)])


def make_rain(count):
    """Return an effect of `count` streaks that are new in each frame."""
    random = np.random.default_rng(count)
    offset = np.array([0, 0, 4, 20])
    return make_particles(lambda _: np.tile(random.random((count, 2)) * (WIDTH, HEIGHT), 2) + offset, 3)


def make_snow():
    """Return an effect of flakes that fall at different speeds."""
    x, y, speed = (np.random.default_rng(0).random((14, 3)) * (WIDTH, HEIGHT, 50) + (0, 0, 40)).T
    return make_particles(lambda time: np.tile(np.stack([x, (y + speed * time) % HEIGHT], 1), 2), 6)


def make_insect():
    """Return an effect of one insect that flies in loops."""

    def get_segments(time):
        x = 120 + 70 * np.sin(2.1 * time) + 15 * np.sin(7 * time)
        y = 68 + 40 * np.cos(3.3 * time)
        return [(x, y, x + 2, y)]

    return make_particles(get_segments, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_weather",
    [lambda: make_rain(1), lambda: make_rain(12), make_snow, make_insect],
    ids=["drizzle", "rain", "snow", "insect"],
)
def test_weather_gives_no_prediction_and_objects_in_it_do(make_weather):
    objects = [make_crossing_object("a", 1.2, 1.5, y=40, size=36), make_crossing_object("b", 3, 0.8, y=100, size=14)]
    assert get_lanes(get_predictions(run_session(make_frames(objects, 4, make_weather(), rate=15)))) == [40, 100]


@pytest.mark.parametrize("direction", ["right", "down"])
def test_small_fast_white_parts_on_a_belt_are_counted(direction):
    sprite = np.full((8, 8, 3), 235)
    objects = []
    for index in range(12):
        start = 0.3 + 0.1 * index
        lane = 15 + 33 * index % 100
        path = [(-4, lane), (WIDTH + 4, lane)] if direction == "right" else [(2 * lane, -4), (2 * lane, HEIGHT + 4)]
        objects.append(MovingObject(sprite, [(start, *path[0]), (start + 0.3, *path[1])]))
    assert len(get_predictions(run_session(make_frames(objects, 2, ground=GROUNDS["dark"](), rate=30)))) == 12


@pytest.mark.parametrize(("later_label", "expected_ids"), [("a", [1]), ("b", [1, 2])])
def test_object_after_a_gap_is_classified_anew_and_counted_again_only_if_it_differs(later_label, expected_ids):
    objects = [make_stationary_object("a", 1.1, 2), make_stationary_object(later_label, 2, 3)]
    results = run_session(insert_gap(make_frames(objects, 3), 2, 12))
    earlier, later = (
        [
            tracked
            for result in results
            if result.frame and (result.frame.time > 2) == is_later
            for tracked in result.objects
        ]
        for is_later in (False, True)
    )
    assert earlier[-1].prediction is not None
    assert later[0].prediction is None
    assert later[-1].prediction is not None
    assert {tracked.id for tracked in later} == {expected_ids[-1]}
    assert [track.id for track in get_predictions(results)] == expected_ids


def test_identical_part_after_a_gap_is_another_object_if_the_first_has_left():
    objects = [make_crossing_object("a", 1.1, 1.5, y=40), make_crossing_object("a", 1.1, 1.5, y=100, reverse=True)]
    frames = make_frames(objects[:1], 1.7) + make_frames(objects[1:], 3)[17:]
    assert get_lanes(get_predictions(run_session(insert_gap(frames, 1.7, 4)))) == [40, 100]


def test_object_is_reported_during_a_long_outage_and_not_again_after_it():
    frames = insert_gap(make_frames([make_stationary_object("a", 1.1, 4)], 4), 2, 100)
    session = create_session()
    for frame in frames[: 2 * RATE]:
        list(session.process_frame(frame))
    assert get_predictions(session.handle_outage(12)) == []
    assert [track.id for track in get_predictions(session.handle_outage(90))] == [1]
    results = run_session(frames[2 * RATE :], session)
    assert [tracked.id for tracked in results[-2].objects] == [1]
    assert get_predictions(results) == []


def test_object_keeps_its_id_when_the_resolution_changes():
    frames = make_frames([make_stationary_object("a", 1.1, 3.5)], 3.5)
    frames[20:] = [replace(frame, pixels=cv2.resize(frame.pixels, None, fx=2, fy=2)) for frame in frames[20:]]
    results = run_session(insert_gap(frames, 2, 4))
    (tracked,) = results[-2].objects
    assert tracked.box == pytest.approx((200, 100, 280, 180), abs=6)
    assert [track.id for track in get_predictions(results)] == [1]
    assert get_shifts(results) == []


@pytest.mark.parametrize("later_size", [40, 60])
def test_object_that_is_replaced_between_two_frames_ends_its_track(later_size):
    objects = [make_stationary_object("a", 1.1, 2), make_stationary_object("b", 2, 3, later_size)]
    results = run_session(make_frames(objects, 3))
    labeled_times = [
        result.frame.time for result in results for tracked in result.objects if tracked.id == 1 and tracked.prediction
    ]
    assert max(labeled_times) < 2.15
    assert [track.id for track in get_predictions(results)] == [1, 2]


def test_object_loses_its_prediction_when_something_that_reaches_the_edge_takes_its_position():
    objects = [make_stationary_object("a", 1.1, 2), MovingObject(make_sprite("b", 100), [(2, 120, 95), (4, 120, 95)])]
    classifier = EmptyClassifier()
    classifier.classify_many = lambda images, bgr: [
        Prediction(f"{len(image)} px", 1, "default", ()) for image in images
    ]
    results = run_session(make_frames(objects, 3.2), create_session(classifier=classifier))
    (tracked,) = results[-2].objects
    assert tracked.prediction.label == f"{len(tracked.pixels)} px"
    assert len(tracked.pixels) > 100


def test_object_that_changes_gradually_is_one_object():
    def fade_object(frame, time):
        if time > 1.1:
            weight = np.clip((time - 1.8) / 1.5, 0, 1)
            frame[50:90, 100:140] = (1 - weight) * make_sprite("a", 40) + weight * make_sprite("b", 40)
        return frame

    assert len(get_predictions(run_session(make_frames([], 4, fade_object)))) == 1


@pytest.mark.parametrize(("shift", "degrees"), [(0.03, 0), (-0.1, 2), (0.3, 0)])
def test_moved_camera_is_reported_once_and_loses_no_object(shift, degrees):
    objects = [make_crossing_object("a", 1.1, 1.2, y=40), make_crossing_object("b", 2.6, 0.9, y=100)]
    results = run_session(make_frames(objects, 3.8, make_bump(1.5, shift, degrees)))
    assert get_shifts(results) == pytest.approx([abs(shift)], abs=0.01)
    assert len(get_predictions(results)) == 2


def test_stationary_object_keeps_its_id_when_the_camera_moves():
    results = run_session(make_frames([make_stationary_object("a", 1.1, 3.2)], 3.8, make_bump(1.8, 0.1)))
    assert [(track.id, track.end) for track in get_predictions(results)] == [(1, 3.1)]


@pytest.mark.parametrize("end", [1.8, 2.6])
def test_camera_that_returns_at_once_is_not_reported(end):
    results = run_session(make_frames([], 4, make_bump(1.3, 0.1, end=end)))
    assert get_shifts(results) == []
    assert get_predictions(results) == []


def test_source_that_ends_before_a_move_has_settled_gives_no_scenery():
    assert get_predictions(run_session(make_frames([], 1.8, make_bump(1.3, 0.1)))) == []


def test_belt_that_advances_and_stops_is_not_a_camera_move():
    conveyor = make_conveyor(60, start=1.2)
    assert get_shifts(run_session(make_frames([], 3.2, ground=lambda time: conveyor(min(time, 1.6))))) == []


def test_stored_empty_scene_from_before_a_move_is_not_used():
    session = create_session(encode_jpeg(SCENE.astype(np.uint8)))
    assert get_predictions(run_session(make_frames([], 1.5, make_bump(0, 0.06)), session)) == []
    assert [warning.code for warning in session.get_warnings()] == ["empty_scene_mismatch"]
