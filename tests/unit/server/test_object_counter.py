"""Object counts through renames, restarts, failures and restores."""

import sqlite3
from contextlib import ExitStack, closing

import pytest

from cil.runtime import Classifier, Prediction
from cil.runtime.camera import TrackPrediction
from cil.runtime.server.events import EventBus
from cil.runtime.server.model_manager import ModelManager
from cil.runtime.server.object_counter import ObjectCounter
from cil.runtime.video.layout import Layout
from support.images import make_image

BOX = (0, 0, 9, 9)
LAYOUT = Layout.from_options({"belt": BOX}, find=True)


@pytest.fixture
def start_counter(bundle_directory):
    """A function that returns a counter and its classifier, as a newly started server has them."""
    with ExitStack() as stack:

        def create_counter(layout=LAYOUT, **options):
            models = ModelManager(
                lambda state: Classifier.load(bundle_directory, state, backend="cpu", **options), bundle_directory
            )
            stack.callback(models.close)
            counter = ObjectCounter("door", models, EventBus())
            counter.set_layout(layout)
            return counter, models.current

        yield create_counter


def count_labels(counter, *labels):
    for label in labels:
        counter.count_track(TrackPrediction("door", "belt", 1, 5, 0, 1, BOX, Prediction(label, 1, "", ()), ()), LAYOUT)


def get_labels(counter, region="belt"):
    return counter.get_counts()[region].labels


def test_counts_and_their_start_time_survive_a_restart(start_counter):
    counter, _ = start_counter()
    start_time = counter.get_counts()["belt"].since
    count_labels(counter, "fig", "egg", "fig", None)
    counter.save_counts()
    counts = start_counter()[0].get_counts()["belt"]
    assert (counts.since, counts.total, counts.unknown, counts.labels) == (start_time, 4, 1, {"fig": 2, "egg": 1})


def test_counts_follow_a_rename_a_join_and_its_undo(start_counter):
    counter, classifier = start_counter()
    count_labels(counter, "fig", "egg")
    classifier.rename("fig", "plum")
    classifier.refresh_model()
    count_labels(counter, "plum", "fig")  # The second was classified just before the rename.
    assert get_labels(counter) == {"plum": 3, "egg": 1}
    classifier.join("egg", "plum")
    classifier.refresh_model()
    assert get_labels(counter) == {"plum": 4}
    classifier.undo()
    classifier.refresh_model()
    assert get_labels(counter) == {"plum": 3, "egg": 1}


def test_a_purge_leaves_the_count_and_no_trace_of_the_name(start_counter):
    counter, classifier = start_counter()
    classifier.add("confidential", make_image("kiwi", 0))
    count_labels(counter, "confidential")
    counter.save_counts()
    classifier.remove("confidential")
    classifier.purge()
    classifier.refresh_model()
    assert get_labels(counter) == {"(removed class)": 1}
    assert b"confidential" not in classifier.store.path.read_bytes()


def test_counting_writes_nothing_until_a_save_and_a_save_is_no_change(start_counter):
    counter, classifier = start_counter()
    classifier.rename("egg", "yolk")
    catalog = classifier.store.read_catalog()
    content = classifier.store.path.read_bytes()
    count_labels(counter, "fig")
    assert classifier.store.path.read_bytes() == content
    counter.save_counts()
    assert classifier.store.read_catalog() is catalog

    modification_time = classifier.store.path.stat().st_mtime_ns
    counter.save_counts()
    assert classifier.store.path.stat().st_mtime_ns == modification_time


def test_a_camera_that_counted_nothing_creates_no_state(start_counter):
    counter, classifier = start_counter()
    counter.save_counts()
    assert not classifier.store.path.exists()


def test_a_region_that_the_command_line_renames_keeps_its_counts(start_counter):
    counter, _ = start_counter()
    count_labels(counter, "fig")
    counter.save_counts()
    counter, _ = start_counter(Layout.from_options({"line": BOX, "other": (1, 1, 5, 5)}, find=True))
    assert (get_labels(counter, "line"), get_labels(counter, "other")) == ({"fig": 1}, {})


def test_two_processes_lose_none_of_each_others_counts(start_counter):
    counters = [start_counter()[0], start_counter()[0]]
    for counter in counters:
        count_labels(counter, "fig")
    for counter in counters:
        counter.save_counts()
    assert get_labels(start_counter()[0]) == {"fig": 2}


def test_a_reset_is_durable_at_once_and_sets_the_start_time(start_counter):
    counter, _ = start_counter()
    start_time = counter.get_counts()["belt"].since
    count_labels(counter, "fig")
    counter.save_counts()
    counter.reset_counts()
    counts = start_counter()[0].get_counts()["belt"]
    assert counts.total == 0
    assert counts.since == counter.get_counts()["belt"].since > start_time


def test_counts_wait_for_a_lost_state_and_do_not_recreate_it(start_counter, tmp_path):
    counter, classifier = start_counter()
    classifier.rename("egg", "yolk")
    classifier.refresh_model()
    path = classifier.store.path
    count_labels(counter, "fig")
    path.rename(tmp_path / "away")
    counter.save_counts()
    assert counter.save_error.code == "counts_not_saved"
    assert not path.exists()

    (tmp_path / "away").rename(path)
    counter.save_counts()
    assert counter.save_error is None
    assert get_labels(start_counter()[0]) == {"fig": 1}


def test_a_restore_does_not_rewind_the_counts(start_counter, tmp_path):
    counter, classifier = start_counter()
    classifier.rename("egg", "yolk")
    classifier.backup(tmp_path / "backup.db")
    count_labels(counter, "fig")
    counter.save_counts()
    classifier.restore(tmp_path / "backup.db")
    assert get_labels(start_counter()[0]) == {"fig": 1}


def test_a_read_only_server_counts_from_zero_and_writes_nothing(start_counter):
    counter, classifier = start_counter()
    count_labels(counter, "fig")
    counter.save_counts()
    content = classifier.store.path.read_bytes()
    replica, _ = start_counter(read_only=True)
    count_labels(replica, "egg")
    replica.save_counts()
    assert get_labels(replica) == {"egg": 1}
    assert classifier.store.path.read_bytes() == content


def test_a_corrupt_record_is_reported_and_counts_from_zero(start_counter, caplog):
    counter, classifier = start_counter()
    count_labels(counter, "fig")
    counter.save_counts()
    with closing(sqlite3.connect(classifier.store.path)) as connection, connection:
        connection.execute("UPDATE counts SET crc = crc + 1")
    assert get_labels(start_counter()[0]) == {}
    assert "counts_corrupt" in [getattr(record, "code", None) for record in caplog.records]
