"""A device's examples survive new bundles, and pass through the host without being counted twice."""

import shutil

import pytest

from cil.export import export
from cil.runtime import Classifier, StateError
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.run import RunStore
from cil.trainer import train
from support.images import LABELS, make_image, make_images, write_dataset
from support.stores import (
    build_other_run,
    count_examples,
    get_state_path,
    import_state,
    list_warning_codes,
    update_bundle,
)

pytestmark = pytest.mark.slow
BUNDLE_COUNTS = dict.fromkeys(LABELS, 8)


@pytest.fixture
def run(run_directory):
    return RunStore(run_directory)


@pytest.fixture
def other_run_directory(build_once, dataset_directory, tmp_path):
    return shutil.copytree(build_other_run(build_once, dataset_directory), tmp_path / "other-run")


def test_all_changes_carry_over_to_a_bundle_of_another_encoder(
    classifier, bundle_directory, other_run_directory, tmp_path
):
    classifier.add("grape", make_images("grape"))
    classifier.rename("apple", "pomme")
    classifier.remove("bean")
    classifier.calibrate(write_dataset(tmp_path / "held", ["corn"], range(20, 24)), accept=0.25)
    old_thresholds = classifier.thresholds
    classifier.close()
    with update_bundle(other_run_directory, bundle_directory) as updated:
        assert updated.labels == ["corn", "date", "egg", "fig", "grape", "pomme"]
        assert (updated.contents().calibration, updated.calibration_status.coverage) == ("current", 0.25)
        assert updated.thresholds != old_thresholds
        updated.reset_calibration()
        predictions = updated.classify_many(make_images("grape", range(20, 24)))
        assert [prediction.label for prediction in predictions] == ["grape"] * 4
    with Classifier.load(bundle_directory) as reloaded:
        assert len(reloaded.store.database.list_snapshots()) == 1


def test_examples_without_images_refuse_another_encoder_or_become_inactive(
    run_cli, bundle_directory, run, other_run_directory, tmp_path
):
    dataset = write_dataset(tmp_path / "data", ["grape"])
    run_cli("add", bundle_directory, "--from", dataset, "--no-pictures")
    assert b"JFIF" not in (tmp_path / "bundle.state.db").read_bytes()
    with pytest.raises(StateError, match=r"8 examples.*--force"):
        update_bundle(other_run_directory, bundle_directory)
    with Classifier.load(bundle_directory, force=True) as forced:
        assert forced.labels == list(LABELS)
        assert list_warning_codes(forced.contents())[0] == "examples_inactive"
    with update_bundle(run.path, bundle_directory) as rolled_back:
        assert rolled_back.classify(make_image("grape", 20)).label == "grape"
    export(other_run_directory, bundle_directory, precisions=("int8",))
    run_cli("add", bundle_directory, "--from", dataset, "--force")
    assert run_cli("classify", bundle_directory, dataset / "grape/0.png", "--json").json["label"] == "grape"


def test_hosts_rename_applies_to_the_devices_examples_unless_the_device_renamed_too(classifier, bundle_directory, run):
    classifier.add("apple", make_images("apple", range(30, 33)))
    classifier.add("egg", make_images("egg", range(30, 32)))
    classifier.rename("fig", "local fig")
    run.change_name("apple", "Apfel")
    run.change_name("fig", "Feige")
    run.remove_name("egg")
    with update_bundle(run.path, bundle_directory) as updated:
        expected = {"Apfel": 11, "bean": 8, "corn": 8, "date": 8, "egg": 2, "local fig": 8}
        assert count_examples(updated.contents()) == expected


def test_class_removed_on_the_device_does_not_mask_a_later_class_of_that_name(
    classifier, bundle_directory, run, tmp_path
):
    classifier.add("grape", make_images("hazel"))
    classifier.remove("grape")
    train(write_dataset(tmp_path / "data", ["grape"]), run.path)
    with update_bundle(run.path, bundle_directory) as updated:
        assert updated.classify(make_image("grape", 20)).label == "grape"


def test_imported_examples_are_not_counted_twice_when_they_return(run_cli, classifier, bundle_directory, run, tmp_path):
    def list_origins(examples):
        return [(example.hash, example.device, example.domain) for example in examples]

    classifier.add("grape", make_images("grape"))
    classifier.add("apple", make_images("peeled", range(5)))
    classifier.add_none(make_images("floor", range(3)))
    classifier.rename("apple", "pomme")
    assert "16 new" in run_cli("train", get_state_path(classifier), "--out", run.path).stdout
    assert " 0 new" in run_cli("train", get_state_path(classifier), "--out", run.path).stdout
    assert list_origins(run.list_examples("grape")) == list_origins(classifier.examples("grape"))
    assert count_examples(run.get_contents())["apple"] == 13
    with update_bundle(run.path, bundle_directory) as updated:
        assert count_examples(updated.contents()) == count_examples(classifier.contents())
        assert not any(row.taught for row in updated.contents().classes)
    with Classifier.load(bundle_directory, tmp_path / "other.db") as other:
        probes = [make_image("grape", 20), make_image("peeled", 20), make_image("floor", 0)]
        assert [prediction.label for prediction in other.classify_many(probes)] == ["grape", "apple", None]


