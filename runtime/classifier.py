"""`Classifier`, the public interface of the runtime."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from .backends import open_backend
from .backends.base import Backend
from .common.concurrency import get_cpu_count, iterate_batches, map_in_threads
from .common.names import NEGATIVE_LABEL, validate_name
from .datasets.discovery import LabeledData, load_samples
from .errors import BackendError, Message, PictureError, StateError, log_warning
from .images.crops import Crop, EncoderInput, stack_inputs
from .images.loader import MAX_DECODER_THREADS, Sample, build_samples, ensure_iterable
from .images.preprocessing import Box, EmptyBoxError, ImageInput, ImageSource, convert_boxes_to_list
from .images.sensor_range import MAX_CLIPPED_FRACTION, build_clipping_warning
from .learning.add_examples import DeviceAddStrategy, add_examples
from .learning.calibration import calibrate_store, describe_contents
from .learning.model import ModelSnapshot
from .learning.model_cache import ModelCache, StateListener, StatePoller
from .learning.observation import classify_stream
from .learning.sensor_range import get_range_conflict_warnings
from .results import (
    Calibration,
    CalibrationStatus,
    ChangeInfo,
    Contents,
    ExampleInfo,
    Framing,
    Lesson,
    MergeReport,
    Prediction,
)
from .scoring.risk_control import CalibrationTarget
from .store.bundle import Bundle
from .store.state import State

_PREFETCHED_BOX_COUNT = 64


class Classifier:
    """Classifies images with a bundle, and stores what it learns in a state file.

    Create one with `Classifier.load`. Threads may share an instance, and processes may share a state. A change is on
    disk and in effect when its method returns; other processes load it within a fraction of a second.

    An image is a path, encoded bytes, a PIL image, an array, or a uint8 tensor in host or GPU memory. A box starts with
    (x1, y1, x2, y2) in pixels of the upright image. Every method that changes the state raises `StateError` if the
    state is read-only or unusable. Every method that runs the encoder raises `BackendError` after `close`, and in a
    process that was forked after `load`.

    Args:
        bundle: The opened bundle.
        backend: The back end, or a function that opens it.
        state: The path of the state file. The default is `BUNDLE.state.db`.
        keep_pictures: See `load`.
        read_only: See `load`.
        force: See `load`.

    Attributes:
        bundle: The opened bundle.
        backend: The back end that runs the encoder.
        keep_pictures: Whether new examples store a crop of their image.
    """

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend | Callable[[], Backend],
        state: str | os.PathLike[str] | None = None,
        *,
        keep_pictures: bool = True,
        read_only: bool = False,
        force: bool = False,
    ) -> None:
        self.bundle = bundle
        self.keep_pictures = keep_pictures
        self._process_id = os.getpid()
        self._has_warned_of_clipping = False
        self._store = State(bundle, state, read_only)
        for warning in (*self._store.get_warnings(), *get_range_conflict_warnings(self._store.read_catalog())):
            log_warning(warning)

        # The back end is opened last, so that a bad state is reported at once and the peak memory is lower.
        get_backend = cache(backend) if callable(backend) else lambda: backend
        self._model_cache = ModelCache(self._store, get_backend, force)
        self.backend = get_backend()
        if status := self.calibration_status:
            for warning in status.warnings:
                if warning.code == "calibration_unusable":
                    log_warning(warning)
        if self._store.list_unsaved_changes():
            # If the state cannot be written, every process derives the same changes in memory.
            with suppress(StateError), self._store.open_transaction():
                pass
        self._poller = StatePoller(self._model_cache)

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        state: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        threads: int | None = None,
        *,
        precision: str | None = None,
        build: bool = True,
        keep_pictures: bool = True,
        read_only: bool = False,
        force: bool = False,
    ) -> "Classifier":
        """Open a bundle and its state.

        Args:
            bundle: The bundle directory.
            state: The state file, which is created by the first change. The default is `BUNDLE.state.db`. No other
                file is ever used unless it is given here.
            backend: "auto" for the fastest back end that works, or "tensorrt", "cuda", "openvino" or "cpu".
            threads: The number of CPU threads. The default depends on the available cores.
            precision: "int8", "fp16" or "fp32". The default is the fastest that the bundle and the back end support.
            build: Whether to build a GPU engine that is not cached. If false, a missing engine is an error.
            keep_pictures: Whether new examples store a crop of their image. Without one, an example cannot be
                re-embedded for a bundle that has another encoder.
            read_only: Whether to refuse every change to the state.
            force: Whether to load even if some examples cannot be used with this bundle. They are then ignored.

        Returns:
            The classifier. Call `close`, or use it as a context manager.

        Raises:
            BundleError: The bundle is missing or corrupt.
            StateError: The state is corrupt, or has unusable examples and `force` is false. It is also raised, with
                the code `state_ambiguous`, if `state` is None, the default file does not exist, and another state
                beside the bundle may be the intended one.
            BackendError: The back end cannot be used.
        """
        opened_bundle = Bundle(bundle)
        with ExitStack() as cleanup_on_error:

            def open_owned_backend() -> Backend:
                opened_backend = open_backend(opened_bundle, backend, threads, precision, build)
                return cleanup_on_error.enter_context(closing(opened_backend))

            classifier = cls(
                opened_bundle, open_owned_backend, state, keep_pictures=keep_pictures, read_only=read_only, force=force
            )
            cleanup_on_error.pop_all()
        return classifier

    def close(self) -> None:
        """Stop the background threads, and release the back end. In a forked child process, this does nothing."""
        if os.getpid() == self._process_id:
            self._poller.close()
            self._model_cache.index_builder.close()
            self.backend.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def store(self) -> State:
        """The state. Call `refresh_model` after a direct change, to put it into effect at once."""
        self._validate_process()
        return self._store

    @property
    def model_cache(self) -> ModelCache:
        """The cache that rebuilds the model when the state changes."""
        self._validate_process()
        return self._model_cache

    @property
    def model(self) -> ModelSnapshot:
        """The immutable model that classifications use. Each change replaces it."""
        self._validate_open()
        return self.model_cache.model

    @property
    def labels(self) -> list[str]:
        """The sorted labels that a prediction can have."""
        head = self.model_cache.model.scorer.head
        return list(head.labels) if head else []

    @property
    def thresholds(self) -> dict[str, float]:
        """For each active domain, the score below which an image is unknown."""
        return dict(self.model_cache.model.scorer.thresholds)

    @property
    def min_confidence(self) -> float:
        """The stored confidence below which a prediction is unknown, or 0. A calibration may require a higher one."""
        return self.model_cache.model.catalog.min_confidence

    @property
    def calibration_status(self) -> CalibrationStatus | None:
        """The calibration's target, coverage and warnings after the latest change, or None if there is none."""
        return self.model_cache.model.calibration_status

    @property
    def sensor_range(self) -> tuple[float, float] | None:
        """The raw values that map to black and to white in images of more than 8 bits, or None if none is recorded."""
        return self.model_cache.model.catalog.sensor_range

    def refresh_model(self) -> ModelSnapshot:
        """Load the latest changes to the state, without waiting for the background poller.

        Returns:
            The model of the state's latest revision.

        Raises:
            StateError: The state cannot be read. Classification continues with the previous model.
        """
        return self.model_cache.refresh_model()

    def add_listener(self, listener: StateListener) -> None:
        """Register a function that is called after a change to the state, by any process, has been loaded.

        Args:
            listener: Called on the poller's thread as `listener(model, error)`. `error` is None, or the `CilError`
                that prevents reading the state. It is also called when the state becomes unreadable or readable.
        """
        self._poller.add_listener(listener)

    def classify(self, picture: ImageInput, *, bgr: bool = False, domain: str | None = None) -> Prediction:
        """Classify one image.

        Args:
            picture: The image.
            bgr: Whether the channel order of an array is BGR, as in OpenCV.
            domain: The domain to classify in. The default is the automatic lookup.

        Returns:
            The prediction. Its label is None if the image is unknown.

        Raises:
            PictureError: The image cannot be read.
            DataError: `domain` does not exist, or is not active yet.
        """
        model = self.model
        image = self._prepare_image(picture, bgr)
        batch = model.embed_pixels(
            self.backend, image[None] if isinstance(image, np.ndarray) else stack_inputs([image]), domain
        )
        scores = model.score_embeddings(batch)
        return model.decide_labels(batch, scores)[0]

    def classify_many(
        self, pictures: Iterable[ImageInput], *, bgr: bool = False, domain: str | None = None
    ) -> list[Prediction]:
        """Classify several images in batches. The result for an image does not depend on the others.

        Args:
            pictures: The images.
            bgr: Whether the channel order of arrays is BGR.
            domain: The domain to classify in. The default is the automatic lookup.

        Returns:
            One prediction for each image, in order.

        Raises:
            PictureError: An image cannot be read.
            DataError: `domain` does not exist, or is not active yet.
        """
        predictions = []
        for result in self.classify_each(pictures, bgr=bgr, domain=domain):
            if isinstance(result, PictureError):
                raise result
            predictions.append(result)
        return predictions

    def classify_each(
        self, pictures: Iterable[ImageInput], *, bgr: bool = False, domain: str | None = None
    ) -> Iterator[Prediction | PictureError]:
        """Classify a stream of images, with only a few in memory at a time.

        Args:
            pictures: The images.
            bgr: Whether the channel order of arrays is BGR.
            domain: The domain to classify in. The default is the automatic lookup.

        Returns:
            An iterator over the predictions, in order. An unreadable image yields its error, and the stream continues.

        Raises:
            DataError: `domain` does not exist, or is not active yet.
        """
        self._validate_process()

        def classify_batch(backend: Backend, pixels: np.ndarray) -> list[Prediction]:
            return self.model.classify_pixels(backend, pixels, domain)

        prepare_image = partial(self._prepare_image, bgr=bgr)
        return classify_stream(self.backend, ensure_iterable(pictures), prepare_image, classify_batch)

    def classify_boxes(
        self, frame: ImageInput, boxes: Sequence[Box] | np.ndarray, *, bgr: bool = False, domain: str | None = None
    ) -> list[Prediction]:
        """Classify regions of one image.

        Args:
            frame: The image.
            boxes: The regions, as a sequence, a detector's array or tensor, or an object that has `xyxy`. Each box is
                clipped to the image.
            bgr: Whether the channel order of an array is BGR.
            domain: The domain to classify in. The default is the automatic lookup.

        Returns:
            One prediction for each box, in order. A box that contains no pixel is unknown, with no candidates.

        Raises:
            PictureError: The image cannot be read, or a box is invalid.
            DataError: `domain` does not exist, or is not active yet.
        """
        box_list = convert_boxes_to_list(boxes)
        source = ImageSource(frame, bgr, self.sensor_range)
        backend = self.backend.select_bulk_backend(len(box_list))

        def classify_crops(crops: list[EncoderInput | None]) -> list[Prediction]:
            model = self.model
            pixels = [crop for crop in crops if crop is not None]
            predictions = model.classify_pixels(backend, stack_inputs(pixels), domain) if pixels else []
            return model.fill_empty_boxes(crops, predictions, domain)

        # Later boxes are cropped while the encoder runs on the first. Only a bulk back end gains from concurrent calls.
        all_crops = self._iterate_crops(source, box_list, min(get_cpu_count(), MAX_DECODER_THREADS))
        worker_count = 1 if backend is self.backend else backend.worker_count
        if isinstance(all_crops, list) and not self.model.prompts:
            # The GPU crops all the boxes, and one matrix product scores them.
            return classify_crops(all_crops)
        batches = iterate_batches(all_crops, backend.batch_size)
        return list(chain.from_iterable(map_in_threads(classify_crops, batches, worker_count)))

    def pixels(self, picture: ImageInput, *, bgr: bool = False) -> np.ndarray:
        """Preprocess one image. This is the first half of `classify`.

        Args:
            picture: The image.
            bgr: Whether the channel order of an array is BGR.

        Returns:
            The encoder's input, RGB uint8 [size, size, 3].

        Raises:
            PictureError: The image cannot be read.
        """
        return self._preprocess_image(ImageSource(picture, bgr, self.sensor_range))

    def preprocess_boxes(
        self, frame: ImageInput, boxes: Sequence[Box] | np.ndarray, *, bgr: bool = False, thread_count: int = 1
    ) -> list[EncoderInput | None]:
        """Crop and preprocess regions of one image. This is the first half of `classify_boxes`.

        Args:
            frame: The image.
            boxes: The regions.
            bgr: Whether the channel order of an array is BGR.
            thread_count: The number of boxes that are processed concurrently.

        Returns:
            For each box, an input of `classify_pixels`, or None if it contains no pixel. An input is RGB uint8
            [size, size, 3], or a reference to `frame` if a GPU back end will crop it.

        Raises:
            PictureError: The image cannot be read, or a box is invalid.
        """
        source = ImageSource(frame, bgr, self.sensor_range)
        return list(self._iterate_crops(source, convert_boxes_to_list(boxes), thread_count))

    def classify_pixels(
        self, pixels: np.ndarray | Sequence[EncoderInput] | ImageInput, *, domain: str | None = None
    ) -> list[Prediction]:
        """Classify preprocessed images. This is the second half of `classify`.

        Args:
            pixels: A stack of results of `Classifier.pixels`, uint8 [images, size, size, 3], as an array or a tensor.
                It may also be a list of results of `pixels` or `preprocess_boxes`.
            domain: The domain to classify in. The default is the automatic lookup.

        Returns:
            One prediction for each image, in order.

        Raises:
            DataError: `domain` does not exist, or is not active yet.
        """
        size = self.bundle.spec.image_size

        def is_encoder_input(item: object) -> bool:
            if isinstance(item, np.ndarray):
                return item.dtype == np.uint8 and item.shape == (size, size, 3)
            return isinstance(item, Crop)

        if isinstance(pixels, np.ndarray | list | tuple) and len(pixels) and all(map(is_encoder_input, pixels)):
            stack = pixels if isinstance(pixels, np.ndarray) else stack_inputs(pixels)
            return self.model.classify_pixels(self.backend, stack, domain)
        return self.classify_many(ensure_iterable(pixels), domain=domain)

    def gate_prediction(self, prediction: Prediction) -> Prediction:
        """Apply the minimum confidence to a prediction that was aggregated from several, such as those of a track.

        Args:
            prediction: The aggregate.

        Returns:
            `prediction`, or an unknown copy if its confidence is too low or the calibration is unusable.
        """
        return self.model_cache.model.gate_prediction(prediction)

    def embed(
        self, pictures: ImageInput | Iterable[ImageInput], *, bgr: bool = False, domain: str | None = None
    ) -> np.ndarray:
        """Compute the embeddings that the head reads.

        Args:
            pictures: One or more images.
            bgr: Whether the channel order of arrays is BGR.
            domain: The domain whose prompts are used. The default is the automatic lookup.

        Returns:
            One unit vector for each image, float32 [images, width].

        Raises:
            PictureError: An image cannot be read.
            DataError: `domain` does not exist, or is not active yet.
        """
        model = self.model
        domain = model.resolve_domain(domain)
        images = ensure_iterable(pictures)
        embeddings = [np.empty((0, model.spec.embedding_width))]
        # An iterator may reuse one buffer, which a GPU back end reads only when the batch runs.
        batch_size = 1 if self.backend.can_crop and not isinstance(images, Collection) else self.backend.batch_size
        for batch in iterate_batches((self._prepare_image(image, bgr) for image in images), batch_size):
            embeddings.append(model.embed_pixels(self.backend, stack_inputs(batch), domain).embeddings)
        return np.concatenate(embeddings, dtype=np.float32)

    def add(
        self,
        label: str,
        pictures: ImageInput | Iterable[ImageInput],
        boxes: Sequence[Box] | np.ndarray | None = None,
        *,
        bgr: bool = False,
        domain: str | None = None,
        sensor_range: Sequence[float] | None = None,
        skip_unreadable: bool = False,
        progress: bool = False,
        framing: Framing | None = None,
    ) -> Lesson:
        """Add examples of one class, as one change. A stored image that is misclassified becomes a correction.

        Args:
            label: The name of a new or an existing class.
            pictures: One or more images.
            boxes: One box for each image, or several boxes of a single image. The default is the whole image.
            bgr: Whether the channel order of arrays is BGR.
            domain: The name of a new or an existing domain. The default is the automatic lookup.
            sensor_range: The raw values that map to black and to white in images of more than 8 bits. The first
                such images record it. The default is an estimate from those images.
            skip_unreadable: Whether to list unreadable images in the result instead of raising.
            progress: Whether to show a progress bar.
            framing: "crop" if the images are cut out around an object, or "frame". By default, only a box is a crop.

        Returns:
            The counts, the leave-one-out validation of the class, and any warnings.

        Raises:
            PictureError: An image or a box is invalid, and `skip_unreadable` is false. Nothing is added.
            DataError: A name or the range is invalid, there are no images, or the method cannot learn on a device.
        """
        samples = build_samples(pictures, validate_name(label), boxes, bgr, framing)
        self._validate_method(domain)
        return self._add_samples(samples, domain, sensor_range, skip_unreadable, progress, recheck_stored=True)

    def add_none(
        self,
        pictures: ImageInput | Iterable[ImageInput],
        boxes: Sequence[Box] | np.ndarray | None = None,
        *,
        bgr: bool = False,
        sensor_range: Sequence[float] | None = None,
        skip_unreadable: bool = False,
        progress: bool = False,
        framing: Framing | None = None,
    ) -> Lesson:
        """Add negative examples, so that these images and similar ones are unknown.

        Negative examples that are indistinguishable from the examples of a class are overruled for as long as that
        class exists: they reject only near-duplicates of their own images. The warning is `negatives_overruled`.

        Args:
            pictures: One or more images.
            boxes: One box for each image, or several boxes of a single image. The default is the whole image.
            bgr: Whether the channel order of arrays is BGR.
            sensor_range: As for `add`.
            skip_unreadable: Whether to list unreadable images in the result instead of raising.
            progress: Whether to show a progress bar.
            framing: As for `add`.

        Returns:
            The counts, and any warnings.

        Raises:
            PictureError: An image or a box is invalid, and `skip_unreadable` is false. Nothing is added.
            DataError: The range is invalid, or there are no images.
        """
        samples = build_samples(pictures, NEGATIVE_LABEL, boxes, bgr, framing)
        return self._add_samples(samples, None, sensor_range, skip_unreadable, progress)

    def add_folder(
        self,
        data: LabeledData,
        *,
        bgr: bool = False,
        domain: str | None = None,
        sensor_range: Sequence[float] | None = None,
        skip_unreadable: bool = False,
        progress: bool = False,
    ) -> Lesson:
        """Add the examples of several classes, as one change.

        Args:
            data: The path of a data set, such as a directory of `CLASS/IMAGE` files, or (image, box, label) triples.
            bgr: Whether the channel order of arrays is BGR.
            domain: The name of a new or an existing domain. The default is the automatic lookup.
            sensor_range: As for `add`.
            skip_unreadable: Whether to list unreadable images in the result instead of raising.
            progress: Whether to show a progress bar.

        Returns:
            The counts, the leave-one-out validation of each class, and any warnings.

        Raises:
            PictureError: An image or a box is invalid, and `skip_unreadable` is false. Nothing is added.
            DataError: The data set, a name or the range is invalid, or the method cannot learn on a device.
        """
        self._validate_method(domain)
        samples, warnings = load_samples(data, bgr, "train")
        return self._add_samples(samples, domain, sensor_range, skip_unreadable, progress, warnings=warnings)

    def calibrate(
        self,
        data: LabeledData,
        *,
        accept: float | None = None,
        false_accepts: float | None = None,
        min_precision: float | None = None,
        bgr: bool = False,
        dry_run: bool = False,
        progress: bool = False,
    ) -> Calibration:
        """Fit the rejection rule to held-out labeled images. Give at most one target; the default is `accept=0.95`.

        The target and the images are stored, and the rule is fitted to them again after every change. If the target
        can no longer be met, every prediction is unknown, with the reason "calibration_unusable".

        Args:
            data: The path of a data set, or (image, box, label) triples. Images of classes that the classifier does
                not know measure the false accepts. Stored examples are skipped.
            accept: The fraction of the images of known classes that must get a label.
            false_accepts: The maximum fraction of the images of unknown classes that may get a label.
            min_precision: The minimum fraction of the labels that must be correct.
            bgr: Whether the channel order of arrays is BGR.
            dry_run: Whether to return the result without storing it.
            progress: Whether to show a progress bar.

        Returns:
            The chosen operating point, the alternatives, and any warnings.

        Raises:
            DataError: The target is invalid, there is no class, or the images cannot verify the target.
        """
        self._validate_open()
        target = CalibrationTarget(accept, false_accepts, min_precision)
        calibration = calibrate_store(
            None if dry_run else self.store,
            self.refresh_model(),
            self.backend,
            data,
            target,
            bgr=bgr,
            keep_crops=self.keep_pictures,
            progress=progress,
        )
        self.refresh_model()
        return calibration

    def set_min_confidence(self, min_confidence: float) -> None:
        """Make every prediction whose confidence is below a value unknown. A calibration may require a higher one.

        Args:
            min_confidence: At least 0 and below 1. With 0, there is no minimum.

        Raises:
            DataError: `min_confidence` is out of range.
        """
        self.store.set_min_confidence(min_confidence)
        self.refresh_model()

    def reset_calibration(self) -> None:
        """Discard the calibration, so that the default thresholds and confidences apply."""
        self.store.reset_calibration()
        self.refresh_model()

    def contents(self) -> Contents:
        """Return the classes, the domains and the example counts of the bundle with its state."""
        with suppress(StateError):  # The contents report an unreadable state as a warning.
            if self.store.read_catalog().calibration and not self._poller.is_closed:
                self.refresh_model()
        return describe_contents(self.store, self.model_cache.model)

    def examples(self, label: str | None = None, *, none: bool = False) -> list[ExampleInfo]:
        """List the examples in the state. Those of the bundle are not included.

        Args:
            label: The class whose examples are listed. The default is all examples.
            none: Whether to list only the negative examples.

        Returns:
            The metadata of each example.

        Raises:
            NotFoundError: No class has that label.
        """
        return self.store.list_examples(label, negative=none)

    def picture(self, example: str) -> bytes:
        """Read the stored crop of an example.

        Args:
            example: The hash of the example, or a unique prefix of it.

        Returns:
            The crop, as a JPEG file.

        Raises:
            NotFoundError: There is no such example, or it has no crop.
        """
        return self.store.read_crop(example)

    def history(self) -> list[ChangeInfo]:
        """Return the changes to the state, oldest first."""
        return self.store.get_history()

    def remove(self, label: str) -> int:
        """Remove a class. A class of the bundle is masked. `undo` restores it until the next `purge`.

        Args:
            label: The class name.

        Returns:
            The number of removed examples.

        Raises:
            NotFoundError: No class has that label.
        """
        example_count = self.store.remove_name(label)
        self.refresh_model()
        return example_count

    def remove_none(self) -> int:
        """Remove all negative examples.

        Returns:
            The number of removed examples.

        Raises:
            NotFoundError: There are no negative examples.
        """
        example_count = self.store.remove_negatives()
        self.refresh_model()
        return example_count

    def remove_domain(self, name: str) -> int:
        """Remove a domain with its examples.

        Args:
            name: The domain name.

        Returns:
            The number of removed examples.

        Raises:
            NotFoundError: No domain has that name.
        """
        example_count = self.store.remove_name(name, "domain")
        self.refresh_model()
        return example_count

    def rename(self, label: str, new_label: str) -> list[str]:
        """Rename a class.

        Args:
            label: The current name.
            new_label: The new name.

        Returns:
            The text of each warning, such as one about a similar name.

        Raises:
            NotFoundError: No class has that label.
            DataError: `new_label` is invalid, or another class has it.
        """
        warnings = self.store.change_name(label, new_label)
        self.refresh_model()
        return [warning.text for warning in warnings]

    def rename_domain(self, name: str, new_name: str) -> list[str]:
        """Rename a domain.

        Args:
            name: The current name.
            new_name: The new name.

        Returns:
            The text of each warning, such as one about a similar name.

        Raises:
            NotFoundError: No domain has that name.
            DataError: `new_name` is invalid, or another domain has it.
        """
        warnings = self.store.change_name(name, new_name, "domain")
        self.refresh_model()
        return [warning.text for warning in warnings]

    def join(self, label: str, into: str) -> int:
        """Merge one class into another.

        Args:
            label: The class whose name is dropped.
            into: The class that receives its examples.

        Returns:
            The number of moved examples.

        Raises:
            NotFoundError: One of the classes does not exist.
            DataError: The classes are the same, or the method does not support joins.
        """
        example_count = self.store.join_classes(label, into)
        self.refresh_model()
        return example_count

    def delete(self, examples: str | Iterable[str]) -> int:
        """Delete individual examples. `undo` restores them until the next `purge`.

        Args:
            examples: One or more example hashes, or unique prefixes of them.

        Returns:
            The number of deleted examples.

        Raises:
            DataError: A hash matches no example (`NotFoundError`), or several.
        """
        example_count = self.store.delete_examples(examples)
        self.refresh_model()
        return example_count

    def undo(self, change_id: str | None = None) -> ChangeInfo:
        """Undo a change.

        Args:
            change_id: The id of the change. The default is the latest change that a user made.

        Returns:
            The change that was undone.

        Raises:
            DataError: There is no such active change, or it cannot be undone.
        """
        change = self.store.undo_change(change_id)
        self.refresh_model()
        return change

    def redo(self, change_id: str | None = None) -> ChangeInfo:
        """Apply an undone change again.

        Args:
            change_id: The id of the change. The default is the change that was undone last.

        Returns:
            The change that was redone.

        Raises:
            DataError: There is no such undone change.
        """
        change = self.store.redo_change(change_id)
        self.refresh_model()
        return change

    def purge(self) -> int:
        """Permanently erase the images and the embeddings of everything that was removed, deleted or undone.

        Returns:
            The number of erased examples.
        """
        example_count = self.store.purge_removed()
        self.refresh_model()
        return example_count

    def merge(self, other: str | os.PathLike[str], dry_run: bool = False, force: bool = False) -> MergeReport:
        """Import the changes of another device's state.

        Args:
            other: The path of the other state. It is not modified.
            dry_run: Whether to return the report without changing anything.
            force: Whether to import examples that cannot be embedded for this bundle. They are then ignored.

        Returns:
            The counts of the imported changes and examples.

        Raises:
            StateError: `other` is not a readable state, or has unusable examples and `force` is false.
        """
        old_coverage = self.model_cache.model.get_coverage()
        report = self.store.merge_state(other, dry_run, force)
        new_coverage = self.refresh_model().get_coverage()
        return report if dry_run else replace(report, coverage_before=old_coverage, coverage_after=new_coverage)

    def backup(self, target: str | os.PathLike[str]) -> None:
        """Write a consistent copy of the state, while it stays in use.

        Args:
            target: The path of the copy.

        Raises:
            DataError: `target` exists.
            StateError: The state cannot be read, or the copy cannot be written.
        """
        self.store.write_backup(target)

    def restore(self, backup: str | os.PathLike[str], force: bool = False) -> Path | None:
        """Replace the state with a backup.

        Args:
            backup: The path of the backup. It is not modified.
            force: Whether to restore examples that cannot be embedded for this bundle. They are then ignored.

        Returns:
            The path of a snapshot of the previous state, or None if none was kept.

        Raises:
            StateError: `backup` is not a readable state, or has unusable examples and `force` is false.
            DataError: `backup` is the state itself, or has another sensor range than the bundle.
        """
        snapshot_path = self.store.restore_backup(backup, force)
        self.refresh_model()
        return snapshot_path

    def setting(self, name: str) -> bytes | None:
        """Return the content of the setting `name`, or None if it is not set."""
        return self.store.get_setting(name)

    def settings(self, prefix: str = "") -> list[str]:
        """Return the sorted names of the settings that start with `prefix`."""
        return self.store.list_settings(prefix)

    def set_setting(self, name: str, content: bytes | None) -> None:
        """Store bytes with this state. A setting is undone and purged like any change, but is never merged.

        Args:
            name: The name of the setting.
            content: The new content, or None to clear the setting.
        """
        self.store.set_setting(name, content)
        self.refresh_model()

    def _prepare_image(self, image: ImageInput, bgr: bool) -> EncoderInput:
        """Return the encoder's input for `image`, or a crop that the back end turns into it."""
        source = ImageSource(image, bgr, self.sensor_range)
        [crop] = (self.backend.can_crop and source.defer_crops(self.bundle.spec)) or [None]
        return crop or self._preprocess_image(source)

    def _preprocess_image(self, source: ImageSource, box: Box | None = None) -> np.ndarray:
        """Return the encoder's input for `source`, and log a warning the first time that sensor values are clipped."""
        pixels, clipped_fraction = source.preprocess(self.bundle.spec, box)
        if clipped_fraction > MAX_CLIPPED_FRACTION and not self._has_warned_of_clipping:
            self._has_warned_of_clipping = True
            warning = build_clipping_warning(1, source.sensor_range)
            log_warning(Message(warning.code, f"{warning.text} This warning is logged only once.", warning.fields))
        return pixels

    def _iterate_crops(
        self, source: ImageSource, boxes: Sequence[Box], thread_count: int
    ) -> Iterable[EncoderInput | None]:
        """Yield the encoder's input for each box, or None for an empty one. No full-size crop stays in memory."""
        if boxes and self.backend.can_crop and (crops := source.defer_crops(self.bundle.spec, boxes)):
            return crops

        def preprocess_box(box: Box) -> np.ndarray | None:
            try:
                return self._preprocess_image(source, box)
            except EmptyBoxError:
                return None

        return map_in_threads(preprocess_box, boxes, thread_count, _PREFETCHED_BOX_COUNT)

    def _add_samples(
        self,
        samples: Iterable[Sample],
        domain: str | None,
        sensor_range: Sequence[float] | None,
        skip_unreadable: bool,
        progress: bool,
        *,
        recheck_stored: bool = False,
        warnings: Sequence[Message] = (),
    ) -> Lesson:
        self._validate_open()
        strategy = DeviceAddStrategy(
            self.model_cache,
            self.backend,
            domain=None if domain is None else validate_name(domain, "domain"),
            keep_crops=self.keep_pictures,
            recheck_stored=recheck_stored,
            progress=progress,
        )
        return add_examples(
            self.store, samples, strategy, sensor_range=sensor_range, skip_unreadable=skip_unreadable, warnings=warnings
        )

    def _validate_method(self, domain: str | None) -> None:
        """Raise a DataError unless the bundle's method can learn examples of `domain` on a device."""
        model = self.model
        fitted_domains = model.catalog.fits
        is_new_domain = not fitted_domains or (domain is not None and domain not in fitted_domains)
        model.method.validate_device_learning(is_new_domain)

    def _validate_open(self) -> None:
        """Raise a BackendError after `close`."""
        if self._poller.is_closed:
            raise BackendError("This classifier has been closed. Load it again.", code="classifier_closed")

    def _validate_process(self) -> None:
        """Raise a BackendError in a forked child, which has copies of the locks but not the threads that hold them."""
        if os.getpid() != self._process_id:
            raise BackendError(
                "This classifier was loaded before the process forked. Load one in each worker: with gunicorn, omit "
                '--preload; with multiprocessing, load it in the initializer, or use the "spawn" start method.',
                code="classifier_forked",
            )
