"""A run: the host's store. It has the tables of a state, with no base layer and no images."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from ..common.formatting import quote_name
from ..errors import DataError, StateError
from .backup import restore_database
from .bundle import MANIFEST_FILE, RUN_FILE, BaseLayer
from .database import Database
from .embedding_spec import EmbeddingSpec
from .store import Store
from .transaction import Transaction
from .writer import Writer

if TYPE_CHECKING:
    import numpy as np

_RunStoreType = TypeVar("_RunStoreType", bound="RunStore")


class _RunMetadata(msgspec.Struct):
    id: str
    spec: str = msgspec.field(name="space")
    method: str
    weights: str
    use_augmentations: bool = msgspec.field(default=True, name="views")


class RunStore(Store):
    """An existing run.

    Args:
        path: The run's directory.

    Attributes:
        path: The run's directory.
        id: The run's random id, which its bundles record.
        spec: The embedding spec.
        method: The name of the learning method.
        weights: The local file of the encoder's weights, or None for the published ones.
        use_augmentations: Whether the host's own images get the augmentations of `spec`.

    Raises:
        StateError: `path` is not a run, or its database is corrupt.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        database = Database(self.path / RUN_FILE, "run")
        stored_metadata = database.read_metadata()
        if not stored_metadata:
            problem = "a bundle, not a run" if (self.path / MANIFEST_FILE).exists() else "not a run"
            raise StateError(
                f"{self.path} is {problem}. Create one with: cil train DATA --out RUN",
                code="not_a_run",
                path=str(self.path),
            )
        with database.wrap_validation_errors():
            metadata = msgspec.convert(stored_metadata, _RunMetadata, strict=False)
            self.spec = msgspec.json.decode(metadata.spec, type=EmbeddingSpec)
        self.id = metadata.id
        self.method = metadata.method
        self.weights = Path(metadata.weights) if metadata.weights else None
        self.use_augmentations = metadata.use_augmentations
        super().__init__(database, BaseLayer(self.spec, self.method))

    @staticmethod
    def exists(path: Path) -> bool:
        """Return whether the directory `path` contains a run. An unreadable database raises `StateError`."""
        return bool(Database(path / RUN_FILE, "run").read_metadata())

    @classmethod
    def create(
        cls: type[_RunStoreType],
        path: Path,
        spec: EmbeddingSpec,
        method: str,
        weights: Path | None,
        use_augmentations: bool = True,
    ) -> _RunStoreType:
        """Create an empty run, unless `path` already contains one.

        Args:
            path: The run's directory. It is created if necessary.
            spec: The embedding spec.
            method: The name of the learning method.
            weights: The local file of the encoder's weights, or None for the published ones.
            use_augmentations: Whether the host's own images get the augmentations of `spec`.

        Returns:
            The run in `path`.

        Raises:
            StateError: The database cannot be created.
        """
        metadata = {
            "space": msgspec.json.encode(spec).decode(),
            "method": method,
            "views": str(use_augmentations).lower(),
            "weights": str(weights.absolute()) if weights else "",
        }
        Database(path / RUN_FILE, "run", metadata).create_file()
        return cls(path)

    def load_arrays(self, name: str) -> "dict[str, np.ndarray]":
        """Return the validated prompts, adapter or trained parameters that are stored under `name`, by key."""
        import safetensors.numpy

        from .validation import validate_adapter_examples, validate_prompts

        try:
            arrays = safetensors.numpy.load(self.database.read_array(name))
        except (KeyError, safetensors.SafetensorError) as error:  # A dtype that numpy lacks raises KeyError.
            raise self.database.make_corruption_error(error) from error
        fingerprints = self.read_catalog().fingerprints.values()
        with self.database.wrap_validation_errors():
            if name in fingerprints:
                validate_prompts(arrays, self.spec)
            elif name == self.spec.encoder_config.adapter_examples:
                validate_adapter_examples(arrays)
        return arrays

    def load_prompts(self, fingerprint: str) -> "np.ndarray":
        """Return the float32 `[prompt_count, token_width]` prompts of the domain with this `fingerprint`."""
        return self.load_arrays(fingerprint)["prompts"]

    def load_adapter(self) -> "dict[str, np.ndarray] | None":
        """Return the adapter's weights by name, or None if the encoder was not adapted."""
        name = self.spec.encoder_config.adapter
        return self.load_arrays(name) if name else None

    def save_adapter(self, weights: "dict[str, np.ndarray]", example_hashes: "np.ndarray") -> None:
        """Store the adapter that `spec.encoder_config` names.

        Args:
            weights: The adapter's weights, by name.
            example_hashes: The hashes of its training examples, uint8 `[example_count, 16]`.
        """
        config = self.spec.encoder_config
        with self.open_writer() as writer, self.open_transaction(writer):
            self.stage_arrays(writer, weights, config.adapter)
            self.stage_arrays(writer, {"hashes": example_hashes}, config.adapter_examples)

    def stage_arrays(self, writer: Writer, arrays: "dict[str, np.ndarray]", name: str | None = None) -> str:
        """Stage arrays as one safetensors record.

        Args:
            writer: A writer of this run.
            arrays: The arrays, by key.
            name: The record's name. By default, it is a hash of the content.

        Returns:
            The record's name.
        """
        import numpy as np
        import safetensors.numpy

        content = safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in arrays.items()})
        name = name or hashlib.sha256(content).hexdigest()[:32]
        writer.stage_array(name, content)
        return name

    def _validate_transaction(self, transaction: Transaction, writer: Writer) -> None:
        """Refuse an undo that leaves an example without a vector. A run has no images to embed again."""
        if not transaction.undoes:
            return
        catalog = transaction.preview_catalog()
        for example in catalog.own_examples:
            if not writer.has_vector(*catalog.get_vector_key(example)):
                raise DataError(
                    f"This change cannot be undone: later images of domain {quote_name(example.domain)} were embedded "
                    "with prompts that the undo would replace. Undo the later changes first, or remove the domain.",
                    code="undo_missing_vectors",
                    domain=example.domain,
                )


def restore_run(path: Path, backup: Path) -> Path | None:
    """Replace a run's database with a backup, even if the run is too corrupt to open.

    Args:
        path: The run's directory.
        backup: The backup or snapshot. It is only read.

    Returns:
        The snapshot of the previous content, or None if there was none.

    Raises:
        StateError: `backup` is missing, is corrupt, or is not a run's database.
        DataError: `backup` is the run's own database.
    """
    source = Database(backup, "run", read_only=True)
    with source.open_private_copy():
        return restore_database(Database(path / RUN_FILE, "run"), source)
