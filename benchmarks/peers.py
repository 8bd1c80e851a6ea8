"""The tools that speed.py compares against. Each maps image files to CLIP ViT-B/32's embeddings or a CNN's scores.

Each `create_*` function takes the cache directory, a thread count and the calibration images for quantization, and
returns a function from a list of paths to an array with one row for each path. The libraries are imported lazily,
so that a peer's peak memory includes only its own.
"""

import json
import os
import sys
from functools import cache, partial

import numpy as np
from PIL import Image

CLIP_MODEL = ("ViT-B-32-quickgelu", "openai")
IMAGE_SIZE = 224
CHANNEL_MEANS = np.float32([0.48145466, 0.4578275, 0.40821073])
CHANNEL_STDS = np.float32([0.26862954, 0.26130258, 0.27577711])
CNN_CLASS_COUNT = 81
CNN_PEERS = {  # timm's name, and the input size
    "resnet18": ("resnet18.a1_in1k", 224),
    "mobilenetv3": ("mobilenetv3_large_100.ra_in1k", 160),
    "mobilenetv4": ("mobilenetv4_conv_small.e2400_r224_in1k", 160),
}


def disable_telemetry():
    """Keep ONNX Runtime, OpenVINO and NNCF from reporting their use. Call this before they are imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None


def preprocess_like_clip(path, size=IMAGE_SIZE):
    """Return the image at `path` as float32 [3, size, size], with CLIP's resize, center crop and normalization."""
    image = Image.open(path).convert("RGB")
    scale = size / min(image.size)
    width, height = (round(length * scale) for length in image.size)
    left = (width - size) // 2
    top = (height - size) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
    return ((np.asarray(image, np.float32) / 255 - CHANNEL_MEANS) / CHANNEL_STDS).transpose(2, 0, 1)


def preprocess_fast(path, size):
    """Return the image at `path` as uint8 [size, size, 3], with a reduced JPEG decode and no antialiasing."""
    import cv2

    image = Image.open(path)
    image.draft("RGB", (size, size))
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return cv2.resize(pixels, (size, size))


def export_onnx(model, path, size=IMAGE_SIZE):
    """Export the torch `model` to `path` as an fp32 ONNX graph with a dynamic batch size."""
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".partial")
    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 3, size, size),),
        temporary_path,
        input_names=["pixel_values"],
        output_names=["image_embeds"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        opset_version=18,
        external_data=False,
        verbose=False,
    )
    temporary_path.rename(path)


