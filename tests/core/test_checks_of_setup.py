"""The checks of presets and commands. Each passes a valid plugin, and names the rule that a faulty one breaks."""

import time

import click
import pytest
import torch

from contracts import breaks
from drawbar import testing

PLUGIN = '''
import click

GENTLE = {
    "vars": {"warmup": 100},
    "schedule": {"use": "cosine", "warmup_steps": "${vars.warmup}"},
    "training": {"max_grad_norm": 1.0},
}

@click.group()
def tools():
    """Some tools."""

@tools.command()
def count():
    """Count."""
'''


@pytest.mark.slow
def test_a_valid_preset_passes(install):
    install("gentle_plugin", PLUGIN, presets="gentle = gentle_plugin:GENTLE")
    testing.check_preset("gentle", model=torch.nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("absent", "runs without an error.*no preset named 'absent'"),
        (lambda: ["training"], "runs without an error.*gave a list"),
        ({"model": torch.nn.Linear(4, 2)}, "what a config file could.*module:attribute"),
        (lambda: {"training": {"seed": time.time_ns()}}, "always the same.*training.seed"),
        ({"training": {"max_norm": 1}}, "runs without an error.*max_grad_norm"),
        ({"optimiser": "sgd"}, "runs without an error.*optimizer"),
        ({"schedule": {"use": "cosine", "warmup_steps": "${vars.warmup}"}}, "runs without an error.*vars.warmup"),
    ],
)
def test_a_faulty_preset(fault, told):
    with breaks(told):
        testing.check_preset(fault, ranks=1)


def test_a_valid_command_passes(install):
    install("tools_plugin", PLUGIN, commands="tools = tools_plugin:tools")
    testing.check_command("tools")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda: None, "is a click command"),
        (click.Command("run", help="Run."), "name is free"),
        (click.Group("tools", [click.Command("count")], help="Tools."), "--help.*tools count --help.*docstring"),
        (
            click.Group("tools", [click.Command("count", help="Count.")], help="Tools.", callback=lambda: 1 / 0),
            "--help",
        ),
    ],
)
def test_a_faulty_command(fault, told):
    with breaks(told):
        testing.check_command(fault)
