"""The classifier in service, and its replacement when the bundle directory changes."""

import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..classifier import Classifier
from ..common.allocator import release_free_memory, use_single_arena
from ..errors import CilError, Message, StateError, log_warning
from ..learning.model import ModelSnapshot
from ..results import Contents, ExampleInfo, Prediction
from ..store.bundle import MANIFEST_FILE
from .errors import describe_exception

POLL_INTERVAL_SECONDS = 0.5

# Loads the bundle. Its argument is None at startup, and afterwards the path of the state that the first call resolved.
ClassifierLoader = Callable[[Path | None], Classifier]
StateListener = Callable[[ModelSnapshot, CilError | None], None]
_DirectorySnapshot = dict[str, tuple[int, ...] | None]


@dataclass(frozen=True)
class BundleStatus:
    """The bundle in service.

    Attributes:
        name: The name of its directory.
        checksum: The checksum of its manifest.
        backend: The back end that runs it.
        precision: The precision of the graphs in use.
        swaps: How many times a different bundle has been taken into service.
        refused: The reason that the bundle on disk is not the one in service, or None.
        code: The code of `refused`.
        fields: The values that `refused` mentions.
    """

    name: str
    checksum: str
    backend: str
    precision: str
    swaps: int
    refused: str | None
    code: str | None
    fields: dict[str, Any]


