"""The parts have real types, so that mypy finds a mistyped attribute of any of them."""

import subprocess
import sys

import pytest

from tests.toys import ROOT

PARTS = ["clock", "policy", "learner", "memory", "scaling", "masking", "learner.compiler", "policy.spec"]


@pytest.mark.tensorflow
def test_mypy_finds_a_mistyped_attribute_of_each_part(tmp_path):
    lines = ["from kerasrl.fitting.parts import Parts", "def use(parts: Parts) -> None:"]
    (tmp_path / "slip.py").write_text("\n".join(lines + [f"    parts.{part}.mistyped" for part in PARTS]))
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--cache-dir", tmp_path, tmp_path / "slip.py"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert found.count('has no attribute "mistyped"') == len(PARTS), found
