"""Every operation through Python, the command line and HTTP, from small inputs to large ones.

Each cell is the total milliseconds of one call, one command with its startup, or one series of requests.
"""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

import cv2
import numpy as np
import requests
from common import (
    MOSAIC_TILE_SIZE,
    create_mosaic,
    create_parser,
    measure_seconds,
    populate_state,
    run_cil,
    run_server,
    select_parts,
    suppress_new_state_warning,
)

from cil.runtime import Classifier, audit, evaluate, suggest
from cil.runtime.camera import Camera
from cil.runtime.common.concurrency import get_cpu_count, iterate_batches
from cil.runtime.datasets.directories import find_images
from cil.runtime.store.bundle import Bundle

MAX_IMAGES_PER_REQUEST = 500
DEMO_PATH = Path(__file__).parents[1] / "examples/demo.py"


class Interfaces:
    """One bundle behind the three interfaces, each with its own copy of the state.

    Attributes:
        classifier: The Python interface.
    """

    def __init__(self, bundle, classifier, command_state, server):
        self.bundle = bundle
        self.classifier = classifier
        self.command_state = command_state
        self.server = server
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.headers.update(server.headers)

    def bind_command(self, command, *arguments):
        """Return a function that runs `cil command BUNDLE arguments`."""
        return partial(run_cil, command, self.bundle, *arguments, "--state", self.command_state)

    def bind_request(self, method, route, paths=(), **options):
        """Return a function that calls `send_request` with these arguments."""
        return partial(self.send_request, method, route, paths, **options)

    def send_request(self, method, route, paths=(), with_labels=False, **query):
        """Send the files at `paths` to /v1/`route` in as few requests as possible, and return the last response.

        With `with_labels`, the name of each file's directory is sent as its label.
        """
        for batch in iterate_batches(paths, MAX_IMAGES_PER_REQUEST) if paths else [[]]:
            if len(paths) == 1 and not with_labels:
                body = {"data": paths[0].read_bytes()}
            else:
                files = [("picture", (path.name, path.read_bytes())) for path in batch]
                labels = [path.parent.name for path in batch] if with_labels else []
                body = {"files": files, "data": {"label": labels}}
            response = self.session.request(method, f"{self.server.url}/v1/{route}", params=query, **body)
            response.raise_for_status()
        return response


class Workspace:
    """The command-line `arguments`, the source photos in random order, and a scratch `directory`."""

    def __init__(self, arguments, directory):
        self.arguments = arguments
        self.directory = directory
        paths = find_images([arguments.image_directory])
        self.photos = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]
        self.path_ids = count()

    def make_path(self, suffix=""):
        """Return an unused path in the scratch directory that ends in `suffix`."""
        return self.directory / f"{next(self.path_ids)}{suffix}"

    def write_dataset(self, image_count, photos=None):
        """Write `image_count` copies of `photos` as CLASS/IMAGE files, and return the directory and the paths."""
        directory = self.make_path()
        for index, photo in enumerate(islice(cycle(photos or self.photos), image_count)):
            path = directory / photo.parent.name / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photo.read_bytes() + str(path).encode())  # The trailing bytes make each hash unique.
        return directory, find_images([directory])

    @contextmanager
    def open_interfaces(self, class_count=0, example_count=0):
        """Yield `Interfaces` whose states have `example_count` synthetic examples of `class_count` classes."""
        bundle = self.arguments.bundle
        python_state, command_state, server_state = (self.make_path(".db") for _ in range(3))
        if class_count:
            populate_state(bundle, python_state, class_count, example_count or class_count)
            shutil.copyfile(python_state, command_state)
            shutil.copyfile(python_state, server_state)
        with Classifier.load(bundle, python_state) as classifier, run_server(bundle, "--state", server_state) as server:
            yield Interfaces(bundle, classifier, command_state, server)

    def print_row(self, title, python=None, command=None, http=None, repeats=1):
        """Print the median milliseconds of the functions `python`, `command` and `http`, or "-" for a missing one."""
        repeats = min(repeats, self.arguments.repeats or repeats)
        cells = []
        for function in (python, command, http):
            if function is None:
                cells.append("-")
            else:
                cells.append(f"{1e3 * np.median([measure_seconds(function) for _ in range(repeats)]):,.1f}")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def measure_batches(workspace):
    """Classifying and adding each number of --images. Evaluating and calibrating, for 100 images."""
    for image_count in workspace.arguments.images:
        directory, paths = workspace.write_dataset(image_count)
        with workspace.open_interfaces() as interfaces:
            classifier = interfaces.classifier
            workspace.print_row(
                f"classify {image_count:,}",
                partial(classifier.classify_many, paths),
                interfaces.bind_command("classify", directory),
                interfaces.bind_request("POST", "classify/many", paths),
                repeats=5 if image_count <= 10 else 1,
            )
            if image_count == 100:
                workspace.print_row(
                    f"eval {image_count:,}",
                    partial(evaluate, classifier, directory),
                    interfaces.bind_command("eval", directory),
                    interfaces.bind_request("POST", "evaluate", paths, with_labels=True),
                )
                workspace.print_row(
                    f"calibrate {image_count:,}",
                    partial(classifier.calibrate, directory, dry_run=True),
                    interfaces.bind_command("calibrate", directory, "--dry-run"),
                    interfaces.bind_request("POST", "calibration", paths, with_labels=True, dry_run=True),
                )
            workspace.print_row(
                f"add {image_count:,}",
                partial(classifier.add_folder, directory),
                interfaces.bind_command("add", "--from", directory),
                interfaces.bind_request("POST", "examples/labelled", paths, with_labels=True),
            )


