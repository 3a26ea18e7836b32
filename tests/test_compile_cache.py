import os
import subprocess
import sys
from pathlib import Path

import pytest

from kerasrl._compile_cache import sharing_compiled_programs

SCRIPT = """if True:
    import sys, keras, kerasrl
    for _ in range(int(sys.argv[1])):
        keras.layers.Dense(1)
    agent = kerasrl.A2C(hidden_units=[], seed=int(sys.argv[2]))
    agent.compile()
    agent.fit("CartPole-v1", 40, verbose=0)
    print([weight.tolist() for weight in agent.get_weights()])
"""


def test_a_cache_of_the_users_stays(monkeypatch):
    own = {"TF_XLA_FLAGS": "--tf_xla_persistent_cache_directory=mine", "JAX_COMPILATION_CACHE_DIR": "mine"}
    monkeypatch.setattr(os, "environ", own)
    with sharing_compiled_programs() as variables:
        assert variables == own


@pytest.mark.long
def test_a_second_process_compiles_nothing_and_learns_as_it_would_alone(tmp_path, monkeypatch):
    def run(layers, seed, variables):
        return subprocess.check_output([sys.executable, "-c", SCRIPT, str(layers), str(seed)], env=variables)

    (parent := tmp_path / "with a space").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(parent))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    with sharing_compiled_programs() as variables:
        folder = Path(variables["JAX_COMPILATION_CACHE_DIR"])
        run(0, 0, variables)
        files = set(folder.iterdir())
        assert run(3, 1, variables) == run(0, 1, None)
        assert set(folder.iterdir()) == files != set()
    assert not folder.exists()
