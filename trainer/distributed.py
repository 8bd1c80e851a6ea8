"""Data-parallel training under torchrun.

Only rank 0 opens the run. It broadcasts each job to the other ranks, which wait in `worker.run_worker`. A job is a
function that all ranks call with the same arguments. A single process is a group of size 1, and sends nothing.
"""

import atexit
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
import torch
from PIL import Image
from torch import Tensor, distributed, nn

from ..models.base import Adapter
from ..runtime.errors import CilError, DataError, PictureError
from ..runtime.images.loader import Sample, SourceGetter
from ..runtime.images.preprocessing import ImageSource
from ..runtime.store.embedding_spec import EmbeddingSpec
from .backend import TorchBackend
from .training_images import TrainingImage

Result = TypeVar("Result")

# A process that exits is detected at once. These timeouts are for a host that stops responding.
DISTRIBUTED_TIMEOUT = timedelta(minutes=30)
_IDLE_TIMEOUT = timedelta(hours=12)  # Between jobs, rank 0 may hash a large data set or download an encoder.
_MIN_STEPS = 60  # The batch size is reduced to reach this number of steps.
_MIN_BATCH_SIZE = 4
# JSON keys that mark the values that JSON cannot represent. No class name contains a NUL.
_ARRAY_KEY = "\0array"
_IMAGE_KEY = "\0image"
_TRAINING_IMAGE_KEY = "\0training image"


class DistributedError(CilError):
    """A process under torchrun cannot continue."""


@dataclass
class ImageReference:
    """An example's image as a job argument. Other ranks receive its path, and read their own copy of the file.

    Attributes:
        sample: The image, with its box and sensor range.
        hash: The hash that rank 0 computed.
        is_verified: Whether this process has already computed the same hash.
    """

    sample: Sample
    hash: str
    is_verified: bool = True

    def open_source(self, get_source: SourceGetter | None = None) -> ImageSource:
        """Open the image, and check its hash unless `is_verified` is set.

        Args:
            get_source: Opens a source that several boxes of the image share.

        Returns:
            The source of the whole image.

        Raises:
            DataError: This host's file is unreadable, or differs from rank 0's.
        """
        get_source = get_source or self.sample.open_source
        if self.is_verified:
            return get_source()
        path = str(self.sample.image)
        hint = "Every host needs the same images at the same paths."
        try:
            source = get_source()
        except PictureError as error:
            raise DataError(f"{error} Rank 0 has read it. {hint}", code="rank_image_unreadable", path=path) from error
        if source.compute_hash(self.sample.box) != self.hash:
            raise DataError(
                f"{path} is not the file that rank 0 has read. {hint}", code="rank_image_differs", path=path
            )
        self.is_verified = True
        return source

    def load_image(self, min_size: int) -> Image.Image:
        """Return the RGB image, or its box, at a resolution that is sufficient for a side of `min_size`."""
        return self.open_source().load_image(min_size, self.sample.box)


