"""Every back end on a bundle with one convolutional graph, which has no prompts and one further output."""

import shutil

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from cil.runtime import BackendError, BundleError, Classifier
from cil.runtime.backends import choose_backend
from cil.runtime.backends.gpu_graph import MAX_BATCH_SIZE
from cil.runtime.backends.openvino import is_x86
from cil.runtime.backends.validation import validate_all_shapes
from cil.runtime.store.bundle import Bundle, hash_file
from cil.runtime.store.graph_spec import TensorSpec, describe_graphs
from support.corruption import edit_manifest, edit_tensors

# The outputs are not in the manifest's order, so that a back end must find them by name.
GRAPH_TEXT = """
<ir_version: 9, opset_import: ["" : 18]>
encoder (uint8[batch, 32, 32, 3] pixels)
    => (float[batch, {width}] embedding, float[batch, 8, 4, 4] features, float[batch, {key_width}] key) {{
    values = Cast <to = 1> (pixels)
    planes = Transpose <perm = [0, 3, 1, 2]> (values)
    features = Conv <strides = [8, 8]> (planes, filters)
    flat = Flatten (features)
    key = MatMul (flat, key_weights)
    embedding = MatMul (flat, embedding_weights)
}}
"""
OUTPUT_NAMES = ["key", "embedding", "features"]


def compute_expected(graph_path, pixels):
    session = onnxruntime.InferenceSession(graph_path, providers=["CPUExecutionProvider"])
    return dict(zip(OUTPUT_NAMES, session.run(OUTPUT_NAMES, {"pixels": pixels}), strict=True))


@pytest.fixture(scope="module")
def bundle(artifacts_directory, tmp_path_factory):
    """The empty bundle, with its stem and tail replaced by one graph."""
    directory = shutil.copytree(artifacts_directory / "empty", tmp_path_factory.mktemp("single") / "bundle")
    spec = msgspec.structs.replace(Bundle(directory).spec, token_width=None, token_count=None)
    model = onnx.parser.parse_model(GRAPH_TEXT.format(width=spec.embedding_width, key_width=spec.key.width))
    rng = np.random.default_rng(0)
    shapes = {
        "filters": (8, 3, 8, 8),
        "key_weights": (128, spec.key.width),
        "embedding_weights": (128, spec.embedding_width),
    }
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.01, shape).astype(np.float32), name))
    path = directory / "encoder-fp32.onnx"
    onnx.save(model, path)
    with edit_tensors(directory) as tensors:
        outputs = compute_expected(path, tensors["reference.pixels"])
        tensors["reference.outputs"] = np.hstack([outputs["key"], outputs["embedding"]])[None]
        del tensors["reference.prompts"]
    with edit_manifest(directory) as manifest:
        entry = {"name": path.name, "bytes": path.stat().st_size, "sha256": hash_file(path)}
        files = {"tensors": manifest["files"]["tensors"], "encoder.fp32": entry}
        graphs = describe_graphs(spec, files, {"features": TensorSpec("float32", ("batch", 8, 4, 4))})
        manifest |= msgspec.to_builtins({"space": spec, "files": files, "graphs": graphs, "tolerances": {"fp32": 1e-3}})
    return Bundle(directory)


def test_backend_passes_the_reference_check(backend, bundle):
    assert validate_all_shapes(backend, bundle) < 1e-3


@pytest.mark.parametrize("image_count", [1, MAX_BATCH_SIZE + 3])
def test_every_output_is_returned_by_name(backend, bundle, image_count):
    pixels = np.random.default_rng(0).integers(0, 256, (image_count, 32, 32, 3), np.uint8)
    outputs = backend.run_encoder(pixels)
    backend.run_encoder(255 - pixels)
    for name, expected in compute_expected(bundle.get_verified_path("encoder.fp32"), pixels).items():
        np.testing.assert_allclose(outputs[name], expected, atol=0.05)


def test_stem_is_refused(backend, bundle):
    with pytest.raises(BackendError, match="takes no prompts"):
        backend.run_stem(bundle.tensors["reference.pixels"])


def test_classifier_adds_and_recognizes_classes(backend, bundle, tmp_path):
    images = bundle.tensors["reference.pixels"]
    labels = [f"shapes {index}" for index in range(len(images))]
    with Classifier(bundle, backend, tmp_path / "state.db") as classifier:
        classifier.add_folder([(image, None, label) for image, label in zip(images, labels, strict=True)])
        assert [prediction.candidates[0].label for prediction in classifier.classify_many(images)] == labels


@pytest.mark.parametrize("has_vnni", [True, False])
def test_auto_selects_openvino_only_with_vnni(write_system_file, bundle, monkeypatch, has_vnni):
    monkeypatch.setattr("cil.runtime.backends.openvino.detect_int8_saturation", lambda: not has_vnni)
    backend, _ = choose_backend(bundle)
    backend.close()
    assert backend.name == ("openvino" if is_x86() and has_vnni else "cpu")


def test_bench_times_the_encoder_as_one_stage(write_system_file, run_cli, bundle):
    [cpu] = run_cli("bench", bundle.path, "--backend", "cpu", "--runs", 1, "--json").json["backends"]
    assert list(cpu["latency"]) == ["prepare", "encoder", "lookup", "head", "total"]


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [("inputs", "pixels", ["batch", 8, 8, 3]), ("outputs", "key", ["batch", 1]), ("outputs", "features", ["rows"])],
)
def test_graph_that_contradicts_the_embedding_spec_is_refused(bundle, tmp_path, kind, name, shape):
    directory = shutil.copytree(bundle.path, tmp_path / "bundle")
    with edit_manifest(directory) as manifest:
        manifest["graphs"]["encoder.fp32"][kind][name]["shape"] = shape
    with pytest.raises(BundleError, match="`graphs` is inconsistent"):
        Bundle(directory)
