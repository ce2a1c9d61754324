import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import drawbar
from drawbar_precision.scaler import Scaler

CPU = torch.device("cpu")


def update(scaler, overflowed, weight):
    return bool(scaler.update(torch.tensor(overflowed), torch.tensor(weight, dtype=torch.float64)))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.booleans(), max_size=20), st.integers(1, 4))
def test_the_scale_moves_as_that_of_torchs_scaler(overflows, interval):
    ours, theirs = Scaler(2.0**16, interval, CPU), torch.amp.GradScaler("cpu", growth_interval=interval)
    parameter = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([parameter])
    for overflowed in [False, *overflows]:
        optimizer.zero_grad()
        theirs.scale(parameter * (math.inf if overflowed else 1.0)).backward()
        theirs.step(optimizer)
        theirs.update()
        assert update(ours, overflowed, 1000.0) == overflowed
        assert ours.scale() * 1024 == theirs.get_scale()


def test_the_first_usable_weight_sets_the_factor_on_the_sum():
    scaler, factors = Scaler(2.0**16, 100, CPU), []
    for weight in (0.0, math.nan, math.inf, 4e6, 3.0):
        update(scaler, False, weight)
        factors.append(scaler.scale().item())
    assert factors == [1, 1, 1, 2**-6, 2**-6]


def test_an_overflow_at_the_first_step_never_raises_the_factor():
    scaler = Scaler(2.0**16, 100, CPU)
    update(scaler, True, 8.0)
    assert scaler.scale() == 0.5


def test_the_scale_has_a_ceiling_and_a_floor_at_which_skips_count():
    scaler = Scaler(1.0, 1, CPU)
    assert [update(scaler, True, 1.0) for _ in range(20)] == [True] * 16 + [False] * 4
    for _ in range(200):
        update(scaler, False, 1.0)
    assert scaler.scale() == 2**40


def test_no_value_is_read_back_from_the_device():
    scaler = Scaler(2.0**16, 10, torch.device("meta"))  # reading a meta tensor raises
    for _ in range(2):
        calibrating = scaler.update(torch.ones((), dtype=torch.bool, device="meta"), torch.ones((), device="meta"))
        assert calibrating.is_meta
        assert scaler.scale().is_meta


def test_state_of_a_later_format_is_refused():
    with pytest.raises(drawbar.CheckpointError, match="Upgrade drawbar-precision"):
        Scaler(1.0, 1, CPU).load_state_dict({"format": 2})
