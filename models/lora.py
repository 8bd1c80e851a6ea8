"""Low-rank adaptation (LoRA; Hu et al., 2022): each linear layer of each block computes with W + up @ down.

In an adapter, "LAYER.down" is [RANK, in_features], and "LAYER.up" is [out_features, RANK]. Runs store these names.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from .base import Adapter, make_adapter_error

RANK = 16


def create_adapter(blocks: nn.Module, seed: int) -> dict[str, np.ndarray]:
    """Return an adapter for `blocks` that has no effect yet: `down` is drawn from `seed`, and `up` is zero."""
    rng = np.random.default_rng(seed)
    adapter = {}
    for name, layer in _find_linear_layers(blocks).items():
        down = rng.uniform(-1, 1, (RANK, layer.in_features)) / layer.in_features**0.5
        adapter[f"{name}.down"] = down.astype(np.float32)
        adapter[f"{name}.up"] = np.zeros((layer.out_features, RANK), np.float32)
    return adapter


@contextmanager
def attach_adapter(blocks: nn.Module, adapter: Mapping[str, Tensor]) -> Iterator[None]:
    """Apply an adapter through forward hooks within the block, so that gradients reach its tensors.

    Args:
        blocks: The transformer's blocks. Their weights are not modified.
        adapter: The tensors, named as in `Adapter`, on the encoder's device.
    """
    with ExitStack() as hooks:
        for name, layer in _find_linear_layers(blocks).items():
            hook = partial(_add_low_rank_output, adapter[f"{name}.down"], adapter[f"{name}.up"])
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


def merge_adapter(blocks: nn.Module, adapter: Adapter) -> None:
    """Add `adapter` to the weights of `blocks` in place, so that it has no cost at inference.

    Raises:
        EncoderError: A tensor of `adapter` is missing or has the wrong shape.
    """
    for name, layer in _find_linear_layers(blocks).items():
        try:
            update = torch.tensor(adapter[f"{name}.up"]) @ torch.tensor(adapter[f"{name}.down"])
            layer.weight = nn.Parameter(layer.weight + update, requires_grad=False)
        except (KeyError, RuntimeError) as error:
            raise make_adapter_error(name) from error


def _find_linear_layers(blocks: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in blocks.named_modules(prefix="blocks") if isinstance(layer, nn.Linear)}


def _add_low_rank_output(down: Tensor, up: Tensor, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return torch.addmm(output.flatten(0, -2), inputs[0].flatten(0, -2) @ down.T, up.T).view_as(output)
