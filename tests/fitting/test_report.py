"""The report's page, and what it says of policies whose behaviour is known."""

import base64
import html
import re
import xml.etree.ElementTree as ElementTree

import keras
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

import kerasrl
from kerasrl.analysis.behavior import Behavior, axis_of, decision_map, inputs_of
from kerasrl.analysis.comparison import Comparison, Played
from kerasrl.analysis.page import verdict as verdict_of
from kerasrl.spaces.spec import Spec
from tests import tensor_toys
from tests.agents.test_sets import Offers, chooser, stirred
from tests.fitting.test_compare import built
from tests.fitting.test_logged_decisions import logs_of, shop
from tests.tasks import Sign
from tests.toys import Random, assert_same_weights, fit, small


def pictures_of(page):
    """The texts in each."""
    found = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)"', page)
    trees = [ElementTree.fromstring(base64.b64decode(each)) for each in found]
    return [["".join(node.itertext()) for node in tree.findall(".//{*}text")] for tree in trees]


def behavior_of(space, policy, rows=1000):
    spec, _ = Spec(space, spaces.Discrete(2)), space.seed(0)
    seen = spec.convert(
        keras.tree.map_structure(lambda *x: np.stack(x), *(space.sample() for _ in range(rows))), None, rows
    )

    def decide(observation, rows=None):
        return policy(spec.observations.nest(observation.leaves)).astype(np.int32)

    return Behavior(spec, seen, decide(seen), decide, inputs_of(spec, None), None)


def test_the_inputs_that_matter_and_the_decision_by_them():
    space = spaces.Dict(day=spaces.Discrete(4), x=spaces.Box(-1, 1, (3,)))
    behavior = behavior_of(space, lambda seen: (seen["x"][:, 1] > 0.1) & (seen["day"] > 0))
    changes = {each.name: change for each, change in behavior.inputs}
    assert changes == pytest.approx({"x[1]": 0.75 * 0.495, "day": 0.45 * 0.375, "x[0]": 0, "x[2]": 0}, abs=0.04)
    across, up = (axis_of(each, 1) for each in behavior.numbers()[:2])
    expected = (np.array(across.labels, float) > 0.1) & (np.array(up.labels, int)[:, None] > 0)
    np.testing.assert_array_equal(decision_map(behavior.outputs[0], across, up, 1), expected)


def test_which_number_of_a_sets_items_matters():
    spec, rng = Spec(Offers.observation_space, spaces.Discrete(6), choose_from="offers"), np.random.default_rng(0)
    sets = [rng.uniform(1, 100, (count, 2)) for count in rng.integers(0, 7, 300)]
    seen = spec.convert({"offers": sets, "hour": np.ones((300, 1))}, None, 300)

    def decide(observation, rows=None):
        return spec.observations.nest(observation.leaves)["offers"]["items"][..., 1].argmax(axis=1)

    behavior = Behavior(spec, seen, decide(seen), decide, inputs_of(spec, {"offers": ["price", "size"]}), None)
    assert [(each.name, change > 0) for each, change in behavior.inputs] == [("size", 1), ("hour", 0), ("price", 0)]
    (size, _), chosen = behavior.items()
    assert len(chosen) == sum(map(len, sets)) and size.values[chosen] == pytest.approx(
        [s[:, 1].max() for s in sets if len(s)]
    )
    assert behavior.numbers()[0].values == pytest.approx(
        [s[:, 1].max() if len(s) else np.nan for s in sets], nan_ok=True
    )


@pytest.mark.parametrize(("shape", "pixel"), [((16, 8, 3), (..., 3, 6, 0)), ((4, 16, 8), (..., 0, 3, 6))])
def test_the_part_of_an_image_that_matters(shape, pixel):
    behavior = behavior_of(spaces.Box(0, 255, shape, np.uint8), lambda seen: seen[pixel] > 127, 100)
    assert np.argwhere(behavior.patches(behavior.inputs[0][0])).tolist() == [[2, 6], [3, 6]]


