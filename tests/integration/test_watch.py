"""`cil watch`, and object detection in the server."""

import shutil

import cv2
import numpy as np
import pytest

from cil.runtime import Classifier
from cil.runtime.camera import Camera
from cil.runtime.video.capture import read_video
from support.servers import run_server, wait_until
from support.videos import (
    GROUNDS,
    MovingObject,
    make_bump,
    make_crossing_object,
    make_sprite,
    render_frames,
    write_video,
)

BACKGROUND = GROUNDS["dark"]()


def write_passing_objects(path, labels, image_indices=None):
    """Write a video in which an object of each of `labels` is in view for a third of a second, and return `path`."""
    objects = [
        make_crossing_object(label, 0.4 + 0.6 * position, 1 / 3, size=48, index=image_index)
        for position, (label, image_index) in enumerate(zip(labels, image_indices or range(len(labels)), strict=True))
    ]
    return write_video(path, render_frames(BACKGROUND, objects, 0.5 + 0.6 * len(labels)))


@pytest.fixture
def mixed_video(tmp_path):
    """A video of a fig, a bean and a fig. Its name contains the separator of NAME=SOURCE."""
    return write_passing_objects(tmp_path / "a=b.avi", ["fig", "bean", "fig"], (1, 2, 3))


def test_empty_bundle_reports_each_object_as_unknown(run_cli, empty_bundle_directory, mixed_video):
    rows = run_cli("watch", empty_bundle_directory, mixed_video, "--find", "--json").json_lines
    assert [(row["label"], row["confidence"]) for row in rows] == [(None, 0)] * 3
    assert [row["reason"] for row in rows] == ["no_classes"] * 3
    assert [row["start"] for row in rows] == pytest.approx([0.4, 1.0, 1.6], abs=0.07)


@pytest.mark.slow
def test_classes_from_passing_objects_label_and_annotate_later_ones(
    run_cli, empty_bundle_directory, mixed_video, tmp_path
):
    for label in ("fig", "bean"):
        video = write_passing_objects(tmp_path / f"{label}.avi", [label] * 4)
        run_cli("watch", empty_bundle_directory, video, "--teach", label)
    arguments = ("watch", empty_bundle_directory, mixed_video, "--find", "--json")
    result = run_cli(*arguments)
    assert [row["label"] for row in result.json_lines] == ["fig", "bean", "fig"]
    assert result.stderr == "3 objects; 2 fig; 1 bean.\n"

    annotated_video = tmp_path / "out.avi"
    assert run_cli(*arguments, "--annotate", annotated_video).stdout == result.stdout
    left, top, right, _ = result.json_lines[0]["box"]
    top_edge_differences = [
        np.abs(np.subtract(annotated.pixels, original.pixels, dtype=int)[top, left:right]).mean()
        for annotated, original in zip(read_video(annotated_video), read_video(mixed_video), strict=True)
    ]
    assert max(top_edge_differences) > 15


@pytest.mark.slow
def test_classes_from_full_frames_work_with_one_warning(run_cli, empty_bundle_directory, tmp_path):
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        for label in ("fig", "bean"):
            frames = []
            for index, x in enumerate(range(100, 150, 6)):
                static_object = MovingObject(make_sprite(label, 96, index), [(0, x, 68), (1, x, 68)])
                _, frame = next(render_frames(BACKGROUND, [static_object], 1))
                frames.append(frame)
            classifier.add(label, frames, bgr=True)
    objects = [
        MovingObject(
            make_sprite(label, 96, 20),
            [(start, -48, 68), (start + 0.2, 120, 68), (start + 0.8, 120, 68), (start + 1, 288, 68)],
        )
        for label, start in (("bean", 1.1), ("fig", 2.4))
    ]
    video = write_video(tmp_path / "a.avi", render_frames(BACKGROUND, objects, 3.6))
    result = run_cli("watch", empty_bundle_directory, video, "--find", "--json")
    assert [row["label"] for row in result.json_lines] == ["bean", "fig"]
    assert result.stderr.count("[full_frame_examples]") == 1


