"""Command-line parsing, data loading, metrics and caches that the benchmarks share.

Throughout, `classes` is a mapping from a label to its images, an example is an `(image, box, label)` triple, and
`results` is a list of `(true label, prediction)` pairs. This module imports torch only when it trains or exports, so
that it does not count in a measurement of memory.
"""

import argparse
import atexit
import hashlib
import logging
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from PIL import Image, ImageFilter

from cil.runtime import Classifier
from cil.runtime.backends import open_backend
from cil.runtime.common.names import DEFAULT_DOMAIN, NEGATIVE_LABEL
from cil.runtime.datasets.directories import read_class_directories
from cil.runtime.scoring import risk_control
from cil.runtime.scoring.whitening import normalize_rows
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.graph_spec import list_graph_names
from cil.runtime.store.run import RunStore
from cil.runtime.store.state import State
from cil.runtime.store.transaction import NewExample

CIL_EXECUTABLE = Path(sys.executable).with_name("cil")
NEW_CLASS_FRACTION = 21 / 81  # of grocery's classes, which are added on the device
MOSAIC_TILE_SIZE = 500


def suppress_new_state_warning():
    """Drop the warning that a state does not exist yet, because the benchmarks create many scratch states."""
    logging.getLogger("cil").addFilter(lambda record: getattr(record, "code", None) != "state_not_created")


def get_part_name(function):
    """Return the name by which --only selects the `measure_*` function `function`."""
    return function.__name__.removeprefix("measure_")


