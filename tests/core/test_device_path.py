"""What only an accelerator would run: scalars as tensors, the transfer, and compiling.

The tests without the `gpu` mark force that path on the CPU.
"""

import contextlib
import gc
import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import drawbar
import tiny
from drawbar.data.transfer import Transfer
from drawbar.testing import as_on_an_accelerator
from drawbar.train import updater
from harness import assert_same_run, read_metrics, saved_tensors

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


def with_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).double()


def poisoned():
    data = tiny.tensors()
    data["x"][7] = math.nan
    return drawbar.TensorSource(data)


def bare_mean(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def two_terms(model, batch):
    fit = tiny.masked_loss(model, batch)
    terms = {"fit": (fit.total, fit.weight), "size": (model(batch["x"]).square().sum(), len(batch["x"]))}
    return drawbar.LossResult.from_terms(terms)


two_terms.term_weights = lambda batch: {"fit": batch["mask"].sum(), "size": len(batch["x"])}


class CountingReads(TorchFunctionMode):
    """Counts, step by step, the calls that would make the host wait for a device."""

    def __init__(self):
        super().__init__()
        self.by_step = [0]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.by_step[-1] += getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))

    @drawbar.hookimpl
    def on_step_start(self):
        self.by_step.append(0)

    @drawbar.hookimpl
    def on_step_end(self, run):
        run.record("train/kept", run.outcome.grad_norm)


def fit(save_dir, steps=12, training=None, **keys):
    settings = {"save_dir": save_dir, "gradient_accumulation": 2, "max_grad_norm": 0.3, "train_log_every_n": 5}
    trainer = tiny.trainer(steps, settings | (training or {}), model=with_norm(), train_data=poisoned(), **keys)
    trainer.fit()
    return trainer.model


@pytest.mark.parametrize("loss", [tiny.masked_loss, bare_mean, two_terms])
@pytest.mark.parametrize("optimizer", ["adamw", {"use": "sgd", "momentum": 0.9}], ids=["adamw", "sgd"])
def test_scalars_as_tensors_equal_scalars_as_floats(loss, optimizer):
    on_host = fit("host", training={"device": "cpu"}, loss=loss, optimizer=optimizer)
    with as_on_an_accelerator():
        fit("device", training={"device": "cpu"}, loss=loss, optimizer=optimizer)
    assert read_metrics("device")[-1]["train/skipped_steps"] == 3
    assert on_host[1].num_batches_tracked == (12 - 3) * (4 if loss is two_terms else 2)
    for section in ("model", "optimizer"):
        torch.testing.assert_close(saved_tensors("device", section), saved_tensors("host", section), rtol=0, atol=1e-14)
    assert read_metrics("device") == [pytest.approx(row, rel=1e-12) for row in read_metrics("host")]


@as_on_an_accelerator()
def test_a_resume_with_skip_flags_pending_is_exact():
    fit("unbroken", training={"device": "cpu"})
    settings = {"save_dir": "run", "gradient_accumulation": 2, "max_grad_norm": 0.3, "train_log_every_n": 5}
    tiny.trainer(12, settings | {"device": "cpu"}, model=with_norm(), train_data=poisoned()).fit(stop_after=7)
    fit("run", training={"device": "cpu"})
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("loss", [tiny.masked_loss, bare_mean, two_terms])
@pytest.mark.parametrize(("optimizer", "reads"), [("adamw", 0), ("sgd", 1)])
def test_nothing_is_read_back_between_logging_steps(loss, optimizer, reads):
    with as_on_an_accelerator(), CountingReads() as counter:
        fit("run", training={"device": "cpu"}, loss=loss, optimizer=optimizer, callbacks=[counter])
    assert {counter.by_step[step] for step in (2, 3, 4, 6, 7, 8, 9, 11)} == {reads}
    assert counter.by_step[5] > reads


