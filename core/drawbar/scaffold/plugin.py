"""The files of a new plugin.

`kinds/` has each kind's code and tests as plain Python, so that ruff and mypy check them here too. In them,
`PluginClass` and `plugin_name` stand for the plugin's names. `project/` has the files that all kinds share.
"""

from __future__ import annotations

from importlib import resources
from string import Template

import drawbar
from drawbar.base import registry
from drawbar.reference.usage import usage
from drawbar.scaffold.naming import Names


def plugin_files(names: Names) -> dict[str, str]:
    kind, source = registry.KINDS[names.kind], _read(f"kinds/{registry.KINDS[names.kind]}.py")
    is_command = kind == "command"
    values = {
        "name": names.name,
        "distribution": names.distribution,
        "package": names.package,
        "attribute": names.class_name if "PluginClass" in source else "plugin",
        "group": names.kind,
        "a_kind": f"{'An' if kind[0] in 'aeiou' else 'A'} {kind}",
        "version": drawbar.__version__,
        "api": registry.API_VERSION,
        "needs": "click>=8.2" if is_command else "torch>=2.11",
        "language": "sh" if is_command else "yaml",
        "usage": usage(names.kind, names.name),
    }
    return {
        **{
            name: Template(_read(f"project/{name.lstrip('.')}.template")).substitute(values)
            for name in ("README.md", "pyproject.toml", "tox.ini", ".gitignore")
        },
        f"src/{names.package}/__init__.py": source.replace("PluginClass", names.class_name),
        f"src/{names.package}/py.typed": "",
        f"tests/test_{names.package}.py": _read(f"kinds/test_{kind}.py").replace("plugin_name", names.name),
    }


def _read(path: str) -> str:
    return resources.files("drawbar.scaffold").joinpath(path).read_text("utf-8")
