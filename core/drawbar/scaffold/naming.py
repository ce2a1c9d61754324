"""The names of a new plugin, and whether they are free."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection
from importlib import metadata
from typing import NamedTuple

from drawbar.base import registry
from drawbar.base.errors import ConfigError

_LONGEST = 40  # the generated code then keeps to its line length
# A config reads the first three as values, and takes the others for its own keys.
_CONFIG_WORDS = ("null", "true", "false", "use", "options")


class Names(NamedTuple):
    kind: str
    """A key of `registry.KINDS`."""
    name: str
    """What a config says."""

    @property
    def distribution(self) -> str:
        return f"drawbar-{self.name.replace('_', '-')}"

    @property
    def package(self) -> str:
        return self.distribution.replace("-", "_")

    @property
    def class_name(self) -> str:
        """It ends in the kind, so it can be neither a keyword nor a name that the code imports."""
        words, kind = self.package.split("_")[1:], registry.KINDS[self.kind]
        return "".join(word.capitalize() for word in (words if words[-1] == kind else [*words, kind]))


def free_names(kind: str, typed: str, own_commands: Collection[str]) -> Names:
    names = Names(kind, re.sub("^drawbar[-_]", "", typed))
    if not re.fullmatch("[a-z][a-z0-9]*([-_][a-z0-9]+)*", names.name) or len(names.name) > _LONGEST:
        raise ConfigError(
            f"{typed!r} cannot name a plugin. Use up to {_LONGEST} characters: words of a-z and 0-9, joined by _ or -, "
            f"with a letter first, as in my_{registry.KINDS[kind]}."
        )
    if clash := _clash(names, own_commands):
        raise ConfigError(f"{clash}. Choose another name.")
    return names


def _clash(names: Names, own_commands: Collection[str]) -> str | None:
    kind, name = names
    if name in _CONFIG_WORDS:
        return f"'{name}' has a meaning of its own in a config"
    if kind == "commands" and name in own_commands:
        return f"Drawbar has a command '{name}' itself"
    if kind == "metrics":
        from drawbar.base.loss import BUILT_IN_METRICS  # it imports torch

        if name in BUILT_IN_METRICS:
            return f"Drawbar logs a metric '{name}' itself"
    for plugin in registry.installed():
        if (plugin.kind, plugin.name) == names:
            return f"{plugin.provider} already offers the {registry.KINDS[kind]} '{name}'"
    if home := registry.first_party_home(kind, name):
        return f"drawbar-{home} already offers the {registry.KINDS[kind]} '{name}'"
    if name in registry.FIRST_PARTY:
        return f"{names.distribution} is one of Drawbar's own plugins"
    if any(metadata.distributions(name=names.distribution)):
        return f"a distribution named {names.distribution} is already installed"
    if importlib.util.find_spec(names.package):
        return f"a module named {names.package} can already be imported"
    return None
