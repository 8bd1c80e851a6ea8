"""Runs on the host, and validation of output directories. Importing this module does not import torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ..runtime.datasets.discovery import is_annotation_file
from ..runtime.errors import DataError, StateError, require_extra
from ..runtime.learning.model import ModelSnapshot
from ..runtime.learning.model_cache import ModelCache
from ..runtime.store.run import RunStore

if TYPE_CHECKING:
    from ..models.encoders import Encoder

# Entries of a run's directory, besides its database.
ADAPTATION_DIRECTORY = "adapting"
LOCK_FILE = "train.lock"
_FILE_MANAGER_FILES = {".DS_Store", "Thumbs.db"}


class Run(RunStore):
    """The run in the directory `path`, with the model and the encoder that it defines."""

    def build_model(self) -> ModelSnapshot:
        """Compute the model of the run's current examples."""
        return ModelCache(self).model

    def resolve_weights(self, weights: Path | None = None) -> Path | None:
        """Return `weights` if it is given, or else the recorded weights file, if the run's encoder reads one."""
        from ..models.checkpoints import supports_weights_file

        if weights is None and supports_weights_file(self.spec.encoder_config.source):
            return self.weights
        return weights

    def load_encoder(self, weights: Path | None = None) -> "Encoder":
        """Load the run's encoder, with its adapter merged.

        Args:
            weights: The new location of the weights file, if it has moved.

        Returns:
            The encoder.

        Raises:
            EncoderError: The weights cannot be loaded, or differ from those that the run was trained with.
            MissingExtraError: The `train` extra is not installed.
        """
        with require_extra("train"):
            from ..models.encoders import restore_encoder

        return restore_encoder(self.spec, self.resolve_weights(weights), self.load_adapter())


@contextmanager
def lock_run(path: Path) -> Iterator[None]:
    """Hold the training lock of the run directory `path` within the block.

    Raises:
        StateError: Another process holds the lock.
    """
    try:
        with FileLock(path / LOCK_FILE, timeout=0):
            yield
    except Timeout as error:
        raise StateError(
            f"Another cil train is working on {path}. Wait for it to finish.", code="run_locked", path=str(path)
        ) from error


def is_state_file(path: Path) -> bool:
    """Return whether `path` is to be read as a device's state, which is any file but an annotation file."""
    return path.is_file() and not is_annotation_file(path)


def validate_output_directory(path: Path, description: str, is_own_entry: Callable[[str], object]) -> None:
    """Check that writing to a directory cannot overwrite unrelated files.

    Args:
        path: The output directory. It may be missing or empty.
        description: The kind of output, with its article, such as "a run".
        is_own_entry: Takes the name of an entry of `path`, and returns whether it identifies that kind of output.

    Raises:
        DataError: `path` is a file, or has entries of which none satisfies `is_own_entry`.
    """
    if not path.exists():
        return
    if path.is_dir():
        names = {entry.name for entry in path.iterdir()} - _FILE_MANAGER_FILES
        if not names or any(map(is_own_entry, names)):
            return
    raise DataError(
        f"{path} exists and is not {description}, so it was not changed. Pass a new directory as --out.",
        code="output_directory_not_empty",
        path=str(path),
    )
