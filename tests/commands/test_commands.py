"""`kerasrl train` and `kerasrl evaluate`."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import gymnasium
import imageio.v2 as imageio
import pandas as pd
import pytest

import kerasrl
from kerasrl.commands import main as command_line
from kerasrl.commands import names
from kerasrl.commands.folder import SeedFolder, write_table, write_text
from kerasrl.commands.seed import Log
from kerasrl.commands.train import format_table, train

MODULE = """
import os, time, gymnasium, numpy as np

class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), 2.0, self.t == 4, False, {"=cost": 1}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

class Watched(Shop):
    # Notes each step of training, and stalls at those in `stalls`.
    def step(self, action):
        with open("steps", "ab") as steps:
            steps.write(b".")
            stalls = steps.tell() in (150, 400)
        if stalls:
            with open("stalled.tmp", "w") as file:
                file.write(str(os.getpid()))
            os.rename("stalled.tmp", "stalled")
            time.sleep(600)
        return super().step(action)
"""
FILE = """
agent = "a2c"
env = "shop:Watched"
validation-env = "shop:Shop"
preset = "fast"
steps = 2.56e2
epochs = 4
seeds = 2
rollout_steps = 32
info_keys = { "=cost" = "sum" }
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.delitem(sys.modules, "shop", raising=False)


def planned(monkeypatch, *words):
    experiments = []
    monkeypatch.setattr(command_line, "train", experiments.append)
    command_line.main(["train", *words])
    return experiments[0]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.tensorflow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_a_run_that_is_killed_twice_finishes_and_keeps_its_settings(tmp_path, capsys):
    (tmp_path / "run.toml").write_text(FILE)
    words, out = ["train", "run.toml", "--out", "runs/{a}"], tmp_path / "runs/{a}"
    for victim in ("command", "seed"):
        with subprocess.Popen([sys.executable, "-m", "kerasrl", *words]) as process:
            wait_for(lambda: (tmp_path / "stalled").exists() or process.poll() is not None)
            seed = int((tmp_path / "stalled").read_text())
            (tmp_path / "stalled").unlink()
            with pytest.raises(SystemExit, match="Another `kerasrl train` is running"):
                command_line.main(words)
            os.kill(process.pid if victim == "command" else seed, signal.SIGKILL)
        assert process.returncode
        wait_for(lambda seed=seed: is_gone(seed))
    command_line.main(words)

    # Each kill costs only the steps since the last epoch's end: 150 - 128, and then 400 - 22 - 256 - 64.
    assert (tmp_path / "steps").stat().st_size == 2 * 256 + 22 + 58
    for seed in (0, 1):
        folder = out / f"seed-{seed}"
        log = pd.read_csv(folder / "log.csv")
        assert (log["steps"].tolist(), log["'=cost"].tolist()) == ([64, 128, 192, 256], [4] * 4)
        assert log["seconds"].is_monotonic_increasing
        assert json.loads((folder / "settings.json").read_text())["arguments"]["normalize_observations"]
        assert json.loads((folder / "versions.json").read_text())[0]["kerasrl"] == kerasrl.__version__
        assert kerasrl.load_agent(folder / "best.keras").seed == seed
        assert (folder / "policy/saved_model.pb").exists() and not (folder / "backup").exists()
    assert pd.read_csv(out / "scores.csv")[["last", "best"]].values.tolist() == [[8, 8]] * 2
    assert re.search(r"95% interval +8 to 8 +8 to 8", capsys.readouterr().out) and (out / "curves.png").exists()

    written = (out / "seed-0/result.json").stat().st_mtime_ns
    command_line.main([*words, "--seeds", "1"])
    with pytest.raises(SystemExit, match=r"other settings: gamma was not set, and is now 0.5"):
        command_line.main([*words, "--seeds", "[7]", "--set", "gamma=0.5"])
    assert (out / "seed-0/result.json").stat().st_mtime_ns == written and not (out / "seed-7").exists()


