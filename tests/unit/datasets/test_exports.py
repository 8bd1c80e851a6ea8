"""Ambiguous layouts, the exports of labeling tools, and the report of `cil inspect`."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from cil.runtime import DataError
from cil.runtime.datasets.directories import build_skipped_file_warnings
from cil.runtime.datasets.discovery import load_samples

BATCHES = {"batch1/1.jpg": None, "batch2/2.jpg": None}
YOLO_ROW = "0 .5 .5 .5 .5"
YOLO_BOX = (20, 10, 60, 30)
POSE_FILES = {"images/train/1.jpg": None, "labels/train/1.txt": f"{YOLO_ROW} .4 .4 2 .6 .6 2"}
CVAT_YOLO_FILES = {
    "obj.names": "a",
    "train.txt": "data/obj_train_data/1.jpg",
    "obj_train_data/1.jpg": None,
    "obj_train_data/1.txt": YOLO_ROW,
}


def write_files(root, files):
    """Write each text or bytes value of `files`, or a red 80 x 40 image for None."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (80, 40), "red").save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def format_coco(file_name, *annotations, size=(80, 40)):
    image = {"id": 1, "file_name": file_name, "width": size[0], "height": size[1]}
    defaults = {"image_id": 1, "category_id": 1, "bbox": [20, 10, 40, 20]}
    annotations = [defaults | annotation for annotation in annotations or [{}]]
    return json.dumps({"images": [image], "categories": [{"id": 1, "name": "a"}], "annotations": annotations})


@pytest.mark.parametrize(
    ("files", "code"),
    [
        (dict.fromkeys(["valid/1.jpg", "valid/old/2.jpg", "invalid/3.jpg"]), "dataset_layout_ambiguous"),
        (dict.fromkeys(["valid/1.jpg", "valid/old/2.jpg", "train/3.jpg"]), "dataset_layout_ambiguous"),
        (dict.fromkeys(["apple/1.jpg", "pear/2.jpg", "test/apple/3.jpg"]), "dataset_layout_ambiguous"),
        (BATCHES | {"my.csv": "path,label\n1.jpg,café".encode("cp1252")}, "annotation_file_not_utf8"),
        (BATCHES | {"my.csv": "path,label\n1.jpg,a,b"}, "csv_too_many_cells"),
        (BATCHES | {"my.csv": "path,label\n1.jpg,batch1\n2.jpg,batch1"}, "labels_conflict"),
        (BATCHES | {"labels.xlsx": "PK"}, "labels_file_unused"),
        (BATCHES | {"batch1/labels.csv": "path,label\n1.jpg,a"}, "labels_file_unused"),
        (BATCHES | {"batch1/boxes/1.xml": "<bndbox>"}, "labels_file_unused"),
        ({"1.jpg": None, "b.jpg": None, "my.csv": "id,code,label\n1,b,a"}, "csv_path_column_ambiguous"),
        ({"1.jpg": None, "my.csv": "path,label\ncats/1.jpg,a\ndogs/1.jpg,b"}, "image_name_collision"),
        ({"images/dogs/1.jpg": None, "my.csv": "path,label\ncats/1.jpg,a"}, "listed_image_missing"),
        ({"1.jpg": None, "my.csv": 'image,label\n1.jpg,"[{""x"": 1}]"'}, "csv_label_is_json"),
        (POSE_FILES | {"classes.txt": "a"}, "yolo_rows_ambiguous"),
        (POSE_FILES | {"data.yaml": "train: images\nval: val/images\nnames: [a]"}, "yolo_entry_not_found"),
    ],
)
def test_ambiguous_or_unreadable_labels_are_an_error(tmp_path, files, code):
    with pytest.raises(DataError) as error_info:
        load_samples(write_files(tmp_path, files))
    assert error_info.value.code == code


@pytest.mark.parametrize(
    ("files", "box"),
    [
        ({"a/1.jpg": None, "no_label/2.jpg": None}, None),
        ({"1.jpg": None, "2.jpg": None, "my.csv": "id,scan,label\n2,1.jpg,a"}, None),
        ({"1.jpg": None, "my.csv": "annotator,choice,id,image\n1,a,7,/data/upload/3/0a1b2c3d-1.jpg"}, None),
        ({"images/1.jpg": None, "result.json": format_coco("../../upload/1/1.jpg", size=(40, 80))}, YOLO_BOX),
        ({"1.jpg": None, "a.json": format_coco("1.jpg", {"iscrowd": 1, "attributes": {"occluded": False}})}, YOLO_BOX),
        ({"1.jpg": None, "a.json": format_coco("1.jpg", {}, {"iscrowd": 1}, {"bbox": []})}, YOLO_BOX),
        ({"1.jpg": None, "a.json": format_coco("1.jpg", {"attributes": {"rotation": 90}})}, (30, 0, 50, 40)),
        (POSE_FILES | {"data.yaml": "train: images/train\nkpt_shape: [2, 3]\nnames: [a]"}, YOLO_BOX),
        ({"1.jpg": None, "1.txt": YOLO_ROW, "data.yaml": "train: [1.jpg]\nnames: [a]"}, YOLO_BOX),
        (CVAT_YOLO_FILES, YOLO_BOX),
    ],
)
def test_export_gives_its_one_example(tmp_path, files, box):
    samples, _ = load_samples(write_files(tmp_path, files))
    assert [(sample.image.name, sample.label) for sample in samples] == [("1.jpg", "a")]
    assert samples[0].box == (box and pytest.approx(box))


def test_media_files_that_are_not_images_are_named(tmp_path):
    write_files(tmp_path, {"1.jpg": None, "2.dng": "raw", ".3.jpg": None, "._1.jpg": "", "notes.txt": ""})
    assert {warning.code: warning.fields["items"] for warning in build_skipped_file_warnings([tmp_path])} == {
        "unsupported_files_skipped": [str(tmp_path / "2.dng")],
        "hidden_images_skipped": [str(tmp_path / ".3.jpg")],
    }


@pytest.mark.slow
def test_inspect_reports_the_account_and_draws_the_crops(tmp_path):
    root = write_files(tmp_path / "set", {"1.jpg": None, "2.jpg": None, "my.csv": "path,label\n1.jpg,a\n3.jpg,b"})
    arguments = ["inspect", root, "--json", "--sheet", tmp_path / "sheet.png"]
    command = [sys.executable, "-c", "from cil.cli.main import main; main()", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(process.stdout)
    assert process.returncode == 1
    assert report["classes"] == {"a": 1}
    assert report["skipped"] == {"unlabeled_images_skipped": [str(root / "2.jpg")]}
    assert [error["code"] for error in report["errors"]] == ["listed_image_missing"]
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.getpixel((60, 50)) == pytest.approx((255, 0, 0), abs=3)
