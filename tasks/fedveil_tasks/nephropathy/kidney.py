"""Kidney function: eGFR by CKD-EPI 2021, and the KDIGO categories. NaN stands for what is not known."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.float64]

# Each category, with the least value that falls in it.
_G_STAGES = {"G5": 0, "G4": 15, "G3b": 30, "G3a": 45, "G2": 60, "G1": 90}
_HIGH_UACR, _VERY_HIGH_UACR = 30, 300
# KDIGO gives round limits in each unit, and they are not quite equal: 3 mg/mmol is 26.5 mg/g.
_HIGH_UACR_MG_MMOL, _VERY_HIGH_UACR_MG_MMOL = 3, 30
# In mg/dL. Below the first, every adult's eGFR is at least 60, and above the second nobody's is.
OPEN_CREATININE = (0.77, 1.69)


def egfr(creatinine_mg_dl: ArrayLike, age: ArrayLike, is_female: ArrayLike) -> Numbers:
    """In mL/min/1.73 m2, by the equation without race (Inker et al. 2021). It holds for adults only."""
    female, years = np.asarray(is_female, float), np.asarray(age, float)
    ratio = np.asarray(creatinine_mg_dl, float) / np.where(female == 1, 0.7, 0.9)
    power = np.where(ratio > 1, -1.2, np.where(female == 1, -0.241, -0.302))
    return np.where(years >= 18, 142 * ratio**power * 0.9938**years * (1 + 0.012 * female), np.nan)


def g_stage(rate: float) -> str | None:
    return next((name for name, least in reversed(_G_STAGES.items()) if rate >= least), None)


def a_stage(uacr_mg_g: float) -> str | None:
    if np.isnan(uacr_mg_g):
        return None
    return "A1" if uacr_mg_g < _HIGH_UACR else "A2" if uacr_mg_g <= _VERY_HIGH_UACR else "A3"


def keep_category(uacr_mg_g: Numbers, per_mg_mmol: float) -> Numbers:
    """Raises ratios that were measured in mg/mmol to the least figure of the category that they have in that unit."""
    measured = np.round(uacr_mg_g / per_mg_mmol, 9)
    least = [np.nextafter(_VERY_HIGH_UACR, np.inf), _HIGH_UACR]
    is_in = [measured > _VERY_HIGH_UACR_MG_MMOL, measured >= _HIGH_UACR_MG_MMOL]
    raised: Numbers = np.maximum(uacr_mg_g, np.select(is_in, least, 0))
    return raised


def is_decisive(name: str, comparator: str, limit: float, per_mg_mmol: float | None = None) -> bool:
    """Whether all that a result such as "<80" allows lies on one side of the limit of disease.

    `name` is creatinine, egfr or uacr. `per_mg_mmol` is given for a ratio that was measured in that unit.
    """
    high_uacr = _HIGH_UACR_MG_MMOL * per_mg_mmol if per_mg_mmol else _HIGH_UACR
    lower, upper = {"creatinine": OPEN_CREATININE, "egfr": (_G_STAGES["G2"],) * 2, "uacr": (high_uacr,) * 2}[name]
    limit, lower, upper = (round(each, 9) for each in (limit, lower, upper))
    return limit >= upper if comparator.startswith(">") else limit <= lower if comparator == "<" else limit < lower


def has_kidney_disease(rate: Numbers, uacr_mg_g: Numbers) -> Numbers:
    """1 from G3a or A2 on. It takes both values to rule the disease out."""
    is_ill = (rate < _G_STAGES["G2"]) | (uacr_mg_g >= _HIGH_UACR)
    return np.where(is_ill, 1, np.where(np.isnan(rate + uacr_mg_g), np.nan, 0))
