"""The hooks of steps that are done again, or only tried."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from drawbar.train.hooks import Hooks

_PUBLISHING = ("on_train_end", "on_checkpoint", "on_artifact")  # they would replace the real run's exports and uploads


class RedoHooks(Hooks):
    def __init__(self, components: Mapping[str, object], device: torch.device) -> None:
        super().__init__(components, device)
        self.implemented = {name: each for name, each in self.implemented.items() if name not in _PUBLISHING}
        self._handles = range(0)

    def call(self, name: str, /, **arguments: Any) -> None:
        first = RemovableHandle.next_id
        super().call(name, **arguments)
        if name == "on_train_start":
            self._handles = range(first, RemovableHandle.next_id)

    def remove_torch_hooks(self, roots: Iterable[object]) -> None:
        """Those that `on_train_start` registered, since the job that follows on the same model registers them again."""
        for module in [each for root in roots if isinstance(root, nn.Module) for each in root.modules()]:
            tables = [value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, dict)]
            for parameter in module.parameters(recurse=False):
                tables += [parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}]
            for table in tables:
                for handle in table.keys() & self._handles:
                    del table[handle]
