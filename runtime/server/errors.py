"""Conversion of exceptions to HTTP responses. Every error body has the fields of `ErrorBody`."""

import json
from dataclasses import asdict, dataclass
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..errors import CilError, CorruptStateError, DataError, Message, NotFoundError, PictureError, log_warning

_MAX_VALIDATION_ERRORS = 3  # The number of validation errors that a response lists.
_STATUS_BY_ERROR_TYPE = ((NotFoundError, 404), (DataError, 400), (PictureError, 400), (CorruptStateError, 503))
# The framework handles these inside the middleware stack. `AdmissionMiddleware` handles every other exception.
EXPECTED_ERRORS = (CilError, OSError, HTTPException, RequestValidationError, ValidationError, FormParserError)


@dataclass(frozen=True)
class ErrorBody:
    """The body of every error response.

    Attributes:
        error: An English description with the cause and the remedy.
        code: A stable identifier that programs match.
        fields: The values that the description mentions, by name.
    """

    error: str
    code: str
    fields: dict[str, Any]


class HttpError(CilError):
    """An error whose HTTP status does not follow from its type.

    Args:
        text: An English description with the value, the cause and the remedy.
        code: A stable snake_case identifier.
        status: The HTTP status of the response.
        headers: Additional response headers.
        **fields: The JSON-serializable values that `text` mentions.
    """

    def __init__(
        self, text: str, /, *, code: str, status: int, headers: dict[str, str] | None = None, **fields: Any
    ) -> None:
        super().__init__(text, code=code, **fields)
        self.status = status
        self.headers = headers


def create_busy_error(resource: str, limit: int, cause: str, retry_seconds: int = 1) -> HttpError:
    """Create the 503 error for an exhausted resource.

    Args:
        resource: The identifier of the resource.
        limit: The capacity of the resource.
        cause: A clause that describes the limit.
        retry_seconds: The value of the `Retry-After` header.
    """
    return HttpError(
        f"The server is busy: {cause}. Try again in {retry_seconds} s.",
        code="server_busy",
        status=503,
        headers={"Retry-After": str(retry_seconds)},
        resource=resource,
        limit=limit,
    )


def create_body_too_large_error(max_bytes: int) -> HttpError:
    """Create the 413 error for a body of more than `max_bytes` bytes."""
    return HttpError(
        f"The body is over the limit of {max_bytes:,} bytes. Send less, or raise --max-body.",
        code="body_too_large",
        status=413,
        max_bytes=max_bytes,
    )


def create_shutdown_error() -> HttpError:
    """Create the 503 error for a request that a shutdown aborts before it has written the state."""
    return HttpError(
        "The server is shutting down, and this request changed nothing. Send it again after the restart.",
        code="server_shutting_down",
        status=503,
        headers={"Retry-After": "5", "Connection": "close"},
    )


def describe_exception(error: BaseException) -> Message:
    """Return the code, text and fields of `error`, which need not be a `CilError`."""
    if isinstance(error, CilError):
        return error.to_message()
    if isinstance(error, OSError):
        path = None if error.filename is None else str(error.filename)
        return Message("os_error", str(error), {"errno": error.errno, "path": path})
    return Message("internal_error", f"An unexpected error occurred: {error!r}", {"type": type(error).__name__})


def flatten_error(message: Message | None) -> dict[str, Any]:
    """Return the `error`, `code` and `fields` entries of a JSON object, which are empty if `message` is None."""
    if message is None:
        return {"error": None, "code": None, "fields": {}}
    return {"error": message.text, "code": message.code, "fields": message.fields}


def create_error_response(message: Message, status: int, headers: dict[str, str] | None = None) -> Response:
    """Create a JSON response with an `ErrorBody` for `message`, and with the given `status` and `headers`."""
    body = asdict(ErrorBody(message.text, message.code, message.fields))
    # A rejected value may be NaN or contain lone surrogates, and neither is valid in a JSON document.
    body = json.loads(json.dumps(body, default=str), parse_constant=str)
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    return Response(content, status, headers, media_type="application/json")


async def handle_exception(request: Request, error: Exception) -> Response:
    """Convert an exception to a response, and log it if the request is not at fault.

    Args:
        request: The request that failed.
        error: An instance of one of `EXPECTED_ERRORS`.

    Returns:
        A response with an `ErrorBody`.
    """
    if isinstance(error, HttpError):
        return create_error_response(error.to_message(), error.status, error.headers)
    if isinstance(error, HTTPException):
        message = _describe_framework_error(request, error)
        return create_error_response(message, error.status_code, dict(error.headers or {}))
    if isinstance(error, RequestValidationError | ValidationError):
        return create_error_response(_describe_validation_error(error), 400)
    if isinstance(error, FormParserError):
        return create_error_response(_describe_multipart_error(str(error)), 400)
    message = describe_exception(error)
    status = next((status for error_type, status in _STATUS_BY_ERROR_TYPE if isinstance(error, error_type)), 500)
    if status >= 500:
        log_warning(message)
    return create_error_response(message, status)


def _describe_framework_error(request: Request, error: HTTPException) -> Message:
    path = request.scope["path"]
    if error.status_code == 404:
        return Message("route_not_found", f"There is no route {path!r}. /docs lists the routes.", {"path": path})
    if error.status_code == 405:
        text = f"The route {path!r} does not accept {request.method}. /docs lists its methods."
        return Message("method_not_allowed", text, {"path": path, "method": request.method})
    if error.status_code == 400:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            return _describe_multipart_error(error.detail)
        return Message("invalid_request", error.detail, {"errors": [{"location": "body", "message": error.detail}]})
    return Message("http_error", error.detail or HTTPStatus(error.status_code).phrase, {"status": error.status_code})


def _describe_multipart_error(cause: str) -> Message:
    return Message("multipart_invalid", f"The multipart body cannot be parsed: {cause.rstrip('.')}.", {"cause": cause})


def _describe_validation_error(error: RequestValidationError | ValidationError) -> Message:
    errors = [
        {"location": ".".join(map(str, detail["loc"])) or "body", "message": detail["msg"]}
        for detail in error.errors()[:_MAX_VALIDATION_ERRORS]
    ]
    text = " ".join(f"{entry['location']}: {entry['message']}." for entry in errors)
    return Message("invalid_request", f"{text} /docs describes each route.", {"errors": errors})
