"""What docs/resume.md and docs/scaling.md promise, as checks. A broken promise is an AssertionError."""

import json
import math
import operator
import re
from signal import SIGKILL, SIGTERM

import plans
from run_files import (
    MANIFEST,
    committed_steps,
    folder_of,
    manifest_of,
    parts_of,
    resumable_steps,
    state_of,
    valid_steps,
    whole_state_of,
    without_timings,
)

_HOLDERS = {".lock", ".owner"}
_STEPS_TO_NOTICE = 2  # the one under way, and one that the faster ranks may have begun


def check_ending(attempt, files, may_pause=False):
    """The exit codes, and the one message that says why."""
    codes, output, blows = attempt.job.codes, attempt.job.output, attempt.blows
    assert "Traceback" not in output, "a traceback was shown"
    allowed, causes = set(), []
    for blow in blows:
        its_codes, cause = _ending_after(blow, attempt)
        allowed |= its_codes
        causes += [cause] * bool(cause)
    if sum(blow.kind == plans.SIGTERM for blow in blows) > 1 and attempt.setup.ranks > 1:
        allowed.add(1)  # a second signal, if it is too late for a launcher's echo, ends its rank at once
        causes.append("died or left the job early")
    must_fail = any(blow.kind in (plans.FAILED_WRITE, plans.FULL_DISK) for blow in blows) and not attempt.setup.on_s3
    if (may_pause or _is_finished(files)) and not must_fail:  # the fault came too late to matter
        allowed.add(0)
    assert set(codes) <= allowed, f"the exit codes are {codes}, where only {sorted(allowed)} may be"
    errors = re.findall(r"^error.*", output, re.MULTILINE)
    killed = any(blow.kind == plans.SIGKILL for blow in blows)
    assert len(errors) <= 1, "more than one error was shown"
    assert killed or bool(errors) == (1 in codes), "exit code 1 and an error message must come together"
    assert all(re.search("|".join(causes) or "^$", error) for error in errors), f"the message must say {causes}"
    stops = [blow for blow in blows if blow.kind == plans.SIGTERM]
    if stops and attempt.ranks.steps and not attempt.start.launcher:  # a launcher passes it on in its own time
        came_at, last = max(stops[0].step, attempt.ranks.began_at), max(attempt.ranks.steps.values())
        assert last <= came_at + _STEPS_TO_NOTICE, f"SIGTERM came at step {came_at}, but it trained on to {last}"
    if set(codes) == {128 + SIGTERM} and len(stops) == 1 and stops[0].in_training:
        assert "The same command resumes from here" in output or "Finished" in output, "the stop was not announced"
        saved = max(valid_steps(files), default=0)
        assert saved >= stops[0].step, f"SIGTERM came at step {stops[0].step}, but only step {saved} was saved"


def _ending_after(blow, attempt):
    """The exit codes that a process may have after this blow, and what a message must then say."""
    launched = attempt.start.launcher and attempt.setup.ranks > 1
    rank = r"\d" if blow.rank is None else blow.rank
    others = {1} if attempt.setup.ranks > 1 else set()
    lost = rf"ranks? [\d, ]*{rank}[\d, ]* (died|was killed|or its launcher died)"
    if blow.kind == plans.SIGKILL:  # a rank may notice that another is gone before its own turn comes
        return {-SIGKILL} | (set() if launched else others), "died|could not meet"
    if blow.kind == plans.KILLED_RANK:
        return {1} if launched else {1, -SIGKILL}, lost
    if blow.kind == plans.SIGTERM and blow.in_training:
        return {128 + SIGTERM}, None
    if blow.kind == plans.SIGTERM:  # with nothing to save, the signal takes its usual course
        return {128 + SIGTERM, -SIGTERM} | others, lost
    if blow.kind == plans.KILLED_WORKER:
        return {1}, r"data worker \d died \(killed by SIGKILL\)"
    if blow.kind == plans.FULL_DISK:
        return {1}, f"cannot write .*: {'No space left on device' if blow.real else 'File too large'}"
    if blow.kind in (plans.FAILED_WRITE, plans.LOST_STORE):
        return {1}, "could not be reached" if attempt.setup.on_s3 else "cannot (write|remove) .*: Input/output error"
    return set(), None


def check_progress(attempt, before, after):
    """It went on from the newest valid checkpoint, lost none that it had announced, and offers none that is unsound."""
    newest, began_at = max(resumable_steps(before), default=0), attempt.ranks.began_at
    assert began_at in (None, newest or attempt.setup.fork_at), (
        f"it went on from step {began_at}, but the newest valid one was {newest}"
    )
    spoilt = set(committed_steps(before)) - set(resumable_steps(before))
    if began_at is not None and max(spoilt, default=0) > newest:
        assert f"Using step {newest} instead" in attempt.job.output, "there was no warning of the damaged checkpoint"
    valid = resumable_steps(after) if began_at is None else valid_steps(after)
    owed = max(newest, attempt.ranks.committed)
    assert max(valid, default=0) >= owed, f"the checkpoint of step {owed} is lost; these are left: {valid}"
    unsound = set(committed_steps(after)) - set(resumable_steps(after)) - (spoilt if began_at is None else set())
    assert not unsound, f"checkpoints have a manifest but are not valid: {unsound}"


