"""The forward pass of a layer whose weight is split."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from drawbar_distributed.collectives import uncompiled
from drawbar_distributed.tensor_parallel.group import TensorGroup
from drawbar_distributed.tensor_parallel.logits import gather_all, split_logits
from drawbar_distributed.tensor_parallel.plan import Split

if TYPE_CHECKING:
    from drawbar_distributed.tensor_parallel.pairs import Pair


class SplitLayer(TorchFunctionMode):
    """It takes over the layer's call of `linear`, `embedding` or `embedding_bag`, so a subclass may do more around it.

    A layer takes and gives whole tensors. Only in a `Pair` may a colwise one hand its own columns to a rowwise one.
    """

    def __init__(self, split: Split, group: TensorGroup, is_head: bool) -> None:
        super().__init__()
        self.split, self.pair = split, cast("Pair | None", None)
        self._group, self._forward, self._colwise = group, split.layer.forward, split.style == "colwise"
        self._is_head, self._is_compiled = is_head, False
        self._own: dict[Any, Callable[..., Tensor]] = {
            functional.linear: self._linear,
            functional.embedding: self._lookup,
            functional.embedding_bag: self._bag,
        }
        split.layer.forward = self.forward
        split.layer.register_forward_pre_hook(_no_fast_path)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(torch.compiler.is_compiling(), args, kwargs)

    @uncompiled
    def _run(self, is_compiled: bool, args: Any, kwargs: Any) -> Any:
        self._is_compiled = is_compiled
        with self:
            return self._forward(*gather_all(args), **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = func in self._own and isinstance(args[1], DTensor)
        return (self._own[func] if is_own else func)(*args, **kwargs or {})

    def _linear(self, inputs: Tensor, weight: DTensor, bias: Any = None) -> Tensor:
        group, local = self._group, weight.to_local()
        if self._colwise:
            columns = functional.linear(group.share(inputs), local, None if bias is None else bias.to_local())
            if self.pair:
                columns = self.pair.after_colwise(columns)
                if self.pair.keeps_columns(self):
                    return columns
            is_lazy = self._is_head and group.in_loss and not self._is_compiled  # the compiler takes plain tensors
            return split_logits(columns, group) if is_lazy else group.gather(columns)
        if inputs.shape[-1] == weight.shape[1]:
            inputs = group.own_columns(group.share(inputs))
        if self.pair:
            self.pair.before_rowwise(inputs)
        total = group.sum(functional.linear(inputs, local))
        return total if bias is None else total + bias.to(total.dtype)

    def _lookup(self, indices: Tensor, weight: DTensor, padding_idx: int | None = None, **_: Any) -> Tensor:
        if self._colwise:
            return self._group.gather(functional.embedding(indices, weight.to_local(), padding_idx))
        local = weight.to_local()
        rows, is_own = self._own_rows(indices, weight)
        padding = None if padding_idx is None else padding_idx - self._group.rank * len(local)
        found = functional.embedding(rows, local, padding if padding in range(len(local)) else None)
        return self._group.sum(found.masked_fill(~is_own.unsqueeze(-1), 0))

    def _bag(
        self, indices: Tensor, weight: DTensor, per_sample_weights: Tensor | None = None, **options: Any
    ) -> Tensor:
        local, given = weight.to_local(), None if per_sample_weights is None else self._group.share(per_sample_weights)
        if self._colwise:
            return self._group.gather(functional.embedding_bag(indices, local, per_sample_weights=given, **options))
        rows, is_own = self._own_rows(indices, weight)
        padding, mode = options.pop("padding_idx"), options.pop("mode")
        counted = (torch.ones_like(is_own) if padding is None else indices != padding).to(local.dtype)
        factors = counted * is_own if given is None else counted * is_own * given
        total = self._group.sum(
            functional.embedding_bag(rows, local, mode="sum", per_sample_weights=factors, **options)
        )
        if mode == "sum":
            return total
        counts = functional.embedding_bag(
            rows * 0, local.new_ones(1, 1), mode="sum", per_sample_weights=counted, **options
        )
        return total / counts.clamp(min=1)

    def _own_rows(self, indices: Tensor, weight: DTensor) -> tuple[Tensor, Tensor]:
        # No rank would find an index beyond the table, so a table without content raises torch's error for it.
        functional.embedding(indices, torch.zeros(1, 1, device=indices.device).expand(weight.shape[0], 1))
        count = weight.shape[0] // self._group.size
        rows = indices - self._group.rank * count
        return rows.clamp(0, count - 1), (rows >= 0) & (rows < count)


def _no_fast_path(*_: Any) -> None:
    """In eval mode TransformerEncoderLayer hands its layers' weights to one kernel, unless they have hooks."""
