"""Evaluation of a classifier on labeled images."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from ..classifier import Classifier
from ..common.formatting import format_names
from ..common.names import find_similar_names
from ..datasets.directories import find_domain_directories
from ..datasets.discovery import LabeledData, load_samples
from ..errors import Message
from ..images.loader import Sample
from ..images.preprocessing import encode_stored_crop
from ..learning.observation import HeldOutLoader, Observation, observe_samples
from ..results import Prediction, ResultWithErrors
from ..scoring.risk_control import RiskCoverageCurve, compute_calibration_error

_CURVE_STEP_COUNT = 20  # The reported curve has a point at every 5% of coverage.
_MAX_CONFUSED_PAIRS = 10


@dataclass(frozen=True)
class Outcome:
    """The prediction for one labeled image.

    Attributes:
        hash: The content hash of the image.
        name: The path of the file, or else the image's name or a prefix of its hash.
        label: The true label.
        known: Whether the classifier has a class with the true label.
        group: The name of the data set that contains the image.
        prediction: The prediction.
        sample: A source from which a report can load the image. It is None for a correctly labeled in-memory image.
    """

    hash: str
    name: str
    label: str
    known: bool
    group: str
    prediction: Prediction
    sample: Sample | None

    @property
    def best(self) -> str | None:
        """The label of the best candidate, even if the image was rejected, or None if there is no candidate."""
        return self.prediction.candidates[0].label if self.prediction.candidates else None

    @property
    def is_accepted(self) -> bool:
        """Whether the prediction has a label, as opposed to being unknown."""
        return self.prediction.label is not None

    @property
    def image_key(self) -> tuple[str, str, str]:
        """A key that identifies this image in every evaluation of the same data."""
        return self.hash, self.name, self.label


@dataclass(frozen=True)
class Evaluation(ResultWithErrors):
    """The predictions for a set of labeled images.

    Attributes:
        outcomes: One outcome for each evaluated image.
        taught: The number of images that were skipped because they are stored examples.
    """

    outcomes: list[Outcome]
    taught: int = 0

    @cached_property
    def curve(self) -> RiskCoverageCurve:
        """The risk-coverage curve of the best candidates, in descending order of confidence."""
        confidences = [outcome.prediction.confidence for outcome in self.outcomes]
        is_wrong = [outcome.best != outcome.label for outcome in self.outcomes]
        return RiskCoverageCurve.from_scores(confidences, is_wrong)

    def count_confusions(self) -> Counter[tuple[str, str]]:
        """Return the number of images of known classes for each pair of (true label, best candidate)."""
        return Counter((outcome.label, outcome.best or "") for outcome in self.outcomes if outcome.known)

    def figures(self) -> dict[str, Any]:
        """Compute the metrics, overall and by class and data set.

        Returns:
            The JSON-serializable object that `cil eval --json` prints. It extends that of `compute_metrics`.
        """
        return compute_metrics(self.outcomes) | {
            "taught": self.taught,
            "calibration_error": self._compute_calibration_error(),
            "curve": self._sample_curve(),
            "classes": self._summarize_classes(),
            "confused": self._list_confused_pairs(),
            "domains": self._summarize_datasets(),
            "unreadable": list(self.unreadable),
            "errors": [asdict(error) for error in self.errors],
            "warnings": [asdict(warning) for warning in self.warnings],
        }

    def _compute_calibration_error(self) -> float | None:
        if not self.outcomes:
            return None
        confidences = [outcome.prediction.confidence for outcome in self.outcomes]
        is_correct = [outcome.best == outcome.label for outcome in self.outcomes]
        return compute_calibration_error(confidences, is_correct)

    def _sample_curve(self) -> list[dict[str, float]]:
        """Return the first point of `curve` that reaches each multiple of 5% coverage."""
        image_count = len(self.outcomes)
        if not image_count:
            return []
        curve = self.curve
        # Both sides are multiplied by the step count, so that the comparison is in exact integers.
        targets = image_count * np.arange(1, _CURVE_STEP_COUNT + 1)
        indices = np.unique(np.searchsorted(curve.answer_counts * _CURVE_STEP_COUNT, targets))
        return [
            {
                "min_confidence": float(curve.thresholds[index]),
                "answered": int(curve.answer_counts[index]) / image_count,
                "precision": float(curve.precision[index]),
            }
            for index in indices
        ]

    def _summarize_classes(self) -> list[dict[str, Any]]:
        rows = []
        for label, outcomes in sorted(_group_outcomes(self.outcomes, lambda outcome: outcome.label).items()):
            metrics = compute_metrics(outcomes)
            del metrics["balanced_accuracy"]
            rows.append({"label": label, "known": outcomes[0].known} | metrics)
        return rows

    def _list_confused_pairs(self) -> list[dict[str, Any]]:
        rows = [
            {"label": label, "taken_for": best_label, "pictures": image_count}
            for (label, best_label), image_count in self.count_confusions().most_common()
            if label != best_label
        ]
        return rows[:_MAX_CONFUSED_PAIRS]

    def _summarize_datasets(self) -> list[dict[str, Any]]:
        rows = []
        for name, outcomes in _group_outcomes(self.outcomes, lambda outcome: outcome.group).items():
            domain_counts = Counter(outcome.prediction.domain for outcome in outcomes)
            rows.append({"name": name} | compute_metrics(outcomes) | {"routed": dict(domain_counts)})
        return rows


def evaluate(
    classifier: Classifier,
    data: LabeledData | Mapping[str, LabeledData],
    *,
    domain: str | None = None,
    bgr: bool = False,
    progress: bool = False,
) -> Evaluation:
    """Classify labeled images. Classes are matched by name, and images that are stored examples are skipped.

    Args:
        classifier: The classifier to evaluate.
        data: The path of a data set, an iterable of (image, box, label) triples, or a mapping from names to either.
            A directory with the layout DOMAIN/CLASS/image counts as one data set for each domain.
        domain: The domain to classify in. The default is the automatic lookup.
        bgr: Whether the channel order of arrays is BGR.
        progress: Whether to show a progress bar.

    Returns:
        The outcome of each image. Unreadable images are listed in its `errors`.

    Raises:
        DataError: A data set is invalid, or `domain` does not exist or is not active yet.
    """
    model = classifier.model
    known_labels = set(model.scorer.head.labels if model.scorer.head else ())

    # Every data set is listed first, so that an invalid one fails before any image is classified.
    datasets = []
    warnings = []
    for name, dataset in _iterate_datasets(data, model.scorer.thresholds.keys()):
        samples, dataset_warnings = load_samples(dataset, bgr)
        datasets.append((name, samples))
        warnings += dataset_warnings

    loader = HeldOutLoader(model.catalog, progress)
    outcomes = [
        _build_outcome(observation, name, known_labels)
        for name, samples in datasets
        for observation in observe_samples(model, classifier.backend, samples, loader, domain)
    ]

    warnings += loader.get_warnings()
    if loader.skipped_count and not outcomes:
        text = "No image is left to evaluate. Give images that were not used for training or added as examples."
        warnings.append(Message("no_held_out_images", text))
    unknown_labels = sorted({outcome.label for outcome in outcomes} - known_labels)
    if unknown_labels:
        text = (
            f"The classifier has no class for {format_names(unknown_labels)}. "
            "Any label that those images get counts as a false accept."
        )
        warnings.append(Message("unknown_classes_in_data", text, {"labels": unknown_labels}))
    warnings += find_similar_names(known_labels, unknown_labels)
    return Evaluation(outcomes, loader.skipped_count, errors=tuple(loader.errors), warnings=tuple(warnings))


def compute_metrics(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Compute the summary metrics of some outcomes.

    Args:
        outcomes: The outcomes.

    Returns:
        The image count, as `pictures`, and these fractions. A fraction with a denominator of zero is None.

        - `accuracy`, `balanced_accuracy`: of the best candidate, over the images of known classes.
        - `accepted`, `false_accepts`: the images of known and of unknown classes that get a label.
        - `answered`: all images that get a label.
        - `precision`: the labels that are correct.
    """
    known_outcomes = [outcome for outcome in outcomes if outcome.known]
    class_outcomes = _group_outcomes(known_outcomes, lambda outcome: outcome.label).values()
    return {
        "pictures": len(outcomes),
        "accuracy": _compute_accuracy(known_outcomes),
        "balanced_accuracy": _compute_mean([_compute_accuracy(group) for group in class_outcomes]),
        "accepted": _compute_mean([outcome.is_accepted for outcome in known_outcomes]),
        "false_accepts": _compute_mean([outcome.is_accepted for outcome in outcomes if not outcome.known]),
        "answered": _compute_mean([outcome.is_accepted for outcome in outcomes]),
        "precision": _compute_mean(
            [outcome.prediction.label == outcome.label for outcome in outcomes if outcome.is_accepted]
        ),
    }


