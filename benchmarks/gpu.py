"""Runs the cross-agent tests on this machine's GPU, then times compiled PPO and DQN beside Rejax, and updates
beside the same ones in plain PyTorch.

    KERAS_BACKEND=jax python benchmarks/gpu.py

It needs the `test` and `benchmarks` extras, Rejax as speed.py says, and GPU builds of PyTorch and of the backend.
An update's time covers a cycle, from arrays on the host to logs on the host.
With no GPU it runs on the CPU, and says so.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from gymnasium import spaces

IMAGE, ACTIONS = (84, 84, 4), 6
# For each agent: unroll length, unrolls, passes, batch size.
SHAPES = {"PPO": (128, 8, 4, 256), "IMPALA": (32, 32, 1, 1024)}
SAC_SIZES = {"observation": 17, "action": 6, "batch": 256, "updates": 32}
COMPILED = ("dqn-compiled", "ppo-64", "ppo-1024")
RNG = np.random.default_rng(0)


def ours(name: str) -> tuple[Callable[[], Any], int]:
    """One cycle's updates, and the number of trained weights."""
    import kerasrl
    from kerasrl.experience.trajectory import Trajectory, new_streams

    if name == "SAC":
        seen, taken, batch, updates = SAC_SIZES.values()
        boxes = {"observation_space": spaces.Box(-1, 1, (seen,)), "action_space": spaces.Box(-1, 1, (taken,))}
        agent: Any = kerasrl.SAC(**boxes, hidden_units=(256, 256), batch_size=batch, warmup_steps=0)
        shape = (updates, 1)
    else:
        length, width, passes, batch = SHAPES[name]
        options = {"batch_size": batch, "update_epochs": passes} if name == "PPO" else {"unroll_length": length}
        options |= {"observation_space": spaces.Box(0, 255, IMAGE, np.uint8), "action_space": spaces.Discrete(ACTIONS)}
        agent, shape = getattr(kerasrl, name)(rollout_steps=length * width, **options), (length, width)
    agent.compile()
    # Past `fit`, so that neither environments nor acting are timed.
    parts = agent._built_parts()
    steps = Trajectory.zeros(parts.spec, shape, masked=False, with_log_prob=name == "IMPALA")
    for (frames,) in (steps.observation.leaves, steps.next_observation.leaves):
        frames[:] = RNG.integers(2 if name == "SAC" else 256, size=frames.shape, dtype=np.uint8)
    steps.reward[:], steps.stream[:] = RNG.normal(size=shape), new_streams(shape[1])

    def cycle() -> object:
        parts.memory.add(steps)
        return parts.memory.learn()

    return cycle, sum(int(np.prod(weight.shape)) for weight in agent.trainable_weights)


def theirs(name: str) -> tuple[Callable[[], Any], int]:
    import torch_updates

    if name == "SAC":
        return torch_updates.sac(*SAC_SIZES.values())
    return torch_updates.actor_critic(name == "PPO", IMAGE, ACTIONS, *SHAPES[name])


def describe(library: str) -> str:
    if library == "pytorch":
        import torch

        return torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    import keras

    return f"{keras.backend.backend()} on {keras.distribution.list_devices()}"


@contextlib.contextmanager
def profiled(folder: str) -> Any:
    import keras

    if keras.backend.backend() == "jax":
        from jax.profiler import trace
    else:
        from tensorflow.profiler.experimental import Profile as trace
    with trace(folder):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--profile", metavar="FOLDER", help="writes a TensorBoard trace of each of our cycles")
    parser.add_argument("--time", choices=["kerasrl", "pytorch"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.time:
        # The tests and the benchmark start processes, which share the card.
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        if not args.skip_tests:
            suites = [f"tests/{name}" for name in ("agents", "backend", "compiled", "ops", "saving")]
            subprocess.run(
                [sys.executable, "-m", "pytest", *suites], cwd=Path(__file__).parents[1], env=os.environ | shared
            )
        here = Path(__file__).parent
        options = ["--contenders", "kerasrl", "kerasrl-jax", "rejax", "--output", here / "results" / "speed-gpu.json"]
        options += ["--repeats", str(args.repeats)]
        subprocess.run([sys.executable, here / "speed.py", *COMPILED, *options], check=True, env=os.environ | shared)
        # A process each, since a library may take all of the card's memory.
        for library in ("kerasrl", "pytorch"):
            subprocess.run([sys.executable, *sys.argv, "--time", library], check=True)
        return
    print(f"{args.time}: {describe(args.time)}")
    for name in ("PPO", "IMPALA", "SAC"):
        cycle, weights = (ours if args.time == "kerasrl" else theirs)(name)
        seconds = statistics.median(timeit.repeat(cycle, number=1, repeat=1 + args.repeats)[1:])
        print(f"  {name}, {weights:,} weights: {seconds * 1e3:,.1f} ms a cycle", flush=True)
        if args.profile and args.time == "kerasrl":
            with profiled(f"{args.profile}/{name}"):
                cycle()
    for name in COMPILED if args.profile and args.time == "kerasrl" else ():
        work = workloads.WORKLOADS[name]
        train = workloads.make_kerasrl(work)
        train(work.steps)
        with profiled(f"{args.profile}/{name}"):
            train(work.steps)


if __name__ == "__main__":
    main()
