"""A site's taxi data set."""

from pathlib import Path

from fedveil_client.serving.site import site_source
from fedveil_client.settings import SiteSettings
from fedveil_tasks.taxi.source import TaxiSource


def taxi_site(config: Path, otherwise: str = "") -> tuple[SiteSettings, TaxiSource]:
    return site_source(config, "taxi", TaxiSource, otherwise)
