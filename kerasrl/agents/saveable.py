"""The methods by which an agent is saved, loaded and exported."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence

import keras

from kerasrl import _checks
from kerasrl.envs.interface import Interface
from kerasrl.learning.exclusions import DecayExclusions
from kerasrl.networks.given import Readings
from kerasrl.saving import container, hub, state
from kerasrl.saving.checkpoint import Checkpoints, SavingHooks, require_writable
from kerasrl.saving.export import Served, check_outputs, export


class Saveable(keras.Model):
    def save(self, filepath: str | os.PathLike[str], overwrite: bool = True) -> None:
        """Writes a `.keras` file with all that training needs. A path with no suffix is exported instead.

        Args:
            filepath: A path or a URL. "hf://user/name" is a repository on the Hugging Face Hub, with a model card.
        """
        path = self._checkpoints.locate(filepath)
        if repository := hub.repository_of(path):
            facts = {"Agent": type(self).__name__, "Steps": f"{self.steps:,}"}
            facts |= {"Observations": self.observation_space, "Actions": self.action_space}
            hub.upload(repository, self.save, facts, overwrite)
        elif path.endswith(".keras"):
            self._write(path, overwrite)
        elif os.path.splitext(path)[1]:
            raise ValueError(
                f"Expected a path that ends in .keras. Received: {path}. Use `save_weights` for a .weights.h5 "
                "file, and `export` for serving."
            )
        else:
            require_writable(self, path, overwrite)
            self.export(path)
            warnings.warn(f"Only the policy was written to {path}. To train on later, save {path}.keras.", stacklevel=2)

    def save_weights(self, filepath: str | os.PathLike[str], overwrite: bool = True) -> None:
        """Writes a `.weights.h5` file, which holds what `save` does but for the agent's config."""
        path = self._checkpoints.locate(filepath)
        if not path.endswith(".weights.h5"):
            raise ValueError(f"Expected a path that ends in .weights.h5. Received: {path}.")
        self._write(path, overwrite)

    def load_weights(self, filepath: str | os.PathLike[str], training_state: bool = True) -> None:
        """Reads a `.weights.h5` or `.keras` file. It builds and compiles an agent that is not yet.

        Args:
            filepath: A path or a URL.
            training_state: False reads the weights alone, and leaves optimizers, counters and replay.
        """
        training_state = _checks.flag("training_state", training_state)
        with self._loading(), container.opened(str(filepath), with_replay=training_state) as file:
            self._checkpoints.check(self, file, training_state)
            self._checkpoints.load(self, file, training_state)

    def export(
        self, filepath: str | os.PathLike[str], format: str = "tf_saved_model", *, outputs: Sequence[str] = ("action",)
    ) -> None:
        """Writes the policy alone: raw observations in, actions for the environment out.

        Args:
            filepath: A path or a URL.
            format: "tf_saved_model", "litert" or "onnx". Each needs only its own runtime.
            outputs: Any of "action", "value" and "probabilities", as `act`, `value` and `action_probabilities` give.
        """
        parts, outputs = self._built_parts(), check_outputs(outputs)
        queries = {name: self._query(name) for name in outputs if name != "action"}
        served = Served(self._queries.serve, self._queries.answer, "action" in outputs, queries)
        takes_mask = bool(parts.masking.used) and not parts.masking.in_observation
        with self._compiler.lock:
            export(self, str(filepath), format, parts.policy.spec, takes_mask, served)

    def _make_checkpoints(self) -> Checkpoints:
        saving = SavingHooks(
            self._saved_parts, self._learner.current_optimizers, self._learner.variables, self._build_for_file
        )
        return Checkpoints(saving)

    def _build_for_file(self, interface: Interface, source: str, readings: Readings) -> None:
        if self._parts is None:
            self._given.saved = readings
        self._build_for(interface, source)
        if self._given.adopt(readings, can_recode=not self._factory.has_coded_inputs):
            self._compiler.forget()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with (
            self._compiler.lock,
            self._unbuilt_on_failure(),
            self._given.kept_on_failure(self._compiler.forget),
            getattr(self, "_normalizers_kept_on_failure", contextlib.nullcontext)(),
        ):
            yield

    def _saved_parts(self) -> state.Contents | None:
        if (parts := self._parts) is None:
            return None
        exclusions = DecayExclusions(self._learner.current_optimizers, lambda: self.weights)
        training: list[state.Stateful] = [self._clock, parts.memory, self._assignments, exclusions]
        weights: list[state.Stateful] = [parts.masking, self._learner.targets]
        return state.Contents(
            self._interface, self._given.readings(), self._replay(), parts.past, parts.rehearsal, training, weights
        )

    def _write(self, path: str, overwrite: bool) -> None:
        with self._compiler.lock:
            self._built_parts()
            self._checkpoints.save(self, path, overwrite)

    def save_own_variables(self, store: state.Store) -> None:
        super().save_own_variables(store)
        self._checkpoints.write_state(self, store)

    def load_own_variables(self, store: state.Store) -> None:
        self._checkpoints.read_state(self, store)

    def save_assets(self, folder: str) -> None:
        self._checkpoints.save_assets(folder)

    def load_assets(self, folder: str | None) -> None:
        self._checkpoints.load_assets(self, folder)
