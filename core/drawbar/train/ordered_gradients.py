"""Sums a pass's gradients over micro-batches and ranks in a fixed order, in place of autograd and the backend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from drawbar.comm.mesh import Mesh
from drawbar.comm.ordered_sum import OrderedSum


class OrderedSums:
    """`OrderedSum` for a list of tensors like `likes`. Those of one type travel as one flat tensor."""

    def __init__(self, mesh: Mesh, shares: Sequence[range], likes: Sequence[Tensor]) -> None:
        self._likes, self._numbers, self._added = likes, shares[mesh.data_rank], 0
        self._slots: dict[torch.dtype, list[int]] = defaultdict(list)
        for slot, like in enumerate(likes):
            self._slots[like.dtype].append(slot)
        self._sums = {dtype: OrderedSum(mesh, shares) for dtype in self._slots}

    def add(self, number: int, tensors: Sequence[Tensor | None]) -> None:
        """`None` counts as zeros, and so does a micro-batch that is left out."""
        self._fill_until(number)
        self._append(tensors)

    def totals(self) -> list[Tensor]:
        self._fill_until(self._numbers.stop)
        totals = list(self._likes)
        for dtype, slots in self._slots.items():
            likes = [self._likes[slot] for slot in slots]
            sizes = [like.numel() for like in likes]
            flat = self._sums[dtype].total(likes[0].new_empty(()).expand(sum(sizes)))
            for slot, like, values in zip(slots, likes, flat.split(sizes), strict=True):
                totals[slot] = values.view(like.shape)
        return totals

    def _fill_until(self, number: int) -> None:
        while self._numbers.start + self._added < number:
            self._append([None] * len(self._likes))

    def _append(self, tensors: Sequence[Tensor | None]) -> None:
        self._added += 1
        for dtype, slots in self._slots.items():
            pairs = [(tensors[slot], self._likes[slot]) for slot in slots]
            flat = [like.new_zeros(like.numel()) if each is None else each.to_dense().flatten() for each, like in pairs]
            self._sums[dtype].add(torch.cat(flat))


class OrderedGradients:
    """The backend must not reduce the gradients meanwhile."""

    def __init__(
        self, mesh: Mesh, shares: Sequence[range], parameters: Sequence[Tensor], sparse: Collection[Tensor]
    ) -> None:
        self._mesh, self._parameters = mesh, [each for each in parameters if each.requires_grad]
        self._dense = [each for each in self._parameters if each not in sparse]
        self._sums = OrderedSums(mesh, shares, self._dense)
        self._rows: dict[Tensor, list[Tensor]] = {each: [] for each in self._parameters if each in sparse}
        self.unused = set(parameters)
        """The parameters that no micro-batch of this rank has reached."""

    @torch.no_grad()
    def take(self, number: int | None) -> None:
        """Move `.grad` into the sum as that of micro-batch `number`. That of a dummy batch, `None`, is dropped."""
        if number is not None:
            self.unused -= {each for each in self._parameters if each.grad is not None}
            self._sums.add(number, [each.grad for each in self._dense])
            for parameter, rows in self._rows.items():
                if (gradient := parameter.grad) is not None:
                    rows.append(gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1))
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def finish(self) -> None:
        """Set each `.grad` to its sum over all ranks."""
        for parameter, total in zip(self._dense, self._sums.totals(), strict=True):
            # Fused optimizers need a gradient that is laid out as its parameter.
            parameter.grad = total if parameter.is_contiguous() else torch.empty_like(parameter).copy_(total)
        for parameter, rows in self._rows.items():
            # Every rank coalesces the same rows in the same order.
            no_rows = parameter.new_empty(0, *parameter.shape[1:])
            indices = torch.cat([no_rows.new_empty(0, dtype=torch.int64), *(each.indices()[0] for each in rows)])
            values = torch.cat([no_rows, *(each.values() for each in rows)])
            indices, values = (torch.cat(self._mesh.backend.all_gather(each)) for each in (indices, values))
            joined = torch.sparse_coo_tensor(indices[None], values, parameter.shape, check_invariants=False)
            parameter.grad = joined.coalesce()
