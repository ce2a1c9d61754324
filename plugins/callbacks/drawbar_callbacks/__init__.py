"""Callbacks for long runs: averaged and base weights, monitors, and rules for stopping."""

from drawbar_callbacks.base_model import LoadBaseModel
from drawbar_callbacks.data_wait import DataWait
from drawbar_callbacks.device_monitor import DeviceMonitor
from drawbar_callbacks.ema import EMA
from drawbar_callbacks.grad_stats import GradStats
from drawbar_callbacks.heartbeat import Heartbeat
from drawbar_callbacks.manual_gc import ManualGC
from drawbar_callbacks.profiler import Profiler
from drawbar_callbacks.speed import Speed
from drawbar_callbacks.spike_report import SpikeReport
from drawbar_callbacks.spike_skip import SpikeSkip
from drawbar_callbacks.stopping import EarlyStop, TimeLimit
from drawbar_callbacks.watchdog import Watchdog

__all__ = [
    "EMA",
    "DataWait",
    "DeviceMonitor",
    "EarlyStop",
    "GradStats",
    "Heartbeat",
    "LoadBaseModel",
    "ManualGC",
    "Profiler",
    "Speed",
    "SpikeReport",
    "SpikeSkip",
    "TimeLimit",
    "Watchdog",
]
