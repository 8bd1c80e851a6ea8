"""Convolutional encoders: the pooled feature maps of any of timm's CNNs."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from ..runtime.errors import EncoderError
from ..runtime.store.embedding_spec import CheckpointSource
from .base import Adapter, ImageEncoder, make_adapter_error
from .checkpoints import StateDict, load_original_model
from .library_logs import suppress_log_warnings

_STAGE_COUNT = 3
_MAX_IMAGE_SIZE = 1024


class ConvNet(ImageEncoder):
    """Averages the feature maps of a CNN's last three stages, which usually have strides of 8, 16 and 32.

    The first of them describes color and lighting, and is the key. The embedding is the last, followed by the middle
    one, which keeps texture and small defects. The layers that timm has after the pooling are left out.

    Args:
        backbone: A timm model that was created with `features_only`.
        image_size: The side of the square input, in pixels.

    Attributes:
        architecture: timm's name of the architecture.
        mean: The mean of each RGB channel, for pixel values from 0 to 1.
        std: The standard deviation of each RGB channel.
    """

    pixel_scale: Tensor
    pixel_offset: Tensor

    def __init__(self, backbone: Any, image_size: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.architecture: str = backbone.pretrained_cfg["architecture"]
        self.mean = tuple(backbone.pretrained_cfg["mean"])
        self.std = tuple(backbone.pretrained_cfg["std"])
        self._image_size = image_size
        self._stage_widths: list[int] = backbone.feature_info.channels()[-_STAGE_COUNT:]
        std = torch.tensor(self.std).view(3, 1, 1)
        self.register_buffer("pixel_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("pixel_offset", 255 * torch.tensor(self.mean).view(3, 1, 1), persistent=False)

    @property
    def image_size(self) -> int:
        """The side of the square input, in pixels."""
        return self._image_size

    @property
    def key_width(self) -> int:
        """The number of channels of the third stage from the end."""
        return self._stage_widths[0]

    @property
    def output_widths(self) -> list[int]:
        """The numbers of channels of the last stage and of the one before it."""
        return [self._stage_widths[2], self._stage_widths[1]]

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the embeddings of `pixels`, each as float32 [batch, width]."""
        # The permuted view has the channels-last layout, in which torch trains these networks fastest.
        inputs = (pixels.to(self.pixel_scale.dtype).permute(0, 3, 1, 2) - self.pixel_offset) * self.pixel_scale
        early, middle, last = (features.float().mean((2, 3)) for features in self.backbone(inputs)[-_STAGE_COUNT:])
        return early, torch.cat([last, middle], dim=1)

    def get_weights(self) -> StateDict:
        """Return the parameters and the running statistics by name. They share memory with the model."""
        return {name: tensor for name, tensor in self.state_dict().items() if tensor.is_floating_point()}

    def create_adapter(self, seed: int) -> dict[str, np.ndarray]:
        """Return a copy of all the weights. `seed` is not used."""
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.get_weights().items()}

    def run_with_adapter(self, pixels: Tensor, adapter: Mapping[str, Tensor]) -> Tensor:
        """Return the embeddings of `pixels` with the weights `adapter`, normalized by the batch's statistics."""
        self.train()
        try:
            return functional_call(self, dict(adapter), (pixels,))
        finally:
            self.eval()

    def merge_adapter(self, adapter: Adapter) -> None:
        """Replace all the weights with those of `adapter`."""
        for name, tensor in self.get_weights().items():
            if name not in adapter or adapter[name].shape != tensor.shape:
                raise make_adapter_error(name)
            tensor.copy_(torch.tensor(adapter[name]))


def load_cnn(source: CheckpointSource, image_size: int | None, weights: Path | None) -> ConvNet:
    """Load a frozen CNN from timm.

    Args:
        source: The checkpoint.
        image_size: The side of the input in pixels, or None for the checkpoint's own.
        weights: A .safetensors file to read instead of downloading the weights.

    Returns:
        The model, in evaluation mode.

    Raises:
        EncoderError: The model is not a CNN, `weights` cannot be used, or `image_size` is out of range.
    """
    import timm

    # Check the architecture before any download.
    backbone: Any = timm.create_model(source.model, features_only=True)
    strides = backbone.feature_info.reduction()[-_STAGE_COUNT:]
    has_pyramid = len(strides) == _STAGE_COUNT and all(earlier < later for earlier, later in pairwise(strides))
    if not has_pyramid or getattr(backbone, "output_fmt", "NCHW") != "NCHW":
        raise EncoderError(
            "it is not a CNN with at least three stages. For a ViT, use a named encoder or an open_clip model",
            code="encoder_architecture_unsupported",
        )
    image_size = backbone.pretrained_cfg["input_size"][-1] if image_size is None else image_size
    assert image_size is not None
    if not strides[-1] <= image_size <= _MAX_IMAGE_SIZE:
        raise EncoderError(
            f"the image size {image_size} is not between its stride, {strides[-1]}, and {_MAX_IMAGE_SIZE}",
            code="image_size_invalid",
            image_size=image_size,
        )
    if weights:  # With `features_only`, timm would accept a file that lacks some of the tensors.
        load_original_model(CheckpointSource("timm", source.model), weights)
    overlay = {"file": str(weights)} if weights else None
    with suppress_log_warnings("timm"):  # It warns that the classifier's weights are not used.
        backbone = timm.create_model(source.model, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True)
    return ConvNet(backbone, image_size).eval().requires_grad_(False)
