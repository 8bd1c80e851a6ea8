"""Keeping a model synchronized with a store, and polling the store for the changes of other processes."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import safetensors.numpy

from ..backends.base import Backend
from ..baselines.registry import METHODS
from ..common.formatting import format_count
from ..common.names import NEGATIVE_LABEL
from ..errors import CilError, DataError, Message, StateError, log_warning
from ..scoring.head import SHRINKAGE_RULES
from ..scoring.search import IndexBuilder
from ..scoring.statistics import ExampleTable, Group, Statistics
from ..store.backup import create_snapshot
from ..store.catalog import Catalog, Example
from ..store.state import State
from ..store.store import Store
from ..store.writer import VectorKey
from .accumulator import Accumulator
from .calibration import refit_calibration
from .drift import DriftMonitor
from .embedding import Embedder
from .held_out import HeldOutVectors
from .model import ModelSnapshot, load_domain_prompts
from .tables import MissingVectorsError, decode_statistics, load_examples

MIN_CHECKPOINT_EXAMPLES = 2000  # A checkpoint is saved once a load would have to read this many examples.
POLL_INTERVAL_SECONDS = 0.2

_CHECKPOINT_VERSION = "1"  # Increment this when the statistics change, so that stored checkpoints are ignored.
_MAX_CHECKPOINT_BYTES = 2**29

StateListener = Callable[[ModelSnapshot, CilError | None], None]


class ModelCache:
    """Holds the model of a store's latest loaded revision.

    The model is replaced as a whole, so a reader needs no lock and never sees a partial update.

    Args:
        store: The run or the state.
        open_backend: Returns the back end that re-embeds examples of another embedding spec from their crops. Without
            one, those examples are inactive.
        force: Whether to load even if some examples cannot be used with the bundle. They are then inactive.

    Attributes:
        store: The run or the state.
        method: The learning method.
        model: The current snapshot.
        index_builder: The source of the search index, which all snapshots share.

    Raises:
        StateError: The store cannot be read, or has examples that cannot be used and `force` is false.
        BundleError: The bundle's statistics or fits are corrupt.
    """

    def __init__(self, store: Store, open_backend: Callable[[], Backend] | None = None, force: bool = False) -> None:
        self.store = store
        self.index_builder = IndexBuilder()
        self._open_backend = open_backend
        self._bundle = store.bundle if isinstance(store, State) else None
        self._lock = threading.Lock()
        self._inactive_hashes: frozenset[str] = frozenset()
        self._unsaved_vectors: dict[VectorKey, np.ndarray] = {}  # The re-embedded examples of a read-only state.
        self._correction_vectors: dict[VectorKey, np.ndarray] = {}

        catalog = self._read_catalog()
        base = catalog.base
        self._spec = catalog.spec
        self._bundle_statistics: Statistics | None = None
        with (self._bundle or store.database).wrap_validation_errors():
            if base.method not in METHODS:
                raise ValueError(f"this version of cil does not support its method, {base.method[:40]!r}")
            shrinkage = self._spec.shrinkage
            if shrinkage not in SHRINKAGE_RULES:
                raise ValueError(f"this version of cil does not support its shrinkage rule, {shrinkage[:40]!r}")
            self.method = METHODS[base.method]
            fits = (Catalog(base, []) if self._bundle else catalog).load_fits(store.load_arrays)
            self.method.validate_fits(fits, self._spec)
            if self._bundle:
                self._bundle_statistics = decode_statistics(
                    self._bundle.tensors, self._spec, base.groups, self._bundle.manifest.degrees_of_freedom
                )

        # The reader must not refer to this object: a reference cycle would keep an abandoned cache's poller running.
        self._read_vectors = _create_vector_reader(store, self._unsaved_vectors)
        self._drift_monitor = DriftMonitor()
        self._held_out_vectors = HeldOutVectors(store, open_backend)
        self._accumulator = Accumulator(self._spec, self._read_vectors, self.method.create_exemplar_selector(fits))
        self._checkpoint_name = f"{_CHECKPOINT_VERSION}-{self._spec.digest}"
        if self._accumulator.supports_checkpoints:
            checkpoint = store.database.read_checkpoint(self._checkpoint_name)
            if checkpoint:
                self._accumulator.restore_checkpoint(safetensors.numpy.load(checkpoint))
        self.model = self._build_model(force or open_backend is None)

    def refresh_model(self) -> ModelSnapshot:
        """Rebuild the model if the store has changed.

        Returns:
            The model of the store's latest revision.

        Raises:
            StateError: The store cannot be read. `model` keeps the previous snapshot.
        """
        with self._lock:
            if self._read_catalog() is not self.model.catalog:
                self.model = self._build_model(force=True)
            return self.model

    def _read_catalog(self) -> Catalog:
        """Return the store's latest catalog, or raise the error that prevents reading it."""
        catalog = self.store.read_catalog()
        if self.store.read_error:
            raise self.store.read_error
        return catalog

    def _build_model(self, force: bool) -> ModelSnapshot:
        """Build the model of the latest catalog. With `force`, examples that cannot be used are not an error."""
        catalog = self._read_catalog()
        should_repair = bool(self._inactive_hashes)
        while True:
            examples = self._select_supported_examples(catalog, force)
            if should_repair:
                examples = self._repair_vectors(catalog, examples, force)
            try:
                statistics = self._compute_store_statistics(catalog, examples)
                break
            except MissingVectorsError as error:
                # Either the bundle has a new embedding spec, or another process has purged examples of this catalog.
                latest_catalog = self._read_catalog()
                if should_repair and latest_catalog is catalog:
                    raise self.store.database.make_corruption_error("an example has no embedding") from error
                catalog = latest_catalog
                should_repair = True
        self._save_checkpoint(catalog)
        if self._bundle_statistics is not None:
            statistics = _select_bundle_statistics(self._bundle_statistics, catalog, statistics) + statistics
        model = ModelSnapshot(
            catalog,
            self.method,
            statistics,
            self.store.load_arrays,
            self._accumulator.group_index,
            self._inactive_hashes,
            self.index_builder,
            self._drift_monitor,
        )
        return refit_calibration(model, self._held_out_vectors.load_images(model))

    def _select_supported_examples(self, catalog: Catalog, force: bool) -> list[Example]:
        """Return the catalog's examples, or only the negative ones if the bundle's method cannot learn the others."""
        examples = list(catalog.examples.values())
        domains = {example.domain for example in catalog.own_examples if example.label != NEGATIVE_LABEL}
        if not self._bundle or not domains:
            return examples
        try:
            self.method.validate_device_learning(new_domain=bool(domains - catalog.fits.keys()))
        except DataError as error:
            if not force:
                raise StateError(
                    f"{self.store.database.path} contains examples that {self._bundle.path} cannot use. {error} "
                    "To ignore those examples, use --force (force=True).",
                    code="examples_unsupported_by_method",
                    path=str(self.store.database.path),
                    bundle=str(self._bundle.path),
                    method=self.method.name,
                ) from error
            return [example for example in examples if example.label == NEGATIVE_LABEL]
        return examples

    def _repair_vectors(self, catalog: Catalog, examples: list[Example], force: bool) -> list[Example]:
        """Re-embed the `examples` that lack a vector, mark those without a crop inactive, and return the others."""
        if not self._bundle:
            return examples
        database = self.store.database
        stored_keys = database.list_vector_keys() | self._unsaved_vectors.keys()
        own_hashes = {example.hash for example in catalog.own_examples}
        missing_examples = [
            example
            for example in examples
            if (example.hash in own_hashes or example.correction) and catalog.get_vector_key(example) not in stored_keys
        ]
        crop_hashes = database.list_crop_hashes() if missing_examples and self._open_backend else set()
        self._inactive_hashes = frozenset({example.hash for example in missing_examples} - crop_hashes)
        inactive_count = len(self._inactive_hashes & own_hashes)
        if inactive_count and not force and catalog is self._read_catalog():
            raise StateError(
                f"{database.path} contains {format_count(inactive_count, 'example')} from another encoder or other "
                f"prompts than those of {self._bundle.path}, with no stored image to re-embed. Go back to the earlier "
                "bundle, or use --force (force=True) to ignore those examples and add their images again.",
                code="inactive_examples",
                count=inactive_count,
                path=str(database.path),
            )
        repairable_examples = [example for example in missing_examples if example.hash in crop_hashes]
        if repairable_examples and self._open_backend:
            self._reembed_examples(catalog, repairable_examples, self._open_backend)
        return [example for example in examples if example.hash not in self._inactive_hashes]

    def _reembed_examples(self, catalog: Catalog, examples: list[Example], open_backend: Callable[[], Backend]) -> None:
        """Embed the crops of `examples`, and store the vectors, or keep them in memory if the store is read-only."""
        text = f"Re-embedding {format_count(len(examples), 'example')} for this bundle."
        log_warning(Message("reembedding_examples", text, {"count": len(examples)}))
        database = self.store.database
        embedder = Embedder(open_backend, self._spec, load_domain_prompts(catalog, self.store.load_arrays))
        embedded_samples = embedder.embed_crops(database, examples, progress=True)
        if database.read_only:
            for embedded in embedded_samples:
                if embedded.vector is not None:
                    key = (embedded.sample.hash, catalog.get_fingerprint(embedded.domain))
                    self._unsaved_vectors[key] = embedded.vector.astype(np.float16)
            return
        create_snapshot(database)
        with self.store.open_writer() as writer:
            embedder.stage_vectors(writer, embedded_samples)
            with self.store.open_transaction(writer):  # It commits only the vectors of examples still in the log.
                pass

    def _compute_store_statistics(self, catalog: Catalog, usable_examples: list[Example]) -> Statistics:
        """Return the statistics of the usable examples in active domains that the bundle does not already include."""
        own_examples = catalog.own_examples
        if len(usable_examples) < len(catalog.examples):
            usable_hashes = {example.hash for example in usable_examples}
            own_examples = [example for example in own_examples if example.hash in usable_hashes]
        hashes_by_group: dict[Group, list[str]] = defaultdict(list)
        for example in own_examples:
            hashes_by_group[example.label, example.domain].append(example.hash)

        negative_hashes = set()
        examples_by_group = {}
        for (label, domain), hashes in hashes_by_group.items():
            if label == NEGATIVE_LABEL:
                negative_hashes.update(hashes)
            elif domain not in catalog.pending_domains:
                examples_by_group[label, domain] = (catalog.get_fingerprint(domain), hashes)
        corrections = [
            example
            for example in usable_examples
            if (example.add.correction or example.hash in negative_hashes)
            and example.domain not in catalog.pending_domains
        ]
        return self._accumulator.update_statistics(examples_by_group, self._load_corrections(catalog, corrections))

    def _load_corrections(self, catalog: Catalog, examples: Sequence[Example]) -> ExampleTable:
        """Load `examples` without their augmentations. Their vectors are cached between builds."""
        keys = [catalog.get_vector_key(example) for example in examples]
        vectors = {key: self._correction_vectors[key] for key in keys if key in self._correction_vectors}
        base_length = self._spec.vector_lengths[0]
        for key, vector in self._read_vectors([key for key in keys if key not in vectors]).items():
            vectors[key] = vector[:base_length].copy()
        groups = [(example.label, example.domain) for example in examples]
        table = load_examples(lambda _: vectors, self._spec, keys, groups)
        self._correction_vectors = vectors
        return table

    def _save_checkpoint(self, catalog: Catalog) -> None:
        """Store the accumulator, so that the next load need not read every vector. A failure to write is harmless."""
        is_writable = self._open_backend is not None and not self.store.database.read_only
        is_due = self._accumulator.supports_checkpoints and self._accumulator.unsaved_count >= MIN_CHECKPOINT_EXAMPLES
        if not (is_writable and is_due):
            return
        tensors = self._accumulator.create_checkpoint()
        if not tensors or sum(tensor.nbytes for tensor in tensors.values()) > _MAX_CHECKPOINT_BYTES:
            return
        content = safetensors.numpy.save(tensors)
        with suppress(StateError), self.store.open_writer() as writer, writer.lock_database():
            if self._read_catalog() is catalog:  # Otherwise the checkpoint might contain purged examples.
                writer.set_checkpoint(self._checkpoint_name, content)


