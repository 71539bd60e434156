"""The one spelling of a patient's id."""

from contextlib import closing

from fedveil.tables.loading import connect

# A spreadsheet turns 007 into 7, and a column with a gap turns it into 7.0.
PATIENT_MACRO = r"""
CREATE MACRO patient_of(id) AS
    regexp_replace(nullif(trim(lower(tidy(id)), E' \t\r\n'), ''), '^0*(\d+)([.,]0+)?$', '\1')
"""


def spell_id(patient: str) -> str | None:
    with closing(connect()) as database:
        database.execute(PATIENT_MACRO)
        found: str | None = database.execute(
            "SELECT patient_of(?)", [patient.encode(errors="replace").decode()]
        ).fetchall()[0][0]
        return found
