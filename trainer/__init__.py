"""Training on the host: creating runs, and adding examples to them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import train
    from .calibration import calibrate

__all__ = ["calibrate", "train"]

# These names are imported on first use, so that `trainer.run` can be imported without torch.
_LAZY_MODULES = {"calibrate": ".calibration", "train": ".api"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)
