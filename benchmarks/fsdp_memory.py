"""Peak memory of one rank under `fsdp` and `ddp`, on the CPU, while building, training, saving and loading.

    python -m benchmarks.fsdp_memory [--ranks 1 2 4]

Each figure is the greatest resident size that any rank has reached by the end of that phase, less its size before the
model is built. Loading is measured in a second job, which resumes the first. It needs Linux, and about 5 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import drawbar
from benchmarks.measuring import ROOT, peak_resident

WIDTH, LAYERS, STEPS = 1024, 32, 2
BACKENDS = {"fsdp": {"use": "fsdp", "units": "Linear", "build_on_meta": True}, "ddp": "ddp"}
PHASES = "building", "training", "saving", "loading"


def model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def rows() -> drawbar.TensorSource:
    return drawbar.TensorSource({"x": torch.randn(64, WIDTH)})


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return (model(batch["x"]) - batch["x"]).square().mean()


class Peaks:
    def __init__(self, path: str) -> None:
        torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # its first use imports much of torch
        self.path, self.before = Path(path), peak_resident()

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        self.note(run, "loading" if run.resumed else "building")

    @drawbar.hookimpl
    def on_step_end(self, run: drawbar.Run) -> None:
        if run.step == STEPS:
            self.note(run, "training")

    @drawbar.hookimpl
    def on_checkpoint(self, run: drawbar.Run, step: int) -> None:
        if step == STEPS:
            self.note(run, "saving")

    def note(self, run: drawbar.Run, phase: str) -> None:
        most = max(run.gather(peak_resident() - self.before))
        if run.rank == 0:
            (self.path / phase).write_text(str(most))


def measure(backend: str, count: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "model": "benchmarks.fsdp_memory:model",
            "loss": "benchmarks.fsdp_memory:loss",
            "train_data": {"use": "benchmarks.fsdp_memory:rows"},
            "backend": BACKENDS[backend],
            "callbacks": {"peaks": {"use": "benchmarks.fsdp_memory:Peaks", "path": folder}},
            "training": {"save_dir": f"{folder}/run", "num_train_steps": 9, "global_batch_size": 8, "device": "cpu"},
        }
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        # With a fixed threshold, glibc gives freed tensors back, and the resident size follows what is in use.
        env = os.environ | {"PYTHONPATH": str(ROOT), "MALLOC_MMAP_THRESHOLD_": "65536"}
        for last in (STEPS, STEPS + 1):
            command = [sys.executable, "-m", "drawbar", "run", path, f"--nproc={count}", f"--stop-after={last}"]
            subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True, timeout=900)
        return [int(Path(folder, phase).read_text()) for phase in PHASES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    counts = parser.parse_args().ranks
    print(f"The weights take {LAYERS * (WIDTH + 1) * WIDTH * 4 / 1e6:.0f} MB. Peak MB of one rank:\n")
    print("| backend | ranks |", " | ".join(PHASES), "|\n" + "|---" * (2 + len(PHASES)) + "|")
    for backend, count in [*(("fsdp", count) for count in counts), ("ddp", counts[-1])]:
        figures = " | ".join(f"{size / 1e6:,.0f}" for size in measure(backend, count))
        print(f"| `{backend}` | {count} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
