"""Capture modes of a device, proxies, and regions at another resolution. The device is a fake."""

import os

import cv2
import numpy as np
import pytest

from cil.cli.camera_options import parse_cameras
from cil.runtime import DataError
from cil.runtime.camera import Camera
from cil.runtime.video.layout import Layout
from cil.runtime.video.sources import exclude_local_host_from_proxy, is_proxied
from support.servers import wait_until

MJPG = cv2.VideoWriter.fourcc(*"MJPG")


class FakeDevice:
    """A `cv2.VideoCapture` of a USB camera that offers more than 64 x 48 pixels only after MJPG is selected."""

    def __init__(self, index):
        self.properties = {
            cv2.CAP_PROP_FOURCC: cv2.VideoWriter.fourcc(*"YUYV"),
            cv2.CAP_PROP_FRAME_WIDTH: 64,
            cv2.CAP_PROP_FRAME_HEIGHT: 48,
            cv2.CAP_PROP_FPS: 30,
        }

    def set(self, key, value):
        if key == cv2.CAP_PROP_FOURCC or self.properties[cv2.CAP_PROP_FOURCC] == MJPG:
            self.properties[key] = value

    def get(self, key):
        return self.properties[key]

    def read(self):
        return True, np.zeros((self.get(cv2.CAP_PROP_FRAME_HEIGHT), self.get(cv2.CAP_PROP_FRAME_WIDTH), 3), np.uint8)

    def release(self):
        pass


@pytest.mark.parametrize(
    ("formats", "expected_size", "expected_codes"),
    [(["mjpg"], (128, 72), []), ([], (64, 48), ["capture_mode_unsupported"])],
)
def test_device_uses_the_capture_options_or_a_warning_says_that_it_does_not(
    monkeypatch, formats, expected_size, expected_codes
):
    monkeypatch.setattr(cv2, "VideoCapture", FakeDevice)
    sources = ["0", "rtsp://camera.invalid/live"]  # The stream is never opened, and must not be given the options.
    camera, _ = parse_cameras(sources, [], {}, capture_size=["128x72"], capture_rate=["15"], capture_format=formats)
    with camera:
        wait_until(lambda: camera.frame_size)
    assert camera.frame_size == expected_size
    assert [warning.code for warning in camera.warnings] == expected_codes


@pytest.mark.parametrize(
    ("source", "options", "code"),
    [
        (0, {"capture_size": (0, 480)}, "capture_option_invalid"),
        (0, {"capture_rate": float("nan")}, "capture_option_invalid"),
        (0, {"capture_format": "motion jpeg"}, "capture_option_invalid"),
        (__file__, {"capture_rate": 15}, "capture_option_not_applicable"),
    ],
)
def test_invalid_capture_option_is_rejected(source, options, code):
    with pytest.raises(DataError) as error_info:
        Camera(source, **options)
    assert error_info.value.code == code


@pytest.mark.parametrize(
    ("host", "is_local"),
    [("192.168.1.20", True), ("[fd00::1]", True), ("Door.local", True), ("door", True), ("camera.invalid", False)],
)
def test_only_a_local_host_is_excluded_from_the_proxy(monkeypatch, host, is_local):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "other.invalid")
    url = f"http://user:secret@{host}:8080/video"  # It is parsed, and never opened.
    exclude_local_host_from_proxy(url)
    assert is_proxied(url) != is_local
    assert os.environ["no_proxy"].split(",") == ["other.invalid", host.strip("[]")][: 1 + is_local]


def test_stored_region_scales_from_the_size_that_it_was_drawn_in():
    layout = Layout.from_bytes(Layout.from_options({"entrée": (320, 0, 640, 240)}, False, (640, 480)).to_bytes())
    assert layout.resolve_box("entrée", (1280, 720), "camera") == (640, 0, 1280, 360)


def test_region_without_a_size_scales_from_the_first_frame_that_contains_it():
    layout = Layout.from_options({"right": (320, 0, 640, 480)}, False)
    boxes = [layout.scale_region("right", size) for size in ((160, 120), (640, 480), (320, 240))]
    assert boxes == [(320, 0, 640, 480), (320, 0, 640, 480), (160, 0, 320, 240)]
