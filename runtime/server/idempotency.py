"""The `Idempotency-Key` header: a change that is sent again gets the first response, and is applied only once."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as AsgiMessage

from ..errors import CilError, DataError, StateError, log_warning
from ..store.idempotency import RequestRecord, bind_request
from .connections import RequestTracker
from .errors import HttpError, describe_exception
from .middleware import select_queue
from .model_manager import ModelManager

_MAX_MEMORY_RECORD_COUNT = 256


class IdempotencyCache:
    """The records of successful requests, by key. Its methods must be called on the event loop.

    The store writes a record in the same transaction as its change, so it survives a restart or a crash. A request
    that changes only the server's memory, such as one that starts an upload, is recorded only in memory: its response
    would be wrong after a restart.

    Args:
        models: Provides the store.
    """

    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self._memory_records: dict[str, RequestRecord] = {}
        self._pending_keys: dict[str, asyncio.Event] = {}

    def is_pending(self, key: str) -> bool:
        """Return whether a request with `key` is being processed."""
        return key in self._pending_keys

    @asynccontextmanager
    async def lock_key(self, key: str) -> AsyncIterator[None]:
        """Wait until no other request has `key`, and reserve it for the duration of the block."""
        while key in self._pending_keys:
            await self._pending_keys[key].wait()
        self._pending_keys[key] = asyncio.Event()
        try:
            yield
        finally:
            self._pending_keys.pop(key).set()

    async def find_record(self, key: str) -> RequestRecord | None:
        """Return the record of `key`, or None if there is none.

        Raises:
            StateError: The state cannot be read.
        """
        return self._memory_records.get(key) or await asyncio.to_thread(self._models.current.store.get_request, key)

    async def save_response(self, key: str, fingerprint: str, body: bytes, is_durable: bool) -> None:
        """Record a successful response.

        Args:
            key: The request's idempotency key.
            fingerprint: The result of `compute_fingerprint` for the request.
            body: The JSON body of the response, or no bytes for status 204.
            is_durable: Whether to store the record in the state.
        """
        store = self._models.current.store
        if is_durable and store.database.exists():
            try:
                return await asyncio.to_thread(store.save_response, key, fingerprint, body)
            except (CilError, OSError) as error:  # The change is committed, so the client must still get its response.
                log_warning(describe_exception(error))
        self._memory_records[key] = RequestRecord(fingerprint=fingerprint, change_id=None, response=body)
        for oldest_key in list(self._memory_records)[:-_MAX_MEMORY_RECORD_COUNT]:
            del self._memory_records[oldest_key]


@dataclass
class _CapturedResponse:
    messages: list[AsgiMessage]

    @property
    def is_success(self) -> bool:
        return self.messages[0]["status"] < 300

    @property
    def body(self) -> bytes:
        return b"".join(message.get("body", b"") for message in self.messages)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for message in self.messages:
            await send(message)


class IdempotencyMiddleware:
    """Applies each change that has an `Idempotency-Key` header at most once.

    Only a success is recorded, so a request that failed can be sent again with the same key.

    Args:
        app: The application that processes the first request with each key.
        cache: The records of earlier requests.
        request_tracker: Tells whether a request wrote the state.
    """

    def __init__(self, app: ASGIApp, cache: IdempotencyCache, request_tracker: RequestTracker) -> None:
        self._app = app
        self._cache = cache
        self._request_tracker = request_tracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Process a request, or repeat the response to the earlier request with its key."""
        key = _get_idempotency_key(scope)
        if not key:
            return await self._app(scope, receive, send)
        chunks = [await receive()]
        while chunks[-1].get("more_body"):
            chunks.append(await receive())
        fingerprint = await asyncio.to_thread(compute_fingerprint, scope, [chunk.get("body", b"") for chunk in chunks])

        async def receive_again() -> AsgiMessage:
            await asyncio.sleep(0)  # Let other requests run while a long body is parsed.
            return chunks.pop(0) if chunks else await receive()

        async with self._cache.lock_key(key):
            record = None
            with suppress(StateError):  # A transaction checks the key again, so a failed lookup cannot repeat a change.
                record = await self._cache.find_record(key)
            if record is None:
                response = await self._process_first_request(key, fingerprint, scope, receive_again)
            else:
                response = _create_repeated_response(record, fingerprint)
        await response(scope, receive, send)

    async def _process_first_request(self, key: str, fingerprint: str, scope: Scope, receive: Receive) -> ASGIApp:
        response = _CapturedResponse([])

        async def capture_message(message: AsgiMessage) -> None:
            response.messages.append(message)

        with bind_request(key, fingerprint):
            await self._app(scope, receive, capture_message)
        if response.is_success:
            is_durable = self._request_tracker.is_current_request_writing
            await self._cache.save_response(key, fingerprint, response.body, is_durable)
        elif json.loads(response.body)["code"] == "duplicate_request":
            # Another server of this state committed the key after the lookup.
            record = await self._cache.find_record(key)
            if record is not None:
                return _create_repeated_response(record, fingerprint)
        return response


def compute_fingerprint(scope: Scope, body_chunks: list[bytes]) -> str:
    """Hash a request's method, path, query and body.

    Args:
        scope: The ASGI scope of the request.
        body_chunks: The body, in any number of pieces.

    Returns:
        A hexadecimal digest. It ignores a multipart boundary, because clients generate a new one for each attempt.
    """
    body = b"".join(body_chunks)
    media_type, options = parse_options_header(Headers(scope=scope).get("content-type"))
    boundary = options.get(b"boundary") if media_type.lower() == b"multipart/form-data" else None
    body_parts = body.split(b"--" + boundary) if boundary else [body]
    digest = hashlib.sha256()
    for part in (scope["method"].encode(), scope["path"].encode(errors="replace"), scope["query_string"], *body_parts):
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()


def _get_idempotency_key(scope: Scope) -> str | None:
    if scope["type"] == "http" and scope["path"].startswith("/v1/") and select_queue(scope) == "change":
        return Headers(scope=scope).get("idempotency-key")
    return None


def _create_repeated_response(record: RequestRecord, fingerprint: str) -> Response:
    if record.fingerprint not in (None, fingerprint):  # A purge erases the fingerprint.
        raise DataError(
            "This Idempotency-Key was used for another request, with a different route, query or body. "
            "Give each request its own key.",
            code="idempotency_key_reused",
        )
    if record.response is None:
        raise HttpError(
            "A request with this Idempotency-Key was already applied, but its response is not available: the server "
            "stopped before it responded, the response was too large to store, or a purge erased it. "
            "GET /v1/history shows the change.",
            code="change_already_applied",
            status=409,
            change=record.change_id,
        )
    if not record.response:
        return Response(status_code=204)
    return Response(record.response, media_type="application/json")