@dataclass(frozen=True)
class Job:
    """The message that starts a job on the other ranks.

    Attributes:
        name: The name of the job's function.
        arguments: Its keyword arguments.
        spec: The spec of the encoder to run it with.
        weights: The encoder's weights file, if it has one.
        adapter: The encoder's adapter, if it has one.
        device: The type of rank 0's device.
        precision: Rank 0's precision.
    """

    name: str
    arguments: dict[str, Any]
    spec: EmbeddingSpec
    weights: str | None
    adapter: Adapter | None
    device: str
    precision: str


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train together. The default is a single process.

    Attributes:
        rank: The index of this process.
        size: The number of processes.
        job_channel: The torch process group on which the other ranks wait for jobs.
        spec: The spec of the encoder that jobs use.
        weights: That encoder's weights file, if it has one.
        adapter: That encoder's adapter, if it has one.
    """

    rank: int = 0
    size: int = 1
    job_channel: Any = None
    spec: EmbeddingSpec | None = None
    weights: Path | None = None
    adapter: Adapter | None = None

    @property
    def is_primary(self) -> bool:
        """Whether this process is rank 0."""
        return self.rank == 0

    def bind_encoder(self, spec: EmbeddingSpec, weights: Path | None, adapter: Adapter | None = None) -> "ProcessGroup":
        """Return a copy whose jobs use the encoder that `spec`, `weights` and `adapter` define."""
        return replace(self, spec=spec, weights=weights, adapter=adapter)

    def run_job(self, function: Callable[..., Result], backend: TorchBackend, **arguments: Any) -> Result:
        """Call `function(backend, process_group, **arguments)` on every rank. Only rank 0 calls this method.

        Args:
            function: One of `worker.JOBS`.
            backend: Rank 0's back end. The other ranks load the same encoder, with its device type and precision.
            **arguments: JSON values, which may contain numpy arrays, `ImageReference` and `TrainingImage`.

        Returns:
            The result on rank 0.

        Raises:
            DataError: There are several ranks, and an image is not a file.
        """
        if self.size > 1:
            message = {
                "name": function.__name__,
                "arguments": arguments,
                "spec": msgspec.to_builtins(self.spec),
                "weights": str(self.weights) if self.weights else None,
                "adapter": self.adapter,
                "device": backend.device.type,
                "precision": backend.precision,
            }
            _broadcast_value(message, 0, self.job_channel)
        return function(backend, self, **arguments)

    def receive_jobs(self) -> Iterator[Job]:
        """Yield each job that rank 0 starts, until it leaves `join_process_group`. Only the other ranks call this."""
        while message := _broadcast_value(None, 0, self.job_channel):
            spec = msgspec.convert(message.pop("spec"), EmbeddingSpec)
            yield Job(spec=spec, **message)

    def gather_values(self, value: Any) -> list[Any]:
        """Return the `value` of every rank, in rank order. All ranks must call this."""
        if self.size == 1:
            return [value]
        return [_broadcast_value(value, rank) for rank in range(self.size)]

    def select_shard(self, items: Any) -> Any:
        """Return every `size`-th element of the sequence or tensor `items`, starting at index `rank`."""
        return items[self.rank :: self.size]


def choose_batch_size(max_batch_size: int, sample_count: int) -> int:
    """Return the batch size of all ranks together, up to `max_batch_size`, for `sample_count` images in all epochs."""
    return min(max_batch_size, max(_MIN_BATCH_SIZE, sample_count // _MIN_STEPS))


class _LossModule(nn.Module):
    """A loss function and its parameters as one module, which `DistributedDataParallel` requires."""

    def __init__(self, parameters: list[nn.Parameter], compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.trained_parameters = nn.ParameterList(parameters)
        self.compute_loss = compute_loss

    def forward(self, *inputs: Any) -> Tensor:
        return self.compute_loss(*inputs)


class DataParallelOptimizer:
    """Splits each batch between the ranks, and takes the optimizer step that a single process would take.

    Args:
        backend: The back end whose device and precision are used.
        process_group: The processes. Each must take every step.
        optimizer: The optimizer of the trained parameters.
        compute_loss: Takes example indices and any other inputs, and returns the mean loss of those examples.
    """

    def __init__(
        self,
        backend: TorchBackend,
        process_group: ProcessGroup,
        optimizer: torch.optim.Optimizer,
        compute_loss: Callable[..., Tensor],
    ) -> None:
        self._process_group = process_group
        self._optimizer = optimizer
        self._scaler = torch.GradScaler(backend.device.type, enabled=backend.precision == "fp16")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._loss_module: nn.Module = _LossModule(parameters, compute_loss)
        if process_group.size > 1:
            library = distributed.get_default_backend_for_device(backend.device)  # NCCL for GPUs, gloo for CPUs.
            gradient_channel = distributed.new_group(timeout=DISTRIBUTED_TIMEOUT, backend=library)
            self._loss_module = nn.parallel.DistributedDataParallel(self._loss_module, process_group=gradient_channel)

    def select_indices(self, batch: Tensor) -> Tensor:
        """Return this rank's shard of `batch`. If it is empty, return one index, whose loss gets zero weight."""
        shard = self._process_group.select_shard(batch)
        return shard if len(shard) else batch[:1]

    def take_step(self, batch: Tensor, *inputs: Any) -> Tensor:
        """Update the parameters once.

        Args:
            batch: The example indices of the whole batch.
            *inputs: Passed to `compute_loss` after `select_indices(batch)`.

        Returns:
            The sum of the losses of this rank's shard.
        """
        shard_size = len(self._process_group.select_shard(batch))
        loss = self._loss_module(self.select_indices(batch), *inputs)
        self._optimizer.zero_grad()
        # DistributedDataParallel takes the unweighted mean over the ranks, whose shards may differ in size.
        weight = shard_size * self._process_group.size / len(batch)
        self._scaler.scale(loss * weight).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach() * shard_size


