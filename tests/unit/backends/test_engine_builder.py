"""The engine builder against a real TensorRT, and the fakes against the real packages.

TensorRT for RTX builds without a GPU. It cannot load what it built, so the tensors are read from the network and the
profile that the builder was given, and from the engine itself only where there is a GPU.
"""

import inspect
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import skimage.data

from cil.export.graphs import convert_to_fp16, trace_graph
from cil.models.encoders import DEFAULT_ENCODER, load_encoder
from cil.models.vit import ViT
from cil.runtime import BackendError
from cil.runtime.backends.cuda import is_gpu_present
from cil.runtime.backends.engine_builder import build_plan, create_profile, get_tensorrt_logger
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.graph_spec import describe_graphs
from cil.trainer import train
from cil.trainer.run import Run
from support import fake_cuda, fake_tensorrt

pytestmark = pytest.mark.slow
BENCHMARKS_DIRECTORY = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt_rtx")


def get_profile(spec, graph_name):
    [graph_spec] = describe_graphs(spec, [f"{graph_name}.fp16"]).values()
    return create_profile(graph_spec, spec)


@pytest.mark.parametrize("part", ["stem", "tail"])
@pytest.mark.parametrize(("precision", "tokens"), [("fp16", np.float16), ("fp32", np.float32)])
def test_real_engines_have_the_expected_tensors_and_profile(
    trt, artifacts_directory, monkeypatch, part, precision, tokens
):
    bundle = Bundle(artifacts_directory / "bundle")
    recorded = {}
    size = bundle.spec.image_size
    width = bundle.spec.token_width
    token_count = bundle.spec.token_count
    build = trt.Builder.build_serialized_network
    add_profile = trt.IBuilderConfig.add_optimization_profile

    def record_profile(config, profile):
        recorded["profile"] = {
            name: [tuple(shape) for shape in profile.get_shape(name)] for name in expected["profile"]
        }
        return add_profile(config, profile)

    def record_network(builder, network, config):
        assert network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        assert config.num_optimization_profiles == 1
        for kind in ("input", "output"):
            tensors = map(getattr(network, f"get_{kind}"), range(getattr(network, f"num_{kind}s")))
            recorded[kind] = {tensor.name: (trt.nptype(tensor.dtype), tuple(tensor.shape)) for tensor in tensors}
        return build(builder, network, config)

    prompts = (np.float32, (-1, -1, width))
    vector = (np.float32, (-1, width))
    prompt_range = [(1, 0, width), (1, 1, width), (16, 64, width)]
    expected = {
        "stem": {
            "input": {"pixels": (np.uint8, (-1, size, size, 3)), "prompts": prompts},
            "output": {"tokens": (tokens, (-1, -1, width)), "key": vector},
            "profile": {"pixels": [(batch, size, size, 3) for batch in (1, 1, 16)], "prompts": prompt_range},
        },
        "tail": {
            "input": {"tokens": (tokens, (-1, -1, width)), "prompts": prompts},
            "output": {"embedding": (np.float32, (-1, bundle.spec.embedding_width))},
            "profile": {
                "tokens": [(1, token_count, width)] * 2 + [(16, token_count + 64, width)],
                "prompts": prompt_range,
            },
        },
    }[part]
    monkeypatch.setattr(trt.IBuilderConfig, "add_optimization_profile", record_profile)
    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_network)
    plan = build_plan(trt, bundle.get_verified_path(f"{part}.{precision}"), get_profile(bundle.spec, part))
    assert recorded == expected
    assert plan.nbytes > 12 * width**2 * np.dtype(tokens).itemsize  # It holds a block's weights at least.
    if is_gpu_present():
        engine = trt.Runtime(get_tensorrt_logger(trt)).deserialize_cuda_engine(plan.data)
        assert set(engine) == {*expected["input"], *expected["output"]}
        for name, shapes in expected["profile"].items():
            assert [tuple(shape) for shape in engine.get_tensor_profile_shape(name, 0)] == shapes


@pytest.mark.parametrize("role", ["crop.fp16", "crop.fp32", "encoder.fp16"])
def test_crop_and_cnn_graphs_build_as_real_engines(trt, cnn_artifacts_directory, role):
    bundle = Bundle(cnn_artifacts_directory / "bundle")
    profile = create_profile(bundle.manifest.graphs[role], bundle.spec)
    assert build_plan(trt, bundle.get_verified_path(role), profile).nbytes


