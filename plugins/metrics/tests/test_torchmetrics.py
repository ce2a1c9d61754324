import math
import subprocess
import sys
from functools import partial

import pytest
import scipy.stats
import torch
import torchmetrics
from sklearn import metrics as sk

import drawbar
from drawbar_metrics import TorchMetric

torch.manual_seed(0)
X, NOISE = torch.randn(2, 90).double()
YES = (X + NOISE > 0.3).long()
CLASSES = torch.randint(3, (90,))
LOGITS = torch.randn(90, 3).double() + torch.nn.functional.one_hot(CLASSES)
MANY = (LOGITS + torch.randn(90, 3) > 0).long()

BINARY = {"logits": X, "targets": YES}
MULTICLASS = {"logits": LOGITS, "targets": CLASSES}
MULTILABEL = {"logits": LOGITS, "targets": MANY, "tasks": ("a", "b", "c")}
REGRESSION = {"predictions": X, "targets": X + NOISE}
THREE = {"num_classes": 3}


def named(metric, arguments=None, **options):
    return partial(TorchMetric, metric=metric, arguments=arguments or {}, **options)


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save all")
@pytest.mark.parametrize(
    ("make", "outputs", "expected"),
    [
        (named("BinaryF1Score"), BINARY, sk.f1_score(YES, X > 0)),
        (named("F1Score", {"task": "binary"}), BINARY, sk.f1_score(YES, X > 0)),
        (named("classification.BinaryAUROC"), BINARY, sk.roc_auc_score(YES, X)),
        (named("BinaryAveragePrecision"), BINARY, sk.average_precision_score(YES, X)),
        (named("BinaryMatthewsCorrCoef"), BINARY, sk.matthews_corrcoef(YES, X > 0)),
        (named("BinarySpecificity"), BINARY, sk.recall_score(1 - YES, X <= 0)),
        (named("MeanSquaredError"), BINARY, sk.brier_score_loss(YES, X.sigmoid())),
        (named("MulticlassF1Score", THREE), MULTICLASS, sk.f1_score(CLASSES, LOGITS.argmax(1), average="macro")),
        (named("MulticlassCohenKappa", THREE), MULTICLASS, sk.cohen_kappa_score(CLASSES, LOGITS.argmax(1))),
        (named("MulticlassAUROC", THREE), MULTICLASS, sk.roc_auc_score(CLASSES, LOGITS.softmax(1), multi_class="ovr")),
        (named("Perplexity"), MULTICLASS, math.exp(sk.log_loss(CLASSES, LOGITS.softmax(1)))),
        (named("MultilabelExactMatch", {"num_labels": 3}), MULTILABEL, sk.accuracy_score(MANY, LOGITS > 0)),
        (named("BinaryF1Score", by_task=False), MULTILABEL, sk.f1_score(MANY, LOGITS > 0, average="macro")),
        (named("MeanAbsoluteError"), REGRESSION, sk.mean_absolute_error(X + NOISE, X)),
        (named("R2Score"), REGRESSION, sk.r2_score(X + NOISE, X)),
        (named("PearsonCorrCoef"), REGRESSION, scipy.stats.pearsonr(X, X + NOISE)[0]),
        (named("SpearmanCorrCoef"), REGRESSION, scipy.stats.spearmanr(X, X + NOISE)[0]),
        (named(torchmetrics.MeanSquaredError), REGRESSION, sk.mean_squared_error(X + NOISE, X)),
        (
            named("DaviesBouldinScore"),
            {"predictions": LOGITS, "targets": CLASSES},
            sk.davies_bouldin_score(LOGITS, CLASSES),
        ),
        (
            named("ContinuousRankedProbabilityScore"),
            {"predictions": X[:, None].expand(90, 2), "targets": NOISE},
            sk.mean_absolute_error(NOISE, X),
        ),
        (named("MaxMetric", inputs={"value": "predictions"}), REGRESSION, X.max().item()),
        (
            named("AdjustedRandScore"),
            {"predictions": LOGITS.argmax(1), "targets": CLASSES},
            sk.adjusted_rand_score(CLASSES, LOGITS.argmax(1)),
        ),
    ],
)
def test_equals_an_independent_value_however_the_set_is_split(score, make, outputs, expected):
    for split in ({}, {"size": 1, "seed": 1}, {"size": 40, "ranks": 2, "seed": 2}, {"size": 70, "ranks": 3}):
        # Some classes finish in float32.
        assert score(make, outputs, **split) == pytest.approx({"": expected}, abs=1e-6)


