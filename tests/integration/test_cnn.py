"""A CNN through training, distillation, export and learning on the device."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cil.export import export, parity
from cil.runtime import Classifier, DataError
from cil.runtime.store.bundle import Bundle
from cil.trainer import adapter_training, fine_tuning, teacher, train, unlabeled
from cil.trainer.distributed import DataParallelOptimizer
from cil.trainer.run import Run
from support.images import LABELS, make_image, make_images, write_dataset

MANY_LABELS = (*LABELS, "grape", "hop", "iris", "jam", "kiwi")


@pytest.fixture
def always_keep_adapter(monkeypatch):
    monkeypatch.setattr(fine_tuning, "should_try_adapter", lambda _: True)
    monkeypatch.setattr(fine_tuning, "should_keep_adapter", lambda *_: True)


@pytest.fixture
def embedded_crops(monkeypatch):
    """A list that receives the hash and the crop index of each crop that a teacher embeds."""
    crops = []
    draw_crop = teacher.draw_crop
    monkeypatch.setattr(teacher, "draw_crop", lambda *arguments: crops.append(arguments) or draw_crop(*arguments))
    return crops


def measure_accuracy(run_directory, labels):
    """Return the accuracy of the run's encoder and head on new images of `labels`."""
    from cil.trainer.backend import TorchBackend

    run = Run(run_directory)
    pixels = np.array([image for label in labels for image in make_images(label, range(900, 920))])
    predictions = run.build_model().classify_pixels(TorchBackend(run.load_encoder().model, "cpu", "fp32"), pixels)
    return np.mean([prediction.candidates[0].label for prediction in predictions] == np.repeat(labels, 20))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_a_device_adds_a_class_and_a_domain(cnn_bundle_directory, backend):
    with Classifier.load(cnn_bundle_directory, backend=backend) as classifier:
        classifier.add("grape", make_images("grape"))
        for label in LABELS:
            classifier.add(label, make_images(label, brightness=0.35), domain="night")
        day, night = classifier.classify_many([make_image("grape", 20), make_image("fig", 20, 0.35)])
    assert (day.label, day.domain) == ("grape", "default")
    assert (night.label, night.domain) == ("fig", "night")


@pytest.mark.slow
def test_the_host_adds_a_domain_without_prompts(cnn_artifacts_directory, tmp_path):
    run_directory = shutil.copytree(cnn_artifacts_directory / "run", tmp_path / "run")
    report = train(write_dataset(tmp_path / "night", brightness=0.35), run_directory, domain="night").domain
    assert report.prompted is None
    assert report.closed_form.seen_accuracy > report.before.seen_accuracy


@pytest.mark.slow
def test_a_state_moves_from_a_vit_to_a_cnn(empty_bundle_directory, cnn_bundle_directory, tmp_path):
    with Classifier.load(empty_bundle_directory, tmp_path / "state.db", "cpu") as classifier:
        classifier.add("grape", make_images("grape"))
    with Classifier.load(cnn_bundle_directory, tmp_path / "state.db", "cpu") as classifier:
        assert classifier.classify(make_image("grape", 20)).label == "grape"


@pytest.mark.slow
@pytest.mark.parametrize(("max_error", "expected"), [(1, ["int8", "fp16", "fp32"]), (0, ["fp16", "fp32"])])
def test_the_default_export_has_int8_only_if_it_is_accurate(
    cnn_artifacts_directory, tmp_path, monkeypatch, max_error, expected
):
    monkeypatch.setattr(parity, "MAX_CNN_INT8_ERROR", max_error)
    export(cnn_artifacts_directory / "run", tmp_path / "bundle")
    assert Bundle(tmp_path / "bundle").precisions == expected
    assert len(list((tmp_path / "bundle").glob("encoder-*"))) == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "is_suggested"), [([], True), (["--precision", "int8"], False)])
