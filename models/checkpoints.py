"""Readers that convert open_clip models, timm models and Google's SigLIP files to one `ViT`."""

import math
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from ..runtime.errors import EncoderError
from ..runtime.store.embedding_spec import CheckpointSource
from .vit import ViT, ViTConfig

StateDict = dict[str, Tensor]

# Substitutions from each library's tensor names to those of `ViT`, applied in order.
_OPEN_CLIP_NAMES = {
    r"^conv1": "patches",
    r"^class_embedding": "class_token",
    r"^positional_embedding": "positions",
    r"^ln_pre": "pre_norm",
    r"^ln_post": "norm",
    r"^proj$": "projection",
    r"^transformer\.resblocks": "blocks",
    r"\.ln_(\d)": r".norm\1",
    r"\.ls_(\d)": r".ls\1",
    r"attn\.in_proj_": "qkv.",
    r"attn\.out_proj": "proj",
    r"mlp\.c_fc": "fc1",
    r"mlp\.c_proj": "fc2",
}
_TIMM_NAMES = {
    r"^patch_embed\.proj": "patches",
    r"^cls_token": "class_token",
    r"^pos_embed": "positions",
    r"^attn_pool\.norm": "pool.norm2",
    r"^attn_pool": "pool",
    r"\.(attn|mlp)\.": ".",
}
_SIGLIP_NAMES = {
    r"^embeddings\.patch_embedding": "patches",
    r"^embeddings\.position_embedding\.weight": "positions",
    r"^post_layernorm": "norm",
    r"^encoder\.layers": "blocks",
    r"^head\.probe": "pool.latent",
    r"^head\.layernorm": "pool.norm2",
    r"^head": "pool",
    r"\.layer_norm": ".norm",
    r"\.(self_attn|attention|mlp)\.": ".",
    r"\.out_proj": ".proj",
}
_SIGLIP_HEAD_WIDTH = 64


def supports_weights_file(source: CheckpointSource) -> bool:
    """Return whether a file can replace the weights of `source`. `hf-hub:` and `local-dir:` name their own weights."""
    return not (source.library == "open_clip" and source.model.startswith(("hf-hub:", "local-dir:")))


def read_checkpoint(source: CheckpointSource, weights: Path | None = None) -> tuple[ViTConfig, StateDict]:
    """Read a checkpoint's image encoder.

    Args:
        source: The checkpoint.
        weights: A .safetensors file to read instead of downloading the weights.

    Returns:
        The architecture, and the tensors under the names that `build_vit` expects.

    Raises:
        EncoderError: `weights` cannot be used, or the architecture is not supported.
    """
    converters = {"open_clip": _convert_open_clip, "timm": _convert_timm, "siglip": _convert_siglip}
    return converters[source.library](load_original_model(source, weights))


def load_original_model(source: CheckpointSource, weights: Path | None = None) -> Any:
    """Load a checkpoint with the library that published it.

    Args:
        source: The checkpoint.
        weights: A .safetensors file to read instead of downloading the weights.

    Returns:
        The open_clip or timm model in evaluation mode. For Google's SigLIP files, the image encoder's tensors.

    Raises:
        EncoderError: `weights` cannot be used, or an open_clip model has neither a known tag nor `weights`.
    """
    if weights is not None:
        _validate_weights_file(source, weights)
    loaders = {"open_clip": _load_open_clip, "timm": _load_timm, "siglip": _load_siglip}
    return loaders[source.library](source, weights)


