"""Fixtures that all tests share. They use only the documented API.

Session fixtures are built once, in a directory that the xdist workers share. Set `CIL_TEST_CACHE` to keep that
directory between runs, and delete it after a change to the trainer, the exporter or a stored format.
"""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from support.encoders import get_tiny_cnn_options, write_tiny_cnn, write_tiny_encoder
from support.images import write_dataset

pytest_plugins = ["support.gpu_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_directory(tmp_path_factory):
    """The directory that holds the session fixtures. It also replaces the user's graph and engine cache."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = Path(os.environ.get("CIL_TEST_CACHE") or base_directory / "shared")
    directory.mkdir(parents=True, exist_ok=True)
    os.environ["CIL_CACHE"] = str(directory / "cache")
    return directory


@pytest.fixture(scope="session")
def build_once(shared_directory):
    """A function that calls `build(directory)` once for each `name`, across workers, and returns the directory."""

    def build_directory(name, build):
        directory = shared_directory / name
        marker = shared_directory / f"{name}.complete"
        with FileLock(shared_directory / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def tiny_encoder(build_once):
    """The name of a tiny random CLIP."""
    return f"local-dir:{build_once('encoder', write_tiny_encoder)}"


@pytest.fixture(scope="session")
def tiny_cnn(build_once):
    """The `encoder` and `weights` options of a tiny random CNN."""
    return get_tiny_cnn_options(build_once("cnn", write_tiny_cnn))


@pytest.fixture(scope="session")
def dataset_directory(build_once):
    """Eight images of each class in `support.images.LABELS`. Read-only."""
    return build_once("dataset", write_dataset)


@pytest.fixture(scope="session")
def artifacts_directory(build_once, tiny_encoder, dataset_directory):
    """A directory with a trained `run`, its `bundle` in every precision, and an `empty` bundle. Read-only."""

    def build_artifacts(directory):
        from cil.export import export
        from cil.trainer import train

        train(dataset_directory, directory / "run", encoder=tiny_encoder)
        export(directory / "run", directory / "bundle", precisions=("int8", "fp16", "fp32"))
        export(None, directory / "empty", encoder=tiny_encoder, precisions=("int8",))

    return build_once("artifacts", build_artifacts)


@pytest.fixture(scope="session")
def cnn_artifacts_directory(build_once, tiny_cnn, dataset_directory):
    """A directory with a trained `run` of the tiny CNN, and its default `bundle`. Read-only."""

    def build_artifacts(directory):
        from cil.export import export
        from cil.trainer import train

        train(dataset_directory, directory / "run", **tiny_cnn)
        export(directory / "run", directory / "bundle")

    return build_once("cnn-artifacts", build_artifacts)


@pytest.fixture
def cnn_bundle_directory(cnn_artifacts_directory, tmp_path):
    return shutil.copytree(cnn_artifacts_directory / "bundle", tmp_path / "cnn")


@pytest.fixture
def run_directory(artifacts_directory, tmp_path):
    return shutil.copytree(artifacts_directory / "run", tmp_path / "run")


@pytest.fixture
def bundle_directory(artifacts_directory, tmp_path):
    return shutil.copytree(artifacts_directory / "bundle", tmp_path / "bundle")


@pytest.fixture
def empty_bundle_directory(artifacts_directory, tmp_path):
    return shutil.copytree(artifacts_directory / "empty", tmp_path / "empty")


@pytest.fixture
def classifier(bundle_directory):
    from cil.runtime import Classifier

    with Classifier.load(bundle_directory, backend="cpu") as classifier:
        yield classifier


@pytest.fixture(scope="session")
def get_pretrained_bundle(build_once):
    """A function that returns a read-only empty int8 bundle of a pretrained encoder. Pass a `state` to load it."""

    def get_bundle(encoder):
        def build_bundle(directory):
            from cil.export import export

            export(None, directory / "bundle", encoder=encoder, precisions=("int8",))

        return build_once(encoder, build_bundle) / "bundle"

    return get_bundle


@pytest.fixture(scope="session")
def image_sets_directory():
    """The directory that contains grocery-mini and pacs-mini."""
    directory = Path(os.environ.get("CIL_TEST_DATA", "unset"))
    if not (directory / "grocery-mini").is_dir():
        pytest.skip("CIL_TEST_DATA does not name a directory with grocery-mini and pacs-mini")
    return directory


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs `cil` in this process, checks its exit code, and returns a `CommandResult`."""
    from cil.cli.main import main

    def run_command(*arguments, exit_code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cil", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.exit_code == exit_code, result
        return result

    return run_command
