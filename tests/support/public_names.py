"""Lists what the manual shows of the API, one fact a line. As a script, it pins the new facts."""

import dataclasses
import importlib
import inspect
import json
import re
import sys

import attrs
import click

import drawbar
import manual
from drawbar.base import registry
from drawbar.cli.describing import describe
from drawbar.cli.main import main
from drawbar.config.schema import Config
from drawbar.train import hookspecs as spec
from drawbar.train.progress import StepOutcome, Timings
from harness import ROOT

PINS = ROOT / "tests/system/public_names.txt"
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
REQUIRED = "required"

# A fact, as in "drawbar.Data(map): keyword, default None", says a name and what holds for it.
_FACT = re.compile(r"(?P<name>(?P<owner>.*?)(\(.*\)|\.\w+| --?[\w-]+)?)(: (?P<says>.*))?")


def pinned():
    return set(PINS.read_text().splitlines())


def current():
    offers = [o for o in registry.installed() if o.distribution in ["drawbar", *(f"drawbar-{p}" for p in PLUGINS)]]
    facts = {f"group drawbar.{kind}" for kind in registry.KINDS} | set(_command("command drawbar", main))
    for module in map(importlib.import_module, ["drawbar", "drawbar.testing", *(f"drawbar_{p}" for p in PLUGINS)]):
        for name in module.__all__:
            facts.update(_python(f"{module.__name__}.{name}", getattr(module, name), module is drawbar))
    for name, record in {"config": Config, "run.outcome": StepOutcome, "run.timings": Timings}.items():
        facts.update(f"{name}.{field}" for field in _fields(record))
    for name, hook in vars(spec).items():
        if name.startswith("on_"):
            facts.update([f"hook {name}", *(f"hook {name}({each})" for each in inspect.signature(hook).parameters)])
    for offer in offers:
        facts.update(_component(offer))
    words = _words_of_the_manual()
    return {fact for fact in facts if words.issuperset(re.findall(r"\w[\w-]*", _subject(fact)))}


def _words_of_the_manual():
    """Those in its code. The hook file is one of its pages."""
    pages = [manual.read(page) for page in manual.PAGES if page != "CHANGELOG.md"]
    code = [text for page in pages for text in [*manual.spans(page), *(block.text for block in manual.blocks(page))]]
    return {
        *re.findall(r"\w[\w-]*", " ".join([*code, inspect.getsource(spec)])),
        "__call__",
        "__enter__",
        "__truediv__",
    }


def _subject(fact):
    """Its name without the words that only say what kind of thing it is, or which argument of a command."""
    return re.sub(r"^[a-z]+ |\(argument \d+\)", "", fact.partition(": ")[0])


def breaks(before, now):
    """What no longer holds, and what is newly demanded of a thing that was there."""
    names = {_FACT.fullmatch(fact)["name"] for fact in before}
    added = map(_FACT.fullmatch, now - before)
    demands = [fact[0] for fact in added if fact["owner"] in names and (fact["says"] or "").endswith(REQUIRED)]
    return sorted([f"gone: {fact}" for fact in before - now] + [f"new demand: {fact}" for fact in demands])


def _python(name, value, with_members):
    """The methods of a plugin's class serve a protocol, and are pinned there."""
    yield name
    is_protocol = getattr(value, "_is_protocol", False)
    built_by_drawbar = value in (drawbar.Run, drawbar.Step, drawbar.MicroBatch)
    # A component's keywords are its options, and are pinned as those.
    is_component = any(offer.target == name.replace(".", ":") for offer in registry.installed())
    if (inspect.isfunction(value) or inspect.isclass(value)) and not (is_protocol or built_by_drawbar or is_component):
        yield from _arguments(name, value)
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name}: exit code {value.exit_code}"
        yield from (f"{name}: a kind of {base.__name__}" for base in value.__mro__[1:-3])
    elif inspect.isclass(value) and (with_members or name.startswith("drawbar.testing")):
        for member in {*vars(value), *_fields(value)}:
            if not member.startswith("_") or member in ("__call__", "__enter__", "__truediv__"):
                yield f"{name}.{member}" + f": {REQUIRED}" * is_protocol
                if callable(method := getattr(value, member, None)) and member not in _fields(value):
                    yield from _arguments(f"{name}.{member}", method, all_passed=is_protocol)


def _fields(record):
    if attrs.has(record):
        return list(attrs.fields_dict(record))
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record)]
    return list(inspect.get_annotations(record))


def _arguments(name, function, all_passed=False):
    try:
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    except ValueError:  # an exception that takes what the built-in ones take
        return
    for place, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        how = "keyword" if each.kind is each.KEYWORD_ONLY else f"position {place}"
        yield f"{name}({each.name}): {how}, {REQUIRED if all_passed else _default(each.default)}"


def _default(value):
    if value is inspect.Parameter.empty:
        return REQUIRED
    return f"default {value!r}" if isinstance(value, str | int | float | tuple | None) else "optional"


def _component(offer):
    name = f"{registry.KINDS[offer.kind]} {offer.name}"
    yield f"{name}: in {offer.distribution}"
    if offer.kind == "commands":
        yield from _command(f"command drawbar {offer.name}", offer.load())
        return
    for option in describe(offer)["options"]:
        need = REQUIRED if option["required"] else f"default {json.dumps(option['default'])}"
        yield f"{name}({option['name']}): {need}"


def _command(name, command):
    yield name
    for place, argument in enumerate([each for each in command.params if isinstance(each, click.Argument)], 1):
        yield f"{name}(argument {place}): {REQUIRED if argument.required else 'optional'}"
    for option in [each for each in command.params if isinstance(each, click.Option)]:
        for flag in [*option.opts, *option.secondary_opts]:
            yield f"{name} {flag}: {REQUIRED if option.required else _default(option.default)}"
            yield from (f"{name} {flag}: takes {choice}" for choice in getattr(option.type, "choices", ()))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


if __name__ == "__main__":
    facts = current()
    if (broken := breaks(pinned(), facts)) and "--break" not in sys.argv:
        raise SystemExit(
            "\n".join([*broken, "If users gain by this, give the upgrade step in CHANGELOG.md and add --break."])
        )
    PINS.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
