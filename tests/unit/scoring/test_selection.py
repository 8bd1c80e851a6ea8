"""Farthest-first selection."""

import numpy as np

from cil.runtime.scoring.selection import select_farthest_first

POINTS = np.array([0.0, 1.0, 10.0, 10.0, 4.0])


def select_points(count, **options):
    return select_farthest_first(lambda index: np.abs(POINTS - POINTS[index]), np.full(5, np.inf), count, **options)


def test_each_selected_item_is_farthest_from_the_earlier_ones():
    assert select_points(3, first_index=1) == [1, 2, 4]


def test_duplicates_are_selected_last_and_once():
    assert select_points(99) == [0, 2, 4, 1, 3]


def test_selection_can_stop_before_duplicates():
    assert select_points(99, stop_at_zero=True) == [0, 2, 4, 1]


def test_weights_scale_the_distances():
    assert select_points(2, weights=np.array([1, 1, 1, 1, 3])) == [0, 4]
