"""Adding a data set or a device's state to a run."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..models.encoders import load_encoder, resolve_encoder_name
from ..runtime.baselines.registry import DEFAULT_METHOD, get_method
from ..runtime.common.formatting import format_names
from ..runtime.common.names import DEFAULT_DOMAIN, NEGATIVE_LABEL, validate_name
from ..runtime.datasets.discovery import LabeledData, load_samples
from ..runtime.errors import DataError, Message, StateError
from ..runtime.images.augmentation import MAX_AUGMENTED_DATASET_SIZE
from ..runtime.images.loader import DecodedSample, Sample, decode_samples, hash_samples, materialize_samples
from ..runtime.images.preprocessing import encode_stored_crop
from ..runtime.learning.add_examples import AddStrategy, StagedExamples, add_examples, warn_of_overruled_negatives
from ..runtime.learning.embedding import Embedder
from ..runtime.learning.empty_scene import SceneSource
from ..runtime.learning.model import load_domain_prompts
from ..runtime.learning.tables import MissingVectorsError, load_examples
from ..runtime.results import Lesson
from ..runtime.store.bundle import RUN_FILE
from ..runtime.store.catalog import Catalog, Fit
from ..runtime.store.database import Database
from ..runtime.store.merge import open_source_state
from ..runtime.store.operations import Fitted, Prompt, generate_operation_id
from ..runtime.store.transaction import NewExample, Transaction
from ..runtime.store.writer import Writer
from . import baselines, prompt_tuning
from .backend import TorchBackend
from .baselines.step import Step
from .distributed import ProcessGroup
from .embedding import TrainingEmbedder
from .run import ADAPTATION_DIRECTORY, LOCK_FILE, Run, lock_run, validate_output_directory
from .settings import resolve_settings
from .state_import import StateImport, list_changed_examples
from .validation import AdapterReport, DomainReport, select_balanced_hashes


@dataclass(frozen=True)
class TrainingResult:
    """The result of one training command.

    Attributes:
        lesson: The numbers of added and relabeled examples, the unreadable images, and the warnings.
        domain: The holdout scores of a new domain, if they were measured.
        adapter: The holdout scores of an adapter, if one was requested.
    """

    lesson: Lesson
    domain: DomainReport | None = None
    adapter: AdapterReport | None = None


class Trainer:
    """Creates a run, or adds to an existing one. The encoder is loaded only when it is first needed.

    Args:
        out: The run's directory.
        encoder: The encoder name. For an existing run, it must be None or the run's own.
        method: The name of the learning method. For an existing run, it must be None or the run's own.
        weights: A .safetensors file to read instead of downloading the encoder. A new run also needs `encoder`.
        device: A torch device, or "auto" for CUDA if it is available.
        settings: The method's hyperparameters, where they differ from the defaults.
        progress: Whether to show progress bars.
        process_group: The processes that share the work under torchrun.

    Raises:
        DataError: `out` contains other files, or an argument conflicts with the run or the method.
        EncoderError: `weights` is given for a new run without `encoder`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        encoder: str | None = None,
        method: str | None = None,
        weights: Path | None = None,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        progress: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.path = Path(out)
        self.weights = weights
        self.device = device
        self.settings = settings or {}
        self.progress = progress
        self._process_group = process_group or ProcessGroup()
        self._backend: TorchBackend | None = None
        validate_output_directory(self.path, "a run", lambda name: name in (RUN_FILE, ADAPTATION_DIRECTORY, LOCK_FILE))
        if Run.exists(self.path):
            run = Run(self.path)
            encoder = _match_run_option(run, "encoder", encoder, run.spec.encoder)
            method = _match_run_option(run, "method", method, run.method)
        self.method = get_method(method or DEFAULT_METHOD)
        self.encoder = resolve_encoder_name(encoder, weights, self.method.encoder)
        resolve_settings(self.method, self.settings)  # Reject an unknown setting before any work is done.

    def copy_for_output(self, out: Path) -> "Trainer":
        """Return a trainer with the same options, for the run directory `out`."""
        return Trainer(
            out,
            self.encoder,
            self.method.name,
            self.weights,
            self.device,
            self.settings,
            self.progress,
            self._process_group,
        )

    def add_dataset(
        self,
        data: LabeledData,
        domain: str | None = None,
        prompts: bool = True,
        sensor_range: Sequence[float] | None = None,
    ) -> TrainingResult:
        """Read the train split of `data`, a path or (image, box, label) triples, and pass it to `add_samples`."""
        samples, warnings = load_samples(data, split="train")
        return self.add_samples(materialize_samples(samples), domain, prompts, warnings, sensor_range)

    def add_samples(
        self,
        samples: Sequence[Sample],
        domain: str | None = None,
        prompts: bool = True,
        warnings: Sequence[Message] = (),
        sensor_range: Sequence[float] | None = None,
    ) -> TrainingResult:
        """Add labeled images to the run in one transaction. Unreadable images are skipped and reported.

        Args:
            samples: The images.
            domain: Their domain. Required if the run has several domains.
            prompts: Whether to try prompt tuning for a new domain. Otherwise it is aligned in closed form only.
            warnings: Warnings from reading the data set, to include in the result.
            sensor_range: The raw values of black and white in images of more than 8 bits.

        Returns:
            The result, with a `domain` report if a new domain was validated.

        Raises:
            DataError: `samples` is empty, `domain` is missing, or a new domain shares too few classes with the run.
            EncoderError: The encoder cannot be loaded.
            StateError: The run cannot be written, or another process is training it.
        """
        result, _ = self.add_and_index_samples(samples, domain, prompts, warnings, sensor_range)
        return result

    def add_and_index_samples(
        self,
        samples: Sequence[Sample],
        domain: str | None,
        prompts: bool,
        warnings: Sequence[Message],
        sensor_range: Sequence[float] | None,
    ) -> tuple[TrainingResult, dict[str, Sample]]:
        """Do the work of `add_samples`, with the same arguments, and also return each readable sample by its hash."""
        if not samples:
            raise DataError("There are no images to train on.", code="no_images")
        with self._open_run(use_augmentations=len(samples) <= MAX_AUGMENTED_DATASET_SIZE) as run:
            strategy = _HostAddStrategy(self, run, _resolve_domain(run.read_catalog(), domain), prompts)
            lesson = add_examples(
                run, samples, strategy, sensor_range=sensor_range, skip_unreadable=True, warnings=warnings
            )
        return TrainingResult(lesson, strategy.domain_report), strategy.samples_by_hash

    def import_state(self, path: str | os.PathLike[str]) -> TrainingResult:
        """Merge a device's state into the run. Its examples keep their hashes, domains and device name.

        Args:
            path: The state file. It is only read.

        Returns:
            The result.

        Raises:
            StateError: `path` is not a state, or the run cannot be written.
            DataError: The run's method cannot learn from stored examples, or has no domains.
        """
        path = Path(path)
        if not path.is_file():
            raise StateError(f"There is no state at {path}.", code="database_not_found", path=str(path))
        self.method.validate_device_learning()
        Database(path, "state").read_metadata()  # Reject another kind of file before a run is created.
        with (
            self._open_run() as run,
            run.open_writer() as writer,
            open_source_state(path, run.read_catalog().to_base_layer(run.id)) as (source, source_catalog),
        ):

            def create_embedder(catalog: Catalog) -> Embedder:
                if len(catalog.list_names("domain")) > 1:
                    self.method.validate_new_domain()
                return Embedder(lambda: self.get_backend(run), run.spec, load_domain_prompts(catalog, run.load_arrays))

            state_import = StateImport(source, source_catalog, writer)
            dry_run = run.create_dry_run()
            merged = state_import.stage_vectors(dry_run, create_embedder, self.progress)
            examples = [
                NewExample(example.hash, example.label, example.domain, example.name)
                for example in list_changed_examples(dry_run.catalog, merged)
            ]
            fit, fit_warnings = self.fit_method(run, writer, examples, {})
            with run.open_transaction(writer) as transaction:
                merged, lesson = state_import.apply_log(transaction)
                if fit and merged.domains:
                    transaction.adopt_names(merged)
                    _record_fit(run, writer, transaction, fit, merged.domains[0])
        lesson = replace(lesson, warnings=(*lesson.warnings, *fit_warnings))
        return TrainingResult(warn_of_overruled_negatives(run, lesson, examples))

    def fit_method(
        self, run: Run, writer: Writer, examples: Sequence[NewExample], samples_by_hash: Mapping[str, Sample]
    ) -> tuple[Fit | None, list[Message]]:
        """Train the method's own parameters, if it has any, on one step.

        Args:
            run: The run.
            writer: The writer in which the vectors of `examples` are staged or pinned.
            examples: The step's examples, of one domain.
            samples_by_hash: Their images. Empty if they come from a state.

        Returns:
            The new parameters, or None if there is nothing to store; and warnings.

        Raises:
            DataError: The settings or the classes conflict with the previous step.
            StateError: Another process purged some of the vectors.
        """
        examples_by_hash = {example.hash: example for example in examples if example.label != NEGATIVE_LABEL}
        if not self.method.is_baseline or not examples_by_hash:
            return None, []
        catalog = run.read_catalog()
        fits = catalog.load_fits(run.load_arrays)
        domain = next(iter(examples_by_hash.values())).domain
        previous_fit = fits.get(domain)
        latest_fit = previous_fit or next(reversed(fits.values()), None)
        settings = resolve_settings(self.method, self.settings, latest_fit.settings if latest_fit else None)
        warnings = baselines.get_deviation_warnings(self.method, self.encoder, settings)
        warnings += _get_unused_words_warnings(self.settings, examples)

        hashes = sorted(examples_by_hash)
        groups = [(examples_by_hash[example_hash].label, domain) for example_hash in hashes]
        has_same_examples = groups == [catalog.get_group(example_hash) for example_hash in hashes]
        if has_same_examples and previous_fit and settings == previous_fit.settings:
            return None, warnings
        try:
            table = load_examples(
                lambda keys: run.database.read_vectors(keys) | writer.read_staged_vectors(keys),
                run.spec,
                [(example_hash, run.spec.digest) for example_hash in hashes],
                groups,
            )
        except MissingVectorsError as error:
            raise StateError(
                f"Another process purged some of these images from {self.path} during training. Train again.",
                code="examples_purged_during_training",
                path=str(self.path),
            ) from error
        step = Step(
            examples=table,
            samples=[samples_by_hash[example_hash] for example_hash in hashes] if samples_by_hash else [],
            previous_fit=previous_fit,
            is_first=not fits,
            settings=settings,
            get_backend=lambda: self.get_backend(run),
            progress=self.progress,
            process_group=self.bind_process_group(run),
        )
        return baselines.fit_step(self.method, step), warnings

    def get_backend(self, run: Run) -> TorchBackend:
        """Return the back end with the encoder of `run`, which is loaded on the first call."""
        if self._backend is None:
            self._backend = TorchBackend(run.load_encoder(self.weights).model, self.device)
        return self._backend

    def release_backend(self) -> None:
        """Free the encoder's memory. `get_backend` loads it again."""
        self._backend = None

    def bind_process_group(self, run: Run) -> ProcessGroup:
        """Return the process group, with jobs set to use the encoder of `run`."""
        return self._process_group.bind_encoder(run.spec, run.resolve_weights(self.weights), run.load_adapter())

    @contextmanager
    def _open_run(self, use_augmentations: bool = True) -> Iterator[Run]:
        """Yield the locked run. If it does not exist, create it with `use_augmentations`."""
        if not Run.exists(self.path):
            self._create_run(use_augmentations)
        run = Run(self.path)
        with lock_run(self.path):
            yield run

    def _create_run(self, use_augmentations: bool) -> None:
        adaptation_directory = self.path / ADAPTATION_DIRECTORY
        if adaptation_directory.exists():
            raise DataError(
                f"{self.path} is being adapted. To resume, pass --adapt. To cancel, delete {adaptation_directory}.",
                code="adaptation_in_progress",
                path=str(self.path),
            )
        encoder = load_encoder(self.encoder, self.weights, plain=self.method.uses_plain_encoder)
        baselines.validate_encoder(self.method, encoder)
        self._backend = TorchBackend(encoder.model, self.device)
        Run.create(self.path, encoder.spec, self.method.name, self.weights, use_augmentations)


