"""One vision transformer for every supported checkpoint, split into a stem and a tail that each accept prompts.

The attribute names of the modules are stored: they order the tensors in an encoder's digest, and they name an
adapter's tensors. Do not rename them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from . import lora
from .base import Adapter, ImageEncoder

# Format 1 only: the norm of the mean patch token that is added to the output, relative to the output's norm.
_FOLDED_PATCH_WEIGHT = 0.9

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda hidden: hidden * torch.sigmoid(hidden * 1.702),
}


@dataclass(frozen=True)
class ViTConfig:
    """The architecture and the input normalization of a `ViT`.

    Attributes:
        image_size: The side of the square input, in pixels.
        patch_size: The side of a patch, in pixels.
        width: The number of components of a token.
        depth: The number of blocks.
        head_count: The number of attention heads.
        mlp_width: The width of each MLP's hidden layer.
        activation: A key of `ACTIVATIONS`.
        pre_norm: Whether a layer norm precedes the first block.
        eps: The epsilon of every layer norm.
        mean: The mean of each RGB channel, for pixel values from 0 to 1.
        std: The standard deviation of each RGB channel.
        has_class_token: Whether the output is a class token. Otherwise it comes from attention pooling.
        patches_after: The number of blocks after which patch tokens are pooled into a second output, or None.
        folded_after: Format 1 only. The number of blocks after which the mean patch token is added to the output.
    """

    image_size: int
    patch_size: int
    width: int
    depth: int
    head_count: int
    mlp_width: int
    activation: str
    pre_norm: bool
    eps: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    has_class_token: bool = True
    patches_after: int | None = None
    folded_after: int | None = None

    @property
    def grid_size(self) -> int:
        """The number of patches along one side of the input."""
        return self.image_size // self.patch_size

    @property
    def token_count(self) -> int:
        """The number of tokens, not counting prompts."""
        return int(self.has_class_token) + self.grid_size**2

    @property
    def stem_depth(self) -> int:
        """The number of blocks in the stem."""
        return max(1, self.depth // 3)


class Block(nn.Module):
    """A pre-norm transformer block with the dimensions of `config`."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.query_scale = (config.width // config.head_count) ** -0.5
        self.activation = ACTIVATIONS[config.activation]
        self.norm1 = nn.LayerNorm(config.width, config.eps)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.proj = nn.Linear(config.width, config.width)
        self.norm2 = nn.LayerNorm(config.width, config.eps)
        self.fc1 = nn.Linear(config.width, config.mlp_width)
        self.fc2 = nn.Linear(config.mlp_width, config.width)

    def forward(self, tokens: Tensor, class_token_only: bool = False) -> Tensor:
        """Apply self-attention and the MLP.

        Args:
            tokens: [batch, tokens, width].
            class_token_only: Whether to compute only the first token. This is exact, and skips most of the work.

        Returns:
            [batch, tokens, width], or [batch, 1, width] with `class_token_only`.
        """
        # [batch, tokens, 3 * width] -> 3 x [batch, heads, tokens, head width], with one transpose.
        projected = self.qkv(self.norm1(tokens)).unflatten(-1, (3 * self.head_count, -1))
        query, key, value = projected.transpose(1, 2).chunk(3, 1)
        if class_token_only:
            query = query[:, :, :1]
            tokens = tokens[:, :1]
        if self.query_scale != 1:  # Quantization moves the scale into the weights of `qkv`.
            query = query * self.query_scale
        # Plain MatMul and Softmax: every back end supports them, and TensorRT fuses them.
        attention = (query @ key.transpose(2, 3)).softmax(-1)
        tokens = tokens + self.proj((attention @ value).transpose(1, 2).flatten(2))
        return tokens + self.fc2(self.activation(self.fc1(self.norm2(tokens))))


