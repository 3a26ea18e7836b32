"""TD7 (Fujimoto et al., 2023, arXiv:2306.02451) on Pendulum, without its policy checkpoints.

It is TD3 on learned embeddings of the state and the action. The encoders come in three generations: one learns, a fixed
copy serves the actor and the critics, and a copy of that copy serves their targets.
"""

import argparse
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
from keras import layers, ops

import kerasrl
from kerasrl.ops import Normal, huber_loss, weighted_mean


def mlp(x: Any, widths: list[int], activation: str) -> Any:
    for width in widths[:-1]:
        x = layers.Dense(width, activation)(x)
    return layers.Dense(widths[-1])(x)


def unit(x: Any) -> Any:
    return x / ops.maximum(ops.mean(ops.abs(x), axis=-1, keepdims=True), 1e-8)


def join(*parts: Any) -> Any:
    return ops.concatenate(parts, axis=-1)


@keras.saving.register_keras_serializable("examples")
class TD7(kerasrl.OffPolicyAgent):
    def __init__(self, *, width: int = 256, **kwargs: Any) -> None:
        defaults = {"replay": kerasrl.PrioritizedReplayBuffer(alpha=0.4, beta=0.0), "normalize_rewards": False}
        defaults |= {"rollout_steps": 8, "target_update_period": 250, "target_update_rate": 1.0}
        super().__init__(**defaults | kwargs)
        self.width = width

    def build_networks(self) -> None:
        n, actions = self.width, self.action_layout.width
        s, a, zs, zsa = (keras.Input((size,)) for size in (self.observation_space.shape[0], actions, n, n))
        self.f = keras.Model(s, unit(mlp(s, [n, n, n], "elu")))
        self.g = keras.Model([zs, a], mlp(join(zs, a), [n, n, n], "elu"))
        self.pi = keras.Model([s, zs], ops.tanh(mlp(join(unit(mlp(s, [n], "")), zs), [n, n, actions], "relu")))
        pair = [mlp(join(unit(mlp(join(s, a), [n], "")), zsa, zs), [n, n, 1], "elu") for _ in range(2)]
        self.q = keras.Model([s, a, zsa, zs], join(*pair))
        self.fixed_f, self.fixed_g, self.target_pi, self.target_q = map(
            self.add_target, (self.f, self.g, self.pi, self.q)
        )
        self.old_f, self.old_g = self.add_target(self.fixed_f), self.add_target(self.fixed_g)
        # The lowest and the highest target so far, and as they were when the target networks last moved.
        self.seen, self.bounds = (self.add_weight((2,), "zeros", trainable=False) for _ in range(2))

    def default_optimizers(self) -> dict[str, Any]:
        trained = {"encoder": self.f.weights + self.g.weights, "actor": self.pi.weights, "critic": self.q.weights}
        return {f"{name}_optimizer": (keras.optimizers.Adam(3e-4), weights) for name, weights in trained.items()}

    def policy(self, observation: Any, action_mask: None = None) -> Normal:
        return Normal(self.pi([observation, self.fixed_f(observation)]), 0.1)

    def state_value(self, observation: Any, action_mask: None = None) -> Any:
        return ops.min(self.values(observation, self.policy(observation).mode()), axis=1)

    def values(self, s: Any, a: Any) -> Any:
        zs = self.fixed_f(s)
        return self.q([s, a, self.fixed_g([zs, a]), zs])

    def train_step(self, data: dict[str, Any]) -> dict[str, Any]:
        s, a, following, weight = (data[key] for key in ("observation", "action", "next_observation", "weight"))
        next_zs, zs = self.f(following), self.old_f(following)
        noise = ops.clip(0.2 * keras.random.normal(a.shape, seed=self.seed_generator), -0.5, 0.5)
        next_a = ops.clip(self.target_pi([following, zs]) + noise, -1, 1)
        next_value = ops.min(self.target_q([following, next_a, self.old_g([zs, next_a]), zs]), axis=1)
        target = data["reward"] + data["discount"] * ops.clip(next_value, self.bounds[0], self.bounds[1])
        self.seen.assign(
            ops.stack([ops.minimum(self.seen[0], ops.min(target)), ops.maximum(self.seen[1], ops.max(target))])
        )

        def encoder_loss() -> Any:
            return weighted_mean(ops.mean(ops.square(self.g([self.f(s), a]) - next_zs), axis=1), weight)

        def critic_loss() -> tuple[Any, Any]:
            errors = self.values(s, a) - target[:, None]
            return weighted_mean(ops.sum(huber_loss(errors), axis=1), weight), ops.max(ops.abs(errors), axis=1)

        def actor_loss() -> Any:
            return -weighted_mean(ops.mean(self.values(s, self.policy(s).mode()), axis=1), weight)

        self.minimize(self.encoder_optimizer, self.f.weights + self.g.weights, encoder_loss)
        loss, error = self.minimize(self.critic_optimizer, self.q.weights, critic_loss, has_aux=True)
        self.minimize(self.actor_optimizer, self.pi.weights, actor_loss, when=self.updates % 2 == 1)
        self.update_targets()
        self.bounds.assign(ops.where((self.updates + 1) % self.target_update_period == 0, self.seen, self.bounds))
        return {"loss": loss, "priority": ops.maximum(error, 1.0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    keras.utils.set_random_seed(args.seed)
    # Smaller and quicker than the paper's, as suits a small task.
    agent = TD7(width=64, batch_size=128, gamma=0.98, target_update_period=50)
    agent.compile(keras.optimizers.Adam(1e-3))
    agent.fit("Pendulum-v1", args.steps)
    print(f"TD7 scores {agent.evaluate('Pendulum-v1', 20, seed=0, verbose=0)['episode_return']:.0f}.")


if __name__ == "__main__":
    main()
