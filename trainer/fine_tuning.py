"""`cil train --adapt`: fine-tuning of a new run's encoder, with LoRA for a ViT and in full for a CNN.

The frozen and the adapted encoder each fill a run of their own inside `ADAPTATION_DIRECTORY`, and the one that is
better on held-out images becomes the run. An interrupted command therefore resumes, and no run is partly adapted.
"""

import hashlib
import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ..models.encoders import derive_adapted_spec
from ..runtime.common.names import NEGATIVE_LABEL
from ..runtime.datasets.discovery import LabeledData, load_samples
from ..runtime.errors import DataError
from ..runtime.images.loader import Sample, hash_samples, materialize_samples
from ..runtime.learning.tables import encode_hashes, load_examples
from ..runtime.scoring.head import Head
from ..runtime.scoring.risk_control import is_error_rate_supported
from ..runtime.scoring.statistics import ExampleTable, group_indices
from ..runtime.scoring.whitening import normalize_rows
from ..runtime.store.bundle import RUN_FILE
from ..runtime.store.files import sync_to_disk
from .adapter_fitting import AdapterFitter, Distillation
from .adapter_training import plan_stages
from .run import ADAPTATION_DIRECTORY, Run, lock_run
from .training import Trainer, TrainingResult
from .validation import (
    MAX_LOSS_RATIO,
    AdapterReport,
    Evaluation,
    HoldoutSplit,
    build_holdout_head,
    compare_candidate,
    evaluate_head,
    select_balanced_hashes,
)

MAX_IMAGES = 8192  # For training and validation together. The run still gets every image.
_UNSEEN_CLASS_INTERVAL = 10
_UNSEEN_CLASS_SHOTS = 5
_HOLDOUT_INTERVAL = 5
_MAX_SEEN_HOLDOUT_COUNT = 200
_CAPTURE_SESSION_SIZE = 3


@dataclass(frozen=True)
class _TrainedRun:
    """A `run` inside the work directory, the `result` of filling it, and its adapter's number of training images."""

    run: Run
    result: TrainingResult
    trained_count: int


def train_adapted_run(
    trainer: Trainer,
    data: LabeledData,
    domain: str | None = None,
    sensor_range: Sequence[float] | None = None,
    distillation: Distillation | None = None,
) -> TrainingResult:
    """Create a run, with an adapter if that is better on held-out images.

    Args:
        trainer: The trainer of a run that does not exist yet. Its settings apply to the adapter.
        data: The path of a data set, or (image, box, label) triples.
        domain: The domain of the images.
        sensor_range: The raw values of black and white in images of more than 8 bits.
        distillation: The teacher and the unlabeled images, if there are any.

    Returns:
        The result, with an `adapter` report.

    Raises:
        DataError: `validate_adaptation` fails, or `data` has fewer than two classes.
        StateError: Another process is training the run.
    """
    validate_adaptation(trainer)
    sample_stream, warnings = load_samples(data, split="train")
    samples = materialize_samples(sample_stream)
    work_directory = _derive_work_directory(trainer, samples, domain, sensor_range, distillation)
    with lock_run(trainer.path):
        validate_adaptation(trainer)  # Another process may have created the run meanwhile.
        for stale_directory in set(work_directory.parent.glob("*")) - {work_directory}:
            shutil.rmtree(stale_directory)

        frozen_trainer = trainer.copy_for_output(work_directory / "frozen")
        frozen_result, samples_by_hash = frozen_trainer.add_and_index_samples(
            samples, domain, False, warnings, sensor_range
        )
        frozen_run = Run(frozen_trainer.path)
        examples = _load_run_examples(frozen_run, _select_hashes(frozen_run))
        stages = plan_stages(frozen_trainer.get_backend(frozen_run).model, trainer.settings)
        validation_split = split_adapter_examples(examples)
        final_split = split_adapter_examples(examples, hold_out_classes=len(stages) == 1)
        validation_head = build_holdout_head(examples, validation_split, frozen_run.spec)

        @cache
        def get_fitter() -> AdapterFitter:
            hashes = set(examples.hashes[final_split.is_trained])
            trained_samples = {key: sample for key, sample in samples_by_hash.items() if key in hashes}
            return AdapterFitter(frozen_trainer, trained_samples, distillation, stages[-1].epochs, work_directory)

        def train_stage(index: int, split: HoldoutSplit, head: Head) -> _TrainedRun:
            trained = examples[split.is_trained]
            adapter = get_fitter().fit_stage(stages[index], trained, head)
            run = _create_adapted_run(work_directory / f"stage-{index}", frozen_run, adapter, trained.hashes)
            result = trainer.copy_for_output(run.path).add_samples(samples, domain, False, warnings, sensor_range)
            return _TrainedRun(run, result, len(trained))

        def train_candidate() -> tuple[_TrainedRun, Evaluation]:
            candidate = train_stage(0, validation_split, validation_head)
            adapted_examples = _load_run_examples(candidate.run, examples.hashes)
            head = build_holdout_head(adapted_examples, validation_split, frozen_run.spec)
            return candidate, evaluate_head(head, adapted_examples, validation_split)

        baseline = evaluate_head(validation_head, examples, validation_split)
        comparison = compare_candidate(baseline, train_candidate, should_try_adapter, should_keep_adapter)
        frozen = _TrainedRun(frozen_run, frozen_result, int(validation_split.is_trained.sum()))
        best = comparison.kept_candidate or frozen
        if comparison.kept_candidate and len(stages) > 1:
            best = train_stage(1, final_split, build_holdout_head(examples, final_split, frozen_run.spec))
        (best.run.path / RUN_FILE).replace(trainer.path / RUN_FILE)
        sync_to_disk(trainer.path)
        shutil.rmtree(work_directory.parent)

    fitter = get_fitter() if comparison.score else None
    report = AdapterReport(
        seen_count=validation_split.seen_count,
        unseen_count=validation_split.unseen_count,
        trained_count=best.trained_count,
        frozen=baseline.score,
        adapted=comparison.score,
        kept=comparison.kept_candidate is not None,
        unlabeled_count=fitter.unlabeled_count if fitter else 0,
    )
    lesson = best.result.lesson
    if fitter:
        lesson = replace(lesson, errors=(*lesson.errors, *fitter.errors))
    return replace(best.result, lesson=lesson, adapter=report)


