"""Picking a field out of a batch, for components that take fields as options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from drawbar.base.errors import DataError, suggest

Field = str | int


def get_field(tree: Any, field: Field, option: str = "") -> Any:
    """The part of `tree` that `field` names: a key, an attribute, a position, or a dotted path of those.

    `option` names the setting that chose the field, for the message when there is no such part.
    """
    if isinstance(tree, Mapping) and field in tree:
        return tree[field]
    for part in str(field).split("."):
        tree = _child(tree, part, f" Set the option '{option}' to the field that you mean." if option else "")
    return tree


def _child(tree: Any, part: str, advice: str) -> Any:
    if isinstance(tree, Mapping) and part in tree:
        return tree[part]
    if part.removeprefix("-").isdecimal() and isinstance(tree, Mapping | Sequence):
        values = list(tree.values()) if isinstance(tree, Mapping) else tree
        if -len(values) <= int(part) < len(values):
            return values[int(part)]
    if isinstance(tree, Mapping):
        raise DataError(f"there is no field '{part}'. {suggest(part, tree)}{advice}")
    if part in getattr(tree, "_fields", ()) or (not isinstance(tree, Sequence) and hasattr(tree, part)):
        return getattr(tree, part)
    positions = f", whose positions are 0 to {len(tree) - 1}" if isinstance(tree, Sequence) else ""
    raise DataError(f"there is no field '{part}' in a {type(tree).__name__}{positions}.{advice}")
