"""What is installed, read from entry points. A plugin is imported only when it is named."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any, NamedTuple

from drawbar.base.errors import ConfigError, suggest

API_VERSION = "1"

KINDS = {
    "models": "model",
    "losses": "loss",
    "sources": "source",
    "samplers": "sampler",
    "mixers": "mixer",
    "updates": "update",
    "optimizers": "optimizer",
    "schedules": "schedule",
    "backends": "backend",
    "precisions": "precision",
    "metrics": "metric",
    "callbacks": "callback",
    "writers": "writer",
    "presets": "preset",
    "commands": "command",
}

# Lets the error for a name that is not installed say where to get it. A test holds it to the plugins' metadata.
FIRST_PARTY = {
    "callbacks": {
        "callbacks": "data_wait device_monitor early_stop ema grad_stats heartbeat load_base_model manual_gc profiler "
        "speed spike_report spike_skip time_limit watchdog",
        "presets": "basic cluster_speed load_base_model",
    },
    "data": {"sources": "image_folder tokens", "samplers": "balanced buckets weighted"},
    "diffusion": {
        "losses": "edm rectified_flow",
        "callbacks": "draw_samples frame_loss sigma_loss",
        "presets": "log_sigma_loss viz_online_sampling",
    },
    "distributed": {"backends": "ddp fsdp"},
    "hf": {
        "models": "hf_causal_lm hf_classifier",
        "losses": "hf_classification hf_dpo hf_next_token",
        "sources": "hf_classes hf_preferences hf_prompts hf_text",
        "commands": "hf",
    },
    "losses": {"losses": "contrastive cross_entropy distillation masked_mse mse multitask_bce weighted_sum"},
    "metrics": {
        "metrics": "accuracy auroc calibration calibration_error count label_rate normalized_rce perplexity pr_auc "
        "precision predicted_rate rce recall torchmetrics"
    },
    "mlflow": {"callbacks": "mlflow", "commands": "mlflow"},
    "mixers": {"mixers": "adaptive round_robin scheduled temperature weighted"},
    "precision": {"precisions": "bf16 fp16 tf32"},
    "tables": {"sources": "table", "writers": "parquet"},
    "tensorboard": {"callbacks": "tensorboard"},
    "tools": {"commands": "average compare find-lr replay sweep"},
    "updates": {"updates": "alternating closure grad_cache sam"},
    "wandb": {"callbacks": "wandb", "presets": "wandb"},
    "webdataset": {"sources": "webdataset", "writers": "tar", "commands": "shards"},
}


class PluginEntry(NamedTuple):
    """One name that one distribution offers."""

    kind: str
    name: str
    target: str
    distribution: str
    version: str
    api_versions: tuple[str, ...]

    @property
    def provider(self) -> str:
        return f"{self.distribution} {self.version}"

    def load(self) -> Any:
        return metadata.EntryPoint(self.name, self.target, f"drawbar.{self.kind}").load()


def installed() -> list[PluginEntry]:
    """Read anew when a folder on the path has changed, so that a notebook sees a plugin once it is installed."""
    stamps = []
    for folder in sys.path:
        with suppress(OSError):
            stamps.append((os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns))
    return list(_read_installed(tuple(stamps)))


@functools.lru_cache(maxsize=1)
def _read_installed(stamps: object) -> list[PluginEntry]:
    found: dict[str, list[PluginEntry]] = {}
    for distribution in metadata.distributions():
        if "[drawbar." not in (distribution.read_text("entry_points.txt") or ""):
            continue
        try:
            points, name, version = distribution.entry_points, distribution.name, distribution.version
        except (TypeError, ValueError, KeyError):
            continue  # metadata too broken to say what it offers must not harm other plugins
        api_versions = tuple(sorted(points.select(group="drawbar.api").names)) or ("1",)
        # The same distribution may be on the path twice; the first is the one that Python imports.
        found.setdefault(
            re.sub(r"[-_.]+", "-", str(name)).lower(),
            [
                PluginEntry(kind, point.name, point.value, name, version, api_versions)
                for kind in KINDS
                for point in points.select(group=f"drawbar.{kind}")
            ],
        )
    return sorted(entry for group in found.values() for entry in group)


def find(kind: str, name: str, among: Iterable[PluginEntry] | None = None) -> PluginEntry:
    of_kind = [entry for entry in (installed() if among is None else among) if entry.kind == kind]
    matches = [entry for entry in of_kind if entry.name == name]
    if not matches:
        raise ConfigError(f"there is no {KINDS[kind]} named '{name}'. {_where_to_get(kind, name, of_kind)}")
    if problem := problem_with(matches[0], matches):
        raise ConfigError(problem)
    return matches[0]


def load(kind: str, name: str) -> Any:
    return load_entry(find(kind, name))


def load_entry(entry: PluginEntry) -> Any:
    try:
        return entry.load()
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"the {KINDS[entry.kind]} '{entry.name}' of {entry.provider} is broken: {type(error).__name__}: {error}. "
            "Reinstall or upgrade it."
        ) from error


def problem_with(entry: PluginEntry, among: Iterable[PluginEntry]) -> str | None:
    """Why `entry` cannot be used, as far as that is known without importing it."""
    what = f"the {KINDS[entry.kind]} '{entry.name}'"
    rivals = [other for other in among if (other.kind, other.name) == (entry.kind, entry.name)]
    if len(rivals) > 1:
        return (
            f"{what} is offered by {' and '.join(rival.provider for rival in rivals)}. "
            f"Uninstall one, or name it in full: {' or '.join(rival.target for rival in rivals)}."
        )
    if API_VERSION not in entry.api_versions:
        return (
            f"{what} of {entry.provider} was built for plugin API {' and '.join(entry.api_versions)}, but drawbar "
            f"{metadata.version('drawbar')} has API {API_VERSION}. Upgrade the older of the two."
        )
    return None


def first_party_home(kind: str, name: str) -> str | None:
    return next((plugin for plugin, kinds in FIRST_PARTY.items() if name in kinds.get(kind, "").split()), None)


def _where_to_get(kind: str, name: str, of_kind: list[PluginEntry]) -> str:
    if plugin := first_party_home(kind, name):
        return f"It comes with drawbar-{plugin}. In Drawbar's source folder, run: pip install . plugins/{plugin}/"
    known = {entry.name for entry in of_kind}
    known.update(name for kinds in FIRST_PARTY.values() for name in kinds.get(kind, "").split())
    own_code = "" if kind in ("presets", "commands") else ' Your own code is named as "module:attribute".'
    return suggest(name, known) + own_code
