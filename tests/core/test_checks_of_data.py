"""The checks of sources, mixers and writers. Each passes a valid plugin, and names what a faulty one breaks."""

import csv
import datetime
import io
import itertools
import os
import random
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import drawbar
from contracts import breaks, breaks_only_on_ranks, faulty
from drawbar import testing


class Squares:
    """A valid source with every optional way to read."""

    draws_random = False
    fingerprint = "squares"

    def __init__(self):
        self.samples = [{"x": torch.tensor([index, index**2]), "text": f"no. {index}"} for index in range(30)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]

    def __getitems__(self, indices):
        return [self[index] for index in indices]

    def shuffled(self, offsets, seed, epoch):
        return (offsets * 7 + seed + epoch) % len(self)


class Stream:
    def seed(self):
        return 0

    def __iter__(self):
        generator = random.Random(self.seed())
        return (generator.random() for _ in range(50))


def reading(read, **members):
    return faulty(Squares, __getitem__=read, **members)


def reading_on(self, index):
    self.place = getattr(self, "place", -1) + 1
    return self.samples[self.place % len(self)]


def counting_calls(sample, calls=itertools.count()):  # noqa: B008
    return {"x": sample["x"] + next(calls)}


class Opaque:
    def __init__(self, value):
        self.values, self.itself = torch.tensor([value]), self


def holding_a_lock(self):
    Squares.__init__(self)
    self.lock = threading.Lock()


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        {"use": Squares},
        reading(lambda self, index: index + torch.rand(()) + np.random.rand(), draws_random=True),
        reading(
            lambda self, index: (torch.ones(index), object(), Opaque(index), {"a", "b", "c"}) if index % 4 else None
        ),
        {"use": Stream},
    ],
)
def test_a_valid_source_passes(source):
    testing.check_source(source)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (reading(lambda self, index: np.random.default_rng().random()), "deterministic.*'sample 0'.*read again"),
        (reading(lambda self, index: datetime.datetime.now()), "deterministic.*'sample 0'.*read again"),
        (reading(lambda self, index: Opaque(time.time_ns())), "deterministic.*'sample 0.*read again"),
        (reading(reading_on), "deterministic.*backwards"),
        (reading(lambda self, index: torch.rand(())), "draws_random = False.*generator of torch"),
        (faulty(Squares, fingerprint=lambda self: str(time.time())), "deterministic.*fingerprint"),
        (faulty(Squares, __getitems__=lambda self, indices: [self[i] for i in sorted(indices)]), "batched read"),
        (faulty(Squares, read_batch=lambda self, indices: {"x": torch.tensor(indices)}), "batched read.*read_batch"),
        (faulty(Squares, shuffled=lambda self, offsets, seed, epoch: offsets * 2 % 30), "bijection.*15 different"),
        (faulty(Squares, shuffled=lambda self, offsets, seed, epoch: offsets[::-1]), "bijection.*in a part"),
        (faulty(Squares, __init__=holding_a_lock), "pickled.*lock.*first read"),
        ({"use": Squares, "map": counting_calls}, "leave the source as it is.*copy"),
        (faulty(Stream, seed=lambda self: None), "deterministic.*__iter__"),
    ],
)
def test_a_faulty_source(fault, told):
    with breaks(told):
        testing.check_source(fault, ranks=1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only there")
def test_a_source_that_reads_otherwise_in_a_worker():
    here = os.getpid()
    with breaks("Workers read what the training process does"):
        testing.check_source(reading(lambda self, index: index + (os.getpid() != here)), ranks=1)


@pytest.mark.slow
def test_a_source_that_divides_itself_among_ranks():
    fault = reading(lambda self, index: index + int(os.environ.get("RANK", 0)))
    breaks_only_on_ranks(testing.check_source, fault, "result of one process.*Leave it to Drawbar")


class Turns:
    def bind(self, sizes, seed):
        self.names = list(sizes)

    def turn(self, step, carry):
        return carry["turns"]

    def choose(self, step, size, carry):
        carry = carry or {"turns": 0}
        return drawbar.MixerChoice(self.names[self.turn(step, carry) % 2], {"turns": carry["turns"] + 1})


def counting_in_itself(self, step, carry):
    return next(vars(self).setdefault("count", itertools.count()))


def counting_in_the_carry(self, step, carry):
    carry["seen"] = True
    return step


def tally(self, steps, size, carry):
    names = [self.names[(step - 1) % 2] for step in steps for _ in range(size)]
    return Counter(names), {"turns": steps[-1]}


def turning_round(self, name):
    if name == "a":
        self.names = self.names[::-1]


@pytest.mark.slow
def test_a_valid_mixer_passes():
    testing.check_mixer(faulty(Turns, tally=tally), sources=["web", "books"])


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (faulty(Turns, turn=lambda self, step, carry: random.randrange(2)), "depends only on.*generator of random"),
        (faulty(Turns, turn=counting_in_itself), "depends only on.*asked again"),
        (faulty(Turns, turn=counting_in_the_carry), "depends only on.*carry.seen"),
        (faulty(Turns, choose=lambda self, step, size, carry: None), "decides the first step"),
        (faulty(Turns, tally=lambda self, steps, size, carry: tally(self, steps, 1, carry)), "tally.*counts"),
        (faulty(Turns, on_eval=drawbar.hookimpl(turning_round)), "survives"),
    ],
)
def test_a_faulty_mixer(fault, told):
    with breaks(told):
        testing.check_mixer(fault, ranks=1)


@pytest.mark.slow
def test_a_mixer_that_chooses_by_rank():
    fault = faulty(Turns, turn=lambda self, step, carry: step + int(os.environ.get("RANK", 0)))
    breaks_only_on_ranks(testing.check_mixer, fault, "result of one process.*neither the rank")


class Csv:
    suffix = ".csv"

    def lines(self, rows):
        first = next(rows)
        return [list(first), *(list(row.values()) for row in itertools.chain([first], rows))]

    def write(self, rows, file):
        csv.writer(text := io.StringIO()).writerows(self.lines(rows))
        file.write(text.getvalue().encode())

    def join(self, parts, file):
        for number, part in enumerate(parts):
            file.writelines(part.readlines()[bool(number) :])


def read_csv(path: Path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def header_once(self, rows):
    lines, self.began = Csv.lines(self, rows)[hasattr(self, "began") :], True
    return lines


def numbered(self, rows):
    return Csv.lines(self, ({"number": number, **row} for number, row in enumerate(rows)))


def losing_the_first(self, rows):
    return [list(next(rows)), *(list(row.values()) for row in rows)]


@pytest.mark.parametrize("read", [None, read_csv])
class TestWriter:
    def test_a_valid_one_passes(self, read):
        testing.check_writer({"use": Csv}, read=read)

    @pytest.mark.parametrize(
        ("fault", "told"),
        [
            (faulty(Csv, suffix="csv"), "has a suffix"),
            (faulty(Csv, lines=losing_the_first), "writes every row"),
            (faulty(Csv, lines=lambda self, rows: Csv.lines(self, itertools.islice(rows, 2))), "every row.*3 of 5"),
            (faulty(Csv, lines=header_once), "same after a restart"),
            (faulty(Csv, lines=numbered), "size of the parts"),
            (faulty(Csv, join=lambda self, parts, file: file.writelines(p.read() for p in parts)), "size of the parts"),
            (faulty(Csv, write=lambda self, rows, file: (Csv.write(self, rows, file), file.close())), "file open"),
        ],
    )
    def test_a_faulty_one(self, fault, told, read):
        with breaks(told):
            testing.check_writer(fault, read=read)
