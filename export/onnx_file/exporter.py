"""Writing the ONNX file: it is staged beside its destination, verified against `Classifier`, and then renamed."""

import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ...runtime.backends.onnxruntime import import_onnxruntime
from ...runtime.baselines.registry import DEFAULT_METHOD
from ...runtime.classifier import Classifier
from ...runtime.common.paths import get_cache_directory, validate_utf8_path
from ...runtime.errors import DataError, StateError, annotate_os_errors, require_extra
from ...runtime.learning.model import ModelSnapshot
from ...runtime.store.bundle import RUN_FILE, Bundle
from ...runtime.store.files import sync_to_disk
from ...runtime.store.run import RunStore
from ..exporter import export
from ..onnx_format import MAX_WEIGHT_BYTES

DEFAULT_PRECISION = "fp32"
ONNX_SUFFIX = ".onnx"
# For each precision of the file, the precisions of a bundle's graphs that it can be made from, best first.
_SOURCE_PRECISIONS = {"fp32": ("fp32", "fp16"), "fp16": ("fp16",)}


@dataclass(frozen=True)
class OnnxExportResult:
    """The summary of an exported ONNX file.

    Attributes:
        labels: The class names, in the order of the output `scores`.
        domains: The domains that the file's lookup chooses from.
        image_size: The side of the square input, in pixels.
        bytes: The size of the file.
    """

    labels: list[str]
    domains: list[str]
    image_size: int
    bytes: int


