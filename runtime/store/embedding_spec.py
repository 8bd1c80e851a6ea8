"""The embedding spec: everything that determines a stored vector. Vectors of different specs are never compared."""

import hashlib
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct, convert, field

if TYPE_CHECKING:  # `cil list` starts faster without numpy.
    import numpy as np

Length = Annotated[int, Meta(gt=0, le=2**16)]
Cosine = Annotated[float, Meta(ge=-1, le=1)]
Digest = Annotated[str, Meta(pattern="^[0-9a-zA-Z-]+$")]


class OutputSpec(Struct, frozen=True):
    """The name and the number of components of one graph output."""

    name: str
    width: Length


class CheckpointSource(Struct, frozen=True):
    """The location of a published checkpoint.

    Attributes:
        library: The library that loads it. "siglip" means Google's original files, "timm" is for a ViT, and
            "timm-cnn" is for the feature maps of a convolutional network.
        model: The model's name in that library.
        tag: The name of the pretrained weights, if the model has several.
    """

    library: Literal["open_clip", "timm", "siglip", "timm-cnn"]
    model: str
    tag: str | None = None

    @classmethod
    def from_open_clip_name(cls, name: str) -> "CheckpointSource":
        """Parse `name`, which is `MODEL[:TAG]`, `hf-hub:REPO` or `local-dir:DIRECTORY`."""
        if name.startswith(("hf-hub:", "local-dir:")):
            return cls("open_clip", name)
        model, _, tag = name.partition(":")
        return cls("open_clip", model, tag or None)


class EncoderConfig(Struct, frozen=True, kw_only=True):
    """The settings that, with the image size, rebuild an encoder.

    Attributes:
        source: The pretrained checkpoint.
        digest: A hash of all that determines the graphs: the weights, the image size and the other attributes.
        patches_after: The number of blocks after which the "patches" output is pooled.
        folded_after: Format 1 only. The number of blocks after which the mean patch token, with its channels
            reversed, is added to the output.
        adapter: The name of the run's arrays that are merged into a ViT's weights, or that replace a CNN's.
    """

    source: CheckpointSource
    digest: Digest
    patches_after: Length | None = None
    folded_after: Length | None = None
    adapter: Digest | None = None

    @property
    def adapter_examples(self) -> str | None:
        """The name of the arrays that list the hashes of the adapter's training examples."""
        return f"{self.adapter}-examples" if self.adapter else None


class EmbeddingSpec(Struct, frozen=True, kw_only=True):
    """The complete description of the encoder, the preprocessing and the vectors of a run or a bundle.

    Attributes:
        encoder: The encoder name that the user chose. It is only displayed.
        encoder_config: The settings that rebuild the encoder.
        digest: A hash of all that determines a stored vector, except the precision and the resampler.
        image_size: The side of the square input, in pixels.
        resampler: The library whose bicubic filter resizes images. The two differ only by rounding.
        token_width: The number of components of a token or a prompt, or None for a CNN.
        token_count: The number of tokens that the stem returns without prompts, or None for a CNN.
        key: The encoder's output that the domain lookup reads.
        outputs: The encoder's other outputs. Their concatenation is the embedding.
        augmentations: The kind of each augmentation whose embedding is stored with an example.
        shrinkage: The head's covariance shrinkage rule.
        max_threshold: For the "sample-size" rule only: the highest default rejection threshold.
        single_class_offset: For the "sample-size" rule only: how much lower known images score with one class.
    """

    encoder: str
    encoder_config: EncoderConfig = field(name="recipe")
    digest: Digest
    image_size: Length = field(name="size")
    resampler: Literal["pillow", "pic-scale"] = "pillow"
    token_width: Length | None = field(default=None, name="width")
    token_count: Length | None = field(default=None, name="tokens")
    key: OutputSpec
    outputs: Annotated[tuple[OutputSpec, ...], Meta(min_length=1)]
    augmentations: tuple[str, ...] = field(default=(), name="views")
    shrinkage: str = "sample-size"
    max_threshold: Cosine = field(default=0.0, name="cap")
    single_class_offset: Cosine = field(default=0.0, name="lone_drop")

    def __post_init__(self) -> None:
        if (self.token_width is None) != (self.token_count is None):
            raise ValueError("`width` and `tokens` must be both present or both absent")

    @property
    def supports_prompts(self) -> bool:
        """Whether the encoder accepts prompts. A ViT does, and a CNN does not."""
        return self.token_width is not None

    @property
    def embedding_width(self) -> int:
        """The number of components of an embedding."""
        return sum(output.width for output in self.outputs)

    @property
    def vector_lengths(self) -> tuple[int, int]:
        """The two valid lengths of a stored vector: embedding and key, and those plus one embedding an augmentation."""
        base_length = self.embedding_width + self.key.width
        return base_length, base_length + len(self.augmentations) * self.embedding_width

    def compute_fingerprint(self, prompts: "np.ndarray | None") -> str:
        """Identify the vectors of a domain.

        Args:
            prompts: The domain's prompts, `[prompt_count, token_width]`, or None if it has none.

        Returns:
            A hash of `digest` and `prompts`, or `digest` itself if `prompts` is None.
        """
        if prompts is None:
            return self.digest
        return hashlib.sha256(self.digest.encode() + prompts.astype("<f4").tobytes()).hexdigest()[:32]


def split_encoder_name(name: str) -> tuple[str, int | None]:
    """Split `name` into the part before `@SIZE` and the image size, which is None if `name` has no such suffix."""
    match = re.fullmatch(r"(.*?)(?:@(\d+))*", name, re.DOTALL)
    assert match
    return match[1], int(match[2]) if match[2] else None


# Format 1 stored only the encoder's name. This table defines those names, and must never change.
_FORMAT_1_SOURCES = {
    "clip-b32": CheckpointSource("open_clip", "ViT-B-32-quickgelu", "openai"),
    "clip-b32-fast": CheckpointSource("open_clip", "ViT-B-32-quickgelu", "openai"),
    "clip-b16": CheckpointSource("open_clip", "ViT-B-16-quickgelu", "openai"),
    "dinov2-s": CheckpointSource("timm", "vit_small_patch14_dinov2.lvd142m"),
    "vit-b16": CheckpointSource("timm", "vit_base_patch16_224.augreg2_in21k_ft_in1k"),
}
# Format 1 has two encoders named clip-b32-fast. The one that sets `folded_after` has this maximum threshold,
# and this digest with the published weights.
_FOLDED_MAX_THRESHOLD = 0.29
_FOLDED_DIGEST = "ee78ce1989818f5b2b835f243a7fad9e"


def migrate_format_1_spec(stored: dict[str, Any]) -> EmbeddingSpec:
    """Convert a spec of format 1, which had a single output as wide as the key.

    Args:
        stored: The decoded JSON object.

    Returns:
        The equivalent current spec.

    Raises:
        msgspec.ValidationError: A key of `stored` is missing or invalid.
    """
    name, _ = split_encoder_name(str(stored.get("encoder")))
    digest = stored.get("digest")
    is_folded = name == "clip-b32-fast" and (stored.get("cap") == _FOLDED_MAX_THRESHOLD or digest == _FOLDED_DIGEST)
    source = _FORMAT_1_SOURCES.get(name) or CheckpointSource.from_open_clip_name(name)
    added_keys = {
        "recipe": {"source": source, "digest": digest, "folded_after": 8 if is_folded else None},
        "key": {"name": "key", "width": stored.get("width")},
        "outputs": [{"name": "embedding", "width": stored.get("width")}],
    }
    return convert(stored | added_keys, EmbeddingSpec)