def create_parser(description, parts=()):
    """Return an argument parser with `description`. If there are `parts`, it lists them and has --only."""
    summaries = [f"  {get_part_name(part)}: {part.__doc__.splitlines()[0]}" for part in parts]
    epilog = "\n".join(["parts:", *summaries]) if parts else None
    parser = argparse.ArgumentParser(
        description=description, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if parts:
        names = [get_part_name(part) for part in parts]
        parser.add_argument("--only", action="append", choices=names, metavar="PART", help="run this part; repeatable")
    return parser


def select_parts(parts, selected_names):
    """Return the `parts` that are in `selected_names`, or all if that is None, as a mapping from name to function."""
    return {get_part_name(part): part for part in parts if not selected_names or get_part_name(part) in selected_names}


def run_dataset_benchmark(description, parts, add_arguments=None, has_encoder_option=True):
    """Parse the command line of a `DATA WORK` script, and call each selected part with a `BenchmarkContext`.

    Args:
        description: The script's help text.
        parts: The `measure_*` functions.
        add_arguments: A function that adds the script's own options to the parser.
        has_encoder_option: Whether the script has --encoder.
    """
    parser = create_parser(description, parts)
    parser.add_argument("data", type=Path, help="the directory of image sets, each as SPLIT/CLASS/IMAGE")
    parser.add_argument("work", type=Path, help="a directory that caches runs, bundles and embeddings")
    if has_encoder_option:
        parser.add_argument("--encoder", default="siglip-b16", help="default: %(default)s")
    parser.add_argument("--split", default="test", help="the split to evaluate on; default: %(default)s")
    parser.add_argument(
        "--max-classes", type=int, metavar="N", help="use only the first N classes of each set; dusk needs 14"
    )
    parser.add_argument("--max-images", type=int, metavar="N", help="use only the first N images of each class")
    parser.add_argument("--repeats", type=int, metavar="N", help="limit the repetitions of each measurement")
    if add_arguments:
        add_arguments(parser)
    arguments = parser.parse_args()
    suppress_new_state_warning()
    context = BenchmarkContext(arguments, arguments.encoder if has_encoder_option else "peers")
    for measure_part in select_parts(parts, arguments.only).values():
        measure_part(context)


def print_metrics(name, **metrics):
    """Print `name` and the `metrics` on one line."""
    print(f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {value:.1f}" for key, value in metrics.items()), flush=True)


def print_table(header, rows):
    """Print a Markdown table of `header` and `rows`, which are lists of strings."""
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def measure_seconds(function, *arguments, **options):
    """Return the wall time of `function(*arguments, **options)`."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def read_classes(directory):
    """Return the paths of the CLASS/IMAGE files in `directory`, by label."""
    pairs, _ = read_class_directories(directory)
    classes = {}
    for path, label in pairs:
        classes.setdefault(label, []).append(path)
    return classes


def write_class_links(directory, classes):
    """Link the images of `classes` into `directory` as CLASS/IMAGE files, and return `directory`."""
    for label, paths in classes.items():
        (directory / label).mkdir(parents=True)
        for path in paths:
            (directory / label / path.name).symlink_to(path.absolute())
    return directory


def get_examples(classes):
    """Return the images of `classes` as a list of examples."""
    return [(image, None, label) for label, images in classes.items() for image in images]


def select_classes(classes, labels):
    """Return the entries of `classes` for those of `labels` that it has."""
    return {label: classes[label] for label in labels if label in classes}


def sample_images(classes, image_count, rng):
    """Return `classes` with up to `image_count` random images of each."""
    return {
        label: [images[index] for index in rng.permutation(len(images))[:image_count]]
        for label, images in classes.items()
    }


def split_labels(classes, fraction, rng):
    """Return a random `fraction` of the labels of `classes`, which is at least one, and the remaining labels."""
    labels = rng.permutation(list(classes)).tolist()
    count = max(round(fraction * len(labels)), 1)
    return labels[:count], labels[count:]


def create_mosaic(photo_paths, width, height):
    """Return an image of `width` x `height` with a photo's level of detail, tiled by columns from `photo_paths`."""
    mosaic = Image.new("RGB", (width, height))
    corners = product(range(0, width, MOSAIC_TILE_SIZE), range(0, height, MOSAIC_TILE_SIZE))
    for corner, path in zip(corners, cycle(photo_paths)):
        with Image.open(path) as photo:
            mosaic.paste(photo.resize((MOSAIC_TILE_SIZE, MOSAIC_TILE_SIZE)), corner)
    return mosaic


_pixel_cache = {}


def load_pixels(classifier, image):
    """Return `classifier.pixels(image)`. A file is decoded only once for each input size and resampler."""
    if not isinstance(image, Path):
        return classifier.pixels(image)
    spec = classifier.bundle.spec
    key = image, spec.image_size, spec.resampler
    if key not in _pixel_cache:
        _pixel_cache[key] = classifier.pixels(image)
    return _pixel_cache[key]


def predict_examples(classifier, examples):
    """Return the results of `classifier` for `examples`."""
    return [
        (label, classifier.classify_pixels(load_pixels(classifier, image)[None])[0]) for image, _, label in examples
    ]


def predict_classes(classifier, classes):
    """Return the results of `classifier` for the images of `classes`."""
    return predict_examples(classifier, get_examples(classes))


def mark_correct(results):
    """Return, for each of `results`, whether its best candidate is the true label."""
    return np.array([prediction.candidates[0].label == label for label, prediction in results])


def compute_label_accuracy(true_labels, predicted_labels, balanced=False):
    """Return the percentage of `predicted_labels` that equal `true_labels`. With `balanced`, the mean over classes."""
    true_labels = np.array(true_labels)
    is_correct = true_labels == np.array(predicted_labels)
    if balanced:
        return 100 * np.mean([is_correct[true_labels == label].mean() for label in np.unique(true_labels)])
    return 100 * is_correct.mean()


def compute_accuracy(results, balanced=False):
    """Return `compute_label_accuracy` for the best candidates of `results`, regardless of rejection."""
    best_labels = [prediction.candidates[0].label for _, prediction in results]
    return compute_label_accuracy([label for label, _ in results], best_labels, balanced)


def compute_acceptance_rate(results):
    """Return the percentage of `results` that are not "unknown"."""
    return 100 * np.mean([prediction.label is not None for _, prediction in results])


def compute_calibration_error(results):
    """Return the expected calibration error of the confidences in `results`, in percentage points."""
    confidences = [prediction.confidence for _, prediction in results]
    return 100 * risk_control.compute_calibration_error(confidences, mark_correct(results))


def hash_arrays(*arrays):
    """Return a hexadecimal digest of the bytes of those `arrays` that are not None."""
    return hashlib.sha1(b"".join(array.tobytes() for array in arrays if array is not None)).hexdigest()


@dataclass
class DeferredStem:
    """The inputs of the stem for one image, so that it can be run if the tail's result is not cached.

    Attributes:
        pixels: The image, uint8 [1, size, size, 3].
        prompts: The stem prompts, [1, length, width], or None.
        digest: The cache key of `pixels` and `prompts`.
        result: The stem's result, if it has been run.
    """

    pixels: np.ndarray
    prompts: np.ndarray | None
    digest: str
    result: object = None


class CachedStemResult(NamedTuple):
    """The lookup `keys` of a batch, [batch, width], and a `DeferredStem` for each of its `images`."""

    keys: np.ndarray
    images: list


class CachingBackend:
    """A back end that runs `backend` once for each distinct input, and stores the results at `path` on exit.

    An image's result does not depend on the rest of its batch, so caching changes no prediction.
    """

    batch_size = 1
    worker_count = 1
    uses_gpu = False
    can_crop = False

    def __init__(self, backend, path):
        self.name = backend.name
        self.precision = backend.precision
        self._backend = backend
        self._cache = safetensors.numpy.load_file(path) if path.exists() else {}
        atexit.register(safetensors.numpy.save_file, self._cache, path)

    def acquire_inference_lock(self):
        """Return the lock of the wrapped back end."""
        return self._backend.acquire_inference_lock()

    def run_encoder(self, pixels):
        """Return the "key" and the "embedding" of `pixels`, without prompts."""
        rows = []
        for image_pixels in pixels[:, None]:
            digest = hash_arrays(image_pixels, None)
            cache_keys = {"key": digest, "embedding": f"{digest}-{hash_arrays(None)}"}
            if cache_keys["embedding"] not in self._cache:
                outputs = self._backend.run_encoder(image_pixels)
                self._cache.update({key: outputs[name] for name, key in cache_keys.items()})
            rows.append({name: self._cache[key] for name, key in cache_keys.items()})
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def run_stem(self, pixels, prompts=None):
        """Return the `CachedStemResult` for `pixels` and the stem's `prompts`."""
        images = []
        for index in range(len(pixels)):
            image_pixels = pixels[index : index + 1]
            image_prompts = None if prompts is None else prompts[index : index + 1]
            image = DeferredStem(image_pixels, image_prompts, hash_arrays(image_pixels, image_prompts))
            if image.digest not in self._cache:
                image.result = self._backend.run_stem(image.pixels, image.prompts)
                self._cache[image.digest] = image.result.keys
            images.append(image)
        return CachedStemResult(np.concatenate([self._cache[image.digest] for image in images]), images)

    def run_tail(self, stem, prompts):
        """Return the tail's outputs for the result `stem` of `run_stem`, with one entry of `prompts` an image."""
        outputs = []
        for image, image_prompts in zip(stem.images, prompts, strict=True):
            key = f"{image.digest}-{hash_arrays(image_prompts)}"
            if key not in self._cache:
                # A GPU back end holds the tokens of only its latest stem call.
                if image.result is None or len(stem.images) > 1:
                    image.result = self._backend.run_stem(image.pixels, image.prompts)
                self._cache[key] = self._backend.run_tail(image.result, [image_prompts])["embedding"]
            outputs.append(self._cache[key])
        return {"embedding": np.concatenate(outputs)}

    def select_bulk_backend(self, image_count):
        """Return this back end for any `image_count`."""
        return self

    def close(self):
        """Leave the wrapped back end open, because later classifiers share it."""


class FewShotTask(NamedTuple):
    """A task with few training images a class.

    Attributes:
        name: Its title.
        train_samples: One or more samples of training classes.
        test: The test classes.
        balanced: Whether its accuracy is the mean over classes.
    """

    name: str
    train_samples: list
    test: dict
    balanced: bool


class DuskDataset(NamedTuple):
    """A simulated second domain of grocery.

    Attributes:
        train: The training images of every second class.
        test_seen: The test images of those classes.
        test_unseen: The test images of the other classes.
    """

    train: dict
    test_seen: dict
    test_unseen: dict


def write_dusk_images(directory, classes, image_count, rng):
    """Write up to `image_count` images of each of `classes` to `directory`, blurred, darkened and with noise."""
    for label, paths in sample_images(classes, image_count, rng).items():
        (directory / label).mkdir(parents=True)
        for path in paths:
            with Image.open(path) as image:
                blurred = image.convert("RGB").resize((224, 224)).filter(ImageFilter.GaussianBlur(1.2))
            pixels = np.asarray(blurred) * (0.45, 0.33, 0.2) + rng.normal(0, 0.03 * 255, (224, 224, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / label / f"{path.stem}.png")


class BenchmarkContext:
    """The data sets, runs, bundles and classifiers of a `DATA WORK` script, for one encoder.

    Attributes:
        arguments: The parsed command line.
        encoder: The encoder's name.
        split: The split to evaluate on.
        cache_directory: The subdirectory of WORK for this encoder and these size limits.
    """

    def __init__(self, arguments, encoder):
        self.arguments = arguments
        self.encoder = encoder
        self.split = arguments.split
        name = re.sub(r"[^\w@.-]+", "_", encoder)
        if arguments.max_classes or arguments.max_images:
            name += f"-{arguments.max_classes or 'all'}x{arguments.max_images or 'all'}"
        self.cache_directory = arguments.work / name
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        self._scratch_directory = tempfile.TemporaryDirectory(dir=self.cache_directory)
        self._backends = {}

    def get_seeds(self, count):
        """Return the seeds of a measurement that is repeated `count` times, or as often as --repeats allows."""
        return range(min(count, self.arguments.repeats or count))

    def limit_image_count(self, image_count):
        """Return `image_count`, or --max-images if that is smaller."""
        return min(image_count, self.arguments.max_images or image_count)

    def load_split(self, name, split):
        """Return the classes of DATA/`name`/`split`, within --max-classes and --max-images."""
        classes = read_classes(self.arguments.data / name / split)
        if self.arguments.max_classes:
            labels = list(read_classes(self.arguments.data / name / "train"))[: self.arguments.max_classes]
            classes = select_classes(classes, labels)
        return {label: paths[: self.arguments.max_images] for label, paths in classes.items()}

    @cached_property
    def train(self):
        """The training classes of grocery."""
        return self.load_split("grocery", "train")

    @cached_property
    def test(self):
        """The evaluation classes of grocery."""
        return self.load_split("grocery", self.split)

    @cached_property
    def dusk(self):
        """The `DuskDataset`, with up to 20 training and 12 test images a class."""

        def write_dataset(directory):
            rng = np.random.default_rng(0)
            labels = list(self.train)
            write_dusk_images(directory / "train", select_classes(self.train, labels[::2]), 20, rng)
            write_dusk_images(directory / "test_seen", select_classes(self.test, labels[::2]), 12, rng)
            write_dusk_images(directory / "test_unseen", select_classes(self.test, labels[1::2]), 12, rng)

        directory = self.get_cached_path(f"dusk-{self.split}-images", write_dataset)
        return DuskDataset(*(read_classes(directory / name) for name in DuskDataset._fields))

    def iterate_few_shot_tasks(self, include_grocery=True):
        """Yield a `FewShotTask` each for lego, signs and tile and, with `include_grocery`, for grocery."""
        for name in ("lego", "signs", "tile"):
            yield FewShotTask(name, [self.load_split(name, "train")], self.load_split(name, self.split), balanced=True)
        if include_grocery:
            samples = [sample_images(self.train, 5, np.random.default_rng(seed)) for seed in self.get_seeds(5)]
            yield FewShotTask("grocery, 5 a class", samples, self.test, balanced=False)

    def make_scratch_path(self):
        """Return an unused path that is deleted at exit."""
        return Path(tempfile.mkdtemp(dir=self._scratch_directory.name)) / "item"

    def get_cached_path(self, name, build):
        """Return the path `name` in the cache. If it is missing, `build(path)` creates it, atomically."""
        path = self.cache_directory / name
        if not path.exists():
            scratch_path = self.make_scratch_path()
            build(scratch_path)
            scratch_path.rename(path)
        return path

    def copy_cached_run(self, name, build):
        """Return a scratch copy of the run at `get_cached_path(name, build)`."""
        return shutil.copytree(self.get_cached_path(name, build), self.make_scratch_path())

    def train_run(self, run, classes, **options):
        """Create or continue `run` with `classes`, and return the result. `options` are passed to `train`."""
        from cil.trainer import train

        return train(get_examples(classes), run, encoder=self.encoder, **options)

    def copy_grocery_run(self, excluded_labels=()):
        """Return a scratch copy of the run that is trained on grocery, without the classes `excluded_labels`."""
        run = self.copy_cached_run("grocery", lambda path: self.train_run(path, self.train))
        for label in excluded_labels:
            RunStore(run).remove_name(label)
        return run

    def copy_dusk_run(self):
        """Return a scratch copy of the run that is trained on grocery, and then on the dusk domain."""

        def build_run(path):
            self.copy_grocery_run().rename(path)
            self.train_run(path, self.dusk.train, domain="dusk")

        return self.copy_cached_run("dusk", build_run)

    def export_bundle(self, run, precision="int8", name="bundle"):
        """Export `run` in `precision`, and return the bundle. It replaces the previous bundle of the same `name`."""
        from cil.export import export

        bundle = Path(self._scratch_directory.name, name)
        shutil.rmtree(bundle, ignore_errors=True)
        export(run, bundle, precisions=[precision])
        return bundle

    def get_empty_bundle(self):
        """Return an int8 bundle with no classes."""

        def build_bundle(path):
            from cil.export import export

            export(None, path, encoder=self.encoder, precisions=["int8"])

        return self.get_cached_path("empty", build_bundle)

    def open_classifier(self, bundle_path, backend="auto"):
        """Return a classifier for `bundle_path` with a new state, and `backend` behind the embedding cache."""
        bundle = Bundle(bundle_path)
        # A graph's file name contains its content hash.
        last_graph_name = list_graph_names(bundle.spec)[-1]
        cache_name = f"{backend}-{bundle.manifest.files[f'{last_graph_name}.{bundle.precisions[0]}'].name}"
        if cache_name not in self._backends:
            cache_path = self.cache_directory / f"{cache_name}.safetensors"
            self._backends[cache_name] = CachingBackend(open_backend(bundle, backend), cache_path)
        return Classifier(bundle, self._backends[cache_name], self.make_scratch_path(), keep_pictures=False)

    @contextmanager
    def open_trained_classifier(self, classes):
        """Yield a classifier for the empty bundle, with `classes` added to it as on a device."""
        with self.open_classifier(self.get_empty_bundle()) as classifier:
            classifier.add_folder(get_examples(classes))
            yield classifier

    def evaluate_on_device(self, train, test, balanced=False):
        """Return the accuracy on `test` of the empty bundle with `train` added to it."""
        with self.open_trained_classifier(train) as classifier:
            return compute_accuracy(predict_classes(classifier, test), balanced)


def generate_unit_vectors(count, width, rng):
    """Return `count` random float32 vectors of length one and dimension `width`."""
    return normalize_rows(rng.standard_normal((count, width), np.float32))


def generate_class_means(count, width, rng):
    """Return `count` random unit vectors whose variance falls as 1 / rank, like that of real whitened class means."""
    scales = np.sqrt(np.arange(8, width + 8, dtype=np.float32))
    return normalize_rows(rng.standard_normal((count, width), np.float32) / scales)


def populate_state(bundle_path, state_path, class_count, example_count, outlier_count=0):
    """Write examples with synthetic embeddings to a state, without running the encoder.

    Args:
        bundle_path: The state's bundle.
        state_path: The state, or None for the bundle's default state.
        class_count: The number of classes, which are named "class 0", "class 1" and so on.
        example_count: The number of ordinary examples.
        outlier_count: The number of additional, mutually dissimilar examples. Half are negative examples, and half
            are corrections.
    """
    state = State(Bundle(bundle_path), state_path)
    spec = state.bundle.spec
    rng = np.random.default_rng(0)
    class_means = generate_class_means(class_count, spec.embedding_width, rng)
    examples = []
    with state.open_writer() as writer:
        for index in range(example_count + outlier_count):
            is_outlier = index >= example_count
            is_negative = is_outlier and (index - example_count) % 2 == 0
            label = NEGATIVE_LABEL if is_negative else f"class {index % class_count}"
            example = NewExample(f"{index:032x}", label, DEFAULT_DOMAIN, "", correction=is_outlier and not is_negative)
            examples.append(example)
            vectors = generate_unit_vectors(1 + len(spec.augmentations), spec.embedding_width, rng)
            if not is_outlier:
                vectors = normalize_rows(vectors + class_means[index % class_count])
            key = rng.standard_normal(spec.key.width, np.float32)
            writer.stage_vector((example.hash, spec.digest), np.hstack([vectors[0], key, *vectors[1:]]))
        with state.open_transaction(writer) as transaction:
            transaction.add_examples(examples)


def run_cil(*arguments):
    """Run the `cil` command with `arguments`, and discard its output unless it fails."""
    result = subprocess.run([CIL_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"cil {arguments[0]} exited with code {result.returncode}: {result.stderr}")


@dataclass(frozen=True)
class Server:
    """A running `cil serve`: its loopback `port`, its process id `pid`, and the `headers` that authorize a request."""

    port: int
    pid: int
    headers: dict

    @property
    def url(self):
        """The server's base URL."""
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def run_server(bundle, *options):
    """Run `cil serve bundle options` on a free port with a random token, and yield its `Server`."""
    token = secrets.token_urlsafe()
    command = [CIL_EXECUTABLE, "serve", bundle, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"CIL_TOKEN": token}) as process:
        # The log is forwarded continuously, because a full pipe would block the server.
        forwarder = threading.Thread(target=sys.stderr.writelines, args=(process.stderr,))
        try:
            for line in process.stderr:
                match = re.search(r"at http://[^/\s]+:(\d+)", line)
                if match:
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError("cil serve exited before it printed its address.")
            forwarder.start()
            yield Server(int(match[1]), process.pid, {"Authorization": f"Bearer {token}"})
        finally:
            process.terminate()
            if forwarder.is_alive():
                forwarder.join()
