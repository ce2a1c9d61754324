"""From a config entry to a live component, in two stages.

`Resolver.resolve` finds the code and checks the options, and `ComponentSpec.build` calls it. A job resolves every
spec before it builds any, so a typo is reported before a large model loads.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from drawbar.base import registry
from drawbar.base.errors import ConfigError, join_key
from drawbar.base.naming import name_of
from drawbar.components.importing import import_attribute
from drawbar.config.strict import call_validated, check_options, named_parameters, parameters_of, structure_options

# Kinds whose components are functions, and how many arguments Drawbar passes to them.
_FUNCTION_ARGUMENTS = {"losses": 2, "predict": 2, "map": 1, "collate": 1, "evaluate": 1, "schedules": 1, "updates": 1}


class Component(NamedTuple):
    """A live object, with the components that were built as its options."""

    path: str
    instance: Any
    nested: Sequence[Component] = ()

    def walk(self) -> Iterator[Component]:
        yield self
        for nested in self.nested:
            yield from nested.walk()


@attrs.frozen(eq=False)
class ComponentSpec:
    """A component that is checked and ready to be built."""

    path: str
    use: str | None
    """`None` if a live object was given."""
    target: Any
    options: Mapping[str, Any] = attrs.Factory(dict)
    """As written, with specs in place of nested components."""
    parameters: Mapping[str, inspect.Parameter] = attrs.Factory(dict)
    factory: Callable[..., Any] | None = None
    """Takes the options and returns the component; `None` if `target` already is the component."""

    def with_defaults(self, nested: bool = False, **defaults: Any) -> ComponentSpec:
        """Fill the options that the factory names and the config leaves out; with `nested`, also of nested specs."""
        named, options = named_parameters(self.parameters), self.options
        if nested:
            options = _map_nested(options, lambda spec: spec.with_defaults(nested, **defaults))
        return attrs.evolve(self, options={**{key: defaults[key] for key in defaults if key in named}, **options})

    def build(self, *arguments: Any) -> Component:
        options, nested = self.build_options()
        try:
            instance = call_validated(self.factory, *arguments, **options) if self.factory else self.target
        except ConfigError as error:
            raise error.under(self.path) from None
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            if (key := _option_with_path(error, options)) is None:
                raise
            message = f"cannot open {options[key]}: {error.strerror or 'not found'}"
            raise ConfigError(message, join_key(self.path, key)) from None
        return Component(self.path, instance, nested)

    def build_options(self) -> tuple[dict[str, Any], list[Component]]:
        """The options as the factory takes them, and the nested components among them."""
        nested = {spec: spec.build() for spec in _nested_in(self.options)}
        options = _map_nested(self.options, lambda spec: nested[spec].instance)
        try:
            return structure_options(options, self.parameters), list(nested.values())
        except ConfigError as error:
            raise error.under(self.path) from None


class Resolver:
    """Looks components up for one config, and records which distributions they came from."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.plugins: dict[str, str] = {}
        self._folders = folders
        self._installed = registry.installed()

    def resolve(
        self,
        entry: Any,
        kind: str,
        path: str,
        *,
        use: Any = None,
        provided: Sequence[str] = (),
        passed: int = 0,
        reserved: Sequence[str] = (),
    ) -> ComponentSpec:
        """Resolve a name, a mapping of `use` and options, or a live object.

        `use` is the default name. The caller will add the options `provided`, and build with `passed` arguments.
        `reserved` are the keys that the caller took out of the mapping for itself.
        """
        if isinstance(entry, str):
            entry = {"use": entry}
        if entry is None or isinstance(entry, int | float) or (isinstance(entry, list) and kind != "sources"):
            raise ConfigError(f"expected a name, or a mapping with `use` and options; got {entry!r}", path)
        if not isinstance(entry, dict):
            return ComponentSpec(path, None, entry)
        options = dict(entry)
        use = options.pop("use", use)
        if not isinstance(use, str) and not callable(use):
            raise ConfigError("is required" if use is None else 'must be a name or "module:attribute"', f"{path}.use")
        clashing = options.pop("options", None) or {}
        if not isinstance(clashing, dict):
            raise ConfigError("expected a mapping", f"{path}.options")
        if twice := sorted(options.keys() & clashing.keys()):
            raise ConfigError("is given both here and under `options`", join_key(path, twice[0]))
        options |= clashing
        target = self.find(use, kind, path)
        parameters, factory = option_parameters(target, kind, passed, options)
        try:
            check_options({name: None for name in provided if name in parameters} | options, parameters, reserved)
            for key, value in options.items():
                annotation = str(parameters[key].annotation) if key in parameters else ""
                options[key] = self._nest(value, kind, annotation, join_key(path, key))
            structure_options({key: value for key, value in options.items() if not _nested_in(value)}, parameters)
        except ConfigError as error:
            raise (error if error.key.startswith(f"{path}.") else error.under(path)) from None
        return ComponentSpec(path, use if isinstance(use, str) else name_of(use), target, options, parameters, factory)

    def find(self, use: Any, kind: str, path: str) -> Any:
        try:
            if not isinstance(use, str):
                return use
            if ":" in use:
                return import_attribute(use, self._folders)
            if kind not in registry.KINDS:
                raise ConfigError(f'\'{use}\' must read "module:attribute", as in "recipe:{use}"')
            entry = registry.find(kind, use, self._installed)
            self.plugins[entry.distribution] = entry.version
            return registry.load_entry(entry)
        except ConfigError as error:
            raise error.under(path) from None

    def _nest(self, value: Any, kind: str, annotation: str, path: str) -> Any:
        if type(value) is list:
            return [self._nest(item, kind, annotation, join_key(path, index)) for index, item in enumerate(value)]
        if type(value) is not dict:
            return value
        if "use" not in value:
            return {key: self._nest(item, kind, annotation, join_key(path, key)) for key, item in value.items()}
        provided = ["optimizer"] if kind == "schedules" else []  # as for the parts of a SequentialLR
        return self.resolve(value, self._nested_kind(value["use"], kind, annotation), path, provided=provided)

    def _nested_kind(self, use: Any, kind: str, annotation: str) -> str:
        """A name is looked up in the parent's kind, then in the others. Code is a function if its option says so."""
        if isinstance(use, str) and ":" not in use:
            kinds = [entry.kind for entry in self._installed if entry.name == use and entry.kind != "presets"]
            kinds += [other for other in registry.KINDS if registry.first_party_home(other, use)]
            return kind if kind in kinds or not kinds else kinds[0]
        if re.search(r"\.protocols\.Loss\b", annotation):
            return "losses"
        if "Callable" in annotation and (kind == "schedules" or kind not in _FUNCTION_ARGUMENTS):
            return "map"
        return kind if kind in _FUNCTION_ARGUMENTS else "models"


