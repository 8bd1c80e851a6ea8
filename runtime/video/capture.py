"""Reading of video sources, either directly or on a background thread for a consumer that may be slower."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import median_high
from typing import Any

import numpy as np

from ..errors import CilError, DataError, Message, log_warning
from .opencv import configure_video_io, cv2
from .sources import (
    STREAM_TIMEOUT_MS,
    CaptureMode,
    SourceKind,
    detect_source_kind,
    exclude_local_host_from_proxy,
    is_proxied,
    open_video,
    read_capture_mode,
)

_HINT_BY_KIND = {
    "device": "Check that it is plugged in, that no other program is using it, and that this user may open it.",
    "stream": "Check its address, user and password.",
    "pipeline": "Try the pipeline with gst-launch-1.0. It must end in: video/x-raw,format=BGR ! appsink",
    "file": "Check that it is a video.",
}
_PROXY_HINT = (
    "It is requested through the proxy in the environment variable http_proxy. If the proxy cannot reach it, add its "
    "host to no_proxy. "
)
_DEFAULT_FRAME_RATE = 25
_MAX_TIMESTAMP_STEP_SECONDS = 10.0  # A larger step means that the stream's clock was reset.
_MIN_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 5.0
_SNAPSHOT_INTERVAL_SECONDS = 0.05  # Between requests to a URL that returns a single image.
# A stall and a gap also last at least `_GAP_INTERVAL_FACTOR` times the median of the recent frame intervals.
_MIN_STALL_TIMEOUT_SECONDS = 2.0
_MIN_GAP_SECONDS = 1.0
_GAP_INTERVAL_FACTOR = 3
_INTERVAL_WINDOW = 5
_MAX_BACKLOG_SECONDS = 2.0
_MAX_BACKLOG_BYTES = 192 * 2**20
_BEHIND_WINDOW_SECONDS = 10.0  # How long `CaptureHealth.behind` stays true after a missed frame.
_PLAYBACK_SPEED = 1.002  # Slightly faster than the source's clock, so that no lag accumulates over days.


class NoFrameError(CilError, ConnectionError):
    """A source is offline or has stalled, so there is no new frame."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One video frame.

    Attributes:
        time: Seconds since the start of the source.
        pixels: A BGR uint8 array of shape [height, width, 3].
        rate: The frames per second that the source declares.
        recorded: Whether frames can be read faster than real time, as from a file or an HLS segment.
        gap: The duration of a gap in the stream since the previously taken frame, in seconds, or 0.
    """

    time: float
    pixels: np.ndarray
    rate: float
    recorded: bool = False
    gap: float = 0.0

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of `pixels`."""
        return self.pixels.shape[1], self.pixels.shape[0]


@dataclass(frozen=True)
class CaptureHealth:
    """The status of a source.

    Attributes:
        online: Whether there is a current frame.
        gap: Seconds since the last frame, or since the start.
        frames: The number of frames received.
        drops: The number of times that the connection was lost.
        error: The text of the current error, or None.
        missed: The number of frames that were skipped because the consumer was too slow.
        behind: Whether a frame was missed in the last ten seconds.
        error_code: The code of the current error, or None.
        error_fields: The values that `error` mentions.
        gaps: The number of gaps in the stream, after which frames arrived again.
        moves: The number of lasting changes of view. Only a camera that finds objects detects them.
        moved_at: The Unix time of the last such change, or None.
    """

    online: bool
    gap: float
    frames: int
    drops: int
    error: str | None
    missed: int
    behind: bool
    error_code: str | None = None
    error_fields: dict[str, Any] = field(default_factory=dict, hash=False)
    gaps: int = 0
    moves: int = 0
    moved_at: float | None = None


def read_video(path: str | os.PathLike[str]) -> Generator[Frame, None, None]:
    """Read a video file as fast as it decodes.

    Args:
        path: The file.

    Yields:
        Every frame.

    Raises:
        DataError: The file has no readable frame.
    """
    configure_video_io()
    path = os.fspath(path)
    frame = None
    for frame in _read_frames(path, "file", CaptureMode()):
        yield frame
    if frame is None:
        raise DataError(f"The file {path} gives no frames. {_HINT_BY_KIND['file']}", code="video_unreadable", path=path)


