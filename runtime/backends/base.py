"""The interface of a back end, and the behavior that the CPU back ends share."""

import ctypes
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from ..common.concurrency import get_cpu_count
from ..errors import BackendError, BundleError, CilError
from ..store.bundle import Bundle
from ..store.graph_spec import ENCODER, STEM, TAIL

MAX_THREADS_PER_IMAGE = 8  # One image does not keep more threads busy.
MIN_BULK_BATCH_SIZE = 32  # A call with fewer images does not keep one stream for each core busy.

Tokens = TypeVar("Tokens")
Outputs = dict[str, np.ndarray]  # A graph's outputs by name, each with one row for each image.


class UnsupportedBackendError(BackendError):
    """A back end does not support this machine or this bundle. `auto` skips it without a warning."""


class InvalidOutputError(BackendError):
    """A back end runs, but its outputs differ from the reference outputs or are not finite."""


class EngineNotBuiltError(BackendError):
    """A back end needs engines that are not in the cache."""


@contextmanager
def wrap_backend_errors(description: str) -> Iterator[None]:
    """Convert any exception of an inference library in the block into a `BackendError`.

    Args:
        description: The failed operation, which starts the error's text.
    """
    try:
        yield
    except CilError:
        raise
    except Exception as error:  # The libraries' exceptions share no base class.
        cause = " ".join(str(error).split()).rstrip(".")
        raise BackendError(f"{description}: {cause}. Run: cil doctor", code="backend_failed", cause=cause) from error


@dataclass(frozen=True)
class StemOutput(Generic[Tokens]):
    """The result of `Backend.run_stem`.

    Attributes:
        keys: The float32 `[image_count, key_width]` keys for the domain lookup.
        token_batches: The tokens of each batch of images, in the back end's own representation.
    """

    keys: np.ndarray
    token_batches: list[Tokens]


def concatenate_outputs(batches: Sequence[Outputs]) -> Outputs:
    """Join the outputs of one or more consecutive `batches`, by name."""
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}


_open_backends: "weakref.WeakSet[Backend[Any]]" = weakref.WeakSet()


def _leak_backends() -> None:
    """Prevent a forked child from freeing its parent's back ends, whose destructors join threads that it lacks."""
    for backend in _open_backends:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_backends)


