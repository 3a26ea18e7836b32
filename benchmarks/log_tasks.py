"""Tasks that come as logs of past decisions, with the simulators that tell what a policy is really worth."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

# Discounts. Each month a customer gets one of four offers. A discount sells more now, and builds a habit that sells
# less later. Idle customers leave. Over 8 months the past policy earns 121 euros a customer and the optimum 176.
# With `horizon=1` they earn 22.3 and 28.0. A policy maps a table of raw rows to offers, by name or by number.

OFFERS = np.array(["none", "off10", "off20", "off30"])
SEGMENTS = np.array(["student", "family", "business"])
CHANNELS = np.array(["web", "app", "store"])
NUMERIC = ["income_eur", "basket_eur", "days_idle", "recent_deals", "contact_no"]
CATEGORICAL = ["segment", "channel"]
HORIZON = 8

_MARGIN = 0.55
_DISCOUNT = np.array([0.0, 0.1, 0.2, 0.3])
_HABIT_CHANGE = np.array([-1, 0, 1, 1])
_LOG_INCOME = np.array([9.9, 10.8, 11.3])
_LEVELS = 5

TablePolicy = Callable[[pd.DataFrame], np.ndarray]


class _Customers:
    """What stays the same about each customer, and how they answer an offer."""

    def __init__(self, segment: np.ndarray, on_app: np.ndarray, income: np.ndarray, basket: np.ndarray) -> None:
        self.basket = basket
        self.interest = np.array([-2.0, -0.8, 0.6])[segment] + 0.3 * on_app
        self.sensitivity = np.array([12.0, 8.0, 1.5])[segment] * (income / 50_000) ** -0.3

    def chance_of_sale(self, habit: np.ndarray, offer: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(0.3 * habit - self.interest - self.sensitivity * _DISCOUNT[offer]))

    def action_values(self, months: int) -> Iterator[np.ndarray]:
        """The best values, as [habit, idle, offer, customer], with 1 month left, then 2, and so on."""
        habit, idle, offer = np.indices((_LEVELS, _LEVELS, len(OFFERS)))
        next_habit, next_idle = _next_habit(habit, offer), np.minimum(idle + 1, _LEVELS - 1)
        sale = self.chance_of_sale(habit[..., None], offer[..., None])
        margin = self.basket * (_MARGIN - _DISCOUNT[offer, None])
        value = np.zeros((_LEVELS, _LEVELS, len(self.basket)))
        for _ in range(months):
            sold = margin + _stays(0) * value[next_habit, 0]
            values = sale * sold + (1 - sale) * _stays(next_idle[..., None]) * value[next_habit, next_idle]
            value = values.max(axis=2)
            yield values


def _next_habit(habit: np.ndarray, offer: np.ndarray) -> np.ndarray:
    return np.clip(habit + _HABIT_CHANGE[offer], 0, _LEVELS - 1)


def _stays(idle: np.ndarray | int) -> np.ndarray | float:
    return 0.98 - 0.08 * idle


def _draw_customers(count: int, rng: np.random.Generator) -> tuple[_Customers, pd.DataFrame, np.ndarray, np.ndarray]:
    """Customers, the columns that the shop has about them, and their first habit and idle months."""
    segment, channel = rng.integers(3, size=count), rng.integers(3, size=count)
    income, basket = np.exp(rng.normal(_LOG_INCOME[segment], 0.4)), np.exp(rng.normal(4.6, 0.3, count))
    known = {
        "income_eur": np.where(rng.random(count) < 0.15, np.nan, income.round()),
        "basket_eur": basket.round(2),
        "segment": SEGMENTS[segment],
        "channel": np.where(rng.random(count) < 0.05, None, CHANNELS[channel]),
    }
    customers = _Customers(segment, channel == 1, income, basket)
    return customers, pd.DataFrame(known), rng.integers(3, size=count), rng.integers(3, size=count)


def past_probabilities(rows: pd.DataFrame) -> np.ndarray:
    """The past policy: the longer idle, the deeper the discount, with 40% of offers drawn at random."""
    return 0.1 + 0.6 * np.eye(4)[np.minimum(rows["days_idle"].to_numpy() // 30 + 1, 3).astype(int)]


def planned_offers(rows: pd.DataFrame, horizon: int = HORIZON) -> np.ndarray:
    """A good policy that reads only the table. It plans for a typical customer of each segment."""
    typical = _Customers(np.arange(3), np.zeros(3), np.exp(_LOG_INCOME), np.ones(3))
    best = np.stack(list(typical.action_values(horizon))[::-1]).argmax(axis=3)
    segment = pd.Index(SEGMENTS).get_indexer(rows["segment"])
    return best[rows["contact_no"], rows["recent_deals"], rows["days_idle"] // 30, segment]


def draw(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """A choice from each row of probabilities, by a random number from 0 to 1."""
    return np.minimum((probabilities.cumsum(axis=1) < uniform[:, None]).sum(axis=1), probabilities.shape[1] - 1)


def _months(policy: TablePolicy | None, count: int, horizon: int, seed: int) -> Iterator[pd.DataFrame]:
    rng = np.random.default_rng(seed)
    customers, known, habit, idle = _draw_customers(count, rng)
    everyone, present = np.arange(count), np.ones(count, bool)
    for month in range(horizon):
        rows = known.assign(days_idle=30 * idle, recent_deals=habit, contact_no=month)[NUMERIC + CATEGORICAL]
        past, luck = past_probabilities(rows), rng.random((3, count))
        offer = draw(past, luck[0]) if policy is None else np.asarray(policy(rows))
        if offer.dtype.kind not in "iu":
            offer = pd.Index(OFFERS).get_indexer(offer)
        sold = luck[1] < customers.chance_of_sale(habit, offer)
        reward = (sold * customers.basket * (_MARGIN - _DISCOUNT[offer])).round(2)
        yield rows.assign(customer=everyone, action=OFFERS[offer], propensity=past[everyone, offer], reward=reward)[
            present
        ]
        habit, idle = _next_habit(habit, offer), np.where(sold, 0, np.minimum(idle + 1, _LEVELS - 1))
        present = present & (luck[2] >= 1 - _stays(idle))


def make_logs(
    customers: int = 8_000, horizon: int = HORIZON, seed: int = 0, policy: TablePolicy | None = None
) -> pd.DataFrame:
    """Shuffled rows. `propensity` is the past policy's, so it holds only without `policy`."""
    logs = pd.concat(_months(policy, customers, horizon, seed), ignore_index=True)
    customer = logs.pop("customer")
    days = pd.to_timedelta(30 * logs["contact_no"] + customer % 28, "D")
    logs.insert(0, "customer_id", "C" + customer.astype(str).str.zfill(6))
    logs.insert(1, "timestamp", pd.Timestamp("2025-01-01") + days)
    return logs.sample(frac=1, random_state=seed).reset_index(drop=True)


