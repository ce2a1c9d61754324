"""Scores so large that their probabilities round to 0 or 1, and sums that overflow half precision."""

import decimal
from functools import partial

import pytest
import scipy.stats
import torch
from sklearn import metrics as sk

import drawbar
from drawbar_metrics import AUROC, TorchMetric

torch.manual_seed(0)
X, NOISE = torch.randn(2, 60)
YES = (X + NOISE > 0).long()
CLASSES = torch.randint(3, (60,))
LOGITS = torch.randn(60, 3) + torch.nn.functional.one_hot(CLASSES)


@pytest.mark.parametrize("shift", [12, 60, -690, -2000, 10_000])
@pytest.mark.parametrize(
    ("metric", "peer"), [("BinaryAUROC", sk.roc_auc_score), ("BinaryAveragePrecision", sk.average_precision_score)]
)
def test_large_logits_keep_their_order(score, metric, peer, shift):
    values = score(partial(TorchMetric, metric=metric), {"logits": X + shift, "targets": YES}, size=7)
    assert values == {"": pytest.approx(peer(YES, X + shift))}


@pytest.mark.parametrize(
    "make",
    [AUROC, partial(TorchMetric, metric="MulticlassAUROC", arguments={"num_classes": 3})],
    ids=["own", "library"],
)
def test_confident_classes_keep_their_order(score, make):
    logits = LOGITS * 100
    with decimal.localcontext(prec=400):
        rows = [[decimal.Decimal(value).exp() for value in row] for row in logits.tolist()]
        columns = [[row[own] / sum(row) for row in rows] for own in range(3)]
        ranks = [[sorted(column).index(value) for value in column] for column in columns]
    expected = sum(sk.roc_auc_score(own == CLASSES, ranks[own]) for own in range(3)) / 3
    assert score(make, {"logits": logits, "targets": CLASSES})[""] == pytest.approx(expected)


def test_the_runner_up_is_found_among_probabilities_that_underflow(score):
    make = partial(
        TorchMetric, metric="MulticlassAccuracy", arguments={"num_classes": 3, "top_k": 2, "average": "micro"}
    )
    expected = sk.top_k_accuracy_score(CLASSES, LOGITS, k=2)
    assert score(make, {"logits": LOGITS * 1e5, "targets": CLASSES})[""] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save all")
def test_a_rank_correlation_of_large_logits(score):
    values = score(partial(TorchMetric, metric="SpearmanCorrCoef"), {"logits": X + 60, "targets": YES.float()})
    assert values[""] == pytest.approx(scipy.stats.spearmanr(X, YES).statistic, abs=1e-4)


def test_half_precision_inputs_do_not_overflow(score):
    make = partial(TorchMetric, metric="MeanSquaredError", inputs={"preds": "a", "target": "b"})
    assert score(make, {"a": torch.full((4,), 300.0).half(), "b": torch.zeros(4).half()}) == {"": 90_000}


def test_complex_targets_are_refused_and_not_cut_to_their_real_part(score):
    with pytest.raises(drawbar.ConfigError, match="targets: the field is complex"):
        score(partial(TorchMetric, metric="MeanSquaredError"), {"predictions": X, "targets": X * 1j})
