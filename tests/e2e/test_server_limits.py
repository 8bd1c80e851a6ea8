"""Batching, overload, large requests, slow clients, and clients that disconnect."""

import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from PIL import Image

from cil.runtime.server import batching, connections, middleware
from support.images import LABELS
from support.servers import (
    TIMEOUT_SECONDS,
    BatchBarrier,
    get_metric,
    make_image_parts,
    make_png,
    run_server,
    wait_until,
)


def open_connection(server, data=b""):
    host, port = server.address.split(":")
    connection = socket.create_connection((host, port), TIMEOUT_SECONDS)
    connection.sendall(data)
    return connection


def send_headers(server, content_length, path="/v1/classify", method="POST"):
    """Return a connection that has sent the headers of a request, and none of its body."""
    headers = f"Host: localhost\r\nAuthorization: Bearer {server.token}\r\nContent-Length: {content_length}"
    return open_connection(server, f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())


def get_queue_depth(server, queue="classify"):
    return get_metric(server, "cil_queue_depth", queue=queue)


def is_closed(connection):
    with suppress(ConnectionError):
        return not connection.recv(1)
    return True


def make_blank_png(size):
    file = io.BytesIO()
    Image.new("1", (size, size)).save(file, "PNG")
    return file.getvalue()


def test_full_queue_answers_503_at_once_and_does_not_block_changes(bundle_directory):
    barrier = BatchBarrier()
    with run_server(bundle_directory, prepare=barrier, queue=3) as server, ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(server.post_json, "/v1/classify", make_png(label)) for label in LABELS[:3]]
        wait_until(lambda: get_queue_depth(server) == 3)
        response = server.send_request("POST", "/v1/classify", make_png("fig"), status=503)
        assert response.headers["Retry-After"] == "1"
        assert response.json()["fields"] == {"resource": "classify", "limit": 3}
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")
        server.get_json("/readyz")
        barrier.released.set()
        assert [future.result()["label"] for future in futures] == list(LABELS[:3])
        assert barrier.batch_sizes == [1, 1, 1]


def test_queued_requests_share_a_batch_and_each_gets_its_own_prediction(bundle_directory):
    barrier = BatchBarrier(batch_size=4)
    with run_server(bundle_directory, prepare=barrier) as server, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(server.post_json, "/v1/classify", make_png(label)) for label in LABELS]
        wait_until(lambda: len(server.application.batcher._queued_jobs) == 5)
        failure = pool.submit(server.post_json, "/v1/classify", make_png("fig"), domain="nowhere", status=404)
        server.post_json("/v1/classify", b"no image", status=400)
        barrier.released.set()
        assert [future.result()["label"] for future in futures] == list(LABELS)
        assert "nowhere" in failure.result()["error"]
        assert barrier.batch_sizes == [1, 4, 1, 1]


def test_body_over_the_limit_is_refused_before_it_is_read(bundle_directory):
    with run_server(bundle_directory, max_body=1) as server:
        with send_headers(server, 2**40) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
        chunked_body = (bytes(2**16) for _ in range(17))
        assert server.post_json("/v1/classify", chunked_body, status=413)["fields"] == {"max_bytes": 2**20}
        server.post_json("/v1/classify", make_png("fig").ljust(2**20, b"\0"))


