"""`cil train --adapt`."""

import json
import shutil
from collections import Counter
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from cil.export import export
from cil.runtime import Classifier, DataError, StateError
from cil.runtime.errors import EncoderError
from cil.runtime.images.preprocessing import ImageSource
from cil.runtime.scoring.rejection import fit_default_rule
from cil.trainer import adapter_training, api, fine_tuning, prompt_tuning, train
from cil.trainer.distributed import DataParallelOptimizer
from cil.trainer.run import Run
from support.images import LABELS, make_image, make_images, write_dataset

ORIENTATIONS = ("across", "down", "plain")


def make_striped_image(orientation, index):
    """Return stripes of a random color and phase, whose orientation a random encoder can hardly tell."""
    rng = np.random.default_rng([ORIENTATIONS.index(orientation), index])
    wave = np.sin(np.arange(64) * rng.uniform(0.5, 0.9) + rng.uniform(0, 7))
    amplitude = 0 if orientation == "plain" else 45
    pixels = np.tile(wave[:, None, None] * amplitude, (1, 64, 1)) + rng.uniform(50, 205, 3)
    pixels += rng.normal(0, 5, (64, 64, 3))
    if orientation != "across":
        pixels = pixels.transpose(1, 0, 2)
    return pixels.clip(0, 255).astype(np.uint8)


def make_striped_triples(indices):
    return [(make_striped_image(label, index), None, label) for label in ORIENTATIONS for index in indices]


def measure_accuracy(bundle, state):
    images, _, labels = zip(*make_striped_triples(range(500, 540)), strict=True)
    with Classifier.load(bundle, state, "cpu") as classifier:
        predictions = classifier.classify_many(images)
    return np.mean([prediction.candidates[0].label for prediction in predictions] == np.array(labels))


@pytest.fixture(scope="module")
def adapted_directory(build_once, tiny_encoder):
    """A directory with an adapted `run`, its `bundle` and its `report.json`. Read-only."""

    def build_run(directory):
        data = make_striped_triples(range(80))
        result = train(data, directory / "run", encoder=tiny_encoder, adapt=True, settings={"epochs": 25, "batch": 16})
        export(directory / "run", directory / "bundle", precisions=["int8"])
        (directory / "report.json").write_text(json.dumps(asdict(result.adapter)))

    return build_once("adapted-stripes", build_run)


@pytest.fixture
def always_keep_adapter(monkeypatch):
    monkeypatch.setattr(fine_tuning, "should_try_adapter", lambda _: True)
    monkeypatch.setattr(fine_tuning, "should_keep_adapter", lambda *_: True)


@pytest.mark.slow
def test_a_helpful_adapter_is_kept_and_improves_the_int8_bundle(adapted_directory, tiny_encoder, tmp_path):
    report = json.loads((adapted_directory / "report.json").read_text())
    assert report["kept"]
    assert report["adapted"]["seen_accuracy"] > report["frozen"]["seen_accuracy"]
    assert (report["trained_count"], report["seen_count"]) == (192, 48)
    assert {path.name for path in (adapted_directory / "run").iterdir()} <= {"run.db", "train.lock"}

    train(make_striped_triples(range(80)), tmp_path / "run", encoder=tiny_encoder)
    export(tmp_path / "run", tmp_path / "bundle", precisions=["int8"])
    frozen_accuracy = measure_accuracy(tmp_path / "bundle", tmp_path / "state.db")
    assert measure_accuracy(adapted_directory / "bundle", tmp_path / "state.db") > frozen_accuracy


