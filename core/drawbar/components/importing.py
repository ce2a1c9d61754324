"""Finds `module:attribute`, looking beside the config first."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from drawbar.base.errors import ConfigError, suggest

_added_folders: list[str] = []


def import_attribute(reference: str, folders: Sequence[Path]) -> Any:
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), *attribute.split(".")]):
        raise ConfigError(f'\'{reference}\' must read "module:attribute", as in "recipe:mlp"')
    value: Any = _import(module_name, [str(folder) for folder in folders])
    for part in attribute.split("."):
        if not hasattr(value, part):
            public = [name for name in dir(value) if not name.startswith("_")]
            raise ConfigError(f"'{module_name}' has no '{attribute}'. {suggest(part, public)}")
        value = getattr(value, part)
    return value


def _import(name: str, folders: list[str]) -> ModuleType:
    top = name.partition(".")[0]
    if folders:
        _search_first(folders)
        _refuse_shadowed(top, folders)
    # A recipe's folder stays free of __pycache__, and an edit within the same second is never missed.
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = before or PathFinder.find_spec(top, folders) is not None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        beside = [path.stem for folder in folders for path in Path(folder).glob("*.py")]
        advice = suggest(top, beside) if beside else "Put it beside the config, or install it."
        raise ConfigError(f"there is no module '{name}'. {advice}") from None
    finally:
        sys.dont_write_bytecode = before


def _search_first(folders: list[str]) -> None:
    """Put `folders` at the front of the path, and forget the modules of an earlier config that they also have."""
    importlib.invalidate_caches()
    if sys.path[: len(folders)] == folders:
        return
    earlier = [Path(folder) for folder in _added_folders if folder not in folders]
    for top in [name for name, module in sys.modules.items() if "." not in name and _folder_of(module) in earlier]:
        if PathFinder.find_spec(top, folders):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
    sys.path[:] = [*folders, *(entry for entry in sys.path if entry not in folders)]
    _added_folders.extend(folder for folder in folders if folder not in _added_folders)


def _refuse_shadowed(top: str, folders: list[str]) -> None:
    beside, loaded = PathFinder.find_spec(top, folders), sys.modules.get(top)
    if beside and beside.origin and loaded and str(_folder_of(loaded)) not in folders:
        raise ConfigError(f"{beside.origin} has the name of another module that is already imported. Rename it.")


def _folder_of(module: ModuleType | None) -> Path | None:
    """The entry of the path that a top-level module was found in."""
    namespace = getattr(module, "__dict__", {})
    if file := namespace.get("__file__"):
        return Path(file).resolve().parents[1 if "__path__" in namespace else 0]
    return None
