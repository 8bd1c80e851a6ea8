"""Clustering of unlabeled embeddings."""

import numpy as np
import pytest

from cil.runtime.scoring.clustering import cluster_embeddings


def make_embeddings(class_indices, background_weight=0.0, noise=0.5):
    random = np.random.default_rng(0)
    background, *centers = random.normal(size=(9, 256))
    embeddings = background_weight * background + np.array(centers)[class_indices]
    embeddings += noise * random.normal(size=embeddings.shape)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


@pytest.mark.parametrize("background_weight", [0, 5])
def test_clusters_are_the_classes_whatever_background_they_share(background_weight):
    class_indices = [0, 1, 0, 2, 1, 3, 0, 2, 1, 4]
    assert cluster_embeddings(make_embeddings(class_indices, background_weight)) == class_indices


def test_nearly_identical_images_are_one_cluster():
    assert cluster_embeddings(make_embeddings([0, 0, 0], noise=0.05)) == [0, 0, 0]


@pytest.mark.parametrize("image_count", [0, 1, 2])
def test_distinct_images_are_separate_clusters(image_count):
    assert cluster_embeddings(make_embeddings([0, 1])[:image_count]) == list(range(image_count))
