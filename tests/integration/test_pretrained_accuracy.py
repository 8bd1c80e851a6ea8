"""Accuracy and rejection with pretrained weights in int8, on small sets of real images."""

import hashlib

import numpy as np
import pytest
import skimage.data
from filelock import FileLock
from PIL import Image, ImageFilter

from cil.runtime import Classifier, evaluate
from cil.runtime.datasets.directories import find_images, read_class_directories
from cil.runtime.learning import embedding, model

pytestmark = pytest.mark.slow


@pytest.fixture
def cached_clip_encoder(build_once, monkeypatch):
    """Run each image through `clip-b32` once, for all tests and workers. None of these tests has prompts."""
    directory = build_once("clip-b32-outputs", lambda _: None)
    run_encoder = model.run_encoder

    def embed_image(backend, image):
        path = directory / f"{hashlib.sha256(image.tobytes()).hexdigest()}.npz"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _, keys, outputs = run_encoder(backend, image[None], lambda _: ["default"], {})
                np.savez(path, key=keys[0], output=outputs[0])
            with np.load(path) as arrays:
                return arrays["key"], arrays["output"]

    def run_cached_encoder(backend, pixels, select_domains, prompts):
        keys, outputs = map(np.array, zip(*(embed_image(backend, image) for image in pixels), strict=True))
        return select_domains(keys), keys, outputs

    for module in (model, embedding):
        monkeypatch.setattr(module, "run_encoder", run_cached_encoder)


@pytest.fixture
def clip_classifier(get_pretrained_bundle, cached_clip_encoder, tmp_path):
    with Classifier.load(get_pretrained_bundle("clip-b32"), tmp_path / "state.db") as classifier:
        yield classifier


@pytest.fixture
def grocery_directory(image_sets_directory):
    return image_sets_directory / "grocery-mini"


@pytest.fixture
def grocery_classifier(clip_classifier, build_once, get_pretrained_bundle, grocery_directory):
    def build_state(directory):
        with Classifier.load(get_pretrained_bundle("clip-b32"), directory / "state.db") as classifier:
            classifier.add_folder(grocery_directory / "train")

    clip_classifier.merge(build_once("clip-b32-grocery", build_state) / "state.db")
    return clip_classifier


def simulate_dusk(path, seed=0):
    """Return the image at `path` blurred, darkened and tinted, with sensor noise that depends on `seed`."""
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB").resize((224, 224)).filter(ImageFilter.GaussianBlur(1.2)))
    noise = np.random.default_rng(int(pixels.sum()) + seed).normal(0, 8, pixels.shape)
    return (pixels * (0.45, 0.33, 0.2) + noise).clip(0, 255).astype(np.uint8)


def compute_accuracy(classifier, images, labels):
    best_labels = [prediction.candidates[0].label for prediction in classifier.classify_many(images)]
    return np.mean(np.array(best_labels) == np.array(labels))


def collect_labels(classifier, images):
    return {prediction.label for prediction in classifier.classify_many(images)}


def test_default_encoder_recognizes_groceries_and_rejects_other_objects(
    get_pretrained_bundle, grocery_directory, image_sets_directory, tmp_path
):
    from cil.models.encoders import DEFAULT_ENCODER

    labels = sorted(path.name for path in (grocery_directory / "train").iterdir())[::2]

    def list_triples(split, count):
        paths = {label: find_images([grocery_directory / split / label])[:count] for label in labels}
        return [(path, None, label) for label in labels for path in paths[label]]

    with Classifier.load(get_pretrained_bundle(DEFAULT_ENCODER), tmp_path / "state.db") as classifier:
        classifier.add_folder(list_triples("train", 3))
        figures = evaluate(classifier, list_triples("test", 4)).figures()
        assert figures["accuracy"] > 0.85
        assert figures["accepted"] > 0.9
        assert collect_labels(classifier, find_images([image_sets_directory / "pacs-mini/photo/test"])[::5]) == {None}


@pytest.mark.parametrize("example_count", [1, 6])
def test_single_class_rejects_other_objects_and_an_empty_scene(clip_classifier, example_count):
    cat = skimage.data.chelsea()
    crops = [cat[10 * index : 240 + 10 * index, 25 * index : 300 + 25 * index] for index in range(example_count)]
    clip_classifier.add("cat", crops)
    assert clip_classifier.classify(cat[20:, 60:400][:, ::-1]).label == "cat"
    for image in (skimage.data.coffee(), skimage.data.rocket(), np.full((99, 99, 3), 128, np.uint8)):
        prediction = clip_classifier.classify(image)
        assert prediction.label is None
        assert prediction.candidates[0].label == "cat"


def test_single_class_of_varied_objects_rejects_groceries(clip_classifier, image_sets_directory, grocery_directory):
    photo_directory = image_sets_directory / "pacs-mini/photo"
    clip_classifier.add("guitar", find_images([photo_directory / "train/guitar"]))
    assert collect_labels(clip_classifier, find_images([photo_directory / "test/guitar"])) == {"guitar"}
    assert collect_labels(clip_classifier, find_images([grocery_directory / "test"])[::15]) == {None}


