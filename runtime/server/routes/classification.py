"""Routes that classify images."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Request

from ...diagnostics.evaluation import evaluate
from ...results import Prediction
from .parameters import (
    BOX_QUERY,
    FILE_BODY,
    IMAGES_BODY,
    LABELED_IMAGES_BODY,
    App,
    BoxText,
    Domain,
    parse_boxes,
    read_images,
    read_labeled_samples,
    read_single_image,
)

router = APIRouter(tags=["classification"])


@dataclass(frozen=True)
class PredictionList:
    """One prediction for each image or box, in order."""

    predictions: list[Prediction]


@router.post("/v1/classify", openapi_extra=FILE_BODY)
async def classify_image(request: Request, app: App, domain: Domain = None) -> Prediction:
    """Classify the encoded image in the body. The prediction's `label` is null if the image is unknown."""
    (prediction,) = await app.batcher.classify_images([await read_single_image(request)], domain)
    return prediction


@router.post("/v1/classify/many", openapi_extra=IMAGES_BODY)
async def classify_images(request: Request, app: App, domain: Domain = None) -> PredictionList:
    """Classify each file of a multipart body, and return the predictions in order."""
    return PredictionList(await app.batcher.classify_images(await read_images(request), domain))


@router.post("/v1/classify/boxes", openapi_extra=FILE_BODY)
async def classify_boxes(
    request: Request, app: App, box: Annotated[list[BoxText], BOX_QUERY], domain: Domain = None
) -> PredictionList:
    """Classify each `box` of the image in the body, and return the predictions in order."""
    image = await read_single_image(request)
    return PredictionList(await app.batcher.classify_boxes(image, parse_boxes(box), domain))


@router.post("/v1/evaluate", openapi_extra=LABELED_IMAGES_BODY)
async def evaluate_images(request: Request, app: App, domain: Domain = None) -> dict[str, Any]:
    """Evaluate the classifier on the labeled images in the body. Return the object that `cil eval --json` prints."""
    samples = await read_labeled_samples(request, app)
    return await app.run_query(lambda classifier: evaluate(classifier, {"body": samples}, domain=domain).figures())
