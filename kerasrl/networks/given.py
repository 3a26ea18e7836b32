"""The networks that a user gave an agent: how to call each, and how its inputs and outputs were read."""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NotRequired, TypedDict

import keras
import numpy as np
from keras import ops

from kerasrl import _checks
from kerasrl._types import Nest, Tensor
from kerasrl.networks.normalizers import Coding, ObservationCoder
from kerasrl.networks.outputs import PROBED_ITEMS, Range, find_range, flat
from kerasrl.networks.ranges import read_range, read_scaled_range
from kerasrl.networks.replica import Replica
from kerasrl.networks.wiring import Wiring, agree_on_codings
from kerasrl.spaces.sets import resized
from kerasrl.spaces.spec import Spec


class _SavedRange(TypedDict):
    low: list[float]
    high: list[float]
    softmax: bool
    clips: NotRequired[bool]


class Readings(TypedDict, total=False):
    """As files hold them. Format 1 has none, so for it they are made again, in that format's way.

    Attributes:
        ranges: Under keys such as "actor/0".
        trainable: Of each network's weights when the agent was built, which fixes the order of a twin's.
        from_format_1: Whether they were first made for a file of that format.
        before_format_3: Likewise, for either of the first two.
        auto_settings: The normalisers that were left at "auto", so that a config gives the same first weights.
    """

    codings: list[Coding]
    ranges: dict[str, _SavedRange]
    trainable: dict[str, list[bool]]
    from_format_1: bool
    before_format_3: bool
    auto_settings: list[str]


