"""Selection of the frames of a burst."""

import numpy as np
import pytest

from cil.runtime.video.burst import review_burst
from support.videos import GROUNDS, MovingObject, make_cluttered_background, make_sprite, render_frames

SCENE = GROUNDS["cluttered"]()


def render_frame(*placements, ground=SCENE):
    """Return a frame with an object for each (label, x) pair of `placements`."""
    objects = [MovingObject(make_sprite(label, 60), [(0, x, 68), (1, x, 68)]) for label, x in placements]
    return next(render_frames(ground, objects, 1))[1]


def test_empty_frames_and_the_next_object_are_left_out():
    history = [render_frame(("c", x)) for x in range(-30, 300, 40)]
    burst = [render_frame(*placements) for placements in ([], [("a", 90)], [("a", 170)], [("a", 262)], [("a", 100)])]
    assert review_burst(burst, history, None) == ["empty", None, None, "empty", "other_object"]


def test_frame_is_left_out_once_the_next_object_is_more_prominent():
    burst = [render_frame(("a", x), ("b", x - 150)) for x in (120, 160, 230)]
    assert review_burst(burst, [render_frame()] * 8, None) == [None, None, "other_object"]


@pytest.mark.parametrize("history_length", [0, 8])
def test_state_of_the_scene_is_kept_whole(history_length):
    assert review_burst([render_frame()] * 3, [render_frame()] * history_length, None) == [None] * 3


@pytest.mark.parametrize("empty_frame", [None, SCENE.astype(np.uint8)], ids=["inferred", "stored"])
def test_object_that_was_held_still_and_is_then_removed_is_the_subject(empty_frame):
    held = render_frame(("a", 120))
    assert review_burst([held, held, render_frame()], [held] * 8, empty_frame) == [None, None, "empty"]


def test_frames_of_a_moving_camera_are_kept():
    history = [render_frame(ground=make_cluttered_background(seed)) for seed in range(10, 18)]
    burst = [np.roll(render_frame(("a", 120)), shift, 1) for shift in (0, 12, 25)]
    assert review_burst(burst, history, None) == [None] * 3
