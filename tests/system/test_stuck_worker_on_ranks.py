"""One rank's worker is stuck while the other rank has its batch and could enter the step's collectives."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

import drawbar
from drawbar.testing import tiny_run

pytestmark = pytest.mark.slow


def test_all_ranks_save_on_a_signal_and_resume_exactly():
    marker = Path("stalled").absolute()

    def run(save_dir):
        def stall(row):
            if row == 15 and not marker.exists():
                marker.touch()
                while not marker.with_name("stepped").exists():
                    time.sleep(0.05)
                os.kill(os.getppid(), signal.SIGTERM)  # the rank that started this worker
                time.sleep(600)
            return torch.tensor([row / 10])

        class Note:
            @drawbar.hookimpl
            def on_step_start(self, run):
                with marker.with_name(f"{save_dir}-{run.rank}").open("a") as file:
                    print(run.step + 1, file=file)

            @drawbar.hookimpl
            def on_step_end(self, run):
                if run.step == 3:
                    marker.with_name("stepped").touch()

        torch.manual_seed(0)
        return tiny_run(
            ranks=2,
            backend="ddp",
            model=torch.nn.Linear(1, 1),
            loss=lambda model, batch: model(batch).square().mean(),
            train_data=drawbar.Data(range(24), map=stall, shuffle=False),
            validation_data=None,
            callbacks=[Note()],
            training={"num_train_steps": 6, "global_batch_size": 4, "num_workers": 1, "save_dir": save_dir},
        )

    with pytest.raises(BaseException, match="143"):
        run("cut")
    assert Path("cut-0").read_text().split() == ["1", "2", "3"]
    assert run("cut").metrics["train/loss"] == run("whole").metrics["train/loss"]
    assert Path("cut-0").read_text() == Path("whole-0").read_text()
