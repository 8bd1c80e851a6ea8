"""The papers' methods through exported bundles: agreement with the trainer in fp32, and latency in int8."""

import numpy as np
from common import get_examples, measure_seconds, run_dataset_benchmark, select_classes

from cil.runtime import Classifier
from cil.runtime.baselines.registry import DEFAULT_METHOD, METHODS
from cil.runtime.common.concurrency import iterate_batches
from cil.trainer.backend import TorchBackend
from cil.trainer.run import Run

PROMPT_METHODS = [name for name, method in METHODS.items() if not method.learns_classes]


def print_agreement(context, method_name, run_path, paths):
    """Print for how many of `paths` the fp32 bundle of `run_path` gives the trainer's label and best candidate."""
    run = Run(run_path)
    model = run.build_model()
    backend = TorchBackend(run.load_encoder().model, "cpu", "fp32")
    match_count = 0
    with context.open_classifier(context.export_bundle(run_path, "fp32")) as classifier:
        for batch in iterate_batches(paths, 32):
            pixels = np.array([classifier.pixels(path) for path in batch])
            for actual, expected in zip(
                classifier.classify_pixels(pixels), model.classify_pixels(backend, pixels), strict=True
            ):
                match_count += (
                    actual.label == expected.label and actual.candidates[0].label == expected.candidates[0].label
                )
    print(f"{method_name}: {match_count} of {len(paths)} labels agree", flush=True)


def measure_class_parity(context):
    """Each class-incremental method, trained on grocery in two steps, on up to 13 test images a class."""
    paths = [path for class_paths in context.test.values() for path in class_paths[:13]]
    for name, method in METHODS.items():
        if method.learns_classes:
            run = context.make_scratch_path()
            for labels in np.array_split(list(context.train), 2):
                context.train_run(run, select_classes(context.train, labels.tolist()), method=name)
            print_agreement(context, name, run, paths)


def copy_prompt_run(context, method_name):
    """Return a run of `method_name` with a daylight and a dusk domain.

    Neither parity nor latency depends on the quality of the prompts, so it trains on few images for one epoch.
    """

    def build_run(path):
        labels = list(context.dusk.train)[:8]
        for domain, classes in (("default", context.train), ("dusk", context.dusk.train)):
            subset = {label: classes[label][:4] for label in labels}
            context.train_run(path, subset, method=method_name, domain=domain, settings={"epochs": 1})

    return context.copy_cached_run(method_name, build_run)


def select_dusk_paths(context):
    """Return about 100 dusk test images."""
    paths = [path for path, _, _ in get_examples(context.dusk.test_seen)]
    return paths[:: max(len(paths) // 100, 1)]


def measure_domain_parity(context):
    """Each S-Prompts method, on dusk images. The encoder must be a CLIP."""
    for name in PROMPT_METHODS:
        print_agreement(context, name, copy_prompt_run(context, name), select_dusk_paths(context))


def measure_prompt_latency(context):
    """The latency of a dusk image with each S-Prompts method, relative to the default method."""
    runs = {DEFAULT_METHOD: context.copy_dusk_run()} | {name: copy_prompt_run(context, name) for name in PROMPT_METHODS}
    bundles = {name: context.export_bundle(run, name=name) for name, run in runs.items()}
    for backend in ("openvino", "cpu"):
        classifiers = {
            name: Classifier.load(bundle, context.make_scratch_path(), backend) for name, bundle in bundles.items()
        }
        seconds = {name: [] for name in classifiers}
        for path in select_dusk_paths(context):
            for name, classifier in classifiers.items():
                seconds[name].append(measure_seconds(classifier.classify, path))
        for name, classifier in classifiers.items():
            median_seconds = np.median(seconds[name])
            prompted_domains = [domain.name for domain in classifier.contents().domains if domain.prompts]
            print(
                f"{name} on {backend}: {median_seconds * 1e3:.1f} ms, "
                f"{median_seconds / np.median(seconds[DEFAULT_METHOD]):.2f} times the default method; "
                f"domains with tail prompts: {prompted_domains}",
                flush=True,
            )
            classifier.close()


if __name__ == "__main__":
    run_dataset_benchmark(__doc__, [measure_class_parity, measure_domain_parity, measure_prompt_latency])