def test_buffered_bodies_share_a_limit_that_reserves_space_for_small_ones(bundle_directory, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BUFFERED_BODY_COUNT", 1)
    large_body = make_png("fig").ljust(2**17, b"\0")
    buffered_bytes = 3 * 2**18
    with run_server(bundle_directory, max_body=1) as server:
        with send_headers(server, 2**20) as connection:
            connection.sendall(bytes(buffered_bytes))
            wait_until(lambda: get_metric(server, "cil_body_bytes") == buffered_bytes)
            server.post_json("/v1/classify", large_body, status=503)
            server.post_json("/v1/classify", make_png("fig"))
        wait_until(lambda: server.send_request("POST", "/v1/classify", large_body, status=None).ok)


def test_slow_uploads_occupy_no_queue_slot(bundle_directory):
    with run_server(bundle_directory, queue=1) as server, ExitStack() as stack:
        for path in ["/v1/classify", "/v1/examples?label=slow"] * 20:
            stack.enter_context(send_headers(server, 100, path)).sendall(b"x")
        wait_until(lambda: get_metric(server, "cil_body_bytes") == 40)
        server.post_json("/v1/classify", make_png("fig"))
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")


def test_upload_below_the_minimum_rate_times_out(bundle_directory, monkeypatch):
    monkeypatch.setattr(middleware, "STALL_TIMEOUT_SECONDS", 0.5)

    def read_status_or_send_byte():
        with suppress(TimeoutError):
            return connection.recv(12)
        with suppress(ConnectionError):
            connection.sendall(b"x")

    with run_server(bundle_directory) as server, send_headers(server, 10**6) as connection:
        connection.settimeout(0.01)
        assert wait_until(read_status_or_send_byte) == b"HTTP/1.1 408"


def test_idle_connections_are_closed_at_the_limit_and_after_the_timeout(bundle_directory, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTION_COUNT", 3)
    with run_server(bundle_directory) as server, ExitStack() as stack:
        oldest, *others = (stack.enter_context(open_connection(server, data)) for data in (b"", b"", b"GET /hea"))
        events = server.stream_events()
        assert is_closed(oldest)
        monkeypatch.setattr(connections, "STALL_TIMEOUT_SECONDS", 0.5)
        assert all(map(is_closed, others))
        monkeypatch.undo()
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")
        assert any("kiwi" in data["labels"] for kind, data in events if kind == "classes")


def test_unread_downloads_are_limited_and_time_out(bundle_directory, monkeypatch):
    content = bytes(range(256)) * 2**17  # Larger than the socket buffers.

    def enlarge_backups(classifier):
        classifier.backup = lambda target: target.write_bytes(content)

    with run_server(bundle_directory, prepare=enlarge_backups) as server, ExitStack() as stack:
        server.post_json("/v1/examples", make_png("kiwi"), label="kiwi")
        statuses = [stack.enter_context(send_headers(server, 0, "/v1/backup", "GET")).recv(12)[-3:] for _ in range(6)]
        assert statuses == [b"200"] * 4 + [b"503"] * 2
        monkeypatch.setattr(connections, "STALL_TIMEOUT_SECONDS", 0.1)
        wait_until(lambda: get_queue_depth(server, "backup") == 0)
        monkeypatch.undo()
        assert server.send_request("GET", "/v1/backup").content == content


@pytest.mark.parametrize("path", ["/v1/classify/boxes", "/v1/examples/none"])
def test_pixel_limit_includes_the_boxes(bundle_directory, path):
    with run_server(bundle_directory, max_body=1) as server:
        error = server.post_json(path, make_blank_png(4000), box=["0,0,4000,4000"] * 256, status=413)
        assert error["code"] == "too_many_pixels"
        assert error["fields"]["pixel_count"] == 257 * 4000**2
        server.post_json(path, make_png("fig"), box=["0,0,99999,99999"] * 2)


def test_pixel_limit_applies_to_the_sum_of_the_images(bundle_directory):
    parts = [("picture", ("a.png", make_blank_png(4000)))] * 5
    with run_server(bundle_directory, max_body=1) as server:
        server.post_json("/v1/classify/many", files=parts, status=413)
        server.post_json("/v1/evaluate", {"label": ["a"] * 5}, files=parts, status=413)


def test_large_images_do_not_delay_small_ones(bundle_directory, monkeypatch):
    monkeypatch.setattr(batching, "LARGE_DECODE_PIXEL_COUNT", 200**2)
    monkeypatch.setattr(batching, "LARGE_REQUEST_PIXEL_COUNT", 200**2)
    large_image = make_blank_png(201)
    is_released = threading.Event()

    def block_large_images(classifier):
        preprocess = classifier.pixels

        def preprocess_after_release(image):
            assert image != large_image or is_released.wait(TIMEOUT_SECONDS)
            return preprocess(image)

        classifier.pixels = preprocess_after_release

    with run_server(bundle_directory, prepare=block_large_images) as server, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(server.post_json, "/v1/classify", large_image) for _ in range(8)]
        wait_until(lambda: server.application.batcher._large_request_count == 8)
        assert server.post_json("/v1/classify", make_png("fig"))["label"] == "fig"
        server.post_json("/v1/classify", large_image, status=503)
        is_released.set()
        assert all(future.result()["candidates"] for future in futures)


def test_multi_batch_requests_together_queue_only_a_few_batches(bundle_directory):
    barrier = BatchBarrier()
    with run_server(bundle_directory, prepare=barrier) as server, ThreadPoolExecutor(6) as pool:
        batcher = server.application.batcher
        futures = [pool.submit(server.post_json, "/v1/classify/many", files=make_image_parts("fig")) for _ in range(6)]
        wait_until(lambda: len(batcher._multi_batch_slots._waiters or ()) == 4)
        assert len(batcher._queued_jobs) == 1
        barrier.released.set()
        assert [len(future.result()["predictions"]) for future in futures] == [4] * 6


def test_queued_work_of_disconnected_clients_is_dropped_and_a_stalled_encoder_is_reported(
    bundle_directory, monkeypatch
):
    barrier = BatchBarrier()
    image = make_png("fig")
    path = "/v1/classify/boxes?" + "&".join(["box=0,0,30,30"] * 50)
    with run_server(bundle_directory, prepare=barrier) as server:
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(send_headers(server, len(image), path)).sendall(image)
            wait_until(lambda: barrier.batch_sizes and get_queue_depth(server) == 3)
        wait_until(lambda: get_queue_depth(server) == 0)
        monkeypatch.setattr(batching, "STALL_TIMEOUT_SECONDS", 0)
        health = server.get_json("/healthz")
        assert health["status"] == "degraded"
        assert [warning["code"] for warning in health["warnings"]] == ["encoder_stalled"]
        barrier.released.set()
        server.post_json("/v1/classify", image)
        assert barrier.batch_sizes == [1, 1]
        assert server.get_json("/healthz")["status"] == "ok"
