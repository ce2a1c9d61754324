"""`compile: step`: refuses what one graph cannot do, and runs that graph in place of the standard rule."""

from __future__ import annotations

import importlib
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from drawbar.base.errors import ConfigError
from drawbar.base.loss import LossResult, nonzero
from drawbar.base.protocols import LossScaler
from drawbar.base.tree import copied
from drawbar.data.loader import Batch
from drawbar.optim.traced import TracedOptimizers, can_trace, hook_table
from drawbar.train.accumulator import number
from drawbar.train.model_runner import MAIN_LOSS
from drawbar.train.probe import without_trace
from drawbar.train.scalars import reads_on_host
from drawbar.train.step import BackwardPass, StepRecord, StepSetup, UpdateRule, require_no_weight, standard
from drawbar.train.step_graph import Layout, StepGraph

_KEY = "training.compile"
_INSTEAD = "`compile: true` compiles the loss and the model, and allows that."
_NO_RECOMPUTING = "it has activation checkpointing, or other hooks on saved tensors."
_HOOKS_IN_STEP = ("on_batch_end", "on_before_optimizer_step", "on_gradient_norm")
_CONSTANT = re.compile(
    r"^(states|optimizers|options)\b|G\['(__import_(torch|drawbar)(_dot_\w+)?|(?!__import_)\w+)'\]|__import__\('torch'\)"
)


class CompiledStep:
    def __init__(self, setup: StepSetup, rule: UpdateRule, scaler: LossScaler | None) -> None:
        if obstacle := _obstacle(setup, rule, scaler):
            raise ConfigError(f"cannot be `step` {obstacle}. {_INSTEAD}", _KEY)
        self._setup, self._job, self._runner = setup, setup.job, setup.job.runner
        self._on_host = reads_on_host(self._runner.mesh.device)
        self._graphs: dict[tuple[bool, ...], Callable[..., Any]] = {}
        self._error: Exception | None = None

    def run(self, batch: Batch, record: StepRecord) -> bool:
        """False for a batch that is left to the eager step: a short one, which would need a graph of its own."""
        job, runner, (part,) = self._job, self._runner, batch.parts
        # Even a dynamic graph takes a size of 1 for a constant.
        if part.dropped or part.size < min(job.config.training.largest_batch_size, 2):
            return False
        if (has_varied := runner.shapes.has_varied(f"step {batch.source}", part.data, unless_short=True)) is None:
            return False
        if not self._graphs:
            self._begin()
        if any(self._parameter_hooks):
            raise ConfigError(f"cannot be `step` with a gradient hook on a parameter. {_INSTEAD}", _KEY)
        self._current = data, size = job.fetcher.on_device(part), part.size
        context = runner.context_for(MAIN_LOSS, size, job.progress.step, True, batch.source)
        traced = None if any(self._optimizer_hooks) else self._traced
        # `context.step` is a number, for each value of which a static graph would be compiled anew.
        graph = self._compiled(has_varied or context is not None, traced is not None)
        arguments = (traced, traced.states(), traced.options()) if traced else (None, [], None)
        try:
            # torch.func turns those hooks off, and after a failed trace it would leave them so.
            with torch.no_grad(), disable_saved_tensors_hooks(_NO_RECOMPUTING):
                logged, layout, gradients = graph(self._graph, data, size, context, *arguments)
        except Exception as error:
            raise self._explained(error) from None
        values = logged.tolist() if self._on_host or gradients else logged.unbind()
        total, weight, norm, skipped, held = values[:5]
        if isinstance(weight, float) and weight < 0:
            raise ConfigError(f"gave the weight {weight:g}, but a weight cannot be negative", MAIN_LOSS)
        if gradients and not held:
            self._step_eagerly(gradients)
        if not self._setup.skips_on_device:
            skipped = number(skipped)
        result = _result(total, weight, layout, values[5:])
        record.passes[MAIN_LOSS] = BackwardPass(total / nonzero(weight), weight, [result])
        record.applies.append((norm, skipped != 0))
        return True

    def _begin(self) -> None:
        """At the first step, since loading a checkpoint may build the optimizers anew."""
        optimizers, max_norm = self._setup.optimizers, self._job.config.training.max_grad_norm
        optimizers.zero_grad()
        self._graph = StepGraph(self._runner, optimizers.parameters, max_norm, self._find_reached)
        self._traced = TracedOptimizers(optimizers, self._runner.mesh.device) if can_trace(optimizers) else None
        self._parameter_hooks = [
            hook_table(register)
            for each in optimizers.parameters
            if each.requires_grad
            for register in (each.register_hook, each.register_post_accumulate_grad_hook)
        ]
        self._optimizer_hooks = [
            hook_table(register)
            for each in optimizers.optimizers
            for register in (each.register_step_pre_hook, each.register_step_post_hook)
        ]
        self._module_hooks = [
            hook_table(register)
            for each in [*self._graph.modules(), *(m for root in self._runner.frozen.values() for m in root.modules())]
            if not isinstance(each, torch.jit.ScriptModule)
            for register in (each.register_forward_pre_hook, each.register_forward_hook)
        ]

    def _compiled(self, dynamic: bool, traces_optimizers: bool) -> Callable[..., Any]:
        """torch would not notice a module's first hook."""
        if (key := (dynamic, traces_optimizers, *map(bool, self._module_hooks))) not in self._graphs:
            # torch keeps a few graphs for each code object, which all trainers of a process would have to share.
            own = types.FunctionType(StepGraph.step.__code__.replace(), StepGraph.step.__globals__)
            options: dict[str, Any] = {
                "cpp_wrapper": _can_build_wrapper(self._runner.mesh.device),
                "guard_filter_fn": _needed_guards,
            }
            self._graphs[key] = torch.compile(own, fullgraph=True, dynamic=dynamic, options=options)
        return self._graphs[key]

    def _find_reached(self) -> tuple[int, ...]:
        """An eager pass. torch.func gives an unused parameter zeros, with which its optimizer would move it."""
        job, (data, size), optimizers = self._job, self._current, self._setup.optimizers
        context = job.progress.step, True, job.fetcher.source
        try:
            with without_trace(self._runner, seed=0), torch.enable_grad():
                total, result = self._runner.run_loss(MAIN_LOSS, copied(data), size, *context)
                if not total.requires_grad:
                    require_no_weight(result, optimizers.select(), MAIN_LOSS)
                trained = {slot: each for slot, each in enumerate(optimizers.parameters) if each.requires_grad}
                copies = {slot: each.detach().requires_grad_() for slot, each in trained.items()}
                given = self._runner.context_for(MAIN_LOSS, size, *context)
                self._runner.mesh.backend.backward(self._graph.call_with(copies, copied(data), size, given)[0].total)
                if any(each.grad is not None for each in trained.values()):
                    message = "while the loss or the model keeps a parameter in a list or a variable of its own"
                    raise ConfigError(f"cannot be `step` {message}. Read it from its module each time.", _KEY)
                return tuple(slot for slot, each in copies.items() if each.grad is not None)
        except Exception as error:
            self._error = error
            raise

    def _step_eagerly(self, gradients: dict[int, Tensor]) -> None:
        optimizers = self._setup.optimizers
        for slot, gradient in gradients.items():
            parameter = optimizers.parameters[slot]
            parameter.grad = torch.empty_like(parameter).copy_(gradient)  # fused kernels need the same strides
        optimizers.step()
        optimizers.zero_grad()

    def _explained(self, error: Exception) -> Exception:
        """The loss's own error as it is, and the compiler's as a refusal."""
        if _NO_RECOMPUTING in str(self._error):
            cause = _NO_RECOMPUTING
        elif self._error or not (type(error).__module__.startswith("torch._") or "torch.func" in str(error)):
            return self._error or error
        elif "recompile" in type(error).__name__.lower():
            cause = "Python values that the step reads keep changing, and each needs a new graph. Keep them in tensors."
        else:
            lines = str(error).strip().splitlines()
            place = [line.strip() for line in lines if line.lstrip().startswith('File "') and "/torch/" not in line]
            cause = f"{lines[0][:300].rstrip('.')}{f' ({place[-1]})' if place else ''}."
        return ConfigError(f"the step cannot be one graph: {cause} {_INSTEAD}", _KEY)


