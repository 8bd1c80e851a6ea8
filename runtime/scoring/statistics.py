"""Tables of examples, and the additive statistics from which the head and the domain lookup are built.

A group is the set of examples of one class in one domain.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import numpy as np

MAX_SAMPLE_PER_GROUP = 64
MAX_SAMPLE_PER_DOMAIN = 1024
TABLE_NAMES = ("groups", "sample", "corrections", "exemplars")

# Between these two cosine similarities, a pair of embeddings changes linearly from distinct to duplicate.
_MAX_DISTINCT_COSINE = 0.96
_MIN_DUPLICATE_COSINE = 0.985
_MAX_COMPARED_EXAMPLES = 512  # Each example is compared with this many others, so that the time is linear.
_SCATTER_BATCH_SIZE = 4096  # rows
_SCATTER_NAMES = ("embeddings", "keys")

Group = tuple[str, str]  # (label, domain)
Scatters = dict[str, np.ndarray]  # The within-group scatter matrix of "embeddings" and of "keys".
ExemplarSelector = Callable[["ExampleTable"], Sequence[int]]  # Returns the row indices of a group's exemplars.


class ScoringSpec(Protocol):
    """The part of an embedding spec that scoring reads."""

    @property
    def embedding_width(self) -> int:
        """The length of an embedding."""
        ...

    @property
    def vector_lengths(self) -> tuple[int, ...]:
        """The length of a stored vector without augmentations, and with them."""
        ...

    @property
    def outputs(self) -> Sequence[Any]:
        """The encoder outputs that are concatenated into an embedding. Each has a `width`."""
        ...

    @property
    def augmentations(self) -> Sequence[str]:
        """The names of the augmentations, in the order of the stored vectors."""
        ...

    @property
    def shrinkage(self) -> str:
        """The name of the head's shrinkage rule."""
        ...

    @property
    def max_threshold(self) -> float:
        """The upper bound of the default threshold under the "sample-size" shrinkage rule."""
        ...

    @property
    def single_class_offset(self) -> float:
        """The amount by which that bound is lower when there is only one class."""
        ...