def test_evaluate_scores_and_films(tmp_path, capsys):
    space = kerasrl.commands.names.environment("shop.py:Shop")
    kerasrl.A2C(observation_space=space.observation_space, action_space=space.action_space).save("a.keras")
    command_line.main(["evaluate", "a.keras", "shop:Shop", "--episodes", "3", "--video", "films/a.mp4"])
    assert "episode_return: 8 " in capsys.readouterr().out
    assert len(imageio.mimread(tmp_path / "films/a.mp4")) == 4
    with pytest.raises(SystemExit, match=r"no file at b\.keras"):
        command_line.main(["evaluate", "b.keras", "shop:Shop"])


def test_the_file_then_flags_then_set(tmp_path, monkeypatch):
    text = 'agent = "SAC"\nenv = "Pendulum-v1"\nsteps = 5\nseeds = 2\n[replay]\nclass = "ReplayBuffer"\ncapacity = 9\n'
    (tmp_path / "a.toml").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    changes = ["hidden_units=(8, 8)", "replay.persist=False", "gamma=.5", "activation=elu", "learning-rate=1e-4"]
    experiment = planned(monkeypatch, "a.toml", "--steps", "1e6", "--seeds", "[4,7]", "--set", *changes)
    assert (experiment.run.steps, experiment.seeds, str(experiment.out)) == (10**6, [4, 7], "runs/SAC-Pendulum-v1")
    agent = experiment.run.make_agent(4)
    assert (agent.hidden_units, agent.gamma, agent.activation) == ((8, 8), 0.5, "elu")
    assert (agent.replay.capacity, agent.replay.persist) == (9, False)
    assert agent.optimizer.learning_rate == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("", "learning_rate=0.25", {"optimizer": (0.25, 0.99)}),
        ('preset = "fast"\nlearning_rate = 1', "optimizer.learning-rate=0.25", {"optimizer": (0.25, 0.99)}),
        ("optimizer.learning_rate = 1", "learning_rate=0.25 optimizer.beta_2=0.5", {"optimizer": (0.25, 0.5)}),
        ("", "optimizer.learning_rate=0.25 optimizer.class=SGD", {"optimizer": (0.25, None)}),
        (
            "learning_rate = 1",
            "actor_optimizer.learning_rate=0.25",
            {"actor_optimizer": (0.25, 0.99), "critic_optimizer": (1, 0.99)},
        ),
        (
            'critic_optimizer = { class = "SGD", learning_rate = 1 }',
            "learning_rate=0.25",
            {"actor_optimizer": (0.25, 0.99), "critic_optimizer": (0.25, None)},
        ),
    ],
)
def test_a_rate_changes_only_the_rate_and_set_wins(text, changes, expected, tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text(f'agent = "A2C"\nenv = "shop:Shop"\nsteps = 5\nhidden_units = []\n{text}')
    run = planned(monkeypatch, "a.toml", "--set", *changes.split()).run
    agent = run.make_agent(0)
    agent.evaluate(run.environments()[0], 1, verbose=0)
    found = {name: getattr(agent, name) for name in expected}
    assert {
        name: (float(each.learning_rate), getattr(each, "beta_2", None)) for name, each in found.items()
    } == expected


def test_arguments_reach_both_environments(tmp_path, monkeypatch):
    text = 'agent = "A2C"\nenv = "FrozenLake-v1"\nsteps = 5\ninfo_keys = ["a"]\nenv_kwargs = { is_slippery = false }'
    (tmp_path / "a.toml").write_text(text)
    changes = ["env_kwargs.map_name=8x8", "validation-env-kwargs.map_name=4x4", 'info_keys."b.c-d="=sum']
    run = planned(monkeypatch, "a.toml", "--max-episode-steps", "500", "--set", *changes).run
    specs = [make().spec for make in run.environments()]
    assert [(s.kwargs["map_name"], s.kwargs["is_slippery"], s.max_episode_steps) for s in specs] == [
        ("8x8", False, 500),
        ("4x4", False, 500),
    ]
    assert run.info_keys == {"a": "last", "b.c-d=": "sum"}
    run = planned(monkeypatch, "a.toml", "--set", "validation_env=shop:Shop", "validation_env_kwargs.render_mode=x").run
    assert run.environments()[1]().render_mode == "x"


def test_an_id_with_no_version_keeps_its_entry(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(MODULE + 'gymnasium.register("Shop", Shop, max_episode_steps=2)')
    try:
        assert gymnasium.make(names.environment("shop:Shop")).spec.max_episode_steps == 2
    finally:
        del gymnasium.registry["Shop"]


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        ("a/one.py", "b/one.py", "one"),
        ("a/two.py", "b/three.py", "prices"),
        ("a/one.py", "b/json.py", "json"),
        ("a/one.py", "one", "one"),
    ],
)
def test_two_modules_of_one_name_are_refused(first, second, clash, tmp_path):
    for folder in "ab.":
        (tmp_path / folder).mkdir(exist_ok=True)
        for name in ("one", "two", "three", "json", "prices"):
            body = "import prices" if name in ("two", "three") else "pass"
            (tmp_path / folder / f"{name}.py").write_text(f"def make():\n    {body}\n")
    try:
        names.environment(f"{first}:make")
        with pytest.raises(ValueError, match=f"both the module `{clash}`"):
            names.environment(f"{second}:make")
    finally:
        for name in ("one", "two", "three"):
            sys.modules.pop(name, None)


