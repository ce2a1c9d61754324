"""The mixers in real runs."""

import json
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

import drawbar
import harness
from drawbar_mixers import Weighted

WEIGHTED = "{use: weighted, weights: {a: 0.61, b: 0.39}}"
MIXERS = [
    WEIGHTED,
    "{use: round_robin, ratios: {a: 3, b: 2}}",
    "{use: temperature, temperature: 2}",
    "{use: scheduled, weights: {3: {a: 1, b: 0}, 20: {a: 1, b: 4}}}",
    "{use: adaptive, lag: 3}",
]
each_mixer = pytest.mark.parametrize("mixer", MIXERS, ids=lambda text: re.split(r"\W+", text)[2])
each_per = pytest.mark.parametrize("per", ["mixer.per=step", "mixer.per=sample"])


def indices_of(source, trace):
    return [index for step in sorted(trace) for name, index in trace[step] if name == source]


def fit(train_data, mixer, loss, **training):
    training = {"save_dir": "run", "num_train_steps": 8, "global_batch_size": 4} | training
    model = torch.nn.Linear(2, 1)
    return drawbar.Trainer(model=model, loss=loss, train_data=train_data, mixer=mixer, training=training).fit()


@each_mixer
@each_per
def test_a_run_that_is_stopped_again_and_again_ends_like_an_unbroken_one(project, mixer, per):
    project = project(mixer)
    project.fit(per, "training.save_dir=unbroken")
    for step in (1, 5, 7, 13, None):
        project.fit(per, stop_after=step)
    harness.assert_same_run("run", "unbroken")
    assert project.trace() == project.trace("unbroken")
    for step in (1, 2, 6, 12, 19, 24):  # from the start in one folder, and from checkpoints in the other
        assert project.listed(step, per) == project.trace()[step]
        assert project.listed(step, per, "training.save_dir=unbroken") == project.trace()[step]


@pytest.mark.slow
@pytest.mark.parametrize("mixer", [WEIGHTED, "{use: adaptive, lag: 1}", "{use: adaptive, lag: 3}"])
@each_per
def test_workers_and_a_kill_change_nothing(project, mixer, per):
    project = project(mixer)
    project.fit(per, "training.save_dir=unbroken")
    Path("killer.py").write_text(
        "import os, signal, drawbar\n"
        "class Kill:\n"
        "    @drawbar.hookimpl\n"
        "    def on_step_end(self, run):\n"
        "        if run.step == 17:\n"
        "            os.killpg(0, signal.SIGKILL)\n"
    )
    command = ["run", "config.yaml", per, "training.checkpoint_every_n=6"]
    harness.drawbar(*command, "training.num_workers=3", "callbacks.kill=killer:Kill", code=-signal.SIGKILL)
    assert "from step" in harness.drawbar(*command, "training.num_workers=1").out
    harness.assert_same_run("run", "unbroken")
    assert project.trace() == project.trace("unbroken")


@each_per
def test_a_source_that_runs_out_starts_a_freshly_shuffled_epoch(project, per):
    project = project(WEIGHTED)
    project.fit(per)
    for name, size in {"a": 22, "b": 9}.items():
        indices = indices_of(name, project.trace())
        epochs = [tuple(indices[start : start + size]) for start in range(0, len(indices) - size + 1, size)]
        assert len(set(epochs)) == len(epochs) >= 2
        assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert {len(dict(pairs)) for pairs in project.trace().values()} == {1 if per.endswith("step") else 2}


@each_per
def test_samples_and_epochs_are_logged_for_each_source(project, per):
    project = project(WEIGHTED)
    project.fit(per)
    rows = [row for row in harness.read_metrics("run") if "train/loss" in row]
    assert len(rows) == 6
    for row in rows:
        seen = Counter(name for step in range(1, row["step"] + 1) for name, _ in project.trace()[step])
        for name, size in {"a": 22, "b": 9}.items():
            assert row[f"train/source/{name}/samples"] == seen[name]
            assert row[f"train/source/{name}/epochs"] == seen[name] / size


