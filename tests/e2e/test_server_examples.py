"""Uploads of many images, undo and redo, relabeling, and the quality report."""

import pkgutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.images import LABELS
from support.servers import TIMEOUT_SECONDS, make_image_parts, make_png, run_server


@pytest.fixture
def server(empty_bundle_directory):
    with run_server(empty_bundle_directory) as server:
        yield server


def add_classes(server, **indices_by_label):
    for label, indices in indices_by_label.items():
        server.post_json("/v1/examples", files=make_image_parts(label, indices), label=label)


def create_upload(server, *bodies):
    path = f"/v1/uploads/{server.post_json('/v1/uploads')['id']}"
    for parts in bodies:
        server.post_json(f"{path}/pictures", files=parts)
    return path


def test_upload_of_several_bodies_is_one_change_and_keeps_file_names(server):
    second_body = [*make_image_parts("kiwi", (4, 5)), ("picture", ("../notes.txt", b"text"))]
    path = create_upload(server, make_image_parts("kiwi"), second_body)
    assert server.get_json(path)["pictures"] == 7
    result = server.post_json(f"{path}/examples", label="kiwi", domain="shop", skip_unreadable=True)
    assert (result["added"], result["domains"]) == (6, ["shop"])
    assert result["errors"][0]["fields"]["name"] == "../notes.txt"
    names = [example["name"] for example in server.get_json("/v1/examples", domain="shop")["examples"]]
    assert names == [f"{index}.png" for index in range(6)]
    assert server.post_json(f"{path}/examples", label="kiwi", status=404)["code"] == "upload_not_found"
    server.post_json("/v1/undo")
    assert server.get_labels() == []


def test_uploads_share_a_size_limit_and_expire(server, monkeypatch):
    monkeypatch.setattr("cil.runtime.server.uploads.MAX_TOTAL_BYTES", len(make_png("kiwi")) + 9)
    first_path = create_upload(server, make_image_parts("kiwi", [0]))
    second_path = create_upload(server)
    assert server.post_json(f"{second_path}/pictures", make_png("kiwi"), status=413)["code"] == "upload_too_large"
    server.send_request("DELETE", first_path, status=204)
    server.post_json(f"{second_path}/pictures", make_png("kiwi"))
    server.application.uploads.expire_uploads(0)
    server.get_json(second_path, status=404)


def test_upload_gives_the_same_calibration_as_a_single_body(bundle_directory):
    with run_server(bundle_directory) as server:
        path = create_upload(server)
        all_labels = []
        all_parts = []
        for label in LABELS[:2]:
            labels = [("label", label)] * 4
            parts = make_image_parts(label, range(20, 24))
            server.post_json(f"{path}/labelled", labels, files=parts)
            all_labels += labels
            all_parts += parts
        expected = server.post_json("/v1/calibration", all_labels, files=all_parts, accept=0.5, dry_run=True)
        assert server.post_json(f"{path}/calibration", accept=0.5) == expected


def test_upload_without_labels_cannot_calibrate(server):
    path = create_upload(server, make_image_parts("fig"))
    assert server.post_json(f"{path}/calibration", status=400)["code"] == "upload_unlabeled"


def test_redo_reverses_the_undos_in_order_until_a_new_change_is_made(server):
    add_classes(server, egg=[0], fig=[0])
    for action, expected_labels in [
        ("undo", ["egg"]),
        ("undo", []),
        ("redo", ["egg"]),
        ("undo", []),
        ("redo", ["egg"]),
        ("redo", ["egg", "fig"]),
        ("undo", ["egg"]),
    ]:
        announced_change = server.get_json("/v1/history")[action]
        assert server.post_json(f"/v1/{action}")["id"] == announced_change["id"]
        assert server.get_labels() == expected_labels
    next_redo = server.get_json("/v1/history")["redo"]
    assert next_redo["code"] == "add_examples"
    assert (next_redo["fields"]["count"], next_redo["fields"]["labels"]) == (1, ["fig"])
    add_classes(server, kiwi=[0])
    server.post_json("/v1/redo", status=404)
    server.post_json("/v1/redo", change=next_redo["id"])
    server.post_json("/v1/redo", change=next_redo["id"], status=404)
    assert server.get_labels() == ["egg", "fig", "kiwi"]