@dataclass(frozen=True)
class ExampleTable:
    """A column-oriented table whose rows are single examples, or the weighted means of groups.

    Attributes:
        hashes: The content hash of each example, or an empty string for a group mean, [rows].
        labels: The class names, [rows].
        domains: The domain names, [rows].
        counts: The number of examples that each row represents, [rows].
        weights: The weight of each row, [rows]. A set of near-duplicate examples has a total weight of about 1.
        embeddings: The embeddings, [rows, width].
        keys: The domain lookup keys, [rows, key_width].
        augmentations: The embeddings of the augmented images, [rows, augmentation_count, width]. They are zero for
            an example that has none. For group means, `augmentation_count` is 0.
    """

    hashes: np.ndarray
    labels: np.ndarray
    domains: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    embeddings: np.ndarray
    keys: np.ndarray
    augmentations: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "ExampleTable":
        if isinstance(index, np.ndarray) and index.dtype == bool and index.all():
            return self  # A copy of a large table would double the peak memory.
        return ExampleTable(*(getattr(self, column.name)[index] for column in fields(self)))

    @classmethod
    def from_embeddings(
        cls,
        hashes: Iterable[str],
        labels: Iterable[str],
        domains: Iterable[str],
        embeddings: np.ndarray,
        keys: np.ndarray,
    ) -> "ExampleTable":
        """Build a table of single examples that have a weight of 1 and no augmentations.

        Args:
            hashes: The content hash of each example.
            labels: The class name of each example.
            domains: The domain name of each example.
            embeddings: The embeddings, [rows, width].
            keys: The domain lookup keys, [rows, key_width].

        Returns:
            A table that shares `embeddings` and `keys` with the caller.
        """
        return cls(
            hashes=make_text_array(hashes),
            labels=make_text_array(labels),
            domains=make_text_array(domains),
            counts=np.ones(len(embeddings), int),
            weights=np.ones(len(embeddings)),
            embeddings=embeddings,
            keys=keys,
            augmentations=make_empty_augmentations(embeddings),
        )

    @classmethod
    def from_vectors(
        cls, hashes: Sequence[str], groups: Sequence[Group], vectors: Sequence[np.ndarray], spec: ScoringSpec
    ) -> "ExampleTable":
        """Build a table of single examples from vectors in the stored layout.

        Args:
            hashes: The content hash of each example.
            groups: The (label, domain) of each example.
            vectors: For each example, its embedding, its key, and optionally the embedding of each augmentation.
            spec: The embedding spec of the vectors.

        Returns:
            A float16 table in which every row has a weight of 1.
        """
        width = spec.embedding_width
        base_length = spec.vector_lengths[0]
        matrix = np.zeros((len(vectors), max(map(len, vectors), default=base_length)), np.float16)
        for row, vector in zip(matrix, vectors, strict=True):
            row[: len(vector)] = vector
        table = cls.from_embeddings(
            hashes,
            (label for label, _ in groups),
            (domain for _, domain in groups),
            matrix[:, :width],
            matrix[:, width:base_length],
        )
        augmentation_count = (matrix.shape[1] - base_length) // width
        return replace(table, augmentations=matrix[:, base_length:].reshape(len(matrix), augmentation_count, width))

    @classmethod
    def concatenate(cls, tables: Sequence["ExampleTable"]) -> "ExampleTable":
        """Return the rows of one or more `tables` as one table. Missing augmentations are filled with zeros."""
        tables = [table for table in tables if len(table)] or tables[:1]
        if len(tables) == 1:
            return tables[0]
        augmentation_count = max(table.augmentations.shape[1] for table in tables)
        padded_tables = []
        for table in tables:
            if table.augmentations.shape[1] < augmentation_count:
                shape = (len(table), augmentation_count, table.augmentations.shape[2])
                table = replace(table, augmentations=np.zeros(shape, np.float16))
            padded_tables.append(table)
        columns = (np.concatenate([getattr(table, column.name) for table in padded_tables]) for column in fields(cls))
        return cls(*columns)

    def list_groups(self) -> list[Group]:
        """Return the (label, domain) of each row."""
        return list(zip(self.labels, self.domains, strict=True))

    def assign_groups(self, groups: Sequence[Group]) -> "ExampleTable":
        """Return a table whose rows have the labels and domains in `groups`, one pair for each row."""
        return replace(
            self,
            labels=make_text_array(label for label, _ in groups),
            domains=make_text_array(domain for _, domain in groups),
        )

    def rename_groups(self, new_groups: Mapping[Group, Group | None]) -> "ExampleTable":
        """Return a table with each group replaced by its value in `new_groups`, without the rows that map to None."""
        targets = [new_groups[group] for group in self.list_groups()]
        is_kept = np.array([target is not None for target in targets], bool)
        return self[is_kept].assign_groups([target for target in targets if target is not None])


@dataclass(frozen=True)
class Statistics:
    """The sufficient statistics of a set of examples. The sum of two instances describes the union of their sets.

    Attributes:
        groups: The weighted mean of each group.
        scatters: The pooled within-group scatter matrices.
        degrees_of_freedom: The number of examples in `scatters` minus the number of their groups.
        sample: A bounded sample of the examples, selected by hash.
        corrections: All negative examples, and all examples that were misclassified when they were added.
        exemplars: The examples that a baseline method keeps.
    """

    groups: ExampleTable
    scatters: Scatters
    degrees_of_freedom: int
    sample: ExampleTable
    corrections: ExampleTable
    exemplars: ExampleTable

    def rename_groups(self, new_groups: Mapping[Group, Group | None]) -> "Statistics":
        """Return statistics with `ExampleTable.rename_groups(new_groups)` applied to each table."""
        return replace(self, **{name: getattr(self, name).rename_groups(new_groups) for name in TABLE_NAMES})

    def __add__(self, other: "Statistics") -> "Statistics":
        # If one side contributes nothing, the other side's matrices are shared to avoid a large copy.
        if not len(other.groups):
            scatters = self.scatters
        elif any(scatter.diagonal().any() for scatter in self.scatters.values()):
            scatters = add_scatters(self.scatters, other.scatters)
        else:
            scatters = other.scatters

        means = ExampleTable.concatenate([self.groups, other.groups])
        row_indices = list(group_indices(means.list_groups()).values())
        degrees_of_freedom = self.degrees_of_freedom + other.degrees_of_freedom + len(means) - len(row_indices)
        repeated_groups = [means[indices] for indices in row_indices if len(indices) > 1]
        if repeated_groups:
            pooled_means = [_compute_mean(table) for table in repeated_groups]
            scatters = add_scatters(scatters, compute_scatters(zip(repeated_groups, pooled_means, strict=True)))
            unique_means = means[[indices[0] for indices in row_indices if len(indices) == 1]]
            means = ExampleTable.concatenate([unique_means, *pooled_means])

        return Statistics(
            groups=means,
            scatters=scatters,
            degrees_of_freedom=degrees_of_freedom,
            sample=_sample_table(ExampleTable.concatenate([self.sample, other.sample])),
            corrections=ExampleTable.concatenate([self.corrections, other.corrections]),
            exemplars=ExampleTable.concatenate([self.exemplars, other.exemplars]),
        )


