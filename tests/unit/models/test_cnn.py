"""Convolutional encoders."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from cil.models.encoders import load_encoder, restore_encoder
from cil.runtime.errors import EncoderError
from support.encoders import write_tiny_cnn
from support.images import make_images

PIXELS = torch.tensor(np.array(make_images("apple", range(4))))


@pytest.fixture
def encoder(tiny_cnn):
    return load_encoder(tiny_cnn["encoder"], tiny_cnn["weights"])


@pytest.mark.parametrize("architecture", ["test_efficientnet", "test_resnet", "test_convnext"])
@torch.no_grad()
def test_the_first_output_is_the_mean_of_the_last_feature_map_in_timm(architecture, tmp_path):
    options = write_tiny_cnn(tmp_path, architecture)
    model = load_encoder(options["encoder"], options["weights"]).model
    original = timm.create_model(architecture, checkpoint_path=options["weights"]).eval()
    mean, std = (torch.tensor(original.pretrained_cfg[name]) for name in ("mean", "std"))
    inputs = ((PIXELS / 255 - mean) / std).permute(0, 3, 1, 2)
    expected = original.forward_intermediates(inputs, intermediates_only=True)[-1].mean((2, 3))
    torch.testing.assert_close(model(PIXELS)[:, : model.output_widths[0]], expected, atol=1e-4, rtol=1e-4)


def test_the_spec_describes_the_outputs(encoder):
    keys, embeddings = encoder.model.encode(PIXELS)
    assert (keys.shape[1], embeddings.shape[1]) == (encoder.spec.key.width, encoder.spec.embedding_width)


def test_the_digest_and_the_weight_names_that_runs_store_are_stable(tmp_path):
    state_dict = timm.create_model("test_efficientnet").state_dict()
    weights = {name: torch.full_like(tensor, len(name)) for name, tensor in state_dict.items()}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    encoder = load_encoder("test_efficientnet@64", tmp_path / "model.safetensors")
    assert encoder.spec.digest == "67f7014b0ef8f4faf16209fdafb9a560"
    assert "backbone.conv_stem.weight" in encoder.model.create_adapter(0)


def test_the_spec_has_no_tokens(encoder):
    assert not encoder.spec.supports_prompts


def test_a_training_step_changes_the_adapter_but_not_the_encoder(encoder):
    expected = encoder.model(PIXELS)
    initial = encoder.model.create_adapter(0)
    adapter = {name: torch.tensor(array) for name, array in initial.items()}
    encoder.model.run_with_adapter(PIXELS, adapter)
    assert torch.equal(encoder.model(PIXELS), expected)
    assert not np.array_equal(adapter["backbone.bn1.running_mean"], initial["backbone.bn1.running_mean"])


def test_an_adapter_with_a_missing_tensor_is_refused(encoder, tiny_cnn):
    adapter = encoder.model.create_adapter(0)
    adapter.popitem()
    with pytest.raises(EncoderError) as error_info:
        restore_encoder(encoder.spec, tiny_cnn["weights"], adapter)
    assert error_info.value.code == "adapter_invalid"


@pytest.mark.parametrize(
    ("name", "plain", "code"),
    [
        ("test_vit", False, "encoder_architecture_unsupported"),
        ("test_mambaout", False, "encoder_architecture_unsupported"),
        ("test_efficientnet@8", False, "image_size_invalid"),
        ("test_efficientnet_gn", False, "encoder_load_failed"),  # The file belongs to another architecture.
        ("test_efficientnet", True, "baseline_needs_vit"),
    ],
)
def test_an_unusable_model_is_refused_by_name(tiny_cnn, name, plain, code):
    with pytest.raises(EncoderError) as error_info:
        load_encoder(name, tiny_cnn["weights"], plain)
    assert error_info.value.code == code