def _create_vector_reader(
    store: Store, unsaved_vectors: dict[VectorKey, np.ndarray]
) -> Callable[[Sequence[VectorKey]], dict[VectorKey, np.ndarray]]:
    """Return a function that reads vectors from `unsaved_vectors`, and the remaining ones from `store`."""

    def read_vectors(keys: Sequence[VectorKey]) -> dict[VectorKey, np.ndarray]:
        vectors = {key: unsaved_vectors[key] for key in keys if key in unsaved_vectors}
        return vectors | store.database.read_vectors(key for key in keys if key not in vectors)

    return read_vectors


def _select_bundle_statistics(statistics: Statistics, catalog: Catalog, store_statistics: Statistics) -> Statistics:
    """Return a bundle's `statistics` under the catalog's names, without what the state has removed or replaced."""
    new_groups = {
        (label, domain): group
        for (label, domain, _), group in zip(catalog.base.groups, catalog.base_groups, strict=True)
    }
    statistics = statistics.rename_groups(new_groups)
    corrections = statistics.corrections
    replaced_hashes = set(store_statistics.corrections.hashes)
    is_active = [
        example_hash not in replaced_hashes
        and not catalog.is_retracted(example_hash)
        and catalog.get_group(example_hash) == group
        for example_hash, group in zip(corrections.hashes, corrections.list_groups(), strict=True)
    ]
    return replace(statistics, corrections=corrections[np.array(is_active, bool)])


