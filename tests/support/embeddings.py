"""Synthetic embeddings and embedding specs, for tests of the scoring mathematics."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from cil.runtime.scoring.statistics import ExampleTable
from cil.runtime.scoring.whitening import normalize_rows
from cil.runtime.store.embedding_spec import OutputSpec, migrate_format_1_spec

WIDTH = 96
PLAIN_SPEC = migrate_format_1_spec(
    {"encoder": "clip-b32", "digest": "0", "size": 32, "width": WIDTH, "tokens": 5, "cap": 0.35}
)
AUGMENTED_SPEC = structs.replace(
    PLAIN_SPEC,
    outputs=(OutputSpec("embedding", 64), OutputSpec("patches", 32)),
    augmentations=("shift", "turn"),
    shrinkage="capped",
)


def make_examples(seed, class_sizes, domain="default", offset=0.0, first_class=0):
    """Return a table with one Gaussian cluster for each of `class_sizes`. The class means do not depend on `seed`."""
    generator = np.random.default_rng(seed)
    classes = np.repeat(np.arange(len(class_sizes)), class_sizes) + first_class
    class_means = np.random.default_rng(0).normal(size=(50, WIDTH))
    noise = generator.normal(size=(len(classes), WIDTH)) * np.linspace(0.2, 1.5, WIDTH)
    embeddings = (normalize_rows(class_means[classes] + noise + 1) + offset).astype(np.float32)
    hashes = [generator.bytes(16).hex() for _ in classes]
    labels = [f"{class_index:02}" for class_index in classes]
    return ExampleTable.from_embeddings(hashes, labels, [domain] * len(classes), embeddings, embeddings)


def add_augmentations(examples, seed=0):
    """Return `examples` with two noisy copies of each embedding as its augmentations."""
    noise = np.random.default_rng(seed).normal(0, 0.02, (len(examples), 2, WIDTH))
    return replace(examples, augmentations=(examples.embeddings[:, None] + noise).astype(np.float32))


QUERIES = make_examples(99, [2, 2, 2]).embeddings


def make_lit_examples(seed, class_indices, count, is_dusk=False, label_prefix=""):
    """Return `count` examples of each class. Dusk adds a large constant, and halves what distinguishes the classes."""
    generator = np.random.default_rng(seed)
    classes = np.repeat(class_indices, count)
    class_means = np.random.default_rng(0).normal(size=(50, WIDTH))
    signals = class_means[classes] + generator.normal(0, 0.6, (len(classes), WIDTH))
    points = 0.5 * signals + 2 * class_means[-1] if is_dusk else signals
    embeddings = normalize_rows(points + 1).astype(np.float32)
    hashes = [generator.bytes(16).hex() for _ in classes]
    labels = [f"{label_prefix}{class_index:02}" for class_index in classes]
    return ExampleTable.from_embeddings(hashes, labels, ["default"] * len(classes), embeddings, embeddings)
