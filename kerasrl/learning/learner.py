"""What `compile` was given, and the optimizers, loss and metrics that follow from it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
from keras import ops

from kerasrl import backend
from kerasrl._types import Tensor
from kerasrl.learning.algorithm import Algorithm
from kerasrl.learning.clock import Clock
from kerasrl.learning.compiler import Compiler
from kerasrl.learning.given_optimizers import Changes, Given, UnbuiltOptimizer, combine
from kerasrl.learning.optimizers import Optimizers
from kerasrl.learning.targets import Targets
from kerasrl.ops import weighted_mean

Loss = Callable[[Tensor, Tensor], Tensor]


class Learner:
    """Owns the optimizers, and keeps them in step with edits to the networks.

    Attributes:
        given: The optimizers that `compile` got, by name.
        is_tuned: Whether it never got one.
        optimizers: Those in use, once the agent is both compiled and built.
    """

    def __init__(self, agent: Algorithm, clock: Clock, compiler: Compiler) -> None:
        self.agent, self.clock, self.compiler = agent, clock, compiler
        self.targets = Targets()
        self.given: Given = {}
        self.is_tuned = True
        self.optimizers: Optimizers | None = None
        self.loss: Loss | None = None
        self.metrics: list[keras.Metric] = []
        # As the user gave them, for the config.
        self._identifiers: dict[str, object] = {}
        self._watch, self._layer_numbers = _Constants([], []), _Constants([], [])
        self._undo_configure: Callable[[], None] = lambda: None
        self._was_refused = False
        # Why it cannot train. Such an agent still loads and acts.
        self._obstacle: str | None = None
        self._spells = 0
        self._lent: keras.Optimizer | None = None
        self._fitting = threading.RLock()

    def configure(self, optimizers: Mapping[str, object], loss: object, metrics: Sequence[object] | None) -> None:
        """Changes only what is not None."""
        if self._was_refused:
            self._undo_configure()
        before = {name: vars(self)[name] for name in ("given", "loss", "metrics", "_identifiers")}
        identifiers = {"loss": None, "metrics": [], **self._identifiers}
        made_loss, made_metrics = self.loss, self.metrics
        with self.compiler.devices.scope():
            given = combine(self._kept(), {name: value for name, value in optimizers.items() if value is not None})
            if metrics is not None:
                identifiers["metrics"] = listed = keras.tree.flatten(metrics)
                made_metrics = _as_metrics(listed)
        if loss is not None:
            identifiers["loss"], made_loss = loss, keras.losses.get(loss)
        self.given, self.loss, self.metrics, self._identifiers = given, made_loss, made_metrics, identifiers
        self.is_tuned &= all(value is None for value in optimizers.values())
        self._undo_configure, self._was_refused = lambda: vars(self).update(before), False

    def compile_arguments(self) -> dict[str, object]:
        # The optimizers in use, so that a later release's defaults cannot change a saved agent.
        how = {"jit_compile": self.compiler.jit_compile, "run_eagerly": self.compiler.run_eagerly}
        return {**self._kept(), **self._identifiers, **how}

    def build_optimizers(self) -> None:
        halves = any(layer.compute_dtype == "float16" for layer in self.compiler.all_layers())
        devices = self.compiler.devices
        given = [v for optimizer in self.given.values() if not isinstance(optimizer, dict) for v in optimizer.variables]
        try:
            devices.require_own(self.agent.variables + given)
            self.targets.follow_freezing()
            twins = [pair for twin in self.targets.twins for pair in twin.link.followed]
            with devices.scope():
                plan, scales = self.agent.default_optimizers(), halves and backend.scales_loss
                self.optimizers = Optimizers(plan, self.given, self.optimizers, self._steps, scales, twins)
        except (TypeError, ValueError):
            # Or every later `compile` would keep what was refused. An unbuilt agent refuses it again until then.
            self._was_refused = True
            if self.optimizers is not None:
                self._undo_configure()
            raise
        self._undo_configure, self._was_refused = lambda: None, False
        self._obstacle = None
        if halves and not backend.scales_loss:
            self._obstacle = (
                "Only TensorFlow scales float16 losses, and without that small gradients vanish. Make the agent with "
                "the dtype policy mixed_bfloat16, or train it on TensorFlow."
            )
        elif paths := self.optimizers.unequal_twin(twins):
            self._obstacle = (
                f'The optimizer\'s patterns treat "{paths[1]}" and its twin "{paths[0]}" differently. Compile with '
                "patterns that match both."
            )
        self._start_watching()

    def find_optimizer(self, name: str) -> keras.Optimizer | Optimizers | UnbuiltOptimizer | None:
        """What the agent's attribute of this name is. With several, `optimizer` stands for all of them."""
        if name == "optimizer" and self._lent is not None:
            return self._lent
        if self.optimizers is None:
            given = self.given.get(name, {} if name == "optimizer" and self._identifiers else None)
            if isinstance(given, dict):
                return UnbuiltOptimizer(given, functools.partial(self._change_optimizer, name))
            return given
        if name == "optimizer" and list(self.optimizers.named) != [name]:
            return self.optimizers
        return self.optimizers.named.get(name)

    @contextlib.contextmanager
    def lending(self, optimizer: keras.Optimizer) -> Iterator[None]:
        """Meanwhile this is `agent.optimizer`, where callbacks look for the one that is training."""
        self._lent = optimizer
        try:
            yield
        finally:
            self._lent = None

    def current_optimizers(self) -> Mapping[str, keras.Optimizer]:
        """By name, and built for what is trainable now."""
        self.follow_edits()
        return self.optimizers.named if self.optimizers else {}

    def replace_optimizer(self, name: str, value: object, compiled: bool) -> None:
        """As `compile` would. The other optimizers keep their state."""
        if not compiled:
            raise AttributeError(f"Pass `{name}` to `compile`, which has not been called yet.")
        if value is None:
            raise TypeError(f"Expected `{name}` to be like keras.optimizers.Adam(1e-3). Received: None.")
        with self.compiler.lock:
            self.configure({name: value}, None, None)
            if self.optimizers is not None:
                self.build_optimizers()

    @contextlib.contextmanager
    def one_fit(self) -> Iterator[None]:
        if not self._fitting.acquire(blocking=False):
            raise RuntimeError("This agent is in `fit` on another thread. For more environments, pass `num_envs`.")
        try:
            yield
        finally:
            self._fitting.release()

    def watch_layer_numbers(self) -> None:
        """Once the networks are built. Flags count only in the user's own layers, and counters not at all."""
        entries = [
            (vars(layer), name)
            for layer in list(self.compiler.all_layers())[1:]
            for name, value in vars(layer).items()
            if isinstance(value, float) or (isinstance(value, bool) and _is_users_flag(layer, name))
        ]
        self._layer_numbers = _Constants([], entries)

    def follow_layer_numbers(self) -> None:
        """The part of `follow_edits` that acting needs, as after `dropout.rate = 0.1`."""
        if self._layer_numbers.changed():
            with self.compiler.lock:
                self.compiler.forget()
                self._layer_numbers.remember()

    def follow_edits(self) -> None:
        """Takes up layers that were frozen or thawed, and changed numbers that compiled code holds as constants."""
        self.follow_layer_numbers()
        if self.optimizers is None or not self._watch.changed():
            return
        with self.compiler.lock, self.compiler.devices.scope():
            self.targets.follow_freezing()
            self.optimizers.replan(self.agent.default_optimizers())
            self._start_watching()

    def call_rate_functions(self) -> None:
        """Before each cycle, for learning rates that were given as functions."""
        for rate in self.optimizers.rates if self.optimizers else ():
            rate.call_function()

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A spell of updates. It takes up the edits made since the last one."""
        if self._obstacle:
            raise ValueError(self._obstacle)
        with self.compiler.lock:
            self.follow_edits()
            self.call_rate_functions()
            self.targets.resume()
            self._spells += 1
            if self.optimizers is not None:
                self.optimizers.follow_weights()
        try:
            yield
        finally:
            with self.compiler.lock:
                # A callback or another thread may call `update` in the middle of an epoch.
                self._spells -= 1
                if not self._spells:
                    self.targets.pause()

    def start_from_weights(self) -> None:
        """Brings targets and averages up to weights that were trained in another way."""
        with self.compiler.lock:
            self.targets.copy_sources()
            self.targets.set_state({})
            if self.optimizers is not None:
                self.optimizers.follow_weights(restart=True)

    def finish(self) -> None:
        """As at the end of Keras's `fit`: with `use_ema`, the averages replace the weights."""
        assert self.optimizers is not None
        with self.compiler.lock:
            if self.optimizers.finalize():
                self.targets.pause()

    def variables(self) -> list[keras.Variable]:
        """All that an update can change."""
        variables = self.agent.variables + [v for metric in self.agent.metrics for v in metric.variables]
        if self.optimizers is not None:
            variables += self.optimizers.variables + [rate.variable for rate in self.optimizers.rates]
        return list({id(variable): variable for variable in variables}.values())

    def value_loss(
        self, targets: Tensor, predictions: Tensor, weight: Tensor, default: Callable[[Tensor], Tensor]
    ) -> Tensor:
        for metric in self.metrics:
            pair = (ops.reshape(ops.stop_gradient(values), (-1, 1)) for values in (targets, predictions))
            metric.update_state(*pair, sample_weight=ops.reshape(ops.sign(weight), (-1,)))
        if self.loss is None:
            return weighted_mean(default(targets - predictions), weight)
        per_sample = self.loss.call if isinstance(self.loss, keras.Loss) else self.loss
        return weighted_mean(per_sample(targets[..., None], predictions[..., None]), weight)

    def _kept(self) -> Given:
        """The optimizers in use, or until there are any, what was given."""
        return self.current_optimizers() or self.given

    def _change_optimizer(self, name: str, changes: Changes) -> None:
        if self.optimizers is not None:
            raise AttributeError(f"The agent has been built since this was read. Assign to `agent.{name}` afresh.")
        self.configure({name: changes}, None, None)

    def _steps(self) -> Tensor:
        moment = self.clock.moment
        return self.clock.steps if moment is None else moment.steps.real()

    def _start_watching(self) -> None:
        assert self.optimizers is not None
        self.compiler.forget()
        self._watch = _Constants(self.agent.variables, self.optimizers.settings())


