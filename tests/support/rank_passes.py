"""Drives a backend through several passes, as an update rule does, and compares each with plain autograd."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import drawbar
from drawbar_distributed import DDP, FSDP

ROWS = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.rare = nn.Linear(5, 5), nn.Linear(5, 5)
        self.register_buffer("scale", torch.full((5,), 0.9))

    def forward(self, x, rare=False):
        return (self.linear(x) + self.rare(x) if rare else self.linear(x)).tanh() * self.scale


class Gan(nn.Module):
    """It has no forward of its own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(5, 5), Block(), Block())
        self.critic = nn.Sequential(Block(), Block(), nn.Linear(5, 1))
        self.shared = Block()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.double()


def critic_loss(model, x):
    return (model.critic(model.generator(x).detach()) - model.critic(x).square()).sum()


def generator_loss(model, x):
    return (model.critic(model.generator(x)) * model.gain).sum()


def without_the_generator(model, x):
    return model.critic(x).square().sum()


def repeating(model, x):
    """Only the first row of all uses `rare`, and only in the last of three calls."""
    block = model.shared
    rows = block(block(x))
    return (block(rows, rare=bool((x[:, 0] == 7).any())) * (x[:, :1] == 7)).sum() + rows.sum()


def penalty(model, x):
    before = model.critic(x).square().sum()
    mixed = (x + model.generator(x).detach()).requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(mixed).sum(), mixed, create_graph=True)
    return before + (slope.norm(dim=1) - 1).square().sum() + model.critic(2 * x).sum() * model.gain


def penalty_on_the_generator(model, x):
    fake = model.generator(x)
    (slope,) = torch.autograd.grad(model.critic(fake).sum(), fake, create_graph=True)
    return slope.square().sum()


PASSES = [
    (critic_loss, "critic"),
    (generator_loss, "generator"),
    (without_the_generator, ""),
    (critic_loss, ""),
    (penalty, "critic"),
    (generator_loss, "critic.0"),
    (repeating, ""),
    (penalty_on_the_generator, ""),
    (generator_loss, "gain"),
    (generator_loss, ""),
]
"""Each is a loss, and the prefix of the parameters that are not frozen."""


class Objective(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch, loss=None, call=None):
        return (loss or call)(self.model, batch)


@contextlib.contextmanager
def started(options, model, device="cpu"):
    """The backend and the wrapped objective. `units` chooses `fsdp`."""
    backend = FSDP(**options) if "units" in options else DDP(**options)
    backend.start(torch.device(device))
    try:
        yield backend, backend.wrap(Objective(model), model)
    finally:
        backend.close()


def local_part(backend, tensor, like):
    """This rank's rows of `tensor`, on the CPU, if it is divided as the parameter `like` is."""
    if isinstance(tensor, DTensor):
        return tensor.to_local().cpu()
    shard = backend.shard_of(like)
    return (tensor.narrow(0, shard.offset[0], len(shard.local)) if shard else tensor).cpu()


def run_pass(backend, wrapped, model, loss, micro_batches):
    """This rank's part of the summed gradients, by name, without those of parameters that no rank used."""
    model.zero_grad()
    unused = set(model.parameters())
    for number, batch in enumerate(micro_batches, 1):
        with backend.accumulating() if number < len(micro_batches) else contextlib.nullcontext():
            unused &= set(backend.backward(wrapped(batch, loss)))
    used = backend.agree([parameter not in unused for parameter in model.parameters()])
    pairs = zip(model.named_parameters(), used, strict=True)
    return {name: local_part(backend, p.grad, p) * backend.world_size for (name, p), is_used in pairs if is_used}


