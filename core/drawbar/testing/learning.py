"""The checks of a model and of a loss."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base.errors import abridge
from drawbar.base.loss import LossResult
from drawbar.base.tree import leaves
from drawbar.data.plan import Cursor
from drawbar.jobs.additivity import LOSS_ADVICE, compare_split, means_of
from drawbar.testing.defaults import tiny, with_training
from drawbar.testing.harness import Harness, harness_for
from drawbar.testing.rules import ContractViolation, reporting
from drawbar.testing.running import TIMEOUT_IN_S
from drawbar.train.accumulator import number
from drawbar.train.loop import Loop
from drawbar.train.model_runner import MAIN_LOSS

_SAMPLES = 24
_MAX_NOISE = 4  # a mean that is taken for a sum is off by a factor of _SAMPLES


@reporting
def check_model(
    model: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A model registers all of its layers, keeps its samples apart in eval mode, resumes, and trains on several ranks.

    Without a `loss`, it is called with `batch["inputs"]` and may return any tensors.
    """
    keys = {"loss": tiny(shrink_outputs), "optimizer": {"use": "sgd", "lr": 0.01}} | config | {"model": model}
    with harness_for("model", "model", keys, ranks, ignore, timeout_in_s) as harness:
        with harness.loop() as loop:
            if hidden := list(_unregistered(loop.job.runner.model)):
                raise ContractViolation(
                    "Every layer is registered, so that it is trained and saved",
                    f"These are not among the model's parameters: {abridge(hidden)}",
                    "Hold layers in an nn.ModuleList or nn.ModuleDict, and not in a plain list or dict.",
                )
            if found := compare_split(loop)[1]:
                raise ContractViolation(
                    "In eval mode, a sample's output does not depend on the others in its batch",
                    "\n".join(found),
                    "Look for a mean, softmax or reshape over the first dimension, in the model or in the loss.",
                )
        harness.check_resuming()
        harness.check_ranks()


@reporting
def check_loss(
    loss: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A loss and its metrics add up over a split batch, stay finite on a masked one, resume, and fit several ranks.

    In `train_data` of your own, have a fully masked sample among the first 24 if there can be such.
    """
    with harness_for("loss", "loss", config | {"loss": loss}, ranks, ignore, timeout_in_s) as harness:
        _check_sums(harness)
        harness.check_resuming()
        harness.check_ranks(
            advice=f"A loss that compares samples gets the others' from context.all_gather. {LOSS_ADVICE}"
        )


def shrink_outputs(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    outputs = [leaf for _, leaf in leaves(model(batch["inputs"])) if isinstance(leaf, Tensor)]
    return torch.stack([(each.float() - 1).square().mean() for each in outputs if each.is_floating_point()]).sum()


def _check_sums(harness: Harness) -> None:
    rule = "A loss and its metrics add up over a split batch"
    with harness.loop(with_training(harness.keys, global_batch_size=_SAMPLES, gradient_accumulation=1)) as loop:
        if getattr(loop.job.runner.losses[MAIN_LOSS], "couples_samples", False):
            return
        if any(each.iterable for each in loop.loader.planner.sources.values()):
            raise ContractViolation(
                rule, "An iterable source cannot be split.", "Give the check train_data with __getitem__."
            )
        if found := compare_split(loop)[1]:
            raise ContractViolation(rule, "\n".join(found), "Each metric is a sum, with the weight that it sums over.")
        planned = loop.loader.planner.plan(Cursor(0, {}))
        assert planned is not None
        singles = [planned[0].select(slice(slot, slot + 1)) for slot in range(_SAMPLES)]
        with loop.job.runner.evaluating(0):
            totals = [_check_finite(loop, single) for single in singles]
            whole, apart = (means_of(loop.job, parts).get("loss", math.nan) for parts in ([planned[0]], singles))
        # All that can be asked of a loss that draws noise.
        if min(totals) >= 0 and max(whole, apart) > _MAX_NOISE * min(whole, apart):
            raise ContractViolation(
                rule, f"The loss is {whole:.6g} whole, and {apart:.6g} sample by sample.", LOSS_ADVICE
            )


def _check_finite(loop: Loop, single: Any) -> float:
    """Runs the loss on one sample, as on a rank that has no other, and gives its total."""
    job = loop.job
    if not (part := job.fetcher.workers.submit("read", single)()).size:
        return 0.0
    [(path, _, index)] = single.rows()
    loop.optimizers.zero_grad()
    with torch.enable_grad():
        total, result = job.runner.run_loss(
            MAIN_LOSS, job.fetcher.on_device(part), 1, 0, False, job.fetcher.sources[path].name
        )
        job.runner.mesh.backend.backward(total)
    values = {"the loss": total, **_metrics_of(result)}
    values |= {f"the gradient of {name}": p.grad for name, p in job.run.parameters().items() if p.grad is not None}
    if nonfinite := [name for name, value in values.items() if not torch.as_tensor(value).to_dense().isfinite().all()]:
        raise ContractViolation(
            "A loss and its gradient are finite, also if a batch is fully masked",
            f"On sample {index} alone, which has the weight {number(result.weight):g}, {nonfinite[0]} is not finite.",
            "Return the sum and do not divide by the count. Mask values before an operation that may give NaN.",
        )
    return number(total)


def _metrics_of(result: LossResult) -> dict[str, Any]:
    return {f"the metric '{name}'": v[0] if isinstance(v, tuple) else v for name, v in result.metrics.items()}


def _unregistered(model: nn.Module) -> Iterator[str]:
    known = set(model.parameters())
    for path, module in model.named_modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, list | tuple | dict)}
        for name, leaf in leaves(held, path):
            parameters = leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
            if any(isinstance(each, nn.Parameter) and each.requires_grad and each not in known for each in parameters):
                yield name
