"""How far an agent gets with no tuning, on tasks from several sources. Each task's score is a share from 0 to 1.

    python benchmarks/suite.py ppo off-policy sb3-ppo     # 60 processor-seconds a run, on one core
    python benchmarks/suite.py search --seconds 360       # which is three minutes on two cores
    python benchmarks/suite.py off-policy --only taxi swimmer --seeds 0

The time includes compiling, and the last weights are scored. "off-policy" is DQN, or SAC for a Box. A search counts
wall time, so it needs a quiet machine; its row has the processor-seconds that it really had. The `sb3` contestants are
Stable-Baselines3's defaults, and do not import kerasrl, so they can run in another virtual environment.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from tasks import SUITE, Task

CONTESTANTS = ["ppo", "off-policy", "search", "sb3-ppo", "sb3-off-policy"]
FIRST_EPISODE, ENDLESS, SEARCH_JOBS = 1000, 10**12, 2


def run(contestant: str, name: str, seed: int, seconds: float) -> dict[str, Any]:
    task = SUITE[name]
    if contestant == "search":
        return _search(task, seed, seconds)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    is_box = isinstance(task.env().action_space, gymnasium.spaces.Box)
    algorithm = "PPO" if "ppo" in contestant else "SAC" if is_box else "DQN"
    if contestant.startswith("sb3"):
        return _peer(task, algorithm, seed, seconds)
    return _ours(task, algorithm, seed, seconds)


def _deadline(seconds: float) -> Callable[[], bool]:
    ends = time.process_time() + seconds
    return lambda: time.process_time() > ends


def _score(agent: Any, task: Task) -> dict[str, Any]:
    logs = agent.evaluate(task.env, task.episodes, seed=FIRST_EPISODE, verbose=0)
    return {"steps": int(agent.steps), "score": logs["episode_return"]}


def _ours(task: Task, algorithm: str, seed: int, seconds: float) -> dict[str, Any]:
    import keras

    import kerasrl

    is_late, agent = _deadline(seconds), getattr(kerasrl, algorithm)(seed=seed)
    agent.compile()
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: setattr(agent, "stop_training", is_late()))
    agent.fit(task.env, ENDLESS, callbacks=[stop], verbose=0)
    return _score(agent, task)


def _search(task: Task, seed: int, seconds: float) -> dict[str, Any]:
    import kerasrl

    before = os.times()
    result = kerasrl.search(task.env, seconds / SEARCH_JOBS / 60, jobs=SEARCH_JOBS, seed=seed, verbose=0)
    spent = np.subtract(os.times(), before)
    print(result, flush=True)
    times = {"processor_seconds": round(spent[:4].sum()), "wall_seconds": round(spent[4], 1)}
    return {"winner": result.trials[0]["name"], **times, **_score(result.agent, task)}


def _peer(task: Task, algorithm: str, seed: int, seconds: float) -> dict[str, Any]:
    """It takes no masks. Observations are flattened, since its CNN needs larger images than the suite's."""
    import stable_baselines3
    import torch

    def make() -> gymnasium.Env:
        return gymnasium.wrappers.FlattenObservation(task.env())

    torch.set_num_threads(1)
    is_late = _deadline(seconds)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", make(), seed=seed, device="cpu")
    # DQN's exploration follows the planned steps, so they are its default replay's size and not endless.
    model.learn(10**6 if algorithm == "DQN" else ENDLESS, lambda *_: not is_late())
    env, total = make(), 0.0
    for episode in range(task.episodes):
        observation, ended = env.reset(seed=FIRST_EPISODE + episode)[0], False
        while not ended:
            action = model.predict(observation, deterministic=True)[0]
            observation, reward, terminated, truncated, _ = env.step(action if action.ndim else action.item())
            total, ended = total + float(reward), terminated or truncated
    return {"steps": model.num_timesteps, "score": total / task.episodes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contestants", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--only", nargs="+", choices=SUITE, default=list(SUITE))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "suite.jsonl")
    args = parser.parse_args()
    shares = defaultdict(list)
    for contestant, name, seed in ((c, n, s) for s in args.seeds for n in args.only for c in args.contestants):
        # A process for each run, so that none gains from what another has compiled.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(run, contestant, name, seed, args.seconds).result()
        shares[contestant].append(share := SUITE[name].share(found["score"]))
        row = {"contestant": contestant, "task": name, "seed": seed, "seconds": args.seconds, **found}
        line = json.dumps(row | {"score": round(found["score"], 4), "share": round(share, 3)})
        print(line, flush=True)
        with args.output.open("a") as file:
            print(line, file=file)
    for contestant, values in shares.items():
        print(f"{contestant}: a mean share of {np.mean(values):.2f} in {len(values)} runs")


if __name__ == "__main__":
    main()
