"""A property test: a random data set, written from a known truth, gives that truth or an expected error.

Set CIL_LAYOUT_CASES to run more cases.
"""

import csv
import io
import json
import os
import random
import shutil
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import escape

import pytest
from PIL import Image

from cil.runtime import DataError
from cil.runtime.datasets.discovery import read_dataset

CASE_COUNT = int(os.environ.get("CIL_LAYOUT_CASES", "150"))
WIDTH = 80
HEIGHT = 50
LABELS = ["apple", "café", "no", "007", ".22 LR", "a, b", "R&D", "猫", "valid", "train", "it's"]
STEMS = ["1", "2", "3", "IMG 01", "é", "a.b", "50%", "test", "x_jpg.rf.0a1b"]
PREFIXES = ["", "./", "data/", "/home/me/set/", "C:\\Users\\me\\", "/data/local-files/?d=", "../../upload/1/"]


@dataclass
class Case:
    """A data set under construction.

    Attributes:
        truth: The (path, label, box) of each training example.
        allowed_errors: The codes of the errors that the noise justifies.
    """

    root: Path
    rng: random.Random
    labels: list[str]
    truth: list
    allowed_errors: set

    def write_bytes(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def write_text(self, name, text):
        encoding = self.rng.choices(["utf-8", "utf-8-sig", "utf-16", "cp1252"], [8, 4, 3, 1])[0]
        if encoding == "cp1252" and not text.isascii():
            self.allowed_errors |= {"annotation_file_not_utf8", "xml_invalid"}
            text += "é"  # Keeps the file invalid as UTF-8 after other characters are replaced.
        text = text.replace("\n", self.rng.choice(["\n", "\r\n"]))
        self.write_bytes(name, text.encode(encoding, "replace"))

    def write_image(self, name):
        return self.write_bytes(unicodedata.normalize(self.rng.choice(["NFC", "NFD"]), name), PNG)

    def generate_images(self, directory, split, has_boxes=True):
        """Write images, and yield the path and the (label, box) pairs of each."""
        for stem in self.rng.sample(STEMS, self.rng.randint(1, 4)):
            path = self.write_image(f"{directory}/{stem}.png")
            objects = [(self.rng.choice(self.labels), self.make_box()) for _ in range(self.rng.randint(1, 3))]
            if not has_boxes:
                objects = [(objects[0][0], None)]
            if split == "train":
                self.truth += [(path, label, box) for label, box in objects]
            yield path, objects

    def make_box(self):
        left = self.rng.randint(0, 40)
        top = self.rng.randint(0, 20)
        return left, top, left + self.rng.randint(5, 40), top + self.rng.randint(5, 30)

    def format_name(self, path, prefix):
        name = path.name if "upload" in prefix or self.rng.random() < 0.3 else path.relative_to(self.root).as_posix()
        name = unicodedata.normalize("NFC", name)
        if "\\" in prefix:
            name = name.replace("/", "\\")
        return prefix + (quote(name) if "?d=" in prefix else name)


def encode_png():
    stream = io.BytesIO()
    Image.new("L", (WIDTH, HEIGHT)).save(stream, "PNG")
    return stream.getvalue()


PNG = encode_png()


def write_class_directories(case, splits):
    if set(case.labels) & {"valid", "train"}:
        case.allowed_errors |= {"dataset_layout_ambiguous", "labels_not_found"}
    if set(case.labels) >= {"valid", "train"}:  # Two split names side by side are never read as classes.
        case.allowed_errors.add("dataset_nested")
    for split in splits:
        parent = split if len(splits) > 1 else "."
        for label in case.labels:
            for nesting in ["", "old/"][: case.rng.randint(1, 2)]:
                path = case.write_bytes(f"{parent}/{label}/{nesting}{case.rng.choice(STEMS)}.png", PNG)
                if split == "train":
                    case.truth.append((path, label, None))


def write_yolo(case, splits):
    template = case.rng.choice(["images/{}", "{}/images"])
    extra_values = case.rng.choice(["", " 0.9", " 0.9 7"])
    if extra_values == " 0.9 7":
        case.allowed_errors.add("yolo_rows_ambiguous")
    config = f"names: {json.dumps(case.labels, ensure_ascii=False)}\n"
    for split in splits:
        directory = template.format(split)
        names = []
        prefix = case.rng.choice(PREFIXES)
        for path, objects in case.generate_images(directory, split):
            names.append(case.format_name(path, prefix))
            rows = [
                f"{case.labels.index(label)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
                f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}{extra_values}\n"
                for label, (x1, y1, x2, y2) in objects
            ]
            case.write_text(f"{directory.replace('images', 'labels')}/{path.stem}.txt", "".join(rows))
        if case.rng.random() < 0.5:
            case.write_text(f"{split}.txt", "\n".join(names))
            config += f"{split}: {split}.txt\n"
        else:
            config += f"{split}: {case.rng.choice(['', '../', '/content/set/'])}{directory}\n"
    case.write_text("data.yaml", config)


