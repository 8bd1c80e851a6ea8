"""The time of a classification without the encoder and file decoding, which limits the speed on a GPU.

A 1080p BGR array is classified whole, and in 1 and 20 boxes of 60 to 600 pixels a side, among 81 classes. The GPU back
ends' own code runs, including its copy of the frame to pinned memory. The graphs and the CUDA calls do nothing.
"""

import logging
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import create_mosaic, create_parser

from cil.runtime import Classifier
from cil.runtime.backends import gpu
from cil.runtime.backends.cuda import CudaStream
from cil.runtime.backends.gpu_cropping import GpuCropper
from cil.runtime.backends.gpu_graph import GpuGraph, get_axis_ranges
from cil.runtime.datasets.directories import find_images
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.graph_spec import CROP, describe_graphs, list_graph_names

FRAME_SIZE = (1920, 1080)
CLASS_COUNT = 81


class NullStream(CudaStream):
    """A stream whose CUDA calls do nothing, and whose pinned memory is ordinary memory."""

    cuCtxPopCurrent = cuMemFree = cuDevicePrimaryCtxRelease = staticmethod(lambda *_: None)

    def __init__(self):
        self._cuda = self
        self._context = self._device = self._stream = None
        self._resources = ExitStack()

    def allocate_pinned_memory(self, size):
        """Return `size` bytes."""
        return np.zeros(size, np.uint8)

    def _call_api(self, function_name, *arguments):
        return 0


class RandomGraph(GpuGraph):
    """A graph whose keys and embeddings are rows of a random table."""

    def __init__(self, graph_spec, stream, axis_ranges):
        super().__init__(graph_spec, stream, axis_ranges)
        self._rng = np.random.default_rng(0)
        self._tables = {
            name: self._rng.standard_normal((256, tensor.shape[1]), np.float32)
            for name, tensor in graph_spec.outputs.items()
            if name in ("key", "embedding")
        }

    def enqueue_inference(self, axis_lengths):
        """Write the rows to the host buffers."""
        for name, table in self._tables.items():
            rows = table[self._rng.integers(len(table), size=axis_lengths["batch"])]
            self.view_host_buffer(name, rows.shape)[...] = rows


class NullGpuBackend(gpu.GpuBackend):
    """A GPU back end for `bundle` that needs no GPU."""

    name = "null"

    def __init__(self, bundle):
        spec = bundle.spec
        graph_specs = describe_graphs(spec, (*list_graph_names(spec), CROP))
        ranges = get_axis_ranges(spec)
        with (
            patch.object(gpu, "get_gpu_info"),
            patch.object(gpu, "CudaStream", NullStream),
            patch.object(GpuCropper, "measure_error", return_value=0),
        ):
            super().__init__(bundle, "fp16", None)
            self._open_graphs(
                bundle, lambda stream: {name: RandomGraph(graph, stream, ranges) for name, graph in graph_specs.items()}
            )


def generate_boxes(count, rng):
    """Return `count` random boxes inside the frame, [count, 4], with log-uniform sides of 60 to 600 pixels."""
    sizes = np.exp(rng.uniform(np.log(60), np.log(600), (count, 2)))
    corners = rng.uniform(0, np.subtract(FRAME_SIZE, sizes))
    return np.hstack([corners, corners + sizes])


def measure_milliseconds(function):
    """Return the wall time and the CPU time of `function()`."""
    start_wall_time = time.perf_counter()
    start_cpu_time = time.process_time()
    function()
    return 1e3 * (time.perf_counter() - start_wall_time), 1e3 * (time.process_time() - start_cpu_time)


def main():
    """Print the median wall time and CPU time of each kind of call."""
    parser = create_parser(__doc__)
    parser.add_argument("bundle", type=Path, help="an empty bundle; it is not changed")
    parser.add_argument("images", type=Path, help="a directory of photos, from which the frame is tiled")
    parser.add_argument("--frames", type=int, default=200, help="the number of calls of each kind")
    arguments = parser.parse_args()
    logging.disable()

    rng = np.random.default_rng(0)
    frame = np.asarray(create_mosaic(find_images([arguments.images])[::50], *FRAME_SIZE))[..., ::-1].copy()
    examples = [(rng.integers(0, 256, (8, 8, 3), np.uint8), None, str(index // 2)) for index in range(2 * CLASS_COUNT)]
    bundle = Bundle(arguments.bundle)
    with (
        tempfile.TemporaryDirectory() as directory,
        Classifier(bundle, NullGpuBackend(bundle), Path(directory, "state.db")) as classifier,
    ):
        classifier.add_folder(examples)
        calls = {
            "whole frame": lambda: classifier.classify(frame, bgr=True),
            "1 box": lambda: classifier.classify_boxes(frame, generate_boxes(1, rng), bgr=True),
            "20 boxes": lambda: classifier.classify_boxes(frame, generate_boxes(20, rng), bgr=True),
        }
        for name, call in calls.items():
            wall_ms, cpu_ms = np.median([measure_milliseconds(call) for _ in range(arguments.frames)], axis=0)
            print(f"{name}: {wall_ms:.2f} ms, {cpu_ms:.2f} ms of CPU time")


if __name__ == "__main__":
    main()
