"""Kidney function: eGFR by CKD-EPI 2021, and the KDIGO categories. NaN stands for what is not known."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.float64]

# Each category, with the least value that falls in it.
_G_STAGES = {"G5": 0, "G4": 15, "G3b": 30, "G3a": 45, "G2": 60, "G1": 90}
_HIGH_UACR, _VERY_HIGH_UACR = 30, 300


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


def has_kidney_disease(rate: Numbers, uacr_mg_g: Numbers) -> Numbers:
    """1 from G3a or A2 on. It takes both values to rule the disease out."""
    is_ill = (rate < _G_STAGES["G2"]) | (uacr_mg_g >= _HIGH_UACR)
    return np.where(is_ill, 1, np.where(np.isnan(rate + uacr_mg_g), np.nan, 0))
