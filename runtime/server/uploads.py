"""Uploads, which collect images from several requests so that any number of them can be added in one change."""

import secrets
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import NotFoundError
from ..images.loader import Sample
from ..images.preprocessing import NamedBytes
from .errors import HttpError, create_busy_error

MAX_TOTAL_BYTES = 8 * 2**30  # For all uploads together.
MAX_IMAGE_COUNT = 100_000  # For one upload.
IDLE_TIMEOUT_SECONDS = 600
_MAX_UPLOAD_COUNT = 16


@dataclass(frozen=True)
class _Entry:
    name: str
    label: str
    offset: int
    length: int


class Upload:
    """Encoded images in an unnamed temporary file, which the operating system deletes when the process ends.

    Attributes:
        byte_count: The total size of the images.
        read_count: How many images `read_samples` has yielded.
        last_used_time: The monotonic time at which it was created or extended.
        is_in_use: Whether a change is reading it.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="cil-")  # noqa: SIM115
        self._entries: list[_Entry] = []
        self.byte_count = 0
        self.read_count = 0
        self.last_used_time = time.monotonic()
        self.is_in_use = False

    @property
    def image_count(self) -> int:
        """The number of images."""
        return len(self._entries)

    @property
    def is_labeled(self) -> bool:
        """Whether every image has a label."""
        return all(entry.label for entry in self._entries)

    def append_images(self, images: Sequence[bytes], labels: Sequence[str]) -> None:
        """Append the encoded `images`, each with the corresponding entry of `labels`, which may be empty."""
        self._file.seek(self.byte_count)
        self._file.writelines(images)
        self._file.flush()
        for image, label in zip(images, labels, strict=True):
            self._entries.append(_Entry(getattr(image, "name", ""), label, self.byte_count, len(image)))
            self.byte_count += len(image)
        self.last_used_time = time.monotonic()

    def read_samples(self) -> Iterator[Sample]:
        """Yield the images one at a time, so that they are never all in memory."""
        for entry in self._entries:
            self._file.seek(entry.offset)
            yield Sample(NamedBytes(self._file.read(entry.length), entry.name), entry.label)
            self.read_count += 1

    def close(self) -> None:
        """Delete the temporary file."""
        self._file.close()


class UploadRegistry:
    """The open uploads of a server. It is thread-safe."""

    def __init__(self) -> None:
        self._uploads: dict[str, Upload] = {}
        self._lock = threading.Lock()

    def create_upload(self) -> str:
        """Open an empty upload, and return its id.

        Raises:
            HttpError: The maximum number of uploads is open.
        """
        with self._lock:
            if len(self._uploads) >= _MAX_UPLOAD_COUNT:
                raise create_busy_error("uploads", _MAX_UPLOAD_COUNT, f"{_MAX_UPLOAD_COUNT} uploads are open", 10)
            upload_id = secrets.token_hex(8)
            self._uploads[upload_id] = Upload()
            return upload_id

    def get_upload(self, upload_id: str) -> Upload:
        """Return the upload `upload_id`.

        Raises:
            NotFoundError: It does not exist, has been used, or has expired.
        """
        upload = self._uploads.get(upload_id)
        if upload is None:
            raise NotFoundError(
                f"This upload has been used, or expired after {IDLE_TIMEOUT_SECONDS // 60} idle minutes. "
                "Start another, and send the images again.",
                code="upload_not_found",
                upload=upload_id,
            )
        return upload

    def append_images(self, upload_id: str, images: Sequence[bytes], labels: Sequence[str]) -> None:
        """Append images to an upload.

        Args:
            upload_id: The id of the upload.
            images: Encoded images.
            labels: The label of each image, or an empty string for an image without one.

        Raises:
            NotFoundError: There is no such upload.
            HttpError: The upload is in use, or the images would exceed a limit.
        """
        with self._lock:
            upload = self._get_unused_upload(upload_id)
            total_bytes = sum(other.byte_count for other in self._uploads.values()) + sum(map(len, images))
            if total_bytes > MAX_TOTAL_BYTES or upload.image_count + len(images) > MAX_IMAGE_COUNT:
                raise HttpError(
                    f"The upload is over the limit of {MAX_TOTAL_BYTES >> 30} GiB or {MAX_IMAGE_COUNT:,} images. "
                    "Send fewer at a time.",
                    code="upload_too_large",
                    status=413,
                    max_bytes=MAX_TOTAL_BYTES,
                    max_image_count=MAX_IMAGE_COUNT,
                )
            upload.append_images(images, labels)

    @contextmanager
    def consume_upload(self, upload_id: str) -> Iterator[Upload]:
        """Yield the upload `upload_id` for exclusive use, and delete it when the block ends or fails.

        Raises:
            NotFoundError: There is no such upload.
            HttpError: The upload is already in use.
        """
        with self._lock:
            upload = self._get_unused_upload(upload_id)
            upload.is_in_use = True
        try:
            yield upload
        finally:
            with self._lock:
                self._uploads.pop(upload_id).close()

    def expire_uploads(self, idle_seconds: float = IDLE_TIMEOUT_SECONDS) -> None:
        """Delete the uploads that are not in use and have been idle for `idle_seconds`."""
        with self._lock:
            for upload_id, upload in list(self._uploads.items()):
                if not upload.is_in_use and time.monotonic() - upload.last_used_time >= idle_seconds:
                    self._uploads.pop(upload_id).close()

    def _get_unused_upload(self, upload_id: str) -> Upload:
        upload = self.get_upload(upload_id)
        if upload.is_in_use:
            raise HttpError(
                "Another request is already using this upload. Start another.",
                code="upload_in_use",
                status=409,
                upload=upload_id,
            )
        return upload
