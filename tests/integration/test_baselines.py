"""The papers' methods, from training to the exported bundle."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestCentroid

from cil.export import export
from cil.runtime import Classifier, DataError, StateError
from cil.runtime.baselines.exemplars import select_by_herding
from cil.runtime.baselines.linear import AdamW, compute_logit_gradient
from cil.runtime.baselines.registry import METHODS
from cil.runtime.learning.tables import load_examples
from cil.runtime.store.catalog import Fit
from cil.runtime.store.operations import Fitted
from cil.trainer import train
from cil.trainer.backend import TorchBackend
from cil.trainer.run import Run
from cil.trainer.training import Trainer
from support.images import LABELS, make_image, make_images, write_dataset

DIM = 0.35
BASELINES = [name for name, method in METHODS.items() if method.is_baseline]
DEVICE_BASELINES = ["naive-random", "naive-full", "naive", "projection", "growing-projection"]
S_PROMPTS = ["s-iprompts", "s-liprompts"]
SETTINGS = {
    "projection": {"bases": 15},
    "growing-projection": {"bases": 15},
    "s-iprompts": {"epochs": 12, "batch": 8},
    # The random text encoder gives nearly the same vector for every class. After 12 epochs the loss is still at chance
    # level, and the accuracy depends on the seed and on rounding.
    "s-liprompts": {"epochs": 40, "batch": 8},
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def get_trained_directory(build_once, tiny_encoder):
    """A function that returns a read-only directory with a method's `run` of two steps, and its fp32 `bundle`."""

    def get_directory(method):
        def build_run(directory):
            trainer = Trainer(directory / "run", tiny_encoder, method, settings=SETTINGS.get(method))
            if METHODS[method].learns_domains:
                trainer.add_dataset(write_dataset(directory / "day"), "day")
                trainer.add_dataset(write_dataset(directory / "night", LABELS[:3], brightness=DIM), "night")
            else:
                trainer.add_dataset(write_dataset(directory / "first", LABELS[:3], range(24)))
                trainer.add_dataset(write_dataset(directory / "second", LABELS[3:], range(24)))
            export(directory / "run", directory / "bundle", precisions=["fp32"])

        return build_once(f"baseline-{method}", build_run)

    return get_directory


@pytest.fixture
def load_run(get_trained_directory):
    return lambda method: Run(get_trained_directory(method) / "run")


@pytest.fixture
def load_classifier(get_trained_directory, tmp_path):
    return lambda method: Classifier.load(get_trained_directory(method) / "bundle", tmp_path / "state.db", "cpu")


def predict_best_labels(classifier, labels, indices, **options):
    """Return the best candidate for each image of `labels` and `indices`, as an array."""
    images = [image for label in labels for image in make_images(label, indices)]
    return np.array([prediction.candidates[0].label for prediction in classifier.classify_many(images, **options)])


def load_run_examples(run):
    catalog = run.read_catalog()
    keys = [catalog.get_vector_key(example) for example in catalog.own_examples]
    groups = [(example.label, example.domain) for example in catalog.own_examples]
    return load_examples(run.database.read_vectors, run.spec, keys, groups)


def load_fits(run):
    return run.read_catalog().load_fits(run.load_arrays)


@pytest.mark.parametrize("method", BASELINES)
def test_the_bundle_predicts_the_same_as_the_trainer(load_run, load_classifier, method):
    def summarize_predictions(predictions):
        return [(prediction.label, prediction.domain, prediction.candidates[0].label) for prediction in predictions]

    images = [make_image(label, index, light) for label in LABELS for light in (1, DIM) for index in range(40, 45)]
    with load_classifier(method) as classifier:
        pixels = np.array([classifier.pixels(image) for image in images])
        predictions = classifier.classify_pixels(pixels)
    run = load_run(method)
    expected = run.build_model().classify_pixels(TorchBackend(run.load_encoder().model, "cpu", "fp32"), pixels)
    assert summarize_predictions(predictions) == summarize_predictions(expected)
    for prediction in predictions:
        assert prediction.score == prediction.candidates[0].score >= prediction.candidates[1].score


@pytest.mark.parametrize("method", DEVICE_BASELINES)
def test_the_device_adds_a_class_without_forgetting_the_others(load_classifier, method):
    with load_classifier(method) as classifier:
        classifier.add("grape", make_images("grape", range(24)))
        classifier.rename("apple", "pomme")
        classifier.remove("bean")
        predicted_labels = predict_best_labels(classifier, ["apple", *LABELS[2:], "grape"], range(40, 50))
        assert np.mean(predicted_labels == np.repeat(["pomme", *LABELS[2:], "grape"], 10)) > 0.75
        assert "bean" not in predicted_labels
        with pytest.raises(DataError, match=r"only one domain.*whitened-cosine"):
            classifier.add("fig", make_images("fig"), domain="night")


