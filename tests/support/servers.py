"""Real servers on loopback, an HTTP client for them, and the images and cameras that tests give them."""

import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path

import cv2
import pytest
import requests
from PIL import Image

from support.images import make_image

TOKEN = "a-token-for-the-tests"
TIMEOUT_SECONDS = 60  # Only a failing test waits this long.
# The default location of generated tokens and sessions, so that tests write nothing to the user's home directory.
_STATE_HOME = tempfile.TemporaryDirectory(prefix="cil-tests-")


def wait_until(condition):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {TIMEOUT_SECONDS} s."
        time.sleep(0.02)
    return value


def encode_png(pixels):
    """Return the RGB array `pixels` as a PNG file."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def make_png(label, index=0):
    """Return the synthetic image `index` of the class `label` as a PNG file."""
    return encode_png(make_image(label, index))


def make_image_parts(label, indices=range(4)):
    """Return the images `indices` of the class `label` as the `files` of a multipart request."""
    return [("picture", (f"{index}.png", make_png(label, index))) for index in indices]


def write_video(path, frames, rate=25):
    """Write the RGB `frames` to `path` as a lossless video with `rate` frames per second, and return `path`."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


class Client:
    """An HTTP client for the server at `url`. It sends `token`, if there is one, with every request."""

    def __init__(self, url, token=None):
        self.url = url
        self.address = url.split("//")[1]
        self.token = token
        self.login_url = f"{url}/?token={token}"
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send_request(self, method, path, data=None, *, status=200, headers=None, files=None, stream=False, **query):
        """Send a request, and return its response. Assert that its status is `status`, unless that is None."""
        with requests.Session() as session:
            session.trust_env = False
            response = session.request(
                method,
                self.url + path,
                query,
                data,
                self.headers | (headers or {}),
                files=files,
                stream=stream,
                timeout=TIMEOUT_SECONDS,
            )
        assert status in (None, response.status_code), (response.status_code, response.text)
        return response

    def get_json(self, path, **options):
        return self.send_request("GET", path, **options).json()

    def post_json(self, path, data=None, **options):
        return self.send_request("POST", path, data, **options).json()

    def get_labels(self):
        return [row["label"] for row in self.get_json("/v1/classes")["classes"]]

    def stream_events(self, **options):
        """Open the event stream, and return an iterator of its (kind, data) pairs."""
        lines = self.send_request("GET", "/v1/events", stream=True, **options).iter_lines(None, decode_unicode=True)
        deadline = time.monotonic() + 2 * TIMEOUT_SECONDS  # Heartbeats would keep a failing test waiting forever.
        lines = takewhile(lambda _: time.monotonic() < deadline, lines)
        return (
            (line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: ")))
            for line in lines
            if line.startswith("event: ")
        )


@contextmanager
def run_server(bundle, *cameras, prepare=None, **options):
    """Run a server in this process, and yield an authenticated `Client` that also has `service` and `application`.

    Args:
        bundle: The bundle directory.
        *cameras: The cameras to run.
        prepare: A function that is called with each classifier that the server loads.
        **options: Fields of `ServerConfig`.
    """
    from cil.runtime import Classifier
    from cil.runtime.server.config import ServerConfig
    from cil.runtime.server.service import open_service

    config = ServerConfig(**{"port": 0, "credentials_directory": Path(_STATE_HOME.name)} | options)

    def load_classifier(state):
        classifier = Classifier.load(bundle, state, backend="cpu", threads=1, read_only=config.read_only)
        if prepare:
            prepare(classifier)
        return classifier

    with open_service(load_classifier, bundle, cameras, config) as service:
        thread = threading.Thread(target=service.run)
        thread.start()
        try:
            client = Client(service.url, service.application.credentials.token)
            client.service = service
            client.application = service.application
            wait_until(lambda: service.started)
            yield client
        finally:
            service.should_exit = True
            thread.join()


@contextmanager
def run_process(*command, log=None, env=None):
    """Run `command` with the additional variables `env` and its output in the file `log`, and yield its process."""
    with (
        open(log or os.devnull, "w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {})) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_serve_command(bundle, *options, **env):
    """Run `cil serve` as a subprocess, and yield an authenticated `Client` that also has `process` and `log`."""
    log = bundle.with_name("serve.log")
    command = [Path(sys.executable).with_name("cil"), "serve", bundle, "--port", "0", "--backend", "cpu", *options]
    pattern = re.compile(r"Serving .* at (https?://[^/\s]+)(?:/\?token=(\S+))?\n")
    with run_process(*command, log=log, env={"XDG_STATE_HOME": _STATE_HOME.name} | env) as process:
        wait_until(lambda: pattern.search(log.read_text()) or process.poll() is not None)
        match = pattern.search(log.read_text())
        assert match, log.read_text()
        client = Client(match[1], match[2] or env.get("CIL_TOKEN"))
        client.process = process
        client.log = log
        yield client


@contextmanager
def run_snapshot_camera(pixels):
    """Yield an HTTP camera whose `url` returns its RGB `pixels` as a JPEG file. Set `pixels` to None to disable it."""

    class SnapshotHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            frame = camera.pixels
            if frame is None:
                return self.send_error(503)
            content = cv2.imencode(".jpg", frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 98])[1].tobytes()
            self.send_response(200)
            self.send_header("Content-Type", "image/jpeg")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), SnapshotHandler) as camera:
        camera.pixels = pixels
        camera.url = f"http://127.0.0.1:{camera.server_port}/now.jpg"
        threading.Thread(target=camera.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield camera
        finally:
            camera.shutdown()


def find_free_port():
    """Return a loopback port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    """Return whether a server accepts connections on the loopback port `port`."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_rtsp_server(port, image_path, user, password):
    """Stream the image `image_path` at rtsp://127.0.0.1:PORT/live, protected by `user` and `password`."""
    command = ["/usr/bin/python3", Path(__file__).with_name("rtsp_server.py")]  # It has GStreamer's bindings.
    if not Path(command[0]).exists() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs Debian's gir1.2-gst-rtsp-server-1.0, python3-gi and gstreamer1.0-plugins-good")
    with run_process(*command, str(port), image_path, user, password):
        wait_until(lambda: is_listening(port))
        yield


class BatchBarrier:
    """A `prepare` function for `run_server` that blocks each batch until `released` is set.

    Args:
        batch_size: The batch size that the back end reports.

    Attributes:
        batch_sizes: The size of each batch that has reached the barrier.
    """

    def __init__(self, batch_size=1):
        self.batch_size = batch_size
        self.batch_sizes = []
        self.released = threading.Event()

    def __call__(self, classifier):
        classify_pixels = classifier.classify_pixels

        def classify_after_release(pixels, **options):
            self.batch_sizes.append(len(pixels))
            self.released.wait(TIMEOUT_SECONDS)
            return classify_pixels(pixels, **options)

        classifier.classify_pixels = classify_after_release
        classifier.backend.batch_size = self.batch_size


def get_metric(server, name, **labels):
    """Return the value of the metric `name` with `labels`, from the in-process `server`."""
    return server.application.metrics.registry.get_sample_value(name, labels)
