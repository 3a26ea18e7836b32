"""The pictures of a report. Each function draws one, and returns it as the address of an SVG image."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kerasrl._plotting import draw_curves
from kerasrl.analysis.behavior import Axis, Output, picture_axes

_WIDTH = 4.6
_MOST_BARS, _LONGEST_LABEL = 12, 24
_STYLE = {
    # Names stay text, which the browser draws in any script.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "kerasrl",
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def curves(logs: Mapping[str, Any], key: str) -> str:
    panel = _figure(2.8).subplots()
    draw_curves(panel, {"": [logs]}, key)
    panel.xaxis.set_major_locator(_ticks(4))
    panel.xaxis.set_major_formatter("{x:,.0f}")
    return _address(panel)


def shares(output: Output, series: Mapping[str, np.ndarray], what: str) -> str:
    """How often each value of `output` comes up in one or two series of `what`."""
    if output.labels is None:
        panel, values = _figure(2.6).subplots(), np.concatenate(list(series.values())).astype(float)
        edges = MaxNLocator(24).tick_values(values.min(), values.max() + 1e-4 * (np.ptp(values) or abs(values[0]) or 1))
        for order, (name, each) in enumerate(series.items()):
            look = {"histtype": "step", "color": "0.3"} if order else {}
            panel.hist(each, edges, weights=np.full(len(each), 1 / len(each)), label=name, **look)
        panel.set(xlabel=_short(output.name), ylabel=f"share of {what}")
        panel.yaxis.set_major_formatter(_percent())
    else:
        found = np.array([np.bincount(each, minlength=len(output.labels)) / len(each) for each in series.values()])
        shown = np.sort(np.argsort(-found.max(axis=0), kind="stable")[: 2 * _MOST_BARS])
        labels, width = [_short(output.labels[choice]) for choice in shown], 0.8 / len(series)
        # Upright bars where their labels fit side by side.
        is_upright = len(labels) * (max(map(len, labels)) + 1) <= 48
        panel = _figure(2.1 if is_upright else 1.1 + 0.18 * len(shown) * len(series)).subplots()
        draw, along, up = (
            (panel.bar, panel.xaxis, panel.yaxis) if is_upright else (panel.barh, panel.yaxis, panel.xaxis)
        )
        for order, name in enumerate(series):
            places = np.arange(len(shown)) + (order - (len(series) - 1) / 2) * width
            draw(places, found[order, shown], width, label=name, color="0.7" if order else "C0")
        along.set_ticks(range(len(shown)), labels)
        along.set(label_text=_short(output.name), inverted=not is_upright)
        up.set(label_text=f"share of {what}", major_formatter=_percent(), major_locator=_ticks(5))
    if len(series) > 1:
        panel.figure.legend(loc="outside upper right", ncols=2)
    return _address(panel)


def importance(changes: Sequence[tuple[str, float]], meaning: str) -> str:
    names, values = zip(*changes[:_MOST_BARS])
    panel = _figure(1.0 + 0.25 * len(names)).subplots()
    panel.barh(range(len(names)), values)
    panel.set_yticks(range(len(names)), list(map(_short, names)))
    panel.set(xlabel=meaning, xlim=(0, max(1.05 * values[0], 0.01)))
    panel.xaxis.set_major_locator(_ticks(5))
    panel.xaxis.set_major_formatter(_percent())
    panel.invert_yaxis()
    return _address(panel)


def patches(name: str, mean: np.ndarray, changes: np.ndarray) -> str:
    left, right = _figure(2.5).subplots(1, 2)
    _show(left, mean, f"{_short(name)}, on average")
    image = right.imshow(changes, cmap="magma", vmin=0, vmax=changes.max() or 0.01, aspect=_aspect(changes))
    right.set(title="where it matters", xticks=[], yticks=[])
    right.figure.colorbar(image, format=_percent(), shrink=0.8)
    return _address(right)


def decisions(output: Output, cells: np.ndarray, across: Axis, up: Axis) -> str:
    panel = _figure(3.4 if len(up.labels) > 4 else 2.6).subplots()
    taken = np.unique(cells[np.isfinite(cells)])
    if output.labels is None or len(taken) > 2 * _MOST_BARS:
        panel.figure.colorbar(panel.pcolormesh(cells), label=_short(output.name))
    else:
        colors = matplotlib.colormaps["viridis"](np.linspace(0.05, 0.95, len(taken)))
        ranks = np.where(np.isnan(cells), np.nan, np.searchsorted(taken, cells))
        panel.pcolormesh(ranks, cmap=ListedColormap(colors), vmin=-0.5, vmax=len(taken) - 0.5, ec="white", lw=0.3)
        labels = [_short(output.labels[int(choice)]) for choice in taken]
        if (longest := max(map(len, labels))) * len(across.labels) <= 40:
            for row, column in np.argwhere(np.isfinite(cells)):
                rank = int(ranks[row, column])
                color = "white" if rank < 0.6 * max(len(taken) - 1, 1) else "black"
                panel.text(column + 0.5, row + 0.5, labels[rank], ha="center", va="center", size=8, color=color)
            panel.set_title(_short(output.name))
        else:
            handles, columns = [Patch(color=color) for color in colors], max(50 // (longest + 7), 1)
            panel.figure.legend(handles, labels, title=_short(output.name), loc="outside upper center", ncols=columns)
    for axis, own, room in ((panel.xaxis, across, 40), (panel.yaxis, up, math.inf)):
        labels = list(map(_short, own.labels))
        crowding = math.ceil(len(labels) * (max(map(len, labels)) + 1) / room) or math.ceil(len(labels) / 14)
        # Numbers between two ticks can be guessed, and labels cannot.
        every = crowding if own.is_numeric else 1
        shown = np.arange(len(labels))[::-every][::-1]
        axis.set_ticks(
            shown + 0.5, [labels[each] for each in shown], rotation=90 * (room < math.inf and crowding > every)
        )
        axis.set_label_text(_short(own.name))
    return _address(panel)


def episode(rows: Sequence[Output]) -> str:
    """One panel for each row, against the steps."""
    panels = _figure(0.5 + 1.1 * len(rows)).subplots(len(rows), sharex=True, squeeze=False)[:, 0]
    for panel, (name, values, labels) in zip(panels, rows):
        panel.step(range(len(values)), values, where="mid", marker="." if len(values) < 30 else None)
        panel.set_title(_short(name), loc="left")
        if labels is not None and len(shown := np.unique(values[np.isfinite(values)]).astype(int)) <= 5:
            panel.set_yticks(shown, [_short(labels[each]) for each in shown])
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(_ticks(8, integer=True, min_n_ticks=1))
    return _address(panels[0])


def frames(pictures: np.ndarray) -> str:
    """Some of an episode's."""
    shown = np.unique(np.linspace(0, len(pictures) - 1, 6).astype(int))
    panels = _figure(1.7 * math.ceil(len(shown) / 3)).subplots(math.ceil(len(shown) / 3), 3, squeeze=False).ravel()
    for panel, step in zip(panels, shown):
        _show(panel, pictures[step], f"step {step}")
    for panel in panels[len(shown) :]:
        panel.set_axis_off()
    return _address(panels[0])


