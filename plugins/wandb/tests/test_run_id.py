import shutil
from pathlib import Path

import pytest

import drawbar


def id_of(folder, given=None):
    return drawbar.persistent_id(drawbar.Location(folder) / "wandb.json", given)


def test_a_copy_gets_an_id_of_its_own_and_keeps_it():
    first = id_of("run")
    shutil.copytree("run", "copy")
    assert id_of("copy") == id_of("copy") != first == id_of("run")


def test_a_copy_in_a_store_gets_an_id_of_its_own(tmp_path):
    first = id_of(original := drawbar.Location(f"memory://{tmp_path}/run").url)
    original_file, copied_file = (
        drawbar.Location(f"memory://{tmp_path}/{name}/wandb.json") for name in ("run", "copy")
    )
    copied_file.write(original_file.read())
    assert id_of(f"memory://{tmp_path}/copy") != first == id_of(original)


def test_a_moved_or_linked_run_keeps_its_id():
    first = id_of("run")
    Path("run").rename("moved")
    assert id_of("run") != first
    Path("link").symlink_to("moved")
    assert [id_of("moved"), id_of("link")] == [first, first]


def test_a_file_without_the_folder_keeps_its_id():
    Path("run").mkdir()
    Path("run/wandb.json").write_text('{"format": 1, "id": "abc"}\n')
    assert id_of("run") == "abc"


def test_a_foreign_file_is_not_replaced():
    Path("run").mkdir()
    Path("run/wandb.json").write_text('{"project": "mine"}')
    with pytest.raises(drawbar.ConfigError, match="Give the id"):
        id_of("run")
    assert (id_of("run", "given"), Path("run/wandb.json").read_text()) == ("given", '{"project": "mine"}')
