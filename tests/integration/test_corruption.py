"""Corrupt data is refused by name, or is harmless. `CIL_TEST_FUZZ=5000` runs that many cases of each kind."""

import json
import math
import os
import re
import shutil
import struct
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from cil.runtime import BundleError, CilError, Classifier, DataError, StateError
from cil.runtime.learning.model_cache import ModelCache
from cil.runtime.store.bundle import Bundle, Manifest
from cil.runtime.store.merge import import_log, open_source_state
from cil.runtime.store.run import RunStore
from cil.runtime.store.state import State
from support.corruption import (
    corrupt_arrays,
    corrupt_bytes,
    corrupt_database,
    corrupt_json,
    edit_change,
    edit_manifest,
    edit_tensors,
    execute_sql,
)
from support.released_formats import FORMATS_DIRECTORY, NIGHT_BRIGHTNESS, describe_store, make_images

CURRENT_RELEASE = FORMATS_DIRECTORY / "2"
BUNDLE_NAMES = st.sampled_from(["bundle", "naive-bundle"])
RUN_NAMES = st.sampled_from(["run", "naive-run"])
PROBES = [*make_images("corn", [50]), *make_images("fig", [50]), *make_images("corn", [50], NIGHT_BRIGHTNESS)]
REQUIRED_MANIFEST_KEYS = [field.encode_name for field in msgspec.structs.fields(Manifest) if field.required]
fuzz_settings = settings(max_examples=int(os.environ.get("CIL_TEST_FUZZ", 40)))
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["1", "2"])
def release(request):
    return FORMATS_DIRECTORY / request.param


@pytest.fixture
def release_copy(tmp_path):
    return shutil.copytree(CURRENT_RELEASE, tmp_path / "release")


@pytest.fixture
def allow_refusal():
    """A context manager whose block may raise a `CilError` that names a path and has a second sentence.

    At least 5% of the blocks must raise and 5% must not, so a reader that refuses everything or nothing fails.
    """
    is_accepted = []

    @contextmanager
    def record_outcome(path):
        try:
            yield
        except CilError as error:
            assert str(path) in str(error), error
            assert re.search(r"\. [A-Z]", str(error)), error
            is_accepted.append(False)
        else:
            is_accepted.append(True)

    yield record_outcome
    assert 0.05 <= np.mean(is_accepted) <= 0.95, f"{np.mean(is_accepted):.0%} of {len(is_accepted)} were accepted"


@contextmanager
def create_temporary_copy(source):
    copy_path = shutil.copytree if source.is_dir() else shutil.copyfile
    with tempfile.TemporaryDirectory() as directory:
        yield copy_path(source, Path(directory, source.name))


def read_device(bundle, state, force=False):
    """Return the predictions, the thresholds and the listing of `bundle` with `state`."""
    with Classifier.load(bundle, state, "cpu", 1, read_only=True, force=force) as classifier:
        predictions = classifier.classify_many(PROBES)
        assert all(math.isfinite(prediction.score) for prediction in predictions)
        assert all(0 <= prediction.confidence <= 1 for prediction in predictions)
        return predictions, classifier.thresholds, describe_store(classifier.store)


def read_run(path):
    """Return the listing, the groups and the scatter matrix of the run `path`, which an export reads."""
    run = RunStore(path)
    model = ModelCache(run).model
    return describe_store(run), model.catalog.to_base_layer("").groups, model.statistics.scatters["embeddings"].tolist()


def find_first_add(state):
    rows = execute_sql(state, "SELECT id, data FROM changes")
    return next(change_id for change_id, data in rows if b'"adds"' in data)


@pytest.mark.slow
def test_corrupt_manifest_is_refused_or_harmless(release, allow_refusal):
    # Few edits of a manifest are harmless, so a small sample may have less than the required 5% by chance.
    @settings(max_examples=8 * fuzz_settings.max_examples)
    @given(BUNDLE_NAMES, st.data())
    def check_case(name, data):
        with create_temporary_copy(release / name) as bundle:
            with edit_manifest(bundle) as manifest:
                corrupt_json(data.draw, manifest)
            with allow_refusal(bundle):
                read_device(bundle, release / "state.db" if name == "bundle" else None)

    check_case()


@pytest.mark.slow
def test_corrupt_tensors_are_refused_or_harmless(release, allow_refusal):
    @fuzz_settings
    @given(BUNDLE_NAMES, st.data())
    def check_case(name, data):
        with create_temporary_copy(release / name) as bundle:
            with edit_tensors(bundle) as tensors:
                corrupt_arrays(data.draw, tensors)
            with allow_refusal(bundle):
                read_device(bundle, release / "state.db" if name == "bundle" else None)

    check_case()


@pytest.mark.slow
def test_corrupt_state_is_refused_or_harmless_in_load_merge_import_and_purge(release, allow_refusal):
    bundle = Bundle(release / "bundle")
    run = RunStore(release / "run")

    @fuzz_settings
    @given(st.data())
    def check_case(data):
        with create_temporary_copy(release / "state.db") as path:
            corrupt_database(data.draw, path)
            content = path.read_bytes()
            receiver = State(bundle, path.with_name("receiver.db"))
            with allow_refusal(path):
                read_device(bundle.path, path)
            with allow_refusal(path):
                receiver.merge_state(path, force=True)
            read_device(bundle.path, receiver.path, force=True)  # Refused data never reaches the receiver.
            with allow_refusal(path), open_source_state(path, run.read_catalog().to_base_layer(run.id)) as (_, catalog):
                import_log(run.create_dry_run(), catalog)
            assert path.read_bytes() == content
            with allow_refusal(path):
                State(bundle, path).purge_removed()

    check_case()