class Capture:
    """Reads a source on a background thread, and reconnects when it is lost.

    Any part of a source may be a password, so messages give the camera's name and never its source.

    Args:
        source: A device index or path, a URL, a video file, or a GStreamer pipeline.
        name: The name of the camera.
        repeat: Whether a file restarts at its end.
        realtime: If false, a file is paced by the consumer instead of by the clock.
        mode: The mode to request from a device.

    Attributes:
        realtime: Whether frames arrive regardless of the consumer. This is always true for a live source.
        frame_size: The (width, height) of the last frame, or None before the first.
        mode_warning: The warning that the device does not use `mode`, or None.

    Raises:
        DataError: `source` is none of these, or is a pipeline and OpenCV lacks GStreamer, or `mode` is invalid.
    """

    def __init__(
        self, source: int | str | os.PathLike[str], name: str, repeat: bool, realtime: bool, mode: CaptureMode
    ) -> None:
        self._source = str(source)
        self._name = name
        self._repeat = repeat
        self._kind: SourceKind = detect_source_kind(self._source, name)
        self.realtime = realtime or self._kind != "file"
        self.frame_size: tuple[int, int] | None = None

        mode.validate_values()
        if mode != CaptureMode() and self._kind != "device":
            raise DataError(
                f"Camera {name!r} is a {self._kind}, and only a device, such as 0 or /dev/video2, takes a capture "
                f"size, rate or format. Set {mode} in the source itself.",
                code="capture_option_not_applicable",
                camera=name,
                kind=self._kind,
            )
        self._mode = mode
        self.mode_warning: Message | None = None
        if self._kind == "stream":
            exclude_local_host_from_proxy(self._source)

        self._latest_frame: Frame | None = None  # None while the source is lost.
        self._queue: deque[Frame] = deque()
        self._keeps_every_frame = not self.realtime
        self._source_time = 0.0
        self._intervals: deque[float] = deque(maxlen=_INTERVAL_WINDOW)
        self._frame_interval = 0.0  # The median of `_intervals`.

        self._frame_count = 0
        self._drop_count = 0
        self._gap_count = 0
        self._missed_count = 0
        self._last_frame_at = time.monotonic()
        self._last_miss_at = -math.inf
        self._error: Message | None = None

        self._condition = threading.Condition()
        self._stopped = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_capture_loop, name=f"capture {name}", daemon=True)

    def start(self, every_frame: bool) -> None:
        """Start the thread. With `every_frame`, frames are queued. Otherwise only the latest is kept."""
        configure_video_io()
        self._keeps_every_frame |= every_frame
        self._thread.start()

    def close(self) -> None:
        """Stop the thread and release the source. Any thread may call this."""
        self._is_closed = True
        self._stop_capture()
        if self._thread.is_alive():
            self._thread.join(2 * STREAM_TIMEOUT_MS / 1000)

    @property
    def latest_pixels(self) -> np.ndarray | None:
        """The pixels of the latest frame, or None while the source is lost or stalled."""
        frame = self._latest_frame
        return None if frame is None or self._is_stalled() else frame.pixels

    @property
    def backlog_seconds(self) -> float:
        """The duration of the queued frames of a real-time source."""
        with self._condition:
            return self._source_time - self._queue[0].time if self._queue and self.realtime else 0.0

    def is_exhausted(self) -> bool:
        """Return whether no frame is left to take, or raise `DataError` if the source is a file without frames."""
        error = self._error
        if self._stopped.is_set() and error and self._kind == "file":
            raise DataError(error.text, code=error.code, **error.fields)
        return self._is_closed or (self._stopped.is_set() and not self._queue)

    def get_health(self) -> CaptureHealth:
        """Return the current status of the source."""
        now = time.monotonic()
        error = self._error or (self._build_stall_message() if self._is_stalled() else None)
        return CaptureHealth(
            online=self.latest_pixels is not None,
            gap=round(now - self._last_frame_at, 2),
            frames=self._frame_count,
            drops=self._drop_count,
            error=error.text if error else None,
            missed=self._missed_count,
            behind=now - self._last_miss_at < _BEHIND_WINDOW_SECONDS,
            error_code=error.code if error else None,
            error_fields=error.fields if error else {},
            gaps=self._gap_count,
        )

    def wait_for_new_frame(self) -> np.ndarray:
        """Return the pixels of a frame that arrives after this call, or raise `NoFrameError` if none does in time."""
        with self._condition:
            initial_count = self._frame_count
            self._condition.wait_for(lambda: self._frame_count > initial_count or self._error, self._stall_timeout)
            if self._frame_count == initial_count or self._latest_frame is None:
                error = self._error or self._build_stall_message()
                raise NoFrameError(error.text, code=error.code, **error.fields)
            return self._latest_frame.pixels

    def take_frame(self, every_frame: bool) -> Frame | None:
        """Wait for an unread frame, and remove it from the queue.

        Args:
            every_frame: Whether to queue frames from now on. Otherwise each new frame replaces the unread ones.

        Returns:
            The oldest unread frame, or None if the source is lost, has stalled or has ended.
        """
        with self._condition:
            self._keeps_every_frame = every_frame or not self.realtime
            self._condition.wait_for(lambda: self._queue or self._stopped.is_set(), self._stall_timeout)
            if not self._queue:
                return None
            self._condition.notify_all()
            return self._queue.popleft()

    def record_missed_frames(self, count: int) -> None:
        """Add `count`, if it is positive, to the number of frames that the consumer was too slow for."""
        if count > 0:
            self._missed_count += count
            self._last_miss_at = time.monotonic()

    @property
    def _stall_timeout(self) -> float:
        return max(_MIN_STALL_TIMEOUT_SECONDS, _GAP_INTERVAL_FACTOR * self._frame_interval)

    def _is_stalled(self) -> bool:
        is_connected = self._kind != "file" and self._latest_frame is not None
        return is_connected and time.monotonic() - self._last_frame_at > self._stall_timeout

    def _build_message(self, code: str, predicate: str) -> Message:
        text = f"The {self._kind} of camera {self._name!r} {predicate}"
        return Message(code, text, {"camera": self._name, "kind": self._kind})

    def _build_stall_message(self) -> Message:
        return self._build_message("camera_stalled", "gives no new frames. Check its cable or its network.")

    def _stop_capture(self) -> None:
        with self._condition:
            self._stopped.set()
            self._condition.notify_all()

    def _run_capture_loop(self) -> None:
        retry_seconds = _MIN_RETRY_SECONDS
        while not self._stopped.is_set():
            frame_count = self._read_connection()
            if self._kind == "file" and frame_count:
                if not self._repeat:
                    self._stop_capture()
            elif self._kind == "stream" and frame_count == 1:  # A snapshot URL returns one image for each request.
                self._stopped.wait(_SNAPSHOT_INTERVAL_SECONDS)
            elif not self._stopped.is_set():
                self._record_disconnection()
                if self._kind == "file" and not self._repeat:
                    self._stop_capture()
                retry_seconds = _MIN_RETRY_SECONDS if frame_count else min(2 * retry_seconds, _MAX_RETRY_SECONDS)
                self._stopped.wait(retry_seconds)

    def _record_disconnection(self) -> None:
        was_connected = self._latest_frame is not None
        if was_connected:
            error = self._build_message("camera_lost", "was lost. Reconnecting.")
        else:
            proxy_hint = _PROXY_HINT if self._kind == "stream" and is_proxied(self._source) else ""
            error = self._build_message("camera_no_frames", f"gives no frames. {proxy_hint}{_HINT_BY_KIND[self._kind]}")
        if error != self._error:
            log_warning(error)
        with self._condition:
            self._latest_frame = None
            self._error = error
            if was_connected:
                self._drop_count += 1
            self._condition.notify_all()

    def _check_mode(self, actual: CaptureMode) -> None:
        self.mode_warning = None
        if not self._mode.is_satisfied_by(actual):
            text = (
                f"Camera {self._name!r} delivers {actual} instead of {self._mode}. "
                "List the modes that it supports with: v4l2-ctl --list-formats-ext"
            )
            fields = {"camera": self._name, "requested": str(self._mode), "actual": str(actual)}
            self.mode_warning = Message("capture_mode_unsupported", text, fields)

    def _read_connection(self) -> int:
        """Read one connection to its end, and return its frame count. A recording is paced as if it were live."""
        frame_count = 0
        previous_time = 0.0
        deadline = 0.0
        with closing(_read_frames(self._source, self._kind, self._mode, self._check_mode)) as frames:
            for frame_count, frame in enumerate(frames, 1):
                interval = frame.time - previous_time
                previous_time = frame.time
                if frame_count == 1 and self._frame_count:  # The source's time continues across connections.
                    interval = self._frame_interval if self._kind == "file" else time.monotonic() - self._last_frame_at
                if frame.recorded and self.realtime:
                    deadline = max(deadline + interval / _PLAYBACK_SPEED, time.monotonic())
                    self._stopped.wait(deadline - time.monotonic())
                if self._stopped.is_set():
                    break
                self._enqueue_frame(frame, interval)
        return frame_count

    def _enqueue_frame(self, frame: Frame, interval: float) -> None:
        if self._error:
            log_warning(Message("camera_reconnected", f"Camera {self._name!r} is back online.", {"camera": self._name}))
        with self._condition:
            if not self.realtime:
                self._condition.wait_for(lambda: len(self._queue) < 2 or self._stopped.is_set())
            gap = self._measure_gap(interval)
            self._gap_count += gap > 0
            if self._latest_frame is not None:
                self._intervals.append(interval)
                self._frame_interval = median_high(self._intervals)
            self._source_time += interval
            self._latest_frame = replace(frame, time=self._source_time, gap=gap)
            self.frame_size = frame.size
            self._frame_count += 1
            self._last_frame_at = time.monotonic()
            self._error = None
            self._queue.append(self._latest_frame)
            while len(self._queue) > 1 and not self._keeps_every_frame:
                self._drop_oldest_frame()
            while len(self._queue) > 2 and (
                self.backlog_seconds > _MAX_BACKLOG_SECONDS
                or len(self._queue) * frame.pixels.nbytes > _MAX_BACKLOG_BYTES
            ):
                self._drop_oldest_frame()
                self.record_missed_frames(1)
            self._condition.notify_all()

    def _measure_gap(self, interval: float) -> float:
        """Return the duration of the gap before a frame that is `interval` seconds after the last one, or 0."""
        if self._kind != "file":  # A stream may stall, and then resume with continuous timestamps.
            interval = max(interval, time.monotonic() - self._last_frame_at)
        was_lost = self._frame_count > 0 and self._latest_frame is None
        is_late = bool(self._intervals) and interval > max(
            _MIN_GAP_SECONDS, _GAP_INTERVAL_FACTOR * self._frame_interval
        )
        return interval if was_lost or is_late else 0.0

    def _drop_oldest_frame(self) -> None:
        gap = self._queue.popleft().gap
        if gap:
            self._queue[0] = replace(self._queue[0], gap=self._queue[0].gap + gap)


