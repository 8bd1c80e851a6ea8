"""The TensorRT back end's engine cache, buffers and graphs, against the fakes."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from cil.runtime import BackendError
from cil.runtime.backends import open_backend
from cil.runtime.backends.base import EngineNotBuiltError
from cil.runtime.backends.gpu_graph import MAX_BATCH_SIZE
from cil.runtime.backends.validation import validate_all_shapes
from cil.runtime.store.bundle import Bundle
from support.backends import run_backend

GRAPH_COUNT = 3  # the stem, the tail and the crop graph


@pytest.fixture
def load_engines(fake_gpu, bundle):
    """A function that opens and closes the back end, and returns whether that built engines."""

    def open_and_close(opened_bundle=bundle, **options):
        before = fake_gpu.trt.build_count
        open_backend(opened_bundle, "tensorrt", **options).close()
        return fake_gpu.trt.build_count > before

    return open_and_close


def test_only_the_first_load_builds_engines(load_engines, caplog):
    assert load_engines()
    assert "Building TensorRT engines" in caplog.text
    assert not load_engines(build=False)


def test_engine_command_builds_outside_the_bundle(fake_gpu, load_engines, run_cli, bundle_directory):
    files = sorted(bundle_directory.iterdir())
    assert "were built" in run_cli("engine", bundle_directory).stdout
    assert "built already" in run_cli("engine", bundle_directory).stdout
    assert not load_engines(Bundle(bundle_directory), build=False)
    assert "were built" in run_cli("engine", bundle_directory, "--rebuild").stdout
    assert fake_gpu.trt.build_count == 2 * GRAPH_COUNT
    assert sorted(bundle_directory.iterdir()) == files


@pytest.mark.parametrize(
    ("part", "attribute", "value"),
    [("cuda", "name", "Another"), ("cuda", "capability", (8, 9)), ("trt", "__version__", "11.1.0.106")],
)
def test_engines_of_another_machine_are_not_used(fake_gpu, load_engines, part, attribute, value):
    load_engines()
    [other_machine_path] = fake_gpu.engine_directory.glob("*.plans")
    setattr(getattr(fake_gpu, part), attribute, value)
    assert load_engines()
    [new_path] = set(fake_gpu.engine_directory.glob("*.plans")) - {other_machine_path}
    other_machine_path.replace(new_path)
    assert load_engines()


def test_changed_graph_or_precision_is_rebuilt(load_engines, bundle):
    load_engines()
    assert load_engines(precision="fp32")
    changed = copy.deepcopy(bundle)
    changed.manifest.files["tail.fp16"].sha256 = "0" * 64
    with pytest.raises(EngineNotBuiltError):
        load_engines(changed, build=False)


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda b: b[:-100], lambda b: b"", lambda b: b[:-999] + b"\1\2\3" + b[-996:]]
)
def test_corrupt_cache_file_is_rebuilt(fake_gpu, load_engines, corrupt_bytes):
    load_engines()
    [path] = fake_gpu.engine_directory.glob("*.plans")
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert load_engines()
    assert not load_engines()


def test_engines_that_fail_to_load_are_rebuilt(fake_gpu, load_engines):
    load_engines()
    fake_gpu.trt.last_unloadable_build = fake_gpu.trt.build_count
    with pytest.raises(EngineNotBuiltError, match="Serialization assertion failed"):
        load_engines(build=False)
    assert load_engines()


def test_new_engines_that_fail_to_load_are_not_cached(fake_gpu, load_engines):
    fake_gpu.trt.last_unloadable_build = 99
    with pytest.raises(BackendError, match="cannot load an engine") as raised:
        load_engines()
    assert not isinstance(raised.value, EngineNotBuiltError)
    assert not list(fake_gpu.engine_directory.glob("*.plans"))


@pytest.mark.parametrize(
    "corrupt_output",
    [
        lambda inputs, output: output[..., ::-1],
        lambda inputs, output: output * np.nan if "prompts" in inputs else output,
        lambda inputs, output: output[::-1] if len(output) == MAX_BATCH_SIZE else output,
        lambda inputs, output: -output if np.size(inputs.get("prompts", ())) else output,
    ],
    ids=["always", "overflow", "largest batch", "with prompts"],
)
def test_engines_with_wrong_outputs_are_rejected_until_a_rebuild(
    fake_gpu, load_engines, run_cli, bundle, corrupt_output
):
    keep_output = fake_gpu.trt.corrupt_output
    fake_gpu.trt.corrupt_output = corrupt_output
    with pytest.raises(BackendError, match=r"wrong numbers|overflowed"):
        load_engines()
    with pytest.raises(BackendError, match="--rebuild"):
        load_engines()
    with closing(open_backend(bundle)) as backend:
        assert backend.name == "cuda"
    assert fake_gpu.trt.build_count == GRAPH_COUNT
    assert not list(fake_gpu.engine_directory.glob("*.plans"))
    fake_gpu.trt.corrupt_output = keep_output
    run_cli("engine", bundle.path, "--rebuild")
    assert not load_engines()


def test_concurrent_loads_build_once(fake_gpu, bundle):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: open_backend(bundle, "tensorrt").close(), range(3)))
    assert fake_gpu.trt.build_count == GRAPH_COUNT


def test_unwritable_cache_is_reported(load_engines, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CIL_CACHE", str(tmp_path / "file"))
    with pytest.raises(BackendError, match="Set CIL_CACHE"):
        load_engines()


def test_inference_allocates_nothing_and_downloads_only_keys_and_embeddings(fake_gpu, bundle):
    cuda = fake_gpu.cuda
    with closing(open_backend(bundle, "tensorrt")) as backend:
        before = cuda.allocation_count, cuda.capture_count
        validate_all_shapes(backend, bundle)
        cuda.download_sizes.clear()
        run_backend(backend, bundle.tensors["reference.pixels"][:3], [None] * 3)
        assert (cuda.allocation_count, cuda.capture_count) == before
        assert len(cuda.streams) == 1
        assert cuda.download_sizes == [3 * bundle.spec.key.width * 4, 3 * bundle.spec.embedding_width * 4]


def test_common_shapes_launch_cuda_graphs(fake_gpu, bundle):
    pixels, prompts = bundle.tensors["reference.pixels"], bundle.tensors["reference.prompts"]
    bundle.tensors.update({"arrays.dusk.prompts": prompts, "arrays.second-pass.prompts": prompts[:2]})
    bundle.manifest.fingerprints["some domain"] = "dusk"
    assert bundle.load_prompts("dusk") is prompts  # This is how a bundle names them.

    def count_launches(rows, tail_prompts, stem_prompts=None):
        fake_gpu.cuda.launch_count = 0
        run_backend(backend, pixels[rows], tail_prompts, stem_prompts)
        return fake_gpu.cuda.launch_count

    with closing(open_backend(bundle, "tensorrt")) as backend:
        assert (
            count_launches([0], [None])
            == count_launches([0], [prompts])
            == count_launches([0], [None], prompts[None, :2])
            == 2
        )
        assert count_launches([0, 1, 2, 3], [None, prompts, prompts, None]) == 3
        assert count_launches([0] * 5, [None] * 5) == count_launches([0], [None], prompts[None]) == 0
        validate_all_shapes(backend, bundle)


def test_failed_capture_falls_back_to_plain_launches(fake_gpu, bundle, caplog):
    fake_gpu.cuda.can_capture = False
    with closing(open_backend(bundle, "tensorrt")) as backend:
        validate_all_shapes(backend, bundle)
    assert not fake_gpu.cuda.launch_count
    assert "without a CUDA graph" in caplog.text


@pytest.mark.parametrize("allocations", [0, 3, 7, 11])
def test_out_of_memory_is_reported_and_releases_all_resources(fake_gpu, load_engines, allocations):
    load_engines()
    fake_gpu.cuda.allocations_left = allocations
    with pytest.raises(BackendError, match="Free some GPU memory"):
        load_engines()
    assert not fake_gpu.cuda.list_held_resources()
    assert fake_gpu.trt.build_count == GRAPH_COUNT


@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_deleting_the_backend_releases_all_resources(fake_gpu, bundle, closed):
    backend = open_backend(bundle, "tensorrt")
    assert fake_gpu.cuda.list_held_resources()
    assert fake_gpu.trt.live_objects
    assert not fake_gpu.cuda.contexts
    if closed:
        backend.close()
        backend.close()
    else:
        del backend
    assert not fake_gpu.cuda.list_held_resources()
    assert not fake_gpu.trt.live_objects