def validate_adaptation(trainer: Trainer) -> None:
    """Check that the encoder of `trainer` may be adapted.

    Raises:
        DataError: The run already exists, or its method requires the pretrained encoder.
    """
    if Run.exists(trainer.path):
        raise DataError(
            f"{trainer.path} is already a run, and its encoder is frozen. To add to it, omit --adapt. "
            "To adapt an encoder, pass a new directory as --out.",
            code="adapt_existing_run",
            path=str(trainer.path),
        )
    if trainer.method.uses_plain_encoder:
        raise DataError(
            f"The {trainer.method.name} method keeps its encoder frozen. Omit --method or --adapt.",
            code="adapt_unsupported_method",
            method=trainer.method.name,
        )


def split_adapter_examples(examples: ExampleTable, hold_out_classes: bool = True) -> HoldoutSplit:
    """Hold out every tenth class, and up to a fifth of the images of each other class.

    The head gets five images of each unseen class, as it would on a device. Images of one capture session are so
    similar that any encoder would classify one from the others, so nearest neighbors are held out together.

    Args:
        examples: The examples, sorted by hash.
        hold_out_classes: If false, every class is seen. The other classes keep the same held-out images.

    Returns:
        The split.
    """
    class_indices = sorted(group_indices(examples.labels).values())  # In order of each class's first hash.
    max_per_class = math.ceil(_MAX_SEEN_HOLDOUT_COUNT / len(class_indices))
    is_unseen = np.zeros(len(examples), bool)
    is_held_out = np.zeros(len(examples), bool)
    for class_number, indices in enumerate(map(np.array, class_indices), 1):
        if hold_out_classes and class_number % _UNSEEN_CLASS_INTERVAL == 0:
            shot_count = min(_UNSEEN_CLASS_SHOTS, math.ceil(len(indices) / 2))
            is_unseen[indices] = True
            is_held_out[indices[shot_count:]] = True
        else:
            count = min(round(len(indices) / _HOLDOUT_INTERVAL), max_per_class)
            is_held_out[indices] = _select_capture_sessions(examples.keys[indices], count)
    return HoldoutSplit(is_unseen, is_held_out)


def should_try_adapter(frozen: Evaluation) -> bool:
    """Return whether the `frozen` encoder misclassifies any held-out image."""
    return not frozen.is_correct.all()


