"""The entry point: the command table, the process setup, and the conversion of exceptions to exit codes.

Only the standard library is imported at the top, so that `main` handles a Ctrl-C during any slow import.
"""

import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import takewhile
from types import FrameType
from typing import TYPE_CHECKING, Annotated, NoReturn

if TYPE_CHECKING:
    import typer

# Each command's function, as MODULE.FUNCTION in `commands`. Only the module of the selected command is imported.
COMMANDS = {
    "inspect": "inspect.inspect_dataset",
    "train": "train.train_run",
    "export": "export.export_bundle",
    "experiment": "train.run_experiment",
    "classify": "classify.classify_images",
    "eval": "evaluate.evaluate_bundle",
    "list": "state.list_contents",
    "add": "add.add_examples",
    "calibrate": "evaluate.calibrate_bundle",
    "audit": "review.audit_labels",
    "suggest": "review.suggest_images",
    "remove": "state.remove_name",
    "rename": "state.change_name",
    "join": "state.join_classes",
    "examples": "state.list_examples",
    "delete": "state.delete_examples",
    "history": "state.list_history",
    "undo": "state.undo_change",
    "redo": "state.redo_change",
    "purge": "state.purge_removed",
    "init": "state.create_state",
    "merge": "state.merge_state",
    "backup": "state.write_backup",
    "restore": "state.restore_backup",
    "serve": "serve.serve",
    "watch": "watch.watch_source",
    "doctor": "hardware.check_machine",
    "bench": "hardware.benchmark_bundle",
    "engine": "hardware.build_engines",
}

_EXIT_FAILURE = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 128 + signal.SIGINT


def main() -> NoReturn:
    """Run the command in `sys.argv`. Every process-wide setting that it changes is restored afterwards.

    Raises:
        SystemExit: Always. The code is 0 for success, 1 for a failure or an unreadable input, 2 for a usage error,
            130 for Ctrl-C, and 143 for SIGTERM.
    """
    arguments = sys.argv[1:]
    with _handle_signals() as interrupt_event:
        try:
            with _configure_stdout():
                exit_code = _run_command(arguments)
        except KeyboardInterrupt:
            exit_code = _EXIT_INTERRUPTED
        except BrokenPipeError:
            exit_code = _EXIT_FAILURE
        except Exception as error:
            # An extension module that is interrupted while it loads raises ImportError instead of KeyboardInterrupt.
            exit_code = _EXIT_INTERRUPTED if interrupt_event.is_set() else _report_exception(error, arguments)
    sys.exit(exit_code)


def _run_command(arguments: list[str]) -> int:
    """Parse `arguments`, run the command, and return its exit code. Errors, including usage errors, propagate."""
    from typer.main import get_command

    command_name = arguments[0] if arguments else ""
    with _route_warnings(), _limit_blas_threads(command_name):
        # Calling the application itself would replace sys.excepthook.
        command = get_command(_build_app(command_name))
        return command.main(arguments, prog_name="cil", standalone_mode=False) or 0


def _build_app(command_name: str) -> "typer.Typer":
    """Return the application with only the command `command_name`, or with all commands if there is no such one."""
    import typer

    def print_version(is_requested: bool) -> None:
        if is_requested:
            from importlib.metadata import version

            print("cil", version("cil"))
            raise typer.Exit

    def declare_global_options(
        version: Annotated[
            bool, typer.Option("--version", callback=print_version, help="Show the version and exit.")
        ] = False,
    ) -> None:
        """An image classifier that keeps learning after it ships.

        Train a RUN on labeled images, export it as a BUNDLE, and classify with the bundle on a device. Examples that
        are added on the device are stored in the bundle's state, a file beside it.
        """

    app = typer.Typer(
        callback=declare_global_options, no_args_is_help=True, add_completion=False, rich_markup_mode=None
    )
    for name in [command_name] if command_name in COMMANDS else COMMANDS:
        module_name, function_name = COMMANDS[name].split(".")
        module = import_module(f".commands.{module_name}", __package__)
        app.command(name)(getattr(module, function_name))
    return app


def _report_exception(error: Exception, arguments: list[str]) -> int:
    """Print an expected `error` and return the exit code. Any other exception is a bug, and is raised again."""
    from .errors import PARSER_ERROR, describe_exception, format_usage
    from .output import print_error, print_json

    if isinstance(error, PARSER_ERROR) and not arguments:
        print(error.format_message(), file=sys.stderr)  # The message is the help text.
        return _EXIT_USAGE
    message = describe_exception(error)
    if message is None:
        raise error
    if isinstance(error, PARSER_ERROR):
        print(format_usage(error), end="", file=sys.stderr)
    print_error(message)
    if "--json" in takewhile(lambda argument: argument != "--", arguments):
        with suppress(OSError), _configure_stdout():
            print_json({"error": message.text, "code": message.code, "fields": message.fields})
    return _EXIT_USAGE if isinstance(error, PARSER_ERROR) else _EXIT_FAILURE


@contextmanager
def _handle_signals() -> Iterator[threading.Event]:
    """Convert SIGTERM to `SystemExit`, so that a command removes its partial output, as it does after Ctrl-C.

    The previous handlers are restored afterwards, even if a command has installed its own.

    Yields:
        An event that is set when SIGINT arrives.
    """
    interrupt_event = threading.Event()

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        interrupt_event.set()
        signal.default_int_handler(signal_number, frame)

    def handle_termination(signal_number: int, _frame: FrameType | None) -> None:
        sys.exit(128 + signal_number)

    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGTERM, handle_termination)
    if previous_handlers[signal.SIGINT] is not signal.SIG_IGN:  # A shell ignores SIGINT in background jobs.
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield interrupt_event
    finally:
        for number, handler in previous_handlers.items():
            if handler is not None:  # None is a handler that native code installed, which Python cannot restore.
                signal.signal(number, handler)


@contextmanager
def _configure_stdout() -> Iterator[None]:
    """Escape the characters that stdout cannot encode, and flush it at the end, where a failure can be reported."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper):
        yield
        return
    previous_error_handler = stdout.errors
    stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        try:
            stdout.flush()
        except OSError as error:
            # Discard the buffered text. Otherwise Python would fail to flush it again at exit, and print a traceback.
            with open(os.devnull, "wb") as null_file:
                os.dup2(null_file.fileno(), stdout.fileno())
            error.filename = "standard output"
            raise
        finally:
            stdout.reconfigure(errors=previous_error_handler)


@contextmanager
def _route_warnings() -> Iterator[None]:
    """Print log records on stderr with their codes, and hide Pillow's warnings."""
    from .output import LogFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    # The handler is on the root logger, so that a library's `logging.info` call does not install a second one.
    root_logger = logging.getLogger()
    root_logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # An unusable image raises an error that names its file.
            yield
    finally:
        root_logger.removeHandler(handler)


@contextmanager
def _limit_blas_threads(command_name: str) -> Iterator[None]:
    """Make OpenBLAS use one thread in the commands that run cameras, unless the user has set a number.

    While the encoder occupies the cores, OpenBLAS's threads busy-wait for each other, which slows adding examples.
    """
    variable = "OPENBLAS_NUM_THREADS"
    if command_name not in ("serve", "watch") or variable in os.environ:
        yield
        return
    os.environ[variable] = "1"
    try:
        yield
    finally:
        del os.environ[variable]
