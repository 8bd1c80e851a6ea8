"""The effect of augmentations on synthetic tasks whose classes differ only in a property that they may change.

Each task renders one scene for a fixed camera, with slight shake, flicker and noise. Its three classes differ in
position, angle, size, brightness or color.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import skimage.data
from common import compute_label_accuracy, get_examples, print_metrics, run_dataset_benchmark
from PIL import Image, ImageDraw

from cil.runtime.common.names import DEFAULT_DOMAIN
from cil.runtime.learning.embedding import Embedder
from cil.runtime.scoring.scorer import Scorer
from cil.runtime.scoring.statistics import ExampleTable, compute_statistics, make_empty_augmentations

SCENE_SIZE = 448
OUTPUT_SIZE = 224
CLASS_COUNT = 3
PHOTO_NAMES = ("astronaut", "coffee", "chelsea", "rocket")
DIAL_CENTER = (190, 224)


@cache
def load_sample_image(name):
    """Return the scikit-image sample image `name` as an array."""
    return getattr(skimage.data, name)()


def simulate_camera(scene, rng, brightness=1.0):
    """Return the image `scene` as a uint8 array, with shake, flicker and noise, and scaled by `brightness`."""
    shift = rng.normal(0, 0.004 * SCENE_SIZE, 2).tolist()
    scene = scene.rotate(rng.normal(0, 1), Image.Resampling.BILINEAR, translate=shift)
    pixels = np.asarray(scene.resize((OUTPUT_SIZE, OUTPUT_SIZE), box=(16, 16, SCENE_SIZE - 16, SCENE_SIZE - 16)))
    pixels = pixels * brightness * rng.normal(1, 0.03) + rng.normal(0, 3, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8)


def draw_background(rng):
    """Return a gravel texture at a random offset, like a belt that has moved since the previous image."""
    gravel = np.roll(load_sample_image("gravel"), rng.integers(512, size=2), (0, 1))
    return Image.fromarray(gravel[:SCENE_SIZE, :SCENE_SIZE] // 3 + 70).convert("RGB")


def crop_random_photo(rng):
    """Return a random square crop of a random photo."""
    photo = load_sample_image(PHOTO_NAMES[rng.integers(len(PHOTO_NAMES))])
    size = rng.integers(150, 300)
    top, left = (rng.integers(length - size) for length in photo.shape[:2])
    return Image.fromarray(photo[top : top + size, left : left + size])


def draw_label(rng, photo=None, shift=0.0, degrees=0.0, scale=1.0):
    """Return a scene of a printed label that shows `photo`, moved right by the fraction `shift`, rotated and scaled."""
    scale *= rng.normal(1, 0.02)
    scene = draw_background(rng)
    photo = photo or Image.fromarray(load_sample_image("coffee"))
    label = photo.resize((round(220 * scale), round(150 * scale))).convert("RGBA")
    label = label.rotate(degrees + rng.normal(0, 2), Image.Resampling.BILINEAR, expand=True)
    corner = SCENE_SIZE * (0.5 + rng.normal((shift, 0), 0.01)) - np.array(label.size) / 2
    scene.paste(label, tuple(corner.round().astype(int).tolist()), label)
    return scene


def get_dial_point(radians, radius):
    """Return the (x, y) at `radius` from the dial's center, `radians` clockwise from the top."""
    return DIAL_CENTER[0] + radius * np.sin(radians), DIAL_CENTER[1] - radius * np.cos(radians)


def draw_panel(rng, needle_degrees=None, lamp_color=(200, 40, 30)):
    """Return a scene of a dial with its needle at `needle_degrees`, by default random, and a lamp of `lamp_color`."""
    scene = draw_background(rng)
    needle_angle = np.radians(rng.uniform(-60, 60) if needle_degrees is None else needle_degrees)
    canvas = ImageDraw.Draw(scene)
    canvas.ellipse((50, 84, 330, 364), "ivory", "black", 6)
    for tick_angle in np.radians(range(-120, 121, 20)):
        canvas.line([get_dial_point(tick_angle, 112), get_dial_point(tick_angle, 132)], "black", 3)
    canvas.line([get_dial_point(needle_angle, -20), get_dial_point(needle_angle, 115)], "darkred", 7)
    canvas.ellipse((335, 60, 415, 140), tuple(round(value) for value in lamp_color), "black", 4)
    return scene


