"""Frozen specs for a config's components. A job resolves only the parts that its mode needs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import Tensor

from drawbar.assembly.samplers import sampler_spec
from drawbar.base.errors import ConfigError, suggest
from drawbar.base.loss import BUILT_IN_METRICS
from drawbar.base.naming import name_of
from drawbar.base.storage import Location
from drawbar.comm.single import SingleBackend, launched_processes
from drawbar.components.spec import ComponentSpec, Resolver
from drawbar.config.origin import Origin
from drawbar.config.schema import Config
from drawbar.config.strict import named_parameters, structure
from drawbar.data.source import Data
from drawbar.inference.output import OutputSpec
from drawbar.optim.groups import OptimizerSpec
from drawbar.train.model_runner import MAIN_LOSS, FullPrecision
from drawbar.train.step import standard

_ONLY_SOURCE = "main"
_DEFAULT_WRITER = "jsonl"
_ORDER_KEYS = ("sampler", "global_batch_size")


class RunSpec(NamedTuple):
    """What every mode needs."""

    config: Config
    origin: Origin
    resolver: Resolver
    model: ComponentSpec
    losses: dict[str, ComponentSpec]
    """By config path: "loss", and "losses.NAME"."""
    frozen: dict[str, ComponentSpec]
    backend: ComponentSpec
    precision: ComponentSpec
    callbacks: list[ComponentSpec]


class DataSpec(NamedTuple):
    path: str
    source: ComponentSpec
    """Or, if `is_function`, the function from the model to metrics."""
    map: ComponentSpec | None = None
    collate: ComponentSpec | None = None
    shuffle: bool | None = None
    weights: str | None = None
    is_function: bool = False
    sampler: ComponentSpec | None = None
    global_batch_size: int | None = None


class ValidationSpec(NamedTuple):
    sets: dict[str, DataSpec]
    metrics: dict[str, ComponentSpec]


class TrainDataSpec(NamedTuple):
    sources: dict[str, DataSpec]
    mixer: ComponentSpec | None


class TrainSpec(NamedTuple):
    data: TrainDataSpec
    optimizer: OptimizerSpec
    update: ComponentSpec
    validation: ValidationSpec


def run_spec(config: Config, origin: Origin) -> RunSpec:
    resolver = Resolver(origin.folders)
    if MAIN_LOSS in (config.losses or {}):
        raise ConfigError("is the name of the top-level `loss`. Choose another.", f"losses.{MAIN_LOSS}")
    losses = {MAIN_LOSS: config.loss} | {f"losses.{name}": entry for name, entry in _present(config.losses)}
    backend = "ddp" if launched_processes() > 1 else {"use": SingleBackend}
    return RunSpec(
        config,
        origin,
        resolver,
        resolver.resolve(config.model, "models", "model"),
        {path: resolver.resolve(entry, "losses", path) for path, entry in _present(losses)},
        {name: resolver.resolve(entry, "models", f"frozen.{name}") for name, entry in _present(config.frozen)},
        resolver.resolve(_given_or(config.backend, backend), "backends", "backend"),
        resolver.resolve(_given_or(config.precision, {"use": FullPrecision}), "precisions", "precision"),
        [resolver.resolve(e, "callbacks", f"callbacks.{name}", use=name) for name, e in _callbacks(config.callbacks)],
    )


def train_spec(run: RunSpec) -> TrainSpec:
    config, training = run.config, run.config.training
    update = run.resolver.resolve(_given_or(config.update, standard), "updates", "update")
    if update.target is standard and run.losses.keys() - {MAIN_LOSS}:
        raise ConfigError("would never run, since the standard update rule runs only `loss`. Set `update`.", "losses")
    if not run.losses:
        raise ConfigError("is required for training", "loss")
    data = train_data_spec(run)
    optimizer = OptimizerSpec(run.resolver, config.optimizer, config.schedule, training.num_epochs)
    validation = validation_spec(run)
    if training.num_train_steps is None and training.num_epochs is None:
        raise ConfigError("is required for training, or else num_epochs", "training.num_train_steps")
    rows = ["train", *(f"eval/{name}" for name in validation.sets)]
    metrics = {f"{each.component.path}.metric": each.metric for each in optimizer.schedulers()}
    for key, metric in (metrics | {"training.keep_best.metric": getattr(training.keep_best, "metric", None)}).items():
        if metric is not None and not any(metric.startswith(f"{row}/") for row in rows):
            advice = suggest(metric, [f"{row}/loss" for row in rows])
            raise ConfigError(f"'{metric}' is not a metric of training or a validation set. {advice}", key)
    return TrainSpec(data, optimizer, update, validation)


def train_data_spec(run: RunSpec) -> TrainDataSpec:
    if not (sources := data_specs(run, "train_data")):
        raise ConfigError("is required for training", "train_data")
    if run.config.mixer is None and len(sources) > 1:
        raise ConfigError(f"is required to choose between {' and '.join(sources)}", "mixer")
    mixer = run.config.mixer
    return TrainDataSpec(sources, None if mixer is None else run.resolver.resolve(mixer, "mixers", "mixer"))


def validation_spec(run: RunSpec, chosen: Sequence[str] = ()) -> ValidationSpec:
    """The `chosen` sets, by default all."""
    sets = data_specs(run, "validation_data")
    for name in chosen:
        if name not in sets:
            raise ConfigError(f"there is no set '{name}'. {suggest(name, sets)}", "validation_data")
    sets = {name: sets[name] for name in chosen or sets}
    if MAIN_LOSS not in run.losses and not all(each.is_function for each in sets.values()):
        raise ConfigError("is required for evaluation", "loss")
    return ValidationSpec(sets, metric_specs(run))


def metric_specs(run: RunSpec) -> dict[str, ComponentSpec]:
    """Those of the sets that `which_metrics` picks, by default all."""
    sets, which = dict(_present(run.config.metrics)), run.config.which_metrics
    specs: dict[str, ComponentSpec] = {}
    for chosen in sets if which is None else [which] if isinstance(which, str) else dict.fromkeys(which):
        if chosen not in sets:
            raise ConfigError(f"there is no set '{chosen}' under `metrics`. {suggest(chosen, sets)}", "which_metrics")
        for name, entry in _present(sets[chosen]):
            path = f"metrics.{chosen}.{name}"
            if name in specs or name in BUILT_IN_METRICS:
                raise ConfigError(
                    f"has the same name as {specs[name].path if name in specs else 'a built-in metric'}", path
                )
            specs[name] = run.resolver.resolve(entry, "metrics", path, use=name)
    return specs


def data_specs(run: RunSpec, key: str) -> dict[str, DataSpec]:
    """The sources under a top-level key, which holds one source or several by name."""
    if (entries := getattr(run.config, key)) is None:
        return {}
    columns = list(entries.values()) if isinstance(entries, dict) else entries if isinstance(entries, tuple) else []
    if len(columns) > 1 and all(isinstance(column, Tensor | np.ndarray) for column in columns):
        raise ConfigError("expected datasets, got tensors. Wrap them in drawbar.TensorSource.", key)
    if not isinstance(entries, dict) or "use" in entries or isinstance(entries.get("evaluate"), str):
        return {_ONLY_SOURCE: _data_spec(run.resolver, entries, key, key)}
    return {str(name): _data_spec(run.resolver, entry, f"{key}.{name}", key) for name, entry in _present(entries)}


def inference_data_spec(run: RunSpec, name: str | None) -> tuple[str, DataSpec]:
    if not (specs := data_specs(run, "inference_data")):
        raise ConfigError("is required for inference", "inference_data")
    if name is None and len(specs) > 1:
        raise ConfigError(f"has the sources {' and '.join(specs)}. Choose one with --set NAME.", "inference_data")
    if name is not None and name not in specs:
        raise ConfigError(f"there is no source '{name}'. {suggest(name, specs)}", "inference_data")
    name = next(iter(specs)) if name is None else name
    if specs[name].shuffle:
        raise ConfigError("must be off, since rows are written in source order", f"{specs[name].path}.shuffle")
    return name, specs[name]


def predict_spec(run: RunSpec) -> ComponentSpec:
    if run.config.predict is None:
        message = 'is required for inference: a function from (model, batch) to a dict, as in "recipe:predict"'
        raise ConfigError(message, "predict")
    return run.resolver.resolve(run.config.predict, "predict", "predict")


def output_spec(run: RunSpec) -> OutputSpec:
    entry: Any = run.config.output
    options = {"path": entry} if isinstance(entry, str | os.PathLike) else entry
    if not isinstance(options, dict):
        problem = "is required for inference" if entry is None else f"cannot be a {type(entry).__name__}"
        raise ConfigError(f"{problem}. Give a URL such as scores.jsonl, or a mapping with `path`.", "output")
    options = dict(options)
    path = options.pop("path", None)
    if not isinstance(path, str | os.PathLike) or not (path := os.fspath(path)):
        raise ConfigError("is required: the URL of a file or a folder", "output.path" if options else "output")
    rows_per_part = structure(options.pop("rows_per_part", None), int | None, "output.rows_per_part")
    if rows_per_part is not None and rows_per_part < 1:
        raise ConfigError(f"must be greater than 0, got {rows_per_part}", "output.rows_per_part")
    location = location_of(run.config, path, "output")
    return OutputSpec(location, path.endswith("/"), _writer(run.resolver, options, path), rows_per_part)


def location_of(config: Config, url: object, key: str) -> Location:
    try:
        return Location(str(url), config.training.storage_retry_in_s)
    except ConfigError as error:
        raise error.under(key) from None


def _writer(resolver: Resolver, options: dict[str, Any], path: str) -> ComponentSpec:
    """By default the one that is named after the path's suffix."""
    use = options.get("use")
    if use is not None and not isinstance(use, str) and not callable(use):
        if stray := options.keys() - {"use"}:
            raise ConfigError("cannot be given with a writer that is already built", f"output.{min(stray)}")
        return resolver.resolve(use, "writers", "output")
    suffix = re.search(r"[^/.]\.([A-Za-z]+)$", path.rpartition("://")[2])
    default = suffix[1].lower() if suffix else _DEFAULT_WRITER
    try:
        return resolver.resolve(options, "writers", "output", use=default, reserved=["path", "rows_per_part"])
    except ConfigError as error:
        if use is None and suffix and error.key == "output":
            error.add_note(f"The writer was chosen by the suffix of {path}. If that is a folder, end it with a slash.")
        raise


