"""A device's state: the changes that were made on top of a bundle, and the choice of the file that stores them."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.concurrency import iterate_batches
from ..common.formatting import format_count, format_names
from ..errors import Message, StateError
from ..results import MergeReport
from .bundle import STATE_SUFFIX, Bundle
from .catalog import Catalog
from .database import Database
from .listing import count_inactive_examples, get_reconciliation_warnings
from .merge import import_log, open_source_state, reconcile_with_base, validate_sensor_ranges
from .operations import collect_example_hashes
from .store import Store
from .transaction import Author, Transaction
from .writer import Writer

if TYPE_CHECKING:
    import numpy as np

# Matches shop-v2, shop_1.4 and shop-2031-05-17, but not a single short number: camera-1 is not a version of camera-2.
_VERSION_SUFFIX = re.compile(r"[-_. ](v\d+([-_.]\d+)*|\d+([-_.]\d+)+|\d{8,})\Z", re.IGNORECASE)
_VECTOR_BATCH_SIZE = 1024


class State(Store):
    """The store of a device. It does not load the encoder.

    Its file is `path` or `BUNDLE.state.db`, never any other. The first change creates the file.

    Args:
        bundle: The bundle that the log is replayed over.
        path: The state's file. By default, it is `bundle.default_state_path`.
        read_only: Whether to refuse changes.
        check_ambiguity: Whether to raise if `path` is not given, the default file does not exist, and another file
            may be this bundle's state. A caller that is about to fill the default file passes False.

    Attributes:
        bundle: The bundle.
        path: The absolute path of the file. Symbolic links are not resolved.

    Raises:
        StateError: The choice of the file is ambiguous, or `path` is inside the bundle.
    """

    def __init__(
        self,
        bundle: Bundle,
        path: str | os.PathLike[str] | None = None,
        read_only: bool = False,
        *,
        check_ambiguity: bool = True,
    ) -> None:
        self.bundle = bundle
        self.path = Path(path).absolute() if path else bundle.default_state_path
        self._is_implicit = check_ambiguity and not path
        if bundle.path in Path(os.path.abspath(self.path)).parents:
            raise StateError(
                f"{self.path} is inside the bundle, where an update would delete it. Keep the state elsewhere.",
                code="state_inside_bundle",
                path=str(self.path),
            )
        if self._is_implicit and not os.path.lexists(self.path):
            _check_ambiguity(bundle)
        metadata = {"run": bundle.base.run_id, "bundle": _encode_name(bundle.path.name)}
        super().__init__(Database(self.path, "state", metadata, read_only), bundle.base)

    def load_arrays(self, name: str) -> "dict[str, np.ndarray]":
        """Return the bundle's prompts or trained parameters that are stored under `name`, by key."""
        return self.bundle.load_arrays(name)

    def create_file(self) -> bool:
        """Create the state's file with no changes in it.

        Returns:
            False if the state already exists. It is then unchanged.

        Raises:
            StateError: The file cannot be created, or the existing file is not a readable state.
        """
        is_created = self.database.create_file()
        self._read_revision()
        return is_created

    def get_warnings(self) -> list[Message]:
        """Return the warnings about a state that does not exist, or about the changes that a new bundle caused."""
        catalog = self.read_catalog()
        if not self._revision.metadata:
            return self._get_missing_file_warnings()
        changes = self.list_unsaved_changes()
        return [warning for change in changes for warning in get_reconciliation_warnings(catalog, change)]

    def merge_state(self, other: str | os.PathLike[str], dry_run: bool = False, force: bool = False) -> MergeReport:
        """Import the changes of another device's state.

        Args:
            other: The other state's file. It is only read.
            dry_run: Whether to report the effect without writing.
            force: Whether to import examples that have no stored image and cannot be re-embedded. They are ignored.

        Returns:
            The effect of the merge.

        Raises:
            StateError: `other` is missing or corrupt, or has examples that this bundle cannot use.
            DataError: The two states have different sensor ranges.
        """
        with open_source_state(Path(other), self.bundle.base) as (source, source_catalog):
            report = self._plan_merge(self.create_dry_run(), source, source_catalog)
            if dry_run or not report.changes:
                return report
            if report.dormant and not force:
                raise _make_inactive_examples_error(report.dormant, source.path)
            with self.open_writer() as writer, self.open_transaction(writer) as transaction:
                report = self._plan_merge(transaction, source, source_catalog)
                self._stage_examples(source, writer, collect_example_hashes(transaction.log))
        return report

    def _validate_backup(self, source: Database) -> None:
        """Refuse a backup that a merge into a new state would refuse."""
        metadata, changes = source.read_log()
        catalog = reconcile_with_base(Catalog(self.bundle.base, changes), Author(metadata["id"]), metadata.get("run"))
        validate_sensor_ranges(catalog, self.bundle.base.sensor_range)
        if count := count_inactive_examples(catalog, source):
            raise _make_inactive_examples_error(count, source.path)

    def _get_missing_file_warnings(self) -> list[Message]:
        path = self.path
        if path != self.bundle.default_state_path:
            text = f"There is no state at {path}, so only the bundle's classes are used. The first change creates it."
            return [Message("state_not_created", text, {"path": str(path)})]
        if not self._is_implicit:
            return []
        warnings = []
        for sibling, metadata in _read_sibling_states(self.bundle).items():
            if metadata.get("run") == self.bundle.base.run_id:
                text = (
                    f"This bundle has no state, but {sibling} belongs to a bundle from the same run. "
                    f"To use it, pass: --state {shlex.quote(str(sibling))}"
                )
                warnings.append(Message("sibling_state", text, {"path": str(sibling)}))
        if path.parent.is_symlink():
            text = (
                f"There is no state at {path}. {path.parent} is a link, so a state there is left behind whenever the "
                "link changes. Keep the state elsewhere, and pass it with --state."
            )
            warnings.append(Message("state_behind_link", text, {"path": str(path), "link": str(path.parent)}))
        return warnings

    def _plan_merge(self, transaction: Transaction, source: Database, source_catalog: Catalog) -> MergeReport:
        change_count = import_log(transaction, source_catalog)
        before = transaction.catalog
        after = reconcile_with_base(transaction.preview_catalog(), transaction.author, None)
        classes = after.identities["class"]
        joined_labels = {
            classes.get_name(classes.find_root(join.id)) for join in transaction.follow_up_joins if join.kind == "class"
        }
        inactive_count = count_inactive_examples(after, self.database, source)
        return MergeReport(
            changes=change_count,
            added=len(after.examples.keys() - before.examples.keys()),
            removed=len(before.examples.keys() - after.examples.keys()),
            stayed_removed=len(source_catalog.examples.keys() - after.examples.keys()),
            new_classes=tuple(sorted(set(after.list_names("class")) - set(before.list_names("class")))),
            namesakes=tuple(sorted(joined_labels & classes.roots_by_name.keys())),
            dormant=inactive_count - count_inactive_examples(before, self.database),
        )

    def _stage_examples(self, source: Database, writer: Writer, hashes: set[str]) -> None:
        """Stage the vectors and crops of `hashes` that `source` has and this state lacks."""
        from .validation import validate_vectors

        base = self.bundle.base
        fingerprints = {base.spec.digest, *base.fingerprints.values()}
        missing_keys = source.list_vector_keys() - self.database.list_vector_keys()
        for keys in iterate_batches(sorted(key for key in missing_keys if key[0] in hashes), _VECTOR_BATCH_SIZE):
            vectors = source.read_vectors(keys, validate_layout=False)  # Some may be from other encoders.
            with source.wrap_validation_errors():
                validate_vectors([vector for key, vector in vectors.items() if key[1] in fingerprints], base.spec)
            for key, vector in vectors.items():
                writer.stage_vector(key, vector)
        for example_hash in hashes & (source.list_crop_hashes() - self.database.list_crop_hashes()):
            writer.stage_crop(example_hash, source.read_crop(example_hash) or b"")