def test_the_log_grows_by_rows_and_keeps_its_own_columns(tmp_path):
    folder = SeedFolder(tmp_path)
    log, files = Log(folder), []
    for epoch, logs in enumerate([{"seconds": 95}, {"seconds": 96, "a": 1}, {"a": 2}]):
        log.on_epoch_begin(epoch)
        log.on_epoch_end(epoch, logs)
        files.append(folder.log.stat().st_ino)
    assert files[0] != files[1] == files[2]
    with folder.log.open("a") as file:
        file.write("4,0.")
    log = Log(folder)
    log.on_epoch_begin(2)
    log.on_epoch_end(2, {"a": 3})
    table = pd.read_csv(folder.log).fillna(0)
    assert table[["epoch", "logged_seconds", "a"]].values.tolist() == [[1, 95, 0], [2, 96, 1], [3, 0, 3]]
    assert table["seconds"].max() < 95


def test_a_seed_whose_backup_is_gone_does_not_start_again(tmp_path, monkeypatch):
    experiment = planned(monkeypatch, "A2C", "shop:Shop", "--steps", "9", "--out", "out")
    folder = SeedFolder(tmp_path / "out/seed-0")
    write_text(folder.settings, experiment.run.to_json(0))
    write_table(folder.log, [{"epoch": 1}, {"epoch": 2}])
    with pytest.raises(ValueError, match="trained for 2 epochs, but its backup holds 0"):
        train(experiment)
    folder.settings.unlink()
    (tmp_path / "out/scores.csv").write_text("mine")
    with pytest.raises(ValueError, match=r"would overwrite out.scores\.csv"):
        train(experiment)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_interrupt_of_the_command_alone_ends_its_seed(tmp_path):
    command = [sys.executable, "-m", "kerasrl", "train", "PPO", "shop:Watched", "--minutes", "9"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            wait_for(lambda: (tmp_path / "stalled").exists() or process.poll() is not None)
            process.send_signal(signal.SIGINT)
            assert process.wait(300) == 130 and is_gone(int((tmp_path / "stalled").read_text()))
        finally:
            process.kill()


def test_a_run_with_no_end_in_steps_or_episodes(tmp_path, monkeypatch):
    timed = planned(monkeypatch, "A2C", "shop:Shop", "--minutes", "2").run
    assert timed.budget(32) == {"steps": None, "minutes": 2, "epochs": 20}
    experiment = planned(monkeypatch, "A2C", "shop:Shop", "--steps", "9", "--out", "out")
    folder = SeedFolder(tmp_path / "out/seed-0")
    write_text(folder.settings, experiment.run.to_json(0))
    write_text(folder.result, '{"seed": 0, "steps": 9, "last": 1, "best": 2}')
    write_table(folder.log, [{"epoch": 1, "steps": 9, "val_episode_return": 2}])
    train(experiment)
    assert (tmp_path / "out/curves.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("PPO CartPole-v1 --steps 9 --set gama=0.9", "Did you mean `gamma`"),
        ("PPO CartPole-v1 --set step=9", "Did you mean `steps`"),
        ("PPO CartPole-v1 --steps 9 --set seed=3", "Did you mean `seeds`"),
        ("PPO CartPole-v1 --steps 9 --set lr=0.1", "Did you mean `learning_rate`"),
        ("PPO CartPole-v1 --steps 9 --set gamma=0,9", "`gamma` to be a number"),
        ("PPO CartPole-v1 --steps 9 --set gamma", "key=value"),
        ("PPO CartPole-v1 --steps 1,000", "`steps` to be a whole number"),
        ("PPO CartPole-v1 --steps 9 --seeds 1e6", "up to 1,000"),
        ("PPO CartPole-v1 --steps 9 --preset fats", "Did you mean `fast`"),
        ("PPO CartPole-v1 --steps 9 --set optimizer.class=RMSProp", "Did you mean `RMSprop`"),
        ("PPO CartPole-v1 --steps 9 --set optimizer.epsilom=1", "Did you mean `epsilon`"),
        ("PPO CartPole-v1 --steps 9 --set learning_rate=1 optimizer.learning_rate=2", "are one setting"),
        ("PPO FrozenLake-v1 --steps 9 --set env_kwargs.slippery=false", "Did you mean `is_slippery`"),
        ("PPO shop:Shop --steps 9 --set env_kwargs.render_mode=2020-01-01", "in quotes"),
        ("PPO shop:Shop --steps 9 --set info_keys=epoch", '"epoch" of its own'),
        ("PPO none/json.py:loads --steps 9", "no module at none/json.py"),
        ("PPO CartPole-v1", "Give a budget"),
        ("PPO --steps 9", "No `env` is given"),
        ("PP0 CartPole-v1 --steps 9", "Did you mean `PPO`"),
        ("PPO CartPol-v1 --steps 9", "Did you mean.*CartPole"),
        ("PPO shop:Shpo --steps 9", "Did you mean `Shop`"),
        ("PPO shpo:Shop --steps 9", "no module `shpo`"),
        ("none.toml", "none.toml"),
        ("shop.py", "not TOML"),
    ],
)
def test_a_slip_is_named_before_anything_is_written(words, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command_line.main(["train", *words.split()])
    assert not (tmp_path / "runs").exists()


def test_only_a_folder_with_no_work_is_taken_over(tmp_path):
    folder = SeedFolder(tmp_path / "out/seed-0")
    folder.path.mkdir(parents=True)
    folder.settings.touch()
    assert not folder.has_work()
    folder.settings.unlink()
    write_table(folder.log, [{"@a": 1.5, "b": float("nan")}])
    assert folder.log.read_text() == "'@a,b\n1.5,\n" and folder.read_log()[0]["@a"] == 1.5
    with pytest.raises(SystemExit, match=r"no settings\.json"):
        command_line.main(["train", "PPO", "CartPole-v1", "--steps", "9", "--out", "out"])


def test_the_interval_of_a_known_sample():
    # Four 0s and a 10 have a standard error of 2, and Student's t for them is 2.776.
    results = [{"seed": seed, "steps": 1000, "last": 10 * (seed == 0), "best": 3} for seed in range(5)]
    assert re.search(r"Mean +2 +3\n95% interval +-3.552 to 7.552 +3 to 3$", format_table(results))
