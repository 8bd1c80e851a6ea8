"""The registry of learning methods. The trainer, the runtime and the experiments use a method only through `Method`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError
from ..scoring.statistics import ExampleTable, ExemplarSelector, Statistics
from ..store.catalog import Fit
from ..store.embedding_spec import EmbeddingSpec
from .exemplars import select_at_random, select_by_herding, select_no_exemplars
from .rankers import (
    Ranker,
    SPromptsRanker,
    build_linear_probe_ranker,
    build_nearest_mean_ranker,
    build_projection_ranker,
)

DEFAULT_METHOD = "whitened-cosine"

_DEFAULT_METHOD_HINT = f"Train a run with the default method, {DEFAULT_METHOD}, instead."
_MAX_FIT_VALUE = 1e9  # No product of a fit's arrays overflows below this bound.


@dataclass(frozen=True)
class Method:
    """A learning method. The defaults of the optional attributes describe a class-incremental baseline.

    Attributes:
        name: The value of `--method`.
        settings: The hyperparameters that a user may set, with their defaults.
        ranker_factory: Builds the method's classifier, or None if the shared head ranks the classes.
        exemplar_rule: Selects the exemplars of one class.
        encoder: The encoder that the method's paper uses, or None for the default encoder.
        uses_plain_encoder: Whether it reads only the encoder's standard output, without augmentations.
        needs_text_encoder: Whether training needs CLIP's text encoder.
        learns_classes: Whether it can add classes incrementally.
        learns_domains: Whether it can add domains incrementally.
        trainer_only_reason: The reason that it cannot learn from stored embeddings alone, or None if it can.
        array_axes: The axis names of each array in a fit. A name has one length throughout; "+1" adds a bias row.
        integer_minimums: The integer settings that a fit must have, with the minimum of each.
    """

    name: str
    settings: Mapping[str, Any]
    ranker_factory: Callable[[Statistics, Mapping[str, Fit]], Ranker] | None
    exemplar_rule: Callable[[Fit, ExampleTable], Sequence[int]] = select_no_exemplars
    encoder: str | None = "clip-b32"
    uses_plain_encoder: bool = True
    needs_text_encoder: bool = False
    learns_classes: bool = True
    learns_domains: bool = False
    trainer_only_reason: str | None = None
    array_axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    integer_minimums: Mapping[str, int] = field(default_factory=dict)

    @property
    def is_baseline(self) -> bool:
        """Whether the method has its own classifier, for which the trainer stores a fit."""
        return self.ranker_factory is not None

    @property
    def uses_shared_head(self) -> bool:
        """Whether the shared head ranks the classes, so that alignment, corrections and leave-one-out scores apply."""
        return not self.is_baseline

    def create_ranker(self, statistics: Statistics, fits: Mapping[str, Fit]) -> Ranker | None:
        """Return the method's classifier for `statistics` and `fits`, or None if the head's ranking is final."""
        if self.ranker_factory is None or not fits:
            return None
        return self.ranker_factory(statistics, fits)

    def create_exemplar_selector(self, fits: Mapping[str, Fit]) -> ExemplarSelector | None:
        """Return the exemplar selector for the first of `fits`, or None if there is no fit."""
        if not fits:
            return None
        return partial(self.exemplar_rule, next(iter(fits.values())))

    def select_routed_domains(self, domains: Sequence[str]) -> Sequence[str]:
        """Return the `domains` that the shared lookup chooses from. A baseline's ranker makes its own choice."""
        return domains if self.uses_shared_head else domains[:1]

    def validate_new_domain(self) -> None:
        """Check that the method can learn another domain.

        Raises:
            DataError: The method supports only one domain.
        """
        if not self.learns_domains:
            raise DataError(
                f"The {self.name} method supports only one domain. {_DEFAULT_METHOD_HINT}",
                code="method_has_no_domains",
                method=self.name,
            )

    def validate_device_learning(self, new_domain: bool = False) -> None:
        """Check that the method can learn from stored embeddings alone: on a device, or from a device's state.

        Args:
            new_domain: Whether the examples belong to a domain that the method has no fit for.

        Raises:
            DataError: The method needs the trainer, or cannot learn another domain.
        """
        if new_domain:
            self.validate_new_domain()
        if self.trainer_only_reason:
            raise DataError(
                f"The {self.name} method cannot learn on a device, because it {self.trainer_only_reason}. "
                f"{_DEFAULT_METHOD_HINT}",
                code="method_needs_trainer",
                method=self.name,
            )

    def validate_fits(self, fits: Mapping[str, Fit], spec: EmbeddingSpec) -> None:
        """Check that stored fits have the settings and the arrays that the method's ranker reads.

        Args:
            fits: The fit of each domain.
            spec: The embedding spec of the run or the bundle.

        Raises:
            ValueError: A fit is invalid. The message gives the cause.
        """
        shared_lengths = {"embedding": spec.embedding_width, "token": spec.token_width}
        for fit in fits.values():
            has_valid_settings = all(
                type(fit.settings.get(name)) is int and fit.settings[name] >= minimum
                for name, minimum in self.integer_minimums.items()
            )
            if not self.is_baseline or not has_valid_settings:
                raise ValueError(f"a fit does not belong to the {self.name} method")
            axis_lengths = shared_lengths | {"classes": len(fit.labels)}
            for name, axes in self.array_axes.items():
                _validate_fit_array(name, fit.arrays.get(name), axes, axis_lengths)
            shared_lengths["features"] = axis_lengths["features"]


