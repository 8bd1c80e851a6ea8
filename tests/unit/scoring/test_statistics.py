"""The additivity of the statistics, and the weights of near-duplicate examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cil.runtime.scoring.head import Head
from cil.runtime.scoring.statistics import compute_duplicate_weights, compute_statistics
from cil.runtime.scoring.whitening import normalize_rows
from support.embeddings import PLAIN_SPEC, QUERIES, WIDTH, make_examples

SEEDS = st.integers(0, 10**6)


def score_queries(statistics):
    return Head(statistics, ["default"], PLAIN_SPEC).compute_scores(QUERIES, "default")


@given(SEEDS, st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 5))
def test_sum_of_statistics_equals_statistics_of_the_union(seed, class_sizes, part_count):
    examples = make_examples(seed, class_sizes)
    parts = np.array_split(np.random.default_rng(seed).permutation(len(examples)), min(part_count, len(examples)))
    first, *others = (compute_statistics(examples[indices]) for indices in parts)
    total = sum(others, first)
    expected = compute_statistics(examples)
    for name, scatter in expected.scatters.items():
        np.testing.assert_allclose(total.scatters[name], scatter, atol=1e-6)
    assert total.degrees_of_freedom == expected.degrees_of_freedom
    assert set(total.sample.hashes) == set(expected.sample.hashes)
    np.testing.assert_allclose(score_queries(total), score_queries(expected), atol=1e-4)


@given(SEEDS, st.integers(2, 700))
def test_burst_of_frames_has_the_weight_of_one_example(seed, frame_count):
    distinct = make_examples(seed, [10]).embeddings
    burst = normalize_rows(distinct[:1] + np.random.default_rng(seed).normal(0, 0.005, (frame_count, WIDTH)))
    order = np.random.default_rng(seed).permutation(frame_count + 9)
    weights = compute_duplicate_weights(np.vstack([distinct[1:], burst])[order])[np.argsort(order)]
    assert weights[:9].tolist() == [1] * 9
    assert weights[9:].sum() == pytest.approx(1, abs=0.02)
