"""What the tests of the callbacks on several ranks add to `rank_recipe`."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import drawbar
import rank_recipe
import tiny


def slow_on_rank_1(sample):
    time.sleep(0.05 * (os.environ["RANK"] == "1"))
    return sample


def eventful(model, batch, context):
    """Step 3 is not finite on the rank that has its first sample, and step 11 has a spike."""
    result = rank_recipe.rarely(model, batch)
    factor = {3: float("nan") if os.environ.get("RANK", "0") == "0" else 1, 11: 1000}.get(context.step + 1, 1)
    return drawbar.LossResult(total=result.total * factor, weight=result.weight)


class StepLog:
    """Records what each rank saw of each step."""

    @drawbar.hookimpl
    def on_step_end(self, run):
        entry = {"rank": run.rank, "source": run.source, "keys": run.sample_keys, "timings": run.timings._asdict()}
        with open(f"step_log.{run.rank}", "a") as file:
            print(json.dumps([run.step, entry]), file=file)


def step_log():
    """For each step, its ranks' entries."""
    steps = defaultdict(list)
    for path in sorted(Path().glob("step_log.*")):
        for step, entry in map(json.loads, path.read_text().splitlines()):
            steps[step].append(entry)
    return dict(sorted(steps.items()))


class Sampling:
    """Runs the averaged model between steps."""

    @drawbar.hookimpl
    def on_step_end(self, run):
        with run.weights("ema"), run.evaluating():
            run.record("sampled", run.call(lambda model, x: model(x), rank_recipe.table(3)["x"]).sum())


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()


class AveragedMean:
    """Records the live and the averaged running mean of `normed` on each rank."""

    @drawbar.hookimpl
    def on_step_end(self, run):
        live = run.model[1].running_mean.tolist()
        with run.weights("ema"), open(f"means.{run.rank}", "a") as file:
            print(json.dumps([live, run.model[1].running_mean.tolist()]), file=file)


def rows():
    return drawbar.TensorSource(tiny.tensors())
