"""S-Prompts (Wang, Huang and Hong, 2022): each domain has its own input prompts and head, on a frozen encoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter, functional

from ...models.checkpoints import load_original_model
from ...models.text_encoder import PromptedTextEncoder
from ...runtime.common.allocator import retain_free_memory
from ...runtime.common.concurrency import get_cpu_count, map_in_threads, track_progress
from ...runtime.common.formatting import format_names
from ...runtime.errors import DataError, Message, log_warning
from ...runtime.scoring.domains import fit_k_means
from ...runtime.scoring.whitening import normalize_rows
from ...runtime.store.catalog import Fit
from ..backend import TorchBackend
from ..distributed import DataParallelOptimizer, ImageReference, ProcessGroup
from .step import Step

_LEARNING_RATE = 0.01
_MOMENTUM = 0.9
_FIRST_DOMAIN_WEIGHT_DECAY = 5e-4
_LATER_DOMAIN_WEIGHT_DECAY = 2e-4
_INITIAL_PROMPT_RANGE = 0.036
_INITIAL_CONTEXT_STD = 0.02
_MAX_GRADIENT_NORM = 5.0
_CROP_AREA_RANGE = [0.08, 1.0]
_CROP_ASPECT_RANGE = [3 / 4, 4 / 3]
_K_MEANS_ITERATIONS = 100
_MAX_CHANCE_LOSS_RATIO = 0.9  # A final loss above this fraction of a uniform prediction's is reported.


class DomainTask(TypedDict):
    """The argument of the training jobs.

    Attributes:
        images: The domain's images.
        labels: Its distinct labels.
        targets: The index into `labels` of each image.
        feature_map: The matrix from the encoder's output to CLIP's joint space, [embedding_width, features].
        is_first: Whether this is the run's first domain.
        settings: A value for every setting of the method.
        progress: Whether rank 0 shows a progress bar.
    """

    images: list[ImageReference]
    labels: list[str]
    targets: np.ndarray
    feature_map: np.ndarray
    is_first: bool
    settings: dict[str, Any]
    progress: bool


def fit_image_prompts(step: Step) -> Fit:
    """Train S-iPrompts on the domain of `step`: image prompts and a linear head."""
    return _fit_domain(step, train_image_prompts)


def fit_language_prompts(step: Step) -> Fit:
    """Train S-liPrompts on the domain of `step`: image prompts, and a text context from which CLIP makes the head."""
    return _fit_domain(step, train_language_prompts)


def train_image_prompts(backend: TorchBackend, process_group: ProcessGroup, task: DomainTask) -> dict[str, np.ndarray]:
    """Run the training of `fit_image_prompts`. This is a job for `ProcessGroup.run_job`.

    Args:
        backend: This rank's back end.
        process_group: The processes that share the training.
        task: The domain's data and settings.

    Returns:
        `prompts`, [prompt_length, width], and `weights`, [width + 1, classes], whose last row is the bias.
    """
    with _seed_global_generator(task["settings"]["seed"]):
        head = torch.nn.Linear(backend.vit.config.width, len(task["labels"])).to(backend.device)
        prompts = _train_prompts_and_head(backend, process_group, task, list(head.parameters()), head)
    return {"prompts": prompts, "weights": _convert_to_array(torch.vstack([head.weight.T, head.bias]))}


def train_language_prompts(
    backend: TorchBackend, process_group: ProcessGroup, task: DomainTask
) -> dict[str, np.ndarray]:
    """Run the training of `fit_language_prompts`. This is a job for `ProcessGroup.run_job`.

    Args:
        backend: This rank's back end.
        process_group: The processes that share the training, bound to a CLIP encoder.
        task: The domain's data and settings.

    Returns:
        `prompts`, [prompt_length, width]; `context`, [context_length, text width]; and `weights`,
        [features + 1, classes], whose last row is a zero bias.

    Raises:
        EncoderError: The checkpoint does not have CLIP's text encoder.
    """
    assert process_group.spec is not None
    settings = task["settings"]
    class_names = [settings["words"].get(label, label.replace("_", " ").replace("-", " ")) for label in task["labels"]]
    model = load_original_model(process_group.spec.encoder_config.source, process_group.weights)
    text_encoder = PromptedTextEncoder(model, class_names, settings["context_length"], backend.device)
    feature_map = backend.to_tensor(task["feature_map"])

    def compute_logits(outputs: Tensor) -> Tensor:
        image_features = outputs @ feature_map
        class_features = text_encoder(context)
        # The logit scale is about 100, so the cosines need more than the 8 significant bits of bf16.
        with torch.autocast(backend.device.type, enabled=False):
            return text_encoder.logit_scale * functional.normalize(image_features.float()) @ class_features.T

    with _seed_global_generator(settings["seed"]):
        initial_context = _INITIAL_CONTEXT_STD * torch.randn(settings["context_length"], text_encoder.width)
        context = Parameter(initial_context.to(backend.device))
        prompts = _train_prompts_and_head(backend, process_group, task, [context], compute_logits)
    with torch.no_grad():
        weights = functional.pad(text_encoder.logit_scale * text_encoder(context).T, (0, 0, 0, 1))
    return {"prompts": prompts, "context": _convert_to_array(context), "weights": _convert_to_array(weights)}


def _fit_domain(step: Step, job: Callable[..., dict[str, np.ndarray]]) -> Fit:
    """Run the training `job` on `step`, and add the centroids of the domain lookup to its result."""
    previous_labels = step.previous_fit.labels if step.previous_fit else ()
    missing_labels = sorted({label for label in previous_labels if label} - set(step.labels))
    if missing_labels:
        raise DataError(
            f"S-Prompts trains a domain on all its images at once, and these lack {format_names(missing_labels)}. "
            "Pass all of the domain's images again, or name a new domain with --domain.",
            code="domain_classes_missing",
            labels=missing_labels,
        )
    feature_map = step.get_feature_map()
    task = DomainTask(
        images=[ImageReference(*pair) for pair in zip(step.samples, step.examples.hashes, strict=True)],
        labels=step.labels,
        targets=step.encode_targets(step.labels),
        feature_map=feature_map,
        is_first=step.is_first,
        settings=step.settings,
        progress=step.progress,
    )
    arrays = step.process_group.run_job(job, step.get_backend(), task=task)
    features = normalize_rows(step.examples.embeddings @ feature_map)
    centroids = fit_k_means(features, step.settings["centroids"], max_iterations=_K_MEANS_ITERATIONS)
    return Fit({"features": feature_map, "centroids": centroids} | arrays, step.labels, step.settings)


@contextmanager
def _seed_global_generator(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator, which torchvision draws from, and restore its state after the block."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@retain_free_memory()
def _train_prompts_and_head(
    backend: TorchBackend,
    process_group: ProcessGroup,
    task: DomainTask,
    head_parameters: list[Parameter],
    compute_logits: Callable[[Tensor], Tensor],
) -> np.ndarray:
    """Train new prompts together with `head_parameters`, which are updated in place, and return the prompts."""
    settings = task["settings"]
    images = task["images"]
    config = backend.vit.config
    targets = backend.to_tensor(task["targets"])
    initial_prompts = torch.empty(settings["prompt_length"], config.width)
    prompts = Parameter(initial_prompts.uniform_(-_INITIAL_PROMPT_RANGE, _INITIAL_PROMPT_RANGE).to(backend.device))
    parameters = [prompts, *head_parameters]
    weight_decay = _FIRST_DOMAIN_WEIGHT_DECAY if task["is_first"] else _LATER_DOMAIN_WEIGHT_DECAY
    optimizer = torch.optim.SGD(parameters, _LEARNING_RATE, _MOMENTUM, weight_decay=weight_decay)
    optimizer.register_step_pre_hook(lambda *_: _clip_gradients(parameters))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings["epochs"])

    def load_image(index: int) -> Tensor:
        return torch.tensor(np.asarray(images[index].load_image(2 * config.image_size))).permute(2, 0, 1)

    def compute_loss(indices: Tensor, pixels: Tensor) -> Tensor:
        with backend.enable_autocast():
            tokens, _ = backend.vit.run_stem(pixels, prompts.expand(len(indices), -1, -1))
            return functional.cross_entropy(compute_logits(backend.vit.run_tail(tokens)).float(), targets[indices])

    parallel_optimizer = DataParallelOptimizer(backend, process_group, optimizer, compute_loss)
    show_progress = task["progress"] and process_group.is_primary
    epoch_loss = 0.0
    for _ in track_progress(range(settings["epochs"]), "Training prompts", settings["epochs"], show_progress):
        batches = torch.randperm(len(images)).split(settings["batch"])
        shards = [parallel_optimizer.select_indices(batch) for batch in batches]
        image_stream = map_in_threads(load_image, torch.cat(shards).tolist(), get_cpu_count())
        epoch_loss = 0.0
        for batch, shard in zip(batches, shards, strict=True):
            shard_images = [next(image_stream) for _ in shard]
            pixels = _augment_shard(process_group, shard_images, len(batch), config.image_size)
            epoch_loss += parallel_optimizer.take_step(batch, pixels.to(backend.device)).item()
        scheduler.step()

    mean_loss = sum(process_group.gather_values(epoch_loss)) / len(images)
    if process_group.is_primary:
        _check_final_loss(mean_loss, len(task["labels"]))
    return _convert_to_array(prompts)


def _clip_gradients(parameters: list[Parameter]) -> None:
    """Limit the gradient norm of each of `parameters` separately.

    The text context starts near zero and feeds a layer norm, so one image can give it a gradient of a hundred times
    its own norm. A large batch averages that out. After a small one, the context would dominate the class names.
    """
    for parameter in parameters:
        torch.nn.utils.clip_grad_norm_(parameter, _MAX_GRADIENT_NORM)


def _augment_shard(process_group: ProcessGroup, images: list[Tensor], batch_size: int, size: int) -> Tensor:
    """Apply a random resized crop and a random horizontal flip to this rank's images.

    Every rank draws the parameters of the whole batch, so that its generator stays equal to a single process's.

    Args:
        process_group: The processes that share the batch.
        images: This rank's images, each uint8 [3, height, width].
        batch_size: The number of images on all ranks.
        size: The side of the results, in pixels.

    Returns:
        uint8 [images, size, size, 3].
    """
    # Imported lazily, because torchvision takes seconds to import.
    from torchvision.transforms import InterpolationMode, RandomResizedCrop
    from torchvision.transforms.functional import hflip, resized_crop

    shapes_by_rank = process_group.gather_values([list(image.shape) for image in images])
    batch_parameters = []
    for index in range(batch_size):
        shard_index, rank = divmod(index, process_group.size)
        placeholder = torch.empty(shapes_by_rank[rank][shard_index], device="meta")
        region = RandomResizedCrop.get_params(placeholder, _CROP_AREA_RANGE, _CROP_ASPECT_RANGE)
        should_flip = torch.rand(()) < 0.5
        batch_parameters.append((region, should_flip))

    shard_parameters = process_group.select_shard(batch_parameters) or batch_parameters[:1]
    crops = []
    for image, ((top, left, height, width), should_flip) in zip(images, shard_parameters, strict=True):
        crop = resized_crop(image, top, left, height, width, [size, size], InterpolationMode.BICUBIC)
        crops.append((hflip(crop) if should_flip else crop).permute(1, 2, 0))
    return torch.stack(crops)


def _check_final_loss(loss: float, class_count: int) -> None:
    """Log a warning if `loss` is NaN, or is close to that of a uniform prediction over `class_count` classes."""
    if class_count < 2 or loss < _MAX_CHANCE_LOSS_RATIO * np.log(class_count):
        return
    text = (
        f"The last epoch's loss, {loss:.2f}, is near chance level, so this domain has not been learned. "
        "Train it again with a larger --batch, more --epochs or another --seed."
    )
    log_warning(Message("domain_not_learned", text, {"loss": loss if np.isfinite(loss) else None}))


def _convert_to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().contiguous().numpy()