@dataclass(frozen=True)
class GroupSummary:
    """The contribution of one group to the statistics.

    Attributes:
        mean: A table with one row, the weighted mean.
        weights: The weight of each example, [example_count].
        exemplars: The examples that a baseline method keeps.
    """

    mean: ExampleTable
    weights: np.ndarray
    exemplars: ExampleTable


def make_text_array(values: Iterable[str]) -> np.ndarray:
    """Return `values` as an object array, which keeps each string intact at any length."""
    return np.array(list(values), object)


def make_empty_augmentations(embeddings: np.ndarray) -> np.ndarray:
    """Return an `augmentations` column of shape [rows, 0, width] for `embeddings` of shape [rows, width]."""
    return np.zeros((len(embeddings), 0, embeddings.shape[1]), np.float16)


def make_zero_scatters(table: ExampleTable) -> Scatters:
    """Return zero scatter matrices for the embedding width and the key width of `table`."""
    widths = {name: getattr(table, name).shape[1] for name in _SCATTER_NAMES}
    return {name: np.zeros((width, width)) for name, width in widths.items()}


def group_indices(values: Iterable[Any]) -> dict[Any, list[int]]:
    """Return the indices at which each distinct item of `values` occurs, in order of first occurrence."""
    indices = defaultdict(list)
    for index, value in enumerate(values):
        indices[value].append(index)
    return indices


def compute_statistics(examples: ExampleTable, select_exemplars: ExemplarSelector | None = None) -> Statistics:
    """Compute the statistics of a set of examples in one pass.

    Args:
        examples: A table of single examples.
        select_exemplars: The exemplar selector of a baseline method, or None for the default method.

    Returns:
        The statistics, with an empty `corrections` table.
    """
    empty_table = examples[:0]
    tables = []
    summaries = []
    for indices in group_indices(examples.list_groups()).values():
        table = examples[indices]
        summary = summarize_group(table, select_exemplars)
        tables.append(replace(table, weights=summary.weights))
        summaries.append(summary)
    means = [summary.mean for summary in summaries]
    return Statistics(
        groups=ExampleTable.concatenate([empty_table, *means]),
        scatters=compute_scatters(zip(tables, means, strict=True)) or make_zero_scatters(examples),
        degrees_of_freedom=len(examples) - len(summaries),
        sample=_sample_table(ExampleTable.concatenate([empty_table, *tables])),
        corrections=empty_table,
        exemplars=ExampleTable.concatenate([empty_table, *(summary.exemplars for summary in summaries)]),
    )


def summarize_group(examples: ExampleTable, select_exemplars: ExemplarSelector | None) -> GroupSummary:
    """Compute the weights, the mean and the exemplars of one group.

    Args:
        examples: All examples of the group.
        select_exemplars: The exemplar selector of a baseline method, or None for the default method. The baselines
            weight all examples equally, as their papers do.

    Returns:
        The summary of the group.
    """
    if select_exemplars is None:
        examples = replace(examples, weights=compute_duplicate_weights(examples.embeddings))
        exemplar_indices: Sequence[int] = []
    else:
        exemplar_indices = select_exemplars(examples)
    return GroupSummary(_compute_mean(examples), examples.weights, examples[np.array(exemplar_indices, int)])


def compute_duplicate_weights(embeddings: np.ndarray) -> np.ndarray:
    """Weight the examples of a group so that a burst of near-duplicate frames counts as about one example.

    Args:
        embeddings: Unit vectors, [example_count, width].

    Returns:
        For each example, 1 / (1 + the estimated number of its duplicates), [example_count].
    """
    example_count = len(embeddings)
    embeddings = embeddings.astype(np.float32)
    reference_count = min(example_count, _MAX_COMPARED_EXAMPLES)
    cosines = embeddings @ embeddings[:reference_count].T
    overlaps = ((cosines - _MAX_DISTINCT_COSINE) / (_MIN_DUPLICATE_COSINE - _MAX_DISTINCT_COSINE)).clip(0, 1)
    np.fill_diagonal(overlaps, 0)
    is_reference = np.arange(example_count) < reference_count
    comparison_counts = np.maximum(reference_count - is_reference, 1)
    return 1 / (1 + overlaps.sum(1, dtype=np.float64) * (example_count - 1) / comparison_counts)


