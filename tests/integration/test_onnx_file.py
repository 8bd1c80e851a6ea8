"""The single ONNX file: its interface, its agreement with `Classifier`, its refusals, and other runtimes."""

import importlib.util
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format

from cil.export import export, export_onnx
from cil.export.onnx_file import encoder_graph, exporter
from cil.runtime import BackendError, Classifier, DataError
from cil.runtime.backends.engine_builder import build_plan
from cil.runtime.scoring.scorer import Scorer
from cil.trainer import prompt_tuning, train
from support.images import LABELS, make_image, make_images, write_dataset

ROOT = Path(__file__).parents[2]
FORMATS_DIRECTORY = ROOT / "tests/formats"
BRIGHTNESS_BY_DOMAIN = {"default": 1.0, "dusk": 0.6, "night": 0.3}
# Consecutive images are in different domains. "grape" is added on the device, and "kiwi" is never added.
IMAGES = [
    make_image(label, index, brightness)
    for label in (*LABELS, "grape", "kiwi", "empty", "odd fig")
    for index in range(40, 44)
    for brightness in BRIGHTNESS_BY_DOMAIN.values()
]


@pytest.fixture(scope="module")
def shop_directory(build_once, artifacts_directory):
    """A `bundle` with two prompted domains, a `state.db` with every kind of example, and their ONNX files."""

    def build_shop(directory):
        run = shutil.copytree(artifacts_directory / "run", directory / "run")
        with patch.object(prompt_tuning, "should_keep_prompts", return_value=True):
            for domain, prompt_length in (("dusk", 3), ("night", 5)):
                data = write_dataset(directory / domain, LABELS[:5], range(10, 16), BRIGHTNESS_BY_DOMAIN[domain])
                train(data, run, domain=domain, settings={"prompt_length": prompt_length, "epochs": 2})
        export(run, directory / "bundle", precisions=["fp16", "fp32"])
        with Classifier.load(directory / "bundle", directory / "state.db", "cpu") as classifier:
            classifier.add("grape", make_images("grape"), domain="default")
            classifier.add("fig", make_images("odd fig", range(2)), domain="default")
            classifier.add_none(make_images("empty"))

    return build_once("onnx-shop", build_shop)


@pytest.fixture(scope="module")
def export_shop(shop_directory, tmp_path_factory):
    """A function that returns the path of the shop's ONNX file in a precision."""
    directory = tmp_path_factory.mktemp("onnx")

    def get_path(precision="fp32"):
        path = directory / f"{precision}.onnx"
        if not path.exists():
            export_onnx(shop_directory / "bundle", path, state=shop_directory / "state.db", precision=precision)
        return path

    return get_path


def run_file(path, pixels):
    """Return the file's labels for `pixels`, with None for unknown, its scores and its confidences."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    scores, class_indices, confidences = session.run(None, {"pixels": pixels})
    return [None if index == -1 else labels[index] for index in class_indices], scores, confidences


def classify_images(bundle, state=None, precision="fp32"):
    """Return the pixels of `IMAGES`, and `Classifier`'s predictions."""
    with Classifier.load(bundle, state, "cpu", precision=precision, read_only=True) as classifier:
        pixels = np.array([classifier.pixels(image) for image in IMAGES])
        return pixels, classifier.classify_pixels(pixels)


def assert_file_matches(path, pixels, predictions):
    labels, scores, confidences = run_file(path, pixels)
    assert labels == [prediction.label for prediction in predictions]
    assert scores.max(1) == pytest.approx([prediction.score for prediction in predictions], abs=1e-4)
    assert confidences == pytest.approx([prediction.confidence for prediction in predictions], abs=2e-3)


def assert_opencv_matches(path, pixels):
    network = cv2.dnn.readNetFromONNX(str(path))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in (pixels, pixels[:1]):
        network.setInput(batch, "pixels")
        outputs = network.forward(["scores", "class_index", "confidence"])
        for actual, expected in zip(outputs, session.run(None, {"pixels": batch}), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-3, strict=True)


