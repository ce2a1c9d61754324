"""Each precision against the loop that one would write with torch alone."""

import contextlib
import copy
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import drawbar
from drawbar_precision import BF16, TF32
from harness import assert_same_run, read_metrics, saved_tensors

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32}
BATCH = 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))


def samples(magnitude=1.0):
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(1))
    return {"x": inputs, "y": magnitude * inputs[:, :2].sin()}


def squared_error(model, batch):
    errors = (model(batch["x"]).float() - batch["y"]).square()
    return drawbar.LossResult(total=errors.sum(), weight=errors.numel())


def trainer(precision, *, model=None, data=None, loss=squared_error, optimizer=None, callbacks=(), **training):
    defaults = {"save_dir": "run", "num_train_steps": 12, "global_batch_size": BATCH, "train_log_every_n": 1}
    return drawbar.Trainer(
        model=model or network(),
        loss=loss,
        train_data=drawbar.Data(drawbar.TensorSource(data or samples()), shuffle=False),
        validation_data={"dev": drawbar.TensorSource({key: value[:BATCH] for key, value in samples().items()})},
        optimizer=optimizer or {"use": "sgd", "lr": 0.05, "momentum": 0.0},
        precision=precision,
        callbacks=list(callbacks),
        training={"device": "cpu", **defaults, **training},
    )


def logged(name, save_dir="run"):
    return [row[name] for row in read_metrics(save_dir) if name in row]


def plain_loop(dtype, device, max_norm, steps=12, scale=1024.0):
    model, data, norms = network().to(device), samples(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler(device, init_scale=scale, enabled=dtype == torch.float16)
    for step in range(steps):
        x, y = (data[key][step * BATCH :][:BATCH].to(device) for key in "xy")
        optimizer.zero_grad()
        with torch.autocast(device, dtype) if dtype != torch.float32 else contextlib.nullcontext():
            loss = (model(x).float() - y).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm or math.inf).item())
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict(), norms


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_norm", [None, 0.25])
@pytest.mark.parametrize("name", TYPES)
def test_training_equals_a_plain_torch_loop(name, max_norm, device):
    run = trainer(
        {"use": name} | {"fp16": {"initial_scale": 1024}}.get(name, {}), max_grad_norm=max_norm, device=device
    )
    run.fit()
    with TF32().active(torch.device(device)) if name == "tf32" else contextlib.nullcontext():
        weights, norms = plain_loop(TYPES[name], device, max_norm)
    torch.testing.assert_close(run.model.state_dict(), weights, rtol=0, atol=5e-7)
    assert logged("train/grad_norm") == pytest.approx(norms, rel=1e-5)
    assert min(norms) > 0.25, "clipping was never active"
    if name != "tf32":
        in_float32, _ = plain_loop(torch.float32, device, max_norm)
        assert max((weights[key] - in_float32[key]).abs().max() for key in weights) > 5e-6


@pytest.mark.parametrize("name", TYPES)
def test_accumulation_changes_the_result_only_by_rounding(name):
    for parts in (1, 3):
        trainer({"use": name}, gradient_accumulation=parts, save_dir=f"run{parts}").fit()
    torch.testing.assert_close(saved_tensors("run3"), saved_tensors("run1"), rtol=0, atol=torch.finfo(TYPES[name]).eps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TYPES)
def test_every_forward_pass_is_in_low_precision_and_all_that_is_stored_in_float32(name, device):
    model, seen = network(), set()
    model.register_forward_hook(lambda module, _, output: seen.add((module.training, output.dtype)))
    run = trainer(name, model=model, optimizer={"use": "adamw"}, device=device)
    run.fit()
    assert seen == {(True, TYPES[name]), (False, TYPES[name])}
    seen.clear()
    run.evaluate()
    assert seen == {(False, TYPES[name])}
    stored = [*saved_tensors("run").values(), *saved_tensors("run", "optimizer").values()]
    assert {tensor.dtype for tensor in stored} == {torch.float32}


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_gets_master_weights_that_keep_tiny_updates(name, dtype):
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).to(dtype)
    wide = copy.deepcopy(model).float()
    for each, save_dir in ((model, "narrow"), (wide, "wide")):
        trainer(name, model=each, optimizer={"use": "adamw", "lr": 1e-6}, save_dir=save_dir).fit()
    assert_same_run("narrow", "wide")
    assert (model[1].weight != 1).all()
    assert (model[1].weight.to(dtype) == 1).all()


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_what_a_callback_freezes_stays_in_16_bits(name):
    class Freeze:
        @drawbar.hookimpl
        def on_model_built(self, model):
            model[0].requires_grad_(False)

    model = network().to(TYPES[name])
    trainer(name, model=model, callbacks=[Freeze()]).fit()
    assert [model[0].weight.dtype, model[2].weight.dtype] == [TYPES[name], torch.float32]


