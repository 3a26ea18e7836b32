"""Trains agents on standard tasks with `kerasrl train`, and scores them against the targets in scores.toml.

    python benchmarks/scores.py defaults
    python benchmarks/scores.py defaults --compiled    # CartPole and Pendulum, trained as TensorEnvs
    python benchmarks/scores.py published --only ppo-hopper --seeds 0

The same command resumes. Results are added to a JSON-lines file.
"""

import argparse
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import keras
import numpy as np

import kerasrl
from kerasrl.commands import names
from kerasrl.commands.folder import SeedFolder
from kerasrl.commands.settings import make_experiment
from kerasrl.commands.train import train

HERE = Path(__file__).parent
TWINS = {"CartPole-v1": "twins:CartPole", "Pendulum-v1": "twins:Pendulum"}


def run(task: dict[str, Any], seeds: list[int], out: Path, compiled: bool) -> Iterator[dict[str, Any]]:
    settings = {key: value for key, value in task.items() if key not in ("target", "published")}
    env = TWINS[task["env"]] if compiled else task["env"]
    if env.startswith(("twins:", "tasks:")):
        env = str(HERE / env.replace(":", ".py:"))
    experiment = make_experiment({"validation_episodes": 20, **settings, "env": env, "seeds": seeds, "out": str(out)})
    if experiment.run.steps:
        # `fit` ends on a whole cycle, which must not pass the budget.
        experiment.run.steps -= experiment.run.steps % experiment.run.make_agent(0).rollout_steps
    for result in train(experiment):
        folder = SeedFolder(out / f"seed-{result['seed']}")
        found = dict(result)
        if compiled:
            # Over more episodes, since the two draw different starts.
            agent = kerasrl.load_agent(folder.best)
            envs = {"on_twin": names.environment(env), "on_gymnasium": gymnasium.make_vec(task["env"], 50, "sync")}
            found |= {key: agent.evaluate(e, 200, seed=10_000, verbose=0)["episode_return"] for key, e in envs.items()}
        yield found


def main() -> None:
    suites = tomllib.loads((HERE / "scores.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--only", nargs="+", metavar="TASK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--compiled", action="store_true", help="trains on twins, and scores on Gymnasium's own")
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"))
    parser.add_argument("--output", type=Path, default=HERE / "results" / "scores.jsonl")
    args = parser.parse_args()
    if unknown := set(args.only or ()) - set(suites[args.suite]):
        parser.error(f"no such task: {', '.join(unknown)}")
    suite = "compiled" if args.compiled else args.suite
    backend = keras.backend.backend()
    for name in args.only or suites[args.suite]:
        task, scores = suites[args.suite][name], []
        if args.compiled and (task["env"] not in TWINS or task.get("workers")):
            continue
        out = args.runs / suite / f"{name}-{backend}"
        for result in run(task, args.seeds, out, args.compiled):
            scores.append(result["best" if "stop_at" in task else "last"])
            row = {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}
            with args.output.open("a") as file:
                print(json.dumps({"suite": suite, "task": name, "backend": backend, **row}), file=file)
        print(f"{name}: {np.round(scores, 2)}, mean {np.mean(scores):.2f}, target {task.get('target')}", flush=True)


if __name__ == "__main__":
    main()
