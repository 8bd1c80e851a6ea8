"""The `watch` command, which classifies a camera or a video without a server."""

import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ...runtime.common.formatting import format_count, quote_name
from ...runtime.common.names import validate_name
from ...runtime.errors import DataError, Message
from ...runtime.results import Framing
from ..camera_options import CaptureFormats, CaptureRates, CaptureSizes, parse_cameras
from ..errors import UsageError
from ..options import BackendName, BundlePath, Json, StatePath, Threads, open_classifier
from ..output import print_add_result, print_json, print_line, print_status, print_warnings

if TYPE_CHECKING:
    from ...runtime.camera import Camera, FrameResult, TrackPrediction
    from ...runtime.classifier import Classifier

_EXPOSURE_SETTLING_SECONDS = 1.0


def watch_source(
    bundle: BundlePath,
    source: Annotated[
        str,
        Argument(
            metavar="[NAME=]SOURCE",
            help="A video file, a camera's device index, a URL such as rtsp://..., or a GStreamer pipeline.",
        ),
    ],
    find: Annotated[
        bool, Option("--find", help="Detect and track each object, and print one prediction when it leaves.")
    ] = False,
    regions: Annotated[
        list[str] | None,
        Option(
            "--region",
            metavar="NAME=X1,Y1,X2,Y2",
            help="Classify this box in place of the full frame. May be repeated.",
        ),
    ] = None,
    label: Annotated[
        str | None,
        Option("--teach", metavar="LABEL", help="Detect objects, and add them all to this class when the source ends."),
    ] = None,
    save_empty_scene: Annotated[
        bool, Option("--empty", help="Store the current frame as this camera's scene without objects, and exit.")
    ] = False,
    output_video: Annotated[
        Path | None,
        Option("--annotate", metavar="FILE", help="Write a video with the boxes and the labels: .mp4, .mkv or .avi."),
    ] = None,
    rate: Annotated[
        float | None,
        Option(metavar="FPS", help="The maximum frames per second to process.  [default: 15, or all with --find]"),
    ] = None,
    motion_threshold: Annotated[
        float,
        Option(
            "--gate", metavar="N", help="Without --find: the amount of motion, 0 to 1, below which a frame is skipped."
        ),
    ] = 0.04,
    smoothing: Annotated[
        int, Option(metavar="N", help="Without --find: how many consecutive frames must disagree to change a label.")
    ] = 3,
    capture_size: CaptureSizes = None,
    capture_rate: CaptureRates = None,
    capture_format: CaptureFormats = None,
    as_json: Json = False,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
) -> None:
    """Classify a camera or a video, without a server.

    One line is printed for each change of label or, with --find, for each object.
    """
    source_files = [path for path in (source, source.partition("=")[2]) if os.path.isfile(path)]
    if output_video and output_video.exists() and any(map(output_video.samefile, source_files)):
        raise UsageError(
            f"{output_video} is the input video. Choose another name.",
            code="output_is_input",
            param_hint="--annotate",
            path=str(output_video),
        )
    if save_empty_scene and (label is not None or output_video):
        raise UsageError(
            "--empty exits at once, so it takes neither --teach nor --annotate.", code="conflicting_options"
        )
    if label is not None:
        label = validate_name(label)

    camera_options = {
        "find": find or label is not None,
        "rate": rate,
        "gate": motion_threshold,
        "smoothing": smoothing,
        "realtime": False,
    }
    (camera,) = parse_cameras(
        [source],
        regions or [],
        camera_options,
        capture_size=capture_size,
        capture_rate=capture_rate,
        capture_format=capture_format,
    )
    read_only = label is None and not save_empty_scene
    with open_classifier(bundle, state, backend, threads, read_only=read_only) as classifier, camera:
        if save_empty_scene:
            _store_empty_scene(camera, classifier, start_time=0 if source_files else _EXPOSURE_SETTLING_SECONDS)
            return
        from ...runtime.video.opencv import encode_jpeg

        crops = []
        framing: Framing = "crop"
        for track in _process_frames(camera, classifier, output_video, as_json):
            if label is not None:
                crops += map(encode_jpeg, track.views)
                framing = track.framing
        if label is not None:
            _add_crops(classifier, label, crops, framing, as_json)
    if camera.region_errors:
        raise Exit(1)