def check_refusal(attempt, before, after):
    """With every checkpoint damaged, a run must stop and leave all as it is."""
    assert set(attempt.job.codes) == {2}, f"no checkpoint is valid, yet the exit codes are {attempt.job.codes}"
    errors = re.findall(r"^error.*", attempt.job.output, re.MULTILINE)
    assert len(errors) == 1 and "no checkpoint in" in errors[0], "one message must say that no checkpoint is valid"  # noqa: PT018
    _check_same("the files of a refused run", *(_without(files, _HOLDERS | {".lease"}) for files in (after, before)))


def check_result(files, unbroken, setup, last_found):
    """`last_found` may hold checkpoints that a signal added, which take their places among the newest."""
    to_rounding, unbroken = setup.changing == plans.SAME_RESULT, _without(unbroken, set(filter(_is_score, unbroken)))
    _check_same("metrics.jsonl", _rows(files), _rows(unbroken), to_rounding)
    state = whole_state_of if setup.changing else state_of
    assert _is_finished(files), "the last checkpoint is not the finished run's"
    kept, usual = valid_steps(files), valid_steps(unbroken)
    for step in set(kept) & set(usual):
        _check_same(f"the checkpoint of step {step}", state(files, step), state(unbroken, step), to_rounding)
    saved = {*last_found, *(step for step in usual if step > max(last_found, default=0))}
    expected = sorted({*_best_steps(unbroken), *sorted(saved)[-setup.most_kept :]})
    assert kept == expected, f"the checkpoints of steps {kept} are kept, instead of {expected}"
    others = (
        _without(each, _HOLDERS | _checkpoint_files(each))
        | {"metrics.jsonl": b"", "config.yaml": b"", "fork.json": b""}
        for each in (files, unbroken)
    )
    _check_same("the other files", *(dict.fromkeys(each) if to_rounding else each for each in others))
    assert files["config.yaml"].endswith(b"\n"), "config.yaml is cut short"


def check_fork(files, whole):
    _check_same("the fork's last checkpoint", *(state_of(each, plans.STEPS) for each in (files, whole)))


def check_scores(files, unbroken, setup):
    """Each prediction once and in order, whatever the parts, and one row for each validation set."""
    both = []
    for each in (files, unbroken):
        parts = b"".join(content for path, content in sorted(each.items()) if path.startswith("scores/part-"))
        both.append(
            {
                f"{name}: {row}": v
                for name, text in (("scores", parts), ("eval", each["eval/metrics.jsonl"]))
                for row, v in _rows({"metrics.jsonl": text}).items()
            }
        )
    _check_same("the scores", *both, setup.changing == plans.SAME_RESULT)
    known = r"scores/(part-\d+\.jsonl|_inference\.json|\.lock|\.owner)|eval/(metrics\.jsonl|results/step-.*\.json)"
    strays = [path for path in files if _is_score(path) and path not in unbroken and not re.fullmatch(known, path)]
    assert not strays, f"files are left over: {strays}"


def _is_score(path):
    return path.startswith(("eval/", "scores/"))


def _rows(files):
    try:
        rows = map(json.loads, files["metrics.jsonl"].splitlines())
        return {f"row {number}": without_timings(row) for number, row in enumerate(rows)}
    except ValueError:
        raise AssertionError("metrics.jsonl holds a torn row") from None


def _best_steps(unbroken):
    if not (rule := manifest_of(unbroken, plans.STEPS)["keep_best"]):
        return []
    rows = [row for row in _rows(unbroken).values() if rule["metric"] in row]
    rows.sort(key=lambda row: row[rule["metric"]], reverse=rule["mode"] == "max")
    return [row["step"] for row in rows[: rule["count"]]]


def _is_finished(files):
    return plans.STEPS in valid_steps(files) and manifest_of(files, plans.STEPS)["finished"]


def _checkpoint_files(files):
    return {
        path for step in committed_steps(files) for path in (f"{folder_of(step)}/{MANIFEST}", *parts_of(files, step))
    }


def _without(files, paths):
    return {path: content for path, content in files.items() if path not in paths}


def _are_close(one, other):
    if isinstance(one, dict | list) and type(one) is type(other) and len(one) == len(other):
        return all(_are_close(one[key], other[key]) for key in (one if isinstance(one, dict) else range(len(one))))
    if type(one) in (int, float) and type(one) is type(other):  # a mixer carries its weights as large integers
        return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-6)
    return one == other


def _check_same(what, found, expected, to_rounding=False):
    same = _are_close if to_rounding else operator.eq
    differing = [name for name in found | expected if not same(found.get(name, ...), expected.get(name, ...))]
    lines = [f"{name}: {found.get(name)!r:.300} instead of {expected.get(name)!r:.300}" for name in differing[:4]]
    assert not differing, "\n  ".join([f"{what}: {len(differing)} differences", *lines])
