import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics as sk

import drawbar_metrics as dm

TASKS = ("click", "like", "share")


def log_loss(y, p, w):
    return sk.log_loss(y, p, sample_weight=w)


def rce(y, p, w):
    return 100 * (1 - log_loss(y, p, w) / log_loss(y, np.full(len(y), np.average(y, weights=w)), w))


def normalized_rce(y, p, w):
    return rce(y, (p * np.average(y, weights=w) / np.average(p, weights=w)).clip(1e-7, 1 - 1e-7), w)


def calibration_error(y, p, w):
    bins = np.digitize(p, np.linspace(0, 1, 16)[1:-1])
    gaps = [w[bins == b].sum() * abs(np.average((p - y)[bins == b], weights=w[bins == b])) for b in set(bins)]
    return sum(gaps) / w.sum()


BINARY = {
    "auroc": (dm.AUROC, lambda y, p, w: sk.roc_auc_score(y, p, sample_weight=w)),
    "pr_auc": (dm.PRAUC, lambda y, p, w: sk.average_precision_score(y, p, sample_weight=w)),
    "rce": (dm.RCE, rce),
    "normalized_rce": (dm.NormalizedRCE, normalized_rce),
    "label_rate": (dm.LabelRate, lambda y, p, w: np.average(y, weights=w)),
    "predicted_rate": (dm.PredictedRate, lambda y, p, w: np.average(p, weights=w)),
    "calibration": (dm.Calibration, lambda y, p, w: np.average(p, weights=w) / np.average(y, weights=w)),
    "calibration_error": (dm.CalibrationError, calibration_error),
    "precision": (dm.Precision, lambda y, p, w: sk.precision_score(y, p > 0.5, sample_weight=w)),
    "recall": (partial(dm.Recall, threshold=0.3), lambda y, p, w: sk.recall_score(y, p > 0.3, sample_weight=w)),
    "accuracy": (dm.Accuracy, lambda y, p, w: sk.accuracy_score(y, p > 0.5, sample_weight=w)),
    "perplexity": (dm.Perplexity, lambda y, p, w: math.exp(log_loss(y, p, w))),
    "count": (dm.Count, lambda y, p, w: len(y)),
}


@pytest.fixture(scope="module")
def ranking():
    """Three tasks with many ties, uneven weights, missing labels, and NaN wherever nothing counts."""
    torch.manual_seed(0)
    logits = (torch.randn(300, 3) * 1.5).round(decimals=1)
    targets = (torch.rand(300, 3) < (logits - 0.5).sigmoid()).float()
    mask = torch.rand(300, 3) < torch.tensor([1.0, 0.7, 0.5])
    outputs = {
        "logits": logits.where(mask, math.nan),
        "targets": targets.where(mask, -1),
        "mask": mask,
        "weights": (torch.rand(300) * 3).where(torch.rand(300) < 0.9, 0),
        "tasks": TASKS,
    }
    return outputs, {"country": ["jp", "de", "de", "br"] * 75}


@pytest.mark.parametrize("scale", ["logits", "probabilities"])
@pytest.mark.parametrize("name", BINARY)
def test_by_task_and_stratum(score, ranking, name, scale):
    (outputs, batch), (metric, reference) = ranking, BINARY[name]
    p, y, w = expit(outputs["logits"].double().numpy()), outputs["targets"].numpy(), outputs["weights"].double().numpy()
    expected = {}
    for country in (None, "br", "de", "jp"):
        group = [] if country is None else [f"country={country}"]
        for column, task in enumerate(TASKS):
            rows = (y[:, column] >= 0) & (w > 0) & ((np.array(batch["country"]) == country) | (country is None))
            expected["/".join([task, *group])] = reference(y[rows, column], p[rows, column], w[rows])
        over_tasks = np.sum if name == "count" else np.mean
        expected["".join(group)] = over_tasks([expected["/".join([task, *group])] for task in TASKS])
    if scale == "probabilities":
        outputs = {key: value for key, value in outputs.items() if key != "logits"} | {scale: torch.tensor(p)}
    assert score(partial(metric, stratum="country"), outputs, batch) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("name", BINARY)
