"""Usage errors, and the conversion of the exceptions that end a command to messages with a code."""

import errno
from typing import Any, cast

from typer import Abort, BadParameter

from ..runtime.errors import CilError, Message

# The base class of the parser's usage errors. Typer does not export it, and its module differs between versions.
PARSER_ERROR = cast(type[BadParameter], BadParameter.__base__)

_CODE_BY_PARSER_ERROR = {
    "BadParameter": "invalid_option_value",
    "MissingParameter": "missing_argument",
    "NoSuchOption": "unknown_option",
}
_HINT_BY_ERRNO = {
    errno.ENOSPC: "Free space for the output, or for the cache directory, which CIL_CACHE sets.",
    errno.EROFS: "Choose a writable location. CIL_CACHE sets the cache directory.",
}


class UsageError(BadParameter):
    """The command line is invalid. The exit code is 2.

    Args:
        text: An English description with the value, the cause and the remedy.
        code: A stable snake_case identifier.
        param_hint: The option whose value is invalid, if the error concerns one option.
        **fields: The JSON-serializable values that `text` mentions.
    """

    def __init__(self, text: str, /, *, code: str, param_hint: str | None = None, **fields: Any) -> None:
        super().__init__(text, param_hint=param_hint)
        self.code = code
        self.fields = fields | ({"option": param_hint} if param_hint else {})

    def format_message(self) -> str:
        """Return the text, with the name of the option if there is one."""
        return super().format_message() if self.param_hint else self.message


def describe_exception(error: BaseException) -> Message | None:
    """Return the message for an `error` that a user can cause, or None for an exception that indicates a bug."""
    if isinstance(error, CilError):
        return error.to_message()
    if isinstance(error, UsageError):
        return Message(error.code, error.format_message(), error.fields)
    if isinstance(error, PARSER_ERROR):
        return Message(_CODE_BY_PARSER_ERROR.get(type(error).__name__, "invalid_usage"), error.format_message())
    if isinstance(error, OSError):
        return _describe_os_error(error)
    if isinstance(error, MemoryError):
        text = "There is not enough memory. Close other programs, and run the command again. No image is added twice."
        return Message("out_of_memory", text)
    if isinstance(error, Abort):  # The parser converts an EOFError to this.
        return Message("input_truncated", f"An input ended unexpectedly: {error.__cause__}")
    return None


def format_usage(error: BadParameter) -> str:
    """Return the lines to print before a usage `error`: the syntax of the command, and how to get its help."""
    if error.ctx is None:
        return ""
    return f"{error.ctx.get_usage()}\nTry '{error.ctx.command_path} --help' for help.\n\n"


def _describe_os_error(error: OSError) -> Message:
    path = str(error.filename2 or error.filename) if error.filename else None
    text = f"{error.strerror or error}."
    if path:
        text = f"{path}: {text}"
    if error.errno in _HINT_BY_ERRNO:
        text += f" {_HINT_BY_ERRNO[error.errno]}"
    return Message("os_error", text, {"errno": error.errno, "path": path})
