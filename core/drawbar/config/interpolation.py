"""Resolves `${...}` through OmegaConf, with a bound on the growth and a record of what came from the environment.

OmegaConf expands without limit. So each value that holds a reference is swapped for a call back into this module,
which resolves it once, measures it, and notes what it drew on.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import attrs
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from drawbar.base.errors import ConfigError, join_key, suggest
from drawbar.base.secret_text import MASK, is_secret, masked, secrets_in
from drawbar.config.parsing import MAX_BYTES, MAX_DEPTH

MAX_REFERENCES = 2_000
MAX_REFERENCES_IN_A_VALUE = 64
_COST_OF_A_NESTED_VALUE = 100  # in characters; OmegaConf is slow to copy containers

_VARIABLE = re.compile(r"""oc\.env:\s*['"]?(\w+)['"]?\s*(?:,\s*['"]?([^${}'"]+))?""")

KeyPath = tuple[Any, ...]

_active: ContextVar[_Resolution] = ContextVar("resolution")


@attrs.frozen
class Resolved:
    values: dict[Any, Any]
    shown: dict[Any, Any]
    """The same as a config that loads alike, with text from the environment left as references."""
    from_environment: dict[str, str]
    """Each text that came from the environment, and the reference that stands for it."""
    secrets: frozenset[str]


def resolve(tree: dict[Any, Any]) -> Resolved:
    resolution = _Resolution(tree)
    token = _active.set(resolution)
    try:
        values = resolution.substitute(tree, (), shown=False)
        resolution.secrets.update(secrets_in(values))
        shown = resolution.substitute(tree, (), shown=True)
        return Resolved(values, shown, resolution.from_environment, frozenset(resolution.secrets))
    finally:
        _active.reset(token)


def escape(value: Any) -> Any:
    """`value`, with its texts written so that interpolation gives them back."""
    if isinstance(value, dict):
        return {key: escape(child) for key, child in value.items()}
    if isinstance(value, list):
        return [escape(child) for child in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class _Resolution:
    def __init__(self, tree: dict[Any, Any]) -> None:
        self.from_environment: dict[str, str] = {}
        self.secrets: set[str] = set()
        self._tree = tree
        self._texts: dict[KeyPath, str] = {}
        self._values: dict[KeyPath, Any] = {}
        self._tainted: set[KeyPath] = set()
        self._stack: list[KeyPath] = []
        self._size = 0
        self._failure: ConfigError | None = None
        stubbed = self._stub(tree, ())
        self._paths = list(self._texts)
        if sum(text.count("${") for text in self._texts.values()) > MAX_REFERENCES:
            raise ConfigError(f"a config may hold at most {MAX_REFERENCES:,} references")
        self._config = OmegaConf.create(stubbed) if self._texts else None

    def substitute(self, node: Any, path: KeyPath, shown: bool) -> Any:
        if isinstance(node, dict):
            return {key: self.substitute(child, (*path, key), shown) for key, child in node.items()}
        if isinstance(node, list):
            return [self.substitute(child, (*path, index), shown) for index, child in enumerate(node)]
        if node == "???":
            raise ConfigError(f"needs a value. Give one with {join_key(*path)}=VALUE.", join_key(*path))
        if path not in self._texts:
            return node
        value = self._value(path)
        if not shown:
            return value
        if path not in self._tainted or (isinstance(value, int | float | None) and str(value) not in self.secrets):
            return escape(value)
        return _without_secret_defaults(node)

    def look_up(self, number: int) -> Any:
        path = self._paths[number]
        try:
            value = self._value(path)
        except ConfigError as error:
            self._failure = self._failure or error  # OmegaConf is about to wrap it in an error of its own
            raise
        if path in self._tainted:
            self._tainted.update(self._stack)
        self._charge(value, self._stack[-1])
        return OmegaConf.create(escape(value)) if isinstance(value, dict | list) else value

    def _stub(self, node: Any, path: KeyPath) -> Any:
        if isinstance(node, dict):
            return {key: self._stub(child, (*path, key)) for key, child in node.items()}
        if isinstance(node, list):
            return [self._stub(child, (*path, index)) for index, child in enumerate(node)]
        if not isinstance(node, str) or "${" not in node:
            return node
        if node.count("${") > MAX_REFERENCES_IN_A_VALUE:
            raise ConfigError(f"a value may hold at most {MAX_REFERENCES_IN_A_VALUE} references", join_key(*path))
        self._texts[path] = node
        return f"${{drawbar.resolved:{len(self._texts) - 1}}}"

    def _value(self, path: KeyPath) -> Any:
        if path in self._values:
            return self._values[path]
        if path in self._stack:
            raise ConfigError("refers to itself", join_key(*path))
        if len(self._stack) >= MAX_DEPTH // 2:
            raise ConfigError(f"references lead through more than {MAX_DEPTH // 2} others", join_key(*self._stack[0]))
        text = self._texts[path]
        self._stack.append(path)
        if "oc.env" in text:
            self._tainted.update(self._stack)
        variables = {name: os.environ.get(name, default) for name, default in _VARIABLE.findall(text)}
        self.secrets.update(secrets_in(variables))
        self._values[path] = value = self._evaluate(path, text)
        self._charge(value, path)
        self._stack.pop()
        if isinstance(value, dict | list) and any(is_secret(*variable) for variable in variables.items()):
            self.secrets.update(secrets_in(value, secret=True))
        # A reference to a mapping of the config also has its literals, and its other texts are known by now.
        if "oc.env" in text or "oc.decode" in text or isinstance(value, str):
            for each in _texts_in(value) if path in self._tainted else ():
                self.from_environment.setdefault(each, _without_secret_defaults(text))
        return value

    def _evaluate(self, path: KeyPath, text: str) -> Any:
        parent: Any = self._config
        for key in path[:-1]:
            parent = parent[key]
        try:
            parent[path[-1]] = text  # in its own place, so that relative references work
            value = parent[path[-1]]
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, RecursionError) as error:
            raise self._failure or ConfigError(
                self._explain(_without_secret_defaults(text), error), join_key(*path)
            ) from None
        finally:
            parent[path[-1]] = f"${{drawbar.resolved:{self._paths.index(path)}}}"

    def _charge(self, value: Any, path: KeyPath) -> None:
        self._size += len(str(value)) + _COST_OF_A_NESTED_VALUE * _nested_values(value)
        if self._size > MAX_BYTES:
            self._failure = ConfigError(f"references expand the config beyond {MAX_BYTES:,} bytes", join_key(*path))
            raise self._failure

    def _explain(self, text: str, error: Exception) -> str:
        cause = str(error).partition("\n")[0]
        if isinstance(error, RecursionError) or re.search("Recursive interpolation|to parent node", cause):
            return f"refers to itself through {text[:200]}"
        if variable := re.search(r"Environment variable '(\w+)' not found", cause):
            return f"the environment variable {variable[1]} is not set. Set it, or give a default after a comma."
        if missing := re.search(r"Interpolation key '(.+?)' not found", cause):
            return f"{text} refers to '{missing[1]}', which is not there. {suggest(missing[1], _keys(self._tree))}"
        if "oc.decode" in text and self._stack[-1] in self._tainted:  # the parser's error quotes pieces of the value
            cause = "the value is not valid for oc.decode. Put its texts in quotes."
        return masked(f"cannot resolve {text[:200]}: {cause}", self.secrets)


def _without_secret_defaults(text: str) -> str:
    for name, default in _VARIABLE.findall(text):
        if default not in ("", "null") and is_secret(name, default):
            text = re.sub(rf"(?<=[,'\" ]){re.escape(default)}(?=['\"}}])", MASK, text)
    return text


def _texts_in(node: Any) -> Iterator[str]:
    if isinstance(node, str) and node:
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _texts_in(child)


def _nested_values(node: Any) -> int:
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return sum(1 + _nested_values(child) for child in children)


def _keys(node: Any, path: str = "") -> list[str]:
    children = node.items() if isinstance(node, dict) else ()
    return [name for key, child in children for name in (join_key(path, key), *_keys(child, join_key(path, key)))]


OmegaConf.register_resolver("drawbar.resolved", lambda number: _active.get().look_up(number), replace=True)
