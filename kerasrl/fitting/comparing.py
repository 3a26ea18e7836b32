"""`compare`: agents and rules on the same episodes, or on the same logs."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasrl.acting.collector import Episode
from kerasrl.analysis.comparison import LOGGED, RANDOM, Comparison, Played, Uncovered
from kerasrl.analysis.estimates import COVERAGE_TO_GAIN, ESTIMATE_KEYS, Estimate, NotCovered
from kerasrl.envs.games.versus import OUTCOME_KEYS, SelfPlay
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.infos import InfoKeys
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting.estimating import LoggedEvaluation
from kerasrl.fitting.evaluation import returns_by_seed, summarize
from kerasrl.fitting.parts import ALONE, Members
from kerasrl.fitting.scoring import EvaluateOptions, Scorer

_STEPS_TO_CHECK = 200


def play(policies: Mapping[str, Members], options: EvaluateOptions, info_keys: InfoKeys) -> Comparison:
    agents = [member.agent for members in policies.values() for member in members.agents.values()]
    each_limits = [getattr(agent, "limits", None) or {} for agent in agents]
    # The loosest, so that a breach is one by any agent's standard.
    limits = {cost: max(each[cost] for each in each_limits if cost in each) for own in each_limits for cost in own}
    info_keys = {**info_keys, **dict.fromkeys(limits, "sum")}
    if clashes := info_keys.keys() & {*ESTIMATE_KEYS, *OUTCOME_KEYS}:
        raise ValueError(f"Expected `info_keys` to list names that no other log has. Received: {clashes}.")
    _require_same_players(policies)
    seed, outcomes, notes, repeats = options.seed or 0, {}, [], False
    # An agent is sure to act the same again, and knows the spaces of an environment that declares none.
    steadiest = max(policies, key=lambda name: (ALONE in policies[name].agents, bool(policies[name].agents)))
    with options.open(policies[steadiest].spaces()) as pool:
        if pool.versus is not None and isinstance(pool.versus.opponent, SelfPlay):
            raise ValueError('With `SelfPlay`, each policy would meet another opponent. Pass `Versus(game, "random")`.')
        pool.choose_from = policies[steadiest].choose_from()
        for name, members in policies.items():
            with _blaming(name):
                scorer = Scorer(pool, members, options, info_keys, "this environment")
                with own_global_randomness(_global_seed(seed)):
                    episodes = list(scorer.play(seed, []))
                if scorer.capped:
                    raise ValueError("An episode did not end, so it has no return. Pass `max_episode_steps`.")
                if pool.versus is None and _is_zero_sum(episodes):
                    raise ValueError(
                        "A return is the mean over all players, and in this game one's gain is another's loss. Play "
                        'against an opponent, as in `kerasrl.envs.Versus(game, "random")`.'
                    )
                if name == steadiest and not isinstance(pool, TensorPool):
                    first = _start_of_episode(scorer, seed, 0)
                    notes += _check_seeds(first, _start_of_episode(scorer, seed, 1))
                    repeats = all(_start_of_episode(scorer, seed + later, 0) == first for later in (1, 2, 3))
            logs = summarize(episodes, info_keys, scorer.keys)
            kept = {key: logs[key] for key in ("episode_length", *OUTCOME_KEYS, *info_keys) if key in logs}
            costs = {cost: np.array([each.figures.get(cost, (0, 1))[0] for each in episodes]) for cost in limits}
            outcomes[name] = Played(returns_by_seed(episodes), kept, costs)
    is_steady = not any(
        np.ptp(outcomes[name].returns) for name in policies if policies[name].scripts != {ALONE: RANDOM}
    )
    if is_steady and repeats:
        notes.append(
            "Every seed gave the same episode, so these figures are exact for that one, and say nothing of any other. "
            "If episodes should differ, the environment ignores its seeds."
        )
    return Comparison(outcomes, notes, limits=limits)


def estimate(policies: Mapping[str, Members], dataset: Dataset, seed: int) -> Comparison:
    outcomes: dict[str, Estimate | Uncovered] = {}
    notes, of_rules = [], None
    choose_from = next((key for each in policies.values() if (key := each.choose_from()) is not None), None)
    for name, members in policies.items():
        with _blaming(name):
            if members.agents:
                evaluation = LoggedEvaluation(members.alone().build_for_dataset(dataset), dataset)
            else:
                evaluation = of_rules = of_rules or LoggedEvaluation(None, dataset, choose_from)
            try:
                outcomes[name] = _estimate(evaluation, members, seed)
            except NotCovered as error:
                outcomes[name] = Uncovered(error.coverage or 0.0)
                notes.append(f'"{name}" has no estimate. {error}')
                continue
        if (coverage := outcomes[name].coverage) < COVERAGE_TO_GAIN:
            notes.append(f'The logs support only {coverage:.0%} of the decisions of "{name}", so no gain is claimed.')
    return Comparison(outcomes, notes, evaluation.logged)


def _estimate(evaluation: LoggedEvaluation, members: Members, seed: int) -> Estimate:
    if members.agents:
        return evaluation.of_agent()
    if members.scripts[ALONE] == LOGGED:
        return evaluation.logged
    with own_global_randomness(_global_seed(seed)):
        return evaluation.of_rule(members.scripts[ALONE], np.random.default_rng(seed))


def _global_seed(seed: int) -> int:
    """Not `seed` itself, with which an environment may make the very same generator."""
    return int(np.random.default_rng([seed, 1]).integers(2**32))


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f'This was in the turn of the policy "{name}".')
        raise


def _require_same_players(policies: Mapping[str, Members]) -> None:
    """A team's return leaves out its scripts, and its frozen members unless all are."""

    def left_out(members: Members) -> set[str]:
        frozen = {name for name, member in members.agents.items() if not member.agent.trainable}
        return {*members.scripts, *(frozen if len(frozen) < len(members.agents) else ())} - {ALONE}

    for (first, ours), (second, theirs) in itertools.pairwise(policies.items()):
        if players := left_out(ours) ^ left_out(theirs):
            raise ValueError(
                f'Of "{first}" and "{second}", only one has a return that counts the player {min(players)}. Compare '
                "teams in which the same members learn."
            )


