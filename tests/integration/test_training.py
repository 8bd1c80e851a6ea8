"""Creating and continuing runs with the default method."""

import shutil
import threading
import unicodedata

import numpy as np
import pytest
import threadpoolctl
import torch

from cil.export import export
from cil.models.vit import ViT
from cil.runtime import DataError, StateError
from cil.runtime.errors import EncoderError
from cil.runtime.images.preprocessing import ImageSource
from cil.trainer import train
from cil.trainer.run import Run, lock_run
from cil.trainer.training import Trainer
from support.images import LABELS, write_dataset

INITIAL_COUNTS = dict.fromkeys(LABELS, 8)


def count_examples(run_directory):
    return {info.label: info.examples for info in Run(run_directory).get_contents().classes}


def index_warnings(result):
    """Return the fields of each warning of the training `result`, by code."""
    return {warning.code: warning.fields for warning in result.lesson.warnings}


def test_training_again_adds_only_new_images(run_directory, tmp_path):
    lesson = train(write_dataset(tmp_path / "more", ["fig", "grape"], range(6, 10)), run_directory).lesson
    assert (lesson.added, lesson.duplicates) == (6, 2)
    assert count_examples(run_directory) == INITIAL_COUNTS | {"fig": 10, "grape": 4}


def test_classes_added_in_any_steps_and_order_give_the_same_head(artifacts_directory, tiny_encoder, tmp_path):
    trainer = Trainer(tmp_path / "run", tiny_encoder)
    for label in reversed(LABELS):
        trainer.add_dataset(write_dataset(tmp_path / label, [label], range(5, 8)))
    trainer.add_dataset(write_dataset(tmp_path / "rest", LABELS, range(5)))
    expected = Run(artifacts_directory / "run").build_model().scorer
    incremental = Run(tmp_path / "run").build_model().scorer
    np.testing.assert_allclose(incremental.head.prototypes["default"], expected.head.prototypes["default"], atol=1e-6)
    assert incremental.thresholds == pytest.approx(expected.thresholds)


@pytest.mark.parametrize(("option", "value"), [("--encoder", "dinov2-s"), ("--method", "naive")])
def test_an_option_that_conflicts_with_the_run_is_refused(run_cli, run_directory, dataset_directory, option, value):
    result = run_cli("train", dataset_directory, "--out", run_directory, option, value, exit_code=1)
    assert f"not {value}" in result.stderr


@pytest.mark.parametrize(("method", "expected"), [(None, "siglip-b16"), ("naive", "clip-b32")])
def test_the_default_encoder_depends_on_the_method(tmp_path, method, expected):
    assert Trainer(tmp_path / "run", method=method).encoder == expected


@pytest.mark.parametrize("method", [None, "naive"])
def test_weights_for_a_new_run_need_an_encoder(dataset_directory, tmp_path, method):
    with pytest.raises(EncoderError, match="--encoder") as error_info:
        train(dataset_directory, tmp_path / "run", method=method, weights=tmp_path / "weights.safetensors")
    assert error_info.value.code == "weights_without_encoder"


def test_weights_for_an_empty_bundle_need_an_encoder(tmp_path):
    with pytest.raises(EncoderError, match="--encoder") as error_info:
        export(None, tmp_path / "bundle", weights=tmp_path / "weights.safetensors")
    assert error_info.value.code == "weights_without_encoder"


def test_a_moved_image_takes_its_new_label(run_cli, run_directory, dataset_directory, tmp_path):
    data = shutil.copytree(dataset_directory, tmp_path / "data")
    (data / "apple/0.png").rename(data / "bean/was-apple.png")
    assert "was-apple.png: apple -> bean" in run_cli("train", data, "--out", run_directory).stdout
    assert count_examples(run_directory) == INITIAL_COUNTS | {"apple": 7, "bean": 9}


def test_an_image_in_two_class_directories_is_reported_and_counted_once(run_directory, dataset_directory, tmp_path):
    data = shutil.copytree(dataset_directory, tmp_path / "data")
    shutil.copy(data / "apple/0.png", data / "bean/copy.png")
    assert index_warnings(train(data, run_directory))["conflicting_labels"]["labels"] == ["apple", "bean"]
    assert sum(count_examples(run_directory).values()) == 48


def test_hidden_and_system_files_are_ignored(run_cli, run_directory, tmp_path):
    data = write_dataset(tmp_path / "data", ["grape", ".ipynb_checkpoints", "__MACOSX"], range(2))
    write_dataset(data / "grape", [".ipynb_checkpoints"], range(2))
    for name in (".DS_Store", "notes.txt", "grape/._0.jpg", "grape/Thumbs.db", "grape/notes.txt"):
        (data / name).write_text("not an image")
    (data / "grape/0.png").rename(data / "grape/0.JPG")
    assert run_cli("train", data, "--out", run_directory).stderr == ""
    assert count_examples(run_directory) == INITIAL_COUNTS | {"grape": 2}


def test_unreadable_images_are_named_and_the_others_are_saved(run_cli, run_directory, tmp_path):
    data = write_dataset(tmp_path / "data", ["grape"], range(4))
    (data / "grape/0.png").write_bytes((data / "grape/0.png").read_bytes()[:100])
    (data / "grape/1.png").write_bytes(b"")
    stderr = run_cli("train", data, "--out", run_directory, exit_code=1).stderr
    assert "0.png is truncated" in stderr
    assert "1.png is empty" in stderr
    assert count_examples(run_directory)["grape"] == 2


def test_a_class_directory_given_as_data_is_refused_with_the_likely_path(run_cli, tmp_path):
    data = write_dataset(tmp_path / "set/train", ["a"], range(1))
    stderr = run_cli("train", data / "a", "--out", tmp_path / "out", exit_code=1).stderr
    assert "DATA/CLASS/" in stderr
    assert f"mean {data}?" in stderr
    assert not (tmp_path / "out").exists()