def _compute_mean(table: ExampleTable) -> ExampleTable:
    """Return a one-row table with the weighted mean of the rows of one group."""
    total_weight = table.weights.sum(keepdims=True)
    fractions = table.weights / total_weight
    embedding = (fractions @ table.embeddings)[None].astype(np.float32)
    key = (fractions @ table.keys)[None].astype(np.float32)
    mean = ExampleTable.from_embeddings([""], table.labels[:1], table.domains[:1], embedding, key)
    return replace(mean, counts=table.counts.sum(keepdims=True), weights=total_weight)


def add_scatters(first: Scatters, second: Scatters) -> Scatters:
    """Return `first + second` for each name, as new matrices. A missing matrix counts as zero."""
    return first | {name: np.add(first.get(name, 0), scatter) for name, scatter in second.items()}


def subtract_scatters(first: Scatters, second: Scatters) -> Scatters:
    """Return `first - second` for each name, as new matrices. A missing matrix counts as zero."""
    return first | {name: np.subtract(first.get(name, 0), scatter) for name, scatter in second.items()}


def compute_scatters(groups: Iterable[tuple[ExampleTable, ExampleTable]]) -> Scatters:
    """Compute the pooled within-group scatter matrices, with bounded memory.

    Args:
        groups: For each group, its weighted rows and a one-row table with their mean.

    Returns:
        The float64 scatter matrices, or an empty dictionary if no group has more than one row.
    """
    total: Scatters = {}
    residuals: dict[str, list[np.ndarray]] = defaultdict(list)
    pending_row_count = 0
    for table, mean in groups:
        if len(table) > 1:
            scales = np.sqrt(table.weights)[:, None]
            for name in _SCATTER_NAMES:
                residuals[name].append((getattr(table, name).astype(np.float64) - getattr(mean, name)) * scales)
        pending_row_count += len(table)
        if pending_row_count > _SCATTER_BATCH_SIZE:
            total = add_scatters(total, _pop_outer_products(residuals))
            pending_row_count = 0
    return add_scatters(total, _pop_outer_products(residuals))


def _pop_outer_products(residuals: dict[str, list[np.ndarray]]) -> Scatters:
    """Empty `residuals`, and return the sum of the outer products of its rows for each name."""
    matrices = {name: np.concatenate(residuals.pop(name)) for name in list(residuals)}
    return {name: matrix.T @ matrix for name, matrix in matrices.items()}


def select_sample(hashes_by_group: Mapping[Group, Sequence[str]]) -> list[tuple[Group, int, str]]:
    """Select the bounded sample of a set of examples.

    The groups of a domain are sampled round-robin, so that any prefix of the domain's sample covers many classes.

    Args:
        hashes_by_group: The sorted example hashes of each group.

    Returns:
        For each selected example, its group, its index in that group's hashes, and its hash.
    """
    groups_by_domain: dict[str, list[Group]] = defaultdict(list)
    for group in hashes_by_group:
        groups_by_domain[group[1]].append(group)
    sample = []
    for _, groups in sorted(groups_by_domain.items()):
        selected = []
        for rank in range(MAX_SAMPLE_PER_GROUP):
            groups = [group for group in groups if rank < len(hashes_by_group[group])]
            selected += sorted((rank, hashes_by_group[group][rank], group) for group in groups)
            if len(selected) >= MAX_SAMPLE_PER_DOMAIN:
                break
        sample += [(group, rank, example_hash) for rank, example_hash, group in selected[:MAX_SAMPLE_PER_DOMAIN]]
    return sample


def _sample_table(table: ExampleTable) -> ExampleTable:
    """Return the rows of `table` that `select_sample` selects."""
    sorted_indices = {
        group: sorted(indices, key=table.hashes.__getitem__)
        for group, indices in group_indices(table.list_groups()).items()
    }
    sample = select_sample({group: table.hashes[indices].tolist() for group, indices in sorted_indices.items()})
    return table[[sorted_indices[group][rank] for group, rank, _ in sample]]
