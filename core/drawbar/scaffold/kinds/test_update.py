import pytest
import torch
from drawbar.testing import check_update, tiny_run

NAME = "plugin_name"


def test_it_keeps_the_contract() -> None:
    check_update(NAME)


def test_one_step_on_a_parabola() -> None:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    run = tiny_run(
        model=model,
        loss=lambda model, batch: model.weight.square().sum() / 2,  # its gradient is the weight
        update={"use": NAME, "lookahead": 0.25},
        optimizer={"use": "sgd", "lr": 0.1},
        training={"num_train_steps": 1},
    )
    assert run.weights["weight"].item() == pytest.approx(1 - 0.1 * 0.75)
