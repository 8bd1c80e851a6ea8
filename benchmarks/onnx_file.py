"""The single ONNX file against `Classifier` in fp32: the percentage of images that get the same `class_index`."""

import runpy
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from common import get_examples, print_table, read_classes, run_dataset_benchmark, select_classes
from PIL import Image

from cil.export import export, export_onnx
from cil.export.onnx_file.verification import list_class_indices
from cil.runtime import Classifier
from cil.runtime.backends.engine_builder import build_plan
from cil.runtime.backends.onnxruntime import import_onnxruntime
from cil.runtime.store.bundle import Bundle

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
BATCH_SIZE = 16
MAX_IMAGE_COUNT = 400  # of each set
# The precision of the file, the library that runs it, and the library that resizes the images.
CONFIGURATIONS = (
    ("fp32", "ONNX Runtime", "cil"),
    ("fp16", "ONNX Runtime", "cil"),
    ("fp32", "OpenCV", "cil"),
    ("fp32", "ONNX Runtime", "Pillow"),
    ("fp32", "OpenCV", "OpenCV"),
)


def add_fog(path):
    """Return the image at `path` as an RGB array with little contrast and a blue cast."""
    with Image.open(path) as image:
        return (np.asarray(image.convert("RGB")) * 0.3 + (130, 150, 175)).astype(np.uint8)


def build_run(context, path):
    """Train grocery, and then the domains dusk and fog. Their prompts are kept whether or not they help."""
    from cil.trainer import prompt_tuning

    context.copy_grocery_run(excluded_labels=list(context.train)[-4:]).rename(path)
    labels = list(context.train)[1:-4:4]
    fog = {label: list(map(add_fog, paths)) for label, paths in select_classes(context.train, labels).items()}
    dusk = select_classes(context.dusk.train, list(context.train)[:-4])
    with patch.object(prompt_tuning, "should_keep_prompts", return_value=True):
        context.train_run(path, dusk, domain="dusk")
        context.train_run(path, fog, domain="fog")


def build_bundle(context, directory):
    """Write a bundle of three domains, and a state with two more classes, negative examples and corrections."""
    run = context.get_cached_path("three-domains", lambda path: build_run(context, path))
    export(run, directory / "bundle", precisions=("int8", "fp16", "fp32"))
    labels = list(context.train)  # The last class stays unknown.
    with Classifier.load(directory / "bundle", backend="cpu", precision="fp32") as classifier:
        classifier.add_folder(get_examples(select_classes(context.train, labels[-4:-2])), domain="default")
        classifier.add_none(context.train[labels[-2]])
        validation = select_classes(context.load_split("grocery", "val"), classifier.labels)
        for path, _, label in get_examples(validation)[::2]:
            if classifier.classify(path).label != label:
                classifier.add(label, path)


def sample_test_sets(context):
    """Return the paths of up to `MAX_IMAGE_COUNT` evaluation images of each domain, by name."""

    def write_fog_images(directory):
        for label, paths in context.test.items():
            (directory / label).mkdir(parents=True)
            for path in paths[:2]:
                Image.fromarray(add_fog(path)).save(directory / label / f"{path.stem}.png")

    test_sets = {
        "grocery": context.test,
        "dusk": context.dusk.test_seen | context.dusk.test_unseen,
        "fog": read_classes(context.get_cached_path(f"fog-{context.split}-images", write_fog_images)),
    }
    rng = np.random.default_rng(0)
    paths = {name: [path for path, _, _ in get_examples(classes)] for name, classes in test_sets.items()}
    return {name: list(rng.permutation(items)[:MAX_IMAGE_COUNT]) for name, items in paths.items()}


def open_file(path, library):
    """Return a function that maps a batch of pixels to `class_index`, with the file `path` on `library`."""
    if library == "ONNX Runtime":
        session = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda pixels: session.run(["class_index"], {"pixels": pixels})[0]
    network = cv2.dnn.readNetFromONNX(str(path))

    def run_network(pixels):
        network.setInput(pixels, "pixels")
        return network.forward("class_index")

    return run_network


def measure_agreement(context):
    """Each precision and library, on `Classifier`'s own pixels and on those of the two examples."""
    bundle = context.get_cached_path("onnx-source", lambda path: build_bundle(context, path)) / "bundle"
    test_sets = sample_test_sets(context)
    paths = [path for set_paths in test_sets.values() for path in set_paths]
    set_names = np.repeat(list(test_sets), list(map(len, test_sets.values())))

    expected = {}
    for precision in sorted({"int8", "fp32"} & set(Bundle(bundle).precisions)):
        with Classifier.load(bundle, backend="cpu", precision=precision, threads=1) as classifier:
            predictions = classifier.classify_many(paths)
            expected[precision] = np.array(list_class_indices(predictions, classifier.model))
            own_pixels = np.array([classifier.pixels(path) for path in paths])
            print(
                f"{precision}: {len(classifier.labels)} classes; prompts in {list(classifier.model.prompts)}; "
                f"domains {dict(Counter(prediction.domain for prediction in predictions))}; "
                f"reasons {dict(Counter(prediction.reason for prediction in predictions))}"
            )
    size = own_pixels.shape[1]
    load_pixels = runpy.run_path(str(EXAMPLES_DIRECTORY / "onnx_runtime.py"))["load_pixels"]
    resize_frame = runpy.run_path(str(EXAMPLES_DIRECTORY / "onnx_opencv.py"))["resize_frame"]
    pixels_by_resizer = {
        "cil": own_pixels,
        "Pillow": np.array([load_pixels(path, size) for path in paths]),
        "OpenCV": np.array([resize_frame(cv2.imread(str(path)), size) for path in paths]),
    }

    files = {precision: context.make_scratch_path() for precision in ("fp32", "fp16")}
    for precision, path in files.items():
        export_onnx(bundle, path, precision=precision)

    def format_agreement(actual):
        return [f"{100 * np.mean((actual == expected['fp32'])[set_names == name]):.1f}" for name in test_sets]

    rows = []
    for precision, library, resizer in CONFIGURATIONS:
        classify_batch = open_file(files[precision], library)
        batches = np.split(pixels_by_resizer[resizer], range(BATCH_SIZE, len(paths), BATCH_SIZE))
        actual = np.concatenate([classify_batch(batch) for batch in batches])
        rows.append([f"{precision} file", library, resizer, *format_agreement(actual)])
    if "int8" in expected:
        rows.append(["int8 bundle", "Classifier", "cil", *format_agreement(expected["int8"])])
    set_headers = [f"{name} ({len(set_paths)})" for name, set_paths in test_sets.items()]
    print_table(["model", "library", "resized by", *set_headers], rows)
    if find_spec("tensorrt_rtx"):
        profile = {"pixels": [(batch_size, size, size, 3) for batch_size in (1, 1, BATCH_SIZE)]}
        for precision, path in files.items():
            plan = build_plan(import_module("tensorrt_rtx"), path, profile)
            print(f"{precision}: a file of {path.stat().st_size / 1e6:.0f} MB, an engine of {len(plan) / 1e6:.0f} MB")


if __name__ == "__main__":
    run_dataset_benchmark(__doc__, [measure_agreement])
