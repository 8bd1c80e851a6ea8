"""The admission middleware: authorization, limits on bodies, bounded queues, security headers and request metrics."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as AsgiMessage

from ..errors import CilError, Message, log_warning
from .auth import PAGE_PATHS, AccessPolicy, is_public_route
from .config import STALL_TIMEOUT_SECONDS, ServerConfig
from .connections import RequestTracker
from .errors import HttpError, create_body_too_large_error, create_busy_error, create_error_response, handle_exception
from .metrics import Metrics

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_BUFFERED_BODY_COUNT = 8  # All bodies in memory together may have this many times the maximum size of one.
_LARGE_BODY_FRACTION = 1 / 16  # A body is large above this fraction of the maximum size.
_LARGE_BODY_BUDGET = 0.75  # The fraction of the buffer that large bodies may fill, so that small ones still fit.
_MAX_PUBLIC_BODY_BYTES = 4096  # Enough to sign in.
_MIN_UPLOAD_BYTES_PER_SECOND = 4096
_RESPONSE_CHUNK_BYTES = 2**16
_QUEUE_CAPACITIES = {"change": 16, "events": 64, "backup": 4, "read": 128}
_CONTENT_SECURITY_POLICY = (
    "frame-ancestors 'none'; default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'"
)
_SECURITY_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class AdmissionMiddleware:
    """The outermost middleware, which admits or refuses every request.

    A request occupies a queue slot from the end of its body to the end of its response, so a slow upload holds none.

    Args:
        app: The application to protect.
        config: The limits.
        access_policy: Decides which requests are authorized.
        request_tracker: Registers each request for a graceful shutdown.
        metrics: Receives request counts, latencies and queue depths.
    """

    def __init__(
        self,
        app: ASGIApp,
        config: ServerConfig,
        access_policy: AccessPolicy,
        request_tracker: RequestTracker,
        metrics: Metrics,
    ) -> None:
        self._app = app
        self._access_policy = access_policy
        self._request_tracker = request_tracker
        self._metrics = metrics
        self._max_body_bytes = config.max_body_bytes
        self._queue_capacities = _QUEUE_CAPACITIES | {"classify": config.queue}
        self._queue_depths: Counter[str | None] = Counter()
        self._buffered_bytes = 0
        metrics.body_bytes.set_function(lambda: self._buffered_bytes)
        for queue in self._queue_capacities:
            metrics.queue_depth.labels(queue).set_function(lambda queue=queue: self._queue_depths[queue])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Process one request, and answer with an error body if it is refused or fails."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        sender = _ResponseSender(scope, send, self._metrics)
        try:
            with self._request_tracker.track_request():
                await self._process_request(request, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = await _create_failure_response(request, error)
            if not sender.has_started:
                await response(scope, receive, sender)

    async def _process_request(self, request: Request, receive: Receive, send: Send) -> None:
        self._access_policy.authorize_request(request)
        max_bytes = _MAX_PUBLIC_BODY_BYTES if is_public_route(request) else self._max_body_bytes
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise create_body_too_large_error(max_bytes)
        queue = select_queue(request.scope)
        self._check_queue_capacity(queue)  # Refuse before the upload, if the queue is already full.
        async with self._buffer_body(receive, max_bytes) as receive_buffered:
            with self._occupy_queue_slot(queue):
                if queue == "classify":
                    await self._run_until_disconnect(request.scope, receive_buffered, send, receive)
                else:  # A change is applied even if its client has disconnected.
                    await self._app(request.scope, receive_buffered, send)

    async def _run_until_disconnect(
        self, scope: Scope, receive_buffered: Receive, send: Send, receive: Receive
    ) -> None:
        application_task = asyncio.ensure_future(self._app(scope, receive_buffered, send))
        # The body has been read, so `receive` returns only when the connection or the response ends.
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((application_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
            if application_task.done():
                application_task.result()
        finally:
            application_task.cancel()
            disconnect_task.cancel()

    def _check_queue_capacity(self, queue: str | None) -> None:
        if queue is None:
            return
        capacity = self._queue_capacities[queue]
        if self._queue_depths[queue] >= capacity:
            raise create_busy_error(queue, capacity, f"the {queue} queue is at its limit of {capacity} requests")

    @contextmanager
    def _occupy_queue_slot(self, queue: str | None) -> Iterator[None]:
        self._check_queue_capacity(queue)
        self._queue_depths[queue] += 1
        try:
            yield
        finally:
            self._queue_depths[queue] -= 1

    @asynccontextmanager
    async def _buffer_body(self, receive: Receive, max_bytes: int) -> AsyncIterator[Receive]:
        """Read the whole body into memory, and yield a `receive` function that replays it."""
        chunks: deque[AsgiMessage] = deque()
        body_bytes = 0
        deadline = time.monotonic() + STALL_TIMEOUT_SECONDS

        async def receive_buffered() -> AsgiMessage:
            if len(chunks) > 1:
                await asyncio.sleep(0)  # Let other requests run while a long body is parsed.
            return chunks.popleft() if chunks else await receive()

        try:
            while not chunks or chunks[-1].get("more_body"):
                chunks.append(await _receive_chunk(receive, deadline))
                chunk_bytes = len(chunks[-1].get("body", b""))
                body_bytes += chunk_bytes
                self._buffered_bytes += chunk_bytes
                deadline += chunk_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
                deadline = min(deadline, time.monotonic() + STALL_TIMEOUT_SECONDS)
                if body_bytes > max_bytes:
                    raise create_body_too_large_error(max_bytes)
                if chunk_bytes:
                    self._check_buffer_capacity(body_bytes)
            yield receive_buffered
        finally:
            self._buffered_bytes -= body_bytes

    def _check_buffer_capacity(self, body_bytes: int) -> None:
        capacity = MAX_BUFFERED_BODY_COUNT * self._max_body_bytes
        if body_bytes > _LARGE_BODY_FRACTION * self._max_body_bytes:
            capacity = int(capacity * _LARGE_BODY_BUDGET)
        if self._buffered_bytes > capacity:
            raise create_busy_error("body_bytes", capacity, f"request bodies fill its buffer of {capacity:,} bytes")


class _ResponseSender:
    """An ASGI `send` function that adds the security headers, records metrics, and applies backpressure."""

    def __init__(self, scope: Scope, send: Send, metrics: Metrics) -> None:
        self._scope = scope
        self._send = send
        self._metrics = metrics
        self._start_time = time.perf_counter()
        self.has_started = False

    async def __call__(self, message: AsgiMessage) -> None:
        if message["type"] == "http.response.start":
            self.has_started = True
            message["headers"] = [*message.get("headers", ()), *_get_security_headers(self._scope["path"])]
            route = getattr(self._scope.get("route"), "path", "")
            self._metrics.record_request(route, message["status"], time.perf_counter() - self._start_time)
        for chunk in _split_message(message):  # Each call waits until the client has read the previous chunk.
            await self._send(chunk)


def select_queue(scope: Scope) -> str | None:
    """Select the queue of a request. Each kind has its own, so that many classifications cannot block a change.

    Args:
        scope: The ASGI scope of the request.

    Returns:
        "classify", "change", "events", "backup" or "read"; or None for probes, metrics and pages, which have no limit.
    """
    path = scope["path"]
    if scope["method"] not in ("GET", "HEAD") and path != "/login":
        return "classify" if path.startswith(("/v1/classify", "/v2/")) else "change"
    if path == "/v1/events":
        return "events"
    if path == "/v1/backup":
        return "backup"
    return "read" if path.startswith("/v1/") else None


async def _create_failure_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HttpError) and error.status == 401 and request.scope["path"] in PAGE_PATHS:
        return FileResponse(STATIC_DIRECTORY / "login.html", error.status, error.headers)
    if isinstance(error, CilError | OSError):
        return await handle_exception(request, error)
    fields = {"type": type(error).__name__}
    log_text = f"{request.method} {request.scope['path']!r} failed: {error!r}"
    log_warning(Message("internal_error", log_text, fields), include_traceback=True)
    text = "The server failed unexpectedly. Its log has the details."
    return create_error_response(Message("internal_error", text, fields), 500)


async def _receive_chunk(receive: Receive, deadline: float) -> AsgiMessage:
    try:
        message = await asyncio.wait_for(receive(), deadline - time.monotonic())
    except asyncio.TimeoutError:
        raise HttpError(
            f"The body stalled for {STALL_TIMEOUT_SECONDS} s, or arrived at less than "
            f"{_MIN_UPLOAD_BYTES_PER_SECOND:,} bytes a second. Send it again.",
            code="body_timeout",
            status=408,
            headers={"Connection": "close"},
            timeout=STALL_TIMEOUT_SECONDS,
            min_bytes_per_second=_MIN_UPLOAD_BYTES_PER_SECOND,
        ) from None
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message


def _get_security_headers(path: str) -> list[tuple[bytes, bytes]]:
    policy = _CONTENT_SECURITY_POLICY
    if path == "/docs":  # Swagger UI starts from an inline script.
        policy += "; script-src 'self' 'unsafe-inline'"
    headers = _SECURITY_HEADERS | {"content-security-policy": policy}
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _split_message(message: AsgiMessage) -> Iterator[AsgiMessage]:
    body = message.get("body", b"")
    last_offset = max(len(body) - 1, 0) // _RESPONSE_CHUNK_BYTES * _RESPONSE_CHUNK_BYTES
    for offset in range(0, last_offset, _RESPONSE_CHUNK_BYTES):
        yield {**message, "body": body[offset : offset + _RESPONSE_CHUNK_BYTES], "more_body": True}
    yield {**message, "body": body[last_offset:]} if last_offset else message
