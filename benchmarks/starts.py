"""How long agents take to start, for speed.py. Each case runs in a fresh process, and the import does not count.

A start lasts from the constructor to the end of the first cycle with updates. All settings but its length are defaults.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

FIRST_CYCLES = {
    "ppo": {"rollout_steps": 1024},
    "dqn": {"rollout_steps": 64, "warmup_steps": 32},
    "sac": {"rollout_steps": 8, "warmup_steps": 4},
}
CASES = [f"start-{name}{kind}" for name in FIRST_CYCLES for kind in ("", "-compiled")] + ["seeds"]


def timed(work: Callable[[], object]) -> list[float]:
    """Seconds on the clock, and on the processor."""
    wall, processor = time.perf_counter(), time.process_time()
    work()
    return [time.perf_counter() - wall, time.process_time() - processor]


def train(name: str, env: object, steps: int, num_envs: int | None = None, **settings: Any) -> None:
    agent = getattr(importlib.import_module("kerasrl"), name.upper())(**settings)
    agent.compile()
    agent.fit(env, steps, epochs=1, num_envs=num_envs, verbose=0)
    assert agent.updates


def measure(case: str) -> dict[str, list[float]]:
    twins = importlib.import_module("twins")
    if case == "seeds":
        settings = {"num_envs": 4, "rollout_steps": 4096, "batch_size": 256, "update_epochs": 2}
        return {"eight": timed(lambda: [train("ppo", twins.Pendulum, 300_000, seed=n, **settings) for n in range(8)])}
    _, name, *compiled = case.split("-")
    task, cycle = "Pendulum" if name == "sac" else "CartPole", FIRST_CYCLES[name]
    env = getattr(twins, task) if compiled else f"{task}-v1"
    return {
        "first": timed(lambda: train(name, env, cycle["rollout_steps"], seed=0, gamma=0.99, **cycle)),
        "second": timed(lambda: train(name, env, cycle["rollout_steps"], seed=1, gamma=0.95, **cycle)),
    }


def compare(case: str, contenders: list[tuple[str, dict[str, str]]], repeats: int) -> None:
    """Prints medians over rounds in which the contenders take turns."""

    def run(variables: dict[str, str]) -> dict[str, list[float]]:
        command = [sys.executable, __file__, case]
        return json.loads(subprocess.check_output(command, env=os.environ | variables, stderr=subprocess.DEVNULL))

    def show(what: str, rows: list[list[float]]) -> None:
        wall, processor = map(statistics.median, zip(*rows))
        print(f"{case}, {what}: {wall:.2f} on the clock, {processor:.2f} on the processor", flush=True)

    def ratios(first: list[list[float]], second: list[list[float]]) -> list[list[float]]:
        return [[a / b for a, b in zip(*pair)] for pair in zip(first, second)]

    rounds = [{name: run(variables) for name, variables in contenders} for _ in range(repeats)]
    times = {(name, part): [each[name][part] for each in rounds] for name in rounds[0] for part in rounds[0][name]}
    for (name, part), rows in times.items():
        show(f"{name}, seconds for {part}", rows)
        if part == "second":
            show(f"{name}, second over first", ratios(rows, times[name, "first"]))
        elif (before := (f"{name}-before", part)) in times:
            show(f"{name}, {part} over that of the other commit", ratios(rows, times[before]))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