class GivenNetworks:
    """A policy means something only with the readings that it was trained under, so a file's overrule new ones.

    Attributes:
        models: By the name of their argument, with None for those that were left out.
        saved: A file's readings, to build with.
    """

    def __init__(self) -> None:
        self.models: dict[str, keras.Model | None] = {}
        self.saved: Readings | None = None
        self.auto_settings: list[str] = []
        self._guesses: list[str] = []
        self._take_actions: set[str] = set()
        self._wirings: dict[int, Wiring] = {}
        self._ranges: dict[str, Range] = {}
        self._read_models: dict[str, keras.Model] = {}
        self._trainable: dict[str, list[bool]] = {}

    def add(self, role: str, model: keras.Model | None, takes_action: bool = False) -> None:
        _checks.refuse_legacy_keras(role, model)
        self.models[role] = _checks.optional(_checks.instance_of(keras.Model, "keras.Sequential([...])"))(role, model)
        if takes_action:
            self._take_actions.add(role)

    def wire(self, spec: Spec, scale_images: bool | Literal["auto"]) -> list[Coding]:
        """Matches each network's inputs with the spaces. Returns the form in which they take each leaf."""
        self._spec, self._ranges, self._guesses = spec, {}, []
        wirings = self._wire(version=1 if self._is_from_format_1() else 2)
        self._wirings = {id(self.models[role]): wiring for role, wiring in wirings.items()}
        if self.saved:
            return self.saved["codings"]
        for doubt in (doubt for wiring in wirings.values() for doubt in wiring.doubts):
            if scale_images == "auto" or "scale_images" not in doubt:
                self.guess(doubt)
        return agree_on_codings(wirings, spec.leaves, scale_images if self.saved is None else "auto")

    def guess(self, doubt: str) -> None:
        """Notes what had to be assumed of a network. It is no error yet, since a file may settle it."""
        self._guesses.append(doubt)
        warnings.warn(doubt, stacklevel=3)

    def refuse_guesses(self) -> None:
        if self._guesses and self.saved is None:
            raise ValueError(f"The agent does not train on a guess about a network. {self._guesses[0]}")

    @contextlib.contextmanager
    def building(self, coder: ObservationCoder) -> Iterator[None]:
        """Meanwhile, weights are frozen as they were when the saved agent was built."""
        self._coder, given = coder, self._given()
        shared = {index: axes for wiring in self._wirings.values() for index, axes in wiring.open_axes.items()}
        coder.shared_axes = types.MappingProxyType(shared)
        before = [(weight, weight.trainable) for model in given.values() for weight in model.weights]
        for role, flags in (self.saved or {}).get("trainable", {}).items():
            for weight, flag in zip(given[role].weights if role in given else (), flags):
                weight.trainable = flag
        try:
            yield
            self._trainable = {role: [weight.trainable for weight in model.weights] for role, model in given.items()}
        finally:
            for weight, flag in before:
                weight.trainable = flag
        if self._is_from_format_1():
            self._warn_of_misreadings()

    def call(self, network: keras.Model, observation: Nest, action: Tensor = None, training: bool = False) -> Nest:
        inputs, keywords = self.arguments(network, observation, action)
        if keywords and isinstance(network, Replica):
            keywords = {"keywords": keywords}
        outputs = network(inputs, **keywords, training=training)
        return keras.tree.map_structure(lambda output: ops.cast(output, "float32"), outputs)

    def arguments(self, network: keras.Model, observation: Nest, action: Tensor = None) -> tuple[Nest, dict[str, Nest]]:
        origin = network.link.origin if isinstance(network, Replica) else network
        if wiring := self._wirings.get(id(origin)):
            return wiring.arguments(observation, action)
        return (observation if action is None else [observation, action]), {}

    def probe(self, role: str, network: keras.Model) -> Nest:
        """Calls a network on a batch of two, which builds it, and returns its outputs."""
        observation, action = self._example(role)
        try:
            if isinstance(network, keras.Sequential) and not network.built and ops.is_tensor(observation):
                # A call would fix its batch size at two.
                network.build((None, *observation.shape[1:]))
            outputs = self.call(network, observation, action)
        except Exception as error:
            inputs = self.arguments(network, observation, action)[0]
            shapes = keras.tree.map_structure(lambda x: str(tuple(x.shape)), inputs)
            raise ValueError(f"`{role}` failed on a batch of two, with shapes {shapes}: {error}") from error
        if self._spec.sets and self.saved is None:
            self._require_blindness_to_padding(role, network, action)
        return outputs

    def output_range(self, role: str, network: keras.Model, output: int) -> Range:
        key = f"{role}/{output}"
        if key not in self._ranges:
            self._read_models[key] = network
            self._ranges[key] = self._read(key, self.saved)
        return replace(self._ranges[key], as_trained=self._is_before_format_3())

    def readings(self) -> Readings:
        ranges = {
            key: _SavedRange(
                low=found.low.tolist(), high=found.high.tolist(), softmax=bool(found.softmax), clips=found.clips
            )
            for key, found in self._ranges.items()
        }
        codings, old = list(self._coder.codings), self._is_from_format_1()
        return Readings(
            codings=codings,
            ranges=ranges,
            trainable=self._trainable,
            from_format_1=old,
            before_format_3=self._is_before_format_3(),
            auto_settings=self.auto_settings,
        )

    @contextlib.contextmanager
    def kept_on_failure(self, on_change: Callable[[], None]) -> Iterator[None]:
        """If the block adopts a file's readings and then fails, the present ones come back."""
        ranges, saved, codings = self._ranges, self.saved, self._coder.codings if "_coder" in vars(self) else None
        try:
            yield
        except BaseException:
            if codings is not None and self.saved is not saved:
                self._ranges, self.saved, self._coder.codings = ranges, saved, codings
                on_change()
            raise

    def adopt(self, saved: Readings, can_recode: bool) -> bool:
        """Takes a file's readings once the agent is built. Returns whether compiled code must follow."""
        if saved == self.saved:
            return False
        codings = tuple(saved.get("codings") or agree_on_codings(self._wire(version=1), self._spec.leaves))
        ranges = {key: self._read(key, saved) for key in self._ranges}
        if codings != self._coder.codings and not can_recode:
            raise ValueError(
                f"The file's agent took its observations as {list(codings)}, and this one takes them as "
                f"{list(self._coder.codings)}. Load it into an agent that was made without spaces, or pass "
                f"`scale_images={'unscaled' not in codings}`."
            )
        differs = codings != self._coder.codings or any(not ranges[key].equals(self._ranges[key]) for key in ranges)
        was_older = self._is_before_format_3()
        self._coder.codings, self._ranges, self.saved = codings, ranges, saved
        if differs and self._is_from_format_1():
            self._warn_of_misreadings()
        elif differs:
            message = "The file's agent read its networks otherwise than this one did. This one now follows the file."
            warnings.warn(message, stacklevel=2)
        return differs or was_older != self._is_before_format_3()

    def _require_blindness_to_padding(self, role: str, network: keras.Model, action: Tensor | None) -> None:
        """Otherwise a decision would depend on the other rows of its batch, and an export would act otherwise."""
        layout, rng = self._spec.observations, np.random.default_rng(0)
        values = [ops.convert_to_numpy(x) for x in layout.flatten(self._example(role)[0])]
        for index in layout.masks.keys() - set(layout.masks.values()):
            if values[index].dtype.kind == "f":
                values[index] = rng.uniform(-1, 1, values[index].shape).astype(np.float32)
        padded = [resized(x, 4 * PROBED_ITEMS) if index in layout.masks else x for index, x in enumerate(values)]
        inputs = [layout.nest(list(map(ops.convert_to_tensor, leaves))) for leaves in (values, padded)]
        with keras.StatelessScope():
            results = [keras.tree.flatten(self.call(network, each, action)) for each in inputs]
        for plain, other in zip(*(map(ops.convert_to_numpy, each) for each in results)):
            other = other[tuple(map(slice, plain.shape))]
            if plain.shape[1:2] == (PROBED_ITEMS,) and np.allclose(plain.sum(axis=1), 1, atol=0.02):
                # A softmax over the slots, of which the agent takes only the items.
                other = other / other.sum(axis=1, keepdims=True)
            if np.abs(other - plain).max() > 0.03 * np.abs(plain).max() + 1e-6:
                raise ValueError(
                    f"`{role}` gives another result when a set is padded. Use the set's mask wherever items are "
                    "combined, as in `GlobalAveragePooling1D()(items, mask=mask)`, or in `attention_mask`."
                )

    def _is_before_format_3(self) -> bool:
        return self.saved is not None and self.saved.get("before_format_3", True)

    def _is_from_format_1(self) -> bool:
        return self.saved is not None and self.saved.get("from_format_1", True)

    def _given(self) -> dict[str, keras.Model]:
        return {role: model for role, model in self.models.items() if model is not None}

    def _wire(self, version: int) -> dict[str, Wiring]:
        return {
            role: Wiring(role, model, self._spec, role in self._take_actions, version)
            for role, model in self._given().items()
        }

    def _read(self, key: str, saved: Readings | None, quiet: bool = False) -> Range:
        if saved and key in saved["ranges"]:
            known = saved["ranges"][key]
            low, high = np.array(known["low"], np.float32), np.array(known["high"], np.float32)
            return Range(low, high, known["softmax"], known.get("clips", False))
        (role, output), network = key.rsplit("/", 1), self._read_models[key]
        observation, action = self._example(role)

        def run() -> Tensor:
            return flat(keras.tree.flatten(self.call(network, observation, action))[int(output)])

        if saved == {}:
            return find_range(run, network.weights)
        found, doubt = read_range(network, run, int(output))
        if role == "actor" and self._take_actions and not found.bounded:
            # An off-policy agent would squash it a second time.
            scaled = read_scaled_range(network, run)
            if scaled is not None and scaled.is_bounded.sum() > found.is_bounded.sum():
                return scaled
        # A value is used as it is, whatever its range.
        if doubt and not quiet and role != "critic":
            self.guess(f"`{role}`: {doubt}")
        return found

    def _warn_of_misreadings(self) -> None:
        faults = [
            f"took `{key.split('/')[0]}` to give {old}, where it gives {new}"
            for key, old in self._ranges.items()
            if not (new := self._read(key, None, quiet=True)).equals(old)
        ]
        wishes = [pair for wiring in self._wire(version=2).values() for pair in wiring.codings.items()]
        for index in sorted({index for index, wish in wishes if wish != self._coder.codings[index]}):
            faults.append(f"scaled or coded the {self._spec.leaves[index].label} otherwise than its network wants")
        if faults:
            warnings.warn(
                f"The kerasrl that wrote this file misread a network: it {', and '.join(faults)}. The agent goes on "
                "acting as it was trained. For a better policy, train a new one.",
                stacklevel=2,
            )

    def _example(self, role: str) -> tuple[Nest, Tensor | None]:
        """A batch of two coded observations, and of actions if this network takes them."""
        spec = self._spec
        observation = self._coder.encode(list(map(ops.convert_to_tensor, spec.example(2, PROBED_ITEMS).leaves)))
        action = ops.zeros((2, spec.actions.width), "float32") if role in self._take_actions else None
        return observation, action
