"""How speed scales with the number of environments, and sampling with the size of the replay."""

import statistics
import timeit

import gymnasium
import numpy as np

import kerasrl


def ppo_rate(num_envs: int) -> float:
    """PPO on Gymnasium's natively vectorised CartPole: 4 epochs of 4 minibatches, 64-64."""
    rollout = max(1024, 32 * num_envs)
    agent = kerasrl.PPO(rollout_steps=rollout, batch_size=rollout // 4, update_epochs=4, seed=0)
    agent.compile()
    env = gymnasium.make_vec("CartPole-v1", num_envs)
    history = agent.fit(env, epochs=4, steps_per_epoch=4 * rollout, verbose=0).history
    return statistics.median(history["steps_per_second"][1:])


def sampling_microseconds(kind: type, size: int) -> float:
    """For a batch of 256 three-step windows."""
    agent = kerasrl.DQN(replay=kind(size), n_step=3, warmup_steps=2 * size, rollout_steps=10_000, seed=0)
    agent.compile(run_eagerly=True)
    agent.fit(gymnasium.make_vec("CartPole-v1", 100), size, epochs=1, verbose=0)
    assert len(agent.replay) == size
    return float(np.median(timeit.repeat(lambda: agent.replay.sample(256), number=200, repeat=9))) / 200 * 1e6


def main() -> None:
    for num_envs in (1, 8, 64, 256, 1024):
        print(f"PPO with {num_envs:,} environments: {ppo_rate(num_envs):,.0f} steps a second", flush=True)
    for kind in (kerasrl.ReplayBuffer, kerasrl.PrioritizedReplayBuffer):
        small, large = (sampling_microseconds(kind, size) for size in (10_000, 1_000_000))
        print(f"{kind.__name__}: {small:.0f} µs at 10,000 steps, {large:.0f} µs at 1,000,000 ({large / small:.2f}x)")


if __name__ == "__main__":
    main()