def write_coco(case, splits):
    template = case.rng.choice(["images/{}", "{}2017", "{}"])
    for split in splits:
        prefix = case.rng.choice(PREFIXES)
        categories = [{"id": index, "name": label} for index, label in enumerate(case.labels)]
        coco = {"images": [], "categories": categories, "annotations": []}
        for image_id, (path, objects) in enumerate(case.generate_images(template.format(split), split)):
            coco["images"].append({"id": image_id, "file_name": case.format_name(path, prefix)})
            for label, (x1, y1, x2, y2) in objects:
                annotation = {"image_id": image_id, "category_id": case.labels.index(label)}
                coco["annotations"].append(annotation | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
                if case.rng.random() < 0.1:
                    coco["annotations"].append(annotation | {"bbox": []})
        case.write_text(f"annotations/instances_{split}.json", json.dumps(coco, ensure_ascii=False, indent=1))


def write_voc(case, splits):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    for split in splits:
        parent = split if len(splits) > 1 else "."
        for nesting in case.rng.sample([".", "day1", "day2"], 2):
            for path, objects in case.generate_images(f"{parent}/JPEGImages/{nesting}", split):
                body = "".join(template.format(escape(label), *box) for label, box in objects)
                text = f"<annotation>\n<filename>{path.name}</filename>{body}</annotation>"
                case.write_text(f"{parent}/Annotations/{nesting}/{path.stem}.xml", text)


def write_table(case, splits):
    has_boxes = case.rng.random() < 0.5
    path_column = case.rng.choice(["path", "img_name", "Image", "scan"])
    columns = ["id", path_column, case.rng.choice(["label", "choice"]), "split"]
    if has_boxes:
        columns += ["x1", "y1", "x2", "y2"]
    stream = io.StringIO()
    delimiter = case.rng.choice(",;\t")
    writer = csv.DictWriter(stream, case.rng.sample(columns, len(columns)), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    prefix = case.rng.choice(PREFIXES)
    for split in splits:
        for index, (path, objects) in enumerate(case.generate_images(f"images/{split}", split, has_boxes)):
            name = case.format_name(path, prefix)
            for label, box in objects:
                cells = index + 1, name, label, split, *(box or ())
                writer.writerow(dict(zip(columns, cells, strict=True)))
    case.write_text("labels.csv", stream.getvalue())


def check_case(root, seed):
    """Build and read one case, and return whether it gave the truth instead of an allowed error."""
    rng = random.Random(seed)
    case = Case(root, rng, rng.sample(LABELS, rng.randint(2, 4)), [], set())
    write_dataset = rng.choice([write_class_directories, write_yolo, write_coco, write_voc, write_table])
    write_dataset(case, ["train", "val", "test"][: rng.randint(1, 3)])
    directories = sorted({path.parent.relative_to(root) for path in root.rglob("*")})
    for name in rng.sample([".DS_Store", "._1.png", "README.txt", "Thumbs.db", "raw.dng", "notes.json"], 3):
        case.write_bytes(rng.choice(directories) / name, b"{}")
    try:
        dataset = read_dataset(root, "train")
    except DataError as error:
        assert error.code in case.allowed_errors, f"Seed {seed}: {error}"
        return False

    actual = [(sample.image, sample.label, sample.box and tuple(map(round, sample.box))) for sample in dataset.samples]
    assert sorted(actual) == sorted(case.truth), f"Seed {seed}"
    accounted = dataset.account.get_recorded_paths() | {str(sample.image) for sample in dataset.samples}
    assert {str(path) for path in root.rglob("*") if path.is_file()} <= accounted, f"Seed {seed}"
    assert "unlabeled_images_skipped" not in dataset.account.skipped, f"Seed {seed}"
    return True


@pytest.mark.slow
def test_random_data_set_gives_its_truth_or_an_expected_error(tmp_path):
    read_count = 0
    for seed in range(CASE_COUNT):
        read_count += check_case(tmp_path / "set", seed)
        shutil.rmtree(tmp_path / "set")
    print(f"{read_count} of {CASE_COUNT} cases gave the truth.")
    assert read_count > 0.7 * CASE_COUNT
