"""Update rules for steps that are more than one backward pass."""

from drawbar_updates.alternating import Alternating, Player
from drawbar_updates.closure import Closure
from drawbar_updates.grad_cache import GradCache
from drawbar_updates.sam import SAM

__all__ = ["SAM", "Alternating", "Closure", "GradCache", "Player"]
