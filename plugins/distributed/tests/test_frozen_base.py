"""The files of frozen parameters are the same on any backend and any number of ranks."""

import json
import shutil
from pathlib import Path

import pytest

import frozen_recipe
from harness import drawbar
from rank_recipe import assert_near, write_config
from ranks import exported, on_ranks

pytestmark = pytest.mark.slow

FSDP = {"use": "fsdp", "units": "Block"}


def config(**changes):
    shutil.copy(frozen_recipe.__file__, ".")
    return write_config(model={"use": "frozen_recipe:network", "file_bytes": 400_000}, **changes)


def shared_files(save_dir="run"):
    return {path.name: path.stat().st_mtime_ns for path in Path(save_dir, "checkpoints/frozen").iterdir()}


def test_the_base_is_written_once_and_repaired_on_any_ranks():
    drawbar("run", config(), "training.save_dir=unbroken")
    on_ranks(3, "run", config(backend=FSDP), "--stop-after", 1)
    written = shared_files()
    assert len(written) == 6
    assert written.keys() == shared_files("unbroken").keys()
    on_ranks(2, "run", config(backend="ddp"), "--stop-after", 3)
    assert shared_files() == written

    shutil.rmtree("run/checkpoints/frozen")
    assert "written it anew" in on_ranks(4, "run", config(backend=FSDP | {"ranks_per_copy": 2})).err
    assert shared_files().keys() == written.keys()
    assert_near(exported("run"), exported("unbroken"))


def test_a_change_that_one_rank_sees_is_saved():
    job = config(callbacks={"nudge": {"use": "frozen_recipe:Nudge", "step": 3}}, training={"checkpoint_every_n": 2})
    drawbar("run", job, "training.save_dir=single")
    on_ranks(2, "run", job, f"backend={json.dumps(FSDP)}")
    for step in (4, 6):
        assert_near(exported("run", "--checkpoint", step), exported("single", "--checkpoint", step))
    assert shared_files().keys() == shared_files("single").keys()
