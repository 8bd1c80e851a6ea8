"""The process-wide settings of `main`, and its handling of signals."""

import atexit
import gc
import logging
import os
import signal
import sys
import warnings

import pytest

from support.images import write_dataset


def capture_process_settings():
    return {
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "log handlers": list(logging.getLogger().handlers),
        "warning filters": list(warnings.filters),
        "exception hook": sys.excepthook,
        "stdout error handler": sys.stdout.errors,
        "garbage collection": gc.isenabled(),
    }


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [(["list", "{bundle}"], 0), (["list"], 2), (["serve", "{bundle}-missing", "--port", "0"], 1)],
    ids=["success", "usage-error", "serve"],
)
def test_main_restores_the_process_settings(run_cli, bundle_directory, monkeypatch, arguments, exit_code):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    settings = capture_process_settings()
    run_cli(*(argument.format(bundle=bundle_directory) for argument in arguments), exit_code=exit_code)
    assert capture_process_settings() == settings


def test_main_registers_no_exit_handler(run_cli, bundle_directory, monkeypatch):
    run_cli("list", bundle_directory)  # A library may register a handler when it is first imported.
    handlers = []
    monkeypatch.setattr(atexit, "register", handlers.append)
    run_cli("list", bundle_directory)
    assert not handlers


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_during_add_changes_nothing(run_cli, bundle_directory, tmp_path, monkeypatch, signal_number, exit_code):
    def deliver_signal(*_):
        # The handler is called directly, because a background job ignores SIGINT.
        handler = signal.default_int_handler if signal_number == signal.SIGINT else signal.getsignal(signal_number)
        handler(signal_number, None)

    monkeypatch.setattr("cil.runtime.store.writer.Writer.write_log", deliver_signal)
    contents = run_cli("list", bundle_directory).stdout
    data = write_dataset(tmp_path / "new", ["grape"])
    assert "Traceback" not in run_cli("add", bundle_directory, "--from", data, exit_code=exit_code).stderr
    assert run_cli("list", bundle_directory).stdout == contents
