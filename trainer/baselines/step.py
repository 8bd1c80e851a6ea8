"""The input of a baseline's fit function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...runtime.images.loader import Sample
from ...runtime.scoring.statistics import ExampleTable
from ...runtime.scoring.whitening import compute_norms
from ...runtime.store.catalog import Fit
from ..backend import TorchBackend
from ..distributed import ProcessGroup


@dataclass(frozen=True)
class Step:
    """One incremental task: the examples of one `cil train`, or of one step of an experiment.

    Attributes:
        examples: The task's embeddings, sorted by hash.
        samples: Their images, in the same order. Empty if only the embeddings are available.
        previous_fit: The result of the previous step in the same domain, if any.
        is_first: Whether this is the first step in any domain.
        settings: A value for every setting of the method.
        get_backend: Returns the encoder, and loads it if necessary.
        progress: Whether to show progress bars.
        process_group: The processes that share gradient-based training.
    """

    examples: ExampleTable
    samples: Sequence[Sample]
    previous_fit: Fit | None
    is_first: bool
    settings: dict[str, Any]
    get_backend: Callable[[], TorchBackend]
    progress: bool = False
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def labels(self) -> list[str]:
        """The task's distinct labels, sorted."""
        return sorted(set(self.examples.labels))

    def encode_targets(self, labels: Sequence[str | None]) -> np.ndarray:
        """Return the index into `labels` of each example's label."""
        index_by_label = {label: index for index, label in enumerate(labels)}
        return np.array([index_by_label[label] for label in self.examples.labels])

    def get_feature_map(self) -> np.ndarray:
        """Return the matrix from unit embeddings to the papers' features, float32 [embedding_width, features].

        It applies CLIP's projection, if the encoder has one, and restores the typical norm of the encoder's output,
        which is measured on a gray image.
        """
        if self.previous_fit:
            return self.previous_fit.arrays["features"]
        backend = self.get_backend()
        vit = backend.vit
        gray_image = np.full((1, vit.config.image_size, vit.config.image_size, 3), 128, np.uint8)
        with torch.no_grad():
            output = vit(backend.to_tensor(gray_image)).cpu().numpy()
        typical_norm = round(float(compute_norms(output)[0]))
        projection = np.eye(vit.config.width) if vit.projection is None else vit.projection.cpu().numpy()
        return (typical_norm * projection).astype(np.float32)
