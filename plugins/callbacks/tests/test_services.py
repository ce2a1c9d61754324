"""heartbeat, manual_gc, watchdog and profiler."""

import gc
import gzip
import json
import os
import threading
import time
from pathlib import Path

import pytest

import drawbar
import tiny
from drawbar_callbacks import watchdog
from harness import ROOT, wait_until
from harness import drawbar as command


def beat(url="run/heartbeat.json"):
    return json.loads(drawbar.Location(url).read_if_present() or "{}")


def fit(callbacks, steps=6, stop_after=None, training=None, **keys):
    training = {"save_dir": "run"} | (training or {})
    return tiny.trainer(steps, training, callbacks=callbacks, **keys).fit(stop_after=stop_after)


def writer_is_done():
    return all(thread.name != "drawbar-heartbeat" for thread in threading.enumerate())


@pytest.mark.parametrize(("every_in_s", "steps"), [(1e-9, [0, 1, 2]), (1e6, [0, 0, 0])])
def test_the_heartbeat_follows_the_steps_but_no_faster_than_asked(every_in_s, steps):
    beats, began = [], time.time()
    look = tiny.on("on_step_start", lambda: (wait_until(writer_is_done), beats.append(beat())))
    fit({"heartbeat": {"every_in_s": every_in_s}, "look": look}, 3)
    assert [(each["state"], each["step"]) for each in beats] == [("running", step) for step in steps]
    last = beat()
    assert began < last.pop("time") < time.time()
    assert last.pop("host")
    assert last == {"format": 1, "state": "ended", "step": 3, "total_steps": 3, "pid": os.getpid()}


def test_the_heartbeat_continues_in_validation_reports_failure_and_is_left_alone_by_an_evaluation():
    times = []
    look = tiny.on("on_eval_batch", lambda: (wait_until(writer_is_done), times.append(beat()["time"])))
    keys = {"validation_data": drawbar.TensorSource(tiny.tensors())}
    callbacks = {"heartbeat": {"every_in_s": 1e-9}, "look": look}
    fit(callbacks, 2, **keys)
    assert len(set(times)) == 4
    with pytest.raises(ZeroDivisionError):
        fit(callbacks | {"broken": tiny.on("on_step_end", lambda: 1 / 0)}, 4, **keys)
    assert ((last := beat())["state"], last["step"]) == ("failed", 3)
    tiny.trainer(4, {"save_dir": "run"}, callbacks=callbacks, **keys).evaluate()
    assert beat() == last


@pytest.mark.slow
def test_the_heartbeat_reaches_a_bucket(bucket):
    fit({"heartbeat": {"path": f"{bucket}/beats/a.json"}})
    assert beat(f"{bucket}/beats/a.json")["step"] == 6


def test_a_heartbeat_that_cannot_be_written_warns_once(caplog):
    Path("file").touch()
    pace = tiny.on("on_step_start", lambda: wait_until(writer_is_done))
    assert fit({"heartbeat": {"path": "file/beat.json", "every_in_s": 1e-9}, "pace": pace}).finished
    assert caplog.text.count("The heartbeat is not being written") == 1


def test_a_store_that_hangs_holds_up_no_step(monkeypatch):
    write, free, begun = drawbar.Location.write, threading.Event(), []

    def hang(location, content):
        if location.name == "heartbeat.json":
            begun.append(json.loads(content)["step"])
            assert free.wait(60)
        write(location, content)

    monkeypatch.setattr(drawbar.Location, "write", hang)
    fit({"heartbeat": {"every_in_s": 1e-9}, "free": tiny.on("on_checkpoint", lambda: free.set())})
    assert begun == [0, 6]


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_is_collected_in_step_and_the_collector_is_put_back_after_a_failure(enabled):
    collections, now = [], {}

    def note(phase, info):
        if phase == "start" and now:
            collections.append((now["step"], info["generation"]))

    def litter(run):
        now["step"] = run.step + 1
        for _ in range(3000):
            (cycle := []).append(cycle)
        if run.step == 22:
            now.clear()
            raise ZeroDivisionError

    gc.unfreeze()  # the test run has frozen its modules, and manual_gc would leave that be
    gc.callbacks.append(note)
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            fit({"manual_gc": {"every_n": 2}, "litter": tiny.on("on_step_start", litter)}, 30)
        assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, 0)
    finally:
        gc.callbacks.remove(note)
        gc.enable()
    assert collections == [(step, 2 if step == 20 else 1) for step in range(2, 23, 2)]


def test_what_the_program_froze_stays_frozen():
    gc.freeze()
    try:
        fit({"manual_gc": {}})
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()


class Clock:
    """The watchdog's time, which passes only when a test says so, however busy the machine is."""

    TIMEOUT_IN_S = 0.04

    def __init__(self, monkeypatch):
        self.now = self.looks = 0
        monkeypatch.setattr(watchdog, "time", self)

    def monotonic(self):
        self.looks += threading.current_thread().name == "drawbar-watchdog"
        return self.now

    def spend(self, timeouts):
        """Returns once the watchdog has acted on the new time."""
        self.now += timeouts * self.TIMEOUT_IN_S
        enough = self.looks + 3
        wait_until(lambda: self.looks >= enough)