def test_export_suggests_a_precision_only_if_it_gives_a_smaller_bundle(
    run_cli, cnn_artifacts_directory, tmp_path, monkeypatch, options, is_suggested
):
    monkeypatch.setattr(parity, "MAX_CNN_INT8_ERROR", 0)
    output = run_cli("export", cnn_artifacts_directory / "run", "--out", tmp_path / "bundle", *options).stdout
    assert ("--precision int8 reduces it" in output) == is_suggested


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_the_final_stage_trains_on_the_class_that_validation_left_out(tiny_cnn, tmp_path):
    data = write_dataset(tmp_path / "data", MANY_LABELS, range(5))
    report = train(data, tmp_path / "run", adapt=True, settings={"epochs": 2}, **tiny_cnn).adapter
    assert report.unseen_count == 2
    assert report.trained_count == 4 * len(MANY_LABELS)  # One image of each class stays held out.


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_a_teacher_labels_unlabeled_images_and_improves_the_student(tiny_cnn, tiny_encoder, tmp_path):
    data = write_dataset(tmp_path / "data", MANY_LABELS, range(1))
    unlabeled_directory = write_dataset(tmp_path / "unlabeled", MANY_LABELS, range(30))
    options = tiny_cnn | {"adapt": True, "settings": {"epochs": 6}}
    train(data, tmp_path / "alone", **options)
    result = train(data, tmp_path / "taught", teacher=tiny_encoder, unlabeled=unlabeled_directory, **options)
    assert result.adapter.unlabeled_count == 29 * len(MANY_LABELS)  # The labeled images are not counted again.
    assert measure_accuracy(tmp_path / "taught", MANY_LABELS) > measure_accuracy(tmp_path / "alone", MANY_LABELS) + 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_an_interrupted_distillation_resumes_and_embeds_each_crop_once(
    tiny_cnn, tiny_encoder, dataset_directory, embedded_crops, tmp_path, monkeypatch
):
    options = tiny_cnn | {"adapt": True, "teacher": tiny_encoder, "settings": {"epochs": 2}}
    train(dataset_directory, tmp_path / "complete", **options)
    embedded_crops.clear()
    take_step = DataParallelOptimizer.take_step
    step_count = 0

    def take_step_or_fail(*arguments):
        nonlocal step_count
        step_count += 1
        if step_count in (5, 14):  # One in each stage.
            raise KeyboardInterrupt
        return take_step(*arguments)

    monkeypatch.setattr(adapter_training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(DataParallelOptimizer, "take_step", take_step_or_fail)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(dataset_directory, tmp_path / "resumed", **options)
    train(dataset_directory, tmp_path / "resumed", **options)
    assert step_count == 9 + 18 + 2  # The trial, the final stage, and the two steps that were interrupted.
    assert len(embedded_crops) == 2 * 36
    assert Run(tmp_path / "resumed").spec == Run(tmp_path / "complete").spec


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_a_teacher_cache_serves_a_later_run_and_survives_a_truncated_file(
    tiny_cnn, artifacts_directory, dataset_directory, embedded_crops, tmp_path
):
    options = tiny_cnn | {"adapt": True, "teacher": artifacts_directory / "run", "teacher_cache": tmp_path / "cache"}
    train(dataset_directory, tmp_path / "first", settings={"epochs": 1}, **options)
    embedded_crops.clear()
    path = next((tmp_path / "cache").rglob("*.npy"))
    path.write_bytes(path.read_bytes()[:200])
    train(dataset_directory, tmp_path / "second", settings={"epochs": 1}, **options)
    assert embedded_crops == [(path.stem, 0)]


@pytest.mark.slow
@pytest.mark.usefixtures("always_keep_adapter")
def test_the_command_samples_a_video_and_reports_an_unreadable_image(
    run_cli, tiny_cnn, tiny_encoder, dataset_directory, tmp_path
):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/broken.jpg").write_text("not an image")
    with (tmp_path / "more/clip.mjpeg").open("wb") as file:
        for image in make_images("apple", range(100, 150)):  # Two seconds, at FFmpeg's default rate.
            Image.fromarray(image).save(file, "JPEG")
    options = ["--encoder", tiny_cnn["encoder"], "--weights", tiny_cnn["weights"], "--adapt", "--epochs", 1]
    options += ["--teacher", tiny_encoder, "--unlabeled", tmp_path / "more"]
    result = run_cli("train", dataset_directory, "--out", tmp_path / "run", *options, exit_code=1)
    assert "36 images with labels and 4 without" in result.stdout
    assert "broken.jpg" in result.stderr


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"teacher": "siglip-b16"}, "teacher_without_adapt"),
        ({"adapt": True, "unlabeled": "."}, "teacher_missing"),
        ({"adapt": True, "teacher": "siglip-b16", "teacher_crops": 0}, "teacher_crops_invalid"),
        ({"adapt": True, "teacher": "siglip-b16", "unlabeled": "missing"}, "unlabeled_not_found"),
        ({"adapt": True, "teacher": "siglip-b16", "unlabeled": "many"}, "too_many_unlabeled_images"),
        ({"adapt": True, "teacher": "clip-b32"}, "teacher_ambiguous"),
    ],
)
def test_invalid_teacher_options_are_refused_before_any_work(
    run_directory, dataset_directory, tmp_path, monkeypatch, options, code
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(unlabeled, "MAX_UNLABELED_IMAGES", 47)
    (tmp_path / "many").symlink_to(dataset_directory)
    run_directory.rename("clip-b32")
    with pytest.raises(DataError) as error_info:
        train(dataset_directory, "new", encoder="mobilenetv4-s", **options)
    assert error_info.value.code == code
    assert not (tmp_path / "new").exists()
