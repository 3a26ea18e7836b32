"""Notices a monitor that cannot move, because it averages winners with losers."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from kerasrl.acting.collector import Episode


class ZeroSumWatch:
    """Tells from training's games whether one player's gain is always another's loss.

    Args:
        members: The names of a team's members, whose own returns do move.
        has_opponent: Whether training is on a `Versus`, whose return is only the agent's.
    """

    def __init__(self, members: Collection[str], has_opponent: bool) -> None:
        self._members, self._has_opponent = tuple(f"_{name}_" for name in members if name), has_opponent
        self._first: list[float] | None = None
        self._mean, self._may_be, self._outcomes_differ = math.nan, True, False

    def add(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes if self._may_be else ():
            returns = [total for _, total in sorted((episode.players or {}).items())]
            mean = sum(returns) / max(len(returns), 1)
            if self._first is None:
                self._first, self._mean = returns, mean
            counts_all = self._has_opponent or _close(episode.total, mean)
            self._may_be &= len(returns) > 1 and counts_all and _close(mean, self._mean)
            self._outcomes_differ |= not all(map(_close, returns, self._first))

    def check(self, monitors: Iterable[str | None], logs: Mapping[str, float]) -> None:
        for monitor in filter(None, monitors) if self._may_be and self._outcomes_differ else ():
            prefix = monitor.removesuffix("episode_return").removesuffix("reward_per_step")
            if prefix == monitor or f"_{prefix}".endswith(self._members) or f"{prefix}win_rate" in logs:
                continue
            # Per step, any other constant sum still tells of the games' length.
            constant = self._mean if monitor.endswith("episode_return") else 0.0
            if _close(logs.get(monitor, math.nan), constant) and _close(constant, self._mean):
                raise ValueError(
                    f"\"{monitor}\" is the mean over all players, and in this game one's gain is another's loss. So it "
                    f"stays {constant:.4g} however well they play, and cannot choose an epoch. Validate against an "
                    'opponent, as in `validation_env=kerasrl.envs.Versus(game, "random")`, and monitor '
                    '"val_episode_return". In a team, monitor one member\'s return. The agent keeps its weights.'
                )


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-6)
