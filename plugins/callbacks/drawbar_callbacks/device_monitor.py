"""Readings of the machine."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean

import psutil  # type: ignore[import-untyped]
import torch

import drawbar
from drawbar_callbacks.common import log, report_ranks

_GIB = 2**30
_POWER_UNITS_PER_W = 1 if torch.version.hip else 1000  # torch passes on the driver's own unit


class DeviceMonitor:
    """At each logging step, logs memory with the workers', and a GPU's memory, load, power and temperature."""

    only_observes = True

    def __init__(self) -> None:
        self._unreadable: set[str] = set()

    @drawbar.hookimpl
    def on_before_metrics(self, run: drawbar.Run) -> None:
        ranks = run.gather(self.read(run.device))
        if run.rank != 0:
            return
        for name in dict.fromkeys(name for own in ranks for name in own):
            values = [own[name] for own in ranks if name in own]
            run.record(f"device/{name}", fmean(values))
            if run.world_size > 1:
                run.record(f"device/max/{name}", max(values))
        report_ranks(run, "device", ranks)

    def read(self, device: torch.device) -> dict[str, float]:
        """This rank's readings. One that cannot be read is left out, with one warning."""
        readings = {}
        for what, reader in (_HOST | _ACCELERATORS.get(device.type, {})).items():
            try:
                readings.update(reader(device))
            except Exception as error:  # drivers raise errors of their own, and no reading is worth a run
                if what not in self._unreadable:
                    log.warning("device_monitor cannot read %s: %s: %s", what, type(error).__name__, error)
                self._unreadable.add(what)
        return readings


def _process_memory(device: torch.device) -> dict[str, float]:
    process = psutil.Process()
    workers = sum(map(_bytes_of, process.children(recursive=True)))
    return {"memory_gib": (_bytes_of(process) + workers) / _GIB, "worker_memory_gib": workers / _GIB}


def _bytes_of(process: psutil.Process) -> int:
    """Forked workers share most of their pages. The proportional size counts each page once among them."""
    try:
        try:
            memory = process.memory_full_info()
        except psutil.AccessDenied:
            memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(getattr(memory, "pss", memory.rss))


def _cuda_memory(device: torch.device) -> dict[str, float]:
    return {
        "gpu_memory_gib": torch.cuda.memory_allocated(device) / _GIB,
        "gpu_peak_memory_gib": torch.cuda.max_memory_allocated(device) / _GIB,
        "gpu_reserved_memory_gib": torch.cuda.memory_reserved(device) / _GIB,
    }


_Readers = dict[str, Callable[[torch.device], dict[str, float]]]

_HOST: _Readers = {
    "the memory of the process": _process_memory,
    "the memory of the machine": lambda _: {"host_memory_percent": psutil.virtual_memory().percent},
}
_ACCELERATORS: dict[str, _Readers] = {
    "cuda": {
        "the GPU's memory": _cuda_memory,
        "the GPU's load": lambda device: {"gpu_load_percent": torch.cuda.utilization(device)},
        "the GPU's power": lambda device: {"gpu_power_w": torch.cuda.power_draw(device) / _POWER_UNITS_PER_W},
        "the GPU's temperature": lambda device: {"gpu_temperature_c": torch.cuda.temperature(device)},
    },
    "mps": {"the GPU's memory": lambda _: {"gpu_memory_gib": torch.mps.current_allocated_memory() / _GIB}},
}