def test_examples_that_the_device_withdraws_stay_withdrawn(classifier, bundle_directory, run):
    classifier.add("grape", make_images("grape"))
    classifier.add("hazel", make_images("hazel"))
    import_state(classifier, run.path)
    classifier.remove("grape")
    classifier.delete(classifier.examples("hazel")[0].hash)
    with update_bundle(run.path, bundle_directory) as updated:
        assert "grape" not in updated.labels
        warning = updated.contents().warnings[0]
        assert (warning.code, warning.fields) == ("examples_retracted", {"count": 1})
    import_state(classifier, run.path)
    assert count_examples(run.get_contents()) == BUNDLE_COUNTS | {"hazel": 7}


def test_relabeling_that_is_undone_after_an_import_is_undone_on_the_host(classifier, run):
    classifier.add("grape", make_images("grape"))
    classifier.add("fig", make_images("grape")[:3])
    import_state(classifier, run.path)
    assert count_examples(run.get_contents())["grape"] == 5
    classifier.undo()
    import_state(classifier, run.path)
    assert count_examples(run.get_contents()) == BUNDLE_COUNTS | {"grape": 8}


def test_class_that_the_host_removed_is_not_imported_again(classifier, run):
    classifier.add("grape", make_images("grape"))
    import_state(classifier, run.path)
    run.remove_name("grape")
    assert import_state(classifier, run.path).added == 0


def test_examples_without_images_are_imported_only_with_the_same_encoder(bundle_directory, run, other_run_directory):
    with Classifier.load(bundle_directory, keep_pictures=False) as classifier:
        classifier.add("grape", make_images("grape"))
        assert import_state(classifier, run.path).added == 8
        lesson = import_state(classifier, other_run_directory)
    assert lesson.added == 0
    assert (lesson.warnings[0].code, lesson.warnings[0].fields) == ("import_examples_skipped", {"count": 8})


def test_corrected_label_does_not_rename_a_later_class_of_the_host(classifier, bundle_directory, run, tmp_path):
    classifier.add("grape", make_images("hazel"))
    classifier.rename("grape", "hazel")
    train(write_dataset(tmp_path / "data", ["grape"]), run.path)
    with update_bundle(run.path, bundle_directory) as updated:
        assert count_examples(updated.contents()) == BUNDLE_COUNTS | {"grape": 8, "hazel": 8}


def test_class_imported_from_two_devices_is_renamed_on_both(bundle_directory, run, tmp_path):
    states = {tmp_path / "first.db": range(4), tmp_path / "second.db": range(4, 8)}
    for state, indices in states.items():
        with Classifier.load(bundle_directory, state, "cpu") as device:
            device.add("grape", make_images("grape", indices))
            import_state(device, run.path)
    run.change_name("grape", "Traube")
    export(run.path, bundle_directory, precisions=("int8",))
    for state in states:
        with Classifier.load(bundle_directory, state, "cpu") as device:
            assert count_examples(device.contents()) == BUNDLE_COUNTS | {"Traube": 8}


def test_undo_of_examples_that_the_bundle_has_says_how_to_finish(run_cli, run, bundle_directory, tmp_path):
    def import_and_export():
        run_cli("train", f"{bundle_directory}.state.db", "--out", run.path)
        run_cli("export", run.path, "--out", bundle_directory, "--precision", "int8")

    run_cli("add", bundle_directory, "--from", write_dataset(tmp_path / "new", ["grape"]))
    import_and_export()
    assert "still counts 8 examples" in run_cli("undo", bundle_directory).stderr
    import_and_export()
    result = run_cli("list", bundle_directory)
    assert "grape" not in result.stdout
    assert not result.stderr


def test_empty_bundle_exported_over_another_keeps_its_spec_and_run_id(run_cli, empty_bundle_directory):
    old = Bundle(empty_bundle_directory)
    run_cli("export", "--empty", "--out", empty_bundle_directory, "--precision", "int8")
    new = Bundle(empty_bundle_directory)
    assert (new.spec, new.manifest.run_id) == (old.spec, old.manifest.run_id)
