"""How fast training goes."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import attrs
import torch
from torch import Tensor

import drawbar
from drawbar_callbacks.common import has_named_losses, refuse_both, require_positive


@attrs.define(kw_only=True, eq=False, slots=False)
class Speed:
    """Logs step time and samples a second over all ranks; also tokens, FLOPs and utilization if it can count them.

    Tokens are the elements of the batch's `token_field` that differ from `padding`, or else `tokens_per_sample`.
    `flops_per_sample` or `flops_per_token` cover the forward and backward pass. `peak_flops` is what one rank's device
    can do in a second.
    """

    only_observes = True

    token_field: drawbar.Field | None = None
    padding: int | None = None
    tokens_per_sample: float | None = None
    flops_per_sample: float | None = None
    flops_per_token: float | None = None
    peak_flops: float | None = None

    def __attrs_post_init__(self) -> None:
        require_positive(self, "tokens_per_sample", "flops_per_sample", "flops_per_token", "peak_flops")
        refuse_both(self, "token_field", "tokens_per_sample")
        refuse_both(self, "flops_per_sample", "flops_per_token")
        if self.padding is not None and self.token_field is None:
            raise drawbar.ConfigError("has no effect without token_field", "padding")
        if self.flops_per_token and self.token_field is None and not self.tokens_per_sample:
            raise drawbar.ConfigError("needs token_field or tokens_per_sample", "flops_per_token")
        if self.peak_flops and not (self.flops_per_sample or self.flops_per_token):
            raise drawbar.ConfigError("needs flops_per_sample or flops_per_token", "peak_flops")
        self._tokens: Tensor | float = 0
        self._counted: list[Tensor] = []

    @drawbar.hookimpl
    def on_step_start(self) -> None:
        self._tokens, self._counted = 0, []

    @drawbar.hookimpl
    def on_batch_end(self, run: drawbar.Run, batch: Any) -> None:
        if self.token_field is None:
            return
        tokens = drawbar.get_field(batch, self.token_field, "token_field")
        if not isinstance(tokens, Tensor):
            raise drawbar.ConfigError(f"must name a tensor, not a {type(tokens).__name__}", "token_field")
        if has_named_losses(run):  # each of them passes over the same micro-batches
            if any(tokens is each for each in self._counted):
                return
            self._counted.append(tokens)
        self._tokens += tokens.numel() if self.padding is None else (tokens != self.padding).sum()

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        seconds, samples = run.timings.step + _wait_for_device(run), run.sample_count
        share = seconds / run.data_size  # amounts add up over the ranks, and times do not
        run.record("speed/step_time", share, 1 / run.data_size)
        run.record("speed/samples_per_second", samples, share)
        tokens = samples * self.tokens_per_sample if self.tokens_per_sample else self._tokens
        if self.tokens_per_sample or self.token_field is not None:
            run.record("speed/tokens_per_second", tokens, share)
        if flops_each := self.flops_per_token or self.flops_per_sample:
            amount = tokens if self.flops_per_token else samples
            run.record("speed/flops_per_second", amount, share / flops_each)
            if self.peak_flops:
                run.record("speed/utilization", amount, share * run.world_size * self.peak_flops / flops_each)


def _wait_for_device(run: drawbar.Run) -> float:
    """The host runs ahead of an accelerator. At a logging step, the work that is still queued counts too."""
    if run.device.type == "cpu" or (run.step % run.config.training.train_log_every_n and run.step != run.total_steps):
        return 0.0
    began = perf_counter()
    torch.accelerator.synchronize(run.device)
    return perf_counter() - began
