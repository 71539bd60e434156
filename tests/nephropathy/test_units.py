"""Units, and results that are given as a limit."""

import numpy as np
import pytest

from fedveil_tasks.nephropathy import kidney
from fedveil_tasks.nephropathy.catalogue import parse_catalogue, read_catalogue
from fedveil_tasks.nephropathy.reading import units
from fedveil_tasks.nephropathy.reading.units import Units

FEATURES = parse_catalogue(read_catalogue("dkd-1")).features


@pytest.mark.parametrize(
    ("name", "factor", "spellings"),
    [
        ("uacr", 1, ["mg{alb}/g{creat}", "ug/mg{Cre}", "mg/g creat", "mcg/mg", "mg/gCr", "g/kg"]),
        ("uacr", 8.84, ["mg/mmol{creat}", "g/mol", "ug/umol", "mg/mmol Creatinine"]),
        ("uacr", 1000, ["mg/mg", "g/g{creat}"]),
        ("egfr", 1, ["mL/min/{1.73_m2}", "mL/min/1.73 m²", "ml/min per 1.73m^2", "mL/min/(173.10*-2.m2)"]),
        ("egfr", 1, ["mL/min/1.73.m2", "mL/min/{1.73}m", "ML/MIN/1,73M2", "mL/min/1.73", "mL/min/(1.73 m2)"]),
        ("egfr", 1, ["mL/min/{1.73}m2", "mL/(min.{1.73_m2})", "mL.min-1.{1.73_m2}"]),
        ("egfr", 60, ["mL/s/{1.73_m2}", "mL/s/(173.10*-2.m2)"]),
        ("wbc", 1, ["10^3/µL", "x10E9/L", "\u00d710⁹/L", "/nL", "10*3/mm3", "G/L", "thousand/uL", "10*6/mL"]),
        ("egfr", 1, ["mL/min/1.7", "mL/min/1.7m2"]),
        ("platelets", 10, ["\u00d710⁴/µL", "10^4/uL", "x10E4/uL", "10*4/uL"]),
        ("wbc", 0.1, ["10²/µL", "100/uL"]),
        ("wbc", 0.001, ["/uL", "cells/µL", "{cells}/mm3", "per cu mm", "10*6/L"]),
        ("creatinine", 0.1, ["mg/L", "MG/L", "Mg/L", "ug/mL"]),
        ("creatinine", 1, ["mg%", "mg/100 mL"]),
        ("creatinine", 11.312, ["mmol/L"]),
        ("glucose", 100, ["g/L"]),
        ("sodium", 1, ["10*-3.eq/L", "meq/l", "mol/m3"]),
        ("calcium", 2.004, ["mEq/L"]),
        ("alt", 1, ["[IU]/L", "[U]/L", "mU/mL", "m[IU]/mL"]),
        ("alt", 0.06, ["nkat/L"]),
        ("sbp", 1, ["mm[Hg]", "mm Hg"]),
        ("pulse", 1, ["{beats}/min", "beats/min", "1/min"]),
        ("waist", 2.54, ["[in_i]", "inches"]),
        ("age", 1 / 12, ["mo", "months"]),
        ("hba1c", 1, ["%{HbA1c}", "% of total Hgb"]),
    ],
)
def test_a_unit_is_read_in_any_spelling_or_multiple(name, factor, spellings):
    found = {text: unit and unit.factor for text in spellings for unit in [Units(FEATURES[name]).find(text)]}
    assert found == pytest.approx(dict.fromkeys(spellings, factor))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("uacr", ["mg/L", "mg/(24.h)", "mmol/mol", "{ratio}", "1", "/300", "?"]),
        ("egfr", ["mL/min/m2", "mg/dL"]),
        ("wbc", ["/[HPF]", "%", "[IU]/L", "10*999999999/L", "(" * 30]),
        ("phosphorus", ["meq/L"]),
        ("neutrophil", ["10*9/L"]),
    ],
)
def test_a_unit_of_another_kind_is_unknown(name, spellings):
    assert [text for text in spellings if Units(FEATURES[name]).find(text)] == []


def test_a_header_a_column_a_cell_or_a_setting_may_state_it(files):
    table = "id,WBC\uff08/µL\uff09,creatinine_mg_l,Zucker [g/L],platelets,platelets_unit,hb,waist\n"
    table += "1,6400,12,1.1,2.5e5,/mm3,13 g%,1.02\n"
    cases = files.cases(table, columns={"glucose": "Zucker [g/L]"}, units={"waist": "m"})
    expected = {"wbc": 6.4, "creatinine": 1.2, "glucose": 110, "platelets": 250, "hemoglobin": 13, "waist": 102}
    assert {name: cases.value(name)[0] for name in expected} == pytest.approx(expected)


def test_one_patients_many_units_neither_stall_the_reading_nor_cost_another_patient(files, monkeypatch):
    parsed, parse = [], Units.parsed
    monkeypatch.setattr(units.Units, "parsed", lambda self, text: parsed.append(text) or parse(self, text))
    rows = "".join(f"odd,1,a{number}\n" for number in range(900))
    assert files.cases(f"id,wbc,wbc_unit\n{rows}last,6,/nL\n").value("wbc")[-1] == 6
    assert len(parsed) == 5


def test_a_ratio_in_mg_per_mmol_has_the_category_of_that_unit(files):
    ratios = {"2.9": "A1", "3": "A2", "3.3": "A2", "30": "A2", "30.1": "A3", "<3": "A1", ">30": "A3", "<3.3": None}
    cases = files.cases("id,uacr_mg_mmol\n" + "".join(f"{n},{each}\n" for n, each in enumerate(ratios)))
    assert list(map(kidney.a_stage, cases.value("uacr"))) == list(ratios.values())


def test_a_limit_gives_a_label_only_if_all_that_it_allows_has_that_label(files):
    labels = {
        ",95,<30": 0,
        ",95,<=30": -1,
        ",95,<45": -1,
        ",95,>10": -1,
        ",95,≥30": 1,
        ",>60,5": 0,
        ",>59,5": 0,
        ",>45,5": -1,
        ",<60,5": 1,
        ",<=60,5": -1,
        ",<90,5": -1,
        "<0.5,,5": 0,
        "<2,,5": -1,
        ">1,,5": -1,
        ">15,,5": 1,
    }
    rows = "".join(f"{number},70,f,{row}\n" for number, row in enumerate(labels))
    assert files.cases(f"id,age,sex,creatinine,egfr,uacr\n{rows}").outcomes()[:, 0].tolist() == list(labels.values())


def test_the_limits_of_creatinine_hold_for_every_adult():
    low, high = (kidney.egfr(each, np.arange(18, 121)[:, None], [0, 1]) for each in kidney.OPEN_CREATININE)
    assert high.max() < 60 <= low.min()


@pytest.mark.parametrize(("name", "text"), [("egfr", "mL/min/1.6"), ("hba1c", "1/2 %"), ("creatinine", "1.2mg/dL")])
def test_a_stray_number_in_a_unit_is_no_factor(name, text):
    assert Units(FEATURES[name]).find(text) is None
