"""The class-incremental protocol. It runs the trainer's and the runtime's own functions on cached embeddings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...runtime.baselines.registry import Method
from ...runtime.errors import DataError
from ...runtime.learning.model import Model
from ...runtime.scoring.statistics import ExampleTable, Statistics, compute_statistics
from ...runtime.store.catalog import Fit
from .. import baselines
from ..baselines.step import Step
from .context import ExperimentContext


def split_into_tasks(labels: Sequence[str], seed: int, step_count: int, first_task_size: int | None) -> list[list[str]]:
    """Shuffle the classes, and split them into tasks.

    Args:
        labels: The distinct labels.
        seed: The seed of the order. 1993 gives the order that the literature uses for CIFAR-100.
        step_count: The number of tasks after the first.
        first_task_size: The number of classes in the first task, or None for half of them.

    Returns:
        The labels of each task.

    Raises:
        DataError: There are too few classes for each task to have one.
    """
    sorted_labels = sorted(labels)
    order = [sorted_labels[index] for index in np.random.RandomState(seed).permutation(len(labels))]
    first_task_size = first_task_size or max(len(order) // 2, 1)
    if step_count > len(order) - first_task_size:
        raise DataError(
            f"{len(order)} classes are too few for a first task of {first_task_size} and {step_count} steps. "
            "Lower --steps or --first.",
            code="too_few_classes_for_steps",
            class_count=len(order),
            first_task_size=first_task_size,
            step_count=step_count,
        )
    later_tasks = np.array_split(np.array(order[first_task_size:], object), step_count)
    return [order[:first_task_size], *(task.tolist() for task in later_tasks)]


def learn_tasks(
    context: ExperimentContext, method: Method, settings: dict[str, Any], train: ExampleTable, tasks: list[list[str]]
) -> Iterator[tuple[Statistics, dict[str, Fit]]]:
    """Learn the tasks in order.

    Args:
        context: The encoder.
        method: The learning method.
        settings: A value for every setting of the method.
        train: The training examples of all tasks, in one domain.
        tasks: The labels of each task.

    Yields:
        After each task, the statistics of all tasks so far, and the method's parameters by domain.
    """
    domain = train.domains[0]
    statistics = None
    fits: dict[str, Fit] = {}
    for task in tasks:
        examples = train[_mask_labels(train, task)]
        step = Step(examples, (), fits.get(domain), not fits, settings, lambda: context.backend)
        fit = baselines.fit_step(method, step)
        fits = {domain: fit} if fit else {}
        task_statistics = compute_statistics(examples, method.create_exemplar_selector(fits))
        statistics = task_statistics if statistics is None else statistics + task_statistics
        yield statistics, fits


def run_trial(
    context: ExperimentContext,
    method: Method,
    settings: dict[str, Any],
    train: ExampleTable,
    test: ExampleTable,
    tasks: list[list[str]],
) -> tuple[dict[str, Any], Model, dict[str, Fit]]:
    """Learn the tasks in order, and after each one test on all classes so far.

    Args:
        context: The encoder.
        method: The learning method.
        settings: A value for every setting of the method.
        train: The training examples of all tasks, in one domain.
        test: The test examples.
        tasks: The labels of each task.

    Returns:
        The results (`tasks`, and `accuracy` and `by_task` after each step), the final model, and its fits by domain.

    Raises:
        DataError: `test` has no example of the first task.
    """
    task_masks = [_mask_labels(test, task) for task in tasks]
    if not task_masks[0].any():
        raise DataError(
            "No test image belongs to a class of the first task. Use the same class names in both data sets.",
            code="test_classes_missing",
        )
    domain = train.domains[0]
    embeddings = test.embeddings.astype(np.float32)
    accuracies = []
    task_accuracies = []
    model = None
    fits: dict[str, Fit] = {}
    for task_count, (statistics, fits) in enumerate(learn_tasks(context, method, settings, train, tasks), 1):
        learned_masks = task_masks[:task_count]
        is_learned = np.any(learned_masks, axis=0)
        model = Model(context.spec, method, statistics, [domain], fits)
        predictions = model.classify_embeddings(embeddings[is_learned], [domain] * is_learned.sum())
        best_labels = [prediction.candidates[0].label for prediction in predictions]
        is_correct = np.zeros(len(test), bool)
        is_correct[is_learned] = test.labels[is_learned] == best_labels
        accuracies.append(float(is_correct[is_learned].mean()))
        task_accuracies.append([float(is_correct[mask].mean()) if mask.any() else None for mask in learned_masks])
    assert model is not None
    return {"tasks": tasks, "accuracy": accuracies, "by_task": task_accuracies}, model, fits


def _mask_labels(examples: ExampleTable, labels: Sequence[str]) -> np.ndarray:
    """Return whether each of `examples` has one of `labels`."""
    label_set = set(labels)
    return np.array([label in label_set for label in examples.labels], bool)
