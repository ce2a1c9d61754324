"""Running statistics, such as those of batch norm, that fit an average of the weights.

A layer's running statistics are a moving average already, so a plain average of them would lag behind the averaged
weights. If the layer retains r of them in a step, and their plain average A has the decay d, then the average of the
batches' own statistics is A + w (live - A), with w = r (1 - d) / (d (1 - r)).
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_STATISTIC = re.compile(r"(.*_)?(mean|var|variance|std|mu|sigma)")
_INITIAL = {"running_mean": 0, "running_var": 1}

_Slot = tuple[nn.Module, str]


class _Entry(TypedDict):
    average: Tensor
    retention: float


class AveragedStatistics:
    def __init__(self) -> None:
        self.entries: dict[str, _Entry] = {}
        """By checkpoint name. This is all the state there is."""
        self._slots: dict[str, _Slot] = {}
        self._unnamed: list[_Slot] = []
        self._counts_at_start: dict[str, int] = {}
        self._untrained: set[str] = set()

    def bind(self, model: nn.Module) -> None:
        """Call this before the job's first step."""
        self._slots = {}
        self._unnamed = [(module, name) for module in model.modules() for name in statistics_of(module)]
        restored = set(self.entries)
        self._adopt(model)
        self._counts_at_start = {name: _count(slot[0]) for name, slot in self._slots.items() if name not in restored}
        self._untrained = {
            name for name, count in self._counts_at_start.items() if not count and self._is_initial(name)
        }

    def pairs(self, model: nn.Module) -> list[tuple[Tensor, Tensor]]:
        """Each plain average with its live buffer, for the caller to update."""
        self._adopt(model)
        return [(entry["average"], live) for _, entry, live in self._current()]

    def calibrate(self, decay: float) -> None:
        """After an update. The first one shows how many forward passes each layer takes in a step."""
        counts, self._counts_at_start = self._counts_at_start, {}
        for name, entry, live in self._current() if counts else ():
            module, attribute = self._slots[name]
            if name not in counts or (passes := _count(module) - counts[name]) < 1:
                continue
            entry["retention"] **= passes
            if name in self._untrained and (share := _live_share(decay, entry["retention"])) < 1:
                # The initial weights keep a share of the average. Their statistics are the first batch's, not 0 and 1.
                wide, initial = _wide_copy(live), _INITIAL[attribute]
                first_batch = initial + (wide - initial) / (1 - entry["retention"])
                entry["average"] = (first_batch - share * wide) / (1 - share)

    def values(self, decay: float) -> dict[str, Tensor]:
        values = {}
        for name, entry, live in self._current():
            average = entry["average"]
            value = average.lerp(live.to(average.dtype), _live_share(decay, entry["retention"]))
            values[name] = value.clamp(min=0) if self._slots[name][1] == "running_var" else value
        return values

    def _is_initial(self, name: str) -> bool:
        attribute = self._slots[name][1]
        return attribute in _INITIAL and bool((self.entries[name]["average"] == _INITIAL[attribute]).all())

    def _adopt(self, model: nn.Module) -> None:
        """Take in the buffers that have a value by now. Only those can be found in the state dict."""
        if not (ready := [slot for slot in self._unnamed if _value(slot) is not None]):
            return
        self._unnamed = [slot for slot in self._unnamed if _value(slot) is None]
        state = reversed(model.state_dict(keep_vars=True).items())
        names = {id(value): name.replace("_orig_mod.", "") for name, value in state}  # as checkpoints name them
        for slot in ready:
            name = names.pop(id(live := getattr(*slot)), None)  # popped, so that a shared buffer is averaged once
            # A constant table may hold infinities, whose average would be NaN.
            if name is not None and (live.is_floating_point() or live.is_complex()) and live.isfinite().all():
                self._slots[name] = slot
                entry = self.entries.setdefault(name, _Entry(average=_wide_copy(live), retention=_retention(slot[0])))
                entry["average"] = entry["average"].to(live.device)

    def _current(self) -> Iterator[tuple[str, _Entry, Tensor]]:
        """A module may assign a new tensor to its buffer. If that has another shape, its average starts over."""
        for name, slot in self._slots.items():
            if (live := _value(slot)) is not None:
                if (entry := self.entries[name])["average"].shape != live.shape:
                    entry["average"] = _wide_copy(live)
                yield name, entry, live.detach()


def statistics_of(module: nn.Module) -> list[str]:
    """The names of its own buffers that hold a mean or a variance, or that may do so after a forward pass."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    plain = {*vars(module), *dir(type(module))}
    # dir() is the public way to see a buffer that is None.
    names = (name for name in dir(module) if name not in plain and _STATISTIC.fullmatch(name))
    return [name for name in names if name in buffers or getattr(module, name) is None]


def _wide_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _value(slot: _Slot) -> Tensor | None:
    value = getattr(*slot)
    return None if value is None or is_lazy(value) else value


def _count(module: nn.Module) -> int:
    count = getattr(module, "num_batches_tracked", None)
    return 0 if count is None else int(count)


def _retention(module: nn.Module) -> float:
    """In one forward pass. torch's momentum is the new value's share, and that of Keras the old value's."""
    momentum = getattr(module, "momentum", None)
    if not isinstance(momentum, float) or not 0 < momentum < 1:
        return 0.0
    return 1 - momentum if hasattr(module, "num_batches_tracked") else max(momentum, 1 - momentum)


def _live_share(decay: float, retention: float) -> float:
    """An average that is shorter than the layer's own takes the live statistics."""
    return retention * (1 - decay) / (decay * (1 - retention)) if decay > retention else 1.0
