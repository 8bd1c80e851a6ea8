"""The `cpu` and `cuda` back ends, which run on ONNX Runtime."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from typing import Any

import numpy as np

from ..errors import BackendError, MissingExtraError, require_extra
from ..store.bundle import Bundle
from ..store.graph_spec import STATIC_INT8, GraphSpec, Shape, list_graph_names
from .base import CpuBackend, Outputs, wrap_backend_errors
from .cuda import CudaStream, is_jetson, pin_requirement_to_driver
from .gpu import GpuBackend, list_gpu_roles
from .gpu_graph import AxisLengths, AxisRange, GpuGraph, get_axis_ranges

CUDA_PROVIDER = "CUDAExecutionProvider"
# By default the arena doubles as it grows, and takes memory that the caller's detector may need.
_CUDA_PROVIDER_OPTIONS = {"device_id": 0, "arena_extend_strategy": "kSameAsRequested"}
_LOG_ERRORS_ONLY = 3
# A thread spins this long between operators, and then sleeps. With the default, it starves the other threads of the
# call whenever another process occupies a core. Versions of ONNX Runtime without this setting ignore it.
_SPIN_MICROSECONDS = 20
_FIRST_UNSUPPORTED_PYTHON = (3, 15)  # The same bound as in pyproject.toml.


def import_onnxruntime() -> Any:
    """Import and return `onnxruntime`, with its telemetry disabled.

    Raises:
        MissingExtraError: It is not installed.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with require_extra("cpu"):
        try:
            import onnxruntime
        except ModuleNotFoundError as error:
            if sys.version_info < _FIRST_UNSUPPORTED_PYTHON:
                raise
            raise MissingExtraError(
                "onnxruntime is not installed, and it has no build for this version of Python. To classify on an x86 "
                'CPU, run pip install ".[openvino]" in the cil source directory, and use --backend auto or openvino. '
                "To export, or on another CPU, use Python 3.14.",
                code="onnxruntime_unavailable",
            ) from error
    return onnxruntime


def import_gpu_onnxruntime() -> Any:
    """Import and return a build of `onnxruntime` that has the CUDA provider.

    Raises:
        MissingExtraError: No such build is installed.
        BackendError: The import fails.
    """
    with wrap_backend_errors("ONNX Runtime cannot be imported"), suppress(MissingExtraError):
        onnxruntime = import_onnxruntime()
        if CUDA_PROVIDER in onnxruntime.get_available_providers():
            return onnxruntime
    raise MissingExtraError(
        f"No ONNX Runtime with a CUDA provider is installed. {get_cuda_hint()}", code="cuda_provider_missing"
    )


def get_cuda_hint() -> str:
    """Return the instructions for installing an ONNX Runtime that can use this machine's GPU."""
    if is_jetson():
        return "On a Jetson, use the tensorrt back end, which does not need it."
    requirement = pin_requirement_to_driver("onnxruntime-gpu[cuda,cudnn]")
    return f"Run: pip uninstall onnxruntime onnxruntime-gpu; pip install {requirement}"


class OnnxRuntimeCpuBackend(CpuBackend):
    """Runs the graphs with ONNX Runtime's CPU provider."""

    name = "cpu"
    precisions = ("int8", "fp32", "fp16")
    batch_size = 1  # Dynamic int8 quantization uses one scale for the whole batch, so batches would affect results.
    min_bulk_image_count = 64

    def _load_graphs(self, threads_per_call: int) -> None:
        bundle = self._bundle
        roles = {name: f"{name}.{self.precision}" for name in list_graph_names(bundle.spec)}
        with ThreadPoolExecutor(len(roles)) as pool:
            # The files are hashed during the import.
            paths = pool.map(bundle.get_verified_path, roles.values())
            onnxruntime = import_onnxruntime()
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads_per_call
            options.log_severity_level = _LOG_ERRORS_ONLY
            # Otherwise the threads spin after each call, on cores that the other graph or the caller needs.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
            # A CNN's int8 weights have 7 bits, so their products cannot saturate.
            can_saturate = bundle.spec.supports_prompts and self.precision in ("int8", STATIC_INT8)
            if can_saturate and _detect_int8_saturation(bundle, options):
                options.add_session_config_entry("session.x64quantprecision", "1")  # Unsigned weights do not saturate.
            sessions = [_create_cpu_session(str(path), options, str(path)) for path in paths]
        self._sessions: dict[str, Any] = dict(zip(roles, sessions, strict=True))
        self._output_names = {name: list(bundle.manifest.graphs[role].outputs) for name, role in roles.items()}

    def _run_graph(self, graph_name: str, inputs: Mapping[str, np.ndarray]) -> Outputs:
        names = self._output_names[graph_name]
        with wrap_backend_errors("ONNX Runtime failed"):
            return dict(zip(names, self._sessions[graph_name].run(names, inputs), strict=True))

    def _release_graphs(self) -> None:
        self._sessions = {}


