"""The effect of `cil train --adapt`, evaluated through the exported bundle. WORK caches the adapted runs."""

import time

import augmentation
import numpy as np
from common import (
    NEW_CLASS_FRACTION,
    compute_acceptance_rate,
    compute_accuracy,
    compute_calibration_error,
    get_examples,
    predict_classes,
    print_metrics,
    run_dataset_benchmark,
    sample_images,
    select_classes,
    split_labels,
)

from cil.runtime.store.run import RunStore

RED_APPLES = ("Pink-Lady", "Red-Delicious", "Royal-Gala")
CIFAR_CLASS_ORDER_SEED = 1993  # With this seed, the class order is the one that the literature uses.


def train_adapted_run(context, run, classes, epoch_count=None, unlabeled=()):
    """Create `run` with an encoder that is adapted to `classes`, and print the adapter's report and its CPU time."""
    epoch_count = context.arguments.epochs or epoch_count
    settings = {"epochs": epoch_count} if epoch_count else None
    start_time = time.process_time()
    options = {}
    if context.arguments.teacher:
        options = {
            "teacher": context.arguments.teacher,
            "teacher_crops": context.arguments.teacher_crops,
            "teacher_cache": context.arguments.work / "teachers",
            "unlabeled": unlabeled,
        }
    print(context.train_run(run, classes, adapt=True, settings=settings, **options).adapter)
    print_metrics("adaptation", core_minutes=(time.process_time() - start_time) / 60)


def copy_adapted_run(context, classes, name="adapted", epoch_count=None, unlabeled=()):
    """Return a copy of the run that is adapted to `classes`, which WORK caches under `name`."""
    options = {option: getattr(context.arguments, option) for option in ("epochs", "teacher", "teacher_crops")}
    cache_name = name + "".join(f"-{option}-{value}" for option, value in options.items() if value)
    return context.copy_cached_run(
        cache_name, lambda run: train_adapted_run(context, run, classes, epoch_count, unlabeled)
    )


def measure_grocery(context):
    """Adapted to all of grocery."""
    with context.open_classifier(context.export_bundle(copy_adapted_run(context, context.train))) as classifier:
        results = predict_classes(classifier, context.test)
    print_metrics(
        "grocery",
        accuracy=compute_accuracy(results),
        accepted=compute_acceptance_rate(results),
        precision=compute_accuracy([result for result in results if result[1].label is not None]),
        calibration_error=compute_calibration_error(results),
    )


def measure_few_labels(context):
    """Adapted to five images of each class. With --teacher, the other training images are unlabeled."""
    labeled = sample_images(context.train, 5, np.random.default_rng(0))
    all_paths = [path for path, _, _ in get_examples(context.train)]
    run = copy_adapted_run(context, labeled, "few-labels", unlabeled=all_paths)
    with context.open_classifier(context.export_bundle(run)) as classifier:
        print_metrics("grocery, 5 labels a class", accuracy=compute_accuracy(predict_classes(classifier, context.test)))


def measure_transfer(context):
    """The encoder adapted to grocery against the frozen one, on unrelated few-shot tasks."""
    # Only the encoders are compared, so the grocery examples are deleted. An empty run cannot be exported, so the
    # last one is removed on the device.
    run = RunStore(copy_adapted_run(context, context.train))
    last_example, *other_examples = run.list_examples()
    run.delete_examples([example.hash for example in other_examples])
    bundle = context.export_bundle(run.path)
    for task in context.iterate_few_shot_tasks(include_grocery=False):
        train = task.train_samples[0]
        with context.open_classifier(bundle) as classifier:
            classifier.remove(last_example.label)
            classifier.add_folder(get_examples(train))
            adapted_accuracy = compute_accuracy(predict_classes(classifier, task.test), balanced=True)
        frozen_accuracy = context.evaluate_on_device(train, task.test, balanced=True)
        print_metrics(task.name, frozen=frozen_accuracy, adapted=adapted_accuracy)


