"""What both the server and the sites run, and `load_model` for a finished model.

The names in `__all__` are public: see docs/models.md. Every submodule is private.
"""

import importlib
import os
from typing import TYPE_CHECKING

from fedveil.errors import FedveilError

__all__ = [
    "CellForecast",
    "Driver",
    "Estimate",
    "FedveilError",
    "Forecast",
    "Guarantee",
    "JobGuarantee",
    "NephropathyModel",
    "PatientRisk",
    "Risks",
    "TaxiModel",
    "load_model",
]

# Flower reads these when it is first imported, and nothing here may call home.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"


def load_model(path: str | os.PathLike[str]) -> "TaxiModel | NephropathyModel":
    """Loads a model's folder, or its file. Raises FedveilError if that is missing, damaged or of a later format."""
    from fedveil.models.loading import load

    return load(path)


if TYPE_CHECKING:
    from fedveil.api import (
        CellForecast,
        Driver,
        Estimate,
        Forecast,
        Guarantee,
        JobGuarantee,
        NephropathyModel,
        PatientRisk,
        Risks,
        TaxiModel,
    )
else:
    # On first use, because they bring in torch and the code that personalises, and the daemon imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fedveil' has no attribute {name!r}")
        return getattr(importlib.import_module("fedveil.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
