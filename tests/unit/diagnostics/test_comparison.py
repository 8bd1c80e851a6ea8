"""`cil eval --against`, and the significance tests of `compare`."""

import shutil

import numpy as np
import pytest
from scipy.stats import binomtest

from cil.runtime import Candidate, Prediction
from cil.runtime.diagnostics.comparison import compare
from cil.runtime.diagnostics.evaluation import Evaluation, Outcome
from support.images import LABELS, write_dataset


def make_evaluation(predicted_labels_by_class, unknown_labels=()):
    """Return an evaluation with one image for each predicted label of each class."""
    outcomes = []
    for label, predicted_labels in predicted_labels_by_class.items():
        for index, predicted_label in enumerate(predicted_labels):
            prediction = Prediction(predicted_label, 0, "", (Candidate("a", 0),))
            outcomes.append(Outcome(str(index), "", label, label not in unknown_labels, "", prediction, None))
    return Evaluation(outcomes)


def list_regressed_labels(comparison):
    return [row.label for row in comparison.classes if row.regression]


@pytest.fixture
def old_bundle(bundle_directory, tmp_path):
    return shutil.copytree(bundle_directory, tmp_path / "old")


@pytest.fixture
def held_out_directory(tmp_path):
    return write_dataset(tmp_path / "held", [*LABELS, "kiwi"], range(20, 28))


def test_identical_bundles_have_no_differences(run_cli, bundle_directory, old_bundle, held_out_directory):
    output = run_cli("eval", bundle_directory, held_out_directory, "--against", old_bundle).stdout
    assert "0 images fixed and 0 regressed. No regression." in output


def test_comparison_on_training_images_is_refused(run_cli, bundle_directory, dataset_directory):
    result = run_cli("eval", bundle_directory, dataset_directory, "--against", bundle_directory, exit_code=1)
    assert "[no_common_images]" in result.stderr


def test_new_class_is_listed_as_fixed(run_cli, bundle_directory, old_bundle, held_out_directory, tmp_path):
    run_cli("add", bundle_directory, "--from", write_dataset(tmp_path / "new", ["kiwi"]))
    comparison = run_cli("eval", bundle_directory, held_out_directory, "--against", old_bundle, "--json").json[
        "against"
    ]
    assert not comparison["regression"]
    assert sum(row["label"] == row["after"] == "kiwi" for row in comparison["mended"]) >= 7


def test_swapped_classes_are_listed_as_regressed(run_cli, bundle_directory, old_bundle, held_out_directory, tmp_path):
    for old_name, new_name in (("fig", "spare"), ("egg", "fig"), ("spare", "egg")):
        run_cli("rename", bundle_directory, old_name, new_name)
    report_path = tmp_path / "report.html"
    options = ("--against", old_bundle, "--report", report_path)
    output = run_cli("eval", bundle_directory, held_out_directory, *options, exit_code=1).stdout
    assert "in 'egg', 'fig'." in output
    assert str(held_out_directory / "egg/20.png") in output
    assert "was egg; now fig" in report_path.read_text()


def test_class_that_only_the_other_state_has_is_a_regression(
    run_cli, bundle_directory, old_bundle, held_out_directory, tmp_path
):
    run_cli("add", bundle_directory, "--from", write_dataset(tmp_path / "new", ["kiwi"]))
    options = ("--against", old_bundle, "--against-state", f"{bundle_directory}.state.db", "--json")
    result = run_cli("eval", old_bundle, held_out_directory, *options, exit_code=1)
    assert [row["label"] for row in result.json["against"]["classes"] if row["regression"]] == ["kiwi"]
    assert "[regression_detected]" in result.stderr


@pytest.mark.parametrize(
    ("fixed_count", "regressed_count"), [(0, 1), (0, 4), (0, 5), (10, 14), (10, 25), (300, 330), (300, 360)]
)
def test_regression_follows_the_sign_test(fixed_count, regressed_count):
    before = make_evaluation({"a": ["b"] * fixed_count + ["a"] * regressed_count})
    after = make_evaluation({"a": [None] * (fixed_count + regressed_count)})
    comparison = compare(after, before)
    expected_p_value = binomtest(regressed_count, fixed_count + regressed_count, alternative="greater").pvalue
    assert comparison.p_value == pytest.approx(expected_p_value)
    assert comparison.regression == (expected_p_value <= 0.05)


def test_false_positive_rate_stays_low_with_many_classes():
    rng = np.random.default_rng(0)

    def draw_evaluation():
        labels = map(str, range(40))
        return make_evaluation({label: np.where(rng.random(30) < 0.7, label, "wrong").tolist() for label in labels})

    assert sum(compare(draw_evaluation(), draw_evaluation()).regression for _ in range(40)) <= 4


def test_one_degraded_or_removed_class_is_a_regression_among_many_improved_ones():
    improved = {str(index): [str(index)] * 2 for index in range(50)}
    before = make_evaluation({label: [label, None] for label in improved} | {"a": ["a"] * 6, "b": ["b"]})

    comparison = compare(make_evaluation(improved | {"a": ["0"] * 6, "b": [None]}), before)
    assert list_regressed_labels(comparison) == ["a"]
    assert not comparison.overall_regression

    without_b = make_evaluation(improved | {"b": [None]}, unknown_labels=["b"])
    assert list_regressed_labels(compare(without_b, before)) == ["b"]
