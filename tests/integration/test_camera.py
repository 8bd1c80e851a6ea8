"""`Camera` with video files, with and without object detection."""

import itertools
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from cil.runtime import Classifier, DataError, PictureError
from cil.runtime.camera import Camera
from support.images import make_image, make_images
from support.servers import wait_until
from support.servers import write_video as write_rgb_video
from support.videos import (
    FRAME_RATE,
    GROUNDS,
    EmptyClassifier,
    MovingObject,
    get_lanes,
    make_cluttered_background,
    make_crossing_object,
    make_sprite,
    render_frames,
    write_video,
)

UNLIMITED_RATE = 1000


def test_video_file_is_classified_like_its_rgb_images_and_then_ends(classifier, tmp_path):
    video = write_rgb_video(tmp_path / "12:00 a!.avi", [make_image("bean", 0)] * 5)
    with Camera(video) as camera:
        (result,) = camera.watch(classifier)
    assert result.prediction == classifier.classify(make_image("bean", 0))
    assert (result.region, result.changed, result.prediction.label) == ("frame", True, "bean")


def test_static_scene_is_skipped_until_a_class_is_added(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("cil.runtime.video.pipeline.RECLASSIFY_INTERVAL_SECONDS", np.inf)
    image = make_image("kiwi", 0, size=256)
    frames = (image + np.random.default_rng(0).normal(0, 5, (12, *image.shape))).clip(0, 255).astype(np.uint8)
    video = write_rgb_video(tmp_path / "static.avi", frames)
    with Camera(video, rate=UNLIMITED_RATE) as camera:
        assert len(list(camera.watch(classifier))) == 1
    with Camera(video, rate=UNLIMITED_RATE, repeat=True) as camera:
        results = camera.watch(classifier)
        assert next(results).prediction.label != "kiwi"
        classifier.add("kiwi", make_images("kiwi"))
        assert next(results).prediction.label == "kiwi"


def test_new_static_scene_is_classified_until_its_label_settles(classifier, tmp_path):
    video = write_rgb_video(tmp_path / "two.avi", [make_image("apple", 0)] * 12 + [make_image("bean", 0)] * 12)
    with Camera(video, rate=UNLIMITED_RATE, repeat=True) as camera:
        labels = (result.prediction.label for result in camera.watch(classifier) if result.changed)
        assert set(itertools.islice(labels, 2)) == {"apple", "bean"}


def test_each_region_has_its_own_label(classifier, tmp_path):
    video = write_rgb_video(tmp_path / "pair.avi", [np.hstack([make_image("corn", 0), make_image("fig", 0)])] * 3)
    with Camera(video, regions={"left": (0, 0, 64, 64), "right": (64, 0, 128, 64)}) as camera:
        labels = {result.region: result.prediction.label for result in camera.watch(classifier)}
    assert labels == {"left": "corn", "right": "fig"}


def test_region_outside_the_frame_is_reported_with_the_frame_size(tmp_path):
    video = write_rgb_video(tmp_path / "wide.avi", [np.zeros((64, 128, 3), np.uint8)] * 3)
    with Camera(video, regions={"wide": (0, 0, 200, 64)}) as camera, pytest.raises(PictureError, match="128 x 64"):
        next(camera.watch(EmptyClassifier()))
    assert camera.region_errors["wide"].code == "region_outside_frame"


def test_slow_consumer_gets_the_latest_frame_and_no_backlog(classifier, tmp_path):
    frames = [np.full((32, 32, 3), index, np.uint8) for index in range(40)]
    frame_indices = []
    with Camera(write_rgb_video(tmp_path / "count.avi", frames, 200), rate=UNLIMITED_RATE, gate=0) as camera:
        for result in camera.watch(classifier):
            frame_indices.append(result.pixels[0, 0, 0])
            wait_until(lambda: camera.health().frames == 40)
    assert len(frame_indices) <= 2
    assert frame_indices[-1] == 39


def test_rate_limits_the_number_of_classified_frames(classifier, tmp_path):
    video = write_rgb_video(tmp_path / "busy.avi", make_images("egg", range(20)))
    with Camera(video, rate=0.01, gate=0) as camera:
        assert len(list(camera.watch(classifier))) <= 2  # The first frame and the last.


@pytest.mark.parametrize("find", [False, True])
def test_health_reports_the_frames_that_a_slow_consumer_misses(tmp_path, monkeypatch, find):
    monkeypatch.setattr("cil.runtime.video.capture._MAX_BACKLOG_SECONDS", 0.1)
    video = write_video(tmp_path / "belt.avi", render_frames(GROUNDS["plain"](), [], 0.5))
    with Camera(video, detector=(lambda _: []) if find else None, repeat=True) as camera:
        results = camera.steps(EmptyClassifier())
        next(results)
        frame_count = camera.health().frames
        wait_until(lambda: camera.health().frames > frame_count + 10)
        next(results)
        assert camera.health().behind
        assert camera.health().missed >= 5


def test_file_that_is_not_a_video_raises(tmp_path):
    path = tmp_path / "notes.mp4"
    path.write_text("not a video")
    with Camera(path) as camera, pytest.raises(DataError) as error_info:
        next(camera.watch(EmptyClassifier()))
    assert error_info.value.code == "camera_no_frames"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"rate": 0}, "frame_rate_invalid"),
        ({"rate": float("nan")}, "frame_rate_invalid"),
        ({"gate": 2}, "gate_invalid"),
        ({"smoothing": 1.5}, "smoothing_invalid"),
        ({"name": "a/#"}, "identifier_invalid"),
        ({"regions": {"a": (0, 0, 0.5, 0.5)}}, "region_invalid"),
        ({"regions": {"a": (9, 0, 3, 4)}}, "region_invalid"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, code):
    path = tmp_path / "video.avi"
    path.touch()
    with pytest.raises(DataError) as error_info:
        Camera(path, **options)
    assert error_info.value.code == code