class MeanGap(torchmetrics.Metric):
    """A running mean, which torchmetrics would average over ranks whatever their sizes."""

    def __init__(self):
        super().__init__()
        self.add_state("mean", torch.tensor(0.0), "mean")
        self.add_state("seen", torch.tensor(0), "sum")

    def update(self, predictions, targets):
        self.seen += len(targets)
        self.mean += (targets - predictions - self.mean).sum() / self.seen

    def compute(self):
        return self.mean


def test_states_that_cannot_be_joined_are_replayed(score):
    assert score(named(MeanGap), REGRESSION, size=70, ranks=2) == pytest.approx({"": NOISE.mean().item()})
    few = {key: value[:3] for key, value in REGRESSION.items()}
    expected = scipy.stats.pearsonr(*few.values())[0]
    assert score(named("PearsonCorrCoef"), few, size=1, ranks=3) == pytest.approx({"": expected})


def test_float32_predictions_are_summed_in_float64(score):
    outputs = {key: value.float() for key, value in REGRESSION.items()}
    whole = score(named("MeanAbsoluteError"), outputs)
    assert score(named("MeanAbsoluteError"), outputs, size=1, seed=0) == pytest.approx(whole, abs=1e-14)


def test_logits_between_0_and_1_are_still_logits(score):
    outputs = {"logits": torch.tensor([0.1, 0.2, 0.3, -3.0]), "targets": torch.tensor([1, 1, 1, 0])}
    assert score(named("BinaryAccuracy"), outputs, size=2) == {"": 1.0}


def test_by_task_and_stratum_under_a_mask(score):
    mask, odd = torch.rand(90, 3) < 0.7, torch.arange(90) % 2
    outputs = MULTILABEL | {"logits": LOGITS.where(mask, math.nan), "mask": mask}
    values = score(named("BinaryF1Score", stratum="odd"), outputs, {"odd": odd}, size=25, ranks=2)
    assert len(values) == 4 * 3
    for column, task in enumerate("abc"):
        for key, rows in {task: mask[:, column], f"{task}/odd=1": mask[:, column] & (odd == 1)}.items():
            assert values[key] == pytest.approx(sk.f1_score(MANY[rows, column], LOGITS[rows, column] > 0))


def test_whole_samples_mark_missing_labels_with_ignore_index(score):
    mask = torch.rand(90, 3) < 0.7
    outputs = MULTILABEL | {"logits": LOGITS.where(mask, math.nan), "mask": mask}
    arguments = {"num_labels": 3, "average": "micro"}
    values = score(named("MultilabelF1Score", arguments | {"ignore_index": -1}), outputs, size=8)
    assert values == pytest.approx({"": sk.f1_score(MANY[mask], LOGITS[mask] > 0)})
    with pytest.raises(drawbar.ConfigError, match=r"arguments: .*needs an ignore_index"):
        score(named("MultilabelF1Score", arguments), outputs)


def test_images_are_passed_whole(score):
    images, noise = torch.rand(2, 6, 1, 16, 16).double()
    outputs = {"predictions": (images + noise) / 2, "targets": images}
    expected = torchmetrics.functional.image.structural_similarity_index_measure(*outputs.values(), data_range=1.0)
    make = named("StructuralSimilarityIndexMeasure", {"data_range": 1.0}, flatten=False)
    assert score(make, outputs, size=2, ranks=2) == pytest.approx({"": expected.item()})
    with pytest.raises(drawbar.ConfigError, match="set `flatten: false`"):
        score(partial(make, flatten=True), outputs)


def test_inputs_carry_text_and_queries_that_span_ranks(score):
    outputs = {"n": torch.zeros(2), "transcript": ["a b c", "d"]}
    make = named("WordErrorRate", inputs={"preds": "transcript", "target": "reference"})
    assert score(make, outputs, {"reference": ["a x c", "d e"]}, size=1, ranks=2) == pytest.approx({"": 2 / 5})

    make = named("RetrievalMAP", inputs={"preds": "p", "target": "targets", "indexes": "query"})
    expected = sum(sk.average_precision_score(YES[q == CLASSES], X[q == CLASSES]) for q in range(3)) / 3
    values = score(make, {"p": X.sigmoid(), "targets": YES}, {"query": CLASSES}, size=20, ranks=3)
    assert values == pytest.approx({"": expected})


