"""Speed from image file to label, against other tools, interleaved in one run on the same images and threads.

The `peers` part needs the packages in benchmarks/requirements.txt.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import peers
from common import (
    BenchmarkContext,
    create_mosaic,
    get_examples,
    measure_seconds,
    print_table,
    run_cil,
    run_dataset_benchmark,
    write_class_links,
)

from cil.runtime import Classifier
from cil.runtime.common.concurrency import get_cpu_count, iterate_batches

CIL_CONTENDERS = [
    *(f"cil {encoder} {backend}" for backend in ("openvino", "cpu") for encoder in ("clip-b32", "clip-b32-fast")),
    *(f"cil {encoder} openvino" for encoder in ("dinov2-s-fast", "dinov2-s@98", "dinov2-s@84", "siglip-b16")),
    *(f"cil {encoder} {backend}" for backend in ("openvino", "cpu") for encoder in ("mobilenetv3-l", "mobilenetv4-s")),
]
REFERENCE_ENCODER = "clip-b32"  # The peers run its weights.
IMAGES_PER_ROUND = 16
THROUGHPUT_IMAGE_COUNT = 192
CALIBRATION_IMAGE_COUNT = 64
COOLDOWN_SECONDS = 0.25  # The previous contender's threads spin for this long after its last call.

worker_contender = None  # the contender of this worker process


def get_paths_and_labels(classes):
    """Return the paths and the labels of the images in `classes`, as two lists."""
    examples = get_examples(classes)
    return [path for path, _, _ in examples], [label for _, _, label in examples]


def get_grocery_bundle(arguments, encoder):
    """Return the bundle of `encoder` that is trained on grocery, which WORK caches."""
    context = BenchmarkContext(arguments, encoder)
    return context.get_cached_path(
        "grocery-bundle", lambda path: context.export_bundle(context.copy_grocery_run()).rename(path)
    )


class Contender:
    """A tool under test. Subclasses provide `classify_image`, `get_batch_strategies` and `evaluate_accuracy`."""

    fastest_strategy = None

    def measure_latencies(self, paths):
        """Return the seconds to classify each of `paths`, after one warm-up call."""
        self.classify_image(paths[0])
        return [measure_seconds(self.classify_image, path) for path in paths]

    def measure_throughput(self, paths):
        """Return the name of the fastest batch strategy, which the first call selects, and its images per second."""
        if self.fastest_strategy is None:
            strategies = self.get_batch_strategies()
            seconds = {
                name: min(measure_seconds(run, paths[:64]) for _ in range(2)) for name, run in strategies.items()
            }
            name = min(seconds, key=seconds.get)
            self.fastest_strategy = name, strategies[name]
        name, classify_images = self.fastest_strategy
        return name, len(paths) / measure_seconds(classify_images, paths)

    def read_peak_megabytes(self):
        """Return the peak resident memory of this process."""
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1e3


class CilContender(Contender):
    """This project's classifier, for a `name` of the form "cil ENCODER BACKEND"."""

    def __init__(self, name, arguments):
        _, encoder, backend = name.split()
        self.classifier = Classifier.load(
            get_grocery_bundle(arguments, encoder), backend=backend, threads=arguments.threads
        )

    def classify_image(self, path):
        """Return the label of the image at `path`."""
        return self.classifier.classify(path).label

    def get_batch_strategies(self):
        """Return the functions that classify a list of paths, by name."""
        return {"classify_many": self.classifier.classify_many}

    def evaluate_accuracy(self, train, test):
        """Return the accuracy on `test` as text. The bundle is already trained on `train`."""
        paths, labels = get_paths_and_labels(test)
        predicted_labels = [prediction.candidates[0].label for prediction in self.classifier.classify_many(paths)]
        return f"{np.mean(np.equal(predicted_labels, labels)):.1%}"


class ArgmaxHead:
    """A head for a model that outputs class scores, with scikit-learn's estimator interface."""

    def fit(self, embeddings, labels):
        """Store the distinct `labels`, and return this head."""
        self.labels = np.resize(np.unique(labels), peers.CNN_CLASS_COUNT)
        return self

    def predict(self, scores):
        """Return the label of the highest score in each row of `scores`."""
        return self.labels[scores.argmax(1)]