def test_per_step_sources_may_differ_in_shape_and_collate_and_each_has_its_loss():
    def loss(model, batch, context):
        assert batch["dataloader_name"] == context.source
        return 0 * model.weight.sum() + (batch["image"].mean() if context.source == "images" else batch["letters"])

    data = {
        "images": drawbar.TensorSource({"image": torch.full((6, 3, 3), 2.0)}),
        "words": drawbar.Data(
            ["draw", "bars"], collate=lambda words: {"letters": len("".join(words)) / len(words) + 3}
        ),
    }
    metrics = fit(data, Weighted(weights={"images": 3, "words": 1}), loss, gradient_accumulation=2).metrics
    assert [metrics[f"train/{name}loss"] for name in ("source/images/", "source/words/", "")] == [2, 7, 3.25]


def test_per_sample_refuses_sources_that_collate_differently():
    data = {"a": [torch.ones(2)], "b": drawbar.Data([torch.ones(2)], collate=torch.stack)}
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.b\.collate: differs from that of train_data\.a"):
        fit(data, {"use": "round_robin", "per": "sample"}, lambda model, batch: model(batch).mean())


def test_the_readmes_loss_logs_each_source_of_a_mixed_batch():
    scope = {"drawbar": drawbar}
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S)[1], scope)
    data = {name: [{"x": torch.zeros(2), "y": torch.tensor([y])}] for name, y in {"a": 1.0, "b": 3.0}.items()}
    mixer = Weighted(weights={"a": 3, "b": 1}, per="sample")
    metrics = fit(data, mixer, lambda model, batch: scope["loss"](lambda x: 0 * model(x), batch)).metrics
    assert [metrics[f"train/{name}loss"] for name in ("source/a/", "source/b/", "")] == [1, 9, 3]


def test_an_iterable_source_is_mixed_too():
    seen = []

    class Counting:
        def __iter__(self):
            return iter(range(100, 105))

    def loss(model, batch):
        seen.extend(batch.tolist())
        return model.weight.sum()

    mixer = {"use": "temperature", "per": "sample"}
    with pytest.raises(drawbar.ConfigError, match=r"mixer\.sizes\.stream: is required, since .* has no length"):
        fit({"stream": Counting(), "list": [0, 1]}, mixer, loss)
    fit({"stream": Counting(), "list": [0, 1]}, mixer | {"sizes": {"stream": 6}}, loss)
    assert [value for value in seen if value >= 100] == [100 + number % 5 for number in range(24)]


def test_scheduled_logs_the_shares_that_it_asks_for(project):
    project("{use: scheduled, weights: {0: {a: 1, b: 0}, 4: {a: 0, b: 9}}}").fit("training.train_log_every_n=1")
    assert [row["train/source/b/share"] for row in harness.read_metrics("run")[:5]] == [0, 0.25, 0.5, 0.75, 1]


NEW_SOURCE = "train_data.c={use: 'mixed_recipe:points', size: 7}"


@each_per
@pytest.mark.parametrize(
    ("changes", "weights"),
    [
        (["mixer.weights.a=1", "mixer.weights.b=5"], {"a": 1, "b": 5}),
        ([NEW_SOURCE, "mixer.weights.c=1"], {"a": 0.61, "b": 0.39, "c": 1}),
        (["train_data.b=null", "mixer.weights.b=null"], {"a": 1, "b": 0}),
        (["mixer={use: round_robin}"], {"a": 1, "b": 1}),
    ],
    ids=["weights", "new source", "removed source", "other mixer"],
)
def test_after_an_accepted_change_each_source_continues_from_where_it_was(project, changes, weights, per):
    project = project(WEIGHTED)
    project.fit(per, stop_after=9)
    with pytest.raises(drawbar.ConfigError, match="accept_changes=True"):
        project.fit(*changes, per)
    foreseen = project.listed(15, *changes, per)
    project.fit(*changes, per, accept_changes=True)
    trace = project.trace()
    assert foreseen == project.listed(15, *changes, per) == trace[15]
    later = Counter(name for step in range(10, 25) for name, _ in trace[step])
    for name, weight in weights.items():
        assert later[name] == pytest.approx(60 * weight / sum(weights.values()), abs=4 if per.endswith("step") else 1)
        ratios = {other: int(other == name) for other in "abc"}
        project.fit(NEW_SOURCE, f"mixer.weights={ratios}", f"training.save_dir=only_{name}")
        indices = indices_of(name, trace)
        assert indices == indices_of(name, project.trace(f"only_{name}"))[: len(indices)]


