"""The bundle format: a manifest, the graphs, and one file of tensors.

numpy is imported only when the tensors are used, so that `cil list` starts quickly.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import safetensors
from msgspec import Meta, Struct

from ..common.paths import validate_utf8_path
from ..errors import BundleError
from .embedding_spec import EmbeddingSpec, migrate_format_1_spec
from .graph_spec import GraphSpec, are_graphs_valid, describe_graphs, list_graph_names
from .operations import KINDS, Change, Count, Fitted, Kind, Name, SensorRange, StoredCalibration, validate_sensor_range

if TYPE_CHECKING:
    import numpy as np

BUNDLE_FORMAT = 4
PRECISIONS = ("int8", "fp16", "fp32")
MANIFEST_FILE = "manifest.json"
RUN_FILE = "run.db"
STATE_SUFFIX = ".state.db"
_MAX_MANIFEST_BYTES = 2**28
# The type code that numpy and memoryview share, for each safetensors dtype.
_TYPE_CODES: dict[str, Any] = {
    **{"F64": "d", "F32": "f", "F16": "e", "BOOL": "?"},
    **{"I64": "q", "I32": "i", "I16": "h", "I8": "b"},
    **{"U64": "Q", "U32": "I", "U16": "H", "U8": "B"},
}
_COPY_HINT = "Copy the bundle again, or export it again."


class FileEntry(Struct):
    """The manifest's record of one file: its name, its size in bytes and its SHA-256."""

    name: Name
    size: int = msgspec.field(name="bytes")
    sha256: str


class Manifest(Struct, kw_only=True, omit_defaults=True):
    """The schema of `manifest.json`. Unknown keys are ignored. `BaseLayer` describes the attributes that it shares.

    Attributes:
        format_version: The bundle format.
        names: For each kind, the `(id, name)` pairs.
        degrees_of_freedom: Those of the pooled covariance.
        tolerances: For each exported precision, the allowed cosine distance from the reference outputs.
        files: The files by role, such as "tensors" or "stem.int8".
        graphs: The inputs and the outputs of each graph, by role. For formats 1 to 3, they are derived from `spec`.
        checksum: The result of `compute_manifest_checksum`.
    """

    format_version: int = msgspec.field(name="cil_bundle")
    spec: EmbeddingSpec = msgspec.field(name="space")
    run_id: Name = msgspec.field(name="run")
    revision: Count = 0
    method: str
    names: dict[Kind, list[tuple[Name, Name]]]
    aliases: dict[Kind, dict[str, str]]
    imported_changes: list[str] = msgspec.field(name="handed")
    fingerprints: dict[str, str] = msgspec.field(name="spaces")
    fits: dict[str, Fitted]
    degrees_of_freedom: Count
    tolerances: Annotated[dict[str, Annotated[float, Meta(ge=0, le=1)]], Meta(min_length=1)]
    files: dict[str, FileEntry]
    graphs: dict[str, GraphSpec] = msgspec.field(default_factory=dict)
    sensor_range: SensorRange | None = None
    calibration: StoredCalibration | None = None
    min_confidence: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    checksum: str = ""
    clock: Count = 0
    first_import_times: dict[str, Count] = msgspec.field(default_factory=dict, name="handed_since")

    def __post_init__(self) -> None:
        validate_sensor_range(self.sensor_range)
        if self.format_version < 4:
            self.graphs = describe_graphs(self.spec, self.files)
        ids = {kind: dict(self.names.get(kind, ())).keys() for kind in KINDS}
        graph_roles = [
            f"{part}.{precision}"
            for precision in PRECISIONS
            if precision in self.tolerances
            for part in list_graph_names(self.spec)
        ]
        are_ids_unique = all(len(ids[kind]) == len(pairs) for kind, pairs in self.names.items())
        are_aliases_valid = all(
            ids[kind] >= set(aliases.values()) and ids[kind].isdisjoint(aliases)
            for kind, aliases in self.aliases.items()
        )
        is_valid_by_key = {
            "names": len(self.names) == len(KINDS) and are_ids_unique and bool(ids["class"]) == bool(ids["domain"]),
            "aliases": len(self.aliases) == len(KINDS) and are_aliases_valid,
            "spaces": self.fingerprints.keys() <= (ids["domain"] if self.spec.supports_prompts else set()),
            "fits": self.fits.keys() <= ids["domain"],
            "files": all(
                role in self.files and self.files[role].name.startswith(role.split(".")[0])
                for role in ("tensors", *graph_roles)
            ),
            "graphs": are_graphs_valid(self.graphs, self.spec, self.files),
        }
        for key, is_valid in is_valid_by_key.items():
            if not is_valid:
                raise ValueError(f"`{key}` is inconsistent with the other keys")


