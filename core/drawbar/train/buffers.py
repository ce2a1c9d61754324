"""Keeps the buffers of the model and the losses as they were, for skipped steps, dummy batches and evaluation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from drawbar.base.naming import BufferSlot, buffer_slots, buffers_of, model_state
from drawbar.base.reachable import attributes_of
from drawbar.base.tensor_bytes import bytes_of
from drawbar.base.tree import copied, leaves, map_leaves
from drawbar.comm.mesh import Mesh


class Buffers:
    """Most buffers that are not persistent are constants. Only those seen to change are backed up and saved."""

    def __init__(self, roots: Mapping[str, nn.Module], mesh: Mesh) -> None:
        self._roots, self._mesh = roots, mesh
        self.find()
        self._built = {slot: _layout(_get(slot)) for slot in self._slots.values()}
        self._digests = {slot: _digest(_get(slot)) for slot in self._transient.values()}
        self._attributes = {module: attributes_of(module) for module, _ in self._transient.values()}
        self._backed_up = self._all  # until `find_changes` has seen a step
        saved_or_unset = {slot[0] for slot in self._all if slot in self._persistent or _get(slot) is None}
        # Only torch's norm layers are known to keep their shapes, and need no check in each step.
        self._may_resize = any(_is_custom(module) or not hasattr(module, "momentum") for module in saved_or_unset)
        self._layouts: dict[str, Any] | None = None
        self._synchronized: list[BufferSlot] = []

    def find_changes(self) -> dict[str, BufferSlot]:
        """Update what a step backs up. Returns the buffers that are not persistent, and no longer as built."""
        self.find()
        changed = {n: slot for n, slot in self._transient.items() if _digest(_get(slot)) != self._digests.get(slot)}
        watched = {*self._persistent, *changed.values()}
        self._backed_up = [slot for slot in self._all if slot in watched or _get(slot) is None]
        return changed

    def backup(self, complete: bool = False) -> Backup | None:
        """`complete` adds what is too costly for every step: all other buffers, extra state, and what is made later."""
        slots, custom = (self._all, self._custom) if complete else (self._backed_up, [])
        return Backup(slots, self._persistent, custom) if slots or custom else None

    @contextmanager
    def preserved(self) -> Iterator[None]:
        backup = self.backup(complete=True)
        try:
            yield
        finally:
            if backup:
                backup.restore()

    def synchronize(self) -> None:
        """Give all ranks the persistent buffers of rank 0, but not those that have grown to different shapes."""
        if self._may_resize or self._layouts is None:
            layouts = {name: _layout(_get(slot)) for name, slot in self._slots.items()}
            if self._mesh.backend.agree([layouts != self._layouts])[0]:
                self.find()
                self._layouts = {name: _layout(_get(slot)) for name, slot in self._slots.items()}
                ranks = self._mesh.gather(self._layouts)
                alike = [name for name in sorted(self._slots) if all(r.get(name) == self._layouts[name] for r in ranks)]
                self._synchronized = [self._slots[name] for name in alike if self._slots[name] in self._persistent]
        if tensors := [tensor for slot in self._synchronized if (tensor := _get(slot)) is not None]:
            self._mesh.backend.broadcast(tensors)

    def take_from_rank_zero(self) -> None:
        """As `synchronize`, and also all else that a backup holds: the other ranks have not run what changed it."""
        self.synchronize()
        with_extra = [each for each in self._custom if type(each).set_extra_state is not nn.Module.set_extra_state]
        if not (self._may_resize or self._transient or with_extra):
            return

        def of_rank_zero() -> tuple[dict[str, Any], dict[str, Any], list[Any], list[bool]]:
            apart = self._persistent.difference(self._synchronized)
            resized = {name: _get(slot) for name, slot in self._slots.items() if slot in apart}
            has_changed = not self._persistent.issuperset(self._backed_up)
            extra = [module.get_extra_state() for module in with_extra]
            on_device = [not leaf.is_cpu for _, leaf in leaves(extra) if isinstance(leaf, Tensor)]
            return resized, self.rank_state_dict() if has_changed else {}, extra, on_device

        def placed(leaf: Any) -> Any:  # a generator's state must stay on the CPU
            return leaf.to(self._mesh.device) if isinstance(leaf, Tensor) and on_device.pop(0) else leaf

        resized, transient, extra, on_device = self._mesh.on_rank_zero(of_rank_zero)
        if self._mesh.rank:
            for name, value in resized.items():
                module, attribute = self._slot_named(name)
                buffers_of(module)[attribute] = value.to(self._mesh.device)
            if transient:
                self.load_rank_state_dicts([transient])
            for module, state in zip(with_extra, extra, strict=True):
                module.set_extra_state(map_leaves(placed, state))

    def _slot_named(self, name: str) -> BufferSlot:
        """Also of a buffer that this rank has not registered yet."""
        path = max((path for path in self._roots if name.startswith(f"{path}.")), key=len)
        owner, _, attribute = name.removeprefix(f"{path}.").rpartition(".")
        return self._slots.get(name) or (self._roots[path].get_submodule(owner), attribute)

    def resized(self, root: str) -> list[str]:
        """The persistent buffers of one root that were built with another shape, or not at all."""
        self.find()
        slots = buffer_slots(self._roots[root]).items()
        return [n for n, slot in slots if slot in self._persistent and _layout(_get(slot)) != self._built.get(slot)]

    def rank_state_dict(self) -> dict[str, Any]:
        """What the model's state dict lacks. Numbers that describe a buffer, such as a cache's length, go with it."""
        state = {}
        for name, (module, attribute) in self.find_changes().items():
            built = self._attributes.get(module, {})
            new = {key: value for key, value in attributes_of(module).items() if value is not built.get(key)}
            numbers = new if all(isinstance(value, int | float) for value in new.values()) else {}
            state[name] = {"value": _get((module, attribute)), "attributes": numbers}
        return state

    def load_rank_state_dicts(self, states: list[Mapping[str, Any]]) -> None:
        self.find()
        for name, saved in states[0].items() if states else ():
            if name in self._transient:
                (module, attribute), value = self._transient[name], saved["value"]
                setattr(module, attribute, None if value is None else value.to(self._mesh.device))
                vars(module).update(saved["attributes"])

    def find(self) -> None:
        """A module may register or fill a buffer in a forward pass."""
        saved = {
            id(value) for root in self._roots.values() for value in model_state(root).values() if value is not None
        }
        self._slots = {
            f"{path}.{name}": slot
            for path, root in self._roots.items()
            for name, slot in buffer_slots(root).items()
            if (buffer := _get(slot)) is None or _is_copyable(buffer, id(buffer) in saved)
        }
        self._all = list(dict.fromkeys(self._slots.values()))
        self._persistent = {slot for slot in self._all if id(_get(slot)) in saved}
        self._transient = {name: slot for name, slot in self._slots.items() if slot not in self._persistent}
        modules = dict.fromkeys(module for root in self._roots.values() for module in root.modules())
        self._custom = list(filter(_is_custom, modules))


class Backup:
    """Buffers of one type are in one flat tensor, so that the number of kernels does not grow with theirs."""

    def __init__(self, slots: list[BufferSlot], persistent: Collection[BufferSlot], whole: Sequence[nn.Module]) -> None:
        self._held = [(module, name, buffers_of(module).get(name)) for module, name in slots]
        groups: dict[tuple[bool, object, object], list[tuple[nn.Module, str, Tensor]]] = defaultdict(list)
        for module, name, buffer in self._held:
            if buffer is not None:
                groups[(module, name) in persistent, buffer.dtype, buffer.device].append((module, name, buffer))
        self._groups = [_Group(members, key[0]) for key, members in groups.items()]
        owners = {module for module, _ in slots}.union(whole)
        self._attributes = {module: dict(vars(module)) for module in owners if _is_custom(module)}
        self._registered = {module: dict(buffers_of(module)) for module in whole}
        self._extra = {
            module: copied(module.get_extra_state())
            for module in whole
            if type(module).set_extra_state is not nn.Module.set_extra_state
        }

    def became_nonfinite(self) -> Tensor | int:
        return sum(group.became_nonfinite() for group in self._groups if group.persistent)

    @torch.no_grad()
    def restore(self, only_if: Tensor | None = None) -> None:
        replaced = [(module, name, held) for module, name, held in self._held if _get((module, name)) is not held]
        # If all shapes are as they were, the device can choose the values without the host reading the flag.
        filled = any(held is None for _, _, held in replaced)
        if only_if is None or filled or not all(group.fits() for group in self._groups):
            if only_if is not None and not only_if:
                return
            for module, name, held in replaced:
                buffers_of(module)[name] = held
                # A module that replaces a buffer often notes its size, or that it is initialized, in an attribute.
                vars(module).update(self._attributes.get(module, {}), training=module.training)
        for group in self._groups:
            group.restore(only_if)
        for module, buffers in self._registered.items():
            self._restore_members(module, buffers)
        for module, state in self._extra.items():
            module.set_extra_state(copied(state))

    def _restore_members(self, module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
        """Undo the making of a buffer or a generator."""
        now, before = vars(module), self._attributes[module]
        if buffers_of(module).keys() != buffers.keys():
            buffers_of(module).clear()
            now.update(before, training=module.training)
        buffers_of(module).update(buffers)
        for name in [name for name, value in [*now.items(), *before.items()] if type(value) is torch.Generator]:
            now.pop(name, None)
            if name in before:
                now[name] = before[name]


class _Group:
    def __init__(self, members: list[tuple[nn.Module, str, Tensor]], persistent: bool) -> None:
        self.persistent = persistent
        self._places = [(buffers_of(module), name) for module, name, _ in members]
        self._shapes = [buffer.shape for _, _, buffer in members]
        self._values = _flat([buffer for _, _, buffer in members])

    def fits(self) -> bool:
        return [buffer.shape for buffer in self._buffers()] == self._shapes

    def became_nonfinite(self) -> Tensor | bool:
        """Whether a value that was finite no longer is. A constant mask may hold infinities."""
        if not (self._values.is_floating_point() or self._values.is_complex()) or not (buffers := self._buffers()):
            return False
        now = _flat(buffers)
        return (self._values.isfinite() > now.isfinite()).any() if len(now) == len(self._values) else now.isnan().any()

    def restore(self, only_if: Tensor | None) -> None:
        buffers, sizes = self._buffers(), [shape.numel() for shape in self._shapes]
        fits = self.fits()
        values = self._values if only_if is None or not fits else torch.where(only_if, self._values, _flat(buffers))
        if fits and all(buffer.is_contiguous() for buffer in buffers):  # one kernel on a GPU
            torch.split_with_sizes_copy(values, sizes, out=[buffer.data.view(-1) for buffer in buffers])
            return
        for buffer, part, shape in zip(buffers, values.split(sizes), self._shapes, strict=True):
            (buffer if buffer.shape == shape else buffer.resize_(shape)).copy_(part.view(shape))

    def _buffers(self) -> list[Tensor]:
        return [buffer for owned, name in self._places if (buffer := owned.get(name)) is not None]


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1) for buffer in buffers])


def _get(slot: BufferSlot) -> Tensor | None:
    return buffers_of(slot[0]).get(slot[1])


def _is_custom(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.")


def _is_copyable(buffer: Tensor, persistent: bool) -> bool:
    return buffer.layout == torch.strided and (persistent or (type(buffer) is Tensor and buffer.is_contiguous()))


def _layout(buffer: Tensor | None) -> list[Any] | None:
    return None if buffer is None else [str(buffer.dtype), *buffer.shape]


def _digest(buffer: Tensor | None) -> object:
    return None if buffer is None or buffer.is_meta else (buffer.shape, xxhash.xxh3_64_intdigest(bytes_of(buffer)))
