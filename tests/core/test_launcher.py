"""The launcher behind --nproc. With real ranks, it is tested in the distributed plugin."""

import signal
from types import SimpleNamespace

from torch.distributed.elastic.multiprocessing.api import SignalException

from drawbar.cli import launching


def test_nproc_gives_the_ranks_an_hour_after_each_signal():
    calls = []

    def close(number, timeout):
        calls.append((number, timeout))
        if len(calls) == 1:
            raise SignalException("again", signal.SIGINT)

    launching._forward_signal(SimpleNamespace(close=close), signal.SIGTERM)
    assert calls == [(signal.SIGTERM, 3600), (signal.SIGINT, 3600)]
