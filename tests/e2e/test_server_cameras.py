"""Cameras in the server: regions, layouts, the review queue, and lost sources."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cil.runtime.camera import Camera
from support.images import make_image
from support.servers import (
    encode_png,
    find_free_port,
    make_png,
    run_rtsp_server,
    run_serve_command,
    run_server,
    run_snapshot_camera,
    wait_until,
    write_video,
)

HALF_REGIONS = {"left": (0, 0, 64, 64), "right": (64, 0, 128, 64)}


def write_still_video(directory, *labels):
    """Write a video that shows one image of each of `labels`, side by side."""
    frame = np.hstack([make_image(label, 0) for label in labels])
    return write_video(directory / f"{labels[0]}.avi", [frame] * 25)


def get_region_labels(server):
    return {
        f"{camera['name']}/{region['name']}": region["prediction"]["label"]
        for camera in server.get_json("/v1/cameras")["cameras"]
        for region in camera["regions"]
        if region["prediction"]
    }


def get_camera_health(server):
    return server.get_json("/healthz")["cameras"][0]


def get_review_frame_ids(server):
    return [item["id"] for item in server.get_json("/v1/inbox")["frames"]]


def set_layout(server, status=200, **layout):
    headers = {"Content-Type": "application/json"}
    return server.send_request("PUT", "/v1/cameras/camera/layout", json.dumps(layout), headers=headers, status=status)


def test_two_cameras_run_concurrently_and_one_region_becomes_an_example(bundle_directory, tmp_path):
    shelf = Camera(write_still_video(tmp_path, "corn", "kiwi"), name="shelf", regions=HALF_REGIONS, repeat=True)
    door = Camera(write_still_video(tmp_path, "fig"), name="door", repeat=True)
    with run_server(bundle_directory, shelf, door) as server:
        events = server.stream_events()
        error = server.post_json("/v1/cameras/shelf/examples", label="kiwi", status=400)
        assert error["fields"]["regions"] == ["left", "right"]
        wait_until(lambda: len(get_region_labels(server)) == 3)
        server.post_json("/v1/cameras/shelf/examples", label="kiwi", region="right", frames=2)
        event = next(data for kind, data in events if kind == "prediction" and data["label"] == "kiwi")
        assert (event["camera"], event["region"], event["changed"]) == ("shelf", "right", True)
        assert get_region_labels(server) == {"shelf/left": "corn", "shelf/right": "kiwi", "door/frame": "fig"}
        assert server.post_json("/v1/classify", make_png("kiwi"))["score"] == event["score"]
        frame = server.send_request("GET", "/v1/cameras/door/frame").content
        assert server.post_json("/v1/classify", frame)["label"] == "fig"


def test_region_outside_the_frame_is_reported_in_health_and_the_others_continue(bundle_directory, tmp_path):
    camera = Camera(write_still_video(tmp_path, "fig"), regions=HALF_REGIONS, repeat=True)
    with run_server(bundle_directory, camera) as server:
        wait_until(lambda: get_region_labels(server) == {"camera/left": "fig"})
        health = server.get_json("/healthz")
        assert health["status"] == "degraded"
        assert "64 x 64" in health["cameras"][0]["error"]
        assert [region["code"] for region in health["cameras"][0]["regions"]] == [None, "region_outside_frame"]
        assert [warning["code"] for warning in health["warnings"]] == ["region_outside_frame"]


def test_layout_is_applied_without_a_restart_stored_in_the_state_and_undone(bundle_directory, tmp_path):
    video = write_still_video(tmp_path, "corn", "fig")
    expected_labels = {"camera/left": "corn", "camera/right": "fig"}
    with run_server(bundle_directory, Camera(video, repeat=True)) as server:
        set_layout(server, 400, find=False, regions={"a/#": (0, 0, 9, 9)})
        set_layout(server, find=False, regions=HALF_REGIONS)
        wait_until(lambda: get_region_labels(server) == expected_labels)
        assert set_layout(server, find=True, regions={}).json()["regions"][0]["counts"]["total"] == 0
    with run_server(bundle_directory, Camera(video, repeat=True)) as server:
        assert get_camera_health(server)["find"]
        server.post_json("/v1/undo")
        wait_until(lambda: get_region_labels(server) == expected_labels)


def test_unknown_frame_stays_in_the_review_queue_until_it_is_labeled(empty_bundle_directory, tmp_path):
    with run_server(empty_bundle_directory, Camera(write_still_video(tmp_path, "kiwi"), repeat=True)) as server:
        (item,) = wait_until(lambda: server.get_json("/v1/inbox")["frames"])
        path = f"/v1/inbox/{item['id']}"
        assert item["prediction"]["candidates"] == []
        assert server.post_json(path, status=400)["code"] == "label_or_none_required"
        server.post_json("/v1/examples", make_png("kiwi", 1), label="kiwi")
        (updated_item,) = server.get_json("/v1/inbox")["frames"]
        assert updated_item["prediction"]["candidates"][0]["label"] == "kiwi"
        server.post_json(path, label="kiwi")
        wait_until(lambda: get_region_labels(server) == {"camera/frame": "kiwi"})
        assert get_review_frame_ids(server) == []
        assert server.post_json(path, label="kiwi", status=404)["code"] == "frame_already_labeled"


def test_review_frame_is_labeled_by_one_of_two_clients_and_is_restorable_until_a_purge(
    empty_bundle_directory, tmp_path
):
    camera = Camera(write_still_video(tmp_path, "kiwi"), repeat=True)
    with run_server(empty_bundle_directory, camera) as server, ThreadPoolExecutor() as pool:
        (frame_id,) = wait_until(lambda: get_review_frame_ids(server))
        path = f"/v1/inbox/{frame_id}"
        responses = pool.map(lambda label: server.send_request("POST", path, label=label, status=None), "ab")
        assert sorted(response.status_code for response in responses) == [200, 404]
        assert len(server.get_labels()) == 1
        assert get_review_frame_ids(server) == []
        for action, expected_ids in [("undo", [frame_id]), ("redo", []), ("undo", [frame_id])]:
            server.post_json(f"/v1/{action}")
            assert get_review_frame_ids(server) == expected_ids
        for method, expected_ids in [("DELETE", []), ("PUT", [frame_id]), ("DELETE", [])]:
            server.send_request(method, "/v1/inbox", frame=frame_id, status=204)
            assert get_review_frame_ids(server) == expected_ids
        server.post_json("/v1/purge")
        server.send_request("PUT", "/v1/inbox", frame=frame_id, status=404)


@pytest.mark.slow
def test_new_listener_gets_no_prediction_of_a_lost_camera(bundle_directory):
    with (
        run_snapshot_camera(make_image("fig", 0)) as source,
        run_server(bundle_directory, Camera(source.url)) as server,
    ):
        events = server.stream_events()
        assert 0.5 < next(data for kind, data in events if kind == "prediction")["confidence"] <= 1
        assert next(data for kind, data in server.stream_events() if kind == "camera" and data["online"])
        events = server.stream_events()
        source.pixels = None
        event = next(data for kind, data in events if kind == "camera" and not data["online"] and data["error"])
        assert event["code"].startswith("camera_")
        kinds = (kind for kind, _ in server.stream_events())
        assert next(kinds) == "heartbeat"
        assert set(iter(kinds.__next__, "heartbeat")) == {"bundle", "camera", "classes", "inbox", "state"}


@pytest.mark.slow
def test_dropped_rtsp_stream_is_reported_and_recovers_without_revealing_its_password(bundle_directory, tmp_path):
    port = find_free_port()
    image_path = tmp_path / "image.png"
    cameras = f"door=rtsp://admin:hunter2@127.0.0.1:{port}/live wrong=rtsp://admin:hunter3@127.0.0.1:{port}/live"
    paths = ("/healthz", "/metrics", "/v1/cameras", "/v1/cameras/door/frame", "/v1/cameras/wrong/frame")
    bodies = []
    with run_serve_command(bundle_directory, CIL_CAMERAS=cameras) as server:
        for drop_count, label in enumerate(("bean", "egg"), 1):
            image_path.write_bytes(encode_png(make_image(label, 0, size=128)))
            with run_rtsp_server(port, image_path, "admin", "hunter2"):
                wait_until(lambda label=label: get_region_labels(server) == {"door/frame": label})
            wait_until(lambda: not get_camera_health(server)["online"])
            assert get_camera_health(server)["drops"] >= drop_count
            wait_until(lambda: get_camera_health(server)["gap"] > 0.2)
            bodies += [server.send_request("GET", path, status=None).text for path in paths]
        assert 'cil_camera_online{camera="door"} 0.0' in bodies[1]
        assert "Camera 'door' is back" in server.log.read_text()
        assert "hunter" not in "".join(bodies) + server.log.read_text()