def should_keep_adapter(frozen: Evaluation, adapted: Evaluation) -> bool:
    """Decide whether the adapter is an improvement.

    Held-out images resemble the training images more than later images will, so accuracy alone would miss most gains.

    Args:
        frozen: The evaluation of the pretrained encoder.
        adapted: The evaluation with the adapter.

    Returns:
        True if a sign test shows a higher accuracy, or if the loss is lower. Either holds only if the test shows no
        lower accuracy, for the seen classes or for all.
    """
    is_fixed = adapted.is_correct & ~frozen.is_correct
    is_regressed = frozen.is_correct & ~adapted.is_correct
    is_seen = ~frozen.is_unseen
    if _is_more_frequent(is_regressed, is_fixed) or _is_more_frequent(is_regressed[is_seen], is_fixed[is_seen]):
        return False
    return _is_more_frequent(is_fixed, is_regressed) or adapted.loss < MAX_LOSS_RATIO * frozen.loss


def _is_more_frequent(mask: np.ndarray, opposite_mask: np.ndarray) -> bool:
    """Return whether a sign test shows that `mask` is true more often than `opposite_mask`, which is disjoint."""
    opposite_count = int(opposite_mask.sum())
    return bool(is_error_rate_supported(opposite_count, int(mask.sum()) + opposite_count, 0.5))


def _derive_work_directory(
    trainer: Trainer,
    samples: Sequence[Sample],
    domain: str | None,
    sensor_range: Sequence[float] | None,
    distillation: Distillation | None,
) -> Path:
    """Return a directory that is named by a hash of all inputs, so that only an identical command resumes in it."""
    contents = sorted((sample.hash, sample.label) for sample in hash_samples(samples, []))
    if len({label for _, label in contents} - {NEGATIVE_LABEL}) < 2:
        raise DataError(
            "--adapt needs readable images of at least two classes. Add a class, or omit --adapt.",
            code="adapt_too_few_classes",
        )
    teacher_digest = distillation and distillation.teacher.encoder.spec.digest
    settings = sorted(trainer.settings.items())
    inputs = (contents, trainer.encoder, trainer.weights, settings, domain, sensor_range, teacher_digest)
    return trainer.path / ADAPTATION_DIRECTORY / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _select_capture_sessions(keys: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of `count` rows of `keys`, chosen as groups of nearest neighbors."""
    directions = normalize_rows(keys - keys.mean(0, np.float32))
    is_selected = np.zeros(len(keys), bool)
    for selected_count in range(0, count, _CAPTURE_SESSION_SIZE):
        remaining = np.flatnonzero(~is_selected)
        nearest_first = np.argsort(-directions[remaining] @ directions[remaining[0]], kind="stable")
        group_size = min(_CAPTURE_SESSION_SIZE, count - selected_count)
        is_selected[remaining[nearest_first[:group_size]]] = True
    return is_selected


def _select_hashes(run: Run) -> list[str]:
    """Return the hashes of the examples of `run` that take part in training and validation."""
    examples = run.read_catalog().own_examples
    pairs = [(example.hash, example.label) for example in examples if example.label != NEGATIVE_LABEL]
    return select_balanced_hashes(pairs, MAX_IMAGES, MAX_IMAGES)


def _load_run_examples(run: Run, hashes: Iterable[str]) -> ExampleTable:
    """Return the examples of `run` that have `hashes`, sorted by hash."""
    catalog = run.read_catalog()
    examples = [catalog.examples[example_hash] for example_hash in sorted(hashes)]
    keys = [catalog.get_vector_key(example) for example in examples]
    groups = [(example.label, example.domain) for example in examples]
    return load_examples(run.database.read_vectors, run.spec, keys, groups)


def _create_adapted_run(path: Path, frozen_run: Run, adapter: dict[str, np.ndarray], trained_hashes: np.ndarray) -> Run:
    """Create a run at `path` with `adapter`. An interrupted run there is reused if it has the same adapter."""
    spec = derive_adapted_spec(frozen_run.spec, adapter)
    if Run.exists(path) and Run(path).spec != spec:
        shutil.rmtree(path)
    run = Run.create(path, spec, frozen_run.method, frozen_run.weights, frozen_run.use_augmentations)
    run.save_adapter(adapter, encode_hashes(trained_hashes))
    return run
