"""Exporting a bundle, and detecting a corrupt one."""

import json
import shutil

import numpy as np
import onnx
import pytest

from cil.export import export, graphs
from cil.runtime import BackendError, BundleError, Classifier
from cil.runtime.backends.base import Backend
from cil.runtime.backends.onnxruntime import OnnxRuntimeCpuBackend
from cil.runtime.common.paths import get_cache_directory
from cil.runtime.store.bundle import Bundle
from cil.trainer.backend import TorchBackend
from cil.trainer.run import Run
from support.images import LABELS, make_images, write_dataset


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("fp16", 0.02), ("int8", 0.1)])
@pytest.mark.slow
def test_bundle_predicts_like_the_trainer(run_directory, bundle_directory, precision, tolerance):
    torch_backend = TorchBackend(Run(run_directory).load_encoder().model, "cpu", "fp32")
    with Classifier.load(bundle_directory, backend="cpu", precision=precision) as classifier:
        pixels = np.array([classifier.pixels(image) for label in LABELS for image in make_images(label, range(20, 24))])
        actual = classifier.classify_pixels(pixels)
    expected = Run(run_directory).build_model().classify_pixels(torch_backend, pixels)
    assert [p.label for p in actual] == [p.label for p in expected]
    assert [p.score for p in actual] == pytest.approx([p.score for p in expected], abs=tolerance)


def test_graphs_take_prompts_and_contain_no_source_paths(bundle_directory):
    input_names = {
        "stem": ["pixels", "prompts"],
        "tail": ["tokens", "prompts"],
        "crop": ["frame", "rows", "columns", "boxes"],
    }
    for path in bundle_directory.glob("*.onnx"):
        model = onnx.load(path)
        assert [item.name for item in model.graph.input] == input_names[path.name.partition("-")[0]]
        assert b".py" not in b"".join(node.SerializeToString() for node in model.graph.node)


def test_default_bundle_has_cpu_and_gpu_graphs_and_precision_selects_one(run_cli, run_directory, tmp_path):
    stdout = run_cli("export", run_directory, "--out", tmp_path / "out").stdout
    assert "--precision int8" in stdout
    assert Bundle(tmp_path / "out").precisions == ["int8", "fp16"]
    run_cli("export", run_directory, "--out", tmp_path / "out", "--precision", "int8")
    assert {path.name.split("-")[1] for path in (tmp_path / "out").glob("*.onnx")} == {"int8", "static"}
    sizes = export(run_directory, tmp_path / "both").sizes
    assert sizes["int8"] == sum(path.stat().st_size for path in (tmp_path / "out").glob("*-*"))


@pytest.mark.slow
def test_new_class_changes_no_graph_and_needs_no_tracing(
    run_cli, run_directory, bundle_directory, tmp_path, monkeypatch
):
    before = read_files(bundle_directory)
    run_cli("train", write_dataset(tmp_path / "more", ["grape"]), "--out", run_directory)
    monkeypatch.delattr(graphs, "trace_graph")
    export(run_directory, bundle_directory, precisions=("int8", "fp16", "fp32"))
    changed = {
        name.split("-")[0] for name, content in read_files(bundle_directory).items() if before.get(name) != content
    }
    assert changed == {"manifest.json", "tensors"}
    assert len(read_files(bundle_directory)) == len(before)


@pytest.mark.parametrize("moved_count", range(4))
def test_interrupted_replacement_leaves_a_valid_bundle(run_directory, bundle_directory, monkeypatch, moved_count):
    Run(run_directory).remove_name("fig")
    replace = type(bundle_directory).replace
    moved = []

    def replace_until_interrupted(self, target):
        if len(moved) == moved_count:
            raise KeyboardInterrupt
        moved.append(replace(self, target))

    monkeypatch.setattr(type(bundle_directory), "replace", replace_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(run_directory, bundle_directory, precisions=["int8"])
    with Classifier.load(bundle_directory) as classifier:
        assert classifier.labels == list(LABELS)


@pytest.fixture
def wrong_outputs(monkeypatch):
    def run_and_clip(*arguments):
        return {name: values.clip(max=0.3) for name, values in Backend.run_encoder(*arguments).items()}

    monkeypatch.setattr(OnnxRuntimeCpuBackend, "run_encoder", run_and_clip)


def test_graphs_that_differ_from_the_trainer_are_not_exported(run_directory, bundle_directory, wrong_outputs):
    before = read_files(bundle_directory)
    with pytest.raises(BackendError, match="differ from the trainer"):
        export(run_directory, bundle_directory)
    assert read_files(bundle_directory) == before


def test_backend_with_wrong_outputs_is_refused_at_load(bundle_directory, wrong_outputs):
    with pytest.raises(BackendError, match="wrong numbers"):
        Classifier.load(bundle_directory, backend="cpu")


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["manifest.json", "tensors-*", "stem-int8-*", "tail-int8-*"])
@pytest.mark.parametrize(
    "corrupt_file, cause",
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "truncated|corrupt"),
        (flip_bit, "corrupt"),
    ],
    ids=["missing", "cut", "flipped"],
)
def test_corrupt_bundle_error_names_the_file_and_the_cause(bundle_directory, pattern, corrupt_file, cause):
    path = next(bundle_directory.glob(pattern))
    corrupt_file(path)
    with pytest.raises(BundleError, match=f"{path.name} is ({cause})"):
        Classifier.load(bundle_directory, backend="cpu")


def test_newer_bundle_format_is_reported(run_cli, bundle_directory):
    (bundle_directory / "manifest.json").write_text(json.dumps({"cil_bundle": 99}))
    assert "format 99" in run_cli("list", bundle_directory, exit_code=1).stderr


def test_manifest_with_bom_and_crlf_opens(bundle_directory):
    manifest = json.loads((bundle_directory / "manifest.json").read_text())
    (bundle_directory / "manifest.json").write_bytes(
        json.dumps(manifest, indent=4).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert Bundle(bundle_directory).manifest.checksum == manifest["checksum"]


def test_runs_and_bundles_are_not_confused(run_cli, run_directory, bundle_directory, dataset_directory, tmp_path):
    assert "is a run, not a bundle" in run_cli("classify", run_directory, dataset_directory, exit_code=1).stderr
    assert (
        "is a bundle, not a run" in run_cli("export", bundle_directory, "--out", tmp_path / "out", exit_code=1).stderr
    )
    assert (
        "[output_directory_not_empty]"
        in run_cli("train", dataset_directory, "--out", bundle_directory, exit_code=1).stderr
    )
    assert (
        "[output_directory_not_empty]" in run_cli("export", run_directory, "--out", run_directory, exit_code=1).stderr
    )


@pytest.mark.slow
def test_corrupt_graph_cache_is_regenerated(run_directory, tmp_path, monkeypatch):
    copy = shutil.copytree(
        get_cache_directory("graphs"),
        tmp_path / "cache/graphs",
        ignore=lambda _, names: [
            name
            for name in names
            if "-" in name and not name.startswith(f"{Run(run_directory).spec.encoder_config.digest}-fp32")
        ],
    )
    monkeypatch.setenv("CIL_CACHE", str(tmp_path / "cache"))
    flip_bit(next(copy.glob("*/stem.onnx")))
    assert export(run_directory, tmp_path / "out", precisions=["fp32"]).errors["fp32"] < 1e-6
