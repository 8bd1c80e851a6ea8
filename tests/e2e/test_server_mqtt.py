"""MQTT messages through a real Mosquitto broker, and the reporting of connection failures."""

import getpass
import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import jinja2
import pytest
from paho.mqtt.client import Client as MqttClient
from paho.mqtt.enums import CallbackAPIVersion

from cil.runtime.camera import Camera
from support import videos
from support.images import make_image
from support.servers import (
    find_free_port,
    is_listening,
    make_png,
    run_process,
    run_serve_command,
    run_server,
    wait_until,
    write_video,
)

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
USER = "cil"
PASSWORD = "p@ss/word"


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def broker_url(port):
    return f"mqtt://cil:p%40ss%2Fword@127.0.0.1:{port}/shop"


@pytest.fixture
def still_video(tmp_path):
    return write_video(tmp_path / "fig.avi", [make_image("fig", 0)] * 25)


@contextmanager
def run_broker(port, directory):
    """Run Mosquitto on `port`, with its configuration and its `broker.log` in `directory`."""
    if not MOSQUITTO:
        pytest.skip("needs Debian's mosquitto")
    password_path = directory / "passwords"
    password_path.unlink(missing_ok=True)
    subprocess.run(["mosquitto_passwd", "-c", "-b", password_path, USER, PASSWORD], check=True)
    config_path = directory / "mosquitto.conf"
    config_path.write_text(f"listener {port} 127.0.0.1\nuser {getpass.getuser()}\npassword_file {password_path}\n")
    with run_process(MOSQUITTO, "-c", config_path, log=directory / "broker.log"):
        wait_until(lambda: is_listening(port))
        yield


@contextmanager
def subscribe_to_all_topics(port):
    """Yield a dictionary that holds the latest message of each topic."""
    messages = {}
    client = MqttClient(CallbackAPIVersion.VERSION2)
    client.on_message = lambda _client, _data, message: messages.update({message.topic: message})
    client.username_pw_set(USER, PASSWORD)
    client.connect("127.0.0.1", port)
    client.subscribe("#")
    client.loop_start()
    try:
        yield messages
    finally:
        client.disconnect()
        client.loop_stop()


