"""Runs a JAX function with its loops and branches over convolutions in Python, and all between them compiled.

On a CPU, XLA gives a convolution's gradient its fast kernel only outside loops and branches. Inside one
it takes ten times as long.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

Program = Callable[..., Sequence[Any]]


def with_host_flow(jaxpr: Any) -> Program:
    """A function of the trace's arguments, and then of the arrays that it captured."""
    program = _program(_part(jaxpr, [*jaxpr.invars, *jaxpr.constvars], jaxpr.outvars, jaxpr.eqns))
    return lambda *arrays: program(*jax.device_put(arrays))


def _part(jaxpr: Any, inputs: Sequence[Any], outputs: Sequence[Any], equations: Sequence[Any]) -> ClosedJaxpr:
    names = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return ClosedJaxpr(
        jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations, debug_info=names), []
    )


def _program(closed: ClosedJaxpr) -> Program:
    jaxpr = closed.jaxpr
    if not any(map(_belongs_on_host, jaxpr.eqns)):
        return jax.jit(jaxpr_as_fun(closed), compiler_options=_options() if any(map(_convolves, jaxpr.eqns)) else None)
    # From the last stage to the first, so that each knows which of its results are needed.
    stages: list[tuple[Program, Sequence[Any], Sequence[Any]]] = []
    needed = set(_variables(jaxpr.outvars))
    for on_host, group in itertools.groupby(reversed(jaxpr.eqns), _belongs_on_host):
        equations = list(group)[::-1]
        read = _variables([atom for equation in equations for atom in equation.invars])
        if on_host:
            stages[:0] = [(_FLOW[e.primitive.name](**e.params), e.invars, e.outvars) for e in equations]
        else:
            made = dict.fromkeys(variable for equation in equations for variable in equation.outvars)
            inputs, outputs = [v for v in read if v not in made], [v for v in made if v in needed]
            stages.insert(0, (_program(_part(jaxpr, inputs, outputs, equations)), inputs, outputs))
        needed.update(read)

    def run(*arguments: Any) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments]))

        def lookup(atoms: Sequence[Any]) -> list[Any]:
            return [jax.numpy.asarray(a.val, a.aval.dtype) if hasattr(a, "val") else values[a] for a in atoms]

        for stage, inputs, outputs in stages:
            values.update(zip(outputs, stage(*lookup(inputs))))
        return lookup(jaxpr.outvars)

    return run


@functools.cache
def _options() -> dict[str, str] | None:
    """XLA gives convolutions to the library YNNPACK, where their gradients take twice as long as in its own kernels."""
    others = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options = {"xla_cpu_experimental_ynn_fusion_type": others}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def _loop(cond_jaxpr: ClosedJaxpr, cond_nconsts: int, body_jaxpr: ClosedJaxpr, body_nconsts: int) -> Program:
    goes_on, body, fixed = _program(cond_jaxpr), _program(body_jaxpr), cond_nconsts + body_nconsts

    def run(*arguments: Any) -> Sequence[Any]:
        carry: Sequence[Any] = arguments[fixed:]
        while goes_on(*arguments[:cond_nconsts], *carry)[0]:
            carry = body(*arguments[cond_nconsts:fixed], *carry)
        return carry

    return run


def _branch(branches: Sequence[ClosedJaxpr], **_: Any) -> Program:
    programs = list(map(_program, branches))
    return lambda index, *operands: programs[int(index)](*operands)


_FLOW: dict[str, Callable[..., Program]] = {"while": _loop, "cond": _branch}


def _belongs_on_host(equation: Any) -> bool:
    return equation.primitive.name in _FLOW and _convolves(equation)


def _convolves(equation: Any) -> bool:
    inner = [part.eqns for part in jax.tree.leaves(equation.params) if hasattr(part, "eqns")]
    return equation.primitive.name == "conv_general_dilated" or any(map(_convolves, itertools.chain(*inner)))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))