class ModelManager:
    """Owns the classifier in service. It implements the cameras' `ClassifierProtocol` across swaps.

    Args:
        load_classifier: Loads the bundle.
        bundle_path: The bundle directory.

    Attributes:
        current: The classifier in service. Use `lease_classifier` for any call that runs its encoder.
        state_path: The path of the state. It is resolved once, and every later bundle uses it.
        bundle_error: The reason that the bundle on disk was refused, or None.
    """

    def __init__(self, load_classifier: ClassifierLoader, bundle_path: Path) -> None:
        use_single_arena()
        self._load_classifier = load_classifier
        self._bundle_path = bundle_path
        self._loaded_snapshot = _snapshot_directory(bundle_path)  # Taken first, to detect a change during the load.
        self.current = load_classifier(None)
        release_free_memory()
        self.state_path = self.current.store.path
        self.bundle_error: Message | None = None
        self._swap_count = 0
        self._state_listeners: list[StateListener] = []
        self._lease_counts: Counter[Classifier] = Counter()
        self._lease_condition = threading.Condition()

    @contextmanager
    def lease_classifier(self) -> Iterator[Classifier]:
        """Yield the classifier in service. A swap does not close it until the block ends."""
        with self._lease_condition:
            classifier = self.current
            self._lease_counts[classifier] += 1
        try:
            yield classifier
        finally:
            with self._lease_condition:
                self._lease_counts -= Counter([classifier])  # Subtraction also removes a count of zero.
                self._lease_condition.notify_all()

    @property
    def state_error(self) -> Message | None:
        """The reason that the state cannot be read, or None."""
        error = self.current.store.read_error
        return error.to_message() if error else None

    def get_status(self) -> BundleStatus:
        """Return the status of the bundle in service."""
        classifier = self.current
        error = self.bundle_error
        return BundleStatus(
            name=classifier.bundle.path.name,
            checksum=classifier.bundle.manifest.checksum,
            backend=classifier.backend.name,
            precision=classifier.backend.precision,
            swaps=self._swap_count,
            refused=error.text if error else None,
            code=error.code if error else None,
            fields=error.fields if error else {},
        )

    def add_state_listener(self, listener: StateListener) -> None:
        """Have the state poller of this and every later classifier call `listener` when the state changes."""
        self._state_listeners.append(listener)
        self.current.add_listener(listener)

    def watch_bundle(self, stop_event: threading.Event, on_reload: Callable[[], None]) -> None:
        """Reload the bundle whenever its directory has changed and is stable again.

        Args:
            stop_event: Ends the loop.
            on_reload: Called after each attempt, whether or not it succeeds.
        """
        snapshot = self._loaded_snapshot
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            previous_snapshot = snapshot
            snapshot = _snapshot_directory(self._bundle_path)
            if snapshot == previous_snapshot and (snapshot != self._loaded_snapshot or self._is_state_restored()):
                self._loaded_snapshot = snapshot
                self._reload_bundle()
                gc.collect()
                release_free_memory()
                on_reload()

    def close(self) -> None:
        """Close the classifier in service, once its leases have ended."""
        self._close_classifier(self.current)

    @property
    def labels(self) -> list[str]:
        """The classes that a prediction may name."""
        return self.current.labels

    def classify_many(self, pictures: Iterable[Any], *, bgr: bool = False) -> list[Prediction]:
        """Return one prediction for each of `pictures`. With `bgr`, arrays are in BGR order."""
        with self.lease_classifier() as classifier:
            return classifier.classify_many(pictures, bgr=bgr)

    def gate_prediction(self, prediction: Prediction) -> Prediction:
        """Return an aggregate `prediction` as unknown if it fails the minimum confidence."""
        return self.current.gate_prediction(prediction)

    def contents(self) -> Contents:
        """Return the classes, with the framing of their examples."""
        return self.current.contents()

    def examples(self) -> list[ExampleInfo]:
        """Return the examples that were added on this device."""
        return self.current.examples()

    def picture(self, example: str) -> bytes:
        """Return the stored JPEG crop of the example whose hash is `example`."""
        return self.current.picture(example)

    def setting(self, name: str) -> bytes | None:
        """Return the value of the setting `name`, or None if it is not set."""
        return self.current.setting(name)

    def _is_state_restored(self) -> bool:
        """Return whether a bundle was refused only because of the state, which is readable again."""
        error = self.bundle_error
        return error is not None and error.code == "bundle_awaits_state" and self.state_error is None

    def _reload_bundle(self) -> None:
        try:
            classifier = self._load_replacement()
        except Exception as error:  # No content of the bundle directory may stop the server.
            cause = describe_exception(error)
            self.bundle_error = cause
            text = f"The new bundle is refused, and the old one stays in service. {cause.text}"
            log_warning(Message("bundle_refused", text, {"cause": cause.code}))
            return
        # An identical bundle replaces the old classifier too, because the old one's files may have been deleted.
        previous_classifier = self.current
        checksum = classifier.bundle.manifest.checksum
        is_different = checksum != previous_classifier.bundle.manifest.checksum
        with self._lease_condition:
            self.current = classifier
            self.bundle_error = None
            if is_different:
                self._swap_count += 1
        for listener in self._state_listeners:
            classifier.add_listener(listener)
        if is_different:
            log_warning(Message("bundle_replaced", "The new bundle is in service.", {"checksum": checksum}))
        else:
            log_warning(self._describe_unchanged_bundle())
        self._close_classifier(previous_classifier)

    def _load_replacement(self) -> Classifier:
        with ExitStack() as cleanup:
            self._require_readable_state()
            classifier = cleanup.enter_context(self._load_classifier(self.state_path))
            self._require_readable_state()
            cleanup.pop_all()
        return classifier

    def _require_readable_state(self) -> None:
        """Raise `StateError` if the state is unreadable: only the current classifier then has its examples."""
        self.current.store.read_catalog()
        error = self.state_error
        if error:
            raise StateError(
                f"The bundle will be loaded once the state can be read. {error.text}",
                code="bundle_awaits_state",
                path=str(self.state_path),
                cause=error.code,
            )

    def _describe_unchanged_bundle(self) -> Message:
        path = self._bundle_path
        text = f"Files in {path} changed, but it still contains the same bundle."
        nested_paths = sorted(str(manifest.parent) for manifest in path.glob(f"*/{MANIFEST_FILE}"))
        if not nested_paths:
            return Message("bundle_unchanged", text, {"path": str(path)})
        text += (
            f" The bundle {nested_paths[0]} is inside it, and is not used: `cp -r` copies into an existing directory. "
            f"Replace {path} itself."
        )
        return Message("bundle_nested", text, {"path": str(path), "nested": nested_paths})

    def _close_classifier(self, classifier: Classifier) -> None:
        with self._lease_condition:
            self._lease_condition.wait_for(lambda: classifier not in self._lease_counts)
        classifier.close()


def _get_file_signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _snapshot_directory(directory: Path) -> _DirectorySnapshot:
    try:
        names = os.listdir(directory)
    except OSError:
        return {}
    return {name: _get_file_signature(directory / name) for name in names if not name.startswith(".")}