def build_vit(config: ViTConfig, state_dict: StateDict, image_size: int) -> ViT:
    """Build a frozen `ViT` from the result of `read_checkpoint`.

    Args:
        config: The checkpoint's architecture.
        state_dict: The checkpoint's tensors. They are not modified.
        image_size: The side of the input in pixels. The position embeddings are resampled to it.

    Returns:
        The model, in evaluation mode.

    Raises:
        EncoderError: `image_size` is not a multiple of the patch size, or the layers are not those of a `ViT`.
    """
    if image_size < config.patch_size or image_size % config.patch_size:
        raise EncoderError(
            f"the image size {image_size} is not a multiple of its patch size, {config.patch_size}",
            code="image_size_invalid",
            image_size=image_size,
            patch_size=config.patch_size,
        )
    tensors = dict(state_dict)
    tensors["patches.weight"] = tensors["patches.weight"].permute(0, 2, 3, 1).flatten(1)  # Pixels are channels-last.
    tensors.setdefault("patches.bias", torch.zeros(config.width))
    if config.has_class_token:
        tensors["class_token"] = tensors["class_token"].flatten()
    else:
        _fold_pool_query(tensors, config.head_count)
    positions = tensors["positions"].reshape(-1, config.width)
    tensors["positions"] = _resample_positions(positions, config.grid_size, image_size // config.patch_size)
    _fold_layer_scales(tensors, config.depth)
    projection = tensors.pop("projection", None)

    with torch.device("meta"):
        vit = ViT(replace(config, image_size=image_size))
    mismatched_names = sorted(tensors.keys() ^ vit.state_dict().keys())
    if mismatched_names:
        raise EncoderError(
            f"its layers differ from those of a standard ViT, for example at {mismatched_names[0]}",
            code="encoder_architecture_unsupported",
            tensor=mismatched_names[0],
        )
    vit.load_state_dict(tensors, assign=True)
    vit.projection = projection
    return vit.eval().requires_grad_(False)


def _validate_weights_file(source: CheckpointSource, weights: Path) -> None:
    if not supports_weights_file(source):
        raise EncoderError(
            f"an hf-hub: or local-dir: encoder includes its own weights, so --weights {weights} cannot be used. "
            "Omit --weights; or put the file in a directory as open_clip_model.safetensors, beside the model's "
            "open_clip_config.json, and pass --encoder local-dir:DIRECTORY",
            code="weights_not_supported",
            path=str(weights),
        )
    if not (weights.is_file() and weights.suffix == ".safetensors"):
        raise EncoderError(f"{weights} is not a .safetensors file", code="weights_file_invalid", path=str(weights))


def _load_siglip(source: CheckpointSource, weights: Path | None) -> StateDict:
    from huggingface_hub import hf_hub_download

    tensors = {}
    with safe_open(weights or hf_hub_download(source.model, "model.safetensors"), "pt") as file:
        for full_name in file.offset_keys():
            _, vision_prefix, name = full_name.partition("vision_model.")
            if vision_prefix:
                tensors[name] = file.get_tensor(full_name).float()
    return tensors


def _load_timm(source: CheckpointSource, weights: Path | None) -> nn.Module:
    import timm

    overlay = {"file": str(weights)} if weights else None
    return timm.create_model(source.model, pretrained=True, pretrained_cfg_overlay=overlay).eval()


def _load_open_clip(source: CheckpointSource, weights: Path | None) -> nn.Module:
    import open_clip

    tag_config = open_clip.get_pretrained_cfg(source.model, source.tag or "")
    if supports_weights_file(source) and not weights and not tag_config:
        tags = open_clip.list_pretrained_tags_by_model(source.model)
        raise EncoderError(
            f"pass --weights FILE, or name it MODEL:TAG (the tags of {source.model}: {', '.join(tags) or 'none'})",
            code="encoder_tag_not_found",
            tags=tags,
        )
    return open_clip.create_model(
        source.model,
        str(weights) if weights else source.tag,
        # Some tags were trained with QuickGELU. With GELU they would load, and give wrong outputs.
        force_quick_gelu=tag_config.get("quick_gelu", False),
        force_preprocess_cfg={key: tag_config[key] for key in ("mean", "std") if key in tag_config},
        require_pretrained=True,
    ).eval()


def _convert_open_clip(model: Any) -> tuple[ViTConfig, StateDict]:
    from open_clip.transformer import QuickGELU, VisionTransformer

    visual: Any = model.visual
    trunk = getattr(visual, "trunk", None)
    is_siglip = getattr(trunk, "global_pool", None) == "map" and not len(visual.head)
    if is_siglip:
        return _convert_timm(trunk, visual.preprocess_cfg)
    if not isinstance(model.visual, VisionTransformer) or visual.pool_type != "tok" or visual.attn_pool is not None:
        raise EncoderError(
            "it is neither an open_clip ViT with a class token nor a SigLIP", code="encoder_architecture_unsupported"
        )
    block = visual.transformer.resblocks[0]
    config = ViTConfig(
        image_size=visual.image_size[0],
        patch_size=visual.patch_size[0],
        width=visual.conv1.out_channels,
        depth=len(visual.transformer.resblocks),
        head_count=block.attn.num_heads,
        mlp_width=block.mlp.c_fc.out_features,
        activation="quick_gelu" if isinstance(block.mlp.gelu, QuickGELU) else "gelu",
        pre_norm=not isinstance(visual.ln_pre, nn.Identity),
        eps=visual.ln_post.eps,
        mean=tuple(visual.preprocess_cfg["mean"]),
        std=tuple(visual.preprocess_cfg["std"]),
    )
    return config, _rename_tensors(visual.state_dict(), _OPEN_CLIP_NAMES)


def _convert_timm(model: Any, preprocessing: dict[str, Any] | None = None) -> tuple[ViTConfig, StateDict]:
    from timm.layers.activations import GELUTanh

    preprocessing = preprocessing or dict(model.pretrained_cfg)
    block = model.blocks[0]
    config = ViTConfig(
        image_size=model.patch_embed.img_size[0],
        patch_size=model.patch_embed.patch_size[0],
        width=model.embed_dim,
        depth=len(model.blocks),
        head_count=block.attn.num_heads,
        mlp_width=block.mlp.fc1.out_features,
        activation="gelu_tanh" if isinstance(block.mlp.act, GELUTanh) else "gelu",
        pre_norm=False,
        eps=model.norm.eps,
        mean=tuple(preprocessing["mean"]),
        std=tuple(preprocessing["std"]),
        has_class_token=model.global_pool != "map",
    )
    tensors = _rename_tensors(model.state_dict(), _TIMM_NAMES)
    if not config.has_class_token:
        for kind in ("weight", "bias"):
            tensors[f"pool.in_proj_{kind}"] = torch.cat([tensors.pop(f"pool.{part}.{kind}") for part in ("q", "kv")])
    return config, {name: tensor for name, tensor in tensors.items() if not name.startswith("head.")}


def _convert_siglip(original_tensors: StateDict) -> tuple[ViTConfig, StateDict]:
    tensors = _rename_tensors(original_tensors, _SIGLIP_NAMES)
    if "pool.latent" not in tensors:
        raise EncoderError(
            "the file is not the model.safetensors of one of Google's SigLIP repositories", code="weights_file_invalid"
        )
    width, _, patch_size, _ = tensors["patches.weight"].shape
    config = ViTConfig(
        image_size=patch_size * math.isqrt(len(tensors["positions"])),
        patch_size=patch_size,
        width=width,
        depth=sum(name.endswith(".q_proj.weight") for name in tensors),
        head_count=width // _SIGLIP_HEAD_WIDTH,
        mlp_width=len(tensors["pool.fc1.weight"]),
        activation="gelu_tanh",
        pre_norm=False,
        eps=1e-6,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        has_class_token=False,
    )
    for index, kind in product(range(config.depth), ("weight", "bias")):
        parts = [tensors.pop(f"blocks.{index}.{part}_proj.{kind}") for part in "qkv"]
        tensors[f"blocks.{index}.qkv.{kind}"] = torch.cat(parts)
    return config, tensors


def _rename_tensors(tensors: StateDict, substitutions: dict[str, str]) -> StateDict:
    for pattern, replacement in substitutions.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _fold_pool_query(tensors: StateDict, head_count: int) -> None:
    """Replace the pooling layer's query and key projections in `tensors` with the `scores` of `AttentionPool`."""
    query_weight, key_weight, value_weight = tensors.pop("pool.in_proj_weight").chunk(3)
    # The key bias adds one constant to all scores of a head, so the softmax cancels it.
    query_bias, _, value_bias = tensors.pop("pool.in_proj_bias").chunk(3)
    queries = (query_weight @ tensors.pop("pool.latent").flatten() + query_bias).view(head_count, 1, -1)
    scale = queries.shape[-1] ** -0.5
    tensors["pool.scores.weight"] = (queries @ key_weight.unflatten(0, (head_count, -1)))[:, 0] * scale
    tensors["pool.value.weight"] = value_weight
    tensors["pool.value.bias"] = value_bias


def _fold_layer_scales(tensors: StateDict, depth: int) -> None:
    """Multiply each LayerScale in `tensors` into the linear layer before it."""
    for index, (scale_name, layer_name) in product(range(depth), (("ls1", "proj"), ("ls2", "fc2"))):
        gamma = tensors.pop(f"blocks.{index}.{scale_name}.gamma", None)
        if gamma is not None:
            layer = f"blocks.{index}.{layer_name}"
            tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] * gamma[:, None]
            tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * gamma


def _resample_positions(positions: Tensor, old_grid_size: int, new_grid_size: int) -> Tensor:
    """Interpolate the patches' position embeddings, which are the last rows of `positions`, to `new_grid_size`."""
    if old_grid_size == new_grid_size:
        return positions
    patch_count = old_grid_size**2
    grid = positions[-patch_count:].reshape(1, old_grid_size, old_grid_size, -1).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, (new_grid_size, new_grid_size), mode="bicubic", antialias=True)
    return torch.cat([positions[:-patch_count], grid[0].flatten(1).T])