def test_a_stall_is_dumped_once_and_published_when_the_run_recovers(capfd, monkeypatch):
    clock = Clock(monkeypatch)
    dump = Path("run/stalls/step-000000002-rank-0.txt")

    def stuck_here(run):
        if run.step == 2:
            clock.spend(1.1)
            clock.spend(5)

    fit({"watchdog": {"timeout_in_s": clock.TIMEOUT_IN_S}, "stall": tiny.on("on_step_start", stuck_here)})
    assert "in stuck_here" in dump.read_text()
    assert capfd.readouterr().err.count("watchdog: rank 0, with 2 steps done: no progress") == 1
    assert dump.read_text() in Path("run/artifacts/watchdog/rank-0/step-000000003.txt").read_text()
    wait_until(lambda: all(thread.name != "drawbar-watchdog" for thread in threading.enumerate()))


def test_a_long_run_that_moves_is_no_stall(monkeypatch):
    clock = Clock(monkeypatch)
    hooks = "on_step_start", "on_batch_end", "on_step_end", "on_eval_batch", "on_eval"
    pauses = {hook: tiny.on(hook, lambda: clock.spend(0.9)) for hook in hooks}
    data = drawbar.TensorSource(tiny.tensors(12 * 3))
    fit({"watchdog": {"timeout_in_s": clock.TIMEOUT_IN_S}} | pauses, 3, validation_data=data)
    assert not Path("run/stalls").exists()


STALLS = """
import ctypes, time, types, drawbar
from drawbar_callbacks import watchdog

class Stall:
    def __init__(self, holding_the_lock: bool):
        self.sleep = ctypes.PyDLL(None).sleep if holding_the_lock else time.sleep
        watchdog.time = types.SimpleNamespace(monotonic=lambda: 0, sleep=time.sleep)  # a slow start is no stall

    @drawbar.hookimpl
    def on_step_end(self, run):
        if run.step == 7:
            began = time.monotonic()
            watchdog.time.monotonic = lambda: time.monotonic() - began
            self.sleep(100)
"""


@pytest.mark.slow
@pytest.mark.parametrize("holding_the_lock", [False, True])
def test_abort_ends_a_stalled_process_also_if_no_other_thread_can_run(holding_the_lock):
    Path("stalls.py").write_text(STALLS)
    callbacks = {"watchdog": {"timeout_in_s": 3, "abort": True}}
    callbacks["stall"] = {"use": "stalls:Stall", "holding_the_lock": holding_the_lock}
    (config,) = ROOT.glob("tests/support/toy/*.yaml")
    Path("run.json").write_text(json.dumps({"include": [str(config)], "callbacks": callbacks}))
    errors = command("run", "run.json", code=1, limit=90).err
    assert 'stalls.py", line 15' in errors
    assert ("watchdog: rank 0, with 7 steps done" in errors) != holding_the_lock


def traced():
    """For each trace, how often the optimizer stepped in it."""
    traces = {
        int(path.name[5:14]): json.loads(gzip.decompress(path.read_bytes())) for path in Path().glob("run/pro*/*")
    }
    return {
        step: sum(event.get("name", "").startswith("Optimizer.step") for event in trace["traceEvents"])
        for step, trace in traces.items()
    }


def test_the_profiler_traces_the_steps_that_were_asked_for():
    fit({"profiler": {"start_step": 3, "steps": 2, "every_n": 5}}, 13)
    assert traced() == {3: 2, 8: 2, 13: 1}
    table = json.loads(Path("run/artifacts/profiler/rank-0/step-000000004.json").read_text())
    assert table["columns"] == ["operator", "calls", "cpu_ms", "device_ms"]
    assert [row[2] for row in table["rows"]] == sorted((row[2] for row in table["rows"]), reverse=True)
    assert [row[1] for row in table["rows"] if row[0].startswith("Optimizer.step")] == [2]


def test_a_trace_that_is_interrupted_is_kept_and_continues_after_the_resume(caplog):
    fit({"profiler": {"start_step": 2, "steps": 3, "shapes": True, "memory": True}}, stop_after=2)
    fit({"profiler": {"start_step": 2, "steps": 3}})
    assert traced() == {2: 1, 3: 2}
    assert "will not run" not in caplog.text
    fit({"profiler": {}}, 7)
    fit({"profiler": {"ranks": [3], "start_step": 8}}, 8)
    assert caplog.text.count("The profiler will not run") == 2
    assert traced() == {2: 1, 3: 2}


@pytest.mark.parametrize("content", ["my notes", '{"step": 3}'])
def test_the_heartbeat_replaces_no_other_file(content):
    Path("notes.json").write_text(content)
    with pytest.raises(drawbar.ConfigError, match=r"notes\.json exists and is not a heartbeat"):
        fit({"heartbeat": {"path": "notes.json"}})
    assert Path("notes.json").read_text() == content


def test_a_trace_replaces_no_other_file():
    def put():
        Path("run/profiles").mkdir()
        Path("run/profiles/step-000000001-rank-0.json.gz").write_text("mine")

    fit({"put": tiny.on("on_train_start", put), "profiler": {"start_step": 1, "steps": 1}}, 1)
    assert Path("run/profiles/step-000000001-rank-0.json.gz").read_text() == "mine"
    assert Path("run/profiles/step-000000001-rank-0-2.json.gz").exists()