def _detect_int8_saturation(bundle: Bundle, options: Any) -> bool:
    """Return whether the largest 8-bit products saturate, as on x86 without VNNI, which sums pairs in 16 bits."""
    probe = _create_cpu_session(bundle.tensors["probe"].tobytes(), options, f"the saturation probe of {bundle.path}")
    rows = np.full(probe.get_inputs()[0].shape, 255, np.uint8)
    expected_sum = 255 * 127 * len(rows[0])
    return bool((probe.run(None, {"rows": rows})[0] != expected_sum).any())


def _create_cpu_session(graph: str | bytes, options: Any, description: str) -> Any:
    onnxruntime = import_onnxruntime()
    with wrap_backend_errors(f"ONNX Runtime {onnxruntime.__version__} cannot load {description}"):
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class OnnxRuntimeCudaBackend(GpuBackend):
    """Runs the graphs with ONNX Runtime's CUDA provider. The arguments are those of `GpuBackend`."""

    name = "cuda"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None) -> None:
        super().__init__(bundle, precision, threads)
        onnxruntime = import_gpu_onnxruntime()
        axis_ranges = get_axis_ranges(bundle.spec)

        def load_graphs(stream: CudaStream) -> dict[str, GpuGraph]:
            if hasattr(onnxruntime, "preload_dlls"):  # Since 1.21, it finds the CUDA and cuDNN that pip installed.
                onnxruntime.preload_dlls()
            return {
                name: _CudaSession(
                    str(bundle.get_verified_path(role)), bundle.manifest.graphs[role], stream, axis_ranges
                )
                for name, role in list_gpu_roles(bundle, precision).items()
            }

        # ONNX Runtime prints its diagnostics to stdout, which is reserved for results.
        with wrap_backend_errors("ONNX Runtime cannot load the graphs on the GPU"), redirect_stdout(sys.stderr):
            self._open_graphs(bundle, load_graphs)


class _CudaSession(GpuGraph):
    """The graph in the file `path`, as a session that computes on the back end's stream and in its buffers."""

    def __init__(
        self, path: str, graph_spec: GraphSpec, stream: CudaStream, axis_ranges: Mapping[str, AxisRange]
    ) -> None:
        self._session: Any = None
        self._binding: Any = None
        super().__init__(graph_spec, stream, axis_ranges)
        onnxruntime = import_onnxruntime()
        self._session = _create_cuda_session(onnxruntime, path, stream)
        self._binding = self._session.io_binding()
        self._bound_shapes: dict[str, Shape] = {}
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def enqueue_inference(self, axis_lengths: AxisLengths) -> None:
        with wrap_backend_errors("ONNX Runtime failed on the GPU"):
            for name, tensor in self._tensors.items():
                shape = tensor.resolve_shape(axis_lengths)
                if shape != self._bound_shapes.get(name):
                    bind_tensor = self._binding.bind_input if name in self.spec.inputs else self._binding.bind_output
                    bind_tensor(name, "cuda", 0, np.dtype(tensor.dtype).type, shape, self.addresses[name])
                    self._bound_shapes[name] = shape
            self._session.run_with_iobinding(self._binding, self._run_options)

    def _release_resources(self) -> None:
        super()._release_resources()
        self._binding = None
        self._session = None


def _create_cuda_session(onnxruntime: Any, path: str, stream: CudaStream) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # The CPU only computes shapes.
    options.log_severity_level = _LOG_ERRORS_ONLY
    session = onnxruntime.InferenceSession(
        path,
        options,
        providers=[(CUDA_PROVIDER, _CUDA_PROVIDER_OPTIONS | {"user_compute_stream": str(stream.handle)})],
        enable_fallback=0,
        disabled_optimizers=["SkipLayerNormFusion"],  # Its kernel may sum squares in FP16, which a ViT can overflow.
    )
    if session.get_providers()[0] != CUDA_PROVIDER:
        raise BackendError(
            f"ONNX Runtime {onnxruntime.__version__} could not start its CUDA provider. Usually the CUDA and cuDNN "
            f"versions that it was built for are missing. {get_cuda_hint()}",
            code="cuda_provider_failed",
            version=onnxruntime.__version__,
        )
    session.disable_fallback()
    return session
