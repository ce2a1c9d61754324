"""Runs the model, a loss or `predict` for a measurement, in a way that can be repeated and leaves no trace."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from drawbar.base import rng
from drawbar.base.naming import model_state, plain_name
from drawbar.base.object_state import ObjectState
from drawbar.jobs.probing.layers import library_versions
from drawbar.train.model_runner import FullPrecision, ModelRunner
from drawbar.train.probe import any_rank_failed

Measurement = dict[str, Any]
"""Its `values`, whether `noise` was drawn for them, and whether they needed `autocast`."""

_log = logging.getLogger("drawbar")


class Sandbox:
    """`others` are the components besides the runner's that will be run. All ranks must use it alike.

    `numbers` are values that hooks had set when an earlier measurement was taken, by their path in `ObjectState`.
    """

    def __init__(
        self, runner: ModelRunner, others: Mapping[str, object] | None = None, numbers: Mapping[str, Any] | None = None
    ) -> None:
        self.runner, self._numbers = runner, numbers or {}
        self.modules = {"model": runner.model} | {f"frozen.{name}": each for name, each in runner.frozen.items()}
        self._state = ObjectState({**self.modules, **runner.losses, **(others or {})}, runner.mesh.backend.shard_of)
        self.written: set[str] = set()
        """The paths that the measured code itself has changed."""

    def values(self) -> dict[str, Any]:
        """All that can be seen of the components, apart from the model's weights."""
        return self._state.values({id(each) for each in model_state(self.runner.model).values()})

    def setup(self) -> dict[str, Any]:
        """What decides how numbers are rounded and noise is drawn."""
        device, tensors = self.runner.mesh.device, [p for each in self.modules.values() for p in each.parameters()]
        return {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "half": any(each.element_size() < 4 for each in tensors),
            "dtypes": sorted({str(each.dtype) for each in tensors}),
            "versions": library_versions(self.modules.values()),
        }

    def in_eval_mode(self) -> list[str]:
        """The modules that are, but for the frozen ones."""
        return [name for name, module in self._named_modules() if not module.training]

    @contextmanager
    def entered(self) -> Iterator[set[str]]:
        """Gives the paths of `numbers` that were not found."""
        device = self.runner.mesh.device
        with rng.seeded(0, device), self.runner.buffers.preserved(), warnings.catch_warnings(), ExitStack() as stack:
            warnings.simplefilter("ignore")
            if "torch._dynamo" in sys.modules:  # another batch size would change the graphs that training compiles
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.runner.embeddings_preserved())
            self._state.seed_generators()
            try:
                yield self._numbers.keys() - self._state.set_numbers(self._numbers)
            finally:
                self.written |= self._state.restore()

    def measure(self, function: Callable[[], Any], eval_mode: Collection[str] | None = None) -> Measurement | None:
        """`None` if it raises. `eval_mode` names the modules that are put in that mode, by default all.

        It is tried without gradients and autocast first, so that the precision of the run makes no difference.
        """
        runner, precision = self.runner, self.runner.precision
        attempts = [(False, False), (True, False)]
        if not isinstance(precision, FullPrecision):
            attempts += [(False, True), (True, True)]
        for with_grad, autocast in attempts:
            with self.entered(), torch.set_grad_enabled(with_grad):
                for name, module in self._named_modules():  # not by `eval()`, which may change weights
                    module.training = eval_mode is not None and name not in eval_mode
                runner.precision, before = precision if autocast else FullPrecision(), self._generators()
                failure = None
                try:
                    with runner.without_backward() if with_grad else nullcontext():
                        values = function()
                except Exception as error:
                    _log.debug("A probe failed: %r", failure := error)
                finally:
                    runner.precision = precision
                noise, failed = self._generators() != before, any_rank_failed(runner, failure)
                if with_grad:
                    runner.abandon_backward()
            if not failed:
                return {"values": values, "noise": bool(runner.mesh.backend.agree([noise])[0]), "autocast": autocast}
        return None

    def _named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for path, root in {"model": self.runner.model, **self.runner.losses}.items():
            if isinstance(root, nn.Module):
                yield from ((plain_name(name), module) for name, module in root.named_modules(prefix=path))

    def _generators(self) -> list[Any]:
        of_torch, of_numpy, of_python, _, on_device = rng.snapshot(self.runner.mesh.device)
        states = [each.numpy().tobytes() for each in (of_torch, on_device) if each is not None]
        return [*states, of_numpy[1].tobytes(), of_numpy[2], of_python]


def tolerance(before: Measurement | None, after: Measurement | None, setups: tuple[Any, Any]) -> float | None:
    """The relative difference that rounding explains; `None` if the two cannot be compared."""
    if before is None or after is None:
        return None
    same = setups[0] == setups[1] and before["autocast"] == after["autocast"]
    if not same and (before["noise"] or after["noise"]):
        return None
    if before["autocast"] or after["autocast"] or any(each["half"] for each in setups):
        return 3e-2
    if any(each["device"] != "cpu" for each in setups):
        return 1e-2  # TF32
    return 1e-4 if same else 1e-3