def _data_spec(resolver: Resolver, entry: Any, path: str, key: str) -> DataSpec:
    settings: dict[str, Any] = {}
    reserved = ["map", "collate", "shuffle", *(["weights", "evaluate"] if key == "validation_data" else [])]
    if key != "inference_data":
        reserved += _order_keys(resolver, entry, path, reserved)
    if isinstance(entry, Data):
        if entry.weights is not None and "weights" not in reserved:
            raise ConfigError("is only for validation sets", f"{path}.weights")
        settings = attrs.asdict(entry, recurse=False)
        entry = settings.pop("source")
        if unused := [name for name in _ORDER_KEYS if settings[name] is not None and name not in reserved]:
            raise ConfigError("is only for training sources and validation sets", f"{path}.{unused[0]}")
    elif isinstance(entry, dict):
        settings = {name: entry[name] for name in reserved if name in entry}
        entry = {name: value for name, value in entry.items() if name not in reserved}
    weights = structure(settings.pop("weights", None), str | None, f"{path}.weights")
    if (function := settings.pop("evaluate", None)) is not None:
        if stray := [*entry, *settings]:
            raise ConfigError("cannot be given with `evaluate`, whose options go inside it", f"{path}.{stray[0]}")
        return DataSpec(
            path, resolver.resolve(function, "evaluate", f"{path}.evaluate"), weights=weights, is_function=True
        )
    map_, collate = (
        None if settings.get(kind) is None else resolver.resolve(settings[kind], kind, f"{path}.{kind}")
        for kind in ("map", "collate")
    )
    shuffle = structure(settings.get("shuffle"), bool | None, f"{path}.shuffle")
    sampler = (
        None if settings.get("sampler") is None else sampler_spec(resolver, settings["sampler"], f"{path}.sampler")
    )
    if shuffle and sampler:
        raise ConfigError("cannot be given with a sampler, which sets the order", f"{path}.shuffle")
    size = structure(settings.get("global_batch_size"), int | None, f"{path}.global_batch_size")
    if size is not None and size < 1:
        raise ConfigError(f"must be greater than 0, got {size}", f"{path}.global_batch_size")
    source = resolver.resolve(entry, "sources", path, reserved=reserved)
    return DataSpec(path, source, map_, collate, shuffle, weights, sampler=sampler, global_batch_size=size)


