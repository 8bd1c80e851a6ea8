"""Authorization of requests. A route needs the token unless one of the two allowlists here names it."""

import re

from starlette.requests import Request

from .config import ServerConfig, is_loopback
from .credentials import Credentials
from .errors import HttpError

PAGE_PATHS = frozenset({"/", "/docs"})
# Anyone may call these. They reveal only that the server is running.
_PUBLIC_ROUTES = re.compile(r"GET /(healthz|readyz|v2/health/live|v2/health/ready)|(GET|POST) /login")
# Local clients may call these if no token was configured. They change nothing, and show no stored image or frame.
_LOOPBACK_ROUTES = re.compile(
    r"POST /v1/classify(/many|/boxes)?"
    r"|GET /metrics"
    r"|GET /v2(/models/[^/]+(/versions/[^/]+)?(/config|/ready)?)?"
    r"|POST /v2/(repository/index|models/[^/]+(/versions/[^/]+)?/infer)"
)


class AccessPolicy:
    """Decides which requests a server accepts.

    Args:
        config: The server's configuration.
        credentials: The server's token and sessions.
    """

    def __init__(self, config: ServerConfig, credentials: Credentials) -> None:
        self._credentials = credentials
        self._allows_local_clients = credentials.is_generated and is_loopback(config.host)

    def is_authenticated(self, request: Request) -> bool:
        """Return whether `request` carries the token or the cookie of an open session."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._credentials.verify_token(token.strip()):
            return True
        session_id = request.cookies.get(self._credentials.cookie_name)
        return session_id is not None and self._credentials.verify_session(session_id)

    def is_local_client(self, request: Request) -> bool:
        """Return whether `request` may classify images and read health details and metrics without the token."""
        # A web site can resolve its own name to 127.0.0.1 (DNS rebinding), so the Host header must be local too.
        return self._allows_local_clients and is_loopback(_get_hostname(request))

    def authorize_request(self, request: Request) -> None:
        """Check that the server may process `request`.

        Raises:
            HttpError: Another web site made the request, or the request needs the token and does not carry it.
        """
        _reject_cross_site_request(request)
        if is_public_route(request) or self.is_authenticated(request):
            return
        if self.is_local_client(request):
            if _LOOPBACK_ROUTES.fullmatch(_get_route(request)):
                return
        elif self._allows_local_clients and request.scope["path"] not in PAGE_PATHS:
            host = request.headers.get("host", "")
            raise HttpError(
                f"The host {host!r} is not this machine. Use localhost, or send the token.",
                code="host_not_allowed",
                status=403,
                host=host,
            )
        source = (
            "`cil serve` prints it at startup" if self._credentials.is_generated else "it is the server's CIL_TOKEN"
        )
        raise HttpError(
            f"This route needs the server's token; {source}. Send the header: Authorization: Bearer TOKEN",
            code="token_required",
            status=401,
            headers={"WWW-Authenticate": "Bearer"},
        )


def is_public_route(request: Request) -> bool:
    """Return whether `request` is a health probe or an attempt to sign in, which need no credentials."""
    route = _get_route(request)
    if route == "GET /":
        return "token" in request.query_params  # The route then redirects, and does not serve the page.
    return _PUBLIC_ROUTES.fullmatch(route) is not None


def _get_route(request: Request) -> str:
    method = "GET" if request.method == "HEAD" else request.method
    return f"{method} {request.scope['path']}"


def _get_hostname(request: Request) -> str:
    return re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]")


def _reject_cross_site_request(request: Request) -> None:
    """Raise `HttpError` if a browser sent `request` for another site, unless the user followed a link to a page."""
    headers = request.headers
    host = headers.get("host", "").lower()
    origin = headers.get("origin")
    has_foreign_origin = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    is_from_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    is_page_link = request.scope["path"] in PAGE_PATHS and headers.get("sec-fetch-dest") == "document"
    if has_foreign_origin or (is_from_other_site and not is_page_link):
        raise HttpError(
            "Requests from other web sites are refused. A reverse proxy must forward the Host header unchanged.",
            code="cross_site_request",
            status=403,
        )
