"""The built-in algorithms stand on public, documented names alone, as a user's must."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import kerasrl
from tests.toys import AGENTS, Steady, fit, reference, small

ALGORITHMS = [f"kerasrl.agents.{name}" for name in ("ppo", "a2c", "impala", "dqn", "ddpg", "td3", "sac", "iql")]
ALGORITHMS += ["kerasrl.compat._learners"]
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def tree_of(module):
    return ast.parse(Path(module.__file__).read_text())


def classes_in(module):
    return {node.name: node for node in tree_of(module).body if isinstance(node, ast.ClassDef)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_by(definition):
    """A class's methods and attributes, and what it assigns to `self`."""
    names = {node.name for node in definition.body if isinstance(node, FUNCTIONS)}
    for statement in (node for node in definition.body if not isinstance(node, FUNCTIONS)):
        names |= {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    stored = (n for n in ast.walk(definition) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return names | {node.attr for node in stored if ast.unparse(node.value) == "self"}


def used_by(definition):
    attributes = (node for node in ast.walk(definition) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if ast.unparse(node.value) in ("self", "super()")}


def inherited(cls, package=""):
    """The names that the bases of a class define, of those bases that are in `package`."""
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith(package)]
    ours = [base for base in bases if base.__module__.startswith("kerasrl")]
    definitions = [classes_in(inspect.getmodule(base))[base.__name__] for base in ours]
    return set().union(*map(vars, bases), *map(defined_by, definitions))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_touches_only_private_names_of_its_own(name):
    module = importlib.import_module(name)
    classes, nodes = classes_in(module), list(ast.walk(tree_of(module)))
    assert classes
    touched = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    # As in `getattr(self, "_clock")`.
    touched |= {node.value for node in nodes if isinstance(node, ast.Constant) and str(node.value).isidentifier()}
    own = set().union(*map(defined_by, classes.values()))
    assert set(filter(is_private, map(str, touched - own))) == set()
    for cls, definition in classes.items():
        assert set(filter(is_private, defined_by(definition) & inherited(getattr(module, cls)))) == set()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_what_an_algorithm_takes_from_its_bases_is_in_the_reference(name):
    module = importlib.import_module(name)
    documented = {path.rpartition(".")[2] for path in reference()}
    # The arguments and attributes in the classes' docstrings.
    for cls in (kerasrl.Agent, kerasrl.OffPolicyAgent, kerasrl.OnPolicyAgent, kerasrl.IQL, *AGENTS):
        documented |= set(re.findall(r"^ +(\w+)(?: \(.*\))?: ", cls.__doc__, re.MULTILINE))
    taken = set()
    for cls, definition in classes_in(module).items():
        taken |= (used_by(definition) | defined_by(definition)) & inherited(getattr(module, cls), "kerasrl")
    assert taken
    assert {name for name in taken if not name.startswith("_")} - documented == set()


@pytest.mark.tensorflow
def test_the_way_from_fit_to_train_step_is_short():
    root, depths = str(Path(kerasrl.__file__).parent), []

    class Counting(kerasrl.PPO):
        def train_step(self, data):
            depths.append(sum(frame.filename.startswith(root) for frame in inspect.stack(0)))
            return super().train_step(data)

    fit(small(Counting, compile_with={"run_eagerly": True}), Steady, 16, epochs=1)
    assert max(depths) <= 12