@pytest.mark.slow
def test_the_rejection_rule_is_fitted_on_images_that_the_adapter_never_saw(adapted_directory, tmp_path):
    run = Run(adapted_directory / "run")
    trained_hashes = {
        row.tobytes().hex() for row in run.load_arrays(run.spec.encoder_config.adapter_examples)["hashes"]
    }
    scorer = run.build_model().scorer
    sample = scorer.statistics.sample
    untrained_sample = sample[np.array([example_hash not in trained_hashes for example_hash in sample.hashes])]
    assert len(trained_hashes) == 192
    assert len(untrained_sample) >= 30

    expected_rule = fit_default_rule(scorer.head, untrained_sample, "default", run.spec)
    assert expected_rule != fit_default_rule(scorer.head, sample, "default", run.spec)
    assert scorer.rules["default"] == expected_rule
    with Classifier.load(adapted_directory / "bundle", tmp_path / "state.db", "cpu") as classifier:
        assert classifier.model.scorer.rules["default"] == expected_rule


@pytest.mark.slow
def test_an_adapted_run_accepts_later_classes_domains_and_states(adapted_directory, empty_bundle_directory, tmp_path):
    run_directory = shutil.copytree(adapted_directory / "run", tmp_path / "run")
    state = tmp_path / "state.db"
    with Classifier.load(empty_bundle_directory, state, "cpu") as classifier:
        classifier.add("apple", make_images("apple"))
    with Classifier.load(adapted_directory / "bundle", state, "cpu") as classifier:  # This embeds the crops again.
        assert classifier.classify(make_image("apple", 20)).label == "apple"

    train(state, run_directory)
    train(write_dataset(tmp_path / "day", LABELS[1:]), run_directory)
    night_data = write_dataset(tmp_path / "night", LABELS, brightness=0.35)
    with patch.object(prompt_tuning, "should_keep_prompts", return_value=True):
        train(night_data, run_directory, domain="night", settings={"epochs": 1, "batch": 8})
    export(run_directory, tmp_path / "bundle", precisions=["int8"])
    with Classifier.load(tmp_path / "bundle", tmp_path / "other.db", "cpu") as classifier:
        day, night = classifier.classify_many([make_image("apple", 20), make_image("fig", 20, 0.35)])
    assert day.label == "apple"
    assert (night.label, night.domain) == ("fig", "night")
    assert Run(run_directory).spec == Run(adapted_directory / "run").spec
    assert "night" in Run(run_directory).build_model().prompts


@pytest.mark.slow
def test_a_state_without_crops_refuses_the_adapted_bundle(adapted_directory, empty_bundle_directory, tmp_path):
    with Classifier.load(empty_bundle_directory, tmp_path / "state.db", "cpu", keep_pictures=False) as classifier:
        classifier.add("apple", make_images("apple"))
    with pytest.raises(StateError, match=r"(earlier|previous) bundle.*--force"):
        Classifier.load(adapted_directory / "bundle", tmp_path / "state.db", "cpu")


@pytest.mark.slow
def test_a_purge_keeps_the_adapter_and_warns_about_it(adapted_directory, tmp_path, caplog):
    run = Run(shutil.copytree(adapted_directory / "run", tmp_path / "run"))
    run.remove_name("plain")
    assert run.purge_removed() == 80
    assert [record.code for record in caplog.records] == ["adapter_not_purged"]
    assert run.load_adapter()
    assert run.build_model().scorer.head.labels == ["across", "down"]


