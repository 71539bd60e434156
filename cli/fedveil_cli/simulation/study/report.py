"""The study's report: one HTML page with no script, which loads nothing."""

import math
from collections.abc import Mapping
from typing import Any

from fedveil.pages import templates_of
from fedveil.simulation.protocol import Wording
from fedveil_cli.simulation.study import plots
from fedveil_cli.simulation.study.names import ALONE, CONTROLS, METHODS, show_epsilon, title_of
from fedveil_cli.simulation.study.summary import show_metric

# The report counts a smaller difference in the loss as neither a gain nor a loss.
_NOTICEABLE = 0.005


def render_report(result: Mapping[str, Any], wording: Wording) -> str:
    entries, baseline = result["methods"] | result["controls"], next(iter(wording.baselines))
    # What a site would serve if it joined, and the best that it could do by itself.
    joined = next(
        (name for name in ("personalised+dp", "personalised", "fedavg+dp", "fedavg") if name in entries), None
    )
    rival = next(name for name in (ALONE, "local", baseline) if name in entries)
    columns = [name for name in dict.fromkeys((baseline, "local", rival, "fedavg+dp", joined)) if name in entries]

    loss = wording.loss
    headline = wording.headline if wording.headline in result["metrics"] and wording.headline != loss else None

    def gain(by_method: Mapping[str, Any]) -> float | None:
        """The share by which joining lowers the loss, which may be negative or zero to begin with."""
        before, after = ((by_method.get(name or "") or {}).get(loss, math.nan) for name in (rival, joined))
        return (before - after) / abs(before) if before and math.isfinite(before - after) else None

    sites = []
    for number, name in enumerate(result["sites"], start=1):
        scores = {method: entry["by_site"].get(name) for method, entry in entries.items()}
        sites.append({"number": number, "name": name, "scores": scores, "gain": gain(scores)})
    compared = [site for site in sites if site["gain"] is not None]
    checked = {name: entry for name, entry in entries.items() if "validation_losses" in entry}

    templates = templates_of(__package__, percent=lambda share: "-" if share is None else f"{share:+.1%}")
    return templates.get_template("report.html").render(
        result=result,
        entries=entries,
        wording=wording,
        meanings={**wording.baselines, **METHODS, **CONTROLS},
        show_metric=show_metric,
        title_of=title_of,
        show_epsilon=show_epsilon,
        joined=joined,
        rival=rival,
        columns=columns,
        sites=sites,
        gain=gain(entries),
        loss=loss,
        headline=headline,
        is_personalised=any("personalised" in name for name in entries),
        gaining=sum(site["gain"] > _NOTICEABLE for site in compared),
        losing=sum(site["gain"] < -_NOTICEABLE for site in compared),
        noticeable=_NOTICEABLE,
        methods_plot=plots.plot_methods(entries, loss, headline),
        gains_plot=plots.plot_gains(compared, loss, rival) if compared else None,
        checks_plot=plots.plot_checks(checked) if checked else None,
    )
