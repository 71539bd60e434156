"""The report's plots, as PNG files in base64."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from textwrap import shorten
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedveil_cli.simulation.study.names import PRIVATE, title_of

_PRIVATE_COLOUR, _PLAIN_COLOUR, _LOSS_COLOUR = "#2b5d9b", "#8a94a3", "#b3261e"


def plot_methods(entries: Mapping[str, Any], loss: str, headline: str | None) -> str:
    """The first entry is the baseline."""
    figure = Figure(figsize=(10, 1.1 + 0.33 * len(entries)), layout="constrained")
    titles = {headline: f"{title_of(headline)} (higher is better)"} if headline else {}
    titles[loss] = f"{title_of(loss)} (lower is better)"
    colours = [_PRIVATE_COLOUR if name.endswith(PRIVATE) else _PLAIN_COLOUR for name in entries]
    for axes, (metric, title) in zip(
        figure.subplots(1, len(titles), sharey=True, squeeze=False)[0], titles.items(), strict=True
    ):
        values = [entry.get(metric, math.nan) for entry in entries.values()]
        axes.axvline(values[0], color=_PLAIN_COLOUR, linestyle=":", linewidth=1)
        axes.scatter(values, list(entries), c=colours, s=55, zorder=3)
        spreads = [entry.get("spread", {}).get(metric, 0) for entry in entries.values()]
        axes.errorbar(values, list(entries), xerr=spreads, fmt="none", ecolor=_PLAIN_COLOUR, linewidth=1)
        for name, value, spread in zip(entries, values, spreads, strict=True):
            place = (value + spread, name)
            axes.annotate(f"{value:.4f}", place, xytext=(7, 0), textcoords="offset points", va="center", size=9)
        axes.margins(x=0.18, y=0.08)
        axes.locator_params(axis="x", nbins=5)
        _finish(axes, title)
    figure.axes[0].invert_yaxis()
    return _encode(figure)


def plot_gains(sites: Sequence[Mapping[str, Any]], loss: str, rival: str) -> str:
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(sites)), layout="constrained")
    axes = figure.subplots()
    gains = [100 * site["gain"] for site in sites]
    bars = axes.barh(range(len(sites)), gains, color=[_PRIVATE_COLOUR if gain >= 0 else _LOSS_COLOUR for gain in gains])
    axes.bar_label(bars, [f"{gain:+.1f}%" for gain in gains], padding=3, size=9)
    # Names are the user's text, so a dollar sign must not start a formula.
    names = [f"{site['number']}. {shorten(site['name'], 36, placeholder='...')}" for site in sites]
    axes.set_yticks(
        range(len(sites)), [name if name.isascii() else name.split(" ")[0] for name in names], parse_math=False
    )
    axes.axvline(0, color="#1d2430", linewidth=0.8)
    # At least a per cent each way, so that next to nothing does not look like much.
    axes.set_xlim(min(-1, 1.25 * min(gains)), max(1, 1.25 * max(gains)))
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel(f"Per cent less {title_of(loss).lower()} than {rival}", parse_math=False)
    _finish(axes, "What joining gains each site, largest site first")
    return _encode(figure)


def plot_checks(entries: Mapping[str, Any]) -> str:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, entry in entries.items():
        losses, best = entry["validation_losses"], entry["best_round"]
        (line,) = axes.plot(list(losses), list(losses.values()), label=name, linewidth=1)
        axes.plot(best, losses[best], "o", color=line.get_color())
    axes.legend(frameon=False)
    axes.set_xlabel("Round")
    _finish(axes, "Validation loss as the server sees it. A dot marks the model that is kept")
    return _encode(figure)


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(title, size=11, loc="left", parse_math=False)
    axes.grid(color="#e8ebef")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _encode(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return base64.b64encode(image.getvalue()).decode()
