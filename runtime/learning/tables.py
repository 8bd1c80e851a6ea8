"""Loading example tables from stored vectors, and converting statistics to and from named tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ..common.names import NEGATIVE_LABEL
from ..scoring.statistics import TABLE_NAMES, ExampleTable, Group, Scatters, Statistics, make_text_array
from ..store.embedding_spec import EmbeddingSpec
from ..store.validation import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    MAX_FLOAT16,
    MAX_UNIT_COMPONENT,
    Arrays,
    ArraySchema,
    require_condition,
    validate_arrays,
)
from ..store.writer import VectorKey

VectorReader = Callable[[Sequence[VectorKey]], Mapping[VectorKey, np.ndarray]]  # Omits the keys that have no vector.

HASH_BYTE_COUNT = 16
STORED_GROUPS_NAME = "cells"

# The names under which bundles and checkpoints store each table of `Statistics` and each column of `ExampleTable`.
_STORED_TABLE_NAMES = {name: name for name in TABLE_NAMES} | {"groups": STORED_GROUPS_NAME}
_STORED_COLUMN_NAMES = {
    "counts": "counts",
    "weights": "weights",
    "embeddings": "embeddings",
    "keys": "keys",
    "augmentations": "views",
}
_SCATTER_PREFIX = "scatters."
_MAX_COUNT = 2**40


class MissingVectorsError(LookupError):
    """An example has no stored vector for the fingerprint of its domain."""


def load_examples(
    read_vectors: VectorReader, spec: EmbeddingSpec, keys: Sequence[VectorKey], groups: Sequence[Group]
) -> ExampleTable:
    """Build a table of examples from their stored vectors.

    Args:
        read_vectors: Reads vectors by key, as `Database.read_vectors` does.
        spec: The embedding spec of the vectors.
        keys: The (hash, fingerprint) of each example.
        groups: The (label, domain) of each example.

    Returns:
        A table in the order of `keys`, in which every row has a weight of 1.

    Raises:
        MissingVectorsError: A key has no vector.
    """
    vectors = read_vectors(keys) if keys else {}
    if any(key not in vectors for key in keys):
        raise MissingVectorsError
    hashes = [example_hash for example_hash, _ in keys]
    return ExampleTable.from_vectors(hashes, groups, [vectors[key] for key in keys], spec)


def encode_hashes(hashes: Iterable[str], byte_count: int = HASH_BYTE_COUNT) -> np.ndarray:
    """Convert hexadecimal `hashes` to a uint8 array of shape [hashes, byte_count]."""
    return np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, byte_count)


def decode_hashes(rows: np.ndarray) -> list[str]:
    """Convert `rows`, a uint8 array of shape [hashes, byte_count], to hexadecimal strings."""
    return rows.tobytes().hex(" ", rows.shape[1]).split()


def encode_table(name: str, table: ExampleTable) -> dict[str, np.ndarray]:
    """Return the columns of `table`, except its labels and domains, as tensors with the prefix `name`."""
    tensors = {
        f"{name}.{stored_name}": np.ascontiguousarray(getattr(table, column))
        for column, stored_name in _STORED_COLUMN_NAMES.items()
    }
    return tensors | {f"{name}.hashes": encode_hashes(table.hashes)}


def decode_table(tensors: Arrays, name: str) -> ExampleTable:
    """Return the table that `encode_table` stored in `tensors` under `name`, with empty labels and domains."""
    empty_strings = make_text_array("" for _ in tensors[f"{name}.counts"])
    hashes = decode_hashes(tensors[f"{name}.hashes"])
    columns = {column: tensors[f"{name}.{stored_name}"] for column, stored_name in _STORED_COLUMN_NAMES.items()}
    return ExampleTable(make_text_array(hashes) if hashes else empty_strings, empty_strings, empty_strings, **columns)


def encode_scatters(scatters: Scatters) -> dict[str, np.ndarray]:
    """Return the matrices in `scatters` under their tensor names."""
    return {_SCATTER_PREFIX + name: scatter for name, scatter in scatters.items()}


def decode_scatters(tensors: Arrays) -> Scatters:
    """Return the scatter matrices that `encode_scatters` stored in `tensors`."""
    return {
        name.removeprefix(_SCATTER_PREFIX): tensor
        for name, tensor in tensors.items()
        if name.startswith(_SCATTER_PREFIX)
    }


def encode_statistics(statistics: Statistics, groups: Sequence[Group]) -> dict[str, np.ndarray]:
    """Convert statistics to the tensors of a bundle.

    Args:
        statistics: The statistics to store.
        groups: Every (label, domain) that occurs in them. Each row stores the index of its group in this list.

    Returns:
        The tensors, by name.
    """
    indices_by_group = {group: index for index, group in enumerate(groups)}
    tensors = encode_scatters(statistics.scatters)
    for attribute, name in _STORED_TABLE_NAMES.items():
        table = getattr(statistics, attribute)
        tensors |= encode_table(name, table)
        tensors[f"{name}.places"] = np.array([indices_by_group[group] for group in table.list_groups()], np.int32)
    return tensors


def decode_statistics(
    tensors: Arrays, spec: EmbeddingSpec, groups: Sequence[tuple[str, str, int]], degrees_of_freedom: int
) -> Statistics:
    """Validate the tensors of a bundle, and convert them to statistics.

    Args:
        tensors: Tensors that include the result of `encode_statistics`.
        spec: The embedding spec of the bundle.
        groups: The label, the domain and the example count of each group, in stored order.
        degrees_of_freedom: The degrees of freedom of the scatter matrices.

    Returns:
        The statistics.

    Raises:
        ValueError: A tensor is missing or invalid. The message gives the cause.
    """
    _validate_statistics(tensors, spec, groups)
    tables = {}
    for attribute, name in _STORED_TABLE_NAMES.items():
        row_groups = [groups[index][:2] for index in tensors[f"{name}.places"].tolist()]
        tables[attribute] = decode_table(tensors, name).assign_groups(row_groups)
    return Statistics(scatters=decode_scatters(tensors), degrees_of_freedom=degrees_of_freedom, **tables)


def _validate_statistics(tensors: Arrays, spec: EmbeddingSpec, groups: Sequence[tuple[str, str, int]]) -> None:
    """Raise a ValueError unless `tensors` contains statistics that are consistent with `spec` and `groups`."""
    axis_lengths = {"width": spec.embedding_width, "key": spec.key.width}
    for name in {"embeddings", "keys", *decode_scatters(tensors)}:
        axis = "key" if name == "keys" else "width"
        tensor_name = _SCATTER_PREFIX + name
        validate_arrays(tensors, {tensor_name: ((np.float32, np.float64), (axis, axis), -1e30, 1e30)}, axis_lengths)
        require_condition(_is_plausible_scatter(tensors[tensor_name]), f"{tensor_name} is not a covariance matrix")

    for name in _STORED_TABLE_NAMES.values():
        augmentation_axis = f"{name} augmentations"
        schemas: dict[str, ArraySchema] = {
            "places": (INTEGER_DTYPES, (name,), 0, len(groups) - 1),
            "hashes": ((np.uint8,), (0 if name == STORED_GROUPS_NAME else name, HASH_BYTE_COUNT), 0, 255),
            "counts": (INTEGER_DTYPES, (name,), 1, _MAX_COUNT),
            "weights": ((np.float64,), (name,), 1 / _MAX_COUNT, _MAX_COUNT),
            "embeddings": (FLOAT_DTYPES, (name, "width"), -MAX_UNIT_COMPONENT, MAX_UNIT_COMPONENT),
            "keys": (FLOAT_DTYPES, (name, "key"), -MAX_FLOAT16, MAX_FLOAT16),
            "views": (FLOAT_DTYPES, (name, augmentation_axis, "width"), -MAX_UNIT_COMPONENT, MAX_UNIT_COMPONENT),
        }
        validate_arrays(tensors, {f"{name}.{column}": schema for column, schema in schemas.items()}, axis_lengths)
        require_condition(
            axis_lengths[augmentation_axis] in (0, len(spec.augmentations)),
            f"{name}.views does not match the augmentations of the embedding spec",
        )

    expected_counts = {index: count for index, (label, _, count) in enumerate(groups) if label != NEGATIVE_LABEL}
    stored_counts = zip(tensors["cells.places"].tolist(), tensors["cells.counts"].tolist(), strict=True)
    require_condition(sorted(stored_counts) == sorted(expected_counts.items()), "cells does not match places")
    for name in ("sample", "exemplars"):
        is_valid = expected_counts.keys() >= set(tensors[f"{name}.places"].tolist())
        require_condition(is_valid, f"{name}.places refers to a group that is not in cells")


def _is_plausible_scatter(matrix: np.ndarray) -> bool:
    """Check two cheap consequences of positive semidefiniteness: symmetric sums, and the Cauchy-Schwarz bound."""
    variances = matrix.diagonal()
    tolerance = np.finfo(matrix.dtype).eps ** 0.6 * (1 + abs(variances.max()))
    row_maxima = np.maximum(matrix.max(1), -matrix.min(1))
    is_symmetric = np.abs(matrix.sum(0) - matrix.sum(1)).max() <= tolerance * len(matrix)
    is_bounded = (row_maxima**2 <= (variances + tolerance) * (variances.max() + tolerance)).all()
    return bool(is_symmetric and is_bounded)
