"""Imported once by the server that runs are forked from, so that each starts in a fraction of a second."""

import torch

import drawbar

Trainer = drawbar.Trainer  # drawbar imports its modules when a name is first used
torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler
