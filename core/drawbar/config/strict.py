"""Checks values against type annotations with cattrs, without its leniency."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs

from drawbar.base.errors import ConfigError, join_key, suggest
from drawbar.base.secret_text import quoted

T = TypeVar("T")

_SCALAR_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
SEQUENCES = {list: list, tuple: tuple, set: set, frozenset: frozenset}
SEQUENCES |= dict.fromkeys([collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection], list)
MAPPINGS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)


class _WrongType(ConfigError):
    """The value as a whole is of another type, as opposed to an error inside it."""


def structure(value: Any, annotation: Any, path: str = "") -> Any:
    try:
        return _converter.structure(value, annotation)
    except ConfigError as error:
        raise (error.under(path) if path else error) from None


def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The factory's parameters, with each annotation evaluated where it can be, and `Any` where it cannot."""
    try:
        signature = inspect.signature(factory)
    except (ValueError, TypeError):  # some built-in callables have none
        return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD, annotation=Any)}
    owners = factory.__mro__ if inspect.isclass(factory) else [inspect.unwrap(factory)]
    modules = [sys.modules.get(getattr(owner, "__module__", "")) for owner in owners]
    scopes = [vars(module) for module in modules if module]
    return {
        name: parameter.replace(annotation=_evaluate(parameter.annotation, scopes))
        for name, parameter in signature.parameters.items()
    }


