"""Activation equalization and weight rounding for int8."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cil.export.activation_ranges import equalize_activations
from cil.export.quantization import _round_with_error_diffusion
from cil.export.synthetic_images import generate_images
from cil.models.encoders import load_encoder
from support.encoders import write_tiny_encoder

pytestmark = pytest.mark.slow
PIXELS = torch.from_numpy(generate_images(8, 32, seed=5))


@pytest.fixture
def vit(tmp_path):
    return load_encoder(write_tiny_encoder(tmp_path)).model


def test_equalization_preserves_outputs_and_removes_outliers(vit):
    vit.blocks[1].norm1.weight[3] = 40
    vit.blocks[1].fc1.weight[5] *= 40
    equalized, ranges = equalize_activations(vit)
    prompts = torch.randn(len(PIXELS), 2, 64, generator=torch.Generator().manual_seed(0))
    actual, expected = (model.run_tail(model.run_stem(PIXELS, prompts)[0], prompts) for model in (equalized, vit))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)
    qkv, _, _, fc2 = ranges[5:9]
    assert len(ranges) == 1 + 4 * 3
    assert qkv[1] < 15
    assert fc2[1] == 1


def test_layer_that_is_sensitive_to_rounding_stays_in_fp32(vit):
    assert None not in equalize_activations(vit)[1]
    vit.blocks[0].fc1.bias[0] = 1e4  # One huge activation, which nothing reads, takes the whole range of fc2's input.
    vit.blocks[0].fc2.weight[:, 0] = 0
    vit.blocks[0].fc2.weight *= 10
    assert [index for index, limits in enumerate(equalize_activations(vit)[1]) if limits is None] == [4]


def test_fc2_is_scaled_per_token_if_there_are_many_tokens(vit, tmp_path):
    assert all(limits[1] > 1 for limits in equalize_activations(vit)[1][4::4])
    large_vit = load_encoder(write_tiny_encoder(tmp_path, size=88)).model
    assert [limits[1] for limits in equalize_activations(large_vit)[1][4::4]] == [1] * 3


@given(st.integers(0, 2**32 - 1), st.integers(1, 300))
def test_rounding_errors_of_the_patch_embedding_cancel_over_consecutive_pixels(seed, pixel_count):
    weights = np.random.default_rng(seed).uniform(-126, 126, (3 * pixel_count, 4))
    levels = _round_with_error_diffusion(weights)
    assert (levels == levels.round()).all()
    assert np.abs(levels).max() <= 127
    assert np.abs((levels - weights).reshape(pixel_count, 3, 4).cumsum(0)).max() <= 0.5 + 1e-6
