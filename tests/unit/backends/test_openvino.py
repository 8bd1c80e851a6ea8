"""The OpenVINO back end, streams, and int8 on x86 CPUs without VNNI. The contract tests cover it too."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from cil.export import export, parity
from cil.runtime import BundleError, Classifier
from cil.runtime.backends import onnxruntime, open_backend, openvino
from cil.runtime.backends.base import Backend
from cil.runtime.backends.openvino import OpenVinoBackend
from cil.runtime.store.bundle import Bundle
from support.backends import run_backend
from support.images import LABELS, make_images

pytestmark = pytest.mark.skipif(not openvino.is_x86(), reason="OpenVINO is installed only on x86")
IMAGES = [image for label in LABELS for image in make_images(label, range(20, 25))]


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | environment).stdout


def get_automatic_choice(bundle_directory):
    with closing(open_backend(Bundle(bundle_directory))) as backend:
        return backend.name


def assert_predicts_like_fp32(bundle_directory, fp32_bundle_directory, state_path):
    with Classifier.load(bundle_directory, state_path, "openvino") as classifier:
        actual = classifier.classify_many(IMAGES)
    with Classifier.load(fp32_bundle_directory, state_path, "cpu", precision="fp32") as classifier:
        expected = classifier.classify_many(IMAGES)
    assert [prediction.label for prediction in actual] == [prediction.label for prediction in expected]
    assert [prediction.score for prediction in actual] == pytest.approx([p.score for p in expected], abs=0.1)


@pytest.fixture
def simulated_vnni(monkeypatch):
    """Makes `auto` see a CPU with VNNI, while the graphs are still computed without int8 kernels."""
    monkeypatch.setattr(openvino, "detect_int8_saturation", lambda: False)
    monkeypatch.setattr(openvino, "_COMPILE_PROPERTIES", openvino._COMPILE_PROPERTIES | openvino._DISABLE_INT8_KERNELS)


@pytest.mark.parametrize("precision", ["int8", "fp16", "fp32"])
def test_each_precision_predicts_like_fp32(run_directory, bundle_directory, tmp_path, precision):
    export(run_directory, tmp_path / "single", precisions=[precision])
    assert_predicts_like_fp32(tmp_path / "single", bundle_directory, tmp_path / "state.db")


@pytest.mark.parametrize("name", ["openvino", "cpu"])
def test_single_images_batches_and_streams_give_the_same_scores(bundle_directory, name, monkeypatch):
    with Classifier.load(bundle_directory, backend=name, threads=2) as classifier:
        expected = [classifier.classify(image) for image in IMAGES]
        assert classifier.classify_many(IMAGES) == expected
        monkeypatch.setattr(openvino, "MIN_IMAGES_FOR_BATCH_CONFIG", 0)
        assert classifier.classify_many(IMAGES) == expected
        monkeypatch.setattr(classifier.backend, "min_bulk_image_count", 2)
        assert classifier.backend.select_bulk_backend(2).worker_count == 2
        assert classifier.classify_many(IMAGES) == expected


@pytest.mark.parametrize("name", ["openvino", "cpu"])
def test_large_add_uses_streams_and_gives_the_same_model(bundle_directory, tmp_path, name):
    def add_and_classify(min_bulk_image_count):
        with Classifier.load(bundle_directory, tmp_path / f"{min_bulk_image_count}.db", name, threads=2) as classifier:
            classifier.backend.min_bulk_image_count = min_bulk_image_count
            classifier.add("mug", make_images("mug", range(14)))
            predictions = [classifier.classify(image) for image in make_images("mug", range(20, 23))]
            return bool(classifier.backend._bulk_backend), predictions

    used_streams, predictions = add_and_classify(2)
    assert used_streams
    assert add_and_classify(99) == (False, predictions)


def test_large_calls_get_streams_once_they_add_up_and_small_calls_never_do(bundle_directory):
    with Classifier.load(bundle_directory, backend="openvino", threads=2) as classifier:
        select_backend = classifier.backend.select_bulk_backend
        assert {select_backend(20).worker_count for _ in range(50)} == {1}
        assert [select_backend(image_count).worker_count for image_count in (100, 100, 40, 20)] == [1, 2, 2, 1]


def test_bulk_work_keeps_one_copy_of_the_weights_until_single_images_return(bundle_directory, monkeypatch):
    def list_configs():
        graphs = classifier.backend._graphs.values()
        return [sorted((key.stream_count, bool(key.input_shapes)) for key in graph._compiled) for graph in graphs]

    monkeypatch.setattr(openvino, "MIN_IMAGES_FOR_SINGLE_CONFIG", 2)
    with Classifier.load(bundle_directory, backend="openvino", threads=2) as classifier:
        classifier.backend.min_bulk_image_count = 2
        expected = classifier.classify_many(IMAGES)[0]
        assert classifier.classify(IMAGES[0]) == expected
        assert list_configs() == [[(2, False)]] * 2
        assert [classifier.classify(IMAGES[0]) for _ in range(2)] == [expected] * 2
        classifier.classify_many(IMAGES)
        assert list_configs() == [[(1, True), (2, False)]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openvino", "cpu"])
def test_overwriting_the_graph_files_does_not_affect_a_loaded_backend(bundle_directory, dataset_directory, name):
    script = """
