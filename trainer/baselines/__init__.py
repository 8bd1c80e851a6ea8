"""Training of the papers' methods, whose inference is in `runtime.baselines`.

Each baseline is one function from a `Step` to a `Fit`. Other modules reach them only through this interface, which
does nothing for the default method.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ...models.encoders import Encoder
from ...runtime.baselines.registry import Method
from ...runtime.errors import EncoderError, Message
from ...runtime.store.catalog import Fit
from ..settings import format_option
from . import feature_heads, sprompts
from .step import Step

_FIT_FUNCTIONS: dict[str, Callable[[Step], Fit]] = {
    "naive": feature_heads.fit_nearest_mean,
    "naive-full": feature_heads.fit_nearest_mean,
    "naive-random": feature_heads.fit_nearest_mean,
    "projection": feature_heads.fit_projection,
    "growing-projection": feature_heads.fit_growing_projection,
    "linear-probe": feature_heads.fit_linear_probe,
    "s-iprompts": sprompts.fit_image_prompts,
    "s-liprompts": sprompts.fit_language_prompts,
}
_SETTINGS_WITHOUT_PAPER_VALUE = ("seed", "words")


def fit_step(method: Method, step: Step) -> Fit | None:
    """Train `method` on `step`, and return its parameters. The default method has none, so it gives None."""
    return _FIT_FUNCTIONS[method.name](step) if method.is_baseline else None


def validate_encoder(method: Method, encoder: Encoder) -> None:
    """Check that `method` can use `encoder`.

    Raises:
        EncoderError: The method needs a text encoder, and the checkpoint has none.
    """
    if method.needs_text_encoder and encoder.model.projection is None:
        raise EncoderError(
            f"{method.name} needs CLIP's text encoder, which {encoder.spec.encoder} lacks. "
            f"Use --encoder {method.encoder}.",
            code="text_encoder_missing",
            method=method.name,
            encoder=encoder.spec.encoder,
        )


def get_deviation_warnings(method: Method, encoder: str, settings: Mapping[str, Any]) -> list[Message]:
    """Return a warning if the name `encoder` or `settings` differ from the values in the paper of `method`."""
    if not method.is_baseline:
        return []
    paper_values = {"encoder": method.encoder, **method.settings}
    deviations = {
        name: {"value": value, "paper_value": paper_values[name]}
        for name, value in {"encoder": encoder, **settings}.items()
        if name not in _SETTINGS_WITHOUT_PAPER_VALUE and value != paper_values[name]
    }
    if not deviations:
        return []
    details = ", ".join(
        f"{format_option(name)} {deviation['value']} (the paper: {deviation['paper_value']})"
        for name, deviation in deviations.items()
    )
    text = f"{method.name} differs from its paper: {details}."
    return [Message("settings_differ_from_paper", text, {"method": method.name, "deviations": deviations})]
