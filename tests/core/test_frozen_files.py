"""Frozen parameters are written once, to files that a run's checkpoints share."""

import copy
import math
import os
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import drawbar
import harness
import tiny
from drawbar.checkpoint import frozen
from drawbar.cli.main import main
from harness import checkpoint_steps, read_metrics, saved_tensors

FROZEN = Path("run/checkpoints/frozen")
BASE = {"0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"}


def network(seed=0, width=400):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width)).requires_grad_(False)
    return nn.Sequential(base, nn.Tanh(), nn.Linear(width, 2)).double()


def trainer(training=None, model=None, **keys):
    training = {"save_dir": "run", "checkpoint_every_n": 2} | (training or {})
    return tiny.trainer(8, training, model=model or network(), **keys)


def shared_files():
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in FROZEN.iterdir()}


def loaded(path="run", **options):
    drawbar.load_weights(model := network(seed=9), path, **options)
    return model


def at_step(step, change):
    return tiny.on("on_step_end", lambda run: run.step == step and change(run.model[0][1].weight))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def test_the_base_is_written_once_also_over_a_resume():
    unbroken = trainer({"save_dir": "unbroken"})
    unbroken.fit()
    trainer().fit(stop_after=3)
    written = shared_files()
    resumed = trainer(model=network(seed=5))
    resumed.fit()
    assert shared_files() == written
    tiny.assert_same_weights(resumed.model, unbroken.model)

    (base,) = map(safetensors.torch.load_file, written)
    assert base.keys() == BASE
    assert all(saved_tensors("run", step=step).keys() == {"2.weight", "2.bias"} for step in checkpoint_steps("run"))
    torch.testing.assert_close(base | saved_tensors("run"), dict(unbroken.model.state_dict()), rtol=0, atol=0)


def test_a_small_base_stays_in_the_checkpoint():
    trainer(model=network(width=8)).fit()
    assert not FROZEN.exists()
    assert saved_tensors("run").keys() > BASE


def replace(weight):
    weight.data = weight.data.T.clone()