@pytest.mark.slow
def test_corrupt_run_is_refused_or_harmless(release, allow_refusal):
    @fuzz_settings
    @given(RUN_NAMES, st.data())
    def check_case(name, data):
        with create_temporary_copy(release / name) as run:
            corrupt_database(data.draw, run / "run.db")
            with allow_refusal(run):
                read_run(run)

    check_case()


@pytest.mark.slow
def test_corrupt_bytes_never_change_a_result(allow_refusal):
    readers = {
        "run": read_run,
        "bundle": lambda path: read_device(path, None),
        "state.db": lambda path: read_device(CURRENT_RELEASE / "bundle", path),
    }
    expected = {name: read_results(CURRENT_RELEASE / name) for name, read_results in readers.items()}
    assert [prediction.candidates[0].label for prediction in expected["state.db"][0]] == ["corn", "fig", "corn"]

    @fuzz_settings
    @given(st.sampled_from(["state.db", "state.db", "run", "bundle"]), st.data())
    def check_case(name, data):
        with create_temporary_copy(CURRENT_RELEASE / name) as path:
            file_path = path if path.is_file() else path / data.draw(st.sampled_from(sorted(os.listdir(path))))
            corrupt_bytes(data.draw, file_path)
            with allow_refusal(path):
                assert readers[name](path) == expected[name]

    check_case()


@fuzz_settings
@given(st.sampled_from(["BYTES", "UINT8"]), st.booleans(), st.data())
def test_corrupt_inference_request_gives_images_or_is_refused(datatype, is_binary, data):
    from cil.runtime.server import tensors

    shape, values, payload = {
        "BYTES": ([2], ["YWI=", "Yw=="], struct.pack("<I2sI1s", 2, b"ab", 1, b"c")),
        "UINT8": ([2, 1, 1, 3], [[1, 2, 3], [4, 5, 6]], bytes(range(1, 7))),
    }[datatype]
    content = {"parameters": {"binary_data_size": len(payload)}} if is_binary else {"data": values}
    request = {
        "inputs": [{"name": "image", "datatype": datatype, "shape": shape} | content],
        "outputs": [{"name": "label"}],
    }
    if is_binary and data.draw(st.booleans()):
        payload = data.draw(st.binary(min_size=len(payload), max_size=len(payload)))
    else:
        corrupt_json(data.draw, request)
    header = json.dumps(request).encode()
    body, header_length = (header + payload, len(header)) if is_binary else (header, None)
    try:
        parsed_request, images = tensors.parse_inference_request(body, header_length)
    except (DataError, ValidationError):
        return
    tensor = parsed_request.inputs[0]
    assert len(images) == math.prod(tensor.shape if tensor.datatype == "BYTES" else tensor.shape[:-3])
    for image in images:
        assert isinstance(image, bytes) or (image.dtype, list(image.shape)) == (np.uint8, tensor.shape[-3:])


@pytest.mark.parametrize("key", [key for key in REQUIRED_MANIFEST_KEYS if key != "cil_bundle"])
def test_missing_manifest_key_is_named(release_copy, key):
    with edit_manifest(release_copy / "bundle") as manifest:
        del manifest[key]
    with pytest.raises(BundleError, match=f"manifest.json is corrupt.*`{key}`.*Copy the bundle again"):
        Bundle(release_copy / "bundle")


@pytest.mark.parametrize(
    ("name", "value"),
    [("places", 99), ("examples.places", -1), ("cells.places", 99), ("cells.keys", np.inf), ("sample.keys", np.nan)],
)
def test_tensor_with_a_value_out_of_range_is_named(release_copy, name, value):
    with edit_tensors(release_copy / "bundle") as tensors:
        tensors[name].reshape(-1)[0] = value
    with pytest.raises(BundleError, match=f"safetensors is corrupt.*{name}"):
        read_device(release_copy / "bundle", None)


def test_keys_from_a_later_release_are_ignored(release_copy):
    bundle = release_copy / "bundle"
    state = release_copy / "state.db"
    expected = read_device(bundle, state)
    with edit_tensors(bundle) as tensors:
        tensors["later"] = np.full(3, np.nan)
    with edit_manifest(bundle) as manifest:
        for container in (manifest, manifest["space"], manifest["files"]["tensors"]):
            container["later"] = [1]
        manifest["files"]["later"] = manifest["files"]["tensors"]
    with edit_change(state, find_first_add(state)) as change:
        for container in (change, change["adds"][0]):
            container["later"] = [1]
    assert read_device(bundle, state) == expected


def test_example_hash_that_is_a_path_is_not_merged(run_cli, release_copy):
    state = release_copy / "state.db"
    with edit_change(state, find_first_add(state)) as change:
        change["adds"][0]["example"] = "../elsewhere"
    assert "state.db is corrupt" in run_cli("merge", release_copy / "bundle", state, exit_code=1).stderr
    assert not (release_copy / "bundle.state.db").exists()


def test_state_without_a_revision_is_not_treated_as_empty(release_copy):
    state = release_copy / "state.db"
    expected = read_device(release_copy / "bundle", state)
    execute_sql(state, "DELETE FROM meta WHERE key = 'revision'")
    assert read_device(release_copy / "bundle", state) == expected


def test_embedding_with_nan_is_never_stored(release_copy):
    with State(Bundle(release_copy / "bundle")).open_writer() as writer, pytest.raises(StateError) as error:
        writer.stage_vector(("0" * 32, "fingerprint"), np.full(48, np.nan))
    assert error.value.code == "embedding_not_finite"
