"""Two torchrun agents, of which one is lost with its ranks and comes back."""

from pathlib import Path

import pytest
import torch
from torch.distributed import TCPStore

from harness import read_metrics, wait_until
from rank_recipe import write_config
from ranks import exported, free_port, on_ranks


@pytest.mark.parametrize("lost", [0, 1])
def test_the_run_goes_on_when_the_lost_agent_returns(start, lost, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # as docs/scaling.md says
    keys = {"model": {"use": "rank_recipe:Net", "dropout": 0.2}}
    keys["training"] = {"num_train_steps": 30, "checkpoint_every_n": 5}
    config = write_config(callbacks={"slow": {"use": "rank_recipe:Pause", "seconds": 0.2}}, **keys)
    _store = TCPStore("127.0.0.1", port := free_port(), is_master=True)  # apart from both, so that either may go
    command = ["torchrun", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-backend=c10d"]
    command += [
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-conf=is_host=0,keep_alive_interval=2",
        "--local-addr=127.0.0.1",
    ]
    command += ["-m", "drawbar", "run", config]
    agents = [start(*command) for _ in range(2)]
    wait_until(lambda: "step  8/30" in Path("launchers.log").read_text())
    victim = next(each for each in agents if each.children()[0].environ()["RANK"] == str(lost))
    for process in [*victim.children(recursive=True), victim]:
        process.kill()
    agents[agents.index(victim)] = start(*command)
    assert [agent.wait(240) for agent in agents] == [0, 0]
    assert Path("launchers.log").read_text().count("from step") == 1
    on_ranks(2, "run", config, "training.save_dir=whole", "callbacks.slow=null")
    torch.testing.assert_close(exported("run"), exported("whole"), rtol=0, atol=0)
    assert read_metrics("run") == read_metrics("whole")
