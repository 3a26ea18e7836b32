"""Memory over long runs and large replays. It reads /proc, so it needs Linux. Each check has its own process."""

import argparse
import gc
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium
import keras
import numpy as np
import psutil
import twins

import kerasrl


def megabytes(field: str = "VmRSS") -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def peak_of(action: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return megabytes("VmHWM")


class Frames(gymnasium.Env):
    """Stacks of four 84x84 frames, in episodes of 500 steps, at next to no cost."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)
    film = np.random.default_rng(0).integers(256, size=(504, 84, 84), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        self.t = 0
        return self.film[:4], {}

    def step(self, action: int) -> tuple:
        self.t += 1
        return self.film[self.t : self.t + 4], 0.0, self.t == 500, False, {}


def frame_agent(capacity: int) -> kerasrl.DQN:
    agent = kerasrl.DQN(replay=kerasrl.ReplayBuffer(capacity), warmup_steps=10**9, rollout_steps=256)
    agent.compile()
    return agent


def long_run() -> None:
    for agent in (
        kerasrl.DQN(hidden_units=(64, 64), updates_per_step=1 / 16, rollout_steps=256),
        kerasrl.PPO(update_epochs=2),
    ):
        agent.compile()
        sizes: list[float] = []
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, sizes=sizes: sizes.append(megabytes()))
        logs = agent.fit("CartPole-v1", 2_000_000, epochs=100, num_envs=8, callbacks=[watch], verbose=0).history
        early, late = (1e6 / statistics.median(logs["steps_per_second"][end - 5 : end]) for end in (10, 100))
        print(f"{type(agent).__name__} at 200,000 and 2,000,000 steps: {sizes[9]:.0f} and {sizes[-1]:.0f} MB,", end=" ")
        print(f"{early:.1f} and {late:.1f} µs a step")


def files() -> None:
    with tempfile.TemporaryDirectory() as folder:
        agent = frame_agent(284_000)
        agent.fit(Frames, 284_000, num_envs=8, verbose=0)
        held = megabytes()
        whole, weights = f"{folder}/agent.keras", f"{folder}/agent.weights.h5"
        peaks = {
            "save": peak_of(lambda: agent.save(whole)),
            "save_weights": peak_of(lambda: agent.save_weights(weights)),
        }
        peaks["load_weights"] = peak_of(lambda: agent.load_weights(weights))
        agent = None
        gc.collect()
        peaks["load_model"] = peak_of(lambda: keras.saving.load_model(whole))
        print(f"A file of {Path(whole).stat().st_size / 1e9:.2f} GB, from a process of {held:.0f} MB. Peaks:", end=" ")
        print(", ".join(f"{name} {peak / held - 1:+.1%}" for name, peak in peaks.items()))


def atari() -> None:
    agent = frame_agent(1_000_000)
    for steps in (1_000, 99_000, 900_000):
        agent.fit(Frames, steps, num_envs=8, verbose=0)
        print(f"With {len(agent.replay):,} stacked 84x84 steps, the whole process takes {megabytes() / 1e3:.2f} GB")


def football() -> None:
    class Minimap(Frames):
        observation_space = gymnasium.spaces.Box(0, 255, (72, 96, 4), np.uint8)

        def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
            self.t = 0
            return np.zeros((72, 96, 4), np.uint8), {}

        def step(self, action: int) -> tuple:
            self.t += 1
            return np.full((72, 96, 4), self.t, np.uint8), 0.0, False, self.t == 200, {}

    # A small encoder, since the frames' way from the actors to the update is what could leak.
    encoder = keras.Sequential([keras.layers.AveragePooling2D(12), keras.layers.Flatten(), keras.layers.Dense(32)])
    agent, sizes = kerasrl.IMPALA(encoder=encoder), []
    agent.compile(jit_compile=False)

    def watch(*_: object) -> None:
        actors = sum(child.memory_info().rss for child in psutil.Process().children())
        sizes.append(f"{megabytes():.0f} + {actors / 1e6:.0f}")

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=watch)]
    agent.fit(Minimap, 1_000_000, num_envs=16, workers=2, callbacks=callbacks, verbose=0)
    print(f"IMPALA's learner + actors, in MB after each 100,000 frames of 72x96x4: {', '.join(sizes)}")


def trained() -> kerasrl.PPO:
    agent = kerasrl.PPO(rollout_steps=64, gamma=np.random.uniform(0.9, 0.99))
    agent.compile()
    agent.fit("CartPole-v1", 64, verbose=0)
    return agent


def compiled() -> None:
    """100,000,000 steps of each, with few updates so that it takes minutes."""
    for agent in (
        kerasrl.DQN(hidden_units=(16,), updates_per_step=1 / 1024, replay=kerasrl.ReplayBuffer(1_000_000)),
        kerasrl.PPO(hidden_units=(8,), rollout_steps=8192, batch_size=4096, update_epochs=1),
    ):
        agent.compile()
        sizes: list[float] = []
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, sizes=sizes: sizes.append(megabytes()))
        agent.fit(twins.CartPole(), 100_000_000, num_envs=1024, callbacks=[watch], verbose=0)
        name = type(agent).__name__
        print(f"{name} on a TensorEnv: {sizes[0]:.0f} MB after 10,000,000 steps, {sizes[-1]:.0f} after {agent.steps:,}")


def calls() -> None:
    agent, observations, sizes = trained(), np.zeros((3, 4), np.float32), []
    for count in (1_000, 100_000):
        for _ in range(count):
            agent.act(observations[0])
            agent.predict(observations)
        sizes.append(megabytes())
    print(f"Before and after 100,000 calls of act and of predict: {sizes[0]:.0f} and {sizes[1]:.0f} MB")


def dropped() -> None:
    sizes = []
    for count in (10, 100):
        for _ in range(count):
            trained()
        gc.collect()
        sizes.append(megabytes())
    print(f"Before and after 100 agents are trained and dropped: {sizes[0]:.0f} and {sizes[1]:.0f} MB")


CHECKS = {check.__name__: check for check in (long_run, compiled, files, atari, football, calls, dropped)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="?", choices=CHECKS)
    chosen = parser.parse_args().check
    if chosen:
        CHECKS[chosen]()
    else:
        for name in CHECKS:
            subprocess.run([sys.executable, __file__, name], check=True)
