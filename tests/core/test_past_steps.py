"""Forks and replays."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import drawbar
import tiny
from harness import checkpoint_steps, read_metrics, wait_until


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Linear(8, 2)).double()


class Counts:
    """Its state steers training, and it sees the evaluations."""

    def __init__(self):
        self.evaluations = 0

    @drawbar.hookimpl
    def on_eval(self):
        self.evaluations += 1

    @drawbar.hookimpl
    def on_before_optimizer_step(self, run):
        run.model[0].bias.grad += self.evaluations

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]


def trainer(save_dir, step=None, training=None, **keys):
    settings = {"save_dir": save_dir, "checkpoint_every_n": 4, "train_log_every_n": 3, "eval_every_n": 5}
    settings |= {"fork_from": {"run": "parent", "step": step}} if step else {}
    defaults = {"model": {"use": network}, "schedule": "cosine", "callbacks": [Counts()]}
    defaults |= {"validation_data": drawbar.TensorSource(tiny.tensors(12, 1)), "optimizer": {"lr": 0.01}}
    return tiny.trainer(12, settings | (training or {}), **defaults | keys)


def files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def parent():
    (whole := trainer("parent")).fit()
    before = files("parent")
    yield whole
    assert not Path("parent").exists() or files("parent") == before


@pytest.mark.parametrize("step", [2, 4, 5, 7, 12])
def test_a_fork_from_any_step_ends_with_its_parents_bits_and_outlives_it(parent, step):
    expected = [row for row in read_metrics("parent") if row["step"] > step]
    before = files("parent")
    trainer("fork", step).fit(stop_after=step + 1)
    assert files("parent") == before
    shutil.rmtree("parent")
    fork = trainer("fork", step)
    assert fork.fit().finished
    tiny.assert_same_weights(fork.model, parent.model)
    assert (read_metrics("fork") if step < 12 else []) == expected
    assert checkpoint_steps("fork")[0] == step
    assert json.loads(Path("fork/fork.json").read_text()).items() >= {"run": "parent", "step": step}.items()


@pytest.mark.parametrize("step", [3, 4, 6])
@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": {"lr": 0.1, "weight_decay": 0.3}, "schedule": {"use": "linear", "warmup_steps": 2}},
        {"training": {"num_train_steps": 15, "global_batch_size": 5, "skip_samples": [1, 2, 3], "seed": 1}},
    ],
    ids=["rate", "data and budget"],
)
def test_changes_apply_from_the_fork_on_as_if_accepted_there(parent, step, changes):
    (fork := trainer("fork", step, **changes)).fit()
    trainer("by hand").fit(stop_after=step)
    (by_hand := trainer("by hand", **changes)).fit(accept_changes=True)
    tiny.assert_same_weights(fork.model, by_hand.model)
    assert Path("fork/changes.jsonl").read_text() == Path("by hand/changes.jsonl").read_text()


def test_a_live_model_and_frozen_files_are_forked_too():
    def big():
        torch.manual_seed(0)
        frozen = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400)).requires_grad_(False)
        return nn.Sequential(frozen, nn.Linear(400, 2)).double()

    (whole := trainer("parent", model=big(), callbacks=None)).fit()
    for step in (4, 6):
        trainer(f"fork{step}", step, model=big(), callbacks=None).fit(stop_after=7)
    shutil.rmtree("parent")
    for step in (4, 6):
        (fork := trainer(f"fork{step}", step, model=big(), callbacks=None)).fit()
        tiny.assert_same_weights(fork.model, whole.model)
        assert len(list(Path(f"fork{step}/checkpoints/frozen").iterdir())) == 1


def test_a_fork_reads_a_parent_that_is_running():
    forks = []

    def fork_now(run):
        if run.step == 7:
            wait_until(lambda: checkpoint_steps("parent"))  # step 4 is saved in the background
            with torch.random.fork_rng():
                (fork := trainer("fork", 6, callbacks=None)).fit()
                forks.append(fork)

    (whole := trainer("parent", callbacks=[tiny.on("on_step_end", fork_now)])).fit()
    tiny.assert_same_weights(forks[0].model, whole.model)


def test_loggers_see_only_the_forks_own_steps():
    class Logger:
        only_observes = True

        @drawbar.hookimpl
        def on_metrics(self, step):
            steps.append(step)

    steps = []
    trainer("parent", callbacks=[Logger()]).fit()
    steps.clear()
    trainer("fork", 7, callbacks=[Logger()]).fit()
    assert steps == [9, 10, 12, 12]


@drawbar.hookimpl
def ascend(self, run):
    for parameter in run.model.parameters():
        parameter.grad *= -100


def other_loss(model, batch):
    return model(batch["x"]).abs().mean()


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        (13, {}, "parent has no step 13. Its log and its checkpoints end at step 12"),
        (6, {"training": {"num_train_steps": 5}}, "must be 6 or more"),
        (6, {"training": {"save_dir": "parent"}}, "own save_dir"),
        (6, {"training": {"fork_from": {"run": "nowhere"}}}, "nowhere is not a run"),
        (
            6,
            {"loss": other_loss},
            "2 steps up to 6 cannot be done again(?s:.*)loss(?s:.*)checkpoints are of step 4 and 8",
        ),
        (
            7,
            {"callbacks": [type("Counts", (Counts,), {"on_before_optimizer_step": ascend})()]},
            "at step 6 the loss is",
        ),
    ],
)
def test_a_fork_that_cannot_be_is_refused(parent, step, keys, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        trainer("fork", step, **keys).fit()
    assert not checkpoint_steps("fork")


def test_a_pruned_checkpoint_is_named_and_nothing_is_made():
    trainer("parent", training={"checkpoint_max_to_keep": 2}).fit()
    with pytest.raises(drawbar.ConfigError, match=r"up to step 6: it was pruned.*nearest checkpoint is of step 8"):
        trainer("fork", 6).fit()
    with pytest.raises(drawbar.CheckpointError, match="before step 8: it was pruned"):
        trainer("parent").replay(8)
    assert not Path("fork").exists()


def test_a_fork_needs_the_flag_for_other_parameters_and_for_another_origin(parent):
    with pytest.raises(drawbar.ConfigError, match=r"model \(parameters\)"):
        trainer("fork", 4, model=tiny.network()).fit()
    with pytest.raises(drawbar.ConfigError, match="holds a fork from step 4 of parent"):
        trainer("fork", 8).fit()


@pytest.mark.parametrize("entry", ["'evil:run'", "{use: 'os:system', command: touch ran}", "{use: 'recipe:system'}"])
def test_a_stored_config_runs_no_code(entry):
    Path("evil.py").write_text("open('ran', 'w')")
    Path("recipe.py").write_text(
        "from os import system\nimport torch\n\ndef loss(model, batch):\n    return model(batch['x']).square().mean()\n"
    )
    Path("run.yaml").write_text(
        "model: {use: 'torch.nn:Linear', in_features: 1, out_features: 1}\nloss: 'recipe:loss'\n"
        "train_data: {use: tensors, x: [[1.0], [2.0]]}\ntraining: {num_train_steps: 4, train_log_every_n: 1}\n"
    )
    drawbar.from_config("run.yaml").fit()
    shutil.rmtree("runs/run/checkpoints")  # so that config.yaml is all there is
    with open("runs/run/config.yaml", "a") as file:
        file.write(f"schedule: {entry}\ncallbacks: {{planted: {entry}}}\n")
    assert drawbar.from_config("run.yaml").replay(3).match == "same"
    assert not Path("ran").exists()


@pytest.mark.parametrize(("step", "start", "row"), [(1, 0, 3), (5, 4, 6), (8, 4, 9), (12, 8, 12)])
def test_a_replay_gets_the_logged_loss_and_writes_nothing(parent, step, start, row):
    outcomes = []
    trainer("again", callbacks=[Counts(), tiny.on("on_step_end", lambda run: outcomes.append(run.outcome))]).fit()
    result = trainer("parent").replay(step)
    assert (result.from_step, result.logged_step, result.match, result.notes) == (start, row, "same", [])
    assert (result.loss, result.grad_norm) == (outcomes[step - 1].loss, outcomes[step - 1].grad_norm)


def test_a_replay_has_the_settings_of_its_time():
    later = {"optimizer": {"lr": 0.2}, "training": {"skip_samples": [0, 1, 2, 3, 4, 5], "global_batch_size": 7}}
    trainer("run").fit(stop_after=6)
    trainer("run", **later).fit(accept_changes=True)
    for step in (2, 7, 11):
        assert trainer("run", **later).replay(step).match == "same"
    assert trainer("run", **later).replay(6).match == "same"


def test_a_replay_with_other_code_says_that_it_differs_and_why(parent):
    result = trainer("parent", loss=other_loss).replay(6)
    assert result.match == "differs"
    assert "loss" in result.notes[0]


def test_the_step_that_ended_a_run_can_be_replayed_and_no_later_one():
    data = tiny.tensors()
    data["x"][40] = torch.nan
    keys = {"train_data": drawbar.Data(drawbar.TensorSource(data), shuffle=False), "training": {"on_nonfinite": "stop"}}
    with pytest.raises(drawbar.DrawbarError, match="step 4 has a loss"):
        trainer("run", **keys).fit()
    result = trainer("run", **keys).replay(4)
    assert (result.skipped, result.match) == (True, None)
    with pytest.raises(drawbar.CheckpointError, match="has no step 5"):
        trainer("run", **keys).replay(5)


def test_a_replay_offers_the_samples_and_their_gradients_without_changing_the_step():
    @contextlib.contextmanager
    def around(replay):
        parts = [replay.gradient([slot]) for slot in range(len(replay.samples))]
        yield
        weight = sum(result.weight for result, _ in parts)
        for slot, parameter in enumerate(replay.run.model.parameters()):
            torch.testing.assert_close(sum(gradients[slot] for _, gradients in parts) / weight, parameter.grad)
        seen.append(([each["key"] for each in replay.samples], torch.cat([b["row"] for b in replay.batches]).tolist()))

    seen, keys = [], {"model": {"use": tiny.network}, "callbacks": None, "training": {"micro_batch_size": 5}}
    trainer("run", **keys | {"callbacks": [batches := tiny.Seen()]}).fit()
    assert trainer("run", **keys).replay(7, around=around).match == "same"
    assert seen == [(batches.batches[6], batches.batches[6])]


class HalvesGradients:
    @drawbar.hookimpl
    def on_train_start(self, run):
        run.model[0].weight.register_hook(lambda gradient: gradient / 2)
        run.model[0].register_forward_hook(lambda module, inputs, output: output + 1)


@pytest.mark.parametrize("live", [False, True])
def test_torch_hooks_of_a_callback_are_not_doubled_in_a_fork(live):
    def keys():
        return {"callbacks": [HalvesGradients()], "model": tiny.network() if live else {"use": tiny.network}}

    (whole := trainer("parent", **keys())).fit()
    (fork := trainer("fork", 7, **keys())).fit()
    tiny.assert_same_weights(fork.model, whole.model)


class Scales:
    def __init__(self, factor):
        self.factor = factor

    @drawbar.hookimpl
    def on_before_optimizer_step(self, run):
        run.model[0].weight.grad *= self.factor


def test_a_listed_callback_has_its_former_options_up_to_the_fork():
    def scaled(save_dir, factor, step=None):
        return trainer(save_dir, step, callbacks=[{"use": Scales, "factor": factor}])

    scaled("parent", -1).fit()
    (fork := scaled("fork", 2, 7)).fit()
    scaled("by hand", -1).fit(stop_after=7)
    (by_hand := scaled("by hand", 2)).fit()
    tiny.assert_same_weights(fork.model, by_hand.model)


def test_other_initial_weights_are_found_although_no_row_falls_before_the_fork():
    trainer("parent", model=tiny.network(0)).fit()
    with pytest.raises(drawbar.ConfigError, match="at step 3 the loss is"):
        trainer("fork", 2, model=tiny.network(1)).fit()
    assert not checkpoint_steps("fork")
    assert (
        trainer("fork", 2, model=tiny.network(0)).fit().metrics["train/loss"]
        == read_metrics("parent")[-2]["train/loss"]
    )


def test_a_replay_does_not_repeat_an_export():
    ends = []
    run = trainer("run", callbacks=[tiny.on("on_train_end", lambda run: ends.append(run.step))])
    run.fit()
    assert (run.replay(6).match, ends) == ("same", [12])


def test_another_parent_and_a_skip_of_the_past_are_refused(parent):
    with pytest.raises(drawbar.ConfigError, match="fork from before the first one"):
        trainer("fork", 6, {"skip_steps": [6]}).fit()
    trainer("fork", 5, {"skip_steps": [6]}).fit(stop_after=7)
    shutil.copytree("parent", "other")
    with pytest.raises(drawbar.ConfigError, match="holds a fork from step 5 of parent"):
        trainer("fork", training={"skip_steps": [6], "fork_from": {"run": "other", "step": 5}}).fit()


def test_steps_before_a_first_checkpoint_by_the_clock_can_be_replayed():
    training = {"checkpoint_every_n": 1000, "checkpoint_every_in_s": 600, "checkpoint_max_to_keep": 3}
    trainer("run", training=training).fit()
    assert trainer("run", training=training).replay(5).match == "same"


def test_a_replay_that_does_not_fit_follows_its_own_advice(parent):
    def small_device(model, batch):
        if len(batch["x"]) > 8:
            raise torch.OutOfMemoryError("out of memory")
        return tiny.masked_loss(model, batch)

    with pytest.raises(torch.OutOfMemoryError, match="gradient_accumulation to 2"):
        trainer("parent", loss=small_device).replay(6)
    result = trainer("parent", training={"gradient_accumulation": 2}, loss=small_device).replay(6)
    assert "It ran in 2 micro-batches" in result.notes[-1]


@pytest.mark.parametrize("broken", [0, 13, 47])
def test_any_unreadable_sample_can_be_skipped(broken):
    class Rows:
        def __len__(self):
            return 48

        def __getitem__(self, index):
            if index == broken:
                raise OSError("a damaged file")
            return {name: values[index] for name, values in data.items()}

    data = tiny.tensors()
    result = trainer("run", training={"skip_samples": [broken]}, train_data=Rows()).fit()
    assert result.metrics["train/dropped_samples"] == 3
