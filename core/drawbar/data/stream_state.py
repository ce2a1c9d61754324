"""The ways in which iterable sources offer their state, brought to one: `state_dict` and `load_state_dict`."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Iterator
from importlib import metadata
from types import FunctionType, ModuleType
from typing import Any

_SHARED_FROM_BYTES = 1 << 20


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def adapted(dataset: Any) -> Any:
    """What to iterate over in place of `dataset`.

    An entry point in `drawbar.streams` is named for a library, and completes the state of that library's streams.
    What it returns may have a `state_layout`: a state that was saved under another one is not loaded.
    """
    if isinstance(dataset, Iterator) and hasattr(dataset, "reset") and hasattr(dataset, "state_dict"):
        return dataset if has_state(dataset) else _Resettable(dataset)
    if getattr(dataset, "restart_on_stop_iteration", False):
        # Resumed at the end of an epoch, it would begin the next one unnoticed, and then report a stale state.
        dataset = copy.copy(dataset)
        dataset.restart_on_stop_iteration = False
    if has_state(dataset):
        libraries = {kind.__module__.partition(".")[0] for kind in type(dataset).__mro__}
        for point in metadata.entry_points(group="drawbar.streams"):
            if point.name in libraries:
                return point.load()(dataset)
    return dataset


class _Resettable:
    """An iterator that `reset(state)` takes to a saved position or to its next epoch, as torchdata's nodes."""

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._start = iterator, None

    def __iter__(self) -> Iterator[Any]:
        start, self._start = self._start, None
        self._iterator.reset(start)
        yield from self._iterator

    def state_dict(self) -> Any:
        return self._iterator.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._start = state


def scratch_copy(dataset: Any) -> Any:
    """A deep copy to try things on. It shares large arrays, which `copy.deepcopy` would read into memory."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, type | FunctionType | ModuleType) or getattr(value, "nbytes", 0) > _SHARED_FROM_BYTES:
                shared.append(value)
                return len(shared) - 1
            return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    Pickler(file := io.BytesIO()).dump(dataset)
    return Unpickler(io.BytesIO(file.getvalue())).load()
