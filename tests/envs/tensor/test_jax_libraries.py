"""Gymnasium's `FuncEnv`, gymnax and Brax, with the real packages."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.experimental.functional import FuncEnv

import kerasrl
from tests.envs.pools import advance, opened, play
from tests.toys import fit, small

on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
pytestmark = pytest.mark.filterwarnings("error:The environment is stepped from Python")


def stored(env, steps, **options):
    cls = kerasrl.DQN if options.pop("discrete", True) else kerasrl.TD3
    agent = small(cls, n_step=1, gamma=0.5, warmup_steps=steps - 16)
    logs = fit(agent, env, steps, epochs=1, num_envs=2, **options)
    return agent, logs, agent.replay.get(np.arange(steps))


def assert_cartpole_steps(steps):
    """The cart moves by its speed, also in an episode's last step."""
    before, after = steps["observation"], steps["next_observation"]
    np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-5)


@pytest.mark.tensorflow
def test_on_tensorflow_the_error_names_the_backend():
    from gymnasium.envs.phys2d.cartpole import CartPoleFunctional

    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        fit(small(kerasrl.A2C), CartPoleFunctional())


@on_jax
def test_a_func_env():
    from gymnasium.envs.phys2d.cartpole import CartPoleFunctional

    agent, logs, steps = stored(CartPoleFunctional, 96, max_episode_steps=4)
    assert_cartpole_steps(steps)
    assert logs["episode_length"] == [4]
    assert (steps["discount"] == 0.5).all()
    assert 5 < agent.evaluate(CartPoleFunctional(), 3, max_episode_steps=50, verbose=0)["episode_length"] <= 50


@on_jax
@pytest.mark.parametrize("wrapped", [False, True])
def test_gymnax_truncates_by_its_parameters_and_terminates_by_its_rules(wrapped):
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers import LogWrapper

    env, params = gymnax.make("CartPole-v1")
    _, logs, steps = stored((LogWrapper(env) if wrapped else env, params.replace(max_steps_in_episode=15)), 320)
    assert_cartpole_steps(steps)
    fell = np.abs(steps["next_observation"][:, 2]) > params.theta_threshold_radians
    np.testing.assert_array_equal(steps["discount"] == 0, fell)
    assert 0 < fell.sum() < logs["episodes"][0]
    assert logs["episode_length"][0] < 15


@on_jax
def test_a_gymnax_wrapper_sees_every_observation_under_a_longer_limit():
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Shifted(GymnaxWrapper):
        def step(self, key, state, action, params=None):
            observation, *rest = self._env.step(key, state, action, params)
            return observation + 100, *rest

    env, params = gymnax.make("Pendulum-v1")
    with opened((Shifted(env), params.replace(max_steps_in_episode=2)), max_steps=3) as pool:
        pool.reset(0)
        first, second, third = (advance(pool) for _ in range(3))
    assert [len(step.ends) for step in (first, second, third)] == [0, 0, 1]
    assert all(
        (frame.leaves[0] > 90).all() for frame in (first.observation, second.observation, third.ends[0].observation)
    )


@on_jax
@pytest.mark.parametrize(("limit", "length"), [(None, 3), (5, 5)])
def test_craftaxs_interface_ends_by_its_own_time_limit(limit, length):
    struct = pytest.importorskip("flax.struct")

    class Params(struct.PyTreeNode):
        max_timesteps: int = 3

    class State(struct.PyTreeNode):
        timestep: int

    class Crafting:
        default_params = Params()

        def observation_space(self, params):
            return spaces.Discrete(9)

        action_space = observation_space

        def reset(self, key, params):
            return 0, State(0)

        def step_env(self, key, state, action, params):
            time = state.timestep + 1
            return time, State(time), 1.0, time >= params.max_timesteps, {}

    with opened(Crafting(), max_steps=limit) as pool:
        pool.reset(0)
        ends = [end for _ in range(length) for end in advance(pool).ends]
    assert [(end.terminated, end.observation.leaves[0].item()) for end in ends] == [(False, length)]


class Offers(FuncEnv):
    observation_space = spaces.Box(0, 99, ())
    action_space = spaces.Dict(price=spaces.Box(1, 3, ()), product=spaces.Discrete(3))
    start = 1.0

    def initial(self, rng, params=None):
        return self.start

    def transition(self, state, action, rng, params=None):
        return state * action["price"]

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return next_state

    def terminal(self, state, rng, params=None):
        return False


@on_jax
def test_a_func_env_may_have_a_nested_action_and_no_state_is_rounded():
    env = Offers()
    assert play(env, 3, num_envs=3)[0] == [2, 4, 8]
    env.start = 1
    with pytest.raises(ValueError, match=r"from int32.* to float32"):
        play(env, 3, num_envs=3)


@on_jax
def test_brax_keeps_the_final_observation():
    envs = pytest.importorskip("brax.envs")
    _, logs, steps = stored(envs.create("fast", episode_length=4, batch_size=7), 64, discrete=False)
    assert logs["episode_length"] == [4]
    assert (steps["discount"] == 0.5).all()
    # Its position moves by its new speed, and a reset would put both at 0.
    before, after = steps["observation"], steps["next_observation"]
    np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * after[:, 1], atol=1e-6)
    assert after[:, 0].any()


@on_jax
def test_brax_physics():
    envs = pytest.importorskip("brax.envs")
    env = envs.get_environment("inverted_pendulum", backend="spring")
    _, logs, steps = stored(env, 128, discrete=False, max_episode_steps=50)
    np.testing.assert_array_equal(steps["discount"] == 0, np.abs(steps["next_observation"][:, 1]) > 0.2)
    assert logs["episodes"][0] > 0
