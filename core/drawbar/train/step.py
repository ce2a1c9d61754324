"""`Step`, what an update rule works with. The rule decides the passes, and `Step` keeps each of them right."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import torch
from torch import Tensor, nn

from drawbar.base.errors import ConfigError, suggest
from drawbar.base.loss import LossResult, Number, nonzero
from drawbar.optim.container import Optimizers
from drawbar.optim.selection import GroupNames, Selection
from drawbar.train.accumulator import for_logging, number
from drawbar.train.buffers import Backup
from drawbar.train.gradients import Gradients, gradients_of
from drawbar.train.model_runner import MAIN_LOSS, detached
from drawbar.train.ordered_gradients import OrderedGradients, OrderedSums
from drawbar.train.passes import MicroBatch, Passes, StepData
from drawbar.train.run import Job, Run
from drawbar.train.scalars import StepScalars, is_nonfinite

T = TypeVar("T")


class UpdateRule(Protocol):
    """Decides a step's passes, by calling `step.backward` and `step.apply`.

    Optional members:

    - `single_pass = True`: it runs one loss once, so nothing needs to be kept for a replay.
    - `joins_micro_batches = True`: a loss that couples samples sees the whole batch, so accumulation is allowed.
    """

    def __call__(self, step: Step, /) -> None: ...


def standard(step: Step) -> None:
    """One backward pass of `loss`, and one step of every optimizer."""
    step.backward()
    step.apply()


standard.single_pass = True  # type: ignore[attr-defined]


class StepSetup(NamedTuple):
    """What all steps of a job share."""

    job: Job
    optimizers: Optimizers
    scalars: StepScalars
    gradients: Gradients
    single_pass: bool
    skips_on_device: bool
    """Whether optimizers that honour `found_inf` may be told to skip without the host reading the flag."""
    overflows: Callable[[], Number] | None
    """Whether the scaled gradient would have overflowed, had the batch not been split."""
    sparse: set[Tensor]
    """The parameters whose gradients are sparse."""
    refusals: dict[str, Exception]
    """For the losses that may not be trained on."""


class BackwardPass(NamedTuple):
    """`loss` and `weight` are over all ranks. `results` are those of this rank's micro-batches."""

    loss: Number
    weight: Number
    results: list[LossResult]


@attrs.define
class StepRecord:
    """What a rule did: the first backward pass of each loss, and each `apply`'s gradient norm and skip."""

    passes: dict[str, BackwardPass] = attrs.Factory(dict)
    applies: list[tuple[Number, Tensor | bool]] = attrs.Factory(list)
    skipped_on_request: bool = False


class _NoUpdate(Exception):
    """Leaves an optimizer's `step` from inside its closure."""


