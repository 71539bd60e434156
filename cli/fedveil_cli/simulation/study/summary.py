"""A method's entry in compare.json, from its outcome on each split."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedveil_cli.simulation.study.methods import Outcome

Metrics = Mapping[str, float]


def entry_of(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Means over the splits. Facts about the training, such as its rounds, are the first split's."""
    first, overall = outcomes[0], [outcome.scores.overall for outcome in outcomes]
    sites = dict.fromkeys(site for outcome in outcomes for site in outcome.scores.by_site)
    by_site = {site: _means([each.scores.by_site.get(site, {}) for each in outcomes]) for site in sites}
    entry = {**_means(overall), "epsilon": first.epsilon, **first.facts, "by_site": by_site}
    if len(outcomes) > 1:
        spread = {name: statistics.stdev(values) for name, values in _gather(overall).items() if len(values) > 1}
        entry |= {"spread": spread, "by_split": overall}
    return entry


def show_metric(entry: Mapping[str, Any], name: str) -> str:
    spread = entry.get("spread", {}).get(name)
    return "-" if name not in entry else f"{entry[name]:.4f}" + ("" if spread is None else f" ±{spread:.3f}")


def _means(splits: Sequence[Metrics]) -> dict[str, float]:
    return {name: statistics.fmean(values) for name, values in _gather(splits).items()}


def _gather(splits: Sequence[Metrics]) -> dict[str, list[float]]:
    """A split that leaves a metric undefined, as with one class only, is left out of it."""
    names = dict.fromkeys(name for metrics in splits for name in metrics)
    return {name: [metrics[name] for metrics in splits if name in metrics] for name in names}
