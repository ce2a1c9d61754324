"""A short use of core and of each plugin that needs no test tool.

A library may import another only when it is called, so these go through each one's paths: images, plots, files.
"""

import os
from pathlib import Path

import fsspec
import numpy as np
import PIL.Image
import torch

import drawbar
from drawbar.cli.main import main
from drawbar.testing import tiny_run


class Publisher:
    @drawbar.hookimpl
    def on_step_end(self, run):
        if run.step == 1:
            run.publish(drawbar.Image("image", torch.zeros(3, 4, 4)))
            run.publish(drawbar.Video("video", torch.zeros(2, 3, 4, 4)))
            run.publish(drawbar.Table("table", ["a"], [[1]]))
            run.publish(drawbar.Text("text", "words"))


def _command(*words):
    assert not main(list(words), standalone_mode=False)


def _predictions(output):
    model = torch.nn.Linear(4, 2)
    with drawbar.Trainer(
        model=model,
        inference_data=drawbar.TensorSource(torch.ones(3, 4)),
        predict=lambda model, batch: {"inputs": batch},
        output=output,
        training={"save_dir": str(tiny_run(model=model).save_dir)},
    ) as trainer:
        assert trainer.predict().rows == 3


def _trains_on(source, field):
    assert tiny_run(train_data=source, loss=lambda model, batch: model(batch[field]).square().mean()).finished


def core():
    _command("init", ".")
    for mode in ("train", "evaluate", "inference"):
        _command("run", "config.yaml", "training.num_train_steps=3", "--mode", mode)
    _command("export", "runs/first", "model.safetensors")
    _command("inspect", "runs/first")
    assert list(tiny_run(callbacks=[Publisher()]).save_dir.glob("artifacts/*"))


def callbacks():
    names = ["data_wait", "device_monitor", "ema", "grad_stats", "heartbeat", "manual_gc", "speed", "spike_report"]
    run = tiny_run(callbacks={name: {} for name in names} | {"profiler": {"start_step": 2}})
    assert "speed/step_time" in run.metrics


def data():
    Path("images/cat").mkdir(parents=True)
    PIL.Image.new("L", (4, 4)).save("images/cat/0.png")
    _trains_on({"use": "image_folder", "path": "images", "map": lambda sample: {"x": sample["inputs"][0, 0]}}, "x")
    np.arange(99, dtype="uint16").tofile("train.bin")
    windows = {"use": "tokens", "path": "train.bin", "sequence_length": 4}
    _trains_on(windows | {"map": lambda sample: {"x": sample["inputs"] / 99}}, "x")


def diffusion():
    import diffusion_recipe

    run = tiny_run(
        model=diffusion_recipe.VideoDenoiser(),
        loss={"use": "edm", "conditions": {"label": "label", "control": "edges"}},
        train_data=diffusion_recipe.source(frames=2),
        callbacks={"draw_samples": {"steps": 2}, "frame_loss": {}, "sigma_loss": {}},
        training={"num_train_steps": 2},
    )
    assert list(run.save_dir.glob("artifacts/**/*.png"))


def distributed():
    assert tiny_run(backend="ddp", ranks=2).finished
    assert tiny_run(backend="fsdp", ranks=2).finished


def hf():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import tiny_transformers

    tiny_transformers.stand_in_for_chat("base")
    run = tiny_run(
        model={"use": "hf_causal_lm", "name": "base", "lora": {}},
        loss="hf_next_token",
        train_data={"use": "hf_text", "path": "chats.jsonl", "tokenizer": "base", "pack": True},
        training={"num_train_steps": 2},
    )
    _command("hf", "export", str(run.save_dir), "tuned")


def losses():
    assert tiny_run(loss={"use": "weighted_sum", "terms": {"a": {"use": "masked_mse"}, "b": {"use": "mse"}}}).finished


def metrics():
    chosen = {"auroc": {}, "rce": {}, "f1": {"use": "torchmetrics", "metric": "BinaryF1Score"}}
    assert {"eval/dev/auroc", "eval/dev/f1"} <= tiny_run(metrics={"main": chosen}).metrics.keys()


def mixers():
    data = dict.fromkeys("ab", drawbar.TensorSource({"inputs": torch.ones(5, 4)}))
    mixer = {"use": "weighted", "weights": {"a": 3, "b": 1}}
    assert tiny_run(train_data=data, mixer=mixer, loss=lambda model, batch: model(batch["inputs"]).mean()).finished


def mlflow():
    """The tests' server needs more than a client does, so this one is away."""
    import mlflow_server

    os.environ.update(mlflow_server.QUIET)
    options = {"tracking_uri": mlflow_server.unused_url(), "timeout_in_s": 0.5}
    assert tiny_run(callbacks={"mlflow": options, "publisher": Publisher()}).finished


def precision():
    assert all(tiny_run(precision=name).finished for name in ("bf16", "fp16", "tf32"))


def tables():
    _predictions("rows.parquet")
    _trains_on({"use": "table", "path": "rows.parquet", "columns": {"x": "inputs"}}, "x")
    for name in ("rows.csv", "rows.csv.zst", "rows.csv.lz4"):
        with fsspec.open(name, "wb", compression="infer") as file:
            file.write(b"a,b,c,d\n0.5,1.5,2.5,3.5\n")
        _trains_on({"use": "table", "path": name, "columns": {"x": list("abcd")}}, "x")


def tensorboard():
    assert list(tiny_run(callbacks={"tensorboard": {}, "publisher": Publisher()}).save_dir.glob("tensorboard/events*"))


def tools():
    Path("recipe.py").write_text("def loss(model, batch):\n    return model(batch['x']).square().mean()\n")
    Path("run.yaml").write_text(
        "model: {use: 'torch.nn:Linear', in_features: 1, out_features: 1}\nloss: 'recipe:loss'\n"
        "train_data: {use: tensors, x: [[1.0], [2.0]]}\ntraining: {num_train_steps: 2, global_batch_size: 2}\n"
    )
    _command("run", "run.yaml")
    _command("replay", "run.yaml", "--step=2", "--blame", "--save=batch")
    _command("compare", "runs/run", "--plot=curves.png")
    _command("average", "runs/run", "mean.safetensors", "--last=1")


def updates():
    assert tiny_run(update="sam").finished


def wandb():
    from wandb import teardown

    import wandb_runs

    server = wandb_runs.Server()
    os.environ.update(wandb_runs.environment(Path("home").absolute(), server.url))
    try:
        assert wandb_runs.logs(tiny_run(callbacks={"wandb": {}, "publisher": Publisher()}).save_dir)
    finally:
        teardown()
        server.close()


def webdataset():
    import PIL.Image

    Path("images/cat").mkdir(parents=True)
    PIL.Image.new("RGB", (4, 4)).save("images/cat/0.png")
    _command("shards", "pack", "images", "shards")
    _command("shards", "verify", "shards")
    _trains_on({"use": "webdataset", "shards": "shards", "map": lambda sample: {"x": sample["png"][0, 0] / 255}}, "x")
    _predictions({"use": "tar", "path": "predictions/"})
