"""Drawbar deletes and replaces only files that it wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import drawbar
import tiny
from drawbar.checkpoint.format import write_manifest
from drawbar.cli.main import main
from harness import checkpoint_steps

KEEP_ONE = {"checkpoint_max_to_keep": 1}


def trainer(save_dir="run", steps=6, training=None, **keys):
    return tiny.trainer(steps, {"save_dir": save_dir, "checkpoint_every_n": 2} | (training or {}), **keys)


def put(*paths, content=b'{"step": 100, "note": "mine"}\n'):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return dict.fromkeys(paths, content)


def files(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def publishing(text, name="note"):
    return tiny.on("on_step_end", lambda run: run.publish(drawbar.Text(name, text)))


def export(*arguments):
    return CliRunner().invoke(main, ["export", *arguments])


def test_pruning_leaves_a_users_files_in_old_and_new_checkpoints():
    trainer().fit(stop_after=4)
    names = ["notes.txt", "plots/loss.png", ".download.partial"]
    mine = put(*(f"run/checkpoints/step-00000000{step}/{name}" for step in (2, 4, 5, 6) for name in names))
    copy = shutil.copy("run/checkpoints/step-000000002/model-00000.safetensors", "run/checkpoints/step-000000002/best")
    mine |= put(*(f"run/checkpoints/step-00000000{step}/model-00001.safetensors" for step in (2, 4)))
    trainer(training=KEEP_ONE).fit()
    own = json.loads(Path("run/checkpoints/step-000000006/manifest.json").read_bytes())["files"]
    newest = {f"run/checkpoints/step-000000006/{name}" for name in [*own, "manifest.json"]}
    assert files("run/checkpoints").keys() == {*mine, copy, *newest}
    assert "step-000000002  no checkpoint, only other files" in CliRunner().invoke(main, ["inspect", "run"]).output


def test_an_interrupted_save_or_prune_is_cleaned_up():
    trainer().fit(stop_after=4)
    os.remove("run/checkpoints/step-000000002/manifest.json")
    shutil.copytree("run/checkpoints/step-000000002", "run/checkpoints/step-000000005")
    put("run/checkpoints/step-000000005/.0123456789abcdef.partial")
    trainer(training=KEEP_ONE).fit()
    assert os.listdir("run/checkpoints") == ["step-000000006"]


@pytest.mark.parametrize("name", ["manifest.json", "model-00000.safetensors"])
def test_another_programs_checkpoint_is_not_saved_over(name):
    trainer().fit(stop_after=2)
    mine = put(f"run/checkpoints/step-000000004/{name}")
    with pytest.raises(drawbar.CheckpointError, match=f"holds a {name} that Drawbar did not write"):
        trainer().fit()
    assert files("run/checkpoints/step-000000004") == mine


def test_a_manifest_cannot_name_files_outside_its_folder():
    trainer().fit(stop_after=4)
    mine = put("run/checkpoints/notes.txt")
    manifest = json.loads(Path("run/checkpoints/step-000000002/manifest.json").read_bytes())
    manifest["files"]["../notes.txt"] = manifest["frozen"]["../notes.txt"] = manifest.pop("sha256")
    write_manifest(drawbar.Location("run/checkpoints/step-000000002"), manifest)
    trainer(training=KEEP_ONE).fit()
    assert checkpoint_steps("run") == [6]
    assert mine.items() <= files("run").items()


def test_a_linked_checkpoint_is_resumed_from_and_never_changed():
    trainer("base").fit(stop_after=2)
    before = files("base")
    os.makedirs("run/checkpoints")
    os.symlink(Path("base/checkpoints/step-000000002").resolve(), "run/checkpoints/step-000000002")
    with pytest.raises(drawbar.DrawbarError, match="step-000000002 is a link"):
        trainer(steps=2).fit()  # to finish the run saves that step again
    trainer(training=KEEP_ONE, callbacks=[seen := tiny.Seen()]).fit()
    assert len(seen.batches) == 4
    assert files("base") == before


@pytest.mark.parametrize("link", [os.link, lambda file, name: os.symlink(os.path.abspath(file), name)])
def test_a_run_made_of_links_to_files_leaves_the_original_alone(link):
    settings = KEEP_ONE | {"train_log_every_n": 1}
    trainer("base", training=settings, callbacks=[publishing("base")]).fit(stop_after=2)
    shutil.copytree("base", "run", copy_function=link, ignore=shutil.ignore_patterns(".lock"))
    before = files("base")
    trainer(training=settings, callbacks=[publishing("branch")]).fit()
    assert files("base") == before


def test_checkpoints_may_be_linked_to_another_disk_but_not_to_another_run():
    for folder in ("scratch", "run", "second"):
        os.mkdir(folder)
    for name in ("run", "second"):
        os.symlink("../scratch", f"{name}/checkpoints")
    trainer(training=KEEP_ONE).fit(stop_after=2)
    trainer(training=KEEP_ONE).fit()
    assert os.listdir("scratch") == ["step-000000006"]
    with pytest.raises(drawbar.ConfigError, match=r"second/checkpoints is a link .* another run"):
        trainer("second", 8, KEEP_ONE).fit()


@pytest.mark.parametrize("name", ["metrics.jsonl", "changes.jsonl"])
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_another_programs_log_is_not_truncated(name, has_checkpoint):
    put("run/checkpoints/last.ckpt")
    if has_checkpoint:
        shutil.copytree(trainer("base", 2).fit().checkpoint, "run/checkpoints/step-000000002")
    mine = put(f"run/{name}")
    with pytest.raises(drawbar.ConfigError, match=f"holds a {name} that Drawbar did not write"):
        trainer().fit()
    assert mine.items() <= files("run").items()


def test_artifacts_are_truncated_and_written_around_a_users_files():
    mine = put("run/artifacts/note/step-000000001.txt", "run/artifacts/plots/step-000000100.txt")
    trainer(callbacks=[publishing("first")]).fit(stop_after=4)
    shutil.rmtree("run/checkpoints/step-000000004")
    mine |= put("run/artifacts/note/step-000000003.png")
    trainer(steps=3, callbacks=[publishing("second")]).fit()
    written = {"1.1": b"first", "2": b"first", "3": b"second"}
    assert files("run/artifacts") == mine | {f"run/artifacts/note/step-00000000{n}.txt": written[n] for n in written}


def test_without_an_index_later_artifacts_are_set_aside():
    trainer(callbacks=[publishing("first")]).fit(stop_after=3)
    shutil.rmtree("run/checkpoints/step-000000003")
    os.remove("run/.artifacts.jsonl")
    trainer(steps=3, callbacks=[publishing("second")]).fit()
    assert Path("run/artifacts/note/step-000000003.txt").read_text() == "second"
    assert files("run/set-aside") == {"run/set-aside/note/step-000000003.txt": b"first"}


def test_any_artifact_name_gets_a_file_of_its_own():
    long = "港" * 100
    names = [".", "_.", "a//b", "a/_/b", "a", "a/step-000000001.txt", f"{long}1", f"{long}2", "x/" * 3000, "\0", "/etc"]
    trainer(steps=1, callbacks=[publishing(str(number), name) for number, name in enumerate(names)]).fit()
    assert sorted(map(int, files("run/artifacts").values())) == list(range(len(names)))


def test_any_name_of_weights_gets_a_file_of_its_own():
    names = ["ema", "EMA", "w" * 300, "w" * 301, "../up"]

    class Offers:
        def named_weights(self):
            return {name: {"2.bias": torch.full([2], float(number))} for number, name in enumerate(names)}

        def load_named_weights(self, weights):
            pass

        @drawbar.hookimpl
        def on_step_end(self):
            pass

    folder = trainer(steps=1, callbacks=[Offers()]).fit().checkpoint
    assert len({name.casefold() for name in os.listdir(folder) if name.startswith("weights.")}) == len(names)
    for number, name in enumerate(names):
        drawbar.load_weights(model := tiny.network(), "run", weights=name)
        assert model[2].bias.tolist() == [number, number]


def mirrored(save_dir, text, **options):
    trainer(save_dir, 4, {"artifact_mirror": "mirror"}, callbacks=[publishing(text)]).fit(**options)


@pytest.mark.parametrize("name", ["config.yaml", "artifacts/note/step-000000001.txt"])
def test_a_mirror_with_other_files_gets_a_subfolder(name):
    mine = put(f"mirror/{name}")
    mirrored("run", "own", stop_after=2)
    mirrored("run", "own")
    (folder,) = Path("mirror").glob("run-*")
    assert list(files(folder / "artifacts").values()) == [b"own"] * 4
    assert mine.items() <= files("mirror").items()


@pytest.mark.parametrize("second", ["another folder", "the same folder anew", "a copy"])
def test_two_runs_with_one_mirror_both_keep_their_copies(second):
    mirrored("run", "first", stop_after=2)
    shutil.copytree("run", "a copy")
    mirrored("run", "first")
    before = files("mirror")
    if second == "the same folder anew":
        shutil.rmtree("run")
    mirrored("run" if second == "the same folder anew" else second, "second")
    assert before.items() <= files("mirror").items()
    assert b"second" in files("mirror").values()


def test_a_moved_run_keeps_its_mirror_and_a_file_that_was_put_there():
    mirrored("run", "own", stop_after=2)
    (mine,) = put("mirror/artifacts/note/step-000000004.txt").values()
    os.rename("run", "moved")
    mirrored("moved", "own")
    assert list(files("mirror/artifacts").values()) == [b"own"] * 4
    assert list(files("mirror/set-aside").values()) == [mine]


def test_an_evaluation_replaces_only_its_own_files():
    def evaluate(text):
        publish = tiny.on("on_eval", lambda run: run.publish(drawbar.Text("note", text)))
        trainer(validation_data=drawbar.TensorSource(tiny.tensors(12)), callbacks=[publish]).evaluate()

    trainer(steps=2).fit()
    put("run/eval/metrics.jsonl")
    with pytest.raises(drawbar.ConfigError, match=r"eval holds a metrics\.jsonl that Drawbar did not write"):
        evaluate("refused")
    os.remove("run/eval/metrics.jsonl")
    mine = put("run/eval/artifacts/note/step-000000002.txt")
    for text in ("first", "second", "third"):
        evaluate(text)
    assert files("run/eval/artifacts") == mine | {"run/eval/artifacts/note/step-000000002.1.txt": b"third"}


def predict(output, at_third_batch=None):
    def scores(model, batch):
        if at_third_batch and batch["row"][0] == 24:
            at_third_batch()
        return {"score": model(batch["x"])}

    data = drawbar.TensorSource(tiny.tensors())
    return trainer(inference_data=data, predict=scores, output={"path": output, "rows_per_part": 6}).predict()


def test_inference_leaves_other_parts_and_refuses_those_that_would_pass_for_its_own():
    with pytest.raises(ZeroDivisionError):
        predict("out/", lambda: 1 / 0)
    mine = put("out/part-000000.csv", "out/part-000009.csv")
    for name in ("part-000004.jsonl", "part-000099.jsonl"):  # the next one, and one that it never gets to
        put(f"out/{name}")
        with pytest.raises(drawbar.ConfigError, match=f"{name} already holds something"):
            predict("out/", lambda: None)
        os.remove(f"out/{name}")
    assert predict("out/", lambda: None).rows == 48
    assert mine.items() <= files("out").items()


@pytest.mark.parametrize(("output", "file"), [("out.jsonl", "out.jsonl"), ("out/", "out/part-000005.jsonl")])
def test_a_file_that_appears_during_inference_costs_neither_itself_nor_the_rows(output, file):
    mine = {}
    with pytest.raises(drawbar.ConfigError, match="already holds something"):
        predict(output, lambda: mine.update(put(file)))
    assert Path(file).read_bytes() == mine[file]
    os.remove(file)
    assert predict(output, lambda: None).rows == 48


def test_an_export_replaces_only_an_export():
    (run := trainer()).fit()
    safetensors.torch.save_file(tiny.network(seed=1).state_dict(), "model.safetensors", {"format": "pt"})
    before = Path("model.safetensors").read_bytes()
    assert "model.safetensors exists" in export("run", "model.safetensors").stderr
    assert Path("model.safetensors").read_bytes() == before
    assert export("run", "own.safetensors", "--checkpoint", "2").exit_code == 0
    drawbar.load_weights(earlier := tiny.network(), "own.safetensors")
    safetensors.torch.save_file(earlier.state_dict(), "unmarked.safetensors", {"format": "pt"})  # as release 1 did
    for name in ("own.safetensors", "unmarked.safetensors"):
        assert export("run", name).exit_code == 0
        torch.testing.assert_close(safetensors.torch.load_file(name), dict(run.model.state_dict()), rtol=0, atol=0)


def test_an_export_does_not_replace_the_weights_that_the_run_started_from():
    trainer("base", 2).fit()
    export("base", "base.safetensors")
    before = Path("base.safetensors").read_bytes()
    trainer(training={"initial_checkpoint_dir": "base.safetensors"}).fit()
    assert "is an input of run" in export("run", "./base.safetensors").stderr
    assert Path("base.safetensors").read_bytes() == before


def test_another_programs_lock_file_keeps_its_content():
    mine = put("run/.lock")
    trainer(steps=1).fit()
    assert mine.items() <= files("run").items()
