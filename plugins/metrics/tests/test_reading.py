"""What a metric takes from the loss and the batch, what it refuses, and what it calls undefined."""

import math
from functools import partial

import pytest
import torch
from torch import nn, tensor

import drawbar
import drawbar_metrics as dm
from harness import read_metrics

OWN = [getattr(dm, name) for name in dm.__all__ if name != "TorchMetric"]
LOGITS, LABELS = tensor([2.0, 0.4, 0.3, -1.0]), tensor([1, 0, 1, 0])
PLAIN = {"logits": LOGITS, "targets": LABELS}


def undefined(values):
    return [key for key, value in values.items() if math.isnan(value)]


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("metric", [dm.AUROC, dm.PRAUC, dm.RCE, dm.NormalizedRCE])
def test_one_class_only_is_undefined(score, metric, label):
    outputs = {"logits": LOGITS, "targets": torch.full((4,), label), "weights": tensor([0.1, 0.7, 0.2, 0.3])}
    assert undefined(score(metric, outputs)) == [""]


@pytest.mark.parametrize("metric", [dm.Precision, dm.Recall, dm.Calibration])
def test_no_positives_is_undefined(score, metric):
    assert undefined(score(metric, {"logits": -LOGITS.abs(), "targets": 0 * LABELS})) == [""]


@pytest.mark.parametrize("metric", OWN)
def test_no_labels_at_all(score, metric):
    unused = metric()
    unused.reset()
    for values in (unused.compute(lambda own: [own]), score(metric, PLAIN | {"mask": torch.zeros(4)})):
        assert values == {"": 0} if metric is dm.Count else undefined(values) == [""]


@pytest.mark.parametrize("metric", [each for each in OWN if each not in (dm.Count, dm.LabelRate)])
def test_a_nan_prediction_is_not_hidden(score, metric):
    broken = tensor([2.0, math.nan, 0.3, -1.0])
    for logits in (broken, torch.stack([-LOGITS, broken], 1)):
        assert "" in undefined(score(metric, {"logits": logits, "targets": LABELS}))


def test_the_mean_is_over_the_tasks_that_are_defined(score):
    targets = torch.stack([LABELS, 0 * LABELS, LABELS * math.nan], 1)
    values = score(partial(dm.AUROC, tasks=["a", "b", "c"]), {"logits": LOGITS.expand(3, 4).T, "targets": targets})
    assert (values[""], values["a"], undefined(values)) == (0.75, 0.75, ["b", "c"])


def test_the_name_says_what_the_scores_are(score):
    small = {"targets": LABELS, "predictions": tensor([0.9, 0.4, 0.3, 0.1])}
    assert score(partial(dm.Recall, logits="predictions"), small) == {"": 1}
    assert score(partial(dm.Recall, probabilities="predictions"), small) == {"": 0.5}


def test_extreme_scores_keep_their_order_and_a_finite_cross_entropy(score):
    outputs = {"logits": tensor([900.0, 800.0, -800.0, math.inf]), "targets": tensor([1, 0, 0, 1])}
    assert score(dm.AUROC, outputs) == {"": 1}
    assert score(dm.RCE, outputs)[""] == pytest.approx(100 * (1 - 200 / math.log(2)))
    certain = {"probabilities": tensor([1.0, 0.0]), "targets": tensor([0, 1])}
    assert score(dm.Perplexity, certain)[""] == pytest.approx(1e7)


def test_half_precision_logits_are_widened(score):
    logits = torch.randn(50, 9, generator=torch.manual_seed(0)).bfloat16()
    targets = torch.arange(50) % 9
    expected = nn.functional.cross_entropy(logits.double(), targets).exp().item()
    assert score(dm.Perplexity, {"logits": logits, "targets": targets})[""] == pytest.approx(expected, rel=1e-6)


def test_top_k_breaks_ties_as_argmax_does(score):
    outputs = {"logits": torch.zeros(4, 4), "targets": torch.arange(4)}
    assert [score(partial(dm.Accuracy, top_k=k), outputs)[""] for k in (1, 3, 9)] == [0.25, 0.75, 1]


def test_masks_add_up_and_weights_replace(score):
    outputs = PLAIN | {"mask": tensor([1, 1, 1, 0]), "weights": tensor([6.0, 1.0, 1.0, 1.0])}
    batch = {"keep": tensor([True, True, False, True]), "w": tensor([1, 3, 0, 9]), "other": tensor([0, 0, 0, 1])}
    for options, expected in [
        ({}, 7 / 8),
        ({"weighted": False}, 2 / 3),
        ({"mask": "keep"}, 6 / 7),
        ({"weights": "w"}, 1 / 4),
        ({"targets": "other"}, 1 / 4),
    ]:
        assert score(partial(dm.LabelRate, **options), outputs, batch) == {"": pytest.approx(expected)}


@pytest.mark.parametrize(("logits", "targets"), [((4,), (4,)), ((4, 1), (4,)), ((4,), (4, 1)), ((4, 1), (4, 1))])
def test_a_last_dimension_of_1_means_nothing(score, logits, targets):
    outputs = {"logits": LOGITS.reshape(logits), "targets": LABELS.reshape(targets), "mask": torch.ones(targets)}
    assert score(dm.AUROC, outputs) == {"": 0.75}
    assert score(partial(dm.AUROC, tasks=["click"]), outputs, size=1) == {"": 0.75, "click": 0.75}


