"""`skip_steps`, `skip_samples`, skips that a hook asks for, the batch ramp, and saving by the clock."""

import json
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import drawbar
import tiny
from drawbar.config.steps import BatchSizes, StepSet
from drawbar.data.plan import Cursor, Planner
from drawbar.data.source import BoundSource
from drawbar.jobs.samples import samples_of, steps_of
from harness import checkpoint_steps, read_metrics

quick = settings(max_examples=50, deadline=None, derandomize=True)
ramps = st.dictionaries(st.integers(1, 12), st.integers(1, 9), max_size=3).map(lambda later: {0: 4} | later)


class Rows:
    """The rows of `tiny.tensors`, of which the `broken` ones cannot be read."""

    fingerprint = "rows"

    def __init__(self, broken=(), own_keys=False):
        self.data, self.broken, self.own_keys = tiny.tensors(), broken, own_keys

    def __len__(self):
        return 48

    def __getitem__(self, index):
        assert index not in self.broken
        return {name: each[index] for name, each in self.data.items()} | (
            {"__key__": f"r{index}"} if self.own_keys else {}
        )


class NamedRows(Rows):
    def sample_key(self, index):
        return f"r{index}"


def batches_of(steps=8, training=None, **keys):
    (trainer := tiny.trainer(steps, training, callbacks=[seen := tiny.Seen()], **keys)).fit()
    return seen.batches, trainer


@pytest.mark.parametrize("workers", [0, 1])
def test_skipped_steps_are_not_read_and_the_others_keep_their_samples_and_rates(workers):
    plain, _ = batches_of(4)
    training = {"skip_steps": ["2-3"], "num_workers": workers, "save_dir": "run", "on_nonfinite": "stop"}
    batches, trainer = batches_of(4, training, train_data=Rows(broken=plain[1]), schedule="linear")
    assert batches == [plain[0], [], [], plain[3]]
    optimizer = torch.optim.AdamW((reference := tiny.network()).parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [1, 0.25, 0].__getitem__)
    tiny.plain_loop(reference, optimizer, [plain[0], plain[3]], scheduler=scheduler)
    tiny.assert_same_weights(trainer.model, reference, 1e-12)
    assert read_metrics("run")[-1]["train/skipped_steps"] == 2


def test_a_long_range_of_skipped_steps_does_not_stop_the_run():
    assert tiny.trainer(30, {"skip_steps": ["1-25"]}).fit().metrics["train/skipped_steps"] == 25


@pytest.mark.parametrize(
    ("source", "key"),
    [(Rows([5]), 5), (drawbar.TensorSource(tiny.tensors()), "5"), (NamedRows([5]), "r5"), (Rows(own_keys=True), "r5")],
)
def test_a_skipped_sample_is_dropped_and_no_other_moves(source, key):
    plain, _ = batches_of()
    rest = [[row for row in rows if row != 5] for rows in plain]
    training = {"skip_samples": [key], "gradient_accumulation": 2, "save_dir": "run"}
    batches, trainer = batches_of(8, training, train_data=source)
    assert [[int(str(each).lstrip("r")) for each in rows] for rows in batches] == rest
    tiny.plain_loop(reference := tiny.network(), torch.optim.AdamW(reference.parameters()), rest)
    tiny.assert_same_weights(trainer.model, reference, 1e-12)
    assert read_metrics("run")[-1]["train/dropped_samples"] == 2
    listed = list(steps_of(trainer._assembly, str(key)))
    assert [row["step"] for row in listed] == [step for step, rows in enumerate(plain, 1) if 5 in rows]
    assert all(row["skipped"] and row["index"] == 5 for row in listed)


def test_skips_may_be_added_for_steps_to_come_but_not_for_those_done():
    skips = {"skip_steps": [6], "skip_samples": [batches_of()[0][2][0]]}
    _, whole = batches_of(8, skips)
    tiny.trainer(8, {"save_dir": "run"}).fit(stop_after=2)
    with pytest.raises(drawbar.ConfigError, match=r"skip_steps \(of the steps done\): \[\] -> \[2\]"):
        tiny.trainer(8, {"save_dir": "run", "skip_steps": ["2-6"]}).fit()
    _, added = batches_of(8, {"save_dir": "run", **skips})
    tiny.assert_same_weights(added.model, whole.model)
    noted = [json.loads(line) for line in Path("run/changes.jsonl").read_text().splitlines()]
    assert [(row["step"], row["key"]) for row in noted] == [(3, "training.skip_steps"), (3, "training.skip_samples")]
    with pytest.raises(drawbar.ConfigError, match="the run finished"):
        tiny.trainer(8, {"save_dir": "run", **skips, "skip_samples": [47]}).fit()


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"skip_steps": ["7-3"]}, "skip_steps: expected a step"),
        ({"skip_steps": [0]}, "skip_steps: expected a step"),
        ({"skip_samples": [48]}, "no sample of main has the key '48'"),
        ({"skip_samples": {"mian": [1]}}, "Did you mean 'main'"),
        ({"global_batch_size": {5: 8}}, "must begin at 0"),
        ({"global_batch_size": {0: 8, 2: 0}}, "greater than 0"),
    ],
)
def test_bad_values_are_refused(training, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        tiny.trainer(2, training).fit()


class Alternate:
    def bind(self, sizes, seed):
        self.names = list(sizes)

    def choose(self, step, size, carry):
        return drawbar.MixerChoice(self.names[step % 2])


def test_an_index_that_two_sources_have_is_ambiguous():
    with pytest.raises(drawbar.ConfigError, match=r"both a and b have a sample 3\. Name the source"):
        tiny.trainer(2, {"skip_samples": [3]}, train_data={"a": Rows(), "b": Rows()}, mixer=Alternate()).fit()


@quick
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 4))), st.integers(0, 25))
def test_a_step_set_holds_its_ranges(ranges, until):
    steps, expected = StepSet(f"{a}-{a + n}" for a, n in ranges), {a + i for a, n in ranges for i in range(n + 1)}
    assert {step for step in range(30) if step in steps} == expected
    assert steps.up_to(until) == StepSet(step for step in expected if step <= until).up_to()


