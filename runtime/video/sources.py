"""The kinds of video source, and how each is opened: timeouts, the mode of a device, and HTTP proxies."""

import ipaddress
import os
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # pyright: ignore[reportAttributeAccessIssue]

from ..errors import DataError
from .geometry import Size
from .opencv import configure_video_io, cv2

SourceKind = Literal["device", "stream", "pipeline", "file"]

STREAM_TIMEOUT_MS = 5000

_MAX_CAPTURE_SIDE = 16384
_MAX_CAPTURE_RATE = 1000
_CAPTURE_RATE_TOLERANCE = 0.02  # A device may report 29.97 for 30.
_PROXIED_SCHEMES = ("http", "https", "rtsps")  # FFmpeg sends these through `http_proxy`.
_LOCAL_DOMAINS = (".local", ".lan", ".home.arpa", ".internal")


@dataclass(frozen=True)
class CaptureMode:
    """The mode of a capture device. None leaves a value to the driver.

    Attributes:
        size: The (width, height) of the frames.
        rate: The number of frames per second.
        format: The pixel format as a FourCC code, such as "MJPG" or "YUYV".
    """

    size: Size | None = None
    rate: float | None = None
    format: str | None = None

    def __str__(self) -> str:
        size = f"{self.size[0]} x {self.size[1]}" if self.size else None
        rate = f"{self.rate:g} frames per second" if self.rate else None
        return ", ".join(filter(None, (size, rate, self.format)))

    def validate_values(self) -> None:
        """Raise `DataError` if a value is malformed or out of range."""
        if self.size is not None and not _is_valid_size(self.size):
            option, value, expected = "size", self.size, f"a width and a height from 1 to {_MAX_CAPTURE_SIDE} pixels"
        elif self.rate is not None and not 0 < self.rate <= _MAX_CAPTURE_RATE:
            option, value, expected = "rate", self.rate, f"above 0 and at most {_MAX_CAPTURE_RATE} frames per second"
        elif self.format is not None and not re.fullmatch("[A-Za-z0-9]{3,4}", self.format):
            option, value, expected = "format", self.format, "a FourCC code, such as MJPG or YUYV"
        else:
            return
        raise DataError(
            f"The capture {option} must be {expected}, not {value!r}.",
            code="capture_option_invalid",
            option=f"capture_{option}",
            value=str(value),
        )

    def is_satisfied_by(self, actual: "CaptureMode") -> bool:
        """Return whether `actual` has each requested value. A value that the driver does not report is accepted."""
        if self.size and actual.size and tuple(self.size) != actual.size:
            return False
        if self.rate and actual.rate and abs(actual.rate / self.rate - 1) > _CAPTURE_RATE_TOLERANCE:
            return False
        return not (self.format and actual.format and self.format.upper() != actual.format.upper())


def detect_source_kind(source: str, camera: str) -> SourceKind:
    """Return the kind of `source`, or raise a `DataError` that names `camera` if it cannot be opened."""
    if source.isdecimal() and len(source) < 5:
        return "device"
    if os.path.isfile(source):
        return "file"
    if source.startswith("/dev/"):
        return "device"
    if re.match(r"[A-Za-z][\w+.-]*://", source):
        return "stream"
    if "!" in source and "appsink" in source:
        configure_video_io()  # Querying a back end can log.
        if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
            raise DataError(
                f"Camera {camera!r} is a GStreamer pipeline, but this OpenCV ({cv2.__version__}) was built without "
                "GStreamer, as the pip package is. Use the system's OpenCV: create the environment with "
                "--system-site-packages, and run: pip uninstall opencv-python-headless",
                code="gstreamer_unavailable",
                camera=camera,
                opencv_version=cv2.__version__,
            )
        return "pipeline"
    may_contain_password = re.search("[@=:]", source)
    description = "Its source" if may_contain_password else repr(source)
    raise DataError(
        f"Camera {camera!r} cannot be opened. {description} is not a file. Give a device index such as 0, a URL such "
        "as rtsp://HOST/PATH, a video file, or a GStreamer pipeline that ends in appsink.",
        code="camera_source_invalid",
        camera=camera,
    )


def open_video(source: str, kind: SourceKind, mode: CaptureMode) -> Any:
    """Return a `cv2.VideoCapture` for a `source` of the given `kind`. `mode` applies to a device."""
    if kind == "pipeline":
        return cv2.VideoCapture(source, cv2.CAP_GSTREAMER)
    if kind == "file":  # With a relative path, FFmpeg would parse the start of "12:00.mp4" as a protocol.
        return cv2.VideoCapture(os.path.abspath(source), cv2.CAP_FFMPEG)
    if kind == "stream":
        timeouts = [
            cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
            STREAM_TIMEOUT_MS,
            cv2.CAP_PROP_READ_TIMEOUT_MSEC,
            STREAM_TIMEOUT_MS,
        ]
        return cv2.VideoCapture(source, cv2.CAP_FFMPEG, timeouts)

    video = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    # The order matters: the format determines the available sizes, and the size determines the available rates.
    if mode.format:
        video.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*mode.format.upper().ljust(4)))
    if mode.size:
        video.set(cv2.CAP_PROP_FRAME_WIDTH, mode.size[0])
        video.set(cv2.CAP_PROP_FRAME_HEIGHT, mode.size[1])
    if mode.rate:
        video.set(cv2.CAP_PROP_FPS, mode.rate)
    return video


def read_capture_mode(video: Any) -> CaptureMode:
    """Return the mode that the open `cv2.VideoCapture` `video` reports."""
    size = int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT))
    rate = video.get(cv2.CAP_PROP_FPS)
    fourcc = (int(video.get(cv2.CAP_PROP_FOURCC)) % 2**32).to_bytes(4, "little").strip(b" \0")
    return CaptureMode(
        size=size if min(size) > 0 else None,
        rate=rate if 0 < rate <= _MAX_CAPTURE_RATE else None,
        format=fourcc.decode() if fourcc.isalnum() else None,
    )


def exclude_local_host_from_proxy(url: str) -> None:
    """Append the host of `url` to `no_proxy` if it is on the local network and would be requested through a proxy.

    FFmpeg reads its proxy from the environment, and OpenCV has no option for one source.
    """
    host = _get_proxied_host(url)
    if host and _is_local_host(host):
        # Other libraries read NO_PROXY only while no_proxy is unset, so its entries are kept.
        excluded_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = f"{excluded_hosts},{host}" if excluded_hosts else host


def is_proxied(url: str) -> bool:
    """Return whether FFmpeg requests `url` through the proxy in `http_proxy`."""
    return _get_proxied_host(url) is not None


def _get_proxied_host(url: str) -> str | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    has_proxy = os.environ.get("http_proxy", "").startswith("http://")
    if not has_proxy or parts.scheme not in _PROXIED_SCHEMES or not parts.hostname:
        return None
    if proxy_bypass_environment(parts.hostname, {"no": os.environ.get("no_proxy", "")}):
        return None
    start = parts.netloc.lower().rindex(parts.hostname.lower())  # FFmpeg compares host names case-sensitively.
    return parts.netloc[start : start + len(parts.hostname)]


def _is_local_host(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.lower().endswith(_LOCAL_DOMAINS)


def _is_valid_size(size: Size) -> bool:
    return len(size) == 2 and all(isinstance(side, Integral) and 0 < side <= _MAX_CAPTURE_SIDE for side in size)
