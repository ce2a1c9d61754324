"""How a config, or the command line, names a component of each kind."""

from __future__ import annotations

from collections.abc import Iterable

from drawbar.base.registry import KINDS

# `use` is the name, in a mapping with the options if there are any.
_FORMS = {
    **{kind: f"{key}: {{use}}" for kind, key in KINDS.items()},
    "sources": "train_data: {use}",
    "samplers": "train_data: {{main: {{sampler: {use}}}}}",
    "metrics": "metrics: {{main: {{{name}: {options}}}}}",
    "callbacks": "callbacks: {{{name}: {options}}}",
    "writers": "output: {use}",
    "presets": 'include: ["preset:{name}"]',
    "commands": "drawbar {name} --help",
}


def usage(kind: str, name: str, required: Iterable[str] = ()) -> str:
    options = [f"{option}: ..." for option in required]
    if kind == "writers":
        options.insert(0, "path: predictions/")
    use = f"{{{', '.join([f'use: {name}', *options])}}}" if options else name
    return _FORMS[kind].format(name=name, use=use, options=f"{{{', '.join(options)}}}")
