"""A small float64 task for tests on several ranks, and a plain torch loop that gives the expected weights."""

import functools
import json
import math
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import torch
from torch import nn

import drawbar

STEPS, BATCH, SAMPLES, RATE, MAX_NORM = 6, 11, 40, 0.05, 0.5


def write_config(**changes):
    """`run.json` and this module, in the working folder. A change to `training` is merged; others replace their key."""
    training = {"save_dir": "run", "num_train_steps": STEPS, "global_batch_size": BATCH, "max_grad_norm": MAX_NORM}
    training |= {"device": "cpu", "train_log_every_n": 2, **changes.pop("training", {})}
    config = {
        "model": "rank_recipe:Net",
        "loss": "rank_recipe:masked",
        "train_data": {"use": "rank_recipe:rows"},
        "optimizer": {"use": "adamw", "lr": RATE, "weight_decay": 0.1},
        "callbacks": {"seen": {"use": "rank_recipe:Seen"}},
        "training": training,
    }
    shutil.copy(__file__, ".")
    Path("run.json").write_text(json.dumps(config | changes))
    return "run.json"


compile_without_codegen = functools.partial(torch.compile, backend="aot_eager")
"""The same graphs, without half a minute of C++."""


class Block(nn.Module):
    def __init__(self, dropout, norm):
        super().__init__()
        self.linear = nn.Linear(7, 7, dtype=torch.float64)
        self.norm = nn.BatchNorm1d(7, dtype=torch.float64) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.norm(self.linear(x)).tanh())


