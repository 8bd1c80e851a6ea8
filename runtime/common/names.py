"""Validation of class and domain names, and generation of their stable ids."""

import hashlib
import itertools
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

from ..errors import DataError, Message
from .formatting import quote_name

DEFAULT_DOMAIN = "default"
NEGATIVE_LABEL = ""  # The label and the class id of negative examples. A user's label is never empty.
MAX_NAME_LENGTH = 255
_DEVICE_ID_PREFIX = "local-"


def normalize_name(name: str, kind: str = "class") -> str:
    """Normalize a name for lookup.

    Args:
        name: The name as the user typed it.
        kind: "class" or "domain", for the error message.

    Returns:
        The name in Unicode normalization form C.

    Raises:
        DataError: `name` is blank or is not a string.
    """
    if not isinstance(name, str) or not name.strip():
        raise DataError(f"A {kind} name must be text that is not blank, not {name!r}.", code="name_blank", kind=kind)
    return unicodedata.normalize("NFC", name)


def validate_name(name: str, kind: str = "class") -> str:
    """Normalize a name, and check that it can be stored.

    Args:
        name: The name as the user typed it.
        kind: "class" or "domain", for the error message.

    Returns:
        The name in Unicode normalization form C.

    Raises:
        DataError: `name` is blank, is longer than `MAX_NAME_LENGTH`, or contains a control character.
    """
    name = normalize_name(name, kind)
    if len(name) > MAX_NAME_LENGTH:
        raise DataError(
            f"The {kind} name {quote_name(name[:30])}... is over the limit of {MAX_NAME_LENGTH} characters.",
            code="name_too_long",
            kind=kind,
            max_length=MAX_NAME_LENGTH,
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise DataError(
            f"The {kind} name {name!r} contains a control character, or bytes that are not UTF-8. Rename it.",
            code="name_invalid_character",
            kind=kind,
        )
    return name


def derive_host_id(name: str, is_available: Callable[[str], bool]) -> str:
    """Derive the id of a class or domain that a run creates, so that a retrained run derives the same id.

    Args:
        name: The initial name of the class or domain.
        is_available: Returns whether an id is still unused in the run.

    Returns:
        The first available id in the sequence that `name` determines.
    """
    candidates = (hashlib.sha256(f"{attempt}:{name}".encode()).hexdigest()[:16] for attempt in itertools.count())
    return next(filter(is_available, candidates))


def generate_device_id() -> str:
    """Return a random id for a class or domain that a device creates. Two devices may use one name differently."""
    return _DEVICE_ID_PREFIX + secrets.token_hex(8)


def is_device_id(identifier: str) -> bool:
    """Return whether `identifier` came from `generate_device_id`."""
    return identifier.startswith(_DEVICE_ID_PREFIX)


def find_similar_names(existing_names: Iterable[str], new_names: Iterable[str]) -> list[Message]:
    """Find names that differ only in case or in surrounding whitespace.

    Args:
        existing_names: The names that are already stored.
        new_names: The names that are being added.

    Returns:
        One warning for each group of similar names that includes a new name.
    """
    new_names = set(new_names)
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sorted(new_names.union(existing_names)):
        groups[name.strip().casefold()].append(name)
    return [
        Message(
            "similar_names",
            f"{' and '.join(map(quote_name, group))} differ only in case or surrounding spaces, and stay separate.",
            {"names": group},
        )
        for group in groups.values()
        if len(group) > 1 and new_names.intersection(group)
    ]
