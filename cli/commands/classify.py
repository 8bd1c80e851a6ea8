"""The `classify` command, and the output format of predictions."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...runtime.common.formatting import escape_control_characters
from ...runtime.errors import Message, PictureError
from ..options import (
    BackendName,
    BundlePath,
    Csv,
    DomainOverride,
    Force,
    Json,
    MediaPaths,
    SamplingRate,
    StatePath,
    Threads,
    open_classifier,
)
from ..output import exit_if_unreadable, print_json, print_table

if TYPE_CHECKING:
    from ...runtime.classifier import Classifier
    from ...runtime.results import Prediction

_CSV_COLUMNS = ("path", "time", "label", "nearest", "score", "confidence", "domain")


class ImageOrigin(NamedTuple):
    """The source of an image.

    Attributes:
        path: The image file or the video file.
        time: The position in the video, in seconds, or None for an image file.
    """

    path: Path
    time: float | None = None


def classify_images(
    bundle: BundlePath,
    paths: MediaPaths,
    rate: SamplingRate = 2.0,
    as_json: Json = False,
    as_csv: Csv = False,
    domain: DomainOverride = None,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Classify images, or the frames of videos.

    Each line has the path, the label or "unknown", the score (a cosine similarity), the domain if there are several,
    and the confidence (the estimated probability that the best class is correct).
    """
    from ...runtime.datasets.directories import find_images

    files = find_images(paths)
    errors: list[Message] = []

    def iterate_predictions(classifier: "Classifier") -> Iterator[tuple[ImageOrigin, "Prediction"]]:
        for origin, result in _classify_files(classifier, files, rate, domain):
            if isinstance(result, PictureError):
                errors.append(result.to_message())
                if as_json:
                    print_json({"path": str(origin.path), "error": str(result), "code": result.code})
            else:
                yield origin, result

    with open_classifier(bundle, state, backend, threads, force=force) as classifier:
        show_domain = len(classifier.thresholds) > 1
        print_predictions(iterate_predictions(classifier), as_json=as_json, as_csv=as_csv, show_domain=show_domain)
    exit_if_unreadable(errors)


def print_predictions(
    predictions: Iterable[tuple[ImageOrigin, "Prediction"]], *, as_json: bool, as_csv: bool, show_domain: bool
) -> None:
    """Print one line for each prediction, as soon as it is available.

    Args:
        predictions: Each image's origin and prediction.
        as_json: Whether each line is a JSON object.
        as_csv: Whether the lines are the rows of a CSV table.
        show_domain: Whether a line of text includes the domain.
    """
    if as_csv:
        print_table(_CSV_COLUMNS, (_build_csv_row(origin, prediction) for origin, prediction in predictions))
        return
    for origin, prediction in predictions:
        if as_json:
            time_field = {} if origin.time is None else {"time": origin.time}
            print_json({"path": str(origin.path)} | time_field | asdict(prediction))
        else:
            print(_format_prediction(origin, prediction, show_domain))


def _classify_files(
    classifier: "Classifier", files: list[Path], rate: float, domain: str | None
) -> Iterator[tuple[ImageOrigin, "Prediction | PictureError"]]:
    """Yield the result for each image and each sampled frame of `files`. Consecutive image files are batched."""
    from ...runtime.footage import frames, is_video

    for are_videos, group in groupby(files, is_video):
        paths = list(group)
        if are_videos:
            for path in paths:
                for time, frame in frames(path, rate):
                    yield ImageOrigin(path, time), classifier.classify(frame, domain=domain)
        else:
            yield from zip(map(ImageOrigin, paths), classifier.classify_each(paths, domain=domain), strict=True)


def _build_csv_row(origin: ImageOrigin, prediction: "Prediction") -> tuple[object, ...]:
    return (
        origin.path,
        "" if origin.time is None else origin.time,
        prediction.label or "",
        prediction.candidates[0].label if prediction.candidates else "",
        prediction.score,
        prediction.confidence,
        prediction.domain,
    )


def _format_prediction(origin: ImageOrigin, prediction: "Prediction", show_domain: bool) -> str:
    """Return the tab-separated line of text for one prediction."""
    name = str(origin.path) if origin.time is None else f"{origin.path} at {origin.time:.2f} s"
    label = prediction.label or "unknown"
    if prediction.label is None and prediction.candidates:
        label += f" (nearest: {prediction.candidates[0].label})"
    cells = [name, label, f"{prediction.score:.3f}"]
    if show_domain:
        cells.append(prediction.domain)
    cells.append(f"{prediction.confidence:.0%}")
    return "\t".join(map(escape_control_characters, cells))