CHANGES = {
    "through data": lambda weight: weight.data[7, 7].add_(1e-15),
    "through numpy": lambda weight: weight.numpy().sort(),
    "replaced": replace,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_hooks_change_is_saved_and_then_shared_again(change):
    models = {}
    look = tiny.on("on_step_end", lambda run: models.update({run.step: copy.deepcopy(run.model)}))
    trainer(callbacks={"change": at_step(3, change), "look": look}).fit()
    for step in (2, 4, 6, 8):
        tiny.assert_same_weights(loaded(checkpoint=step), models[step])
    assert [step for step in (2, 4, 6, 8) if "0.1.weight" in saved_tensors("run", step=step)] == [4]


def test_a_parameter_that_is_unfrozen_or_always_changes_is_not_shared():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer(model=model, optimizer=optimizer, callbacks=[at_step(3, torch.Tensor.requires_grad_)]).fit()
    tiny.assert_same_weights(loaded(), model)
    assert not torch.equal(model[0][1].weight, network()[0][1].weight)

    teacher = trainer(
        {"save_dir": "other"}, callbacks=[tiny.on("on_step_end", lambda run: run.model[0][1].weight.neg_().mul_(0.9))]
    )
    teacher.fit()
    assert not Path("other/checkpoints/frozen").exists()
    tiny.assert_same_weights(loaded("other"), teacher.model)


def test_weights_that_are_swapped_in_and_out_are_no_change():
    class Doubled:
        def named_weights(self):
            return {"doubled": {"0.1.bias": network()[0][1].bias * 2}}

        def load_named_weights(self, weights):
            pass

        @drawbar.hookimpl
        def on_step_end(self, run):
            with run.weights("doubled"):
                pass

    trainer(callbacks=[Doubled()]).fit()
    assert BASE.isdisjoint(saved_tensors("run"))
    assert len(shared_files()) == 1
    assert torch.equal(loaded(weights="doubled")[0][1].bias, loaded()[0][1].bias * 2)


def test_a_base_that_is_restored_in_another_type_is_saved_in_that_type():
    def loss(model, batch):
        return model[1:](model[0](batch["x"].to(model[0][0].bias.dtype)).double()).square().mean()

    trainer(loss=loss).fit(stop_after=2)
    (model := network())[0].float()
    trainer(loss=loss, model=model).fit()
    tiny.assert_same_weights(loaded(), model.double())


@pytest.mark.parametrize(("keep_best", "files"), [(None, 1), ({"metric": "eval/dev/score"}, 2)])
def test_a_file_goes_with_the_last_checkpoint_that_needs_it(keep_best, files):
    scores = iter(range(9))
    trainer(
        {"checkpoint_max_to_keep": 1, "eval_every_n": 2, "keep_best": keep_best},
        validation_data={"dev": {"evaluate": lambda model: {"score": next(scores)}}},
        callbacks=[at_step(3, replace)],
    ).fit()
    assert len(shared_files()) == files
    assert all(loaded(checkpoint=step) for step in checkpoint_steps("run"))


def test_what_a_kill_left_is_cleared_away():
    trainer().fit(stop_after=2)
    needed = set(shared_files())
    shutil.copy(*needed, FROZEN / "0123456789abcdef.safetensors")
    foreign = {FROZEN / name for name in ("notes.txt", "fedcba9876543210.safetensors", ".download.partial")}
    for file in (FROZEN / ".0123456789abcdef.partial", *foreign):
        file.write_bytes(b"left")
    trainer().fit()
    assert set(shared_files()) == needed | foreign


@pytest.mark.parametrize("harm", [flip_a_bit, os.remove])
def test_a_damaged_file_is_written_anew_by_a_model_that_is_built_with_those_weights(harm, caplog):
    def load_base(model, restoring):
        if not restoring:
            model[0].load_state_dict(network(seed=3)[0].state_dict())

    keys = {"callbacks": [tiny.on("on_model_built", load_base)]}
    unbroken = trainer({"save_dir": "unbroken"}, **keys)
    unbroken.fit()
    trainer(**keys).fit(stop_after=6)
    harm(file := next(FROZEN.iterdir()))
    assert CliRunner().invoke(main, ["inspect", "run"]).output.count("DAMAGED") == 3
    with pytest.raises(drawbar.CheckpointError, match=f"{file}, which holds its frozen parameters"):
        loaded()

    before = {path: path.read_bytes() for path in Path("run/checkpoints").rglob("*.*")}
    with pytest.raises(drawbar.CheckpointError, match=f"{file}.* the model as built does not have those weights"):
        trainer(callbacks=[tiny.Seen()]).fit()
    assert before == {path: path.read_bytes() for path in Path("run/checkpoints").rglob("*.*")}

    resumed = trainer(**keys)
    resumed.fit()
    assert f"{file} was damaged or missing" in caplog.text
    assert "Using step" not in caplog.text
    tiny.assert_same_weights(resumed.model, unbroken.model)
    assert "DAMAGED" not in CliRunner().invoke(main, ["inspect", "run"]).output


def test_a_damaged_file_is_written_anew_from_the_warm_start():
    safetensors.torch.save_file(network(seed=3).state_dict(), "base.safetensors")
    training = {"initial_checkpoint_dir": "base.safetensors", "warm_start": {"skip": ["0.0.*"]}}
    (unbroken := trainer(training | {"save_dir": "unbroken"})).fit()
    trainer(training).fit(stop_after=4)
    flip_a_bit(next(FROZEN.iterdir()))
    os.rename("base.safetensors", "away")
    with pytest.raises(drawbar.CheckpointError, match="the model as built does not have those weights"):
        trainer(training).fit()
    os.rename("away", "base.safetensors")
    (resumed := trainer(training)).fit()
    tiny.assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 100), flip_a_bit])
