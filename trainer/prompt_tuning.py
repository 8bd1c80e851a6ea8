"""Prompt tuning for a new domain.

A new domain is always aligned to the shared head in closed form. With a ViT, it may also get prompts: a few learned
tokens that move its embeddings to where the frozen head expects them. They are kept only if they help on held-out
images.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..models.vit import ViT
from ..runtime.common.allocator import retain_free_memory
from ..runtime.common.concurrency import iterate_batches, track_progress
from ..runtime.images.loader import DecodedSample
from ..runtime.learning.model import Model
from ..runtime.scoring.head import Head
from ..runtime.scoring.statistics import ExampleTable, group_indices
from .backend import TorchBackend, normalize_output_tensor
from .distributed import DataParallelOptimizer, ProcessGroup, choose_batch_size
from .validation import (
    MAX_LOSS_RATIO,
    Comparison,
    DomainReport,
    Evaluation,
    HoldoutScore,
    HoldoutSplit,
    build_holdout_head,
    compare_candidate,
    compute_cosine_loss,
    evaluate_head,
    summarize_results,
)

MAX_IMAGES = 4096  # Their stem tokens stay in memory during tuning.
MAX_IMAGES_PER_CLASS = 100
_MIN_IMAGES = 20
_HOLDOUT_INTERVAL = 5
_MIN_ACCURACY_GAIN = 0.02
_MAX_SEEN_ACCURACY_DROP = 0.02
_MAX_UNSEEN_ACCURACY_DROP = 0.05

_MAX_LEARNING_RATE = 0.05
_INITIAL_STD_RATIO = 0.3  # The standard deviation of new prompts, relative to that of the stem's tokens.
_WARM_START_EPOCH_FRACTION = 0.4


@dataclass(frozen=True)
class DomainTuning:
    """The result of `tune_domain`.

    Attributes:
        prompts: The prompts to keep, [length, token_width], or None.
        vectors: The stored vectors that were computed along the way, with `prompts`, by hash.
        report: The holdout scores, or None if there were too few images to measure them.
    """

    prompts: np.ndarray | None = None
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    report: DomainReport | None = None


def tune_domain(
    backend: TorchBackend,
    process_group: ProcessGroup,
    model: Model,
    domain: str,
    samples: Iterable[DecodedSample],
    settings: Mapping[str, Any] | None,
    use_augmentations: bool,
    progress: bool,
) -> DomainTuning:
    """Validate a new domain, and tune prompts for it if they help.

    Args:
        backend: The run's encoder.
        process_group: The processes that share the training.
        model: The run's model, without the domain.
        domain: The name of the new domain.
        samples: Its images of classes that `model` knows, with pixels.
        settings: The method's settings, or None to validate without trying prompts.
        use_augmentations: Whether the run stores augmented embeddings with each example.
        progress: Whether to show a progress bar.

    Returns:
        The prompts, the report, and any vectors that need not be computed again.
    """
    head = model.scorer.head
    encoded = _encode_samples(backend, samples, domain)
    if head is None or encoded is None:
        return DomainTuning()
    tokens, examples = encoded
    split = split_domain_examples(examples.labels, len(head.labels))
    if not split.seen_count:
        return DomainTuning()

    def embed_with_prompts(prompts: np.ndarray) -> ExampleTable:
        assert tokens is not None
        return replace(examples, embeddings=_embed_tokens(backend, tokens, prompts))

    def evaluate_examples(table: ExampleTable) -> Evaluation:
        return evaluate_head(build_holdout_head(table, split, model.spec, model), table, split)

    baseline = evaluate_examples(examples)
    trained_labels = list(examples.labels[split.is_trained])
    comparison: Comparison[np.ndarray] = Comparison()
    prompts = None
    if settings and tokens is not None and len(set(trained_labels)) > 1:

        def train_candidate() -> tuple[np.ndarray, Evaluation]:
            trained_tokens = tokens[split.is_trained]
            candidate = tune_prompts(backend, process_group, trained_tokens, trained_labels, head, settings, progress)
            return candidate, evaluate_examples(embed_with_prompts(candidate))

        comparison = compare_candidate(baseline, train_candidate, should_try_prompts, should_keep_prompts)
        if comparison.kept_candidate is not None:
            all_labels = list(examples.labels)
            initial_prompts = comparison.kept_candidate
            prompts = tune_prompts(
                backend, process_group, tokens, all_labels, head, settings, progress, initial_prompts
            )

    report = DomainReport(
        seen_count=split.seen_count,
        unseen_count=split.unseen_count,
        before=_score_without_domain(backend, model, tokens, examples, split),
        closed_form=baseline.score,
        prompted=comparison.score,
        prompts_kept=prompts is not None,
    )
    if use_augmentations and model.spec.augmentations:  # Stored vectors then include embeddings that are not at hand.
        return DomainTuning(prompts, {}, report)
    final = examples if prompts is None else embed_with_prompts(prompts)
    vectors = np.hstack([final.embeddings, final.keys])
    return DomainTuning(prompts, dict(zip(final.hashes, vectors, strict=True)), report)


def split_domain_examples(labels: Sequence[str] | np.ndarray, known_class_count: int) -> HoldoutSplit:
    """Hold out every fifth image, but never the first of a class.

    If the domain lacks some of the model's classes, it must generalize to them, so every fifth class is held out too.

    Args:
        labels: The label of each example.
        known_class_count: The number of classes of the model.

    Returns:
        The split.
    """
    class_indices = list(group_indices(labels).values())
    is_unseen = np.zeros(len(labels), bool)
    if len(class_indices) < known_class_count:
        for indices in class_indices[_HOLDOUT_INTERVAL - 1 :: _HOLDOUT_INTERVAL]:
            is_unseen[indices] = True
    eligible = [index for indices in class_indices for index in indices[1:] if not is_unseen[index]]
    is_held_out = is_unseen.copy()
    is_held_out[eligible[::_HOLDOUT_INTERVAL]] = True
    return HoldoutSplit(is_unseen, is_held_out)


def should_try_prompts(baseline: Evaluation) -> bool:
    """Return whether prompts with no error and zero loss would be kept, given the closed form's `baseline`."""
    return should_keep_prompts(baseline, replace(baseline, is_correct=np.ones_like(baseline.is_correct), loss=0.0))


