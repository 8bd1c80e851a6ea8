"""The `cil` executable with a full or closed stdout, and with Ctrl-C during an import."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

CIL_EXECUTABLE = Path(sys.executable).with_name("cil")


def run_buffered(arguments, stdout):
    """Run `cil` with a buffered `stdout`, so that a write error occurs only at the final flush."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [CIL_EXECUTABLE, *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_full_stdout_is_a_one_line_error(bundle_directory, options):
    with open("/dev/full", "w") as full_device:
        process = run_buffered(["list", bundle_directory, *options], full_device)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: [os_error] standard output: No space left")
    assert len(process.stderr.splitlines()) == 1


def test_closed_pipe_ends_a_command_silently(bundle_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = run_buffered(["list", bundle_directory], write_descriptor)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (1, "")


@pytest.mark.parametrize(("module", "exception"), [("typer", "KeyboardInterrupt"), ("numpy", "ImportError")])
def test_ctrl_c_during_an_import_ends_a_command_silently(
    bundle_directory, dataset_directory, tmp_path, module, exception
):
    source = f"import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: raise {exception}"
    (tmp_path / f"{module}.py").write_text(source)
    process = subprocess.run(
        [CIL_EXECUTABLE, "classify", bundle_directory, dataset_directory],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (process.returncode, process.stderr.strip()) == (130, "")
