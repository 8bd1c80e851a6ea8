"""Prometheus metrics. No label value is a class name or other text that a client chose."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..camera import Camera
from ..learning.model import ModelSnapshot
from .model_manager import ModelManager

# The metric type, the name after `cil_camera_`, the help text, and the attribute of `CaptureHealth`.
_CAMERA_METRICS = (
    (GaugeMetricFamily, "online", "1 while frames arrive.", "online"),
    (GaugeMetricFamily, "gap_seconds", "Time since the last frame.", "gap"),
    (CounterMetricFamily, "frames", "Frames read.", "frames"),
    (CounterMetricFamily, "drops", "Disconnections of the source.", "drops"),
    (CounterMetricFamily, "gaps", "Interruptions of the stream, including stalls.", "gaps"),
    (CounterMetricFamily, "moves", "Lasting changes of the view.", "moves"),
    (CounterMetricFamily, "missed", "Frames skipped because processing was too slow.", "missed"),
)
_CALIBRATION_STATUSES = ("none", "current", "stale", "unusable")


class Metrics:
    """The metrics of one server.

    Args:
        models: Provides the class count and the bundle's status.
        cameras: The cameras whose health is reported.

    Attributes:
        registry: The registry that `/metrics` exposes.
        queue_depth: The gauge of requests in each admission queue.
        body_bytes: The gauge of buffered request bodies.
    """

    def __init__(self, models: ModelManager, cameras: Sequence[Camera]) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.queue_depth = Gauge("cil_queue_depth", "Requests waiting or running.", ("queue",), registry=registry)
        self.body_bytes = Gauge("cil_body_bytes", "Size of the request bodies in memory.", registry=registry)
        self._requests = Counter("cil_requests", "HTTP requests.", ("route", "status"), registry=registry)
        self._latency = Histogram("cil_request_seconds", "Time until the response.", ("route",), registry=registry)
        self._predictions = Counter("cil_predictions", "Images classified.", ("camera", "outcome"), registry=registry)
        self._objects = Counter("cil_objects", "Tracked objects classified.", ("camera", "outcome"), registry=registry)
        for camera in cameras:  # Export each series from zero, so that `increase()` counts the first object.
            self._objects.labels(camera.name, "known")
            self._objects.labels(camera.name, "unknown")
        ProcessCollector(registry=registry)
        registry.register(_StatusCollector(models, cameras))

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """Count a request for the path template `route` that was answered with `status` after `seconds`."""
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def record_prediction(self, label: str | None, camera_name: str = "") -> None:
        """Count a prediction of `label`, for a frame of `camera_name` or, by default, for an HTTP request."""
        self._predictions.labels(camera_name, _get_outcome(label)).inc()

    def record_object(self, label: str | None, camera_name: str) -> None:
        """Count a finished track of `camera_name` whose final prediction is `label`."""
        self._objects.labels(camera_name, _get_outcome(label)).inc()


class _StatusCollector(Collector):
    """Reads the values that the model manager and the cameras maintain, at each scrape."""

    def __init__(self, models: ModelManager, cameras: Sequence[Camera]) -> None:
        self._models = models
        self._cameras = cameras

    def collect(self) -> Iterator[Metric]:
        bundle = self._models.get_status()
        yield GaugeMetricFamily("cil_classes", "Classes that a prediction may name.", len(self._models.labels))
        yield CounterMetricFamily("cil_bundle_swaps", "Replacements of the bundle.", bundle.swaps)
        yield GaugeMetricFamily("cil_bundle_refused", "1 while the bundle on disk is refused.", bool(bundle.refused))
        yield from _collect_model_metrics(self._models.current.model_cache.model)
        health_by_name = {camera.name: camera.health() for camera in self._cameras}
        for family_type, name, help_text, attribute in _CAMERA_METRICS:
            family = family_type(f"cil_camera_{name}", help_text, labels=("camera",))
            for camera_name, health in health_by_name.items():
                family.add_metric((camera_name,), getattr(health, attribute))
            yield family


def _collect_model_metrics(model: ModelSnapshot) -> Iterator[Metric]:
    """Yield the gauges of the calibration and of the recent images. A value that is not measured is left out."""
    calibration = model.calibration_status
    family = GaugeMetricFamily("cil_calibration_status", "1 for the status of the calibration.", labels=("status",))
    for status in _CALIBRATION_STATUSES:
        family.add_metric((status,), status == (calibration.status if calibration else "none"))
    yield family
    yield GaugeMetricFamily("cil_min_confidence", "The stored minimum confidence.", model.catalog.min_confidence)
    if calibration and calibration.coverage is not None:
        help_text = "Fraction of the held-out images that get a label."
        yield GaugeMetricFamily("cil_calibration_coverage", help_text, calibration.coverage)
        help_text = "Classes that have no held-out image."
        yield GaugeMetricFamily("cil_calibration_unverified_classes", help_text, len(calibration.unverified_classes))
    fraction = model.compute_out_of_domain_fraction()
    if fraction is not None:
        help_text = "Fraction of the recent images that lie far from every known domain."
        yield GaugeMetricFamily("cil_out_of_domain_fraction", help_text, fraction)


def _get_outcome(label: str | None) -> str:
    return "unknown" if label is None else "known"
