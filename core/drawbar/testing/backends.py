"""The check of a backend."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from drawbar.base.loss import LossContext, LossResult
from drawbar.testing.defaults import network_with_spare, tiny, with_callback, with_training
from drawbar.testing.harness import harness_for
from drawbar.testing.rules import ContractViolation, reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S
from drawbar.testing.snapshots import flat
from drawbar.train.hookspecs import hookimpl
from drawbar.train.run import Run

_AVERAGING = (
    "wrap() gives every rank the weights of rank 0. Outside accumulating(), backward() leaves the mean of the ranks' "
    "gradients, and not their sum or a rank's own."
)


@reporting
def check_backend(
    backend: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A backend's collectives do what `drawbar.Backend` says, and it gives the gradient of a single process.

    Its ranks are processes with torchrun's variables, on loopback. A backend for one process needs `ranks=1`.
    """
    keys = {"model": tiny(network_by_rank)} | config | {"backend": backend}
    with harness_for("backend", "backend", keys, ranks, ignore, timeout_in_s) as harness:
        cases = {
            "With accumulation": (with_training(harness.keys, gradient_accumulation=2), _AVERAGING),
            "With one sample a step": (
                with_training(harness.keys, global_batch_size=1, gradient_accumulation=1),
                "A rank without samples still takes part in backward(), with a gradient of 0.",
            ),
        }
        if "loss" not in config:
            cases["With a loss that uses all_gather"] = (
                harness.keys | {"loss": NearOthers()},
                "In the backward pass, a rank's rows get the sum of all ranks' gradients for them.",
            )
        for about, (case, advice) in cases.items():
            single = harness.learned(harness.run(case | {"backend": None}))
            outcome = harness.run(with_callback(case, "collectives", _Collectives(ranks)), ranks)
            sides = {"in a single process": single, f"on {ranks} of its ranks": harness.learned(outcome)}
            require_same("A backend gives the single-process gradient", advice, sides, harness.tolerance, about)
        harness.check_resuming()
        harness.check_ranks(advice=_AVERAGING)


def network_by_rank() -> nn.Module:
    """Other ranks build other weights, which the backend must replace."""
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    return network_with_spare()


class NearOthers:
    """Draws each output to the mean of all in the step."""

    couples_samples = True

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor], context: LossContext) -> LossResult:
        outputs = model(batch["inputs"])
        errors = outputs + context.all_gather(outputs).mean(0) - batch["targets"]
        return LossResult(total=errors.square().sum(), weight=errors.numel())


class _Collectives:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    @hookimpl
    def on_train_start(self, run: Run) -> None:
        backend, rank, ranks = run._job.runner.mesh.backend, run.rank, range(self._ranks)
        if run.world_size != self._ranks:
            found = f"{self._ranks} processes were started, but world_size is {run.world_size}."
            raise ContractViolation("A backend joins the other ranks", found, "Read RANK and WORLD_SIZE in start().")

        def rows(rank: int) -> Tensor:
            return torch.arange(2.0 * rank + 2, device=run.device).reshape(-1, 2) + rank

        backend.broadcast(overwritten := [rows(rank)[:1], torch.tensor([rank + 5], device=run.device)])
        given = {
            "broadcast": overwritten,
            "all_reduce": backend.all_reduce(rows(rank)[0]),
            "all_gather": list(backend.all_gather(rows(rank))),
            "agree": list(backend.agree([rank, 1 - min(rank, 1), 0])),
            "exchange": list(backend.exchange(b"\0 " * rank)),
        }
        expected = {
            "broadcast": [rows(0), torch.tensor([5])],
            "all_reduce": sum(rows(each)[0] for each in ranks),
            "all_gather": [rows(each) for each in ranks],
            "agree": [ranks[-1], 1, 0],
            "exchange": [b"\0 " * each for each in ranks],
        }
        sides = {"by the protocol": flat(expected), f"on rank {rank}": flat(given)}
        require_same("The collectives do what drawbar.Backend says", "Ranks may give inputs of different sizes.", sides)