class _HostAddStrategy(AddStrategy):
    """The host's part of `add_examples`: prompt tuning, resumable and sharded embedding, and the method's fit."""

    def __init__(self, trainer: Trainer, run: Run, domain: str, try_prompts: bool) -> None:
        super().__init__(trainer.method)
        self.domain_report: DomainReport | None = None
        self.samples_by_hash: dict[str, Sample] = {}
        self._trainer = trainer
        self._run = run
        self._domain = domain
        self._try_prompts = try_prompts
        self._process_group = trainer.bind_process_group(run)
        self._prompts: np.ndarray | None = None
        self._fit: Fit | None = None

    def stage_examples(self, writer: Writer, samples: Iterable[Sample], errors: list[Message] | None) -> StagedExamples:
        assert errors is not None
        run = self._run
        samples = materialize_samples(samples)
        catalog = run.read_catalog()
        if self._domain in catalog.fingerprints:
            self._prompts = run.load_prompts(catalog.get_fingerprint(self._domain))
        if catalog.labels and self._domain not in catalog.domains:
            self.method.validate_new_domain()
            if self.method.uses_shared_head and self._domain not in catalog.pending_domains:
                self._stage_new_domain(writer, catalog, samples)

        # Vectors of an interrupted command or a removed example are reused. Pinning protects them from a purge.
        fingerprint = run.spec.compute_fingerprint(self._prompts)
        active_keys = set(map(catalog.get_vector_key, catalog.own_examples))
        reusable_keys = [key for key in run.database.list_vector_keys() - active_keys if key[1] == fingerprint]
        stored_keys = active_keys | writer.pin_vectors(reusable_keys)
        embedder = TrainingEmbedder(
            self._get_backend,
            run.spec,
            self._prompts,
            run.use_augmentations,
            self._process_group,
            self._trainer.progress,
        )
        readable = embedder.stage_samples(writer, samples, stored_keys, errors)

        examples = self._describe_examples(readable)
        self.samples_by_hash = {item.hash: item.sample for item in readable if item.sample}
        self._fit, warnings = self._trainer.fit_method(run, writer, examples, self.samples_by_hash)
        return StagedExamples(examples, [item.clipped_fraction for item in readable], warnings)

    def record_examples(
        self,
        transaction: Transaction,
        writer: Writer,
        examples: Sequence[NewExample],
        errors: Sequence[Message],
        warnings: Sequence[Message],
    ) -> Lesson:
        fingerprint = self._run.spec.compute_fingerprint(self._prompts)
        if fingerprint != transaction.catalog.get_fingerprint(self._domain):
            domain_id = transaction.resolve_id("domain", self._domain)
            transaction.operations.append(Prompt(generate_operation_id(), domain_id, fingerprint))
        if self._fit:
            _record_fit(self._run, writer, transaction, self._fit, self._domain)
        lesson = super().record_examples(transaction, writer, examples, errors, warnings)
        if examples:
            self._validate_shared_classes(transaction)
        return lesson

    def get_scene_source(self) -> SceneSource:
        spec = self._run.spec

        def read_crop(example_hash: str) -> bytes:
            sample = self.samples_by_hash[example_hash]
            return encode_stored_crop(sample.open_source().load_image(spec.image_size, sample.box), spec.image_size)

        embedder = Embedder(self._get_backend, spec, {} if self._prompts is None else {self._domain: self._prompts})
        return SceneSource(embedder, lambda *_: self._domain, self.samples_by_hash, read_crop)

    def _get_backend(self) -> TorchBackend:
        return self._trainer.get_backend(self._run)

    def _describe_examples(self, samples: Iterable[DecodedSample]) -> list[NewExample]:
        return [
            NewExample(sample.hash, sample.label, self._domain, sample.name, framing=sample.framing)
            for sample in samples
        ]

    def _stage_new_domain(self, writer: Writer, catalog: Catalog, samples: Sequence[Sample]) -> None:
        """Validate the new domain on those of `samples` whose classes the run knows, and stage its prompts, if any."""
        run = self._run
        trainer = self._trainer
        hashed_samples = hash_samples(samples, [])
        if hashed_samples:  # Reject the domain before the slow steps.
            dry_run = run.create_dry_run()
            dry_run.add_examples(self._describe_examples(hashed_samples))
            self._validate_shared_classes(dry_run)

        by_hash = {item.hash: item for item in hashed_samples}
        shared = [(item.hash, item.label) for item in by_hash.values() if item.label in catalog.labels]
        hashes = select_balanced_hashes(shared, prompt_tuning.MAX_IMAGES, prompt_tuning.MAX_IMAGES_PER_CLASS)
        selected = [sample for example_hash in hashes if (sample := by_hash[example_hash].sample)]
        tuning = prompt_tuning.tune_domain(
            self._get_backend(),
            self._process_group,
            run.build_model(),
            self._domain,
            decode_samples(selected, run.spec, lambda *_: True, [], progress=trainer.progress),
            resolve_settings(self.method, trainer.settings) if self._try_prompts else None,
            run.use_augmentations,
            trainer.progress,
        )
        self._prompts = tuning.prompts
        self.domain_report = tuning.report
        fingerprint = run.spec.compute_fingerprint(tuning.prompts)
        if tuning.prompts is not None:
            run.stage_arrays(writer, {"prompts": tuning.prompts}, fingerprint)
        for example_hash, vector in tuning.vectors.items():
            writer.stage_vector((example_hash, fingerprint), vector)

    def _validate_shared_classes(self, transaction: Transaction) -> None:
        """Raise `DataError` if `transaction` would leave the domain pending, for lack of shared classes."""
        if not transaction.catalog.labels or self._domain in transaction.catalog.domains:
            return
        catalog = transaction.preview_catalog()
        if self._domain in catalog.pending_domains:
            pending = catalog.describe_pending_domain(self._domain)
            raise DataError(
                f"{pending.text} Add images of those classes from the new domain, and train again. "
                "Nothing was changed.",
                code="too_few_shared_classes",
                **pending.fields,
            )