def test_the_page_is_whole_by_itself_and_names_stay_text(tmp_path):
    agent, twin = small(kerasrl.PPO), small(kerasrl.PPO)
    history, _ = fit(agent, Sign, validation_env=Sign), fit(twin, Sign, validation_env=Sign)
    names, rule = ["<b>", "$x$ $^$"], {"<script>{{ 1 }}": lambda seen: int(seen[1] > 0)}
    options = {"history": history, "names": names, "action_names": ["_</text>", "&\0"], "episodes": 20}
    found = kerasrl.report(agent, Sign, tmp_path / "new" / "report.html", baselines=rule, **options)
    page = (tmp_path / "new" / "report.html").read_text("utf-8")
    assert '"<script>{{ 1 }}"' in found.verdict
    assert found.verdict in html.unescape(page) and html.escape(page) in found._repr_html_()
    assert not re.search(r"<script|<b>|https?:|<link", page)
    actions, inputs, decisions, episode, *curves = pictures_of(page)
    assert {"_</text>", "& "} <= set(actions) and all(set(names) <= set(each) for each in (inputs, decisions, episode))
    assert "validation" in curves[0]
    fit(agent, Sign), fit(twin, Sign)
    assert_same_weights(agent, twin)


def test_a_datasets_page_holds_none_of_its_rows(tmp_path):
    table = shop().reset_index(drop=True)
    table.loc[0, ["Town name", "income"]] = "Secret", 123_456.0
    logs = logs_of(table)
    agent = built(logs, kerasrl.IQL)
    kerasrl.report(agent, logs, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    texts = " ".join(text for picture in pictures_of(page) for text in picture)
    assert all(name in texts for name in ("Town name", "income", "sell", "logged"))
    assert "One episode" not in page and not re.search("Secret|123,?456", page + texts)


def test_the_verdict_is_against_the_best_baseline():
    def verdict(ours):
        returns = {"agent": ours, "random": [0, 0, 0], "rule": [10, 20, 30]}
        return verdict_of(Comparison({name: Played(np.array(each)) for name, each in returns.items()}, []))

    assert verdict([14, 25, 36]) == 'The agent earns 5.0 more an episode than "rule" (95% interval: 2.5 to 7.5).'
    assert verdict([6, 15, 24]) == 'The agent earns 5.0 less an episode than "rule" (95% interval: 2.5 to 7.5).'
    assert verdict([10, 21, 32]).startswith('The agent cannot be told apart from "rule": its gain is +1.0 an')


NESTED = spaces.Dict(pick=spaces.MultiDiscrete([2, 3], start=[5, -1]), push=spaces.Box(-3, 3, (2,)))
MIXED = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2), spaces.Box(0, 1, (2, 2, 2, 2))])


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: Random(spaces.Box(0, 255, (10, 10, 1), np.uint8)), {}),
        (lambda: kerasrl.envs.Versus(tictactoe_v3.env), {}),
        (lambda: Random(MIXED, spaces.MultiBinary(2)), {"recurrent_units": 4}),
        (
            lambda: type("Any", (Random,), {"step": lambda self, _: (0, 1.0, True, False, {})})(
                spaces.Discrete(1), NESTED
            ),
            {},
        ),
        (tensor_toys.Cue, {}),
    ],
    ids=["image", "game", "recurrent", "nested", "compiled"],
)
@pytest.mark.long
def test_other_spaces(env, options):
    found = kerasrl.report(built(env(), **options), env(), episodes=6)
    assert len(pictures_of(html.unescape(found._repr_html_()))) >= 3


@pytest.mark.long
def test_sets_in_an_environment_and_in_logs():
    env = Offers(masks="items")
    agent = stirred(chooser(kerasrl.PPO, observation_space=env.observation_space, action_space=env.action_space))
    best = {
        "best": lambda seen, legal: (
            np.argmax(seen["offers"][:, 0] * legal[: len(seen["offers"])]) if len(seen["offers"]) else 0
        )
    }
    logs = kerasrl.Dataset(agent.collect(env, 300, deterministic=False, seed=0))
    for source in (env, logs):
        found = kerasrl.report(agent, source, baselines=best)
        assert 'less an episode than "best"' in found.verdict and "Which items does it choose?" in found._repr_html_()
    plain = Offers(6, 6)
    assert "mean offers[" in str(
        pictures_of(html.unescape(kerasrl.report(built(plain), plain, episodes=5)._repr_html_()))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "agent.keras"}, ".html"),
        ({"names": ["one"]}, "each of the 2 numbers"),
        ({"names": {"price": ["a", "b"]}}, "lacks"),
        ({"action_names": "ab"}, "each of the 2 choices"),
        ({"history": [1, 2]}, "what `fit` returned"),
        ({"baselines": {"agent": "random"}}, "another name"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_played(options, message):
    with pytest.raises(ValueError, match=message):
        kerasrl.report(built(Sign()), "no such environment", **options)
