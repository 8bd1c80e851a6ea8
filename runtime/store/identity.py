"""Class and domain identity. A name is an attribute of an id, and only a logged join or link unites two ids."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..common.names import MAX_NAME_LENGTH, NEGATIVE_LABEL
from .bundle import BaseLayer
from .operations import Change, Join, Kind, Link, Operation, Remove, Rename


class Identities:
    """The ids of one kind, as a disjoint-set forest. The ids of one class share a root, which carries the name.

    Args:
        kind: Whether these are class ids or domain ids.
        base: The layer that the log is replayed over.
        changes: The whole log, in replay order.
        active_operations: The operations of the active changes, in order.

    Attributes:
        base_names: The name of each id in `base`.
        logged_names: The latest name that a change records for each id. A purged name is empty.
        original_names: The union of those two, before any rename. `base_names` takes precedence.
        new_names: The name from the latest active rename of each id.
        masked_ids: The ids that an active removal masks.
        links: The link that applies to each linked id.
        members: The ids under each root.
        display_names: The unique name of each root that has examples.
        roots_by_name: The inverse of `display_names`.
        name_collisions: The groups of roots that have examples and share a name. The first root keeps the name.
    """

    def __init__(
        self, kind: Kind, base: BaseLayer, changes: Sequence[Change], active_operations: Iterable[Operation]
    ) -> None:
        self.base_names = base.names[kind]
        self._base_aliases = base.aliases[kind]
        self.logged_names: dict[str, str] = {}
        for change in changes:
            for identifier, name in change.names.get(kind, {}).items():
                self.logged_names[identifier] = name or self.logged_names.get(identifier, "")
        self.original_names = self.logged_names | self.base_names
        self.new_names: dict[str, str] = {}
        self.masked_ids: set[str] = set()
        self.links: dict[str, Link] = {}
        joins = self._replay_operations(kind, base, active_operations)

        self._parents = self._base_aliases | {identifier: link.into for identifier, link in self.links.items()}
        for join in joins:
            self._apply_join(join)
        self.members: dict[str, list[str]] = defaultdict(list)
        for identifier in self.original_names | self._parents:
            self.members[self.find_root(identifier)].append(identifier)

        self.display_names: dict[str, str] = {}
        self.roots_by_name: dict[str, str] = {}
        self.name_collisions: list[list[str]] = []

    def is_in_base(self, identifier: str) -> bool:
        """Return whether the base layer has `identifier`, as a root or as an alias."""
        return identifier in self.base_names or identifier in self._base_aliases

    def has_base_member(self, root: str) -> bool:
        """Return whether the base layer has any of the ids under `root`."""
        return any(map(self.is_in_base, self.members[root]))

    def find_root(self, identifier: str) -> str:
        """Return the id that represents the class or domain of `identifier`."""
        while identifier in self._parents:
            identifier = self._parents[identifier]
        return identifier

    def get_own_name(self, identifier: str) -> str | None:
        """Return the current name of `identifier` itself, ignoring joins, or None if a purge erased it."""
        return self.new_names.get(identifier) or self.original_names.get(identifier) or None

    def get_name(self, root: str) -> str:
        """Return the name of `root`. If a purge erased it, return a member's name or, failing that, the id."""
        if root == NEGATIVE_LABEL:
            return NEGATIVE_LABEL
        names = map(self.get_own_name, (root, *self.members.get(root, ())))
        return next(filter(None, names), root)

    def assign_display_names(self, roots: Iterable[str]) -> None:
        """Give each of `roots` a unique name. Roots that share a name are numbered, as in `mug (2)`."""
        roots_with_name: dict[str, list[str]] = defaultdict(list)
        for root in roots:
            roots_with_name[self.get_name(root)].append(root)
        self.name_collisions = [group for group in roots_with_name.values() if len(group) > 1]
        if self.name_collisions:
            creation_order = {identifier: index for index, identifier in enumerate(self.base_names | self.logged_names)}

            def get_sort_key(root: str) -> tuple[bool, int, str]:
                is_renamed_base_root = root in self.new_names and root in self.base_names
                return not is_renamed_base_root, creation_order.get(root, 0), root

            for group in self.name_collisions:
                group.sort(key=get_sort_key)
        self.roots_by_name = {name: group[0] for name, group in roots_with_name.items()}
        for first_root, *other_roots in self.name_collisions:
            prefix = self.get_name(first_root)[: MAX_NAME_LENGTH - 8]
            for root in other_roots:
                candidates = (f"{prefix} ({number})" for number in itertools.count(2))
                self.roots_by_name[next(name for name in candidates if name not in self.roots_by_name)] = root
        self.display_names = {root: name for name, root in self.roots_by_name.items()}

    def list_predecessors(self, root: str) -> list[str]:
        """Return the ids that the class had in this log before a bundle introduced `root`. A rollback restores them."""
        predecessors = []
        for identifier in self.members.get(root, ()):
            if identifier not in self.logged_names:
                continue
            if link := self.links.get(identifier):
                is_predecessor = link.into == root and not link.inherits
            else:
                is_alias = self._base_aliases.get(identifier) == root
                is_predecessor = is_alias and self.get_own_name(identifier) == self.get_name(root)
            if is_predecessor:
                predecessors.append(identifier)
        return predecessors

    def _replay_operations(self, kind: Kind, base: BaseLayer, operations: Iterable[Operation]) -> list[Join]:
        """Apply the renames, masks and links of `kind` in `operations`, and return the joins."""
        joins = []
        past_names = set(self.logged_names.items())  # Each id with every name that it has had in this log.
        for operation in operations:
            if not isinstance(operation, Rename | Remove | Join | Link) or operation.kind != kind:
                continue
            if isinstance(operation, Rename):
                self.new_names[operation.id] = operation.name
                past_names.add((operation.id, operation.name))
            elif isinstance(operation, Remove):
                self.masked_ids.update(operation.ids)
            elif isinstance(operation, Join):
                joins.append(operation)
            elif operation.run_id == base.run_id and operation.into in self.base_names:
                # A link survives a later rename on the host, but not a rollback to before the names matched.
                names_match = (operation.id, self.base_names[operation.into]) in past_names
                if (names_match or base.revision >= operation.revision) and not self.is_in_base(operation.id):
                    self.links[operation.id] = operation
        for link in self.links.values():
            if link.inherits and link.id in self.new_names:
                self.new_names.setdefault(link.into, self.new_names[link.id])
            if link.inherits and link.id in self.masked_ids:
                self.masked_ids.add(link.into)
        return joins

    def _apply_join(self, join: Join) -> None:
        child = self.find_root(join.id)
        parent = self.find_root(join.into)
        # A domain of the bundle may have its own prompts, so it always stays a root.
        if join.kind == "domain" and child in self.base_names:
            if parent in self.base_names:
                return
            child, parent = parent, child
        if child != parent:
            self._parents[child] = parent
