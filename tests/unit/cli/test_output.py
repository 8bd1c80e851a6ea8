"""The output formats that the commands share: CSV, and the codes of errors and warnings."""

import csv
import io

import pytest

from support.images import LABELS, make_image
from support.servers import write_video


def read_csv_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_csv_is_one_table_whose_labels_stay_text(run_cli, bundle_directory, dataset_directory):
    for old_name, new_name in (("apple", "=1+1"), ("bean", "007"), ("fig", 'a, "b"')):
        run_cli("rename", bundle_directory, old_name, new_name)
    result = run_cli("list", bundle_directory, "--csv")
    assert len(read_csv_rows(result)) == len(LABELS)
    assert {"'=1+1", "'007", 'a, "b"'} < {row["class"] for row in read_csv_rows(result)}
    assert "Encoder" in result.stderr
    (row,) = read_csv_rows(run_cli("classify", bundle_directory, dataset_directory / "bean/0.png", "--csv"))
    assert row["nearest"] == "'007"


def test_video_is_added_by_distinct_frames_and_classified_at_a_rate(run_cli, bundle_directory, tmp_path):
    frames = [make_image("grape", index) for index in [0] * 20 + [1] * 5 + [2] * 5]
    video = write_video(tmp_path / "clip.avi", frames, rate=10)
    assert run_cli("add", bundle_directory, "grape", video, "--json").json["added"] == 3
    rows = read_csv_rows(run_cli("classify", bundle_directory, video, "--rate", 1, "--csv"))
    assert [(row["time"], row["nearest"]) for row in rows] == [("0.0", "grape"), ("1.0", "grape"), ("2.0", "grape")]


def test_list_shows_the_path_and_the_example_count_of_the_state(run_cli, bundle_directory, dataset_directory):
    assert f"State: {bundle_directory}.state.db, 0 examples" in run_cli("list", bundle_directory).stdout
    run_cli("add", bundle_directory, "grape", dataset_directory / "fig/0.png")
    assert f"State: {bundle_directory}.state.db, 1 example" in run_cli("list", bundle_directory).stdout


def test_unreadable_file_has_a_code_in_json_and_on_stderr(run_cli, bundle_directory, tmp_path):
    path = tmp_path / "bad.jpg"
    path.touch()
    result = run_cli("classify", bundle_directory, path, "--json", exit_code=1)
    assert result.json.keys() == {"path", "error", "code"}
    assert (result.json["path"], result.json["code"]) == (str(path), "image_empty")
    assert result.stderr.splitlines()[0] == f"Error: [image_empty] {result.json['error']}"


def test_fatal_error_is_one_line_with_its_code(run_cli, bundle_directory):
    result = run_cli("remove", bundle_directory, "grape", exit_code=1)
    assert result.stderr.startswith("Error: [class_not_found] ")
    assert result.stderr.count("\n") == 1
    assert not result.stdout


def test_fatal_error_is_also_a_json_line_with_the_json_option(run_cli, bundle_directory):
    error = run_cli("examples", bundle_directory, "grape", "--json", exit_code=1).json
    assert (error["code"], error["fields"]["name"]) == ("class_not_found", "grape")


def test_control_characters_in_an_error_are_escaped(run_cli, tmp_path):
    message = run_cli("list", tmp_path / "a\nb\x1b[2J", exit_code=1).stderr
    assert r"a\nb\x1b[2J" in message


def test_logged_warning_has_its_code(run_cli, bundle_directory, dataset_directory, tmp_path):
    result = run_cli("classify", bundle_directory, dataset_directory / "fig/0.png", "--state", tmp_path / "new.db")
    assert result.stderr.startswith("Warning: [state_not_created] ")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["frobnicate"], "invalid_usage"),
        (["list"], "missing_argument"),
        (["list", "shop", "--verbose"], "unknown_option"),
        (["list", "shop", "--csv", "--json"], "conflicting_options"),
        (["classify", "shop", "a.jpg", "--threads", "0"], "invalid_option_value"),
        (["suggest", "shop", "a.jpg", "--rate", "0"], "invalid_option_value"),
        (["add", "shop", "mug"], "missing_argument"),
        (["add", "shop", "mug", "--from", "data"], "conflicting_options"),
        (["add", "shop", "--none", "a.jpg", "--domain", "night"], "conflicting_options"),
        (["remove", "shop"], "missing_argument"),
        (["remove", "shop", "mug", "--none"], "conflicting_options"),
        (["export", "--out", "shop"], "missing_argument"),
        (["export", "run", "--out", "shop", "--encoder", "clip-b32"], "conflicting_options"),
        (["calibrate", "shop"], "missing_argument"),
        (["calibrate", "shop", "data", "--reset"], "conflicting_options"),
        (["eval", "shop", "data", "--against-state", "a.db"], "missing_argument"),
        (["watch", "shop", "0", "--empty", "--teach", "mug"], "conflicting_options"),
    ],
)
def test_usage_error_shows_the_syntax_and_its_code(run_cli, arguments, code):
    lines = run_cli(*arguments, exit_code=2).stderr.splitlines()
    assert lines[0].startswith("Usage: cil ")
    assert lines[-1].startswith(f"Error: [{code}] ")


def test_no_arguments_print_the_help(run_cli):
    message = run_cli(exit_code=2).stderr
    assert "Commands:" in message
    assert "Error" not in message
