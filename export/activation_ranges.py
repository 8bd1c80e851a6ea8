"""Preparation of an encoder for int8: an equivalent network in which each layer's input has a narrow, known range.

int8 uses one range for a whole tensor, and a few outlier channels or tokens of a ViT widen it for all. The outliers
hardly depend on the image, so synthetic images reveal them.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..models.vit import Block, ViT
from .synthetic_images import generate_images

ValueRange = tuple[float, float]
PIXEL_RANGE = (0, 255)

CALIBRATION_IMAGE_COUNT = 48
# Real images give larger activations than synthetic ones. These factors were chosen on validation images.
_HEADROOM = {"qkv": 1.3, "proj": 1.8, "fc1": 1.5}
_GELU_MINIMUM = -0.17
_MAX_PER_TENSOR_PEAK = 5.0  # A higher activation leaves too few quantization levels for the small ones.
_MAX_PER_TENSOR_TOKEN_COUNT = 100  # With more tokens, real images have outliers that synthetic ones lack.
_MIN_PEAK = 1.5
_MAX_ROUNDING_ERROR = 0.0035  # The cosine distance that a layer may cause, for each width x width of its weights.


class _PerTokenScaledLinear(nn.Module):
    """A linear layer that divides each token by its own peak before the product, and multiplies afterwards."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.bias = layer.bias
        layer.register_parameter("bias", None)

    def forward(self, hidden: Tensor) -> Tensor:
        peak = hidden.amax(-1, keepdim=True).clamp(min=_MIN_PEAK)
        return self.layer(hidden * (1 / peak)) * peak + self.bias


def equalize_activations(vit: ViT) -> tuple[ViT, list[ValueRange | None]]:
    """Rescale an encoder's weights so that its activations quantize well.

    Args:
        vit: The encoder, in fp32. It is not modified.

    Returns:
        An equivalent encoder, and the input range of each linear layer in execution order. None keeps a layer in fp32.
    """
    vit = copy.deepcopy(vit)
    config = vit.config
    pixels = torch.from_numpy(generate_images(CALIBRATION_IMAGE_COUNT, config.image_size, seed=1))
    channel_ranges = _measure_channel_ranges(vit, pixels)
    # Pixels are already 8-bit, so their normalization is folded into the patch embedding.
    vit.patches.weight.mul_(vit.pixel_scale)
    vit.patches.bias.sub_(vit.patches.weight @ vit.pixel_mean)
    vit.pixel_mean.zero_()
    vit.pixel_scale.fill_(1)
    ranges: dict[nn.Module, ValueRange] = {vit.patches: PIXEL_RANGE}
    for block in vit.blocks:
        assert isinstance(block, Block)
        for tensor in (block.qkv.weight, block.qkv.bias):
            tensor[: config.width] *= block.query_scale  # This saves a multiplication in the graph.
        block.query_scale = 1
        # Attention averages the values, so a shift and a scale of the last rows of qkv pass through it to proj.
        for producer, name in ((block.norm1, "qkv"), (block.qkv, "proj"), (block.norm2, "fc1")):
            layer = getattr(block, name)
            limit = _HEADROOM[name] * _equalize_channels(producer, layer, *channel_ranges[layer])
            ranges[layer] = -limit, limit
        peak = float(channel_ranges[block.fc2][1].max())
        if peak > _MAX_PER_TENSOR_PEAK or config.token_count > _MAX_PER_TENSOR_TOKEN_COUNT:
            ranges[block.fc2] = _GELU_MINIMUM / _MIN_PEAK, 1
            block.add_module("fc2", _PerTokenScaledLinear(block.fc2))
        else:
            ranges[block.fc2] = _GELU_MINIMUM, max(peak, _MIN_PEAK)

    # A white background gives many equal tokens, whose rounding errors add up, and later blocks amplify the stem's.
    white_pixels = pixels[pixels.eq(255).flatten(1).sum(1).topk(2).indices]
    expected_outputs = vit(white_pixels)
    sensitive_layers = {
        layer
        for layer in set(vit.blocks[: config.stem_depth].modules()) & ranges.keys()
        if _measure_rounding_error(vit, layer, ranges[layer], white_pixels, expected_outputs) > _MAX_ROUNDING_ERROR
    }
    block_ranges = [None if layer in sensitive_layers else input_range for layer, input_range in ranges.items()]
    # An attention pool processes one token, so int8 would not make it faster.
    pool_ranges = [None for layer in (vit.pool.children() if vit.pool else ()) if isinstance(layer, nn.Linear)]
    return vit, [*block_ranges, *pool_ranges]


def _measure_rounding_error(
    vit: ViT, layer: nn.Module, input_range: ValueRange, pixels: Tensor, expected_outputs: Tensor
) -> float:
    """Return the largest cosine distance from rounding only `layer`'s input, for each width x width of its weights."""
    step = (input_range[1] - input_range[0]) / 255
    width = vit.config.width
    with layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] / step).round() * step):
        cosines = functional.cosine_similarity(vit(pixels).view(-1, width), expected_outputs.view(-1, width))
    return (1 - float(cosines.min())) * width**2 / next(layer.parameters()).numel()


def _measure_channel_ranges(vit: ViT, pixels: Tensor) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Return the minimum and the maximum of each input channel of each linear layer, over the images `pixels`."""
    extremes: dict[nn.Module, list[Tensor]] = {layer: [] for layer in vit.modules() if isinstance(layer, nn.Linear)}

    def record_extremes(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        extremes[layer] += inputs[0].flatten(0, 1).aminmax(dim=0)

    hooks = [layer.register_forward_pre_hook(record_extremes) for layer in extremes]
    for batch in pixels.split(8):
        vit(batch)
    for hook in hooks:
        hook.remove()
    return {layer: (torch.stack(rows).amin(0), torch.stack(rows).amax(0)) for layer, rows in extremes.items()}


def _equalize_channels(producer: nn.LayerNorm | nn.Linear, layer: nn.Linear, minimum: Tensor, maximum: Tensor) -> float:
    """Center the channels that `producer` feeds to `layer`, and move part of their scale into the layer's weights.

    This follows SmoothQuant (Xiao et al., 2023). Returns the largest remaining input magnitude.
    """
    center = (minimum + maximum) / 2
    amplitude = (maximum - minimum) / 2
    width = layer.in_features
    weight_norms = layer.weight.norm(dim=0).clamp(min=1e-5)
    scale = (amplitude.clamp(min=amplitude.median() / 2) ** 0.6 / weight_norms**0.4).clamp(min=1e-3)
    layer.bias.add_(layer.weight @ center)
    layer.weight.mul_(scale)
    producer.weight[-width:].view(width, -1).div_(scale[:, None])
    producer.bias[-width:].sub_(center).div_(scale)
    return float((amplitude / scale).max())
