"""`make demo`: train and export; then, without torch, classify, add a class, and watch a conveyor belt.

Usage: python examples/demo.py [DATA]

DATA is a directory with one subdirectory of images for each class. Without it, the images are random crops of five
photos in the scikit-image package. The demo writes to demo/, and replaces the output of an earlier run.
"""

import json
import shlex
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

OUTPUT_DIRECTORY = Path("demo")
TRAIN_DIRECTORY = OUTPUT_DIRECTORY / "train"
TEST_DIRECTORY = OUTPUT_DIRECTORY / "test"
NEW_CLASS_DIRECTORY = OUTPUT_DIRECTORY / "new"
RUN_DIRECTORY = OUTPUT_DIRECTORY / "run"
BUNDLE_DIRECTORY = OUTPUT_DIRECTORY / "bundle"
STATE_PATH = OUTPUT_DIRECTORY / "bundle.state.db"

# These files are in scikit-image's wheel. They are read directly, so nothing can be downloaded.
PHOTO_BY_LABEL = {
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "coins": "coins.png",
    "rocket": "rocket.jpg",
}
SAMPLE_NEW_LABEL = "rocket"
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pnm", ".webp", ".tif", ".tiff",
    ".avif", ".heic", ".heif", ".hif",
}  # fmt: skip

CLI_SCRIPT = "from cil.cli.main import main; main()"
BLOCK_TORCH_SCRIPT = "import sys; sys.modules['torch'] = None"  # Any import of torch then fails.

VIDEO_WIDTH = 640
VIDEO_HEIGHT = 360
FRAME_RATE = 25
OBJECT_SIZE = 170  # pixels
OBJECT_SPACING = 480  # pixels
BELT_SPEED = 16  # pixels per frame


def make_class_directory(parent, label):
    """Create the directory `parent/label`, and return it."""
    directory = parent / label
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def make_random_crop(photo, rng, is_test):
    """Return a random crop of `photo`. If `is_test`, it is also mirrored, rotated and changed in brightness."""
    if is_test:
        photo = ImageOps.mirror(photo).rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC)
        photo = ImageEnhance.Brightness(photo).enhance(rng.uniform(0.7, 1.2))
    size = np.array(photo.size) * rng.uniform(0.6, 0.85)
    top_left = (photo.size - size) * rng.uniform(0.15, 0.85, 2)
    return photo.crop((*top_left, *(top_left + size)))


def write_sample_dataset():
    """Write eight training and three test crops of each photo, and return the label to add on the device."""
    rng = np.random.default_rng(0)
    for label, file_name in PHOTO_BY_LABEL.items():
        with files("skimage").joinpath("data").joinpath(file_name).open("rb") as file:
            photo = Image.open(file).convert("RGB")
        train_directory = NEW_CLASS_DIRECTORY if label == SAMPLE_NEW_LABEL else TRAIN_DIRECTORY
        for parent, image_count in ((train_directory, 8), (TEST_DIRECTORY, 3)):
            for index in range(image_count):
                crop = make_random_crop(photo, rng, is_test=parent == TEST_DIRECTORY)
                crop.save(make_class_directory(parent, label) / f"{index}.jpg")
    return SAMPLE_NEW_LABEL


def find_class_images(data_directory):
    """Return the image paths below `data_directory` by class, or exit if the demo cannot use them."""
    if data_directory.resolve().is_relative_to(OUTPUT_DIRECTORY.resolve()):
        sys.exit(f"Error: {data_directory} is inside {OUTPUT_DIRECTORY}/, which the demo replaces. Move it elsewhere.")
    if not data_directory.is_dir():
        sys.exit(f"Error: {data_directory} is not a directory.")
    paths_by_label = {}
    for class_directory in sorted(data_directory.glob("[!.]*")):
        paths = sorted(path for path in class_directory.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
        if paths:
            paths_by_label[class_directory.name] = paths
    if len(paths_by_label) < 2 or all(len(paths) < 2 for paths in paths_by_label.values()):
        sys.exit(f"Error: {data_directory} needs two or more class directories, with two or more images in each.")
    return paths_by_label


def link_user_dataset(paths_by_label):
    """Split the user's images with symbolic links, and return the label to add on the device.

    Every fourth image of a class is a test image. The last class that has one is left out of the training set.
    """
    new_label = max(label for label, paths in paths_by_label.items() if len(paths) > 1)
    for label, paths in paths_by_label.items():
        train_directory = NEW_CLASS_DIRECTORY if label == new_label else TRAIN_DIRECTORY
        for index, path in enumerate(paths):
            parent = TEST_DIRECTORY if index % 4 == 1 else train_directory
            (make_class_directory(parent, label) / f"{index}-{path.name}").symlink_to(path.resolve())
    return new_label


def read_object_images(paths):
    """Return each readable image of `paths` as a square BGR array, by the name of its class directory."""
    images = {}
    for path in paths:
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR) if path.stat().st_size else None
        if image is not None:
            images[path.parent.name] = cv2.resize(image, (OBJECT_SIZE, OBJECT_SIZE), interpolation=cv2.INTER_AREA)
    return images


