"""The update rules with the backends and the precisions."""

import functools

import pytest
import torch

import drawbar
from drawbar.testing import tiny_run
from drawbar.testing.processes import on_ranks
from harness import saved_tensors
from update_cases import CASES

BACKENDS = {"ddp": "ddp", "fsdp": {"use": "fsdp", "units": ["first", "second.0"]}}


def train_all(backend, pipes):
    """All cases share their processes, since starting those takes longer than the runs."""
    for name, case in CASES.items():
        for save_dir, stop_after in ((name, None), (f"{name}_resumed", 1), (f"{name}_resumed", None)):
            with drawbar.Trainer(**case.config(backend=backend, training={"save_dir": save_dir})) as trainer:
                trainer.fit(stop_after=stop_after)


def weights(save_dir, case):
    drawbar.load_weights(model := case.config()["model"], save_dir)
    return dict(model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_rule_equals_a_plain_loop_and_resumes_to_the_same_bits(backend, count):
    on_ranks(functools.partial(train_all, backend), count, 250)
    every = {name: weights(name, case) for name, case in CASES.items()}
    torch.testing.assert_close(every, {name: case.expected() for name, case in CASES.items()}, rtol=0, atol=1e-10)
    torch.testing.assert_close({n: weights(f"{n}_resumed", case) for n, case in CASES.items()}, every, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alternating", "grad_cache"])
def test_a_rank_without_samples_changes_nothing(name):
    training = {"global_batch_size": 2, "gradient_accumulation": 1}
    single, three = (tiny_run(**CASES[name].config(training=training, backend="ddp"), ranks=n) for n in (1, 3))
    torch.testing.assert_close(three.weights, single.weights, rtol=0, atol=1e-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", {"use": "fp16", "initial_scale": 256}], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_each_rule_follows_full_precision(name, precision, device):
    case, training = CASES[name], {"num_train_steps": 2, "device": device}
    optimizer = case.config()["optimizer"]
    optimizer = optimizer | ({"line_search_fn": None} if name == "closure" else {"use": "sgd", "lr": 0.2})
    full, narrow = (
        tiny_run(**case.config(torch.float32, training, optimizer=optimizer, precision=each)).weights
        for each in (None, precision)
    )
    start = case.config(torch.float32)["model"].state_dict()
    moved, error = (torch.cat([(one[k] - full[k]).flatten() for k in full]).norm() for one in (start, narrow))
    assert 0 < error < moved / 10


@pytest.mark.parametrize("name", CASES)
def test_fp16_lowers_its_scale_once_a_step_until_the_rule_goes_through(name):
    training = {"num_train_steps": 24, "train_log_every_n": 1}
    precision = {"use": "fp16", "initial_scale": 2.0**24}
    run = tiny_run(**CASES[name].config(torch.float32, training, precision=precision))
    skipped = [row["train/skipped_steps"] for row in run.rows]
    scales = [row["train/loss_scale"] for row in run.rows]
    assert 0 < skipped[-1] < 20
    for step in range(1, 24):
        assert scales[step] == scales[step - 1] / 2 ** (skipped[step] - skipped[step - 1])
    assert all(tensor.isfinite().all() for tensor in saved_tensors(run.save_dir).values())