def test_a_hook_may_skip_an_update_without_stopping_the_run():
    def judge(run, groups, loss, grad_norm):
        seen.append((groups, loss, grad_norm))
        if run.step:
            run.request_skip()

    seen, outcomes = [], []
    callbacks = [tiny.on("on_gradient_norm", judge), tiny.on("on_step_end", lambda run: outcomes.append(run.outcome))]
    (trainer := tiny.trainer(14, {"on_nonfinite": "stop"}, callbacks=callbacks)).fit()
    (one_step := tiny.trainer(1)).fit()
    tiny.assert_same_weights(trainer.model, one_step.model)
    assert seen == [(("default",), each.loss, each.grad_norm) for each in outcomes]
    assert [each.skipped for each in outcomes] == [False] + [True] * 13


def test_a_ramp_takes_the_same_order_in_steps_of_its_sizes_and_resumes():
    plain, _ = batches_of(4)
    training = {"global_batch_size": {0: 4, 3: 10}, "num_train_steps": None, "num_epochs": 1}
    validation, sizes = drawbar.TensorSource(tiny.tensors(20)), []
    batches, whole = batches_of(training=training)
    assert list(map(len, batches)) == [4, 4, 4, 10, 10, 10, 10]
    assert [row for rows in batches for row in rows][:48] == [row for rows in plain for row in rows]
    assert [row["index"] for row in samples_of(whole._assembly, 5)] == batches[4]
    tiny.trainer(training=training | {"save_dir": "run"}).fit(stop_after=2)
    watch = tiny.on("on_eval_batch", lambda batch: sizes.append(len(batch["x"])))
    (rest := tiny.trainer(training=training | {"save_dir": "run"}, validation_data=validation, callbacks=[watch])).fit()
    tiny.assert_same_weights(rest.model, whole.model)
    assert sizes == [10, 10]


@quick
@given(ramps, st.integers(0, 20), st.booleans())
def test_a_steps_place_is_that_of_planning_every_step(ramp, step, mixed):
    data = {"a": drawbar.Data(range(30)), "b": drawbar.Data(range(7), global_batch_size=3)}
    sources = {name: BoundSource(name, name, data[name], 0, True) for name in ("ab" if mixed else "a")}
    (mixer := Alternate()).bind(sources, 0)
    planner, cursor = Planner(sources, mixer if mixed else None, ramp), Cursor(0, {})
    for _ in range(step):
        cursor = planner.plan(cursor)[1]
    assert planner.advance(Cursor(0, {}), step).consumed == cursor.consumed
    assert mixed or not step or BatchSizes(ramp).step_reaching(0, cursor.consumed["a"] - 0.5) == step


def test_a_far_step_of_a_ramp_is_found_at_once():
    planner = Planner({"a": BoundSource("a", "a", drawbar.Data(range(30)), 0, True)}, None, {0: 2, 10: 5})
    assert planner.advance(Cursor(0, {}), 10**12).consumed == {"a": 20 + 5 * (10**12 - 10)}


def test_a_ramp_is_refused_where_it_would_have_no_effect():
    with pytest.raises(drawbar.ConfigError, match="every source sets its own size"):
        tiny.trainer(2, {"global_batch_size": {0: 2, 1: 4}}, train_data=drawbar.Data(Rows(), global_batch_size=3)).fit()


def test_the_clock_adds_checkpoints_and_changes_no_bit(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("drawbar.train.checkpoint_manager.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def ten_seconds():
        while any(each.name == "drawbar-save" for each in threading.enumerate()):
            time.sleep(0.01)
        now[0] += 10

    training = {"checkpoint_every_in_s": 25, "save_dir": "run"}
    (timed := tiny.trainer(8, training, callbacks=[tiny.on("on_step_end", ten_seconds)])).fit()
    (plain := tiny.trainer(8)).fit()
    assert checkpoint_steps("run") == [3, 6, 8]
    tiny.assert_same_weights(timed.model, plain.model)
