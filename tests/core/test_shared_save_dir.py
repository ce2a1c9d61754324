"""Ranks whose `save_dir` has one name but is on disks of their own are refused before they train."""

import os

import pytest

import drawbar
from drawbar.rundir.directory import RunDirectory


class SecondRank:
    """The mesh as rank 1 sees it. Rank 0's work shows only on a shared disk."""

    rank, world_size = 1, 2

    def __init__(self, shared):
        self.shared = shared

    def on_rank_zero(self, work):
        return work() if self.shared else "token"

    def gather(self, value):
        return [True, value]


def test_a_rank_that_does_not_see_what_rank_0_wrote_is_named():
    save_dir = drawbar.Location("run", retry_in_s=0)
    with RunDirectory(save_dir, SecondRank(shared=True)).locked(1):
        assert os.listdir("run") == [".lock"]
    apart = RunDirectory(save_dir, SecondRank(shared=False))
    with pytest.raises(drawbar.ConfigError, match=r"training\.save_dir: .* not visible to rank 1"), apart.locked(1):
        pass


def test_so_is_one_whose_link_leads_to_a_disk_of_its_own():
    class WithOwnDisk(SecondRank):
        def on_rank_zero(self, work):
            os.symlink("../disk of rank 0", "run/checkpoints")
            result = work()
            os.remove("run/checkpoints")
            return result

    os.mkdir("run")
    os.mkdir("disk of rank 0")
    directory = RunDirectory(drawbar.Location("run", retry_in_s=0), WithOwnDisk(shared=True))
    with pytest.raises(drawbar.ConfigError, match="run/checkpoints is not visible to rank 1"), directory.locked(1):
        pass