def test_gray_textures_reject_objects(clip_classifier, image_sets_directory, grocery_directory):
    textures = {name: np.dstack([getattr(skimage.data, name)()] * 3) for name in ("brick", "grass", "gravel")}
    for name, texture in textures.items():
        clip_classifier.add(name, texture, [(0, 0, 256, 256), (256, 0, 512, 256), (0, 256, 256, 512)])
    predictions = clip_classifier.classify_many([texture[256:, 256:] for texture in textures.values()])
    assert [prediction.label for prediction in predictions] == list(textures)
    objects = find_images([grocery_directory / "test", image_sets_directory / "pacs-mini/photo/test"])[::16]
    assert collect_labels(clip_classifier, objects) == {None}


def test_groceries_are_recognized_and_other_objects_are_rejected(
    grocery_classifier, grocery_directory, image_sets_directory
):
    figures = evaluate(grocery_classifier, grocery_directory / "test").figures()
    assert figures["accuracy"] > 0.8
    assert figures["accepted"] > 0.9
    assert evaluate(grocery_classifier, image_sets_directory / "pacs-mini/photo/test").figures()["false_accepts"] == 0


def test_domain_improves_its_own_classes_and_does_not_harm_the_others(grocery_classifier, grocery_directory):
    train_samples, _ = read_class_directories(grocery_directory / "train")
    test_samples, _ = read_class_directories(grocery_directory / "test")
    dusk_labels = grocery_classifier.labels[::2]
    true_labels = np.array([label for _, label in test_samples])
    is_dusk_class = np.isin(true_labels, dusk_labels)

    def measure_rates(images):
        """Return [dusk classes, other classes] x [top-1 accuracy, rate of correct labels]."""
        predictions = grocery_classifier.classify_many(images)
        labels = np.array([(prediction.candidates[0].label, prediction.label) for prediction in predictions], object)
        is_correct = labels == true_labels[:, None]
        return np.array([is_correct[is_dusk_class].mean(0), is_correct[~is_dusk_class].mean(0)])

    # The noise also seeds the augmentations, and moves a single result by a few images, so the gains are averaged.
    gains = []
    for seed in range(3):
        images = [simulate_dusk(path, seed) for path, _ in test_samples]
        rates_before = measure_rates(images)
        triples = [
            (simulate_dusk(path, seed), None, label) for path, label in train_samples[::2] if label in dusk_labels
        ]
        grocery_classifier.add_folder(triples, domain="dusk")
        gains.append(measure_rates(images) - rates_before)
        assert grocery_classifier.classify(images[0]).domain == "dusk"
        assert grocery_classifier.classify(test_samples[0][0]).domain == "default"
        grocery_classifier.undo()
    (dusk_accuracy_gain, dusk_label_gain), (other_accuracy_gain, other_label_gain) = np.mean(gains, axis=0)
    assert dusk_accuracy_gain > 0.02  # The seeds give 0.01, 0.07 and 0.04, where one image is 0.011.
    assert other_accuracy_gain > -0.08
    assert dusk_label_gain > 0.25
    assert other_label_gain > 0.25


def test_class_added_in_unusual_lighting_does_not_capture_that_lighting(grocery_classifier, grocery_directory):
    grocery_classifier.remove("Banana")
    test_samples, _ = read_class_directories(grocery_directory / "test")
    other_samples = [(path, label) for path, label in test_samples[::3] if label != "Banana"]
    other_images = [simulate_dusk(path) for path, _ in other_samples]
    other_labels = [label for _, label in other_samples]
    accuracy_before = compute_accuracy(grocery_classifier, other_images, other_labels)
    lesson = grocery_classifier.add("Banana", map(simulate_dusk, find_images([grocery_directory / "train/Banana"])))
    assert lesson.warnings[0].code == "unusual_lighting"
    assert compute_accuracy(grocery_classifier, other_images, other_labels) > accuracy_before - 0.15
    banana_images = map(simulate_dusk, find_images([grocery_directory / "test/Banana"]))
    assert compute_accuracy(grocery_classifier, banana_images, ["Banana"] * 6) > 0.8


def test_ten_classes_added_at_dusk_do_not_capture_the_other_classes(grocery_classifier, grocery_directory):
    train_samples, _ = read_class_directories(grocery_directory / "train")
    test_samples, _ = read_class_directories(grocery_directory / "test")
    dusk_labels = grocery_classifier.labels[::2][5:]
    for label in dusk_labels:
        grocery_classifier.store.remove_name(label)
    triples = [(simulate_dusk(path), None, label) for path, label in train_samples[::2] if label in dusk_labels]
    assert "unusual_lighting" in [warning.code for warning in grocery_classifier.add_folder(triples).warnings]

    predictions = grocery_classifier.classify_many([simulate_dusk(path) for path, _ in test_samples])
    true_labels = np.array([label for _, label in test_samples])
    is_dusk_class = np.isin(true_labels, dusk_labels)
    is_correct = np.array([prediction.label for prediction in predictions], object) == true_labels
    is_wrong = ~is_correct & [prediction.label is not None for prediction in predictions]
    assert is_wrong[~is_dusk_class].mean() < 0.1
    # The limit of the condition may be the median distance of its examples, and later images lie a little farther.
    assert is_correct[is_dusk_class].mean() > 0.35
