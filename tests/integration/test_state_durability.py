"""The state survives kills, full disks and concurrent processes, and is never overwritten when it is corrupt."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from cil.export import export
from cil.runtime import Classifier, StateError
from cil.runtime.learning import model_cache
from cil.runtime.store.backup import create_snapshot
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.database import Database
from cil.runtime.store.run import RunStore
from cil.runtime.store.state import State
from cil.runtime.store.writer import Writer
from cil.trainer import train
from support.corruption import execute_sql
from support.encoders import write_tiny_encoder
from support.images import LABELS, make_image, make_images, write_dataset
from support.stores import get_state_path

# Adds classes until it is killed or a file reaches the size limit, and prints each label when its add returns.
WRITER_SCRIPT = """
import itertools, resource, signal, sys
from cil.runtime import Classifier, StateError
from support.images import make_images

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
with Classifier.load(sys.argv[1], backend="cpu", threads=1) as classifier:
    for index in itertools.count():
        label = f"{sys.argv[2]}-{index}"
        try:
            classifier.add(label, make_images(label, range(3)))
        except StateError as error:
            sys.exit(str(error))
        print(label, flush=True)
"""


def start_writer(bundle, prefix, max_file_size=2**40):
    command = [sys.executable, "-c", WRITER_SCRIPT, bundle, prefix, str(max_file_size)]
    tests_directory = Path(__file__).parents[1]
    return subprocess.Popen(command, cwd=tests_directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def count_state_examples(bundle):
    with Classifier.load(bundle) as classifier:
        return {row.label: row.taught for row in classifier.contents().classes if row.taught}


def remove_and_purge(store, label):
    store.remove_name(label)
    store.purge_removed()


def run_before_first_call(monkeypatch, owner, name, action):
    """Run `action` just before the first call of the method `name` of `owner`, as another process might."""
    method = getattr(owner, name)

    def call_after_action(*arguments, **options):
        monkeypatch.setattr(owner, name, method)
        action()
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, call_after_action)


@pytest.mark.slow
def test_killed_writer_loses_nothing_that_was_acknowledged(bundle_directory):
    acknowledged = set()
    generator = random.Random(0)
    for attempt in range(int(os.environ.get("CIL_TEST_KILLS", 8))):
        process = start_writer(bundle_directory, str(attempt))
        acknowledged.add(process.stdout.readline().strip())
        time.sleep(generator.uniform(0, 0.06))
        process.kill()
        acknowledged.update(process.communicate()[0].split())
        counts = count_state_examples(bundle_directory)
        assert acknowledged <= counts.keys()
        assert set(counts.values()) == {3}


@pytest.mark.slow
def test_full_disk_loses_nothing_that_was_acknowledged(bundle_directory):
    acknowledged, error = start_writer(bundle_directory, "a", max_file_size=400_000).communicate()
    assert "Its previous content is unchanged" in error
    assert "Traceback" not in error
    assert acknowledged
    assert count_state_examples(bundle_directory) == dict.fromkeys(acknowledged.split(), 3)


@pytest.mark.slow
def test_examples_from_another_process_are_loaded(classifier, bundle_directory, tmp_path):
    dataset = write_dataset(tmp_path / "data", ["grape"])
    subprocess.run([Path(sys.executable).with_name("cil"), "add", bundle_directory, "--from", dataset], check=True)
    for _ in range(200):
        if "grape" in classifier.labels:
            break
        time.sleep(0.05)
    assert classifier.classify(make_image("grape", 20)).label == "grape"


def test_concurrent_writers_create_and_share_one_state(classifier, bundle_directory):
    labels = [f"c{index}" for index in range(12)]
    with Classifier.load(bundle_directory) as other, ThreadPoolExecutor(6) as pool:
        futures = [
            pool.submit((classifier, other)[index % 2].add, label, make_images(label, range(3)))
            for index, label in enumerate(labels)
        ]
        assert [future.result().added for future in futures] == [3] * 12
    assert count_state_examples(bundle_directory) == dict.fromkeys(labels, 3)


def test_classification_neither_waits_for_an_add_nor_sees_half_of_it(classifier):
    expected = classifier.classify(make_image("grape", 20))
    state = get_state_path(classifier)
    is_halfway = threading.Event()
    may_continue = threading.Event()

    def generate_images():
        yield from make_images("grape", range(4))
        is_halfway.set()
        may_continue.wait()
        yield from make_images("grape", range(4, 8))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(classifier.add, "grape", generate_images())
        is_halfway.wait()
        with closing(sqlite3.connect(state)) as connection:
            connection.execute("BEGIN EXCLUSIVE")  # Another process holds this lock while it commits.
            prediction = classifier.classify(make_image("grape", 20))
        may_continue.set()
    assert prediction == expected
    assert future.result().added == 8


def test_purge_leaves_no_name_crop_or_vector_in_any_file(run_cli, classifier, bundle_directory, tmp_path):
    dataset = write_dataset(tmp_path / "data", ["secret face"], range(3))
    (dataset / "secret face/0.png").rename(dataset / "secret face/secret file.png")
    classifier.add_folder(dataset)
    classifier.rename("secret face", "secret name")
    classifier.add("grape", make_images("grape"))
    database = classifier.store.database
    example_hash = classifier.examples("secret name")[0].hash
    (vector,) = database.read_vectors([(example_hash, classifier.bundle.spec.digest)]).values()
    traces = [b"secret", classifier.picture(example_hash)[700:764], vector.tobytes()[:64]]
    create_snapshot(database)
    classifier.remove("secret name")
    assert all(trace in database.path.read_bytes() for trace in traces)
    assert "3 examples" in run_cli("purge", bundle_directory).stdout
    assert not any(trace in path.read_bytes() for path in tmp_path.glob("bundle.state*") for trace in traces)
    assert count_state_examples(bundle_directory) == {"grape": 8}
    assert "cannot be undone" in run_cli("undo", bundle_directory, exit_code=1).stderr


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"x" * 100 + content[100:],
        lambda content: content.replace(b'"grape"', b'"grope"', 1),
        lambda content: content[:4096] + bytes(len(content) - 4096),
    ],
    ids=["truncated", "header", "record", "zeroed"],
)
def test_corrupt_state_is_not_modified(run_cli, classifier, bundle_directory, dataset_directory, corrupt_content):
    classifier.add("grape", make_images("grape"))
    state = get_state_path(classifier)
    classifier.close()
    content = corrupt_content(state.read_bytes())
    state.write_bytes(content)
    error = run_cli("add", bundle_directory, "hazel", dataset_directory / "fig", exit_code=1).stderr
    assert "bundle.state.db is corrupt" in error
    assert "backup" in error
    assert state.read_bytes() == content


def test_corrupt_crop_is_detected(classifier):
    classifier.add("grape", make_image("grape", 0))
    example_hash = classifier.examples()[0].hash
    state = get_state_path(classifier)
    state.write_bytes(state.read_bytes().replace(classifier.picture(example_hash)[700:710], bytes(10)))
    with pytest.raises(StateError, match="checksum"):
        classifier.picture(example_hash)


@pytest.mark.parametrize(("name", "code"), [("run/run.db", "not_a_database"), ("bundle/s.db", "state_inside_bundle")])
def test_unsuitable_state_path_is_refused(bundle_directory, run_directory, tmp_path, name, code):
    with pytest.raises(StateError) as error:
        Classifier.load(bundle_directory, tmp_path / name)
    assert error.value.code == code


def test_state_of_a_newer_format_is_refused(run_cli, bundle_directory, tmp_path):
    run_cli("remove", bundle_directory, "fig")
    execute_sql(tmp_path / "bundle.state.db", "PRAGMA user_version = 99")
    assert "format 99" in run_cli("list", bundle_directory, exit_code=1).stderr


def test_read_only_classifier_does_not_write(bundle_directory, tmp_path):
    with Classifier.load(bundle_directory, read_only=True) as classifier, pytest.raises(StateError) as error:
        classifier.add("grape", make_images("grape"))
    assert error.value.code == "state_read_only"
    assert not (tmp_path / "bundle.state.db").exists()


def test_undone_change_is_redone_once(run_cli, bundle_directory):
    run_cli("remove", bundle_directory, "fig")
    run_cli("undo", bundle_directory)
    assert "remove class 'fig'" in run_cli("redo", bundle_directory).stdout
    assert "fig" not in [row["label"] for row in run_cli("list", bundle_directory, "--json").json["classes"]]
    assert "Nothing to redo" in run_cli("redo", bundle_directory, exit_code=1).stderr


def test_add_skips_the_images_that_another_process_purges_meanwhile(
    classifier, bundle_directory, tmp_path, monkeypatch
):
    classifier.add_folder(write_dataset(tmp_path / "data", ["grape"], range(4)))
    other = State(Bundle(bundle_directory))
    run_before_first_call(monkeypatch, Writer, "lock_database", lambda: remove_and_purge(other, "grape"))
    lesson = classifier.add_folder(write_dataset(tmp_path / "data", ["grape"], range(6)))
    assert lesson.added == 2
    assert (lesson.warnings[0].code, lesson.warnings[0].fields) == ("examples_skipped", {"count": 4})
    with Classifier.load(bundle_directory) as reloaded:
        assert [example.has_picture for example in reloaded.examples()] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("method", [(Database, "read_crop"), (Writer, "lock_database")], ids=["reading", "writing"])
def test_purge_is_not_reverted_by_a_process_that_re_embeds_the_crops(
    classifier, bundle_directory, tmp_path, monkeypatch, method
):
    for label in ("grape", "hazel"):
        classifier.add(label, make_images(label, range(3)))
    classifier.close()
    (tmp_path / "encoder").mkdir()
    write_tiny_encoder(tmp_path / "encoder", seed=1, size=48)
    export(None, bundle_directory, encoder=f"local-dir:{tmp_path / 'encoder'}", precisions=("int8",))
    run_before_first_call(monkeypatch, *method, lambda: remove_and_purge(State(Bundle(bundle_directory)), "grape"))
    with Classifier.load(bundle_directory) as device:
        database = device.store.database
        assert device.labels == ["hazel"]
        assert not database.list_snapshots()
        assert {key[0] for key in database.list_vector_keys()} == {example.hash for example in device.examples()}


@pytest.mark.slow
def test_purge_takes_nothing_from_a_training_in_progress(run_directory, tmp_path, monkeypatch):
    run = RunStore(run_directory)
    # By this call, the training has flushed its vectors to the file, and no change refers to them yet.
    run_before_first_call(monkeypatch, RunStore, "open_transaction", lambda: remove_and_purge(run, "apple"))
    assert train(write_dataset(tmp_path / "more", ["grape"]), run_directory).lesson.added == 8
    assert model_cache.ModelCache(run).model.scorer.head.labels == [*LABELS[1:], "grape"]
    assert len(run.database.list_vector_keys()) == 48


@pytest.mark.slow
def test_export_that_is_terminated_or_killed_leaves_no_directory(
    run_cli, run_directory, bundle_directory, tmp_path, monkeypatch
):
    paths = set(tmp_path.iterdir())
    (tmp_path / ".bundle.partial").mkdir()
    (tmp_path / ".bundle.partial/tensors").touch()
    monkeypatch.setattr("cil.export.exporter.check_parity", lambda *_: signal.raise_signal(signal.SIGTERM))
    run_cli("export", run_directory, "--out", bundle_directory, "--precision", "int8", exit_code=143)
    assert set(tmp_path.iterdir()) == paths


def test_checkpoint_saves_reads_gives_the_same_scores_and_is_purged(classifier, bundle_directory, monkeypatch):
    def count_checkpoints():
        return execute_sql(get_state_path(classifier), "SELECT count(*) FROM checkpoints")[0][0]

    monkeypatch.setattr(model_cache, "MIN_CHECKPOINT_EXAMPLES", 12)
    for label in ("grape", "hazel"):
        classifier.add(label, make_images(label))
    classifier.add("grape", make_image("grape", 9))
    classifier.rename("hazel", "nut")
    probes = [make_image(label, 20) for label in ("grape", "hazel", "fig")]
    expected_scores = [prediction.score for prediction in classifier.classify_many(probes)]
    with Classifier.load(bundle_directory, backend="cpu") as reloaded:
        assert count_checkpoints() == 1
        assert reloaded.model_cache._accumulator.unsaved_count == 9
        scores = [prediction.score for prediction in reloaded.classify_many(probes)]
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    remove_and_purge(classifier.store, "nut")
    assert count_checkpoints() == 0
