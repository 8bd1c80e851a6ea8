"""Random commands on a host and two devices, checked against a simple model of what their users expect.

`CIL_TEST_SEQUENCES=10000` runs that many sequences, and `CIL_TEST_SEED` varies them.
"""

import itertools
import os
import random
import re
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.numpy
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from cil.export import export, exporter
from cil.export.graph_cache import CachedFile
from cil.export.parity import ParityReport
from cil.runtime import DataError, StateError
from cil.runtime.learning.model_cache import ModelCache
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.database import Database
from cil.runtime.store.operations import collect_tombstones
from cil.runtime.store.run import RunStore
from cil.runtime.store.state import State
from cil.trainer import train
from support.released_formats import FORMATS_DIRECTORY
from support.synthetic_states import add_example

HOST = "H"
OTHER_DEVICE = {"A": "B", "B": "A"}
# The names look like versions of one bundle, as does that of the sibling.
STATE_FILES = {"A": "cam-10.0.0.1.state.db", "B": "cam-10.0.0.2.state.db"}
SIBLING_BUNDLE = "cam-10.0.0.3"
NAMES = st.sampled_from("abcd")
SITES = st.sampled_from("ABH")
DEVICES = st.sampled_from("AB")
INDICES = st.integers(0, 59)
HOUR = 3600 * 10**9


@dataclass(eq=False)
class Concept:
    """The class that a user meant, with every name that it has had and every concept that it was joined with."""

    names: set
    related: set = field(default_factory=set)  # Includes the concept itself.


@dataclass(eq=False)
class Step:
    """A command that made a change. A step with an image is an add."""

    site: str
    change_id: str
    image: str | None = None
    concept: Concept | None = None
    removed_adds: set = field(default_factory=set)
    possibly_removed_adds: set = field(default_factory=set)  # Earlier labels of relabeled images.
    undoes: "Step | None" = None
    undoes_imported_step: bool = False
    imported_steps: set | None = None

    @property
    def is_local(self):
        if self.undoes:
            return self.undoes_imported_step or self.undoes.is_local
        return self.imported_steps is not None


@dataclass(frozen=True)
class OwnStep:
    """A step that a site made, and the labels before it, as long as an undo must restore exactly those."""

    step: Step
    earlier_labels: dict | None


@dataclass
class SiteModel:
    """The steps that one site has made or imported."""

    steps: frozenset = frozenset()
    own_steps: tuple = ()
    purged_adds: frozenset = frozenset()
    possibly_purged_adds: frozenset = frozenset()

    def is_own(self, step):
        return any(own.step is step for own in self.own_steps)

    def is_merged(self, step):
        """Return False if every merge that imported `step` is undone."""
        merges = [merge for merge in self.steps if step in (merge.imported_steps or ())]
        return not merges or any(map(self.is_active, merges))

    def list_active_undos(self, step):
        return [undo for undo in self.steps if undo.undoes is step and self.is_active(undo)]

    def is_active(self, step):
        return self.is_merged(step) and not self.list_active_undos(step)

    def is_excluded(self, step):
        """Return whether `step` is inactive at this site only."""
        undos = self.list_active_undos(step)
        return not self.is_merged(step) or (bool(undos) and all(undo.is_local for undo in undos))

    def get_active_adds(self, certain_only=False):
        active_steps = set(filter(self.is_active, self.steps))
        removed = self.purged_adds.union(*(step.removed_adds for step in active_steps))
        if certain_only:
            removed = removed.union(self.possibly_purged_adds, *(step.possibly_removed_adds for step in active_steps))
        return {step for step in active_steps - removed if step.image}

    def accepts_step(self, step):
        """Return whether an import takes `step`. It skips what this site undid, and a copy's undo of its own steps."""
        if any(undo.is_local for undo in self.list_active_undos(step)):
            return False
        while step.undoes and step not in self.steps:
            step = step.undoes
            if self.is_own(step):
                return False
        return True


def strip_number(label):
    return re.sub(r" \(\d+\)$", "", label)


def group_by_class(labels):
    """Return the name and the images of each class in `labels`. A suffix such as `(2)` may change, and is dropped."""
    return {
        (strip_number(label), frozenset(image for image in labels if labels[image] == label))
        for label in labels.values()
    }


def relate_concepts(*concepts):
    related = set().union(*(concept.related for concept in concepts))
    for concept in related:
        concept.related = related


