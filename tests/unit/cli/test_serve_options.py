"""Validation and parsing of the options of `cil serve`."""

import pytest

from cil.cli.camera_options import parse_cameras


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_text"),
    [
        (["--host", ""], 2, "host is empty"),
        (["--token", "short"], 2, "16 or more"),
        (["--key", "key.pem"], 2, "--certificate"),
        (["--rate", "2"], 2, "Add --camera"),
        (["--camera", "0", "--gate", "door=0"], 2, "'camera1'"),
        (["--camera", "0", "--find-on", "door"], 2, "'camera1'"),
        (["--camera", "0", "--region", "1,2,3,4"], 2, "NAME=X1"),
        (["--camera", "a=0", "--camera", "a=1"], 2, "same name"),
        (["--camera", "0", "--capture-size", "wide"], 2, "WxH"),
        (["--camera", "missing.mp4"], 1, "missing.mp4"),
        (["--mqtt", "mqtt://user:hunter2#@localhost"], 1, "Percent-encode"),
        (["--port", "0"], 1, "no bundle"),
    ],
)
def test_invalid_options_are_refused(run_cli, tmp_path, monkeypatch, options, exit_code, expected_text):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    message = run_cli("serve", tmp_path / "missing", *options, exit_code=exit_code).stderr
    assert expected_text in message
    assert "hunter2" not in message


def test_option_applies_to_the_camera_that_it_names_or_else_to_all():
    sources = ["door=rtsp://camera.invalid/a?b=c", "1"]
    door, other = parse_cameras(sources, ["door/mat=1,2,30,40"], {}, rate=["door=2", "9"], smoothing=["5"])
    assert (door.name, door.rate, door.smoothing, door.regions) == ("door", 2, 5, {"mat": (1, 2, 30, 40)})
    assert (other.name, other.rate, other.smoothing, other.regions) == ("camera2", 9, 5, {"frame": None})
