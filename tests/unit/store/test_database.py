"""Opening and creating the SQLite file, and reading the catalog while the file is unavailable."""

import errno
import os
import warnings

import pytest

from cil.runtime import StateError
from cil.runtime.store.database import Database
from support.released_formats import FORMATS_DIRECTORY
from support.synthetic_states import add_example, open_state


def test_opening_a_database_uses_no_deprecated_call():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Database(FORMATS_DIRECTORY / "2/state.db", "state").read_metadata()


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_file_is_created_once_and_leaves_nothing_beside_it(tmp_path, monkeypatch, has_hard_links):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    database = Database(tmp_path / "state.db", "state")
    assert [database.create_file(), database.create_file()] == [True, False]
    assert list(tmp_path.iterdir()) == [database.path]
    database.verify()


def test_failed_creation_leaves_no_empty_file(tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(StateError, match="No space left"):
        Database(tmp_path / "state.db", "state").create_file()
    assert not list(tmp_path.iterdir())


def test_catalog_outlasts_its_file_and_changes_are_refused_until_it_returns(tmp_path):
    state = open_state(tmp_path / "state.db")
    add_example(state, 1, "fig")
    catalog = state.read_catalog()
    moved_path = state.path.rename(tmp_path / "moved.db")
    assert state.read_catalog() is catalog
    assert state.read_error.code == "state_missing"
    with pytest.raises(StateError):
        add_example(state, 2, "fig")
    assert not state.path.exists()
    moved_path.rename(state.path)
    state.read_catalog()
    assert state.read_error is None
