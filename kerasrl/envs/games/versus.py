"""A game of two, as one player's environment."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.envs.environment import is_instance
from kerasrl.envs.games.game import Game, Turn
from kerasrl.envs.games.game_pool import as_game
from kerasrl.envs.games.opponents import is_agent, opponent_for
from kerasrl.envs.games.roster import Roster, is_game
from kerasrl.envs.pool import Pool, TimeStep
from kerasrl.spaces.sets import as_given

OUTCOME_KEYS = ("win_rate", "loss_rate")
# Pools that were opened from a `Versus`. They keep the opponent that they started with.
IN_PLAY: "weakref.WeakSet[Pool]" = weakref.WeakSet()


@dataclass(frozen=True)
class SelfPlay:
    """An opponent for `Versus`: earlier copies of the learner. Each game draws one of them, which explores.

    The copies belong to the agent, and are in its files.

    Args:
        pool_size: How many are kept. The oldest goes first.
        period: The learner's steps between two copies.
    """

    pool_size: int = 8
    period: int = 20_000

    def __post_init__(self) -> None:
        for name in ("pool_size", "period"):
            object.__setattr__(self, name, _checks.count(name, getattr(self, name)))


class Versus(gymnasium.Env):
    """A PettingZoo game of two against an opponent, with the seats changed after each game.

    A game is won by the higher return. `fit` and `evaluate` log `win_rate` and `loss_rate`.

    Example:

    ```python
    game = kerasrl.envs.Versus(connect_four_v3.env, kerasrl.SelfPlay())
    agent.fit(game, steps=1_000_000, validation_env=kerasrl.envs.Versus(connect_four_v3.env, "random"))
    ```

    Args:
        game: A Parallel or AEC environment, or a function that makes one, which `num_envs` and `workers` need.
            Or a `RayVectorEnv` of them.
        opponent: "random", a function of `(observation, action_mask)`, an agent, or a `SelfPlay`.
    """

    def __init__(self, game: object, opponent: object = "random") -> None:
        self.game: Any = game
        self.opponent = opponent
        self._seat = 1

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("game", "opponent"):
            if any(pool.versus is self for pool in IN_PLAY) or (name == "game" and "_game" in vars(self)):
                raise AttributeError(
                    f"The `{name}` of a `Versus` cannot change while it is being played. Call `fit` again with a new "
                    "`Versus`, or pass an opponent function that chooses among several."
                )
            (_check_game if name == "game" else _check_opponent)(value)
        super().__setattr__(name, value)

    # `fit` and `evaluate` play many games at once, and use none of the rest. It serves wrappers and users' loops.

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space:  # type: ignore[override]
        return self._game.roster.specs[0].observations.space

    @functools.cached_property
    def action_space(self) -> gymnasium.Space:  # type: ignore[override]
        return self._game.roster.specs[0].actions.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        """An even seed takes the first seat, and an odd one the second."""
        if isinstance(self.opponent, SelfPlay):
            raise ValueError("`SelfPlay` needs the learner, so pass this `Versus` to `fit` as it is, with no wrapper.")
        super().reset(seed=seed)
        self._seat = 1 - self._seat if seed is None else seed % 2
        self._chooser = opponent_for(self.opponent, self._game.roster.specs[0], self.np_random)
        self._returns = [0.0, 0.0]
        turn = self._until_our_turn(self._game.reset(seed))
        # A game that ends before our first move has no step to show.
        return self.reset() if turn is None or turn.ended else self._shown(turn)

    def step(self, action: object) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        turn = self._until_our_turn(self._game.step(self._actions | {self._seat: action}))
        assert turn is not None
        observation, info = self._shown(turn)
        if turn.ended:
            if taken := [key for key in OUTCOME_KEYS if key in info]:
                raise ValueError(f'`Versus` adds "{taken[0]}" to the info, and the game has it too. Rename it there.')
            info |= outcome(self._returns[self._seat], self._returns[1 - self._seat])
        return observation, turn.reward, turn.terminated, turn.ended and not turn.terminated, info

    def render(self) -> Any:
        return self._game.env.render()

    def close(self) -> None:
        if "_game" in vars(self) and not is_instance(self.game):
            vars(self).pop("_game").env.close()

    @functools.cached_property
    def _game(self) -> Game:
        env = self.game if is_instance(self.game) else self.game()
        return as_game(env, require_duel(Roster.of(env)))

    def _until_our_turn(self, turns: list[Turn]) -> Turn | None:
        """If our episode ends first, the opponent plays the game out."""
        ours = None
        while True:
            self._actions: dict[int, object] = {}
            for turn in turns:
                self._returns[turn.player] += turn.reward
                if turn.player == self._seat:
                    ours = turn
                elif not turn.ended:
                    step = TimeStep(turn.observation, np.array([turn.reward]), (), lambda _: {}, ids=np.zeros(1, int))
                    self._chooser.hear(step)
                    action = self._chooser.choose(step)[0]
                    self._actions[turn.player] = action.item() if isinstance(action, np.generic) else action
            if not self._actions or (ours is not None and not ours.ended):
                return ours
            turns = self._game.step(self._actions)

    def _shown(self, turn: Turn) -> tuple[Nest, dict[str, Any]]:
        spec = self._game.roster.specs[0]
        leaves = [value.astype(leaf.space.dtype) for leaf, value in zip(spec.leaves, turn.observation.at(0).leaves)]
        mask = {} if turn.observation.mask is None else {"action_mask": turn.observation.mask[0].astype(np.int8)}
        return as_given(spec.observations, leaves), {**turn.info, **mask}


def _check_game(game: object) -> None:
    if not (is_game(game) or hasattr(game, "lend") or (callable(game) and not is_instance(game))):
        raise TypeError(f"Expected `game` to be like `connect_four_v3.env`. Received: {game!r:.200}.")


def _check_opponent(opponent: object) -> None:
    is_function = callable(opponent) and not isinstance(opponent, type)
    if not (is_function or is_agent(opponent) or isinstance(opponent, SelfPlay) or str(opponent) == "random"):
        raise TypeError(
            'Expected `opponent` to be "random", a function of `(observation, action_mask)`, an agent or '
            f"`kerasrl.SelfPlay()`. Received: {opponent!r:.200}."
        )


def require_duel(roster: Roster) -> Roster:
    if len(roster.names) != 2 or not roster.are_alike([0, 1]):
        raise ValueError(
            f"`Versus` needs two players with equal spaces, and this game has {roster.names}"
            f"{' with different ones' if len(roster.names) == 2 else ''}. Use a team, such as "
            f'`{roster.fitting_team()}`. Its members may be "random", functions or frozen agents.'
        )
    return roster


def outcome(ours: float, theirs: float) -> dict[str, float]:
    """One game's share of the logs, from the two returns."""
    return dict(zip(OUTCOME_KEYS, (float(ours > theirs), float(ours < theirs))))