def export_clip(cache_directory):
    """Return the path of CLIP's vision tower as ONNX, exported once in the directory layout that fastembed reads."""
    path = cache_directory / "clip/model.onnx"
    if path.exists():
        return path
    import open_clip

    steps = ("do_center_crop", "do_convert_rgb", "do_normalize", "do_rescale", "do_resize")
    preprocessor_config = dict.fromkeys(steps, True) | {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": IMAGE_SIZE},
        "crop_size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
        "resample": Image.Resampling.BICUBIC.value,
        "rescale_factor": 1 / 255,
        "image_mean": CHANNEL_MEANS.tolist(),
        "image_std": CHANNEL_STDS.tolist(),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    path.with_name("config.json").write_text("{}")
    export_onnx(open_clip.create_model(*CLIP_MODEL).visual, path)
    return path


def export_cnn(cache_directory, name):
    """Return the path of `CNN_PEERS[name]` as ONNX, exported once. Its head is random, so only its speed is valid."""
    path = cache_directory / f"{name}.onnx"
    if not path.exists():
        import timm

        model_name, size = CNN_PEERS[name]
        export_onnx(timm.create_model(model_name, pretrained=True, num_classes=CNN_CLASS_COUNT), path, size)
    return path


def quantize_model(onnx_path, calibration_paths, is_transformer, size=IMAGE_SIZE):
    """Return the path of the graph at `onnx_path` as OpenVINO int8, quantized once by NNCF on `calibration_paths`."""
    path = onnx_path.with_name(f"{onnx_path.stem}-int8.xml")
    if not path.exists():
        import nncf
        import openvino

        model = nncf.quantize(
            openvino.Core().read_model(onnx_path),
            nncf.Dataset(calibration_paths, lambda image_path: preprocess_like_clip(image_path, size)[None]),
            subset_size=len(calibration_paths),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        )
        openvino.save_model(model, path, compress_to_fp16=False)
    return path


def prepend_normalization(model):
    """Return the OpenVINO `model` with a uint8 NHWC input, and the normalization inside the graph."""
    import openvino

    processor = openvino.preprocess.PrePostProcessor(model)
    processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    steps = processor.input().preprocess().convert_element_type(openvino.Type.f32)
    steps.mean((255 * CHANNEL_MEANS).tolist()).scale((255 * CHANNEL_STDS).tolist())
    return processor.build()


def load_openvino_model(model_path, thread_count, use_fast_preprocessing=False, size=IMAGE_SIZE, **config):
    """Return an embedding function for the model at `model_path`, compiled with the OpenVINO properties `config`."""
    import openvino

    config |= {"INFERENCE_NUM_THREADS": thread_count, "PERFORMANCE_HINT": "LATENCY"}
    preprocess_image = preprocess_fast if use_fast_preprocessing else preprocess_like_clip

    @cache
    def compile_model(batch_size):  # OpenVINO is fastest with static shapes.
        model = openvino.Core().read_model(model_path)
        model.reshape([batch_size, 3, size, size])
        return openvino.compile_model(prepend_normalization(model) if use_fast_preprocessing else model, "CPU", config)

    return lambda paths: compile_model(len(paths))(np.array([preprocess_image(path, size) for path in paths]))[0]


def create_fastembed(cache_directory, thread_count, calibration_paths):
    """Return fastembed's embedding function, in fp32."""
    from fastembed import ImageEmbedding

    model_directory = str(export_clip(cache_directory).parent)
    model = ImageEmbedding("Qdrant/clip-ViT-B-32-vision", threads=thread_count, specific_model_path=model_directory)
    return lambda paths: np.array(list(model.embed(list(map(str, paths)), batch_size=len(paths))))


def create_open_clip(cache_directory, thread_count, calibration_paths):
    """Return open_clip's embedding function, in fp32."""
    import open_clip
    import torch

    model, _, transform = open_clip.create_model_and_transforms(*CLIP_MODEL)
    model.eval()

    @torch.inference_mode()
    def embed_images(paths):
        torch.set_num_threads(thread_count)
        return model.encode_image(torch.stack([transform(Image.open(path)) for path in paths])).numpy()

    return embed_images


def create_onnxruntime(cache_directory, thread_count, calibration_paths):
    """Return an embedding function that uses ONNX Runtime, in fp32."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(export_clip(cache_directory), options, ["CPUExecutionProvider"])
    return lambda paths: session.run(None, {"pixel_values": np.array([preprocess_like_clip(path) for path in paths])})[
        0
    ]


def create_openvino_bf16(cache_directory, thread_count, calibration_paths):
    """Return an embedding function that uses OpenVINO, in bf16."""
    return load_openvino_model(export_clip(cache_directory), thread_count, INFERENCE_PRECISION_HINT="bf16")


def create_openvino_int8(cache_directory, thread_count, calibration_paths, use_fast_preprocessing=False):
    """Return an embedding function that uses OpenVINO, in NNCF's int8."""
    model_path = quantize_model(export_clip(cache_directory), calibration_paths, is_transformer=True)
    return load_openvino_model(model_path, thread_count, use_fast_preprocessing)


def create_cnn(name, precision, cache_directory, thread_count, calibration_paths):
    """Return a function that gives the class scores of `CNN_PEERS[name]`, from OpenVINO in fp32 or NNCF's int8."""
    _, size = CNN_PEERS[name]
    model_path = export_cnn(cache_directory, name)
    if precision == "int8":
        model_path = quantize_model(model_path, calibration_paths, is_transformer=False, size=size)
    return load_openvino_model(model_path, thread_count, use_fast_preprocessing=True, size=size)


NNCF_PEER = "openvino-int8"
OPTIMIZED_PEER = "openvino-int8-optimized"  # with fast preprocessing, and a head that is one matrix product
RESNET_PEER = "resnet18-int8"
CNN_VARIANTS = {
    f"{name}-{precision}": partial(create_cnn, name, precision) for name in CNN_PEERS for precision in ("int8", "fp32")
}
FP32_PEERS = {"fastembed": create_fastembed, "open_clip": create_open_clip, "onnxruntime": create_onnxruntime}
PEERS = FP32_PEERS | {
    "openvino-bf16": create_openvino_bf16,
    NNCF_PEER: create_openvino_int8,
    OPTIMIZED_PEER: partial(create_openvino_int8, use_fast_preprocessing=True),
    **CNN_VARIANTS,
}
