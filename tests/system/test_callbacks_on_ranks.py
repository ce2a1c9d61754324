"""The callbacks on real ranks, against a plain torch loop and each rank's own step log."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest
import safetensors.torch
import torch

import rank_recipe as recipe
from callback_recipe import step_log
from drawbar_callbacks.ema import exponent_of
from harness import ROOT, read_metrics
from ranks import Ranks, exported, on_ranks

pytestmark = pytest.mark.slow

FSDP = {"use": "fsdp", "units": "Block"}
ENV = {"PYTHONPATH": ROOT / "tests/support"}
STEP_LOG = {"step_log": {"use": "callback_recipe:StepLog"}}


def run(count, *arguments):
    return on_ranks(count, "run", "run.json", *arguments, env=ENV)


def plain_path(loss=recipe.masked, skipped=(), model=None, factors=None):
    """The weights before and after each step of the step_log, and each step's gradient norms by module."""
    model, data = model or recipe.built(), recipe.table()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.RATE, weight_decay=0.1)
    path, norms = [{name: value.clone() for name, value in model.state_dict().items()}], {}
    for step, entries in step_log().items():
        optimizer.zero_grad()
        rows = [key for entry in entries for key in entry["keys"]]
        mean = recipe.mean_of(loss)(model, {name: column[rows] for name, column in data.items()})
        (mean * (factors or {}).get(step, 1)).backward()
        if step not in skipped:
            squares = defaultdict(float)
            for name, parameter in model.named_parameters():
                squares[name.split(".")[0]] += 0 if parameter.grad is None else parameter.grad.square().sum().item()
            norms[step] = {f"module/{name}/norm": square**0.5 for name, square in squares.items()}
            norms[step]["norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.MAX_NORM).item()
            optimizer.step()
        path.append({name: value.clone() for name, value in model.state_dict().items()})
    return path, norms


def under(prefix, row):
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}


def summary(norms, prefix=""):
    means = {name: fmean(each[name] for each in norms) for name in norms[0]}
    whole = [each["norm"] for each in norms]
    means |= {"max_norm": max(whole), "clipped": fmean(norm > recipe.MAX_NORM for norm in whole)}
    return {prefix + name: value for name, value in means.items()}


@pytest.mark.parametrize(
    ("backend", "stretches"),
    [
        ("ddp", [(2, 12)]),
        (FSDP, [(2, 12)]),
        (FSDP, [(2, 4), (3, 11), (1, 12)]),
        (FSDP | {"ranks_per_copy": 1}, [(1, 3), (2, 12)]),
    ],
    ids=["ddp", "fsdp", "fsdp on 2, 3 and 1", "copies"],
)
def test_figures_and_reports_are_those_of_a_direct_computation(backend, stretches):
    speed = {"token_field": "mask", "padding": 0, "flops_per_token": 1e3, "peak_flops": 1e6}
    recipe.write_config(
        backend=backend,
        model={"use": "rank_recipe:Net", "spare": True},
        loss="callback_recipe:eventful",
        train_data={name: {"use": "rank_recipe:rows"} for name in "ab"},
        mixer="round_robin",
        callbacks={"grad_stats": {}, "speed": speed, "data_wait": {}, "spike_report": {"window": 4, "threshold": 50}}
        | STEP_LOG,
        training={"num_train_steps": 12, "train_log_every_n": 6, "gradient_accumulation": 2},
    )
    for count, last_step in stretches:
        run(count, "--stop-after", last_step)
    steps, mask = step_log(), recipe.table()["mask"]
    _, norms = plain_path(recipe.rarely, skipped=[3], model=recipe.built(spare=True), factors={11: 1000})
    for row, window in zip(read_metrics("run", timings=True), (range(1, 7), range(7, 13)), strict=True):
        expected = summary([norms[step] for step in window if step in norms])
        for source in "ab":
            own = [norms[step] for step in window if step in norms and steps[step][0]["source"] == source]
            expected |= summary(own, f"source/{source}/")
        assert under("grad/", row) == pytest.approx(expected, rel=1e-8)

        entries = [entry for step in window for entry in steps[step]]
        seconds = sum(fmean(entry["timings"]["step"] for entry in steps[step]) for step in window)
        busy = sum(entry["timings"]["step"] for entry in entries)
        tokens = sum(mask[entry["keys"]].sum().item() for entry in entries)
        amounts = {"samples": 6 * recipe.BATCH, "tokens": tokens, "flops": 1e3 * tokens}
        expected = {f"{name}_per_second": amount / seconds for name, amount in amounts.items()}
        assert under("speed/", row) == pytest.approx(
            expected | {"step_time": seconds / 6, "utilization": 1e3 * tokens / (1e6 * busy)}
        )

        waits = [entry["timings"]["data_wait"] for entry in entries]
        expected = {"mean": fmean(waits), "worst": max(waits), "share": sum(waits) / busy}
        assert {name: row[f"data_wait/{name}"] for name in expected} == pytest.approx(expected)

    for step, reason, published in [(3, "skipped", 6), (11, "spike", 12)]:
        table = json.loads(Path(f"run/artifacts/spike_report/step-{published:09d}.json").read_text())
        assert [[*row[:2], *row[5:]] for row in table["rows"]] == [
            [step, reason, entry["source"], entry["rank"], key] for entry in steps[step] for key in entry["keys"]
        ]


