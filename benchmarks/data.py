"""Data set readers against directories of crops, the scaling of the COCO reader, and sensor images against 8 bits."""

import csv
import hashlib
import io
import json
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml
from common import create_parser, get_examples, read_classes, select_parts, suppress_new_state_warning
from PIL import Image, ImageDraw, ImageOps

from cil.runtime import Classifier, evaluate
from cil.runtime.datasets.discovery import load_samples
from cil.runtime.images.loader import decode_samples


class Annotation(NamedTuple):
    """One labeled box, `(x1, y1, x2, y2)`, in an image of `image_size`, `(width, height)`."""

    path: Path
    image_size: tuple
    label: str
    box: list


def parse_voc(root):
    """Yield the annotations of the train split at `root`, parsed independently of the reader under test."""
    for name in (root / "ImageSets/Main/train.txt").read_text().split():
        path = root / f"JPEGImages/{name}.jpg"
        for element in ElementTree.parse(root / f"Annotations/{name}.xml").iter("object"):
            box = [int(element.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
            yield Annotation(path, Image.open(path).size, element.findtext("name"), box)


def parse_yolo(root):
    """Yield the annotations of the train split at `root`, parsed independently of the reader under test."""
    class_names = yaml.safe_load((root / "data.yaml").read_text())["names"]
    for path in sorted((root / "images/train").iterdir()):
        image_size = ImageOps.exif_transpose(Image.open(path)).size
        for line in (root / f"labels/train/{path.stem}.txt").read_text().splitlines():
            class_index, *values = map(float, line.split())
            points = np.reshape(values, (-1, 2))
            if len(points) == 2:  # A box, as opposed to a polygon.
                center, size = points
                points = np.array([center - size / 2, center + size / 2])
            corners = np.clip([points.min(0), points.max(0)], 0, 1) * image_size
            box = [round(value) for value in corners.ravel().tolist()]
            yield Annotation(path, image_size, class_names[int(class_index)], box)


def write_coco(path, annotations):
    """Write `annotations` to `path` in the COCO format, and return `path`."""
    image_sizes = {str(annotation.path): annotation.image_size for annotation in annotations}
    document = {
        "images": [
            {"id": name, "file_name": name, "width": width, "height": height}
            for name, (width, height) in image_sizes.items()
        ],
        "categories": [{"id": label, "name": label} for label in {annotation.label for annotation in annotations}],
        "annotations": [
            {"image_id": str(image_path), "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for image_path, _, label, (x1, y1, x2, y2) in annotations
        ],
    }
    path.write_text(json.dumps(document))
    return path


def write_csv(path, annotations):
    """Write `annotations` to `path` as a table, and return `path`."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "x1", "y1", "x2", "y2"])
        writer.writerows([annotation.path, annotation.label, *annotation.box] for annotation in annotations)
    return path


def write_crops(directory, annotations):
    """Write the crop of each of `annotations` to `directory/LABEL/INDEX.png`, and return `directory`."""
    image_path = image = None
    for index, annotation in enumerate(annotations):
        if annotation.path != image_path:
            image_path = annotation.path
            image = ImageOps.exif_transpose(Image.open(image_path))
        (directory / annotation.label).mkdir(parents=True, exist_ok=True)
        image.crop(annotation.box).save(directory / annotation.label / f"{index:05}.png", compress_level=0)
    return directory


def read_and_classify(bundle, state_path, dataset):
    """Return the sorted (pixel digest, label) of each example in `dataset`, and predictions for up to 20 of them."""
    with Classifier.load(bundle, state_path, threads=1) as classifier:
        samples, _ = load_samples(dataset, split="train")
        rows = [
            ((hashlib.sha256(decoded.pixels).digest(), decoded.label), decoded.sample)
            for decoded in decode_samples(samples, classifier.bundle.spec, lambda *_: True, None)
        ]
        rows.sort(key=lambda row: row[0])
        samples = [sample for _, sample in rows]
        train_count = min(20, len(samples) // 2)
        classifier.add_folder(samples[:train_count])
        outcomes = evaluate(classifier, samples[train_count : 2 * train_count]).outcomes
    return [key for key, _ in rows], [outcome.prediction for outcome in outcomes]


def measure_formats(arguments, scratch_directory):
    """Whether VOC, YOLO, COCO and CSV give the same pixels and predictions as their crops. Needs --voc or --yolo."""
    for name, root, parse_annotations in (("voc", arguments.voc, parse_voc), ("yolo", arguments.yolo, parse_yolo)):
        if root is None:
            print(f"{name}: skipped, because --{name} is not given")
            continue
        annotations = [
            item
            for item in parse_annotations(root.absolute())
            if item.box[0] < item.box[2] and item.box[1] < item.box[3]
        ]
        crop_directory = write_crops(scratch_directory / f"{name}-crops", annotations)
        expected_keys, expected_predictions = read_and_classify(
            arguments.bundle, scratch_directory / f"{name}.db", crop_directory
        )
        datasets = {
            name: root,
            f"{name} as COCO": write_coco(scratch_directory / f"{name}.json", annotations),
            f"{name} as CSV": write_csv(scratch_directory / f"{name}.csv", annotations),
        }
        for title, dataset in datasets.items():
            keys, predictions = read_and_classify(arguments.bundle, scratch_directory / f"{title}-read.db", dataset)
            pairs = list(zip(predictions, expected_predictions, strict=True))
            print(
                f"{title}: {len(keys)} examples; same pixels: {keys == expected_keys}; "
                f"same labels: {all(actual.label == expected.label for actual, expected in pairs)}; "
                f"largest score difference: {max(abs(actual.score - expected.score) for actual, expected in pairs):.1g}"
            )


def measure_coco_scaling(arguments, scratch_directory):
    """The CPU time and the peak memory of reading COCO files with ten boxes an image."""
    for index in range(max(arguments.boxes) // 10):
        Image.new("RGB", (64, 64)).save(scratch_directory / f"{index}.jpg")
    for box_count in arguments.boxes:
        annotations = [
            Annotation(f"{index % (box_count // 10)}.jpg", (64, 64), f"class {index % 80}", (index % 30, 5, 40, 50))
            for index in range(box_count)
        ]
        path = write_coco(scratch_directory / f"{box_count}.json", annotations)
        start_time = time.process_time()
        sample_count = len(load_samples(path)[0])
        seconds = time.process_time() - start_time
        tracemalloc.start()
        load_samples(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"{sample_count} boxes: {seconds:.2f} s of CPU time, peak {peak_bytes / 1e6:.0f} MB")


def generate_depth_maps(images_per_class, rng):
    """Return (depth map, label) pairs, in millimeters: a noisy polygon 60 mm high, on a floor 800 mm away."""
    pairs = []
    for side_count in (3, 4, 5, 40):
        for _ in range(images_per_class):
            heights = Image.new("L", (128, 128))
            circle = (*rng.uniform(44, 84, 2), rng.uniform(18, 36))
            ImageDraw.Draw(heights).regular_polygon(circle, side_count, rng.uniform(0, 360), fill=60)
            depths = 800 - np.asarray(heights, float) + rng.normal(0, 2, (128, 128))
            pairs.append((depths.round().astype(np.uint16), f"{side_count} sides"))
    return pairs


def scale_depth_to_8_bits(depths):
    """Return `depths` as uint8, with 730 to 810 mm mapped to the full range."""
    return ((depths.clip(730, 810) - 730) * (255 / 80)).astype(np.uint8)


def load_grayscale(path):
    """Return the image at `path` as an 8-bit grayscale array."""
    return np.asarray(Image.open(path).convert("L"))


def encode_12_bit_png(path):
    """Return the image at `path` as a 16-bit grayscale PNG that uses only 12 bits."""
    buffer = io.BytesIO()
    Image.fromarray(load_grayscale(path).astype(np.uint16) << 4).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def measure_sensors(arguments, scratch_directory):
    """The accuracy on raw depth maps and, with --grocery, on 12-bit images, against their 8-bit versions."""

    def print_accuracy(name, convert_image, train, test):
        with Classifier.load(arguments.bundle, scratch_directory / f"{name}.db", threads=1) as classifier:
            classifier.add_folder([(convert_image(image), None, label) for image, label in train])
            metrics = evaluate(classifier, ((convert_image(image), None, label) for image, label in test)).figures()
            print(f"{name}: {metrics['accuracy']:.1%} of {metrics['pictures']}, range {classifier.sensor_range}")

    rng = np.random.default_rng(0)
    train = generate_depth_maps(5, rng)
    test = generate_depth_maps(25, rng)
    print_accuracy("depth, 8 bits", scale_depth_to_8_bits, train, test)
    print_accuracy("depth, millimeters", np.asarray, train, test)
    if arguments.grocery is None:
        print("grocery: skipped, because --grocery is not given")
        return
    train = [(path, label) for label, paths in read_classes(arguments.grocery / "train").items() for path in paths[:3]]
    test = [(path, label) for path, _, label in get_examples(read_classes(arguments.grocery / "test"))]
    print_accuracy("grocery, 8-bit grayscale", load_grayscale, train, test)
    print_accuracy("grocery, 12-bit grayscale", encode_12_bit_png, train, test)


def main():
    """Run the selected parts."""
    parts = [measure_formats, measure_coco_scaling, measure_sensors]
    parser = create_parser(__doc__, parts)
    parser.add_argument("bundle", type=Path, help="an empty bundle; it is not changed")
    parser.add_argument("--voc", type=Path, help="a data set in the Pascal VOC layout")
    parser.add_argument("--yolo", type=Path, help="a data set in the YOLO layout")
    parser.add_argument("--grocery", type=Path, help="a directory with train/ and test/ class directories")
    parser.add_argument("--boxes", nargs="+", type=int, default=[25_000, 100_000], help="the sizes of the COCO files")
    arguments = parser.parse_args()
    suppress_new_state_warning()
    for measure_part in select_parts(parts, arguments.only).values():
        with tempfile.TemporaryDirectory() as directory:
            measure_part(arguments, Path(directory))


if __name__ == "__main__":
    main()
