"""Validation of stored arrays. Each function raises `ValueError` with the cause, and ignores unknown arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .embedding_spec import EmbeddingSpec

Arrays = Mapping[str, np.ndarray]
# The allowed dtypes, the axes, the minimum and the maximum. An axis is a length, or a name for a shared length.
ArraySchema = tuple[Any, tuple[int | str, ...], float, float]

FLOAT_DTYPES = (np.float16, np.float32, np.float64)
INTEGER_DTYPES = (np.int32, np.int64)
MAX_UNIT_COMPONENT = 1.01  # The largest component of a unit vector, with a margin for rounding.
MAX_FLOAT16 = 65504.0
_VECTOR_BATCH_SIZE = 1024


def validate_reference(tensors: Arrays, spec: EmbeddingSpec) -> None:
    """Check the reference inputs, the reference outputs and the probe graph in a bundle's `tensors` against `spec`."""
    mode_count = 2 if spec.supports_prompts else 1  # without prompts, and with them
    schemas: dict[str, ArraySchema] = {
        "reference.pixels": ((np.uint8,), ("images", spec.image_size, spec.image_size, 3), 0, 255),
        "reference.outputs": (FLOAT_DTYPES, (mode_count, "images", spec.vector_lengths[0]), -MAX_FLOAT16, MAX_FLOAT16),
        "probe": ((np.uint8,), ("probe bytes",), 0, 255),
    }
    if spec.supports_prompts:
        schemas["reference.prompts"] = _get_prompt_schema(spec)
    validate_arrays(tensors, schemas, {})
    require_condition(all(tensors[name].size for name in schemas), "the reference is empty")


def select_arrays(tensors: Arrays, name: str) -> dict[str, np.ndarray]:
    """Return the arrays that a bundle's `tensors` store as `arrays.NAME.KEY`, by key."""
    prefix = f"arrays.{name}."
    return {key.removeprefix(prefix): array for key, array in tensors.items() if key.startswith(prefix)}


def validate_prompts(arrays: Arrays, spec: EmbeddingSpec) -> None:
    """Check that `arrays["prompts"]` is a non-empty float32 `[prompt_count, spec.token_width]` array."""
    validate_arrays(arrays, {"prompts": _get_prompt_schema(spec)}, {})
    require_condition(arrays["prompts"].size, "a domain's prompts are empty")


def validate_adapter_examples(arrays: Arrays) -> None:
    """Check that `arrays["hashes"]` is a uint8 `[example_count, 16]` array."""
    validate_arrays(arrays, {"hashes": ((np.uint8,), ("examples", 16), 0, 255)}, {})


def validate_vectors(vectors: Sequence[np.ndarray], spec: EmbeddingSpec | None) -> None:
    """Check stored vectors.

    Args:
        vectors: One-dimensional float16 arrays.
        spec: The spec that gives their layout. If it is None, the only check is that every value is finite.

    Raises:
        ValueError: A vector has the wrong length, or a value is out of range.
    """
    for start in range(0, len(vectors), _VECTOR_BATCH_SIZE):
        values = np.concatenate(vectors[start : start + _VECTOR_BATCH_SIZE])
        require_condition(_is_in_range(values, -MAX_FLOAT16, MAX_FLOAT16), "an embedding is out of range")
    if not spec or not vectors:
        return
    require_condition(set(map(len, vectors)) <= set(spec.vector_lengths), "an embedding has the wrong length")
    key_start = spec.embedding_width
    key_end = spec.vector_lengths[0]
    values = np.concatenate([part for vector in vectors for part in (vector[:key_start], vector[key_end:])])
    require_condition(_is_in_range(values, -MAX_UNIT_COMPONENT, MAX_UNIT_COMPONENT), "an embedding is out of range")


def validate_arrays(arrays: Arrays, schemas: Mapping[str, ArraySchema], axis_lengths: dict[str, int]) -> None:
    """Check the dtype, the shape and the range of named arrays.

    Args:
        arrays: The arrays, by name.
        schemas: The schema of each required array.
        axis_lengths: The known lengths of named axes. The first use of any other name adds its length here.

    Raises:
        ValueError: An array is missing, or does not match its schema.
    """
    for name, (dtypes, axes, minimum, maximum) in schemas.items():
        require_condition(name in arrays, f"{name} is missing")
        array = arrays[name]
        expected_shape = tuple(
            axis_lengths.setdefault(axis, length) if isinstance(axis, str) else axis
            for axis, length in zip(axes, array.shape, strict=False)
        )
        is_valid = array.dtype in dtypes and array.ndim == len(axes) and array.shape == expected_shape
        require_condition(is_valid, f"{name} cannot be {array.dtype} {list(array.shape)}")
        require_condition(_is_in_range(array, minimum, maximum), f"{name} contains a value that is out of range")


def require_condition(condition: object, reason: str) -> None:
    """Raise `ValueError(reason)` if `condition` is false."""
    if not condition:
        raise ValueError(reason)


def _get_prompt_schema(spec: EmbeddingSpec) -> ArraySchema:
    if spec.token_width is None:
        raise ValueError(f"a domain has prompts, but the encoder {spec.encoder} takes none")
    return (np.float32,), ("prompts", spec.token_width), -MAX_FLOAT16, MAX_FLOAT16


def _is_in_range(array: np.ndarray, minimum: float, maximum: float) -> bool:
    """Return whether every value of `array` is from `minimum` to `maximum`. NaN is out of range."""
    if not array.size:
        return True
    if array.dtype == np.float16:
        # Every float16 range is symmetric, and numpy compares the bit patterns much faster than the values.
        magnitudes = array.view(np.uint16) & 0x7FFF
        return float(magnitudes.max().view(np.float16)) <= maximum
    return minimum <= array.min().item() and array.max().item() <= maximum