def test_the_slow_rank_is_found_and_each_has_figures_of_its_own():
    recipe.write_config(
        include=["preset:cluster_speed"],
        train_data={"use": "rank_recipe:rows", "map": "callback_recipe:slow_on_rank_1"},
        callbacks={"profiler": {"start_step": 2, "ranks": [1]}} | STEP_LOG,
        training={"num_train_steps": 3, "train_log_every_n": 3},
    )
    run(2)
    (row,) = read_metrics("run")
    assert row["data_wait/slowest_rank"] == 1
    for rank in range(2):
        waits = [entries[rank]["timings"]["data_wait"] for entries in step_log().values()]
        assert under(f"data_wait/rank/{rank}/", row) == pytest.approx({"mean": fmean(waits), "worst": max(waits)})
    memory = [row[f"device/rank/{rank}/memory_gib"] for rank in range(2)]
    assert min(memory) > 0.01
    assert [row["device/memory_gib"], row["device/max/memory_gib"]] == pytest.approx([fmean(memory), max(memory)])
    assert [path.name for path in Path("run/profiles").iterdir()] == ["step-000000002-rank-1.json.gz"]
    assert Path("run/artifacts/profiler/rank-1/step-000000003.json").exists()


@pytest.mark.parametrize(
    "stretches", [[(2, "ddp", 6)], [(2, "fsdp", 2), (3, "fsdp", 4), (2, "ddp", 5), (1, "single", 6)]]
)
def test_the_average_reaches_validation_sampling_and_export_on_any_ranks(stretches):
    recipe.write_config(
        validation_data={"smooth": {"use": "rank_recipe:rows", "size": 7, "weights": "ema"}},
        callbacks={"ema": {"relative_width": 0.2}, "sampling": {"use": "callback_recipe:Sampling"}} | STEP_LOG,
        training={"train_log_every_n": 1, "eval_every_n": 1},
    )
    for count, backend, last_step in stretches:
        run(count, f"backend={json.dumps(FSDP if backend == 'fsdp' else backend)}", "--stop-after", last_step)
    path, logged, power = plain_path()[0], defaultdict(dict), exponent_of(0.2) + 1
    for row in read_metrics("run"):
        logged[row["step"]] |= row
    for step in range(1, recipe.STEPS + 1):
        shares = {t: (t / step) ** power - ((t - 1) / step) ** power for t in range(1, step + 1)}
        average = {name: sum(share * path[t][name] for t, share in shares.items()) for name in path[0]}
        (model := recipe.built()).load_state_dict(average)
        loss = recipe.mean_of(recipe.masked)(model, recipe.table(7))
        assert logged[step]["eval/smooth/loss"] == pytest.approx(loss.item())
        assert logged[step]["sampled"] == pytest.approx(model(recipe.table(3)["x"]).sum().item())
    recipe.assert_near(exported("run", "--weights", "ema"), average)
    recipe.assert_near(exported("run"), path[-1])


@pytest.mark.parametrize(
    ("backend", "file"),
    [
        ("ddp", "base.pt"),
        (FSDP, "b.safetensors"),
        (FSDP | {"build_on_meta": True}, "base.pt"),
        (FSDP | {"build_on_meta": True}, "b.safetensors"),
    ],
)
def test_training_and_the_average_start_from_the_base(backend, file):
    torch.manual_seed(3)
    base = recipe.Net()
    (torch.save if file.endswith(".pt") else safetensors.torch.save_file)(base.state_dict(), file)
    options = {"path": file, "strict": True, "freeze": "stem"}
    recipe.write_config(backend=backend, callbacks={"ema": {"decay": 0.5}, "load_base_model": options} | STEP_LOG)
    assert run(2, "--stop-after", 3).out.count("9 tensors loaded") == 1
    Path(file).unlink()
    run(2)
    base.stem.requires_grad_(False)
    average, *path = plain_path(model=base)[0]
    for weights in path:
        average = {name: (value + weights[name]) / 2 for name, value in average.items()}
    recipe.assert_near(exported("run"), path[-1])
    recipe.assert_near(exported("run", "--weights", "ema"), average)


