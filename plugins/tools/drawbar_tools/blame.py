"""Finds the samples and the module that made a step go wrong."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import drawbar
from drawbar_tools.batches import leaves


def rank_samples(replay: drawbar.Replay, loss: str) -> list[dict[str, Any]]:
    """The step's samples, each with its `loss` and its `gradient_share`, the worst first.

    The share is the norm of the sample's own gradient over the sum of all such norms.
    """
    coupled = getattr(replay.run.losses.get(loss), "couples_samples", False)
    with _running_statistics(replay.run.model), torch.compiler.set_stance("force_eager"):
        measured = list(_by_leaving_out(replay, loss) if coupled else _one_by_one(replay, loss))
    total = sum(norm for _, norm in measured if math.isfinite(norm)) or 1.0
    rows = [
        sample | {"loss": value, "gradient_share": norm / total, "finite": math.isfinite(value + norm)}
        for sample, (value, norm) in zip(replay.samples, measured, strict=True)
    ]
    return sorted(rows, key=lambda row: (True, -row["gradient_share"]) if row["finite"] else (False, 0))


def _one_by_one(replay: drawbar.Replay, loss: str) -> Iterator[tuple[float, float]]:
    for slot in range(len(replay.samples)):
        result, gradients = replay.gradient([slot], loss)
        yield float(result.total) / (float(result.weight) or 1), _norm(gradients)


def _by_leaving_out(replay: drawbar.Replay, loss: str) -> Iterator[tuple[float, float]]:
    """For a loss that compares samples: what the batch loses without each. If that cures it, the sample is at fault."""
    slots = range(len(replay.samples))
    whole, of_whole = replay.gradient(slots, loss)
    for slot in slots:
        rest, of_rest = replay.gradient([other for other in slots if other != slot], loss)
        if math.isfinite(float(whole.total) + _norm(of_whole)):
            yield float(whole.total - rest.total), _norm([a - b for a, b in zip(of_whole, of_rest, strict=True)])
        else:
            yield (math.nan, math.nan) if math.isfinite(float(rest.total) + _norm(of_rest)) else (0.0, 0.0)


def _norm(tensors: Sequence[Tensor]) -> float:
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    return math.hypot(*(float(each.abs().cpu().double().norm()) for each in dense))


@contextmanager
def _running_statistics(model: nn.Module) -> Iterator[None]:
    """Batch norm cannot take statistics from a single sample."""
    layers = [each for each in model.modules() if each.training and getattr(each, "running_mean", None) is not None]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


class FirstNonfinite:
    """Watches the passes of a step for the first value that is NaN or infinite."""

    def __init__(self, replay: drawbar.Replay) -> None:
        run = replay.run
        self._roots = {"model": run.model} | {f"frozen.{name}": each for name, each in run.frozen.items()}
        self.fields = sorted({path for batch in replay.batches for path, leaf in leaves(batch) if _is_bad(leaf)})
        """Those of the batch that hold such a value."""
        self.found: dict[str, str] | None = None
        """The `module`, its `class`, and `what` of it had the value."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for path, root in self._roots.items():
                for name, module in root.named_modules(prefix=path):
                    hooks.enter_context(module.register_forward_hook(functools.partial(self._after_forward, name)))
                    for attribute, parameter in module.named_parameters(recurse=False):
                        if parameter.requires_grad:
                            note = functools.partial(self._note, name, module, f"the gradient of its {attribute}")
                            hooks.enter_context(parameter.register_hook(note))
            yield

    def _after_forward(self, name: str, module: nn.Module, _: object, output: Any) -> None:
        # Only NaN and +inf: a module may well give -inf, for a mask.
        for _path, leaf in leaves(dict(output) if isinstance(output, Mapping) else output):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                self._note(name, module, "its output", leaf.detach().clamp(min=0))
                if leaf.requires_grad and leaf.grad_fn:
                    note = functools.partial(self._note, name, module, "the gradient of its output")
                    leaf.register_hook(note)

    def _note(self, name: str, module: nn.Module, what: str, values: Tensor | None) -> None:
        if self.found is None and _is_bad(values):
            self.found = {"module": name, "class": type(module).__name__, "what": what}


def _is_bad(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return not bool((value.coalesce().values() if value.is_sparse else value).isfinite().all())
