"""Gradient caching (Gao et al., 2021), for any loss that finds the other samples through `context.all_gather`.

Each micro-batch is treated as if it were a rank. Its `all_gather` returns its own rows, then cached rows of all others.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import drawbar


class GradCache:
    """A loss that compares samples gets the whole batch's gradient, in the memory of one micro-batch."""

    joins_micro_batches = True

    def __call__(self, step: drawbar.Step) -> None:
        with torch.no_grad():
            calls = step.forward(_rows_to_gather)
        if not all(calls):
            advice = "Take the other samples' embeddings from context.all_gather(embeddings), as `contrastive` does."
            raise drawbar.ConfigError(f"never calls context.all_gather, so grad_cache cannot join it. {advice}", "loss")
        caches = [_Cache(step, list(rows)) for rows in zip(*calls, strict=True)]

        def cache_gradients(batch: drawbar.MicroBatch) -> list[Tensor | None]:
            others = [cache.others(batch).requires_grad_(cache.rows.is_floating_point()) for cache in caches]
            total, own = _run(batch, others)
            wanted = {cache: rows for cache, rows in zip(caches, others, strict=True) if rows.requires_grad}
            if not batch.size or not wanted or not total.requires_grad:
                return [None] * len(caches)
            _refuse_chained_gathers(own, list(wanted.values()))
            gradients = torch.autograd.grad(total, list(wanted.values()), materialize_grads=True)
            of_others = dict(zip(wanted, gradients, strict=True))
            return [cache.in_row_order(batch, of_others[cache]) if cache in wanted else None for cache in caches]

        def with_cached_gradients(batch: drawbar.MicroBatch) -> Tensor:
            total, own = _run(batch, [cache.others(batch) for cache in caches])
            for cache, rows in zip(caches, own, strict=True):
                if batch.size and rows.requires_grad:  # its gradient is what the other micro-batches' losses gave
                    total = total + (rows * cache.gradient[cache.spans[batch.index]]).sum()
            return total

        with torch.enable_grad():
            sums = step.sum(cache_gradients, like=[cache.gradient for cache in caches])
        for cache, gradient in zip(caches, sums, strict=True):
            cache.gradient = gradient
        step.backward(forward=with_cached_gradients)
        step.apply()


class _Cache:
    """What one call of `all_gather` is given by all micro-batches of all ranks, and the gradient for those rows."""

    def __init__(self, step: drawbar.Step, own: list[Tensor]) -> None:
        of_ranks = step.all_gather(torch.cat(own))
        self.rows = torch.cat(of_ranks)
        self.gradient = torch.zeros_like(self.rows, dtype=torch.promote_types(self.rows.dtype, torch.float32))
        edges = itertools.accumulate(map(len, own), initial=sum(map(len, of_ranks[: step.run.data_rank])))
        self.spans = list(itertools.starmap(slice, itertools.pairwise(edges)))

    def others(self, batch: drawbar.MicroBatch) -> Tensor:
        """In the order of `context.all_gather`: those after this micro-batch, and then those before it."""
        span = self.spans[batch.index]
        return torch.cat([self.rows[span.stop :], self.rows[: span.start]])

    def in_row_order(self, batch: drawbar.MicroBatch, of_others: Tensor) -> Tensor:
        """The gradient for `others`, as one for all rows."""
        span = self.spans[batch.index]
        after, before = of_others.split([len(self.rows) - span.stop, span.start])
        return torch.cat([before, torch.zeros_like(self.rows[span]), after]).to(self.gradient.dtype)


def _rows_to_gather(batch: drawbar.MicroBatch) -> list[Tensor]:
    return [rows.clone() if batch.size else rows[:0] for rows in _run(batch, None)[1]]


def _run(batch: drawbar.MicroBatch, others: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
    """The loss, and the rows that it gave to each call of `all_gather`."""
    own: list[Tensor] = []

    def all_gather(rows: Tensor) -> Tensor:
        own.append(rows)
        return rows if others is None else torch.cat([rows, others[len(own) - 1]])

    uncompiled: Callable[[Tensor], Tensor] = torch.compiler.disable(all_gather)
    return batch.loss(uncompiled), own


def _refuse_chained_gathers(own: list[Tensor], others: list[Tensor]) -> None:
    """Such rows were cached before the other micro-batches' were known, and so are wrong."""
    if later := [rows.sum() for rows in own[1:] if rows.requires_grad]:
        gradients = torch.autograd.grad(later, others, retain_graph=True, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            raise drawbar.ConfigError("gathers what it computed from gathered rows, which grad_cache cannot do", "loss")