def print_file_classification_row(workspace, interfaces, size, suffix, repeats, title_suffix=""):
    """Write one image file of `size`, (width, height), and print the time to classify it through `interfaces`."""
    width, height = size
    path = workspace.make_path(f".{suffix}")
    create_mosaic(workspace.photos, width, height).save(path, quality=90, compress_level=1)
    workspace.print_row(
        f"classify {width} x {height} {suffix}{title_suffix}",
        partial(interfaces.classifier.classify, path),
        interfaces.bind_command("classify", path),
        interfaces.bind_request("POST", "classify", [path]),
        repeats=repeats,
    )


def measure_resolutions(workspace):
    """Classifying one file, from 224 x 224 pixels to 48 megapixels."""
    jpeg_sizes = ((224, 224), (640, 480), (1920, 1080), (4000, 3000), (8000, 6000))
    with workspace.open_interfaces() as interfaces:
        for size, suffix in [*((size, "jpg") for size in jpeg_sizes), ((1920, 1080), "png")]:
            print_file_classification_row(workspace, interfaces, size, suffix, repeats=5)


def measure_contention(workspace):
    """Classifying one file while other processes keep half of the cores busy, as a detector would."""
    with workspace.open_interfaces() as interfaces, ExitStack() as stack:
        for _ in range(get_cpu_count() // 2):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        print_file_classification_row(
            workspace, interfaces, (640, 480), "jpg", repeats=19, title_suffix=", on busy cores"
        )


def measure_boxes(workspace):
    """Classifying a 1080p frame whole, and in 1 and 20 boxes."""
    frame = create_mosaic(workspace.photos, 1920, 1080)
    path = workspace.make_path(".jpg")
    frame.save(path, quality=90)
    array = np.asarray(frame)
    grid = [(left, top, left + 300, top + 260) for top in range(0, 1040, 260) for left in range(0, 1900, 380)]
    with workspace.open_interfaces() as interfaces:
        classifier = interfaces.classifier
        workspace.print_row("1080p array", partial(classifier.classify, array, bgr=True), repeats=19)
        for boxes in (grid[:1], grid):
            workspace.print_row(
                f"1080p array, {len(boxes)} boxes",
                partial(classifier.classify_boxes, array, boxes, bgr=True),
                repeats=9,
            )
            workspace.print_row(
                f"1080p jpg, {len(boxes)} boxes",
                partial(classifier.classify_boxes, path, boxes),
                http=interfaces.bind_request(
                    "POST", "classify/boxes", [path], box=[",".join(map(str, box)) for box in boxes]
                ),
                repeats=9,
            )


