"""`kerasrl train auto`: a search in place of one agent's training."""

import json

from kerasrl.commands.folder import SeedFolder, write_text
from kerasrl.commands.seed import SCORING_SEED, write_versions
from kerasrl.commands.settings import Run
from kerasrl.searching.search import search


def search_seed(folder: SeedFolder, run: Run, seed: int, jobs: int | None) -> None:
    """A search that is interrupted leaves its best agent, and does not count as finished."""
    print(f"Seed {seed} searches in {folder.path}", flush=True)
    write_versions(folder)
    env, validation_env = run.environments()
    limit, minutes = run.max_episode_steps, run.minutes or 0
    result = search(
        env, minutes, validation_env=validation_env, jobs=jobs, seed=seed, max_episode_steps=limit, **run.arguments
    )
    print(f"\n{result}")
    result.agent.save(folder.best)
    write_text(folder.search, f"{result}\n")
    if result.interrupted:
        print(f"\nThe best agent so far is {folder.best}.")
        raise KeyboardInterrupt
    result.agent.export(folder.export)
    logs = result.agent.evaluate(validation_env, run.episodes, max_episode_steps=limit, seed=SCORING_SEED, verbose=0)
    row = {"seed": seed, "steps": int(result.agent.steps), "best": logs["episode_return"]}
    write_text(folder.result, json.dumps(row, indent=2) + "\n")