def true_value(
    policy: TablePolicy | None = None, horizon: int = HORIZON, customers: int = 50_000, seed: int = 123
) -> float:
    """The mean margin of a simulated customer, in euros. None is the past policy."""
    return sum(rows["reward"].sum() for rows in _months(policy, customers, horizon, seed)) / customers


def optimum(horizon: int = HORIZON, customers: int = 50_000, seed: int = 123) -> float:
    """By dynamic programming. It knows the missing values too, so it is a slight upper bound."""
    drawn, _, habit, idle = _draw_customers(customers, np.random.default_rng(seed))
    value = 0.0
    for values in drawn.action_values(horizon):
        value = values[habit, idle, :, np.arange(customers)].max(axis=1).mean()
    return value


class Sepsis:
    """ICU-Sepsis (Choudhary et al., 2024): a model of intensive care, where the reward is 1 for survival.

    A policy is a table of probabilities, as [state, action]. Needs `pip install --no-deps icu-sepsis`.
    """

    STATES, ACTIONS = 713, 25  # Three more states end the episode.

    def __init__(self) -> None:
        # Importing the package needs the old `gym`, so this reads its model's file.
        package = importlib.util.find_spec("icu_sepsis")
        if package is None:
            raise ModuleNotFoundError("This task needs `pip install --no-deps icu-sepsis`.")
        with np.load(Path(package.origin).parent / "envs" / "assets" / "dynamics.npz") as model:
            self.moves, self.rewards = model["tx_mat"][: self.STATES], model["r_mat"][: self.STATES]
            self.start, self.clinicians = model["d_0"][: self.STATES], model["expert_policy"][: self.STATES]
        self.mean_reward = np.einsum("sat,sat->sa", self.moves, self.rewards)

    def _state_values(self, policy: np.ndarray) -> np.ndarray:
        moves = np.einsum("sa,sat->st", policy, self.moves)[:, : self.STATES]
        return np.linalg.solve(np.eye(self.STATES) - moves, (policy * self.mean_reward).sum(axis=1))

    def true_value(self, policy: np.ndarray) -> float:
        return float(self.start @ self._state_values(policy))

    def best(self, at_least: float = 0.0) -> np.ndarray:
        """The best policy among the actions to which the clinicians give at least this chance."""
        allowed = self.clinicians >= np.minimum(at_least, self.clinicians.max(axis=1, keepdims=True))
        policy = self.clinicians
        for _ in range(10):
            values = self.mean_reward + self.moves[..., : self.STATES] @ self._state_values(policy)
            policy = np.eye(self.ACTIONS)[np.where(allowed, values.round(10), -np.inf).argmax(axis=1)]
        return policy

    def make_logs(self, patients: int, seed: int) -> pd.DataFrame:
        rng, tables = np.random.default_rng(seed), []
        patient, state = np.arange(patients), rng.choice(self.STATES, patients, p=self.start)
        while len(patient):
            action = draw(self.clinicians[state], rng.random(len(state)))
            following = draw(self.moves[state, action], rng.random(len(state)))
            columns = {"patient": patient, "step": len(tables), "state": state, "action": action}
            reward, propensity = self.rewards[state, action, following], self.clinicians[state, action]
            tables.append(pd.DataFrame(columns | {"reward": reward, "propensity": propensity}))
            patient, state = patient[following < self.STATES], following[following < self.STATES]
        return pd.concat(tables, ignore_index=True)


