"""Computing and staging the stored vectors of examples, on the device and on the host."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from ..backends.base import Backend
from ..common.concurrency import iterate_batches, map_in_threads, track_progress
from ..errors import PictureError
from ..images.augmentation import augment_image
from ..images.loader import DecodedSample
from ..images.preprocessing import ImageSource
from ..store.catalog import Example
from ..store.database import Database
from ..store.embedding_spec import EmbeddingSpec
from ..store.writer import Writer
from .model import normalize_outputs, run_encoder

_FLUSH_INTERVAL = 128  # images

# Returns the domain of a sample. The second argument is its lookup key, or None if it was not decoded.
DomainSelector = Callable[[DecodedSample, np.ndarray | None], str]


@dataclass(frozen=True)
class EmbeddedSample:
    """A sample after the encoder.

    Attributes:
        sample: The sample, without its pixels.
        domain: The domain that it is assigned to.
        vector: Its vector in the stored layout, or None if the sample had no pixels.
    """

    sample: DecodedSample
    domain: str
    vector: np.ndarray | None


def decode_crops(
    database: Database, hashes: Collection[str], spec: EmbeddingSpec, progress: bool
) -> Iterator[DecodedSample]:
    """Preprocess stored crops.

    Args:
        database: The database that contains the crops.
        hashes: The images. One whose crop another process has purged is skipped.
        spec: The embedding spec that sets the input size.
        progress: Whether to show a progress bar.

    Yields:
        The samples, with no label or name.

    Raises:
        CorruptStateError: A crop cannot be decoded.
    """
    for example_hash in track_progress(hashes, "Re-embedding", len(hashes), progress):
        crop = database.read_crop(example_hash)
        if not crop:
            continue
        try:
            pixels, _ = ImageSource(crop).preprocess(spec)
        except PictureError as error:
            raise database.make_corruption_error("the stored crop of an example cannot be decoded") from error
        yield DecodedSample(example_hash, "", "", pixels)


@dataclass(frozen=True)
class Embedder:
    """Computes the vectors that a store keeps for its examples.

    Attributes:
        get_backend: Returns the back end. It is called only when an image must be embedded.
        spec: The embedding spec of the store.
        prompts: The tail prompts of each domain that has any.
        use_augmentations: Whether a vector includes the embeddings of the spec's augmentations.
        worker_count: The number of batches that are embedded concurrently.
    """

    get_backend: Callable[[], Backend]
    spec: EmbeddingSpec
    prompts: Mapping[str, np.ndarray]
    use_augmentations: bool = True
    worker_count: int = 1

    def embed_pixels(
        self, pixels: np.ndarray, select_domains: Callable[[np.ndarray], Sequence[str]]
    ) -> tuple[Sequence[str], np.ndarray]:
        """Compute the stored vectors of preprocessed images.

        Args:
            pixels: The images, uint8 [images, size, size, 3].
            select_domains: Maps the lookup keys to the domain of each image.

        Returns:
            The domains, and the vectors in the layout that `ExampleTable.from_vectors` reads, [images, length].
        """
        backend = self.get_backend()
        output_widths = [output.width for output in self.spec.outputs]
        domains, keys, outputs = run_encoder(backend, pixels, select_domains, self.prompts)
        parts = [normalize_outputs(outputs, output_widths), keys]
        if self.use_augmentations and self.spec.augmentations:
            augmented_images = (
                (augmented, domain)
                for image, domain in zip(pixels, domains, strict=True)
                for augmented in augment_image(image, self.spec.augmentations)
            )
            batches = iterate_batches(augmented_images, backend.batch_size)
            outputs = np.concatenate([self._embed_in_domains(backend, batch) for batch in batches])
            parts.append(normalize_outputs(outputs, output_widths).reshape(len(pixels), -1))
        return domains, np.hstack(parts)

    def embed_samples(
        self, samples: Iterable[DecodedSample], select_domain: DomainSelector
    ) -> Iterator[EmbeddedSample]:
        """Embed a stream of samples in batches.

        Args:
            samples: The samples. One without pixels gets a domain but no vector.
            select_domain: Returns the domain of a sample.

        Returns:
            An iterator over the results, in the order of `samples`.
        """
        batches = self._iterate_batches(samples)
        results = map_in_threads(lambda batch: self._embed_batch(batch, select_domain), batches, self.worker_count)
        return chain.from_iterable(results)

    def embed_crops(self, database: Database, examples: Sequence[Example], progress: bool) -> Iterator[EmbeddedSample]:
        """Embed the stored crops of examples, each in its own domain.

        Args:
            database: The database that contains the crops.
            examples: The examples. One whose crop another process has purged is skipped.
            progress: Whether to show a progress bar.

        Returns:
            An iterator over the results.

        Raises:
            CorruptStateError: A crop cannot be decoded.
        """
        domains = {example.hash: example.domain for example in examples}
        samples = decode_crops(database, domains, self.spec, progress)
        return self.embed_samples(samples, lambda sample, _: domains[sample.hash])

    def stage_vectors(
        self, writer: Writer, embedded_samples: Iterable[EmbeddedSample], resumable: bool = False
    ) -> list[EmbeddedSample]:
        """Stage each vector and crop for the writer's next transaction.

        Args:
            writer: The writer of the store.
            embedded_samples: The results of `embed_samples` or `embed_crops`.
            resumable: Whether to flush periodically, so that the vectors survive an interruption.

        Returns:
            The samples in order, without their crops and vectors.
        """
        fingerprints = {domain: self.spec.compute_fingerprint(prompts) for domain, prompts in self.prompts.items()}
        results = []
        staged_count = 0
        for embedded in embedded_samples:
            sample = embedded.sample
            if embedded.vector is not None:
                writer.stage_vector((sample.hash, fingerprints.get(embedded.domain, self.spec.digest)), embedded.vector)
                if sample.crop:
                    writer.stage_crop(sample.hash, sample.crop)
                staged_count += 1
                if resumable and staged_count % _FLUSH_INTERVAL == 0:
                    writer.flush()
            results.append(EmbeddedSample(replace(sample, crop=None), embedded.domain, None))
        if resumable and staged_count:
            writer.flush()
        return results

    def _iterate_batches(self, samples: Iterable[DecodedSample]) -> Iterator[list[DecodedSample]]:
        """Yield consecutive batches. Only the samples that have pixels count toward the batch size."""
        batch: list[DecodedSample] = []
        decoded_count = 0
        for sample in samples:
            batch.append(sample)
            if sample.pixels is not None:
                decoded_count += 1
            if not decoded_count or decoded_count == self.get_backend().batch_size:
                yield batch
                batch = []
                decoded_count = 0
        yield batch

    def _embed_batch(self, samples: list[DecodedSample], select_domain: DomainSelector) -> list[EmbeddedSample]:
        decoded_samples = [sample for sample in samples if sample.pixels is not None]
        embedded_pairs: Iterator[tuple[str, np.ndarray]] = iter(())
        if decoded_samples:
            pixels = np.array([sample.pixels for sample in decoded_samples])
            domains, vectors = self.embed_pixels(pixels, lambda keys: list(map(select_domain, decoded_samples, keys)))
            embedded_pairs = zip(domains, vectors, strict=True)
        results = []
        for sample in samples:
            if sample.pixels is None:
                results.append(EmbeddedSample(sample, select_domain(sample, None), None))
            else:
                domain, vector = next(embedded_pairs)
                results.append(EmbeddedSample(replace(sample, pixels=None), domain, vector))
        return results

    def _embed_in_domains(self, backend: Backend, batch: list[tuple[np.ndarray, str]]) -> np.ndarray:
        """Return the encoder's unnormalized outputs for (image, domain) pairs."""
        pixels = np.array([image for image, _ in batch])
        _, _, outputs = run_encoder(backend, pixels, lambda _: [domain for _, domain in batch], self.prompts)
        return outputs
