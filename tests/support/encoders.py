"""Tiny encoders with seeded random weights."""

import json


def write_tiny_encoder(directory, seed=0, size=32, **vision_config):
    """Write a random CLIP in open_clip's layout to `directory`, and return its encoder name."""
    import open_clip
    import safetensors.torch
    import torch

    default_vision_config = {"image_size": size, "patch_size": 8, "width": 64, "head_width": 16, "layers": 3}
    config = {
        "embed_dim": 32,
        "vision_cfg": default_vision_config | vision_config,
        "text_cfg": {"width": 32, "heads": 2, "layers": 1},
    }
    torch.manual_seed(seed)
    model = open_clip.CLIP(**config)
    with torch.no_grad():
        # Sharper attention and larger position embeddings make the class token depend on the spatial layout.
        for name, parameter in model.visual.named_parameters():
            if "in_proj_weight" in name:
                parameter.mul_(3)
        model.visual.positional_embedding.mul_(4)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    safetensors.torch.save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return f"local-dir:{directory}"


def write_tiny_cnn(directory, architecture="test_efficientnet"):
    """Write a random timm CNN's weights to `directory`, and return the `encoder` and `weights` options that load it."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model(architecture).train()
    with torch.no_grad():
        for _ in range(30):  # Fit the running statistics, without which the activations vanish.
            model(torch.nn.functional.interpolate(torch.randn(8, 3, 4, 4), size=(64, 64)))
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    return get_tiny_cnn_options(directory, architecture)


def get_tiny_cnn_options(directory, architecture="test_efficientnet"):
    """Return the result of `write_tiny_cnn` for a `directory` that it has already written."""
    return {"encoder": f"{architecture}@64", "weights": directory / "model.safetensors"}
