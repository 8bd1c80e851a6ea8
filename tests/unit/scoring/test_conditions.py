"""Classes that were added in different conditions of one domain, on synthetic embeddings."""

import numpy as np
import pytest

from cil.runtime.scoring.scorer import Scorer
from cil.runtime.scoring.statistics import ExampleTable, compute_statistics
from support.embeddings import AUGMENTED_SPEC, make_lit_examples

DAY_CLASSES = range(12)
DUSK_CLASSES = range(12, 22)
DAY_EXAMPLES = make_lit_examples(1, DAY_CLASSES, 6)
DUSK_EXAMPLES = make_lit_examples(2, DUSK_CLASSES, 6, is_dusk=True)


def make_scorer(*tables):
    return Scorer(compute_statistics(ExampleTable.concatenate(tables)), ["default"], AUGMENTED_SPEC)


def measure_rates(scorer, queries, use_keys=True):
    """Return the fractions of `queries` that get the right label, and a wrong one."""
    scores = scorer.score_embeddings(queries.embeddings, queries.domains, queries.keys if use_keys else None)
    labels = np.array([prediction.label for prediction in scorer.decide_labels(scores, queries.domains)], object)
    is_correct = labels == queries.labels
    return is_correct.mean(), (~is_correct & [label is not None for label in labels]).mean()


def test_classes_added_at_dusk_do_not_capture_the_other_classes():
    scorer = make_scorer(DAY_EXAMPLES, DUSK_EXAMPLES)
    queries = make_lit_examples(3, DAY_CLASSES, 10, is_dusk=True)
    best_labels = [
        scores.candidates[0].label
        for scores in scorer.score_embeddings(queries.embeddings, queries.domains, queries.keys)
    ]
    assert np.mean(scorer.head.compute_scores(queries.embeddings, "default").argmax(1) < len(DAY_CLASSES)) < 0.5
    assert np.mean(best_labels == queries.labels) > 0.95
    assert measure_rates(scorer, queries)[1] == 0


@pytest.mark.parametrize(("classes", "is_dusk"), [(DAY_CLASSES, False), (DUSK_CLASSES, True)])
def test_classes_keep_their_labels_in_their_own_condition(classes, is_dusk):
    scorer = make_scorer(DAY_EXAMPLES, DUSK_EXAMPLES)
    queries = make_lit_examples(3, classes, 10, is_dusk)
    assert measure_rates(scorer, queries) == measure_rates(scorer, queries, use_keys=False)


def test_classes_that_differ_only_in_their_condition_stay_distinct():
    scorer = make_scorer(DAY_EXAMPLES, make_lit_examples(2, DAY_CLASSES, 6, True, "dark "))
    queries = ExampleTable.concatenate(
        [make_lit_examples(3, DAY_CLASSES, 10), make_lit_examples(4, DAY_CLASSES, 10, True, "dark ")]
    )
    assert measure_rates(scorer, queries)[0] > 0.9


def test_dusk_examples_of_two_known_classes_form_a_condition():
    scorer = make_scorer(DAY_EXAMPLES, make_lit_examples(2, [0, 1], 6, is_dusk=True))
    assert scorer.conditions["default"].labels == [set(DAY_EXAMPLES.labels), {"00", "01"}]


@pytest.mark.parametrize("dusk_classes", [[], DAY_CLASSES, [12, 13]])
def test_there_is_one_condition_if_no_class_is_absent_or_too_few_differ(dusk_classes):
    dusk_tables = [make_lit_examples(2, dusk_classes, 6, is_dusk=True)] if dusk_classes else []
    assert make_scorer(DAY_EXAMPLES, *dusk_tables).conditions == {}


def test_scores_do_not_depend_on_the_order_of_the_examples():
    queries = make_lit_examples(3, DAY_CLASSES, 1, is_dusk=True)
    first, second = (
        [scores.best_score for scores in scorer.score_embeddings(queries.embeddings, queries.domains, queries.keys)]
        for scorer in (make_scorer(DAY_EXAMPLES, DUSK_EXAMPLES), make_scorer(DUSK_EXAMPLES, DAY_EXAMPLES))
    )
    assert first == pytest.approx(second, abs=1e-4)
