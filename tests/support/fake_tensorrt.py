"""A strict fake of TensorRT that computes with ONNX Runtime on the CPU. It proves nothing about a real GPU.

A plan is its profile and its ONNX graph. The rules that it enforces are those of TensorRT's headers and guide.
"""

import enum
import json
import weakref
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime

DTYPES = {
    "tensor(uint8)": np.uint8,
    "tensor(float16)": np.float16,
    "tensor(float)": np.float32,
    "tensor(int32)": np.int32,
}
WORKSPACE_SIZE = 4096


@lru_cache(8)
def get_session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class ILogger:
    Severity = enum.IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING"], start=0)


class FakeTensorRt:
    """A fake of the `tensorrt` module."""

    ILogger = ILogger
    IProgressMonitor = object
    # Neither value is the real one, which differs between versions: they must be taken by name.
    NetworkDefinitionCreationFlag = enum.IntEnum("Flag", {"STRONGLY_TYPED": 5})
    ExecutionContextAllocationStrategy = enum.IntEnum("Strategy", {"USER_MANAGED": 7})

    def __init__(self, cuda):
        self.__spec__ = ModuleSpec("tensorrt", None)  # torch looks it up while it is imported.
        self.__version__ = "10.3.0"
        self.cuda = cuda
        self.live_objects = weakref.WeakSet()
        self.build_count = 0
        self.last_unloadable_build = 0  # Plans up to this build fail to load.
        self.corrupt_output = lambda inputs, output: output
        self.Builder = partial(Builder, self)
        self.OnnxParser = OnnxParser
        self.Runtime = partial(Runtime, self)


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        self._network.graph = Path(model).read_bytes()
        return True


class IOptimizationProfile(dict):
    def set_shape(self, input, min, opt, max):
        self[input] = min, opt, max


class IBuilderConfig:
    __slots__ = ("_profile", "max_aux_streams", "progress_monitor")

    def add_optimization_profile(self, profile):
        self._profile = profile


class Builder:
    def __init__(self, trt, logger):
        self._trt = trt

    def create_network(self, flags):
        self._trt.cuda.require_rule(flags == 1 << 5, "the network is not strongly typed")
        return SimpleNamespace()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        self._trt.build_count += 1
        header = {"profile": config._profile, "build": self._trt.build_count, "for": _describe_machine(self._trt)}
        return json.dumps(header).encode() + b"\n" + network.graph


class Runtime:
    def __init__(self, trt, logger):
        self._trt, self._logger = trt, logger

    def deserialize_cuda_engine(self, serialized_engine):
        trt = self._trt
        trt.cuda.require_context()
        header, _, graph = bytes(serialized_engine).partition(b"\n")
        header = json.loads(header)
        trt.cuda.require_rule(header["for"] == _describe_machine(trt), "a plan of another GPU or version was loaded")
        if header["build"] <= trt.last_unloadable_build:
            return self._logger.log(ILogger.Severity.ERROR, "Serialization assertion failed.")
        return ICudaEngine(trt, header["profile"], get_session(graph))


class ICudaEngine:
    device_memory_size_v2 = WORKSPACE_SIZE

    def __init__(self, trt, profile, session):
        self._trt, self._profile, self._session = trt, profile, session
        self._types = {tensor.name: tensor.type for tensor in (*session.get_inputs(), *session.get_outputs())}
        trt.live_objects.add(self)

    def create_execution_context(self, strategy):
        self._trt.cuda.require_context()
        self._trt.cuda.require_rule(strategy == 7, "each context would take working memory of its own")
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._cuda = engine, engine._trt.cuda
        self._shapes, self._addresses, self._workspace = {}, {}, None
        self._change_count, self._change_count_at_last_run = 0, None
        engine._trt.live_objects.add(self)

    def set_device_memory(self, memory, size):
        self._cuda.require_rule(size >= WORKSPACE_SIZE, "too little working memory")
        self._workspace = memory, size

    def set_tensor_address(self, name, memory):
        self._cuda.require_rule(memory and memory % 256 == 0, "an address is null, or not aligned to 256 bytes")
        self._addresses[name] = memory
        self._change_count += 1
        return name in self._engine._types

    def set_input_shape(self, name, shape):
        min_shape, _, max_shape = self._engine._profile[name]
        fits = all(type(size) is int and a <= size <= b for a, size, b in zip(min_shape, shape, max_shape, strict=True))
        self._cuda.require_rule(fits, f"{name} of shape {shape} is outside the profile")
        self._shapes[name] = shape
        self._change_count += 1
        return True

    def execute_async_v3(self, stream_handle):
        cuda, engine = self._cuda, self._engine
        cuda.require_rule(self._shapes.keys() == engine._profile.keys(), "an input has no shape")
        cuda.require_rule(len(set(self._addresses.values())) == len(engine._types), "each tensor needs its own address")
        cuda.require_rule(
            cuda.capture is None or self._change_count_at_last_run == self._change_count, "captured before a first run"
        )
        self._change_count_at_last_run = self._change_count
        cuda.enqueue_work(stream_handle, partial(_execute_context, cuda, weakref.ref(self), self._change_count))
        return True


def _execute_context(cuda, reference, change_count):
    context = reference()
    cuda.require_rule(
        context is not None and context._change_count == change_count,
        "a context changed under its queued work or graph",
    )
    engine = context._engine
    cuda.view_memory(cuda.device, *context._workspace)

    def view_tensor(name, shape):
        return cuda.view_tensor(context._addresses[name], DTYPES[engine._types[name]], shape)

    inputs = {name: view_tensor(name, shape).copy() for name, shape in context._shapes.items()}
    for output, values in zip(engine._session.get_outputs(), engine._session.run(None, inputs), strict=True):
        view_tensor(output.name, values.shape)[...] = engine._trt.corrupt_output(inputs, values)


def _describe_machine(trt):
    return [trt.__version__, trt.cuda.name, *trt.cuda.capability]
