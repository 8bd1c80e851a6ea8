"""The application state: every component behind the routes, and the background threads that drive them."""

import asyncio
import contextvars
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ..camera import Camera
from ..classifier import Classifier
from ..common.allocator import release_free_memory
from ..common.formatting import format_names
from ..diagnostics.quality import Quality, build_quality_report
from ..errors import CilError, NotFoundError, log_warning
from ..learning.model import ModelSnapshot
from .auth import AccessPolicy
from .batching import Batcher
from .bursts import PreviewCache
from .camera_monitor import CameraMonitor, CameraStatus
from .config import ServerConfig
from .connections import RequestTracker
from .credentials import Credentials
from .errors import flatten_error
from .events import EventBus
from .idempotency import IdempotencyCache
from .metrics import Metrics
from .model_manager import ModelManager
from .mqtt import MqttPublisher
from .object_counter import SAVE_INTERVAL_SECONDS
from .review_queue import ReviewQueue
from .uploads import UploadRegistry

T = TypeVar("T")

_STATUS_INTERVAL_SECONDS = 0.5
_READER_THREAD_COUNT = 2  # One for the quality report, and one for evaluations and backups.


class Application:
    """The components of one server.

    Args:
        config: The server's configuration.
        models: The classifier in service.
        cameras: The cameras to run.
        mqtt: The MQTT publisher, if a broker is configured.

    Attributes:
        credentials: The token and the browser sessions.
        access_policy: Authorizes requests.
        requests: The requests in flight.
        idempotency: The records of requests that had an idempotency key.
        events: The event bus.
        metrics: The Prometheus metrics.
        batcher: Decodes and classifies the images of requests.
        review_queue: The camera frames that await a label.
        previews: The images that the latest bursts captured.
        uploads: The open uploads.
        cameras: The monitor of each camera, by name.
    """

    def __init__(
        self, config: ServerConfig, models: ModelManager, cameras: Sequence[Camera], mqtt: MqttPublisher | None
    ) -> None:
        self.config = config
        self.models = models
        self.mqtt = mqtt
        self.credentials = Credentials(config, models.state_path)
        self.access_policy = AccessPolicy(config, self.credentials)
        self.requests = RequestTracker()
        self.idempotency = IdempotencyCache(models)
        self.events = EventBus()
        self.metrics = Metrics(models, cameras)
        self.batcher = Batcher(models, self.metrics, config.max_pixel_count)
        self.review_queue = ReviewQueue(0 if config.read_only else config.inbox, self.events, models)
        self.previews = PreviewCache()
        self.uploads = UploadRegistry()
        self.cameras = {
            camera.name: CameraMonitor(camera, models, self.events, self.metrics, self.review_queue)
            for camera in cameras
        }
        self._writer_pool = ThreadPoolExecutor(1, "write")
        self._reader_pool = ThreadPoolExecutor(_READER_THREAD_COUNT, "read")
        self._write_lock = asyncio.Lock()
        self._read_lock = asyncio.Lock()
        self._quality_lock = asyncio.Lock()
        self._quality_reports: WeakKeyDictionary[ModelSnapshot, Quality] = WeakKeyDictionary()
        self._notification_lock = threading.Lock()
        self._revisions = itertools.count(1)
        self._stop_event = threading.Event()
        if self.credentials.warning:
            log_warning(self.credentials.warning)

    @contextmanager
    def run_background_tasks(self) -> Iterator[None]:
        """Run the bundle watcher, the cameras, the status updates and MQTT until the block ends."""
        with ExitStack() as stack:
            # The stack unwinds in reverse order: the event is set, and a camera is closed, before a thread is joined.
            def start_thread(target: Callable[..., None], *arguments: Any) -> None:
                thread = threading.Thread(target=target, args=arguments, daemon=True)
                thread.start()
                stack.callback(thread.join)
                stack.callback(self._stop_event.set)

            stack.callback(self.uploads.expire_uploads, 0)
            stack.callback(self.batcher.close)
            stack.callback(self._reader_pool.shutdown)
            stack.callback(self._writer_pool.shutdown)
            stack.callback(self.save_counts)
            self.models.add_state_listener(self._handle_polled_change)
            self._handle_bundle_reload()
            start_thread(self.models.watch_bundle, self._stop_event, self._handle_bundle_reload)
            for monitor in self.cameras.values():
                monitor.camera.__enter__()
                start_thread(monitor.process_frames, self._stop_event)
                stack.callback(monitor.camera.close)
                stack.callback(self._stop_event.set)
            start_thread(self._run_periodic_tasks)
            start_thread(self._save_counts_periodically)
            if self.mqtt:
                stack.enter_context(self.mqtt.publish_events(self.events))
            yield

    async def apply_change(self, operation: Callable[[Classifier], T]) -> T:
        """Run an operation that writes the state. Changes run one at a time, concurrently with classification.

        Args:
            operation: A function of the classifier in service. It runs on another thread.

        Returns:
            The result of `operation`. By then the change is in effect, and the cameras and listeners are notified.

        Raises:
            HttpError: The server is shutting down, and `operation` was not started.
        """

        def run_and_notify(classifier: Classifier) -> T:
            result = operation(classifier)
            classifier.refresh_model()
            self._handle_state_change()
            return result

        async with self._write_lock:
            self.requests.begin_write()
            return await self._run_with_classifier(self._writer_pool, run_and_notify)

    async def run_query(self, operation: Callable[[Classifier], T]) -> T:
        """Run a slow, read-only `operation` on another thread, where it delays no change. Return its result."""
        async with self._read_lock:
            return await self._run_with_classifier(self._reader_pool, operation)

    async def get_quality_report(self) -> Quality:
        """Return the quality report. Every open page requests it after each change, so it is cached until the next."""
        async with self._quality_lock:
            return await self._run_with_classifier(self._reader_pool, self._compute_quality_report)

    def get_camera(self, name: str) -> CameraMonitor:
        """Return the monitor of the camera `name`.

        Raises:
            NotFoundError: There is no such camera.
        """
        if name not in self.cameras:
            hint = f"Use {format_names(self.cameras)}." if self.cameras else "Start the server with --camera SOURCE."
            raise NotFoundError(
                f"There is no camera {name!r}. {hint}", code="camera_not_found", camera=name, cameras=list(self.cameras)
            )
        return self.cameras[name]

    def get_camera_statuses(self) -> list[CameraStatus]:
        """Return the status of every camera."""
        return [monitor.get_status() for monitor in self.cameras.values()]

    def save_counts(self) -> None:
        """Write the unsaved object counts of every camera to the state. A failure becomes a camera's warning."""
        for monitor in self.cameras.values():
            monitor.counter.save_counts()

    async def _run_with_classifier(self, pool: ThreadPoolExecutor, operation: Callable[[Classifier], T]) -> T:
        def run_with_lease() -> T:
            with self.models.lease_classifier() as classifier:
                return operation(classifier)

        context = contextvars.copy_context()  # It carries the request's idempotency key to the store.
        return await asyncio.get_running_loop().run_in_executor(pool, context.run, run_with_lease)

    def _compute_quality_report(self, classifier: Classifier) -> Quality:
        model = classifier.refresh_model()
        if model not in self._quality_reports:
            self._quality_reports[model] = build_quality_report(model)
        return self._quality_reports[model]

    def _handle_bundle_reload(self) -> None:
        self.events.publish_retained("bundle", asdict(self.models.get_status()))
        self._publish_state_error()
        self._handle_state_change()

    def _handle_polled_change(self, _model: ModelSnapshot, _error: CilError | None) -> None:
        release_free_memory()
        self._handle_state_change()

    def _handle_state_change(self) -> None:
        with self._notification_lock:  # Otherwise an older list of labels could be published last.
            for monitor in self.cameras.values():
                monitor.handle_state_change()
            self.review_queue.handle_state_change()
            self.events.publish_retained("classes", {"labels": self.models.labels, "revision": next(self._revisions)})

    def _publish_state_error(self) -> None:
        self.events.publish_retained("state", flatten_error(self.models.state_error))

    def _save_counts_periodically(self) -> None:
        while not self._stop_event.wait(SAVE_INTERVAL_SECONDS):
            self.save_counts()

    def _run_periodic_tasks(self) -> None:
        while not self._stop_event.wait(_STATUS_INTERVAL_SECONDS):
            self.uploads.expire_uploads()
            self._publish_state_error()
            for monitor in self.cameras.values():
                monitor.publish_status()
