"""Looks inside a Keras optimizer, copies it, and builds it again for other variables."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import keras
from keras.optimizers import LossScaleOptimizer, Optimizer

from kerasrl.backend import private
from kerasrl.backend.newer import MultiOptimizer, OptimizerMap
from kerasrl.learning.rates import AssignableRate


def unscaled(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer


def nested(optimizer: Optimizer) -> list[Optimizer]:
    """All that an optimizer wraps, at any depth, and then itself."""
    if isinstance(optimizer, LossScaleOptimizer):
        return [*nested(optimizer.inner_optimizer), optimizer]
    return [*getattr(optimizer, "optimizers", ()), optimizer]


def leaves(optimizer: Optimizer) -> list[Optimizer]:
    """Those that have a learning rate and change weights. The others only pass gradients on."""
    return [p for p in nested(optimizer) if not (isinstance(p, LossScaleOptimizer) or hasattr(p, "optimizers"))]


def clone(optimizer: Optimizer, changes: Mapping[str, object] | None = None) -> Optimizer:
    """An unbuilt optimizer with the same settings, other than `changes`."""
    # Cached, since a map may give one optimizer for many variables.
    return _like(optimizer, functools.cache(lambda inner: clone(inner, changes)), changes)


def rebuild(optimizer: Optimizer, variables: Sequence[keras.Variable]) -> None:
    """Builds an optimizer anew, since Keras cannot add to a built one. Variables that stay keep their state."""
    before = _slots(optimizer)
    for part in nested(optimizer):
        vars(part).update(vars(_like(part, None)))
    optimizer.build(list(variables))
    restart_averages(optimizer)
    for key, slot in _slots(optimizer).items():
        if key in before:
            slot.assign(before[key])


def restart_averages(optimizer: Optimizer) -> None:
    """Keras starts the averages of `use_ema` at 0, and would put those in place of the weights."""
    for leaf in leaves(optimizer):
        for variable, average in private.averages(leaf):
            average.assign(variable.numpy())


def _like(
    optimizer: Optimizer, convert: Callable[[Optimizer], Optimizer] | None, changes: Mapping[str, object] | None = None
) -> Optimizer:
    """A new optimizer like this one. It wraps the same optimizers, or what `convert` makes of them."""
    if isinstance(optimizer, LossScaleOptimizer):
        inner = convert(optimizer.inner_optimizer) if convert else optimizer.inner_optimizer
        return LossScaleOptimizer(inner, optimizer.initial_scale, optimizer.dynamic_growth_steps, name=optimizer.name)
    if isinstance(optimizer, MultiOptimizer):
        choose = private.optimizer_map(optimizer)
        choose = _converted(choose, convert) if convert else choose
        return MultiOptimizer(choose, optimizer.loss_scale_factor, name=optimizer.name)
    # The config of a stand-in with a plain rate, since a schedule or a function need not have a config.
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), **{private.LEARNING_RATE_SOURCE: 1.0})
    rate = private.learning_rate_source(optimizer)
    rate = rate if callable(rate) else float(optimizer.learning_rate.numpy())
    rate = AssignableRate(rate.source, rate.assigned) if isinstance(rate, AssignableRate) else rate
    changes = changes or {}
    made = type(optimizer).from_config({**stand_in.get_config(), "learning_rate": rate, **changes})
    # A subclass may leave its own settings out of its config.
    numbers = {name: value for name, value in vars(optimizer).items() if isinstance(value, int | float)}
    vars(made).update(
        {name: value for name, value in numbers.items() if name not in ("built", *changes) and name[0] != "_"}
    )
    private.set_decay_exclusions(made, *private.decay_exclusions(optimizer))
    return made


def _converted(
    choose: Callable[[keras.Variable], Optimizer], convert: Callable[[Optimizer], Optimizer]
) -> Callable[[keras.Variable], Optimizer]:
    if isinstance(choose, OptimizerMap):
        return OptimizerMap(convert(choose.default_optimizer), {key: convert(choose[key]) for key in choose})
    return lambda variable: convert(choose(variable))


def _slots(optimizer: Optimizer) -> dict[Hashable, keras.Variable]:
    """An optimizer's variables, by the attribute that holds each and the variable that it serves."""
    found: dict[Hashable, keras.Variable] = {}
    for part in nested(optimizer):
        own, trained = list(map(id, part.variables)), list(map(id, private.trained_by(part)))
        for name, held in vars(part).items():
            if isinstance(held, list | tuple):
                lists_all = list(map(id, held)) == own[: len(held)]
                held = dict(zip(trained, held)) if len(held) == len(trained) and not lists_all else {}
            for key, slot in held.items() if isinstance(held, Mapping) else [(None, held)]:
                if id(slot) in own:
                    found[id(part), name, key] = slot
    return found
