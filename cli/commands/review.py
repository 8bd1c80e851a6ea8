"""The commands that find images for a person to review: `audit` and `suggest`."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ...runtime.common.formatting import format_count, format_percent
from ...runtime.errors import annotate_os_errors
from ..errors import UsageError
from ..options import (
    BackendName,
    BundlePath,
    Csv,
    Force,
    Json,
    MediaPaths,
    SamplingRate,
    StatePath,
    TargetPath,
    Threads,
    open_classifier,
    open_store,
)
from ..output import HASH_DISPLAY_LENGTH, exit_if_unreadable, print_json, print_table, print_warnings
from .classify import ImageOrigin, print_predictions

if TYPE_CHECKING:
    from ...runtime.results import AuditedExample

_MAX_SAMPLING_RATE = 1000


def audit_labels(target: TargetPath, as_json: Json = False, as_csv: Csv = False, state: StatePath = None) -> None:
    """List the examples that are probably mislabeled.

    Each example is classified as if it were not stored. With --json, all examples are listed, most suspect first.
    """
    from ...runtime.diagnostics.label_audit import audit_model
    from ...runtime.learning.model_cache import ModelCache

    result = audit_model(ModelCache(open_store(target, state)).model)
    if as_json:
        for example in result.examples:
            print_json(example)
    else:
        _print_suspected_errors(result.examples)
    print_warnings(result.warnings)


def suggest_images(
    bundle: BundlePath,
    paths: MediaPaths,
    count: Annotated[int, Option(min=1, metavar="N", help="The number of images to select.")] = 20,
    rate: SamplingRate = 2.0,
    output_directory: Annotated[
        Path | None,
        Option("--out", metavar="DIRECTORY", file_okay=False, help="Copy the selected images to this new directory."),
    ] = None,
    as_json: Json = False,
    as_csv: Csv = False,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Select the images that are most worth labeling.

    They have a low confidence, and differ from each other. The output is that of cil classify, most useful first.
    """
    from ...runtime.datasets.directories import find_images
    from ...runtime.diagnostics.active_learning import suggest
    from ...runtime.footage import frames, is_video

    if not 0 < rate <= _MAX_SAMPLING_RATE:
        raise UsageError(
            f"It must be above 0 and at most {_MAX_SAMPLING_RATE}, not {rate}.",
            code="invalid_option_value",
            param_hint="--rate",
        )
    if output_directory and output_directory.exists() and any(output_directory.iterdir()):
        raise UsageError(
            f"{output_directory} is not empty. Choose a new directory.",
            code="output_directory_not_empty",
            param_hint="--out",
            path=str(output_directory),
        )

    files = find_images(paths)
    video_files = [path for path in files if is_video(path)]
    image_files = [path for path in files if not is_video(path)]
    origins = [ImageOrigin(path) for path in image_files]

    def iterate_images() -> Iterator[Any]:
        yield from image_files
        for path in video_files:
            for time, frame in frames(path, rate):
                origins.append(ImageOrigin(path, time))
                yield frame

    with open_classifier(bundle, state, backend, threads, force=force) as classifier:
        # Without videos the input stays a list, because only a collection is decoded in parallel.
        result = suggest(classifier, iterate_images() if video_files else image_files, count, progress=True)
        show_domain = len(classifier.thresholds) > 1
    selected = [(origins[suggestion.number], suggestion.prediction) for suggestion in result.chosen]
    if output_directory:
        with annotate_os_errors(output_directory):
            _save_images([origin for origin, _ in selected], rate, output_directory)
    print_predictions(selected, as_json=as_json, as_csv=as_csv, show_domain=show_domain)
    print_warnings(result.warnings)
    exit_if_unreadable(result.errors)


def _print_suspected_errors(examples: Sequence["AuditedExample"]) -> None:
    rows = [
        (
            example.hash[:HASH_DISPLAY_LENGTH],
            example.name or "-",
            example.label,
            example.likely or "unknown",
            format_percent(example.doubt),
        )
        for example in examples
        if example.doubtful
    ]
    summary = f"Probably mislabeled: {len(rows):,} of {format_count(len(examples), 'example')}."
    if rows:
        print_table(("example", "file", "label", "likely label", "label error score"), rows)
        summary += " Add such an image again with the correct label, or delete it with cil delete."
    print(summary)


def _save_images(origins: Sequence[ImageOrigin], rate: float, output_directory: Path) -> None:
    """Write the images of `origins` under names that start with their rank.

    Each video is sampled again at `rate`, so that no frames are kept in memory during the selection.
    """
    from PIL import Image

    from ...runtime.footage import frames

    output_directory.mkdir(parents=True, exist_ok=True)
    digit_count = len(str(len(origins)))
    prefixes = {origin: str(rank).zfill(digit_count) for rank, origin in enumerate(origins, 1)}
    for origin in origins:
        if origin.time is None:
            shutil.copyfile(origin.path, output_directory / f"{prefixes[origin]}-{origin.path.name}")
    for path in {origin.path for origin in origins if origin.time is not None}:
        for time, frame in frames(path, rate):
            prefix = prefixes.get(ImageOrigin(path, time))
            if prefix:
                Image.fromarray(frame).save(output_directory / f"{prefix}-{path.stem}-{time:.2f}s.jpg", quality=95)
