"""The codes, fields and undo flags of history entries, and the errors of undo, redo and delete."""

import pytest

from cil.runtime import DataError
from cil.runtime.store.history import describe_next_redo, describe_next_undo
from support.synthetic_states import add_example, open_state

FIG_HASH = f"{1:032x}"


@pytest.fixture
def state(tmp_path):
    state = open_state(tmp_path / "state.db")
    add_example(state, 1, "fig")
    return state


def get_flags(state, code):
    """Return `can_undo`, `can_redo` and `purged` of the latest history entry with `code`."""
    entry = next(entry for entry in reversed(state.get_history()) if entry.code == code)
    return entry.can_undo, entry.can_redo, entry.purged


@pytest.mark.parametrize(
    ("make_change", "code", "fields"),
    [
        (
            lambda state: add_example(state, 2, "kiwi"),
            "add_examples",
            {"count": 1, "labels": ["kiwi"], "negative": False, "domains": ["day"]},
        ),
        (
            lambda state: add_example(state, 2, ""),
            "add_examples",
            {"count": 1, "labels": [], "negative": True, "domains": []},
        ),
        (lambda state: state.remove_name("fig"), "remove_class", {"label": "fig", "count": 1}),
        (lambda state: state.remove_name("night", "domain"), "remove_domain", {"domain": "night", "count": 20}),
        (
            lambda state: state.delete_examples(FIG_HASH),
            "delete_examples",
            {"count": 1, "labels": ["fig"], "negative": False},
        ),
        (lambda state: state.change_name("fig", "it's"), "rename_class", {"old_name": "fig", "new_name": "it's"}),
        (lambda state: state.change_name("day", "x", "domain"), "rename_domain", {"old_name": "day", "new_name": "x"}),
        (lambda state: state.join_classes("fig", "egg"), "join_classes", {"name": "fig", "into": "egg"}),
        (lambda state: state.set_min_confidence(0.8), "set_calibration", {"threshold": None, "min_confidence": 0.8}),
        (lambda state: state.set_setting("a/b", b"1"), "set_setting", {"name": "a/b", "path": ["a", "b"]}),
    ],
)
def test_entry_has_a_code_and_names_what_changed(state, make_change, code, fields):
    make_change(state)
    entry = state.get_history()[-1]
    assert (entry.code, entry.fields) == (code, fields)


def test_undo_and_redo_toggle_the_flags(state):
    assert get_flags(state, "add_examples") == (True, False, False)
    state.undo_change()
    assert get_flags(state, "add_examples") == (False, True, False)
    assert describe_next_redo(state.read_catalog()).code == "add_examples"
    assert state.redo_change() == state.get_history()[0]
    assert get_flags(state, "add_examples") == (True, False, False)


@pytest.mark.parametrize(
    ("make_change", "code"),
    [
        (lambda state: state.remove_name("fig"), "remove_class"),
        (lambda state: state.delete_examples(FIG_HASH), "delete_examples"),
    ],
)
def test_purged_removal_cannot_be_undone(state, make_change, code):
    make_change(state)
    assert get_flags(state, code) == (True, False, False)
    state.purge_removed()
    assert get_flags(state, code) == (False, False, True)
    assert get_flags(state, "purge") == (False, False, False)
    assert describe_next_undo(state.read_catalog()) is None


def test_removal_of_a_bundles_class_can_be_undone_after_a_purge(state):
    add_example(state, 2, "egg")
    state.remove_name("egg")
    state.purge_removed()
    assert get_flags(state, "remove_class") == (True, False, False)


def test_changes_of_an_undone_merge_return_only_with_it_and_not_after_a_purge(state, tmp_path):
    receiver = open_state(tmp_path / "receiver.db")
    receiver.merge_state(state.path)
    receiver.undo_change()
    assert get_flags(receiver, "add_examples") == (False, False, False)
    assert get_flags(receiver, "merge") == (False, True, False)
    receiver.purge_removed()
    assert get_flags(receiver, "merge") == (False, False, True)


@pytest.mark.parametrize(
    ("call_store", "code"),
    [
        (lambda state: state.undo_change("0123"), "change_not_active"),
        (lambda state: [state.undo_change() for _ in range(3)], "nothing_to_undo"),
        (lambda state: state.redo_change(), "nothing_to_redo"),
        (lambda state: state.redo_change("0123"), "change_not_undone"),
        (lambda state: state.delete_examples("ffffff"), "example_not_found"),
        (lambda state: state.delete_examples("000000"), "example_ambiguous"),
    ],
)
def test_refusal_has_a_code(state, call_store, code):
    add_example(state, 2, "fig")
    with pytest.raises(DataError) as error:
        call_store(state)
    assert error.value.code == code


def test_undo_after_the_redo_of_an_older_change_reverts_that_change(state):
    older_id = state.get_history()[-1].id
    add_example(state, 2, "kiwi")
    newer_id = state.get_history()[-1].id
    state.undo_change(older_id)
    state.redo_change(older_id)
    assert [state.undo_change().id, state.undo_change().id] == [older_id, newer_id]
