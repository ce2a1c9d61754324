"""Every loss trains as plain torch does on the whole batch, however the batch is split, or refuses to be split."""

import json
from importlib.metadata import distribution

import pytest
import torch

import drawbar
import harness
from drawbar_losses import Contrastive, MaskedMSE, WeightedSum
from loss_cases import BATCH, COUPLED, LOSSES, config, network, plain_losses, plain_training, table


def test_every_loss_has_a_case():
    assert distribution("drawbar-losses").entry_points.select(group="drawbar.losses").names <= LOSSES.keys()


@pytest.mark.parametrize("accumulation", [1, 3, 4, BATCH])
@pytest.mark.parametrize("name", LOSSES)
def test_weights_and_logged_loss_equal_a_plain_loop(name, accumulation):
    trainer = drawbar.Trainer(**config(name, gradient_accumulation=accumulation, save_dir="run"))
    if name in COUPLED and accumulation > 1:
        with pytest.raises(drawbar.ConfigError, match="gradient_accumulation: must be 1"):
            trainer.fit()
        return
    trainer.fit()
    weights, losses = plain_training(name)
    torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=0, atol=1e-12)
    logged = [row["train/loss"] for row in harness.read_metrics("run") if "train/loss" in row]
    assert logged == pytest.approx(losses, abs=1e-12)


def test_the_terms_of_a_sum_are_logged_apart():
    metrics = drawbar.Trainer(**config("weighted_sum", gradient_accumulation=3, save_dir="run")).evaluate(
        checkpoint="none"
    )
    plain = {name: loss.item() for name, loss in plain_losses(network(), table()).items()}
    expected = {
        "loss": plain["weighted_sum"],
        "loss/masked_mse": plain["masked_mse"],
        "loss/small": plain["small"],
        "loss/l1": 2 * plain["l1"],
        "unweighted/l1": plain["l1"],
    }
    assert {key: metrics[f"eval/dev/{key}"] for key in expected} == pytest.approx(expected, abs=1e-12)
    tasks = [metrics[f"eval/dev/loss/multitask_bce/{task}"] for task in "abc"]
    assert sum(tasks) == pytest.approx(plain["multitask_bce"] / 4, abs=1e-12)
    assert "eval/dev/cross_entropy/accuracy" in metrics


def test_a_sum_compiles_to_the_same_value():
    terms = {"a": Contrastive(views=("inputs", "view"), temperature=0.5), "b": MaskedMSE(targets="sparse")}
    loss, model = WeightedSum(terms=terms), network()
    total = torch.compile(lambda batch: loss(model, batch).total, backend="eager")(table())
    torch.testing.assert_close(total, plain_losses(model, table())["coupled_sum"])


@pytest.mark.slow
def test_a_nested_config_is_checked_and_a_changed_term_stops_a_resume(tmp_path):
    (tmp_path / "sum.json").write_text(json.dumps(config("weighted_sum", save_dir="run")))
    env = {"PYTHONPATH": harness.ROOT / "tests/support"}
    checked = harness.drawbar("check", "sum.json", env=env)
    assert "does not add up" not in checked.out + checked.err
    harness.drawbar("run", "sum.json", "--stop-after", 2, env=env)
    refused = harness.drawbar("run", "sum.json", "loss.terms.small.power=2", env=env, code=2)
    assert "loss.terms.small.power: 3 -> 2" in refused.err
