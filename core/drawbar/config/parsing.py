"""One YAML, TOML or JSON text to plain values, within limits."""

from __future__ import annotations

import datetime
import json
import re
import tomllib
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import webencodings
import yaml

from drawbar.base.errors import ConfigError, suggest

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"holds more than {MAX_VALUES:,} values, aliases expanded"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# YAML 1.2's scalars. PyYAML's own are 1.1's, where `no` is false, `010` is 8, `1:30` is 90 and `1e-3` is text.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+",
    "float": rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
    "merge": r"<<",
}
_COMMON_MISTAKES = [
    (".yaml .json .toml", r"\x00", "has a NUL character; save the file as UTF-8"),
    (".yaml .json .toml", r"^```", "is a Markdown fence; remove it"),
    (".yaml .json .toml", r"\u00a0", "has a no-break space; replace it with a plain one"),
    (".yaml", r"^ *\t", "has a tab; indent with spaces, not tabs"),
    (".yaml", r"[{\[,][^\n\"'{]*\$\{", "has a reference inside {...} or [...]; put quotes around it"),
    (".json", r"^[ \t]*(//|#|/\*)", "is a comment, which JSON does not allow"),
    (".json", r",\s*[}\]]", "ends in a comma, which JSON does not allow there"),
    (".json", r"\A\s*\Z", "is all there is: the file is empty"),
]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    _nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:
            raise ConfigError(_TOO_MANY)
        return super().compose_node(parent, index)

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        super().fetch_flow_collection_start(token_class)

    def construct_document(self, node: yaml.Node) -> Any:
        _check_limits(node)  # before merge keys copy anything
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key '{key.value}'", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either YAML version would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _construct_int(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value, 0 if node.value[:2] in ("0x", "0o") else 10)


for _tag, _pattern in _SCALARS.items():
    for _dialect in (_Loader, _Dumper):
        _dialect.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)


def read_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        siblings = [entry.name for kind in ("y*ml", "toml", "json") for entry in path.parent.glob(f"*.{kind}")]
        raise ConfigError(
            f"{path} does not exist. {suggest(path.name, siblings) if siblings else ''}".strip()
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a config")
    content = parse(_decode(data, path), path.suffix.lower(), str(path))
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold keys with values, such as `model: ...`, not a {type(content).__name__}")
    return content or {}


def parse(text: str, suffix: str, origin: str) -> Any:
    try:
        if suffix == ".json":
            content = json.loads(text, object_pairs_hook=_without_repeats)
        elif suffix == ".toml":
            content = tomllib.loads(text)
        else:
            content = yaml.load(text, _Loader)
        _check_limits(content)
        return _plain(content)
    except RecursionError:
        raise ConfigError(f"{origin} {_TOO_DEEP}") from None
    except ConfigError as error:
        raise ConfigError(f"{origin} {error.message}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{line}: {error.problem}{_advice(text, suffix)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin}: {' '.join(str(error).split())}{_advice(text, suffix)}") from None


def to_yaml(tree: Any) -> str:
    return str(yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120))


def _decode(data: bytes, path: Path) -> str:
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text).removesuffix("\x1a")


def _advice(text: str, suffix: str) -> str:
    """The likely cause of a syntax error, which parsers rarely name."""
    for formats, pattern, cause in _COMMON_MISTAKES:
        if (suffix if suffix in (".json", ".toml") else ".yaml") in formats and (
            found := re.search(pattern, text, re.M)
        ):
            line = text.count("\n", 0, found.start()) + 1
            return f". Line {line} {cause}."
    return ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"duplicate key '{key}'")
        mapping[key] = value
    return mapping


def _check_limits(root: Any) -> None:
    """Walk values or YAML nodes as if aliases were written out, and give up as soon as a limit is passed."""
    waiting, count, characters = [(root, 0)], 0, 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        if count > MAX_VALUES:
            raise ConfigError(_TOO_MANY)
        if characters > MAX_BYTES:
            raise ConfigError(f"holds more than {MAX_BYTES:,} characters, aliases expanded")
        waiting.extend((child, depth + 1) for child in _children(node))


def _children(node: Any) -> Iterable[Any]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _plain(value: Any) -> Any:
    """A copy in which nothing is shared, and which the three formats can all express."""
    if isinstance(value, dict):
        if None in value:
            raise ValueError("a key is empty or null. Put it in quotes if it is meant as text")
        return {_plain(key): _plain(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_plain(child) for child in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"a {type(value).__name__} has no place in a config")
