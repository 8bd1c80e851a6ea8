"""Active learning: selection of the unlabeled images that are most worth labeling."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ..classifier import Classifier
from ..errors import DataError
from ..images.loader import Sample, ensure_iterable
from ..images.preprocessing import ImageInput
from ..learning.observation import HeldOutLoader, observe_samples
from ..results import Prediction, ResultWithErrors
from ..scoring.selection import select_informative


@dataclass(frozen=True)
class Suggestion:
    """An image that was selected for labeling.

    Attributes:
        number: The zero-based index of the image in the input.
        prediction: The current prediction for the image.
    """

    number: int
    prediction: Prediction


@dataclass(frozen=True)
class Suggestions(ResultWithErrors):
    """The result of `suggest`.

    Attributes:
        chosen: The selected images, most informative first.
    """

    chosen: list[Suggestion]


@dataclass(frozen=True)
class _IndexedSample(Sample):
    """A sample that keeps its index in the input, because the loader skips some samples."""

    index: int = 0


def suggest(
    classifier: Classifier,
    pictures: Iterable[ImageInput],
    count: int = 20,
    *,
    bgr: bool = False,
    progress: bool = False,
) -> Suggestions:
    """Select images that have a low confidence and differ from each other. Stored examples and copies are skipped.

    Args:
        classifier: The classifier.
        pictures: The unlabeled images.
        count: The maximum number of images to select.
        bgr: Whether the channel order of arrays is BGR.
        progress: Whether to show a progress bar.

    Returns:
        The index and the prediction of each selected image. Unreadable images are listed in its `errors`.

    Raises:
        DataError: `count` is less than 1.
    """
    if count < 1:
        raise DataError(
            f"The number of images to suggest must be at least 1, not {count}.",
            code="suggestion_count_invalid",
            count=count,
        )
    images = ensure_iterable(pictures)
    samples = (_IndexedSample(image, "", bgr=bgr, index=index) for index, image in enumerate(images))
    if isinstance(images, Collection):
        samples = list(samples)  # Only a collection is decoded in parallel.

    model = classifier.model
    loader = HeldOutLoader(model.catalog, progress)
    seen_hashes = set()
    candidates = []
    embeddings = []
    for observation in observe_samples(model, classifier.backend, samples, loader):
        decoded = observation.sample
        assert isinstance(decoded.sample, _IndexedSample)
        if decoded.hash not in seen_hashes:
            seen_hashes.add(decoded.hash)
            candidates.append(Suggestion(decoded.sample.index, observation.prediction))
            embeddings.append(observation.embedding.copy())  # A view would keep its whole batch in memory.

    indices = select_informative([candidate.prediction for candidate in candidates], np.array(embeddings), count)
    selected = [candidates[index] for index in indices]
    return Suggestions(selected, errors=tuple(loader.errors), warnings=tuple(loader.get_warnings()))
