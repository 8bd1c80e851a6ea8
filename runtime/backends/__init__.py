"""The back ends that run a bundle's graphs, and the automatic choice between them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ..errors import BackendError, CilError, Message, MissingExtraError, log_warning
from ..store.bundle import Bundle
from .base import Backend, EngineNotBuiltError, UnsupportedBackendError
from .cuda import is_gpu_present
from .onnxruntime import OnnxRuntimeCpuBackend, OnnxRuntimeCudaBackend
from .openvino import OpenVinoBackend
from .tensorrt import TensorRtBackend
from .validation import validate_backend

# Fastest first. A class takes (bundle, precision, threads), and raises a CilError if it cannot be used.
# One that raises EngineNotBuiltError has a method build_engines(bundle, precision).
BACKENDS: dict[str, Any] = {
    backend_class.name: backend_class
    for backend_class in (TensorRtBackend, OnnxRuntimeCudaBackend, OpenVinoBackend, OnnxRuntimeCpuBackend)
}


def open_backend(
    bundle: Bundle, name: str = "auto", threads: int | None = None, precision: str | None = None, build: bool = True
) -> Backend[Any]:
    """Open a back end, and check it against the bundle's reference outputs.

    Args:
        bundle: The bundle whose graphs to load.
        name: A key of `BACKENDS`, or "auto" for the fastest that works. Only "auto" tries more than one.
        threads: The number of CPU threads, or None for the default.
        precision: "int8", "fp16" or "fp32", or None for the fastest in the bundle.
        build: Whether to build missing engines.

    Returns:
        The back end. The caller closes it.

    Raises:
        BackendError: An argument is invalid, or the back end cannot be used or gives wrong outputs.
        MissingExtraError: Its library is not installed.
    """
    if name != "auto" and name not in BACKENDS:
        raise BackendError(
            f"There is no back end {name!r}. Use auto, {', '.join(BACKENDS)}.", code="backend_not_found", name=name
        )
    if threads is not None and threads < 1:
        raise BackendError(f"threads must be at least 1, not {threads}.", code="threads_invalid", threads=threads)
    if name == "auto":
        return choose_backend(bundle, threads, precision, build)[0]
    backend_class = BACKENDS[name]
    precision = select_precision(backend_class, bundle, precision)
    try:
        backend = backend_class(bundle, precision, threads)
    except EngineNotBuiltError:
        if not build:
            raise
        backend_class.build_engines(bundle, precision)
        backend = backend_class(bundle, precision, threads)
    try:
        validate_backend(backend, bundle)
    except BaseException:
        backend.close()
        raise
    return backend


def choose_backend(
    bundle: Bundle, threads: int | None = None, precision: str | None = None, build: bool = True
) -> tuple[Backend[Any], str]:
    """Open the fastest back end that works, and log the choice.

    Args:
        bundle: The bundle whose graphs to load.
        threads: The number of CPU threads, or None for the default.
        precision: "int8", "fp16" or "fp32", or None for the fastest in the bundle.
        build: Whether to build missing engines.

    Returns:
        The back end, and a text with the reason why each faster one was not used.

    Raises:
        CilError: No back end works, or engines are missing and `build` is false.
    """
    failures: dict[str, CilError] = {}
    names = [name for name, backend_class in BACKENDS.items() if precision in (None, *backend_class.precisions)]
    for name in iterate_backend_names(bundle, names or BACKENDS):
        try:
            backend = open_backend(bundle, name, threads, precision, build)
        except EngineNotBuiltError:
            raise  # The caller forbade building, and did not ask for a slower back end.
        except CilError as error:
            failures[name] = error
        else:
            return backend, _log_choice(backend, failures)
    # An installed CPU library's failure explains more than a missing one does.
    cpu_names = [name for name in failures if not BACKENDS[name].uses_gpu]
    installed_names = [name for name in cpu_names if not _is_expected_failure(failures[name])]
    error = failures.pop(next(iter(installed_names), OnnxRuntimeCpuBackend.name))
    if failures and is_gpu_present():
        log_warning(Message("no_usable_backend", _format_failures(failures), {"failed": list(failures)}))
    raise error


def select_precision(backend_class: Any, bundle: Bundle, precision: str | None = None) -> str:
    """Choose the precision of the graphs to load.

    Args:
        backend_class: A value of `BACKENDS`.
        bundle: The bundle.
        precision: The requested precision, or None for the fastest.

    Returns:
        A precision that the back end runs and the bundle contains.

    Raises:
        BackendError: There is no such precision.
    """
    if precision and precision not in backend_class.precisions:
        raise BackendError(
            f"The {backend_class.name} back end runs {' or '.join(backend_class.precisions)}, not {precision}.",
            code="precision_unsupported",
            backend=backend_class.name,
            precision=precision,
        )
    candidates = [precision] if precision else backend_class.precisions
    for candidate in candidates:
        if candidate in bundle.precisions:
            return candidate
    raise UnsupportedBackendError(
        f"{bundle.path} has no {candidates[0]} graphs. Export it with --precision {candidates[0]}.",
        code="precision_not_in_bundle",
        path=str(bundle.path),
        precision=candidates[0],
    )


def iterate_backend_names(bundle: Bundle, names: Iterable[str]) -> Iterator[str]:
    """Yield `names` in order, but those that cannot accelerate `bundle` last. Each is probed lazily."""
    deferred_names = []
    for name in names:
        with suppress(CilError):  # Opening the back end reports the same error.
            if not BACKENDS[name].is_accelerated(bundle):
                deferred_names.append(name)
                continue
        yield name
    yield from deferred_names


def _log_choice(backend: Backend[Any], failures: dict[str, CilError]) -> str:
    """Log why `backend` was chosen, as a warning if a faster one should have worked. Return the text."""
    text = f"Using the {backend.name} back end in {backend.precision}, the fastest that works."
    text = f"{text} {_format_failures(failures)}".strip()
    fields = {"backend": backend.name, "failed": list(failures)}
    gpu_names = {name for name in failures if BACKENDS[name].uses_gpu and not backend.uses_gpu}
    if gpu_names and is_gpu_present():
        text = f"This machine's NVIDIA GPU is not being used. {text} (--backend {backend.name} silences this.)"
        log_warning(Message("gpu_not_used", text, fields))
    elif all(_is_expected_failure(error) for name, error in failures.items() if name not in gpu_names):
        logging.getLogger("cil").info("%s", text)
    else:
        log_warning(Message("backend_fallback", text, fields))
    return text


def _is_expected_failure(error: CilError) -> bool:
    return isinstance(error, MissingExtraError | UnsupportedBackendError)


def _format_failures(failures: dict[str, CilError]) -> str:
    names_by_cause: dict[str, list[str]] = {}
    for name, error in failures.items():
        names_by_cause.setdefault(str(error), []).append(name)
    return " ".join(f"[{', '.join(names)}: {cause}]" for cause, names in names_by_cause.items())