def option_parameters(
    target: Any, kind: str, passed: int = 0, given: Collection[str] = ()
) -> tuple[dict[str, inspect.Parameter], Callable[..., Any] | None]:
    """The parameters that options may fill, and what to call with them; nothing if `target` is an instance."""
    if not inspect.isclass(target) and not inspect.isroutine(target) and not isinstance(target, functools.partial):
        return {}, None
    parameters, factory = parameters_of(target), target
    if kind in _FUNCTION_ARGUMENTS and not inspect.isclass(target) and _takes_arguments(parameters, given, kind):
        passed, factory = _FUNCTION_ARGUMENTS[kind], functools.partial(_bind, target)
        parameters.pop("context", None)
    return {
        name: parameter
        for position, (name, parameter) in enumerate(parameters.items())
        if position >= passed or parameter.kind in (parameter.VAR_KEYWORD, parameter.KEYWORD_ONLY)
    }, factory


def _takes_arguments(parameters: Mapping[str, inspect.Parameter], given: Collection[str], kind: str) -> bool:
    """Whether a plain function is the component itself, rather than a factory of it."""
    first = next(iter(parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or first.default is not first.empty:
        return False
    return first.name == "step" if kind == "schedules" else first.name not in given


def _bind(function: Callable[..., Any], /, **options: Any) -> Callable[..., Any]:
    if not options:
        return function
    bound = functools.partial(function, **options)
    vars(bound).update({key: value for key, value in getattr(function, "__dict__", {}).items() if key[0] != "_"})
    return bound


def _map_nested(value: Any, change: Callable[[ComponentSpec], Any]) -> Any:
    if isinstance(value, ComponentSpec):
        return change(value)
    if type(value) is list:
        return [_map_nested(item, change) for item in value]
    if type(value) is dict:
        return {key: _map_nested(item, change) for key, item in value.items()}
    return value


def _nested_in(value: Any) -> list[ComponentSpec]:
    found: list[ComponentSpec] = []
    _map_nested(value, found.append)
    return found


def _option_with_path(error: OSError, options: Mapping[str, Any]) -> str | None:
    """The option that gave the path of a missing file."""
    missing = str(error.filename or error)
    paths = {key: os.fspath(value) for key, value in options.items() if isinstance(value, str | os.PathLike)}
    matches = [
        key
        for key, path in paths.items()
        if len(path) > 1 and re.search(rf"(?<!\w){re.escape(path.split('://')[-1].removeprefix('./'))}(?!\w)", missing)
    ]
    return max(matches, key=lambda key: len(paths[key]), default=None)
