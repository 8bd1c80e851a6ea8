"""Incremental maintenance of the statistics of many examples, without keeping their vectors in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..scoring.statistics import (
    MAX_SAMPLE_PER_GROUP,
    ExampleTable,
    ExemplarSelector,
    Group,
    GroupSummary,
    Scatters,
    Statistics,
    add_scatters,
    compute_scatters,
    make_zero_scatters,
    select_sample,
    subtract_scatters,
    summarize_group,
)
from ..store.embedding_spec import EmbeddingSpec
from ..store.writer import VectorKey
from .tables import (
    HASH_BYTE_COUNT,
    STORED_GROUPS_NAME,
    MissingVectorsError,
    VectorReader,
    decode_hashes,
    decode_scatters,
    decode_table,
    encode_hashes,
    encode_scatters,
    encode_table,
    load_examples,
)

_HASH_LENGTH = 2 * HASH_BYTE_COUNT  # hexadecimal digits
_UNNAMED_GROUP = ("", "")


class GroupContent(NamedTuple):
    """The identity of a group, which is independent of its label and its domain name.

    Attributes:
        fingerprint: The fingerprint of the group's vectors.
        joined_hashes: The sorted hashes of its examples, concatenated to save memory.
    """

    fingerprint: str
    joined_hashes: str

    def list_hashes(self, max_count: int | None = None) -> list[str]:
        """Return the first `max_count` hashes, or all of them if `max_count` is None."""
        starts = range(0, len(self.joined_hashes), _HASH_LENGTH)[:max_count]
        return [self.joined_hashes[start : start + _HASH_LENGTH] for start in starts]

    def list_vector_keys(self, max_count: int | None = None) -> list[VectorKey]:
        """Return the vector keys of the first `max_count` examples, or of all if `max_count` is None."""
        return [(example_hash, self.fingerprint) for example_hash in self.list_hashes(max_count)]


@dataclass(frozen=True)
class GroupIndex:
    """An immutable record of the groups after one update, from which their examples can be loaded.

    Attributes:
        spec: The embedding spec of the vectors.
        read_vectors: Reads the stored vectors.
        contents: The content of each group.
        summaries: The summary of each content.
    """

    spec: EmbeddingSpec
    read_vectors: VectorReader
    contents: Mapping[Group, GroupContent]
    summaries: Mapping[GroupContent, GroupSummary]

    def load_group(self, group: Group, max_count: int | None = None) -> ExampleTable | None:
        """Load the examples of a group, with their weights.

        Args:
            group: A (label, domain) pair.
            max_count: The number of examples to load, in hash order. The default is all.

        Returns:
            The examples, or None if the group has none in the store.

        Raises:
            MissingVectorsError: Another process has purged the vectors.
        """
        if group not in self.contents:
            return None
        content = self.contents[group]
        keys = content.list_vector_keys(max_count)
        examples = load_examples(self.read_vectors, self.spec, keys, [group] * len(keys))
        return replace(examples, weights=self.summaries[content].weights[: len(examples)])


class Accumulator:
    """Updates statistics by reading only the groups whose content changed. Renaming a group reads nothing.

    Args:
        spec: The embedding spec of the vectors.
        read_vectors: Reads the stored vectors.
        select_exemplars: The exemplar selector of a baseline method, or None for the default method.

    Attributes:
        group_index: The groups after the last update.
        unsaved_count: The number of examples that were read since the last checkpoint.
    """

    def __init__(
        self, spec: EmbeddingSpec, read_vectors: VectorReader, select_exemplars: ExemplarSelector | None = None
    ) -> None:
        self._spec = spec
        self._read_vectors = read_vectors
        self._select_exemplars = select_exemplars
        self._scatters: Scatters = {}
        self._sample_vectors: dict[VectorKey, np.ndarray] = {}
        self.group_index = GroupIndex(spec, read_vectors, {}, {})
        self.unsaved_count = 0

    @property
    def supports_checkpoints(self) -> bool:
        """Whether a checkpoint can restore this accumulator. A checkpoint contains no exemplars."""
        return self._select_exemplars is None

    def update_statistics(
        self, examples_by_group: Mapping[Group, tuple[str, Sequence[str]]], corrections: ExampleTable
    ) -> Statistics:
        """Compute the statistics of a set of examples from those of the previous set.

        Args:
            examples_by_group: The fingerprint and the example hashes of each group.
            corrections: The `corrections` table of the result.

        Returns:
            The statistics of the examples.

        Raises:
            MissingVectorsError: An example has no vector. The accumulator is then unchanged.
        """
        contents = {
            group: GroupContent(fingerprint, "".join(sorted(hashes)))
            for group, (fingerprint, hashes) in sorted(examples_by_group.items())
        }
        summaries, scatters = self._subtract_removed_groups(set(contents.values()))

        def summarize_new_groups() -> Iterator[tuple[ExampleTable, ExampleTable]]:
            for content in contents.values():
                if content not in summaries:
                    examples = self._load_content(content)
                    summary = summarize_group(examples, self._select_exemplars)
                    summaries[content] = summary
                    self.unsaved_count += len(examples)
                    yield replace(examples, weights=summary.weights), summary.mean

        scatters = add_scatters(scatters, compute_scatters(summarize_new_groups()))
        sample = self._load_sample(contents, summaries)
        self._scatters = scatters
        self.group_index = GroupIndex(self._spec, self._read_vectors, contents, summaries)

        empty_table = corrections[:0]
        means = [summaries[content].mean for content in contents.values()]
        exemplars = [summaries[content].exemplars for content in contents.values()]
        exemplar_groups = [group for group, table in zip(contents, exemplars, strict=True) for _ in range(len(table))]
        return Statistics(
            groups=ExampleTable.concatenate([empty_table, *means]).assign_groups(list(contents)),
            scatters=scatters or make_zero_scatters(empty_table),
            degrees_of_freedom=sum(len(summary.weights) - 1 for summary in summaries.values()),
            sample=sample,
            corrections=corrections,
            exemplars=ExampleTable.concatenate([empty_table, *exemplars]).assign_groups(exemplar_groups),
        )

    def create_checkpoint(self) -> dict[str, np.ndarray]:
        """Reset `unsaved_count`, and return the tensors for `restore_checkpoint`, or none if there is no group."""
        self.unsaved_count = 0
        summaries = self.group_index.summaries
        if not summaries:
            return {}
        return {
            "spaces": encode_hashes(content.fingerprint for content in summaries),
            "hashes": encode_hashes(content.joined_hashes for content in summaries),
            "weights": np.concatenate([summary.weights for summary in summaries.values()]),
            **encode_table(STORED_GROUPS_NAME, ExampleTable.concatenate([each.mean for each in summaries.values()])),
            **encode_scatters(self._scatters),
        }

    def restore_checkpoint(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Load the `tensors` from `create_checkpoint`, so that the next update need not read their examples."""
        means = decode_table(tensors, STORED_GROUPS_NAME)
        joined_hashes = tensors["hashes"].tobytes().hex()
        empty_table = means[:0]
        summaries = {}
        start = 0
        for index, fingerprint in enumerate(decode_hashes(tensors["spaces"])):
            end = start + int(means.counts[index])
            content = GroupContent(fingerprint, joined_hashes[start * _HASH_LENGTH : end * _HASH_LENGTH])
            summaries[content] = GroupSummary(means[index : index + 1], tensors["weights"][start:end], empty_table)
            start = end
        self.group_index = GroupIndex(self._spec, self._read_vectors, {}, summaries)
        self._scatters = decode_scatters(tensors)

    def _subtract_removed_groups(
        self, contents: set[GroupContent]
    ) -> tuple[dict[GroupContent, GroupSummary], Scatters]:
        """Return the previous summaries that are still in `contents`, and the scatter matrices of those alone."""
        previous = self.group_index.summaries
        kept_summaries = {content: summary for content, summary in previous.items() if content in contents}
        if not kept_summaries:
            return {}, {}
        removed_groups = (
            (replace(self._load_content(content), weights=summary.weights), summary.mean)
            for content, summary in previous.items()
            if content not in contents
        )
        try:
            return kept_summaries, subtract_scatters(self._scatters, compute_scatters(removed_groups))
        except MissingVectorsError:  # The removed examples are purged, so all statistics must be computed again.
            return {}, {}

    def _load_content(self, content: GroupContent) -> ExampleTable:
        keys = content.list_vector_keys()
        return load_examples(self._read_vectors, self._spec, keys, [_UNNAMED_GROUP] * len(keys))

    def _load_sample(
        self, contents: Mapping[Group, GroupContent], summaries: Mapping[GroupContent, GroupSummary]
    ) -> ExampleTable:
        """Load the bounded sample with its weights. Its vectors are cached between updates."""
        rows = select_sample({group: content.list_hashes(MAX_SAMPLE_PER_GROUP) for group, content in contents.items()})
        keys = [(example_hash, contents[group].fingerprint) for group, _, example_hash in rows]
        vectors = {key: self._sample_vectors[key] for key in keys if key in self._sample_vectors}
        uncached_keys = [key for key in keys if key not in vectors]
        if uncached_keys:
            vectors.update(self._read_vectors(uncached_keys))
        sample = load_examples(lambda _: vectors, self._spec, keys, [group for group, _, _ in rows])
        self._sample_vectors = vectors
        return replace(sample, weights=np.array([summaries[contents[group]].weights[rank] for group, rank, _ in rows]))
