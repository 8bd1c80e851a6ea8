"""A bundle uses `BUNDLE.state.db` or the state that is passed, and stops where that choice may be wrong."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest

from cil.runtime import Classifier, StateError
from support.images import LABELS, make_images

pytestmark = pytest.mark.usefixtures("artifacts_directory")


def add_class(bundle, label="grape", state=None):
    """Add three examples of `label` to the state of `bundle`, and return the state's path."""
    with Classifier.load(bundle, state, "cpu") as classifier:
        classifier.add(label, make_images(label, range(3)))
        return Path(classifier.contents().state)


def load_labels(bundle, state=None):
    with Classifier.load(bundle, state, "cpu") as classifier:
        return classifier.labels


def capture_load_error(bundle, state=None):
    with pytest.raises(StateError) as error:
        load_labels(bundle, state)
    return error.value


@pytest.fixture
def new_version(bundle_directory, tmp_path):
    """A bundle with no state, beside an earlier version whose state has "grape". Its path needs shell quoting."""
    directory = tmp_path / "the shop's"
    add_class(shutil.copytree(bundle_directory, directory / "shop-v1"))
    return shutil.copytree(bundle_directory, directory / "shop-v2")


@pytest.mark.parametrize(
    ("first_name", "second_name"), [("cam-192.168.1.20", "cam-192.168.1.21"), ("aisle-3-1", "aisle-7-2")]
)
def test_commands_on_a_sibling_bundle_leave_the_first_state_untouched(
    run_cli, bundle_directory, tmp_path, first_name, second_name
):
    state = add_class(shutil.copytree(bundle_directory, tmp_path / first_name))
    content = state.read_bytes()
    second = shutil.copytree(bundle_directory, tmp_path / second_name)
    run_cli("remove", second, "grape", exit_code=1)
    run_cli("purge", second, exit_code=1)
    run_cli("init", second)
    run_cli("remove", second, "fig")
    run_cli("purge", second)
    assert state.read_bytes() == content


@pytest.mark.parametrize(
    ("old_name", "new_name", "transfer_bundle"),
    [
        ("shop-v1", "shop-v2", shutil.copytree),
        ("shop", "shop_2031-05-17", shutil.copytree),
        ("shop", "market", shutil.move),
    ],
)
def test_renamed_or_versioned_bundle_stops_and_names_the_candidate(
    bundle_directory, tmp_path, old_name, new_name, transfer_bundle
):
    old = bundle_directory.rename(tmp_path / old_name)
    state = add_class(old)
    transfer_bundle(old, tmp_path / new_name)
    error = capture_load_error(tmp_path / new_name)
    assert (error.code, error.fields["candidates"]) == ("state_ambiguous", [str(state)])


@pytest.mark.parametrize(("old_name", "new_name"), [("shop", "market"), ("camera-1", "camera-2")])
def test_copy_under_an_unrelated_name_starts_empty_and_mentions_the_sibling(
    run_cli, bundle_directory, tmp_path, old_name, new_name
):
    old = bundle_directory.rename(tmp_path / old_name)
    state = add_class(old)
    result = run_cli("list", shutil.copytree(old, tmp_path / new_name), "--json")
    assert result.json["state_examples"] == 0
    assert f"--state {state}" in result.stderr


def test_every_candidate_is_named(bundle_directory, tmp_path):
    states = [add_class(bundle_directory, state=tmp_path / f"bundle-v{version}.state.db") for version in (1, 2)]
    assert capture_load_error(bundle_directory).fields["candidates"] == list(map(str, states))


def test_printed_option_uses_the_earlier_state(run_cli, new_version):
    option = re.search(r"--state .*", run_cli("list", new_version, exit_code=1).stderr)[0]
    assert run_cli("list", new_version, "--json", *shlex.split(option)).json["state_examples"] == 3


def test_printed_command_starts_a_new_state(run_cli, new_version):
    command = re.search(r"cil init .*", run_cli("list", new_version, exit_code=1).stderr)[0]
    run_cli(*shlex.split(command)[1:])
    result = run_cli("list", new_version, "--json")
    assert (result.json["state"], result.json["state_examples"]) == (f"{new_version}.state.db", 0)
    assert not result.stderr


def test_printed_python_arguments_use_the_earlier_state_or_start_a_new_one(new_version):
    arguments = re.findall(r"state=(.*)\)", str(capture_load_error(new_version)))
    earlier_state, new_state = map(ast.literal_eval, arguments)
    assert load_labels(new_version, earlier_state) == [*LABELS, "grape"]
    add_class(new_version, "hazel", new_state)
    assert load_labels(new_version) == [*LABELS, "hazel"]