def should_keep_prompts(baseline: Evaluation, prompted: Evaluation) -> bool:
    """Return whether `prompted` is better than the closed form's `baseline` by more than chance."""
    before = baseline.score
    after = prompted.score
    seen_gain = (after.seen_accuracy or 0) - (before.seen_accuracy or 0)
    two_images = 2 / int((~baseline.is_unseen).sum())
    is_more_accurate = seen_gain >= max(two_images, _MIN_ACCURACY_GAIN) - 1e-9
    if before.unseen_accuracy is None or after.unseen_accuracy is None:
        return is_more_accurate
    # Images of one class often come from one capture session, so both models get nearly all held-out ones right, and
    # a few unseen classes give only a rough accuracy. A lower loss therefore counts too, unless accuracy falls.
    has_lower_loss = prompted.loss <= MAX_LOSS_RATIO * baseline.loss
    return (
        (is_more_accurate or has_lower_loss)
        and seen_gain >= -_MAX_SEEN_ACCURACY_DROP
        and after.unseen_accuracy >= before.unseen_accuracy - _MAX_UNSEEN_ACCURACY_DROP
    )


def tune_prompts(
    backend: TorchBackend,
    process_group: ProcessGroup,
    tokens: Tensor,
    labels: Sequence[str],
    head: Head,
    settings: Mapping[str, Any],
    progress: bool,
    initial_prompts: np.ndarray | None = None,
) -> np.ndarray:
    """Train prompts against a frozen head.

    Args:
        backend: The run's encoder.
        process_group: The processes that share the training.
        tokens: The stem's output for each image, float16 [images, token_count, token_width].
        labels: The label of each image. `head` must know them all.
        head: The head whose whitening and prototypes are the target.
        settings: `epochs`, `batch`, `prompt_length` and `seed`.
        progress: Whether to show a progress bar.
        initial_prompts: Prompts that were tuned on most of these images. Training from them takes fewer epochs.

    Returns:
        The prompts, float32 [prompt_length, token_width].
    """
    class_labels = sorted(set(labels))
    target_by_label = {label: index for index, label in enumerate(class_labels)}
    latest_prototypes = list(head.prototypes.values())[-1]
    settings = dict(settings)
    if initial_prompts is not None:
        settings["epochs"] = math.ceil(_WARM_START_EPOCH_FRACTION * settings["epochs"])
    return process_group.run_job(
        train_prompts,
        backend,
        tokens=tokens.numpy(),
        targets=np.array([target_by_label[label] for label in labels]),
        prototypes=latest_prototypes[[head.class_indices[label] for label in class_labels]],
        center=head.center,
        whitening=head.matrix,
        initial_prompts=initial_prompts,
        settings=settings,
        progress=progress,
    )


