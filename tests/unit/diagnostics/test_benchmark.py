"""The report of `cil bench`. No test depends on a real duration."""

import itertools

import pytest

from cil.runtime.backends.base import Backend
from cil.runtime.backends.onnxruntime import OnnxRuntimeCpuBackend
from cil.runtime.diagnostics import benchmark
from cil.runtime.store.bundle import Bundle

pytestmark = pytest.mark.usefixtures("write_system_file")


def test_cpu_is_measured_and_unusable_backends_are_explained(run_cli, bundle_directory):
    report = run_cli("bench", bundle_directory, "--runs", 4, "--json").json
    [cpu] = [row for row in report["backends"] if row["backend"] == "cpu"]
    assert list(cpu["latency"]) == list(benchmark.STAGES)
    assert list(cpu["throughput"]) == ["1", "4", "16"]
    assert 0 < cpu["reference_distance"] < Bundle(bundle_directory).manifest.tolerances["int8"]
    assert "no NVIDIA driver" in report["unusable"]["tensorrt"]
    assert {"Python", "system", "ONNX Runtime"} <= {finding["subject"] for finding in report["machine"]}
    assert not Bundle(bundle_directory).default_state_path.exists()


def test_each_stage_is_timed_separately(bundle_directory, monkeypatch):
    now = [0.0]
    call_indices = itertools.count()

    def run_slow_stem(backend, pixels, prompts=None):
        now[0] += 0.002 * len(pixels)
        return Backend.run_stem(backend, pixels, prompts)

    def run_slow_tail(backend, stem_output, prompts):
        now[0] += 0.105 if next(call_indices) == 9 else 0.005
        return Backend.run_tail(backend, stem_output, prompts)

    def run_slow_encoder(backend, pixels):
        now[0] += 0.002 * len(pixels) + 0.005
        return Backend.run_encoder(backend, pixels)

    monkeypatch.setattr(OnnxRuntimeCpuBackend, "run_encoder", run_slow_encoder)
    monkeypatch.setattr(OnnxRuntimeCpuBackend, "run_stem", run_slow_stem)
    monkeypatch.setattr(OnnxRuntimeCpuBackend, "run_tail", run_slow_tail)
    monkeypatch.setattr(benchmark, "perf_counter", lambda: now[0])
    [cpu] = benchmark.run_benchmark(Bundle(bundle_directory), backend="cpu", runs=11).backends
    medians = {stage: latency.median_ms for stage, latency in cpu.latency.items()}
    assert medians == {"prepare": 0, "stem": 2, "lookup": 0, "tail": 5, "head": 0, "total": 7}
    assert (cpu.latency["stem"].p99_ms, cpu.latency["tail"].p99_ms) == (2, 95)
    assert cpu.throughput == {1: 142.9, 4: 307.7, 16: 432.4}


def test_usable_backends_are_compared_with_the_cpu(fake_gpu, run_cli, bundle_directory, dataset_directory):
    report = run_cli("bench", bundle_directory, "--runs", 2, "--pictures", dataset_directory / "fig", "--json").json
    tensorrt, cuda, *_, cpu = report["backends"]
    assert (tensorrt["backend"], cuda["backend"], report["baseline"]) == ("tensorrt", "cuda", "cpu")
    assert tensorrt["same_best"] == 1
    assert 0 < tensorrt["score_gap"] < 0.1
    assert tensorrt["gpu_memory_mb"] > 0
    assert cpu["gpu_memory_mb"] is None


def test_text_report_describes_the_machine_and_the_results(fake_gpu, run_cli, bundle_directory):
    text = run_cli("bench", bundle_directory, "--runs", 2).stdout
    for part in (
        "Fake GPU",
        "10.3.0",
        "tensorrt fp16",
        "cpu int8",
        "stem, ms",
        "batch of 16",
        "same best label as cpu",
    ):
        assert part in text


def test_empty_bundle_can_be_measured(run_cli, empty_bundle_directory):
    assert "cpu int8" in run_cli("bench", empty_bundle_directory, "--runs", 1).stdout


def test_named_backend_must_be_usable(run_cli, bundle_directory):
    assert "no NVIDIA driver" in run_cli("bench", bundle_directory, "--backend", "cuda", exit_code=1).stderr
