"""A picture of the forecast beside what happened, in the busiest held-out slot."""

from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta
from pathlib import Path
from textwrap import shorten

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fedveil.plugin.task import Vector
from fedveil_tasks.taxi.grid import Demand, Grid, Integers
from fedveil_tasks.taxi.spec import LEVEL_COLOURS, LEVELS

_MAX_SITES = 4


def draw_demand_map(
    path: Path,
    title: str,
    grid: Grid,
    sites: Mapping[str, Demand],
    cells: Integers,
    forecast: Callable[[str, Integers], Vector],
) -> None:
    shown = list(sites.items())[:_MAX_SITES]
    events = sum(demand.counts(cells, np.array(grid.evaluation)).sum(0) for _, demand in shown)
    slot = grid.evaluation[int(np.argmax(events))]
    spec = grid.spec
    cell_km = spec.cell_metres / 1000

    figure = Figure(figsize=(max(3.2 * len(shown), 9), 7.6), layout="constrained")
    axes = figure.subplots(2, len(shown), squeeze=False, sharex=True, sharey=True)
    for column, (name, demand) in enumerate(shown):
        expected = forecast(name, np.array([slot]))[:, 0].argmax(1)
        happened = grid.levels(demand.counts(cells, np.array([slot])))[:, 0]
        for row, levels in enumerate((expected, happened)):
            image = np.full(grid.cells, np.nan)
            image[cells] = levels
            axes[row, column].imshow(
                image.reshape(grid.rows, grid.columns),
                cmap=ListedColormap(LEVEL_COLOURS),
                vmin=-0.5,
                vmax=len(LEVELS) - 0.5,
                origin="lower",
                interpolation="nearest",
                extent=(0, grid.columns * cell_km, 0, grid.rows * cell_km),
            )
        # Names are the user's text, so a dollar sign must not start a formula.
        axes[0, column].set_title(shorten(name, 34, placeholder="..."), fontsize=10, parse_math=False)
        axes[1, column].set_xlabel("km east")
    axes[0, 0].set_ylabel("Forecast: likeliest level\nkm north")
    axes[1, 0].set_ylabel("What happened (exact, outside epsilon)\nkm north")

    when = datetime.combine(spec.start, time()) + timedelta(minutes=slot * spec.slot_minutes)
    figure.suptitle(f"{title}\n{when:%A %d %B %Y, %H:%M}, the busiest {spec.evaluate_on} slot", parse_math=False)
    handles = [Patch(color=colour, label=label) for colour, label in zip(LEVEL_COLOURS, spec.level_names, strict=True)]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=len(LEVELS),
        title=f"{spec.counted} in a cell",
        frameon=False,
    )
    figure.savefig(path, dpi=110)
