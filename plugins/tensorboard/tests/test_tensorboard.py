import html
import io
import re
import signal
from pathlib import Path

import fsspec
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugin_util import markdown_to_safe_html

import drawbar
import tiny
from drawbar_tensorboard import event_files, summaries
from harness import ROOT, read_metrics
from harness import drawbar as command

TOY = ROOT / "tests/support/toy/toy.yaml"


def values(folder="run/tensorboard"):
    """Every value in the files, with no purging: what the least forgiving reader would show."""
    events = [event for path in sorted(Path(folder).iterdir()) for event in LegacyEventFileLoader(str(path)).Load()]
    return [(event.step, value) for event in events for value in event.summary.value]


def assert_curves_equal_the_log(folder="run/tensorboard", save_dir="run"):
    logged = [
        (row["step"], tag, value)
        for row in read_metrics(save_dir, timings=True)
        for tag, value in list(row.items())[1:]
    ]
    found = [(step, value.tag, value.simple_value) for step, value in values(folder) if value.HasField("simple_value")]
    assert found == [(step, tag, np.float32(value)) for step, tag, value in logged]
    curve = EventAccumulator(folder).Reload().Scalars("train/loss")
    assert [point.step for point in curve] == [step for step, tag, _ in logged if tag == "train/loss"]


def text_of(tag):
    """As the text tab renders it."""
    return markdown_to_safe_html(next(value for _, value in values() if value.tag == tag).tensor.string_val[0])


def test_scalars_and_the_config_without_its_secrets(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    drawbar.from_config(TOY, ["callbacks.tensorboard={}", "vars.token=${oc.env:MY_TOKEN}"]).fit()
    assert_curves_equal_the_log()
    assert (
        html.unescape(text_of("config")) == "<pre>" + Path("run/config.yaml").read_text().partition("\n")[2] + "</pre>"
    )
    assert "hunter2" not in text_of("config")


@pytest.mark.slow
def test_no_curve_is_doubled_after_kills():
    for step in (4, 19, 19, 28):
        command("run", TOY, "callbacks.tensorboard={}", f"callbacks.faults.step={step}", code=-signal.SIGKILL)
        with sorted(Path("run/tensorboard").iterdir())[-1].open("ab") as file:
            file.write(b"\x40\0\0\0\0\0\0\0torn record")
    command("run", TOY, "callbacks.tensorboard={}")
    assert_curves_equal_the_log()


def test_a_resume_truncates_events_in_several_files(monkeypatch):
    monkeypatch.setitem(event_files._MAX_BYTES, "local", 500)
    fail = tiny.on("on_step_end", lambda run: run.step == 19 and not run.resumed and 1 / 0)
    training = {"save_dir": "run", "train_log_every_n": 1, "checkpoint_every_n": 10}
    trainer = tiny.trainer(22, training, callbacks={"tensorboard": {"log_dir": "board"}, "fail": fail})
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    (folder,) = Path("board").iterdir()
    assert len(list(folder.iterdir())) > 5
    trainer.fit()
    tiny.trainer(training={"save_dir": "other/run"}, callbacks={"tensorboard": {"log_dir": "board"}}).fit()
    assert_curves_equal_the_log(str(folder))
    assert len(list(Path("board").iterdir())) == 2


@pytest.mark.slow
def test_on_an_object_store(bucket):
    options = "callbacks.tensorboard={}", f"training.save_dir={bucket}/run", "training.lock_lease_in_s=1"
    command("run", TOY, *options, "callbacks.faults={step: 24, where: evaluation}", code=-signal.SIGKILL)
    command("run", TOY, *options)
    fsspec.filesystem("s3").get(f"{bucket}/run/tensorboard/", "copy/", recursive=True)
    assert_curves_equal_the_log("copy", f"{bucket}/run")


@pytest.mark.parametrize("options", [{"log_dir": "board"}, {}], ids=["log_dir", "link"])
def test_a_new_run_at_the_same_path_keeps_the_events_of_the_earlier_one(options):
    Path("board").mkdir()
    kept = {}
    for name in ("first", "second"):
        Path("run").mkdir()
        if not options:
            Path("run/tensorboard").symlink_to("../board")
        tiny.trainer(2, {"save_dir": "run"}, callbacks={"tensorboard": options}).fit()
        Path("run").rename(name)
        kept = kept or {path: path.read_bytes() for path in Path("board").rglob("events*")}
    assert {path: path.read_bytes() for path in kept} == kept
    assert len(list(Path("board").rglob("events*"))) == 2 * len(kept) > 0


def test_uploads_and_listings_grow_no_faster_than_the_steps(tmp_path, monkeypatch):
    uploaded, listings = [], []
    write, names = drawbar.Location.write, drawbar.Location.names
    monkeypatch.setattr(drawbar.Location, "write", lambda self, data: uploaded.append(len(data)) or write(self, data))
    monkeypatch.setattr(drawbar.Location, "names", lambda self: listings.append(self) or names(self))
    files = event_files.EventFiles(drawbar.Location(f"memory://{tmp_path}"), "")
    for step in range(1000):
        files.add(step, summaries.of_metrics({"train/loss": 1.0}))
    assert sum(uploaded) < 11 * sum(uploaded[:100])
    assert len(listings) == 1
    fsspec.filesystem("memory").get(f"{tmp_path}/", "copy/", recursive=True)
    assert [point.step for point in EventAccumulator("copy").Reload().Scalars("train/loss")] == list(range(1000))


def publish(*artifacts):
    at_the_end = tiny.on("on_train_end", lambda run: list(map(run.publish, artifacts)))
    tiny.trainer(1, {"save_dir": "run"}, callbacks=["tensorboard", at_the_end]).fit()


def frames_of(file, mode):
    with PIL.Image.open(file) as image:
        return np.stack([np.atleast_3d(frame.convert(mode)) for frame in PIL.ImageSequence.Iterator(image)])


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB")])
def test_images_and_videos_reach_tensorboard_and_the_run_directory_intact(channels, mode):
    clip = torch.randint(0, 256, (3, channels, 5, 7), generator=torch.Generator().manual_seed(0))
    publish(drawbar.Image("image", clip[0] / 255), drawbar.Video("video", clip.to(torch.uint8), fps=4))
    expected = clip.permute(0, 2, 3, 1).numpy()
    shown = {value.tag: io.BytesIO(value.image.encoded_image_string) for _, value in values()}
    for name, frames in [("image", expected[:1]), ("video", expected)]:
        np.testing.assert_array_equal(frames_of(shown[name], mode), frames)
        np.testing.assert_array_equal(frames_of(f"run/artifacts/{name}/step-000000001.png", mode), frames)


def test_text_and_tables_are_not_read_as_markup():
    text = "# __init__ *a*\n\n    <b>x</b> | `y` &amp;\n</pre>\n\n![](z)"
    publish(drawbar.Text("text", text), drawbar.Table("table", ["*a*", "b"], [[text, 1.5]]))
    assert html.unescape(text_of("text").removeprefix("<pre>").removesuffix("</pre>")) == text
    assert re.findall("<(\\w+)", text_of("text")) == ["pre"]
    cells = re.findall("<t[hd]>(.*?)</t[hd]>", text_of("table"), re.DOTALL)
    assert list(map(html.unescape, cells)) == ["*a*", "b", text, "1.5"]