class Backend(ABC, Generic[Tokens]):
    """Runs an encoder, for any number of images and from any thread.

    `run_encoder` runs any encoder whole. One that takes prompts can also run in two parts, with the domain lookup
    between `run_stem` and `run_tail`. An image's outputs do not depend on the other images in the call. A subclass runs
    one batch through each graph.

    Args:
        token_width: The width of a token, and therefore of a prompt, or None if the encoder takes no prompts.

    Attributes:
        name: The value of `--backend` that selects this class.
        precisions: The precisions that the class can run, fastest first.
        uses_gpu: Whether the class runs on a GPU.
        can_crop: Whether it crops and resizes images itself, and so takes any result of `stack_inputs` as pixels.
        precision: The precision of the loaded graphs.
        batch_size: The number of images in one run of a graph.
        worker_count: The number of concurrent calls that gives the highest throughput.
    """

    name: str
    precisions: tuple[str, ...]
    uses_gpu = False
    can_crop = False
    precision: str
    batch_size: int
    worker_count = 1

    def __init__(self, token_width: int | None) -> None:
        self._token_width = token_width
        self._is_closed = False
        _open_backends.add(self)

    @classmethod
    def is_accelerated(cls, bundle: Bundle) -> bool:
        """Return whether this back end runs `bundle` at its full speed here. If not, `auto` tries it last."""
        return True

    def acquire_inference_lock(self) -> AbstractContextManager[object]:
        """Return the context manager to hold from `run_stem` to `run_tail`. It serializes calls to a GPU."""
        return nullcontext()

    def run_encoder(self, pixels: np.ndarray) -> Outputs:
        """Run the whole encoder, without prompts.

        Args:
            pixels: The uint8 `[image_count, size, size, 3]` RGB images.

        Returns:
            The float32 "key" for the domain lookup, the "embedding", which is not normalized, and any further outputs.

        Raises:
            BackendError: The back end is closed, or fails.
        """
        with self.acquire_inference_lock():
            self._require_open()
            return concatenate_outputs(
                [self._run_encoder_batch(pixels[batch]) for batch in self._list_batches(len(pixels))]
            )

    def run_stem(self, pixels: np.ndarray, prompts: np.ndarray | None = None) -> StemOutput[Tokens]:
        """Run the first part of the encoder.

        Args:
            pixels: The uint8 `[image_count, size, size, 3]` RGB images.
            prompts: The float32 `[image_count, prompt_count, token_width]` input prompts, if there are any.

        Returns:
            The lookup keys, and the tokens for `run_tail`.

        Raises:
            BackendError: The encoder takes no prompts, or the back end is closed or fails.
        """
        empty_prompts = self._create_empty_prompts(len(pixels))
        prompts = empty_prompts if prompts is None else prompts
        batches = self._list_batches(len(pixels))
        with self.acquire_inference_lock():
            self._require_open()
            results = [self._run_stem_batch(pixels[batch], prompts[batch]) for batch in batches]
        return StemOutput(np.concatenate([keys for _, keys in results]), [tokens for tokens, _ in results])

    def run_tail(self, stem_output: StemOutput[Tokens], prompts: Sequence[np.ndarray | None]) -> Outputs:
        """Run the second part of the encoder.

        Args:
            stem_output: The result of `run_stem`.
            prompts: For each image, its domain's float32 `[prompt_count, token_width]` prompts, or None.

        Returns:
            The float32 "embedding", which is not normalized, and any further outputs.

        Raises:
            BackendError: The back end is closed, or fails.
        """
        [empty_prompts] = self._create_empty_prompts(1)
        all_prompts = [empty_prompts if image_prompts is None else image_prompts for image_prompts in prompts]
        results = []
        image_indices = []
        with self.acquire_inference_lock():
            self._require_open()
            # The last batch goes first, because a GPU still holds its tokens.
            for batch_index, tokens in reversed(list(enumerate(stem_output.token_batches))):
                start = batch_index * self.batch_size
                batch_prompts = all_prompts[start : start + self.batch_size]
                for prompt_count in set(map(len, batch_prompts)):
                    rows = [row for row, row_prompts in enumerate(batch_prompts) if len(row_prompts) == prompt_count]
                    results.append(self._run_tail_batch(tokens, rows, np.array([batch_prompts[row] for row in rows])))
                    image_indices += [start + row for row in rows]
        order = np.argsort(image_indices)
        return {name: values[order] for name, values in concatenate_outputs(results).items()}

    def select_bulk_backend(self, image_count: int) -> "Backend[Tokens]":
        """Return the back end that gives the same results fastest for `image_count` images. It closes with this one."""
        return self

    def close(self) -> None:
        """Release the graphs. Later calls raise `BackendError`."""
        self._is_closed = True

    def _run_encoder_batch(self, pixels: np.ndarray) -> Outputs:
        """Return all outputs for at most `batch_size` images. A subclass overrides it for an encoder with one graph."""
        prompts = self._create_empty_prompts(len(pixels))
        tokens, keys = self._run_stem_batch(pixels, prompts)
        return {"key": keys} | self._run_tail_batch(tokens, list(range(len(pixels))), prompts)

    @abstractmethod
    def _run_stem_batch(self, pixels: np.ndarray, prompts: np.ndarray) -> tuple[Tokens, np.ndarray]:
        """Return the tokens and the keys of at most `batch_size` images."""

    @abstractmethod
    def _run_tail_batch(self, tokens: Tokens, row_indices: list[int], prompts: np.ndarray) -> Outputs:
        """Return the tail's outputs for the rows `row_indices` of one batch of `tokens`."""

    def _list_batches(self, image_count: int) -> list[slice]:
        return [slice(start, start + self.batch_size) for start in range(0, image_count, self.batch_size)]

    def _create_empty_prompts(self, image_count: int) -> np.ndarray:
        if self._token_width is None:
            raise BackendError(
                "This encoder takes no prompts, so it has no stem and no tail. Call run_encoder.",
                code="prompts_unsupported",
            )
        return np.zeros((image_count, 0, self._token_width), np.float32)

    def _require_open(self) -> None:
        if self._is_closed:
            raise BackendError(
                f"The {self.name} back end has been closed. Load it again.", code="backend_closed", backend=self.name
            )