def test_a_mixer_made_in_python_is_part_of_the_signature():
    data, loss = {"a": [0], "b": [1]}, lambda model, batch: model.weight.sum()
    fit(data, Weighted(weights={"a": 1, "b": 1}), loss)
    with pytest.raises(drawbar.ConfigError, match=r"mixer\.weights\.b: 1 -> 2"):
        fit(data, Weighted(weights={"a": 1, "b": 2}), loss)


@pytest.mark.slow
def test_listing_says_when_the_run_had_another_mixture(project):
    project = project(WEIGHTED)
    project.fit(stop_after=9)
    assert not harness.drawbar("samples", "config.yaml", "--step", 3).err
    changed = harness.drawbar("samples", "config.yaml", "mixer.weights.b=2", "--step", 3)
    assert "The run has another mixer.weights.b" in changed.err


@each_per
def test_a_far_step_is_listed_without_choosing_every_step_before_it(project, per, monkeypatch):
    asked, choose = [], Weighted.choose
    monkeypatch.setattr(Weighted, "choose", lambda self, *arguments: asked.append(1) or choose(self, *arguments))
    result = project(WEIGHTED).command("samples", per, "--step", 10**6)
    for row in map(json.loads, result.stdout.splitlines()):
        assert row["position"] == pytest.approx(4e6 * {"a": 0.61, "b": 0.39}[row["source"]], abs=8)
    assert (len(result.stdout.splitlines()), len(asked)) == (4, 1)


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        ("{use: weighted, weights: {a: 1, b: 1, bb: 1}}", "mixer.weights.bb: is not in train_data. Did you mean 'b'?"),
        ("{use: weighted, weights: {a: 1}}", "mixer.weights.b: is required for train_data.b"),
        ("{use: weighted, weights: {a: 1, b: -1}}", "mixer.weights.b: must be 0 or more"),
        ("{use: weighted, weights: {a: .nan, b: 1}}", "mixer.weights.a: must be 0 or more, and finite"),
        ("{use: weighted, weights: {a: .inf, b: 1}}", "mixer.weights.a: must be 0 or more, and finite"),
        ("{use: weighted, weights: {a: 0, b: 0}}", "mixer.weights: are all 0"),
        ("{use: weighted, weights: {a: 70%, b: 30%}}", "mixer.weights.a: expected a number"),
        ("{use: weighted, weights: [1, 2]}", "mixer.weights: expected a mapping"),
        ("weighted", "mixer.weights: is required"),
        ("{use: round_robin, per: samples}", "mixer.per: 'samples' is not a choice. Did you mean 'sample'?"),
        ("{use: round_robin, ratios: {a: 1.5, b: 1}}", "mixer.ratios.a: expected a whole number"),
        ("{use: round_robin, ratios: {a: 1}}", "mixer.ratios.b: is required"),
        ("{use: round_robin, ratios: {a: 0, b: 0}}", "mixer.ratios: are all 0"),
        ("{use: temperature, temperature: 0}", "mixer.temperature: must be > 0"),
        ("{use: temperature, sizes: {c: 5}}", "mixer.sizes.c: is not in train_data"),
        ("{use: temperature, sizes: {a: -5}}", "mixer.sizes.a: must be 0 or more"),
        ("{use: scheduled, weights: {}}", "mixer.weights: is empty"),
        ("{use: scheduled, weights: {a: 1, b: 1}}", "mixer.weights.a: expected a whole number"),
        ("{use: scheduled, weights: {-1: {a: 1, b: 1}}}", "mixer.weights.-1: is a number of steps done"),
        ("{use: scheduled, weights: {0: {a: 1, b: 1}, 9: {a: 1}}}", "mixer.weights.9.b: is required"),
        ("{use: adaptive, lag: 0}", "mixer.lag: must be >= 1"),
        ("{use: adaptive, floor: 2}", "mixer.floor: must be <= 1"),
        ("{use: adaptive, power: .nan}", "mixer.power: must be"),
        ("{use: adaptive, weights: {a: 1}}", "mixer.weights.b: is required"),
        ("{use: adaptive, sets: {a: a, c: b}}", "mixer.sets.c: is not in train_data"),
        ("{use: adaptive, sets: {a: a}}", "mixer.sets: must name two sources or more"),
    ],
)
def test_a_mistake_is_a_config_error_that_names_its_key(project, mixer, message):
    result = project(mixer).command("run")
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())
    assert not Path("run").exists()
