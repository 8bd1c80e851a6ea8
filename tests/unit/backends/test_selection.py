"""The choice of back end, and its log messages. The GPU is a fake."""

import logging
import subprocess
import sys

import numpy as np
import pytest

from cil.runtime import BackendError, CilError, Classifier, backends
from cil.runtime.backends import BACKENDS, choose_backend, open_backend
from cil.runtime.store.bundle import Bundle
from support.backends import run_backend
from support.fake_cuda import CUresult

pytestmark = pytest.mark.usefixtures("write_system_file")


@pytest.fixture
def choose_automatically(bundle, caplog, monkeypatch):
    """A function that returns the name, the precision and any warning of the automatic choice, without OpenVINO."""
    monkeypatch.setattr(backends, "BACKENDS", {name: BACKENDS[name] for name in BACKENDS if name != "openvino"})

    def get_choice(chosen_bundle=bundle, **options):
        with caplog.at_level(logging.INFO, "cil"):
            backend, reason = choose_backend(chosen_bundle, **options)
        backend.close()
        assert caplog.messages[-1] == reason
        assert f"Using the {backend.name} back end" in reason
        return backend.name, backend.precision, reason if caplog.records[-1].levelno >= logging.WARNING else ""

    return get_choice


def test_auto_selects_cpu_without_warning_if_there_is_no_gpu(choose_automatically):
    assert choose_automatically() == ("cpu", "int8", "")


def test_no_gpu_package_is_imported_without_a_driver(artifacts_directory):
    script = f"""
import sys
from cil.runtime.backends import open_backend
from cil.runtime.common import cuda_driver
from cil.runtime.store.bundle import Bundle

def raise_os_error():
    raise OSError()
cuda_driver.load_driver_library = raise_os_error
sys.meta_path.insert(0, type("Spy", (), {{"find_spec": lambda name, *_: print(name)}}))
open_backend(Bundle({str(artifacts_directory / "bundle")!r}))
"""
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"onnxruntime", "openvino"} & set(imported)
    assert not {"tensorrt", "cuda", "filelock", "torch"} & set(imported)


def test_auto_prefers_tensorrt(fake_gpu, choose_automatically):
    assert choose_automatically() == ("tensorrt", "fp16", "")


def test_auto_selects_cuda_without_warning_if_tensorrt_is_missing(fake_gpu, choose_automatically, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert choose_automatically() == ("cuda", "fp16", "")


def test_auto_warns_if_tensorrt_is_installed_but_unusable(fake_gpu, choose_automatically):
    fake_gpu.trt.__version__ = "8.6.2"
    name, _, warning = choose_automatically()
    assert name == "cuda"
    assert "8.6.2 is older than 10.3" in warning


@pytest.mark.slow
def test_training_warns_if_torch_cannot_use_the_gpu(fake_gpu, tiny_encoder, monkeypatch, caplog):
    from cil.models.encoders import load_encoder
    from cil.trainer.backend import TorchBackend

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    vit = load_encoder(tiny_encoder).model
    TorchBackend(vit, "cpu")
    assert "CPU" not in caplog.text
    TorchBackend(vit)
    assert "Training runs on the CPU" in caplog.text
    assert '"torch<2.11"' in caplog.text


def test_auto_warns_with_each_hint_if_the_gpu_is_unused(fake_gpu, choose_automatically, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    fake_gpu.ort.has_cuda_provider = False
    name, _, warning = choose_automatically()
    assert name == "cpu"
    assert "GPU is not being used" in warning
    assert "tensorrt-cu12" in warning
    assert '"onnxruntime-gpu[cuda,cudnn]<1.27"' in warning


def test_auto_warns_if_the_bundle_has_no_gpu_graphs(fake_gpu, choose_automatically, artifacts_directory):
    name, _, warning = choose_automatically(Bundle(artifacts_directory / "empty"))
    assert name == "cpu"
    assert "--precision fp16" in warning


def test_int8_selects_cpu_without_warning(fake_gpu, choose_automatically):
    assert choose_automatically(precision="int8") == ("cpu", "int8", "")


@pytest.mark.parametrize(
    ("pci_class", "visible", "warned"), [("0x030000", None, 1), ("0x030000", "", 0), ("0x0c0330", None, 0)]
)
def test_auto_warns_of_a_visible_gpu_without_a_driver(
    write_system_file, choose_automatically, monkeypatch, pci_class, visible, warned
):
    write_system_file("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
    write_system_file("sys/bus/pci/devices/0000:01:00.0/class", f"{pci_class}\n")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ("no NVIDIA driver" in choose_automatically()[2]) == warned


@pytest.mark.parametrize("name", ["tensorrt", "cuda"])
def test_named_gpu_backend_fails_without_a_driver(run_cli, bundle_directory, dataset_directory, name):
    result = run_cli("classify", bundle_directory, dataset_directory / "fig", "--backend", name, exit_code=1)
    assert "no NVIDIA driver" in result.stderr
    assert not result.stdout


@pytest.mark.parametrize("name", ["tensorrt", "cuda"])
def test_named_gpu_backend_reports_the_driver_error(fake_gpu, bundle, name):
    fake_gpu.cuda.init_result = CUresult.CUDA_ERROR_NO_DEVICE
    with pytest.raises(BackendError, match=r"CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        open_backend(bundle, name)


def test_onnxruntime_fallback_to_cpu_is_an_error(fake_gpu, bundle, capsys):
    fake_gpu.ort.can_start = False
    with pytest.raises(BackendError, match="could not start its CUDA provider"):
        open_backend(bundle, "cuda")
    assert not capsys.readouterr().out


def test_missing_bindings_are_reported_before_building(fake_gpu, bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(CilError, match=r"\.\[tensorrt\]"):
        open_backend(bundle, "tensorrt")
    assert not fake_gpu.trt.build_count


@pytest.mark.parametrize("name", ["tensorrt", "auto"])
def test_missing_engine_raises_if_building_is_forbidden(fake_gpu, bundle_directory, name):
    with pytest.raises(BackendError, match=f"cil engine {bundle_directory}"):
        Classifier.load(bundle_directory, backend=name, build=False)
    assert not fake_gpu.trt.build_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "tpu"}, "Use auto, tensorrt, cuda"),
        ({"threads": 0}, "at least 1"),
        ({"name": "cuda", "precision": "int8"}, "runs fp16 or fp32, not int8"),
        ({"precision": "fp8"}, "not fp8"),
    ],
)
def test_invalid_option_is_reported(bundle, options, message):
    with pytest.raises(BackendError, match=message):
        open_backend(bundle, **options)


@pytest.mark.parametrize("name", ["tensorrt", "cuda"])
def test_gpu_backend_rejects_too_many_prompts_overflow_and_use_after_close(fake_gpu, bundle, name):
    backend = open_backend(bundle, name)
    pixels = bundle.tensors["reference.pixels"][:1]
    with pytest.raises(BackendError, match="up to 64 prompts for each image, not 65"):
        run_backend(backend, pixels, [np.zeros((65, bundle.spec.token_width), np.float32)])
    with pytest.raises(BackendError, match="overflowed in fp16"):
        run_backend(backend, pixels, [np.full((1, bundle.spec.token_width), 1e6, np.float32)])
    backend.close()
    with pytest.raises(BackendError, match="closed"):
        run_backend(backend, pixels, [None])
