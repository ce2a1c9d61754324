"""mse, masked_mse and cross_entropy against plain torch, and the fields that all the losses share."""

import math
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import drawbar
from drawbar_losses import MSE, CrossEntropy, MaskedMSE

same = nn.Identity()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_same_loss(result, expected, wrt):
    mean = result.total / result.weight
    both = [(each.detach(), torch.autograd.grad(each, wrt, retain_graph=True)) for each in (mean, expected)]
    torch.testing.assert_close(*both, rtol=0, atol=1e-13)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(("ours", "theirs"), [((6,), (6,)), ((6, 1), (6,)), ((6,), (6, 1)), ((6, 2, 3), (6, 2, 3))])
def test_mse(ours, theirs):
    x, y = random(*ours), random(*theirs).detach()
    assert_same_loss(MSE()(same, (x, y)), functional.mse_loss(x.flatten(), y.flatten()), x)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4), (4, 4, 1)])
@pytest.mark.parametrize("boolean", [True, False])
def test_masked_mse_broadcasts_a_mask_over_later_dimensions(shape, boolean):
    x, y, mask = random(4, 4), random(4, 4).detach(), torch.rand(shape)
    mask[0] = 0
    mask = mask > 0.1 if boolean else mask
    weights = mask.reshape(4, -1).expand(4, 4).double()
    result = MaskedMSE()(same, (x, y, mask))
    assert_same_loss(result, ((x - y).square() * weights).sum() / weights.sum(), x)
    assert result.weight == MaskedMSE().weight_of((x, y, mask))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("ignored", [-100, 0, 255])
@pytest.mark.parametrize(("shape", "class_dim"), [((9, 5), -1), ((3, 4, 5), -1), ((3, 5, 2, 2), 1)])
def test_cross_entropy(shape, class_dim, ignored, smoothing):
    logits = random(*shape)
    first = logits.movedim(class_dim, 1)
    targets = torch.randint(5, first[:, 0].shape)
    targets.view(-1)[::3] = ignored
    loss = CrossEntropy(ignore_index=ignored, label_smoothing=smoothing, class_dim=class_dim)
    batch = logits, targets.to(torch.uint8 if ignored == 255 else torch.int32)
    result, counted = loss(same, batch), targets != ignored
    assert_same_loss(
        result, functional.cross_entropy(first, targets, ignore_index=ignored, label_smoothing=smoothing), logits
    )
    assert result.weight == loss.weight_of(batch) == counted.sum()
    assert result.metrics["accuracy"] == (first.argmax(1) == targets)[counted].sum()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_under_a_mask_changes_neither_loss_nor_gradient(poison):
    linear = nn.Linear(3, 2).double()
    x, y, mask = random(5, 3).detach(), random(5, 2).detach(), torch.ones(5, 2, dtype=torch.bool)
    mask[0] = mask[1, 0] = False
    expected = (linear(x) - y)[mask].square().mean()
    x, y = x.clone(), y.where(mask, poison)
    x[0] = poison

    def model(inputs):
        return linear(inputs["x"]) + torch.where(mask, 0, poison)

    assert_same_loss(MaskedMSE()(model, ({"x": x}, y, mask)), expected, list(linear.parameters()))


def test_nan_beside_an_ignored_class_changes_neither_loss_nor_gradient():
    linear, x, targets = nn.Linear(3, 4).double(), random(5, 3).detach(), torch.tensor([-100, -100, 0, 3, 1])
    expected = functional.cross_entropy(linear(x[2:].clone()), targets[2:], label_smoothing=0.1)
    x[0] = math.nan
    non_finite = torch.tensor([0, math.nan, 0, 0, 0])[:, None]
    result = CrossEntropy(label_smoothing=0.1)(lambda x: linear(x) + non_finite, (x, targets))
    assert_same_loss(result, expected, list(linear.parameters()))


def test_nan_that_counts_is_not_hidden():
    x = torch.tensor([[math.nan, 1.0]])
    assert MaskedMSE()(same, (x, torch.zeros(1, 2), torch.ones(1))).total.isnan()
    assert CrossEntropy()(same, (x, torch.tensor([1]))).total.isnan()