@contextmanager
def join_process_group(device: str = "auto") -> Iterator[ProcessGroup]:
    """Join the processes that torchrun's environment variables describe.

    Args:
        device: "auto", "cpu" or "cuda". Each process uses the GPU whose index is its local rank.

    Yields:
        The group, of size 1 without torchrun. When rank 0 leaves the block, `receive_jobs` ends on the other ranks.

    Raises:
        DistributedError: The group cannot be formed, or another process has failed.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield ProcessGroup()
        return
    try:
        _select_local_gpu(device)
        try:
            distributed.init_process_group("gloo", timeout=DISTRIBUTED_TIMEOUT)
        except ValueError as error:
            raise DistributedError(
                f"{error}. Start the command with torchrun, or unset WORLD_SIZE.",
                code="torchrun_environment_invalid",
                cause=str(error),
            ) from error
        # Disconnect only at exit. Once the other ranks fail, torchrun kills this one before it has printed its error.
        atexit.register(distributed.destroy_process_group)
        job_channel = distributed.new_group(timeout=_IDLE_TIMEOUT)
        process_group = ProcessGroup(distributed.get_rank(), distributed.get_world_size(), job_channel)
        yield process_group
        if process_group.is_primary:
            _broadcast_value(None, 0, job_channel)
    except RuntimeError as error:  # Gloo has no exception class of its own.
        # Keep the first sentence, without the leading source location.
        cause = re.sub(r"^\[.*?\] |(\. |\n).*", "", str(error), flags=re.DOTALL)
        rank = os.environ.get("RANK")
        raise DistributedError(
            f"Rank {rank} stopped: {cause}. If another process exited first, its output gives the reason.",
            code="rank_disconnected",
            rank=rank,
            cause=cause,
        ) from error


def _select_local_gpu(device: str) -> None:
    """Make the GPU of this process's local rank the current CUDA device, if `device` allows CUDA."""
    if ":" in device:
        raise DistributedError(
            f"Under torchrun each process uses its own GPU, so --device cannot be {device}. Set CUDA_VISIBLE_DEVICES.",
            code="torchrun_device_index",
            device=device,
        )
    if device not in ("auto", "cuda") or not torch.cuda.is_available():
        return
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    gpu_count = torch.cuda.device_count()
    if local_rank >= gpu_count:
        raise DistributedError(
            f"This host has more processes than GPUs. Run torchrun with --nproc-per-node {gpu_count}.",
            code="too_few_gpus",
            gpu_count=gpu_count,
        )
    torch.cuda.set_device(local_rank)


def _broadcast_value(value: Any, source_rank: int, channel: Any = None) -> Any:
    """Return the `value` of `source_rank`. It is sent as JSON and safetensors, because torch would pickle it."""
    is_source = distributed.get_rank() == source_rank
    content = _serialize_value(value) if is_source else b""
    length = torch.tensor(len(content))
    distributed.broadcast(length, source_rank, channel)
    buffer = np.frombuffer(content, np.uint8).copy() if is_source else np.empty(int(length), np.uint8)
    distributed.broadcast(torch.from_numpy(buffer), source_rank, channel)
    return value if is_source else _deserialize_value(buffer.tobytes())


def _serialize_value(value: Any) -> bytes:
    arrays: dict[str, np.ndarray] = {}

    def encode_object(item: np.ndarray | ImageReference | TrainingImage) -> dict[str, Any]:
        if isinstance(item, TrainingImage):
            return {_TRAINING_IMAGE_KEY: [item.hash, item.content]}
        if isinstance(item, ImageReference):
            return {_IMAGE_KEY: _encode_image_reference(item)}
        name = str(len(arrays))
        arrays[name] = np.asarray(item, order="C")
        return {_ARRAY_KEY: name}

    encoded_json = json.dumps(value, default=encode_object).encode()
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(encoded_json, np.uint8)})


def _deserialize_value(content: bytes) -> Any:
    arrays = safetensors.numpy.load(content)

    def decode_object(item: dict[str, Any]) -> Any:
        if _ARRAY_KEY in item:
            return arrays[item[_ARRAY_KEY]]
        if _TRAINING_IMAGE_KEY in item:
            return TrainingImage(*item[_TRAINING_IMAGE_KEY])
        if _IMAGE_KEY in item:
            return _decode_image_reference(*item[_IMAGE_KEY])
        return item

    return json.loads(arrays["json"].tobytes(), object_hook=decode_object)


def _encode_image_reference(reference: ImageReference) -> list[Any]:
    sample = reference.sample
    if not isinstance(sample.image, str | os.PathLike):
        raise DataError(
            "Under torchrun every image must be a file, because each process reads its own copy. Pass paths.",
            code="torchrun_needs_files",
        )
    box = None if sample.box is None else [float(coordinate) for coordinate in sample.box]
    return [os.fspath(sample.image), reference.hash, box, sample.sensor_range]


def _decode_image_reference(
    path: str, image_hash: str, box: list[float] | None, sensor_range: list[float] | None
) -> ImageReference:
    sample = Sample(path, "", box, sensor_range=(sensor_range[0], sensor_range[1]) if sensor_range else None)
    return ImageReference(sample, image_hash, is_verified=False)