@pytest.mark.parametrize("method", BASELINES)
def test_the_rejection_threshold_can_be_calibrated(load_classifier, tmp_path, method):
    data = write_dataset(tmp_path / "calibration", [*LABELS, "s1", "s2"], range(40, 45))
    with load_classifier(method) as classifier:
        assert classifier.calibrate(data, false_accepts=0).chosen.accepted > 0.3
        predictions = classifier.classify_many(make_images("s1", range(40, 45)))
    assert {prediction.label for prediction in predictions} == {None}


@pytest.mark.parametrize("method", ["linear-probe", *S_PROMPTS])
def test_a_method_that_needs_the_trainer_refuses_examples_from_a_device(
    get_trained_directory, load_classifier, classifier, method
):
    with load_classifier(method) as baseline, pytest.raises(DataError, match=f"{method} method .*whitened-cosine"):
        baseline.add("grape", make_images("grape"))
    classifier.add("grape", make_images("grape"))
    with pytest.raises(StateError, match="--force"):
        Classifier.load(get_trained_directory(method) / "bundle", classifier.store.database.path)


@pytest.mark.parametrize("method", BASELINES)
def test_a_corrupt_fit_is_refused(load_run, method):
    run = load_run(method)
    entry = METHODS[method]
    fits = load_fits(run)
    domain, fit = list(fits.items())[-1]
    entry.validate_fits(fits, run.spec)

    corrupt_fits = [replace(fit, settings=fit.settings | {name: -1}) for name in entry.integer_minimums]
    for name in entry.array_axes:
        array = fit.arrays[name]
        other_arrays = {key: value for key, value in fit.arrays.items() if key != name}
        corrupt_fits.append(replace(fit, arrays=other_arrays))
        for corrupt_array in (array[0], array[:0], array * np.nan, array.astype(int)):
            corrupt_fits.append(replace(fit, arrays=other_arrays | {name: corrupt_array}))
    for corrupt_fit in corrupt_fits:
        with pytest.raises(ValueError, match="fit"):
            entry.validate_fits(fits | {domain: corrupt_fit}, run.spec)
    with pytest.raises(ValueError, match="whitened-cosine"):
        METHODS["whitened-cosine"].validate_fits(fits, run.spec)


def test_naive_full_is_the_nearest_centroid_of_the_projected_features(load_run):
    run = load_run("naive-full")
    examples = load_run_examples(run)
    projection = run.load_encoder().model.projection.numpy()
    queries = np.random.default_rng(0).dirichlet(np.full(len(examples), 0.02), 300) @ examples.embeddings
    predictions = run.build_model().classify_embeddings(queries, ["default"] * len(queries))
    expected = NearestCentroid().fit(examples.embeddings @ projection, examples.labels).predict(queries @ projection)
    assert [prediction.candidates[0].label for prediction in predictions] == list(expected)


def test_herding_selects_twenty_exemplars_whose_mean_is_closer_than_a_random_selection(load_run):
    run = load_run("naive")
    examples = load_run_examples(run)
    embeddings = examples.embeddings.astype(float)

    def measure_mean_error(indices):
        return np.linalg.norm(embeddings[indices].mean(0) - embeddings.mean(0))

    selected = select_by_herding(Fit({"features": np.eye(64, dtype=np.float32)}, [], {}), examples)
    random_selections = np.random.default_rng(0).choice(len(examples), (20, 20))
    assert measure_mean_error(selected) < min(map(measure_mean_error, random_selections))
    assert len(set(selected)) == 20
    assert len(run.build_model().statistics.exemplars) == 20 * len(LABELS)


@pytest.mark.parametrize(("method", "basis_count"), [("projection", 15), ("growing-projection", 30)])
def test_the_bases_are_orthonormal_and_those_of_the_first_task_are_kept(load_run, method, basis_count):
    run = load_run(method)
    fit_operations = [operation for operation in run.read_catalog().operations if isinstance(operation, Fitted)]
    first_bases, last_bases = (run.load_arrays(operation.arrays_name)["bases"] for operation in fit_operations)
    np.testing.assert_allclose(last_bases.T @ last_bases, np.eye(basis_count), atol=1e-4)
    np.testing.assert_array_equal(last_bases[:, :15], first_bases)


