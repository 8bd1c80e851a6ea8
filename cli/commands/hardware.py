"""The commands that check, measure and prepare the machine: `doctor`, `bench` and `engine`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..options import BundlePath, Csv, Json, StatePath, Threads
from ..output import print_json, print_line, print_table

if TYPE_CHECKING:
    from ...runtime.diagnostics.benchmark import Benchmark, Measurement
    from ...runtime.diagnostics.doctor import Finding


def check_machine(
    bundle: Annotated[
        Path | None, Argument(metavar="[BUNDLE]", help="Also check that this bundle runs on each back end.")
    ] = None,
    build: Annotated[bool, Option(help="Build the bundle's TensorRT engines if they are missing.")] = True,
    threads: Threads = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Check this machine's hardware and libraries.

    Each problem is listed with its remedy. The exit status is 1 if there is a problem.
    """
    from ...runtime.diagnostics.doctor import examine_bundle, examine_machine
    from ...runtime.store.bundle import Bundle

    findings = examine_machine()
    if bundle:
        findings += examine_bundle(Bundle(bundle), threads, build)
    if as_json:
        print_json({"findings": findings})
    else:
        _print_findings(findings)
    if any(finding.status == "problem" for finding in findings):
        raise Exit(1)


def benchmark_bundle(
    bundle: BundlePath,
    backend: Annotated[
        str | None,
        Option(metavar="NAME", help="Measure only this back end, or auto's choice.  [default: all that work]"),
    ] = None,
    image_path: Annotated[
        Path | None,
        Option("--pictures", metavar="PATH", help="An image or a directory to use instead of generated images."),
    ] = None,
    run_count: Annotated[
        int, Option("--runs", min=1, metavar="N", help="The number of images to classify for each measurement.")
    ] = 200,
    state: StatePath = None,
    threads: Threads = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Measure speed, memory and numerical error on each back end."""
    from ...runtime.datasets.directories import find_images
    from ...runtime.diagnostics.benchmark import run_benchmark
    from ...runtime.diagnostics.doctor import examine_machine
    from ...runtime.store.bundle import Bundle

    image_files = find_images([image_path]) if image_path else ()
    benchmark = run_benchmark(Bundle(bundle), state, backend, threads, run_count, image_files)
    findings = [finding for finding in examine_machine() if finding.status != "absent"]
    if as_json:
        print_json({"machine": findings} | asdict(benchmark))
    else:
        _print_findings(findings)
        _print_benchmark(benchmark)


def build_engines(
    bundle: BundlePath,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Build the engines even if they are cached, or failed validation before.")
    ] = False,
) -> None:
    """Build and validate a bundle's TensorRT engines in advance."""
    from ...runtime.backends import select_precision
    from ...runtime.backends.tensorrt import TensorRtBackend
    from ...runtime.store.bundle import Bundle

    opened_bundle = Bundle(bundle)
    precision = select_precision(TensorRtBackend, opened_bundle)
    path, is_new = TensorRtBackend.build_engines(opened_bundle, precision, rebuild)
    status = "were built, and match the reference outputs" if is_new else "are built already"
    print_line(f"The {precision} TensorRT engines for this GPU {status}: {path}")


def _print_findings(findings: list["Finding"]) -> None:
    rows = [(finding.subject, finding.status, finding.detail) for finding in findings]
    print_table(("component", "status", "detail"), rows)


def _print_benchmark(benchmark: "Benchmark") -> None:
    """Print a table with one column for each back end, and then the back ends that could not be measured."""
    print()
    print_line(f"{benchmark.encoder}; {benchmark.runs} runs over {benchmark.pictures}.")
    print()
    titles = [f"{measurement.backend} {measurement.precision}" for measurement in benchmark.backends]
    columns = [_format_measurement(measurement, benchmark.baseline) for measurement in benchmark.backends]
    print_table(("", *titles), [(name, *(column[name] for column in columns)) for name in columns[0]])
    for name, cause in benchmark.unusable.items():
        print_line(f"Not measured, {name}: {cause}")


def _format_measurement(measurement: "Measurement", baseline: str | None) -> dict[str, str]:
    """Return the cells of `measurement` by row title. `baseline` names the back end that it is compared with."""
    cells = {}
    for stage, latency in measurement.latency.items():
        cells[f"{stage}, ms (median / p99)"] = f"{latency.median_ms:.2f} / {latency.p99_ms:.2f}"
    for batch_size, images_per_second in measurement.throughput.items():
        cells[f"batch of {batch_size}, images/s"] = f"{images_per_second:.1f}"
    cells["load time, s"] = f"{measurement.load_seconds:.2f}"
    cells["memory, MB"] = _format_optional_number(measurement.memory_mb, ".0f")
    cells["GPU memory, MB"] = _format_optional_number(measurement.gpu_memory_mb, ".0f")
    cells["cosine distance from the trainer"] = f"{measurement.reference_distance:.6f}"
    if baseline:
        cells[f"same best label as {baseline}"] = _format_optional_number(measurement.same_best, ".1%")
        cells[f"largest score difference from {baseline}"] = _format_optional_number(measurement.score_gap, ".4f")
    return cells


def _format_optional_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
