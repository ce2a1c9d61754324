"""What the mixers choose, without a run around them."""

import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drawbar_mixers import Adaptive, RoundRobin, Scheduled, Temperature, Weighted

quick = settings(derandomize=True, max_examples=30, deadline=None)
weight = st.one_of(st.just(0.0), st.floats(1e-4, 1e3), st.integers(1, 9))
weight_lists = st.lists(weight, min_size=1, max_size=40).filter(any)
pers = st.sampled_from(["step", "sample"])


def named(weights):
    return {f"s{number}": weight for number, weight in enumerate(weights)}


def bound(mixer, sizes):
    mixer.bind(sizes if isinstance(sizes, dict) else dict.fromkeys(sizes, 100), 0)
    return mixer


def draws(mixer, steps, size=1):
    chosen, carry = [], None
    for step in range(1, steps + 1):
        sources, carry = mixer.choose(step, size, carry)
        carry = json.loads(json.dumps(carry))
        chosen += [sources] if isinstance(sources, str) else sources
    return np.array(chosen)


def worst_interval(chosen, shares):
    """The greatest gap between a source's count and its share, over all stretches."""
    return max(np.ptp(np.cumsum(np.append(0, (chosen == name) - share))) for name, share in shares.items())


def normalised(weights):
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


@quick
@given(weight_lists, pers)
def test_counts_track_the_weights_over_any_interval(weights, per):
    weights = named(weights)
    mixer = bound(Weighted(weights=weights, per=per), list(weights))
    chosen = draws(mixer, 400) if per == "step" else draws(mixer, 20, 997)
    assert worst_interval(chosen, normalised(weights)) < (1 if len(weights) <= 2 else 3.4)
    assert all(weights[name] for name in set(chosen))


@pytest.mark.parametrize(
    "weights",
    [[300] + [1] * 300, [1] * 300, [1.618**n for n in range(25)], [1 / n for n in range(1, 200)]],
    ids=["one-heavy", "equal", "geometric", "zipf"],
)
def test_the_error_does_not_grow_with_the_number_of_sources(weights):
    weights = named(weights)
    chosen = draws(bound(Weighted(weights=weights, per="sample"), list(weights)), 5, 10_000)
    assert worst_interval(chosen, normalised(weights)) < 3.4


@pytest.mark.parametrize(("per", "steps", "size"), [("step", 30_000, 64), ("sample", 300, 100)])
def test_a_weight_of_one_in_ten_thousand_is_served(per, steps, size):
    mixer = bound(Weighted(weights={"a": 0.7, "b": 0.2999, "rare": 1e-4}, per=per), ["a", "b", "rare"])
    assert np.flatnonzero(draws(mixer, steps, size) == "rare") == pytest.approx([5000, 15_000, 25_000], abs=10)


def test_the_draws_of_stored_runs_do_not_change():
    mixer = bound(Weighted(weights={"a": 5, "b": 3, "c": 1.5}), "abc")
    assert "".join(draws(mixer, 24)) == "abacababacababacabaabaca"


@pytest.mark.parametrize("factor", [2.0**-1000, 1 / 8, 2.0**1021])
def test_neither_the_weights_sum_nor_their_order_matters(factor):
    plain = draws(bound(Weighted(weights={"a": 4, "b": 4, "c": 1}), "abc"), 50)
    other = draws(bound(Weighted(weights={"c": factor, "b": 4 * factor, "a": 4 * factor}), "cba"), 50)
    assert other.tolist() == plain.tolist()


@pytest.mark.parametrize(("per", "steps", "size"), [("step", 14, 5), ("sample", 7, 2)])
def test_round_robin_goes_round_in_the_order_of_the_sources(per, steps, size):
    mixer = bound(RoundRobin(ratios={"a": 1, "b": 2, "c": 3, "d": 0}, per=per), "cdab")
    assert "".join(draws(mixer, steps, size)) == "cccabbcccabbcc"
    assert "".join(draws(bound(RoundRobin(per=per), "ba"), steps, size)) == "ba" * 7


