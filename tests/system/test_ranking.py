"""The walk of examples/ranking's README, with the data and the run on an S3 server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import manual
from harness import ROOT, Command, checkpoint_steps, drawbar, read_metrics, wait_until

EXAMPLE = ROOT / "examples/ranking"
README = "examples/ranking/README.md"
TASKS = [f"Class{number}" for number in range(1, 15)]
LIMIT_IN_S = 240


def python(*arguments):
    env = {**os.environ, "PYTHONPATH": str(EXAMPLE), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=LIMIT_IN_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


def by_step(rows, name):
    return {row["step"]: row[name] for row in rows if name in row}


def in_tensorboard(folder, name):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)}


def side_by_side(table, names):
    return np.stack([table[name].to_numpy() for name in names], axis=1)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_train_watch_score_and_export_on_a_bucket(bucket, monkeypatch):
    save_dir = f"{bucket}/run"
    Path("examples").symlink_to(ROOT / "examples")
    prepare, watch, train, infer, export, _ = (words[1:] for words in manual.commands(README))
    python(*prepare, f"{bucket}/yeast")
    moved = [f"vars.data={bucket}/yeast", f"training.save_dir={save_dir}", "training.device=cpu"]

    with Command(*watch, *moved) as evaluator:
        wait_until(lambda: "Watching" in evaluator.out or evaluator.poll() is not None)
        # The trainer pauses until the evaluator has caught up, so the test does not depend on which is faster.
        drawbar(*train, *moved, "--stop-after", 200, limit=LIMIT_IN_S)
        wait_until(lambda: "Step 200" in evaluator.out or evaluator.poll() is not None)
        assert evaluator.poll() is None, evaluator.err
        drawbar(*train, *moved, limit=LIMIT_IN_S)
        assert evaluator.wait().code == 0, evaluator.err
    drawbar(*infer, *moved)
    drawbar(*(save_dir if word == "runs/ranking" else word for word in export))

    assert checkpoint_steps(save_dir) == [100, 200, 300, 400]
    store = fsspec.filesystem("s3")
    store.invalidate_cache()
    store.get(bucket, "copy", recursive=True)
    trained, watched = read_metrics(save_dir), read_metrics(f"{save_dir}/eval")
    for name in ("eval/dev/rce", "eval/holdout/auroc", "eval/holdout/calibration/Class3"):
        own, apart = by_step(trained, name), by_step(watched, name)
        assert list(own) == [100, 200, 300, 400]
        assert {200, 400} <= apart.keys()
        assert apart == pytest.approx({step: own[step] for step in apart}, rel=1e-5)
        assert in_tensorboard("copy/run/tensorboard", name) == pytest.approx(own, rel=1e-5)
        assert in_tensorboard("copy/run/eval/tensorboard", name) == pytest.approx(apart, rel=1e-5)
    assert in_tensorboard("copy/run/tensorboard", "train/loss") == pytest.approx(by_step(trained, "train/loss"))

    # What inference wrote gives, by scikit-learn, the figures that were logged for the best step.
    holdout, scores = pq.read_table("copy/yeast/holdout.parquet"), pq.read_table("copy/run/scores.parquet")
    assert scores["__key__"].to_pylist() == [str(gene) for gene in holdout["gene"].to_pylist()]
    labels, predicted = side_by_side(holdout, TASKS), side_by_side(scores, TASKS)
    dev = by_step(trained, "eval/dev/rce")
    auroc, rce = (by_step(trained, f"eval/holdout/{name}")[max(dev, key=dev.get)] for name in ("auroc", "rce"))
    ratios = [
        log_loss(y, p) / log_loss(y, np.full(len(y), y.mean())) for y, p in zip(labels.T, predicted.T, strict=True)
    ]
    assert auroc == pytest.approx(roc_auc_score(labels, predicted), abs=1e-4)
    assert rce == pytest.approx(100 * (1 - np.mean(ratios)), abs=1e-3)
    assert auroc > 0.69
    assert rce > 9
    # Half of the negatives were missing in training. Left uncorrected, that would make this about 1.35.
    assert 0.9 < predicted.mean() / labels.mean() < 1.1

    # The exported file needs torch and the recipe alone, takes raw features, and survives broken ones.
    raw = torch.tensor(side_by_side(holdout, [f"Att{number}" for number in range(1, 104)]), dtype=torch.float32)
    monkeypatch.syspath_prepend(EXAMPLE)
    sys.modules.pop("recipe", None)
    exec(*manual.code(README, "python"), served := {"raw_features": raw})
    del sys.modules["recipe"]
    torch.testing.assert_close(served["probabilities"], torch.tensor(predicted))
    broken, zeroed = raw.clone(), raw.clone()
    broken[:, :4], zeroed[:, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30]), torch.tensor([0, 0, 0, 1e3])
    torch.testing.assert_close(served["model"](broken), served["model"](zeroed))


@pytest.mark.slow
def test_the_comparison_runs_and_the_ranker_beats_logistic_regression():
    shortened = "c.STRENGTHS, c.DROPOUTS_AND_DECAYS, c.SEEDS, c.RESAMPLES = [0.01, 1.0], [(0.6, 1.0)], [0], 5"
    printed = python("-c", f"import compare as c, prepare; prepare.prepare('yeast'); {shortened}; c.compare('yeast')")
    baseline, ranker = (np.array(found, float) for found in re.findall(r"holdout: AUROC (\S+), RCE (\S+)", printed))
    assert "logistic regression, C 0.01" in printed
    assert (ranker > baseline).all()


@pytest.mark.slow
def test_no_rank_holds_the_split_table_whole():
    Path("examples").symlink_to(ROOT / "examples")
    prepare, *_, split = (words[1:] for words in manual.commands(README))
    python(*prepare)
    Path("peak.py").write_text(PEAK)
    drawbar(*split, "--stop-after", 2, "callbacks.peak.use=peak:Peak", env={"PYTHONPATH": Path.cwd()}, limit=LIMIT_IN_S)
    table = 1_000_000 * 103 * 4
    assert all(0.5 * table < int(Path(f"peak.{rank}").read_text()) < 0.8 * table for rank in range(2))


PEAK = """
import resource, pathlib, drawbar
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
class Peak:
    def __init__(self):
        import torch._dynamo
        self.before = peak()
    @drawbar.hookimpl
    def on_train_start(self, run):
        pathlib.Path(f"peak.{run.rank}").write_text(str(peak() - self.before))
"""
