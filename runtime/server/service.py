"""Startup and graceful shutdown of the server."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import uvicorn

from ..camera import Camera
from ..errors import DataError
from .app import create_app
from .application import Application
from .config import STALL_TIMEOUT_SECONDS, ServerConfig
from .connections import Connection, abort_stalled_connections
from .model_manager import ClassifierLoader, ModelManager
from .mqtt import MqttPublisher

_TICKS_PER_SECOND = 10  # The rate at which uvicorn calls `on_tick`.
_FLUSH_TIMEOUT_SECONDS = 2  # How long clients may take to read the last responses of a shutdown.


class Service(uvicorn.Server):
    """The HTTP server. `run` serves until SIGINT, SIGTERM or `should_exit`, and then shuts down gracefully.

    Args:
        application: The components behind the routes.
        listener: A listening socket.

    Attributes:
        application: The components behind the routes.
        url: The base URL, with no trailing slash.

    Raises:
        DataError: The certificate or its key cannot be loaded.
    """

    def __init__(self, application: Application, listener: socket.socket) -> None:
        config = application.config
        uvicorn_config = uvicorn.Config(
            create_app(application),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # The query of the sign-in URL contains the token.
            server_header=False,
            # Longer than the idle timeout of a client's pool, which could otherwise reuse a connection as it closes.
            timeout_keep_alive=STALL_TIMEOUT_SECONDS,
            ssl_certfile=config.certificate,
            ssl_keyfile=config.key,
        )
        try:
            uvicorn_config.load()
        except (ssl.SSLError, FileNotFoundError) as error:
            raise DataError(
                f"The certificate {config.certificate} or its key cannot be used: {error}. Give matching PEM files.",
                code="certificate_invalid",
                path=str(config.certificate),
            ) from error
        super().__init__(uvicorn_config)
        self.application = application
        self._listener = listener
        scheme = "https" if config.certificate else "http"
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"{scheme}://{host}:{listener.getsockname()[1]}"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start to accept connections on the listener. `sockets` is ignored."""
        await super().startup([self._listener])

    async def on_tick(self, counter: int) -> bool:
        """Abort stalled connections once a second, by the tick `counter`. Return whether the server should exit."""
        if counter % _TICKS_PER_SECOND == 0:
            abort_stalled_connections(self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, and let the requests in flight finish. `sockets` is ignored.

        After the shutdown timeout, a request that is writing the state still runs to its end and gets its response.
        Every other request gets a 503, and has changed nothing. uvicorn's own timeout would cancel both kinds.
        """
        requests = self.application.requests
        self.application.events.close_streams()
        drain_task = asyncio.ensure_future(super().shutdown([self._listener]))
        await asyncio.wait([drain_task], timeout=self.application.config.shutdown_timeout)
        requests.abort_requests()
        await self._wait_while(lambda: requests.has_writers)
        deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
        await self._wait_while(lambda: bool(self.server_state.connections) and time.monotonic() < deadline)
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.abort()
        await drain_task

    async def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            abort_stalled_connections(self.server_state.connections)
            await asyncio.sleep(1 / _TICKS_PER_SECOND)


@contextmanager
def open_service(
    load_classifier: ClassifierLoader, bundle_path: Path, cameras: Sequence[Camera], config: ServerConfig
) -> Iterator[Service]:
    """Load a bundle and start the background threads of a server. The block's end stops them.

    Args:
        load_classifier: Loads the bundle, at startup and whenever it is replaced.
        bundle_path: The bundle directory to watch for replacements.
        cameras: The cameras to run. They must not be open.
        config: The server's configuration.

    Yields:
        The server, which serves requests once its `run` method is called.

    Raises:
        CilError: The address, the certificate, the MQTT URL, the bundle or the state cannot be used.
    """
    # Validate the MQTT URL and the address first, because loading the bundle is slow.
    mqtt = MqttPublisher(config.mqtt, config.discovery, cameras) if config.mqtt else None
    with ExitStack() as stack:
        listener = stack.enter_context(_create_listener(config.host, config.port))
        models = stack.enter_context(closing(ModelManager(load_classifier, bundle_path)))
        application = Application(config, models, cameras, mqtt)
        service = Service(application, listener)
        stack.enter_context(application.run_background_tasks())
        yield service


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise DataError(
            f"{host}:{port} cannot be used: {error.strerror}. Choose another --host or --port.",
            code="address_unavailable",
            host=host,
            port=port,
        ) from error
    # Connections inherit this option. asyncio would not set it, and each response would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
