"""An agent's attributes. An assignment takes effect, or is refused."""

from typing import Any

import keras

from kerasrl import _checks, backend
from kerasrl.agents import assignments
from kerasrl.agents.settings import Setting


class Attributes(keras.Model):
    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if "_clock" not in own or own["_clock"].moment is None:
            return object.__getattribute__(self, name)
        # Compiled code reads it, so assigning it must trace that again. Assigning any other costs nothing.
        own["_compiler"].constants.add(name)
        value = object.__getattribute__(self, name)
        return backend.as_argument(value) if type(value) is float else value

    def __getattr__(self, name: str) -> Any:
        # Optimizers are not plain attributes, so that Keras's saving leaves them to ours, which checks them.
        if name.endswith("optimizer") and "_learner" in vars(self):
            found = self._learner.find_optimizer(name)
            if found is not None or name == "optimizer":
                return found
        # Not a property, so that a subclass may have an `envs` of its own.
        if name == "envs" and "_access" in vars(self):
            return self._access.envs
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: object) -> None:
        own = vars(self)
        if "_assignments" not in own or not self._assignments.recording:
            super().__setattr__(name, value)
        elif name in ("jit_compile", "trainable"):
            # TensorFlow skips an assignment of what a property reads now, which for these two is not idle.
            object.__setattr__(self, name, value)
            # Now, or a critic that is thawed next would seem never to have been frozen.
            self._learner.targets.follow_freezing()
        elif name.startswith("_"):
            self._assign_constant(name, value)
        elif name.endswith("optimizer") and name not in own and self._takes_optimizer(name):
            self._learner.replace_optimizer(name, value, self.compiled)
        elif name in self._given.models or isinstance(own.get(name), keras.Layer):
            self._replace_network(name, value)
        elif name in assignments.KERAS_NAMES or isinstance(getattr(type(self), name, None), Setting):
            super().__setattr__(name, value)
        else:
            exists = name in own or hasattr(type(self), name)
            assignments.refuse_if_idle(name, value, own.get(name), exists)
            self._assign_constant(name, value)
            if exists and self._clock.moment is None and assignments.is_plain(value):
                self._assignments.note(name, shapes_networks=not self.built)

    def _takes_optimizer(self, name: str) -> bool:
        return name in assignments.OPTIMIZER_NAMES or self._learner.find_optimizer(name) is not None

    def _replace_network(self, name: str, network: keras.Model | None) -> None:
        if network is getattr(self, name):
            return
        if self.built:
            raise ValueError(
                f"`{name}` cannot be replaced once the agent is built. Copy the weights, as in "
                f"`agent.{name}.set_weights(model.get_weights())`, or make a new agent."
            )
        if name in self._given.models:
            self.accept_network(name, network)
            self._assignments.note(name, shapes_networks=True)
        else:
            super().__setattr__(name, network)

    def _assign_constant(self, name: str, value: object) -> None:
        """An attribute that a subclass or a callback made up. Compiled code may hold its old value."""
        before = vars(self).get(name)
        super().__setattr__(name, value)
        is_held = name in self._compiler.constants and self._clock.moment is None
        if is_held and not assignments.is_unchanged(before, value):
            self._compiler.forget()

    @property
    def jit_compile(self) -> bool | str:
        return bool(self._compiler.jit())

    @jit_compile.setter
    def jit_compile(self, value: bool | str) -> None:
        if (value := _checks.one_of("auto", False, True)("jit_compile", value)) != self._compiler.jit_compile:
            self._compiler.jit_compile = value
            self._compiler.forget()

    @property
    def run_eagerly(self) -> bool:
        return self._compiler.run_eagerly

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        if (value := _checks.flag("run_eagerly", value)) != self._compiler.run_eagerly:
            self._compiler.run_eagerly = value
            self._compiler.forget()
