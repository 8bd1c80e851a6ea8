"""A class is its id: renames, joins, links, and what a run imports from a device."""

import shutil

import pytest

from cil.export import export
from cil.runtime import Classifier, DataError, NotFoundError
from cil.runtime.learning.model_cache import ModelCache
from cil.runtime.store.run import RunStore
from cil.trainer import train
from support.images import LABELS, make_image, make_images, write_dataset
from support.stores import count_examples, get_state_path, import_state, list_warning_codes, update_bundle

NIGHT_BRIGHTNESS = 0.35
BUNDLE_COUNTS = dict.fromkeys(LABELS, 8)


@pytest.fixture
def second(bundle_directory, tmp_path):
    with Classifier.load(bundle_directory, tmp_path / "second.db", "cpu") as second:
        yield second


@pytest.fixture
def run(run_directory):
    return RunStore(run_directory)


def get_best_labels(classifier, *labels):
    predictions = classifier.classify_many([make_image(label, 20) for label in labels])
    return [prediction.candidates[0].label for prediction in predictions]


def test_class_takes_the_name_of_a_removed_class(classifier):
    classifier.add("mine", make_images("grape", range(5)))
    classifier.remove("apple")
    classifier.rename("mine", "apple")
    assert count_examples(classifier.contents())["apple"] == 5
    assert get_best_labels(classifier, "grape") == ["apple"]
    with pytest.raises(DataError) as error:
        classifier.undo(classifier.history()[1].id)
    assert (error.value.code, error.value.fields) == ("undo_name_collision", {"kind": "class", "name": "apple"})


@pytest.mark.slow
def test_class_that_takes_anothers_former_name_stays_separate_through_the_host(classifier, run, bundle_directory):
    classifier.add("mine", make_images("grape"))
    classifier.rename("apple", "apple fruit")
    classifier.rename("mine", "apple")
    assert get_best_labels(classifier, "apple", "grape") == ["apple fruit", "apple"]
    assert list_warning_codes(import_state(classifier, run.path))[0] == "name_collision"
    assert count_examples(run.get_contents())["apple (2)"] == 8
    with update_bundle(run.path, bundle_directory) as device:
        assert get_best_labels(device, "apple", "grape") == ["apple fruit", "apple"]


def test_two_classes_are_joined_and_separated(run_cli, classifier, bundle_directory):
    classifier.add("Apple", make_images("apple", range(30, 34)))
    expected = classifier.classify(make_image("apple", 20))
    assert "cil join" in run_cli("rename", bundle_directory, "Apple", "apple", exit_code=1).stderr
    assert "4 examples" in run_cli("join", bundle_directory, "Apple", "apple").stdout
    assert count_examples(classifier.contents()) == BUNDLE_COUNTS | {"apple": 12}
    assert classifier.undo().summary == "join class 'Apple' into 'apple'"
    assert classifier.classify(make_image("apple", 20)) == expected


def test_two_classes_of_the_bundle_are_joined(classifier):
    assert classifier.join("bean", "corn") == 8
    assert get_best_labels(classifier, "bean", "corn") == ["corn", "corn"]


def test_class_cannot_be_joined_into_itself(run_cli, bundle_directory):
    assert "into itself" in run_cli("join", bundle_directory, "fig", "fig", exit_code=1).stderr


@pytest.mark.slow
def test_join_on_the_host_includes_the_devices_examples(classifier, run, bundle_directory):
    classifier.add("bean", make_images("bean", range(30, 33)))
    run.join_classes("bean", "corn")
    with update_bundle(run.path, bundle_directory) as device:
        assert count_examples(device.contents())["corn"] == 19
        assert "bean" not in device.labels


@pytest.mark.slow
@pytest.mark.parametrize("should_purge", [False, True])
def test_undoing_a_merge_leaves_the_other_devices_examples_in_the_run(classifier, second, run, should_purge):
    second.add("hazel", make_images("hazel"))
    import_state(second, run.path)
    classifier.merge(get_state_path(second))
    classifier.undo()
    if should_purge:
        assert classifier.purge() == 8
    import_state(classifier, run.path)
    second.merge(get_state_path(classifier))
    assert count_examples(run.get_contents())["hazel"] == 8
    assert count_examples(second.contents())["hazel"] == 8


@pytest.mark.slow
def test_only_the_authors_undo_withdraws_an_add_from_the_run(classifier, second, run):
    change_id = second.add("hazel", make_images("hazel")).change
    import_state(second, run.path)
    classifier.merge(get_state_path(second))
    classifier.undo(change_id)
    import_state(classifier, run.path)
    assert "hazel" not in classifier.labels
    assert count_examples(run.get_contents())["hazel"] == 8


