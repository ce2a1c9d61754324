import dataclasses
import enum
import json
import re
import sys
from pathlib import Path
from typing import Literal

import attrs
import pytest
import torch
import yaml
from torch import nn

import drawbar
import tiny
from drawbar.config.loading import load_config
from harness import ROOT

TOY = ROOT / "tests/support/toy/toy.yaml"


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def load(text, *overrides, name="config.yaml"):
    return load_config(write(name, text), overrides)[0]


def variables(text, *overrides):
    return load(f"model: m\nvars:\n{text}", *overrides).vars


def test_three_formats_load_alike():
    tree = {"model": {"use": "m", "size": 3}, "vars": {"rate": 1e-3, "same": "${vars.rate}"}, "training": {"seed": 4}}
    toml = '[model]\nuse = "m"\nsize = 3\n[vars]\nrate = 1e-3\nsame = "${vars.rate}"\n[training]\nseed = 4\n'
    config = load(yaml.dump(tree), name="c.yaml")
    assert config == load(json.dumps(tree, indent="\t"), name="c.json") == load(toml, name="c.toml")
    assert (config.vars["same"], config.training.seed, config.training.save_dir) == (0.001, 4, "runs/c")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "# ü\nmodel: m\nvars:\n  text: |\n    é\n    日本\n"),
        ("c.toml", 'model = "m"\n[vars]\ntext = """\né\n日本\n"""\n'),
        ("c.json", '{\n"model": "m",\n"vars": {"text": "é\\n日本\\n"}}\n'),
    ],
)
def test_files_as_editors_save_them_load_alike(name, text, encoding, newline):
    assert load(text.replace("\n", newline).encode(encoding), name=name).vars == {"text": "é\n日本\n"}


def test_yaml_scalars_mean_what_they_say():
    loaded = variables(
        "  {on: no, rate: 1e-3, padded: 010, time: 1:30, day: 2026-01-02, many: 1_000, yes: true, none: ~}"
    )
    expected = {"on": "no", "rate": 0.001, "padded": 10, "time": "1:30", "day": "2026-01-02", "many": 1000, "yes": True}
    assert loaded == expected | {"none": None}
    assert variables("  a: &a {x: 1, y: 2}\n  b: {<<: *a, y: 3}", "vars.a.x=5") == {
        "a": {"x": 5, "y": 2},
        "b": {"x": 1, "y": 3},
    }


def test_includes_merge_in_order_from_the_including_file():
    write("base/common.yaml", "vars: {here: '${config_dir}', a: 1, b: 1, c: 1, list: [1, 2]}\nloss: first")
    write("base/base.yaml", "include: common.yaml\nmodel: {use: m, size: 1}\nvars: {b: 2, c: 2}")
    write("more.toml", "[vars]\nc = 3\nlist = [3]")
    config = load("include: [base/base.yaml, more.toml]\nmodel: {depth: 2}\nloss: {option: 1}")
    assert config.vars == {"here": str(Path("base").resolve()), "a": 1, "b": 2, "c": 3, "list": [3]}
    assert (config.model, config.loss) == ({"use": "m", "size": 1, "depth": 2}, {"use": "first", "option": 1})


def test_another_use_drops_the_old_options():
    write("base.yaml", "model: {use: m, size: 1}\noptimizer: {lr: 1}\ncallbacks: {log: {every: 1}}")
    config = load("include: base.yaml\nmodel: {use: other}\noptimizer: {use: sgd}\ncallbacks: {log: {use: else}}")
    assert (config.model, config.optimizer, config.callbacks) == (
        {"use": "other"},
        {"use": "sgd", "lr": 1},
        {"log": {"use": "else"}},
    )
    assert load("include: base.yaml", "model.depth=2", "model.use=other").model == {"use": "other", "depth": 2}
    assert load("include: base.yaml", "model.use=m").model == {"use": "m", "size": 1}


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("vars.a=1e-3", 0.001),
        ("vars.a=null", None),
        ("vars.a=s3://bucket/x=1", "s3://bucket/x=1"),
        ("vars.a=def f(x): # why", "def f(x): # why"),
        ("vars.a='007'", "007"),
        ("vars.a=[1, {b: 2}]", [1, {"b": 2}]),
        ("vars.a.1=5", [1, 5]),
        ("vars.a[0]=5", [5, 2]),
        ("vars.a=${vars.b}", "text"),
    ],
)
def test_overrides(override, value):
    assert variables("  {a: [1, 2], b: text}", override)["a"] == value


def test_a_misspelt_variable_is_refused():
    with pytest.raises(drawbar.ConfigError, match=r"vars\.widht: .*Did you mean 'width'"):
        variables("  width: 1", "vars.widht=2")


