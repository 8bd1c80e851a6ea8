"""Embedding of training images, in one process or sharded over several.

With several processes, rank 0 hashes every image, each rank decodes and embeds a shard, and rank 0 stores the vectors.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..runtime.common.allocator import retain_free_memory
from ..runtime.common.concurrency import get_cpu_count, iterate_batches, map_in_threads, track_progress
from ..runtime.errors import Message, PictureError
from ..runtime.images.loader import (
    MAX_DECODER_THREADS,
    DecodedSample,
    Sample,
    SourceGetter,
    attach_sources,
    decode_samples,
)
from ..runtime.learning.embedding import Embedder
from ..runtime.store.embedding_spec import EmbeddingSpec
from ..runtime.store.writer import Writer
from .backend import TorchBackend
from .distributed import ImageReference, ProcessGroup

_IMAGES_PER_JOB = 512  # For each rank. The vectors are saved after every job.
_DOMAIN_KEY = ""  # All images of one call have the same prompts, so `Embedder` needs no real domain name.


@dataclass(frozen=True)
class TrainingEmbedder:
    """Embeds images of one domain, and stages their vectors so that an interrupted command can reuse them.

    Attributes:
        get_backend: Returns the back end. It is not called if no image needs embedding.
        spec: The embedding spec.
        prompts: The domain's prompts, [length, token_width], or None.
        use_augmentations: Whether to embed the augmentations of `spec` too.
        process_group: The processes that share the work.
        progress: Whether to show a progress bar.
    """

    get_backend: Callable[[], TorchBackend]
    spec: EmbeddingSpec
    prompts: np.ndarray | None
    use_augmentations: bool
    process_group: ProcessGroup
    progress: bool

    def stage_samples(
        self, writer: Writer, samples: Sequence[Sample], stored_keys: Container[tuple[str, str]], errors: list[Message]
    ) -> list[DecodedSample]:
        """Stage a vector for each readable sample that has none.

        Args:
            writer: The writer that receives the vectors.
            samples: The samples.
            stored_keys: The (hash, fingerprint) keys of the vectors that need not be computed.
            errors: A list that receives one message for each unreadable image.

        Returns:
            The readable samples, in order, without their pixels.
        """
        fingerprint = self.spec.compute_fingerprint(self.prompts)
        is_single_process = self.process_group.size == 1

        def should_decode(sample_hash: str, _label: str) -> bool:
            return is_single_process and (sample_hash, fingerprint) not in stored_keys

        embedder = _create_embedder(self.get_backend, self.spec, self.prompts, self.use_augmentations)
        decoded = decode_samples(samples, self.spec, should_decode, errors, progress=self.progress)
        with retain_free_memory():
            embedded = embedder.embed_samples(decoded, lambda *_: _DOMAIN_KEY)
            hashed_samples = [item.sample for item in embedder.stage_vectors(writer, embedded, resumable=True)]
        if is_single_process:
            return hashed_samples

        missing = [item for item in hashed_samples if (item.hash, fingerprint) not in stored_keys]
        failures = self._stage_shards(writer, missing, fingerprint)
        errors.extend(sorted((error for _, error in failures), key=str))
        failed_hashes = {sample_hash for sample_hash, _ in failures}
        return [item for item in hashed_samples if item.hash not in failed_hashes]

    def _stage_shards(
        self, writer: Writer, samples: Sequence[DecodedSample], fingerprint: str
    ) -> list[tuple[str, Message]]:
        """Embed `samples` on all ranks, and return the hash and the error of each that cannot be decoded."""
        failures = []
        # The files are read again, so every rank checks that they have not changed since they were hashed.
        images = [ImageReference(item.sample, item.hash, is_verified=False) for item in samples if item.sample]
        tracked_images = track_progress(images, "Embedding", len(images), self.progress)
        for batch in iterate_batches(tracked_images, _IMAGES_PER_JOB * self.process_group.size):
            shards = self.process_group.run_job(
                embed_shard,
                self.get_backend(),
                images=batch,
                prompts=self.prompts,
                use_augmentations=self.use_augmentations,
            )
            for shard in shards:
                for sample_hash, vector in zip(shard["hashes"], shard["vectors"], strict=True):
                    writer.stage_vector((sample_hash, fingerprint), vector)
                failures += [(sample_hash, Message(**error)) for sample_hash, error in shard["failures"]]
            writer.flush()
        return failures


@retain_free_memory()
def embed_shard(
    backend: TorchBackend,
    process_group: ProcessGroup,
    images: list[ImageReference],
    prompts: np.ndarray | None,
    use_augmentations: bool,
) -> list[dict[str, Any]]:
    """Decode and embed this rank's shard of the images. This is a job for `ProcessGroup.run_job`.

    Args:
        backend: This rank's back end.
        process_group: The processes, bound to an encoder.
        images: The images of all ranks.
        prompts: The domain's prompts, [length, token_width], or None.
        use_augmentations: Whether to embed the augmentations too.

    Returns:
        For each rank, its `hashes`, its float16 `vectors`, and its `failures` as (hash, error fields) pairs.

    Raises:
        DataError: A file on this host differs from rank 0's.
    """
    spec = process_group.spec
    assert spec is not None
    failures = []

    def decode_image(item: tuple[ImageReference, SourceGetter]) -> DecodedSample | None:
        image, get_source = item
        source = image.open_source(get_source)
        try:
            pixels, _ = source.preprocess(spec, image.sample.box)
        except PictureError as error:
            failures.append((image.hash, asdict(error.to_message())))
            return None
        return DecodedSample(image.hash, "", "", pixels)

    shard = process_group.select_shard(images)
    source_getters = (get_source for _, get_source in attach_sources([image.sample for image in shard]))
    worker_count = min(get_cpu_count(), MAX_DECODER_THREADS)
    decoded = filter(None, map_in_threads(decode_image, zip(shard, source_getters, strict=True), worker_count))
    embedder = _create_embedder(lambda: backend, spec, prompts, use_augmentations)
    embedded = list(embedder.embed_samples(decoded, lambda *_: _DOMAIN_KEY))
    hashes = [item.sample.hash for item in embedded]
    vectors = np.array([item.vector for item in embedded], np.float16)
    return process_group.gather_values({"hashes": hashes, "vectors": vectors, "failures": failures})


def _create_embedder(
    get_backend: Callable[[], TorchBackend], spec: EmbeddingSpec, prompts: np.ndarray | None, use_augmentations: bool
) -> Embedder:
    return Embedder(get_backend, spec, {} if prompts is None else {_DOMAIN_KEY: prompts}, use_augmentations)
