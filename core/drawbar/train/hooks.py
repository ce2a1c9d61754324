"""Registers the components' hooks with pluggy, and refuses the ones that would never be called."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import pluggy
import torch

from drawbar.base import rng
from drawbar.base.errors import ConfigError, suggest
from drawbar.train import hookspecs

_ARGUMENTS = {name: list(inspect.signature(f).parameters) for name, f in vars(hookspecs).items() if name[:3] == "on_"}
_MARK = "drawbar_impl"
# The other hooks fire at times that depend on intervals, resumes and the disk, so their draws must not reach training.
_SHARE_RNG = {"on_model_built", "on_step_start", "on_batch_end", "on_before_optimizer_step", "on_step_end"}
_SHARE_RNG |= {"on_gradient_norm", "on_eval_batch", "on_train_end", "on_job_end"}


class Hooks:
    """A step checks `name in hooks.implemented` before it calls, so a hook that nobody implements costs nothing."""

    def __init__(self, components: Mapping[str, object], device: torch.device) -> None:
        self.failed = False
        """Whether an implementation has raised."""
        self.reading_results: set[str] = set()
        """The hooks of which an implementation takes the loss's `result`."""
        self._device = device
        self._collected: list[Exception] | None = None
        self._raised: Exception | None = None
        manager = pluggy.PluginManager("drawbar")
        manager.add_hookspecs(hookspecs)
        for path, component in reversed(list(components.items())):  # pluggy calls the last registered first
            if methods := implementations_of(component, path):
                adapters = {name: self._adapt(method, name, path) for name, method in methods.items()}
                manager.register(SimpleNamespace(**adapters), name=path)
        self.implemented = {
            name: caller for name in _ARGUMENTS if (caller := getattr(manager.hook, name)).get_hookimpls()
        }

    def call(self, name: str, /, **arguments: Any) -> None:
        if (caller := self.implemented.get(name)) is None:
            return
        if name in _SHARE_RNG:
            caller(**arguments)
        else:
            with rng.preserved(self._device):
                caller(**arguments)

    def call_despite_errors(self, name: str, /, **arguments: Any) -> list[Exception]:
        """Reach every implementation, and return what they raised."""
        errors = self._collected = []
        try:
            self.call(name, **arguments)
        finally:
            self._collected = None
        return errors

    def _adapt(self, method: Callable[..., Any], attribute: str, owner: str) -> Callable[..., Any]:
        """pluggy neither says whose implementation raised, nor fills `**kwargs` and keyword-only arguments."""
        options, parameters = getattr(method, _MARK), inspect.signature(method).parameters
        name = options["specname"] or attribute
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        wanted = [(each, slot) for slot, each in enumerate(_ARGUMENTS[name]) if takes_all or each in parameters]
        if "result" in dict(wanted):
            self.reading_results.add(name)

        def plain(*values: Any) -> None:
            try:
                method(**{each: values[slot] for each, slot in wanted})
            except Exception as error:
                self._blame(error, owner, name)

        def wrapper(*values: Any) -> Generator[None, Any, None]:
            try:
                yield from method(**{each: values[slot] for each, slot in wanted})
            except Exception as error:
                if error is self._raised:  # it only passes through
                    raise
                self._blame(error, owner, name)

        adapter = wrapper if options["wrapper"] or options["hookwrapper"] else plain
        setattr(functools.update_wrapper(adapter, getattr(hookspecs, name)), _MARK, options)
        return adapter

    def _blame(self, error: Exception, owner: str, name: str) -> None:
        if isinstance(error, ConfigError) and not error.key.startswith(owner):
            error.key = error.under(owner).key
            error.args = error.message, error.key
        else:
            error.add_note(f"Raised by {owner} in {name}.")
        self.failed, self._raised = True, error
        if self._collected is None:
            raise error
        self._collected.append(error)


def implementations_of(component: object, path: str) -> dict[str, Callable[..., object]]:
    """The component's marked methods. Found without running its properties, which on a dataset may be costly."""
    found = {}
    is_function = inspect.isroutine(component)
    for name, member in [(getattr(component, "__name__", ""), component)] if is_function else _members(component):
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if not inspect.isroutine(member):
            continue
        if (options := getattr(member, _MARK, None)) is not None:
            found[name] = method = member if is_function else getattr(component, name)
            _check_marked(method, options["specname"] or name, options["wrapper"] or options["hookwrapper"], path)
        elif name in ("on_epoch_end", "on_gradient_norm"):  # users' objects had such methods before they were hooks
            continue
        elif name in _ARGUMENTS and path != "model":  # a model may come from another framework, with its hooks
            raise ConfigError(f"{name} would never be called. Put @drawbar.hookimpl above it.", path)
        elif path.startswith("callbacks.") and name.startswith("on_"):  # most likely another framework's hook
            advice = f"{suggest(name, _ARGUMENTS)} A hook needs @drawbar.hookimpl, and a helper another name."
            raise ConfigError(f"{name} is not a hook. {advice}", path)
    return found


def _members(component: object) -> list[tuple[str, object]]:
    members: dict[str, object] = {}
    for owner in reversed(inspect.getmro(component if isinstance(component, type) else type(component))[:-1]):
        members |= vars(owner)
    with suppress(AttributeError):
        members |= object.__getattribute__(component, "__dict__")
    return sorted((name, member) for name, member in members.items() if isinstance(name, str))


def _check_marked(method: Callable[..., object], name: str, is_wrapper: bool, path: str) -> None:
    if name not in _ARGUMENTS:
        raise ConfigError(f"{name} is not a hook. {suggest(name, _ARGUMENTS)}", path)
    if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method) != is_wrapper:
        raise ConfigError(f"{name} must be a plain function, or a generator marked with wrapper=True", path)
    for argument, parameter in inspect.signature(method).parameters.items():
        if argument not in _ARGUMENTS[name] and parameter.kind is not parameter.VAR_KEYWORD:
            raise ConfigError(f"{name} has no argument '{argument}'. It offers: {', '.join(_ARGUMENTS[name])}.", path)