def _read_frames(
    source: str, kind: SourceKind, mode: CaptureMode, on_open: Callable[[CaptureMode], None] | None = None
) -> Generator[Frame, None, None]:
    """Yield the frames of one connection, timed from the first. There are none if `source` cannot be opened."""
    video = open_video(source, kind, mode)
    try:
        if kind in ("file", "stream"):  # OpenCV 4.11 ignores a phone's rotation metadata by default.
            video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        actual_mode = read_capture_mode(video)
        if on_open:
            on_open(actual_mode)
        rate = actual_mode.rate or _DEFAULT_FRAME_RATE
        is_http = kind == "stream" and source.lower().startswith("http")
        # JPEG frames over HTTP have no timestamps, and FFmpeg synthesizes wrong ones.
        is_http_jpeg = is_http and actual_mode.format == "MJPG"
        has_timestamps = kind not in ("device", "pipeline") and not is_http_jpeg
        is_recorded = kind == "file" or (is_http and has_timestamps)

        elapsed = 0.0
        previous_timestamp = None
        while (pixels := video.read()[1]) is not None:
            timestamp = video.get(cv2.CAP_PROP_POS_MSEC) / 1000 if has_timestamps else time.monotonic()
            if previous_timestamp is not None:
                step = timestamp - previous_timestamp
                is_plausible = step > 0 and (step < _MAX_TIMESTAMP_STEP_SECONDS or kind != "stream")
                elapsed += step if is_plausible else 1 / rate
            previous_timestamp = timestamp
            if pixels.ndim == 2:
                pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
            yield Frame(elapsed, pixels, rate, is_recorded)
    except cv2.error:
        pass  # The caller reports it like any other failed read.
    finally:
        video.release()
