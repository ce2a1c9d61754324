"""Several losses that each train their own parameters, as in a GAN."""

from __future__ import annotations

import attrs

import drawbar


@attrs.frozen(kw_only=True)
class Player:
    loss: str | None = None
    """A name under `losses`, or `loss` for the top-level one. By default the player's name."""
    groups: str | list[str] | None = None
    """Names under `optimizer.groups`. By default the player's name."""
    every_n: int = attrs.field(default=1, validator=attrs.validators.ge(1))
    """It takes its turn in the steps whose number this divides."""


@attrs.define(kw_only=True)
class Alternating:
    """Players take turns on a step's batch. Each runs its loss and steps its groups, and the next sees the result."""

    players: dict[str, Player] | None = None
    """By name, in the order of their turns. By default one for each of `losses`."""

    _turns: list[tuple[str, str | list[str], int]] = attrs.field(init=False, factory=list)

    def __call__(self, step: drawbar.Step) -> None:
        self._turns = self._turns or self._resolve(step)
        for loss, groups, every_n in self._turns:
            if step.number % every_n == 0:
                step.backward(loss, groups)
                step.apply(groups)

    def _resolve(self, step: drawbar.Step) -> list[tuple[str, str | list[str], int]]:
        """Check all players at the first step, also those whose turn comes later."""
        named = [name for name in step.run.losses if name != "loss"]
        if not (players := self.players or {name: Player() for name in named}):
            raise drawbar.ConfigError("needs `losses`, or else `players`", "update")
        turns = [(each.loss or name, each.groups or name, each.every_n) for name, each in players.items()]
        for name, (loss, _, _) in zip(players, turns, strict=True):
            if loss not in step.run.losses:
                message = f"there is no loss '{loss}'. {drawbar.suggest(loss, step.run.losses)}"
                raise drawbar.ConfigError(message, f"update.players.{name}.loss")
        if idle := [name for name in named if all(name != loss for loss, _, _ in turns)]:
            raise drawbar.ConfigError(f"none runs losses.{idle[0]}. Add a player, or remove it.", "update.players")
        trained = {parameter for _, groups, _ in turns for parameter in step.parameters(groups)}
        if untrained := set(step.parameters()) - trained:
            name = next(name for name, parameter in step.run.parameters().items() if parameter in untrained)
            advice = "Put it in a player's group, or freeze it. Parameters that no group matches are in `default`."
            raise drawbar.ConfigError(f"none trains {name}. {advice}", "update.players")
        return turns
