"""Measurement of a bundle's latency, throughput and memory on this machine's back ends."""

import io
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import numpy as np
from PIL import Image

from ..backends import BACKENDS, open_backend
from ..backends.base import Backend, Outputs, StemOutput
from ..backends.cuda import get_used_gpu_memory, read_system_file
from ..backends.validation import validate_all_shapes
from ..classifier import Classifier
from ..common.concurrency import track_progress
from ..common.formatting import format_count
from ..errors import BackendError, CilError
from ..results import Prediction
from ..store.bundle import Bundle

STAGES: tuple[str, ...] = ("prepare", "stem", "lookup", "tail", "head", "total")
SINGLE_GRAPH_STAGES: tuple[str, ...] = ("prepare", "encoder", "lookup", "head", "total")
BATCH_SIZES = (1, 4, 16)
FRAME_SIZE = (640, 480)
_WARMUP_RUN_COUNT = 5


@dataclass(frozen=True)
class Latency:
    """The median and the 99th percentile of a stage's time, in milliseconds."""

    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Measurement:
    """The results for one back end.

    Attributes:
        backend: The back end's name.
        precision: The precision of its graphs.
        load_seconds: The time to load the back end and the state.
        latency: The time of each of `STAGES`, or for a CNN of `SINGLE_GRAPH_STAGES`, for one image.
        throughput: For each batch size, the preprocessed images that are classified in a second.
        memory_mb: The growth of this process's resident memory, or None without `/proc`.
        gpu_memory_mb: The growth of the whole GPU's used memory, or None for a CPU back end.
        reference_distance: The largest cosine distance from the trainer's outputs.
        same_best: The fraction of images whose best candidate is the baseline's, or None for the baseline itself.
        score_gap: The largest difference from the baseline's best score, or None for the baseline itself.
    """

    backend: str
    precision: str
    load_seconds: float
    latency: dict[str, Latency]
    throughput: dict[int, float]
    memory_mb: float | None
    gpu_memory_mb: float | None
    reference_distance: float
    same_best: float | None = None
    score_gap: float | None = None


@dataclass(frozen=True)
class Benchmark:
    """The result of `run_benchmark`.

    Attributes:
        encoder: The bundle's encoder.
        runs: The number of images behind each figure.
        pictures: A description of those images.
        baseline: The back end that the others' predictions are compared with, or None if only one was measured.
        backends: The measurements, in the order of `BACKENDS`.
        unusable: For each other back end, the reason why it was not measured.
    """

    encoder: str
    runs: int
    pictures: str
    baseline: str | None
    backends: list[Measurement]
    unusable: dict[str, str]


def run_benchmark(
    bundle: Bundle,
    state: Path | None = None,
    backend: str | None = None,
    threads: int | None = None,
    runs: int = 200,
    image_paths: Sequence[Path] = (),
) -> Benchmark:
    """Measure a bundle on one back end, or on all that work.

    Args:
        bundle: The bundle to measure.
        state: Its state, which is only read. The default is `BUNDLE.state.db`.
        backend: The name of the back end, or None for all.
        threads: The number of CPU threads, or None for the default.
        runs: The number of images for each figure.
        image_paths: The images to classify. By default, JPEGs are generated from the reference images.

    Returns:
        The measurements.

    Raises:
        CilError: The named back end cannot be used, or none can.
    """
    images = list(image_paths) or [_encode_frame(pixels) for pixels in bundle.tensors["reference.pixels"]]
    results: list[tuple[Measurement, list[Prediction]]] = []
    unusable = {}
    for name in [backend] if backend else BACKENDS:
        initial_memory = _get_resident_memory()
        initial_gpu_memory = _get_gpu_memory()
        start_time = perf_counter()
        try:
            opened = open_backend(bundle, name, threads)
        except CilError as error:
            if backend:
                raise
            unusable[name] = str(error)
            continue
        timed = _TimedBackend(opened, STAGES if bundle.spec.supports_prompts else SINGLE_GRAPH_STAGES)
        with closing(opened), Classifier(bundle, cast(Backend[Any], timed), state, read_only=True) as classifier:
            measurement = Measurement(
                backend=opened.name,
                precision=opened.precision,
                load_seconds=round(perf_counter() - start_time, 3),
                latency=_measure_latency(classifier, timed, images, runs),
                throughput={size: _measure_throughput(classifier, images, size, runs) for size in BATCH_SIZES},
                memory_mb=_compute_growth_mb(initial_memory, _get_resident_memory()),
                gpu_memory_mb=_compute_growth_mb(initial_gpu_memory, _get_gpu_memory()) if opened.uses_gpu else None,
                reference_distance=validate_all_shapes(opened, bundle),
            )
            results.append((measurement, classifier.classify_many(images)))
    if not results:
        raise BackendError(
            " ".join([f"No back end can run {bundle.path}.", *dict.fromkeys(unusable.values())]),
            code="no_usable_backend",
            failed=list(unusable),
        )
    baseline, expected = results.pop()
    measurements = [_add_agreement(measurement, predictions, expected) for measurement, predictions in results]
    generated_description = f"{len(images)} generated JPEGs of {FRAME_SIZE[0]} x {FRAME_SIZE[1]}"
    return Benchmark(
        encoder=bundle.spec.encoder,
        runs=runs,
        pictures=format_count(len(images), "image") if image_paths else generated_description,
        baseline=baseline.backend if measurements else None,
        backends=[*measurements, baseline],
        unusable=unusable,
    )


