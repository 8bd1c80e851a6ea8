"""The comparison of a new file with `Classifier`, so that a difference between the two stops the export.

A bundle contains no photograph, and its synthetic images reach few branches of the head. So the graph is also cut in
two. The encoder runs in every domain, and the head runs on probes: vectors on, between and around the examples.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.backends.base import Backend, wrap_backend_errors
from ...runtime.backends.onnxruntime import import_onnxruntime
from ...runtime.errors import BackendError
from ...runtime.learning.model import EmbeddedBatch, Model
from ...runtime.results import Prediction
from ...runtime.scoring.statistics import ExampleTable
from ...runtime.scoring.whitening import compute_norms, normalize_rows
from .assembly import ClassifierGraph
from .head_graph import UNKNOWN_INDEX

# By the precision of the bundle's graphs. FP16 graphs are rounded differently once they are combined or converted.
_MAX_COSINE_DISTANCES = {"fp32": 1e-5, "fp16": 2e-3}
_MAX_IMAGE_SCORE_ERRORS = {"fp32": 1e-3, "fp16": 0.05}
_MAX_PROBE_SCORE_ERROR = 2e-4
_MAX_CONFIDENCE_ERROR = 0.01

_MAX_ROWS_PER_TABLE = 256
_PROBE_BATCH_SIZE = 128
_NOISE_LEVELS = (0.01, 1.0)  # The range of the norm of a probe's noise, relative to the probe's norm.
# Rounding may decide a probe that lies on a threshold. A real difference persists in all of its jittered copies.
_JITTER_LEVEL = 1e-3
_JITTER_COUNT = 12
_LOG_ERRORS_ONLY = 3


@dataclass(frozen=True)
class Probes:
    """Inputs for the head: unit `embeddings`, [probes, width], and their lookup `keys`, [probes, key_width]."""

    embeddings: np.ndarray
    keys: np.ndarray

    def __getitem__(self, rows: Any) -> "Probes":
        return Probes(self.embeddings[rows], self.keys[rows])

    def add_noise(self, levels: np.ndarray | float, rng: np.random.Generator) -> "Probes":
        """Return these probes with isotropic noise. `levels`, [probes], is its norm relative to each vector's."""

        def perturb_rows(rows: np.ndarray) -> np.ndarray:
            directions = normalize_rows(rng.standard_normal(rows.shape))
            return (rows + directions * (levels * compute_norms(rows))[:, None]).astype(np.float32)

        return Probes(normalize_rows(perturb_rows(self.embeddings)), perturb_rows(self.keys))


def generate_probes(model: Model, rng: np.random.Generator) -> Probes:
    """Return stored vectors of `model`, mixtures of pairs of them, and copies of them with little to much noise."""
    statistics = model.statistics

    def sample_rows(table: ExampleTable) -> ExampleTable:
        return table[rng.permutation(len(table))[:_MAX_ROWS_PER_TABLE]]

    tables = [sample_rows(table) for table in (statistics.groups, statistics.sample, statistics.corrections)]
    stored = Probes(
        normalize_rows(np.concatenate([table.embeddings for table in tables], dtype=np.float32)),
        np.concatenate([table.keys for table in tables], dtype=np.float32),
    )
    first, second = (stored[rng.integers(len(stored.keys), size=2 * _MAX_ROWS_PER_TABLE)] for _ in range(2))
    weights = rng.random((len(first.keys), 1), np.float32)
    mixed = Probes(
        normalize_rows(weights * first.embeddings + (1 - weights) * second.embeddings),
        weights * first.keys + (1 - weights) * second.keys,
    )
    noisy = first.add_noise(np.geomspace(*_NOISE_LEVELS, len(first.keys)), rng)
    parts = (stored, mixed, noisy)
    return Probes(np.concatenate([part.embeddings for part in parts]), np.concatenate([part.keys for part in parts]))


