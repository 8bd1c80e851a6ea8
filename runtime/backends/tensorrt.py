"""The `tensorrt` back end."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BackendError, Message, log_warning
from ..store.bundle import Bundle
from ..store.graph_spec import CROP, ENCODER, STEM, TAIL, GraphSpec, Shape
from .base import EngineNotBuiltError, InvalidOutputError, wrap_backend_errors
from .cuda import CudaStream, get_gpu_info, import_cuda_bindings
from .engine_builder import (
    EngineCacheEntry,
    Plans,
    build_plan,
    create_profile,
    describe_tensorrt_failure,
    get_tensorrt_logger,
    import_tensorrt,
)
from .gpu import GpuBackend, list_gpu_roles, log_cpu_cropping
from .gpu_graph import MAX_PROMPT_COUNT, AxisLengths, AxisRange, GpuGraph, get_axis_ranges
from .validation import validate_all_shapes, validate_backend

# Kernel launches take most of the time of these small batches, so they are captured as CUDA graphs.
CAPTURED_BATCH_SIZES = (1, 2, 3, 4)


class Engine(GpuGraph):
    """A loaded engine.

    Args:
        trt: The TensorRT module.
        engine: The deserialized engine.
        workspace: The address and the size of the working memory, which engines on one stream may share.
        graph_spec: The engine's inputs and outputs.
        stream: The stream that runs the engine and owns its buffers.
        axis_ranges: The range of each named axis.
    """

    def __init__(
        self,
        trt: Any,
        engine: Any,
        workspace: tuple[int, int],
        graph_spec: GraphSpec,
        stream: CudaStream,
        axis_ranges: Mapping[str, AxisRange],
    ) -> None:
        super().__init__(graph_spec, stream, axis_ranges)
        self._trt = trt
        self._engine = engine
        self._workspace = workspace
        self._cuda_graphs: dict[tuple[Shape, ...], Any] = {}
        self._contexts: list[Any] = []  # The first runs any shape. Each other one belongs to a CUDA graph.
        self._add_context()

    def capture_graph(self, axis_lengths: AxisLengths) -> None:
        """Capture a CUDA graph for `axis_lengths`, on its own execution context. A failure is logged as a warning."""
        input_shapes = self._resolve_input_shapes(axis_lengths)
        key = tuple(input_shapes.values())
        if key in self._cuda_graphs:
            return
        context = self._add_context()
        self._set_input_shapes(context, input_shapes)
        self._execute_context(context)  # The first run after a change of shape does work that cannot be captured.
        self._stream.synchronize()
        try:
            self._cuda_graphs[key] = self._stream.capture_graph(lambda: self._execute_context(context))
        except BackendError as error:
            self._contexts.pop()
            text = f"Inputs of shapes {key} run without a CUDA graph, which is slightly slower. {error}"
            log_warning(Message("cuda_graph_capture_failed", text, {"shapes": key}))

    def enqueue_inference(self, axis_lengths: AxisLengths) -> None:
        """Enqueue a run with `axis_lengths`, as a CUDA graph if one was captured for them."""
        input_shapes = self._resolve_input_shapes(axis_lengths)
        cuda_graph = self._cuda_graphs.get(tuple(input_shapes.values()))
        if cuda_graph is not None:
            self._stream.launch_graph(cuda_graph)
        else:
            self._set_input_shapes(self._contexts[0], input_shapes)
            self._execute_context(self._contexts[0])

    def _resolve_input_shapes(self, axis_lengths: AxisLengths) -> dict[str, Shape]:
        return {name: tensor.resolve_shape(axis_lengths) for name, tensor in self.spec.inputs.items()}

    def _add_context(self) -> Any:
        context = self._engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._require_success(context is not None, "create an execution context")
        self._contexts.append(context)
        context.set_device_memory(*self._workspace)
        for name, address in self.addresses.items():
            self._require_success(context.set_tensor_address(name, address), f"bind {name}")
        return context

    def _set_input_shapes(self, context: Any, input_shapes: dict[str, Shape]) -> None:
        for name, shape in input_shapes.items():
            self._require_success(context.set_input_shape(name, shape), f"accept {name} of shape {shape}")

    def _execute_context(self, context: Any) -> None:
        self._require_success(context.execute_async_v3(self._stream.handle), "run the engine")

    def _require_success(self, has_succeeded: bool, action: str) -> None:
        if not has_succeeded:
            raise BackendError(
                f"{describe_tensorrt_failure(self._trt, action)} Run: cil doctor", code="tensorrt_call_failed"
            )

    def _release_resources(self) -> None:
        super()._release_resources()
        self._contexts.clear()
        del self._engine


class TensorRtBackend(GpuBackend):
    """Runs the graphs as TensorRT engines. The constructor never builds them: `build_engines` does.

    Args:
        bundle: The bundle whose graphs to run.
        precision: The precision of the graphs.
        threads: The number of threads that decode images, or None for the default.
        plans: The serialized engines to load in place of the cached ones.

    Raises:
        EngineNotBuiltError: The cache has no usable engines.
        BackendError: TensorRT or CUDA fails.
    """

    name = "tensorrt"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, plans: Plans | None = None) -> None:
        super().__init__(bundle, precision, threads)
        trt, cache_entry = _open_cache_entry(bundle, precision)
        hint = f"Build them with: cil engine {bundle.path}"
        loaded_plans = plans or cache_entry.read_plans()
        if not loaded_plans:
            raise EngineNotBuiltError(
                f"{bundle.path} has no TensorRT engines for this {self.gpu.name} yet. {hint}",
                code="engine_not_built",
                path=str(bundle.path),
            )
        if plans is None and CROP in loaded_plans and not loaded_plans[CROP].size:
            log_cpu_cropping(f"The crop engine failed to build. To try once more: cil engine --rebuild {bundle.path}.")
        try:
            with wrap_backend_errors("TensorRT cannot load its engines"):
                self._open_graphs(bundle, lambda stream: self._load_engines(trt, bundle, loaded_plans, stream))
            with ExitStack() as cleanup_on_error:
                cleanup_on_error.callback(self.close)
                for batch_size in CAPTURED_BATCH_SIZES:
                    validate_backend(self, bundle, batch_size)
                cleanup_on_error.pop_all()
        except (InvalidOutputError, EngineNotBuiltError) as error:
            if plans is None:
                raise EngineNotBuiltError(
                    f"The engines in {cache_entry.path} are unusable. {error} {hint}",
                    code="engine_unusable",
                    path=str(cache_entry.path),
                ) from error
            raise

    @classmethod
    def build_engines(cls, bundle: Bundle, precision: str, rebuild: bool = False) -> tuple[Path, bool]:
        """Ensure that the cache has engines that pass the reference check.

        Args:
            bundle: The bundle whose graphs to build.
            precision: The precision of the graphs.
            rebuild: Whether to discard cached engines and a recorded failure first.

        Returns:
            The cache file, and whether this call built it.

        Raises:
            BackendError: The build fails, or its engines give wrong outputs, now or in an earlier build.
        """
        trt, cache_entry = _open_cache_entry(bundle, precision)
        with cache_entry.acquire_lock():
            if rebuild:
                cache_entry.delete_files()
            with suppress(EngineNotBuiltError):  # Another process may have built them while this one waited.
                cls(bundle, precision, None).close()
                return cache_entry.path, False
            if cause := cache_entry.read_rejection():
                raise InvalidOutputError(
                    f"An earlier build was rejected. {cause} To try once more: cil engine --rebuild {bundle.path}",
                    code="engine_rejected",
                    path=str(bundle.path),
                )
            text = f"Building TensorRT engines for {bundle.path}. This is done once, and may take minutes."
            log_warning(Message("building_engines", text, {"path": str(bundle.path)}))
            plans = _build_plans(trt, bundle, precision)
            try:
                with closing(cls(bundle, precision, None, plans)) as backend:
                    validate_all_shapes(backend, bundle)
            except InvalidOutputError as error:
                cache_entry.write_rejection(str(error))
                raise
            except EngineNotBuiltError as error:
                raise BackendError(f"{error} Free some GPU memory, or use --backend cuda.", code=error.code) from error
            cache_entry.write_plans(plans)
        return cache_entry.path, True

    def _load_engines(self, trt: Any, bundle: Bundle, plans: Plans, stream: CudaStream) -> dict[str, Engine]:
        runtime = trt.Runtime(get_tensorrt_logger(trt))  # Its engines keep it alive.
        loaded = {name: runtime.deserialize_cuda_engine(plan.data) for name, plan in plans.items() if plan.size}
        if any(engine is None for engine in loaded.values()):
            raise EngineNotBuiltError(describe_tensorrt_failure(trt, "load an engine"), code="engine_load_failed")
        workspace_size = max(engine.device_memory_size_v2 for engine in loaded.values())
        workspace = stream.allocate_device_memory(workspace_size), workspace_size
        axis_ranges = get_axis_ranges(bundle.spec)
        engines = {
            name: Engine(trt, loaded[name], workspace, bundle.manifest.graphs[role], stream, axis_ranges)
            for name, role in list_gpu_roles(bundle, self.precision).items()
            if name in loaded
        }
        # All CUDA graphs are captured here, because a capture fails any thread that synchronizes the device meanwhile.
        for name, axis_lengths in self._iterate_common_shapes(bundle):
            engines[name].capture_graph(axis_lengths)
        return engines

    def _iterate_common_shapes(self, bundle: Bundle) -> Iterator[tuple[str, AxisLengths]]:
        """Yield a graph's name and its axis lengths, for small batches with each of the prompt lengths of `bundle`."""
        if not bundle.spec.supports_prompts:
            yield from ((ENCODER, {"batch": batch_size}) for batch_size in CAPTURED_BATCH_SIZES)
            return
        prompt_counts = {(0, 0)}  # for the stem, for the tail
        for name, prompts in bundle.tensors.items():
            match = re.fullmatch(r"arrays\.(.+)\.prompts", name)
            if match and len(prompts) <= MAX_PROMPT_COUNT:
                # A domain's prompts go to the tail. Those of a baseline method go to the stem, in a second pass.
                is_for_tail = match[1] in bundle.manifest.fingerprints.values()
                prompt_counts.add((0, len(prompts)) if is_for_tail else (len(prompts), 0))
        for batch_size, (stem_count, tail_count) in product(CAPTURED_BATCH_SIZES, prompt_counts):
            yield STEM, self._get_axis_lengths(batch_size, stem_count, stem_count)
            yield TAIL, self._get_axis_lengths(batch_size, tail_count, stem_count)


def _build_plans(trt: Any, bundle: Bundle, precision: str) -> Plans:
    """Build the engine of each graph. The crop graph is optional, so its plan is empty if its build fails."""
    plans = {}
    for name, role in list_gpu_roles(bundle, precision).items():
        path = bundle.get_verified_path(role)
        try:
            with wrap_backend_errors("TensorRT cannot build its engines"):
                plans[name] = build_plan(trt, path, create_profile(bundle.manifest.graphs[role], bundle.spec))
        except BackendError as error:
            if name != CROP:
                raise
            log_cpu_cropping(str(error))
            plans[name] = np.empty(0, np.uint8)
    return plans


def _open_cache_entry(bundle: Bundle, precision: str) -> tuple[Any, EngineCacheEntry]:
    """Return the TensorRT module and the cache entry for the bundle's graphs."""
    trt = import_tensorrt()
    import_cuda_bindings()  # If it is missing, fail before a build and not after.
    return trt, EngineCacheEntry(bundle, precision, get_gpu_info(), trt.__version__)
