"""A view of an array in GPU memory, imported through DLPack or `__cuda_array_interface__`."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..common.cuda_driver import CudaDriver

LEGACY_DEFAULT_STREAM = 1  # The driver, DLPack and the array interface all use these two values.
_PER_THREAD_DEFAULT_STREAM = 2
_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9  # CUpointer_attribute
_DLPACK_TYPE_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}  # DLDataTypeCode


class _DLTensor(ctypes.Structure):
    """The structure of that name in dlpack.h, with its device and its data type flattened."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A strided array in GPU memory, with numpy's basic indexing. Any thread may read it after waiting for `stream`.

    Attributes:
        address: The address of the first element.
        shape: The length of each axis.
        strides: The step of each axis, in bytes.
        dtype: The element type.
        stream: The `CUstream` on which the content becomes ready.
        device_index: The index of the GPU.
        owner: The object that keeps the memory allocated.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    stream: int
    device_index: int
    owner: object = field(repr=False)

    @classmethod
    def from_dlpack(cls, tensor: Any) -> "DeviceArray":
        """Import a CUDA `tensor`. Call it on the producer's thread, because a current stream belongs to one thread."""
        # The producer makes the given stream wait for its own. An unconsumed capsule releases the tensor when it dies.
        capsule = tensor.__dlpack__(stream=LEGACY_DEFAULT_STREAM)
        header = _get_capsule_pointer(capsule, b"dltensor").contents
        dtype = np.dtype(f"{_DLPACK_TYPE_KINDS.get(header.type_code, 'V')}{header.type_bits // 8}")
        shape = tuple(header.shape[: header.ndim])
        strides = [stride * dtype.itemsize for stride in header.strides[: header.ndim]] if header.strides else None
        address = (header.data or 0) + header.byte_offset
        strides = _resolve_strides(strides, shape, dtype)
        return cls(address, shape, strides, dtype, LEGACY_DEFAULT_STREAM, header.device_id, capsule)

    @classmethod
    def from_cuda_array_interface(cls, array: Any) -> "DeviceArray":
        """Import `array`, on the producer's thread. One that names no stream is ordered after the default stream."""
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ValueError("it has a mask")
        address = interface["data"][0]
        shape = tuple(map(int, interface["shape"]))
        dtype = np.dtype(interface["typestr"])
        driver = CudaDriver()
        device_index = 0
        if math.prod(shape):
            pointer = ctypes.c_uint64(address)
            device_index = driver.query_integer("cuPointerGetAttribute", _POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
        stream = interface.get("stream") or LEGACY_DEFAULT_STREAM
        if stream == _PER_THREAD_DEFAULT_STREAM:  # On another thread, this value would denote another stream.
            with driver.activate_primary_context(device_index):
                driver.call_function("cuStreamSynchronize", ctypes.c_void_p(stream))
        strides = _resolve_strides(interface.get("strides"), shape, dtype)
        return cls(address, shape, strides, dtype, stream, device_index, array)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["DeviceArray"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> "DeviceArray":
        keys = key if isinstance(key, tuple) else (key,)
        address = self.address
        shape = []
        strides = []
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            selected = range(length)[keys[axis]] if axis < len(keys) else range(length)
            if isinstance(selected, int):
                address += selected * stride
            else:
                address += selected.start * stride
                shape.append(len(selected))
                strides.append(selected.step * stride)
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def transpose(self, *axes: int) -> "DeviceArray":
        """Return a view whose axes are in the order of `axes`."""
        return replace(
            self, shape=tuple(self.shape[axis] for axis in axes), strides=tuple(self.strides[axis] for axis in axes)
        )

    def compute_byte_range(self) -> range:
        """Return the smallest range of addresses that contains every element."""
        extents = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = self.address + sum(min(extent, 0) for extent in extents)
        return range(start, start + sum(map(abs, extents)) + self.dtype.itemsize)

    def copy_to_host(self) -> np.ndarray:
        """Wait for `stream`, and return the content as a numpy array. Raises `BackendError` if CUDA fails."""
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        byte_range = self.compute_byte_range()
        buffer = np.empty(len(byte_range), np.uint8)
        driver = CudaDriver()
        with driver.activate_primary_context(self.device_index):
            driver.call_function("cuStreamSynchronize", ctypes.c_void_p(self.stream))
            target = ctypes.c_void_p(buffer.ctypes.data)
            source = ctypes.c_uint64(byte_range.start)
            driver.call_function("cuMemcpyDtoH_v2", target, source, ctypes.c_size_t(len(buffer)))
        return np.ndarray(self.shape, self.dtype, buffer, self.address - byte_range.start, self.strides)


def _resolve_strides(strides: Sequence[int] | None, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """Return `strides` as a tuple. None denotes a C-contiguous array of `shape` and `dtype`."""
    if strides is None:
        return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return tuple(map(int, strides))