def check_passes(options, device="cpu"):
    x = torch.randn(ROWS, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    x[0, 0] = 7
    plain = copy.deepcopy(model := Gan())
    with started(options, model, device) as (backend, wrapped):
        micro_batches = x.to(backend.device).chunk(backend.world_size)[backend.rank].chunk(2)
        for number, (loss, trained) in enumerate(PASSES):
            for name, parameter in [*model.named_parameters(), *plain.named_parameters()]:
                parameter.requires_grad_(name.startswith(trained))
            plain.zero_grad()
            loss(plain, x).backward()
            expected = {
                name: local_part(backend, parameter.grad, model.get_parameter(name))
                for name, parameter in plain.named_parameters()
                if parameter.grad is not None
            }
            gradients = run_pass(backend, wrapped, model, loss, micro_batches)
            torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-10, msg=f"pass {number}: {{}}".format)
            if number == 1:
                check_forward_without_backward(backend, wrapped, plain, micro_batches[0])
            if number == 2:
                check_error_in_a_unit(wrapped, micro_batches[0])
            if "units" in options:
                assert all(isinstance(p, DTensor) for p in model.parameters() if p.dim())
            with torch.no_grad():
                for parameter in [*model.parameters(), *plain.parameters()]:
                    parameter.mul_(1.05).requires_grad_(True)


def check_forward_without_backward(backend, wrapped, plain, batch):
    for loss in (generator_loss, penalty_on_the_generator):
        leaf, plain_leaf = batch.clone().requires_grad_(), batch.cpu().clone().requires_grad_()
        with backend.accumulating():
            (slope,) = torch.autograd.grad(wrapped(leaf, loss), leaf)
        torch.testing.assert_close(slope.cpu(), torch.autograd.grad(loss(plain, plain_leaf), plain_leaf)[0])
    with torch.no_grad():
        torch.testing.assert_close(wrapped(batch, call=generator_loss).cpu(), generator_loss(plain, batch.cpu()))


def check_error_in_a_unit(wrapped, batch):
    with pytest.raises(RuntimeError, match="cannot be multiplied"), torch.no_grad():
        wrapped(batch[:, :3], call=without_the_generator)


def check_each(configs):
    with started({}, nn.Linear(1, 1)):  # keeps one process group for all
        for options in configs:
            check_passes(options)


def check_penalty_through_all_gather():
    def loss(model, x, gather):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad((model(x) @ gather(model(x)).T).sin().sum(), x, create_graph=True)
        return slope.square().sum()

    plain = copy.deepcopy(model := Gan().generator[0])
    x = torch.randn(ROWS, 5, dtype=torch.float64)
    loss(plain, x, lambda rows: rows).backward()
    with started({}, model) as (backend, wrapped):
        gathering = functools.partial(loss, gather=lambda rows: torch.cat(backend.all_gather(rows)))
        gradients = run_pass(backend, wrapped, model, gathering, [x.chunk(backend.world_size)[backend.rank]])
    torch.testing.assert_close(gradients, {name: p.grad for name, p in plain.named_parameters()})


def mismatched_units():
    """This rank's error message when rank 1 uses the units in another way than rank 0, for each such way."""

    def picked(model, x, rank):
        return model.critic[rank](x).sum()

    def reordered(model, x, rank):
        return model.critic[1 - rank](model.critic[rank](x)).sum()

    def repeated(model, x, rank):
        return sum(model.critic[0](x).sum() for _ in range(1 + rank))

    def detached(model, x, rank):
        x = model.critic[0](x)
        return model.critic[1](x.detach() if rank else x).sum()

    def penalized(model, x, rank):
        total = model.critic(x := x.clone().requires_grad_()).sum()
        return torch.autograd.grad(total, x, create_graph=True)[0].sum() if rank else total

    messages = {}
    with started({}, nn.Linear(1, 1)):
        for loss in (picked, reordered, repeated, detached, penalized):
            with started({"units": "Block"}, Gan()) as (backend, wrapped), pytest.raises(drawbar.ConfigError) as caught:
                wrapped(torch.ones(2, 5, dtype=torch.float64), functools.partial(loss, rank=backend.rank))
            messages[loss.__name__] = str(caught.value)
    return messages
