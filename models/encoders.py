"""The encoder registry.

A name selects an encoder only for a new run or an empty bundle. A stored encoder is rebuilt from its `EncoderConfig`,
so the meaning of a name may change between releases.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.numpy
from huggingface_hub.utils import logging as hub_logging
from msgspec import structs

from ..runtime.errors import EncoderError
from ..runtime.store.embedding_spec import (
    CheckpointSource,
    EmbeddingSpec,
    EncoderConfig,
    OutputSpec,
    split_encoder_name,
)
from .base import Adapter, ImageEncoder
from .checkpoints import StateDict, build_vit, read_checkpoint, supports_weights_file
from .cnn import ConvNet, load_cnn
from .library_logs import suppress_log_warnings
from .vit import ViT

DEFAULT_ENCODER = "siglip-b16"
DEFAULT_AUGMENTATIONS = ("zoom", "shift", "turn", "light")
DEFAULT_SHRINKAGE = "capped"
_DIGEST_LENGTH = 32
_MAX_CAUSE_LENGTH = 400


class WeightsMismatchError(EncoderError):
    """A checkpoint loads, but its digest is not the one that the run or bundle stores."""


@dataclass(frozen=True)
class EncoderEntry:
    """A record of the registry.

    Attributes:
        source: The pretrained checkpoint.
        image_size: The side of the input in pixels, or None for the checkpoint's own.
        max_threshold: See `EmbeddingSpec`. Only the baselines read it, so a new encoder can keep the default.
        single_class_offset: See `EmbeddingSpec`. Only the baselines read it.
    """

    source: CheckpointSource
    image_size: int | None = None
    max_threshold: float = 0.35
    single_class_offset: float = 0.0


_CLIP_B32 = CheckpointSource("open_clip", "ViT-B-32-quickgelu", "openai")
_DINOV2_S = CheckpointSource("timm", "vit_small_patch14_dinov2.lvd142m")
ENCODERS = {
    "siglip-b16": EncoderEntry(CheckpointSource("siglip", "google/siglip-base-patch16-224")),
    "clip-b32": EncoderEntry(_CLIP_B32),
    "clip-b32-fast": EncoderEntry(_CLIP_B32, image_size=160, max_threshold=0.29),
    "clip-b16": EncoderEntry(CheckpointSource("open_clip", "ViT-B-16-quickgelu", "openai"), max_threshold=0.34),
    "dinov2-s": EncoderEntry(_DINOV2_S, image_size=224, max_threshold=0.5, single_class_offset=0.42),
    "dinov2-s-fast": EncoderEntry(_DINOV2_S, image_size=112, max_threshold=0.5, single_class_offset=0.42),
    "dinov2-b": EncoderEntry(CheckpointSource("timm", "vit_base_patch14_dinov2.lvd142m"), image_size=224),
    "vit-b16": EncoderEntry(
        CheckpointSource("timm", "vit_base_patch16_224.augreg2_in21k_ft_in1k"),
        max_threshold=0.41,
        single_class_offset=0.28,
    ),
    "mobilenetv3-l": EncoderEntry(CheckpointSource("timm-cnn", "mobilenetv3_large_100.ra_in1k"), image_size=160),
    "mobilenetv4-s": EncoderEntry(
        CheckpointSource("timm-cnn", "mobilenetv4_conv_small.e2400_r224_in1k"), image_size=160
    ),
}


@dataclass(frozen=True)
class Encoder:
    """A loaded `model`, and the `spec` of the vectors that it produces."""

    spec: EmbeddingSpec
    model: ImageEncoder


def resolve_encoder_name(encoder: str | None, weights: Path | None, default: str | None = None) -> str:
    """Choose the encoder of a new run or an empty bundle.

    Args:
        encoder: The name that the user gave, if any.
        weights: The weights file that the user gave, if any.
        default: The name to use instead of `DEFAULT_ENCODER`.

    Returns:
        The encoder name.

    Raises:
        EncoderError: `weights` is given without `encoder`. A file does not record its activation or normalization.
    """
    if weights and not encoder:
        raise EncoderError(
            f"--weights needs --encoder, to say which model {weights} belongs to. "
            "For CLIP ViT-B/32, add --encoder clip-b32.",
            code="weights_without_encoder",
            path=str(weights),
        )
    return encoder or default or DEFAULT_ENCODER


def get_encoder_entry(name: str) -> EncoderEntry:
    """Look up an encoder name.

    Args:
        name: A key of `ENCODERS`, the name of a timm CNN, or open_clip's `MODEL[:TAG]`, `hf-hub:REPO` or
            `local-dir:DIRECTORY`. A suffix `@SIZE` sets the image size.

    Returns:
        The entry.

    Raises:
        EncoderError: Neither the registry, timm nor open_clip has the name.
    """
    base_name, image_size = split_encoder_name(name)
    entry = ENCODERS.get(base_name) or EncoderEntry(_find_library_source(base_name))
    return entry if image_size is None else replace(entry, image_size=image_size)


def load_encoder(name: str, weights: Path | None = None, plain: bool = False) -> Encoder:
    """Load the encoder of a new run or an empty bundle.

    Args:
        name: An encoder name, as `get_encoder_entry` accepts.
        weights: A .safetensors file to read instead of downloading the weights.
        plain: Whether to use only the checkpoint's own output, with no augmentations, as the baselines do.

    Returns:
        The encoder, with a new spec.

    Raises:
        EncoderError: The name is unknown, or the checkpoint cannot be downloaded or loaded.
    """
    entry = get_encoder_entry(name)
    model, tensors = _load_model(name, entry.source, entry.image_size, weights)
    patches_after = token_width = token_count = None
    if isinstance(model, ViT):
        patches_after = None if plain else max(1, 2 * model.config.depth // 3)
        model.config = replace(model.config, patches_after=patches_after)
        token_width = model.config.width
        token_count = model.config.token_count
    elif plain:
        raise EncoderError(
            f"The baseline methods need a ViT, but {name} is a CNN. Omit --method, or choose another encoder.",
            code="baseline_needs_vit",
            encoder=name,
        )
    digest = _compute_digest(model, tensors)
    spec = EmbeddingSpec(
        encoder=name,
        encoder_config=EncoderConfig(source=entry.source, digest=digest, patches_after=patches_after),
        digest=digest,
        image_size=model.image_size,
        resampler="pic-scale",
        token_width=token_width,
        token_count=token_count,
        key=OutputSpec("key", model.key_width),
        outputs=tuple(map(OutputSpec, ("embedding", "patches"), model.output_widths)),
    )
    if plain:
        spec = structs.replace(spec, max_threshold=entry.max_threshold, single_class_offset=entry.single_class_offset)
    else:
        spec = structs.replace(
            spec,
            digest=_extend_digest(digest, DEFAULT_AUGMENTATIONS),
            augmentations=DEFAULT_AUGMENTATIONS,
            shrinkage=DEFAULT_SHRINKAGE,
        )
    return Encoder(spec, model)


def restore_encoder(spec: EmbeddingSpec, weights: Path | None = None, adapter: Adapter | None = None) -> Encoder:
    """Rebuild the encoder of a stored run or bundle.

    Args:
        spec: The stored spec. Its encoder name is used only in messages.
        weights: A .safetensors file to read instead of downloading the weights.
        adapter: The run's adapter, if `spec` has one.

    Returns:
        The encoder, with the adapter merged into its weights.

    Raises:
        WeightsMismatchError: The weights differ from those that `spec` was created with.
        EncoderError: The checkpoint cannot be loaded, or the adapter is missing or invalid.
    """
    stored = spec.encoder_config
    if stored.adapter and not adapter:
        raise EncoderError(
            f"This {spec.encoder} is adapted, and only its run holds the adapter. Pass --encoder NAME.",
            code="adapter_missing",
            encoder=spec.encoder,
        )
    model, tensors = _load_model(spec.encoder, stored.source, spec.image_size, weights)
    if isinstance(model, ViT):
        model.config = replace(model.config, patches_after=stored.patches_after, folded_after=stored.folded_after)
    if _extend_digest(_compute_digest(model, tensors), stored.adapter) != stored.digest:
        hint = "Pass the original file with --weights" if supports_weights_file(stored.source) else "Restore them"
        raise WeightsMismatchError(
            f"The weights of {spec.encoder} are not those that the run was trained with. {hint}, or start a new run.",
            code="weights_mismatch",
            encoder=spec.encoder,
        )
    if adapter:
        model.merge_adapter(adapter)
    return Encoder(spec, model)


def derive_adapted_spec(spec: EmbeddingSpec, adapter: Adapter) -> EmbeddingSpec:
    """Return a copy of `spec` that names `adapter` by its hash, and whose digests include that hash."""
    adapter_name = hashlib.sha256(safetensors.numpy.save(dict(adapter))).hexdigest()[:_DIGEST_LENGTH]
    digest = _extend_digest(spec.encoder_config.digest, adapter_name)
    encoder_config = structs.replace(spec.encoder_config, digest=digest, adapter=adapter_name)
    return structs.replace(spec, encoder_config=encoder_config, digest=_extend_digest(digest, spec.augmentations))


def _find_library_source(name: str) -> CheckpointSource:
    """Return the checkpoint that timm or open_clip has under `name`, or raise `EncoderError`."""
    import open_clip
    import timm

    if ":" not in name and timm.is_model(name):
        return CheckpointSource("timm-cnn", name)
    source = CheckpointSource.from_open_clip_name(name)
    if ":" not in source.model and source.model not in open_clip.list_models():
        raise EncoderError(
            f"There is no encoder {name!r}. Use {', '.join(ENCODERS)}; a timm CNN, such as resnet18.a1_in1k; "
            "or an open_clip ViT as MODEL:TAG, such as ViT-B-32:laion2b_s34b_b79k.",
            code="encoder_not_found",
            encoder=name,
            choices=list(ENCODERS),
        )
    return source


def _load_model(
    name: str, source: CheckpointSource, image_size: int | None, weights: Path | None
) -> tuple[ViT | ConvNet, StateDict]:
    """Return the model and the checkpoint's tensors. Any failure becomes an `EncoderError` that gives `name`."""
    try:
        with suppress_log_warnings(hub_logging.get_logger().name):  # Such as its retries.
            if source.library == "timm-cnn":
                cnn = load_cnn(source, image_size, weights)
                return cnn, cnn.get_weights()
            config, tensors = read_checkpoint(source, weights)
        return build_vit(config, tensors, image_size or config.image_size), tensors
    except EncoderError as error:
        raise EncoderError(
            f"Encoder {name} cannot be loaded: {error}.", code=error.code, encoder=name, **error.fields
        ) from error
    except Exception as error:  # The hub, the network and each library have their own exception types.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH].rstrip(".")
        text = f"Encoder {name} cannot be loaded: {cause}."
        if not weights and supports_weights_file(source):
            text += f" Without a network, pass --encoder {name} --weights FILE."
        raise EncoderError(text, code="encoder_load_failed", encoder=name, cause=cause) from error


