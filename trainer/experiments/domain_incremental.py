"""The domain-incremental protocol, which trains real runs."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.common.concurrency import iterate_batches
from ...runtime.images.loader import Sample, decode_samples
from ...runtime.learning.model import Model
from ...runtime.scoring.statistics import group_indices
from ..run import Run
from ..training import Trainer
from .context import ExperimentContext
from .datasets import ExperimentDataset

NO_ADAPTATION = "no-adaptation"  # The default method, trained on the first domain only.
_BATCHES_PER_CHUNK = 8  # Images are grouped by their forced domain within a chunk.


@dataclass(frozen=True)
class _DomainResult:
    accuracy: float
    predicted_domains: list[str]


def run_trial(
    context: ExperimentContext,
    trainer: Trainer,
    dataset: ExperimentDataset,
    learn_later_domains: bool,
    seed: int,
    trial_directory: Path,
) -> dict[str, Any]:
    """Learn the training domains in order, and test after each one.

    Accuracy is the mean over the test domains that have been learned so far, and those that are never learned.

    Args:
        context: The encoder and its cache.
        trainer: The trainer of the trial's run.
        dataset: The images, by domain.
        learn_later_domains: If false, only the first domain is learned, and there are no ablations.
        seed: The seed of the random-domain ablation.
        trial_directory: Receives a copy of the run after each step, from which an interrupted trial resumes.

    Returns:
        `tasks`; `accuracy` and `by_task` after each step; the final `by_domain`; and the ablations' results.
    """
    domains = list(dataset.train)
    accuracies = []
    task_accuracies = []
    results: dict[str, _DomainResult] = {}
    for step_number, domain in enumerate(domains, 1):
        snapshot_directory = trial_directory / f"step-{step_number}"
        if not snapshot_directory.exists():
            if learn_later_domains or step_number == 1:
                trainer.add_samples(dataset.train[domain], domain)
            partial_directory = trial_directory / "partial"
            shutil.copytree(trainer.path, partial_directory, dirs_exist_ok=True)
            partial_directory.rename(snapshot_directory)
        model = Run(snapshot_directory).build_model()
        learned_domains = domains[:step_number]
        results = {
            name: _evaluate_domain(context, model, samples)
            for name, samples in dataset.test.items()
            if name in learned_domains or name not in domains
        }
        accuracies.append(float(np.mean([result.accuracy for result in results.values()])) if results else None)
        task_accuracies.append([results[name].accuracy if name in results else None for name in learned_domains])

    summary: dict[str, Any] = {
        "tasks": domains,
        "accuracy": accuracies,
        "by_task": task_accuracies,
        "by_domain": {name: result.accuracy for name, result in results.items()},
    }
    if learn_later_domains:
        summary |= _run_ablations(context, Run(trainer.path).build_model(), dataset, results, seed)
    return summary


def _run_ablations(
    context: ExperimentContext, model: Model, dataset: ExperimentDataset, results: dict[str, _DomainResult], seed: int
) -> dict[str, float]:
    """Measure the accuracy with a random domain and with the true one, and the accuracy of the domain lookup."""
    domains = list(dataset.train)
    rng = np.random.RandomState(seed)

    def draw_domain() -> str:
        return domains[rng.randint(len(domains))]

    random_results = [_evaluate_domain(context, model, samples, draw_domain) for samples in dataset.test.values()]
    ablations = {"random_domain": float(np.mean([result.accuracy for result in random_results]))}
    if dataset.test.keys() <= set(domains):
        true_results = [
            _evaluate_domain(context, model, samples, repeat(name).__next__) for name, samples in dataset.test.items()
        ]
        is_found = [domain == name for name, result in results.items() for domain in result.predicted_domains]
        ablations["true_domain"] = float(np.mean([result.accuracy for result in true_results]))
        ablations["lookup"] = float(np.mean(is_found))
    return ablations


def _evaluate_domain(
    context: ExperimentContext,
    model: Model,
    samples: Sequence[Sample],
    choose_domain: Callable[[], str | None] = lambda: None,
) -> _DomainResult:
    """Classify `samples`. `choose_domain` gives each image's forced domain, or None to use the domain lookup."""
    is_correct = []
    predicted_domains = []
    batch_size = context.backend.batch_size
    decoded = decode_samples(samples, context.spec, lambda *_: True, context.errors)
    for chunk in iterate_batches(decoded, _BATCHES_PER_CHUNK * batch_size):
        for domain, indices in group_indices(choose_domain() for _ in chunk).items():
            for batch in iterate_batches((chunk[index] for index in indices), batch_size):
                pixels = np.array([sample.pixels for sample in batch])
                predictions = model.classify_pixels(context.caching_backend, pixels, domain)
                for sample, prediction in zip(batch, predictions, strict=True):
                    is_correct.append(prediction.candidates[0].label == sample.label)
                    predicted_domains.append(prediction.domain)
    return _DomainResult(float(np.mean(is_correct)), predicted_domains)
