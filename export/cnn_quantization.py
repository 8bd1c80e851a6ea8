"""Static int8 quantization of a CNN, with ONNX Runtime's quantizer."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from ..runtime.backends.onnxruntime import import_onnxruntime
from .synthetic_images import generate_images

_CALIBRATION_IMAGE_COUNT = 32
# The first layers amplify rounding errors the most, so they stay in fp32.
_FP32_CONVOLUTION_COUNT = 3


class _CalibrationImages:
    """Feeds synthetic images to the quantizer, so that the ranges favor no class and reveal no user's image."""

    def __init__(self, image_size: int) -> None:
        self._images = iter(generate_images(_CALIBRATION_IMAGE_COUNT, image_size, seed=1))

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self._images, None)
        return None if image is None else {"pixels": image[None]}


def write_quantized_cnn(model: onnx.ModelProto, image_size: int, path: Path) -> None:
    """Write `model` to `path` with int8 convolutions, in the QDQ format that ONNX Runtime and OpenVINO both run.

    The weights have 7 bits, so that no sum saturates on an x86 CPU without VNNI.

    Args:
        model: The fp32 graph. It is not modified.
        image_size: The side of its input, in pixels.
        path: The file to write.
    """
    import_onnxruntime()
    from onnxruntime import quantization

    convolutions = [node.name for node in model.graph.node if node.op_type == "Conv"]
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        fp32_path = Path(directory, "fp32.onnx")
        quantization.quant_pre_process(model, fp32_path, skip_optimization=True, skip_symbolic_shape=True)
        quantization.quantize_static(
            fp32_path,
            path,
            _CalibrationImages(image_size),  # pyright: ignore[reportArgumentType]
            op_types_to_quantize=["Conv", "Relu", "Add"],
            nodes_to_exclude=convolutions[:_FP32_CONVOLUTION_COUNT],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
