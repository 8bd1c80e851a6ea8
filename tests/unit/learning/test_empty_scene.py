"""The negative examples of the empty scene that an add operation infers."""

import numpy as np
import pytest

from cil.runtime import Classifier

COLORS = {"nut": (230, 40, 40), "bolt": (30, 60, 220), "washer": (40, 200, 60)}


def render_belt(part=None, index=0):
    generator = np.random.default_rng([len(part or ""), index])
    frame = np.linspace(90, 150, 96)[:, None, None] + generator.normal(0, 2, (96, 96, 3))
    if part:
        x, y = generator.integers(4, 70, 2)
        frame[y : y + 22, x : x + 22] = COLORS[part]
    return frame.astype(np.uint8)


def make_triples(*parts):
    return [(render_belt(part, index), None, part) for part in parts for index in range(8)]


@pytest.fixture
def belt_classifier(empty_bundle_directory):
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        assert classifier.add_folder(make_triples("nut", "bolt")).warnings[0].code == "empty_scene_inferred"
        yield classifier


def test_inferred_scene_is_unknown_listed_and_undone_with_its_add_operation(belt_classifier):
    assert belt_classifier.classify(render_belt()).label is None
    assert {example.name for example in belt_classifier.examples(none=True)} == {"empty scene"}
    belt_classifier.undo()
    assert not belt_classifier.examples()


def test_undone_scene_is_not_inferred_again(belt_classifier):
    belt_classifier.undo(belt_classifier.history()[-1].id)
    belt_classifier.add_folder(make_triples("washer"))
    assert not belt_classifier.examples(none=True)


def test_scene_is_purged_with_its_sources_and_inferred_again(belt_classifier):
    belt_classifier.remove("bolt")
    belt_classifier.purge()
    assert not belt_classifier.examples(none=True)
    assert len(belt_classifier.store.database.list_crop_hashes()) == 8
    belt_classifier.add_folder(make_triples("washer"))
    assert belt_classifier.examples(none=True)


def test_scene_is_removed_when_a_class_shows_the_empty_scene(belt_classifier):
    belt_classifier.add("clear", [render_belt(None, index) for index in range(6)])
    assert not belt_classifier.examples(none=True)
    assert belt_classifier.classify(render_belt(None, 9)).label == "clear"


def test_classes_of_small_parts_do_not_overrule_a_user_supplied_empty_scene(empty_bundle_directory):
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        classifier.add_none([render_belt(None, index) for index in range(3)])
        classifier.add_folder(make_triples("nut", "bolt"))
        assert sum(example.name == "" for example in classifier.examples(none=True)) == 3
        assert not classifier.model.scorer.overruled_negatives


@pytest.mark.slow
def test_host_infers_the_scene_too(tiny_encoder, tmp_path):
    from cil.trainer import train
    from cil.trainer.run import Run

    train(make_triples("nut", "bolt"), tmp_path / "run", encoder=tiny_encoder)
    assert Run(tmp_path / "run").get_contents().none_examples > 0
