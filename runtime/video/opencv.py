"""The import of OpenCV, which is optional, and its configuration."""

import os
from functools import cache

import numpy as np

from ..errors import require_extra

with require_extra("serve"):
    import cv2

__all__ = ["configure_video_io", "cv2", "encode_jpeg"]


@cache
def configure_video_io() -> None:
    """Silence the logs of OpenCV and FFmpeg, and let sources open concurrently.

    Neither library has a per-source setting for this, so it applies to the process. It is therefore done when a video
    is first opened and not on import, and each environment variable that is already set takes precedence.
    """
    # Both libraries write directly to stderr, and may quote a URL with its password.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    if "OPENCV_LOG_LEVEL" not in os.environ:
        # JetPack's OpenCV has this function at the top level.
        set_log_level = getattr(cv2, "setLogLevel", None) or cv2.utils.logging.setLogLevel
        set_log_level(0)
    # Without this, sources open under one lock, and an unresponsive source blocks all others.
    os.environ.setdefault("OPENCV_FFMPEG_IS_THREAD_SAFE", "1")


def encode_jpeg(pixels: np.ndarray, quality: int = 95) -> bytes:
    """Return the BGR uint8 array `pixels` as a JPEG file of the given `quality`."""
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
