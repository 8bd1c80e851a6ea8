"""A graph on the GPU, with buffers that are allocated once from its named inputs and outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..images.crops import MAX_FRAME_BYTES, MAX_FRAME_SIDE
from ..store.embedding_spec import EmbeddingSpec
from ..store.graph_spec import GraphSpec, Shape
from .cuda import CudaStream

MAX_BATCH_SIZE = 16
MAX_PROMPT_COUNT = 64
_DEVICE_ONLY_TENSORS = ("tokens",)

AxisLengths = Mapping[str, int]


class AxisRange(NamedTuple):
    """The `minimum` and the `maximum` length of a named axis, and the `optimum` that an engine is tuned for."""

    minimum: int
    optimum: int
    maximum: int


def get_axis_ranges(spec: EmbeddingSpec) -> dict[str, AxisRange]:
    """Return the range of each named axis of the graphs of `spec`, tuned for one image and for a 1080p frame."""
    ranges = {
        "batch": AxisRange(1, 1, MAX_BATCH_SIZE),
        "bytes": AxisRange(1, 3 * 1080 * 1920, MAX_FRAME_BYTES),
        "height": AxisRange(1, 1088, MAX_FRAME_SIDE),
        "width": AxisRange(1, 1920, MAX_FRAME_SIDE),
    }
    if spec.token_count is not None:
        # The optimum has one prompt, so that every layer has work while TensorRT times it.
        ranges["prompts"] = AxisRange(0, 1, MAX_PROMPT_COUNT)
        # The stem's prompts become input tokens of the tail.
        ranges["tokens"] = AxisRange(spec.token_count, spec.token_count, spec.token_count + MAX_PROMPT_COUNT)
    return ranges


class GpuGraph(ABC):
    """A loaded graph, with one device buffer for each tensor, and a pinned host buffer for all but the tokens.

    Call its methods inside the stream's `activate_context`. They only enqueue work: synchronize the stream before
    reading a download, and before uploading the same input again.

    Args:
        graph_spec: The graph's inputs and outputs.
        stream: The stream that runs the graph and owns its buffers.
        axis_ranges: The range of each named axis.

    Attributes:
        spec: The graph's inputs and outputs.
        addresses: The device address of each tensor.
    """

    def __init__(self, graph_spec: GraphSpec, stream: CudaStream, axis_ranges: Mapping[str, AxisRange]) -> None:
        self.spec = graph_spec
        self._stream = stream
        self._tensors = graph_spec.inputs | graph_spec.outputs
        max_lengths = {axis: axis_range.maximum for axis, axis_range in axis_ranges.items()}
        sizes = {name: self.compute_byte_count(name, max_lengths) for name in self._tensors}
        self.addresses = {name: stream.allocate_device_memory(size) for name, size in sizes.items()}
        self._host_buffers = {
            name: stream.allocate_pinned_memory(size)
            for name, size in sizes.items()
            if name not in _DEVICE_ONLY_TENSORS
        }
        stream.register_cleanup(self._release_resources)

    def compute_byte_count(self, name: str, axis_lengths: AxisLengths) -> int:
        """Return the size of the tensor `name` when its named axes have `axis_lengths`."""
        tensor = self._tensors[name]
        return math.prod(tensor.resolve_shape(axis_lengths)) * np.dtype(tensor.dtype).itemsize

    def view_host_buffer(self, name: str, shape: Shape, byte_offset: int = 0) -> np.ndarray:
        """Return an array of `shape` in the pinned buffer of the tensor `name`, which starts at `byte_offset`."""
        return np.ndarray(shape, self._tensors[name].dtype, self._host_buffers[name], byte_offset)

    def upload_input(self, name: str, values: np.ndarray, byte_offset: int = 0) -> None:
        """Enqueue a copy of `values` to `byte_offset` in the input `name`."""
        if values.size:  # An empty input needs an address too, but is never read.
            host_buffer = self.view_host_buffer(name, values.shape, byte_offset)
            host_buffer[...] = values
            self._stream.copy_to_device(self.addresses[name] + byte_offset, host_buffer)

    def download_outputs(self, axis_lengths: AxisLengths) -> dict[str, np.ndarray]:
        """Enqueue a copy of each output that has a host buffer. Return views that the next download overwrites."""
        outputs = {}
        for name, tensor in self.spec.outputs.items():
            if name in self._host_buffers:
                outputs[name] = self.view_host_buffer(name, tensor.resolve_shape(axis_lengths))
                self._stream.copy_to_host(outputs[name], self.addresses[name])
        return outputs

    @abstractmethod
    def enqueue_inference(self, axis_lengths: AxisLengths) -> None:
        """Enqueue a run on the input buffers, with `axis_lengths` as the length of each named axis.

        Raises:
            BackendError: The inference library or CUDA fails.
        """

    def _release_resources(self) -> None:
        """Drop all that refers to the stream or to its memory, which are freed next."""
        self._host_buffers.clear()