def test_init_leaves_an_existing_state_unchanged(run_cli, bundle_directory):
    state = add_class(bundle_directory)
    content = state.read_bytes()
    run_cli("init", bundle_directory)
    assert state.read_bytes() == content


@pytest.mark.parametrize(("command", "name"), [("merge", "device2.state.db"), ("restore", "backup.state.db")])
def test_merge_and_restore_fill_the_default_state_from_a_file_beside_the_bundle(
    run_cli, bundle_directory, tmp_path, command, name
):
    source = add_class(bundle_directory).rename(tmp_path / name)
    content = source.read_bytes()
    run_cli(command, bundle_directory, source)
    assert add_class(bundle_directory, "hazel") == tmp_path / "bundle.state.db"
    assert load_labels(bundle_directory) == [*LABELS, "grape", "hazel"]
    assert source.read_bytes() == content


def test_copy_of_an_empty_bundle_never_adopts_the_state_of_a_deleted_copy(run_cli, empty_bundle_directory, tmp_path):
    door = shutil.copytree(empty_bundle_directory, tmp_path / "door")
    add_class(door)
    shutil.rmtree(door)
    coins = shutil.copytree(empty_bundle_directory, tmp_path / "coins")
    assert capture_load_error(coins).code == "state_ambiguous"
    run_cli("init", coins)
    assert load_labels(coins) == []


@pytest.mark.slow
def test_separately_exported_empty_bundle_ignores_an_orphaned_state(empty_bundle_directory, tiny_encoder, tmp_path):
    from cil.export import export

    add_class(empty_bundle_directory)
    shutil.rmtree(empty_bundle_directory)
    export(None, tmp_path / "birds", encoder=tiny_encoder, precisions=("int8",))
    assert load_labels(tmp_path / "birds") == []


def test_named_state_that_does_not_exist_is_reported_and_not_created(bundle_directory, tmp_path, caplog):
    load_labels(bundle_directory, tmp_path / "typo.db")
    assert [record.code for record in caplog.records] == ["state_not_created"]
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.parametrize(
    ("create_entry", "code"),
    [
        (Path.touch, "state_empty"),
        (lambda path: path.symlink_to(path.with_name("unmounted") / "state.db"), "state_dangling_link"),
        (Path.mkdir, "state_unusable"),
    ],
    ids=["empty", "dangling", "directory"],
)
def test_state_path_that_holds_no_database_is_an_error(run_cli, bundle_directory, tmp_path, create_entry, code):
    create_entry(tmp_path / "bundle.state.db")
    run_cli("list", bundle_directory, exit_code=1)
    run_cli("remove", bundle_directory, "fig", exit_code=1)
    assert capture_load_error(bundle_directory).code == code


def test_state_below_a_dangling_directory_link_is_an_error(bundle_directory, tmp_path):
    (tmp_path / "data").symlink_to(tmp_path / "unmounted")
    assert capture_load_error(bundle_directory, tmp_path / "data/state.db").code == "state_dangling_link"


@pytest.mark.parametrize("subdirectory", ["", "models"])
@pytest.mark.parametrize("is_relative", [False, True])
def test_state_that_a_changed_link_left_behind_is_an_error(
    bundle_directory, tmp_path, monkeypatch, subdirectory, is_relative
):
    for release in ("1", "2"):
        shutil.copytree(bundle_directory, tmp_path / "releases" / release / subdirectory / "shop")
    link = tmp_path / "current"
    link.symlink_to(tmp_path / "releases/1" / subdirectory)
    add_class(link / "shop")
    link.unlink()
    link.symlink_to(tmp_path / "releases/2" / subdirectory)
    if is_relative:
        monkeypatch.chdir(link)
        monkeypatch.setenv("PWD", str(link))
    error = capture_load_error("shop" if is_relative else link / "shop")
    assert error.fields["candidates"] == [str(tmp_path / "releases/1" / subdirectory / "shop.state.db")]


def test_bundle_below_a_link_warns_that_it_has_no_state(bundle_directory, tmp_path, caplog):
    shutil.copytree(bundle_directory, tmp_path / "releases/1/shop")
    (tmp_path / "current").symlink_to("releases/1")
    load_labels(tmp_path / "current/shop")
    assert [record.code for record in caplog.records] == ["state_behind_link"]


def test_state_of_a_bundle_that_is_a_link_stays_beside_the_link(bundle_directory, tmp_path):
    link = tmp_path / "shop"
    link.symlink_to(shutil.copytree(bundle_directory, tmp_path / "releases/1"))
    add_class(link)
    link.unlink()
    link.symlink_to(shutil.copytree(bundle_directory, tmp_path / "releases/2"))
    assert "grape" in load_labels(link)
