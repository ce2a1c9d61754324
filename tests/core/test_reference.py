"""`drawbar plugins NAME` and `drawbar schema`."""

import json
from pathlib import Path

import attrs
import jsonschema
import pytest
from click.testing import CliRunner

import drawbar
import schemas
from drawbar.assembly import specs
from drawbar.cli.main import main
from drawbar.config.loading import load_config
from drawbar.config.parsing import parse
from drawbar.config.schema import Config
from drawbar.optim.groups import OptimizerSpec

PLUGIN = '''
import dataclasses, enum, pathlib, typing, drawbar
class Colour(enum.Enum):
    red = 1
@dataclasses.dataclass
class Node:
    size: int = 1
    child: "Node | None" = None
@dataclasses.dataclass
class Base:
    metric: str
    """What to watch,
    by name."""
@dataclasses.dataclass
class Callback(Base):
    """Counts steps."""
    start: int = 10
    tags: list[str] = dataclasses.field(default_factory=lambda: ["a"])
    mode: typing.Optional[typing.Literal["min", "max"]] = None
    colour: Colour = Colour.red
    limit: float = float("inf")
    where: pathlib.Path = None
    tree: Node | None = None
def source(rows: int = 3, **rest):
    """Some rows.

    Args:
        rows (int): How many,
            at most.
    """
'''
WHOLE = {
    "model": "torch.nn:Identity",
    "train_data": {"use": "tensors", "path": "x.npz"},
    "vars": {"n": 3, "pair": [0, 0]},
}


@pytest.fixture(scope="module")
def validator():
    return schemas.validator()


def drawbar_accepts(config):
    Path("c.json").write_text(json.dumps(config))
    try:
        run = specs.run_spec(*load_config("c.json"))
        OptimizerSpec(run.resolver, run.config.optimizer, run.config.schedule)
        specs.metric_specs(run)
        for key in ("train_data", "validation_data"):
            specs.data_specs(run, key)
        if "output" in config:
            specs.output_spec(run)
    except drawbar.ConfigError:
        return False
    return True


GOOD = """
training: null
training: {num_train_steps: 1e5, max_grad_norm: 1, seed: "${vars.n}", keep_best: {metric: eval/dev/loss, mode: max}}
training: {save_dir: "runs/${vars.n}", on_nonfinite: stop, checkpoint_max_to_keep: null}
optimizer: sgd
optimizer: {lr: 0.1, betas: "${vars.pair}"}
optimizer: {use: adamw, betas: [0.9, "${vars.n}"], options: {eps: 0.1}}
optimizer: {use: "torch.optim:RMSprop", alpha: 0.9}
optimizer: {use: sgd, groups: {a: {match: ["*.bias"], momentum: 0.5, schedule: cosine}, b: {use: adam}, c: null}}
schedule: {use: piecewise, points: {100: 0.5}}
schedule: {use: cosine, warmup_steps: {use: "os:getpid"}}
loss: "torch.nn:MSELoss"
train_data: {a: {use: tensors, x: [1], shuffle: false, map: {use: "copy:deepcopy", memo: null}}, b: null}
validation_data: {evaluate: "copy:copy"}
validation_data: {dev: {evaluate: "copy:copy", weights: ema}, test: {use: tensors, path: x.npz, weights: ema}}
callbacks: {mine: {use: "torch.nn:Identity"}, short: "torch.nn:Identity", gone: null}
callbacks: ["torch.nn:Identity"]
frozen: {teacher: "torch.nn:Identity"}
backend: single
output: scores.jsonl
output: {use: jsonl, path: scores/, rows_per_part: 10}
"""
BAD = """
trainning: {}
training: {num_train_step: 1}
training: {num_train_steps: 1.5}
training: {num_train_steps: "100"}
training: {global_batch_size: 0}
training: {seed: -1}
training: {compile: "yes"}
training: {on_nonfinite: halt}
training: {keep_best: {metric: loss, mod: min}}
model: {width: 3}
model: 3
optimizer: adamww
optimizer: {use: adamw, learning_rate: 0.1}
optimizer: {use: adamw, lr: fast}
optimizer: {use: adamw, lr: null}
optimizer: {use: adamw, betas: [0.9]}
optimizer: {momentum: 0.9}
optimizer: {use: adamw, groups: {a: {use: sgd, betas: [0, 0]}}}
optimizer: {use: adamw, groups: {a: {schedule: {use: cosine, warmup: 1}}}}
schedule: {use: wsd, shape: round}
schedule: {use: piecewise, points: {100: half}}
schedule: adamw
train_data: {use: tensors, path: 3}
train_data: {a: {use: tensors, shuffle: 1}}
train_data: {a: {use: tensors, map: augment}}
train_data: {a: {path: x.npz}}
train_data: {a: tensorz}
validation_data: {dev: {use: tensorz}}
callbacks: {tensorbord: {}}
metrics: {main: {aurok: {}}}
precision: {use: full, scale: 2}
output: {use: jsonl, path: a, rows: 1}
include: ["preset:none_such"]
"""


