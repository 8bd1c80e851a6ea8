"""Object counts and camera layouts over HTTP."""

import csv
import io
import json
from datetime import datetime

import pytest

from cil.runtime import Prediction
from cil.runtime.camera import Camera, TrackPrediction
from support.images import make_image
from support.servers import run_server, wait_until, write_video

LEFT = [0, 0, 32, 64]
RIGHT = [32, 0, 64, 64]


@pytest.fixture
def create_camera(tmp_path):
    video = write_video(tmp_path / "still.avi", [make_image("fig", 0)] * 5, rate=5)
    return lambda: Camera(video, name="belt", regions={"left": LEFT, "right": RIGHT}, find=True, repeat=True)


def count_object(server, region, label):
    monitor = server.application.cameras["belt"]
    track = TrackPrediction("belt", region, 1, 5, 0, 1, (0, 0, 9, 9), Prediction(label, 1, "", ()), ())
    monitor.counter.count_track(track, monitor.camera.layout)


def get_camera(server):
    return server.get_json("/v1/cameras")["cameras"][0]


def get_totals(server):
    return {region["name"]: region["counts"]["total"] for region in get_camera(server)["regions"]}


def put_layout(server, status=200, **body):
    headers = {"Content-Type": "application/json"}
    return server.send_request(
        "PUT", "/v1/cameras/belt/layout", json.dumps(body), headers=headers, status=status
    ).json()


def test_counts_follow_regions_through_a_swap_of_names_a_restart_and_an_undo(bundle_directory, create_camera):
    with run_server(bundle_directory, create_camera()) as server:
        count_object(server, "left", "fig")
        regions = {"right": [0, 0, 30, 64], "left": RIGHT, "new": [1, 1, 9, 9]}
        put_layout(server, regions=regions, renamed={"right": "left", "left": "right"})
        assert get_totals(server) == {"right": 1, "left": 0, "new": 0}
        count_object(server, "right", "fig")
    with run_server(bundle_directory, create_camera()) as server:
        assert get_totals(server) == {"right": 2, "left": 0, "new": 0}
        assert len(server.get_json("/v1/history")["changes"]) == 1
        server.post_json("/v1/undo")
        assert get_totals(server) == {"left": 2, "right": 0}


def test_counts_are_saved_periodically(bundle_directory, create_camera, monkeypatch):
    monkeypatch.setattr("cil.runtime.server.application.SAVE_INTERVAL_SECONDS", 0.05)
    with run_server(bundle_directory, create_camera()) as server:
        count_object(server, "left", "fig")
        wait_until(server.application.models.state_path.exists)


def test_the_csv_has_a_row_for_each_class_and_no_formula(bundle_directory, create_camera):
    label = '=1+1,"é"'
    with run_server(bundle_directory, create_camera()) as server:
        for counted_label in ("fig", "fig", None):
            count_object(server, "left", counted_label)
        server.send_request("PATCH", "/v1/classes", label="fig", to=label)
        start_time = get_camera(server)["regions"][0]["counts"]["since"]
        content = server.send_request("GET", "/v1/cameras/belt/counts").content
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert [(row["camera"], row["region"], row["label"], row["count"]) for row in rows] == [
        ("belt", "left", f"'{label}", "2"),
        ("belt", "left", "", "1"),
        ("belt", "right", "", "0"),
    ]
    assert datetime.fromisoformat(rows[0]["since"]).timestamp() == int(start_time)


def test_an_edit_of_outdated_regions_is_refused_but_switching_find_is_no_conflict(bundle_directory, create_camera):
    with run_server(bundle_directory, create_camera()) as server:
        revision = get_camera(server)["regions_revision"]
        assert len(put_layout(server, find=False)["regions"]) == 2
        assert not put_layout(server, regions={"first": LEFT}, revision=revision)["find"]
        assert put_layout(server, 409, regions={"second": LEFT}, revision=revision)["code"] == "regions_conflict"
        assert [region["name"] for region in get_camera(server)["regions"]] == ["first"]