def test_a_float64_model_is_warned_of(caplog):
    trainer(
        "bf16",
        model=network().double(),
        data={k: v.double() for k, v in samples().items()},
        loss=lambda model, batch: model(batch["x"].double()).mean(),
    ).fit()
    assert "float64 parameters, such as 0.weight" in caplog.text


def test_a_pass_without_gradients_does_not_detach_the_next_one():
    def self_distillation(model, batch):
        with torch.no_grad():
            model(batch["x"])
        return squared_error(model, batch)

    trainer("bf16", loss=self_distillation, save_dir="twice").fit()
    trainer("bf16", save_dir="once").fit()
    assert_same_run("twice", "once")


def test_the_precision_may_change_at_each_resume():
    for step, name in enumerate(["fp16", "bf16", None, "tf32", "fp16"], 1):
        assert trainer(name).fit(stop_after=2 * step).step == 2 * step
    assert [row["step"] for row in read_metrics("run") if "train/loss_scale" in row] == [1, 2, 9, 10]


@pytest.fixture(params=["none", "ieee", "tf32"])
def before(request):
    """Torch's switch, as the user had set it."""
    original, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, request.param
    yield request.param
    torch.backends.cuda.matmul.fp32_precision = original


def test_tf32_is_on_during_a_job_and_put_back_after_a_failure(before):
    matmul, seen = torch.backends.cuda.matmul, []

    def failing(model, batch):
        seen.append(matmul.fp32_precision)
        assert before == "tf32" or torch.get_float32_matmul_precision() == "high"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer("tf32", loss=failing).fit()
    assert [*seen, matmul.fp32_precision] == ["tf32", before]


@pytest.mark.gpu
def test_tf32_rounds_the_inputs_of_a_matrix_product():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    a, b = torch.randn(2, 512, 512, device="cuda")
    exact = a.double() @ b.double()
    with TF32().active(a.device):
        error = (a @ b - exact).abs().max()
    assert 20 * (a @ b - exact).abs().max() < error < 0.2