def _make_inactive_examples_error(count: int, path: Path) -> StateError:
    return StateError(
        f"{path} has {format_count(count, 'example')} with no stored image and an embedding from another encoder or "
        "other prompts, which this bundle cannot use. Nothing was changed. Use the earlier bundle, or pass --force "
        "(force=True) to continue and ignore those examples.",
        code="inactive_examples",
        count=count,
        path=str(path),
    )


def _encode_name(name: str) -> str:
    """Return the file name `name` in hexadecimal, so that it can be stored even if it is not UTF-8."""
    return os.fsencode(name).hex()


def _check_ambiguity(bundle: Bundle) -> None:
    """Raise `StateError` if `bundle`, which has no default state, may have had one under another path.

    Using that state could modify another deployment's data, and ignoring it could lose this deployment's classes.
    """
    candidates = [*_find_states_of_earlier_names(bundle), *_find_states_behind_links(bundle.default_state_path)]
    if not candidates:
        return
    paths = list(dict.fromkeys(map(str, candidates)))
    default_path = str(bundle.default_state_path)
    raise StateError(
        f"{default_path} does not exist, but {format_names(paths)} may be this bundle's state from an earlier name, "
        "version or location. Choose one of these:\n"
        f"  To use that state, pass: --state {shlex.quote(paths[0])}\n"
        f"    (in Python: state={paths[0]!r})\n"
        f"  To start a new state, run: cil init {shlex.quote(str(bundle.path))}\n"
        f"    (in Python: state={default_path!r})",
        code="state_ambiguous",
        bundle=str(bundle.path),
        state=default_path,
        candidates=paths,
    )


