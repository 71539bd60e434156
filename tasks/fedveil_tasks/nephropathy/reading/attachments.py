"""Tables of labs, notes and images: a row for each, with a patient's id and a date."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.tables.headers import simplify
from fedveil.tables.loading import Loaded, Table, load
from fedveil.tables.staging import staged
from fedveil_tasks.nephropathy.catalogue import ID_HEADERS, Modality
from fedveil_tasks.nephropathy.reading.charts import DAYS_PER_YEAR, Events, Integers, Mask
from fedveil_tasks.nephropathy.reading.columns import ClinicalHeaders, check_id, note_headers, unit_question
from fedveil_tasks.nephropathy.reading.format import Attachment
from fedveil_tasks.nephropathy.reading.image_files import files_by_patient, within
from fedveil_tasks.nephropathy.reading.patient_table import read_feature, select_features
from fedveil_tasks.nephropathy.reading.reader import Reader
from fedveil_tasks.nephropathy.reading.units import UNSTATED
from fedveil_tasks.nephropathy.reading.values import Coded
from fedveil_tasks.nephropathy.reading.vocabulary import Test

_WHEN = {
    "date": ("date", "datetime", "charttime", "chartdate", "collected", "collection_date", "taken", "note_date"),
    "result_date": ("result_date", "storetime", "issued", "reported"),
    "days": ("days", "days_from_index"),
    "years": ("years", "years_from_index"),
}
_LAB = {
    "code": ("loinc", "loinc_code", "code", "itemid", "test_code", "test", "test_name", "analyte", "lab"),
    "value": ("valuenum", "value", "result", "result_value"),
    "value_text": ("value",),
    "unit": (
        *("unit", "units", "valueuom", "uom", "result_unit", "result_units", "value_unit", "value_units"),
        *("result_uom", "unit_of_measure", "units_of_measure", "unit_of_measurement", "lab_unit", "lab_units"),
    ),
    "comparator": ("comparator", "operator", "result_comparator", "result_operator", "result_modifier"),
}
_SIGNS = {"<": "<", "<=": "<=", "≤": "<=", ">": ">", ">=": ">=", "≥": ">="}
# In a column of another name than PCORnet's, these could be a technician's initials.
_RESULT_MODIFIERS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_TEXT = {"text": ("text", "note", "note_text", "notes", "report")}
_FILE = {"file": ("file", "filename", "path", "image")}


class Attachments:
    def __init__(self, reader: Reader, *, has_index_dates: bool) -> None:
        self._reader = reader
        self._has_index_dates = has_index_dates

    def labs(self, given: Attachment) -> Events:
        """A long table names the test in each row. Any other has a column for each."""
        reader, features = self._reader, list(self._reader.catalogue.features)
        usual = {name: reader.catalogue.usual_headers[name] for name in features if name not in reader.layout.ignored}
        usual |= reader.catalogue.unit_headers

        def select(table: Table) -> dict[str, str]:
            if not table.has("code"):
                if columns := select_features(reader, table, features, given.columns, "labs."):
                    return columns
                raise table.lacks("code", _advice("labs"))
            if not table.has("value"):
                raise table.lacks("value", _advice("labs"))
            note_headers(reader.findings, table, list(_LAB), "labs.")
            values = ", ".join(table.text(role) for role in ("value", "value_text") if table.has(role))
            value = f"coalesce({values})"
            if table.has("value_text") and table.header_of("value") != table.header_of("value_text"):
                # Beside "<5", the column of numbers may have the bare 5.
                text = table.text("value_text")
                value = f"CASE WHEN regexp_matches({text}, '^[<>≤≥]') THEN {text} ELSE {value} END"
            if table.has("comparator"):
                value = _with_sign(table, value)
            if not table.has("unit") and (question := unit_question(table)):
                reader.findings.ask(question)
            unit = table.text("unit") if table.has("unit") else "NULL::VARCHAR"
            return {"code": table.text("code"), "value": value, "unit": unit}

        loaded = self._load("labs", given, _LAB | usual, ["code", *features], select)
        # The tests that define a label give it an index date.
        detection = reader.catalogue.detection
        self._has_index_dates |= bool(detection and detection.rule and loaded.columns & {"date", "result_date"})
        dated = dated_rows(reader, "labs", given.path, loaded)
        reader.doubt_points(loaded)
        parts = [coded_values(reader, "labs", loaded, dated)] if "code" in loaded.columns else []
        for number, name in enumerate(features):
            if f"value_{name}" in loaded.columns:
                values = read_feature(reader, loaded, name, "labs", dated.position, dated.patient)
                part = replace(dated, column=np.full(len(dated), number), content=values)
                parts.append(part.select(~np.isnan(values) & (dated.patient >= 0)))
        return Events.joined(parts)

    def notes(self, given: Attachment) -> Events:
        loaded = self._load("notes", given, _TEXT, ["text"], lambda table: _only(table, "text", "notes"))
        return dated_texts(self._reader, "notes", given.path, loaded)

    def images(self, modality: Modality, given: Attachment) -> Events:
        if given.path.is_dir():
            self._check_undated(modality, given)
            found = list(enumerate(files_by_patient(given.path), start=1))
            others = [number for number, (_, file) in found if not file]
            self._reader.findings.count(modality, "file(s) that are not JPEG, PNG or DICOM", others)
            rows = ((str(number), patient, "0", file) for number, (patient, file) in found if file)
            loaded = stage(self._reader, modality, ("position", "id", "days", "text"), rows)
            return dated_texts(self._reader, modality, given.path, loaded)
        loaded = self._load(modality, given, _FILE, ["file"], lambda table: _only(table, "file", modality))
        events = dated_texts(self._reader, modality, given.path, loaded)
        files = within(given.path.parent, events.content)
        self._reader.findings.count(modality, "file(s) outside the table's folder", events.position[files == ""])
        return replace(events, content=files).select(files != "")

    def _load(
        self,
        name: str,
        given: Attachment,
        own: Mapping[str, Sequence[str]],
        telling: Sequence[str],
        select: Callable[[Table], dict[str, str]],
    ) -> Loaded:
        usual = {"id": (*self._reader.catalogue.headers.get("id", ()), *ID_HEADERS), **_WHEN, **own}
        if unknown := given.columns.keys() - usual.keys():
            raise FedveilError(f"{name}.columns: {min(unknown)!r} is none of: {', '.join(usual)}.")

        def with_id_and_date(table: Table) -> dict[str, str]:
            if not table.has("id"):
                raise table.lacks("id", _advice(name))
            check_id(table, given.columns, self._reader.layout.confirmed.get(f"{name}.id", ()), f"{name}.")
            note_headers(self._reader.findings, table, ["id", *_WHEN, *(() if name == "labs" else own)], f"{name}.")
            columns = {"id": table.text("id")}
            columns |= {role: table.text(role) for role in ("date", "result_date") if table.has(role)}
            if role := table.first_of("days", "years"):
                columns["days"] = f"({table.number(role)} * {DAYS_PER_YEAR if role == 'years' else 1})::VARCHAR"
            elif not table.first_of("date", "result_date"):
                self._check_undated(name, given)
                columns["days"] = "'0'"
            return columns | select(table)

        inherited = {"encoding", "multiline_cells", "value_labels"} - given.model_fields_set
        layout = given.model_copy(update={key: getattr(self._reader.layout, key) for key in inherited})
        wanted = ClinicalHeaders(
            usual,
            given.columns,
            [["id"], telling],
            unit="id",
            figures=list(_WHEN),
            dates=("date", "result_date"),
            units=self._reader.units,
        )
        return load(self._reader.database, name, given.path, wanted, layout, with_id_and_date, self._reader.scrutiny)

    def _check_undated(self, name: str, given: Attachment) -> None:
        if self._has_index_dates and not given.all_before_index:
            raise FedveilError(
                f"{given.path} has no dates, so some of it may be from after the index date. Give a table with a date "
                f"column, or set {name}.all_before_index = true (--all-before-index) if none is."
            )


def stage(reader: Reader, name: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Loaded:
    """Rows from Python as a loaded table, so that every format is read by the same rules."""
    with staged(",", len(columns)) as staging:
        for row in rows:
            staging.write([_as_one_line(cell) for cell in row])
        fields = ", ".join(f"tidy(#{number}) AS {column}" for number, column in enumerate(columns, start=1))
        staging.rows(reader.database).project(f"false AS blank, fault, {fields}").create_view("staged")
        reader.database.execute(f"CREATE TABLE {name} AS FROM staged")
    return Loaded(reader.database, name, {*columns, "fault"}, unit="id")


def dated_rows(reader: Reader, where: str, path: Path, loaded: Loaded) -> Events:
    """Every row, as yet without content. One that cannot be used is counted, and has the patient -1."""
    patients = reader.patients(loaded)
    positions = np.arange(len(patients)) + 1
    if "position" in loaded.columns:
        positions = loaded.fetch("position::BIGINT")
    is_lost = reader.left_out(loaded, where, positions)
    taken, reported = reader.days(path, loaded, ("date", "result_date"), where, positions)
    # A result is known only once it is reported.
    day = np.fmax(taken, reported)
    offset = loaded.fetch("coalesce(try_cast(days AS DOUBLE), 'NaN')") if "days" in loaded.columns else day * np.nan
    is_relative = np.isfinite(offset) & np.isnan(day)
    day = np.where(is_relative, offset, day)
    for what, rows in (
        ("of no patient in the table", patients < 0),
        ("with no date that can be read", np.isnan(day) & (patients >= 0)),
    ):
        reader.findings.count(where, f"row(s) {what}", positions[rows & ~is_lost])
        patients = np.where(rows | is_lost, -1, patients)
    reader.findings.tally(f"rows of {where}", lost=int((patients < 0).sum()), among=len(patients))
    return Events(positions, patients, day, np.fmin(taken, day), is_relative, np.zeros(len(day), np.int64), day)


def dated_texts(reader: Reader, where: str, path: Path, loaded: Loaded) -> Events:
    return texts_of(reader, where, loaded, dated_rows(reader, where, path, loaded))


def texts_of(reader: Reader, where: str, loaded: Loaded, dated: Events) -> Events:
    events = replace(dated, content=reader.texts(loaded, "text")).select(dated.patient >= 0)
    reader.findings.count(where, "row(s) without a text or a name", events.position[events.content == ""])
    return events.select(events.content != "")


def coded_values(reader: Reader, where: str, loaded: Loaded, dated: Events) -> Events:
    """From the columns code, value and unit. A code is LOINC or SNOMED, one of the site's own, or a usual header."""
    findings, numbers = reader.findings, {name: number for number, name in enumerate(reader.catalogue.features)}
    codes, cells, units = reader.coded(loaded, "code"), reader.cells(loaded, "value"), reader.coded(loaded, "unit")
    tests = [reader.vocabulary.test_named(code, reader.layout.ignored) or Test("") for code in codes.texts]
    columns = np.array([numbers.get(test.feature, -1) for test in tests])[codes.places]
    is_used = dated.patient >= 0
    findings.count(where, "row(s) with a code that the catalogue lacks", dated.position[is_used & (columns < 0)])
    is_used &= columns >= 0
    is_empty = is_used & np.isnan(cells.numbers) & (cells.words.places == 0)
    findings.pass_over(where, "result(s) without a value", dated.position[is_empty])
    is_by_race = is_used & ~is_empty & np.array([test.is_by_race for test in tests])[codes.places]
    findings.count(where, "eGFR(s) with a factor for race, which KDIGO rules out", dated.position[is_by_race])
    is_used &= ~(is_empty | is_by_race)
    # A test's name or code may state its unit, as a header does.
    implied = [UNSTATED if test.needs_unit and test.feature not in reader.layout.units else test.unit for test in tests]
    units, tiers = units.otherwise(Coded(codes.places, implied)), np.array([test.tier for test in tests])

    parts = []
    for name, number in numbers.items():
        if len(rows := np.flatnonzero((columns == number) & is_used)):
            findings.found(name, where)
            own = dated.select(rows)
            values = reader.read(name, cells.select(rows), units.select(rows), where, own.position, own.patient)
            is_known = ~np.isnan(values)
            own = replace(own, column=columns[rows], content=values).select(is_known)
            is_lesser = _is_lesser(own, tiers[codes.places[rows[is_known]]])
            findings.pass_over(where, f"value(s) of {name} beside one by a better method", own.position[is_lesser])
            parts.append(own.select(~is_lesser))
    return Events.joined(parts)


