"""The `serve` command."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ...runtime.common.formatting import format_count
from ...runtime.errors import DataError, require_extra
from ...runtime.server.config import ServerConfig
from ..camera_options import NUMBER_FORMAT, REGION_FORMAT, CaptureFormats, CaptureRates, CaptureSizes, parse_cameras
from ..options import BackendName, BundlePath, Force, StatePath, Threads, UsageError, open_classifier
from ..output import print_status, print_warnings

if TYPE_CHECKING:
    from ...runtime.classifier import Classifier
    from ...runtime.server.service import Service


def serve(
    bundle: BundlePath,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="The address to listen on. Except on loopback, classifying needs the token."),
    ] = ServerConfig.host,
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 for any free port.")] = ServerConfig.port,
    camera: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]SOURCE",
            envvar="CIL_CAMERAS",
            help="A device index, a URL such as rtsp://..., a video file or a GStreamer pipeline. May be repeated.",
        ),
    ] = None,
    region: Annotated[
        list[str] | None,
        Option(metavar=REGION_FORMAT, help="Classify this box in place of the full frame. May be repeated."),
    ] = None,
    find: Annotated[
        bool, Option("--find", help="Detect and track each object, and give it one prediction when it leaves.")
    ] = False,
    find_on: Annotated[
        list[str] | None, Option(metavar="CAMERA", help="Enable --find for one camera only. May be repeated.")
    ] = None,
    rate: Annotated[
        list[str] | None,
        Option(metavar=NUMBER_FORMAT, help="The maximum frames per second to process: 15, or all with --find."),
    ] = None,
    gate: Annotated[
        list[str] | None,
        Option(
            metavar=NUMBER_FORMAT,
            help="The motion threshold, 0 to 1, below which a frame is skipped: 0.04 by default, 0 to disable.",
        ),
    ] = None,
    smoothing: Annotated[
        list[str] | None,
        Option(
            metavar=NUMBER_FORMAT, help="How many consecutive frames must disagree to change a label: 3 by default."
        ),
    ] = None,
    capture_size: CaptureSizes = None,
    capture_rate: CaptureRates = None,
    capture_format: CaptureFormats = None,
    token: Annotated[
        str | None,
        Option(
            envvar="CIL_TOKEN",
            help="The token that clients must send, for classifying too. By default one is generated. "
            "Prefer the variable: other users can see a command line.",
        ),
    ] = None,
    certificate: Annotated[Path | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")] = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's private key.")] = None,
    mqtt: Annotated[
        str | None,
        Option(metavar="URL", envvar="CIL_MQTT", help="Publish to mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/PREFIX]."),
    ] = None,
    discovery: Annotated[
        str, Option(metavar="PREFIX", help="Home Assistant's discovery prefix; empty to disable discovery.")
    ] = ServerConfig.discovery,
    read_only: Annotated[bool, Option("--read-only", help="Never write the state. Use this for a replica.")] = False,
    pictures: Annotated[
        bool, Option(help="Store a crop of each example, for thumbnails and for re-embedding with a new encoder.")
    ] = True,
    queue: Annotated[
        int, Option(min=1, help="The maximum number of concurrent classification requests. Further ones get a 503.")
    ] = ServerConfig.queue,
    max_body: Annotated[
        int, Option(min=1, metavar="MIB", help="The maximum size of a request body.")
    ] = ServerConfig.max_body,
    inbox: Annotated[
        int, Option(min=0, help="How many unknown or low-confidence camera frames to keep in memory for labeling.")
    ] = ServerConfig.inbox,
    state: StatePath = None,
    backend: BackendName = "auto",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Serve a bundle: an HTTP API, cameras, and a web page for adding examples."""
    try:
        config = ServerConfig(
            host=host,
            port=port,
            token=token,
            certificate=certificate,
            key=key,
            read_only=read_only,
            queue=queue,
            max_body=max_body,
            inbox=inbox,
            mqtt=mqtt,
            discovery=discovery,
        )
    except DataError as error:
        raise UsageError(str(error), code=error.code) from error
    with require_extra("serve"):
        from ...runtime.server.service import open_service

    if find and not camera:
        raise UsageError(
            "There is no camera to find objects with. Add --camera SOURCE.", code="camera_required", param_hint="--find"
        )
    cameras = parse_cameras(
        camera or [],
        region or [],
        {"find": find, "repeat": True},
        find_on or [],
        rate=rate,
        gate=gate,
        smoothing=smoothing,
        capture_size=capture_size,
        capture_rate=capture_rate,
        capture_format=capture_format,
    )

    def load_classifier(resolved_state: Path | None) -> "Classifier":
        return open_classifier(
            bundle, resolved_state or state, backend, threads, keep_pictures=pictures, read_only=read_only, force=force
        )

    for signal_number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again after its shutdown.
        signal.signal(signal_number, lambda *_: sys.exit(0))
    with open_service(load_classifier, bundle, cameras, config) as service:
        _print_startup_summary(service)
        service.run()


def _print_startup_summary(service: "Service") -> None:
    contents = service.application.models.current.contents()
    credentials = service.application.credentials
    print_status(f"State: {contents.state}, {format_count(contents.state_examples, 'example')}")
    print_warnings(contents.warnings)
    if credentials.token_path:
        print_status(f"Token file: {credentials.token_path}")
    # A configured token is never printed, because the output often goes to a log.
    url = f"{service.url}/?token={credentials.token}" if credentials.is_generated else service.url
    print_status(f"Serving {format_count(len(contents.classes), 'class')} at {url}")
