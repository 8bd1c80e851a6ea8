"""Calls to NVIDIA's driver through ctypes, which needs no package."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from ..errors import BackendError

_PERMISSION_HINT = (
    "Check that this user may open the GPU: on a Jetson, it must be in the groups video and render "
    "(sudo usermod -aG video,render USER, then sign in again)."
)
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": f"Check CUDA_VISIBLE_DEVICES. {_PERMISSION_HINT}",
    "CUDA_ERROR_NOT_SUPPORTED": _PERMISSION_HINT,
    "CUDA_ERROR_UNKNOWN": "The driver's device files may be missing. Run: sudo nvidia-modprobe -c 0 -u",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver was updated while the old one was loaded: restart the machine.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some GPU memory, or use a smaller encoder.",
}


@cache
def load_driver_library() -> Any:
    """Load and return the driver's shared library. Raises `OSError` if it is not installed."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def make_cuda_error(function_name: str, status: str) -> BackendError:
    """Return the error for a call of `function_name` that failed with the `CUresult` named `status`."""
    return BackendError(
        f"CUDA's {function_name} failed with {status}. {_HINTS.get(status, 'Run: cil doctor')}",
        code="cuda_call_failed",
        function=function_name,
        status=status,
    )


class CudaDriver:
    """The initialized driver. The constructor and every method raise `BackendError` if a call fails."""

    def __init__(self) -> None:
        try:
            self._library = load_driver_library()
        except OSError as error:
            raise BackendError(
                f"There is no NVIDIA driver ({error}). Install it; start a container with --gpus all, or on Jetson "
                "with --runtime nvidia.",
                code="nvidia_driver_missing",
            ) from error
        self.call_function("cuInit", 0)

    def call_function(self, function_name: str, *arguments: object) -> None:
        """Call the driver's `function_name`. An argument that is wider than a C `int` must be a ctypes value."""
        status = getattr(self._library, function_name)(*arguments)
        if status:
            status_name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.pointer(status_name))
            raise make_cuda_error(function_name, status_name.value.decode() if status_name.value else f"error {status}")

    def query_integer(self, function_name: str, *arguments: object) -> int:
        """Return the `int` that `function_name` writes through its first parameter, given the other `arguments`."""
        result = ctypes.c_int()
        self.call_function(function_name, ctypes.pointer(result), *arguments)
        return result.value

    @contextmanager
    def activate_primary_context(self, device_index: int) -> Iterator[None]:
        """Make the primary context of the GPU `device_index` current on this thread within the block."""
        device = self.query_integer("cuDeviceGet", device_index)
        context = ctypes.c_void_p()
        with ExitStack() as cleanup:
            self.call_function("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
            cleanup.callback(self._library.cuDevicePrimaryCtxRelease_v2, device)
            self.call_function("cuCtxPushCurrent_v2", context)
            cleanup.callback(self._library.cuCtxPopCurrent_v2, ctypes.pointer(context))
            yield