# Each task maps a class index and a random generator to an image.
TASKS = {
    "position": lambda index, rng: simulate_camera(draw_label(rng, shift=0.06 * (index - 1)), rng),
    "needle_angle": lambda index, rng: simulate_camera(draw_panel(rng, 15 * index + rng.normal(0, 2)), rng),
    "label_angle": lambda index, rng: simulate_camera(draw_label(rng, degrees=15 * (index - 1)), rng),
    "print_angle": lambda index, rng: simulate_camera(
        draw_label(rng, crop_random_photo(rng), degrees=15 * (index - 1)), rng
    ),
    "size": lambda index, rng: simulate_camera(draw_label(rng, scale=1.15**index), rng),
    "lamp_brightness": lambda index, rng: simulate_camera(
        draw_panel(rng, lamp_color=np.array([250, 220, 90]) * 0.75**index), rng
    ),
    "scene_brightness": lambda index, rng: simulate_camera(draw_label(rng, crop_random_photo(rng)), rng, 0.75**index),
    "lamp_color": lambda index, rng: simulate_camera(draw_panel(rng, lamp_color=(220, 40 + 45 * index, 30)), rng),
}


def generate_classes(task_name, image_count, rng):
    """Return `image_count` images of each class of the task `task_name`, by label."""
    return {str(index): [TASKS[task_name](index, rng) for _ in range(image_count)] for index in range(CLASS_COUNT)}


def embed_classes(classifier, classes, use_augmentations, rng):
    """Return the images of `classes` as an `ExampleTable` with random hashes, embedded by `classifier`'s back end."""
    spec = classifier.bundle.spec
    embedder = Embedder(lambda: classifier.backend, spec, {}, use_augmentations)
    examples = get_examples(classes)
    vectors = []
    for image, _, _ in examples:
        _, (vector,) = embedder.embed_pixels(classifier.pixels(image)[None], lambda keys: [DEFAULT_DOMAIN])
        vectors.append(vector)
    hashes = [rng.bytes(16).hex() for _ in examples]
    return ExampleTable.from_vectors(hashes, [(label, DEFAULT_DOMAIN) for _, _, label in examples], vectors, spec)


def evaluate_head(spec, train, test):
    """Return the accuracy on the table `test` of a head that is fitted to the table `train`."""
    scorer = Scorer(compute_statistics(train), [DEFAULT_DOMAIN], spec)
    scores = [scorer.score_embedding(embedding, DEFAULT_DOMAIN) for embedding in test.embeddings.astype(np.float32)]
    return compute_label_accuracy(test.labels, [score.candidates[0].label for score in scores])


def measure_synthetic_tasks(context):
    """Ten samples of 10 and of 5 images from 16 a class, evaluated on 50 other images a class."""
    pool_size = context.limit_image_count(16)
    indices_by_class = np.arange(CLASS_COUNT * pool_size).reshape(CLASS_COUNT, pool_size)
    data_seed = 2 if context.split == "test" else 0
    with context.open_classifier(context.get_empty_bundle()) as classifier:
        spec = classifier.bundle.spec
        for name in TASKS:
            rng = np.random.default_rng(data_seed)
            pool = embed_classes(classifier, generate_classes(name, pool_size, rng), True, rng)
            test = embed_classes(classifier, generate_classes(name, context.limit_image_count(50), rng), False, rng)
            for image_count in (10, 5):
                accuracies = []
                for seed in context.get_seeds(10):
                    shuffled_indices = np.random.default_rng(seed).permuted(indices_by_class, axis=1)
                    augmented = pool[shuffled_indices[:, :image_count].ravel()]
                    unaugmented = replace(augmented, augmentations=make_empty_augmentations(augmented.embeddings))
                    accuracies.append([evaluate_head(spec, train, test) for train in (unaugmented, augmented)])
                without_accuracy, with_accuracy = np.mean(accuracies, axis=0)
                print_metrics(
                    f"{name}, {min(image_count, pool_size)} a class",
                    without_augmentations=without_accuracy,
                    with_augmentations=with_accuracy,
                )


if __name__ == "__main__":
    run_dataset_benchmark(__doc__, [measure_synthetic_tasks])
