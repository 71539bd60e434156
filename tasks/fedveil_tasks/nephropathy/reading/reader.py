"""What the readers of every format share: one database, the patients' ids, the dates' order and the findings."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.tables.date_order import DateVote, out_of_order
from fedveil.tables.dates import define_stamp
from fedveil.tables.faults import Fault, Scrutiny
from fedveil.tables.format import DateOrder
from fedveil.tables.headers import simplify
from fedveil.tables.loading import Loaded, connect
from fedveil.tables.marks import unsettle_points
from fedveil.tables.repeats import find_repeats
from fedveil_tasks.nephropathy.catalogue import KDIGO_UNITS, Catalogue
from fedveil_tasks.nephropathy.reading import values
from fedveil_tasks.nephropathy.reading.charts import Integers, Mask, Numbers, Texts
from fedveil_tasks.nephropathy.reading.columns import units_of
from fedveil_tasks.nephropathy.reading.findings import Findings
from fedveil_tasks.nephropathy.reading.format import ClinicalFormat
from fedveil_tasks.nephropathy.reading.ids import PATIENT_MACRO
from fedveil_tasks.nephropathy.reading.units import Units
from fedveil_tasks.nephropathy.reading.values import Cells, Coded
from fedveil_tasks.nephropathy.reading.vocabulary import Vocabulary, standard_test

_MACROS = r"""
-- The date as it is written, whatever offset follows it.
CREATE MACRO iso_day(text) AS
    CASE WHEN regexp_matches(text, '^\d{4}-\d\d-\d\d') THEN try_cast(text[:10] AS DATE) - DATE '1970-01-01' END;
-- 1,200 is left for a closer look.
CREATE MACRO plain_number(text) AS coalesce(
    as_number(text),
    CASE WHEN NOT regexp_full_match(text, '[-+]?[1-9]\d{0,2},\d{3}')
        THEN as_number(replace(text, ',', '.')) END
)
"""
_DOTTED = r"[-+]?[1-9]\d{0,2}\.\d{3}"
# Five digits are a spreadsheet's count of days.
_DAY_MACRO = r"""
CREATE OR REPLACE MACRO day_of(text, within_year) AS CASE
    WHEN iso_day(text) NOTNULL THEN iso_day(text)
    WHEN regexp_full_match(text, '\d{4}(\.0)?') THEN try_cast(text[:4] || within_year AS DATE) - DATE '1970-01-01'
    WHEN regexp_full_match(text, '\d{5}([.,]\d+)?') THEN text[:5]::INT - 25569
    ELSE floor(stamp(text) / 172800)
