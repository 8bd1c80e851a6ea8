"""The report and the exit status of `make gpu-test`, against the fakes."""

import subprocess
import sys
from pathlib import Path

import pytest

from cil.runtime.backends.cuda import is_gpu_present
from gpu_checks import inference, report
from gpu_checks.__main__ import run_checks

pytestmark = pytest.mark.slow


@pytest.fixture
def run_on_fakes(fake_gpu, cnn_artifacts_directory, monkeypatch, capsys):
    """A function that returns the exit status and the report, for a small frame and one timed call."""
    monkeypatch.setattr(report, "measure_median_ms", lambda function: float(function() is not None))
    monkeypatch.setattr(inference, "FRAME", inference.FRAME[:270, :540])
    monkeypatch.setattr(inference, "BOXES", inference.BOXES[:2])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The checks set it, and this restores it.
    return lambda: (run_checks([cnn_artifacts_directory / "bundle"]), capsys.readouterr().out)


def test_report_has_each_backend_each_skip_and_the_timings(run_on_fakes):
    status, text = run_on_fakes()
    assert status == 0, text
    for part in ("passed: test_efficientnet@64, tensorrt.", "cupy is not installed", "| test_efficientnet@64, cuda |"):
        assert part in text


def test_wrong_outputs_fail_and_the_shared_code_is_still_checked(fake_gpu, run_on_fakes):
    fake_gpu.trt.corrupt_output = lambda inputs, output: output[..., ::-1]
    fake_gpu.ort.has_cuda_provider = False
    status, text = run_on_fakes()
    assert status == 1
    for part in ("FAILED: test_efficientnet@64, tensorrt.", "passed: test_efficientnet@64, host graphs."):
        assert part in text


@pytest.mark.skipif(is_gpu_present(), reason="this machine has a GPU")
def test_make_target_fails_without_a_gpu():
    command = ["make", "gpu-test", f"GPU_PYTHON={sys.executable}"]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert process.returncode
    assert "Nothing ran on a GPU" in process.stdout
