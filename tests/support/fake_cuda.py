"""A strict fake of NVIDIA's driver and `cuda.bindings.driver`. It proves nothing about a real GPU.

Enqueued work runs only when the stream is synchronized, and new memory is filled with NaN, so a missing synchronization
or copy gives wrong numbers. Each violated rule is recorded in `violations`, so that no `except` clause can hide it.
"""

import ctypes
import enum
import itertools
import math
import threading
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_NOT_SUPPORTED = 801
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901


class CUstream_flags(enum.IntEnum):
    CU_STREAM_NON_BLOCKING = 1


class CUevent_flags(enum.IntEnum):
    CU_EVENT_DISABLE_TIMING = 2


class CUstreamCaptureMode(enum.IntEnum):
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


OK = CUresult.CUDA_SUCCESS
PRIMARY_CONTEXT = 0xC0


def drain_work(work_items):
    while work_items:
        work_items.pop(0)()


class FakeCuda:
    CUstream = int
    CUevent_flags = CUevent_flags
    CUstream_flags = CUstream_flags
    CUstreamCaptureMode = CUstreamCaptureMode

    def __init__(self):
        self.name = "Fake GPU"
        self.capability = (8, 7)
        self.version = 12060
        self.total_memory = 2**33
        self.init_result = OK
        self.allocations_left = None
        self.can_capture = True
        self.violations = []
        self.download_sizes = []
        self.upload_sizes = []
        self.producer_memory = {}  # The allocations and the streams of another library.
        self.producer_streams = defaultdict(list)
        self.device = {}
        self.pinned = {}
        self.streams = {}
        self.events = {}
        self.graphs = {}
        self.executables = {}
        self.retained = 0
        self.allocation_count = 0
        self.launch_count = 0
        self.capture_count = 0
        self.wait_count = 0
        self._handles = itertools.count(100)
        self._thread = threading.local()

    def require_rule(self, is_satisfied, rule):
        if not is_satisfied:
            self.violations.append(rule)
            raise AssertionError(rule)

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    @property
    def capture(self):
        return getattr(self._thread, "capture", None)

    def require_context(self):
        self.require_rule(self.contexts == [PRIMARY_CONTEXT] and self.retained, "the primary context is not current")

    def list_held_resources(self):
        kinds = ("device", "pinned", "streams", "events", "graphs", "executables", "retained", "contexts")
        return [kind for kind in kinds if getattr(self, kind)]

    def view_memory(self, blocks, address, size):
        starts = [
            start for start, block in blocks.copy().items() if start <= address <= start + len(block) - max(size, 1)
        ]
        self.require_rule(starts, f"{size} bytes at {address:#x} lie outside every allocation of that kind")
        return blocks[starts[0]][address - starts[0] :][:size]

    def view_tensor(self, address, dtype, shape):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self.view_memory(self.device, address, size).view(dtype).reshape(shape)

    def enqueue_work(self, stream, work):
        self.require_context()
        self.require_rule(stream in self.streams, "no such stream")
        self._thread.stream = stream
        (self.streams[stream] if self.capture is None else self.capture).append(work)
        return (OK,)

    def _create_handle(self, table, value):
        self.require_context()
        table[handle := next(self._handles)] = value
        return OK, handle

    def _allocate_block(self, blocks, size):
        self.require_context()
        self.require_rule(size > 0 and self.capture is None, "an empty allocation, or one during a capture")
        if self.allocations_left is not None:
            if not self.allocations_left:
                return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            self.allocations_left -= 1
        self.allocation_count += 1
        raw = np.full(size + 256, 255, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        blocks[block.ctypes.data] = block
        return OK, block.ctypes.data

    def _free_resource(self, table, key):
        self.require_context()
        busy = self.streams.get(getattr(self._thread, "stream", None))
        self.require_rule(key in table and not busy, "freed twice, or with work in the stream")
        del table[key]
        return (OK,)

    def _enqueue_copy(self, targets, target, sources, source, size, stream):
        self.require_rule(size > 0, "an empty copy")
        target, source = self.view_memory(targets, target, size), self.view_memory(sources, source, size)
        return self.enqueue_work(stream, lambda: np.copyto(target, source))

    def cuInit(self, Flags):
        return (self.init_result,)

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDevicePrimaryCtxRetain(self, dev):
        self.retained += 1
        return OK, PRIMARY_CONTEXT

    def cuDevicePrimaryCtxRelease(self, dev):
        self.require_rule(self.retained, "released more often than retained")
        self.retained -= 1
        return (OK,)

    def cuCtxPushCurrent(self, ctx):
        self.contexts.append(ctx)
        return (OK,)

    def cuCtxPopCurrent(self):
        self.require_context()
        return OK, self.contexts.pop()

    def cuStreamCreate(self, Flags):
        self.require_rule(Flags == CUstream_flags.CU_STREAM_NON_BLOCKING, "the stream would block the default one")
        return self._create_handle(self.streams, [])

    def cuStreamDestroy(self, hStream):
        return self._free_resource(self.streams, hStream)

    def cuStreamSynchronize(self, hStream):
        self.require_context()
        self.require_rule(self.capture is None, "a wait during a capture")
        self.wait_count += 1
        drain_work(self.streams[hStream])
        return (OK,)

    def cuEventCreate(self, Flags):
        return self._create_handle(self.events, None)

    def cuEventDestroy(self, hEvent):
        return self._free_resource(self.events, hEvent)

    def cuEventRecord(self, hEvent, hStream):
        self.require_context()
        self.events[hEvent] = hStream
        return (OK,)

    def cuStreamWaitEvent(self, hStream, hEvent, Flags):
        return self.enqueue_work(hStream, partial(drain_work, self.producer_streams[self.events[hEvent]]))

    def cuMemAlloc(self, bytesize):
        return self._allocate_block(self.device, bytesize)

    def cuMemAllocHost(self, bytesize):
        return self._allocate_block(self.pinned, bytesize)

    def cuMemFree(self, dptr):
        return self._free_resource(self.device, dptr)

    def cuMemFreeHost(self, p):
        return self._free_resource(self.pinned, p)

    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        self.upload_sizes.append(ByteCount)
        return self._enqueue_copy(self.device, dstDevice, self.pinned, srcHost, ByteCount, hStream)

    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        self.download_sizes.append(ByteCount)
        return self._enqueue_copy(self.pinned, dstHost, self.device, srcDevice, ByteCount, hStream)

    def cuMemcpyDtoDAsync(self, dstDevice, srcDevice, ByteCount, hStream):
        return self._enqueue_copy(
            self.device, dstDevice, self.device | self.producer_memory, srcDevice, ByteCount, hStream
        )

    def cuStreamBeginCapture(self, hStream, mode):
        self.require_context()
        self.require_rule(
            mode is CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "the capture is not thread-local"
        )
        self.require_rule(self.capture is None, "a capture was left open")
        self._thread.capture = []
        self.capture_count += 1
        return (OK,)

    def cuStreamEndCapture(self, hStream):
        work_items, self._thread.capture = self.capture, None
        if not self.can_capture:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        return self._create_handle(self.graphs, work_items)

    def cuGraphInstantiate(self, hGraph, flags):
        return self._create_handle(self.executables, self.graphs[hGraph])

    def cuGraphLaunch(self, hGraphExec, hStream):
        self.launch_count += 1
        for work in self.executables[hGraphExec]:
            self.enqueue_work(hStream, work)
        return (OK,)

    def cuGraphDestroy(self, hGraph):
        return self._free_resource(self.graphs, hGraph)

    def cuGraphExecDestroy(self, hGraphExec):
        return self._free_resource(self.executables, hGraphExec)


def create_driver_library(cuda):
    """Return a fake of libcuda for ctypes, backed by `cuda`. Its functions return their results through pointers."""

    def create_getter(*values):
        def write_results(*arguments):
            for pointer, value in zip(arguments, values, strict=False):
                pointer.contents.value = value(*arguments)
            return 0

        return write_results

    def write_device_name(buffer, length, device):
        buffer.value = cuda.name.encode()
        return 0

    def write_error_name(code, pointer):
        pointer.contents.value = ctypes.addressof(names[code])
        return 0

    def write_pointer_device(result, attribute, pointer):
        is_allocated = any(start <= pointer.value < start + len(block) for start, block in cuda.producer_memory.items())
        result.contents.value = 0
        return OK if attribute == 9 and is_allocated else CUresult.CUDA_ERROR_INVALID_VALUE

    def download_bytes(target, source, size):
        cuda.require_context()
        cuda.download_sizes.append(size.value)
        ctypes.memmove(target, cuda.view_memory(cuda.producer_memory, source.value, size.value).ctypes.data, size.value)

    names = {code: ctypes.create_string_buffer(code.name.encode()) for code in CUresult}
    return SimpleNamespace(
        cuInit=lambda flags: cuda.init_result,
        cuGetErrorName=write_error_name,
        cuDeviceGet=create_getter(lambda *_: 0),
        cuPointerGetAttribute=write_pointer_device,
        cuMemcpyDtoH_v2=download_bytes,
        cuStreamSynchronize=lambda stream: drain_work(cuda.producer_streams[stream.value]),
        cuDeviceGetName=write_device_name,
        cuDeviceGetAttribute=create_getter(lambda _, attribute, device: cuda.capability[(75, 76).index(attribute)]),
        cuDeviceTotalMem_v2=create_getter(lambda *_: cuda.total_memory),
        cuDriverGetVersion=create_getter(lambda _: cuda.version),
        cuDevicePrimaryCtxRetain=create_getter(lambda _, device: cuda.cuDevicePrimaryCtxRetain(device)[1]),
        cuDevicePrimaryCtxRelease_v2=lambda device: cuda.cuDevicePrimaryCtxRelease(device)[0],
        cuCtxPushCurrent_v2=lambda context: cuda.cuCtxPushCurrent(context.value)[0],
        cuCtxPopCurrent_v2=lambda _: cuda.cuCtxPopCurrent()[0],
        cuMemGetInfo_v2=create_getter(
            lambda *_: cuda.total_memory - sum(map(len, cuda.device.values())), lambda *_: cuda.total_memory
        ),
    )


class FakeDeviceArray:
    """A view of `values` in fake GPU memory, with the CUDA array interface. It is written only when `stream` runs."""

    def __init__(self, cuda, values, select_view=lambda array: array, stream=7):
        memory = np.zeros_like(values, order="C")
        cuda.producer_memory[memory.ctypes.data] = memory.reshape(-1).view(np.uint8)
        cuda.producer_streams[stream].append(partial(np.copyto, memory, values))
        self._cuda = cuda
        self._view = select_view(memory)
        self._stream = stream

    @property
    def __cuda_array_interface__(self):
        return self._view.__array_interface__ | {"stream": self._stream}


class FakeDeviceTensor(FakeDeviceArray):
    """The same with DLPack. Its array interface names no stream, and its current stream is per thread, as in torch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._thread_id = threading.get_ident()

    @property
    def __cuda_array_interface__(self):
        return self._view.__array_interface__

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        streams = self._cuda.producer_streams
        if threading.get_ident() == self._thread_id:
            streams[stream].append(partial(drain_work, streams[self._stream]))
        return self._view.__dlpack__()
