"""The example notebook, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from harness import ROOT, assert_same_run, checkpoint_steps

INTERRUPTED = """
import os, signal

class Interrupt:
    @drawbar.hookimpl
    def on_step_end(self, run):
        if run.step == 30:
            os.killpg(0, signal.SIGINT)  # as Jupyter's stop button does

keys = {key: getattr(trainer.config, key) for key in ("model", "loss", "train_data", "validation_data", "schedule")}
drawbar.Trainer(**keys, training=trainer.config.training, callbacks=[Interrupt()]).fit(fresh=True)
"""


@pytest.mark.slow
def test_it_trains_draws_a_bar_starts_over_and_survives_an_interrupt():
    notebook = nbformat.read(ROOT / "examples/notebook/wave.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED, metadata={"tags": ["raises-exception"]}))
    notebook.cells += [nbformat.v4.new_code_cell("trainer.fit()") for _ in range(2)]
    NotebookClient(notebook, timeout=120).execute()
    _, trainer, fit, history, _, interrupted, _, again = (
        cell.outputs for cell in notebook.cells if cell.cell_type == "code"
    )
    assert "25 epochs, batches of 32" in trainer[0].data["text/plain"]
    (bar,) = [each for each in fit if each.output_type == "display_data"]
    assert "400/400" in bar.data["text/html"]
    assert fit[-1].data["text/plain"].startswith("FitResult: finished at step 400")
    assert float(history[0].data["text/plain"].split()[-1]) < 0.05  # of a variance of 0.5
    assert interrupted[-1].ename == "KeyboardInterrupt"
    assert checkpoint_steps("runs/wave") == [30, 400]
    assert_same_run("runs/wave", "runs/wave.old-1")
    assert "To start over, pass fresh=True" in "".join(each.get("text", "") for each in again)
