"""The training loop of an adapter: cross-entropy on the frozen head's whitened cosine, with learned prototypes."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.optim.lr_scheduler import OneCycleLR

from ..models.base import ImageEncoder
from ..models.vit import ViT
from ..runtime.common.allocator import retain_free_memory
from ..runtime.store.files import sync_to_disk
from .augmentation import crop_images, draw_crop, vary_lighting
from .backend import TorchBackend, normalize_output_tensor
from .distillation import EMBEDDING_LOSS_WEIGHT, TeacherTargets
from .distributed import DataParallelOptimizer, ProcessGroup, choose_batch_size
from .progress import track_steps
from .training_images import TrainingImage, load_batches
from .validation import compute_cosine_loss

ADAPTER_LEARNING_RATE = 7e-4
CNN_LEARNING_RATE = 1e-3
HEAD_LEARNING_RATE = 2e-3
CHECKPOINT_INTERVAL_SECONDS = 30
_CNN_EPOCHS = 12
# A random crop has about this fraction of an image's side. At a size that is smaller by as much, objects have the scale
# at which the CNN later sees them (Touvron et al., "Fixing the train-test resolution discrepancy").
_CNN_SIZE_FRACTION = 0.8
_CNN_STRIDE = 32
_WARMUP_FRACTION = 0.15
_WEIGHT_DECAY = 0.01
# Keys of a checkpoint, besides the adapter's: the parameters that only the loss uses, "STATE_KEY/PARAMETER" for
# AdamW's state, and the step count.
_HEAD_KEYS = ("prototypes", "projection")
_OPTIMIZER_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")
_COMPLETED_STEPS_KEY = "done"


@dataclass(frozen=True)
class Stage:
    """One cycle of the learning rate.

    Attributes:
        title: The text before its progress bar.
        epochs: The number of epochs. An epoch's index selects each image's crop.
        image_size: The side of a training crop, in pixels.
        learning_rate: The adapter's peak learning rate.
        batch: The maximum batch size.
        seed: The seed of the order of the images and of their lighting.
    """

    title: str
    epochs: int
    image_size: int
    learning_rate: float
    batch: int
    seed: int


def plan_stages(model: ImageEncoder, settings: Mapping[str, Any]) -> list[Stage]:
    """Plan the stage that is validated and, for a CNN, a final stage on all classes.

    A ViT's adapter also serves the classes that it never saw, but a CNN's weights do so much less. Its validated
    stage is therefore only a trial of half the length. Each stage starts from the pretrained weights.

    Args:
        model: The encoder.
        settings: The user's `epochs`, `batch` and `seed`, each of which is optional.

    Returns:
        One or two stages.
    """
    batch_size = settings.get("batch", 32)
    seed = settings.get("seed", 0)
    if isinstance(model, ViT):
        config = model.config
        weights_per_block = config.width * (4 * config.width + 2 * config.mlp_width)
        giga_multiplications = config.token_count * config.depth * weights_per_block / 1e9
        # A smaller encoder needs more epochs, and each costs less.
        epochs = settings.get("epochs", int(np.clip(round(22 / giga_multiplications**0.7), 4, 20)))
        return [Stage("Adapting", epochs, model.image_size, ADAPTER_LEARNING_RATE, batch_size, seed)]
    epochs = settings.get("epochs", _CNN_EPOCHS)
    image_size = min(_CNN_STRIDE * math.ceil(_CNN_SIZE_FRACTION * model.image_size / _CNN_STRIDE), model.image_size)
    return [
        Stage("Trying an adapter", math.ceil(epochs / 2), image_size, CNN_LEARNING_RATE, batch_size, seed),
        Stage("Adapting", epochs, image_size, CNN_LEARNING_RATE, batch_size, seed),
    ]


@retain_free_memory()
def train_adapter(
    backend: TorchBackend,
    process_group: ProcessGroup,
    images: list[TrainingImage],
    targets: np.ndarray,
    center: np.ndarray,
    whitening: np.ndarray,
    teacher_arrays: dict[str, np.ndarray] | None,
    initial_state: dict[str, np.ndarray],
    checkpoint_path: str,
    stage_fields: Mapping[str, Any],
    progress: bool,
) -> dict[str, np.ndarray]:
    """Train an adapter. This is a job for `ProcessGroup.run_job`.

    Args:
        backend: This rank's back end. Its encoder's weights are not modified.
        process_group: The processes that share the training.
        images: The training images.
        targets: The index into the prototypes of each image, or -1 for an image that only the teacher labels.
        center: The vector that is subtracted before whitening, [embedding_width].
        whitening: The whitening matrix, [embedding_width, embedding_width].
        teacher_arrays: The arrays of `TeacherTargets`, or None if there is no teacher.
        initial_state: A checkpoint's content; or a new adapter's tensors, "prototypes", [classes, embedding_width],
            and with a teacher "projection", [embedding_width, the teacher's width].
        checkpoint_path: The file to which rank 0 saves the state at intervals.
        stage_fields: The attributes of the `Stage`.
        progress: Whether rank 0 shows a progress bar and logs a time estimate.

    Returns:
        The adapter's tensors. They do not depend on whether training was interrupted.
    """
    stage = Stage(**stage_fields)
    model = backend.model
    center_tensor = backend.to_tensor(center)
    whitening_tensor = backend.to_tensor(whitening)
    teacher = TeacherTargets(backend, teacher_arrays, [image.hash for image in images]) if teacher_arrays else None
    state = _load_state(backend, initial_state)
    adapter = {name: tensor for name, tensor in state.items() if name not in _HEAD_KEYS}
    batches = _plan_batches(len(images), stage)
    steps = range(int(initial_state.get(_COMPLETED_STEPS_KEY, [0])[0]), len(batches))
    optimizer, scheduler = _create_optimizer(backend, state, initial_state, stage, steps)

    def compute_loss(positions: Tensor, pixels: np.ndarray, step: int) -> Tensor:
        epochs, indices = np.divmod(positions.numpy(), len(images))
        crops = np.array([draw_crop(images[index].hash, epoch) for index, epoch in zip(indices, epochs, strict=True)])
        inputs = crop_images(backend.to_tensor(pixels), backend.to_tensor(crops), stage.image_size)
        inputs = vary_lighting(inputs, [stage.seed, step], positions.tolist())
        with backend.enable_autocast():
            outputs = model.run_with_adapter(inputs, adapter)
        embeddings = normalize_output_tensor(outputs, model.output_widths)
        vectors = functional.normalize((embeddings - center_tensor) @ whitening_tensor.T)
        cosines = vectors @ functional.normalize(state["prototypes"]).T
        class_indices = backend.to_tensor(targets[indices])
        if not teacher:
            return compute_cosine_loss(cosines, class_indices)
        probabilities, teacher_vectors = teacher.compute_targets(indices, crops, class_indices)
        distances = 1 - functional.cosine_similarity(vectors @ state["projection"], teacher_vectors)
        return compute_cosine_loss(cosines, probabilities) + EMBEDDING_LOSS_WEIGHT * distances.mean()

    parallel_optimizer = DataParallelOptimizer(backend, process_group, optimizer, compute_loss)
    shards = (parallel_optimizer.select_indices(batches[step]).numpy() % len(images) for step in steps)
    pixel_stream = load_batches(images, shards)
    last_save_time = time.monotonic()
    for step in track_steps(steps, stage.title, progress and process_group.is_primary):
        parallel_optimizer.take_step(batches[step], next(pixel_stream), step)
        scheduler.step()
        is_due = time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS or step == steps[-1]
        if is_due and process_group.is_primary:
            _save_checkpoint(Path(checkpoint_path), state, optimizer, step + 1)
            last_save_time = time.monotonic()
    return _convert_to_arrays(adapter)


def _load_state(backend: TorchBackend, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """Return the adapter's and the head's tensors on the device. All but the running statistics are parameters."""
    buffer_names = {name for name, _ in backend.model.named_buffers()}
    names = sorted(name for name in arrays if "/" not in name and name != _COMPLETED_STEPS_KEY)
    tensors = {name: backend.to_tensor(arrays[name]) for name in names}
    return {name: tensor if name in buffer_names else Parameter(tensor) for name, tensor in tensors.items()}


def _plan_batches(image_count: int, stage: Stage) -> list[Tensor]:
    """Return the positions of every step. A position is `epoch * image_count + image index`."""
    generator = torch.Generator().manual_seed(stage.seed)
    epochs = range(stage.epochs)
    order = torch.cat([epoch * image_count + torch.randperm(image_count, generator=generator) for epoch in epochs])
    batch_size = choose_batch_size(stage.batch, len(order))
    return list(order.split(batch_size))


def _create_optimizer(
    backend: TorchBackend, state: Mapping[str, Tensor], checkpoint: Mapping[str, np.ndarray], stage: Stage, steps: range
) -> tuple[torch.optim.Optimizer, OneCycleLR]:
    """Return AdamW for the parameters in `state`, and its one-cycle schedule, as they are at `steps.start`."""
    parameters = {name: tensor for name, tensor in state.items() if tensor.requires_grad}
    groups = [
        {"params": [tensor for name, tensor in parameters.items() if (name in _HEAD_KEYS) == is_head]}
        for is_head in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=_WEIGHT_DECAY, fused=True)
    for name, parameter in parameters.items():
        if f"step/{name}" in checkpoint:
            optimizer.state[parameter] = {
                key: backend.to_tensor(checkpoint[f"{key}/{name}"]) for key in _OPTIMIZER_STATE_KEYS
            }
    options: dict[str, Any] = {
        "max_lr": [stage.learning_rate, HEAD_LEARNING_RATE],
        "total_steps": steps.stop,
        "pct_start": _WARMUP_FRACTION,
        "cycle_momentum": False,
    }
    # A scheduler that resumes reads its bounds from the parameter groups, where only a new one writes them.
    OneCycleLR(optimizer, **options)
    return optimizer, OneCycleLR(optimizer, last_epoch=steps.start - 1, **options)


def _convert_to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def _save_checkpoint(
    path: Path, state: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, completed_steps: int
) -> None:
    """Replace the file `path` atomically with `state`, the optimizer's state and `completed_steps`."""
    tensors = dict(state)
    for name, tensor in state.items():
        for key, value in optimizer.state.get(tensor, {}).items():
            tensors[f"{key}/{name}"] = value
    arrays = _convert_to_arrays(tensors) | {_COMPLETED_STEPS_KEY: np.array([completed_steps])}
    partial_path = path.with_suffix(".partial")
    partial_path.write_bytes(safetensors.numpy.save(arrays))
    sync_to_disk(partial_path)
    partial_path.replace(path)
