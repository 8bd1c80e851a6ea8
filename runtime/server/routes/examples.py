"""Routes that add, list, relabel and delete examples."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Request, Response

from ...classifier import Classifier
from ...images.preprocessing import ImageInput
from ...results import ExampleInfo, Framing, Lesson
from .parameters import (
    BOX_QUERY,
    IMAGES_BODY,
    LABELED_IMAGES_BODY,
    App,
    BoxText,
    Domain,
    ExampleHashes,
    FramingOption,
    JpegResponse,
    Label,
    LabelOrNegative,
    SkipUnreadable,
    WritableApp,
    describe_response,
    parse_boxes,
    read_images,
    read_labeled_samples,
)

router = APIRouter(tags=["examples"])
OptionalBoxes = Annotated[list[BoxText] | None, BOX_QUERY]


@dataclass(frozen=True)
class ExampleCount:
    """The number of examples that a change affected."""

    examples: int


@dataclass(frozen=True)
class RemovalResult(ExampleCount):
    """The number of affected examples and, with a calibration, the coverage of its held-out images."""

    coverage_before: float | None = None
    coverage_after: float | None = None


@dataclass(frozen=True)
class ExampleList:
    """Examples that were added on this device, oldest first."""

    examples: list[ExampleInfo]


def add_images(
    classifier: Classifier,
    label: str | None,
    images: Iterable[ImageInput],
    domain: str | None,
    skip_unreadable: bool = False,
    framing: Framing | None = None,
) -> Lesson:
    """Add whole images as examples of one class, or as negative examples.

    Args:
        classifier: The classifier to change.
        label: The name of the class, or None for negative examples.
        images: Encoded images, or a camera's BGR arrays.
        domain: The domain of the images. Negative examples ignore it, because they apply in every domain.
        skip_unreadable: Whether to report an unreadable image in the result, and add the others.
        framing: Whether the images are crops of objects or, by default, whole frames.

    Returns:
        The report of the change.
    """
    if label is None:
        return classifier.add_none(images, bgr=True, skip_unreadable=skip_unreadable, framing=framing)
    return classifier.add(label, images, bgr=True, domain=domain, skip_unreadable=skip_unreadable, framing=framing)


async def apply_removal(app: WritableApp, remove_examples: Callable[[Classifier], int]) -> RemovalResult:
    """Apply `remove_examples`, which returns a number of examples, and measure the coverage around it."""

    def measure_removal(classifier: Classifier) -> RemovalResult:
        old_coverage = classifier.refresh_model().get_coverage()
        example_count = remove_examples(classifier)
        return RemovalResult(example_count, old_coverage, classifier.model.get_coverage())

    return await app.apply_change(measure_removal)


@router.post("/v1/examples", openapi_extra=IMAGES_BODY)
async def add_examples(
    request: Request,
    app: WritableApp,
    label: Label,
    domain: Domain = None,
    box: OptionalBoxes = None,
    skip_unreadable: SkipUnreadable = False,
    framing: FramingOption = None,
) -> Lesson:
    """Add the images in the body to the class `label`. They are stored and in effect when the response arrives."""
    images = await read_images(request)
    boxes = parse_boxes(box or ())
    await app.batcher.check_pixel_limit(images, boxes)
    return await app.apply_change(
        lambda classifier: classifier.add(
            label, images, boxes or None, domain=domain, skip_unreadable=skip_unreadable, framing=framing
        )
    )


@router.post("/v1/examples/none", openapi_extra=IMAGES_BODY)
async def add_negative_examples(
    request: Request,
    app: WritableApp,
    box: OptionalBoxes = None,
    skip_unreadable: SkipUnreadable = False,
    framing: FramingOption = None,
) -> Lesson:
    """Add the images in the body as negative examples ("none of these"): they and similar images become unknown."""
    images = await read_images(request)
    boxes = parse_boxes(box or ())
    await app.batcher.check_pixel_limit(images, boxes)
    return await app.apply_change(
        lambda classifier: classifier.add_none(images, boxes or None, skip_unreadable=skip_unreadable, framing=framing)
    )


@router.post("/v1/examples/labelled", openapi_extra=LABELED_IMAGES_BODY)
async def add_labeled_examples(
    request: Request, app: WritableApp, domain: Domain = None, skip_unreadable: SkipUnreadable = False
) -> Lesson:
    """Add examples of several classes in one change. The body has one `label` field for each file, in order."""
    samples = await read_labeled_samples(request, app)
    return await app.apply_change(
        lambda classifier: classifier.add_folder(samples, domain=domain, skip_unreadable=skip_unreadable)
    )


@router.get("/v1/examples")
def list_examples(app: App, label: str | None = None, domain: str | None = None) -> ExampleList:
    """List the examples that were added on this device, optionally only those of `label` or of `domain`."""
    examples = app.models.current.examples(label)
    return ExampleList([example for example in examples if domain in (None, example.domain)])


@router.get("/v1/examples/none")
def list_negative_examples(app: App) -> ExampleList:
    """List the negative examples that were added on this device."""
    return ExampleList(app.models.current.examples(none=True))


@router.get("/v1/thumbnails")
def list_thumbnails(app: App) -> dict[str, str]:
    """Return, for each class that has a stored crop, the hash of its newest example with one."""
    examples = app.models.current.examples()
    return {example.label: example.hash for example in examples if example.label and example.has_picture}


@router.get("/v1/examples/{example}/picture", response_class=Response, responses=describe_response("image/jpeg"))
def get_example_image(app: App, example: str) -> Response:
    """Return the stored crop of the example whose hash is `example`."""
    return JpegResponse(app.models.current.picture(example))


@router.patch("/v1/examples")
async def relabel_examples(app: WritableApp, example: ExampleHashes, label: LabelOrNegative) -> Lesson:
    """Move each `example` to the class `label`, or with `none` make it a negative example."""
    return await app.apply_change(lambda classifier: _relabel_examples(classifier, example, label))


@router.patch("/v1/examples/none")
async def relabel_negative_examples(app: WritableApp, to: str) -> Lesson:
    """Move every negative example that was added on this device to the class `to`."""

    def relabel_negatives(classifier: Classifier) -> Lesson:
        return _relabel_examples(classifier, [example.hash for example in classifier.examples(none=True)], to)

    return await app.apply_change(relabel_negatives)


@router.delete("/v1/examples", response_model_exclude_none=True)
async def delete_examples(app: WritableApp, example: ExampleHashes) -> RemovalResult:
    """Delete each `example`, and return their number."""
    return await apply_removal(app, lambda classifier: classifier.delete(example))


@router.delete("/v1/examples/none", response_model_exclude_none=True)
async def remove_negative_examples(app: WritableApp) -> RemovalResult:
    """Remove every negative example, and return their number."""
    return await apply_removal(app, lambda classifier: classifier.remove_none())


def _relabel_examples(classifier: Classifier, hashes: list[str], label: str | None) -> Lesson:
    if label is not None:
        classifier.model.method.validate_device_learning()
    return classifier.store.relabel_examples(hashes, label)
