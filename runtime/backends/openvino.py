"""The `openvino` back end, for x86 CPUs."""

import copy
import platform
import sys
import threading
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common.allocator import release_free_memory
from ..errors import require_extra
from ..store.bundle import Bundle
from ..store.graph_spec import STATIC_INT8, STEM, TAIL, GraphSpec, Shape, list_graph_names
from .base import CpuBackend, Outputs, UnsupportedBackendError, concatenate_outputs, wrap_backend_errors

# The numbers of images that repay compiling a graph for batches, and compiling it for single images again.
MIN_IMAGES_FOR_BATCH_CONFIG = 256
MIN_IMAGES_FOR_SINGLE_CONFIG = 64
_COMPILE_PROPERTIES = {
    "INFERENCE_PRECISION_HINT": "f32",  # It applies between the int8 layers, where bf16 is no faster.
    "ENABLE_CPU_PINNING": False,  # Otherwise two processes would be pinned to the same cores.
    "SNIPPETS_MODE": "DISABLE",  # Its fused kernels are hardly faster, and their rounding depends on the shapes.
}
# Quantized graphs are then computed in fp32, which is slower, but cannot saturate.
_DISABLE_INT8_KERNELS = {"LP_TRANSFORMS_MODE": "NO"}


class _CompileConfig(NamedTuple):
    """The settings that a graph is compiled for. Without `input_shapes`, the shapes are dynamic."""

    thread_count: int
    stream_count: int
    input_shapes: tuple[Shape, ...] = ()


class _CompiledGraph(NamedTuple):
    """A compiled model, and its inference requests that no call is using."""

    model: Any
    idle_requests: deque[Any]


def is_x86() -> bool:
    """Return whether the CPU architecture is x86-64."""
    return platform.machine().lower() in ("x86_64", "amd64")


@cache
def import_openvino() -> Any:
    """Import and return `openvino`, without its usage reporting.

    Raises:
        MissingExtraError: It is not installed.
    """
    # The import reports usage through openvino_telemetry, unless that module cannot be imported.
    should_block = "openvino_telemetry" not in sys.modules
    if should_block:
        sys.modules["openvino_telemetry"] = None  # pyright: ignore[reportArgumentType]
    try:
        with require_extra("openvino"):
            import openvino
    finally:
        if should_block:
            sys.modules.pop("openvino_telemetry", None)
    return openvino


@cache
def detect_int8_saturation() -> bool:
    """Return whether the largest 8-bit products saturate, as on x86 without VNNI, which sums pairs in 16 bits.

    The probe's OpenVINO core is freed on return. One that stayed alive would deadlock a forked child.
    """
    openvino = import_openvino()
    ops = openvino.opset13
    rows = np.full((8, 64), 255, np.float32)
    parameter = ops.parameter(rows.shape, np.float32)
    limits = [ops.constant(np.float32(limit)) for limit in (0, 255, 0, 255)]
    weights = ops.multiply(ops.convert(np.full((64, 16), 127, np.int8), np.float32), np.float32(0.5))
    sums = ops.matmul(ops.fake_quantize(parameter, *limits, 256), weights, False, False)
    with wrap_backend_errors("OpenVINO cannot compile a graph"):
        properties = _COMPILE_PROPERTIES | {"INFERENCE_NUM_THREADS": 1}
        probe = openvino.Core().compile_model(openvino.Model([sums], [parameter]), "CPU", properties)
    return not np.allclose(probe(rows)[0], 255 * 127 * 64 / 2, rtol=0.01)


def _has_static_graphs(bundle: Bundle) -> bool:
    return f"{STEM}.{STATIC_INT8}" in bundle.manifest.files


