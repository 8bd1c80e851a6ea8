"""Writing a bundle: it is staged beside its destination, checked against the trainer, and then installed atomically."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from filelock import FileLock

from ..runtime.backends.onnxruntime import import_onnxruntime
from ..runtime.baselines.registry import DEFAULT_METHOD
from ..runtime.common.paths import get_cache_directory, validate_utf8_path
from ..runtime.errors import BundleError, DataError, EncoderError, annotate_os_errors, log_warning, require_extra
from ..runtime.learning.held_out import HeldOutVectors
from ..runtime.learning.tables import encode_hashes, encode_statistics
from ..runtime.scoring.statistics import ExampleTable, Statistics, compute_statistics
from ..runtime.store.bundle import (
    BUNDLE_FORMAT,
    MANIFEST_FILE,
    PRECISIONS,
    BaseLayer,
    Bundle,
    FileEntry,
    Manifest,
    encode_manifest,
    hash_file,
)
from ..runtime.store.catalog import Catalog
from ..runtime.store.files import sync_to_disk
from ..runtime.store.graph_spec import STATIC_INT8, describe_graphs
from ..trainer.run import Run, validate_output_directory
from .file_names import BUNDLE_FILE_PATTERN, format_file_name
from .graph_cache import CachedFile, get_graph_files
from .parity import check_parity

if TYPE_CHECKING:
    from ..models.base import ImageEncoder

DEFAULT_PRECISIONS = ("int8", "fp16")
_EMPTY_RUN_PREFIX = "empty-"  # It starts the run id of a bundle that was exported without a run.


@dataclass(frozen=True)
class ExportResult:
    """The summary of an exported bundle.

    Attributes:
        classes: The number of classes.
        domains: The number of domains.
        bytes: The total size of the bundle.
        errors: For each precision in the bundle, the mean cosine distance from the trainer's outputs.
        sizes: For each precision, the size in bytes of a bundle that is exported with only that precision.
    """

    classes: int
    domains: int
    bytes: int
    errors: dict[str, float]
    sizes: dict[str, int]


@dataclass(frozen=True)
class _BundleContent:
    """The content of a bundle, apart from its graphs. `load_model` is called only if those are not cached."""

    catalog: Catalog
    statistics: Statistics
    arrays: dict[str, np.ndarray]
    run_id: str
    load_model: Callable[[], "ImageEncoder"]


def export(
    run: str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    *,
    precisions: Sequence[str] = DEFAULT_PRECISIONS,
    encoder: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> ExportResult:
    """Write a bundle, or replace one.

    Args:
        run: The run to export, or None for a bundle with no classes.
        out: The bundle's directory.
        precisions: The precisions of the graphs, out of "int8", "fp16" and "fp32". For a CNN, "int8" also selects
            the fp32 graph, and the int8 graph is left out if it is inaccurate.
        encoder: The encoder of a bundle with no classes. By default it is that of the replaced bundle, if any.
        weights: A local safetensors file with the encoder's weights.

    Returns:
        The bundle's size, and the error of its graphs.

    Raises:
        DataError: An argument is invalid, the run has no classes, or `out` contains something other than a bundle.
        StateError: The run cannot be read.
        EncoderError: The encoder cannot be loaded.
        BackendError: The graphs differ too much from the trainer's outputs.
        MissingExtraError: ONNX Runtime is not installed, or the graphs are not cached and torch is not installed.
    """
    if run is not None and encoder:
        raise DataError(
            "A run has its own encoder. Name an encoder only for an empty bundle.", code="encoder_with_run_export"
        )
    import_onnxruntime()  # The parity check needs it, and the train extra does not choose between its builds.
    opened_run = None if run is None else Run(run)
    output_directory = Path(out)
    weights_path = Path(weights) if weights else None
    if not precisions or set(precisions) - set(PRECISIONS):
        raise DataError(
            f"A precision is one of {', '.join(PRECISIONS)}; not {', '.join(precisions) or 'none'}.",
            code="precision_invalid",
            precisions=list(precisions),
        )
    validate_utf8_path(output_directory.resolve())
    # A corrupt bundle may be replaced too, so a bundle is recognized by its file names and not by its manifest.
    validate_output_directory(output_directory, "a bundle", BUNDLE_FILE_PATTERN.fullmatch)
    if opened_run:
        content = _read_run_content(opened_run, weights_path)
    else:
        content = _create_empty_content(output_directory, encoder, weights_path)
    return _write_bundle(output_directory.resolve(), precisions, content)


def _read_run_content(run: Run, weights: Path | None) -> _BundleContent:
    model = run.build_model()
    catalog = model.catalog
    if not catalog.labels:
        raise DataError(
            f"{run.path} has no classes. Train it, or use --empty for a bundle that learns on the device.",
            code="run_has_no_classes",
            path=str(run.path),
        )

    @cache
    def load_model() -> "ImageEncoder":
        with require_extra("train"):
            return run.load_encoder(weights).model

    array_names = [
        *catalog.fingerprints.values(),
        *(fit.arrays_name for fit in catalog.fits.values()),
        run.spec.encoder_config.adapter_examples,
    ]
    arrays = {
        f"arrays.{name}.{key}": array
        for name in filter(None, array_names)
        for key, array in run.load_arrays(name).items()
    }
    arrays |= HeldOutVectors(run).encode_tensors(catalog)
    for warning in model.calibration_status.warnings if model.calibration_status else ():
        log_warning(warning)
    return _BundleContent(catalog, model.statistics, arrays, run.id, load_model)


def _create_empty_content(output_directory: Path, encoder_name: str | None, weights: Path | None) -> _BundleContent:
    with require_extra("train"):
        from ..models.encoders import load_encoder, resolve_encoder_name, restore_encoder
    previous = None
    with suppress(BundleError):
        previous = Bundle(output_directory)
    run_id = f"{_EMPTY_RUN_PREFIX}{secrets.token_hex(8)}"
    if previous and previous.base.run_id.startswith(_EMPTY_RUN_PREFIX):
        run_id = previous.base.run_id
    # The previous encoder configuration is kept, because the state's scores and calibration depend on it.
    restored = None
    if previous and not encoder_name and not previous.base.fits:
        with suppress(EncoderError) if weights else nullcontext():  # Other weights are a new configuration anyway.
            restored = restore_encoder(previous.spec, weights)
    encoder = restored or load_encoder(resolve_encoder_name(encoder_name, weights), weights)
    catalog = Catalog(BaseLayer(encoder.spec, DEFAULT_METHOD), [])
    statistics = compute_statistics(ExampleTable.from_vectors([], [], [], encoder.spec))
    return _BundleContent(catalog, statistics, {}, run_id, lambda: encoder.model)


def _write_bundle(output_directory: Path, precisions: Sequence[str], content: _BundleContent) -> ExportResult:
    catalog = content.catalog
    base = catalog.to_base_layer(content.run_id)
    # Quantization harms many CNNs, and speeds up some only on CPUs with int8 instructions.
    needs_fp32_fallback = "int8" in precisions and not base.spec.supports_prompts
    graph_files = {
        precision: get_graph_files(base.spec, precision, content.load_model)
        for precision in PRECISIONS
        if precision in precisions or (precision == "fp32" and needs_fp32_fallback)
    }
    reference = safetensors.numpy.load_file(next(iter(graph_files.values()))["reference"].path)
    tensors = _encode_examples(base) | encode_statistics(content.statistics, catalog.list_active_groups())
    with annotate_os_errors(output_directory), _create_staging_directory(output_directory) as staging_directory:
        files = _stage_files(staging_directory, tensors | content.arrays | reference, graph_files)
        # The parity check opens the staged bundle, so it needs a provisional manifest.
        manifest = _create_manifest(base, content.statistics, files, dict.fromkeys(graph_files, 0))
        (staging_directory / MANIFEST_FILE).write_text(encode_manifest(manifest), "ascii")
        parity = check_parity(Bundle(staging_directory))
        for role in [role for role in files if role.partition(".")[2] in parity.omitted_variants]:
            (staging_directory / files.pop(role).name).unlink()
        manifest = _create_manifest(base, content.statistics, files, parity.tolerances)
        (staging_directory / MANIFEST_FILE).write_text(encode_manifest(manifest), "ascii")
        _install_files(staging_directory, output_directory)

    sizes = dict.fromkeys(graph_files, files["tensors"].size)
    for role, entry in files.items():
        if variant := role.partition(".")[2]:
            sizes["int8" if variant == STATIC_INT8 else variant] += entry.size
    if needs_fp32_fallback:
        sizes["int8"] += sizes["fp32"] - files["tensors"].size
    total_size = sum(entry.size for entry in files.values())
    return ExportResult(len(catalog.labels), len(catalog.domains), total_size, parity.mean_errors, sizes)


@contextmanager
def _create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a hidden sibling directory. Its name is fixed, so the next export removes one that a kill left behind."""
    directory = output_directory.with_name(f".{output_directory.name}.partial")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(get_cache_directory("exports") / hashlib.sha256(os.fsencode(output_directory)).hexdigest()):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _stage_files(
    directory: Path, tensors: dict[str, np.ndarray], graph_files: dict[str, dict[str, CachedFile]]
) -> dict[str, FileEntry]:
    """Write the tensors and copy the graphs into `directory`. Return the manifest's entry for each role."""
    path = directory / "tensors"
    path.write_bytes(safetensors.numpy.save(tensors))
    sha256 = hash_file(path)
    path = path.rename(directory / format_file_name("tensors", sha256))
    entries = {"tensors": FileEntry(path.name, path.stat().st_size, sha256)}
    for precision, cached_files in graph_files.items():
        for name in sorted(cached_files.keys() - {"reference"}):
            source_path, sha256 = cached_files[name]
            role = name.replace("-", ".") if "-" in name else f"{name}.{precision}"
            path = shutil.copyfile(source_path, directory / format_file_name(role, sha256))
            entries[role] = FileEntry(path.name, path.stat().st_size, sha256)
    return entries


