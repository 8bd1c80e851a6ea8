"""The contract of every back end. `pytest -m gpu` checks a real GPU, with the bundle in CIL_TEST_BUNDLE if set."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from cil.runtime import Classifier
from cil.runtime.backends import open_backend
from cil.runtime.backends.gpu_graph import MAX_BATCH_SIZE, MAX_PROMPT_COUNT
from cil.runtime.backends.validation import validate_all_shapes
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.graph_spec import STATIC_INT8, STEM, TAIL
from support.backends import run_backend


@pytest.fixture
def bundle(request):
    return Bundle(os.environ.get("CIL_TEST_BUNDLE") or request.getfixturevalue("artifacts_directory") / "bundle")


@pytest.fixture
def assert_matches(request, backend, bundle):
    """A function that runs a batch, asserts that it matches ONNX Runtime on each single image, and returns it."""

    def run_and_compare(pixels, tail_prompts=None, stem_prompts=None):
        keys, embeddings = run_backend(backend, pixels, tail_prompts, stem_prompts)
        tail_prompts = tail_prompts or [None] * len(pixels)
        assert keys.shape == (len(pixels), spec.key.width)
        assert embeddings.shape == (len(pixels), spec.embedding_width)
        assert keys.dtype == embeddings.dtype == np.float32
        actual = np.hstack([keys, embeddings])
        expected = [
            compute_expected(image, None if stem_prompts is None else stem_prompts[row], tail_prompts[row])
            for row, image in enumerate(pixels)
        ]
        errors = compute_errors(actual, np.vstack(expected), spec)
        assert errors.max() < max_error
        assert len(pixels) < 5 or np.median(errors, axis=1).max() < max_median_error
        return actual

    def compute_expected(image, *prompt_pair):
        stem_prompts, tail_prompts = (
            make_prompts(bundle, 1, 0) if array is None else array[None] for array in prompt_pair
        )
        tokens, key = stem.run(None, {"pixels": np.ascontiguousarray(image[None]), "prompts": stem_prompts})
        return np.hstack([key, *tail.run(None, {"tokens": tokens, "prompts": tail_prompts})])

    spec = bundle.spec
    name, device = request.node.callspec.params["backend"]
    variant = STATIC_INT8 if name == "openvino" else backend.precision
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # exact on any CPU
    stem, tail = (
        onnxruntime.InferenceSession(
            bundle.get_verified_path(f"{part}.{variant}"), options, providers=["CPUExecutionProvider"]
        )
        for part in (STEM, TAIL)
    )
    # OpenVINO occasionally rounds a value the other way, and a GPU's FP16 kernels round differently throughout.
    max_error, max_median_error = (
        (0.05, 0.02) if device == "gpu" else (0.05, 1e-3) if name == "openvino" else (1e-4, 1e-4)
    )
    return run_and_compare


def compute_errors(actual, expected, spec):
    """Return the relative errors, with shape [key and outputs, images]."""
    starts = np.cumsum([0, *(output.width for output in (spec.key, *spec.outputs[:-1]))])
    squared_errors, squared_norms = np.add.reduceat([(actual - expected) ** 2, expected**2], starts, axis=2)
    return np.sqrt(squared_errors / squared_norms).T


def make_pixels(bundle, count, seed=0):
    """Return images with distinct colors, so that swapped rows are detected."""
    reference = bundle.tensors["reference.pixels"]
    colors = np.random.default_rng(seed).uniform(0, 200, (count, 1, 1, 3))
    return (reference[np.arange(count) % len(reference)] * 0.2 + colors).astype(np.uint8)


def make_prompts(bundle, *shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1, (*shape, bundle.spec.token_width)).astype(np.float32)


def test_backend_passes_the_reference_check(backend, bundle):
    assert validate_all_shapes(backend, bundle) <= bundle.manifest.tolerances[backend.precision]


def test_outputs_are_close_to_fp16(backend, bundle):
    pixels = make_pixels(bundle, MAX_BATCH_SIZE)
    with closing(open_backend(bundle, "cpu", precision="fp16")) as oracle:
        actual, expected = (np.hstack(run_backend(runner, pixels)) for runner in (backend, oracle))
    assert compute_errors(actual, expected, bundle.spec).mean(1).max() < 0.04


def test_every_batch_size_works_and_large_batches_are_split(assert_matches, bundle):
    for count in (1, 3, 5, MAX_BATCH_SIZE, 2 * MAX_BATCH_SIZE + 1, 2, 1):
        assert_matches(make_pixels(bundle, count, seed=count))


def test_batch_may_mix_prompt_lengths(assert_matches, bundle):
    lengths = [10, 0, 10, 10, MAX_PROMPT_COUNT, 0, 0, 1, 10] * 2
    tail_prompts = [make_prompts(bundle, length, seed=row) if length else None for row, length in enumerate(lengths)]
    assert_matches(make_pixels(bundle, len(tail_prompts)), tail_prompts)


def test_stem_accepts_prompts(assert_matches, bundle):
    pixels = make_pixels(bundle, MAX_BATCH_SIZE + 1)
    first = assert_matches(pixels)
    second = assert_matches(pixels, stem_prompts=make_prompts(bundle, len(pixels), 10))
    assert not np.allclose(first, second, atol=0.01)
    assert_matches(
        pixels[:MAX_BATCH_SIZE],
        [make_prompts(bundle, MAX_PROMPT_COUNT)] * MAX_BATCH_SIZE,
        make_prompts(bundle, MAX_BATCH_SIZE, MAX_PROMPT_COUNT),
    )


def test_stem_output_stays_valid_across_another_call(backend, bundle):
    pixels = make_pixels(bundle, MAX_BATCH_SIZE + 3)
    expected_keys, expected_outputs = run_backend(backend, pixels)
    stem_output = backend.run_stem(pixels)
    run_backend(backend, make_pixels(bundle, 2, seed=1))
    np.testing.assert_array_equal(stem_output.keys, expected_keys)
    np.testing.assert_allclose(
        backend.run_tail(stem_output, [None] * len(pixels))["embedding"], expected_outputs, atol=1e-3
    )


def test_pixels_need_not_be_contiguous(assert_matches, bundle):
    assert_matches(make_pixels(bundle, 4)[::2, :, ::-1, ::-1])


def test_results_stay_valid_after_another_call_and_after_close(backend, assert_matches, bundle):
    results = run_backend(backend, make_pixels(bundle, 2), [None] * 2)
    copied = np.hstack(results)
    assert_matches(make_pixels(bundle, 2, seed=1))
    backend.close()
    np.testing.assert_array_equal(np.hstack(results), copied)


def test_backend_works_after_an_error_between_stem_and_tail(backend, assert_matches, bundle):
    with pytest.raises(ZeroDivisionError), backend.acquire_inference_lock():
        backend.run_stem(make_pixels(bundle, 2))
        raise ZeroDivisionError
    assert_matches(make_pixels(bundle, 2, seed=1))


def test_concurrent_calls_give_the_sequential_results(backend, bundle):
    def run_batch(index):
        tail_prompts = [make_prompts(bundle, 10, seed=index) if row % 2 else None for row in range(1 + index % 6)]
        return np.hstack(run_backend(backend, make_pixels(bundle, len(tail_prompts), seed=index), tail_prompts))

    sequential_results = [run_batch(index) for index in range(24)]
    with ThreadPoolExecutor(6) as pool:
        for sequential, concurrent in zip(sequential_results, pool.map(run_batch, range(24)), strict=True):
            np.testing.assert_allclose(sequential, concurrent, atol=1e-3)


def test_classifier_adds_and_recognizes_classes(backend, bundle, tmp_path):
    images = bundle.tensors["reference.pixels"]
    with Classifier(bundle, backend, tmp_path / "state.db") as classifier:
        for index, image in enumerate(images):
            classifier.add(f"shapes {index}", image)
        best = [prediction.candidates[0].label for prediction in classifier.classify_many(images)]
    assert best == [f"shapes {index}" for index in range(len(images))]
