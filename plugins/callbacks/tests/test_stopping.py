import math
from types import SimpleNamespace

import pytest

import drawbar
import tiny
from drawbar_callbacks import stopping
from harness import assert_same_run


def fit(scores, options=None, stop_after=None, steps=None, **more):
    """One evaluation a step, with the given scores."""
    now = {}
    callbacks = {
        "early_stop": {"metric": "eval/dev/score", "patience": 2} | (options or {}),
        "clock": tiny.on("on_step_end", lambda run: now.update(step=run.step)),
    }
    sets = {"other": {"evaluate": lambda model: {"score": 0}}}
    sets["dev"] = {"evaluate": lambda model: {"score": scores[now["step"] - 1]} | more.get(f"at{now['step']}", {})}
    training = {"save_dir": "run", "eval_every_n": 1, "train_log_every_n": 1}
    result = tiny.trainer(steps or len(scores), training, callbacks=callbacks, validation_data=sets).fit(
        stop_after=stop_after
    )
    return result.step, result.finished


@pytest.mark.parametrize(
    ("scores", "options", "last_step"),
    [
        ([5, 4, 4, 3, 3, 9, 1, 1], {}, 6),
        ([5, 4, 3, 2, 1], {}, 5),
        ([1, 2, 2, 1, 3, 3], {"mode": "max"}, 4),
        ([5, 4.7, 4.4, 4.3, 4.2, 1], {"min_delta": 0.5}, 5),
        ([math.nan, 5, math.nan, -math.inf, 1], {}, 4),
        ([math.nan] * 4, {}, 2),
    ],
)
def test_early_stop(scores, options, last_step):
    assert fit(scores, options) == (last_step, True)


def test_patience_lasts_over_a_resume_and_is_renewed_by_a_new_budget():
    scores = [5, 4, 6, 6, 6, 6, 6, 6, 6]
    assert fit(scores, stop_after=3) == (3, False)
    assert fit(scores) == fit(scores) == (4, True)
    assert fit(scores, steps=8) == (6, True)


def test_the_best_of_another_metric_or_mode_is_discarded():
    fit([9, 8, 9], stop_after=2, steps=9)
    assert fit([9, 8, 1, 2, 3, 3, 3, 3, 3], {"mode": "max"}) == (7, True)


def test_an_evaluation_that_ran_out_of_time_does_not_count():
    assert fit([5, 1, 4, 6, 6, 6], at2={"incomplete": 1}) == (5, True)


def test_a_misspelt_metric_is_found_after_the_first_row(caplog):
    with pytest.raises(drawbar.ConfigError, match=r"early_stop.metric: .*Did you mean 'eval/dev/score'"):
        fit([1, 2], {"metric": "eval/deb/score"})
    with pytest.raises(drawbar.ConfigError, match="there is no validation_data"):
        tiny.trainer(callbacks={"early_stop": {"metric": "eval/dev/loss"}}).fit()
    fit([1, 2, 3], {"metric": "train/los"})
    assert caplog.text.count("not logged so far. Did you mean 'train/loss'") == 1


def test_the_time_limit_of_a_job_pauses_the_run_and_changes_nothing(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stopping, "time", clock)

    def pass_time(seconds):
        clock.now += seconds

    callbacks = {
        "building": tiny.on("on_model_built", lambda: pass_time(25)),
        "stepping": tiny.on("on_step_start", lambda: pass_time(10)),
        "time_limit": {"limit_in_s": 60},
    }
    results = [tiny.trainer(10, {"save_dir": "run"}, callbacks=callbacks).fit() for _ in range(3)]
    assert [(result.step, result.finished) for result in results] == [(4, False), (8, False), (10, True)]
    tiny.trainer(10, {"save_dir": "whole"}).fit()
    assert_same_run("run", "whole")


def test_a_limit_over_restarts_finishes_the_run():
    def fit(limit, **arguments):
        note = tiny.on("on_step_end", lambda run: elapsed.append(run.timings.elapsed))
        callbacks = {"time_limit": {"limit_in_s": limit, "over_restarts": True}, "note": note}
        return tiny.trainer(10**5, {"save_dir": "run"}, callbacks=callbacks).fit(**arguments)

    elapsed = []
    fit(1e6, stop_after=30)
    result = fit(limit := elapsed[-1] * 1.2)
    assert result.finished
    assert elapsed[-2] < limit <= elapsed[-1]
    assert fit(limit).step == result.step == len(elapsed)


@pytest.mark.parametrize(("seed", "last_step"), [(1, 4), (2, 6)])
def test_a_changed_validation_set_does_not_inherit_the_best_score(seed, last_step):
    def fit_on(seed, stop_after=None):
        keys = {"validation_data": drawbar.TensorSource(tiny.tensors(seed=seed)), "optimizer": {"use": "sgd", "lr": 0}}
        callbacks = {"early_stop": {"metric": "eval/main/loss", "min_delta": 100}}
        trainer = tiny.trainer(9, {"save_dir": "run", "eval_every_n": 1}, callbacks=callbacks, **keys)
        return trainer.fit(stop_after=stop_after).step

    fit_on(1, stop_after=2)
    assert fit_on(seed) == last_step


@pytest.mark.parametrize("interval", [{"eval_every_n": 2}, {"eval_every_n_epochs": 1, "global_batch_size": 24}])
def test_the_last_evaluation_of_a_smaller_budget_uses_no_patience(interval):
    keys = {"validation_data": {"dev": {"evaluate": lambda model: {"score": 1}}}}
    keys["callbacks"] = {"early_stop": {"metric": "eval/dev/score", "patience": 2}}
    steps = [tiny.trainer(budget, {"save_dir": "run", **interval}, **keys).fit().step for budget in (3, 9)]
    assert steps == [3, 6]
