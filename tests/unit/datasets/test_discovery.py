"""Detection and reading of data set formats."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from cil.runtime import DataError
from cil.runtime.datasets.discovery import load_samples
from cil.runtime.images.loader import decode_samples
from support.photos import make_input_spec

WIDTH = 80
HEIGHT = 50
LABELS = ["café", "no"]
BOXES = [(0, (4, 6, 30, 40)), (1, (40, 10, 77, 31))]  # The (class index, corners) of the objects in every image.
IMAGE_IDS = {"train": [0, 1], "val": [2], "test": [3]}
LAYOUTS = [
    "directories",
    "darknet",
    *(f"{prefix}{name}" for prefix in ("", "roboflow ") for name in ("yolo", "coco", "voc", "csv")),
]


def make_frame(image_id):
    return Image.fromarray(np.random.default_rng(image_id).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8))


def write_file(path, content):
    """Write the text or PIL image `content` to `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        content.save(path)
    return path


def format_yolo():
    lines = []
    for class_index, (x1, y1, x2, y2) in BOXES:
        values = (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT
        lines.append("{} {:g} {:g} {:g} {:g}\n".format(class_index, *values))
    return "".join(lines)


def format_voc(width=WIDTH):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    objects = "".join(template.format(LABELS[class_index], *corners) for class_index, corners in BOXES)
    size = f"<size><width>{width}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>old.png</filename>{size}{objects}</annotation>"


def format_coco(image_ids):
    images = [
        {"id": image_id, "file_name": f"{image_id}.png", "width": WIDTH, "height": HEIGHT} for image_id in image_ids
    ]
    categories = [{"id": 7 - class_index, "name": label} for class_index, label in enumerate(LABELS)]
    annotations = [
        {"image_id": image_id, "category_id": 7 - class_index, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for class_index, (x1, y1, x2, y2) in BOXES
        for image_id in image_ids
    ]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def format_rows(image_ids, template="{id}.png,{label},{0},{1},{2},{3}\n"):
    return "".join(
        template.format(*corners, id=image_id, label=LABELS[class_index])
        for class_index, corners in BOXES
        for image_id in image_ids
    )


def get_split_files(layout, split):
    """Return the content of each file of one split, by relative path."""
    image_ids = IMAGE_IDS[split]
    if layout == "directories":
        return {
            f"{split}/{LABELS[class_index]}/{image_id}.png": make_frame(image_id).crop(corners)
            for image_id in image_ids
            for class_index, corners in BOXES
        }

    roboflow_split = split.replace("val", "valid")
    table = "filename,class,xmin,ymin,xmax,ymax\n" + format_rows(image_ids)
    # The image directory, the annotation path, which may contain the image id, and the annotation's content.
    image_directory, annotation_path, annotation = {
        "yolo": (f"images/{split}", f"labels/{split}/{{}}.txt", format_yolo()),
        "roboflow yolo": (f"{roboflow_split}/images", f"{roboflow_split}/labels/{{}}.txt", format_yolo()),
        "darknet": (split, f"{split}/{{}}.txt", format_yolo()),
        "coco": (f"{split}2017", f"annotations/instances_{split}2017.json", format_coco(image_ids)),
        "roboflow coco": (roboflow_split, f"{roboflow_split}/_annotations.coco.json", format_coco(image_ids)),
        "voc": ("JPEGImages", "Annotations/{}.xml", format_voc()),
        "roboflow voc": (roboflow_split, f"{roboflow_split}/{{}}.xml", format_voc()),
        "csv": ("images", f"{split}.csv", table),
        "roboflow csv": (roboflow_split, f"{roboflow_split}/_annotations.csv", table),
    }[layout]
    files = {
        "yolo": {
            "data.yaml": "path: C:\\x\ntrain: images/train\nval: images/val\ntest: images/test\nnames: [café, no]"
        },
        "roboflow yolo": {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {1: no, 0: café}"
        },
        "darknet": {"classes.txt": "café\nno\n"},
        "voc": {f"ImageSets/Main/{split}.txt": "\n".join(map(str, image_ids))},
    }.get(layout, {})
    for image_id in image_ids:
        files[annotation_path.format(image_id)] = annotation
        files[f"{image_directory}/{image_id}.png"] = make_frame(image_id)
    return files


def write_layout(root, layout):
    for split in IMAGE_IDS:
        for relative_path, content in get_split_files(layout, split).items():
            write_file(root / relative_path, content)
    return root


def read_examples(data, split="train", errors=None):
    """Return the sorted (label, pixels) pairs of `data`."""
    samples, _ = load_samples(data, split=split)
    decoded = decode_samples(samples, make_input_spec(16), lambda *_: True, errors)
    return sorted((sample.label, sample.pixels.tobytes()) for sample in decoded)


def get_expected_examples(split):
    return read_examples(
        [
            (make_frame(image_id).crop(corners), None, LABELS[class_index])
            for image_id in IMAGE_IDS[split]
            for class_index, corners in BOXES
        ]
    )


def get_loading_error(path, split="train"):
    with pytest.raises(DataError) as error_info:
        load_samples(path, split=split)
    return error_info.value


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_crops_and_reports_its_split(tmp_path, layout):
    write_layout(tmp_path, layout)
    for split in IMAGE_IDS:
        summary = load_samples(tmp_path, split=split)[1][0]
        assert read_examples(tmp_path, split) == get_expected_examples(split)
        assert summary.fields["split"] == split
        assert f"its {split} split" in summary.text


@pytest.mark.parametrize(
    ("layout", "relative_path"),
    [
        ("directories", "val"),
        ("yolo", "images/val"),
        ("roboflow yolo", "valid"),
        ("roboflow yolo", "valid/images"),
        ("darknet", "val"),
        ("coco", "annotations/instances_val2017.json"),
        ("roboflow coco", "valid"),
        ("voc", "ImageSets/Main/val.txt"),
        ("csv", "val.csv"),
    ],
)
def test_absolute_or_relative_path_of_a_split_selects_it(tmp_path, monkeypatch, layout, relative_path):
    path = write_layout(tmp_path, layout) / relative_path
    assert read_examples(path) == get_expected_examples("val")
    monkeypatch.chdir(path if path.is_dir() else path.parent)
    assert read_examples("." if path.is_dir() else path.name) == get_expected_examples("val")


def test_validation_split_replaces_an_unlabeled_or_missing_test_split(tmp_path):
    write_layout(tmp_path, "yolo")
    shutil.rmtree(tmp_path / "labels/test")
    assert read_examples(tmp_path, "test") == get_expected_examples("val")
    shutil.rmtree(tmp_path / "images/test")
    assert read_examples(tmp_path, "test") == get_expected_examples("val")


def test_no_other_split_replaces_a_missing_training_split(tmp_path):
    shutil.rmtree(write_layout(tmp_path, "directories") / "train")
    error = get_loading_error(tmp_path)
    assert error.code == "split_ambiguous"
    assert "no train split" in str(error)


@pytest.mark.parametrize("layout", ["yolo", "coco", "voc", "csv"])
def test_image_with_several_boxes_is_decoded_once(tmp_path, monkeypatch, layout):
    write_layout(tmp_path, layout)
    decoded_sizes = []
    load_prepare = ImageFile.ImageFile.load_prepare

    def record_decoding(image):
        decoded_sizes.append(image.size)
        load_prepare(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", record_decoding)
    assert len(read_examples(tmp_path)) == 4
    assert len(decoded_sizes) == 2


@pytest.mark.parametrize(
    "names", [["images"], ["train"], ["train", "test"], ["JPEGImages", "masks"], ["train", "val", "x"]]
)
def test_structural_directories_never_become_classes(tmp_path, names):
    for name in names:
        write_file(tmp_path / name / "0.png", make_frame(0))
    assert get_loading_error(tmp_path, "test").code == "labels_not_found"


@pytest.mark.parametrize("labels", [["bus", "train"], ["invalid", "valid"]])
def test_class_may_have_the_name_of_a_split(tmp_path, labels):
    for name in (*labels, "#recycle"):
        write_file(tmp_path / name / "0.png", make_frame(0))
    write_file(tmp_path / labels[0] / "1.dng", "raw")
    write_file(tmp_path / "index.csv", "path,label\n" + "".join(f"{label}/0.png,{label}\n" for label in labels))
    samples, warnings = load_samples(tmp_path)
    assert [sample.label for sample in samples] == labels
    assert [(warning.code, warning.fields) for warning in warnings] == [
        ("unsupported_files_skipped", {"count": 1, "items": [str(tmp_path / labels[0] / "1.dng")]})
    ]


def test_annotated_data_set_among_class_directories_is_not_a_class(tmp_path):
    write_layout(tmp_path / "set", "voc")
    write_file(tmp_path / "docs/0.png", make_frame(0))
    error = get_loading_error(tmp_path, "test")
    assert error.code == "class_directory_has_annotations"
    assert "set is a Pascal VOC data set" in str(error)


@pytest.mark.parametrize(
    "table",
    [
        "\ufeffMy parts\r\n\r\nFile Name;Label;X1;Y1;X2;Y2\r\n"
        + format_rows([2], "{id}.png; {label} ;{0},0;{1};{2};{3}\r\n"),
        "xmax\tymax\txmin\tymin\tkind\tid\n" + format_rows([2], "{2}\t{3}\t{0}\t{1}\t{label}\t{id}\n"),
        "path,label,left,top,width,height\nC:\\set\\images\\2.png,café,4,6,26,34\nimages\\2.png,no,40,10,37,21\n",
        "path,label,x1,y1,x2,y2,split\n"
        + format_rows([2], "{id}.png,{label},{0},{1},{2},{3},train\n")
        + "0.png,no,,,,,test\n",
    ],
    ids=["spreadsheet", "order", "sizes", "split"],
)
def test_csv_columns_are_identified_by_the_header(tmp_path, table):
    path = write_file(write_layout(tmp_path, "csv") / "custom.csv", table)
    assert read_examples(path) == get_expected_examples("val")


@pytest.mark.parametrize(
    ("layout", "relative_path", "content", "code", "excerpt"),
    [
        ("yolo", "labels/train/0.txt", "2 .5 .5 .1 .1", "yolo_class_unknown", "0.txt has the class 2"),
        ("yolo", "labels/train/0.txt", "\n0 40 20 10 10", "yolo_box_not_normalized", "Line 2 of"),
        ("yolo", "labels/train/0.txt", "0 0,5 0,5 0,1 0,1", "annotation_number_invalid", "'0,5'"),
        ("darknet", "classes.txt", "", "yolo_class_unknown", "names 0 classes"),
        ("roboflow coco", "train/_annotations.coco.json", format_coco([0])[:-9], "coco_invalid", ".coco.json"),
        (
            "roboflow coco",
            "train/_annotations.coco.json",
            format_coco([0]).replace('"id": 7', '"id": 9'),
            "coco_unknown_id",
            "category_id 7",
        ),
        ("voc", "Annotations/0.xml", format_voc()[:-9], "xml_invalid", "0.xml"),
        ("csv", "train.csv", "path,label,cx,cy,w,h\n0.png,a,9,9,4,4", "csv_box_columns_unknown", "'cx', 'cy'"),
        ("csv", "train.csv", "path,label\n0.png,a,b", "csv_too_many_cells", "Line 2 of"),
        ("csv", "train.csv", 'path,label,x1,y1,x2,y2\n0.png,a,1,1,"1,234",9', "csv_number_ambiguous", "'1,234'"),
        ("csv", "train.csv", "path,color,shape\n0.png,a,b", "csv_header_missing", "train.csv"),
    ],
    ids=lambda value: value[:16],
)
def test_invalid_annotation_is_reported_with_its_location(tmp_path, layout, relative_path, content, code, excerpt):
    write_file(write_layout(tmp_path, layout) / relative_path, content)
    error = get_loading_error(tmp_path)
    assert error.code == code
    assert excerpt in str(error)


def test_missing_image_is_reported_once_and_not_replaced_from_another_split(tmp_path):
    (write_layout(tmp_path, "coco") / "train2017/0.png").rename(tmp_path / "val2017/0.png")
    errors = []
    assert len(read_examples(tmp_path, errors=errors)) == 2
    assert [(error.code, error.fields["name"]) for error in errors] == [
        ("listed_image_missing", str(tmp_path / "0.png"))
    ]


def test_boxes_drawn_at_another_size_are_skipped_with_a_warning(tmp_path):
    write_file(write_layout(tmp_path, "voc") / "Annotations/0.xml", format_voc(width=2 * WIDTH))
    samples, warnings = load_samples(tmp_path, split="train")
    assert {sample.image.name for sample in samples} == {"1.png"}
    assert warnings[1].code == "image_size_mismatch"


def test_yolo_coordinates_refer_to_the_upright_image_and_a_polygon_gives_its_bounding_box(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_layout(tmp_path, "yolo")
    make_frame(2).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "images/val/2.png", exif=exif)
    write_file(tmp_path / "labels/val/2.txt", "0 .05 .12 .375 .3 .2 .8\n" + format_yolo().splitlines()[1])
    assert read_examples(tmp_path, "val") == get_expected_examples("val")