def test_several_values_are_logged_each_also_from_a_wrapper(score):
    recalls = sk.recall_score(CLASSES, LOGITS.argmax(1), average=None)
    values = score(named("MulticlassRecall", THREE | {"average": None}), MULTICLASS)
    assert values == pytest.approx(dict(zip("012", recalls, strict=True)))
    inner = torchmetrics.classification.MulticlassRecall(3, average=None)
    wrapper = torchmetrics.ClasswiseWrapper(inner, labels=list("xyz"), prefix="is_")
    values = score(named(wrapper), MULTICLASS, size=30, ranks=2)
    assert values == pytest.approx(dict(zip(["is_x", "is_y", "is_z"], recalls, strict=True)))


@pytest.mark.parametrize(
    ("metric", "label"),
    [
        *[(name, 0) for name in ("AUROC", "AveragePrecision", "Precision", "Recall", "F1Score", "MatthewsCorrCoef")],
        *[(name, 1) for name in ("AUROC", "Specificity", "MatthewsCorrCoef")],
    ],
)
def test_undefined_is_nan_where_the_library_makes_up_a_value(score, metric, label):
    outputs = {"logits": -X.abs(), "targets": torch.full((90,), label)}
    assert math.isnan(score(named(f"Binary{metric}"), outputs)[""])


def test_a_true_zero_and_a_chosen_zero_stay(score):
    wrong = {"logits": 1.0 - 2 * YES, "targets": YES}
    assert score(named("BinaryAUROC"), wrong) == score(named("BinaryPrecision"), wrong) == {"": 0}
    assert score(named("BinaryPrecision", {"zero_division": 0}), BINARY | {"logits": -X.abs()}) == {"": 0}


def test_a_nan_prediction_and_too_few_samples_are_undefined(score):
    assert math.isnan(score(named("BinaryAccuracy"), BINARY | {"logits": X.where(X < 2, math.nan)})[""])
    values = score(named("R2Score", stratum="first"), REGRESSION, {"first": torch.arange(90) == 0})
    assert [key for key, value in values.items() if math.isnan(value)] == ["first=1"]


def test_it_never_syncs_by_itself(score, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)  # a sync would now fail for want of a group
    assert score(named("BinaryF1Score"), BINARY) == pytest.approx({"": sk.f1_score(YES, X > 0)})


@pytest.mark.parametrize(
    ("make", "outputs", "message"),
    [
        (named("BinaryF1Scor"), BINARY, "metric: .*Did you mean 'BinaryF1Score'"),
        (named(7), BINARY, "metric: expected the name"),
        (named("MulticlassF1Score"), BINARY, "arguments: .*num_classes"),
        (named("BinaryF1Score", {"treshold": 0.3}), BINARY, "arguments: .*treshold"),
        (named("RetrievalMAP"), BINARY, "inputs: .*preds, target, indexes"),
        (named("MeanMetric", inputs={"value": "x"}, stratum="s"), BINARY, "stratum: cannot be combined with `inputs`"),
        (named("MeanMetric", inputs={"value": "x"}), BINARY, "inputs.value: .*no field 'x'"),
        (named("BinaryF1Score"), BINARY | {"weights": X.abs()}, "weighted: must be false"),
        (named("BinaryF1Score"), {"predictions": X, "targets": YES}, "logits or probabilities"),
        (named("BinaryAUROC", inputs={"preds": "logits", "target": "targets"}), BINARY, "preds: must be probab"),
        (named("BinaryROC", {"thresholds": 400}), BINARY, "1,200 numbers, too many"),
    ],
)
def test_mistakes_name_their_option(score, make, outputs, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        score(make, outputs)


@pytest.mark.slow
def test_the_library_is_imported_only_when_named():
    code = "import sys, drawbar_metrics; drawbar_metrics.AUROC(); sys.exit('torchmetrics' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_an_undefined_value_is_not_0_on_a_rank_where_torchmetrics_does_not_warn(score, monkeypatch):
    switch = torchmetrics.utilities.prints.rank_zero_only
    monkeypatch.setattr(switch, "rank", 1)  # as LOCAL_RANK=1 sets it
    assert math.isnan(score(named("BinaryAUROC"), {"logits": X, "targets": torch.ones_like(YES)})[""])
    assert switch.rank == 1


def test_a_multiclass_metric_refuses_binary_scores(score):
    with pytest.raises(drawbar.ConfigError, match="MulticlassAccuracy takes scores with a last dimension of classes"):
        score(named("Accuracy", {"task": "multiclass", "num_classes": 2}), BINARY)
