"""An agent's optimizers: what `compile` was given, matched with what the agent needs."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import keras
import numpy as np
from keras import ops
from keras.optimizers import LossScaleOptimizer, Optimizer

from kerasrl import backend
from kerasrl._types import Tensor
from kerasrl.backend import private
from kerasrl.backend.newer import MultiOptimizer
from kerasrl.learning.exclusions import extend_to_twins
from kerasrl.learning.given_optimizers import Given, choose
from kerasrl.learning.optimizer_parts import clone, leaves, nested, rebuild, restart_averages, unscaled
from kerasrl.learning.rates import AssignableRate, is_assignable, make_assignable

# For each optimizer's name: the tuned optimizer, and the variables that it trains.
Plan = Mapping[str, tuple[Optimizer, Sequence[keras.Variable]]]
# Settings that decide which slots an optimizer builds.
_SLOT_SETTINGS = ("use_ema", "gradient_accumulation_steps", "amsgrad", "centered", "momentum")


class Optimizers:
    """Built optimizers by name. With several, this object is `agent.optimizer`, where callbacks look for them.

    A setting that all of them have, such as `weight_decay`, can be read and assigned here.

    Args:
        twins: Each weight of a twin network, with its source.
    """

    built = True
    name = "optimizers"

    def __init__(
        self,
        plan: Plan,
        given: Given,
        previous: "Optimizers | None",
        clock: Callable[[], Tensor],
        scales_loss: bool,
        twins: Sequence[tuple[keras.Variable, keras.Variable]] = (),
    ) -> None:
        if unknown := given.keys() - plan.keys() - {"optimizer"}:
            raise ValueError(f"This agent's optimizers are {list(plan)}. Received: {sorted(unknown)}.")
        self._named: dict[str, Optimizer] = {}
        self._clock = clock
        self._variables = {name: list(variables) for name, (_, variables) in plan.items()}
        self._slot_settings: dict[str, list[bool]] = {}
        for name, (default, variables) in plan.items():
            optimizer = choose(name, given, default)
            if previous is not None and previous.holds(name, optimizer, variables):
                optimizer = previous.named[name]
            else:
                shared = len(plan) > 1 and optimizer is given.get("optimizer")
                optimizer = _built(optimizer, variables, shared, scales_loss)
            if len(plan) > 1:
                _rename(optimizer, name.removesuffix("_optimizer"))
            extend_to_twins(optimizer, twins)
            self._named[name], self._slot_settings[name] = optimizer, _slot_settings(optimizer)
        self._follow_clock()

    # As a Keras optimizer.

    @property
    def optimizers(self) -> list[Optimizer]:
        """Without their wrappers, which hide from callbacks the settings that they look for."""
        return [leaf for optimizer in self._named.values() for leaf in leaves(optimizer)]

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self._named.values() for variable in optimizer.variables]

    @property
    def iterations(self) -> keras.Variable:
        return max((optimizer.iterations for optimizer in self._named.values()), key=int)

    @property
    def learning_rate(self) -> Tensor:
        """The first optimizer's. Assigning it sets all of them."""
        rate = self.optimizers[0].learning_rate
        # Inside an update, the clock is a tensor, and the rate must be one too.
        on_host = isinstance(self._clock(), int)
        return _SharedRate(rate, self) if on_host and is_assignable(self.optimizers[0]) else rate

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not all(_is_setting(optimizer, name) for optimizer in self.optimizers):
            raise AttributeError(f"`agent.optimizer` stands for several optimizers, and has no `{name}`.")
        first, *others = (getattr(optimizer, name) for optimizer in self.optimizers)
        if any(other != first for other in others):
            raise AttributeError(f"The agent's optimizers differ in `{name}`. Read it from {self._choices()}.")
        return first

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
            return
        if name == "learning_rate":
            if not callable(value) and not all(map(is_assignable, self.optimizers)):
                raise TypeError(f"A rate that follows a schedule cannot be set to a number. Set {self._choices()}.")
        elif hasattr(type(self), name) or not all(_is_setting(optimizer, name) for optimizer in self.optimizers):
            raise AttributeError(f"`{name}` is not a setting of all the agent's optimizers. Set {self._choices()}.")
        for optimizer in self.optimizers:
            setattr(optimizer, name, value)
            if name == "learning_rate":
                self._bind(optimizer)

    def get_config(self) -> dict[str, object]:
        """Each optimizer's config, under its name."""
        return {name: optimizer.get_config() for name, optimizer in self._named.items()}

    def exclude_from_weight_decay(self, var_list: object = None, var_names: object = None) -> NoReturn:
        raise ValueError("These optimizers are built. Call `exclude_from_weight_decay` on a new one, then `compile`.")

    def apply(self, grads: Sequence[Tensor], variables: Sequence[keras.Variable]) -> None:
        """Hands each gradient to the optimizer of its variable."""
        owners = {id(v): name for name, trained in reversed(self._variables.items()) for v in trained}
        if strangers := [variable.path for variable in variables if id(variable) not in owners]:
            raise ValueError(f"No optimizer trains {strangers}. List them in `default_optimizers`.")
        for name, optimizer in self._named.items():
            if pairs := [(g, v) for g, v in zip(grads, variables) if owners[id(v)] == name]:
                scaled = [None if g is None else optimizer.scale_loss(g) for g, _ in pairs]
                backend.apply(optimizer, scaled, [v for _, v in pairs])

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, keras.Variable]]) -> None:
        self.apply(*zip(*grads_and_vars))

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def finalize_variable_values(self, var_list: object = None) -> None:
        self.finalize()

    # For the learner.

    @property
    def named(self) -> Mapping[str, Optimizer]:
        return self._named

    @property
    def rates(self) -> list[AssignableRate]:
        return self._rates

    def follow_weights(self, restart: bool = False) -> None:
        """Renews the copies of the weights that an optimizer took when it was built, if it has yet to step.

        Args:
            restart: Also begins the averages of `use_ema` anew in those that have.
        """
        for leaf in self.optimizers:
            averages, copies = private.averages(leaf), private.schedule_free_copies(leaf)
            unused = bool(averages or copies) and not int(leaf.iterations)
            for variable, copy in averages + copies if unused else averages if restart else ():
                copy.assign(variable.numpy())

    def finalize(self) -> bool:
        """With `use_ema`, puts the averages in place of the weights. Returns whether any optimizer has it."""
        self.follow_weights()
        for leaf in self.optimizers:
            if leaf.built:
                leaf.finalize_variable_values(private.trained_by(leaf))
        return any(leaf.use_ema for leaf in self.optimizers)

    def settings(self) -> list[tuple[dict[str, object], str]]:
        """The entries of the optimizers' `vars` that compiled code takes as constants."""
        tables = (private.LEARNING_RATE_SOURCE, private.DECAY_TABLE)
        return [
            (vars(part), name)
            for optimizer in self._named.values()
            for part in nested(optimizer)
            for name, value in vars(part).items()
            if name in tables or isinstance(value, int | float | np.number | None)
        ]

    def unequal_twin(self, twins: Sequence[tuple[keras.Variable, keras.Variable]]) -> tuple[str, str] | None:
        """The paths of a twin's weight and of its source, if an optimizer's patterns tell them apart."""
        for name, optimizer in self._named.items():
            trained = set(map(id, self._variables[name]))
            for copy, source in (pair for pair in twins if trained.issuperset(map(id, pair))):
                if _treatment(optimizer, copy) != _treatment(optimizer, source):
                    return copy.path, source.path
        return None

    def replan(self, plan: Plan) -> None:
        """Follows frozen or thawed layers, and settings. Each optimizer stays the same object, and keeps its state."""
        for name, (_, variables) in plan.items():
            optimizer = self._named[name]
            if not self.holds(name, optimizer, variables):
                rebuild(optimizer, variables)
                self._variables[name], self._slot_settings[name] = list(variables), _slot_settings(optimizer)
        self._follow_clock()

    def holds(self, name: str, optimizer: Optimizer, variables: Sequence[keras.Variable]) -> bool:
        """Whether this is the optimizer of that name, with the slots that it needs for these variables."""
        ours = self._named.get(name)
        if ours is None or unscaled(ours) is not unscaled(optimizer):
            return False
        same_slots = _slot_settings(ours) == self._slot_settings[name]
        return same_slots and list(map(id, variables)) == list(map(id, self._variables[name]))

    def _follow_clock(self) -> None:
        self._rates = [rate for leaf in self.optimizers if (rate := self._bind(leaf))]

    def _bind(self, optimizer: Optimizer) -> AssignableRate | None:
        if rate := make_assignable(optimizer):
            rate.clock = self._clock
        return rate

    def _choices(self) -> str:
        return "one of them: " + ", ".join(f"`agent.{name}`" for name in self._named)


