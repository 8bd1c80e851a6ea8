"""The commands that need torch to learn from a data set: `train` and `experiment`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ...runtime.common.formatting import format_count, format_percent
from ...runtime.common.names import validate_name
from ...runtime.errors import DataError, require_extra
from ..errors import UsageError
from ..options import DATA_HELP, Csv, EncoderName, SensorRange, Threads, WeightsPath
from ..output import exit_if_unreadable, print_add_result, print_line, print_status, print_table, print_warnings

if TYPE_CHECKING:
    from ...trainer.validation import AdapterReport, DomainReport, HoldoutScore

_MAX_SEED = 2**31
_METHOD_HELP = (
    "The learning method: whitened-cosine (the default), or one of the published baselines naive-random, naive-full, "
    "naive, projection, growing-projection, linear-probe, s-iprompts and s-liprompts."
)

Device = Annotated[str, Option(metavar="NAME", help="The torch device: auto, cpu, cuda or cuda:N.")]
Epochs = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The number of epochs, for anything that is trained by gradient descent."),
]
BatchSize = Annotated[int | None, Option("--batch", min=1, metavar="N", help="The batch size of gradient descent.")]
PromptLength = Annotated[
    int | None, Option(min=1, max=64, metavar="N", help="The number of image prompt tokens for each domain.")
]
ContextLength = Annotated[
    int | None,
    Option(min=1, max=64, metavar="N", help="For s-liprompts: the number of text context vectors for each domain."),
]
CentroidCount = Annotated[
    int | None, Option("--centroids", min=1, metavar="K", help="For the S-Prompts methods: the K of K-Means.")
]
NeighborCount = Annotated[
    int | None, Option("--neighbours", min=1, metavar="K", help="For the S-Prompts methods: the K of K-NN.")
]
BasisSize = Annotated[
    int | None,
    Option("--bases", min=1, metavar="N", help="For the projection methods: the first task's number of basis vectors."),
]
WordsPath = Annotated[
    Path | None,
    Option(
        "--words",
        metavar="FILE",
        help='For s-liprompts: a JSON file that maps class names to descriptive words, such as {"o17": "can"}.',
    ),
]


def train_run(
    data: Annotated[Path, Argument(metavar="DATA", help=f"{DATA_HELP} Or a device's state file, to import it.")],
    run_directory: Annotated[
        Path, Option("--out", metavar="RUN", help="The directory of the run to create or extend.")
    ],
    domain: Annotated[
        str | None,
        Option(metavar="NAME", help="The domain of these images: a camera, a site or a lighting condition."),
    ] = None,
    encoder: EncoderName = None,
    method: Annotated[str | None, Option(metavar="NAME", help=_METHOD_HELP)] = None,
    weights: WeightsPath = None,
    adapt: Annotated[
        bool, Option("--adapt", help="Fine-tune a new run's encoder on DATA, if that improves held-out results.")
    ] = False,
    teacher: Annotated[
        str | None,
        Option(metavar="NAME|RUN", help="With --adapt: a larger encoder to learn from, such as siglip-b16."),
    ] = None,
    unlabeled_paths: Annotated[
        list[Path] | None,
        Option(
            "--unlabeled",
            metavar="PATH",
            help="With --teacher: an image, a video or a directory of them, without labels. May be repeated.",
        ),
    ] = None,
    teacher_crops: Annotated[
        int | None,
        Option(
            min=1,
            metavar="K",
            help="The number of crops of each image that the teacher embeds.  [default: 2, or --epochs on a GPU]",
        ),
    ] = None,
    teacher_cache: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", file_okay=False, help="Keep the teacher's outputs here, for later runs."),
    ] = None,
    prompts: Annotated[
        bool, Option(help="Tune prompts for a new domain, and keep them if they improve held-out results.")
    ] = True,
    sensor_range: SensorRange = None,
    as_csv: Csv = False,
    device: Device = "auto",
    threads: Threads = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    prompt_length: PromptLength = None,
    context_length: ContextLength = None,
    centroid_count: CentroidCount = None,
    neighbor_count: NeighborCount = None,
    basis_size: BasisSize = None,
    words_path: WordsPath = None,
    seed: Annotated[int | None, Option(min=0, max=_MAX_SEED, metavar="N", help="The random seed.")] = None,
) -> None:
    """Learn classes from labeled images, in a new or existing run.

    To use several GPUs or hosts, start the command with torchrun --no-python.
    """
    with require_extra("train"):
        from ...trainer.api import train
        from ...trainer.distributed import join_process_group
        from ...trainer.run import Run, is_state_file
        from ...trainer.worker import run_worker

    settings = _build_settings(
        words_path,
        epochs=epochs,
        batch=batch_size,
        prompt_length=prompt_length,
        context_length=context_length,
        centroids=centroid_count,
        neighbours=neighbor_count,
        bases=basis_size,
        seed=seed,
    )
    if is_state_file(data) and domain is not None:
        raise UsageError("The examples in a state already have domains. Omit --domain.", code="conflicting_options")
    with join_process_group(device) as process_group:
        if not process_group.is_primary:
            run_worker(process_group, threads)
            return
        result = train(
            data,
            run_directory,
            domain=domain,
            encoder=encoder,
            method=method,
            weights=weights,
            adapt=adapt,
            teacher=teacher,
            unlabeled=unlabeled_paths or (),
            teacher_crops=teacher_crops,
            teacher_cache=teacher_cache,
            prompts=prompts,
            sensor_range=sensor_range,
            device=device,
            settings=settings,
            threads=threads,
            progress=True,
            process_group=process_group,
        )

    print_add_result(result.lesson)
    if result.adapter:
        _print_adapter_report(result.adapter)
    if result.domain:
        _print_domain_report(result.domain)
    contents = Run(run_directory).get_contents()
    class_count = format_count(len(contents.classes), "class")
    print_line(f"{run_directory} has {class_count} in {format_count(len(contents.domains), 'domain')}.")
    print_warnings(result.lesson.warnings)
    exit_if_unreadable(result.lesson.errors)


def run_experiment(
    train_path: Annotated[
        Path,
        Argument(metavar="TRAIN", help="A data set, a directory with one data set for each domain, or see --layout."),
    ],
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory for results and caches. Reuse it to resume.")
    ],
    test_path: Annotated[
        Path | None,
        Option("--test", metavar="TEST", help="The test images, in TRAIN's layout.  [default: TRAIN's test split]"),
    ] = None,
    layout: Annotated[
        str,
        Option(metavar="NAME", help="folders, or a published data set's layout: cifar100, core50, domainnet or cddb."),
    ] = "folders",
    method_names: Annotated[
        list[str] | None,
        Option("--method", metavar="NAME", help=f"{_METHOD_HELP} Or no-adaptation. Repeat the option to compare."),
    ] = None,
    seeds: Annotated[
        list[int] | None,
        Option("--seed", min=0, max=_MAX_SEED, metavar="N", help="A random seed. May be repeated.  [default: 1993]"),
    ] = None,
    step_counts: Annotated[
        list[int] | None,
        Option("--steps", min=1, metavar="N", help="The number of tasks after the first. May be repeated."),
    ] = None,
    first_task_size: Annotated[
        int | None,
        Option("--first", min=1, metavar="N", help="The number of classes in the first task.  [default: half]"),
    ] = None,
    domain_order: Annotated[
        list[str] | None, Option("--domain", metavar="NAME", help="Repeat this option to set the order of the domains.")
    ] = None,
    train_limit: Annotated[
        int | None, Option("--limit", min=1, metavar="N", help="The maximum number of training images for each class.")
    ] = None,
    test_limit: Annotated[
        int | None, Option(min=1, metavar="N", help="The maximum number of test images for each class.")
    ] = None,
    encoder: EncoderName = None,
    weights: WeightsPath = None,
    device: Device = "auto",
    threads: Threads = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    prompt_length: PromptLength = None,
    context_length: ContextLength = None,
    centroid_count: CentroidCount = None,
    neighbor_count: NeighborCount = None,
    basis_size: BasisSize = None,
    words_path: WordsPath = None,
) -> None:
    """Compare methods on a class- or domain-incremental benchmark."""
    with require_extra("train"):
        from ...trainer.experiments.datasets import read_experiment_dataset
        from ...trainer.experiments.experiment import Experiment

    settings = _build_settings(
        words_path,
        epochs=epochs,
        batch=batch_size,
        prompt_length=prompt_length,
        context_length=context_length,
        centroids=centroid_count,
        neighbours=neighbor_count,
        bases=basis_size,
    )
    dataset = read_experiment_dataset(layout, train_path, test_path, domain_order or ())
    dataset = dataset.limit_class_sizes(train_limit, test_limit)
    experiment = Experiment(
        dataset, output_directory, encoder, weights, device, settings, progress=True, threads=threads
    )
    result = experiment.run_trials(method_names, seeds, step_counts, first_task_size)
    print(result.table)
    print_warnings(result.warnings)
    print_status(f"The results and plots are in {output_directory}.")
    exit_if_unreadable(result.errors)


def _build_settings(words_path: Path | None, **values: int | None) -> dict[str, Any]:
    """Return the method settings that the user gave: `values` that are not None, and the content of `words_path`."""
    settings: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    if words_path:
        settings["words"] = _read_class_words(words_path)
    return settings


def _read_class_words(path: Path) -> dict[str, str]:
    """Return the words for each class name from the JSON file `path`, or raise `DataError` if it is invalid."""

    def make_error(problem: str) -> DataError:
        return DataError(
            f'{path} {problem}. It must be JSON in UTF-8, such as {{"o17": "can", "o18": "glass"}}.',
            code="words_file_invalid",
            path=str(path),
        )

    try:
        words_by_label = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise make_error(f"cannot be read: {error}") from error
    if not isinstance(words_by_label, dict):
        raise make_error("does not map class names to words")
    for label, words in words_by_label.items():
        if not isinstance(words, str) or not words.strip() or not "".join(words.split()).isprintable():
            raise make_error(f"does not map class names to words: {label!r} has {words!r}")
    return {validate_name(label): words for label, words in words_by_label.items()}


def _print_adapter_report(report: "AdapterReport") -> None:
    _print_holdout_scores(report, {"pretrained encoder": report.frozen, "adapted encoder": report.adapted})
    if report.kept:
        images = format_count(report.trained_count, "image")
        if report.unlabeled_count:
            images += f" with labels and {report.unlabeled_count:,} without"
        print(f"The encoder keeps its adapter, which was trained on {images}.")
    elif report.adapted:
        print("The encoder is unchanged, because the adapter gave no significant improvement.")
    else:
        print("The encoder is unchanged, because it makes no error on the held-out images.")


def _print_domain_report(report: "DomainReport") -> None:
    scores = {"without the domain": report.before, "aligned": report.closed_form, "with prompts": report.prompted}
    _print_holdout_scores(report, scores)
    print("The domain keeps its prompts." if report.prompts_kept else "The domain has no prompts.")


def _print_holdout_scores(report: "AdapterReport | DomainReport", scores: Mapping[str, "HoldoutScore | None"]) -> None:
    """Print a row for each of `scores` that is not None. The loss column is omitted if no score has a loss."""
    has_loss = any(score and score.loss is not None for score in scores.values())
    columns = [
        "accuracy on held-out images",
        f"seen classes ({report.seen_count:,})",
        f"unseen classes ({report.unseen_count:,})",
    ]
    if has_loss:
        columns.append("loss")
    rows = []
    for name, score in scores.items():
        if score is None:
            continue
        row = [name, format_percent(score.seen_accuracy), format_percent(score.unseen_accuracy)]
        if has_loss:
            row.append("-" if score.loss is None else f"{score.loss:.2f}")
        rows.append(row)
    print_table(columns, rows)
