"""An OMOP CDM 5 export as facts."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.tables.format import TableFormat
from fedveil.tables.headers import Wanted
from fedveil.tables.loading import Loaded, Table, load
from fedveil_tasks.nephropathy.reading import facts
from fedveil_tasks.nephropathy.reading.charts import Integers
from fedveil_tasks.nephropathy.reading.facts import Export, Kind, facts_table
from fedveil_tasks.nephropathy.reading.omop_files import tables_in
from fedveil_tasks.nephropathy.reading.reader import Reader
from fedveil_tasks.nephropathy.reading.units import UNSTATED
from fedveil_tasks.nephropathy.reading.values import choice_key, choices_of
from fedveil_tasks.nephropathy.reading.vocabulary import Diagnosed, System, standards

_COMPARATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}
# The CDM says that "=" means the same as no operator.
_EQUALS = "4172703"
# The vocabulary maps a past illness, such as an old infarction, to one of these observations with it as the value.
_HISTORY_OF = ("1340204", "4214956", "4195979")
_YES = "4188539"
# A preliminary diagnosis, and one that a procedure has yet to make.
_UNCONFIRMED = ("32899", "32892")
_SYSTEMS = {"LOINC": System.LOINC, "SNOMED": System.SNOMED, "ICD9CM": System.ICD_9, "CIM10": System.ICD_10}
_OBSERVED = (
    *("value_as_number", "value_as_string", "value_as_concept_id", "value_source_value", "operator_concept_id"),
    *("unit_concept_id", "unit_source_value"),
)
_LIMIT = r"^([<>]=?|[≤≥])"

_Concept = tuple[System, str, str]
"""Its system, code and name."""


def load_omop(reader: Reader, path: Path) -> Export:
    with tables_in(path, reader.findings) as files:
        if "person" not in files:
            raise FedveilError(f"{path} has no PERSON table, so it is no OMOP export. Unpack any other zip file.")
        return _Database(reader, files).export()


class _Database:
    def __init__(self, reader: Reader, files: dict[str, Path]) -> None:
        self._reader, self._database, self._files = reader, reader.database, files
        self._tables: list[tuple[str, Kind, Loaded]] = []
        self._where = ""
        self._lacking = (
            "with a concept id that CONCEPT lacks"
            if "concept" in files
            else "with a concept id that is not known here, since the export has no CONCEPT table"
        )

    def export(self) -> Export:
        self._load_concepts()
        self._add_people()
        if self._load("observation_period", "observation_period_start_date"):
            self._add("seen")
        for table in ("measurement", "observation"):
            coding = (f"{table}_concept_id", f"{table}_source_concept_id", f"{table}_source_value")
            if self._load(table, f"{table}_date", *coding, *_OBSERVED):
                self._add_values(coding)
        coding = ("condition_concept_id", "condition_source_concept_id", "condition_source_value")
        if self._load("condition_occurrence", "condition_start_date", *coding, "condition_status_concept_id"):
            is_unconfirmed = f"coalesce(condition_status_concept_id IN {_UNCONFIRMED}, false)"
            self._pass_over("diagnoses whose status says that they are not confirmed", is_unconfirmed)
            self._add_diagnoses(coding, f"NOT {is_unconfirmed}")
        if self._load("drug_exposure", "drug_exposure_start_date", "drug_concept_id", "drug_source_value"):
            self._count(
                f"medicine(s) {self._lacking}", f"{_is_unlisted('drug_concept_id')} AND drug_source_value ISNULL"
            )
            self._add("text", value=f"coalesce({_concept('drug_concept_id', 'concept_name')}, drug_source_value)")
        if self._load("note", "note_date", "note_text"):
            self._add("text", value="note_text")
        self._database.execute("DROP TABLE omop_rows; DROP TABLE omop_concept")
        return Export(self._tables, [], lists_diagnoses="condition_occurrence" in self._files)

    def _load_concepts(self) -> None:
        """CONCEPT, and beneath it the ids that are the same everywhere."""
        columns = ("concept_id", "concept_code", "concept_name", "vocabulary_id")
        self._database.execute(f"CREATE TABLE omop_concept ({', '.join(f'{each} VARCHAR' for each in columns)})")
        if "concept" in self._files:
            # Athena does not quote, so a name's quotation mark never opens a cell of several lines.
            loaded = self._load_table("concept", columns[:2], columns[2:], multiline_cells=False)
            self._database.execute(
                f"INSERT INTO omop_concept SELECT {', '.join(columns)} FROM {loaded.name} "
                f"WHERE concept_id != '0' AND concept_code NOTNULL; DROP TABLE {loaded.name}"
            )
        known = [(key, code, system) for system, codes in standards().omop.items() for key, code in codes.items()]
        self._database.execute(
            "INSERT INTO omop_concept SELECT id, code, NULL, system "
            "FROM (SELECT unnest(?) AS id, unnest(?) AS code, unnest(?) AS system) "
            "WHERE id NOT IN (SELECT concept_id FROM omop_concept)",
            list(map(list, zip(*known, strict=True))),
        )

    def _add_people(self) -> None:
        optional = ("month_of_birth", "day_of_birth", "gender_concept_id", "gender_source_value")
        self._load("person", "year_of_birth", *optional)
        year, month, day = (f"{part}_of_birth::DOUBLE::INT" for part in ("year", "month", "day"))
        middle = f"coalesce(nullif({month}, 0), 7), coalesce(nullif({day}, 0), if({month} > 0, 15, 1))"
        self._add(
            "person",
            date=f"coalesce(try(make_date({year}, {middle}))::VARCHAR, year_of_birth)",
            value="CASE gender_concept_id WHEN '8507' THEN 'male' WHEN '8532' THEN 'female' "
            "ELSE gender_source_value END",
        )

    def _add_values(self, coding: Sequence[str]) -> None:
        vocabulary = self._reader.vocabulary
        is_history = self._add_histories(coding) if coding[0].startswith("observation") else "false"

        def code_of(ids: list[str], concepts: list[_Concept], source: str) -> tuple[str, str]:
            codings = [*((system, code) for system, code, _ in concepts), (System.UNSTATED, source)]
            codings += [(System.OTHER, each) for each in ids]
            if code := next((code for system, code in codings if code and vocabulary.test(code, system)), None):
                return code, ""
            return "", "other" if concepts else "unlisted" if ids else "unmapped"

        self._classify(coding, f"NOT {is_history}", code_of)
        self._pass_over(f"row(s) {facts.OTHER_TEST}", "verdict = 'other'")
        self._count(f"row(s) {facts.UNKNOWN_TEST}", "verdict = 'unmapped'")
        unlisted = self._count(f"row(s) {self._lacking}", "verdict = 'unlisted'")
        self._reader.findings.tally(f"concept ids in {self._where}", lost=unlisted, among=len(self._positions("true")))

        signs = " ".join(f"WHEN '{key}' THEN '{sign}'" for key, sign in _COMPARATORS.items())
        limits = (f"nullif(regexp_extract(value_{each}, '{_LIMIT}'), '')" for each in ("as_string", "source_value"))
        operator = f"coalesce(nullif(operator_concept_id, '{_EQUALS}'), '0')"
        sign = f"CASE {operator} {signs} WHEN '0' THEN coalesce({', '.join(limits)}, '') ELSE 'another operator ' END"
        # The operator is also that of a number which stands only as text.
        string, source = (
            rf"if(regexp_matches({each}, '^[.,]?\d'), {sign} || {each}, {each})"
            for each in ("value_as_string", "value_source_value")
        )
        # A column of numbers has no separator of thousands, so a fourth decimal rules that reading of 1.250 out.
        number = r"regexp_replace(value_as_number, '^(-?\d+\.\d{3})$', '\10')"
        code, name = _concept("value_as_concept_id"), _concept("value_as_concept_id", "concept_name")
        answers = {key for each in self._reader.catalogue.features.values() for key in choices_of(each)}
        answers |= {choice_key(word) for words in self._reader.layout.values.values() for word in words}
        self._database.execute("CREATE OR REPLACE TABLE answers AS SELECT unnest(?) AS answer", [sorted(answers)])
        # A concept's code is often a number, and must not be read as a measurement.
        answer = f"CASE WHEN {code} IN (FROM answers) THEN {code} ELSE {name} END"
        unlisted_answer = "CASE WHEN value_as_concept_id != '0' THEN 'another concept' END"
        unlisted_unit = f"CASE WHEN unit_concept_id != '0' THEN '{UNSTATED}' END"
        self._count(
            f"unit(s) {self._lacking}",
            f"meaning NOTNULL AND {_is_unlisted('unit_concept_id')} AND unit_source_value ISNULL",
        )
        self._count(
            "value(s) whose unit was not mapped (concept 0) and has no unit_source_value. They are read in the unit "
            "that their code, `units` or the catalogue gives",
            "meaning NOTNULL AND value_as_number NOTNULL AND unit_concept_id = '0' AND unit_source_value ISNULL",
        )
        self._add(
            "value",
            "meaning NOTNULL",
            code="meaning",
            value=f"coalesce({sign} || {number}, {string}, {answer}, {source}, {unlisted_answer})",
            unit=f"coalesce({_concept('unit_concept_id')}, unit_source_value, {unlisted_unit})",
        )

    def _add_histories(self, coding: Sequence[str]) -> str:
        """Adds the observations that state a past illness, and gives SQL for whether a row is one."""
        is_in_value = f"coalesce({coding[0]} IN {_HISTORY_OF}, false)"
        self._add_diagnoses(("value_as_concept_id", *coding[1:]), is_in_value)
        # A concept such as "history of stroke" says it all, and has no value.
        self._database.execute(
            "CREATE TABLE illnesses AS SELECT concept_id FROM omop_concept "
            "WHERE vocabulary_id = 'SNOMED' AND list_contains(?::VARCHAR[], concept_code)",
            [self._reader.vocabulary.diagnosis_codes],
        )
        value = "coalesce(value_as_number, value_as_string, value_source_value, nullif(value_as_concept_id, '0'))"
        is_stated = f"{value} ISNULL OR value_as_concept_id = '{_YES}'"
        is_in_concept = f"coalesce({coding[0]} IN (FROM illnesses) AND ({is_stated}), false)"
        self._add_diagnoses(coding, is_in_concept)
        return f"({is_in_value} OR {is_in_concept})"

    def _add_diagnoses(self, coding: Sequence[str], among: str) -> None:
        def flags_of(ids: list[str], concepts: list[_Concept], source: str) -> tuple[str, str]:
            codings = [*((system, code) for system, code, _ in concepts), *((System.OTHER, each) for each in ids)]
            codings += [(System.UNSTATED, source)] if source else []
            found = self._reader.vocabulary.diagnose(codings, " ".join(name for _, _, name in concepts))
            return f"{' '.join(found.present)}/{' '.join(found.unknown)}", _verdict(found, bool(ids and not concepts))

        self._classify(coding, among, flags_of)
        self._pass_over(facts.OTHER_DIAGNOSIS, "verdict = 'other'")
        self._count(facts.VAGUE, "verdict = 'vague'")
        lost = self._count(facts.NOT_UNDERSTOOD, "verdict = 'unknown'")
        lost += self._count(
            f"diagnoses {self._lacking}, which leave the patient's flags missing", "verdict = 'unlisted'"
        )
        self._reader.findings.tally("diagnoses", lost=lost, among=len(self._positions(among)))
        present, unknown = (f"nullif(split_part(meaning, '/', {part}), '')" for part in (1, 2))
        self._add("diagnosis", "meaning != '/'", code=present, value=unknown)

    def _classify(
        self, coding: Sequence[str], among: str, judge: Callable[[list[str], list[_Concept], str], tuple[str, str]]
    ) -> None:
        """Sets the rows' `meaning` and `verdict`, from their concept, source concept and source value.

        `judge` takes the ids other than zero, those of their concepts that are known, and the source value.
        """
        key = ", ".join(f"coalesce({column}, '') AS key{number}" for number, column in enumerate(coding))
        parts = ("vocabulary_id", "concept_code", "concept_name")
        known = ", ".join(_concept(f"key{number}", part) for number in (0, 1) for part in parts)
        query = f"SELECT *, {known} FROM (SELECT DISTINCT {key} FROM omop_rows WHERE {among})"
        rows = []
        for first, second, source, *found in self._database.execute(query).fetchall():
            concepts = [(_system_of(system), code, name or "") for system, code, name in (found[:3], found[3:]) if code]
            ids = [each for each in (first, second) if each not in ("", "0")]
            rows.append((first, second, source, *judge(ids, concepts, source)))
        self._database.execute("UPDATE omop_rows SET meaning = NULL, verdict = NULL")
        if rows:
            fields = ", ".join(f"unnest(?) AS {name}" for name in ("key0", "key1", "key2", "means", "judged"))
            same = " AND ".join(f"coalesce({column}, '') = key{number}" for number, column in enumerate(coding))
            self._database.execute(
                f"UPDATE omop_rows SET meaning = nullif(means, ''), verdict = judged FROM (SELECT {fields}) "
                f"WHERE {same} AND {among}",
                list(map(list, zip(*rows, strict=True))),
            )

    def _load(self, table: str, date: str, *optional: str) -> bool:
        """Makes the table's usable rows the current ones, `omop_rows`, if the export has it."""
        if table not in self._files:
            return False
        loaded = self._load_table(table, ("person_id", date), optional, self._reader.layout.multiline_cells)
        # A bad row keeps its person alone. Among the conditions, that is a diagnosis which is not understood.
        self._database.execute(
            f"CREATE OR REPLACE TABLE omop_rows AS SELECT *, {date} AS day, NULL::VARCHAR AS meaning, "
            "NULL::VARCHAR AS verdict "
            f"FROM (SELECT *, row_number() OVER () AS position FROM {loaded.name} WHERE NOT blank) "
            f"WHERE coalesce(fault, 0) <= 0 OR {table == 'condition_occurrence'}; DROP TABLE {loaded.name}"
        )
        return True

    def _load_table(
        self, name: str, needed: Sequence[str], optional: Sequence[str], multiline_cells: bool | None
    ) -> Loaded:
        def select(table: Table) -> dict[str, str]:
            if lacking := [column for column in needed if not table.has(column)]:
                raise table.lacks(lacking[0], "OMOP names it so.")
            found = {each: _cell(table, each) for each in filter(table.has, roles)}
            return dict.fromkeys(optional, "NULL::VARCHAR") | found

        roles, reader = (*needed, *optional), self._reader
        figures = [each for each in roles if each.endswith(("concept_id", "person_id", "_date", "_of_birth"))]
        usual = {each: [each, f"{each}time"] if each.endswith("_date") else [each] for each in roles}
        wanted = Wanted(usual, {}, [[each] for each in needed], unit="person_id", figures=figures)
        layout = TableFormat(encoding=reader.layout.encoding, multiline_cells=multiline_cells)
        loaded = load(self._database, f"omop_{name}_file", self._files[name], wanted, layout, select, reader.scrutiny)
        self._where = f"OMOP {name.upper()}"
        reader.left_out(loaded, self._where, np.arange(len(loaded.fetch("true"))) + 1)
        return loaded

    def _add(self, kind: Kind, among: str = "true", **fields: str) -> None:
        sql = dict.fromkeys(("result_date", "code", "value", "unit"), "NULL") | {"date": "day"} | fields
        selected = ", ".join(f"({each})::VARCHAR AS {name}" for name, each in sql.items())
        query = (
            f"SELECT NULL::TINYINT AS fault, position, person_id AS id, {selected} FROM omop_rows "
            f"WHERE {among} ORDER BY position"
        )
        self._tables.append((self._where, kind, facts_table(self._reader, f"omop_facts_{len(self._tables)}", query)))

    def _positions(self, condition: str) -> Integers:
        return np.asarray(
            self._database.execute(f"SELECT position FROM omop_rows WHERE {condition}").fetchnumpy()["position"]
        )

    def _count(self, what: str, condition: str) -> int:
        self._reader.findings.count(self._where, what, positions := self._positions(condition))
        return len(positions)

    def _pass_over(self, what: str, condition: str) -> None:
        self._reader.findings.pass_over(self._where, what, self._positions(condition))


