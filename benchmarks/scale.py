"""Many classes and many examples, with synthetic embeddings: the time to search, to load a state, and to add."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from common import (
    create_parser,
    generate_class_means,
    generate_unit_vectors,
    measure_seconds,
    populate_state,
    select_parts,
)

from cil.runtime import Classifier
from cil.runtime.common.names import DEFAULT_DOMAIN
from cil.runtime.datasets.directories import find_images
from cil.runtime.scoring.head import Head
from cil.runtime.scoring.search import ApproximateSearch, IndexBuilder
from cil.runtime.scoring.statistics import ExampleTable, Statistics, make_zero_scatters
from cil.runtime.scoring.whitening import multiply_rows, normalize_rows

IMAGE_COUNT = 50
QUERY_COUNT = 500
CANDIDATE_COUNT = 5


def measure_median_seconds(function, items):
    """Return the median wall time of `function(item)` over `items`."""
    return np.median([measure_seconds(function, item) for item in items])


def build_head(class_means, spec):
    """Return a head for `spec` with one class for each row of `class_means`."""
    labels = [f"{index:06}" for index in range(len(class_means))]
    groups = ExampleTable.from_embeddings(
        labels, labels, [DEFAULT_DOMAIN] * len(labels), class_means, class_means[:, :1]
    )
    empty_table = groups[:0]
    statistics = Statistics(groups, make_zero_scatters(groups), 0, empty_table, empty_table, empty_table)
    return Head(statistics, [DEFAULT_DOMAIN], spec)


def time_search(head, queries, search=None):
    """Return the median seconds to find the best class of `head`, and the best class for each of `queries`.

    With an `ApproximateSearch` as `search`, only its shortlist is scored.
    """
    prototypes = head.prototypes[DEFAULT_DOMAIN]
    best_classes = []

    def find_best_class(embedding):
        query = head.whitener.project_queries(embedding[None])[0]
        shortlist = search.find_shortlist(embedding, CANDIDATE_COUNT) if search else None
        if shortlist is None:
            best_classes.append(multiply_rows(prototypes, query).argmax())
        else:
            best_classes.append(shortlist[multiply_rows(prototypes[shortlist], query).argmax()])

    return measure_median_seconds(find_best_class, queries), best_classes


def measure_search(arguments, classifier, paths):
    """Exact search against hnswlib, as fractions of the encoder's time, for each number of --classes."""
    spec = classifier.bundle.spec
    rng = np.random.default_rng(0)
    pixels = [classifier.pixels(path)[None] for path in paths]
    for class_count in arguments.classes:
        class_means = generate_class_means(class_count, spec.embedding_width, rng)
        head = build_head(class_means, spec)
        # Each query has a cosine of about 0.6 to its class mean, as real images do.
        noise = generate_unit_vectors(QUERY_COUNT, spec.embedding_width, rng)
        queries = normalize_rows(0.6 * class_means[rng.integers(class_count, size=QUERY_COUNT)] + 0.8 * noise)
        builder = IndexBuilder()
        build_seconds = measure_seconds(builder.start_build, head, DEFAULT_DOMAIN) + measure_seconds(
            builder.wait_until_idle
        )
        if builder.index is None:
            raise RuntimeError('The index was not built. Install hnswlib with: pip install ".[ann]"')
        exact_seconds, exact_classes = time_search(head, queries)
        index_seconds, index_classes = time_search(head, queries, ApproximateSearch(head, DEFAULT_DOMAIN, builder))
        encoder_seconds = measure_median_seconds(classifier.classify_pixels, pixels)
        print(
            f"{class_count:,} classes: exact {exact_seconds / encoder_seconds:.2f} and "
            f"hnswlib {index_seconds / encoder_seconds:.2f} of the encoder's {encoder_seconds * 1e3:.1f} ms; "
            f"agreement {np.mean(np.equal(exact_classes, index_classes)):.1%}; built in {build_seconds:.0f} s",
            flush=True,
        )


class SharedBackend:
    """A proxy for `backend` that ignores `close`, so that the time to load a state excludes loading the graphs."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def close(self):
        """Leave the back end open."""


def open_state(classifier, state_path):
    """Return a new classifier for `state_path` that shares the bundle and the back end of `classifier`."""
    return Classifier(classifier.bundle, SharedBackend(classifier.backend), state_path)


def measure_state(arguments, classifier, paths):
    """Loading a state of up to 1,000 classes and adding five images to it, for each number of --examples."""
    for example_count in arguments.examples:
        class_count = min(1000, example_count)
        with tempfile.TemporaryDirectory() as directory:
            state_path = Path(directory, "state.db")
            populate_state(arguments.bundle, state_path, class_count, example_count)
            # The first load writes the checkpoint, which real add operations would already have written.
            load_seconds = [
                measure_seconds(lambda path: open_state(classifier, path).close(), state_path) for _ in range(4)
            ]
            with open_state(classifier, state_path) as loaded:
                add_seconds = np.median(
                    [
                        measure_seconds(loaded.add, f"new {index}", paths[5 * index : 5 * index + 5])
                        for index in range(5)
                    ]
                )
                classify_seconds = IMAGE_COUNT * measure_median_seconds(loaded.classify, paths)
        print(
            f"{example_count:,} examples of {class_count:,} classes: load {np.median(load_seconds[1:]):.2f} s "
            f"({load_seconds[0]:.1f} s with no checkpoint); adding 5 images {add_seconds:.2f} s, "
            f"or {add_seconds / classify_seconds:.2f} of classifying {IMAGE_COUNT}",
            flush=True,
        )


def measure_corrections(arguments, classifier, paths):
    """The time and the memory to add one image, for each number of --corrections and negative examples."""
    for outlier_count in arguments.corrections:
        with tempfile.TemporaryDirectory() as directory:
            state_path = Path(directory, "state.db")
            populate_state(arguments.bundle, state_path, 100, 1000, outlier_count)
            with open_state(classifier, state_path) as loaded:
                add_seconds = np.median(
                    [measure_seconds(loaded.add, f"new {index}", paths[index]) for index in range(2)]
                )
                tracemalloc.start()
                loaded.add("last", paths[2])
                _, peak_bytes = tracemalloc.get_traced_memory()
                tracemalloc.stop()
        print(
            f"{outlier_count:,} corrections and negatives: adding takes {add_seconds:.1f} s, {peak_bytes / 1e6:.0f} MB",
            flush=True,
        )


def main():
    """Run the selected parts."""
    parts = [measure_search, measure_state, measure_corrections]
    parser = create_parser(__doc__, parts)
    parser.add_argument("bundle", type=Path, help="an empty bundle; it is not changed")
    parser.add_argument("images", type=Path, help=f"a directory with at least {IMAGE_COUNT} real images")
    parser.add_argument("--classes", nargs="+", type=int, default=[1000, 2000, 4000, 10_000, 100_000], metavar="N")
    parser.add_argument("--examples", nargs="+", type=int, default=[1000, 10_000, 100_000], metavar="N")
    parser.add_argument("--corrections", nargs="+", type=int, default=[4000, 16_000], metavar="N")
    arguments = parser.parse_args()
    paths = find_images([arguments.images])[:IMAGE_COUNT]
    if len(paths) < IMAGE_COUNT:
        parser.error(f"{arguments.images} has {len(paths)} images, but {IMAGE_COUNT} are needed.")
    with Classifier.load(arguments.bundle, read_only=True) as classifier:
        for measure_part in select_parts(parts, arguments.only).values():
            measure_part(arguments, classifier, paths)


if __name__ == "__main__":
    main()