def _order_keys(resolver: Resolver, entry: Any, path: str, reserved: Sequence[str]) -> list[str]:
    """Those that are Drawbar's beside this source. One that the source's own signature names is its option."""
    if not isinstance(entry, dict) or "use" not in entry or entry.keys().isdisjoint(_ORDER_KEYS):
        return list(_ORDER_KEYS)
    taken = [*reserved, *_ORDER_KEYS]
    options = {name: value for name, value in entry.items() if name not in taken}
    source = resolver.resolve(options, "sources", path, provided=_ORDER_KEYS, reserved=taken)
    return [name for name in _ORDER_KEYS if name not in named_parameters(source.parameters)]


def named_callbacks(entries: Any) -> Any:
    """A list as a mapping. An object, and its placeholder in a stored config, are named after its class."""
    if not isinstance(entries, list | tuple):
        return entries
    named: dict[str, Any] = {}
    for entry in entries:
        use = entry.get("use", "callback") if isinstance(entry, dict) else entry
        text = use if isinstance(use, str) else f"<{name_of(use)}>"
        name = base = re.split("[:.]", text[1:-1] if text.startswith("<") else text)[-1]
        while name in named:
            name = f"{base}_{sum(taken.startswith(base) for taken in named) + 1}"
        named[name] = entry
    return named


def _callbacks(entries: Any) -> list[tuple[str, Any]]:
    entries = named_callbacks(entries)
    if not isinstance(entries, Mapping | None):
        raise ConfigError("expected a mapping of names to callbacks, or a list", "callbacks")
    return _present(entries)


def _given_or(entry: Any, default: Any) -> Any:
    return default if entry is None else entry


def _present(entries: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    """A null removes an entry that an included file gave."""
    return [(name, entry) for name, entry in (entries or {}).items() if entry is not None]
