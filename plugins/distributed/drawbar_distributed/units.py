"""Divides a model into the units that FSDP gathers one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import attrs
from torch import Tensor, nn


@attrs.define(eq=False)
class Unit:
    name: str
    module: nn.Module
    modules: dict[str, nn.Module] = attrs.Factory(dict)
    """The modules that are in no inner unit, by name, each after its children."""
    inner: list[Unit] = attrs.Factory(list)

    def walk(self) -> Iterator[Unit]:
        yield self
        for inner in self.inner:
            yield from inner.walk()

    def tensors(self) -> list[Tensor]:
        own = [[*module.parameters(recurse=False), *module.buffers(recurse=False)] for module in self.modules.values()]
        return list(dict.fromkeys(tensor for tensors in own for tensor in tensors))


def plan_units(root: nn.Module, model: nn.Module, chosen: Mapping[str, nn.Module]) -> Unit:
    """A chosen module that shares a parameter with the rest, as a tied embedding does, stays in the unit around it."""
    uses = _uses(model)
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def is_self_contained(module: nn.Module) -> bool:
        inside = _uses(module)
        return bool(inside) and all(uses[parameter] == count * places[module] for parameter, count in inside.items())

    names = {module: name for name, module in chosen.items() if is_self_contained(module)}
    seen: set[nn.Module] = set()

    def visit(name: str, module: nn.Module, unit: Unit) -> None:
        seen.add(module)
        if module in names:
            unit.inner.append(unit := Unit(names[module], module))
        for child_name, child in module.named_children():
            if child not in seen:
                visit(name if child_name == "_orig_mod" else f"{name}.{child_name}".lstrip("."), child, unit)
        unit.modules[f"{name}." if name in unit.modules else name] = module

    visit("", model, outermost := Unit("", root))
    return outermost


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
