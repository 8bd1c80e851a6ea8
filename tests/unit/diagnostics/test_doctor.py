"""`cil doctor` on simulated machines."""

import os
import sys
from functools import cache

import pytest

from cil.runtime import Classifier
from cil.runtime.diagnostics import doctor
from support.fake_cuda import CUresult

pytestmark = pytest.mark.usefixtures("write_system_file")
JETPACK_6 = "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64"


@pytest.fixture
def packages(monkeypatch):
    installed = {"numpy": "1.26.4", "onnxruntime": "1.20.0"}
    monkeypatch.setattr(doctor, "list_installed_packages", lambda: installed)
    return installed


@pytest.fixture
def run_doctor(run_cli, packages):
    def get_findings(*arguments, exit_code=0):
        findings = run_cli("doctor", "--json", *arguments, exit_code=exit_code).json["findings"]
        return {row["subject"]: f"{row['status']}: {row['detail']}" for row in findings}

    return get_findings


def test_installed_packages_are_listed():
    assert doctor.list_installed_packages()["pytest"] == pytest.__version__


def test_missing_driver_is_no_problem_and_tensorrt_is_not_imported(run_cli, packages, monkeypatch):
    monkeypatch.setattr(doctor, "import_tensorrt", lambda: pytest.fail("TensorRT was imported"))
    result = run_cli("doctor")
    assert "no NVIDIA driver" in result.stdout
    assert "CPUExecutionProvider" in result.stdout
    assert not result.stderr


