"""Formatting of user-supplied text, counts and fractions for messages."""

import re
from collections.abc import Iterable

# Control characters, line and paragraph separators, bidirectional overrides, and lone surrogates.
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with an escape for each character that could control a terminal or reorder a line."""
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def quote_name(name: str) -> str:
    """Return `name` escaped and in single quotes, or in double quotes if it contains an apostrophe."""
    escaped = escape_control_characters(name)
    if "'" in name and '"' not in name:
        return f'"{escaped}"'
    return f"'{escaped}'"


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Format a list of names for a message.

    Args:
        names: The names, in display order.
        max_count: How many names to show. The others are counted.

    Returns:
        Text such as `'a', 'b' and 3 more`.
    """
    names = list(names)
    text = ", ".join(map(quote_name, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as `1,200 images`."""
    if count != 1:
        noun += "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}"


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage with one decimal, or `-` if it is None."""
    return "-" if fraction is None else f"{fraction:.1%}"