def export_onnx(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    state: str | os.PathLike[str] | None = None,
    precision: str = DEFAULT_PRECISION,
    weights: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> OnnxExportResult:
    """Write one self-contained ONNX file that maps pixels to labels, as `Classifier` does.

    The file takes `pixels`, uint8 [batch, size, size, 3] in RGB. It gives `scores`, [batch, classes]; `class_index`,
    [batch], which is -1 for unknown; and `confidence`, [batch]. Its metadata's `labels` is a JSON list.

    Args:
        source: A bundle, which is exported with its state and needs no torch, or a run.
        out: The file to write. An existing one is replaced if its name ends in ".onnx".
        state: The state of a bundle. The default is `BUNDLE.state.db`. It is not modified.
        precision: The precision of the encoder: "fp32" for any runtime, or "fp16" for GPUs. The head is always fp32.
        weights: For a run, a local safetensors file with the encoder's weights.
        force: Whether to export even if some of the state's examples cannot be used. They are then ignored.

    Returns:
        The file's labels, domains, input size and size in bytes.

    Raises:
        DataError: An argument is invalid, or an ONNX file cannot represent the model.
        BundleError: The bundle is missing or corrupt.
        StateError: The run or the state cannot be read.
        EncoderError: A run's encoder cannot be loaded.
        BackendError: The file's outputs differ from those of `Classifier`. It is then not written.
        MissingExtraError: `onnx` or ONNX Runtime is not installed.
    """
    source_path = Path(source)
    output_path = Path(out)
    is_run = (source_path / RUN_FILE).exists()
    _validate_options(source_path, is_run, state, precision, weights)
    _validate_output_path(output_path, source_path)
    with require_extra("onnx"):
        import onnx  # noqa: F401  # A missing package is reported before any slow step.
    import_onnxruntime()
    if not is_run:
        return _export_bundle(Bundle(source_path), output_path, state, precision, force)

    _validate_method(RunStore(source_path).read_catalog().base.method)
    with tempfile.TemporaryDirectory(dir=get_cache_directory("exports")) as directory:
        bundle_path = Path(directory, "bundle")
        export(source_path, bundle_path, precisions=[precision], weights=weights)
        return _export_bundle(Bundle(bundle_path), output_path, None, precision, force)


def _validate_options(
    source: Path, is_run: bool, state: str | os.PathLike[str] | None, precision: str, weights: object
) -> None:
    if precision not in _SOURCE_PRECISIONS:
        raise DataError(
            f"The precision of an ONNX file is fp32 or fp16, not {precision}. A bundle's int8 graphs each suit one "
            "library, so run the bundle with cil for int8.",
            code="onnx_precision_unsupported",
            precision=precision,
        )
    if is_run and state is not None:
        raise DataError(
            f"{source} is a run, and only a bundle has a state. Omit --state.",
            code="run_has_no_state",
            path=str(source),
        )
    if state is not None and not os.path.lexists(state):
        raise StateError(
            f"There is no state at {os.fspath(state)}, so the file would lack the device's classes. Correct --state.",
            code="state_not_found",
            path=os.fspath(state),
        )
    if not is_run and weights is not None:
        raise DataError(
            f"{source} is not a run, and a bundle contains its encoder's weights. Omit --weights.",
            code="weights_with_bundle_export",
            path=str(source),
        )


def _validate_output_path(path: Path, source: Path) -> None:
    """Raise a DataError unless replacing `path` can destroy nothing but another ONNX file outside `source`."""
    validate_utf8_path(path.resolve())
    if path.is_dir() or (path.exists() and path.suffix.lower() != ONNX_SUFFIX):
        raise DataError(
            f"{path} exists and is not an {ONNX_SUFFIX} file, so it was not changed. Pass another file as --out.",
            code="output_file_not_onnx",
            path=str(path),
        )
    if path.parent.resolve().is_relative_to(source.resolve()):
        raise DataError(
            f"{path} is inside {source}, which is the source of the export. Pass a file outside it as --out.",
            code="output_file_in_source",
            path=str(path),
        )


def _validate_method(method: str) -> None:
    if method != DEFAULT_METHOD:
        raise DataError(
            f"An ONNX file cannot hold the classifier of the baseline method {method}. Train a run with the default "
            f"method, {DEFAULT_METHOD}, or run the bundle with cil.",
            code="onnx_method_unsupported",
            method=method,
        )


def _select_source_precision(bundle: Bundle, precision: str) -> str:
    """Return the precision of the graphs of `bundle` that a file of `precision` is made from."""
    candidates = _SOURCE_PRECISIONS[precision]
    for candidate in candidates:
        if candidate in bundle.precisions:
            return candidate
    raise DataError(
        f"An {precision} ONNX file needs {' or '.join(candidates)} graphs, but {bundle.path} has only "
        f"{' and '.join(bundle.precisions)}. Export the bundle again with --precision {precision} added. Its state "
        "stays valid.",
        code="precision_not_in_bundle",
        path=str(bundle.path),
        precision=precision,
    )


def _validate_model(model: ModelSnapshot, bundle: Bundle) -> None:
    """Raise a DataError if the file of `model` would never give a label."""
    if model.scorer.head is None:
        raise DataError(
            f"{bundle.path} has no classes, and an ONNX file cannot learn any. Add some with cil add "
            f"{shlex.quote(str(bundle.path))}, or select the device's state with --state.",
            code="onnx_no_classes",
            path=str(bundle.path),
        )
    status = model.calibration_status
    if status and set(status.unusable_domains) >= set(model.scorer.router.domains):
        raise DataError(
            "The calibration is unusable, so the ONNX file would give unknown for every image. Calibrate again with "
            "cil calibrate, or discard the calibration with its option --reset.",
            code="onnx_calibration_unusable",
        )


def _export_bundle(
    bundle: Bundle, output_path: Path, state: str | os.PathLike[str] | None, precision: str, force: bool
) -> OnnxExportResult:
    import onnx

    from .assembly import assemble_graph
    from .verification import verify_file, verify_head, verify_prompts

    _validate_method(bundle.manifest.method)
    source_precision = _select_source_precision(bundle, precision)
    with Classifier.load(
        bundle.path, state, "cpu", precision=source_precision, read_only=True, force=force
    ) as classifier:
        classifier.model_cache.index_builder.close()  # The file's search is exact, so the reference's must be too.
        model = classifier.model  # Another process may change the state meanwhile, so only this snapshot is used.
        _validate_model(model, bundle)
        graph = assemble_graph(classifier.bundle, model, source_precision, precision)
        constant_bytes = sum(tensor.ByteSize() for tensor in graph.builder.constants.values())
        if constant_bytes > MAX_WEIGHT_BYTES:
            raise DataError(
                f"The ONNX file would have {constant_bytes / 2**30:.1f} GiB, which is over the format's limit of 2 "
                "GiB. Use --precision fp16 or a smaller encoder, or run the bundle with cil.",
                code="onnx_file_too_large",
                size=constant_bytes,
            )
        pixels = classifier.bundle.tensors["reference.pixels"]
        verify_head(graph, model)
        verify_prompts(graph, model, classifier.backend, pixels)

        output_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            annotate_os_errors(output_path),
            tempfile.TemporaryDirectory(".partial", ".cil-", output_path.parent) as directory,
        ):
            staged_path = Path(directory, "model.onnx")
            staged_path.write_bytes(graph.build_file_model().SerializeToString())
            onnx.checker.check_model(staged_path)
            verify_file(staged_path, model, classifier.backend, pixels)
            sync_to_disk(staged_path)
            staged_path.replace(output_path)
        sync_to_disk(output_path.parent)
    assert model.scorer.head is not None
    labels = list(model.scorer.head.labels)
    return OnnxExportResult(labels, list(graph.domains), model.spec.image_size, output_path.stat().st_size)