def test_a_term_of_a_sum_can_be_chosen(score):
    outputs = {"a/logits": LOGITS, "a/targets": LABELS, "b/logits": -LOGITS, "b/targets": LABELS}
    assert [score(partial(dm.AUROC, term=term), outputs)[""] for term in "ab"] == [0.75, 0.25]
    with pytest.raises(drawbar.ConfigError, match="term: is required to choose among a, b"):
        score(dm.AUROC, outputs)


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        (tensor([10, 2, -1, 2]), {"-1": 1, "2": 2, "10": 1}),
        (tensor([[1.0], [0.1], [math.nan], [math.nan]]), {"0.1": 1, "1": 1, "null": 2}),
        (tensor([True, False, True, True]), {"0": 1, "1": 3}),
        (["日本", None, "", "日本"], {"": 1, "null": 1, "日本": 2}),
    ],
)
def test_strata_are_named_by_their_values_in_order(score, values, counts):
    values = score(partial(dm.Count, stratum="s"), PLAIN, {"s": values}, size=3, ranks=2)
    assert list(values.items()) == [("", 4), *((f"s={name}", count) for name, count in counts.items())]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_field_of_identifiers_is_no_stratum(score, ranks):
    with pytest.raises(drawbar.ConfigError, match=r"stratum: .*more than 1,000 values"):
        score(partial(dm.Count, stratum="targets"), {"targets": torch.arange(1001)}, size=100, ranks=ranks)


@pytest.mark.parametrize(
    ("options", "outputs", "message"),
    [
        ({}, {"predictions": LOGITS, "targets": LABELS}, "not known whether .* logits or probabilities"),
        ({}, {"scores": LOGITS, "targets": LABELS}, r"outputs \(scores, targets\) hold no `logits`"),
        ({}, PLAIN | {"probabilities": LOGITS.sigmoid()}, "logits: the loss outputs both"),
        ({}, {"probabilities": LOGITS, "targets": LABELS}, "2 is no probability"),
        ({}, PLAIN | {"targets": 2 * LABELS - 1}, "the label -1 is not in the range 0 to 1"),
        ({}, {"logits": torch.ones(4, 3), "targets": 3 * LABELS}, "the label 3 is not a class number from 0 to 2"),
        ({}, {"logits": torch.ones(4, 3), "targets": torch.ones(4, 2)}, r"targets: the shape \[4, 2\] does not fit"),
        ({}, PLAIN | {"weights": LOGITS}, "negative or not finite"),
        ({"logits": "a", "probabilities": "b"}, PLAIN, "probabilities: cannot be combined with `logits`"),
        ({"weights": "w", "weighted": False}, PLAIN, "weights: cannot be combined with"),
        ({"stratum": "contry"}, PLAIN, "stratum: .*Did you mean 'country'"),
        ({"weights": "country"}, PLAIN, "weights: the field holds a list"),
        ({"mask": "wide"}, PLAIN | {"wide": torch.ones(4, 2)}, r"mask: its shape \[4, 2\]"),
        ({"tasks": ["a", "b"]}, PLAIN, "tasks: there are 2 names"),
        ({"tasks": ["a", "a"]}, PLAIN, "tasks: .*only once"),
        ({"term": "main"}, PLAIN, "term: .*no outputs for a term 'main'"),
        ({"top_k": 2}, PLAIN, "top_k: needs .*classes"),
    ],
)
def test_mistakes_name_their_cause(score, options, outputs, message):
    with pytest.raises((drawbar.ConfigError, drawbar.DataError), match=message):
        score(partial(dm.Accuracy, **options), outputs, {"country": list("abcd")})


def test_a_vocabulary_is_not_split_into_tasks(score):
    outputs = {"logits": torch.zeros(4, 1001), "targets": LABELS}
    assert score(dm.Perplexity, outputs) == {"": pytest.approx(1001)}
    with pytest.raises(drawbar.ConfigError, match="1,001 are more than 1,000"):
        score(dm.AUROC, outputs)


def test_with_a_resolution_memory_stops_growing():
    def bytes_kept(batches, **options):
        metric = dm.AUROC(**options)
        for _ in range(batches):
            outputs = {"logits": torch.rand(50_000), "targets": torch.rand(50_000) < 0.5}
            metric.update({}, drawbar.LossResult(total=tensor(0.0), weight=1, outputs=outputs))
        sizes = [table.nbytes for table in metric._states[""][""]]
        assert not metric._pending
        return sum(sizes)

    torch.manual_seed(0)
    assert bytes_kept(8, resolution=0.01) == bytes_kept(2, resolution=0.01) <= 101 * 24
    assert 11 * 400_000 < bytes_kept(8) <= 12 * 400_000


def test_sets_are_picked_and_each_validation_set_starts_afresh():
    def loss(model, batch):
        total = model(batch[0][:, None]).sum()
        return drawbar.LossResult(total=total, weight=len(batch[0]), outputs={"logits": batch[0]})

    data = drawbar.TensorSource((LOGITS, LABELS, tensor([0, 0, 0, 1])))
    drawbar.Trainer(
        model=nn.Linear(1, 1),
        loss=loss,
        train_data=data,
        validation_data={"dev": data, "flipped": drawbar.TensorSource((-LOGITS, LABELS, 0 * LABELS))},
        metrics={"a": {"auroc": {"stratum": 2}}, "b": {"n": "count"}, "c": {"rce": {}}},
        which_metrics=["a", "b"],
        training={"num_train_steps": 1, "global_batch_size": 3, "save_dir": "run"},
    ).fit()
    logged = {key: value for row in read_metrics("run") for key, value in row.items() if key.startswith("eval/")}
    assert {key: value for key, value in logged.items() if not key.endswith(("loss", "samples"))} == {
        "eval/dev/auroc": 0.75,
        "eval/dev/auroc/2=0": 0.5,
        "eval/dev/auroc/2=1": None,
        "eval/dev/n": 4,
        "eval/flipped/auroc": 0.25,
        "eval/flipped/auroc/2=0": 0.25,
        "eval/flipped/n": 4,
    }
