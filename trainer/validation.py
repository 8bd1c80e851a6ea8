"""Holdout validation: hold out examples, compare a trained candidate with a baseline on them, and keep the better.

Prompt tuning and fine-tuning both use this procedure, each with its own split and its own rule for keeping a
candidate. A class is "seen" if the candidate is trained on some of its images, and "unseen" otherwise.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.learning.model import Model
from ..runtime.scoring.head import Head
from ..runtime.scoring.statistics import ExampleTable, compute_statistics, group_indices
from ..runtime.store.embedding_spec import EmbeddingSpec

Candidate = TypeVar("Candidate")

LOGIT_SCALE = 20.0  # Cosines are multiplied by this before the cross-entropy, in training and in validation.
MAX_LOSS_RATIO = 0.9  # A candidate's holdout loss counts as lower only below this fraction of the baseline's.


@dataclass(frozen=True)
class HoldoutScore:
    """The results on held-out images.

    Attributes:
        seen_accuracy: The accuracy on seen classes, or None if there is no such image.
        unseen_accuracy: The accuracy on unseen classes, or None if there is no such image.
        loss: The mean cross-entropy over both, if it was measured.
    """

    seen_accuracy: float | None
    unseen_accuracy: float | None
    loss: float | None = None


@dataclass(frozen=True)
class DomainReport:
    """The validation of a new domain.

    Attributes:
        seen_count: The number of held-out images of seen classes.
        unseen_count: The number of held-out images of unseen classes.
        before: The score before the domain was added.
        closed_form: The score with the domain aligned in closed form, without prompts.
        prompted: The score with tuned prompts, or None if they were not tried.
        prompts_kept: Whether the domain has the prompts.
    """

    seen_count: int
    unseen_count: int
    before: HoldoutScore
    closed_form: HoldoutScore
    prompted: HoldoutScore | None = None
    prompts_kept: bool = False


@dataclass(frozen=True)
class AdapterReport:
    """The validation of an adapter.

    Attributes:
        seen_count: The number of held-out images of seen classes.
        unseen_count: The number of held-out images of unseen classes, which the head knows from five images each.
        trained_count: The number of images that the adapter is trained on.
        frozen: The score of the pretrained encoder.
        adapted: The score with the adapter, or None if none was trained because `frozen` has no error.
        kept: Whether the run has the adapter.
        unlabeled_count: The number of unlabeled images that the adapter is trained on, besides `trained_count`.
    """

    seen_count: int
    unseen_count: int
    trained_count: int
    frozen: HoldoutScore
    adapted: HoldoutScore | None = None
    kept: bool = False
    unlabeled_count: int = 0


@dataclass(frozen=True)
class HoldoutSplit:
    """The role of each example, as boolean masks, [examples].

    Attributes:
        is_unseen: Whether the example's class is excluded from the candidate's training.
        is_held_out: Whether the example is excluded from the head too, and is used for evaluation.
    """

    is_unseen: np.ndarray
    is_held_out: np.ndarray

    @property
    def is_trained(self) -> np.ndarray:
        """The mask of the candidate's training examples."""
        return ~self.is_unseen & ~self.is_held_out

    @property
    def seen_count(self) -> int:
        """The number of held-out examples of seen classes."""
        return int((self.is_held_out & ~self.is_unseen).sum())

    @property
    def unseen_count(self) -> int:
        """The number of held-out examples of unseen classes."""
        return int((self.is_held_out & self.is_unseen).sum())


@dataclass(frozen=True)
class Evaluation:
    """One model's result on each held-out example.

    Attributes:
        is_correct: Whether the best class is the example's label, [held-out examples].
        is_unseen: Whether the example's class is unseen, [held-out examples].
        loss: The mean cross-entropy.
    """

    is_correct: np.ndarray
    is_unseen: np.ndarray
    loss: float

    @property
    def score(self) -> HoldoutScore:
        """The accuracies and the loss."""
        return summarize_results(self.is_correct, self.is_unseen, self.loss)


