"""Selects a model's modules by class or name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

import drawbar

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def select(model: nn.Module, patterns: str | Sequence[str], key: str) -> dict[str, nn.Module]:
    """The modules below `model` whose class has one of these names, or whose own name matches one, outermost first."""
    modules = named_modules(model)
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := matching(modules, pattern)):
            names = {*modules, *(type(module).__name__ for module in modules.values())}
            raise drawbar.ConfigError(f"'{pattern}' matches no module. {drawbar.suggest(pattern, names)}", key)
        for name in found:
            if is_container(modules[name]):
                raise drawbar.ConfigError(f"{name} is a container and is never called. Try '{name}.*'.", key)
        chosen.update(found)
    return {name: module for name, module in modules.items() if name in chosen}


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name.replace("._orig_mod", "").removeprefix("_orig_mod."): m for name, m in model.named_modules() if name}


def matching(modules: Mapping[str, nn.Module], pattern: str) -> list[str]:
    return [name for name, module in modules.items() if _matches(pattern, name, module)]


def is_container(module: nn.Module) -> bool:
    return isinstance(module, _CONTAINERS)


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    """A star stays within one part of a name, so that `blocks.*` means the blocks and not all that is in them."""
    if any(kind.__name__ == pattern for kind in type(module).__mro__):
        return True
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
