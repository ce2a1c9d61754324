"""What the fork server loads once, since importing would be most of a fault's cost."""

import gc
import importlib

for name in (
    "torch._dynamo",
    "torch.distributed.run",
    "torch.distributed.fsdp",
    "numpy.ma",
    "s3fs",
    "webdataset",
    "drawbar.cli.main",
    "drawbar.jobs.trainer",
    "drawbar_callbacks.ema",
    "drawbar_distributed",
    "drawbar_mixers",
    "drawbar_updates",
    "drawbar_webdataset",
    "chaos_recipe",
    "harness",
    "probe",
):
    importlib.import_module(name)
gc.freeze()