def test_a_fully_masked_batch_is_zero_over_zero_weight():
    x = random(2, 3)
    for result in (MaskedMSE()(same, (x, x + 1, torch.zeros(2))), CrossEntropy()(same, (x, torch.full((2,), -100)))):
        assert (result.total, result.weight) == (0, 0)
        assert not torch.autograd.grad(result.total, x)[0].any()


def test_half_precision_sums_do_not_overflow():
    assert MSE()(same, (torch.full((1000,), 100.0).half(), torch.zeros(1000).half())).total == 1e7


def test_fields_by_name_position_and_path():
    a, b, y = torch.randn(3, 4)
    expected = (a - b - y).square().sum()
    backwards = namedtuple("Backwards", "targets inputs")

    def model(left, right=b):
        return left - right

    for options, batch in [
        ({}, {"targets": y, "inputs": a}),
        ({}, [a, y]),
        ({}, backwards(y, a)),
        ({}, SimpleNamespace(inputs=a, targets=y)),
        ({"inputs": [2, 1], "targets": 0}, (y, b, a)),
        ({"inputs": {"right": "x.0", "left": "x.1"}, "targets": "y"}, {"x": (b, a), "y": y}),
    ]:
        assert MSE(**options)(model, batch).total == expected
    for field, wrap in [
        (1, lambda out: (None, out)),
        ("heads.main", lambda out: {"heads": {"main": out}}),
        (None, lambda out: SimpleNamespace(logits=out)),
        (None, lambda out: {"logits": out}),
    ]:
        assert MSE(predictions=field)(wrap, (a - b, y)).total == expected


ROWS, CLASSES = torch.ones(4, 3), torch.tensor([0, 1, 2, 0])


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        (MSE(), (ROWS, torch.ones(4, 1)), r"loss: .*\[4, 3\], but the targets have \[4, 1\]"),
        (MSE(), {"inputs": ROWS, "target": ROWS}, "loss.targets: .*Did you mean 'target'"),
        (MSE(), (ROWS, list("abcd")), "loss.targets: the field holds a list"),
        (MSE(), ((ROWS, ROWS), ROWS), "loss.predictions: the model returns a tuple"),
        (MSE(predictions="out"), ({"y": ROWS}, ROWS), "loss.predictions: in the model's output, there is no field"),
        (MaskedMSE(), (ROWS, ROWS), "loss.mask: .*positions are 0 to 1"),
        (MaskedMSE(), (ROWS, ROWS, torch.ones(3)), r"loss.mask: its shape \[3\]"),
        (MaskedMSE(), (ROWS, ROWS, -ROWS), "negative weight"),
        (CrossEntropy(), (ROWS, ROWS), "loss.targets: must be class numbers"),
        (CrossEntropy(), (ROWS, CLASSES + 1), "Target 3 is out of bounds. The model gives 3 classes"),
        (CrossEntropy(), (torch.ones(2, 3, 4), CLASSES.expand(2, 4)), "set class_dim"),
        (CrossEntropy(class_dim=2), (ROWS, CLASSES), "loss.class_dim: .*no classes in dimension 2"),
        (CrossEntropy(), (torch.ones(4), CLASSES), "loss.class_dim"),
    ],
)
def test_mistakes_name_their_cause(loss, batch, message):
    with pytest.raises((drawbar.ConfigError, drawbar.DataError), match=message):
        loss(same, batch)


@pytest.mark.parametrize("loss", [MSE(), MaskedMSE()])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_complex_error_counts_by_its_magnitude(loss, dtype):
    predictions, targets = torch.randn(5, 2, dtype=dtype, requires_grad=True), torch.randn(5, 2, dtype=torch.complex128)
    result = loss(same, (predictions, targets, torch.ones(5, dtype=torch.bool)))
    assert_same_loss(result, (predictions - targets).abs().square().mean(), predictions)
