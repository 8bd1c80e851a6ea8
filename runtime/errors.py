"""The exceptions that `cil` raises, and the message record that errors, warnings and history entries share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Message:
    """An error or a warning in a form that both people and programs can read.

    Attributes:
        code: A stable snake_case identifier. Programs match the code, never the text.
        text: An English description with the value, the cause and the remedy. It may change in any release.
        fields: The JSON-serializable values that the text mentions, by name.
    """

    code: str
    text: str
    fields: dict[str, Any] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return self.text


class CilError(Exception):
    """The base class of every error that `cil` raises deliberately.

    Args:
        text: An English description with the value, the cause and the remedy.
        code: A stable snake_case identifier. Code in this package always passes one.
        **fields: The JSON-serializable values that `text` mentions.

    Attributes:
        code: The identifier that programs match.
        fields: The values that the text mentions, by name.
    """

    def __init__(self, text: str, /, *, code: str = "error", **fields: Any) -> None:
        super().__init__(text)
        self.code = code
        self.fields = fields

    def to_message(self) -> Message:
        """Return this error as a `Message`, for a result or a response body."""
        return Message(self.code, str(self), self.fields)


class PictureError(CilError, ValueError):
    """An image or a box is invalid or cannot be decoded."""


class DataError(CilError, ValueError):
    """A data set, a name or an option value is invalid."""


class NotFoundError(DataError):
    """No class, domain, example or change has the given name or id."""


class BundleError(CilError):
    """A bundle is missing, is corrupt, or has a newer format than this release reads."""


class StateError(CilError):
    """A state or a run cannot be read or written."""


class CorruptStateError(StateError):
    """A state or a run fails its integrity checks, or was deleted while it was open."""


class EncoderError(CilError):
    """An encoder cannot be found, downloaded or loaded."""


class BackendError(CilError):
    """A back end cannot be used, or its outputs differ from the reference outputs."""


class MissingExtraError(CilError):
    """An optional dependency is not installed."""


def log_warning(message: Message, *, include_traceback: bool = False) -> None:
    """Log a warning to the `cil` logger.

    Args:
        message: The warning. Its `code` and `fields` become attributes of the log record.
        include_traceback: Whether to append the traceback of the exception that is being handled.
    """
    extra = {"code": message.code, "fields": message.fields}
    logging.getLogger("cil").warning("%s", message.text, extra=extra, exc_info=include_traceback)


@contextmanager
def annotate_os_errors(path: object) -> Iterator[None]:
    """Set `filename` on an `OSError` from the block that has none, as is the case for `ENOSPC`.

    Args:
        path: The file or directory that the block writes.
    """
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def require_extra(extra: str, *requirements: str) -> Iterator[None]:
    """Convert a failed import in the block into an error that gives the install command.

    Args:
        extra: The extra in `pyproject.toml` that provides the module.
        *requirements: Additional quoted requirements for the command.

    Raises:
        MissingExtraError: The block imports a module that is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        command = " ".join([f'pip install ".[{extra}]"', *requirements])
        raise MissingExtraError(
            f"{error.name} is not installed. In the cil source directory, run: {command}",
            code="missing_extra",
            module=error.name,
            extra=extra,
        ) from error
