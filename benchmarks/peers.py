"""Nine minutes of Stable-Baselines3 or SBX on one core, for each task of `scores.py minutes`.

    python benchmarks/peers.py --only hopper --seeds 0

It is a script of its own because SBX does not import once TensorFlow has been.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import time
import tomllib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

HERE = Path(__file__).parent
SECONDS, TRIAL_SECONDS = 540, 20


def run(env: str, peer: dict[str, Any], seeds: list[int]) -> Iterator[dict[str, Any]]:
    """With the library that is further after a short trial. SBX has no state-dependent exploration."""
    library = "stable_baselines3"
    if not peer.get("use_sde"):
        rates = {name: _in_a_process(_trial, name, env, peer) for name in (library, "sbx")}
        library = max(rates, key=rates.get)
        print(f"Steps a second in the trial: {rates}", flush=True)
    for seed in seeds:
        yield _in_a_process(_train, library, env, peer, seed)


def _in_a_process(function: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _make(library: str, env: str, peer: dict[str, Any], seed: int) -> Any:
    if library == "sbx":
        # SBX needs it, and it does not import after TensorFlow, which Stable-Baselines3 brings in for TensorBoard.
        importlib.import_module("tensorflow_probability.substrates.jax")
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    options = dict(peer)
    cls = getattr(importlib.import_module(library), options.pop("algorithm"))
    envs = make_vec_env(lambda: gymnasium.make(env), options.pop("n_envs", 1), seed)
    if options.pop("normalize", False):
        envs = VecNormalize(envs, gamma=options.get("gamma", 0.99))
    if options.pop("relu", False):
        relu = importlib.import_module("flax.linen").relu if library == "sbx" else torch.nn.ReLU
        options["policy_kwargs"] = {**options["policy_kwargs"], "activation_fn": relu}
    return cls("MlpPolicy", envs, seed=seed, **options)


def _learn(model: Any, seconds: float) -> float:
    """Returns the seconds that it took. It stops only between rollouts, so that no collected step is wasted."""
    from stable_baselines3.common.callbacks import BaseCallback

    class Deadline(BaseCallback):
        late = False

        def _on_rollout_start(self) -> None:
            self.late = time.perf_counter() - start >= seconds

        def _on_step(self) -> bool:
            return not self.late

    start = time.perf_counter()
    model.learn(10**9, Deadline(), reset_num_timesteps=False)
    return time.perf_counter() - start


def _trial(library: str, env: str, peer: dict[str, Any]) -> float:
    """Steps a second once it has compiled. With equal settings, the faster library learns more."""
    model = _make(library, env, peer | ({"learning_starts": 100} if "learning_starts" in peer else {}), seed=100)
    _learn(model, TRIAL_SECONDS / 2)
    before = model.num_timesteps
    seconds = _learn(model, TRIAL_SECONDS / 2)
    return round((model.num_timesteps - before) / seconds)


def _train(library: str, env: str, peer: dict[str, Any], seed: int) -> dict[str, Any]:
    model = _make(library, env, peer, seed)
    seconds = _learn(model, SECONDS)
    normalizer, scored, total = model.get_vec_normalize_env(), gymnasium.make(env), 0.0
    for episode in range(20):
        observation, ended = scored.reset(seed=10_000 + episode)[0], False
        while not ended:
            seen = observation if normalizer is None else normalizer.normalize_obs(np.asarray(observation))
            observation, reward, terminated, truncated, _ = scored.step(model.predict(seen, deterministic=True)[0])
            total, ended = total + float(reward), terminated or truncated
    result = {"steps": model.num_timesteps, "seconds": round(seconds, 2), "last": round(total / 20, 2)}
    return {"seed": seed, "library": library, **result}


def main() -> None:
    tasks = tomllib.loads((HERE / "scores.toml").read_text())["minutes"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=HERE / "results" / "peers.jsonl")
    args = parser.parse_args()
    # The processes that train inherit it.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for name in args.only:
        for result in run(tasks[name]["env"], tasks[name]["peer"], args.seeds):
            print(name, result, flush=True)
            with args.output.open("a") as file:
                print(json.dumps({"task": name, **result}), file=file)


if __name__ == "__main__":
    main()