import sys
from pathlib import Path
from cil.runtime import Classifier
from cil.runtime.backends import openvino

openvino.MIN_IMAGES_FOR_BATCH_CONFIG = 0
with Classifier.load(sys.argv[1], backend=sys.argv[3], threads=2) as classifier:
    expected = classifier.classify(sys.argv[2])
    for path in Path(sys.argv[1]).iterdir():
        path.write_bytes(b"")
    for classifier.backend.min_bulk_image_count in (99, 2):
        print(classifier.classify_many([sys.argv[2]] * 8) == [expected] * 8)
"""
    assert run_python(script, bundle_directory, dataset_directory / "fig/0.png", name).split() == ["True"] * 2


@pytest.mark.slow
def test_static_graphs_share_the_weights_of_the_dynamic_graphs(get_pretrained_bundle):
    files = Bundle(get_pretrained_bundle("clip-b32")).manifest.files
    assert files["tail.static"].size < files["tail.int8"].size / 50


def test_corrupt_shared_weights_are_reported(bundle_directory):
    path = next(bundle_directory.glob("tail-int8-*"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(BundleError, match=f"{path.name} is corrupt"):
        Classifier.load(bundle_directory, backend="openvino")


def test_inaccurate_static_graphs_are_omitted_and_the_dynamic_ones_run(
    simulated_vnni, run_directory, bundle_directory, tmp_path, monkeypatch
):
    monkeypatch.setitem(parity.MAX_MEAN_ERRORS, "static", 0)
    export(run_directory, tmp_path / "dynamic", precisions=["int8"])
    assert not list((tmp_path / "dynamic").glob("*static*"))
    assert get_automatic_choice(tmp_path / "dynamic") == "cpu"
    assert_predicts_like_fp32(tmp_path / "dynamic", bundle_directory, tmp_path / "state.db")


def test_auto_selects_openvino_with_vnni(simulated_vnni, bundle_directory):
    assert get_automatic_choice(bundle_directory) == "openvino"


def test_auto_warns_if_openvino_gives_wrong_outputs(simulated_vnni, bundle_directory, monkeypatch, caplog):
    def run_and_negate(*arguments):
        return {name: -values for name, values in Backend.run_encoder(*arguments).items()}

    monkeypatch.setattr(OpenVinoBackend, "run_encoder", run_and_negate)
    assert get_automatic_choice(bundle_directory) == "cpu"
    assert [record.code for record in caplog.records] == ["backend_fallback"]


def test_auto_selects_onnxruntime_without_warning_for_a_bundle_without_int8(run_directory, bundle_directory, caplog):
    export(run_directory, bundle_directory, precisions=["fp32"])
    assert get_automatic_choice(bundle_directory) == "cpu"
    assert not caplog.text


def test_auto_selects_openvino_without_vnni_only_if_onnxruntime_is_missing(bundle_directory, monkeypatch, caplog):
    monkeypatch.setattr(openvino, "detect_int8_saturation", lambda: True)
    assert get_automatic_choice(bundle_directory) == "cpu"
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert get_automatic_choice(bundle_directory) == "openvino"
    assert not caplog.text


@pytest.mark.slow
def test_import_loads_no_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("print('telemetry was imported')")
    script = "from cil.runtime.backends.openvino import import_openvino; import_openvino()"
    assert "telemetry" in run_python("import openvino", PYTHONPATH=str(tmp_path))
    assert run_python(script, PYTHONPATH=str(tmp_path)) == ""


@pytest.mark.slow
def test_without_vnni_outputs_are_right_and_the_reference_check_detects_saturation(get_pretrained_bundle):
    script = """
import json, sys
from cil.runtime import BackendError
from cil.runtime.backends import open_backend, openvino
from cil.runtime.store.bundle import Bundle

def get_outcome(name):
    try:
        return open_backend(Bundle(sys.argv[1]), name, precision="int8").name
    except BackendError as error:
        return error.code

outcomes = [get_outcome("openvino"), get_outcome("auto")]
openvino.detect_int8_saturation = lambda: False
print(json.dumps([*outcomes, get_outcome("openvino")]))
"""
    outcomes = json.loads(run_python(script, get_pretrained_bundle("clip-b32"), ONEDNN_MAX_CPU_ISA="AVX2"))
    assert outcomes == ["openvino", "cpu", "reference_check_failed"]


@pytest.mark.slow
def test_onnxruntime_unsigned_weights_give_the_same_outputs(get_pretrained_bundle, monkeypatch):
    def compute_outputs():
        with closing(open_backend(bundle, "cpu")) as backend:
            return np.hstack(run_backend(backend, bundle.tensors["reference.pixels"]))

    bundle = Bundle(get_pretrained_bundle("clip-b32"))
    expected = compute_outputs()
    monkeypatch.setattr(onnxruntime, "_detect_int8_saturation", lambda *_: True)
    np.testing.assert_allclose(compute_outputs(), expected, atol=1e-4)