def _store_empty_scene(camera: "Camera", classifier: "Classifier", start_time: float) -> None:
    """Store the first frame at or after `start_time`, in seconds, as the empty scene of `camera`."""
    frames = (result.frame for result in camera.steps(classifier))
    camera.mark_empty(classifier, next(frame.pixels for frame in frames if frame and frame.time >= start_time))
    print(f"Stored the empty scene of camera {quote_name(camera.name)}.")


def _add_crops(classifier: "Classifier", label: str, crops: list[bytes], framing: Framing, as_json: bool) -> None:
    if not crops:
        raise DataError(
            "No object was detected, so nothing was added. The first second must show the scene without objects.",
            code="no_object_detected",
        )
    result = classifier.add(label, crops, framing=framing)
    if as_json:
        print_json(result)
    else:
        print_add_result(result)


def _process_frames(
    camera: "Camera", classifier: "Classifier", output_video: Path | None, as_json: bool
) -> Iterator["TrackPrediction"]:
    """Print and annotate each frame's result, yield each finished track, and print the totals at the end."""
    from ...runtime.video.rendering import AnnotatedVideoWriter

    object_counts: Counter[str] = Counter()
    printed_warnings: set[Message] = set()
    with ExitStack() as stack:
        writer = stack.enter_context(closing(AnnotatedVideoWriter(output_video))) if output_video else None
        stack.enter_context(_close_on_signal(camera))
        for result in camera.steps(classifier, classify_active_tracks=writer is not None):
            if as_json:
                _print_result_json(result)
            else:
                _print_result_text(result, show_region=any(camera.regions.values()))
            sys.stdout.flush()
            print_warnings(result.events)
            warnings = [warning for warning in camera.warnings if warning.code != "camera_moved"]  # It is an event too.
            print_warnings(warning for warning in warnings if warning not in printed_warnings)
            printed_warnings.update(warnings)
            object_counts.update(track.label or "unknown" for track in result.verdicts)
            if writer and result.frame:
                writer.write_frame(result.frame, camera.regions, result.sightings, result.objects, object_counts)
            yield from result.verdicts

    if camera.layout.find:
        label_counts = "".join(f"; {count:,} {label}" for label, count in object_counts.most_common())
        print_status(f"{format_count(object_counts.total(), 'object')}{label_counts}.")
    missed_count = camera.health().missed
    if missed_count:
        text = f"Dropped {format_count(missed_count, 'frame')}, because this machine was too slow for the camera."
        print_warnings([Message("frames_dropped", text, {"count": missed_count})])


@contextmanager
def _close_on_signal(camera: "Camera") -> Iterator[None]:
    """Make Ctrl-C and SIGTERM close `camera`, so that the objects still in view get their predictions."""

    def close_camera(*_: object) -> None:
        threading.Thread(target=camera.close).start()  # The interrupted code may hold a lock that `close` needs.

    previous_handlers = {number: signal.signal(number, close_camera) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _print_result_json(result: "FrameResult") -> None:
    for region in result.sightings:
        if region.changed:
            print_json({"time": round(region.seconds, 3), "region": region.region} | asdict(region.prediction))
    for track in result.verdicts:
        print_json(track.to_json())


def _print_result_text(result: "FrameResult", show_region: bool) -> None:
    from ...runtime.video.rendering import format_prediction

    for region in result.sightings:
        if region.changed:
            prefix = f"{region.region}: " if show_region else ""
            print_line(f"{region.seconds:8.2f} s  {prefix}{format_prediction(region.prediction)}")
    for track in result.verdicts:
        prefix = f"{track.region}: " if show_region else ""
        box = ",".join(map(str, track.box))
        print_line(f"{track.start:8.2f} to {track.end:.2f} s  {prefix}{format_prediction(track.prediction)}  at {box}")