def check_options(
    options: Mapping[Any, Any], parameters: Mapping[str, inspect.Parameter], reserved: Sequence[str] = ()
) -> None:
    """Refuse options that no parameter takes, and missing ones. `reserved` are other keys that may have been meant."""
    named = named_parameters(parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key in options:
        if key not in named and not (takes_any and isinstance(key, str)):
            advice = suggest(key, [*named, *reserved]) if named or reserved else "This takes no options."
            raise ConfigError(f"unknown key. {advice}", str(key))
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in options:
            raise ConfigError("is required", name)


def structure_options(options: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    named = named_parameters(parameters)
    return {
        key: structure(value, named[key].annotation, key)
        if key in named and not (value is None and named[key].default is None)
        else value
        for key, value in options.items()
    }


def named_parameters(parameters: Mapping[str, inspect.Parameter]) -> dict[str, inspect.Parameter]:
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def call_validated(factory: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call `factory`, and report the error of an attrs validator as a mistake in the config."""
    try:
        return factory(*arguments, **options)
    except (ValueError, TypeError) as error:
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        if trace and trace.tb_frame.f_globals.get("__name__") == "attr.validators":
            field = getattr(trace.tb_frame.f_locals.get("attr"), "name", "")
            raise ConfigError(str(error.args[0]).removeprefix(f"'{field}' "), field) from None
        raise


def describe(annotation: Any) -> str:
    origin = get_origin(annotation) or annotation
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(describe(member) for member in get_args(annotation)))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, get_args(annotation)))
    if origin in SEQUENCES:
        return "a list"
    if origin in MAPPINGS or is_record(origin):
        return "a mapping"
    if is_path(origin):
        return "a path"
    return _SCALAR_NAMES.get(origin) or f"a {getattr(origin, '__name__', origin)}"


def _evaluate(annotation: Any, scopes: list[dict[str, Any]]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    for scope in scopes or [{}]:
        try:
            return typing.get_type_hints(holder, scope)["value"]
        except Exception:  # such as a name that is imported for type checkers only
            continue
    return Any


def _wrong(value: Any, annotation: Any) -> _WrongType:
    shown = {dict: "a mapping", list: "a list", type(None): "null"}.get(type(value)) or quoted(value)
    advice = ""
    if isinstance(value, str) and annotation in (int, float, bool) and _reads_as_scalar(value):
        advice = ". Remove the quotes, or read a variable with ${oc.decode:${oc.env:NAME}}."
    elif annotation is str and isinstance(value, int | float):
        advice = ". Put it in quotes."
    return _WrongType(f"expected {describe(annotation)}, got {shown}{advice}")


def _reads_as_scalar(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return text.lower() in ("true", "false")
    return True


def _scalar(value: Any, annotation: type) -> Any:
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) and annotation is not bool:
        raise _wrong(value, annotation)
    if annotation is int and isinstance(value, float) and value.is_integer():
        return int(value)  # 1e5 steps
    if annotation is float and isinstance(value, int):
        return float(value)
    if not isinstance(value, annotation):
        raise _wrong(value, annotation)
    return value


def _literal(value: Any, annotation: Any) -> Any:
    choices = get_args(annotation)
    if any(value == choice and type(value) is type(choice) for choice in choices):
        return value
    if isinstance(value, str):
        raise _WrongType(f"{quoted(value)} is not a choice. {suggest(value, choices)}")
    raise _wrong(value, annotation)


def _enum(value: Any, annotation: type[enum.Enum]) -> enum.Enum:
    for member in annotation:
        if value is member or value in (member.name, member.value):
            return member
    raise _WrongType(f"{quoted(value)} is not a choice. {suggest(value, annotation.__members__)}")


def _union(value: Any, annotation: Any) -> Any:
    members = get_args(annotation)
    if type(value) in _SCALAR_NAMES and type(value) in members:
        return value
    errors: list[ConfigError] = []
    for member in members:
        try:
            return structure(value, member)
        except ConfigError as error:
            if member is not type(None):
                errors.append(error)
    inside = [error for error in errors if not isinstance(error, _WrongType)]
    raise inside[0] if inside else errors[0] if len(errors) == 1 else _wrong(value, annotation)


def _sequence(value: Any, annotation: Any) -> Any:
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if not isinstance(value, list | tuple | set | frozenset):
        if isinstance(value, str | dict) or not isinstance(value, origin):
            raise _wrong(value, annotation)
        return value
    if origin is not tuple or not members or members[-1] is Ellipsis:
        members = (members[0] if members else Any,) * len(value)
    elif len(members) != len(value):
        raise ConfigError(f"expected a list of {len(members)}, got one of {len(value)}")
    return SEQUENCES[origin](structure(item, members[index], str(index)) for index, item in enumerate(value))


def _mapping(value: Any, annotation: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise _wrong(value, annotation)
    key_type, value_type = get_args(annotation) or (Any, Any)
    return {
        structure(_numeric_key(key, key_type), key_type, str(key)): structure(item, value_type, join_key(key))
        for key, item in value.items()
    }


def _numeric_key(key: Any, key_type: Any) -> Any:
    """JSON, TOML and overrides can only spell keys as text."""
    return float(key) if key_type in (int, float) and isinstance(key, str) and key.replace(".", "").isdecimal() else key


def _record(value: Any, annotation: type) -> Any:
    if isinstance(value, annotation):
        return value
    if not isinstance(value, Mapping):
        raise _wrong(value, annotation)
    parameters = parameters_of(annotation)
    check_options(value, parameters)
    return call_validated(annotation, **structure_options(value, parameters))


def _path(value: Any, annotation: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise _wrong(value, annotation)
    return Path(value).expanduser()


def _other(value: Any, annotation: Any) -> Any:
    origin = get_origin(annotation) or annotation
    if origin is collections.abc.Callable and not callable(value):
        raise _WrongType(f'expected a function, as in {{use: "module:function"}}, got {quoted(value)}')
    if origin is Any or not inspect.isclass(origin) or getattr(origin, "_is_protocol", False):
        return value
    if typing.is_typeddict(origin):
        return _mapping(value, dict)
    if (origin.__module__, origin.__name__) == ("torch", "dtype") and isinstance(value, str):
        value = getattr(sys.modules["torch"], value.removeprefix("torch."), value)
    elif (origin.__module__, origin.__name__) == ("torch", "device") and isinstance(value, str):
        return value
    if not isinstance(value, origin):
        raise _wrong(value, annotation)
    return value


def is_record(annotation: Any) -> bool:
    return inspect.isclass(annotation) and (attrs.has(annotation) or dataclasses.is_dataclass(annotation))


def is_path(annotation: Any) -> bool:
    return annotation is os.PathLike or (inspect.isclass(annotation) and issubclass(annotation, PurePath))


def _hook_for(annotation: Any) -> Callable[[Any, Any], Any]:
    origin = get_origin(annotation) or annotation
    if origin in _SCALAR_NAMES:
        return _scalar
    if origin is Literal:
        return _literal
    if origin in (typing.Union, types.UnionType):
        return _union
    if origin in SEQUENCES:
        return _sequence
    if origin in MAPPINGS:
        return _mapping
    if inspect.isclass(origin) and issubclass(origin, enum.Enum):
        return _enum
    return _path if is_path(origin) else _record if is_record(annotation) else _other


# cattrs's own hooks coerce: "false" to True, 1.5 to 1, "abc" to a list of letters. All are replaced.
_converter = cattrs.BaseConverter()
_converter.register_structure_hook_factory(lambda _: True, _hook_for)
for _type in (*_SCALAR_NAMES, bytes, Path, enum.Enum):
    _converter.register_structure_hook(_type, lambda value, annotation: _hook_for(annotation)(value, annotation))