class _TimedBackend:
    """A proxy for a back end that accumulates each stage's time in `seconds`, over all passes of the encoder."""

    def __init__(self, backend: Backend[Any], stages: Sequence[str]) -> None:
        self._backend = backend
        self.stages = stages
        self.is_timing = False
        self.reset_timer()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def reset_timer(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(self.stages, 0.0)
        self._stage_start = perf_counter()

    def end_stage(self, stage: str) -> None:
        now = perf_counter()
        self.seconds[stage] += now - self._stage_start
        self._stage_start = now

    def run_encoder(self, pixels: np.ndarray) -> Outputs:
        if not self.is_timing:
            return self._backend.run_encoder(pixels)
        if "stem" in self.stages:
            stem_output = self.run_stem(pixels)
            return {"key": stem_output.keys} | self.run_tail(stem_output, [None] * len(pixels))
        outputs = self._backend.run_encoder(pixels)
        self.end_stage("encoder")
        return outputs

    def run_stem(self, pixels: np.ndarray, prompts: np.ndarray | None = None) -> StemOutput[Any]:
        self.end_stage("lookup")  # A method with two passes looks up the domain between them.
        stem_output = self._backend.run_stem(pixels, prompts)
        self.end_stage("stem")
        return stem_output

    def run_tail(self, stem_output: StemOutput[Any], prompts: Sequence[np.ndarray | None]) -> Outputs:
        self.end_stage("lookup")
        outputs = self._backend.run_tail(stem_output, prompts)
        self.end_stage("tail")
        return outputs


def _measure_latency(
    classifier: Classifier, timed: _TimedBackend, images: Sequence[Any], run_count: int
) -> dict[str, Latency]:
    rows = []
    model = classifier.model
    timed.is_timing = True
    total_count = _WARMUP_RUN_COUNT + run_count
    for image in track_progress(islice(cycle(images), total_count), classifier.backend.name, total_count):
        timed.reset_timer()
        pixels = classifier.pixels(image)
        timed.end_stage("prepare")
        batch = model.embed_pixels(classifier.backend, pixels[None])
        timed.end_stage("lookup")  # Without prompts, it follows the encoder.
        model.decide_labels(batch, model.score_embeddings(batch))
        timed.end_stage("head")
        timed.seconds["total"] = sum(timed.seconds.values())
        rows.append([timed.seconds[stage] for stage in timed.stages])
    timed.is_timing = False
    percentiles = np.percentile(1000 * np.array(rows[_WARMUP_RUN_COUNT:]), (50, 99), axis=0).round(3)
    return {stage: Latency(*pair) for stage, pair in zip(timed.stages, percentiles.T.tolist(), strict=True)}


def _measure_throughput(classifier: Classifier, images: Sequence[Any], batch_size: int, image_count: int) -> float:
    pixels = np.array([classifier.pixels(image) for image in islice(cycle(images), batch_size)])
    classifier.classify_pixels(pixels)  # Warm up.
    call_count = max(1, image_count // batch_size)
    start_time = perf_counter()
    for _ in range(call_count):
        classifier.classify_pixels(pixels)
    return round(call_count * batch_size / (perf_counter() - start_time), 1)


def _add_agreement(measurement: Measurement, predictions: list[Prediction], expected: list[Prediction]) -> Measurement:
    """Return `measurement` with `same_best` and `score_gap` set, unless the bundle has no classes."""
    pairs = [
        (prediction.candidates[0], expected_prediction.candidates[0])
        for prediction, expected_prediction in zip(predictions, expected, strict=True)
        if prediction.candidates
    ]
    if not pairs:
        return measurement
    same_best = sum(first.label == second.label for first, second in pairs) / len(pairs)
    score_gap = max(abs(first.score - second.score) for first, second in pairs)
    return replace(measurement, same_best=same_best, score_gap=round(score_gap, 6))


def _encode_frame(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize(FRAME_SIZE, Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _get_resident_memory() -> int | None:
    page_counts = read_system_file("proc/self/statm").split()
    return int(page_counts[1]) * os.sysconf("SC_PAGE_SIZE") if page_counts else None


def _get_gpu_memory() -> int | None:
    try:
        return get_used_gpu_memory()
    except BackendError:
        return None


def _compute_growth_mb(initial_bytes: int | None, final_bytes: int | None) -> float | None:
    if initial_bytes is None or final_bytes is None:
        return None
    return round((final_bytes - initial_bytes) / 1e6, 1)
