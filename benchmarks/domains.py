"""New domains, trained on the host or added on the device, through int8 bundles with automatic domain lookup."""

import time

import numpy as np
from common import (
    compute_acceptance_rate,
    compute_accuracy,
    get_examples,
    measure_seconds,
    predict_classes,
    print_metrics,
    run_dataset_benchmark,
    select_classes,
    split_labels,
)
from PIL import Image

from cil.runtime import Classifier

PACS_DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
DUSK_ONLY_FRACTION = 10 / 41  # of the dusk classes


def compute_lookup_accuracy(results, domain):
    """Return the percentage of `results` that the lookup assigned to `domain`."""
    return 100 * np.mean([prediction.domain == domain for _, prediction in results])


def print_dusk_metrics(context, classifier, name):
    """Evaluate `classifier` at dusk and in daylight, and print the metrics under `name`."""
    seen_results = predict_classes(classifier, context.dusk.test_seen)
    unseen_results = predict_classes(classifier, context.dusk.test_unseen)
    daylight_results = predict_classes(classifier, context.test)
    print_metrics(
        name,
        seen=compute_accuracy(seen_results),
        unseen=compute_accuracy(unseen_results),
        daylight=compute_accuracy(daylight_results),
        dusk_accepted=compute_acceptance_rate(seen_results + unseen_results),
        dusk_lookup=compute_lookup_accuracy(seen_results + unseen_results, "dusk"),
        daylight_lookup=compute_lookup_accuracy(daylight_results, "default"),
    )


def measure_device(context):
    """Dusk, before and after it is added as a domain on the device."""
    with context.open_classifier(context.export_bundle(context.copy_grocery_run())) as classifier:
        print_dusk_metrics(context, classifier, "no dusk domain")
        classifier.add_folder(get_examples(context.dusk.train), domain="dusk")
        print_dusk_metrics(context, classifier, "dusk added on the device")


def measure_host(context):
    """Dusk, trained as a domain on the host, and the time of prompt tuning relative to embedding alone."""
    embedding_seconds = measure_seconds(
        context.train_run, context.copy_grocery_run(), context.dusk.train, domain="default"
    )
    run = context.copy_grocery_run()
    start_time = time.perf_counter()
    print(context.train_run(run, context.dusk.train, domain="dusk").domain)
    training_seconds = time.perf_counter() - start_time
    print_metrics("training dusk", seconds=training_seconds, relative_to_embedding=training_seconds / embedding_seconds)
    with context.open_classifier(context.export_bundle(run)) as classifier:
        print_dusk_metrics(context, classifier, "dusk trained on the host")


def tint_image(path, gains):
    """Return the image at `path` as an RGB array, with each channel multiplied by its entry of `gains`."""
    with Image.open(path) as image:
        return (np.asarray(image.convert("RGB")) * gains).astype(np.uint8)


def measure_many_domains(context):
    """The latency of a dusk image in a bundle of 20 domains, relative to a bundle of one domain."""
    run = context.copy_dusk_run()
    labels = list(context.train)[:5]
    for seed in context.get_seeds(18):
        gains = np.random.default_rng(seed).uniform(0.5, 1, 3)
        classes = {label: [tint_image(path, gains) for path in context.train[label][:3]] for label in labels}
        context.train_run(run, classes, domain=f"tint {seed}")
    single_bundle = context.export_bundle(context.copy_grocery_run(), name="one-domain")
    multi_bundle = context.export_bundle(run, name="many-domains")
    paths = [path for class_paths in context.dusk.test_unseen.values() for path in class_paths[:5]]

    with (
        Classifier.load(single_bundle, context.make_scratch_path()) as single,
        Classifier.load(multi_bundle, context.make_scratch_path()) as multi,
    ):
        seconds = [[measure_seconds(classifier.classify, path) for classifier in (single, multi)] for path in paths]
        dusk_fraction = np.mean([prediction.domain == "dusk" for prediction in multi.classify_many(paths)])
        domains = multi.contents().domains
    single_seconds, multi_seconds = np.median(seconds, axis=0)
    print(
        f"{len(domains)} domains: {multi_seconds / single_seconds:.2f} times the latency of one domain; "
        f"{dusk_fraction:.0%} assigned to dusk; "
        f"domains with prompts: {[domain.name for domain in domains if domain.prompts]}"
    )


