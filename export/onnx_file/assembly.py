"""Assembly of the whole graph: the stem, the domain lookup, the tail with its prompts, the head and the rule."""

import json
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import onnx

from ...runtime.learning.model import ModelSnapshot, normalize_outputs
from ...runtime.store.bundle import Bundle
from ...runtime.store.graph_spec import ENCODER, STEM, TAIL
from .encoder_graph import inline_graph, load_graph, select_prompts
from .head_graph import HeadGraph
from .tracing import BATCH_AXIS, GraphBuilder, Shape, Tensor, Traced


@dataclass(frozen=True)
class ClassifierGraph:
    """The whole graph, with the inner tensors at which verification cuts it. Each tensor is paired with its shape.

    Attributes:
        builder: The nodes and the constants.
        domains: The domains that the lookup chooses from.
        pixels: The input.
        keys: The lookup keys.
        domain_indices: The index in `domains` of each image's domain, or None if the encoder does not read it.
        embeddings: The unit vectors that the head reads.
        outputs: `scores`, `class_index` and `confidence`.
        metadata: The file's metadata.
    """

    builder: GraphBuilder
    domains: list[str]
    pixels: tuple[Tensor, Shape]
    keys: tuple[Tensor, Shape]
    domain_indices: tuple[Tensor, Shape] | None
    embeddings: tuple[Tensor, Shape]
    outputs: list[tuple[Tensor, Shape]]
    metadata: dict[str, str]

    def build_file_model(self) -> onnx.ModelProto:
        """Return the model from pixels to labels, with its metadata."""
        model = self.builder.build_model([self.pixels], self.outputs)
        model.producer_version = version("cil")
        onnx.helper.set_model_props(model, self.metadata)
        return model


def assemble_graph(bundle: Bundle, model: ModelSnapshot, source_precision: str, precision: str) -> ClassifierGraph:
    """Combine a bundle's graphs with its model.

    Args:
        bundle: The bundle.
        model: The model of the bundle and its state. It has classes, and no baseline ranker.
        source_precision: The precision of the graphs to read, "fp32" or "fp16".
        precision: The precision in which the encoder computes. It is `source_precision`, or "fp32".

    Returns:
        The graph.
    """
    spec = model.spec
    builder = GraphBuilder()
    pixels = Tensor(builder, "pixels", np.uint8)
    pixel_shape = (spec.image_size, spec.image_size, 3)
    batch_size = builder.add_node("Shape", [pixels], np.int64).take(np.array([0]), 0)

    def inline_part(
        name: str, inputs: dict[str, Tensor], prompt_count: int = 0, attention_mask: Tensor | None = None
    ) -> dict[str, Traced]:
        graph = load_graph(bundle.get_verified_path(f"{name}.{source_precision}"), precision == "fp32")
        shapes: dict[str, tuple[Tensor | int, ...]] = {"pixels": (batch_size, *pixel_shape)}
        if spec.token_count and spec.token_width:
            shapes["tokens"] = (batch_size, spec.token_count, spec.token_width)
            shapes["prompts"] = (batch_size, prompt_count, spec.token_width)
        return inline_graph(builder, graph, name, inputs, shapes, attention_mask)

    tensors = inline_part(STEM if spec.supports_prompts else ENCODER, {"pixels": pixels})
    head_graph = HeadGraph(builder, model, tensors["key"])
    domain_prompts = [model.prompts.get(domain) for domain in head_graph.domains]
    domain_indices = None
    if any(prompts is not None for prompts in domain_prompts):
        assert spec.token_count
        domain_indices = head_graph.domain_indices
        if domain_indices is None:
            domain_indices = builder.add_node("Expand", [builder.add_constant([0]), batch_size])
        tokens = tensors["tokens"]
        prompts, mask, prompt_count = select_prompts(domain_indices, domain_prompts, tokens.dtype, spec.token_count)
        tensors |= inline_part(TAIL, {"tokens": tokens, "prompts": prompts}, prompt_count, mask)
    elif spec.supports_prompts:
        tensors |= inline_part(TAIL, {"tokens": tensors["tokens"]})

    embeddings: Traced = normalize_outputs(tensors["embedding"], [output.width for output in spec.outputs])
    scores, class_indices, confidences = head_graph.classify_embeddings(embeddings)

    def name_output(tensor: Tensor, name: str, *row_shape: int) -> tuple[Tensor, Shape]:
        return builder.add_node("Identity", [tensor], output_name=name), (BATCH_AXIS, *row_shape)

    assert model.scorer.head is not None
    labels = model.scorer.head.labels
    metadata = {"labels": labels, "image_size": spec.image_size}
    if model.catalog.sensor_range:
        metadata["sensor_range"] = model.catalog.sensor_range
    return ClassifierGraph(
        builder=builder,
        domains=head_graph.domains,
        pixels=(pixels, (BATCH_AXIS, *pixel_shape)),
        keys=(tensors["key"], (BATCH_AXIS, spec.key.width)),
        domain_indices=None if domain_indices is None else (domain_indices, (BATCH_AXIS,)),
        embeddings=(embeddings, (BATCH_AXIS, spec.embedding_width)),
        outputs=[
            name_output(scores, "scores", len(labels)),
            name_output(class_indices, "class_index"),
            name_output(confidences, "confidence"),
        ],
        metadata={key: json.dumps(value) for key, value in metadata.items()},
    )
