"""Routes for probes and monitoring."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ...errors import Message
from ...results import CalibrationStatus
from ..camera_monitor import CameraStatus
from ..config import STALL_TIMEOUT_SECONDS
from ..model_manager import BundleStatus
from ..mqtt import MqttStatus
from .parameters import App, describe_response

_DEGRADING_CODES = ("camera_moved", "counts_not_saved")  # Of a camera's warnings.

router = APIRouter(tags=["health"])


@dataclass(frozen=True)
class ServerHealth:
    """The health of a server. For a client that may not see details, every field but `status` is null.

    Attributes:
        status: "ok", or "degraded" if there are `warnings`.
        bundle: The bundle in service.
        cameras: The status of each camera.
        read_only: Whether the server refuses changes.
        state_error: The reason that the state cannot be read. Its last readable contents stay in use.
        mqtt: The connection to the MQTT broker, if one is configured.
        calibration: The status of the calibration, if there is one.
        out_of_domain_fraction: The fraction of the last 200 classified images that lie far from every known domain,
            or null if there are no such images or fewer than 20 examples.
        warnings: Each cause of the "degraded" status.
    """

    status: str
    bundle: BundleStatus | None = None
    cameras: list[CameraStatus] | None = None
    read_only: bool | None = None
    state_error: str | None = None
    mqtt: MqttStatus | None = None
    calibration: CalibrationStatus | None = None
    out_of_domain_fraction: float | None = None
    warnings: list[Message] | None = None


@router.get("/healthz")
async def get_health(request: Request, app: App) -> ServerHealth:
    """Return 200 while the server runs, even if it is degraded. The details are as protected as the metrics."""
    cameras = app.get_camera_statuses()
    state_error = app.models.state_error
    causes = [app.models.bundle_error, state_error, app.mqtt.error if app.mqtt else None]
    causes += map(_describe_camera_failure, cameras)
    causes += [warning for camera in cameras for warning in camera.warnings if warning.code in _DEGRADING_CODES]
    model = app.models.current.model_cache.model
    calibration = model.calibration_status
    if calibration:
        causes += [warning for warning in calibration.warnings if warning.code == "calibration_unusable"]
    if app.batcher.is_stalled:
        text = f"The encoder has been processing one batch for over {STALL_TIMEOUT_SECONDS} s."
        causes.append(Message("encoder_stalled", text, {"timeout": STALL_TIMEOUT_SECONDS}))
    warnings = [cause for cause in causes if cause is not None]
    status = "degraded" if warnings else "ok"
    if not (app.access_policy.is_local_client(request) or app.access_policy.is_authenticated(request)):
        return ServerHealth(status)
    return ServerHealth(
        status=status,
        bundle=app.models.get_status(),
        cameras=cameras,
        read_only=app.config.read_only,
        state_error=state_error.text if state_error else None,
        mqtt=app.mqtt.get_status() if app.mqtt else None,
        calibration=calibration,
        out_of_domain_fraction=model.compute_out_of_domain_fraction(),
        warnings=warnings,
    )


@router.get("/readyz")
@router.get("/v2/health/ready")
async def get_readiness() -> dict[str, bool]:
    """Return 200. The server responds only once its bundle is loaded, and a swap never leaves it without one."""
    return {"ready": True}


@router.get("/v2/health/live")
async def get_liveness() -> dict[str, bool]:
    """Return 200 while the server runs."""
    return {"live": True}


@router.get("/metrics", response_class=Response, responses=describe_response("text/plain"))
async def get_metrics(app: App) -> Response:
    """Return the metrics in the Prometheus text format."""
    return Response(generate_latest(app.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _describe_camera_failure(camera: CameraStatus) -> Message | None:
    if camera.error and camera.code:
        return Message(camera.code, camera.error, {"camera": camera.name} | camera.fields)
    if not camera.online:
        return Message("camera_offline", f"Camera {camera.name!r} is not delivering frames.", {"camera": camera.name})
    return None
