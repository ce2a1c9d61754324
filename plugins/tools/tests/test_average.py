from pathlib import Path

import safetensors.torch
import torch

from harness import saved_tensors


def test_it_is_the_mean_of_the_last_checkpoints(line, cli):
    cli("run", line)
    for _ in range(2):  # the second replaces the first
        cli("average", "runs/line", "mean.safetensors", "--last=2")
    older, newest = (saved_tensors("runs/line", step=step) for step in (8, 12))
    expected = {name: ((older[name].double() + newest[name].double()) / 2).float() for name in newest}
    expected["1.num_batches_tracked"] = torch.tensor(12)
    torch.testing.assert_close(safetensors.torch.load_file("mean.safetensors"), expected, rtol=0, atol=0)


def test_mistakes_write_nothing(line, cli):
    cli("run", line, "--stop-after=4")
    cli("run", line, "model.width=3", "--accept-changes")
    Path("mine.safetensors").write_text("mine")
    for run, out, last, message in [
        ("runs", "a", 1, "runs is not a run"),
        ("runs/line", "a", 4, "has only those of the steps 4, 8, 12"),
        ("runs/line", "a", 3, "in the shape that step 12 has"),
        ("runs/line", "mine", 2, "is not known as an earlier export"),
    ]:
        assert message in cli("average", run, f"{out}.safetensors", "--last", last, code=2).output
    assert [path.read_text() for path in Path().glob("*.safetensors")] == ["mine"]
