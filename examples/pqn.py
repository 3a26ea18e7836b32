"""PQN (Gallici et al., 2024, arXiv:2407.04811) on CartPole: Q-learning with no replay and no target network.

Many environments stand in for the replay, and layer normalisation for the target.
"""

import argparse
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
from keras import layers, ops

import kerasrl
from kerasrl.ops import EpsilonGreedy, masked_argmax, select


@keras.saving.register_keras_serializable("examples")
class PQN(kerasrl.OnPolicyAgent):
    """With the best action's value as a state's, the usual `data["return"]` is the target of Q(lambda)."""

    epsilon = kerasrl.Scheduled()

    def __init__(self, *, epsilon: Any = 0.1, **kwargs: Any) -> None:
        super().__init__(**{"rollout_steps": 2048, **kwargs})
        self.epsilon = epsilon

    def check_actions(self, actions: Any) -> None:
        if not actions.single:
            raise ValueError(f"PQN needs Discrete actions. Received: {actions.space}.")

    def build_networks(self) -> None:
        self.q_network = keras.Sequential([keras.Input(self.observation_space.shape)])
        for units in self.hidden_units or (256, 256):
            for layer in (layers.Dense(units), layers.LayerNormalization(), layers.ReLU()):
                self.q_network.add(layer)
        self.q_network.add(layers.Dense(self.action_layout.width))

    @property
    def policy_variables(self) -> list[keras.Variable]:
        return self.q_network.trainable_variables

    def make_policy_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(1e-4)

    def policy(self, observation: Any, action_mask: Any = None) -> EpsilonGreedy:
        return EpsilonGreedy(self.q_network(observation), self.epsilon, action_mask)

    def state_value(self, observation: Any, action_mask: Any = None) -> Any:
        values = self.q_network(observation)
        return select(values, masked_argmax(values, action_mask))

    def plan_minibatches(self, samples: int, steps_per_sample: int) -> tuple[int, int]:
        return 4, 16

    def compute_losses(self, data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        taken = select(self.q_network(data["observation"], training=True), data["action"])
        return self.value_loss(data["return"], taken, data["weight"]), {"q_value": ops.mean(taken)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    keras.utils.set_random_seed(args.seed)
    agent = PQN(epsilon=keras.optimizers.schedules.PolynomialDecay(1.0, args.steps // 5, 0.1), hidden_units=(128, 128))
    agent.compile(
        keras.optimizers.Adam(kerasrl.BySteps(keras.optimizers.schedules.PolynomialDecay(5e-4, args.steps, 0)))
    )
    agent.fit("CartPole-v1", args.steps, num_envs=32)
    print(f"PQN scores {agent.evaluate('CartPole-v1', 20, seed=0, verbose=0)['episode_return']:.0f} of 500.")


if __name__ == "__main__":
    main()
