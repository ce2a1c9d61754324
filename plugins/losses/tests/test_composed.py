"""contrastive, distillation and weighted_sum on one batch."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import drawbar
from drawbar_losses import MSE, Contrastive, CrossEntropy, Distillation, MaskedMSE, MultitaskBCE, WeightedSum

same = nn.Identity()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def context(all_gather=same, **frozen):
    return drawbar.LossContext(step=0, training=True, source=None, frozen=frozen, all_gather=all_gather)


def mean(result):
    return result.total / result.weight


def test_contrastive_is_the_loss_of_clip():
    a, b = torch.randn(2, 6, 4).double()
    logits, partners = functional.cosine_similarity(a[:, None], b[None], dim=-1) / 0.07, torch.arange(6)
    one_way, back = (functional.cross_entropy(each, partners) for each in (logits, logits.T))
    result = Contrastive(views=(0, 1))(same, (a, b), context())
    torch.testing.assert_close(mean(result), (one_way + back) / 2)
    assert result.metrics["accuracy"] == sum((logits.argmax(side) == partners).sum() for side in (0, 1)) / 2
    torch.testing.assert_close(mean(Contrastive(symmetric=False)(same, [(a, b)], context())), one_way)


def test_contrastive_with_a_learnt_scale_and_dot_products():
    (a, b), scale = torch.randn(2, 6, 4).double(), torch.tensor([3.0], requires_grad=True)
    loss = Contrastive(queries="q", keys="k", logit_scale="scale", normalize=False, symmetric=False)
    ours = mean(loss(same, [{"k": b, "q": a, "scale": scale}], context()))
    theirs = functional.cross_entropy(a @ b.T * scale, torch.arange(6))
    torch.testing.assert_close(*[(each, torch.autograd.grad(each, scale)) for each in (ours, theirs)])


def test_a_collapsed_encoder_is_right_by_chance():
    result = Contrastive(views=(0, 0))(same, [torch.ones(8, 4)], context())
    assert (result.metrics["accuracy"], mean(result)) == (1, pytest.approx(math.log(8)))


def test_contrastive_similarities_are_not_rounded_by_autocast():
    batch = tuple(torch.randn(2, 6, 4))
    with torch.autocast("cpu", torch.bfloat16):
        narrow = Contrastive(views=(0, 1))(same, batch, context())
    assert narrow.total == Contrastive(views=(0, 1))(same, batch, context()).total


def kl(student, teacher, temperature):
    ours, theirs = (student / temperature).log_softmax(-1), (teacher / temperature).softmax(-1)
    return functional.kl_div(ours, theirs, reduction="batchmean") * temperature**2


@pytest.mark.parametrize("shape", [(6, 4), (6, 3, 4)])
def test_distillation_is_kl_div_times_the_squared_temperature(shape):
    x, teacher = torch.randn(shape).double(), nn.Linear(4, 4).double()
    result = Distillation(temperature=2.0)(same, [x], context(teacher=teacher))
    torch.testing.assert_close(mean(result), kl(x.reshape(-1, 4), teacher(x).reshape(-1, 4), 2))
    agreement = (x.argmax(-1) == teacher(x).argmax(-1)).double().mean()
    torch.testing.assert_close(result.metrics["agreement"] / result.weight, agreement)
    assert not result.total.requires_grad


@pytest.mark.parametrize("by", [{"mask": "keep"}, {"targets": "classes"}, {"mask": "all", "targets": "classes"}])
def test_distillation_leaves_out_padding_and_classes_that_the_teacher_rules_out(by):
    ours, theirs = torch.randn(2, 5, 3, 4).double()
    keep = torch.rand(5, 3) < 0.6
    theirs[..., 0] = -math.inf
    batch = {"inputs": ours.where(keep[..., None], math.nan).requires_grad_(), "keep": keep, "all": torch.ones(5)}
    batch |= {"soft": theirs.where(keep[..., None], math.nan), "classes": torch.where(keep, 1, -100)}
    loss = Distillation(teacher="big", teacher_inputs="soft", **by)
    result = loss(same, batch, context(big=same))
    torch.testing.assert_close(mean(result), kl(ours[keep], theirs[keep], 1))
    assert loss.weight_of(batch) == keep.sum()
    assert torch.autograd.grad(result.total, batch["inputs"])[0].isfinite().all()


def test_terms_with_the_same_inputs_share_a_forward_pass():
    x, classes, calls = torch.randn(6, 3), torch.tensor([0, 1, 2, -100, -100, 0]), []
    x[3] = math.nan  # no term uses this sample; only one uses the next
    mask, linear = torch.tensor([1, 0, 0, 0, 1, 1]), nn.Linear(3, 3)
    linear.register_forward_hook(lambda *_: calls.append(1))
    terms = {"class": CrossEntropy(), "value": MaskedMSE(targets=3), "other": MSE(inputs=3, targets=3)}
    batch = x, classes, mask, torch.ones(6, 3)
    result = WeightedSum(terms=terms, weights={"value": 0.25})(linear, batch)
    assert len(calls) == 2
    apart = {name: mean(loss(linear, batch)) for name, loss in terms.items()}
    expected = apart["class"] + 0.25 * apart["value"] + apart["other"]
    torch.testing.assert_close(*[(each, torch.autograd.grad(each, linear.weight)) for each in (result.total, expected)])
    assert set(result.metrics) == {"class/accuracy", "unweighted/value"}
    assert "class/logits" in result.outputs
    assert "targets" not in result.outputs


def test_the_only_term_with_targets_gives_the_outputs_of_the_sum():
    loss = WeightedSum(terms={"small": lambda model, batch: batch[0].square().mean(), "main": MultitaskBCE()})
    batch = torch.randn(4, 2), torch.ones(4, 2)
    result = loss(same, batch)
    assert list(result.terms) == list(loss.term_weights(batch)) == ["small", "main/0", "main/1"]
    assert result.outputs["tasks"] == ("0", "1")


def test_a_term_that_is_a_module_follows_the_device_and_the_mode():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.factor = nn.Dropout(1.0), nn.Buffer(torch.ones(3))

        def forward(self, model, batch):
            return self.dropout(batch[0] * self.factor).mean()

    loss, evaluating = WeightedSum(terms={"a": Noisy()}), dataclasses.replace(context(), training=False)
    assert [loss(same, [torch.ones(2, 3)], each).total for each in (evaluating, context())] == [1, 0]
    assert loss(same, [torch.ones(2, 3, device="meta")], context()).total.is_meta


def counts_values(model, batch):
    return drawbar.LossResult(total=batch[0].sum(), weight=batch[0].numel())


def wrong_weight(model, batch):
    return counts_values(model, batch)


wrong_weight.weight_of = lambda batch: 5
ROWS = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Contrastive(), "loss: the model returns one tensor"),
        (lambda: Contrastive(views=(0, 1)), r"loss: .*\[4, features\], not \[4, 3\] and \[4, 2\]"),
        (lambda: Contrastive(views=(0, 7)), "loss.views: in the batch"),
        (lambda: Contrastive(views=(0, 1), inputs=0), "views: cannot be combined with `inputs`"),
        (lambda: Distillation(teacher="teachr"), "loss.teacher: .*under `frozen`. Did you mean 'teacher'"),
        (lambda: Distillation(teacher_inputs=1), r"loss.teacher: its logits have the shape \[4, 2\]"),
        (lambda: Distillation(mask=1), "do not fit a mask"),
        (lambda: WeightedSum(terms={}), "terms: must name at least one"),
        (lambda: WeightedSum(terms={"a": "mse"}), 'terms.a: .*{use: "mse"}'),
        (lambda: WeightedSum(terms={"a": {"targets": 1}}), "terms.a.use: is required"),
        (lambda: WeightedSum(terms={"a": nn.MSELoss()}), r"terms.a: expected a function of \(model, batch\)"),
        (lambda: WeightedSum(terms={"a": lambda predictions: 0}), r"terms.a: must take \(model, batch\)"),
        (lambda: WeightedSum(terms={"a": nn.Bilinear(1, 1, 1)}), "terms.a: has the trainable parameter 'weight'"),
        (lambda: WeightedSum(terms={"main": MSE()}, weights={"man": 1.0}), "weights.man: .*Did you mean 'main'"),
        (lambda: WeightedSum(terms={"a": MSE(targets=5)}), "loss.terms.a.targets: in the batch"),
        (lambda: WeightedSum(terms={"a": WeightedSum(terms={"b": MSE()})}), "loss.terms.a.terms.b: the predictions"),
        (lambda: WeightedSum(terms={"a": lambda model, batch: batch[0]}), r"loss.terms.a: .*shape \[4, 3\]"),
        (lambda: WeightedSum(terms={"a": counts_values}), "loss.terms.a: has the weight 12, .*samples is 4.*weight_of"),
        (lambda: WeightedSum(terms={"a": wrong_weight}), r"has the weight 12, but its weight_of\(batch\) gave 5"),
    ],
)
def test_mistakes_name_their_option(make, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        make()(same, (ROWS, torch.ones(4, 2)), context(teacher=same))