class _SharedRate(float):
    """The first optimizer's rate. Its own variable would take an `assign` for that optimizer alone."""

    _owner: Optimizers

    def __new__(cls, rate: Tensor, owner: Optimizers) -> "_SharedRate":
        made = super().__new__(cls, ops.convert_to_numpy(rate))
        made._owner = owner
        return made

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)

    @property
    def value(self) -> Tensor:
        return ops.convert_to_tensor(self.numpy())

    def numpy(self) -> np.float32:
        return np.float32(self)

    def assign(self, value: Tensor) -> None:
        setattr(self._owner, "learning_rate", value)  # noqa: B010


def _built(optimizer: Optimizer, variables: Sequence[keras.Variable], shared: bool, scales_loss: bool) -> Optimizer:
    """The optimizer or a copy of it, built, and in a `LossScaleOptimizer` if one is wanted and can run."""
    if isinstance(optimizer, LossScaleOptimizer) and not backend.scales_loss:
        warnings.warn("A LossScaleOptimizer needs TensorFlow, so its inner optimizer trains alone.", stacklevel=2)
        optimizer = optimizer.inner_optimizer
    # One that is built belongs to other variables: another agent's, or another of ours.
    if shared or any(part.built for part in nested(optimizer)):
        optimizer = clone(optimizer)
    if scales_loss and not isinstance(optimizer, LossScaleOptimizer):
        optimizer = LossScaleOptimizer(optimizer)
    optimizer.build(list(variables))
    restart_averages(optimizer)
    return optimizer


def _treatment(optimizer: Optimizer, variable: keras.Variable) -> tuple[Optimizer, bool]:
    """The optimizer that steps a variable, and whether it is one of Muon's `exclude_layers`."""
    if isinstance(optimizer := unscaled(optimizer), MultiOptimizer):
        optimizer = private.optimizer_map(optimizer)(variable)
    patterns = getattr(optimizer, "exclude_layers", ()) if len(variable.shape) == 2 else ()
    return optimizer, any(re.search(pattern, variable.path) for pattern in patterns)


def _rename(optimizer: Optimizer, name: str) -> None:
    """Callbacks log each rate under its optimizer's name."""
    several = leaves(optimizer)
    for part in nested(optimizer):
        part.name = f"{name}_{several.index(part)}" if len(several) > 1 and part in several else name


def _slot_settings(optimizer: Optimizer) -> list[bool]:
    return [bool(getattr(leaf, name, None)) for leaf in leaves(optimizer) for name in _SLOT_SETTINGS]


def _is_setting(optimizer: Optimizer, name: str) -> bool:
    return isinstance(vars(optimizer).get(name, ...), int | float | np.number | None)