def assert_builds_in_fp16(trt, vit, spec, traced, directory):
    """Assert that `vit` does not overflow FP16, and that `traced` builds as engines with fp32 layer norms."""
    with mock.patch.object(sys, "path", [str(BENCHMARKS_DIRECTORY), *sys.path]):
        benchmark = runpy.run_path(BENCHMARKS_DIRECTORY / "fp16_overflow.py")
    _, max_output, _, _, min_cosine = benchmark["measure_encoder"]("encoder", vit, [skimage.data.chelsea()])
    assert 200 < float(max_output) < benchmark["FP16_MAX"] / 16
    assert float(min_cosine) > 0.999
    for part in ("stem", "tail"):
        model = trace_graph(convert_to_fp16(traced), part)
        graph = directory / f"{part}.onnx"
        onnx.save(model, graph)
        values = onnx.shape_inference.infer_shapes(model).graph.value_info
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        norms = {types[node.input[0]] for node in model.graph.node if node.op_type == "LayerNormalization"}
        assert norms == {onnx.TensorProto.FLOAT}
        assert build_plan(trt, graph, get_profile(spec, part)).nbytes > 24 * spec.token_width**2  # a block's weights


def test_default_encoder_builds_in_fp16(trt, tmp_path):
    """Its blocks are all alike, so the engines have only three, which takes a quarter of the time."""
    encoder = load_encoder(DEFAULT_ENCODER)
    shallow_vit = ViT(replace(encoder.model.config, depth=3, patches_after=2)).requires_grad_(False)
    assert not shallow_vit.load_state_dict(encoder.model.state_dict(), strict=False).missing_keys
    assert_builds_in_fp16(trt, encoder.model, encoder.spec, shallow_vit, tmp_path)


def test_adapted_encoder_builds_in_fp16(trt, tiny_encoder, dataset_directory, tmp_path, monkeypatch):
    for check in ("should_try_adapter", "should_keep_adapter"):
        monkeypatch.setattr(f"cil.trainer.fine_tuning.{check}", lambda *_: True)
    train(dataset_directory, tmp_path / "run", encoder=tiny_encoder, adapt=True, settings={"epochs": 2, "batch": 8})
    encoder = Run(tmp_path / "run").load_encoder()
    frozen = load_encoder(tiny_encoder)
    assert not encoder.model.blocks[0].fc1.weight.equal(frozen.model.blocks[0].fc1.weight)
    assert_builds_in_fp16(trt, encoder.model, encoder.spec, encoder.model, tmp_path)


def test_unparsable_graph_is_reported(trt, artifacts_directory):
    bundle = Bundle(artifacts_directory / "bundle")
    with pytest.raises(BackendError, match=r"cannot read .*tail-int8.*(DynamicQuantizeLinear|MatMulInteger)"):
        build_plan(trt, bundle.get_verified_path("tail.int8"), get_profile(bundle.spec, "tail"))


def test_failed_build_reports_the_tensorrt_error(trt, artifacts_directory):
    bundle = Bundle(artifacts_directory / "bundle")
    profile = get_profile(bundle.spec, "tail")
    del profile["prompts"]
    with pytest.raises(BackendError, match=r"cannot build .*prompts"):
        build_plan(trt, bundle.get_verified_path("tail.fp16"), profile)


def list_parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def list_documented_parameters(function):
    """Return the parameter names of each signature in the docstring of a compiled `function`."""
    lists = re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*?)\)(?: ->.*)?$", function.__doc__, re.MULTILINE)
    bare = [[re.sub(r"[:=].*", "", part).split()[-1] for part in text.split(", ") if part] for text in lists]
    return [[name for name in names if name != "self"] for names in bare]


def test_cuda_fake_has_the_real_names_signatures_and_values():
    real = pytest.importorskip("cuda.bindings.driver")
    functions = {name: function for name, function in vars(fake_cuda.FakeCuda).items() if name.startswith("cu")}
    assert len(functions) > 20
    for name, function in functions.items():
        assert list_parameters(function) in list_documented_parameters(getattr(real, name)), name
    for kind in (fake_cuda.CUresult, fake_cuda.CUevent_flags, fake_cuda.CUstream_flags, fake_cuda.CUstreamCaptureMode):
        assert all(int(getattr(getattr(real, kind.__name__), member.name)) == member for member in kind)
    assert int(real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) == 9
    attributes = real.CUdevice_attribute
    assert [
        int(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{end}")) for end in ("MAJOR", "MINOR")
    ] == [75, 76]


@pytest.mark.parametrize(
    "kind",
    ["Builder", "IBuilderConfig", "IOptimizationProfile", "OnnxParser", "Runtime", "ICudaEngine", "IExecutionContext"],
)
def test_tensorrt_fake_has_the_real_names_and_signatures(trt, kind):
    members = {name: member for name, member in vars(getattr(fake_tensorrt, kind)).items() if name[0] != "_"}
    assert members
    for name, member in members.items():
        real = getattr(getattr(trt, kind), name)
        assert not callable(member) or list_parameters(member) in list_documented_parameters(real), name
