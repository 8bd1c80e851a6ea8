"""Run each CUDA path whose libraries are installed, and print a report. The argument is an optional bundle."""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from cil.runtime.backends.cuda import get_gpu_info
from cil.runtime.diagnostics.doctor import examine_machine
from cil.runtime.errors import BackendError, CilError
from cil.runtime.store.bundle import Bundle

from .host_graphs import HostGraphBackend
from .inference import BackendChecks, check_graph_capture
from .report import Report

VIT_NAME = "vit-b16"  # It has the size of the default encoder, and timm can create it without a download.
CNN_NAME = "mobilenetv3-l"


def check_training(report, directory, device="cuda"):
    """Check training for both kinds of encoder on `device`, and yield a bundle of each."""
    try:
        from . import training
    except ModuleNotFoundError as error:
        hint = "To check the back ends without it, run: make gpu-test BUNDLE=DIRECTORY"
        report.record_outcome("training", "skipped", f"{error.name}, of the train extra, is not installed. {hint}")
        return
    has_trained = False
    for name in (CNN_NAME, VIT_NAME):
        checks = training.EncoderChecks(name, directory / name, device)
        checks.write_weights()
        if report.run_check(f"{name}, training", checks.check_training):
            has_trained = True
            checks.time_plain_torch(report)
        report.run_check(f"{name}, adapting", checks.check_adapting)
        if name == VIT_NAME:
            report.run_check(f"{name}, prompts", checks.check_prompts)
        yield checks.export_bundle()
    if has_trained:
        training.time_timm_model(report, "ResNet-18 at 224 px", "resnet18", 224, device)


def check_backends(report, bundle, state_path):
    """Check and time both GPU back ends. If neither passes, check their shared code with graphs on the CPU."""
    has_passed = False
    for name in ("tensorrt", "cuda", HostGraphBackend.name):
        if name == HostGraphBackend.name and has_passed:
            break
        title = f"{bundle.spec.encoder}, {name}"
        with closing(BackendChecks(bundle, name, state_path)) as checks:
            if report.run_check(title, checks.check_outputs):
                has_passed = True
                has_tensors = report.run_check(f"{title}, torch tensors", checks.check_torch_tensors)
                report.run_check(f"{title}, CuPy arrays", checks.check_cupy_arrays)
                if name != HostGraphBackend.name:
                    checks.time_calls(report, has_tensors)


def run_checks(bundle_paths):
    """Print the report for the bundles in `bundle_paths`, or for new ones if it is empty. Return the exit status."""
    report = Report()
    for finding in examine_machine():
        print(f"- {finding.subject}, {finding.status}: {finding.detail}")
    print(flush=True)
    try:
        get_gpu_info()
    except BackendError as error:
        report.record_outcome("every check", "skipped", str(error))
        return report.print_summary()
    report.run_check("CUDA graph capture", check_graph_capture)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CIL_CACHE"] = str(Path(directory, "cache"))  # Engines are built anew, and none is left behind.
        os.environ["HF_HUB_OFFLINE"] = "1"
        if bundle_paths:
            report.record_outcome("training", "skipped", "BUNDLE is set.")
        try:
            for path in bundle_paths or check_training(report, Path(directory)):
                check_backends(report, Bundle(path), Path(directory, "state.db"))
        except CilError as error:
            report.record_outcome("preparing a bundle", "FAILED", str(error))
    return report.print_summary()


if __name__ == "__main__":
    sys.exit(run_checks(sys.argv[1:]))