def test_interpolation(monkeypatch):
    monkeypatch.setenv("NUMBER", "7")
    text = """
  sizes: {small: {width: 8, twice: '${.width}-${.width}'}}
  size: small
  chosen: ${vars.sizes.${vars.size}}
  through: ${vars.chosen.width}
  number: ${oc.decode:${oc.env:NUMBER}}
  fallback: ${oc.env:NOT_SET,plan b}
  literal: \\${kept}
  literal_again: ${vars.literal}"""
    loaded = variables(text)
    assert (loaded["chosen"], loaded["through"]) == ({"width": 8, "twice": "8-8"}, 8)
    assert [loaded[key] for key in ("number", "fallback", "literal", "literal_again")] == [
        7,
        "plan b",
        "${kept}",
        "${kept}",
    ]


def test_the_stored_config_loads_to_the_same_values(monkeypatch):
    monkeypatch.setenv("FOLDER", "elsewhere")
    texts = ["no", "010", "1e3", "a: b # c", "\\${x}", "é\n日本", "<<", "null", ""]
    overrides = [
        f"vars={json.dumps({'texts': texts, 'same': '${vars.texts}'})}",
        "training.save_dir=${oc.env:FOLDER}/run",
    ]
    trainer = drawbar.from_config(TOY, overrides)
    trainer.fit(stop_after=1)
    assert "save_dir: ${oc.env:FOLDER}/run" in Path("elsewhere/run/config.yaml").read_text("utf-8")
    assert load_config("elsewhere/run/config.yaml")[0] == trainer.config
    assert trainer.config.vars["same"][4] == "${x}"


