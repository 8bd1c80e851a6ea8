"""Routes for the cameras and the event stream."""

import asyncio
import io
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from ...camera import Camera, TrackedObject
from ...common.formatting import format_names
from ...datasets.tabular import write_csv
from ...errors import DataError
from ...video.opencv import cv2, encode_jpeg
from ..bursts import BURST_INTERVAL_SECONDS, MAX_BURST_FRAMES, BurstResult, CapturedImage
from ..camera_monitor import CameraStatus
from ..errors import HttpError
from ..tracks import serialize_active_track, serialize_track
from .bursts import add_burst
from .parameters import App, Domain, JpegResponse, LabelOrNegative, WritableApp, describe_response

_CSV_COLUMNS = ("camera", "region", "label", "count", "since", "until")
_MAX_PREVIEW_WIDTH = 960
_PREVIEW_JPEG_QUALITY = 80
_JPEG_ROUTE: dict[str, Any] = {"response_class": Response, "responses": describe_response("image/jpeg")}

router = APIRouter(tags=["cameras"])


@dataclass(frozen=True)
class CameraList:
    """The status of every camera."""

    cameras: list[CameraStatus]


@dataclass(frozen=True)
class TrackList:
    """The `objects` that are in view, and the latest finished tracks as `verdicts`, newest first."""

    objects: list[dict[str, Any]]
    verdicts: list[dict[str, Any]]


class LayoutBody(BaseModel, extra="forbid"):
    """A camera's `regions`, and whether to `find` objects in them. A field that is omitted keeps its value."""

    find: bool | None = None
    regions: dict[str, tuple[int, int, int, int]] | None = Field(
        None, max_length=64, description="In pixels of the newest frame. Empty for the full frame."
    )
    renamed: dict[str, str] = Field(
        {}, max_length=64, description="The current name of each renamed region by its new name. It keeps its counts."
    )
    revision: str | None = Field(None, description="Refuse the change unless this is the camera's `regions_revision`.")


@router.get("/v1/cameras")
async def list_cameras(app: App) -> CameraList:
    """Return each camera's health, and the prediction or the counts of each of its regions."""
    return CameraList(app.get_camera_statuses())


@router.get("/v1/cameras/{camera}/frame", **_JPEG_ROUTE)
def get_latest_frame(app: App, camera: str) -> Response:
    """Return the newest frame of `camera`, at most 960 pixels wide."""
    source = app.get_camera(camera).camera
    frame = source.frame
    if frame is None:
        raise _create_unavailable_error(source, source.health().error or f"Camera {camera!r} is still connecting.")
    return _create_preview_response(frame)


@router.get("/v1/cameras/{camera}/regions/{region}/picture", **_JPEG_ROUTE)
async def get_region_image(app: App, camera: str, region: str) -> Response:
    """Return `region` of the next frame of `camera` at full size, so that it can be added as an example later."""
    source = app.get_camera(camera).camera
    crop = source.crop_region(await _wait_for_frame(source), region)
    return JpegResponse(await asyncio.to_thread(encode_jpeg, crop))


@router.get("/v1/cameras/{camera}/objects")
async def list_tracks(app: App, camera: str) -> TrackList:
    """List the objects that `camera` has in view, and its latest finished tracks. The camera must find objects."""
    tracks = app.get_camera(camera).tracks
    return TrackList(
        objects=list(map(serialize_active_track, tracks.active_tracks)),
        verdicts=[serialize_track(track) for track in tracks.get_finished_tracks()],
    )


@router.get("/v1/cameras/{camera}/objects/{id}/picture", **_JPEG_ROUTE)
def get_track_image(app: App, camera: str, id: int) -> Response:
    """Return a crop of the object `id` of `camera`."""
    return _create_preview_response(app.get_camera(camera).tracks.get_track(id).pixels)


