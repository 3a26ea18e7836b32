import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasrl
from kerasrl.experience.batches import Horizon, Window, sample
from tests.agents.test_masks import Masked
from tests.tasks import Cue
from tests.toys import (
    OFF_POLICY,
    RAW,
    Counter,
    action_space_for,
    assert_same_weights,
    fit,
    random_for,
    small,
)

SHORT = {"recurrent_units": 4, "sequence_length": 4, "burn_in": 2}


@pytest.mark.parametrize("length", [1, 3, 9])
def test_sequences_stay_in_their_episode_and_cover_all_steps_evenly(length):
    agent = small(kerasrl.DQN, replay=kerasrl.ReplayBuffer(40), warmup_steps=10**6, **SHORT)
    fit(agent, lambda: Counter(length), num_envs=2)
    rng, replay = np.random.default_rng(0), agent.replay
    slots = np.arange(40).repeat(500)
    drawn = sample(replay.storage, slots, None, Horizon(0.99, 3), Window(4, 2), rng.integers(4, size=len(slots)))
    batch = {
        name: values.ravel() for name, values in (drawn.steps | drawn.history._asdict()).items() if name != "leaves"
    }
    history, steps = drawn.history.leaves[0], replay.get(drawn.slots.ravel())
    assert (history[:, :, 0] == history[:, :1, 0]).all()
    assert set(np.diff(history[:, :, 1]).ravel()) <= {0, 1}
    sequence = np.arange(len(history)).repeat(4)
    for prefix in ("", "next_"):
        np.testing.assert_array_equal(history[sequence, batch[prefix + "position"]], steps[prefix + "observation"])
    np.testing.assert_array_equal(batch["reward"], steps["reward"])
    np.testing.assert_allclose(
        np.bincount(drawn.slots.ravel(), batch["weight"] / batch["weight"].mean()), 2000, rtol=0.1
    )
    # Where the ring has lost none of an episode, only its start cuts a burn-in short.
    whole = history[:, 0, 0] > 12 // length
    first = batch["position"].reshape(-1, 4).min(axis=1)
    assert ((first == 2) | (history[:, 0, 1] == 0))[whole].all()


@pytest.mark.parametrize("own_loop", [False, True])
def test_batches_hold_what_acting_saw(own_loop):
    """The weights never change here, so a stored state and a burn-in must give acting's own features."""
    seen, env = [], Counter(12)

    class Recording(kerasrl.DQN):
        def train_step(self, data):
            seen.append([np.asarray(x) for x in (self.recall(data), data["observation"], data["next_observation"])])
            return {}

    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    agent = small(Recording, n_step=2, warmup_steps=0, compile_with={"run_eagerly": True}, **spaces, **SHORT, **RAW)
    states = {}
    for episode in range(3):
        observation, state = env.reset()[0].copy(), None
        for step in range(13):
            state = states[episode, step] = agent.predict(observation[None], state=state)[1]
            following = env.step(0)[0].copy()
            if own_loop and step < 12:
                agent.observe(observation, 0, 0.0, following, False, step == 11)
            observation = following
    if own_loop:
        agent.update()
    else:
        fit(agent, Counter(12), 32)
    recalled, now, later = (np.concatenate(part) for part in zip(*seen))
    np.testing.assert_array_equal(recalled, now)
    # A window is cut short at an episode's end, and at the newest step, which ends a cycle of 16.
    is_cut = (later[:, 1] == 12) | ((12 * later[:, 0] + later[:, 1]) % 16 == 0)
    assert ((later[:, 1] - now[:, 1] == 2) | (is_cut & (later[:, 1] - now[:, 1] == 1))).all()
    for features in (*now, *later):
        np.testing.assert_allclose(features[2:], states[features[0], features[1]][0], atol=1e-5)


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.SAC])
@pytest.mark.long
def test_a_cue_is_remembered(cls):
    options = {"epsilon": 0.3, "target_update_period": 20} if cls is kerasrl.DQN else {"entropy_weight": 0.02}
    options |= {"recurrent_units": 8, "sequence_length": 4, "burn_in": 3, "batch_size": 64, "updates_per_step": 0.5}
    agent = small(cls, keras.optimizers.Adam(5e-3), gamma=0.8, compile_with={"jit_compile": "auto"}, **options)
    fit(agent, Cue(action_space_for(cls)), 2000)
    assert agent.evaluate(Cue(action_space_for(cls)), 20, verbose=0)["episode_return"] == 1


@pytest.mark.parametrize("cls", OFF_POLICY)
@pytest.mark.slow
def test_resume_and_export(cls, tmp_path):
    make = Masked if cls is kerasrl.DQN else random_for(cls)
    replay = (kerasrl.PrioritizedReplayBuffer if cls is kerasrl.TD3 else kerasrl.ReplayBuffer)(50)
    agent = small(cls, replay=replay, n_step=2, batch_size=10, normalize_observations=True, **SHORT)
    fit(agent, make, 32, num_envs=2)
    before = agent.recurrent_network.get_weights()
    fit(agent, make, 32, num_envs=2)
    assert all((old != new).any() for old, new in zip(before, agent.recurrent_network.get_weights()))
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, make, 32)
    assert_same_weights(agent, loaded)

    rng = np.random.default_rng(0)
    observation, inputs = rng.random((3, 3), "f"), {"state": rng.random((3, 4), "f")}
    inputs |= {"action_mask": np.eye(3) < 1} if cls is kerasrl.DQN else {}
    action, state = agent.predict(observation, **inputs)
    assert np.isfinite(agent.value(observation[0], action_mask=inputs.get("action_mask", [None])[0]))
    agent.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy")
    served = policy.signatures["serving_default"](observation=observation, **inputs)
    np.testing.assert_allclose(served["action"], action, atol=1e-5)
    np.testing.assert_allclose(served["next_state"], state, atol=1e-5)


def test_an_on_policy_agent_learns_through_as_many_steps_as_it_is_told():
    shapes = []

    class Recording(kerasrl.PPO):
        def compute_losses(self, data):
            shapes.append(tuple(data["weight"].shape))
            return super().compute_losses(data)

    fit(
        small(Recording, recurrent_units=2, sequence_length=40, rollout_steps=160, batch_size=80),
        Cue,
        160,
        epochs=1,
        num_envs=2,
    )
    assert set(shapes) == {(2, 40)}


def test_what_could_have_no_effect_is_refused():
    class Forgetful(kerasrl.DQN):
        def train_step(self, data):
            return {}

    class Choosy(kerasrl.DQN):
        def sample_batch(self):
            return self.replay.sample(self.batch_size)

    cases = {
        "Pass `recurrent_units`": lambda: kerasrl.SAC(burn_in=3),
        "Pass `recurrent_units` too": lambda: kerasrl.PPO(sequence_length=3),
        "unroll_length": lambda: kerasrl.IMPALA(recurrent_units=2, sequence_length=3),
        "only 2 steps": lambda: fit(small(kerasrl.PPO, recurrent_units=2, sequence_length=3), Cue),
        "as `encoder`": lambda: kerasrl.DQN(network=keras.Sequential([keras.layers.Dense(2)]), recurrent_units=2),
        "`sample_batch` gives single": lambda: Choosy(**SHORT),
        "self.recall": lambda: fit(small(Forgetful, **SHORT), Cue),
    }
    for message, case in cases.items():
        with pytest.raises(ValueError, match=message):
            case()