def _compute_accuracy(outcomes: Sequence[Outcome]) -> float | None:
    return _compute_mean([outcome.best == outcome.label for outcome in outcomes])


def _compute_mean(values: Sequence[Any]) -> float | None:
    return sum(values) / len(values) if values else None


def _group_outcomes(outcomes: Iterable[Outcome], get_key: Callable[[Outcome], str]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[get_key(outcome)].append(outcome)
    return groups


def _iterate_datasets(
    data: LabeledData | Mapping[str, LabeledData], domains: Iterable[str]
) -> Iterator[tuple[str, LabeledData]]:
    """Yield the name and the content of each data set. A directory is split if a subdirectory is one of `domains`."""
    if isinstance(data, Mapping):
        datasets = cast(Mapping[str, LabeledData], data)
    elif isinstance(data, str | os.PathLike):
        datasets = {Path(data).name: data}
    else:
        datasets = {"data": data}
    for name, dataset in datasets.items():
        directories = find_domain_directories(Path(dataset)) if isinstance(dataset, str | os.PathLike) else []
        directories_by_name = {directory.name: directory for directory in directories}
        if directories_by_name.keys() & domains:
            yield from directories_by_name.items()
        else:
            yield name, dataset


def _build_outcome(observation: Observation, dataset_name: str, known_labels: Collection[str]) -> Outcome:
    """Return the outcome of `observation`, without its pixels.

    A file can be read again for a report. An in-memory image may be overwritten by the caller, so a JPEG copy is kept
    if its prediction is not correct.
    """
    decoded = observation.sample
    assert decoded.sample is not None and decoded.pixels is not None
    if isinstance(decoded.sample.image, str | os.PathLike):
        name = os.fspath(decoded.sample.image)
        sample = decoded.sample
    else:
        name = decoded.name or decoded.hash[:12]
        sample = None
        if observation.prediction.label != decoded.label:
            sample = Sample(encode_stored_crop(Image.fromarray(decoded.pixels), len(decoded.pixels)), decoded.label)
    is_known = decoded.label in known_labels
    return Outcome(decoded.hash, name, decoded.label, is_known, dataset_name, observation.prediction, sample)
