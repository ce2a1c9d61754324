"""Fine-tunes language models with LoRA, beside a hand-written loop, transformers' Trainer and TRL."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks import lm_loops, lm_tasks
from benchmarks.lm_tasks import LMTask, Loop
from benchmarks.measuring import Bench, Row, in_new_process


def compare(bench: Bench, name: str, task: LMTask, peers: Mapping[str, Loop], rounds: int) -> Iterator[Row]:
    loops = {"Drawbar": lm_loops.with_drawbar, **peers}
    if bench.offline and not importlib.util.find_spec("trl"):
        loops = {each: loop for each, loop in loops.items() if not each.startswith("TRL")}
    apart = in_new_process if bench.device == "cpu" else operator.call  # a GPU's peak can be reset
    contenders = {each: partial(apart, lm_tasks.measure, task, loop) for each, loop in loops.items()}
    outcomes = bench.take_turns(contenders, rounds, warm_up=0)
    ours = outcomes.pop("Drawbar")
    for what, field, unit in (("pairs" if name == "DPO" else "targets", "speed", "/s"), ("peak memory", "memory", "B")):
        for peer, theirs in outcomes.items():
            sides = ([getattr(each, field) for each in side] for side in (ours, theirs))
            yield Row(f"{name}: {what} / {peer}", *sides, unit)


def rows(bench: Bench, rounds: int = 3) -> Iterator[Row]:
    peers: dict[str, Loop] = {
        "Trainer, grouped": partial(lm_loops.with_trainer, grouped=True),
        "TRL, grouped": lm_loops.with_trl,
        "TRL, packed": partial(lm_loops.with_trl, packed=True),
    }
    cases = {
        "distilgpt2": (lm_tasks.paragraphs, {"by hand": lm_loops.by_hand, "Trainer": lm_loops.with_trainer} | peers),
        "SmolLM2 on chats": (lm_tasks.chats, peers),
        "a vocabulary of 150,000": (lm_tasks.large_vocabulary, peers),
        "DPO": (lm_tasks.preferences, {"TRL": lm_loops.with_trl_dpo}),
    }
    for name, (build, others) in cases.items():
        with bench.attempt(name):
            yield from compare(bench, name, build(bench), others, rounds)
