"""The Python equivalent of `cil train`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..runtime.datasets.discovery import LabeledData
from ..runtime.errors import DataError, Message
from .adapter_fitting import Distillation
from .backend import limit_threads
from .distributed import ProcessGroup
from .fine_tuning import train_adapted_run, validate_adaptation
from .run import Run, is_state_file
from .teacher import load_teacher
from .training import Trainer, TrainingResult
from .unlabeled import find_unlabeled_files

MIN_IMAGES_TO_SUGGEST_ADAPTING = 500


def train(
    data: LabeledData,
    out: str | os.PathLike[str],
    *,
    domain: str | None = None,
    encoder: str | None = None,
    method: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    adapt: bool = False,
    teacher: str | os.PathLike[str] | None = None,
    unlabeled: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    teacher_crops: int | None = None,
    teacher_cache: str | os.PathLike[str] | None = None,
    prompts: bool = True,
    sensor_range: Sequence[float] | None = None,
    device: str = "auto",
    settings: dict[str, Any] | None = None,
    threads: int | None = None,
    progress: bool = False,
    process_group: ProcessGroup | None = None,
) -> TrainingResult:
    """Create a run, or add examples to an existing one.

    Args:
        data: The path of a data set, an iterable of (image, box, label) triples, or the path of a device's state.
        out: The run's directory.
        domain: The domain of the images, such as a camera or a site. Required if the run has several domains.
        encoder: The encoder of a new run. The default depends on `method`.
        method: The learning method of a new run. The default is "whitened-cosine".
        weights: A .safetensors file to read instead of downloading the encoder. A new run also needs `encoder`.
        adapt: Whether to fine-tune a new run's encoder. The result is kept only if it is better on held-out images.
        teacher: With `adapt`, a larger encoder to distill: an encoder's name, or the directory of a run.
        unlabeled: With `teacher`, images, videos or directories of them, which the teacher labels.
        teacher_crops: The number of crops of each image that the teacher embeds. The default is 2 on a CPU, and
            one for each epoch on a GPU.
        teacher_cache: A directory that keeps the teacher's outputs for later runs. By default they are deleted.
        prompts: Whether to try prompt tuning for a new domain.
        sensor_range: The raw values of black and white in images of more than 8 bits. By default it is measured.
        device: A torch device, or "auto" for CUDA if it is available.
        settings: Hyperparameters of the method or the adapter, such as `{"epochs": 5, "seed": 1}`.
        threads: The maximum number of CPU threads for torch, for BLAS and for image decoding. The previous settings
            are restored on return.
        progress: Whether to show progress on stderr.
        process_group: The processes that share the work under torchrun.

    Returns:
        The examples that were added, and the held-out scores of a new domain or an adapter.

    Raises:
        DataError: `data` is invalid, or an option conflicts with the run or with another option.
        EncoderError: The encoder cannot be loaded, or `weights` is given for a new run without `encoder`.
        StateError: The run or the state cannot be read or written, or another process is training the run.
        BackendError: `device` cannot be used.
    """
    weights_path = Path(weights) if weights else None
    with limit_threads(threads):
        trainer = Trainer(out, encoder, method, weights_path, device, settings, progress, process_group)
        unlabeled_paths = [unlabeled] if isinstance(unlabeled, str | os.PathLike) else list(unlabeled)
        _validate_teacher_options(adapt, teacher, unlabeled_paths, teacher_crops, teacher_cache)
        if isinstance(data, str | os.PathLike) and is_state_file(Path(data)):
            _validate_state_options(domain, sensor_range, adapt)
            return trainer.import_state(data)
        if adapt:
            validate_adaptation(trainer)
            distillation = None
            if teacher is not None:
                files = find_unlabeled_files(unlabeled_paths)
                cache_directory = Path(teacher_cache) if teacher_cache else None
                distillation = Distillation(load_teacher(os.fspath(teacher)), files, teacher_crops, cache_directory)
            return train_adapted_run(trainer, data, domain, sensor_range, distillation)
        could_adapt = _can_adapt(trainer)
        result = trainer.add_dataset(data, domain, prompts, sensor_range)
        return _suggest_adapting(result, Run(out)) if could_adapt else result


def _validate_teacher_options(
    adapt: bool, teacher: object, unlabeled_paths: Sequence[object], crop_count: int | None, cache_directory: object
) -> None:
    if teacher is not None and not adapt:
        raise DataError("--teacher trains the encoder, so it needs --adapt. Add --adapt.", code="teacher_without_adapt")
    if teacher is None and (unlabeled_paths or crop_count is not None or cache_directory is not None):
        raise DataError(
            "--unlabeled, --teacher-crops and --teacher-cache need a teacher. Add --adapt --teacher siglip-b16.",
            code="teacher_missing",
        )
    if crop_count is not None and (not isinstance(crop_count, int) or crop_count < 1):
        raise DataError(
            f"teacher_crops must be a positive integer, not {crop_count!r}.",
            code="teacher_crops_invalid",
            value=repr(crop_count),
        )


def _validate_state_options(domain: str | None, sensor_range: Sequence[float] | None, adapt: bool) -> None:
    if domain is not None or sensor_range is not None:
        raise DataError(
            "The examples of a state have their own domains and sensor range. Omit --domain and --range.",
            code="state_option_conflict",
        )
    if adapt:
        raise DataError(
            "--adapt needs a data set, not a state. Save the state's images with cil examples --save, and pass those.",
            code="adapt_from_state",
        )


def _can_adapt(trainer: Trainer) -> bool:
    try:
        validate_adaptation(trainer)
    except DataError:
        return False
    return True


def _suggest_adapting(result: TrainingResult, run: Run) -> TrainingResult:
    """Add a warning to `result` if `run` has enough examples for --adapt to be likely to help."""
    catalog = run.read_catalog()
    image_count = len(catalog.own_examples)
    if image_count < MIN_IMAGES_TO_SUGGEST_ADAPTING or len(catalog.labels) < 2:
        return result
    suggestion = Message(
        "adaptation_suggested",
        f"With {image_count:,} images, a new run with --adapt is often more accurate, and is as fast on the device.",
        {"image_count": image_count},
    )
    return replace(result, lesson=replace(result.lesson, warnings=(*result.lesson.warnings, suggestion)))
