"""Commands with unusual paths, full disks, unwritable locations and corrupt states."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

from cil.runtime import DataError
from cil.runtime.store.backup import create_snapshot
from cil.runtime.store.database import Database
from support.images import write_dataset

NON_UTF8_NAME = os.fsdecode(b"caf\xe9")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, and file names of any bytes")


@requires_linux
@pytest.mark.slow
@pytest.mark.parametrize("name", ["a b 豆 ?mode=ro#x %20 [*] '\"\n", NON_UTF8_NAME], ids=["symbols", "not-utf8"])
def test_any_path_works_for_images_runs_and_states(run_cli, run_directory, bundle_directory, tmp_path, name, caplog):
    caplog.set_level("ERROR", "cil")  # An xdist worker cannot serialize a log record that contains such a path.
    parent = tmp_path / name
    data = write_dataset(parent / "data", ["grape"], range(3))
    (data / "grape/0.png").rename(data / f"grape/{name}.png")
    run = run_directory.rename(parent / name)
    state_option = ("--state", parent / f"{name}.db")
    backup_path = parent / f"{name}.backup"

    run_cli("add", bundle_directory, "--from", data, *state_option)
    run_cli("backup", bundle_directory, backup_path, *state_option)
    assert run_cli("merge", bundle_directory, backup_path, "--json").json["added"] == 3
    assert "Added 3 new" in run_cli("train", backup_path, "--out", run).stdout
    run_cli("export", run, "--out", bundle_directory, "--precision", "int8")
    rows = run_cli("classify", bundle_directory, data, "--json", *state_option).json_lines
    assert [row["label"] for row in rows] == ["grape"] * 3
    assert len(run_cli("classify", bundle_directory, data).stdout.splitlines()) == 3
    assert run_cli("eval", bundle_directory, data, "--json", "--report", parent / f"{name}.html").json["taught"] == 3
    assert "grape" in run_cli("list", bundle_directory.rename(parent / f"{name}.bundle")).stdout


def test_metadata_that_is_not_utf8_is_refused(tmp_path):
    database = Database(tmp_path / "run.db", "run", {"weights": NON_UTF8_NAME})
    with pytest.raises(DataError) as error_info, database.open_writer():
        pass
    assert error_info.value.code == "text_not_utf8"


@requires_linux
def test_graph_path_that_is_not_utf8_is_refused(
    run_cli, run_directory, bundle_directory, dataset_directory, tmp_path, monkeypatch
):
    invalid_path = tmp_path / NON_UTF8_NAME
    assert "[path_not_utf8]" in run_cli("export", run_directory, "--out", invalid_path, exit_code=1).stderr
    assert not invalid_path.exists()
    bundle_directory.rename(invalid_path)
    assert "[path_not_utf8]" in run_cli("classify", invalid_path, dataset_directory, exit_code=1).stderr
    monkeypatch.setenv("CIL_CACHE", str(invalid_path / "cache"))
    assert "[path_not_utf8]" in run_cli("export", run_directory, "--out", bundle_directory, exit_code=1).stderr


@requires_linux
def test_full_disk_error_names_the_report(run_cli, bundle_directory, tmp_path):
    report_path = tmp_path / "report.html"
    report_path.symlink_to("/dev/full")
    data = write_dataset(tmp_path / "test", indices=[20])
    message = run_cli("eval", bundle_directory, data, "--report", report_path, exit_code=1).stderr
    assert f"[os_error] {report_path}: No space left" in message


@pytest.mark.slow
def test_full_disk_error_names_the_bundle_or_the_cache(run_cli, run_directory, bundle_directory, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    arguments = ("export", run_directory, "--out", bundle_directory)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert f"{bundle_directory}: No space left" in run_cli(*arguments, exit_code=1).stderr
    monkeypatch.setenv("CIL_CACHE", str(tmp_path / "cache"))
    assert f"{tmp_path}/cache/graphs: No space left" in run_cli(*arguments, exit_code=1).stderr


def test_state_that_cannot_be_created_is_named(run_cli, bundle_directory, dataset_directory, tmp_path):
    (tmp_path / "file").touch()
    state_path = tmp_path / "file/state.db"
    result = run_cli("add", bundle_directory, "x", dataset_directory / "fig", "--state", state_path, exit_code=1)
    assert f"[state_unusable] {state_path} cannot be used" in result.stderr
    assert "Check that its directory is writable" in result.stderr


def test_corrupt_state_keeps_its_snapshots_and_gets_no_backup(run_cli, classifier, bundle_directory, tmp_path):
    classifier.add_folder(write_dataset(tmp_path / "new", ["grape"]))
    classifier.close()
    database = classifier.store.database
    create_snapshot(database)
    _, vector = database.read_vectors(database.list_vector_keys()).popitem()
    database.path.write_bytes(database.path.read_bytes().replace(vector.tobytes(), bytes(vector.nbytes)))

    other_bundle = shutil.copytree(bundle_directory, tmp_path / "other")
    backup_path = tmp_path / "copy.db"
    commands = [
        ("purge", bundle_directory),
        ("backup", bundle_directory, backup_path),
        ("merge", other_bundle, database.path),
    ]
    for command in commands:
        assert f"[state_corrupt] {database.path} is corrupt" in run_cli(*command, exit_code=1).stderr
    assert len(database.list_snapshots()) == 1
    assert not backup_path.exists()
