"""Resolves and builds the `sampler` beside a source."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import attrs

from drawbar.base.errors import ConfigError
from drawbar.components.spec import ComponentSpec, Resolver
from drawbar.config.strict import named_parameters
from drawbar.data.sampler import refuse_splitting_by_rank
from drawbar.train.hooks import implementations_of

DATASET_PARAMETERS = ("dataset", "data_source")
PROVIDED = (*DATASET_PARAMETERS, "batch_size")
"""The parameters that Drawbar fills, where a sampler's class names them and the config does not."""


def sampler_spec(resolver: Resolver, entry: Any, path: str) -> ComponentSpec:
    if isinstance(entry, list):
        return ComponentSpec(path, None, entry)
    if inspect.isclass(entry) or inspect.isroutine(entry) or isinstance(entry, functools.partial):
        entry = {"use": entry}
    if isinstance(entry, dict) and isinstance(inner := entry.get("sampler"), dict) and "use" in inner:
        entry = entry | {"sampler": sampler_spec(resolver, inner, f"{path}.sampler")}
    spec = resolver.resolve(entry, "samplers", path, provided=PROVIDED)
    # DistributedSampler cannot even be built without a process group.
    refuse_splitting_by_rank({name: each.default for name, each in spec.parameters.items()} | dict(spec.options), path)
    return spec


def takes_batch_size(spec: ComponentSpec) -> bool:
    return "batch_size" in _unfilled(spec)


def build_sampler(spec: ComponentSpec, dataset: Any, batch_size: int) -> Any:
    """Live objects go past the check of options, which would turn an iterable into a list."""
    options = dict(spec.options)
    given = {name: dataset if name in DATASET_PARAMETERS else batch_size for name in _unfilled(spec)}
    if isinstance(options.get("sampler"), ComponentSpec):
        given["sampler"] = build_sampler(options.pop("sampler"), dataset, batch_size)
    elif hasattr(options.get("sampler"), "__iter__") and not isinstance(options["sampler"], str):
        given["sampler"] = options.pop("sampler")
    factory = spec.factory and functools.partial(spec.factory, **given)
    sampler = attrs.evolve(spec, options=options, factory=factory).build().instance
    if hooks := implementations_of(sampler, spec.path):
        raise ConfigError(f"has {min(hooks)}, but its order may depend only on the seed and the epoch", spec.path)
    return sampler


def _unfilled(spec: ComponentSpec) -> list[str]:
    filled = {*spec.options, *getattr(spec.target, "keywords", ())}
    return [name for name in named_parameters(spec.parameters) if name in PROVIDED and name not in filled]
