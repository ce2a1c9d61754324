"""Finds a loss, or a metric of it, that would depend on accumulation and the number of ranks."""

from __future__ import annotations

import math

import torch

from drawbar.base import rng
from drawbar.base.codec import to_bytes
from drawbar.data.plan import Cursor, Samples
from drawbar.train.accumulator import MetricAccumulator
from drawbar.train.loop import Loop
from drawbar.train.model_runner import MAIN_LOSS
from drawbar.train.run import Job

LOSS_ADVICE = (
    "The result would depend on accumulation and the number of ranks. Return LossResult(total=the sum, weight=what it "
    "sums over), or set `couples_samples = True` on a loss that compares samples. If it is meant to work on "
    "each micro-batch alone, as mixup is, set `per_micro_batch = True` on it."
)
_METRIC_ADVICE = "It would be logged wrong. Give a sum over the loss's weight, or a (sum, weight) pair, and not a mean."


def compare_split(loop: Loop, path: str = MAIN_LOSS) -> tuple[str, list[str]]:
    """Whether a micro-batch has the same metrics whole and in two uneven parts, and a message for each that differs."""
    job, planner = loop.job, loop.loader.planner
    if getattr(job.runner.losses[path], "couples_samples", False):
        return "no, and it says so: it couples samples", []
    if getattr(job.runner.losses[path], "per_micro_batch", False):
        return "no, and it says so: it works per micro-batch", []
    planned = planner.plan(Cursor(0, {}))
    size = -(-len(planned[0] if planned else ()) // job.config.training.gradient_accumulation)
    size = min(size, job.config.training.micro_batch_size or size)
    if planned is None or size < 2:
        return "not checked: a micro-batch has one sample", []
    if any(source.iterable for source in planner.sources.values()):
        return "not checked: the source is iterable", []
    samples, cut = planned[0].select(slice(size)), max(size // 3, 1)
    generators = rng.TrainingRNG(job.runner.mesh.device, int)
    with job.runner.evaluating(0):
        before = to_bytes(generators.rank_state_dict())
        whole = means_of(job, [samples], path)
        if to_bytes(generators.rank_state_dict()) != before:
            return "not checked: the loss draws random numbers", []
        split = means_of(job, [samples.select(slice(cut)), samples.select(slice(cut, None))], path)
    if math.isnan(whole.get("loss", math.nan)):
        return "not checked: the loss is undefined on the first batch", []
    narrow = job.config.precision is not None or any(each.element_size() < 4 for each in loop.optimizers.parameters)
    problems = []
    for name, value in whole.items():
        other = split.get(name, math.nan)
        if not math.isnan(value) and not math.isclose(value, other, rel_tol=2e-2 if narrow else 1e-4, abs_tol=1e-7):
            what, advice = (path, LOSS_ADVICE) if name == "loss" else (f"metric '{name}' of the {path}", _METRIC_ADVICE)
            values = f"{value:.6g} whole, {other:.6g} in two parts"
            problems.append(f"The {what} does not add up over a split batch: {values}. {advice}")
    return "NO: see the warning" if problems else "yes", problems


def means_of(job: Job, parts: list[Samples], path: str = MAIN_LOSS) -> dict[str, float]:
    sums, fetcher = MetricAccumulator(), job.fetcher
    for samples in parts:
        if (part := fetcher.workers.submit("read", samples)()).size:
            source = fetcher.sources[samples.paths].name if isinstance(samples.paths, str) else None
            with torch.enable_grad(), job.runner.without_backward():  # a gradient penalty needs gradients
                sums.add_result("", job.runner.run_loss(path, fetcher.on_device(part), part.size, 0, False, source)[1])
            job.runner.abandon_backward()
    return sums.compute(lambda own: [own])