class _Graph:
    """One graph of the encoder. Each compiled configuration holds a copy of the weights, so few are kept."""

    def __init__(self, core: Any, path: Path, graph_spec: GraphSpec, properties: dict[str, Any]) -> None:
        self._core = core
        self._spec = graph_spec
        self._properties = properties
        self._failure_description = f"OpenVINO cannot load {path}"
        self._lock = threading.Lock()
        self._compiled: dict[_CompileConfig, _CompiledGraph] = {}
        self._evicted_configs: set[_CompileConfig] = set()
        self._requested_image_counts: Counter[_CompileConfig] = Counter()
        with wrap_backend_errors(self._failure_description):
            self._model = core.read_model(path)

    def compile_config(self, config: _CompileConfig) -> _CompiledGraph:
        """Return the graph compiled for `config`, and compile it if it is not cached."""
        if compiled := self._compiled.get(config):
            return compiled
        with self._lock, wrap_backend_errors(self._failure_description):
            if config not in self._compiled:
                model = self._model.clone()
                model.reshape(dict(zip(self._spec.inputs, map(list, config.input_shapes), strict=False)))
                threading_properties = {
                    "NUM_STREAMS": str(config.stream_count),
                    "INFERENCE_NUM_THREADS": config.thread_count,
                }
                compiled_model = self._core.compile_model(model, "CPU", self._properties | threading_properties)
                self._compiled = self._compiled | {config: _CompiledGraph(compiled_model, deque())}
                release_free_memory()
            return self._compiled[config]

    def evict_configs(self, kept_config: _CompileConfig) -> None:
        """Free all but `kept_config`, which has dynamic shapes. A configuration is evicted at most once."""
        with self._lock:
            evicted = self._compiled.keys() - self._evicted_configs - {kept_config}
            self._evicted_configs |= evicted
            self._compiled = {config: graph for config, graph in self._compiled.items() if config not in evicted}

    def select_config(
        self, inputs: Mapping[str, np.ndarray], thread_count: int, stream_count: int
    ) -> tuple[_CompileConfig, bool]:
        """Return the fastest configuration whose compilation has been repaid, and whether it must be compiled."""
        compiled = self._compiled
        image_count = len(next(iter(inputs.values())))
        single_shapes = tuple([(1, *inputs[name].shape[1:]) for name in self._spec.inputs])
        if "prompts" not in inputs:  # Convolutions are fastest with fixed shapes, one image at a time.
            config = _CompileConfig(thread_count, stream_count, single_shapes)
            return config, config not in compiled
        single_config = _CompileConfig(thread_count, 1, single_shapes)
        config = _CompileConfig(thread_count, stream_count) if stream_count > 1 or image_count > 2 else single_config
        if stream_count == 1 and config not in compiled:
            self._requested_image_counts[config] += image_count
            min_image_count = MIN_IMAGES_FOR_SINGLE_CONFIG if config.input_shapes else MIN_IMAGES_FOR_BATCH_CONFIG
            if self._requested_image_counts[config] <= min_image_count:
                dynamic_config = next((other for other in compiled if not other.input_shapes), single_config)
                config = single_config if single_config in compiled else dynamic_config
        return config, config not in compiled

    def run_inference(self, config: _CompileConfig, inputs: Mapping[str, np.ndarray]) -> Outputs:
        """Return the graph's outputs. A configuration with fixed shapes runs one image at a time."""
        model, idle_requests = self.compile_config(config)
        try:
            request = idle_requests.pop()
        except IndexError:
            request = model.create_infer_request()
        image_count = len(next(iter(inputs.values())))
        outputs = []
        with wrap_backend_errors("OpenVINO failed"):
            for rows in [slice(row, row + 1) for row in range(image_count)] if config.input_shapes else [slice(None)]:
                results = request.infer({name: values[rows] for name, values in inputs.items()}, share_inputs=True)
                outputs.append({name: results[name] for name in self._spec.outputs})
        idle_requests.append(request)
        return concatenate_outputs(outputs)


