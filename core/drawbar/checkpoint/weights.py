"""Loads stored weights into a model."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from drawbar.base.codec import is_reference
from drawbar.base.errors import CheckpointError, abridge, counted, suggest
from drawbar.base.naming import BufferSlot, buffer_slots, buffers_of, model_state, plain_name
from drawbar.base.protocols import TensorShard
from drawbar.base.rng import CPU
from drawbar.base.storage import Location
from drawbar.checkpoint.format import WEIGHTS_PREFIX, Checkpoint, Section, ShardOf, unsharded
from drawbar.checkpoint.published import INDEX, SAFETENSORS, find_published, read_torch_file, shards_of
from drawbar.checkpoint.store import find_checkpoint

Stored = dict[str, tuple["Section | _InMemory", Any]]
"""For each name, the section that holds it and its encoded value."""

RESIZED = "resized_buffers"
"""The manifest's list of the buffers whose shape training has changed."""


@attrs.frozen
class LoadReport:
    """What became of each name."""

    loaded: list[str] = attrs.Factory(list)
    skipped: list[str] = attrs.Factory(list)
    missing: list[str] = attrs.Factory(list)
    """In the model only."""
    unexpected: list[str] = attrs.Factory(list)
    """In the checkpoint only."""
    mismatched: list[str] = attrs.Factory(list)
    """In both, with different shapes."""

    @property
    def fits(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    def __str__(self) -> str:
        left = {
            "skipped": self.skipped,
            "not in the checkpoint": self.missing,
            "not in the model": self.unexpected,
            "of another shape": self.mismatched,
        }
        count = f"{counted(len(self.loaded), 'tensor')} loaded"
        return "; ".join([count, *(f"{why}: {abridge(names)}" for why, names in left.items() if names)])


@attrs.frozen(eq=False)
class _InMemory:
    """Tensors that are read as a section's are."""

    tensors: Mapping[str, Tensor]
    shard_of: ShardOf

    def read(self, reference: Any, device: torch.device = CPU) -> Tensor:
        """They stay where they are."""
        return self.tensors[reference["$tensor"]]

    def dtype(self, reference: Any) -> torch.dtype:
        return self.read(reference).dtype

    @torch.no_grad()
    def fill(self, tensor: Tensor, reference: Any) -> None:
        target, offset, _ = self.shard_of(tensor) or TensorShard(tensor, (0,) * tensor.dim())
        part = tuple(slice(start, start + size) for start, size in zip(offset, target.shape, strict=True))
        target.copy_(self.read(reference)[part])


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str] | Mapping[str, Tensor],
    *,
    checkpoint: int | str | None = None,
    weights: str | None = None,
    strict: bool = True,
    skip: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    shard_of: ShardOf = unsharded,
) -> LoadReport:
    """Read weights into `model` from a run's `save_dir`, one checkpoint's folder, published weights or a mapping.

    Published weights are a .safetensors file, a torch file, an index of shards, or a `save_pretrained` folder.
    `checkpoint` is a step or "best"; the default is the newest valid one. `weights` picks named weights, such as
    "ema". `rename` maps prefixes of stored names to the model's, and `skip` holds patterns of the model's names to
    leave alone. With `strict`, any other difference is an error, raised before the model is touched.
    A model that is already sharded needs `shard_of=run.shard_of`.
    """
    stored: Stored
    if isinstance(path, Mapping):
        if checkpoint is not None or weights is not None:
            raise CheckpointError("a mapping holds one set of weights, so there is none to choose")
        origin, stored = "the state dict", _in_memory(path, shard_of)
    else:
        origin, stored = str(location := Location(path)), open_weights(location, checkpoint, weights, shard_of)[0]
    for old in rename or {}:
        if not any(name.startswith(old) for name in stored):
            raise CheckpointError(f"no name in {origin} starts with '{old}'. {suggest(old, stored)}")
    prefixes = sorted((rename or {}).items(), key=lambda pair: -len(pair[0]))
    moved = {
        name: next(new + name.removeprefix(old) for old, new in prefixes if name.startswith(old))
        for name in stored
        if name.startswith(tuple(rename or ()))
    }
    if twice := [name for name, count in Counter(moved.values()).items() if count > 1]:
        raise CheckpointError(f"`rename` gives several tensors of {origin} the name {twice[0]}")
    # What was renamed takes the place of what had that name already.
    renamed = {name: value for name, value in stored.items() if name not in moved}
    renamed |= {new: stored[old] for old, new in moved.items()}
    return fill_model(model, renamed, origin=origin, strict=strict, skip=[skip] if isinstance(skip, str) else skip)


