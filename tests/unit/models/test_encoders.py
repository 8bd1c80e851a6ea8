"""The encoder registry and the checkpoint readers, compared with the publishers' own implementations."""

import json
import shutil

import msgspec
import numpy as np
import onnx
import pytest
import safetensors.torch
import skimage.data
import torch
from PIL import Image
from torch.nn.functional import layer_norm, normalize

from cil.export import export
from cil.models import encoders
from cil.models.checkpoints import load_original_model
from cil.models.encoders import ENCODERS, get_encoder_entry, load_encoder, restore_encoder
from cil.models.text_encoder import PromptedTextEncoder
from cil.runtime import Classifier
from cil.runtime.errors import EncoderError
from cil.runtime.store.embedding_spec import EmbeddingSpec, migrate_format_1_spec
from cil.trainer import train
from cil.trainer.run import Run
from support.encoders import write_tiny_encoder
from support.images import make_image, write_dataset

# Every 128th channel of the pooled output and of block 8's pooled patches, from SiglipVisionModel of transformers 5.27.
SIGLIP_OUTPUTS = [
    [0.4316, 2.0748, -0.6447, -0.3037, 0.6046, 0.4870, 0.0667, -0.1225, -0.2912, 0.0132, 0.7854, 0.3242],
    [-0.0845, 1.1539, 0.0071, -0.3678, 0.4857, -0.3201, -0.1634, -0.0130, 0.0751, 0.1366, 0.7385, -0.2302],
]
FORMAT_1_KEYS = ("encoder", "digest", "size", "width", "tokens", "cap")
FORMAT_1_SPECS = {
    "clip-b32": ("clip-b32", "e50990ce2782d781f6d7ba65c8e9ba6f", 224, 768, 50, 0.35),
    "clip-b16": ("clip-b16", "e5400519643991422c3b9b05a1336071", 224, 768, 197, 0.34),
    "dinov2-s": ("dinov2-s", "74449c881504711022ebedb0f773bca0", 224, 384, 257, 0.5),
    "vit-b16": ("vit-b16", "5b35002b2759b59692e030e1bfd7a3b5", 224, 768, 197, 0.41),
    "earlier fast": ("clip-b32-fast", "bd4ddd385a8fdd622f3008e88c62a7c2", 160, 768, 26, 0.31),
    "later fast": ("clip-b32-fast", "ee78ce1989818f5b2b835f243a7fad9e", 160, 768, 26, 0.29),
}


def load_format_1_spec(name):
    return migrate_format_1_spec(dict(zip(FORMAT_1_KEYS, FORMAT_1_SPECS[name], strict=True)))


def load_photos(size):
    """Return two photographs as uint8 [2, size, size, 3]."""
    photos = (skimage.data.chelsea(), skimage.data.coffee())
    return torch.from_numpy(np.stack([Image.fromarray(photo).resize((size, size)) for photo in photos]))


def normalize_pixels(pixels, mean, std):
    return ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def write_tiny_siglip(directory, activation):
    """Write a random SigLIP in open_clip's layout to `directory`, and return its encoder name."""
    import open_clip

    trunk = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 3, "num_heads": 4, "act_layer": activation}
    vision = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"}
    config = {
        "embed_dim": 64,
        "vision_cfg": vision | {"image_size": 32, "timm_model_kwargs": trunk},
        "text_cfg": {"width": 32, "heads": 2, "layers": 1, "vocab_size": 64},
    }
    torch.manual_seed(0)
    model = open_clip.CLIP(**config)
    with torch.no_grad():
        # The initial biases are zero and the attention is nearly uniform, which would hide conversion errors.
        for name, parameter in model.visual.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if "attn_pool" in name else 0.05)
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3}
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    safetensors.torch.save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return f"local-dir:{directory}"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ENCODERS if ENCODERS[name].source.library == "timm-cnn"])
@torch.no_grad()
def test_a_named_cnn_matches_the_reference_implementation(name):
    import timm

    model = timm.create_model(ENCODERS[name].source.model, pretrained=True).eval()
    pixels = load_photos(160)
    inputs = normalize_pixels(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    last, (*_, early, middle, _) = model.forward_intermediates(inputs)
    expected = torch.cat([features.mean((2, 3)) for features in (early, last, middle)], dim=1)
    torch.testing.assert_close(torch.hstack(load_encoder(name).model.encode(pixels)), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ENCODERS if ENCODERS[name].source.library in ("timm", "open_clip")])