def test_malformed_address_is_rejected_without_revealing_its_password():
    with pytest.raises(DataError) as error_info:
        Camera("admin:hunter2@camera.invalid/live")
    assert error_info.value.code == "camera_source_invalid"
    assert "hunter2" not in repr(error_info.value.to_message())


@pytest.mark.skipif(cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER), reason="this OpenCV has GStreamer")
def test_pipeline_without_gstreamer_recommends_the_system_opencv():
    with pytest.raises(DataError, match="system-site-packages") as error_info:
        Camera("nvarguscamerasrc sensor-id=0 ! videoconvert ! appsink")
    assert error_info.value.code == "gstreamer_unavailable"


def test_marked_empty_scene_is_stored_in_the_state_and_can_be_undone(run_cli, empty_bundle_directory, tmp_path):
    background = GROUNDS["cluttered"]()
    objects = [MovingObject(make_sprite("a", 36), [(0, 120, 70), (2, 120, 70)])]
    empty_video = write_video(tmp_path / "empty.avi", render_frames(background, [], 0.1))
    video = write_video(tmp_path / "object.avi", render_frames(background, objects, 0.5))
    watch_command = "watch", empty_bundle_directory, video, "--find", "--json"
    run_cli("watch", empty_bundle_directory, empty_video, "--empty")
    assert [line["start"] for line in run_cli(*watch_command).json_lines] == [0]
    run_cli("undo", empty_bundle_directory)
    assert run_cli(*watch_command).json_lines == []


@pytest.mark.slow
def test_turned_camera_learns_its_new_scene_and_reports_it(tmp_path):
    old_scene = make_cluttered_background(1)
    new_scene = make_cluttered_background(2)[::-1] * 1.3
    objects = [make_crossing_object("a", 7, 1, y=40)]
    frames = render_frames(lambda time: old_scene if time < 1.5 else new_scene, objects, 8.2, rate=10)
    with Camera(write_video(tmp_path / "turned.avi", frames, 10), find=True, realtime=False) as camera:
        assert get_lanes(list(camera.watch(EmptyClassifier()))) == [40]
    assert camera.health().moves == 1
    assert [warning.code for warning in camera.warnings] == ["camera_moved"]
    camera.dismiss_move_warning()
    assert camera.warnings == []


def test_detection_is_limited_to_regions_and_boxes_are_in_frame_pixels(tmp_path):
    objects = [make_crossing_object("a", 0.2, 0.5, y=30), make_crossing_object("b", 0.2, 0.5, y=100)]
    video = write_video(tmp_path / "two.avi", render_frames(GROUNDS["plain"](), objects, 1.1))
    with Camera(video, find=True, regions={"low": (20, 70, 220, 130)}, realtime=False) as camera:
        (prediction,) = camera.watch(EmptyClassifier())
    assert prediction.region == "low"
    assert get_lanes([prediction]) == [100]


