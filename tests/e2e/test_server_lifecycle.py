"""Startup, replacement of the bundle, read-only replicas, and shutdown."""

import http.client
import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from cil.runtime import Classifier
from support.images import LABELS, make_images, write_dataset
from support.servers import (
    TIMEOUT_SECONDS,
    BatchBarrier,
    get_metric,
    is_listening,
    make_image_parts,
    make_png,
    run_serve_command,
    run_server,
    wait_until,
)


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    monkeypatch.setattr("cil.runtime.server.model_manager.POLL_INTERVAL_SECONDS", 0.1)


def get_bundle_status(server):
    return server.get_json("/healthz")["bundle"]


@contextmanager
def classify_continuously(server):
    """Send classification requests from three threads during the block, and fail if any of them fails."""
    is_finished = threading.Event()

    def send_requests():
        while not is_finished.wait(0.01):
            assert server.post_json("/v1/classify", make_png("fig"))["candidates"]

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(send_requests) for _ in range(3)]
        try:
            yield
        finally:
            is_finished.set()
    for future in futures:
        future.result()


@pytest.mark.slow
def test_export_over_the_bundle_is_loaded_without_a_failed_request(bundle_directory, run_directory, tmp_path):
    from cil.export import export
    from cil.trainer import train

    train(write_dataset(tmp_path / "more", ["lime"]), run_directory)
    with run_server(bundle_directory) as server, classify_continuously(server):
        server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
        export(run_directory, bundle_directory, precisions=("int8",))
        wait_until(lambda: "lime" in server.get_labels())
        for label in ("kiwi", "lime"):
            assert server.post_json("/v1/classify", make_png(label))["label"] == label
        assert get_bundle_status(server)["swaps"] == 1


@pytest.mark.slow
def test_invalid_bundle_is_refused_until_it_is_repaired(bundle_directory, artifacts_directory):
    with run_server(bundle_directory) as server, classify_continuously(server):
        bundle_directory.rename(bundle_directory.with_name("old"))
        assert wait_until(lambda: get_bundle_status(server)["code"]) == "bundle_not_found"
        staged = shutil.copytree(artifacts_directory / "bundle", bundle_directory.with_name("staged"))
        graph = next(staged.glob("tail-int8*"))
        graph.write_bytes(graph.read_bytes()[::-1])
        staged.rename(bundle_directory)
        wait_until(lambda: graph.name in get_bundle_status(server)["refused"])
        assert server.get_json("/healthz")["status"] == "degraded"
        shutil.copy(artifacts_directory / "bundle" / graph.name, bundle_directory)
        wait_until(lambda: get_bundle_status(server)["refused"] is None)
        assert server.get_json("/healthz")["status"] == "ok"


@pytest.mark.parametrize("is_nested", [True, False], ids=["copy into the bundle", "unrelated file"])
def test_change_that_leaves_the_same_bundle_is_not_reported_as_a_swap(
    bundle_directory, empty_bundle_directory, caplog, is_nested
):
    with run_server(bundle_directory) as server:
        if is_nested:
            empty_bundle_directory.rename(bundle_directory / "bundle")
        else:
            (bundle_directory / "README").touch()
        record = wait_until(lambda: next((record for record in caplog.records if record.name == "cil"), None))
        assert "in service" not in caplog.text
        assert record.code == ("bundle_nested" if is_nested else "bundle_unchanged")
        assert get_bundle_status(server)["swaps"] == 0
        assert server.get_labels() == list(LABELS)


@pytest.mark.slow
def test_new_bundle_uses_the_state_that_was_resolved_at_startup(bundle_directory, empty_bundle_directory, tmp_path):
    with run_serve_command(bundle_directory) as server:
        # A second lookup of the state would find this one, which has the name of another version of the bundle.
        with Classifier.load(empty_bundle_directory, tmp_path / "bundle-v2.state.db", "cpu", 1) as other_deployment:
            other_deployment.add("lime", make_png("lime"))
        bundle_directory.rename(tmp_path / "old")
        empty_bundle_directory.rename(bundle_directory)
        wait_until(lambda: get_bundle_status(server)["swaps"])
        assert server.get_labels() == []
        assert server.get_json("/v1/classes")["state"] == f"{bundle_directory}.state.db"


