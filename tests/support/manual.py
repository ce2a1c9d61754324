"""Reads the manual's pages: their code blocks, and the commands and names in their prose.

Every block is tested, in order, by `manual_walk`. Comments that stand right above a block tell it more:

    <!-- test file: NAME -->         save the block as that file first
    <!-- test shows: NAME -->        the block is part of that file, which an earlier command wrote
    <!-- test given: PYTHON -->      run this first; `stand_in` is manual_recipe.py
    <!-- test with: KEY=VALUE ... -->  overrides for its configs and commands. Python is tried as in loss=page:my_loss.
    <!-- test load: REASON -->       check a config's keys and options, but do not train with it
    <!-- test elsewhere: FILE -->    that test takes the block from the page
    <!-- test skip: REASON -->       it cannot be run

Output and diagrams are ```text. A block without a language counts as shell commands.
"""

import re
import shlex
from typing import NamedTuple

import click
from markdown_it import MarkdownIt

import drawbar
from drawbar.base import registry
from drawbar.cli.main import main
from harness import ROOT

PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "plugins/*/*.md", "examples/*/*.md")
    for path in sorted(ROOT.glob(pattern))
]
CORE_ALONE = ["docs/first-run.md"]

NOT_RUN = {
    "pip": "would change the environment under test; tox installs the same folders",
    "make": "installs packages, or runs these very tests",
    ".": "enters a virtual environment, and the tests run in one",
    "sbatch": "needs SLURM",
    "tensorboard": "serves until it is stopped",
    "wandb": "needs an account and W&B's service",
}

_NOTES = ("file", "shows", "given", "with", "load", "elsewhere", "skip")


class Block(NamedTuple):
    line: int
    language: str
    text: str
    notes: dict[str, str]


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(markdown):
    found, notes = [], {}
    for token in MarkdownIt().parse(markdown):
        if token.type in ("fence", "code_block"):
            found.append(Block(token.map[0] + 1, token.info.strip() or "sh", token.content, notes))
            notes = {}
        elif token.type == "html_block" and token.content.startswith("<!-- test"):
            note = re.fullmatch(r"<!-- test (\w+):\s+(\S.*?)\s+-->\s*", token.content, re.DOTALL)
            assert note, f"{token.content.strip()} must read <!-- test WORD: TEXT -->"
            assert note[1] in _NOTES, f"'{note[1]}' is none of {_NOTES}"
            notes[note[1]] = note[2]
        else:
            assert not notes, f"{notes} stands above no block"
    return found


def shell_lines(text):
    """One command each, without comments, and with quotes as they were written."""
    lines = (re.sub(r"(^|\s)#\s.*", "", line) for line in text.replace("\\\n", " ").splitlines())
    return [command.strip() for line in lines for command in line.split(" && ") if command.strip()]


def commands(page):
    """The words of each command that a page leaves to another test."""
    left = [block for block in blocks(read(page)) if block.language == "sh" and "elsewhere" in block.notes]
    lines = [shlex.split(line) for block in left for line in shell_lines(block.text)]
    return [words for words in lines if words[0] not in NOT_RUN]


def code(page, language):
    return [block.text for block in blocks(read(page)) if block.language == language]


def spans(markdown):
    """The code in its prose and tables."""
    inline = [child for token in MarkdownIt().parse(markdown) for child in token.children or ()]
    return [child.content for child in inline if child.type == "code_inline"]


def check_mentions(markdown):
    """Commands, flags, public names and `training` keys must exist, also in prose and in blocks that are not run."""
    lines = [line for block in blocks(markdown) if block.language == "sh" for line in shell_lines(block.text)]
    for mention in [*spans(markdown), *lines]:
        if called := re.search(r"(?:^|\s)drawbar +(.+)", mention):
            _check_command(re.split(" [|>] ", called[1])[0].split())
        if mention.split()[:2] == ["pip", "install"]:
            _check_installation(mention)
        for key in re.findall(r"(?<![\w./])training\.(\w+)", mention):
            assert hasattr(drawbar.TrainingConfig, key), f"there is no training.{key}"
    for line in lines:
        for target in re.findall(r"^make +([\w-]+)", line):
            assert re.search(f"^{target}:", read("Makefile"), re.MULTILINE), f"there is no `make {target}`"
    for name in re.findall(r"(?<![\w./-])drawbar\.(\w+)(?![\w.]*\.json)", markdown):
        others = [*registry.KINDS, "api", "testing", "__all__", "__version__", "NAME"]
        assert name in [*drawbar.__all__, *others], f"drawbar.{name} is not public"


def _check_command(words):
    command, context = main, click.Context(main)
    while isinstance(command, click.Group) and words and re.fullmatch("[a-z][a-z-]*", words[0]):
        command = command.get_command(context, name := words.pop(0))
        assert command, f"there is no command '{name}'"
    flags = [flag for option in command.get_params(context) for flag in [*option.opts, *option.secondary_opts]]
    for flag in re.findall(r"(?<![^\s\[])--?[a-z][a-z-]*", " ".join(words)):
        assert flag in flags, f"`{command.name}` has no {flag}"


def _check_installation(line):
    for names in re.findall(r"plugins/\{?([a-z][\w,]*)", line):
        for name in names.split(","):
            assert (ROOT / "plugins" / name / "pyproject.toml").exists(), f"there is no plugins/{name}"
