"""`cil experiment`: one trial for each method, number of steps and seed. Each trial is saved when it ends."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...models.encoders import resolve_encoder_name
from ...runtime.baselines.registry import DEFAULT_METHOD, Method, get_method
from ...runtime.common.concurrency import track_progress
from ...runtime.common.formatting import format_count, format_names
from ...runtime.common.names import DEFAULT_DOMAIN
from ...runtime.errors import DataError, Message
from ...runtime.images.augmentation import MAX_AUGMENTED_DATASET_SIZE
from ...runtime.images.loader import hash_samples
from ...runtime.scoring.statistics import ExampleTable
from ..backend import limit_threads
from ..baselines import get_deviation_warnings
from ..run import validate_output_directory
from ..settings import resolve_settings
from ..training import Trainer
from . import class_incremental, domain_incremental, report
from .context import ExperimentContext
from .datasets import ExperimentDataset, SamplesByDomain, flatten_samples
from .domain_incremental import NO_ADAPTATION

DEFAULT_SEED = 1993
_DEFAULT_STEP_COUNT = 5


@dataclass(frozen=True)
class ExperimentResult:
    """The result of `Experiment.run_trials`.

    Attributes:
        table: The metrics as a Markdown table.
        warnings: Warnings about the data and the settings.
        errors: One error for each unreadable image.
    """

    table: str
    warnings: list[Message]
    errors: list[Message]


class Experiment:
    """A class-incremental experiment if the data set has one training domain, or else a domain-incremental one.

    Args:
        dataset: The images.
        out: The directory of the results and the caches. Trials that it already has are not run again.
        encoder: The encoder name. By default, each method uses the encoder of its paper.
        weights: A .safetensors file to read instead of downloading the encoder. It needs `encoder`.
        device: A torch device, or "auto" for CUDA if it is available.
        settings: Hyperparameters. Each method takes those that it has.
        progress: Whether to show progress bars.
        threads: The maximum number of CPU threads.

    Raises:
        DataError: `out` contains other files.
    """

    def __init__(
        self,
        dataset: ExperimentDataset,
        out: str | os.PathLike[str],
        encoder: str | None = None,
        weights: Path | None = None,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        progress: bool = False,
        threads: int | None = None,
    ) -> None:
        self.dataset = dataset
        self.out = Path(out)
        self._encoder = encoder
        self._weights = weights
        self._device = device
        self._settings = settings or {}
        self._progress = progress
        self._threads = threads
        self._is_domain_incremental = len(dataset.train) > 1
        self._contexts: dict[tuple[str, bool], ExperimentContext] = {}
        self._examples_by_digest: dict[str, tuple[ExampleTable, ExampleTable]] = {}
        self._errors: list[Message] = []
        validate_output_directory(
            self.out, "an experiment", lambda name: name == "trials" and (self.out / name).is_dir()
        )

    def run_trials(
        self,
        method_names: Sequence[str] | None = None,
        seeds: Sequence[int] | None = None,
        step_counts: Sequence[int] | None = None,
        first_task_size: int | None = None,
    ) -> ExperimentResult:
        """Run every combination of the arguments, and write results.json, results.md and the plots.

        Args:
            method_names: The methods to compare, which may include "no-adaptation". By default, `DEFAULT_METHOD`.
            seeds: The seeds of the class order and of training. By default, `DEFAULT_SEED`.
            step_counts: Class-incremental only: the numbers of tasks after the first.
            first_task_size: Class-incremental only: the number of classes in the first task. By default, half.

        Returns:
            The table, the warnings and the unreadable images.

        Raises:
            DataError: A method or an option does not apply to the protocol.
            EncoderError: An encoder cannot be loaded.
        """
        method_names = method_names or [DEFAULT_METHOD]
        self._validate_options(method_names, has_step_options=bool(step_counts or first_task_size))
        with limit_threads(self._threads):
            labels = sorted({label for _, label in self._train_contents})
            step_counts = step_counts or self._get_default_step_counts(len(labels), first_task_size)
            combinations = list(product(method_names, step_counts, seeds or [DEFAULT_SEED]))
            trials = []
            for name, step_count, seed in track_progress(combinations, "Trials", len(combinations), self._progress):
                tasks = []
                if not self._is_domain_incremental:
                    tasks = class_incremental.split_into_tasks(labels, seed, step_count, first_task_size)
                trials.append(self._load_or_run_trial(name, seed, tasks))
        return self._write_results(trials)

    @cached_property
    def _train_contents(self) -> list[tuple[str, str]]:
        return self._hash_split(self.dataset.train)

    @cached_property
    def _test_contents(self) -> list[tuple[str, str]]:
        return self._hash_split(self.dataset.test)

    def _hash_split(self, split: SamplesByDomain) -> list[tuple[str, str]]:
        """Return the hash and the label of each readable image of `split`."""
        return [(sample.hash, sample.label) for sample in hash_samples(flatten_samples(split), self._errors)]

    def _validate_options(self, method_names: Sequence[str], has_step_options: bool) -> None:
        if has_step_options and self._is_domain_incremental:
            raise DataError(
                "These images are in several domains, and each domain is one step. Omit --steps and --first.",
                code="steps_with_domains",
            )
        supported_settings = set()
        for name in method_names:
            method = _resolve_method(name)
            supported_settings |= method.settings.keys()
            if self._is_domain_incremental:
                is_supported = method.learns_domains
                required_layout = "CLASS/IMAGE"
            else:
                is_supported = method.learns_classes and name != NO_ADAPTATION
                required_layout = "DOMAIN/CLASS/IMAGE"
            if not is_supported:
                raise DataError(
                    f"The {name} method does not support this protocol. It needs data laid out as {required_layout}.",
                    code="protocol_not_supported",
                    method=name,
                )
        unused_settings = sorted(self._settings.keys() - supported_settings)
        if unused_settings:
            raise DataError(
                f"None of these methods has the setting {format_names(unused_settings)}. Omit it.",
                code="settings_unused",
                settings=unused_settings,
            )

    def _get_default_step_counts(self, class_count: int, first_task_size: int | None) -> Sequence[int]:
        if self._is_domain_incremental:
            return [len(self.dataset.train) - 1]
        remaining_count = class_count - (first_task_size or class_count // 2)
        return self.dataset.step_counts or [max(1, min(_DEFAULT_STEP_COUNT, remaining_count))]

    def _get_context(self, encoder: str, plain: bool) -> ExperimentContext:
        if (encoder, plain) not in self._contexts:
            context = ExperimentContext(encoder, self._weights, self._device, self.out / "cache", self._progress, plain)
            context.errors = self._errors
            self._contexts[encoder, plain] = context
        return self._contexts[encoder, plain]

    def _load_or_run_trial(self, name: str, seed: int, tasks: list[list[str]]) -> dict[str, Any]:
        """Return the record of a trial, from its directory if a trial with the same inputs has finished."""
        method = _resolve_method(name)
        encoder = resolve_encoder_name(self._encoder, self._weights, method.encoder)
        requested_settings = {key: value for key, value in self._settings.items() if key in method.settings}
        settings = resolve_settings(method, requested_settings | {"seed": seed})
        context = self._get_context(encoder, method.uses_plain_encoder)
        precision = context.backend.precision
        options = {"method": name, "encoder": encoder, "precision": precision, "seed": seed, "settings": settings}
        directory = self.out / "trials" / f"{name}-{self._hash_trial_inputs(options, context.spec.digest, tasks)}"
        record_path = directory / "trial.json"
        if record_path.exists():
            return json.loads(record_path.read_text())

        directory.mkdir(parents=True, exist_ok=True)
        if self._is_domain_incremental:
            trainer = Trainer(
                directory / "run", encoder, method.name, self._weights, self._device, settings, self._progress
            )
            learn_later_domains = name != NO_ADAPTATION
            results = domain_incremental.run_trial(context, trainer, self.dataset, learn_later_domains, seed, directory)
        else:
            train, test = self._embed_dataset(context)
            results, model, fits = class_incremental.run_trial(context, method, settings, train, test, tasks)
            plot_path = self.out / f"tsne-{name}.png"
            if not plot_path.exists():
                report.plot_projection(model, test, fits, seed, plot_path)

        deviations = [warning.text for warning in get_deviation_warnings(method, encoder, settings)]
        trial = {**options, **report.compute_metrics(results), **results}
        trial |= {"departures": deviations, "folder": directory.name}
        partial_path = directory / "partial.json"
        partial_path.write_text(json.dumps(trial))
        partial_path.rename(record_path)
        return trial

    def _hash_trial_inputs(self, options: dict[str, Any], spec_digest: str, tasks: list[list[str]]) -> str:
        domain_sizes = [
            [(domain, len(samples)) for domain, samples in split.items()]
            for split in (self.dataset.train, self.dataset.test)
        ]
        inputs = [options, spec_digest, tasks, domain_sizes, [self._train_contents, self._test_contents]]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12]

    def _embed_dataset(self, context: ExperimentContext) -> tuple[ExampleTable, ExampleTable]:
        """Return the training and the test examples under the encoder of `context`."""
        digest = context.spec.digest
        if digest not in self._examples_by_digest:
            train_samples = flatten_samples(self.dataset.train)
            use_augmentations = len(train_samples) <= MAX_AUGMENTED_DATASET_SIZE
            train = context.embed_samples(train_samples, DEFAULT_DOMAIN, use_augmentations)
            test = context.embed_samples(flatten_samples(self.dataset.test), DEFAULT_DOMAIN)
            # As in a run: sorted by hash, with each image once, under its last label.
            last_indices = {example_hash: index for index, example_hash in enumerate(train.hashes)}
            train = train[np.array([last_indices[example_hash] for example_hash in sorted(last_indices)])]
            self._examples_by_digest[digest] = train, test
        return self._examples_by_digest[digest]

    def _write_results(self, trials: list[dict[str, Any]]) -> ExperimentResult:
        deviation_warnings = [
            warning
            for trial in trials
            for warning in get_deviation_warnings(_resolve_method(trial["method"]), trial["encoder"], trial["settings"])
        ]
        warnings = [*self.dataset.warnings, *self._get_overlap_warnings(), *dict.fromkeys(deviation_warnings)]
        record = {
            "protocol": "domain-incremental" if self._is_domain_incremental else "class-incremental",
            "train_pictures": len(self._train_contents),
            "test_pictures": len(self._test_contents),
            "notes": [warning.text for warning in warnings],
            "warnings": [asdict(warning) for warning in warnings],
            "trials": trials,
        }
        table = report.format_table(trials)
        (self.out / "results.json").write_text(json.dumps(record, indent=1))
        (self.out / "results.md").write_text(table + "\n", "utf-8")
        report.plot_accuracy(trials, self.out / "accuracy.png")
        return ExperimentResult(table, warnings, list(dict.fromkeys(self._errors)))

    def _get_overlap_warnings(self) -> list[Message]:
        train_hashes = {image_hash for image_hash, _ in self._train_contents}
        overlap_count = len(train_hashes.intersection(image_hash for image_hash, _ in self._test_contents))
        if not overlap_count:
            return []
        text = f"The training and test data share {format_count(overlap_count, 'image')}, which inflates the accuracy."
        return [Message("train_test_overlap", text, {"count": overlap_count})]


def _resolve_method(name: str) -> Method:
    return get_method(DEFAULT_METHOD if name == NO_ADAPTATION else name)
