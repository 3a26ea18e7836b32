"""A report's page: what it says, and which pictures it shows."""

import importlib.resources
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from kerasrl._statistics import Interval
from kerasrl.analysis import charts
from kerasrl.analysis.behavior import Axis, Behavior, Output, axis_of, decision_map
from kerasrl.analysis.comparison import AGENT, Comparison, described, number, texts
from kerasrl.experience.trajectory import Trajectory

_HEADINGS = {"episode_length": "Steps", "win_rate": "Won", "loss_rate": "Lost", "coverage": "Coverage"}
_MOST_OUTPUTS = 4
# A summary of fewer rows of a dataset would tell of those rows.
_FEWEST_ROWS = 5


class Section(NamedTuple):
    title: str
    text: str
    pictures: Sequence[str] = ()


def render(
    title: str,
    comparison: Comparison,
    findings: Sequence[str],
    logs: Mapping[str, Any] | None,
    behavior: Behavior,
    steps: Trajectory,
    logged: Sequence[Output] | None,
) -> str:
    """`logged` are a dataset's own actions."""
    with charts.style():
        sections = [_actions(behavior, logged), *_inputs(behavior), *_decisions(behavior, logged is not None)]
        sections += [*([_episode(behavior, steps)] if logged is None else []), _curves(logs)]
    others, rows = comparison.other_keys(), []
    for name, row in comparison.items():
        cells = [texts(comparison.mean(name)), ("", "") if name == AGENT else texts(comparison.gain(AGENT, name), True)]
        cells += [(number(row.get(key, np.nan)), "") for key in others]
        rows.append((name, [(value, "" if interval == "-" else interval) for value, interval in cells]))
    if comparison.logged is None:
        method = f"Each policy played the same {comparison.episodes:,} episodes, so luck that they share cancels."
    else:
        method = (
            f"Estimated from {comparison.episodes:,} logged episodes, which flatter the agent if it has trained on "
            "them. Coverage is the share of a policy's decisions that they support."
        )
    template = importlib.resources.files("kerasrl.analysis").joinpath("page.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=title,
        verdict=verdict(comparison),
        findings=findings,
        headings=[
            "Policy",
            "Return",
            "The agent's gain",
            *(_HEADINGS.get(key, key) for key in others),
        ],
        rows=rows,
        method=f"{method} A return is the sum of an episode's rewards, and 95% intervals are in brackets.",
        notes=[*comparison.notes, *comparison.limit_notes()],
        sections=sections,
    )


def verdict(comparison: Comparison) -> str:
    """Against the best of the others that has figures, and that keeps the agent's limits if any does."""
    others = [name for name in comparison if name != AGENT]
    others = [name for name in others if not comparison.breaches(name)] or others
    rival = max(others, key=lambda name: np.nan_to_num(comparison[name]["episode_return"], nan=-np.inf))
    gain, what = comparison.gain(AGENT, rival), described(rival)
    what += ", which breaks a limit" if comparison.breaches(rival) else ""
    subject = "The agent, which breaks a limit," if comparison.breaches(AGENT) else "The agent"
    if np.isnan(gain.mean):
        return "The logs cannot tell what the agent would earn."
    if gain.low > 0 or gain.high < 0:
        size, interval = texts(gain if gain.low > 0 else Interval(-gain.mean, -gain.high, -gain.low))
        way = "more" if gain.low > 0 else "less"
        return f"{subject} earns {size} {way} an episode than {what} (95% interval: {interval})."
    size, interval = texts(gain, signed=True)
    return f"{subject} cannot be told apart from {what}: its gain is {size} an episode (95% interval: {interval})."


