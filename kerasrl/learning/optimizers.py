"""An agent's optimizers: what `compile` was given, matched with what the agent needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
from keras import ops
from keras.optimizers import LossScaleOptimizer, Optimizer
from keras.optimizers.schedules import LearningRateSchedule

from kerasrl import _checks, backend
from kerasrl._schedules import BySteps
from kerasrl._types import Nest, Tensor
from kerasrl.backend import private
from kerasrl.learning.count import Count

# For each optimizer's name: the tuned optimizer, and the variables that it trains.
Plan = Mapping[str, tuple[Optimizer, Sequence[keras.Variable]]]


class Optimizers:
    """Built optimizers by name. With several, this object is `agent.optimizer`, where callbacks look for them."""

    built = True

    def __init__(
        self,
        plan: Plan,
        given: Mapping[str, Optimizer],
        previous: "Optimizers | None",
        clock: Callable[[], Tensor],
        scales_loss: bool,
    ) -> None:
        if unknown := given.keys() - plan.keys() - {"optimizer"}:
            raise ValueError(f"This agent's optimizers are {list(plan)}. Received: {sorted(unknown)}.")
        self.named: dict[str, Optimizer] = {}
        self._clock = clock
        self._variables = {name: list(variables) for name, (_, variables) in plan.items()}
        self.owners = {id(v): name for name, variables in reversed(self._variables.items()) for v in variables}
        for name, (default, variables) in plan.items():
            optimizer = given.get(name, given.get("optimizer", default))
            if previous is not None and previous.holds(name, optimizer, variables):
                self.named[name] = previous.named[name]
                continue
            # One that is built belongs to other variables: another agent's, or another of ours.
            if optimizer.built or (len(plan) > 1 and optimizer is given.get("optimizer")):
                optimizer = _clone(optimizer)
            inner = _inner(optimizer)
            if isinstance(schedule := private.learning_rate_source(inner), BySteps):
                inner.learning_rate = schedule.following(clock)
            if scales_loss and inner is optimizer:
                optimizer = LossScaleOptimizer(optimizer)
            if len(plan) > 1:
                optimizer.name = name.removesuffix("_optimizer")
            optimizer.build(list(variables))
            self.named[name] = optimizer

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self.named.values())

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self.optimizers for variable in optimizer.variables]

    @property
    def iterations(self) -> keras.Variable:
        return max((optimizer.iterations for optimizer in self.optimizers), key=int)

    @property
    def learning_rate(self) -> Tensor:
        """The first optimizer's. Assigning it sets all of them."""
        return self.optimizers[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        for optimizer in self.optimizers:
            optimizer.learning_rate = value

    def apply(self, grads: Sequence[Tensor], variables: Sequence[keras.Variable]) -> None:
        """Hands each gradient to the optimizer of its variable."""
        if strangers := [variable.path for variable in variables if id(variable) not in self.owners]:
            raise ValueError(f"No optimizer trains {strangers}. List them in `default_optimizers`.")
        for name, optimizer in self.named.items():
            pairs = [(g, v) for g, v in zip(grads, variables) if self.owners[id(v)] == name]
            if pairs:
                optimizer.apply(
                    [optimizer.scale_loss(1.0) * g if _scales(optimizer) else g for g, _ in pairs],
                    [v for _, v in pairs],
                )

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, keras.Variable]]) -> None:
        self.apply(*zip(*grads_and_vars))

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def finalize(self) -> bool:
        """With `use_ema`, puts the averages in place of the weights. Returns whether any optimizer has it."""
        for name, optimizer in self.named.items():
            optimizer.finalize_variable_values(self._variables[name])
        return any(_inner(optimizer).use_ema for optimizer in self.optimizers)

    def settings(self) -> list[tuple[dict[str, object], str]]:
        """The entries of the optimizers' `vars` that compiled code takes as constants."""
        found = []
        for optimizer in map(_inner, self.optimizers):
            names = [name for name, value in vars(optimizer).items() if isinstance(value, int | float | None)]
            names.append(private.LEARNING_RATE_SOURCE)
            found += [(vars(optimizer), name) for name in names]
        return found

    def replan(self, plan: Plan) -> None:
        """Follows layers that were frozen or thawed. Each optimizer stays the same object, and keeps its state."""
        for name, (_, variables) in plan.items():
            optimizer = self.named[name]
            if isinstance(schedule := private.learning_rate_source(_inner(optimizer)), BySteps):
                _inner(optimizer).learning_rate = schedule.following(self._clock)
            if not self.holds(name, optimizer, variables):
                _rebuild(optimizer, variables)
                self._variables[name] = list(variables)
        self.owners = {id(v): name for name, variables in reversed(self._variables.items()) for v in variables}

    def holds(self, name: str, optimizer: Optimizer, variables: Sequence[keras.Variable]) -> bool:
        ours = self.named.get(name)
        same = ours is not None and _inner(ours) is _inner(optimizer)
        return same and list(map(id, variables)) == list(map(id, self._variables[name]))


