"""Mutations of stored data. Most repair the checksums afterwards, as a faulty writer would."""

import copy
import json
import sqlite3
import zlib
from contextlib import closing, contextmanager

import numpy as np
import safetensors.numpy
from hypothesis import strategies as st

from cil.runtime.store.bundle import MANIFEST_FILE, compute_manifest_checksum, hash_file
from cil.runtime.store.migration import compute_row_crc
from cil.runtime.store.writer import compute_metadata_crc

DELETE = object()
NUMBERS = [0, -1, 1, 2, 7, 2**31, 2**63 - 1, 10**30, 0.5, -1e300, float("nan"), float("inf")]
STRINGS = ["", "x", "../x", "a\0", "\ud800", "x" * 5000, "naive", "add", "remove", "prompt", "0" * 32]
JSON_VALUES = [DELETE, None, True, *NUMBERS, *STRINGS, [], [[]], ["x", "y"], ["x", None], {}, {"x": 1}]
COLUMN_VALUES = [None, 0, -1, 2**63 - 1, 0.5, "", "x", "{}", "[" * 9999, b"", b"\xff", "fit"]
NEW_KEYS = ["class", "domain", "origin", "later"]


def list_json_locations(value):
    """Return each `(container, key)` pair in the JSON `value`, recursively."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return []
    return [location for key in keys for location in [(value, key), *list_json_locations(value[key])]]


def corrupt_json(draw, value):
    """Replace, delete or add one item of `value`, in place. The new item may be a copy of another."""
    locations = list_json_locations(value)
    container, key = locations[draw(st.integers(0, len(locations) - 1))]
    if isinstance(container, dict) and draw(st.integers(0, 9)) == 9:
        key = draw(st.sampled_from(NEW_KEYS))
        container[key] = None
    existing_values = [other_container[other_key] for other_container, other_key in locations]
    new_value = draw(st.sampled_from(JSON_VALUES) | st.sampled_from(existing_values))
    if new_value is DELETE:
        del container[key]
    else:
        container[key] = copy.deepcopy(new_value)


def corrupt_array(draw, array):
    """Return a copy of `array` with another value, dtype or shape."""
    array = np.array(array)
    mutation = draw(st.sampled_from(["value"] * 4 + ["all", "dtype", "axis", "rank"]))
    with np.errstate(all="ignore"):
        if mutation in ("value", "all") and array.size:
            index = ... if mutation == "all" else draw(st.integers(0, array.size - 1))
            array.reshape(-1)[index] = np.array(float(draw(st.sampled_from(NUMBERS)))).astype(array.dtype)
            return array
        if mutation == "dtype":
            return array.astype(draw(st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u8", "?"])))
    if mutation == "rank":
        return draw(st.sampled_from([array[None], array.reshape(-1), np.zeros((), array.dtype)]))
    axis = draw(st.integers(0, array.ndim - 1))
    indices = np.arange(array.shape[axis])
    return array.take(draw(st.sampled_from([indices[:0], indices[1:], np.r_[indices, indices[:1]]])), axis)


def corrupt_arrays(draw, arrays):
    """Delete or replace one of `arrays`, in place. "probe" is left alone, because ONNX Runtime parses it."""
    name = draw(st.sampled_from(sorted(arrays.keys() - {"probe"})))
    if draw(st.integers(0, 15)) == 15:
        del arrays[name]
    else:
        arrays[name] = corrupt_array(draw, arrays[name])


def corrupt_bytes(draw, path):
    """Flip a bit of the file `path`, zero a sector of it, or truncate it, without repairing any checksum."""
    content = bytearray(path.read_bytes())
    offsets = np.flatnonzero(content)  # Much of a database is unused zeros.
    start = int(offsets[draw(st.randoms(use_true_random=True)).randrange(len(offsets))])
    mutation = draw(st.sampled_from(["flip"] * 5 + ["zero", "truncate"]))
    if mutation == "flip":
        content[start] ^= 1 << draw(st.integers(0, 7))
    elif mutation == "zero":
        content[start : start + 512] = bytes(len(content[start : start + 512]))
    else:
        del content[start + 1 :]
    path.write_bytes(content)


@contextmanager
def edit_manifest(bundle_directory):
    """Yield the bundle's manifest as a dict, and write it back with a valid checksum."""
    path = bundle_directory / MANIFEST_FILE
    manifest = json.loads(path.read_text())
    yield manifest
    path.write_text(json.dumps(manifest | {"checksum": compute_manifest_checksum(manifest)}))