class AttentionPool(nn.Module):
    """SigLIP's multi-head attention pooling: one learned query attends to the patches, and an MLP follows.

    The query is constant, so it is folded into the key weights (`scores`). The value projection is linear, so it is
    applied after the weighted mean, to one token for each head.
    """

    head_mask: Tensor

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        self.scores = nn.Linear(config.width, config.head_count, bias=False)
        self.value = nn.Linear(config.width, config.width)
        self.proj = nn.Linear(config.width, config.width)
        self.norm2 = nn.LayerNorm(config.width, config.eps)
        self.fc1 = nn.Linear(config.width, config.mlp_width)
        self.fc2 = nn.Linear(config.mlp_width, config.width)
        # [heads, width]: 1 at each head's channels.
        head_width = config.width // config.head_count
        head_mask = torch.eye(config.head_count, device="cpu").repeat_interleave(head_width, dim=1)
        self.register_buffer("head_mask", head_mask, persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """Pool `patches`, [batch, patches, width], into one token, [batch, 1, width]."""
        head_means = self.scores(patches).transpose(1, 2).softmax(-1) @ patches  # [batch, heads, width]
        token = self.proj((self.value(head_means) * self.head_mask).sum(1, keepdim=True))
        return token + self.fc2(self.activation(self.fc1(self.norm2(token))))


class ViT(ImageEncoder):
    """A vision transformer. Beyond the common interface, `run_stem` and `run_tail` accept prompts.

    Args:
        config: The architecture.

    Attributes:
        projection: CLIP's projection into the joint image-text space, [width, joint width], or None. Only the
            baselines' heads apply it, so it is not part of the exported graphs.
    """

    projection: Tensor | None
    pixel_mean: Tensor
    pixel_scale: Tensor

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        patch_area = config.patch_size**2
        self.patches = nn.Linear(3 * patch_area, config.width)
        self.class_token = nn.Parameter(torch.zeros(config.width)) if config.has_class_token else None
        self.positions = nn.Parameter(torch.zeros(config.token_count, config.width))
        self.pre_norm = nn.LayerNorm(config.width, config.eps) if config.pre_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.pool = None if config.has_class_token else AttentionPool(config)
        self.register_buffer("projection", None)
        pixel_mean = 255 * torch.tensor(config.mean * patch_area, device="cpu")
        pixel_std = 255 * torch.tensor(config.std * patch_area, device="cpu")
        self.register_buffer("pixel_mean", pixel_mean, persistent=False)
        self.register_buffer("pixel_scale", 1 / pixel_std, persistent=False)

    @property
    def image_size(self) -> int:
        """The side of the square input, in pixels."""
        return self.config.image_size

    @property
    def key_width(self) -> int:
        """The width of a key, which is that of a token."""
        return self.config.width

    @property
    def output_widths(self) -> list[int]:
        """The widths of the checkpoint's own output and, if there is one, of the pooled patch tokens."""
        return [self.config.width] * (2 if self.config.patches_after else 1)

    def run_stem(self, pixels: Tensor, prompts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Run the patch embedding and the first `config.stem_depth` blocks.

        Args:
            pixels: RGB images, uint8 [batch, image_size, image_size, 3].
            prompts: Tokens to append, [batch, length, width]. A length of 0 is the same as None.

        Returns:
            The tokens, [batch, token_count + length, width], and the keys of the domain lookup, which are the mean
            patch tokens, float32 [batch, width].
        """
        grid_size = self.config.grid_size
        patch_size = self.config.patch_size
        patches = pixels.to(self.pixel_mean.dtype).reshape(-1, grid_size, patch_size, grid_size, 3 * patch_size)
        patches = patches.transpose(2, 3).reshape(-1, grid_size**2, 3 * patch_size**2)
        tokens = self.patches((patches - self.pixel_mean) * self.pixel_scale)
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], 1, -1), tokens], dim=1)
        tokens = self.pre_norm(_append_prompts(tokens + self.positions, prompts))
        for block in list(self.blocks)[: self.config.stem_depth]:
            tokens = block(tokens)
        return tokens, self._select_patch_tokens(tokens).float().mean(1)

    def run_tail(self, tokens: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Run the remaining blocks and the pooling.

        Args:
            tokens: The tokens from `run_stem`.
            prompts: Tokens to append, [batch, length, width]. A length of 0 is the same as None.

        Returns:
            The checkpoint's own output, float32 [batch, width]. If `config.patches_after` is set, the pooled patch
            tokens are concatenated to it, which gives [batch, 2 * width].
        """
        config = self.config
        tokens = _append_prompts(tokens, prompts)
        tokens_by_depth = {config.stem_depth: tokens}
        for depth, block in enumerate(list(self.blocks)[config.stem_depth :], config.stem_depth + 1):
            tokens = block(tokens, class_token_only=config.has_class_token and depth == config.depth)
            if depth in (config.patches_after, config.folded_after):
                tokens_by_depth[depth] = tokens
        pooled = self.pool(self.norm(self._select_patch_tokens(tokens))) if self.pool else self.norm(tokens)
        output = pooled[:, 0].float()
        if config.folded_after:
            patches = self._select_patch_tokens(tokens_by_depth[config.folded_after]).float()
            mean_patch = functional.normalize(patches.mean(1))
            output = output + _FOLDED_PATCH_WEIGHT * output.norm(dim=1, keepdim=True) * mean_patch.flip(1)
        if not config.patches_after:
            return output
        patches = self._select_patch_tokens(tokens_by_depth[config.patches_after]).float()
        return torch.cat([output, functional.layer_norm(patches, [config.width]).mean(1)], dim=1)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys of `run_stem` and the output of `run_tail` for `pixels`, without prompts."""
        tokens, keys = self.run_stem(pixels)
        return keys, self.run_tail(tokens)

    def create_adapter(self, seed: int) -> dict[str, np.ndarray]:
        """Return LoRA tensors that have no effect yet, drawn from `seed`."""
        return lora.create_adapter(self.blocks, seed)

    def run_with_adapter(self, pixels: Tensor, adapter: Mapping[str, Tensor]) -> Tensor:
        """Return the embeddings of `pixels` with the LoRA tensors `adapter` applied."""
        with lora.attach_adapter(self.blocks, adapter):
            return self(pixels)

    def merge_adapter(self, adapter: Adapter) -> None:
        """Add the low-rank updates of `adapter` to the weights."""
        lora.merge_adapter(self.blocks, adapter)

    def _select_patch_tokens(self, tokens: Tensor) -> Tensor:
        """Return `tokens` without the class token and the prompts."""
        return tokens[:, int(self.config.has_class_token) : self.config.token_count]


def _append_prompts(tokens: Tensor, prompts: Tensor | None) -> Tensor:
    return tokens if prompts is None else torch.cat([tokens, prompts.to(tokens.dtype)], dim=1)
