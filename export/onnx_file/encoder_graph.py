"""The encoder's part of the file: a bundle's graphs, connected to each other and to each domain's prompts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from .tracing import GraphBuilder, Tensor

_PROMPTS = "prompts"
_MASKED_LOGIT = -30_000.0  # Softmax gives it a weight of 0, and its sum with a real logit is finite in FP16.


def load_graph(path: Path, use_fp32: bool) -> onnx.GraphProto:
    """Read one of a bundle's graphs. With `use_fp32`, any FP16 weights and tensors become float32."""
    graph = onnx.load_model_from_string(path.read_bytes()).graph
    _reorder_gelu_factors(graph)
    if use_fp32:
        _convert_to_fp32(graph)
    return graph


def _reorder_gelu_factors(graph: onnx.GraphProto) -> None:
    """Rewrite `x * (0.5 * (erf + 1))` as `(x * (erf + 1)) * 0.5`. OpenCV 5.1 crashes when it fuses the former."""
    producers = {name: node for node in graph.node for name in node.output}

    def find_producer(node: NodeProto | None, input_index: int, operator: str) -> NodeProto | None:
        producer = producers.get(node.input[input_index]) if node else None
        return producer if producer and producer.op_type == operator else None

    for outer in graph.node:
        inner = find_producer(outer, 1, "Mul") if outer.op_type == "Mul" else None
        if inner and find_producer(find_producer(inner, 1, "Add"), 0, "Erf"):
            half_name = inner.input[0]
            inner.input[0] = outer.input[0]
            outer.input[:] = [inner.output[0], half_name]


def _convert_to_fp32(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for output in graph.output:
        if output.type.tensor_type.elem_type == TensorProto.FLOAT16:
            output.type.tensor_type.elem_type = TensorProto.FLOAT


def select_prompts(
    domain_indices: Tensor, prompts: Sequence[np.ndarray | None], logit_dtype: np.dtype, token_count: int
) -> tuple[Tensor, Tensor, int]:
    """Look up the prompts of each image. All are padded to one length, so that a batch can mix domains.

    Args:
        domain_indices: The domain of each image, [batch].
        prompts: The prompts of each domain, [length, token_width], or None. At least one domain has some.
        logit_dtype: The type of the attention logits.
        token_count: The number of tokens that precede the prompts.

    Returns:
        The padded prompts, [batch, length, token_width]; the term that hides the padding from attention when it is
        added to the logits, [batch, 1, 1, token_count + length]; and the length.
    """
    # Trained prompts are the padding, because they are known not to overflow FP16.
    longest = max((rows for rows in prompts if rows is not None), key=len)
    padded = np.repeat(longest[None], len(prompts), axis=0)
    masks = np.zeros((len(prompts), 1, 1, token_count + len(longest)), np.float32)
    for index, rows in enumerate(prompts):
        length = 0 if rows is None else len(rows)
        if rows is not None:
            padded[index, :length] = rows
        masks[index, ..., token_count + length :] = _MASKED_LOGIT
    builder = domain_indices.builder
    mask = builder.add_constant(masks, logit_dtype).take(domain_indices, 0)
    return builder.add_constant(padded).take(domain_indices, 0), mask, len(longest)


def inline_graph(
    builder: GraphBuilder,
    graph: onnx.GraphProto,
    prefix: str,
    inputs: Mapping[str, Tensor],
    shapes: Mapping[str, Sequence[Tensor | int]],
    attention_mask: Tensor | None = None,
) -> dict[str, Tensor]:
    """Add the nodes of a bundle's graph to `builder`.

    Args:
        builder: The graph under construction.
        graph: The graph to add. It is modified.
        prefix: The prefix that makes its names unique.
        inputs: The value of each of its inputs. If "prompts" is missing, the graph runs without prompts.
        shapes: The shape of each input. A dynamic length is a tensor of one element.
        attention_mask: The term to add to the logits of every self-attention.

    Returns:
        The graph's outputs, by name.
    """

    def get_name(name: str) -> str:
        return inputs[name].name if name in inputs else name and f"{prefix}/{name}"

    for tensor in graph.initializer:
        tensor.name = get_name(tensor.name)
        builder.constants[tensor.name] = tensor

    # Absent prompts are removed from the graph, because not every runtime accepts an empty tensor.
    empty_names = {_PROMPTS} - inputs.keys()
    product_names = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] in shapes:
            _add_shape(builder, node, shapes[node.input[0]], get_name(node.output[0]))
            continue
        if node.op_type == "Cast" and node.input[0] in empty_names:
            empty_names.add(node.output[0])
            continue
        input_names = [get_name(name) for name in node.input if name not in empty_names]
        # The logits of self-attention are a product. Those of SigLIP's pooling are transposed, and exclude the prompts.
        if attention_mask is not None and node.op_type == "Softmax" and node.input[0] in product_names:
            input_names = [(Tensor(builder, input_names[0], attention_mask.dtype) + attention_mask).name]
        node.input[:] = input_names
        node.output[:] = [get_name(name) for name in node.output]
        node.name = node.output[0]
        builder.nodes.append(node)

    return {
        output.name: Tensor(
            builder, get_name(output.name), helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
        )
        for output in graph.output
    }


def _add_shape(builder: GraphBuilder, node: NodeProto, shape: Sequence[Tensor | int], output_name: str) -> None:
    """Add the result of the Shape `node` for an input of `shape`. Static lengths become constants."""
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    lengths = [
        length if isinstance(length, Tensor) else builder.add_constant([length])
        for length in shape[bounds.get("start") : bounds.get("end")]
    ]
    builder.add_node("Concat", lengths, output_name=output_name, axis=0)
