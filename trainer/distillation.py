"""The distillation loss: the student predicts the teacher's class probabilities and its whitened embedding."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.scoring.head import Head
from ..runtime.scoring.statistics import ExampleTable, compute_statistics
from ..runtime.scoring.whitening import normalize_rows
from ..runtime.store.embedding_spec import EmbeddingSpec
from .augmentation import draw_crop
from .backend import TorchBackend
from .validation import LOGIT_SCALE

EMBEDDING_LOSS_WEIGHT = 10.0
_LABEL_WEIGHT = 0.5  # The weight of an image's label in its target. The teacher's probabilities have the rest.
_HEAD_CROP_COUNT = 4  # The number of crops of each labeled image that the teacher's head is fitted to.
_RIDGE_PENALTY = 1.0


def fit_teacher_head(embeddings: np.ndarray, labels: Sequence[str], spec: EmbeddingSpec) -> dict[str, np.ndarray]:
    """Fit the head with which the teacher labels images.

    Args:
        embeddings: The teacher's embeddings of the labeled images, [images, crops, width].
        labels: Their labels.
        spec: The teacher's spec.

    Returns:
        The head's "center", "whitening" and "prototypes". The prototypes are in the order of the sorted labels.
    """
    crops = embeddings[:, :_HEAD_CROP_COUNT]
    rows = crops.reshape(-1, crops.shape[2]).astype(np.float32)
    row_labels = np.repeat(labels, crops.shape[1])
    keys = np.zeros((len(rows), 1), np.float32)
    table = ExampleTable.from_embeddings(map(str, range(len(rows))), row_labels, [""] * len(rows), rows, keys)
    head = Head(compute_statistics(table), [""], spec)
    return {"center": head.center, "whitening": head.matrix, "prototypes": head.prototypes[""]}


def fit_projection(student_vectors: np.ndarray, embeddings: np.ndarray, head: Mapping[str, np.ndarray]) -> np.ndarray:
    """Initialize the map from the student's space to the teacher's by ridge regression.

    A random map would send meaningless gradients into the pretrained weights.

    Args:
        student_vectors: The student's whitened unit vectors of some images, [images, student width].
        embeddings: The teacher's embeddings of the same images, [images, teacher width].
        head: The result of `fit_teacher_head`.

    Returns:
        float32 [student width, teacher width].
    """
    targets = normalize_rows((embeddings.astype(np.float32) - head["center"]) @ head["whitening"].T)
    gram = student_vectors.T @ student_vectors + _RIDGE_PENALTY * np.eye(student_vectors.shape[1])
    return np.linalg.solve(gram, student_vectors.T @ targets).astype(np.float32)


class TeacherTargets:
    """Gives the teacher's targets for a batch of crops, on the training device.

    Args:
        backend: The student's back end.
        arrays: The result of `fit_teacher_head`, and "embeddings" of all training images, [images, crops, width].
        hashes: The hash of each training image.
    """

    def __init__(self, backend: TorchBackend, arrays: Mapping[str, np.ndarray], hashes: Sequence[str]) -> None:
        self._backend = backend
        self._embeddings = arrays["embeddings"]
        self._center = backend.to_tensor(arrays["center"])
        self._whitening = backend.to_tensor(arrays["whitening"])
        self._prototypes = backend.to_tensor(arrays["prototypes"])
        crop_indices = range(self._embeddings.shape[1])
        self._crops = np.array([[draw_crop(image_hash, index) for index in crop_indices] for image_hash in hashes])

    def compute_targets(self, indices: np.ndarray, crops: np.ndarray, class_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Look up the cached crop that is nearest to each of the student's, which is the same crop if it is cached.

        Args:
            indices: The index of each image.
            crops: The student's crop of each image, [batch, 2, 3].
            class_indices: The class of each image, or -1 if it has no label.

        Returns:
            The class probabilities, [batch, classes], and the whitened unit vectors, [batch, teacher width].
        """
        nearest = np.square(self._crops[indices] - crops[:, None]).sum((2, 3)).argmin(1)
        embeddings = self._backend.to_tensor(self._embeddings[indices, nearest]).float()
        vectors = functional.normalize((embeddings - self._center) @ self._whitening.T)
        probabilities = (LOGIT_SCALE * vectors @ self._prototypes.T).softmax(1)
        labels = functional.one_hot(class_indices.clamp(min=0), len(self._prototypes)).float()
        return torch.lerp(probabilities, labels, _LABEL_WEIGHT * (class_indices[:, None] >= 0)), vectors
