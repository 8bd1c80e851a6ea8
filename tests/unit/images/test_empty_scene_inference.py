"""Inference of the empty scene from example images."""

import cv2
import numpy as np
import pytest

from cil.runtime.images.empty_scene import MAX_IMAGES_PER_CLASS, compute_local_range, infer_empty_scenes
from cil.runtime.video.opencv import encode_jpeg
from support.images import make_images
from support.videos import GROUNDS, HEIGHT, WIDTH, MovingObject, make_sprite, make_texture, render_frames


def render_photos(background, object_lists, seed=0):
    """Return one JPEG for each list of objects, each with a random exposure."""
    gains = np.random.default_rng(seed).uniform(0.75, 1.1, len(object_lists))
    photos = []
    for objects, gain in zip(object_lists, gains, strict=True):
        _, frame = next(render_frames(background, objects, 1, lambda frame, _, gain=gain: frame * gain))
        photos.append(encode_jpeg(frame))
    return photos


def position_sprite(sprite, x=WIDTH / 2, y=HEIGHT / 2):
    return [MovingObject(sprite, [(0, x, y), (1, x, y)])]


def render_class(background, label, max_offset, size, count=8):
    """Return `count` photos of one object, each up to `max_offset` of the frame away from the center."""
    offsets = np.random.default_rng(ord(label)).uniform(-max_offset, max_offset, (count, 2)) * (WIDTH, HEIGHT)
    sprite = make_sprite(label, size)
    return render_photos(background, [position_sprite(sprite, WIDTH / 2 + x, HEIGHT / 2 + y) for x, y in offsets])


@pytest.mark.parametrize(
    ("name", "max_offset", "size"), [("plain", 0.4, 20), ("cluttered", 0.4, 24), ("plain", 0.04, 48)]
)
def test_objects_on_a_static_background_give_that_background(name, max_offset, size):
    background = GROUNDS[name]()
    scenes = infer_empty_scenes([render_class(background, label, max_offset, size) for label in "abc"])
    assert scenes
    for scene in scenes:
        normalized = scene[..., ::-1] * background.mean() / scene.mean()
        assert np.percentile(np.abs(normalized - background), 99.5) < 30


@pytest.mark.parametrize(("closed_count", "open_count"), [(8, 8), (12, 4), (4, 12)])
@pytest.mark.parametrize(
    "door", [np.full((90, 50, 3), (40, 70, 120)), make_sprite("door", 60)], ids=["flat", "patterned"]
)
def test_open_and_closed_door_classes_have_no_empty_scene(closed_count, open_count, door):
    background = GROUNDS["cluttered"]()
    closed_photos = render_photos(background, [position_sprite(door)] * closed_count)
    open_photos = render_photos(background, [position_sprite(np.zeros_like(door))] * open_count)
    assert not infer_empty_scenes([closed_photos, open_photos])


def test_no_scene_is_inferred_if_the_background_is_a_class():
    background = GROUNDS["plain"]()
    object_classes = [render_class(background, label, 0.4, 16) for label in "ab"]
    assert not infer_empty_scenes([render_photos(background, [[]] * 8), *object_classes])


def test_no_scene_is_inferred_for_tiles_with_individual_textures():
    tiles = [make_texture(seed, 5, 6) for seed in range(16)]
    good = [render_photos(tile, [[]])[0] for tile in tiles[:8]]
    defective = [render_class(tile, label, 0.4, 16, 1)[0] for label, tile in zip("abcdefgh", tiles[8:], strict=True)]
    assert not infer_empty_scenes([good, defective])


def test_unrelated_images_are_rejected_after_reading_a_few():
    accessed_indices = []

    class RecordingList(list):
        def __getitem__(self, index):
            accessed_indices.append(index)
            return super().__getitem__(index)

    classes = [RecordingList(map(encode_jpeg, make_images(str(label), range(4)))) for label in range(100)]
    assert not infer_empty_scenes(classes)
    assert len(accessed_indices) <= 3 * MAX_IMAGES_PER_CLASS


@pytest.mark.parametrize("window_size", [3, 11])
@pytest.mark.parametrize("shape", [(1, 1), (4, 30), (40, 27)])
def test_local_range_equals_erosion_and_dilation(shape, window_size):
    scene = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    kernel = np.ones((window_size, window_size), np.uint8)
    low, high = compute_local_range(scene, window_size)
    np.testing.assert_array_equal(low, cv2.erode(scene, kernel))
    np.testing.assert_array_equal(high, cv2.dilate(scene, kernel))
