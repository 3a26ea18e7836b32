"""Draws the docs' plots from the files in `results/`."""

import json
from pathlib import Path

import numpy as np
from matplotlib import pyplot

HERE = Path(__file__).parent
IMAGES = HERE.parent / "docs" / "images"
COLOURS = {"kerasrl": "#d00000", "kerasrl-jax": "#f08080"}
RATES = ("kerasrl", "kerasrl-jax", "stable_baselines3", "sbx", "rejax", "limit")


def ratio_to(peers: tuple[str, ...], ours: str, result: dict) -> list[float] | None:
    """The median, the lowest and the highest, beside the one of these peers that has a ratio."""
    return next(filter(None, (result["ratios"].get(f"{ours} / {peer}") for peer in peers)), None)


def speed() -> None:
    results = json.loads((HERE / "results" / "speed.json").read_text())
    python_peers = ("stable_baselines3", "sbx")
    shown = {name: result for name, result in results.items() if "rejax" not in result["rates"]}
    figure, panel = pyplot.subplots(figsize=(11, 3.8), layout="constrained")
    for index, (ours, colour) in enumerate(COLOURS.items()):
        median, low, high = np.transpose([ratio_to(python_peers, ours, result) for result in shown.values()])
        places = np.arange(len(shown)) + 0.4 * index - 0.2
        panel.bar(places, median, 0.4, yerr=(median - low, high - median), label=ours, color=colour)
    panel.axhline(1, color="black", linewidth=1)
    panel.set_xticks(range(len(shown)), shown, rotation=30, ha="right")
    panel.set_ylabel("speed, over the faster peer's")
    panel.grid(axis="y", alpha=0.3)
    panel.legend()
    figure.savefig(IMAGES / "speed.png", dpi=80)
    for name, result in results.items():
        cells = [f"{result['rates'][library]:,.0f}" if library in result["rates"] else "" for library in RATES]
        ratios = [ratio_to(peers, ours, result) for peers in (python_peers, ("rejax",)) for ours in COLOURS]
        cells += ["{:.1f} ({:.1f} to {:.1f})".format(*ratio) if ratio else "" for ratio in ratios]
        print(f"| `{name}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    speed()