class Net(nn.Module):
    """No size divides by 2 or 3, the head has fewer rows than 3 ranks, and `gain` has no dimension to shard."""

    def __init__(self, dropout: float = 0.0, norm: bool = False, spare: bool = False, compile_inner: bool = False):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
        self.stem = nn.Linear(5, 7, dtype=torch.float64)
        self.blocks = nn.ModuleList(Block(dropout, norm) for _ in range(2))
        self.head = nn.Linear(7, 2, dtype=torch.float64)
        if spare:
            self.rare, self.never = (nn.Linear(7, 2, dtype=torch.float64) for _ in range(2))
        if compile_inner:
            torch.compile = compile_without_codegen
            self.blocks[0] = torch.compile(self.blocks[0])

    def encode(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x * self.gain

    def forward(self, x):
        return self.head(self.encode(x))


def table(size=SAMPLES, targets_every=1):
    generator = torch.Generator().manual_seed(size)
    x, y = (torch.randn(size, width, generator=generator, dtype=torch.float64) for width in (5, 2))
    mask = torch.rand(size, 2, generator=generator) < torch.linspace(0.2, 1, size)[:, None]
    index = torch.arange(size)
    return {"x": x, "y": y, "mask": mask & (index % targets_every == 0)[:, None], "index": index}


def rows(size: int = SAMPLES, targets_every: int = 1):
    return drawbar.TensorSource(table(size, targets_every))


class Streamed:
    """The rows in order, as an iterable."""

    def __iter__(self):
        data = table()
        return ({name: column[row] for name, column in data.items()} for row in range(SAMPLES))


def but_the_second_step(sample):
    return None if BATCH <= sample["index"] < 2 * BATCH else sample


def _scored(predictions, batch):
    errors = torch.where(batch["mask"], predictions - batch["y"], 0.0)
    return drawbar.LossResult(total=errors.square().sum(), weight=batch["mask"].sum())


def masked(model, batch):
    return _scored(model(batch["x"]), batch)


def _nothing():
    return drawbar.LossResult(total=torch.zeros((), dtype=torch.float64), weight=0)


def zero_without_the_model(model, batch):
    return masked(model, batch) if batch["mask"].any() else _nothing()


def zero_after_the_model(model, batch):
    result = masked(model, batch)
    return result if batch["mask"].any() else _nothing()


def reversed_later(model, batch, context, ranks: list[int]):
    """After two steps, these ranks run the blocks in reverse order."""
    x, is_reversed = model.stem(batch["x"]), context.step >= 2 and int(os.environ["RANK"]) in ranks
    for block in reversed(model.blocks) if is_reversed else model.blocks:
        x = block(x)
    return x.square().mean()


def too_narrow_on_rank_1(model, batch):
    features = model.stem(batch["x"])
    return model.blocks[1](model.blocks[0](features[:, :3] if os.environ["RANK"] == "1" else features)).mean()


def encoding(model, batch):
    return _scored(model.encode(batch["x"])[:, :2], batch)


def rarely(model, batch):
    """One sample in 20 goes through `rare`, and none through `never`."""
    features = model.encode(batch["x"])
    predictions, chosen = model.head(features), batch["index"] % 20 == 0
    if chosen.any():
        predictions = predictions + model.rare(features) * chosen[:, None]
    return _scored(predictions, batch)


def distilling(model, batch, context):
    return (model(batch["x"]) - context.frozen["teacher"](batch["x"].flip(1))).square().sum(1).mean()


def contrastive(model, batch, context):
    left, right = model.encode(batch["x"]), model.encode(batch["x"].flip(1))
    total = nn.functional.cross_entropy(left @ context.all_gather(right).T, torch.arange(len(left)), reduction="sum")
    return drawbar.LossResult(total=total, weight=len(left))


contrastive.couples_samples = True


def with_a_large_head():
    """The head fills the first of DDP's buckets, which is then reduced while the backward pass goes on."""
    model = built()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model.large = nn.Linear(7, 20_000, dtype=torch.float64)
    return model


def contrastive_and_rarely(model, batch, context):
    result, chosen = contrastive(model, batch, context), batch["index"] % 20 == 0
    extra = model.large(model.encode(batch["x"]))[chosen].square().mean(1).sum() if chosen.any() else 0.0
    return drawbar.LossResult(total=result.total + extra, weight=result.weight)


def two_terms(model, batch):
    predictions, weights = model(batch["x"]), two_terms.term_weights(batch)
    totals = {"fit": _scored(predictions, batch).total, "size": predictions.square().sum()}
    return drawbar.LossResult.from_terms({name: (total, weights[name]) for name, total in totals.items()})


two_terms.term_weights = lambda batch: {"fit": batch["mask"].sum(), "size": len(batch["x"])}


def nan_on(model, batch, index: int):
    return _scored(model(torch.where(batch["index"][:, None] == index, torch.nan, batch["x"])), batch)


class Seen:
    """Records the samples that reach the loss, from the batches themselves."""

    @drawbar.hookimpl
    def on_batch_end(self, run, batch):
        with open(f"{Path(run.save_dir).name}.seen.{run.rank}", "a") as file:
            print(json.dumps([run.step, batch["index"].tolist()]), file=file)


def seen(name="run"):
    """The sorted samples of each step, over all ranks."""
    steps = {}
    for path in Path().glob(f"{name}.seen.*"):
        for step, indices in map(json.loads, path.read_text().splitlines()):
            steps.setdefault(step, []).extend(indices)
    return [sorted(steps[step]) for step in sorted(steps)]


class Event:
    """Something that happens on one rank only, at the end of one step, and only the first time."""

    def __init__(self, what: str, rank: int = 1, step: int = 3):
        self.what, self.rank, self.step = what, rank, step

    @drawbar.hookimpl
    def on_step_end(self, run):
        if (run.rank, run.step) != (self.rank, self.step) or (mark := Path(f"happened.{self.what}")).exists():
            return
        mark.write_text(str(os.getpid()))
        match self.what:
            case "raise":
                raise ValueError("the tape snapped")
            case "refuse":
                raise drawbar.DataError("the tape snapped")
            case "stop":
                run.request_stop()
            case "checkpoint":
                run.request_checkpoint()
            case "record":
                run.record("train/lonely", 6.0, 2)
            case "sleep":
                time.sleep(600)
            case "exit":
                raise SystemExit(0)
            case name:
                os.kill(os.getpid(), signal.Signals[name])


class Pause:
    """Makes a step last, so that a launcher can act in mid-run."""

    def __init__(self, seconds: float):
        self.seconds = seconds

    @drawbar.hookimpl
    def on_step_end(self):
        time.sleep(self.seconds)

    @drawbar.hookimpl
    def on_train_end(self):
        time.sleep(10 * self.seconds)  # the launcher must wait for a job that is slow to leave


class Outage:
    """One rank cannot upload one step's checkpoint, and only the first time."""

    def __init__(self, rank: int, step: int):
        self.rank, self.step = rank, step

    @drawbar.hookimpl
    def on_step_end(self, run):
        if (run.rank, run.step) == (self.rank, self.step) and not (mark := Path("happened.outage")).exists():
            mark.touch()
            import s3fs

            commit = s3fs.S3File.commit

            def refuse(file):
                if f"step-{self.step:09d}" in file.path:
                    raise ConnectionError("the link is down")
                commit(file)

            s3fs.S3File.commit = refuse


class SlowDisk:
    """Asks for a save at step 1, whose files one rank cannot write before a later step."""

    def __init__(self, rank: int, until_step: int):
        self.rank, self.until_step, self.free = rank, until_step, threading.Event()

    @drawbar.hookimpl
    def on_train_start(self, run):
        write = drawbar.Location.write
        if run.rank == self.rank:
            drawbar.Location.write = lambda *arguments: self.free.wait(60) and write(*arguments)

    @drawbar.hookimpl
    def on_step_end(self, run):
        if run.step == 1:
            run.request_checkpoint()
        if run.step < self.until_step:
            time.sleep(0.1)
            assert not list(Path(run.save_dir).glob("checkpoints/*/manifest.json"))
        else:
            self.free.set()

    @drawbar.hookimpl
    def on_checkpoint(self, run, step, path):
        assert Path(path, "manifest.json").exists()
        with open(f"commits.{run.rank}", "a") as file:
            print(json.dumps({"saved": step, "committed_at": run.step}), file=file)


class Lagging:
    """Offers a running average of the weights."""

    def __init__(self):
        self.weights = {}

    @drawbar.hookimpl
    def on_train_start(self, run):
        self.weights = self.weights or {name: p.detach().clone() for name, p in run.model.named_parameters()}

    @drawbar.hookimpl
    def on_step_end(self, run):
        for name, parameter in run.model.named_parameters():
            self.weights[name].lerp_(parameter.detach(), 0.5)

    def named_weights(self):
        return {"lagging": self.weights}

    def load_named_weights(self, weights):
        self.weights = dict(weights["lagging"])


class Peeking:
    """Runs the model between steps, with and without gradients, and keeps a view of a parameter."""

    @drawbar.hookimpl
    def on_step_end(self, run):
        x = table(3)["x"]
        with run.weights("lagging"), run.evaluating():
            run.record("train/lagging", run.call(lambda model, x: model(x), x).sum())
        features, bias = run.call(lambda model, x: (model.encode(x), model.head.bias.detach()), x)
        run.record("train/live", features.sum() + bias.sum())


class Counting:
    """Records the collectives of one step, from its start to the next one's, as gloo reports them."""

    @drawbar.hookimpl
    def on_step_start(self, run):
        if run.step == 2:
            self.profile = torch.profiler.profile(record_shapes=True)
            self.profile.start()
        elif run.step == 3:
            self.profile.stop()
            events = [event for event in self.profile.events() if event.name.startswith("gloo:")]
            calls = [[event.name.removeprefix("gloo:"), math.prod(event.input_shapes[0])] for event in events]
            Path(f"collectives.{run.rank}").write_text(json.dumps(calls))


class Editing:
    """Sees the gradients before they are clipped, and with `zeroing` changes one."""

    def __init__(self, zeroing: bool = False):
        self.zeroing = zeroing

    @drawbar.hookimpl
    def on_before_optimizer_step(self, run):
        if self.zeroing:
            run.model.stem.weight.grad.zero_()


class Unfreezing:
    """Keeps the first block frozen on all steps but the third and fourth."""

    @drawbar.hookimpl
    def on_step_start(self, run):
        run.model.blocks[0].requires_grad_(run.step in (2, 3))


class Timeouts:
    """Records how long each group of the model's mesh would wait."""

    @drawbar.hookimpl
    def on_train_start(self, run):
        groups = run.model.stem.weight.device_mesh.get_all_groups()
        seconds = [group._get_backend(run.device).options._timeout.total_seconds() for group in groups]
        Path(f"timeouts.{run.rank}").write_text(json.dumps(seconds))


class OnDevicePath:
    """Makes the step keep its scalars in tensors, as it does on an accelerator."""

    def __init__(self):
        from drawbar.testing import as_on_an_accelerator

        self.until_the_process_ends = as_on_an_accelerator()
        self.until_the_process_ends.__enter__()

    @drawbar.hookimpl
    def on_step_end(self, run):
        assert isinstance(run.outcome.skipped, torch.Tensor)


def built(**options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Net(**options)


def plain_loop(loss, steps, data=None, model=None):
    """The weights after one whole batch a step, by torch alone. `loss` gives the mean."""
    data, model = data or table(), model or built()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.1)
    for indices in steps:
        optimizer.zero_grad()
        mean = loss(model, {name: column[indices] for name, column in data.items()})
        if mean.isfinite() and mean != 0:  # a step without weight makes no update
            mean.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
    return model.state_dict()


def mean_of(loss, **options):
    def mean(model, batch):
        result = loss(model, batch, **options)
        return result.total / max(result.weight, 1)

    return mean


def assert_near(weights, expected, tolerance=1e-10):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=tolerance)


def teacher():
    return built()


def unlike_on_each_rank():
    torch.manual_seed(int(os.environ["RANK"]))
    return Net()


class Wide(nn.Module):
    """Tied weights, a buffer and a parameter from the constructor, and an initialisation of its own."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.full((5,), 0.25))
        self.register_buffer("ramp", torch.arange(5.0), persistent=False)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(5, 50), nn.Linear(50, 5)) for _ in range(3)))
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.attention = nn.MultiheadAttention(5, 1)
        self.apply(self._init_weights)
        nn.init.normal_(self.blocks[1][0].weight, std=0.1)
        self.double()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)

    def forward(self, x):
        assert self.ramp.tolist() == [0, 1, 2, 3, 4]
        x = self.blocks(self.first(x + self.offset))[None]
        return self.second(self.attention(x, x, x)[0][0])[:, :2]


class Adapting:
    """Adds a layer of zeros, as an adapter does."""

    @drawbar.hookimpl
    def on_model_built(self, model):
        assert model.first.weight.is_meta
        model.adapter = nn.Linear(5, 5, dtype=torch.float64)
        nn.init.zeros_(model.adapter.weight)
