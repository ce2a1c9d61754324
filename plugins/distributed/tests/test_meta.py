"""`build_on_meta` gives the model that its constructor describes, or refuses it."""

import copy

import pytest
import torch
from torch import nn

import drawbar
from drawbar_distributed.meta import MetaBuild
from drawbar_distributed.modules import select
from drawbar_distributed.units import plan_units

EYE = torch.eye(6)


def materialized(build, hook=lambda model: None, units=()):
    torch.manual_seed(0)
    meta = MetaBuild(build)
    hook(meta.model)
    assert any(parameter.is_meta for parameter in meta.model.parameters())
    meta.stop_recording()
    for unit in plan_units(nn.Module(), meta.model, select(meta.model, units, "units")).walk():
        meta.materialize(unit.modules)
    assert {type(parameter) for parameter in meta.model.parameters()} == {nn.Parameter}
    return meta.model


def network(edit=lambda model: None):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6))
    with torch.no_grad():
        edit(model)
    return model


def assign_items(model):
    nn.init.zeros_(model[0].weight)
    model[0].weight[2:4] = 3
    model[0].weight.data.T[1].add_(0.5)
    model[0].weight.data *= 2


def convert_between_writes(model):
    model[0].weight.fill_(2)
    model.double()
    model[0].weight[0].mul_(3)


EDITS = {
    "data": lambda model: model[0].weight.data.fill_(7),
    "init": lambda model: nn.init.constant_(model[0].weight, 7),
    "copy": lambda model: model[0].weight.copy_(EYE),
    "out": lambda model: nn.init.eye_(model[0].weight),
    "new data": lambda model: setattr(model[0].weight, "data", EYE.clone()),
    "new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(EYE.clone())),
    "state dict": lambda model: model[0].load_state_dict({"weight": EYE}, strict=False),
    "pretrained": lambda model: model.__setitem__(0, nn.Embedding.from_pretrained(EYE.clone())),
    "buffer": lambda model: (model[2].running_mean.fill_(3), model[0].weight.zero_()),
    "views": assign_items,
    "conversion": convert_between_writes,
}


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("in_hook", [False, True], ids=["constructor", "hook"])
@pytest.mark.parametrize("name", EDITS)
def test_writes_are_kept(name, in_hook):
    edit = EDITS[name]
    model = materialized(network, torch.no_grad()(edit)) if in_hook else materialized(lambda: network(edit))
    expected = network(edit)
    torch.testing.assert_close(model[0].weight, expected[0].weight)
    torch.testing.assert_close(model[2].state_dict(), expected[2].state_dict())


def test_initializers_that_skip_meta_tensors_are_applied():
    def edit(model):
        nn.init.orthogonal_(model[0].weight, gain=2)
        nn.init.trunc_normal_(model[1].weight, mean=5, a=4.5, b=5.5)

    model = materialized(lambda: network(edit))
    torch.testing.assert_close(model[0].weight @ model[0].weight.T, 4 * EYE)
    assert 4.5 <= model[1].weight.min() < model[1].weight.max() <= 5.5


def test_a_layer_that_nothing_edits_is_reset_from_the_seed_of_its_name():
    model = materialized(lambda: network(lambda model: model[0].weight.mul_(100)))
    torch.manual_seed(drawbar.derive_seed(0, "1"))
    torch.testing.assert_close(model[1].state_dict(), nn.Linear(6, 6).state_dict(), rtol=0, atol=0)
    assert 10 < model[0].weight.abs().max() <= 100 / 6**0.5


def test_a_deep_copy_starts_equal_to_its_original():
    model = materialized(lambda: nn.Sequential(online := network(), copy.deepcopy(online)), units="*")
    torch.testing.assert_close(model[0].state_dict(), model[1].state_dict(), rtol=0, atol=0)
    assert not torch.equal(model[0][0].weight, model[0][1].weight)


def test_a_parent_initializes_the_units_inside_it():
    class Parent(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(6, 6))
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.ones_(self[0].weight)

    assert materialized(Parent, units="Linear")[0].weight.eq(1).all()


def test_a_module_that_leaves_its_initialization_to_reset_parameters():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(3))

        def reset_parameters(self):
            nn.init.constant_(self.weight, 4)

    assert materialized(Late).weight.tolist() == [4, 4, 4]


def test_a_recurrent_layer_is_built_as_usual():
    model = materialized(lambda: nn.Sequential(nn.LSTM(3, 3), nn.Linear(3, 3)))
    torch.manual_seed(0)
    torch.testing.assert_close(model[0].state_dict(), nn.LSTM(3, 3).state_dict(), rtol=0, atol=0)


class Forgetful(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model[1].weight.copy_(model[0].weight.T), r"1\.weight is computed from parameters"),
        (lambda model: setattr(model[1].weight, "data", model[0].weight * 2), r"1\.weight is computed from"),
        (lambda model: model.register_buffer("start", model[0].bias.clone()), "the buffer start is computed"),
        (lambda model: model[2].running_mean.add_(model[0].bias), r"reads a parameter's values, in add_\(\)"),
        (lambda model: model[0].weight.std().item(), r"reads a parameter's values, in item\(\)"),
        (lambda model: model.append(Forgetful(2, 2)), r"gives 3\.bias values"),
    ],
)
def test_what_cannot_be_replayed_is_refused(edit, message):
    with pytest.raises(drawbar.ConfigError, match=f"backend.build_on_meta: .*{message}"):
        materialized(lambda: network(edit))