def build_engine(path):
    size = onnx.load(path).graph.input[0].type.tensor_type.shape.dim[1].dim_value
    profile = {"pixels": [(batch_size, size, size, 3) for batch_size in (1, 1, 16)]}
    return build_plan(pytest.importorskip("tensorrt_rtx"), path, profile)


@pytest.mark.slow
class TestTwoPromptedDomains:
    def test_file_has_the_documented_tensors_and_labels(self, export_shop):
        session = onnxruntime.InferenceSession(export_shop(), providers=["CPUExecutionProvider"])
        assert [(item.name, item.type, item.shape) for item in (*session.get_inputs(), *session.get_outputs())] == [
            ("pixels", "tensor(uint8)", ["batch", 32, 32, 3]),
            ("scores", "tensor(float)", ["batch", 7]),
            ("class_index", "tensor(int32)", ["batch"]),
            ("confidence", "tensor(float)", ["batch"]),
        ]
        assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == [*LABELS, "grape"]
        onnx.checker.check_model(export_shop(), full_check=True)

    def test_batch_of_mixed_domains_matches_classifier(self, shop_directory, export_shop):
        pixels, predictions = classify_images(shop_directory / "bundle", shop_directory / "state.db")
        assert {prediction.domain for prediction in predictions} == set(BRIGHTNESS_BY_DOMAIN)
        assert {None, "grape"} <= {prediction.label for prediction in predictions}
        assert "negative_example" in {prediction.reason for prediction in predictions}
        assert_file_matches(export_shop(), pixels, predictions)

    def test_fp16_file_is_smaller_and_has_similar_scores(self, shop_directory, export_shop):
        pixels, _ = classify_images(shop_directory / "bundle", shop_directory / "state.db")
        assert export_shop("fp16").stat().st_size < 0.75 * export_shop().stat().st_size
        scores = [run_file(export_shop(precision), pixels)[1] for precision in ("fp16", "fp32")]
        np.testing.assert_allclose(*scores, atol=0.02)

    def test_opencv_gives_the_same_outputs(self, shop_directory, export_shop):
        assert_opencv_matches(export_shop(), classify_images(shop_directory / "bundle")[0])

    def test_tensorrt_builds_an_engine(self, export_shop):
        assert len(build_engine(export_shop("fp16")))

    def test_export_fails_if_the_padding_of_the_prompts_is_visible(self, shop_directory, tmp_path, monkeypatch):
        monkeypatch.setattr(encoder_graph, "_MASKED_LOGIT", 0.0)
        with pytest.raises(BackendError, match="its encoder"):
            export_onnx(shop_directory / "bundle", tmp_path / "shop.onnx")

    def test_remaining_prompted_domain_matches_classifier(self, shop_directory, tmp_path):
        with Classifier.load(shop_directory / "bundle", tmp_path / "state.db", "cpu") as classifier:
            classifier.remove_domain("default")
            classifier.remove_domain("dusk")
        result = export_onnx(shop_directory / "bundle", tmp_path / "shop.onnx", state=tmp_path / "state.db")
        assert result.domains == ["night"]
        assert_file_matches(tmp_path / "shop.onnx", *classify_images(shop_directory / "bundle", tmp_path / "state.db"))


@pytest.mark.slow
def test_cnn_with_two_domains_matches_classifier_and_suits_other_runtimes(cnn_bundle_directory, tmp_path):
    with Classifier.load(cnn_bundle_directory, backend="cpu", precision="fp32") as classifier:
        classifier.add_folder(write_dataset(tmp_path / "night", indices=range(10, 14), brightness=0.3), domain="night")
    path = tmp_path / "cnn.onnx"
    export_onnx(cnn_bundle_directory, path)
    pixels, predictions = classify_images(cnn_bundle_directory)
    assert {prediction.domain for prediction in predictions} == {"default", "night"}
    assert_file_matches(path, pixels, predictions)
    assert_opencv_matches(path, pixels)
    assert len(build_engine(path))


