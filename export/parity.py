"""The comparison of a new bundle's graphs with the trainer's outputs, which also sets the devices' tolerances."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ..runtime.backends.onnxruntime import OnnxRuntimeCpuBackend
from ..runtime.backends.validation import compute_reference_error, list_prompt_modes
from ..runtime.errors import BackendError
from ..runtime.store.bundle import Bundle
from ..runtime.store.graph_spec import STATIC_INT8, STEM

# All limits are cosine distances.
MAX_MEAN_ERRORS = {"int8": 0.04, STATIC_INT8: 0.03, "fp16": 2e-3, "fp32": 1e-5}
# Only baseline methods give prompts to the stem, where they can exceed the fixed activation ranges.
MAX_STATIC_ERROR_WITH_BASELINE = 0.015
MAX_CNN_INT8_ERROR = 0.02
MIN_TOLERANCES = {"int8": 5e-3, "fp16": 5e-3, "fp32": 1e-3}


@dataclass(frozen=True)
class ParityReport:
    """The result of `check_parity`.

    Attributes:
        mean_errors: For each precision, the mean cosine distance from the trainer's outputs.
        tolerances: For each precision, the distance that a device may have on one image.
        omitted_variants: The optional graphs that are too inaccurate: a ViT's "static", or a CNN's "int8".
    """

    mean_errors: dict[str, float]
    tolerances: dict[str, float]
    omitted_variants: set[str]


def check_parity(bundle: Bundle) -> ParityReport:
    """Run each of the graphs of `bundle` on the reference images, and return their errors.

    Raises:
        BackendError: The mean error of a precision exceeds `MAX_MEAN_ERRORS`.
    """
    mean_errors = {}
    tolerances = {}
    omitted_variants = set()
    for precision in bundle.precisions:
        errors = _measure_errors(bundle, precision)
        if precision == "int8" and not bundle.spec.supports_prompts and errors.mean() > MAX_CNN_INT8_ERROR:
            omitted_variants.add(precision)
            continue
        mean_errors[precision] = float(errors.mean())
        tolerances[precision] = max(3 * float(errors.max()), MIN_TOLERANCES[precision])
        if mean_errors[precision] > MAX_MEAN_ERRORS[precision]:
            raise BackendError(
                f"The {precision} graphs of {bundle.spec.encoder} differ from the trainer by a cosine distance of "
                f"{mean_errors[precision]:.5f}, where {MAX_MEAN_ERRORS[precision]} is allowed. No bundle was written. "
                "Export with --precision fp32.",
                code="parity_check_failed",
                precision=precision,
                distance=mean_errors[precision],
            )
    if f"{STEM}.{STATIC_INT8}" in bundle.manifest.files:
        errors = _measure_errors(bundle, STATIC_INT8)
        max_error = MAX_STATIC_ERROR_WITH_BASELINE if bundle.base.fits else MAX_MEAN_ERRORS[STATIC_INT8]
        if errors.mean() <= max_error:
            tolerances["int8"] = max(tolerances["int8"], 2 * float(errors.max()))
        else:
            omitted_variants.add(STATIC_INT8)
    return ParityReport(mean_errors, tolerances, omitted_variants)


def _measure_errors(bundle: Bundle, precision: str) -> np.ndarray:
    """Return the cosine distance of each reference image, without prompts and, if the encoder takes any, with them."""
    with closing(OnnxRuntimeCpuBackend(bundle, precision, None)) as backend:
        errors = [
            compute_reference_error(backend, bundle, np.array([index]), use_prompts)
            for index in range(len(bundle.tensors["reference.pixels"]))
            for use_prompts in list_prompt_modes(bundle)
        ]
    return np.array(errors)
