"""The behavior that the GPU back ends share: one stream, one call at a time, tokens on the GPU, finite outputs."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ..common.concurrency import get_cpu_count
from ..errors import BackendError, Message, log_warning
from ..images.loader import MAX_DECODER_THREADS
from ..store.bundle import Bundle
from ..store.graph_spec import CROP, ENCODER, STEM, TAIL, list_graph_names
from .base import Backend, InvalidOutputError, Outputs, wrap_backend_errors
from .cuda import CudaStream, get_gpu_info
from .gpu_cropping import MAX_CROP_ERROR, GpuCropper
from .gpu_graph import MAX_BATCH_SIZE, MAX_PROMPT_COUNT, GpuGraph


@dataclass(frozen=True, eq=False)
class StemInputs:
    """The `pixels` and the `prompts` of one batch, which stand for its tokens."""

    pixels: np.ndarray
    prompts: np.ndarray


def list_gpu_roles(bundle: Bundle, precision: str) -> dict[str, str]:
    """Return the file role of each graph of `bundle` that a GPU back end runs in `precision`, by graph name."""
    roles = {name: f"{name}.{precision}" for name in (*list_graph_names(bundle.spec), CROP)}
    return {name: role for name, role in roles.items() if role in bundle.manifest.files}


def log_cpu_cropping(cause: str) -> None:
    """Warn that the crop graph is not used, with the sentence `cause`."""
    text = f"{cause} Images are cropped and resized on the CPU instead, which is slower. Run: cil doctor"
    log_warning(Message("crop_graph_unusable", text, {"cause": cause}))


class GpuBackend(Backend[StemInputs]):
    """A back end that keeps the tokens of the last batch on the GPU, and recomputes those of any other batch.

    A subclass loads its graphs with `_open_graphs`.

    Args:
        bundle: The bundle whose graphs to load.
        precision: The precision of the graphs.
        threads: The number of threads that decode images while the GPU works, or None for one for each core, up to
            `MAX_DECODER_THREADS`. At least two are used, so that decoding and inference overlap.

    Attributes:
        gpu: The GPU in use.
    """

    precisions = ("fp16", "fp32")
    uses_gpu = True
    batch_size = MAX_BATCH_SIZE

    def __init__(self, bundle: Bundle, precision: str, threads: int | None) -> None:
        super().__init__(bundle.spec.token_width)
        self.gpu = get_gpu_info()
        self.precision = precision
        self.worker_count = max(threads or min(get_cpu_count(), MAX_DECODER_THREADS), 2)
        self._spec = bundle.spec
        self._lock = threading.RLock()
        self._resident_inputs: weakref.ref[StemInputs] | None = None  # A strong one would retain the caller's frame.

    def acquire_inference_lock(self) -> AbstractContextManager[object]:
        """Return the reentrant lock that serializes the use of the GPU."""
        return self._lock

    def close(self) -> None:
        """Free the GPU memory, after any running call has finished."""
        with self._lock:
            super().close()
            self._close_stream()

    def _open_graphs(self, bundle: Bundle, load_graphs: Callable[[CudaStream], Mapping[str, GpuGraph]]) -> None:
        """Create the stream, and call `load_graphs` in its context for the graphs by name. A failure frees both."""
        with wrap_backend_errors("CUDA cannot be started"):
            self._stream = CudaStream()
        self._close_stream = weakref.finalize(self, self._stream.close)
        self._close_stream.atexit = False  # The driver may have shut down by then.
        try:
            with self._stream.activate_context():
                self._graphs = load_graphs(self._stream)
                if CROP in self._graphs:
                    self._enable_cropping(bundle)
        except BaseException:
            self._close_stream()
            raise

    def _enable_cropping(self, bundle: Bundle) -> None:
        """Set `can_crop` if the crop graph gives the CPU's pixels for the reference images."""
        self._cropper = GpuCropper(self._graphs[CROP], self._stream)
        error = self._cropper.measure_error(bundle)
        self.can_crop = error <= MAX_CROP_ERROR
        if not self.can_crop:
            log_cpu_cropping(
                f"On the {self.name} back end, the crop graph of {bundle.path} is off by {error:.1f} levels on "
                f"average, where {MAX_CROP_ERROR} is allowed."
            )

    def _run_encoder_batch(self, pixels: np.ndarray) -> Outputs:
        with self._enqueue_and_wait() as outputs:
            if ENCODER in self._graphs:
                outputs |= self._enqueue_first_graph(ENCODER, pixels, {"batch": len(pixels)})
            else:
                inputs = StemInputs(pixels, self._create_empty_prompts(len(pixels)))
                outputs |= self._enqueue_stem(inputs)
                outputs |= self._enqueue_tail(inputs, list(range(len(pixels))), inputs.prompts)
        return outputs

    def _run_stem_batch(self, pixels: np.ndarray, prompts: np.ndarray) -> tuple[StemInputs, np.ndarray]:
        _validate_prompt_count(prompts)
        inputs = StemInputs(pixels, prompts)
        with self._enqueue_and_wait() as outputs:
            outputs |= self._enqueue_stem(inputs)
        return inputs, outputs["key"]

    def _run_tail_batch(self, tokens: StemInputs, row_indices: list[int], prompts: np.ndarray) -> Outputs:
        _validate_prompt_count(prompts)
        with self._enqueue_and_wait() as outputs:
            if self._resident_inputs is None or self._resident_inputs() is not tokens:
                self._enqueue_stem(tokens)
            outputs |= self._enqueue_tail(tokens, row_indices, prompts)
        return outputs

    @contextmanager
    def _enqueue_and_wait(self) -> Iterator[Outputs]:
        """Yield a dict for the block's downloads. Then wait for the stream, and replace each with a checked copy."""
        outputs: Outputs = {}
        with self._stream.activate_context():
            try:
                yield outputs
            finally:
                self._stream.synchronize()
        for name, values in outputs.items():
            if not np.isfinite(values).all():
                raise InvalidOutputError(
                    f"The {self.name} back end overflowed in {self.precision}. "
                    "Use another back end, or export with --precision fp32.",
                    code="backend_overflow",
                    backend=self.name,
                    precision=self.precision,
                )
            outputs[name] = values.copy()

    def _enqueue_first_graph(self, name: str, pixels: np.ndarray, axis_lengths: dict[str, int]) -> Outputs:
        graph = self._graphs[name]
        if pixels.dtype == object:
            self._cropper.enqueue_inputs(pixels, graph)
        else:
            graph.upload_input("pixels", pixels)
        graph.enqueue_inference(axis_lengths)
        return graph.download_outputs(axis_lengths)

    def _enqueue_stem(self, inputs: StemInputs) -> Outputs:
        batch_size, prompt_count, _ = inputs.prompts.shape
        self._resident_inputs = None
        self._graphs[STEM].upload_input("prompts", inputs.prompts)
        axis_lengths = self._get_axis_lengths(batch_size, prompt_count, prompt_count)
        outputs = self._enqueue_first_graph(STEM, inputs.pixels, axis_lengths)
        self._resident_inputs = weakref.ref(inputs)
        return outputs

    def _enqueue_tail(self, stem_inputs: StemInputs, row_indices: list[int], prompts: np.ndarray) -> Outputs:
        stem = self._graphs[STEM]
        tail = self._graphs[TAIL]
        axis_lengths = self._get_axis_lengths(len(prompts), prompts.shape[1], stem_inputs.prompts.shape[1])
        row_bytes = tail.compute_byte_count("tokens", axis_lengths | {"batch": 1})
        # Gather the rows on the GPU, with one copy for each run of consecutive indices.
        for _, group in groupby(enumerate(row_indices), lambda pair: pair[1] - pair[0]):
            index_pairs = list(group)
            target_index, source_index = index_pairs[0]
            target_address = tail.addresses["tokens"] + target_index * row_bytes
            source_address = stem.addresses["tokens"] + source_index * row_bytes
            self._stream.copy_on_device(target_address, source_address, len(index_pairs) * row_bytes)
        tail.upload_input("prompts", prompts)
        tail.enqueue_inference(axis_lengths)
        return tail.download_outputs(axis_lengths)

    def _get_axis_lengths(self, batch_size: int, prompt_count: int, stem_prompt_count: int) -> dict[str, int]:
        """Return the named axes of the stem or the tail. `prompt_count` is that of the graph's own `prompts` input."""
        assert self._spec.token_count
        return {"batch": batch_size, "prompts": prompt_count, "tokens": self._spec.token_count + stem_prompt_count}


def _validate_prompt_count(prompts: np.ndarray) -> None:
    prompt_count = prompts.shape[1]
    if prompt_count > MAX_PROMPT_COUNT:
        raise BackendError(
            f"A GPU back end takes up to {MAX_PROMPT_COUNT} prompts for each image, not {prompt_count}. "
            "Use --backend cpu.",
            code="too_many_prompts",
            prompt_count=prompt_count,
            max_prompt_count=MAX_PROMPT_COUNT,
        )
