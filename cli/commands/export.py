"""The `export` command."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...runtime.common.formatting import format_count
from ..errors import UsageError
from ..options import EncoderName, Force, StatePath, WeightsPath
from ..output import print_line
from .hardware import build_engines

_HARDWARE_BY_PRECISION = {"int8": "CPUs", "fp16": "GPUs"}


class Precision(str, Enum):
    """The values of --precision."""

    INT8 = "int8"
    FP16 = "fp16"
    FP32 = "fp32"


class Format(str, Enum):
    """The values of --format."""

    BUNDLE = "bundle"
    ONNX = "onnx"


def export_bundle(
    output_path: Annotated[
        Path, Option("--out", metavar="BUNDLE|FILE", help="The bundle directory or the ONNX file to write or replace.")
    ],
    source: Annotated[
        Path | None,
        Argument(metavar="RUN|BUNDLE", help="A directory that cil train wrote, or with --format onnx also a bundle."),
    ] = None,
    output_format: Annotated[
        Format | None,
        Option(
            "--format",
            help="A bundle keeps learning on the device. An ONNX file maps pixels to labels in any inference stack, "
            "and includes a bundle's state.  [default: bundle]",
        ),
    ] = None,
    precisions: Annotated[
        list[Precision] | None,
        Option(
            "--precision",
            help="Export only this precision: int8 is for CPUs, and fp16 for GPUs. May be repeated. An ONNX file is "
            "either fp32 or fp16.  [default: int8 and fp16; for an ONNX file, fp32]",
        ),
    ] = None,
    is_empty: Annotated[
        bool, Option("--empty", help="Export a bundle with no RUN and no classes, to add classes on the device.")
    ] = False,
    encoder: EncoderName = None,
    weights: WeightsPath = None,
    should_build_engines: Annotated[
        bool, Option("--engine", help="Also build the TensorRT engines for this machine's GPU.")
    ] = False,
    state: StatePath = None,
    force: Force = False,
) -> None:
    """Export a run as a bundle, which runs without torch; or a run or a bundle as one ONNX file."""
    precision_names = list(dict.fromkeys(precision.value for precision in precisions or ()))
    if output_format is Format.ONNX:
        _refuse_options({"--empty": is_empty, "--encoder": encoder, "--engine": should_build_engines}, Format.BUNDLE)
        _write_onnx_file(source, output_path, state, precision_names, weights, force)
        return
    if output_format is None and output_path.suffix.lower() == ".onnx":
        raise UsageError(
            f"{output_path} is named like an ONNX file, but the default format is a bundle directory. "
            "Give --format onnx or --format bundle.",
            code="format_ambiguous",
        )
    _refuse_options({"--state": state, "--force": force}, Format.ONNX)
    _write_bundle(source, output_path, precision_names, is_empty, encoder, weights)
    if should_build_engines:
        build_engines(output_path)


def _refuse_options(values_by_option: dict[str, object], required_format: Format) -> None:
    for option, value in values_by_option.items():
        if value:
            raise UsageError(f"{option} applies only to --format {required_format.value}.", code="conflicting_options")


def _write_onnx_file(
    source: Path | None, path: Path, state: Path | None, precisions: list[str], weights: Path | None, force: bool
) -> None:
    if source is None:
        raise UsageError("Give a BUNDLE or a RUN.", code="missing_argument")
    if len(precisions) > 1:
        raise UsageError("An ONNX file has one precision. Give --precision once.", code="conflicting_options")
    from ...export.onnx_file.exporter import DEFAULT_PRECISION, export_onnx

    precision = precisions[0] if precisions else DEFAULT_PRECISION
    result = export_onnx(source, path, state=state, precision=precision, weights=weights, force=force)

    counts = f"{format_count(len(result.labels), 'class')}, {format_count(len(result.domains), 'domain')}"
    print_line(f"Wrote {path}: {counts}, {precision}, {result.bytes / 1e6:.1f} MB.")
    print(f"Its input is pixels, uint8 [batch, {result.image_size}, {result.image_size}, 3] in RGB.")


def _write_bundle(
    run: Path | None, bundle: Path, precisions: list[str], is_empty: bool, encoder: str | None, weights: Path | None
) -> None:
    if is_empty and run is not None:
        raise UsageError("Give a RUN or --empty, not both.", code="conflicting_options")
    if not is_empty and run is None:
        raise UsageError("Give a RUN, or --empty.", code="missing_argument")
    if encoder and not is_empty:
        raise UsageError("--encoder applies only to --empty. A run has its own encoder.", code="conflicting_options")
    from ...export.exporter import DEFAULT_PRECISIONS, export

    result = export(run, bundle, precisions=precisions or DEFAULT_PRECISIONS, encoder=encoder, weights=weights)

    print_line(f"Wrote {bundle}: {format_count(result.classes, 'class')}, {result.bytes / 1e6:.0f} MB.")
    for name, cosine_distance in result.errors.items():
        print(f"The {name} outputs match the trainer's with a cosine similarity of {1 - cosine_distance:.5f}.")
    for name, hardware in _HARDWARE_BY_PRECISION.items():
        if result.sizes.get(name, result.bytes) < result.bytes:
            print(f"For {hardware} only, --precision {name} reduces it to {result.sizes[name] / 1e6:.0f} MB.")
