"""The routes that classify images and manage classes, and the error bodies and metrics."""

import base64
import json
import re
import socket
from dataclasses import asdict

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cil.runtime.camera import Camera
from support.images import LABELS, make_image
from support.servers import TIMEOUT_SECONDS, encode_png, make_image_parts, make_png, run_server, write_video
from support.videos import GROUNDS, make_sprite

LABEL_WITH_SPECIAL_CHARACTERS = '../<b>a/b</b> & "ü" #?%+'


@pytest.fixture
def server(bundle_directory):
    with run_server(bundle_directory) as server:
        yield server


def convert_to_json(result):
    return json.loads(json.dumps(asdict(result)))


def make_labeled_body(labels, indices):
    pairs = [(label, index) for label in labels for index in indices]
    return {
        "data": [("label", label) for label, _ in pairs],
        "files": [("picture", make_png(label, index)) for label, index in pairs],
    }


def test_responses_equal_the_results_of_the_python_api(server, classifier):
    expected = [convert_to_json(classifier.classify(make_png("corn", index))) for index in range(4)]
    assert server.post_json("/v1/classify", make_png("corn")) == expected[0]
    assert server.post_json("/v1/classify", files=make_image_parts("corn", [1])) == expected[1]
    assert server.post_json("/v1/classify/many", files=make_image_parts("corn"))["predictions"] == expected
    image = encode_png(np.hstack([make_image("egg", 0), make_image("fig", 0)]))
    response = server.post_json("/v1/classify/boxes", image, box=["64,0,128,64", "-5,0,63.8,64"])
    predictions = classifier.classify_boxes(image, [(64, 0, 128, 64), (-5, 0, 63.8, 64)])
    assert response["predictions"] == list(map(convert_to_json, predictions))
    assert server.get_json("/v1/classes") == convert_to_json(classifier.contents())
    assert server.get_json("/v1/thresholds") == classifier.thresholds


def test_class_is_added_renamed_removed_and_restored(server):
    label = LABEL_WITH_SPECIAL_CHARACTERS
    assert server.post_json("/v1/examples", files=make_image_parts("kiwi"), label=label)["added"] == 4
    assert server.post_json("/v1/examples", make_png("kiwi", 4), label=label)["added"] == 1
    assert server.post_json("/v1/classify", make_png("kiwi", 1))["label"] == label
    server.send_request("PATCH", "/v1/classes", label=label, to="kiwi")
    assert server.send_request("DELETE", "/v1/classes", label="kiwi").json() == {"examples": 5}
    assert server.get_labels() == list(LABELS)
    assert server.post_json("/v1/undo")["code"] == "remove_class"
    assert server.post_json("/v1/classify", make_png("kiwi", 1))["label"] == "kiwi"
    assert [change["undone"] for change in server.get_json("/v1/history", last=2)["changes"]] == [True, False]


def test_warnings_in_a_response_have_codes(server):
    result = server.send_request("PATCH", "/v1/classes", label="fig", to="Apple").json()
    (warning,) = result["warnings"]
    assert (warning["code"], warning["fields"]) == ("similar_names", {"names": ["Apple", "apple"]})
    assert result["notes"] == [warning["text"]]


def test_single_example_is_shown_deleted_and_purged(server):
    server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
    example = server.get_json("/v1/thumbnails")["kiwi"]
    assert server.send_request("GET", f"/v1/examples/{example}/picture").content.startswith(b"\xff\xd8")
    server.send_request("DELETE", "/v1/examples", example=example)
    assert len(server.get_json("/v1/examples", label="kiwi")["examples"]) == 3
    assert server.post_json("/v1/purge") == {"examples": 1}
    server.get_json(f"/v1/examples/{example}/picture", status=404)


def test_negative_example_makes_an_image_unknown(server):
    assert server.post_json("/v1/classify", make_png("apple", 20))["label"] == "apple"
    server.post_json("/v1/examples/none", make_png("apple", 20))
    assert server.post_json("/v1/classify", make_png("apple", 20))["label"] is None


def test_domain_is_added_forced_renamed_and_removed(server):
    body = make_labeled_body(LABELS, (10, 11))
    assert server.post_json("/v1/examples/labelled", **body, domain="dusk")["added"] == 12
    server.send_request("PATCH", "/v1/domains", name="dusk", to="night")
    assert server.post_json("/v1/classify", make_png("fig"), domain="night")["domain"] == "night"
    assert server.send_request("DELETE", "/v1/domains", name="night").json() == {"examples": 12}
    server.post_json("/v1/classify", make_png("fig"), domain="night", status=404)


def test_labeled_body_is_evaluated(server):
    report = server.post_json("/v1/evaluate", **make_labeled_body(("apple", "bean", "kiwi"), range(20, 24)))
    rows = [(row["label"], row["known"], row["pictures"]) for row in report["classes"]]
    assert rows == [("apple", True, 4), ("bean", True, 4), ("kiwi", False, 4)]


