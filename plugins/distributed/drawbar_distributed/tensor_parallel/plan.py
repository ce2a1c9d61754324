"""Finds the layers that a plan names, and refuses those that cannot be split."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from torch import nn

import drawbar
from drawbar_distributed.modules import is_container, matching, named_modules

Style = Literal["colwise", "rowwise"]
TABLES = (nn.Embedding, nn.EmbeddingBag)
KEY = "backend.tensor_plan"

# Of transformers' styles. Modules of any other, such as experts and norms, stay whole on every rank.
_OWN_STYLES: dict[str, Style] = {
    "colwise": "colwise",
    "colwise_gather_output": "colwise",
    "embedding_colwise": "colwise",
    "rowwise": "rowwise",
    "rowwise_split_input": "rowwise",
    "embedding_rowwise": "rowwise",
}


class Split(NamedTuple):
    name: str
    """Of the module that the plan names, which may be an adapter around `layer`."""
    layer: nn.Module
    style: Style
    gathers: bool = False
    """Whether the model is known to need all of a colwise layer's output."""

    @property
    def dim(self) -> int:
        """Of the weight. A linear layer's is stored transposed."""
        return int((self.style == "colwise") == isinstance(self.layer, TABLES))


def resolve(model: nn.Module, plan: Mapping[str, Style] | None, size: int) -> list[Split]:
    modules, splits = named_modules(model), dict[nn.Module, Split]()
    for name, style, gathers in _named_by_own_plan(model) if plan is None else _named_by(plan, model):
        _check_heads(name, style, gathers, modules, size)
        for layer in _layers_of(name, modules[name], style):
            if splits.setdefault(layer, Split(name, layer, style, gathers)).style != style:
                raise drawbar.ConfigError(f"names {name} as both colwise and rowwise", KEY)
    if not splits:
        advice = "Name its layers, as in {'blocks.*.up': colwise, 'blocks.*.down': rowwise}."
        raise drawbar.ConfigError(f"is needed, since the model has no plan of its own. {advice}", KEY)
    _add_tied(modules, splits)
    for split in splits.values():
        _check(split, size)
    return list(splits.values())


def pairs_in(model: nn.Module, splits: list[Split]) -> dict[str, tuple[nn.Module, list[Split]]]:
    """By name, the innermost modules that hold both colwise and rowwise linear layers, with those in their order."""
    modules = named_modules(model) | {"": model}
    order = list(modules)
    free = [each for each in splits if isinstance(each.layer, nn.Linear) and not each.gathers]
    free.sort(key=lambda each: order.index(each.name))
    found = {}
    for name in sorted(modules, key=lambda name: -len(name)):
        inside = [each for each in free if not name or each.name.startswith(f"{name}.")]
        if len({each.style for each in inside}) == 2 and not is_container(modules[name]):
            found[name], free = (modules[name], inside), [each for each in free if each not in inside]
    return found


def _named_by(plan: Mapping[str, Style], model: nn.Module) -> Iterator[tuple[str, Style, bool]]:
    """Names may leave out what peft puts before them."""
    modules = named_modules(model)
    for pattern, style in plan.items():
        found = [name for prefix in ["", *_with_own_plan(model)] for name in matching(modules, prefix + pattern)]
        if not found:
            raise drawbar.ConfigError(f"'{pattern}' matches no module. {drawbar.suggest(pattern, modules)}", KEY)
        yield from ((name, style, False) for name in found)


def _named_by_own_plan(model: nn.Module) -> Iterator[tuple[str, Style, bool]]:
    modules = named_modules(model)
    for prefix, plan in _with_own_plan(model).items():
        for pattern, style in plan.items():
            for name in matching(modules, prefix + pattern) if style in _OWN_STYLES else ():
                if any(isinstance(each, (nn.Linear, *TABLES)) for each in modules[name].modules()):
                    yield name, _OWN_STYLES[style], style in ("colwise_gather_output", "rowwise_split_input")


def _with_own_plan(model: nn.Module) -> dict[str, Mapping[str, str]]:
    """The plans of the outermost transformers models, by the prefix of their modules' names."""
    found: dict[str, Mapping[str, str]] = {}
    for name, module in ({"": model} | named_modules(model)).items():
        if hasattr(type(module), "tp_plan") and not any(map(name.startswith, found)):
            found[f"{name}." if name else ""] = getattr(module, "tp_plan", None) or {}
    return found


def _layers_of(name: str, module: nn.Module, style: Style) -> list[nn.Module]:
    """Of a LoRA layer also the half of the adapter that has the split dimension."""
    if isinstance(module, (nn.Linear, *TABLES)):
        return [module]
    children = dict(module.named_children())
    if "modules_to_save" in children:
        return [children["original_module"], *children["modules_to_save"].children()]
    if not isinstance(children.get("base_layer"), (nn.Linear, *TABLES)) or "lora_A" not in children:
        message = f"names {name}, a {type(module).__name__}. Only Linear, Embedding and EmbeddingBag can be split."
        raise drawbar.ConfigError(message, KEY)
    if getattr(module, "lora_variant", None):
        raise drawbar.ConfigError(f"cannot split {name}, whose variant of LoRA needs the whole weight", KEY)
    return [children["base_layer"], *children["lora_B" if style == "colwise" else "lora_A"].children()]


def _add_tied(modules: Mapping[str, nn.Module], splits: dict[nn.Module, Split]) -> None:
    """An embedding that shares the head's weight is split with it."""
    by_weight = {id(each.layer.weight): each for each in splits.values()}
    for name, module in modules.items():
        for tied in filter(None, (by_weight.get(id(each)) for each in module.parameters(recurse=False))):
            if isinstance(module, (nn.Linear, *TABLES)):
                style: Style = "colwise" if tied.dim == isinstance(module, TABLES) else "rowwise"
                if splits.setdefault(module, Split(name, module, style, gathers=True)).dim == tied.dim:
                    continue
            raise drawbar.ConfigError(f"{name} shares the weight of {tied.name}, and cannot be split as that is", KEY)


def _check(split: Split, size: int) -> None:
    name, layer = split.name, split.layer
    if (length := dict(layer.named_parameters(recurse=False)).get("weight")) is None:
        raise drawbar.ConfigError(f"cannot split {name}, whose weight is computed from other parameters", KEY)
    if length.shape[split.dim] % size:
        what = ("rows", "columns") if isinstance(layer, TABLES) else ("outputs", "inputs")
        message = f"{name} has {length.shape[split.dim]:,} {what[split.dim]}, which {size} ranks cannot share evenly"
        raise drawbar.ConfigError(message, "backend.tensor_parallel")
    options = [key for key in ("sparse", "max_norm", "scale_grad_by_freq") if getattr(layer, key, None)]
    if options := options + ["mode='max'"] * (getattr(layer, "mode", "") == "max" and split.style == "rowwise"):
        raise drawbar.ConfigError(f"cannot split {name} {split.style}, since it has {options[0]}", KEY)


def _check_heads(name: str, style: Style, gathers: bool, modules: Mapping[str, nn.Module], size: int) -> None:
    parent = modules.get(name.rpartition(".")[0])
    if isinstance(parent, nn.MultiheadAttention):
        raise drawbar.ConfigError(f"cannot split {name}, since MultiheadAttention uses its weight directly", KEY)
    width, head = getattr(modules[name], "out_features", 0), getattr(parent, "head_dim", None)
    if style == "colwise" and not gathers and isinstance(head, int) and width % head == 0 and width // head % size:
        message = f"{name} has {width // head} attention heads, which {size} ranks cannot share evenly"
        raise drawbar.ConfigError(message, "backend.tensor_parallel")
