"""The one spelling of a patient's id."""

from fedveil.tables.ids import MISSING, SPELLING, spell_ids

# Were NA an id, everyone who lacks one would be a single patient.
_NO_ID = ", ".join(f"'{word}'" for word in MISSING)
PATIENT_MACRO = f"CREATE MACRO patient_of(id) AS CASE WHEN lower(id) NOT IN ({_NO_ID}) THEN {SPELLING.format('id')} END"


def spell_id(patient: str) -> str | None:
    return spell_ids(patient)[0]
