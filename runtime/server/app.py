"""The ASGI application: the routes, the middleware, the static files and the OpenAPI document."""

import mimetypes
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request
from fastapi.staticfiles import StaticFiles
from pydantic.json_schema import models_json_schema

from ..common.formatting import format_names
from ..errors import DataError
from .application import Application
from .errors import EXPECTED_ERRORS, ErrorBody, handle_exception
from .idempotency import IdempotencyMiddleware
from .middleware import STATIC_DIRECTORY, AdmissionMiddleware
from .routes import bursts, cameras, catalog, classification, examples, health, inference, pages, review, state, uploads
from .tensors import InferenceRequest


def create_app(application: Application) -> FastAPI:
    """Create the ASGI application that serves `application`."""
    app = FastAPI(
        title="cil",
        summary="An image classifier that keeps learning after it ships.",
        version=version("cil"),
        # Every URL that the server generates is relative, so that a reverse proxy can serve it under any prefix.
        servers=[{"url": "."}],
        redirect_slashes=False,
        docs_url=None,
        redoc_url=None,
        responses={
            "4XX": {"model": ErrorBody, "description": "The request is refused."},
            503: {"model": ErrorBody, "description": "The server is busy. Retry-After says when to try again."},
        },
        exception_handlers=dict.fromkeys(EXPECTED_ERRORS, handle_exception),
    )
    app.state.application = application
    for module in (classification, examples, bursts, uploads, catalog, state, review, cameras):
        app.include_router(module.router, dependencies=[Depends(_reject_unknown_parameters)])
    for module in (health, inference, pages):
        app.include_router(module.router)
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may say text/plain, which browsers do not run.
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.mount(f"/{pages.SWAGGER_PATH}", StaticFiles(packages=[("fastapi_offline", "static")]))
    # The middleware that is added last runs first.
    app.add_middleware(IdempotencyMiddleware, cache=application.idempotency, request_tracker=application.requests)
    app.add_middleware(
        AdmissionMiddleware,
        config=application.config,
        access_policy=application.access_policy,
        request_tracker=application.requests,
        metrics=application.metrics,
    )
    _complete_openapi_document(app)
    return app


async def _reject_unknown_parameters(request: Request) -> None:
    """Refuse a misspelled query parameter, which could turn a dry run into a real one or undo the wrong change."""
    if request.method in ("GET", "HEAD") or not request.query_params:
        return
    operation = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    accepted = [parameter["name"] for parameter in operation.get("parameters", ()) if parameter["in"] == "query"]
    unknown = [name for name in request.query_params if name not in accepted]
    if unknown:
        raise DataError(
            f"This route has no parameter {format_names(unknown)}. It takes {format_names(accepted) or 'none'}.",
            code="unknown_parameter",
            unknown=unknown,
            accepted=accepted,
        )


def _complete_openapi_document(app: FastAPI) -> None:
    """Add the parts that FastAPI cannot infer: the body that the inference route parses itself, and the token."""
    document = app.openapi()
    _, schemas = models_json_schema([(InferenceRequest, "validation")], ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    app.openapi = lambda: document
