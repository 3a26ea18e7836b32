"""Makes stock `BackupAndRestore` and `ModelCheckpoint` survive a kill at any moment, and write to URLs."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras.callbacks import BackupAndRestore, Callback, EarlyStopping, ModelCheckpoint

from kerasrl.backend import private
from kerasrl.fitting import monitors
from kerasrl.saving import checkpoint, files
from kerasrl.saving.checkpoint import RunFiles, SavedPosition

SAVERS = (BackupAndRestore, ModelCheckpoint)


class Position:
    """Where a call of `fit` stands. Checkpoints hold it, so that no second file has to agree with them."""

    def __init__(self, callbacks: Sequence[Callback], task: str) -> None:
        self.epoch = self.spent = 0
        self.seconds = 0.0
        self._callbacks, self._task = callbacks, task
        self._backs_up = any(isinstance(callback, BackupAndRestore) for callback in callbacks)

    def describe(self) -> SavedPosition:
        """With the best weights of each `EarlyStopping` if a restart will need them."""
        watchers = monitors.by_key(self._callbacks).items() if self._backs_up else ()
        best = {k: c.best_weights for k, c in watchers if isinstance(c, EarlyStopping) and c.best_weights}
        progress = {"epoch": self.epoch, "spent": self.spent, "monitors": monitors.remember(self._callbacks)}
        return SavedPosition(
            progress | {"task": self._task} | ({"seconds": self.seconds} if self.seconds else {}), best
        )

    def resume(self, position: SavedPosition, locate: Callable[[str], str]) -> None:
        saved, best_weights = position
        if (task := saved.get("task", "fit")) != self._task:
            raise ValueError(f"This backup is from `{task}`, not `{self._task}`. Give each a `backup_dir` of its own.")
        self.epoch, self.spent, self.seconds = saved["epoch"], saved["spent"], saved.get("seconds", 0.0)
        monitors.recall(self._callbacks, saved["monitors"])
        for key, callback in monitors.by_key(self._callbacks).items():
            if key in best_weights:
                callback.best_weights = best_weights[key]
            if isinstance(callback, ModelCheckpoint):
                _defend_best_file(callback, key, locate(callback.filepath))


@contextlib.contextmanager
def prepared(checkpoints: RunFiles, callbacks: list[Callback]) -> Iterator[list[Callback]]:
    """The callbacks to run, with any backup last, so that it holds what the others made of its epoch."""
    backups = [callback for callback in callbacks if isinstance(callback, BackupAndRestore)]
    others = [callback for callback in callbacks if not isinstance(callback, BackupAndRestore)]
    with contextlib.ExitStack() as stack:
        for callback in others:
            if isinstance(callback, ModelCheckpoint):
                if not callback.filepath.endswith((".keras", ".weights.h5")):
                    raise ValueError(
                        f"Expected a checkpoint named *.keras or *.weights.h5. Received: {callback.filepath}."
                    )
                files.require_usable(_without_placeholders(callback.filepath))
                if files.is_url(callback.filepath):
                    stack.callback(setattr, callback, "filepath", callback.filepath)
                    callback.filepath = _stand_in(checkpoints, callback.filepath, stack)
        for backup in backups:
            files.require_usable(_backup_file(backup))
            for callback in others:
                if isinstance(callback, ModelCheckpoint) and _is_same(callback.filepath, _backup_file(backup)):
                    raise ValueError(f"{callback.filepath} is the backup's own file. Give the checkpoint another name.")
        backups = [_RemoteBackup(checkpoints, b, stack) if files.is_url(b.backup_dir) else b for b in backups]
        for backup in backups:
            # It is written in place, so a kill can leave it torn, and the checkpoint knows the epoch anyway.
            for name in (private.BACKUP_EPOCH, private.BACKUP_EPOCH + ".bkp"):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(os.path.join(backup.backup_dir, name))
        yield others + backups


def end(backup: BackupAndRestore, logs: dict[str, float]) -> None:
    """`on_train_end`, where Keras would remove the whole folder, with whatever else is in it."""
    if isinstance(backup, _RemoteBackup) or not backup.delete_checkpoint:
        backup.on_train_end(logs)
        return
    backup.delete_checkpoint = False
    try:
        backup.on_train_end(logs)
    finally:
        backup.delete_checkpoint = True
    remove(backup.backup_dir)


def remove(folder: str | os.PathLike[str]) -> None:
    """The files of a local backup, and its folder if that is then empty."""
    for name in (private.BACKUP_EPOCH, private.BACKUP_WEIGHTS):
        for ending in (".bkp", ""):
            files.remove(os.path.join(folder, name + ending))
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def saved_progress(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Where `fit` stood when it wrote this checkpoint. It is empty if there is none."""
    return (checkpoint.read_header(str(path)).get("position") or {}) if files.exists(str(path)) else {}


def _is_same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _backup_file(backup: BackupAndRestore) -> str:
    return f"{str(backup.backup_dir).rstrip('/')}/{private.BACKUP_WEIGHTS}"


def _without_placeholders(filepath: str) -> str:
    """A path to try in place of one such as "runs/{epoch}/a.keras": a file in the last folder that is known."""
    known, placeholder, _ = filepath.partition("{")
    return f"{known}0.keras" if placeholder else filepath


def _stand_in(checkpoints: RunFiles, url: str, stack: contextlib.ExitStack) -> str:
    """A local path for Keras to make folders at. What the agent saves there goes to the URL."""
    scheme, rest = url.split("://", 1)
    root = stack.enter_context(tempfile.TemporaryDirectory()) + "/"
    checkpoints.stand_ins[root] = f"{scheme}://"
    stack.callback(checkpoints.stand_ins.pop, root)
    return root + rest


class _RemoteBackup(BackupAndRestore):
    """Stands in for a `BackupAndRestore` on a URL, which Keras can reach only through TensorFlow's plug-ins."""

    def __init__(self, checkpoints: RunFiles, original: BackupAndRestore, stack: contextlib.ExitStack) -> None:
        self._url = _backup_file(original)
        folder = _stand_in(checkpoints, str(original.backup_dir), stack)
        super().__init__(folder, original.save_freq, delete_checkpoint=original.delete_checkpoint)

    def on_train_begin(self, logs: object = None) -> None:
        if files.exists(self._url):
            self.model.load_weights(self._url)

    def on_train_end(self, logs: object = None) -> None:
        if self.delete_checkpoint:
            files.remove(self._url)


def _defend_best_file(callback: ModelCheckpoint, key: str, path: str) -> None:
    """A kill between the best file and the backup leaves the file with a better score than the backup knows."""
    best = saved_progress(path).get("monitors", {}).get(key, {}).get("best")
    if best is not None and callback.monitor_op(best, callback.best):
        callback.best = best
