"""The runs, bundles and states of earlier releases still open, with the same contents, labels and scores."""

import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from cil.export import export
from cil.runtime import Classifier
from cil.runtime.store.bundle import BUNDLE_FORMAT, Bundle
from cil.runtime.store.database import DATABASE_FORMAT
from cil.runtime.store.run import RunStore
from cil.runtime.store.state import State
from cil.trainer import train
from support.released_formats import (
    FORMATS_DIRECTORY,
    NIGHT_BRIGHTNESS,
    classify_probes,
    describe_store,
    make_images,
    write_dataset,
    write_encoder,
)

RELEASES = sorted(FORMATS_DIRECTORY.iterdir())
CHANGE_CODES = {"add_examples", "delete_examples", "rename_class", "remove_class", "set_calibration"}
CHANGE_CODES |= {"undo", "merge", "purge"}
SCORE_TOLERANCES = {"int8": 0.05, "fp16": 0.02, "fp32": 0.002}  # Between CPUs and versions of ONNX Runtime.
# Exits at the statement whose number is its argument, without closing the connection, as a killed process does.
MIGRATION_SCRIPT = """
import itertools, os, sys
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.state import State

database = State(Bundle("bundle"), "state.db").database
counter = itertools.count(1)
with database.connect_for_writing() as connection:
    connection.execute("PRAGMA cache_size = 1")  # Pages then reach the file before the commit.
    connection.set_trace_callback(lambda _: next(counter) == int(sys.argv[1]) and os._exit(9))
    database.migrate_file(connection)
"""