class CpuBackend(Backend[np.ndarray]):
    """A back end that keeps tokens in arrays, and switches to one inference stream for each core for bulk work.

    Args:
        bundle: The bundle whose graphs to load.
        precision: The precision of the graphs.
        threads: The number of threads, or None for all cores.
        use_streams: Whether each thread runs its own call. Otherwise all threads work on one call.

    Attributes:
        min_bulk_image_count: The total number of images in large calls that repays loading the graphs for streams.
    """

    min_bulk_image_count: int

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, use_streams: bool = False) -> None:
        super().__init__(bundle.spec.token_width)
        self.precision = precision
        self._bundle = bundle
        self._thread_count = threads or get_cpu_count()
        self.worker_count = self._thread_count if use_streams else 1
        self._bulk_image_count = 0
        self._bulk_backend: CpuBackend | None = None
        self._lock = threading.Lock()
        self._load_graphs(1 if use_streams else threads or min(get_cpu_count(), MAX_THREADS_PER_IMAGE))

    def select_bulk_backend(self, image_count: int) -> "CpuBackend":
        """Return a back end with one stream for each core, once large calls total `min_bulk_image_count` images."""
        if image_count < min(MIN_BULK_BATCH_SIZE, self.min_bulk_image_count):
            return self
        with self._lock, suppress(BundleError):  # The bundle may have been replaced since it was loaded.
            self._bulk_image_count += image_count
            can_add_streams = self._bulk_backend is None and self._thread_count > self.worker_count
            if can_add_streams and self._bulk_image_count >= self.min_bulk_image_count and not self._is_closed:
                self._bulk_backend = self._create_bulk_backend()
        return self._bulk_backend or self

    def close(self) -> None:
        """Release the graphs, including those of the bulk back end."""
        with self._lock:
            super().close()
            if self._bulk_backend:
                self._bulk_backend.close()
            self._release_graphs()

    @abstractmethod
    def _load_graphs(self, threads_per_call: int) -> None:
        """Load the graphs for `worker_count` concurrent calls, each on `threads_per_call` threads."""

    @abstractmethod
    def _run_graph(self, graph_name: str, inputs: Mapping[str, np.ndarray]) -> Outputs:
        """Return the outputs of one graph for at most `batch_size` images."""

    @abstractmethod
    def _release_graphs(self) -> None:
        """Free the loaded graphs."""

    def _create_bulk_backend(self) -> "CpuBackend":
        return type(self)(self._bundle, self.precision, self._thread_count, use_streams=True)

    def _run_encoder_batch(self, pixels: np.ndarray) -> Outputs:
        if self._token_width is None:
            return self._run_graph(ENCODER, {"pixels": pixels})
        return super()._run_encoder_batch(pixels)

    def _run_stem_batch(self, pixels: np.ndarray, prompts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._run_graph(STEM, {"pixels": pixels, "prompts": prompts})
        return outputs["tokens"], outputs["key"]

    def _run_tail_batch(self, tokens: np.ndarray, row_indices: list[int], prompts: np.ndarray) -> Outputs:
        selected_tokens = tokens if len(row_indices) == len(tokens) else tokens[row_indices]
        return self._run_graph(TAIL, {"tokens": selected_tokens, "prompts": prompts})
