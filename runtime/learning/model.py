"""The model that classifies preprocessed images in three steps: embed, score and decide."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from ..backends.base import Backend
from ..baselines.registry import Method
from ..common.names import DEFAULT_DOMAIN
from ..errors import DataError
from ..results import CalibrationStatus, Prediction
from ..scoring.rejection import ClassScores
from ..scoring.scorer import Scorer
from ..scoring.search import IndexBuilder
from ..scoring.statistics import ExampleTable, Group, Statistics, group_indices
from ..scoring.whitening import normalize_rows
from ..store.catalog import Catalog, Fit
from ..store.embedding_spec import EmbeddingSpec
from ..store.listing import get_fixed_calibration_status
from .accumulator import GroupIndex
from .drift import DriftMonitor
from .tables import decode_hashes


@dataclass(frozen=True)
class EmbeddedBatch:
    """A batch of images after the encoder.

    Attributes:
        embeddings: The unit-length embeddings that the head reads, [images, width].
        domains: The domain in which each image is classified.
        ranker_inputs: The vectors that a baseline's ranker reads, [images, width]. They differ from `embeddings`
            only for a method that makes a second encoder pass.
        keys: The lookup keys, [images, key_width], or None for cached embeddings.
    """

    embeddings: np.ndarray
    domains: Sequence[str]
    ranker_inputs: np.ndarray
    keys: np.ndarray | None = None


def run_encoder(
    backend: Backend,
    pixels: np.ndarray,
    select_domains: Callable[[np.ndarray], Sequence[str]],
    prompts: Mapping[str, np.ndarray],
    stem_prompts: np.ndarray | None = None,
) -> tuple[Sequence[str], np.ndarray, np.ndarray]:
    """Run the encoder, and look up each image's domain. With prompts, the lookup runs between the stem and the tail.

    Args:
        backend: The back end that runs the encoder.
        pixels: The preprocessed images, uint8 [images, size, size, 3].
        select_domains: Maps the lookup keys to the domain of each image.
        prompts: The tail prompts of each domain that has any, [length, token_width].
        stem_prompts: The input prompts of each image, [images, length, token_width], or None.

    Returns:
        The domains; the lookup keys, [images, key_width]; and the tail's unnormalized outputs, [images, width].
    """
    if not prompts and stem_prompts is None:
        outputs = backend.run_encoder(pixels)
        return select_domains(outputs["key"]), outputs["key"], outputs["embedding"]
    with backend.acquire_inference_lock():
        stem = backend.run_stem(pixels, stem_prompts)
        domains = select_domains(stem.keys)
        outputs = backend.run_tail(stem, [prompts.get(domain) for domain in domains])
    return domains, stem.keys, outputs["embedding"]


def normalize_outputs(outputs: np.ndarray, output_widths: Sequence[int]) -> np.ndarray:
    """Convert the tail's outputs to embeddings, in which each output has the same norm.

    Args:
        outputs: The concatenated outputs, [images, width].
        output_widths: The width of each output.

    Returns:
        Unit vectors, [images, width].
    """
    bounds = pairwise(accumulate(output_widths, initial=0))
    parts = [normalize_rows(outputs[:, start:end]) for start, end in bounds]
    return np.concatenate(parts, axis=1) / np.float32(len(parts) ** 0.5)


class Model:
    """An immutable classifier that is built from statistics and arrays, for any method.

    Args:
        spec: The embedding spec of the examples.
        method: The learning method.
        statistics: The statistics of all examples.
        domains: The active domain names, oldest first.
        fits: A baseline method's fit for each domain.
        prompts: The tail prompts of each domain that has any.
        calibration: The threshold and the parameters of a stored calibration, or None.
        index_builder: The source of a search index for very many classes, or None.
        adapter_hashes: The examples that the encoder's adapter was trained on.

    Attributes:
        spec: The embedding spec of the examples.
        method: The learning method.
        statistics: The statistics of all examples.
        domains: The active domain names.
        prompts: The tail prompts of each domain that has any.
        scorer: The head, the domain lookup and the rejection rules.
        ranker: A baseline method's classifier, or None if the head's ranking is final.
        calibration_status: The state of the calibration, or None if there is none.
    """

    def __init__(
        self,
        spec: EmbeddingSpec,
        method: Method,
        statistics: Statistics,
        domains: Sequence[str],
        fits: Mapping[str, Fit],
        prompts: Mapping[str, np.ndarray] | None = None,
        *,
        calibration: tuple[float | None, Mapping[str, float]] | None = None,
        index_builder: IndexBuilder | None = None,
        adapter_hashes: Set[str] = frozenset(),
    ) -> None:
        self.spec = spec
        self.method = method
        self.statistics = statistics
        self.domains = list(domains)
        self.prompts = prompts or {}
        self.calibration_status: CalibrationStatus | None = None
        self.ranker = method.create_ranker(statistics, fits)
        self.scorer = Scorer(
            statistics,
            domains,
            spec,
            calibration=calibration,
            index_builder=index_builder,
            adapter_hashes=adapter_hashes,
            routed_domains=method.select_routed_domains(domains),
        )

    def classify_pixels(self, backend: Backend, pixels: np.ndarray, domain: str | None = None) -> list[Prediction]:
        """Classify preprocessed images.

        Args:
            backend: The back end that runs the encoder.
            pixels: The images, uint8 [images, size, size, 3].
            domain: The domain of all the images, or None to look up each image's domain.

        Returns:
            One prediction for each image.
        """
        batch = self.embed_pixels(backend, pixels, domain)
        return self.decide_labels(batch, self.score_embeddings(batch))

    def classify_embeddings(self, embeddings: np.ndarray, domains: Sequence[str]) -> list[Prediction]:
        """Classify cached embeddings, with a method that makes no second encoder pass.

        Args:
            embeddings: Unit vectors, [images, width].
            domains: The domain of each embedding.

        Returns:
            One prediction for each embedding.
        """
        batch = EmbeddedBatch(embeddings, domains, embeddings)
        return self.decide_labels(batch, self.score_embeddings(batch))

    def embed_pixels(self, backend: Backend, pixels: np.ndarray, domain: str | None = None) -> EmbeddedBatch:
        """Run the encoder on preprocessed images.

        Args:
            backend: The back end that runs the encoder.
            pixels: The images, uint8 [images, size, size, 3].
            domain: The domain of all the images, or None to look up each image's domain.

        Returns:
            The input of `score_embeddings` and `decide_labels`.
        """
        domain = self.resolve_domain(domain)

        def select_domains(keys: np.ndarray) -> list[str]:
            return [domain] * len(keys) if domain else self.scorer.router.find_domains(keys)

        domains, keys, outputs = run_encoder(backend, pixels, select_domains, self.prompts)
        embeddings = normalize_outputs(outputs, [output.width for output in self.spec.outputs])
        if self.ranker is None:
            return EmbeddedBatch(embeddings, domains, embeddings, keys)

        domains = [self.ranker.select_domain(embedding, domain) for embedding in embeddings]
        ranker_inputs = embeddings.copy()
        for name, indices in group_indices(domains).items():
            input_prompts = self.ranker.get_input_prompts(name)
            if input_prompts is not None:
                ranker_inputs[indices] = _run_second_pass(backend, pixels[indices], name, input_prompts)
        return EmbeddedBatch(embeddings, domains, ranker_inputs, keys)

    def score_embeddings(self, batch: EmbeddedBatch) -> list[ClassScores]:
        """Return the head's scores for each image in `batch`."""
        return self.scorer.score_embeddings(batch.embeddings, batch.domains, batch.keys)

    def decide_labels(self, batch: EmbeddedBatch, scores: Sequence[ClassScores]) -> list[Prediction]:
        """Return the prediction for each image in `batch`, by applying the rejection rules to its `scores`."""
        predictions = self.scorer.decide_labels(scores, batch.domains)
        if self.ranker is not None:
            predictions = list(map(self.ranker.rerank_candidates, predictions, batch.ranker_inputs))
        return list(map(self.gate_prediction, predictions))

    def get_coverage(self) -> float | None:
        """Return the fraction of the calibration's held-out images that get a label, or None if there are none."""
        return self.calibration_status.coverage if self.calibration_status else None

    def gate_prediction(self, prediction: Prediction) -> Prediction:
        """Return `prediction` as unknown if its confidence is below the minimum or the calibration is unusable."""
        if self.calibration_status and prediction.domain in self.calibration_status.unusable_domains:
            return replace(prediction, label=None, reason="calibration_unusable")
        rule = self.scorer.rules.get(prediction.domain)
        if prediction.label is not None and rule and prediction.confidence < rule.min_confidence:
            return replace(prediction, label=None, reason="low_confidence")
        return prediction

    def resolve_domain(self, domain: str | None) -> str | None:
        """Return `domain` unchanged. A model that has a catalog validates and normalizes it."""
        return domain

    def fill_empty_boxes(
        self, crops: Sequence[object | None], predictions: Iterable[Prediction], domain: str | None
    ) -> list[Prediction]:
        """Insert an unknown prediction for each box that contains no pixel.

        Args:
            crops: The preprocessed crop of each box, or None for an empty box.
            predictions: The predictions of the crops that are not None, in order.
            domain: The domain to report for an empty box. The default is the oldest domain.

        Returns:
            One prediction for each box.
        """
        remaining_predictions = iter(predictions)
        empty_prediction = Prediction(None, 0.0, domain or self.domains[0], (), reason="empty_box")
        return [empty_prediction if crop is None else next(remaining_predictions) for crop in crops]


