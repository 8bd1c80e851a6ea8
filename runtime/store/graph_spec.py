"""The named inputs and outputs of a bundle's graphs, as its manifest lists them. Back ends allocate from these."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from .embedding_spec import EmbeddingSpec, Length

STEM = "stem"
TAIL = "tail"
ENCODER = "encoder"
CROP = "crop"
STATIC_INT8 = "static"  # In a bundle's file roles, it denotes a ViT's int8 graphs with fixed activation ranges.

Shape = tuple[int, ...]


class TensorSpec(Struct, frozen=True):
    """One input or output of a graph.

    Attributes:
        dtype: The numpy name of the element type.
        shape: For each axis, its fixed length, or the name of a length that varies between runs.
    """

    dtype: Literal["uint8", "int32", "float16", "float32"]
    shape: tuple[Length | str, ...]

    def resolve_shape(self, axis_lengths: Mapping[str, int]) -> Shape:
        """Return the shape in which each named axis has its length in `axis_lengths`."""
        return tuple([axis_lengths[axis] if isinstance(axis, str) else axis for axis in self.shape])


class GraphSpec(Struct, frozen=True):
    """The `inputs` and the `outputs` of one graph, by name."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def list_graph_names(spec: EmbeddingSpec) -> tuple[str, ...]:
    """Return the names of the graphs that compute the embedding of `spec`, in the order in which they run."""
    return (STEM, TAIL) if spec.supports_prompts else (ENCODER,)


def describe_graphs(
    spec: EmbeddingSpec, roles: Iterable[str], extra_outputs: Mapping[str, TensorSpec] | None = None
) -> dict[str, GraphSpec]:
    """List the inputs and the outputs of a bundle's graphs.

    Args:
        spec: The bundle's embedding spec.
        roles: The roles of its files, such as "stem.int8". A role that is not a graph of `spec` is ignored.
        extra_outputs: The outputs that the tail or the encoder graph has besides the required ones.

    Returns:
        The description of each graph, by role.
    """
    graphs = {}
    for role in roles:
        name, _, variant = role.partition(".")
        if name == CROP:
            graphs[role] = _describe_crop_graph(spec)
        elif name in list_graph_names(spec):
            graph = _describe_encoder_graph(spec, name, variant)
            graphs[role] = (
                graph if name == STEM else GraphSpec(graph.inputs, {**graph.outputs, **(extra_outputs or {})})
            )
    return graphs


def are_graphs_valid(graphs: Mapping[str, GraphSpec], spec: EmbeddingSpec, roles: Iterable[str]) -> bool:
    """Return whether `graphs` has the tensors that `spec` requires for `roles`, and only per-image outputs besides."""
    for role, required in describe_graphs(spec, roles).items():
        graph = graphs.get(role)
        if graph is None or graph.inputs != required.inputs or not required.outputs.items() <= graph.outputs.items():
            return False
        for name in graph.outputs.keys() - required.outputs.keys():
            shape = graph.outputs[name].shape
            if shape[:1] != ("batch",) or any(isinstance(axis, str) for axis in shape[1:]):
                return False
    return True


def _describe_crop_graph(spec: EmbeddingSpec) -> GraphSpec:
    inputs = {
        "frame": TensorSpec("uint8", ("bytes",)),
        "rows": TensorSpec("int32", ("height",)),
        "columns": TensorSpec("int32", (3, "width")),
        "boxes": TensorSpec("float32", ("batch", 4)),
    }
    return GraphSpec(inputs, {"pixels": TensorSpec("uint8", ("batch", spec.image_size, spec.image_size, 3))})


def _describe_encoder_graph(spec: EmbeddingSpec, name: str, variant: str) -> GraphSpec:
    pixels = TensorSpec("uint8", ("batch", spec.image_size, spec.image_size, 3))
    key = TensorSpec("float32", ("batch", spec.key.width))
    embedding = TensorSpec("float32", ("batch", spec.embedding_width))
    if spec.token_width is None:
        return GraphSpec({"pixels": pixels}, {"key": key, "embedding": embedding})
    prompts = TensorSpec("float32", ("batch", "prompts", spec.token_width))
    tokens = TensorSpec("float16" if variant == "fp16" else "float32", ("batch", "tokens", spec.token_width))
    if name == STEM:
        return GraphSpec({"pixels": pixels, "prompts": prompts}, {"tokens": tokens, "key": key})
    return GraphSpec({"tokens": tokens, "prompts": prompts}, {"embedding": embedding})