def test_calibration_sets_the_threshold_until_it_is_reset(server):
    default_thresholds = server.get_json("/v1/thresholds")
    body = make_labeled_body(("apple", "bean", "kiwi"), range(20, 24))
    result = server.post_json("/v1/calibration", **body, accept=0.5)
    assert (result["known"], result["foreign"]) == (8, 4)
    assert server.get_json("/v1/thresholds") == {"default": result["chosen"]["threshold"]}
    assert server.get_json("/v1/thresholds") != default_thresholds
    server.send_request("DELETE", "/v1/calibration", status=204)
    assert server.get_json("/v1/thresholds") == default_thresholds


@pytest.mark.parametrize("template", ["../escaped", "{tmp}/escaped", "..", "__MACOSX", "é" * 200])
def test_label_is_never_used_as_a_path(server, tmp_path, monkeypatch, template):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    label = template.format(tmp=tmp_path)
    assert server.post_json("/v1/examples/labelled", **make_labeled_body(["apple", label], [30]))["added"] == 2
    assert label in server.get_labels()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "bundle.state.db"]


def test_backup_merges_into_another_server(server, empty_bundle_directory):
    assert server.get_json("/v1/backup", status=404)["code"] == "backup_empty"
    server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
    backup = server.send_request("GET", "/v1/backup").content
    with run_server(empty_bundle_directory) as other_server:
        assert other_server.post_json("/v1/merge", backup, dry_run=True)["added"] == 4
        assert other_server.get_labels() == []
        other_server.post_json("/v1/merge", backup)
        assert other_server.get_labels() == ["kiwi"]


@pytest.mark.parametrize("body", [b"no database" * 99, b""])
def test_invalid_merge_body_is_a_client_error_that_names_no_server_path(server, body):
    error = server.post_json("/v1/merge", body, status=400)
    assert error["code"] == "merge_source_invalid"
    assert "the uploaded file" in error["error"]
    assert "uploaded.db" not in json.dumps(error)


def test_invalid_requests_get_a_code_and_change_nothing(server, dataset_directory):
    image = make_png("fig")
    parts_with_text = [*make_image_parts("kiwi"), ("picture", b"text")]
    multipart_header = {"Content-Type": "multipart/form-data; boundary=b"}
    for status, code, path, options in [
        (400, "image_empty", "/v1/classify", {}),
        (400, "image_unrecognized", "/v1/classify", {"data": str(dataset_directory / "fig" / "0.png")}),
        (400, "image_count_mismatch", "/v1/classify", {"files": make_image_parts("fig")}),
        (400, "box_reversed", "/v1/classify/boxes", {"data": image, "box": "30,30,9,9"}),
        (400, "query_not_utf8", "/v1/examples?label=caf%E9", {"data": image}),
        (400, "invalid_request", "/v1/examples", {"data": image}),
        (400, "name_blank", "/v1/examples", {"data": image, "label": " "}),
        (400, "image_unrecognized", "/v1/examples", {"files": parts_with_text, "label": "kiwi"}),
        (400, "label_count_mismatch", "/v1/calibration", {"files": make_image_parts("fig")}),
        (400, "unknown_parameter", "/v1/undo", {"id": "abc"}),
        (400, "multipart_invalid", "/v1/classify", {"data": b"--b\r\n\0", "headers": multipart_header}),
        (400, "multipart_invalid", "/v1/classify", {"headers": {"Content-Type": "multipart/form-data"}}),
        (404, "nothing_to_undo", "/v1/undo", {}),
        (404, "camera_not_found", "/v1/cameras/door/examples", {"label": "kiwi"}),
        (404, "route_not_found", "/v1/unknown", {}),
        (405, "method_not_allowed", "/v1/thresholds", {}),
    ]:
        error = server.post_json(path, status=status, **options)
        assert error.keys() == {"error", "code", "fields"}
        assert error["code"] == code
    assert server.get_labels() == list(LABELS)


def test_error_fields_contain_the_values_of_the_text(server):
    error = server.post_json("/v1/undo", id="abc", status=400)
    assert error["fields"] == {"unknown": ["id"], "accepted": ["change"]}
    error = server.post_json("/v1/calibration", files=make_image_parts("fig"), status=400)
    assert error["fields"] == {"image_count": 4, "label_count": 0}
    error = server.post_json("/v1/examples", make_png("fig"), status=400)
    assert [entry["location"] for entry in error["fields"]["errors"]] == ["query.label"]


def make_burst_parts(*placements):
    """Return a multipart file for each of `placements`: a (label, x) pair, or None for the empty scene."""
    parts = []
    for placement in placements:
        frame = GROUNDS["dark"]().clip(0, 255).astype(np.uint8)
        if placement:
            label, x = placement
            frame[44:92, x : x + 48] = make_sprite(label, 48)
        parts.append(("picture", encode_png(frame[..., ::-1])))
    return parts


