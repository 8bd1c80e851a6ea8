"""Routes for uploads, which collect more images than fit in one body."""

import asyncio
from dataclasses import dataclass
from typing import cast

from fastapi import APIRouter, Request

from ...classifier import Classifier
from ...errors import DataError
from ...results import Calibration, Lesson
from .examples import add_images
from .parameters import (
    IMAGES_BODY,
    LABELED_IMAGES_BODY,
    App,
    CalibrationOptions,
    Domain,
    FramingOption,
    LabelOrNegative,
    SkipUnreadable,
    WritableApp,
    read_images,
    read_labeled_samples,
)

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])


@dataclass(frozen=True)
class UploadProgress:
    """The progress of an upload.

    Attributes:
        id: The id of the upload.
        pictures: The number of images that it contains.
        read: How many of them the running change or calibration has read.
    """

    id: str
    pictures: int
    read: int


@router.post("")
def create_upload(app: WritableApp) -> UploadProgress:
    """Open an upload, and return its id. It is deleted when it has been used, or after ten idle minutes."""
    return UploadProgress(app.uploads.create_upload(), 0, 0)


@router.get("/{id}")
async def get_upload_progress(app: App, id: str) -> UploadProgress:
    """Return the progress of the upload `id`."""
    upload = app.uploads.get_upload(id)
    return UploadProgress(id, upload.image_count, upload.read_count)


@router.delete("/{id}", status_code=204)
def delete_upload(app: WritableApp, id: str) -> None:
    """Delete the upload `id` without using it."""
    with app.uploads.consume_upload(id):
        pass


@router.post("/{id}/pictures", openapi_extra=IMAGES_BODY)
async def append_images(request: Request, app: WritableApp, id: str) -> UploadProgress:
    """Append the images in the body to the upload `id`."""
    images = await read_images(request)
    await app.batcher.check_pixel_limit(images)
    await asyncio.to_thread(app.uploads.append_images, id, images, [""] * len(images))
    return await get_upload_progress(app, id)


@router.post("/{id}/labelled", openapi_extra=LABELED_IMAGES_BODY)
async def append_labeled_images(request: Request, app: WritableApp, id: str) -> UploadProgress:
    """Append the labeled images in the body to the upload `id`, for a calibration."""
    samples = await read_labeled_samples(request, app)
    images = [cast(bytes, sample.image) for sample in samples]
    await asyncio.to_thread(app.uploads.append_images, id, images, [sample.label for sample in samples])
    return await get_upload_progress(app, id)


@router.post("/{id}/examples")
async def add_uploaded_examples(
    app: WritableApp,
    id: str,
    label: LabelOrNegative,
    domain: Domain = None,
    skip_unreadable: SkipUnreadable = False,
    framing: FramingOption = None,
) -> Lesson:
    """Add every image of the upload `id` to the class `label` in one change, and delete the upload."""

    def add_upload(classifier: Classifier) -> Lesson:
        with app.uploads.consume_upload(id) as upload:
            images = (sample.image for sample in upload.read_samples())
            return add_images(classifier, label, images, domain, skip_unreadable, framing)

    return await app.apply_change(add_upload)


@router.post("/{id}/calibration")
async def calibrate_from_upload(app: WritableApp, id: str, options: CalibrationOptions) -> Calibration:
    """Set the rejection threshold from the labeled images of the upload `id`, and delete the upload."""

    def calibrate_classifier(classifier: Classifier) -> Calibration:
        with app.uploads.consume_upload(id) as upload:
            if not upload.is_labeled:
                raise DataError(
                    "Some of the images have no label. Send all of them to /v1/uploads/ID/labelled.",
                    code="upload_unlabeled",
                    upload=id,
                )
            return classifier.calibrate(upload.read_samples(), **options)

    return await app.apply_change(calibrate_classifier)
