"""The files of one seed."""

import csv
import io
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kerasrl.backend import private
from kerasrl.fitting.backup import saved_progress
from kerasrl.saving import files

# A spreadsheet would run a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class SeedFolder:
    """The log grows, and other files are replaced whole. `result` comes last, and marks the seed as finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings, self.versions = path / "settings.json", path / "versions.json"
        self.log, self.result = path / "log.csv", path / "result.json"
        self.best, self.last = path / "best.keras", path / "last.keras"
        self.export, self.backup = path / "policy", path / "backup"
        self.search = path / "search.txt"

    def has_work(self) -> bool:
        """Whether it holds more than a run that failed before its first epoch leaves."""
        found = [
            path
            for path in self.path.rglob("*")
            if path.is_file() and ".partial" not in str(path.relative_to(self.path))
        ]
        return bool(set(found) - {self.settings, self.versions})

    def backed_up_epoch(self) -> int:
        return int(saved_progress(self.backup / private.BACKUP_WEIGHTS).get("epoch", 0))

    def require_resumable(self) -> None:
        """A kill leaves the log and the best agent at most one epoch ahead of the backup."""
        if self.last.exists():
            return
        reached = max(len(self.read_log()), saved_progress(self.best).get("epoch", 0))
        if reached > (backed_up := self.backed_up_epoch()) + 1:
            raise ValueError(
                f"{self.path} has trained for {reached} epochs, but its backup holds {backed_up}, so going on would "
                f"overwrite its log and its best agent. Nothing was changed. Put back {self.backup}, or pass another "
                "`--out`."
            )

    def read_log(self) -> list[dict[str, float]]:
        if not self.log.exists():
            return []
        # A full disk may have torn the last row.
        text = self.log.read_text("utf-8-sig").rpartition("\n")[0]
        rows = list(csv.DictReader(io.StringIO(text)))
        try:
            return [{key.removeprefix("'"): float(cell or math.nan) for key, cell in row.items()} for row in rows]
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{self.log} was changed since it was written ({error}). Restore it.") from error


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def write_text(path: Path, text: str) -> None:
    with files.writing(str(path), make_parents=True) as staged:
        staged.write_text(text, "utf-8", newline="")


def write_table(path: Path, rows: Iterable[Mapping[str, float]]) -> None:
    rows, text = list(rows), io.StringIO()
    keys = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text)
    writer.writerow(f"'{key}" if key.startswith((*_FORMULA_STARTS, "'")) else key for key in keys)
    writer.writerows([_cell(row.get(key, math.nan)) for key in keys] for row in rows)
    write_text(path, text.getvalue())


def append_row(path: Path, values: Iterable[float]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(map(_cell, values))
        file.flush()
        os.fsync(file.fileno())


def _cell(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.12g}"
