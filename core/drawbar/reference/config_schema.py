"""A JSON Schema of the config, in draft 7, which editors know best.

A file may be one of several that are merged, so no key is required, and a component without `use` may have any options.
Only a file that has a `model` and no `include` is taken to be whole, and held to what a missing `use` means.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from drawbar.base.registry import KINDS, PluginEntry
from drawbar.config.schema import Config
from drawbar.config.strict import parameters_of
from drawbar.reference.options import options_of
from drawbar.reference.value_schema import Schema, any_of, ref, value_schema

_NULL = {"type": "null"}
_CODE = {
    "type": "string",
    "pattern": r"^[^\s:]+:[^\s:]+$",
    "patternErrorMessage": 'Expected a name that `drawbar plugins` lists, or "module:attribute".',
}
_REFERENCE = {
    "type": "string",
    "pattern": r"\$\{|^\?\?\?$",
    "patternErrorMessage": "Expected another type or choice, or a reference such as ${vars.name}.",
}


def _key(description: str, *choices: Schema) -> Schema:
    return {"description": description} | any_of(*choices, _NULL, ref("reference"))


_USE = 'A name that `drawbar plugins` lists, or "module:attribute". The keys beside it are its options.'
_OPTIONS = _key("Options whose names would clash with Drawbar's own keys.", {"type": "object"})
_SOURCE_KEYS = {
    "map": _key("From a sample to a sample, or to None to drop it.", ref("function")),
    "collate": _key("From a list of samples to a batch.", ref("function")),
    "shuffle": _key("By default on for training, and off otherwise.", {"type": "boolean"}),
}
_ORDER_KEYS = {
    "sampler": _key("In place of `shuffle`: which samples come, and in what order.", ref("samplers")),
    "global_batch_size": _key("By default `training.global_batch_size`.", {"type": "integer", "minimum": 1}),
}
_VALIDATION_KEYS = {
    "weights": _key("Named weights to evaluate, such as `ema`.", {"type": "string"}),
    "evaluate": _key("In place of a source: a function from the model to metrics.", ref("function")),
}
_OPTIMIZER_KEYS = {
    "groups": _key(
        "Parameters with options, an optimizer or a schedule of their own, by name.",
        {"type": "object", "additionalProperties": any_of(ref("groups"), _NULL, ref("reference"))},
    )
}
_GROUP_KEYS = {
    "match": _key(
        "Patterns of whole parameter names, such as `*.bias`. By default the group's name.",
        value_schema(str | list[str], "reference"),
    ),
    "schedule": _key("By default the main one.", ref("schedules")),
}
_OUTPUT_KEYS = {
    "path": _key("The URL of a file, or of a folder with a slash at its end.", {"type": "string"}),
    "rows_per_part": _key("The rows of each part that is committed as a whole.", {"type": "integer", "minimum": 1}),
}
# Each place for a component: its kind, and the keys that Drawbar takes for itself there.
_PLACES: dict[str, tuple[str, Schema]] = {
    **{kind: (kind, {}) for kind in KINDS if kind not in ("presets", "commands")},
    "function": ("", {}),
    "sources": ("sources", _SOURCE_KEYS | _ORDER_KEYS),
    "inference_sources": ("sources", _SOURCE_KEYS),
    "validation_sets": ("sources", _SOURCE_KEYS | _ORDER_KEYS | _VALIDATION_KEYS),
    "optimizers": ("optimizers", _OPTIMIZER_KEYS),
    "groups": ("optimizers", _GROUP_KEYS),
    "writers": ("writers", _OUTPUT_KEYS),
}


def reserved_keys(kind: str) -> list[str]:
    """Those that every component of a kind takes, besides its own options."""
    return list(_PLACES.get(kind, ("", {}))[1])


def config_schema(installed: Mapping[PluginEntry, Mapping[str, Any]]) -> Schema:
    """Each plugin comes with its "doc" and the "schema" of its options, or else with a "problem"."""
    named = {
        kind: {plugin.name: info for plugin, info in installed.items() if plugin.kind == kind} for kind in ("", *KINDS)
    }
    definitions: Schema = {
        "reference": _REFERENCE,
        "computed": any_of(ref("reference"), {"type": "object", "required": ["use"]}),
    }
    for place, (kind, reserved) in _PLACES.items():
        definitions[place] = _component(place, named[kind], reserved)
        for name, info in named[kind].items():
            definitions[f"{place}.{name}"] = _options(info, reserved)
    components = _top_level(named)
    keys = {
        option.name: _key(option.doc, components.get(option.name) or value_schema(option.annotation, "reference"))
        for option in options_of(Config, parameters_of(Config))
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Drawbar config",
        "type": "object",
        "properties": {"include": _include(named["presets"]), **keys},
        "additionalProperties": False,
        "if": {"required": ["model"], "not": {"required": ["include"]}},
        "then": {"properties": _of_a_whole_file(named)},
        "definitions": definitions,
    }


def _top_level(named: Mapping[str, Mapping[str, Any]]) -> Schema:
    return {
        "model": ref("models"),
        "loss": ref("losses"),
        "losses": _by_name(ref("losses")),
        "update": ref("updates"),
        "frozen": _by_name(ref("models")),
        "train_data": _data("sources"),
        "mixer": ref("mixers"),
        "validation_data": _data("validation_sets"),
        "optimizer": ref("optimizers"),
        "schedule": ref("schedules"),
        "backend": ref("backends"),
        "precision": ref("precisions"),
        "metrics": _by_name(_named_by_key("metrics", named["metrics"])),
        "callbacks": any_of(
            _named_by_key("callbacks", named["callbacks"]), {"type": "array", "items": ref("callbacks")}
        ),
        "inference_data": _data("inference_sources"),
        "predict": ref("function"),
        "output": any_of({"type": "string"}, {"type": "object", "allOf": [ref("writers")]}),
    }


def _of_a_whole_file(named: Mapping[str, Mapping[str, Any]]) -> Schema:
    with_use = {"required": ["use"]}
    keyed = {
        kind: {"properties": {name: {} for name in named[kind]}, "additionalProperties": with_use}
        for kind in ("callbacks", "metrics")
    }
    sources = {
        key: {"if": with_use, "else": {"additionalProperties": any_of(ref(place), _NULL) | with_use}}
        for key, place in (("train_data", "sources"), ("inference_data", "inference_sources"))
    }
    return {
        **dict.fromkeys(["model", "loss", "update", "mixer", "schedule", "backend", "precision", "predict"], with_use),
        **sources,
        "optimizer": {"if": with_use, "else": ref("optimizers.adamw")} if "adamw" in named["optimizers"] else {},
        "callbacks": keyed["callbacks"],
        "metrics": {"additionalProperties": keyed["metrics"]},
    }


def _component(place: str, named: Mapping[str, Any], reserved: Schema) -> Schema:
    names = [{"enum": list(named), "enumDescriptions": [*map(_summary, named.values())]}] if named else []
    use = any_of(*names, _CODE, ref("reference"))
    mapping = {"type": "object", "properties": {"use": {"description": _USE} | use, "options": _OPTIONS, **reserved}}
    chosen = [
        {"if": {"properties": {"use": {"const": name}}, "required": ["use"]}, "then": ref(f"{place}.{name}")}
        for name in named
    ]
    return any_of(mapping | ({"allOf": chosen} if chosen else {}), use)


def _options(info: Mapping[str, Any], reserved: Schema) -> Schema:
    """Those of a plugin that does not load are unknown, and so are not checked."""
    own = info.get("schema", {"properties": {}})
    return {**own, "properties": {**own["properties"], **{key: {} for key in ("use", "options", *reserved)}}}


def _by_name(entry: Schema) -> Schema:
    return {"type": "object", "additionalProperties": any_of(entry, _NULL, ref("reference"))}


def _named_by_key(kind: str, named: Mapping[str, Any]) -> Schema:
    entries = {
        name: _key(_summary(info), ref(kind)) | {"if": {"required": ["use"]}, "else": ref(f"{kind}.{name}")}
        for name, info in named.items()
    }
    return _by_name(ref(kind)) | {"properties": entries}


def _data(place: str) -> Schema:
    """One source, or several by name. Without `use`, it may also be options for one that an included file gave."""
    one = {"anyOf": [{"required": ["use"]}, {"required": ["evaluate"], "properties": {"evaluate": {"type": "string"}}}]}
    several = {"additionalProperties": {"anyOf": [ref(place), {"not": {"type": "object"}}]}}
    return {"if": one, "then": ref(place), "else": several}


def _include(presets: Mapping[str, Any]) -> Schema:
    names = {"enum": [f"preset:{name}" for name in presets], "enumDescriptions": [*map(_summary, presets.values())]}
    path = {"type": "string", "pattern": "^(?!preset:)", "patternErrorMessage": "There is no such preset installed."}
    entry = any_of(names, path) if presets else any_of(path)
    description = "Files and `preset:NAME` entries, merged in order before this file."
    return {"description": description} | any_of({"type": "array", "items": entry}, entry, _NULL)


def _summary(info: Mapping[str, Any]) -> str:
    return str(f"BROKEN: {info['problem']}" if info.get("problem") else info["doc"])
