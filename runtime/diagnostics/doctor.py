"""Checks of the machine's drivers and packages, with a remedy for each problem."""

import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Literal

from ..backends import BACKENDS, iterate_backend_names, open_backend
from ..backends.base import EngineNotBuiltError, UnsupportedBackendError, wrap_backend_errors
from ..backends.cuda import (
    FIRST_CUDA_13_RELEASES,
    TEGRA_RELEASE_FILE,
    GpuInfo,
    get_gpu_info,
    import_cuda_bindings,
    is_gpu_present,
    is_jetson,
    pin_requirement_to_driver,
    read_system_file,
)
from ..backends.engine_builder import get_tensorrt_logger, import_tensorrt
from ..backends.onnxruntime import get_cuda_hint, import_gpu_onnxruntime, import_onnxruntime
from ..backends.openvino import import_openvino, is_x86
from ..backends.validation import validate_all_shapes
from ..common.concurrency import get_cpu_count
from ..errors import BackendError, CilError, MissingExtraError
from ..store.bundle import Bundle

_JETPACK_VERSIONS = {32: 4, 34: 5, 35: 5, 36: 6, 38: 7, 39: 7}  # by the major version of Jetson Linux
_MIN_JETSON_LINUX_VERSION = (36, 4)  # JetPack 6.1, the first with TensorRT 10
# The packages that match one pattern overwrite each other's files.
_CONFLICTING_PACKAGE_PATTERNS = (
    r"onnxruntime(-gpu|-openvino|-directml|-qnn|-rocm|-training)?",
    r"opencv(-contrib)?-python(-headless)?",
    r"tensorrt-cu\d+",
)
# For each back end, the compiled modules that it loads, and the function that imports each.
_NATIVE_MODULES = {
    "tensorrt": {"tensorrt": import_tensorrt, "cuda.bindings.driver": import_cuda_bindings},
    "cuda": {"onnxruntime": import_onnxruntime},
    "openvino": {"openvino": import_openvino},
    "cpu": {"onnxruntime": import_onnxruntime},
}


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes:
        subject: The component that was checked.
        status: "ok", "absent" for a missing optional component, or "problem".
        detail: The version or the cause, with the remedy.
    """

    subject: str
    status: Literal["ok", "absent", "problem"]
    detail: str


def examine_machine() -> list[Finding]:
    """Return the findings for Python, JetPack, the GPU, the inference libraries and package conflicts."""
    packages = list_installed_packages()
    findings = [
        Finding("Python", "ok", f"{platform.python_version()}, numpy {packages.get('numpy')}"),
        Finding("system", "ok", f"{platform.platform()}, {_get_processor_name()}, {get_cpu_count()} cores"),
        *_check_jetson(packages),
    ]
    try:
        gpu = get_gpu_info()
    except CilError as error:
        if is_gpu_present():
            findings.append(Finding("GPU", "problem", str(error)))
        else:
            findings.append(Finding("GPU", "absent", f"None is visible. If there should be one: {error}"))
        findings.append(Finding("TensorRT", "absent", "Not loaded: it needs a GPU."))
    else:
        findings += _check_gpu(gpu, packages)
    openvino = [_check_library("OpenVINO", "openvino", lambda: import_openvino().__version__)] if is_x86() else []
    has_other_backend = _is_ok(findings, "TensorRT") or _is_ok(openvino, "OpenVINO")
    onnxruntime = _check_library("ONNX Runtime", "cpu", _describe_onnxruntime, is_required=not has_other_backend)
    return [*findings, onnxruntime, *openvino, *_check_conflicts(packages)]


def examine_bundle(bundle: Bundle, threads: int | None = None, build: bool = True) -> list[Finding]:
    """Run the reference check on every back end.

    Args:
        bundle: The bundle to check.
        threads: The number of CPU threads, or None for the default.
        build: Whether to build missing engines.

    Returns:
        One finding for each back end, and one for the choice that `auto` makes.
    """
    findings = {name: _check_backend(bundle, name, threads, build) for name in BACKENDS}
    usable_names = [name for name, finding in findings.items() if finding.status == "ok"]
    choice = next(iterate_backend_names(bundle, usable_names), None)
    if choice is None:
        summary = Finding("auto", "problem", f"No back end can run {bundle.path}. See the remedies above.")
    else:
        summary = Finding("auto", "ok", f"{choice}, the fastest of those that passed")
    return [*findings.values(), summary]


def list_installed_packages() -> dict[str, str]:
    """Return the version of each package by its normalized name. Of duplicates, the first on `sys.path` is used."""
    records = [distribution.metadata for distribution in metadata.distributions()]
    return {
        re.sub(r"[-_.]+", "-", record["Name"]).lower(): record["Version"]
        for record in reversed(records)
        if "Name" in record
    }


def _check_backend(bundle: Bundle, name: str, threads: int | None, build: bool) -> Finding:
    subject = f"back end {name}"
    uses_gpu = BACKENDS[name].uses_gpu
    try:
        _verify_imports(name)
        with closing(open_backend(bundle, name, threads, build=build)) as backend:
            distance = validate_all_shapes(backend, bundle)
    except CilError as error:
        if uses_gpu and not is_gpu_present():
            return Finding(subject, "absent", "It needs an NVIDIA GPU.")
        # An unsupported CPU back end is harmless, but an unused GPU is a problem.
        is_harmless = isinstance(error, UnsupportedBackendError) and not uses_gpu
        is_absent = is_harmless or isinstance(error, MissingExtraError | EngineNotBuiltError)
        return Finding(subject, "absent" if is_absent else "problem", str(error))
    tolerance = bundle.manifest.tolerances[backend.precision]
    detail = f"{backend.precision}, cosine distance {distance:.6f} from the reference ({tolerance:.4f} is allowed)"
    return Finding(subject, "ok", detail)


def _get_processor_name() -> str:
    match = re.search(r"^model name\s*: (.+)", read_system_file("proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def _is_ok(findings: list[Finding], subject: str) -> bool:
    return any(finding.subject == subject and finding.status == "ok" for finding in findings)


def _check_jetson(packages: dict[str, str]) -> Iterator[Finding]:
    release = re.search(r"R(\d+) .*REVISION: (\d+)([\d.]*)", read_system_file(TEGRA_RELEASE_FILE))
    if not release:
        yield Finding("JetPack", "absent", "This is not a Jetson.")
        return
    major = int(release[1])
    minor = int(release[2])
    jetpack = _JETPACK_VERSIONS.get(major, "unknown")
    model = read_system_file("proc/device-tree/model") or "Jetson"
    detail = f"{jetpack} (Jetson Linux {major}.{minor}{release[3]}) on {model}"
    if (major, minor) < _MIN_JETSON_LINUX_VERSION:
        yield Finding("JetPack", "problem", f"{detail}. Its TensorRT is too old: install JetPack 6.1 or later.")
    else:
        yield Finding("JetPack", "ok", detail)
    if "tensorrt" not in packages and "system-site-packages = false" in read_system_file(f"{sys.prefix}/pyvenv.cfg"):
        yield Finding("venv", "problem", "It hides JetPack's TensorRT. Create it again with --system-site-packages.")
    # Ubuntu 22.04 and 24.04, and so JetPack 6 and 7, ship numpy 1. On JetPack 7 only the system's OpenCV depends on it.
    has_pip_opencv = "opencv-python-headless" in packages
    needs_numpy_1 = jetpack == 6 or (jetpack == 7 and not has_pip_opencv and _fails_with_numpy_2("cv2"))
    if needs_numpy_1 and _parse_version(packages.get("numpy", "0")) >= (2,):
        pins = '"numpy<2" "opencv-python-headless<4.12"' if has_pip_opencv else '"numpy<2"'
        yield Finding("numpy", "problem", f"JetPack {jetpack}'s OpenCV is built for numpy 1. Run: pip install {pins}")


def _fails_with_numpy_2(module: str) -> bool:
    """Return whether importing `module` in a child process fails because it was compiled against numpy 1."""
    process = subprocess.run(
        [sys.executable, "-c", f"import {module}"], capture_output=True, text=True, errors="replace"
    )
    return bool(process.returncode) and "numpy" in process.stderr.lower()


def _check_gpu(gpu: GpuInfo, packages: dict[str, str]) -> Iterator[Finding]:
    capability = ".".join(map(str, gpu.capability))
    cuda_version = ".".join(map(str, gpu.cuda))
    yield Finding("GPU", "ok", f"{gpu.name}, compute capability {capability}, {gpu.memory / 2**30:.1f} GiB")
    release = re.search(r"\s(\d+\.\d+[\d.]*)\s", read_system_file("proc/driver/nvidia/version"))
    yield Finding("driver", "ok", f"{release[1] if release else 'release unknown'}, for CUDA up to {cuda_version}")

    def describe_bindings() -> str:
        import_cuda_bindings()
        return packages.get("cuda-bindings", "version unknown")

    # TensorRT is the only way to use a Jetson's GPU. Elsewhere, the GPU needs either it or the CUDA provider.
    tensorrt = _check_library("TensorRT", "tensorrt", _describe_tensorrt, is_required=is_jetson())
    bindings = _check_library("cuda-bindings", "tensorrt", describe_bindings, is_required=tensorrt.status == "ok")
    yield from (tensorrt, bindings)
    needs_provider = not is_jetson() and not tensorrt.status == bindings.status == "ok"
    yield _check_library("CUDA provider", "cuda", _describe_cuda_provider, is_required=needs_provider)
    for name, version in packages.items():
        if hint := _get_downgrade_hint(name, version, gpu.cuda[0]):
            cause = f"{name} {version} is for a newer CUDA than the driver's {cuda_version}."
            yield Finding("clash", "problem", f"{cause} {hint}; or update the driver.")


def _get_downgrade_hint(name: str, version: str, cuda_major: int) -> str | None:
    """Return the command that replaces a package that needs a newer CUDA than `cuda_major`, or None if it does not."""
    if name == "cuda-bindings" and _parse_version(version)[0] > cuda_major:
        return f"Run: pip install {pin_requirement_to_driver(name)}"
    if name in FIRST_CUDA_13_RELEASES and cuda_major < 13 and _needs_cuda_13(name, version) and not is_jetson():
        return f"Run: pip install {pin_requirement_to_driver(name)} torchvision" if name == "torch" else get_cuda_hint()
    match = re.fullmatch(r"tensorrt-cu(\d+)", name)
    if match and int(match[1]) > cuda_major:
        return f"Run: pip uninstall tensorrt {name} {name}-bindings {name}-libs; pip install tensorrt-cu{cuda_major}"
    return None


def _needs_cuda_13(name: str, version: str) -> bool:
    if "+" in version:  # A local version, such as 2.14.0+cu126, names its CUDA version.
        return "+cu13" in version
    return _parse_version(version) >= _parse_version(FIRST_CUDA_13_RELEASES[name])


def _parse_version(version: str) -> tuple[int, ...]:
    """Return the major and the minor number of `version`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _describe_tensorrt() -> str:
    trt = import_tensorrt()
    with wrap_backend_errors(f"TensorRT {trt.__version__} does not start with this driver"):
        trt.Runtime(get_tensorrt_logger(trt))
    return trt.__version__


