"""Accuracy through exported bundles, for classes that are trained on the host or added on the device."""

import numpy as np
from common import (
    NEW_CLASS_FRACTION,
    compute_acceptance_rate,
    compute_accuracy,
    get_examples,
    predict_classes,
    print_metrics,
    run_dataset_benchmark,
    sample_images,
    select_classes,
    split_labels,
)

BACKEND_CONFIGURATIONS = (("cpu", "fp32"), ("cpu", "int8"), ("openvino", "int8"))


def measure_few_shot(context):
    """Few images a class, added to an empty int8 bundle."""
    for task in context.iterate_few_shot_tasks():
        accuracies = [context.evaluate_on_device(train, task.test, task.balanced) for train in task.train_samples]
        print_metrics(task.name, mean=np.mean(accuracies), first=accuracies[0], minimum=min(accuracies))


def measure_full_data(context):
    """All of grocery, added to an empty int8 bundle."""
    print_metrics("grocery, all images", accuracy=context.evaluate_on_device(context.train, context.test))


def measure_precisions(context):
    """All of grocery, trained on the host, in int8 and in fp32."""
    for precision in ("int8", "fp32"):
        with context.open_classifier(context.export_bundle(context.copy_grocery_run(), precision)) as classifier:
            results = predict_classes(classifier, context.test)
        print_metrics(
            f"grocery on the host, {precision}",
            accuracy=compute_accuracy(results),
            accepted=compute_acceptance_rate(results),
        )


def measure_incremental(context):
    """Whether training in steps, in shuffled class order, gives the same predictions as training at once."""
    with context.open_classifier(context.export_bundle(context.copy_grocery_run())) as classifier:
        expected_results = predict_classes(classifier, context.test)
    class_count = len(context.train)
    for step_count in sorted({min(9, class_count), class_count}):
        run = context.make_scratch_path()
        shuffled_labels = np.random.default_rng(step_count).permutation(list(context.train))
        for labels in np.array_split(shuffled_labels, step_count):
            context.train_run(run, select_classes(context.train, labels.tolist()))
        with context.open_classifier(context.export_bundle(run)) as classifier:
            results = predict_classes(classifier, context.test)
        match_count = sum(result == expected for result, expected in zip(results, expected_results, strict=True))
        print(
            f"{step_count} steps: {match_count} of {len(results)} predictions equal those of one step, scores included"
        )


def evaluate_new_classes(context, seed, backend="auto", precision="int8"):
    """Train most classes on the host, add the rest on the device from five images, and return both accuracies."""
    rng = np.random.default_rng(seed)
    new_labels, host_labels = split_labels(context.train, NEW_CLASS_FRACTION, rng)
    bundle = context.export_bundle(context.copy_grocery_run(excluded_labels=new_labels), precision)
    with context.open_classifier(bundle, backend) as classifier:
        classifier.add_folder(get_examples(sample_images(select_classes(context.train, new_labels), 5, rng)))
        return [
            compute_accuracy(predict_classes(classifier, select_classes(context.test, labels)))
            for labels in (host_labels, new_labels)
        ]


def measure_new_classes(context):
    """60 classes from the host and 21 from the device, averaged over ten splits."""
    accuracies = [evaluate_new_classes(context, seed) for seed in context.get_seeds(10)]
    host_accuracy, device_accuracy = np.mean(accuracies, axis=0)
    print_metrics("new classes", host_classes=host_accuracy, device_classes=device_accuracy)


def measure_negatives(context):
    """Rejection of 21 untrained classes, before and after five images of each are added as negative examples."""
    rng = np.random.default_rng(0)
    unknown_labels, known_labels = split_labels(context.train, NEW_CLASS_FRACTION, rng)

    def print_rates(stage):
        known_results = predict_classes(classifier, select_classes(context.test, known_labels))
        unknown_results = predict_classes(classifier, select_classes(context.test, unknown_labels))
        print_metrics(
            f"negative examples, {stage}",
            known_accepted=compute_acceptance_rate(known_results),
            unknown_rejected=100 - compute_acceptance_rate(unknown_results),
        )

    bundle = context.export_bundle(context.copy_grocery_run(excluded_labels=unknown_labels))
    with context.open_classifier(bundle) as classifier:
        print_rates("before")
        negatives = sample_images(select_classes(context.train, unknown_labels), 5, rng)
        classifier.add_none([path for paths in negatives.values() for path in paths])
        print_rates("after")