def _obstacle(setup: StepSetup, rule: UpdateRule, scaler: LossScaler | None) -> str | None:
    job, training = setup.job, setup.job.config.training
    if rule is not standard:
        return "with an `update` rule other than `standard`"
    for name in filter(job.hooks.implemented.__contains__, _HOOKS_IN_STEP):
        owner = job.hooks.implemented[name].get_hookimpls()[-1].plugin_name
        return f"with {owner}, whose hook {name} runs inside the step"
    obstacles = {
        "on several ranks": job.runner.mesh.world_size > 1,
        "under a backend that wraps the model": job.runner.is_wrapped,
        "with gradient_accumulation": training.gradient_accumulation > 1,
        "with micro_batch_size": training.micro_batch_size,
        "with a precision that scales the loss": scaler,
        "with sparse gradients": setup.sparse,
    }
    return next((what for what, applies in obstacles.items() if applies), None)


def _can_build_wrapper(device: torch.device) -> bool:
    """On CUDA the C++ wrapper needs the toolkit's headers, which pip's torch does not bring."""
    return device.type != "cuda" or importlib.import_module("torch.utils.cpp_extension").CUDA_HOME is not None


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    """Checking torch's own functions and the optimizer's state before each step takes longer than a small graph."""
    return [not _CONSTANT.search(guard.name) for guard in guards]


def _result(total: Any, weight: Any, layout: Layout, values: Any) -> LossResult:
    if not layout:
        return LossResult(total=total, weight=weight)
    pairs = dict(zip(layout, zip(values[::2], values[1::2], strict=True), strict=True))
    metrics, terms = ({name: pair for (name, kind), pair in pairs.items() if kind == each} for each in (False, True))
    return LossResult(total=total, weight=weight, metrics=metrics, terms=terms)
