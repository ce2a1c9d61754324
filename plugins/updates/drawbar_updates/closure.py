"""Optimizers that evaluate the loss themselves."""

from __future__ import annotations

import drawbar


class Closure:
    """Gives the optimizer a closure that returns the whole batch's loss and sets its gradient, as L-BFGS needs."""

    def __call__(self, step: drawbar.Step) -> None:
        step.apply(closure=step.backward)