def _extend_digest(digest: str, value: object) -> str:
    """Return a hash of `digest` and `value`, or `digest` itself if `value` is empty."""
    if not value:
        return digest
    return hashlib.sha256(repr((digest, value)).encode()).hexdigest()[:_DIGEST_LENGTH]


def _hash_weights(settings: object, tensors: StateDict) -> "hashlib._Hash":
    digest = hashlib.sha256(repr(settings).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].contiguous().numpy().data)
    return digest


def _compute_digest(model: ViT | ConvNet, tensors: StateDict) -> str:
    """Hash `tensors` and the settings of `model`. Runs store the result, so a new setting may affect it only if set."""
    if isinstance(model, ConvNet):
        settings = (model.architecture, model.image_size, model.mean, model.std)
        return _hash_weights(settings, tensors).hexdigest()[:_DIGEST_LENGTH]
    config = model.config
    is_quick_gelu = config.activation == "quick_gelu"
    digest = _hash_weights((config.image_size, config.head_count, is_quick_gelu, config.mean, config.std), tensors)
    if config.activation == "gelu_tanh":
        digest.update(b"tanh")
    if config.folded_after:
        digest.update(f"pooled after {config.folded_after}".encode())
    if config.patches_after:
        digest.update(f"patches after {config.patches_after}".encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]