class OpenVinoBackend(CpuBackend):
    """Runs the graphs with OpenVINO: with fixed shapes for single images, and dynamic shapes for batches.

    It uses int8 kernels for a ViT's static int8 graphs on a CPU with VNNI, and for a CNN's int8 graph on any CPU,
    because its 7-bit weights cannot saturate. In every other case it computes in fp32.
    """

    name = "openvino"
    precisions = ("int8", "fp32", "fp16")
    batch_size = 4  # Twice as many are hardly faster, and take 40 MB more for each stream.
    min_bulk_image_count = 160

    @classmethod
    def is_accelerated(cls, bundle: Bundle) -> bool:
        """Return whether this CPU has VNNI, and `bundle` has a CNN or static graphs. With AVX2, `cpu` is faster."""
        has_suitable_graphs = _has_static_graphs(bundle) or not bundle.spec.supports_prompts
        return is_x86() and has_suitable_graphs and not detect_int8_saturation()

    def _load_graphs(self, threads_per_call: int) -> None:
        bundle = self._bundle
        spec = bundle.spec
        if not is_x86():
            raise UnsupportedBackendError(
                f"The openvino back end is for x86 CPUs, not {platform.machine()}.",
                code="backend_unsupported_cpu",
                machine=platform.machine(),
            )
        core = import_openvino().Core()
        core.set_property({"ENABLE_MMAP": False})  # Overwriting a mapped file would crash the process.
        variant = STATIC_INT8 if self.precision == "int8" and _has_static_graphs(bundle) else self.precision
        properties = _COMPILE_PROPERTIES
        if spec.supports_prompts and (variant != STATIC_INT8 or detect_int8_saturation()):
            properties = properties | _DISABLE_INT8_KERNELS
            self.batch_size = 1  # The rounding of fp32 kernels, and dynamic quantization, depend on the batch.

        def load_graph(graph_name: str) -> _Graph:
            role = f"{graph_name}.{variant}"
            graph_spec = bundle.manifest.graphs[role]
            graph = _Graph(core, bundle.get_verified_path(role), graph_spec, properties)
            for prompt_count in tail_prompt_counts if graph_name == TAIL else {0}:
                axis_lengths = {"batch": 1, "prompts": prompt_count, "tokens": spec.token_count or 0}
                shapes = tuple(tensor.resolve_shape(axis_lengths) for tensor in graph_spec.inputs.values())
                graph.compile_config(_CompileConfig(threads_per_call, 1, shapes))
            return graph

        tail_prompt_counts = {0, *(len(bundle.load_prompts(name)) for name in bundle.base.fingerprints.values())}
        graph_names = list_graph_names(spec)
        with ThreadPoolExecutor(len(graph_names)) as pool:
            graphs = pool.map(load_graph, graph_names)
            if variant == STATIC_INT8:  # Its weights are external data in the dynamic graphs' files.
                list(pool.map(bundle.get_verified_path, (f"{name}.int8" for name in graph_names)))
            self._graphs = dict(zip(graph_names, graphs, strict=True))
        self._total_thread_count = threads_per_call

    def _create_bulk_backend(self) -> "OpenVinoBackend":
        """Return a back end with one stream for each thread, which shares this one's graphs."""
        backend = copy.copy(self)
        backend.worker_count = self._thread_count
        backend._total_thread_count = self._thread_count
        backend._lock = threading.Lock()
        return backend

    def _run_graph(self, graph_name: str, inputs: Mapping[str, np.ndarray]) -> Outputs:
        graphs = self._graphs
        config, is_new = graphs[graph_name].select_config(inputs, self._total_thread_count, self.worker_count)
        if is_new and not config.input_shapes:
            # Evicting from both graphs first lowers the peak memory.
            for graph in graphs.values():
                graph.evict_configs(config)
            release_free_memory()
            for graph in graphs.values():
                graph.compile_config(config)
        return graphs[graph_name].run_inference(config, inputs)

    def _release_graphs(self) -> None:
        self._graphs = {}
