"""Building TensorRT engines with the API that versions 10.3 to 11 share, and caching them.

Loading an engine executes its code, so engines come only from the user's cache, and never from a bundle.
"""

import hashlib
import json
import logging
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..common.paths import get_cache_directory
from ..errors import BackendError, MissingExtraError
from ..store.bundle import Bundle
from ..store.embedding_spec import EmbeddingSpec
from ..store.graph_spec import GraphSpec, Shape
from .base import wrap_backend_errors
from .cuda import GpuInfo, get_gpu_info, is_jetson
from .gpu import list_gpu_roles
from .gpu_graph import get_axis_ranges

MIN_TENSORRT_VERSION = (10, 3)
BUILDER_VERSION = 1  # Increment it when the builder's settings change, so that cached engines are rebuilt.
Profile = dict[str, list[Shape]]  # For each input, its minimum, optimum and maximum shape.
Plans = dict[str, np.ndarray]  # For each graph, the bytes of its serialized engine.


def import_tensorrt() -> Any:
    """Import and return `tensorrt`.

    Raises:
        MissingExtraError: It is not installed.
        BackendError: There is no GPU, the import fails, or the version is older than `MIN_TENSORRT_VERSION`.
    """
    hint = f"Run: pip install --upgrade tensorrt-cu{get_gpu_info().cuda[0]}"
    if is_jetson():
        hint = (
            "It comes with JetPack 6.1 or later (sudo apt install nvidia-jetpack); create the venv with "
            "--system-site-packages."
        )
    with wrap_backend_errors("TensorRT cannot be imported"):
        try:
            trt = import_module("tensorrt")
        except ModuleNotFoundError as error:
            raise MissingExtraError(f"TensorRT is not installed. {hint}", code="tensorrt_missing") from error
        except ImportError as error:
            if "libnvdla" not in str(error):
                raise
            raise BackendError(
                f"TensorRT cannot be imported: {error}. Run: sudo apt install nvidia-l4t-dla-compiler; sudo ldconfig",
                code="tensorrt_dla_library_missing",
            ) from error
        if tuple(map(int, trt.__version__.split(".")[:2])) < MIN_TENSORRT_VERSION:
            raise BackendError(
                f"TensorRT {trt.__version__} is older than {'.'.join(map(str, MIN_TENSORRT_VERSION))}. {hint}",
                code="tensorrt_too_old",
                version=trt.__version__,
            )
    return trt