def test_release_link_that_leaves_the_state_behind_is_refused(bundle_directory, empty_bundle_directory, tmp_path):
    for release, source in (("1", bundle_directory), ("2", empty_bundle_directory)):
        shutil.copytree(source, tmp_path / "releases" / release / "shop")
    link = tmp_path / "current"
    link.symlink_to("releases/1")
    with run_server(link / "shop") as server:
        server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
        (tmp_path / "next").symlink_to("releases/2")
        (tmp_path / "next").replace(link)
        assert wait_until(lambda: get_bundle_status(server)["code"]) == "bundle_awaits_state"
        assert server.post_json("/v1/classify", make_png("kiwi"))["label"] == "kiwi"


def test_new_bundle_waits_while_the_state_is_missing_and_loses_no_example(bundle_directory, empty_bundle_directory):
    with run_server(bundle_directory) as server:
        server.post_json("/v1/examples", files=make_image_parts("kiwi"), label="kiwi")
        state_path = server.application.models.state_path
        moved_path = state_path.rename(bundle_directory.with_name("moved"))
        bundle_directory.rename(bundle_directory.with_name("old"))
        empty_bundle_directory.rename(bundle_directory)
        wait_until(lambda: get_bundle_status(server)["code"] == "bundle_awaits_state")
        assert server.post_json("/v1/classify", make_png("kiwi"))["label"] == "kiwi"
        moved_path.rename(state_path)
        wait_until(lambda: get_bundle_status(server)["swaps"])
        assert server.get_labels() == ["kiwi"]
        assert server.get_json("/healthz")["status"] == "ok"


def test_missing_state_is_reported_in_events_and_health_until_it_returns(bundle_directory):
    with run_server(bundle_directory) as server:
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")
        state_events = (data for kind, data in server.stream_events() if kind == "state")
        assert next(state_events)["code"] is None
        state_path = server.application.models.state_path
        moved_path = state_path.rename(bundle_directory.with_name("moved"))
        assert next(state_events)["code"] == "state_missing"
        assert [warning["code"] for warning in server.get_json("/healthz")["warnings"]] == ["state_missing"]
        moved_path.rename(state_path)
        assert next(state_events)["code"] is None


def test_other_processes_changes_are_announced_after_a_swap(bundle_directory, empty_bundle_directory):
    with run_server(bundle_directory) as server:
        bundle_directory.rename(bundle_directory.with_name("old"))
        empty_bundle_directory.rename(bundle_directory)
        wait_until(lambda: get_bundle_status(server)["swaps"])
        events = server.stream_events()
        with Classifier.load(bundle_directory, backend="cpu", threads=1) as writer:
            writer.add("kiwi", make_png("kiwi"))
        assert any(data["labels"] == ["kiwi"] for kind, data in events if kind == "classes")


def test_request_in_flight_finishes_on_the_old_bundle(bundle_directory, empty_bundle_directory):
    barrier = BatchBarrier()
    with run_server(bundle_directory, prepare=barrier) as server, ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.post_json, "/v1/classify", make_png("fig"))
        wait_until(lambda: barrier.batch_sizes)
        bundle_directory.rename(bundle_directory.with_name("old"))
        bundle_directory.symlink_to(empty_bundle_directory)
        wait_until(lambda: server.get_labels() == [])
        barrier.released.set()
        assert future.result()["label"] == "fig"