def test_quality_report_lists_weak_classes_confused_pairs_and_label_errors_until_they_are_resolved(server):
    assert server.get_json("/v1/quality")["judged"] == 0
    add_classes(server, **dict.fromkeys(LABELS[:3], range(8)), kiwi=[0])
    server.post_json("/v1/examples", files=make_image_parts("apple", (8, 9)), label="bean")
    report = server.get_json("/v1/quality")
    assert report["weak"][0] == {"label": "kiwi", "examples": 1, "recognised": None}
    assert "corn" not in [row["label"] for row in report["weak"]]
    (pair,) = report["confused"]
    assert pair["labels"] == ["apple", "bean"]
    assert pair["pictures"] >= 2
    assert report["judged"] == 26
    assert 0.75 < report["recognised"] <= (26 - pair["pictures"]) / 26 + 0.001
    assert report["curve"][0]["answered"] > report["curve"][95]["answered"]
    assert report["curve"][0]["precision"] < 1
    confirmed, relabeled = report["doubtful"]
    assert {confirmed["name"], relabeled["name"]} == {"8.png", "9.png"}
    server.send_request("PUT", f"/v1/examples/{confirmed['hash']}/kept", status=204)
    assert server.get_json("/v1/quality")["doubtful"] == [relabeled]
    result = server.send_request("PATCH", "/v1/examples", example=relabeled["hash"], label=relabeled["likely"]).json()
    assert result["relabelled"] == [{"name": relabeled["name"], "old": "bean", "new": "apple"}]
    assert server.get_json("/v1/quality")["doubtful"] == []


@pytest.mark.parametrize(
    ("path", "function_name"),
    [
        ("/v1/quality", "cil.runtime.server.application.build_quality_report"),
        ("/v1/backup", "cil.runtime.classifier.Classifier.backup"),
    ],
)
def test_change_does_not_wait_for_a_slow_query(server, monkeypatch, path, function_name):
    add_classes(server, fig=range(4), egg=range(4))
    function = pkgutil.resolve_name(function_name)
    has_started = threading.Event()
    is_released = threading.Event()

    def call_after_release(*arguments, **options):
        has_started.set()
        is_released.wait(2 * TIMEOUT_SECONDS)
        return function(*arguments, **options)

    monkeypatch.setattr(function_name, call_after_release)
    with ThreadPoolExecutor(1) as pool:
        query = pool.submit(server.send_request, "GET", path)
        try:
            assert has_started.wait(TIMEOUT_SECONDS)
            assert server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")["added"] == 1
            assert not query.done()
        finally:
            is_released.set()
        query.result()
    assert "kiwi" in [row["label"] for row in server.get_json("/v1/quality")["weak"]]


def test_negative_examples_become_a_class_and_negative_again(server):
    add_classes(server, fig=range(4))
    server.post_json("/v1/examples/none", files=make_image_parts("kiwi"))
    server.send_request("PATCH", "/v1/examples/none", to="kiwi")
    assert server.post_json("/v1/classify", make_png("kiwi"))["label"] == "kiwi"
    hashes = [example["hash"] for example in server.get_json("/v1/examples", label="kiwi")["examples"]]
    server.send_request("PATCH", "/v1/examples", example=hashes, none=True)
    assert server.get_labels() == ["fig"]
    assert server.get_json("/v1/classes")["none_examples"] == 4


def test_minimum_confidence_persists_while_the_default_threshold_keeps_adapting(server):
    add_classes(server, fig=range(2), egg=range(2))
    prediction = server.post_json("/v1/classify", make_png("fig", 9))
    assert prediction["label"] == "fig"
    initial_thresholds = server.get_json("/v1/thresholds")
    min_confidence = (prediction["confidence"] + 1) / 2
    server.send_request("PUT", "/v1/calibration", min_confidence=min_confidence, status=204)
    assert server.post_json("/v1/classify", make_png("fig", 9))["label"] is None
    add_classes(server, kiwi=range(8))
    assert server.get_json("/v1/thresholds") != initial_thresholds
    assert server.get_json("/v1/classes")["calibration"] is None
    assert server.get_json("/v1/quality")["min_confidence"] == min_confidence
    server.send_request("DELETE", "/v1/calibration", status=204)
    assert server.post_json("/v1/classify", make_png("fig", 9))["label"] == "fig"