def test_batch_size_order_and_ranks_change_nothing(score, ranking, name, monkeypatch):
    make = partial(BINARY[name][0], stratum="country")
    whole = score(make, *ranking)
    monkeypatch.setattr("drawbar_metrics.summarized._MAX_PENDING", 100)
    for size, ranks, seed in [(1, 1, 1), (7, 1, None), (64, 2, 2), (299, 3, 3)]:  # the last leaves a rank idle
        values = score(make, *ranking, size=size, ranks=ranks, seed=seed)
        assert list(values) == list(whole)
        assert values == pytest.approx(whole, abs=1e-11)


def macro(function, **options):
    return lambda y, p, w: function(y, p.argmax(1), sample_weight=w, average="macro", **options)


@pytest.mark.parametrize("scale", ["logits", "probabilities"])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        (dm.Accuracy, lambda y, p, w: sk.accuracy_score(y, p.argmax(1), sample_weight=w)),
        (partial(dm.Accuracy, top_k=2), lambda y, p, w: sk.top_k_accuracy_score(y, p, k=2, sample_weight=w)),
        (dm.Perplexity, lambda y, p, w: math.exp(log_loss(y, p, w))),
        (dm.Precision, macro(sk.precision_score)),
        (dm.Recall, macro(sk.recall_score)),
        (dm.AUROC, lambda y, p, w: sk.roc_auc_score(y, p, sample_weight=w, multi_class="ovr")),
        (dm.PRAUC, lambda y, p, w: sk.average_precision_score(y, p, sample_weight=w)),
        (dm.RCE, lambda y, p, w: np.mean([rce(y == number, p[:, number], w) for number in range(4)])),
        (dm.CalibrationError, lambda y, p, w: calibration_error(p.argmax(1) == y, p.max(1), w)),
        (dm.Count, lambda y, p, w: len(y)),
    ],
)
def test_classes_in_padded_sequences(score, metric, reference, scale):
    torch.manual_seed(1)
    targets = torch.randint(4, (40, 5))
    logits = torch.randn(40, 5, 4).double() + torch.nn.functional.one_hot(targets)
    mask, weights = torch.arange(5) < torch.randint(6, (40, 1)), torch.rand(40).double()
    scores = (logits if scale == "logits" else logits.softmax(-1)).where(mask[..., None], math.nan)
    outputs = {scale: scores, "targets": targets.where(mask, -100), "mask": mask}
    w = weights[:, None].expand(40, 5)[mask].numpy()
    expected = reference(targets[mask].numpy(), softmax(logits[mask].numpy(), 1), w)
    values = score(partial(metric, weights="w"), outputs, {"w": weights}, size=7, seed=0)
    assert values[""] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("name", ["auroc", "pr_auc", "normalized_rce"])
def test_resolution_is_the_exact_value_of_rounded_logits(score, name):
    metric, reference = BINARY[name]
    torch.manual_seed(2)
    logits = torch.randn(2000).double()
    targets = torch.rand(2000) < logits.sigmoid()
    expected = reference(targets.numpy(), expit(logits.numpy().round(1)), np.ones(2000))
    for outputs in ({"logits": logits}, {"probabilities": logits.sigmoid()}):
        values = score(partial(metric, resolution=0.1), outputs | {"targets": targets}, size=300)
        assert values == pytest.approx({"": expected}, abs=1e-10)


@pytest.mark.parametrize("name", ["auroc", "pr_auc", "rce", "normalized_rce", "precision", "accuracy"])
def test_a_soft_label_is_a_positive_and_a_negative_that_share_its_weight(score, name):
    metric, reference = BINARY[name]
    torch.manual_seed(3)
    logits, soft = torch.randn(50).double(), torch.rand(50).double()
    expected = reference(np.repeat([1, 0], 50), np.tile(expit(logits.numpy()), 2), torch.cat([soft, 1 - soft]).numpy())
    assert score(metric, {"logits": logits, "targets": soft})[""] == pytest.approx(expected, abs=1e-10)
