"""The audit's findings, drawn."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedveil_cli.audit import dishonest_server, target
from fedveil_cli.audit.findings import UPDATES, Findings
from fedveil_cli.audit.inversion import SIDE, Images
from fedveil_cli.audit.membership import FALSE_POSITIVES

_COLOURS = {"unprotected": "#c8502a", "protected": "#2b5d9b"}


def draw_findings(path: Path, findings: Findings) -> None:
    figure = Figure(figsize=(12, 10), layout="constrained")
    (membership, inversion), (canaries, side_channels) = figure.subplots(2, 2, height_ratios=(1.3, 1))
    _draw_membership(membership, findings)
    _draw_inversion(inversion, findings)
    _draw_canaries(canaries, findings)
    _draw_side_channels(side_channels, findings)
    verdict = "FAILED" if findings.failures() else "passed"
    figure.suptitle(f"Audit on generated data: {verdict}", fontsize=14)
    figure.savefig(path, dpi=110)


def _draw_membership(axes: Axes, findings: Findings) -> None:
    for name, attack in findings.membership.items():
        label = f"{name}: {attack.true_positives_at_1_percent:.1%} found at 1%, AUC {attack.auc:.2f}"
        axes.plot(attack.false_positive_rates, attack.true_positive_rates, color=_COLOURS[name], label=label)
    rates = np.geomspace(1e-3, 1, 400)
    growth = np.exp(target.EPSILON)
    allowed = np.minimum(growth * rates + target.DELTA, 1 - (1 - rates - target.DELTA) / growth)
    axes.plot(rates, allowed, "k--", linewidth=1, label=f"the most that epsilon {target.EPSILON:g} allows")
    axes.plot(rates, rates, ":", color="grey", label="chance")
    axes.axvline(FALSE_POSITIVES, color="lightgrey", zorder=0)
    axes.set(xscale="log", yscale="log", xlim=(1e-3, 1), ylim=(1e-3, 1.05), title="Membership inference")
    axes.set(xlabel="False positives", ylabel="True positives")
    axes.legend(loc="lower right", fontsize=9)


def _draw_inversion(axes: Axes, findings: Findings) -> None:
    def strip(images: Images) -> Images:
        scaled = images / np.abs(images).max(1, keepdims=True)
        return np.hstack([np.pad(image.reshape(SIDE, SIDE), 1, constant_values=np.nan) for image in scaled])

    rows = {"The site's images": findings.originals}
    for name, attack in findings.inversion.items():
        rows[f"{UPDATES[name]}\ncorrelation {attack.correlation:.2f}"] = attack.images
    axes.imshow(np.vstack([strip(images) for images in rows.values()]), cmap="gray", interpolation="nearest")
    axes.set_yticks((np.arange(len(rows)) + 0.5) * (SIDE + 2), labels=list(rows))
    axes.set(xticks=[], title="Gradient inversion", frame_on=False)
    axes.tick_params(length=0)


def _draw_canaries(axes: Axes, findings: Findings) -> None:
    bounds = {f"per {unit}": [each[name].epsilon for name in _COLOURS] for unit, each in findings.canaries.items()}
    _draw_bounds(axes, "Canaries", list(_COLOURS), bounds, target.EPSILON)


def _draw_side_channels(axes: Axes, findings: Findings) -> None:
    bounds = {name: [each.planted, each.protected] for name, each in findings.side_channels.items()}
    _draw_bounds(axes, "Side channels", ["fault put back", "protected"], bounds, dishonest_server.EPSILON)


def _draw_bounds(axes: Axes, title: str, labels: list[str], bounds: dict[str, list[float]], claim: float) -> None:
    places, columns = np.arange(len(bounds)), np.array(list(bounds.values())).T
    for shift, colour, label, heights in zip((-0.2, 0.2), _COLOURS.values(), labels, columns, strict=True):
        axes.bar_label(axes.bar(places + shift, heights, 0.38, color=colour, label=label), fmt="%.2f")
    axes.axhline(claim, color="black", linestyle="--", linewidth=1, label="the claim")
    axes.set_xticks(places, labels=list(bounds))
    axes.set(title=title, ylabel=f"Epsilon is at least ({1 - target.SIGNIFICANCE:.0%} confidence)", ylim=(0, 7))
    axes.legend(loc="upper center", ncols=3, fontsize=9)
