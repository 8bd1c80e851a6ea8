"""The event bus, which feeds the server-sent event streams and MQTT."""

import asyncio
import json
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_MAX_BACKLOG = 1024  # The number of unread events after which a stream is closed.
_HEARTBEAT_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class Event:
    """A notification.

    Attributes:
        kind: The event type, such as "prediction".
        data: The JSON-serializable payload.
    """

    kind: str
    data: dict[str, Any]


Listener = Callable[[Event], None]


class EventBus:
    """Delivers events to listeners. Any thread may publish.

    A retained event is the complete current value of its subject, and a new listener first receives all of them.
    """

    def __init__(self) -> None:
        self._retained_events: dict[tuple[str, ...], Event] = {}
        self._listeners: list[Listener] = []
        self._lock = threading.Lock()
        self._stream_queues: set[asyncio.Queue[Event | None]] = set()
        self._is_closed = False

    def publish_retained(self, kind: str, data: dict[str, Any], *subject: str) -> None:
        """Publish and retain an event, unless it equals the retained event of its subject.

        Args:
            kind: The event type.
            data: The payload.
            *subject: The names that distinguish events of one type, such as a camera and a region.
        """
        event = Event(kind, data)
        key = (kind, *subject)
        with self._lock:
            if self._retained_events.get(key) != event:
                self._retained_events[key] = event
                for listener in self._listeners:
                    listener(event)

    def publish_transient(self, kind: str, data: dict[str, Any]) -> None:
        """Publish an event of type `kind` with the payload `data` to the current listeners only."""
        event = Event(kind, data)
        with self._lock:
            for listener in self._listeners:
                listener(event)

    def clear_retained(self, kind: str, *subject: str) -> None:
        """Discard the retained events of type `kind` whose subject starts with `subject`."""
        prefix = (kind, *subject)
        with self._lock:
            for key in [key for key in self._retained_events if key[: len(prefix)] == prefix]:
                del self._retained_events[key]

    def replay_retained(self, listener: Listener) -> None:
        """Call `listener` with every retained event."""
        with self._lock:
            for event in self._retained_events.values():
                listener(event)

    @contextmanager
    def subscribe(self, listener: Listener) -> Iterator[None]:
        """Call `listener` with the retained events, and then with each new event until the block ends.

        Args:
            listener: A function that does not block or publish, because it is called under a lock.
        """
        with self._lock:
            self._listeners.append(listener)
        try:
            self.replay_retained(listener)
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)

    async def stream_events(self, is_authorized: Callable[[], bool]) -> AsyncIterator[str]:
        """Stream the events in the `text/event-stream` format, starting with a heartbeat.

        The stream of a slow reader is closed. That reader gets the retained events when it reconnects.

        Args:
            is_authorized: Returns whether the reader may still receive events. It is checked at each heartbeat.

        Yields:
            One encoded event at a time.
        """
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Event | None] = asyncio.Queue()

        def enqueue_event(event: Event) -> None:
            if queue in self._stream_queues:
                queue.put_nowait(event)
                if queue.qsize() > _MAX_BACKLOG:
                    self._close_stream(queue)

        def forward_event(event: Event) -> None:
            loop.call_soon_threadsafe(enqueue_event, event)

        self._stream_queues.add(queue)
        try:
            with self.subscribe(forward_event):
                heartbeat_time = loop.time()
                while not self._is_closed:
                    try:
                        event = await asyncio.wait_for(queue.get(), heartbeat_time - loop.time())
                    except asyncio.TimeoutError:
                        event = Event("heartbeat", {"time": time.time()}) if is_authorized() else None
                        heartbeat_time = loop.time() + _HEARTBEAT_INTERVAL_SECONDS
                    if event is None:
                        return
                    yield f"event: {event.kind}\ndata: {json.dumps(event.data)}\n\n"
        finally:
            self._stream_queues.discard(queue)

    def close_streams(self) -> None:
        """End every stream, because an open stream would delay the shutdown. Call this on the event loop."""
        self._is_closed = True
        for queue in list(self._stream_queues):
            self._close_stream(queue)

    def _close_stream(self, queue: "asyncio.Queue[Event | None]") -> None:
        self._stream_queues.discard(queue)
        queue.put_nowait(None)
