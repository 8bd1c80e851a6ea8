"""Whitening with shrinkage, and the vector operations that the head and the domain lookup share."""

import math

import numpy as np

MIN_SHRINKAGE = 0.05
_BAND_HEIGHT = 192  # rows
_MIN_CHOLESKY_BLOCK = 32  # rows
_MAX_SINGLE_THREAD_PRODUCT = 2**18  # OpenBLAS starts its threads for a matrix product of more multiplications.
_MIN_MATRIX_BATCH_SIZE = 6  # For fewer vectors, separate matrix-vector products are faster.
_MAX_MATRIX_BATCH_SIZE = 20
_TILE_HEIGHT_STEP = 4  # rows


def compute_norms(rows: np.ndarray) -> np.ndarray:
    """Return the Euclidean norms of `rows` along the last axis, with a lower bound that makes division safe."""
    return np.maximum(np.sqrt(np.einsum("...i,...i->...", rows, rows)), 1e-12)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Return `rows` scaled to unit norm along the last axis."""
    return rows / compute_norms(rows)[..., None]


def multiply_rows(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Compute `rows @ vector` on the calling thread.

    A plain product would start the BLAS threads, which then spin on the cores that the encoder needs next.

    Args:
        rows: A matrix, [row_count, width].
        vector: A vector, [width].

    Returns:
        The dot product of each row with the vector, [row_count].
    """
    return (rows[:, None] @ vector)[:, 0]


def multiply_batch(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compute `vectors @ rows.T` on the calling thread, as a stack of tiles that are too small to start BLAS threads.

    Args:
        vectors: One or more vectors, [vector_count, width].
        rows: A matrix, [row_count, width].

    Returns:
        The dot product of each vector with each row, [vector_count, row_count].
    """
    vector_count, width = vectors.shape
    if vector_count < _MIN_MATRIX_BATCH_SIZE:
        return np.array([multiply_rows(rows, vector) for vector in vectors])
    if vector_count > _MAX_MATRIX_BATCH_SIZE:
        batches = np.array_split(vectors, math.ceil(vector_count / _MAX_MATRIX_BATCH_SIZE))
        return np.concatenate([multiply_batch(batch, rows) for batch in batches])
    tile_height = max(_MAX_SINGLE_THREAD_PRODUCT // (vectors.size * _TILE_HEIGHT_STEP), 1) * _TILE_HEIGHT_STEP
    tiled_count = len(rows) - len(rows) % tile_height
    tiles = rows[:tiled_count].reshape(-1, tile_height, width) @ vectors.T
    return np.concatenate([tiles.reshape(-1, vector_count), rows[tiled_count:] @ vectors.T]).T


def compute_shrinkage(width: int, degrees_of_freedom: int, max_shrinkage: float = 1.0) -> float:
    """Compute the weight of the identity matrix in a shrunk covariance.

    Args:
        width: The dimension of the covariance.
        degrees_of_freedom: The degrees of freedom of the scatter matrix.
        max_shrinkage: The upper bound of the result.

    Returns:
        `width / (width + degrees_of_freedom)`, clipped to the range from `MIN_SHRINKAGE` to `max_shrinkage`.
    """
    return min(max(MIN_SHRINKAGE, width / (width + degrees_of_freedom)), max_shrinkage)


def compute_whitening(
    scatter: np.ndarray, degrees_of_freedom: int, max_shrinkage: float = 1.0
) -> tuple[np.ndarray, float]:
    """Compute the Cholesky whitening matrix of a shrunk scatter matrix, in the precision of `scatter`.

    Args:
        scatter: A sum of outer products, [width, width].
        degrees_of_freedom: The degrees of freedom of `scatter`.
        max_shrinkage: The upper bound of the shrinkage.

    Returns:
        A lower-triangular float32 matrix W, such that `x @ W.T` is white under the shrunk covariance, and the factor
        by which `scatter` is multiplied in that covariance.
    """
    width = len(scatter)
    mean_variance = float(np.trace(scatter)) / width
    if degrees_of_freedom == 0 or mean_variance < 1e-14:
        return np.eye(width, dtype=np.float32), 0.0
    shrinkage = compute_shrinkage(width, degrees_of_freedom, max_shrinkage)
    scatter_factor = (1 - shrinkage) / mean_variance
    matrix = scatter * scatter_factor
    matrix[np.diag_indices(width)] += shrinkage
    _invert_cholesky_factor(matrix)
    return matrix.astype(np.float32, copy=False), scatter_factor


def _invert_cholesky_factor(matrix: np.ndarray) -> None:
    """Overwrite `matrix` with the inverse of its Cholesky factor.

    NumPy has no triangular inverse, so this block recursion is much faster than `inv(cholesky(matrix))`.
    """
    half = len(matrix) // 2
    if half < _MIN_CHOLESKY_BLOCK:
        matrix[:] = np.tril(np.linalg.inv(np.linalg.cholesky(matrix)))
        return
    upper_left = matrix[:half, :half]
    lower_right = matrix[half:, half:]
    _invert_cholesky_factor(upper_left)
    lower_left = matrix[half:, :half] @ upper_left.T
    lower_right -= lower_left @ lower_left.T
    _invert_cholesky_factor(lower_right)
    matrix[half:, :half] = -(lower_right @ (lower_left @ upper_left))
    matrix[:half, half:] = 0


class Whitener:
    """A whitening transform.

    The matrix is stored as bands of rows without the zero upper triangle, so a product reads about half of it.

    Args:
        matrix: A lower-triangular whitening matrix, [width, width].
        center: The point that is subtracted from a query, [width].
    """

    def __init__(self, matrix: np.ndarray, center: np.ndarray) -> None:
        self._center = center
        self._bands = [
            matrix[start : start + _BAND_HEIGHT, : start + _BAND_HEIGHT].copy()
            for start in range(0, len(matrix), _BAND_HEIGHT)
        ]

    def project_queries(self, embeddings: np.ndarray) -> np.ndarray:
        """Center, whiten and normalize embeddings, on the calling thread.

        Args:
            embeddings: Embeddings minus the offset of their domain, [images, width].

        Returns:
            The unit vectors whose dot products with the prototypes are the class scores, [images, width].
        """
        centered = embeddings - self._center
        parts = [multiply_batch(centered[:, : band.shape[1]], band) for band in self._bands]
        return normalize_rows(np.ascontiguousarray(np.concatenate(parts, axis=1)))

    def whiten_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows @ matrix.T` for `rows` of shape [row_count, width], without centering them."""
        return np.hstack([rows[:, : band.shape[1]] @ band.T for band in self._bands])