def measure_classes(workspace):
    """The basic operations, with each number of additional --classes."""
    for class_count in workspace.arguments.classes:
        directory, paths = workspace.write_dataset(5)
        with workspace.open_interfaces(class_count) as interfaces:
            classifier = interfaces.classifier
            bind_command = interfaces.bind_command
            bind_request = interfaces.bind_request
            operations = {
                "classify": (
                    partial(classifier.classify, paths[0]),
                    bind_command("classify", paths[0]),
                    bind_request("POST", "classify", paths[:1]),
                ),
                "list": (classifier.contents, bind_command("list"), bind_request("GET", "classes")),
                "add 5": (
                    partial(classifier.add, "a", paths),
                    bind_command("add", "a", directory),
                    bind_request("POST", "examples", paths, label="a"),
                ),
                "rename": (
                    partial(classifier.rename, "a", "b"),
                    bind_command("rename", "a", "b"),
                    bind_request("PATCH", "classes", label="a", to="b"),
                ),
                "remove": (
                    partial(classifier.remove, "b"),
                    bind_command("remove", "b"),
                    bind_request("DELETE", "classes", label="b"),
                ),
                "undo": (classifier.undo, bind_command("undo"), bind_request("POST", "undo")),
            }
            for name, functions in operations.items():
                repeats = 5 if name in ("classify", "list") else 1
                workspace.print_row(f"{name}, {class_count:,} more classes", *functions, repeats=repeats)


def measure_maintenance(workspace):
    """The operations that inspect and edit a state, with each number of --examples."""
    for example_count in workspace.arguments.examples:
        python_backup = workspace.make_path(".db")
        command_backup = workspace.make_path(".db")
        with workspace.open_interfaces(min(example_count // 5, 100), example_count) as interfaces:
            classifier = interfaces.classifier
            bind_command = interfaces.bind_command
            bind_request = interfaces.bind_request
            example_hash = classifier.examples("class 0")[0].hash
            operations = {
                "examples": (classifier.examples, bind_command("examples"), bind_request("GET", "examples")),
                "history": (classifier.history, bind_command("history"), bind_request("GET", "history")),
                "audit": (partial(audit, classifier), bind_command("audit"), bind_request("GET", "quality")),
                "join": (
                    partial(classifier.join, "class 0", "class 1"),
                    bind_command("join", "class 0", "class 1"),
                    bind_request("POST", "classes/join", label="class 0", into="class 1"),
                ),
                "undo": (classifier.undo, bind_command("undo"), bind_request("POST", "undo")),
                "redo": (classifier.redo, None, bind_request("POST", "redo")),
                "relabel": (None, None, bind_request("PATCH", "examples", example=example_hash, label="class 2")),
                "delete": (
                    partial(classifier.delete, example_hash),
                    bind_command("delete", example_hash),
                    bind_request("DELETE", "examples", example=example_hash),
                ),
                "backup": (
                    partial(classifier.backup, python_backup),
                    bind_command("backup", command_backup),
                    bind_request("GET", "backup"),
                ),
                "purge": (classifier.purge, bind_command("purge"), bind_request("POST", "purge")),
                "merge": (partial(classifier.merge, command_backup), bind_command("merge", python_backup)),
                "restore": (partial(classifier.restore, python_backup), bind_command("restore", command_backup)),
            }
            for name, functions in operations.items():
                workspace.print_row(f"{name}, {example_count:,} examples", *functions)


def write_coco_dataset(directory, paths):
    """Write the images at `paths` to `directory` as a COCO data set of mosaics, with twelve boxes each."""
    directory.mkdir()
    column_count, row_count = 4, 3
    width = column_count * MOSAIC_TILE_SIZE
    height = row_count * MOSAIC_TILE_SIZE
    labels = sorted({path.parent.name for path in paths})
    images = []
    annotations = []
    for image_id, tile_paths in enumerate(iterate_batches(paths, column_count * row_count)):
        create_mosaic(tile_paths, width, height).save(directory / f"{image_id}.jpg")
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": width, "height": height})
        for tile_index, path in enumerate(tile_paths):
            column, row = divmod(tile_index, row_count)
            box = [column * MOSAIC_TILE_SIZE, row * MOSAIC_TILE_SIZE, MOSAIC_TILE_SIZE, MOSAIC_TILE_SIZE]
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": image_id,
                    "category_id": labels.index(path.parent.name),
                    "bbox": box,
                }
            )
    categories = [{"id": index, "name": label} for index, label in enumerate(labels)]
    document = {"images": images, "categories": categories, "annotations": annotations}
    (directory / "_annotations.coco.json").write_text(json.dumps(document))


def add_through_upload(interfaces, paths):
    """Add the files at `paths` to one class through the upload routes of `interfaces`."""
    route = f"uploads/{interfaces.send_request('POST', 'uploads').json()['id']}"
    interfaces.send_request("POST", f"{route}/pictures", paths)
    interfaces.send_request("POST", f"{route}/examples", label="uploaded")


