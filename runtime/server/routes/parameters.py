"""The dependencies, query parameters and body parsers that the routes share, with their OpenAPI descriptions."""

import re
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from fastapi import Depends, Query, Request, Response
from pydantic import StringConstraints

from ...common.formatting import format_count
from ...common.names import validate_name
from ...errors import DataError
from ...images.loader import Sample
from ...images.preprocessing import NamedBytes
from ...results import Framing
from ..application import Application
from ..config import MAX_IMAGES_PER_REQUEST
from ..errors import HttpError

MAX_BOX_COUNT = 256
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_NUMBER_PATTERN = r"-?[0-9]{1,9}(\.[0-9]{1,20})?"
# No image format starts with one of these. The decoder itself recognizes bare base64 and `data:` URLs.
_JSON_START = re.compile(rb"""\s{0,64}(\{\s{0,64}["}]|\[\s{0,64}["{]|")""")


class JpegResponse(Response):
    """A response whose body is a JPEG file."""

    media_type = "image/jpeg"


async def _get_application(request: Request) -> Application:
    # Every route that takes a name depends on this function. Starlette would replace invalid bytes with U+FFFD.
    try:
        unquote_to_bytes(request.scope["query_string"]).decode()
    except UnicodeDecodeError as error:
        raise DataError(
            "The query is not UTF-8. Percent-encode its UTF-8 bytes: café is caf%C3%A9.", code="query_not_utf8"
        ) from error
    return request.app.state.application


App = Annotated[Application, Depends(_get_application)]


async def _get_writable_application(app: App) -> Application:
    if app.config.read_only:
        raise HttpError(
            "This server is read-only. Send changes to a server that was started without --read-only.",
            code="server_read_only",
            status=403,
        )
    return app


async def _get_label_or_negative(
    label: Annotated[str | None, Query(description="The name of a class. Give this or `none`.")] = None,
    none: Annotated[bool, Query(description='Whether the images are negative examples ("none of these").')] = False,
) -> str | None:
    if none == (label is not None):
        raise DataError("Give either label=NAME or none=true.", code="label_or_none_required")
    return label


async def _get_calibration_options(
    accept: float | None = None,
    false_accepts: float | None = None,
    min_precision: float | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    return {"accept": accept, "false_accepts": false_accepts, "min_precision": min_precision, "dry_run": dry_run}


WritableApp = Annotated[Application, Depends(_get_writable_application)]
LabelOrNegative = Annotated[str | None, Depends(_get_label_or_negative)]  # None stands for negative examples.
CalibrationOptions = Annotated[dict[str, Any], Depends(_get_calibration_options)]
Label = Annotated[str, Query(description="The name of a class.")]
Domain = Annotated[str | None, Query(description="Use this domain in place of the domain lookup.")]
ExampleHashes = Annotated[list[str], Query(description="The hash of an example. It may be repeated.")]
SkipUnreadable = Annotated[bool, Query(description="Report unreadable images, and add the others.")]
FramingOption = Annotated[Framing | None, Query(description="The default is `crop` with a box, and `frame` without.")]
BoxText = Annotated[str, StringConstraints(pattern=f"^{_NUMBER_PATTERN}(,{_NUMBER_PATTERN}){{3}}$")]
BOX_QUERY = Query(max_length=MAX_BOX_COUNT, description="x1,y1,x2,y2 in pixels of the upright image.")


def _describe_request_body(accepts_raw: bool, **form_fields: dict[str, str]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    if accepts_raw:
        content["application/octet-stream"] = {"schema": _BINARY_SCHEMA}
    if form_fields:
        properties = {name: {"type": "array", "items": schema} for name, schema in form_fields.items()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        content["multipart/form-data"] = {"schema": schema}
    return {"requestBody": {"required": True, "content": content}}


FILE_BODY = _describe_request_body(accepts_raw=True)
IMAGES_BODY = _describe_request_body(accepts_raw=True, picture=_BINARY_SCHEMA)
LABELED_IMAGES_BODY = _describe_request_body(accepts_raw=False, label={"type": "string"}, picture=_BINARY_SCHEMA)


def describe_response(media_type: str) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` of a route whose successful response has `media_type`."""
    return {200: {"content": {media_type: {}}}}


def parse_boxes(texts: Sequence[str]) -> list[list[float]]:
    """Convert validated `x1,y1,x2,y2` `texts` to lists of four coordinates."""
    return [[float(value) for value in text.split(",")] for text in texts]


async def read_images(request: Request) -> list[bytes]:
    """Return the encoded images of `request`: the body itself, or each file of a multipart body.

    Raises:
        DataError: The body is JSON, or is multipart and contains no file.
    """
    images, _ = await _read_body_parts(request)
    return images


async def read_single_image(request: Request) -> bytes:
    """Return the only encoded image of `request`.

    Raises:
        DataError: The body does not contain exactly one file.
    """
    images = await read_images(request)
    if len(images) > 1:
        raise DataError(
            f"The body contains {len(images)} images. Send one, or use /v1/classify/many.",
            code="image_count_mismatch",
            image_count=len(images),
        )
    return images[0]


async def read_labeled_samples(request: Request, app: Application) -> list[Sample]:
    """Read a multipart body that has one `label` field for each file.

    Args:
        request: The request.
        app: Enforces the pixel limit.

    Returns:
        One sample for each file, in order.

    Raises:
        DataError: The numbers of files and labels differ, or a label is invalid.
        HttpError: The images exceed the pixel limit.
    """
    images, labels = await _read_body_parts(request)
    if len(images) != len(labels):
        raise DataError(
            f"The body contains {format_count(len(images), 'image')} and {format_count(len(labels), 'label')}. "
            "Send multipart/form-data with one 'label' field for each file, in the same order.",
            code="label_count_mismatch",
            image_count=len(images),
            label_count=len(labels),
        )
    await app.batcher.check_pixel_limit(images)
    return [Sample(image, validate_name(label)) for image, label in zip(images, labels, strict=True)]


async def _read_body_parts(request: Request) -> tuple[list[bytes], list[str]]:
    """Return the files and the `label` fields of the body."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        body = await request.body()
        if _JSON_START.match(body):
            raise DataError(
                "The body is JSON, but this route takes the image file itself: curl --data-binary @a.jpg. "
                "To send base64 or a data: URL in JSON, use /v2/models/cil/infer.",
                code="body_not_binary",
                encoding="json",
            )
        return [body], []
    async with request.form(max_files=MAX_IMAGES_PER_REQUEST, max_fields=MAX_IMAGES_PER_REQUEST) as form:
        files = [part for _, part in form.multi_items() if not isinstance(part, str)]
        if not files:
            raise DataError(
                "The multipart body contains no file. Give each image a file name: curl -F picture=@a.jpg",
                code="multipart_no_file",
            )
        images: list[bytes] = [NamedBytes(await file.read(), file.filename or "") for file in files]
        return images, [part for part in form.getlist("label") if isinstance(part, str)]
