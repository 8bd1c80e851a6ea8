"""Agglomerative clustering of unlabeled embeddings."""

import numpy as np

_MAX_LINKAGE_DISTANCE = 0.7  # Between centered embeddings, for which unrelated images have a distance of about 1.
_MIN_DUPLICATE_COSINE = 0.985


def cluster_embeddings(embeddings: np.ndarray) -> list[int]:
    """Cluster images by average linkage on the cosine distance.

    The embeddings are centered first, which removes what all images share, such as a fixed camera's background.
    Centering also separates images that are all alike, so nearly identical images keep a distance of 0.

    Args:
        embeddings: Unit vectors, [images, width].

    Returns:
        The cluster index of each image. Clusters are numbered from 0, in the order of their first images.
    """
    if not len(embeddings):
        return []
    centered = embeddings - embeddings.mean(0)
    centered /= np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-12)
    distances = np.where(embeddings @ embeddings.T >= _MIN_DUPLICATE_COSINE, 0, 1 - centered @ centered.T)
    np.fill_diagonal(distances, np.inf)
    roots = np.arange(len(embeddings))  # The lowest index in each image's cluster.
    while distances.min() <= _MAX_LINKAGE_DISTANCE:
        first, second = sorted(divmod(int(distances.argmin()), len(distances)))
        sizes = [np.count_nonzero(roots == first), np.count_nonzero(roots == second)]
        distances[first] = distances[:, first] = np.average(distances[[first, second]], axis=0, weights=sizes)
        distances[second] = distances[:, second] = np.inf
        roots[roots == second] = first
    return np.unique(roots, return_inverse=True)[1].tolist()
