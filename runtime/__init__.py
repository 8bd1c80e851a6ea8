"""The torch-free runtime, which classifies images and learns new classes. `Classifier` is the entry point."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BackendError, BundleError, CilError, DataError, NotFoundError, PictureError, StateError

if TYPE_CHECKING:
    from .classifier import Classifier
    from .diagnostics.active_learning import suggest
    from .diagnostics.evaluation import evaluate
    from .diagnostics.label_audit import audit
    from .results import Candidate, Lesson, Prediction

__all__ = [
    "BackendError",
    "BundleError",
    "Candidate",
    "CilError",
    "Classifier",
    "DataError",
    "Lesson",
    "NotFoundError",
    "PictureError",
    "Prediction",
    "StateError",
    "audit",
    "evaluate",
    "suggest",
]

# These names are imported on first use, so that commands that classify nothing start quickly.
_LAZY_MODULES = {
    "Candidate": ".results",
    "Classifier": ".classifier",
    "Lesson": ".results",
    "Prediction": ".results",
    "audit": ".diagnostics.label_audit",
    "evaluate": ".diagnostics.evaluation",
    "suggest": ".diagnostics.active_learning",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)
