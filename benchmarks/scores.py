"""Trains agents on standard tasks, and scores them against the targets in scores.toml.

    python benchmarks/scores.py defaults
    python benchmarks/scores.py defaults --compiled    # CartPole and Pendulum, trained as TensorEnvs
    python benchmarks/scores.py published --only ppo-hopper --seeds 0

Each run keeps its best validation weights, and is then scored on 20 episodes with seeds that validation
did not use. Results are added to a JSON-lines file, which `plots.py` reads.
"""

import argparse
import json
import tomllib
from pathlib import Path
from typing import Any

import gymnasium
import keras
import numpy as np
import twins

import kerasrl

HERE = Path(__file__).parent
EVALUATION_SEED = 10_000
TWINS = {"CartPole-v1": twins.CartPole, "Pendulum-v1": twins.Pendulum}


def make_env(name: str) -> gymnasium.Env:
    if name == "CartPoleNoVelocity":
        space = gymnasium.spaces.Box(-5, 5, (2,), np.float32)
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda o: o[::2], space)
    if name.startswith("MinAtar") and name not in gymnasium.registry:
        import minatar.gym

        minatar.gym.register_envs()
    return gymnasium.make(name)


def run(task: dict[str, Any], seed: int, compiled: bool) -> dict[str, Any]:
    agent = getattr(kerasrl, task["class"])(seed=seed, **task.get("agent", {}))
    rate = task.get("learning_rate")
    agent.compile(rate and keras.optimizers.Adam(rate, epsilon=1e-5, global_clipnorm=0.5))
    limit = task.get("max_episode_steps")
    make = TWINS[task["env"]] if compiled else lambda: make_env(task["env"])
    history = agent.fit(
        make,
        # `fit` ends on a whole cycle, which must not pass the budget.
        task["steps"] // agent.rollout_steps * agent.rollout_steps,
        epochs=task.get("epochs", 20),
        num_envs=task.get("num_envs"),
        workers=task.get("workers", 0),
        max_episode_steps=limit,
        validation_env=make,
        validation_episodes=20,
        callbacks=[
            kerasrl.callbacks.StopAt("val_episode_return", task["stop"]),
            keras.callbacks.EarlyStopping("val_episode_return", patience=10**6, restore_best_weights=True),
        ],
        verbose=0,
    ).history
    result = agent.evaluate(make_env(task["env"]), 20, max_episode_steps=limit, seed=EVALUATION_SEED, verbose=0)
    curve = [[steps, round(score, 1)] for steps, score in zip(history["steps"], history["val_episode_return"])]
    found = {"score": round(result["episode_return"], 1), "steps": agent.steps, "curve": curve}
    if compiled:
        # Over more episodes, since the two draw different starts.
        envs = {"on_twin": make(), "on_gymnasium": gymnasium.make_vec(task["env"], 50, "sync")}
        for key, env in envs.items():
            found[key] = round(agent.evaluate(env, 200, seed=EVALUATION_SEED, verbose=0)["episode_return"], 1)
    return found


def main() -> None:
    suites = tomllib.loads((HERE / "scores.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--only", nargs="+", metavar="TASK")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 0 to 4 for defaults, and else 0 to 2")
    parser.add_argument("--compiled", action="store_true", help="trains on twins, and scores on Gymnasium's own")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "scores.jsonl")
    args = parser.parse_args()
    if unknown := set(args.only or ()) - set(suites[args.suite]):
        parser.error(f"no such task: {', '.join(unknown)}")
    for name in args.only or suites[args.suite]:
        task, scores = suites[args.suite][name], []
        if args.compiled and (task["env"] not in TWINS or task.get("workers")):
            continue
        for seed in args.seeds or range(task.get("seeds", 5 if args.suite == "defaults" else 3)):
            result = run(task, seed, args.compiled)
            scores.append(result["score"])
            print(f"{name}, seed {seed}: {scores[-1]} after {result['steps']:,} steps", flush=True)
            suite = "compiled" if args.compiled else args.suite
            row = {"suite": suite, "task": name, "seed": seed, "backend": keras.backend.backend(), **result}
            with args.output.open("a") as file:
                print(json.dumps(row), file=file)
        reached = sum(score >= task["target"] for score in scores)
        print(f"{name}: mean {np.mean(scores):.1f}; {reached} of {len(scores)} reach {task['target']}", flush=True)


if __name__ == "__main__":
    main()