def test_a_csv_of_boxes_is_read_as_a_data_set_and_not_as_a_state(run_cli, run_directory, tmp_path):
    write_dataset(tmp_path, ["grape"], range(1))
    csv_path = tmp_path / "boxes.csv"
    csv_path.write_text("path,label,x1,y1,x2,y2\ngrape/0.png,a,0,0,30,30\ngrape/0.png,b,30,30,60,60")
    assert "CSV" in run_cli("train", csv_path, "--out", run_directory).stderr
    assert count_examples(run_directory) == INITIAL_COUNTS | {"a": 1, "b": 1}


def test_labels_are_stored_as_typed_after_nfc_normalization(run_directory, tmp_path):
    first_data = write_dataset(tmp_path / "first", ["café crème", "りんご", "Apple"], range(2))
    second_data = write_dataset(tmp_path / "second", ["x"], range(2))
    (second_data / "x").rename(second_data / unicodedata.normalize("NFD", "café crème"))
    assert index_warnings(train(first_data, run_directory))["similar_names"]["names"] == ["Apple", "apple"]
    train(second_data, run_directory)
    assert count_examples(run_directory) == INITIAL_COUNTS | {"café crème": 4, "りんご": 2, "Apple": 2}


@pytest.mark.parametrize("command", ["train", "export"])
def test_an_output_directory_with_other_files_is_not_changed(
    run_cli, run_directory, dataset_directory, tmp_path, command
):
    out = tmp_path / "unrelated"
    out.mkdir()
    (out / "manifest.json").write_text("{}")
    source = dataset_directory if command == "train" else run_directory
    assert "was not changed" in run_cli(command, source, "--out", out, exit_code=1).stderr
    assert {path.name: path.read_text() for path in out.iterdir()} == {"manifest.json": "{}"}


@pytest.mark.slow
def test_an_interruption_leaves_the_run_unchanged_and_keeps_the_saved_vectors(
    run_cli, run_directory, tmp_path, monkeypatch
):
    data = write_dataset(tmp_path / "data", ["grape"], range(200))
    inputs_per_image = 5  # The image and its four augmentations.
    run_stem = ViT.run_stem
    batch_sizes = []

    def run_stem_and_interrupt_once(vit, pixels, *arguments):
        if sum(batch_sizes) == 160 * inputs_per_image and 0 not in batch_sizes:
            batch_sizes.append(0)
            raise KeyboardInterrupt
        batch_sizes.append(len(pixels))
        return run_stem(vit, pixels, *arguments)

    monkeypatch.setattr(ViT, "run_stem", run_stem_and_interrupt_once)
    monkeypatch.setattr("cil.trainer.backend.select_precision", lambda _: "fp32")  # Other precisions pad batches.
    run_cli("train", data, "--out", run_directory, "--device", "cpu", exit_code=130)
    assert count_examples(run_directory) == INITIAL_COUNTS
    run_cli("train", data, "--out", run_directory, "--device", "cpu")
    assert count_examples(run_directory)["grape"] == 200
    saved_count = 128
    assert sum(batch_sizes) == (160 + 200 - saved_count) * inputs_per_image


def test_a_second_trainer_cannot_open_a_locked_run(run_directory, dataset_directory):
    with lock_run(run_directory), pytest.raises(StateError) as error_info:
        train(dataset_directory, run_directory)
    assert error_info.value.code == "run_locked"


def test_a_class_of_a_run_is_renamed_removed_and_restored(run_cli, run_directory):
    run_cli("rename", run_directory, "apple", "pomme")
    run_cli("remove", run_directory, "bean")
    assert list(count_examples(run_directory)) == ["corn", "date", "egg", "fig", "pomme"]
    run_cli("undo", run_directory)
    assert count_examples(run_directory)["bean"] == 8


@pytest.fixture
def three_torch_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.usefixtures("three_torch_threads")
@pytest.mark.parametrize("command", ["train", "experiment"])
def test_threads_bounds_torch_blas_and_decoding_until_the_command_ends(
    run_cli, tiny_encoder, dataset_directory, tmp_path, monkeypatch, command
):
    compute_thread_counts = set()
    decoder_threads = set()
    run_stem = ViT.run_stem
    load_image = ImageSource.load_image

    def run_stem_and_record_threads(*arguments):
        compute_thread_counts.add(torch.get_num_threads())
        blas_libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        compute_thread_counts.update(library["num_threads"] for library in blas_libraries)
        return run_stem(*arguments)

    def load_image_and_record_thread(*arguments):
        decoder_threads.add(threading.current_thread())
        return load_image(*arguments)

    monkeypatch.setattr(ViT, "run_stem", run_stem_and_record_threads)
    monkeypatch.setattr(ImageSource, "load_image", load_image_and_record_thread)
    options = ["--test", dataset_directory, "--method", "naive"] if command == "experiment" else []
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        run_cli(
            command, dataset_directory, "--out", tmp_path / "out", "--encoder", tiny_encoder, "--threads", 1, *options
        )
    assert compute_thread_counts == {1}
    assert decoder_threads == {threading.current_thread()}
    assert torch.get_num_threads() == 3


@pytest.mark.usefixtures("three_torch_threads")
def test_the_thread_count_is_restored_after_an_error(tmp_path):
    with pytest.raises(DataError):
        train(tmp_path / "missing", tmp_path / "run", threads=1)
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("threads", [0, -1, 1.5])
def test_an_invalid_thread_count_is_refused(dataset_directory, tmp_path, threads):
    with pytest.raises(DataError) as error_info:
        train(dataset_directory, tmp_path / "run", threads=threads)
    assert error_info.value.code == "thread_count_invalid"
