"""Rank 0's preparation of an adapter's training: the images, the teacher's targets, and each stage's initial state."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from ..runtime.common.concurrency import get_cpu_count, map_in_threads
from ..runtime.errors import Message
from ..runtime.images.loader import MAX_DECODER_THREADS, Sample, SourceGetter, attach_sources
from ..runtime.scoring.head import Head
from ..runtime.scoring.statistics import ExampleTable
from ..runtime.scoring.whitening import normalize_rows
from .adapter_training import Stage, train_adapter
from .backend import TorchBackend
from .distillation import fit_projection, fit_teacher_head
from .run import Run
from .teacher import Teacher, choose_crop_count, compute_teacher_embeddings
from .training import Trainer
from .training_images import TrainingImage, compute_stored_side
from .unlabeled import load_unlabeled_images


@dataclass(frozen=True)
class Distillation:
    """The inputs of a distillation.

    Attributes:
        teacher: The teacher.
        unlabeled_files: Images and videos that only the teacher labels.
        crop_count: The number of crops of each image that the teacher embeds, or None for the default.
        cache_directory: The directory that keeps the teacher's outputs, or None to delete them after training.
    """

    teacher: Teacher
    unlabeled_files: Sequence[Path] = ()
    crop_count: int | None = None
    cache_directory: Path | None = None


class AdapterFitter:
    """Holds the training images and the teacher's embeddings, and trains one stage at a time.

    Args:
        trainer: The trainer of the run with the pretrained encoder.
        samples_by_hash: The labeled images that any stage trains on.
        distillation: The teacher and the unlabeled images, if there are any.
        epochs: The number of epochs of the longest stage.
        work_directory: The directory for checkpoints.

    Attributes:
        errors: One message for each unlabeled image that is unreadable.
        unlabeled_count: The number of distinct unlabeled images.
    """

    def __init__(
        self,
        trainer: Trainer,
        samples_by_hash: Mapping[str, Sample],
        distillation: Distillation | None,
        epochs: int,
        work_directory: Path,
    ) -> None:
        run = Run(trainer.path)
        teacher_size = distillation.teacher.encoder.spec.image_size if distillation else 0
        side = compute_stored_side(run.spec.image_size, teacher_size)
        self.errors: list[Message] = []
        self._trainer = trainer
        self._work_directory = work_directory
        self._images = _load_labeled_images(samples_by_hash, side)
        self._indices_by_hash = {image.hash: index for index, image in enumerate(self._images)}
        self._teacher = distillation.teacher if distillation else None
        self._teacher_embeddings = np.zeros((0, 0, 0), np.float16)
        if distillation:
            catalog = run.read_catalog()
            files = distillation.unlabeled_files
            self._images += load_unlabeled_images(files, side, catalog.sensor_range, catalog.examples, self.errors)
            backend = TorchBackend(distillation.teacher.encoder.model, trainer.device)
            self._teacher_embeddings = compute_teacher_embeddings(
                distillation.teacher,
                backend,
                trainer.bind_process_group(run),
                self._images,
                side,
                choose_crop_count(distillation.crop_count, backend.device, len(self._images), epochs),
                distillation.cache_directory or work_directory / "teacher",
                trainer.progress,
            )
            backend.model.cpu()  # The student's training needs the GPU's memory.
        self.unlabeled_count = len(self._images) - len(samples_by_hash)

    def fit_stage(self, stage: Stage, examples: ExampleTable, head: Head) -> dict[str, np.ndarray]:
        """Train an adapter, from the stage's checkpoint if that exists.

        Args:
            stage: The stage.
            examples: The labeled training examples, embedded by the pretrained encoder.
            head: A head of that encoder. It has at least the classes of `examples`.

        Returns:
            The adapter.
        """
        trainer = self._trainer
        run = Run(trainer.path)
        backend = trainer.get_backend(run)
        labels, labeled_targets = np.unique(examples.labels, return_inverse=True)
        labeled_indices = [self._indices_by_hash[example_hash] for example_hash in examples.hashes]
        indices = [*labeled_indices, *range(len(self._indices_by_hash), len(self._images))]
        images = [self._images[index] for index in indices]
        prototypes = head.prototypes[examples.domains[0]][[head.class_indices[label] for label in labels]]
        initial_state = backend.model.create_adapter(stage.seed) | {"prototypes": prototypes}

        teacher_arrays = None
        if self._teacher:
            embeddings = self._teacher_embeddings[indices]
            labeled_embeddings = embeddings[: len(examples)]
            teacher_head = fit_teacher_head(labeled_embeddings, list(examples.labels), self._teacher.encoder.spec)
            student_vectors = normalize_rows(head.whiten_examples(examples))
            initial_state["projection"] = fit_projection(student_vectors, labeled_embeddings[:, 0], teacher_head)
            teacher_arrays = teacher_head | {"embeddings": embeddings}

        # A checkpoint is valid only for the same images and teacher's crops, which the work directory does not name.
        inputs = (stage, run.spec.digest, [image.hash for image in images], self._teacher_embeddings.shape)
        checkpoint_path = self._work_directory / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.safetensors"
        adapter = trainer.bind_process_group(run).run_job(
            train_adapter,
            backend,
            images=images,
            targets=np.concatenate([labeled_targets, np.full(self.unlabeled_count, -1)]),
            center=head.center,
            whitening=head.matrix,
            teacher_arrays=teacher_arrays,
            initial_state=safetensors.numpy.load_file(checkpoint_path) if checkpoint_path.exists() else initial_state,
            checkpoint_path=str(checkpoint_path),
            stage_fields=asdict(stage),
            progress=trainer.progress,
        )
        trainer.release_backend()  # Two encoders may not fit in the GPU's memory.
        return adapter


def _load_labeled_images(samples_by_hash: Mapping[str, Sample], side: int) -> list[TrainingImage]:
    def load_image(item: tuple[str, tuple[Sample, SourceGetter]]) -> TrainingImage:
        image_hash, (sample, get_source) = item
        return TrainingImage.from_image(image_hash, get_source().load_image(side, sample.box), side)

    items = zip(samples_by_hash, attach_sources(samples_by_hash.values()), strict=True)
    return list(map_in_threads(load_image, items, min(get_cpu_count(), MAX_DECODER_THREADS)))
