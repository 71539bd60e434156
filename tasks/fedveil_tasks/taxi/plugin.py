"""The class that the taxi task's entry point names."""

from fedveil_tasks.taxi.source import TaxiSource
from fedveil_tasks.taxi.spec import TaxiSpec


class Taxi(TaxiSpec):
    source = TaxiSource
