"""`cil experiment` with the tiny encoder."""

import json

import numpy as np
import pytest
from PIL import Image

from cil.export import export
from cil.models.vit import ViT
from cil.runtime import Classifier
from cil.trainer import train
from cil.trainer.experiments import class_incremental
from support.images import LABELS, make_images, write_dataset

pytestmark = pytest.mark.slow


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def test_a_class_incremental_experiment_reports_plots_and_resumes(
    run_cli, tiny_encoder, dataset_directory, tmp_path, monkeypatch
):
    test_directory = write_dataset(tmp_path / "test", LABELS, range(7, 15))
    out = tmp_path / "out"
    command = ["experiment", dataset_directory, "--test", test_directory, "--out", out, "--encoder", tiny_encoder]
    command += ["--steps", 3, "--seed", 1]
    result = run_cli(*command, "--seed", 2, "--method", "whitened-cosine", "--method", "projection")
    assert "share 6 images" in result.stderr
    assert read_results(out)["warnings"][0]["code"] == "train_test_overlap"
    assert "±" in result.stdout
    assert result.stdout == (out / "results.md").read_text()
    trials = read_results(out)["trials"]
    first_trial, second_trial, *_ = trials
    assert len(first_trial["accuracy"]) == 4
    assert first_trial["tasks"] != second_trial["tasks"]
    assert first_trial["precision"] in ("bf16", "fp16", "fp32")
    assert first_trial["final_accuracy"] == second_trial["final_accuracy"] > 0.9
    for plot_name in ("accuracy.png", "tsne-projection.png"):
        with Image.open(out / plot_name) as plot:
            assert plot.width > 500

    # Another method reuses the cached embeddings. Only the gray image of the feature map reaches the encoder.
    run_stem = ViT.run_stem

    def run_stem_on_gray_only(vit, pixels, *arguments):
        assert (pixels == 128).all()
        return run_stem(vit, pixels, *arguments)

    monkeypatch.setattr(ViT, "run_stem", run_stem_on_gray_only)
    run_cli(*command, "--method", "linear-probe")
    assert read_results(out)["trials"][0]["forgetting"] > 0.3

    # A finished trial is not run again.
    monkeypatch.delattr(class_incremental, "run_trial")
    run_cli(*command, "--method", "projection")
    assert read_results(out)["trials"] == trials[2:3]


def test_the_protocol_measures_the_accuracy_of_a_trained_and_exported_run(
    run_cli, tiny_encoder, dataset_directory, tmp_path
):
    test_directory = write_dataset(tmp_path / "test", LABELS, range(20, 40), brightness=0.8)
    options = ["--encoder", tiny_encoder, "--method", "growing-projection", "--bases", 10]
    run_cli("experiment", dataset_directory, "--test", test_directory, "--out", tmp_path / "out", *options)
    (trial,) = read_results(tmp_path / "out")["trials"]

    for index, task in enumerate(trial["tasks"]):
        data = write_dataset(tmp_path / str(index), task)
        train(data, tmp_path / "run", encoder=tiny_encoder, method=trial["method"], settings=trial["settings"])
    export(tmp_path / "run", tmp_path / "bundle", precisions=["fp32"])
    with Classifier.load(tmp_path / "bundle") as classifier:
        is_correct = [
            prediction.candidates[0].label == label
            for label in LABELS
            for prediction in classifier.classify_many(make_images(label, range(20, 40), 0.8))
        ]
    assert np.mean(is_correct) == pytest.approx(trial["final_accuracy"], abs=0.02)
    assert np.mean(is_correct) < 1


def test_a_domain_incremental_experiment_reports_the_lookup_and_the_ablations(run_cli, tiny_encoder, tmp_path):
    for split, indices in (("train", range(8)), ("test", range(20, 26))):
        for domain, brightness in (("sun", 1), ("night", 0.35)):
            write_dataset(tmp_path / split / domain, LABELS, indices, brightness)
    command = ["experiment", tmp_path / "train", "--test", tmp_path / "test", "--out", tmp_path / "out"]
    command += ["--encoder", tiny_encoder]
    methods = ["--method", "whitened-cosine", "--method", "no-adaptation", "--method", "s-iprompts"]
    run_cli(*command, *methods, "--domain", "sun", "--domain", "night", "--epochs", 1)

    default, unadapted, s_prompts = read_results(tmp_path / "out")["trials"]
    assert default["tasks"] == ["sun", "night"]
    assert default["lookup"] == 1
    assert s_prompts["lookup"] > 0.9
    assert default["final_accuracy"] == default["true_domain"] > default["random_domain"]
    assert default["final_accuracy"] > unadapted["final_accuracy"] + 0.2
    assert unadapted["forgetting"] == 0
    assert "does not support this protocol" in run_cli(*command, "--method", "naive", exit_code=1).stderr
