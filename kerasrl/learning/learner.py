"""What `compile` was given, and the optimizers, loss and metrics that follow from it."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import keras
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.learning.clock import Clock
from kerasrl.learning.compiler import Compiler
from kerasrl.learning.optimizers import Optimizers, Plan, as_optimizer
from kerasrl.learning.targets import Targets
from kerasrl.ops import weighted_mean

Loss = Callable[[Tensor, Tensor], Tensor]


class LearnerHooks(NamedTuple):
    """The agent's bound methods, and its lists of variables and metrics as Keras tracks them."""

    train_step: Callable[[Batch], Logs]
    keeps_updating: Callable[[Logs], Tensor]
    default_optimizers: Callable[[], Plan]
    variables: Callable[[], list[keras.Variable]]
    metrics: Callable[[], list[keras.Metric]]


class Rehearsing(Protocol):
    """What `imitate` leaves behind. See `rehearsal.py`."""

    has_imitated: bool

    @property
    def is_running(self) -> bool: ...

    def around_updates(self) -> contextlib.AbstractContextManager[None]: ...


class Learner:
    """Owns the optimizers, and keeps them in step with edits to the networks.

    Attributes:
        given: The optimizers that `compile` got, by name.
        optimizers: Those in use, once the agent is both compiled and built.
        rehearsal: Set when the agent is built.
    """

    rehearsal: Rehearsing

    def __init__(self, hooks: LearnerHooks, clock: Clock, compiler: Compiler) -> None:
        self.hooks, self.clock, self.compiler = hooks, clock, compiler
        self.targets = Targets()
        self.given: dict[str, keras.Optimizer] = {}
        self.optimizers: Optimizers | None = None
        self.loss: Loss | None = None
        self.metrics: list[keras.Metric] = []
        # As the user gave them, for the config.
        self._identifiers: dict[str, object] = {}
        self._watch, self._layer_numbers = _Constants([], []), _Constants([], [])
        self._spells = 0
        self._lent: keras.Optimizer | None = None
        self._fitting = threading.RLock()

    def configure(self, optimizers: Mapping[str, object], loss: object, metrics: Sequence[object] | None) -> None:
        listed = [] if metrics is None else keras.tree.flatten(metrics)
        with self.compiler.devices.scope():
            given = {name: as_optimizer(name, value) for name, value in optimizers.items() if value is not None}
            made = [_as_metric(identifier) for identifier in listed]
        self.loss = None if loss is None else keras.losses.get(loss)
        self.given, self.metrics, self._identifiers = given, made, {"loss": loss, "metrics": listed}

    def compile_arguments(self) -> dict[str, object]:
        # The optimizers in use, so that a later release's defaults cannot change a saved agent.
        optimizers = self.current_optimizers() or self.given
        how = {"jit_compile": self.compiler.jit_compile, "run_eagerly": self.compiler.run_eagerly}
        return {**optimizers, **self._identifiers, **how}

    def build_optimizers(self) -> None:
        halves = any(layer.compute_dtype == "float16" for layer in self.compiler.all_layers())
        if halves and not backend.scales_loss:
            halves = False
            message = "Only TensorFlow scales float16 losses, so small gradients vanish. Use mixed_bfloat16."
            warnings.warn(message, stacklevel=2)
        devices = self.compiler.devices
        given = [variable for optimizer in self.given.values() for variable in optimizer.variables]
        devices.require_own(self.hooks.variables() + given)
        self.targets.follow_freezing()
        twins = [pair for twin in self.targets.twins for pair in twin.link.followed]
        with devices.scope():
            self.optimizers = Optimizers(
                self.hooks.default_optimizers(), self.given, self.optimizers, self._steps, halves, twins
            )
        self._start_watching()

    def find_optimizer(self, name: str) -> keras.Optimizer | Optimizers | None:
        """What the agent's attribute of this name is. With several, `optimizer` stands for all of them."""
        if name == "optimizer" and self._lent is not None:
            return self._lent
        if self.optimizers is None:
            return self.given.get(name)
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
        with self.compiler.lock:
            others = {} if name == "optimizer" else self.optimizers.named if self.optimizers else self.given
            before, self.given = self.given, {**others, name: as_optimizer(name, value)}
            try:
                if self.optimizers is not None:
                    self.build_optimizers()
            except ValueError:
                self.given = before
                raise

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
            self.optimizers.replan(self.hooks.default_optimizers())
            self._start_watching()

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A spell of updates. It takes up the edits made since the last one."""
        with self.compiler.lock:
            self.follow_edits()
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
            self.targets.follow(1.0)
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
        variables = self.hooks.variables() + [v for metric in self.hooks.metrics() for v in metric.variables]
        variables += self.optimizers.variables if self.optimizers else []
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

    def _steps(self) -> Tensor:
        moment = self.clock.moment
        return self.clock.steps if moment is None else moment.steps.real()

    def _start_watching(self) -> None:
        assert self.optimizers is not None
        self.compiler.forget()
        self._watch = _Constants(self.hooks.variables(), self.optimizers.settings())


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


def _as_metric(identifier: object) -> keras.Metric:
    """A metric under the name that Keras would log it by."""
    metric = keras.metrics.get(identifier)
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", None))
    if isinstance(identifier, str):
        metric.name = identifier
    return metric
