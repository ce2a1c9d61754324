"""What each rank runs for tests/system/test_model_state_on_ranks.py."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import drawbar
import tiny
from drawbar.jobs import fit as fit_module

BACKENDS = {"ddp": "ddp", "fsdp": {"use": "fsdp", "units": "0"}}


def masked_mean(model, batch):
    result = tiny.masked_loss(model, batch)
    return result.total / result.weight.clamp(min=1)


def with_own_all_reduce(model, batch):
    result = tiny.masked_loss(model, batch)
    dist.all_reduce(count := result.weight.clone())
    return result.total * dist.get_world_size() / count.clamp(min=1)


def fails_in_the_check(model, batch):
    result = tiny.masked_loss(model, batch)
    assert len(batch["x"]) == 6 or (dist.get_rank() == 0 and not isinstance(model[0], FSDPModule))
    return result


def narrow(model, batch):
    return model(batch["x"].bfloat16()).float().square().mean()


class Growing(nn.Linear):
    """Its table ends with another length on each rank."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 2, dtype=torch.float64)
        self.register_buffer("table", None)

    def forward(self, x):
        if self.table is None or len(self.table) < 2 + dist.get_rank():
            self.table = torch.ones(2 + dist.get_rank())
        return super().forward(x * self.table[0])


def outcomes(folder, backend):
    os.chdir(folder)
    dist.init_process_group("gloo")

    def fit(name, stop_after=None, training=None, **keys):
        settings = {"save_dir": name, "device": "cpu"} | (training or {})
        with tiny.trainer(4, settings, backend=BACKENDS[backend], **keys) as trainer:
            try:
                return trainer.fit(stop_after=stop_after).metrics.get("train/loss")
            except drawbar.ConfigError as error:
                return str(error)

    found = {each.__name__: fit(each.__name__, loss=each) for each in (masked_mean, with_own_all_reduce)}
    found["fails in the check"] = fit("failing", loss=fails_in_the_check)
    found["empty rank"] = fit("empty", training={"global_batch_size": 1})
    found["growing"] = fit("growing", model=nn.Sequential(Growing()))
    fit("resumed", 2, model=tiny.network().bfloat16(), loss=narrow)
    found["bfloat16"] = [fit(name, model=tiny.network().bfloat16(), loss=narrow) for name in ("resumed", "whole")]
    found["checked"] = fit("checked")
    fit_module.check_before_first_step = lambda loop: None
    return found | {"unchecked": fit("unchecked")}