def _validate_fit_array(name: str, array: np.ndarray | None, axes: Sequence[str], axis_lengths: dict[str, int]) -> None:
    """Raise a ValueError unless `array` matches `axes`. The lengths of new axes are added to `axis_lengths`."""
    if array is None:
        raise ValueError(f"a fit has no {name} array")
    is_valid = array.ndim == len(axes) and array.dtype.kind == "f"
    for axis, length in zip(axes, array.shape, strict=False):
        if axis.endswith("+1"):
            axis = axis.removesuffix("+1")
            length -= 1
        is_valid &= axis_lengths.setdefault(axis, length) == length and (length > 0 or axis == "bases")
    if not is_valid:
        raise ValueError(f"a fit's {name} array cannot be {array.dtype} {list(array.shape)}")
    if not (np.abs(array, dtype=np.float64) <= _MAX_FIT_VALUE).all():
        raise ValueError(f"a fit's {name} array has a value that is out of range")


_FEATURE_AXES = {"features": ("embedding", "features")}
_CLASSIFIER_AXES = {"weights": ("features+1", "classes")}
_PROMPT_AXES = _FEATURE_AXES | {"centroids": ("centroids", "features"), "prompts": ("prompts", "token")}

_WHITENED_COSINE = Method(
    name=DEFAULT_METHOD,
    settings={"epochs": 5, "batch": 32, "prompt_length": 10, "seed": 0},  # For the prompts of a new domain.
    ranker_factory=None,
    encoder=None,
    uses_plain_encoder=False,
    learns_domains=True,
)
_NAIVE = Method(
    name="naive",
    settings={"seed": 0},
    ranker_factory=build_nearest_mean_ranker,
    exemplar_rule=select_by_herding,
    array_axes=_FEATURE_AXES,
)
_PROJECTION = Method(
    name="projection",
    settings={"epochs": 20, "bases": 250, "seed": 0},
    ranker_factory=build_projection_ranker,
    exemplar_rule=select_by_herding,
    array_axes=_FEATURE_AXES | {"bases": ("features", "bases")},
    integer_minimums={"epochs": 0, "seed": 0},
)
_LINEAR_PROBE = Method(
    name="linear-probe",
    settings={"epochs": 20, "seed": 0},
    ranker_factory=build_linear_probe_ranker,
    trainer_only_reason="keeps no exemplars and would forget its other classes",
    array_axes=_FEATURE_AXES | _CLASSIFIER_AXES,
)
_S_IPROMPTS = Method(
    name="s-iprompts",
    settings={"epochs": 30, "batch": 128, "prompt_length": 10, "centroids": 5, "neighbours": 1, "seed": 0},
    ranker_factory=SPromptsRanker,
    encoder="vit-b16",
    learns_classes=False,
    learns_domains=True,
    trainer_only_reason="trains each domain's prompts and head by gradient descent on all images of the domain",
    array_axes=_PROMPT_AXES | {"weights": ("embedding+1", "classes")},
    integer_minimums={"neighbours": 1},
)
_S_LIPROMPTS = replace(
    _S_IPROMPTS,
    name="s-liprompts",
    settings={**_S_IPROMPTS.settings, "context_length": 16, "words": {}},
    encoder="clip-b16",
    needs_text_encoder=True,
    array_axes=_PROMPT_AXES | _CLASSIFIER_AXES | {"context": ("context", "text")},
)

METHODS = {
    method.name: method
    for method in (
        _WHITENED_COSINE,
        replace(_NAIVE, name="naive-random", exemplar_rule=select_at_random, integer_minimums={"seed": 0}),
        replace(_NAIVE, name="naive-full", exemplar_rule=select_no_exemplars),
        _NAIVE,
        _PROJECTION,
        replace(_PROJECTION, name="growing-projection"),
        _LINEAR_PROBE,
        _S_IPROMPTS,
        _S_LIPROMPTS,
    )
}


def get_method(name: str) -> Method:
    """Look up a method.

    Args:
        name: A key of `METHODS`.

    Returns:
        The method.

    Raises:
        DataError: No method has that name.
    """
    if name not in METHODS:
        raise DataError(
            f"There is no method {name!r}. Use one of: {', '.join(METHODS)}.",
            code="method_not_found",
            method=name,
            methods=list(METHODS),
        )
    return METHODS[name]
