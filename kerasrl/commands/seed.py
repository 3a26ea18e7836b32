"""Trains one seed, in a process of its own: `python -m kerasrl.commands.seed FOLDER VERBOSE`."""

import _thread
import importlib.metadata
import json
import math
import os
import platform
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import keras

from kerasrl.callbacks import StopAt
from kerasrl.commands import names
from kerasrl.commands.folder import SeedFolder, append_row, read_json, write_table, write_text
from kerasrl.commands.settings import Run
from kerasrl.fitting import backup
from kerasrl.saving.checkpoint import load_agent

# The final episodes start from here. Validation draws its seed from the agent's.
SCORING_SEED = 10_000
_MONITOR = "val_episode_return"
_PACKAGES = ("kerasrl", "keras", "tensorflow", "jax", "gymnasium", "numpy")


class Log(keras.callbacks.Callback):
    """Keeps log.csv, with one row for each epoch however often the run was killed, and the time that it trained.

    That time, `seconds`, includes compiling, and leaves out validation and checkpoints.
    """

    def __init__(self, folder: SeedFolder) -> None:
        super().__init__()
        self._folder, self._rows = folder, folder.read_log()
        self._since, self._before = time.perf_counter(), 0.0
        self._paused = False
        # Those of the file, once this has written it.
        self._columns: dict[str, None] = {}

    def seconds(self) -> float:
        return self._before + (0.0 if self._paused else time.perf_counter() - self._since)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        # A kill between the log and the backup leaves a row too many.
        while self._rows and self._rows[-1]["epoch"] > epoch:
            self._rows.pop()
            self._columns = {}
        self._before = self._rows[-1]["seconds"] if self._rows else 0.0
        if self._paused:
            self._since, self._paused = time.perf_counter(), False

    def on_test_begin(self, logs: object = None) -> None:
        self._before, self._paused = self.seconds(), True

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        figures = dict(logs or {})
        if "seconds" in figures:
            name = "logged_seconds"
            while name in figures:
                name = f"logged_{name}"
            figures[name] = figures.pop("seconds")
        self._rows.append(row := {"epoch": epoch + 1, "seconds": round(self.seconds(), 3), **figures})
        if row.keys() <= self._columns.keys():
            append_row(self._folder.log, [row.get(key, math.nan) for key in self._columns])
        else:
            write_table(self._folder.log, self._rows)
            self._columns = dict.fromkeys(key for each in self._rows for key in each)


def train(folder: SeedFolder, verbose: int | str) -> None:
    settings = read_json(folder.settings)
    seed, run = settings.pop("seed"), Run(**settings)
    env, validation_env = run.environments()
    folder.require_resumable()
    if not folder.last.exists():
        write_versions(folder)
        keras.utils.set_random_seed(seed)
        log, agent = Log(folder), run.make_agent(seed)
        best = str(folder.best).replace("{", "{{").replace("}", "}}")
        # A kill before the first backup may have left one.
        scores = [each.get("best") for each in backup.saved_progress(folder.best).get("monitors", {}).values()]
        to_beat = next((score for score in scores if score is not None), None)
        callbacks = [
            log,
            keras.callbacks.ModelCheckpoint(best, _MONITOR, save_best_only=True, initial_value_threshold=to_beat),
            keras.callbacks.BackupAndRestore(str(folder.backup), delete_checkpoint=False),
        ]
        if any(isinstance(value, dict) and value.get("use_ema") for value in run.arguments.values()):
            callbacks.insert(0, keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
        if run.stop_at is not None:
            callbacks.append(StopAt(_MONITOR, run.stop_at))
        agent.fit(
            env,
            **run.budget(agent.rollout_steps),
            num_envs=run.num_envs,
            workers=run.workers,
            max_episode_steps=run.max_episode_steps,
            validation_env=validation_env,
            validation_episodes=run.validation_episodes,
            info_keys=run.info_keys,
            callbacks=callbacks,
            verbose=verbose,
        )
        agent.save(folder.last)
        del agent, callbacks, log
    _finish(folder, run, seed, validation_env)


def _finish(folder: SeedFolder, run: Run, seed: int, env: object) -> None:
    last_row, cls = folder.read_log()[-1], names.agent_class(run.agent)
    result = {"seed": seed, "steps": int(last_row["steps"]), "seconds": last_row["seconds"]}
    for name, path in (("last", folder.last), ("best", folder.best)):
        agent = load_agent(path, {cls.__name__: cls}, compile=False)
        logs = agent.evaluate(env, run.episodes, max_episode_steps=run.max_episode_steps, seed=SCORING_SEED, verbose=0)
        result[name] = logs["episode_return"]
    agent.export(folder.export)
    backup.remove(folder.backup)
    write_text(folder.result, json.dumps(result, indent=2) + "\n")


def write_versions(folder: SeedFolder) -> None:
    """A list, which grows if the run goes on with other versions."""
    installed = {
        package.name: package.version for name in _PACKAGES for package in importlib.metadata.distributions(name=name)
    }
    versions = {"python": platform.python_version(), **installed, "backend": keras.backend.backend()}
    earlier = read_json(folder.versions) if folder.versions.exists() and folder.has_work() else []
    if earlier[-1:] != [versions]:
        write_text(folder.versions, json.dumps([*earlier, versions], indent=2) + "\n")


def _end_with_parent() -> None:
    """The parent holds this process's input open. A seed that outlived it would race with the one that resumes.

    It writes a byte to pass on an interrupt.
    """
    while os.read(sys.stdin.fileno(), 1):
        _thread.interrupt_main()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        train(SeedFolder(Path(sys.argv[1])), "auto" if sys.argv[2] == "auto" else int(sys.argv[2]))
    except KeyboardInterrupt:
        sys.exit(130)
