"""Training with two gloo processes, compared with one. Run as a script, this file does the training."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from cil.trainer import train
from cil.trainer.backend import TorchBackend
from cil.trainer.distributed import ProcessGroup, join_process_group
from cil.trainer.run import Run
from cil.trainer.worker import run_worker
from support.encoders import get_tiny_cnn_options, write_tiny_cnn
from support.images import LABELS, make_image, write_dataset
from support.servers import find_free_port

BIN_DIRECTORY = Path(sys.executable).parent
PROCESS_TIMEOUT_SECONDS = 300
S_PROMPTS = ("s-iprompts", "s-liprompts")


def train_all_runs(data, out, encoder, process_group):
    """Train one run for each kind of job, in fp32. In bf16, a gradient's rounding depends on the batch's shards."""
    options = {"encoder": encoder, "device": "cpu", "process_group": process_group}
    with (
        patch("cil.trainer.backend.select_precision", return_value="fp32"),
        patch("cil.trainer.prompt_tuning.should_keep_prompts", return_value=True),
        patch("cil.trainer.fine_tuning.should_try_adapter", return_value=True),
        patch("cil.trainer.fine_tuning.should_keep_adapter", return_value=True),
    ):
        train(data / "day", out / "adapted", adapt=True, settings={"epochs": 1, "batch": 5}, **options)
        cnn_options = options | get_tiny_cnn_options(data) | {"teacher": encoder, "unlabeled": data / "later"}
        train(
            data / "day",
            out / "distilled",
            adapt=True,
            settings={"epochs": 2, "batch": 5},
            teacher_cache=out / "teacher",
            **cnn_options,
        )
        for name, domain in (("day", "day"), ("night", "night"), ("later", "night")):
            train(data / name, out / "default", domain=domain, settings={"epochs": 2, "batch": 3}, **options)
        for method in S_PROMPTS:  # Batches of 5, 5 and 1 give uneven shards, and then an empty one.
            train(data / "few", out / method, method=method, settings={"epochs": 3, "batch": 5}, **options)


def run_process(command, directory=None, **variables):
    """Run `command` on the CPU with additional environment `variables`, and return the completed process."""
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path}
    return subprocess.run(
        list(map(str, command)),
        cwd=directory,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=PROCESS_TIMEOUT_SECONDS,
        check=False,
    )


def run_torchrun(*arguments):
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    return run_process([BIN_DIRECTORY / "torchrun", *rendezvous, "--nproc-per-node", 2, *arguments])


def train_on_hosts(directories, *arguments):
    """Run one rank of `cil train` in each of `directories`, without torchrun, which would kill a rank that hangs."""
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "WORLD_SIZE": str(len(directories))}

    def run_rank(rank):
        return run_process([BIN_DIRECTORY / "cil", "train", *arguments], directories[rank], RANK=str(rank), **variables)

    with ThreadPoolExecutor(len(directories)) as pool:
        return list(pool.map(run_rank, range(len(directories))))


def read_examples(run):
    """Return the identifying fields of each example of `run`, and the vectors, in order of the hashes."""
    catalog = run.read_catalog()
    examples = sorted(catalog.own_examples, key=lambda example: example.hash)
    keys = [catalog.get_vector_key(example) for example in examples]
    vectors = run.database.read_vectors(keys)
    fields = [(example.hash, example.label, example.domain, example.name) for example in examples]
    return fields, np.array([vectors[key] for key in keys], float)


def assert_same_examples(run, expected_run):
    fields, vectors = read_examples(run)
    expected_fields, expected_vectors = read_examples(expected_run)
    assert fields == expected_fields
    np.testing.assert_allclose(vectors, expected_vectors, rtol=2e-3, atol=1e-3)  # Vectors are stored in float16.


@pytest.fixture(scope="module")
def load_run_pair(build_once, tiny_encoder):
    """A function that returns the named run as two processes trained it, and as one did."""

    def build_runs(directory):
        write_tiny_cnn(directory)
        write_dataset(directory / "day", indices=range(5))
        write_dataset(directory / "night", LABELS[:5], range(10, 15), 0.35)
        write_dataset(directory / "later", ["grape"], range(3), 0.35)
        for index in range(11):  # The random crops depend on the image size, so each image has its own height.
            label = LABELS[index % 3]
            (directory / "few" / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(make_image(label, index)[: 30 + 3 * index]).save(directory / f"few/{label}/{index}.png")
        train_all_runs(directory, directory / "single", tiny_encoder, ProcessGroup())
        result = run_torchrun(__file__, directory, directory / "distributed", tiny_encoder)
        assert result.returncode == 0, result.stderr

    directory = build_once("torchrun", build_runs)
    return lambda name: (Run(directory / "distributed" / name), Run(directory / "single" / name))


@pytest.mark.slow
def test_two_processes_store_the_same_examples_and_prompts_as_one(load_run_pair):
    run, expected_run = load_run_pair("default")
    assert_same_examples(run, expected_run)
    expected_prompts = expected_run.build_model().prompts["night"]
    np.testing.assert_allclose(run.build_model().prompts["night"], expected_prompts, atol=1e-3)


@pytest.mark.slow
def test_two_processes_train_the_same_adapter_as_one_and_embed_with_it(load_run_pair):
    def flatten_up_projections(run):
        return np.concatenate([array.ravel() for name, array in sorted(run.load_adapter().items()) if "up" in name])

    run, expected_run = load_run_pair("adapted")
    assert_same_examples(run, expected_run)
    expected = flatten_up_projections(expected_run)
    assert np.linalg.norm(flatten_up_projections(run) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.slow
def test_two_processes_cache_the_same_teacher_outputs_as_one(load_run_pair):
    def read_outputs(run):
        return np.array([np.load(path) for path in sorted((run.path.parent / "teacher").rglob("*.npy"))])

    outputs, expected = map(read_outputs, load_run_pair("distilled"))
    assert len(expected) == 24 + 3
    np.testing.assert_allclose(outputs, expected, rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_two_processes_embed_with_the_cnn_weights_that_the_run_stores(load_run_pair):
    # Each rank normalizes its own shard of a batch, so the weights differ from those of one process.
    run, _ = load_run_pair("distilled")
    fields, vectors = read_examples(run)
    pixels = np.array([make_image(label, int(Path(name).stem)) for _, label, _, name in fields])
    expected = run.build_model().embed_pixels(TorchBackend(run.load_encoder().model, "cpu", "fp32"), pixels).embeddings
    np.testing.assert_allclose(vectors[:, : expected.shape[1]], expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", S_PROMPTS)
def test_two_processes_train_the_same_s_prompts_as_one(load_run_pair, method):
    fit, expected_fit = (run.read_catalog().load_fits(run.load_arrays)["default"] for run in load_run_pair(method))
    assert fit.arrays.keys() == expected_fit.arrays.keys()
    for name, expected in expected_fit.arrays.items():
        np.testing.assert_allclose(fit.arrays[name], expected, rtol=1e-3, atol=1e-4 if name == "prompts" else 1e-3)


@pytest.mark.slow
def test_the_command_prints_once_and_saves_all_readable_images(run_cli, run_directory, tmp_path):
    data = write_dataset(tmp_path / "more", ["fig", "grape"], range(6, 11))
    for path in (data / "grape/8.png", data / "grape/9.png"):  # One for each rank.
        path.write_bytes(path.read_bytes()[:100])
    single_directory = shutil.copytree(run_directory, tmp_path / "single")
    expected = run_cli("train", data, "--out", single_directory, "--device", "cpu", exit_code=1)

    result = run_torchrun("--no-python", BIN_DIRECTORY / "cil", "train", data, "--out", run_directory)

    assert result.returncode == 1
    assert result.stdout.count(expected.stdout.replace(str(single_directory), str(run_directory))) == 1
    assert result.stderr.count(expected.stderr) == 1
    assert "Error: Rank" not in result.stderr
    assert_same_examples(Run(run_directory), Run(single_directory))


@pytest.mark.slow
def test_a_host_with_a_different_image_stops_every_process_and_leaves_the_run_unchanged(run_directory, tmp_path):
    write_dataset(tmp_path / "data", ["grape"], range(4))
    write_dataset(tmp_path / "other/data", ["grape"], range(4), 0.5)
    primary, worker = train_on_hosts([tmp_path, tmp_path / "other"], "data", "--out", "run")
    assert (primary.returncode, worker.returncode) == (1, 1)
    assert "Rank 1, on" in worker.stderr
    assert "1.png is not the file that rank 0 has read" in worker.stderr
    assert "Rank 0 stopped" in primary.stderr
    assert "Traceback" not in primary.stderr + worker.stderr
    assert len(Run(run_directory).list_examples()) == 48
    assert not (tmp_path / "other/run").exists()


@pytest.mark.slow
def test_invalid_input_on_rank_0_stops_every_process(tmp_path):
    primary, worker = train_on_hosts([tmp_path, tmp_path], "missing", "--out", "run")
    assert (primary.returncode, worker.returncode) == (1, 1)
    assert "missing is not a directory" in primary.stderr
    assert "Rank 1 stopped" in worker.stderr
    assert "Traceback" not in primary.stderr + worker.stderr


@pytest.mark.parametrize(
    ("device", "gpu_count", "hint"),
    [("cpu", 0, "Start the command with torchrun"), ("cuda:1", 2, "CUDA_VISIBLE_DEVICES"), ("auto", 1, "per-node 1")],
)
def test_a_process_group_that_cannot_form_gives_a_hint(
    run_cli, run_directory, dataset_directory, monkeypatch, device, gpu_count, hint
):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu_count > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count)
    assert hint in run_cli("train", dataset_directory, "--out", run_directory, "--device", device, exit_code=1).stderr


def main():
    data, out, encoder = sys.argv[1:]
    with join_process_group("cpu") as process_group:
        if process_group.is_primary:
            train_all_runs(Path(data), Path(out), encoder, process_group)
        else:
            run_worker(process_group)


if __name__ == "__main__":
    main()
