"""On a store that cannot append, logging is linear in the rows and a kill loses none that were synced."""

import itertools
import json

import pytest

import drawbar
import tiny
from drawbar.rundir.eval_log import EvalLog
from drawbar.rundir.metrics_log import MetricsLog, read_rows


@pytest.fixture
def folder(tmp_path):
    yield (folder := drawbar.Location(f"memory://{tmp_path}"))
    folder.remove()


@pytest.fixture
def uploads(monkeypatch):
    def counted(location, content):
        sizes.append(len(content if isinstance(content, bytes) else b"".join(content)))
        write(location, content)

    sizes, write = [], drawbar.Location.write
    monkeypatch.setattr(drawbar.Location, "write", counted)
    return sizes


def steps_in(content):
    return [json.loads(line)["step"] for line in content.splitlines()]


def test_uploads_are_a_constant_multiple_of_the_log(folder, uploads):
    (log := MetricsLog(file := folder / "metrics.jsonl")).truncate_after(0)
    for step in range(1000):
        log.append(step, {"train/loss": 0.5})
        log.sync()
        assert step % 97 or [row["step"] for row in read_rows(file)] == list(range(step + 1))
    log.close()
    assert steps_in(file.read()) == list(range(1000))
    assert folder.files() == ["metrics.jsonl"]
    assert sum(uploads) < 10 * file.size()


def test_a_kill_at_any_change_loses_no_synced_row_and_brings_back_no_dropped_one(folder, monkeypatch):
    def mortal(change):
        def changed(*arguments, **options):
            if next(changes) == limit:
                raise KeyboardInterrupt
            change(*arguments, **options)

        return changed

    def log_from(start, end, attempt):
        nonlocal synced
        synced = start
        (log := MetricsLog(file)).truncate_after(start)
        for step in range(start + 1, end + 1):
            log.append(step, {"attempt": attempt})
            log.sync()
            synced = step

    with monkeypatch.context() as patch:
        for name in ("write", "remove"):
            patch.setattr(drawbar.Location, name, mortal(getattr(drawbar.Location, name)))
        for limit in range(60):
            file, changes, synced = folder / f"{limit}.jsonl", itertools.count(), 0
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                log_from(0, 40, "first")
                log_from(30, 60, "second")
            log_from(checkpoint := synced, 45, "last")
            rows = read_rows(file)
            assert [row["step"] for row in rows] == list(range(1, max(checkpoint, 45) + 1))
            assert all(row["attempt"] == "last" for row in rows[checkpoint:])


def test_evaluation_uploads_are_linear_and_readers_see_every_row(folder, uploads):
    log = EvalLog(folder)
    for step in range(150):
        log.add(step, f"{step:x}", {}, {"eval/loss": 0.5})
    assert [row["step"] for row in EvalLog(folder).rows()] == list(range(150))
    log.close()
    assert steps_in((folder / "eval/metrics.jsonl").read()) == list(range(150))
    assert sum(uploads) < 3 * sum((folder / path).size() for path in folder.files())


@pytest.mark.parametrize("most_kept", [None, 2, 1000])
def test_a_save_makes_no_more_requests_late_in_a_run(folder, monkeypatch, most_kept):
    def counted(location, request):
        requests[-1] += "checkpoints" in location.path
        return retrying(location, request)

    requests, retrying = [0], drawbar.Location._retrying
    monkeypatch.setattr(drawbar.Location, "_retrying", counted)
    training = {"save_dir": folder.url, "checkpoint_every_n": 1, "checkpoint_max_to_keep": most_kept}
    tiny.trainer(
        20, training | {"lock_lease_in_s": 1}, callbacks=[tiny.on("on_checkpoint", lambda: requests.append(0))]
    ).fit()
    assert requests[18] == requests[4] > 0
