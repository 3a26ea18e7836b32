"""What a threaded web server does with one agent."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import kerasrl
from tests.toys import RAW, VECTOR, action_space_for, fit, random_for, small

ROWS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def built(cls, optimizer=None, **options):
    return small(cls, optimizer, observation_space=VECTOR, action_space=action_space_for(cls), **RAW | options)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def answers(agent):
    questions = [agent.act, agent.value, lambda row: agent.predict(row[None])]
    if isinstance(agent, kerasrl.DQN):
        questions += [agent.action_values, lambda row: keras.ops.convert_to_numpy(agent(row[None]))]
    if isinstance(agent, kerasrl.PPO):
        questions += [agent.action_probabilities]
    return np.concatenate([np.ravel(question(row)) for row in ROWS for question in questions])


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.SAC, kerasrl.PPO])
def test_each_caller_gets_its_own_answer_while_others_train_save_and_load(cls, tmp_path):
    # Its first calls, which compile, come from the threads. It learns nothing, so the answers stay.
    agent, expected = built(cls, keras.optimizers.SGD(0.0)), answers(built(cls))

    def files():
        agent.save_weights(tmp_path / "a.weights.h5")
        agent.load_weights(tmp_path / "a.weights.h5", training_state=False)
        agent.set_weights(agent.get_weights())

    found = together(
        *[lambda: answers(agent)] * 3,
        lambda: fit(agent, random_for(cls)),
        lambda: agent.evaluate(random_for(cls), 3, verbose=0),
        lambda: [agent.act(row, deterministic=False) for row in ROWS],
        files,
    )
    np.testing.assert_allclose(found[:3], [expected] * 3, atol=1e-6)


@pytest.mark.parametrize(("cls", "updates"), [(kerasrl.DQN, 36), (kerasrl.A2C, 10)])
def test_no_observed_step_or_update_is_lost(cls, updates):
    agent = built(cls)

    def client(stream):
        for step in range(40):
            observation, following = np.float32([[stream, step, 0], [stream, step + 1, 0]])
            agent.observe(
                observation, agent.act(observation, deterministic=False), 1.0, following, False, stream=stream
            )
            agent.update()

    together(*[lambda stream=stream: client(stream) for stream in range(4)])
    assert (agent.steps, agent.updates) == (160, updates)
    if cls is kerasrl.DQN:
        rows = agent.replay.get(np.arange(160))
        ahead = np.minimum(rows["observation"] + [0, 3, 0], [9, 40, 9])
        np.testing.assert_array_equal(rows["next_observation"], ahead)


def test_a_recurrent_episode_belongs_to_one_thread_and_predict_serves_many():
    agent = built(kerasrl.PPO, recurrent_units=2)
    agent.act(ROWS[0])
    for method in (agent.act, agent.value):
        with pytest.raises(RuntimeError, match="predict"):
            together(lambda method=method: method(ROWS[0]))

    def episode():
        state = None
        for row in ROWS:
            _, state = agent.predict(row[None], state=state)
        return state

    np.testing.assert_array_equal(together(episode, episode, episode), [episode()] * 3)


def test_a_second_fit_at_the_same_time_is_refused():
    agent, errors = built(kerasrl.DQN, warmup_steps=100), []

    def second():
        with pytest.raises(RuntimeError, match="another thread") as error:
            fit(agent, random_for(kerasrl.DQN))
        errors.append(error)

    def start(*_):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    fit(agent, random_for(kerasrl.DQN), 16, epochs=1, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=start)])
    assert errors
