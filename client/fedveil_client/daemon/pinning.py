"""Keeps a site's settings from parting records from their charges, which would give them a second budget."""

from typing import Any

from fedveil.errors import FedveilError
from fedveil.plugin.source import Source
from fedveil_client.ledger.history import History
from fedveil_client.settings import SiteSettings


def pinned(settings: SiteSettings, history: History) -> SiteSettings:
    """The settings, with each value that was detected for a charged data set filled in as if it were stated.

    Raises FedveilError if a setting that decides a record's date or identity has changed since a charge.
    """
    charged = history.charged_datasets
    if vanished := charged - settings.datasets.keys() - set(settings.retired_datasets):
        raise FedveilError(
            f"The ledger has charges for the data set {min(vanished)!r}, which the settings no longer name. A budget "
            "belongs to its name, so restore that name. If none of its records is in another data set, list it "
            "under retired_datasets."
        )
    datasets = {
        name: _pinned_source(name, source, history) if name in charged & history.datasets.keys() else source
        for name, source in settings.datasets.items()
    }
    return settings.model_copy(update={"datasets": datasets})


def _pinned_source(name: str, source: Source, history: History) -> Source:
    # A value that no charge has needed, such as the order of dates that were all ISO, is still free.
    used = history.charged_with.get(name, {})
    detected = {key: used[key] for key in source.detected_keys if key in used}
    source = source.model_copy(update={key: value for key, value in detected.items() if getattr(source, key) is None})
    present = source.pins(source.for_the_record()) | {key: getattr(source, key) for key in detected}
    for key, before in (source.pins(history.datasets[name]) | detected).items():
        if present.get(key) != before:
            raise _changed(f"datasets.{name}.{key}", before)
    return source


def _changed(key: str, before: Any) -> FedveilError:
    shown = str(before).lower() if isinstance(before, bool) else repr(before)
    remedy = "take it out again" if before in (None, {}) else f"set it back to {shown}"
    return FedveilError(
        f"{key}: {remedy}. It decides a record's date or identity, and a change could give records that have been "
        "charged a second budget. If the export has changed its form, save it in the earlier one."
    )
