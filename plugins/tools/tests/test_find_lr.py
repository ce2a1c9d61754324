import json
import runpy
from pathlib import Path

import pytest
import torch

import drawbar


def test_the_curve_is_a_plain_loops_and_no_run_is_left(line, cli):
    whole = ["training.global_batch_size=256", "schedule={use: cosine, warmup_steps: 5}"]
    found = json.loads(cli("find-lr", line, *whole, "--json", "--plot=lr.svg").stdout)
    assert {path.name for path in Path().iterdir()} - {"__pycache__", ".cache"} == {"line.py", line, "lr.svg"}
    recipe, model = runpy.run_path("line.py"), drawbar.from_config(line).model
    batch = torch.utils.data.default_collate([recipe["rows"]()[index] for index in range(256)])
    for step, point in enumerate(found["curve"][:80]):
        assert point["lr"] == pytest.approx(1e-7 * 1e8 ** (step / 99))
        model.zero_grad()
        (loss := recipe["loss"](model, batch)).backward()
        torch.optim.SGD(model.parameters(), point["lr"]).step()
        assert point["loss"] == pytest.approx(loss.item(), rel=1e-2, abs=1e-5)
    assert 70 < len(found["curve"]) < 100  # it stopped where the loss blew up

    def loss_with(factor):
        overrides = [f"optimizer.lr={found['suggested_lr'] * factor}", "training.num_train_steps=40"]
        return drawbar.from_config(line, overrides).dry_run(40)[-1]["eval/dev/loss"]

    assert loss_with(1) < loss_with(0.03) / 5


def test_no_rate_is_suggested_if_none_helps(line, cli):
    output = cli("find-lr", line, "--min-lr=1e-12", "--max-lr=1e-10", "--steps=20", code=1).output
    assert "did not clearly fall" in output
    assert "Suggested" not in output