def _read_sibling_states(bundle: Bundle) -> dict[Path, dict[str, str]]:
    """Return the metadata of each state beside `bundle` that has had a change. An unreadable state has none."""
    states = {}
    for path in sorted(bundle.path.parent.glob(f"*{STATE_SUFFIX}")):
        if path == bundle.default_state_path:  # Another process has just created it.
            continue
        try:
            metadata = Database(path, "state").read_metadata()
        except StateError:
            states[path] = {}
            continue
        if "revision" in metadata:
            states[path] = metadata
    return states


def _find_states_of_earlier_names(bundle: Bundle) -> Iterator[Path]:
    """Yield each state beside `bundle` that is another version's, or is from the same run and has lost its bundle."""
    siblings = _read_sibling_states(bundle)
    if not siblings:
        return
    unversioned_name = _VERSION_SUFFIX.sub("", bundle.path.name)
    other_names = {_encode_name(path.name) for path in bundle.path.parent.glob("*") if path != bundle.path}
    for path, metadata in siblings.items():
        owner_name = path.name.removesuffix(STATE_SUFFIX)
        is_other_version = _VERSION_SUFFIX.sub("", owner_name) == unversioned_name
        is_orphan = metadata.get("bundle", _encode_name(owner_name)) not in other_names
        if is_other_version or (is_orphan and metadata.get("run") == bundle.base.run_id):
            yield path


def _find_states_behind_links(path: Path) -> Iterator[Path]:
    """Yield each file that `path` may have referred to before a link in it, such as `current`, was changed.

    If `current` points to `releases/2`, the candidates for `current/shop.state.db` are `releases/*/shop.state.db`.
    """
    path = _restore_shell_links(path)
    for link in filter(os.path.islink, path.parents):
        target = Path(os.path.realpath(link))
        link_directory = Path(os.path.realpath(link.parent))
        for directory in (target, *target.parents):
            if link_directory.is_relative_to(directory) or directory.parent == Path(directory.anchor):
                break
            suffix = target.relative_to(directory) / path.relative_to(link)
            for sibling in sorted(directory.parent.glob("*")):
                if sibling != directory and os.path.isfile(sibling / suffix):
                    yield Path(os.path.realpath(sibling)) / suffix


def _restore_shell_links(path: Path) -> Path:
    """Return `path` in terms of `$PWD`, if it is below the working directory. `os.getcwd` resolves the links."""
    shell_directory = Path(os.environ.get("PWD", "."))
    real_directory = Path(os.path.realpath(shell_directory)) if shell_directory.is_absolute() else None
    if real_directory and path.is_relative_to(real_directory):
        return shell_directory / path.relative_to(real_directory)
    return path
