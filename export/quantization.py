"""int8 quantization: one set of weights, in a dynamic graph for ONNX Runtime and a static graph for OpenVINO."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto
from onnx.external_data_helper import set_external_data
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from .activation_ranges import PIXEL_RANGE, ValueRange
from .file_names import format_file_name


@dataclass(frozen=True)
class _QuantizedLayer:
    """The tensor names of a MatMul with constant weights. `layer[suffix]` names a tensor that quantization adds."""

    input_name: str
    output_name: str
    weight_name: str
    has_8_bit_input: bool

    def __getitem__(self, suffix: str) -> str:
        return f"{self.weight_name}.{suffix}"


def write_quantized_graphs(
    model: onnx.ModelProto, input_ranges: Iterator[ValueRange | None], graph_name: str, directory: Path
) -> None:
    """Write the dynamic graph `NAME.onnx`, and `NAME-static.onnx`, whose weights are external data in the former.

    Args:
        model: The fp32 graph. Its weights are quantized in place.
        input_ranges: The input range of each linear layer, in order. None keeps a layer in fp32.
        graph_name: "stem" or "tail".
        directory: An existing directory for the files.
    """
    layers = _quantize_weights(model.graph, input_ranges)
    dynamic_bytes = _replace_layers(model, layers, _create_dynamic_nodes).SerializeToString()
    (directory / f"{graph_name}.onnx").write_bytes(dynamic_bytes)
    dynamic_file_name = format_file_name(f"{graph_name}.int8", hashlib.sha256(dynamic_bytes).hexdigest())
    static_model = _replace_layers(model, layers, _create_static_nodes)
    weight_names = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    offset = 0
    for tensor in static_model.graph.initializer:
        if tensor.name in weight_names:
            offset = dynamic_bytes.index(tensor.raw_data, offset)
            set_external_data(tensor, dynamic_file_name, offset, len(tensor.raw_data))
            tensor.ClearField("raw_data")
    (directory / f"{graph_name}-static.onnx").write_bytes(static_model.SerializeToString())


def _quantize_weights(graph: onnx.GraphProto, input_ranges: Iterator[ValueRange | None]) -> dict[str, _QuantizedLayer]:
    """Quantize the weights of each layer that has a range, per output channel. Return those layers by weight name."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    layers = {}
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in initializers:
            continue
        input_range = next(input_ranges)
        if not input_range:
            continue
        name = node.input[1]
        layer = _QuantizedLayer(node.input[0], node.output[0], name, has_8_bit_input=input_range == PIXEL_RANGE)
        layers[name] = layer
        weights = to_array(initializers[name])  # [input_width, output_width]
        scales = np.maximum(np.abs(weights).max(0), 1e-12) / 126  # Level 127 is reserved for a diffused error.
        levels = _round_with_error_diffusion(weights / scales) if layer.has_8_bit_input else (weights / scales).round()
        initializers[name].CopyFrom(from_array(levels.astype(np.int8), name))
        minimum, maximum = input_range
        step = (maximum - minimum) / 255
        constants = {
            "scales": scales,
            "zeros": np.zeros(len(scales), np.int8),
            "step": np.float32(step),
            "zero": np.uint8(round(-minimum / step)),
        }
        graph.initializer.extend(from_array(np.asarray(value), layer[key]) for key, value in constants.items())
    return layers


def _round_with_error_diffusion(weights: np.ndarray) -> np.ndarray:
    """Round the patch embedding, and carry each weight's error to the next pixel's weight of the same color.

    Neighboring pixels are similar, so the errors cancel. Plain rounding here costs more than in all other layers.
    """
    rounded_sums = weights.reshape(-1, 3 * weights.shape[1]).cumsum(0, np.float64).round()
    return np.diff(rounded_sums, axis=0, prepend=0).reshape(weights.shape)


def _replace_layers(
    model: onnx.ModelProto,
    layers: dict[str, _QuantizedLayer],
    create_nodes: Callable[[_QuantizedLayer], list[NodeProto]],
) -> onnx.ModelProto:
    """Return a copy of `model` in which the nodes from `create_nodes` replace the MatMul of each of `layers`."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    del graph.node[:]
    for node in model.graph.node:
        layer = layers.get(node.input[1]) if node.op_type == "MatMul" else None
        graph.node.extend(create_nodes(layer) if layer else [node])
    used_names = {name for node in graph.node for name in node.input}
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in used_names]:
        graph.initializer.remove(tensor)
    return result


def _create_dynamic_nodes(layer: _QuantizedLayer) -> list[NodeProto]:
    """Return the pattern of nodes that ONNX Runtime fuses into one dynamically quantized kernel."""
    if layer.has_8_bit_input:
        step = layer["step"]
        zero = layer["zero"]
        quantize_node = make_node("QuantizeLinear", [layer.input_name, step, zero], [layer["levels"]])
    else:
        step = layer["found step"]
        zero = layer["found zero"]
        quantize_node = make_node("DynamicQuantizeLinear", [layer.input_name], [layer["levels"], step, zero])
    return [
        quantize_node,
        make_node("MatMulInteger", [layer["levels"], layer.weight_name, zero, layer["zeros"]], [layer["sums"]]),
        make_node("Cast", [layer["sums"]], [layer["floats"]], to=TensorProto.FLOAT),
        make_node("Mul", [step, layer["scales"]], [layer["factors"]]),
        make_node("Mul", [layer["floats"], layer["factors"]], [layer.output_name]),
    ]


def _create_static_nodes(layer: _QuantizedLayer) -> list[NodeProto]:
    """Return the quantize and dequantize nodes that OpenVINO converts to an int8 kernel."""
    return [
        make_node("QuantizeLinear", [layer.input_name, layer["step"], layer["zero"]], [layer["levels"]]),
        make_node("DequantizeLinear", [layer["levels"], layer["step"], layer["zero"]], [layer["inputs"]]),
        make_node("DequantizeLinear", [layer.weight_name, layer["scales"], layer["zeros"]], [layer["floats"]], axis=1),
        make_node("MatMul", [layer["inputs"], layer["floats"]], [layer.output_name]),
    ]


def create_saturation_probe() -> np.ndarray:
    """Return the bytes of a tiny ONNX model whose output shows whether a CPU's int8 products saturate."""
    graph = onnx.helper.make_graph(
        [make_node("MatMulInteger", ["rows", "weights"], ["sums"])],
        "probe",
        [onnx.helper.make_tensor_value_info("rows", TensorProto.UINT8, (8, 64))],
        [onnx.helper.make_tensor_value_info("sums", TensorProto.INT32, (8, 16))],
        [from_array(np.full((64, 16), 127, np.int8), "weights")],
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)])
    return np.frombuffer(model.SerializeToString(), np.uint8)