def _actions(behavior: Behavior, logged: Sequence[Output] | None) -> Section:
    outputs, (numbers, chosen) = behavior.outputs, behavior.items()
    text = f"In {behavior.observation.size:,} {'decisions of its own' if logged is None else 'logged situations'}."
    if numbers and chosen.any():
        pictures = [
            charts.shares(each, {"chosen": each.values[chosen], "on offer": each.values}, "items") for each in numbers
        ]
        return Section("Which items does it choose?", text, pictures)
    if len(outputs) > _MOST_OUTPUTS:
        text += f" These are the first {_MOST_OUTPUTS} of an action's {len(outputs)} parts."
    pictures = [
        charts.shares(each, {"agent": each.values} | ({"logged": logged[part].values} if logged else {}), "decisions")
        for part, each in enumerate(outputs[:_MOST_OUTPUTS])
    ]
    return Section("Which actions does it take?", text, pictures)


def _inputs(behavior: Behavior) -> Iterator[Section]:
    spec, inputs = behavior.spec, behavior.inputs
    meaning = "choices that change" if spec.actions.discrete else "change, as a share of the range"
    pictures = [charts.importance([(each.name, change) for each, change in inputs], meaning)] if len(inputs) > 1 else []
    for each in [each for each, _ in inputs if each.is_picture][:2]:
        pictures.append(
            charts.patches(each.name, behavior.observation.leaves[each.leaf].mean(axis=0), behavior.patches(each))
        )
    text = "How much the decisions change when one input is swapped for that of another step."
    text += " The agent's memory of earlier steps stays as it was." * bool(spec.state_size)
    text += f" For its one input, that is {inputs[0][1]:.0%}." if inputs and not pictures else ""
    yield Section("What do its decisions depend on?", text, pictures)


def _decisions(behavior: Behavior, is_dataset: bool) -> Iterator[Section]:
    fewest, (numbers, chosen) = _FEWEST_ROWS if is_dataset else 1, behavior.items()
    outputs = [Output("share that is chosen", chosen.astype(float), None)] if numbers else behavior.outputs[:2]
    text = "How often it chooses an item" if numbers else "Its usual decision"
    if not (axes := [axis for each in numbers or behavior.numbers()[:2] if (axis := axis_of(each, fewest)).labels]):
        return
    across, up = [*axes, Axis("", np.zeros_like(axes[0].bins), [""], False)][:2]
    maps = [(output, decision_map(output, across, up, fewest)) for output in outputs]
    text += f", by the {'two inputs that matter' if len(axes) > 1 else 'input that matters'} most. "
    text += f"A blank cell has fewer than {fewest} rows." if is_dataset else "A blank cell never came up."
    if pictures := [charts.decisions(*each, across, up) for each in maps if np.isfinite(each[1]).any()]:
        yield Section("What does it do when?", text, pictures)


def _episode(behavior: Behavior, steps: Trajectory) -> Section:
    episode = steps.starts().cumsum() - 1
    returns = np.bincount(episode, steps.reward)
    rows = episode == np.argsort(returns, kind="stable")[len(returns) // 2]
    lines = [each._replace(values=each.values[rows]) for each in (*behavior.numbers(), *behavior.outputs[:2])]
    pictures = [charts.episode([*lines, Output("return so far", steps.reward[rows].cumsum(), None)])]
    for each in [each for each, _ in behavior.inputs if each.is_picture][:1]:
        pictures.append(charts.frames(behavior.observation.leaves[each.leaf][rows]))
    return Section("One episode", f"Of {len(returns):,}, the one with the middle return.", pictures)


def _curves(logs: Mapping[str, Any] | None) -> Section:
    title = "How did it learn?"
    if logs is None:
        return Section(
            title, "For the learning curves and the findings from them, pass what `fit` returned as `history`."
        )
    measured = {key for key in logs if np.isfinite(logs[key]).any()}
    has_returns = any(key.endswith("episode_return") for key in measured)
    keys = ["episode_return" if has_returns else "reward_per_step" if "reward_per_step" in measured else "loss"]
    keys += [key for key in ("q_value", "entropy") if key in measured][:1]
    text = "Training mixes in random tries, and validation takes the agent's best guess."
    text = text if "reward_per_step" in measured else "A step is an update, and the return is estimated from logs."
    return Section(title, text, [charts.curves(logs, key) for key in keys])
