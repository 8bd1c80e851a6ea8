"""The server's token and its browser sessions, which are stored in an owner-only directory to survive a restart."""

import hashlib
import hmac
import os
import secrets
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from ..errors import Message
from .config import ServerConfig, is_valid_token

SESSION_LIFETIME_SECONDS = 30 * 24 * 3600
MAX_SESSION_COUNT = 256
_MAX_TOKEN_FILE_BYTES = 1024
# Do not follow a symbolic link, and do not block on a FIFO. Windows has neither flag.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Credentials:
    """The token that a server accepts, and the browser sessions that were opened with it.

    Without a configured token, one is generated and stored for the state, so each state on a host has its own.
    Read-only servers of a state share a second token, which the writable server does not accept. The files are not
    kept beside the state, because that directory may be read-only, shared between users, or copied to other devices.

    Args:
        config: The server's configuration.
        state_path: The absolute path of the state that the server uses.

    Attributes:
        token: The configured or generated token.
        token_path: The file that contains the generated token, or None if there is no such file.
        is_generated: Whether the token was generated.
        warning: The reason that a generated token could not be stored and is valid for this process only, or None.
        cookie_name: The name of the session cookie.
    """

    def __init__(self, config: ServerConfig, state_path: Path) -> None:
        server_id = hashlib.sha256(os.fsencode(os.path.abspath(state_path))).hexdigest()[:16]
        if config.read_only:
            server_id += "-read-only"
        self._directory = (config.credentials_directory or user_state_path("cil") / "servers") / server_id
        self.is_generated = config.token is None
        self.token = config.token or secrets.token_urlsafe()
        self.token_path: Path | None = None
        self.warning: Message | None = None
        if self.is_generated:
            self._load_or_store_token()
        # Browsers share cookies between the ports of a host, so each server needs its own cookie name.
        self.cookie_name = f"cil-{self._sign_text(f'cookie {server_id}')[:8]}"
        self._unsaved_sessions: dict[str, float] = {}  # The start time of each session that could not be stored.

    def verify_token(self, token: str) -> bool:
        """Return whether `token` is the server's token. The comparison takes constant time."""
        return hmac.compare_digest(token.encode(errors="replace"), self.token.encode())

    def create_session(self) -> str:
        """Open a browser session, and return its id for the cookie."""
        session_id = secrets.token_urlsafe()
        path = self._get_session_path(session_id)
        try:
            self._create_directory()
            path.touch(0o600)
            self._prune_session_files()
        except OSError:
            self._unsaved_sessions[session_id] = time.time()
            for oldest_id in list(self._unsaved_sessions)[:-MAX_SESSION_COUNT]:
                del self._unsaved_sessions[oldest_id]
        return session_id

    def verify_session(self, session_id: str) -> bool:
        """Return whether `session_id` names a session that has neither expired nor been revoked."""
        start_time = self._unsaved_sessions.get(session_id)
        if start_time is None:
            try:
                start_time = self._get_session_path(session_id).stat().st_mtime
            except OSError:
                return False
        return time.time() - start_time < SESSION_LIFETIME_SECONDS

    def revoke_session(self, session_id: str) -> None:
        """End the session `session_id`, if it exists, for every copy of its cookie.

        Raises:
            OSError: The session's file cannot be deleted, so the session is still valid.
        """
        self._unsaved_sessions.pop(session_id, None)
        if self.verify_session(session_id):
            self._get_session_path(session_id).unlink(missing_ok=True)

    def _sign_text(self, text: str) -> str:
        return hmac.new(self.token.encode(), text.encode(errors="replace"), hashlib.sha256).hexdigest()

    def _get_session_path(self, session_id: str) -> Path:
        # The name is keyed with the token: it cannot be forged, reveals no cookie, and a new token ends every session.
        return self._directory / f"session-{self._sign_text(f'session {session_id}')}"

    def _prune_session_files(self) -> None:
        paths = sorted(self._directory.glob("session-*"), key=os.path.getmtime)
        for path in paths[:-MAX_SESSION_COUNT]:
            path.unlink(missing_ok=True)

    def _create_directory(self) -> None:
        if not self._directory.is_absolute():
            raise FileNotFoundError("the user has no home directory")
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        _check_private(self._directory.lstat(), "its directory")

    def _load_or_store_token(self) -> None:
        """Replace `token` with the stored token, or store it. An untrusted file is neither used nor overwritten."""
        path = self._directory / "token"
        try:
            self._create_directory()
            if not os.path.lexists(path):
                _write_token_file(path, self.token)
            self.token = _read_token_file(path)
            self.token_path = path
        except OSError as error:
            cause = error.strerror or str(error)
            self.warning = Message(
                "token_not_saved",
                f"The token file {path} cannot be used: {cause}. The token is valid only until this server stops. "
                f"Delete {self._directory}, set XDG_STATE_HOME to a private, writable directory, or set CIL_TOKEN.",
                {"path": str(path), "cause": cause},
            )


def _check_private(status: os.stat_result, description: str) -> None:
    """Raise `PermissionError` unless only the current user can access the file that has this `status`."""
    if os.name != "posix":
        return  # Windows protects the user's profile directory with an access control list.
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{description} belongs to another user")
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(f"other users can access {description}")


def _write_token_file(path: Path, token: str) -> None:
    """Create `path` atomically. If another server creates it first, that server's token stays."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        file.write(f"{token}\n")
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)


def _read_token_file(path: Path) -> str:
    descriptor = os.open(path, _READ_FLAGS)
    try:
        status = os.fstat(descriptor)  # Check the open file, so that it cannot be replaced after the check.
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        _check_private(status, "the file")
        token = os.read(descriptor, _MAX_TOKEN_FILE_BYTES).decode(errors="replace").strip()
    finally:
        os.close(descriptor)
    if not is_valid_token(token):
        raise OSError("it does not contain a token")
    return token