@pytest.fixture(params=RELEASES, ids=lambda directory: directory.name)
def expected(request, tmp_path, monkeypatch):
    """The results that a release recorded. The test runs in a copy of that release's directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def assert_same_predictions(classifier, expected_rows):
    rows = classify_probes(classifier)
    precision = classifier.backend.precision
    # Low scores are near ties, which a lower precision may resolve differently.
    indices = [index for index, row in enumerate(expected_rows) if precision == "fp32" or row[3] > 0.7]
    assert [rows[index][:3] for index in indices] == [expected_rows[index][:3] for index in indices]
    expected_scores = [row[3] for row in expected_rows]
    assert [row[3] for row in rows] == pytest.approx(expected_scores, abs=SCORE_TOLERANCES[precision])


def assert_same_listing(store, expected_listing):
    """Compare the fields of `expected_listing`. Later releases may add others to the contents."""
    listing = describe_store(store)
    listing["contents"] = {name: listing["contents"][name] for name in expected_listing["contents"]}
    for class_info, expected_info in zip(
        listing["contents"]["classes"], expected_listing["contents"]["classes"], strict=True
    ):
        for name in class_info.keys() - expected_info.keys():
            del class_info[name]
    assert listing == expected_listing


def get_best_labels(classifier, labels):
    predictions = classifier.classify_many([make_images(label, [50])[0] for label in labels])
    return [prediction.candidates[0].label for prediction in predictions]


def read_format_version(path):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_every_bundle_format_has_a_fixture():
    manifests = [json.loads((directory / "bundle/manifest.json").read_text()) for directory in RELEASES]
    assert {manifest["cil_bundle"] for manifest in manifests} == set(range(1, BUNDLE_FORMAT + 1))


@pytest.mark.parametrize("name", ["run/run.db", "state.db"])
def test_every_database_format_has_a_fixture(name):
    assert {read_format_version(directory / name) for directory in RELEASES} == set(range(1, DATABASE_FORMAT + 1))


@pytest.mark.parametrize("run", ["run", "naive-run"])
def test_run_has_the_same_listing(expected, run):
    assert_same_listing(RunStore(run), expected[run])


@pytest.mark.parametrize("case", ["bundle none.db", "bundle state.db", "naive-bundle none.db"])
def test_bundle_and_state_have_the_same_listing_and_predictions(expected, case, monkeypatch):
    # The releases recorded their labels without distance limits. The next test covers the effect of the limits.
    monkeypatch.setattr("cil.runtime.scoring.rejection.fit_distance_limits", lambda *arguments: None)
    for precision, expected_rows in expected[case]["answers"].items():
        with Classifier.load(*case.split(), "cpu", precision=precision) as classifier:
            assert_same_listing(classifier.store, expected[case]["listing"])
            assert_same_predictions(classifier, expected_rows)


def test_distance_limits_change_only_the_wrong_labels_of_a_format_2_bundle(tmp_path):
    directory = FORMATS_DIRECTORY / "2-pic-scale"
    recorded_rows = json.loads((directory / "expected.json").read_text())["bundle none.db"]["answers"]["fp32"]
    with Classifier.load(directory / "bundle", tmp_path / "state.db", "cpu", precision="fp32") as classifier:
        rows = classify_probes(classifier)
    changed_indices = {index for index, row in enumerate(rows) if row[0] != recorded_rows[index][0]}
    untaught_indices = {5, 6, 7, 8}
    assert changed_indices
    assert changed_indices <= untaught_indices
    assert {rows[index][0] for index in changed_indices} == {None}


@pytest.mark.parametrize(("release", "resampler"), [("1", "pillow"), ("2", "pillow"), ("2-pic-scale", "pic-scale")])
def test_run_and_bundle_keep_their_resampler(release, resampler):
    assert RunStore(FORMATS_DIRECTORY / release / "run").spec.resampler == resampler
    assert Bundle(FORMATS_DIRECTORY / release / "bundle").spec.resampler == resampler


def test_state_with_every_kind_of_change_accepts_new_examples_and_undoes_old_changes(expected):
    with Classifier.load("bundle", "state.db", "cpu", precision="fp32") as classifier:
        latest_ids = {change.code: change.id for change in classifier.history()}
        assert latest_ids.keys() >= CHANGE_CODES
        assert classifier.add("fig", make_images("fig", [1]), domain="day").duplicates == 1
        classifier.add("kiwi", make_images("kiwi", range(4)))
        assert get_best_labels(classifier, ["kiwi"]) == ["kiwi"]
        classifier.undo()
        assert_same_predictions(classifier, expected["bundle state.db"]["answers"]["fp32"])
        for code in ("remove_class", "undo", "merge"):
            classifier.undo(latest_ids[code])
        assert get_best_labels(classifier, ["date", "grape"]) == ["date", "grape"]
        assert "hazel" not in classifier.labels
        assert classifier.picture(classifier.examples("fig")[0].hash)


@pytest.mark.slow
def test_run_continues_and_its_new_bundle_accepts_the_old_state(expected):
    case = expected["bundle state.db"]
    write_encoder()
    export("run", "again", precisions=("fp32",))
    with Classifier.load("again", "state.db", "cpu", precision="fp32") as classifier:
        assert_same_listing(classifier.store, case["listing"])
        assert_same_predictions(classifier, case["answers"]["fp32"])
    assert train(write_dataset("more", ["kiwi"], range(4)), "run", domain="day").lesson.added == 4
    night_dataset = write_dataset("dark", ["corn"], range(13, 15), NIGHT_BRIGHTNESS)
    assert train(night_dataset, "run", domain="night").lesson.added == 1
    assert train("state.db", "run").lesson.added == len(case["listing"]["examples"])
    export("run", "bundle", precisions=("int8",))
    with Classifier.load("bundle", "state.db", "cpu") as classifier:
        assert set(classifier.labels) == {"äpfel", "豆", "corn", "egg", "fig", "hazel", "kiwi"}
        assert get_best_labels(classifier, ["bean", "fig", "hazel", "kiwi"]) == ["豆", "fig", "hazel", "kiwi"]
        prediction = classifier.classify(make_images("corn", [50], NIGHT_BRIGHTNESS)[0])
        assert (prediction.candidates[0].label, prediction.domain) == ("corn", "cellar")


@pytest.mark.slow
def test_run_of_a_baseline_method_continues(expected):
    write_encoder()
    train(write_dataset("more", ["kiwi"], range(4)), "naive-run")
    export("naive-run", "naive-bundle", precisions=("fp32",))
    with Classifier.load("naive-bundle", backend="cpu") as classifier:
        assert get_best_labels(classifier, ["apple", "corn", "kiwi"]) == ["apple", "corn", "kiwi"]


@pytest.mark.slow
def test_old_and_new_states_merge_and_import_without_counting_twice(expected):
    write_encoder()
    shutil.copy("state.db", "copy.db")
    with Classifier.load("bundle", "new.db", "cpu", precision="fp32") as new:
        new.add("fig", make_images("fig", [8, 9]), domain="day")
        assert new.merge("state.db").namesakes == ("fig",)
        train("state.db", "run")
        assert train("new.db", "run").lesson.added == 2
        with Classifier.load("bundle", "state.db", "cpu", precision="fp32") as old:
            assert old.merge("copy.db").changes == 0
            assert old.merge("new.db").added == 2
            assert classify_probes(old) == classify_probes(new)


@pytest.mark.slow
def test_migration_that_is_killed_at_any_statement_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS_DIRECTORY / "1", tmp_path / "copy"))
    expected_listing = json.loads(Path("expected.json").read_text())["bundle state.db"]["listing"]
    for statement_count in itertools.count(7, 7):
        exit_code = subprocess.run([sys.executable, "-c", MIGRATION_SCRIPT, str(statement_count)]).returncode
        state = State(Bundle("bundle"), "state.db")
        assert_same_listing(state, expected_listing)
        state.database.verify()
        if exit_code != 9:
            break
    assert exit_code == 0
    assert statement_count > 40
    assert read_format_version(Path("state.db").absolute()) == DATABASE_FORMAT