def test_burst_from_a_client_leaves_out_its_history_the_empty_scene_and_another_object(server):
    parts = make_burst_parts(*[None] * 4, ("kiwi", 40), ("kiwi", 90), None, ("lime", 70))
    result = server.post_json("/v1/examples/burst", files=parts, label="kiwi", history=4)
    assert [frame["skipped"] for frame in result["frames"]] == [None, None, "empty", "other_object"]
    assert result["added"] == 2
    assert server.post_json("/v1/classify", parts[4][1])["label"] == "kiwi"


def test_burst_of_negative_examples_keeps_the_empty_scene(server):
    parts = make_burst_parts(None, None, ("kiwi", 40), None)
    result = server.post_json("/v1/examples/burst", files=parts, none=True, history=2)
    assert [frame["skipped"] for frame in result["frames"]] == [None, None]


@pytest.mark.parametrize("frame_count", [0, 31])
def test_burst_with_no_frames_or_too_many_is_refused(server, frame_count):
    parts = make_burst_parts(None) * (1 + frame_count)
    error = server.post_json("/v1/examples/burst", files=parts, label="kiwi", history=1, status=400)
    assert error["code"] == "image_count_mismatch"


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 2)])
def test_burst_accepts_frames_of_any_shape(server, shape):
    parts = [("picture", encode_png(np.full((*shape, 3), 90, np.uint8))), *make_burst_parts(("kiwi", 40))]
    assert len(server.post_json("/v1/examples/burst", files=parts, label="kiwi")["frames"]) == 2


def test_unreadable_image_can_be_skipped(server):
    parts = [*make_image_parts("kiwi"), ("picture", b"text")]
    result = server.post_json("/v1/examples", files=parts, label="kiwi", skip_unreadable=True)
    assert result["added"] == 4
    assert len(result["unreadable"]) == 1
    assert [error["code"] for error in result["errors"]] == ["image_unrecognized"]


@pytest.mark.parametrize(
    ("template", "code"),
    [
        ("TEXT", "image_is_base64"),
        ("data:image/png;base64,TEXT", "image_is_base64"),
        ('{"image": "TEXT"}', "body_not_binary"),
        ('["data:image/png;base64,TEXT"]', "body_not_binary"),
    ],
)
def test_text_encoded_image_is_named_in_the_error(server, template, code):
    body = template.replace("TEXT", base64.b64encode(make_png("fig")).decode())
    error = server.post_json("/v1/classify", body, status=400)
    assert "base64" in error["error"]
    assert error["code"] == code


def test_unexpected_exception_gets_an_error_body_and_is_logged(server, monkeypatch, caplog):
    def raise_error():
        raise RuntimeError("a detail for the log")

    monkeypatch.setattr(server.application.models.current, "contents", raise_error)
    error = server.get_json("/v1/classes", status=500)
    assert error["code"] == "internal_error"
    assert "a detail for the log" not in error["error"]
    assert "a detail for the log" in caplog.text


def test_invalid_http_gets_an_error_body(server):
    host, port = server.address.split(":")
    with socket.create_connection((host, port), TIMEOUT_SECONDS) as connection, connection.makefile("rb") as file:
        connection.sendall(b"not HTTP\r\n\r\n")
        _, body = file.read().split(b"\r\n\r\n")
    assert json.loads(body)["code"] == "http_invalid"


def test_read_only_replica_refuses_every_change_and_follows_the_writer(bundle_directory, classifier):
    with run_server(bundle_directory, read_only=True) as replica:
        for path, methods in replica.get_json("/openapi.json")["paths"].items():
            if not path.startswith(("/v1/classify", "/v1/evaluate", "/v2", "/v1/cameras/{camera}/moved")):
                for method in methods.keys() - {"get"}:
                    response = replica.send_request(method, re.sub("{.*}", "x", path), status=403)
                    assert response.json()["code"] == "server_read_only"
        assert not bundle_directory.with_name("bundle.state.db").exists()
        events = replica.stream_events()
        classifier.add("kiwi", make_png("kiwi"))
        assert next(data for kind, data in events if kind == "classes" and "kiwi" in data["labels"])


def test_metrics_count_requests_by_route_and_contain_no_client_text(server):
    server.post_json("/v1/classify", make_png("fig"))
    server.get_json("/v1/examples/secret/picture", status=404)
    server.get_json("/secret", status=404)
    text = server.send_request("GET", "/metrics").text
    assert 'cil_requests_total{route="/v1/classify",status="200"} 1.0' in text
    assert 'cil_predictions_total{camera="",outcome="known"} 1.0' in text
    assert "secret" not in text


def test_cumulative_metrics_are_counters(bundle_directory, tmp_path):
    camera = Camera(write_video(tmp_path / "fig.avi", [make_image("fig", 0)] * 25), repeat=True)
    with run_server(bundle_directory, camera) as server:
        text = server.send_request("GET", "/metrics").text
    types = {sample.name: family.type for family in text_string_to_metric_families(text) for sample in family.samples}
    for name in ("bundle_swaps", "camera_frames", "camera_drops", "camera_missed"):
        assert types.get(f"cil_{name}_total") == "counter"
