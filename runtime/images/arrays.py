"""Arrays and tensors as images: importing them without their library, and telling their layout from their shape."""

from typing import Any, Protocol, TypeVar, cast

import numpy as np

from ..errors import PictureError
from .decoding import validate_image_size
from .device_array import DeviceArray

Array = TypeVar("Array", np.ndarray, DeviceArray)

_CHANNEL_COUNTS = (1, 3, 4)
_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
# Subtracting a mean and dividing by a standard deviation leaves over this fraction of the values in this range.
_MIN_NORMALIZED_FRACTION = 0.01
_NORMALIZED_NEGATIVE_RANGE = (-3.0, -0.1)


class DlpackTensor(Protocol):
    """A tensor of torch, CuPy, JAX, DeepStream or any other library that supports DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class CudaArray(Protocol):
    """An array of jetson-utils, Isaac ROS, Numba or any other library that supports the CUDA array interface."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


def import_tensor(value: Any) -> Any:
    """Convert another library's tensor to a view of the same memory. Call it on the thread that produced `value`.

    Args:
        value: Anything.

    Returns:
        A numpy array for a tensor in host memory, a `DeviceArray` for one on a GPU, and otherwise `value` itself.

    Raises:
        PictureError: The tensor is on another kind of device, or its library refuses to export it.
    """
    if not is_tensor(value):
        return value
    try:
        if not hasattr(value, "__dlpack_device__"):
            return DeviceArray.from_cuda_array_interface(value)
        device_type, _ = value.__dlpack_device__()
        if device_type in _DLPACK_HOST_DEVICES:
            return np.from_dlpack(value)
        if device_type in _DLPACK_CUDA_DEVICES:
            return DeviceArray.from_dlpack(value)
        raise ValueError(f"its DLPack device type is {int(device_type)}, which is neither the CPU nor CUDA")
    except Exception as error:  # Each library has its own exception types.
        cause = " ".join(str(error).split()).rstrip(".")
        raise PictureError(
            f"The {type(value).__name__} cannot be read: {cause}. Copy it to a numpy array.",
            code="tensor_unreadable",
            cause=cause,
        ) from error


def is_tensor(value: object) -> bool:
    """Return whether `value` is another library's array, with DLPack or the CUDA array interface."""
    has_protocol = hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")
    return has_protocol and not isinstance(value, np.ndarray)


def import_image_tensor(value: Any) -> Any:
    """Convert a tensor that holds an image or a batch of images, as `import_tensor` does.

    Raises:
        PictureError: The tensor cannot be imported, holds floats, or has a shape that fits both HWC and CHW.
    """
    if not is_tensor(value):
        return value
    declared_dtype = str(getattr(value, "dtype", ""))
    if "float" in declared_dtype:  # A library refuses to export some of these, such as those that track gradients.
        raise _make_normalized_error(declared_dtype)
    array = import_tensor(value)
    if array.dtype.kind == "f":
        raise _make_normalized_error(str(array.dtype))
    if array.ndim in (3, 4) and array.shape[-3] in _CHANNEL_COUNTS and array.shape[-1] in _CHANNEL_COUNTS:
        raise PictureError(
            f"The tensor's shape {array.shape} may be (height, width, channels) or (channels, height, width). "
            "Pass it as a numpy array with the channels last.",
            code="tensor_layout_ambiguous",
            shape=list(array.shape),
        )
    return array


def try_import_image_tensor(value: Any) -> Any:
    """Return `import_image_tensor(value)`, or `value` if that fails, so that the code that reads it reports why."""
    try:
        return import_image_tensor(value)
    except PictureError:
        return value


def validate_array(array: Array) -> Array:
    """Check an image's dtype and shape, and bring its axes into one order.

    Args:
        array: [height, width], [height, width, channels] or, if it is uint8, [channels, height, width].

    Returns:
        A view of shape [height, width] or [height, width, 3]. A numpy array keeps a fourth channel that is a used
        8-bit alpha.

    Raises:
        PictureError: The dtype, the shape or the size is not supported.
    """
    shape = array.shape
    is_raw = array.dtype.kind == "f" or (array.dtype.kind in "iu" and array.dtype.itemsize in (2, 4))
    if len(shape) == 3 and shape[0] in _CHANNEL_COUNTS and shape[2] not in _CHANNEL_COUNTS:
        if array.dtype.kind == "f":
            raise _make_normalized_error(str(array.dtype))
        array = cast(Array, array.transpose(1, 2, 0))
    has_valid_dtype = is_raw or array.dtype == np.uint8
    has_valid_shape = len(shape) > 1 and min(shape) > 0 and array.shape[2:] in ((), (1,), (3,), (4,))
    if not (has_valid_dtype and has_valid_shape):
        raise PictureError(
            f"The array is {array.dtype} with shape {shape}. Pass a non-empty uint8 array of shape (height, width, 3) "
            "or (3, height, width), or with 1 or 4 channels. Sensor data may be 16-bit, 32-bit or float.",
            code="array_invalid",
            dtype=str(array.dtype),
            shape=list(shape),
        )
    validate_image_size("The array", array.shape[1], array.shape[0])
    # BGRx frames are padded with zeros. Frames on a GPU come from cameras and decoders, whose alpha is constant.
    if array.shape[2:] == (4,) and (is_raw or isinstance(array, DeviceArray) or not array[..., 3].any()):
        return array[:, :, :3]
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def refuse_normalized_array(array: np.ndarray) -> None:
    """Raise `PictureError` if `array` is a color image of floats from which a mean has been subtracted."""
    if array.dtype.kind == "f" and array.ndim == 3:
        values = array[:: len(array) // 64 + 1, :: array.shape[1] // 64 + 1]
        low, high = _NORMALIZED_NEGATIVE_RANGE
        if np.mean((low < values) & (values < high)) > _MIN_NORMALIZED_FRACTION:
            raise _make_normalized_error(str(array.dtype))


def _make_normalized_error(dtype: str) -> PictureError:
    return PictureError(
        f"The image holds {dtype} values, which appear to be normalized for a model. Pass the uint8 pixels, from 0 to "
        "255, because the bundle normalizes them itself. Pass a sensor's floats as a numpy array with the channels "
        "last, and record their range with the first examples.",
        code="image_normalized",
        dtype=dtype,
    )
