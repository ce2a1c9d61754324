"""An update rule for Drawbar: it decides a step's passes. `drawbar.Step` describes what it can call."""

from dataclasses import dataclass

import drawbar
import torch


@dataclass
class PluginClass:
    """Extragradient: looks ahead along the gradient, and steps from the start with the gradient that it finds there."""

    lookahead: float = 0.1
    """How far to look ahead, as a factor on the gradient."""

    def __post_init__(self) -> None:
        if self.lookahead < 0:
            raise drawbar.ConfigError(f"must be 0 or more, got {self.lookahead}", "lookahead")

    @torch.no_grad()
    def __call__(self, step: drawbar.Step) -> None:
        step.backward()  # over all micro-batches and ranks
        start = {parameter: parameter.clone() for parameter in step.parameters()}
        for parameter in start:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=self.lookahead)
        step.backward()  # with the first pass's dropout masks
        for parameter, values in start.items():
            parameter.copy_(values)
        step.apply()