def test_a_step_is_skipped_on_a_device_whose_adam_ignores_found_inf(monkeypatch):
    assert not updater.fused_adam_can_skip(torch.device("mps"))
    expected, kernel = fit("host", training={"device": "cpu"}), torch._fused_adamw_
    monkeypatch.setattr(updater, "fused_adam_can_skip", lambda device: False)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **keys: kernel(*args, **keys | {"found_inf": None}))
    with as_on_an_accelerator():
        tiny.assert_same_weights(fit("device", training={"device": "cpu"}), expected, atol=1e-14)


@as_on_an_accelerator()
def test_the_stop_after_ten_skips_comes_by_the_next_logging_step():
    seen = tiny.Seen()
    settings = {"train_log_every_n": 25, "device": "cpu"}
    trainer = tiny.trainer(99, settings, loss=lambda model, batch: bare_mean(model, batch) * math.nan, callbacks=[seen])
    with pytest.raises(drawbar.DrawbarError, match=r"step 10 .* 10 in a row"):
        trainer.fit()
    assert len(seen.batches) == 25
    tiny.assert_same_weights(trainer.model, tiny.network())


@pytest.mark.slow
def test_workers_leave_the_trainers_garbage_alone():
    """Freeing a CUDA tensor or a pinned one aborts a forked process, and an earlier trainer leaves them in cycles."""

    class Garbage:
        def __del__(self):
            Path(f"freed.{os.getpid()}").touch()

    def collecting(sample):
        assert gc.isenabled()
        gc.collect()
        return sample

    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        data = drawbar.Data(drawbar.TensorSource(tiny.tensors()), map=collecting)
        tiny.trainer(1, {"num_workers": 1, "global_batch_size": 2, "device": "cpu"}, train_data=data).fit()
        assert gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert [path.name for path in Path().glob("freed.*")] == [f"freed.{os.getpid()}"]


@pytest.mark.slow
def test_compiling_changes_neither_the_result_nor_the_saved_names():
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    tiny.trainer(training={"save_dir": "eager"}).fit()
    assert graphs["unique_graphs"] == before
    tiny.trainer(training={"save_dir": "compiled", "compile": True}).fit()
    assert graphs["unique_graphs"] == before + 1
    torch.testing.assert_close(saved_tensors("compiled"), saved_tensors("eager"), rtol=0, atol=1e-10)


def test_a_module_that_the_user_compiled_is_saved_under_its_plain_names():
    tiny.trainer(training={"save_dir": "eager"}).fit()
    model = tiny.network()
    model[0] = torch.compile(model[0], backend="eager")
    tiny.trainer(training={"save_dir": "run"}, model=model).fit(stop_after=3)
    assert not [name for section in ("model", "optimizer") for name in saved_tensors("run", section) if "_orig" in name]
    tiny.trainer(training={"save_dir": "run"}).fit()
    assert_same_run("run", "eager")


@pytest.mark.gpu
def test_cuda_ends_where_the_cpu_does():
    fit("cpu", training={"device": "cpu"})
    fit("cuda", training={"device": "cuda", "num_workers": 1})
    torch.testing.assert_close(saved_tensors("cuda"), saved_tensors("cpu"), rtol=0, atol=1e-6)
    assert read_metrics("cuda")[-1]["train/skipped_steps"] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [tiny.masked_loss, bare_mean, two_terms])
def test_cuda_never_makes_the_host_wait_between_logging_steps(loss):
    def forbid(run):
        torch.cuda.set_sync_debug_mode("error" if 1 <= run.step < 4 else "default")

    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        fit("run", training={"device": "cuda"}, loss=loss, callbacks=[tiny.on("on_step_start", forbid)])


@pytest.mark.gpu
def test_a_batch_is_copied_while_the_device_is_busy():
    transfer, batch = Transfer(torch.device("cuda", 0)), {"x": torch.randn(2**20), "name": "a"}
    transfer(batch)  # the first allocations may wait
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**9)
    moved = transfer(batch)
    transfer._stream.synchronize()
    assert not torch.cuda.current_stream().query()
    assert torch.equal(moved["x"].cpu(), batch["x"])
    assert moved["name"] == "a"