def _concept(column: str, part: str = "concept_code") -> str:
    return f"(SELECT min({part}) FROM omop_concept WHERE concept_id = {column})"


def _is_unlisted(column: str) -> str:
    return f"{column} != '0' AND {_concept(column)} ISNULL"


def _cell(table: Table, column: str) -> str:
    """SQL for a cell's text. Databases and R write a missing value as a word."""
    cell, text = table.value(column), table.text(column)
    if column.endswith("concept_id"):
        # A column of ids with gaps is often saved as 8507.0.
        text = f"coalesce(try(try_cast({cell} AS BIGINT))::VARCHAR, {text})"
    elif not column.startswith(("value", "unit")):
        return text
    return rf"CASE WHEN try({cell}::VARCHAR) NOT IN ('NULL', 'null', '\N', 'NA') THEN {text} END"


def _system_of(vocabulary: str | None) -> System:
    if not vocabulary:
        return System.UNSTATED
    return System.ICD_10 if re.fullmatch("ICD10(CM|GM|CN)?", vocabulary) else _SYSTEMS.get(vocabulary, System.OTHER)


def _verdict(found: Diagnosed, is_unlisted: bool) -> str:
    if not found.is_understood:
        return "unlisted" if is_unlisted else "unknown"
    return "vague" if found.unknown else "" if found.present else "other"
