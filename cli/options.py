"""The arguments and options that several commands share, and the functions that open what they name."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from ..runtime.errors import DataError
from .errors import UsageError
from .output import print_warnings, redirect_first_table_to_csv

if TYPE_CHECKING:
    from ..runtime.classifier import Classifier
    from ..runtime.store.store import Store


def _enable_csv_output(context: Context, is_requested: bool) -> bool:
    if is_requested:
        if context.params.get("as_json"):  # --json is eager, so it has been parsed already.
            raise UsageError("Give --csv or --json, not both.", code="conflicting_options")
        context.with_resource(redirect_first_table_to_csv())
    return is_requested


DATA_HELP = (
    "Labeled images: a directory with one subdirectory for each class (or train and val directories of those), "
    "a YOLO, COCO or VOC data set, or a CSV file."
)

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A directory that cil export wrote.")]
TargetPath = Annotated[Path, Argument(metavar="BUNDLE|RUN", help="A bundle, which is used with its state, or a run.")]
MediaPaths = Annotated[list[Path], Argument(metavar="PATH...", help="Images, directories of images, or video files.")]
StatePath = Annotated[
    Path | None,
    Option("--state", metavar="FILE", help="The file that stores what this device learns.  [default: BUNDLE.state.db]"),
]
BackendName = Annotated[
    str,
    Option("--backend", metavar="NAME", help="cpu, openvino, cuda or tensorrt; or auto for the fastest that works."),
]
Threads = Annotated[
    int | None,
    Option("--threads", min=1, metavar="N", help="The number of CPU threads. The default suits the machine."),
]
Force = Annotated[
    bool,
    Option(
        "--force",
        help="Continue even if some examples have no stored image and cannot be re-embedded with this bundle's "
        "encoder. They are ignored.",
    ),
]
Json = Annotated[bool, Option("--json", is_eager=True, help="Print the result as JSON.")]
Csv = Annotated[
    bool,
    Option("--csv", callback=_enable_csv_output, help="Print the first table as CSV, and all other output on stderr."),
]
SensorRange = Annotated[
    tuple[float, float] | None,
    Option(
        "--range",
        metavar="LOW HIGH",
        help="The raw values that map to black and to white in images of more than 8 bits. The default is estimated.",
    ),
]
SamplingRate = Annotated[
    float, Option("--rate", metavar="FPS", help="The number of frames to sample from each second of a video.")
]
DomainOverride = Annotated[
    str | None,
    Option("--domain", metavar="NAME", help="Classify in this domain, instead of detecting each image's domain."),
]
WeightsPath = Annotated[
    Path | None,
    Option(
        "--weights",
        metavar="FILE",
        help="A local .safetensors file to use instead of downloading the encoder's weights. "
        "For a new run or an empty bundle, give --encoder too.",
    ),
]
EncoderName = Annotated[
    str | None,
    Option(
        "--encoder",
        metavar="NAME",
        help="The pretrained encoder: siglip-b16 (the default), clip-b32 (for slow CPUs), clip-b32-fast, "
        "dinov2-s-fast, clip-b16, dinov2-s, dinov2-b, vit-b16, mobilenetv3-l and mobilenetv4-s (the fastest, with "
        "--adapt), a timm CNN, or an open_clip ViT as MODEL:TAG. OpenAI's model card declares deployed use of the "
        "clip weights out of scope. The other named encoders are licensed under Apache-2.0.",
    ),
]


def open_classifier(
    bundle: Path, state: Path | None, backend: str, threads: int | None, **options: Any
) -> "Classifier":
    """Import the runtime, and return `Classifier.load` of the arguments, with `options` as its keyword arguments."""
    from ..runtime.classifier import Classifier

    return Classifier.load(bundle, state, backend, threads, **options)


def is_run_directory(path: Path) -> bool:
    """Return whether the directory `path` contains a run's database, even a corrupt one."""
    from ..runtime.store.bundle import RUN_FILE

    return (path / RUN_FILE).exists()


def open_store(
    target: Path, state: Path | None, *, show_warnings: bool = True, check_ambiguity: bool = True
) -> "Store":
    """Open a run, or the state of a bundle, without loading the encoder.

    Args:
        target: The directory of the run or the bundle.
        state: The value of --state.
        show_warnings: Whether to print the state's warnings. A command that prints them after its change passes False.
        check_ambiguity: Whether to raise if the bundle has no state and another file may be the intended one.

    Returns:
        The store.

    Raises:
        DataError: `target` is a run, and `state` is given.
        BundleError: `target` is neither a run nor a readable bundle.
        StateError: The run or the state cannot be read, or the choice of the state is ambiguous.
    """
    from ..runtime.store.bundle import Bundle
    from ..runtime.store.run import RunStore
    from ..runtime.store.state import State

    if is_run_directory(target):
        if state:
            raise DataError(
                f"{target} is a run, and only a bundle has a state. Omit --state.",
                code="run_has_no_state",
                path=str(target),
            )
        return RunStore(target)
    store = State(Bundle(target), state, check_ambiguity=check_ambiguity)
    if show_warnings:
        print_warnings(store.get_warnings())
    return store
