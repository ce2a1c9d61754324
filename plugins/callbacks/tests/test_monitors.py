"""grad_stats, speed, data_wait and device_monitor, each against a direct computation."""

import json
import time
from collections import UserList
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import drawbar
import tiny
from drawbar_callbacks import DeviceMonitor, GradStats
from drawbar_callbacks.common import report_ranks
from harness import read_metrics


def logged(prefix, save_dir="run"):
    rows = read_metrics(save_dir, timings=True)
    return [{k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)} for row in rows]


def train(callbacks, steps=8, stops=(), **keys):
    """New callbacks for each job, as a new process would have."""
    training = {"save_dir": "run", "train_log_every_n": 4, "gradient_accumulation": 2} | keys.pop("training", {})
    for stop_after in (*stops, None):
        tiny.trainer(steps, training, callbacks=callbacks, **keys).fit(stop_after=stop_after)


class Steps(UserList):
    @drawbar.hookimpl
    def on_step_end(self, run):
        self.append(SimpleNamespace(keys=run.sample_keys, **run.timings._asdict()))


class Alternate:
    def bind(self, sizes, seed):
        pass

    def choose(self, step, size, carry):
        return drawbar.MixerChoice("ab"[step % 2])


def plain_norms(batches, max_norm=None, skipped=()):
    """Each step's norms for the two layers, from a plain torch loop."""
    model, data, norms = tiny.network(), tiny.tensors(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, rows in enumerate(batches, 1):
        optimizer.zero_grad()
        result = tiny.masked_loss(model, {name: column[rows] for name, column in data.items()})
        (result.total / result.weight).backward()
        layers = {str(i): torch.cat([model[i].weight.grad.flatten(), model[i].bias.grad]).norm().item() for i in (0, 2)}
        norms.append(
            {"step": step, "all": nn.utils.clip_grad_norm_(model.parameters(), max_norm or 1e9).item()} | layers
        )
        if step not in skipped:
            optimizer.step()
    return [each for each in norms if each["step"] not in skipped]


def summary(norms, prefix="", max_norm=None):
    means = {f"module/{layer}/norm": fmean(each[layer] for each in norms) for layer in "02"}
    whole = [each["all"] for each in norms]
    means |= {"norm": fmean(whole), "max_norm": max(whole)}
    means |= {"clipped": fmean(norm > max_norm for norm in whole)} if max_norm else {}
    return {prefix + name: value for name, value in means.items()}


SGD = {"use": "sgd", "lr": 0.1}


@pytest.mark.parametrize("stops", [(), (2, 5)])
def test_gradient_norms_by_source_and_module_before_clipping(stops):
    data = {name: drawbar.TensorSource(tiny.tensors()) for name in "ab"}
    keys = {"train_data": data, "mixer": Alternate(), "optimizer": SGD, "training": {"max_grad_norm": 1.5}}
    train({"grad_stats": {}, "seen": (seen := tiny.Seen())}, stops=stops, **keys)
    norms = plain_norms(seen.batches, 1.5)
    assert 0 < summary(norms, max_norm=1.5)["clipped"] < 1
    for row, window in zip(logged("grad/"), (norms[:4], norms[4:]), strict=True):
        by_source = summary(window[1::2], "source/a/", 1.5) | summary(window[::2], "source/b/", 1.5)
        assert row == pytest.approx(summary(window, "", 1.5) | by_source, rel=1e-12)


def test_gradient_norms_leave_out_skipped_steps_and_reach_the_last_row_of_a_run_cut_short():
    def loss(model, batch, context):
        result = tiny.masked_loss(model, batch)
        return drawbar.LossResult(total=result.total * (torch.inf if context.step == 3 else 1), weight=result.weight)

    finish = tiny.on("on_step_end", lambda run: run.step == 7 and run.request_stop(finish=True))
    train({"grad_stats": {"every_n": 2}, "seen": (seen := tiny.Seen()), "finish": finish}, loss=loss, optimizer=SGD)
    norms = {each["step"]: each for each in plain_norms(seen.batches, skipped=[4])}
    assert logged("grad/") == [pytest.approx(summary([norms[step]])) for step in (2, 6)]


def test_gradient_norms_of_sparse_narrow_unused_frozen_and_nested_parameters():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones((), dtype=torch.bfloat16))
            self.inner = nn.ModuleDict({"table": nn.Embedding(4, 2, sparse=True), "unused": nn.Linear(1, 1)})
            self.frozen = nn.Linear(1, 1).requires_grad_(False)

    def loss(model, batch):
        return 3 * model.gain + model.inner.table(torch.tensor([1, 1])).sum()

    train({"grad_stats": {"depth": 2}}, 1, model=Odd(), loss=loss, optimizer=SGD)
    modules = {"module/gain/norm": 3, "module/inner.table/norm": 8**0.5, "module/inner.unused/norm": 0}
    assert logged("grad/") == [pytest.approx(modules | {"norm": 17**0.5, "max_norm": 17**0.5})]