def _with_sign(table: Table, value: str) -> str:
    """SQL for a value with the comparator that stands in a column of its own."""
    is_pcornet = simplify(table.header_of("comparator")) == "resultmodifier"
    words = _SIGNS | (_RESULT_MODIFIERS if is_pcornet else {})
    signs = " ".join(f"WHEN '{word}' THEN '{sign}'" for word, sign in words.items())
    sign = f"CASE upper({table.text('comparator')}) {signs} ELSE '' END"
    return rf"if(regexp_matches({value}, '^[.,]?\d'), {sign}, '') || ({value})"


def _is_lesser(events: Events, tiers: Integers) -> Mask:
    """Whether the patient has a value of an earlier tier from the same day."""
    is_lesser = np.zeros(len(events), bool)
    if len(events) and tiers.min() < tiers.max():
        _, days = np.unique(np.column_stack([events.patient, events.taken]), axis=0, return_inverse=True)
        best = np.full(len(events), tiers.max())
        np.minimum.at(best, days, tiers)
        is_lesser = tiers > best[days]
    return is_lesser


def _only(table: Table, role: str, name: str) -> dict[str, str]:
    if not table.has(role):
        raise table.lacks(role, _advice(name))
    return {"text": table.text(role)}


def _advice(name: str) -> str:
    return f"Name it under `{name}.columns` in the site's settings, or pass --column {name}.ROLE=HEADER."


def _as_one_line(cell: str) -> str:
    return cell[:200_000].replace("\r", " ").replace("\n", " ")
