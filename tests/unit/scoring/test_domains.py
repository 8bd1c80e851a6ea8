"""Domain alignment and domain lookup, on synthetic embeddings."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cil.runtime.scoring.domains import DomainRouter
from cil.runtime.scoring.head import Head
from cil.runtime.scoring.statistics import ExampleTable, compute_statistics
from support.embeddings import PLAIN_SPEC, QUERIES, WIDTH, make_examples


@given(st.integers(0, 10**6))
def test_domain_offset_from_shared_classes_transfers_to_the_other_classes(seed):
    offset = np.random.default_rng(seed).normal(0, 0.1, WIDTH)
    day_examples = make_examples(seed, [20] * 10)
    night_examples = make_examples(seed + 1, [20] * 5, "night", offset)
    queries = make_examples(seed + 2, [5] * 5, "night", offset, first_class=5)
    statistics = compute_statistics(ExampleTable.concatenate([day_examples, night_examples]))
    head = Head(statistics, ["default", "night"], PLAIN_SPEC)
    router = DomainRouter(statistics, ["default", "night"])
    np.testing.assert_allclose(head.offsets["night"], offset, atol=0.06)
    assert (head.compute_scores(queries.embeddings, "night").argmax(1) == queries.labels.astype(int)).all()
    assert {router.find_domain(key) for key in queries.keys} == {"night"}
    assert router.find_domain(QUERIES[0]) == "default"


def test_larger_new_domain_does_not_replace_the_prototypes_of_an_older_domain():
    examples = ExampleTable.concatenate([make_examples(0, [10] * 5, "old"), make_examples(1, [10] * 8, "new")])
    statistics = compute_statistics(examples)
    prototype_groups = Head(statistics, ["old", "new"], PLAIN_SPEC).prototype_groups
    assert list(statistics.groups.domains[prototype_groups["old"]]) == ["old"] * 5 + ["new"] * 3
    assert list(statistics.groups.domains[prototype_groups["new"]]) == ["new"] * 8
