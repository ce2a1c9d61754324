"""What a campaign prints."""

from collections import Counter
from textwrap import indent

from plans import FROZEN, KINDS, PLACES, SAME_BITS, SAME_RESULT


def progress(outcome, ended):
    setup, struck = outcome.setup, sum(len(each.blows) for each in ended)
    layout = f"any {setup.changing}" if setup.changing else f"{setup.ranks} x {setup.backend}"
    what = f"{layout:11} on {_store(setup):4}"
    verdict = "FAILED" if outcome.failure else "ok"
    return f"run {outcome.number:3}  {what}  {len(outcome.blows):2} faults  {verdict:6}  {struck:5,} so far"


def of_start(attempt):
    start, ranks = attempt.start, attempt.ranks
    steps = "no step" if ranks.began_at is None else f"steps {ranks.began_at} to {max(ranks.steps.values())}"
    blows = "; ".join(map(str, attempt.blows)) or "no fault"
    layout = f"{start.mode}, {attempt.setup.ranks} x {attempt.setup.backend}"
    return f"{layout}, {steps}, workers {start.workers}{', --nproc' * start.launcher}: {blows} -> {attempt.job.codes}"


def story(outcome):
    return indent("\n".join([str(outcome.setup), *(line for line, _ in outcome.history)]), "    ")


def failure(outcome, seed):
    output = outcome.history[-1][1] if outcome.history else ""
    return (
        f"\nRun {outcome.number} of seed {seed} failed: {outcome.failure}\n\n{story(outcome)}\n\n"
        f"The last start printed:\n{indent(output, '    ')}\n"
        f"To replay it: make chaos CHAOS='--seed {seed} --run {outcome.number}'\n"
    )


def summary(ended, seed, seconds):
    blows = [each for outcome in ended for each in outcome.blows]
    ranks = {1: "1 rank", 2: "2 ranks", 3: "3 ranks", 4: "4 ranks"}
    counts = Counter(
        (row, column)
        for blow, _, setup in blows
        for row in (blow.kind, "all")
        for column in ("all", blow.place, ranks[setup.ranks], _store(setup))
    )
    columns = ["all", *PLACES, *ranks.values(), "disk", "S3"]
    lines = [f"{'':13}" + "".join(f"  {column:>4}" for column in columns)]
    for row in [*KINDS, "all"]:
        lines.append(f"{row:13}" + "".join(f"  {counts[row, each] or '-':>{max(len(each), 4)}}" for each in columns))
    failed = [outcome.number for outcome in ended if outcome.failure]
    facts = {
        "faults at random times, not aimed": sum(not blow.aimed for blow, _, _ in blows),
        "faults in new interpreters, with --nproc": sum(start.launcher for _, start, _ in blows),
        "faults at shared files of frozen parameters": sum(FROZEN in blow.note for blow, _, _ in blows),
        "slow writes that outlasted the next save": sum("outlasted" in blow.note for blow, _, _ in blows),
        "faults in runs whose ranks change": sum(setup.changing == SAME_BITS for _, _, setup in blows),
        "faults in runs whose layout changes": sum(setup.changing == SAME_RESULT for _, _, setup in blows),
        "faults in forks": sum(setup.fork_at > 0 for _, _, setup in blows),
        "faults under other update rules": sum(setup.update != "standard" for _, _, setup in blows),
        "faults in jobs that only evaluate": sum(start.mode == "evaluate" for _, start, _ in blows),
        "disks that were really full": sum(blow.real for blow, _, _ in blows),
        "refusals with every checkpoint damaged": sum(outcome.refusals for outcome in ended),
    }
    lines += ["", *(f"{count:5,}  {fact}" for fact, count in facts.items()), ""]
    starts = sum(outcome.starts for outcome in ended)
    lines.append(f"Seed {seed}: {len(blows):,} faults in {starts:,} starts of {len(ended)} runs, in {seconds:,.0f} s.")
    lines.append(f"These runs failed: {failed}." if failed else "Each run ended as the unbroken run did.")
    return "\n" + "\n".join(lines)


def _store(setup):
    return "S3" if setup.on_s3 else "disk"
