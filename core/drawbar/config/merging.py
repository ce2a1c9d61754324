"""Includes, presets and overrides, merged into one tree."""

from __future__ import annotations

import copy
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from drawbar.base import registry
from drawbar.base.errors import ConfigError, join_key
from drawbar.config.parsing import parse, read_file

MAX_INCLUDES = 100

_PRESET = "preset:"
_NAMED_ENTRIES = ("callbacks", "train_data", "validation_data", "inference_data", "frozen", "losses", "metrics")
# Where a bare name is short for {use: name}. Elsewhere text is text, and a mapping replaces it.
_COMPONENT_PATH = re.compile(
    r"model|loss|update|mixer|optimizer|schedule|backend|precision|predict|optimizer\.groups\.[^.]+\.schedule"
    r"|(frozen|losses|callbacks)\.[^.]+|metrics\.[^.]+\.[^.]+"
    r"|(train|validation|inference)_data(\.[^.]+)?(\.map|\.collate|\.sampler|\.evaluate)?"
)


class Includes:
    """Reads a config with all that it includes, and remembers the folders that they are in."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self._count = 0

    def read(self, path: Path) -> dict[Any, Any]:
        return self._file(path, ())

    def _file(self, path: Path, chain: tuple[str, ...]) -> dict[Any, Any]:
        content, folder = read_file(path), path.absolute().parent.resolve()
        if folder not in self.folders:
            self.folders.append(folder)
        return self.expand(anchor(content, folder), str(path.resolve()), folder, chain)

    def _preset(self, name: str, folder: Path, chain: tuple[str, ...]) -> dict[Any, Any]:
        preset = registry.load("presets", name)
        content = preset() if callable(preset) else preset
        if not isinstance(content, dict):
            raise ConfigError(f"the preset '{name}' must be a dict or a function that returns one")
        return self.expand(copy.deepcopy(content), _PRESET + name, folder, chain)

    def expand(self, content: dict[Any, Any], name: str, folder: Path, chain: tuple[str, ...]) -> dict[Any, Any]:
        if name in chain:
            raise ConfigError(f"the includes form a cycle: {' -> '.join([*chain, name])}")
        entries = content.pop("include", None) or []
        merged: dict[Any, Any] = {}
        for entry in entries if isinstance(entries, list) else [entries]:
            self._count += 1
            try:
                if self._count > MAX_INCLUDES:
                    raise ConfigError(f"a config may include at most {MAX_INCLUDES} files and presets")
                if not isinstance(entry, str):
                    raise ConfigError(f'expected a path or "preset:NAME", got {entry!r}')
                if entry.startswith(_PRESET):
                    included = self._preset(entry.removeprefix(_PRESET), folder, (*chain, name))
                else:
                    included = self._file(folder / Path(entry).expanduser(), (*chain, name))
            except ConfigError as error:
                raise (error if error.key else error.under("include")) from None
            merged = merge(merged, included)
        return dict(merge(merged, content))


def anchor(value: Any, folder: Path) -> Any:
    """Fill in `${config_dir}` while it is still known which file a value came from."""
    if isinstance(value, dict):
        return {key: anchor(child, folder) for key, child in value.items()}
    if isinstance(value, list):
        return [anchor(child, folder) for child in value]
    if isinstance(value, str):
        return re.sub(r"(?<!\\)\$\{config_dir\}", lambda _: folder.as_posix().replace("${", r"\${"), value)
    return value


def merge(base: Any, update: Any, path: str = "") -> Any:
    """`update` over `base`. Mappings merge key by key, unless `update` names another component; all else replaces."""
    if not isinstance(update, dict):
        return update
    base = _longhand(base, path)
    if not isinstance(base, dict) or _names_another(base, update, path):
        return update
    return base | {key: merge(base.get(key), value, join_key(path, key)) for key, value in update.items()}


def apply_overrides(tree: dict[Any, Any], overrides: Sequence[str], folder: Path) -> dict[Any, Any]:
    """Apply `KEY=VALUE` texts. A key is dotted and may index a list; a value is YAML."""
    parsed = [_parse_override(text) for text in overrides]
    for keys, value in parsed:
        _refuse_near_miss(tree, keys, value)
    # A new `use` drops the old options, and must not drop those that were typed before it.
    for keys, value in sorted(parsed, key=lambda override: override[0][-1] != "use"):
        tree = _assign(tree, keys, anchor(value, folder), "")
    return tree


def _refuse_near_miss(tree: Any, keys: list[str], value: Any) -> None:
    """Any name is valid for a variable or a removal, so a misspelt one would do nothing, in silence."""
    is_removal = value is None and len(keys) == 2 and keys[0] in _NAMED_ENTRIES
    entries = tree.get(keys[0])
    if (is_removal or keys[0] == "vars") and keys[1:] and isinstance(entries, dict):
        path, names = join_key(*keys[:2]), list(map(str, entries))
        if keys[1] not in names and path not in str(tree):
            for meant in difflib.get_close_matches(keys[1], names, n=1):
                raise ConfigError(f"is not in the config. Did you mean '{meant}'?", path)


def _longhand(value: Any, path: str) -> Any:
    return {"use": value} if isinstance(value, str) and _COMPONENT_PATH.fullmatch(path) else value


def _names_another(base: dict[Any, Any], update: dict[Any, Any], path: str) -> bool:
    implied = path.removeprefix("callbacks.") if re.fullmatch(r"callbacks\.[^.]+", path) else None
    old = base.get("use", implied)
    return "use" in update and old is not None and update["use"] != old


def _parse_override(text: str) -> tuple[list[str], Any]:
    key, equals, value = text.partition("=")
    keys = re.sub(r"\[(-?\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(keys):
        raise ConfigError(f"the override '{text}' must read KEY=VALUE, as in training.seed=1")
    if keys[0] == "include":
        raise ConfigError("cannot be overridden. Write a config file that includes this one and the others.", "include")
    if re.match(r"\s*([\[{\"']|\S*\s*$)", value) and not value.startswith(("#", "&", "*", "!", "%", "@", "|", ">")):
        return keys, parse(value, ".yaml", f"the override '{key}'") if not value.endswith(":") else value
    return keys, value  # free text, where YAML would take `: ` for a mapping and ` #` for a comment


def _assign(node: Any, keys: list[str], value: Any, path: str) -> Any:
    if not keys:
        return merge(node, value, path)
    key, rest = keys[0], keys[1:]
    if isinstance(node, list):
        if not re.fullmatch(r"-?\d+", key) or not -len(node) <= int(key) < len(node):
            raise ConfigError(f"is a list of {len(node)}, which has no position '{key}'", path)
        node[int(key)] = _assign(node[int(key)], rest, value, join_key(path, key))
        return node
    if isinstance(node, str) and "${" in node:
        raise ConfigError(f"is the reference {node}. Override what it refers to, or all of it.", path)
    node = _longhand({} if node is None else node, path)
    if not isinstance(node, dict):
        raise ConfigError(f"is {node!r}, which has no key '{key}'", path)
    if keys == ["use"]:
        return merge(node, {"use": value}, path)
    known = next((name for name in node if str(name) == key), key)
    return node | {known: _assign(node.get(known), rest, value, join_key(path, key))}
