"""The summaries shown at the start and end of a training run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from drawbar.assembly.builder import Assembly
from drawbar.base.errors import counted
from drawbar.base.naming import name_of
from drawbar.components.spec import ComponentSpec
from drawbar.data.source import BoundSource
from drawbar.jobs.console import format_number, headline
from drawbar.optim.container import DEFAULT_GROUP
from drawbar.train.loop import Loop

Lines = Iterator[tuple[str, str]]
"""A label and its text."""


def configured(assembly: Assembly) -> Lines:
    """What can be said without building anything."""
    spec, config, training = assembly.spec, assembly.config, assembly.training
    yield "model", _name(spec.model)
    yield from ((path.replace("losses.", "loss "), _name(loss)) for path, loss in spec.losses.items())
    for key in ("update", "optimizer", "schedule", "backend", "precision"):
        if (entry := getattr(config, key)) is not None:
            options = dict(entry) if isinstance(entry, dict) else {"use": entry}
            use = options.pop("use", "adamw")
            numbers = [f"{name} {value:g}" for name, value in options.items() if type(value) in (int, float)]
            yield key, ", ".join([use if isinstance(use, str) else name_of(use), *numbers])
    if training.num_train_steps or training.num_epochs:
        length = (
            counted(training.num_train_steps, "step") if training.num_train_steps else f"{training.num_epochs:g} epochs"
        )
        yield "budget", f"{length}, batches of {training.largest_batch_size:,}"
    if spec.callbacks:
        yield "callbacks", ", ".join(each.path.removeprefix("callbacks.") for each in spec.callbacks)
    yield "save_dir", str(assembly.save_dir)


def opening(assembly: Assembly, loop: Loop) -> Lines:
    spec, training, runner = assembly.spec, assembly.training, loop.job.runner
    yield "model", f"{_name(spec.model)}, {_parameters(runner.model)}"
    for name, module in runner.frozen.items():
        yield (
            f"frozen {name}",
            f"{_name(spec.frozen[name])}, {sum(p.numel() for p in module.parameters()):,} parameters",
        )
    yield from ((path.replace("losses.", "loss "), _name(loss)) for path, loss in spec.losses.items())
    if spec.config.update is not None:
        yield "update", _name(spec.resolver.resolve(spec.config.update, "updates", "update"))
    for optimizer in loop.optimizers.optimizers:
        for group in optimizer.param_groups:
            kind, name = type(optimizer).__name__, group.get("name", DEFAULT_GROUP)
            parts = [f"{kind} (fused)" if group.get("fused") else kind, f"lr {format_number(group.get('lr'))}"]
            if len(loop.optimizers.param_groups) > 1:
                parts.append(f"{sum(p.numel() for p in group['params']):,} parameters")
            yield "optimizer" if name == DEFAULT_GROUP else f"group {name}", ", ".join(parts)
    planner = loop.loader.planner
    for name, source in planner.sources.items():
        items = source.sampler.first.items if source.sampler else source.length or 0
        steps = counted(max(round(items / source.items_per_step(training.largest_batch_size)), 1), "step")
        yield f"train {name}", f"{_samples(source)}, {steps} an epoch" if source.length else _samples(source)
    for name, (data, _) in loop.evaluator.sets.items():
        yield f"validation {name}", _samples(data) if isinstance(data, BoundSource) else name_of(data)
    sizes = [size for each in planner.sources.values() for size in _own_sizes(each) or planner.batch_sizes.sizes]
    budget = f"{counted(loop.job.total_steps or 0, 'step')} of {_size_range(sizes)}"
    if training.micro_batch_size:
        budget += f" in micro-batches of {training.micro_batch_size:,}"
    elif training.gradient_accumulation > 1:
        budget += f" in {training.gradient_accumulation} micro-batches"
    yield "budget", budget
    yield "device", ", ".join(_hardware(assembly, loop))
    if spec.callbacks:
        yield "callbacks", ", ".join(each.path.removeprefix("callbacks.") for each in spec.callbacks)
    plugins = [f"{name} {version}" for name, version in spec.resolver.plugins.items() if name != "drawbar"]
    yield "plugins", ", ".join(plugins) or "none"
    yield "save_dir", str(assembly.save_dir)


def closing(latest: Mapping[str, float], checkpoint: str | None) -> Lines:
    counts = ("train/skipped_steps", "train/dropped_samples")
    training = {name: value for name, value in latest.items() if name == "train/loss" or (name in counts and value)}
    evaluation = {name: v for name, v in latest.items() if name.startswith("eval/") and not name.endswith("/samples")}
    shown, left_out = headline(training | evaluation)
    yield from ((name, format_number(value)) for name, value in shown.items())
    yield from (("", note) for note in left_out)
    if checkpoint:
        yield "checkpoint", checkpoint


def _hardware(assembly: Assembly, loop: Loop) -> Iterator[str]:
    mesh, training = loop.job.runner.mesh, assembly.training
    yield (
        f"{mesh.device} ({torch.cuda.get_device_name(mesh.device)})" if mesh.device.type == "cuda" else str(mesh.device)
    )
    if mesh.world_size > 1:
        yield f"{mesh.world_size} ranks" + (f" in groups of {mesh.tensor_size}" if mesh.tensor_size > 1 else "")
    yield from (_name(getattr(assembly.spec, key)) for key in ("backend", "precision") if getattr(assembly.config, key))
    if training.compile:
        yield "compiled"
    if training.deterministic:
        yield "deterministic"
    if training.threads or training.sums_in_order:
        yield counted(torch.get_num_threads(), "thread")
    if training.num_workers:
        yield f"{training.num_workers} workers"


def _name(spec: ComponentSpec) -> str:
    return spec.use or name_of(spec.target)


def _parameters(model: nn.Module) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{total:,} parameters" if trainable == total else f"{total:,} parameters, {trainable:,} of them trainable"


def _samples(source: BoundSource) -> str:
    text = "iterable" if source.length is None else counted(source.length, "sample")
    if source.sampler is not None and (drawn := len(source.sampler.first.indices)) != source.length:
        text += f", {drawn:,} drawn an epoch"
    return f"{text}, batches of {_size_range(sizes)}" if (sizes := _own_sizes(source)) else text


def _own_sizes(source: BoundSource) -> list[int]:
    if source.has_batch_sampler:
        return [size for _, size in source.batches(1)]
    return [source.batch_size] if source.batch_size else []


def _size_range(sizes: list[int]) -> str:
    largest = counted(max(sizes), "sample")
    return largest if min(sizes) == max(sizes) else f"{min(sizes):,} to {largest}"
