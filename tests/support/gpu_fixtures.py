"""Fixtures that run the GPU back ends on a simulated machine. Their results say nothing about a real GPU."""

import gc
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def write_system_file(monkeypatch, tmp_path):
    """Simulates a machine with no driver and no GPU. The value is a function that writes one of its system files."""

    def raise_missing_library():
        raise OSError("libcuda.so.1: cannot open shared object file")

    def write_file(relative_path, text):
        path = tmp_path / "root" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    monkeypatch.setattr("cil.runtime.common.cuda_driver.load_driver_library", raise_missing_library)
    monkeypatch.setattr("cil.runtime.backends.cuda.SYSTEM_ROOT", tmp_path / "root")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return write_file


@pytest.fixture
def fake_gpu(write_system_file, monkeypatch, tmp_path):
    """Simulates a GPU with every package. Teardown checks that no rule was violated and no resource is still held."""
    from support.fake_cuda import FakeCuda, create_driver_library
    from support.fake_onnxruntime import FakeGpuOnnxRuntime
    from support.fake_tensorrt import FakeTensorRt

    cuda = FakeCuda()
    trt = FakeTensorRt(cuda)
    monkeypatch.setenv("CIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cil.runtime.common.cuda_driver.load_driver_library", lambda: create_driver_library(cuda))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", cuda)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    ort = FakeGpuOnnxRuntime(cuda, monkeypatch)
    yield SimpleNamespace(cuda=cuda, trt=trt, ort=ort, engine_directory=tmp_path / "cache" / "engines")
    assert not cuda.violations
    assert not cuda.list_held_resources()
    if trt.live_objects:
        gc.collect()  # The tracebacks of the test's exceptions refer to some.
    assert not trt.live_objects