@cache  # TensorRT keeps a reference to its logger until the process exits.
def get_tensorrt_logger(trt: Any) -> Any:
    """Return the logger for the module `trt`. It forwards to the `cil` logger, and keeps the last `errors`."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: Any, message: str) -> None:
            is_error = int(severity) <= int(trt.ILogger.Severity.ERROR)
            if is_error:
                self.errors.append(message)
            logging.getLogger("cil").log(logging.ERROR if is_error else logging.DEBUG, "TensorRT: %s", message)

    return Logger()


def describe_tensorrt_failure(trt: Any, action: str) -> str:
    """Return a sentence for the failed `action`, with the causes that the module `trt` has logged, and clear those."""
    errors = get_tensorrt_logger(trt).errors
    cause = " ".join(errors).strip().rstrip(".") or "it gave no cause"
    errors.clear()
    return f"TensorRT {trt.__version__} cannot {action}: {cause}."


def create_profile(graph_spec: GraphSpec, spec: EmbeddingSpec) -> Profile:
    """Return the optimization profile for `graph_spec`, which is one graph of the encoder `spec`."""
    ranges = get_axis_ranges(spec)
    axis_lengths = [dict(zip(ranges, lengths, strict=True)) for lengths in zip(*ranges.values(), strict=True)]
    return {name: list(map(tensor.resolve_shape, axis_lengths)) for name, tensor in graph_spec.inputs.items()}


def build_plan(trt: Any, graph_path: Path, profile: Profile) -> np.ndarray:
    """Build a strongly typed engine, with a progress bar on a terminal.

    Args:
        trt: The TensorRT module.
        graph_path: The ONNX file. Its tensor types determine the precision.
        profile: The range of each input's shape.

    Returns:
        The serialized engine, as a uint8 array.

    Raises:
        BackendError: TensorRT cannot parse or build the graph.
    """
    from tqdm import tqdm  # Imported lazily, because most loads build nothing.

    cancelled = threading.Event()
    progress_bar = tqdm(desc=graph_path.name, disable=None, leave=False, unit=" steps")
    # A new thread has none of the caller's CUDA contexts, so TensorRT takes the first GPU's primary context.
    # On the main thread, TensorRT would also swallow a KeyboardInterrupt that is raised in one of its callbacks.
    with progress_bar, ThreadPoolExecutor(1) as pool:
        try:
            monitor = _create_progress_monitor(trt, progress_bar, cancelled)
            return pool.submit(_run_builder, trt, graph_path, profile, monitor).result()
        finally:
            cancelled.set()


def _run_builder(trt: Any, graph_path: Path, profile: Profile, monitor: Any) -> np.ndarray:
    logger = get_tensorrt_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph_path)):
        logger.errors.extend(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BackendError(
            f"{describe_tensorrt_failure(trt, f'read {graph_path}')} Use --backend cuda.",
            code="tensorrt_parse_failed",
            path=str(graph_path),
        )
    optimization_profile = builder.create_optimization_profile()
    for name, shapes in profile.items():
        optimization_profile.set_shape(name, *shapes)
    config = builder.create_builder_config()
    config.add_optimization_profile(optimization_profile)
    config.max_aux_streams = 0
    config.progress_monitor = monitor
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BackendError(
            f"{describe_tensorrt_failure(trt, f'build {graph_path}')} Free some GPU memory, or use --backend cuda.",
            code="tensorrt_build_failed",
            path=str(graph_path),
        )
    return np.frombuffer(plan, np.uint8).copy()


def _create_progress_monitor(trt: Any, progress_bar: Any, cancelled: threading.Event) -> Any:
    class ProgressMonitor(trt.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, step_count: int) -> None:
            progress_bar.set_postfix_str(phase, refresh=False)

        def step_complete(self, phase: str, step: int) -> bool:
            progress_bar.update()
            return not cancelled.is_set()

        def phase_finish(self, phase: str) -> None:
            pass

    return ProgressMonitor()


class EngineCacheEntry:
    """The cached engines for one encoder's graphs, one GPU model and one TensorRT version.

    Args:
        bundle: The bundle with the graphs. Its classes and domains are not part of the cache key.
        precision: The precision of the graphs.
        gpu: The GPU that the engines are for.
        tensorrt_version: The version of TensorRT.

    Attributes:
        path: The cache file.

    Raises:
        BackendError: The cache directory cannot be created.
    """

    def __init__(self, bundle: Bundle, precision: str, gpu: GpuInfo, tensorrt_version: str) -> None:
        roles = list_gpu_roles(bundle, precision)
        self._graph_names = list(roles)
        graph_hashes = [bundle.manifest.files[role].sha256 for role in roles.values()]
        profiles = {name: create_profile(bundle.manifest.graphs[role], bundle.spec) for name, role in roles.items()}
        key = json.dumps([BUILDER_VERSION, graph_hashes, tensorrt_version, gpu.name, gpu.capability, profiles])
        with _wrap_cache_errors():
            directory = get_cache_directory("engines")
        self.path = directory / f"{precision}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.plans"
        self._rejection_path = self.path.with_suffix(".rejected")

    def read_plans(self) -> Plans | None:
        """Return the cached plans, or None if they are missing or corrupt."""
        try:
            tensors = safetensors.numpy.load_file(self.path)
            plans = {name: tensors[name] for name in self._graph_names}
            return plans if np.array_equal(tensors["digest"], self._compute_digest(plans)) else None
        except (OSError, KeyError, safetensors.SafetensorError):
            return None

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other processes within the block. Every modification of the entry needs this lock."""
        from filelock import FileLock  # Imported lazily, because most loads build nothing.

        with _wrap_cache_errors(), FileLock(self.path.with_suffix(".lock")):
            yield

    def write_plans(self, plans: Plans) -> None:
        """Store `plans` atomically. After a power failure, their digest reveals an incomplete file."""
        temporary_path = self.path.with_suffix(".partial")
        try:
            temporary_path.write_bytes(safetensors.numpy.save(plans | {"digest": self._compute_digest(plans)}))
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def write_rejection(self, cause: str) -> None:
        """Record the `cause` of a failed reference check, so that later starts do not repeat the build."""
        self._rejection_path.write_text(cause, "utf-8")

    def read_rejection(self) -> str:
        """Return the cause that `write_rejection` recorded, or an empty string."""
        return self._rejection_path.read_text("utf-8", "replace") if self._rejection_path.exists() else ""

    def delete_files(self) -> None:
        """Delete the cached plans and any recorded rejection."""
        self.path.unlink(missing_ok=True)
        self._rejection_path.unlink(missing_ok=True)

    def _compute_digest(self, plans: Plans) -> np.ndarray:
        digest = hashlib.sha256(self.path.name.encode())  # The name is included, so that a renamed file is invalid.
        for name in self._graph_names:
            digest.update(plans[name].data)
        return np.frombuffer(digest.digest(), np.uint8)


@contextmanager
def _wrap_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(
            f"The engine cache cannot be written ({error}). Set CIL_CACHE to a writable directory.",
            code="engine_cache_unwritable",
        ) from error
