"""From `KEY=a,b,c` arguments to the values that each key takes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import drawbar

_RANGE = re.compile(r"(uniform|log|int)\((.*)\)")
_TOKEN = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)
_MAX_NAME = 150

Point = Mapping[str, str]
"""For each swept key, its value as an override has it."""


class Range(NamedTuple):
    kind: str
    low: float
    high: float


class Space(NamedTuple):
    fixed: list[str]
    """Overrides that all runs get."""
    axes: dict[str, list[str] | Range]

    def overrides(self, point: Point) -> list[str]:
        return [*self.fixed, *(f"{key}={value}" for key, value in point.items())]

    def corners(self) -> list[Point]:
        """A few points in which every listed value and each range's bounds come up."""
        values = {
            key: [f"{bound:g}" for bound in axis[1:]] if isinstance(axis, Range) else axis
            for key, axis in self.axes.items()
        }
        count = max(map(len, values.values()))
        return [{key: each[number % len(each)] for key, each in values.items()} for number in range(count)]


def parse_space(arguments: Sequence[str]) -> Space:
    space, seen = Space([], {}), set()
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not key or not equals:
            raise drawbar.ConfigError(f"'{argument}' must read KEY=a,b,c, as in optimizer.lr=1e-3,1e-2")
        if key in seen or key == "training.save_dir":
            raise drawbar.ConfigError("is given twice" if key in seen else "is set for each run, inside --dir", key)
        seen.add(key)
        if match := _RANGE.fullmatch(text):
            space.axes[key] = _range(key, match[1], match[2])
        elif "" in (values := _split(text)):
            raise drawbar.ConfigError("has an empty value. Write null to remove a key.", key)
        elif len(values) == 1:
            space.fixed.append(argument)
        elif len(set(values)) < len(values):
            raise drawbar.ConfigError("has a value twice", key)
        else:
            space.axes[key] = values
    if not space.axes:
        raise drawbar.ConfigError("the grid is empty. Give a key two or more values, as in optimizer.lr=1e-3,1e-2.")
    return space


def folder_name(point: Point) -> str:
    """It has a hash where it cannot spell a value out."""
    exact = ",".join(f"{key}={value}" for key, value in sorted(point.items()))
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", exact)[:_MAX_NAME].lstrip(".-")
    return name if name == exact else f"{name}~{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:6]}"


def _split(text: str) -> list[str]:
    """At commas outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _range(key: str, kind: str, text: str) -> Range:
    try:
        low, high = map(int if kind == "int" else float, text.split(","))
    except ValueError:
        raise drawbar.ConfigError(
            f"expected two {'integers' if kind == 'int' else 'numbers'} in {kind}({text})", key
        ) from None
    if not float("-inf") < low < high < float("inf") or (kind == "log" and low <= 0):
        raise drawbar.ConfigError(f"{kind}({text}) needs a lower and then a higher bound, above 0 for log", key)
    return Range(kind, low, high)
