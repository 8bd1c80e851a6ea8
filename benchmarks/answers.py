"""Confidence, rejection, calibration to a minimum precision, `audit` and `suggest`, through an empty int8 bundle."""

from collections import defaultdict

import numpy as np
from common import (
    compute_acceptance_rate,
    compute_accuracy,
    compute_calibration_error,
    get_examples,
    mark_correct,
    predict_classes,
    predict_examples,
    print_metrics,
    run_dataset_benchmark,
    sample_images,
    select_classes,
)

from cil.runtime import DataError, audit, suggest
from cil.runtime.images.preprocessing import ImageSource

IMAGES_PER_CLASS = {"grocery": 5, "lego": 10, "signs": 10, "tile": 15}
TARGET_PRECISION = 0.95
CALIBRATION_SIZE = 250
SAMPLE_COUNT = 20
POOL_SIZE = 200
LABEL_BUDGET = 50
# The errors with which `calibrate` reports that its images cannot support the target.
UNREACHABLE_TARGET_CODES = {
    "known_images_vetoed",
    "too_few_calibration_images",
    "too_few_confident_predictions",
    "too_many_wrong_predictions",
}


def load_training_sample(context, name, image_count=None):
    """Return a fixed random sample of the set `name`, with `image_count` training images a class."""
    train = context.load_split(name, "train")
    return sample_images(train, image_count or IMAGES_PER_CLASS[name], np.random.default_rng(0))