def _describe_cuda_provider() -> str:
    return f"in ONNX Runtime {import_gpu_onnxruntime().__version__}; only a bundle shows whether it starts"


def _describe_onnxruntime() -> str:
    with wrap_backend_errors("ONNX Runtime cannot be imported"):
        onnxruntime = import_onnxruntime()
        return f"{onnxruntime.__version__}, with {', '.join(onnxruntime.get_available_providers())}"


def _verify_imports(backend_name: str) -> None:
    """Import a back end's compiled modules in a child process, and raise `BackendError` if one crashes it."""
    if BACKENDS[backend_name].uses_gpu:
        get_gpu_info()
    for module, import_function in _NATIVE_MODULES[backend_name].items():
        if module in sys.modules:
            continue
        if cause := _find_import_crash(import_function.__module__, import_function.__name__):
            hint = "Install it again, or another version."
            offline_cores = read_system_file("sys/devices/system/cpu/offline")
            if is_jetson() and offline_cores:
                hint = f"The cores {offline_cores} are offline. Choose a power mode with all cores: sudo nvpmodel -m N"
            raise BackendError(
                f"Importing {module} ends the process ({cause}). {hint}", code="import_crashed", module=module
            )


@cache
def _find_import_crash(module: str, function_name: str) -> str | None:
    """Call `module.function_name` in a child process. Return its last line of stderr if it crashes, or else None."""
    script = f"import contextlib, {module}\nwith contextlib.suppress(Exception): {module}.{function_name}()"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, errors="replace")
    if not process.returncode:
        return None
    return "".join(process.stderr.strip().splitlines()[-1:]) or f"status {process.returncode}"


def _check_library(
    subject: str, backend_name: str, describe_library: Callable[[], str], is_required: bool = False
) -> Finding:
    try:
        _verify_imports(backend_name)
        return Finding(subject, "ok", describe_library())
    except CilError as error:
        is_optional = isinstance(error, MissingExtraError) and not is_required
        return Finding(subject, "absent" if is_optional else "problem", str(error).removesuffix(" Run: cil doctor"))


def _check_conflicts(packages: dict[str, str]) -> Iterator[Finding]:
    for pattern in _CONFLICTING_PACKAGE_PATTERNS:
        names = sorted(name for name in packages if re.fullmatch(pattern, name))
        if len(names) > 1:
            hint = f"Run: pip uninstall {' '.join(names)}; then install only one of them."
            yield Finding("clash", "problem", f"{' and '.join(names)} overwrite each other. {hint}")
