"""Which modules are in train mode, and which parameters are frozen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from drawbar.base.copy_on_use import CopyOnUse
from drawbar.base.naming import names_by_tensor, plain_name


def enter_train_mode(model: nn.Module) -> None:
    """Parts that the user put in eval mode stay there. What is in eval mode because it was loaded that way trains."""
    kept = {module for module in model.modules() if not module.training}
    for module in model.modules():
        is_pretrained = hasattr(module, "from_pretrained") and any(p.requires_grad for p in module.parameters())
        if not module.training and (module is model or is_pretrained):
            kept.difference_update(module.modules())
    model.train()
    _set_modes({module: module.training and module not in kept for module in model.modules()})


@contextmanager
def eval_mode(roots: Sequence[nn.Module]) -> Iterator[None]:
    """A module may change its weights in `eval()`, as LoRA merges them. `train()` undoes that only up to rounding."""
    modes = {module: module.training for root in roots for module in root.modules()}
    weights = CopyOnUse(parameter for root in roots for parameter in root.parameters())
    try:
        with weights:
            for root in roots:
                root.eval()
        yield
    finally:
        with weights:
            _set_modes(modes)
        weights.restore()


class TrainModeGuard:
    """Undoes a `model.eval()` that a hook left behind, and saves the modes and freezing that hooks set during steps."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, list(model.modules())
        self._modes = [module.training for module in self._modules]
        self._at_start: dict[str, dict[str, bool]] = {}
        self._loaded: Mapping[str, Mapping[str, bool]] = {}

    def check(self) -> None:
        if self._model.training == self._modes[0]:
            self._modes = [module.training for module in self._modules]
        else:
            _set_modes(dict(zip(self._modules, self._modes, strict=True)))

    def begin(self) -> None:
        """Call this after `on_train_start`, which runs again on a resume and so would undo what later hooks did."""
        self.check()
        self._at_start, loaded = self._flags(), self._loaded
        modules, parameters = self._owners()
        _set_modes({each: loaded.get("training", {}).get(name, each.training) for name, each in modules.items()})
        for name, flag in loaded.get("requires_grad", {}).items():
            if name in parameters:
                parameters[name].requires_grad_(flag)
        self.check()

    def state_dict(self) -> dict[str, Any]:
        self.check()
        return {
            kind: {
                name: flag
                for name, flag in flags.items()
                if flag != self._at_start[kind].get(name) or name in self._loaded.get(kind, ())
            }
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, bool]]) -> None:
        self._loaded = state

    def _owners(self) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
        modules = {plain_name(name): module for name, module in self._model.named_modules()}
        return modules, {names[0]: parameter for parameter, names in names_by_tensor(self._model).items()}

    def _flags(self) -> dict[str, dict[str, bool]]:
        modules, parameters = self._owners()
        return {
            "training": {name: module.training for name, module in modules.items()},
            "requires_grad": {name: parameter.requires_grad for name, parameter in parameters.items()},
        }


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """`modes` lists a module before its submodules."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)  # it may do more than set the flag
    for module, training in modes.items():
        module.training = training