def levels(first, each, count=12):
    return f"model: m\nvars:\n  v0: {first}\n" + "".join(f"  v{n}: {each(n)}\n" for n in range(1, count))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("#" * 1_000_001, "larger than 1,000,000 bytes", id="size"),
        pytest.param("vars: " + "[" * 200_000, "nested more than 32", id="flow nesting"),
        pytest.param("vars:\n" + "- " * 5000 + "x", "nested more than 32", id="block nesting"),
        pytest.param("vars: [" + "1," * 50_000 + "]", "more than 20,000 values", id="values"),
        pytest.param("vars: &a [*a]", "nested more than 32", id="alias circle"),
        pytest.param(levels("&v0 [x]", lambda n: f"&v{n} [{f'*v{n - 1},' * 9}]"), "more than 20,000", id="alias bomb"),
        pytest.param(
            levels("&v0 {x: 1}", lambda n: f"&v{n} {{<<: [{f'*v{n - 1},' * 9}]}}"), "more than 20,000", id="merge bomb"
        ),
        pytest.param(levels("x", lambda n: f"${{vars.v{n - 1}}}" * 9), "expand the config", id="text bomb"),
        pytest.param(levels("[x]", lambda n: [f"${{vars.v{n - 1}}}"] * 9), "expand the config", id="list bomb"),
        pytest.param(levels("x", lambda n: f"${{vars.v{n - 1}}}", 2100), "at most 2,000 references", id="references"),
        ("include: config.yaml", "cycle"),
        ("include: [gone.yaml]", "include: .*gone.yaml does not exist"),
        ("include: 'preset:gone'", "there is no preset named 'gone'"),
        ("model: a\nmodel: b", "line 2: duplicate key 'model'"),
        ("model:\n\tuse: a", "line 2: .*spaces, not tabs"),
        ("model: {use: ${vars.a}}", "put quotes around"),
        ("loss: l\nmodel:\u00a0m\nvars: {}", "Line 2 has a no-break space"),
        ("```yaml\nmodel: m\n```", "Line 1 is a Markdown fence"),
        ("- a", "must hold keys with values"),
        ("", "model: is required"),
        ("model: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("model: m".encode("utf-16-le"), "NUL character; save the file as UTF-8"),
        ("model: m".encode("utf-32"), "NUL character; save the file as UTF-8"),
        ("model: m # caf\xe9".encode("latin-1"), "line 1: .*Save the file as UTF-8"),
        ("model: ${vars.nmae}\nvars: {name: 1}", "model: .*Did you mean 'vars.name'"),
        ("model: ${loss}\nloss: ${model}", "refers to itself"),
        ("model: {a: '${model}'}", "refers to itself"),
        ("model: ${oc.env:NOT_SET}", "model: the environment variable NOT_SET is not set"),
        ("model: ${oops", "model: cannot resolve"),
        ("model: {size: '???'}", "model.size: needs a value"),
    ],
)
def test_bad_files_are_refused(text, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model": "m",\n}', "Line 1 ends in a comma"),
        ("// x\n{}", "Line 1 is a comment"),
        ('{"a": 1, "a": 2}', "duplicate key"),
    ],
)
def test_bad_json_is_explained(text, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        load(text, name="c.json")


def test_includes_cannot_multiply_without_limit():
    for level in range(30):
        write(f"{level}.yaml", f"include: [{level + 1}.yaml, {level + 1}.yaml]")
    write("30.yaml", "model: m")
    with pytest.raises(drawbar.ConfigError, match="at most 100"):
        load_config("0.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainnig.seed=1", "trainnig: unknown key. Did you mean 'training'?"),
        ("training.eval_steps=1", "training.eval_steps: unknown key. Did you mean 'eval_every_n'?"),
        ("training.max_steps=1", "training.max_steps: unknown key. Did you mean 'num_train_steps'?"),
        ("training.num_step=1", "training.num_step: unknown key. Did you mean 'num_"),
        ("training.keep_best={metric: a, mdoe: min}", "training.keep_best.mdoe: unknown key. Did you mean 'mode'?"),
        ("model.widht=1", "model.widht: unknown key. Did you mean 'width'?"),
        ("train_data.main.shufle=false", "train_data.main.shufle: unknown key. Did you mean 'shuffle'?"),
        ("train_data.main.map.gain=1", "train_data.main.map.gain: unknown key. This takes no options."),
        ("callbacks.faults.setp=1", "callbacks.faults.setp: unknown key. Did you mean 'step'?"),
        ("callbacks.faults.signals=SIGINT", "callbacks.faults.signals: expected a list, got 'SIGINT'"),
        ("callbacks.faults.signals=[a, 1]", "callbacks.faults.signals.1: expected text, got 1"),
        ("training.deterministic='false'", "training.deterministic: expected true or false, got 'false'"),
        ("training.deterministic=no", "training.deterministic: expected true or false, got 'no'"),
        ("training.seed=1.5", "training.seed: expected a whole number, got 1.5"),
        ("training.seed=true", "training.seed: expected a whole number, got True"),
        ("training.device=null", "training.device: expected text, got null"),
        ("training.device=gpu", "training.device: 'gpu' is not a device"),
        ("training.device=cuda:99", "training.device: 'cuda:99' is not available"),
        ("training.on_nonfinite=stpo", "training.on_nonfinite: 'stpo' is not a choice. Did you mean 'stop'?"),
        ("training=0", "training: expected a mapping"),
        ("training.global_batch_size=0", "training.global_batch_size: must be greater than 0"),
        ("training.num_train_steps=-5", "training.num_train_steps: must be greater than 0"),
        ("training.num_train_steps=null", "training.num_train_steps: is required"),
        ("training.max_grad_norm=.nan", "training.max_grad_norm: must be greater than 0"),
        ("training.num_workers=-1", "training.num_workers: must be 0 or more"),
        ("training.num_eval_steps=0", "training.num_eval_steps: must be greater than 0, or negative"),
        ("training.num_epochs=1", "training.num_epochs: cannot be given together"),
        ("training.gradient_accumulation=9", "training.gradient_accumulation: cannot exceed"),
        ("training.save_dir=nowhere://x", "training.save_dir: cannot open"),
        ("training.seed", "the override 'training.seed' must read KEY=VALUE"),
        ("training.seed.x=1", "training.seed: expected a whole number, got a mapping"),
        ("train_data.main.size=0", "train_data.main: has no samples"),
        ("validation_data.dev.size=0", "validation_data.dev: has no samples"),
        ("model=toy_recipe:netwrok", "model: 'toy_recipe' has no 'netwrok'. Did you mean 'network'?"),
        ("model=toy_recpie:network", "model: there is no module 'toy_recpie'. Did you mean 'toy_recipe'?"),
        ("model=toy_recipe.py:network", "model: there is no module 'toy_recipe.py'"),
        ("model=toy_recipe:network", "model.width: is required"),
        ("model={use: 'toy_recipe:Points', size: 1}", "model: expected a torch.nn.Module, got a Points"),
        ("callbacks.fautls=null", "callbacks.fautls: is not in the config. Did you mean 'faults'?"),
        ("loss=null", "loss: is required for training"),
        ("schedule=0", "schedule: expected a name"),
        ("backend=false", "backend: expected a name"),
        ("frozen.teacher={size: 1}", "frozen.teacher.use: is required"),
        ("backend=torch.nn:Identity", "backend: a Identity is no drawbar.Backend: it lacks start"),
    ],
)
def test_a_mistake_is_named_by_its_path_before_anything_is_written(override, message):
    with pytest.raises(drawbar.ConfigError, match=f"^{re.escape(message)}"):
        drawbar.from_config(TOY, [override]).fit()
    assert not Path("run").exists()