def open_weights(
    path: Location,
    which: int | str | None = None,
    weights: str | None = None,
    shard_of: ShardOf = unsharded,
    verify: Callable[[Checkpoint], str | None] | None = None,
) -> tuple[Stored, Checkpoint | None]:
    if published := find_published(path):
        if which is not None:
            raise CheckpointError(f"{path} holds one set of weights, so there is none to choose")
        stored = _open_published(published, weights, shard_of)
        return {plain_name(name): entry for name, entry in stored.items()}, None
    needed = ["model", f"{WEIGHTS_PREFIX}{weights}"]
    checkpoint = find_checkpoint(path, which, verify or (lambda candidate: candidate.verify(needed)))
    return stored_weights(checkpoint, weights, shard_of), checkpoint


def stored_weights(checkpoint: Checkpoint, weights: str | None = None, shard_of: ShardOf = unsharded) -> Stored:
    stored: Stored = {}
    for file in checkpoint.frozen:
        stored |= _entries(checkpoint.frozen_section(file, shard_of))
    stored |= _entries(checkpoint.section("model", shard_of))
    for name in stored.keys() & checkpoint.manifest.get(RESIZED, ()):
        stored[name] = stored[name][0], stored[name][1] | {RESIZED: True}
    if weights is None:
        return stored
    if weights not in checkpoint.weight_names:
        raise CheckpointError(
            f"{checkpoint.folder} has no weights named '{weights}'. {suggest(weights, checkpoint.weight_names)}"
        )
    # Named weights may leave out buffers and frozen parameters, and need only one name of a tied tensor.
    named = _entries(checkpoint.section(WEIGHTS_PREFIX + weights, shard_of))
    by_tensor = {stored[name][1]["$tensor"]: entry for name, entry in named.items() if name in stored}
    return {
        name: by_tensor.get(entry[1]["$tensor"], entry) if is_reference(entry[1]) else entry
        for name, entry in stored.items()
    }


def read_named_weights(
    checkpoint: Checkpoint, names: Iterable[str], model: nn.Module, shard_of: ShardOf
) -> dict[str, Mapping[str, Tensor]]:
    """Each tensor is laid out like the model's of the same name."""

    def read(section: Section, value: Any, like: Any) -> Any:
        tensor = section.read(value, like)
        return tensor.to(like.device) if isinstance(like, Tensor) else tensor  # also one without a dimension

    own, sections = model_state(model), {name: checkpoint.section(WEIGHTS_PREFIX + name, shard_of) for name in names}
    return {name: {key: read(s, value, own.get(key)) for key, value in s.tree.items()} for name, s in sections.items()}


def fill_model(
    model: nn.Module, stored: Stored, origin: str, strict: bool, skip: Sequence[str] = (), any_shape: bool = False
) -> LoadReport:
    """A buffer takes the stored shape if it is `None` or empty, if training resized it, or with `any_shape`."""
    state = model_state(model)
    wanted = [name for name in stored if not any(fnmatchcase(name, pattern) for pattern in skip)]
    buffers = _buffers_to_replace(model, stored, wanted, any_shape)
    state |= {name: torch.empty(stored[name][1]["shape"], device="meta") for name in buffers}
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in [*state, *stored]):
            raise CheckpointError(f"the skip pattern '{pattern}' matches no name. {suggest(pattern, state)}")
    report = _compare(state, stored, skip)
    if strict and not report.fits:
        problems = str(attrs.evolve(report, skipped=[])).partition("; ")[2]
        raise CheckpointError(
            f"{origin} does not fit the model. {problems[0].upper()}{problems[1:]}. Skip these, or turn `strict` off."
        )
    own = {id(tensor): tensor.device for tensor in [*model.parameters(), *model.buffers()]}
    through_model, device = {}, next(iter(own.values()), CPU)
    for name in filter(stored.__contains__, report.loaded):
        (section, value), target = stored[name], state[name]
        if name in buffers:
            _replace_buffer(model, *buffers[name], section.read(value))
        elif id(target) in own and is_reference(value):
            section.fill(target, value)
        else:
            through_model[name] = section.read(value, device=device)  # extra state, and what a state_dict hook made up
    if through_model:
        wrapped = {plain_name(name): name for name in model.state_dict()}
        model.load_state_dict({wrapped[name]: value for name, value in through_model.items()}, strict=False)
    return report


