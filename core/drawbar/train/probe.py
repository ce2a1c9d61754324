"""Runs a loss and its backward pass outside a step, leaving no trace in the run."""

from __future__ import annotations

import copy
import inspect
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from drawbar.base.codec import to_bytes
from drawbar.base.loss import nonzero
from drawbar.base.naming import buffers_of
from drawbar.base.reachable import attributes_of, reachable, restore_attributes
from drawbar.base.tensor_bytes import flat_bytes
from drawbar.base.tree import to_device
from drawbar.train.accumulator import number
from drawbar.train.model_runner import ModelRunner
from drawbar.train.run import Job

_SAMPLED = 4096  # elements of each parameter's gradient
_MAX_COPIED = 2**20  # elements of a tensor that a loss may change in place
_MAX_COPIED_WEIGHT = 2**14  # data-dependent initialization sets scales and biases
_WAIT_FOR_RANKS_IN_S, _WAIT_FOR_SHARDS_IN_S = 60, 10
_STUCK = "The other ranks did not meet this error, and were still waiting for this one."
_RANDOM = re.compile(r"rand|normal|bernoulli|uniform|multinomial|exponential|poisson|gamma|dirichlet")


class ProbeFailed(Exception):
    """The loss raised on some rank. All ranks raise this."""


def is_fatal(error: Exception) -> bool:
    """Whether `any_rank_failed` raised it. No further collective can work then, so the job must end."""
    return _STUCK in getattr(error, "__notes__", ())


def any_rank_failed(runner: ModelRunner, failure: Exception | None) -> bool:
    """After a forward pass that all ranks ran."""
    backend = runner.mesh.backend
    if failure is None:
        return bool(backend.agree([0])[0])
    met = threading.Event()

    def meet() -> None:
        with suppress(Exception):  # the others have ended, and `failure` is the error to report
            backend.agree([1])
            met.set()

    (waiting := threading.Thread(target=meet, daemon=True)).start()
    is_sharded = any(map(backend.shard_of, runner.model.parameters()))
    waiting.join(_WAIT_FOR_SHARDS_IN_S if is_sharded else _WAIT_FOR_RANKS_IN_S)
    if not met.is_set():
        failure.add_note(_STUCK)
        raise failure
    return True


class Measurement(NamedTuple):
    """What a step over some micro-batches would compute."""

    loss: float
    gradient: Tensor
    """A fixed sample of its elements."""
    magnitude: float
    """The sum of the micro-batches' gradient norms, which rounding errors are in proportion to."""
    draws: list[object]
    """For each micro-batch, what identifies its noise; `None` if it drew none."""
    statistics: list[bytes]
    """For each micro-batch, the floating-point state that it left in the loss."""


