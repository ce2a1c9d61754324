"""Intervals in epochs, `on_epoch_end`, and a batch size for each source."""

from contextlib import closing

import pytest

import drawbar
import tiny
from drawbar.jobs.samples import samples_of
from harness import checkpoint_steps, read_metrics

ROWS = drawbar.TensorSource(tiny.tensors(10))


class Events:
    def __init__(self):
        self.epochs, self.evaluations = [], []

    @drawbar.hookimpl
    def on_epoch_end(self, run, epoch):
        self.epochs.append((run.step, epoch))

    @drawbar.hookimpl
    def on_eval(self, run):
        self.evaluations.append((run.step, run.is_eval_step))


class Alternating:
    def __init__(self, within_a_step=False):
        self.within_a_step = within_a_step

    def bind(self, sizes, seed):
        pass

    def choose(self, step, size, carry):
        return drawbar.MixerChoice(["a", "b"] * (size // 2) if self.within_a_step else "ab"[step % 3 == 0])


def trainer(events, steps=11, data=ROWS, **training):
    settings = {"global_batch_size": 4, "save_dir": "run", **training}
    return tiny.trainer(steps, settings, train_data=data, validation_data=ROWS, callbacks=[events])


@pytest.mark.parametrize("stops", [[], [3, 4, 5]])
def test_each_comes_once_at_the_step_in_which_the_epoch_ends(stops):
    events = Events()
    for stop in [*stops, None]:
        trainer(events, eval_every_n_epochs=1, checkpoint_every_n_epochs=2).fit(stop_after=stop)
    assert events.epochs == [(3, 1), (5, 2), (8, 3), (10, 4)]
    assert events.evaluations == [(3, True), (5, True), (8, True), (10, True), (11, False)]
    assert checkpoint_steps("run") == sorted({5, 10, 11, *stops})


def test_an_evaluation_that_failed_at_the_end_of_an_epoch_is_made_up_for():
    def loss(model, batch):
        if not model.training and failing:
            raise MemoryError
        return tiny.masked_loss(model, batch)

    events, settings = Events(), {"global_batch_size": 4, "save_dir": "run", "eval_every_n_epochs": 1}
    keys = {"loss": loss, "train_data": ROWS, "validation_data": ROWS, "callbacks": [events]}
    failing = True
    with pytest.raises(MemoryError):
        tiny.trainer(4, settings, **keys).fit()
    failing = False
    tiny.trainer(4, settings, **keys).fit()
    assert (events.epochs, events.evaluations) == ([(3, 1)], [(3, True), (4, False)])


def test_several_epochs_may_end_in_one_step():
    trainer(events := Events(), steps=2, global_batch_size=25).fit()
    assert events.epochs == [(1, 1), (1, 2), (2, 3), (2, 4), (2, 5)]


def test_the_epochs_are_those_of_the_sampler_and_both_intervals_apply():
    data = drawbar.Data(ROWS, sampler=[[1], [2, 3]])
    trainer(events := Events(), steps=8, data=data, eval_every_n_epochs=2, eval_every_n=3).fit()
    assert events.epochs == [(2, 1), (4, 2), (6, 3), (8, 4)]
    assert [step for step, _ in events.evaluations] == [3, 4, 6, 8]


def test_an_interval_in_epochs_replaces_the_default_in_steps():
    training = drawbar.TrainingConfig(eval_every_n_epochs=1)
    assert (training.eval_every_n, training.checkpoint_every_n) == (None, 1000)


@pytest.mark.parametrize("key", ["eval_every_n_epochs", "checkpoint_every_n_epochs"])
def test_several_sources_have_no_common_epoch(key):
    with pytest.raises(drawbar.ConfigError, match=f"training.{key}: needs a single source"):
        tiny.trainer(training={key: 1}, train_data={"a": ROWS, "b": ROWS}, mixer=Alternating()).fit()


def test_no_epoch_ends_once_a_second_source_is_accepted(caplog):
    trainer(events := Events()).fit(stop_after=3)
    keys = {"train_data": {"a": ROWS, "b": ROWS}, "mixer": Alternating(), "callbacks": [events]}
    tiny.trainer(6, {"save_dir": "run"}, **keys).fit(accept_changes=True)
    assert events.epochs == [(3, 1)]
    assert "on_epoch_end will not be called" in caplog.text


def test_an_unmarked_method_of_the_name_is_legal_and_not_called():
    class Source(drawbar.TensorSource):
        def on_epoch_end(self):
            raise AssertionError

    class Callback(tiny.Seen):
        on_epoch_end = Source.on_epoch_end

    assert trainer(Callback(), data=Source(tiny.tensors(10))).fit().finished


def mixed(seen, size=7, **keys):
    data = {"a": ROWS, "b": drawbar.Data(ROWS, global_batch_size=size)}
    settings = {"global_batch_size": 2, "save_dir": "run"}
    return tiny.trainer(6, settings, **{"train_data": data, "mixer": Alternating(), "callbacks": [seen]} | keys)


def test_each_source_has_its_own_batch_size():
    seen = tiny.Seen()
    with closing(mixed(seen)._assembly) as assembly:
        listed = [row["index"] for row in samples_of(assembly, 6)]
    mixed(seen).fit(stop_after=4)
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.b\.global_batch_size: 7 -> 8"):
        mixed(seen, size=8).fit()
    mixed(seen).fit()
    assert list(map(len, seen.batches)) == [2, 2, 7, 2, 2, 7]
    assert sorted(seen.batches[2] + seen.batches[5][:3]) == list(range(10))
    assert listed == seen.batches[5]
    last = read_metrics("run")[-1]
    assert [last[f"train/source/{name}/{key}"] for name in "ab" for key in ("steps", "samples")] == [4, 8, 2, 14]


def test_a_mixer_that_mixes_within_a_step_refuses_it():
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.b\.global_batch_size: .*Alternating mixes sources"):
        mixed(tiny.Seen(), mixer=Alternating(within_a_step=True)).fit()


def test_num_epochs_and_validation_follow_the_size_of_a_source(capsys):
    sizes = []
    watch = tiny.on("on_eval_batch", lambda batch: sizes.append(len(batch["x"])))
    train, dev = (drawbar.Data(ROWS, global_batch_size=size) for size in (3, 4))
    result = tiny.trainer(None, {"num_epochs": 2}, train_data=train, validation_data=dev, callbacks=[watch]).fit()
    assert (result.step, sizes) == (7, [4, 4, 2])
    assert "7 steps of 3 samples" in capsys.readouterr().out
