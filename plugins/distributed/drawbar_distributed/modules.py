"""Selects a model's modules by class or name."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

import drawbar

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def select(model: nn.Module, patterns: str | Sequence[str], key: str) -> dict[str, nn.Module]:
    """The modules below `model` whose class has one of these names, or whose own name matches one, outermost first."""
    modules = {name.replace("._orig_mod", "").removeprefix("_orig_mod."): m for name, m in model.named_modules()}
    del modules[""]
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [name for name, module in modules.items() if _matches(pattern, name, module)]
        if not found:
            names = {*modules, *(type(module).__name__ for module in modules.values())}
            raise drawbar.ConfigError(f"'{pattern}' matches no module. {drawbar.suggest(pattern, names)}", key)
        for name in found:
            if isinstance(modules[name], _CONTAINERS):
                raise drawbar.ConfigError(f"{name} is a container and is never called. Try '{name}.*'.", key)
        chosen.update(found)
    return {name: module for name, module in modules.items() if name in chosen}


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    """A star stays within one part of a name, so that `blocks.*` means the blocks and not all that is in them."""
    if any(kind.__name__ == pattern for kind in type(module).__mro__):
        return True
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