def verify_head(graph: ClassifierGraph, model: Model) -> None:
    """Check that `graph` gives the scores, the label and the confidence of `model` for every probe.

    Raises:
        BackendError: They differ.
    """
    session = _create_session(graph.builder.build_model([graph.keys, graph.embeddings], graph.outputs))

    def find_mismatches(probes: Probes) -> np.ndarray:
        batch = EmbeddedBatch(
            probes.embeddings, model.scorer.router.find_domains(probes.keys), probes.embeddings, probes.keys
        )
        predictions = model.decide_labels(batch, model.score_embeddings(batch))
        inputs = {graph.keys[0].name: probes.keys, graph.embeddings[0].name: probes.embeddings}
        scores, class_indices, confidences = session.run(None, inputs)
        is_match = _compute_score_errors(scores, predictions, model) <= _MAX_PROBE_SCORE_ERROR
        is_match &= class_indices == list_class_indices(predictions, model)
        is_match &= np.abs(confidences - [item.confidence for item in predictions]) <= _MAX_CONFIDENCE_ERROR
        return np.flatnonzero(~is_match)

    rng = np.random.default_rng(0)
    all_probes = generate_probes(model, rng)
    for start in range(0, len(all_probes.keys), _PROBE_BATCH_SIZE):
        probes = all_probes[start : start + _PROBE_BATCH_SIZE]
        for row in find_mismatches(probes):
            copies = probes[[row] * _JITTER_COUNT].add_noise(_JITTER_LEVEL, rng)
            if len(find_mismatches(copies)) == _JITTER_COUNT:
                raise _make_mismatch_error("head", "gives another score, label or confidence for the same embedding")


def verify_prompts(graph: ClassifierGraph, model: Model, backend: Backend[Any], pixels: np.ndarray) -> None:
    """Check that `graph` embeds the first image of `pixels` as `model` does on `backend`, in every domain.

    Raises:
        BackendError: They differ.
    """
    if graph.domain_indices is None:
        return
    session = _create_session(graph.builder.build_model([graph.pixels, graph.domain_indices], [graph.embeddings]))
    pixels = pixels[:1]
    for index, domain in enumerate(graph.domains):
        [embeddings] = session.run(None, {"pixels": pixels, graph.domain_indices[0].name: np.array([index], np.int64)})
        expected = model.embed_pixels(backend, pixels, domain).embeddings
        distance = 1 - float((embeddings * expected).sum())
        if not distance <= _MAX_COSINE_DISTANCES[backend.precision]:
            raise _make_mismatch_error("encoder", f"is off by a cosine distance of {distance:.2g} in domain {domain!r}")


def verify_file(path: Path, model: Model, backend: Backend[Any], pixels: np.ndarray) -> None:
    """Check that the file at `path` scores the images `pixels` as `model` does on `backend`.

    Raises:
        BackendError: They differ.
    """
    scores, _, _ = _create_session(str(path)).run(None, {"pixels": pixels})
    # The median is used because rounding may send a single image to another domain.
    error = float(np.median(_compute_score_errors(scores, model.classify_pixels(backend, pixels), model)))
    if not error <= _MAX_IMAGE_SCORE_ERRORS[backend.precision]:
        raise _make_mismatch_error("output", f"has scores that are off by {error:.2g}")


def list_class_indices(predictions: list[Prediction], model: Model) -> list[int]:
    """Return the `class_index` that corresponds to each of the `predictions` of `model`."""
    assert model.scorer.head is not None
    indices = model.scorer.head.class_indices
    return [UNKNOWN_INDEX if prediction.label is None else indices[prediction.label] for prediction in predictions]


def _compute_score_errors(scores: np.ndarray, predictions: list[Prediction], model: Model) -> np.ndarray:
    """Return the largest difference between each row of `scores` and the candidates of its prediction."""
    assert model.scorer.head is not None
    indices = model.scorer.head.class_indices
    columns = np.array([[indices[candidate.label] for candidate in item.candidates] for item in predictions])
    expected = np.array([[candidate.score for candidate in item.candidates] for item in predictions])
    return np.abs(np.take_along_axis(scores, columns, 1) - expected).max(1)


def _create_session(model: Any) -> Any:
    """Return a CPU session of ONNX Runtime for `model`, which is a path or a `ModelProto`."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    options.intra_op_num_threads = 1
    with wrap_backend_errors(f"ONNX Runtime {onnxruntime.__version__} cannot load the new ONNX file"):
        source = model if isinstance(model, str) else model.SerializeToString()
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _make_mismatch_error(part: str, difference: str) -> BackendError:
    return BackendError(
        f"The ONNX file was not written, because it differs from Classifier: its {part} {difference}. "
        "Run the bundle with cil instead, and report this as a bug.",
        code="onnx_verification_failed",
        part=part,
    )