def _create_manifest(
    base: BaseLayer, statistics: Statistics, files: dict[str, FileEntry], tolerances: dict[str, float]
) -> Manifest:
    return Manifest(
        format_version=BUNDLE_FORMAT,
        spec=base.spec,
        run_id=base.run_id,
        revision=base.revision,
        method=base.method,
        names={kind: list(names.items()) for kind, names in base.names.items()},
        aliases=base.aliases,
        imported_changes=sorted(base.imported_changes),
        fingerprints=base.fingerprints,
        fits=base.fits,
        sensor_range=base.sensor_range,
        calibration=base.calibration,
        min_confidence=base.min_confidence,
        degrees_of_freedom=statistics.degrees_of_freedom,
        tolerances=tolerances,
        files=files,
        graphs=describe_graphs(base.spec, files),
    )


def _encode_examples(base: BaseLayer) -> dict[str, np.ndarray]:
    """Return the tensors that list the groups and the examples. `Bundle.base` reads them."""
    class_indices = {class_id: index for index, class_id in enumerate(base.names["class"])}
    domain_indices = {domain_id: index for index, domain_id in enumerate(base.names["domain"])}
    groups = [(class_indices[class_id], domain_indices[domain_id], count) for class_id, domain_id, count in base.groups]
    hashes = sorted(base.examples)
    return {
        "places": np.array(groups, np.int64).reshape(-1, 3),
        "framings": np.array(list(base.framing_counts.values()), np.int64).reshape(-1, 2),
        "examples.hashes": encode_hashes(hashes),
        "examples.places": np.array([base.examples[example_hash][0] for example_hash in hashes], np.int32),
        "examples.adds": encode_hashes((str(base.examples[example_hash][1]) for example_hash in hashes), 8),
    }


def _install_files(staging_directory: Path, output_directory: Path) -> None:
    """Move the staged files into place, the manifest last, and then delete the files of the previous bundle."""
    paths = sorted(staging_directory.iterdir(), key=lambda path: path.name == MANIFEST_FILE)
    for path in paths:
        sync_to_disk(path)
    if not output_directory.exists():
        staging_directory.rename(output_directory)
        sync_to_disk(output_directory.parent)
        return
    for path in paths:
        path.replace(output_directory / path.name)
        sync_to_disk(output_directory)
    for path in output_directory.iterdir():
        if BUNDLE_FILE_PATTERN.fullmatch(path.name) and staging_directory / path.name not in paths:
            path.unlink()