def test_boxes_of_an_external_detector_are_tracked_and_classified(classifier, tmp_path):
    objects = [
        make_crossing_object("fig", 0, 1, y=40, size=64),
        make_crossing_object("bean", 0.2, 1, y=100, size=64, reverse=True),
    ]
    video = write_video(tmp_path / "two.avi", render_frames(GROUNDS["dark"](), objects, 1.3))
    frame_indices = itertools.count()
    missed_frame_index = 15

    def detect_objects(frame):
        frame_index = next(frame_indices)
        time = frame_index / FRAME_RATE
        rows = [[5, 5, 5, 9, 0.1, 0]]  # An empty box, which must be ignored.
        for (start, start_x, y), (end, end_x, _) in (moving_object.path for moving_object in objects):
            if start <= time <= end and frame_index != missed_frame_index:
                x = np.interp(time, (start, end), (start_x, end_x))
                rows.append([x - 32, y - 32, x + 32, y + 32, 0.9, 0])
        return np.array(rows)

    with Camera(video, detector=detect_objects, realtime=False) as camera:
        assert [prediction.label for prediction in camera.watch(classifier)] == ["fig", "bean"]


def test_malformed_detector_output_is_reported_with_the_expected_format(tmp_path):
    video = write_video(tmp_path / "empty.avi", render_frames(GROUNDS["dark"](), [], 0.1))
    with Camera(video, detector=lambda _: [(1, 2, 3)]) as camera, pytest.raises(DataError, match="x1, y1, x2, y2"):
        next(camera.watch(EmptyClassifier()))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["deleted", "corrupted"])
@pytest.mark.parametrize("frames_before_loss", [0, 20])
def test_track_predictions_continue_after_the_state_is_lost(empty_bundle_directory, tmp_path, loss, frames_before_loss):
    def write_belt_video(name, labels):
        objects = [make_crossing_object(label, 1.1 + index, 0.6, size=40) for index, label in enumerate(labels)]
        return write_video(tmp_path / name, render_frames(GROUNDS["dark"](), objects, 1.1 + len(labels)))

    state_path = tmp_path / "belt.state.db"
    video = write_belt_video("belt.avi", ["fig", "bean"])
    with Classifier.load(empty_bundle_directory, state=state_path, backend="cpu") as classifier:
        with Camera(video, find=True, realtime=False) as camera:
            for label, prediction in zip(["fig", "bean"], list(camera.watch(classifier)), strict=True):
                classifier.add(label, prediction.views, bgr=True)

        with Camera(video, find=True, realtime=False) as camera:
            results = camera.steps(classifier)
            list(itertools.islice(results, frames_before_loss))
            if loss == "deleted":
                state_path.unlink()
            else:
                state_path.write_bytes(b"\xff" * 8192)
            camera.refresh()  # The server does this whenever the state file changes.
            labels = [prediction.label for result in results for prediction in result.verdicts]
    assert labels == ["fig", "bean"]


def run_script(script):
    """Run `script` in a new interpreter that has no OpenCV variables, and return its stderr."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENCV")}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


def test_import_does_not_load_the_web_server_or_torch():
    run_script("import sys, cil.runtime.camera; assert not {'fastapi', 'uvicorn', 'torch'} & set(sys.modules)")


def test_import_changes_no_process_wide_setting():
    run_script("""
import os
import cv2
from PIL import Image

def get_settings():
    return dict(os.environ), cv2.utils.logging.getLogLevel(), Image.MAX_IMAGE_PIXELS, "HEIF" in Image.OPEN

settings = get_settings()
import cil.runtime.camera, cil.runtime.footage
assert get_settings() == settings
""")


def test_opencv_and_ffmpeg_print_nothing_even_if_the_application_imported_opencv_first(tmp_path):
    video = write_rgb_video(tmp_path / "fig.avi", [make_image("fig", 0)])
    invalid_video = tmp_path / "invalid.mp4"
    invalid_video.write_text("not a video")
    stderr = run_script(f"""
from contextlib import suppress
import cv2
from cil.runtime import DataError
from cil.runtime.footage import frames

assert list(frames({str(video)!r}))
with suppress(DataError):
    list(frames({str(invalid_video)!r}))
""")
    assert stderr == ""