def test_install_command_is_given_if_there_is_no_backend(run_doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(doctor, "is_x86", lambda: False)
    assert run_doctor(exit_code=1)["ONNX Runtime"].endswith('pip install ".[cpu]"')


def test_bundle_is_checked_on_the_cpu(run_doctor, bundle_directory):
    findings = run_doctor(bundle_directory)
    with Classifier.load(bundle_directory) as classifier:
        fastest = classifier.backend.name
    assert findings["back end cpu"].startswith("ok: int8")
    assert findings["auto"].startswith(f"ok: {fastest}")
    assert findings["back end tensorrt"].startswith("absent")


def test_corrupt_bundle_is_a_problem(run_doctor, bundle_directory):
    [graph] = bundle_directory.glob("tail-int8-*")
    graph.write_bytes(bytes(graph.stat().st_size))
    findings = run_doctor(bundle_directory, exit_code=1)
    assert "is corrupt" in findings["back end cpu"]
    assert findings["auto"].startswith("problem")


def test_working_jetson_is_described_and_each_backend_is_checked(
    fake_gpu, write_system_file, run_doctor, packages, bundle_directory
):
    packages["tensorrt"] = "10.3.0"
    write_system_file("etc/nv_tegra_release", JETPACK_6)
    write_system_file("proc/device-tree/model", "Orin Nano\0")
    write_system_file(
        "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  540.4.0  Release"
    )
    assert run_doctor(bundle_directory, "--no-build")["auto"].startswith("ok: cuda")
    findings = run_doctor(bundle_directory)
    assert findings["JetPack"] == "ok: 6 (Jetson Linux 36.4.3) on Orin Nano"
    assert findings["GPU"] == "ok: Fake GPU, compute capability 8.7, 8.0 GiB"
    assert findings["driver"] == "ok: 540.4.0, for CUDA up to 12.6"
    assert findings["TensorRT"] == "ok: 10.3.0"
    assert findings["auto"].startswith("ok: tensorrt")
    assert all(findings[f"back end {name}"].startswith("ok") for name in ("tensorrt", "cuda", "cpu"))


def test_common_jetson_mistakes_have_hints(fake_gpu, write_system_file, run_doctor, packages, monkeypatch):
    write_system_file("etc/nv_tegra_release", JETPACK_6.replace("4.3", "3.0"))
    write_system_file("venv/pyvenv.cfg", "include-system-site-packages = false")
    monkeypatch.setattr(sys, "prefix", "venv")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    packages["numpy"] = "2.2.0"
    findings = run_doctor(exit_code=1)
    assert "install JetPack 6.1" in findings["JetPack"]
    assert "numpy<2" in findings["numpy"]
    assert "--system-site-packages" in findings["venv"]
    assert "comes with JetPack" in findings["TensorRT"]


@pytest.mark.parametrize(
    ("opencv_source", "is_problem"),
    [("", False), ("raise ImportError('numpy.core.multiarray failed to import')", True)],
)
def test_jetpack_7_opencv_is_checked_against_numpy(
    fake_gpu, write_system_file, run_doctor, packages, monkeypatch, tmp_path, opencv_source, is_problem
):
    write_system_file("etc/nv_tegra_release", JETPACK_6.replace("R36", "R38"))
    packages |= {"numpy": "2.6.0", "tensorrt": "10.13.0"}
    (tmp_path / "cv2.py").write_text(opencv_source)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    findings = run_doctor(exit_code=int(is_problem))
    assert ('pip install "numpy<2"' in findings.get("numpy", "")) == is_problem


def test_gpu_that_cannot_be_opened_is_a_problem(fake_gpu, write_system_file, run_doctor):
    write_system_file("etc/nv_tegra_release", JETPACK_6)
    fake_gpu.cuda.init_result = CUresult.CUDA_ERROR_NO_DEVICE
    assert "video and render" in run_doctor(exit_code=1)["GPU"]
    fake_gpu.cuda.init_result = CUresult.CUDA_ERROR_NOT_SUPPORTED
    assert "video and render" in run_doctor(exit_code=1)["GPU"]


def test_jetson_gets_no_hint_for_unavailable_packages(
    fake_gpu, write_system_file, run_doctor, monkeypatch, bundle_directory
):
    write_system_file("etc/nv_tegra_release", JETPACK_6)
    fake_gpu.ort.has_cuda_provider = False
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    findings = run_doctor(bundle_directory, exit_code=1)
    assert findings["cuda-bindings"].endswith('"cuda-bindings==12.*"')
    assert findings["CUDA provider"].startswith("absent")
    assert not any("onnxruntime-gpu" in detail or "uninstall" in detail for detail in findings.values())


def test_missing_dla_library_is_reported_with_its_package(fake_gpu, run_doctor, monkeypatch, tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    assert "apt install nvidia-l4t-dla-compiler" in run_doctor(exit_code=1)["TensorRT"]


def test_library_that_crashes_on_import_is_reported(
    write_system_file, run_doctor, monkeypatch, tmp_path, bundle_directory
):
    write_system_file("etc/nv_tegra_release", JETPACK_6)
    write_system_file("sys/devices/system/cpu/offline", "4-5")
    (tmp_path / "onnxruntime.py").write_text("import os; os.write(2, b'Assertion failed'); os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(doctor, "_find_import_crash", cache(doctor._find_import_crash.__wrapped__))
    findings = run_doctor(bundle_directory, exit_code=1)
    for subject in ("ONNX Runtime", "back end cpu"):
        assert "(Assertion failed). The cores 4-5 are offline" in findings[subject]


def test_gpu_needs_at_least_one_backend(fake_gpu, run_doctor, monkeypatch):
    fake_gpu.ort.has_cuda_provider = False
    assert run_doctor()["CUDA provider"].startswith("absent")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    findings = run_doctor(exit_code=1)["CUDA provider"]
    assert findings.startswith("problem")
    assert findings.endswith('"onnxruntime-gpu[cuda,cudnn]<1.27"')


def test_wrong_outputs_are_a_problem(fake_gpu, run_doctor, bundle_directory):
    fake_gpu.trt.corrupt_output = lambda inputs, output: -output
    findings = run_doctor(bundle_directory, exit_code=1)
    assert "wrong numbers" in findings["back end tensorrt"]
    assert findings["auto"].startswith("ok: cuda")


@pytest.mark.parametrize(
    ("added", "hint"),
    [
        ({"onnxruntime-gpu": "1.20.0"}, "pip uninstall onnxruntime onnxruntime-gpu"),
        ({"opencv-python": "4", "opencv-python-headless": "4"}, "pip uninstall opencv-python opencv-python-headless"),
        ({"torch": "2.14.1"}, '"torch<2.11"'),
        ({"cuda-bindings": "13.0.1"}, '"cuda-bindings==12.*"'),
        ({"tensorrt-cu13": "11.1.0"}, "pip install tensorrt-cu12"),
    ],
)
def test_package_conflict_has_a_hint(fake_gpu, run_doctor, packages, added, hint):
    packages["torch"] = "2.14.1+cu126"
    assert "clash" not in run_doctor()
    packages |= added
    assert hint in run_doctor(exit_code=1)["clash"]
