"""The classes that `fedveil` makes public. They may gain fields and keywords, and must never lose one."""

from fedveil.job.guarantee import Guarantee, JobGuarantee
from fedveil.models.file import Estimate
from fedveil_tasks.nephropathy.predictor import Driver, NephropathyModel, PatientRisk, Risks
from fedveil_tasks.taxi.predictor import CellForecast, Forecast, TaxiModel

__all__ = [
    "CellForecast",
    "Driver",
    "Estimate",
    "Forecast",
    "Guarantee",
    "JobGuarantee",
    "NephropathyModel",
    "PatientRisk",
    "Risks",
    "TaxiModel",
]
