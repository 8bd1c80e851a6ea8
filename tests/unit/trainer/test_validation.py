"""The holdout splits, and the rules that decide whether prompts or an adapter are kept."""

import numpy as np
import pytest

from cil.runtime.scoring.statistics import ExampleTable
from cil.trainer.fine_tuning import should_keep_adapter, split_adapter_examples
from cil.trainer.prompt_tuning import should_keep_prompts
from cil.trainer.validation import Evaluation, select_balanced_hashes


def make_evaluation(seen_percent, unseen_percent, loss):
    """Return an evaluation of 100 images of seen classes and, unless `unseen_percent` is None, 100 of unseen ones."""
    percentages = [seen_percent] if unseen_percent is None else [seen_percent, unseen_percent]
    is_correct = np.concatenate([np.arange(100) < percent for percent in percentages])
    return Evaluation(is_correct, np.arange(len(is_correct)) >= 100, loss)


@pytest.mark.parametrize(
    ("closed_form", "prompted", "expected"),
    [
        ((80, None, 1), (90, None, 1), True),
        ((80, None, 1), (80, None, 0.1), False),
        ((97, 60, 1), (97, 60, 0.7), True),
        ((97, 60, 1), (97, 60, 0.99), False),
        ((80, 60, 1), (95, 40, 0.7), False),
        ((80, 60, 1), (70, 60, 0.7), False),
    ],
)
def test_prompts_are_kept_only_if_they_help(closed_form, prompted, expected):
    assert should_keep_prompts(make_evaluation(*closed_form), make_evaluation(*prompted)) is expected


@pytest.mark.parametrize(
    ("seen_changes", "unseen_changes", "loss_ratio", "expected"),  # Changes are (fixed, regressed) image counts.
    [
        ((9, 1), (0, 0), 1.2, True),
        ((2, 0), (9, 12), 0.5, True),  # Nearly all were already correct, and the unseen classes differ by chance.
        ((2, 0), (9, 12), 0.95, False),
        ((2, 0), (2, 14), 0.5, False),
        ((1, 3), (14, 2), 0.5, True),  # The seen classes differ by chance.
        ((0, 4), (20, 2), 0.5, False),
    ],
)
def test_a_lower_loss_keeps_an_adapter_unless_accuracy_falls(seen_changes, unseen_changes, loss_ratio, expected):
    is_fixed = np.repeat([True, False, True, False], [*seen_changes, *unseen_changes])
    is_unseen = np.repeat([False, True], [sum(seen_changes), sum(unseen_changes)])
    frozen = Evaluation(~is_fixed, is_unseen, 1)
    adapted = Evaluation(is_fixed, is_unseen, loss_ratio)
    assert should_keep_adapter(frozen, adapted) is expected


def test_the_adapter_split_holds_out_whole_classes_and_whole_capture_sessions():
    rng = np.random.default_rng(0)
    sessions = rng.permutation(np.arange(20 * 15) // 3)  # Each class has five sessions of three identical images.
    vectors = rng.normal(0, 0.1, (100, 64))[sessions]
    hashes = [f"{index:032x}" for index in range(300)]
    labels = [f"class {session // 5}" for session in sessions]
    examples = ExampleTable.from_embeddings(hashes, labels, ["default"] * 300, vectors, vectors)

    split = split_adapter_examples(examples)

    unseen_labels = set(examples.labels[split.is_unseen])
    assert len(unseen_labels) == 2
    assert unseen_labels.isdisjoint(examples.labels[~split.is_unseen])
    assert (split.is_unseen & ~split.is_held_out).sum() == 2 * 5
    assert split.seen_count == 18 * 3
    assert set(sessions[split.is_held_out & ~split.is_unseen]).isdisjoint(sessions[split.is_trained])


def test_balanced_selection_takes_from_each_class_in_turn():
    examples = [("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b"), ("c1", "c"), ("c2", "c")]
    assert select_balanced_hashes(examples, max_count=4, max_per_class=3) == ["a1", "b1", "c1", "a2"]
    assert select_balanced_hashes(examples, max_count=9, max_per_class=1) == ["a1", "b1", "c1"]
