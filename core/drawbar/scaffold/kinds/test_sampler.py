import drawbar
import torch
from drawbar.testing import check_sampler, tiny_run

NAME = "plugin_name"
SAMPLER = {"use": NAME, "epochs": 2}


class Observer:
    def __init__(self) -> None:
        self.steps: list[set[str | int]] = []

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        self.steps.append(set(run.sample_keys))


def test_it_keeps_the_contract() -> None:
    check_sampler(SAMPLER)


def test_it_starts_with_the_front_and_reaches_all() -> None:
    rows = drawbar.TensorSource({"inputs": torch.ones(8, 4), "targets": torch.ones(8, 2), "mask": torch.ones(8, 2)})
    observer = Observer()
    tiny_run(train_data=drawbar.Data(rows, sampler=SAMPLER, global_batch_size=4), callbacks=[observer])
    assert observer.steps[0] == {0, 1, 2, 3}
    assert observer.steps[1] | observer.steps[2] == set(range(8))
