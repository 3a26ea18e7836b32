"""Plays one step of a `TensorEnv` on real values, to find the mistakes that compiling would hide."""

import zlib

import keras
import numpy as np
from keras import ops

from kerasrl.envs.tensor.simulator import Episodes, Simulator, narrowed
from kerasrl.spaces.observations import BadValue


def dry_run(simulator: Simulator) -> None:
    # The first step may build layers and fill caches.
    env, first = simulator.env, _play(simulator)
    before, second, after = _contents(env), _play(simulator), _contents(env)
    if changed := [name for name in after if after[name] != before.get(name)]:
        raise ValueError(
            f"{type(env).__name__} changes `{changed[0]}` as it runs, which compiled code would do only once. Keep "
            "all that changes in `state`, and draw with `keras.random` and `seed`."
        )
    if not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(first, second)):
        raise ValueError(
            f"{type(env).__name__} gave two results for one state, action and seed. Compiled code would draw from "
            "`np.random` or `random` only once. Draw with `keras.random`, and pass it `seed=seed`."
        )


def _contents(env: object) -> dict[str, object]:
    def of(value: object) -> object:
        if isinstance(value, np.ndarray):
            return zlib.crc32(value.tobytes())
        if isinstance(value, keras.Variable | keras.Layer):
            return id(value)
        return id(value) if ops.is_tensor(value) else repr(value)

    return {name: of(value) for name, value in vars(env).items()}


def _play(simulator: Simulator) -> list[np.ndarray]:
    spec = simulator.spec
    simulator.seeds.state.assign([0, 0])
    start = simulator.start()
    _check_observation(simulator, start)
    mask = None if start.observation.mask is None else ops.convert_to_numpy(start.observation.mask)
    action = spec.actions.to_env(spec.actions.random(np.random.default_rng(0), simulator.size, mask))
    following, outcome = simulator.advance(start, narrowed(spec.actions.stack(action)))
    _check_observation(simulator, following, ~ops.convert_to_numpy(outcome.ended))
    parts = keras.tree.flatten((start, following, outcome))
    return [ops.convert_to_numpy(part) for part in parts if part is not None]


def _check_observation(simulator: Simulator, episodes: Episodes, live: np.ndarray | bool = True) -> None:
    spec = simulator.spec
    values = map(ops.convert_to_numpy, spec.observations.flatten(simulator.raw_observation(episodes)))
    spec.check(frame := spec.convert(spec.observations.nest(list(values)), None, simulator.size))
    for index, (leaf, array) in enumerate(zip(spec.leaves, frame.leaves)):
        if leaf.is_box:
            low, high = leaf.space.low.astype(np.float64), leaf.space.high.astype(np.float64)
            slack = 1e-5 * np.abs(array)
            outside = (array + slack < low) | (array - slack > high)
            if leaf.set_path is not None:
                outside[~frame.leaves[spec.observations.masks[index]]] = False
            outside = outside.reshape(simulator.size, -1).any(axis=1) & live
            if outside.any():
                row = int(outside.argmax())
                raise BadValue(f"{leaf.label} = {array[row]!s:.100}", f"Expected a member of {leaf.space}.", row)
