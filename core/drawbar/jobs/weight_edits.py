"""Notices weights that a program changed between two jobs, which loading a checkpoint would undo."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from torch import Tensor, nn

from drawbar.base.naming import names_by_tensor
from drawbar.checkpoint.digests import local_checksums
from drawbar.train.model_runner import ModelRunner

filled: weakref.WeakSet[ModelRunner] = weakref.WeakSet()
"""Those whose model got stored weights for evaluation or inference. A new run must not start from these."""
_left: weakref.WeakKeyDictionary[nn.Module, tuple[str, dict[str, int]]] = weakref.WeakKeyDictionary()
"""For each model, the `save_dir` of its last job, and this rank's checksums of the parameters when that ended."""
_in_use: ContextVar[list[tuple[ModelRunner, str]] | None] = ContextVar("in_use", default=None)


@contextmanager
def tracking() -> Iterator[None]:
    """Surrounds a job that a program starts. A command has no need of it."""
    token = _in_use.set(in_use := list[tuple[ModelRunner, str]]())
    try:
        yield
    finally:
        _in_use.reset(token)
        for runner, save_dir in in_use[-1:]:
            _left.pop(runner.model, None)
            with suppress(RuntimeError):  # the device may be what ended the job
                _left[runner.model] = save_dir, _checksums(runner)


def take_over(runner: ModelRunner, save_dir: str) -> None:
    """The job may change the weights from here on."""
    if (in_use := _in_use.get()) is not None:
        in_use.append((runner, save_dir))


def has_been_in_a_job(runner: ModelRunner) -> bool:
    return runner.has_trained or runner in filled or runner.model in _left


def is_as_left(model: object, save_dir: str) -> bool:
    """Whether the model's last job was in `save_dir`, and no parameter has changed since."""
    if not isinstance(model, nn.Module) or _left.get(model, ("", {}))[0] != save_dir:
        return False
    parameters = _parameters(model)
    is_sharded = any(hasattr(each, "to_local") for each in parameters.values())
    return is_sharded or local_checksums(parameters, lambda _: None) == _left[model][1]


def edited(runner: ModelRunner, save_dir: str) -> dict[str, Tensor]:
    """The parameters that differ from how the last job of this run left them. All ranks must call this."""
    folder, before = _left.get(runner.model, ("", {}))
    now = _checksums(runner) if folder == save_dir else {}
    own = [name for name, checksum in now.items() if before.get(name, checksum) != checksum]
    names = {name for each in runner.mesh.gather(own) for name in each}
    return {name: parameter for name, parameter in _parameters(runner.model).items() if name in names}


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return {names[0]: parameter for parameter, names in names_by_tensor(model).items()}


def _checksums(runner: ModelRunner) -> dict[str, int]:
    return local_checksums(_parameters(runner.model), runner.mesh.backend.shard_of)
