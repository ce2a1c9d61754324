"""The check of a split batch, growing buffers and master weights, on two ranks."""

import pytest

import rank_state
from ranks import call_on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("backend", rank_state.BACKENDS)
def test_on_two_ranks(backend, tmp_path):
    for found in call_on_ranks(2, rank_state.outcomes, tmp_path, backend):
        assert found.pop("masked_mean").startswith("loss: does not add up over a split batch")
        resumed, whole = found.pop("bfloat16")
        assert resumed == whole > 0
        assert all(isinstance(loss, float) for loss in found.values()), found
        assert found["checked"] == found["unchecked"] == found["fails in the check"]
