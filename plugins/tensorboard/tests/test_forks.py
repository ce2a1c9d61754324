import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny


def steps_in(save_dir):
    events = EventAccumulator(f"{save_dir}/tensorboard").Reload()
    return [event.step for event in events.Scalars("train/loss")]


@pytest.mark.parametrize("step", [4, 6], ids=["at a checkpoint", "between two"])
def test_the_curves_of_a_fork_start_at_the_fork(step):
    for save_dir, fork in (("parent", None), ("fork", {"run": "parent", "step": step})):
        training = {"save_dir": save_dir, "fork_from": fork, "train_log_every_n": 1, "checkpoint_every_n": 4}
        tiny.trainer(8, training, callbacks={"tensorboard": {}}).fit()
    assert steps_in("parent") == list(range(1, 9))
    assert steps_in("fork") == list(range(step + 1, 9))
