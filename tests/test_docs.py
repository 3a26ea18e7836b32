"""The manual: its code runs, its links lead somewhere, and its reference is complete."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jupytext
import keras
import matplotlib
import pytest

import kerasrl
from kerasrl.commands.settings import OWN_KEYS
from tests.toys import AGENTS, ROOT, reference

pytestmark = pytest.mark.tensorflow

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGES = ["kerasrl", "kerasrl.callbacks", "kerasrl.envs", "kerasrl.networks", "kerasrl.ops"]
FENCE = re.compile(r"^(?P<skip><!-- not run -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
LOG_KEYS = (ROOT / "docs" / "logs.md").read_text()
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
        has_own_keys = options.get("info_keys") or isinstance(options.get("validation_env"), dict)
        if type(agent).__module__.startswith("kerasrl.agents") and not (has_own_keys or agent.metrics):
            keys.update(history.history)
        return history

    def quick_evaluate(agent, env, episodes=10, **options):
        return evaluate(agent, env, episodes if isinstance(env, kerasrl.Dataset) else min(episodes, 2), **options)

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
@pytest.mark.slow
def test_a_pages_code_runs(page, logged):
    blocks, namespace = blocks_of(page), {"__name__": "__main__"}
    assert len(blocks) == page.read_text().count("```python"), "A block is indented or not closed."
    for block in blocks:
        code = compile(block.source, str(page), "exec")
        if block.runs:
            exec(code, namespace)
    assert {key for key in logged if f"`{key}`" not in LOG_KEYS} <= {"learning_rate", "overtime", "overtime_price"}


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


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_has_every_public_name(package):
    module = importlib.import_module(package)
    modules = {name for name in module.__all__ if inspect.ismodule(getattr(module, name))}
    assert {f"{package}.{name}" for name in modules} <= set(PACKAGES)
    assert {f"{package}.{name}" for name in set(module.__all__) - modules} - reference() == set()


def test_all_that_the_reference_lists_has_a_docstring():
    listed = {path: pkgutil.resolve_name(path) for path in reference()}
    described = [path for path, value in listed.items() if callable(value) or isinstance(value, property)]
    assert len(described) > 100 and [path for path in described if not listed[path].__doc__] == []


@pytest.mark.parametrize("cls", [kerasrl.OffPolicyAgent, kerasrl.OnPolicyAgent, kerasrl.ReplayBuffer])
def test_the_reference_has_every_method(cls):
    ours = {name for name, method in inspect.getmembers(cls, inspect.isroutine) if is_ours(name, method)}
    assert ours and ours - {path.rpartition(".")[2] for path in reference()} == set()


def is_ours(name, method):
    is_public = not (name.startswith("_") or PROTOCOL.fullmatch(name) or name == "from_config")
    return is_public and (getattr(method, "__module__", None) or "").startswith("kerasrl")


@pytest.mark.parametrize("cls", [*AGENTS, kerasrl.Agent, kerasrl.OffPolicyAgent, kerasrl.OnPolicyAgent])
def test_a_class_describes_each_of_its_arguments(cls):
    names = inspect.signature(cls.__init__).parameters.keys() - {"self", "kwargs", "unknown"}
    assert names - set(re.findall(r"^ +(\w+): ", cls.__doc__, re.MULTILINE)) == set()


def table_of_defaults():
    section = (ROOT / "docs" / "agents.md").read_text().partition("## Defaults")[2].partition("###")[0]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:2] == "| "]


@pytest.mark.parametrize("name", table_of_defaults()[0][1:])
def test_the_manual_has_the_true_defaults(name):
    header, *rows = table_of_defaults()
    stated, agent = {row[0]: row[header.index(name)] for row in rows}, getattr(kerasrl, name)()
    expected = {setting: ast.literal_eval(text) if text else None for setting, text in stated.items()}
    assert {setting: getattr(agent, setting, None) for setting in stated} == expected


def test_the_notebook_is_the_tutorial():
    page, notebook = (jupytext.read(ROOT / "docs" / f"tutorial.{suffix}").cells for suffix in ("md", "ipynb"))
    assert [(cell.cell_type, cell.source) for cell in notebook] == [(cell.cell_type, cell.source) for cell in page]


def test_the_manual_has_every_key_of_a_run():
    text = (ROOT / "docs" / "experiments.md").read_text()
    assert [key for key in OWN_KEYS if f"`{key}`" not in text] == []
