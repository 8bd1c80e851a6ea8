"""The cache of each encoder's graphs and reference outputs, which are independent of its classes."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock

from ..runtime.common.paths import get_cache_directory
from ..runtime.errors import annotate_os_errors, require_extra
from ..runtime.store.bundle import hash_file
from ..runtime.store.embedding_spec import EmbeddingSpec

if TYPE_CHECKING:
    from ..models.base import ImageEncoder

# Increment a precision's version when its graphs or the reference outputs change, so that they are generated again.
GRAPH_VERSIONS = {"int8": 5, "fp16": 7, "fp32": 6}
_HASHES_FILE = "hashes.json"


class CachedFile(NamedTuple):
    """The path of a file in the cache, and its SHA-256."""

    path: Path
    sha256: str


def get_graph_files(
    spec: EmbeddingSpec, precision: str, load_model: Callable[[], "ImageEncoder"]
) -> dict[str, CachedFile]:
    """Return an encoder's graph files, and generate them if they are missing or corrupt.

    Args:
        spec: The encoder's embedding spec.
        precision: The precision of the graphs.
        load_model: Returns the encoder. Only a cache miss calls it, and imports torch.

    Returns:
        The files by name: "reference", and either "encoder" or "stem" and "tail". A ViT in int8 also has
        "stem-static" and "tail-static".
    """
    directory = get_cache_directory("graphs") / f"{spec.encoder_config.digest}-{precision}-{GRAPH_VERSIONS[precision]}"
    with FileLock(f"{directory}.lock"):
        if not _is_intact(directory):
            with require_extra("train"):
                from .graphs import write_graphs
            with annotate_os_errors(directory.parent), tempfile.TemporaryDirectory(dir=directory.parent) as temporary:
                staging_directory = Path(temporary, "graphs")
                staging_directory.mkdir()
                write_graphs(load_model(), precision, staging_directory)
                hashes = {path.name: hash_file(path) for path in staging_directory.iterdir()}
                (staging_directory / _HASHES_FILE).write_text(json.dumps(hashes))
                shutil.rmtree(directory, ignore_errors=True)
                staging_directory.rename(directory)
    return {Path(name).stem: CachedFile(directory / name, sha256) for name, sha256 in _read_hashes(directory).items()}


def _read_hashes(directory: Path) -> dict[str, str]:
    return json.loads((directory / _HASHES_FILE).read_text())


def _is_intact(directory: Path) -> bool:
    try:
        return all(hash_file(directory / name) == sha256 for name, sha256 in _read_hashes(directory).items())
    except (OSError, ValueError):
        return False
