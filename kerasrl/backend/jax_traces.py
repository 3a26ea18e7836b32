"""A traced JAX function apart from the arrays that it captured, so that equal traces can share one program."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from kerasrl._types import Nest
from kerasrl.backend import floats
from kerasrl.backend.sharing import shared

# Their rules for gradients are new objects in each trace, and play no part once it is finished.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")


class SharedJit:
    """In place of `jax.jit(fn)`, for arguments that are all arrays.

    Args:
        donated: How many of the first arrays may be overwritten.
        host_flow: Whether loops over convolutions are left to Python.
    """

    def __init__(self, fn: Callable[..., Nest], donated: int = 0, host_flow: bool = False) -> None:
        self._fn, self._donated, self._host_flow = fn, donated, host_flow
        self._traces: dict[Hashable, tuple[Callable[..., Sequence[Any]], list[Any], Any]] = {}

    def trace(self, *arguments: Nest) -> None:
        self._traced(arguments)

    def __call__(self, *arguments: Nest) -> Nest:
        program, captured, structure = self._traced(arguments)
        return jax.tree.unflatten(structure, program(*jax.tree.leaves(arguments), *captured))

    def _traced(self, arguments: tuple[Nest, ...]) -> tuple[Callable[..., Sequence[Any]], list[Any], Any]:
        """Only the last argument may differ in shape from call to call."""
        leaves, outline = jax.tree.flatten(arguments[-1])
        key = (outline, *[(leaf.shape, leaf.dtype) for leaf in leaves])
        if key not in self._traces:
            with floats.as_arguments():
                closed, shapes = jax.make_jaxpr(self._fn, return_shape=True)(*arguments)
            try:
                hash(identity := (_identity(closed.jaxpr), self._donated, self._host_flow))
            except (AttributeError, TypeError):
                # It holds something that cannot be compared.
                program = self._compile(closed.jaxpr)
            else:
                program = shared(identity, lambda: self._compile(closed.jaxpr))
            # Copies, so that a NumPy array counts as it was in the trace.
            captured = [each if isinstance(each, jax.Array) else jax.numpy.array(each) for each in closed.consts]
            self._traces[key] = program, captured, jax.tree.structure(shapes)
        return self._traces[key]

    def _compile(self, jaxpr: Any) -> Callable[..., Sequence[Any]]:
        """A function of the arguments, and then of the captured arrays."""
        count = len(jaxpr.invars)
        if self._host_flow:
            with contextlib.suppress(ImportError, AttributeError, TypeError, KeyError):
                return importlib.import_module("kerasrl.backend.jax_host_flow").with_host_flow(jaxpr)  # type: ignore[no-any-return]
            warnings.warn("This JAX has changed its traces, so convolutions on a CPU learn more slowly.", stacklevel=1)

        def run(*arrays: Any) -> Sequence[Any]:
            return jax.core.eval_jaxpr(jaxpr, arrays[count:], *arrays[:count])

        return jax.jit(run, donate_argnums=range(self._donated))


def _identity(jaxpr: Any) -> Hashable:
    """Equal for traces with the same operations, literals and shapes."""
    places = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    parts: list[Hashable] = [len(jaxpr.constvars), tuple(variable.aval for variable in places)]

    def sources(atoms: Sequence[Any]) -> Hashable:
        return tuple((atom.aval, _contents(atom.val)) if hasattr(atom, "val") else places[atom] for atom in atoms)

    for equation in jaxpr.eqns:
        settings = equation.params
        if equation.primitive.name in _WITH_RULES:
            settings = {"call_jaxpr": settings["call_jaxpr"]}
        named = tuple((name, _setting(settings[name])) for name in sorted(settings))
        parts.append((equation.primitive, sources(equation.invars), named, repr(equation.ctx)))
        places |= {variable: (len(parts), index) for index, variable in enumerate(equation.outvars)}  # type: ignore[misc]
    return (*parts, sources(jaxpr.outvars))


def _setting(value: Any) -> Hashable:
    if hasattr(value, "consts") and hasattr(value, "jaxpr"):
        return _identity(value.jaxpr), tuple(map(_contents, value.consts))
    if hasattr(value, "eqns"):
        return _identity(value)
    return tuple(map(_setting, value)) if isinstance(value, tuple) else value


def _contents(array: Any) -> bytes:
    return np.asarray(array).tobytes()
