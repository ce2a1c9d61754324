"""Ranks that fail at once, as threads around a store that goes away with rank 0."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

import drawbar
from drawbar_distributed.failure_monitor import FailureMonitor
from harness import wait_until


class Store:
    """Keeps the thread called "slow" from reading the exit code for two heartbeats, or until the store is gone."""

    def __init__(self):
        self.values, self.gone, self.is_waited_on = Counter(), threading.Event(), threading.Event()

    def clone(self):
        return self

    def add(self, key, amount):
        if key == "code" and threading.current_thread().name.startswith("slow") and not self.is_waited_on.is_set():
            self.is_waited_on.set()
            self.gone.wait(1.0)
        if self.gone.is_set():
            raise dist.DistError("Connection reset by peer")
        self.values[key] += amount
        return self.values[key]

    def set(self, key, value):
        self.add(key, 1)

    def check(self, keys):
        return all(self.values[key] for key in keys)


def test_an_error_is_shown_once_although_a_rank_is_slow_to_notice_it():
    store, error, shown, slow = Store(), drawbar.DataError("the tape snapped"), [], []
    first, second = (FailureMonitor(store, rank, 2, timeout_in_s=120) for rank in range(2))

    with ThreadPoolExecutor(thread_name_prefix="slow") as pool:

        def show(_, rank):
            shown.append(rank)
            if rank == 0:
                slow.append(pool.submit(second.fail, error, show))
                assert store.is_waited_on.wait(60)

        code = first.fail(error, show)
        store.gone.set()
    first.close()
    second.close()
    assert shown == [0]
    assert code == slow[0].result() == 2


def test_rank_0_keeps_the_store_for_the_others_also_when_it_notices_the_failure_first():
    store, error, shown = Store(), drawbar.DataError("the tape snapped"), []
    first = FailureMonitor(store, 0, 3, timeout_in_s=120)
    store.values.update({"failures": 1, "code": 2, "acknowledged/2": 1})  # rank 2 has shown its error
    wait_until(lambda: store.values["acknowledged/0"])
    (late := threading.Timer(0.3, store.set, ["acknowledged/1", "yes"])).start()
    assert first.fail(error, lambda _, rank: shown.append(rank)) == 2
    assert store.values["acknowledged/1"]
    assert not shown
    late.join()
    first.close()