def test_a_mistake_is_found_before_the_model_is_built():
    for keys in (
        {"callbacks": {"x": {"use": tiny.Seen, "y": 1}}},
        {"optimizer": {"lr": "x"}},
        {"validation_data": "gone"},
    ):
        with pytest.raises(drawbar.ConfigError):
            tiny.trainer(model={"use": lambda: 1 / 0}, **keys).fit()


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Inner:
    sizes: tuple[int, ...]
    mode: Literal["a", "b"] = "a"


@attrs.define(eq=False)
class Options:
    count: int = attrs.field(default=1, validator=attrs.validators.gt(0))
    rate: float = 0
    path: Path | None = None
    colour: Colour | None = None
    dtype: torch.dtype = torch.float32
    inner: dict[str, Inner] = attrs.Factory(dict)
    either: int | list[int] = 0


def built(entry):
    parts = []
    tiny.trainer(model={"use": lambda part: parts.append(part) or tiny.network(), "part": entry}).model  # noqa: B018
    return parts[0]


def test_options_take_the_types_of_their_annotations():
    options = {
        "count": 1e3,
        "rate": 2,
        "path": "a",
        "colour": "red",
        "dtype": "bfloat16",
        "inner": {"x": {"sizes": [1]}},
    }
    expected = Options(1000, 2.0, Path("a"), Colour.RED, torch.bfloat16, {"x": Inner((1,))})
    assert repr(built({"use": Options, **options})) == repr(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count: must be > 0"),
        ({"inner": {"x": {"sizes": [1], "mdoe": "a"}}}, "inner.x.mdoe: unknown key. Did you mean 'mode'?"),
        ({"inner": {"x": {"sizes": {"a": 1}}}}, "inner.x.sizes: expected a list, got a mapping"),
        ({"inner": {"x": {}}}, "inner.x.sizes: is required"),
        ({"either": "a"}, "either: expected a whole number or a list, got 'a'"),
        ({"either": [1, "a"]}, "either.1: expected a whole number"),
        ({"colour": "rde"}, "colour: 'rde' is not a choice"),
    ],
)
def test_nested_options_are_checked_at_any_depth(options, message):
    with pytest.raises(drawbar.ConfigError, match=f"^model.part.{re.escape(message)}"):
        built({"use": Options, **options})


def test_nested_components_are_built_first_also_in_lists():
    def stack(layers: list[nn.Module], **rest):
        return layers, rest

    entry = {
        "use": stack,
        "layers": [{"use": "torch.nn:Linear", "in_features": 2, "out_features": 3}, {"use": "torch.nn:Tanh"}],
    }
    (linear, tanh), rest = built(entry | {"free": "x", "options": {"options": 1}})
    assert (linear.weight.shape, type(tanh), rest) == ((3, 2), nn.Tanh, {"free": "x", "options": 1})
    with pytest.raises(drawbar.ConfigError, match=r"^model\.part\.layers\.1: expected a Module"):
        built({"use": stack, "layers": [{"use": "torch.nn:Tanh"}, {"use": Options}]})


def test_a_function_gets_its_options_as_keywords_and_a_class_is_instantiated():
    def scaled(model, batch, context, gain: float):
        return model[0].bias.sum() * 0 + gain + context.step

    class Scaled:
        def __init__(self, inner: drawbar.Loss):
            self.inner = inner

        def __call__(self, model, batch, context):
            return self.inner(model, batch, context)

    for loss in ({"use": scaled, "gain": 3}, {"use": Scaled, "inner": {"use": scaled, "gain": 3}}):
        assert tiny.trainer(1, loss=loss).fit().metrics["train/loss"] == 3


def test_two_configs_in_one_process_each_get_the_module_beside_them(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for width in (1, 2):
        write(f"c{width}/twin_width.py", f"WIDTH = {width}")
        write(f"c{width}/twin.py", "import torch, twin_width\ndef model(): return torch.nn.Linear(1, twin_width.WIDTH)")
        write(f"c{width}/config.yaml", "model: twin:model")
    assert [drawbar.from_config(f"c{width}/config.yaml").model.out_features for width in (1, 2, 1)] == [1, 2, 1]


def test_the_model_seed_covers_building_the_model():
    def weights(*overrides):
        return drawbar.from_config(TOY, overrides).model[0].weight

    torch.manual_seed(5)
    by_hand = nn.Linear(3, 8).weight
    assert torch.equal(weights("training.seed=5"), by_hand)
    assert torch.equal(weights("training.seed=1", "training.model_seed=5"), by_hand)
    assert not torch.equal(weights(), by_hand)


def test_python_callers_get_the_same_checks():
    with pytest.raises(drawbar.ConfigError, match="global_batch_size: expected a whole number"):
        drawbar.TrainingConfig(global_batch_size="64")
    assert drawbar.TrainingConfig(save_dir=Path("a"), num_train_steps=1e3) == drawbar.TrainingConfig(
        save_dir="a", num_train_steps=1000
    )
