"""The report of `kerasrl train`, on seeds that are finished."""

import html
import json
import sys

import pytest

import kerasrl
from kerasrl.commands import settings
from kerasrl.commands.folder import SeedFolder, write_table, write_text
from kerasrl.commands.main import main
from tests.tasks import Sign
from tests.toys import small

WORDS = ["train", "A2C", "tests.tasks:Sign", "--steps", "900", "--seeds", "2", "--out", "out"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "my_rules.py").write_text("limit = 3\n\ndef right(observation):\n    return int(observation[1] > 0)\n")
    monkeypatch.delitem(sys.modules, "my_rules", raising=False)


def test_it_reports_on_the_best_seed(tmp_path, capsys, monkeypatch):
    run = settings.make_experiment({"agent": "A2C", "env": "tests.tasks:Sign", "steps": 900}).run
    for seed in (0, 1):
        folder = SeedFolder(tmp_path / f"out/seed-{seed}")
        write_text(folder.settings, run.to_json(seed))
        write_text(folder.result, json.dumps({"seed": seed, "steps": 900, "last": 1, "best": 1 + seed}))
        write_table(folder.log, [{"epoch": 1, "steps": 900, "val_episode_return": 2, "val_episode_length": 3}])
    agent = small(kerasrl.A2C, observation_space=Sign.observation_space, action_space=Sign().action_space)
    agent.actor.set_weights([0 * weight for weight in agent.actor.get_weights()])
    agent.save(folder.best)

    main([*WORDS, "--baseline", "my_rules:right"])
    printed, page = capsys.readouterr().out, html.unescape((tmp_path / "out/report.html").read_text("utf-8"))
    assert all('It is worse than "my_rules:right"' in text for text in (printed, page)) and "same 30 episodes" in page

    monkeypatch.setitem(sys.modules, "jinja2", None)
    main(WORDS)
    assert "There is no report. A report needs `jinja2`" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [("right", "module:function"), ("my_rules:rigth", "mean `right`"), ("my_rules:limit", "a function")],
)
def test_a_bad_baseline_is_refused_before_training(tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        main([*WORDS, "--baseline", name])
    assert not (tmp_path / "out").exists()
