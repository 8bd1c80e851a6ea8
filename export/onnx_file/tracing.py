"""Symbolic tensors that record NumPy expressions as ONNX nodes, so that the runtime's own formulas build the graph.

Only operators that ONNX Runtime, OpenCV's DNN module and TensorRT all implement are emitted.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from ..onnx_format import OPSET

BATCH_AXIS = "batch"

_IR_VERSION = 8  # The oldest version that allows `OPSET`, so that older runtimes accept the file.
_NUMERIC_OPERATORS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.negative: "Neg",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.tanh: "Tanh",
}
_BOOLEAN_OPERATORS = {
    np.equal: "Equal",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.invert: "Not",
}

Shape = Sequence[int | str]
Traced = Any  # A `Tensor` that passes through NumPy's functions or the runtime's, which are annotated for arrays.


class Tensor(NDArrayOperatorsMixin):
    """A value in a graph. Operators and NumPy functions add nodes to its builder, and return further tensors.

    An operation that has no translation raises `TypeError`.

    Attributes:
        builder: The graph that contains the value.
        name: The value's name in that graph.
        dtype: The type of its elements.
    """

    def __init__(self, builder: "GraphBuilder", name: str, dtype: DTypeLike) -> None:
        self.builder = builder
        self.name = name
        self.dtype = np.dtype(dtype)

    def __bool__(self) -> bool:
        raise TypeError(f"The tensor {self.name} has no value during tracing. Use np.where instead of `if`.")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError(f"The tensor {self.name} has no value during tracing, so it cannot be converted to an array.")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None) -> "Tensor":
        # `out` is given for `+=` and its relatives. They rebind the name to the result, as for an immutable value.
        if method != "__call__" or ufunc not in _NUMERIC_OPERATORS | _BOOLEAN_OPERATORS:
            return NotImplemented
        tensors = [self.builder.convert_to_tensor(operand, self.dtype) for operand in operands]
        if ufunc in _BOOLEAN_OPERATORS:
            return self.builder.add_node(_BOOLEAN_OPERATORS[ufunc], tensors, bool)
        return self.builder.add_node(_NUMERIC_OPERATORS[ufunc], tensors)

    def __array_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> "Tensor":
        builder = self.builder
        if function is np.where:
            condition, *values = arguments
            dtype = next((value.dtype for value in values if isinstance(value, Tensor)), np.float32)
            tensors = [builder.convert_to_tensor(value, dtype) for value in values]
            return builder.add_node("Where", [builder.convert_to_tensor(condition, bool), *tensors], dtype)
        if function is np.concatenate:
            return builder.add_node("Concat", arguments[0], axis=options["axis"])
        if function is np.einsum and arguments[0] == "...i,...i->...":
            return (arguments[1] * arguments[2]).sum(-1)
        return NotImplemented

    def __getitem__(self, index: Any) -> "Tensor":
        """Trace `[..., None]`, `[:, None]` of a vector, or `[:, start:stop]`."""
        match index:
            case (_, None):
                return self.builder.add_node("Unsqueeze", [self, self.builder.add_constant([-1])])
            case (slice(start=None, stop=None), slice(start=int(start), stop=int(stop), step=None)):
                bounds = [self.builder.add_constant([value]) for value in (start, stop, 1)]
                return self.builder.add_node("Slice", [self, *bounds])
        raise TypeError(f"The index {index!r} cannot be traced.")

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """Return this tensor converted to `dtype`."""
        return self.builder.add_node("Cast", [self], dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def take(self, indices: "Tensor | np.ndarray", axis: int) -> "Tensor":
        """Return the slices at `indices` along `axis`."""
        return self.builder.add_node("Gather", [self, self.builder.convert_to_tensor(indices)], axis=axis)

    def argmax(self, axis: int) -> "Tensor":
        """Return the index of the first maximum along `axis`."""
        return self.builder.add_node("ArgMax", [self], np.int64, axis=axis, keepdims=0)

    def max(self, axis: int) -> "Tensor":
        """Return the maximum along `axis`."""
        return self._reduce_axis("ReduceMax", axis)

    def min(self, axis: int) -> "Tensor":
        """Return the minimum along `axis`."""
        return self._reduce_axis("ReduceMin", axis)

    def sum(self, axis: int) -> "Tensor":
        """Return the sum along `axis`."""
        return self._reduce_axis("ReduceSum", axis)

    def round(self, decimals: int) -> "Tensor":
        """Return this tensor unchanged. The runtime rounds only to `decimals` that are near float32's precision."""
        return self

    def _reduce_axis(self, operator: str, axis: int) -> "Tensor":
        return self.builder.add_node(operator, [self, self.builder.add_constant([axis])], keepdims=0)


class GraphBuilder:
    """The nodes and the constants of a graph under construction.

    Attributes:
        nodes: The nodes, in topological order.
        constants: The initializers, by name.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self._name_indices = count()

    def add_constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Add `value` as an initializer. Without a `dtype`, floats become float32, and integers int64."""
        array = np.asarray(value)
        default_dtype = {"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype)
        array = array.astype(default_dtype if dtype is None else dtype, copy=False)
        name = f"constant.{next(self._name_indices)}"
        self.constants[name] = numpy_helper.from_array(array, name)
        return Tensor(self, name, array.dtype)

    def convert_to_tensor(self, value: Any, dtype: DTypeLike | None = None) -> Tensor:
        """Return `value` if it is a tensor, or else add it as a constant of `dtype`."""
        return value if isinstance(value, Tensor) else self.add_constant(value, dtype)

    def add_node(
        self,
        operator: str,
        inputs: Sequence[Tensor],
        dtype: DTypeLike | None = None,
        output_name: str | None = None,
        **attributes: Any,
    ) -> Tensor:
        """Add a node that has one output.

        Args:
            operator: The name of the ONNX operator.
            inputs: Its inputs.
            dtype: The type of its output. The default is that of the first input.
            output_name: The name of its output. The default is a new name.
            **attributes: Its attributes.

        Returns:
            The output.
        """
        name = output_name or f"{operator}.{next(self._name_indices)}"
        self.nodes.append(helper.make_node(operator, [tensor.name for tensor in inputs], [name], name, **attributes))
        return Tensor(self, name, inputs[0].dtype if dtype is None else dtype)

    def build_model(
        self, inputs: Sequence[tuple[Tensor, Shape]], outputs: Sequence[tuple[Tensor, Shape]]
    ) -> onnx.ModelProto:
        """Return the model that computes `outputs` from `inputs`, with only the nodes and constants that it needs.

        Args:
            inputs: Each input with its shape. It may be the output of a node, which cuts the graph there.
            outputs: Each output with its shape.
        """
        input_names = {tensor.name for tensor, _ in inputs}
        required_names = {tensor.name for tensor, _ in outputs}
        nodes = []
        for node in reversed(self.nodes):
            if required_names.intersection(node.output) - input_names:
                nodes.append(node)
                required_names.update(node.input)
        graph = helper.make_graph(nodes[::-1], "cil", _describe_tensors(inputs), _describe_tensors(outputs))
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="cil")
        # They are added last, because `make_model` copies its graph.
        model.graph.initializer.extend(tensor for name, tensor in self.constants.items() if name in required_names)
        return model


def _describe_tensors(tensors: Sequence[tuple[Tensor, Shape]]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
        for tensor, shape in tensors
    ]
