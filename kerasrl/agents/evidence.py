"""`compare` and `report`: whether a policy is better than another, what it does, and why it may be bad."""

import os
import warnings
from collections.abc import Mapping, Sequence

from kerasrl import _checks
from kerasrl.agents.agent import Agent
from kerasrl.agents.fittable import FittableModel
from kerasrl.analysis.comparison import AGENT, LOGGED, RANDOM, Comparison
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting import comparing
from kerasrl.fitting.logs import check_info_keys
from kerasrl.fitting.parts import ALONE, Members
from kerasrl.fitting.reporting import Findings, Reporter
from kerasrl.fitting.rules import is_rule
from kerasrl.fitting.scoring import EvaluateOptions
from kerasrl.learning.clock import Clock

_EPISODES = 200


def compare(
    policies: Mapping[str, object],
    env: object,
    episodes: int | None = None,
    seed: int = 0,
    *,
    num_envs: int | None = None,
    workers: int = 0,
    max_episode_steps: int | None = None,
    info_keys: Sequence[str] | Mapping[str, str] = (),
) -> Comparison:
    """Plays each policy on the same episodes, and says how much it gains over the first.

    Luck that the policies share cancels out, so a gain is far surer than either return. The arguments that `evaluate`
    has too mean the same here.

    Example:

    ```python
    found = kerasrl.compare({"rule": rule, "agent": agent, "chance": "random"}, env)
    print(found, found["agent"]["gain_low"] > 0)
    ```

    Args:
        policies: By name, each an agent, a team, "random" or a rule: a function from an observation to an action,
            which also gets `action_mask` if it has that parameter. For a `Dataset`, "logged" is what was done.
        env: As in `evaluate`. For a `Dataset` the figures are estimates, and a rule gets a table's row as a dict.
        episodes: For each policy. By default 200.
        seed: Of the first episode.

    Returns:
        A dict that prints as a table. For each name it has `episode_return` and `gain`, each with the `_low` and
        `_high` of a 95% interval, and `logged_return` and `coverage`, which in an environment are NaN and 1. There it
        also has `episode_length`, each of `info_keys`, and for a `Versus`, `win_rate` and `loss_rate`.
    """
    options = _options(env, episodes, seed, num_envs, workers, max_episode_steps, info_keys)
    comparison = _compare(_as_members("policies", policies, env), options, info_keys)
    for note in comparison.notes:
        warnings.warn(note, stacklevel=2)
    return comparison


def report(
    agent: Agent,
    env: object,
    path: str | os.PathLike[str] | None = None,
    *,
    baselines: Mapping[str, object] | None = None,
    history: object = None,
    names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    action_names: Sequence[str] | None = None,
    episodes: int | None = None,
    seed: int = 0,
    num_envs: int | None = None,
    workers: int = 0,
    max_episode_steps: int | None = None,
    info_keys: Sequence[str] | Mapping[str, str] = (),
) -> Findings:
    """Writes one page on whether an agent is better, what it does, and what is wrong. It needs the `plot` extra.

    The page needs no network. Of a `Dataset` it holds summaries, and no row. The arguments that `compare` has too mean
    the same here.

    Args:
        path: Ends in ".html". A notebook shows the page without one.
        baselines: Policies to beat, as in `compare`. Random play is added, and for a `Dataset` the logged decisions.
        history: What `fit` returned, or its logs, for the learning curves and the findings from them.
        names: Of the numbers of a vector observation. For a Dict, a dict of such lists. Keys and columns need none.
        action_names: Of the choices of a Discrete, or else of an action's numbers.

    Returns:
        The findings, as a list of sentences, which is empty if nothing seems wrong. Its `verdict` is the page's.
    """
    if not isinstance(agent, Agent):
        raise TypeError(
            f"Expected `agent` to be one agent. For a team or a rule, use `compare`. Received: {agent!r:.200}."
        )
    options = _options(env, episodes, seed, num_envs, workers, max_episode_steps, info_keys)
    always = [LOGGED, RANDOM] if isinstance(env, Dataset) else [RANDOM]
    policies = _as_members("baselines", baselines, env) if baselines not in (None, {}) else {}
    for name in policies.keys() & {AGENT, LOGGED, RANDOM}:
        if name not in always or policies[name].scripts != {ALONE: name}:
            raise ValueError(f'The report has its own "{name}". Give that baseline another name.')
    # Under whichever name the user has them.
    policies = {name: each for name, each in policies.items() if each.scripts.get(ALONE) not in always}
    policies = _as_members("agent", {AGENT: agent}, env) | policies | _as_members("", dict(zip(always, always)), env)
    reporter = Reporter(policies[AGENT], path, history, names, action_names)
    return reporter.report(_compare(policies, options, info_keys), options)


def _options(
    env: object,
    episodes: int | None,
    seed: int,
    num_envs: int | None,
    workers: int,
    max_episode_steps: int | None,
    info_keys: object,
) -> EvaluateOptions:
    if isinstance(env, Dataset) and (episodes is not None or any([num_envs, workers, max_episode_steps, info_keys])):
        raise ValueError(
            "`episodes`, `num_envs`, `workers`, `max_episode_steps` and `info_keys` apply to environments. Leave them "
            "out for a `Dataset`."
        )
    episodes = _checks.integer(2)("episodes", _EPISODES if episodes is None else episodes)
    return EvaluateOptions(env, episodes, True, _checks.integer(0)("seed", seed), max_episode_steps, num_envs, workers)


def _as_members(argument: str, policies: object, env: object) -> dict[str, Members]:
    if not (isinstance(policies, Mapping) and policies and all(isinstance(name, str) for name in policies)):
        raise TypeError(
            f'Expected `{argument}` to be a dict by name, like {{"rule": rule}}. Received: {policies!r:.200}.'
        )
    members = {}
    for name, policy in policies.items():
        if isinstance(policy, FittableModel):
            if not policy.built:
                raise ValueError(f'The agent "{name}" has no weights yet. Train it or load it first.')
            members[name] = policy._as_members()  # noqa: SLF001
        elif is_rule(policy) or (isinstance(env, Dataset) and isinstance(policy, str) and policy == LOGGED):
            members[name] = Members({}, {ALONE: policy}, Clock(0, dict))
        else:
            raise TypeError(
                f'Expected "{name}" to be an agent, a function of one observation, "random", or for a `Dataset` '
                f'"logged". Received: {policy!r:.200}.'
            )
    return members


def _compare(
    policies: Mapping[str, Members], options: EvaluateOptions, info_keys: Sequence[str] | Mapping[str, str]
) -> Comparison:
    if isinstance(options.env, Dataset):
        return comparing.estimate(policies, options.env, options.seed or 0)
    return comparing.play(policies, options, check_info_keys(info_keys))
