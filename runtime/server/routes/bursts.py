"""Routes that add a burst from a client's own camera, and that return the thumbnails of any burst."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request, Response

from ...classifier import Classifier
from ...errors import DataError
from ...images.preprocessing import ImageSource, limit_image_size
from ...video.burst import HISTORY_LENGTH, review_burst
from ..bursts import MAX_BURST_FRAMES, BurstResult, CapturedImage, describe_burst
from .examples import add_images
from .parameters import (
    IMAGES_BODY,
    App,
    Domain,
    JpegResponse,
    LabelOrNegative,
    WritableApp,
    describe_response,
    read_images,
)

_MAX_FRAME_SIDE = 1024  # Every frame of a request stays in memory, so larger ones are scaled down.

router = APIRouter(tags=["examples"])


async def add_burst(
    app: WritableApp, label: str | None, images: Sequence[CapturedImage], domain: str | None
) -> BurstResult:
    """Add those of `images` that are not skipped to `label` in `domain`, as one change, and report on all of them."""

    def add_kept_images(classifier: Classifier) -> BurstResult:
        kept_images = [image for image in images if not image.skipped]
        pixels = [image.pixels for image in kept_images]
        lesson = add_images(classifier, label, pixels, domain, framing=kept_images[0].framing)
        return describe_burst(classifier, lesson, images, app.previews)

    return await app.apply_change(add_kept_images)


@router.post("/v1/examples/burst", openapi_extra=IMAGES_BODY)
async def add_client_burst(
    request: Request,
    app: WritableApp,
    label: LabelOrNegative,
    history: Annotated[
        int,
        Query(ge=0, le=HISTORY_LENGTH, description="How many of the first images only serve to find the empty scene."),
    ] = 0,
    domain: Domain = None,
) -> BurstResult:
    """Add consecutive frames of the client's own camera to the class `label`, in one change.

    Frames that are empty or show another object are left out. The response lists every frame after the history.
    """
    images = await read_images(request)
    if not 1 <= len(images) - history <= MAX_BURST_FRAMES:
        raise DataError(
            f"The body contains {len(images)} images, and history is {history}. "
            f"Send 1 to {MAX_BURST_FRAMES} frames after those of the history.",
            code="image_count_mismatch",
            image_count=len(images),
        )
    await app.batcher.check_pixel_limit(images)
    sources = [ImageSource(image, sensor_range=app.models.current.sensor_range) for image in images]

    def select_frames() -> list[CapturedImage]:
        frames = [_decode_frame(source) for source in sources]
        burst = frames[history:]
        reasons = [None] * len(burst) if label is None else review_burst(burst, frames[:history], None)
        return [CapturedImage(frame, "frame", reason) for frame, reason in zip(burst, reasons, strict=True)]

    return await add_burst(app, label, await app.batcher.run_decoder(select_frames, is_large=True), domain)


@router.get("/v1/previews/{id}", response_class=Response, responses=describe_response("image/jpeg"))
async def get_preview(app: App, id: str) -> Response:
    """Return the thumbnail `id` of a frame of a recent burst."""
    return JpegResponse(app.previews.get_preview(id))


def _decode_frame(source: ImageSource) -> np.ndarray:
    """Return the image as BGR uint8 [height, width, 3], with no side over `_MAX_FRAME_SIDE`."""
    image = limit_image_size(source.load_image(_MAX_FRAME_SIDE), _MAX_FRAME_SIDE)
    return np.ascontiguousarray(np.asarray(image)[..., ::-1])
