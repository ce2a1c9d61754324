"""Several passes in a step, with frozen groups, skipped units and gradient penalties, against plain autograd."""

import pytest

import rank_passes
from ranks import LOOPBACK, call_on_ranks

CONFIGS = {
    "ddp": {},
    "ddp recomputing": {"recompute": "Block"},
    "one unit": {"units": []},
    "blocks": {"units": "Block"},
    "empty root": {"units": ["generator", "critic", "shared"], "reshard_after_forward": False},
    "nested": {"units": ["Block", "critic", "critic.*.linear"], "reduce_every_micro_batch": True},
    "fsdp recomputing": {"units": ["Block", "critic.*.linear"], "recompute": "Block"},
    "hybrid": {"units": "Block", "ranks_per_copy": 1},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CONFIGS)
def test_on_one_rank(name, device, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, LOOPBACK["GLOO_SOCKET_IFNAME"])
    rank_passes.check_passes(CONFIGS[name], device)


@pytest.mark.slow
def test_on_two_ranks():
    call_on_ranks(2, rank_passes.check_each, [CONFIGS[name] for name in ("ddp recomputing", "blocks", "hybrid")])


@pytest.mark.slow
def test_a_gradient_penalty_through_all_gather():
    call_on_ranks(2, rank_passes.check_penalty_through_all_gather)


@pytest.mark.slow
def test_ranks_that_use_the_units_differently_are_refused():
    messages, _ = call_on_ranks(2, rank_passes.mismatched_units)
    assert {name: message.partition(". Every rank must")[0] for name, message in messages.items()} == {
        "picked": "backend.units: rank 0 is about to run critic.0, but rank 1 to run critic.1",
        "reordered": "backend.units: rank 0 is about to run critic.0, but rank 1 to run critic.1",
        "repeated": "backend.units: rank 0 is about to end the forward pass, but rank 1 to run critic.0",
        "detached": "backend.units: different tensors require gradients when ranks 0 and 1 run critic.1",
        "penalized": "backend.units: rank 0 is about to end the forward pass, but rank 1 to differentiate critic.1",
    }
