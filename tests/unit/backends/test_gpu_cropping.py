"""Cropping on the GPU back ends, and arrays in GPU memory, against the fakes."""

import gc
import threading
import weakref
from itertools import count

import numpy as np
import pytest

from cil.runtime import BackendError, Classifier, PictureError
from cil.runtime.backends import tensorrt
from cil.runtime.backends.gpu_graph import MAX_BATCH_SIZE
from cil.runtime.images.crops import MAX_FRAME_SIDE
from support.corruption import edit_manifest
from support.fake_cuda import FakeDeviceArray, FakeDeviceTensor
from support.images import LABELS, make_image

FRAME = np.hstack([make_image(label, 20) for label in LABELS])
BOXES = [(64 * index, 0, 64 * index + 64, 64) for index in range(len(LABELS))]
# Each is an array in memory, a view of it with the content of FRAME, and the value of `bgr`.
LAYOUTS = {
    "HWC": (FRAME, lambda array: array, False),
    "BGR": (FRAME[..., ::-1], lambda array: array, True),
    "CHW": (FRAME.transpose(2, 0, 1), lambda array: array, False),
    "permuted CHW": (FRAME.transpose(2, 0, 1), lambda array: array.transpose(1, 2, 0), False),
    "pitched RGBA": (np.pad(FRAME, [(0, 0), (3, 5), (0, 1)]), lambda array: array[:, 3:-5], False),
    "negative strides": (FRAME[::-1, :, ::-1], lambda array: array[::-1, :, ::-1], False),
}


@pytest.fixture(params=["tensorrt", "cuda"])
def gpu_classifier(request, fake_gpu, bundle_directory):
    with Classifier.load(bundle_directory, backend=request.param, precision="fp32") as classifier:
        yield classifier


def get_best_labels(predictions):
    return [prediction.candidates[0].label for prediction in predictions]


def assert_same_scores(actual, expected):
    assert get_best_labels(actual) == get_best_labels(expected)
    assert [item.score for item in actual] == pytest.approx([item.score for item in expected], abs=0.01)


def classify_on_cpu_pixels(classifier, frame, boxes):
    return classifier.classify_pixels([classifier.pixels(frame[y1:y2, x1:x2]) for x1, y1, x2, y2 in boxes])


def test_every_layout_gives_the_scores_of_the_cpu_path(fake_gpu, gpu_classifier):
    expected = classify_on_cpu_pixels(gpu_classifier, FRAME, BOXES)
    for values, select_view, bgr in LAYOUTS.values():
        frames = [FakeDeviceTensor(fake_gpu.cuda, values, select_view)]
        frames += [select_view(values.copy()), FakeDeviceArray(fake_gpu.cuda, values, select_view, 8)]
        for frame in frames:
            assert_same_scores(gpu_classifier.classify_boxes(frame, BOXES, bgr=bgr), expected)


def test_grayscale_frame_gives_the_scores_of_the_cpu_path(fake_gpu, gpu_classifier):
    frame = FakeDeviceArray(fake_gpu.cuda, FRAME[..., 1])
    expected = classify_on_cpu_pixels(gpu_classifier, FRAME[..., 1], BOXES)
    assert_same_scores(gpu_classifier.classify_boxes(frame, BOXES), expected)


def test_frame_is_uploaded_once_for_several_batches(fake_gpu, gpu_classifier):
    fake_gpu.cuda.upload_sizes.clear()
    gpu_classifier.classify_boxes(FRAME, BOXES * 6)
    assert [size for size in fake_gpu.cuda.upload_sizes if size >= 32 * 32 * 6] == [FRAME.size]


def test_batch_without_prompts_waits_once(fake_gpu, gpu_classifier):
    fake_gpu.cuda.wait_count = 0
    gpu_classifier.classify_boxes(FRAME, BOXES)
    assert fake_gpu.cuda.wait_count == 1


def test_only_keys_and_embeddings_of_a_device_array_are_downloaded(fake_gpu, gpu_classifier):
    spec = gpu_classifier.bundle.spec
    fake_gpu.cuda.download_sizes.clear()
    gpu_classifier.classify(FakeDeviceTensor(fake_gpu.cuda, FRAME))
    assert fake_gpu.cuda.download_sizes == [4 * spec.key.width, 4 * spec.embedding_width]


def test_device_array_is_not_retained(fake_gpu, gpu_classifier):
    frame = FakeDeviceArray(fake_gpu.cuda, FRAME)
    reference = weakref.ref(frame)
    gpu_classifier.classify_boxes(frame, BOXES)
    del frame
    gc.collect()
    assert reference() is None


def test_boxes_are_clipped_and_empty_ones_keep_their_index(fake_gpu, gpu_classifier):
    boxes = FakeDeviceArray(fake_gpu.cuda, np.float32([(-9, -9, 64, 99), (900, 0, 950, 9), (320, -5, 999, 64)]))
    first, outside, last = gpu_classifier.classify_boxes(FRAME, boxes)
    assert outside.reason == "empty_box"
    assert_same_scores([first, last], classify_on_cpu_pixels(gpu_classifier, FRAME, BOXES[::5]))


def test_list_may_mix_files_arrays_tensors_and_errors(fake_gpu, gpu_classifier, dataset_directory):
    images = [
        FakeDeviceTensor(fake_gpu.cuda, make_image("apple", 20)),
        make_image("bean", 20, size=200),
        dataset_directory / "corn/0.png",
        b"not an image",
        FakeDeviceTensor(fake_gpu.cuda, make_image("date", 20)),
    ]
    results = list(gpu_classifier.classify_each(images))
    assert isinstance(results.pop(3), PictureError)
    assert get_best_labels(results) == ["apple", "bean", "corn", "date"]