@contextmanager
def edit_tensors(bundle_directory):
    """Yield the bundle's tensors by name, and write them back with a valid size and hash."""
    with edit_manifest(bundle_directory) as manifest:
        entry = manifest["files"]["tensors"]
        path = bundle_directory / entry["name"]
        tensors = safetensors.numpy.load(path.read_bytes())
        yield tensors
        path.write_bytes(safetensors.numpy.save(tensors))
        entry |= {"bytes": path.stat().st_size, "sha256": hash_file(path)}


def execute_sql(path, query, *parameters):
    """Run and commit `query` on the database `path`, and return its rows."""
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query, parameters).fetchall()


@contextmanager
def edit_format_1_operation(path, verb):
    """Yield the data of the last operation with `verb` in the database `path`, and write it back."""
    query = "SELECT id, time, change, device, verb, data FROM operations WHERE verb = ?"
    *fields, encoded = execute_sql(path, query, verb)[-1]
    data = json.loads(encoded)
    yield data
    encoded = json.dumps(data)
    crc = compute_row_crc([*fields, encoded])
    execute_sql(path, "UPDATE operations SET data = ?, crc = ? WHERE id = ?", encoded, crc, fields[0])


@contextmanager
def edit_change(path, change_id):
    """Yield the change `change_id` of the database `path` as a dict, and write it back."""
    change = json.loads(execute_sql(path, "SELECT data FROM changes WHERE id = ?", change_id)[0][0])
    yield change
    data = json.dumps(change).encode()
    execute_sql(path, "UPDATE changes SET data = ?, crc = ? WHERE id = ?", data, zlib.crc32(data), change_id)


def corrupt_database(draw, path):
    """Mutate one change, operation, metadata entry, vector, crop or array of the database `path`."""
    is_format_1 = execute_sql(path, "PRAGMA user_version") == [(1,)]
    log_targets = ["operation data"] * 6 + ["operation column"] if is_format_1 else ["changes"] * 7
    target = draw(st.sampled_from([*log_targets, "meta", "vectors", "arrays" if path.name == "run.db" else "crops"]))
    value = draw(st.sampled_from(COLUMN_VALUES))
    if target == "changes":
        (change_id,) = draw(st.sampled_from(execute_sql(path, "SELECT id FROM changes ORDER BY rowid")))
        with edit_change(path, change_id) as change:
            corrupt_json(draw, change)
    elif target == "operation data":
        (verb,) = draw(st.sampled_from(execute_sql(path, "SELECT DISTINCT verb FROM operations ORDER BY verb")))
        with edit_format_1_operation(path, verb) as data:
            corrupt_json(draw, data)
    elif target == "operation column":
        _corrupt_operation_column(draw, path, value)
    elif target == "meta":
        _corrupt_metadata(draw, path, value, is_format_1)
    else:
        _corrupt_record(draw, path, target, value)


def _corrupt_operation_column(draw, path, value):
    (row_id,) = draw(st.sampled_from(execute_sql(path, "SELECT rowid FROM operations")))
    column = draw(st.sampled_from(["id", "time", "change", "device", "verb", "data"]))
    execute_sql(path, f"UPDATE operations SET {column} = ? WHERE rowid = ?", value, row_id)
    crc = compute_row_crc(execute_sql(path, "SELECT * FROM operations WHERE rowid = ?", row_id)[0][:-1])
    execute_sql(path, "UPDATE operations SET crc = ? WHERE rowid = ?", crc, row_id)


def _corrupt_metadata(draw, path, value, is_format_1):
    key, old_value = draw(st.sampled_from(execute_sql(path, "SELECT * FROM meta")))
    if key == "space":
        spec = json.loads(old_value)
        corrupt_json(draw, spec)
        value = json.dumps(spec)
    execute_sql(path, "UPDATE meta SET value = ? WHERE key = ?", value, key)
    metadata = dict(execute_sql(path, "SELECT * FROM meta"))
    if not is_format_1 and all(isinstance(entry, str) for entry in metadata.values()):
        execute_sql(path, "UPDATE meta SET value = ? WHERE key = 'crc'", compute_metadata_crc(metadata))


def _corrupt_record(draw, path, table, value):
    row_id, data = draw(st.sampled_from(execute_sql(path, f"SELECT rowid, data FROM {table}")))
    if table == "crops":
        execute_sql(path, "UPDATE crops SET data = ? WHERE rowid = ?", value, row_id)
        return
    if table == "vectors":
        data = corrupt_array(draw, np.frombuffer(data, "<f2")).tobytes()
    else:
        arrays = safetensors.numpy.load(data)
        corrupt_arrays(draw, arrays)
        data = safetensors.numpy.save(arrays)
    execute_sql(path, f"UPDATE {table} SET data = ?, crc = ? WHERE rowid = ?", data, zlib.crc32(data), row_id)