def test_round_robin_keeps_its_order_when_the_config_is_rearranged():
    carry = bound(RoundRobin(), "abc").choose(1, 4, None).carry
    assert bound(RoundRobin(), "cab").choose(2, 4, carry).sources == "b"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"a": 100, "b": 900, "c": 1600}),
        ({"temperature": 2}, {"a": 1, "b": 3, "c": 4}),
        ({"temperature": math.inf}, {"a": 1, "b": 1, "c": 1}),
        ({"temperature": 1e-3}, {"a": 0, "b": 0, "c": 1}),
        ({"temperature": 2, "sizes": {"a": 2500}}, {"a": 5, "b": 3, "c": 4}),
        ({"temperature": math.inf, "sizes": {"a": 0}}, {"a": 0, "b": 1, "c": 1}),
    ],
)
def test_temperature_goes_by_size(options, expected):
    mixer = bound(Temperature(per="sample", **options), {"a": 100, "b": 900, "c": 1600})
    assert worst_interval(draws(mixer, 10, 500), normalised(expected)) < 2


@pytest.mark.parametrize(("per", "size"), [("step", 1), ("sample", 7)])
def test_scheduled_shares_move_in_a_straight_line(per, size):
    points = {600: {"a": 0, "b": 10, "c": 30}, 100: {"a": 1, "b": 0, "c": 0}}
    chosen = draws(bound(Scheduled(weights=points, per=per), "abc"), 800, size)
    moved = np.clip((np.arange(800) - 100) / 500, 0, 1).repeat(size)
    assert worst_interval(chosen, {"a": 1 - moved, "b": moved / 4, "c": moved * 3 / 4}) < 3
    assert set(chosen[: 101 * size]) == {"a"}
    assert "a" not in chosen[600 * size :]


def test_scheduled_can_switch_at_once():
    points = {2: {"a": 1, "b": 0}, 4: {"a": 0, "b": 1}, 5: None, 7: {"a": 1, "b": 0}}
    assert "".join(draws(bound(Scheduled(weights=points, interpolate=False), "ab"), 9)) == "aaaabbbaa"


@quick
@given(st.lists(st.lists(weight, min_size=6, max_size=6).filter(any), min_size=2, max_size=4))
def test_scheduled_counts_track_any_schedule(points):
    points = {200 * number: named(weights) for number, weights in enumerate(points)}
    chosen = draws(bound(Scheduled(weights=points, per="sample"), list(points[0])), 200 * len(points), 5)
    shares = {
        name: np.interp(np.arange(len(chosen)) // 5, list(points), [normalised(w)[name] for w in points.values()])
        for name in points[0]
    }
    assert worst_interval(chosen, shares) < 5


def adaptive_with_history(per):
    mixer = bound(Adaptive(per=per, lag=3), "abc")
    scores = [{"a": 1.0, "b": 5.0}, {"a": 9.0, "b": 1.0, "c": 2.0}, {"a": 0.0, "b": 1.0, "c": 2.0}]
    mixer.load_state_dict({"format": 1, "history": {"steps_done": 200, "evaluated_at": [20, 40, 60], "scores": scores}})
    return mixer


MAKERS = [
    lambda per: bound(Weighted(weights={"a": 0.61, "b": 0.3, "c": 0.02}, per=per), "abc"),
    lambda per: bound(RoundRobin(ratios={"a": 3, "b": 0, "c": 8}, per=per), "cab"),
    lambda per: bound(Scheduled(weights={9: {"a": 1, "b": 0, "c": 0}, 70: {"a": 0, "b": 2, "c": 5}}, per=per), "abc"),
    adaptive_with_history,
]


@settings(quick, max_examples=60)
@given(st.sampled_from(MAKERS), pers, st.integers(1, 9), st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_a_tally_equals_choosing_step_by_step(make, per, size, lengths):
    mixer, carry = make(per), None
    for first, end in itertools.pairwise(itertools.accumulate([1, *lengths])):
        counts, tallied_carry = mixer.tally(range(first, end), size, carry)
        expected = Counter()
        for step in range(first, end):
            sources, carry = mixer.choose(step, size, carry)
            expected.update([sources] * size if per == "step" else sources)
        assert (+Counter(counts), tallied_carry) == (expected, carry)


def test_counts_are_still_on_track_after_billions_of_samples():
    weights = {"a": 0.7, "b": 0.2999, "rare": 1e-4}
    counts, _ = bound(Weighted(weights=weights, per="sample"), list(weights)).tally(range(1, 10**6 + 1), 4096, None)
    assert counts == pytest.approx({name: weight * 4096e6 for name, weight in weights.items()}, abs=2, rel=0)
