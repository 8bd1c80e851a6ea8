"""The programs in examples/."""

import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rosbags.typesys import Stores, get_typestore

from cil.runtime import PictureError
from support import servers
from support.images import LABELS, make_image, write_dataset
from support.videos import GROUNDS, make_crossing_object, render_frames, write_video

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
HEIGHT = 40
WIDTH = 51
RGB = make_image("apple", 0)[:HEIGHT, :WIDTH]
ALPHA = np.full((HEIGHT, WIDTH, 1), 255, np.uint8)
GRAY_16_BIT = RGB[..., 1].astype(np.uint16) * 256 + 7


def load_example(file_name):
    """Run an example in this process, as a module other than `__main__`, and return its globals."""
    return runpy.run_path(str(EXAMPLES_DIRECTORY / file_name))


def run_example(file_name, *arguments):
    """Run an example as a subprocess, assert that it succeeds, and return its stdout."""
    command = [sys.executable, EXAMPLES_DIRECTORY / file_name, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


convert_image = load_example("ros2_images.py")["convert_image"]


@pytest.fixture(scope="module")
def make_ros_image():
    """A function that builds a sensor_msgs/Image, and passes it through ROS 2's serialization."""
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    type_name = "sensor_msgs/msg/Image"
    header = typestore.types["std_msgs/msg/Header"](typestore.types["builtin_interfaces/msg/Time"](1, 2), "camera")

    def make_message(encoding, pixels, padding=0, height=HEIGHT):
        rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(HEIGHT, -1), ((0, 0), (0, padding)))
        is_bigendian = int(pixels.dtype.byteorder == ">")
        message = typestore.types[type_name](header, height, WIDTH, encoding, is_bigendian, rows.shape[1], rows.ravel())
        return typestore.deserialize_cdr(typestore.serialize_cdr(message, type_name), type_name)

    return make_message


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize(
    ("encoding", "pixels", "expected"),
    [
        ("rgb8", RGB, RGB),
        ("bgr8", RGB[..., ::-1], RGB),
        ("rgba8", np.dstack([RGB, ALPHA]), RGB),
        ("bgra8", np.dstack([RGB[..., ::-1], ALPHA]), RGB),
        ("mono8", RGB[..., 1], RGB[..., 1]),
        ("mono16", GRAY_16_BIT.astype("<u2"), GRAY_16_BIT),
        ("mono16", GRAY_16_BIT.astype(">u2"), GRAY_16_BIT),
        ("16UC1", GRAY_16_BIT >> 4, GRAY_16_BIT >> 4),
        ("32FC1", GRAY_16_BIT.astype(">f4"), GRAY_16_BIT),
    ],
)
def test_ros_image_is_converted_without_loss(make_ros_image, encoding, pixels, expected, padding):
    converted, bgr = convert_image(make_ros_image(encoding, pixels, padding))
    assert converted.flags.c_contiguous
    np.testing.assert_array_equal(converted[..., ::-1] if bgr else converted, expected)


@pytest.mark.parametrize(("encoding", "red_pair"), [("yuv422_yuy2", [81, 90, 81, 240]), ("yuv422", [90, 81, 240, 81])])
def test_ros_yuv_image_is_converted_to_rgb(encoding, red_pair):
    message = SimpleNamespace(encoding=encoding, width=2, height=1, step=4, is_bigendian=0, data=bytes(red_pair))
    pixels, bgr = convert_image(message)
    assert not bgr
    np.testing.assert_allclose(pixels, [[[255, 0, 0]] * 2], atol=2)


def test_converted_ros_image_gets_the_prediction_of_the_original(make_ros_image, classifier):
    pixels, bgr = convert_image(make_ros_image("bgr8", RGB[..., ::-1], 3))
    assert classifier.classify(pixels, bgr=bgr) == classifier.classify(RGB)


def test_unsupported_ros_encoding_is_named(make_ros_image):
    with pytest.raises(PictureError, match="bayer_rggb8"):
        convert_image(make_ros_image("bayer_rggb8", RGB[..., 0]))