def test_bf16_is_refused_on_a_gpu_without_it(monkeypatch):
    """torch can emulate bfloat16 on such a card, and by default calls that support."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=7, minor=0))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    with pytest.raises(drawbar.ConfigError, match=r"precision: Tesla V100 has no bfloat16\. Use fp16"):
        BF16().active(torch.device("cuda"))


@pytest.mark.parametrize(
    "options", [{"initial_scale": 0}, {"initial_scale": math.nan}, {"initial_scale": 1e30}, {"growth_interval": 0}]
)
def test_bad_options_of_fp16_are_named(options):
    with pytest.raises(drawbar.ConfigError, match=f"precision.{next(iter(options))}: must be"):
        trainer({"use": "fp16", **options}).fit()
    assert not Path("run").exists()


def test_the_scale_saves_gradients_that_float16_would_lose():
    def faint(model, batch):
        return drawbar.LossResult(total=1e-8 * squared_error(model, batch).total, weight=2 * BATCH)

    for save_dir, precision in {"scaled": {"use": "fp16", "initial_scale": 2**30}, "wide": None}.items():
        trainer(precision, loss=faint, save_dir=save_dir).fit()
    trainer({"use": "fp16", "initial_scale": 1}, loss=faint).fit()
    assert logged("train/grad_norm", "scaled")[1:] == pytest.approx(logged("train/grad_norm", "wide")[1:], rel=5e-3)
    assert max(logged("train/grad_norm")[1:]) == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_overflows_are_skipped_without_stopping_the_run_until_the_scale_fits(optimizer, device):
    options = {"optimizer": {"use": optimizer, "lr": 1e-3}, "on_nonfinite": "stop", "device": device}
    run = trainer({"use": "fp16", "initial_scale": 2**30}, num_train_steps=24, **options)
    run.fit(stop_after=1)
    before = copy.deepcopy(run.model.state_dict())
    run.fit(stop_after=12)
    torch.testing.assert_close(run.model.state_dict(), before, rtol=0, atol=0)
    assert logged("train/loss_scale") == [2.0 ** (30 - step) for step in range(12)]
    assert run.fit().finished
    skipped = logged("train/skipped_steps")
    assert 10 < skipped[-1] < 16
    assert all((tensor != before[name]).any() for name, tensor in run.model.state_dict().items())


@pytest.mark.parametrize("device", DEVICES)
def test_a_loss_summed_over_a_million_values_costs_a_few_steps(device):
    def many(model, batch):
        errors = (model(batch["x"]).float() - batch["y"]).square().expand(2**16, -1, -1)
        return drawbar.LossResult(total=errors.sum(), weight=errors.numel())

    result = trainer("fp16", loss=many, num_train_steps=60, device=device).fit()
    assert logged("train/skipped_steps")[0] == 1, "even the unscaled sum should overflow"
    assert result.metrics["train/skipped_steps"] <= 3
    wide = trainer(None, loss=many, num_train_steps=60, device=device, save_dir="wide").fit()
    assert result.metrics["eval/dev/loss"] == pytest.approx(wide.metrics["eval/dev/loss"], rel=0.1)


def test_the_scale_falls_below_one_for_huge_targets_and_says_so_once(caplog):
    trainer("fp16", data=samples(1e7), num_train_steps=40, max_grad_norm=1.0).fit()
    assert logged("train/skipped_steps")[-1] == logged("train/skipped_steps")[-10]
    assert logged("train/loss_scale")[-1] < 1
    assert caplog.text.count("fell below 1") == 1


def test_gradients_that_are_always_nan_stop_the_run():
    with pytest.raises(drawbar.DrawbarError, match="10 in a row"):
        trainer(
            "fp16", loss=lambda model, batch: (model(batch["x"]).float() * 0).sqrt().mean(), num_train_steps=99
        ).fit()


def test_a_nan_in_the_data_is_not_taken_for_an_overflow():
    data, precision = samples(), {"use": "fp16", "initial_scale": 256}
    data["y"][3 * BATCH] = math.nan
    assert trainer(precision, data=data).fit().metrics["train/skipped_steps"] == 1
    assert set(logged("train/loss_scale")) == {256}
    with pytest.raises(drawbar.DrawbarError, match=r"step 4 .* 'stop'"):
        trainer(precision, data=data, on_nonfinite="stop", save_dir="strict").fit()


def test_hooks_see_unscaled_gradients():
    seen = []

    class Norms:
        @drawbar.hookimpl
        def on_before_optimizer_step(self, run):
            seen.append(nn.utils.get_total_norm([p.grad for p in run.model.parameters()]).item())

    trainer({"use": "fp16", "initial_scale": 1024}, callbacks=[Norms()]).fit()
    assert seen == pytest.approx(plain_loop(torch.float32, "cpu", None)[1], rel=5e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_resume_goes_on_with_the_scale_and_its_count(device):
    precision = {"use": "fp16", "initial_scale": 2**18, "growth_interval": 3}
    options = {"num_train_steps": 20, "optimizer": {"use": "adamw"}, "device": device}
    trainer(precision, save_dir="unbroken", **options).fit()
    for step in (1, 2, 7, 8, 12, None):
        trainer(precision, **options).fit(stop_after=step)
    assert_same_run("run", "unbroken")
    scales = logged("train/loss_scale")
    assert {after / before for before, after in itertools.pairwise(scales)} == {0.5, 1, 2}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TYPES)
def test_the_host_does_not_wait_between_logging_steps(name):
    class Strict:
        @drawbar.hookimpl
        def on_step_end(self, run):
            torch.cuda.set_sync_debug_mode("error" if 2 <= run.step < run.total_steps else "default")

    options = {"optimizer": {"use": "adamw"}, "train_log_every_n": 100, "max_grad_norm": 1.0}
    try:
        assert trainer(name, callbacks=[Strict()], device="cuda", **options).fit().finished
    finally:
        torch.cuda.set_sync_debug_mode("default")