class Heating:
    """Box actions: two heaters keep two adjoining rooms at 0, against the weather, for 20 steps.

    The observation is both temperatures and the weather. The past policy is a weak thermostat, with noise.
    """

    OBSERVATION, ACTION = ["room_1", "room_2", "weather"], ["heater_1", "heater_2"]
    STEPS, NOISE = 20, 0.25

    @staticmethod
    def thermostat(observation: np.ndarray, strength: float) -> np.ndarray:
        return -0.5 * np.tanh(strength * (observation[:, :2] + 0.5 * observation[:, 2:]))

    past = functools.partial(thermostat, strength=0.3)
    good = functools.partial(thermostat, strength=1.0)

    def make_logs(
        self, episodes: int, seed: int, policy: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> pd.DataFrame:
        rng, tables = np.random.default_rng(seed), []
        rooms, weather = rng.normal(0, 1, (episodes, 2)), rng.normal(0, 1, (episodes, 1))
        for step in range(self.STEPS):
            observation, noise = np.hstack([rooms, weather]), rng.normal(0, 1, (episodes, 2))
            action = np.clip(policy(observation) if policy else self.past(observation) + self.NOISE * noise, -1, 1)
            density = np.exp(-0.5 * (noise**2).sum(axis=1)) / (2 * np.pi * self.NOISE**2)
            drift = 0.1 * (rooms[:, ::-1] - rooms) + 0.15 * (weather - rooms)
            rooms = rooms + drift + 0.6 * np.tanh(1.5 * action) + rng.normal(0, 0.15, rooms.shape)
            weather = 0.9 * weather + rng.normal(0, 0.4, weather.shape)
            reward = -(np.abs(rooms) + 0.5 * action**2).sum(axis=1)
            table = pd.DataFrame(np.hstack([observation, action]), columns=self.OBSERVATION + self.ACTION)
            tables.append(table.assign(episode=np.arange(episodes), step=step, reward=reward, propensity=density))
        return pd.concat(tables, ignore_index=True)

    def true_value(self, policy: Callable[[np.ndarray], np.ndarray] | None = None, episodes: int = 100_000) -> float:
        return self.make_logs(episodes, 123, policy)["reward"].sum() / episodes