def measure_new_classes(context):
    """Adapted to 60 classes; the other 21 are added on the device from five images, averaged over three samples."""
    rng = np.random.default_rng(0)
    host_labels, new_labels = split_labels(context.train, 1 - NEW_CLASS_FRACTION, rng)
    run = copy_adapted_run(context, select_classes(context.train, host_labels), "adapted-to-subset")
    bundle = context.export_bundle(run)
    accuracies = []
    for _ in context.get_seeds(3):
        with context.open_classifier(bundle) as classifier:
            classifier.add_folder(get_examples(sample_images(select_classes(context.train, new_labels), 5, rng)))
            host_results = predict_classes(classifier, select_classes(context.test, host_labels))
            new_results = predict_classes(classifier, select_classes(context.test, new_labels))
        accuracies.append([compute_accuracy(host_results), compute_accuracy(new_results)])
    host_accuracy, device_accuracy = np.mean(accuracies, axis=0)
    print_metrics("new classes", host_classes=host_accuracy, device_classes=device_accuracy)


def measure_dusk(context):
    """Adapted to grocery, with the simulated dusk domain trained afterwards."""
    run = copy_adapted_run(context, context.train)
    print(context.train_run(run, context.dusk.train, domain="dusk").domain)
    with context.open_classifier(context.export_bundle(run)) as classifier:
        print_metrics(
            "dusk",
            seen=compute_accuracy(predict_classes(classifier, context.dusk.test_seen)),
            unseen=compute_accuracy(predict_classes(classifier, context.dusk.test_unseen)),
        )


def iterate_small_tasks(context):
    """Yield the name, the training classes and the test classes of each small task."""
    apples = select_classes(context.train, RED_APPLES)
    if len(apples) == len(RED_APPLES):
        yield "three red apples", apples, select_classes(context.test, RED_APPLES)
    for name in ("lego", "signs"):
        yield f"{name}, 10 a class", context.load_split(name, "train"), context.load_split(name, context.split)
    for name in ("position", "label_angle", "print_angle", "lamp_brightness", "scene_brightness"):
        rng = np.random.default_rng(0)
        train = augmentation.generate_classes(name, context.limit_image_count(40), rng)
        test = augmentation.generate_classes(name, context.limit_image_count(50), rng)
        yield name, train, test


def measure_small_tasks(context):
    """Small tasks, trained without and with --adapt."""

    def evaluate_run(run, test):
        with context.open_classifier(context.export_bundle(run)) as classifier:
            return compute_accuracy(predict_classes(classifier, test), balanced=True)

    for name, train, test in iterate_small_tasks(context):
        frozen_run = context.make_scratch_path()
        adapted_run = context.make_scratch_path()
        context.train_run(frozen_run, train)
        train_adapted_run(context, adapted_run, train)
        print_metrics(name, frozen=evaluate_run(frozen_run, test), adapted=evaluate_run(adapted_run, test))


def measure_cifar100(context):
    """Class-incremental CIFAR-100 in five steps, adapted to 100 images of each of the first 50 classes."""
    train = context.load_split("cifar100", "train")
    test = context.load_split("cifar100", "test")
    labels = np.random.RandomState(CIFAR_CLASS_ORDER_SEED).permutation(sorted(train))
    base_labels, later_labels = np.array_split(labels, 2)
    base_classes = sample_images(select_classes(train, base_labels.tolist()), 100, np.random.default_rng(0))
    run = copy_adapted_run(context, base_classes, "cifar100", epoch_count=2)
    for step_labels in [base_labels, *np.array_split(later_labels, min(5, len(later_labels)))]:
        context.train_run(run, select_classes(train, step_labels.tolist()))
        with context.open_classifier(context.export_bundle(run)) as classifier:
            class_count = len(classifier.labels)
            results = predict_classes(classifier, select_classes(test, classifier.labels))
        print_metrics(
            f"{class_count} classes",
            accuracy=compute_accuracy(results),
            base_classes=compute_accuracy([result for result in results if result[0] in base_classes]),
        )


def add_arguments(parser):
    """Add this script's options to `parser`."""
    parser.add_argument("--epochs", type=int, help="override the number of adaptation epochs")
    parser.add_argument("--teacher", metavar="NAME", help="an encoder to distill")
    parser.add_argument("--teacher-crops", type=int, metavar="K", help="the teacher's crops of each image")


if __name__ == "__main__":
    run_dataset_benchmark(
        __doc__,
        [
            measure_grocery,
            measure_few_labels,
            measure_transfer,
            measure_new_classes,
            measure_dusk,
            measure_small_tasks,
            measure_cifar100,
        ],
        add_arguments,
    )
