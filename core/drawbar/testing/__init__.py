"""For the tests of a plugin: a tiny run in one call, and a contract check for each kind.

A check takes what a config would say, or a live object, and raises an AssertionError that names the broken rule.
Those that train also take these keywords:

- `ranks`: how many processes to try besides one. With 1, no process is started.
- `ignore`: patterns of metrics, state and attributes that follow the clock, or that need not survive a resume.
- `timeout_in_s`: how long the processes may take before that counts as a hang.
- any top-level key of a config, in place of the default of `tiny_run`.
"""

from drawbar.testing.backends import check_backend
from drawbar.testing.configuring import check_command, check_preset
from drawbar.testing.devices import as_on_an_accelerator
from drawbar.testing.learning import check_loss, check_model
from drawbar.testing.mixers import check_mixer
from drawbar.testing.observing import check_callback, check_metric
from drawbar.testing.running import TinyRun, tiny_run
from drawbar.testing.samplers import check_sampler
from drawbar.testing.sources import check_source
from drawbar.testing.updating import check_optimizer, check_precision, check_schedule, check_update
from drawbar.testing.writers import check_writer

__all__ = [
    "TinyRun",
    "as_on_an_accelerator",
    "check_backend",
    "check_callback",
    "check_command",
    "check_loss",
    "check_metric",
    "check_mixer",
    "check_model",
    "check_optimizer",
    "check_precision",
    "check_preset",
    "check_sampler",
    "check_schedule",
    "check_source",
    "check_update",
    "check_writer",
    "tiny_run",
]
