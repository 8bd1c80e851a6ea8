"""The wall time and the peak memory of whole `cil` commands, against bare Python baselines."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

# This script does not import common.py, because a child's peak memory is at least that of its parent.
CIL_EXECUTABLE = Path(sys.executable).with_name("cil")
SESSION_BASELINE = "bare ONNX Runtime load"
IMPORT_BASELINE = "import numpy, typer"


def time_command(command):
    """Run `command`, and return its wall time in seconds and its peak resident memory in megabytes."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    _, wait_status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds, usage.ru_maxrss / 1e3


def main():
    """Run the commands in interleaved rounds, and print the median time of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a bundle with int8 graphs")
    parser.add_argument("image", type=Path, help="an image to classify")
    parser.add_argument("directory", type=Path, nargs="?", help="a directory of images to classify once")
    parser.add_argument("--rounds", type=int, default=11, help="the number of runs of each command")
    arguments = parser.parse_args()

    graph_paths = [str(path) for path in arguments.bundle.glob("*-int8-*.onnx")]
    load_sessions = f"import onnxruntime; sessions = [onnxruntime.InferenceSession(path) for path in {graph_paths}]"
    commands = {
        SESSION_BASELINE: [sys.executable, "-c", load_sessions],
        "cil classify": [CIL_EXECUTABLE, "classify", arguments.bundle, arguments.image],
        IMPORT_BASELINE: [sys.executable, "-c", IMPORT_BASELINE],
        "cil --help": [CIL_EXECUTABLE, "--help"],
        "cil list": [CIL_EXECUTABLE, "list", arguments.bundle],
    }
    baselines = {"cil classify": SESSION_BASELINE, "cil --help": IMPORT_BASELINE, "cil list": IMPORT_BASELINE}

    measurements = {name: [] for name in commands}
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            measurements[name].append(time_command(command))
    if arguments.directory:
        command = [CIL_EXECUTABLE, "classify", arguments.bundle, arguments.directory]
        measurements["cil classify DIRECTORY"] = [time_command(command)]

    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in measurements.items()}
    for name, runs in measurements.items():
        line = f"{name}: {medians[name] * 1e3:.0f} ms, peak {max(megabytes for _, megabytes in runs):.0f} MB"
        if name in baselines:
            line += f", {medians[name] / medians[baselines[name]]:.2f} times {baselines[name]}"
        print(line)


if __name__ == "__main__":
    main()
