"""The poller that loads the changes of other processes."""

import gc
import queue
import threading

import pytest

from cil.runtime import Classifier
from support.images import make_images

TIMEOUT_SECONDS = 30


@pytest.fixture
def notifications(classifier):
    """A queue of the (model, error) pairs that a listener on `classifier` receives."""
    received = queue.Queue()
    classifier.add_listener(lambda model, error: received.put((model, error)))
    return received


def wait_for_model(notifications, predicate):
    """Return the first notified model that satisfies `predicate`. Creating the state file may notify earlier."""
    while True:
        model, error = notifications.get(timeout=TIMEOUT_SECONDS)
        assert error is None
        if predicate(model):
            return model


def test_listener_receives_the_change_of_another_instance(classifier, notifications, bundle_directory):
    with Classifier.load(bundle_directory, backend="cpu") as other:
        other.add("grape", make_images("grape"))
    model = wait_for_model(notifications, lambda model: "grape" in model.catalog.labels)
    assert classifier.model is model


def test_listener_receives_a_settings_change_of_its_own_instance(classifier, notifications):
    classifier.set_setting("name", b"value")
    model = wait_for_model(notifications, lambda model: "name" in model.catalog.settings)
    assert classifier.model is model


def test_listener_receives_the_error_of_a_lost_state_and_the_recovery(classifier, notifications, tmp_path):
    classifier.rename("fig", "figue")
    wait_for_model(notifications, lambda model: "figue" in model.catalog.labels)
    classifier.backup(tmp_path / "backup.db")
    classifier.store.database.path.unlink()
    model, error = notifications.get(timeout=TIMEOUT_SECONDS)
    assert error.code == "state_missing"
    assert "figue" in model.catalog.labels
    (tmp_path / "backup.db").rename(classifier.store.database.path)
    _, error = notifications.get(timeout=TIMEOUT_SECONDS)
    assert error is None


def test_failing_listener_does_not_stop_the_poller(classifier):
    received = queue.Queue()

    def raise_error(model, error):
        received.put((model, error))
        raise RuntimeError("listener failure")

    classifier.add_listener(raise_error)
    for name in ("first", "second"):
        classifier.set_setting(name, b"value")
        assert wait_for_model(received, lambda model, name=name: name in model.catalog.settings) is classifier.model


def test_poller_thread_ends_when_the_classifier_is_unreferenced(bundle_directory):
    earlier_threads = set(threading.enumerate())
    classifier = Classifier.load(bundle_directory, backend="cpu")
    (thread,) = (thread for thread in set(threading.enumerate()) - earlier_threads if "poller" in thread.name)
    del classifier
    gc.collect()
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()
