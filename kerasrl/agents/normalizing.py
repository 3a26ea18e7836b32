"""Which normalisers an agent has: what "auto" comes to, and what a file may change about that."""

from collections.abc import Sequence
from typing import NamedTuple

from kerasrl.networks.normalizers import Coding, may_hold_codes
from kerasrl.spaces.observations import Leaf


class Normalizers(NamedTuple):
    """The two settings, under their names in the agent."""

    normalize_observations: bool | str
    normalize_rewards: bool | str

    def resolved(
        self, leaves: Sequence[Leaf], codings: Sequence[Coding], keeps_inputs: bool, keeps_units: bool
    ) -> "Normalizers":
        """For a new agent. The two flags say what "auto" must leave as it is."""
        observations, rewards = self
        observations = not keeps_inputs if observations == "auto" else observations
        if observations is True and any(map(may_hold_codes, leaves, codings)):
            observations = "codes"
        return Normalizers(observations, not keeps_units if rewards == "auto" else rewards)

    def for_file(self, saved: "Normalizers") -> "Normalizers":
        """Weights mean something only with the normalisers that they were trained with, so what is open follows."""
        observations, rewards = self
        if observations == "auto" or (observations is True and saved.normalize_observations == "codes"):
            observations = saved.normalize_observations
        return Normalizers(observations, saved.normalize_rewards if rewards == "auto" else rewards)