def _run_second_pass(backend: Backend, pixels: np.ndarray, domain: str, input_prompts: np.ndarray) -> np.ndarray:
    """Return the encoder's unnormalized outputs for `pixels`, with `input_prompts` before the stem."""
    stem_prompts = np.array([input_prompts] * len(pixels))
    _, _, outputs = run_encoder(backend, pixels, lambda keys: [domain] * len(keys), {}, stem_prompts)
    return outputs


class ModelSnapshot(Model):
    """The model of a run or a state at one revision. A change to the store creates a new snapshot.

    Args:
        catalog: The catalog at that revision.
        method: The learning method.
        statistics: The statistics of the catalog's active examples.
        load_arrays: Loads the store's prompts and fits by name.
        group_index: The groups of the examples that the store itself contains.
        inactive_hashes: The examples that have no vector for the current embedding spec, and are ignored.
        index_builder: The source of a search index for very many classes, or None.
        drift_monitor: Receives the lookup key of each classified image. The snapshots of one store share it.

    Attributes:
        catalog: The catalog at that revision.
        inactive_hashes: The examples that are ignored.
    """

    def __init__(
        self,
        catalog: Catalog,
        method: Method,
        statistics: Statistics,
        load_arrays: Callable[[str], dict[str, np.ndarray]],
        group_index: GroupIndex,
        inactive_hashes: Set[str],
        index_builder: IndexBuilder | None = None,
        drift_monitor: DriftMonitor | None = None,
    ) -> None:
        self.catalog = catalog
        self._drift_monitor = drift_monitor or DriftMonitor()
        self.inactive_hashes = inactive_hashes
        self._group_index = group_index
        spec = catalog.spec

        # A fixed threshold applies only to the embedding spec that it was measured with.
        calibration = None
        status, warnings = get_fixed_calibration_status(catalog)
        if catalog.fixed_calibration and status != "unusable":
            calibration = (catalog.fixed_calibration.threshold, catalog.fixed_calibration.parameters)
        adapter_examples = spec.encoder_config.adapter_examples
        adapter_hashes = decode_hashes(load_arrays(adapter_examples)["hashes"]) if adapter_examples else ()
        super().__init__(
            spec,
            method,
            statistics,
            catalog.domains or [DEFAULT_DOMAIN],
            catalog.load_fits(load_arrays) if len(statistics.groups) else {},
            load_domain_prompts(catalog, load_arrays),
            calibration=calibration,
            index_builder=index_builder,
            adapter_hashes=frozenset(adapter_hashes),
        )
        rules = self.scorer.rules
        if any(rule.min_confidence != catalog.min_confidence for rule in rules.values()):
            rules = {domain: replace(rule, min_confidence=catalog.min_confidence) for domain, rule in rules.items()}
            self.scorer = self.scorer.replace_rules(rules)
        if status:
            unusable_domains = tuple(self.domains) if status == "unusable" else ()
            self.calibration_status = CalibrationStatus(
                status, unusable_domains=unusable_domains, warnings=tuple(warnings)
            )

    def decide_labels(self, batch: EmbeddedBatch, scores: Sequence[ClassScores]) -> list[Prediction]:
        """Return the prediction for each image in `batch` from its `scores`, and count the images as recent."""
        if batch.keys is not None:
            self._drift_monitor.recent_keys.extend(batch.keys.astype(np.float32))
        return super().decide_labels(batch, scores)

    def compute_out_of_domain_fraction(self) -> float | None:
        """Return the fraction of the recent images that lie far from every domain, or None if it is not measurable."""
        return self._drift_monitor.compute_out_of_domain_fraction(self.statistics.sample)

    def apply_calibration(self, scorer: Scorer, status: CalibrationStatus) -> "ModelSnapshot":
        """Return a copy of this model that has the calibrated `scorer` and its `status`."""
        model = copy.copy(self)
        model.scorer = scorer
        model.calibration_status = status
        return model

    def resolve_domain(self, domain: str | None) -> str | None:
        """Validate the domain that a caller requests for a classification.

        Args:
            domain: A domain name, or None for the automatic lookup.

        Returns:
            The stored spelling of the name, or None.

        Raises:
            DataError: The domain does not exist, or is not active yet.
        """
        if domain is None or domain in self.domains:
            return domain
        domain = self.catalog.resolve_name("domain", domain)
        if domain in self.catalog.pending_domains:
            message = self.catalog.describe_pending_domain(domain)
            raise DataError(message.text, code="domain_pending", **message.fields)
        return domain

    def load_group(self, group: Group, max_count: int | None = None) -> ExampleTable | None:
        """Load the examples of a group that are in the store, which excludes those of a bundle.

        Args:
            group: A (label, domain) pair.
            max_count: The number of examples to load, in hash order. The default is all.

        Returns:
            The examples with their weights, or None if there are none or their domain is not active.

        Raises:
            MissingVectorsError: Another process has purged the vectors.
        """
        return self._group_index.load_group(group, max_count)


def load_domain_prompts(catalog: Catalog, load_arrays: Callable[[str], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the tail prompts of each domain in `catalog` that has any, read with the store's `load_arrays`."""
    return {domain: load_arrays(fingerprint)["prompts"] for domain, fingerprint in catalog.fingerprints.items()}
