"""Readers for an experiment's data: ordinary data sets, and the original layouts of published benchmarks."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...runtime.common.formatting import format_names
from ...runtime.common.names import DEFAULT_DOMAIN, validate_name
from ...runtime.datasets.directories import find_domain_directories, find_images
from ...runtime.datasets.discovery import Split, load_samples
from ...runtime.errors import DataError, Message
from ...runtime.images.loader import Sample, apply_sensor_range
from ...runtime.learning.sensor_range import estimate_sample_range
from ...runtime.scoring.statistics import group_indices

SamplesByDomain = dict[str, list[Sample]]  # In the order in which the domains are learned.

CORE50_TEST_SESSIONS = ("s3", "s7", "s10")
CDDB_HARD_SOURCES = ("gaugan", "biggan", "wild", "whichfaceisreal", "san")
DOMAINNET_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_CIFAR100_STEP_COUNTS = (50, 25, 10, 5)
_DEFAULT_LAYOUT = "folders"


@dataclass(frozen=True)
class ExperimentDataset:
    """The images of an experiment.

    Attributes:
        train: The training samples.
        test: The test samples.
        step_counts: The numbers of steps in the benchmark's standard class-incremental protocol, if it has one.
        warnings: Warnings from reading the files.
    """

    train: SamplesByDomain
    test: SamplesByDomain
    step_counts: tuple[int, ...] = ()
    warnings: list[Message] = field(default_factory=list)

    def limit_class_sizes(self, train_limit: int | None, test_limit: int | None) -> "ExperimentDataset":
        """Subsample the data set, by the hashes of the file names.

        Args:
            train_limit: The maximum number of training images of a class in a domain, or None for all.
            test_limit: The same for the test images.

        Returns:
            The smaller data set.
        """
        return replace(self, train=_limit_split(self.train, train_limit), test=_limit_split(self.test, test_limit))


def read_experiment_dataset(
    layout: str, train: Path, test: Path | None, domain_order: Sequence[str] = ()
) -> ExperimentDataset:
    """Find the images of an experiment.

    Args:
        layout: "folders", "cifar100", "core50", "domainnet" or "cddb".
        train: For "folders", a data set or a directory with one for each domain. Otherwise, the benchmark's root.
        test: For "folders" only: the test data, or None for the test split of `train`.
        domain_order: The domains to learn, in order. By default, all of them.

    Returns:
        The data set. High-bit-depth images have the sensor range of the training images.

    Raises:
        DataError: The files do not match `layout`, there is no test data, or a domain does not exist.
    """
    if layout == _DEFAULT_LAYOUT:
        dataset = _read_directories(train, test or train)
        if not test and dataset.train == dataset.test:
            raise DataError(
                f"{train} has no test or val split. Pass --test TEST.", code="test_split_missing", path=str(train)
            )
    else:
        dataset = _read_benchmark(layout, train, test, domain_order)
    dataset = _apply_training_range(dataset)

    missing_domains = [domain for domain in domain_order if domain not in dataset.train]
    if missing_domains:
        raise DataError(
            f"{train} has no domain {format_names(missing_domains)}. It has {format_names(dataset.train)}.",
            code="domain_not_found",
            name=missing_domains[0],
            suggestions=list(dataset.train),
        )
    if not domain_order:
        return dataset
    omitted_domains = dataset.train.keys() - set(domain_order)
    return replace(
        dataset,
        train={domain: dataset.train[domain] for domain in domain_order},
        test={domain: samples for domain, samples in dataset.test.items() if domain not in omitted_domains},
    )


def flatten_samples(split: SamplesByDomain) -> list[Sample]:
    """Return the samples of all domains of `split` in one list."""
    return [sample for samples in split.values() for sample in samples]


def _limit_split(split: SamplesByDomain, limit: int | None) -> SamplesByDomain:
    if not limit:
        return split

    def hash_file_name(sample: Sample) -> bytes:
        return hashlib.sha256(Path(str(sample.image)).name.encode()).digest()

    limited = {}
    for domain, samples in split.items():
        shuffled = sorted(samples, key=hash_file_name)
        class_indices = group_indices(sample.label for sample in shuffled).values()
        limited[domain] = [shuffled[index] for indices in class_indices for index in indices[:limit]]
    return limited


def _apply_training_range(dataset: ExperimentDataset) -> ExperimentDataset:
    sensor_range = estimate_sample_range(flatten_samples(dataset.train))

    def apply_range(split: SamplesByDomain) -> SamplesByDomain:
        return {domain: list(apply_sensor_range(samples, sensor_range)) for domain, samples in split.items()}

    return replace(dataset, train=apply_range(dataset.train), test=apply_range(dataset.test))


def _read_samples(path: Path, split: Split, warnings: list[Message]) -> list[Sample]:
    samples, new_warnings = load_samples(path, split=split)
    warnings.extend(new_warnings)
    return list(samples)


def _read_directories(train: Path, test: Path) -> ExperimentDataset:
    warnings: list[Message] = []

    def read_split(root: Path, split: Split) -> SamplesByDomain:
        directories = {validate_name(path.name, "domain"): path for path in find_domain_directories(root)}
        directories = directories or {DEFAULT_DOMAIN: root}
        return {domain: _read_samples(path, split, warnings) for domain, path in directories.items()}

    return ExperimentDataset(read_split(train, "train"), read_split(test, "test"), warnings=warnings)


def _read_benchmark(layout: str, root: Path, test: Path | None, domain_order: Sequence[str]) -> ExperimentDataset:
    readers = {
        "cifar100": lambda: _read_cifar100(root),
        "core50": lambda: _read_core50(root),
        "domainnet": lambda: _read_domainnet(root, domain_order),
        "cddb": lambda: _read_cddb(root, domain_order),
    }
    if layout not in readers:
        choices = [_DEFAULT_LAYOUT, *readers]
        raise DataError(
            f"There is no layout {layout!r}. Use {', '.join(choices)}.",
            code="layout_not_found",
            layout=layout,
            choices=choices,
        )
    if test:
        raise DataError(
            f"--layout {layout} has its own test split. Omit --test.", code="layout_has_test_split", layout=layout
        )
    if not root.is_dir():
        raise DataError(f"{root} is not a directory.", code="layout_mismatch", path=str(root))
    return readers[layout]()


def _read_cifar100(root: Path) -> ExperimentDataset:
    """Read `root/{train,test}/CLASS/IMAGE`."""
    dataset = _read_directories(root / "train", root / "test")
    class_count = len({sample.label for sample in flatten_samples(dataset.train)})
    if class_count != 100:
        raise DataError(
            f"{root / 'train'} has {class_count} classes, but CIFAR-100 has 100.",
            code="layout_mismatch",
            path=str(root / "train"),
            class_count=class_count,
        )
    return replace(dataset, step_counts=_CIFAR100_STEP_COUNTS)


def _read_core50(root: Path) -> ExperimentDataset:
    """Read `root/[core50_128x128/]s1..s11/o1..o50/IMAGE`. The test sessions are never learned."""
    if (root / "core50_128x128").is_dir():
        root = root / "core50_128x128"
    directories = [path for path in root.iterdir() if re.fullmatch(r"s\d+", path.name)]
    directories.sort(key=lambda path: int(path.name[1:]))
    warnings: list[Message] = []
    sessions = {path.name: _read_samples(path, "train", warnings) for path in directories}
    if not sessions.keys() > set(CORE50_TEST_SESSIONS):
        raise DataError(
            f"{root} lacks CORe50's directories s1 to s11. The test needs {', '.join(CORE50_TEST_SESSIONS)}.",
            code="layout_mismatch",
            path=str(root),
        )
    train = {name: samples for name, samples in sessions.items() if name not in CORE50_TEST_SESSIONS}
    test = {name: sessions[name] for name in CORE50_TEST_SESSIONS}
    return ExperimentDataset(train, test, warnings=warnings)


def _read_domainnet(root: Path, domain_order: Sequence[str]) -> ExperimentDataset:
    """Read `root/DOMAIN_{train,test}.txt`. A class is named after the directory of its first image."""
    labels_by_class_id: dict[int, str] = {}

    def read_samples(list_path: Path) -> list[Sample]:
        samples = []
        for relative_path, class_id in _parse_image_list(list_path):
            path = root / relative_path
            if class_id not in labels_by_class_id:
                name = validate_name(path.parent.name)
                labels_by_class_id[class_id] = f"{name} {class_id}" if name in labels_by_class_id.values() else name
            samples.append(Sample(path, labels_by_class_id[class_id]))
        return samples

    available_domains = [domain for domain in DOMAINNET_DOMAINS if (root / f"{domain}_train.txt").exists()]
    domains = domain_order or available_domains or DOMAINNET_DOMAINS
    train = {domain: read_samples(root / f"{domain}_train.txt") for domain in domains}
    test = {domain: read_samples(root / f"{domain}_test.txt") for domain in domains}
    return ExperimentDataset(train, test)


def _parse_image_list(path: Path) -> list[tuple[str, int]]:
    """Return the relative image path and the class id on each line of the file `path`."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise DataError(
            f"{path} cannot be read as UTF-8 text: {cause}.", code="image_list_unreadable", path=str(path)
        ) from error
    entries = []
    for line_number, line in enumerate(lines, 1):
        match = re.fullmatch(r"\s*(.*\S)\s+(\d+)\s*", line)
        if match:
            entries.append((match[1].replace("\\", "/"), int(match[2])))
        elif line.strip():
            raise DataError(
                f"Line {line_number} of {path} is {line!r}. Expected a path, a space and a class number.",
                code="image_list_invalid",
                path=str(path),
                line=line_number,
            )
    if not entries:
        raise DataError(f"{path} lists no images.", code="image_list_empty", path=str(path))
    return entries


def _read_cddb(root: Path, domain_order: Sequence[str]) -> ExperimentDataset:
    """Read `root/SOURCE/{train,val}/[KIND/]{0_real,1_fake}/IMAGE`, by default for the sources of CDDB-Hard."""

    def read_samples(directory: Path) -> list[Sample]:
        class_directories = [
            (path, label)
            for label, name in (("real", "0_real"), ("fake", "1_fake"))
            for path in (*directory.glob(name), *sorted(directory.glob(f"*/{name}")))
        ]
        if not class_directories:
            raise DataError(
                f"{directory} has no 0_real and 1_fake directories.", code="layout_mismatch", path=str(directory)
            )
        return [Sample(image, label) for path, label in class_directories for image in find_images([path])]

    sources = domain_order or CDDB_HARD_SOURCES
    train = {source: read_samples(root / source / "train") for source in sources}
    test = {source: read_samples(root / source / "val") for source in sources}
    return ExperimentDataset(train, test)