@retain_free_memory()
def train_prompts(
    backend: TorchBackend,
    process_group: ProcessGroup,
    tokens: np.ndarray,
    targets: np.ndarray,
    prototypes: np.ndarray,
    center: np.ndarray,
    whitening: np.ndarray,
    initial_prompts: np.ndarray | None,
    settings: Mapping[str, Any],
    progress: bool,
) -> np.ndarray:
    """Run the training loop of `tune_prompts`. This is a job for `ProcessGroup.run_job`.

    Args:
        backend: This rank's back end.
        process_group: The processes that share the training.
        tokens: The stem's output for each image, float16 [images, token_count, token_width].
        targets: The index into `prototypes` of each image.
        prototypes: Whitened unit vectors, [classes, embedding_width].
        center: The vector that is subtracted before whitening, [embedding_width].
        whitening: The whitening matrix, [embedding_width, embedding_width].
        initial_prompts: The prompts to start from, or None to draw them.
        settings: `epochs`, `batch`, `prompt_length` and `seed`.
        progress: Whether rank 0 shows a progress bar.

    Returns:
        The prompts, float32 [prompt_length, token_width].
    """
    token_tensor = torch.from_numpy(tokens)
    target_tensor = backend.to_tensor(targets)
    prototype_tensor = backend.to_tensor(prototypes)
    center_tensor = backend.to_tensor(center)
    whitening_tensor = backend.to_tensor(whitening)

    generator = torch.Generator().manual_seed(settings["seed"])
    noise = torch.randn(settings["prompt_length"], tokens.shape[-1], generator=generator)
    if initial_prompts is None:
        initial_prompts = (noise * _INITIAL_STD_RATIO * token_tensor[:256].float().std()).numpy()
    prompts = torch.nn.Parameter(backend.to_tensor(initial_prompts))

    epochs = settings["epochs"]
    batch_size = choose_batch_size(settings["batch"], len(tokens) * epochs)
    permutations = (torch.randperm(len(tokens), generator=generator) for _ in range(epochs))
    batches = [batch for permutation in permutations for batch in permutation.split(batch_size)]

    def compute_loss(indices: Tensor) -> Tensor:
        embeddings = _run_tail(backend, token_tensor[indices], prompts)
        whitened = functional.normalize((embeddings - center_tensor) @ whitening_tensor.T)
        return compute_cosine_loss(whitened @ prototype_tensor.T, target_tensor[indices])

    optimizer = torch.optim.Adam([prompts])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _MAX_LEARNING_RATE, total_steps=len(batches))
    parallel_optimizer = DataParallelOptimizer(backend, process_group, optimizer, compute_loss)
    for batch in track_progress(batches, "Tuning prompts", len(batches), progress and process_group.is_primary):
        parallel_optimizer.take_step(batch)
        scheduler.step()
    return prompts.detach().cpu().numpy()


