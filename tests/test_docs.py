"""The manual: its code runs, its links lead somewhere, and its reference is complete."""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import NamedTuple

import keras
import matplotlib
import pytest

import kerasrl
from tests.toys import ROOT

pytestmark = pytest.mark.tensorflow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGES = ["kerasrl", "kerasrl.callbacks", "kerasrl.envs", "kerasrl.networks", "kerasrl.ops"]
FENCE = re.compile(r"^(?P<skip><!-- not run -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
# What Keras calls, and users do not.
PROTOCOL = re.compile(r"build|(get|build_from|compile_from)_.*config|(save|load)_(assets|own_variables)")


class Block(NamedTuple):
    source: str
    runs: bool


def blocks_of(page):
    """A page's Python blocks, each padded so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    return [
        Block("\n" * text.count("\n", 0, found.start("code")) + found["code"], not found["skip"])
        for found in FENCE.finditer(text)
        if found["language"] == "python"
    ]


def prose_of(page):
    return FENCE.sub("", page.read_text())


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def logged(monkeypatch, tmp_path):
    """Cuts training short, in an empty folder. Returns the log keys that kerasrl's own agents have given."""
    compile_, fit, evaluate = kerasrl.Agent.compile, kerasrl.Agent.fit, kerasrl.Agent.evaluate
    team_fit, keys = kerasrl.Team.fit, set()

    def quick_compile(agent, *arguments, **options):
        compile_(agent, *arguments, **options | {"jit_compile": False})

    def shorten_cycles(agent):
        agent.rollout_steps = min(agent.rollout_steps, 64)
        if isinstance(agent, kerasrl.OffPolicyAgent):
            agent.warmup_steps = min(agent.warmup_steps, 32)

    def quick_team_fit(team, env, steps=None, **options):
        for agent in team.agents.values():
            shorten_cycles(agent)
        return team_fit(team, env, 2000, **options | {"epochs": 2})

    def quick_fit(agent, env, steps=None, **options):
        shorten_cycles(agent)
        budget = {"epochs": 2, "steps_per_epoch": None, "initial_epoch": 0, "validation_episodes": 1}
        history = fit(agent, env, 128, **options | budget)
        assert agent.updates > 0
        if type(agent).__module__.startswith("kerasrl.agents") and not (options.get("info_keys") or agent.metrics):
            keys.update(history.history)
        return history

    def quick_evaluate(agent, env, episodes=10, **options):
        return evaluate(agent, env, min(episodes, 2), **options)

    monkeypatch.setattr(kerasrl.Agent, "compile", quick_compile)
    monkeypatch.setattr(kerasrl.Agent, "fit", quick_fit)
    monkeypatch.setattr(kerasrl.Team, "fit", quick_team_fit)
    monkeypatch.setattr(kerasrl.Agent, "evaluate", quick_evaluate)
    # Both reach for the network, so a block that lacks its `not run` line must fail instead.
    for module in ("ray", "s3fs"):
        monkeypatch.setitem(sys.modules, module, None)
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(driver, "dummy")
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    policy = keras.config.dtype_policy()
    yield keys
    keras.config.set_dtype_policy(policy)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of)
def test_a_pages_code_runs(page, logged):
    blocks, namespace = blocks_of(page), {"__name__": "__main__"}
    assert len(blocks) == page.read_text().count("```python"), "A block is indented or not closed."
    for block in blocks:
        code = compile(block.source, str(page), "exec")
        if block.runs:
            exec(code, namespace)
    assert {key for key in logged if f"`{key}`" not in SECTIONS["Log keys"]} <= {"learning_rate"}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / Path(path) if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_pictures_resolve(page):
    links = re.findall(r"(?:\]\(|\b(?:src|href)=\")([^)\"\s]+)", prose_of(page))
    assert [link for link in links if not re.match(r"\w+:", link) and not resolves(page, link)] == []


REFERENCE = (ROOT / "docs" / "api.md").read_text()
SECTIONS = dict(re.findall(r"^#+ `?(.*?)`?\n(.*?)(?=^#|\Z)", REFERENCE, re.MULTILINE | re.DOTALL))


def entry_for(name):
    """What the reference says about a name: its section, or else its signatures. None if it lacks the name."""
    found = re.findall(rf"`{name}(\(.*?\))?`", REFERENCE)
    return SECTIONS.get(name, " ".join(found) if found else None)


def lacking(function, text):
    """The arguments of a function that the text does not name."""
    parameters = inspect.signature(function).parameters.values()
    names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}
    return names - set(re.findall(r"\w+", text))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_has_every_public_name_and_argument(package):
    module, missing = importlib.import_module(package), {}
    for name in getattr(module, "__all__", ()):
        value = getattr(module, name)
        if inspect.ismodule(value):
            assert value.__name__ in PACKAGES
        elif (text := entry_for(name)) is None:
            missing[name] = "everything"
        elif not (inspect.isclass(value) and issubclass(value, kerasrl.Agent)):
            missing[name] = lacking(value, text)
        else:
            bases = [base for base in value.__mro__ if base.__module__.startswith("kerasrl")]
            text = " ".join(SECTIONS.get(base.__name__, "") for base in bases)
            missing[name] = set().union(*(lacking(base.__init__, text) for base in bases))
    assert package == "kerasrl" or package in SECTIONS
    assert {name: what for name, what in missing.items() if what} == {}


@pytest.mark.parametrize("cls", [kerasrl.OffPolicyAgent, kerasrl.OnPolicyAgent, kerasrl.ReplayBuffer])
def test_the_reference_has_every_method(cls):
    missing = {}
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if method.__module__.startswith("kerasrl") and not (name.startswith("_") or PROTOCOL.fullmatch(name)):
            text = entry_for(name)
            missing[name] = "everything" if text is None else lacking(method, text)
    assert missing
    assert {name: what for name, what in missing.items() if what} == {}


def table_of(section):
    lines = [line for line in SECTIONS[section].splitlines() if line.startswith("| ")]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize("name", table_of("Defaults")[0][1:])
def test_the_reference_has_the_true_defaults(name):
    header, *rows = table_of("Defaults")
    stated = {row[0]: row[header.index(name)] for row in rows}
    agent = getattr(kerasrl, name)()
    for base in type(agent).__mro__:
        for arguments, default, _ in table_of(base.__name__)[1:] if base.__name__ in SECTIONS else ():
            if default not in ("†", "None"):
                stated |= dict.fromkeys(re.findall(r"\w+", arguments), default)
    expected = {setting: ast.literal_eval(text) if text else None for setting, text in stated.items()}
    assert {setting: getattr(agent, setting, None) for setting in stated} == expected