def _match_run_option(run: Run, option: str, requested: str | None, stored: str) -> str:
    """Return `stored`, the run's value of `option`, or raise `DataError` if `requested` is another value."""
    if requested not in (None, stored):
        raise DataError(
            f"{run.path} uses the {option} {stored}, not {requested}. Omit --{option}, or start a new run.",
            code="run_option_conflict",
            option=option,
            current=stored,
            requested=requested,
        )
    return stored


def _resolve_domain(catalog: Catalog, requested: str | None) -> str:
    """Return the normalized `requested` name, or else the only domain of `catalog`."""
    if requested is not None:
        return validate_name(requested, "domain")
    domains = catalog.list_names("domain")
    if len(domains) > 1:
        raise DataError(
            f"This run has several domains: {format_names(domains)}. Choose one with --domain NAME.",
            code="domain_required",
            domains=list(domains),
        )
    return domains[0] if domains else DEFAULT_DOMAIN


def _get_unused_words_warnings(settings: Mapping[str, Any], examples: Iterable[NewExample]) -> list[Message]:
    unused_labels = sorted(settings.get("words", {}).keys() - {example.label for example in examples})
    if not unused_labels:
        return []
    text = f"--words names classes that are not in this data: {format_names(unused_labels)}."
    return [Message("words_unused", text, {"labels": unused_labels})]


def _record_fit(run: Run, writer: Writer, transaction: Transaction, fit: Fit, domain: str) -> None:
    """Stage the arrays of `fit`, and append the operation that assigns them to `domain`."""
    class_ids = tuple(label and transaction.resolve_id("class", label) for label in fit.labels)
    arrays_name = run.stage_arrays(writer, fit.arrays)
    domain_id = transaction.resolve_id("domain", domain)
    transaction.operations.append(Fitted(generate_operation_id(), domain_id, arrays_name, class_ids, fit.settings))