def test_a_file_that_is_lost_in_mid_run_is_written_again(harm, caplog):
    run = trainer(callbacks=[tiny.on("on_checkpoint", lambda step: step == 2 and harm(*FROZEN.iterdir()))])
    run.fit()
    assert caplog.text.count("What it held is saved again") == 1
    tiny.assert_same_weights(loaded(), run.model)
    tiny.assert_same_weights(loaded(checkpoint=2)[0], run.model[0])


@pytest.mark.parametrize("lost_at", ["a stop", "a save"])
def test_a_large_tensor_is_cut_into_files_of_which_any_may_be_lost(lost_at, monkeypatch):
    def lose_one():
        max(FROZEN.iterdir(), key=os.path.getsize).unlink()

    monkeypatch.setattr(frozen, "_FILE_BYTES", 500_000)
    (unbroken := trainer({"save_dir": "unbroken"})).fit()
    callbacks = [tiny.on("on_checkpoint", lambda step: step == 2 and lost_at == "a save" and lose_one())]
    trainer(callbacks=callbacks).fit(stop_after=5)
    if lost_at == "a stop":
        lose_one()
    (resumed := trainer(callbacks=callbacks)).fit()
    tiny.assert_same_weights(resumed.model, unbroken.model)
    tiny.assert_same_weights(loaded(), unbroken.model)
    parts = [safetensors.torch.load_file(file).get("0.1.weight", ()) for file in FROZEN.iterdir()]
    assert sorted(filter(None, map(len, parts))) == [88, 156, 156]


def test_a_base_that_a_hook_freezes_at_each_start_is_written_once():
    def fit(**options):
        freeze = tiny.on("on_train_start", lambda run: run.model[0].requires_grad_(False))
        trainer(model=network().requires_grad_(), callbacks=[freeze]).fit(**options)

    fit(stop_after=2)
    written = shared_files()
    fit()
    assert shared_files() == written
    assert BASE.isdisjoint(saved_tensors("run", step=4))


def test_a_checkpoint_that_was_renamed_to_keep_it_keeps_its_files():
    training = {"checkpoint_max_to_keep": 1}
    (early := trainer(training)).fit(stop_after=2)
    shutil.copytree("run/checkpoints/step-000000002", "run/checkpoints/keep-this")
    Path("run/checkpoints/notes.txt").touch()
    trainer(training, callbacks=[at_step(3, replace)]).fit()
    tiny.assert_same_weights(loaded("run/checkpoints/keep-this"), early.model)


@pytest.mark.parametrize("dies_at", range(8))
def test_a_run_that_dies_around_a_change_to_the_files_ends_as_an_unbroken_one(dies_at, monkeypatch):
    class Killed(BaseException):
        pass

    def job(save_dir):
        training = {"save_dir": save_dir, "checkpoint_max_to_keep": 1}
        return trainer(training, callbacks=[at_step(3, torch.neg_)])

    def dying(change):
        def changed(location, *content, **options):
            if "/checkpoints/" in location.url:
                changes.append(location.url)
                if len(changes) > limit:
                    raise Killed if threading.current_thread() is threading.main_thread() else OSError("killed")
            change(location, *content, **options)

        return changed

    changes, limit = [], math.inf
    with monkeypatch.context() as patch:
        for name in ("write", "remove"):
            patch.setattr(drawbar.Location, name, dying(getattr(drawbar.Location, name)))
        (unbroken := job("unbroken")).fit()
        shared = [number for number, url in enumerate(changes) if "/frozen/" in url]
        assert len(shared) == 3  # written, removed, written as changed
        limit = [*shared, *(number + 1 for number in shared), shared[1] - 1, shared[2] + 5][dies_at]
        changes.clear()
        with pytest.raises((Killed, drawbar.DrawbarError)):
            job("run").fit()
    (resumed := job("run")).fit()
    tiny.assert_same_weights(resumed.model, unbroken.model)
    tiny.assert_same_weights(loaded(), unbroken.model)
    assert os.listdir(FROZEN) == os.listdir("unbroken/checkpoints/frozen")