def write_belt_video(images, path):
    """Write a video to `path` of a conveyor belt that is empty for a second, and then carries `images` across."""
    first_left = VIDEO_WIDTH + FRAME_RATE * BELT_SPEED
    strip_width = first_left + OBJECT_SPACING * len(images) + VIDEO_WIDTH
    strip = np.zeros((OBJECT_SIZE, strip_width, 3), np.uint8)
    is_object_column = np.zeros(strip_width, bool)
    for index, image in enumerate(images):
        left = first_left + OBJECT_SPACING * index
        strip[:, left : left + OBJECT_SIZE] = image
        is_object_column[left : left + OBJECT_SIZE] = True

    texture = np.random.default_rng(0).normal((150, 120, 40), 3, (9, 16, 3))
    background = cv2.resize(texture, (VIDEO_WIDTH, VIDEO_HEIGHT)).astype(np.uint8)
    top = (VIDEO_HEIGHT - OBJECT_SIZE) // 2
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), FRAME_RATE, (VIDEO_WIDTH, VIDEO_HEIGHT))
    for left in range(0, strip_width - VIDEO_WIDTH, BELT_SPEED):
        frame = background.copy()
        visible = slice(left, left + VIDEO_WIDTH)
        np.copyto(frame[top : top + OBJECT_SIZE], strip[:, visible], where=is_object_column[visible, None])
        writer.write(frame)
    writer.release()


def run_cil(*arguments, allow_torch=False, echo=True):
    """Run a `cil` command, or exit if it fails.

    Args:
        *arguments: The command line after `cil`.
        allow_torch: Whether the command may import torch.
        echo: Whether to print the command and its output.

    Returns:
        The command's stdout.
    """
    arguments = list(map(str, arguments))
    script = CLI_SCRIPT if allow_torch else f"{BLOCK_TORCH_SCRIPT}; {CLI_SCRIPT}"
    if echo:
        print(f"$ cil {shlex.join(arguments)}", flush=True)
    process = subprocess.run([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True)
    if echo:
        print(process.stdout, flush=True)
    # A command that has only skipped some unreadable images exits with 1 too, but prints its result.
    has_result = bool(process.stdout) and not process.stdout.startswith('{"error"')
    if process.returncode and not has_result:
        sys.exit(process.returncode)
    return process.stdout


def remove_previous_output():
    """Delete the data, the run, the bundle and the state of an earlier demo."""
    for directory in (TRAIN_DIRECTORY, TEST_DIRECTORY, NEW_CLASS_DIRECTORY, RUN_DIRECTORY, BUNDLE_DIRECTORY):
        shutil.rmtree(directory, ignore_errors=True)
    STATE_PATH.unlink(missing_ok=True)


def main():
    """Run the demo, on the directory in the first command-line argument if there is one."""
    user_images = find_class_images(Path(sys.argv[1])) if len(sys.argv) > 1 else None
    remove_previous_output()
    new_label = link_user_dataset(user_images) if user_images else write_sample_dataset()
    test_images = {directory.name: sorted(directory.iterdir()) for directory in sorted(TEST_DIRECTORY.iterdir())}
    new_class_images = test_images.pop(new_label)
    known_class_images = [paths[0] for paths in test_images.values()]

    print(f"1. On the host: train on every class except {new_label!r}, and export a bundle.\n")
    run_cil("train", TRAIN_DIRECTORY, "--out", RUN_DIRECTORY, allow_torch=True)
    run_cil("export", RUN_DIRECTORY, "--out", BUNDLE_DIRECTORY, allow_torch=True)

    print(f"2. On the device, without torch: classify new images. There is no class {new_label!r} yet.")
    print("Each line has the path, the label, the score and the confidence.\n")
    run_cil("classify", BUNDLE_DIRECTORY, *known_class_images[:6], new_class_images[0])

    print(f"3. Still without torch: add the class {new_label!r}, and classify again.\n")
    run_cil("add", BUNDLE_DIRECTORY, "--from", NEW_CLASS_DIRECTORY)
    run_cil("classify", BUNDLE_DIRECTORY, *new_class_images[:3])
    report_path = OUTPUT_DIRECTORY / "report.html"
    output = run_cil("eval", BUNDLE_DIRECTORY, TEST_DIRECTORY, "--json", "--report", report_path, echo=False)
    metrics = json.loads(output)
    correct_count = round((metrics["accuracy"] or 0) * metrics["pictures"])
    print(f"{correct_count} of {metrics['pictures']} test images are correct. {report_path} has the details.")
    if not user_images:
        print("They are crops of the same five photos, so this is a demonstration, not a measure of accuracy.")

    object_images = read_object_images([*known_class_images[:4], new_class_images[0]])
    video_path = OUTPUT_DIRECTORY / "belt.mp4"
    annotated_path = OUTPUT_DIRECTORY / "belt-labelled.mp4"
    write_belt_video(list(object_images.values()), video_path)
    print(f"\n4. A camera, simulated by a video of a conveyor belt that carries: {', '.join(object_images)}.")
    print("Each object is detected, tracked and classified once.\n")
    run_cil("watch", BUNDLE_DIRECTORY, video_path, "--find", "--annotate", annotated_path)
    print(f"{annotated_path} shows the boxes and the labels.")
    print("To watch the camera and add classes in a browser, run this, and open the address that it prints:")
    print(f"  .venv/bin/cil serve {BUNDLE_DIRECTORY} --camera {video_path} --find     (for a webcam: --camera 0)")


if __name__ == "__main__":
    main()
