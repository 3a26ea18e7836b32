"""A team's file. Where an agent's has its replay, this has a group for each agent, with all of its `.weights.h5`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import h5py
import keras

from kerasrl.backend import private
from kerasrl.saving import container, state
from kerasrl.saving.checkpoint import Checkpoints, RunFiles, require_writable
from kerasrl.saving.replay_file import GROUP
from kerasrl.saving.state import Header, Stateful, Store


class SavedMember(NamedTuple):
    """An agent. `loading` holds its lock, and leaves it unbuilt if it was and the block fails."""

    model: keras.Model
    checkpoints: Checkpoints
    loading: Callable[[], contextlib.AbstractContextManager[None]]


class TeamCheckpoints(RunFiles):
    """Writes and reads one team's files."""

    def __init__(self, members: Mapping[str, SavedMember], clock: Stateful) -> None:
        super().__init__()
        self._members, self._clock = members, clock

    def save(self, model: keras.Model, path: str, overwrite: bool) -> None:
        require_writable(model, path, overwrite)
        container.write(model, path, self._write_members)

    def load_weights(self, path: str, training_state: bool) -> None:
        with container.opened(path, with_replay=True) as file:
            if "members" not in file.header or file.replay is None:
                raise ValueError(f"{path} holds one agent. Load it into a member: `team.agents[name].load_weights`.")
            if set(file.header["members"]) != set(self._members):
                raise ValueError(
                    f"{path} holds the agents {file.header['members']}, and this team has {list(self._members)}. "
                    "Give it the same members."
                )
            self._read_members(file.replay, path, training_state, warn=True)
            if training_state:
                self._restore(file.store, file.header)

    # Behind the hooks that Keras calls.

    def write_state(self, model: keras.Model, store: Store) -> None:
        header = {
            "class_name": type(model).__name__,
            "members": list(self._members),
            "weights": state.shapes(model),
            "state": self._clock.get_state(),
            "replay_asset": private.is_in_archive(store),
        }
        state.write_header(store, header | self.write_position(store))

    def read_state(self, model: keras.Model, store: Store) -> None:
        header = state.read_header(store)
        self._restore(store, header)
        container.expect_asset(model, store, header)

    def save_assets(self, folder: str) -> None:
        container.save_asset(folder, self._write_members)

    def load_assets(self, model: keras.Model, folder: str | None) -> None:
        container.load_asset(model, folder, lambda file: self._read_members(file, "the file", True, warn=False))

    def _restore(self, store: Store, header: Header) -> None:
        self._clock.set_state(header["state"])
        self.read_position(store, header)

    def _write_members(self, file: h5py.File) -> None:
        # By number, since a name may be any text.
        for number, name in enumerate(sorted(self._members)):
            member = self._members[name]
            member.checkpoints.save_into(member.model, file.create_group(f"{GROUP}/{number}"))

    def _read_members(self, file: h5py.File, path: str, training_state: bool, warn: bool) -> None:
        """All are checked before any is changed."""
        members = [self._members[name] for name in sorted(self._members)]
        with container.blame(path):
            groups = [container.read_group(file[f"{GROUP}/{i}"], path, training_state) for i in range(len(members))]
        with contextlib.ExitStack() as stack:
            for member, group in zip(members, groups):
                stack.enter_context(member.loading())
                member.checkpoints.check(member.model, group, training_state)
            for member, group in zip(members, groups):
                member.checkpoints.load(member.model, group, training_state, warn)
