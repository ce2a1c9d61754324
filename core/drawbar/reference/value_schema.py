"""The JSON Schema of a type annotation. It takes what `config.strict` takes."""

from __future__ import annotations

import collections.abc
import enum
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

import attrs

from drawbar.base.protocols import Loss
from drawbar.config.strict import MAPPINGS, SEQUENCES, is_path, is_record, parameters_of
from drawbar.reference.options import Option, options_of

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_RANGES = {"above 0": {"exclusiveMinimum": 0}, "0": {"minimum": 0}}


def ref(definition: str) -> Schema:
    return {"$ref": f"#/definitions/{definition}"}


def any_of(*choices: Schema) -> Schema:
    """One flat list, since editors word their complaints by the choice that comes nearest."""
    flat = [inner for choice in choices for inner in (choice["anyOf"] if list(choice) == ["anyOf"] else [choice])]
    distinct = [choice for index, choice in enumerate(flat) if choice not in flat[:index]]
    return {} if {} in distinct else {"anyOf": distinct}


def options_schema(
    target: Any, parameters: Mapping[str, inspect.Parameter], wildcard: str, within: tuple[Any, ...] = ()
) -> Schema:
    """None is required: an included file or an override may give it."""
    return {
        "properties": {
            option.name: _about(option)
            | _range(target, option)
            | value_schema(_with_null(parameters[option.name]), wildcard, (*within, target))
            for option in options_of(target, parameters)
        },
        "additionalProperties": any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()),
    }


def value_schema(annotation: Any, wildcard: str, within: tuple[Any, ...] = ()) -> Schema:
    """`wildcard` is the definition of what may replace any value. `within` are the records around this one."""
    origin, members = get_origin(annotation) or annotation, get_args(annotation)

    def inner(member: Any) -> Schema:
        return value_schema(member, wildcard, within)

    own: Schema = {}
    if origin in (typing.Union, types.UnionType):
        plain = [choice for member in members for choice in inner(member).get("anyOf", [{}]) if choice != ref(wildcard)]
        own = any_of(*plain)
    elif origin is Literal:
        own = {"enum": [member for member in members if type(member) in _TYPES]}
    elif origin is collections.abc.Callable:
        own = ref("function")
    elif origin is Loss:
        return any_of({"type": "object", "allOf": [ref("losses")]}, ref("reference"))
    elif not inspect.isclass(origin) or origin in within:
        return {}
    elif origin in _TYPES or is_path(origin):
        own = {"type": _TYPES.get(origin, "string")}
    elif issubclass(origin, enum.Enum):
        values = [member.value for member in origin if type(member.value) in _TYPES]
        own = {"enum": list(dict.fromkeys([*origin.__members__, *values]))}
    elif origin is tuple and members and members[-1] is not Ellipsis:
        own = {"type": "array", "items": [*map(inner, members)], "minItems": len(members), "maxItems": len(members)}
    elif origin in SEQUENCES:
        own = {"type": "array", "items": inner(members[0] if members else Any)}
    elif origin in MAPPINGS:
        own = {"type": "object", "additionalProperties": inner(members[1] if members else Any)}
    elif is_record(origin):
        own = {"type": "object"} | options_schema(origin, parameters_of(origin), wildcard, within)
    elif _needs_object(origin):
        return any_of(ref(wildcard))
    return any_of(own, ref(wildcard))


def _needs_object(kind: type) -> bool:
    """Whether no plain value will do, but only what a nested component builds."""
    if kind is Any or getattr(kind, "_is_protocol", False) or typing.is_typeddict(kind):
        return False
    by_name = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")
    return not by_name and not any(issubclass(plain, kind) for plain in (*_TYPES, list, dict))


def _about(option: Option) -> Schema:
    known = {"description": option.doc or None, "default": option.default}
    return {key: value for key, value in known.items() if value is not None}


def _range(target: Any, option: Option) -> Schema:
    """Of the fields of `config.schema`."""
    field = attrs.fields_dict(target).get(option.name) if attrs.has(target) else None
    return _RANGES.get(field.metadata.get("lowest", "") if field else "", {})


def _with_null(parameter: inspect.Parameter) -> Any:
    """An option whose default is None takes null, whatever its annotation says."""
    return typing.Optional[parameter.annotation] if parameter.default is None else parameter.annotation  # noqa: UP045