@pytest.mark.parametrize(
    ("text", "valid"), [(line, text is GOOD) for text in (GOOD, BAD) for line in text.strip().splitlines()]
)
def test_the_schema_and_drawbar_agree(validator, text, valid):
    config = WHOLE | parse(text, ".yaml", "")
    assert (validator.is_valid(config), drawbar_accepts(config)) == (valid, valid)


def test_a_file_that_is_merged_with_others_may_leave_out_use(validator):
    part = {"optimizer": {"momentum": 0.9}, "train_data": {"size": 3}, "callbacks": {"previews": {"every_n": "???"}}}
    validator.validate(part)
    validator.validate(part | {"include": "base.yaml", "model": {"width": 3}})
    assert not validator.is_valid(part | {"schedule": {"use": "cosine", "warmup": 3}})


def test_every_key_is_described_and_has_its_default(validator):
    jsonschema.Draft7Validator.check_schema(validator.schema)
    top = validator.schema["properties"]
    training = top["training"]["anyOf"][0]["properties"]
    assert set(top) == {"include", *attrs.fields_dict(Config)}
    assert [name for name, key in (top | training).items() if not key.get("description")] == []
    defaults = json.loads(json.dumps(attrs.asdict(drawbar.TrainingConfig())))
    assert {name: key.get("default") for name, key in training.items()} == defaults


@pytest.mark.slow
def test_the_schema_knows_a_plugin_and_survives_broken_ones(install):
    install("good", PLUGIN)
    install("bad", "import os; os._exit(9)", losses="crash = bad:Loss")
    install("worse", "import gone_away", presets="gone = worse:PRESET")
    result = CliRunner().invoke(main, ["schema"])
    assert "the loss 'crash' of bad 1.2" in result.stderr
    assert "No module named 'gone_away'" in result.stderr
    schema = json.loads(result.stdout, parse_constant=pytest.fail)
    jsonschema.Draft7Validator.check_schema(schema)
    valid = jsonschema.Draft7Validator(schema).is_valid
    assert valid({"loss": {"use": "crash", "anything": 1}, "include": ["preset:gone"]})
    assert valid({"callbacks": {"counter": {"mode": None, "colour": "red", "where": None, "tree": {"child": {}}}}})
    assert valid({"callbacks": {"counter": {"use": "other:Callback", "begin": 1}}})
    for options in ({"begin": 1}, {"start": "1"}, {"tags": [1]}, {"colour": "blue"}, {"tree": {"sise": 1}}):
        assert not valid({"callbacks": {"counter": options}})
        assert not valid({"callbacks": {"second": {"use": "counter", **options}}})


@pytest.mark.slow
def test_a_name_shows_options_defaults_and_docs(install):
    install("good", PLUGIN, callbacks="counter = good:Callback", sources="counter = good:source")
    assert CliRunner().invoke(main, ["plugins", "counter"]).output == (
        """\
counter: callback from good 1.2

  callbacks: {counter: {metric: ...}}

  Counts steps.

  metric: str (required)
      What to watch, by name.
  start: int = 10
  tags: list[str] = ["a"]
  mode: "min" | "max" | null
  colour: "red" = "red"
  limit: float = "Infinity"
  where: Path
  tree: Node | null

counter: source from good 1.2

  train_data: counter

  Some rows.

  rows: int = 3
      How many, at most.

  Other keys are passed on unchecked.

  Like every source, it also takes: map, collate, shuffle, sampler, global_batch_size.
"""
    )


def test_a_misspelt_name_leads_to_a_component_or_a_distribution(install):
    install("my_tools", PLUGIN)
    for typed, meant in {"conuter": "counter", "tools": "my_tools"}.items():
        assert f"Did you mean '{meant}'?" in CliRunner().invoke(main, ["plugins", typed]).stderr
