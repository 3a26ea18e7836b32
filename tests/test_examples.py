"""A short run of every example, with a score where that is quick, and the trading example's reader of prices."""

import csv
import io
import re
import runpy
import sys

import numpy as np
import pytest

from tests.toys import ROOT

pytestmark = pytest.mark.tensorflow
EXAMPLES = ROOT / "examples"
FOOTBALL = "--num-actors 1 --num-envs 2 --frames-per-checkpoint 256 --total-environment-frames"
# For each example: its arguments, a pattern of what it prints, and a pattern of a file that it leaves.
RUNS = {
    "ad_spend_compiled": ("--steps 200000", r"closes (-?\d+\.\d)% of the gap", None),
    "ad_spend_ddpg": ("--steps 5000", r"closes (-?\d+\.\d)% of the gap", None),
    "attention_ppo": ("", r"PPO names the signal in (\d+)%.*\nAttentionPPO names the signal in (\d+)%", None),
    "atari_dqn": ("--steps 128 --capacity 1000 --episodes 1", r"episode_return\W+-\d\d", "runs/atari/Pong/*.h5"),
    "car_racing_ppo": ("--steps 1024 --episodes 1", r"CarRacing-v3: -?\d+", "runs/car_racing/video/*.mp4"),
    "cartpole": ("--steps 30000", r"scores (\d+) of 500", "policy/saved_model.pb"),
    "connect_four": ("--steps 30000 --games 200", r"wins (\S+)% of 200", "connect_four.keras"),
    "curiosity_ppo": ("", r"PPO opens the lock in (\d+)%.*\nCuriousPPO opens the lock in (\d+)%", None),
    "custom_a2c": ("--steps 40000", r"A2C scores (\d+)\. Random actions score (\d+)\.", None),
    "discounts_from_logs": ("", r"from (\S+) to .*\nA new student gets: discount", "policy/saved_model.pb"),
    "football_impala": (f"{FOOTBALL} 256 --episodes 1", r"After 256 frames.* of 1 ", "runs/football/*/agent.keras"),
    "pqn": ("", r"PQN scores (\d+) of 500", None),
    "pricing_ppo": ("--steps 40000", r"closes (-?\d+\.\d)% of the gap", None),
    "spread_ppo": ("--steps 4800", r"Each player scores -\d+", "spread.png"),
    "td7": ("", r"TD7 scores (-\d+)", None),
    "trading_compiled": ("--steps 30000", r"DQN ([+-]\d+\.\d)%, buy-and-hold ([+-]\d+\.\d)%", None),
    "trading_dqn": ("--steps 20000", r"DQN (\S+)%, buy-and-hold (\S+)%\.\n.*Sharpe ratio of (\S+)", "trades.png"),
    "tune": ("--trials 2 --steps 2048", r"best settings are .*units.* score \d+", "runs/tuning/oracle.json"),
}
# What the numbers in a pattern's groups must satisfy. An example with no groups only has to run.
SCORES = {
    "ad_spend_compiled": lambda gap_closed: gap_closed >= 70,
    "ad_spend_ddpg": lambda gap_closed: gap_closed >= 70,
    "attention_ppo": lambda plain, attentive: plain <= 35 and attentive >= 90,
    "cartpole": lambda score: score >= 300,
    "connect_four": lambda won: won >= 70,
    "curiosity_ppo": lambda plain, curious: plain <= 10 and curious >= 90,
    "custom_a2c": lambda score, random: score >= 5 * random,
    "discounts_from_logs": lambda least_gain: least_gain > 0,
    "pqn": lambda score: score >= 300,
    "pricing_ppo": lambda gap_closed: gap_closed >= 70,
    "td7": lambda score: score >= -250,
    "trading_compiled": lambda learned, held: learned >= 2 * held > 0,
    "trading_dqn": lambda learned, held, sharpe: learned >= 2 * held > 0 and sharpe > 1,
}


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    def example(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return "".join(capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(driver, "dummy")
    return example


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
@pytest.mark.long
def test_a_short_run(name, run, tmp_path, monkeypatch):
    arguments, printed, written = RUNS[name]
    found = re.search(printed, run(name, arguments))
    assert found
    if found.groups() or name in SCORES:
        assert SCORES[name](*map(float, found.groups())), found[0]
    assert written is None or any(tmp_path.glob(written))
    if name == "connect_four":
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join("x81234567" * 30)))
        assert re.search(r"Choose one of.*(You win|You lose|A draw)", run(name, "--play"), re.DOTALL)
    if name == "football_impala":
        run(name, f"{FOOTBALL} 512 --episodes 0")
        with next(tmp_path.rglob("log.csv")).open() as log:
            assert [(row["epoch"], row["steps"]) for row in csv.DictReader(log)] == [("0", "256"), ("1", "512")]


@pytest.fixture(scope="module")
def read_bars():
    return runpy.run_path(str(EXAMPLES / "trading_dqn.py"))["read_bars"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("date,close\n2024-01-02,1.5\n2024-02-01,2\n", {}),
        ("\ufeffDate , Close\r\n2024-02-01, 2\r\n\r\n2024-01-02, 1.5\r\n,\r\n", {}),
        ("Date;Volume;Close\n02.01.2024;9;1,5\n01.02.2024;9;2\n", {"decimal": ",", "date_format": "%d.%m.%Y"}),
    ],
)
def test_prices_as_people_save_them(text, options, read_bars, tmp_path):
    (tmp_path / "bars.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(read_bars(tmp_path / "bars.csv", **options), [[1.5] * 4, [2] * 4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,close\n01/02/2024,1\n", "Line 2 .*01/02/2024.*--date-format"),
        ("date;close\n2024-01-02;1,5\n", "Line 2 .*1,5.*--decimal"),
        ("date,close\n2024-01-02,1\n2024-01-03,\n", "Line 3 has no close"),
        ("date,close\n2024-01-02,1\n2024-01-02,2\n", "Line 3 .*earlier line"),
        ("day,price\n2024-01-02,1\n", "columns date and close"),
    ],
)
def test_doubtful_prices_are_refused(text, message, read_bars, tmp_path):
    (tmp_path / "bars.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_bars(tmp_path / "bars.csv")