def _show(panel: Any, array: np.ndarray, title: str) -> None:
    """Up to three channels are colours, and more are averaged."""
    array = np.moveaxis(np.atleast_3d(array), picture_axes(array.shape), (0, 1)).astype(float)
    array = (array - array.min()) / (np.ptp(array) or 1)
    is_color = array.shape[2] in (2, 3)
    array = array[..., [0, 1, -1]] if is_color else array.mean(axis=2)
    panel.imshow(array, cmap="gray", aspect=_aspect(array), interpolation="nearest")
    panel.set(title=title, xticks=[], yticks=[])


def _ticks(count: int, **options: Any) -> MaxNLocator:
    return MaxNLocator(count, steps=[1, 2, 5, 10], **options)


def _percent() -> FuncFormatter:
    return FuncFormatter(lambda share, _: f"{100 * share:.3g}%")


def _aspect(array: np.ndarray) -> str:
    return "equal" if 0.5 <= array.shape[0] / array.shape[1] <= 2 else "auto"


def _short(name: object) -> str:
    """Also without the control characters that XML forbids."""
    text = "".join(each if each.isprintable() else " " for each in str(name))
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL // 2]}…{text[1 - _LONGEST_LABEL // 2 :]}"


def _figure(height: float) -> Any:
    return Figure((_WIDTH, height), layout="constrained")


def _address(panel: Any) -> str:
    panel.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