def as_optimizer(name: str, value: object) -> Optimizer:
    _checks.refuse_legacy_keras(name, value)
    if not isinstance(value, Optimizer | str | dict):
        raise TypeError(f"Expected `{name}` to be like keras.optimizers.Adam(1e-3). Received: {value!r}.")
    return keras.optimizers.get(value)


def minimize(
    optimizer: Optimizer | Optimizers,
    variables: Sequence[keras.Variable],
    loss_fn: Callable[[], Nest],
    has_aux: bool,
    when: Tensor | None,
    state: list[keras.Variable],
) -> Nest:
    variables = list(variables)
    results = []

    def forward() -> tuple[Tensor, Nest]:
        loss, *aux = loss_fn() if has_aux else (loss_fn(),)
        if len(loss.shape):
            raise ValueError(f"Expected `loss_fn` to return a scalar. Received the shape {tuple(loss.shape)}.")
        penalties = [variable.regularizer(variable) for variable in variables if variable.regularizer]
        loss = sum(penalties, ops.cast(loss, "float32"))
        aux = keras.tree.map_structure(lambda x: x.tensor() if isinstance(x, Count) else x, aux)
        return optimizer.scale_loss(loss), (loss, *aux) if has_aux else loss

    def step() -> Nest:
        if variables:
            result, grads = backend.gradients(forward, variables, state)
            backend.apply(optimizer, grads, variables)
        else:
            result = forward()[1]
        results.append(result)
        return result

    def skip() -> Nest:
        # A trace has seen `step` by now. In an eager run only `loss_fn` can tell what it returns.
        shapes = results[-1] if results else forward()[1]
        return keras.tree.map_structure(lambda x: ops.zeros(x.shape, x.dtype), shapes)

    return step() if when is None else backend.when(when, step, skip, state)


def _rebuild(optimizer: Optimizer, variables: Sequence[keras.Variable]) -> None:
    """Builds an optimizer anew for other variables, since Keras cannot add to a built one."""
    fresh = _clone(optimizer)
    fresh.name = optimizer.name
    fresh.build(list(variables))
    before = {(variable.name, variable.shape): variable for variable in optimizer.variables}
    for variable in fresh.variables:
        if (variable.name, variable.shape) in before:
            variable.assign(before[variable.name, variable.shape])
    vars(optimizer).update(vars(fresh))


def _scales(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, LossScaleOptimizer) or optimizer.loss_scale_factor is not None


def _inner(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer


def _clone(optimizer: Optimizer) -> Optimizer:
    if isinstance(optimizer, LossScaleOptimizer):
        return LossScaleOptimizer(_clone(_inner(optimizer)), optimizer.initial_scale, optimizer.dynamic_growth_steps)
    config = optimizer.get_config()
    if isinstance(schedule := private.learning_rate_source(optimizer), LearningRateSchedule):
        config["learning_rate"] = schedule
    return type(optimizer).from_config(config)
