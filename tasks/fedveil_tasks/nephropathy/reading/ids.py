"""The one spelling of a patient's id."""

from fedveil.tables.ids import SPELLING, spell_ids

PATIENT_MACRO = f"CREATE MACRO patient_of(id) AS {SPELLING.format('id')}"


def spell_id(patient: str) -> str | None:
    return spell_ids(patient)[0]
