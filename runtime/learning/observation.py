"""Classifying streams of images in batches, for inference and for calibration, evaluation and active learning."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import TypeVar

import numpy as np

from ..backends.base import Backend
from ..common.concurrency import get_cpu_count, iterate_batches, map_in_threads, track_progress
from ..common.formatting import format_count
from ..errors import Message, PictureError
from ..images.crops import Crop, EncoderInput, stack_inputs
from ..images.loader import MAX_DECODER_THREADS, DecodedSample, Sample, apply_sensor_range, decode_samples
from ..results import Prediction
from ..store.catalog import Catalog
from .model import Model
from .sensor_range import get_clipping_warnings

Image = TypeVar("Image")


def classify_stream(
    backend: Backend,
    images: Iterable[Image],
    preprocess_image: Callable[[Image], EncoderInput],
    classify_pixels: Callable[[Backend, np.ndarray], list[Prediction]],
) -> Iterator[Prediction | PictureError]:
    """Classify images with the batch size and the number of threads that suit the back end.

    Args:
        backend: The back end. For a large collection, its bulk variant is used.
        images: The images. Only a few batches are in memory at a time.
        preprocess_image: Converts one image to the encoder's input.
        classify_pixels: Classifies a batch of preprocessed images on a back end.

    Returns:
        An iterator over the predictions, in order. An unreadable image yields its error.
    """
    if isinstance(images, Collection):
        backend = backend.select_bulk_backend(len(images))

    def try_preprocess(image: Image) -> EncoderInput | PictureError:
        try:
            return preprocess_image(image)
        except PictureError as error:
            return error

    def classify_batch(batch: list[EncoderInput | PictureError]) -> list[Prediction | PictureError]:
        inputs = [item for item in batch if not isinstance(item, PictureError)]
        predictions = iter(classify_pixels(backend, stack_inputs(inputs)) if inputs else ())
        return [item if isinstance(item, PictureError) else next(predictions) for item in batch]

    def decode_and_classify(batch: list[Image]) -> list[Prediction | PictureError]:
        decoder_count = min(get_cpu_count() // backend.worker_count, MAX_DECODER_THREADS)
        return classify_batch(list(map_in_threads(try_preprocess, batch, decoder_count)))

    def classify_iterator() -> Iterator[list[Prediction | PictureError]]:
        # An iterator may yield one buffer repeatedly, as a camera does, so each image is read before the next is taken.
        for is_deferred, items in groupby(map(try_preprocess, images), lambda item: isinstance(item, Crop)):
            batches = iterate_batches(items, 1 if is_deferred else backend.batch_size)
            yield from map_in_threads(classify_batch, batches, 1 if is_deferred else backend.worker_count)

    if not isinstance(images, Collection):
        results = classify_iterator()
    elif backend.uses_gpu:  # Other threads decode the next batch while this one waits for the GPU.
        decoded = map_in_threads(try_preprocess, images, backend.worker_count, 2 * backend.batch_size)
        results = map(classify_batch, iterate_batches(decoded, backend.batch_size))
    else:
        results = map_in_threads(decode_and_classify, iterate_batches(images, backend.batch_size), backend.worker_count)
    return chain.from_iterable(results)


@dataclass(frozen=True)
class Observation:
    """The result of classifying one held-out sample.

    Attributes:
        sample: The sample. It includes its pixels, so a caller should not retain it.
        prediction: The prediction.
        embedding: The embedding that the prediction is based on, [width].
    """

    sample: DecodedSample
    prediction: Prediction
    embedding: np.ndarray


@dataclass
class HeldOutLoader:
    """Decodes the samples that are not stored examples, and counts the others.

    Attributes:
        catalog: The catalog of the stored examples.
        progress: Whether to show a progress bar.
        with_crops: Whether each sample gets the crop that a store keeps.
        skipped_count: The number of samples that were skipped because they are stored examples.
        errors: The error of each unreadable sample.
        clipped_fractions: For each decoded sample, the fraction of its pixels outside the sensor range.
    """

    catalog: Catalog
    progress: bool = False
    with_crops: bool = False
    skipped_count: int = 0
    errors: list[Message] = field(default_factory=list)
    clipped_fractions: list[float] = field(default_factory=list)

    def decode_samples(self, samples: Iterable[Sample]) -> Iterator[DecodedSample]:
        """Yield the readable `samples` that are not stored examples, with their pixels."""
        total = len(samples) if isinstance(samples, Sized) else None
        decoded_samples = decode_samples(
            apply_sensor_range(samples, self.catalog.sensor_range),
            self.catalog.spec,
            lambda example_hash, _: self.catalog.get_group(example_hash) is None,
            self.errors,
            self.with_crops,
        )
        for sample in track_progress(decoded_samples, "Classifying", total, self.progress):
            if sample.pixels is None:
                self.skipped_count += 1
            else:
                self.clipped_fractions.append(sample.clipped_fraction)
                yield sample

    def get_warnings(self) -> list[Message]:
        """Return the warnings about the samples that were skipped or clipped so far."""
        warnings = []
        if self.skipped_count:
            text = f"Skipped {format_count(self.skipped_count, 'image')} that the classifier has as examples."
            warnings.append(Message("stored_examples_skipped", text, {"count": self.skipped_count}))
        return warnings + get_clipping_warnings(self.clipped_fractions, self.catalog.sensor_range)


def observe_samples(
    model: Model, backend: Backend, samples: Iterable[Sample], loader: HeldOutLoader, domain: str | None = None
) -> Iterator[Observation]:
    """Classify the samples that are not stored examples.

    Args:
        model: The model.
        backend: The back end. For a large collection, its bulk variant is used.
        samples: The samples.
        loader: The loader, which collects the skipped and the unreadable samples.
        domain: The domain of all the samples, or None to look up each sample's domain.

    Yields:
        One observation for each held-out sample, in order.

    Raises:
        DataError: `domain` does not exist, or is not active yet.
    """
    domain = model.resolve_domain(domain)
    if isinstance(samples, Sized):
        backend = backend.select_bulk_backend(len(samples))

    def observe_batch(decoded_samples: list[DecodedSample]) -> list[Observation]:
        batch = model.embed_pixels(backend, np.array([sample.pixels for sample in decoded_samples]), domain)
        predictions = model.decide_labels(batch, model.score_embeddings(batch))
        return list(map(Observation, decoded_samples, predictions, batch.embeddings))

    batches = iterate_batches(loader.decode_samples(samples), backend.batch_size)
    for observations in map_in_threads(observe_batch, batches, backend.worker_count):
        yield from observations