def collect_names(concept):
    return set().union(*(related.names for related in concept.related))


class Fleet(RuleBasedStateMachine):
    def __init__(self, spec, temporary_directory):
        super().__init__()
        self.spec = spec
        self.exit_stack = ExitStack()
        self.directory = Path(self.exit_stack.enter_context(tempfile.TemporaryDirectory(dir=temporary_directory)))
        self.current_site = HOST
        self.models = {site: SiteModel() for site in "ABH"}
        self.stores = {}
        self.catalogs = {}
        self.adds_by_image = {}
        self.exported_bundles = []
        self.installed_bundles = {}
        self.before_update = {}
        self.backups = {}
        self.backup_counter = itertools.count()

    @initialize(skews=st.tuples(*[st.sampled_from([0, HOUR, -HOUR, -470_000 * HOUR])] * 3), id_seed=INDICES)
    def create_fleet(self, skews, id_seed):
        skew_by_site = dict(zip("ABH", skews, strict=True))
        ticks = itertools.count()
        generator = random.Random(id_seed)

        def get_time():
            return 471_000 * HOUR + skew_by_site[self.current_site] + 10**6 * next(ticks)

        self.exit_stack.enter_context(patch("time.time_ns", get_time))
        self.exit_stack.enter_context(patch("secrets.token_hex", lambda size: generator.randbytes(size).hex()))
        self.stores[HOST] = RunStore.create(self.directory / "run", self.spec, "whitened-cosine", None)
        self.refresh_labels(HOST)
        for label in "ab":
            self.add_image(HOST, label)
        self.export_bundle("A")
        self.install_bundle("B", self.exported_bundles[0])

    def teardown(self):
        with self.exit_stack:
            for store in self.stores.values():
                model = ModelCache(store).model
                assert not model.inactive_hashes
                assert model.statistics.groups.counts.sum() == sum(row.examples for row in store.get_contents().classes)

    # Observations and invariants.

    def select_store(self, site):
        """Return the store of `site`, and switch to its clock."""
        self.current_site = site
        return self.stores[site]

    def refresh_labels(self, site):
        self.catalogs[site] = self.select_store(site).read_catalog()
        return self.get_labels(site)

    def get_labels(self, site):
        """Return the label of each image at `site`, as of the last `refresh_labels`."""
        groups = {image: self.catalogs[site].get_group(image) for image in self.adds_by_image}
        return {image: group[0] for image, group in groups.items() if group}

    def list_classes(self, site):
        return self.catalogs[site].list_names("class")

    def pick_class(self, site, index):
        labels = self.list_classes(site)
        return labels[index % len(labels)] if labels else None

    def get_concept(self, image):
        """Return the concept of `image`, or None if it has had several labels."""
        adds = self.adds_by_image[image]
        return adds[0].concept if len(adds) == 1 else None

    def find_concepts(self, site, label):
        """Return every concept that the class `label` may stand for."""
        images = [image for image, image_label in self.get_labels(site).items() if image_label == label]
        if certain_concepts := set(map(self.get_concept, images)) - {None}:
            return certain_concepts
        return {
            add.concept
            for image, adds in self.adds_by_image.items()
            for add in adds
            if image in images or strip_number(label) in add.concept.names
        }

    def get_last_change_id(self, site, code):
        return next(entry.id for entry in reversed(self.select_store(site).get_history()) if entry.code == code)

    def check_site(self, site, may_join=False, separate_in=()):
        """Check the invariants. With `may_join`, classes of one name may unite, unless `separate_in` separates them."""
        model = self.models[site]
        labels = self.refresh_labels(site)
        stored_images = self.catalogs[site].examples.keys()
        assert {add.image for add in model.get_active_adds(certain_only=True)} <= stored_images, "an add is lost"
        assert stored_images <= {add.image for add in model.get_active_adds()}, "a withdrawn add is back"
        assert stored_images <= labels.keys(), "an example has no label"
        assert set(labels.values()) <= set(self.list_classes(site)), "a class is hidden"
        concepts = {image: self.get_concept(image) for image in labels if self.get_concept(image)}
        for first, second in itertools.combinations(concepts, 2):
            is_same_class = labels[first] == labels[second]
            assert is_same_class or concepts[first] is not concepts[second], "a class is split"
            if is_same_class and concepts[second] not in concepts[first].related:
                assert may_join, "two classes are mixed"
                assert collect_names(concepts[first]) & collect_names(concepts[second]), "two classes are mixed"
                for other_labels in separate_in:
                    if first in other_labels and second in other_labels:
                        assert other_labels[first] == other_labels[second], "separate classes are joined"
                relate_concepts(concepts[first], concepts[second])
        if may_join:  # A join cannot be observed for a concept with only relabeled images, or with none at this site.
            all_concepts = {add.concept for adds in self.adds_by_image.values() for add in adds}
            for unobserved, other in itertools.product(all_concepts - set(concepts.values()), all_concepts):
                if unobserved.names & other.names:
                    relate_concepts(unobserved, other)
        for image, concept in concepts.items():
            assert strip_number(labels[image]) in collect_names(concept), "a class has a name that it was never given"

    def record_step(self, step, earlier_labels, expected_labels=None, **check_options):
        model = self.models[step.site]
        model.steps |= {step}
        model.own_steps += (OwnStep(step, earlier_labels),)
        self.before_update.pop(step.site, None)
        self.check_site(step.site, **check_options)
        if expected_labels is not None:
            assert group_by_class(self.get_labels(step.site)) == group_by_class(expected_labels)

    def discard_earlier_labels(self, site):
        model = self.models[site]
        model.own_steps = tuple(OwnStep(own.step, None) for own in model.own_steps)

    # Commands on one store.

    def label_image(self, site, image, label):
        store = self.select_store(site)
        labels = self.get_labels(site)
        # A run reuses the id of a removed class of the same name.
        may_exist = label in self.list_classes(site) or site == HOST
        candidates = self.find_concepts(site, label) if may_exist else set()
        current = {self.get_concept(other) for other in labels if labels[other] == label} - {None}
        if len(current) == 1 and len(next(iter(current)).related) == 1:
            (concept,) = current
        else:
            concept = Concept({strip_number(label)})
            concept.related = {concept}
        relate_concepts(concept, *candidates)
        change_id = add_example(store, int(image, 16), label, "default")
        if not change_id:
            model = self.models[site]
            has_own_add = any(add.image == image and model.is_own(add) for add in model.get_active_adds())
            assert labels[image] == label, "an add is ignored"
            assert has_own_add or store.read_catalog().get_base_group(image), "an add depends on another author"
            return
        step = Step(site, change_id, image, concept)
        self.adds_by_image.setdefault(image, []).append(step)
        self.record_step(step, labels, labels | {image: label})

    @rule(site=SITES, label=NAMES)
    def add_image(self, site, label):
        self.label_image(site, f"{len(self.adds_by_image):032x}", label)

    @rule(site=SITES, index=INDICES, label=NAMES)
    def relabel_image(self, site, index, label):
        self.label_image(site, list(self.adds_by_image)[index % len(self.adds_by_image)], label)

    def apply_rename(self, site, label, new_name):
        labels = self.get_labels(site)
        concepts = self.find_concepts(site, label)
        if new_name in self.list_classes(site):
            with pytest.raises(DataError):
                self.select_store(site).change_name(label, new_name)
            assert self.refresh_labels(site) == labels
            return
        self.select_store(site).change_name(label, new_name)
        for concept in concepts:
            concept.names.add(strip_number(new_name))
        expected = {image: new_name if old == label else old for image, old in labels.items()}
        self.record_step(Step(site, self.get_last_change_id(site, "rename_class")), labels, expected)

    @rule(site=SITES, index=INDICES, new_name=NAMES)
    def rename_class(self, site, index, new_name):
        if label := self.pick_class(site, index):
            self.apply_rename(site, label, new_name)

    @rule(site=SITES, index=INDICES)
    def swap_names(self, site, index):
        first = self.pick_class(site, index)
        second = self.pick_class(site, index + 1)
        if first != second and not any("(" in label or label == "t" for label in self.list_classes(site)):
            for old_name, new_name in ((first, "t"), (second, first), ("t", second)):
                self.apply_rename(site, old_name, new_name)

    @rule(site=SITES, index=INDICES, other_index=INDICES)
    def join_classes(self, site, index, other_index):
        label = self.pick_class(site, index)
        into = self.pick_class(site, other_index)
        if label == into:
            return
        labels = self.get_labels(site)
        relate_concepts(*self.find_concepts(site, label), *self.find_concepts(site, into))
        self.select_store(site).join_classes(label, into)
        expected = {image: into if old == label else old for image, old in labels.items()}
        self.record_step(Step(site, self.get_last_change_id(site, "join_classes")), labels, expected)

    @rule(site=SITES, index=INDICES)
    def remove_class(self, site, index):
        label = self.pick_class(site, index)
        if not label:
            return
        store = self.select_store(site)
        labels = self.get_labels(site)
        adds = self.models[site].get_active_adds()
        store.remove_name(label)
        expected = {image: old for image, old in labels.items() if old != label}
        for image in labels.keys() - expected.keys():  # A relabeled image of the bundle gets its label back.
            group = store.read_catalog().get_base_group(image)
            if group and group[0] != label:
                expected[image] = group[0]
        step = Step(
            site,
            self.get_last_change_id(site, "remove_class"),
            removed_adds={add for add in adds if labels.get(add.image) == label},
            possibly_removed_adds={add for add in adds if not self.get_concept(add.image)},
        )
        self.record_step(step, labels, expected)

    @rule(site=SITES, index=INDICES)
    def delete_example(self, site, index):
        store = self.select_store(site)
        if examples := store.list_examples():
            image = examples[index % len(examples)].hash
            labels = self.get_labels(site)
            store.delete_examples(image)
            adds = {add for add in self.models[site].get_active_adds() if add.image == image}
            self.record_step(Step(site, self.get_last_change_id(site, "delete_examples"), removed_adds=adds), labels)

    @rule(site=SITES, depth=st.sampled_from([1, 1, 1, 2, 3]))
    def undo_own_step(self, site, depth):
        """Undo the latest change, or an earlier one by id. Undoing an undo is a redo."""
        model = self.models[site]
        labels = self.get_labels(site)
        active_steps = [own for own in model.own_steps if model.is_active(own.step)]
        if len(active_steps) < depth:
            return
        target = active_steps[-depth]
        expected = target.earlier_labels if target is model.own_steps[-1] else None
        change_id = target.step.change_id
        try:
            entry = self.select_store(site).undo_change(change_id if expected is None or target.step.undoes else None)
        except DataError as error:
            assert error.code == "undo_name_collision"
            assert not expected
            assert self.refresh_labels(site) == labels
            return
        assert entry.id == change_id
        # A restored class may be linked to one of its name in a bundle that was installed since.
        step = Step(site, self.get_last_change_id(site, "undo"), undoes=target.step)
        self.record_step(step, labels, expected, may_join=not expected)

    @rule(site=DEVICES, index=INDICES)
    def undo_imported_add(self, site, index):
        model = self.models[site]
        labels = self.get_labels(site)
        adds = sorted(itertools.filterfalse(model.is_own, model.get_active_adds()), key=lambda add: add.change_id)
        if adds:
            target = adds[index % len(adds)]
            try:
                self.select_store(site).undo_change(target.change_id)
            except DataError as error:
                assert error.code == "undo_name_collision"
                return
            step = Step(site, self.get_last_change_id(site, "undo"), undoes=target, undoes_imported_step=True)
            self.record_step(step, labels, may_join=True)

    @rule(site=SITES)
    def purge_store(self, site):
        model = self.models[site]
        store = self.select_store(site)
        labels = self.get_labels(site)
        store.purge_removed()
        model.steps = frozenset(step for step in model.steps if step.is_local or not model.is_excluded(step))
        adds = {step for step in model.steps if step.image}
        model.possibly_purged_adds |= adds - model.get_active_adds(certain_only=True)
        model.purged_adds |= adds - model.get_active_adds()
        self.discard_earlier_labels(site)
        assert group_by_class(self.refresh_labels(site)) == group_by_class(labels)
        stored_hashes = {image for image, _ in store.database.list_vector_keys()}
        assert stored_hashes == {example.hash for example in store.list_examples()}
        self.check_site(site)

    # Commands between stores.

    def count_merges(self, site):
        return sum(entry.code == "merge" for entry in self.select_store(site).get_history())

    def check_import(self, site, source_site, run_import, separate_in=()):
        model = self.models[site]
        source = self.models[source_site]
        labels = self.get_labels(site)
        offered_steps = (step for step in source.steps if not step.is_local and not source.is_excluded(step))
        imported_steps = {
            step
            for step in filter(model.accepts_step, offered_steps)
            if step not in model.steps or model.is_excluded(step)
        }
        merge_count = self.count_merges(site)
        run_import()
        if not source.possibly_purged_adds <= model.possibly_purged_adds:
            self.discard_earlier_labels(site)
            labels = None
        model.steps |= imported_steps
        model.purged_adds |= source.purged_adds
        model.possibly_purged_adds |= source.possibly_purged_adds
        if self.count_merges(site) > merge_count:
            step = Step(site, self.get_last_change_id(site, "merge"), imported_steps=imported_steps)
            self.record_step(step, labels, may_join=True, separate_in=separate_in)
        else:
            self.check_site(site, may_join=True)
        merged_labels = self.get_labels(site)
        run_import()
        assert self.refresh_labels(site) == merged_labels, "a second import changes something"

    @rule(device=DEVICES)
    def merge_state(self, device):
        other = OTHER_DEVICE[device]
        path = self.stores[other].path
        if path.exists():
            separate_in = [self.get_labels(other), self.get_labels(device)] if len(self.exported_bundles) == 1 else []
            self.check_import(device, other, lambda: self.select_store(device).merge_state(path), separate_in)

    @rule(device=DEVICES)
    def import_into_run(self, device):
        path = self.stores[device].path
        if not path.exists():
            return
        labels = self.get_labels(HOST)
        host_images = {add.image for add in self.models[HOST].get_active_adds(certain_only=True) if add.site == HOST}
        self.check_import(HOST, device, lambda: train(path, self.select_store(HOST).path))
        new_labels = self.get_labels(HOST)
        for image in host_images:
            concept = self.get_concept(image)
            if concept and len(concept.related) == 1:
                assert strip_number(new_labels[image]) == strip_number(labels[image]), "a device renames a host class"

    # Bundles.

    def install_bundle(self, device, bundle):
        self.installed_bundles[device] = bundle
        self.stores[device] = State(Bundle(bundle), self.directory / STATE_FILES[device])
        self.discard_earlier_labels(device)
        self.check_site(device, may_join=True)

    @rule(device=DEVICES, read_only=st.booleans())
    def export_bundle(self, device, read_only=True):
        if not self.list_classes(HOST):
            return
        bundle = self.directory / f"bundle-{len(self.exported_bundles)}"
        self.exported_bundles.append(bundle)
        export(self.directory / "run", bundle, precisions=("fp32",))
        catalog = State(Bundle(bundle), self.directory / "none.db").read_catalog()
        bundle_labels = {image: catalog.get_group(image)[0] for image in self.adds_by_image if catalog.get_group(image)}
        assert group_by_class(bundle_labels) == group_by_class(self.get_labels(HOST))
        if device in self.stores:
            self.before_update[device] = self.installed_bundles[device], self.get_labels(device)
        self.install_bundle(device, bundle)
        labels = self.get_labels(device)
        if not read_only and self.stores[device].path.exists():
            with self.select_store(device).open_transaction():
                pass
            assert self.refresh_labels(device) == labels, "a reader and a writer differ"

    @rule(device=DEVICES, index=INDICES)
    def roll_back_bundle(self, device, index):
        previous_bundle, previous_labels = self.before_update.pop(device, (None, None))
        self.install_bundle(device, previous_bundle or self.exported_bundles[index % len(self.exported_bundles)])
        if previous_bundle:
            partition = {images for _, images in group_by_class(self.get_labels(device))}
            assert partition == {images for _, images in group_by_class(previous_labels)}, "a rollback is incomplete"

    @rule(device=DEVICES, label=NAMES)
    def use_sibling_bundle(self, device, label):
        """Add, remove and purge through a new bundle beside the devices' states, which must not change."""
        link = self.directory / SIBLING_BUNDLE
        link.symlink_to(self.installed_bundles[device])
        bundle = Bundle(link)
        contents = {path: path.read_bytes() for path in self.directory.glob("*.state.db*")}
        try:
            sibling = State(bundle)
        except StateError as error:
            assert set(map(Path, error.fields["candidates"])) <= contents.keys()
            sibling = State(bundle, error.fields["state"])
        else:
            assert not self.models[device].steps, "a state that may be this bundle's is ignored"
        assert not sibling.get_history()
        add_example(sibling, 10**6, label, "default")
        sibling.remove_name(label)
        sibling.purge_removed()
        sibling.path.unlink()
        link.unlink()
        assert {path: path.read_bytes() for path in self.directory.glob("*.state.db*")} == contents

    # Copies of stores.

    def adopt_model(self, site, model):
        self.models[site] = replace(model)
        self.before_update.pop(site, None)
        self.discard_earlier_labels(site)

    @rule(device=DEVICES)
    def clone_disk(self, device):
        """Replace the other device with a copy of this one."""
        other = OTHER_DEVICE[device]
        if self.stores[device].path.exists():
            shutil.copy(self.stores[device].path, self.stores[other].path)
            self.adopt_model(other, self.models[device])
            self.install_bundle(other, self.installed_bundles[device])
            assert self.get_labels(other) == self.get_labels(device)

    @rule(device=DEVICES, label=NAMES, index=INDICES, is_imported=st.booleans())
    def undo_between_clones(self, device, label, index, is_imported):
        """Undo a shared or an imported change on one clone, and merge it into the other. Random steps rarely do."""
        other = OTHER_DEVICE[device]
        self.add_image(device, label)
        self.clone_disk(device)
        if is_imported:
            self.add_image(other, label)
            self.merge_state(device)
            self.undo_imported_add(device, index)
        else:
            self.undo_own_step(device, 1)
        self.merge_state(other)

    @rule(device=DEVICES, label=NAMES)
    def replicate_purge(self, device, label):
        """Restore one device onto the other, before and after it purges an example."""
        self.add_image(device, label)
        for should_purge in (False, True):
            if should_purge:
                self.undo_own_step(device, 1)
                self.purge_store(device)
            self.write_backup(device)
            self.restore_backup(sorted(self.backups).index(device), onto_other_device=True)

    @rule(site=SITES)
    def write_backup(self, site):
        store = self.select_store(site)
        if store.database.exists():
            path = self.directory / f"backup-{next(self.backup_counter)}"
            store.write_backup(path)
            self.backups[site] = (
                path,
                replace(self.models[site]),
                self.installed_bundles.get(site),
                self.get_labels(site),
            )

    @precondition(lambda self: self.backups)
    @rule(index=INDICES, onto_other_device=st.booleans())
    def restore_backup(self, index, onto_other_device):
        site = sorted(self.backups)[index % len(self.backups)]
        path, model, bundle, labels = self.backups[site]
        if onto_other_device:
            site = OTHER_DEVICE.get(site, HOST)
        store = self.select_store(site)
        store.restore_backup(path)
        self.adopt_model(site, model)
        if bundle == self.installed_bundles.get(site):
            assert self.refresh_labels(site) == labels
        self.check_site(site, may_join=True)
        tombstones = collect_tombstones(self.catalogs[site].changes)
        for snapshot in store.database.list_snapshots():
            _, changes = Database(snapshot, store.database.kind).read_log()
            assert tombstones.isdisjoint(add.id for change in changes for add in change.adds), (
                "a snapshot is not purged"
            )