def test_ros_image_of_the_wrong_size_is_refused(make_ros_image):
    with pytest.raises(PictureError, match="51 x 41"):
        convert_image(make_ros_image("rgb8", RGB, height=HEIGHT + 1))


@pytest.mark.slow
def test_camera_example_prints_the_label_of_a_video(bundle_directory, tmp_path):
    video = servers.write_video(tmp_path / "date.avi", [make_image("date", 0)] * 5)
    assert run_example("camera.py", bundle_directory, video).split()[::2] == ["date"]


@pytest.mark.slow
def test_detector_example_prints_one_line_for_each_object(bundle_directory, tmp_path):
    frames = render_frames(GROUNDS["plain"](), [make_crossing_object("fig", 0.1, 0.5, size=48)], 0.8)
    video = write_video(tmp_path / "a.avi", frames)
    assert len(run_example("detector.py", bundle_directory, video).splitlines()) == 1


@pytest.mark.slow
def test_folder_example_trains_exports_evaluates_and_adds(tiny_encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cil.models.encoders.DEFAULT_ENCODER", tiny_encoder)
    write_dataset(Path("data/train"), LABELS[:2], range(3))
    write_dataset(Path("data/test"), LABELS[:2], range(3, 5))
    write_dataset(Path("new"), ["grape"], range(3))
    monkeypatch.setattr(sys, "argv", ["", "data", "new"])
    load_example("folder_to_device.py")
    assert capsys.readouterr().out == "Accuracy: 100%\nAdded 3 examples. The classes are: apple, bean, grape\n"


@pytest.mark.slow
def test_yolo_example_accepts_a_detector_result(bundle_directory, monkeypatch, capsys):
    import torch

    # The fake has the fields of Ultralytics' `Results`: a BGR frame, and boxes as a tensor.
    frame = np.hstack([make_image("apple", 0), make_image("bean", 0)])
    boxes = SimpleNamespace(xyxy=torch.tensor([[0, 0, 64, 64], [64, 0, 128, 64.0]]))
    result = SimpleNamespace(path="a.png", orig_img=frame[..., ::-1], boxes=boxes)
    monkeypatch.setitem(sys.modules, "ultralytics", SimpleNamespace(YOLO=lambda _: lambda *_, **__: [result]))
    monkeypatch.setattr(sys, "argv", ["", str(bundle_directory), "yolo.pt", "a.png"])
    load_example("yolo_boxes.py")
    assert [line.split("\t")[2] for line in capsys.readouterr().out.splitlines()] == ["apple", "bean"]


def test_demo_writes_its_sample_images_without_a_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo = load_example("demo.py")
    monkeypatch.setattr(socket, "socket", None)
    assert demo["write_sample_dataset"]() == "rocket"
    image_counts = {name: len(list(tmp_path.glob(f"demo/{name}/*/*.jpg"))) for name in ("train", "new", "test")}
    assert image_counts == {"train": 32, "new": 8, "test": 15}


def test_demo_splits_a_user_dataset(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo = load_example("demo.py")
    assert demo["link_user_dataset"](demo["find_class_images"](dataset_directory)) == "fig"
    image_counts = {name: len(list(tmp_path.glob(f"demo/{name}/*/*.png"))) for name in ("train", "new", "test")}
    assert image_counts == {"train": 30, "new": 6, "test": 12}


@pytest.mark.parametrize(
    ("directory", "expected_text"), [("demo/train", "demo replaces"), ("missing", "not a directory")]
)
def test_demo_refuses_an_unusable_directory_and_deletes_nothing(tmp_path, monkeypatch, directory, expected_text):
    monkeypatch.chdir(tmp_path)
    write_dataset(Path("demo/train"), LABELS[:2], range(2))
    monkeypatch.setattr(sys, "argv", ["", directory])
    with pytest.raises(SystemExit, match=expected_text):
        load_example("demo.py")["main"]()
    assert len(list(tmp_path.glob("demo/train/*/*.png"))) == 4
