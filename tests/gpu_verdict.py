"""`make gpu`: the GPU tests, two examples and the benchmark, each with its share of ten minutes."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[1]
GRACE_IN_S = 8


def parts(device, folder):
    """The name, the seconds and the arguments of each."""
    files = [path for pattern in ("tests/*/test_*.py", "plugins/*/tests/test_*.py") for path in ROOT.glob(pattern)]
    with_gpu_tests = sorted(str(path) for path in files if "pytest.mark.gpu" in path.read_text("utf-8"))
    yield "tests", 200, ["-m", "pytest", "-q", "-rfEs", "-n", "4", "-m", "gpu", *with_gpu_tests]
    for name, limit in (("masked_regression", 40), ("byte_lm", 80)):
        overrides = f"training.device={device}", f"training.save_dir={folder}/{name}"
        yield name, limit, ["-m", "drawbar", "run", f"examples/{name}/{name}.yaml", *overrides]
    sizes = ["--width=16", "--steps=3"] if device == "cpu" else []
    yield "benchmark", 260, ["benchmarks/gpu.py", f"--device={device}", *sizes]


def verdict(limit, arguments):
    with psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            return "FAILED" if process.wait(limit - GRACE_IN_S) else "passed"
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            processes = [*process.children(recursive=True), process]
            process.send_signal(signal.SIGINT)  # so that pytest still reports the failures so far
            for each in psutil.wait_procs(processes, GRACE_IN_S)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            return "TIMED OUT"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only shows that the script runs")
    device, lines = parser.parse_args().device, []
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device.")
    with tempfile.TemporaryDirectory() as folder:
        for name, limit, arguments in parts(device, folder):
            began, outcome = time.monotonic(), verdict(limit, arguments)
            lines.append(f"{name:18} {outcome:9} {time.monotonic() - began:4.0f} s")
    print(
        f"\n{'CPU' if device == 'cpu' else torch.cuda.get_device_name()}, torch {torch.__version__}", *lines, sep="\n"
    )
    sys.exit(not all(" passed " in line for line in lines))


if __name__ == "__main__":
    main()
