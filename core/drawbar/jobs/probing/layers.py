"""A module's tree of layers, and where two such trees differ."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from drawbar.base.errors import join_key
from drawbar.base.naming import plain_name
from drawbar.components.signature import ABSENT, Change

Layers = dict[str, dict[str, Any]]

_MAX_LAYERS = 5_000
_MAX_CHANGES = 5
_IGNORED = ("inplace",)


def layers_of(modules: Mapping[str, nn.Module]) -> Layers:
    """By config path and name: each layer's class, torch's own settings of it, and the shapes of its parameters."""
    layers = {}
    for path, root in modules.items():
        for name, module in itertools.islice(root.named_modules(), _MAX_LAYERS):
            shapes = {key: list(each.shape) for key, each in module.named_parameters(recurse=False)}
            if shapes or next(module.children(), None) is None:
                kind = _class_of(module)
                is_torch = kind.__module__.startswith("torch.nn.")
                names = [key for key in getattr(kind, "__constants__", ()) if is_torch and key not in _IGNORED]
                settings = {key: str(getattr(module, key, None)) for key in names}
                layer = {"class": kind.__name__, "torch": is_torch, "settings": settings | shapes}
                layers[join_key(path, plain_name(name))] = layer
    return layers


def library_versions(modules: Iterable[nn.Module]) -> dict[str, str]:
    """Of the packages that define the layers."""
    packages = {_class_of(each).__module__.partition(".")[0] for root in modules for each in root.modules()}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted({"torch", *packages})}
    return {name: str(version) for name, version in versions.items() if version}


def layer_changes(before: Layers, after: Layers, only_torch: bool = False) -> list[Change]:
    """With `only_torch`, only where torch's own layers differ under one name: a refactoring may change the rest."""
    changes = []
    for name in after | before:
        old, new = before.get(name), after.get(name)
        if old is None or new is None:
            if not only_torch:
                changes.append(Change(f"{name} (layer)", *(each["class"] if each else ABSENT for each in (old, new))))
        elif not only_torch or (old["torch"] and new["torch"]):
            # A setting that only one side has came with another version of torch.
            keys = [key for key, value in old["settings"].items() if new["settings"].get(key, value) != value]
            if keys or old["class"] != new["class"]:
                changes.append(Change(f"{name} (layer)", _described(old, keys), _described(new, keys)))
    return changes[:_MAX_CHANGES]


def _described(layer: Mapping[str, Any], keys: list[str]) -> str:
    settings = ", ".join(f"{key}={layer['settings'][key]}" for key in keys)
    return f"{layer['class']}({settings})" if settings else str(layer["class"])


def _class_of(module: nn.Module) -> type:
    """Sharding gives a module a subclass of its class."""
    return next(each for each in type(module).__mro__ if not each.__module__.startswith("torch.distributed"))
