"""An encoder with a disk cache of its outputs, which all trials of an experiment share."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import structs

from ...models.encoders import load_encoder
from ...runtime.backends.base import Backend, Outputs
from ...runtime.errors import Message
from ...runtime.images.loader import Sample
from ...runtime.learning.tables import load_examples
from ...runtime.scoring.statistics import ExampleTable
from ...runtime.store.database import Database
from ...runtime.store.embedding_spec import EmbeddingSpec
from ..backend import TorchBackend
from ..distributed import ProcessGroup
from ..embedding import TrainingEmbedder

# The database accepts embedding components up to 1, and S-Prompts needs unnormalized outputs, so they are scaled down.
_OUTPUT_SCALE = 256

_StemInputs = tuple[np.ndarray, np.ndarray]  # The pixels and the stem prompts of a batch.


class ExperimentContext:
    """The encoder of an experiment.

    Args:
        encoder: The encoder name.
        weights: A .safetensors file to read instead of downloading the weights.
        device: A torch device, or "auto" for CUDA if it is available.
        cache_directory: The directory of the cache's database.
        progress: Whether to show progress bars.
        plain: Whether to use only the checkpoint's own output, as the baselines do.

    Attributes:
        spec: The encoder's embedding spec.
        backend: The encoder, without the cache.
        caching_backend: The encoder with the cache. It computes each image once for each set of prompts.
        errors: One message for each unreadable image.
    """

    def __init__(
        self,
        encoder: str,
        weights: Path | None,
        device: str,
        cache_directory: Path,
        progress: bool,
        plain: bool = False,
    ) -> None:
        loaded_encoder = load_encoder(encoder, weights, plain)
        self.spec = loaded_encoder.spec
        self.backend = TorchBackend(loaded_encoder.model, device)
        self.errors: list[Message] = []
        self._progress = progress
        self._cache = Database(cache_directory / f"{self.spec.digest}-{self.backend.precision}.db", "run")
        self.caching_backend = _CachingBackend(self.backend, self.spec, self._cache)

    def embed_samples(self, samples: Sequence[Sample], domain: str, use_augmentations: bool = False) -> ExampleTable:
        """Embed images without prompts, or read their vectors from the cache.

        Args:
            samples: The images. Unreadable ones are skipped, and appended to `errors`.
            domain: The domain of the examples.
            use_augmentations: Whether to embed the augmentations of `spec` too.

        Returns:
            One example for each readable sample, in order.
        """
        spec = self.spec
        if use_augmentations and spec.augmentations:  # Vectors with augmentations are cached under their own key.
            spec = structs.replace(spec, digest=f"{spec.digest}-views")
        embedder = TrainingEmbedder(lambda: self.backend, spec, None, use_augmentations, ProcessGroup(), self._progress)
        with self._cache.open_writer() as writer:
            readable = embedder.stage_samples(writer, samples, self._cached_keys, self.errors)
        keys = [(sample.hash, spec.digest) for sample in readable]
        self._cached_keys.update(keys)
        groups = [(sample.label, domain) for sample in readable]
        return load_examples(self._cache.read_vectors, self.spec, keys, groups)

    @cached_property
    def _cached_keys(self) -> set[tuple[str, str]]:
        return self._cache.list_vector_keys()


class _CachingBackend(Backend[_StemInputs]):
    """Reads keys and outputs from `cache`, and computes the missing ones with `backend`.

    Tokens are too large to cache, so the stem's inputs are passed to the tail instead.
    """

    name = "torch"

    def __init__(self, backend: TorchBackend, spec: EmbeddingSpec, cache: Database) -> None:
        super().__init__(spec.token_width)
        self.precision = backend.precision
        self.batch_size = backend.batch_size
        self._backend = backend
        self._spec = spec
        self._cache = cache

    def _run_encoder_batch(self, pixels: np.ndarray) -> Outputs:
        no_prompts = np.zeros((len(pixels), 0, 0), np.float32)
        outputs, keys = np.hsplit(self._load_vectors(pixels, no_prompts, no_prompts), [self._spec.embedding_width])
        return {"key": keys, "embedding": outputs * _OUTPUT_SCALE}

    def _run_stem_batch(self, pixels: np.ndarray, prompts: np.ndarray) -> tuple[_StemInputs, np.ndarray]:
        no_tail_prompts = prompts[:, :0]
        vectors = self._load_vectors(pixels, prompts, no_tail_prompts)
        return (pixels, prompts), vectors[:, self._spec.embedding_width :]

    def _run_tail_batch(self, tokens: _StemInputs, row_indices: list[int], prompts: np.ndarray) -> Outputs:
        pixels, stem_prompts = tokens
        vectors = self._load_vectors(pixels[row_indices], stem_prompts[row_indices], prompts)
        return {"embedding": vectors[:, : self._spec.embedding_width] * _OUTPUT_SCALE}

    def _load_vectors(self, pixels: np.ndarray, stem_prompts: np.ndarray, tail_prompts: np.ndarray) -> np.ndarray:
        """Return each image's scaled output followed by its lookup key, [batch, embedding_width + key width]."""
        keys = list(map(self._compute_cache_key, pixels, stem_prompts, tail_prompts))
        vectors = self._cache.read_vectors(keys)
        missing_indices = [index for index, key in enumerate(keys) if key not in vectors]
        if missing_indices:
            if stem_prompts.size or tail_prompts.size:
                stem = self._backend.run_stem(pixels[missing_indices], stem_prompts[missing_indices])
                outputs = self._backend.run_tail(stem, list(tail_prompts[missing_indices])) | {"key": stem.keys}
            else:
                outputs = self._backend.run_encoder(pixels[missing_indices])
            new_vectors = np.hstack([outputs["embedding"] / _OUTPUT_SCALE, outputs["key"]])
            with self._cache.open_writer() as writer:
                for index, vector in zip(missing_indices, new_vectors, strict=True):
                    writer.stage_vector(keys[index], vector)
                writer.flush()
            vectors = self._cache.read_vectors(keys)  # The first result has the same float16 rounding as later ones.
        return np.array([vectors[key] for key in keys], np.float32)

    def _compute_cache_key(
        self, pixels: np.ndarray, stem_prompts: np.ndarray, tail_prompts: np.ndarray
    ) -> tuple[str, str]:
        fingerprints = [
            self._spec.compute_fingerprint(prompts if len(prompts) else None)
            for prompts in (stem_prompts, tail_prompts)
        ]
        return hashlib.sha256(pixels.tobytes()).hexdigest()[:32], "-".join(fingerprints)
