"""The --threads option of `cil train` and `cil experiment`."""

import pytest

from support.images import LABELS, write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def observed_thread_counts():
    """The numbers of torch threads with which any module runs during the test. The count is 3 beforehand."""
    import torch

    thread_counts = set()
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: thread_counts.add(torch.get_num_threads())
    ):
        yield thread_counts
    torch.set_num_threads(original_count)


def test_train_uses_the_given_number_of_threads(run_cli, run_directory, tmp_path, observed_thread_counts):
    run_cli("train", write_dataset(tmp_path / "new", ["grape"]), "--out", run_directory, "--threads", 1)
    assert observed_thread_counts == {1}


def test_experiment_uses_the_given_number_of_threads(run_cli, tiny_encoder, tmp_path, observed_thread_counts):
    train_directory = write_dataset(tmp_path / "train", LABELS[:4], range(3))
    test_directory = write_dataset(tmp_path / "test", LABELS[:4], [20])
    options = ("--encoder", tiny_encoder, "--method", "whitened-cosine", "--steps", 2, "--threads", 1)
    run_cli("experiment", train_directory, "--test", test_directory, "--out", tmp_path / "out", *options)
    assert observed_thread_counts == {1}
