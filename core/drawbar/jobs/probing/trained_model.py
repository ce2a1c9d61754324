"""Whether the model that a checkpoint was loaded into, for evaluation or inference, is the one that was trained."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from drawbar.assembly.specs import RunSpec
from drawbar.components.signature import Change, Signature
from drawbar.jobs.probing.layers import layer_changes, layers_of
from drawbar.jobs.probing.outputs import measure_model, model_changes
from drawbar.jobs.probing.sandbox import Sandbox
from drawbar.train.model_runner import ModelRunner

_log = logging.getLogger("drawbar")


def changes_of_model(spec: RunSpec, runner: ModelRunner, manifest: Mapping[str, Any]) -> list[Change]:
    """Its output decides where that can be compared, and else its layers and options. All ranks must call this."""
    signature = Signature(spec.origin)
    signature.add_component(spec.model)
    changes = signature.changes_from(manifest["signature"])
    renamed = any(change.key == "model" for change in changes)  # two factories have no options in common
    options = [
        each for each in changes if each.key.startswith("model.") and not (renamed or signature.is_renaming(each))
    ]
    if (saved := manifest.get("probe")) is None:
        return options
    set_by_hooks = {path: value for path, value in saved["set_by_hooks"].items() if path.startswith("model.")}
    if None in set_by_hooks.values():
        return options
    sandbox = Sandbox(runner, numbers=set_by_hooks)
    measured = saved["model"] and runner.mesh.gather(measure_model(sandbox, saved["model"]["inputs"]))[0]
    of_output = model_changes(saved["model"], measured, (saved["setup"], sandbox.setup()))
    if of_output == []:
        for change in options:
            _log.info("The model gives the output that it gave in training, with another option: %s", change)
        return []
    with sandbox.entered():
        trees = [saved["layers"], layers_of({"model": runner.model})]
    before, after = (
        {name: each for name, each in layers.items() if name.startswith("model") and "Dropout" not in each["class"]}
        for layers in trees
    )
    return options + layer_changes(before, after, only_torch=not (of_output or renamed)) + (of_output or [])
