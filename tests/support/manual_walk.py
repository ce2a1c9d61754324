"""Does what a page of the manual says, block by block, in the working folder. `manual` lists the notes on blocks.

The folder starts with `examples/`, and with stand-ins for the reader's own `recipe.py` and `my_run.yaml`. A config that
is only a fragment gets the keys that it lacks from the latter.
"""

import builtins
import contextlib
import dis
import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import attrs
import torch
import yaml

import drawbar
import harness
import manual
import manual_recipe
from drawbar.assembly import specs
from drawbar.base import registry
from drawbar.config.loading import load_config
from drawbar.config.merging import Includes
from ranks import on_ranks

MY_RUN = {
    "model": "recipe:mlp",
    "loss": "recipe:loss",
    "train_data": "recipe:rows",
    "validation_data": {"dev": "recipe:rows"},
    "training": {"num_train_steps": 4, "global_batch_size": 8},
}


def walk(markdown, page="the page"):
    """Returns what its Python blocks defined."""
    shutil.copy(manual_recipe.__file__, "recipe.py")
    Path("my_run.yaml").write_text(yaml.safe_dump(MY_RUN))
    Path("examples").symlink_to(harness.ROOT / "examples")
    module, folder = types.ModuleType("page"), Path.cwd()
    vars(module).update(drawbar=drawbar, torch=torch, stand_in=manual_recipe)
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with mock.patch.dict(os.environ, PATH=programs, HF_HUB_OFFLINE="1"):
        for block in manual.blocks(markdown):
            try:
                with _importing_from(folder, module):
                    _try(block, page, vars(module))
            except BaseException as error:
                error.add_note(f"In the block at line {block.line} of {page}. tests/support/manual.py has the rules.")
                raise
    return vars(module)


def run_command(words, overrides=(), **options):
    """One of `manual.commands`. The `overrides` go to the commands that take a config."""
    program, *arguments = words
    if program == "python":
        return _run([sys.executable, *arguments])
    assert program == "drawbar"
    arguments += overrides if arguments[0] in ("run", "check", "samples") else []
    if "--nproc" in arguments:  # the ranks come from the fork server, which spares each the import of torch
        return on_ranks(int(arguments[arguments.index("--nproc") + 1]), *arguments, **options).out
    return harness.drawbar(*arguments, **options).out


def _try(block, page, scope):
    notes, overrides = block.notes, shlex.split(block.notes.get("with", ""))
    if "elsewhere" in notes:
        assert page in manual.read(notes["elsewhere"]), f"{notes['elsewhere']} does not read {page}"
        return
    if "skip" in notes:
        return
    exec(notes.get("given", ""), scope)
    if "shows" in notes:
        assert block.text in Path(notes["shows"]).read_text("utf-8"), f"{notes['shows']} does not hold this"
        return
    if "file" in notes:
        Path(notes["file"]).parent.mkdir(parents=True, exist_ok=True)
        Path(notes["file"]).write_text(block.text, "utf-8")
    if block.language == "sh":
        for line in manual.shell_lines(block.text):
            _shell(line, overrides)
    elif block.language == "python":
        _python(block.text, {"__name__": "file"} if "file" in notes else scope)
        if overrides:
            _config("", Path(f"line_{block.line}.yaml"), overrides)
    elif block.language == "yaml":
        _config(block.text, Path(notes.get("file", f"line_{block.line}.yaml")), overrides, trains="load" not in notes)
    elif block.language == "toml":
        for group in tomllib.loads(block.text).get("project", {}).get("entry-points", {}):
            assert group.removeprefix("drawbar.") in [*registry.KINDS, "api"], f"there is no group {group}"
    elif block.language == "json":
        json.loads(block.text)
    else:
        assert block.language == "text", f"nothing tests {block.language}: skip it with a reason"


def _shell(line, overrides):
    words = shlex.split(line)
    if words[0] in manual.NOT_RUN or words[1:3] == ["-m", "venv"]:
        return
    _refuse_other_hosts(line)
    if words[0] == "cd":
        os.chdir(words[1])
    elif words[0] == "drawbar" and "$" not in line and not {"|", ">", "&"} & set(words):
        run_command(words, overrides)
    else:
        _run(["bash", "-o", "pipefail", "-c", line])


def _run(command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=harness.LIMIT_IN_S)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def _python(text, scope):
    _refuse_other_hosts(text)
    exec(compiled := compile(text, "<block>", "exec", dont_inherit=True), scope)
    unknown = _globals_read(compiled) - scope.keys() - vars(builtins).keys()
    assert not unknown, f"{unknown} would be undefined once the function is called"


def _globals_read(compiled):
    own = {step.argval for step in dis.get_instructions(compiled) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_read(inner) for inner in compiled.co_consts if isinstance(inner, types.CodeType)))


def _config(text, file, overrides, trains=True):
    file.write_text(text, "utf-8")
    given = Includes().read(file) if text else {}
    is_whole = "model" in given and "train_data" in given
    if lacking := {key: value for key, value in MY_RUN.items() if key not in given and not is_whole}:
        file.write_text(text + yaml.safe_dump(lacking), "utf-8")
    _check_options(specs.run_spec(*load_config(file)))
    if not trains:
        return
    short = ["training.num_epochs=null", "training.num_train_steps=2", f"training.save_dir=tried/{file.stem}"]
    with drawbar.from_config(file, [*short, *overrides]) as trainer:
        _refuse_other_hosts(str(trainer.config))
        assert trainer.fit().finished
        if trainer.config.inference_data is not None:
            assert trainer.predict().rows
            if Path(str(trainer.config.output)).is_file():
                os.remove(trainer.config.output)  # the page's own commands write it from other weights


def _check_options(run):
    specs.train_spec(run._replace(config=attrs.evolve(run.config, training=_with_a_budget(run.config.training))))
    specs.data_specs(run, "inference_data")
    if run.config.predict is not None:
        specs.predict_spec(run)
    if run.config.output is not None:
        specs.output_spec(run)


def _with_a_budget(training):
    return attrs.evolve(training, num_train_steps=2, num_epochs=None)


def _refuse_other_hosts(text):
    assert "://" not in text, "it would reach another machine: give it a local stand-in, or a reason not to run"
    assert "wandb" not in text, "it would reach W&B: give a reason not to run"


@contextlib.contextmanager
def _importing_from(folder, module):
    """Each block finds the modules of the working folder as they are now, and leaves none for other tests."""
    with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        sys.modules.pop("recipe", None)
        sys.modules["page"] = module
        try:
            yield
        finally:
            del sys.modules["page"]
            for name, loaded in list(sys.modules.items()):
                if str(getattr(loaded, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]
