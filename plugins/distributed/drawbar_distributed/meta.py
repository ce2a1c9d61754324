"""Builds a model that no rank could hold, and gives it weights that do not depend on the number of ranks.

A module that has `reset_parameters` keeps its parameters on the meta device until its unit is sharded. They are then
initialised whole, on the CPU: by the module's initializers if those do what the constructor did, and otherwise by
replaying the constructor's writes. Buffers and all other parameters are built as usual.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import drawbar
from drawbar_distributed.deferred import History, defer, is_write, take_history, written_by

_KEY = "backend.build_on_meta"


class MetaBuild:
    def __init__(self, build: Callable[[], nn.Module]) -> None:
        self._seed = torch.initial_seed()
        self._allocations = _AllocationTracker()
        with self._allocations, nn.modules.module.register_module_parameter_registration_hook(self._defer):
            self.model = build()

    def stop_recording(self) -> None:
        """Call after the `on_model_built` hooks, whose writes count like the constructor's."""
        for name, buffer in self.model.named_buffers():
            if buffer.is_meta:
                raise drawbar.ConfigError(f"the buffer {name} is computed from a parameter without values", _KEY)
        self._histories = {p: take_history(p) for p in self.model.parameters() if p.is_meta}
        self._uses = Counter(write for each in self._histories.values() if each for write in each.writes)
        # Numbered from 0, so that the seeds do not depend on what else this process has built.
        self._numbers = {write: n for n, write in enumerate(sorted(self._uses, key=lambda write: write.serial))}

    @torch.no_grad()
    def materialize(self, modules: Mapping[str, nn.Module]) -> None:
        names = {
            parameter: f"{name}.{own}".lstrip(".")
            for name, module in modules.items()
            for own, parameter in module.named_parameters(recurse=False)
            if parameter.is_meta
        }
        # An adapter that a hook added has its values already.
        modules = {name: module for name, module in modules.items() if not names.keys().isdisjoint(module.parameters())}
        tensors = {tensor for module in modules.values() for tensor in (*module.parameters(), *module.buffers())}
        built = {tensor: tensor.clone() for tensor in tensors if not tensor.is_meta}

        for parameter in names:
            take_history(parameter)
        with suppress(drawbar.ConfigError):  # an initializer that needs real values
            self._initialize(modules)
        dry_runs = {parameter: take_history(parameter) for parameter in names}
        for parameter in names:
            swap_values(parameter, torch.full(parameter.shape, torch.nan, dtype=parameter.dtype, device="cpu"))
        self._initialize(modules)
        for tensor, values in built.items():
            tensor.copy_(values)

        for parameter, name in names.items():
            history = self._histories.pop(parameter)
            if history is None or not self._is_reproduced(history, dry_runs[parameter]):
                self._replay(history, parameter, name)
            if parameter.isnan().any():
                raise drawbar.ConfigError(f"neither the constructor nor reset_parameters() gives {name} values", _KEY)

    def _defer(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if isinstance(module, nn.RNNBase):  # it holds weak references to its parameters, which rules out swapping them
            return
        if _reset_of(module) and type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.is_cpu:
            initialized = parameter.untyped_storage() not in self._allocations.uninitialized
            swap_values(parameter, defer(parameter.data, initialized))

    def _initialize(self, modules: Mapping[str, nn.Module]) -> None:
        for name, module in modules.items():
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(drawbar.derive_seed(self._seed, name))
                if reset := _reset_of(module):
                    reset()
                if init_weights := getattr(self.model, "_init_weights", None):  # as in transformers and timm
                    init_weights(module)

    def _is_reproduced(self, built: History, dry_run: History | None) -> bool:
        """Whether the initializers do to a parameter what building the model did."""
        if built.initial is not None or any(self._uses[write] > 1 for write in built.writes):  # a copy of another
            return False
        if not built.writes:
            return True
        if all(write.replayable for write in built.writes) and any(write.has_tensors for write in built.writes):
            return False  # signatures leave out the values of tensors
        return dry_run is not None and [w.signature for w in built.writes] == [w.signature for w in dry_run.writes]

    def _replay(self, history: History | None, parameter: Tensor, name: str) -> None:
        if history is None or not all(write.replayable for write in history.writes):
            raise drawbar.ConfigError(
                f"{name} is computed from parameters that have no values yet. Initialise it in reset_parameters(), "
                "load it with training.initial_checkpoint_dir, or turn this option off.",
                _KEY,
            )
        if history.initial is None:
            parameter.fill_(torch.nan)
        else:
            parameter.copy_(history.initial)
        for write in history.writes:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(drawbar.derive_seed(self._seed, "write", self._numbers[write]))
                write.replay(parameter.data)


class _AllocationTracker(TorchFunctionMode):
    """Tells a parameter made from `torch.empty` from one that was given values, such as pretrained embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.uninitialized: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.empty, torch.empty_like) and result.layout == torch.strided:
            self.uninitialized.add(result.untyped_storage())
        elif is_write(getattr(func, "__name__", ""), kwargs):
            for tensor in written_by(args, kwargs):
                if tensor.layout == torch.strided:
                    self.uninitialized.discard(tensor.untyped_storage())
        return result


def _reset_of(module: nn.Module) -> Callable[[], None] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def swap_values(parameter: Tensor, values: Tensor) -> None:
    """The parameter stays the same object, so that tied weights stay tied."""
    replacement = nn.Parameter(values, parameter.requires_grad)
    vars(replacement).update(vars(parameter))
    torch.utils.swap_tensors(parameter, replacement)
