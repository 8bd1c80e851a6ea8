"""The one path that adds examples to a store. The device and the host differ only in their `AddStrategy`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np

from ..backends.base import Backend
from ..baselines.registry import Method
from ..common.formatting import format_count, format_names
from ..common.names import NEGATIVE_LABEL
from ..errors import DataError, Message
from ..images.loader import DecodedSample, Sample, decode_samples
from ..results import Lesson
from ..store.store import Store
from ..store.transaction import NewExample, Transaction
from ..store.writer import Writer
from .embedding import EmbeddedSample, Embedder
from .empty_scene import SceneSource, update_empty_scene
from .leave_one_out import validate_added_examples
from .model import ModelSnapshot
from .model_cache import ModelCache
from .sensor_range import get_clipping_warnings, resolve_sensor_range
from .side_effects import report_side_effects


@dataclass(frozen=True)
class StagedExamples:
    """Examples whose vectors are staged in a writer or already stored.

    Attributes:
        examples: The examples to record.
        clipped_fractions: For each image, the fraction of its pixels that lie outside the sensor range.
        warnings: The warnings from staging.
    """

    examples: list[NewExample]
    clipped_fractions: Sequence[float]
    warnings: Sequence[Message] = ()


class AddStrategy(ABC):
    """The steps of `add_examples` that differ between the device and the host.

    Args:
        method: The learning method of the store.

    Attributes:
        method: The learning method of the store.
    """

    def __init__(self, method: Method) -> None:
        self.method = method

    @abstractmethod
    def stage_examples(self, writer: Writer, samples: Iterable[Sample], errors: list[Message] | None) -> StagedExamples:
        """Assign each sample to a domain, embed it unless its vector is stored, and stage the vector.

        Args:
            writer: The writer of the store. The database is not locked yet.
            samples: The samples, with the sensor range applied.
            errors: A list that receives the error of each unreadable image, or None to raise the first one.

        Returns:
            The readable samples as examples.
        """

    def record_examples(
        self,
        transaction: Transaction,
        writer: Writer,
        examples: Sequence[NewExample],
        errors: Sequence[Message],
        warnings: Sequence[Message],
    ) -> Lesson:
        """Append the examples to the log. An override may append other operations, or raise to change nothing.

        Args:
            transaction: The open transaction.
            writer: The writer of that transaction.
            examples: The staged examples.
            errors: The errors of the unreadable images.
            warnings: The warnings so far.

        Returns:
            The result of `Transaction.add_examples`.
        """
        return transaction.add_examples(examples, errors, warnings, require_shared_classes=self.method.uses_shared_head)

    @abstractmethod
    def get_scene_source(self) -> SceneSource:
        """Return the images from which to infer the empty scene. It is called after the commit."""

    def load_model(self, store: Store) -> ModelSnapshot:
        """Return the model of the latest revision of `store`."""
        return ModelCache(store).model

    def validate_examples(self, lesson: Lesson, examples: Sequence[NewExample]) -> Lesson:
        """Return `lesson`, the result of adding `examples`, with any validation results. The default adds none."""
        return lesson


def add_examples(
    store: Store,
    samples: Iterable[Sample],
    strategy: AddStrategy,
    *,
    sensor_range: Sequence[float] | None = None,
    skip_unreadable: bool = False,
    warnings: Iterable[Message] = (),
) -> Lesson:
    """Embed labeled images, and commit them to a store as one change.

    Args:
        store: The run or the state.
        samples: The labeled images.
        strategy: The steps that are specific to the device or the host.
        sensor_range: The raw values that map to black and to white in images of more than 8 bits.
        skip_unreadable: Whether to list unreadable images in the result instead of raising.
        warnings: Earlier warnings to include in the result.

    Returns:
        The result of the operation.

    Raises:
        PictureError: An image is unreadable, and `skip_unreadable` is false. Nothing is changed.
        DataError: There are no images, or `sensor_range` cannot be used.
        StateError: The store cannot be written.
    """
    resolved_range = resolve_sensor_range(store.read_catalog(), samples, sensor_range)
    errors: list[Message] = []
    with store.open_writer() as writer:
        staged = strategy.stage_examples(writer, resolved_range.samples, errors if skip_unreadable else None)
        if not staged.examples and not errors:
            raise DataError("There are no images to add.", code="no_images")
        warnings = [
            *warnings,
            *staged.warnings,
            *resolved_range.warnings,
            *get_clipping_warnings(staged.clipped_fractions, resolved_range.sensor_range),
        ]
        with store.open_transaction(writer) as transaction:
            resolved_range.record_range(transaction)
            lesson = strategy.record_examples(transaction, writer, staged.examples, errors, warnings)

    has_class_examples = any(example.label != NEGATIVE_LABEL for example in staged.examples)
    if lesson.change and has_class_examples and strategy.method.uses_shared_head:
        scene_warnings = update_empty_scene(store, lesson.change, strategy.get_scene_source())
        lesson = replace(lesson, warnings=(*lesson.warnings, *scene_warnings))
    lesson = warn_of_overruled_negatives(store, lesson, staged.examples, strategy)
    return strategy.validate_examples(lesson, staged.examples)


def warn_of_overruled_negatives(
    store: Store, lesson: Lesson, examples: Sequence[NewExample], strategy: AddStrategy | None = None
) -> Lesson:
    """Report the negative examples that an added class overrules, and the added ones that a class overrules.

    Args:
        store: The run or the state, after the operation.
        lesson: The result of the operation.
        examples: The examples of the operation.
        strategy: The source of the model. By default it is built from `store`, if that has negative examples.

    Returns:
        `lesson`, with one additional warning if there are such negative examples.
    """
    if not examples or not any(label == NEGATIVE_LABEL for label, _ in store.read_catalog().counts):
        return lesson
    model = strategy.load_model(store) if strategy else ModelCache(store).model
    added_labels = {example.label for example in examples}
    added_hashes = {example.hash for example in examples}
    overruling_labels = [
        label
        for example_hash, label in model.scorer.overruled_negatives.items()
        if label in added_labels or example_hash in added_hashes
    ]
    if not overruling_labels:
        return lesson
    labels = sorted(set(overruling_labels))
    text = (
        f"The examples of {format_names(labels)} overrule {format_count(len(overruling_labels), 'negative example')} "
        "of the same appearance. An overruled example rejects only copies of its own image, until the class is removed."
    )
    warning = Message("negatives_overruled", text, {"count": len(overruling_labels), "labels": labels})
    return replace(lesson, warnings=(*lesson.warnings, warning))


class DeviceAddStrategy(AddStrategy):
    """Adds examples on a device: it looks up domains, flags corrections, stores crops and validates the result.

    Args:
        model_cache: The model cache of the state.
        backend: The back end that runs the encoder.
        domain: The domain of all samples, or None to look up each sample's domain.
        keep_crops: Whether to store a crop of each image.
        recheck_stored: Whether to embed an image that is already stored, so that it becomes a correction if it is
            misclassified.
        progress: Whether to show a progress bar.

    Raises:
        StateError: The state cannot be read.
    """

    def __init__(
        self,
        model_cache: ModelCache,
        backend: Backend,
        *,
        domain: str | None,
        keep_crops: bool,
        recheck_stored: bool,
        progress: bool,
    ) -> None:
        super().__init__(model_cache.method)
        self._model_cache = model_cache
        self._model = model_cache.refresh_model()  # The model before the operation.
        self._backend = backend
        self._domain = domain
        self._keep_crops = keep_crops
        self._recheck_stored = recheck_stored
        self._progress = progress

    def stage_examples(self, writer: Writer, samples: Iterable[Sample], errors: list[Message] | None) -> StagedExamples:
        """Stage the vectors and crops of `samples` in `writer`, and flag the misclassified ones as corrections."""
        if isinstance(samples, Sized):
            self._backend = self._backend.select_bulk_backend(len(samples))
        embedder = self._create_embedder()
        decoded_samples = decode_samples(
            samples, self._model.spec, self._should_embed, errors, self._keep_crops, self._progress
        )
        examples = []

        def collect_examples() -> Iterator[EmbeddedSample]:
            for embedded in embedder.embed_samples(decoded_samples, self._select_domain):
                sample = embedded.sample
                is_correction = self._is_misclassified(embedded)
                example = NewExample(
                    sample.hash, sample.label, embedded.domain, sample.name, is_correction, framing=sample.framing
                )
                examples.append(example)
                yield embedded

        staged_samples = embedder.stage_vectors(writer, collect_examples())
        return StagedExamples(examples, [staged.sample.clipped_fraction for staged in staged_samples])

    def get_scene_source(self) -> SceneSource:
        """Return the state's stored crops. An inferred scene gets its domain from the updated lookup."""
        database = self._model_cache.store.database
        router = self._model_cache.refresh_model().scorer.router  # A refresh may run the encoder, so it comes first.

        def find_domain(sample: DecodedSample, key: np.ndarray | None) -> str:
            assert key is not None
            return router.find_domain(key)

        def read_crop(example_hash: str) -> bytes:
            return database.read_crop(example_hash) or b""

        return SceneSource(self._create_embedder(), find_domain, database.list_crop_hashes(), read_crop)

    def load_model(self, store: Store) -> ModelSnapshot:
        """Return the latest model of `store` from the cache, which also puts it into service."""
        return self._model_cache.refresh_model()

    def validate_examples(self, lesson: Lesson, examples: Sequence[NewExample]) -> Lesson:
        """Put the updated model into service, and return `lesson` with the leave-one-out results of `examples`."""
        model = self._model_cache.refresh_model()
        return report_side_effects(self._model, model, validate_added_examples(model, lesson, examples))

    def _create_embedder(self) -> Embedder:
        backend = self._backend
        return Embedder(lambda: backend, self._model.spec, self._model.prompts, worker_count=backend.worker_count)

    def _get_fixed_domain(self, example_hash: str) -> str | None:
        """Return the requested domain, or else the active domain that the image is stored in, or else None."""
        if self._domain:
            return self._domain
        catalog = self._model.catalog
        group = catalog.get_group(example_hash)
        if group is None or group[1] in catalog.pending_domains:
            return None
        return group[1]

    def _should_embed(self, example_hash: str, label: str) -> bool:
        """Return whether an image must be embedded. One that is stored with the same label and domain need not be."""
        catalog = self._model.catalog
        if example_hash in catalog.examples:
            lacks_vector = example_hash in self._model.inactive_hashes
        else:
            lacks_vector = catalog.is_retracted(example_hash)
        is_stored = catalog.get_group(example_hash) == (label, self._get_fixed_domain(example_hash))
        return self._recheck_stored or lacks_vector or not is_stored

    def _select_domain(self, sample: DecodedSample, key: np.ndarray | None) -> str:
        domain = self._get_fixed_domain(sample.hash)
        if domain:
            return domain
        assert key is not None  # A sample that is not embedded is stored in an active domain.
        return self._model.scorer.router.find_domain(key)

    def _is_misclassified(self, embedded: EmbeddedSample) -> bool:
        """Return whether the model knows the sample's class in its domain, but predicts another label or none."""
        model = self._model
        label = embedded.sample.label
        if embedded.vector is None or label == NEGATIVE_LABEL or not self.method.uses_shared_head:
            return False
        if (label, embedded.domain) not in model.catalog.counts or embedded.domain not in model.domains:
            return False
        embedding, key = np.split(embedded.vector[: model.spec.vector_lengths[0]], [model.spec.embedding_width])
        return model.scorer.predict_label(embedding, embedded.domain, key).label != label
