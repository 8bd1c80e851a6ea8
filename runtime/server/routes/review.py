"""Routes for reviewing labels: the quality report, and the review queue of camera frames."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ...classifier import Classifier
from ...common.names import validate_name
from ...diagnostics.quality import Quality, get_confirmation_setting_name
from ...errors import NotFoundError
from ...images.loader import Sample
from ...results import Lesson
from ..config import MAX_IMAGES_PER_REQUEST
from ..review_queue import ReviewItem
from .parameters import App, Domain, JpegResponse, LabelOrNegative, WritableApp, describe_response

router = APIRouter(tags=["review"])
FrameIds = Annotated[list[str] | None, Query(description="The id of a frame. It may be repeated. By default, all.")]


@dataclass(frozen=True)
class ReviewItemList:
    """The frames in the inbox, newest first."""

    frames: list[ReviewItem]


@router.get("/v1/quality")
async def get_quality_report(app: App) -> Quality:
    """Report weak classes, confused pairs, likely label errors, and the precision at each minimum confidence."""
    return await app.get_quality_report()


@router.put("/v1/examples/{example}/kept", status_code=204)
async def confirm_label(app: WritableApp, example: str) -> None:
    """Confirm the label of the example whose hash is `example`, so that the quality report no longer lists it."""

    def store_confirmation(classifier: Classifier) -> None:
        catalog = classifier.store.read_catalog()
        if example not in catalog.examples:
            raise NotFoundError(
                f"There is no example {example!r}. Give the full hash of an example that was added on this device.",
                code="example_not_found",
                example=example,
            )
        classifier.set_setting(get_confirmation_setting_name(catalog, example), b"kept")

    await app.apply_change(store_confirmation)


@router.get("/v1/inbox")
def list_review_frames(app: App) -> ReviewItemList:
    """List the camera frames whose prediction was unknown or had low confidence, newest first."""
    return ReviewItemList(app.review_queue.list_items())


@router.get("/v1/inbox/{frame}/picture", response_class=Response, responses=describe_response("image/jpeg"))
async def get_review_image(app: App, frame: str) -> Response:
    """Return the image of the inbox frame whose id is `frame`."""
    jpeg, _ = app.review_queue.get_frame(frame)
    return JpegResponse(jpeg)


@router.post("/v1/inbox/{frame}")
async def label_review_frame(app: WritableApp, frame: str, label: LabelOrNegative, domain: Domain = None) -> Lesson:
    """Add the inbox frame `frame` to the class `label`. It leaves the inbox, and returns if the change is undone."""
    return await label_review_frames(app, [frame], label, domain)


@router.post("/v1/inbox")
async def label_review_frames(
    app: WritableApp,
    frame: Annotated[list[str], Query(max_length=MAX_IMAGES_PER_REQUEST, description="An id. It may be repeated.")],
    label: LabelOrNegative,
    domain: Domain = None,
) -> Lesson:
    """Add each inbox `frame` to the class `label`, in one change. If one of them has left the inbox, none is added."""

    def add_frames(classifier: Classifier) -> Lesson:
        # Changes run one at a time, so of two concurrent requests only the first finds the frames.
        jpegs, framings = zip(*map(app.review_queue.get_frame, dict.fromkeys(frame)), strict=True)
        if label is None:
            result = classifier.add_none(jpegs, framing=framings[0])
        else:
            name = validate_name(label)
            samples = [Sample(jpeg, name, framing=framing) for jpeg, framing in zip(jpegs, framings, strict=True)]
            result = classifier.add_folder(samples, domain=domain)
        app.review_queue.mark_labeled(frame, result.change)
        return result

    return await app.apply_change(add_frames)


@router.delete("/v1/inbox", status_code=204)
def dismiss_review_frames(app: WritableApp, frame: FrameIds = None) -> None:
    """Remove each `frame` from the inbox without labeling it."""
    app.review_queue.dismiss_frames(frame)


@router.put("/v1/inbox", status_code=204)
def restore_review_frames(app: WritableApp, frame: FrameIds = None) -> None:
    """Return each dismissed `frame` to the inbox."""
    app.review_queue.restore_frames(frame)