def _is_zero_sum(episodes: list[Episode]) -> bool:
    """Whether the mean over all players is always the same, while their own returns differ."""
    if len(players := [each.players or {} for each in episodes]) and min(map(len, players)) < 2:
        return False
    means = [sum(each.values()) / len(each) for each in players]
    if not np.allclose([episode.total for episode in episodes] + means, means[0], atol=1e-6):
        return False
    is_uneven = any(np.ptp(list(each.values())) > 1e-6 for each in players)
    return is_uneven and (math.isclose(means[0], 0, abs_tol=1e-6) or any(each != players[0] for each in players))


def _check_seeds(first: list[list[bytes]], again: list[list[bytes]]) -> list[str]:
    """From two plays with one seed."""
    for (seen, action, outcome), (seen_again, action_again, outcome_again) in zip(first, again):
        if seen == seen_again and action != action_again:
            # The policy itself is random, so nothing after this tells.
            return []
        if (seen, outcome) != (seen_again, outcome_again):
            return [
                "The environment ignores its seeds: one seed gave two different episodes. So the policies may not have "
                "met the same ones. Call `super().reset(seed=seed)`, and draw all chance from `self.np_random`."
            ]
    return []


def _start_of_episode(scorer: Scorer, seed: int, draw: int) -> list[list[bytes]]:
    """For each step, digests of its observation, its action and what came of it."""
    steps: list[list[bytes]] = []

    def keep(_: int, logs: dict[str, Any]) -> None:
        if len(steps) < _STEPS_TO_CHECK:
            parts = logs["observation"], logs["action"], (logs["reward"], logs["next_observation"])
            steps.append([_digest(part) for part in parts])

    with own_global_randomness(_global_seed(seed + draw)), contextlib.closing(scorer.play(seed, [keep])) as episodes:
        next(episodes)
    return steps


def _digest(nest: object) -> bytes:
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in keras.tree.flatten(nest))).digest()