@pytest.mark.slow
def test_close_up_images_and_crops_without_a_framing_are_classified_as_crops(empty_bundle_directory, mixed_video):
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        classifier.add("fig", [make_sprite("fig", 64, index) for index in range(3)], bgr=True)
        photos = [cv2.resize(make_sprite("bean", 64, index).copy(), BACKGROUND.shape[1::-1]) for index in range(3)]
        classifier.add("bean", photos, bgr=True)
        with Camera(mixed_video, find=True, realtime=False) as camera:
            assert {track.framing for track in camera.watch(classifier)} == {"crop"}
    assert camera.warnings == []


def test_moved_camera_is_reported_once(run_cli, empty_bundle_directory, tmp_path):
    frames = render_frames(GROUNDS["cluttered"](), [], 4, make_bump(1.4, 0.1), rate=5)
    result = run_cli("watch", empty_bundle_directory, write_video(tmp_path / "a.avi", frames, 5), "--find", "--json")
    assert result.json_lines == []
    assert result.stderr.count("[camera_moved]") == 1


def test_without_find_each_change_of_label_is_printed_once(run_cli, bundle_directory, tmp_path):
    labels = ["egg", "fig", "egg", "bean", "egg", "corn", "egg"]
    frames = (np.repeat(make_sprite(label, 136), 2, 1)[:, 16:-16] for label in labels for _ in range(10))
    rows = run_cli("watch", bundle_directory, write_video(tmp_path / "a.avi", enumerate(frames)), "--json").json_lines
    assert [row["label"] for row in rows] == labels


def test_invalid_region_does_not_stop_the_others(run_cli, bundle_directory, tmp_path):
    video = write_passing_objects(tmp_path / "a.avi", ["fig"])
    regions = ("--region", "in=0,0,200,130", "--region", "out=0,0,999,9")
    rows = run_cli("watch", bundle_directory, video, "--find", "--json", *regions, exit_code=1).json_lines
    assert [row["region"] for row in rows] == ["in"]


@pytest.mark.parametrize(
    ("file_name", "exit_code", "code"), [("a.avi", 2, "output_is_input"), ("missing/a.mp4", 1, "video_unwritable")]
)
def test_invalid_output_video_is_refused(run_cli, bundle_directory, tmp_path, file_name, exit_code, code):
    video = write_passing_objects(tmp_path / "a.avi", ["fig"])
    result = run_cli("watch", bundle_directory, video, "--annotate", tmp_path / file_name, exit_code=exit_code)
    assert f"[{code}]" in result.stderr


def test_file_that_is_not_a_video_is_refused(run_cli, bundle_directory, tmp_path):
    result = run_cli("watch", bundle_directory, shutil.copy(__file__, tmp_path / "a.mp4"), exit_code=1)
    assert "gives no frames" in result.stderr


@pytest.mark.slow
def test_server_counts_objects_and_adds_their_crops(empty_bundle_directory, tmp_path):
    video = write_passing_objects(tmp_path / "a.avi", ["fig", "fig"], (0, 0))
    with run_server(empty_bundle_directory, Camera(video, find=True, repeat=True)) as server:
        events = server.stream_events()
        tracks = (data for kind, data in events if kind == "verdict")
        first_track = next(tracks)
        assert (first_track["camera"], first_track["label"]) == ("camera", None)
        wait_until(lambda: server.get_json("/v1/inbox")["frames"])

        examples_route = "/v1/cameras/camera/examples"
        assert 2 <= server.post_json(examples_route, label="fig", objects=2)["added"] <= 10
        track = next(track for track in tracks if track["label"] == "fig")
        counts = next(data for kind, data in events if kind == "counts")
        assert (counts["labels"], counts["last"], counts["total"]) == ({"fig": 1}, track, track["id"])
        assert len(server.get_json("/v1/inbox")["frames"]) <= counts["total"] + 1

        crop = server.send_request("GET", f"/v1/cameras/camera/objects/{track['id']}/picture").content
        assert server.post_json("/v1/classify", crop)["label"] == "fig"
        assert server.post_json(examples_route, label="date", object=track["id"])["classes"][0]["label"] == "date"
        server.post_json(examples_route, label="date", object=10**6, status=404)
        metric = f'cil_objects_total{{camera="camera",outcome="unknown"}} {counts["unknown"]}.0'
        assert metric in server.send_request("GET", "/metrics").text
