"""The whitened-cosine head and its leave-one-out scores, against direct implementations of their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cil.runtime.scoring import head as head_module
from cil.runtime.scoring.head import Head
from cil.runtime.scoring.statistics import ExampleTable, compute_statistics, make_text_array
from cil.runtime.scoring.whitening import compute_whitening, normalize_rows
from support.embeddings import AUGMENTED_SPEC, PLAIN_SPEC, QUERIES, WIDTH, add_augmentations, make_examples

SEEDS = st.integers(0, 10**6)


def fit_head(examples, spec=PLAIN_SPEC):
    return Head(compute_statistics(examples), ["default"], spec)


def compute_reference_scores(examples, queries):
    """Score `queries` by the definition of the head under "sample-size" shrinkage."""
    labels, classes = np.unique(examples.labels.astype(str), return_inverse=True)
    points = examples.embeddings.astype(float)
    means = np.array([points[classes == index].mean(0) for index in range(len(labels))])
    residuals = points - means[classes]
    scatter = residuals.T @ residuals
    degrees_of_freedom = len(examples) - len(labels)
    shrinkage = max(0.05, WIDTH / (WIDTH + degrees_of_freedom))
    covariance = (1 - shrinkage) * scatter + shrinkage * np.trace(scatter) / WIDTH * np.eye(WIDTH)
    factor = np.linalg.cholesky(covariance if degrees_of_freedom else np.eye(WIDTH))
    center = means.sum(0) / (len(labels) + 1)

    def project_rows(rows):
        return normalize_rows(np.linalg.solve(factor, (rows - center).T).T)

    return project_rows(queries) @ project_rows(means).T


def compute_means_and_residuals(examples):
    """Return the weighted class means, and the weighted residuals of the examples and their augmentations."""
    labels, classes = np.unique(examples.labels.astype(str), return_inverse=True)
    masks = [classes == index for index in range(len(labels))]
    means = np.array([np.average(examples.embeddings[mask], 0, examples.weights[mask]) for mask in masks])
    example_residuals = (examples.embeddings - means[classes])[:, None]
    augmentation_residuals = (examples.augmentations - examples.embeddings[:, None]) / 8**0.5
    residuals = np.hstack([example_residuals, augmentation_residuals]) * np.sqrt(examples.weights)[:, None, None]
    return means, residuals.reshape(-1, WIDTH)


def compute_augmented_reference_scores(examples, queries, scale_examples):
    """Score `queries` by the definition of the "capped" head, with the channel scales of `scale_examples`."""
    means, residuals = compute_means_and_residuals(examples)
    _, scale_residuals = compute_means_and_residuals(scale_examples)
    output_norms = np.array([np.linalg.norm(scale_residuals[:, :64]), np.linalg.norm(scale_residuals[:, 64:])])
    scales = np.repeat(1 / output_norms, [64, 32])
    scatter = (residuals * scales).T @ (residuals * scales)
    factor = np.linalg.cholesky(0.8 * scatter + 0.2 * 2 / WIDTH * np.eye(WIDTH))
    center = means.sum(0) / (len(means) + 1)

    def project_rows(rows):
        return normalize_rows(np.linalg.solve(factor, ((rows - center) * scales).T).T)

    return project_rows(queries) @ project_rows(means).T


@given(SEEDS, st.lists(st.integers(1, 12), min_size=1, max_size=6))
def test_scores_are_whitened_cosines(seed, class_sizes):
    examples = make_examples(seed, class_sizes)
    scores = fit_head(examples).compute_scores(QUERIES, "default")
    np.testing.assert_allclose(scores, compute_reference_scores(examples, QUERIES), atol=1e-4)


@given(SEEDS, st.lists(st.integers(5, 12), min_size=1, max_size=6))
def test_leave_one_out_scores_match_a_head_fitted_without_the_example(seed, class_sizes):
    examples = make_examples(seed, class_sizes)
    scores = fit_head(examples).score_leave_one_out(examples[:1])
    expected = compute_reference_scores(examples[1:], examples.embeddings[:1])[0]
    expected_runner_up = expected[scores.runner_up_class[0]] if len(class_sizes) > 1 else -1
    assert scores.own[0] == pytest.approx(expected[0], abs=0.015)
    assert scores.runner_up[0] == pytest.approx(expected_runner_up, abs=0.015)


@pytest.mark.parametrize("night_size", [2, 5])
@pytest.mark.parametrize("index", [0, 7, -1, -9])
def test_leave_one_out_scores_match_a_refitted_head_with_two_domains(night_size, index):
    domains = ["default", "night"]
    night_examples = make_examples(2, [night_size] * 12, "night", offset=0.01)
    examples = ExampleTable.concatenate([make_examples(1, [3] * 12), night_examples])
    example = examples[[index]]
    scores = Head(compute_statistics(examples), domains, AUGMENTED_SPEC).score_leave_one_out(example)
    refitted_head = Head(compute_statistics(examples[examples.hashes != example.hashes[0]]), domains, AUGMENTED_SPEC)
    expected = refitted_head.compute_scores(example.embeddings, example.domains[0])[0]
    assert scores.own[0] == pytest.approx(expected[int(example.labels[0])], abs=0.05)


@given(SEEDS, st.lists(st.integers(4, 12), min_size=3, max_size=4))
def test_scores_match_the_definition_with_scaled_outputs_augmentations_and_near_duplicates(seed, class_sizes):
    examples = make_examples(seed, class_sizes)
    first, second = examples.embeddings[:2]
    examples.embeddings[1] = normalize_rows(first + 0.24 * normalize_rows(second - first))
    statistics = compute_statistics(add_augmentations(examples, seed))
    head = Head(statistics, ["default"], AUGMENTED_SPEC)
    examples = statistics.sample
    assert head.augmentations == ["shift", "turn"]
    assert examples.weights.min() < 0.9
    expected = compute_augmented_reference_scores(examples, QUERIES, examples)
    np.testing.assert_allclose(head.compute_scores(QUERIES, "default"), expected, atol=1e-4)

    scores = head.score_leave_one_out(examples)
    for index in (0, examples.weights.argmin()):
        other_examples = examples[np.arange(len(examples)) != index]
        expected = compute_augmented_reference_scores(other_examples, examples.embeddings[[index]], examples)[0]
        class_index = int(examples.labels[index])
        *_, second_runner_up, runner_up = np.sort(np.delete(expected, class_index))
        assert scores.own[index] == pytest.approx(expected[class_index], abs=1e-3)
        assert scores.runner_up[index] == pytest.approx(runner_up, abs=1e-3)
        assert scores.second_runner_up[index] == pytest.approx(second_runner_up, abs=1e-3)
        assert expected[scores.runner_up_class[index]] == pytest.approx(runner_up, abs=1e-3)


@pytest.mark.parametrize("other_class_count", [0, 20])
def test_augmentation_that_changes_a_distinguishing_feature_is_dropped(other_class_count):
    generator = np.random.default_rng(0)
    rotation = 0.8 * normalize_rows(generator.normal(size=WIDTH))
    rotated = add_augmentations(make_examples(1, [8]), 1)
    rotated = replace(
        rotated,
        labels=make_text_array(["rotated"] * 8),
        embeddings=rotated.embeddings + rotation,
        augmentations=rotated.augmentations + rotation,
    )
    examples = ExampleTable.concatenate([add_augmentations(make_examples(0, [8] * (1 + other_class_count))), rotated])
    assert fit_head(examples, AUGMENTED_SPEC).augmentations == ["shift", "turn"]

    examples.augmentations[:, 1] += 2 * generator.choice([-1, 1], (len(examples), 1)) * rotation
    head = fit_head(examples, AUGMENTED_SPEC)
    shift_only_head = fit_head(replace(examples, augmentations=examples.augmentations[:, :1]), AUGMENTED_SPEC)
    assert head.augmentations == ["shift"]
    expected = shift_only_head.compute_scores(QUERIES, "default")
    np.testing.assert_allclose(head.compute_scores(QUERIES, "default"), expected, atol=1e-5)


def test_augmented_examples_do_not_depend_on_the_order_of_addition(monkeypatch):
    monkeypatch.setattr(head_module, "MAX_AUGMENTED_EXAMPLES", 10)
    base = compute_statistics(make_examples(5, [9], first_class=3))
    examples = add_augmentations(make_examples(0, [9, 9, 9]))

    def score_queries(statistics):
        return Head(statistics, ["default"], AUGMENTED_SPEC).compute_scores(QUERIES, "default")

    at_once = score_queries(base + compute_statistics(examples))
    in_steps = score_queries(compute_statistics(examples[1::2]) + base + compute_statistics(examples[::2]))
    unaugmented = score_queries(base + compute_statistics(replace(examples, augmentations=examples.augmentations * 0)))
    assert np.abs(at_once - in_steps).max() < 1e-4
    assert np.abs(at_once - unaugmented).max() > 1e-2


def test_augmentations_are_unused_if_no_class_has_two_examples():
    assert fit_head(add_augmentations(make_examples(0, [1, 1, 1])), AUGMENTED_SPEC).augmentations == []


def test_only_example_of_a_class_has_no_leave_one_out_score():
    examples = make_examples(0, [1, 4])
    assert np.isnan(fit_head(examples).score_leave_one_out(examples).own).tolist() == [True] + [False] * 4


def test_identical_embeddings_give_finite_scores():
    examples = make_examples(0, [3, 3])
    examples = replace(examples, embeddings=np.repeat(examples.embeddings[:1], 6, axis=0))
    assert np.isfinite(fit_head(examples).compute_scores(QUERIES, "default")).all()


@given(SEEDS, st.integers(0, 3000))
def test_whitening_maps_the_shrunk_scatter_to_the_identity(seed, degrees_of_freedom):
    residuals = make_examples(seed, [40]).embeddings.astype(float)
    matrix, scatter_factor = compute_whitening(residuals.T @ residuals, degrees_of_freedom)
    shrinkage = max(0.05, WIDTH / (WIDTH + degrees_of_freedom))
    covariance = scatter_factor * residuals.T @ residuals + shrinkage * np.eye(WIDTH)
    np.testing.assert_allclose(matrix @ covariance @ matrix.T, np.eye(WIDTH), atol=1e-4)