@pytest.mark.slow
def test_removal_and_its_undo_both_reach_the_run(classifier, run):
    classifier.add("grape", make_images("grape"))
    import_state(classifier, run.path)
    classifier.remove("grape")
    warning = import_state(classifier, run.path).warnings[0]
    assert (warning.code, warning.fields) == ("import_examples_removed", {"count": 8})
    classifier.undo()
    assert import_state(classifier, run.path).added == 8
    assert count_examples(run.get_contents())["grape"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("should_purge", [False, True])
def test_removal_on_the_host_lasts_regardless_of_the_clocks(classifier, run, monkeypatch, should_purge):
    with monkeypatch.context() as patched:
        patched.setattr("time.time_ns", lambda: 4 * 10**18)
        classifier.add("grape", make_images("grape"))
    import_state(classifier, run.path)
    run.remove_name("grape")
    if should_purge:
        run.purge_removed()
    assert import_state(classifier, run.path).added == 0
    assert "grape" not in count_examples(run.get_contents())


def test_removal_covers_only_the_examples_that_its_author_had_seen(classifier, second):
    second.add("hazel", make_images("hazel", range(3)))
    classifier.merge(get_state_path(second))
    second.add("hazel", make_images("hazel", range(3, 8)))
    classifier.remove("hazel")
    classifier.merge(get_state_path(second))
    assert count_examples(classifier.contents())["hazel"] == 5


@pytest.mark.slow
def test_link_to_a_new_bundles_class_is_reported_undoable_and_ends_in_a_rollback(
    classifier, run, bundle_directory, tmp_path, caplog
):
    old_bundle = shutil.copytree(bundle_directory, tmp_path / "old")
    state = get_state_path(classifier)
    classifier.add("grape", make_images("hazel", range(4)))
    classifier.close()
    train(write_dataset(tmp_path / "more", ["grape"]), run.path)
    content = state.read_bytes()
    with update_bundle(run.path, bundle_directory, read_only=True) as reader:
        assert count_examples(reader.contents())["grape"] == 12
        assert state.read_bytes() == content
        expected_history = reader.history()
    with Classifier.load(bundle_directory) as device:
        assert device.history() == expected_history
        link_id = device.history()[-1].id
        assert f"cil undo BUNDLE {link_id}" in caplog.text
        device.add("grape", make_images("hazel", range(4, 6)))
    with Classifier.load(old_bundle, state) as rolled_back:
        assert count_examples(rolled_back.contents()) == BUNDLE_COUNTS | {"grape": 6}
    with Classifier.load(bundle_directory) as device:
        device.undo(link_id)
        assert get_best_labels(device, "grape", "hazel") == ["grape", "grape (2)"]


@pytest.mark.slow
def test_link_follows_a_later_rename_on_the_host_and_ends_in_a_rollback_to_before_an_earlier_one(
    classifier, run, bundle_directory, tmp_path
):
    old_bundle = shutil.copytree(bundle_directory, tmp_path / "old")
    state = get_state_path(classifier)
    classifier.add("grape", make_images("grape", range(4)))
    classifier.close()
    for old_name, new_name in (("apple", "grape"), ("grape", "raisin")):
        run.change_name(old_name, new_name)
        with update_bundle(run.path, bundle_directory) as device:
            device.add("hazel", make_images("hazel", [len(new_name)]))
            assert count_examples(device.contents())[new_name] == 12
    with Classifier.load(old_bundle, state) as rolled_back:
        assert count_examples(rolled_back.contents()) == BUNDLE_COUNTS | {"grape": 4, "hazel": 2}


@pytest.mark.slow
def test_bundle_of_another_run_reports_what_carries_over(run_cli, classifier, bundle_directory, tiny_encoder, tmp_path):
    classifier.add("grape", make_images("grape"))
    classifier.remove("apple")
    classifier.rename("bean", "pulse")
    classifier.close()
    train(write_dataset(tmp_path / "few", LABELS[:3], range(2)), tmp_path / "other", encoder=tiny_encoder)
    export(tmp_path / "other", bundle_directory, precisions=("int8",))
    result = run_cli("list", bundle_directory, "--json")
    (warning,) = result.json["warnings"]
    assert warning["code"] == "run_changed"
    expected_fields = {"example_count": 8, "masked": ["apple"], "renamed": {"bean": "pulse"}, "calibration": False}
    assert warning["fields"] == expected_fields
    assert "8 examples added on this device; the removal of 'apple'; the renaming of 'bean'" in result.stderr


def test_active_domain_stays_active_after_a_removal(classifier, tmp_path):
    dataset = write_dataset(tmp_path / "night", [*LABELS[:5], "owl"], range(10, 14), NIGHT_BRIGHTNESS)
    classifier.add_folder(dataset, domain="night")
    classifier.remove("apple")
    classifier.purge()
    assert list(classifier.thresholds) == ["default", "night"]
    assert "owl" in classifier.labels


def test_images_leave_a_pending_domain_when_added_without_it(classifier):
    assert list_warning_codes(classifier.add("grape", make_images("grape"), domain="night"))[0] == "domain_pending"
    warning = classifier.add("grape", make_images("grape")).warnings[0]
    assert (warning.code, warning.fields) == ("examples_moved", {"count": 8})
    assert get_best_labels(classifier, "grape") == ["grape"]
    assert len(classifier.contents().domains) == 1


@pytest.mark.slow
def test_undo_that_would_leave_a_runs_examples_without_vectors_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr("cil.trainer.prompt_tuning.should_keep_prompts", lambda *_: True)
    monkeypatch.setattr("cil.trainer.prompt_tuning.should_try_prompts", lambda *_: True)
    dataset = write_dataset(tmp_path / "a", LABELS[:5], range(10, 15), NIGHT_BRIGHTNESS)
    change_id = train(dataset, run.path, domain="night").lesson.change
    train(write_dataset(tmp_path / "b", LABELS[:5], [20], NIGHT_BRIGHTNESS), run.path, domain="night")
    with pytest.raises(DataError) as error:
        run.undo_change(change_id)
    assert error.value.code == "undo_missing_vectors"
    assert list(ModelCache(run).model.domains) == ["default", "night"]


@pytest.mark.parametrize("is_in_bundle", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_class_overrules_similar_negative_examples(classifier, run, bundle_directory, tmp_path, is_in_bundle):
    classifier.add_none([*make_images("grape", range(30, 50)), *make_images("floor", range(3))])
    state = get_state_path(classifier)
    if is_in_bundle:
        import_state(classifier, run.path)
        export(run.path, bundle_directory, precisions=("int8",))
        state = tmp_path / "new.db"
    with Classifier.load(bundle_directory, state, "cpu") as device:
        warning = device.add("grape", make_images("grape", range(4))).warnings[0]
        assert (warning.code, warning.fields["count"]) == ("negatives_overruled", 20)
        assert device.contents().none_examples == 23
        predictions = device.classify_many(make_images("grape", range(20, 30)))
        assert [prediction.label for prediction in predictions] == ["grape"] * 10
        device.undo()
        assert device.contents().none_examples == 23


@pytest.mark.slow
def test_negative_examples_are_listed_and_removed(run_cli, classifier, run, bundle_directory, tmp_path):
    classifier.add("grape", make_images("grape"))
    classifier.add_none(make_images("floor", range(3)))
    rows = run_cli("examples", bundle_directory, "--none", "--json").json["examples"]
    assert [row["label"] for row in rows] == [None] * 3
    import_state(classifier, run.path)
    with update_bundle(run.path, bundle_directory, state=tmp_path / "new.db") as other:
        assert other.remove_none() == 3
        assert len(other.model.statistics.corrections) == 0
        with pytest.raises(NotFoundError):
            other.remove_none()
    assert "Removed 3" in run_cli("remove", run.path, "--none").stdout
    assert run.get_contents().none_examples == 0


def test_name_length_is_checked_after_normalization(classifier):
    with pytest.raises(DataError) as error:
        classifier.add("\u0958" * 200, make_image("grape", 0))
    assert error.value.code == "name_too_long"


@pytest.mark.parametrize("name", ["\u0645\u06cc\u200c\u0631\u0648\u0645", "\U0001f469\u200d\U0001f373"])
def test_name_with_a_joiner_is_printed_as_typed(run_cli, classifier, bundle_directory, name):
    classifier.add(name, make_image(name, 0))
    assert name in run_cli("list", bundle_directory).stdout
    assert name in run_cli("remove", bundle_directory, name).stdout


def test_triples_give_the_same_model_as_their_directory(classifier, second, tmp_path):
    dataset = write_dataset(tmp_path / "data", ["grape", "hazel"], range(3))
    classifier.add_folder(dataset)
    second.add_folder((path, None, path.parent.name) for path in sorted(dataset.glob("*/*")))
    assert second.classify(make_image("grape", 20)) == classifier.classify(make_image("grape", 20))
    with pytest.raises(DataError, match="triples"):
        second.add_folder([(dataset / "grape/0.png", "grape")])


@pytest.mark.slow
def test_run_accepts_triples_with_boxes(run):
    triples = ((make_image("kiwi", index), (0, 0, 60, 60), "kiwi") for index in range(3))
    assert train(triples, run.path).lesson.added == 3


def test_setting_is_undone_purged_and_not_merged(classifier, second):
    for content in (b"first secret", b"second"):
        classifier.set_setting("camera/belt/layout", content)
    classifier.undo()
    assert classifier.setting("camera/belt/layout") == b"first secret"
    second.merge(get_state_path(classifier))
    assert classifier.settings("camera/") == ["camera/belt/layout"]
    assert second.settings() == []
    classifier.set_setting("camera/belt/layout", None)
    classifier.purge()
    assert b"secret" not in get_state_path(classifier).read_bytes()