def test_a_model_built_on_meta_never_lacks_the_base_or_loses_a_warm_start_in_silence():
    safetensors.torch.save_file(recipe.built().state_dict(), "b.safetensors")
    recipe.write_config(
        backend=FSDP | {"build_on_meta": True},
        validation_data={"dev": {"use": "rank_recipe:rows"}},
        callbacks={"load_base_model": {"path": "b.safetensors"}},
    )
    refused = on_ranks(1, "run", "run.json", "--mode=evaluate", "--checkpoint=none", code=2)
    assert "would run the model without its base weights" in refused.err
    refused = on_ranks(1, "run", "run.json", "training.initial_checkpoint_dir=b.safetensors", code=2)
    assert "would overwrite training.initial_checkpoint_dir" in refused.err


@pytest.mark.parametrize("backend", ["ddp", FSDP], ids=["ddp", "fsdp"])
def test_a_rank_without_samples_hangs_no_observer(backend):
    observers = {name: {} for name in ("ema", "watchdog", "spike_report", "tensorboard")} | {
        "profiler": {"start_step": 2, "ranks": "all"},
        "early_stop": {"metric": "eval/dev/loss", "patience": 99},
        "time_limit": {"limit_in_s": 1e6},
    }
    keys = {
        "backend": backend,
        "model": {"use": "rank_recipe:Net", "spare": True, "dropout": 0.2},
        "loss": "callback_recipe:eventful",
        "validation_data": {"dev": {"use": "rank_recipe:rows", "size": 3}},
    }
    training = {"global_batch_size": 1, "eval_every_n": 3}
    recipe.write_config(**keys, callbacks={}, training=training | {"save_dir": "bare"})
    run(2)
    recipe.write_config(
        **keys, include=["preset:basic", "preset:cluster_speed"], callbacks=observers, training=training
    )
    run(2)
    recipe.assert_near(exported("run"), exported("bare"), tolerance=0)
    for row, bare in zip(read_metrics("run"), read_metrics("bare"), strict=True):
        assert row.items() >= bare.items()


def test_stopping_rules_end_all_ranks_at_one_step():
    stop = {"metric": "train/samples", "patience": 1}
    recipe.write_config(callbacks={"early_stop": stop, "time_limit": {"limit_in_s": 1e-6}} | STEP_LOG)
    assert "Stopped at step 1" in run(2).out
    assert "Finished at step 4" in run(2, "callbacks.time_limit=null").out
    assert [len(entries) for entries in step_log().values()] == [2] * 4


def test_the_watchdog_shows_the_rank_that_stalls_and_the_one_that_waits_for_it():
    stall = {"use": "rank_recipe:Event", "what": "sleep"}
    recipe.write_config(callbacks={"watchdog": {"timeout_in_s": 6, "abort": True}, "stall": stall})
    with Ranks(2, "run", "run.json") as ranks:
        assert ranks.wait().codes == [1, 1]
    waiting, stalled = (Path(f"run/stalls/step-000000003-rank-{rank}.txt").read_text() for rank in range(2))
    assert "time.sleep(600)" in stalled
    assert "in agree" in waiting


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_all_ranks_have_the_same_averaged_batch_norm_statistics(backend):
    config = {
        "model": "callback_recipe:normed",
        "loss": "tiny:masked_loss",
        "train_data": "callback_recipe:rows",
        "backend": backend,
        "callbacks": {"ema": {"decay": 0.95}, "means": "callback_recipe:AveragedMean"},
        "training": {"save_dir": "run", "num_train_steps": 4, "global_batch_size": 12},
    }
    Path("run.json").write_text(json.dumps(config))
    on_ranks(2, "run", "run.json", env=ENV)
    assert Path("means.0").read_text() == Path("means.1").read_text()
    rows = torch.tensor([json.loads(line) for line in Path("means.0").read_text().splitlines()], dtype=torch.float64)
    live, averaged = rows.unbind(1)
    batches = (live - 0.9 * torch.cat([torch.zeros_like(live[:1]), live[:-1]])) / 0.1
    torch.testing.assert_close(averaged, 0.95 * torch.cat([batches[:1], averaged[:-1]]) + 0.05 * batches)
