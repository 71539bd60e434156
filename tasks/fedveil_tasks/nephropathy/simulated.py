"""A simulated cohort with every modality. None of its patients exists, and it imitates no study.

Five independent hidden factors raise a patient's risk, and each shows in one modality alone. So whatever a modality
adds here was put there, and says only that its encoder works.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy.special import expit

PATIENT_TABLE, SITE_COLUMN = "simulated-patients.csv", "hospital"
IMAGE_SIZE = 32


@dataclass(frozen=True)
class CaseMix:
    age: float
    severity: float
    notes: float
    """The share of patients who have any, as for the next two."""
    fundus: float
    histology: float


HOSPITALS = {
    "simulated-community": CaseMix(age=57, severity=-0.25, notes=0.9, fundus=0.6, histology=0),
    "simulated-eye-clinic": CaseMix(age=61, severity=0, notes=0.5, fundus=0.95, histology=0),
    "simulated-referral": CaseMix(age=63, severity=0.3, notes=1, fundus=0.7, histology=0.8),
    "simulated-rural": CaseMix(age=68, severity=0.05, notes=0.7, fundus=0, histology=0),
}

_HEADERS = {
    "patients": "patient_id hospital first_seen index_date age sex diabetes_duration hba1c sbp bmi insulin egfr uacr "
    "event years_to_event",
    "labs": "patient_id date loinc value unit",
    "notes": "patient_id date text",
    "fundus": "patient_id date file",
    "histology": "patient_id date file",
}
_SYMPTOMS = ("ankle swelling", "foamy urine", "nocturia", "itching", "fatigue")
_ASIDES = ("Diet was discussed.", "Feet were examined.", "Mother had ankle swelling.", "Review in three months.")
_UREA_NITROGEN = "3094-0"
_QUARTERS = 8

Row = tuple[str, Sequence[Any]]


def write_cohort(
    folder: Path, patients_each: int, seed: int, hospitals: Sequence[str] = tuple(HOSPITALS), *, images: bool = True
) -> dict[str, Any]:
    """Returns the keys of a Source that reads it, with paths from the folder."""
    files = {name: f"simulated-{name}.csv" for name in _HEADERS if images or name not in ("fundus", "histology")}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        writers = {
            name: csv.writer(stack.enter_context((folder / file).open("w", newline=""))) for name, file in files.items()
        }
        for name, writer in writers.items():
            writer.writerow(_HEADERS[name].split())
        for hospital in hospitals:
            number = list(HOSPITALS).index(hospital) + 1
            random = np.random.default_rng([seed, number])
            for patient in range(patients_each):
                for name, row in _patient(f"s{number}-{patient:06}", hospital, random, folder if images else None):
                    writers[name].writerow(row)
    return {"path": files.pop("patients"), **{name: {"path": file} for name, file in files.items()}}


def _patient(patient: str, hospital: str, random: Generator, folder: Path | None) -> Iterator[Row]:
    mix = HOSPITALS[hospital]
    metabolism, decline, symptoms, retina, scarring = factors = random.normal(mix.severity, 1, 5)
    age, index = np.clip(random.normal(mix.age, 11), 20, 95), date(2016, 1, 1) + timedelta(int(random.integers(1460)))
    score = 0.8 * factors.sum() + 0.03 * (age - 62)
    is_ill = random.random() < expit(score - 0.6)
    to_event, to_leaving = random.exponential(14 * np.exp(-0.7 * score)), random.uniform(1, 6)
    measured = (
        np.clip(9 * np.exp(0.4 * metabolism + random.normal(0, 0.4)), 0, age - 18),
        np.clip(7.3 * np.exp(0.16 * metabolism + random.normal(0, 0.1)), 4, 18),
        132 + 10 * metabolism + random.normal(0, 13),
        31 * np.exp(random.normal(0, 0.17)),
        random.random() < expit(metabolism - 1),
        np.clip(random.normal(62, 18), 8, 120) if is_ill else 61 + min(abs(random.normal(0, 28)), 70),
        31 * np.exp(abs(random.normal(0, 1.2))) if is_ill else 29 * np.exp(-abs(random.normal())),
        to_event < to_leaving,
        min(to_event, to_leaving),
    )
    first_seen, sex = index - timedelta(int(random.integers(730, 2190))), ("female", "male")[random.integers(2)]
    yield "patients", (patient, hospital, first_seen, index, int(age), sex, *(f"{each:.4g}" for each in measured))

    # The last value says nothing of the decline. The one after the index date would give the label away.
    level = random.normal(np.log(16), 0.3)
    for quarter in np.flatnonzero(random.random(_QUARTERS) < 0.8).tolist():
        value = np.exp(level - 0.07 * decline * quarter + random.normal(0, 0.06))
        yield "labs", (patient, index - timedelta(91 * quarter + 5), _UREA_NITROGEN, f"{value:.1f}", "mg/dL")
    yield "labs", (patient, index + timedelta(30), _UREA_NITROGEN, 45 if is_ill else 12, "mg/dL")

    if random.random() < mix.notes:
        said = [
            f"{'Reports' if random.random() < expit(1.5 * symptoms - 0.5) else 'Denies'} {each}." for each in _SYMPTOMS
        ]
        yield "notes", (patient, index, " ".join([*said, _ASIDES[random.integers(len(_ASIDES))]]))
    for modality, share, draw, factor in (
        ("fundus", mix.fundus, _draw_fundus, retina),
        ("histology", mix.histology, _draw_glomerulus, scarring),
    ):
        for number in range(random.integers(1, 3) if folder and random.random() < share else 0):
            file = f"images/{patient}-{modality}-{number + 1}.png"
            draw(factor, random).save(Path(folder or "", file), compress_level=1)
            yield modality, (patient, index - timedelta(int(random.integers(90))), file)


def _draw_fundus(damage: float, random: Generator) -> Image.Image:
    """An orange disc, with more dark spots for more damage."""
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE))
    canvas, middle = ImageDraw.Draw(image), IMAGE_SIZE / 2
    canvas.circle((middle, middle), middle - 1, tuple(random.integers((180, 80, 30), (220, 110, 50)).tolist()))
    for spot in random.uniform(6, IMAGE_SIZE - 6, (random.poisson(max(8 + 4 * damage, 0)), 2)).tolist():
        canvas.circle(spot, 1, (90, 10, 10))
    return image


def _draw_glomerulus(scarring: float, random: Generator) -> Image.Image:
    """A pale tuft in speckled tissue, with a larger solid patch for more scarring."""
    image = Image.fromarray(random.integers((205, 150, 190), (240, 190, 225), (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8))
    canvas, centre = ImageDraw.Draw(image), random.uniform(13, 19, 2).tolist()
    canvas.circle(centre, 12, (240, 220, 235))
    canvas.circle(centre, float(np.clip(6 + 2.5 * scarring + random.normal(0, 0.7), 0.5, 12)), (150, 50, 140))
    return image
