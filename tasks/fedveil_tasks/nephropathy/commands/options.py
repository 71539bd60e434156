"""The options that the task adds to `local` and `compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fedveil.commands.keys import JOB_PANEL, JobOptions, TableReading, Texts, non_empty, option, pairs
from fedveil.errors import FedveilError

_CHARTS = "How to read patients"
_ATTACHMENTS = ("labs", "notes", "fundus", "histology")


@dataclass(frozen=True)
class ChartReading(TableReading):
    labs: Annotated[
        Path | None,
        option(_CHARTS, "A table of dated lab values. --column labs.code=Test names a column.", metavar="FILE"),
    ] = None
    notes: Annotated[Path | None, option(_CHARTS, "A table of dated notes.", metavar="FILE")] = None
    fundus: Annotated[
        Path | None, option(_CHARTS, "A table of photographs' files, or their folder.", metavar="PATH")
    ] = None
    histology: Annotated[Path | None, option(_CHARTS, "The same for tissue patches.", metavar="PATH")] = None
    records: Annotated[
        Path | None, option(_CHARTS, "FHIR or OMOP records of the table's patients.", metavar="PATH")
    ] = None
    index_date: Annotated[str | None, option(_CHARTS, "Of every row, if no column has it.", metavar="YYYY-MM-DD")] = (
        None
    )
    all_before_index: Annotated[
        bool, option(_CHARTS, "Records without dates were all known at the index date.", "--all-before-index")
    ] = False
    value: Annotated[Texts, option(_CHARTS, "Explain a code, such as sex.1=male.", metavar="NAME.WORD=MEANING")] = None
    unit: Annotated[Texts, option(_CHARTS, "A column's unit, such as creatinine=umol/L.", metavar="NAME=UNIT")] = None
    code: Annotated[Texts, option(_CHARTS, "The site's own code, such as 50912=creatinine.", metavar="CODE=NAME")] = (
        None
    )
    ignore: Annotated[Texts, option(_CHARTS, "A feature whose column means something else.", metavar="NAME")] = None
    encoders: Annotated[Path | None, option(_CHARTS, "Pretrained weights, in place of the hub.", metavar="FOLDER")] = (
        None
    )
    opt_out: Annotated[Path | None, option(_CHARTS, "The ids of patients to leave out.", metavar="FILE")] = None

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | self.given("records", "index_date", "encoders", "opt_out")
        for role in [role for role in keys.get("columns", {}) if "." in role]:
            table, _, own = role.partition(".")
            if table not in _ATTACHMENTS:
                raise FedveilError(f"--column: {table!r} is none of: {', '.join(_ATTACHMENTS)}.")
            keys.setdefault(table, {}).setdefault("columns", {})[own] = keys["columns"].pop(role)
        for name, path in self.given(*_ATTACHMENTS).items():
            keys[name] = keys.get(name, {}) | {"path": path, "all_before_index": self.all_before_index}
        tables = {
            "values": self._values(),
            "ignored": self.ignore,
            "units": dict(pairs("--unit", "NAME=UNIT", self.unit)),
            "codes": dict(pairs("--code", "CODE=NAME", self.code)),
        }
        return keys | non_empty(tables)

    def _values(self) -> dict[str, Any]:
        """One that names no word is passed on as it is, for the settings' own check to explain."""
        values: dict[str, Any] = {}
        for name, meaning in pairs("--value", "NAME.WORD=MEANING", self.value):
            feature, has_word, word = name.partition(".")
            earlier = values.get(feature)
            values[feature] = (earlier if isinstance(earlier, dict) else {}) | {word: meaning} if has_word else meaning
        return values


@dataclass(frozen=True)
class NephropathyJobOptions(JobOptions):
    evaluate_on: Annotated[
        str | None, option(JOB_PANEL, "Score the validation part while tuning.", metavar="test|validation")
    ] = None

    def task_keys(self) -> dict[str, Any]:
        return super().task_keys() | {"evaluate_on": self.evaluate_on}