@router.get("/v1/cameras/{camera}/counts", response_class=Response, responses=describe_response("text/csv"))
async def download_counts(app: App, camera: str) -> Response:
    """Return the object counts of `camera` as CSV. Each region has a row for each class, and one for unknown."""
    now = datetime.now(timezone.utc)
    until = now.isoformat(timespec="seconds")
    rows: list[tuple[object, ...]] = [_CSV_COLUMNS]
    for region, counts in app.get_camera(camera).counter.get_counts().items():
        since = datetime.fromtimestamp(counts.since, timezone.utc).isoformat(timespec="seconds")
        for label, count in (*counts.labels.items(), ("", counts.unknown)):
            rows.append((camera, region, label, count, since, until))
    stream = io.StringIO()
    write_csv(stream, rows)
    headers = {"Content-Disposition": f'attachment; filename="counts-{camera}-{now:%Y%m%d-%H%M%S}.csv"'}
    # Without a byte order mark, Excel decodes the file with the system's legacy code page.
    return Response(stream.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")


@router.delete("/v1/cameras/{camera}/counts", status_code=204)
async def reset_counts(app: WritableApp, camera: str) -> None:
    """Set the object counts of `camera` to zero, and their start time to now. This cannot be undone."""
    counter = app.get_camera(camera).counter
    await app.apply_change(lambda _: counter.reset_counts())


@router.delete("/v1/cameras/{camera}/moved", status_code=204)
def dismiss_move_warning(app: App, camera: str) -> None:
    """Clear the warning that `camera` has moved. It is kept in memory, so a read-only server clears it too."""
    monitor = app.get_camera(camera)
    monitor.camera.dismiss_move_warning()
    monitor.publish_status()


@router.put("/v1/cameras/{camera}/layout")
async def set_layout(app: WritableApp, camera: str, layout: LayoutBody) -> CameraStatus:
    """Set the regions of `camera`, and whether it finds objects. The state stores them, and they can be undone."""
    monitor = app.get_camera(camera)
    await app.apply_change(
        lambda classifier: monitor.store_layout(
            classifier, layout.regions, layout.find, layout.renamed, layout.revision
        )
    )
    return monitor.get_status()


@router.delete("/v1/cameras/{camera}/layout")
async def reset_layout(app: WritableApp, camera: str) -> CameraStatus:
    """Return `camera` to the regions and the `--find` option of the command line."""
    monitor = app.get_camera(camera)
    await app.apply_change(monitor.delete_layout)
    return monitor.get_status()


@router.put("/v1/cameras/{camera}/empty", status_code=204)
async def set_empty_scene(app: WritableApp, camera: str) -> None:
    """Store the next frame of `camera` as the background against which it finds objects. This can be undone."""
    source = app.get_camera(camera).camera
    frame = await _wait_for_frame(source)
    await app.apply_change(lambda classifier: source.mark_empty(classifier, frame))


@router.delete("/v1/cameras/{camera}/empty", status_code=204)
async def reset_empty_scene(app: WritableApp, camera: str) -> None:
    """Delete the stored background of `camera`, which then estimates one from its first second of frames."""
    source = app.get_camera(camera).camera
    await app.apply_change(lambda classifier: source.mark_empty(classifier, None))


@router.post("/v1/cameras/{camera}/examples")
async def add_camera_examples(
    app: WritableApp,
    camera: str,
    label: LabelOrNegative,
    region: Annotated[str | None, Query(description="Required if the camera has several regions.")] = None,
    frames: Annotated[int, Query(ge=1, le=MAX_BURST_FRAMES, description="How many frames to take, 0.3 s apart.")] = 1,
    object: Annotated[int | None, Query(description="With `--find`: the id of the object to add.")] = None,
    objects: Annotated[int, Query(ge=1, le=100, description="With `--find`: how many passing objects to add.")] = 1,
    wait: Annotated[float, Query(ge=0.1, le=300, description="With `--find`: the timeout, in seconds.")] = 10,
    domain: Domain = None,
) -> BurstResult:
    """Add frames of a region of `camera` to the class `label`, in one change. With `--find`, add crops of objects.

    Frames that are empty or show another object are left out. The response lists every frame that was captured.
    """
    monitor = app.get_camera(camera)
    source = monitor.camera
    if object is not None:
        if isinstance(monitor.tracks.get_track(object), TrackedObject):
            await _wait_for_frame(source)  # Raises if the source is frozen.
        images = await monitor.tracks.capture_object(object, frames)
    elif source.layout.find:
        region = _resolve_region(source, region)
        excluded_ids = monitor.tracks.get_excluded_track_ids(region, require_single_object=objects == 1)
        source.crop_region(await _wait_for_frame(source), region)  # Raises for a frozen source or an invalid region.
        images = await monitor.tracks.capture_next_objects(region, excluded_ids, objects, frames, wait)
    else:
        images = await _capture_burst(source, _resolve_region(source, region), frames, is_negative=label is None)
    return await add_burst(app, label, images, domain)


@router.get("/v1/events", response_class=Response, responses=describe_response("text/event-stream"))
async def stream_events(request: Request, app: App) -> Response:
    """Stream server-sent events until the client disconnects. The latest event of each subject comes first."""
    stream = app.events.stream_events(lambda: app.access_policy.is_authenticated(request))
    headers = {"X-Accel-Buffering": "no"}  # Otherwise nginx buffers the events.
    return StreamingResponse(stream, headers=headers, media_type="text/event-stream")


def _resolve_region(camera: Camera, region: str | None) -> str:
    regions = list(camera.regions)
    if region is None and len(regions) > 1:
        raise DataError(
            f"Camera {camera.name!r} has several regions. Name one: {format_names(regions)}.",
            code="region_required",
            camera=camera.name,
            regions=regions,
        )
    return region or regions[0]


async def _capture_burst(camera: Camera, region: str, frame_count: int, is_negative: bool) -> list[CapturedImage]:
    crops = []
    for index in range(frame_count):
        if index:
            await asyncio.sleep(BURST_INTERVAL_SECONDS)
        crops.append(camera.crop_region(await _wait_for_frame(camera), region))
    # A negative example may well be the empty scene.
    reasons = [None] * len(crops) if is_negative else await asyncio.to_thread(camera.review_burst, region, crops)
    return [CapturedImage(crop, "frame", reason) for crop, reason in zip(crops, reasons, strict=True)]


async def _wait_for_frame(camera: Camera) -> np.ndarray:
    try:
        return await asyncio.to_thread(camera.next_frame)
    except ConnectionError as error:
        raise _create_unavailable_error(camera, str(error)) from error


def _create_unavailable_error(camera: Camera, text: str) -> HttpError:
    return HttpError(text, code="camera_unavailable", status=409, camera=camera.name)


def _create_preview_response(pixels: np.ndarray) -> Response:
    scale = _MAX_PREVIEW_WIDTH / pixels.shape[1]
    if scale < 1:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale)
    return JpegResponse(encode_jpeg(pixels, _PREVIEW_JPEG_QUALITY))
