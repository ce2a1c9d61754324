import functools

import pytest
import torch

import drawbar
from drawbar.testing import tiny_run


class _Asked(Exception):
    pass


class _Transport:
    @drawbar.hookimpl
    def on_train_start(self, run):
        self._gather = run.gather

    def sent(self, value):
        """As it arrives on another rank."""
        return self._gather(value)[0]


def _score(sent, make, outputs, batch=None, size=1000, ranks=1, seed=None):
    """The values of `make()` on ranks that take turns with the batches. All ranks must agree on them."""
    count = len(next(value for value in outputs.values() if isinstance(value, torch.Tensor)))
    order = torch.arange(count) if seed is None else torch.randperm(count, generator=torch.manual_seed(seed))

    def rows_of(tree, rows):
        return {
            key: [value[row] for row in rows] if type(value) is list else value if key == "tasks" else value[rows]
            for key, value in tree.items()
        }

    def run(rank, answers):
        metric, answered = make(), iter(answers)
        metric.reset()
        for rows in order.split(size)[rank::ranks]:
            result = drawbar.LossResult(total=torch.zeros(()), weight=1, outputs=rows_of(outputs, rows))
            metric.update(rows_of(batch or {}, rows), result)

        def gather(value):
            payloads = [value] if ranks == 1 else next(answered, None)
            if payloads is None:
                raise _Asked(sent(value))
            return [sent(payload) for payload in payloads]

        return metric.compute(gather)

    # Each round runs every rank up to its first collective that has no answer yet.
    answers = []
    while True:
        asked, values = [], []
        for rank in range(ranks):
            try:
                values.append(run(rank, answers))
            except _Asked as question:
                asked.append(question.args[0])
        if not asked:
            assert all(repr(each) == repr(values[0]) for each in values)
            return values[0]
        assert not values, "a rank skipped a collective"
        answers.append(asked)


@pytest.fixture(scope="session")
def score():
    tiny_run(callbacks=[transport := _Transport()], stop_after=1)
    return functools.partial(_score, transport.sent)
