"""The interface that vision transformers and convolutional networks share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from ..runtime.errors import EncoderError

# The tensors that fine-tuning learns, by name: a ViT's low-rank updates, or all the weights of a CNN. Runs store them.
Adapter = Mapping[str, np.ndarray]


class ImageEncoder(nn.Module, ABC):
    """Maps RGB images, uint8 [batch, image_size, image_size, 3], to lookup keys and embeddings."""

    @property
    @abstractmethod
    def image_size(self) -> int:
        """The side of the square input, in pixels."""

    @property
    @abstractmethod
    def key_width(self) -> int:
        """The width of a key of the domain lookup."""

    @property
    @abstractmethod
    def output_widths(self) -> list[int]:
        """The width of each output. The embedding is their concatenation."""

    @abstractmethod
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the embeddings of `pixels`, without prompts, each as float32 [batch, width]."""

    @abstractmethod
    def create_adapter(self, seed: int) -> dict[str, np.ndarray]:
        """Return an adapter that has no effect yet. `seed` selects any random values."""

    @abstractmethod
    def run_with_adapter(self, pixels: Tensor, adapter: Mapping[str, Tensor]) -> Tensor:
        """Return the embeddings of `pixels` for one training step, with gradients to the tensors of `adapter`.

        The encoder's own weights are not modified. A tensor of `adapter` that is named like one of the encoder's
        buffers is a running statistic, and is updated in place.
        """

    @abstractmethod
    def merge_adapter(self, adapter: Adapter) -> None:
        """Apply `adapter` to the weights in place, so that it has no cost at inference.

        Raises:
            EncoderError: A tensor of `adapter` is missing or has the wrong shape.
        """

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the embeddings that `encode` gives for `pixels`."""
        return self.encode(pixels)[1]


def make_adapter_error(layer: str) -> EncoderError:
    """Return the error for a stored adapter whose tensors do not fit `layer`."""
    return EncoderError(
        f"The run's adapter has no tensors of the right shape for layer {layer}. Restore the run from a backup.",
        code="adapter_invalid",
        layer=layer,
    )