def measure_labeling(workspace):
    """Suggesting, comparing bundles, and adding a COCO set or an upload, for --images without the extremes."""
    image_counts = workspace.arguments.images
    for image_count in image_counts[1:-1] or image_counts:
        directory, paths = workspace.write_dataset(image_count)
        coco_directory = workspace.make_path()
        write_coco_dataset(coco_directory, paths)
        with workspace.open_interfaces(10) as interfaces:
            classifier = interfaces.classifier
            workspace.print_row(
                f"suggest from {image_count:,}",
                partial(suggest, classifier, paths),
                interfaces.bind_command("suggest", directory),
            )
            # Both sides use the bundle's default state, because a regression would make the command exit with 1.
            workspace.print_row(
                f"eval {image_count:,} --against",
                command=partial(run_cil, "eval", interfaces.bundle, directory, "--against", interfaces.bundle),
            )
            workspace.print_row(
                f"add {image_count:,} boxes of a COCO set",
                partial(classifier.add_folder, coco_directory),
                interfaces.bind_command("add", "--from", coco_directory),
            )
            workspace.print_row(
                f"add {image_count:,} as an upload", http=partial(add_through_upload, interfaces, paths)
            )


def process_video(classifier, video_path, find):
    """Run `classifier` over every frame of the video at `video_path`, with object detection if `find` is set."""
    with Camera(video_path, find=find, realtime=False) as camera:
        deque(camera.steps(classifier), maxlen=0)


def measure_videos(workspace):
    """The demo's conveyor video, with one object and with twenty."""
    demo = runpy.run_path(str(DEMO_PATH))
    with workspace.open_interfaces(10) as interfaces:
        for object_count in (1, 20):
            object_size = (demo["OBJECT_SIZE"], demo["OBJECT_SIZE"])
            object_images = [
                cv2.resize(cv2.imread(str(photo)), object_size) for photo in workspace.photos[:object_count]
            ]
            path = workspace.make_path(".mp4")
            demo["write_belt_video"](object_images, path)
            frames = f"{cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT):.0f} frames"
            workspace.print_row(
                f"watch {frames}",
                partial(process_video, interfaces.classifier, path, False),
                interfaces.bind_command("watch", path),
            )
            workspace.print_row(
                f"watch --find {frames}",
                partial(process_video, interfaces.classifier, path, True),
                interfaces.bind_command("watch", path, "--find"),
            )
            for command in ("classify", "suggest"):
                workspace.print_row(f"{command} a video of {frames}", command=interfaces.bind_command(command, path))


def measure_training(workspace):
    """Training and exporting with the bundle's encoder, on 200 images of ten classes. It runs only with --only."""
    labels = sorted({photo.parent.name for photo in workspace.photos})[:10]
    directory, _ = workspace.write_dataset(200, [photo for photo in workspace.photos if photo.parent.name in labels])
    encoder = Bundle(workspace.arguments.bundle).spec.encoder
    for options in ([], ["--adapt"]):
        run = workspace.make_path()
        title = " ".join(["train", *options])
        workspace.print_row(
            f"{title} 200", command=partial(run_cil, "train", directory, "--out", run, "--encoder", encoder, *options)
        )
        workspace.print_row(
            f"export after {title}",
            command=partial(run_cil, "export", run, "--out", workspace.make_path(), "--precision", "int8"),
        )


def main():
    """Print one Markdown table with the rows of the selected parts."""
    default_parts = [
        measure_batches,
        measure_resolutions,
        measure_contention,
        measure_boxes,
        measure_classes,
        measure_maintenance,
        measure_labeling,
        measure_videos,
    ]
    all_parts = [*default_parts, measure_training]
    parser = create_parser(__doc__, all_parts)
    parser.add_argument("bundle", type=Path, help="a trained bundle; neither it nor its state is changed")
    parser.add_argument("image_directory", type=Path, help="CLASS/IMAGE JPEG files of the bundle's classes")
    parser.add_argument("--images", nargs="+", type=int, default=[1, 10, 100, 1000, 10_000], help="batch sizes")
    parser.add_argument("--classes", nargs="+", type=int, default=[10, 1000, 10_000], help="class counts")
    parser.add_argument(
        "--examples", nargs="+", type=int, default=[50, 2000, 20_000], help="example counts, 15 or more"
    )
    parser.add_argument("--repeats", type=int, help="limit the repetitions of each cell")
    arguments = parser.parse_args()
    suppress_new_state_warning()
    print("| | Python | CLI | HTTP |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(arguments, Path(directory))
        for measure_part in select_parts(all_parts if arguments.only else default_parts, arguments.only).values():
            measure_part(workspace)


if __name__ == "__main__":
    main()
