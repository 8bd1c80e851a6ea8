"""Idempotency records commit with their change, are bounded in number, and keep nothing of purged data."""

import base64

import pytest

from cil.runtime import NotFoundError, StateError
from cil.runtime.store import idempotency
from cil.runtime.store.idempotency import DuplicateRequestError, RequestRecord, bind_request
from cil.runtime.store.writer import Writer
from support.synthetic_states import add_example, open_state


@pytest.fixture
def state(tmp_path):
    state = open_state(tmp_path / "state.db")
    add_example(state, 1, "fig")
    add_example(state, 2, "kiwi")
    return state


def list_state_labels(state):
    return [example.label for example in state.list_examples()]


def test_undo_that_is_retried_after_a_restart_is_applied_once(state):
    with bind_request("key", "undo"):
        state.undo_change()
    restarted = open_state(state.path)
    with bind_request("key", "undo"), pytest.raises(DuplicateRequestError):
        restarted.undo_change()
    assert list_state_labels(restarted) == ["fig"]
    assert restarted.get_request("key") == RequestRecord("undo", restarted.get_history()[-1].id)


def test_refused_request_leaves_no_record(state):
    with bind_request("key", "undo"), pytest.raises(NotFoundError):
        state.undo_change("0123")
    assert state.get_request("key") is None


def test_change_is_rolled_back_if_its_record_cannot_be_written(state, monkeypatch):
    def fail_write(*_):
        raise StateError("The disk is full.")

    monkeypatch.setattr(Writer, "write_request", fail_write)
    with bind_request("key", "undo"), pytest.raises(StateError):
        state.undo_change()
    assert list_state_labels(state) == ["fig", "kiwi"]


def test_request_with_two_changes_records_the_first(state):
    with bind_request("key", "add"):
        change_id = add_example(state, 3, "lime")
        add_example(state, 4, "lime")
    assert state.get_request("key").change_id == change_id


def test_saved_response_is_returned_and_does_not_change_the_catalog(state):
    with bind_request("key", "add"):
        change_id = add_example(state, 3, "lime")
    catalog = state.read_catalog()
    state.save_response("key", "add", b"response")
    assert state.get_request("key") == RequestRecord("add", change_id, b"response")
    assert state.read_catalog() is catalog


def test_saving_a_response_creates_no_state(tmp_path):
    open_state(tmp_path / "state.db").save_response("key", "merge", b"response")
    assert not list(tmp_path.iterdir())


def test_oversized_response_is_left_out(state):
    state.save_response("key", "add", bytes(idempotency.MAX_RESPONSE_BYTES + 1))
    assert state.get_request("key") == RequestRecord("add")


def test_only_the_newest_records_are_kept(state, monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_RECORD_COUNT", 3)
    for key in "abcde":
        state.save_response(key, "request", b"")
    assert [key for key in "abcde" if state.get_request(key)] == ["c", "d", "e"]


def test_purge_erases_fingerprints_and_responses_but_keeps_the_keys_used(state):
    with bind_request("secret key", "secret fingerprint"):
        change_id = add_example(state, 3, "secret")
    state.save_response("secret key", "secret fingerprint", b"secret")
    assert base64.b64encode(b"secret") in state.path.read_bytes()
    state.remove_name("secret")
    state.purge_removed()
    state.save_response("secret key", "secret fingerprint", b"secret")
    assert state.get_request("secret key") == RequestRecord(None, change_id)
    assert b"secret" not in state.path.read_bytes()
    assert base64.b64encode(b"secret") not in state.path.read_bytes()


def test_merge_does_not_import_records(state, tmp_path):
    state.save_response("key", "request", b"")
    receiver = open_state(tmp_path / "receiver.db")
    receiver.merge_state(state.path)
    assert receiver.get_request("key") is None
