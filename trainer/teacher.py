"""The teacher of a distillation: a larger encoder, whose embeddings of a few crops of each image are cached."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..models.base import Adapter
from ..models.encoders import ENCODERS, Encoder, load_encoder
from ..runtime.common.allocator import retain_free_memory
from ..runtime.common.concurrency import iterate_batches
from ..runtime.errors import DataError, annotate_os_errors
from ..runtime.learning.model import normalize_outputs
from .augmentation import crop_images, draw_crop
from .backend import TorchBackend
from .distributed import ProcessGroup
from .progress import track_steps
from .run import Run
from .training_images import TrainingImage, load_batches

_CPU_CROP_COUNT = 2
_MAX_CACHED_CROPS = 500_000  # They stay in memory, at 3 kB each for a teacher of 768 components.
_BATCHES_PER_JOB = {"cpu": 1, "cuda": 16}  # For each rank. The cache is written after every job.


@dataclass(frozen=True)
class Teacher:
    """A teacher's `encoder`, with the `weights` file and the `adapter` from which the other ranks rebuild it."""

    encoder: Encoder
    weights: Path | None = None
    adapter: Adapter | None = None


def load_teacher(name: str) -> Teacher:
    """Load the encoder `name`, or the encoder of the run in the directory `name`.

    Raises:
        DataError: `name` is both an encoder's name and a run.
        EncoderError: It is neither, or the encoder cannot be loaded.
    """
    if not Run.exists(Path(name)):
        return Teacher(load_encoder(name))
    if name in ENCODERS:
        raise DataError(
            f"--teacher {name} names both an encoder and a run. For the run, pass ./{name}. "
            "For the encoder, start the command in another directory.",
            code="teacher_ambiguous",
            teacher=name,
        )
    run = Run(name)
    return Teacher(run.load_encoder(), run.resolve_weights(), run.load_adapter())


def choose_crop_count(requested: int | None, device: torch.device, image_count: int, epochs: int) -> int:
    """Return the number of crops of each image that the teacher embeds.

    Args:
        requested: The user's number. By default, a GPU embeds one crop for each epoch, and a CPU embeds two.
        device: The teacher's device.
        image_count: The number of training images. It limits the result, so that the embeddings fit in memory.
        epochs: The number of epochs, which is the most that training can use.
    """
    default = epochs if device.type == "cuda" else _CPU_CROP_COUNT
    return max(1, min(requested or default, epochs, _MAX_CACHED_CROPS // image_count))


def compute_teacher_embeddings(
    teacher: Teacher,
    backend: TorchBackend,
    process_group: ProcessGroup,
    images: Sequence[TrainingImage],
    side: int,
    crop_count: int,
    cache_directory: Path,
    progress: bool,
) -> np.ndarray:
    """Embed the first `crop_count` crops of each image, or read them from the cache.

    Args:
        teacher: The teacher.
        backend: The teacher's back end.
        process_group: The processes that share the work.
        images: The training images.
        side: Their side, in pixels.
        crop_count: The number of crops of each image.
        cache_directory: Receives a subdirectory for the teacher, with one file for each image.
        progress: Whether to show a progress bar and log a time estimate.

    Returns:
        Unit vectors, float16 [images, crop_count, the teacher's embedding width].
    """
    spec = teacher.encoder.spec
    directory = cache_directory / f"{spec.encoder_config.digest}-{side}"
    with annotate_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    outputs = np.zeros((len(images), crop_count, spec.embedding_width), np.float16)
    missing: list[tuple[int, int]] = []
    for index, image in enumerate(images):
        cached = _read_cached_outputs(directory / f"{image.hash}.npy", spec.embedding_width)[:crop_count]
        outputs[index, : len(cached)] = cached
        missing += [(index, crop_index) for crop_index in range(len(cached), crop_count)]

    bound_group = process_group.bind_encoder(spec, teacher.weights, teacher.adapter)
    job_size = backend.batch_size * _BATCHES_PER_JOB.get(backend.device.type, 1) * process_group.size
    jobs = list(iterate_batches(missing, job_size))
    for step in track_steps(range(len(jobs)), "Running the teacher", progress):
        indices, crop_indices = np.array(jobs[step]).T
        distinct_indices, job_indices = np.unique(indices, return_inverse=True)
        job_images = [images[index] for index in distinct_indices]
        outputs[indices, crop_indices] = bound_group.run_job(
            embed_crops, backend, images=job_images, image_indices=job_indices, crop_indices=crop_indices
        )
        for index, last_crop_index in dict(jobs[step]).items():
            with annotate_os_errors(directory):
                np.save(directory / f"{images[index].hash}.npy", outputs[index, : last_crop_index + 1])

    output_widths = [output.width for output in spec.outputs]
    for image_outputs in outputs:
        image_outputs[:] = normalize_outputs(image_outputs.astype(np.float32), output_widths)
    return outputs


@retain_free_memory()
def embed_crops(
    backend: TorchBackend,
    process_group: ProcessGroup,
    images: list[TrainingImage],
    image_indices: np.ndarray,
    crop_indices: np.ndarray,
) -> np.ndarray:
    """Run the teacher on crops. This is a job for `ProcessGroup.run_job`.

    Args:
        backend: This rank's back end.
        process_group: The processes that share the crops.
        images: The images.
        image_indices: For each crop, the index of its image.
        crop_indices: For each crop, the index that `draw_crop` takes.

    Returns:
        The encoder's outputs, float16 [crops, embedding width].
    """
    model = backend.model
    rows = np.arange(len(image_indices))
    batches = list(iterate_batches(process_group.select_shard(rows), backend.batch_size))
    shard_outputs = [np.zeros((0, sum(model.output_widths)), np.float16)]
    for batch, pixels in zip(batches, load_batches(images, (image_indices[batch] for batch in batches)), strict=True):
        crops = np.array([draw_crop(images[image_indices[row]].hash, int(crop_indices[row])) for row in batch])
        cropped = crop_images(backend.to_tensor(pixels), backend.to_tensor(crops), model.image_size)
        with torch.inference_mode(), backend.enable_autocast():
            shard_outputs.append(model(cropped).half().cpu().numpy())
    outputs = np.zeros((len(rows), sum(model.output_widths)), np.float16)
    for rank, rank_outputs in enumerate(process_group.gather_values(np.concatenate(shard_outputs))):
        outputs[rank :: process_group.size] = rank_outputs
    return outputs


def _read_cached_outputs(path: Path, width: int) -> np.ndarray:
    """Return the rows of the cache file `path`, [crops, width], or none if it is missing or was not fully written."""
    try:
        return np.lib.format.read_array(io.BytesIO(path.read_bytes())).reshape(-1, width)
    except (OSError, ValueError):
        return np.zeros((0, width), np.float16)
