"""The report that `kerasrl train` ends with."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kerasrl import _checks
from kerasrl.agents.evidence import report
from kerasrl.commands import modules, names
from kerasrl.commands.folder import SeedFolder
from kerasrl.commands.settings import Run
from kerasrl.fitting.reporting import require_libraries
from kerasrl.fitting.rules import is_rule
from kerasrl.saving.checkpoint import load_agent

# Far from the episodes whose scores choose the seed.
_SEED = 1_000_000
# Each policy plays about this share of training's steps, within these limits.
_SHARE, _MOST_STEPS, _MOST_EPISODES = 0.1, 100_000, 200


def read_baselines(given: object) -> dict[str, object]:
    """From "module:function", or a list of those."""
    baselines: dict[str, object] = {}
    for name in [] if given is None else given if isinstance(given, list) else [given]:
        path, _, function = name.rpartition(":") if isinstance(name, str) else ("", "", "")
        if not path:
            raise ValueError(f"Expected `baseline` to be like module:function. Received: {name!r}.")
        require_libraries("`baseline`")
        known = vars(modules.load(path))
        if not is_rule(known.get(function)):
            hint = "" if function in known else _checks.nearest(function, known)
            raise ValueError(f"Expected {name} to be a function from an observation to an action.{hint}")
        baselines[str(name)] = known[function]
    return baselines


def write_report(
    run: Run,
    folders: Sequence[SeedFolder],
    results: Sequence[Mapping[str, float]],
    baselines: Mapping[str, object],
    path: Path,
) -> None:
    """On the seed that scored best. Training has succeeded by now, so only a `baseline` makes a failure an error."""
    folder, result = max(zip(folders, results), key=lambda pair: pair[1]["best"])
    rows = folder.read_log()
    logs = {key: [row.get(key, np.nan) for row in rows] for row in rows[-1:] for key in row}
    steps = min(_SHARE * result["steps"], _MOST_STEPS)
    episodes = np.nan_to_num(steps / max(logs.get("val_episode_length", [1_000])[-1], 1))
    try:
        require_libraries("A report")
        env = run.environments()[1]
        own = [names.agent_class(run.agent)] if ":" in run.agent else []
        findings = report(
            load_agent(folder.best, {cls.__name__: cls for cls in own}, compile=False),
            env,
            path,
            baselines=baselines,
            history=logs or None,
            episodes=max(min(int(episodes), _MOST_EPISODES), run.episodes, 2),
            seed=_SEED,
            max_episode_steps=run.max_episode_steps,
            info_keys=run.info_keys,
        )
    except Exception as error:
        if baselines:
            raise
        print(f"There is no report. {error} The same command tries again, and trains nothing anew.")
    else:
        print("", findings.verdict, *findings, f"The report on {folder.best} is {path}.", sep="\n")
