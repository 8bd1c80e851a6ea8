"""A GPU back end whose graphs compute on the CPU. It checks the CUDA calls without TensorRT or the CUDA provider."""

import numpy as np

from cil.runtime.backends.gpu import GpuBackend, list_gpu_roles
from cil.runtime.backends.gpu_graph import GpuGraph, get_axis_ranges
from cil.runtime.backends.onnxruntime import import_onnxruntime


class HostGraph(GpuGraph):
    """Downloads the inputs from the device buffers, runs the graph in `path`, and uploads the outputs."""

    def __init__(self, path, graph_spec, stream, axis_ranges):
        super().__init__(graph_spec, stream, axis_ranges)
        self._session = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
        max_lengths = {axis: axis_range.maximum for axis, axis_range in axis_ranges.items()}
        sizes = {name: self.compute_byte_count(name, max_lengths) for name in self._tensors}
        self._transfer_buffers = {name: stream.allocate_pinned_memory(size) for name, size in sizes.items()}

    def enqueue_inference(self, axis_lengths):
        arrays = {
            name: np.ndarray(tensor.resolve_shape(axis_lengths), tensor.dtype, self._transfer_buffers[name])
            for name, tensor in self._tensors.items()
        }
        inputs = {name: arrays[name] for name in self.spec.inputs}
        for name, array in inputs.items():
            if array.size:
                self._stream.copy_to_host(array, self.addresses[name])
        self._stream.synchronize()
        for name, values in zip(self.spec.outputs, self._session.run(list(self.spec.outputs), inputs), strict=True):
            arrays[name][...] = values
            self._stream.copy_to_device(self.addresses[name], arrays[name])


class HostGraphBackend(GpuBackend):
    """The stream, the buffers, the copies and the cropping logic of the GPU back ends, around `HostGraph`."""

    name = "host graphs"

    def __init__(self, bundle, precision):
        super().__init__(bundle, precision, None)
        ranges = get_axis_ranges(bundle.spec)

        def load_graphs(stream):
            return {
                name: HostGraph(bundle.get_verified_path(role), bundle.manifest.graphs[role], stream, ranges)
                for name, role in list_gpu_roles(bundle, precision).items()
            }

        self._open_graphs(bundle, load_graphs)
