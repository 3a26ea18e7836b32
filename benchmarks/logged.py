"""Learning from logs with no settings, against the truth from each task's simulator.

python benchmarks/logged.py discounts one-step narrow   # how much of the way to the optimum, and the estimate
python benchmarks/logged.py pendulum --peer PYTHON      # beside cloning, and beside d3rlpy in a venv of its own
python benchmarks/logged.py size                        # time and memory of a large table, and the speed of updates
"""

import argparse
import subprocess
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import keras
import log_tasks as tasks
import numpy as np
import pandas as pd

import kerasrl

PEER = """if True:
    import sys, time, d3rlpy, gymnasium, numpy as np
    logs, updates, seed = np.load(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    d3rlpy.seed(seed)
    columns = [logs[key].astype("f") for key in ("observation", "action", "reward", "terminated", "truncated")]
    data, scale, env = d3rlpy.dataset.MDPDataset(*columns), d3rlpy.preprocessing, gymnasium.make("Pendulum-v1")
    agent = d3rlpy.algos.IQLConfig(
        observation_scaler=scale.StandardObservationScaler(),
        action_scaler=scale.MinMaxActionScaler(),
        reward_scaler=scale.ReturnBasedRewardScaler(multiplier=1000.0),
    ).create()
    start = time.perf_counter()
    agent.fit(data, updates, updates, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
    seconds, total = time.perf_counter() - start, 0.0
    for episode in range(20):
        seen = env.reset(seed=episode)[0]
        for _ in range(200):
            seen, reward, *_ = env.step(agent.predict(seen[None])[0])
            total += reward
    print(total / 20, seconds)
"""


def dataset(table: pd.DataFrame, **roles: object) -> kerasrl.Dataset:
    columns = {"observation": tasks.NUMERIC + tasks.CATEGORICAL, "action": "action", "reward": "reward"}
    return kerasrl.Dataset.from_table(
        table, **columns, episode="customer_id", time="timestamp", terminated=True, **roles
    )


def trained(logs: kerasrl.Dataset, seed: int, updates: int | None = None) -> kerasrl.IQL:
    agent = kerasrl.IQL(seed=seed)
    agent.compile()
    agent.fit(logs, updates, verbose=0)
    return agent


def discounts(seed: int, horizon: int) -> str:
    train, test = dataset(tasks.make_logs(horizon=horizon, seed=seed), propensity="propensity").split(0.3)
    agent = trained(train, seed)
    truth, past, found = (
        tasks.true_value(agent.predict, horizon),
        tasks.true_value(None, horizon),
        agent.evaluate(test, verbose=0),
    )
    return (
        f"earns {truth:.1f}, which closes {(truth - past) / (tasks.optimum(horizon) - past):.0%}; estimate "
        "{episode_return:.1f}, gain from {gain_low:.1f} to {gain_high:.1f}".format(**found)
    )


def narrow(seed: int) -> str:
    """The logs are of a good policy, with one offer in 20 drawn at random."""
    rng = np.random.default_rng(seed)

    def past(rows: pd.DataFrame) -> np.ndarray:
        return np.where(rng.random(len(rows)) < 0.05, rng.integers(4, size=len(rows)), tasks.planned_offers(rows))

    agent = trained(dataset(tasks.make_logs(seed=seed, policy=past)).split(0.3)[0], seed)
    return f"earns {tasks.true_value(agent.predict):.1f}, and the past policy {tasks.true_value(past):.1f}"


def pendulum(seed: int, peer: str | None, updates: int) -> str:
    def score(agent: kerasrl.Agent) -> float:
        return agent.evaluate("Pendulum-v1", 20, seed=0, num_envs=20, verbose=0)["episode_return"]

    logger = kerasrl.SAC(seed=seed, hidden_units=(64, 64))
    logger.compile()
    while not logger.built or score(logger) < -800:
        logger.fit("Pendulum-v1", 200, epochs=1, verbose=0)
    steps = logger.collect("Pendulum-v1", 100, deterministic=False, seed=1000, num_envs=20)
    logs, clone = kerasrl.Dataset(steps), kerasrl.TD3(seed=seed)
    clone.imitate(logs, 10, verbose=0)
    start = time.perf_counter()
    agent = trained(logs, seed, updates)
    seconds = time.perf_counter() - start
    line = (
        f"logs {steps['reward'].sum() / 100:.0f}, cloning {score(clone):.0f}, IQL {score(agent):.0f} in {seconds:.0f} s"
    )
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "logs.npz"), **steps)
        if peer:
            theirs, seconds = map(
                float, subprocess.check_output([peer, "-c", PEER, path, str(updates), str(seed)]).split()[-2:]
            )
            line += f", d3rlpy {theirs:.0f} in {seconds:.0f} s"
    return line


def size() -> None:
    base = tasks.make_logs(170_000).iloc[:1_000_000].assign(customer_id=lambda t: t.customer_id.str[1:].astype(int))
    for copies in (1, 10):
        table = pd.concat([base.assign(customer_id=base.customer_id + 10**6 * copy) for copy in range(copies)])
        start = time.perf_counter()
        logs = dataset(table)
        seconds = time.perf_counter() - start
        del logs
        tracemalloc.start()
        dataset(table)
        peak = tracemalloc.get_traced_memory()[1] / table.memory_usage(deep=True).sum()
        tracemalloc.stop()
        print(f"size: {len(table):,} rows in {seconds:.1f} s, at a peak of {peak:.2f} times the table's memory")
    agent, times = trained(dataset(base), 0, 32), []

    def time_epoch(epoch: int, _: object) -> None:
        """Every other epoch takes one draw for all its batches, and so times the updates alone."""
        times.append(time.perf_counter())
        drawn = kerasrl.ReplayBuffer.sample(agent.replay, 32 * agent.batch_size)
        vars(agent.replay).pop("sample", None) or vars(agent.replay).update(sample=lambda _: dict(drawn))

    agent.fit(
        dataset(base),
        12 * 1024,
        epochs=12,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=time_epoch)],
    )
    alone, whole = np.diff(times)[:10].reshape(5, 2).T
    print(
        f"size: updates with their batches run at {np.round(np.sort(alone / whole), 2)} of the speed of updates alone"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=["discounts", "one-step", "narrow", "pendulum", "size"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer", help="a Python that has d3rlpy")
    parser.add_argument("--updates", type=int, default=10_000, help="on Pendulum")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "These logs have no propensities")
    runs = {"discounts": lambda seed: discounts(seed, tasks.HORIZON), "one-step": lambda seed: discounts(seed, 1)}
    runs |= {"narrow": narrow, "pendulum": lambda seed: pendulum(seed, args.peer, args.updates)}
    for task in args.tasks:
        if task == "size":
            size()
        for seed in args.seeds if task in runs else ():
            print(f"{task}, seed {seed}: {runs[task](seed)}", flush=True)


if __name__ == "__main__":
    main()
