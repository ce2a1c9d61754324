"""A config with the settings that a run had at a past step.

A stored config must not decide which code runs. So it only contributes plain values and the names of installed
plugins. Where it differs in anything else, the present value stays, and the comparison with the checkpoint reports it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any

import attrs

from drawbar.assembly.specs import named_callbacks
from drawbar.base import registry
from drawbar.base.errors import ConfigError
from drawbar.base.secret_text import MASK
from drawbar.components.importing import import_attribute
from drawbar.config.loading import config_yaml
from drawbar.config.origin import Origin
from drawbar.config.parsing import parse
from drawbar.config.schema import Config, TrainingConfig

_OF_THIS_JOB = {"backend", "inference_data", "predict", "output", "vars", "training"}
_TRAINING_OF_THIS_JOB = {"save_dir", "device", "num_workers", "storage_retry_in_s", "lock_lease_in_s"}
_TRAINING_OF_THIS_JOB |= {"artifact_mirror", "fork_from", "keep_best", "checkpoint_max_to_keep"}
_ABSENT = object()


def with_settings(config: Config, origin: Origin, stored_text: str) -> tuple[Config, Origin]:
    """Entries that are as they were stay the very same objects."""
    stored, shown = (parse(text, ".yaml", "the run's config") for text in (stored_text, config_yaml(config, origin)))
    merger = _Merger(origin, shown)
    sections = {
        name: merger.merged(getattr(config, name), shown.get(name), stored.get(name), name)
        for name in attrs.fields_dict(Config).keys() - _OF_THIS_JOB - {"callbacks"}
    }
    training = {
        name: merger.merged(
            getattr(config.training, name), shown["training"][name], stored["training"].get(name, default), name
        )
        for name, default in attrs.asdict(TrainingConfig()).items()
        if name not in _TRAINING_OF_THIS_JOB
    }
    callbacks = merger.callbacks(config.callbacks, shown.get("callbacks"), stored.get("callbacks"))
    merged = attrs.evolve(config, **sections, callbacks=callbacks, training=attrs.evolve(config.training, **training))
    return merged, attrs.evolve(origin, shown={key: value for key, value in stored.items() if key != "training"})


class _Merger:
    """`live` is an entry of the present config, `shown` the same as config.yaml has it, and `stored` the run's."""

    def __init__(self, origin: Origin, shown: Any) -> None:
        self._folders, self._own_texts = origin.folders, set(_texts_in(shown))

    def merged(self, live: Any, shown: Any, stored: Any, section: str, key: object = "") -> Any:
        if shown == stored:
            return live
        if isinstance(live, str) and isinstance(stored, dict) and stored.get("use") == shown:
            live, shown = {"use": live}, {"use": shown}
        elif isinstance(live, dict) and isinstance(stored, str) and stored == shown.get("use"):
            stored = {"use": stored}
        if isinstance(live, dict) and isinstance(stored, dict) and shown.get("use") == stored.get("use"):
            members = {
                name: self.merged(live.get(name, _ABSENT), shown.get(name, _ABSENT), value, section, name)
                for name, value in stored.items()
            }
            return {name: value for name, value in members.items() if value is not _ABSENT}
        return stored if self._is_plain(stored, section, key) else live

    def callbacks(self, live: Any, shown: Any, stored: Any) -> Any:
        """Without those that are new, and those of a plugin that is not installed here."""
        if not stored or shown == stored:
            return live if stored else None
        live, shown, stored = map(named_callbacks, (live, shown, stored))
        if not isinstance(stored, dict):
            return live
        merged = self.merged(dict(live or {}), shown or {}, stored, "callbacks")
        installed = {entry.name for entry in registry.installed() if entry.kind == "callbacks"}

        def can_be_built(name: str, entry: Any) -> bool:
            use = entry.get("use", name) if isinstance(entry, dict) else entry
            return not isinstance(use, str) or ":" in use or use in installed

        return {name: entry for name, entry in merged.items() if can_be_built(name, entry)}

    def _is_plain(self, value: Any, section: str, key: object) -> bool:
        if isinstance(value, dict):
            return all(self._is_plain(each, section, name) for name, each in value.items())
        if isinstance(value, list):
            return all(self._is_plain(each, section, key) for each in value)
        if not isinstance(value, str):
            return not (value and str(key).startswith("trust_"))
        if MASK in value or "${" in value or value.startswith("<") or section in ("model", "frozen"):
            return False  # a secret, a reference, a live object, or what may name code on a model hub
        if section == "skip_samples":
            return True
        is_url = re.fullmatch(r"[a-z0-9]+://\S*", value) and not value.startswith("pipe:")
        return bool(":" not in value or is_url or value in self._own_texts or self._is_known_code(value))

    def _is_known_code(self, reference: str) -> bool:
        """One of torch's optimizers, or what a module beside the config defines if the config imports from it."""
        if not (match := re.fullmatch(r"([\w.]+):\w+", reference)):
            return False
        is_imported = any(text.startswith(f"{match[1]}:") for text in self._own_texts)
        is_beside = PathFinder.find_spec(match[1].partition(".")[0], list(map(str, self._folders))) is not None
        if match[1] in ("torch.optim", "torch.optim.lr_scheduler") or (is_imported and is_beside):
            with suppress(ConfigError):
                return str(getattr(import_attribute(reference, self._folders), "__module__", "")).startswith(match[1])
        return False


def _texts_in(value: Any) -> list[str]:
    children = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for child in children for text in _texts_in(child)]
