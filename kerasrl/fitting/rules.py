"""A plain function, or random play, in the place of an agent."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasrl._types import Nest
from kerasrl.acting.collector import Assignment, Collector, Controller
from kerasrl.acting.explorer import Explorer
from kerasrl.acting.players import PlayerAssignment
from kerasrl.analysis.comparison import RANDOM
from kerasrl.envs.games.opponents import Chooser, opponent_for
from kerasrl.envs.games.versus import OUTCOME_KEYS, SelfPlay, require_duel
from kerasrl.envs.pool import Pool
from kerasrl.fitting.parts import ALONE
from kerasrl.spaces.spec import Spec
from kerasrl.spaces.tables import Columns


def is_rule(value: object) -> bool:
    if isinstance(value, str):
        return value == RANDOM
    # A Keras model can be called too, but on a batch.
    return callable(value) and not isinstance(value, type) and not hasattr(value, "trainable_weights")


def chooser_for(rule: Any, spec: Spec, rng: np.random.Generator, in_game: bool = False) -> Chooser:
    """A function gets its own copy of the observation, and the mask as booleans, or in a game as PettingZoo has it."""
    if isinstance(rule, str):
        return opponent_for(rule, spec, rng)
    call, space = _with_mask(rule), spec.observations.space

    def choose(observation: Nest, mask: np.ndarray | None) -> object:
        seen = _by_name(observation, space) if isinstance(space, Columns) else copy.deepcopy(observation)
        return call(seen, mask if mask is None or in_game else mask.astype(bool))

    choose.__name__ = getattr(rule, "__name__", "rule")
    return opponent_for(choose, spec, rng)


def _with_mask(rule: Callable[..., object]) -> Callable[[Nest, np.ndarray | None], object]:
    """The mask goes to a parameter `action_mask`, or to a second one that has no default."""
    try:
        parameters = inspect.signature(rule).parameters
    except ValueError:
        # A compiled function may not tell.
        return lambda observation, mask: rule(observation)
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) > 1 and positional[1].default is positional[1].empty:
        return rule
    if "action_mask" in parameters:
        return lambda observation, mask: rule(observation, action_mask=mask)
    return lambda observation, mask: rule(observation)


def _by_name(vector: np.ndarray, space: Columns) -> dict[str, object]:
    row: dict[str, Any] = dict(zip(space.names, vector.tolist()))
    return row | {name: None if math.isnan(row[name]) else each[int(row[name])] for name, each in space.labels.items()}


class RulePlaying:
    """Seats a rule where `Playing` would seat one agent: in every stream but an opponent's."""

    def __init__(self, pool: Pool, rule: object) -> None:
        self.pool, self._rule = pool, rule
        self._opponent = None if pool.versus is None else pool.versus.opponent
        if isinstance(self._opponent, SelfPlay):
            raise ValueError('A rule has no earlier copies to play against. Pass `Versus(game, "random")`.')
        pool.use_masks, pool.refuses_unread_masks, pool.use_central = True, False, False
        self.keys: tuple[str, ...] = () if self._opponent is None else OUTCOME_KEYS

    def seat(self, rng: np.random.Generator) -> tuple[Collector, dict[str, Explorer]]:
        pool, roster = self.pool, self.pool.roster
        # Gymnasium makes the same generator from the first episode's seed.
        (own_rng,) = rng.spawn(1)

        def ours(spec: Spec) -> Controller:
            spec = spec.choosing_from(pool.choose_from)
            return Controller(
                ALONE, spec, chooser_for(self._rule, spec, own_rng, roster is not None), pool.num_envs, True
            )

        if roster is None:
            return Collector(pool, Assignment([ours(pool.spec)])), {}
        lineups = [list(map(ours, roster.specs))]
        if self._opponent is not None:
            spec = require_duel(roster).specs[0].choosing_from(pool.choose_from)
            duel = [lineups[0][0], Controller("", spec, opponent_for(self._opponent, spec, rng), pool.num_envs, False)]
            lineups = [duel, duel[::-1]]
        return Collector(pool, PlayerAssignment(roster, pool.num_envs, lineups)), {}