class DotProductHead:
    """A nearest-mean head that is one matrix product, with scikit-learn's estimator interface."""

    def fit(self, embeddings, labels):
        """Store the mean of `embeddings` for each distinct label, and return this head."""
        self.labels, class_indices = np.unique(labels, return_inverse=True)
        self.means = np.float32([embeddings[class_indices == index].mean(0) for index in range(len(self.labels))])
        return self

    def predict(self, embeddings):
        """Return the label whose mean has the largest dot product with each row of `embeddings`."""
        return self.labels[np.einsum("ij,kj->ik", embeddings, self.means).argmax(1)]


class PeerContender(Contender):
    """The entry `name` of `peers.PEERS`, with a head."""

    def __init__(self, name, arguments):
        from sklearn.neighbors import NearestCentroid

        self.name = name
        self.thread_count = arguments.threads
        context = BenchmarkContext(arguments, "peers")
        self.cache_directory = context.cache_directory
        paths, labels = get_paths_and_labels(context.train)
        self.calibration_paths = paths[:: max(len(paths) // CALIBRATION_IMAGE_COUNT, 1)][:CALIBRATION_IMAGE_COUNT]
        self.embed_images = self.create_embedder(self.thread_count)
        # A head's speed depends only on its number of classes, so it is fitted to random embeddings.
        head_class = DotProductHead if name == peers.OPTIMIZED_PEER else NearestCentroid
        if name in peers.CNN_VARIANTS:
            head_class = ArgmaxHead
        self.head = head_class().fit(np.random.default_rng(0).normal(size=(len(paths), 512)), labels)

    def create_embedder(self, thread_count):
        """Return a new embedding function of this peer that uses `thread_count` threads."""
        return peers.PEERS[self.name](self.cache_directory, thread_count, self.calibration_paths)

    def classify_image(self, path):
        """Return the label of the image at `path`."""
        return self.head.predict(self.embed_images([path]))[0]

    def get_batch_strategies(self):
        """Return the functions that classify a list of paths, by name."""
        single_thread_embedders = [self.create_embedder(1) for _ in range(self.thread_count)]

        def classify_batches(embed_images, paths, batch_size=8):
            return [self.head.predict(embed_images(batch)) for batch in iterate_batches(paths, batch_size)]

        def classify_in_streams(paths):
            shards = [paths[index :: self.thread_count] for index in range(self.thread_count)]
            with ThreadPoolExecutor(self.thread_count) as pool:
                return list(pool.map(classify_batches, single_thread_embedders, shards))

        strategies = {
            f"batch {size}": partial(classify_batches, self.embed_images, batch_size=size) for size in (8, 32)
        }
        return strategies | {"one stream a core": classify_in_streams}

    def evaluate_accuracy(self, train, test):
        """Return the `test` accuracies of a nearest centroid and a logistic regression fitted to `train`, as text."""
        if self.name in peers.CNN_VARIANTS:
            return "-"
        from sklearn.linear_model import LogisticRegression
        from sklearn.neighbors import NearestCentroid
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import Normalizer, StandardScaler

        def compute_embeddings(paths):
            return np.concatenate([self.embed_images(batch) for batch in iterate_batches(paths, 8)])

        train_paths, train_labels = get_paths_and_labels(train)
        test_paths, test_labels = get_paths_and_labels(test)
        # The fp32 peers compute the same function, so they share one cache file, which each of them checks.
        cache_path = self.cache_directory / f"{'fp32' if self.name in peers.FP32_PEERS else self.name}.npy"
        if not cache_path.exists():
            np.save(cache_path, compute_embeddings(train_paths + test_paths))
        embeddings = np.load(cache_path)
        for own_embedding, cached_embedding in zip(compute_embeddings(train_paths[:8]), embeddings, strict=False):
            if np.corrcoef(own_embedding, cached_embedding)[0, 1] < 0.99:
                raise RuntimeError(f"The embeddings of {self.name} differ from those in {cache_path}.")

        train_embeddings, test_embeddings = np.split(embeddings, [len(train_paths)])
        heads = (
            make_pipeline(Normalizer(), NearestCentroid()),
            make_pipeline(Normalizer(), StandardScaler(), LogisticRegression(max_iter=500)),
        )
        accuracies = [head.fit(train_embeddings, train_labels).score(test_embeddings, test_labels) for head in heads]
        return " / ".join(f"{accuracy:.1%}" for accuracy in accuracies)


def initialize_worker(name, arguments):
    """Create the contender `name` in this worker process."""
    global worker_contender
    peers.disable_telemetry()
    contender_class = PeerContender if name in peers.PEERS else CilContender
    worker_contender = contender_class(name, arguments)


def call_contender(method_name, *arguments):
    """Call `method_name` of this worker process's contender with `arguments`, and return the result."""
    return getattr(worker_contender, method_name)(*arguments)


def start_worker(**options):
    """Return an executor with one freshly spawned process. `options` are passed to it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **options)


class PeerComparison:
    """Measurements of the contenders in `workers`, a mapping from name to executor, which run one at a time."""

    def __init__(self, context, workers):
        self.context = context
        self.workers = workers
        paths, _ = get_paths_and_labels(context.test)
        self.paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]

    def call_each(self, method_name, *arguments):
        """Call `method_name` of each contender in sequence, and return the results by name."""
        results = {}
        for name, worker in self.workers.items():
            time.sleep(COOLDOWN_SECONDS)
            results[name] = worker.submit(call_contender, method_name, *arguments).result()
        return results

    def measure_median_latencies(self, rounds):
        """Return each contender's median milliseconds for an image, over `rounds`, which are lists of paths."""
        results = [self.call_each("measure_latencies", paths) for paths in rounds]
        return {name: 1e3 * np.median(np.concatenate([result[name] for result in results])) for name in self.workers}

    def measure_single_images(self):
        """Return each contender's median milliseconds for a test image."""
        image_count = len(self.context.get_seeds(10)) * IMAGES_PER_ROUND
        return self.measure_median_latencies(iterate_batches(self.paths[:image_count], IMAGES_PER_ROUND))

    def measure_command_speedup(self, name):
        """Return the throughput of `cil classify` with startup, relative to a running fastembed before and after it."""
        if "fastembed" not in self.workers:
            return "-"

        def measure_fastembed():
            call = self.workers["fastembed"].submit(
                call_contender, "measure_throughput", self.paths[:THROUGHPUT_IMAGE_COUNT]
            )
            return call.result()[1]

        _, encoder, backend = name.split()
        arguments = self.context.arguments
        command = [
            "classify",
            get_grocery_bundle(arguments, encoder),
            self.test_directory,
            "--threads",
            arguments.threads,
            "--backend",
            backend,
        ]
        rate_before = measure_fastembed()
        rate = len(self.paths) / measure_seconds(run_cil, *command)
        return f"{2 * rate / (rate_before + measure_fastembed()):.2f}"

    @cached_property
    def test_directory(self):
        """A directory with links to the test images."""
        return write_class_links(self.context.make_scratch_path(), self.context.test)

    def print_report(self):
        """Run all the measurements, and print a table of absolute values and a table of speedups."""
        context = self.context
        latencies = self.measure_single_images()
        peak_megabytes = self.call_each("read_peak_megabytes")
        large_path = context.make_scratch_path().with_suffix(".jpg")
        create_mosaic(self.paths, 4000, 3000).save(large_path, quality=90)
        large_latencies = self.measure_median_latencies([[large_path] * 3 for _ in context.get_seeds(2)])
        rounds = [
            self.call_each("measure_throughput", self.paths[:THROUGHPUT_IMAGE_COUNT]) for _ in context.get_seeds(3)
        ]
        throughputs = {name: np.median([result[name][1] for result in rounds]) for name in self.workers}
        accuracies = (
            self.call_each("evaluate_accuracy", context.train, context.test) if context.arguments.accuracy else {}
        )

        print(f"{context.arguments.threads} threads.")
        print_table(
            ["", "one image, ms", "12 megapixels, ms", "images a second", "strategy", "peak MB", "accuracy"],
            [
                [
                    name,
                    f"{latencies[name]:.1f}",
                    f"{large_latencies[name]:.0f}",
                    f"{throughputs[name]:.0f}",
                    rounds[0][name][0],
                    f"{peak_megabytes[name]:.0f}",
                    accuracies.get(name, "-"),
                ]
                for name in self.workers
            ],
        )

        batch_seconds = {name: 1 / throughput for name, throughput in throughputs.items()}
        comparisons = {"one image, fastest fp32 peer": (latencies, peers.FP32_PEERS)}
        for peer in (peers.NNCF_PEER, peers.OPTIMIZED_PEER, peers.RESNET_PEER):
            comparisons[f"one image, {peer}"] = latencies, [peer]
            comparisons[f"batch, {peer}"] = batch_seconds, [peer]
        comparisons["12 megapixels, fastembed"] = large_latencies, ["fastembed"]
        print_table(
            ["speedup", *comparisons, f"cil classify of {len(self.paths):,}, fastembed"],
            [
                [
                    name,
                    *(format_speedup(name, *comparison) for comparison in comparisons.values()),
                    self.measure_command_speedup(name),
                ]
                for name in self.workers
                if name not in peers.PEERS
            ],
        )


def format_speedup(name, durations, peer_names):
    """Return the speedup of `name` over the fastest of `peer_names` in `durations`, or "-" if none of them ran."""
    peer_durations = [durations[peer] for peer in peer_names if peer in durations]
    return f"{min(peer_durations) / durations[name]:.2f}" if peer_durations else "-"


@contextmanager
def open_comparison(context):
    """Yield a `PeerComparison` of --contenders, each in its own process."""
    arguments = context.arguments
    with ExitStack() as stack:
        workers = {}
        for name in arguments.contenders:
            # A temporary process trains, exports and quantizes, so that this does not count as the contender's memory.
            with start_worker() as builder:
                builder.submit(initialize_worker, name, arguments).result()
            workers[name] = stack.enter_context(start_worker(initializer=initialize_worker, initargs=(name, arguments)))
        yield PeerComparison(context, workers)


def measure_peers(context):
    """Latency, throughput and memory of each contender."""
    with open_comparison(context) as comparison:
        comparison.print_report()


def measure_latency(context):
    """Only the latency of each contender, and its speed relative to the ResNet."""
    with open_comparison(context) as comparison:
        latencies = comparison.measure_single_images()
    rows = [
        [name, f"{latency:.2f}", format_speedup(name, latencies, [peers.RESNET_PEER, "resnet18-fp32"])]
        for name, latency in latencies.items()
    ]
    print_table(["", "one image, ms", "speed relative to the ResNet"], rows)


def measure_encoders(context):
    """The time of each encoder to classify and to add five images with ten classes, and its graphs' size."""
    from cil.models.encoders import ENCODERS

    arguments = context.arguments
    train = {label: paths[:2] for label, paths in list(context.train.items())[:10]}
    paths = [class_paths[0] for class_paths in context.test.values()]
    with ExitStack() as stack:
        classifiers = {}
        for encoder in arguments.encoders or ENCODERS:
            bundle = BenchmarkContext(arguments, encoder).get_empty_bundle()
            classifiers[encoder] = stack.enter_context(
                Classifier.load(bundle, context.make_scratch_path(), threads=arguments.threads)
            )
            classifiers[encoder].add_folder(get_examples(train))
        seconds = {encoder: [] for encoder in classifiers}
        add_seconds = {encoder: [] for encoder in classifiers}
        rounds = np.resize(paths, (len(context.get_seeds(15)), 5))
        for round_paths in rounds:
            for encoder, classifier in classifiers.items():
                seconds[encoder].append(np.median([measure_seconds(classifier.classify, path) for path in round_paths]))
        for round_paths in rounds:  # Threads spin after an add, which would slow down a classification.
            for encoder, classifier in classifiers.items():
                add_seconds[encoder].append(measure_seconds(classifier.add, "new", list(round_paths)))
                classifier.remove("new")

    rows = []
    for encoder, classifier in classifiers.items():
        ratio = np.median(np.divide(seconds[encoder], seconds.get(REFERENCE_ENCODER, np.nan)))
        add_ratio = np.median(np.divide(add_seconds[encoder], add_seconds.get(REFERENCE_ENCODER, np.nan)))
        precision = classifier.backend.precision
        graph_bytes = sum(path.stat().st_size for path in classifier.bundle.path.glob(f"*-{precision}-*"))
        rows.append(
            [
                encoder,
                f"{classifier.backend.name} {precision}",
                f"{np.median(seconds[encoder]) * 1e3:.1f}",
                f"{ratio:.3f}",
                f"{np.median(add_seconds[encoder]) * 1e3:.0f}",
                f"{add_ratio:.3f}",
                f"{graph_bytes / 1e6:.0f}",
            ]
        )
    relative = f"relative to {REFERENCE_ENCODER}"
    print_table(["encoder", "back end", "classify, ms", relative, "add, ms", relative, "graphs, MB"], rows)


def measure_training(context):
    """`cil train` with startup on 50 images a class of CIFAR-100, against a running open_clip loop before and after."""
    classes = {
        label: paths[:: max(len(paths) // 50, 1)] for label, paths in context.load_split("cifar100", "train").items()
    }
    directory = write_class_links(context.make_scratch_path(), classes)
    paths, _ = get_paths_and_labels(classes)
    thread_count = context.arguments.threads
    embed_images = peers.create_open_clip(context.cache_directory, thread_count, None)
    loop_paths = paths[:320]

    def measure_loop_rate():
        return len(loop_paths) / sum(measure_seconds(embed_images, batch) for batch in iterate_batches(loop_paths, 64))

    embed_images(paths[:64])
    command = [
        "train",
        directory,
        "--out",
        context.make_scratch_path(),
        "--encoder",
        REFERENCE_ENCODER,
        "--threads",
        thread_count,
    ]
    rate_before = measure_loop_rate()
    rate = len(paths) / measure_seconds(run_cil, *command)
    speedup = 2 * rate / (rate_before + measure_loop_rate())
    print(f"cil train: {rate:.0f} images a second, {speedup:.2f} times the open_clip loop", flush=True)


def compile_int8_matmul(row_count, width, thread_count):
    """Return a function that multiplies uint8 [row_count, width] by int8 [width, width] in OpenVINO."""
    peers.disable_telemetry()
    import openvino

    operations = openvino.opset13
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 256, (row_count, width), np.uint8)
    parameter = operations.parameter(inputs.shape, np.uint8)
    weights = operations.convert(rng.integers(-127, 127, (width, width), np.int8), np.float32)
    weights = operations.multiply(weights, np.float32(1e-4))
    limits = [operations.constant(np.float32(value)) for value in (0, 255, 0, 255)]
    activations = operations.fake_quantize(operations.convert(parameter, np.float32), *limits, 256)
    model = openvino.Model([operations.matmul(activations, weights, False, False)], [parameter])
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}
    request = openvino.compile_model(model, "CPU", config).create_infer_request()
    return partial(request.infer, inputs, share_inputs=True, share_outputs=True)


def measure_int8_utilization(context):
    """The multiply-adds a second of clip-b32, as a fraction of one large int8 product whose weights stay in cache."""
    arguments = context.arguments
    row_count, width = 2048, 768
    run_matmul = compile_int8_matmul(row_count, width, arguments.threads)
    paths, _ = get_paths_and_labels(context.test)
    paths = paths[:160]
    with Classifier.load(get_grocery_bundle(arguments, REFERENCE_ENCODER), threads=arguments.threads) as classifier:
        spec = classifier.bundle.spec
        # ViT-B/32 runs the patch embedding, eleven whole blocks, and the keys and values of the last block.
        patch_operations = (spec.token_count - 1) * 3072 * spec.token_width
        block_operations = spec.token_count * spec.token_width**2 * (11 * 12 + 2)
        operation_count = patch_operations + block_operations
        pixels = np.array([classifier.pixels(path) for path in paths[:8]])
        classifier.classify_many(paths)  # This compiles the graphs for batches.
        rounds = []
        for batch in iterate_batches(paths, IMAGES_PER_ROUND):
            matmul_seconds = np.median([measure_seconds(run_matmul) for _ in range(32)])
            rounds.append(
                [
                    matmul_seconds / (row_count * width**2) * operation_count,
                    np.median([measure_seconds(classifier.classify, path) for path in batch]),
                    np.median([measure_seconds(classifier.classify_pixels, pixels[:1]) for _ in batch]),
                    measure_seconds(classifier.classify_pixels, pixels) / len(pixels),
                ]
            )
    ideal_seconds, file_seconds, pixel_seconds, batch_seconds = np.median(rounds, axis=0)
    print(
        f"Peak: {operation_count / ideal_seconds / 1e9:.0f} billion multiply-adds a second. Reached: "
        f"{ideal_seconds / file_seconds:.0%} from a file, {ideal_seconds / pixel_seconds:.0%} from pixels, "
        f"{ideal_seconds / batch_seconds:.0%} in batches of {len(pixels)}"
    )


def add_arguments(parser):
    """Add this script's options to `parser`."""
    parser.add_argument("--threads", type=int, default=get_cpu_count(), help="the threads of every contender")
    parser.add_argument("--accuracy", action="store_true", help="also evaluate the contenders on grocery")
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=[*CIL_CONTENDERS, *peers.PEERS],
        metavar="NAME",
        help=f"each is 'cil ENCODER BACKEND' or one of: {', '.join(peers.PEERS)}",
    )
    parser.add_argument("--encoders", nargs="+", metavar="NAME", help="for the encoders part; by default, all")


if __name__ == "__main__":
    run_dataset_benchmark(
        __doc__,
        [measure_peers, measure_latency, measure_encoders, measure_training, measure_int8_utilization],
        add_arguments,
        has_encoder_option=False,
    )
