"""Backups, restores, snapshots, and what a purge leaves in them."""

import shutil
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from cil.runtime import Classifier, StateError
from support.images import LABELS, make_image, make_images
from support.stores import build_other_run, count_examples, get_state_path, update_bundle

# Leaves what a writer leaves that is killed during a commit: half-written pages, and the journal that reverts them.
KILLED_WRITER_SCRIPT = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
connection.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE crops SET data = randomblob(30000); DELETE FROM changes")
os._exit(9)
"""
KILLED_SNAPSHOT_SCRIPT = """
import os, pathlib, sys
from cil.runtime.store.backup import create_snapshot
from cil.runtime.store.database import Database
pathlib.Path.rename = lambda *_: os._exit(9)
create_snapshot(Database(pathlib.Path(sys.argv[1]), "state"))
"""


@pytest.fixture
def backup_path(classifier, tmp_path):
    """A backup of the state of `classifier`, which has the class "grape"."""
    classifier.add("grape", make_images("grape"))
    classifier.backup(tmp_path / "backup.db")
    return tmp_path / "backup.db"


@pytest.fixture
def replica(bundle_directory, tmp_path):
    with Classifier.load(bundle_directory, tmp_path / "replica/state.db", "cpu") as replica:
        yield replica


def replicate_state(source, replica):
    """Restore a new backup of `source` onto `replica`, and return the snapshot of what it replaced."""
    path = get_state_path(source).with_name("transfer.db")
    source.backup(path)
    snapshot = replica.restore(path)
    path.unlink()
    return snapshot


def read_directory_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def get_crop_fragment(classifier, label):
    return classifier.picture(classifier.examples(label)[0].hash)[700:764]


def test_state_and_backup_are_readable_by_their_owner_only(classifier, backup_path):
    assert {stat.S_IMODE(path.stat().st_mode) for path in (backup_path, get_state_path(classifier))} == {0o600}


def test_backup_does_not_overwrite_a_file(run_cli, bundle_directory, backup_path):
    assert "already exists" in run_cli("backup", bundle_directory, backup_path, exit_code=1).stderr


def test_backup_that_is_moved_over_the_state_gives_the_same_predictions(classifier, backup_path):
    expected = classifier.classify(make_image("grape", 20))
    classifier.remove("grape")
    classifier.purge()
    backup_path.replace(get_state_path(classifier))
    classifier.add("grape", make_image("grape", 0))
    assert classifier.classify(make_image("grape", 20)) == expected


@pytest.mark.parametrize("fault", ["killed", "corrupt", "deleted", "empty"])
def test_backup_is_restored_after_any_fault(run_cli, classifier, bundle_directory, backup_path, fault):
    classifier.add("hazel", make_images("hazel"))
    state = get_state_path(classifier)
    classifier.close()
    if fault != "corrupt":
        subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, state])
        assert Path(f"{state}-journal").stat().st_size
    if fault == "deleted":
        state.unlink()
    elif fault != "killed":
        state.write_bytes(b"x" * 5000 if fault == "corrupt" else b"")
    output = run_cli("restore", bundle_directory, backup_path).stdout
    assert (".snapshot-" in output) == (fault in ("killed", "corrupt"))
    with Classifier.load(bundle_directory) as restored:
        restored.store.database.verify()
        assert restored.labels == [*LABELS, "grape"]
    assert stat.S_IMODE(state.stat().st_mode) == 0o600


def test_restore_takes_effect_at_once_and_can_be_reversed(classifier, backup_path):
    classifier.remove("grape")
    snapshot = classifier.restore(backup_path)
    assert "grape" in classifier.labels
    classifier.restore(snapshot)
    assert "grape" not in classifier.labels


@pytest.mark.parametrize(
    ("name", "code"),
    [("backup.db", "state_corrupt"), ("run/run.db", "not_a_database"), ("no.db", "database_not_found")],
)
def test_invalid_backup_changes_nothing(classifier, backup_path, run_directory, tmp_path, name, code):
    backup_path.write_bytes(backup_path.read_bytes().replace(b"grape", b"grope"))
    with pytest.raises(StateError) as error:
        classifier.restore(tmp_path / name)
    assert error.value.code == code
    assert "grape" in count_examples(classifier.contents())


def test_corrupt_run_is_restored(run_cli, run_directory, tmp_path):
    run_cli("backup", run_directory, tmp_path / "backup.db")
    (run_directory / "run.db").write_bytes(b"x" * 5000)
    run_cli("restore", run_directory, tmp_path / "backup.db")
    assert [row["label"] for row in run_cli("list", run_directory, "--json").json["classes"]] == list(LABELS)


@pytest.mark.slow
def test_restore_refuses_examples_that_the_bundle_cannot_use_unless_forced(
    run_cli, build_once, dataset_directory, bundle_directory, tmp_path
):
    backup_path = tmp_path / "backup.db"
    with Classifier.load(bundle_directory, backup_path, "cpu", keep_pictures=False) as source:
        source.add("grape", make_images("grape"))
    other_bundle = tmp_path / "other"
    with update_bundle(build_other_run(build_once, dataset_directory), other_bundle) as classifier:
        classifier.add("hazel", make_images("hazel"))
        with pytest.raises(StateError) as error:
            classifier.restore(backup_path)
        assert (error.value.code, error.value.fields["count"]) == ("inactive_examples", 8)
        assert "hazel" in count_examples(classifier.contents())
    run_cli("restore", other_bundle, backup_path, "--force")
    assert run_cli("list", other_bundle, "--json").json["state_examples"] == 8


@pytest.mark.parametrize("origin", ["added", "merged", "setting"])
def test_restore_erases_purged_data_from_the_replicas_snapshots(
    classifier, replica, bundle_directory, tmp_path, origin
):
    if origin == "added":
        classifier.add("secret", make_images("secret", range(3)))
    elif origin == "merged":
        with Classifier.load(bundle_directory, tmp_path / "other.db", "cpu") as other:
            other.add("secret", make_images("secret", range(3)))
        classifier.merge(tmp_path / "other.db")
    else:
        classifier.set_setting("camera/belt/empty", b"secret")
    traces = [b"secret"] if origin == "setting" else [b"secret", get_crop_fragment(classifier, "secret")]
    for _ in range(2):  # The second restore leaves an older snapshot too.
        replicate_state(classifier, replica)
    assert all(trace in read_directory_bytes(tmp_path / "replica") for trace in traces)
    classifier.undo()
    classifier.purge()
    replicate_state(classifier, replica)
    assert not any(trace in read_directory_bytes(tmp_path / "replica") for trace in traces)


def test_snapshot_of_a_restore_keeps_what_the_backup_did_not_purge(classifier, replica):
    classifier.add("secret", make_images("secret", range(3)))
    replicate_state(classifier, replica)
    replica.add("hazel", make_images("hazel", range(3)))
    classifier.remove("secret")
    classifier.purge()
    replica.restore(replicate_state(classifier, replica))
    assert replica.labels == [*LABELS, "hazel"]


def test_snapshot_keeps_own_changes_that_the_backups_device_merged_and_purged(classifier, replica):
    replica.add("hazel", make_images("hazel", range(3)))
    classifier.merge(get_state_path(replica))
    classifier.undo()
    classifier.purge()
    replica.restore(replicate_state(classifier, replica))
    assert "hazel" in replica.labels


def test_purge_whose_commit_fails_keeps_the_snapshots(classifier, backup_path, monkeypatch):
    snapshot = classifier.restore(backup_path)
    classifier.remove("grape")
    connect = sqlite3.connect

    def deny_log_writes(action, table, *_):
        is_log_write = action == sqlite3.SQLITE_INSERT and table == "changes"
        return sqlite3.SQLITE_DENY if is_log_write else sqlite3.SQLITE_OK

    def connect_with_failing_writes(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_authorizer(deny_log_writes)
        return connection

    with monkeypatch.context() as patched, pytest.raises(StateError):
        patched.setattr(sqlite3, "connect", connect_with_failing_writes)
        classifier.purge()
    assert snapshot.exists()
    classifier.purge()
    assert not snapshot.exists()


def test_purge_erases_the_file_of_a_killed_snapshot(classifier, tmp_path):
    classifier.add("grape", make_images("grape"))
    paths = set(tmp_path.rglob("*"))
    subprocess.run([sys.executable, "-c", KILLED_SNAPSHOT_SCRIPT, get_state_path(classifier)])
    assert len(set(tmp_path.rglob("*")) - paths) == 1
    classifier.purge()
    assert set(tmp_path.rglob("*")) == paths


def test_restore_leaves_the_snapshot_that_it_reads_unchanged(classifier, backup_path, tmp_path):
    classifier.remove("grape")
    classifier.purge()
    snapshot = classifier.restore(backup_path)
    copy = shutil.copy(snapshot, tmp_path / "copy.db")
    classifier.restore(snapshot)
    assert snapshot.read_bytes() == copy.read_bytes()
