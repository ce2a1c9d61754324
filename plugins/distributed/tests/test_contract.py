"""Both backends pass the check, and the check sees each fault that is put into one."""

import pytest

from contracts import assert_offers_only, breaks, each, faulty
from drawbar import testing
from drawbar_distributed import DDP

BACKENDS = {"ddp": {}, "fsdp": {"units": "Linear"}}


def summing(self, total):
    return DDP.backward(self, total * self.world_size)


def gathering_without_gradient(self, rows):
    parts = DDP.all_gather(self, rows.detach())
    return [*parts[: self.rank], rows, *parts[self.rank + 1 :]]


def keeping_its_own_weights(self, objective, model):
    own = {name: value.clone() for name, value in model.state_dict().items()}
    wrapped = DDP.wrap(self, objective, model)
    model.load_state_dict(own)
    return wrapped


def test_no_component_is_left_out():
    assert_offers_only("drawbar-distributed", backends=BACKENDS)


@pytest.mark.slow
@each(BACKENDS)
def test_backend(entry):
    testing.check_backend(entry)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faulty(DDP, backward=summing), "single-process gradient.*grad_norm.*not their sum"),
        (faulty(DDP, wrap=keeping_its_own_weights), "single-process gradient.*weights of rank 0"),
        (faulty(DDP, all_gather=gathering_without_gradient), "single-process gradient.*all_gather"),
        (faulty(DDP, all_reduce=lambda self, values: DDP.all_reduce(self, values) / 2), "collectives.*all_reduce"),
        ("single", "runs without an error.*for one process"),
    ],
)
def test_a_faulty_backend(fault, message):
    with breaks(message):
        testing.check_backend(fault)
