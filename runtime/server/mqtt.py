"""Publication of events as MQTT messages, with a last will and Home Assistant discovery."""

import hashlib
import json
import math
import platform
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from ..camera import Camera
from ..errors import DataError, Message, log_warning
from ..video.layout import FULL_FRAME_REGION
from .errors import flatten_error
from .events import Event, EventBus

CHECK_INTERVAL_SECONDS = 5  # Also the time after which an unanswered connection is reported.
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_TOPIC_PATTERN = r"[\w.-]+(/[\w.-]+)*"
_KEEPALIVE_SECONDS = 20


@dataclass(frozen=True)
class MqttStatus:
    """The state of the connection to the broker.

    Attributes:
        connected: Whether the broker has accepted the current connection.
        client_id: The MQTT client id of this process.
        error: The reason that there is no connection, or None.
        code: The code of `error`.
        fields: The values that `error` mentions.
    """

    connected: bool
    client_id: str
    error: str | None
    code: str | None
    fields: dict[str, Any]


class MqttPublisher:
    """Publishes a server's events. Nothing is queued without a connection: each one starts with the retained events.

    Args:
        url: The broker, as `mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/PREFIX]`.
        discovery_prefix: Home Assistant's discovery prefix, or an empty string to disable discovery.
        cameras: The cameras whose regions become Home Assistant sensors.

    Attributes:
        error: The reason that there is no connection, or None while there is one.

    Raises:
        DataError: `url` or `discovery_prefix` is invalid.
    """

    def __init__(self, url: str, discovery_prefix: str, cameras: Sequence[Camera]) -> None:
        self._host, self._port, self._prefix = _parse_broker_url(url)
        if discovery_prefix and not re.fullmatch(_TOPIC_PATTERN, discovery_prefix):
            raise DataError(
                f"{discovery_prefix!r} cannot be the discovery prefix. Use letters, digits and . - _ /",
                code="discovery_prefix_invalid",
                prefix=discovery_prefix,
            )
        self._discovery_prefix = discovery_prefix
        self._cameras = cameras
        self._status_topic = f"{self._prefix}/status"
        self._published_sensors: Mapping[str, object] = {}
        self._published_regions: dict[str, set[str]] = {}  # By camera name.
        self._sensor_lock = threading.Lock()
        self._connect_time = -math.inf
        self._has_failed = False
        self._is_stopping = threading.Event()
        self.error: Message | None = self._describe_error("mqtt_connecting", "has not answered yet.")
        # A broker disconnects a client when another uses its id, and cloned devices share their host name and their
        # files. So the id is random. It is constant within the process: a reconnection then replaces the previous
        # connection, whose will would otherwise arrive after the new "online".
        self._client_id = f"cil{secrets.token_hex(10)}"  # Every broker must accept 23 letters and digits.
        self._client = self._create_client(url)

    def get_status(self) -> MqttStatus:
        """Return the state of the connection."""
        error = self.error
        return MqttStatus(error is None, self._client_id, **flatten_error(error))

    @contextmanager
    def publish_events(self, events: EventBus) -> Iterator[None]:
        """Connect in the background, and publish `events` until the block ends. Failed connections are retried."""

        def forward_event(event: Event) -> None:
            if event.data.get("changed", True):
                self._publish_event(event)

        self._client.user_data_set(events)
        self._client.connect_async(self._host, self._port, _KEEPALIVE_SECONDS)
        self._client.loop_start()
        monitor = threading.Thread(target=self._monitor_connection, name="mqtt monitor", daemon=True)
        monitor.start()
        try:
            with events.subscribe(forward_event):
                yield
        finally:
            self._is_stopping.set()
            monitor.join()
            self._publish_message(self._status_topic, "offline")  # A clean disconnection does not trigger the will.
            self._client.disconnect()
            self._client.loop_stop()

    def _create_client(self, url: str) -> Client:
        parts = urlsplit(url)
        client = Client(CallbackAPIVersion.VERSION2, self._client_id)
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, 10)
        client.on_connect = self._handle_connect
        client.on_connect_fail = self._handle_connect_failure
        client.on_disconnect = self._handle_disconnect
        return client

    def _handle_connect(self, _client: Client, events: EventBus, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure:
            cause = f"refused the connection: {reason}. Check the user and password."
            self._report_error(self._describe_error("mqtt_refused", cause, reason=str(reason)))
            return
        if self._has_failed:
            log_warning(self._describe_error("mqtt_connected", "is connected."))
        self.error = None
        self._has_failed = False
        self._connect_time = time.monotonic()
        self._publish_sensors(force=True)
        events.replay_retained(self._publish_event)
        self._publish_message(self._status_topic, "online")

    def _handle_connect_failure(self, *_: Any) -> None:
        cause = "cannot be reached. Check its address and, for mqtts://, its port and certificate."
        self._report_error(self._describe_error("mqtt_unreachable", cause))

    def _handle_disconnect(self, *_: Any) -> None:
        if self._is_stopping.is_set():
            return
        if self.error is None:
            self._report_error(self._describe_error("mqtt_disconnected", "closed the connection."))
        elif self.error.code != "mqtt_refused":  # A broker also disconnects after it refuses a connection.
            self._report_handshake_failure()

    def _monitor_connection(self) -> None:
        while not self._is_stopping.wait(CHECK_INTERVAL_SECONDS):
            error = self.error
            if error and error.code == "mqtt_connecting" and self._client.socket():
                self._report_handshake_failure()
            # After a power failure, the broker publishes the previous process's will when its keepalive expires.
            if not error and time.monotonic() - self._connect_time < 2 * _KEEPALIVE_SECONDS:
                self._publish_message(self._status_topic, "online")

    def _report_handshake_failure(self) -> None:
        cause = (
            "accepted the connection, but did not answer in MQTT. For a TLS port use mqtts://; "
            "WebSocket ports are not supported."
        )
        self._report_error(self._describe_error("mqtt_handshake_failed", cause))

    def _describe_error(self, code: str, cause: str, **fields: Any) -> Message:
        text = f"The MQTT broker at {self._host}:{self._port} {cause}"
        return Message(code, text, {"host": self._host, "port": self._port, **fields})

    def _report_error(self, error: Message) -> None:
        if error != self.error:
            log_warning(Message(error.code, f"{error.text} The server keeps retrying.", error.fields))
        self.error = error
        self._has_failed = True

    def _publish_message(self, topic: str, payload: str | dict[str, Any], retain: bool = True) -> None:
        if not self._client.is_connected():  # A broker that refuses the connection may reset it if data is pending.
            return
        # Use QoS 0: after a reconnection, paho would resend unacknowledged messages over the newer retained values.
        self._client.publish(topic, payload if isinstance(payload, str) else json.dumps(payload), retain=retain)

    def _publish_event(self, event: Event) -> None:
        data = event.data
        if "camera" not in data:
            self._publish_message(f"{self._prefix}/{event.kind}", data)
            return
        camera_topic = self._get_camera_topic(data["camera"])
        if event.kind == "prediction":
            self._publish_message(f"{camera_topic}/regions/{data['region']}", data)
        elif event.kind == "counts":
            self._publish_message(f"{camera_topic}/regions/{data['region']}/counts", data)
        elif event.kind == "verdict":  # Every client that connects later would act on a retained one again.
            self._publish_message(f"{camera_topic}/verdicts", data, retain=False)
        elif event.kind == "objects":
            self._publish_message(f"{camera_topic}/objects", data)
        elif event.kind == "camera":
            self._publish_sensors()
            self._clear_removed_regions(data["camera"], set(data["regions"]))
            has_moved = any(warning["code"] == "camera_moved" for warning in data["warnings"])
            self._publish_message(f"{camera_topic}/moved", json.dumps(has_moved))
            self._publish_message(f"{camera_topic}/status", "online" if data["online"] else "offline")
        else:
            self._publish_message(f"{camera_topic}/events", {"event": event.kind} | data, retain=False)

    def _clear_removed_regions(self, camera_name: str, regions: set[str]) -> None:
        """Delete the retained messages of the regions that are not in `regions`, because they would never change."""
        for region in self._published_regions.get(camera_name, regions) - regions:
            region_topic = f"{self._get_camera_topic(camera_name)}/regions/{region}"
            self._publish_message(region_topic, "")
            self._publish_message(f"{region_topic}/counts", "")
        self._published_regions[camera_name] = regions

    def _get_camera_topic(self, camera_name: str) -> str:
        return f"{self._prefix}/cameras/{camera_name}"

    def _publish_sensors(self, force: bool = False) -> None:
        """Update Home Assistant's sensors to match the regions. With `force`, publish unchanged sensors too."""
        if not self._discovery_prefix:
            return
        with self._sensor_lock:
            sensors = {
                f"{self._discovery_prefix}/sensor/{sensor['unique_id']}/config": sensor
                for camera in self._cameras
                for region, region_id in camera.layout.region_ids.items()
                for sensor in self._build_sensors(camera, region, region_id)
            }
            for topic in self._published_sensors.keys() - sensors.keys():
                self._publish_message(topic, "")  # An empty payload removes the sensor.
            for topic, sensor in sensors.items():
                if force or self._published_sensors.get(topic) != sensor:
                    self._publish_message(topic, sensor)
            self._published_sensors = sensors

    def _build_sensors(self, camera: Camera, region: str, region_id: str) -> list[dict[str, Any]]:
        camera_topic = self._get_camera_topic(camera.name)
        region_topic = f"{camera_topic}/regions/{region}"
        entity_key = f"{camera_topic}/regions/{region_id}"  # A renamed region keeps its sensors and their history.
        state_topic = f"{region_topic}/counts" if camera.layout.find else region_topic
        sensor = {
            "name": camera.name if region == FULL_FRAME_REGION else f"{camera.name} {region}",
            "unique_id": _derive_entity_id(entity_key),
            "state_topic": state_topic,
            "value_template": "{{ value_json.label }}",
            "json_attributes_topic": state_topic,
            "availability": [{"topic": self._status_topic}, {"topic": f"{camera_topic}/status"}],
            "availability_mode": "all",
            "icon": "mdi:image-search",
            "device": {"identifiers": [_derive_entity_id(self._prefix)], "name": self._prefix, "model": "cil"},
        }
        if not camera.layout.find:
            return [sensor]
        label_sensor = sensor | {"value_template": "{{ value_json.last.label if value_json.last else None }}"}
        count_sensor = sensor | {
            "name": f"{sensor['name']} count",
            "unique_id": _derive_entity_id(f"{entity_key}/counts"),
            "value_template": "{{ value_json.total }}",
            "state_class": "total_increasing",
            "icon": "mdi:counter",
        }
        return [label_sensor, count_sensor]


def _parse_broker_url(url: str) -> tuple[str, int, str]:
    """Return the host, the port and the topic prefix of `url`."""
    try:
        parts = urlsplit(url)
        default_port = _DEFAULT_PORTS[parts.scheme]
        prefix = parts.path.strip("/") or f"cil/{re.sub('[^A-Za-z0-9_-]', '_', platform.node())}"
        if not parts.hostname or parts.query or parts.fragment or not re.fullmatch(_TOPIC_PATTERN, prefix):
            raise ValueError
        return parts.hostname, parts.port or default_port, prefix
    except (KeyError, ValueError):
        raise DataError(  # The URL may contain a password, so the error does not include it.
            "The MQTT URL cannot be parsed. Write mqtt://[USER:PASSWORD@]HOST[:PORT][/PREFIX], or mqtts:// for TLS. "
            "Percent-encode the password. A prefix consists of letters, digits and . - _ /",
            code="mqtt_url_invalid",
        ) from None


def _derive_entity_id(topic: str) -> str:
    return f"cil_{hashlib.sha256(topic.encode()).hexdigest()[:12]}"
