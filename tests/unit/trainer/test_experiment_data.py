"""The class order, the metrics and the benchmark layouts of experiments."""

from itertools import product

import pytest

from cil.runtime import DataError
from cil.trainer.experiments.class_incremental import split_into_tasks
from cil.trainer.experiments.datasets import CDDB_HARD_SOURCES, read_experiment_dataset
from cil.trainer.experiments.report import compute_metrics


def create_empty_files(root, relative_paths):
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()


def list_labels(split):
    return {domain: [sample.label for sample in samples] for domain, samples in split.items()}


def test_seed_1993_gives_the_standard_class_order():
    tasks = split_into_tasks([f"{index:02}" for index in range(100)], 1993, 25, None)
    assert tasks[0][:5] == ["68", "56", "78", "08", "23"]
    assert [len(task) for task in tasks] == [50] + [2] * 25


def test_the_metrics_follow_their_definitions():
    results = {"accuracy": [0.9, 0.8, 0.4], "by_task": [[0.9], [1.0, 0.6], [0.5, 0.5, 0.2]]}
    expected = {"steps": 2, "average_accuracy": 0.7, "final_accuracy": 0.4, "forgetting": 0.3}
    assert compute_metrics(results) == pytest.approx(expected)


def test_core50_tests_on_sessions_that_it_never_learns(tmp_path):
    paths = [f"core50_128x128/s{session}/o{item}/0.png" for session, item in product(range(1, 12), (1, 17))]
    create_empty_files(tmp_path, paths)
    dataset = read_experiment_dataset("core50", tmp_path, None)
    assert list(dataset.train) == ["s1", "s2", "s4", "s5", "s6", "s8", "s9", "s11"]
    assert list_labels(dataset.test) == {session: ["o1", "o17"] for session in ("s3", "s7", "s10")}


@pytest.fixture
def domainnet_directory(tmp_path):
    image_lists = {
        "clipart_train": "clipart/axe/1.jpg 0\nclipart/hot dog/2.jpg 1\n",
        "clipart_test": "\ufeffclipart/axe/3.jpg 0\r\n\r\n",
        "real_train": "real/misfiled/4.jpg 1\n",
        "real_test": "real/axe/5.jpg 0",
    }
    for name, content in image_lists.items():
        (tmp_path / f"{name}.txt").write_text(content, "utf-8")
    return tmp_path


def test_domainnet_takes_its_labels_from_the_image_lists(domainnet_directory):
    dataset = read_experiment_dataset("domainnet", domainnet_directory, None)
    assert list_labels(dataset.train) == {"clipart": ["axe", "hot dog"], "real": ["hot dog"]}
    assert dataset.test["clipart"][0].image == domainnet_directory / "clipart/axe/3.jpg"


def test_a_malformed_domainnet_line_is_reported_with_its_file_and_number(domainnet_directory):
    list_path = domainnet_directory / "real_test.txt"
    list_path.write_text("real/axe/5.jpg,0")
    with pytest.raises(DataError) as error_info:
        read_experiment_dataset("domainnet", domainnet_directory, None)
    assert error_info.value.fields == {"path": str(list_path), "line": 1}


def test_cddb_defaults_to_the_sources_and_order_of_cddb_hard(tmp_path):
    for split, label in product(("train", "val"), ("0_real", "1_fake")):
        create_empty_files(tmp_path, [f"{source}/{split}/{label}/1.png" for source in CDDB_HARD_SOURCES])
        create_empty_files(tmp_path, [f"cyclegan/{split}/apple/{label}/1.png"])
    default_labels = list_labels(read_experiment_dataset("cddb", tmp_path, None).test)
    assert list(default_labels.items()) == [(source, ["real", "fake"]) for source in CDDB_HARD_SOURCES]
    selected_labels = list_labels(read_experiment_dataset("cddb", tmp_path, None, ["cyclegan"]).train)
    assert selected_labels == {"cyclegan": ["real", "fake"]}


def test_cifar100_needs_100_classes_and_has_four_step_counts(tmp_path):
    create_empty_files(tmp_path, [f"{split}/c{index}/1.png" for split, index in product(("train", "test"), range(99))])
    with pytest.raises(DataError, match="99 classes"):
        read_experiment_dataset("cifar100", tmp_path, None)
    create_empty_files(tmp_path, ["train/last/1.png", "train/last/2.png"])
    dataset = read_experiment_dataset("cifar100", tmp_path, None)
    assert dataset.step_counts == (50, 25, 10, 5)
    assert len(dataset.limit_class_sizes(1, None).train["default"]) == 100
