"""Timeouts and a limit for connections, and tracking of the requests in flight for a graceful shutdown."""

import asyncio
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..errors import Message
from .config import STALL_TIMEOUT_SECONDS
from .errors import create_error_response, create_shutdown_error

MAX_CONNECTION_COUNT = 768  # The usual limit is 1,024 file descriptors a process, and the state needs some.


class Connection(HttpToolsProtocol):
    """An HTTP connection that records when it stalls. uvicorn's own timeout applies only between two requests.

    Attributes:
        idle_since: The monotonic time at which it was opened, or at which its last response ended.
        blocked_since: The monotonic time since which the client has not read its response, or infinity.
    """

    idle_since = math.inf
    blocked_since = math.inf

    def connection_made(self, transport: Any) -> None:
        """Accept a connection. Over the limit, abort the one that has been idle or uploading for longest."""
        super().connection_made(transport)
        self.idle_since = time.monotonic()
        if len(self.connections) > MAX_CONNECTION_COUNT:
            connections = (connection for connection in self.connections if isinstance(connection, Connection))
            candidates = (connection for connection in connections if connection.is_idle or connection.cycle.more_body)
            min(candidates, key=lambda connection: connection.idle_since).abort()

    def on_response_complete(self) -> None:
        """Start the idle timer."""
        self.idle_since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        """Start the timer for a client that does not read."""
        self.blocked_since = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        """Stop the timer for a client that does not read."""
        self.blocked_since = math.inf
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """Answer a request that is not valid HTTP with the JSON error body, in place of uvicorn's plain text `msg`."""
        body = create_error_response(Message("http_invalid", msg), 400).body
        headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 400 Bad Request\r\n{headers}\r\n\r\n".encode() + body)
        self.transport.close()

    @property
    def is_idle(self) -> bool:
        """Whether the connection is waiting for the headers of a request."""
        return not self.cycle or self.cycle.response_complete

    def abort(self) -> None:
        """Close the connection, and discard any unsent data."""
        self.connections.discard(self)
        self.transport.abort()


def abort_stalled_connections(connections: Collection[Any]) -> None:
    """Abort each of `connections` whose client has exceeded the timeout for sending headers or reading a response."""
    for connection in list(connections):
        stalled_since = connection.blocked_since
        if connection.is_idle:
            stalled_since = min(stalled_since, connection.idle_since)
        if time.monotonic() - stalled_since > STALL_TIMEOUT_SECONDS:
            connection.abort()


@dataclass(eq=False)
class _ActiveRequest:
    task: "asyncio.Task[Any]"
    is_writing: bool = False


_current_request: ContextVar[_ActiveRequest] = ContextVar("current_request")


class RequestTracker:
    """The requests in flight. Its methods must be called on the event loop.

    A thread that writes the state cannot be interrupted, so a shutdown must not abort the request that waits for it:
    the client would get an error for a change that is then committed.
    """

    def __init__(self) -> None:
        self._requests: set[_ActiveRequest] = set()
        self._is_aborting = False

    @property
    def has_writers(self) -> bool:
        """Whether a request that has started to write the state has not finished its response."""
        return any(request.is_writing for request in self._requests)

    @property
    def is_current_request_writing(self) -> bool:
        """Whether the current request has called `begin_write`."""
        return _current_request.get().is_writing

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Register the current task as a request for the duration of the block.

        Raises:
            HttpError: `abort_requests` interrupted the block.
        """
        task = asyncio.current_task()
        assert task is not None
        request = _ActiveRequest(task)
        _current_request.set(request)
        self._requests.add(request)
        try:
            yield
        except asyncio.CancelledError:
            if not self._is_aborting or request.is_writing:
                raise
            raise create_shutdown_error() from None
        finally:
            self._requests.discard(request)

    def begin_write(self) -> None:
        """Exempt the current request from `abort_requests`, because it is about to write the state.

        Raises:
            HttpError: The server is already aborting requests.
        """
        if self._is_aborting:
            raise create_shutdown_error()
        _current_request.get().is_writing = True

    def abort_requests(self) -> None:
        """Cancel every request that has not started to write the state, and let no other request start to."""
        self._is_aborting = True
        for request in self._requests:
            if not request.is_writing:
                request.task.cancel()
