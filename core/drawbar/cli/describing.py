"""The process that imports plugins for `drawbar plugins` and `drawbar schema`. It writes a JSON line for each."""

from __future__ import annotations

import gc
import json
import sys
from typing import Any

from drawbar.assembly.samplers import DATASET_PARAMETERS
from drawbar.base.registry import PluginEntry
from drawbar.components.spec import option_parameters
from drawbar.config.parsing import to_yaml
from drawbar.reference.config_schema import reserved_keys
from drawbar.reference.options import Option, doc_of, options_of, type_text
from drawbar.reference.value_schema import options_schema


def describe(plugin: PluginEntry) -> dict[str, Any]:
    try:
        return _describe(plugin.kind, plugin.load())
    except (Exception, SystemExit) as error:
        return {"problem": f"{type(error).__name__}: {error}"}


def _describe(kind: str, target: Any) -> dict[str, Any]:
    if kind == "presets":
        parts = [doc_of(target), to_yaml(target())] if callable(target) else [to_yaml(target)]
        return {"doc": "\n\n".join(filter(None, parts)).strip(), "options": []}
    parameters = option_parameters(target, kind, passed=int(kind == "optimizers"))[0]
    schema = options_schema(target, parameters, "computed")
    if kind == "samplers":
        parameters = {name: each for name, each in parameters.items() if name not in DATASET_PARAMETERS}
    return {
        "doc": doc_of(target),
        "options": [_option(kind, option) for option in options_of(target, parameters)],
        "other_keys": reserved_keys(kind),
        "takes_any_key": schema["additionalProperties"],
        "schema": schema,
    }


def _option(kind: str, option: Option) -> dict[str, Any]:
    info = {"name": option.name, "type": type_text(option.annotation), "required": option.required}
    if (kind, option.name, option.required) == ("schedules", "total_steps", True):
        return info | {"required": False, "default": None, "doc": option.doc or "By default the run's budget."}
    if (kind, option.name) == ("samplers", "batch_size"):
        return info | {"required": False, "default": None, "doc": option.doc or "By default `global_batch_size`."}
    return info | {"default": option.default, "doc": option.doc}


if __name__ == "__main__":
    gc.disable()  # this process only imports, so a search for garbage is time lost
    with open(sys.argv[1], "w") as answers:
        for fields in json.load(sys.stdin):
            print(json.dumps(describe(PluginEntry(*fields))), file=answers, flush=True)
    gc.freeze()  # and so is the search at exit
