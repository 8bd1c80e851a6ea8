"""Conversion of an encoder to ONNX graphs: a ViT's stem and tail, or a CNN as one graph."""

import copy
import warnings
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
import safetensors.numpy
import torch
from torch import Tensor, nn

from ..models.base import ImageEncoder
from ..models.library_logs import suppress_log_warnings
from ..models.vit import ViT
from ..runtime.errors import EncoderError
from ..runtime.store.graph_spec import ENCODER, STEM, TAIL
from .activation_ranges import equalize_activations
from .cnn_quantization import write_quantized_cnn
from .crop_graph import write_crop_graph
from .onnx_format import MAX_WEIGHT_BYTES, OPSET
from .quantization import create_saturation_probe, write_quantized_graphs
from .synthetic_images import generate_images

REFERENCE_IMAGE_COUNT = 4

Model = TypeVar("Model", bound=ImageEncoder)


def write_graphs(model: ImageEncoder, precision: str, directory: Path) -> None:
    """Write `reference.safetensors`, and `NAME.onnx` for each graph. A ViT in int8 also gets its two static graphs.

    Args:
        model: The encoder, in fp32. It is not modified.
        precision: "int8", "fp16" or "fp32".
        directory: An existing directory for the files.

    Raises:
        EncoderError: A graph is too large for an ONNX file.
    """
    largest_part = model.blocks[model.config.stem_depth :] if isinstance(model, ViT) else model
    parameter_count = sum(parameter.numel() for parameter in largest_part.parameters())
    if parameter_count * (2 if precision == "fp16" else 4) > MAX_WEIGHT_BYTES:
        raise EncoderError(
            f"A graph of this encoder is over ONNX's limit of 2 GB for {precision}. Use a smaller encoder.",
            code="encoder_too_large",
            precision=precision,
        )
    reference = _compute_reference(model) | {"probe": create_saturation_probe()}
    (directory / "reference.safetensors").write_bytes(safetensors.numpy.save(reference))
    write_crop_graph(model.image_size, precision, directory)
    if precision == "fp16":
        model = convert_to_fp16(model)
    if precision != "int8":
        for graph_name in (STEM, TAIL) if isinstance(model, ViT) else (ENCODER,):
            onnx.save(trace_graph(model, graph_name), directory / f"{graph_name}.onnx")
    elif isinstance(model, ViT):
        vit, input_ranges = equalize_activations(model)
        remaining_ranges = iter(input_ranges)  # The stem consumes the first ones, and the tail the rest.
        for graph_name in (STEM, TAIL):
            write_quantized_graphs(trace_graph(vit, graph_name), remaining_ranges, graph_name, directory)
        assert not list(remaining_ranges), "a linear layer was not traced as a MatMul"
    else:
        write_quantized_cnn(trace_graph(model, ENCODER), model.image_size, directory / f"{ENCODER}.onnx")
    for graph_name in (STEM, TAIL, ENCODER):
        if (path := directory / f"{graph_name}.onnx").exists():
            onnx.checker.check_model(path)


class _Fp32LayerNorm(nn.Module):
    """A layer normalization that computes in fp32, whatever the type of its input."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.norm = copy.deepcopy(norm)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens.float()).to(tokens.dtype)


def convert_to_fp16(model: Model) -> Model:
    """Return an FP16 copy of `model`. Layer normalizations stay in fp32, because their sums of squares overflow."""
    fp16_model = copy.deepcopy(model).half()
    for name, module in model.named_modules():
        if isinstance(module, nn.LayerNorm):
            fp16_model.set_submodule(name, _Fp32LayerNorm(module))
    return fp16_model


def _compute_reference(model: ImageEncoder) -> dict[str, np.ndarray]:
    """Return the reference tensors. The outputs are `[prompt mode, image, key and embedding]`. A CNN has one mode."""
    pixels = generate_images(REFERENCE_IMAGE_COUNT, model.image_size, seed=0)
    tensors = {"reference.pixels": pixels}
    outputs = [torch.hstack(model.encode(torch.from_numpy(pixels))).numpy()]
    if isinstance(model, ViT):
        prompts = np.random.RandomState(0).normal(0, 0.3, (3, model.config.width)).astype(np.float32)
        batch_prompts = torch.from_numpy(prompts).expand(len(pixels), -1, -1)
        tokens, keys = model.run_stem(torch.from_numpy(pixels), batch_prompts)
        outputs.append(torch.hstack([keys, model.run_tail(tokens, batch_prompts)]).numpy())
        tensors["reference.prompts"] = prompts
    return tensors | {"reference.outputs": np.array(outputs)}


class _GraphModule(nn.Module):
    """One method of an encoder as a module, which is what the ONNX exporter takes."""

    def __init__(self, model: ImageEncoder, method_name: str) -> None:
        super().__init__()
        self.model = model
        self.method_name = method_name

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return getattr(self.model, self.method_name)(*inputs)


def trace_graph(encoder: ImageEncoder, graph_name: str) -> onnx.ModelProto:
    """Convert an encoder, or one part of a ViT, to ONNX, with dynamic batch and prompt axes.

    Args:
        encoder: The encoder. If it is FP16, so are the tokens, but no other input or output.
        graph_name: "encoder" maps `pixels` to `key` and `embedding`. "stem" maps `pixels` and `prompts` to `tokens`
            and `key`. "tail" maps `tokens` and `prompts` to `embedding`.

    Returns:
        The model, without metadata.
    """
    # An example size of 0 or 1 would make its axis static.
    examples = {"pixels": torch.zeros(2, encoder.image_size, encoder.image_size, 3, dtype=torch.uint8)}
    if isinstance(encoder, ViT):
        config = encoder.config
        examples["tokens"] = torch.zeros(2, config.token_count, config.width, dtype=encoder.positions.dtype)
        examples["prompts"] = torch.zeros(2, 3, config.width)
    method_name, input_names, output_names = {
        ENCODER: ("encode", ["pixels"], ["key", "embedding"]),
        STEM: ("run_stem", ["pixels", "prompts"], ["tokens", "key"]),
        TAIL: ("run_tail", ["tokens", "prompts"], ["embedding"]),
    }[graph_name]
    image_axes = {0: torch.export.Dim("batch")}
    token_axes = image_axes | {1: torch.export.Dim.DYNAMIC}
    with suppress_log_warnings("torch.onnx", "onnxscript", "onnx_ir"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _GraphModule(encoder, method_name).eval(),
            tuple(examples[name] for name in input_names),
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=(tuple(image_axes if name == "pixels" else token_axes for name in input_names),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for item in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del item.metadata_props[:]  # They contain source paths.
    del graph.value_info[:]
    return model
