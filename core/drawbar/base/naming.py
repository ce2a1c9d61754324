"""Names of components, and the plain model's names for its tensors whatever wraps its modules."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

BufferSlot = tuple["nn.Module", str]

# What torch.compile and checkpoint_wrapper put into a state_dict's keys.
_COMPILED, _CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"


def name_of(component: Any) -> str:
    """`module:attribute` of a function or class, or of an object's class."""
    if isinstance(component, functools.partial):
        return name_of(component.func)
    component = getattr(component, _COMPILED, component)
    named = component if hasattr(component, "__qualname__") else type(component)
    return f"{named.__module__}:{named.__qualname__}"


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (_COMPILED, _CHECKPOINTED))


def names_by_tensor(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter with its names, of which a tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(plain_name(name))
    return names


def model_state(model: nn.Module) -> dict[str, Any]:
    """The model's own parameters, buffers and extra state, not copies. Tied names give the same object."""
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Its own buffers. torch's public names leave out those that are `None`."""
    return module._buffers


def buffer_slots(model: nn.Module) -> dict[str, BufferSlot]:
    """The module and attribute of each buffer, by its plain name."""
    return {
        plain_name(f"{path}.{name}".lstrip(".")): (module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for name in buffers_of(module)
    }


def sparse_parameters(model: nn.Module) -> set[Any]:
    """Those that get sparse gradients."""
    return {module.weight for module in model.modules() if getattr(module, "sparse", None) is True}
