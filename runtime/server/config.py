"""The server's configuration. The command line imports it, so it depends on no web framework."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import DataError

MAX_IMAGES_PER_REQUEST = 1000
MIN_TOKEN_LENGTH = 16
STALL_TIMEOUT_SECONDS = 30  # How long a client or the encoder may make no progress.
_PIXELS_PER_BODY_BYTE = 64


@dataclass(frozen=True)
class ServerConfig:
    """The address, credentials and limits of a server.

    Attributes:
        host: The address to listen on.
        port: The port to listen on, or 0 for any free port.
        token: The token that clients must send. If None, the server generates one.
        certificate: A PEM certificate, which enables HTTPS.
        key: The private key of `certificate`, if that file does not contain it.
        read_only: Whether to refuse every request that would write the state.
        queue: The maximum number of classification requests that are waiting or running.
        max_body: The maximum size of a request body, in MiB.
        inbox: The capacity of the review queue, in frames.
        mqtt: The URL of an MQTT broker to publish events to.
        discovery: Home Assistant's discovery prefix, or an empty string to disable discovery.
        credentials_directory: The parent directory of generated tokens and browser sessions. If None, it is in the
            user's state directory.
        shutdown_timeout: How long requests may continue after a shutdown signal, in seconds.

    Raises:
        DataError: `token` is too short or is not printable ASCII, or `key` is given without `certificate`.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None
    read_only: bool = False
    queue: int = 64
    max_body: int = 32
    inbox: int = 48
    mqtt: str | None = field(default=None, repr=False)
    discovery: str = "homeassistant"
    credentials_directory: Path | None = None
    shutdown_timeout: float = 30

    def __post_init__(self) -> None:
        if not self.host:
            raise DataError(
                "The host is empty. Use 127.0.0.1 for this machine only, or 0.0.0.0 for every network interface.",
                code="host_empty",
            )
        if self.token is not None and not is_valid_token(self.token):
            raise DataError(
                f"The token must have {MIN_TOKEN_LENGTH} or more ASCII characters and no spaces. Set CIL_TOKEN to the "
                'output of: python3 -c "import secrets; print(secrets.token_urlsafe())"',
                code="token_invalid",
                min_length=MIN_TOKEN_LENGTH,
            )
        if self.key and not self.certificate:
            raise DataError(
                f"The private key {self.key} needs its certificate. Add --certificate FILE.",
                code="certificate_required",
                key=str(self.key),
            )

    @property
    def max_body_bytes(self) -> int:
        """The maximum size of a request body, in bytes."""
        return self.max_body * 2**20

    @property
    def max_pixel_count(self) -> int:
        """The maximum number of pixels that one request may have the server decode or crop."""
        return self.max_body_bytes * _PIXELS_PER_BODY_BYTE


def is_valid_token(token: str) -> bool:
    """Return whether `token` is long enough and can be sent in an HTTP header."""
    return len(token) >= MIN_TOKEN_LENGTH and re.fullmatch("[!-~]+", token) is not None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