def test_sensor_range_is_in_the_metadata(classifier, bundle_directory, tmp_path):
    classifier.add("depth", [image[..., 0].astype(np.uint16) * 4 for image in IMAGES[:3]], sensor_range=(10, 1000))
    export_onnx(bundle_directory, tmp_path / "shop.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "shop.onnx").metadata_props}
    assert json.loads(metadata["sensor_range"]) == [10, 1000]


def test_calibration_and_minimum_confidence_are_exported(classifier, bundle_directory, tmp_path):
    classifier.calibrate(write_dataset(tmp_path / "held-out", indices=range(20, 30)), accept=0.7)
    classifier.set_min_confidence(0.97)
    export_onnx(bundle_directory, tmp_path / "shop.onnx")
    pixels, predictions = classify_images(bundle_directory)
    assert {None, "low_score"} <= {prediction.reason for prediction in predictions}
    assert_file_matches(tmp_path / "shop.onnx", pixels, predictions)


def test_run_gives_the_same_file_as_its_bundle(run_cli, run_directory, bundle_directory, tmp_path):
    result = run_cli("export", run_directory, "--format", "onnx", "--out", tmp_path / "new/run.onnx")
    run_cli("export", bundle_directory, "--format", "onnx", "--out", tmp_path / "bundle.onnx")
    assert "6 classes, 1 domain, fp32" in result.stdout
    assert (tmp_path / "new/run.onnx").read_bytes() == (tmp_path / "bundle.onnx").read_bytes()


def test_fp32_file_is_made_from_fp16_graphs(run_directory, tmp_path):
    export(run_directory, tmp_path / "bundle", precisions=["fp16"])
    export_onnx(tmp_path / "bundle", tmp_path / "shop.onnx")
    pixels, predictions = classify_images(tmp_path / "bundle", precision="fp16")
    data_types = {tensor.data_type for tensor in onnx.load(tmp_path / "shop.onnx").graph.initializer}
    assert onnx.TensorProto.FLOAT16 not in data_types
    scores = run_file(tmp_path / "shop.onnx", pixels)[1]
    assert scores.max(1) == pytest.approx([prediction.score for prediction in predictions], abs=0.02)


@pytest.mark.parametrize("name", ["1", "2", "3"])
def test_released_format_is_exported_and_its_state_is_unchanged(name, tmp_path):
    state = Path(shutil.copy(FORMATS_DIRECTORY / name / "state.db", tmp_path))
    bundle = FORMATS_DIRECTORY / name / "bundle"
    export_onnx(bundle, tmp_path / "shop.onnx", state=state)
    assert state.read_bytes() == (FORMATS_DIRECTORY / name / "state.db").read_bytes()
    assert_file_matches(tmp_path / "shop.onnx", *classify_images(bundle, state))


@pytest.mark.slow
def test_bundle_is_exported_without_torch(bundle_directory, tmp_path):
    blocked_modules = ["torch", "onnxscript", "timm", "open_clip", "sklearn"]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); from cil.cli.main import main; main()"
    arguments = ["export", bundle_directory, "--format", "onnx", "--out", tmp_path / "shop.onnx"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "shop.onnx").exists()