@contextmanager
def run_non_mqtt_server(reply):
    """Yield the port of a server that answers with `reply` and disconnects, or never answers if `reply` is None."""

    class ReplyHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                while self.request.recv(1024):
                    if reply is not None:
                        return self.request.sendall(reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ReplyHandler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def wait_for_message(messages, topic, text):
    wait_until(lambda: topic in messages and text in messages[topic].payload.decode())


def get_sensors(messages):
    topics = [topic for topic in list(messages) if topic.startswith("homeassistant/")]
    return {topic: json.loads(messages[topic].payload) for topic in topics}


def get_mqtt_status(server):
    return server.get_json("/healthz")["mqtt"]


def render_sensor_state(sensor, payload):
    return jinja2.Template(sensor["value_template"]).render(value_json=payload)


@pytest.mark.slow
def test_late_subscriber_gets_the_retained_state_and_a_killed_server_leaves_its_will(
    bundle_directory, tmp_path, port, broker_url, still_video
):
    state_topic = "shop/cameras/door/regions/frame"
    label = "a/#+ {{ 1 }}"
    options = ["--camera", f"door={still_video}", "--mqtt", broker_url]
    with run_broker(port, tmp_path), run_serve_command(bundle_directory, *options) as server:
        with subscribe_to_all_topics(port) as messages:
            wait_for_message(messages, state_topic, "fig")
            server.send_request("PATCH", "/v1/classes", label="fig", to=label)
            wait_for_message(messages, state_topic, label)
            wait_for_message(messages, "shop/cameras/door/status", "online")
        with subscribe_to_all_topics(port) as messages:
            ((topic, sensor),) = wait_until(lambda: get_sensors(messages)).items()
            assert topic == f"homeassistant/sensor/{sensor['unique_id']}/config"
            for availability in sensor["availability"]:
                wait_for_message(messages, availability["topic"], "online")
            wait_for_message(messages, sensor["state_topic"], label)
            prediction = json.loads(messages[state_topic].payload)
            assert messages[state_topic].retain
            assert 0.5 < prediction["confidence"] <= 1
            assert render_sensor_state(sensor, prediction) == label
            server.process.kill()
            wait_for_message(messages, "shop/status", "offline")


@pytest.mark.slow
def test_restarted_broker_gets_the_retained_state_again_and_health_follows_the_connection(
    bundle_directory, tmp_path, port, broker_url, still_video
):
    with run_server(bundle_directory, Camera(still_video, repeat=True), mqtt=broker_url) as server:
        for _ in range(2):
            wait_until(lambda: get_mqtt_status(server)["code"] in ("mqtt_unreachable", "mqtt_disconnected"))
            assert server.get_json("/healthz")["status"] == "degraded"
            with run_broker(port, tmp_path), subscribe_to_all_topics(port) as messages:
                wait_for_message(messages, "shop/cameras/camera/regions/frame", "fig")
                wait_for_message(messages, "shop/status", "online")
                assert get_mqtt_status(server)["connected"]


@pytest.mark.slow
def test_verdicts_are_not_retained_and_a_late_subscriber_gets_the_counts(bundle_directory, tmp_path, port, broker_url):
    frames = videos.render_frames(videos.GROUNDS["dark"](), [videos.make_crossing_object("fig", 0.4, 1 / 3)], 1.2)
    camera = Camera(videos.write_video(tmp_path / "belt.avi", frames), find=True, repeat=True)
    verdict_topic = "shop/cameras/camera/verdicts"
    counts_topic = "shop/cameras/camera/regions/frame/counts"
    with run_broker(port, tmp_path), subscribe_to_all_topics(port) as early_messages, ExitStack() as stack:
        stack.enter_context(run_server(bundle_directory, camera, mqtt=broker_url))
        wait_for_message(early_messages, verdict_topic, "confidence")
        camera.close()
        messages = stack.enter_context(subscribe_to_all_topics(port))
        wait_for_message(messages, counts_topic, "confidence")
        wait_until(lambda: len(get_sensors(messages)) == 2)
        counts = json.loads(messages[counts_topic].payload)
        states = {render_sensor_state(sensor, counts) for sensor in get_sensors(messages).values()}
        assert states == {str(counts["total"]), str(counts["last"]["label"])}
        assert not (verdict_topic in messages and messages[verdict_topic].retain)


def test_a_renamed_region_keeps_its_sensors_and_camera_events_are_published(
    bundle_directory, tmp_path, port, broker_url, still_video
):
    box = (0, 0, 32, 32)
    camera = Camera(still_video, regions={"old": box}, find=True, repeat=True)
    topic = "shop/cameras/camera"
    with (
        run_broker(port, tmp_path),
        subscribe_to_all_topics(port) as messages,
        run_server(bundle_directory, camera, mqtt=broker_url) as server,
    ):
        wait_for_message(messages, f"{topic}/regions/old/counts", "since")
        wait_for_message(messages, f"{topic}/moved", "false")
        sensor_topics = get_sensors(messages).keys()
        body = json.dumps({"regions": {"entrée": box}, "renamed": {"entrée": "old"}})
        server.send_request("PUT", "/v1/cameras/camera/layout", body, headers={"Content-Type": "application/json"})
        server.application.events.publish_transient("camera_moved", {"camera": "camera"})
        wait_for_message(messages, f"{topic}/events", "camera_moved")
        assert messages[f"{topic}/regions/old/counts"].payload == b""
        assert get_sensors(messages).keys() == sensor_topics
        assert {sensor["state_topic"] for sensor in get_sensors(messages).values()} == {
            f"{topic}/regions/entrée/counts"
        }


def test_half_open_connection_leaves_no_late_will(bundle_directory, tmp_path, port, broker_url, monkeypatch):
    connections = []
    create_connection = socket.create_connection

    def record_connection(*arguments, **options):
        connections.append(create_connection(*arguments, **options))
        return connections[-1]

    with run_broker(port, tmp_path), subscribe_to_all_topics(port) as messages:
        monkeypatch.setattr(socket, "create_connection", record_connection)
        with run_server(bundle_directory, mqtt=broker_url) as server:
            wait_for_message(messages, "shop/status", "online")
            with connections[0].dup() as old_connection:  # The duplicate keeps it open for the broker.
                messages.clear()
                old_connection.shutdown(socket.SHUT_RD)
                wait_for_message(messages, "shop/status", "online")
            for label in ("kiwi", "lime"):  # By the second message, the broker has seen the old connection close.
                server.post_json("/v1/examples", make_png(label), label=label)
                wait_for_message(messages, "shop/classes", label)
            assert messages["shop/status"].payload == b"online"


def test_online_status_is_repeated_to_overwrite_a_late_will(bundle_directory, tmp_path, port, broker_url, monkeypatch):
    monkeypatch.setattr("cil.runtime.server.mqtt.CHECK_INTERVAL_SECONDS", 0.1)
    with (
        run_broker(port, tmp_path),
        subscribe_to_all_topics(port) as messages,
        run_server(bundle_directory, mqtt=broker_url),
    ):
        wait_for_message(messages, "shop/status", "online")
        messages.clear()
        wait_for_message(messages, "shop/status", "online")


def test_clean_shutdown_publishes_offline(bundle_directory, tmp_path, port, broker_url):
    with run_broker(port, tmp_path), subscribe_to_all_topics(port) as messages:
        with run_server(bundle_directory, mqtt=broker_url):
            wait_for_message(messages, "shop/status", "online")
        wait_for_message(messages, "shop/status", "offline")


def test_servers_with_one_host_name_do_not_disconnect_each_other(bundle_directory, tmp_path, port, broker_url):
    url = broker_url.removesuffix("/shop")
    log_path = tmp_path / "broker.log"
    with (
        run_broker(port, tmp_path),
        run_server(bundle_directory, mqtt=url) as first_server,
        run_server(bundle_directory, mqtt=url) as second_server,
    ):
        wait_until(lambda: log_path.read_text().count("New client connected") >= 2)
        assert "already connected" not in log_path.read_text()
        wait_until(lambda: get_mqtt_status(first_server)["connected"] and get_mqtt_status(second_server)["connected"])
        assert get_mqtt_status(first_server)["client_id"] != get_mqtt_status(second_server)["client_id"]


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(b"\x15\x03\x03\x00\x02\x02\x46", id="TLS alert"),
        pytest.param(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n" * 3, id="WebSocket"),
        pytest.param(b"", id="disconnection"),
        pytest.param(None, id="no answer"),
    ],
)
def test_port_of_another_protocol_is_logged_and_reported_in_health(bundle_directory, monkeypatch, caplog, reply):
    monkeypatch.setattr("cil.runtime.server.mqtt.CHECK_INTERVAL_SECONDS", 0.1, raising=False)
    with run_non_mqtt_server(reply) as port, run_server(bundle_directory, mqtt=f"mqtt://127.0.0.1:{port}") as server:
        assert server.get_json("/healthz")["status"] == "degraded"
        wait_until(lambda: get_mqtt_status(server)["code"] == "mqtt_handshake_failed")
        assert [record.code for record in caplog.records if record.name == "cil"] == ["mqtt_handshake_failed"]


def test_wrong_password_is_reported_and_not_revealed(bundle_directory, tmp_path, port, caplog):
    url = f"mqtt://cil:hunter2@127.0.0.1:{port}"
    with run_broker(port, tmp_path), run_server(bundle_directory, mqtt=url) as server:
        wait_until(lambda: get_mqtt_status(server)["code"] == "mqtt_refused")
        assert "hunter2" not in server.send_request("GET", "/healthz").text
    assert [record.code for record in caplog.records if record.name == "cil"] == ["mqtt_refused"]
    assert "hunter2" not in caplog.text