@pytest.mark.slow
def test_fleet_behaves_as_its_users_expect(tmp_path, monkeypatch):
    """The encoder is never run, so the bundles get placeholder graphs."""
    template = Bundle(FORMATS_DIRECTORY / "1/bundle")
    reference_path = tmp_path / "reference"
    reference = {name: array for name, array in template.tensors.items() if name.startswith(("reference", "probe"))}
    safetensors.numpy.save_file(reference, reference_path)
    graph_path = tmp_path / "graph"
    graph_path.write_bytes(b"graph")
    graph = CachedFile(graph_path, "0" * 64)
    files = {"reference": CachedFile(reference_path, ""), "stem": graph, "tail": graph}
    monkeypatch.setattr(exporter, "get_graph_files", lambda *_: files)
    monkeypatch.setattr(exporter, "check_parity", lambda _: ParityReport({}, {"fp32": 0.0}, set()))
    temporary_directory = "/dev/shm" if Path("/dev/shm").is_dir() else tmp_path
    run_state_machine_as_test(
        seed(int(os.environ.get("CIL_TEST_SEED", 0)))(lambda: Fleet(template.spec, temporary_directory)),
        settings=settings(
            max_examples=int(os.environ.get("CIL_TEST_SEQUENCES", 100)),
            stateful_step_count=24,
            derandomize=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
