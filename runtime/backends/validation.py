"""Validation of a back end against the trainer's outputs for the bundle's reference images."""

from typing import Any

import numpy as np

from ..store.bundle import Bundle
from .base import Backend, InvalidOutputError


def list_prompt_modes(bundle: Bundle) -> tuple[bool, ...]:
    """Return the values of `use_prompts` for which `bundle` has reference outputs."""
    return (False, True) if bundle.spec.supports_prompts else (False,)


def compute_reference_error(
    backend: Backend[Any], bundle: Bundle, image_indices: np.ndarray, use_prompts: bool
) -> float:
    """Measure how far a back end's outputs are from the trainer's.

    Args:
        backend: The back end to measure.
        bundle: The bundle that holds the reference images and outputs.
        image_indices: The reference images to run, as one batch.
        use_prompts: Whether to give the reference prompts to both the stem and the tail.

    Returns:
        The largest cosine distance of any image's key or output. It is 2 if a value is not finite.
    """
    tensors = bundle.tensors
    pixels = tensors["reference.pixels"][image_indices]
    if use_prompts:
        prompts = np.repeat(tensors["reference.prompts"][None], len(pixels), axis=0)
        with backend.acquire_inference_lock():
            stem_output = backend.run_stem(pixels, prompts)
            outputs = backend.run_tail(stem_output, list(prompts)) | {"key": stem_output.keys}
    else:
        outputs = backend.run_encoder(pixels)
    actual = np.hstack([outputs["key"], outputs["embedding"]]).astype(np.float64)
    expected = tensors["reference.outputs"][int(use_prompts)][image_indices].astype(np.float64)
    offsets = np.cumsum([0, *(output.width for output in (bundle.spec.key, *bundle.spec.outputs[:-1]))])
    dots, actual_squares, expected_squares = np.add.reduceat([actual * expected, actual**2, expected**2], offsets, 2)
    cosines = dots / np.maximum(np.sqrt(actual_squares * expected_squares), 1e-30)
    return float(np.nan_to_num(1 - cosines, nan=2).max())


def validate_backend(backend: Backend[Any], bundle: Bundle, batch_size: int = 1, use_prompts: bool = False) -> float:
    """Check one batch of reference images against the tolerance that the bundle records.

    Args:
        backend: The back end to check.
        bundle: The bundle that holds the reference images and outputs.
        batch_size: The number of images. The reference images are repeated as needed.
        use_prompts: Whether to run with the reference prompts.

    Returns:
        The largest cosine distance.

    Raises:
        InvalidOutputError: The distance exceeds the tolerance.
    """
    image_indices = np.arange(batch_size) % len(bundle.tensors["reference.pixels"])
    distance = compute_reference_error(backend, bundle, image_indices, use_prompts)
    tolerance = bundle.manifest.tolerances[backend.precision]
    if distance > tolerance:
        raise InvalidOutputError(
            f"The {backend.name} back end gives wrong numbers for {bundle.path} in {backend.precision}: cosine "
            f"distance {distance:.4f} from the reference, where {tolerance:.4f} is allowed. "
            "Use another back end, or export with --precision fp32.",
            code="reference_check_failed",
            backend=backend.name,
            precision=backend.precision,
            distance=distance,
            tolerance=tolerance,
        )
    return distance


def validate_all_shapes(backend: Backend[Any], bundle: Bundle) -> float:
    """Run `validate_backend` for one image and a full batch, in each prompt mode. Return the largest distance."""
    batch_sizes = (1, max(backend.batch_size, len(bundle.tensors["reference.pixels"])))
    return max(
        validate_backend(backend, bundle, batch_size, use_prompts)
        for batch_size in batch_sizes
        for use_prompts in list_prompt_modes(bundle)
    )