class _Format1Manifest(Struct):
    """The keys of a format 1 manifest that format 2 stores differently."""

    spec: dict[str, Any] = msgspec.field(name="space")
    time: Count
    degrees_of_freedom: Count = msgspec.field(name="freedom")
    first_import_times: dict[str, Count] = msgspec.field(name="handed_since")
    fits: dict[str, dict[str, Any]]


def compute_manifest_checksum(stored: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the decoded JSON object `stored`, ignoring its key order and its own checksum."""
    body = {key: value for key, value in stored.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def encode_manifest(manifest: Manifest) -> str:
    """Return `manifest` as JSON text, with its checksum."""
    stored = json.loads(msgspec.json.encode(manifest))
    return json.dumps(stored | {"checksum": compute_manifest_checksum(stored)}, indent=1)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    digest = hashlib.sha256()
    # The buffer is large, because each read waits twice for the GIL while another thread imports modules.
    buffer = memoryview(bytearray(2**22))
    with path.open("rb") as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def _create_empty_mappings() -> dict[Kind, dict[str, str]]:
    return {kind: {} for kind in KINDS}


@dataclass(frozen=True)
class BaseLayer:
    """The classes, domains and examples that a log is replayed over: a bundle's for a state, and none for a run.

    Attributes:
        spec: The embedding spec.
        method: The name of the learning method.
        run_id: The id of the run that was exported.
        revision: The clock of that run's last change. It orders the bundles of one run.
        names: For each kind, the name of each id. Domains are ordered oldest first.
        aliases: For each kind, the id that the run joined each other id into.
        groups: The class id, the domain id and the example count of each group.
        framing_counts: The numbers of crops and of whole frames, by index in `groups`. Formats 1 to 3 have none.
        fingerprints: The fingerprint of each domain that has prompts, by domain id.
        fits: The trained parameters of each domain that has any, by domain id.
        imported_changes: The ids of the devices' changes that the run imported.
        sensor_range: The run's sensor range.
        calibration: The run's target and held-out examples.
        min_confidence: The run's minimum confidence.
        read_examples: Computes `examples`.
        clock: Format 1 only. The time of the run's last change.
        first_import_times: Format 1 only. For each "kind:id", the time of its first example from a device.
    """

    spec: EmbeddingSpec
    method: str
    run_id: str = ""
    revision: int = 0
    names: dict[Kind, dict[str, str]] = field(default_factory=_create_empty_mappings)
    aliases: dict[Kind, dict[str, str]] = field(default_factory=_create_empty_mappings)
    groups: list[tuple[str, str, int]] = field(default_factory=list)
    framing_counts: dict[int, tuple[int, int]] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    fits: dict[str, Fitted] = field(default_factory=dict)
    imported_changes: frozenset[str] = frozenset()
    sensor_range: SensorRange | None = None
    calibration: StoredCalibration | None = None
    min_confidence: float = 0.0
    read_examples: Callable[[], Mapping[str, tuple[int, str | int]]] = dict
    clock: int = 0
    first_import_times: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def examples(self) -> Mapping[str, tuple[int, str | int]]:
        """For each example hash, its index in `groups` and the id of its add. Format 1 has the add's time instead."""
        return self.read_examples()

    def has_imported(self, change: Change, source: str | int) -> bool:
        """Return whether the run had imported `change` when it chose `source`, the add id or time in `examples`."""
        if isinstance(source, int):
            return source >= change.clock
        return change.id in self.imported_changes


class Bundle:
    """A bundle directory. Opening it checks the manifest and every file's size; using a file checks its hash.

    Args:
        path: The bundle's directory.

    Attributes:
        path: The absolute path of the directory. Symbolic links are not resolved.
        manifest: The decoded manifest.
        spec: The embedding spec.
        precisions: The precisions of the graphs.

    Raises:
        BundleError: The bundle is missing, incomplete or corrupt, or has a newer format.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))
        self.manifest = _read_manifest(self.path)
        self.spec = self.manifest.spec
        self.precisions: list[str] = list(self.manifest.tolerances)
        for entry in self.manifest.files.values():
            file_path = self.path / entry.name
            if file_path.parent != self.path or not os.path.isfile(file_path):
                raise BundleError(
                    f"{file_path} is missing. {_COPY_HINT}", code="bundle_file_missing", path=str(file_path)
                )
            size = file_path.stat().st_size
            if size != entry.size:
                cause = "truncated" if size < entry.size else "too long"
                raise BundleError(
                    f"{file_path} is {cause} ({size:,} of {entry.size:,} bytes). {_COPY_HINT}",
                    code="bundle_file_size_mismatch",
                    path=str(file_path),
                    size=size,
                    expected_size=entry.size,
                )

    @property
    def default_state_path(self) -> Path:
        """The path `BUNDLE.state.db`, beside the bundle."""
        return self.path.with_name(f"{self.path.name}{STATE_SUFFIX}")

    def get_verified_path(self, role: str) -> Path:
        """Check the hash of one of the bundle's files.

        Args:
            role: A key of `manifest.files`, such as "tensors", "stem.int8" or "tail.fp16".

        Returns:
            The path of the file.

        Raises:
            BundleError: The file cannot be read, or its hash differs from the manifest's.
            DataError: The file is a graph, and its path is not UTF-8.
        """
        entry = self.manifest.files[role]
        path = self.path / entry.name
        try:
            sha256 = hash_file(path)
        except OSError as error:
            raise _make_read_error(path, error) from error
        if sha256 != entry.sha256:
            raise _make_corruption_error(path, f"its hash differs from the one in {MANIFEST_FILE}")
        return path if role == "tensors" else validate_utf8_path(path)

    @contextmanager
    def wrap_validation_errors(self) -> Iterator[None]:
        """Convert a `ValueError` or a read error in the block into a `BundleError` that names the tensor file."""
        try:
            yield
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise _make_corruption_error(self.path / self.manifest.files["tensors"].name, error) from error

    @cached_property
    def tensors(self) -> "dict[str, np.ndarray]":
        """The arrays of the tensor file by name, with the reference data and the prompts validated."""
        import numpy as np

        from .validation import select_arrays, validate_adapter_examples, validate_prompts, validate_reference

        with self.wrap_validation_errors():
            tensors = {
                name: np.frombuffer(tensor["data"], _TYPE_CODES[tensor["dtype"]]).reshape(tensor["shape"])
                for name, tensor in self._raw_tensors.items()
                if tensor["dtype"] in _TYPE_CODES
            }
            if self.manifest.format_version == 1:
                _migrate_format_1_tensors(tensors)
            validate_reference(tensors, self.spec)
            for fingerprint in self.manifest.fingerprints.values():
                validate_prompts(select_arrays(tensors, fingerprint), self.spec)
            if name := self.spec.encoder_config.adapter_examples:
                validate_adapter_examples(select_arrays(tensors, name))
        return tensors

    @cached_property
    def base(self) -> BaseLayer:
        """The bundle's classes, domains and examples."""
        manifest = self.manifest
        is_format_1 = manifest.format_version == 1
        with self.wrap_validation_errors():
            groups = self._read_groups()
            hashes = self._read_integers("examples.hashes", ("U8",), 16)
            group_indices = self._read_integers("examples.places", ("I32", "I64"))
            if is_format_1:
                sources = self._read_integers("examples.times", ("I32", "I64"))
            else:
                sources = self._read_integers("examples.adds", ("U8",), 8)
            if (
                dict(Counter(group_indices)) != {index: count for index, (_, _, count) in enumerate(groups)}
                or len(hashes) != 16 * len(group_indices)
                or len(sources) != (1 if is_format_1 else 8) * len(group_indices)
                or len({group[:2] for group in groups}) < len(groups)
            ):
                raise ValueError("the tensor `places` does not match the examples")
            framing_counts = self._read_framing_counts(groups)

        def read_examples() -> dict[str, tuple[int, str | int]]:
            add_ids_or_times = sources if is_format_1 else sources.hex(" ", 8).split()
            values = zip(group_indices, add_ids_or_times, strict=True)
            return dict(zip(hashes.hex(" ", 16).split(), values, strict=True))

        return BaseLayer(
            spec=self.spec,
            method=manifest.method,
            run_id=manifest.run_id,
            revision=manifest.revision,
            names={kind: dict(manifest.names[kind]) for kind in KINDS},
            aliases=manifest.aliases,
            groups=groups,
            framing_counts=framing_counts,
            fingerprints=manifest.fingerprints,
            fits=manifest.fits,
            imported_changes=frozenset(manifest.imported_changes),
            sensor_range=manifest.sensor_range,
            calibration=manifest.calibration,
            min_confidence=manifest.min_confidence,
            read_examples=read_examples,
            clock=manifest.clock,
            first_import_times=manifest.first_import_times,
        )

    def load_prompts(self, fingerprint: str) -> "np.ndarray":
        """Return the float32 `[prompt_count, token_width]` prompts of the domain with this `fingerprint`."""
        return self.load_arrays(fingerprint)["prompts"]

    def load_arrays(self, name: str) -> "dict[str, np.ndarray]":
        """Return the prompts or the trained parameters that are stored under `name`, by key."""
        from .validation import select_arrays

        return select_arrays(self.tensors, name)

    @cached_property
    def _raw_tensors(self) -> dict[str, dict[str, Any]]:
        """The "dtype", "shape" and "data" of each tensor."""
        path = self.get_verified_path("tensors")
        with self.wrap_validation_errors():
            return dict(safetensors.deserialize(path.read_bytes()))

    def _read_integers(self, name: str, dtypes: tuple[str, ...], *row_shape: int) -> memoryview:
        """Return the flattened tensor `name`, which must be non-negative and have the shape `[N, *row_shape]`."""
        match self._raw_tensors.get(name):
            case {"dtype": dtype, "shape": [_, *shape], "data": data} if dtype in dtypes and tuple(shape) == row_shape:
                values = memoryview(data).cast(_TYPE_CODES[dtype])
                if dtype == "U8" or min(values, default=0) >= 0:
                    return values
        raise ValueError(f"{name} is missing or invalid")

    def _read_framing_counts(self, groups: list[tuple[str, str, int]]) -> dict[int, tuple[int, int]]:
        """Return the numbers of crops and of whole frames in each of `groups`, by index, if they are stored."""
        if "framings" not in self._raw_tensors:
            return {}
        values = self._read_integers("framings", ("I64",), 2)
        rows = list(zip(values[0::2], values[1::2], strict=True))
        if len(rows) != len(groups) or any(sum(row) > group[2] for row, group in zip(rows, groups, strict=True)):
            raise ValueError("the tensor `framings` does not match the tensor `places`")
        return dict(enumerate(rows))

    def _read_groups(self) -> list[tuple[str, str, int]]:
        """Return the class id, the domain id and the example count of each group."""
        class_ids = [class_id for class_id, _ in self.manifest.names["class"]]
        domain_ids = [domain_id for domain_id, _ in self.manifest.names["domain"]]
        rows = self._read_integers("places", ("I32", "I64"), 3)
        class_indices = rows[0::3]
        domain_indices = rows[1::3]
        if set(class_indices) != set(range(len(class_ids))) or set(domain_indices) != set(range(len(domain_ids))):
            raise ValueError(f"the tensor `places` does not match the names in {MANIFEST_FILE}")
        return [
            (class_ids[class_index], domain_ids[domain_index], count)
            for class_index, domain_index, count in zip(class_indices, domain_indices, rows[2::3], strict=True)
        ]


def _make_corruption_error(path: Path, reason: object) -> BundleError:
    return BundleError(
        f"{path} is corrupt: {reason}. {_COPY_HINT}", code="bundle_corrupt", path=str(path), reason=str(reason)
    )


def _make_read_error(path: Path, error: OSError) -> BundleError:
    return BundleError(
        f"{path} cannot be read: {error.strerror}.", code="bundle_unreadable", path=str(path), reason=error.strerror
    )


def _validate_bundle_directory(directory: Path) -> None:
    """Raise `BundleError` if `directory` is a run or a file, or does not exist."""
    if (directory / RUN_FILE).exists():
        raise BundleError(
            f"{directory} is a run, not a bundle. Create a bundle with: cil export {directory} --out BUNDLE",
            code="bundle_is_run",
            path=str(directory),
        )
    if directory.is_file():
        raise BundleError(
            f"{directory} is a file, but a bundle is a directory. To select a state, use: BUNDLE --state FILE",
            code="bundle_is_file",
            path=str(directory),
        )
    if not directory.is_dir():
        raise BundleError(
            f"There is no bundle at {directory}. Create one with cil export.",
            code="bundle_not_found",
            path=str(directory),
        )


def _read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest of the bundle in `directory`."""
    _validate_bundle_directory(directory)
    path = directory / MANIFEST_FILE
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_MAX_MANIFEST_BYTES))
    except FileNotFoundError as error:
        raise BundleError(
            f"{path} is missing: {directory} is not a bundle, or was only partly copied. {_COPY_HINT}",
            code="bundle_file_missing",
            path=str(path),
        ) from error
    except OSError as error:
        raise _make_read_error(path, error) from error
    except (ValueError, RecursionError) as error:
        raise _make_corruption_error(path, error) from error
    version = stored.get("cil_bundle") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise BundleError(
            f"{path} is not the manifest of a cil bundle. Pass a directory that cil export created.",
            code="not_a_bundle",
            path=str(path),
        )
    if version > BUNDLE_FORMAT:
        raise BundleError(
            f"{path} has format {version}, but this cil reads formats up to {BUNDLE_FORMAT}. Upgrade cil.",
            code="format_too_new",
            path=str(path),
            version=version,
            max_version=BUNDLE_FORMAT,
        )
    if stored.get("checksum") != compute_manifest_checksum(stored):
        raise _make_corruption_error(path, "it fails its checksum, and may have been edited")
    try:
        msgspec.json.encode(stored)  # It refuses a lone surrogate, which `json` accepts and no store can hold.
        return msgspec.convert(_migrate_format_1_manifest(stored) if version == 1 else stored, Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _make_corruption_error(path, f"{error} (a later cil may have written it)") from error


def _migrate_format_1_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON object `stored` with the keys of format 2."""
    manifest = msgspec.convert(stored, _Format1Manifest)
    return stored | {
        "space": msgspec.to_builtins(migrate_format_1_spec(manifest.spec)),
        "clock": manifest.time,
        "revision": manifest.time,
        "degrees_of_freedom": manifest.degrees_of_freedom,
        "fits": {domain_id: fit | {"id": "", "domain_id": domain_id} for domain_id, fit in manifest.fits.items()},
        "aliases": _create_empty_mappings(),
        "handed": [],
    }


def _migrate_format_1_tensors(tensors: "dict[str, np.ndarray]") -> None:
    """Convert `tensors` in place. Format 1 stacked keys with embeddings, and had no augmentations."""
    import numpy as np

    scatters = tensors.get("scatters")
    if scatters is not None and scatters.shape[:1] == (2,):
        tensors["scatters.embeddings"], tensors["scatters.keys"] = scatters
    outputs = tensors.get("reference.outputs")
    if outputs is not None and outputs.ndim == 4 and outputs.shape[1] == 2:
        tensors["reference.outputs"] = np.concatenate([outputs[:, 0], outputs[:, 1]], axis=-1)
    for name, array in list(tensors.items()):
        if name.endswith(".embeddings") and array.ndim == 2 and not name.startswith("scatters"):
            tensors[name.replace(".embeddings", ".views")] = array[:, None][:, :0]