@torch.no_grad()
def _encode_samples(
    backend: TorchBackend, samples: Iterable[DecodedSample], domain: str
) -> tuple[Tensor | None, ExampleTable] | None:
    """Return a ViT's stem tokens and the unprompted examples, sorted by hash, or None if there are too few samples."""
    hashes = []
    labels = []
    token_batches = []
    key_batches = []
    embedding_batches = []
    for batch in iterate_batches(samples, backend.batch_size):
        pixels = backend.to_tensor(np.array([sample.pixels for sample in batch]))
        if isinstance(backend.model, ViT):
            with backend.enable_autocast():
                tokens, keys = backend.model.run_stem(pixels)
            # Prompts enter after the stem, so its tokens are computed only once.
            token_batches.append(tokens.half().cpu())
            embeddings = _run_tail(backend, token_batches[-1], None)
        else:
            with backend.enable_autocast():
                keys, outputs = backend.model.encode(pixels)
            embeddings = normalize_output_tensor(outputs, backend.model.output_widths)
        embedding_batches.append(embeddings.cpu().numpy())
        key_batches.append(keys.cpu().numpy())
        hashes += [sample.hash for sample in batch]
        labels += [sample.label for sample in batch]
    if len(hashes) < _MIN_IMAGES:
        return None
    order = np.argsort(hashes)
    examples = ExampleTable.from_embeddings(
        [hashes[index] for index in order],
        [labels[index] for index in order],
        [domain] * len(order),
        np.concatenate(embedding_batches)[order],
        np.concatenate(key_batches)[order],
    )
    return torch.cat(token_batches)[order] if token_batches else None, examples


def _run_tail(backend: TorchBackend, tokens: Tensor, prompts: Tensor | None) -> Tensor:
    """Return the unit embeddings of one batch of stem `tokens`. Gradients reach `prompts`, [length, token_width]."""
    if prompts is not None:
        prompts = prompts.to(backend.device).expand(len(tokens), -1, -1)
    with backend.enable_autocast():
        outputs = backend.vit.run_tail(tokens.to(backend.device).float(), prompts)
    return normalize_output_tensor(outputs, backend.model.output_widths)


@torch.no_grad()
def _embed_tokens(backend: TorchBackend, tokens: Tensor, prompts: np.ndarray) -> np.ndarray:
    """Return the unit embeddings of any number of stem `tokens`, [images, embedding_width]."""
    prompt_tensor = torch.tensor(prompts)
    batches = tokens.split(backend.batch_size)
    return np.concatenate([_run_tail(backend, batch, prompt_tensor).cpu().numpy() for batch in batches])


def _score_without_domain(
    backend: TorchBackend, model: Model, tokens: Tensor | None, examples: ExampleTable, split: HoldoutSplit
) -> HoldoutScore:
    """Score the held-out examples with `model`, whose domain lookup assigns each to an existing domain."""
    held_out = examples[split.is_held_out]
    held_out_indices = np.flatnonzero(split.is_held_out)
    is_correct = np.zeros(len(held_out), bool)
    for domain, indices in group_indices(map(model.scorer.router.find_domain, held_out.keys)).items():
        if tokens is not None and domain in model.prompts:
            embeddings = _embed_tokens(backend, tokens[held_out_indices[indices]], model.prompts[domain])
        else:
            embeddings = held_out.embeddings[indices]
        for index, embedding in zip(indices, embeddings, strict=True):
            best_candidate = model.scorer.predict_label(embedding, domain).candidates[0]
            is_correct[index] = best_candidate.label == held_out.labels[index]
    return summarize_results(is_correct, split.is_unseen[split.is_held_out])