def test_the_numpy_optimizer_and_gradient_match_torch():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(30, 5))
    targets = rng.integers(3, size=30)
    weights = rng.normal(size=(5, 3))
    torch_weights = torch.tensor(weights, requires_grad=True)
    optimizer = AdamW(0.05, weight_decay=0.01)
    torch_optimizer = torch.optim.AdamW([torch_weights], 0.05, weight_decay=0.01)
    for _ in range(20):
        weights = optimizer.update_parameters(weights, inputs.T @ compute_logit_gradient(inputs @ weights, targets))
        torch_optimizer.zero_grad()
        torch.nn.functional.cross_entropy(torch.tensor(inputs) @ torch_weights, torch.tensor(targets)).backward()
        torch_optimizer.step()
    np.testing.assert_allclose(weights, torch_weights.detach(), atol=1e-8)


def test_the_linear_probe_forgets_the_first_task(load_classifier):
    with load_classifier("linear-probe") as classifier:
        is_correct = predict_best_labels(classifier, LABELS, range(40, 50)) == np.repeat(LABELS, 10)
    assert is_correct[:30].mean() < is_correct[30:].mean() - 0.2


@pytest.mark.parametrize("method", S_PROMPTS)
def test_s_prompts_score_only_the_classes_of_the_selected_domain(load_classifier, method):
    with load_classifier(method) as classifier:
        day, night = classifier.classify_many([make_image("fig", 40), make_image("fig", 40, DIM)])
        forced = classifier.classify(make_image("fig", 40), domain="night")
    assert (day.domain, night.domain, forced.domain) == ("day", "night", "night")
    assert len(day.candidates) == 5
    assert {candidate.label for candidate in night.candidates} == set(LABELS[:3])
    assert {candidate.label for candidate in forced.candidates} == set(LABELS[:3])


@pytest.mark.parametrize("method", S_PROMPTS)
def test_s_prompts_learn(load_classifier, method):
    with load_classifier(method) as classifier:
        predicted_labels = predict_best_labels(classifier, LABELS, range(8), domain="day")
    assert np.mean(predicted_labels == np.repeat(LABELS, 8)) > 0.3  # Chance level is 1/6.


def test_small_batches_do_not_let_the_context_dominate_the_class_names(load_run):
    for fit in load_fits(load_run("s-liprompts")).values():
        assert fit.arrays["context"].std() < 0.1  # It starts at 0.02, like the word embeddings.


@pytest.mark.parametrize(("epochs", "expected_codes"), [(1, ["domain_not_learned"]), (30, [])])
def test_an_s_prompts_domain_at_chance_level_is_reported(tiny_encoder, tmp_path, caplog, epochs, expected_codes):
    data = write_dataset(tmp_path / "data", LABELS[:2])
    train(data, tmp_path / "run", encoder=tiny_encoder, method="s-iprompts", settings={"epochs": epochs, "batch": 16})
    assert [record.code for record in caplog.records if record.name == "cil"] == expected_codes


def test_settings_and_words_reach_the_method_and_deviations_from_the_paper_are_reported(
    run_cli, tiny_encoder, tmp_path
):
    data = write_dataset(tmp_path / "data", ["o1", "o2"], range(4))
    words_path = tmp_path / "words.json"
    options = ["--encoder", tiny_encoder, "--method", "s-liprompts", "--epochs", 1, "--words", words_path]
    options += ["--prompt-length", 3, "--context-length", 2, "--centroids", 2]
    head_weights = []
    for word in ("can", "glass"):
        words_path.write_text(json.dumps({"o1": word}), "utf-16")
        run_directory = tmp_path / word
        stderr = run_cli("train", data, "--out", run_directory, *options).stderr
        arrays = load_fits(Run(run_directory))["default"].arrays
        head_weights.append(arrays["weights"])
    assert "--prompt-length 3 (the paper: 10)" in stderr
    assert "(the paper: clip-b16)" in stderr
    assert [len(arrays[name]) for name in ("prompts", "context", "centroids")] == [3, 2, 2]
    assert not np.allclose(*head_weights, atol=0.1)

    partial_data = write_dataset(tmp_path / "partial", ["o1"], [9])
    assert "lack 'o2'" in run_cli("train", partial_data, "--out", run_directory, exit_code=1).stderr
    assert "no --bases" in run_cli("train", data, "--out", run_directory, "--bases", 3, exit_code=1).stderr
