"""The methods by which an agent or a team is saved and loaded, and an agent exported."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import keras

from kerasrl import _checks
from kerasrl.backend import private
from kerasrl.backend.private_stores import group_of
from kerasrl.fitting.parts import Parts
from kerasrl.learning.exclusions import DecayExclusions
from kerasrl.learning.learner import Learner
from kerasrl.networks.given import GivenNetworks, Readings
from kerasrl.networks.layers import all_layers
from kerasrl.saving import checkpoint, container, files, hub, replay_file, state
from kerasrl.saving.checkpoint import AGENT_IN_FOLDER, RunFiles, require_writable
from kerasrl.saving.container import File, WriteData
from kerasrl.saving.export import Served, check_outputs, export
from kerasrl.saving.state import Freezing, Header, Store
from kerasrl.spaces.config import from_config
from kerasrl.spaces.spec import Spec

_AS_IT_WAS = (
    "Compile the agent as it was, with the same kind of learning rate, or call "
    "`agent.load_weights(path, training_state=False)` to load the weights alone."
)


class SaveableModel(keras.Model):
    """What an agent and a team share. A file has Keras's part, and *data* beside it: a replay, or a team's agents."""

    _checkpoints: RunFiles
    # Keras would trace `call` on inputs of no shape whenever a model that holds this one is exported.
    _default_save_signature = None

    def save(
        self,
        filepath: str | os.PathLike[str],
        overwrite: bool = True,
        *,
        include_data: bool | None = None,
        private: bool | None = None,
    ) -> None:
        """Writes all that training needs, for `kerasrl.load_agent`.

        Args:
            filepath: A `.keras` file, as a path or a URL. With no suffix it is a folder: what `export` writes, and the
                agent in `assets.extra`. "hf://user/name" is a repository on the Hugging Face Hub.
            include_data: Whether the replay and the demonstrations go in. By default a file has them, unless the
                replay has `persist=False`. A folder or an upload to the hub does not.
            private: A new repository is private unless this is False. One that exists must be as you say.
        """
        path = self._checkpoints.locate(filepath)
        include_data = _includes_data(path, include_data, is_file=path.endswith(".keras"))
        write = functools.partial(self._write, overwrite=overwrite, include_data=include_data)
        if repository := hub.repository_of(path):
            check = functools.partial(require_writable, self, path, overwrite)
            facts = {**self._facts(), "Steps": f"{self.steps:,}"}
            hub.upload(repository, write, check, facts, _checks.optional(_checks.flag)("private", private))
        elif private is not None:
            raise ValueError(f'`private` applies to a repository, as in "hf://user/name". Received: {path}.')
        elif path.endswith(".keras"):
            write(path)
        elif os.path.splitext(path)[1]:
            raise ValueError(
                f"Expected a path that ends in .keras. Received: {path}. Use `save_weights` for a .weights.h5 "
                "file, and `export` for serving."
            )
        else:
            with self._locked():
                require_writable(self, path, overwrite)
                with files.writing(path, make_parents=True) as folder:
                    self._write_policy(folder)
                    (folder / AGENT_IN_FOLDER).parent.mkdir()
                    write(str(folder / AGENT_IN_FOLDER))

    def save_weights(
        self, filepath: str | os.PathLike[str], overwrite: bool = True, *, include_data: bool | None = None
    ) -> None:
        """Writes a `.weights.h5` file, which holds what `save` does but for the config."""
        path = self._checkpoints.locate(filepath)
        if not path.endswith(".weights.h5"):
            raise ValueError(f"Expected a path that ends in .weights.h5. Received: {path}.")
        self._write(path, overwrite, _includes_data(path, include_data, is_file=True))

    def load_weights(self, filepath: str | os.PathLike[str], training_state: bool = True) -> None:
        """Reads what `save` or `save_weights` wrote, and builds and compiles if need be. A failure changes nothing.

        Args:
            filepath: A path or a URL.
            training_state: False reads the weights alone, and leaves optimizers, counters and replay.
        """
        training_state = _checks.flag("training_state", training_state)
        with checkpoint.opened(str(filepath), with_data=training_state or self._has_weights_in_data()) as file:
            # A backup goes on with its run, in which a callback may have frozen or thawed layers.
            resumes = os.path.basename(filepath) == private.BACKUP_WEIGHTS and bool(file.header.get("position"))
            self._load(file, training_state, keeps_freezing=not resumes)

    def _write(self, path: str, overwrite: bool, include_data: bool | None) -> None:
        with self._locked():
            require_writable(self, path, overwrite)
            container.write(self, path, include_data, self._data_writer(include_data))

    # What an agent and a team each fill in.

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other threads out. It refuses a model that is not built."""
        raise NotImplementedError

    def _facts(self) -> dict[str, object]:
        """For a model card."""
        raise NotImplementedError

    def _write_policy(self, folder: Path) -> None:
        raise NotImplementedError

    def _write_state(self, store: Store, include_data: bool | None) -> Header:
        raise NotImplementedError

    def _data_writer(self, include_data: bool | None) -> WriteData | None:
        raise NotImplementedError

    def _with_saved_settings(self, header: Header, training_state: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _has_weights_in_data(self) -> bool:
        return False

    def _load(self, file: File, training_state: bool, keeps_freezing: bool) -> None:
        raise NotImplementedError

    def _read_state(self, store: Store, header: Header) -> None:
        """While Keras loads the model, and before it comes to the layers."""
        raise NotImplementedError

    def _read_data(self, group: h5py.Group) -> None:
        """Likewise."""
        raise NotImplementedError

    # What Keras calls.

    def save_own_variables(self, store: Store) -> None:
        super().save_own_variables(store)
        include_data = container.includes_data(store)
        write_data = self._data_writer(include_data)
        header = {"class_name": type(self).__name__, "weights": state.shapes(self), "replay_asset": bool(write_data)}
        header |= self._write_state(store, include_data) | self._checkpoints.write_position(store)
        state.write_header(store, header)
        container.save_data(self, store, write_data)

    def save_assets(self, folder: str) -> None:
        container.save_asset(self, folder)

    def load_own_variables(self, store: Store) -> None:
        header = state.read_header(store)
        with self._with_saved_settings(header, training_state=not container.is_loading_weights(store)):
            super().load_own_variables({key: store[key] for key in store.keys() if key.isdigit()})  # noqa: SIM118
        if not container.is_loading_weights(store):
            self._read_state(store, header)
            self._checkpoints.read_position(store, header)
            container.load_data(self, store, header, self._read_data)

    def load_assets(self, folder: str | None) -> None:
        container.load_asset(self, folder, self._read_data)


class Saveable(SaveableModel):
    """An agent's side of `SaveableModel`. `Agent` makes the parts that it saves."""

    _parts: Parts | None
    _learner: Learner
    _given: GivenNetworks

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        *,
        outputs: Sequence[str] = ("action",),
        explore: float | None = None,
    ) -> None:
        """Writes the policy alone: raw observations in, actions for the environment out.

        Args:
            filepath: A path or a URL.
            format: "tf_saved_model", "litert" or "onnx". Each needs only its own runtime.
            outputs: Any of "action", "value" and "probabilities", as `act`, `value` and `action_probabilities` give.
            explore: The share of choices to make at random, or for a Box the deviation of noise, as a share of its
                width. It adds the output "propensity". Log that, so that the next logs can be judged.
        """
        parts, outputs = self._built_parts(), check_outputs(outputs)
        if explore is not None and parts.states.has_previous:
            raise ValueError("`explore` would hide the action that was taken from a policy that takes `previous`.")
        queries = {name: self._query(name) for name in outputs if name != "action"}
        served = Served(self._predictor.serve, self._predictor.answer, "action" in outputs, queries)
        with self._compiler.lock:
            export(self, str(filepath), format, parts.policy.spec, parts.masking, served, explore)

    def _contents(self) -> state.Contents:
        parts = self._built_parts()
        exclusions = DecayExclusions(self._learner.current_optimizers, lambda: self.weights)
        training: list[state.Stateful] = [self._clock, parts.memory, self._assignments, exclusions]
        weights: list[state.Stateful] = [parts.masking, self._learner.targets]
        readings = self._given.readings()
        return state.Contents(self._spec, readings, self._learner, parts.past, parts.regularizer, training, weights)

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        self._built_parts()
        return self._compiler.lock

    def _facts(self) -> dict[str, object]:
        return {"Agent": type(self).__name__, "Observations": self.observation_space, "Actions": self.action_space}

    def _write_policy(self, folder: Path) -> None:
        self.export(folder)

    def _keeps_data(self, include_data: bool | None) -> bool:
        replay = self._replay()
        return (replay is None or replay.persist) if include_data is None else include_data

    def _write_state(self, store: Store, include_data: bool | None) -> Header:
        if self._parts is None:
            return {"spaces": None}
        header = checkpoint.write_state(self, self._contents(), store, self._keeps_data(include_data))
        return {**header, "shaping": self._shaping()}

    def _data_writer(self, include_data: bool | None) -> WriteData | None:
        if (replay := self._replay()) is None or not replay.storage or not self._keeps_data(include_data):
            return None
        return functools.partial(replay_file.write_replay, replay)

    def _load(self, file: File, training_state: bool, keeps_freezing: bool) -> None:
        with self._loading(file, training_state, keeps_freezing):
            self._load_replay(file)

    @contextlib.contextmanager
    def _loading(self, file: File, training_state: bool, keeps_freezing: bool) -> Iterator[None]:
        """Checks the file, and loads all but the replay. It undoes that if it or the block fails."""
        with (
            self._compiler.lock,
            self._unbuilt_on_failure(),
            self._given.kept_on_failure(self._compiler.forget),
            self._with_saved_settings(file.header, training_state),
            self._normalizers_kept_on_failure(),
        ):
            header = file.header
            as_before = state.remember_freezing(list(all_layers(self)) if keeps_freezing else [])
            self._require_fit(file, training_state)
            contents = self._contents()
            with (
                self._with_saved_optimizers(header, training_state),
                checkpoint.kept_on_failure(self, contents),
                self._settings_kept_on_failure(),
            ):
                if training_state:
                    # The optimizers' state is for the weights that the saved agent trained.
                    self._freeze_as_saved(header, _AS_IT_WAS)
                    if not self.compiled and header["optimizers"]:
                        checkpoint.compile_as_saved(self, header)
                file.load_weights(self)
                if training_state:
                    checkpoint.read_state(self, contents, file.store, header)
                    self._checkpoints.read_position(file.store, header)
                    as_before()
                    self._learner.current_optimizers()
                state.restore_parts(contents.of_weights, header)
                yield

    def _load_replay(self, file: File) -> None:
        """Last, since it cannot be undone. `_loading` has verified it."""
        if file.data is not None:
            replay_file.read_replay(self._replay(), file.data)

    @contextlib.contextmanager
    def _settings_kept_on_failure(self) -> Iterator[None]:
        """Undoes what a file assigned, and its call of `compile`."""
        owners = [self] if self.compiled else [self, self._learner, self._compiler]
        before, names = [dict(vars(owner)) for owner in owners], set(self._assignments.names)
        try:
            yield
        except BaseException:
            for owner, values in zip(owners, before):
                for name in vars(owner).keys() - values.keys():
                    del vars(owner)[name]
                vars(owner).update(values)
            self._assignments.names = names
            self._compiler.forget()
            raise

    def _require_fit(self, file: File, training_state: bool) -> None:
        """Builds the agent, and refuses a file that does not fit it."""
        header = file.header
        if "members" in header:
            raise ValueError(f"{file.path} holds a team. Open it with `kerasrl.load_agent`, and take `team.agents`.")
        if header["spaces"] is None:
            raise ValueError(f"{file.path} holds an agent that was not built, and so has no weights.")
        if training_state and header["class_name"] not in (base.__name__ for base in type(self).__mro__):
            raise ValueError(
                f"{file.path} holds a {header['class_name']}, and this agent is a {type(self).__name__}. "
                "Pass `training_state=False` to load the weights alone."
            )
        self._adopt_normalizers(*state.normalizers(header, file.store))
        if self._parts is not None:
            state.require_same_twins(self, self._given.readings(), header)
            state.require_same_weights(self, header)
        self._build_for_file(_spec_of(header), f"the agent in {file.path}", header["readings"])
        state.require_same_weights(self, header)
        if file.data is not None:
            replay_file.verify_replay(self._replay(), file.data)

    def _build_for_file(self, spec: Spec, source: str, readings: Readings) -> None:
        if self._parts is None:
            self._given.saved = readings
        self._build_for(spec, source)
        if self._given.adopt(readings, can_recode=not self._factory.has_coded_inputs):
            self._compiler.forget()

    def _freeze_as_saved(self, header: Header, fix: str) -> None:
        if header["trainable"] is not None:
            Freezing(*header["trainable"]).apply(self)
        state.require_same_optimizers(self._learner.current_optimizers(), header, fix)

    def _read_state(self, store: Store, header: Header) -> None:
        if header["spaces"] is None:
            return
        self._adopt_normalizers(*state.normalizers(header, group_of(store)))
        is_users = not container.is_loading_model(store)
        as_before = state.remember_freezing(list(all_layers(self)) if is_users else [])
        self._build_for_file(_spec_of(header), "the file", header["readings"])
        fix = _AS_IT_WAS if is_users else "Open it with `compile=False`, and then compile the agent yourself."
        with self._with_saved_optimizers(header, training_state=True):
            self._freeze_as_saved(header, fix)
        contents = self._contents()
        checkpoint.read_state(self, contents, store, header)
        as_before()
        container.after_loading(self, functools.partial(state.restore_parts, contents.of_weights, header))

    def _read_data(self, group: h5py.Group) -> None:
        replay_file.verify_replay(self._replay(), group)
        replay_file.read_replay(self._replay(), group)


def _includes_data(path: str, include_data: bool | None, is_file: bool) -> bool | None:
    """None leaves it to each agent's replay."""
    if include_data is not None:
        return _checks.flag("include_data", include_data)
    return None if is_file and not hub.is_on_hub(path) else False


def _spec_of(header: Header) -> Spec:
    return Spec(*map(from_config, header["spaces"]))