@pytest.mark.slow
def test_an_empty_bundle_cannot_reuse_an_adapted_encoder(adapted_directory, tmp_path):
    bundle_directory = shutil.copytree(adapted_directory / "bundle", tmp_path / "bundle")
    with pytest.raises(EncoderError) as error_info:
        export(None, bundle_directory)
    assert error_info.value.code == "adapter_missing"


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_an_interrupted_command_resumes_and_trains_the_same_adapter(
    run_cli, tiny_encoder, dataset_directory, tmp_path, monkeypatch
):
    command = ["train", dataset_directory, "--encoder", tiny_encoder, "--epochs", 2, "--out"]
    assert "keeps its adapter" in run_cli(*command, tmp_path / "complete", "--adapt").stdout
    take_step = DataParallelOptimizer.take_step
    step_count = 0

    def take_step_or_fail(*arguments):
        nonlocal step_count
        step_count += 1
        if step_count == 8:
            raise OSError("The power failed")
        return take_step(*arguments)

    monkeypatch.setattr(adapter_training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(DataParallelOptimizer, "take_step", take_step_or_fail)
    run_cli(*command, tmp_path / "resumed", "--adapt", exit_code=1)
    assert "is being adapted" in run_cli(*command, tmp_path / "resumed", exit_code=1).stderr
    run_cli(*command, tmp_path / "resumed", "--adapt", "--threads", 1)
    assert step_count == 18 + 1  # The steps of four images each, and the one that failed.
    assert Run(tmp_path / "resumed").spec == Run(tmp_path / "complete").spec


@pytest.mark.slow
def test_an_unhelpful_adapter_is_dropped_and_leaves_an_ordinary_run(tiny_encoder, tmp_path, monkeypatch):
    for index, (pixels, _, label) in enumerate(make_striped_triples(range(40))):
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"data/{label}/{index}.png")
    monkeypatch.setattr(adapter_training, "ADAPTER_LEARNING_RATE", 0)
    options = {"encoder": tiny_encoder, "settings": {"epochs": 1}}
    report = train(tmp_path / "data", tmp_path / "adapted", adapt=True, **options).adapter
    train(tmp_path / "data", tmp_path / "ordinary", **options)

    assert report.adapted is not None
    assert not report.kept
    run = Run(tmp_path / "adapted")
    ordinary_run = Run(tmp_path / "ordinary")
    assert run.spec == ordinary_run.spec
    assert run.load_adapter() is None
    np.testing.assert_array_equal(run.build_model().scorer.head.matrix, ordinary_run.build_model().scorer.head.matrix)


def test_no_adapter_is_trained_if_the_frozen_encoder_makes_no_error(
    run_cli, tiny_encoder, dataset_directory, tmp_path, monkeypatch
):
    monkeypatch.delattr(DataParallelOptimizer, "take_step")
    result = run_cli("train", dataset_directory, "--out", tmp_path / "run", "--encoder", tiny_encoder, "--adapt")
    assert "no error" in result.stdout
    assert len(Run(tmp_path / "run").list_examples()) == 48


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_each_image_is_hashed_once_to_resume_and_once_for_each_encoder(
    tiny_encoder, dataset_directory, tmp_path, monkeypatch
):
    hashes = []
    compute_hash = ImageSource.compute_hash

    def compute_and_record_hash(*arguments):
        image_hash = compute_hash(*arguments)
        hashes.append(image_hash)
        return image_hash

    monkeypatch.setattr(ImageSource, "compute_hash", compute_and_record_hash)
    train(dataset_directory, tmp_path / "run", encoder=tiny_encoder, adapt=True, settings={"epochs": 2})
    assert set(Counter(hashes).values()) == {3}


def test_invalid_uses_of_adapt_are_refused_and_create_nothing(run_directory, dataset_directory, tiny_encoder, tmp_path):
    (tmp_path / "state.db").touch()
    new_directory = tmp_path / "new"
    for data, out, method, expected_code in (
        (dataset_directory, run_directory, None, "adapt_existing_run"),
        (dataset_directory, new_directory, "naive", "adapt_unsupported_method"),
        (make_striped_triples([0])[:1], new_directory, None, "adapt_too_few_classes"),
        (tmp_path / "state.db", new_directory, None, "adapt_from_state"),
    ):
        with pytest.raises(DataError) as error_info:
            train(data, out, encoder=tiny_encoder, method=method, adapt=True)
        assert error_info.value.code == expected_code
    assert not new_directory.exists()


def test_only_a_new_run_with_enough_images_suggests_adapting(
    run_cli, tiny_encoder, dataset_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(api, "MIN_IMAGES_TO_SUGGEST_ADAPTING", 48)
    command = ["train", dataset_directory, "--out", tmp_path / "run", "--encoder", tiny_encoder]
    assert "--adapt" in run_cli(*command).stderr
    assert "--adapt" not in run_cli(*command).stderr
