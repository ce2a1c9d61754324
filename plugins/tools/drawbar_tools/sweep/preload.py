"""Imported once by the server that runs are forked from, so that each starts in a fraction of a second."""

import torch

import drawbar

assert drawbar.Trainer
torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler
