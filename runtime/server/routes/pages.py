"""Routes for browsers: the web page, the API documentation, and signing in and out."""

from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse

from ...images.preprocessing import ImageSource, encode_stored_crop
from ..application import Application
from ..config import MAX_IMAGES_PER_REQUEST
from ..credentials import SESSION_LIFETIME_SECONDS
from ..middleware import STATIC_DIRECTORY
from .parameters import App, JpegResponse, read_single_image

SWAGGER_PATH = "static-offline-docs"
_PREVIEW_SIZE = 480

router = APIRouter(include_in_schema=False)


@router.get("/")
def get_page(request: Request, app: App) -> Response:
    """Return the web page. With a `token` in the query, sign in and redirect to the address without it."""
    if "token" in request.query_params:
        return _sign_in_with_token(request, app, request.query_params["token"])
    return FileResponse(STATIC_DIRECTORY / "index.html")


@router.get("/docs")
async def get_api_docs() -> Response:
    """Return Swagger UI, which loads nothing from the internet."""
    return get_swagger_ui_html(
        title="cil - Swagger UI",
        openapi_url="./openapi.json",
        swagger_js_url=f"{SWAGGER_PATH}/swagger-ui-bundle.js",
        swagger_css_url=f"{SWAGGER_PATH}/swagger-ui.css",
        swagger_favicon_url=f"{SWAGGER_PATH}/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/login")
async def redirect_to_page() -> Response:
    """Redirect to the web page, which shows the sign-in form if there is no session."""
    return RedirectResponse("./", 303)


@router.post("/login")
def open_session(request: Request, app: App, token: Annotated[str, Form()] = "") -> Response:
    """Sign in with the form field `token`, and redirect to the web page."""
    # The empty fragment replaces a `#wrong` from an earlier attempt, which the redirect would otherwise inherit.
    return _sign_in_with_token(request, app, token, "./#")


@router.post("/logout")
def close_session(request: Request, app: App) -> Response:
    """Revoke the browser's session, and redirect to the sign-in form."""
    cookie_name = app.credentials.cookie_name
    app.credentials.revoke_session(request.cookies.get(cookie_name, ""))
    response = RedirectResponse("./#", 303)
    response.set_cookie(cookie_name, max_age=0, path=None)
    return response


@router.get("/session")
async def get_session(app: App) -> dict[str, Any]:
    """Return the location of the token and the request limits, for the web page."""
    token_path = app.credentials.token_path
    return {
        "token": True,
        "token_file": str(token_path) if token_path else None,
        "max_body": app.config.max_body_bytes,
        "max_pictures": MAX_IMAGES_PER_REQUEST,
    }


@router.post("/v1/classify/preview")
async def render_preview(request: Request, app: App) -> Response:
    """Return the image in the body as the classifier decodes it, for formats that a browser cannot display."""
    image = await read_single_image(request)
    await app.batcher.check_pixel_limit([image])
    source = ImageSource(image, sensor_range=app.models.current.sensor_range)
    return JpegResponse(await app.batcher.run_decoder(_encode_preview, source, is_large=True))


def _encode_preview(source: ImageSource) -> bytes:
    return encode_stored_crop(source.load_image(_PREVIEW_SIZE), _PREVIEW_SIZE)


def _sign_in_with_token(request: Request, app: Application, token: str, location: str = "./") -> Response:
    credentials = app.credentials
    if not credentials.verify_token(token.strip()):
        return RedirectResponse("./#wrong", 303)
    # The new cookie overwrites the previous one, which could then never be signed out.
    credentials.revoke_session(request.cookies.get(credentials.cookie_name, ""))
    response = RedirectResponse(location, 303)
    response.set_cookie(
        credentials.cookie_name,
        credentials.create_session(),
        max_age=SESSION_LIFETIME_SECONDS,
        path=None,  # The browser then limits the cookie to the prefix under which a reverse proxy serves the page.
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",  # With "strict", the sign-in link would fail when it is clicked in a web-based terminal.
    )
    return response