@contextlib.contextmanager
def explaining_float_types(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """TensorFlow refuses to mix them, as `global_clipnorm` must if only the hidden layers are float64."""
    try:
        yield
    except (TypeError, ValueError) as error:
        others = {variable.dtype for variable in variables} - {"float32"}
        if not any(dtype in str(error) for dtype in others):
            raise
        raise TypeError(
            f"Agents learn in float32, and some of this one's weights are {min(others)}. Remove the call of "
            "`keras.backend.set_floatx`, or the dtype policy, that made them so, and make the agent again."
        ) from error


class _Constants:
    """Which variables are trainable, and entries of objects' `vars`, as they were when last remembered."""

    def __init__(self, variables: list[keras.Variable], entries: list[tuple[dict[str, object], str]]) -> None:
        self._variables, self._entries = variables, entries
        self.remember()

    def remember(self) -> None:
        self._before = self._read()

    def changed(self) -> bool:
        return bool(self._before) and any(
            new is not old and not _equal_numbers(new, old) for new, old in zip(self._read(), self._before)
        )

    def _read(self) -> list[object]:
        return [variable.trainable for variable in self._variables] + [owner[name] for owner, name in self._entries]


def _is_users_flag(layer: keras.Layer, name: str) -> bool:
    is_users = not type(layer).__module__.startswith(("keras.", "kerasrl."))
    return is_users and not name.startswith("_") and name not in ("built", "autocast", "supports_jit")


def _equal_numbers(first: object, second: object) -> bool:
    return isinstance(first, int | float) and isinstance(second, int | float) and first == second


def _as_metrics(identifiers: Sequence[object]) -> list[keras.Metric]:
    """As in Keras, a name that is taken gets a number."""
    metrics: dict[str, keras.Metric] = {}
    for metric in map(_as_metric, identifiers):
        name, number = metric.name, 0
        while metric.name in metrics and metrics[metric.name] is not metric:
            metric.name = f"{name}_{(number := number + 1)}"
        metrics[metric.name] = metric
    return list(metrics.values())


def _as_metric(identifier: object) -> keras.Metric:
    """A metric under the name that Keras would log it by."""
    metric = keras.metrics.get(identifier)
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", None))
    if isinstance(identifier, str):
        metric.name = identifier
    return metric