@torch.no_grad()
def test_a_named_encoder_matches_the_reference_implementation(name):
    import open_clip
    import timm

    source = ENCODERS[name].source
    encoder = load_encoder(name)
    size = encoder.spec.image_size
    pixels = load_photos(size)
    output, pooled_patches = encoder.model(pixels).split([output.width for output in encoder.spec.outputs], dim=1)
    if source.library == "timm":
        model = timm.create_model(source.model, pretrained=True, num_classes=0, img_size=size).eval()
        inputs = normalize_pixels(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        last_tokens, (patches,) = model.forward_intermediates(inputs, [7], output_fmt="NLC")
        expected_output = model.forward_head(last_tokens)
    else:
        model = open_clip.create_model(source.model, source.tag, force_image_size=size).eval()
        inputs = normalize_pixels(pixels, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        intermediates = model.visual.forward_intermediates(inputs, [7], output_fmt="NLC")
        expected_output = intermediates["image_features"]
        (patches,) = intermediates["image_intermediates"]
        output = output @ encoder.model.projection
    torch.testing.assert_close(output, expected_output, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(pooled_patches, layer_norm(patches, patches.shape[-1:]).mean(1), atol=2e-3, rtol=1e-3)
    if name in FORMAT_1_SPECS:  # A stored run finds the same weights, and the baselines get its spec.
        plain_spec = load_encoder(name, plain=True).spec
        assert plain_spec.encoder_config == load_format_1_spec(name).encoder_config
        assert plain_spec.digest == load_format_1_spec(name).digest
        assert plain_spec.digest != encoder.spec.digest


@pytest.mark.slow
@torch.no_grad()
def test_siglip_matches_the_reference_outputs():
    pixels = np.stack([skimage.data.chelsea()[:224, 100:324], skimage.data.coffee()[:224, 200:424]])
    outputs = load_encoder("siglip-b16").model(torch.from_numpy(pixels))
    torch.testing.assert_close(outputs[:, ::128], torch.tensor(SIGLIP_OUTPUTS), atol=5e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_both_fast_encoders_of_format_1_are_restored():
    earlier = restore_encoder(load_format_1_spec("earlier fast")).model
    later = restore_encoder(load_format_1_spec("later fast")).model
    pixels = load_photos(160)
    stem_tokens, _ = later.run_stem(pixels)
    mean_patch = torch.nn.Sequential(*later.blocks[4:8])(stem_tokens)[:, 1:].mean(1)
    output = earlier(pixels)
    expected = output + 0.9 * output.norm(dim=1, keepdim=True) * normalize(mean_patch.flip(1))
    torch.testing.assert_close(later(pixels), expected)


@torch.no_grad()
def test_a_stored_spec_restores_its_encoder_after_the_name_is_redefined(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, "tiny", get_encoder_entry(f"{write_tiny_encoder(tmp_path)}@16"))
    original = load_encoder("tiny")
    stored_spec = msgspec.json.decode(msgspec.json.encode(original.spec), type=EmbeddingSpec)
    monkeypatch.setitem(ENCODERS, "tiny", get_encoder_entry(tiny_encoder))
    assert torch.equal(restore_encoder(stored_spec).model(load_photos(16)), original.model(load_photos(16)))


def test_changed_weights_are_refused(tmp_path):
    spec = load_encoder(write_tiny_encoder(tmp_path)).spec
    write_tiny_encoder(tmp_path, seed=1)
    with pytest.raises(EncoderError) as error_info:
        restore_encoder(spec)
    assert error_info.value.code == "weights_mismatch"


def test_augmentations_change_the_spec_digest_but_not_the_graphs(tiny_encoder, monkeypatch):
    default_spec = load_encoder(tiny_encoder).spec
    monkeypatch.setattr(encoders, "DEFAULT_AUGMENTATIONS", (*default_spec.augmentations, "another"))
    changed_spec = load_encoder(tiny_encoder).spec
    assert changed_spec.encoder_config == default_spec.encoder_config
    assert changed_spec.digest != default_spec.digest


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@torch.no_grad()
def test_an_open_clip_siglip_matches_open_clip(tmp_path, activation):
    name = write_tiny_siglip(tmp_path, activation)
    pixels = load_photos(32)
    model = load_original_model(get_encoder_entry(name).source)
    expected = model.encode_image(normalize_pixels(pixels, [0.5] * 3, [0.5] * 3))
    torch.testing.assert_close(load_encoder(name, plain=True).model(pixels), expected, atol=1e-4, rtol=1e-5)
    assert load_encoder(f"{name}@16").model(load_photos(16)).shape == (2, 128)


@pytest.mark.slow
def test_an_encoder_without_a_class_token_trains_and_exports(tmp_path, dataset_directory):
    train(dataset_directory, tmp_path / "run", encoder=write_tiny_siglip(tmp_path, "gelu_tanh"))
    train(write_dataset(tmp_path / "more", ["grape"]), tmp_path / "run")
    assert Run(tmp_path / "run").spec.token_count == 16
    export(tmp_path / "run", tmp_path / "bundle", precisions=["int8"])  # This validates the graphs with prompts too.
    static_graph = onnx.load(next(tmp_path.glob("bundle/tail-static-*")), load_external_data=False).graph
    # The static graph shares all weights, even the fp32 weights of the pooling layer.
    assert max(len(tensor.raw_data) for tensor in static_graph.initializer) < 4 * 64 * 64
    with Classifier.load(tmp_path / "bundle") as classifier:
        assert classifier.classify(make_image("grape", 30)).candidates[0].label == "grape"


def test_the_weights_of_another_model_are_refused_for_siglip(tmp_path):
    write_tiny_encoder(tmp_path)
    with pytest.raises(EncoderError, match="Google's SigLIP"):
        load_encoder("siglip-b16", tmp_path / "open_clip_model.safetensors")


@pytest.mark.parametrize("config", [{}, {"ls_init_value": 0.3}, {"no_ln_pre": True}, {"final_ln_after_pool": True}])
@torch.no_grad()
def test_variants_of_the_open_clip_vit_match_open_clip(tmp_path, config):
    name = write_tiny_encoder(tmp_path, **config)
    vit = load_encoder(name, plain=True).model
    pixels = load_photos(32)
    model = load_original_model(get_encoder_entry(name).source)
    expected = model.encode_image(normalize_pixels(pixels, vit.config.mean, vit.config.std))
    torch.testing.assert_close(vit(pixels) @ vit.projection, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("config", [{"pool_type": "avg"}, {"qk_norm": True}])
def test_an_unsupported_architecture_is_refused(tmp_path, config):
    with pytest.raises(EncoderError) as error_info:
        load_encoder(write_tiny_encoder(tmp_path, **config))
    assert error_info.value.code == "encoder_architecture_unsupported"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "registered_name", "repository", "file_name"),
    [
        ("dinov2-s", "dinov2-s", "timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors"),
        # The tag implies QuickGELU, although the model's name does not.
        ("ViT-B-32:openai", "clip-b32", "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"),
    ],
)
def test_a_local_weights_file_gives_the_same_digest(tmp_path, name, registered_name, repository, file_name):
    from huggingface_hub import hf_hub_download

    weights = tmp_path / "my weights.safetensors"
    weights.symlink_to(hf_hub_download(repository, file_name))
    assert load_encoder(name, weights).spec.digest == load_encoder(registered_name).spec.digest


@pytest.mark.parametrize("scheme", ["local-dir", "hf-hub"])
def test_weights_are_refused_for_an_encoder_that_includes_its_own(tiny_encoder, dataset_directory, tmp_path, scheme):
    write_tiny_encoder(tmp_path, seed=1)
    weights = tmp_path / "open_clip_model.safetensors"
    name = tiny_encoder if scheme == "local-dir" else "hf-hub:timm/vit_base_patch32_clip_224.openai"
    with pytest.raises(EncoderError, match="--weights") as error_info:
        train(dataset_directory, tmp_path / "run", encoder=name, weights=weights)
    assert error_info.value.code == "weights_not_supported"
    assert not (tmp_path / "run").exists()


def test_a_run_that_recorded_ignored_weights_still_loads_its_encoder(tiny_encoder, tmp_path):
    spec = load_encoder(tiny_encoder).spec
    weights = shutil.copy(__file__, tmp_path / "ignored.safetensors")
    assert Run.create(tmp_path / "run", spec, "whitened-cosine", weights).load_encoder().spec == spec


@pytest.mark.parametrize(
    ("name", "weights_name", "code", "hint"),
    [
        ("clip", None, "encoder_not_found", "clip-b32-fast"),
        ("ViT-B-32:nonsense", None, "encoder_tag_not_found", "openai"),
        ("clip-b32", "weights.pt", "weights_file_invalid", "safetensors"),
    ],
)
def test_an_invalid_name_or_file_is_refused_with_the_valid_choices(tmp_path, name, weights_name, code, hint):
    with pytest.raises(EncoderError, match=hint) as error_info:
        load_encoder(name, tmp_path / weights_name if weights_name else None)
    assert error_info.value.code == code


@torch.no_grad()
def test_prompts_of_length_zero_have_no_effect_but_prompts_of_zeros_do(tiny_encoder):
    vit = load_encoder(tiny_encoder).model
    tokens, _ = vit.run_stem(load_photos(32))
    assert torch.equal(vit.run_tail(tokens, torch.zeros(2, 0, 64)), vit.run_tail(tokens))
    assert not torch.allclose(vit.run_tail(tokens, torch.zeros(2, 4, 64)), vit.run_tail(tokens), atol=1e-3)


@torch.no_grad()
def test_a_merged_adapter_gives_the_outputs_of_an_attached_one(tiny_encoder):
    vit = load_encoder(tiny_encoder).model
    rng = np.random.default_rng(0)
    shapes = {name: array.shape for name, array in vit.create_adapter(seed=0).items()}
    adapter = {name: rng.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    pixels = torch.tensor(rng.integers(0, 256, (2, 32, 32, 3), np.uint8))
    attached_outputs = vit.run_with_adapter(pixels, {name: torch.tensor(array) for name, array in adapter.items()})
    assert (vit(pixels) - attached_outputs).abs().max() > 0.1
    vit.merge_adapter(adapter)
    torch.testing.assert_close(vit(pixels), attached_outputs, atol=1e-4, rtol=1e-4)


def test_the_stored_names_of_adapter_tensors_are_stable(tiny_encoder):
    names = set(load_encoder(tiny_encoder).model.create_adapter(seed=0))
    layers = ("qkv", "proj", "fc1", "fc2")
    assert names == {f"blocks.{i}.{layer}.{part}" for i in range(3) for layer in layers for part in ("down", "up")}


@pytest.mark.slow
@torch.no_grad()
def test_the_prompted_text_encoder_matches_clip_when_the_context_is_embedded_words():
    import open_clip

    model = load_original_model(get_encoder_entry("clip-b32").source)
    class_names = ["dog", "tin of beans"]
    expected = model.encode_text(open_clip.tokenize([f"a photo of {name}." for name in class_names]), normalize=True)
    context = model.token_embedding(open_clip.tokenize("a photo of")[0, 1:4])
    text_encoder = PromptedTextEncoder(model, class_names, 3, torch.device("cpu"))
    torch.testing.assert_close(text_encoder(context), expected, atol=1e-5, rtol=0)
