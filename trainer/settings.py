"""The hyperparameters of the learning methods."""

from collections.abc import Mapping
from typing import Any

from ..runtime.baselines.registry import Method
from ..runtime.errors import DataError

# A later step cannot change these, because the earlier steps' parameters depend on them.
_IMMUTABLE_SETTINGS = ("bases",)


def resolve_settings(
    method: Method, requested: Mapping[str, Any], previous: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Combine the sources of a method's settings.

    Args:
        method: The method, which has the defaults.
        requested: The settings that the user gave. They take precedence.
        previous: The settings of the run's previous step. They override the defaults.

    Returns:
        A value for every setting of the method.

    Raises:
        DataError: The method has no such setting, or the setting cannot change after the first step.
    """
    for name, value in requested.items():
        if name not in method.settings:
            raise DataError(
                f"The {method.name} method has no {format_option(name)}. "
                f"It has {', '.join(map(format_option, method.settings))}.",
                code="setting_not_supported",
                method=method.name,
                setting=name,
            )
        if previous and name in _IMMUTABLE_SETTINGS and previous[name] != value:
            raise DataError(
                f"This run has {format_option(name)} {previous[name]}, not {value}. Omit it, or start a new run.",
                code="setting_immutable",
                setting=name,
                current=previous[name],
                requested=value,
            )
    return {**method.settings, **(previous or {}), **requested}


def format_option(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return f"--{name.replace('_', '-')}"
