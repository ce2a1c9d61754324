"""A step's scalars: its loss, weight and gradient norm, and whether it is skipped.

They are floats on the CPU, where reading them is free. On other devices they stay tensors, so that the host never
waits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from drawbar.base.loss import Number
from drawbar.comm.mesh import Mesh
from drawbar.train.accumulator import number


class StepScalars:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._device, self._on_host = mesh, mesh.device, reads_on_host(mesh.device)
        self._dtype = torch.float32 if self._device.type == "mps" else torch.float64

    def value(self, value: Number) -> Number:
        if self._on_host:
            return number(value)
        return self.tensor(value) if isinstance(value, Tensor) else value

    def tensor(self, value: Number, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(value, Tensor) and value.device.type == self._device.type:
            return value.detach().reshape(()).to(dtype or self._dtype)
        return torch.scalar_tensor(number(value), dtype=dtype or self._dtype, device=self._device)

    def norm(self, tensors: list[Tensor]) -> Number:
        """The L2 norm of this rank's `tensors` together."""
        if self._on_host or not tensors:
            return math.hypot(*[torch.linalg.vector_norm(tensor).item() for tensor in tensors])
        return self.tensor(torch.nn.utils.get_total_norm(tensors))

    def all_reduce(
        self, values: Sequence[Number], slots: int = 0, marked: Sequence[int] = ()
    ) -> tuple[list[Number], list[int]]:
        """Sum `values` over the data ranks. Also return those of this rank's `marked` slots that every rank marked.

        Only a rank that marked any waits for the device.
        """
        if self._on_host and self._mesh.world_size == 1:
            return [number(value) for value in values], list(marked)
        if self._on_host:
            own = torch.tensor([*map(number, values), *[0] * slots], dtype=self._dtype, device=self._device)
        else:
            own = torch.nn.functional.pad(torch.stack([self.tensor(value) for value in values]), (0, slots))
        count = len(values)
        if marked:
            own[count:][list(marked)] = 1
        sums = self._mesh.backend.all_reduce(own)
        read = sums.tolist() if self._on_host or marked else []
        everywhere = [slot for slot in marked if read[count + slot] == self._mesh.data_size]
        return read[:count] if self._on_host else list(sums[:count].unbind()), everywhere

    def sum_over_shards(self, value: Number) -> Number:
        return self.value(self._mesh.all_reduce_everywhere(self.tensor(value).clone()))

    def sum_over_batch(
        self,
        rows: Mapping[int, Sequence[Number]],
        width: int,
        count: int | None,
        slots: int = 0,
        marked: Sequence[int] = (),
    ) -> tuple[list[Number], list[int]]:
        """As `all_reduce`, of a row for each micro-batch by its number.

        Given the step's `count` of micro-batches, every rank gets all rows and adds them in order.
        """
        if count is None and self._on_host and self._mesh.world_size == 1:  # they are floats, and all there is
            return _column_sums(list(rows.values()), width), list(marked)
        if count is None:
            return self.all_reduce(_column_sums(list(rows.values()), width), slots, marked)
        flat = [value for row in range(count) for value in rows.get(row, [0.0] * width)]
        flat, everywhere = self.all_reduce(flat, slots, marked)
        return _column_sums([flat[start : start + width] for start in range(0, len(flat), width)], width), everywhere


def _column_sums(rows: Sequence[Sequence[Number]], width: int) -> list[Number]:
    sums: list[Number] = [0.0] * width
    for row in rows:
        sums = list(map(operator.add, sums, row))
    return sums


def reads_on_host(device: torch.device) -> bool:
    return device.type == "cpu"


def is_nonfinite(value: Number) -> Tensor | bool:
    return value * 0 != 0  # only a finite number times 0 is 0
