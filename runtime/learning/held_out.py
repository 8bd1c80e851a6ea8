"""The vectors of a calibration's held-out images: storing them, loading them, and embedding their crops again.

A held-out image has no stored domain. Each model looks its domain up, as it does for any other image.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ..backends.base import Backend
from ..common.concurrency import iterate_batches, map_in_threads
from ..errors import StateError
from ..images.loader import DecodedSample
from ..store.catalog import Catalog
from ..store.operations import VectorKey
from ..store.state import State
from ..store.store import Store
from ..store.validation import MAX_FLOAT16, validate_arrays, validate_vectors
from .embedding import decode_crops
from .model import ModelSnapshot
from .tables import HASH_BYTE_COUNT, decode_hashes, encode_hashes

# These vectors have no augmentations, so they must not be mistaken for those of an example of the same image.
_FINGERPRINT_PREFIX = "held-out-"
_RANKER_INPUT_SCALE = 2.0**-10  # A second pass is not normalized, but a stored embedding must lie within [-1, 1].

Vectors = Mapping[VectorKey, np.ndarray]


@dataclass(frozen=True)
class HeldOutImage:
    """A held-out image, as one model embeds it.

    Attributes:
        label: The true class, which may be unknown to the model.
        domain: The domain that the model looks up.
        embedding: The embedding that the head reads, [width].
        ranker_input: The vector that a baseline's ranker reads, [width].
        key: The lookup key, [key_width].
    """

    label: str
    domain: str
    embedding: np.ndarray
    ranker_input: np.ndarray
    key: np.ndarray


@dataclass(frozen=True)
class HeldOutSet:
    """The held-out images of a calibration.

    Attributes:
        images: The images that have a vector for the model.
        lost_count: The number of images that have neither such a vector nor a crop.
        pending_count: The number of images that have only a crop, because no back end was available to embed it.
    """

    images: Sequence[HeldOutImage] = ()
    lost_count: int = 0
    pending_count: int = 0


def embed_held_out_samples(
    model: ModelSnapshot, backend: Backend, samples: Iterable[DecodedSample]
) -> Iterator[tuple[DecodedSample, Vectors]]:
    """Compute the stored vectors of held-out images.

    Args:
        model: The model that looks up each image's domain.
        backend: The back end that runs the encoder.
        samples: The images, with their pixels.

    Yields:
        Each sample in order, with its float16 vectors. A method with a second encoder pass has two for an image.
    """

    def embed_batch(batch_samples: list[DecodedSample]) -> list[tuple[DecodedSample, Vectors]]:
        batch = model.embed_pixels(backend, np.array([sample.pixels for sample in batch_samples]))
        assert batch.keys is not None
        results = []
        rows = zip(batch_samples, batch.domains, batch.keys, batch.embeddings, batch.ranker_inputs, strict=True)
        for sample, domain, key, embedding, ranker_input in rows:
            fingerprint, ranker_fingerprint = _get_fingerprints(model, domain)
            outputs = {fingerprint: embedding}
            if ranker_fingerprint:
                outputs[ranker_fingerprint] = ranker_input * _RANKER_INPUT_SCALE
            vectors = {
                (sample.hash, name): np.concatenate([output, key]).astype(np.float16)
                for name, output in outputs.items()
            }
            results.append((sample, vectors))
        return results

    for results in map_in_threads(embed_batch, iterate_batches(samples, backend.batch_size), backend.worker_count):
        yield from results


def build_held_out_image(model: ModelSnapshot, vectors: Vectors, example_hash: str, label: str) -> HeldOutImage | None:
    """Look up the domain of a held-out image, and select its vectors for that domain.

    Args:
        model: The model.
        vectors: Results of `embed_held_out_samples`, for this model or an earlier one.
        example_hash: The hash of the image.
        label: Its true class.

    Returns:
        The image, or None if `vectors` has none that suits the model.
    """
    width = model.spec.embedding_width
    keys = ((example_hash, fingerprint) for fingerprint in _list_embedding_fingerprints(model.catalog))
    vector = next((vectors[key].astype(np.float32) for key in keys if key in vectors), None)
    if vector is None:
        return None
    if model.ranker:
        domain = model.ranker.select_domain(vector[:width], None)
    else:
        domain = model.scorer.router.find_domain(vector[width:])  # The lookup key does not depend on the prompts.
    names = list(filter(None, _get_fingerprints(model, domain)))
    if any((example_hash, name) not in vectors for name in names):
        return None
    embedding, *second_pass = (vectors[example_hash, name][:width].astype(np.float32) for name in names)
    ranker_input = second_pass[0] / _RANKER_INPUT_SCALE if second_pass else embedding
    return HeldOutImage(label, domain, embedding, ranker_input, vector[width:])


class HeldOutVectors:
    """Loads the held-out images of a store's calibration for each new model, and caches their vectors.

    Args:
        store: The run or the state.
        open_backend: Returns the back end that embeds the crops of images that have no suitable vector.
    """

    def __init__(self, store: Store, open_backend: Callable[[], Backend] | None = None) -> None:
        self._store = store
        self._open_backend = open_backend
        self._vectors: dict[VectorKey, np.ndarray] = {}

    def load_images(self, model: ModelSnapshot) -> HeldOutSet:
        """Return the held-out images of `model.catalog`, as `model` embeds them.

        Raises:
            StateError: The store cannot be read.
            BundleError: The bundle's vectors are corrupt.
        """
        labels = {example.example: example.label for example in model.catalog.list_held_out_examples()}
        self._vectors = {key: vector for key, vector in self._vectors.items() if key[0] in labels}
        images: dict[str, HeldOutImage] = {}

        def collect_images() -> set[str]:
            """Add to `images` those that now have vectors, and return the hashes of the others."""
            for example_hash in labels.keys() - images.keys():
                if image := build_held_out_image(model, self._vectors, example_hash, labels[example_hash]):
                    images[example_hash] = image
            return labels.keys() - images.keys()

        crop_hashes: set[str] = set()
        if missing_hashes := collect_images():
            self._vectors.update(self._read_vectors(model.catalog, missing_hashes))
            if missing_hashes := collect_images():
                crop_hashes = missing_hashes & self._store.database.list_crop_hashes()
        if crop_hashes and self._open_backend:
            self._embed_crops(model, self._open_backend(), crop_hashes)
            collect_images()
            crop_hashes = set()
        lost_count = len(labels) - len(images) - len(crop_hashes)
        return HeldOutSet([images[example_hash] for example_hash in sorted(images)], lost_count, len(crop_hashes))

    def encode_tensors(self, catalog: Catalog) -> dict[str, np.ndarray]:
        """Return the tensors in which a bundle stores the held-out vectors of `catalog`."""
        vectors = self._read_vectors(catalog, {example.example for example in catalog.list_held_out_examples()})
        tensors = {}
        for fingerprint in {fingerprint for _, fingerprint in vectors}:
            keys = sorted(key for key in vectors if key[1] == fingerprint)
            tensors[f"arrays.{fingerprint}.hashes"] = encode_hashes(example_hash for example_hash, _ in keys)
            tensors[f"arrays.{fingerprint}.vectors"] = np.array([vectors[key] for key in keys])
        return tensors

    def _read_vectors(self, catalog: Catalog, hashes: Collection[str]) -> dict[VectorKey, np.ndarray]:
        """Return every vector of `hashes`, in the store or its bundle, that a domain of `catalog` can use."""
        fingerprints = _list_embedding_fingerprints(catalog)
        fingerprints += [_FINGERPRINT_PREFIX + fit.arrays_name for fit in catalog.fits.values()]
        database = self._store.database
        vectors = database.read_vectors(
            key for key in database.list_vector_keys() if key[0] in hashes and key[1] in fingerprints
        )
        if isinstance(self._store, State) and catalog.base.calibration:
            bundle = self._store.bundle
            for fingerprint in fingerprints:
                if arrays := bundle.load_arrays(fingerprint):
                    with bundle.wrap_validation_errors():
                        rows = _decode_rows(arrays, catalog)
                    vectors.update({(key, fingerprint): vector for key, vector in rows if key in hashes})
        return vectors

    def _embed_crops(self, model: ModelSnapshot, backend: Backend, hashes: Collection[str]) -> None:
        """Embed the crops of `hashes`. The vectors are cached, and are also stored if the store is writable."""
        samples = decode_crops(self._store.database, sorted(hashes), model.spec, progress=True)
        new_vectors: dict[VectorKey, np.ndarray] = {}
        for _, vectors in embed_held_out_samples(model, backend.select_bulk_backend(len(hashes)), samples):
            new_vectors.update(vectors)
        self._vectors.update(new_vectors)
        with suppress(StateError), self._store.open_writer() as writer:
            for key, vector in new_vectors.items():
                writer.stage_vector(key, vector)
            with self._store.open_transaction(writer):  # It commits only the vectors of images still in the log.
                pass


def _list_embedding_fingerprints(catalog: Catalog) -> list[str]:
    """Return every fingerprint under which a held-out embedding for a domain of `catalog` may be stored."""
    return [_FINGERPRINT_PREFIX + name for name in (catalog.spec.digest, *catalog.fingerprints.values())]


def _get_fingerprints(model: ModelSnapshot, domain: str) -> tuple[str, str | None]:
    """Return the fingerprints of an image's embedding in `domain`, and of its second pass if there is one."""
    fingerprint = _FINGERPRINT_PREFIX + model.catalog.get_fingerprint(domain)
    if model.ranker and model.ranker.get_input_prompts(domain) is not None:
        return fingerprint, _FINGERPRINT_PREFIX + model.catalog.fits[domain].arrays_name
    return fingerprint, None


def _decode_rows(arrays: dict[str, np.ndarray], catalog: Catalog) -> list[tuple[str, np.ndarray]]:
    """Return the (hash, vector) pairs of a bundle's `arrays`. Raise a ValueError if they are invalid."""
    schemas = {
        "hashes": ((np.uint8,), ("images", HASH_BYTE_COUNT), 0, 255),
        "vectors": ((np.float16,), ("images", catalog.spec.vector_lengths[0]), -MAX_FLOAT16, MAX_FLOAT16),
    }
    validate_arrays(arrays, schemas, {})
    validate_vectors(list(arrays["vectors"]), catalog.spec)
    return list(zip(decode_hashes(arrays["hashes"]), arrays["vectors"], strict=True))
