"""`--fresh`: the run in `save_dir` is moved aside, and a new one starts there."""

from __future__ import annotations

import json
import logging
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import attrs
from torch import nn
from torch.optim import Optimizer

from drawbar.assembly.builder import Assembly
from drawbar.base.errors import ConfigError
from drawbar.base.storage import Location, read_record
from drawbar.base.tree import leaves
from drawbar.checkpoint.store import CheckpointStore
from drawbar.components.spec import ComponentSpec
from drawbar.jobs import weight_edits
from drawbar.rundir.moving import move_aside
from drawbar.rundir.ownership import has_started

_LAUNCH = ".fresh-launch"
_OF_THE_RUN = ("checkpoints", "artifacts", "eval", "config.yaml", "metrics.jsonl")
_INPUTS = ("model", "loss", "losses", "frozen", "train_data", "validation_data", "inference_data", "callbacks")
_LAUNCHERS = (("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"))
_KEEPS_STATE = (
    "has the state that an earlier job left, so --fresh would not start over. Create it and the Trainer again."
)
_used: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_log = logging.getLogger("drawbar")


def start_over(assembly: Assembly) -> None:
    """Only rank 0 calls this."""
    save_dir = assembly.save_dir
    launch = {job: [os.environ[job], int(os.environ.get(count) or 0)] for job, count in _LAUNCHERS if job in os.environ}
    with suppress(ValueError, KeyError, TypeError, IndexError):
        began = json.loads(read_record(save_dir / _LAUNCH) or b"")
        if any(began[job][0] == launch[job][0] and began[job][1] < launch[job][1] for job in launch):
            _log.info("This job began the run in %s and was restarted, so it does not start over again.", save_dir)
            return
    if has_started(save_dir) or CheckpointStore(save_dir).steps():
        aside = move_aside(save_dir, _entries_in_use(assembly), assembly.training.lock_lease_in_s)
        _log.info("The former run is now in %s.", aside)
        for name in [name for name in ("checkpoints", "artifacts") if (aside / name).is_link()]:
            _log.warning("%s was a link, which went with it. The new run's is a folder in %s.", name, save_dir)
    if launch:
        (save_dir / _LAUNCH).write(json.dumps(launch).encode())


def note_use(assembly: Assembly) -> None:
    for spec in _objects(assembly):
        with suppress(TypeError):  # not every object has weak references
            _used[id(spec.target)] = spec.target


def unused_copy(assembly: Assembly) -> Assembly:
    """For a trainer that may have trained before. What the config describes is built anew, which objects cannot be."""
    model, runner = assembly.spec.model, assembly.runner
    was_used = runner is not None and weight_edits.has_been_in_a_job(runner)
    if model.factory is None and (was_used or weight_edits.is_as_left(model.target, str(assembly.save_dir))):
        raise ConfigError(
            "still has the weights that an earlier job left, so --fresh would not start over. Create the model and the "
            "Trainer again, or let Drawbar build it, as in model={'use': MyModel}.",
            "model",
        )
    if isinstance(optimizer := assembly.config.optimizer, Optimizer) and optimizer.state:
        raise ConfigError(_KEEPS_STATE, "optimizer")
    for spec in _objects(assembly):
        if id(spec.target) in _used and hasattr(spec.target, "load_state_dict") and spec.target.state_dict():
            raise ConfigError(_KEEPS_STATE, spec.path)
    if not was_used:
        return assembly
    unused = Assembly(assembly.config, assembly.spec.origin)
    unused.mesh = assembly.mesh
    return unused


def _objects(assembly: Assembly) -> list[ComponentSpec]:
    """The callbacks and losses that were given as objects. A module's state is most often constants."""
    specs = [*assembly.spec.losses.values(), *assembly.spec.callbacks]
    return [spec for spec in specs if spec.factory is None and not isinstance(spec.target, nn.Module)]


def _entries_in_use(assembly: Assembly) -> set[str]:
    """What the new run reads from its own folder must stay there."""
    save_dir, entries = assembly.save_dir, set()
    for folder in (Path.cwd(), *assembly.spec.origin.folders):
        if _entry_of(save_dir, str(folder)) is not None:
            advice = "so it cannot be moved aside for --fresh. Choose another folder."
            raise ConfigError(f"{save_dir} holds the working directory or the config, {advice}", "training.save_dir")
    for key, path in _paths(assembly):
        entry = _entry_of(save_dir, path)
        if entry in ("", *_OF_THE_RUN):
            raise ConfigError("is in the run that --fresh would move aside. Choose another training.save_dir.", key)
        if entry and not key.startswith("callbacks"):  # theirs are mostly outputs
            pattern = re.sub(r"\{.*?\}", "*", entry)
            entries |= {name for name in save_dir.names() if name == entry or fnmatchcase(name, pattern)}
    return {name for name in entries if name not in _OF_THE_RUN and not name.startswith(".")}


def _paths(assembly: Assembly) -> Iterator[tuple[str, str]]:
    training = assembly.training
    tree = {key: value for key, value in attrs.asdict(assembly.config, recurse=False).items() if key in _INPUTS}
    tree["training.initial_checkpoint_dir"] = training.initial_checkpoint_dir
    tree["training.fork_from.run"] = training.fork_from and training.fork_from.run
    for key, entry in tree.items():
        for _, leaf in leaves(entry) if isinstance(entry, dict) else [("", entry)]:
            if isinstance(leaf, os.PathLike) or (isinstance(leaf, str) and ("/" in leaf or key.startswith("training"))):
                yield key, os.fspath(leaf)


def _entry_of(save_dir: Location, path: str) -> str | None:
    """The entry of `save_dir` that `path` is in; "" for the folder itself."""
    root = save_dir.url
    if save_dir.is_local:
        root, path = (
            os.path.realpath(save_dir.path),
            os.path.realpath(os.path.expanduser(path.removeprefix("file://")).replace("\0", "")),
        )
    return path[len(root) :].strip("/").partition("/")[0] if f"{path}/".startswith(f"{root}/") else None