@pytest.mark.parametrize(
    ("options", "tokens_of"),
    [
        (
            {"token_field": "mask", "padding": 0, "flops_per_token": 6e3},
            lambda rows: tiny.tensors()["mask"][rows].sum(),
        ),
        ({"token_field": "x", "flops_per_token": 6e3}, lambda rows: 4 * len(rows)),
        ({"tokens_per_sample": 3, "flops_per_sample": 18e3}, lambda rows: 3 * len(rows)),
    ],
)
def test_speed_over_a_resume(options, tokens_of):
    train({"speed": options | {"peak_flops": 1e9}, "steps": (steps := Steps())}, stops=[6])
    for row, window in zip(logged("speed/"), (steps[:4], steps[4:]), strict=True):
        seconds, tokens = sum(each.step for each in window), sum(int(tokens_of(each.keys)) for each in window)
        rates = {"samples_per_second": 48, "tokens_per_second": tokens, "flops_per_second": 6e3 * tokens}
        rates["utilization"] = 6e3 * tokens / 1e9
        assert row == pytest.approx({"step_time": seconds / 4} | {name: n / seconds for name, n in rates.items()})


def test_data_wait_over_a_resume():
    class Slow:
        data = tiny.tensors()

        def __len__(self):
            return 48

        def __getitem__(self, index):
            time.sleep(0.05 * (index == 7))
            return {name: column[index] for name, column in self.data.items()}

    train({"data_wait": {}, "steps": (steps := Steps())}, stops=[3, 6], train_data=Slow())
    for row, window in zip(logged("data_wait/"), (steps[:4], steps[4:]), strict=True):
        waits = [each.data_wait for each in window]
        share = sum(waits) / sum(each.step for each in window)
        assert row == pytest.approx({"mean": fmean(waits), "worst": max(waits), "share": share, "slowest_rank": 0})
        assert row["worst"] >= 0.05


def test_many_ranks_get_a_table_in_place_of_curves():
    ranks = [{"mean": rank / 2} for rank in range(16)] + [{}]
    train([tiny.on("on_before_metrics", lambda run: report_ranks(run, "waits", ranks))], 1)
    table = json.loads(Path("run/artifacts/waits/ranks/step-000000001.json").read_text())
    assert table == {"columns": ["rank", "mean"], "rows": [[rank, own.get("mean")] for rank, own in enumerate(ranks)]}
    assert logged("waits/") == [{}]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="compares with Linux's own accounts")
def test_memory_counts_the_workers_and_their_shared_pages_once():
    def gib(process):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 2**20

    def hoard(sample, kept=[]):  # noqa: B006
        if psutil.Process().pid != trainer.pid:
            kept[:] = kept or [b"x" * 2**27]
        return sample

    def look():
        direct.update(own=gib(trainer), workers=sum(map(gib, trainer.children(recursive=True))))

    trainer, direct = psutil.Process(), {}
    data = drawbar.Data(drawbar.TensorSource(tiny.tensors()), map=hoard)
    callbacks = {"device_monitor": {}, "look": tiny.on("on_before_metrics", look)}
    train(callbacks, 4, train_data=data, training={"num_workers": 1})
    (row,) = logged("device/")
    assert row.keys() == {"memory_gib", "worker_memory_gib", "host_memory_percent"}
    assert row["worker_memory_gib"] > 2**27 / 2**30
    assert row["worker_memory_gib"] == pytest.approx(direct["workers"], rel=0.1)
    assert row["memory_gib"] == pytest.approx(direct["own"] + direct["workers"], rel=0.1)


def test_gpu_readings_are_converted_and_one_that_fails_warns_once(monkeypatch, caplog):
    answers = {"memory_allocated": 2**30, "max_memory_allocated": 2**31, "memory_reserved": 2**32}
    for name, answer in (answers | {"utilization": 93, "power_draw": 412_500}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "temperature", lambda device: 1 / 0)
    monitor = DeviceMonitor()
    for _ in range(2):
        gpu = {name[4:]: value for name, value in monitor.read(torch.device("cuda", 0)).items() if name[:4] == "gpu_"}
    assert gpu == {
        "memory_gib": 1,
        "peak_memory_gib": 2,
        "reserved_memory_gib": 4,
        "load_percent": 93,
        "power_w": 412.5,
    }
    assert caplog.text.count("cannot read the GPU's temperature") == 1


@pytest.mark.gpu
def test_a_real_gpu_is_read():
    train({"device_monitor": {}}, 4, training={"device": "cuda"})
    (row,) = logged("device/gpu_")
    assert 0 < row["memory_gib"] <= row["peak_memory_gib"] <= row["reserved_memory_gib"]
    assert 5 < row["power_w"] < 3000
    assert 5 < row["temperature_c"] < 120


def test_each_update_of_a_step_is_measured_on_the_modules_that_it_changes():
    model, rows = tiny.network(), {}
    run = SimpleNamespace(
        step=0,
        rank=0,
        world_size=1,
        data_size=1,
        device=torch.device("cpu"),
        config=SimpleNamespace(losses={"critic": 1}, mixer=None, training=SimpleNamespace(max_grad_norm=3.5)),
        outcome=SimpleNamespace(skipped=False),
        parameters=lambda: dict(model.named_parameters()),
        shard_of=lambda tensor: None,
        gather=lambda value: [value],
        record=lambda name, value: rows.setdefault(name, []).append(value),
    )
    (stats := GradStats()).on_train_start(run)
    for updates in ([(0, 3.0), (2, 4.0)], [], [(0, 1.0)]):
        for layer, norm in updates:
            model.zero_grad()
            model[layer].bias.grad = norm * torch.eye(len(model[layer].bias), dtype=torch.float64)[0]
            stats.on_before_optimizer_step(run)
        run.step += 1
        stats.on_step_end(run)
    stats.on_before_metrics(run)
    assert rows == {
        "grad/norm": [3, 4, 1],
        "grad/clipped": [False, True, False],
        "grad/module/0/norm": [3, 1],
        "grad/module/2/norm": [4],
        "grad/max_norm": [4],
    }
