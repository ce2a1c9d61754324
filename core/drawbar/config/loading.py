"""A config file and its overrides, taken through every stage."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from drawbar.base.naming import name_of
from drawbar.base.secret_text import hide_in_messages, masked_tree, secrets_in
from drawbar.config.interpolation import escape, resolve
from drawbar.config.merging import Includes, apply_overrides
from drawbar.config.origin import Origin
from drawbar.config.parsing import to_yaml
from drawbar.config.schema import Config
from drawbar.config.strict import structure


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> tuple[Config, Origin]:
    file = Path(path).expanduser()
    includes = Includes()
    tree = includes.read(file)
    hide_in_messages(set(secrets_in(tree)))  # an error may quote a value before all secrets are known
    resolved = resolve(
        apply_overrides(tree, [overrides] if isinstance(overrides, str) else overrides, includes.folders[0])
    )
    origin = Origin(
        name=file.stem,
        folders=tuple(includes.folders),
        shown=resolved.shown,
        from_environment=resolved.from_environment,
        secrets=resolved.secrets,
    )
    return structure_config(resolved.values, origin), origin


def structure_config(values: Mapping[str, Any], origin: Origin) -> Config:
    hide_in_messages(origin.secrets, origin.from_environment)
    config: Config = structure(
        {key: value for key, value in values.items() if value is not None or key != "training"}, Config
    )
    if config.training.save_dir is not None:
        return config
    return attrs.evolve(config, training=attrs.evolve(config.training, save_dir=f"runs/{origin.name}"))


def config_yaml(config: Config, origin: Origin) -> str:
    """The text of a run's config.yaml, which holds no secret."""
    written = {key: value for key, value in attrs.asdict(config, recurse=False).items() if value is not None}
    shown = dict(origin.shown or escape(_described(written)))
    # Only text can be a reference to the environment.
    texts = {key: value for key, value in (shown.get("training") or {}).items() if isinstance(value, str)}
    return to_yaml(
        masked_tree(shown | {"training": escape(_described(config.training, max_items=10_000)) | texts}, origin.secrets)
    )


def _described(value: Any, max_items: float = 100) -> Any:
    """Plain values, with a placeholder for each live object and each list that is long enough to be data."""
    if attrs.has(type(value)) and type(value).__module__.startswith(("drawbar.config", "drawbar.data")):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, dict):
        return {key if type(key) is int else str(key): _described(item, max_items) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= max_items:
        return [_described(item, max_items) for item in value]
    return value if type(value) in (type(None), bool, int, float, str) else f"<{name_of(value)}>"
