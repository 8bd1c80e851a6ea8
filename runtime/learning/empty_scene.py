"""Adding the empty scene as negative examples, when the examples of all classes share a static background."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import UnidentifiedImageError

from ..common.names import NEGATIVE_LABEL
from ..errors import Message, PictureError
from ..images.empty_scene import infer_empty_scenes
from ..images.loader import Sample, decode_samples
from ..store.catalog import Catalog, Example
from ..store.operations import Remove
from ..store.store import Store
from ..store.transaction import NewExample
from .embedding import DomainSelector, Embedder

_EXAMPLE_NAME = "empty scene"


@dataclass(frozen=True)
class SceneSource:
    """The images from which the empty scene is inferred, and the means to embed it.

    Attributes:
        embedder: Embeds the inferred scenes.
        select_domain: Returns the domain of an inferred scene.
        crop_hashes: The hashes of the examples whose image is available.
        read_crop: Returns the encoded crop of such an example.
    """

    embedder: Embedder
    select_domain: DomainSelector
    crop_hashes: Container[str]
    read_crop: Callable[[str], bytes]


class _LazyCrops(Sequence[bytes]):
    """The crops of one class in hash order. Each is read on first access, and cached in `crops_by_add_id`."""

    def __init__(
        self, examples: list[Example], read_crop: Callable[[str], bytes], crops_by_add_id: dict[str, bytes]
    ) -> None:
        self._examples = sorted(examples, key=lambda example: example.hash)
        self._read_crop = read_crop
        self._crops_by_add_id = crops_by_add_id

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        example = self._examples[index]
        if example.add.id not in self._crops_by_add_id:
            self._crops_by_add_id[example.add.id] = self._read_crop(example.hash)
        return self._crops_by_add_id[example.add.id]


def update_empty_scene(store: Store, parent_change_id: str, source: SceneSource) -> list[Message]:
    """Add the inferred empty scene as negative examples, or delete it if the inference no longer holds.

    Every class must differ from the scene, so nothing is decided unless each class has an available image.

    Args:
        store: The run or the state.
        parent_change_id: The add operation that triggers the update. Undoing it undoes the update too.
        source: The available images.

    Returns:
        A warning that describes the change, or an empty list if nothing changed.
    """
    catalog = store.read_catalog()
    examples_by_label = defaultdict(list)
    for example in catalog.examples.values():
        if example.label in catalog.labels and example.hash in source.crop_hashes:
            examples_by_label[example.label].append(example)
    if examples_by_label.keys() != catalog.labels or _is_inference_declined(catalog):
        return []

    source_crops: dict[str, bytes] = {}
    crops_by_class = [
        _LazyCrops(examples, source.read_crop, source_crops) for _, examples in sorted(examples_by_label.items())
    ]
    try:
        scenes = infer_empty_scenes(crops_by_class)
    except (UnidentifiedImageError, PictureError):  # Another process has purged or moved an image.
        return []
    previous_hashes = {example.hash for example in catalog.examples.values() if example.add.sources}
    if bool(scenes) == bool(previous_hashes):
        return []

    embedder = replace(source.embedder, use_augmentations=False)
    samples = [Sample(scene, NEGATIVE_LABEL) for scene in scenes]
    with_crops = store.database.kind == "state"
    decoded_samples = decode_samples(samples, embedder.spec, lambda *_: True, None, with_crops)
    with store.open_writer() as writer:
        embedded_samples = embedder.stage_vectors(writer, embedder.embed_samples(decoded_samples, source.select_domain))
        examples = [
            NewExample(
                embedded.sample.hash, NEGATIVE_LABEL, embedded.domain, _EXAMPLE_NAME, sources=tuple(source_crops)
            )
            for embedded in embedded_samples
        ]
        with store.open_transaction(writer) as transaction:
            transaction.parent = parent_change_id
            transaction.automatic = True
            transaction.delete_examples(previous_hashes & transaction.catalog.examples.keys())
            # If a source image was purged in the meantime, the scene would outlive that purge.
            if source_crops.keys() <= {add.id for add in transaction.catalog.adds}:
                transaction.add_examples(examples)

    if scenes:
        text = (
            "These classes share a static background, so images of the empty scene were added as negative examples. "
            f"To revert that, undo change {transaction.id}."
        )
        return [Message("empty_scene_inferred", text, {"change": transaction.id})]
    text = "Not every class differs from one shared background any more, so the inferred empty scene was removed."
    return [Message("empty_scene_withdrawn", text)]


def _is_inference_declined(catalog: Catalog) -> bool:
    """Return whether a user has undone or deleted an inferred scene."""
    change_ids_by_add_id = {add.id: change.id for change in catalog.changes for add in change.adds if add.sources}
    if not change_ids_by_add_id:
        return False
    for change in catalog.active_changes:
        if change.automatic:
            continue
        if change.undoes in change_ids_by_add_id.values():
            return True
        for operation in change.operations:
            if not isinstance(operation, Remove) or operation.kind:
                continue
            if change_ids_by_add_id.keys() & set(operation.operation_ids):
                return True
    return False