class Step:
    """One training step. Every rank must make the same calls in the same order.

    Numbers come back as floats on the CPU, and as tensors on an accelerator, where reading one waits for the device.
    """

    def __init__(self, setup: StepSetup, data: StepData, scale: Tensor | None, record: StepRecord) -> None:
        self._setup, self._job, self._data, self._scale, self._record = setup, setup.job, data, scale, record
        self._passes: dict[str, Passes] = {}
        self._nonfinite: dict[str, Tensor | bool] = {}  # for each group that has a gradient, of the pass that gave it
        self._applied: set[str] = set()
        self._weightless: dict[str, Tensor | bool] = {}  # for each group, of all passes since its last update
        self._backup: Backup | None = None  # the buffers that a skip goes back to
        self._needs_backup = True
        self._latest_loss: Number = 0.0

    @property
    def number(self) -> int:
        """This step, counted from 1."""
        return self._job.progress.step + 1

    @property
    def model(self) -> nn.Module:
        """Unwrapped."""
        return self._job.runner.model

    @property
    def run(self) -> Run:
        """The view that hooks get, for instance to `record` a metric."""
        return self._job.run

    def parameters(self, groups: GroupNames = None) -> list[Tensor]:
        """The trainable parameters of these `optimizer.groups`, by default all. Under fsdp they are DTensors."""
        return [each for each in self._setup.optimizers.select(groups).parameters if each.requires_grad]

    def backward(
        self,
        loss: str = MAIN_LOSS,
        groups: GroupNames = None,
        forward: Callable[[MicroBatch], Tensor] = MicroBatch.loss,
    ) -> Number:
        """Run `loss` over the whole batch, replace the `.grad` of `groups` with its gradient, and return its mean.

        Other groups are frozen meanwhile, and keep their `.grad`. A later pass of one loss draws the first one's noise
        and moves no buffers. `forward` gives the sum to differentiate for a micro-batch, by calling its `loss()`.
        """
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.backward(loss, groups, forward)
        setup, selection = self._setup, self._setup.optimizers.select(groups)
        done, nonfinite, weightless = selection.alone(self._backward, loss, selection, forward)
        if not setup.single_pass:  # a backend may reuse a gradient's memory in the next pass
            for parameter in selection.parameters:
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        for name in selection.names:
            self._nonfinite[name] = nonfinite
            self._applied.discard(name)
            self._weightless[name] = self._weightless[name] & weightless if name in self._weightless else weightless
        self._latest_loss = done.loss
        return done.loss

    def apply(self, groups: GroupNames = None, closure: Callable[[], Any] | None = None) -> None:
        """Check, clip and step these groups alone. If anything is not finite, they and the buffers stay as they were.

        So they do if the batch had no weight, but that does not count as a skip.
        `closure` goes to the optimizer's `step`. It calls `backward`, and each gradient is checked and clipped.
        """
        selection, runner = self._setup.optimizers.select(groups), self._job.runner
        if closure is None:
            norm, skipped, held = selection.alone(self._step, selection)
        else:
            norm, skipped, held = selection.alone(self._step_with_closure, selection, closure)
        if self._backup and held is not False:
            self._backup.restore(only_if=held if isinstance(held, Tensor) else None)
        if runner.mesh.world_size > 1 and self._data.shares is None:
            runner.buffers.synchronize()
        for name in selection.names:
            self._weightless.pop(name, None)
        self._needs_backup = True
        self._applied.update(selection.names)
        self._record.applies.append((norm, skipped))

    def forward(self, function: Callable[[MicroBatch], T], loss: str = MAIN_LOSS) -> list[T]:
        """A pass of `loss` that leaves `.grad` alone: call `function` on each of this rank's micro-batches.

        It has the noise of every other pass of that loss. Run it under `torch.no_grad()` unless it needs a graph.
        """
        if not torch.is_grad_enabled():
            return self._begin_pass(loss).run(function, sync=None)
        returned = self._begin_pass(loss).run(function, sync=False)
        self._job.runner.abandon_backward()
        return returned

    def sum(
        self, function: Callable[[MicroBatch], Sequence[Tensor | None]], like: Sequence[Tensor], loss: str = MAIN_LOSS
    ) -> list[Tensor]:
        """As `forward`, but it adds up what `function` returns over all micro-batches of all ranks.

        That is a tensor, or `None` for zeros, for each of `like`. `training.deterministic` fixes the order of the sum.
        """
        shares, parts = self._data.shares, self._data.parts
        if shares is not None and self._data.order is not None:
            ordered = OrderedSums(self._job.runner.mesh, shares, like)

            def add_in_order(batch: MicroBatch) -> None:
                terms = function(batch)
                if batch.size:
                    with torch.no_grad():
                        ordered.add(parts[batch.index][2], terms)

            self.forward(add_in_order, loss)
            return ordered.totals()
        totals = [torch.zeros_like(each) for each in like]

        def add(batch: MicroBatch) -> None:
            for total, term in zip(totals, function(batch), strict=True):
                if batch.size and term is not None:
                    total += term.detach()

        self.forward(add, loss)
        return [self.all_reduce(total) for total in totals]

    def norm(self, tensors: Iterable[Tensor]) -> Number:
        """The L2 norm of tensors that are laid out like parameters, such as gradients, over all of their shards."""
        return self._setup.gradients.norm([each.coalesce().values() if each.is_sparse else each for each in tensors])

    def all_gather(self, rows: Tensor) -> list[Tensor]:
        """Every data rank's tensor, detached, in order of `run.data_rank`. Their first dimensions may differ."""
        return self._job.runner.mesh.backend.all_gather(rows.detach())

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum of a tensor over the data ranks."""
        return self._job.runner.mesh.backend.all_reduce(values.detach().clone())

    def _begin_pass(self, loss: str) -> Passes:
        setup, runner, path = self._setup, self._job.runner, loss if loss == MAIN_LOSS else f"losses.{loss}"
        if setup.single_pass and self._passes:
            raise ConfigError("sets single_pass, but runs a second pass in one step", "update")
        if path not in runner.losses:
            message = f"runs the loss '{loss}', which is not defined. {suggest(loss, self.run.losses)}"
            raise ConfigError(message, "update")
        if path in setup.refusals:
            raise setup.refusals[path]
        if self._needs_backup:
            self._backup, self._needs_backup = runner.buffers.backup(), False
        if path not in self._passes:
            self._passes[path] = Passes(self._job, setup.scalars, path, self._data, setup.single_pass)
        return self._passes[path]

    def _backward(
        self, loss: str, selection: Selection, forward: Callable[[MicroBatch], Tensor]
    ) -> tuple[BackwardPass, Tensor | bool, Tensor | bool]:
        """Leave the whole batch's gradient. Also say whether anything is not finite, and whether it has no weight."""
        if self._passes:
            self._setup.optimizers.zero_grad()
        passes = self._begin_pass(loss)
        job, scalars, gradients, scale = self._job, self._setup.scalars, self._setup.gradients, self._scale
        mesh, is_first = job.runner.mesh, passes.path not in self._record.passes
        (parts, shares, order), ordered = self._data, None
        if shares is not None and order is not None and not gradients.sharded and mesh.tensor_size == 1:
            ordered = OrderedGradients(mesh, shares, selection.parameters, self._setup.sparse)
        rows: dict[int, list[Number]] = {}  # the loss, the weight and the faults of each micro-batch
        unused: set[Tensor] | None = None
        results: list[LossResult] = []

        def run(batch: MicroBatch) -> None:
            nonlocal unused
            objective, result = forward(batch), batch.result
            if result is None or batch.total is None:
                raise ConfigError(
                    "gave step.backward a `forward` that does not call the micro-batch's loss()", "update"
                )
            if not objective.requires_grad:
                require_no_weight(result, selection, passes.path)
            factor = scale if batch.size else 0.0
            unreached = mesh.backend.backward(objective if factor is None else objective * factor)
            if ordered:
                ordered.take(parts[batch.index][2] if batch.size else None)
            if not batch.size:
                return
            if objective.requires_grad:
                unused = set(unreached) if unused is None else unused.intersection(unreached)
            rows[parts[batch.index][2]] = [scalars.value(batch.total), scalars.value(result.weight), 0.0]
            results.append(for_logging(result))
            if is_first and "on_batch_end" in job.hooks.implemented:
                job.hooks.call("on_batch_end", run=job.run, batch=parts[batch.index][0], result=detached(result))

        passes.run(run, sync=ordered is None)
        if ordered:
            ordered.finish()
            unused = None if unused is None else ordered.unused
        faults: Number = self._backup.became_nonfinite() if self._backup else 0
        if self._setup.overflows:
            faults = faults + self._setup.overflows()
        if mesh.tensor_size > 1 and (self._backup or self._setup.overflows):  # each rank has looked at its own part
            faults = scalars.sum_over_shards(faults)
        rows.setdefault(next(iter(rows), 0), [0.0, 0.0, 0.0])[2] = faults
        total, weight, faults = gradients.all_reduce(selection.parameters, unused, rows, order)
        weightless = (passes.term_weight if passes.has_terms else weight) == 0
        weight = 1.0 if passes.has_terms else weight  # terms were divided by their own weights
        if isinstance(weight, float) and -math.inf < weight < 0:
            raise ConfigError(f"gave the weight {weight:g}, but a weight cannot be negative", passes.path)
        divisor = nonzero(weight)
        factor = (1 if ordered else mesh.data_size) / divisor  # backends average over ranks, and the loss was a sum
        gradients.scale(selection.parameters, factor if scale is None else factor / scalars.value(scale))
        done = BackwardPass(total / divisor, weight, results)
        self._record.passes.setdefault(passes.path, done)
        return done, is_nonfinite(total + weight) | (faults != 0), weightless

    def _step(self, selection: Selection) -> tuple[Number, Tensor | bool, Tensor | bool]:
        """The gradient's norm, whether the update was skipped, and whether nothing moved."""
        optimizers = self._setup.optimizers
        norm, skipped = self._check_and_clip(selection, call_hook=True)
        held = skipped | self._has_no_weight(selection)
        if "on_gradient_norm" in self._job.hooks.implemented and self._skip_is_requested(selection, norm):
            held = held | True
        if not (self._setup.skips_on_device and optimizers.honour_found_inf):
            flags = int(held + 2 * skipped)  # one read from the device
            held, skipped = flags > 0, flags > 1
        if held is not True:
            optimizers.step(selection, found_inf=held.float() if isinstance(held, Tensor) else None)
        return norm, skipped, held

    def _has_no_weight(self, selection: Selection) -> Tensor | bool:
        weightless = self._weightless.get(selection.names[0], False)
        for name in selection.names[1:]:
            weightless = weightless & self._weightless.get(name, False)
        return weightless

    def _skip_is_requested(self, selection: Selection, norm: Number) -> bool:
        job = self._job
        job.requests.skip = False
        job.hooks.call("on_gradient_norm", run=job.run, groups=selection.names, loss=self._latest_loss, grad_norm=norm)
        requested = bool(job.runner.mesh.backend.agree([job.requests.skip])[0])
        self._record.skipped_on_request |= requested
        return requested

    def _check_and_clip(self, selection: Selection, call_hook: bool) -> tuple[Number, Tensor | bool]:
        """The gradient's norm before clipping, and whether to skip."""
        job, gradients = self._job, self._setup.gradients
        for name in selection.names:
            # A rule may have set a gradient by hand.
            if name in self._applied or not (name in self._nonfinite or gradients_of(self.parameters(name))):
                advice = "Call step.backward for it first, or leave it out of `groups`."
                raise ConfigError(f"applies the group '{name}' without a new gradient. {advice}", "update")
        if call_hook and "on_before_optimizer_step" in job.hooks.implemented:
            job.hooks.call("on_before_optimizer_step", run=job.run)
        if not (tensors := gradients_of(selection.parameters)) and selection.others:
            raise ConfigError(f"applies {list(selection.names)}, but the loss gave them no gradient", "update")
        norm = gradients.norm(tensors)
        if (max_norm := job.config.training.max_grad_norm) is not None:
            gradients.clip(selection.parameters, norm, max_norm)
        skipped, seen = is_nonfinite(norm), None
        for name in selection.names:
            if (flag := self._nonfinite.get(name, seen)) is not seen and flag is not None:  # groups of a pass share one
                skipped, seen = skipped | flag, flag
        return norm, skipped

    def _step_with_closure(self, selection: Selection, closure: Callable[[], Any]) -> tuple[Number, bool, bool]:
        norms: list[Number] = []

        def checked() -> Any:
            loss = closure()
            norm, skipped = self._check_and_clip(selection, call_hook=not norms)
            norms.append(norm)
            if skipped | self._has_no_weight(selection):
                raise _NoUpdate(bool(skipped))
            is_watched = len(norms) == 1 and "on_gradient_norm" in self._job.hooks.implemented
            if is_watched and self._skip_is_requested(selection, norm):
                raise _NoUpdate(False)
            return loss

        try:
            with self._setup.optimizers.undone_on_error(selection):
                self._setup.optimizers.step(selection, closure=checked)
        except _NoUpdate as stop:
            return norms[0], stop.args[0], True
        if not norms:
            raise ConfigError("passes a closure, but the optimizer never calls it", "update")
        return norms[0], False, False


def require_no_weight(result: LossResult, selection: Selection, path: str) -> None:
    """A loss may return a constant only for a fully masked batch."""
    if any(map(number, [weight for _, weight in result.terms.values()] or [result.weight])):
        whose = f"the parameters of {list(selection.names)}" if selection.others else "the model's trainable parameters"
        raise ConfigError(f"does not depend on {whose}. Is it detached?", path)
