"""How the ranks are arranged: into copies of the model, shards of a copy, and parts of a split layer."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import drawbar


class Layout:
    """Ranks that split a layer are adjacent, and so share a node. Both degrees are 1 in a single process."""

    def __init__(
        self, device: torch.device, tensor_parallel: int, ranks_per_copy: int | None, timeout: timedelta
    ) -> None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        self.tensor_size = tensor_parallel if world_size > 1 else 1
        if world_size % self.tensor_size:
            raise drawbar.ConfigError(f"must divide the number of ranks, {world_size}", "tensor_parallel")
        (self.data_rank, self.tensor_rank), self.data_size = (
            divmod(rank, self.tensor_size),
            world_size // self.tensor_size,
        )
        # Capped, so that a cluster's config runs on a laptop.
        if (per_copy := min(ranks_per_copy or world_size, world_size)) % self.tensor_size:
            raise drawbar.ConfigError(f"must be a multiple of tensor_parallel, {self.tensor_size}", "ranks_per_copy")
        if world_size % per_copy:
            raise drawbar.ConfigError(f"must divide the number of ranks, {world_size}", "ranks_per_copy")
        ranks = torch.arange(world_size, device="cpu").view(-1, per_copy // self.tensor_size, self.tensor_size)
        groups = {
            name: _own_group(ranks.movedim(axis, -1).flatten(0, 1), timeout)
            for axis, name in enumerate(("copy", "shard", "tensor"))
            if name == "shard" or ranks.shape[axis] > 1
        }
        self.data_group = _own_group(ranks.flatten(0, 1).T, timeout) if "copy" in groups else groups["shard"]
        ranks = ranks.view([dist.get_world_size(group) for group in groups.values()])
        self.mesh = DeviceMesh.from_group(list(groups.values()), device.type, ranks, mesh_dim_names=tuple(groups))
        self.data_mesh = self.mesh[tuple(name for name in groups if name != "tensor")]

    def shard_of(self, tensor: Tensor) -> drawbar.TensorShard | None:
        if not isinstance(tensor, DTensor):
            return None
        mesh, offset, size = tensor.device_mesh, [0] * tensor.dim(), list(tensor.shape)
        coordinates = dict(zip(self.mesh.mesh_dim_names or (), self.mesh.get_coordinate() or (), strict=True))
        # A layer is split first, and FSDP then shards that part.
        for name, placement in reversed(list(zip(mesh.mesh_dim_names or (), tensor.placements, strict=True))):
            if placement.is_partial():
                raise drawbar.DrawbarError("a sum over shards is still partial. Call full_tensor() before keeping it.")
            if (dim := getattr(placement, "dim", None)) is not None:
                chunk = -(-size[dim] // mesh.size((mesh.mesh_dim_names or ()).index(name)))
                offset[dim] += min(chunk * coordinates.pop(name), size[dim])
                size[dim] = chunk
        with torch.no_grad():  # of the ranks that hold the same part, the first saves it
            return drawbar.TensorShard(tensor.to_local().detach(), tuple(offset), not any(coordinates.values()))


def _own_group(rows: Tensor, timeout: timedelta) -> dist.ProcessGroup:
    """init_device_mesh would give it torch's default timeout, which is ten minutes for NCCL."""
    group: dist.ProcessGroup
    group = dist.group.WORLD if len(rows) == 1 else dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0]  # type: ignore[assignment]
    return group
