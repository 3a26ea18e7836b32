"""What `fit` and `evaluate` print."""

import math
import sys
from collections.abc import Collection

from tqdm.auto import tqdm

from kerasrl import _checks
from kerasrl.fitting.budget import ENDLESS

check_verbose = _checks.one_of("auto", 0, 1, 2)


class Progress:
    """`verbose=1` is a bar with a line for each epoch, and 2 is the lines alone, which suits a log file.

    Args:
        seconds: If they are limited, the bar shows the share of them or of the `total` that is used, whichever is more.
        passed: Those that earlier calls have spent.
    """

    def __init__(
        self,
        verbose: int | str,
        total: int,
        done: int = 0,
        unit: str = "step",
        seconds: float = math.inf,
        passed: float = 0.0,
    ) -> None:
        if verbose == "auto":
            verbose = 1 if sys.stdout.isatty() or "ipykernel" in sys.modules else 2
        self._verbose, self._bar, self._total = verbose, None, total
        self._seconds = seconds
        if verbose == 1 and seconds < math.inf:
            share, layout = self._share(done, passed), "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(total=1, initial=share, bar_format=layout, miniters=0, file=sys.stdout, dynamic_ncols=True)
        elif verbose == 1:
            self._bar = tqdm(
                total=total if total < ENDLESS else None,
                initial=done,
                unit=unit,
                unit_scale=total > 999,
                file=sys.stdout,
                dynamic_ncols=True,
            )

    def advance(self, done: int, passed: float = 0.0) -> bool:
        """Returns whether the bar was redrawn."""
        if self._bar is None:
            return False
        reached = self._share(done, passed) if self._seconds < math.inf else min(done, self._total)
        return bool(self._bar.update(reached - self._bar.n))

    def _share(self, done: int, passed: float) -> float:
        # Just under 1, which sums of floats might otherwise pass.
        return min(max(done / self._total, passed / self._seconds), 0.9999)

    def show(self, logs: dict[str, float]) -> None:
        if self._bar is not None:
            keys = ("steps", "episode_return") if self._seconds < math.inf else ("episode_return",)
            self._bar.set_postfix_str(_format(logs, keys), refresh=False)

    def report_epoch(self, epoch: int, epochs: int | None, logs: dict[str, float], info_keys: Collection[str]) -> None:
        validated = [key for key in logs if key.startswith("val_") and key.endswith(("episode_return", *info_keys))]
        keys: tuple[str, ...] = (
            "steps",
            "episode_return",
            *info_keys,
            *validated,
            "loss",
            "val_loss",
            "steps_per_second",
        )
        if math.isnan(logs.get("episode_return", 0)):
            keys = (keys[0], "reward_per_step", *keys[1:])
        self.show(logs)
        self.write(f"Epoch {epoch + 1}{f'/{epochs}' if epochs else ''} - {_format(logs, keys)}")

    def report(self, logs: dict[str, float], prefix: str = "") -> None:
        self.write(prefix + _format(logs, tuple(logs)))

    def write(self, line: str) -> None:
        if self._verbose:
            tqdm.write(line, file=sys.stdout)
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _format(logs: dict[str, float], keys: tuple[str, ...]) -> str:
    known = [(key, logs[key]) for key in keys if not math.isnan(logs.get(key, math.nan))]
    return " - ".join(f"{key}: {value:,.0f}" if abs(value) >= 1e3 else f"{key}: {value:.4g}" for key, value in known)