class StatePoller:
    """Refreshes a model cache on a background thread, so that no classification has to read the store or wait.

    The thread ends on `close`, or when nothing else refers to the cache.

    Args:
        model_cache: The cache to refresh every `POLL_INTERVAL_SECONDS`.

    Attributes:
        is_closed: Whether `close` has been called.
    """

    def __init__(self, model_cache: ModelCache) -> None:
        self.is_closed = False
        self._model_cache = weakref.ref(model_cache)
        self._listeners: list[StateListener] = []
        self._reported_model = weakref.ref(model_cache.model)
        self._reported_error: Message | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="cil-state-poller", daemon=True)
        self._thread.start()

    def add_listener(self, listener: StateListener) -> None:
        """Call `listener(model, error)` on the poller's thread whenever the model or the read error changes."""
        self._listeners.append(listener)

    def close(self) -> None:
        """Stop the thread, and wait for it unless a listener is the caller."""
        self.is_closed = True
        self._stop_event.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run_loop(self) -> None:
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            model_cache = self._model_cache()
            if model_cache is None:
                return
            self._poll_store(model_cache)
            del model_cache  # The thread must not keep the cache alive while it sleeps.

    def _poll_store(self, model_cache: ModelCache) -> None:
        """Refresh `model_cache`, log a new error once, and notify the listeners of any change."""
        error = None
        try:
            model_cache.refresh_model()
        except CilError as caught_error:
            error = caught_error
        message = error.to_message() if error else None
        model = model_cache.model
        if message == self._reported_error and model is self._reported_model():
            return
        if message and message != self._reported_error:
            log_warning(replace(message, text=f"Continuing with the last loaded model. {message.text}"))
        self._reported_model = weakref.ref(model)
        self._reported_error = message
        for listener in self._listeners:
            try:
                listener(model, error)
            except Exception:  # A failing listener must not stop the polling.
                logging.getLogger("cil").exception("A state listener raised an exception.")