@dataclass(frozen=True)
class Comparison(Generic[Candidate]):
    """The outcome of `compare_candidate`.

    Attributes:
        score: The candidate's score, or None if it was not trained.
        kept_candidate: The candidate if it is better than the baseline, or else None.
    """

    score: HoldoutScore | None = None
    kept_candidate: Candidate | None = None


def compare_candidate(
    baseline: Evaluation,
    train_candidate: Callable[[], tuple[Candidate, Evaluation]],
    should_try: Callable[[Evaluation], bool],
    should_keep: Callable[[Evaluation, Evaluation], bool],
) -> Comparison[Candidate]:
    """Train a candidate if it could beat the baseline, and keep it if it does.

    Args:
        baseline: The evaluation without the candidate.
        train_candidate: Trains the candidate, and returns it with its evaluation on the same held-out examples.
        should_try: Takes `baseline`, and returns whether an improvement could be measured.
        should_keep: Takes `baseline` and the candidate's evaluation, and returns whether the candidate is better.

    Returns:
        The candidate's score, and the candidate if it is kept.
    """
    if not should_try(baseline):
        return Comparison()
    candidate, evaluation = train_candidate()
    return Comparison(evaluation.score, candidate if should_keep(baseline, evaluation) else None)


def build_holdout_head(
    examples: ExampleTable, split: HoldoutSplit, spec: EmbeddingSpec, base_model: Model | None = None
) -> Head:
    """Build a head without the held-out examples.

    Args:
        examples: Examples of one domain.
        split: The split of `examples`.
        spec: The embedding spec.
        base_model: The model to add the domain to, if it is not the first.

    Returns:
        The head.
    """
    statistics = compute_statistics(examples[~split.is_held_out])
    domain = examples.domains[0]
    if base_model is None:
        return Head(statistics, [domain], spec)
    return Head(base_model.statistics + statistics, [*base_model.domains, domain], spec)


def evaluate_head(head: Head, examples: ExampleTable, split: HoldoutSplit) -> Evaluation:
    """Score those of `examples` that `split` holds out with `head`. The loss is 0 if there is none."""
    held_out = examples[split.is_held_out]
    scores = head.compute_scores(held_out.embeddings, examples.domains[0])
    targets = np.array([head.class_indices[label] for label in held_out.labels], int)
    loss = float(compute_cosine_loss(torch.tensor(scores), torch.tensor(targets))) if len(targets) else 0.0
    return Evaluation(scores.argmax(1) == targets, split.is_unseen[split.is_held_out], loss)


def summarize_results(is_correct: np.ndarray, is_unseen: np.ndarray, loss: float | None = None) -> HoldoutScore:
    """Return the means of `is_correct` over the seen and the unseen classes, as `is_unseen` marks them, and `loss`."""

    def compute_accuracy(mask: np.ndarray) -> float | None:
        return float(is_correct[mask].mean()) if mask.any() else None

    return HoldoutScore(compute_accuracy(~is_unseen), compute_accuracy(is_unseen), loss)


def compute_cosine_loss(cosines: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of `LOGIT_SCALE * cosines` for `targets`: class indices or probabilities."""
    return functional.cross_entropy(LOGIT_SCALE * cosines, targets)


def select_balanced_hashes(examples: Iterable[tuple[str, str]], max_count: int, max_per_class: int) -> list[str]:
    """Select examples from the classes in turn, in order of their hashes.

    Args:
        examples: (hash, label) pairs.
        max_count: The maximum number of examples.
        max_per_class: The maximum number of examples of one class.

    Returns:
        The hashes of the selected examples.
    """
    pairs = sorted(set(examples))
    ranked_hashes = [
        (rank, pairs[index][0])
        for indices in group_indices(label for _, label in pairs).values()
        for rank, index in enumerate(indices[:max_per_class])
    ]
    return [example_hash for _, example_hash in sorted(ranked_hashes)[:max_count]]