END
"""
# What a bare year stands for. No record may count as known before it was.
_WITHIN_YEAR = {"index_date": "-01-01", "date": "-12-31", "result_date": "-12-31"}
_PLAUSIBLE_DAYS = (-36_500, 110_000)


class Reader:
    def __init__(self, catalogue: Catalogue, layout: ClinicalFormat, scrutiny: Scrutiny) -> None:
        """A job's reader never works the dates' order out from the files as a whole. The others do."""
        self.catalogue, self.layout = catalogue, layout
        self.units = units_of(catalogue)
        _check_settings(catalogue, layout, self.units)
        self.database = connect()
        self.database.execute(f"{PATIENT_MACRO}; {_MACROS}")
        self.findings = Findings()
        self.ids: dict[str, int] = {}
        self.other_ids: dict[str, list[str]] = {}
        self._kept_id: dict[str, str] = {}
        self.header_units = [""]
        """Those that the headers state."""
        self.scrutiny = scrutiny
        self.dates = DateVote(layout.date_order, _without_digits)
        self.orders_used: set[DateOrder | None] = set()
        """The order can change while the tables are read, as more of them vote."""
        self._examines = scrutiny is not Scrutiny.JOB

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.catalogue, self.layout.codes, all_diagnoses_mapped=self.layout.all_diagnoses_mapped)

    def left_out(self, loaded: Loaded, where: str, positions: Integers) -> Mask:
        """The rows that have a fault, are a total, or repeat those of another file. Each is counted under its cause."""
        is_lost = np.zeros(len(positions), bool)
        if loaded.skipped_files:
            read = {part.path for part in loaded.parts}
            numbers = [n for n, file in enumerate(sorted({*read, *loaded.skipped_files}), start=1) if file not in read]
            self.findings.pass_over(f"{where}: files in the order of their names", "that are no table", numbers)
        for fault, rows in loaded.faults().items():
            self.findings.count(where, f"row(s) with {fault.cause}", positions[rows])
            is_lost |= rows & (fault > 0)
        if "is_total" in loaded.columns:
            is_total = loaded.fetch("coalesce(is_total, false)")
            self.findings.count(where, "row(s) left out as a total or a mean, by their label", positions[is_total])
            loaded.blank_out(is_total)
            is_lost |= is_total
        # Without ids, two rows that are alike may well be two patients.
        if len(loaded.parts) > 1 and "id" in loaded.columns:
            keys = loaded.fetch("hash(patient_of(id))")
            self.orders_used.add(order := self.dates.order)
            repeats = find_repeats(loaded, keys, ~is_lost, order, keyed_roles=[["id"]], keeps_other_roles=True)
            self.findings.count(where, f"row(s) with {Fault.REPEAT.cause}, which counts once", positions[repeats])
            loaded.blank_out(repeats)
            is_lost |= repeats
        return is_lost

    def coded(self, loaded: Loaded, expression: str, shown: str = "word") -> Coded:
        """`shown` is SQL for the text that stands for each distinct `word`."""
        distinct = f"SELECT DISTINCT ({expression})::VARCHAR AS word FROM {loaded.rows} WHERE word NOTNULL"
        numbered = f"SELECT word, row_number() OVER (ORDER BY word) AS place FROM ({distinct})"
        self.database.execute(f"CREATE OR REPLACE TABLE words AS {numbered}")
        texts = [
            "",
            *(word for (word,) in self.database.execute(f"SELECT {shown} FROM words ORDER BY place").fetchall()),
        ]
        if len(texts) == 1:
            return Coded(loaded.fetch("0::BIGINT"), texts)
        found = self.database.execute(
            f"SELECT coalesce(place, 0) AS c FROM {loaded.name} LEFT JOIN words ON word = ({expression})::VARCHAR "
            f"WHERE NOT blank ORDER BY {loaded.name}.rowid"
        )
        return Coded(np.asarray(found.fetchnumpy()["c"]), texts)

    def texts(self, loaded: Loaded, column: str) -> Texts:
        return loaded.fetch(f"coalesce({_or_null(loaded, column)}, '')").astype(object)

    def doubt_points(self, loaded: Loaded) -> None:
        """Goes before the reading of a table's values, since a comma in one column bears on a point in another."""
        if self.layout.decimal_comma is None:
            numbers = (f"value_{name}" for name, each in self.catalogue.columns.items() if each.kind == "number")
            unsettle_points(loaded, [column for column in ("value", *numbers) if column in loaded.columns])

    def cells(self, loaded: Loaded, column: str) -> Cells:
        plain, is_dotted = f"plain_number({column})", f"regexp_full_match({column}, '{_DOTTED}')"
        if self.layout.decimal_comma:
            plain = f"CASE WHEN NOT {is_dotted} THEN {plain} END"
        elif self.layout.decimal_comma is None and self._examines:
            has_comma = rf"regexp_full_match({column}, '-?\d+,\d\d?')"
            (found,) = self.database.execute(
                f"SELECT bool_or({is_dotted}), bool_or({has_comma}) FROM {loaded.name}"
            ).fetchall()
            self.findings.has_dotted_numbers |= bool(found[0])
            self.findings.has_decimal_commas |= bool(found[1])
        numbers = loaded.fetch(f"coalesce({plain}, 'NaN')")
        return Cells(numbers, self.coded(loaded, f"CASE WHEN ({plain}) ISNULL THEN {column} END"))

    def patients(self, loaded: Loaded, *, are_new: bool = False) -> Integers:
        """Of the column `id`. It is -1 where that is empty, or else unknown and the patients are not new."""
        # To spell an id is slow, so that is done once for each, and not for each row.
        ids = self.coded(loaded, "id", shown="coalesce(patient_of(word), '')")
        if are_new:
            self.ids = {text: place for place, text in enumerate(sorted(set(ids.texts) - {""}))}
        texts = [self._kept_id.get(text, text) for text in ids.texts] if self._kept_id else ids.texts
        return np.array([self.ids.get(text, -1) for text in texts], np.int64)[ids.places]

    def merge(self, groups: Sequence[Sequence[str]]) -> Integers:
        """Makes each group of ids one patient, under the first that is known.

        Gives each patient's new place, by their old one. The last is that of the patient -1.
        """
        for group in groups:
            if kept := next(filter(self.ids.__contains__, group), None):
                self.other_ids[kept] = [each for each in group if each != kept]
                self._kept_id |= dict.fromkeys(self.other_ids[kept], kept)
        before = list(self.ids)
        self.ids = {each: place for place, each in enumerate(each for each in before if each not in self._kept_id)}
        return np.array([*(self.ids[self._kept_id.get(each, each)] for each in before), -1], np.int64)

    def days(
        self, path: Path, loaded: Loaded, columns: Sequence[str], where: str, positions: Integers
    ) -> list[Numbers]:
        for column in columns if self._examines else ():
            self.dates.count(path, loaded, column)
        return [self._days_in(loaded, column, where, positions) for column in columns]

    def _days_in(self, loaded: Loaded, column: str, where: str, positions: Integers) -> Numbers:
        days = np.full(len(positions), np.nan)
        if column in loaded.columns:
            # The macro for every spelling is slow to prepare, and most tables have no need of it.
            call = f"iso_day({column})"
            if loaded.fetch(f"{column} NOTNULL AND {call} ISNULL").any():
                self.orders_used.add(order := self.dates.order)
                define_stamp(loaded, order)
                self.database.execute(_DAY_MACRO)
                call = f"day_of({column}, '{_WITHIN_YEAR.get(column, '-07-01')}')"
                cause, rows = out_of_order(loaded, column, order)
                self.findings.count(where, f"row(s) with {cause}", positions[rows])
            days = loaded.fetch(f"coalesce(try({call})::DOUBLE, 'NaN')")
        return np.where((days > _PLAUSIBLE_DAYS[0]) & (days < _PLAUSIBLE_DAYS[1]), days, np.nan)

    def read(
        self, name: str, cells: Cells, units: Coded, where: str, positions: Integers, patients: Integers
    ) -> Numbers:
        """One feature's values. Where a row states no unit, the settings do, or else the catalogue."""
        feature = self.catalogue.columns[name]
        if feature.kind == "number":
            units = units.otherwise(Coded(np.ones(len(positions), np.int64), ["", self.layout.units.get(name, "")]))
            staged_as = name if name in self.catalogue.defining and KDIGO_UNITS.get(name) == feature.unit else None
            quantities = values.Quantities(feature, self.units[name], self.layout.decimal_comma, staged_as)
            read = quantities.read(cells, units, patients)
        else:
            read = values.read_choices(feature, cells, self.layout.values.get(name, {}))
        if name not in self.layout.columns and (meaning := values.other_meaning(feature, cells, read)):
            self.findings.ask(
                f'{where}: {name} looks like {meaning}. If so, set ignored = ["{name}"], or pass --ignore {name}. '
                "If not, name its column under `columns`."
            )
        mapped = self.findings.mapped.get(name) or self.findings.found(name, where)
        mapped.values += int(np.isfinite(read.values).sum())
        for what, rows in read.problems.items():
            self.findings.count(where, f"value(s) of {name} {what}", positions[rows])
            mapped.out_of_range += int(rows.sum()) * (what == values.OUT_OF_RANGE)
            mapped.unreadable += int(rows.sum()) * (what != values.OUT_OF_RANGE)
        if not mapped.looks_wrong:
            mapped.looks_wrong, mapped.likely_unit = values.judge_unit(feature, read.unconverted)
        return read.values