class LossProbe:
    """All ranks make the same calls with the same batches."""

    def __init__(self, job: Job, path: str, training: bool) -> None:
        """Layers with buffers, such as batch norm, are in eval mode even if `training`."""
        self._job, self._runner, self._path, self._training = job, job.runner, path, training
        self._parameters = list(job.runner.model.parameters())
        self.is_narrow = any(each.element_size() < 4 for each in self._parameters)
        """Whether anything was computed in fewer than 32 bits."""
        self.gathers = self.shuffles = False
        """Whether the loss has used other ranks' values, and whether it has paired samples at random."""

    def measure(self, batches: Sequence[tuple[Any, int]], seed: int) -> Measurement:
        """Each micro-batch, given with its size, starts from the same state and seed."""
        batches = [(to_device(data, self._runner.mesh.device), size) for data, size in batches]
        terms = None
        if weights_of := getattr(self._runner.losses[self._path], "term_weights", None):
            try:
                with without_trace(self._runner, seed):
                    given = [weights_of(data) for data, _ in batches]
            except Exception as error:
                raise ProbeFailed(repr(error)) from None
            terms = {name: nonzero(sum(number(each[name]) for each in given)) for name in given[0]}
        totals, weights, gradients, draws, statistics = zip(
            *[self._run(data, size, terms, seed) for data, size in batches], strict=True
        )
        weight = 1.0 if terms else sum(weights) or float("nan")
        magnitude = sum(float(each.norm()) for each in gradients) / weight
        return Measurement(
            sum(totals) / weight, torch.stack(gradients).sum(0) / weight, magnitude, list(draws), list(statistics)
        )

    def _run(self, data: Any, size: int, terms: Any, seed: int) -> tuple[float, float, Tensor, object, bytes]:
        runner, backend, failure = self._runner, self._runner.mesh.backend, None
        context = self._job.progress.step, self._training, self._job.fetcher.source, self._all_gather
        with without_trace(self._runner, seed), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            self._set_modes()
            before = self._generator_states()
            try:
                with (observer := _Observer()):
                    total, result = runner.run_loss(self._path, data, size, *context, term_weights=terms, probing=True)
            except Exception as error:
                failure = error
            if any_rank_failed(runner, failure):
                runner.abandon_backward()
                raise ProbeFailed(repr(failure))
            after = self._generator_states()
            try:
                backend.backward(total)
            except RuntimeError as error:  # such as no memory for two samples
                if runner.mesh.world_size > 1:
                    raise
                raise ProbeFailed(repr(error)) from None
            self.is_narrow |= observer.is_narrow
            self.gathers |= observer.communicates
            self.shuffles |= observer.shuffles
            draws = None if after == before else (after, observer.draws)
            gradient = torch.cat([self._sample_gradient(each) for each in self._parameters if each.requires_grad])
            return number(total), number(result.weight), gradient, draws, self._loss_statistics()

    def _all_gather(self, rows: Tensor) -> Tensor:
        self.gathers = True
        return rows

    def _set_modes(self) -> None:
        """Only the flags, since `eval()` may do more. cuDNN's RNNs need train mode, and checkpointing saves memory."""
        for _, module in reachable(self._runner.roots):
            if isinstance(module, nn.Module):
                is_needed = isinstance(module, nn.RNNBase) or vars(module).get("gradient_checkpointing") is True
                module.training &= is_needed or (self._training and not buffers_of(module))

    def _generator_states(self) -> bytes:
        (of_torch, of_numpy, of_python, _, on_device), own = self._runner.generators.snapshot()
        return to_bytes([of_torch, of_numpy, hash(of_python), on_device, [state for _, state in own]])

    def _sample_gradient(self, parameter: Tensor) -> Tensor:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        shard = self._runner.mesh.backend.shard_of(gradient)
        flat = (shard.local if shard else gradient.detach()).to_dense().flatten()
        sample = flat[:: len(flat) // _SAMPLED | 1].cpu()
        return (torch.view_as_real(sample).flatten() if sample.is_complex() else sample).double()

    def _loss_statistics(self) -> bytes:
        values: list[Any] = []
        for _, owner in reachable({"loss": self._runner.losses[self._path]}):
            values += (owner if isinstance(owner, dict) else attributes_of(owner)).values()
            values += owner.buffers(recurse=False) if isinstance(owner, nn.Module) else ()
        tensors = [each for each in values if type(each) is Tensor and _is_plain(each) and each.is_floating_point()]
        sums = [each.detach().float().sum() for each in tensors if each.numel() <= _MAX_COPIED]
        return to_bytes([each for each in values if isinstance(each, float)] + sums)


@contextmanager
def without_trace(runner: ModelRunner, seed: int) -> Iterator[None]:
    """Inside, the loss and its backward pass may run with that seed. Afterwards no parameter has a gradient."""
    with runner.generators.seeded(seed), runner.buffers.preserved(), ExitStack() as undo:
        for _, value in reachable(runner.roots):
            _preserve(value, undo)
        for parameter in runner.model.parameters():
            undo.callback(setattr, parameter, "grad", None)
            parameter.grad = None
        yield


class _Observer(TorchFunctionMode):
    """Notes what a loss does, and keeps batch norm from mixing samples even if it has no running statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.is_narrow = self.communicates = self.shuffles = False
        self.draws: list[object] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is nn.functional.batch_norm:
            like = args[0] if kwargs["weight"] is None else kwargs["weight"]
            ones = like.new_ones(args[0].shape[1])
            args, kwargs = (args[0], ones * 0, ones), kwargs | {"training": False}
        result = func(*args, **kwargs)
        self.communicates |= name in ("all_reduce", "all_gather")
        self.shuffles |= name == "randperm"
        if isinstance(result, Tensor):
            self.is_narrow |= result.dtype in (torch.float16, torch.bfloat16)
            if _RANDOM.search(name):
                self.draws.append(result.shape)
        return result


def _preserve(value: Any, undo: ExitStack) -> None:
    """Have `undo` put back what `value` itself holds. Its members are preserved on their own."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.numel() <= _MAX_COPIED and not value.requires_grad:
            _preserve_tensor(value, undo)
    elif isinstance(value, np.ndarray):
        if value.size <= _MAX_COPIED and value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, dict | set | list | deque):
        if len(value) <= _MAX_COPIED:
            undo.callback(_refill, value, copy.copy(value))
    else:
        undo.callback(restore_attributes, value, attributes_of(value))
    if isinstance(value, nn.Module):
        undo.callback(setattr, value, "training", value.training)
        undo.callback(_refill, buffers_of(value), dict(buffers_of(value)))
        for parameter in value.parameters(recurse=False):
            if parameter.numel() <= _MAX_COPIED_WEIGHT or getattr(value, "max_norm", None):
                _preserve_tensor(parameter, undo)
    for cell in (value.__closure__ or ()) if inspect.isfunction(value) else ():
        with suppress(ValueError):  # it has no value yet
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)


def _preserve_tensor(tensor: Tensor, undo: ExitStack) -> None:
    def restore(values: Tensor) -> None:
        # Data may be mapped read-only, so it is written only if it has changed.
        if isinstance(tensor, nn.Parameter) or not torch.equal(flat_bytes(tensor), flat_bytes(values)):
            tensor.data.copy_(values)

    if _is_plain(tensor) and tensor.is_contiguous() and not tensor.is_inference():
        undo.callback(restore, tensor.detach().clone())


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _refill(container: Any, saved: Any) -> None:
    def identities(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    if identities(container) != identities(saved):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)
