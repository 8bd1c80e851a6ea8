"""The images of a fine-tuning job, as small JPEGs in memory. The other ranks receive them, and read no file."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..runtime.common.concurrency import get_cpu_count, map_in_threads
from ..runtime.images.preprocessing import resize_image

# A small crop then has enough detail, and bilinear sampling of the whole image aliases little.
_OVERSAMPLING = 1.5
_MAX_DECODER_THREADS = 16


@dataclass(frozen=True)
class TrainingImage:
    """An image's `hash`, and its `content`: the uint8 bytes of a square JPEG."""

    hash: str
    content: np.ndarray

    @classmethod
    def from_image(cls, image_hash: str, image: Image.Image, side: int) -> "TrainingImage":
        """Resize the whole RGB `image` to `side` x `side` pixels, as the runtime does, and compress it."""
        buffer = io.BytesIO()
        resize_image(image, (side, side)).save(buffer, "JPEG", quality=95, subsampling=0, comment=b"")
        return cls(image_hash, np.frombuffer(buffer.getvalue(), np.uint8))

    def decode_pixels(self) -> np.ndarray:
        """Return the image as uint8 [side, side, 3]."""
        return np.asarray(Image.open(io.BytesIO(self.content.tobytes())))


def compute_stored_side(input_size: int, teacher_input_size: int = 0) -> int:
    """Return the side of a `TrainingImage` for a student and a teacher with these input sizes."""
    return max(round(input_size * _OVERSAMPLING), teacher_input_size)


def load_batches(images: Sequence[TrainingImage], batches: Iterable[Iterable[int]]) -> Iterator[np.ndarray]:
    """Yield uint8 [batch, side, side, 3] for each list of indices into `images`. Threads decode ahead."""

    def load_batch(indices: Iterable[int]) -> np.ndarray:
        return np.stack([images[index].decode_pixels() for index in indices])

    return map_in_threads(load_batch, batches, min(get_cpu_count(), _MAX_DECODER_THREADS))