def compute_correct_rate(results):
    """Return the percentage of `results` with the correct label. Unlike in the accuracy, "unknown" is an error."""
    return 100 * np.mean([prediction.label == label for label, prediction in results]) if results else np.nan


def measure_corrections(context):
    """Five misclassified PACS sketches, added on the device to a class that the host trained on 500 other images."""
    photos = context.load_split("pacs/photo", "train")
    label = max(photos)  # "person" in the full set
    host_classes = {name: paths[:60] for name, paths in photos.items()}
    host_classes[label] = (photos[label] + context.load_split("pacs/art_painting", "train")[label])[:500]
    run = context.make_scratch_path()
    context.train_run(run, host_classes)
    sketches = context.load_split("pacs/sketch", "train")[label]
    test_photos = context.load_split("pacs/photo", "test")

    with context.open_classifier(context.export_bundle(run)) as classifier:
        predictions = classifier.classify_many(sketches)
        errors = [path for path, prediction in zip(sketches, predictions, strict=True) if prediction.label != label]
        if not errors:
            print(f"No sketch of {label!r} is misclassified, so there is nothing to correct.")
            return
        photos_before = compute_correct_rate(predict_classes(classifier, test_photos))
        classifier.add(label, errors[:5])
        print_metrics(
            f"{len(errors[:5])} of {len(errors)} errors corrected in a class of {len(host_classes[label])}",
            corrected=compute_correct_rate(predict_classes(classifier, {label: errors[:5]})),
            other_errors=compute_correct_rate(predict_classes(classifier, {label: errors[5:]})),
            photos_before=photos_before,
            photos_after=compute_correct_rate(predict_classes(classifier, test_photos)),
        )


def measure_backends(context):
    """Whether int8 harms new classes that are unlike the images from which its ranges were calibrated."""
    rng = np.random.default_rng(0)
    tasks = {}
    for name in ("pacs/sketch", "pacs/cartoon", "cifar100"):
        train = context.load_split(name, "train")
        labels = list(train)[:40]
        test = select_classes(context.load_split(name, "test"), labels)
        tasks[name] = (
            sample_images(select_classes(train, labels), 10, rng),
            sample_images(test, 800 // len(labels), rng),
        )
    for backend, precision in BACKEND_CONFIGURATIONS:
        bundle = context.export_bundle(context.copy_grocery_run(), precision)
        accuracies = {}
        for name, (train, test) in tasks.items():
            with context.open_classifier(bundle, backend) as classifier:
                classifier.add_folder(get_examples(train))
                accuracies[name] = compute_accuracy(predict_classes(classifier, test))
        print_metrics(f"{backend} {precision}", **accuracies)


def measure_backend_bias(context):
    """Whether a back end favors the classes that were added through it over the host's, averaged over five splits."""
    for backend, precision in BACKEND_CONFIGURATIONS:
        accuracies = [evaluate_new_classes(context, seed, backend, precision) for seed in context.get_seeds(5)]
        host_accuracy, device_accuracy = np.mean(accuracies, axis=0)
        print_metrics(f"{backend} {precision}", host_classes=host_accuracy, device_classes=device_accuracy)


if __name__ == "__main__":
    run_dataset_benchmark(
        __doc__,
        [
            measure_few_shot,
            measure_full_data,
            measure_precisions,
            measure_incremental,
            measure_new_classes,
            measure_negatives,
            measure_corrections,
            measure_backends,
            measure_backend_bias,
        ],
    )
