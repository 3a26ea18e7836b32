"""Tables as people hold them, against steps that were worked out by hand."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl import Dataset

ROLES = {"observation": ["income", "segment", "member"], "action": "offer", "reward": "margin"}
EPISODES = ROLES | {"episode": "customer", "time": "date", "terminated": "left", "propensity": "p"}


def table(**changes):
    columns = {
        "customer": ["b", "a", "b", "a", "b"],
        "date": pd.to_datetime(["2025-03-01", "2025-02-01", "2025-01-01", "2025-01-05", "2025-02-01"]),
        "income": [3e4, np.nan, 1e4, 5e4, 2e4],
        "segment": ["x", "y", None, " y", "x"],
        "member": [True, False, True, False, True],
        "offer": ["off", "none", "none", "off", "off"],
        "margin": [5, 2, 3, 1, 4],
        "left": [False, True, False, False, False],
        "p": [0.5] * 5,
    }
    return pd.DataFrame(columns | changes, index=[9, 9, 3, 1, 0])


def stored(dataset):
    agent = kerasrl.DQN(n_step=1, gamma=0.5, hidden_units=(2,))
    agent.replay.extend(dataset)
    return agent.replay.get(np.arange(len(agent.replay)))


def polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


def arrow(frame):
    return pytest.importorskip("pyarrow").Table.from_pandas(frame)


def categories(frame):
    return frame.astype({"segment": "category", "offer": "category", "income": "Float64", "member": "boolean"})


@pytest.mark.parametrize(
    "held", [pd.DataFrame, lambda t: t.to_dict("list"), lambda t: t[::-1], categories, polars, arrow]
)
def test_rows_become_steps_in_order(held):
    logs = Dataset.from_table(held(table()), **EPISODES)
    assert (len(logs), logs.episodes, logs.action_space.labels) == (5, 2, ["none", "off"])
    steps, nan = stored(logs), np.nan
    # The last row of "b" only ends its log, so it is a next observation and no step.
    np.testing.assert_array_equal(steps["observation"], [[5e4, 1, 0], [nan, 1, 0], [1e4, nan, 1], [2e4, 0, 1]])
    np.testing.assert_array_equal(steps["next_observation"][[0, 2, 3]], [[nan, 1, 0], [2e4, 0, 1], [3e4, 0, 1]])
    assert steps["action"].tolist() == [1, 0, 0, 1] and steps["reward"].tolist() == [1, 2, 3, 4]
    assert steps["discount"].tolist() == [0.5, 0, 0.5, 0.5]


def test_rows_that_stand_alone_are_the_same_in_any_order():
    first, second = (
        stored(Dataset.from_table(rows, **ROLES)) for rows in (table(), table().sample(frac=1, random_state=1))
    )
    for key in first:
        np.testing.assert_array_equal(first[key], second[key])
    assert not first["discount"].any()


@pytest.mark.parametrize(
    ("changes", "roles", "message"),
    [
        ({"income": ["1,5", "2,5", "3", "4", "5"]}, {}, '"income" has the text .1,5. in row 0.*read as text'),
        ({"income": ["1", "2", "n/a", "4", "5"]}, {}, '"income" has the text .n/a. in row 2'),
        ({"income": [1, 2, np.inf, 4, 5]}, {}, '"income" has inf in row 2'),
        ({"segment": ["x", "X", "y", "y", "x"]}, {}, '"segment" has .x. in row 0.*Spell them alike'),
        ({"offer": ["a b", "a\xa0b", "c", "c", "c"]}, {}, '"offer" has .* in row 1.*Spell them alike'),
        ({"margin": [1, 2, 3, None, 5]}, {}, '"margin" has no value in row 3'),
        ({"offer": ["a", "b", None, "a", "b"]}, {}, '"offer" has no value in row 2'),
        ({"p": [0.5, 0.5, 0.5, 0.5, 50]}, {}, '"p" has 50 in row 4'),
        ({"p": [0.5, 0, 0.5, 0.5, 1]}, {}, '"p" has 0 in row 1'),
        ({"date": [1, 2, 3, 4, 3]}, {}, '"date" has a repeated time in row 4.*Row 2'),
        ({"date": ["1.2.2025"] * 5}, {}, "Text does not sort by time"),
        ({"left": [False, False, True, False, False]}, {}, '"left" has True in row 2.*Later rows'),
        ({}, {"terminated": None}, "could mean two things"),
        ({}, {"time": None}, "Pass `time`"),
        ({}, {"observation": ["income", "margin"]}, '"margin" was not known before'),
        ({}, {"reward": "Margin"}, 'no column named "Margin"'),
    ],
)
def test_what_is_in_doubt_names_the_column_and_the_row(changes, roles, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_table(table(**changes), **EPISODES | roles)


def test_numbers_are_a_box_unless_they_are_listed():
    offers = table(offer=[10, 0, 20, 0, 10])
    assert Dataset.from_table(offers, **ROLES).action_space == spaces.Box(0, 20, ())
    assert Dataset.from_table(offers, **ROLES, action_space=[20, 10, 0]).action_space.labels == [20, 10, 0]


def test_a_split_keeps_episodes_whole():
    rows = {"who": np.arange(60) // 3, "when": np.arange(60)[::-1], "x": np.arange(60) // 3, "a": [True, False] * 30}
    logs = Dataset.from_table(
        rows | {"r": [1] * 60}, observation="x", action="a", reward="r", episode="who", time="when", terminated=True
    )
    for by in (None, "time"):
        first, second = (stored(part)["observation"][:, 0].tolist() for part in logs.split(0.25, by=by))
        assert (len(first), len(second)) == (45, 15) and not set(first) & set(second)
    assert set(second) == set(range(5))


def test_d4rls_layout_leads_from_row_to_row():
    arrays = {"observations": np.arange(5.0)[:, None], "actions": np.linspace(-1, 1, 5)[:, None], "rewards": np.ones(5)}
    logs = Dataset(arrays | {"terminals": [0, 0, 0, 0, 1], "timeouts": [0, 1, 0, 0, 0], "infos/qpos": np.ones(5)})
    agent = kerasrl.TD3(hidden_units=(2,), n_step=1)
    agent.replay.extend(logs)
    steps = agent.replay.get(np.arange(4))
    assert steps["observation"][:, 0].tolist() == [0, 2, 3, 4] and steps["next_observation"][:3, 0].tolist() == [
        1,
        3,
        4,
    ]
    assert logs.episodes == 2