def _buffers_to_replace(
    model: nn.Module, stored: Stored, names: Collection[str], any_shape: bool
) -> dict[str, BufferSlot]:
    slots, modules = buffer_slots(model), {plain_name(name): module for name, module in model.named_modules()}
    found = {}
    for name in names:
        if not is_reference(value := stored[name][1]):
            continue
        path, _, attribute = name.rpartition(".")
        if name in slots:
            buffer = buffers_of(slots[name][0])[attribute]
            may_grow = buffer is None or any_shape or RESIZED in value or not buffer.numel()
            if may_grow and (buffer is None or list(buffer.shape) != value["shape"]):
                found[name] = slots[name]
        elif RESIZED in value and path in modules and not hasattr(modules[path], attribute):
            found[name] = modules[path], attribute  # it was registered in a forward pass
    return found


def _replace_buffer(model: nn.Module, module: nn.Module, name: str, value: Tensor) -> None:
    if (old := buffers_of(module).get(name)) is not None:
        setattr(module, name, value.to(old.device))
    else:
        module.register_buffer(name, value.to(next(model.parameters(), value).device))


def _open_published(file: Location, weights: str | None, shard_of: ShardOf) -> Stored:
    if not file.name.endswith((SAFETENSORS, INDEX)):
        return _in_memory(read_torch_file(file, weights), shard_of)
    if weights is not None:
        raise CheckpointError(f"{file} holds one set of weights, so there is none to choose")
    if file.name.endswith(SAFETENSORS):
        return _entries(Section({0: file}, shard_of))
    stored: Stored = {}
    for name, tensors in shards_of(file).items():
        if name.endswith(INDEX):
            raise CheckpointError(f"{file} names another index, {name!r}")
        shard = _open_published(file.sibling(name), None, shard_of)
        if lacking := [each for each in tensors if each not in shard]:
            raise CheckpointError(f"{file.sibling(name)} lacks {abridge(lacking)}, which {file.name} places there")
        stored |= {each: shard[each] for each in tensors}
    return stored


def _in_memory(tensors: Mapping[str, Tensor], shard_of: ShardOf) -> Stored:
    held = _InMemory(tensors, shard_of)
    return {name: (held, {"$tensor": name, "shape": list(tensor.shape)}) for name, tensor in tensors.items()}


def _entries(section: Section) -> Stored:
    return {name: (section, value) for name, value in section.tree.items()}


def _compare(state: Mapping[str, Any], stored: Stored, skip: Sequence[str]) -> LoadReport:
    def skipped(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in skip)

    report = LoadReport(unexpected=[name for name in stored if name not in state and not skipped(name)])
    # The names of a tied tensor are treated alike.
    left_alone = {id(value) for name, value in state.items() if skipped(name) and isinstance(value, Tensor)}
    covered = {id(value) for name, value in state.items() if name in stored and isinstance(value, Tensor)}
    for name, value in state.items():
        if skipped(name) or id(value) in left_alone:
            report.skipped.append(name)
        elif name not in stored:
            (report.loaded if id(value) in covered else report.missing).append(name)
        elif is_reference(stored[name][1]) and not _takes_shape(name, value, stored[name][1]["shape"]):
            report.mismatched.append(name)
        else:
            report.loaded.append(name)
    return report


def _takes_shape(name: str, value: Any, shape: list[int]) -> bool:
    """A module's extra state is whatever it makes of it."""
    return not isinstance(value, Tensor) or name.endswith("_extra_state") or list(value.shape) == shape
