import pytest
import torch

from contracts import assert_offers_only
from drawbar import testing
from update_cases import CASES

RULES = ["alternating", "closure", "grad_cache", "sam"]


def test_no_component_is_left_out():
    assert_offers_only("drawbar-updates", updates=RULES)


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_update(name):
    config = CASES[name].config(torch.float64, {"num_train_steps": 8})
    testing.check_update(config.pop("update"), **config)
