"""The CUDA driver API: probing the GPU through ctypes, which needs no package, and streams through cuda-bindings."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..common.cuda_driver import CudaDriver, make_cuda_error
from ..errors import BackendError, Message, require_extra
from .base import wrap_backend_errors

SYSTEM_ROOT = Path("/")
TEGRA_RELEASE_FILE = "etc/nv_tegra_release"
FIRST_CUDA_13_RELEASES = {"onnxruntime-gpu": "1.27", "torch": "2.11"}  # on PyPI
_COMPUTE_CAPABILITY_MAJOR = 75  # CUdevice_attribute
_COMPUTE_CAPABILITY_MINOR = 76
_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"


@dataclass(frozen=True)
class GpuInfo:
    """The properties of a GPU.

    Attributes:
        name: The product name.
        capability: The compute capability.
        memory: The total memory, in bytes.
        cuda: The newest CUDA version that the driver supports.
    """

    name: str
    capability: tuple[int, int]
    memory: int
    cuda: tuple[int, int]


def get_gpu_info() -> GpuInfo:
    """Return the first visible GPU. Call this before importing TensorRT, which can crash without a driver.

    Raises:
        BackendError: There is no driver or no usable GPU.
    """
    driver = CudaDriver()
    device = driver.query_integer("cuDeviceGet", 0)
    name = ctypes.create_string_buffer(256)
    memory = ctypes.c_size_t()
    driver.call_function("cuDeviceGetName", name, len(name), device)
    driver.call_function("cuDeviceTotalMem_v2", ctypes.pointer(memory), device)
    major = driver.query_integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
    minor = driver.query_integer("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
    version = driver.query_integer("cuDriverGetVersion")
    return GpuInfo(name.value.decode(), (major, minor), memory.value, (version // 1000, version % 1000 // 10))


def get_used_gpu_memory() -> int:
    """Return the bytes that all processes use on the first visible GPU.

    Raises:
        BackendError: There is no driver or no usable GPU.
    """
    driver = CudaDriver()
    free_bytes = ctypes.c_size_t()
    total_bytes = ctypes.c_size_t()
    with driver.activate_primary_context(0):
        driver.call_function("cuMemGetInfo_v2", ctypes.pointer(free_bytes), ctypes.pointer(total_bytes))
    return total_bytes.value - free_bytes.value


def is_gpu_present() -> bool:
    """Return whether this machine has an NVIDIA GPU, usable or not, that `CUDA_VISIBLE_DEVICES` does not hide."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    with suppress(BackendError):
        get_gpu_info()
        return True
    return is_jetson() or any(
        read_system_file(device / "vendor") == _NVIDIA_PCI_VENDOR
        and read_system_file(device / "class").startswith(_DISPLAY_PCI_CLASS)
        for device in SYSTEM_ROOT.glob("sys/bus/pci/devices/*")
    )


def is_jetson() -> bool:
    """Return whether this machine runs Jetson Linux."""
    return (SYSTEM_ROOT / TEGRA_RELEASE_FILE).exists()


def pin_requirement_to_driver(package: str) -> str:
    """Return a quoted pip requirement for the releases of `package` that this machine's driver can run."""
    with suppress(BackendError):
        cuda_major = get_gpu_info().cuda[0]
        if package == "cuda-bindings":
            return f'"{package}=={cuda_major}.*"'
        if cuda_major < 13:
            return f'"{package}<{FIRST_CUDA_13_RELEASES[package.partition("[")[0]]}"'
    return f'"{package}"'


def build_idle_gpu_warning() -> Message:
    """Return the warning for a machine whose NVIDIA GPU the installed torch cannot use."""
    return Message(
        "torch_cannot_use_gpu",
        "Training runs on the CPU, because this torch cannot use the NVIDIA GPU. To install one that matches the "
        f"driver, run: pip install --force-reinstall {pin_requirement_to_driver('torch')} torchvision "
        "(--device cpu silences this.)",
    )


