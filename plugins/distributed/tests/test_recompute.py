"""A module that recomputes its activations gives the gradients and buffers of one that keeps them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

from drawbar_distributed.recompute import recompute_activations
from rank_recipe import compile_without_codegen

CPU = torch.device("cpu")


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, input):
        return super().forward(input) * torch.randn(4, generator=self.generator)


class ByKeyword(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(input=x)


def assert_recomputing_changes_nothing(layer, device=CPU, compiled=False):
    plain = ByKeyword(nn.Sequential(layer, nn.Dropout(0.0 if compiled else 0.5), nn.Tanh())).to(device)
    recompute_activations(recomputing := copy.deepcopy(plain), "inner", device)
    x = torch.randn(8, 4, device=device)
    for model in (plain, torch.compile(recomputing) if compiled else recomputing):
        torch.manual_seed(0)
        (model(x).square().sum() + model(2 * x).sum()).backward()
    torch.testing.assert_close([p.grad for p in recomputing.parameters()], [p.grad for p in plain.parameters()])
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "build",
    [lambda: nn.BatchNorm1d(4), lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), Noisy],
    ids=["batch norm", "spectral norm", "own generator"],
)
def test_recomputation_starts_from_the_state_that_the_forward_saw(build):
    assert_recomputing_changes_nothing(build())


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: nn.BatchNorm1d(4), lambda: nn.Linear(4, 4)], ids=["buffers", "none"])
def test_compiled(build, monkeypatch):
    monkeypatch.setattr(torch, "compile", compile_without_codegen)
    assert_recomputing_changes_nothing(build(), compiled=True)


def test_torch_learns_the_device_of_a_module_that_is_called_with_keywords(monkeypatch):
    devices, infer = [], checkpoint._infer_device_type
    monkeypatch.setattr(checkpoint, "_infer_device_type", lambda *args: devices.append(args[0].device) or infer(*args))
    assert_recomputing_changes_nothing(nn.Linear(4, 4))
    assert devices == [CPU, CPU]


@pytest.mark.gpu
def test_dropout_on_cuda_is_replayed_in_a_module_that_is_called_with_keywords():
    assert_recomputing_changes_nothing(nn.Linear(4, 4), torch.device("cuda", 0))


@pytest.mark.gpu
def test_cudnn_dropout_is_replayed_in_a_second_recurrent_layer():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    device = torch.device("cuda", 0)
    plain = nn.Sequential(*(Recurrent(4, 4, num_layers=2, dropout=0.5) for _ in range(2))).to(device)
    recompute_activations(recomputing := copy.deepcopy(plain), "Recurrent", device)
    for layer in plain:
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_rng_state(torch.cuda.get_rng_state()))
    for model in (plain, recomputing):
        torch.manual_seed(0)
        model(torch.ones(8, 4, device=device)).sum().backward()
    torch.testing.assert_close([p.grad for p in recomputing.parameters()], [p.grad for p in plain.parameters()])
