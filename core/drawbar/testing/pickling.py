"""Pickles a test's live objects for the processes that it starts: lambdas and local classes too."""

from __future__ import annotations

import io
import marshal
import sys
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

import cloudpickle


def pack(value: Any) -> bytes:
    with ExitStack() as stack, io.BytesIO() as file:
        _Pickler(file, stack).dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends the code of modules that another process could not import."""

    def __init__(self, file: io.BytesIO, stack: ExitStack) -> None:
        super().__init__(file)
        self._stack, self._seen = stack, {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType) and (name := value.__module__) not in self._seen:
            self._seen.add(name)
            if name in sys.modules and _is_out_of_reach(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return super().reducer_override(value)


def _is_out_of_reach(name: str) -> bool:
    """pytest may load a test module under a name that leads nowhere, or to another package called `tests`."""
    if type(getattr(sys.modules[name], "__loader__", None)).__name__ == "AssertionRewritingHook":
        return True
    top = name.partition(".")[0]
    return not any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
