"""The `add` command."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ...runtime.common.formatting import quote_name
from ...runtime.errors import Message
from ..errors import UsageError
from ..options import (
    DATA_HELP,
    BackendName,
    BundlePath,
    Csv,
    Force,
    Json,
    SensorRange,
    StatePath,
    Threads,
    open_classifier,
)
from ..output import exit_if_unreadable, print_add_result, print_json, print_warnings


def add_examples(
    bundle: BundlePath,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="LABEL PATH...", help="A class name, followed by images, directories of images or videos."),
    ] = None,
    data: Annotated[
        Path | None, Option("--from", metavar="DATA", help=f"Add several classes, with no LABEL. {DATA_HELP}")
    ] = None,
    is_negative: Annotated[
        bool, Option("--none", help="Add negative examples, with no LABEL. Images like them are classified as unknown.")
    ] = False,
    domain: Annotated[
        str | None,
        Option(metavar="NAME", help="Create or extend this domain: a camera, a site or a lighting condition."),
    ] = None,
    keep_pictures: Annotated[
        bool,
        Option(
            "--pictures/--no-pictures",
            help="Store a small copy of each image, so that it can be re-embedded for a bundle with another encoder.",
        ),
    ] = True,
    max_frame_count: Annotated[
        int, Option("--frames", min=1, metavar="N", help="The maximum number of frames to take from each video.")
    ] = 20,
    sensor_range: SensorRange = None,
    as_json: Json = False,
    as_csv: Csv = False,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Add examples of new or existing classes on the device.

    The examples are stored in the bundle's state, and take effect at once.
    """
    arguments = arguments or []
    from ...runtime.datasets.directories import build_skipped_file_warnings

    label = None if is_negative or not arguments else arguments[0]
    paths = arguments if is_negative else arguments[1:]
    usage = "Give LABEL PATH..., or --from DATA, or --none PATH..."
    if data and (arguments or is_negative):
        raise UsageError(usage, code="conflicting_options")
    if not data and not paths:
        raise UsageError(usage, code="missing_argument")
    if is_negative and domain:
        raise UsageError("Negative examples apply to every domain. Omit --domain.", code="conflicting_options")

    images = _collect_images(paths, max_frame_count)
    options: dict[str, Any] = {"sensor_range": sensor_range, "skip_unreadable": True, "progress": True}
    with open_classifier(bundle, state, backend, threads, keep_pictures=keep_pictures, force=force) as classifier:
        if data:
            result = classifier.add_folder(data, domain=domain, **options)
        elif label is None:
            result = classifier.add_none(images, **options)
        else:
            result = classifier.add(label, images, domain=domain, **options)
    result = replace(result, warnings=(*result.warnings, *build_skipped_file_warnings(paths)))
    if label is not None:
        result = replace(result, warnings=(*result.warnings, *_get_dataset_warnings(paths, label)))

    if as_json:
        print_json(result)
    else:
        print_add_result(result)
    print_warnings(result.warnings)
    exit_if_unreadable(result.errors)


def _collect_images(paths: list[str], max_frame_count: int) -> Iterable[Any]:
    """Return the image files among `paths`, followed by up to `max_frame_count` diverse frames of each video."""
    from ...runtime.datasets.directories import find_images
    from ...runtime.footage import is_video, varied_frames

    files = find_images(paths)
    image_files = [path for path in files if not is_video(path)]
    frame_iterators = [varied_frames(path, max_frame_count) for path in files if is_video(path)]
    # Without videos the result stays a list, because only a collection is decoded in parallel.
    return chain(image_files, *frame_iterators) if frame_iterators else image_files


def _get_dataset_warnings(paths: list[str], label: str) -> list[Message]:
    """Return a warning for each of `paths` that appears to contain several classes."""
    from ...runtime.datasets.directories import is_dataset_directory

    return [
        Message(
            "dataset_added_as_one_class",
            f"All subdirectories of {path} were added as the class {quote_name(label)}. "
            "To make each one a class, run cil undo, and then use --from.",
            {"path": path, "label": label},
        )
        for path in paths
        if is_dataset_directory(Path(path))
    ]
