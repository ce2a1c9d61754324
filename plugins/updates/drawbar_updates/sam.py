"""Sharpness-aware minimization (Foret et al., 2021), and its adaptive form (Kwon et al., 2021)."""

from __future__ import annotations

import attrs
import torch

import drawbar


@attrs.frozen(kw_only=True)
class SAM:
    """Steps with the gradient at the worst nearby weights. It takes two passes a step."""

    rho: float = attrs.field(default=0.05, validator=attrs.validators.gt(0))
    """The radius of the neighbourhood."""
    adaptive: bool = False
    """Measure it relative to each weight's size, as ASAM does. That wants a `rho` of about 0.5 to 2."""

    @torch.no_grad()
    def __call__(self, step: drawbar.Step) -> None:
        step.backward()
        ascent = {p: p.grad * p.abs() if self.adaptive else p.grad for p in step.parameters() if p.grad is not None}
        factor = self.rho / (step.norm(ascent.values()) + 1e-12)
        start = {parameter: parameter.clone() for parameter in ascent}  # subtracting again would leave rounding errors
        try:
            for parameter, direction in ascent.items():
                change = direction * parameter.abs() * factor if self.adaptive else direction * factor
                # After an overflow the weights stay put. The second pass then overflows too, and the step is skipped.
                parameter.add_(change.nan_to_num(0, 0, 0))
            step.backward()
        finally:
            for parameter, values in start.items():
                parameter.copy_(values)
        step.apply()
