"""What KerasTuner needs of a trial. It is known by its callbacks' attributes, so it is never imported."""

import math
import warnings
from collections.abc import Sequence

from keras.callbacks import Callback

from kerasrl.fitting.budget import Budget


def worst_scores(callbacks: Sequence[Callback]) -> dict[str, float]:
    """For each log that a tuner ranks by, a value that any other beats. It would keep a NaN as the best."""
    directions: dict[str, str] = {}
    for callback in callbacks:
        objective = getattr(callback, "objective", None)
        if objective is not None and hasattr(objective, "better_than"):
            directions |= getattr(objective, "name_to_direction", {objective.name: objective.direction})
    return {name: -math.inf if direction == "max" else math.inf for name, direction in directions.items()}


def check_hyperband(callbacks: Sequence[Callback], budget: Budget) -> None:
    """Hyperband shortens a trial through `epochs`, which `steps` defeats."""
    total = f"steps={budget.steps}" if budget.seconds == math.inf else f"minutes={budget.seconds / 60:g}"
    for callback in callbacks if budget.total_given else ():
        hyperparameters = getattr(getattr(callback, "trial", None), "hyperparameters", None)
        if "tuner/epochs" in getattr(hyperparameters, "values", ()):
            warnings.warn(
                f"Hyperband sets each trial's length through `epochs`, but `{total}` gives even its shortest "
                "trials that budget. Pass `steps_per_epoch` to `search` in its place.",
                stacklevel=2,
            )
