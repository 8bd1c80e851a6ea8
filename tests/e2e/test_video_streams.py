"""Network cameras that send segments, single images, or nothing."""

import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import pytest

from cil.runtime.camera import Camera
from cil.runtime.video.opencv import encode_jpeg
from support.images import make_image
from support.servers import run_server, wait_until
from support.servers import write_video as write_rgb_video
from support.videos import GROUNDS, EmptyClassifier, make_crossing_object, render_frames, write_video

JPEG = encode_jpeg(make_image("fig", 0, size=256))


@contextmanager
def run_http_camera(get_response):
    """Yield the URL of a loopback server. `get_response` maps a path to a content type and the chunks of the body."""

    class CameraHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            content_type, chunks = get_response(self.path)
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            if isinstance(chunks, list):
                self.send_header("Content-Length", str(sum(map(len, chunks))))
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_live_hls_segment_is_played_no_faster_than_its_frame_rate(tmp_path):
    objects = [make_crossing_object("a", 0.3, 1 / 3), make_crossing_object("b", 0.9, 1 / 3)]
    frames = render_frames(GROUNDS["plain"](), objects, 9, noise=0)
    segment = write_video(tmp_path / "0.ts", frames, codec="MPG2").read_bytes()
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:9,\n0.ts\n"
    responses = {"/live.m3u8": ("application/vnd.apple.mpegurl", [playlist]), "/0.ts": ("video/mp2t", [segment])}
    with run_http_camera(responses.get) as url:
        started_at = time.monotonic()
        with Camera(f"{url}/live.m3u8") as camera:
            wait_until(lambda: camera.health().frames > 30)
            assert camera.health().frames < 31 * (time.monotonic() - started_at) + 2


def test_snapshot_url_stays_online():
    with run_http_camera(lambda _: ("image/jpeg", [JPEG])) as url, Camera(f"{url}/snapshot.jpg") as camera:
        wait_until(lambda: camera.health().frames > 4)
        assert camera.next_frame().shape == (256, 256, 3)
        assert camera.health().online
        assert camera.health().drops == 0


@pytest.mark.slow
def test_stalled_stream_is_offline_and_its_last_frame_is_not_added(bundle_directory, monkeypatch):
    monkeypatch.setattr("cil.runtime.video.capture._MIN_STALL_TIMEOUT_SECONDS", 0.5)
    stalled = threading.Event()
    finished = threading.Event()

    def generate_parts():
        while not stalled.wait(0.02):
            yield b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(JPEG), JPEG)
        finished.wait()

    with (
        run_http_camera(lambda _: ("multipart/x-mixed-replace;boundary=x", generate_parts())) as url,
        run_server(bundle_directory, Camera(url)) as server,
    ):
        try:
            wait_until(lambda: server.get_json("/healthz")["cameras"][0]["frames"] > 5)
            stalled.set()
            wait_until(lambda: server.get_json("/healthz")["cameras"][0]["gap"] > 0.2)
            server.send_request("POST", "/v1/cameras/camera/examples", label="frozen", status=409)
            assert not server.get_json("/healthz")["cameras"][0]["online"]
        finally:
            stalled.set()
            finished.set()


def test_local_camera_is_not_requested_through_the_proxy(monkeypatch):
    proxy_requests = []
    with run_http_camera(proxy_requests.append) as proxy_url, run_http_camera(lambda _: ("image/jpeg", [JPEG])) as url:
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", "other.invalid")
        with Camera(f"{url}/snapshot.jpg") as camera:
            wait_until(lambda: camera.health().frames or proxy_requests)
    assert proxy_requests == []


def test_error_names_the_proxy_that_a_camera_is_requested_through(monkeypatch):
    with run_http_camera(lambda _: ("text/plain", [b"Forbidden"])) as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", "other.invalid")
        with Camera("http://camera.invalid/snapshot.jpg") as camera:
            wait_until(lambda: camera.health().error)
            assert "http_proxy" in camera.health().error


def test_regions_scale_when_the_camera_returns_at_another_resolution():
    responses = [("image/jpeg", [JPEG])]
    with (
        run_http_camera(lambda _: responses[-1]) as url,
        Camera(f"{url}/snapshot.jpg", regions={"right": (128, 0, 256, 256)}) as camera,
    ):
        results = camera.steps(EmptyClassifier())
        next(results)
        responses.append(("text/plain", [b"Restarting"]))
        wait_until(lambda: camera.health().drops)
        responses.append(("image/jpeg", [encode_jpeg(cv2.resize(make_image("fig", 0), (128, 96)))]))
        result = next(result for result in results if result.frame and result.frame.size == (128, 96))
    assert [event.code for event in result.events] == ["stream_gap", "resolution_changed"]
    assert [(region.changed, region.pixels.shape) for region in result.sightings] == [(True, (96, 64, 3))]
    assert camera.regions == {"right": (64, 0, 128, 96)}


def test_unresponsive_camera_does_not_block_another(tmp_path):
    video = write_rgb_video(tmp_path / "fig.avi", [make_image("fig", 0)] * 5)
    with ExitStack() as stack:
        listener = socket.create_server(("127.0.0.1", 0))
        unresponsive = stack.enter_context(Camera(f"rtsp://127.0.0.1:{listener.getsockname()[1]}/live"))
        # The sockets are entered last so that they close first, which ends the camera's pending read.
        stack.enter_context(listener)
        stack.enter_context(listener.accept()[0])
        with Camera(video) as camera:
            wait_until(lambda: camera.health().frames)
        assert unresponsive.health().error is None  # Its connection attempt has not timed out yet.