def test_a_failed_write_fails_the_run_and_the_same_command_goes_on():
    FROZEN.parent.mkdir(parents=True)
    FROZEN.touch()
    with pytest.raises(drawbar.StorageError, match=f"saving the frozen parameters failed: cannot write {FROZEN}"):
        trainer().fit()
    FROZEN.unlink()
    assert trainer().fit().finished


def test_a_run_can_be_moved_and_a_checkpoint_copied_or_linked(monkeypatch):
    trainer().fit(stop_after=4)
    os.rename("run", "moved")
    run = trainer({"save_dir": "moved"}, model=network(seed=5))
    run.fit()
    os.symlink(os.path.abspath(newest := "moved/checkpoints/step-000000008"), "link")
    shutil.copytree(newest, "elsewhere/final")
    with pytest.raises(drawbar.CheckpointError, match=r"elsewhere/frozen/.*frozen parameters, is missing. A copy"):
        loaded("elsewhere/final")
    shutil.copytree("moved/checkpoints/frozen", "elsewhere/frozen")
    for path in ("link", "elsewhere/final", f"file://{os.path.abspath(newest)}"):
        tiny.assert_same_weights(loaded(path), run.model)
    monkeypatch.chdir(newest)
    tiny.assert_same_weights(loaded("."), run.model)


def test_export_warm_start_and_evaluation_see_the_whole_model():
    validation = {"validation_data": drawbar.TensorSource(tiny.tensors(5))}
    run = trainer(**validation)
    result = run.fit()
    assert CliRunner().invoke(main, ["export", "run", "out.safetensors"]).exit_code == 0
    torch.testing.assert_close(safetensors.torch.load_file("out.safetensors"), dict(run.model.state_dict()))
    assert "inside a checkpoint" in CliRunner().invoke(main, ["export", "run", str(*FROZEN.iterdir())]).output

    for options in ({"checkpoint": result.checkpoint}, {"watch": True}):
        shutil.rmtree("run/eval", ignore_errors=True)
        trainer(model=network(seed=5), **validation).evaluate(**options)
        assert read_metrics("run/eval")[-1]["eval/main/loss"] == result.metrics["eval/main/loss"]

    trainer({"save_dir": "second", "initial_checkpoint_dir": "run"}, model=network(seed=5)).fit()
    shutil.rmtree("run")
    tiny.assert_same_weights(loaded("second")[0], run.model[0])


@pytest.mark.slow
def test_on_s3(bucket):
    Path("recipe.py").write_text(
        "from torch import nn\n"
        "def network(): return nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))\n"
        "def rows(): return nn.init.normal_(nn.Linear(600, 8).weight.detach()).unbind()\n"
        "def loss(model, batch): return model(batch).square().mean()\n"
    )
    Path("job.yaml").write_text(
        "{model: 'recipe:network', loss: 'recipe:loss', train_data: {use: 'recipe:rows'},"
        " training: {num_train_steps: 4, checkpoint_every_n: 1, checkpoint_max_to_keep: 1, save_dir: disk}}"
    )
    harness.drawbar("run", "job.yaml")
    harness.drawbar("run", "job.yaml", f"training.save_dir={bucket}/run", "--stop-after", 2)
    (frozen := drawbar.Location(f"{bucket}/run/checkpoints/frozen")).remove()
    assert "written it anew" in harness.drawbar("run", "job.yaml", f"training.save_dir={bucket}/run").err
    assert frozen.names() == os.listdir("disk/checkpoints/frozen")
    harness.drawbar("export", f"{bucket}/run/checkpoints/step-000000004", "s3.safetensors")
    harness.drawbar("export", "disk", "disk.safetensors")
    assert Path("s3.safetensors").read_bytes() == Path("disk.safetensors").read_bytes()
