"""One candidate's training, which goes on in turns. Its folder is all that workers and the search share."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kerasrl.agents.agent import Agent
from kerasrl.saving import files
from kerasrl.saving.checkpoint import load_agent
from kerasrl.searching.candidates import Candidate
from kerasrl.searching.fixed import FixedArguments

# A score that has risen since this share of the steps is taken to rise as much again.
_RECENT = 0.7


@dataclass
class Check:
    """One validation. `file` has its weights, if they were the best so far."""

    steps: int
    returns: list[float]
    file: str | None = None

    def score(self, episodes: int) -> float:
        first = self.returns[:episodes]
        return sum(first) / len(first)


@dataclass
class Record:
    """What a trial has done. Workers write it after each validation, so it outlasts them."""

    steps: int = 0
    seconds: float = 0.0
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why the last validation gave no score.
    refusal: str | None = None

    def best(self, episodes: int) -> Check | None:
        """By the first so many episodes, which all validations have played. Of equals, the latest."""
        kept = [check for check in reversed(self.checks) if check.file]
        return max(kept, key=lambda each: each.score(episodes), default=None)

    def score(self, episodes: int) -> float:
        return -math.inf if (best := self.best(episodes)) is None else best.score(episodes)

    def promise(self, episodes: int) -> float:
        earlier = [check.score(episodes) for check in self.checks if check.steps <= _RECENT * self.steps]
        score = self.score(episodes)
        return score + max(score - max(earlier), 0) if earlier else score


@dataclass
class Trial:
    candidate: Candidate
    seed: int
    folder: Path
    turns: int = 0
    error: str | None = None
    record: Record = field(default_factory=Record)

    def read(self) -> None:
        if (path := self.folder / "record.json").exists():
            values = json.loads(path.read_text("utf-8"))
            self.record = Record(**values | {"checks": [Check(**check) for check in values["checks"]]})

    def write(self) -> None:
        with files.writing(str(self.folder / "record.json")) as staged:
            staged.write_text(json.dumps(asdict(self.record)), "utf-8")

    def load(self, file: str, fixed: FixedArguments) -> Agent:
        # The file is this search's own, and may hold the user's `Lambda` layers.
        agent: Agent = load_agent(self.folder / file, fixed.custom_objects, safe_mode=False)
        return agent