def read_system_file(path: str | Path) -> str:
    """Return the stripped text of `path`, relative to `SYSTEM_ROOT`, or an empty string if it cannot be read."""
    try:
        return (SYSTEM_ROOT / path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def import_cuda_bindings() -> Any:
    """Import and return `cuda.bindings.driver`.

    Raises:
        MissingExtraError: It is not installed.
        BackendError: The import fails.
    """
    requirement = pin_requirement_to_driver("cuda-bindings")
    with wrap_backend_errors("cuda-bindings cannot be imported"), require_extra("tensorrt", requirement):
        return import_module("cuda.bindings.driver")


class CudaStream:
    """A non-blocking stream in the GPU's primary context, which owns the memory and graphs that it creates.

    Call its methods inside `activate_context`. Copies and launches are asynchronous until `synchronize`. Every method
    raises `BackendError` if a CUDA call fails.

    Attributes:
        handle: The `CUstream`, as an integer.
    """

    def __init__(self) -> None:
        self._cuda = import_cuda_bindings()
        self._resources = ExitStack()
        self._call_api("cuInit", 0)
        self._device = self._call_api("cuDeviceGet", 0)
        # torch, OpenCV and TensorRT use the primary context too. A second context would cost memory.
        self._context = self._call_api("cuDevicePrimaryCtxRetain", self._device)
        try:
            with self.activate_context():
                # A blocking stream would synchronize with the default stream of the caller's detector.
                self._stream = self._call_api("cuStreamCreate", int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        except BaseException:
            self._cuda.cuDevicePrimaryCtxRelease(self._device)
            raise
        self.register_cleanup(self._cuda.cuStreamDestroy, self._stream)
        self.handle = int(self._stream)
        self._event: Any = None

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the context current on this thread within the block, and then restore the previous one."""
        self._call_api("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent()

    def allocate_device_memory(self, size: int) -> int:
        """Allocate `size` bytes on the GPU, and return their address."""
        memory = self._call_api("cuMemAlloc", max(size, 1))
        self.register_cleanup(self._cuda.cuMemFree, memory)
        return int(memory)

    def allocate_pinned_memory(self, size: int) -> np.ndarray:
        """Return a uint8 array of `size` page-locked bytes, which must not be accessed after `close`."""
        address = self._call_api("cuMemAllocHost", size)
        self.register_cleanup(self._cuda.cuMemFreeHost, address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def copy_to_device(self, target_address: int, source: np.ndarray) -> None:
        """Enqueue a copy of the contiguous array `source` to `target_address`."""
        self._call_api("cuMemcpyHtoDAsync", target_address, source.ctypes.data, source.nbytes, self._stream)

    def copy_to_host(self, target: np.ndarray, source_address: int) -> None:
        """Enqueue a copy from `source_address` that fills the contiguous array `target`."""
        self._call_api("cuMemcpyDtoHAsync", target.ctypes.data, source_address, target.nbytes, self._stream)

    def copy_on_device(self, target_address: int, source_address: int, size: int) -> None:
        """Enqueue a copy of `size` bytes from `source_address` to `target_address`."""
        self._call_api("cuMemcpyDtoDAsync", target_address, source_address, size, self._stream)

    def wait_for_stream(self, handle: int) -> None:
        """Make later work wait, on the GPU, for what has been enqueued so far on the `CUstream` `handle`."""
        cuda = self._cuda
        if self._event is None:
            self._event = self._call_api("cuEventCreate", int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            self.register_cleanup(cuda.cuEventDestroy, self._event)
        self._call_api("cuEventRecord", self._event, cuda.CUstream(handle))
        self._call_api("cuStreamWaitEvent", self._stream, self._event, 0)

    def capture_graph(self, enqueue_work: Callable[[], None]) -> Any:
        """Capture what `enqueue_work` puts on the stream, and return it as an executable graph for `launch_graph`."""
        cuda = self._cuda
        # In the global capture mode, another thread that allocates GPU memory meanwhile would fail.
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call_api("cuStreamBeginCapture", self._stream, mode)
        with ExitStack() as cleanup:
            try:
                enqueue_work()
            finally:
                graph = self._call_api("cuStreamEndCapture", self._stream)
                cleanup.callback(cuda.cuGraphDestroy, graph)
            executable = self._call_api("cuGraphInstantiate", graph, 0)
        self.register_cleanup(cuda.cuGraphExecDestroy, executable)
        return executable

    def launch_graph(self, graph: Any) -> None:
        """Enqueue a `graph` from `capture_graph`."""
        self._call_api("cuGraphLaunch", graph, self._stream)

    def synchronize(self) -> None:
        """Wait until all enqueued work has finished."""
        self._call_api("cuStreamSynchronize", self._stream)

    def register_cleanup(self, function: Callable[..., object], *arguments: object) -> None:
        """Call `function(*arguments)` in `close`, before the functions that were registered earlier."""
        self._resources.callback(function, *arguments)

    def close(self) -> None:
        """Wait for the stream, free all that it owns, and release the context."""
        # After a GPU fault every call fails, and that fault has already been raised.
        with suppress(BackendError), self.activate_context(), self._resources:
            self.synchronize()
        self._cuda.cuDevicePrimaryCtxRelease(self._device)

    def _call_api(self, function_name: str, *arguments: object) -> Any:
        status, *results = getattr(self._cuda, function_name)(*arguments)
        if int(status):
            raise make_cuda_error(function_name, status.name)
        return results[0] if results else None