def _or_null(loaded: Loaded, column: str) -> str:
    return column if column in loaded.columns else "NULL::VARCHAR"


def _without_digits(date: str) -> str:
    return repr("".join("n" if character.isdigit() else character for character in date[:10]))


def _check_settings(catalogue: Catalogue, layout: ClinicalFormat, units: Mapping[str, Units]) -> None:
    defining = {code for name in catalogue.defining for code in standard_test(catalogue.features[name]).codes}
    named = [layout.columns, *([layout.labs.columns] if layout.labs else [])]
    pairs = [pair for columns in named for pair in columns.items()] + [(b, a) for a, b in layout.codes.items()]
    for name, origin in pairs:
        if name in (*catalogue.inputs, "text") and (catalogue.gives_outcome_away(origin) or origin in defining):
            raise FedveilError(f"{origin!r} defines the outcome or gives it away, so it cannot be the input {name}.")
    inputs = {simplify(header) for name, header in layout.columns.items() if name in (*catalogue.inputs, "text")}
    for name, header in layout.columns.items():
        if name in catalogue.columns and name not in catalogue.inputs and simplify(header) in inputs:
            raise FedveilError(
                f"columns: {header!r} is {name}, which defines the outcome, so it cannot be an input too."
            )
    for key, names, known in (
        ("columns", layout.columns, catalogue.usual_headers),
        ("units", layout.units, catalogue.columns),
        ("values", layout.values, catalogue.columns),
        ("ignored", layout.ignored, catalogue.columns),
        ("codes", layout.codes.values(), catalogue.features),
    ):
        if unknown := set(names) - set(known):
            raise FedveilError(f"{key}: {min(unknown)!r} is not in the catalogue. It has: {', '.join(known)}.")
    if both := set(layout.ignored) & layout.columns.keys():
        raise FedveilError(f"ignored: {min(both)} is also named under `columns`. Take it out of one of them.")
    for name, unit in layout.units.items():
        feature = catalogue.columns[name]
        if name not in units or not units[name].find(unit):
            listed = ", ".join([feature.unit or "none", *feature.units])
            raise FedveilError(f"units.{name}: the units are: {listed}, or a multiple of one in UCUM.")
    for name, words in layout.values.items():
        feature = catalogue.columns[name]
        choices = values.choices_of(feature)
        if feature.kind == "number" or not all(values.choice_key(each) in choices for each in words.values()):
            meant = "a number has no words" if feature.kind == "number" else ", ".join(feature.levels) or "yes, no"
            raise FedveilError(f"values.{name}: say what each word means ({meant}).")