def test_export_fails_and_keeps_the_old_file_if_the_runtime_scores_differently(bundle_directory, tmp_path, monkeypatch):
    score_embeddings = Scorer.score_embeddings
    monkeypatch.setattr(
        Scorer, "score_embeddings", lambda self, rows, *rest: score_embeddings(self, rows + 1e-3, *rest)
    )
    path = tmp_path / "output/shop.onnx"
    path.parent.mkdir()
    path.write_text("old")
    with pytest.raises(BackendError) as error_info:
        export_onnx(bundle_directory, path)
    assert error_info.value.code == "onnx_verification_failed"
    assert [entry.read_text() for entry in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "code"),
    [
        ("{formats}/3/naive-bundle", 1, "onnx_method_unsupported"),
        ("{formats}/3/naive-run", 1, "onnx_method_unsupported"),
        ("{artifacts}/empty", 1, "precision_not_in_bundle"),
        ("{artifacts}/bundle --precision int8", 1, "onnx_precision_unsupported"),
        ("{artifacts}/bundle --weights weights.safetensors", 1, "weights_with_bundle_export"),
        ("{artifacts}/bundle --state missing.db", 1, "state_not_found"),
        ("{artifacts}/run --state state.db", 1, "run_has_no_state"),
        ("missing", 1, "bundle_not_found"),
        ("{artifacts}/bundle --precision fp16 --precision fp32", 2, "conflicting_options"),
        ("{artifacts}/bundle --engine", 2, "conflicting_options"),
        ("--empty", 2, "conflicting_options"),
        ("", 2, "missing_argument"),
    ],
)
def test_invalid_source_or_option_is_refused_by_name(
    run_cli, artifacts_directory, tmp_path, monkeypatch, arguments, exit_code, code
):
    monkeypatch.chdir(tmp_path)
    words = [word.format(formats=FORMATS_DIRECTORY, artifacts=artifacts_directory) for word in arguments.split()]
    result = run_cli("export", *words, "--format", "onnx", "--out", "shop.onnx", exit_code=exit_code)
    assert f"[{code}]" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--out", "shop.onnx"], "format_ambiguous"), (["--out", "shop", "--state", "state.db"], "conflicting_options")],
)
def test_onnx_arguments_without_the_format_are_refused(run_cli, arguments, code):
    assert f"[{code}]" in run_cli("export", "run", *arguments, exit_code=2).stderr


def get_error_code(*arguments):
    with pytest.raises(DataError) as error_info:
        export_onnx(*arguments)
    return error_info.value.code


def test_bundle_without_classes_is_refused(classifier, bundle_directory, tmp_path):
    for label in LABELS:
        classifier.remove(label)
    assert get_error_code(bundle_directory, tmp_path / "shop.onnx") == "onnx_no_classes"


def test_unusable_calibration_is_refused(classifier, bundle_directory, tmp_path):
    classifier.calibrate(write_dataset(tmp_path / "held-out", LABELS[:2], range(20, 30)), accept=0.7)
    for label in LABELS[:2]:
        classifier.remove(label)
    assert get_error_code(bundle_directory, tmp_path / "shop.onnx") == "onnx_calibration_unusable"


def test_file_over_the_size_limit_is_refused(bundle_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_WEIGHT_BYTES", 100_000)
    assert get_error_code(bundle_directory, tmp_path / "shop.onnx") == "onnx_file_too_large"


def test_other_files_are_never_replaced(bundle_directory, run_directory):
    assert get_error_code(bundle_directory, run_directory / "run.db") == "output_file_not_onnx"
    assert get_error_code(bundle_directory, run_directory) == "output_file_not_onnx"
    assert get_error_code(bundle_directory, next(bundle_directory.glob("*.onnx"))) == "output_file_in_source"


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["onnx_runtime.py", "onnx_opencv.py"])
def test_example_prints_each_label(export_shop, tmp_path, monkeypatch, capsys, file_name):
    write_dataset(tmp_path, ["bean", "grape", "empty"], [40])
    paths = [str(tmp_path / label / "40.png") for label in ("bean", "grape", "empty")]
    monkeypatch.setattr(sys, "argv", [file_name, str(export_shop()), *paths])
    runpy.run_path(str(ROOT / "examples" / file_name), run_name="__main__")
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == ["bean", "grape", "unknown"]


def test_triton_configuration_has_only_fields_of_the_schema():
    package_directory = Path(importlib.util.find_spec("tritonclient").origin).parent
    schema = runpy.run_path(str(package_directory / "grpc/model_config_pb2.py"))  # Its package would import grpc.
    config = text_format.Parse((ROOT / "examples/triton/config.pbtxt").read_text(), schema["ModelConfig"]())
    assert config.backend == "onnxruntime"