def load_out_of_distribution_examples(context, name):
    """Return about 100 validation examples from each set other than `name`."""
    examples = []
    for other_name in IMAGES_PER_CLASS:
        if other_name != name:
            other_examples = get_examples(context.load_split(other_name, "val"))
            examples += other_examples[:: max(len(other_examples) // 100, 1)]
    return examples


def print_means(name, metrics):
    """Print the mean of each list in `metrics` under `name`."""
    print_metrics(name, **{key: np.mean(values) for key, values in metrics.items()})


def count_oracle_answers(results, attribute):
    """Return the most `results` that any threshold on the predictions' `attribute` accepts at `TARGET_PRECISION`."""
    values = np.array([getattr(prediction, attribute) for _, prediction in results])
    _, ranks, counts = np.unique(-values, return_inverse=True, return_counts=True)
    answer_counts = counts.cumsum()
    correct_counts = np.bincount(ranks, mark_correct(results)).cumsum()
    return answer_counts[correct_counts / answer_counts >= TARGET_PRECISION].max(initial=0)


def predict_after_calibration(classifier, calibration_examples, test_examples, **target):
    """Return the results on `test_examples` under a temporary calibration, or None if `target` cannot be met."""
    try:
        classifier.calibrate(calibration_examples, **target)
    except DataError as error:
        if error.code not in UNREACHABLE_TARGET_CODES:
            raise
        return None
    results = predict_examples(classifier, test_examples)
    classifier.undo()
    return results


def compute_calibrated_error(classifier, calibration_examples, test_examples):
    """Return the expected calibration error on `test_examples` after a calibration on `calibration_examples`."""
    results = predict_after_calibration(classifier, calibration_examples, test_examples, accept=0.95)
    return compute_calibration_error(results) if results else np.nan


def record_precision_guarantee(metrics, prefix, classifier, calibration_examples, test_examples):
    """Calibrate to `TARGET_PRECISION`, and append to `metrics` how well that holds on `test_examples`."""
    results = (
        predict_after_calibration(classifier, calibration_examples, test_examples, min_precision=TARGET_PRECISION) or []
    )
    answers = [(label, prediction) for label, prediction in results if prediction.label is not None]
    metrics[f"{prefix}_refused"].append(0 if answers else 100)
    if not answers:
        metrics[f"{prefix}_under_94"].append(0)
        metrics[f"{prefix}_coverage_relative_to_oracle"].append(0)
        return
    precision = compute_accuracy(answers)
    oracle_count = max(count_oracle_answers(results, "confidence"), 1)
    metrics[f"{prefix}_under_94"].append(100 if precision < 94 else 0)
    metrics[f"{prefix}_coverage_relative_to_oracle"].append(100 * min(len(answers) / oracle_count, 1))
    metrics[f"{prefix}_precision"].append(precision)


def shuffle_examples(examples, rng):
    """Return `examples` in a random order."""
    return [examples[index] for index in rng.permutation(len(examples))]


def measure_open_set(context):
    """Coverage at 95% precision, with each third of the classes unknown in turn, over two class orders.

    The coverage is the number of answers at the oracle threshold, as a percentage of the known classes' test images.
    The "val" metrics calibrate on 250 validation images and evaluate on the test split. The "mixed" metrics calibrate
    on 250 images from both splits and evaluate on the rest.
    """
    for name in IMAGES_PER_CLASS:
        train = load_training_sample(context, name)
        validation = get_examples(context.load_split(name, "val"))
        test = get_examples(context.load_split(name, context.split))
        rng = np.random.default_rng(0)
        mixing_rng = np.random.default_rng(1)
        metrics = defaultdict(list)
        for _ in context.get_seeds(2):
            for unknown_labels in np.array_split(rng.permutation(sorted(train)), 3):
                known_classes = {label: paths for label, paths in train.items() if label not in unknown_labels}
                with context.open_trained_classifier(known_classes) as classifier:
                    results = predict_examples(classifier, test)
                    known_count = sum(label in known_classes for label, _ in results)
                    known_results = [result for result in results if result[0] in known_classes]
                    unknown_results = [result for result in results if result[0] not in known_classes]
                    metrics["accepted"].append(compute_acceptance_rate(known_results))
                    if unknown_results:
                        metrics["unknown_classes_rejected"].append(100 - compute_acceptance_rate(unknown_results))
                    for attribute in ("confidence", "score"):
                        metrics[f"coverage_by_{attribute}"].append(
                            100 * count_oracle_answers(results, attribute) / known_count
                        )
                    metrics["calibrated_error"].append(compute_calibrated_error(classifier, validation, test))
                    for _ in context.get_seeds(SAMPLE_COUNT):
                        record_precision_guarantee(
                            metrics, "val", classifier, shuffle_examples(validation, rng)[:CALIBRATION_SIZE], test
                        )
                        mixed = shuffle_examples(validation + test, mixing_rng)
                        size = min(CALIBRATION_SIZE, len(mixed) // 2)
                        record_precision_guarantee(metrics, "mixed", classifier, mixed[:size], mixed[size:])
        print_means(f"{name}, a third unknown", metrics)


def compute_rejection_rate(classifier, examples):
    """Return the percentage of `examples` that `classifier` classifies as unknown."""
    return 100 - compute_acceptance_rate(predict_examples(classifier, examples))


def measure_closed_set(context):
    """Acceptance, out-of-distribution rejection and calibration error, with every class known."""
    for name in IMAGES_PER_CLASS:
        validation = get_examples(context.load_split(name, "val"))
        test = get_examples(context.load_split(name, context.split))
        with context.open_trained_classifier(load_training_sample(context, name)) as classifier:
            results = predict_examples(classifier, test)
            print_metrics(
                name,
                accuracy=compute_accuracy(results),
                accepted=compute_acceptance_rate(results),
                out_of_distribution_rejected=compute_rejection_rate(
                    classifier, load_out_of_distribution_examples(context, name)
                ),
                default_error=compute_calibration_error(results),
                calibrated_error=compute_calibrated_error(classifier, validation, test),
            )


def measure_class_counts(context):
    """The default rule for several numbers of grocery classes and images, over five samples of the classes."""
    rng = np.random.default_rng(0)
    train = load_training_sample(context, "grocery", 10)
    out_of_distribution = load_out_of_distribution_examples(context, "grocery")
    for class_count, image_count in ((1, 1), (1, 10), (2, 10), (10, 1), (10, 10), (60, 10)):
        if class_count >= len(train):
            continue
        # The validation split lacks some classes, and a small sample must have test images.
        candidate_labels = sorted(train if class_count > 10 else context.test)
        metrics = defaultdict(list)
        for _ in context.get_seeds(5):
            labels = rng.permutation(candidate_labels)[:class_count].tolist()
            unknown_examples = [example for example in get_examples(context.test) if example[2] not in labels]
            with context.open_trained_classifier({label: train[label][:image_count] for label in labels}) as classifier:
                metrics["accepted"].append(
                    compute_acceptance_rate(predict_classes(classifier, select_classes(context.test, labels)))
                )
                metrics["out_of_distribution_rejected"].append(compute_rejection_rate(classifier, out_of_distribution))
                metrics["unknown_classes_rejected"].append(compute_rejection_rate(classifier, unknown_examples))
        print_means(f"{class_count} classes x {image_count} images", metrics)


def measure_diverse_class(context):
    """The default rule for each class of PACS photos alone, from eight images."""
    test = context.load_split("pacs/photo", "test")
    out_of_distribution = load_out_of_distribution_examples(context, "pacs")
    metrics = defaultdict(list)
    for label, paths in load_training_sample(context, "pacs/photo", 8).items():
        with context.open_trained_classifier({label: paths}) as classifier:
            metrics["accepted"].append(compute_acceptance_rate(predict_classes(classifier, {label: test[label]})))
            metrics["out_of_distribution_rejected"].append(compute_rejection_rate(classifier, out_of_distribution))
    print_means("one diverse class", metrics)


def corrupt_labels(classes, rng):
    """Move one image in eight to a random other class. Return the new classes and the moved images' true labels."""
    examples = get_examples(classes)
    corrupted_indices = rng.permutation(len(examples))[: max(round(len(examples) / 8), 1)]
    labels = [label for _, _, label in examples]
    true_labels = {}
    for index in corrupted_indices:
        true_labels[ImageSource(examples[index][0]).compute_hash()] = labels[index]
        labels[index] = rng.choice(sorted(set(classes) - {labels[index]})).item()
    corrupted_classes = defaultdict(list)
    for (path, _, _), label in zip(examples, labels, strict=True):
        corrupted_classes[label].append(path)
    return corrupted_classes, true_labels


def measure_audit(context):
    """How well `audit` finds wrong labels, when one label in eight is changed at random."""
    for name in IMAGES_PER_CLASS:
        train = load_training_sample(context, name)
        rng = np.random.default_rng(0)
        metrics = defaultdict(list)
        for _ in context.get_seeds(3 if name == "grocery" else 10):
            classes, true_labels = corrupt_labels(train, rng)
            with context.open_trained_classifier(classes) as classifier:
                ranking = audit(classifier).examples
            is_wrong = np.array([example.hash in true_labels for example in ranking])
            is_flagged = np.array([example.doubtful for example in ranking])
            is_recovered = [
                example.likely == true_labels[example.hash] for example in ranking if example.hash in true_labels
            ]
            metrics["wrong_in_first_fifth"].append(100 * is_wrong[: round(len(ranking) / 5)].sum() / is_wrong.sum())
            metrics["true_label_suggested"].append(100 * np.mean(is_recovered))
            metrics["wrong_flagged"].append(100 * is_flagged[is_wrong].mean())
            metrics["correct_flagged"].append(100 * is_flagged[~is_wrong].mean())
        print_means(f"{name}, audit", metrics)


def measure_suggest(context):
    """The balanced accuracy after labeling 50 suggested or 50 random images, from pools of 200 validation images."""
    for name in IMAGES_PER_CLASS:
        validation = get_examples(context.load_split(name, "val"))
        test = context.load_split(name, context.split)
        rng = np.random.default_rng(0)
        metrics = defaultdict(list)
        with context.open_trained_classifier(load_training_sample(context, name)) as classifier:
            metrics["before"].append(compute_accuracy(predict_classes(classifier, test), balanced=True))
            for _ in context.get_seeds(SAMPLE_COUNT):
                pool = shuffle_examples(validation, rng)[:POOL_SIZE]
                budget = max(len(pool) * LABEL_BUDGET // POOL_SIZE, 1)
                suggestions = suggest(classifier, [path for path, _, _ in pool], budget).chosen
                selections = {"random": pool[:budget], "suggested": [pool[item.number] for item in suggestions]}
                for strategy, examples in selections.items():
                    change_id = classifier.add_folder(examples).change
                    metrics[strategy].append(compute_accuracy(predict_classes(classifier, test), balanced=True))
                    classifier.undo(change_id)
        gains = np.subtract(metrics["suggested"], metrics["random"])
        metrics["gain"] = gains
        metrics["gain_standard_error"] = [gains.std() / np.sqrt(len(gains))]
        print_means(f"{name}, suggest", metrics)


if __name__ == "__main__":
    run_dataset_benchmark(
        __doc__,
        [
            measure_open_set,
            measure_closed_set,
            measure_class_counts,
            measure_diverse_class,
            measure_audit,
            measure_suggest,
        ],
    )