def test_port_in_use_is_refused(bundle_directory, run_cli, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with run_server(bundle_directory) as server:
        result = run_cli("serve", bundle_directory, "--port", server.address.split(":")[1], exit_code=1)
        assert "another --host or --port" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_lets_a_request_finish_and_ends_the_event_streams(bundle_directory, signal_number):
    image = make_png("kiwi")
    with run_serve_command(bundle_directory) as server:
        events = server.stream_events()
        connection = http.client.HTTPConnection(server.address, timeout=TIMEOUT_SECONDS)
        headers = server.headers | {"Content-Length": len(image)}
        connection.request("POST", "/v1/examples?label=kiwi", image[:9], headers)
        wait_until(lambda: "cil_body_bytes 9.0" in server.send_request("GET", "/metrics").text)
        server.process.send_signal(signal_number)
        wait_until(lambda: not is_listening(connection.port))
        connection.send(image[9:])
        assert connection.getresponse().status == 200
        assert "classes" in dict(events)
        assert server.process.wait(TIMEOUT_SECONDS) == 0
        state_line, token_line, address_line = server.log.read_text().splitlines()
        assert state_line == f"State: {bundle_directory}.state.db, 0 examples"
        assert token_line.startswith("Token file: ")
        assert address_line == f"Serving 6 classes at {server.login_url}"


def test_every_response_matches_the_state_when_a_change_outlasts_the_shutdown_timeout(bundle_directory, caplog):
    has_started = threading.Event()
    is_released = threading.Event()

    def block_adds(classifier):
        add = classifier.add

        def add_after_release(*arguments, **options):
            has_started.set()
            is_released.wait(TIMEOUT_SECONDS)
            return add(*arguments, **options)

        classifier.add = add_after_release

    with run_server(bundle_directory, prepare=block_adds, shutdown_timeout=0.2) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.post_json, "/v1/examples", make_png("kiwi"), label="kiwi")
        assert has_started.wait(TIMEOUT_SECONDS)
        queued = pool.submit(server.post_json, "/v1/examples", make_png("lime"), label="lime", status=503)
        uploading = http.client.HTTPConnection(server.address, timeout=TIMEOUT_SECONDS)
        uploading.request("POST", "/v1/examples?label=mango", b"x", server.headers | {"Content-Length": 100})
        expected_bytes = len(make_png("kiwi")) + len(make_png("lime")) + 1
        wait_until(lambda: get_metric(server, "cil_body_bytes") == expected_bytes)
        server.service.should_exit = True
        try:
            assert queued.result()["code"] == "server_shutting_down"
            assert json.load(uploading.getresponse())["code"] == "server_shutting_down"
        finally:
            is_released.set()
        assert running.result()["added"] == 1
    assert caplog.text == ""
    with Classifier.load(bundle_directory, backend="cpu", threads=1) as classifier:
        assert set(classifier.labels) == {*LABELS, "kiwi"}


@pytest.mark.slow
def test_read_only_replicas_agree_before_and_after_another_process_changes_the_state(
    classifier, bundle_directory, tmp_path
):
    classifier.add("grape", make_images("grape"))
    state_path = bundle_directory.with_name("bundle.state.db")
    probes = [make_png(label, 20) for label in (*LABELS, "grape", "hazel", "unseen")]
    # The local replica shares the writer's state. The remote one has copies, as it would on another host.
    remote_bundle = shutil.copytree(bundle_directory, tmp_path / "host/bundle")
    remote_state_path = remote_bundle.with_name("bundle.state.db")
    classifier.backup(remote_state_path)

    def get_agreed_labels():
        local_results = [local.post_json("/v1/classify", probe) for probe in probes]
        assert [remote.post_json("/v1/classify", probe) for probe in probes] == local_results
        expected = [(prediction.label, prediction.score) for prediction in classifier.classify_many(probes)]
        assert [(result["label"], result["score"]) for result in local_results] == expected
        return {result["label"] for result in local_results}

    def has_removed_apple(replica):
        return replica.post_json("/v1/classify", probes[0])["candidates"][0]["label"] != "apple"

    with (
        run_serve_command(bundle_directory, "--read-only") as local,
        run_serve_command(remote_bundle, "--read-only") as remote,
    ):
        assert {"apple", "grape"} <= get_agreed_labels()
        classifier.add("hazel", make_images("hazel"))
        classifier.remove("apple")
        classifier.backup(tmp_path / "host/incoming")
        (tmp_path / "host/incoming").replace(remote_state_path)
        wait_until(lambda: has_removed_apple(local) and has_removed_apple(remote))
        assert get_agreed_labels() & {"apple", "grape", "hazel"} == {"grape", "hazel"}
        state_bytes = state_path.read_bytes()
        local.post_json("/v1/examples", make_png("kiwi"), label="kiwi", headers={"Idempotency-Key": "a"}, status=403)
        assert state_path.read_bytes() == state_bytes