def test_batch_tensor_is_a_list_of_images(fake_gpu, gpu_classifier):
    batch = np.array([make_image(label, 20, size=32) for label in LABELS])
    tensor = FakeDeviceTensor(fake_gpu.cuda, batch.transpose(0, 3, 1, 2))
    assert_same_scores(gpu_classifier.classify_pixels(tensor), gpu_classifier.classify_pixels(batch))
    np.testing.assert_allclose(gpu_classifier.embed(tensor), gpu_classifier.embed(batch), atol=1e-4)


def test_iterator_may_reuse_one_buffer(gpu_classifier):
    def iterate_frames():
        buffer = np.empty((200, 200, 3), np.uint8)
        for label in LABELS:
            buffer[...] = make_image(label, 20, size=200)
            yield buffer

    assert get_best_labels(gpu_classifier.classify_many(iterate_frames())) == list(LABELS)
    assert len(np.unique(gpu_classifier.embed(iterate_frames()), axis=0)) == len(LABELS)


def test_crops_follow_their_domain_prompts_across_batches(gpu_classifier):
    model = gpu_classifier.model
    model.prompts = {model.domains[0]: gpu_classifier.bundle.tensors["reference.prompts"]}
    crops = gpu_classifier.preprocess_boxes(FRAME, BOXES * 3)
    assert_same_scores(gpu_classifier.classify_pixels(crops), classify_on_cpu_pixels(gpu_classifier, FRAME, BOXES * 3))


def test_frame_over_the_size_limit_is_resized_on_the_cpu(fake_gpu, gpu_classifier):
    frame = np.tile(FRAME, (1, MAX_FRAME_SIDE // 300, 1))
    expected = gpu_classifier.classify_pixels([gpu_classifier.pixels(frame)])
    assert [gpu_classifier.classify(FakeDeviceArray(fake_gpu.cuda, frame))] == expected


def test_next_batch_is_decoded_while_the_gpu_has_this_one(fake_gpu, bundle_directory, dataset_directory, monkeypatch):
    image_indices = count()
    is_next_batch_decoded = threading.Event()

    def prepare_and_count(*arguments, **keywords):
        if next(image_indices) == 2 * MAX_BATCH_SIZE - 1:
            is_next_batch_decoded.set()
        return prepare_image(*arguments, **keywords)

    def wait_and_run(pixels):
        assert is_next_batch_decoded.wait(30)
        return run_encoder(pixels)

    with Classifier.load(bundle_directory, backend="cuda", threads=1) as classifier:
        prepare_image = classifier._prepare_image
        run_encoder = classifier.backend.run_encoder
        monkeypatch.setattr(classifier, "_prepare_image", prepare_and_count)
        monkeypatch.setattr(classifier.backend, "run_encoder", wait_and_run)
        classifier.classify_many([dataset_directory / "fig/0.png"] * 2 * MAX_BATCH_SIZE)


def test_bundle_without_a_crop_graph_takes_device_arrays(fake_gpu, bundle_directory):
    with edit_manifest(bundle_directory) as manifest:
        manifest |= {"cil_bundle": 3, "graphs": {}}
        manifest["files"] = {role: entry for role, entry in manifest["files"].items() if not role.startswith("crop")}
    with Classifier.load(bundle_directory, backend="tensorrt") as classifier:
        predictions = classifier.classify_boxes(FakeDeviceTensor(fake_gpu.cuda, FRAME), BOXES)
    assert get_best_labels(predictions) == list(LABELS)


@pytest.mark.parametrize("failure", ["wrong pixels", "failed build"])
def test_unusable_crop_engine_is_reported_and_not_used(fake_gpu, bundle_directory, monkeypatch, caplog, failure):
    def build_all_but_crop(trt, path, profile):
        if "frame" in profile:
            raise BackendError("No tactic was found.", code="tensorrt_build_failed")
        return build_plan(trt, path, profile)

    build_plan = tensorrt.build_plan
    if failure == "failed build":
        monkeypatch.setattr(tensorrt, "build_plan", build_all_but_crop)
    fake_gpu.trt.corrupt_output = lambda inputs, output: output[..., ::-1] if "frame" in inputs else output
    Classifier.load(bundle_directory, backend="tensorrt").close()
    caplog.clear()
    with Classifier.load(bundle_directory, backend="tensorrt") as classifier:
        assert get_best_labels(classifier.classify_boxes(FRAME, BOXES)) == list(LABELS)
    assert [record.code for record in caplog.records] == ["crop_graph_unusable"]


@pytest.mark.parametrize("kind", [FakeDeviceArray, FakeDeviceTensor])
def test_device_arrays_are_added_like_host_arrays(fake_gpu, classifier, kind):
    images = [make_image("mug", index) for index in range(3)]
    classifier.add("mug", [kind(fake_gpu.cuda, image.transpose(2, 0, 1)) for image in images])
    assert classifier.add("mug", images).duplicates == 3


def test_array_interface_with_a_host_address_is_refused(fake_gpu, classifier):
    array = FakeDeviceArray(fake_gpu.cuda, FRAME)
    fake_gpu.cuda.producer_memory.clear()
    with pytest.raises(PictureError, match="CUDA_ERROR_INVALID_VALUE"):
        classifier.classify(array)