def select_dusk_only_labels(context):
    """Return the classes whose daylight examples are removed, so that they are only learned at dusk."""
    return split_labels(context.dusk.train, DUSK_ONLY_FRACTION, np.random.default_rng(0))[0]


def measure_dusk_only(context):
    """Ten classes that the host trains only at dusk, evaluated in daylight."""
    labels = select_dusk_only_labels(context)
    run = context.copy_grocery_run(excluded_labels=labels)
    print(context.train_run(run, context.dusk.train, domain="dusk").domain)
    with context.open_classifier(context.export_bundle(run)) as classifier:
        results = predict_classes(classifier, select_classes(context.test, labels))
    print_metrics(
        f"{len(labels)} classes trained only at dusk, in daylight",
        accuracy=compute_accuracy(results),
        lookup=compute_lookup_accuracy(results, "default"),
    )


def measure_undeclared_domain(context):
    """New classes that are added at dusk with no domain, and their effect on the old classes at dusk."""
    labels = select_dusk_only_labels(context)
    bundle = context.export_bundle(context.copy_grocery_run(excluded_labels=labels))
    for class_count in sorted({0, 1, len(labels)}):
        new_labels = labels[:class_count]
        metrics = {}
        with context.open_classifier(bundle) as classifier:
            if new_labels:
                result = classifier.add_folder(get_examples(select_classes(context.dusk.train, new_labels)))
                print("warnings:", sorted({warning.code for warning in result.warnings}))
                new_results = predict_classes(classifier, select_classes(context.dusk.test_seen, new_labels))
                metrics["new_classes"] = compute_accuracy(new_results)
            metrics["old_classes"] = compute_accuracy(predict_classes(classifier, context.dusk.test_unseen))
        print_metrics(f"{class_count} classes added at dusk with no domain", **metrics)


def measure_pacs(context):
    """The four domains of PACS, trained in sequence on the host."""
    run = context.make_scratch_path()
    test_sets = {}
    accuracy_history = {domain: [] for domain in PACS_DOMAINS}
    for new_domain in PACS_DOMAINS:
        report = context.train_run(run, context.load_split(f"pacs/{new_domain}", "train"), domain=new_domain)
        print(new_domain, report.domain)
        test_sets[new_domain] = context.load_split(f"pacs/{new_domain}", "test")
        with context.open_classifier(context.export_bundle(run)) as classifier:
            results = {domain: predict_classes(classifier, test) for domain, test in test_sets.items()}
        for domain, domain_results in results.items():
            accuracy_history[domain].append(compute_accuracy(domain_results))

    for domain, domain_results in results.items():
        print_metrics(
            domain,
            accuracy=compute_accuracy(domain_results),
            accepted=compute_acceptance_rate(domain_results),
            lookup=compute_lookup_accuracy(domain_results, domain),
        )
    accuracy_drops = [max(history[:-1]) - history[-1] for history in accuracy_history.values() if len(history) > 1]
    print_metrics(
        "pacs",
        mean_final=np.mean([history[-1] for history in accuracy_history.values()]),
        forgetting=np.mean(accuracy_drops),
        worst_drop=max(accuracy_drops),
        lookup=100 * np.mean([prediction.domain == domain for domain in results for _, prediction in results[domain]]),
    )


if __name__ == "__main__":
    run_dataset_benchmark(
        __doc__,
        [
            measure_device,
            measure_host,
            measure_many_domains,
            measure_dusk_only,
            measure_undeclared_domain,
            measure_pacs,
        ],
    )
