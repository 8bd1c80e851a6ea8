"""Dynamic batching: concurrent classification requests are combined into the batches that suit the back end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ..classifier import Classifier
from ..common.allocator import release_free_memory
from ..common.concurrency import get_cpu_count, iterate_batches
from ..images.crops import EncoderInput
from ..images.loader import MAX_DECODER_THREADS
from ..images.preprocessing import Box, ImageInput, estimate_pixel_count
from ..results import Prediction
from .config import STALL_TIMEOUT_SECONDS
from .errors import HttpError, create_busy_error
from .metrics import Metrics
from .model_manager import ModelManager

T = TypeVar("T")

# Above any of these three sizes, decoding runs on separate threads. A typical phone photo has fewer pixels.
LARGE_DECODE_PIXEL_COUNT = 2**24
LARGE_BODY_BYTES = 2**23
_LARGE_IMAGE_COUNT = 64
LARGE_REQUEST_PIXEL_COUNT = 2**26
_MAX_LARGE_REQUEST_COUNT = 8


@dataclass(frozen=True, eq=False)
class _Job:
    classifier: Classifier
    domain: str | None
    pixels: EncoderInput
    result: "asyncio.Future[Prediction]"


class Batcher:
    """Decodes and classifies the images of requests. Every method but `close` must be called on the event loop.

    A batch consists of the images that are waiting when a worker becomes idle, so batching adds no delay. A small
    request does not wait for a large one either: large images are decoded on separate threads, on half of the cores,
    and all multi-batch requests together have only a few batches in the queue. The queued images of a canceled request
    are dropped. `AdmissionMiddleware` limits the number of requests.

    Args:
        models: Provides the classifier.
        metrics: Counts the predictions.
        max_pixel_count: The maximum number of pixels that one request may have decoded or cropped.
    """

    def __init__(self, models: ModelManager, metrics: Metrics, max_pixel_count: int) -> None:
        self._models = models
        self._metrics = metrics
        self._max_pixel_count = max_pixel_count
        decoder_count = min(get_cpu_count(), MAX_DECODER_THREADS)
        worker_count = models.current.backend.worker_count
        self._decoder_pool = ThreadPoolExecutor(decoder_count, "decode")
        self._large_decoder_pool = ThreadPoolExecutor(max(decoder_count // 2, 1), "decode-large")
        self._worker_pool = ThreadPoolExecutor(worker_count, "classify")
        self._idle_worker_count = worker_count
        self._multi_batch_slots = asyncio.Semaphore(worker_count + 1)
        self._queued_jobs: list[_Job] = []
        self._batch_start_times: dict[object, float] = {}
        self._large_request_count = 0

    @property
    def is_stalled(self) -> bool:
        """Whether the encoder has exceeded the stall timeout on a batch."""
        now = time.monotonic()
        return any(now - start_time > STALL_TIMEOUT_SECONDS for start_time in self._batch_start_times.values())

    async def check_pixel_limit(self, images: Sequence[ImageInput], boxes: Sequence[Box] = ()) -> list[int]:
        """Estimate the work of a request from its images' headers.

        Args:
            images: The images of the request.
            boxes: One box for each image, or any number of boxes of a single image.

        Returns:
            The pixel count of each image, including that of its boxes.

        Raises:
            HttpError: The total is over the limit.
        """
        boxes_by_image = [boxes] if len(images) == 1 else [boxes[index : index + 1] for index in range(len(images))]
        byte_count = sum(len(image) for image in images if isinstance(image, bytes))
        is_large = len(images) > _LARGE_IMAGE_COUNT or byte_count > LARGE_BODY_BYTES
        pixel_counts = await self.run_decoder(
            lambda: list(map(estimate_pixel_count, images, boxes_by_image)), is_large=is_large
        )
        total = sum(pixel_counts)
        if total > self._max_pixel_count:
            raise HttpError(
                f"The images and their boxes have {total // 10**6:,} megapixels, over the limit of "
                f"{self._max_pixel_count // 10**6:,} for one request. Send fewer or smaller ones, or raise --max-body.",
                code="too_many_pixels",
                status=413,
                pixel_count=total,
                max_pixel_count=self._max_pixel_count,
            )
        return pixel_counts

    async def classify_images(self, images: Sequence[ImageInput], domain: str | None = None) -> list[Prediction]:
        """Classify whole images.

        Args:
            images: Encoded images or RGB arrays.
            domain: The domain to use in place of the domain lookup.

        Returns:
            One prediction for each image, in order.

        Raises:
            CilError: An image cannot be decoded, `domain` does not exist, or the request exceeds a limit.
        """
        pixel_counts = await self.check_pixel_limit(images)
        predictions: list[Prediction] = []
        with self._limit_large_requests(sum(pixel_counts)), self._models.lease_classifier() as classifier:
            batches = list(iterate_batches(zip(images, pixel_counts, strict=True), classifier.backend.batch_size))
            inputs = await self._decode_batch(classifier, batches[0]) if batches else []
            for next_batch in batches[1:]:  # It is decoded while the back end has the previous one.
                stages = [
                    self._classify_batch(classifier, inputs, domain, True),
                    self._decode_batch(classifier, next_batch),
                ]
                batch_predictions, inputs = await _gather_results(stages)
                predictions += batch_predictions
            predictions += await self._classify_batch(classifier, inputs, domain, len(batches) > 1)
        self._record_predictions(predictions)
        return predictions

    async def classify_boxes(self, image: ImageInput, boxes: Sequence[Box], domain: str | None) -> list[Prediction]:
        """Classify boxes of one image.

        Args:
            image: An encoded image.
            boxes: (x1, y1, x2, y2) in pixels of the upright image.
            domain: The domain to use in place of the domain lookup.

        Returns:
            One prediction for each box, in order. A box that contains no pixel is unknown, with no candidates.

        Raises:
            CilError: The image or a box is invalid, `domain` does not exist, or the request exceeds a limit.
        """
        (pixel_count,) = await self.check_pixel_limit([image], boxes)
        predictions: list[Prediction] = []
        with self._limit_large_requests(pixel_count), self._models.lease_classifier() as classifier:
            is_large = pixel_count > LARGE_DECODE_PIXEL_COUNT
            crops = await self.run_decoder(classifier.preprocess_boxes, image, boxes, is_large=is_large)
            inputs = [crop for crop in crops if crop is not None]
            for batch in iterate_batches(inputs, classifier.backend.batch_size):
                predictions += await self._classify_batch(classifier, batch, domain, len(inputs) > len(batch))
            predictions = classifier.model.fill_empty_boxes(crops, predictions, domain)
        self._record_predictions(predictions)
        return predictions

    async def run_decoder(self, function: Callable[..., T], *arguments: Any, is_large: bool = False) -> T:
        """Call a function that decodes a body, on one of a few threads: a single image can take a gigabyte.

        Args:
            function: The function to call.
            *arguments: Its arguments.
            is_large: Whether to use the threads for large inputs, and to release the freed memory afterwards.

        Returns:
            The result of `function`.
        """
        # A canceled call stays in the pool's queue. It refers to its arguments through this list, to release them.
        pending_calls = [partial(function, *arguments)]

        def run_pending_call() -> T:
            try:
                return pending_calls.pop()()
            finally:
                if is_large:
                    release_free_memory()

        pool = self._large_decoder_pool if is_large else self._decoder_pool
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, run_pending_call)
        finally:
            pending_calls.clear()

    def close(self) -> None:
        """Cancel the queued calls, and wait for the running ones."""
        for pool in (self._decoder_pool, self._large_decoder_pool, self._worker_pool):
            pool.shutdown(cancel_futures=True)

    def _record_predictions(self, predictions: Sequence[Prediction]) -> None:
        for prediction in predictions:
            self._metrics.record_prediction(prediction.label)

    @contextmanager
    def _limit_large_requests(self, pixel_count: int) -> Iterator[None]:
        """Limit the number of large requests, because each holds a slot of the admission queue for a long time."""
        if pixel_count <= LARGE_REQUEST_PIXEL_COUNT:
            yield
            return
        if self._large_request_count >= _MAX_LARGE_REQUEST_COUNT:
            megapixels = LARGE_REQUEST_PIXEL_COUNT // 10**6
            cause = f"{_MAX_LARGE_REQUEST_COUNT} requests of over {megapixels} megapixels are in progress"
            raise create_busy_error("large_requests", _MAX_LARGE_REQUEST_COUNT, cause)
        self._large_request_count += 1
        try:
            yield
        finally:
            self._large_request_count -= 1

    async def _decode_batch(self, classifier: Classifier, batch: Sequence[tuple[ImageInput, int]]) -> list[Any]:
        """Return the encoder's input for each (image, pixel count) pair of `batch`."""
        is_large = sum(pixel_count for _, pixel_count in batch) > LARGE_DECODE_PIXEL_COUNT
        return await _gather_results(
            [self.run_decoder(classifier.pixels, image, is_large=is_large) for image, _ in batch]
        )

    async def _classify_batch(
        self, classifier: Classifier, inputs: Sequence[EncoderInput], domain: str | None, is_multi_batch: bool
    ) -> list[Prediction]:
        async with self._multi_batch_slots if is_multi_batch else nullcontext():
            loop = asyncio.get_running_loop()
            jobs = [_Job(classifier, domain, pixels, loop.create_future()) for pixels in inputs]
            self._queued_jobs += jobs
            self._dispatch_jobs()
            return await _gather_results([job.result for job in jobs])

    def _dispatch_jobs(self) -> None:
        self._queued_jobs = [job for job in self._queued_jobs if not job.result.cancelled()]
        while self._idle_worker_count and self._queued_jobs:
            classifier = self._queued_jobs[0].classifier
            domain = self._queued_jobs[0].domain
            compatible_jobs = [
                job for job in self._queued_jobs if job.classifier is classifier and job.domain == domain
            ]
            jobs = compatible_jobs[: classifier.backend.batch_size]
            self._queued_jobs = [job for job in self._queued_jobs if job not in jobs]
            self._idle_worker_count -= 1
            call = partial(classifier.classify_pixels, [job.pixels for job in jobs], domain=domain)
            future = asyncio.get_running_loop().run_in_executor(self._worker_pool, call)
            self._batch_start_times[future] = time.monotonic()
            future.add_done_callback(partial(self._complete_jobs, jobs))

    def _complete_jobs(self, jobs: list[_Job], future: "asyncio.Future[list[Prediction]]") -> None:
        self._idle_worker_count += 1
        del self._batch_start_times[future]
        self._dispatch_jobs()
        error = future.exception()
        for index, job in enumerate(jobs):
            if job.result.cancelled():
                continue
            if error:
                job.result.set_exception(error)
            else:
                job.result.set_result(future.result()[index])


async def _gather_results(awaitables: Sequence[Awaitable[T]]) -> list[T]:
    """Wait for all of `awaitables`. Return their results, or raise the error of the first one that failed."""
    if len(awaitables) == 1:
        return [await awaitables[0]]
    results = []
    for result in await asyncio.gather(*awaitables, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
